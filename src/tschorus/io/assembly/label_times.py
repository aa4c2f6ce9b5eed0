"""Loads the start and end times of a label table, and converts them to the rows of a recording.

Local times are never assumed to be UTC.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from tschorus.data.clocks import DAY, SECOND, Clock, TimeZone
from tschorus.data.columns import match_name, normalize_name
from tschorus.data.recordings import Recording
from tschorus.data.settings import UNIT_BY_NAME, ReadSettings
from tschorus.errors import InputError
from tschorus.io.assembly.label_columns import (
    ROW_UNITS,
    LabelColumns,
)
from tschorus.io.formats.table import Table
from tschorus.io.role_names import split_time_words
from tschorus.io.schema.columns import load_columns
from tschorus.io.schema.roles import Roles
from tschorus.io.time.formats import COMPACT_TIME_SCALES, decode_compact_times
from tschorus.io.time.parsing import AmbiguousTimeFormatError, TimeColumn, convert_spreadsheet_dates

_MIN_COVERED_FRACTION = 0.002  # seconds that are taken for milliseconds cover at most half of this
# Intervals fit a recording if the last one ends between these fractions of its length.
_MIN_PARTIAL_FRACTION = 0.2
_MAX_COVERED_FRACTION = 1.05
_MIN_UNIT_RATIO = 3
_TYPED_TIME_RESOLUTION = 1.0  # seconds


@dataclass(frozen=True)
class IntervalBounds:
    """The start and end times of a label table, on the table's clock."""

    times: np.ndarray  # (2, intervals)
    clock: Clock
    stated_unit: str | None  # in the name of the start column
    source: str
    zone: TimeZone | None  # from `time_zone`, for local times


def _get_local_zone(recording: Recording, bounds: IntervalBounds) -> TimeZone:
    """Return `time_zone`, or else the recording's zone. UTC does not count, as it says nothing about the location."""
    recording_zone = recording.clock.zone if recording.clock else None
    zone = bounds.zone or (recording_zone if recording_zone and any(recording_zone.offsets) else None)
    if zone is None:
        raise InputError(
            f"Of {bounds.source} and {recording.id}, one gives local times, and the other zoned or Unix times. "
            "Give the zone of the local times with `time_zone`, such as Europe/Berlin, +02:00 or UTC."
        )
    return zone


def _assign_dates(times_of_day: np.ndarray, first: float, last: float, recording: Recording, source: str) -> np.ndarray:
    """Return each interval as local datetimes, on the day on which it overlaps the span from `first` to `last`."""
    starts, ends = times_of_day
    crosses_midnight = last // DAY > first // DAY
    if crosses_midnight:
        ends = np.where(ends < starts, ends + DAY, ends)
    midnights = (np.floor((first - ends) / DAY) + 1) * DAY
    if (starts + midnights + DAY <= last).any():
        raise InputError(f"{source} gives times of day, which occur more than once in {recording.id}. Give dates too.")
    return np.stack([starts, ends]) + midnights


def _convert_to_recording_clock(recording: Recording, bounds: IntervalBounds) -> np.ndarray:
    """Return dates or times of day as microseconds on the recording's clock."""
    clock = recording.clock
    assert clock
    assert clock.seconds_per_unit
    assert bounds.clock.seconds_per_unit
    assert recording.times is not None
    times = bounds.times * (bounds.clock.seconds_per_unit * SECOND)
    zone = _get_local_zone(recording, bounds) if clock.is_utc != bounds.clock.is_utc else None
    if bounds.clock.kind == "time of day":
        span = recording.times[[0, -1]] * (clock.seconds_per_unit * SECOND)
        first, last = zone.to_local(span) if zone else span
        times = _assign_dates(times, first, last, recording, bounds.source)
    if zone is None:
        return times
    converted = (zone.to_utc if clock.is_utc else zone.to_local)(times.ravel()).reshape(times.shape)
    if np.isnan(converted).any():
        raise InputError(
            f"{bounds.source} has a local time that occurred twice, at the end of daylight saving time. "
            "Give its UTC offset too."
        )
    return converted


def _are_elapsed(as_times_of_day: np.ndarray, as_elapsed: np.ndarray, times: np.ndarray) -> bool:
    """Return whether intervals such as 00:01:30 overlap `times` only if they are counted from the first of them."""
    overlaps = (as_times_of_day[0] <= times[-1]) & (as_times_of_day[1] > times[0])
    return not overlaps.any() and as_elapsed.max() <= _MAX_COVERED_FRACTION * (times[-1] - times[0])


def _count_from_start(seconds: np.ndarray, recording: Recording) -> bool:
    """Return whether `seconds` cannot be on the clock of `recording`, because it has dates or later times of day."""
    assert recording.clock
    assert recording.times is not None
    is_earlier = recording.clock.kind == "time of day" and seconds.max(initial=0) * SECOND < recording.times[0]
    return recording.clock.is_absolute or bool(is_earlier)


def _infer_origin(seconds: np.ndarray, recording: Recording, unit: float, source: str) -> float:
    """Return the time from which intervals such as 01:30 count: the recording's first, or the zero of its clock."""
    assert recording.times is not None
    assert recording.clock
    first, last = recording.times[[0, -1]] * unit
    if first <= _TYPED_TIME_RESOLUTION:
        return 0
    start, end = seconds.min(), seconds.max()
    tolerance = _TYPED_TIME_RESOLUTION + (1 / recording.rate if recording.rate else 0)
    fits_duration = end <= last - first + tolerance
    if start < first - tolerance and (fits_duration or end <= first):
        return recording.times[0]
    fits_only_clock = not fits_duration and (start >= first - tolerance or end >= last - tolerance)
    if fits_only_clock or recording.clock.wrap_period:
        return 0
    raise InputError(
        f"The time column of {recording.id} starts at {first:g} s, so the times in {source} could count from its "
        "first row or from its zero. Write them as numbers in the unit of that column, which count from its zero."
    )


def _span_only_duration(bounds: np.ndarray, times: np.ndarray, unit: float) -> bool:
    """Return whether `bounds` run from zero to the duration of `times`, although these start clearly later."""
    tolerance = _TYPED_TIME_RESOLUTION / unit
    return bool(
        times[0] > 2 * tolerance and np.allclose([bounds.min(), bounds.max()], [0, np.ptp(times)], 0, tolerance)
    )


def find_other_unit(recording: Recording, bounds: IntervalBounds) -> str | None:
    """Return a unit in which numbers without a stated unit fit `recording`, if they do not fit in the default unit."""
    clock = recording.clock
    if bounds.clock.kind != "number" or bounds.clock.wrap_period or bounds.stated_unit:
        return None
    extent_by_unit: dict[str, float] = {"sample": len(recording)}
    if recording.rate:
        duration = len(recording) / recording.rate
        extent_by_unit |= {"s": duration, "ms": 1000 * duration}
    default_extent = extent_by_unit.get("s", len(recording))
    if recording.times is not None and clock and clock.seconds_per_unit and _count_from_start(bounds.times, recording):
        default_extent = (recording.times[-1] - recording.times[0]) * clock.seconds_per_unit
    elif clock and recording.times is not None:
        default_extent = recording.times[-1] * ((clock.seconds_per_unit or 1) if clock.kind != "number" else 1)
    last_start, last_end = bounds.times.max(axis=1)
    for unit, extent in extent_by_unit.items():
        covered_fraction = last_end / extent
        if extent > _MIN_UNIT_RATIO * default_extent and last_start > default_extent:
            is_fit = _MIN_PARTIAL_FRACTION <= covered_fraction <= _MAX_COVERED_FRACTION
        else:  # the default unit is also valid, for labels of only the beginning, so the end must match closely
            is_fit = _MIN_UNIT_RATIO * extent < default_extent and abs(covered_fraction - 1) < 0.01
        if is_fit:
            return unit
    return None


def find_row_bounds(recording: Recording, bounds: IntervalBounds) -> np.ndarray:
    """Return for each start and end the recording's first row that is not earlier."""

    def round_up(rows: np.ndarray, tolerance: float = 1e-6) -> np.ndarray:
        return np.ceil(rows - tolerance).clip(0, len(recording)).astype(int)

    clock, table_clock = recording.clock, bounds.clock
    if bounds.stated_unit in ROW_UNITS:
        return round_up(bounds.times, tolerance=0)
    if table_clock.is_absolute and not (clock and clock.is_absolute):
        raise InputError(
            f"{bounds.source} gives dates, but {recording.id} has none. Give seconds from its start instead."
        )
    seconds = bounds.times * (table_clock.seconds_per_unit or 1)
    if clock is None or recording.times is None:
        if bounds.stated_unit and not recording.rate:
            raise InputError(
                f"{bounds.source} gives times in {bounds.stated_unit}, but {recording.id} has no time column and no "
                "sampling rate. Give the rate with `rate`."
            )
        return round_up(seconds * recording.rate if recording.rate else bounds.times)

    unit = clock.seconds_per_unit
    is_sexagesimal = table_clock.kind == "time of day" or table_clock.wrap_period is not None
    if unit is None:
        if is_sexagesimal and recording.rate:
            return round_up(seconds * recording.rate)
        times, table_unit = (seconds, "s") if is_sexagesimal else (bounds.times, bounds.stated_unit)
        if table_unit and times.max() < _MIN_COVERED_FRACTION * np.ptp(recording.times):
            raise InputError(
                f"{bounds.source} gives times in {table_unit}, but the time column of {recording.id} has no "
                "unit, and appears to have another. Give its unit with `time_unit`."
            )
        if is_sexagesimal:
            times = times + _infer_origin(seconds, recording, 1, bounds.source)
    elif clock.kind != "number" and table_clock.kind != "number":
        times = _convert_to_recording_clock(recording, bounds) / (unit * SECOND)
        if (
            table_clock.kind == "time of day"
            and clock.is_absolute
            and _are_elapsed(times, seconds / unit, recording.times)
        ):
            times = recording.times[0] + seconds / unit
    elif _count_from_start(seconds, recording):
        times = recording.times[0] + seconds / unit
    elif clock.kind == "number" and is_sexagesimal:
        times = seconds / unit + _infer_origin(seconds, recording, unit, bounds.source)
    elif clock.kind == "time of day" or (bounds.stated_unit and table_clock.seconds_per_unit):
        times = seconds / unit
    else:
        times = bounds.times
    if unit and clock.kind == "number" and not is_sexagesimal and _span_only_duration(times, recording.times, unit):
        times = times + recording.times[0]
    return np.searchsorted(recording.times, times - 2 * np.spacing(np.abs(times)))


def _get_stated_unit(column: str) -> str | None:
    key = normalize_name(column)
    row_unit = next((unit for unit in ROW_UNITS if key.endswith(unit) or key.startswith(unit)), None)
    return row_unit or next((word for word in reversed(split_time_words(column)) if word in UNIT_BY_NAME), None)


def _convert_durations(durations: TimeColumn, starts: TimeColumn, column: str, source: str) -> np.ndarray:
    """Return `durations` in the unit of `starts`. Without a stated unit, they have that unit, or seconds for dates."""
    unit = None if durations.clock.is_unit_inferred else durations.clock.seconds_per_unit
    if unit is None and starts.clock.kind == "unix" and starts.clock.unit != "s":
        raise InputError(
            f"{source}: the column {column!r} has no unit. Give it with `label_columns='duration_s={column}'`, "
            f"or with `label_columns='duration_{starts.clock.unit}={column}'`."
        )
    if starts.clock.kind == "number" and (unit is None or starts.clock.unit is None or starts.clock.is_unit_inferred):
        return durations.times if durations.clock.kind == "number" else durations.times / SECOND
    return durations.times * (unit or 1) / (starts.clock.seconds_per_unit or 1)


def _is_near_any(dates: np.ndarray, recordings: list[Recording], margin: float = DAY) -> bool:
    """Return whether one of `recordings` is within `margin` of the span of `dates`. Both are in microseconds."""
    first_date, last_date = dates.min() - margin, dates.max() + margin
    for recording in recordings:
        assert recording.times is not None
        assert recording.clock
        first, last = recording.times[[0, -1]] * (recording.clock.seconds_per_unit or 1) * SECOND
        if first <= last_date and first_date <= last:
            return True
    return False


def load_bounds(
    table: Table, roles: Roles, names: LabelColumns, settings: ReadSettings, recordings: list[Recording]
) -> IntervalBounds:
    def load_times(name: str, time_format: str | None) -> TimeColumn:
        # `time_unit` describes the data, so it does not apply to this table.
        try:
            columns = load_columns(table, replace(roles, time=(name,)), ReadSettings(time_format=time_format))
        except InputError as error:
            error.args = (str(error).replace("with `time`.", "with `label_columns`."),)
            raise
        assert columns.time
        return columns.time

    assert names.start
    start, end = names.start, names.end or names.start
    # Either column may determine the format of both.
    time_format = None if settings.time_format in COMPACT_TIME_SCALES else settings.time_format
    for name in (start, end):
        with suppress(AmbiguousTimeFormatError):
            time_format = load_times(name, time_format).format or time_format
    starts = load_times(start, time_format)
    ends = load_times(end, time_format)
    has_dates = all(recording.clock and recording.clock.is_absolute for recording in recordings)
    date_columns = list(filter(None, (match_name(name, table.names) for name in ("start date", "date", "end date"))))
    if has_dates and date_columns and starts.clock.kind == ends.clock.kind == "time of day":
        start_days, end_days = (load_times(date_columns[index], settings.time_format) for index in (0, -1))
        if start_days.clock.kind == "date" and not (start_days.times % DAY).any():
            starts = replace(starts, times=start_days.times + starts.times, clock=start_days.clock)
            end_times = end_days.times + ends.times
            crosses_midnight = (end_times < starts.times) & (starts.times - end_times > DAY / 2)
            ends = replace(ends, times=end_times + DAY * crosses_midnight, clock=start_days.clock)
    unit_column = start
    if names.duration:
        durations = load_times(names.duration, time_format)
        ends = replace(ends, times=starts.times + _convert_durations(durations, starts, names.duration, table.source))
        if starts.clock.kind == "number" and durations.clock.kind == "number" and not _get_stated_unit(start):
            starts, unit_column = replace(starts, clock=durations.clock), names.duration
    clock = starts.clock if starts.clock.unit else ends.clock
    if starts.clock.kind != ends.clock.kind or starts.clock.is_utc != ends.clock.is_utc:
        raise InputError(
            f"{table.source}: {start!r} is {starts.clock}, but {end!r} is {ends.clock}. Use one format for both."
        )
    zone = TimeZone.from_name(settings.time_zone) if settings.time_zone else None
    times, stated_unit = np.stack([starts.times, ends.times]), _get_stated_unit(unit_column)
    may_be_serial = has_dates and clock.kind == "number" and not (stated_unit or names.duration)
    if may_be_serial and (dates := convert_spreadsheet_dates(times)) is not None and _is_near_any(dates, recordings):
        times, clock = dates, Clock("date", "us")
    elif clock.kind == "time of day" and times.max() > DAY:  # elapsed times, such as 25:00:00
        times, clock, stated_unit = times / SECOND, Clock("number", "s", wrap_period=np.inf), None
    elif clock.kind == "number" and not (stated_unit or names.duration or clock.wrap_period):
        decoded = decode_compact_times(times * COMPACT_TIME_SCALES.get(settings.time_format or "", 1))
        has_clock_times = all(each.clock and each.clock.kind == "time of day" for each in recordings)
        if has_clock_times and _is_near_any(decoded, recordings, 0) and not _is_near_any(times * SECOND, recordings, 0):
            times, clock = decoded, Clock("time of day", "us")
    return IntervalBounds(times, clock, stated_unit, table.source, zone)
