"""Fitting and held-out prediction with any scikit-learn or tschorus classifier or regressor."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn import base, config_context
from sklearn.base import clone
from sklearn.dummy import DummyClassifier

from tschorus.data.cases import Cases
from tschorus.data.dataset import Dataset
from tschorus.data.labels import concatenate_labels, encode_classes, factorize, resolve_class_weights
from tschorus.data.windows import Windows, select_rows
from tschorus.errors import InputError
from tschorus.evaluation.metrics import ClassPredictions, Predictions, RegressionPredictions
from tschorus.models.registry import Task, get_task

_SPLIT_DESCRIPTIONS = {
    "group": "{} folds, split by group",
    "recording": "{} folds, split by recording",
    "case": "{} folds, split by case",
    "run": "{} folds, split by run: neighbours in file order are kept together",
    "time": "{} folds, split by time: each trained only on earlier cases",
    "block": "{} folds of blocks: other parts of the same recordings, not new recordings",
    "test": "the given test set",
    "fitted": "the fitted model, without refitting",
}


def format_split_description(strategy: str, fold_count: int) -> str:
    return _SPLIT_DESCRIPTIONS[strategy].format(fold_count)


def infer_task(estimator: Any) -> Task:
    """Return the declared task. An estimator from another library is a classifier unless tagged as a regressor."""
    if task := get_task(estimator):
        return task
    is_regressor = hasattr(estimator, "__sklearn_tags__") and base.is_regressor(estimator)
    return Task.REGRESSION if is_regressor else Task.CLASSIFICATION


def encode_shared_classes(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the union of the classes in two label arrays, and the class codes of each array."""
    classes, codes = factorize(concatenate_labels(first, second))
    return classes, codes[: len(first)], codes[len(first) :]


def format_model_name(estimator: Any) -> str:
    """Return the repr of `estimator` on one line."""
    return " ".join(repr(estimator).split())


def prepare_cases(estimator: Any, data: Dataset) -> Any:
    """Return the cases with any label-independent features precomputed, for reuse across fits."""
    return clone(estimator).prepare(data) if get_task(estimator) else data.X


def select_cases(X: Any, rows: np.ndarray) -> Any:
    """Return `rows` of a result of `prepare_cases`."""
    return X.select_rows(rows) if isinstance(X, Cases) else select_rows(X, rows)


def _convert_input(model: Any, X: Any) -> Any:
    """Unwrap a Dataset and stack windows for an estimator from another library."""
    if get_task(model):
        return X
    X = X.X if isinstance(X, Dataset) else X
    return np.asarray(X) if isinstance(X, Windows) else X


@dataclass(frozen=True)
class FoldClassifier:
    """A fitted classifier, whose classes may be a subset of the evaluated ones."""

    model: Any
    codes: np.ndarray  # the class code of each of the model's `classes_`
    n_classes: int

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return `(cases, classes)` probabilities, which are one-hot for a model without `predict_proba`."""
        X = _convert_input(self.model, X)
        with config_context(transform_output="default"):
            if hasattr(self.model, "predict_proba"):
                model_probabilities = self.model.predict_proba(X)
            else:
                model_probabilities = np.asarray(self.model.predict(X))[:, None] == self.model.classes_
        probabilities = np.zeros((len(model_probabilities), self.n_classes))
        probabilities[:, self.codes] = model_probabilities
        return probabilities

    def predict_held_out(self, X: Any, y: np.ndarray) -> ClassPredictions:
        return ClassPredictions(y, self.predict_proba(X))


@dataclass(frozen=True)
class FoldRegressor:
    """A fitted regressor, and the mean of its training targets as the baseline."""

    model: Any
    training_mean: np.ndarray

    def predict_held_out(self, X: Any, y: np.ndarray) -> RegressionPredictions:
        y_true = y.reshape(len(y), -1)
        with config_context(transform_output="default"):
            if get_task(self.model):
                outputs = self.model.predict_outputs(X)
                y_pred, lower, upper = outputs["prediction"], outputs["lower"], outputs["upper"]
            else:
                y_pred = np.reshape(self.model.predict(_convert_input(self.model, X)), (len(y), -1))
                lower = upper = np.full(y_true.shape, np.nan)
        if y_pred.shape != y_true.shape:
            raise InputError(f"The model predicts {y_pred.shape[1]} target(s), but the data has {y_true.shape[1]}.")
        return RegressionPredictions(y_true, y_pred, lower, upper, np.broadcast_to(self.training_mean, y_true.shape))


type FoldModel = FoldClassifier | FoldRegressor


def _encode_class_weights(estimator: Any, classes: np.ndarray, codes: np.ndarray) -> dict[str, dict[int, float]]:
    """Return each `class_weight` dict of `estimator` or its steps, keyed by `codes` instead of labels."""
    parameters = {}
    for name, value in estimator.get_params().items():
        if name.endswith("class_weight") and isinstance(value, dict):
            weights = resolve_class_weights(value, classes)
            parameters[name] = {int(code): float(weights[code]) for code in codes}
    return parameters


@dataclass(frozen=True)
class Trainer:
    """An unfitted estimator and its training data, from which the model of each fold is fitted."""

    estimator: Any
    data: Dataset
    y: np.ndarray  # class codes or regression targets
    classes: np.ndarray | None  # None for regression

    @classmethod
    def from_dataset(cls, estimator: Any, data: Dataset) -> Self:
        if infer_task(estimator) is Task.REGRESSION:
            return cls(estimator, data, data.require_labels(), None)
        classes, codes = encode_classes(data.require_labels(), len(data))
        return cls(estimator, data, codes, classes)

    @classmethod
    def from_train_test(cls, estimator: Any, train: Dataset, test: Dataset) -> tuple[Self, np.ndarray]:
        """Return a trainer whose `classes` include those of `test`, and the codes or targets of `test`."""
        trainer = cls.from_dataset(estimator, train)
        if trainer.classes is None:
            return trainer, test.require_labels()
        classes, train_codes, test_codes = encode_shared_classes(train.require_labels(), test.require_labels())
        return cls(estimator, train, train_codes, classes), test_codes

    @property
    def strata(self) -> np.ndarray:
        """The class codes, or zeros for regression."""
        return np.zeros(len(self.y), dtype=int) if self.classes is None else self.y

    def fit(
        self, X: Any, rows: np.ndarray, cv_groups: np.ndarray | None, groups: np.ndarray | None = None
    ) -> FoldModel:
        """Fit a clone of `estimator` on `X`, which holds the cases at `rows` of `data`.

        Only tschorus estimators receive `cv_groups`, which they hold out for calibration, and `groups`, with which
        a regressor calibrates its intervals for a new group.
        """
        y = self.y[rows]
        model = clone(self.estimator)
        with config_context(transform_output="default"):
            if self.classes is None:
                if get_task(model):
                    model.fit_with_cv_groups(X, y, cv_groups, groups)
                else:
                    model.fit(_convert_input(model, X), y)
                return FoldRegressor(model, y.mean(axis=0))
            codes = np.unique(y)
            model.set_params(**_encode_class_weights(model, self.classes, codes))
            if len(codes) == 1:
                model = DummyClassifier()
            if get_task(model):
                model.fit(X, y, groups=cv_groups)
            else:
                model.fit(_convert_input(model, X), y)
            return FoldClassifier(model, codes, len(self.classes))


@dataclass(frozen=True)
class Fold:
    fitted: Any  # a FoldClassifier or FoldRegressor, according to the task
    train_rows: np.ndarray  # indices into the training data
    test_rows: np.ndarray  # indices into the tested data


@dataclass(frozen=True, repr=False, eq=False)
class ValidationRun[P: Predictions]:
    """Held-out predictions, and the models and data that produced them."""

    model: str
    data: Dataset  # the tested cases
    classes: np.ndarray  # empty for regression
    predictions: P
    trainer: Trainer | None  # None if the model was already fitted
    fitted_folds: list[Fold]
    split: str
    notes: list[str]

    @property
    def method(self) -> str:
        """A description of how the cases were held out."""
        return format_split_description(self.split, len(self.fitted_folds))
