"""Restores the time order of a live signal, and replaces rows with invalid timestamps by missing samples.

A row that directly follows its predecessor is released at once. Only a gap or a jump in time delays rows.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tschorus.data.clocks import Clock
from tschorus.data.recordings import Recording
from tschorus.data.resampling import round_like
from tschorus.deployment.streaming.base import StreamLog, append_chunk
from tschorus.deployment.streaming.chunks import InputChunk
from tschorus.deployment.streaming.clock import count_initial_rows
from tschorus.io.time.ordering import JITTER_STEPS, unwrap_times

_GAP_TICKS = 1.5  # a longer step leaves room for a late row
_TICK_QUANTILE = 0.97  # of the steps of an ordered stream, so that its jitter is not taken for gaps
_HISTORY_ROW_COUNT = 256
# Rows after a gap wait this long for late rows, within the bounds on their count.
_TIMEOUT_SECONDS = 4.0
_TIMEOUT_ROW_BOUNDS = 32, 8192
_DEFAULT_TIMEOUT_ROWS = 128  # if the unit of time is unknown
_MIN_JUMP_TICKS = 10
# At either end of a stream, a few rows are outliers if they are out of order or further than this from the others.
_MAX_PAUSE_TICKS = 1e6
_MAX_ISOLATED_ROWS = 2
_MAX_OUTLIER_FRACTION = 0.25


class ReorderBuffer:
    """Every decision depends on a prefix of the pending rows only, so the output is independent of chunking.

    A tick is the step between distinct timestamps. It spans several rows if the clock is coarse.
    """

    def __init__(self, initial_row_count: int, log: StreamLog) -> None:
        self._initial_row_count = initial_row_count
        self._log = log
        self._pending: Recording | None = None
        self._clock: Clock | None = None
        # One item a pending row, in output order. `_indices` selects its values, and is -1 for a missing sample.
        self._times = np.empty(0)
        self._indices = np.empty(0, dtype=int)
        self._line_numbers = np.empty(0, dtype=int)
        self._is_dropped = np.empty(0, dtype=bool)
        self._cursor = 0  # rows before it are released
        self._last_time: float | None = None  # None at the start of a clock run
        self._wrap_offset = 0.0
        self._history: list[float] = []
        self._has_late_rows = False
        self._tick = self._row_step = 0.0
        self._timeout_rows = _DEFAULT_TIMEOUT_ROWS

    def process_chunk(self, chunk: InputChunk) -> Iterator[Recording]:
        recording = chunk.recording
        if recording.times is None:
            yield recording
            return
        # Whole numbers alone do not show the unit, so the first clock with a unit stays. A UTC offset may change.
        if self._clock is None or not self._clock.seconds_per_unit or (recording.clock and recording.clock.zone):
            self._clock = recording.clock
        self._pending = append_chunk(self._pending, recording.with_time_axis(times=None))
        first_index = len(self._pending) - len(recording)
        line_numbers = np.zeros(len(recording), dtype=int) if chunk.line_numbers is None else chunk.line_numbers
        self._times = np.concatenate([self._times, recording.times + self._wrap_offset])
        self._indices = np.concatenate([self._indices, np.arange(first_index, len(self._pending))])
        self._line_numbers = np.concatenate([self._line_numbers, line_numbers])
        yield from self._release_rows(is_final=False)

    def flush(self) -> Iterator[Recording]:
        """Release all pending rows."""
        yield from self._release_rows(is_final=True)

    def _release_rows(self, is_final: bool) -> Iterator[Recording]:
        if self._pending is None:
            return
        self._cursor = 0
        self._is_dropped = np.zeros(len(self._times), dtype=bool)
        while self._cursor < len(self._times) and self._resolve_next(is_final):
            pass
        count = self._cursor
        if not count:
            return
        rows = np.flatnonzero(~self._is_dropped[:count])
        indices = self._indices[rows]
        values = np.where(indices < 0, np.nan, self._pending.values[:, indices])
        released = replace(self._pending, values=values).with_time_axis(times=self._times[rows], clock=self._clock)

        remaining = self._indices[count:]
        self._pending = self._pending.select_rows(remaining) if len(remaining) else None
        self._indices = np.where(remaining < 0, -1, np.arange(len(remaining)))
        self._times = self._times[count:].copy()
        self._line_numbers = self._line_numbers[count:].copy()
        if len(released):
            yield released

    def _resolve_next(self, is_final: bool) -> bool:
        """Make progress on the row at the cursor. Return False if that needs more rows."""
        times = self._times[self._cursor :]
        if self._last_time is None:
            return self._start_clock_run(times, is_final)
        step = times[0] - self._last_time
        if np.isnan(step):
            return self._resolve_missing_time(times, self._last_time, is_final)
        if step < -JITTER_STEPS * self._tick or step > self._get_max_gap():
            return self._resolve_jump(times, self._last_time, is_final)
        if step > _GAP_TICKS * self._tick:
            return self._resolve_gap(times, self._last_time, is_final)
        if step < 0:
            self._has_late_rows = True
            times[0] = self._last_time
        candidates = times[: _HISTORY_ROW_COUNT - len(self._history) % _HISTORY_ROW_COUNT]
        steps = candidates[1:] - candidates[:-1]
        is_regular = (steps >= 0) & (steps <= _GAP_TICKS * self._tick)
        self._advance_cursor(len(candidates) if is_regular.all() else 1 + int(is_regular.argmin()))
        return True

    def _get_max_gap(self) -> float:
        return max(_MIN_JUMP_TICKS * self._tick, self._timeout_rows * self._row_step)

    def _is_plausible_pause(self, step: float) -> bool:
        return 0 < step < _MAX_PAUSE_TICKS * self._tick

    def _advance_cursor(self, row_count: int) -> None:
        self._history += self._times[self._cursor : self._cursor + row_count].tolist()
        self._last_time = self._history[-1]
        self._cursor += row_count
        if len(self._history) >= 2 * _HISTORY_ROW_COUNT:
            self._estimate_tick(np.array(self._history))
            self._history = self._history[-_HISTORY_ROW_COUNT:]

    def _estimate_tick(self, times: np.ndarray) -> None:
        distinct, counts = np.unique(times, return_counts=True)
        if len(distinct) < 2:
            return
        steps = np.diff(distinct)
        median_step = np.quantile(steps, 0.5, method="lower")
        is_inlier = steps <= _TIMEOUT_ROW_BOUNDS[0] * median_step
        long_step = np.quantile(steps, _TICK_QUANTILE, method="lower")
        is_bursty = np.count_nonzero(~is_inlier) >= JITTER_STEPS
        self._tick = float(median_step if self._has_late_rows or not (is_bursty or len(steps) >= 8) else long_step)
        self._row_step = float(steps.mean() if is_bursty else median_step / np.median(counts))
        if self._clock and self._clock.seconds_per_unit:
            row_count = _TIMEOUT_SECONDS / (self._row_step * self._clock.seconds_per_unit)
            self._timeout_rows = round(np.clip(row_count, *_TIMEOUT_ROW_BOUNDS))

    def _is_coarse(self) -> bool:
        return len(self._history) < 2 or len(set(self._history[-8:])) < len(self._history[-8:]) - 2

    def _start_clock_run(self, times: np.ndarray, is_final: bool) -> bool:
        """Estimate the tick, and set `_last_time` to just before the earliest row."""
        row_count = count_initial_rows(times, self._initial_row_count)
        if row_count is None and not is_final:
            return False
        initial = times[:row_count]
        rows = np.flatnonzero(~np.isnan(initial))
        if not len(rows):
            self._is_dropped[self._cursor : self._cursor + len(initial)] = True
            self._cursor += len(initial)
            return True
        valid = initial[rows]
        self._has_late_rows |= int(np.count_nonzero(np.diff(valid) < 0)) > 1
        self._estimate_tick(valid)
        is_near = np.abs(valid - valid[0]) <= self._get_max_gap()
        near_count = int(is_near.sum())
        if _MAX_OUTLIER_FRACTION * len(valid) >= near_count:
            next_index = int(is_near.argmin())
            is_pause = next_index == near_count and self._is_plausible_pause(valid[next_index] - valid[0])
            if not is_pause and (next_index < near_count or near_count <= _MAX_ISOLATED_ROWS):
                self._invalidate_rows(rows[is_near])
                return True
        first_time = valid[is_near].min()
        self._history = []
        if rows[0]:
            # Leading rows without a time are samples before the first valid one.
            is_coarse = self._tick > 2 * _GAP_TICKS * self._row_step
            offsets = np.arange(-rows[0], 0) * (0 if is_coarse else self._row_step)
            times[: rows[0]] = round_like(valid, first_time + offsets)
            self._advance_cursor(int(rows[0]))
        else:
            self._last_time = float(first_time - self._tick)
            self._move_to_cursor(times, int(np.argmax(times == first_time)), is_final=True, max_index=len(initial))
        return True

    def _resolve_missing_time(self, times: np.ndarray, last_time: float, is_final: bool) -> bool:
        """The row becomes a missing sample, unless its neighbours' times show that no sample was lost."""
        lookahead = times[: self._timeout_rows]
        rows = np.flatnonzero(~np.isnan(lookahead))
        if not len(rows) and len(lookahead) < self._timeout_rows and not is_final:
            return False
        gap = lookahead[rows[0]] - last_time if len(rows) else np.inf
        is_coarse = self._is_coarse()
        if not is_coarse and 0 <= gap <= _GAP_TICKS * self._row_step:
            self._is_dropped[self._cursor] = True
            self._cursor += 1
            return True
        times[0] = (
            last_time if is_coarse else round_like(np.array(self._history[-8:]), np.array(last_time + self._row_step))
        )
        self._advance_cursor(1)
        return True

    def _resolve_gap(self, times: np.ndarray, last_time: float, is_final: bool) -> bool:
        """Release the row that fills the gap or, after the timeout, the earliest pending row."""
        lookahead = times[: self._timeout_rows]
        steps = lookahead - last_time
        is_successor = (steps >= 0) & (steps <= _GAP_TICKS * self._tick)
        if is_successor.any():
            return self._move_to_cursor(times, int(is_successor.argmax()), is_final)
        if len(lookahead) < self._timeout_rows and not is_final:
            return False
        valid = lookahead[steps >= 0]
        index = int(np.argmax(lookahead == valid.min()))
        if not self._move_to_cursor(times, index, is_final):
            return False
        if len(valid) >= _TIMEOUT_ROW_BOUNDS[0]:
            self._estimate_tick(valid)  # the rate may have dropped
        return True

    def _move_to_cursor(self, times: np.ndarray, index: int, is_final: bool, max_index: int | None = None) -> bool:
        """Release the pending row at `index`, with the rows directly after it that share its timestamp."""
        row_count = 1
        if index:
            max_index = max_index or index + self._timeout_rows
            differs = times[index:max_index] != times[index]
            if not differs.any() and len(times) < max_index and not is_final:
                return False
            row_count = int(differs.argmax()) if differs.any() else len(differs)
            self._has_late_rows = True
            self._log.count_rows("Sorted {:,} row(s) that arrived out of order.", row_count)
            rows = slice(self._cursor, self._cursor + index + row_count)
            for array in (self._times, self._indices, self._line_numbers):
                array[rows] = np.roll(array[rows], row_count)
        self._advance_cursor(row_count)
        return True

    def _resolve_jump(self, times: np.ndarray, last_time: float, is_final: bool) -> bool:
        """Rows are outliers if the time jumps back to `last_time` soon. Otherwise they start a new clock run."""
        lookahead = times[: self._initial_row_count]
        rows = np.flatnonzero(~np.isnan(lookahead))
        valid = lookahead[rows]
        has_returned = (valid >= last_time) & (valid <= last_time + self._get_max_gap())
        if has_returned.any():
            index = int(has_returned.argmax())
            if abs(valid[index] - valid[index - 1]) > _GAP_TICKS * self._tick:
                self._invalidate_rows(rows[:index])
                return True
        elif len(lookahead) < self._initial_row_count and not is_final:
            return False
        if times[0] < last_time and self._clock:
            raw_times = np.append(self._history[-_HISTORY_ROW_COUNT:], times[0]) - self._wrap_offset
            period = unwrap_times(raw_times, np.diff(raw_times), self._clock)[-1] - raw_times[-1]
            if period > 0:
                self._wrap_offset += period
                times += period
                return True
        if len(times) <= _MAX_ISOLATED_ROWS and not self._is_plausible_pause(times[0] - last_time):
            self._invalidate_rows(rows)
        else:
            self._last_time = None
        return True

    def _invalidate_rows(self, offsets: np.ndarray) -> None:
        """Turn the pending rows at `offsets` from the cursor into missing samples."""
        rows = self._cursor + offsets
        for row in rows:
            time = self._times[row] - self._wrap_offset
            displayed_time = self._clock.to_display_times(np.array([time]))[0] if self._clock else time
            self._log.report_malformed(
                int(self._line_numbers[row]), f"the time {displayed_time} is far from its neighbours'"
            )
        self._times[rows] = np.nan
        self._indices[rows] = -1
