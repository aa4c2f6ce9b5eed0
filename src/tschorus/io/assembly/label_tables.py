"""Applies a separate table of start, end and label to recordings."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import mode

import numpy as np

from tschorus.data.annotations import OverlapError, resolve_intervals
from tschorus.data.columns import MISSING, CategoricalColumn, format_list, match_name
from tschorus.data.recordings import Recording
from tschorus.data.settings import ReadSettings
from tschorus.errors import InputError
from tschorus.io.assembly.groups import split_by_group
from tschorus.io.assembly.label_columns import (
    PROPOSAL,
    LabelColumns,
    find_group_columns,
    is_header_data,
    resolve_label_columns,
)
from tschorus.io.assembly.label_conflicts import MAX_CONFLICT_FRACTION, find_conflicts, unify_labels
from tschorus.io.assembly.label_sources import LabelDirectory, LabelTableSource
from tschorus.io.assembly.label_times import IntervalBounds, find_other_unit, find_row_bounds, load_bounds
from tschorus.io.assembly.recording_names import drop_conflicting_aliases, get_recording_names, match_recording_names
from tschorus.io.formats.source_file import SourceFile
from tschorus.io.formats.table import Table
from tschorus.io.schema.columns import Columns, load_columns
from tschorus.io.schema.roles import Roles
from tschorus.io.time.parsing import AmbiguousTimeFormatError

_MAX_UTC_OFFSET = 15 * 3600  # seconds
_LABEL_FILE_WORD = re.compile(r"(?i)[ _.-](labels?|annotations?|events?|hypnogram)(?=\.\w+$)")


@dataclass(frozen=True)
class LabelContext:
    """The facts about the data and the call that determine how a label table applies."""

    has_several_recordings: bool  # in this call or in others that share the table
    assigns_groups: bool
    data_group_column: str | None


@dataclass(frozen=True)
class LabelledRecordings:
    """The result of applying a label table."""

    recordings: list[Recording]
    unsplit_recordings: list[Recording]  # before the split by groups, one per input recording
    notes: list[str]
    group_column: str | None  # the table's column that gave the groups
    has_unused_rows: bool


@dataclass(frozen=True)
class _LabelTable:
    columns: Columns
    names: LabelColumns
    labels: CategoricalColumn
    rows_by_id: dict[str, list[int]] | None  # None if every row applies to every recording
    bounds: IntervalBounds | None  # None if each row labels a whole recording
    group_column: str | None
    shared_groups: CategoricalColumn | None  # the data's group column, if the table has it too

    @property
    def groups(self) -> CategoricalColumn | None:
        return self.columns.keys[self.group_column] if self.group_column else None

    @cached_property
    def is_proposal(self) -> np.ndarray:
        """For each row, whether a model proposed its label."""
        if self.names.source is None:
            return np.zeros(len(self.columns), dtype=bool)
        sources = self.columns.keys[self.names.source]
        return np.isin(sources.codes, [code for code, value in enumerate(sources.values) if value.lower() == PROPOSAL])

    @cached_property
    def _time_index(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows in order of their starts, those starts in seconds, and the latest end up to each."""
        assert self.bounds
        starts, ends = self.bounds.times * (self.bounds.clock.seconds_per_unit or 1)
        order = np.argsort(starts, kind="stable")
        ends = np.append(starts[order][1:], np.inf) if self.names.lasts_until_next else ends[order]
        return order, starts[order], np.maximum.accumulate(np.maximum(ends, starts[order]))

    def _find_nearby_rows(self, recording: Recording) -> np.ndarray:
        """Return all rows but those whose dates are far from `recording`, so that the cost stays linear."""
        clock = recording.clock
        if not (self.bounds and self.bounds.clock.is_absolute and clock and clock.is_absolute):
            return np.arange(len(self.columns))
        assert recording.times is not None
        first, last = recording.times[[0, -1]] * (clock.seconds_per_unit or 1)
        margin = 1 if clock.is_utc == self.bounds.clock.is_utc else _MAX_UTC_OFFSET
        order, starts, ends = self._time_index
        return np.sort(order[np.searchsorted(ends, first - margin) : np.searchsorted(starts, last + margin)])

    def find_rows(self, recording: Recording) -> np.ndarray:
        """Return the rows that apply to `recording`."""
        if self.rows_by_id is None:
            return self._find_nearby_rows(recording)
        names = get_recording_names(recording)
        rows = np.array(sorted({row for name in names for row in self.rows_by_id.get(name, ())}), dtype=int)
        if self.shared_groups is None or recording.group is None:
            return rows
        # An id such as a session number may repeat in every group.
        group = str(recording.group)
        is_same_group = self.shared_groups.values[self.shared_groups.codes[rows]].astype(str) == group
        is_known_group = is_same_group.any() or group in self.shared_groups.values.astype(str)
        return rows[is_same_group] if is_known_group else rows


def _is_function(pairs: Iterable[tuple[object, object]]) -> bool:
    """Return whether the first element of each pair determines the second."""
    distinct_pairs = set(pairs)
    return len(distinct_pairs) == len({first for first, _ in distinct_pairs})


def _choose_group_column(columns: Columns, candidates: list[str], label: str, has_groups: bool) -> str | None:
    """Return the first candidate that varies. One that only renames the labels ranks last, after the data's groups."""

    def renames_labels(name: str) -> bool:
        pairs = set(zip(columns.keys[name].codes.tolist(), columns.keys[label].codes.tolist(), strict=True))
        return _is_function(pairs) and len(pairs) == len(columns.keys[label].values)

    varying = [name for name in candidates if len(columns.keys[name].values) > 1]
    fallback = varying[0] if varying and not has_groups else None
    return next((name for name in varying if not renames_labels(name)), fallback)


def _load_label_table(
    table: Table, names: LabelColumns, settings: ReadSettings, recordings: list[Recording], context: LabelContext
) -> _LabelTable:
    label, id_column = names.label, names.id
    assert label
    group_columns = [names.group] if names.group else find_group_columns(table, settings)
    group_columns = [name for name in group_columns if name != label]
    codes = (*group_columns, *filter(None, [names.source]))
    roles = Roles(label, ids=(id_column,) if id_column else (), codes=codes)
    columns = load_columns(table, roles, ReadSettings(label=label))
    bounds = load_bounds(table, roles, names, settings, recordings) if names.start else None
    labels = columns.require_complete_key(label, "label")
    has_groups = any(recording.group is not None for recording in recordings)
    if (settings.group or names.group) and group_columns:
        group_column: str | None = group_columns[0]
    else:
        group_column = _choose_group_column(columns, group_columns, label, has_groups)
    if group_column:
        columns.require_complete_key(group_column, "group")
    shared_column = match_name(context.data_group_column or "", group_columns)
    shared_groups = columns.require_complete_key(shared_column, "group") if shared_column else None
    needs_id = context.has_several_recordings and not (bounds and bounds.clock.is_absolute)
    label_table = _LabelTable(columns, names, labels, None, bounds, group_column, shared_groups)
    if not id_column:
        if needs_id:
            raise InputError(
                f"{table.source} needs an id or file column, because there are several recordings. None of its "
                f"columns names one, such as {recordings[0].id}. Choose one with `label_columns='id=NAME'`."
            )
        return label_table
    ids = columns.require_complete_key(id_column, "id")
    values = list(map(str, ids.values))
    matches = match_recording_names(values, recordings)
    rows_by_id = defaultdict(list)
    for row, code in enumerate(ids.codes.tolist()):
        for name in matches.get(values[code], ()):
            rows_by_id[name].append(row)
    label_table = replace(label_table, rows_by_id=rows_by_id)
    if id_column in group_columns and bounds and not needs_id and not _matches_any_recording(label_table, recordings):
        return replace(label_table, rows_by_id=None)  # one recording holds several subjects in sequence
    return label_table


def _matches_any_recording(table: _LabelTable, recordings: list[Recording]) -> bool:
    return any(len(table.find_rows(recording)) for recording in recordings)


def _check_time_unit(table: _LabelTable, recordings: list[Recording]) -> None:
    """Raise `InputError` if for most recordings the times fit only in another unit than the default one."""
    bounds, names = table.bounds, table.names
    if bounds is None or bounds.clock.kind != "number" or names.source:  # tschorus writes a source column
        return
    units = [
        find_other_unit(recording, replace(bounds, times=bounds.times[:, rows]))
        for recording in recordings
        if len(rows := table.find_rows(recording)) > 1
    ]
    if 2 * units.count(None) >= len(units):
        return
    unit = mode(filter(None, units))
    columns = {role: name for role, name in names.assigned.items() if role in ("start", "end", "duration")}
    mapping = ",".join(f"{role}_{unit}={name}" for role, name in columns.items())
    raise InputError(
        f"The times in {bounds.source} have no unit, and match the length of the recordings only in the unit {unit!r}. "
        f"State the unit with `label_columns={mapping!r}`. The units include sample, ms and s."
    )


def _assign_table_rows(recording: Recording, table: _LabelTable) -> tuple[np.ndarray, list[int]]:
    """Return per sample a table row with its label and group, or `MISSING`, and the rows that cover any sample."""
    rows = table.find_rows(recording)
    starts = np.zeros_like(rows)
    ends = np.full_like(rows, len(recording))
    if table.bounds and len(rows):
        if table.names.lasts_until_next:
            rows = rows[np.argsort(table.bounds.times[0, rows], kind="stable")]
        starts, ends = find_row_bounds(recording, replace(table.bounds, times=table.bounds.times[:, rows]))
        if table.names.lasts_until_next:
            ends = np.append(starts[1:], len(recording))
    if (starts > ends).any():
        raise InputError(f"{table.columns.locate_row(rows[starts > ends][0])}: the end comes before the start.")
    is_user_label = ~table.is_proposal[rows]
    sample_rows = _resolve_rows(recording, table, rows[is_user_label], starts[is_user_label], ends[is_user_label])
    if not is_user_label.all():  # a proposal applies only where the user gave no label
        proposed_rows = _resolve_rows(
            recording, table, rows[~is_user_label], starts[~is_user_label], ends[~is_user_label]
        )
        sample_rows = np.where(sample_rows == MISSING, proposed_rows, sample_rows)
    return sample_rows, rows[starts < ends].tolist()


def _resolve_rows(
    recording: Recording, table: _LabelTable, rows: np.ndarray, starts: np.ndarray, ends: np.ndarray
) -> np.ndarray:
    pairs = table.labels.codes[rows] + 1j * (table.groups.codes[rows] if table.groups else 0)
    _, first_indices, pair_codes = np.unique(pairs, return_index=True, return_inverse=True)
    try:
        return resolve_intervals(starts, ends, rows[first_indices][pair_codes], len(recording))
    except OverlapError as error:
        earlier, later = sorted(rows[list(error.indices)])
        difference = "group" if table.labels.codes[earlier] == table.labels.codes[later] else "label"
        advice = "" if table.bounds else " If they have times, name those columns with `label_columns='start=2,end=3'`."
        raise InputError(
            f"{table.columns.locate_row(later)}: this interval of {recording.id} overlaps one with another "
            f"{difference} ({table.columns.locate_row(earlier)}). Correct or remove one of them.{advice}"
        ) from None


def _check_label_column(recordings: list[Recording], labelled: list[Recording], source: str) -> None:
    """Raise `InputError` if the data's label column has the table's classes, but assigns them to other samples."""
    for original, recording in zip(recordings, labelled, strict=True):
        if original.labels is None or recording.labels is None:
            continue
        table_labels, column_labels = unify_labels(recording.labels, original.labels)
        rows, compared_count = find_conflicts(table_labels, column_labels)
        has_same_classes = len(table_labels.values) == max(len(recording.labels.values), len(original.labels.values))
        if has_same_classes and len(rows) > MAX_CONFLICT_FRACTION * compared_count:
            raise InputError(
                f"{source} and the label column of {recording.id} disagree on {len(rows):,} of {compared_count:,} "
                f"samples, first at sample {rows[0] + 1:,}. To use the table, name its label column with `label`. "
                "To use the data's column, omit `labels`."
            )


def _apply_groups(
    table: _LabelTable, recordings: list[Recording], sample_rows: list[np.ndarray]
) -> list[Recording] | None:
    """Split `recordings` where the table's group changes. Unlabelled samples join the preceding interval's group.

    If the data has groups too, the coarser grouping wins. Return None if that is the data's.
    """
    groups = table.groups
    assert groups is not None
    parts = []
    group_pairs: set[tuple[object, object]] = set()
    for recording, rows in zip(recordings, sample_rows, strict=True):
        labelled = np.flatnonzero(rows != MISSING)
        if not len(labelled):
            parts.append(recording)
            continue
        preceding = labelled[np.maximum(np.cumsum(rows != MISSING) - 1, 0)]
        new_parts = split_by_group(recording, groups[rows[preceding]])
        if recording.group is not None:
            group_pairs |= {(recording.group, part.group) for part in new_parts}
        parts += new_parts
    has_all_groups = all(recording.group is not None for recording in recordings)
    if has_all_groups and _is_function((table_group, data_group) for data_group, table_group in group_pairs):
        return None
    if not _is_function(group_pairs):
        raise InputError(
            f"The column {table.group_column!r} of {table.columns.table.source} and the data's group column give "
            "groupings that are not nested. Choose one with `group`, or remove one."
        )
    return parts


def _find_point_events(table: _LabelTable) -> list[int]:
    if table.bounds is None or table.names.lasts_until_next:
        return []
    return np.flatnonzero(table.bounds.times[0] == table.bounds.times[1]).tolist()


def _make_no_rows_error(table: _LabelTable, recordings: list[Recording], point_rows: list[int]) -> InputError:
    source = table.columns.table.source
    if len(point_rows) == len(table.columns):
        return InputError(
            f"Every row of {source} is a point event, whose end equals its start. Give intervals, or pass "
            "`label_columns='end=next'` if each label lasts until the next one."
        )
    if table.rows_by_id is None or _matches_any_recording(table, recordings):
        return InputError(
            f"No row of {source} lies inside a recording's times. If its times have another unit, give that unit, "
            f"as in `label_columns='start_ms={table.names.start},end_ms={table.names.end}'`."
        )
    assert table.names.id
    return InputError(
        f"No row of {source} names a recording, such as {recordings[0].id}. Its column {table.names.id!r} has: "
        f"{format_list(table.columns.keys[table.names.id].values[:3])}. Choose another column with "
        "`label_columns='id=NAME'`, or apply every row to a single recording with `label_columns='id='`."
    )


def _describe_table(
    table: _LabelTable, point_rows: list[int], unused_rows: list[int], labelled: list[Recording]
) -> list[str]:
    """Return notes on the table's columns if they have other names than their roles, and on the rows without effect."""
    notes = []
    columns = table.names.assigned
    used = {*columns.values(), table.group_column}
    if ignored := [name for name in table.columns.table.names if name not in used]:
        columns["ignored"] = format_list(ignored)
    if any(role != name and (role, name) != ("id", "file") for role, name in columns.items()):
        roles = "; ".join(f"{role} = {name}" for role, name in columns.items())
        notes.append(f"Roles in {table.columns.table.source}: {roles}.")
    if point_rows:
        labels = format_list(table.labels.values[np.unique(table.labels.codes[point_rows])])
        notes.append(f"{len(point_rows):,} point event(s) have no duration, and label no sample: {labels}.")
    if unused_rows:
        notes.append(
            f"{len(unused_rows)} row(s) of labels cover no data, first {table.columns.locate_row(unused_rows[0])}."
        )
    used_codes = {code for recording in labelled if recording.labels for code in np.unique(recording.labels.codes)}
    interval_codes = set(np.delete(table.labels.codes, point_rows).tolist())
    if lost_codes := sorted(interval_codes - used_codes):
        notes.append(f"No sample has the label {format_list(table.labels.values[lost_codes])}.")
    return notes


def _label_recordings(
    source: Table, names: LabelColumns, recordings: list[Recording], settings: ReadSettings, context: LabelContext
) -> LabelledRecordings:
    table = _load_label_table(source, names, settings, recordings, context)
    _check_time_unit(table, recordings)
    has_proposals = table.is_proposal.any()
    labelled = []
    sample_rows = []
    clock_run_by_use: dict[tuple[object, int], int] = {}  # by recording id and table row
    for recording in recordings:
        table_rows, used_rows = _assign_table_rows(recording, table)
        for row in used_rows:
            first_clock_run = clock_run_by_use.setdefault((recording.id, row), recording.clock_run)
            if first_clock_run != recording.clock_run and table.bounds:
                raise InputError(
                    f"{table.columns.locate_row(row)}: the clock of {recording.id} starts again, so these times occur "
                    "more than once. Save each run as a separate file, or name the column that identifies the runs "
                    "with `id`."
                )
        codes = np.where(table_rows == MISSING, MISSING, table.labels.codes[table_rows])
        is_proposal = (table_rows != MISSING) & table.is_proposal[table_rows] if has_proposals else None
        labelled.append(replace(recording, labels=replace(table.labels, codes=codes), is_proposal=is_proposal))
        sample_rows.append(table_rows)
    point_rows = _find_point_events(table)
    if not clock_run_by_use:
        raise _make_no_rows_error(table, recordings, point_rows)
    unused_rows = sorted(set(range(len(table.columns))) - {row for _, row in clock_run_by_use} - set(point_rows))
    notes = _describe_table(table, point_rows, unused_rows, labelled)
    if any(recording.labels for recording in recordings):
        if settings.label is None:
            _check_label_column(recordings, labelled, source.source)
        notes.append(f"The labels of {source.source} replace those of the data.")
    group_column, unsplit = None, labelled
    if context.assigns_groups and table.group_column and (parts := _apply_groups(table, labelled, sample_rows)):
        labelled, group_column = parts, table.group_column
        notes.append(f"The column {group_column} of {source.source} gives the groups.")
    return LabelledRecordings(labelled, unsplit, notes, group_column, bool(unused_rows))


def apply_label_table(
    source: LabelTableSource, recordings: list[Recording], settings: ReadSettings, context: LabelContext
) -> LabelledRecordings:
    """Label `recordings` with the half-open intervals of a table, and assign the table's groups."""
    recordings = drop_conflicting_aliases(recordings)
    table = source.reopen_without_header() if is_header_data(source.table, recordings) else source.table
    table, names = resolve_label_columns(table, source.mapping, recordings, settings)
    try:
        return _label_recordings(table, names, recordings, settings, context)
    except AmbiguousTimeFormatError as error:
        # A time such as 05:00 or a date such as 01/02/2024 is resolved if only one format puts every row in the data.
        valid_results = []
        for time_format in error.formats:
            with suppress(InputError):
                format_settings = replace(settings, time_format=time_format)
                result = _label_recordings(table, names, recordings, format_settings, context)
                valid_results += [] if result.has_unused_rows else [result]
        if len(valid_results) != 1:
            raise
        return valid_results[0]


def apply_label_directory(
    source: LabelDirectory, recordings: list[Recording], settings: ReadSettings, context: LabelContext
) -> LabelledRecordings:
    """Label each of `recordings` with the table that has its name, optionally followed by a word such as "labels"."""
    recordings = drop_conflicting_aliases(recordings)
    data_paths = {recording.path.resolve() for recording in recordings if recording.path}
    files = [file for file in source.files if file.path.resolve() not in data_paths]
    names = {file: _LABEL_FILE_WORD.sub("", file.path.relative_to(source.path).as_posix()) for file in files}
    matches = match_recording_names(names.values(), recordings)
    indices_by_name = defaultdict(list)
    for index, recording in enumerate(recordings):
        for name in get_recording_names(recording):
            indices_by_name[name].append(index)
    labelled = [replace(recording, labels=None) for recording in recordings]
    file_by_index: dict[int, SourceFile] = {}
    notes = []
    for file in filter(lambda file: names[file] in matches, files):
        indices = sorted({index for name in matches[names[file]] for index in indices_by_name[name]})
        for index in indices:
            if file_by_index.setdefault(index, file) != file:
                raise InputError(f"{file_by_index[index]} and {file} both label {recordings[index].id}. Remove one.")
        selected = [recordings[index] for index in indices]
        file_context = LabelContext(len({item.id for item in selected}) > 1, False, context.data_group_column)
        result = apply_label_table(source.open_file(file), selected, settings, file_context)
        notes += [note.replace(f"Roles in {file}", f"Roles in {source.path}") for note in result.notes]
        for index, recording in zip(indices, result.recordings, strict=True):
            labelled[index] = recording
    if not file_by_index:
        raise InputError(f"No file in {source.path} is named after a recording, such as {recordings[0].id}.")
    if unused := [file.path.name for file in files if names[file] not in matches]:
        notes.append(f"{len(unused):,} file(s) in {source.path} name no recording: {format_list(unused)}.")
    return LabelledRecordings(labelled, labelled, list(dict.fromkeys(notes)), None, bool(unused))
