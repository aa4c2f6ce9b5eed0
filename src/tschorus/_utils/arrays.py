"""Array helpers: dispatch among array types, normalization, differencing and resampling.

Code that uses only NumPy functions also runs on `tschorus.networks.engine.tracer.Symbol`, which traces it into an
ONNX graph, and on `tschorus.networks.engine.replay.RecordedArray`. Such code must not branch on values or assign to
part of an array. Code that must also be differentiable takes its functions from `get_namespace`, and therefore runs on
torch tensors too.

In a `series` argument, time is the last axis.
"""

from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

Array = Any

# A standard deviation below this fraction of the magnitude is float64 rounding error.
_FLAT_TOLERANCE = 2e-15
# NumPy reduces rows of up to this length faster as the columns of a transposed copy.
_MAX_TRANSPOSED_LENGTH = 32


def get_namespace(values: Array) -> Any:
    """Return the array API namespace of `values`: NumPy for arrays and symbols, or torch for tensors."""
    if isinstance(values, np.ndarray | np.generic | NDArrayOperatorsMixin):
        return np
    import array_api_compat.torch

    return array_api_compat.torch


def compute_mean_std(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and standard deviation of the finite values along the first axis, without overflow.

    Both are 0 where no value is finite.
    """
    is_finite = np.isfinite(values)
    is_complete = is_finite.all()
    count = np.int64(len(values)) if is_complete else np.maximum(is_finite.sum(axis=0), 1)
    finite_values = values if is_complete else np.where(is_finite, values, 0)
    # Scaling by a power of two is exact, and brings the largest value near 1.
    mantissa, exponent = np.frexp(np.abs(finite_values).max(axis=0))
    exponent = np.maximum(exponent, np.finfo(mantissa.dtype).minexp)  # so that its inverse power is finite
    scaled = finite_values * np.ldexp(np.ones_like(mantissa), -exponent)  # `ldexp` is slow on all values
    mean = scaled.sum(axis=0) / count
    squares = np.square(scaled - mean)
    variance = (squares if is_complete else squares * is_finite).sum(axis=0) / count
    return np.ldexp(mean, exponent), np.ldexp(np.sqrt(variance), exponent)


def compute_rms(series: Array) -> Array:
    """Return the root mean square over the last axis, which is kept with size 1."""
    return np.sqrt(np.vecdot(series, series)[..., None] / series.shape[-1])


def compute_extrema(series: Array) -> tuple[Array, Array]:
    """Return the minimum and the maximum over the last axis."""
    axis = -1
    if isinstance(series, np.ndarray) and series.shape[-1] <= _MAX_TRANSPOSED_LENGTH:
        series, axis = np.moveaxis(series, -1, 0).copy(), 0
    return np.min(series, axis=axis), np.max(series, axis=axis)


def compute_asinh(values: Array) -> Array:
    """Return `np.asinh` of float32 values below 1e19, from functions that NumPy vectorizes on all CPUs."""
    return expand_asinh(values) if isinstance(values, np.ndarray) else np.asinh(values)


def expand_asinh(values: Array) -> Array:
    """Implement `compute_asinh` with a logarithm. An exported graph instead keeps the single operator."""
    result = values * values
    result += 1
    np.sqrt(result, out=result)
    result += np.abs(values)
    return np.copysign(np.log(result, out=result), values, out=result)


def z_normalize(series: Array) -> Array:
    """Scale each row to mean 0 and standard deviation 1, at any magnitude and offset. Constant rows become 0."""
    # Scaling by a power of two is exact, and prevents overflow and underflow in the squares below.
    max_magnitude = np.max(np.abs(series), axis=-1, keepdims=True)
    logarithm = np.log2(np.where(max_magnitude > 0, max_magnitude, 1.0))
    exponent = np.floor(logarithm - 0.001 * (max_magnitude > 1))  # log2 of the maximum float rounds up to 1024
    scaled = series / 2.0**exponent

    return z_normalize_in_place(scaled - scaled[..., :1])  # exact for a small signal on a large offset


def z_normalize_in_place(series: Array) -> Array:
    """Return `z_normalize` of rows that start at 0 and whose magnitude is at most of order 1. Overwrites `series`."""
    series -= np.sum(series, axis=-1, keepdims=True) / series.shape[-1]
    std = compute_rms(series)
    series /= np.where(std > _FLAT_TOLERANCE, std, np.inf)
    return series


def compute_differences(series: Array) -> Array:
    """Return the first differences, with a leading 0 so that the length is unchanged."""
    # Arrays and recorded arrays have flags. One long loop is faster than one per row.
    if hasattr(series, "flags") and series.flags.c_contiguous:
        differences = np.empty_like(series)
        flat = series.ravel()
        np.subtract(flat[1:], flat[:-1], out=differences.ravel()[1:])
        differences[..., 0] = 0
        return differences
    return series - np.concat([series[..., :1], series[..., :-1]], axis=-1)


def resample_linear(series: Array, length: int) -> Array:
    """Interpolate rows linearly to `length` steps, aligning the outer cell edges of both grids."""
    n_steps = series.shape[-1]
    positions = np.clip((np.arange(length) + 0.5) * n_steps / length - 0.5, 0, n_steps - 1)
    left = positions.astype(int)
    left_values = np.take(series, left, axis=-1)
    right_values = np.take(series, np.minimum(left + 1, n_steps - 1), axis=-1)
    return left_values + (positions - left) * (right_values - left_values)
