"""Detects numeric columns that are metadata and not signal: counters, clocks, device status, codes and label copies.

Each would leak the label, by letting a model separate classes by when or on whom they were recorded.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from tschorus.data.columns import MISSING, CategoricalColumn, find_change_points
from tschorus.data.recordings import BaseRecording, Recording, SensorRecording, strip_sensor_prefix
from tschorus.io.role_names import is_counter_name, is_measurement_name, is_waveform_name, matches_stem
from tschorus.io.schema.label_copies import ChannelSeries, classify_label_copy, find_label_run_starts

_MIN_ROW_COUNT = 8  # fewer rows can be monotone or constant by chance
_PREVIEW_ROW_COUNT = 64
_MAX_TREND_ROW_COUNT = 5_000
_SLOPE_TOLERANCE = 0.02
# The ratios between common time units.
_LOG_UNIT_RATIOS = np.log([1, 60, 1e3, 3600, 32768, 6e4, 86400, 1e6, 1e7, 8.64e7, 1e9])
_BATTERY_NAME = re.compile(r"battery|(?<![a-z])(v_?bat|batt|bat[\W_]*(m?v|volt\w*|level|pct|percent)?\W*$)")
_RADIO_NAME = re.compile(r"rssi|(signal|wifi).?strength|link.?quality|(?<![a-z])lqi")
_DIAGNOSTIC_NAME = re.compile(  # free memory, the logging rate, and the quality of a GPS fix
    r"free.?(mem|ram|heap)|(mem(ory)?|ram).?free|output.?(hz|rate)|accuracy|satellites"
    r"|(?<![a-z])(heap|[hvp]dop|(num)?sats|siv|fix.?type)(?![a-z])"
)
_BATTERY_TEST_NAME = re.compile(r"current|capacity|impedance|(?<![a-z])(i|ma|amps?|amperes?|cell)(?![a-z])")
_MAX_STATUS_COLUMN_COUNT = 2  # of one kind; more are the subject of the recording, as with the RSSI of several beacons
_MIN_WAVEFORM_RATE = 10  # Hz


@dataclass(frozen=True)
class _Trend:
    """Statistics of a nearly monotone channel in one recording."""

    first: float
    last: float
    is_integer: bool  # all steps are integers
    has_constant_step: bool  # for at least three quarters of the steps
    is_linear: bool
    slope_per_row: float
    slope_per_time: float | None  # per unit of the recording's clock


def _fit_trend(recording: BaseRecording, values: np.ndarray) -> _Trend | None:
    """Return None unless the channel is nearly monotone. A counter may skip lost packets, and may wrap around."""
    preview = np.diff(values[:_PREVIEW_ROW_COUNT])
    if min(np.count_nonzero(preview > 0), np.count_nonzero(preview < 0)) > len(preview) / 4:
        return None
    values = values[:_MAX_TREND_ROW_COUNT]
    steps = np.diff(values)
    nonzero_steps = steps[np.isfinite(steps) & (steps != 0)]
    if len(nonzero_steps) < 3:
        return None
    median_step = float(np.median(nonzero_steps))
    reversals = np.abs(nonzero_steps[nonzero_steps * median_step <= 0])
    small_reversal_count = np.count_nonzero(reversals < 3 * abs(median_step))  # a large one may be a wrap-around
    if len(reversals) > len(nonzero_steps) / 4 or small_reversal_count > len(nonzero_steps) / 50:
        return None

    is_inlier = np.isfinite(steps) & (steps * median_step >= 0)
    is_inlier[[row - 1 for row in recording.segment_starts if row < len(values)]] = False
    if not steps[is_inlier].any():
        return None
    unwrapped = steps[is_inlier].cumsum()
    total = unwrapped[-1]
    has_constant_step = bool(np.mean(np.abs(steps - median_step) <= 1e-3 * abs(median_step)) >= 0.75)
    if recording.times is None:
        elapsed = np.arange(1.0, len(unwrapped) + 1)
    else:
        elapsed = np.diff(recording.times[: len(values)])[is_inlier].cumsum()
    max_residual = np.abs(unwrapped - elapsed * (total / (elapsed[-1] or 1))).max()
    return _Trend(
        first=float(values[0]),
        last=float(values[-1]),
        is_integer=not (nonzero_steps % 1).any(),
        has_constant_step=has_constant_step,
        is_linear=len(nonzero_steps) >= 10 and max_residual <= max(2 * abs(median_step), abs(total) / 200),
        slope_per_row=median_step if has_constant_step else total / len(unwrapped),
        slope_per_time=total / elapsed[-1] if recording.times is not None and elapsed[-1] else None,
    )


def _has_clock_slope(trend: _Trend) -> bool:
    """Return whether the slope against the time column is a ratio of two time units."""
    slope = trend.slope_per_time
    if not (slope and slope > 0 and (trend.is_linear or trend.has_constant_step)):
        return False
    return bool(np.abs(abs(np.log(slope)) - _LOG_UNIT_RATIOS).min() < _SLOPE_TOLERANCE / 2)


def _are_equal_slopes(slopes: list[float | None]) -> bool:
    known = np.array([slope for slope in slopes if slope is not None])
    return len(known) == len(slopes) and bool(np.ptp(known) <= _SLOPE_TOLERANCE * np.abs(known).max())


def _have_disjoint_ranges(trends: list[_Trend]) -> bool:
    """Return whether three or more recordings cover disjoint value ranges, as with a counter that is never reset."""
    ranges = sorted(sorted([trend.first, trend.last]) for trend in trends)
    return len(ranges) > 2 and all(earlier[1] <= later[0] for earlier, later in pairwise(ranges))


def _fit_trends(series: ChannelSeries) -> list[_Trend]:
    """Return a trend per recording of sufficient length, or an empty list if any of them has no trend."""
    usable = [(recording, values) for recording, values in series if len(values) >= _MIN_ROW_COUNT // 2]
    if sum(len(values) for _, values in usable) < _MIN_ROW_COUNT:
        return []
    trends = []
    for recording, values in usable:
        trend = _fit_trend(recording, values)
        if trend is None:
            return []
        trends.append(trend)
    return trends


def _classify_counter(name: str, series: ChannelSeries) -> str | None:
    """Return the kind of counter or clock, or None. A sensor's ramp has noise, or another slope in each recording."""
    trends = _fit_trends(series)
    if not trends:
        return None
    are_integers = all(trend.is_integer for trend in trends)
    if are_integers and is_counter_name(name):
        return "a counter"
    if is_measurement_name(name):  # kept, unless it is a row index that continues across recordings
        counts_rows = are_integers and all(trend.has_constant_step and trend.slope_per_row == 1 for trend in trends)
        return "a counter" if counts_rows and len({trend.first for trend in trends}) > 1 else None
    if all(map(_has_clock_slope, trends)):
        return "a second clock"
    row_slopes: list[float | None] = [trend.slope_per_row for trend in trends]
    has_one_slope = _are_equal_slopes(row_slopes) or _are_equal_slopes([trend.slope_per_time for trend in trends])
    is_regular = all(trend.has_constant_step or trend.is_linear for trend in trends)
    if are_integers and ((is_regular and has_one_slope) or _have_disjoint_ranges(trends)):
        return "a counter"
    is_only_clock = all(
        trend.has_constant_step and trend.slope_per_time is None and trend.slope_per_row > 0 for trend in trends
    )
    return "a clock" if is_only_clock and has_one_slope else None


def _is_day_counter(name: str, series: ChannelSeries) -> bool:
    """Return whether the channel numbers days or epochs, which may change too seldom for a trend."""
    is_named = matches_stem(name, ("day", "epoch")) and any(values[0] < values[-1] for _, values in series)
    return is_named and all((np.diff(values) >= 0).all() for _, values in series)


def _is_constant_within_label_runs(recording: BaseRecording, values: np.ndarray, tolerance: int) -> bool:
    valid_rows = np.flatnonzero(~np.isnan(values))
    changes = find_change_points(values[valid_rows])
    if not len(changes):
        return True
    run_starts = find_label_run_starts(recording.select_rows(slice(0, len(values))))
    runs_before = np.searchsorted(run_starts, valid_rows[changes - 1] - tolerance, side="right")
    runs_after = np.searchsorted(run_starts, valid_rows[changes] + tolerance, side="right")
    return bool((runs_after > runs_before).all()) and 2 * len(run_starts) <= len(values)


def _classify_code(name: str, series: ChannelSeries, tolerance: int) -> str | None:
    """Return the kind of code, or None. Unlike a switch, a code changes only with the label or the recording."""
    if sum(len(values) for _, values in series) < max(2 * _MIN_ROW_COUNT, 4 * len(series)) or name in ("x", "y", "z"):
        return None
    for row_count in (_PREVIEW_ROW_COUNT, _MAX_TREND_ROW_COUNT, None):  # short prefixes reject most channels quickly
        if not all(
            _is_constant_within_label_runs(recording, values[:row_count], tolerance) for recording, values in series
        ):
            return None
    levels = [np.unique(values[~np.isnan(values)]) for _, values in series]
    if len(np.unique(np.concatenate(levels))) <= 1:  # a constant channel leaks nothing
        return None
    return "constant within each recording" if max(map(len, levels)) == 1 else "changes only with the label"


def _find_status_channels(column_by_channel: dict[str, str], rate: float) -> set[str]:
    """Return the channels that report the state of the device, such as its battery, if the data is about another thing.

    That is the case beside a motion sensor or a biosignal. For a battery, a high `rate` is evidence too.
    """

    def find_channels(pattern: re.Pattern[str]) -> set[str]:
        matches = filter(None, map(pattern.search, column_by_channel))
        return {match.string for match in matches if not is_waveform_name(match.string[match.end() :])}

    def are_few(channels: set[str]) -> bool:
        return len({column_by_channel[name] for name in channels}) <= _MAX_STATUS_COLUMN_COUNT

    battery, radio, diagnostics = map(find_channels, (_BATTERY_NAME, _RADIO_NAME, _DIAGNOSTIC_NAME))
    others = column_by_channel.keys() - battery - radio - diagnostics
    has_waveform = any(is_waveform_name(name) or is_waveform_name(column_by_channel[name]) for name in others)
    is_fast = rate >= _MIN_WAVEFORM_RATE and any("temp" not in name for name in others)
    is_battery_test = any(map(_BATTERY_TEST_NAME.search, battery if has_waveform else column_by_channel))
    status = battery if (has_waveform or is_fast) and are_few(battery) and not is_battery_test else set()
    return status | diagnostics | (radio if are_few(radio) else set()) if has_waveform else status


def encode_numeric_column(values: np.ndarray) -> CategoricalColumn:
    """Return `values` as a categorical column of text, with NaN as missing."""
    distinct, codes = np.unique(values, return_inverse=True)
    return CategoricalColumn(
        np.array([f"{value:.15g}" for value in distinct]), np.where(np.isnan(values), MISSING, codes)
    )


def _drop_channels[R: (SensorRecording, Recording)](
    recording: R, dropped: Collection[str], codes: Collection[str]
) -> R:
    """Remove the `dropped` channels. Those in `codes` become code columns."""
    kept = [name for name in recording.channels if name not in dropped]
    new_columns = {
        strip_sensor_prefix(name, recording.sensor): encode_numeric_column(values)
        for name, values in zip(recording.channels, recording.values, strict=True)
        if name in codes
    }
    return replace(recording.select_channels(kept), code_columns=recording.code_columns | new_columns)


def drop_metadata_columns[R: (SensorRecording, Recording)](
    recordings: list[R], is_requested: Callable[[str], bool], label_tolerance: int = 0
) -> tuple[list[R], dict[str, str]]:
    """Return `recordings` without metadata channels, and the reason for each. Requested channels are kept.

    `label_tolerance` is the error of label boundaries in rows, which is nonzero for labels aligned by time.
    """
    series_by_channel: dict[str, ChannelSeries] = defaultdict(list)
    column_by_channel: dict[str, str] = {}
    for recording in recordings:
        for name, values in zip(recording.channels, recording.values, strict=False):
            series_by_channel[name].append((recording, values))
            if name not in column_by_channel:
                column_by_channel[name] = strip_sensor_prefix(name, recording.sensor)
    status_channels = _find_status_channels(column_by_channel, max(recording.rate or 0 for recording in recordings))
    other_reasons = {}
    code_reasons = {}
    for name, series in series_by_channel.items():
        if is_requested(name):
            continue
        column = column_by_channel[name]
        if all(np.isnan(values[0]) and np.isnan(values).all() for _, values in series):
            other_reasons[name] = "empty"
        elif name in status_channels:
            other_reasons[name] = "device status"
        elif reason := _classify_counter(column, series):
            other_reasons[name] = reason
        elif reason := _classify_code(column, series, label_tolerance):
            code_reasons[name] = reason
        elif _is_day_counter(column, series):
            other_reasons[name] = "a counter"
        elif reason := classify_label_copy(column, series, label_tolerance):
            other_reasons[name] = reason
    reasons = other_reasons | code_reasons
    if not reasons or len(reasons) == len(series_by_channel):  # if no channel would remain, they are the signal
        return recordings, {}
    remaining = [_drop_channels(recording, reasons, code_reasons) for recording in recordings]
    # A sensor without channels may still contribute its labels.
    return [
        recording
        for recording in remaining
        if recording.channels or (recording.labels is not None and recording.sensor is not None)
    ], reasons
