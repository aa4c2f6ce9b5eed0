"""Writes result tables as CSV, TSV, Parquet or JSON. Text is escaped so that spreadsheets do not evaluate it."""

import sys
from io import BytesIO
from pathlib import Path

import polars as pl

from tschorus._utils.atomic_write import atomic_write, write_stdout


def escape_formulas(cells: pl.Series) -> pl.Series:
    """Prefix an apostrophe to each cell that a spreadsheet would evaluate as a formula. Numbers like -1 are kept."""
    has_formula_prefix = cells.str.contains(r"^(\s*[=+\-@]|[\t\r])")
    is_number = cells.str.contains(r"^[-+]?\d+(\.\d+)?$")
    is_formula = (has_formula_prefix & ~is_number).fill_null(False)
    return ("'" + cells).zip_with(is_formula, cells).alias(cells.name)


def _escape_table(table: pl.DataFrame) -> pl.DataFrame:
    table = table.with_columns(escape_formulas(column) for column in table if column.dtype == pl.String)
    escaped_names = escape_formulas(pl.Series(table.columns))
    return table.rename(dict(zip(table.columns, escaped_names, strict=True)))


def format_csv(table: pl.DataFrame, header: bool = True) -> str:
    return _escape_table(table).write_csv(include_header=header)


def format_json(table: pl.DataFrame, lines: bool = False) -> str:
    """Return an array of row objects, or with `lines` one object per line.

    JSON has no infinity, so it becomes the largest finite float64, which keeps comparisons with a bound correct.
    """
    finite = table.with_columns(pl.col(pl.Float64).clip(-sys.float_info.max, sys.float_info.max))
    return finite.write_ndjson() if lines else finite.write_json()


def write_parquet(table: pl.DataFrame, path: Path, metadata: dict[str, str] | None = None) -> None:
    # Polars would report a full disk as an error in the data, so it writes to memory.
    encoded = BytesIO()
    table.write_parquet(encoded, metadata=metadata)
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(encoded.getvalue())


def write_table(table: pl.DataFrame, path: Path | None) -> None:
    """Write TSV or Parquet according to the suffix of `path`, or else CSV. If `path` is None, write CSV to stdout."""
    if path is None:
        write_stdout(format_csv(table))
    elif path.suffix.lower() in (".parquet", ".pq"):
        write_parquet(table, path)
    else:
        with atomic_write(path) as temporary_path:
            _escape_table(table).write_csv(temporary_path, separator="\t" if path.suffix.lower() == ".tsv" else ",")
