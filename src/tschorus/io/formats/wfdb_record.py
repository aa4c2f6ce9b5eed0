"""WFDB records, as on PhysioNet: a text header (.hea) that names its signal files, and annotation files beside it.

The library gets a temporary copy of those files, so that it can read zip members and follows no path in a header.
"""

import re
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from tschorus._utils import limits
from tschorus.data.columns import normalize_column_names
from tschorus.data.settings import ReadSettings
from tschorus.errors import InputError
from tschorus.io.formats.device_metadata import convert_start_time
from tschorus.io.formats.signals import (
    ANNOTATION,
    Interval,
    Segments,
    Signal,
    build_annotation_column,
    build_interval_table,
    build_signal_table,
    compute_sample_times,
    is_requested_key,
)
from tschorus.io.formats.source_file import SourceFile, translate_read_errors
from tschorus.io.formats.table import Table, TableMetadata

ANNOTATION_SUFFIXES = (".atr", ".apn", ".st", ".ari", ".ann", ".ecg", ".qrs")  # in order of preference
_BEAT = "beat"  # the value of `label` that selects beat annotations in a file that also has rhythms
_BEAT_SYMBOLS = frozenset("NLRBAaJSVrFejnE/fQ?")
_RHYTHM_SYMBOL = "+"
_NO_FILE = "~"
_MAX_HEADER_BYTES = 1 << 24
_OPEN_END = 1e9  # seconds, for the last interval of a record of unknown length


def _parse_part_names(header: SourceFile) -> list[str]:
    """Return the names of the signal files or segment headers that `header` lists."""
    lines = header.read_head(_MAX_HEADER_BYTES).decode(errors="replace").splitlines()
    first_words = [words[0] for line in lines if (words := line.split()) and not words[0].startswith("#")]
    suffix = ".hea" if first_words and "/" in first_words[0] else ""  # a segment count follows the record's name
    return [name + suffix for name in dict.fromkeys(first_words[1:]) if name != _NO_FILE]


def _find_parts(header: SourceFile, is_segment: bool = False) -> dict[str, SourceFile | None]:
    """Return the files that `header` needs by name, with None for one that is not in its directory."""
    parts: dict[str, SourceFile | None] = {}
    for name in _parse_part_names(header):
        parts[name] = part = header.find_sibling(name) if re.fullmatch(r"[\w.+-]{1,200}", name) else None
        if part and part.suffix == ".hea" and not is_segment:
            parts |= _find_parts(part, is_segment=True)
    return parts


def _find_annotation_files(header: SourceFile) -> list[SourceFile]:
    return [file for suffix in ANNOTATION_SUFFIXES if (file := header.find_sibling(header.path.stem + suffix))]


def list_wfdb_parts(header: SourceFile) -> list[SourceFile]:
    """Return the files that are read through `header`."""
    return [
        *(part for part in _find_parts(header).values() if part and part != header),
        *_find_annotation_files(header),
    ]


def find_wfdb_header(file: SourceFile) -> SourceFile | None:
    """Return the header beside `file` that lists it as a signal file, or None."""
    header = file.find_sibling(f"{file.path.stem}.hea")
    return header if header and file.path.name in _parse_part_names(header) else None


@contextmanager
def _copy_files(files: dict[str, SourceFile]) -> Iterator[Path]:
    # The library warns of each malformed date, which it then ignores.
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The base (date|time)")
        for name, file in files.items():
            Path(directory, name).write_bytes(file.read_bytes())
        yield Path(directory)


def _build_intervals(annotations: Any, rate: float, duration: float, use_beats: bool) -> list[Interval]:
    """Return rhythms and per-epoch annotations up to the next one, or else each beat with the time nearest to it."""
    seconds = annotations.sample / rate
    symbols = np.array(annotations.symbol, dtype=str)
    notes = np.array([(note or "").strip("\0 ") for note in annotations.aux_note], dtype=str)
    is_rhythm = (symbols == _RHYTHM_SYMBOL) & (notes != "")
    if is_rhythm.any() and not use_beats:
        starts, texts = seconds[is_rhythm], np.char.lstrip(notes[is_rhythm], "(")
        ends = np.append(starts[1:], duration)
    elif len(steps := np.diff(seconds)) and steps.min() >= 5:  # slower than any heart, as with sleep stages
        starts, texts = seconds, np.where(notes == "", symbols, notes)
        ends = starts + steps.min() if np.median(steps) < 1.01 * steps.min() else np.append(starts[1:], duration)
    else:
        is_beat = np.isin(symbols, list(_BEAT_SYMBOLS))
        beats, texts = seconds[is_beat], symbols[is_beat]
        if len(beats) < 2:
            return []
        # Bounded, so that a beat does not label a span without annotations.
        radius = np.median(np.diff(beats))
        midpoints = (beats[1:] + beats[:-1]) / 2
        starts = np.maximum(np.append(0, midpoints), beats - radius)
        ends = np.minimum(np.append(midpoints, duration), beats + radius)
    intervals = map(Interval, starts.tolist(), ends.tolist(), texts.tolist(), strict=True)
    return [interval for interval in intervals if interval.start < interval.end]


def _read_intervals(file: SourceFile, header: Any, use_beats: bool = False) -> list[Interval]:
    import wfdb

    with translate_read_errors(file, "WFDB annotation"), _copy_files({"record.atr": file}) as directory:
        if not file.read_bytes().endswith(b"\0\0"):
            raise ValueError("The end-of-file mark is missing.")
        annotations = wfdb.read_annotations(directory / "record.atr")
        rate = annotations.fs or (header.fs if header else None)
        if not rate:
            raise InputError(f"{file} states no sampling rate. Put {file.path.stem}.hea beside it.")
        duration = header.n_frames / header.fs if header and header.n_frames else _OPEN_END
        return _build_intervals(annotations, rate, duration, use_beats)


def read_wfdb_labels(file: SourceFile, settings: ReadSettings) -> Table:
    """Return an annotation file as a label table."""
    import wfdb

    header = None
    if header_file := file.find_sibling(f"{file.path.stem}.hea"):
        with translate_read_errors(header_file, "WFDB"), _copy_files({"record.hea": header_file}) as directory:
            header = wfdb.read_header(directory / "record.hea")
    return build_interval_table(file, _read_intervals(file, header))


def _read_requested_annotations(file: SourceFile, header: Any, settings: ReadSettings) -> list[Interval]:
    """Return the intervals that `settings.label` selects: "annotation", "beat", or a file suffix such as "apn"."""
    label = (settings.label or "").lower()
    if label in (ANNOTATION, _BEAT):
        annotation_file = next(iter(_find_annotation_files(file)), None)
    else:
        annotation_file = file.find_sibling(f"{file.path.stem}.{label}") if label.isalnum() else None
    return _read_intervals(annotation_file, header, use_beats=label == _BEAT) if annotation_file else []


def _find_recorded_frames(header: Any, frame_count: int) -> list[tuple[int, int]]:
    """Return the frame ranges that are not gaps of a multi-segment record."""
    if not hasattr(header, "segments"):
        return [(0, frame_count)]
    ranges: list[tuple[int, int]] = []
    end = 0
    for segment in header.segments:
        start, end = end, end + segment.n_frames
        if segment.name != _NO_FILE and start < end:
            ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == start else start, end))
    return ranges


def _load_record(file: SourceFile) -> tuple[Any, Any]:
    """Return the library's header and record."""
    import wfdb

    parts = {}
    for name, part in _find_parts(file).items():
        if part is None:
            raise InputError(f"{file} needs the file {name!r} in its directory. Add it, or skip it with `exclude`.")
        parts[name] = part
    with _copy_files(parts | {"main record.hea": file}) as directory:
        header = wfdb.read_header(directory / "main record.hea")
        values_per_frame = sum(signal.samples_per_frame or 1 for signal in getattr(header, "signals", ()))
        frame_count = max(header.n_frames or 0, sum(item.n_frames for item in getattr(header, "segments", ())))
        skew = max((signal.skew or 0 for signal in getattr(header, "signals", ())), default=0)
        limits.INPUT_VALUES.check((frame_count + skew) * (values_per_frame or header.n_signals), file)
        if not header.n_signals:
            raise InputError(f"{file} has no signals. Skip it with `exclude`.")
        record = wfdb.read_record(directory / "main record.hea", layout="expanded")
    limits.INPUT_VALUES.check(sum(map(len, record.signals.values)), file)
    return header, record


def read_wfdb(file: SourceFile, settings: ReadSettings) -> list[Table]:
    """Return a table per sampling rate. A comment such as "Dx: 426783006" can be the label or the group."""
    signals_by_multiple: dict[int, list[Signal]] = defaultdict(list)  # by the number of samples per frame
    with translate_read_errors(file, "WFDB"):
        header, record = _load_record(file)
        ranges = _find_recorded_frames(header, record.signals.n_frames)
        if not ranges or not record.signals.n_frames or not 0 < header.fs < np.inf:
            raise ValueError("There are no samples.")
        descriptions = record.metadata.signals
        names = normalize_column_names([item.name or f"signal_{n}" for n, item in enumerate(descriptions, start=1)])
        for name, description, multiple, values in zip(
            names, descriptions, record.signals.samples_per_frame, record.signals.values, strict=True
        ):
            recorded = np.concatenate([values[start * multiple : end * multiple] for start, end in ranges])
            signals_by_multiple[multiple].append(Signal(name, recorded, description.units or ""))
        intervals = _read_requested_annotations(file, header, settings)

    pairs = (comment.partition(":") for comment in header.comments)
    comments = {key.strip(): value.strip() for key, colon, value in pairs if colon and is_requested_key(key, settings)}
    has_date = header.base_date and header.base_time is not None
    has_hint = settings.label is None and _find_annotation_files(file)
    first_frames = np.cumsum([0, *(end - start for start, end in ranges[:-1])]).tolist()
    tables = []
    for multiple, signals in sorted(signals_by_multiple.items(), reverse=True):
        rate, row_count = float(header.fs * multiple), len(signals[0].values)
        segments: Segments = tuple(
            (frame * multiple, start / header.fs) for frame, (start, _) in zip(first_frames, ranges, strict=True)
        )
        signals += [Signal(key, pl.repeat(value, row_count, eager=True)) for key, value in comments.items()]
        if intervals:
            labels = build_annotation_column(intervals, compute_sample_times(row_count, rate, segments), rate, file)
            signals.append(Signal(settings.label or ANNOTATION, labels))
        metadata = TableMetadata(
            has_only_signals=True,
            rate=rate,
            start=convert_start_time(datetime.combine(header.base_date, header.base_time)) if has_date else None,
            sensor="" if len(signals_by_multiple) > 1 else None,
            notes=(f"The WFDB annotations can be the labels: `label={ANNOTATION!r}`.",) if has_hint else (),
        )
        tables.append(build_signal_table(str(file), signals, metadata, segments))
    return tables
