"""National Instruments TDMS files. A group is treated as a sheet, with one table per timing of its channels."""

import io
import struct
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tschorus._utils import limits
from tschorus.data.clocks import SECOND, SECONDS_PER_UNIT, Clock, TimeZone
from tschorus.data.columns import format_list
from tschorus.data.settings import UNIT_BY_NAME, ReadSettings
from tschorus.errors import InputError
from tschorus.io.formats.signals import CONTINUOUS, Segments, Signal, build_signal_table, merge_blocks
from tschorus.io.formats.source_file import SourceFile, describe_truncation, translate_read_errors
from tschorus.io.formats.table import Table, TableMetadata, assign_sheet_sensors, select_sheets

_LABVIEW_EPOCH = np.datetime64("1904-01-01", "us")
_MIN_VALID_START = np.datetime64("1971-01-01")  # an earlier start is relative to the epoch, and not a date
_TIMING_PROPERTIES = ("wf_start_time", "wf_start_offset", "wf_increment")
_LEAD_IN_BYTES = 28
_BIG_ENDIAN_FLAG = 0x40

type TimingHistory = list[tuple[int, dict[str, Any]]]  # the timing properties from each row on


@dataclass(frozen=True)
class _Timing:
    """The time axis of a channel."""

    row_count: int
    rate: float | None = None
    start: float | None = None  # Unix microseconds
    segments: Segments = CONTINUOUS


def _is_truncated(content: bytes) -> bool:
    """Return whether the file ends within a segment. npTDMS reports that only for a cut within the samples."""
    offset = 0
    while offset + _LEAD_IN_BYTES <= len(content):
        byte_order = ">" if content[offset + 4] & _BIG_ENDIAN_FLAG else "<"
        offset += _LEAD_IN_BYTES + struct.unpack_from(f"{byte_order}Q", content, offset + 12)[0]
    return offset != len(content)


def _read_timing_histories(content: bytes, file: SourceFile) -> dict[str, TimingHistory]:
    """Return the history of each object path, and check the size. npTDMS keeps only a property's last value."""
    from nptdms.reader import TdmsReader

    histories: dict[str, TimingHistory] = defaultdict(list)

    class TimingReader(TdmsReader):
        def _read_segment_metadata(self, *arguments: Any) -> Any:
            segment, properties = super()._read_segment_metadata(*arguments)
            for path, pairs in (properties or {}).items():
                if changes := {name: value for name, value in pairs if name in _TIMING_PROPERTIES}:
                    row = self.object_metadata[path].num_values if path in self.object_metadata else 0
                    history = histories[path]
                    previous = history[-1][1] if history else {}
                    if history and history[-1][0] == row:
                        history.pop()
                    history.append((row, previous | changes))
            return segment, properties

    reader = TimingReader(io.BytesIO(content))
    reader.read_metadata()
    limits.INPUT_VALUES.check(sum(item.num_values for item in reader.object_metadata.values()), file)
    return histories


def _get_start(properties: dict[str, Any]) -> np.datetime64:
    start: Any = properties.get("wf_start_time")
    return start.as_datetime64() if hasattr(start, "as_datetime64") else _LABVIEW_EPOCH


def _find_timing(channel: Any, history: TimingHistory, source: str) -> _Timing:
    history = [(row, properties) for row, properties in history if row < len(channel)] or history[:1]
    x_unit = UNIT_BY_NAME.get(str(channel.properties.get("wf_xunit_string") or "s").lower())
    intervals = {properties["wf_increment"] for _, properties in history if "wf_increment" in properties}
    if x_unit is None or not intervals or not 0 < min(intervals) < np.inf:  # such as a spectrum, in Hz
        return _Timing(len(channel))
    if max(intervals) > 1.001 * min(intervals):
        raise InputError(
            f"{source}: the sampling interval of {channel.name!r} changes from {min(intervals):g} to "
            f"{max(intervals):g}. Save each part in a separate file or group."
        )
    scale = SECONDS_PER_UNIT[x_unit]
    rate = float(f"{1 / (scale * min(intervals)):.7g}")
    origin = _get_start(history[0][1])
    has_date = origin >= _MIN_VALID_START
    origin = origin if has_date else _LABVIEW_EPOCH
    blocks = [
        (row, (_get_start(values) - origin) / np.timedelta64(1, "s") + scale * values.get("wf_start_offset", 0))
        for row, values in history
    ]
    segments = merge_blocks([(0, blocks[0][1]), *blocks[1:]], rate)
    if not has_date:
        return _Timing(len(channel), rate, None, segments)
    offset = segments[0][1]
    start = float(origin.astype("datetime64[us]").astype(np.int64)) + offset * SECOND
    return _Timing(len(channel), rate, start, tuple((row, seconds - offset) for row, seconds in segments))


def _read_signals(channel: Any) -> list[Signal]:
    values = channel[:]
    unit = str(channel.properties.get("unit_string") or channel.properties.get("NI_UnitDescription") or "")
    if values.dtype.kind == "c":
        parts = {"real": values.real, "imag": values.imag}
        return [Signal(f"{channel.name}_{name}", part.astype(float), unit) for name, part in parts.items()]
    values = values.tolist() if values.dtype == object else values.astype(values.dtype.newbyteorder("="))
    return [Signal(channel.name, values, unit)]


def _build_group_tables(group: Any, histories: dict[str, TimingHistory], source: str) -> tuple[list[Table], list[str]]:
    """Return the tables, and the names of the channels that are in none."""
    channels = [channel for channel in group.channels() if len(channel) > 1]
    timings = {
        channel.name: _find_timing(channel, histories[channel.path], source)
        for channel in channels
        if channel.dtype.kind in "biufc"
    }
    default_start = next((timing.start for timing in timings.values() if timing.start), None)
    timings = {
        name: replace(item, start=item.start or default_start) if item.rate else item for name, item in timings.items()
    }
    timing_by_length = {timing.row_count: timing for timing in reversed(timings.values())}
    signals_by_timing: dict[_Timing, list[Signal]] = defaultdict(list)
    skipped = [channel.name for channel in group.channels() if len(channel) <= 1]
    for channel in channels:  # labels and timestamps accompany the signals of their length
        if timing := timings.get(channel.name) or timing_by_length.get(len(channel)):
            signals_by_timing[timing] += _read_signals(channel)
        else:
            skipped.append(channel.name)
    tables = []
    for timing, signals in signals_by_timing.items():
        metadata = TableMetadata(
            rate=timing.rate,
            start=None if timing.start is None else (timing.start, Clock("date", "us", TimeZone())),
            sheet=group.name,
            sensor="" if len(signals_by_timing) > 1 else None,
        )
        tables.append(build_signal_table(source, signals, metadata, timing.segments))
    return tables, [f"{group.name}/{name}" for name in skipped]


def read_tdms(file: SourceFile, settings: ReadSettings) -> list[Table]:
    from nptdms import TdmsFile

    tables, skipped = [], []
    content = file.read_bytes()
    with translate_read_errors(file, "TDMS"):
        histories = _read_timing_histories(content, file)
        root = TdmsFile.read(io.BytesIO(content))
        for name in select_sheets([group.name for group in root.groups()], settings, file):
            group_tables, group_skipped = _build_group_tables(root[name], histories, f"{file}, group {name!r}")
            tables += group_tables
            skipped += group_skipped
    is_truncated = _is_truncated(content)
    if not tables:
        raise InputError(f"{file} {'is truncated, and ' * is_truncated}has no samples. Skip it with `exclude`.")
    notes = [describe_truncation(file)] if is_truncated else []
    if skipped:
        notes.append(f"Skipped channel(s) of text or with fewer than two values: {format_list(skipped)}.")
    tables = [replace(table, metadata=replace(table.metadata, notes=tuple(notes))) for table in tables]
    return assign_sheet_sensors(tables, settings)
