"""Groups sensors by recording, drops unusable slow ones, checks that none is missing, and describes the join."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import median

import numpy as np

from tschorus.data.columns import format_list
from tschorus.data.recordings import BaseRecording, Recording, SensorRecording
from tschorus.data.settings import ReadSettings, parse_span
from tschorus.errors import InputError
from tschorus.io.assembly.alignment import is_slow_sensor
from tschorus.io.discovery.file_groups import get_path_part, split_stem
from tschorus.io.role_names import GROUP_NAMES, REPETITION_NAMES, matches_stem

_DURATION_TOLERANCE = 0.02
_MIN_JOINED_FRACTION = 0.8  # a note reports a join that keeps less of the longest sensor's duration
_MAX_SENSOR_FILE_COUNT = 16  # of one recording


def group_by_recording(parts: list[SensorRecording]) -> list[list[SensorRecording]]:
    """Group the parts with equal id, group and clock run. A part without a sensor forms its own group."""
    parts_by_key = defaultdict(list)
    for index, part in enumerate(parts):
        parts_by_key[index if part.sensor is None else (part.id, part.group, part.clock_run)].append(part)
    return list(parts_by_key.values())


def list_sensor_names(parts: list[SensorRecording]) -> tuple[str, ...]:
    """Return the distinct names of the sensors that have channels."""
    return tuple(dict.fromkeys(part.sensor for part in parts if part.sensor and not part.has_only_labels))


def _count_samples_per_case(part: SensorRecording, max_rate: float | None, settings: ReadSettings) -> float:
    if settings.window is None or not part.rate:
        return len(part) - 1
    amount, is_seconds = parse_span(settings.window, "window")
    return part.rate * (amount if is_seconds else amount / (settings.rate or max_rate or part.rate))


def drop_slow_sensors(
    parts: list[SensorRecording], is_requested: Callable[[str], bool], settings: ReadSettings
) -> tuple[list[SensorRecording], list[str]]:
    """Drop each unrequested slow sensor that some recordings lack, or that has less than one sample per case.

    Return the remaining parts, and a note per dropped sensor.
    """
    part_lists = group_by_recording(parts)
    sample_counts = defaultdict(list)
    kept: set[str | None] = {None, ""}
    for recording_parts in part_lists:
        signal_parts = [part for part in recording_parts if not part.has_only_labels]
        max_rate = max((part.rate or 0 for part in signal_parts), default=0)
        for part in signal_parts:
            sample_counts[part.sensor].append(_count_samples_per_case(part, max_rate, settings))
            if len(recording_parts) == 1 or not is_slow_sensor(part, max_rate) or any(map(is_requested, part.channels)):
                kept.add(part.sensor)
    reasons = {}
    for sensor, counts in sample_counts.items():
        if sensor not in kept and len(counts) < len(part_lists):
            reasons[sensor] = "only some recordings have it"
        elif sensor not in kept and median(counts) < 0.9:
            reasons[sensor] = "it has less than one sample per case"
    notes = [
        f"Left out the slow sensor {sensor}: {reason}. To use it, list it in `channels`."
        for sensor, reason in reasons.items()
    ]
    parts = [part.select_channels(()) if part.sensor in reasons else part for part in parts]
    return [part for part in parts if len(part.values) or part.has_only_labels], notes


def check_sensors_complete(part_lists: list[list[SensorRecording]], settings: ReadSettings) -> None:
    """Raise `InputError` if a recording lacks a sensor of the model or of another recording, or has one twice."""
    expected = settings.sensors or list_sensor_names([part for parts in part_lists for part in parts])
    for parts in part_lists:
        present = list_sensor_names(parts)
        missing = [sensor for sensor in expected if sensor not in present]
        if missing and present and len(expected) > 1:
            reason = "the model was fitted on" if settings.sensors else "other recordings have"
            hint = "" if settings.sensors else " Leave out the sensor or the recording with `exclude` or `channels`."
            after_restart = " after its clock starts again" if parts[0].clock_run else ""
            raise InputError(
                f"{parts[0].id} lacks the sensor {format_list(missing)}{after_restart}, which {reason}. "
                f"It has: {format_list(present)}.{hint}"
            )
        channels = [name for part in parts for name in part.channels]
        if len(set(channels)) < len(channels):
            raise InputError(
                f"{parts[0].id} has a sensor more than once. Name the column that identifies recordings with `id`."
            )


def _compute_duration(recording: BaseRecording) -> float:
    return len(recording) / (recording.rate or 1)


def describe_join(part_lists: list[list[SensorRecording]], recordings: list[Recording]) -> str:
    """Return the note on the join of each of `part_lists` into the corresponding one of `recordings`."""
    names = []
    for part in part_lists[0]:
        name = part.sensor or format_list(part.channels)
        names.append(f"{name} at {part.rate:.4g} Hz" if part.rate else name)
    note = f"Joined {format_list(names)} into {len(recordings):,} recording(s), over the time that they share."
    shortened_ids = [
        recording.id
        for parts, recording in zip(part_lists, recordings, strict=True)
        if _compute_duration(recording) < _MIN_JOINED_FRACTION * _compute_duration(max(parts, key=len))
    ]
    return f"{note} That is much less than the whole of {format_list(shortened_ids)}." if shortened_ids else note


def _iter_sensor_path_parts(recording: Recording) -> Iterator[tuple[str, tuple[object, ...], str]]:
    """Yield each possible value of `sensor`, the remainder of the path, and the path part that the value selects."""
    assert recording.path is not None
    directory = recording.path.parent
    words = split_stem(recording.path)
    for index, word in enumerate(words):
        spec = f"file:{index + 1}" if len(words) > 1 else "file"
        yield spec, (directory, *words[:index], *words[index + 1 :]), word
    yield "folder", (directory.parent, recording.path.name), directory.name


def _are_concurrent(recordings: list[Recording]) -> bool:
    spans = []
    for recording in recordings:
        if recording.times is None or recording.clock is None or recording.clock.seconds_per_unit is None:
            return False
        spans.append(recording.times[[0, -1]] * recording.clock.seconds_per_unit)
    starts, ends = np.transpose(spans)
    overlap_fraction = (ends.min() - starts.max()) / ((ends.max() - starts.min()) or 1)
    # Relative clocks all start at zero and always overlap, so they must also end together.
    are_absolute = all(recording.clock and recording.clock.is_absolute for recording in recordings)
    return overlap_fraction > (0.5 if are_absolute else 1 - _DURATION_TOLERANCE)


def describe_unjoined_files(recordings: list[Recording], settings: ReadSettings) -> list[str]:
    """If most files overlap in time with files whose paths differ in one part, suggest the option that joins them."""
    # By value of `sensor`, then by the remainder of the path, and then by the selected part.
    candidates: dict[str, dict[tuple[object, ...], dict[str, Recording]]] = defaultdict(lambda: defaultdict(dict))
    by_path = {recording.path: recording for recording in recordings if recording.path and recording.times is not None}
    for recording in by_path.values():
        for spec, remainder, path_part in _iter_sensor_path_parts(recording):
            stem = path_part.rstrip("0123456789")
            is_word = len(stem) > 1 and stem.isalpha()
            if is_word and not matches_stem(stem, (*REPETITION_NAMES, *GROUP_NAMES, "day", "part")):
                candidates[spec][remainder][path_part] = recording
    for spec, files_by_remainder in candidates.items():
        concurrent_sets = [
            list(files.values())
            for files in files_by_remainder.values()
            if 1 < len(files) <= _MAX_SENSOR_FILE_COUNT and _are_concurrent(list(files.values()))
        ]
        if 2 * sum(map(len, concurrent_sets)) <= len(by_path):
            continue
        example = concurrent_sets[0]
        paths = [recording.path for recording in example if recording.path]
        if all(
            len({get_path_part(path, option) for path in paths}) == 1 for option in (settings.label, settings.group)
        ):
            return [
                f"Files such as {example[0].id} and {example[1].id} overlap in time, and were read as separate "
                f"recordings. If they are sensors of one recording, join them with `sensor={spec!r}`."
            ]
    return []
