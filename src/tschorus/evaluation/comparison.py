"""Scores several models and window lengths on the same folds and samples, with paired confidence intervals."""

import pickle
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import Any, Self

import numpy as np
from scipy import stats

from tschorus.data.columns import format_list
from tschorus.data.dataset import Dataset
from tschorus.data.groups import Provenance
from tschorus.data.layouts import as_case_list
from tschorus.data.splitting.folds import Split, build_split
from tschorus.data.windows import Windows, stack_if_equal_length
from tschorus.errors import InputError
from tschorus.evaluation.fitting import (
    FoldModel,
    Trainer,
    encode_shared_classes,
    format_split_description,
    prepare_cases,
    select_cases,
)
from tschorus.evaluation.holdout import align_to_training, find_disjoint_training_rows
from tschorus.evaluation.sources import Spans, WindowedSource
from tschorus.models.registry import get_task
from tschorus.progress import hide_progress, track_progress

_SIGNIFICANCE_LEVEL = 0.05
_MAX_TIMED_CASES = 64


@dataclass(frozen=True)
class Candidate:
    name: str
    estimator: Any
    dataset_index: int


@dataclass(frozen=True)
class Measurement:
    """The held-out values and the costs of one candidate."""

    values: np.ndarray  # per span: 1 if the class is correct and else 0, or the absolute error of a regressor
    fit_seconds: float  # the mean over the folds
    predict_seconds: float  # per case
    model_bytes: int | None


def compute_paired_margin(
    differences: np.ndarray, weights: np.ndarray, clusters: np.ndarray, comparison_count: int
) -> float | None:
    """Return the half-width of the confidence interval of the weighted mean of `differences`.

    It is a cluster-robust t interval with a Bonferroni correction. With a single cluster there is none.
    """
    cluster_indices = np.unique(clusters, return_inverse=True)[1]
    cluster_count = cluster_indices.max() + 1
    if cluster_count < 2:
        return None
    residuals = np.bincount(cluster_indices, weights * (differences - np.average(differences, weights=weights)))
    standard_error = np.sqrt(cluster_count / (cluster_count - 1) * (residuals @ residuals)) / weights.sum()
    return float(stats.t.isf(_SIGNIFICANCE_LEVEL / 2 / comparison_count, cluster_count - 1) * standard_error)


def _measure_model_size(model: Any) -> int | None:
    """Return the bytes of a tschorus model's file or of another estimator's pickle, or None if it cannot be saved."""
    try:
        if not get_task(model):
            return len(pickle.dumps(model))
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "model.tsc")
            model.save(path)
            return path.stat().st_size
    except InputError, pickle.PicklingError, AttributeError, TypeError:
        return None


def _select_channels(data: Dataset, channels: np.ndarray | None) -> Dataset:
    if channels is None:
        return data
    X: Any
    if isinstance(data.X, Windows):
        X = replace(data.X, signals=[signal[channels] for signal in data.X.signals])
    else:
        X = stack_if_equal_length([case[channels] for case in as_case_list(data.X)])
    return replace(data, X=X, channels=data.channels and [data.channels[index] for index in channels])


@contextmanager
def _name_longest_window(source: WindowedSource) -> Iterator[None]:
    """Attribute an InputError to the reference dataset, whose few windows may lack a class that shorter ones have."""
    try:
        yield
    except InputError as error:
        if not source.recordings:
            raise
        data = source.reference
        raise InputError(
            f"The longest window, {data.settings.window}, sets the folds and gives {len(data):,} case(s). {error}"
        ) from error


@dataclass(frozen=True)
class _SharedFold:
    train_rows: list[np.ndarray]  # per dataset
    test_rows: list[np.ndarray]  # per dataset, ascending
    spans: Spans


@dataclass(frozen=True)
class SharedSplit:
    """The folds of the reference dataset, transferred to every window length."""

    train: WindowedSource
    test: WindowedSource  # `train` itself in cross-validation
    split: Split
    folds: list[_SharedFold]
    has_classes: bool

    @classmethod
    def build(
        cls,
        estimator: Any,
        train: WindowedSource,
        test: WindowedSource | None,
        strategy: str | None,
        fold_count: int | None,
        random_state: int,
    ) -> Self:
        """`estimator` only determines the task."""
        data = train.reference
        with _name_longest_window(train):
            trainer = Trainer.from_dataset(estimator, data)
        has_classes = trainer.classes is not None
        if test is None:
            test = train
            targets = None if has_classes else trainer.y
            with _name_longest_window(train):
                split = build_split(
                    data.X, trainer.strata, data.provenance, strategy, fold_count, random_state, targets
                )
        else:
            if not test.recordings:
                test = WindowedSource([align_to_training(test.reference, data)])
            codes = trainer.y if has_classes else np.arange(len(data))
            rows, notes = find_disjoint_training_rows(data, codes, test.reference)
            split = Split("test", [(rows, np.arange(len(test.reference)))], notes, data.provenance)

        folds = []
        indices = range(len(train.datasets))
        for reference_train, reference_test in split.folds:
            train_rows = [train.select_covered_rows(index, reference_train) for index in indices]
            test_rows = [np.sort(test.select_covered_rows(index, reference_test)) for index in indices]
            if all(map(len, [*train_rows, *test_rows])):
                folds.append(_SharedFold(train_rows, test_rows, test.build_spans(test_rows, has_classes)))
        folds = [fold for fold in folds if len(fold.spans.weights)]
        if not folds:
            raise InputError(
                "No held-out sample lies in a window of every length. Use a shorter `window`, or a smaller `step`."
            )
        return cls(train, test, split, folds, has_classes)

    @property
    def method(self) -> str:
        return format_split_description(self.split.strategy, len(self.folds))

    @cached_property
    def weights(self) -> np.ndarray:
        return np.concatenate([fold.spans.weights for fold in self.folds])

    @cached_property
    def reference_rows(self) -> np.ndarray:
        return np.concatenate([fold.spans.rows[self.test.reference_index] for fold in self.folds])

    @cached_property
    def labels(self) -> np.ndarray:
        """The true class of each span."""
        if self.test.recordings:
            return np.concatenate([fold.spans.labels for fold in self.folds])
        return self.test.reference.require_labels()[self.reference_rows]

    @cached_property
    def clusters(self) -> tuple[str, np.ndarray]:
        """The name of the units that count as independent, and the unit of each span."""
        provenance = self.test.reference.provenance
        strategy = self.split.strategy
        if strategy in ("group", "test") and provenance.n_groups > 1:
            return "groups", provenance.group_indices[self.reference_rows]
        if strategy in ("recording", "case", "test") and provenance.n_recordings > 1:
            name = "cases" if provenance.n_recordings == provenance.n_cases else "recordings"
            return name, provenance.recording_indices[self.reference_rows]
        return "folds", np.repeat(np.arange(len(self.folds)), [len(fold.spans.weights) for fold in self.folds])

    @property
    def notes(self) -> list[str]:
        if not (self.test.recordings and self.has_classes):
            return list(self.split.notes)
        labels, lengths = self.test.count_labelled_samples()
        # Overlapping test windows of adjacent folds can score a sample twice.
        fraction = min(1, self.weights.sum() / lengths.sum())
        notes = [
            f"Each sample is scored against its own label, on the {fraction:.0%} of labelled samples that every "
            "window length covers. A single `window` is scored per window, which hides errors at changes of label."
        ]
        if len(unscored := np.setdiff1d(labels, self.labels)):
            notes.append(f"These classes are not scored, as no longest window covers them: {format_list(unscored)}.")
        return [*notes, *self.split.notes]

    def _build_provenance(self, index: int) -> Provenance:
        """Return the provenance of dataset `index`, with the groups or the inferred runs of the split."""
        groups = self.split.provenance.groups
        groups = None if groups is None else groups[self.train.find_reference_rows(index)]
        return replace(self.train.datasets[index].provenance, groups=groups)

    def measure(self, candidate: Candidate, channels: np.ndarray | None = None) -> Measurement:
        """Fit and score `candidate` on every fold. If `channels` is given, it sees only those channel indices."""
        index = candidate.dataset_index
        train = _select_channels(self.train.datasets[index], channels)
        is_cross_validation = self.test is self.train
        test = train if is_cross_validation else _select_channels(self.test.datasets[index], channels)
        trainer, test_y = Trainer.from_train_test(candidate.estimator, train, test)
        provenance = self._build_provenance(index)
        has_new_groups = self.split.strategy in ("group", "test") and provenance.n_groups > 1

        prepare_cases(candidate.estimator, train[:1])  # loads the encoder, which is not timed
        start = perf_counter()
        train_X = prepare_cases(candidate.estimator, train)
        prepare_seconds = (perf_counter() - start) / len(train)
        test_X = train_X if is_cross_validation else test.X
        fit_seconds, outputs = [], []
        for fold in self.folds:
            rows, test_rows = fold.train_rows[index], fold.test_rows[index]
            groups = provenance.group_indices[rows] if has_new_groups else None
            start = perf_counter()
            fitted: FoldModel = trainer.fit(select_cases(train_X, rows), rows, provenance.get_cv_groups(rows), groups)
            fit_seconds.append(perf_counter() - start + prepare_seconds * len(rows))
            predictions: Any = fitted.predict_held_out(select_cases(test_X, test_rows), test_y[test_rows])
            predictions = predictions[np.searchsorted(test_rows, fold.spans.rows[index])]
            outputs.append(
                predictions.predicted if self.has_classes else np.abs(predictions.y_pred - predictions.y_true).mean(1)
            )

        values = np.concatenate(outputs)
        if trainer.classes is not None:
            _, class_codes, true_codes = encode_shared_classes(trainer.classes, self.labels)
            values = (class_codes[values] == true_codes).astype(float)
        timed_rows = np.arange(min(len(test), _MAX_TIMED_CASES))
        start = perf_counter()
        fitted.predict_held_out(select_cases(test.X, timed_rows), test_y[timed_rows])
        predict_seconds = (perf_counter() - start) / len(timed_rows)
        return Measurement(values, float(np.mean(fit_seconds)), predict_seconds, _measure_model_size(fitted.model))

    def compute_score(self, values: np.ndarray) -> float:
        return float(np.average(values, weights=self.weights))

    def compute_balanced_accuracy(self, values: np.ndarray) -> float:
        codes = encode_shared_classes(self.labels[:0], self.labels)[2]
        return float(np.mean(np.bincount(codes, self.weights * values) / np.bincount(codes, self.weights)))

    def compute_loss(self, values: np.ndarray) -> float:
        """Return the score of `values`, with the sign for which lower is better."""
        return -self.compute_score(values) if self.has_classes else self.compute_score(values)

    def compare_values(self, values: np.ndarray, baseline: np.ndarray, comparison_count: int) -> dict[str, Any]:
        """Return the score of `values`, and its paired difference from that of `baseline`."""
        difference = self.compute_score(values - baseline)
        margin = compute_paired_margin(values - baseline, self.weights, self.clusters[1], max(1, comparison_count))
        return {
            "accuracy" if self.has_classes else "mae": self.compute_score(values),
            "difference": difference,
            "margin": margin,
            "within_noise": margin is None or abs(difference) <= margin,
        }


@dataclass(frozen=True, repr=False, eq=False)
class ComparisonRun:
    shared_split: SharedSplit
    combinations: list[Candidate]
    measurements: list[Measurement]
    notes: list[str]


def measure_candidates(estimators: Mapping[str, Any], split: SharedSplit) -> tuple[list[Candidate], list[Measurement]]:
    """Return every combination of estimator and window length, and its measurement."""
    indices = range(len(split.train.datasets))
    candidates = [Candidate(name, estimator, index) for name, estimator in estimators.items() for index in indices]
    measurements = []
    with track_progress("Comparing", len(candidates)) as advance, hide_progress():
        for candidate in candidates:
            measurements.append(split.measure(candidate))
            advance(1)
    return candidates, measurements
