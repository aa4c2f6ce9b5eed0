"""Detects a time that is split over several columns, such as year, month, day and hour, and combines their values."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile

import numpy as np
import polars as pl

from tschorus.data.clocks import DAY, HOUR, SECOND
from tschorus.data.columns import normalize_name, split_words
from tschorus.io.formats.table import Table
from tschorus.io.formats.text import COMPACT_DATE_PATTERN, TIMESTAMP_PATTERN, is_number
from tschorus.io.time.formats import get_first_nonempty

TEXT_FIELDS = ("timestamp", "date", "time of day")
# The name pattern, minimum and maximum of each numeric field. "mm" is the month if a year precedes it.
_NUMERIC_FIELDS = {
    "year": (r"y{2,4}|yr|year|jahr", 1900, 2200),
    "month": (r"mm|mo|mon|month|monat", 1, 12),
    "day": (r"dd|dy|day|tag", 1, 31),
    "day of year": (r"doy|dayofyear|yday|jday|julianday|day", 1, 366),
    "hour": (r"hh?|hr|hours?|stunde", 0, 24),
    "minute": (r"mm?|mi|mn|mins?|minutes?", 0, 59),
    "second": (r"ss?|secs?|seconds?|sekunde", 0, 61),
    "seconds": (r"(.*stamp|time)?(s|secs?|seconds)|(unix)?time(stamp)?|epoch", 0, 5e9),
    "ms": (r"ms|msecs?|millis|milliseconds?", 0, 1e3),
    "us": (r"(.*stamp|time)?([uµμ]s|[uµμ]secs?|micros|microseconds?)", 0, 1e6),
    "ns": (r"(.*stamp|time)?(ns|nsecs?|nanos|nanosecs?|nanoseconds?)", 0, 1e9),
}
_FIELD_NAME = re.compile("|".join(pattern for field, (pattern, *_) in _NUMERIC_FIELDS.items() if field != "seconds"))
_FRACTIONS = ("ms", "us", "ns")
# The fields that may follow each field, in order of preference. The key None has the fields that may come first.
_NEXT_FIELDS: dict[str | None, tuple[str, ...]] = {
    None: ("date", "year", "timestamp", "time of day", "day", "hour", "minute", "seconds"),
    "year": ("month", "day of year"),
    "month": ("day",),
    **dict.fromkeys(("date", "day", "day of year"), ("time of day", "hour")),
    "hour": ("minute",),
    "minute": ("second",),
    **dict.fromkeys(("timestamp", "time of day", "second", "seconds"), _FRACTIONS),
}
_MICROSECONDS = {
    "hour": HOUR,
    "minute": 60 * SECOND,
    "second": SECOND,
    "seconds": SECOND,
    "ms": 1e3,
    "us": 1,
    "ns": 1e-3,
}
_MIN_ROW_COUNT = 16  # for evidence from values alone


def combine_fields(numbers: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the sum of numeric fields in microseconds, since 1970 if there is a year. Invalid rows are NaN."""
    times = np.zeros(len(next(iter(numbers.values()))))
    for field, values in numbers.items():
        _, minimum, maximum = _NUMERIC_FIELDS[field]
        times[~((minimum <= values) & (values <= maximum))] = np.nan
        if field in ("day", "day of year"):
            times += (values - 1) * DAY
        elif field in _MICROSECONDS:
            times += values * _MICROSECONDS[field]
    if "year" in numbers:
        months = np.where(np.isnan(times), 0, 12 * (numbers["year"] - 1970) + numbers.get("month", 1) - 1)
        times += months.astype(int).astype("datetime64[M]").astype("datetime64[us]").astype(float)
    return times


def _classify_text_column(cells: pl.Series) -> str | None:
    """Return the one of `TEXT_FIELDS` that the column holds, or None."""
    if not (cells.dtype == pl.String or cells.dtype.is_integer() or cells.dtype in (pl.Date, pl.Time, pl.Datetime)):
        return None
    example = get_first_nonempty(cells)
    if "date" in split_words(cells.name) and re.fullmatch(COMPACT_DATE_PATTERN, example):
        return "date"
    if normalize_name(cells.name) == "time" and re.fullmatch(r"[0-2]\d\.[0-5]\d\.[0-5]\d", example):
        return "time of day"
    if not example or not (match := TIMESTAMP_PATTERN.fullmatch(example)):
        return None
    if not match["date"]:
        return "time of day" if match["time"] else None
    is_midnight = not match["time"] or cells.cast(pl.String).str.contains(r"[ T]00:00:00[.0]*$").all()
    return "date" if is_midnight else "timestamp"


def _parse_field(table: Table, name: str, field: str) -> np.ndarray | None:
    """Return the column's sample if it is within the range of `field`. Only the finest fields may have decimals."""
    if not table.is_numeric_column(name):
        return None
    values = table.parse_numbers(table.sample[name])[0].drop_nulls().to_numpy()
    _, minimum, maximum = _NUMERIC_FIELDS[field]
    is_valid = (minimum <= values) & (values <= maximum) & ((values % 1 == 0) | (field in ("second", *_FRACTIONS)))
    # One invalid cell, as in a row of totals, is reported later with its line.
    tolerance = int(bool(table.header) and len(values) >= _MIN_ROW_COUNT)
    return values if len(values) and np.count_nonzero(~is_valid) <= tolerance else None


def _is_ordered(table: Table, fields: dict[str, str]) -> bool:
    """Return whether the numeric `fields` rarely decrease, except where a coarser text field changes."""
    numeric_fields = {field: name for field, name in fields.items() if field not in TEXT_FIELDS}
    numbers = {field: table.parse_numbers(table.sample[name])[0].to_numpy() for field, name in numeric_fields.items()}
    steps = np.diff(combine_fields(numbers))
    for name in [name for field, name in fields.items() if field in TEXT_FIELDS]:
        steps[np.diff(table.sample[name].rle_id().to_numpy()) != 0] = np.nan
    return bool(np.count_nonzero(steps < 0) <= np.count_nonzero(steps > 0) / 10)


def _find_named_fields(table: Table, candidates: Sequence[str]) -> dict[str, str]:
    text_names = [name for name in candidates[:64] if name not in table.leading_numbers or "date" in name]
    text_fields = {name: _classify_text_column(table.sample[name]) for name in text_names}
    numeric_names = [name for name in candidates if _FIELD_NAME.fullmatch(normalize_name(name))]
    if not numeric_names and sum(map(bool, text_fields.values())) < 2:
        return {}

    def find_column(field: str, fields: dict[str, str]) -> str | None:
        if field in TEXT_FIELDS:
            names = [name for name, text_field in text_fields.items() if text_field == field]
            return min(names, key=lambda name: normalize_name(name) not in ("date", "time"), default=None)
        names = [name for name in candidates if re.fullmatch(_NUMERIC_FIELDS[field][0], normalize_name(name))]
        unused = (name for name in names if name not in fields.values())
        return next((name for name in unused if _parse_field(table, name, field) is not None), None)

    for first_field in _NEXT_FIELDS[None]:
        fields: dict[str, str] = {}
        options: tuple[str, ...] = (first_field,)
        while match := next(((field, name) for field in options if (name := find_column(field, fields))), None):
            fields[match[0]] = match[1]
            options = _NEXT_FIELDS.get(match[0], ())
        if fields and list(fields)[-1] in _FRACTIONS:
            seconds = table.sample[list(fields.values())[-2]].cast(pl.String)
            if seconds.str.contains(r"[.,]\d*[1-9]\d*\D*$").any() or not _is_ordered(table, fields):
                fields.popitem()
        # Short names, such as "h" and "m", are also used for measurements.
        has_short_names = first_field != "year" and any(len(name) < 3 for name in fields.values())
        is_day_of_month = first_field == "day" and find_column("month", {}) is not None
        needs_order = has_short_names and not set(fields) <= set(TEXT_FIELDS)
        if len(fields) > 1 and not is_day_of_month and (not needs_order or _is_ordered(table, fields)):
            return fields
    return {}


def _find_unnamed_fields(table: Table, candidates: Sequence[str]) -> dict[str, str]:
    """Return the leading columns of a headerless table if their values count like a calendar or a time of day."""
    time_of_day = ("hour", "minute", "second")
    for pattern in (("year", "month", "day", *time_of_day), time_of_day):
        pairs = zip(pattern, candidates[:-1], strict=False)
        fields = dict(takewhile(lambda pair: _parse_field(table, pair[1], pair[0]) is not None, pairs))
        if len(fields) == len(pattern) < len(candidates) - 1:
            name = candidates[len(fields)]
            fraction = next((field for field in _FRACTIONS if _parse_field(table, name, field) is not None), None)
            is_counting = fraction and 2 * table.sample[name].n_unique() > min(20, len(table.sample))
            if fraction and is_counting and _is_ordered(table, fields | {fraction: name}):
                fields[fraction] = name
        while len(fields) >= 3 and not _is_ordered(table, fields):
            fields.popitem()
        if len(fields) >= 3 and _has_carry_or_fraction(table, fields):
            return fields
    return {}


def _has_carry_or_fraction(table: Table, fields: dict[str, str]) -> bool:
    """Return whether the fields differ from constant codes beside a counter, such as subject, trial and step."""
    finest_field = next(reversed(fields))
    finest = table.parse_numbers(table.sample[fields[finest_field]])[0].to_numpy()
    if "year" in fields:
        return table.sample.n_unique(list(fields.values())) > 1
    if finest_field in _FRACTIONS:
        return bool(np.nanmedian(np.diff(finest)) > 1)
    return bool((finest % 1).any() and np.ptp(finest) > 0) or (finest.max() > 50 and (np.diff(finest) < 0).any())


def find_time_fields(table: Table, candidates: Sequence[str]) -> dict[str, str]:
    """Return the column of each field, from the coarsest to the finest, or nothing if the time is not split."""
    if fields := _find_named_fields(table, candidates):
        return fields
    if table.header or len(table.sample) < _MIN_ROW_COUNT:
        return {}
    leading = list(takewhile(lambda name: is_number(str(table.sample[name][0])), candidates[:8]))
    return _find_unnamed_fields(table, leading) if len(leading) > 3 else {}
