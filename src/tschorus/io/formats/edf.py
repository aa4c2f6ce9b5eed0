"""EDF and BDF files, in physical units. The signals of each sampling rate form a table, and the tables are joined."""

import re
import warnings
from collections import defaultdict
from contextlib import suppress
from datetime import datetime
from functools import cache
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from tschorus._utils import limits
from tschorus.data.columns import format_list, normalize_column_names, split_words
from tschorus.data.settings import ReadSettings
from tschorus.errors import InputError
from tschorus.io.formats.device_metadata import convert_start_time
from tschorus.io.formats.signals import (
    ANNOTATION,
    CONTINUOUS,
    Interval,
    Segments,
    Signal,
    build_annotation_column,
    build_interval_table,
    build_signal_table,
    compute_sample_times,
    is_requested_key,
)
from tschorus.io.formats.source_file import SourceFile, describe_truncation, translate_read_errors
from tschorus.io.formats.table import Table, TableMetadata

# Trigger channels encode experiment events, which often leak the label.
_NON_SIGNAL_CHANNELS = ("status", "trigger", "marker", "event marker", ANNOTATION)
_FILE_DESCRIPTION_WORDS = frozenset(
    ("recording", "record", "session", "file", "acquisition", "experiment", "study", "montage", "whole", "entire")
)
_WHOLE_FILE_FRACTION = 0.95
# The words by which the names of a recording and of its annotation file differ.
_FILE_ROLE_WORD = re.compile(r"psg|eeg|signals?|data|raw|hypno(gram)?|annot(ations?)?|events?|(sleep)?scoring|stages")
_SLEEP_EDF_CODE = re.compile(r"(?<=^s[ct]\d{4}[a-z])\w$")  # the last character identifies the scorer

# Header fields that edfio does not expose for annotation signals.
_FIXED_HEADER_BYTES = 256
_SIGNAL_COUNT = slice(252, 256)
_LABEL_BYTES = 16
_BYTES_BEFORE_SAMPLE_COUNTS = 216  # per signal
_ANNOTATION_LABELS = (b"EDF Annotations", b"BDF Annotations")
_RECORD_ONSET = re.compile(rb"[-+]\d+(\.\d*)?")


def _parse_labels(header: bytes) -> list[bytes]:
    offsets = range(_FIXED_HEADER_BYTES, _FIXED_HEADER_BYTES + _LABEL_BYTES * int(header[_SIGNAL_COUNT]), _LABEL_BYTES)
    return [header[offset : offset + _LABEL_BYTES].strip() for offset in offsets]


def has_only_annotations(file: SourceFile) -> bool:
    """Return whether `file` is an EDF+ or BDF+ file without signals, such as a hypnogram."""
    with suppress(ValueError):
        return {label in _ANNOTATION_LABELS for label in _parse_labels(file.read_head(4096))} == {True}
    return False


def _read_record_onsets(content: bytes, recording: Any) -> np.ndarray:
    """Return the seconds from the first data record to each, or an empty array if the file does not state them."""
    labels = _parse_labels(content)
    index = next((index for index, label in enumerate(labels) if label in _ANNOTATION_LABELS), None)
    if index is None or not recording.reserved.startswith(("EDF+", "BDF+")):
        return np.empty(0)
    counts_offset = _FIXED_HEADER_BYTES + _BYTES_BEFORE_SAMPLE_COUNTS * len(labels)
    sample_bytes = 3 if content.startswith(b"\xff") else 2
    sizes = [sample_bytes * int(content[counts_offset + 8 * n : counts_offset + 8 * n + 8]) for n in range(len(labels))]
    first_offset = _FIXED_HEADER_BYTES * (len(labels) + 1) + sum(sizes[:index])
    offsets = range(first_offset, len(content), sum(sizes))[: recording.num_data_records]
    matches = (_RECORD_ONSET.match(content, offset) for offset in offsets)
    onsets = np.array([float(match[0]) if match else np.nan for match in matches])
    return onsets - onsets[:1]


def _find_record_segments(content: bytes, recording: Any) -> Segments:
    """Return the first data record and the onset of each continuous part."""
    onsets = _read_record_onsets(content, recording)
    gaps = np.diff(onsets) - recording.data_record_duration
    is_discontinuous = recording.reserved[3:5] == "+D"
    # Writers round the onsets, so in a file that is declared continuous only a missing record is a gap.
    samples_per_record = max(signal.samples_per_data_record for signal in recording.signals)
    tolerance = recording.data_record_duration / 2 / (samples_per_record if is_discontinuous else 1)
    if is_discontinuous and not (gaps >= -tolerance).all():
        raise ValueError("Data records overlap, or lack their onset.")
    return (*CONTINUOUS, *((int(index), float(onsets[index])) for index in np.flatnonzero(gaps > tolerance) + 1))


def _load_recording(content: bytes, settings: ReadSettings) -> tuple[Any, bool]:
    """Return edfio's object, and whether the file is shorter than its header declares."""
    import edfio

    read_file: Any = edfio.read_bdf if content.startswith(b"\xffBIOSEMI") else edfio.read_edf
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        recording = read_file(content, header_encoding=settings.encoding or "latin-1")
    messages = [str(warning.message) for warning in caught_warnings]
    declared_count = int(content[236:244])  # -1 while recording
    return recording, recording.num_data_records < declared_count or any("truncated" in text for text in messages)


def _get_start_time(recording: Any) -> datetime | None:
    with suppress(ValueError), warnings.catch_warnings(action="ignore"):  # anonymised files have no date
        return recording.startdatetime
    return None


def _list_intervals(recording: Any, duration: float, offset: float = 0.0) -> list[Interval]:
    """Return the annotations with a duration. One such as "Recording" that spans the file is kept only if alone."""
    intervals = [
        Interval(offset + annotation.onset, offset + annotation.onset + annotation.duration, annotation.text)
        for annotation in recording.annotations
        if annotation.duration and annotation.text.strip()
    ]
    labels = [
        interval
        for interval in intervals
        if interval.end - interval.start < _WHOLE_FILE_FRACTION * duration
        or _FILE_DESCRIPTION_WORDS.isdisjoint(split_words(interval.text))
    ]
    return labels or intervals


@cache
def _get_recording_key(name: str) -> tuple[str, ...] | None:
    """Return the words that the names of a recording and of its annotation file share."""
    path = PurePosixPath(name.lower())
    if path.suffix not in (".edf", ".bdf"):
        return None
    return tuple(
        _SLEEP_EDF_CODE.sub("", word) for word in split_words(path.stem) if not _FILE_ROLE_WORD.fullmatch(word)
    )


def _find_annotation_file(file: SourceFile) -> SourceFile | None:
    key = _get_recording_key(file.path.name)
    siblings = (file.find_sibling(name) for name in file.list_sibling_names() if _get_recording_key(name) == key)
    matches = [sibling for sibling in siblings if sibling and has_only_annotations(sibling)]
    if len(matches) > 1:
        raise InputError(f"{file} has several annotation files: {format_list(matches)}. Pass one as `labels`.")
    return matches[0] if matches else None


def _load_annotation_file(file: SourceFile, settings: ReadSettings) -> Any:
    recording, is_truncated = _load_recording(file.read_bytes(), settings)
    if is_truncated:
        raise ValueError("Annotations are missing.")
    return recording


def read_edf_labels(file: SourceFile, settings: ReadSettings) -> Table:
    """Return the annotations as a label table."""
    with translate_read_errors(file, "EDF or BDF"):
        recording = _load_annotation_file(file, settings)
        duration = max((item.onset + (item.duration or 0) for item in recording.annotations), default=0)
        return build_interval_table(file, _list_intervals(recording, duration), _get_start_time(recording))


def _read_labels(file: SourceFile, recording: Any, settings: ReadSettings) -> tuple[list[Interval], list[str]]:
    """Return the intervals that `settings` requests, from an annotation file or else from `recording`, and notes."""
    intervals = _list_intervals(recording, recording.duration)
    if not is_requested_key(ANNOTATION, settings):
        has_hint = intervals and settings.label is None
        return [], [f"The EDF annotations can be the labels: `label={ANNOTATION!r}`."] if has_hint else []
    notes = []
    annotated = recording
    if annotation_file := _find_annotation_file(file):
        with translate_read_errors(annotation_file, "EDF or BDF"):
            annotated = _load_annotation_file(annotation_file, settings)
            start, annotation_start = _get_start_time(recording), _get_start_time(annotated)
            offset = (annotation_start - start).total_seconds() if start and annotation_start else 0.0
            intervals = _list_intervals(annotated, recording.duration, offset)
        notes.append("The labels come from the EDF annotation file with each recording's name.")
    if len(intervals) < sum(bool(annotation.text.strip()) for annotation in annotated.annotations):
        notes.append("EDF annotations that have no duration, or that describe the whole file, are not labels.")
    return intervals, notes


def read_edf(file: SourceFile, settings: ReadSettings) -> list[Table]:
    content = file.read_bytes()
    signals_by_rate: dict[float, list[Signal]] = defaultdict(list)
    with translate_read_errors(file, "EDF or BDF"):
        recording, is_truncated = _load_recording(content, settings)
        if not recording.signals:
            raise InputError(f"{file} has annotations but no signals. Pass it as `labels`, with its recording.")
        record_length = sum(signal.samples_per_data_record for signal in recording.signals)
        if not recording.num_data_records or not all(
            0 < item.sampling_frequency < np.inf for item in recording.signals
        ):
            raise ValueError("There are no samples.")
        limits.INPUT_VALUES.check(recording.num_data_records * record_length, file)
        names = normalize_column_names([signal.label for signal in recording.signals])
        for name, signal in zip(names, recording.signals, strict=True):
            signals_by_rate[signal.sampling_frequency].append(Signal(name, signal.data, signal.physical_dimension))
        record_segments = _find_record_segments(content, recording)
        intervals, notes = _read_labels(file, recording, settings)
        start = _get_start_time(recording)

    tables = []
    for rate, signals in sorted(signals_by_rate.items(), reverse=True):
        row_count = len(signals[0].values)
        segments = tuple((index * row_count // recording.num_data_records, onset) for index, onset in record_segments)
        if intervals:
            times = compute_sample_times(row_count, rate, segments)
            signals.append(Signal(ANNOTATION, build_annotation_column(intervals, times, rate, file)))
        metadata = TableMetadata(
            has_only_signals=True,
            ignored=_NON_SIGNAL_CHANNELS,
            rate=float(f"{rate:.12g}"),
            start=convert_start_time(start) if start else None,
            sensor="" if len(signals_by_rate) > 1 else None,
            notes=(*notes, *[describe_truncation(file)] * is_truncated),
        )
        tables.append(build_signal_table(str(file), signals, metadata, segments))
    return tables
