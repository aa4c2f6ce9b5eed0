"""Estimates the sampling rate of a live signal from ordered timestamps, and detects pauses and rate changes.

An edge is a row at which the clock advances. A coarse clock has one edge for several rows.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tschorus.data.dataset import RATE_TOLERANCE
from tschorus.data.recordings import Recording
from tschorus.data.settings import ReadSettings
from tschorus.deployment.streaming.base import StreamLog, append_chunk, copy_tail
from tschorus.errors import InputError
from tschorus.io.formats.table import TableMetadata
from tschorus.io.time.sampling_rate import SLOW_RUN_STEPS, compute_pause_threshold, infer_time_axis

MIN_TICK_COUNT = 8
MAX_INITIAL_ROWS = 100_000
_MIN_RATE_CHANGE = 0.03
_EDGE_FRACTION = 0.2  # of the mean step; rows that are closer belong to one packet
_JITTER_QUANTILE = 0.9
_LONG_LAG_EDGES = 16
_MIN_CONFIRMATION_ROWS = 64
_MAX_CONFIRMATION_FACTOR = 16
_MIN_FINAL_ROWS = 12  # fewer rows before a pause cannot show a change of rate
_DRIFT_CHECK_ROWS = 1024


def count_initial_rows(times: np.ndarray, min_row_count: int) -> int | None:
    """Return the length of the shortest prefix with `min_row_count` rows and enough ticks, or None if there is none."""
    ticks = np.flatnonzero(np.abs(np.diff(times[:MAX_INITIAL_ROWS])) > 0)
    tick_rows = ticks[MIN_TICK_COUNT - 1] + 2 if len(ticks) >= MIN_TICK_COUNT else MAX_INITIAL_ROWS
    row_count = max(min_row_count, int(tick_rows))
    return row_count if row_count <= len(times) else None


def find_edges(times: np.ndarray, step: float) -> np.ndarray:
    return np.flatnonzero(times[1:] - times[:-1] > _EDGE_FRACTION * step) + 1


def measure_intervals(times: np.ndarray, max_step: float = np.inf) -> tuple[np.ndarray, np.ndarray]:
    """Return the row counts and durations between consecutive edges, except across steps over `max_step`."""
    steps = np.diff(times)
    if not (steps <= max_step).any():
        return np.empty(0), np.empty(0)
    edges = find_edges(times, steps[steps <= max_step].mean())
    if len(edges) == len(steps):
        edges = np.append(0, edges)  # the first row of a coarse clock may be inside a tick
    is_valid = steps[edges[1:] - 1] <= max_step
    if len(edges) < len(steps):
        is_valid &= steps[edges[:-1] - 1] <= max_step
    return np.diff(edges)[is_valid], np.diff(times[edges])[is_valid]


@dataclass(frozen=True)
class StepEstimate:
    """`step` and `jitter` are in the clock's unit. `relative_error` bounds the error of `step`."""

    step: float
    jitter: float
    relative_error: float
    rows_per_tick: float

    @classmethod
    def from_intervals(cls, row_counts: np.ndarray, durations: np.ndarray) -> Self:
        median_step = np.median(durations / row_counts)
        residuals = durations - row_counts * median_step
        # Differences of residuals are insensitive to a change of rate among the intervals.
        differences = np.abs(np.diff(residuals)) if len(residuals) > 1 else np.zeros(1)
        jitter = float(np.quantile(differences, _JITTER_QUANTILE, method="lower"))
        is_inlier = np.abs(residuals) <= 3 * jitter + 1.5 * median_step  # excludes lost packets
        if 2 * is_inlier.sum() > len(is_inlier):
            row_counts, durations = row_counts[is_inlier], durations[is_inlier]
        step = float(durations.sum() / row_counts.sum())
        rows_per_tick = float(row_counts.mean())
        if rows_per_tick >= 1.5:
            jitter = max(jitter, step)  # a tick has a whole number of rows
        spread = max(jitter, np.ptp(durations - row_counts * step))
        return cls(step, jitter, float(spread / durations.sum()), rows_per_tick)

    @property
    def is_coarse(self) -> bool:
        return self.rows_per_tick >= 1.5

    @property
    def history_row_count(self) -> int:
        """The number of earlier rows that `find_deviation` needs."""
        return math.ceil(2 * (_LONG_LAG_EDGES + 2) * self.rows_per_tick)

    def _get_tolerance(self, expected: np.ndarray) -> np.ndarray:
        return _MIN_RATE_CHANGE * expected + 1.5 * self.jitter

    def find_deviation(self, times: np.ndarray, edges: np.ndarray, first_row: int) -> int | None:
        """Return the index of the first edge from `first_row` on whose time does not fit `step`."""
        is_deviant = np.zeros(len(edges), dtype=bool)
        for lag in (1, _LONG_LAG_EDGES):
            row_counts = edges[lag:] - edges[:-lag]
            expected = row_counts * self.step
            errors = np.abs(times[edges[lag:]] - times[edges[:-lag]] - expected)
            is_deviant[lag:] |= (errors > self._get_tolerance(expected)) & (row_counts < self.history_row_count)
        is_deviant &= edges >= first_row
        return int(is_deviant.argmax()) if is_deviant.any() else None

    def is_contradicted_by(self, row_counts: np.ndarray, durations: np.ndarray) -> bool:
        """Return whether each third of the intervals deviates from `step` in the same direction, unlike a gap."""
        if len(row_counts) < 3:
            return False
        starts = np.arange(3) * len(row_counts) // 3
        expected = np.add.reduceat(row_counts, starts) * self.step
        errors = np.add.reduceat(durations, starts) - expected
        is_deviant = np.abs(errors) > _MIN_RATE_CHANGE * expected + self.jitter / 2
        return bool(is_deviant.all() and abs(np.sign(errors).sum()) == 3)


def round_rate(rate: float, relative_error: float) -> float:
    """Return the rate with the fewest significant digits that is within `relative_error` of `rate`."""
    candidates = [float(f"{rate:.{digit_count}g}") for digit_count in range(1, 7)]
    return next((candidate for candidate in candidates if abs(candidate / rate - 1) <= relative_error), candidates[-1])


class ClockTracker:
    """Sets the rate of chunks, and splits them at pauses. `settings` has the stated rate and pause, if any.

    Rows whose times fit the rate are released at once, or when their tick ends if the clock is coarse. Other rows
    wait until enough have arrived to confirm or reject a change of rate. After a change, chunks have a `max_rate`.
    """

    def __init__(
        self, settings: ReadSettings, training_rate: float | None, initial_row_count: int, log: StreamLog
    ) -> None:
        self._settings = replace(settings, window=None, step=None)
        self._training_rate = training_rate
        self._initial_row_count = initial_row_count
        self._log = log
        self._pending: Recording | None = None
        self._history = np.empty(0)  # the last released times since the last pause
        self._initial: Recording | None = None  # the first rows, with the clock inferred from them
        self._max_step = np.inf
        self._estimate: StepEstimate | None = None  # None if the times show no rate
        self._rate: float | None = None
        self._max_rate: float | None = None
        self._drift_step_count = 0
        self._drift_duration = 0.0
        self._has_stalled = False

    def process_chunk(self, chunk: Recording) -> Iterator[Recording | None]:
        """Yield the samples that can be released, with None at each pause."""
        if chunk.times is None:
            yield chunk.with_time_axis(rate=self._settings.rate)
        else:
            self._pending = append_chunk(self._pending, chunk)
            yield from self._release_rows(is_final=False)

    def flush(self) -> Iterator[Recording | None]:
        """Yield all pending samples."""
        yield from self._release_rows(is_final=True)
        self._history = np.empty(0)

    def _release_rows(self, is_final: bool) -> Iterator[Recording | None]:
        pending = self._pending
        if pending is None:
            return
        assert pending.times is not None
        if self._initial is None:
            row_count = count_initial_rows(pending.times, self._initial_row_count)
            if row_count is None and not is_final:
                return
            self._initial = self._measure_initial_rows(pending.select_rows(np.arange(row_count or len(pending))))
        clock = pending.clock if pending.clock and pending.clock.zone else self._initial.clock  # summer time may begin

        start = 0
        while start < len(pending):
            times = pending.times[start:]
            if len(self._history) and not 0 <= times[0] - self._history[-1] <= self._max_step:
                is_pause = self._resolve_long_step(times, is_final)
                if is_pause is None:
                    break
                if is_pause:
                    self._history = np.empty(0)
                    yield None
            row_count = self._count_releasable_rows(times, is_final)
            if not row_count:
                break
            chunk = pending.select_rows(slice(start, start + row_count))
            yield chunk.with_time_axis(clock=clock, rate=self._rate, max_rate=self._max_rate)
            self._record_times(times[:row_count])
            start += row_count
        self._pending = copy_tail(pending, start) if start < len(pending) else None

    def _measure_initial_rows(self, rows: Recording) -> Recording:
        assert rows.times is not None
        assert rows.clock
        times = np.append(0, np.maximum(np.diff(rows.times), 0).cumsum())
        measured = infer_time_axis(rows.with_time_axis(times=times), TableMetadata(), self._settings)
        self._rate = measured.rate
        if times[-1] == 0:
            return measured
        self._max_step = compute_pause_threshold(times, rows.clock, TableMetadata(), self._settings)
        steps = np.diff(times)
        if not steps[steps <= self._max_step].any():
            raise InputError(f"{rows.id}: every step is a pause. Increase `pause`.")
        intervals = measure_intervals(times, self._max_step)
        if measured.clock and measured.clock.seconds_per_unit and len(intervals[0]):
            self._set_rate(StepEstimate.from_intervals(*intervals), measured.clock.seconds_per_unit)
            self._log.report_note(f"Sampling rate: {self._rate:.4g} Hz.")
        return measured

    def _set_rate(self, estimate: StepEstimate, unit_seconds: float) -> None:
        """Prefer the stated or training rate, and then a round rate, within the error of `estimate`."""
        rate = 1 / (estimate.step * unit_seconds)
        expected = self._settings.rate or self._training_rate
        is_expected = expected and abs(rate / expected - 1) <= RATE_TOLERANCE + estimate.relative_error
        self._rate = expected if expected and is_expected else round_rate(rate, estimate.relative_error)
        self._estimate = replace(estimate, step=1 / (self._rate * unit_seconds))

    def _change_rate(self, estimate: StepEstimate, times: np.ndarray) -> None:
        assert self._initial
        assert self._initial.clock
        assert self._initial.clock.seconds_per_unit
        assert self._rate
        previous_rate = self._rate
        self._set_rate(estimate, self._initial.clock.seconds_per_unit)
        self._max_rate = max(previous_rate, self._rate)
        if times[-1] > times[0]:
            self._max_step = compute_pause_threshold(times, self._initial.clock, TableMetadata(), self._settings)
        self._log.report_note(
            f"The rate changes within {self._initial.id}, from {previous_rate:.4g} to {self._rate:.4g} Hz. "
            "Resampling by timestamps."
        )

    def _resolve_long_step(self, times: np.ndarray, is_final: bool) -> bool | None:
        """Return whether there is a pause before `times`, or None if that needs more rows."""
        if times[0] < self._history[-1]:
            self._log.count_rows("Time starts again {:,} time(s); no window spans a restart.")
            return True
        if self._settings.pause is None:
            run = np.append(self._history[-1], times[:SLOW_RUN_STEPS])
            steps = np.diff(run)
            if (steps > self._max_step).all() and (np.abs(np.diff(np.log(steps))) < np.log(2)).all():
                if len(steps) == SLOW_RUN_STEPS:
                    self._max_step = float(steps.max()) * SLOW_RUN_STEPS
                    if self._estimate:
                        self._change_rate(StepEstimate.from_intervals(*measure_intervals(run)), run)
                    return False
                if not is_final:
                    return None
        self._log.count_rows("Found {:,} pause(s); no window spans one.")
        return True

    def _count_rows_before_pause(self, times: np.ndarray) -> int:
        steps = times[1:] - times[:-1]
        is_pause = (steps < 0) | (steps > self._max_step)
        return int(is_pause.argmax()) + 1 if is_pause.any() else len(times)

    def _count_releasable_rows(self, times: np.ndarray, is_final: bool) -> int:
        """Return how many leading rows of `times` have the current rate, after any change of it."""
        estimate = self._estimate
        if estimate is None:
            return self._count_rows_before_pause(times)
        confirmation_rows = max(_MIN_CONFIRMATION_ROWS, math.ceil(MIN_TICK_COUNT * estimate.rows_per_tick))
        max_rows = _MAX_CONFIRMATION_FACTOR * confirmation_rows
        row_count = self._count_rows_before_pause(times[: max_rows + 1])
        is_complete = row_count < min(len(times), max_rows + 1) or (is_final and row_count == len(times))
        times = times[:row_count]

        offset = len(self._history)
        extended = np.concatenate([self._history, times])
        edges = find_edges(extended, estimate.step) if estimate.is_coarse else np.arange(len(extended))
        deviation = estimate.find_deviation(extended, edges, offset + estimate.is_coarse)
        if deviation is not None:
            regular_count = edges[deviation - estimate.is_coarse] - offset
        elif estimate.is_coarse and not is_complete:
            regular_count = edges[-1] - offset if len(edges) else 0
        else:
            regular_count = row_count
        # The first tick of a segment may be partial, so it waits for the second to show the rate.
        is_unverified = estimate.is_coarse and not offset and len(edges) and regular_count == edges[0]
        if regular_count > 0 and not is_unverified:
            return self._clip_to_drift_check(times, int(regular_count), estimate)
        if deviation is None and row_count <= max_rows:
            return 0

        # A coarse clock needs more rows for the same number of ticks if the rate has risen.
        while True:
            if row_count < confirmation_rows and not is_complete:
                return 0
            sample = times[:confirmation_rows]
            intervals = measure_intervals(sample)
            if len(intervals[0]) >= 3 or confirmation_rows >= min(max_rows, row_count + (not is_complete)):
                break
            confirmation_rows *= 2
        if len(sample) >= _MIN_FINAL_ROWS and estimate.is_contradicted_by(*intervals):
            self._change_rate(StepEstimate.from_intervals(*intervals), sample)
        elif len(sample) >= _MIN_CONFIRMATION_ROWS * estimate.rows_per_tick and sample[-1] == sample[0]:
            self._has_stalled = True
            self._log.report_note("The timestamps have stopped advancing. The last rate is assumed to continue.")
            return len(sample)
        # Release whole ticks of the first third, since a change may begin in a later one.
        third = max(1, len(sample) // 3)
        later_edges = find_edges(sample, estimate.step) if estimate.is_coarse else np.array([third])
        return int(next(iter(later_edges[later_edges >= third]), len(sample)))

    def _clip_to_drift_check(self, times: np.ndarray, row_count: int, estimate: StepEstimate) -> int:
        """End a release at the first edge at which `_record_times` is due to compare the mean step."""
        due_count = _DRIFT_CHECK_ROWS - self._drift_step_count % _DRIFT_CHECK_ROWS + (not len(self._history))
        if row_count <= due_count or not estimate.is_coarse:
            return min(row_count, due_count)
        edges = find_edges(times[:row_count], estimate.step)
        return int(next(iter(edges[edges >= due_count]), row_count))

    def _record_times(self, times: np.ndarray) -> None:
        """Keep the released `times`, and detect a mean rate that is off by too little for `find_deviation`."""
        estimate = self._estimate
        extended = np.concatenate([self._history, times])
        previous_count = self._drift_step_count
        self._drift_step_count += len(times) - (not len(self._history))
        self._drift_duration += extended[-1] - extended[max(0, len(self._history) - 1)]
        self._history = extended[-(estimate.history_row_count if estimate else 1) :].copy()
        is_due = self._drift_step_count // _DRIFT_CHECK_ROWS > previous_count // _DRIFT_CHECK_ROWS
        if estimate and is_due and self._max_rate is None and self._drift_duration and not self._has_stalled:
            mean_step = self._drift_duration / self._drift_step_count
            edge_error = (estimate.jitter + estimate.rows_per_tick * estimate.step) / self._drift_duration
            if abs(mean_step / estimate.step - 1) > RATE_TOLERANCE + edge_error:
                self._change_rate(replace(estimate, step=mean_step, relative_error=0), self._history)
