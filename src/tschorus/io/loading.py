"""Loads the tables of one file group or frame as per-sensor recordings, and describes how they were read."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from tschorus.data.columns import MISSING, CategoricalColumn, format_list, match_name
from tschorus.data.fill_values import describe_fill_values, mask_fill_values
from tschorus.data.recordings import SensorRecording
from tschorus.data.settings import NO_SENSOR, ReadSettings
from tschorus.errors import InputError
from tschorus.io.assembly.label_conflicts import resolve_duplicate_timestamps
from tschorus.io.assembly.units import apply_unit_column, attach_units
from tschorus.io.discovery.file_groups import FileGroup, get_path_part, is_path_spec
from tschorus.io.formats.registry import read_tables
from tschorus.io.formats.source_file import SourceFile
from tschorus.io.formats.table import Table, TableMetadata
from tschorus.io.role_names import SHEET
from tschorus.io.schema.clocks import apply_device_clock, select_shared_clock, split_by_clock
from tschorus.io.schema.columns import Columns, load_columns, merge_target_columns
from tschorus.io.schema.inference import list_clock_columns
from tschorus.io.schema.long_form import split_long_table
from tschorus.io.schema.roles import Roles, assign_roles
from tschorus.io.schema.sensor_names import (
    TableSensor,
    identify_sensor,
    is_other_sensor_type,
    may_be_requested,
    name_sensor_channels,
)
from tschorus.io.schema.wide_form import is_wide_form, split_wide_table
from tschorus.io.time.ordering import NotAClockError
from tschorus.io.time.parsing import decode_compact_column
from tschorus.io.time.sampling_rate import infer_time_axis

_MAX_CHANCE_ROW_COUNT = 4  # this many rows can have the same time by chance
_FORM_DESCRIPTIONS = {"long": "", "wide": "Wide form: each row is a case. ", "lists": "Each cell holds a series. "}


@dataclass(frozen=True)
class LoadOptions:
    """The settings for data tables, and the context in which they apply."""

    settings: ReadSettings
    is_lenient: bool  # for a fitted model: all columns except channels may be absent
    is_group_optional: bool = False  # the column `settings.group` may be absent, because a label table has it
    default_form: str | None = None  # of an earlier table; it applies if `settings.form` is None
    prepare_table: Callable[[Table], Table] | None = None  # adds a column of per-row labels
    allows_restarts: bool = False  # split at a clock restart even without `settings.window`


@dataclass(frozen=True)
class TableSummary:
    """How a table was read. Tables that were read in the same way have equal summaries."""

    roles: Roles
    form: str
    sensor: str | None = None
    device: str | None = None
    clock: str | None = None
    time_is_stated: bool = False
    time_unit: str | None = None
    time_format: str | None = None
    separator: str | None = None
    decimal: str | None = None
    notes: tuple[str, ...] = ()
    reordering: tuple[str, int] | None = None  # the table's name and the number of rows moved into time order


@dataclass(frozen=True)
class LoadedTable:
    """The recordings of one table, and its summary."""

    recordings: list[SensorRecording]
    summary: TableSummary


def _infer_form(columns: Columns, options: LoadOptions) -> str:
    if columns.series:
        return "lists"
    settings = options.settings
    return settings.form or options.default_form or ("wide" if is_wide_form(columns, settings) else "long")


def _mask_fill_values(
    recordings: list[SensorRecording], settings: ReadSettings
) -> tuple[list[SensorRecording], list[str]]:
    """Each recording is tested separately, since one column may hold several variables."""
    masked = []
    found: set[float] = set()
    for recording in recordings:
        values, codes = mask_fill_values(recording.values, settings)
        masked.append(replace(recording, values=values) if codes else recording)
        found |= codes
    return masked, describe_fill_values(found)


def _describe_empty_rows(columns: Columns) -> list[str]:
    """Without a time column, an empty row between data rows may be either formatting or a missing sample."""
    data_rows_above = columns.empty_rows - np.arange(len(columns.empty_rows))
    if columns.time or not ((data_rows_above > 0) & (data_rows_above < len(columns))).any():
        return []
    return ["Skipped empty rows between the data rows. If they are missing samples, write NaN in them."]


def _build_summary(
    columns: Columns, roles: Roles, form: str, sensor: TableSensor | None, notes: list[str]
) -> TableSummary:
    table = columns.table
    summary = TableSummary(
        roles,
        form,
        sensor=sensor.name if sensor and sensor.prefixes_channels else None,
        device=table.metadata.device,
        separator=table.separator,
        decimal="," if table.has_decimal_commas else None,
        notes=(*table.metadata.notes, *notes, *_describe_empty_rows(columns)),
    )
    if columns.time is None:
        return summary
    clock = columns.time.clock
    return replace(
        summary,
        clock=str(clock),
        time_is_stated=roles.time == (table.metadata.time,),
        time_unit=clock.unit if clock.kind in ("number", "unix") else None,
        time_format=columns.time.format,
    )


def _has_any_label(recording: SensorRecording) -> bool:
    return recording.labels is not None and bool((recording.labels.codes != MISSING).any())


def _restrict_settings(table: Table, joined_sensor: str | None, options: LoadOptions) -> ReadSettings | None:
    """Return the settings without the columns that other tables provide, or None if the table is not needed."""
    settings = options.settings
    if options.is_group_optional and match_name(settings.group or "", table.names) is None:
        settings = replace(settings, group=None)
    if not joined_sensor or may_be_requested(joined_sensor, settings):
        return settings
    has_label_column = settings.label and match_name(settings.label, table.names)
    return replace(settings, channels=()) if has_label_column else None


def _has_constant_inferred_clock(recordings: list[SensorRecording], columns: Columns, settings: ReadSettings) -> bool:
    if columns.time is None or settings.time or columns.table.metadata.time or columns.roles.sensor:
        return False
    is_constant = all(each.times is not None and each.times[0] == each.times[-1] for each in recordings)
    return is_constant and len(columns) > _MAX_CHANCE_ROW_COUNT * len(recordings)


def _demote_time_column(table: Table, roles: Roles, is_measurement: bool) -> Table | None:
    """Return `table` with its time column as a channel, or as ignored if there is another clock, or else None."""
    metadata = table.metadata
    if is_measurement:
        return replace(table, metadata=replace(metadata, signals=(*metadata.signals, *roles.time)))
    if list_clock_columns(table, [name for name in roles.ignored if name not in metadata.ignored]):
        return replace(table, metadata=replace(metadata, ignored=(*metadata.ignored, *roles.time)))
    return None


def _load_single_clock_table(
    table: Table, file_group: FileGroup, options: LoadOptions, file_sensor: str | None = None
) -> LoadedTable | None:
    sensor = identify_sensor(table, file_sensor, file_group.is_joined, options.settings)
    joined_sensor = sensor.name if sensor and sensor.is_joined else None
    settings = _restrict_settings(table, joined_sensor, options)
    if settings is None:
        return None
    roles = assign_roles(table, settings, bool(file_group.files), options.is_lenient, joined_sensor)
    if not roles.channels and not (joined_sensor is not None and roles.label):
        return None

    columns = apply_device_clock(load_columns(apply_unit_column(table, roles), roles, settings), settings)
    if columns.time:
        columns = replace(columns, time=decode_compact_column(columns.time, roles.time[0], table.source))
    form = _infer_form(columns, options)
    split_table = (
        partial(split_long_table, allows_restarts=options.allows_restarts) if form == "long" else split_wide_table
    )
    try:
        recordings, roles, moved_row_count = split_table(columns, settings, file_group.name, file_group.is_one_of_many)
    except NotAClockError as error:
        if demoted := _demote_time_column(table, roles, error.is_measurement):
            return _load_single_clock_table(demoted, file_group, options, file_sensor)
        raise
    is_constant = form == "long" and _has_constant_inferred_clock(recordings, columns, settings)
    if is_constant and (demoted := _demote_time_column(table, roles, is_measurement=False)):
        return _load_single_clock_table(demoted, file_group, options, file_sensor)
    recordings, notes = _mask_fill_values(recordings, settings)
    recordings = [attach_units(recording, columns.table) for recording in recordings]
    if roles.sensor and form == "long":
        recordings = [name_sensor_channels(recording, roles, settings) for recording in recordings]
        recordings = [recording for recording in recordings if recording.channels or _has_any_label(recording)]
    elif sensor:
        recordings = [sensor.apply_to(recording) for recording in recordings]
    recordings = [resolve_duplicate_timestamps(recording) for recording in recordings]
    recordings = [infer_time_axis(recording, table.metadata, settings) for recording in recordings]
    summary = _build_summary(columns, roles, form, sensor, notes)
    return LoadedTable(
        recordings, replace(summary, reordering=(file_group.name, moved_row_count) if moved_row_count else None)
    )


def _merge_clock_tables(tables: list[LoadedTable]) -> LoadedTable:
    """Return the recordings of the parts of one table that have separate clocks, with one summary."""
    summaries = [table.summary for table in tables]
    first = summaries[0]
    times = tuple(name for summary in summaries for name in summary.roles.time)
    roles = replace(first.roles, channels=tuple(name for summary in summaries for name in summary.roles.channels))
    notes = [note for summary in summaries for note in summary.notes]
    notes.append(f"Each signal is aligned by its own {f'time column: {format_list(times)}' if times else 'rate'}.")
    reordering = next((summary.reordering for summary in summaries if summary.reordering), None)
    summary = replace(first, roles=roles, notes=tuple(dict.fromkeys(notes)), reordering=reordering)
    return LoadedTable([recording for table in tables for recording in table.recordings], summary)


def load_table(
    table: Table, file_group: FileGroup, options: LoadOptions, file_sensor: str | None = None
) -> LoadedTable | None:
    """Return the recordings of `table`, or None for a joined sensor with neither labels nor a requested channel.

    `file_sensor` is the sensor name in the file's path.
    """
    settings = options.settings
    if options.prepare_table:
        table = options.prepare_table(table)
    if table.first_line is None or table.metadata.sensor_column:
        table = replace(table, decimal=settings.decimal, missing_values=settings.missing_values or ())
    parts = split_by_clock(merge_target_columns(table, settings), settings)
    loaded = [result for part in parts if (result := _load_single_clock_table(part, file_group, options, file_sensor))]
    return _merge_clock_tables(loaded) if len(loaded) > 1 else next(iter(loaded), None)


def _attach_file_metadata(
    loaded: LoadedTable, file: SourceFile, file_group: FileGroup, metadata: TableMetadata, settings: ReadSettings
) -> LoadedTable:
    """Add the path, its aliases, and the label and group that the path or the sheet name gives."""

    def resolve_spec(spec: str | None) -> str | None:
        return metadata.sheet if spec == SHEET else get_path_part(file.path, spec, file_group.stem)

    label = resolve_spec(settings.label)
    group = resolve_spec(settings.group)
    stem = file_group.name.removesuffix(file.unzipped_path.suffix).removesuffix(file.path.suffix)
    aliases = (file_group.name, stem, stem.rpartition("/")[2], file.unzipped_path.name, file.path.name, file.path.stem)

    def attach_metadata(recording: SensorRecording) -> SensorRecording:
        uses_path_label = label and not recording.labels
        return replace(
            recording,
            labels=CategoricalColumn.from_constant(label, len(recording)) if uses_path_label else recording.labels,
            group=group if recording.group is None else recording.group,
            path=file.path,
            aliases=(*recording.aliases, *aliases),
        )

    return replace(loaded, recordings=list(map(attach_metadata, loaded.recordings)))


def build_no_channels_error(source: str, settings: ReadSettings) -> InputError:
    problem = f"none of the channels {format_list(settings.channels)}" if settings.channels else "no values"
    return InputError(f"{source} has {problem}.")


def _build_missing_sensor_error(file_group: FileGroup, settings: ReadSettings) -> InputError:
    if not settings.sensors:
        return build_no_channels_error(file_group.name, settings)
    present = format_list([sensor for _, sensor in file_group.files if sensor])
    return InputError(
        f"{file_group.name} lacks the sensor {format_list(settings.sensors)}, on which the model was fitted. "
        f"It has: {present}. If that is the same sensor under another name, pass `sensor={NO_SENSOR!r}`."
    )


def _read_joined_files(files: list[SourceFile], settings: ReadSettings) -> dict[SourceFile, list[Table]]:
    """Return the tables of each sensor file, with the clock that they share as their time column."""
    tables = {file: read_tables(file, settings) for file in files}
    updated = iter(select_shared_clock([table for file in files for table in tables[file]], settings))
    return {file: list(islice(updated, len(tables[file]))) for file in files}


def load_file_group(file_group: FileGroup, options: LoadOptions) -> list[LoadedTable]:
    """Load the tables of one recording's files. A sensor that is not requested is read only to find the labels."""
    settings = options.settings
    results: list[LoadedTable] = []

    def is_excluded(sensor: str | None) -> bool:
        return file_group.is_joined and bool(sensor) and not may_be_requested(sensor or "", settings)

    def has_labels() -> bool:
        return any(recording.labels for loaded in results for recording in loaded.recordings)

    has_label_column = settings.label is not None and not is_path_spec(settings.label)
    files = [file for file, sensor in file_group.files if file_group.is_joined and not is_excluded(sensor)]
    joined_tables = _read_joined_files(files, settings)
    for file, sensor in sorted(file_group.files, key=lambda entry: is_excluded(entry[1])):
        if is_excluded(sensor) and (has_labels() or not has_label_column):
            continue
        if not file_group.is_joined and is_other_sensor_type(sensor, settings):
            raise _build_missing_sensor_error(file_group, settings)
        tables = joined_tables.pop(file, None) or read_tables(file, settings)
        has_several_sheets = len({table.metadata.sheet for table in tables}) > 1
        for table in tables:
            table_group = file_group
            if has_several_sheets and not table.metadata.sensor:
                table_group = replace(file_group, name=f"{file_group.name}:{table.metadata.sheet}", is_one_of_many=True)
            if loaded := load_table(table, table_group, options, sensor):
                results.append(_attach_file_metadata(loaded, file, table_group, table.metadata, settings))
    if not any(len(recording.values) for loaded in results for recording in loaded.recordings):
        raise _build_missing_sensor_error(file_group, settings)
    if settings.label and not options.is_lenient and not has_labels():
        raise InputError(f"None of the sensors of {file_group.name} has the label column {settings.label!r}.")
    return results


def describe_roles(table: TableSummary, metadata_columns: dict[str, str], settings: ReadSettings) -> str:
    """Return the note that lists the columns of each role."""
    prefix = f"{table.sensor}." if table.sensor else ""
    roles = table.roles.ignore_columns([name for name in table.roles.channels if prefix + name in metadata_columns])
    names = {
        "steps" if table.form == "wide" else "channels": format_list(roles.channels),
        "sensor": " + ".join(filter(None, [roles.sensor, roles.axis])),
        "label": roles.label or settings.label,
        "group": roles.group or settings.group,
        "id": format_list(roles.ids),
        "time": " + ".join(roles.time) + (f" ({table.clock})" if table.clock else ""),
        "ignored": format_list(roles.ignored),
    }
    has_channel_rows = table.form == "wide" and roles.sensor
    form = "Each row is one channel of a case. " if has_channel_rows else _FORM_DESCRIPTIONS[table.form]
    subject = ", ".join(filter(None, [table.device, table.sensor]))
    heading = f"Roles ({subject})" if subject else "Roles"
    return f"{form}{heading}: " + "; ".join(f"{role} = {name}" for role, name in names.items() if name) + "."


def describe_tables(tables: list[TableSummary], metadata_columns: dict[str, str], settings: ReadSettings) -> list[str]:
    """Return the distinct notes on the tables' roles and formats, and on the dropped metadata columns."""
    notes = [note for table in tables for note in (describe_roles(table, metadata_columns, settings), *table.notes)]
    if reorderings := [table.reordering for table in tables if table.reordering]:
        names = format_list(dict(reorderings))
        notes.append(
            f"Sorted the rows by time, which moved {sum(count for _, count in reorderings):,} row(s) of {names}."
        )
    if metadata_columns:
        columns = format_list([f"{name} ({reason})" for name, reason in metadata_columns.items()])
        notes.append(f"Left out as metadata, not signal: {columns}. To use one, list it in `channels`.")
    return list(dict.fromkeys(notes))
