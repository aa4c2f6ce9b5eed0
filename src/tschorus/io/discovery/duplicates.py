"""Compares the content of two files, so that a copy in an archive or in another format is read only once."""

import numpy as np
import polars as pl

from tschorus._utils import limits
from tschorus.data.settings import ReadSettings
from tschorus.errors import InputError
from tschorus.io.formats.registry import read_tables
from tschorus.io.formats.source_file import SourceFile
from tschorus.io.formats.table import Table, normalize_keys

# Exports round numbers. A difference of up to this fraction of a column's standard deviation is rounding.
_ROUNDING_FRACTION = 1e-3
_DATE_OR_TIME = r"^\d+[-/.:]\d+[-/.:]\d+"
_BYTES_PER_CELL = 64  # both tables are held as text


def _are_equal_columns(first: pl.Series, second: pl.Series, tables: tuple[Table, Table]) -> bool:
    first_numbers, first_invalid = tables[0].parse_numbers(first)
    second_numbers, second_invalid = tables[1].parse_numbers(second)
    if first_invalid.is_empty() and second_invalid.is_empty():
        tolerance = _ROUNDING_FRACTION * (first_numbers.fill_nan(None).std() or 0)
        return np.allclose(first_numbers, second_numbers, rtol=1e-14, atol=tolerance, equal_nan=True)
    first_text, second_text = (normalize_keys(cells).cast(pl.String) for cells in (first, second))
    if all(text.str.contains(_DATE_OR_TIME).all() for text in (first_text, second_text)):
        first_text, second_text = _normalize_timestamps(first_text), _normalize_timestamps(second_text)
    return first_text.equals(second_text)


def _normalize_timestamps(text: pl.Series) -> pl.Series:
    """Keep only the nonzero digits, sorted, since formats differ in separators, field order and zero padding."""
    return text.str.extract_all(r"[1-9]").list.sort().list.join("")


def _load_cells(table: Table) -> pl.DataFrame:
    limits.check_memory(_BYTES_PER_CELL * table.estimated_row_count * len(table.names), table.source)
    return pl.concat(table.iter_batches(())).filter(pl.any_horizontal(pl.all().is_not_null()))


def _are_equal_tables(first: Table, second: Table) -> bool:
    if len(first.names) != len(second.names) or first.list_columns or second.list_columns:
        return False
    first_cells, second_cells = _load_cells(first), _load_cells(second)
    return len(first_cells) == len(second_cells) and all(
        _are_equal_columns(*columns, (first, second)) for columns in zip(first_cells, second_cells, strict=True)
    )


def have_same_content(first: SourceFile, second: SourceFile, settings: ReadSettings) -> bool:
    """Return whether the unpacked bytes or the parsed cells are equal. An unreadable file equals no other."""
    try:
        if first.compute_digest() == second.compute_digest():
            return True
        first_tables, second_tables = read_tables(first, settings), read_tables(second, settings)
        return len(first_tables) == len(second_tables) and all(
            map(_are_equal_tables, first_tables, second_tables, strict=True)
        )
    except InputError:
        return False


def have_same_columns(first: SourceFile, second: SourceFile, settings: ReadSettings) -> bool:
    """Return whether the files have a table with equal column names, ignoring any title rows."""
    try:
        first_names, second_names = (
            {tuple(table.names) for table in read_tables(file, settings)} for file in (first, second)
        )
    except InputError:
        return False
    return not first_names.isdisjoint(second_names)
