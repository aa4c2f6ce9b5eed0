"""Tests on a column's name and first rows that identify time, row index, sensor and timestep columns."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import polars as pl

from tschorus.data.clocks import infer_unix_unit
from tschorus.data.columns import STEP_NAMES, TIME_WORDS, normalize_name
from tschorus.data.settings import UNIT_BY_NAME
from tschorus.io.formats.table import Table
from tschorus.io.formats.text import is_counting_sequence, is_number, parse_number
from tschorus.io.role_names import (
    ROW_INDEX_NAMES,
    VALUE_NAMES,
    VARIABLE_NAMES,
    filter_by_stem,
    is_channel_name,
    matches_stem,
    split_time_words,
)
from tschorus.io.time.formats import looks_like_dates
from tschorus.io.time.ordering import has_even_steps

_MAX_CHANCE_ROW_COUNT = 4  # this many rows can increase by chance
_NUMBERED_NAME_PATTERN = re.compile(r"(.*?)[\s_.]*?([-+]?\d+(?:\.\d+)?(?:e-\d+)?)")
_MAX_SENSOR_COUNT = 64
_MIN_SIGNAL_ROW_COUNT = 20
_IGNORED_TIME_WORDS = ("utc", "in", "stamp", "hh", "mm", "ss")
# The ranks of time column candidates that follow those whose names end in one of TIME_WORDS.
_RANK_TIME_PREFIX, _RANK_SHORT_NAME, _RANK_DATES, _RANK_UNIX_TIMES, _RANK_TIME_UNIT, _RANK_STEP_INDEX = range(
    2 * len(TIME_WORDS), 2 * len(TIME_WORDS) + 6
)
_UNIT_SUFFIX_PATTERN = re.compile(r".*(?:[(\[]([^\W\d]+)[)\]]|[_ /]([mun]?s|sec|seconds))(?: \(\d+\))?")


def _get_first_cell(name: str, table: Table) -> str:
    if name in table.leading_numbers:
        return table.leading_numbers[name]
    return str(table.sample.get_column(name).item(0)).strip() if len(table.sample) else ""


def _contains_dates(name: str, table: Table) -> bool:
    if name in table.leading_numbers:
        return False
    cells = table.sample.get_column(name)
    item_dtype = cells.dtype.inner if isinstance(cells.dtype, pl.List) else cells.dtype
    return item_dtype.is_temporal() or looks_like_dates(cells)


def is_non_increasing(name: str, table: Table) -> bool:
    """Return whether a column often decreases or never increases, unlike a time column."""
    if not table.is_numeric_column(name):
        return not _contains_dates(name, table)
    steps = table.parse_numbers(table.sample[name])[0].diff().drop_nulls()
    return (steps < 0).sum() > len(steps) / 10 or not (steps > 0).any()


def _is_evenly_increasing(name: str, table: Table) -> bool:
    if not table.is_numeric_column(name):
        return False
    steps = np.diff(table.parse_numbers(table.sample[name])[0].drop_nulls().to_numpy())
    return len(steps) >= _MAX_CHANCE_ROW_COUNT and np.mean(steps > 0) > 0.9 and has_even_steps(steps)


def _has_time_unit(name: str, table: Table) -> bool:
    """Return whether the column's name or the row of units gives it a unit of time, as in "X [s]"."""
    match = _UNIT_SUFFIX_PATTERN.fullmatch(name)
    unit = table.metadata.units.get(name) or (match and (match[1] or match[2])) or ""
    return unit.lower() in UNIT_BY_NAME and not re.search(r"(m|deg|rad|per)[_ /]s$", name)


def has_time_word(name: str) -> bool:
    """Return whether `name` says that the column is a time, unlike "t" or "min", which also name measurements."""
    return not set(split_time_words(name)).isdisjoint(TIME_WORDS) or normalize_name(name) in TIME_WORDS


def is_time_like(name: str, rank: int, table: Table) -> bool:
    """Return whether a time candidate of `rank` is no signal, even if another column is the time."""
    return rank != _RANK_TIME_UNIT and not (rank == _RANK_SHORT_NAME and is_non_increasing(name, table))


def list_clock_columns(table: Table, names: Sequence[str]) -> list[str]:
    """Return the `names` that may be the time, other than step indices, in order of preference."""
    ranks = {name: rank for name in names if (rank := rank_time_column(name, table)) not in (None, _RANK_STEP_INDEX)}
    return sorted(ranks, key=lambda name: ranks[name] or 0)


def rank_time_column(name: str, table: Table) -> int | None:
    """Return the column's rank as a time column, where lower is more likely, or None if it is no candidate."""
    if name in table.metadata.signals:
        return None
    key = normalize_name(name)
    words = [word for word in split_time_words(name) if word not in UNIT_BY_NAME and word not in _IGNORED_TIME_WORDS]
    if len(table.index) > 1 and name == table.index[-1]:
        return 0
    if key in STEP_NAMES or (key == "subframe" and "frame" in table.names[: table.names.index(name)]):
        is_flag = table.sample[name].n_unique() <= min(2, len(table.sample) // 10) and key != "subframe"
        return None if is_flag else _RANK_STEP_INDEX
    if words and words[-1] in TIME_WORDS:
        # "reaction time" is a measurement, whereas "device time" increases.
        if len(words) == 1 or "stamp" in words[-1] or not is_non_increasing(name, table):
            return TIME_WORDS.index(words[-1]) + len(TIME_WORDS) * (len(words) > 1)
    elif words and words[0] in (*TIME_WORDS, "unix", "epoch") and not is_non_increasing(name, table):
        return _RANK_TIME_PREFIX
    is_unit_name = not words and len(key) > 2 and not table.is_empty_in_sample(name)
    if (words in (["t"], ["ts"]) and name != "T") or is_unit_name:
        return _RANK_SHORT_NAME
    if _contains_dates(name, table):
        return _RANK_DATES
    first_cell = _get_first_cell(name, table)
    is_unix_time = not is_channel_name(name) and is_number(first_cell) and infer_unix_unit(parse_number(first_cell))
    if key in ("s", "ms", "us", "ns") or is_unix_time:
        is_increasing = len(table.sample) > _MAX_CHANCE_ROW_COUNT and not is_non_increasing(name, table)
        return _RANK_UNIX_TIMES if is_increasing else None
    return _RANK_TIME_UNIT if _has_time_unit(name, table) and _is_evenly_increasing(name, table) else None


def is_fractional_signal(name: str, table: Table) -> bool:
    """Return whether a column has fractional values that rise and fall, unlike an id or an index.

    Such a column is a measurement whatever its name: a motor's current `id`, or the gas `NO`.
    """
    if not table.is_numeric_column(name):
        return False
    values = table.parse_numbers(table.sample[name])[0].drop_nulls().to_numpy()
    is_fractional = len(values) >= _MIN_SIGNAL_ROW_COUNT and 2 * np.count_nonzero(values % 1) > len(values)
    return bool(is_fractional and 4 * len(np.unique(values)) > len(values) and is_non_increasing(name, table))


def is_row_index(name: str, table: Table) -> bool:
    """Return whether a column is named as a row index, or is the first column and counts up."""
    key = normalize_name(name)
    is_first = name == table.names[0]
    if (is_first and name.startswith("unnamed: ")) or not key:
        return True
    if matches_stem(name, ROW_INDEX_NAMES):
        return not is_fractional_signal(name, table)
    if not is_first or is_channel_name(name) or key.isdigit() or len(table.sample) <= _MAX_CHANCE_ROW_COUNT:
        return False
    return is_counting_sequence(table.sample[name].cast(pl.String, strict=False).to_list())


def starts_with_unit_and_cycle(rows: Sequence[Sequence[str]]) -> bool:
    """Return whether the second column counts up from 0 or 1 for each value of the first."""
    cycles = defaultdict(list)
    for row in rows:
        cycles[row[0]].append(row[1] if len(row) > 2 else "")
    return len(rows) > _MAX_CHANCE_ROW_COUNT * len(cycles) and all(map(is_counting_sequence, cycles.values()))


def _sort_steps(prefix: str, steps: list[tuple[float, int]]) -> list[int]:
    """Sort `(number, index)` pairs and return the indices. A hyphen is a sign in t-2, t-1, but not in x-1, x-2."""
    is_signed = not prefix or steps == sorted(steps) or any(number > 0 for number, _ in steps)
    return [index for _, index in sorted(steps, key=lambda step: step[0] if is_signed else -step[0])]


def find_step_columns(names: Sequence[str]) -> dict[str, list[int]]:
    """Return the indices of numbered columns, such as x_1 and x_2, by prefix and in numeric order.

    The result is empty unless all prefixes have equally many columns, which make up most of `names`.
    """
    numbered = defaultdict(list)
    for index, name in enumerate(names):
        if match := _NUMBERED_NAME_PATTERN.fullmatch(name):
            numbered[match[1]].append((float(match[2]), index))
    indices = {prefix: _sort_steps(prefix, steps) for prefix, steps in numbered.items() if len(steps) > 2}
    lengths = set(map(len, indices.values()))
    return indices if len(lengths) == 1 and len(indices) * lengths.pop() >= 0.8 * len(names) else {}


def _completes_row_key(name: str, keys: list[str], table: Table) -> bool:
    """Return whether the columns `keys` have repeated rows, which become unique when the column `name` is added."""
    row_count = len(table.sample)
    if not keys or not 1 < table.sample[name].n_unique() <= min(_MAX_SENSOR_COUNT, row_count / 2):
        return False
    return table.sample.n_unique(keys) <= 0.6 * row_count and table.sample.n_unique([*keys, name]) == row_count


def infer_sensor_column(table: Table, candidates: list[str], ids: list[str], times: list[str]) -> str | None:
    """Return the one of `candidates` that names each row's sensor or variable, or None."""
    scalar_columns = [name for name in candidates if name not in table.list_columns]
    text_columns = [
        name for name in scalar_columns if not table.is_numeric_column(name) and not _contains_dates(name, table)
    ]
    name_matches = filter_by_stem(scalar_columns, VARIABLE_NAMES)
    if not text_columns and not name_matches:
        return None
    has_value_column = any(normalize_name(name) in VALUE_NAMES for name in candidates)
    rows_are_series = not times and bool(
        table.list_columns
        or find_step_columns([name for name in candidates if name not in text_columns + name_matches])
    )
    if not (times or has_value_column or rows_are_series):
        return None
    for name in name_matches:
        if name in text_columns:
            return name
        numbers = table.parse_numbers(table.sample[name])[0]
        are_codes = (numbers % 1 == 0).all() and numbers.n_unique() <= _MAX_SENSOR_COUNT
        if are_codes and (has_value_column or _completes_row_key(name, [*ids, *times], table)):
            return name
    if times or rows_are_series:
        return next((name for name in text_columns if _completes_row_key(name, [*ids, *times], table)), None)
    return None


def infer_axis_column(table: Table, candidates: list[str], keys: list[str], sensor: str | None) -> str | None:
    """Return the column that names the axis, if each sensor has one row per axis and value of `keys`."""
    if sensor is None:
        return None
    name_matches = [name for name in filter_by_stem(candidates, VARIABLE_NAMES) if name != sensor]
    return next((name for name in name_matches if _completes_row_key(name, [*keys, sensor], table)), None)


def has_long_runs(name: str, table: Table) -> bool:
    """Return whether the column's runs of equal values have a mean length of at least four rows."""
    cells = table.sample[name]
    return not table.is_empty_in_sample(name) and 4 * len(cells.rle()) <= max(4, len(cells))
