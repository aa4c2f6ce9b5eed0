"""Metrics of held-out predictions: for classes, regression targets and events."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
from sklearn import metrics

from tschorus.data.events import decode_smoothed_codes, find_event_bounds, find_run_starts
from tschorus.data.windows import Windows

_CALIBRATION_BINS = 10
# A class absent from training gets probability 0, which would make the log loss infinite.
_MIN_PROBABILITY = 1e-15
_SECONDS_PER_HOUR = 3600


@dataclass(frozen=True)
class Predictions:
    """Base class for held-out predictions. Every field is an array with one row per case."""

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def __getitem__(self, index: Any) -> Self:
        return type(self)(*(getattr(self, field.name)[index] for field in fields(self)))


@dataclass(frozen=True)
class ClassPredictions(Predictions):
    """The true class codes and the held-out `(cases, classes)` probabilities."""

    codes: np.ndarray
    probabilities: np.ndarray

    @property
    def _all_codes(self) -> np.ndarray:
        return np.arange(self.probabilities.shape[1])

    @cached_property
    def predicted(self) -> np.ndarray:
        return self.probabilities.argmax(axis=1)

    @cached_property
    def is_correct(self) -> np.ndarray:
        return self.predicted == self.codes

    @cached_property
    def confidence(self) -> np.ndarray:
        return self.probabilities.max(axis=1)

    @property
    def accuracy(self) -> float:
        return float(metrics.accuracy_score(self.codes, self.predicted))

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall over the classes that occur in `codes`."""
        return float(metrics.recall_score(self.codes, self.predicted, labels=np.unique(self.codes), average="macro"))

    @property
    def macro_f1(self) -> float:
        return float(metrics.f1_score(self.codes, self.predicted, average="macro", zero_division=0))

    @property
    def log_loss(self) -> float:
        true_probabilities = self.probabilities[np.arange(len(self.codes)), self.codes]
        return float(-np.log(np.maximum(true_probabilities, _MIN_PROBABILITY)).mean())

    @property
    def confusion(self) -> np.ndarray:
        """The confusion matrix, with true classes in rows and predicted classes in columns."""
        return metrics.confusion_matrix(self.codes, self.predicted, labels=self._all_codes)

    def compute_scores(self) -> dict[str, float]:
        return {
            "accuracy": self.accuracy,
            "balanced_accuracy": self.balanced_accuracy,
            "macro_f1": self.macro_f1,
            "log_loss": self.log_loss,
            "calibration_error": self.calibration_error,
        }

    def compute_class_scores(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return the precision, recall, F1 and support of each class."""
        return metrics.precision_recall_fscore_support(
            self.codes, self.predicted, labels=self._all_codes, average=None, zero_division=0
        )

    def compute_reliability_curve(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the case count, mean confidence and accuracy of each non-empty confidence bin."""
        bins = np.minimum((self.confidence * _CALIBRATION_BINS).astype(int), _CALIBRATION_BINS - 1)
        counts = np.bincount(bins)
        is_nonempty = counts > 0
        confidence = np.bincount(bins, self.confidence)[is_nonempty] / counts[is_nonempty]
        accuracy = np.bincount(bins, self.is_correct)[is_nonempty] / counts[is_nonempty]
        return counts[is_nonempty], confidence, accuracy

    @property
    def calibration_error(self) -> float:
        counts, confidence, accuracy = self.compute_reliability_curve()
        return float(np.average(np.abs(confidence - accuracy), weights=counts))


def _to_json_float(value: Any) -> float | None:
    """Return None for NaN and infinity, which JSON cannot represent."""
    return float(value) if np.isfinite(value) else None


@dataclass(frozen=True)
class RegressionPredictions(Predictions):
    """True and held-out predicted targets, all `(cases, targets)`. The bounds are NaN for a model without intervals."""

    y_true: np.ndarray
    y_pred: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    baseline: np.ndarray  # the mean of the training targets

    @property
    def is_covered(self) -> np.ndarray:
        return (self.lower <= self.y_true) & (self.y_true <= self.upper)

    def compute_scores(self) -> dict[str, Any]:
        """Return the scores by name, averaged over the targets."""
        has_intervals = not np.isnan(self.lower).any()
        widths = self.upper - self.lower
        finite_widths = widths[np.isfinite(widths)]
        return {
            "rmse": _to_json_float(metrics.root_mean_squared_error(self.y_true, self.y_pred)),
            "mae": _to_json_float(metrics.mean_absolute_error(self.y_true, self.y_pred)),
            "r2": _to_json_float(metrics.r2_score(self.y_true, self.y_pred))
            if np.ptp(self.y_true, axis=0).all()
            else None,
            "coverage": float(self.is_covered.mean()) if has_intervals else None,
            "interval_width": _to_json_float(finite_widths.mean()) if len(finite_widths) else None,
            "infinite_intervals": float(np.isinf(widths).mean()) if has_intervals else None,
            "baseline_rmse": _to_json_float(metrics.root_mean_squared_error(self.y_true, self.baseline)),
            "baseline_mae": _to_json_float(metrics.mean_absolute_error(self.y_true, self.baseline)),
            "cases": len(self.y_true),
        }


def _assign_event_indices(first_windows: np.ndarray, last_windows: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(first_windows)), last_windows - first_windows + 1)


def _match_events(true_events: np.ndarray, predicted_events: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Match events one to one, largest overlap first, given the two event indices of each correct window."""
    pairs, overlaps = np.unique(np.column_stack([true_events, predicted_events]), axis=0, return_counts=True)
    matches: dict[int, int] = {}
    matched_predictions = set()
    for true_event, predicted_event in pairs[np.argsort(-overlaps, kind="stable")].tolist():
        if true_event not in matches and predicted_event not in matched_predictions:
            matches[true_event] = predicted_event
            matched_predictions.add(predicted_event)
    return np.array(list(matches), dtype=int), np.array(list(matches.values()), dtype=int)


def _count_covered_samples(windows: Windows) -> int:
    first_windows, last_windows = find_event_bounds(windows, np.zeros(len(windows)))
    return int((windows.offsets[last_windows] - windows.offsets[first_windows] + windows.length).sum())


def _compute_match_scores(n_true: int, n_predicted: int, n_matched: int, hours: float | None) -> dict[str, Any]:
    return {
        "precision": n_matched / n_predicted if n_predicted else 0.0,
        "recall": n_matched / n_true if n_true else 0.0,
        "f1": 2 * n_matched / (n_true + n_predicted) if n_matched else 0.0,
        "false_per_hour": (n_predicted - n_matched) / hours if hours else None,
        "true_events": n_true,
        "predicted_events": n_predicted,
    }


def compute_event_scores(
    windows: Windows, rate: float | None, predictions: ClassPredictions, classes: np.ndarray
) -> dict[str, Any]:
    """Score the events that `tschorus predict --segments` would output.

    A predicted event is correct if it overlaps a true event of its class that is not matched to another prediction.
    """
    true_codes = predictions.codes
    predicted_codes = decode_smoothed_codes(windows, predictions.probabilities)
    true_starts, true_ends = find_event_bounds(windows, true_codes)
    predicted_starts, predicted_ends = find_event_bounds(windows, predicted_codes)
    is_correct = true_codes == predicted_codes
    true_matches, predicted_matches = _match_events(
        _assign_event_indices(true_starts, true_ends)[is_correct],
        _assign_event_indices(predicted_starts, predicted_ends)[is_correct],
    )

    # An event that is in progress at the start of its run has no observable start.
    has_start = ~np.isin(true_starts[true_matches], find_run_starts(windows))
    delays = windows.offsets[predicted_starts[predicted_matches]] - windows.offsets[true_starts[true_matches]]
    start_error = float(np.abs(delays[has_start]).mean()) if has_start.any() else None

    hours = _count_covered_samples(windows) / rate / _SECONDS_PER_HOUR if rate else None
    n_true = np.bincount(true_codes[true_starts], minlength=len(classes)).tolist()
    n_predicted = np.bincount(predicted_codes[predicted_starts], minlength=len(classes)).tolist()
    n_matched = np.bincount(true_codes[true_starts[true_matches]], minlength=len(classes)).tolist()
    return {
        **_compute_match_scores(sum(n_true), sum(n_predicted), sum(n_matched), hours),
        "start_error_samples": start_error,
        "start_error_seconds": start_error / rate if rate and start_error is not None else None,
        "per_class": {
            str(name): _compute_match_scores(n_true[code], n_predicted[code], n_matched[code], hours)
            for code, name in enumerate(classes)
        },
    }
