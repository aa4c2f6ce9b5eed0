"""Measures the pauses and the sampling rate of a recording from its timestamps, and detects rate changes."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tschorus.data.clocks import SECOND, SECONDS_PER_UNIT, Clock
from tschorus.data.dataset import is_same_rate
from tschorus.data.recordings import BaseRecording, TimeAxis
from tschorus.data.settings import ReadSettings, parse_span
from tschorus.errors import InputError
from tschorus.io.formats.table import TableMetadata

# A pause is longer than this multiple of the step at _STEP_QUANTILE. Jitter and a few lost packets are shorter.
_PAUSE_STEPS = 10
_STEP_QUANTILE = 0.9  # with the median, the gaps between bursts would count as pauses
_MAX_SAMPLED_STEP_COUNT = 1_000_000
_STEP_BATCH_SIZE = 1 << 15
_MAX_DELIVERY_GAP = 1.0  # seconds; for timestamps that record arrival and not sampling
SLOW_RUN_STEPS = 8  # this many consecutive long steps are a lower rate, and not pauses
_BLOCK_STEPS = 16  # the rate is compared between blocks of this many steps
_MIN_BLOCK_COUNT = 8
_MIN_COARSE_BLOCK_ROWS = 24  # an error of one row is then well below _MIN_RATE_CHANGE
_MIN_RATE_CHANGE = 0.08  # relative
_MAX_RATE_MISMATCH = 200  # the ratio of an expected to a measured rate above which an inferred unit is suspect


def _iter_step_chunks(times: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each chunk's first row and time steps. Chunks that fit in the CPU cache are several times faster."""
    for first_row in range(0, len(times) - 1, _STEP_BATCH_SIZE):
        yield first_row, np.diff(times[first_row : first_row + _STEP_BATCH_SIZE + 1])


def compute_pause_threshold(times: np.ndarray, clock: Clock, metadata: TableMetadata, settings: ReadSettings) -> float:
    """Return the longest step that is not a pause, in the unit of `clock`."""
    if settings.pause is not None:
        if clock.seconds_per_unit is None:
            raise InputError(
                f"`pause={settings.pause!r}` is a time, but the time column's unit is unknown. "
                "Give it with `time_unit`."
            )
        return parse_span(settings.pause, "pause")[0] / clock.seconds_per_unit
    head = times[:_MAX_SAMPLED_STEP_COUNT]
    steps = np.diff(head if head[-1] > head[0] else times)
    positive_steps = steps[steps > 0]
    rank = int(_STEP_QUANTILE * (len(positive_steps) - 1))
    threshold = _PAUSE_STEPS * np.partition(positive_steps, rank)[rank]
    if metadata.evenly_sampled and clock.is_absolute and clock.seconds_per_unit:
        return max(threshold, _MAX_DELIVERY_GAP / clock.seconds_per_unit)
    return threshold


def _drop_slow_runs(pauses: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Remove the runs of `SLOW_RUN_STEPS` or more consecutive pauses of similar duration."""
    if len(pauses) < SLOW_RUN_STEPS:
        return pauses
    durations = times[pauses + 1] - times[pauses]
    continues_run = (np.diff(pauses) == 1) & (np.abs(np.diff(np.log(durations))) < np.log(2))
    run_indices = np.append(0, np.cumsum(~continues_run))
    return pauses[np.bincount(run_indices)[run_indices] < SLOW_RUN_STEPS]


def _find_pauses(times: np.ndarray, clock: Clock, metadata: TableMetadata, settings: ReadSettings) -> np.ndarray:
    """Return the rows that are followed by a pause."""
    threshold = compute_pause_threshold(times, clock, metadata, settings)
    pauses = np.concatenate([row + np.flatnonzero(steps > threshold) for row, steps in _iter_step_chunks(times)])
    if settings.pause is None:
        pauses = _drop_slow_runs(pauses, times)
    if metadata.pauses:
        logged_rows = np.searchsorted(times, metadata.pauses, side="right") - 1
        pauses = np.union1d(pauses, logged_rows[(logged_rows >= 0) & (logged_rows < len(times) - 1)])
    return pauses


def _measure_complete_ticks(times: np.ndarray, pauses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each tick's row count and duration, except for the first and last of a segment, which may be partial."""
    edges = np.flatnonzero(times[1:] != times[:-1])
    is_pause = np.isin(edges, pauses)
    is_complete = ~(is_pause[:-1] | is_pause[1:])
    return np.diff(edges)[is_complete], np.diff(times[edges + 1])[is_complete]


def _compute_mean_step(times: np.ndarray, pauses: np.ndarray, tick_count: int) -> float:
    """Return 0 if no tick is complete. `tick_count` is the number of timestamp changes, except across pauses."""
    if 2 * tick_count < len(times) - 1:  # the clock is coarser than the sampling
        row_counts, durations = _measure_complete_ticks(times, pauses)
        return durations.sum() / max(1, row_counts.sum())
    active_duration = times[-1] - times[0] - (times[pauses + 1] - times[pauses]).sum()
    return active_duration / (len(times) - 1 - len(pauses))


def _compute_block_means(values: np.ndarray, block_size: int) -> np.ndarray:
    blocks = values[: len(values) // block_size * block_size].reshape(-1, block_size)
    return blocks @ np.full(block_size, 1 / block_size)


def _detect_step_change(block_steps: np.ndarray) -> tuple[float, float] | None:
    """Return the dominant and the minimum step if the blocks' mean steps vary by more than their jitter."""
    # A median filter of width three ignores a block that lost a packet.
    lower = np.minimum(block_steps[:-2], block_steps[2:])
    upper = np.maximum(block_steps[:-2], block_steps[2:])
    filtered = block_steps[1:-1].clip(lower, upper)
    jitter = np.quantile(np.abs(np.diff(np.log(block_steps[:10_000]))), 0.75)
    if np.log(filtered.max() / filtered.min()) < _MIN_RATE_CHANGE + 5 * jitter:
        return None
    sorted_steps = np.sort(filtered)
    weighted_median = sorted_steps[np.searchsorted(sorted_steps.cumsum(), sorted_steps.sum() / 2)]
    is_dominant = np.abs(sorted_steps / weighted_median - 1) <= _MIN_RATE_CHANGE / 2 + jitter
    return float(np.median(sorted_steps[is_dominant])), float(sorted_steps[0])


def _detect_multiscale_step_change(block_steps: np.ndarray) -> tuple[float, float] | None:
    """Apply `_detect_step_change` to ever longer blocks, which average out more jitter."""
    while len(block_steps) >= _MIN_BLOCK_COUNT and block_steps.max() > (1 + _MIN_RATE_CHANGE) * block_steps.min():
        if block_steps.min() > 0 and (change := _detect_step_change(block_steps)):
            return change
        block_steps = _compute_block_means(block_steps, 4)
    return None


def _detect_coarse_clock_change(times: np.ndarray, pauses: np.ndarray) -> tuple[float, float] | None:
    """`_detect_rate_change` on blocks of whole ticks, whose mean step has no error from the clock's resolution."""
    row_counts, durations = _measure_complete_ticks(times, pauses)
    if len(row_counts) < _MIN_BLOCK_COUNT:
        return None
    block_size = math.ceil(_MIN_COARSE_BLOCK_ROWS / np.quantile(row_counts, 0.25))
    durations = _compute_block_means(durations, block_size)
    block_steps = durations / _compute_block_means(row_counts, block_size)
    if (change := _detect_multiscale_step_change(block_steps)) is None:
        return None
    return float(np.quantile(block_steps, 0.5, weights=durations, method="inverted_cdf")), change[1]


def _detect_rate_change(times: np.ndarray, pauses: np.ndarray, tick_count: int) -> tuple[float, float] | None:
    """If the rate changes, return the step that covers the most time and the minimum step. Otherwise return None."""
    if 2 * tick_count < len(times) - 1:
        return _detect_coarse_clock_change(times, pauses)
    rows_per_tick = len(times) / tick_count
    block_size = min(_BLOCK_STEPS, max(4, len(times) // 12)) * (math.ceil(rows_per_tick) if rows_per_tick > 1.1 else 1)
    block_steps = []
    for first_row, steps in _iter_step_chunks(times):
        chunk_pauses = pauses[slice(*np.searchsorted(pauses, [first_row, first_row + len(steps)]))] - first_row
        active_steps = np.delete(steps, chunk_pauses) if len(chunk_pauses) else steps
        block_steps.append(_compute_block_means(active_steps, block_size))
    return _detect_multiscale_step_change(np.concatenate(block_steps))


def _convert_step_to_rate(step_seconds: float) -> float | None:
    """Return the rate with six significant digits, or None for a step of zero."""
    return float(f"{1 / step_seconds:.6g}") if step_seconds > 1e-15 else None


def _build_uniform_times(times: np.ndarray, segment_starts: tuple[int, ...], step: float) -> np.ndarray:
    """Return times that are exactly `step` apart, from the first time of each segment."""
    segments = [segment[0] + step * np.arange(len(segment)) for segment in np.split(times, segment_starts)]
    return np.maximum.accumulate(np.concatenate(segments))


def _measure_time_axis(axis: TimeAxis, metadata: TableMetadata, settings: ReadSettings) -> TimeAxis:
    times, clock = axis.times, axis.clock
    if times is None or clock is None or times[-1] == times[0]:
        return axis
    pauses = _find_pauses(times, clock, metadata, settings)
    axis = replace(axis, segment_starts=tuple((pauses + 1).tolist()))
    tick_count = int(np.count_nonzero(times[1:] != times[:-1])) - len(pauses)
    unit = clock.seconds_per_unit
    if unit is None or tick_count <= 0:
        return axis
    if metadata.rate and metadata.evenly_sampled:
        return replace(axis, times=_build_uniform_times(times, axis.segment_starts, 1 / (metadata.rate * unit)))
    if steps := _detect_rate_change(times, pauses, tick_count):
        rate, max_rate = (_convert_step_to_rate(step * unit) for step in steps)
        return replace(axis, rate=rate, max_rate=max_rate)
    return replace(axis, rate=_convert_step_to_rate(_compute_mean_step(times, pauses, tick_count) * unit))


def _apply_header_start(axis: TimeAxis, row_count: int, metadata: TableMetadata, settings: ReadSettings) -> TimeAxis:
    """Use the start time in the header to create timestamps, or as the origin of relative ones."""
    if metadata.start is None or axis.rate is None:
        return axis
    start, header_clock = metadata.start
    assert header_clock.seconds_per_unit
    if axis.times is None:
        times = start + np.arange(row_count) / (axis.rate * header_clock.seconds_per_unit)
        return replace(axis, times=times, clock=header_clock)
    clock = axis.clock
    if settings.time or clock is None or clock.kind != "number" or not clock.seconds_per_unit or header_clock.is_utc:
        return axis
    return replace(axis, origin=start - axis.times[0] * clock.seconds_per_unit * SECOND)


def may_have_finer_unit(axis: TimeAxis, rate: float) -> bool:
    """Return whether the clock's unit was inferred, and gives a rate so far below `rate` that it may be wrong."""
    is_inferred = axis.clock is not None and (axis.clock.is_unit_inferred or axis.clock.kind == "unix")
    return bool(is_inferred and axis.rate and rate > _MAX_RATE_MISMATCH * axis.rate)


def _contradicts_inferred_unit(axis: TimeAxis, stated_rate: float) -> bool:
    """Return whether `stated_rate` shows that the times have another unit. Otherwise it requests resampling."""
    if axis.rate and axis.clock and axis.clock.is_unit_inferred:
        ratio = axis.rate / stated_rate
        if any(abs(ratio / SECONDS_PER_UNIT[unit] - 1) < 0.1 for unit in ("min", "h", "d")):
            return True
    return may_have_finer_unit(axis, stated_rate)


def infer_time_axis[R: BaseRecording](recording: R, metadata: TableMetadata, settings: ReadSettings) -> R:
    """Return `recording` with its pauses and its rate, from its times, its header or `settings`, in that order."""
    axis = _measure_time_axis(recording.time_axis, metadata, settings)
    stated_rate = metadata.rate or settings.rate
    if stated_rate and (axis.rate is None or is_same_rate(axis.rate, stated_rate)):
        axis = replace(axis, rate=stated_rate, rate_is_stated=True)
    elif stated_rate and _contradicts_inferred_unit(axis, stated_rate):
        axis = replace(axis, rate=stated_rate, max_rate=None, clock=Clock("number", None))
    axis = _apply_header_start(axis, len(recording), metadata, settings)
    return recording if axis is recording.time_axis else replace(recording, time_axis=axis)


def convert_to_dates[R: BaseRecording](recording: R) -> R:
    """Convert elapsed times to dates if a header gave their origin. Sensors are joined first, on elapsed times."""
    axis = recording.time_axis
    if axis.origin is None or axis.times is None or not (axis.clock and axis.clock.seconds_per_unit):
        return recording
    times = axis.origin + axis.times * (axis.clock.seconds_per_unit * SECOND)
    return recording.with_time_axis(times=times, clock=Clock("date", "us"), origin=None)
