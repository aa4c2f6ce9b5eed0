"""Builds tables from named arrays, as MATLAB and HDF5 files hold them.

The longest arrays become columns, and a scalar with a name such as `fs` is the sampling rate. The axis order of a 3-D
array is inferred from the other variables.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import permutations
from typing import Any

import numpy as np
import polars as pl

from tschorus._utils import limits
from tschorus.data.axes import CASE, CHANNEL, TIME, arrange_axes, is_smooth, is_smooth_only_along, parse_axes
from tschorus.data.columns import LABEL_NAMES, TIME_WORDS, format_list, normalize_name
from tschorus.data.settings import UNIT_BY_NAME, ReadSettings
from tschorus.errors import InputError
from tschorus.io.formats.signals import Signal, build_signal_table
from tschorus.io.formats.table import Table, TableMetadata, assign_sheet_sensors, select_sheets
from tschorus.io.role_names import GROUP_NAMES, is_role_name, matches_stem

type Variables = dict[str, np.ndarray]
type Axes = tuple[int, ...]  # the indices of the case, channel and time axes
_COUNT_PREFIX = r"(n|nb|num|no|numberof)?"
# A scalar with such a name is the length of the axis, and a vector has that length. EEGLAB's names are among them.
_AXIS_NAMES = {
    CASE: re.compile(rf"{_COUNT_PREFIX}(trial|epoch|case)s?(count|id|info)?"),
    CHANNEL: re.compile(rf"{_COUNT_PREFIX}(ch|chan|channel|electrode)s?(count|names?|labels?)?"),
    TIME: re.compile(rf"{_COUNT_PREFIX}(t|time|timestamp|timepoint|timestep|pnt)s?|(n|num)samples"),
}
_RATE = re.compile(r"(fs|sr|srate|sfreq|fsamp(le)?|rate|sampl(e|ing)(rate|freq|frequency))(hz)?")
_FILE_NUMBER = re.compile(r"^X\d+_")  # a prefix of each variable in the Case Western bearing data
_BYTES_PER_CASE_VALUE = 48  # cases become list columns, which are copied several times
_MIN_SMOOTH_LENGTH = 16  # a shorter axis can be smooth by chance
_MAX_ELECTRODE_COUNT = 256  # a longer first axis is not the channels


@dataclass(frozen=True)
class Attributes:
    """What a file declares about one array."""

    unit: str = ""
    rate: float | None = None
    channel_names: tuple[str, ...] = ()
    axes: str | None = None  # spelled like the option


@dataclass(frozen=True)
class VariableFile:
    """The content of a file, by dotted name."""

    source: str
    variables: Variables
    unreadable: list[str]  # the variables that are neither numbers nor text
    attributes: Mapping[str, Attributes] = field(default_factory=dict)
    has_cases_first: bool = False  # the format's convention, for an array whose order nothing else implies
    prefix: str = ""  # of the names in the sheet being read


def split_complex(name: str, array: np.ndarray) -> Variables:
    """Return `array` by its name, or its real and imaginary parts if it is complex."""
    return {f"{name}_real": array.real, f"{name}_imag": array.imag} if array.dtype.kind == "c" else {name: array}


def is_time_name(name: str) -> bool:
    return normalize_name(name.rpartition(".")[2]) in (*TIME_WORDS, "t", "times")


def find_label_vectors(variables: dict[str, np.ndarray], settings: ReadSettings) -> dict[str, np.ndarray]:
    """Return the vectors that are named as labels, groups or ids, or by `settings.label` or `settings.group`."""
    keys = {"y", *(normalize_name(name) for name in (settings.label, settings.group) if name)}

    def is_label_name(name: str) -> bool:
        return normalize_name(name) in keys or matches_stem(name, (*LABEL_NAMES, *GROUP_NAMES, "id"))

    return {
        name: array
        for name, array in variables.items()
        if array.ndim == 1 and (is_label_name(name) or is_label_name(name.rpartition(".")[2]))
    }


def _find_stated_lengths(variables: dict[str, np.ndarray], settings: ReadSettings) -> list[tuple[int, float]]:
    """Return `(role, length)` for each variable that gives the length of an axis, the strongest evidence first."""
    lengths = [
        (role, len(array) if array.ndim else array.item())
        for role, pattern in _AXIS_NAMES.items()
        for name, array in variables.items()
        if array.ndim <= 1 and pattern.fullmatch(normalize_name(name.rpartition(".")[2]))
    ]
    for name, vector in find_label_vectors(variables, settings).items():
        if not _are_channel_names(name, vector):
            lengths.insert(0, (CASE, len(vector)))
        else:
            lengths.append((CHANNEL, len(vector)))
    return lengths


def _are_channel_names(name: str, vector: np.ndarray) -> bool:
    """EEG toolboxes store channel names as `label`. Unlike classes, they are all distinct."""
    return matches_stem(name, LABEL_NAMES) and vector.dtype.kind == "U" and len(set(vector)) == len(vector) > 2


def _has_cases_first(array: np.ndarray, name: str, axes: Axes) -> bool:
    """Return whether `axes`, whose case axis is 0, is the only plausible order where no variable states one.

    EEG toolboxes put the channels first, followed by steps and trials in either order.
    """
    case_count, channel_count, step_count = (array.shape[axis] for axis in axes)
    if case_count > step_count and is_smooth(array, 0) and not is_smooth(array, axes[TIME]):
        return False
    if axes[TIME] != 2:
        return normalize_name(name) == "x" and (case_count > _MAX_ELECTRODE_COUNT or channel_count == 1)
    is_time_evident = case_count <= step_count or (is_smooth(array, 2) and not is_smooth(array, 0))
    return (case_count > channel_count or case_count == 1) and (is_time_evident or normalize_name(name) == "x")


def _find_axes(name: str, variables: Variables, settings: ReadSettings, file: VariableFile) -> Axes:
    """Return the order that the other `variables` imply, or raise InputError if the case axis is ambiguous."""
    array = variables[name]
    orders = list(permutations(range(3)))
    lengths = _find_stated_lengths(variables, settings)
    if settings.channels and all(channel[-1:].isdigit() for channel in settings.channels):  # as a model requests them
        last_number = max(int(re.findall(r"\d+", channel)[-1]) for channel in settings.channels)
        lengths += [(CHANNEL, last_number)] if last_number == len(settings.channels) else []
    for role, length in lengths:
        orders = [axes for axes in orders if array.shape[axes[role]] == length] or orders

    def rank_order(axes: Axes) -> tuple[int, ...]:
        """Of the two axes beside the cases, time is the only smooth one, or else the longer."""
        is_long_enough = array.shape[axes[TIME]] >= _MIN_SMOOTH_LENGTH
        is_only_smooth = is_long_enough and is_smooth_only_along(array, axes[TIME], axes[CHANNEL])
        return axes[CASE], not is_only_smooth, -array.shape[axes[TIME]], -axes[TIME]

    axes = min(orders, key=rank_order)
    if all(other[CASE] == axes[CASE] for other in orders):
        return axes
    if axes[CASE] == 0:
        is_contradicted = is_smooth_only_along(array, 0, axes[TIME]) and len(array) > array.shape[axes[TIME]]
        are_channels_known = all(other[CHANNEL] == axes[CHANNEL] for other in orders)
        is_conventional = file.has_cases_first or (are_channels_known and len(array) < array.shape[axes[TIME]])
        if not is_contradicted if is_conventional else _has_cases_first(array, name, axes):
            return axes
    raise InputError(
        f"{file.source}: cannot infer which axis of {name!r}, of shape {array.shape}, holds the trials. Give the order "
        "with `axes`, such as `axes='cases,channels,time'` or `axes='channels,time,cases'`."
    )


def _shorten_names(names: list[str], prefix: str) -> list[str]:
    """Strip `prefix`, struct prefixes and file numbers, provided that the names stay distinct."""
    names = ["channel" if f"{name}." == prefix else name.removeprefix(prefix) for name in names]
    for shorten in (lambda name: name.rpartition(".")[2], lambda name: name.partition(".")[2] or name, str):
        short_names = [_FILE_NUMBER.sub("", shorten(name)) for name in names]
        if len(set(short_names)) == len(names) and not any(name.isdigit() for name in short_names):
            return short_names
    return names


def _is_requested(name: str, requested_names: Iterable[str | None]) -> bool:
    return any(
        re.fullmatch(rf"{normalize_name(name)}\d*", normalize_name(requested))
        for requested in requested_names
        if requested
    )


def is_label_or_group(name: str, settings: ReadSettings) -> bool:
    return matches_stem(name, (*LABEL_NAMES, *GROUP_NAMES)) or _is_requested(name, [settings.label, settings.group])


def _split_into_columns(name: str, array: np.ndarray, row_count: int) -> list[tuple[str, Any]]:
    if array.ndim == 0:
        return [(name, np.full(row_count, array))]
    if array.ndim == 1:
        return [(name, array)]
    if array.ndim == 2:
        array = np.moveaxis(array, array.shape.index(row_count), 0)
        return [(f"{name}_{index + 1}", array[:, index]) for index in range(array.shape[1])]
    series = [pl.Series(np.ascontiguousarray(array[:, index])).arr.to_list() for index in range(array.shape[1])]
    return [(f"{name}_{index + 1}", cells) for index, cells in enumerate(series)]


def _find_largest(arrays: Variables, settings: ReadSettings) -> str:
    """Return the name of the largest array that `settings.channels` requests, or else of the largest of all."""
    requested = [name for name in arrays if _is_requested(name, settings.channels or ())]
    return max(requested or arrays, key=lambda name: arrays[name].size)


def _count_rows(arrays: Variables, settings: ReadSettings) -> int:
    """Return the length of a label vector, or else that of the longest axis of the requested or largest array."""
    largest = arrays[_find_largest(arrays, settings)]
    for name, array in arrays.items():
        is_label = is_role_name(name) or _is_requested(name, [settings.label])
        if is_label and array.ndim == 1 and len(array) in largest.shape:
            return len(array)
    return max(largest.shape)


def _squeeze_labelled_arrays(variables: Variables, settings: ReadSettings) -> Variables:
    """Drop an axis of length 1 where a label or time vector identifies the rows of the remaining matrix."""
    names = [
        name
        for name in variables
        if is_role_name(name) or normalize_name(name) in ("y", normalize_name(settings.label or "y"))
    ]
    lengths = {len(variables[name]) for name in names if variables[name].ndim == 1}
    return {name: array.squeeze() if lengths & set(array.shape) else array for name, array in variables.items()}


def _select_cases(arrays: Variables, name: str, axes: tuple[int, ...], labels: Variables) -> Variables:
    """Return the arrays that have as many cases as `arrays[name]`, 3-D ones as (cases, channels, time)."""
    shape = arrays[name].shape
    case_count = shape[axes[0]]
    is_count_unique = shape.count(case_count) == 1  # otherwise a vector may have a value per channel or step
    selected = {}
    for other_name, array in arrays.items():
        if array.ndim == 3 and array.shape[axes[0]] == case_count:
            has_same_time_axis = array.shape[axes[2]] == shape[axes[2]] or array.shape[axes[2]] >= array.shape[axes[1]]
            selected[other_name] = array.transpose(axes if has_same_time_axis else (axes[0], axes[2], axes[1]))
        elif array.ndim < 3 and case_count in array.shape and (other_name in labels or is_count_unique):
            selected[other_name] = array
    return selected


def _decode_one_hot(variables: Variables) -> Variables:
    """Replace a one-hot matrix named `y` or as a label by its class indices."""

    def is_one_hot(name: str, array: np.ndarray) -> bool:
        is_label = name in ("y", "Y") or matches_stem(name, LABEL_NAMES)
        if not is_label or array.ndim != 2 or array.dtype.kind == "U":
            return False
        return bool(((array == 0) | (array == 1)).all() and (array.sum(axis=1) == 1).all())

    return {name: array.argmax(axis=1) if is_one_hot(name, array) else array for name, array in variables.items()}


def _normalize_names(variables: Variables, settings: ReadSettings) -> Variables:
    """Rename `y` beside a matrix `X` to `label`, and a sole array to `channel`, as its name may vary by file."""
    arrays = [name for name, array in variables.items() if array.ndim]
    new_names = {}
    if len(arrays) == 1 and not _is_requested(arrays[0], settings.channels or ()):
        new_names[arrays[0]] = "channel"
    has_matrix = any(variables[name].ndim > 1 for name in arrays if name in ("X", "x"))
    has_cases = any(array.ndim == 3 for array in variables.values())
    if (has_matrix or has_cases) and settings.label is None and "label" not in variables:
        new_names |= {name: "label" for name in arrays if name in ("y", "Y") and variables[name].ndim == 1}
    return {new_names.get(name, name): array for name, array in variables.items()}


def find_rate(scalars: Variables) -> float | None:
    """Return the sampling rate. The name `rate` has the lowest priority, since it may be a rotation rate."""
    names = sorted(
        (name for name in scalars if _RATE.fullmatch(normalize_name(name))),
        key=lambda name: normalize_name(name) == "rate",
    )
    rates = [float(scalars[name]) for name in names if scalars[name].dtype.kind != "U"]
    return next((rate for rate in rates if 0 < rate < np.inf), None)


def _select_by_stated_axes(arrays: Variables, name: str, roles: list[int], labels: Variables) -> Variables:
    """Return the arrays that accompany `arrays[name]`, with their rows (cases, or else steps) first."""
    shape = arrays[name].shape
    if CASE in roles:
        arranged = {key: arrange_axes(array, roles) if array.shape == shape else array for key, array in arrays.items()}
        return _select_cases(arranged, name, (0, 1, 2), labels)
    row_count = shape[roles.index(TIME)]
    return {
        key: np.moveaxis(array, roles.index(TIME), 0) if array.shape == shape else array
        for key, array in arrays.items()
        if array.ndim < 3 and row_count in array.shape
    }


def _pop_channel_names(variables: Variables, name: str) -> tuple[str, ...]:
    """Remove and return a vector of text that names the channels of `variables[name]`."""
    array = variables[name]
    for key, vector in variables.items():
        if vector.ndim == 1 and vector.dtype.kind == "U" and array.ndim > 1 and len(vector) in array.shape:
            is_label = _are_channel_names(key, vector) and len(vector) < max(array.shape) and name not in ("X", "x")
            is_timed_matrix = array.ndim == 2 and any(map(is_time_name, variables))
            if _AXIS_NAMES[CHANNEL].fullmatch(normalize_name(key)) or (is_label and is_timed_matrix):
                return tuple(variables.pop(key).tolist())
    return ()


def _build_table(
    full_variables: Variables, settings: ReadSettings, file: VariableFile, short_names: list[str] | None = None
) -> Table:
    """`short_names` is given if the table is one of several in a join, whose names must stay distinct."""
    names = short_names or _shorten_names(list(full_variables), file.prefix)
    named_variables = _decode_one_hot(dict(zip(names, full_variables.values(), strict=True)))
    original_variables = named_variables if settings.axes else _squeeze_labelled_arrays(named_variables, settings)
    variables = original_variables if short_names else _normalize_names(original_variables, settings)
    original_names = dict(zip(variables, original_variables, strict=True))
    attributes = {
        name: file.attributes.get(full_name, Attributes())
        for name, full_name in zip(variables, full_variables, strict=True)
    }
    arrays = {name: array for name, array in variables.items() if 1 <= array.ndim <= 3}
    scalars = {name: array for name, array in variables.items() if array.ndim == 0}
    if not arrays:
        content = format_list([*variables, *file.unreadable]) or "nothing"
        raise InputError(
            f"{file.source} has no arrays of numbers with 1 to 3 axes. It has: {content}. "
            "Save tables and other objects as numeric arrays, or as CSV."
        )
    largest = _find_largest(arrays, settings)
    labels = find_label_vectors(variables, settings)
    channel_names = attributes[largest].channel_names
    if file.has_cases_first or arrays[largest].ndim == 2:
        channel_names = _pop_channel_names(arrays, largest) or channel_names
    skipped = [name for name, array in variables.items() if array.ndim > 3]
    if (axes := settings.axes or attributes[largest].axes) and arrays[largest].ndim > 1:
        roles = parse_axes(axes, arrays[largest].shape, f"{file.source}: {original_names[largest]!r}")
        selected = _select_by_stated_axes(arrays, largest, roles, labels)
        row_count = len(selected[largest])
    elif arrays[largest].ndim == 3:
        evidence = original_variables | ({"channel count": np.array(len(channel_names))} if channel_names else {})
        selected = _select_cases(arrays, largest, _find_axes(original_names[largest], evidence, settings, file), labels)
        row_count = len(selected[largest])
    else:
        row_count = _count_rows(arrays, settings)
        selected = {name: array for name, array in arrays.items() if array.ndim < 3 and row_count in array.shape}
    if selected[largest].ndim == 3:
        limits.CHANNELS.check(selected[largest].shape[1], file.source)
        limits.check_memory(_BYTES_PER_CASE_VALUE * sum(array.size for array in selected.values()), file.source)
    else:
        limits.COLUMNS.check(sum(array.size // row_count for array in selected.values()), file.source)
    for name, value in scalars.items():
        if is_label_or_group(name, settings):
            selected[name] = value

    signals = []
    for name, array in selected.items():
        columns = _split_into_columns(name, array, row_count)
        stated_names = channel_names if name == largest else attributes[name].channel_names
        if len(stated_names) == len(columns) and not _is_requested(f"{name}_1", settings.channels or ()):
            columns = [(stated, values) for stated, (_, values) in zip(stated_names, columns, strict=True)]
        signals += [Signal(column, values, attributes[name].unit) for column, values in columns]
    notes = []
    if skipped := skipped + [name for name in arrays if name not in selected]:
        notes.append(f"Skipped variable(s) of another length: {format_list(skipped)}. Select them with `channels`.")
    if file.unreadable:
        notes.append(f"Skipped variable(s) that are not arrays of numbers or text: {format_list(file.unreadable)}.")
    metadata = TableMetadata(rate=attributes[largest].rate or find_rate(scalars), notes=tuple(notes))
    for name in selected:
        if is_time_name(name) and (unit := UNIT_BY_NAME.get(attributes[name].unit.lower().partition(" since")[0])):
            metadata = replace(metadata, time=name.lower(), time_unit=unit)
    return build_signal_table(file.source, signals, metadata)


def _build_tables_by_rate(variables: Variables, settings: ReadSettings, file: VariableFile) -> list[Table]:
    """Return a table per declared rate, to be joined. An array without a rate goes with those of its length."""
    rates = {name: rate for name in variables if (rate := file.attributes.get(name, Attributes()).rate)}
    if len(set(rates.values())) < 2:
        return [_build_table(variables, settings, file)]
    rate_by_length = {max(variables[name].shape, default=0): rate for name, rate in rates.items()}
    names = dict(zip(variables, _shorten_names(list(variables), file.prefix), strict=True))
    parts: dict[float, Variables] = defaultdict(dict)
    for name, array in variables.items():
        rate = rates.get(name) or rate_by_length.get(max(array.shape, default=0)) or max(rates.values())
        parts[rate][name] = array
    tables = []
    for part in parts.values():
        table = _build_table(part, settings, file, [names[name] for name in part])
        tables.append(replace(table, metadata=replace(table.metadata, sensor="")))
    return tables


def distribute_labels(
    sheets: dict[str, Variables], labels: Variables, signal_shape: tuple[int, ...], settings: ReadSettings
) -> dict[str, Variables]:
    """Return `sheets` with each of `labels`, which have a value per sheet, replaced by the sheet's value."""
    labels = {
        name: vector
        for name, vector in labels.items()
        if not (_are_channel_names(name.rpartition(".")[2], vector) and len(vector) in signal_shape)
    }
    new_names = {} if settings.label else {"y": "label", "Y": "label"}
    return {
        sheet: {name: array for name, array in variables.items() if name not in labels}
        | {new_names.get(name, name): np.asarray(vector[index]) for name, vector in labels.items()}
        for index, (sheet, variables) in enumerate(sheets.items())
    }


def build_variable_tables(file: VariableFile, sheets: dict[str, Variables], settings: ReadSettings) -> list[Table]:
    """Return the tables of `file`. `sheets` holds the variables of each recording or sensor, if there are several."""
    if not sheets:
        return _build_tables_by_rate(file.variables, settings, file)
    tables = []
    for name in select_sheets(list(sheets), settings, file.source):
        sheet_file = replace(file, source=f"{file.source}, {name!r}", prefix=f"{name.replace('/', '.')}.")
        for table in _build_tables_by_rate(sheets[name], settings, sheet_file):
            tables.append(replace(table, metadata=replace(table.metadata, sheet=name)))
    return assign_sheet_sensors(tables, settings)
