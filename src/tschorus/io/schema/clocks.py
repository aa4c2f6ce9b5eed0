"""Handles tables with several clocks: one per signal within a table, or one that the tables of a recording share."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise

import numpy as np
import polars as pl

from tschorus._utils import limits
from tschorus.data.clocks import Clock
from tschorus.data.columns import LABEL_NAMES, match_name, split_words
from tschorus.data.settings import ReadSettings
from tschorus.errors import InputError
from tschorus.io.formats.table import DeviceClock, Table
from tschorus.io.role_names import GROUP_NAMES, ID_NAMES, filter_by_stem
from tschorus.io.schema.columns import Columns, load_columns
from tschorus.io.schema.inference import list_clock_columns
from tschorus.io.schema.roles import Roles
from tschorus.io.time.fields import find_time_fields
from tschorus.io.time.parsing import TimeReader

_MIN_ROW_COUNT = 5
_MAX_LATENCY = 2.0  # seconds, between a sample and its arrival at the host
_MIN_UPTIME = 60.0  # seconds; a clock that starts lower may count from the start of its own file
_DEVICE_CLOCK_NAME = re.compile(r"sensor|device|board|hardware|boot|uptime|event|chip")
_NUMBERED_TIME_NAME = re.compile(r"t(ime)?[ _]?\d+")


@dataclass(frozen=True)
class _ClockSample:
    """The first values of a clock column."""

    times: np.ndarray  # in seconds, if the unit is known
    clock: Clock

    @property
    def step(self) -> float:
        return float(np.ptp(self.times)) / (len(self.times) - 1)

    @property
    def jitter(self) -> float:
        return float(np.median(np.abs(np.diff(self.times) - np.median(np.diff(self.times)))))


def _sample_clock(table: Table, name: str, settings: ReadSettings) -> _ClockSample | None:
    """Return the non-empty sample of the column `name`, or None if it does not advance like a clock."""
    rows = table.sample.select(name).filter(pl.nth(0).cast(pl.String).str.strip_chars() != "")
    if len(rows) < _MIN_ROW_COUNT:
        return None
    try:
        reader = TimeReader(table, (name,), settings)
        reader.add(rows, np.arange(len(rows)))
        column = reader.finish()
    except InputError:
        return None
    steps = np.diff(column.times)
    if np.count_nonzero(steps < 0) >= np.count_nonzero(steps > 0) / 10:
        return None
    return _ClockSample(column.times * (column.clock.seconds_per_unit or 1), column.clock)


def _strip_numbering(name: str) -> str:
    return re.sub(r" \(\d+\)$|\d+", "", name)


def _assign_signals(names: list[str], clocks: Collection[str]) -> dict[str, list[str]]:
    """Return the columns that follow each clock, or those that precede it if the table ends with a clock."""
    is_trailing = names[-1] in clocks and names[0] not in clocks
    ordered = names[::-1] if is_trailing else names
    signals: dict[str, list[str]] = {name: [] for name in ordered if name in clocks}
    clock = next(iter(signals))  # it also takes the columns before it
    for name in ordered:
        if name in clocks:
            clock = name
        else:
            signals[clock].append(name)
    return {clock: columns[::-1] for clock, columns in reversed(signals.items())} if is_trailing else signals


def _are_signal_clocks(samples: dict[str, _ClockSample], signals: dict[str, list[str]]) -> bool:
    """Return whether each clock times only its own signals, rather than all clocks timing each row."""
    if len(set(map(_strip_numbering, samples))) < len(samples):
        return True
    common_words = set.intersection(*(set(split_words(name)) for name in samples))
    if all(set(split_words(name)) & set(split_words(signals[name][0])) - common_words for name in samples):
        return True
    return any(
        first.clock == second.clock
        and max(first.times[0], second.times[0]) < min(first.times[-1], second.times[-1])
        and (len(first.times) != len(second.times) or 1.05 < np.exp(abs(np.log(first.step / second.step))) < 900)
        for first, second in pairwise(samples.values())
    )


def _find_signal_clocks(table: Table, names: list[str], settings: ReadSettings) -> dict[str, list[str]]:
    """Return the signals of each clock column, or nothing unless they have separate clocks."""
    if len(names) < 4:
        return {}
    candidates = {*list_clock_columns(table, names), *filter(_NUMBERED_TIME_NAME.fullmatch, names)}
    if len(candidates) < 2 or 2 * len(candidates) > len(names):
        return {}
    samples = {
        name: sample for name in names if name in candidates and (sample := _sample_clock(table, name, settings))
    }
    if len(samples) < 2:
        return {}
    numeric_names = [
        name
        for name in names
        if name in samples or (table.is_numeric_column(name) and not table.is_empty_in_sample(name))
    ]
    signals = _assign_signals(numeric_names, samples)
    return signals if all(signals.values()) and _are_signal_clocks(samples, signals) else {}


def split_by_clock(table: Table, settings: ReadSettings) -> list[Table]:
    """Return one table per clock if signals have their own time columns or rates, and otherwise `[table]`.

    The tables are marked to be joined. Each has the id and group columns, and the first also has the label column.
    """
    metadata = table.metadata
    if settings.time or metadata.time or metadata.has_only_signals or table.list_columns or len(table.names) < 2:
        return [table]
    requested = [match_name(name or "", table.names) for name in (settings.group, *(settings.id or ())) if name]
    keys = [*filter(None, requested), *filter_by_stem(table.names, (*GROUP_NAMES, *ID_NAMES))]
    labels = filter_by_stem(table.names, LABEL_NAMES)
    labels += filter(None, [settings.label and match_name(settings.label, table.names)])
    names = [name for name in table.names if name not in {*keys, *labels, *metadata.ignored}]
    parts = [
        ([clock, *signals], replace(metadata, time=clock, rate=metadata.column_rates.get(signals[0])))
        for clock, signals in _find_signal_clocks(table, names, settings).items()
    ]
    if not parts and metadata.column_rates and not list_clock_columns(table, names):
        names_by_rate = defaultdict(list)
        for name, rate in metadata.column_rates.items():
            names_by_rate[rate].append(name)
        if len(names_by_rate) == 1:
            return [replace(table, metadata=replace(metadata, rate=next(iter(names_by_rate))))]
        parts = [(signals, replace(metadata, rate=rate)) for rate, signals in names_by_rate.items()]
    if not parts:
        return [table]
    limits.INPUT_VALUES.check(table.estimated_row_count * len(table.names) / 2, table.source)
    used = {*keys, *labels, *(name for columns, _ in parts for name in columns)}
    unused = [name for name in table.names if name not in used]

    @cache  # the file is parsed once, and not once per clock
    def load_batches() -> list[pl.DataFrame]:
        numeric_columns = [name for columns, _ in parts for name in columns if table.is_numeric_column(name)]
        return list(table.iter_batches(numeric_columns))

    def select_part(columns: list[str], other_columns: list[str]) -> Table:
        has_cells = pl.any_horizontal(pl.nth(range(len(columns))).is_not_null())
        selected = list(dict.fromkeys([*columns, *other_columns]))

        def iter_batches(numeric_columns: Collection[str]) -> Iterator[pl.DataFrame]:
            for batch in load_batches():
                cells = batch.select(batch[name] for name in selected)
                cells = cells.with_columns(pl.col(pl.String).str.strip_chars().replace("", None))
                yield cells.select(pl.when(has_cells).then(pl.all()).name.keep())  # rows after the signal's end

        return replace(table, sample=pl.DataFrame(table.sample[name] for name in selected), iter_batches=iter_batches)

    return [
        replace(
            select_part(columns, keys if index else [*keys, *labels, *unused]),
            metadata=replace(part_metadata, sensor=metadata.sensor or "", ignored=tuple(unused)),
        )
        for index, (columns, part_metadata) in enumerate(parts)
    ]


type _ClockSamples = dict[str, _ClockSample]  # by column name, in order of preference


def _compute_offsets(clocks: Sequence[_ClockSamples], references: Sequence[str], name: str) -> np.ndarray:
    """Return for each table the minimum difference between its reference clock and the clock `name`, in seconds."""
    return np.array(
        [
            np.min(table_clocks[ref].times - table_clocks[name].times)
            for table_clocks, ref in zip(clocks, references, strict=True)
        ]
    )


def _select_primary_clocks(clocks: Sequence[_ClockSamples], common_names: list[str]) -> list[str]:
    """Return each table's preferred clock, or a common one if the preferred clocks have different origins."""
    preferred = [next(iter(samples)) for samples in clocks]
    samples = [table_clocks[name] for table_clocks, name in zip(clocks, preferred, strict=True)]
    is_comparable = len({(sample.clock.is_absolute, sample.clock.is_utc) for sample in samples}) == 1
    if is_comparable and samples[0].clock.is_absolute:
        return preferred
    for name in common_names:
        if all(table_clocks[name].clock.is_absolute for table_clocks in clocks):
            starts_with_file = all(sample.times[0] < _MIN_UPTIME for sample in samples)
            tolerance = max(sample.step for sample in samples) if starts_with_file else _MAX_LATENCY
            is_shared = is_comparable and np.ptp(_compute_offsets(clocks, preferred, name)) <= tolerance
            return preferred if is_shared else [name] * len(clocks)
    return preferred if is_comparable else [common_names[0]] * len(clocks)


def _is_shared_device_clock(name: str, clocks: Sequence[_ClockSamples], primaries: list[str]) -> bool:
    """Return whether the clock `name` is one device's, and differs from the `primaries` by a latency."""
    if name in primaries or np.ptp(_compute_offsets(clocks, primaries, name)) > _MAX_LATENCY:
        return False
    pairs = [
        (table_clocks[name], table_clocks[primary]) for table_clocks, primary in zip(clocks, primaries, strict=True)
    ]
    if any(device.times[0] < _MIN_UPTIME for device, _ in pairs):
        return False
    if _DEVICE_CLOCK_NAME.search(name):
        return all(device.jitter <= primary.jitter + 1e-6 for device, primary in pairs)
    return all(10 * device.jitter + 1e-6 < primary.jitter and device.times[0] > 86_400 for device, primary in pairs)


def select_shared_clock(tables: list[Table], settings: ReadSettings) -> list[Table]:
    """Set the time column of the sensor `tables` of one recording to the clock that they share."""
    if len(tables) < 2 or settings.time or any(table.metadata.time or table.list_columns for table in tables):
        return tables
    names = [list_clock_columns(table, table.names) for table in tables]
    if max(map(len, names)) < 2 or any(find_time_fields(table, table.names) for table in tables):
        return tables
    clocks: list[_ClockSamples] = []
    for table, candidates in zip(tables, names, strict=True):
        samples = {name: _sample_clock(table, name, settings) for name in candidates[:4]}
        usable = {name: sample for name, sample in samples.items() if sample and sample.clock.unit}
        if not usable or candidates[0] not in usable or len({len(sample.times) for sample in usable.values()}) > 1:
            return tables
        clocks.append(usable)
    common_names = [name for name in clocks[0] if all(name in samples for samples in clocks)]
    if not common_names:
        return tables
    primaries = _select_primary_clocks(clocks, common_names)
    device_name = next((name for name in common_names if _is_shared_device_clock(name, clocks, primaries)), None)
    device_clock = None
    if device_name:
        device_clock = DeviceClock(device_name, float(_compute_offsets(clocks, primaries, device_name).min()))
    elif primaries == [candidates[0] for candidates in names]:
        return tables
    note = f"The sensors are aligned by the clock that they share: {device_name or primaries[0]}."
    return [
        replace(
            table,
            metadata=replace(table.metadata, time=name, device_clock=device_clock, notes=(*table.metadata.notes, note)),
        )
        for table, name in zip(tables, primaries, strict=True)
    ]


def apply_device_clock(columns: Columns, settings: ReadSettings) -> Columns:
    """Replace the times with those of the shared device clock, unless that clock departs from them, as in a reset."""
    device_clock = columns.table.metadata.device_clock
    if device_clock is None or columns.time is None:
        return columns
    device = load_columns(columns.table, Roles(time=(device_clock.column,)), settings).time
    assert device
    assert device.clock.seconds_per_unit
    assert columns.time.clock.seconds_per_unit
    unit = columns.time.clock.seconds_per_unit
    times = device.times * (device.clock.seconds_per_unit / unit) + device_clock.offset / unit
    if np.abs(np.diff(times - columns.time.times)).max(initial=0) * unit > 5 * _MAX_LATENCY:
        return columns
    return replace(columns, time=replace(columns.time, times=times))
