"""Opens the value of `labels` as a table or as a vector, and assigns a vector's labels by position."""

import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from tschorus.data.columns import CategoricalColumn
from tschorus.data.recordings import Recording
from tschorus.data.settings import ReadSettings
from tschorus.errors import InputError
from tschorus.io.assembly.label_columns import (
    blank_rows,
    collect_rows,
    is_label_name,
    parse_label_columns,
    replace_rows,
)
from tschorus.io.formats.frames import build_frame_table, is_frame
from tschorus.io.formats.label_studio import read_label_studio
from tschorus.io.formats.registry import open_table
from tschorus.io.formats.source_file import SourceFile, resolve_existing_path
from tschorus.io.formats.table import Table, normalize_keys
from tschorus.io.role_names import is_entity_name
from tschorus.io.schema.columns import Columns, load_columns
from tschorus.io.schema.roles import Roles

_ARGUMENT_NAME = "`labels`"


@dataclass(frozen=True)
class LabelTableSource:
    """A table of labelled intervals or recordings."""

    table: Table
    mapping: dict[str, str]  # from `label_columns`
    file: SourceFile | None = None
    settings: ReadSettings = field(default_factory=ReadSettings)

    def reopen_without_header(self) -> Table:
        """Return the table with its header as the first row. Titles above that row stay skipped."""
        if self.file is None:
            return self.table
        table = _open_file(self.file, self.settings, header_row=0)
        rows = collect_rows(table)
        is_header = normalize_keys(rows.to_series().cast(pl.String)) == str(self.table.header[0]).strip()
        return replace_rows(table, blank_rows(rows, pl.Series(np.arange(len(rows)) < (is_header.arg_max() or 0))))


@dataclass(frozen=True)
class LabelDirectory:
    """A label table per recording, each named after its recording."""

    path: Path
    files: list[SourceFile]
    mapping: dict[str, str]
    settings: ReadSettings

    def open_file(self, file: SourceFile) -> LabelTableSource:
        return LabelTableSource(_open_file(file, self.settings), self.mapping, file, self.settings)


@dataclass
class LabelVector:
    """Labels without ids or times: one per row of the data, or one per recording."""

    table: Table  # has the columns "label" and "position"
    has_range_index: bool = False  # a pandas Series whose index may also be the ids 0, 1, 2, ...
    is_applied: bool = False  # set by loading, if the data has one row per label

    def __len__(self) -> int:
        return self.table.estimated_row_count

    def load_complete_column(self, role: str) -> CategoricalColumn:
        """Return the values, or raise `InputError` if one is missing. `role` names them in that error."""
        return self._load_columns().require_complete_key("label", role)

    def _load_columns(self) -> Columns:
        return load_columns(self.table, Roles("label"), ReadSettings(label="label"))

    def attach_to_rows(self, table: Table) -> Table:
        """Return `table` with the labels as its column "label", if it has one row per label."""
        if sum(_find_filled_rows(batch, table).sum() for batch in table.iter_batches(())) != len(self):
            return table
        self.is_applied = True
        labels = collect_rows(self.table)["label"]

        def add_labels(batch: pl.DataFrame, first: int) -> tuple[pl.DataFrame, int]:
            is_filled = _find_filled_rows(batch, table)
            positions = pl.select(pl.when(is_filled).then(is_filled.cum_sum().cast(pl.Int64) + (first - 1))).to_series()
            return batch.with_columns(labels.gather(positions)), first + int(is_filled.sum())

        def iter_batches(numeric_columns: Collection[str]) -> Iterator[pl.DataFrame]:
            position = 0
            for batch in table.iter_batches(numeric_columns):
                labelled_batch, position = add_labels(batch, position)
                yield labelled_batch

        header = [*table.header, "label"] if table.header and "label" not in table.names else table.header
        return replace(table, header=header, sample=add_labels(table.sample, 0)[0], iter_batches=iter_batches)

    def assign_to_recordings(self, recordings: list[Recording], sources: list[Any]) -> list[Recording]:
        """Return `recordings` with one label each, in their order. `sources` are the paths that the user gave."""
        keys: list[Any] = list(range(len(recordings)))
        if len(recordings) != len(self):  # a recording has several parts if its clock restarts
            keys = [recording.id for recording in recordings]
        position_by_key = {key: position for position, key in enumerate(dict.fromkeys(keys))}
        if len(position_by_key) != len(self):
            raise InputError(
                f"{self.table.source} has {len(self):,} labels, but the data has {len(position_by_key):,} "
                f"recording(s) with {sum(map(len, recordings)):,} samples. Give one label per recording, or one per "
                "row of a single table, or a table with an id column."
            )
        ids = [str(recording.id) for recording in recordings]
        positions = [position_by_key[key] for key in keys]
        if self.has_range_index and set(ids) == set(map(str, range(len(self)))):
            positions = list(map(int, ids))
        elif not _has_unambiguous_order(recordings, sources):
            raise InputError(
                f"{self.table.source} has no ids, and the order of the recordings is ambiguous: sorting their names "
                "gives another order than the data has. Give a table with the columns id and label."
            )
        labels = self._load_columns().keys["label"]
        return [
            replace(recording, labels=labels.repeat_row(position, len(recording)))
            for recording, position in zip(recordings, positions, strict=True)
        ]


type LabelSource = LabelTableSource | LabelDirectory | LabelVector


def _find_filled_rows(batch: pl.DataFrame, table: Table) -> pl.Series:
    """Return a mask of the rows that count as data: all rows of a frame, and the non-blank lines of a text file."""
    if table.first_line is None:
        return pl.repeat(True, len(batch), eager=True)
    return batch.select(pl.any_horizontal(pl.all().is_not_null())).to_series()


def _has_unambiguous_order(recordings: list[Recording], sources: list[Any]) -> bool:
    """Return whether `recordings`, which are in natural order, are also in the order of their rows and paths."""
    paths = [str(recording.path or "") for recording in recordings]
    locations = list(zip(paths, (recording.first_row for recording in recordings), strict=True))
    source_paths = [os.fspath(source) for source in sources if isinstance(source, str | os.PathLike)]
    return locations == sorted(locations) and source_paths == sorted(source_paths)


def _build_vector(table: Table, has_range_index: bool = False) -> LabelVector:
    cells = collect_rows(table).to_series(0)
    if table.first_line is not None:  # blank lines at the end of a file are no labels
        cells = cells.head(len(cells) - int(cells.reverse().is_not_null().arg_max() or 0))
    rows = pl.DataFrame({"label": cells, "position": np.arange(len(cells))})
    return LabelVector(replace_rows(table, rows), has_range_index)


def _open_file(file: SourceFile, settings: ReadSettings, header_row: int | None = None) -> Table:
    if file.suffix == ".json" and (table := read_label_studio(file, settings.encoding)):
        return table
    try:
        table = open_table(file, ReadSettings(encoding=settings.encoding, header_row=header_row))
    except InputError as error:  # `exclude` applies only to the data
        raise InputError(re.sub(r" [^.`]*`exclude`\.", "", str(error))) from error
    # The label table may have another locale than the data, so evidence in it overrides `decimal`.
    return table if len(table.decimal_marks) == 1 else replace(table, decimal=settings.decimal)


def open_vector(file: SourceFile, settings: ReadSettings) -> LabelVector | None:
    """Return the values of a file with one column, or None if it has several."""
    table = _open_file(file, settings)
    if len(table.names) > 1:
        return None
    is_first_row_data = table.header and not (is_label_name(table.names[0]) or is_entity_name(table.names[0]))
    return _build_vector(_open_file(file, settings, header_row=0) if is_first_row_data else table)


def _build_argument_table(frame: Any) -> Table:
    return replace(build_frame_table(frame), source=_ARGUMENT_NAME)


def _convert_series(series: Any, data: Any) -> LabelTableSource | LabelVector:
    """A pandas Series is matched by its index, unless that is the default one or that of the frame `data`."""
    frame = series.to_frame("label").reset_index(drop=True)
    has_range_index = series.index.equals(frame.index)
    has_row_index = is_frame(data) and hasattr(data, "index") and series.index.equals(data.index)
    if has_range_index or has_row_index:
        return _build_vector(_build_argument_table(frame), has_range_index)
    if series.index.dtype.kind in "mM":
        return LabelTableSource(_build_argument_table(frame.assign(start=series.index)), {"end": "next"})
    ids = [":".join(map(str, key)) if isinstance(key, tuple) else str(key) for key in series.index]
    return LabelTableSource(_build_argument_table(frame.assign(id=ids)), {})


def _convert_array(labels: Any) -> pl.Series:
    if isinstance(labels, pl.Series):
        return labels
    values = np.asarray(labels, dtype=None if hasattr(labels, "dtype") else object)
    if values.shape[1:] not in ((), (1,)) or not values.ndim or not values.size:
        raise InputError(
            f"{_ARGUMENT_NAME} must be a path, a frame, a dict or a non-empty 1-D array, got "
            f"{type(labels).__name__} of shape {values.shape}."
        )
    items = [item.item() if isinstance(item, np.generic) else item for item in values.ravel().tolist()]
    items = [item.decode(errors="replace") if isinstance(item, bytes) else item for item in items]
    if not all(isinstance(item, str | int | float | None) for item in items):
        raise InputError(f"{_ARGUMENT_NAME} must hold strings or numbers. For intervals, pass one file or frame.")
    return pl.Series([None if item != item else item for item in items], strict=False)


def open_label_source(labels: Any, label_columns: Any, settings: ReadSettings, data: Any) -> LabelSource | None:
    """Open the arguments `labels` and `label_columns` of `read`, whose source is `data`."""
    mapping = parse_label_columns(label_columns)
    if labels is None:
        if mapping:
            raise InputError(f"`label_columns={label_columns!r}` requires `labels`.")
        return None
    if isinstance(labels, str | os.PathLike):
        path = resolve_existing_path(labels)
        if path.is_dir():
            files = [SourceFile(item) for item in sorted(path.rglob("[!.]*")) if item.is_file()]
            return LabelDirectory(path, files, mapping, settings)
        file = SourceFile(path)
        table = _open_file(file, settings)
        return LabelTableSource(table, mapping, file, settings) if len(table.names) > 1 else open_vector(file, settings)
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(labels, pandas.DataFrame) and labels.shape[1] == 1 and not mapping:
        labels = labels.iloc[:, 0]
    if pandas is not None and isinstance(labels, pandas.Series):
        return _convert_series(labels, data)
    if isinstance(labels, Mapping):
        rows = {"id": list(map(str, labels)), "label": _convert_array(list(labels.values()))}
        return LabelTableSource(_build_argument_table(pl.DataFrame(rows)), mapping)
    if not is_frame(labels):
        return _build_vector(_build_argument_table(pl.DataFrame({"label": _convert_array(labels)})))
    table = replace(build_frame_table(labels), decimal=settings.decimal)
    return LabelTableSource(table, mapping) if len(table.names) > 1 else _build_vector(table)
