"""Parquet files. The size that the footer declares is checked first, as Polars aborts if an allocation fails."""

import io
import json
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import polars as pl

from tschorus._utils import limits
from tschorus.data.columns import match_name
from tschorus.data.settings import ReadSettings
from tschorus.io.formats.frames import build_lazy_table
from tschorus.io.formats.source_file import SourceFile, translate_read_errors
from tschorus.io.formats.table import Table, TableMetadata
from tschorus.io.formats.text import is_number, parse_number
from tschorus.io.formats.variables import find_rate

# Type codes of Thrift's compact protocol, in which the footer is encoded. Polars does not expose the footer.
_BOOLEANS = (1, 2)
_INTEGERS = (4, 5, 6)
_FIXED_WIDTHS = {3: 1, 7: 8}  # byte and double
_BINARY = 8
_COLLECTIONS = (9, 10)
_STRUCT = 12
# Field ids in parquet.thrift.
_ROW_GROUPS = 4
_COLUMN_CHUNKS = 1
_ROW_COUNT = 3
_COLUMN_METADATA = 3
_VALUE_COUNT = 5
_UNCOMPRESSED_BYTES = 6

_BYTES_PER_DECODED_VALUE = 16  # the size of a string view
_BYTES_PER_LIST_VALUE = 48  # list columns are held whole, and copied when they become cases


def _read_varint(stream: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        [byte] = stream.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("A varint is longer than 10 bytes.")


def _read_integer(stream: IO[bytes]) -> int:
    zigzag = _read_varint(stream)
    return (zigzag >> 1) ^ -(zigzag & 1)


def _read_value(stream: IO[bytes], type_code: int) -> Any:
    if type_code in _INTEGERS:
        return _read_integer(stream)
    if type_code == _STRUCT:
        return _read_struct(stream)
    if type_code in _COLLECTIONS:
        length, item_type = divmod(stream.read(1)[0], 16)
        length = _read_varint(stream) if length == 15 else length
        return [stream.read(1)[0] if item_type in _BOOLEANS else _read_value(stream, item_type) for _ in range(length)]
    width = _read_varint(stream) if type_code == _BINARY else _FIXED_WIDTHS[type_code]
    if len(value := stream.read(width)) < width:
        raise ValueError("The footer is truncated.")
    return value


def _read_struct(stream: IO[bytes]) -> dict[int, Any]:
    """Return the values by field id, except booleans."""
    fields = {}
    field_id = 0
    while header := stream.read(1)[0]:
        id_delta, type_code = divmod(header, 16)
        field_id = field_id + id_delta if id_delta else _read_integer(stream)
        if type_code not in _BOOLEANS:
            fields[field_id] = _read_value(stream, type_code)
    return fields


def _read_footer(content: Path | bytes) -> dict[int, Any]:
    with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as stream:
        trailer_offset = stream.seek(-8, io.SEEK_END)
        footer_length = int.from_bytes(stream.read(4), "little")
        stream.seek(trailer_offset - footer_length)
        return _read_struct(io.BytesIO(stream.read(footer_length)))


def _check_declared_size(content: Path | bytes, source: object) -> None:
    """Raise InputError if the list columns and the largest row group, which is decoded whole, do not fit memory."""
    list_value_count = 0
    max_row_group_bytes = 0
    for row_group in _read_footer(content)[_ROW_GROUPS]:
        chunks = [chunk[_COLUMN_METADATA] for chunk in row_group[_COLUMN_CHUNKS]]
        value_counts = [chunk[_VALUE_COUNT] for chunk in chunks]
        list_value_count += sum(count for count in value_counts if count > row_group[_ROW_COUNT])
        page_bytes = sum(chunk[_UNCOMPRESSED_BYTES] for chunk in chunks)
        max_row_group_bytes = max(max_row_group_bytes, page_bytes + _BYTES_PER_DECODED_VALUE * sum(value_counts))
    limits.INPUT_VALUES.check(list_value_count, source)
    limits.check_memory(2 * max_row_group_bytes + _BYTES_PER_LIST_VALUE * list_value_count, source)


def read_parquet_names(file: SourceFile) -> list[str]:
    """Return the column names, or none if the file does not start with Parquet's magic number."""
    if file.read_head(4) != b"PAR1":
        return []
    with translate_read_errors(file, "Parquet"):
        return list(pl.read_parquet_schema(file.load_content()))


def _apply_attributes(table: Table, key_values: dict[str, str]) -> TableMetadata:
    """Return the metadata with the rate and units in the footer's key-value pairs, or in pandas' `attrs` there."""
    attributes = key_values | json.loads(key_values.get("PANDAS_ATTRS", "{}"))
    numbers = {name: np.array(parse_number(str(value))) for name, value in attributes.items() if is_number(str(value))}
    stated_units = attributes["units"] if isinstance(attributes.get("units"), dict) else {}
    units = {name: str(unit) for key, unit in stated_units.items() if (name := match_name(key, table.names))}
    return replace(table.metadata, rate=find_rate(numbers), units=units)


def read_parquet(file: SourceFile, settings: ReadSettings) -> list[Table]:
    with translate_read_errors(file, "Parquet"):
        content = file.load_content()
        _check_declared_size(content, file)
        table = build_lazy_table(pl.scan_parquet(content, glob=False, hive_partitioning=False), str(file))
        table = replace(table, metadata=_apply_attributes(table, pl.read_parquet_metadata(content)))

    def iter_batches(numeric_columns: Collection[str]) -> Iterator[pl.DataFrame]:
        with translate_read_errors(file, "Parquet"):
            yield from table.iter_batches(numeric_columns)

    return [replace(table, iter_batches=iter_batches)]
