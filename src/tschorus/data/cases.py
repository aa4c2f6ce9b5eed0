"""Input validation of series, which converts every supported layout to `Cases`, and gap-free segments of cases."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from tschorus._utils import limits
from tschorus._utils.arrays import Array
from tschorus.data.axes import has_channels_last
from tschorus.data.dataset import Dataset
from tschorus.data.groups import group_rows_by_key
from tschorus.data.layouts import (
    as_numeric_array,
    find_series_columns,
    is_case_sequence,
    unpack_frame_list,
    unpack_nested_frame,
)
from tschorus.data.windows import Windows, select_rows
from tschorus.errors import InputError

_LAYOUTS = (
    "(cases, channels, time), (cases, time), a list of arrays of unequal length, or a frame with a series in each cell"
)
# Arrays are validated in chunks of about this many values, which bounds the temporary memory.
_CHUNK_VALUES = 1 << 20
_SAMPLED_CASE_COUNT = 16


@dataclass(frozen=True)
class Cases:
    """Validated cases, which keep the memory and dtype of the caller's input."""

    source: Sequence[np.ndarray] | np.ndarray  # each item is (channels, time), possibly padded
    lengths: np.ndarray
    n_channels: int
    channel_names: Sequence[str] | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.source[index][:, : self.lengths[index]]

    def select_rows(self, rows: np.ndarray) -> Cases:
        return Cases(
            select_rows(self.source, rows), self.lengths[rows], self.n_channels, channel_names=self.channel_names
        )

    def read_series(self, rows: np.ndarray) -> np.ndarray:
        """Return a float64 copy of equal-length univariate series. Row `r` is channel `r % C` of case `r // C`."""
        cases, channels = np.divmod(rows, self.n_channels)
        length = self.lengths[cases[0]]
        if isinstance(self.source, np.ndarray):
            return self.source[cases, channels, :length].astype(np.float64, copy=False)
        pairs = zip(cases.tolist(), channels.tolist(), strict=True)
        return np.array([self.source[case][channel, :length] for case, channel in pairs], dtype=np.float64)

    def require_channels(self, expected: int) -> None:
        if self.n_channels == expected:
            return
        message = f"The model was fitted on {expected} channel(s), but case 0 has {self.n_channels}."
        if self.source[0].shape[1] == expected:
            message += " Are the channel and time axes swapped? The order is (cases, channels, time)."
        elif self.n_channels == 1 and len(self) == expected:
            message += " To predict a single case, put it in a list: [case]."
        raise InputError(message)


def interpolate_missing(series: Array) -> Array:
    """Linearly interpolate NaN along the last axis. Edge values are repeated, and an all-NaN row becomes zeros.

    ONNX export traces this function, so it must not branch on values or assign to part of an array.
    """
    length = series.shape[-1]
    steps = np.arange(length)
    missing = np.isnan(series)
    observed_steps = np.sort(np.where(missing, steps + length, steps), axis=-1) % length  # observed steps sort first
    observed_counts = np.cumulative_sum((~missing).astype(np.int64), axis=-1)
    left = np.take_along_axis(observed_steps, np.maximum(observed_counts - 1, 0), axis=-1)
    following = np.take_along_axis(observed_steps, observed_counts % length, axis=-1)
    right = np.where(observed_counts < observed_counts[..., -1:], following, left)

    halves = np.where(missing, 0.0, series / 2)  # halving prevents overflow of the slope
    before = np.take_along_axis(halves, left, axis=-1)
    after = np.take_along_axis(halves, right, axis=-1)
    fraction = ((steps - left) / np.maximum(right - left, 1)).astype(series.dtype)
    return np.where(missing, 2 * (before + fraction * (after - before)), series)


def interpolate_missing_in_place(series: np.ndarray) -> None:
    """Apply `interpolate_missing` to `(rows, time)` values in place."""
    incomplete_rows = np.flatnonzero(np.isnan(series).any(axis=1))
    for rows in (
        np.array_split(incomplete_rows, min(len(incomplete_rows), series.size // _CHUNK_VALUES + 1))
        if len(incomplete_rows)
        else ()
    ):
        series[rows] = interpolate_missing(series[rows])


def _compute_unpadded_lengths(chunk: np.ndarray, first_case: int) -> np.ndarray:
    """Validate a `(cases, channels, time)` chunk, and return its lengths without trailing padding."""
    if chunk[0].size == 0:
        raise InputError(f"Case {first_case} is empty: its shape (channels, time) is {chunk[0].shape}.")
    if np.isfinite(chunk).all():
        return np.full(len(chunk), chunk.shape[2])
    if np.isinf(chunk).any():
        case, channel, step = np.argwhere(np.isinf(chunk))[0]
        raise InputError(
            f"Case {first_case + case} has an infinite value in channel {channel} at step {step}. "
            "Use NaN for a missing value."
        )
    observed = ~np.isnan(chunk).all(axis=1)
    is_empty = ~observed.any(axis=1)
    if is_empty.any():
        raise InputError(f"Case {first_case + is_empty.argmax()} is empty: all its values are missing (NaN).")
    return chunk.shape[2] - observed[:, ::-1].argmax(axis=1)


def _compute_lengths_in_chunks(cases: np.ndarray | Windows) -> np.ndarray:
    step = max(1, _CHUNK_VALUES // max(1, cases[0].size))
    starts = range(0, len(cases), step)
    return np.concatenate(
        [_compute_unpadded_lengths(np.asarray(cases[start : start + step]), start) for start in starts]
    )


def _convert_array(array: np.ndarray) -> Cases:
    if array.ndim not in (2, 3):
        raise InputError(f"X has shape {array.shape}. Reshape your data to {_LAYOUTS}.")
    if array.shape[1] == 0 and array.ndim == 2:
        raise InputError(f"Case 0 is empty: 0 feature(s) (shape={array.shape}) while a minimum of 1 is required.")
    array = array[:, None] if array.ndim == 2 else array
    return Cases(array, _compute_lengths_in_chunks(array), array.shape[1])


def _convert_sequence(items: Any) -> Cases:
    cases: list[np.ndarray] = []
    lengths = np.empty(len(items), dtype=int)
    for index, item in enumerate(items):
        case = as_numeric_array(item, f"Case {index}")
        if case.ndim not in (1, 2):
            raise InputError(f"Case {index} has shape {case.shape}. Reshape your data to {_LAYOUTS}.")
        case = np.atleast_2d(case)
        cases.append(case)
        lengths[index] = _compute_unpadded_lengths(case[None], index)[0]
        if len(case) != len(cases[0]):
            message = f"Case {index} has {len(case)} channel(s), but case 0 has {len(cases[0])}."
            if case.shape[1] == cases[0].shape[1]:
                message += " Are the axes swapped? A case is (channels, time)."
            raise InputError(message)
    return Cases(cases, lengths, len(cases[0]))


def as_cases(X: Any) -> Cases:
    """Validate `X`. Trailing NaN across all channels is padding, and any other NaN is a missing value."""
    if isinstance(X, Dataset):
        cases = as_cases(X.X)
        return replace(cases, channel_names=X.channels or cases.channel_names)
    if isinstance(X, Cases):
        return X
    if hasattr(X, "toarray"):
        raise InputError("Sparse input is not supported: pass X.toarray().")
    if getattr(getattr(X, "index", None), "nlevels", 1) > 1:
        raise InputError("X is a table in long form. Turn it into cases with tschorus.read(X).")
    if columns := find_series_columns(X):
        cases = as_cases(unpack_nested_frame(X, columns))
        return replace(cases, channel_names=list(columns.values())) if cases.n_channels == len(columns) else cases
    if unpacked := unpack_frame_list(X):
        return replace(as_cases(unpacked[0]), channel_names=unpacked[1])
    if isinstance(X, str) or not (isinstance(X, Sequence) or hasattr(X, "__array__")):
        raise InputError(f"X is a {type(X).__name__}. Pass {_LAYOUTS}; tschorus.read() reads files.")
    is_sequence = is_case_sequence(X)
    X = X if is_sequence else np.atleast_1d(as_numeric_array(X, "X"))
    if len(X) == 0:
        raise InputError("X has no cases.")
    if isinstance(X, Windows):
        cases = Cases(X, _compute_lengths_in_chunks(X), X.shape[1])
    else:
        cases = _convert_sequence(X) if is_sequence else _convert_array(X)
    limits.CHANNELS.check(cases.n_channels, "X")
    return cases


def check_axis_order(X: Any, cases: Cases) -> None:
    """Raise InputError if training arrays are evidently `(cases, time, channels)`. `cases` must be `as_cases(X)`.

    A Dataset is trusted, as are named channels.
    """
    if isinstance(X, Dataset | Cases | Windows) or cases.channel_names or cases.n_channels == 1:
        return
    step_counts = {case.shape[1] for case in cases.source[:_SAMPLED_CASE_COUNT]}
    if len(step_counts) == 1 and has_channels_last(np.asarray(cases.source[:_SAMPLED_CASE_COUNT])):
        raise InputError(
            f"X has {cases.n_channels:,} channels of {step_counts.pop():,} step(s), so its axes appear to be "
            "(cases, time, channels). The order is (cases, channels, time): pass np.swapaxes(X, 1, 2). "
            "If the order is already right, pass tschorus.Dataset(X)."
        )


@dataclass(frozen=True)
class Segments:
    """Spans `[start, end)` without a gap, each in the case whose index is in `cases`."""

    cases: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def from_cases(cls, X: Any, cases: Cases) -> Self:
        """Split each case at the gaps that are recorded in `X`, if it is a Dataset."""
        if not isinstance(X, Dataset) or X.timings is None:
            return cls(np.arange(len(cases)), np.zeros(len(cases), dtype=int), cases.lengths)
        rows = []
        for case, (time_axis, length) in enumerate(zip(X.timings, cases.lengths, strict=True)):
            starts = [0, *(step for step in time_axis.segment_starts if step < length)]
            rows += [(case, start, end) for start, end in zip(starts, [*starts[1:], length], strict=True)]
        return cls(*np.array(rows).T)

    def __len__(self) -> int:
        return len(self.cases)

    def __getitem__(self, rows: np.ndarray) -> Segments:
        return Segments(self.cases[rows], self.starts[rows], self.ends[rows])

    def __iter__(self) -> Iterator[tuple[int, int, int]]:
        return zip(self.cases.tolist(), self.starts.tolist(), self.ends.tolist(), strict=True)

    @property
    def lengths(self) -> np.ndarray:
        return self.ends - self.starts

    def split_into_chunks(self, size: int, margin: int = 0) -> tuple[Segments, Segments]:
        """Return chunks of at most `size` steps, and the same chunks extended by `margin` within their segment."""
        counts = -(-self.lengths // size)
        parent_indices = np.repeat(np.arange(len(self)), counts)
        parents = self[parent_indices]
        starts = parents.starts + size * (np.arange(len(parent_indices)) - (counts.cumsum() - counts)[parent_indices])
        ends = np.minimum(starts + size, parents.ends)
        extended = np.maximum(starts - margin, parents.starts), np.minimum(ends + margin, parents.ends)
        return Segments(parents.cases, starts, ends), Segments(parents.cases, *extended)

    def iter_batches(self, max_steps: int) -> Iterator[np.ndarray]:
        """Yield the indices of equal-length segments, in batches of about `max_steps` steps."""
        lengths = self.lengths
        for rows in group_rows_by_key(lengths):
            size = max(1, max_steps // lengths[rows[0]])
            yield from np.split(rows, range(size, len(rows), size))

    def read(self, cases: Cases, channels: list[int] | slice = slice(None)) -> np.ndarray:
        """Return equal-length segments as a float64 `(segments, channels, time)` array."""
        return np.array([cases.source[case][channels, start:end] for case, start, end in self], dtype=np.float64)
