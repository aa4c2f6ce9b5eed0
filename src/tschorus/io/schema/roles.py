"""Assigns each column of a table its role: label, group, id, time, sensor or channel."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import polars as pl

from tschorus._utils import limits
from tschorus.data.columns import (
    LABEL_NAMES,
    STEP_NAMES,
    find_name,
    format_list,
    match_name,
    normalize_name,
    split_words,
)
from tschorus.data.recordings import strip_sensor_prefix
from tschorus.data.settings import NO_SENSOR, ReadSettings
from tschorus.data.units import match_channel
from tschorus.errors import InputError
from tschorus.io.discovery.file_groups import is_path_spec
from tschorus.io.formats.table import Table
from tschorus.io.role_names import (
    DIMENSION_NAMES,
    GROUP_NAMES,
    ID_NAMES,
    NUMBERED_ENTITY_NAMES,
    SHEET,
    VALUE_NAMES,
    filter_by_stem,
    is_entity_name,
    matches_stem,
)
from tschorus.io.schema import inference
from tschorus.io.time.fields import find_time_fields

_MAX_CODE_COLUMN_COUNT = 8
_PREFIXED_NUMBER = r"^\s*[[:alpha:]][\w ]{0,20}[:=] ?-?\d+\.\d+\s*$"


@dataclass(frozen=True)
class Roles:
    """The column names of each role."""

    label: str | None = None
    group: str | None = None
    ids: tuple[str, ...] = ()
    time: tuple[str, ...] = ()  # one column, or one for each of `time_fields`
    time_fields: tuple[str, ...] = ()  # such as "date" and "time of day", if the time is split over several columns
    channels: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    sensor: str | None = None  # names each row's sensor
    axis: str | None = None  # names each row's axis of that sensor
    value: str | None = None  # the channel that is named by `sensor` alone
    codes: tuple[str, ...] = ()  # ignored columns that are candidates for the group column

    def ignore_columns(self, names: list[str]) -> Roles:
        """Return the roles with the columns `names` moved to `ignored`."""
        if not names:
            return self
        dropped = set(names)
        return replace(
            self,
            label=None if self.label in dropped else self.label,
            group=None if self.group in dropped else self.group,
            sensor=None if self.sensor in dropped else self.sensor,
            ids=tuple(name for name in self.ids if name not in dropped),
            channels=tuple(name for name in self.channels if name not in dropped),
            ignored=(*self.ignored, *names),
        )


def _find_requested_roles(
    table: Table, settings: ReadSettings, has_path: bool, lenient: bool, is_sensor: bool
) -> Roles:
    """Return the columns that the options name, except channels. A joined sensor may lack the label column."""

    def find_column(requested: str | None, role: str) -> str | None:
        if requested is None:
            return None
        is_absent = match_name(requested, table.names) is None
        is_external = (has_path and is_path_spec(requested)) or (requested == SHEET and table.metadata.sheet)
        if is_absent and (lenient or is_external or (is_sensor and role == "label")):
            return None
        if is_absent and table.metadata.has_only_signals:
            raise InputError(f"{table.source} has no column {requested!r}. Use a part of the path, such as 'folder'.")
        return find_name(requested, table.names, f"{role} column", table.source)

    time = find_column(settings.time, "time")
    is_sensor_external = settings.sensor in (NO_SENSOR, SHEET) or (has_path and is_path_spec(settings.sensor))
    stated_sensor = table.metadata.sensor_column
    if any(
        match_name(name, [stated_sensor or ""])
        for name in (settings.label, settings.group, *(settings.id or ()))
        if name
    ):
        stated_sensor = None
    return Roles(
        label=find_column(settings.label, "label"),
        group=find_column(settings.group, "group"),
        ids=tuple(name for requested in settings.id or () if (name := find_column(requested, "id"))),
        time=(time,) if time else (),
        sensor=None if is_sensor_external else find_column(settings.sensor, "sensor") or stated_sensor,
    )


def _find_requested_columns(
    table: Table, settings: ReadSettings, sensor: str | None, has_sensor_column: bool
) -> list[str] | None:
    """Return the columns that `settings.channels` names, or None for all. A joined sensor may have only some."""

    def match_columns(names: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(filter(None, (match_channel(name, table.names) for name in names))))

    channels = settings.channels
    if channels is None or (sensor and match_name(sensor, channels)):
        return None
    if has_sensor_column:
        suffixes = (name.split(".", count)[-1] for name in channels for count in range(name.count(".") + 1))
        return match_columns(suffixes) or None
    if sensor is not None:
        return match_columns(strip_sensor_prefix(name, sensor) for name in channels)
    absent = [name for name in channels if match_channel(name, table.names) is None]
    if absent and len(settings.sensors or ()) > 1:
        raise InputError(
            f"{table.source} has no channel {absent[0]!r}. The model joins the sensors "
            f"{format_list(settings.sensors or ())}: give it all the files of a recording, named as in training."
        )
    return [
        match_channel(name, table.names) or find_name(name, table.names, "channel", table.source) for name in channels
    ]


def _select_time_fields(table: Table, fields: dict[str, str], times: list[str], is_given: bool) -> dict[str, str]:
    """Return `fields` if they include the single time column in `times`, or resolve time more finely than it."""
    if not fields or not times:
        return fields
    if times[0] in fields.values():
        return {} if is_given and fields.get("date") == times[0] else fields
    is_finer = table.sample.n_unique(list(fields.values())) > table.sample[times[0]].n_unique()
    return fields if not is_given and (is_finer or normalize_name(times[0]) in STEP_NAMES) else {}


def _infer_roles(
    table: Table, requested: Roles, candidates: list[str], settings: ReadSettings
) -> tuple[Roles, list[str]]:
    """Complete the `requested` roles from the columns `candidates`. Return the roles and the unassigned columns."""
    scalar_columns = [name for name in candidates if name not in table.list_columns]
    label_stems = (*LABEL_NAMES, normalize_name(requested.label)) if requested.label else LABEL_NAMES
    labels = filter_by_stem(scalar_columns, label_stems)
    groups = filter_by_stem(scalar_columns, GROUP_NAMES)
    other_ids = [name for name in scalar_columns if split_words(name)[-1:] == ["id"] or name in table.index[:-1]]
    if filter_by_stem(scalar_columns, VALUE_NAMES):  # then dim_id identifies a variable, not a recording
        other_ids = [name for name in other_ids if not matches_stem(name, DIMENSION_NAMES)]
    named_ids = filter_by_stem(scalar_columns, ID_NAMES)
    id_columns = [name for name in named_ids + other_ids if not inference.is_fractional_signal(name, table)]
    key_columns = [name for name in dict.fromkeys(groups + id_columns) if name not in labels]
    time_ranks = {
        name: rank
        for name in candidates
        if name not in key_columns and (rank := inference.rank_time_column(name, table)) is not None
    }
    stated_time = [table.metadata.time] if table.metadata.time in candidates else []
    times = list(requested.time or stated_time or sorted(time_ranks, key=time_ranks.__getitem__)[:1])
    eligible = {*scalar_columns, *requested.time} - {*labels, *key_columns, *table.metadata.signals}
    all_fields = {} if stated_time else find_time_fields(table, [name for name in table.names if name in eligible])
    fields = _select_time_fields(table, all_fields, times, is_given=bool(requested.time))
    times = list(fields.values()) or times

    leading_names = table.names[:2]
    may_be_unit = (
        leading_names[0] == "column_1" if not table.header else matches_stem(leading_names[0], NUMBERED_ENTITY_NAMES)
    )
    has_free_leading_names = candidates[:2] == leading_names and not (times or requested.ids or key_columns)
    if (
        may_be_unit
        and not table.list_columns
        and has_free_leading_names
        and inference.starts_with_unit_and_cycle(table.sample.cast(pl.String).rows())
    ):
        key_columns, times = leading_names[:1], leading_names[1:]

    label = labels[0] if labels and settings.label is None else requested.label
    group = groups[0] if groups and settings.group is None else requested.group
    ids = list(requested.ids) or [name for name in key_columns if name != group]

    time_like = [name for name, rank in time_ranks.items() if inference.is_time_like(name, rank, table)]
    reserved = {*labels, *key_columns, *times, *time_like, *all_fields.values(), *table.index}
    unassigned = [name for name in candidates if name not in reserved]
    recording_keys = [*ids, *filter(None, [group])]
    sensor = requested.sensor
    if settings.sensor is None and sensor is None:
        sensor = inference.infer_sensor_column(table, unassigned, recording_keys, times)
    axis = inference.infer_axis_column(table, unassigned, [*recording_keys, *times], sensor) if times else None
    roles = replace(requested, label=label, group=group, ids=tuple(ids), time=tuple(times), sensor=sensor, axis=axis)
    return replace(roles, time_fields=tuple(fields)), [name for name in unassigned if name not in (sensor, axis)]


def _select_numeric_columns(table: Table, names: list[str]) -> list[str]:
    list_columns = [name for name in names if name in table.list_columns]
    if list_columns or table.metadata.has_only_signals:
        return list_columns or names
    numeric_columns = [name for name in names if table.is_numeric_column(name)]
    return [name for name in numeric_columns if not inference.is_row_index(name, table)] or numeric_columns


def _check_prefixed_numbers(table: Table, names: list[str]) -> None:
    """Raise `InputError` for a column of cells such as x=0.25, which would otherwise be ignored as text."""
    for name in names:
        cells = table.sample[name]
        if (
            cells.dtype == pl.String
            and cells.filter(cells.str.contains(_PREFIXED_NUMBER)).n_unique() > len(cells) / 2 > 4
        ):
            raise InputError(
                f"{table.source}, column {name!r}: cells such as {cells[-1]!r} hold a name and a number. Save only "
                "the numbers, with the names in a header, or list the other columns in `channels`."
            )


def _find_code_columns(table: Table, unused: list[str]) -> tuple[str, ...]:
    """Return the first few `unused` columns that could identify subjects or machines."""
    candidates = unused[: 4 * _MAX_CODE_COLUMN_COUNT]
    codes = [name for name in candidates if is_entity_name(name) or inference.has_long_runs(name, table)]
    return tuple(codes[:_MAX_CODE_COLUMN_COUNT])


def assign_roles(table: Table, settings: ReadSettings, has_path: bool, lenient: bool, sensor: str | None) -> Roles:
    """Return the roles from `settings`, the table's metadata and the column names, in that order of precedence.

    If `lenient` is true, all columns except channels may be absent. `sensor` is the sensor of the whole table, if
    the table is to be joined with others.
    """
    roles = _find_requested_roles(table, settings, has_path, lenient, is_sensor=sensor is not None)
    assigned = {roles.label, roles.group, roles.sensor, *roles.ids, *roles.time}
    requested = {match_channel(strip_sensor_prefix(name, sensor), table.names) for name in settings.channels or ()}
    for name in (assigned & requested) - {None}:
        raise InputError(f"{table.source}: column {name!r} cannot be a channel and have another role too.")
    unavailable = {*assigned, *requested, *table.metadata.ignored}
    unassigned = [name for name in table.names if name not in unavailable]
    if not table.metadata.has_only_signals:
        roles, unassigned = _infer_roles(table, roles, unassigned, settings)
    elif not roles.time and table.metadata.time in unassigned:
        roles = replace(roles, time=(table.metadata.time,))
        unassigned.remove(table.metadata.time)

    channels = _find_requested_columns(table, settings, sensor, has_sensor_column=roles.sensor is not None)
    if channels is None:
        channels = _select_numeric_columns(table, unassigned)
        _check_prefixed_numbers(table, [name for name in unassigned if name not in table.leading_numbers])
        if not channels and not (sensor is not None and roles.label):
            raise InputError(
                f"{table.source} has no columns of numbers to use as channels. It has: {format_list(table.names)}. "
                "If the cells were not split, give their `separator`. If it is not a recording, use `exclude`."
            )
    limits.COLUMNS.check(len(channels), table.source)
    used = {roles.label, roles.group, roles.sensor, roles.axis, *roles.ids, *roles.time, *channels}
    unused = [name for name in unassigned if name not in used and name not in table.list_columns]
    value = None
    if roles.sensor:
        is_only_numeric = len(channels) == 1 and not any(table.is_numeric_column(name) for name in unused)
        value = next((name for name in channels if is_only_numeric or normalize_name(name) in VALUE_NAMES), None)
    codes = () if roles.group or settings.group or lenient else _find_code_columns(table, unused)
    ignored = tuple(name for name in table.names if name not in used)
    return replace(roles, channels=tuple(channels), ignored=ignored, value=value, codes=codes)
