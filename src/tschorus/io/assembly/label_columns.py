"""Finds the columns of a label table: from `label_columns`, from their names, or from their values."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import polars as pl

from tschorus.data.columns import find_name, format_list, match_name, normalize_name, split_words
from tschorus.data.recordings import Recording
from tschorus.data.settings import UNIT_BY_NAME, ReadSettings
from tschorus.errors import InputError
from tschorus.io.assembly.recording_names import match_recording_names
from tschorus.io.discovery.file_groups import is_path_spec
from tschorus.io.formats.label_studio import TASK_FILE_COLUMN
from tschorus.io.formats.table import SAMPLE_ROW_COUNT, Table, normalize_keys
from tschorus.io.role_names import GROUP_NAMES, filter_by_stem, is_entity_name
from tschorus.io.time.formats import looks_like_dates

PROPOSAL = "proposal"  # the value of the column "source" for a label that a model proposed
ROW_UNITS = ("sample", "samples", "row", "rows", "index", "idx")
_AUDACITY_TIME = r"^\d+[.,]\d{6}$"  # seconds, whatever the unit of the recording
_UNTIL_NEXT = "next"
_DEFAULT_LABEL = "event"
_UNITS = (*UNIT_BY_NAME, *ROW_UNITS)
_TIME_WORDS = (
    *("", "id", "time", "timestamp", "datetime", "date", "t", "ts", "at", "in", "utc", "unix", "epoch", "local"),
    *("hh", "mm", "ss", "mmss", "hhmm", "hhmmss", *_UNITS),
)
_TIME_SUFFIX = f"(?:{'|'.join(filter(None, _TIME_WORDS))}){{0,5}}"
_STEMS_BY_TIME_ROLE = {
    "start": ("start", "begin", "from", "onset", "started", "beginning"),
    "end": ("end", "stop", "to", "offset", "finish", "ended", "until"),
    "duration": ("duration",),
}
_ID_NAMES = ("id", "recording", "file", "filename", "path", "case", "series", "session", "trial", "subject")
# These name the annotated media rather than the recording, so one value may stand for the only recording.
_MEDIA_NAMES = (normalize_name(TASK_FILE_COLUMN), "observation", "mediafile", "mediafilepath", "mediafilename", "video")
_LABEL_NAMES = (
    *("label", "class", "labels", "target", "behavior", "behaviour", "activity", "annotation", "stage", "sleepstage"),
    *("trialtype", "gesture", "action", "diagnosis", "event", "eventtype", "state", "condition", "category", "y"),
)
_START_STATUSES = ("start", "begin", "on")
_END_STATUSES = ("stop", "end", "off")


@dataclass(frozen=True)
class LabelColumns:
    """The column of each role in a label table."""

    label: str | None = None
    start: str | None = None
    end: str | None = None
    duration: str | None = None
    id: str | None = None
    group: str | None = None  # only from `label_columns`
    source: str | None = None
    lasts_until_next: bool = False  # each interval ends at the next start

    @property
    def assigned(self) -> dict[str, str]:
        return {role: name for role, name in vars(self).items() if isinstance(name, str) and name}


def parse_label_columns(label_columns: str | Mapping[str, Any] | None) -> dict[str, str]:
    """Return the column for each key of `label_columns`. A key is a role, and may add a unit, as in start_ms."""
    if isinstance(label_columns, Mapping):
        pairs = [[str(key), str(value)] for key, value in label_columns.items()]
    else:
        pairs = [item.split("=", 1) for item in re.split(r",(?=[^,=]*=)", str(label_columns or "")) if item.strip()]
    mapping = {pair[0].strip().lower(): pair[-1].strip() for pair in pairs}
    key_pattern = rf"(start|end|duration)(_({'|'.join(_UNITS)}))?|label|id|group"
    if any(len(pair) != 2 for pair in pairs) or not all(re.fullmatch(key_pattern, key) for key in mapping):
        raise InputError(
            f"`label_columns={label_columns!r}` must consist of pairs of a role and a column, such as "
            "start=From,end=To,label=3. The roles are start, end, duration, label, id and group."
        )
    return mapping


def replace_rows(table: Table, rows: pl.DataFrame) -> Table:
    """Return `table` with `rows` as its content. They keep their positions, so locations in messages stay valid."""
    return replace(
        table, sample=rows.head(SAMPLE_ROW_COUNT), iter_batches=lambda _: [rows], estimated_row_count=len(rows)
    )


def collect_rows(table: Table) -> pl.DataFrame:
    return pl.concat([table.sample.clear(), *table.iter_batches(())], how="vertical_relaxed")


def blank_rows(rows: pl.DataFrame, mask: pl.Series) -> pl.DataFrame:
    """Empty the rows in `mask`. Loading skips them, and the others keep their line numbers."""
    return rows.select(pl.when(~mask.fill_null(False)).then(pl.all()).name.keep())


def _list_values(cells: pl.Series) -> list[str]:
    return [str(value) for value in normalize_keys(cells).drop_nulls().unique(maintain_order=True)]


def _find_requested_column(table: Table, requested: str, role: str) -> str:
    if match_name(requested, table.names) is None and requested.isdecimal() and 0 < int(requested) <= len(table.names):
        return table.names[int(requested) - 1]
    return find_name(requested, table.names, f"{role} column", table.source)


def find_group_columns(table: Table, settings: ReadSettings) -> list[str]:
    """Return the label table's column that `settings.group` names, or else those named as groups, best first."""
    if settings.group is None:
        return list(dict.fromkeys([*filter_by_stem(table.names, GROUP_NAMES), *filter(is_entity_name, table.names)]))
    name = None if is_path_spec(settings.group) else match_name(settings.group, table.names)
    return [name] if name else []


def _find_named_columns(names: Collection[str], stems: tuple[str, ...]) -> list[str]:
    """Return the `names` that are one of `stems`, optionally followed by a word such as id, in order of preference."""
    name_by_key = {normalize_name(name): name for name in reversed(list(names))}
    keys = (stem + suffix for stem in stems for suffix in ("", "id", "name"))
    return list(dict.fromkeys(name_by_key[key] for key in keys if key in name_by_key))


def _find_time_columns(names: Collection[str], role: str) -> dict[str, str]:
    """Return the columns named for `role`, by the rest of their name: "s" for "Start (s)". The best come first."""
    columns: dict[str, str] = {}
    for stem in _STEMS_BY_TIME_ROLE[role]:
        pattern = re.compile(f"(t|ts|time|timestamp|date|datetime|event|label|sample)?{stem}({_TIME_SUFFIX})")
        matches = {name: match for name in names if (match := pattern.fullmatch(normalize_name(name)))}
        for name in sorted(matches, key=lambda name: (bool(matches[name][1]), *_rank_suffix(matches[name][2]))):
            columns.setdefault("".join(matches[name].groups("")), name)
    return columns


def _rank_suffix(suffix: str) -> tuple[bool, int]:
    return suffix == "date", _TIME_WORDS.index(suffix) if suffix in _TIME_WORDS else len(_TIME_WORDS)


def _infer_bounds_by_name(rows: pl.DataFrame, columns: LabelColumns) -> LabelColumns:
    names = [name for name in rows.columns if name not in columns.assigned.values()]
    starts, ends, durations = (_find_time_columns(names, role) for role in _STEMS_BY_TIME_ROLE)
    has_end = bool(columns.end or columns.duration or columns.lasts_until_next)
    if not (columns.start or has_end):
        # A pair whose cells are all equal or empty is a placeholder.
        pairs = [(start, ends[rest]) for rest, start in starts.items() if rest in ends]
        for pair in pairs:
            start_cells, end_cells = (normalize_keys(rows[name]).cast(pl.String) for name in pair)
            if (start_cells != end_cells).any():
                return replace(columns, start=pair[0], end=pair[1])
    start = columns.start or next(iter(starts.values()), None)
    if has_end:
        return replace(columns, start=start)
    end = next(iter(ends.values()), None)
    return replace(
        columns, start=start, end=end, duration=None if end or not start else next(iter(durations.values()), None)
    )


def _infer_bounds_by_value(table: Table, rows: pl.DataFrame, columns: LabelColumns) -> LabelColumns:
    """In a table without a header, find the only adjacent columns of times in which no end precedes its start."""

    def is_interval(start: str, end: str) -> bool:
        if looks_like_dates(rows[start]) and looks_like_dates(rows[end]):
            return True
        (starts, invalid_starts), (ends, invalid_ends) = (table.parse_numbers(rows[name]) for name in (start, end))
        return not (len(invalid_starts) or len(invalid_ends)) and (starts <= ends).all() and (starts < ends).any()

    pairs = [pair for pair in pairwise(rows.columns) if set(pair).isdisjoint(columns.assigned.values())]
    intervals = [pair for pair in pairs if is_interval(*pair)] if rows.width > 2 else []
    return replace(columns, start=intervals[0][0], end=intervals[0][1]) if len(intervals) == 1 else columns


def _infer_id_column(
    table: Table, rows: pl.DataFrame, columns: LabelColumns, recordings: list[Recording], settings: ReadSettings
) -> str | None:
    """Return the first column with an id's name whose values name recordings, or else another such column."""
    names = [name for name in rows.columns if name not in columns.assigned.values() or name == columns.group]
    named = _find_named_columns(names, (*map(normalize_name, settings.id or ()), *_ID_NAMES))
    media = _find_named_columns(names, _MEDIA_NAMES)
    # Numbers may equal ids by chance, as a running number of intervals does. An incomplete column holds comments.
    may_be_numeric = rows.columns[:1] if not (table.header and columns.start) else []
    filled_counts = {cells.name: normalize_keys(cells).count() for cells in rows.select(names)}
    others = [
        name
        for name in names
        if (name in may_be_numeric or not table.is_numeric_column(name))
        and filled_counts[name] >= normalize_keys(rows[columns.label or columns.start or name]).count()
    ]
    for name in dict.fromkeys([*named, *media, *(others if columns.label or len(names) > 1 else ())]):
        values = _list_values(rows[name])
        match_count = len(match_recording_names(values, recordings))
        if match_count and (name in named or name in media or 2 * match_count >= min(len(values), len(recordings))):
            return name
    has_one_recording = len({recording.id for recording in recordings}) == 1
    required_media = [name for name in media if not has_one_recording or len(_list_values(rows[name])) > 1]
    return next(iter([*required_media, *named]), None)


def _find_status_column(rows: pl.DataFrame, columns: LabelColumns) -> str | None:
    """Return the column that marks each row as the start or the end of an interval."""
    for name in rows.select(pl.col(pl.String)).columns:
        statuses = {value.lower() for value in _list_values(rows[name])} - {"point"}
        has_both = statuses & {*_START_STATUSES} and statuses & {*_END_STATUSES}
        if has_both and statuses <= {*_START_STATUSES, *_END_STATUSES} and name != columns.label:
            return name
    return None


def _pair_events(table: Table, rows: pl.DataFrame, time: str, status: str, keys: list[str]) -> pl.Series:
    """Return for each start row the time of the next end row with equal `keys`. A point event ends at its own time."""
    end_rows: list[int | None] = [None] * len(rows)
    open_rows: dict[tuple[Any, ...], int] = {}
    unpaired = []
    statuses = normalize_keys(rows[status]).str.to_lowercase()
    for row, (value, key) in enumerate(zip(statuses, rows.select(keys).iter_rows(), strict=True)):
        if value in _START_STATUSES and key not in open_rows:
            open_rows[key] = row
        elif value in _END_STATUSES and key in open_rows:
            end_rows[open_rows.pop(key)] = row
        elif value == "point":
            end_rows[row] = row
        elif value is not None:
            unpaired.append(row)
    for row in sorted([*unpaired, *open_rows.values()]):
        raise InputError(
            f"{table.describe_location(row)}: this {rows[status][row]} event has no counterpart. "
            "Give each interval one start and one stop, in that order."
        )
    return rows[time].gather(pl.Series(end_rows, dtype=pl.UInt32))


def _apply_mapping(table: Table, rows: pl.DataFrame, mapping: dict[str, str]) -> tuple[pl.DataFrame, LabelColumns]:
    """Return the columns that `mapping` names. One whose key has a unit is renamed to that key."""
    roles: dict[str, Any] = {}
    copied = []
    for key, requested in mapping.items():
        role = key.partition("_")[0]
        if role == "end" and requested.lower() == _UNTIL_NEXT and match_name(requested, table.names) is None:
            roles["lasts_until_next"] = True
        elif requested:
            roles[role] = _find_requested_column(table, requested, role)
            if key != role:
                rows = rows.with_columns(rows[roles[role]].alias(key))
                copied.append(roles[role])
                roles[role] = key
    return rows.drop(set(copied) - set(roles.values())), LabelColumns(**roles)


def _make_columns_error(table: Table, columns: LabelColumns) -> InputError:
    if columns.start and not (columns.end or columns.duration or columns.lasts_until_next):
        return InputError(
            f"{table.source} has the start column {columns.start!r}, but no end or duration. It has: "
            f"{format_list(table.names)}. Name the column with `label_columns='end=NAME'`, or pass "
            f"`label_columns='end={_UNTIL_NEXT}'` if each label lasts until the next one."
        )
    missing = "label" if not columns.label and (columns.start or columns.id) else "start"
    names = format_list(table.names) if table.header else f"{len(table.names)} columns without a header"
    return InputError(
        f"{table.source} needs columns for start, end and label, and id or file if there are several recordings, "
        f"but none was recognized as {missing}. It has: {names}. Assign the "
        "roles by column name or number, as in `label_columns='id=1,start=2,end=3,label=4'`."
    )


def _find_source_column(rows: pl.DataFrame) -> str | None:
    name = match_name("source", rows.columns)
    return name if name and {value.lower() for value in _list_values(rows[name])} <= {"user", PROPOSAL} else None


def resolve_label_columns(
    table: Table, mapping: dict[str, str], recordings: list[Recording], settings: ReadSettings
) -> tuple[Table, LabelColumns]:
    """Return `table` with a row per interval or recording, and its columns. `mapping` takes precedence."""
    # tschorus writes an apostrophe before text that a spreadsheet would take for a formula.
    rows = collect_rows(table).with_columns(pl.col(pl.String).str.replace(r"^'(\s*[=+\-@])", "${1}"))
    if not table.header and rows.dtypes[0] == pl.String:  # Audacity adds a row that starts with \ for a frequency range
        rows = blank_rows(rows, rows.to_series() == "\\")
        is_audacity = table.separator == "\t" and rows.width == 3
        if is_audacity and not mapping and all(cells.str.contains(_AUDACITY_TIME).all() for cells in rows[:, :2]):
            mapping = {"start_s": "1", "end_s": "2"}
    rows, columns = _apply_mapping(table, rows, mapping)
    optional_names = [
        name for name in rows.columns if name not in columns.assigned.values() and not is_label_name(name)
    ]
    empty_names = [name for name in optional_names if not normalize_keys(rows[name]).count()] if len(rows) else []
    rows = rows.drop(empty_names)
    table = replace_rows(table, rows)
    columns = _infer_bounds_by_name(rows, replace(columns, source=_find_source_column(rows)))
    if not table.header and not columns.start:
        columns = _infer_bounds_by_value(table, rows, columns)
    free_names = [name for name in table.names if name not in columns.assigned.values()]
    requested_labels = [normalize_name(settings.label)] if settings.label else []
    label = columns.label or next(iter(_find_named_columns(free_names, (*requested_labels, *_LABEL_NAMES))), None)
    columns = replace(columns, label=label)
    if "id" not in mapping:
        columns = replace(columns, id=_infer_id_column(table, rows, columns, recordings, settings))

    group_columns = find_group_columns(table, settings)
    free_names = [name for name in table.names if name not in columns.assigned.values()]
    free_names = [name for name in free_names if _list_values(rows[name])]
    time = columns.start or next((name for name in free_names if _is_time_name(name)), None)
    if columns.label is None:
        candidates = [name for name in free_names if name != time and not _find_named_columns([name], _MEDIA_NAMES)]
        other_times = {name for role in _STEMS_BY_TIME_ROLE for name in _find_time_columns(candidates, role).values()}
        candidates = [name for name in candidates if name not in {*group_columns, *other_times}] or candidates
        if len(candidates) == 1:
            columns = replace(columns, label=candidates[0])
        elif not candidates and columns.start:
            rows, columns = (
                rows.with_columns(label=_label_nonempty_rows(columns.start)),
                replace(columns, label="label"),
            )
    if time and not (columns.end or columns.duration):
        rows, columns = _resolve_event_rows(table, rows, columns, time, group_columns)
    has_end = bool(columns.end or columns.duration or columns.lasts_until_next)
    if not columns.label or bool(columns.start) != has_end or not (columns.start or columns.id):
        raise _make_columns_error(table, columns)
    if columns.start and columns.end:  # a marker without a label
        start_cells, end_cells = (normalize_keys(rows[name]).cast(pl.String) for name in (columns.start, columns.end))
        rows = blank_rows(rows, (start_cells == end_cells) & normalize_keys(rows[columns.label]).is_null())
    if columns.duration:  # an empty duration marks a point event
        is_missing = (
            normalize_keys(rows[columns.duration]).is_null() & normalize_keys(rows[columns.label]).is_not_null()
        )
        if rows[columns.duration].dtype == pl.String or rows[columns.duration].dtype.is_numeric():
            zero = pl.lit(0).cast(rows[columns.duration].dtype)
            rows = rows.with_columns(pl.when(is_missing).then(zero).otherwise(columns.duration).alias(columns.duration))
    return replace_rows(table, rows), columns


def _is_time_name(name: str) -> bool:
    words = split_words(name)
    return bool(words) and words[0] in ("time", "timestamp", "datetime") and set(words) <= {*_TIME_WORDS}


def _label_nonempty_rows(start: str) -> pl.Expr:
    return pl.when(pl.col(start).is_not_null()).then(pl.lit(_DEFAULT_LABEL))


def _resolve_event_rows(
    table: Table, rows: pl.DataFrame, columns: LabelColumns, time: str, group_columns: list[str]
) -> tuple[pl.DataFrame, LabelColumns]:
    """Return the intervals of a table with one `time` per row, if its rows mark starts and stops."""
    status = None if columns.lasts_until_next else _find_status_column(rows, columns)
    if status and columns.label:
        keys = list(dict.fromkeys(filter(None, [columns.id, columns.group, *group_columns, columns.label])))
        end_times = _pair_events(table, rows, time, status, keys).alias(f"end {time}")
        is_end = normalize_keys(rows[status]).str.to_lowercase().is_in(_END_STATUSES)
        return blank_rows(rows.with_columns(end_times), is_end), replace(columns, start=time, end=end_times.name)
    # With one row per recording, the time is a property of the recording, such as when it was made.
    is_property = not (columns.start or columns.lasts_until_next) and columns.id
    if is_property and normalize_keys(rows[columns.id or ""]).drop_nulls().is_unique().all():
        return rows, columns
    durations = _find_time_columns(table.names, "duration")
    duration = None if columns.lasts_until_next else next(iter(durations.values()), None)
    return rows, replace(columns, start=time, duration=duration)


def is_header_data(table: Table, recordings: list[Recording]) -> bool:
    """Return whether the first row of a text-only table, taken for its header, is a row of labels."""
    cells = [str(cell) for cell in table.header]
    if not cells or _find_named_columns(cells, ("label", "class", *_ID_NAMES)):
        return False
    if any(looks_like_dates(pl.Series([cell])) for cell in cells):
        return True
    return len(cells) > 1 and bool(match_recording_names(cells, recordings))


def is_label_name(name: str) -> bool:
    return bool(_find_named_columns([name], _LABEL_NAMES))
