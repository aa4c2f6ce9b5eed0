"""Classifier diagnostics for the report: channel importance, error attribution, embedding map and learning curve."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from sklearn.preprocessing import minmax_scale

from tschorus.data.cases import Cases, as_cases
from tschorus.data.layouts import find_series_columns
from tschorus.data.windows import stack_if_equal_length
from tschorus.evaluation.fitting import Fold, ValidationRun, prepare_cases, select_cases
from tschorus.evaluation.metrics import ClassPredictions
from tschorus.models.ts2vec_fm.estimators import TS2VecFM
from tschorus.progress import track_progress

# Each analysis encodes about this many timesteps at most, so a report takes seconds for any dataset.
_STEP_BUDGET = 2_000_000
_MAX_CASES = 600
_MIN_CASES = 20
_MAX_CHANNEL_SETS = 16
_SEGMENT_COUNT = 6
_DONOR_COUNT = 2
# Attributions are divided by at least this change in log odds, so that negligible ones stay faint.
_MIN_ATTRIBUTION_SCALE = 0.5
_MAX_CURVE_POINTS = 4
_MAX_CURVE_FOLDS = 10
# A single test set is scored with this many resamples of training groups.
_HOLDOUT_RESAMPLE_COUNT = 3


def _sample_rows(cases: Cases, pass_count: int, rng: np.random.Generator) -> np.ndarray:
    max_cases = _STEP_BUDGET / (pass_count * cases.n_channels * cases.lengths.mean())
    size = int(np.clip(max_cases, _MIN_CASES, _MAX_CASES))
    return np.sort(rng.permutation(len(cases))[:size])


def _splice_case(case: np.ndarray, donor: np.ndarray, channels: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return `case` with the values of `donor` at `channels` and `steps`. A shorter donor is repeated."""
    spliced = case.astype(np.float64)
    spliced[np.ix_(channels, steps)] = donor[np.ix_(channels, steps % donor.shape[1])]
    return case if np.isnan(spliced).all() else spliced


def _predict_perturbed(run: ValidationRun[ClassPredictions], fold: Fold, cases: list[np.ndarray]) -> np.ndarray:
    """Return the probabilities of the model of `fold` for `cases`, converted to the layout of the test data."""
    X = stack_if_equal_length(cases)
    is_flat = getattr(run.data.X, "ndim", None) == 2 and not find_series_columns(run.data.X)
    return fold.fitted.predict_proba(X[:, 0] if is_flat and isinstance(X, np.ndarray) else X)


def compute_channel_importance(run: ValidationRun[ClassPredictions]) -> list[tuple[np.ndarray, float]]:
    """Return the permutation importance of each channel, or set of adjacent channels, in decreasing order.

    It is the mean decrease in the held-out probability of the true class when the channel comes from another case.
    """
    cases = as_cases(run.data)
    if cases.n_channels == 1:
        return []
    rng = np.random.default_rng(0)
    channel_sets = np.array_split(np.arange(cases.n_channels), min(cases.n_channels, _MAX_CHANNEL_SETS))
    sample = _sample_rows(cases, len(channel_sets), rng)
    codes = run.predictions.codes
    decreases = np.zeros(len(channel_sets))
    with track_progress("Ranking channels", len(sample) * len(channel_sets)) as advance:
        for fold in run.fitted_folds:
            rows = np.intersect1d(fold.test_rows, sample)
            if not len(rows):
                continue
            # Donors are held-out cases too, unless the fold holds a single class.
            candidates = fold.test_rows if len(set(codes[fold.test_rows])) > 1 else np.arange(len(cases))
            donors = rng.choice(candidates, len(rows))
            for index, channels in enumerate(channel_sets):
                spliced = [
                    _splice_case(cases[row], cases[donor], channels, np.arange(cases.lengths[row]))
                    for row, donor in zip(rows, donors, strict=True)
                ]
                decrease = run.predictions.probabilities[rows] - _predict_perturbed(run, fold, spliced)
                decreases[index] += decrease[np.arange(len(rows)), codes[rows]].sum() / len(sample)
                advance(len(rows))
    return sorted(zip(channel_sets, decreases.tolist(), strict=True), key=lambda pair: -pair[1])


def _compute_attributions(
    run: ValidationRun[ClassPredictions], cases: Cases, row: int, channels: np.ndarray
) -> np.ndarray:
    predictions = run.predictions
    true_code = predictions.codes[row]
    fold = next(fold for fold in run.fitted_folds if row in fold.test_rows)
    # Donors are the most confident correct cases of the true class, from the same fold where it has any.
    correct_rows = np.flatnonzero((predictions.codes == true_code) & predictions.is_correct)
    order = np.lexsort([-predictions.confidence[correct_rows], ~np.isin(correct_rows, fold.test_rows)])
    donors = correct_rows[order[:_DONOR_COUNT]]
    if not len(donors):
        return np.zeros((len(channels), _SEGMENT_COUNT))
    segments = np.array_split(np.arange(cases.lengths[row]), _SEGMENT_COUNT)
    spliced = [
        _splice_case(cases[row], cases[donor], np.array([channel]), steps)
        for donor in donors
        for channel in channels
        for steps in segments
    ]
    log_probabilities = np.log(_predict_perturbed(run, fold, [cases[row], *spliced]) + 1e-12)
    log_odds = log_probabilities[:, predictions.predicted[row]] - log_probabilities[:, true_code]
    decreases = (log_odds[0] - log_odds[1:]).reshape(len(donors), len(channels), _SEGMENT_COUNT).mean(axis=0)
    return np.maximum(decreases, 0) / max(decreases.max(), _MIN_ATTRIBUTION_SCALE)


def compute_error_attributions(
    run: ValidationRun[ClassPredictions], rows: list[int], channels: np.ndarray
) -> dict[int, np.ndarray]:
    """Return `(channels, segments)` attributions from 0 to 1 for as many misclassified `rows` as the budget allows.

    Each is the decrease in the log odds of the error when that segment comes from a confident case of the true class.
    """
    cases = as_cases(run.data)
    steps_per_error = _DONOR_COUNT * len(channels) * _SEGMENT_COUNT * cases.n_channels * cases.lengths.mean()
    rows = rows[: max(1, int(_STEP_BUDGET / steps_per_error))]
    attributions = {}
    with track_progress("Explaining errors", len(rows)) as advance:
        for row in rows:
            attributions[row] = _compute_attributions(run, cases, row, channels)
            advance(1)
    return attributions


def project_embeddings(cases: Cases) -> tuple[np.ndarray, np.ndarray]:
    """Return a sample of rows, and the unsupervised t-SNE coordinates of their embeddings in the unit square."""
    rows = _sample_rows(cases, 1, np.random.default_rng(0))
    features = TS2VecFM().transform(cases.select_rows(rows)).astype(np.float64)
    deviation = features.std(axis=0)
    if deviation.max() < 1e-5:
        return rows, np.full((len(rows), 2), 0.5)
    features /= deviation + 0.05 * deviation.mean()
    coordinates = PCA(min(30, *features.shape), random_state=0).fit_transform(features)
    if len(rows) >= _MIN_CASES:
        coordinates = TSNE(perplexity=min(30, len(rows) / 4), max_iter=400, random_state=0).fit_transform(coordinates)
    return rows, minmax_scale(coordinates[:, :2])


@dataclass(frozen=True)
class LearningCurvePoint:
    n_groups: int
    accuracy: float  # pooled over the fits
    min_accuracy: float
    max_accuracy: float


def _build_curve_point(n_groups: int, correct_masks: list[np.ndarray]) -> LearningCurvePoint:
    """Summarize `correct_masks`, which flag the correct test cases of each fit."""
    accuracies = [float(is_correct.mean()) for is_correct in correct_masks]
    return LearningCurvePoint(n_groups, float(np.concatenate(correct_masks).mean()), min(accuracies), max(accuracies))


def compute_learning_curve(run: ValidationRun[ClassPredictions]) -> list[LearningCurvePoint]:
    """Return accuracy against the number of training groups, by refitting each fold on subsets of its groups.

    The last point is the evaluation itself. The curve is empty unless unseen groups were tested and every fold
    trained on two or more.
    """
    trainer = run.trainer
    if trainer is None or run.split not in ("group", "test"):
        return []
    provenance = trainer.data.provenance
    groups = provenance.group_indices
    folds = run.fitted_folds[:_MAX_CURVE_FOLDS] if run.split == "group" else run.fitted_folds * _HOLDOUT_RESAMPLE_COUNT
    rng = np.random.default_rng(0)
    shuffled_groups = [rng.permutation(np.unique(groups[fold.train_rows])) for fold in folds]
    counts = [len(fold_groups) for fold_groups in shuffled_groups]
    sizes = np.unique(np.geomspace(1, min(counts), _MAX_CURVE_POINTS).round().astype(int))[:-1]
    if not len(sizes):
        return []

    train_X = prepare_cases(trainer.estimator, trainer.data)
    test_X = train_X if run.data is trainer.data else run.data.X
    points = []
    with track_progress("Fitting on fewer groups", len(sizes) * len(folds)) as advance:
        for size in sizes:
            correct_masks = []
            for fold, fold_groups in zip(folds, shuffled_groups, strict=True):
                rows = fold.train_rows[np.isin(groups[fold.train_rows], fold_groups[:size])]
                cv_groups = provenance.get_cv_groups(rows)
                fitted: Any = trainer.fit(select_cases(train_X, rows), rows, cv_groups)
                codes = run.predictions.codes[fold.test_rows]
                predictions = fitted.predict_held_out(select_cases(test_X, fold.test_rows), codes)
                correct_masks.append(predictions.is_correct)
                advance(1)
            points.append(_build_curve_point(int(size), correct_masks))
    full_masks = [run.predictions.is_correct[fold.test_rows] for fold in folds]
    return [*points, _build_curve_point(round(np.mean(counts)), full_masks)]
