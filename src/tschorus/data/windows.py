"""Windows: cases that are views of longer signals, and row selection for every layout of cases."""

from collections.abc import Iterable, Sequence
from dataclasses import InitVar, dataclass, fields, replace
from typing import Any, NoReturn

import numpy as np

from tschorus._utils import limits
from tschorus.data.layouts import is_dataframe

_BYTES_PER_VIEW = 144


@dataclass(frozen=True, eq=False, repr=False)
class Windows(list[np.ndarray]):
    """A read-only list of equal-length `(channels, time)` views of `signals`. Overlapping windows share memory.

    It is a `list` because aeon accepts only arrays and lists of arrays. Indexing follows NumPy.
    """

    signals: list[np.ndarray]
    signal_indices: np.ndarray  # the index in `signals` of each window
    offsets: np.ndarray  # the first step of each window in its signal
    length: int
    runs: np.ndarray  # consecutive windows with no gap or omitted window between them have the same value
    # Copied from the Dataset, so that fitting on `data.X` uses the same cv_groups as fitting on `data`.
    ids: np.ndarray | None = None
    groups: np.ndarray | None = None
    # Existing views of the same windows, to reuse.
    views: InitVar[Iterable[np.ndarray] | None] = None

    def __post_init__(self, views: Iterable[np.ndarray] | None) -> None:
        if views is None:
            limits.check_memory(len(self.offsets) * _BYTES_PER_VIEW, "The windows", limits.WINDOWS.advice)
            locations = zip(map(int, self.signal_indices), map(int, self.offsets), strict=True)
            views = (self.signals[index][:, offset : offset + self.length] for index, offset in locations)
        super().__init__(views)

    def __reduce__(self) -> tuple[type[Windows], tuple[Any, ...]]:
        # The default would store a copy of every window.
        return Windows, tuple(getattr(self, field.name) for field in fields(self))

    def _reject_mutation(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("Windows are read-only. Select cases with data[rows], or modify list(data.X).")

    append = extend = insert = remove = pop = clear = sort = reverse = _reject_mutation
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _reject_mutation
    # Comparing lists of arrays is ambiguous, so instances compare by identity.
    __eq__ = object.__eq__
    __ne__ = object.__ne__

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self), len(self.signals[0]), self.length

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):  # scikit-learn selects cases as X[rows, ...]
            return self[index[0]] if index[1:] == (...,) else np.asarray(self)[index]
        return self._select_rows(index) if np.ndim(self.offsets[index]) else super().__getitem__(index)

    def _select_rows(self, index: Any) -> Windows:
        rows = np.arange(*index.indices(len(self))) if isinstance(index, slice) else np.asarray(index)
        if rows.dtype == bool:
            rows = np.flatnonzero(rows)
        # A run also ends where the selection skips a window.
        is_run_start = np.ones(len(rows), dtype=bool)
        is_run_start[1:] = (np.diff(self.runs[index]) != 0) | (np.diff(rows) != 1)
        return replace(
            self,
            signal_indices=self.signal_indices[index],
            offsets=self.offsets[index],
            runs=is_run_start.cumsum(),
            ids=None if self.ids is None else self.ids[index],
            groups=None if self.groups is None else self.groups[index],
            views=map(super().__getitem__, rows.tolist()),
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(list(self), dtype=dtype).reshape(self.shape)

    def __repr__(self) -> str:
        return f"Windows(shape={self.shape})"

    def concatenate(self, other: Windows) -> Windows:
        """Append `other`, whose windows have the same length. A signal present in both is stored once."""
        signals = list({id(signal): signal for signal in [*self.signals, *other.signals]}.values())
        index_by_id = {id(signal): index for index, signal in enumerate(signals)}
        signal_indices = [
            np.array([index_by_id[id(signal)] for signal in part.signals])[part.signal_indices]
            for part in (self, other)
        ]
        offsets = np.concatenate([self.offsets, other.offsets])
        runs = np.concatenate([self.runs, other.runs + self.runs.max(initial=0) + 1])
        return Windows(signals, np.concatenate(signal_indices), offsets, self.length, runs)

    def compute_positions(self, spacing: int = 0) -> np.ndarray:
        """Return each window's start on one axis along which the signals are concatenated, `spacing` steps apart."""
        lengths = np.array([signal.shape[1] + spacing for signal in self.signals])
        return (lengths.cumsum() - lengths)[self.signal_indices] + self.offsets


def require_windows(X: object) -> Windows:
    """Return `X`, which the caller knows to be the `Dataset.X` of windowed data, with its precise type."""
    assert isinstance(X, Windows)
    return X


def find_overlaps(starts: np.ndarray, ends: np.ndarray, other_starts: np.ndarray, other_ends: np.ndarray) -> np.ndarray:
    """Return whether each span `[start, end)` overlaps any of the other spans."""
    started_counts = np.searchsorted(np.sort(other_starts), ends)
    ended_counts = np.searchsorted(np.sort(other_ends), starts, side="right")
    return started_counts > ended_counts


def stack_if_equal_length(cases: list[np.ndarray]) -> np.ndarray | list[np.ndarray]:
    """Stack `cases` into one array if they have the same shape, and otherwise return the list."""
    return np.stack(cases) if len({case.shape for case in cases}) == 1 else cases


def select_rows(X: Any, rows: np.ndarray) -> Any:
    """Return the cases at `rows`, for any layout of `X`."""
    if isinstance(X, np.ndarray | Windows):
        return X[rows]
    if isinstance(X, Sequence):
        return [X[row] for row in rows]
    if hasattr(X, "iloc"):  # pandas
        return X.iloc[rows]
    return X[rows] if is_dataframe(X) else np.asarray(X)[rows]
