"""Network operations beyond the array API.

Each function is the reference implementation, in NumPy. `tracer` and `torch_backend` register faster kernels, which
are dispatched on the type of the first argument. Activations have shape `(series, time, features)`.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import singledispatch
from typing import Any, Literal

import numpy as np
import scipy

from tschorus._utils.arrays import Array

Activation = Literal["none", "relu", "gelu"]


@singledispatch
def relu(values: Array) -> Array:
    return np.maximum(values, 0)


@singledispatch
def gelu(values: Array) -> Array:
    return values * scipy.special.ndtr(values)


def apply_activation(values: Array, activation: Activation) -> Array:
    return values if activation == "none" else {"relu": relu, "gelu": gelu}[activation](values)


@singledispatch
def softmax(values: Array) -> Array:
    """Return the softmax over the last axis."""
    exponentials = np.exp(values - np.max(values, axis=-1, keepdims=True))
    return exponentials / np.sum(exponentials, axis=-1, keepdims=True)


@singledispatch
def clip_max(values: Array, limit: float) -> Array:
    return np.minimum(values, limit)


@singledispatch
def layer_norm(values: Array, gain: Array, bias: Array, epsilon: float = 1e-5) -> Array:
    centred = values - np.mean(values, axis=-1, keepdims=True)
    variance = np.mean(centred * centred, axis=-1, keepdims=True)
    return centred / np.sqrt(variance + epsilon) * gain + bias


@singledispatch
def pad(values: Array, axis: int, before: int, after: int, fill: float = 0.0) -> Array:
    # On small arrays np.pad takes several times as long.
    shape = list(values.shape)
    shape[axis] += before + after
    padded = np.full(shape, fill, dtype=values.dtype)
    padded.swapaxes(axis, 0)[before : before + values.shape[axis]] = values.swapaxes(axis, 0)
    return padded


@singledispatch
def linear(values: Array, weight: Array, bias: Array = None) -> Array:
    """Apply a linear layer whose `weight` has shape `(outputs, inputs)`."""
    product = values @ weight.T
    return product if bias is None else product + bias


@singledispatch
def convolve(steps: Array, kernel: Array, bias: Array, dilation: int = 1, activation: Activation = "none") -> Array:
    """Convolve with "same" padding. `kernel` has shape `(outputs, inputs, kernel_size)`, with an odd size."""
    unfolded = unfold(steps, kernel.shape[2], dilation)
    weight = np.reshape(np.permute_dims(kernel, (0, 2, 1)), (len(kernel), -1))
    return apply_activation(linear(unfolded, weight, bias), activation)


@singledispatch
def unfold(steps: Array, kernel_size: int, dilation: int = 1) -> Array:
    """Concatenate the features of the `kernel_size` steps around each step, earliest first, with zero padding."""
    if kernel_size == 1:
        return steps
    span = (kernel_size - 1) * dilation
    padded = pad(steps, 1, span // 2, span // 2)
    return np.concat([padded[:, start : start - span or None] for start in range(0, span + 1, dilation)], axis=-1)


@singledispatch
def add_residual(steps: Array, update: Array) -> Array:
    """Add two arrays of equal shape. A back end can fuse this with the convolution that computes `update`."""
    return steps + update


@singledispatch
def downsample(steps: Array, width: int) -> Array:
    """Average each pair of steps, and append zero features up to `width`. An odd last step is paired with zero."""
    return pad((steps[:, ::2] + pad(steps, 1, 0, 1)[:, 1::2]) / 2, -1, 0, width - steps.shape[2])


@singledispatch
def attention(queries: Array, keys: Array, values: Array, bias: Array = None) -> Array:
    """Apply scaled dot-product attention to `(sets, heads, tokens, head size)` arrays."""
    scores = (queries * queries.shape[-1] ** -0.5) @ keys.mT
    return softmax(scores if bias is None else scores + bias) @ values


@singledispatch
def make_positions(values: Array, axis: int) -> Array:
    """Return the float32 indices along `axis`."""
    return np.arange(values.shape[axis], dtype=np.float32)


@singledispatch
def compute_power_spectrum(series: Array) -> Array:
    """Return the squared magnitude of the real Fourier transform along the last axis."""
    transform = np.fft.rfft(series)
    return transform.real**2 + transform.imag**2


# The remaining operations have an effect only in training.


@singledispatch
def dropout(values: Array, rate: float) -> Array:
    return values


@singledispatch
def disable_autocast(values: Array) -> AbstractContextManager[Any]:
    """Return a context manager in which matrix products stay in float32 on the device of `values`."""
    return nullcontext()


@singledispatch
def stop_gradient(values: Array) -> Array:
    return values
