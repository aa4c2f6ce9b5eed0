"""The label table on disk: columns id, start, end, label and source, in the format that `labels` reads."""

import math
from datetime import datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from tschorus.data.columns import format_list, normalize_name
from tschorus.data.settings import ReadSettings
from tschorus.errors import InputError
from tschorus.io.assembly.label_columns import collect_rows
from tschorus.io.assembly.label_sources import LabelTableSource
from tschorus.io.assembly.label_tables import LabelContext, apply_label_table
from tschorus.io.formats.registry import open_table
from tschorus.io.formats.table import Table
from tschorus.io.output import write_table
from tschorus.labelling.app.labels import Labels
from tschorus.labelling.app.runs import Runs
from tschorus.labelling.app.source import Source, Track

_TIME_SUFFIXES = "", "_s", "_sample"
_IMPORT_ADVICE = "To start from a copy of its labels, pass it as `labels` and choose another --output."


def _format_times(track: Track, rows: np.ndarray, is_end: bool) -> list[str]:
    """Return the time of each row as text. An end is never inside the next segment, or later than one more step."""
    recording = track.recording
    clock, times = recording.clock, recording.times
    if clock is None or times is None:
        values = rows / recording.rate if recording.rate else rows
    else:
        values = times[rows.clip(max=len(times) - 1)]
        if is_end:
            is_segment_end = np.isin(rows, [*recording.segment_starts, len(times)])
            intervals = np.diff(times[-1000:])
            step = intervals[intervals > 0].min() if intervals.any() else 1
            limit = np.where(rows < len(times), values, np.inf)
            next_times = (times[rows - 1] + step).round(max(0, 3 - math.floor(math.log10(step))))
            values = np.where(is_segment_end, np.minimum(next_times, limit), values)
        values = clock.to_display_times(values)
    if clock and clock.kind == "time of day":
        midnight = datetime(2000, 1, 1)
        return [f"{midnight + timedelta(seconds=seconds):%H:%M:%S.%f}" for seconds in values.tolist()]
    if clock and clock.kind == "date":
        return [time.isoformat(timespec="microseconds") for time in values.tolist()]
    return [np.format_float_positional(value, trim="0") if value % 1 else str(int(value)) for value in values.tolist()]


def _list_columns(time_suffix: str, has_groups: bool) -> list[str]:
    return ["id", f"start{time_suffix}", f"end{time_suffix}", "label", "source", *["group"] * has_groups]


def _choose_columns(source: Source) -> list[str]:
    """Without a clock, the names state the unit. Otherwise `rate` would decide between seconds and samples."""
    recordings = [track.recording for track in source.tracks]
    suffixes = {"" if recording.clock else "_s" if recording.rate else "_sample" for recording in recordings}
    return _list_columns(suffixes.pop() if len(suffixes) == 1 else "", source.cases.groups is not None)


def write_labels(labels: Labels, source: Source, path: Path) -> None:
    """Replace the table at `path` atomically."""
    boundaries = np.union1d(source.boundaries, labels.user.starts)
    starts, ends, codes = labels.combined.list_intervals(boundaries)
    is_user = labels.user.get_values(starts) >= 0
    track_indices = source.find_track_indices(starts)
    columns: dict[str, list[str]] = {name: [] for name in _list_columns("", has_groups=True)}
    for index in np.unique(track_indices):
        track = source.tracks[index]
        rows = slice(*np.searchsorted(track_indices, [index, index + 1]))
        columns["start"] += _format_times(track, starts[rows] - track.offset, is_end=False)
        columns["end"] += _format_times(track, ends[rows] - track.offset, is_end=True)
        columns["id"] += [str(track.recording.id)] * len(starts[rows])
        columns["group"] += [str(track.recording.group)] * len(starts[rows])
    columns["label"] = [labels.classes[code] for code in codes.tolist()]
    columns["source"] = np.where(is_user, "user", "proposal").tolist()
    table = pl.DataFrame(columns, schema=dict.fromkeys(columns, pl.String))
    names = _choose_columns(source)
    write_table(table.rename({"start": names[1], "end": names[2]}).select(names), path)


def _check_rows_are_kept(table: Table) -> None:
    """Raise InputError for the rows that `labels` accepts, but that the page cannot store."""
    _, starts, ends, _, sources, *_ = (
        column.str.strip_chars() for column in collect_rows(table).cast(pl.String).iter_columns()
    )
    if (starts == ends).any():
        problem = "a row whose end equals its start"
    elif len(unknown := sources.filter(~sources.str.to_lowercase().is_in(["", "user", "proposal"]))):
        problem = f"the source {unknown[0]!r}"
    else:
        return
    raise InputError(f"{table.source} has {problem}, which the page would not keep. {_IMPORT_ADVICE}")


def read_labels(source: Source, path: Path, classes: tuple[str, ...] = ()) -> Labels:
    """Read the table at `path`. Raise InputError if rewriting it would lose any row or column."""
    recordings = [track.recording for track in source.tracks]
    headers = [
        _list_columns(suffix, has_groups)
        for suffix in _TIME_SUFFIXES
        for has_groups in {False, source.cases.groups is not None}
    ]
    # A spreadsheet saves deleted rows as separators only.
    lines = path.read_text("utf-8-sig", errors="replace").strip(",; \t\r\n").splitlines()
    if len(lines) <= 1:
        names = {normalize_name("".join(header)).removesuffix("group") for header in headers}
        if lines and normalize_name(lines[0]).removesuffix("group") not in names:
            raise InputError(f"{path} exists, and is not a table of `tschorus label`. Choose another --output.")
        return Labels(classes, Runs.from_intervals(), Runs.from_intervals())
    table = open_table(path, ReadSettings())
    if list(table.names) not in headers:
        raise InputError(
            f"{path} has the columns {format_list(table.names)}, but the page would rewrite it with "
            f"{format_list(_choose_columns(source))}. Use the reading options that it was written with. "
            + _IMPORT_ADVICE
        )
    _check_rows_are_kept(table)
    context = LabelContext(has_several_recordings=len(recordings) > 1, assigns_groups=False, data_group_column="group")
    result = apply_label_table(LabelTableSource(table, {}), recordings, ReadSettings(label="label"), context)
    if result.has_unused_rows:
        raise InputError(
            f"{path} does not match the data: {result.notes[0]} Open it with the data that it was written for. "
            + _IMPORT_ADVICE
        )
    return Labels.from_recordings(result.recordings, classes)


def _make_round_trip_error(source: Source) -> InputError:
    problem = "A table of id, start and end cannot address these recordings"
    recordings = [track.recording for track in source.tracks]
    id_by_clock = {str(recording.clock or "no time column"): recording.id for recording in recordings}
    if len(id_by_clock) > 1:
        examples = "; ".join(f"{name}: {clock}" for clock, name in id_by_clock.items())
        return InputError(f"{problem}, because their clocks differ ({examples}). Label each kind in a separate table.")
    return InputError(
        f"{problem}, because some times occur more than once under one id. Save each run as a separate file, or name "
        "the column that identifies the runs with `id`."
    )


def check_round_trip(source: Source) -> None:
    """Raise InputError unless a table can address every recording, so that no saved label is misread later."""
    starts = np.unique([*source.boundaries[:-1], *(source.boundaries[:-1] + np.diff(source.boundaries) // 2)])
    runs = Runs.from_intervals(starts, [*starts[1:], source.boundaries[-1]], np.arange(len(starts)) % 3)
    expected = Labels(("a", "b", "c"), source.snap_runs(runs), Runs.from_intervals())
    with TemporaryDirectory() as directory:
        path = Path(directory) / "labels.csv"
        write_labels(expected, source, path)
        try:
            actual = read_labels(source, path, expected.classes)
        except InputError as error:
            raise _make_round_trip_error(source) from error
    if actual != expected:
        raise _make_round_trip_error(source)
