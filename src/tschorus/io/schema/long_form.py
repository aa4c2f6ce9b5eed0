"""Splits a table with a row per timestep, or per timestep and sensor, into per-sensor recordings."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tschorus._utils import limits
from tschorus.data.clocks import TimeZone
from tschorus.data.columns import CategoricalColumn, find_change_points, normalize_name
from tschorus.data.groups import group_rows_by_key
from tschorus.data.recordings import SensorRecording, TimeAxis
from tschorus.data.settings import ReadSettings
from tschorus.io.role_names import REPETITION_NAMES, VALUE_NAMES, is_entity_name, matches_stem
from tschorus.io.schema.columns import Columns
from tschorus.io.schema.inference import has_time_word
from tschorus.io.schema.roles import Roles
from tschorus.io.time.ordering import ClockEvidence, sort_by_time

# An id column with one of these prefixes may be a row counter that restarts.
_COUNTER_PREFIXES = ("sample", "seq", "packet", "frame", "row", "step", "reading")
_MIN_COUNTER_PERIOD = 100  # for an id column with any other name


class SplitTable(NamedTuple):
    """The recordings of a table, its final roles, and the number of rows that were moved into time order."""

    recordings: list[SensorRecording]
    roles: Roles
    moved_row_count: int


def combine_codes(codes: np.ndarray | None, column: CategoricalColumn) -> np.ndarray:
    """Return per row a consecutive index of its pair of `codes` and value of `column`."""
    if codes is None:
        return column.codes
    pairs = codes.astype(np.int64) * (len(column.values) + 1) + column.codes
    run_starts = np.append(0, find_change_points(pairs))
    run_codes = np.unique(pairs[run_starts], return_inverse=True)[1]
    return np.repeat(run_codes, np.diff(run_starts, append=len(pairs)))


def encode_id_columns(columns: Columns) -> np.ndarray:
    """Return per row a code that is equal for rows with the same group and ids."""
    codes = np.zeros(len(columns), dtype=int)
    for name in filter(None, (columns.roles.group, *columns.roles.ids)):
        codes = combine_codes(codes, columns.require_complete_key(name, "id"))
    return codes


def format_recording_id(id_values: list[Any], file: str | None) -> Any:
    """Join `file` and `id_values` with colons. A single value keeps its type."""
    parts = [file, *id_values] if file else id_values
    return parts[0] if len(parts) == 1 else ":".join(map(str, parts))


def _is_wrapping_counter(name: str, columns: Columns) -> bool:
    """Return whether the id column `name` counts rows. In a panel of machines, rows share their times instead."""
    column = columns.keys[name]
    if not normalize_name(name).startswith(_COUNTER_PREFIXES):
        if len(column.values) < _MIN_COUNTER_PERIOD or is_entity_name(name) or columns.time is None:
            return False
        if 2 * np.count_nonzero(np.diff(columns.time.times) > 0) < len(columns):
            return False
    return 2 * np.count_nonzero(np.diff(column.codes) == 1) > len(columns)


def assign_recording_indices(columns: Columns, settings: ReadSettings) -> tuple[np.ndarray | None, Roles]:
    """Return each row's recording index, and the roles without inferred id columns that are empty or row counters.

    The indices are None if the table has no group or id column.
    """
    roles = columns.roles
    indices = columns.require_complete_key(roles.group, "group").codes if roles.group else None
    for name in columns.roles.ids:
        column = columns.keys[name]
        if settings.id is None:
            is_unique = len(columns) > 1 and combine_codes(indices, column).max() + 1 == len(columns)
            if not len(column.values) or is_unique or _is_wrapping_counter(name, columns):
                roles = roles.ignore_columns([name])
                continue
        indices = combine_codes(indices, columns.require_complete_key(name, "id"))
    return indices, roles


def _group_rows(codes: np.ndarray | None, row_count: int) -> Sequence[slice | np.ndarray]:
    """Return the rows of each code. If they are contiguous for all codes, they are slices, which avoid copies."""
    if codes is None:
        return [slice(0, row_count)]
    edges = np.concatenate([[0], find_change_points(codes), [row_count]])
    run_codes = codes[edges[:-1]]
    if len(run_codes) > run_codes.max() + 1:
        return group_rows_by_key(codes)
    runs = [slice(start, end) for start, end in pairwise(edges.tolist())]
    return [runs[index] for index in np.argsort(run_codes)]


def _get_first_row(rows: slice | np.ndarray) -> int:
    return rows.start if isinstance(rows, slice) else int(rows[0])


def _has_concurrent_sensors(columns: Columns, recording_indices: np.ndarray | None) -> bool:
    """Return whether two sensors of a recording overlap in time. If not, the column only says which was in use."""
    assert columns.roles.sensor
    sensors = columns.keys[columns.roles.sensor]
    if len(sensors.values) < 2:
        return False
    spans: dict[int, tuple[float, float]] = {}
    for rows in _group_rows(combine_codes(recording_indices, sensors), len(columns)):
        times = columns.time.times[rows] if columns.time else np.zeros(1)
        index = 0 if recording_indices is None else int(recording_indices[_get_first_row(rows)])
        if index in spans and times.min() <= spans[index][1] and spans[index][0] <= times.max():
            return True
        spans[index] = times.min(), times.max()
    return False


def _encode_sensors(columns: Columns, roles: Roles) -> CategoricalColumn | None:
    """Return each row's sensor. With an axis column, the names have the form "gyro.x"."""
    if roles.sensor is None:
        return None
    sensors = columns.require_complete_key(roles.sensor, "sensor")
    if roles.axis is None:
        return sensors
    axes = columns.require_complete_key(roles.axis, "axis")
    codes = combine_codes(sensors.codes, axes)
    first_rows = np.unique(codes, return_index=True)[1].tolist()
    return CategoricalColumn(np.array([f"{sensors.get_value(row)}.{axes.get_value(row)}" for row in first_rows]), codes)


def _may_have_variable_column(columns: Columns) -> bool:
    """Beside a single value column, a varying code column could identify either recordings or variables."""
    roles = columns.roles
    has_one_value = len(roles.channels) == 1 and matches_stem(roles.channels[0], VALUE_NAMES) and not roles.sensor
    return has_one_value and any(len(columns.keys[name].values) > 1 for name in roles.codes)


def _get_clock_evidence(columns: Columns, settings: ReadSettings) -> ClockEvidence:
    roles = columns.roles
    is_typed = columns.time is None or columns.time.clock.kind != "number" or columns.time.format or roles.time_fields
    if settings.time:
        return "option"
    if is_typed or roles.time[0] in (columns.table.metadata.time, *columns.table.index):
        return "declared"
    return "name" if has_time_word(roles.time[0]) else "values"


def _select_code_columns(columns: Columns, roles: Roles) -> dict[str, CategoricalColumn]:
    """Return the candidates for the group column. They include ids with an entity name or one value in the file."""
    ids = [
        name
        for name in roles.ids
        if is_entity_name(name) or (len(columns.keys[name].values) == 1 and not matches_stem(name, REPETITION_NAMES))
    ]
    return {name: columns.keys[name] for name in (*ids, *roles.codes)}


def _extract_clock_runs(
    all_rows: SensorRecording, rows: slice | np.ndarray, columns: Columns, settings: ReadSettings, may_split: bool
) -> tuple[list[SensorRecording], int]:
    """Return `rows` of the table in time order, as one recording per run of the clock, and how many moved."""

    def locate_row(row: int) -> str:
        table_row = rows.start + row if isinstance(rows, slice) else rows[row]
        return f"{columns.locate_row(table_row)}, column {columns.roles.time[-1]!r}"

    recording = all_rows.select_rows(rows)
    if columns.time and columns.time.offsets is not None:
        times = columns.time.times[rows]
        order = np.argsort(times, kind="stable")
        zone = TimeZone.from_offsets(times[order], columns.time.offsets[rows][order])
        recording = recording.with_time_axis(clock=replace(columns.time.clock, zone=zone))
    return sort_by_time(recording, may_split, locate_row, _get_clock_evidence(columns, settings))


def split_long_table(
    columns: Columns, settings: ReadSettings, file: str, is_one_of_many: bool, allows_restarts: bool
) -> SplitTable:
    """Return a recording per group, id, sensor and clock run. Several runs need `allows_restarts` or a window."""
    limits.CHANNELS.check(len(columns.values), columns.table.source)
    recording_indices, roles = assign_recording_indices(columns, settings)
    is_sensor_inferred = settings.sensor is None and roles.sensor != columns.table.metadata.sensor_column
    if roles.sensor and is_sensor_inferred and not _has_concurrent_sensors(columns, recording_indices):
        roles = roles.ignore_columns([roles.sensor])
    sensors = _encode_sensors(columns, roles)
    row_sets = _group_rows(combine_codes(recording_indices, sensors) if sensors else recording_indices, len(columns))
    first_rows = [_get_first_row(rows) for rows in row_sets]

    # The group is part of a recording's id only if the id columns alone are not unique.
    id_columns = list(roles.ids)
    distinct_ids = {tuple(columns.keys[name].codes[row] for name in id_columns) for row in first_rows}
    if roles.group and recording_indices is not None and len(distinct_ids) <= recording_indices.max():
        id_columns.insert(0, roles.group)
    all_rows = SensorRecording(
        file,
        columns.values,
        roles.channels,
        TimeAxis(columns.time.times, columns.time.clock) if columns.time else TimeAxis(),
        labels=columns.keys[roles.label] if roles.label else None,
        code_columns=_select_code_columns(columns, roles),
    )
    recordings: list[SensorRecording] = []
    moved_row_count = 0
    may_split = (allows_restarts or settings.window is not None) and not _may_have_variable_column(columns)
    for rows, first_row in zip(row_sets, first_rows, strict=True):
        id_values = [columns.keys[name].get_value(first_row) for name in id_columns]
        identified = replace(
            all_rows,
            first_row=first_row,
            id=format_recording_id(id_values, file if is_one_of_many or not id_values else None),
            group=columns.keys[roles.group].get_value(first_row) if roles.group else None,
            sensor=str(sensors.get_value(first_row)) if sensors else None,
            aliases=tuple(str(columns.keys[name].get_value(first_row)) for name in (roles.group, *roles.ids) if name),
        )
        runs, moved_count = _extract_clock_runs(identified, rows, columns, settings, may_split)
        recordings += runs
        moved_row_count += moved_count
    return SplitTable(recordings, roles, moved_row_count)
