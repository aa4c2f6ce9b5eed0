"""The segment headers of LabVIEW measurement files, which give each channel's unit, interval and start time.

The rows are parsed as delimited text first, with the LabVIEW device profile.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from itertools import accumulate, pairwise

import numpy as np
import polars as pl

from tschorus.data.settings import ReadSettings
from tschorus.errors import InputError
from tschorus.io.formats.signals import Segments, Signal, build_signal_table, merge_blocks
from tschorus.io.formats.source_file import SourceFile, translate_read_errors
from tschorus.io.formats.table import Table, make_number_error
from tschorus.io.formats.text import is_number, open_text, parse_number

_X_COLUMN = "x_value"
_TAG_LINE = re.compile(r"(?i)(?!nan|inf)[a-z*]")


@dataclass
class _Segment:
    """The cells after each tag of a segment's header, and the number of rows below it."""

    tags: dict[str, list[str]] = field(default_factory=dict)
    row_count: int = 0

    def get_cell(self, tag: str, column: int) -> str:
        """Return the value for the channel in `column`, or else the first channel's."""
        cells = self.tags.get(tag, [])
        return (cells[column - 1] if column <= len(cells) else "") or next(iter(cells), "")

    def get_start_time(self, column: int) -> datetime | None:
        text = f"{self.get_cell('Date', column)} {self.get_cell('Time', column)}"
        match = re.fullmatch(r"(\d{4}/\d\d/\d\d \d\d:\d\d:\d\d)([.,]\d+)?", text)
        if match is None:
            return None
        return datetime.strptime(match[1], "%Y/%m/%d %H:%M:%S") + timedelta(seconds=parse_number(match[2] or "0"))


def _parse_segments(file: SourceFile, separator: str, encoding: str | None) -> list[_Segment]:
    segments = [_Segment()]
    with open_text(file.load_content(), encoding, file) as text:
        for line in text:
            if not _TAG_LINE.match(line):
                segments[-1].row_count += bool(line.strip(f" \r\n{separator}"))
                continue
            if segments[-1].row_count:
                segments.append(_Segment(dict(segments[-1].tags)))
            tag, *cells = map(str.strip, line.split(separator))
            segments[-1].tags[tag] = cells
    return [segment for segment in segments if segment.row_count]


def _parse_column(table: Table, cells: pl.Series) -> np.ndarray:
    numbers, invalid_indices = table.parse_numbers(cells)
    if len(invalid_indices):
        raise make_number_error(table.source, cells.name, cells[invalid_indices[0]])
    return numbers.to_numpy()


def _find_timing(
    segments: list[_Segment], column: int, x_blocks: list[np.ndarray], origin: datetime | None
) -> tuple[float | None, Segments | np.ndarray]:
    """Return a channel's stated rate, and its segments or, if it has X values, the time of each row."""
    intervals = {segment.get_cell("Delta_X", column) for segment in segments}
    interval = intervals.pop() if len(intervals) == 1 else ""
    rate = float(f"{1 / parse_number(interval):.7g}") if is_number(interval) and parse_number(interval) > 0 else None
    dates = [segment.get_start_time(column) for segment in segments]
    starts = [(date - origin).total_seconds() if date and origin else 0.0 for date in dates]
    first_rows = [0, *accumulate(map(len, x_blocks[:-1]))]
    x_values = np.concatenate(x_blocks)
    has_x_values = not np.isnan(x_values).any()
    if has_x_values and (np.diff(x_values) > 0).all():  # they continue across the segments, and include any pause
        return rate, x_values - x_values[0] + starts[0]
    if rate is not None and not (has_x_values and len(segments) == 1):
        return rate, merge_blocks(list(zip(first_rows, starts, strict=True)), rate)
    if has_x_values:
        return rate, np.concatenate([x - x[:1] + start for x, start in zip(x_blocks, starts, strict=True)])
    raise ValueError("The segments have neither X values nor one sampling interval.")


def _split_by_timing(table: Table, segments: list[_Segment], channels: dict[int, str]) -> list[Table]:
    """Return a table per time axis. `channels` are the names by column index."""
    cells = pl.concat(table.iter_batches(())).filter(pl.any_horizontal(pl.all().is_not_null()))
    bounds = [0, *accumulate(segment.row_count for segment in segments)]
    if bounds[-1] != len(cells):
        raise ValueError("The rows do not match the segments.")
    origin = segments[0].get_start_time(min(channels))
    signals_by_key: dict[object, list[Signal]] = defaultdict(list)
    timings = {}
    for column, name in channels.items():
        x_name = next(other for other in reversed(table.names[:column]) if other.startswith(_X_COLUMN))
        x_values, values = _parse_column(table, cells[x_name]), _parse_column(table, cells[name])
        is_filled = cells[name].is_not_null().to_numpy()
        # A channel with fewer samples than another ends in empty cells.
        rows = [
            np.arange(start, start + len(np.trim_zeros(is_filled[start:end], "b"))) for start, end in pairwise(bounds)
        ]
        if not is_filled.any():
            continue
        rate, timing = _find_timing(segments, column, [x_values[block] for block in rows], origin)
        values = values[np.concatenate(rows)]
        key = rate, len(values), timing.tobytes() if isinstance(timing, np.ndarray) else timing
        timings[key] = rate, timing
        signals_by_key[key].append(Signal(name, values, table.metadata.units.get(name, "")))
    metadata = replace(table.metadata, time=None, ignored=(), sensor="" if len(timings) > 1 else None)
    return [
        build_signal_table(table.source, signals_by_key[key], replace(metadata, rate=rate), timing)
        for key, (rate, timing) in timings.items()
    ]


def apply_segment_headers(table: Table, file: SourceFile, settings: ReadSettings) -> list[Table]:
    """Return `table` with its units, and with the declared times if its segments or channels differ in them."""
    segments = _parse_segments(file, table.separator or "\t", settings.encoding)
    channels = {
        column: name
        for column, name in enumerate(table.names)
        if column and not name.startswith((_X_COLUMN, "comment", "unnamed: "))
    }
    if not segments or not channels or not table.names[0].startswith(_X_COLUMN):
        return [table]
    for tag, difference in (("X_Value", "channels"), ("Y_Unit_Label", "units")):
        if len({tuple(filter(None, segment.tags.get(tag, ()))) for segment in segments}) > 1:
            raise InputError(f"{file}: its segments have different {difference}. Save each in a separate file.")
    unit_cells = ["", *segments[0].tags.get("Y_Unit_Label", ())]
    units = {name: unit for column, unit in enumerate(unit_cells) if unit and (name := channels.get(column))}
    table = replace(table, metadata=replace(table.metadata, units=table.metadata.units | units))
    timings = {tuple(segments[0].get_cell(tag, column) for tag in ("Delta_X", "Date", "Time")) for column in channels}
    if len(segments) == len(timings) == 1:
        return [table]
    with translate_read_errors(file, "LabVIEW"):
        return _split_by_timing(table, segments, channels)
