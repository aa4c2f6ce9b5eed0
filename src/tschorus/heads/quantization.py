"""Rounds fitted values to sets that the C back end stores without loss in 4 to 32 bits."""

import numpy as np

from tschorus._utils.arrays import Array

_PALETTE_SIZE = 16
_LLOYD_ITERATIONS = 8


def round_to_float32(values: Array) -> Array:
    """Return float64 values that are exact in float32. A value beyond its range becomes infinite."""
    with np.errstate(over="ignore"):
        return values.astype(np.float32).astype(np.float64)


def quantize_to_palette(values: np.ndarray) -> np.ndarray:
    """Round `values` to at most 16 levels, which Lloyd's algorithm fits to minimize the squared error."""
    ordered = np.sort(values, axis=None).astype(np.float64)
    sums = np.cumulative_sum(ordered, include_initial=True)
    levels = np.linspace(*np.quantile(ordered, [0.002, 0.998]), _PALETTE_SIZE)
    for _ in range(_LLOYD_ITERATIONS):
        bounds = np.r_[0, np.searchsorted(ordered, (levels[1:] + levels[:-1]) / 2), len(ordered)]
        counts = np.diff(bounds)
        levels = np.sort(np.where(counts > 0, np.diff(sums[bounds]) / np.maximum(counts, 1), levels))
    return levels.astype(np.float32)[np.searchsorted((levels[1:] + levels[:-1]) / 2, values)]


def quantize_to_integers(values: np.ndarray, bit_count: int = 16) -> np.ndarray:
    """Round `values` to signed integers of `bit_count` bits, times a common power of two."""
    step = 2.0 ** (int(np.frexp(np.abs(values).max())[1]) - (bit_count - 1))
    limit = 2 ** (bit_count - 1) - 1
    return np.clip(np.round(values / step), -limit, limit) * step
