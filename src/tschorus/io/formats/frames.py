"""Builds tables from typed data: Polars and pandas frames, and arrays from binary formats."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from datetime import date, time, timedelta
from typing import Any

import numpy as np
import polars as pl

from tschorus._utils import limits
from tschorus.data.columns import format_list, normalize_column_names
from tschorus.errors import InputError
from tschorus.io.formats.table import SAMPLE_ROW_COUNT, Table, TableMetadata, compute_batch_size

_FRAME_SOURCE = "The frame"


def _decode_binary(cells: pl.Series) -> pl.Series:
    return pl.Series(
        [None if cell is None else cell.decode(errors="backslashreplace") for cell in cells], dtype=pl.String
    )


def _flatten_column(name: str, cells: pl.Expr, sample: pl.Series) -> list[tuple[str, pl.Expr]]:
    """Return named expressions for the scalar or 1-D list columns in `cells`, given a `sample` of its first rows."""
    dtype = sample.dtype
    if isinstance(dtype, pl.Struct):
        fields = [
            (f"{name}.{part}", cells.struct.field(part), sample.struct.field(part)) for part in sample.struct.fields
        ]
        return [column for field in fields for column in _flatten_column(*field)]
    if isinstance(dtype, pl.Array):
        return _flatten_column(name, cells.arr.to_list(), sample.arr.to_list())
    if isinstance(dtype, pl.List) and isinstance(dtype.inner, pl.List | pl.Array):  # (channels, time)
        channels = range(max(sample.list.len().drop_nulls(), default=0))
        limits.CHANNELS.check(len(channels), f"Column {name!r}")
        parts = [
            (f"{name}_{index + 1}", cells.list.get(index, null_on_oob=True), sample.list.get(index, null_on_oob=True))
            for index in channels
        ]
        return [column for part in parts for column in _flatten_column(*part)]
    if isinstance(dtype, pl.List):
        return [(name, cells)] if dtype.inner.is_numeric() or dtype.inner.is_temporal() else []
    if dtype == pl.Binary:
        return [(name, cells.map_batches(_decode_binary, pl.String, is_elementwise=True))]
    return [] if dtype == pl.Object else [(name, cells)]


def build_lazy_table(rows: pl.LazyFrame, source: str) -> Table:
    """Return a table that collects `rows` in batches, with nested columns flattened."""
    limits.COLUMNS.check(len(rows.collect_schema()), source)
    first_rows = rows.head(SAMPLE_ROW_COUNT).collect()
    columns = [
        column for index, cells in enumerate(first_rows) for column in _flatten_column(cells.name, pl.nth(index), cells)
    ]
    if not columns:
        raise InputError(f"{source} has no columns of numbers or text.")
    skipped = [cells.name for cells in first_rows if not _flatten_column(cells.name, pl.first(), cells)]
    note = f"Skipped column(s) of objects or of lists of text: {format_list(skipped)}."
    header = [name for name, _ in columns]
    renamed = [cells.alias(name) for name, (_, cells) in zip(normalize_column_names(header), columns, strict=True)]
    return Table(
        source,
        header,
        sample=first_rows.select(renamed),
        iter_batches=lambda numeric_columns: rows.select(renamed).collect_batches(
            chunk_size=compute_batch_size(len(header))
        ),
        estimated_row_count=rows.select(pl.len()).collect().item(),
        metadata=TableMetadata(notes=(note,) if skipped else ()),
    )


def _format_zoned_dates(cells: Any) -> pl.Series:
    """Return zone-aware pandas dates as ISO strings, because Polars lacks some zones, such as +05:30."""
    local = pl.Series(cells.dt.tz_localize(None).to_numpy("datetime64[us]"))
    utc = pl.Series(cells.dt.tz_convert(None).to_numpy("datetime64[us]"))
    minutes = (local - utc).dt.total_minutes()
    offsets = {
        offset: f"{'-' if offset < 0 else '+'}{abs(offset) // 60:02}:{abs(offset) % 60:02}"
        for offset in minutes.drop_nulls().unique()
    }
    return local.dt.to_string("%Y-%m-%dT%H:%M:%S%.6f") + minutes.replace_strict(offsets, return_dtype=pl.String)


def _convert_nested_cell(cell: Any) -> list[Any]:
    """Return a cell's series as a list of floats, or of Python dates, times or durations."""
    items = np.asarray(cell)
    if items.dtype.kind in "Mm":
        return items.astype("datetime64[us]" if items.dtype.kind == "M" else "timedelta64[us]").tolist()
    is_temporal = items.size and isinstance(items.flat[0], date | time | timedelta)
    return (items if is_temporal else np.asarray(cell, dtype=float)).tolist()


def _convert_pandas_column(name: str, cells: Any) -> pl.Series:
    """Convert one column without requiring PyArrow."""
    if str(cells.dtype).startswith("period"):
        cells = cells.dt.to_timestamp()
    if cells.dtype.kind == "c":
        raise InputError(f"{_FRAME_SOURCE}, column {name!r}: pass complex numbers as their real and imaginary parts.")
    if cells.dtype.kind == "M" and cells.dt.tz:
        return _format_zoned_dates(cells)
    if cells.dtype.kind in "Mm":
        return pl.Series(cells.to_numpy("datetime64[us]" if cells.dtype.kind == "M" else "timedelta64[us]"))
    if isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "biuf":
        return pl.Series(cells.to_numpy(np.float64 if cells.dtype.kind == "f" else cells.dtype.newbyteorder("=")))
    values = cells.astype(object).where(cells.notna(), None).tolist()
    try:
        if np.ndim(next((value for value in values if value is not None), 0)):  # a series in each cell
            values = [None if value is None else _convert_nested_cell(value) for value in values]
        return pl.Series(values, strict=False)
    except TypeError, ValueError, pl.exceptions.PolarsError:
        return pl.Series([None if value is None else str(value) for value in values])


def _get_index_columns(frame: Any) -> list[tuple[str, Any]]:
    """Return the informative index levels: named ones, a temporal one, or the id and time of a MultiIndex."""
    level_count = frame.index.nlevels
    if level_count > 1:
        defaults = [*(f"level{level}_id" for level in range(level_count - 2)), "id", "time"]
    else:
        is_temporal = frame.index.dtype.kind in "mM" or str(frame.index.dtype).startswith("period")
        defaults = ["time" if is_temporal else ""]
    names = [name or default for name, default in zip(frame.index.names, defaults, strict=True)]
    return [
        (name, frame.index.get_level_values(level).to_series())
        for level, name in enumerate(names)
        if name and name not in frame
    ]


def is_frame(source: object) -> bool:
    """Return whether `source` is a Polars or pandas frame, without importing pandas."""
    pandas = sys.modules.get("pandas")
    return isinstance(source, pl.DataFrame | pl.LazyFrame) or (
        pandas is not None and isinstance(source, pandas.DataFrame)
    )


def build_frame_table(frame: Any) -> Table:
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return build_lazy_table(frame.lazy(), _FRAME_SOURCE)
    index = _get_index_columns(frame)
    columns = [*index, *frame.items()]
    names = normalize_column_names([name for name, _ in columns])
    rows = pl.DataFrame(
        {name: _convert_pandas_column(name, cells) for name, (_, cells) in zip(names, columns, strict=True)}
    )
    return replace(build_lazy_table(rows.lazy(), _FRAME_SOURCE), index=tuple(names[: len(index)]))


def build_array_table(source: str, columns: Sequence[tuple[str, Any]], metadata: TableMetadata) -> Table:
    """Return a table of named arrays of equal length."""
    limits.COLUMNS.check(len(columns), source)
    header = [name for name, _ in columns]
    rows = pl.DataFrame(dict(zip(normalize_column_names(header), (values for _, values in columns), strict=True)))
    return Table(
        source,
        header,
        sample=rows.head(SAMPLE_ROW_COUNT),
        iter_batches=lambda numeric_columns: rows.iter_slices(compute_batch_size(len(header))),
        estimated_row_count=len(rows),
        metadata=metadata,
    )
