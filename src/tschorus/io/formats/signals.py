"""Builds tables from signals whose rate, unit and segment starts a file declares."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

import numpy as np
import polars as pl

from tschorus.data.annotations import OverlapError, resolve_intervals
from tschorus.data.clocks import SECOND, as_datetime64
from tschorus.data.columns import MISSING, normalize_column_names, normalize_name
from tschorus.data.settings import ReadSettings
from tschorus.errors import InputError
from tschorus.io.formats.frames import build_array_table
from tschorus.io.formats.table import Table, TableMetadata

ANNOTATION = "annotation"  # the value of `label` that selects a file's annotations
_TIME_COLUMN = "sample time"
# Block start times come from a software clock or are rounded, so a delay below either bound is not a pause.
_MIN_PAUSE_SAMPLES = 1.5
_MIN_PAUSE_FRACTION = 0.02  # of the preceding block's duration

type Segments = tuple[tuple[int, float], ...]  # each segment's first row, and its seconds after the table's start
CONTINUOUS: Segments = ((0, 0.0),)


@dataclass(frozen=True)
class Signal:
    """A named column, with its declared unit or an empty string."""

    name: str
    values: Any
    unit: str = ""


@dataclass(frozen=True)
class Interval:
    """An annotation, in seconds from the start of its recording."""

    start: float
    end: float
    text: str

    def __str__(self) -> str:
        return f"{self.text!r} ({self.start:g} to {self.end:g} s)"


def is_requested_key(name: str, settings: ReadSettings) -> bool:
    """Return whether `settings.label` or `settings.group` is `name`."""
    return any(normalize_name(key) == normalize_name(name) for key in (settings.label, settings.group) if key)


def merge_blocks(blocks: Sequence[tuple[int, float]], rate: float) -> Segments:
    """Return the first of `blocks`, given as first row and start in seconds, and those that follow a pause."""
    segments = [blocks[0]]
    previous_row, previous_start = blocks[0]
    for row, start in blocks[1:]:
        duration = (row - previous_row) / rate
        if start == previous_start or not duration:  # a repeated header
            continue
        if start - previous_start - duration > max(_MIN_PAUSE_SAMPLES / rate, _MIN_PAUSE_FRACTION * duration):
            segments.append((row, start))
        previous_row, previous_start = row, start
    return tuple(segments)


def compute_sample_times(row_count: int, rate: float, segments: Segments) -> np.ndarray:
    """Return the time of each row in seconds."""
    first_rows, starts = map(np.array, zip(*segments, strict=True))
    return np.arange(row_count) / rate + np.repeat(starts - first_rows / rate, np.diff(first_rows, append=row_count))


def build_annotation_column(intervals: Sequence[Interval], times: np.ndarray, rate: float, source: object) -> pl.Series:
    """Return the text of the most specific interval that covers each of `times`, or null."""
    seconds = np.array([(interval.start, interval.end) for interval in intervals])
    starts, ends = np.searchsorted(times, seconds.T - 0.5 / rate)
    texts, codes = np.unique([interval.text for interval in intervals], return_inverse=True)
    try:
        sample_codes = resolve_intervals(starts, ends, codes, len(times))
    except OverlapError as error:
        first, second = (intervals[index] for index in error.indices)
        raise InputError(
            f"{source}: the annotations {first} and {second} overlap, and neither is more specific. "
            "Pass a table of start, end and label as `labels`."
        ) from None
    return pl.Series([None, *texts.tolist()], dtype=pl.String).gather(sample_codes - MISSING)


def build_interval_table(source: object, intervals: Sequence[Interval], origin: datetime | None = None) -> Table:
    """Return `intervals` as a label table: in seconds, or as dates if `origin` is the date of second zero."""
    if not intervals:
        raise InputError(f"{source} has no annotations that cover an interval of time.")

    def convert_time(seconds: float) -> float | datetime:
        return origin + timedelta(seconds=seconds) if origin else float(seconds)

    suffix = "" if origin else "_s"
    columns = [
        (f"start{suffix}", [convert_time(interval.start) for interval in intervals]),
        (f"end{suffix}", [convert_time(interval.end) for interval in intervals]),
        ("label", [interval.text for interval in intervals]),
    ]
    return build_array_table(str(source), columns, TableMetadata())


def build_signal_table(
    source: str, signals: Sequence[Signal], metadata: TableMetadata, timing: Segments | np.ndarray = CONTINUOUS
) -> Table:
    """Return a table of `signals` of equal length.

    `timing` gives their segments, or the time of each row, in seconds after `metadata.start`.
    """
    columns = [(signal.name, signal.values) for signal in signals]
    names = normalize_column_names([signal.name for signal in signals])
    units = {name: signal.unit.strip() for name, signal in zip(names, signals, strict=True) if signal.unit.strip()}
    metadata = replace(metadata, units=units)
    if isinstance(timing, np.ndarray):
        times, pause_rows = timing, np.empty(0, dtype=int)
    elif timing != CONTINUOUS and metadata.rate:
        times = compute_sample_times(len(signals[0].values), metadata.rate, timing)
        pause_rows = np.array([row - 1 for row, _ in timing[1:]], dtype=int)
        metadata = replace(metadata, evenly_sampled=True)
    else:
        return build_array_table(source, columns, metadata)
    cells = pl.Series(times)
    if metadata.start:
        start, clock = metadata.start
        times = np.round(start + times * SECOND)
        cells = pl.Series(as_datetime64(times)).dt.replace_time_zone("UTC" if clock.is_utc else None)
    metadata = replace(metadata, time=_TIME_COLUMN, time_unit="s", start=None, pauses=tuple(times[pause_rows].tolist()))
    return build_array_table(source, [*columns, (_TIME_COLUMN, cells)], metadata)
