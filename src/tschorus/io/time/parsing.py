"""Parses a time column into numbers, and infers the `Clock` that gives their unit, origin and zone."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from tschorus.data.clocks import DAY, SECOND, SECONDS_PER_UNIT, Clock, TimeZone, infer_unix_unit, parse_utc_offset
from tschorus.data.columns import find_change_points
from tschorus.data.settings import UNIT_BY_NAME, ReadSettings
from tschorus.errors import InputError
from tschorus.io.buffer import RowBuffer
from tschorus.io.formats.table import Table
from tschorus.io.role_names import is_waveform_name, split_time_words
from tschorus.io.time import formats
from tschorus.io.time.fields import TEXT_FIELDS, combine_fields
from tschorus.io.time.ordering import has_even_steps

_SPREADSHEET_DAY_RANGE = (40_000, 51_000)  # serial dates from 2009 to 2039
_SPREADSHEET_UNIX_EPOCH = 25_569
_MATLAB_DAY_RANGE = (720_000, 760_000)  # serial date numbers from 1971 to 2080
_RECENT_UNIX_RANGE = (1.2e9, 2.2e9)  # 2008 to 2039
_ROUND_STEP = 300  # seconds; loggers with longer intervals use a multiple of it
_ROUND_LONG_STEP = 3600  # likewise, for intervals of more than two hours
_SAMPLED_ROW_COUNT = 1000
_MIN_STEP_COUNT = 4
_MAX_CONTIGUOUS_DAYS = 7
_NUMERIC_FORMAT = ""  # stands for a column of numbers or of a temporal dtype


class AmbiguousTimeFormatError(InputError):
    """A time column matches each of `formats`, with different results."""

    def __init__(self, message: str, formats: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.formats = formats


@dataclass(frozen=True)
class TimeColumn:
    """A parsed time column."""

    times: np.ndarray
    clock: Clock
    offsets: np.ndarray | None = None  # each row's UTC offset, if they are not all equal
    format: str | None = None  # of a text column, if only one format matches


def convert_spreadsheet_dates(days: np.ndarray) -> np.ndarray | None:
    """Return a spreadsheet's serial `days` as dates, to the millisecond, or None if any is outside their range."""
    if not (_SPREADSHEET_DAY_RANGE[0] < days.min() and days.max() < _SPREADSHEET_DAY_RANGE[1]):
        return None
    return np.round((days - _SPREADSHEET_UNIX_EPOCH) * DAY, -3)


def _are_serial_dates(times: np.ndarray) -> bool:
    """Return whether `times` are day numbers of MATLAB or a spreadsheet, judged by their range and their step."""
    is_matlab_range = _MATLAB_DAY_RANGE[0] < times[0] < _MATLAB_DAY_RANGE[1]
    if len(times) < 2 or not (is_matlab_range or _SPREADSHEET_DAY_RANGE[0] < times[0] < _SPREADSHEET_DAY_RANGE[1]):
        return False
    steps_per_day = 1 / max(np.median(np.abs(np.diff(times[:10_000]))), 1e-12)
    # The spreadsheet range also holds seconds since midnight, at rates such as 120 Hz, so it needs steps of a minute.
    multiple = steps_per_day / (24 if is_matlab_range else 1440)
    return bool((multiple > 0.5 and abs(multiple - round(multiple)) < 0.01) or steps_per_day > 50_000)


def _find_swapped_dates(times: np.ndarray) -> int | None:
    """Return the row of the first jump, if swapping day and month wherever both are valid removes most jumps."""
    rows = np.append(0, find_change_points(times // DAY))
    dates = (times[rows] // DAY).astype("datetime64[D]")
    years, months = dates.astype("datetime64[Y]"), dates.astype("datetime64[M]")
    day_indices, month_indices = (dates - months).astype(int), (months - years).astype(int)
    swapped = (years + day_indices.astype("timedelta64[M]")).astype("datetime64[D]")
    swapped += month_indices.astype("timedelta64[D]")
    steps, swapped_steps = (np.diff(days.astype(int)) for days in (dates, np.where(day_indices < 12, swapped, dates)))
    jumps, swapped_jumps = (np.flatnonzero(np.abs(each) > _MAX_CONTIGUOUS_DAYS) for each in (steps, swapped_steps))
    reversals, swapped_reversals = (min((each < 0).sum(), (each > 0).sum()) for each in (steps, swapped_steps))
    is_swapped = (
        (day_indices >= 12).any() and len(jumps) > 2 * len(swapped_jumps) + 1 and reversals >= swapped_reversals
    )
    return int(rows[jumps[0] + 1]) if is_swapped else None


def _find_yearly_jump(times: np.ndarray) -> int | None:
    """Return the row of the first change of date, if most changes are by one year, as when yy/mm/dd is misread."""
    rows = find_change_points(times // DAY)
    is_yearly = np.isin(np.abs(times[rows] // DAY - times[rows - 1] // DAY), (365, 366))
    return int(rows[is_yearly.argmax()]) if is_yearly.mean() > 0.5 and len(times) > 2 * len(rows) + 2 else None


def _is_uptime_counter(times: np.ndarray, unix_unit: str, may_be_fast: bool) -> bool:
    """Return whether `times`, which are in the range of Unix times, count a finer unit since the device started.

    Read as Unix times, Arduino's micros() and Android's nanoseconds have even steps that no logger is set to.
    """
    steps = np.diff(np.unique(times[:_SAMPLED_ROW_COUNT])) * SECONDS_PER_UNIT[unix_unit]
    if len(steps) < _MIN_STEP_COUNT or not has_even_steps(steps):
        return False
    step = float(np.median(steps))
    if unix_unit in ("us", "ns"):  # 20 ms becomes 20 s, which is plausible, so the step alone is no evidence
        is_recent = _RECENT_UNIX_RANGE[0] < times[0] * SECONDS_PER_UNIT[unix_unit] < _RECENT_UNIX_RANGE[1]
        return step > 0.9 and (not is_recent or (may_be_fast and unix_unit == "us" and step < _ROUND_STEP - 1))
    base = _ROUND_LONG_STEP if step > 2 * _ROUND_LONG_STEP else _ROUND_STEP
    is_round = abs(step - base * max(1, round(step / base))) < min(0.002 * step, 60)
    return step > _ROUND_STEP and not is_round and not (times[:_SAMPLED_ROW_COUNT] % 1).any()


def infer_numeric_clock(times: np.ndarray, column: str, stated_unit: str | None, may_be_fast: bool = False) -> Clock:
    """Infer the unit of numeric `times` from `stated_unit`, the name `column` and their values.

    `may_be_fast` says that the signals may be of a kind that is sampled many times per second.
    """
    named_units = [UNIT_BY_NAME[word] for word in split_time_words(column) if word in UNIT_BY_NAME]
    unit = stated_unit or (named_units[-1] if named_units else None)
    # The median ignores the zeros that a logger writes before its clock is set.
    unix_unit = infer_unix_unit(np.median(times[:: 1 + len(times) // _SAMPLED_ROW_COUNT]))
    if unix_unit and (unit == unix_unit or (unit is None and not _is_uptime_counter(times, unix_unit, may_be_fast))):
        return Clock("unix", unix_unit)
    # Fractional times are seconds, unless they may be serial dates. Integers could be steps or milliseconds.
    may_be_days = _SPREADSHEET_DAY_RANGE[0] < times[0] < _SPREADSHEET_DAY_RANGE[1]
    if unit is None and (times[:10_000] % 1).any():
        if _are_serial_dates(times):
            return Clock("number", "d", is_unit_inferred=True)
        if not may_be_days:
            return Clock("number", "s", is_unit_inferred=True)
    return Clock("number", unit)


def _has_sexagesimal_carries(numbers: np.ndarray, times: np.ndarray) -> bool:
    """Return whether most jumps of `numbers`, as from 59 to 100, are ordinary steps of their decoded `times`."""
    steps, decoded_steps = np.diff(numbers), np.diff(times)
    is_forward = steps > 0
    if np.count_nonzero(is_forward) < _MIN_STEP_COUNT:
        return False
    is_jump = steps > np.quantile(steps[is_forward], 0.25) + 39
    is_ordinary = decoded_steps[is_jump] <= max(SECOND, 1.25 * np.quantile(decoded_steps[is_forward], 0.75))
    return bool(2 * np.count_nonzero(is_ordinary) > len(is_ordinary))


def decode_compact_column(column: TimeColumn, name: str, source: str) -> TimeColumn:
    """Return `column` as times of day if its numbers have the form hhmmss, as in GPS logs, and otherwise unchanged."""
    clock = column.clock
    if clock.kind != "number" or (clock.unit and not clock.is_unit_inferred):
        return column
    stated_scale = 1 if "hhmmss" in name else 100 if "hhmm" in name else None
    for scale in [stated_scale] if stated_scale else [1, 0.001]:
        if np.isnan(formats.decode_compact_times(scale * column.times[:: 1 + len(column.times) // 997])).any():
            continue
        numbers = np.round(scale * column.times, 6)
        times = formats.decode_compact_times(numbers)
        if np.isnan(times).any() or not (stated_scale or _has_sexagesimal_carries(numbers, times)):
            continue
        if not stated_scale and clock.unit is None and column.times.max() <= 2400:
            raise InputError(
                f"{source}, column {name!r}: the numbers skip from 59 to 100, so they could be hours and minutes, "
                "or minutes and seconds. Choose `time_format='%H%M'` or `time_format='%H%M%S'`."
            )
        time_format = next(key for key, value in formats.COMPACT_TIME_SCALES.items() if value == scale)
        return TimeColumn(times, Clock("time of day", "us"), format=time_format)
    return column


class TimeReader:
    """Parses a time column batch by batch, under every format that has matched all rows so far.

    `columns` is one column, or one for each of `fields`, such as a date and a time of day.
    """

    def __init__(
        self, table: Table, columns: tuple[str, ...], settings: ReadSettings, fields: tuple[str, ...] = ()
    ) -> None:
        self._table = table
        self._columns = columns
        self._fields = fields
        self._numeric_fields = {
            field: name for field, name in zip(fields, columns, strict=False) if field not in TEXT_FIELDS
        }
        self._text_columns = [name for name in columns if name not in self._numeric_fields.values()]
        metadata = table.metadata
        declared_unit = UNIT_BY_NAME.get(metadata.units.get(columns[-1], "").lower())
        self._unit = settings.time_unit or (columns[-1] == metadata.time and metadata.time_unit) or declared_unit
        self._has_requested_format = settings.time_format is not None
        self._sample = self._get_cells(table.sample)
        self._times_by_format = {
            time_format: RowBuffer(1, table.estimated_row_count)
            for time_format in self._list_formats(settings.time_format)
        }
        self._offset_runs: list[pl.DataFrame] = []

    @property
    def numeric_columns(self) -> tuple[str, ...]:
        """The columns that the table may parse as numbers."""
        return self._columns if _NUMERIC_FORMAT in self._times_by_format else tuple(self._numeric_fields.values())

    def _list_formats(self, requested_format: str | None) -> list[str]:
        """A requested format that does not match is ignored, because it may be meant for the label table."""
        if self._sample.dtype.is_temporal() or not self._text_columns:
            return [_NUMERIC_FORMAT]
        example = formats.get_first_nonempty(self._sample)
        if requested_format and self._parse(pl.Series([example]), requested_format)[0] is not None:
            return [requested_format]
        return formats.list_candidate_formats(example, self._text_columns[-1]) or [_NUMERIC_FORMAT]

    def _get_cells(self, batch: pl.DataFrame) -> pl.Series:
        """Return the cells that a format applies to, which are zeros if all fields are numeric."""
        if len(self._text_columns) < 2:
            return batch[self._text_columns[0]] if self._text_columns else pl.zeros(len(batch), eager=True)
        date, time = (batch[name].cast(pl.String).str.strip_chars() for name in self._text_columns)
        return date.str.replace(r"[ T]00:00:00[.0]*$", "") + " " + time

    def _parse(self, cells: pl.Series, time_format: str) -> pl.Series:
        if cells.dtype.is_temporal():
            return formats.to_microseconds(cells)
        if time_format == _NUMERIC_FORMAT:
            values, invalid_indices = self._table.parse_numbers(cells)
            return values.scatter(invalid_indices, None) if len(invalid_indices) else values
        try:
            return formats.parse_times(cells.cast(pl.String), time_format)
        except pl.exceptions.PolarsError as error:
            raise InputError(
                f"{self._table.source}: cannot use `time_format={time_format!r}`. Write one like '%d/%m/%Y %H:%M:%S'."
            ) from error

    def _extract_offsets(self, cells: pl.Series) -> pl.Series | None:
        """Return each cell's UTC offset, in microseconds or as text, or None if the column has no offsets."""
        if cells.dtype.is_temporal():
            return formats.get_utc_offsets(cells)
        if any(formats.has_offset(candidate) and formats.has_date(candidate) for candidate in self._times_by_format):
            return cells.cast(pl.String).str.strip_chars_end().str.extract(r"([-+][\d:]{2,5}|Z)$")
        return None

    def add(self, batch: pl.DataFrame, rows: np.ndarray) -> None:
        """Parse `batch`, whose indices in the table are `rows`. Raise `InputError` if no format matches it."""
        cells = self._get_cells(batch)
        numbers = {
            field: self._parse(batch[name], _NUMERIC_FORMAT).to_numpy() for field, name in self._numeric_fields.items()
        }
        for field, name in self._numeric_fields.items():
            for index in np.flatnonzero(np.isnan(combine_fields({field: numbers[field]})))[:1].tolist():
                cell = "an empty cell" if batch[name][index] is None else repr(str(batch[name][index])[:40])
                raise InputError(
                    f"{self._table.describe_location(rows[index])}, column {name!r}: {cell} is not a valid {field} "
                    "field of the time. Correct that cell, or list the column in `channels`."
                )
        field_times = combine_fields(numbers) if numbers else None
        error_index = 0  # of the format that matches the most rows
        for time_format in list(self._times_by_format):
            times = self._parse(cells, time_format).to_numpy()
            if field_times is not None:
                times = times + field_times
            is_valid = np.isfinite(times)
            if is_valid.all():
                self._times_by_format[time_format].append([times], len(times))
            else:
                error_index = max(error_index, int(is_valid.argmin()))
                del self._times_by_format[time_format]
        if not self._times_by_format:
            raise self._build_parse_error(cells[error_index], rows[error_index])
        if (offsets := self._extract_offsets(cells)) is not None:
            self._offset_runs.append(offsets.rle().struct.unnest())

    def _build_parse_error(self, cell: object, row: int) -> InputError:
        problem = "the time is missing" if cell is None else f"cannot read {str(cell)[:60]!r} as a time"
        if re.fullmatch(r"[-+]?\d{1,3}([.,\s]\d{3})+", str(cell)):
            problem += ", because its mark may be a thousands mark (see `decimal`)"
        return InputError(
            f"{self._table.describe_location(row)}, column {self._text_columns[-1]!r}: {problem}. "
            "Correct that cell, give the column's format with `time_format`, or name another with `time`."
        )

    def _resolve_format(self) -> tuple[str, np.ndarray]:
        """Return the first remaining format and its times. Raise an error if another one gives different times."""
        time_format, *other_formats = self._times_by_format
        times = self._times_by_format[time_format].filled[0]
        for other_format in other_formats:
            if not np.array_equal(times, self._times_by_format[other_format].filled[0]):
                example = formats.get_first_nonempty(self._sample)
                problem = f"dates such as {example!r} could have the day or the month first"
                if not formats.has_date(time_format):
                    problem = f"times such as {example!r} could be hours and minutes, or minutes and seconds"
                raise AmbiguousTimeFormatError(
                    f"{self._table.source}, column {self._columns[0]!r}: {problem}. "
                    f"Choose `time_format={time_format!r}` or `time_format={other_format!r}`.",
                    (time_format, other_format),
                )
        return time_format, times

    def _build_zoned_column(self, times: np.ndarray, time_format: str | None) -> TimeColumn:
        runs = pl.concat(self._offset_runs)
        offsets = [parse_utc_offset(value) if isinstance(value, str) else value or 0 for value in runs["value"]]
        clock = Clock("date", "us", TimeZone((float(offsets[0]),)))
        if len(set(offsets)) == 1:
            return TimeColumn(times, clock, format=time_format)
        return TimeColumn(times, clock, np.repeat(np.array(offsets, dtype=float), runs["len"].to_numpy()), time_format)

    def _build_split_column(self, times: np.ndarray, time_format: str | None) -> TimeColumn:
        """Return the column of a time whose first field is numeric."""
        if self._fields[0] in ("year", "hour"):
            return TimeColumn(
                times, Clock("date" if "year" in self._fields else "time of day", "us"), None, time_format
            )
        clock = infer_numeric_clock(times / SECOND, "", "s")
        return TimeColumn(times / SECOND, replace(clock, wrap_period=3600) if self._fields[0] == "minute" else clock)

    def check_date_order(self, column: TimeColumn, locate_row: Callable[[int], str]) -> None:
        """Raise `InputError` if some dates have the day first and others the month, as a spreadsheet leaves them."""
        if column.clock.kind != "date" or self._has_requested_format:
            return
        if column.times.max() - column.times.min() <= 28 * DAY:
            return
        time_format = column.format or next(iter(self._times_by_format))
        if re.match(r"%[dm].%[dm].%y.*%[HI]", time_format) and (row := _find_yearly_jump(column.times)):
            raise InputError(
                f"{locate_row(row)}, column {self._columns[0]!r}: the date advances by a year, so the year may come "
                f"first. Choose `time_format={'%y{0}%m{0}%d{1}'.format(time_format[2], time_format[8:])!r}` "
                f"or `time_format={time_format!r}`."
            )
        if row := _find_swapped_dates(column.times):
            raise InputError(
                f"{locate_row(row)}, column {self._columns[0]!r}: the dates fit no single format, because some have "
                "the day first and others the month. Write all of them in one format. To read them in one order "
                "anyway, give it with `time_format`."
            )

    def finish(self) -> TimeColumn:
        """Return the column after all batches have been added."""
        time_format, times = self._resolve_format()
        dtype = self._sample.dtype
        unique_format = time_format if time_format and len(self._times_by_format) == 1 else None
        if self._fields and self._fields[0] not in TEXT_FIELDS:
            return self._build_split_column(times, unique_format)
        if self._offset_runs:
            return self._build_zoned_column(times, unique_format)
        if dtype == pl.Duration:
            return TimeColumn(times / SECOND, Clock("number", "s"))
        if formats.is_minutes_and_seconds(time_format):
            return TimeColumn(times / SECOND, Clock("number", "s", wrap_period=3600), format=unique_format)
        if dtype == pl.Time or (time_format and not formats.has_date(time_format)):
            clock = Clock("time of day", "us")
        elif time_format or dtype.is_temporal():
            clock = Clock("date", "us", TimeZone() if formats.is_in_utc(time_format) else None)
        else:
            may_be_fast = not self._table.header or any(map(is_waveform_name, self._table.names[:100]))
            clock = infer_numeric_clock(times, self._columns[0], self._unit, may_be_fast)
        return TimeColumn(times, clock, format=unique_format)
