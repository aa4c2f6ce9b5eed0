"""The table that every format is parsed into, the conversion of its cells, and the selection of sheets."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import polars as pl

from tschorus.data.clocks import Clock
from tschorus.data.columns import AMBIGUOUS_COMMA, AMBIGUOUS_POINT, COMMA_GROUPED, DECIMAL_EVIDENCE, find_name
from tschorus.data.settings import NO_SENSOR, ReadSettings
from tschorus.errors import InputError
from tschorus.io.formats.text import MISSING_NUMBER, MISSING_TEXT, is_number, parse_number
from tschorus.io.role_names import SENSOR_NAME_PATTERN, SHEET

SAMPLE_ROW_COUNT = 200
_BATCH_CELL_COUNT = 1 << 20
_NUMBER_LIKE = r"(?i)^[-+\u2212$€£(<>]?[.,]?\d[\d.,'\s]*(e[-+]?\d+)?\s*[^\d\s]{0,5}$"

_GROUPED_BEFORE_COMMA = r"^[-+]?[1-9]\d{0,2}(?:[.\s']\d{3})+,\d+$"
_VERSION = re.compile(r"(?!\d{1,3}(\.\d{3})+$)\d+(\.\d+){2,}")  # or an IP address, but no grouped number
_MIN_READING_COUNT = 16
_NO_INDICES = pl.Series(dtype=pl.UInt32)


@dataclass(frozen=True)
class DeviceClock:
    """A clock column that several sensors share, and that is more precise than their time columns."""

    column: str
    offset: float  # the seconds to add to it to obtain the time column without latency


@dataclass(frozen=True)
class TableMetadata:
    """Facts stated by a file header or device profile, which therefore need not be inferred."""

    device: str | None = None
    has_only_signals: bool = False  # every column is a channel, regardless of its name
    ignored: tuple[str, ...] = ()
    signals: tuple[str, ...] = ()  # columns that are not the time, regardless of their names
    sensor_column: str | None = None  # names each row's sensor
    time: str | None = None
    time_unit: str | None = None
    device_clock: DeviceClock | None = None
    rate: float | None = None
    column_rates: dict[str, float] = field(default_factory=dict)  # in Hz, where each column has its own
    start: tuple[float, Clock] | None = None
    evenly_sampled: bool = False
    pauses: tuple[float, ...] = ()  # times at which recording stopped, without a gap in the timestamps
    units: dict[str, str] = field(default_factory=dict)  # the declared unit as written, by normalized column name
    sheet: str | None = None  # the name of the workbook sheet or TDMS group
    sensor: str | None = None  # set where the tables of one file are to be joined; may be empty
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Table:
    """A table that is read in batches. Labels and ids from text files stay strings, so 01 and 1 stay distinct."""

    source: str
    header: list[str]  # the original names; empty if the file has no header
    sample: pl.DataFrame  # the first rows, with normalized column names
    iter_batches: Callable[[Collection[str]], Iterable[pl.DataFrame]]  # takes the expected numeric columns
    estimated_row_count: int
    first_line: int | None = None  # the line number of the first data row, for a text file
    decimal: str | None = None  # `settings.decimal`
    decimal_marks: frozenset[str] = frozenset()  # the marks found in the sample of a text table
    separator: str | None = None
    missing_values: tuple[str, ...] = ()  # cells that are missing values in numeric columns, besides MISSING_NUMBER
    index: tuple[str, ...] = ()  # the columns that were a pandas index
    metadata: TableMetadata = field(default_factory=TableMetadata)

    @cached_property
    def names(self) -> list[str]:
        return self.sample.columns

    @cached_property
    def list_columns(self) -> list[str]:
        """The names of the columns that hold a series in each cell."""
        return [cells.name for cells in self.sample if isinstance(cells.dtype, pl.List)]

    @cached_property
    def leading_numbers(self) -> dict[str, str]:
        """The first cell of each text column whose first cells are all numbers. It spares slower tests per column."""
        head = self.sample.head(3)
        text_columns = (cells for cells in head if cells.dtype == pl.String and len(cells))
        columns = ((cells.name, cells.to_list()) for cells in text_columns)
        return {name: cells[0].strip() for name, cells in columns if all(is_number(cell or "") for cell in cells)}

    @cached_property
    def missing_numbers(self) -> list[float]:
        """The `missing_values` that are numbers. They match by value, so -9999 also matches -9999.0."""
        numbers = [parse_number(value) for value in self.missing_values if is_number(value)]
        has_infinity = any(value.lower().lstrip("+-") in ("inf", "infinity") for value in self.missing_values)
        return [*numbers, math.inf, -math.inf] if has_infinity else numbers

    @cached_property
    def _missing_markers(self) -> list[str]:
        return [*MISSING_NUMBER, *(value.lower() for value in self.missing_values)]

    def describe_location(self, row: int) -> str:
        if self.first_line is None:
            return f"{self.source}, row {row}"
        return f"{self.source}, line {self.first_line + row}"

    @property
    def has_decimal_commas(self) -> bool:
        """Whether the sample has decimal commas. If so, the point in 1.234 may be a thousands separator."""
        return self.decimal != "." and "," in self.decimal_marks

    def parse_numbers(self, cells: pl.Series) -> tuple[pl.Series, pl.Series]:
        """Return `cells` as float64 with null for missing values, and the indices of the invalid cells."""
        is_text = not (cells.dtype.is_numeric() or cells.dtype in (pl.Boolean, pl.Null))
        if is_text:
            cells = cells.cast(pl.String)
        values = cells.cast(pl.Float64, strict=False)
        if is_text and (values.null_count() > cells.null_count() or self.has_decimal_commas):
            return self._parse_formatted_numbers(cells)
        return values, _NO_INDICES

    def _parse_formatted_numbers(self, cells: pl.Series) -> tuple[pl.Series, pl.Series]:
        text = cells.str.strip_chars().str.replace("\N{MINUS SIGN}", "-", literal=True)
        has_comma = bool(text.str.contains(",", literal=True).any())
        decimal = self._infer_column_decimal(text) if has_comma else None
        normalized = text
        if decimal == ",":
            ungrouped = text.str.replace_all(r"[.\s']", "").zip_with(text.str.contains(_GROUPED_BEFORE_COMMA), text)
            normalized = ungrouped.str.replace(",", ".", literal=True)
        elif decimal == ".":
            normalized = text.str.replace_all(",", "", literal=True).zip_with(text.str.contains(COMMA_GROUPED), text)
        values = normalized.cast(pl.Float64, strict=False)
        is_invalid = values.is_null() & text.is_not_null() & ~text.str.to_lowercase().is_in(self._missing_markers)
        if decimal == "," or (self.has_decimal_commas and not _has_evidence(text, ".")):
            is_invalid |= text.str.contains(AMBIGUOUS_POINT)
        return values, is_invalid.arg_true()

    def _infer_column_decimal(self, text: pl.Series) -> str | None:
        """Return the decimal mark of a column that contains commas, or None if the evidence is absent or mixed."""
        if self.decimal:
            return self.decimal
        if self.decimal_marks == {"."}:
            # A workbook's numeric cells are converted with points, whatever the locale of its text cells.
            return "." if self.separator else None
        if _has_evidence(text, "."):
            if not self.decimal_marks:
                return "."
            return None if text.str.contains(AMBIGUOUS_COMMA).any() else ","
        if _has_evidence(text, ","):
            return ","
        # 950 beside 1,200 suggests thousands separators, even if other columns have decimal commas.
        has_hundreds = text.str.contains(r"^[1-9]\d\d$").any()
        return "," if self.decimal_marks == {","} and not has_hundreds else None

    def is_numeric_column(self, column: str) -> bool:
        """Return whether the sample is numeric or empty. Malformed numbers count, so that they raise an error later."""
        if column in self.leading_numbers:
            return True
        cells = self.sample[column]
        if cells.dtype not in (pl.String, pl.Categorical, pl.Enum):
            return cells.dtype.is_numeric() or cells.dtype == pl.Null
        nonempty = normalize_keys(cells).drop_nulls()
        if len(nonempty) and nonempty.n_unique() == 1 and _VERSION.fullmatch(nonempty[0]):
            return False
        number_count = int(nonempty.str.contains(_NUMBER_LIKE).sum())
        # Without any number, a marker such as "none" or "unknown" is more likely a category.
        markers = self._missing_markers if number_count else self._missing_markers[len(MISSING_NUMBER) :]
        if 2 * number_count >= len(nonempty) - int(nonempty.str.to_lowercase().is_in(markers).sum()):
            return True
        # A sensor that failed at first has one error text beside many different readings.
        distinct = nonempty.unique()
        return len(distinct) > _MIN_READING_COUNT and int((~distinct.str.contains(_NUMBER_LIKE)).sum()) == 1

    def is_empty_in_sample(self, column: str) -> bool:
        cells = self.sample[column]
        if len(cells) and is_number(str(cells[0])):
            return False
        return normalize_keys(cells).null_count() == len(cells)


def _has_evidence(text: pl.Series, decimal: str) -> bool:
    return bool(text.str.contains(DECIMAL_EVIDENCE[decimal]).any())


def make_number_error(location: str, column: str, cell: object) -> InputError:
    advice = "Correct or empty that cell, or exclude the column with `channels`."
    if re.fullmatch(r"[^,`]{1,40}", marker := str(cell).strip()):
        advice += f" If it means a missing value, set `missing_values={marker!r}`."
    if re.fullmatch(r"[-+]?[\d.,' ]*\d[.,' ]\d[\d.,' ]*", str(cell).strip()[:40]):
        advice = "Set `decimal=','` or `decimal='.'`, or save numbers without thousands separators."
    return InputError(f"{location}, column {column!r}: cannot read {str(cell)[:40]!r} as a number. {advice}")


def normalize_keys(cells: pl.Series) -> pl.Series:
    """Return labels or ids with whitespace stripped, in Unicode NFC, and with null for missing values."""
    if cells.dtype.is_float():
        return cells.fill_nan(None)
    if cells.dtype.is_integer() or cells.dtype == pl.Boolean:
        return cells
    if cells.dtype == pl.Duration:
        cells = cells.dt.to_string()
    text = cells.cast(pl.String).str.strip_chars().str.normalize("NFC")
    return text.set(text.str.to_lowercase().is_in(MISSING_TEXT).fill_null(False), None)


def compute_batch_size(column_count: int) -> int:
    """Return the number of rows per batch."""
    return max(1024, _BATCH_CELL_COUNT // max(column_count, 1))


def select_sheets(names: Sequence[str], settings: ReadSettings, source: object) -> list[str]:
    """Return the sheet that `settings.sheet` names, or all `names` if it is None."""
    return [find_name(settings.sheet, names, "sheet or group", str(source))] if settings.sheet else list(names)


def assign_sheet_sensors(tables: list[Table], settings: ReadSettings) -> list[Table]:
    """Set `metadata.sensor` if the sheets are to be joined as sensors rather than read as separate recordings.

    By default they are joined if their columns differ or their names are sensor names.
    """
    columns: dict[str, set[str]] = {}
    for table in tables:
        columns.setdefault(table.metadata.sheet or "", set()).update(table.names)
    have_same_columns = len(set(map(frozenset, columns.values()))) == 1
    are_named_as_sensors = all(SENSOR_NAME_PATTERN.search(sheet) for sheet in columns)
    look_like_sensors = len(columns) > 1 and (are_named_as_sensors or not have_same_columns)
    can_infer = settings.sensor != NO_SENSOR and SHEET not in (settings.label, settings.group)
    are_known_sensors = any(sheet.lower() in (settings.sensors or ()) for sheet in columns)
    if settings.sensor == SHEET or are_known_sensors or (look_like_sensors and can_infer):
        return [
            replace(table, metadata=replace(table.metadata, sensor=(table.metadata.sheet or "").lower()))
            for table in tables
        ]
    return tables
