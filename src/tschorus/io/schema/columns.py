"""Loads a table's columns as arrays. It reads one batch at a time, so the whole text is never in memory."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from tschorus._utils import limits
from tschorus.data.columns import MISSING, CategoricalColumn, find_name, match_name, natural_sort_key
from tschorus.data.fill_values import NO_FILL_VALUES, find_fill_values
from tschorus.data.regression_targets import TARGET_SEPARATOR, has_continuous_values
from tschorus.data.settings import ReadSettings
from tschorus.errors import InputError
from tschorus.io.buffer import RowBuffer
from tschorus.io.formats.table import Table, make_number_error, normalize_keys
from tschorus.io.schema.roles import Roles
from tschorus.io.time.parsing import TimeColumn, TimeReader
from tschorus.progress import track_progress

_BYTES_PER_KEY_RUN = 128  # peak memory of _KeyReader.finish


@dataclass(frozen=True)
class Columns:
    """The columns of a table that have a role, as arrays."""

    table: Table
    roles: Roles
    values: np.ndarray  # (channels, rows); without the channels in `series`
    series: dict[str, pl.Series]  # the columns that have a list in each cell
    keys: dict[str, CategoricalColumn]  # the label, group, id, sensor, axis and code columns
    time: TimeColumn | None
    empty_rows: np.ndarray  # indices in the table; the arrays omit these rows

    def __len__(self) -> int:
        return self.values.shape[1]

    def locate_row(self, row: int) -> str:
        """Return the source and line of a row of the arrays, for a message."""
        skipped_count = np.searchsorted(self.empty_rows - np.arange(len(self.empty_rows)), row, side="right")
        return self.table.describe_location(int(row + skipped_count))

    def require_complete_key(self, name: str, role: str) -> CategoricalColumn:
        """Return the key column `name`, or raise `InputError` if it has a missing cell."""
        missing_rows = np.flatnonzero(self.keys[name].codes == MISSING)
        if len(missing_rows):
            location = self.locate_row(int(missing_rows[0]))
            raise InputError(f"{location}, column {name!r}: the {role} is missing. Fill it in on every row.")
        return self.keys[name]


class _KeyReader:
    """Reads a label or id column with run-length encoding, since it usually has far fewer runs than rows."""

    def __init__(self, table: Table, name: str, is_label: bool) -> None:
        self._table = table
        self._name = name
        self._is_label = is_label
        self._runs: list[pl.DataFrame] = []
        self._run_count = 0

    def add(self, batch: pl.DataFrame, rows: np.ndarray) -> None:
        self._runs.append(batch[self._name].rle().struct.unnest())
        self._run_count += len(self._runs[-1])
        limits.check_memory(_BYTES_PER_KEY_RUN * self._run_count, f"Column {self._name!r}")

    def finish(self) -> CategoricalColumn:
        runs = pl.concat(self._runs)
        cells = normalize_keys(runs["value"])
        if self._is_label and self._table.missing_values:
            values_as_numbers = self._table.parse_numbers(cells)[0]
            is_marker = cells.cast(pl.String).str.to_lowercase().is_in(list(map(str.lower, self._table.missing_values)))
            cells = cells.set((is_marker | values_as_numbers.is_in(self._table.missing_numbers)).fill_null(False), None)
        distinct = cells.drop_nulls().unique()
        # Regression targets have too many distinct values for the slow natural sort.
        are_targets = self._is_label and len(distinct) > limits.CLASSES.maximum
        sort_key = natural_sort_key if cells.dtype == pl.String and not are_targets else None
        values = sorted(distinct.to_list(), key=sort_key)
        if not values:
            return CategoricalColumn(np.array([]), np.broadcast_to(np.int32(MISSING), int(runs["len"].sum())))
        code_dtype = pl.Int8 if len(values) < 100 else pl.Int32  # one code is stored per row
        codes = cells.replace_strict(values, range(len(values)), default=MISSING, return_dtype=code_dtype)
        may_be_numeric = self._is_label and cells.dtype == pl.String and any(text[-1].isdigit() for text in values)
        numbers = self._parse_numbers(pl.Series(values)) if may_be_numeric else None
        return CategoricalColumn(np.array(values), np.repeat(codes.to_numpy(), runs["len"].to_numpy()), numbers)

    def _parse_numbers(self, labels: pl.Series) -> np.ndarray:
        numbers, invalid_indices = self._table.parse_numbers(labels)
        return (numbers.scatter(invalid_indices, None) if len(invalid_indices) else numbers).to_numpy()


class _NumberReader:
    """Reads the channel columns into one float64 array."""

    def __init__(self, table: Table, names: list[str]) -> None:
        self._table = table
        self._names = names
        self._buffer = RowBuffer(len(names), table.estimated_row_count)
        # Errors are deferred: a column that starts empty may hold comments, which is an error only beside numbers.
        self._errors: dict[str, InputError] = {}

    @property
    def row_count(self) -> int:
        return self._buffer.filled.shape[1]

    def _parse_numbers(self, cells: pl.Series, rows: np.ndarray) -> np.ndarray:
        if cells.dtype == pl.Float64:
            return cells.to_numpy()
        numbers, invalid_indices = self._table.parse_numbers(cells)
        if len(invalid_indices) and cells.name not in self._errors:
            index = invalid_indices[0]
            location = self._table.describe_location(rows[index])
            self._errors[cells.name] = make_number_error(location, cells.name, cells[index])
        return numbers.to_numpy()

    def add(self, batch: pl.DataFrame, rows: np.ndarray) -> None:
        block = self._buffer.append([self._parse_numbers(batch[name], rows) for name in self._names], len(batch))
        if self._table.missing_numbers:
            block[np.isin(block, self._table.missing_numbers)] = np.nan
        if np.isinf(block).any():
            row, channel = np.argwhere(np.isinf(block.T))[0]
            raise InputError(
                f"{self._table.describe_location(rows[row])}, column {self._names[channel]!r}: the value is infinite. "
                "Leave the cell empty, or read it as missing with `missing_values='inf'`."
            )

    def finish(self, may_drop: bool) -> tuple[np.ndarray, list[str]]:
        """Return the values, and the names of the columns dropped because they are empty or hold only comments."""
        values = self._buffer.filled
        dropped = []
        for name, channel in zip(self._names, values, strict=True):
            is_unnamed = name.startswith("unnamed: ") or (not self._table.header and name == self._names[-1])
            is_droppable = may_drop and (is_unnamed or name in self._errors)
            if is_droppable and np.isnan(channel).all() and self._table.is_empty_in_sample(name):
                dropped.append(name)
            elif name in self._errors:
                raise self._errors[name]
        return (values[[name not in dropped for name in self._names]] if dropped else values), dropped


def _find_empty_rows(batch: pl.DataFrame) -> np.ndarray | None:
    """Return a mask of the rows in which every cell is empty, or None if two columns already rule them out."""
    if not batch.to_series(-1).has_nulls() or not batch.to_series(1 % batch.width).has_nulls():
        return None
    text = pl.col(pl.String).str.strip_chars().replace("", None)
    return batch.with_columns(text).select(pl.all_horizontal(pl.all().is_null())).to_series().to_numpy()


def _iter_indexed_batches(
    table: Table, numeric_columns: list[str], channel_count: int
) -> Iterator[tuple[pl.DataFrame, np.ndarray]]:
    """Yield each batch with the indices of its rows in the table."""
    limits.INPUT_VALUES.check(table.estimated_row_count * channel_count / 2, table.source)  # halved: an estimate
    row_count = 0
    with track_progress(f"Reading {table.source}", table.estimated_row_count) as advance:
        for batch in table.iter_batches(numeric_columns):
            yield batch, np.arange(row_count, row_count + len(batch))
            row_count += len(batch)
            limits.INPUT_VALUES.check(row_count * channel_count, table.source)
            advance(len(batch))


def _unlabel_fill_values(labels: CategoricalColumn) -> CategoricalColumn:
    """Return `labels` without the fill values of a continuous target. Among classes, 999 may name one."""
    numbers = labels.values if labels.values.dtype.kind in "iuf" else labels.numeric_values
    if numbers is None or not has_continuous_values(labels) or not (codes := find_fill_values(numbers)):
        return labels
    is_missing = np.append(np.isin(numbers, codes), True)[labels.codes]
    return replace(labels, codes=np.where(is_missing, MISSING, labels.codes))


def load_columns(table: Table, roles: Roles, settings: ReadSettings) -> Columns:
    """Read all rows of the columns that have a role, skipping empty rows."""
    list_batches: dict[str, list[pl.Series]] = {
        name: [] for name in (*roles.channels, *roles.time) if name in table.list_columns
    }
    channels = [name for name in roles.channels if name not in list_batches]
    number_reader = _NumberReader(table, channels)
    key_names = (roles.label, roles.group, roles.sensor, roles.axis, *roles.ids, *roles.codes)
    key_readers = {name: _KeyReader(table, name, name == roles.label) for name in key_names if name}
    for name in key_readers.keys() & set(table.list_columns):
        raise InputError(f"{table.source}: column {name!r} holds lists, so it can only be a channel or the time.")
    time_reader = (
        TimeReader(table, roles.time, settings, roles.time_fields) if roles.time and not list_batches else None
    )
    readers: list[_NumberReader | _KeyReader | TimeReader] = [number_reader, *key_readers.values()]
    readers += [time_reader] if time_reader else []
    numeric_columns = channels + list(time_reader.numeric_columns if time_reader else ())

    empty_rows = [np.empty(0, dtype=int)]
    for batch, rows in _iter_indexed_batches(table, numeric_columns, len(channels)):
        if (is_empty := _find_empty_rows(batch)) is not None:
            empty_rows.append(rows[is_empty])
            batch = batch.filter(~is_empty)
            rows = rows[~is_empty]
        if len(batch):
            for reader in readers:
                reader.add(batch, rows)
            for name, parts in list_batches.items():
                parts.append(batch[name])
    if not number_reader.row_count:
        raise InputError(f"{table.source} has no rows.")

    values, dropped = number_reader.finish(may_drop=settings.channels is None)
    if channels and len(dropped) == len(channels):
        raise InputError(f"{table.source} has no columns of numbers to use as channels.")
    keys = {name: reader.finish() for name, reader in key_readers.items()}
    for column, requested in ((roles.label, settings.label), (roles.group, settings.group)):
        if column and requested is None and not len(keys[column].values):  # an inferred column that is empty
            dropped.append(column)
    if roles.label and settings.missing_values != NO_FILL_VALUES:
        keys[roles.label] = _unlabel_fill_values(keys[roles.label])
    columns = Columns(
        table,
        roles.ignore_columns(dropped),
        values,
        series={name: pl.concat(parts) for name, parts in list_batches.items()},
        keys=keys,
        time=time_reader.finish() if time_reader else None,
        empty_rows=np.concatenate(empty_rows),
    )
    if time_reader and columns.time and roles.channels:
        time_reader.check_date_order(columns.time, columns.locate_row)
    return columns


def merge_target_columns(table: Table, settings: ReadSettings) -> Table:
    """For a `label` such as "wear,load", add one column of that name that holds both targets, and ignore the two.

    Several targets are then ordered, joined and resampled like a single label column.
    """
    label = settings.label
    if not (settings.target and label and "," in label) or match_name(label, table.names):
        return table
    requested = label.split(",")
    if not any(match_name(name, table.names) for name in requested):  # new data, or another sensor's file
        return table
    columns = [find_name(name, table.names, "target column", table.source) for name in requested]

    def normalize_targets(cells: pl.Series) -> pl.Series:
        numbers, invalid_indices = table.parse_numbers(normalize_keys(cells))
        if len(invalid_indices):
            raise make_number_error(table.source, cells.name, cells[invalid_indices[0]])
        return numbers.cast(pl.String)

    def add_merged_column(batch: pl.DataFrame) -> pl.DataFrame:
        targets = [normalize_targets(batch[name]) for name in columns]
        text = pl.concat_str([cells.fill_null("") for cells in targets], separator=TARGET_SEPARATOR)
        has_any_target = pl.any_horizontal(cells.is_not_null() for cells in targets)
        return batch.with_columns(pl.when(has_any_target).then(text).alias(label))

    def iter_batches(numeric_columns: Collection[str]) -> Iterator[pl.DataFrame]:
        return map(add_merged_column, table.iter_batches(numeric_columns))

    return replace(
        table,
        header=[*table.header, label] if table.header else [],
        sample=add_merged_column(table.sample),
        iter_batches=iter_batches,
        metadata=replace(table.metadata, ignored=(*table.metadata.ignored, *columns)),
    )
