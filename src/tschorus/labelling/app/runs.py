"""Run-length encoding of one integer per sample, so that edits and undo cost time in runs and not in samples."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from tschorus.data.columns import MISSING, find_change_points


@dataclass(frozen=True, eq=False)
class Runs:
    """A step function of the sample position. Adjacent runs have different values, and the last is `MISSING`."""

    starts: np.ndarray  # ascending, from 0
    values: np.ndarray

    @classmethod
    def from_steps(cls, starts: np.ndarray, values: np.ndarray) -> Self:
        """Of equal `starts`, the last one applies."""
        is_last = np.append(np.diff(starts) > 0, True)
        starts, values = starts[is_last], values[is_last]
        kept = np.append(0, find_change_points(values))
        return cls(starts[kept], values[kept])

    @classmethod
    def from_intervals(cls, starts: ArrayLike = (), ends: ArrayLike = (), values: ArrayLike = ()) -> Self:
        """The intervals `[start, end)` must be ascending and disjoint. All other positions are `MISSING`."""
        bounds = np.column_stack([starts, ends]).astype(int).ravel()
        steps = np.full(len(bounds) + 1, MISSING)
        steps[1::2] = values
        return cls.from_steps(np.append(0, bounds), steps)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Runs)
            and np.array_equal(self.starts, other.starts)
            and np.array_equal(self.values, other.values)
        )

    def get_values(self, positions: np.ndarray) -> np.ndarray:
        return self.values[np.searchsorted(self.starts, positions, side="right") - 1]

    def replace_values(self, values: np.ndarray) -> Self:
        return self.from_steps(self.starts, values)

    def combine(self, other: Runs, function: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Self:
        """Apply the elementwise `function` to the values of both step functions."""
        starts = np.union1d(self.starts, other.starts)
        return self.from_steps(starts, function(self.get_values(starts), other.get_values(starts)))

    def restrict(self, start: int, end: int) -> Self:
        """Return the runs with `MISSING` outside `[start, end)`."""
        return self.combine(self.from_intervals([start], [end], 0), lambda a, mask: np.where(mask == 0, a, MISSING))

    def list_intervals(self, boundaries: ArrayLike = ()) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the starts, ends and values of the runs that are not `MISSING`, split at `boundaries`."""
        starts = np.union1d(self.starts, np.asarray(boundaries, dtype=int))
        values = self.get_values(starts)
        rows = np.flatnonzero(values != MISSING)
        return starts[rows], starts[rows + 1], values[rows]

    def expand(self, sample_count: int) -> np.ndarray:
        """Return the value of each sample."""
        return np.repeat(self.values.astype(np.int16), np.diff(self.starts, append=sample_count))
