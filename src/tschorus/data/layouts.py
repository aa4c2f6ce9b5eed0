"""Conversion of arrays, frames and sequences of series to numeric arrays."""

import re
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np

from tschorus._utils import limits
from tschorus.data.columns import LABEL_NAMES, STEP_NAMES, TIME_WORDS, format_list, normalize_name, split_words
from tschorus.errors import InputError

# A column with one of these words in its name is a time axis if its values increase.
_POSSIBLE_TIME_WORDS = frozenset([*TIME_WORDS, *STEP_NAMES, "t", "ts", "unix", "epoch"])
_STEP_NAME = re.compile(r"(column_|t_?|step_?)?[\d.]+")


def as_numeric_array(values: Any, name: str) -> np.ndarray:
    """Convert `values` to a real-valued array, without a copy if it is one. `name` identifies it in errors."""
    if hasattr(values, "isna"):  # pandas has its own missing value marker
        values = values.to_numpy(na_value=np.nan) if np.asarray(values.isna()).any() else values.to_numpy()
    try:
        array = np.asarray(values)
        if array.dtype.kind in "OUS":
            array = array.astype(np.float64)
    except ValueError as error:
        raise InputError(f"{name} is not a rectangular array of numbers: {error}") from error
    if array.dtype.kind == "c":
        raise InputError(f"Complex data not supported: pass {name}'s real and imaginary parts as channels.")
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} holds {array.dtype} values, not numbers.")
    return np.where(values.mask, np.nan, array) if np.ma.is_masked(values) else array


def is_dataframe(X: Any) -> bool:
    """Return whether `X` is a pandas or Polars DataFrame, without importing either library."""
    return hasattr(type(X), "columns") and hasattr(type(X), "shape")


def _get_cells(frame: Any, index: int) -> Any:
    """Return the column at `index`, as a sequence that is indexed by position."""
    return frame.iloc[:, index].array if hasattr(frame, "iloc") else frame.to_series(index)


def _is_series(cell: Any) -> bool:
    return isinstance(cell, list | tuple | dict) or np.ndim(cell) > 0


def _as_cell_array(cell: Any) -> np.ndarray:
    """Convert a cell to an array. Channels of unequal length are padded, and a missing cell is empty."""
    if not _is_series(cell):
        return np.empty(0)
    if isinstance(cell, dict):  # a Polars struct of series
        return pad_channels([_as_cell_array(field) for field in cell.values() if _is_series(field)])
    if len(cell) and _is_series(next(iter(cell))):
        return pad_channels([_as_cell_array(channel) for channel in cell])
    return np.asarray(cell)


def pad_channels(channels: Sequence[np.ndarray]) -> np.ndarray:
    """Stack 1-D `channels`, with NaN after the end of the shorter ones."""
    length = max(map(len, channels), default=0)
    limits.INPUT_VALUES.check(len(channels) * length, f"{len(channels):,} channel(s) of {length:,} steps")
    case = np.full((len(channels), length), np.nan)
    for row, channel in zip(case, channels, strict=True):
        row[: len(channel)] = channel
    return case


def _is_time_column(name: str, first_cell: np.ndarray) -> bool:
    if first_cell.dtype.kind in "mM" or normalize_name(name) in TIME_WORDS:
        return True
    has_time_word = name != "T" and not _POSSIBLE_TIME_WORDS.isdisjoint(split_words(name))
    return has_time_word and first_cell.ndim == 1 and bool((np.diff(first_cell) > 0).all())


def _iter_nested_columns(X: Any) -> Iterator[tuple[int, str, np.ndarray]]:
    """Yield the index, name and first non-empty cell of each column that has a series in each cell."""
    if not is_dataframe(X):
        return
    for index, (name, dtype) in enumerate(zip(X.columns, X.dtypes, strict=True)):
        if dtype.kind == "O" if hasattr(X, "iloc") else dtype.is_nested():
            cells = map(_as_cell_array, _get_cells(X, index))
            if (first_cell := next((cell for cell in cells if cell.size), None)) is not None:
                yield index, str(name), first_cell


def find_series_columns(X: Any) -> dict[int, str]:
    """Return the index and name of each channel column of a nested frame, or an empty dict for any other `X`.

    Scalar columns, and nested columns of times, labels or text, are not channels.
    """
    return {
        index: name
        for index, name, cell in _iter_nested_columns(X)
        if _is_numeric(cell) and not _is_time_column(name, cell) and normalize_name(name) not in LABEL_NAMES
    }


def _require_sorted_times(frame: Any) -> None:
    for index, name, first_cell in _iter_nested_columns(frame):
        if not _is_time_column(name, first_cell):
            continue
        for row, times in enumerate(map(_as_cell_array, _get_cells(frame, index))):
            if times.dtype.kind in "iufmM" and (times[1:] < times[:-1]).any():
                raise InputError(f"Case {row}, column {name!r}: the times are not sorted. Use tschorus.read(X).")


def _is_numeric(cell: np.ndarray) -> bool:
    return cell.dtype.kind in "biufc" or all(value is None or isinstance(value, Real) for value in cell.flat)


def unpack_nested_frame(frame: Any, columns: dict[int, str]) -> list[np.ndarray]:
    """Return each row of `frame` as a `(channels, time)` array. `columns` is the result of `find_series_columns`."""
    _require_sorted_times(frame)
    cases = []
    for row, cells in enumerate(zip(*(_get_cells(frame, index) for index in columns), strict=True)):
        arrays = (
            as_numeric_array(_as_cell_array(cell), f"Case {row}, column {name!r}")
            for name, cell in zip(columns.values(), cells, strict=True)
        )
        cases.append(pad_channels([channel for array in arrays for channel in np.atleast_2d(array)]))
    return cases


def _find_frame_channels(frame: Any) -> list[str] | None:
    """Return the channel columns of a frame with a row per timestep, or None for any other case.

    A frame without column names that is wider than long wraps a `(channels, time)` array.
    """
    if not is_dataframe(frame):
        return None
    names = [str(name) for name in frame.columns]
    if len(names) >= len(frame) and all(map(_STEP_NAME.fullmatch, names)):
        return None
    cells = {name: np.asarray(_get_cells(frame, index)) for index, name in enumerate(names)}
    return [
        name
        for name, values in cells.items()
        if not _is_time_column(name, values) and normalize_name(name) not in (*LABEL_NAMES, "id")
    ]


def unpack_frame_list(frames: Any) -> tuple[list[np.ndarray], list[str]] | None:
    """Return the `(channels, time)` arrays and channel names of frames with a row per timestep, or else None."""
    if not (is_case_sequence(frames) and len(frames)) or not (channels := _find_frame_channels(next(iter(frames)))):
        return None
    cases = []
    for index, frame in enumerate(frames):
        indices = {str(name): column for column, name in enumerate(frame.columns)} if is_dataframe(frame) else {}
        if missing := [name for name in channels if name not in indices]:
            raise InputError(f"Case {index} lacks the column(s) {format_list(missing)}, which case 0 has.")
        for name in indices.keys() - channels:
            values = np.asarray(_get_cells(frame, indices[name]))
            if _is_time_column(name, values) and values.dtype.kind in "iufmM" and (values[1:] < values[:-1]).any():
                raise InputError(f"Case {index}, column {name!r}: the times are not sorted. Sort the rows by them.")
        columns = [
            as_numeric_array(_get_cells(frame, indices[name]), f"Case {index}, column {name!r}") for name in channels
        ]
        cases.append(np.stack(columns))
    return cases, channels


def is_case_sequence(X: Any) -> bool:
    """Return whether `X` stores each case as a separate object, so that their lengths may differ."""
    return isinstance(X, Sequence) or (getattr(X, "ndim", 0) == 1 and X.dtype == object)


def as_case_list(X: Any) -> list[np.ndarray]:
    """Return the cases of `X` as `(channels, time)` arrays, without the validation of `as_cases`."""
    if columns := find_series_columns(X):
        return unpack_nested_frame(X, columns)
    if unpacked := unpack_frame_list(X):
        return unpacked[0]
    cases = X if is_case_sequence(X) else as_numeric_array(X, "X")
    return [np.atleast_2d(as_numeric_array(case, f"Case {index}")) for index, case in enumerate(cases)]
