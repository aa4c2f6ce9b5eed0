"""The scoring methods of fitted detectors. Like `models.fitted`, this module does not import scikit-learn."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from tschorus._utils.parallel import limit_blas_threads
from tschorus._utils.typing import SeriesInput, Source
from tschorus.data.cases import Cases, Segments
from tschorus.data.dataset import Dataset
from tschorus.data.windows import stack_if_equal_length
from tschorus.models.anomaly.events import (
    Event,
    EventSettings,
    EventTracker,
    ScoreCalibrator,
    ScoredChunk,
    score_failure,
)
from tschorus.models.anomaly.failures import Failure, find_empty_recordings, find_failures, get_case_signals
from tschorus.models.anomaly.scoring import AdditiveScorer, AnomalyState, compute_case_score
from tschorus.models.fitted import FittedModel, Predictor
from tschorus.models.registry import Task


class FittedDetector(FittedModel):
    """Base class of fitted anomaly detectors."""

    task = Task.ANOMALY_DETECTION
    state_: AnomalyState

    @property
    def threshold_(self) -> float:
        """The threshold for `step_scores`."""
        return self.state_.step_threshold

    @property
    def offset_(self) -> float:
        """The threshold for `score_samples`."""
        return -self.state_.case_threshold

    @property
    def channel_names_(self) -> list[str]:
        """The name of each training channel."""
        names = self.layout_ and self.layout_.channels
        return list(names or (f"channel {index + 1}" for index in range(self.n_channels_)))

    def read(self, source: Source, **options: object) -> Dataset:
        """Read new data with the settings of the training data.

        Recordings and windows keep their dropouts, even if all of their values are missing.

        Parameters
        ----------
        source : path-like, list of path-like, or DataFrame
            The data, as for `tschorus.read`.
        **options
            Options of `tschorus.read`. `rate` is the sampling rate of the new files.

        Returns
        -------
        Dataset
            The new cases.

        Raises
        ------
        InputError
            If the data cannot be read, or lacks a training channel.
        """
        self._check_is_fitted()
        keep_dropouts = self.state_.failure_limits is not None
        return super().read(source, keep_dropouts=keep_dropouts, **options)

    def _align_cases(self, X: Any) -> Cases:
        self._check_is_fitted()
        is_empty = find_empty_recordings(X)
        if not is_empty.any():
            return super()._align_cases(X)
        # An empty recording is validated with one placeholder step, but scored on its actual missing values.
        placeholders = [np.zeros((len(case), 1)) if empty else case for case, empty in zip(X.X, is_empty, strict=True)]
        cases = super()._align_cases(replace(X, X=placeholders))
        return replace(cases, source=X.align_channels(self.layout_))

    def _iter_scored_chunks(self, cases: Cases, segments: Segments) -> Iterator[tuple[int, int, ScoredChunk]]:
        """Yield the case index, first step and scores of each chunk. A case's chunks are consecutive and in order."""
        scorer = self.state_.scorer
        score_series = partial(scorer.score_steps, device=self.device)
        with limit_blas_threads(multithreaded=False):
            for case, chunks in groupby(
                scorer.iter_chunk_scores(cases, segments, score_series, self.device), itemgetter(0)
            ):
                calibrator = ScoreCalibrator(self.state_)
                for _, start, channel_scores in chunks:
                    yield case, start, calibrator.add_steps(channel_scores)

    def _compute_case_scores(self, X: Any, cases: Cases) -> np.ndarray:
        """Return each case's score against the training data, without calibration and without failures."""
        scorer = self.state_.scorer
        scores = [np.zeros(length, dtype=np.float32) for length in cases.lengths]
        score_series = partial(scorer.score_channels, device=self.device)
        with limit_blas_threads(multithreaded=False):
            chunks = scorer.iter_chunk_scores(cases, Segments.from_cases(X, cases), score_series, self.device)
            for case, start, chunk_scores in chunks:
                scores[case][start : start + chunk_scores.shape[2]] = scorer.aggregate_channels(chunk_scores[0])
        return np.array(list(map(compute_case_score, scores)))

    def _find_failures(self, X: Any, cases: Cases) -> list[list[Failure]]:
        limits = self.state_.failure_limits
        return [[] if limits is None else find_failures(limits, signal) for signal in get_case_signals(X, cases)]

    def step_scores(self, X: SeriesInput) -> np.ndarray | list[np.ndarray]:
        """Compute an anomaly score for every timestep. A score above `threshold_` is an alarm.

        `AnomalyDetector` calibrates the scores of each case on its recent past, so a lasting change stops raising
        alarms here. `find_events` reports it for as long as it lasts.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The cases, with the channels of the training data.

        Returns
        -------
        ndarray of shape (cases, time), or list of ndarray
            Non-negative scores; higher is more anomalous. A list if the cases differ in length.

        Raises
        ------
        InputError
            If `X` is invalid, or its channels differ from those of the training data.
        """
        cases = self._align_cases(X)
        # Trailing padding and missing values are also scored, so that the result is aligned with `X`.
        scores = [np.zeros(np.shape(case)[-1], dtype=np.float32) for case in cases.source]
        for case, start, chunk in self._iter_scored_chunks(cases, Segments.from_cases(X, cases)):
            scores[case][start : start + len(chunk.step_scores)] = chunk.step_scores
        return stack_if_equal_length(scores)

    def score_samples(self, X: SeriesInput) -> np.ndarray:
        """Compute a score for each case. As in scikit-learn, lower is more anomalous.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The cases, with the channels of the training data.

        Returns
        -------
        ndarray of shape (cases,)
            The negated maximum of the 32-step moving mean of the uncalibrated step scores. A case with a sensor
            failure scores below `offset_`.

        Raises
        ------
        InputError
            If `X` is invalid, or its channels differ from those of the training data.
        """
        cases = self._align_cases(X)
        failure_scores = [
            max((score_failure(failure, self.state_.case_threshold) for failure in failures), default=0)
            for failures in self._find_failures(X, cases)
        ]
        return -np.maximum(self._compute_case_scores(X, cases), failure_scores)

    def decision_function(self, X: SeriesInput) -> np.ndarray:
        """Compute `score_samples(X) - offset_`.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The cases, with the channels of the training data.

        Returns
        -------
        ndarray of shape (cases,)
            Negative for a case that contains an anomaly.

        Raises
        ------
        InputError
            If `X` is invalid, or its channels differ from those of the training data.
        """
        return self.score_samples(X) - self.offset_

    def predict(self, X: SeriesInput) -> np.ndarray:
        """Predict whether each case contains an anomaly.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The cases, with the channels of the training data.

        Returns
        -------
        ndarray of shape (cases,)
            The value -1 for an anomalous case, and 1 for a normal one.

        Raises
        ------
        InputError
            If `X` is invalid, or its channels differ from those of the training data.
        """
        return np.where(self.decision_function(X) < 0, -1, 1)

    def find_unseen_modes(self, X: SeriesInput) -> np.ndarray:
        """Find the cases whose `context_channels` are mostly outside the operating modes of the training data.

        Steps in such a mode are not scored, so `predict` does not flag these cases.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The cases, with the channels of the training data.

        Returns
        -------
        ndarray of shape (cases,)
            True for a case with at least half of its steps in an unseen mode.

        Raises
        ------
        InputError
            If `X` is invalid, or its channels differ from those of the training data.
        """
        cases = self._align_cases(X)
        scorer = self.state_.scorer
        counts = np.zeros(len(cases))
        if isinstance(scorer, AdditiveScorer) and scorer.scale.modes:
            segments = Segments.from_cases(X, cases)
            for case, _, offsets in scorer.iter_chunk_scores(cases, segments, scorer.measure_mode_offsets, "cpu"):
                counts[case] += np.count_nonzero((offsets[0] > 1).any(axis=0))
        return 2 * counts >= cases.lengths

    def find_events(
        self, X: SeriesInput, *, sensitivity: float = 1.0, min_duration: int | str | None = None
    ) -> list[list[Event]]:
        """Find the anomalies, lasting changes, sensor failures and unseen operating modes in each case.

        `tschorus.timeline` returns the same events as a table, with times and channel names.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The cases, with the channels of the training data.
        sensitivity : float, default=1.0
            Divides the thresholds of events, so a higher value gives more events.
        min_duration : int or str, optional
            Events shorter than this many steps, or than a time such as "2s", are omitted. Sensor failures never are.

        Returns
        -------
        list of list of Event
            Each case's events in order of their start, with positions in steps.

        Raises
        ------
        InputError
            If `X` is invalid, or its channels differ from those of the training data.
        """
        return self.find_events_by_sensitivity(X, [sensitivity], min_duration=min_duration)[0]

    def find_events_by_sensitivity(
        self, X: SeriesInput, sensitivities: Sequence[float], min_duration: int | str | None = None
    ) -> list[list[list[Event]]]:
        """Return the result of `find_events` for each of several sensitivities, scoring `X` only once.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The cases, with the channels of the training data.
        sensitivities : sequence of float
            The values of `sensitivity`.
        min_duration : int or str, optional
            Events shorter than this many steps, or than a time such as "2s", are omitted. Sensor failures never are.

        Returns
        -------
        list of list of list of Event
            The events, by sensitivity and case.

        Raises
        ------
        InputError
            If `X` or an option is invalid, or the channels differ from those of the training data.
        """
        cases = self._align_cases(X)
        rate = (self.layout_ and self.layout_.rate) or (X.rate if isinstance(X, Dataset) else None)
        all_settings = [EventSettings.from_options(sensitivity, min_duration, rate) for sensitivity in sensitivities]
        segments = Segments.from_cases(X, cases)
        segment_starts = {(case, start) for case, start, _ in segments if start}
        case_failures = self._find_failures(X, cases)
        results: list[list[list[Event]]] = [[[] for _ in range(len(cases))] for _ in all_settings]
        for case, chunks in groupby(self._iter_scored_chunks(cases, segments), itemgetter(0)):
            trackers = [EventTracker(self.state_, settings) for settings in all_settings]
            for _, start, chunk in chunks:
                for tracker, events in zip(trackers, results, strict=True):
                    if (case, start) in segment_starts:
                        events[case] += tracker.add_pause()
                    events[case] += tracker.add_steps(chunk)[0]
            failures = case_failures[case]
            for tracker, events in zip(trackers, results, strict=True):
                found = [
                    event for event in events[case] + tracker.close_events() if not event.is_explained_by(failures)
                ]
                found += [Event.from_failure(failure, self.threshold_) for failure in failures]
                events[case] = sorted(found, key=lambda event: event.start)
        return results


class AnomalyPredictor(Predictor, FittedDetector):
    """A saved detector, as returned by `load_predictor`."""
