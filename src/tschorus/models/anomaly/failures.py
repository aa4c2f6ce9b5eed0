"""Sensor failures: runs of missing values, runs of one value, and time gaps that are too long for the normal data."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from tschorus.data.cases import Cases
from tschorus.data.dataset import Dataset
from tschorus.data.recordings import TimeAxis

# A failure lasts at least _MIN_FAILURE_STEPS, and _RUN_LENGTH_FACTOR times the longest such run in the normal data.
_MIN_FAILURE_STEPS = 64
_RUN_LENGTH_FACTOR = 4
# A change below this fraction of a channel's median change, or of its value, is the rounding error of resampling.
_CHANGE_TOLERANCE = 1e-6
_VALUE_TOLERANCE = 1e-14
_TOLERANCE_SAMPLE_STEPS = 1 << 14
_BLOCK_VALUES = 1 << 16
# The number of timestamps before a gap that give the sampling interval of a clock without a unit.
INTERVAL_SAMPLE_STEPS = 16


class CaseSignal(NamedTuple):
    values: np.ndarray  # (channels, time)
    timing: TimeAxis


def get_case_signals(X: Any, cases: Cases) -> Iterator[CaseSignal]:
    """Yield each case with its timing. Trailing NaN is padding only in an array, an archive or a wide table."""
    timings = X.timings if isinstance(X, Dataset) else None
    if isinstance(X, Dataset) and X.starts is not None:
        is_padded = X.settings.form != "long"
    else:
        is_padded = isinstance(X, Dataset) or isinstance(cases.source, np.ndarray)
    for index in range(len(cases)):
        yield CaseSignal(
            cases[index] if is_padded else cases.source[index], TimeAxis() if timings is None else timings[index]
        )


def find_empty_recordings(X: Any) -> np.ndarray:
    """Return a mask of the recordings without any value. It has no elements unless `X` was read from recordings."""
    has_recordings = isinstance(X, Dataset) and X.starts is not None
    return np.array([np.isnan(case).all() for case in X.X] if has_recordings else [], dtype=bool)


def measure_gap(timing: TimeAxis, segment_start: int) -> float:
    """Return the duration of the pause before step `resumption`, in sampling intervals, or 0 if it is unknown."""
    if timing.times is None or timing.clock is None:
        return 0.0
    duration = timing.times[segment_start] - timing.times[segment_start - 1]
    if timing.rate and timing.clock.seconds_per_unit:
        return float(duration * timing.clock.seconds_per_unit * timing.rate)
    intervals = np.diff(timing.times[max(0, segment_start - INTERVAL_SAMPLE_STEPS) : segment_start])
    intervals = intervals[intervals > 0]
    return float(duration / np.median(intervals)) if len(intervals) else 0.0


class RunCounter:
    """Counts each channel's current run of missing values (row 0) and of equal values (row 1), block by block.

    A missing value neither extends nor ends a run of equal values.
    """

    def __init__(self, tolerances: np.ndarray) -> None:
        self._tolerances = tolerances[:, None]
        self._last_values = np.full((len(tolerances), 1), np.nan)
        self.step_count = 0
        self.lengths = np.zeros((2, len(tolerances)), dtype=int)
        self.starts = np.zeros((2, len(tolerances)), dtype=int)

    def count_runs(self, values: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the `(2, channels, time)` length and first step of the runs, for consecutive blocks of `values`."""
        block_steps = max(1, _BLOCK_VALUES // len(values))
        for start in range(0, values.shape[1], block_steps):
            yield self._count_block(values[:, start : start + block_steps])

    def _count_block(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        filled = np.hstack([self._last_values, values])
        is_missing = np.isnan(filled[:, 1:])
        if is_missing.any():
            last_observed = np.maximum.accumulate(np.where(np.isnan(filled), 0, np.arange(filled.shape[1])), axis=1)
            filled = np.take_along_axis(filled, last_observed, axis=1)
        with np.errstate(over="ignore"):
            is_equal = np.abs(np.diff(filled)) <= self._tolerances + _VALUE_TOLERANCE * np.abs(filled[:, 1:])
        is_reset = np.stack([~is_missing, ~is_missing & ~is_equal])
        increments = np.stack([is_missing, ~is_missing])
        totals = increments.cumsum(axis=2) + self.lengths[..., None]
        lengths = totals - np.maximum.accumulate(np.where(is_reset, totals - increments, 0), axis=2)
        # A run of missing values starts after the value that resets it, and a run of equal values starts with it.
        first_steps = self.step_count + np.arange(values.shape[1]) + ~increments
        starts = np.maximum.accumulate(np.where(is_reset, first_steps, self.starts[..., None]), axis=2)
        self._last_values = filled[:, -1:].copy()
        self.step_count += values.shape[1]
        self.lengths, self.starts = lengths[..., -1].copy(), starts[..., -1].copy()
        return lengths, starts


def _estimate_tolerances(signals: Iterable[CaseSignal]) -> np.ndarray:
    changes = []
    step_count = 0
    for values, _ in signals:
        with np.errstate(over="ignore"):
            changes.append(np.abs(np.diff(values[:, :_TOLERANCE_SAMPLE_STEPS].astype(np.float64))))
        step_count += values.shape[1]
        if step_count >= _TOLERANCE_SAMPLE_STEPS:
            break
    nonzero = [channel[np.isfinite(channel) & (channel > 0)] for channel in np.hstack(changes)]
    return np.array([np.median(_CHANGE_TOLERANCE * channel) if len(channel) else 0.0 for channel in nonzero])


@dataclass(frozen=True)
class FailureLimits:
    """The lengths from which a run or a gap is a sensor failure."""

    run_lengths: np.ndarray  # (2, channels), as in RunCounter; infinite where a run of any length is normal
    gap_length: float  # in sampling intervals
    tolerances: np.ndarray  # (channels,): the largest change that counts as an equal value

    @classmethod
    def fit(cls, X: Any, cases: Cases) -> Self:
        tolerances = _estimate_tolerances(get_case_signals(X, cases))
        min_length = min(_MIN_FAILURE_STEPS, int(cases.lengths.max()))
        max_lengths = np.zeros((2, cases.n_channels))
        max_gap = 0.0
        for values, timing in get_case_signals(X, cases):
            counter = RunCounter(tolerances)
            for lengths, _ in counter.count_runs(values):
                max_lengths = np.maximum(max_lengths, lengths.max(axis=2))
            if values.shape[1] >= min_length:  # a run that spans its case gives no upper bound
                max_lengths[counter.starts == 0] = np.inf
            max_gap = max([max_gap, *(measure_gap(timing, step) for step in timing.segment_starts)])
        run_lengths = np.maximum(_RUN_LENGTH_FACTOR * max_lengths, min_length)
        # Nor does a run that is a large part of all the normal data, such as that of a setpoint that changes twice.
        run_lengths[run_lengths > cases.lengths.sum()] = np.inf
        return cls(run_lengths, max(_RUN_LENGTH_FACTOR * max_gap, _MIN_FAILURE_STEPS), tolerances)

    def allow_constant(self, channels: np.ndarray) -> Self:
        """Return a copy for which `channels` may keep one value for any time."""
        run_lengths = self.run_lengths.copy()
        run_lengths[1, channels] = np.inf
        return replace(self, run_lengths=run_lengths)

    def include_signals(self, signals: Iterable[CaseSignal]) -> Self:
        """Return a copy for which the failures in `signals` are normal."""
        run_lengths, gap_length = self.run_lengths, self.gap_length
        for values, timing in signals:
            for lengths, _ in RunCounter(self.tolerances).count_runs(values):
                max_lengths = lengths.max(axis=2)
                is_failure = max_lengths >= self.run_lengths
                run_lengths = np.maximum(run_lengths, _RUN_LENGTH_FACTOR * max_lengths * is_failure)
            gaps = [measure_gap(timing, step) for step in timing.segment_starts]
            gap_length = max([gap_length, *(_RUN_LENGTH_FACTOR * gap for gap in gaps if gap >= self.gap_length)])
        return replace(self, run_lengths=run_lengths, gap_length=gap_length)


@dataclass(frozen=True)
class Failure:
    start: int
    end: int  # exclusive
    onset: int  # the step at which the run reached its limit
    excess: float  # its length divided by the limit
    channel_mask: np.ndarray


class FailureTracker:
    """Finds the failures of one recording, with the same result however its steps are divided between calls."""

    def __init__(self, limits: FailureLimits) -> None:
        self._limits = limits
        self._counter = RunCounter(limits.tolerances)
        self._onsets: dict[tuple[int, int], int] = {}  # of the open failures, by run type and channel

    @property
    def run_starts(self) -> np.ndarray:
        """The steps at which a failure that is not yet finished can start."""
        return np.unique(self._counter.starts)

    def add_steps(self, values: np.ndarray) -> list[Failure]:
        """Process `(channels, time)` values without a pause, and return the failures that end in them."""
        counter = self._counter
        runs = []
        first_step, last_lengths, last_starts = counter.step_count, counter.lengths, counter.starts
        for lengths, starts in counter.count_runs(values):
            was_failed = np.zeros(last_lengths.shape, dtype=bool)
            for key in self._onsets:
                was_failed[key] = True
            is_failed = lengths >= self._limits.run_lengths[..., None]
            for run_type, channel, step in np.argwhere(np.diff(is_failed, prepend=was_failed[..., None])).tolist():
                key = run_type, channel
                if is_failed[*key, step]:
                    self._onsets[key] = first_step + step
                    continue
                length = lengths[*key, step - 1] if step else last_lengths[key]
                start = starts[*key, step - 1] if step else last_starts[key]
                runs.append((key, start, first_step + step, self._onsets.pop(key), length))
            first_step, last_lengths, last_starts = counter.step_count, counter.lengths, counter.starts
        return self._group_runs(runs)

    def get_open_failures(self) -> list[Failure]:
        counter = self._counter
        return self._group_runs(
            (key, counter.starts[key], counter.step_count, onset, counter.lengths[key])
            for key, onset in self._onsets.items()
        )

    def close_failures(self) -> list[Failure]:
        """End the open failures at a pause. A run that continues after the pause is a new failure at once."""
        failures = self.get_open_failures()
        for key in self._onsets:
            self._counter.starts[key] = self._counter.step_count
        self._onsets.clear()
        return failures

    def check_gap(self, gap_length: float) -> list[Failure]:
        """Return the failure, if any, for a pause of `gap_length` sampling intervals before the next step."""
        if gap_length < self._limits.gap_length:
            return []
        step = self._counter.step_count
        channel_mask = np.ones(len(self._limits.tolerances), dtype=bool)
        return [Failure(step - 1, step + 1, step, gap_length / self._limits.gap_length, channel_mask)]

    def _group_runs(self, runs: Iterable[tuple[tuple[int, int], int, int, int, int]]) -> list[Failure]:
        """Return one failure for all `(key, start, end, onset, length)` runs with the same start and end."""
        groups = defaultdict(list)
        for key, start, end, onset, length in runs:
            groups[int(start), end].append((key[1], onset, length / self._limits.run_lengths[key]))
        failures = []
        for (start, end), members in sorted(groups.items()):
            channels, onsets, excesses = zip(*members, strict=True)
            channel_mask = np.isin(np.arange(len(self._limits.tolerances)), channels)
            failures.append(Failure(start, end, min(onsets), float(max(excesses)), channel_mask))
        return failures


def find_failures(limits: FailureLimits, signal: CaseSignal) -> list[Failure]:
    tracker = FailureTracker(limits)
    failures = []
    for start, end in pairwise([0, *signal.timing.segment_starts, signal.values.shape[1]]):
        if start:
            failures += tracker.check_gap(measure_gap(signal.timing, start))
        failures += tracker.add_steps(signal.values[:, start:end]) + tracker.close_failures()
    return failures
