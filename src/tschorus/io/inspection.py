"""Reports the result of each reading stage for `tschorus inspect`.

If reading fails, the report covers the stages that completed.
"""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from statistics import median
from typing import Any

import numpy as np

from tschorus.data.columns import MISSING, format_list
from tschorus.data.dataset import Dataset
from tschorus.data.fill_values import NO_FILL_VALUES
from tschorus.data.recordings import Recording, SensorRecording
from tschorus.data.regression_targets import parse_numeric_labels
from tschorus.io.discovery.files import as_list
from tschorus.io.loading import TableSummary, describe_roles
from tschorus.io.pipeline import ReadRequest, ReadResult, run_pipeline

_MAX_LISTED_RECORDINGS = 10
_MAX_LISTED_TABLES = 12


def inspect_source(request: ReadRequest) -> ReadResult:
    """Run the reading pipeline, and keep its intermediate results."""
    # Without a window, a recording with several labels is listed rather than refused.
    return run_pipeline(replace(request, keep_unlabelled=request.settings.window is None), keep_tables=True)


def _get_inferred_options(table: TableSummary) -> dict[str, str | None]:
    roles = table.roles
    return {
        "label": roles.label,
        "group": roles.group,
        "id": ",".join(roles.ids),
        "time": None if table.time_is_stated or not roles.time else roles.time[-1],
        "time_unit": table.time_unit if not table.time_is_stated else None,
        "time_format": table.time_format,
        "separator": "tab" if table.separator == "\t" else table.separator,
        "decimal": table.decimal,
    }


def get_explicit_options(inspection: ReadResult) -> dict[str, Any]:
    """Return the given options, plus each inferred value on which all tables agree."""
    request = inspection.request
    options: dict[str, Any] = {}
    inferred = [_get_inferred_options(table) for table in dict.fromkeys(loaded.summary for loaded in inspection.tables)]
    if inferred:
        options = {
            name: value for name, value in inferred[0].items() if all(other[name] == value for other in inferred)
        }
    if request.labels is not None:
        options.pop("label", None)  # it would name a column of the label table
    settings = inspection.state.resolved_settings if inspection.state else request.settings
    options |= {name: value for name, value in vars(settings).items() if value and name != "sensors"}
    if inferred and inspection.dataset and settings.form != "wide" and inspection.dataset.channels:
        options["channels"] = [name.replace(",", " ") for name in inspection.dataset.channels]
    options |= {"labels": request.labels, "label_columns": request.label_columns, "split": request.split}
    for name in ("id", "channels", "missing_values"):
        if isinstance(options.get(name), list | tuple):
            options[name] = ",".join(options[name])
    options |= {"include": as_list(request.include), "exclude": as_list(request.exclude)}
    options = {name: value for name, value in options.items() if value}
    if settings.missing_values == NO_FILL_VALUES:
        options["missing_values"] = ""
    if settings.header_row is not None:
        options["header_row"] = settings.header_row
    return dict(sorted(options.items()))


def format_command(inspection: ReadResult) -> str:
    """Return an `inspect` command that reproduces the result without inference."""
    arguments = ["tschorus", "inspect", *map(str, as_list(inspection.request.source))]
    for name, value in get_explicit_options(inspection).items():
        for item in as_list(value):
            arguments += [f"--{name.replace('_', '-')}", "tab" if item == "\t" else str(item)]
    return shlex.join(arguments)


def _format_counts(counts: Counter[str], unit: str = "") -> str:
    return f"{len(counts):,}: " + format_list([f"{value} ({count:,}{unit})" for value, count in sorted(counts.items())])


def _describe_targets(data: Dataset) -> str:
    targets = parse_numeric_labels(data.require_labels())
    return f"Targets: numbers from {np.nanmin(targets):.5g} to {np.nanmax(targets):.5g}"


def _describe_classes(data: Dataset, recordings: Sequence[Recording | SensorRecording]) -> str:
    if data.y is not None and None not in data.y.tolist():
        return _format_counts(Counter(map(str, data.y)))
    rows: Counter[str] = Counter()
    for labels in filter(None, (recording.labels for recording in recordings)):
        codes, counts = np.unique(labels.codes[labels.codes != MISSING], return_counts=True)
        rows.update(dict(zip(map(str, labels.values[codes]), counts.tolist(), strict=True)))
    if not rows:
        return "none; see `label` and `labels`"
    return f"{_format_counts(rows, ' rows')}. Some recordings have several labels or none; see `window`."


def _describe_sensors(inspection: ReadResult) -> list[str]:
    recordings_by_sensor = defaultdict(list)
    for table in inspection.tables:
        for recording in table.recordings:
            if recording.sensor is not None:
                recordings_by_sensor[recording.sensor or format_list(recording.channels)].append(recording)
    lines = []
    for sensor, recordings in recordings_by_sensor.items():
        rates = [recording.rate for recording in recordings if recording.rate]
        rate = f"{median(rates):.4g} Hz" if rates else "rate unknown"
        lines.append(f"{sensor}: {rate}, {len(recordings[0].channels)} column(s), in {len(recordings):,} recording(s)")
    return lines


def describe_recording(recording: Recording | SensorRecording) -> str:
    details = [f"{len(recording):,} rows"]
    if recording.rate:
        details.append(f"{len(recording) / recording.rate:,.4g} s at {recording.rate:.4g} Hz")
    if recording.times is not None and recording.clock:
        details.append(f"from {recording.clock.to_display_times(recording.times[:1])[0]}")
    if recording.segment_starts:
        details.append(f"{len(recording.segment_starts):,} pause(s)")
    if recording.group is not None:
        details.append(f"group {recording.group}")
    sensor = f" [{recording.sensor}]" if recording.sensor else ""
    return f"{recording.id}{sensor}: {', '.join(details)}"


def _truncate_lines(lines: Iterable[str], max_count: int, total: int) -> list[str]:
    listed = list(islice(lines, max_count))
    return listed + [f"and {total - max_count:,} more"] * (total > max_count)


def build_sections(inspection: ReadResult) -> dict[str, list[str]]:
    """Return the lines of the report by heading, omitting the stages that were not reached."""
    discovered = inspection.discovered
    state = inspection.state
    data = inspection.dataset
    tables = list(dict.fromkeys(loaded.summary for loaded in inspection.tables))
    metadata_columns = state.metadata_columns if state else {}
    roles = list(
        dict.fromkeys(describe_roles(table, metadata_columns, inspection.request.settings) for table in tables)
    )
    recordings = inspection.recordings
    sections: dict[str, list[str]] = {}
    if discovered:
        names = format_list([discovered.get_relative_name(file.unzipped_path) for file in discovered.files])
        sections["Files"] = [f"{len(discovered.files):,} to read: {names}", *discovered.notes]
    sections["Columns"] = _truncate_lines(roles, _MAX_LISTED_TABLES, len(roles))
    sections["Sensors"] = _describe_sensors(inspection)
    heading = f"Recordings ({len(recordings):,}{'' if state else ' so far'})"
    sections[heading] = _truncate_lines(map(describe_recording, recordings), _MAX_LISTED_RECORDINGS, len(recordings))
    notes = state.notes if state else []
    if data is not None:
        sections["Cases"] = [
            repr(data),
            f"Channels: {format_list(data.channels) if data.channels else 'unnamed'}",
            f"Rate: {f'{data.rate:.6g} Hz' if data.rate else 'unknown'}",
            _describe_targets(data)
            if data.has_regression_targets
            else f"Classes: {_describe_classes(data, recordings)}",
            f"Groups: {'none; see `group`' if data.groups is None else _format_counts(Counter(map(str, data.groups)))}",
        ]
        notes = [
            note for note in data.notes if note not in roles and note not in (discovered.notes if discovered else ())
        ]
    sections["Notes"] = notes
    sections["Command"] = [format_command(inspection)]
    return {heading: lines for heading, lines in sections.items() if lines}


def describe_failure_stage(inspection: ReadResult) -> str:
    """Return a sentence that names the stage at which reading failed."""
    if inspection.discovered is None:
        return "Reading stopped while finding the files."
    if inspection.state is None:
        file_count = len(inspection.discovered.files)
        return f"Reading stopped after {len(inspection.tables):,} table(s) of {file_count:,} file(s)."
    return "Every file was parsed. Reading stopped while joining, labelling or windowing the recordings."


def format_inspection(inspection: ReadResult) -> str:
    blocks = ["\n  ".join([heading, *lines]) for heading, lines in build_sections(inspection).items()]
    return "\n\n".join(blocks + [describe_failure_stage(inspection)] * bool(inspection.error))
