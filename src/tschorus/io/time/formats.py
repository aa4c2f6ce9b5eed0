"""Infers the format strings of dates and times, and parses them into microseconds."""

import re

import numpy as np
import polars as pl

from tschorus.data.clocks import SECOND
from tschorus.data.columns import split_words
from tschorus.io.formats.text import COMPACT_DATE_PATTERN, TIMESTAMP_PATTERN, is_timestamp

_TWO_FIELD_PATTERN = r"^(\d+):([0-5]\d(?:[.,]\d+)?)$"
_ELAPSED_PATTERN = r"^(?:(\d+) days?,? )?(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?)$"
_COMPACT_PATTERN = re.compile(rf"{COMPACT_DATE_PATTERN}(?P<separator>[T_ ]?)(?P<time>[0-2]\d[0-5]\d([0-5]\d)?)?")
HOURS_AND_MINUTES = "%H:%M"
MINUTES_AND_SECONDS = "%M:%S"
_ELAPSED_FORMAT = "%H:%M:%S%.f"
# The factor that turns a number in each format without separators into hhmmss.
COMPACT_TIME_SCALES = {"%H%M%S": 1, "%H%M%S%.f": 1, "%H%M%S.%f": 1, "%H%M%S%3f": 0.001, "%H%M": 100}


def get_first_nonempty(cells: pl.Series) -> str:
    if len(cells) and (first := cells.item(0)) is not None and (text := str(first).strip()):  # avoids iteration
        return text
    return next((str(cell).strip() for cell in cells if cell is not None and str(cell).strip()), "")


def looks_like_dates(cells: pl.Series) -> bool:
    """Return whether the first non-empty cell is a date or time in text form."""
    example = get_first_nonempty(cells) if cells.dtype == pl.String else ""
    return bool(example and (is_timestamp(example) or re.match(_TWO_FIELD_PATTERN, example)))


def has_date(time_format: str) -> bool:
    return bool(re.search(r"%-?[dejFDsc+]", time_format))


def has_offset(time_format: str) -> bool:
    return bool(re.search(r"%[#:]*z|%\+", time_format))


def is_in_utc(time_format: str) -> bool:
    return time_format == "%s" or bool(re.search(r"(?<!%)Z$|UTC$|GMT$", time_format))


def is_minutes_and_seconds(time_format: str) -> bool:
    return bool(re.fullmatch(r"%M:%S[.,]?(%\.?\d?f)?", time_format))


def _list_date_formats(date: str) -> list[str]:
    if date.isdigit():
        return ["%Y%m%d"]
    first, separator, middle, _, last = re.split(r"([-/. ]|, )", date, maxsplit=2)
    year = "%Y" if len(last) == 4 else "%y"
    if first.isalpha():
        return ["%B %d, %Y"]
    if len(first) == 4:
        return [separator.join(["%Y", "%m", "%d"])]
    day_first = separator.join(["%d", "%B" if middle.isalpha() else "%m", year])
    month_first = separator.join(["%m", "%d", year])
    return [day_first, month_first] if middle.isdigit() and separator != "." else [day_first]


def _build_time_of_day_format(match: re.Match[str]) -> str:
    hours = "%I" if match["meridiem"] else "%H"
    seconds = f"{match['mark']}%S{':%3f' if match['milliseconds'] else '%.f'}" if match["seconds"] else ""
    meridiem = re.sub(r"\w+", "%p", match["meridiem"] or "")
    offset = "%#z" if match["offset"] else ""
    return f"{hours}{match['mark']}%M{seconds}{meridiem}{match['zone']}{offset}"


def list_candidate_formats(example: str, column: str) -> list[str]:
    """Return every format that matches `example`. The name `column` may distinguish mm:ss from hh:mm."""
    if re.match(_TWO_FIELD_PATTERN, example):
        if re.search(r"h:m", column):
            return [HOURS_AND_MINUTES]
        return [MINUTES_AND_SECONDS] if re.search(r"m(in)?:s", column) else [HOURS_AND_MINUTES, MINUTES_AND_SECONDS]
    if re.match(_ELAPSED_PATTERN, example):
        return [_ELAPSED_FORMAT]
    compact = _COMPACT_PATTERN.fullmatch(example)
    if compact and (compact["time"] or "date" in split_words(column)):  # eight digits may also be a counter
        return [f"%Y%m%d{compact['separator']}{'%H%M%S'[: len(compact['time'] or '')]}"]
    match = TIMESTAMP_PATTERN.fullmatch(example)
    if not match or not example:
        return []
    date_formats = _list_date_formats(match["date"]) if match["date"] else [""]
    time_of_day_format = _build_time_of_day_format(match) if match["time"] else ""
    return [date_format + (match["separator"] or "") + time_of_day_format for date_format in date_formats]


def to_microseconds(cells: pl.Series) -> pl.Series:
    """Return durations, dates since 1970 or times of day since midnight, as float64 microseconds."""
    if cells.dtype == pl.Time:
        return cells.cast(pl.Int64) / 1000
    if cells.dtype == pl.Duration:
        return cells.dt.total_microseconds().cast(pl.Float64)
    return cells.dt.epoch("us").cast(pl.Float64)


def get_utc_offsets(cells: pl.Series) -> pl.Series | None:
    """Return each cell's UTC offset in microseconds, or None if the dtype has no time zone."""
    if not (isinstance(cells.dtype, pl.Datetime) and cells.dtype.time_zone):
        return None
    return (cells.dt.base_utc_offset() + cells.dt.dst_offset()).dt.total_microseconds()


def _parse_with_polars(text: pl.Series, time_format: str) -> pl.Series:
    if has_date(time_format):
        return to_microseconds(text.str.to_datetime(time_format, time_unit="us", strict=False, cache=False))
    return to_microseconds(text.str.to_time(time_format, strict=False, cache=False))


def decode_compact_times(numbers: np.ndarray) -> np.ndarray:
    """Return `numbers` of the form hhmmss as microseconds since midnight, with NaN for an invalid one."""
    hours, minutes, seconds = numbers // 10_000, numbers // 100 % 100, numbers % 100
    is_valid = (numbers >= 0) & (numbers <= 240_000) & (minutes < 60) & (seconds < 60)
    return np.where(is_valid, np.round((3600 * hours + 60 * minutes + seconds) * SECOND), np.nan)


def _parse_durations(text: pl.Series, pattern: str, unit_seconds: tuple[int, ...]) -> pl.Series:
    """Return the sum of the groups of `pattern` in microseconds. Polars parses neither 25:00:00 nor mm:ss."""
    fields = text.str.strip_chars().str.replace(r"(\d),", "${1}.").str.extract_groups(pattern).struct.unnest()
    *coarse_fields, seconds = fields.cast(pl.Float64)
    for field, factor in zip(coarse_fields, unit_seconds, strict=True):
        seconds += factor * field.fill_null(0)
    return (seconds * SECOND).round()


def parse_times(text: pl.Series, time_format: str) -> pl.Series:
    """Return `text` as microseconds, with null for a cell that does not match `time_format`."""
    if is_minutes_and_seconds(time_format):
        return _parse_durations(text, _TWO_FIELD_PATTERN, (60,))
    if scale := COMPACT_TIME_SCALES.get(time_format):  # leading zeros may be absent
        numbers = text.str.strip_chars().cast(pl.Float64, strict=False).to_numpy()
        return pl.Series(decode_compact_times(scale * numbers), nan_to_null=True)
    time_format = re.sub(r"[.,]%f", "%.f", time_format)  # accept strptime's notation for fractional seconds
    # Polars is much faster if the format states the number of fractional digits.
    fraction = re.search(r":\d\d\.(\d{3}|\d{6}|\d{9})\b", text[0] or "")
    times = _parse_with_polars(text, time_format.replace("%.f", f".%{len(fraction[1])}f" if fraction else ""))
    if not times.has_nulls():
        return times
    separator = "T" if "T%" in time_format else " "
    normalized = text.str.strip_chars().str.replace(r"(:\d\d),", "${1}.")
    normalized = normalized.str.replace(r"(\d)[T ](\d\d?:)", f"${{1}}{separator}${{2}}")
    if has_offset(time_format):
        normalized = normalized.str.replace("Z$", "+00:00")
    times = _parse_with_polars(normalized, time_format)
    if time_format == _ELAPSED_FORMAT and times.has_nulls():
        return times.fill_null(_parse_durations(text, _ELAPSED_PATTERN, (86_400, 3600, 60)))
    return times
