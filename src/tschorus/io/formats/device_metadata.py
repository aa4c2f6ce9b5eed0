"""Applies a device profile to one file, to extract its table metadata."""

import re
from dataclasses import replace
from datetime import datetime, timedelta

from tschorus.data.clocks import Clock
from tschorus.errors import InputError
from tschorus.io.devices import Device, search_text
from tschorus.io.formats.source_file import SourceFile
from tschorus.io.formats.table import Table, TableMetadata
from tschorus.io.formats.text import is_number, parse_number


def convert_start_time(start_time: datetime) -> tuple[float, Clock]:
    """Return a naive `start_time` as microseconds since the epoch, with the matching clock."""
    return (start_time - datetime(1970, 1, 1)) / timedelta(microseconds=1), Clock("date", "us")


def _parse_start_time(match: re.Match[str], source: str) -> tuple[float, Clock]:
    text = " ".join(field for field in match.groups() if field)
    if is_number(text):
        return parse_number(text), Clock("unix", "s")
    year, month, day, hour, minute, second, *fraction = re.findall(r"\d+", text)
    try:
        start_time = datetime(int(year), int(month), int(day), int(hour), int(minute), int(second))
    except ValueError:
        raise InputError(
            f"{source}: the start time in its header, {match[0].strip()!r}, is not a valid date."
        ) from None
    return convert_start_time(start_time + timedelta(seconds=float(f"0.{''.join(fraction)}0")))


def _parse_rate(device: Device, head: str) -> float | None:
    match = search_text(device.rate or device.interval, head)
    stated = next(filter(None, match.groups()), "") if match else ""
    if not is_number(stated) or parse_number(stated) <= 0:
        return None
    rate = parse_number(stated) if device.rate else 1 / (device.interval_scale * parse_number(stated))
    return float(f"{rate:.7g}")


def _read_pause_times(device: Device, file: SourceFile | None) -> tuple[float, ...]:
    log_file = file.find_sibling(device.pauses[0]) if device.pauses and file else None
    if log_file is None or device.pauses is None:
        return ()
    times = re.findall(f"(?im){device.pauses[1]}", log_file.read_bytes().decode(errors="replace"))
    return tuple(map(parse_number, times))


def _match_columns(pattern: str | None, table: Table) -> list[str]:
    return [name for name in table.names if pattern and re.fullmatch(pattern, name, re.IGNORECASE)]


def read_device_metadata(device: Device, head: str, table: Table, file: SourceFile | None) -> TableMetadata:
    """Return the metadata of `table`, given the `head` of its file."""
    time_columns = _match_columns(device.time, table)
    time = next((name for name in time_columns if not table.is_empty_in_sample(name)), None)
    start = search_text(device.start, head)
    return replace(
        table.metadata,
        device=device.name,
        ignored=tuple(name for name in _match_columns(device.ignored, table) + time_columns if name != time),
        time=time,
        time_unit=device.time_unit,
        rate=_parse_rate(device, head) or table.metadata.rate,
        start=_parse_start_time(start, table.source) if start else table.metadata.start,
        evenly_sampled=device.evenly_sampled,
        pauses=_read_pause_times(device, file),
    )
