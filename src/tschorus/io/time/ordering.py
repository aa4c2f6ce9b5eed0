"""Sorts a recording's rows by time, without interleaving the runs of a clock that restarted.

After a backward jump, a late row fills a gap in the earlier times, whereas rows after a restart collide with them.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Literal

import numpy as np

from tschorus.data.clocks import DAY, HOUR, Clock
from tschorus.data.recordings import SensorRecording
from tschorus.errors import InputError

JITTER_STEPS = 3  # a backward jump of at most this many steps is not a restart
_GAP_STEPS = 10
_MIN_COUNTER_BITS = 16  # a shorter counter is indistinguishable from clock runs of 128 or 256 rows
_COLLISION_STEPS = 1.5  # a row collides if its neighbours are closer than this; they are 2 apart if it fills a gap
_MAX_STEP_SPREAD = 2.2  # of the upper over the lower quartile; it is 4.8 for the sorted values of a measurement
_MAX_CHANCE_ROW_COUNT = 8
_MAX_BACKWARD_RUN = 8  # consecutive backward steps; late rows and restarts cause only single ones
_MIN_ROUGHNESS_RATIO = 1.4
_MIN_SCRAMBLED_ROW_COUNT = 50

# How certain it is that a column is the time: from `time`, its type or header, its name, or only from its values.
type ClockEvidence = Literal["option", "declared", "name", "values"]


class NotAClockError(InputError):
    """The values of an inferred time column do not behave like a clock."""

    def __init__(self, message: str, is_measurement: bool = False) -> None:
        super().__init__(message)
        self.is_measurement = is_measurement  # the column is certainly a signal


def has_even_steps(steps: np.ndarray) -> bool:
    lower, upper = np.quantile(steps, [0.25, 0.75])
    return bool(0 < upper <= _MAX_STEP_SPREAD * lower)


def _estimate_step(steps: np.ndarray) -> float:
    return float(np.quantile(np.abs(steps[steps != 0]), 0.25, method="lower"))


def _is_shuffled(times: np.ndarray, steps: np.ndarray) -> bool:
    """Return whether the row order is uninformative, because many adjacent rows are far apart in time."""
    nonzero_steps = steps[steps != 0]
    forward_indices = np.flatnonzero(np.concatenate([[True], nonzero_steps > 0, [True]]))
    if np.diff(forward_indices).max() > _MAX_BACKWARD_RUN:
        return True
    if np.mean(nonzero_steps < 0) < 0.2:
        return False
    max_displacement = np.abs(np.argsort(times, kind="stable") - np.arange(len(times))).max()
    if max_displacement <= JITTER_STEPS < len(times) / 10:
        return False
    sorted_steps = np.diff(np.unique(times))
    return bool(np.mean((nonzero_steps > 0) & (nonzero_steps <= 2 * np.quantile(sorted_steps, 0.9))) <= 0.6)


def _compute_roughness_ratio(values: np.ndarray, order: np.ndarray) -> float:
    """Return the mean absolute change between rows in `order` over that in file order, as the channels' median."""
    with np.errstate(all="ignore"):
        ratios = np.array(
            [np.nansum(np.abs(np.diff(row[order]))) / np.nansum(np.abs(np.diff(row))) for row in values[:16]]
        )
    return float(np.median(ratios[np.isfinite(ratios)])) if np.isfinite(ratios).any() else 1.0


def _check_sort_order(recording: SensorRecording, order: np.ndarray, evidence: ClockEvidence, location: str) -> None:
    """Raise `NotAClockError` unless the sorted times are evenly spaced, or sorting makes the signals smoother."""
    assert recording.times is not None
    steps = np.diff(recording.times[order])
    if has_even_steps(steps) or (evidence == "name" and len(order) < _MAX_CHANCE_ROW_COUNT):
        return
    ratio = _compute_roughness_ratio(recording.values, order)
    if evidence == "name" and ratio < 1 / _MIN_ROUGHNESS_RATIO:
        return
    raise NotAClockError(
        f"{location}: the values often decrease and are unevenly spaced, so the column may not be the time. "
        "To sort the rows by it, name it with `time`. To keep the file order, list the signals in `channels`, "
        "including this column.",
        is_measurement=evidence == "values" or ratio > _MIN_ROUGHNESS_RATIO,
    )


def _check_smoothness(recording: SensorRecording, order: np.ndarray, location: str) -> None:
    """Raise `InputError` if `order` moves many rows and makes the signals rougher, so that the times are suspect."""
    moved_count = np.count_nonzero(order != np.arange(len(order)))
    is_extensive = moved_count > max(_MIN_SCRAMBLED_ROW_COUNT, len(order) / 4)
    if is_extensive and _compute_roughness_ratio(recording.values, order) > _MIN_ROUGHNESS_RATIO:
        raise InputError(
            f"{location}: the time decreases, but the signals are smoother in file order than in time order. "
            "If milliseconds lack their leading zeros, as in 7.20 for 7.020, correct the times. "
            "To sort the rows anyway, name the column with `time`."
        )


def _check_twelve_hour_clock(times: np.ndarray, locate_row: Callable[[int], str]) -> None:
    """Raise `InputError` if dates step from 12:59 back to 01:00, which sorting would put before the morning."""
    hours = times % DAY // HOUR
    rows = np.flatnonzero((hours[:-1] == 12) & (hours[1:] == 1) & (np.abs(np.diff(times) + 11.5 * HOUR) < HOUR))
    if len(rows) and hours.max() == 12:
        raise InputError(
            f"{locate_row(rows[0] + 1)}: the hour goes from 12 back to 1. Save the times with AM and PM, or with "
            "24 hours."
        )


def unwrap_times(times: np.ndarray, steps: np.ndarray, clock: Clock) -> np.ndarray:
    """Return `times` without wrap-arounds at midnight, at the hour of mm:ss, or at a counter's overflow."""
    if clock.kind == "time of day":
        if times.max() >= DAY + HOUR:  # elapsed times do not wrap; some clocks write 00:30 as 24:30
            return times
        # Daylight saving sets clocks back by at most an hour, so a longer backward step leads to the next day.
        corrections = np.where(steps < -1.01 * HOUR, DAY, 0.0)
        corrections[steps > DAY - HOUR] = -DAY  # a late row from before midnight
    else:
        period = clock.wrap_period or 2.0 ** np.ceil(np.log2(max(times.max(), 1) + 1))
        is_counter = period >= 2**_MIN_COUNTER_BITS and times.min() >= 0 and not (times % 1).any()
        if clock.kind != "number" or not (clock.wrap_period or is_counter):
            return times
        is_continuous = (steps + period > 0) & (steps + period <= _GAP_STEPS * _estimate_step(steps))
        corrections = np.where((steps < -period / 2) & is_continuous, period, 0.0)
    return times + np.append(0, corrections.cumsum())


def _detect_collisions(times: np.ndarray, jumps: np.ndarray, step: float) -> np.ndarray:
    """Return for each backward jump whether at least half of the rows that it sets back collide with other rows."""
    order = np.argsort(times, kind="stable")
    padded = np.concatenate([[times.min() - step], times[order], [times.max() + step]])
    collides = np.empty(len(times), dtype=bool)
    collides[order] = padded[2:] - padded[:-2] < _COLLISION_STEPS * step

    after_first_jump = slice(jumps[0], None)
    time_before_jump = np.repeat(times[jumps - 1], np.diff(jumps, append=len(times)))
    is_set_back = times[after_first_jump] < time_before_jump
    set_back_counts = np.add.reduceat(is_set_back, jumps - jumps[0], dtype=int)
    collision_counts = np.add.reduceat(is_set_back & collides[after_first_jump], jumps - jumps[0], dtype=int)
    return 2 * collision_counts >= set_back_counts


def _find_restarts_and_late_rows(times: np.ndarray, clock: Clock) -> tuple[np.ndarray, np.ndarray]:
    """Classify the backward jumps. Return the rows at which the clock restarts, and the rows that arrived late."""
    steps = np.diff(times)
    jumps = np.flatnonzero(steps < 0) + 1
    if not len(jumps):
        return jumps, jumps
    step = _estimate_step(steps)
    # Consecutive rows with one timestamp, as in a packet, fill a gap together.
    tick_starts = np.flatnonzero(np.append(True, steps != 0))
    collides = _detect_collisions(times[tick_starts], np.searchsorted(tick_starts, jumps), step)
    is_jitter = times[jumps - 1] - times[jumps] <= JITTER_STEPS * step
    is_jitter &= times[jumps] > times[0]
    # A counter that was reset causes no collision if it never reaches its initial value again.
    run_ends = np.append(jumps[1:], len(times)) - 1
    is_reset = (times[run_ends] < times[0] - _GAP_STEPS * step) & (clock.kind == "number")
    is_restart = (collides & ~is_jitter) | is_reset
    return jumps[is_restart], jumps[~collides & ~is_restart]


def _split_clock_runs(
    recording: SensorRecording, may_split: bool, locate_row: Callable[[int], str]
) -> tuple[list[SensorRecording], np.ndarray]:
    """Return one recording per clock run, with late rows sorted in, and the source row of each of their rows."""
    assert recording.times is not None
    assert recording.clock
    if recording.clock.kind == "date":
        _check_twelve_hour_clock(recording.times, locate_row)
    order = np.arange(len(recording))
    times = unwrap_times(recording.times, np.diff(recording.times), recording.clock)
    restarts, late_rows = _find_restarts_and_late_rows(times, recording.clock)
    if len(restarts) and not may_split:
        raise InputError(
            f"{locate_row(restarts[0])}: time starts again. If the rows are several recordings, name the column that "
            "identifies them with `id`, or cut each into windows with `window`. "
            "If they are several sensors, name their column with `sensor`."
        )
    recording = recording.with_time_axis(times=times)
    runs = []
    for index, (start, end) in enumerate(pairwise([0, *restarts.tolist(), len(times)])):
        run = replace(recording.select_rows(slice(start, end)), clock_run=index)
        if np.searchsorted(late_rows, start) < np.searchsorted(late_rows, end):
            run_order = np.argsort(times[start:end], kind="stable")
            order[start:end] = start + run_order
            runs.append(run.select_rows(run_order))
        else:  # the timestamps have jitter, but the row order is correct
            runs.append(run.with_time_axis(times=np.maximum.accumulate(times[start:end])))
    return runs, order


def sort_by_time(
    recording: SensorRecording, may_split: bool, locate_row: Callable[[int], str], evidence: ClockEvidence = "declared"
) -> tuple[list[SensorRecording], int]:
    """Return one recording per clock run, each in time order, and the number of rows whose position changed.

    Unless `may_split` is true, a restart raises `InputError`, with the location that `locate_row` gives.
    """
    times = recording.times
    if times is None or recording.clock is None or (times[1:] >= times[:-1]).all():
        return [recording], 0
    rows = np.arange(len(times))
    steps = np.diff(times)
    location = locate_row(int(np.argmax(steps < 0)) + 1)
    backward_count = np.count_nonzero(steps < 0)
    is_reversed = backward_count > 4 * np.count_nonzero(steps > 0)
    if is_reversed and (evidence != "values" or has_even_steps(-steps)):
        rows = rows[::-1]
        recording, times, steps = recording.select_rows(rows), times[::-1], -steps[::-1]
    if (steps >= 0).all():
        runs, order = [recording], np.arange(len(times))
    elif _is_shuffled(times, steps):
        order = np.argsort(times, kind="stable")
        if evidence in ("name", "values"):
            _check_sort_order(recording, order, evidence, location)
        runs = [recording.select_rows(order)]
    else:
        runs, order = _split_clock_runs(recording, may_split, lambda row: locate_row(int(rows[row])))
    if evidence != "option":
        _check_smoothness(recording, order, location)
    return runs, int(np.count_nonzero(rows[order] != np.arange(len(times))))
