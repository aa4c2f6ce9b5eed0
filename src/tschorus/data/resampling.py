"""Resamples recordings to another rate or time grid, with an anti-aliasing filter and never across a pause."""

import math
from collections import Counter
from dataclasses import replace
from fractions import Fraction
from statistics import median_low

import numpy as np

from tschorus._utils import limits
from tschorus.data.cases import interpolate_missing_in_place
from tschorus.data.columns import MISSING, CategoricalColumn, format_list
from tschorus.data.dataset import RATE_TOLERANCE, is_same_rate
from tschorus.data.recordings import Recording

_MAX_HOLD_STEPS = 10  # a longer interval between samples is a gap


def find_nearest_rows(times: np.ndarray, query_times: np.ndarray) -> np.ndarray:
    """Return for each query time the index of the nearest of the sorted `times`."""
    return np.searchsorted(times[:-1] + np.diff(times) / 2, query_times)


def find_preceding_rows(times: np.ndarray, query_times: np.ndarray, tolerance: float) -> np.ndarray:
    """Return for each query time the index of the last time at most `tolerance` after it, or -1."""
    return np.searchsorted(times, query_times + tolerance, side="right") - 1


def resample_labels(
    labels: CategoricalColumn, times: np.ndarray, step: float, grid: np.ndarray, grid_step: float
) -> CategoricalColumn:
    """Return `labels` at the times of `grid`. `step` and `grid_step` are the two sampling intervals.

    A label holds until the next sample, but not across a gap. An isolated label between two grid points goes to the
    preceding one, so sparse targets survive downsampling and stay in their window.
    """
    tolerance = min(step, grid_step) / 100
    rows = find_preceding_rows(times, grid, tolerance)
    intervals = np.diff(times, append=np.inf)
    durations = np.where(intervals <= _MAX_HOLD_STEPS * step, np.inf, step - tolerance)
    codes = np.where((rows >= 0) & (grid - times[rows] < durations[rows]), labels.codes[rows], MISSING)
    labelled_rows = np.flatnonzero(labels.codes != MISSING)
    grid_rows = find_preceding_rows(grid, times[labelled_rows], tolerance)
    is_lost = (grid_rows >= 0) & (codes[grid_rows] == MISSING) & (times[labelled_rows] - grid[grid_rows] < grid_step)
    codes[grid_rows[is_lost]] = labels.codes[labelled_rows[is_lost]]
    return replace(labels, codes=codes)


def _resample_polyphase(values: np.ndarray, up: int, down: int) -> np.ndarray:
    """Return uniformly sampled `(channels, time)` values at `up / down` times their rate. NaN stays NaN."""
    from scipy.signal import resample_poly

    filled = values.astype(np.float64)
    interpolate_missing_in_place(filled)
    # The filter's gain has ripple. Dividing by it preserves the DC level, and each output depends only on local inputs.
    gain = resample_poly(np.ones(values.shape[1]), up, down, padtype="edge")
    offset = filled[:, :1]  # subtracted so that a constant channel stays exactly constant
    result = resample_poly(filled - offset, up, down, axis=1, padtype="edge") / gain + offset
    rows = np.minimum(np.arange(result.shape[1]) * down / up, values.shape[1] - 1)
    result[np.isnan(values[:, rows.round().astype(int)])] = np.nan
    return result


def spread_duplicate_times(times: np.ndarray, step: float) -> np.ndarray:
    """Return strictly increasing times. Rows that share a timestamp, as in one packet, are spaced evenly after it."""
    anchors = np.flatnonzero(np.diff(times, prepend=-np.inf) > step / 5)
    rows = np.arange(len(times))
    rows_after_last_anchor = np.maximum(rows - anchors[-1], 0)
    return np.interp(rows, anchors, times[anchors]) + step * rows_after_last_anchor


def _interpolate(values: np.ndarray, times: np.ndarray, query_times: np.ndarray) -> np.ndarray:
    """Interpolate with PCHIP, which attenuates less than linear interpolation and never overshoots. Hold the ends."""
    from scipy.interpolate import PchipInterpolator

    def evaluate_pchip(series: np.ndarray, knots: np.ndarray) -> np.ndarray:
        if len(knots) == 1:
            return np.repeat(series, len(query_times), axis=-1)
        with np.errstate(over="ignore"):
            return PchipInterpolator(knots, series, axis=-1)(query_times.clip(knots[0], knots[-1]))

    is_missing = np.isnan(values)
    if not is_missing.any():
        return evaluate_pchip(values, times)
    result = np.full((len(values), len(query_times)), np.nan)
    for channel, is_valid in enumerate(~is_missing):
        if is_valid.any():
            result[channel] = evaluate_pchip(values[channel, is_valid], times[is_valid])
    result[is_missing[:, find_nearest_rows(times, query_times)]] = np.nan
    return result


def resample_to_grid(
    values: np.ndarray, times: np.ndarray, source_step: float, grid: np.ndarray, grid_step: float
) -> np.ndarray:
    """Return the values of one segment at the times of the uniform `grid`.

    If `source_step` is shorter than `grid_step`, interpolate onto an equally fine grid first, and then decimate.
    """
    factor = math.ceil(grid_step / source_step / (1 + RATE_TOLERANCE))
    if factor <= 1:
        return _interpolate(values, times, grid)
    limits.INPUT_VALUES.check(len(grid) * factor * len(values), "Resampling")
    fine_grid = grid[0] + np.arange((len(grid) - 1) * factor + 1) * (grid_step / factor)
    return _resample_polyphase(_interpolate(values, times, fine_grid), 1, factor)


def build_uniform_grid(first: float, last: float, step: float) -> np.ndarray:
    """Return the times from `first` to `last` inclusive, `step` apart."""
    tolerance = 1e-3  # in steps; measured rates have six significant digits
    return first + step * np.arange(math.floor((last - first) / step + tolerance) + 1)


def round_like(reference_times: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Round `times` if all `reference_times` are integers, so that Unix milliseconds stay integers."""
    return times if (reference_times % 1).any() else times.round()


def _resample_by_timestamps(recording: Recording, start: int, end: int, rate: float) -> tuple[np.ndarray, np.ndarray]:
    """Resample a segment whose rate varies. Return its values, and the fractional source row of each sample."""
    assert recording.times is not None
    assert recording.clock
    assert recording.clock.seconds_per_unit
    assert recording.max_rate
    source_step = 1 / (recording.max_rate * recording.clock.seconds_per_unit)
    grid_step = 1 / (rate * recording.clock.seconds_per_unit)
    times = spread_duplicate_times(recording.times[start:end] - recording.times[start], source_step)
    grid = build_uniform_grid(0, times[-1], grid_step)
    values = resample_to_grid(recording.values[:, start:end], times, source_step, grid, grid_step)
    return values, np.interp(grid, times, np.arange(start, end))


def compute_rate_ratio(recording: Recording, rate: float) -> tuple[int, int]:
    """Return small integers `up` and `down` whose ratio approximates `rate / recording.rate`."""
    assert recording.rate is not None
    ratio = rate / recording.rate
    larger, smaller = Fraction(max(ratio, 1 / ratio)).limit_denominator(200).as_integer_ratio()
    limits.RATE_RATIO.check(larger / smaller, f"{recording.id}, from {recording.rate:.4g} to {rate:.4g} Hz")
    return (larger, smaller) if ratio > 1 else (smaller, larger)


def _resample_by_ratio(recording: Recording, start: int, end: int, rate: float) -> tuple[np.ndarray, np.ndarray]:
    """Resample a segment with a constant rate. Return its values, and the fractional source row of each sample."""
    up, down = compute_rate_ratio(recording, rate)
    values = _resample_polyphase(recording.values[:, start:end], up, down)
    return values, np.minimum(start + np.arange(values.shape[1]) * down / up, end - 1)


def resample_recording(recording: Recording, rate: float) -> Recording:
    """Return `recording` at `rate` Hz. Each segment is resampled separately."""
    assert recording.rate is not None
    value_count = recording.values.size * rate / recording.rate
    limits.INPUT_VALUES.check(value_count, f"{recording.id}, resampled to {rate:.4g} Hz")
    resample_segment = _resample_by_timestamps if recording.max_rate else _resample_by_ratio
    segments = [resample_segment(recording, start, end, rate) for start, end in recording.segments]
    values = np.hstack([values for values, _ in segments])
    rows = np.concatenate([rows for _, rows in segments])
    times = recording.times
    if times is not None:
        times = round_like(times, np.interp(rows, np.arange(len(times)), times))
    segment_starts = np.cumsum([len(rows) for _, rows in segments[:-1]], dtype=int)
    result = recording.select_rows(rows.round().astype(int), values)
    if recording.labels is not None:
        grid_step = (recording.max_rate or recording.rate) / rate
        labels = resample_labels(recording.labels, np.arange(len(recording)), 1, rows, grid_step)
        result = replace(result, labels=labels)
    return result.with_time_axis(times=times, rate=rate, max_rate=None, segment_starts=tuple(segment_starts.tolist()))


def compute_median_rate(recordings: list[Recording]) -> float | None:
    """Return the lower median of the known rates, or None if no rate is known."""
    rates = [recording.rate for recording in recordings if recording.rate]
    return median_low(rates) if rates else None


def needs_resampling(recording: Recording, rate: float) -> bool:
    """Return whether the recording's rate is known, and varies or differs from `rate`."""
    return recording.rate is not None and (recording.max_rate is not None or not is_same_rate(recording.rate, rate))


def resample_recordings(recordings: list[Recording], rate: float, rate_name: str) -> tuple[list[Recording], list[str]]:
    """Return `recordings` at `rate`, and notes on the resampled ones, in which the rate is called `rate_name`."""
    mismatched = [recording for recording in recordings if needs_resampling(recording, rate)]
    constant_rates = Counter(f"{recording.rate:.4g}" for recording in mismatched if not recording.max_rate)
    variable_rate_ids = [recording.id for recording in mismatched if recording.max_rate]
    notes = []
    if constant_rates:
        notes.append(
            f"Resampled {constant_rates.total():,} recording(s) from {format_list(constant_rates)} Hz "
            f"to {rate_name} of {rate:.4g} Hz."
        )
    if variable_rate_ids:
        notes.append(
            f"The rate changes within {format_list(variable_rate_ids)}. Resampled by timestamps to {rate:.4g} Hz."
        )
    return [
        resample_recording(recording, rate) if needs_resampling(recording, rate) else recording
        for recording in recordings
    ], notes
