"""Converts the input of a stream (CSV lines, frames or arrays) to chunks of recordings."""

import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from tschorus.data.clocks import Clock
from tschorus.data.columns import find_change_points
from tschorus.data.fill_values import describe_fill_values, mask_fill_values
from tschorus.data.layouts import as_numeric_array
from tschorus.data.recordings import Recording
from tschorus.data.settings import Layout, ReadSettings
from tschorus.deployment.streaming.base import StreamLog
from tschorus.deployment.streaming.lines import LineBatch
from tschorus.errors import InputError
from tschorus.io.assembly.units import attach_units, convert_units
from tschorus.io.formats.table import Table
from tschorus.io.loading import TableSummary, describe_roles
from tschorus.io.schema.columns import Columns, load_columns
from tschorus.io.schema.long_form import assign_recording_indices, encode_id_columns, format_recording_id
from tschorus.io.schema.roles import Roles, assign_roles
from tschorus.io.time.parsing import decode_compact_column

logger = logging.getLogger(__name__)

_ARRAY_ID = "stream"
_MIN_CLOCK_ROW_COUNT = 8  # fewer rows may all have a zero from a clock that is not yet set


@dataclass(frozen=True)
class InputChunk:
    """Consecutive rows of one recording. A malformed line has NaN for its values and its time."""

    recording: Recording
    line_numbers: np.ndarray | None = None

    def select_rows(self, rows: slice) -> InputChunk:
        return InputChunk(
            self.recording.select_rows(rows), None if self.line_numbers is None else self.line_numbers[rows]
        )


def group_chunks_by_id(chunks: Iterable[InputChunk]) -> Iterator[InputChunk]:
    """Concatenate the chunks of each id, so that interleaved rows are not processed one by one."""
    groups: dict[Any, list[InputChunk]] = {}
    for chunk in chunks:
        groups.setdefault(chunk.recording.id, []).append(chunk)
    for group in groups.values():
        recording = replace(group[0].recording, values=np.hstack([chunk.recording.values for chunk in group]))
        times = [chunk.recording.times for chunk in group if chunk.recording.times is not None]
        line_numbers = [chunk.line_numbers for chunk in group if chunk.line_numbers is not None]
        yield InputChunk(
            recording.with_time_axis(times=np.concat(times) if times else None),
            np.concat(line_numbers) if line_numbers else None,
        )


class TableParser:
    """Parses each table with the column roles and the time format of the first table."""

    def __init__(self, settings: ReadSettings, layout: Layout | None) -> None:
        self._settings = replace(settings, channels=(layout and layout.channels) or settings.channels)
        self._units = layout.units if layout else None
        self._unique_ids: dict[str, list[str]] = {}  # by column that was ignored because its first values all differ
        self._roles: Roles | None = None
        self._last_row: Recording | None = None
        self._number_clock: Clock | None = None  # set once some rows have shown that the times are no Unix times
        self._value_range: np.ndarray | None = None  # each channel's minimum and maximum so far
        self._fill_values: set[float] = set()

    def _get_clock(self, columns: Columns) -> Clock | None:
        """Return the clock of `columns`. An uptime counter stays one when it enters the range of Unix times."""
        clock = columns.time.clock if columns.time else None
        if clock and clock.kind == "number" and len(columns) >= _MIN_CLOCK_ROW_COUNT:
            self._number_clock = clock
        return self._number_clock or clock if clock and clock.kind == "unix" else clock

    def _mask_fill_values(self, values: np.ndarray) -> np.ndarray:
        """Return `values` without fill values, judged by these and all earlier rows."""
        earlier = np.full((len(values), 2), np.nan) if self._value_range is None else self._value_range
        masked, codes = mask_fill_values(np.hstack([earlier, values]), self._settings)
        for note in describe_fill_values(codes - self._fill_values):
            logger.warning(note)
        self._fill_values |= codes
        self._value_range = np.column_stack([np.fmin.reduce(masked, axis=1), np.fmax.reduce(masked, axis=1)])
        return masked[:, 2:]

    def _assign_roles(self, table: Table) -> Roles:
        roles = assign_roles(table, self._settings, has_path=False, lenient=True, sensor=None)
        if roles.sensor or table.list_columns:
            raise InputError(f"{table.source}: a live stream needs one row per timestep and one column per channel.")
        return replace(roles, label=None)

    def _load_first_columns(self, table: Table) -> Columns:
        columns = load_columns(table, self._assign_roles(table), self._settings)
        self._roles = assign_recording_indices(columns, self._settings)[1]
        for name in set(columns.roles.ids) - set(self._roles.ids):
            self._unique_ids[name] = [value for value in columns.keys[name].values if isinstance(value, str)]
        if columns.time:
            columns = replace(columns, time=decode_compact_column(columns.time, columns.roles.time[0], table.source))
        if columns.time and columns.time.format:
            self._settings = replace(self._settings, time_format=columns.time.format)
        clock = self._get_clock(columns)
        summary = TableSummary(self._roles, "long", clock=str(clock) if clock else None)
        logger.info(describe_roles(summary, {}, ReadSettings()))
        return replace(columns, roles=self._roles)

    def _load_columns(self, table: Table, roles: Roles) -> Columns:
        for name in filter(None, (*roles.channels, *roles.time, *roles.ids, roles.group)):
            if name not in table.names:
                raise InputError(f"{table.source} lacks the column {name!r}, which the stream's first rows had.")
        return load_columns(table, roles, replace(self._settings, channels=roles.channels))

    def _check_ignored_ids(self, table: Table) -> None:
        """Raise InputError if a column that seemed to identify rows turns out to identify machines."""
        for name, values in self._unique_ids.items():
            if values and name in table.names:
                for cells in table.iter_batches(()):
                    if cells[name].cast(pl.String).is_in(values).any():
                        raise InputError(
                            f"{table.source}: the column {name!r} was ignored because its first values all differ, "
                            f"but now they repeat. If it identifies machines, set `id={name!r}`."
                        )

    def parse_table(self, table: Table) -> list[Recording]:
        """Return one chunk per run of rows with the same ids and group."""
        self._check_ignored_ids(table)
        columns = self._load_first_columns(table) if self._roles is None else self._load_columns(table, self._roles)
        key_names = [name for name in (columns.roles.group, *columns.roles.ids) if name]
        recording_indices = encode_id_columns(columns)
        time = columns.time
        named = attach_units(
            Recording(table.source, self._mask_fill_values(columns.values), columns.roles.channels), table
        )
        all_rows = Recording(None, convert_units([named], self._units)[0][0].values).with_time_axis(
            times=time.times if time else None, clock=self._get_clock(columns)
        )
        chunks = []
        for start, end in pairwise([0, *find_change_points(recording_indices).tolist(), len(columns)]):
            id_parts = [columns.keys[name].get_value(start) for name in key_names]
            chunk_id = format_recording_id(id_parts, None if id_parts else table.source)
            chunks.append(replace(all_rows.select_rows(slice(start, end)), id=chunk_id))
        return chunks

    def parse_lines(self, batch: LineBatch, log: StreamLog) -> Iterator[InputChunk]:
        """Yield chunks with a missing sample for each malformed line, which is reported to `log`."""
        self._check_ignored_ids(batch.select_rows(np.arange(len(batch.cells))))
        roles = self._roles or self._assign_roles(batch.head)
        problems = self._find_short_lines(batch, roles) | batch.problems
        rows = np.delete(np.arange(len(batch.cells)), list(problems))
        try:
            recordings = self.parse_table(batch.select_rows(rows)) if len(rows) else []
        except InputError:
            errors = self._find_errors(batch, rows, roles)
            if self._roles is None and 2 * len(errors) > len(rows):  # the options or the format are wrong
                raise InputError(next(iter(errors.values()))) from None
            problems |= {row: _extract_problem(error) for row, error in errors.items()}
            rows = np.setdiff1d(rows, list(errors))
            recordings = self.parse_table(batch.select_rows(rows)) if len(rows) else []
        for row in sorted(problems):
            log.report_malformed(int(batch.line_numbers[row]), problems[row])

        if not recordings and self._last_row is not None:
            recordings = [self._last_row.select_rows(slice(0, 0))]
        # A malformed line belongs to the recording of the line above it, or else to the batch's first.
        ends = np.cumsum([len(recording) for recording in recordings], dtype=int)
        bounds = [0, *rows[ends[:-1]], len(batch.cells)]
        for recording, (start, end) in zip(recordings, pairwise(bounds), strict=False):
            if len(recording):
                self._last_row = recording.select_rows(np.array([-1]))
            if problems:
                recording = _insert_missing_rows(recording, rows[(rows >= start) & (rows < end)] - start, end - start)
            yield InputChunk(recording, batch.line_numbers[start:end])

    def _find_short_lines(self, batch: LineBatch, roles: Roles) -> dict[int, str]:
        """A short line is valid only if it ends after the last column in use, since its last cell may be cut off."""
        if batch.cell_counts.min() >= batch.expected_cell_count:
            return {}
        used_names = filter(None, (*roles.channels, *roles.time, *roles.ids, roles.group))
        last_index = max(map(batch.head.names.index, used_names), default=0)
        rows = np.flatnonzero(batch.cell_counts < min(batch.expected_cell_count, last_index + 2))
        return {row: f"found {batch.cell_counts[row]} of {batch.expected_cell_count} cells" for row in rows.tolist()}

    def _find_errors(self, batch: LineBatch, rows: np.ndarray, roles: Roles) -> dict[int, str]:
        """Return the error of each row that cannot be loaded, by bisection."""
        table = replace(batch.select_rows(rows), first_line=int(batch.line_numbers[rows[0]]))
        try:
            columns = self._load_columns(table, roles)
            if self._roles:
                encode_id_columns(columns)
        except InputError as error:
            if len(rows) == 1:
                return {int(rows[0]): str(error)}
            first_half, second_half = np.array_split(rows, 2)
            return self._find_errors(batch, first_half, roles) | self._find_errors(batch, second_half, roles)
        return {}


def _extract_problem(message: str) -> str:
    """Return the first sentence of an error about a cell, without its source and line."""
    return re.sub(r"^.*?, line \d+, |(?<=\w)\. [A-Z].*$|\.$", "", message)


def _insert_missing_rows(recording: Recording, indices: np.ndarray, row_count: int) -> Recording:
    """Return `row_count` rows, with those of `recording` at `indices` and NaN elsewhere."""
    values = np.full((len(recording.values), row_count), np.nan)
    values[:, indices] = recording.values
    if recording.times is None:
        return replace(recording, values=values)
    times = np.full(row_count, np.nan)
    times[indices] = recording.times
    return replace(recording, values=values).with_time_axis(times=times)


def _parse_times(times: Any, n_samples: int) -> tuple[np.ndarray, Clock]:
    timestamps = np.atleast_1d(times)
    if timestamps.shape != (n_samples,) or timestamps.dtype.kind not in "iufM":
        raise InputError(
            f"`times` must be seconds or datetime64 of shape ({n_samples},), "
            f"got {timestamps.dtype} of shape {timestamps.shape}."
        )
    if not np.isfinite(timestamps).all():
        raise InputError(f"Sample {np.isfinite(timestamps).argmin()} of this chunk has no time.")
    if timestamps.dtype.kind == "M":
        return timestamps.astype("datetime64[us]").astype(float), Clock("date", "us")
    return timestamps.astype(float), Clock("number", "s")


def parse_array(samples: Any, times: Any, n_channels: int) -> list[Recording]:
    """Return one chunk, or none if `samples` is empty. The values are copied, since callers often reuse a buffer."""
    values = np.atleast_1d(as_numeric_array(samples, "`samples`")).astype(np.float64)
    if not values.size:
        return []
    shape = values.shape
    if values.ndim == 1:
        values = values[None] if n_channels == 1 else values[:, None]
    if values.ndim != 2 or len(values) != n_channels:
        advice = " Are the axes swapped? Pass samples.T." if values.shape[-1] == n_channels else ""
        raise InputError(f"`samples` must have shape ({n_channels}, n_timepoints), got shape {shape}.{advice}")
    for channel, step in np.argwhere(np.isinf(values))[:1]:
        raise InputError(
            f"`samples` has an infinite value in channel {channel} at step {step}. Use NaN if it is missing."
        )
    if times is None:
        return [Recording(_ARRAY_ID, values)]
    timestamps, clock = _parse_times(times, values.shape[1])
    return [Recording(_ARRAY_ID, values).with_time_axis(times=timestamps, clock=clock)]
