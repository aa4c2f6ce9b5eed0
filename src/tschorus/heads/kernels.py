"""Pairwise Euclidean distances and the Laplace kernel."""

import numpy as np

from tschorus._utils.arrays import Array

# For rows whose mean squared norm is about 1. The amplitude gives the kernel a variance of about 1.
DEFAULT_DECAY = 0.7
DEFAULT_AMPLITUDE = 1.6
_MIN_SQUARED_DISTANCE = 1e-12


def compute_squared_distances(rows: Array, references: Array, reference_squared_norms: Array = None) -> Array:
    """Return the `(rows, references)` squared distances. `reference_squared_norms` are computed if not given."""
    squares = (-2 * rows) @ references.T
    squares += np.vecdot(rows, rows)[:, None] + _MIN_SQUARED_DISTANCE
    squares += np.vecdot(references, references) if reference_squared_norms is None else reference_squared_norms
    return np.abs(squares, out=squares)


def compute_laplace_kernel(
    rows: Array, references: Array, reference_squared_norms: Array = None, decay: float = DEFAULT_DECAY
) -> Array:
    """Return the `(rows, references)` values of `exp(-decay * distance)`."""
    return _apply_decay(compute_squared_distances(rows, references, reference_squared_norms), decay)


def compute_laplace_gram(rows: np.ndarray, decay: float = DEFAULT_DECAY) -> np.ndarray:
    """Return `compute_laplace_kernel(rows, rows)` from one symmetric product, in the dtype of `rows`.

    The square root turns a rounding error of eps between equal rows into sqrt(eps). Only float64 `rows` therefore
    give a matrix that is positive semi-definite to within a small jitter.
    """
    squares = rows @ rows.T
    squared_norms = squares.diagonal().copy()
    squares *= -2
    squares += squared_norms[:, None]
    squares += squared_norms
    np.abs(squares, out=squares)
    squares += _MIN_SQUARED_DISTANCE
    return _apply_decay(squares, decay)


def _apply_decay(squares: Array, decay: float) -> Array:
    """Return `exp(-decay * sqrt(squares))`, computed in place."""
    distances = np.sqrt(squares, out=squares)
    distances *= -decay
    return np.exp(distances, out=distances)


def compute_mean_squared_norm(values: np.ndarray) -> np.ndarray:
    """Return the squared L2 norm along the last axis, averaged over the first axis."""
    return np.vecdot(values, values).mean(axis=0, dtype=np.float64)
