"""`evaluate`: leak-free cross-validation and holdout testing of classifiers and regressors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from tschorus._utils.typing import ReadOptionValue, SeriesInput, Source
from tschorus.data.cases import as_cases, check_axis_order
from tschorus.data.columns import format_list
from tschorus.data.dataset import Dataset, as_dataset
from tschorus.data.labels import as_labels
from tschorus.data.regression_targets import validate_regression_targets
from tschorus.data.splitting.folds import build_split
from tschorus.errors import InputError
from tschorus.evaluation.comparison import SharedSplit, measure_candidates
from tschorus.evaluation.detection import run_detector
from tschorus.evaluation.fitting import (
    Fold,
    FoldClassifier,
    FoldModel,
    FoldRegressor,
    Trainer,
    encode_shared_classes,
    format_model_name,
    infer_task,
    prepare_cases,
    select_cases,
)
from tschorus.evaluation.holdout import align_to_layout, align_to_training, find_disjoint_training_rows
from tschorus.evaluation.metrics import RegressionPredictions
from tschorus.evaluation.results import Comparison, DetectionEvaluation, Evaluation, RegressionEvaluation
from tschorus.evaluation.sources import (
    WindowedSource,
    build_test_request,
    is_readable,
    is_window_list,
    validate_read_options,
)
from tschorus.models.default.estimators import get_declared_groups
from tschorus.models.registry import Task, get_task
from tschorus.progress import track_progress

_UNSUPPORTED_TASK_HINTS = {
    Task.ANOMALY_DETECTION: "A detector cannot be part of a comparison.",
    Task.FORECASTING: "To try a forecaster, use its `backtest` method.",
    Task.EMBEDDING: "This model embeds but does not classify.",
}
_FITTED_NOTE = "A fitted model does not keep its training data. The score is valid only if these cases were not in it."


def evaluate(
    estimator: BaseEstimator | Sequence[BaseEstimator] | Mapping[str, BaseEstimator],
    data: SeriesInput | Source | None = None,
    y: ArrayLike | None = None,
    *,
    groups: ArrayLike | None = None,
    test: Dataset | tuple[SeriesInput, ArrayLike] | Source | None = None,
    split: Literal["group", "recording", "case", "block", "run", "time"] | None = None,
    folds: int | None = None,
    random_state: int = 0,
    window: int | str | Sequence[int | str] | None = None,
    sensitivity: float = 1.0,
    min_duration: int | str | None = None,
    normal_label: str | int | Sequence[str | int] | None = None,
    **read_options: ReadOptionValue,
) -> Evaluation | RegressionEvaluation | Comparison | DetectionEvaluation:
    """Score a model on held-out data, or compare several models and window lengths.

    No sample is on both sides of a split: duplicates are detected by their content, and listed in the result's notes.
    A detector is fitted on the normal `data`, and its events in `test` are scored against the labelled ones.

    Parameters
    ----------
    estimator : estimator, or list or dict of estimators
        A tschorus or scikit-learn classifier or regressor, or a tschorus detector. It is not modified. The estimators
        of a list, or of a dict by name, are compared on the same folds.
    data : Dataset, array-like or path-like, optional
        The cases, in any layout that `estimator` accepts, or files to read. If omitted, `estimator` must be fitted,
        and is scored on `test` without refitting.
    y : array-like of shape (n_cases,) or (n_cases, n_targets), optional
        The class labels or regression targets. By default, those of the Dataset.
    groups : array-like of shape (n_cases,), optional
        The subject or machine of each case. By default, those of the Dataset.
    test : Dataset, tuple of (X, y) or path-like, optional
        A test set. If given, `estimator` is fitted on all of `data` and scored on `test`, without cross-validation.
        For a detector, `y` has a label per step of each recording, or one per recording.
    split : {"group", "recording", "case", "block", "run", "time"}, optional
        What each fold holds out; "time" trains only on earlier cases. The default is "group" if there are several
        groups, "run" if consecutive cases are serially dependent, and otherwise "recording". Without groups, most
        classes need two or more recordings.
    folds : int, optional
        The number of folds. By default one per group for up to ten groups, and otherwise five.
    random_state : int, default 0
        The seed for assigning groups or recordings to folds.
    window : int, str or list, optional
        The window length, if `data` is files or a frame to read. The lengths of a list, such as ["1s", "2s"], are
        compared on the same folds and the same samples, and the files are read once.
    sensitivity : float, default 1.0
        For a detector, as in `find_events`. The result also has the scores at sensitivities from 0.25 to 4.
    min_duration : int or str, optional
        For a detector, as in `find_events`.
    normal_label : str, int or list, optional
        For a detector, the labels that mark normal steps. By default 0, false, normal, ok and similar words.
        Unlabelled steps are normal too.
    **read_options : dict
        Further options of `tschorus.read`, if `data` or `test` is files or a frame to read.

    Returns
    -------
    Evaluation, RegressionEvaluation, Comparison or DetectionEvaluation
        The scores of a classifier, a regressor, a list of estimators or windows, or a detector, respectively.

    Raises
    ------
    InputError
        If `estimator` is not a classifier, regressor or detector, or if the data is invalid or cannot be split
        without leakage.
    """
    validate_read_options(read_options)
    if get_task(estimator) is Task.ANOMALY_DETECTION:
        if test is not None and any(value is not None for value in (y, groups, split, folds)):
            raise InputError(
                "A detector is not cross-validated, so `split` and `folds` do not apply, and its labels are in `test`."
            )
        options = {"window": window, **read_options}
        run = run_detector(estimator, data, test, options, sensitivity, min_duration, normal_label)
        return DetectionEvaluation(**vars(run))
    if sensitivity != 1 or min_duration is not None or normal_label is not None:
        raise InputError("`sensitivity`, `min_duration` and `normal_label` apply only to a detector.")
    if isinstance(estimator, Mapping | list | tuple) or is_window_list(window):
        estimator = _name_estimators(estimator)
    return evaluate_sources(
        estimator,
        *read_sources(estimator, data, test, window, read_options),
        y=y,
        groups=groups,
        strategy=split,
        fold_count=folds,
        random_state=random_state,
    )


def _name_estimators(estimators: Any) -> dict[str, Any]:
    """Return the estimators by name. Those of a list are named by their repr, with a suffix if it repeats."""
    if isinstance(estimators, Mapping):
        return {str(name): estimator for name, estimator in estimators.items()}
    estimators = estimators if isinstance(estimators, list | tuple) else [estimators]
    infer_common_task(dict(enumerate(estimators)))
    names = [format_model_name(estimator) for estimator in estimators]
    return {
        name if names.count(name) == 1 else f"{name} ({index + 1})": estimators[index]
        for index, name in enumerate(names)
    }


def infer_common_task(estimator: Any) -> Task:
    """Return the task of an estimator, or of a dict of them. Raise InputError unless it can be cross-validated."""
    estimators = list(estimator.values()) if isinstance(estimator, dict) else [estimator]
    for item in estimators:
        _require_supervised_task(item)
    tasks = set(map(infer_task, estimators))
    if len(tasks) != 1:
        raise InputError("A comparison needs one or more classifiers, or one or more regressors, and not both.")
    return tasks.pop()


def read_sources(
    estimator: Any, data: Any, test: Any, window: Any, options: Mapping[str, Any]
) -> tuple[WindowedSource | Any, WindowedSource | Any]:
    """Return `data` and `test`, each as a WindowedSource if it has to be read, and otherwise unchanged."""
    task = infer_common_task(estimator)
    has_options = window is not None or bool(options)
    if data is None and is_readable(test, has_options):
        if not get_task(estimator):
            raise InputError("Without `data`, `test` is read with the saved settings of one fitted tschorus model.")
        _require_fitted(estimator)
        request = build_test_request(test, estimator.layout_, {"window": window, **options})
        return None, WindowedSource.from_request(request, [window])
    if not is_readable(data, has_options):
        if has_options:
            raise InputError(
                f"`{next(iter(options), 'window')}` applies to files or a frame, but these cases are already read. "
                "Pass their path as `data`."
            )
        if is_readable(test, False):
            test = WindowedSource([as_dataset(data)]).read_test(test, {})
        return data, test
    train = WindowedSource.read_training(
        data, window, {"target": "last", **options} if task is Task.REGRESSION else options
    )
    if is_readable(test, True):
        return train, train.read_test(test, options)
    if test is not None and train.recordings:
        raise InputError("With a list for `window`, `test` must be files or a frame, which are cut in the same ways.")
    return train, test


def _build_labelled_source(task: Task, data: Any, y: Any = None, groups: Any = None) -> WindowedSource:
    source = data if isinstance(data, WindowedSource) else WindowedSource([data])
    return replace(source, datasets=[_build_labelled_dataset(task, item, y, groups) for item in source.datasets])


def _drop_proposals(source: WindowedSource) -> tuple[WindowedSource, list[str]]:
    """Drop the cases whose label a model proposed. That model was fitted on the others, so they would leak."""
    is_proposal = source.reference.is_proposal
    if is_proposal is None or not is_proposal.any():
        return source, []
    if is_proposal.all():
        raise InputError("Every label is an accepted proposal of a model, so none can be scored. Label some cases.")
    datasets = [data if data.is_proposal is None else data[~data.is_proposal] for data in source.datasets]
    note = f"Left out {is_proposal.sum():,} case(s) whose label is a model's proposal, which would inflate the score."
    return replace(source, datasets=datasets), [note]


def evaluate_sources(
    estimator: Any,
    data: Any,
    test: Any,
    *,
    y: Any = None,
    groups: Any = None,
    strategy: str | None = None,
    fold_count: int | None = None,
    random_state: int = 0,
) -> Evaluation | RegressionEvaluation | Comparison:
    """Score the results of `read_sources`. `estimator` is a dict by name for a comparison."""
    task = infer_common_task(estimator)
    if data is None and (test is None or isinstance(estimator, dict)):
        raise InputError("evaluate needs data to cross-validate, or `test` to score a fitted model.")
    if test is not None and (strategy is not None or fold_count is not None):
        raise InputError("`split` and `folds` apply to cross-validation, and cannot be combined with a test set.")
    # `y` and `groups` belong to `data` if there is any.
    is_holdout = data is not None and test is not None
    first = _build_labelled_source(task, test if data is None else data, y, groups)
    scored, notes = _drop_proposals(_build_labelled_source(task, test) if is_holdout else first)
    if isinstance(estimator, dict):
        train, holdout = (first, scored) if is_holdout else (scored, None)
        split = SharedSplit.build(next(iter(estimator.values())), train, holdout, strategy, fold_count, random_state)
        return Comparison(split, *measure_candidates(estimator, split), split.notes + notes)
    if is_holdout:
        result = _fit_and_test(estimator, first.reference, scored.reference)
    elif data is None:
        result = _score_fitted_model(estimator, scored.reference)
    else:
        result = _cross_validate(estimator, scored.reference, strategy, fold_count, random_state)
    result.notes.extend(notes)
    return result


def _require_supervised_task(estimator: object) -> None:
    """Raise InputError unless `estimator` can be a classifier or a regressor."""
    if hint := _UNSUPPORTED_TASK_HINTS.get(infer_task(estimator)):
        raise InputError(f"evaluate scores classifiers and regressors, or one detector. {hint}")
    if not hasattr(estimator, "predict"):
        raise InputError(
            f"evaluate takes a classifier first and the data second, but got a {type(estimator).__name__} first."
        )


def _drop_unlabelled(data: Dataset) -> Dataset:
    """Drop the unlabelled windows that `model.read` keeps, which cannot be scored."""
    is_labelled = np.array([None not in np.ravel(label).tolist() for label in data.require_labels()], dtype=bool)
    return data if is_labelled.all() else data[is_labelled]


def _build_labelled_dataset(task: Task, data: Any, y: Any = None, groups: Any = None) -> Dataset:
    if isinstance(data, tuple) and len(data) == 2 and y is None:
        data, y = data
    if isinstance(data, Dataset) and y is None and groups is None:
        data = _drop_unlabelled(data)
    cases = as_cases(data)
    check_axis_order(data, cases)
    n_cases = len(cases)
    data = as_dataset(data, groups)
    if task is Task.REGRESSION:
        labels = validate_regression_targets(data.require_labels() if y is None else y, n_cases)
    else:
        labels = as_labels(data.require_classes() if y is None else y, n_cases)
    return replace(data, y=labels, groups=data.provenance.groups)


def _cross_validate(
    estimator: Any, data: Dataset, strategy: str | None, fold_count: int | None, random_state: int
) -> Evaluation | RegressionEvaluation:
    trainer = Trainer.from_dataset(estimator, data)
    targets = trainer.y if trainer.classes is None else None
    split = build_split(data.X, trainer.strata, data.provenance, strategy, fold_count, random_state, targets)
    X = prepare_cases(estimator, data)
    # A split may leave cases untested.
    tested_rows, order = np.unique(np.concatenate([test for _, test in split.folds]), return_index=True)
    folds = []
    fold_predictions: list[Any] = []
    with track_progress("Cross-validating", len(split.folds)) as advance:
        for train, test in split.folds:
            groups = split.provenance.group_indices[train] if split.strategy == "group" else None
            fitted = trainer.fit(select_cases(X, train), train, split.provenance.get_cv_groups(train), groups)
            fold_predictions.append(fitted.predict_held_out(select_cases(X, test), trainer.y[test]))
            folds.append(Fold(fitted, train, np.searchsorted(tested_rows, test)))
            advance(1)
    predictions = type(fold_predictions[0]).concatenate(fold_predictions)[order]
    tested = data if len(tested_rows) == len(data) else data[tested_rows]
    return _build_result(estimator, tested, trainer.classes, predictions, trainer, folds, split.strategy, split.notes)


def _fit_and_test(estimator: Any, train: Dataset, test: Dataset) -> Evaluation | RegressionEvaluation:
    trainer, test_y = Trainer.from_train_test(estimator, train, test)
    test = align_to_training(test, train)
    # Training needs two classes, or two cases for regression.
    codes = np.arange(len(train)) if trainer.classes is None else trainer.y
    rows, notes = find_disjoint_training_rows(train, codes, test)
    kept = train if len(rows) == len(train) else train[rows]
    fitted = trainer.fit(kept, rows, kept.provenance.get_cv_groups(), get_declared_groups(kept))
    folds = [Fold(fitted, rows, np.arange(len(test)))]
    predictions = fitted.predict_held_out(test, test_y)
    return _build_result(estimator, test, trainer.classes, predictions, trainer, folds, "test", notes)


def _is_fitted(model: Any) -> bool:
    if get_task(model):
        return model.__sklearn_is_fitted__()
    if infer_task(model) is Task.CLASSIFICATION:
        return hasattr(model, "classes_")
    try:
        check_is_fitted(model)
    except NotFittedError:
        return False
    return True


def _require_fitted(model: Any) -> None:
    if not _is_fitted(model):
        raise InputError("The model is not fitted. Fit it first, or pass training data as well as `test`.")


def _score_fitted_model(model: Any, test: Dataset) -> Evaluation | RegressionEvaluation:
    _require_fitted(model)
    test_y = test.require_labels()
    classes = None
    fitted: FoldModel
    if infer_task(model) is Task.REGRESSION:
        # Other libraries' models do not store their training mean, so their baseline is the test mean.
        fitted = FoldRegressor(model, model.state_.mean if get_task(model) else test_y.mean(axis=0))
    else:
        classes, model_codes, test_y = encode_shared_classes(np.asarray(model.classes_), test_y)
        fitted = FoldClassifier(model, model_codes, len(classes))
    test = align_to_layout(test, model.layout_ if get_task(model) else None)
    folds = [Fold(fitted, np.arange(0), np.arange(len(test)))]
    predictions = fitted.predict_held_out(test, test_y)
    return _build_result(model, test, classes, predictions, None, folds, "fitted", [_FITTED_NOTE])


def _build_unseen_class_notes(classes: np.ndarray, codes: np.ndarray, folds: list[Fold]) -> list[str]:
    unseen = np.unique(np.concatenate([np.setdiff1d(codes[fold.test_rows], fold.fitted.codes) for fold in folds]))
    if not len(unseen):
        return []
    names = format_list(classes[unseen])
    return [f"Some test cases have a class that their training data lacks, and count as wrong: {names}."]


def _build_infinite_interval_notes(predictions: RegressionPredictions) -> list[str]:
    is_infinite = np.isinf(predictions.upper).any(axis=1)
    if not is_infinite.any():
        return []
    return [
        f"{is_infinite.sum():,} of {len(is_infinite):,} cases have infinite intervals: they are unlike the training "
        "cases, or training had a single group or too few cases. They count as covered, and the mean width omits them."
    ]


def _build_result(
    estimator: Any,
    data: Dataset,
    classes: np.ndarray | None,
    predictions: Any,
    trainer: Trainer | None,
    folds: list[Fold],
    split: str,
    notes: list[str],
) -> Evaluation | RegressionEvaluation:
    name = format_model_name(estimator)
    if classes is None:
        notes = notes + _build_infinite_interval_notes(predictions)
        return RegressionEvaluation(name, data, np.empty(0), predictions, trainer, folds, split, notes)
    notes = notes + _build_unseen_class_notes(classes, predictions.codes, folds)
    return Evaluation(name, data, classes, predictions, trainer, folds, split, notes)
