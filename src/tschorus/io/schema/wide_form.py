"""Splits a table with a row per case, or per case and channel. Timesteps are columns, or list items in a cell."""

from functools import partial

import numpy as np
import polars as pl

from tschorus._utils import limits
from tschorus.data.clocks import SECOND, Clock, TimeZone
from tschorus.data.columns import CategoricalColumn, normalize_column_names, normalize_name
from tschorus.data.groups import group_rows_by_key
from tschorus.data.layouts import pad_channels
from tschorus.data.recordings import SensorRecording, TimeAxis
from tschorus.data.settings import ReadSettings
from tschorus.errors import InputError
from tschorus.io.formats.case_lines import find_observed_length
from tschorus.io.schema.columns import Columns
from tschorus.io.schema.inference import find_step_columns
from tschorus.io.schema.long_form import SplitTable, combine_codes, encode_id_columns, format_recording_id
from tschorus.io.schema.metadata_columns import encode_numeric_column
from tschorus.io.schema.roles import Roles
from tschorus.io.time.formats import get_utc_offsets, to_microseconds
from tschorus.io.time.ordering import sort_by_time
from tschorus.io.time.parsing import infer_numeric_clock

_STEP_PREFIXES = ("", "t", "step", "time", "att")
_SENSOR_PREFIXES = ("ch", "chan", "channel", "sensor", "emg", "eeg", "ecg", "acc", "axis", "lead", "electrode")
# This many numbered columns are more likely timesteps than sensors.
_MIN_WIDE_STEP_COUNT = 16


def is_wide_form(columns: Columns, settings: ReadSettings) -> bool:
    """Return whether the table's numbered columns are timesteps rather than channels."""
    roles = columns.roles
    step_columns = find_step_columns(roles.channels)
    metadata = columns.table.metadata
    if not step_columns or roles.time or metadata.has_only_signals or metadata.device:
        return False
    prefix, steps = next(iter(step_columns.items()))
    if len(step_columns) == 1 and normalize_name(prefix) in _SENSOR_PREFIXES:
        return False
    has_step_prefix = normalize_name(prefix) in _STEP_PREFIXES
    has_many_steps = len(steps) >= _MIN_WIDE_STEP_COUNT
    if roles.sensor and len(columns.keys[roles.sensor].values) > 1:
        return has_step_prefix or (has_many_steps and settings.window is None)
    if settings.window is not None:
        return False
    if roles.ids and all(len(columns.keys[name].values) < len(columns) for name in roles.ids):
        return has_many_steps and has_step_prefix
    if roles.label:
        return has_many_steps or has_step_prefix or len(columns.keys[roles.label].values) > 1
    return (has_many_steps and not metadata.rate) or (has_step_prefix and bool(roles.ids))


def _parse_list_cells(cells: pl.Series, columns: Columns) -> list[np.ndarray]:
    lengths = cells.list.len().fill_null(0).to_numpy()
    items = cells.filter(lengths > 0).explode()
    limits.INPUT_VALUES.check(len(items) * len(columns.series), columns.table.source)
    values = (to_microseconds(items) if items.dtype.is_temporal() else items.cast(pl.Float64)).to_numpy()
    if np.isinf(values).any():
        row = int(np.searchsorted(lengths.cumsum(), np.isinf(values).argmax(), side="right"))
        raise InputError(
            f"{columns.locate_row(row)}, column {cells.name!r}: a value is infinite. Use NaN for a missing one."
        )
    return np.split(values, lengths.cumsum()[:-1].astype(int))


def _extract_row_series(columns: Columns) -> tuple[list[np.ndarray], list[str], Roles]:
    """Return each row as `(channels, time)`, the channel names if there are any, and the final roles."""
    roles = columns.roles
    if columns.series:
        names = [name for name in roles.channels if name in columns.series]
        if len(names) < len(roles.channels):
            raise InputError(
                f"{columns.table.source}: some channels hold lists and some do not. Select one kind with `channels`."
            )
        rows = zip(*(_parse_list_cells(columns.series[name], columns) for name in names), strict=True)
        return [pad_channels(channels) for channels in rows], names, roles
    step_columns = find_step_columns(roles.channels) or {"": list(range(len(roles.channels)))}
    used = {index for steps in step_columns.values() for index in steps}
    unused = [name for index, name in enumerate(roles.channels) if index not in used]
    series = columns.values.T[:, np.array(list(step_columns.values()))]
    return list(series), list(step_columns) if len(step_columns) > 1 else [], roles.ignore_columns(unused)


def _group_rows_by_case(columns: Columns, sensors: CategoricalColumn) -> list[np.ndarray]:
    """Return each case's rows in sensor order. Under equal ids, a sensor's n-th row belongs to the n-th case."""
    id_codes = encode_id_columns(columns)
    occurrences = np.empty(len(columns), dtype=int)
    for rows in group_rows_by_key(combine_codes(id_codes, sensors)):
        occurrences[rows] = np.arange(len(rows))
    cases = group_rows_by_key(combine_codes(id_codes, CategoricalColumn(np.arange(occurrences.max() + 1), occurrences)))
    label = columns.roles.label
    for rows in cases:
        if len(rows) < len(sensors.values):
            absent = np.delete(sensors.values, sensors.codes[rows])[0]
            raise InputError(
                f"{columns.locate_row(rows[0])}: this case has no row for {str(absent)!r}. Add one, even if empty."
            )
        if label and len(set(columns.keys[label].codes[rows])) > 1:
            raise InputError(
                f"{columns.locate_row(rows[0])}: the rows of this case differ in label. "
                "Name the column that identifies cases with `id`."
            )
    return [rows[np.argsort(sensors.codes[rows])] for rows in sorted(cases, key=min)]


def _infer_list_zone(cells: pl.Series) -> TimeZone | None:
    timestamps = cells.explode().drop_nulls().sort()
    offsets = get_utc_offsets(timestamps)
    if offsets is None or offsets.is_empty():
        return None
    return TimeZone.from_offsets(to_microseconds(timestamps).to_numpy(), offsets.cast(pl.Float64).to_numpy())


def _parse_list_times(columns: Columns, settings: ReadSettings) -> tuple[list[np.ndarray], Clock] | None:
    """Return each row's times and their clock, or None if no time column holds lists."""
    name = next((name for name in columns.roles.time if name in columns.series), None)
    if name is None:
        return None
    row_times = _parse_list_cells(columns.series[name], columns)
    item_dtype = columns.series[name].head(0).explode().dtype
    if item_dtype == pl.Duration:
        return [times / SECOND for times in row_times], Clock("number", "s")
    if item_dtype == pl.Time:
        return row_times, Clock("time of day", "us")
    if item_dtype.is_temporal():
        return row_times, Clock("date", "us", _infer_list_zone(columns.series[name]))
    all_times = np.concatenate(row_times)
    if np.isnan(all_times).all():
        raise InputError(f"{columns.table.source}: column {name!r} has no times. Name another with `time`.")
    return row_times, infer_numeric_clock(all_times[~np.isnan(all_times)], name, settings.time_unit)


def _locate_step(columns: Columns, row: int, step: int) -> str:
    return f"{columns.locate_row(row)}, step {step}"


def split_wide_table(columns: Columns, settings: ReadSettings, file: str, is_one_of_many: bool) -> SplitTable:
    """Return a recording per case."""
    series, channels, roles = _extract_row_series(columns)
    cases = [np.array([row]) for row in range(len(columns))]
    if roles.sensor and len(columns.keys[roles.sensor].values) > 1:
        sensors = columns.require_complete_key(roles.sensor, "channel")
        cases = _group_rows_by_case(columns, sensors)
        names = normalize_column_names(sensors.values.tolist())
        channels = [f"{name}.{column}" for name in names for column in channels] if len(channels) > 1 else names
    ids = [columns.require_complete_key(name, "id") for name in roles.ids]
    groups = columns.require_complete_key(roles.group, "group") if roles.group else None
    list_times = _parse_list_times(columns, settings)
    code_columns = {name: columns.keys[name] for name in roles.codes}
    ignored = set(roles.ignored)
    for name, numbers in zip(columns.roles.channels, columns.values, strict=False):
        if name in ignored and not roles.group:  # a numeric column that is not a timestep
            code_columns[name] = encode_numeric_column(numbers)

    recordings = []
    moved_row_count = 0
    for index, rows in enumerate(cases):
        first_row = int(rows[0])
        values = series[first_row]
        if len(rows) > 1:
            values = pad_channels([channel for row in rows for channel in series[row]])
        length = find_observed_length(values)
        if not length:
            raise InputError(f"{columns.locate_row(first_row)}: the case has no values.")
        time_axis = TimeAxis()
        if list_times:
            row_times, clock = list_times
            times = row_times[first_row][:length]
            if len(times) < length or np.isnan(times).any():
                raise InputError(f"{columns.locate_row(first_row)}: the case has fewer times than values.")
            time_axis = TimeAxis(times, clock)
        id_values = [column.get_value(first_row) for column in ids] or [index]
        recording = SensorRecording(
            format_recording_id(id_values, file if is_one_of_many else None),
            values[:, :length],
            tuple(channels),
            time_axis,
            group=groups.get_value(first_row) if groups else None,
            labels=columns.keys[roles.label].repeat_row(first_row, length) if roles.label else None,
            code_columns={name: column.repeat_row(first_row, length) for name, column in code_columns.items()},
            aliases=(str(id_values[0]),),
        )
        runs, moved_count = sort_by_time(recording, False, partial(_locate_step, columns, first_row))
        recordings += runs
        moved_row_count += moved_count
    return SplitTable(recordings, roles, moved_row_count)
