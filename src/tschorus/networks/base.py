"""The base class of all networks, with helpers for weight initialization and padding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.random import Generator

from tschorus._utils.arrays import Array, get_namespace
from tschorus.networks.engine import operations

Weights = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False, repr=False)
class Network:
    """A configuration and named weights. Subclass methods are forward passes.

    Call a forward pass through `engine.runtime.run_forward`, or directly on tensors. For inference, `weights` are
    float32 NumPy arrays that are never modified. In training they are tensors.
    """

    bundled_weights_file: ClassVar[str]  # in `networks/weights`; declared by networks that have pretrained weights

    config: Any
    weights: Mapping[str, Array]
    training: bool = False

    @classmethod
    def initialize_weights(cls, config: Any, rng: Generator) -> Weights:
        raise NotImplementedError

    @classmethod
    def create_random(cls, config: Any, rng: Generator) -> Self:
        weights = cls.initialize_weights(config, rng)
        return cls(config, {name: weight.astype(np.float32) for name, weight in weights.items()})

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.config})"

    @property
    def device(self) -> Any:
        return next(iter(self.weights.values())).device

    def get_hidden_weight_slices(self) -> dict[str, slice]:
        """Map the name of each hidden weight, which Muon trains, to the slice of its last axis that is used."""
        raise NotImplementedError

    def _get_layer(self, name: str) -> tuple[Array, Array]:
        """Return the weight of layer `name`, and its bias or None."""
        return self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")

    def _apply_linear(self, name: str, values: Array) -> Array:
        return operations.linear(values, *self._get_layer(name))

    def _apply_layer_norm(self, name: str, values: Array, epsilon: float = 1e-5) -> Array:
        return operations.layer_norm(values, *self._get_layer(name), epsilon)

    def _make_constant(self, values: Any) -> Array:
        """Convert `values` to a float32 array with the namespace and device of the weights."""
        xp = get_namespace(next(iter(self.weights.values())))
        return xp.asarray(np.array(values, dtype=np.float32), device=self.device)


def initialize_layer(rng: Generator, name: str, *shape: int, bias: bool = True) -> Weights:
    """Initialize a linear or convolutional layer of shape `(outputs, inputs, ...)` with torch's default scheme."""
    bound = np.prod(shape[1:]) ** -0.5
    weights = {f"{name}.weight": rng.uniform(-bound, bound, shape)}
    if bias:
        weights[f"{name}.bias"] = rng.uniform(-bound, bound, shape[0])
    return weights


def initialize_layer_norm(name: str, width: int) -> Weights:
    return {f"{name}.weight": np.ones(width), f"{name}.bias": np.zeros(width)}


def apply_mask(steps: Array, mask: Array | None) -> Array:
    """Reset the padding of `steps` to zero, so that it does not affect the next convolution."""
    if mask is None:
        return steps
    return steps * get_namespace(steps).astype(mask, steps.dtype, copy=False)


def make_padding_mask(steps: Array, lengths: Array | None) -> Array | None:
    """Return a float32 `(series, time, 1)` mask that is 0 on padding and 1 elsewhere, or None without `lengths`."""
    if lengths is None:
        return None
    xp = get_namespace(steps)
    is_valid = operations.make_positions(steps, 1) < xp.astype(lengths, xp.float32)[:, None]
    return xp.astype(is_valid, xp.float32)[..., None]


def pad_batch(arrays: Sequence[Array], length: int | None = None) -> tuple[Array, Array | None]:
    """Concatenate `(series, time, features)` arrays, zero-padded to `length` or by default to the maximum length.

    Also returns the original length of each series, or None if no series was padded.
    """
    xp = get_namespace(arrays[0])
    array_lengths = [array.shape[1] for array in arrays]
    length = length or max(array_lengths)
    if min(array_lengths) == length:
        return arrays[0] if len(arrays) == 1 else xp.concat(arrays), None
    batch = xp.concat([operations.pad(array, 1, 0, length - array.shape[1]) for array in arrays])
    lengths = np.repeat(array_lengths, [len(array) for array in arrays])
    return batch, xp.asarray(lengths, device=batch.device)
