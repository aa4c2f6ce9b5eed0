"""Classifies the rows above a text table's data as metadata, column names, units or other column attributes.

Rows at the end of the preview are certainly data, and each earlier row is compared with them.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, takewhile

from tschorus.data.columns import STEP_NAMES, TIME_WORDS, normalize_name, split_words
from tschorus.data.settings import UNIT_BY_NAME
from tschorus.io.formats.dialect import Row, find_modal_width
from tschorus.io.formats.text import (
    MISSING_NUMBER,
    MISSING_TEXT,
    is_counting_sequence,
    is_number,
    is_timestamp,
    parse_number,
)
from tschorus.io.role_names import is_role_name

_DATA_SAMPLE_ROW_COUNT = 20
_MAX_CLOCK_NAME_LENGTH = 40
_UNIT = re.compile(
    r"[(\[].*[)\]]|[^/°%²^(\[_]{0,10}[/°%²^].{0,10}|"
    r"yr|mo|dy|mn|[mµμuk]?(g|v|a|n|t|s|hz|pa|w|wh|va|ohms?|volts?|amps?|watts?|bar|m)"
    r"|deg(rees?)?[ _]?[cft]?|rad(ians)?|rpm|bpm|dps|[cfk-]|cm|hpa|psi|pp[mb]|db[am]?|lu?x|n[ .]?mm?|lbf?|gauss|counts?"
    r"|celsius|kelvin|percent|met(er|re)s|newtons?|unitless|no[ _]units?|a\.u\.",
    re.IGNORECASE,
)
# Words that describe a column without naming it: aggregations, data types and calibration states.
_ATTRIBUTE = re.compile(
    r"avg|smp|min|max|tot|std|raw|cal|u?int\d*|float\d*|double|long|string|bool(ean)?|true|false|continuous|discrete"
    r"|\d[\d.,]*(e[-+]?\d+)? ?[^\W\d]{1,3}",
    re.IGNORECASE,
)
_COMMENT_PREFIX = re.compile(r"(#+|%|//|;) ?((columns?|fields) ?: ?|headers)?", re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    """The rows above the data, by class."""

    first_data_index: int
    names: Row | None = None
    metadata_rows: list[Row] = field(default_factory=list)  # above the names, or above the data if there are none
    attribute_rows: list[Row] = field(default_factory=list)  # between the names and the data, including `units`
    units: Row | None = None
    starts_with_clock: bool = False  # the first column has the name and the values of a clock

    def describe(self) -> str | None:
        """Return a note on the class of each row, or None if there is nothing but names."""
        skipped_count = len(self.metadata_rows) + len(self.attribute_rows) - (self.units is not None)
        if not (skipped_count or self.units):
            return None
        parts = [f"the column names are on line {self.names.line}" if self.names else "no line has column names"]
        if self.units:
            parts.append(f"the units are on line {self.units.line}")
        if skipped_count:
            parts.append(f"{skipped_count:,} other line(s) are metadata")
        return f"Header: {'; '.join(parts)}. If the names are on another line, set `header_row`."


def _is_unit(cell: str) -> bool:
    return cell.lower() not in MISSING_TEXT and (bool(_UNIT.fullmatch(cell)) or cell.lower() in UNIT_BY_NAME)


def _compute_unit_fraction(cells: list[str]) -> float:
    nonempty = [cell for cell in cells if cell]
    return sum(map(_is_unit, nonempty)) / max(len(nonempty), 1)


def _remove_comment_prefix(row: Row, width: int) -> Row:
    """Return `row` without a leading `#` that is a cell of its own, as in the headers that NumPy writes."""
    for prefix_count in (1, 2):
        if len(row.cells) == width + prefix_count and _COMMENT_PREFIX.fullmatch(" ".join(row.cells[:prefix_count])):
            return Row(row.line, row.cells[prefix_count:])
    return row


@dataclass(frozen=True)
class _DataSample:
    """The cells of some data rows."""

    rows: list[list[str]]
    requested_names: Collection[str]
    missing_values: Collection[str]

    @cached_property
    def _columns(self) -> list[tuple[str, ...]]:
        return list(zip(*self.rows, strict=True))

    @cached_property
    def _numeric_indices(self) -> list[int]:
        return [index for index, cells in enumerate(self._columns) if any(map(is_number, cells))]

    @cached_property
    def _filled_indices(self) -> list[int]:
        return [index for index, cells in enumerate(self._columns) if any(cells)]

    def _is_clock_column(self, index: int) -> bool:
        cells = self._columns[index] if index < len(self._columns) else ("",)
        if not all(map(is_number, cells)):
            return is_timestamp(cells[-1])
        numbers = list(map(parse_number, cells))
        return numbers == sorted(numbers) and numbers[0] < numbers[-1]

    def select_numeric_cells(self, row: Row) -> list[str]:
        return [row.cells[index] for index in self._numeric_indices if index < len(row.cells)]

    def is_full_width(self, row: Row) -> bool:
        filled_count = len(self._filled_indices)
        is_mostly_filled = 2 * sum(map(bool, row.cells)) > filled_count
        is_index_and_one_name = filled_count == 2 and row.cells[0] == ""
        return len(row.cells) >= filled_count and (is_mostly_filled or is_index_and_one_name)

    def has_values(self, row: Row) -> bool:
        """Return whether `row` has a number or a timestamp in a column that the data fills with such values."""
        return any(map(is_number, self.select_numeric_cells(row))) or any(
            is_timestamp(cell) and self._is_clock_column(index) for index, cell in enumerate(row.cells)
        )

    def may_be_names(self, row: Row) -> bool:
        if not self.is_full_width(row):
            return False
        cells = self.select_numeric_cells(row)
        if not self.has_values(row):
            return not cells or any(cell.lower() not in self.missing_values for cell in cells)
        numbers = [cell for cell in cells if is_number(cell)]
        if len(numbers) > 3 and is_counting_sequence(numbers):  # wide-form tables have numbered columns
            return True
        role_names = [cell for cell in row.cells if is_role_name(cell) or normalize_name(cell) in self.requested_names]
        return any(all(name not in cells for cells in self.rows if cells is not row.cells) for name in role_names)

    def is_data_row(self, row: Row) -> bool:
        present = [cell for cell in self.select_numeric_cells(row) if cell.lower() not in self.missing_values]
        has_numbers = bool(present) and all(map(is_number, present))
        return len(row.cells) >= len(self._filled_indices) and has_numbers and not self.may_be_names(row)

    def is_complete_data_row(self, row: Row) -> bool:
        """Return whether `row` is data that cannot be metadata, such as "1000,,," or "Serial,1234"."""
        pairs = zip(row.cells, self.rows[-1], strict=False)
        has_timestamps = all(is_timestamp(cell) for cell, later_cell in pairs if is_timestamp(later_cell))
        return self.is_data_row(row) and self.is_full_width(row) and has_timestamps

    def is_attribute_row(self, row: Row) -> bool:
        """Return whether `row`, which is below the names, has text where the data has numbers."""
        cells = self.select_numeric_cells(row)
        has_text = any(cell.lower() not in self.missing_values for cell in cells)
        # Beside a clock, dashes stand for absent units rather than for missing samples.
        has_dashes = "-" in cells and any(map(self._is_clock_column, self._filled_indices))
        return not self.has_values(row) and (has_text or has_dashes or self.names_clock_column(row))

    def find_clock_names(self, row: Row) -> dict[int, str]:
        """Return by index the cells of `row` that have a word such as "time" above a column of times."""
        return {
            index: cell
            for index, cell in enumerate(row.cells)
            if len(cell) <= _MAX_CLOCK_NAME_LENGTH
            and not set(split_words(cell)).isdisjoint((*TIME_WORDS, *STEP_NAMES))
            and not re.search(r"(?i)[:=]$|datetime:", cell)  # a key, or a type annotation
            and self._is_clock_column(index)
        }

    def names_clock_column(self, row: Row) -> bool:
        return bool(self.find_clock_names(row))

    def describes_columns(self, row: Row, names: Row) -> bool:
        """Return whether `row` holds units or other attributes of the columns that the earlier row `names` names."""
        has_clock_name, names_has_clock_name = self.names_clock_column(row), self.names_clock_column(names)
        # Repeated cells in `names` are the upper level of two-level names, as in "time, acc, acc".
        are_unique = self._count_distinct(names) >= len(self._filled_indices)
        if has_clock_name != names_has_clock_name and (has_clock_name or are_unique):
            return names_has_clock_name
        cells = [cell for cell in self.select_numeric_cells(row) if cell]
        attribute_count = sum(_is_unit(cell) or bool(_ATTRIBUTE.fullmatch(cell)) for cell in cells)
        if 3 * attribute_count >= 2 * len(cells) and not (any(map(is_role_name, row.cells)) and not has_clock_name):
            return not has_clock_name or self._count_distinct(names) >= self._count_distinct(row)
        repeated_cells = [cell for cell, count in Counter(cells).items() if count > 1]
        if are_unique and not has_clock_name and any(len(cell) > 1 and _is_unit(cell) for cell in repeated_cells):
            return True
        has_few_distinct = 2 * self._count_distinct(row) <= self._count_distinct(names)
        return has_few_distinct and len(set(cells)) == 1 and not has_clock_name

    def _count_distinct(self, row: Row) -> int:
        return len({row.cells[index] for index in self._filled_indices if index < len(row.cells)} - {""})


def _select_names_index(rows: list[Row], sample: _DataSample, first_data_index: int | None) -> int | None:
    """Titles can be as wide as the table, so the names are the last candidate that describes no earlier one."""
    candidates = [index for index, row in enumerate(rows[:first_data_index]) if sample.may_be_names(row)]
    if not candidates or first_data_index is None:
        return candidates[0] if candidates else None
    names_index = candidates[0]
    for index in candidates[1:]:
        row = rows[index]
        if sample.has_values(row):  # data, even if its numbers are consecutive or its label is "target"
            continue
        is_adjacent = all(map(sample.is_attribute_row, rows[names_index + 1 : index]))
        if sample.has_values(rows[names_index]) or not (
            is_adjacent and sample.describes_columns(row, rows[names_index])
        ):
            names_index = index
    # Names may be numbers, as in "x-axis,1,2" above "second,Volt,Volt".
    cells = rows[names_index].cells
    is_units_row = _compute_unit_fraction(cells) == 1 and len(set(cells)) < len(cells)
    return names_index - (names_index > 0 and is_units_row and len(rows[names_index - 1].cells) == len(cells))


def classify_header(
    rows: list[Row], requested_names: Collection[str], missing_values: Collection[str], header_row: int | None
) -> Header:
    """Classify the leading `rows`. `header_row` is the line number of the names, 0 for none, or None to infer it."""
    later_rows = [row for row in rows if row.line > header_row] if header_row else rows
    later_rows = later_rows or rows
    width = find_modal_width(later_rows)
    last_rows = [row.cells for row in later_rows[len(later_rows) // 2 :] if len(row.cells) == width]
    sample = _DataSample(
        last_rows[-_DATA_SAMPLE_ROW_COUNT:],
        set(map(normalize_name, requested_names)),
        {*MISSING_NUMBER, *missing_values},
    )
    rows = [_remove_comment_prefix(row, width) if len(row.cells) > width else row for row in rows]
    first_data_index = next((index for index, row in enumerate(rows) if sample.is_data_row(row)), None)
    if header_row is None:
        complete_indices = (index for index, row in enumerate(rows) if sample.is_complete_data_row(row))
        names_index = _select_names_index(rows, sample, next(complete_indices, first_data_index))
    else:
        names_index = next((index for index, row in enumerate(rows) if row.line == header_row), None)
    if names_index is None:
        first_data_index = next(
            index
            for index, row in enumerate(rows)
            if index == (first_data_index or 0) or (sample.is_full_width(row) and not sample.is_attribute_row(row))
        )
        return Header(first_data_index, metadata_rows=rows[:first_data_index])

    attribute_rows = list(takewhile(sample.is_attribute_row, rows[names_index + 1 :]))
    unit_fractions = [_compute_unit_fraction(row.cells) for row in attribute_rows]
    units = next((row for row, fraction in zip(attribute_rows, unit_fractions, strict=True) if fraction >= 1 / 3), None)
    names = rows[names_index]
    # With two levels of names, the clock's name may be in the other level, or on a row of its own.
    for row in [*attribute_rows, *rows[max(names_index - 1, 0) : names_index]]:
        if len(row.cells) > 1 and not sample.names_clock_column(names):
            clock_names = sample.find_clock_names(row)
            cells = [
                cell if cell and row.line < names.line else clock_names.get(index, cell)
                for index, cell in enumerate(names.cells)
            ]
            names = Row(names.line, cells)
    first_data_index = names_index + 1 + len(attribute_rows)
    starts_with_clock = 0 in sample.find_clock_names(names)
    return Header(first_data_index, names, rows[:names_index], attribute_rows, units, starts_with_clock)


def qualify_repeated_names(names: list[str], rows_above: list[Row]) -> list[str]:
    """Prefix repeated `names`, such as X, Y, X, Y, with the cells of a row above, if that makes them unique.

    A cell of that row applies until the next non-empty one.
    """
    repeated = {name for name, count in Counter(names).items() if name and count > 1}
    for row in reversed(rows_above if repeated else []):
        if row.cells[0].endswith((":", "=")):  # a key and its value
            continue
        cells = (row.cells + [""] * len(names))[: len(names)]
        # A prefix that all cells share, as in "Subject 1:LASI", differs between files.
        prefixes = {cell.partition(":")[0] for cell in cells if cell}
        if len(prefixes) == 1:
            cells = [cell.partition(":")[2] for cell in cells]
        qualifiers: Iterable[str] = accumulate(cells, lambda previous, cell: cell or previous)
        qualified = [
            f"{qualifier} {name}".strip() if name in repeated else name
            for qualifier, name in zip(qualifiers, names, strict=True)
        ]
        if len(set(filter(None, qualified))) == sum(map(bool, names)) and not any(map(is_number, cells)):
            return qualified
    return names
