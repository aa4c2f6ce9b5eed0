"""JSON and JSON Lines files with a record per row, and Edge Impulse's data acquisition format."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatch
from functools import lru_cache
from itertools import chain, islice
from typing import Any

import numpy as np
import polars as pl

from tschorus._utils import limits
from tschorus.data.columns import TIME_WORDS, split_words
from tschorus.data.settings import ReadSettings
from tschorus.errors import InputError
from tschorus.io.devices import detect_device
from tschorus.io.formats.device_metadata import read_device_metadata
from tschorus.io.formats.frames import build_array_table
from tschorus.io.formats.signals import Signal, build_signal_table
from tschorus.io.formats.source_file import SourceFile, translate_read_errors
from tschorus.io.formats.table import Table, TableMetadata
from tschorus.io.formats.text import open_text

_MEMORY_FACTOR = 16  # Python objects, relative to their text
_PREVIEW_BYTES = 1 << 13
# A list up to this long is one sample of a sensor with several axes. A longer one is a series.
_MAX_AXIS_COUNT = 4
_MAX_TIMED_AXIS_COUNT = 16  # in a record with a time
_TIME_KEY_WORDS = frozenset([*TIME_WORDS, "t", "ts"])
_NUMBER = rb"\s*(-?\d|NaN)"
# An array of rows, an object of numeric columns, or JSON Lines.
_TABLE_START = re.compile(rb'\s*(\[\s*[{\[]|\{\s*"[^"]*"\s*:\s*\[(%b|\s*"\d)|\{.*\}\s*\n\s*\{)' % _NUMBER)

type Record = dict[str, Any]


@lru_cache(maxsize=256)
def _has_time_key(keys: tuple[str, ...]) -> bool:
    return any(not _TIME_KEY_WORDS.isdisjoint(split_words(key)) for key in keys)


def _iter_fields(name: str, value: Any, max_axis_count: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _iter_fields(f"{name}.{key}" if name else key, item, max_axis_count)
    elif isinstance(value, list) and (len(value) <= max_axis_count or isinstance(value[0], list | dict)):
        for number, item in enumerate(value, start=1):
            yield from _iter_fields(f"{name}_{number}", item, max_axis_count)
    else:
        yield name, value


def _flatten_record(value: Any) -> Record:
    """Return an object or an array as one row. `{"acc": {"x": 1}, "gyro": [2]}` has the columns acc.x and gyro_1."""
    if isinstance(value, list):
        return dict(_iter_fields("column", value, len(value)))
    if not isinstance(value, dict):
        raise ValueError("it is not a JSON object or array")
    if not any(isinstance(item, dict | list) for item in value.values()):
        return value
    has_time = _has_time_key(tuple(key for key, item in value.items() if not isinstance(item, list)))
    return dict(_iter_fields("", value, _MAX_TIMED_AXIS_COUNT if has_time else _MAX_AXIS_COUNT))


def parse_json_line(line: str) -> Record:
    """Return one line of JSON Lines as a row. Raise ValueError, with the problem as a clause, if it is malformed."""
    try:
        return _flatten_record(json.loads(line))
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON at character {error.colno}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _convert_column(values: list[Any]) -> pl.Series:
    """A column of mixed types becomes text, so that a cell that is not a number is reported and not dropped."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {list}:
        rows = [None if row is None else pl.Series(row, dtype=pl.Float64) for row in values]
        return pl.Series(rows, dtype=pl.List(pl.Float64))
    if kinds in ({int, float}, {float}):
        return pl.Series(np.array(values, dtype=float), nan_to_null=True)
    if len(kinds) <= 1:
        return pl.Series(values)
    return pl.Series([None if value is None else str(value) for value in values])


def _build_record_table(records: list[Record], file: SourceFile) -> Table:
    names = dict.fromkeys(chain.from_iterable(records))
    if not names:
        raise InputError(f"{file} is empty. To read the other files, skip it with `exclude`.")
    limits.COLUMNS.check(len(names), file)
    limits.INPUT_VALUES.check(len(names) * len(records), file)
    columns = [(name, _convert_column([record.get(name) for record in records])) for name in names]
    return build_array_table(str(file), columns, TableMetadata())


def _build_array_of_records(records: list[Record], file: SourceFile) -> Table:
    """If the keys besides "sensor" are the columns of a device's CSV files, apply its profile."""
    keys = list(records[len(records) // 2]) if records else []
    device = detect_device(",".join(keys[1:])) if keys[:1] == ["sensor"] else None
    if device is None:
        return _build_record_table(records, file)
    sensors = {str(record.get("sensor")) for record in records}
    skipped = {name for name in sensors if any(fnmatch(f"{name}.csv", glob) for glob in device.sidecar_files)}
    table = _build_record_table([{} if record.get("sensor") in skipped else record for record in records], file)
    return replace(table, metadata=read_device_metadata(device, "", table, None))


def _read_text(file: SourceFile, encoding: str | None) -> str:
    content = file.read_bytes()
    limits.check_memory(_MEMORY_FACTOR * len(content), file)
    with open_text(content, encoding, file) as text:
        return text.read()


def _parse_lines(lines: Iterable[str], file: SourceFile) -> Table:
    records = []
    for number, line in enumerate(lines, start=1):
        try:
            records.append(parse_json_line(line) if line.strip() else {})  # empty rows preserve the line numbers
        except ValueError as error:
            raise InputError(f"{file}, line {number}: {error}. Correct or delete that line.") from None
    return replace(_build_record_table(records, file), first_line=1)


def read_json_lines(file: SourceFile, settings: ReadSettings) -> list[Table]:
    with translate_read_errors(file, "JSON Lines"):
        return [_parse_lines(_read_text(file, settings.encoding).split("\n"), file)]


@lru_cache(maxsize=4)  # every sample of a directory has the same file
def _load_label_index(content: bytes) -> dict[str, Any]:
    return {entry["path"]: entry.get("label") for entry in json.loads(content)["files"]}


def _read_edge_impulse_labels(file: SourceFile, row_count: int) -> pl.Series | None:
    """Return each row's label from the file info.labels in the directory of `file` or its parent, or None."""
    paths = {"info.labels": file.path.name, "../info.labels": f"{file.path.parent.name}/{file.path.name}"}
    for index_name, path in paths.items():
        if (index_file := file.find_sibling(index_name)) is None:
            continue
        with translate_read_errors(index_file, "Edge Impulse label"):
            label = _load_label_index(index_file.read_bytes()).get(path) or {}
            spans = label.get("labels") or ([label] if "label" in label else [])
            texts = np.full(row_count, None)
            for span in spans:
                texts[span.get("startIndex", 0) : span.get("endIndex", row_count) + 1] = str(span["label"])
        if spans:
            return pl.Series(texts.tolist(), dtype=pl.String)
    return None


def _build_edge_impulse_table(payload: Record, file: SourceFile) -> Table:
    sensors = payload["sensors"]
    limits.INPUT_VALUES.check(len(payload["values"]) * len(sensors), file)
    rows = [row if isinstance(row, list) else [row] for row in payload["values"]]  # a single sensor has bare numbers
    for index, row in enumerate(rows):
        if len(row) != len(sensors):
            raise InputError(f"{file}: sample {index} has {len(row)} value(s), but {len(sensors)} sensor(s) are named.")
    if not rows or not sensors:
        raise InputError(f"{file} has no samples. Skip it with `exclude`.")
    signals = [
        Signal(str(sensor["name"]), values, str(sensor.get("units") or "").removeprefix("N/A"))
        for sensor, values in zip(sensors, np.array(rows, dtype=float).T, strict=True)
    ]
    labels = _read_edge_impulse_labels(file, len(rows))
    interval = float(payload.get("interval_ms") or 0)  # zero for data that is not a time series
    rate = float(f"{1000 / interval:.7g}") if 0 < interval < math.inf else None
    metadata = TableMetadata(device="Edge Impulse", has_only_signals=labels is None, rate=rate)
    return build_signal_table(str(file), signals if labels is None else [*signals, Signal("label", labels)], metadata)


def read_json(file: SourceFile, settings: ReadSettings) -> list[Table]:
    """Read an Edge Impulse sample, an array of records, an object of columns, or JSON Lines."""
    with translate_read_errors(file, "JSON"):
        text = _read_text(file, settings.encoding)
        try:
            document = json.loads(text)
        except json.JSONDecodeError as error:
            if error.msg == "Extra data":
                return [_parse_lines(text.split("\n"), file)]
            raise InputError(
                f"{file}, line {error.lineno}: it is not valid JSON at character {error.colno}, or it is truncated. "
                "Correct it, or skip it with `exclude`."
            ) from None
        if isinstance(document, list):
            return [_build_array_of_records(list(map(_flatten_record, document)), file)]
        if isinstance(payload := document.get("payload"), dict) and "sensors" in payload:
            return [_build_edge_impulse_table(payload, file)]
        lengths = {len(value) if isinstance(value, list) else 0 for value in document.values()}
        if len(lengths) == 1 and lengths != {0}:
            rows = zip(*document.values(), strict=True)
            return [_build_record_table([_flatten_record(dict(zip(document, row, strict=True))) for row in rows], file)]
    raise InputError(
        f"{file} is not a table. JSON must be an array of records, an object of equally long arrays, JSON Lines, "
        "or an Edge Impulse sample."
    )


def is_edge_impulse_sample(file: SourceFile) -> bool:
    head = file.read_head(_PREVIEW_BYTES)
    return b'"payload"' in head and (b'"interval_ms"' in head or b'"protected"' in head)


def is_json_table(file: SourceFile) -> bool:
    """Return whether `file` starts like a table, as opposed to settings or a report."""
    return bool(_TABLE_START.match(file.read_head(_PREVIEW_BYTES).removeprefix(b"\xef\xbb\xbf")))


def read_json_names(file: SourceFile) -> list[str]:
    """Return the keys of the first record, up to its first nested object."""
    first_record = file.read_head(_PREVIEW_BYTES).decode(errors="replace").partition("}")[0]
    return [match[1] for match in islice(re.finditer(r'"([^"]*)"\s*:', first_record), 100)]
