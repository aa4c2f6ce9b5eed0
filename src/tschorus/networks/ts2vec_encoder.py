"""The dilated convolutional encoder of TS2Vec, with the stems of TS2Vec-FM and causal sliding-window encoding.

Activations have shape `(series, time, features)`, and a `mask` comes from `make_padding_mask`. A `horizon` is an
upper bound on the series length: kernel taps with at least that dilation would read only padding, and are skipped.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
from numpy.random import Generator

from tschorus._utils.arrays import Array, get_namespace, z_normalize
from tschorus.networks.base import Network, Weights, apply_mask, initialize_layer
from tschorus.networks.engine import operations
from tschorus.networks.engine.operations import Activation

VIEWS = ("amplitude", "shape")
TS2VEC_OUTPUTS = 320
_CENTRE_TAP = slice(1, 2)


class WindowedActivations:
    """One layer's activations in every sliding window of a series, evaluated lazily.

    A forward pass per window would repeat almost all of its work. The last step depends on few others: after a
    dilation of 64, only on every 64th. An activation whose receptive field reaches neither end of its window is equal
    in all windows, so one pass over the whole series computes it. Only a few boundary activations per layer are
    computed per window.

    An instance substitutes for an array in the ordinary forward pass. Positions are given as lags: 0 is the last step
    of a window, and 1 the step before it.
    """

    def __init__(
        self,
        window: int,
        shared_lags: range,
        compute_shared: Callable[[], Array],
        compute_boundary: Callable[[int], Array],
    ) -> None:
        self.window = window
        self.shared_lags = shared_lags  # lags whose receptive field reaches neither end of the window
        self.compute_shared = cache(compute_shared)  # one pass over the whole series
        self._compute_boundary = cache(compute_boundary)

    @classmethod
    def from_steps(cls, steps: Array, window: int, mask_last: bool) -> Self:
        """Wrap all sliding windows of `(series, time, features)` steps. `mask_last` zeroes the last step of each."""
        shared_lags = range(1 if mask_last else 0, window)
        return cls(window, shared_lags, lambda: steps, lambda lag: 0 * steps[:, window - 1 :])

    def get_lag(self, lag: int) -> Array:
        """Return the `(series, windows, features)` activations at `lag`."""
        if lag in self.shared_lags:
            return self.compute_shared()[:, self.window - 1 - lag : -lag or None]
        return self._compute_boundary(lag)

    def __add__(self, other: WindowedActivations) -> WindowedActivations:
        first = max(self.shared_lags.start, other.shared_lags.start)
        end = min(self.shared_lags.stop, other.shared_lags.stop)
        return WindowedActivations(
            self.window,
            range(first, end),
            compute_shared=lambda: self.compute_shared() + other.compute_shared(),
            compute_boundary=lambda lag: self.get_lag(lag) + other.get_lag(lag),
        )


@operations.gelu.register
def _gelu(values: WindowedActivations) -> WindowedActivations:
    return WindowedActivations(
        values.window,
        values.shared_lags,
        compute_shared=lambda: operations.gelu(values.compute_shared()),
        compute_boundary=lambda lag: operations.gelu(values.get_lag(lag)),
    )


@operations.convolve.register
def _convolve(
    steps: WindowedActivations, kernel: Array, bias: Array, dilation: int = 1, activation: Activation = "none"
) -> WindowedActivations:
    n_taps = kernel.shape[2]
    radius = n_taps // 2 * dilation

    def compute_boundary(lag: int) -> Array:
        tap_lags = {tap: lag + radius - tap * dilation for tap in range(n_taps)}
        valid_taps = [tap for tap in tap_lags if 0 <= tap_lags[tap] < steps.window]  # others read padding
        inputs = [steps.get_lag(tap_lags[tap]) for tap in valid_taps]
        weight = get_namespace(kernel).concat([kernel[..., tap] for tap in valid_taps], axis=1)
        concatenated = get_namespace(inputs[0]).concat(inputs, axis=-1)
        return operations.apply_activation(operations.linear(concatenated, weight, bias), activation)

    return WindowedActivations(
        steps.window,
        range(steps.shared_lags.start + radius, steps.shared_lags.stop - radius),
        compute_shared=lambda: operations.convolve(steps.compute_shared(), kernel, bias, dilation, activation),
        compute_boundary=compute_boundary,
    )


@dataclass(frozen=True)
class TS2VecEncoderConfig:
    views: tuple[str, ...] = VIEWS
    width: int = 64
    depth: int = 10
    outputs: int = 640
    # Taps with at least this dilation never receive a gradient, so they are fixed at zero.
    max_train_length: int = 512
    # If set, the output block's second kernel is a product of two factors of this rank.
    rank: int | None = None
    # If set, `views` is unused and one linear stem takes this many channels, as in the original TS2Vec.
    channels: int | None = None
    # The amplitude view is compressed a second time above approximately this magnitude.
    amplitude_range: float = 3.0

    @property
    def dilations(self) -> dict[str, int]:
        """The dilation of each residual block, by block name."""
        return {f"blocks.{index}": 2**index for index in range(self.depth)} | {"output": 2**self.depth}

    @property
    def receptive_radius(self) -> int:
        """The number of steps on each side that affect an output."""
        return 2 * sum(dilation for dilation in self.dilations.values() if dilation < self.max_train_length)

    @property
    def has_pointwise_output(self) -> bool:
        return self.dilations["output"] >= self.max_train_length


def compute_views(series: Array, config: TS2VecEncoderConfig) -> Array:
    """Convert finite NumPy `(series, time)` values to float32 `(series, time, 2)`, in the order of `VIEWS`."""
    series = np.astype(series, np.float64, copy=False)
    # Linear near zero and compressed for large values, so that the amplitude never dominates the shape view.
    amplitude = config.amplitude_range * np.asinh(np.asinh(series) / config.amplitude_range)
    return np.stack([amplitude.astype(np.float32), z_normalize(series).astype(np.float32)], axis=-1)


def _initialize_stems(config: TS2VecEncoderConfig, rng: Generator) -> Weights:
    if config.channels:
        return initialize_layer(rng, "joint_stem", config.width, config.channels)
    width = config.width // len(config.views)
    weights: Weights = {}
    if "amplitude" in config.views:
        weights |= initialize_layer(rng, "stems.amplitude.0", width, 1)
        weights |= initialize_layer(rng, "stems.amplitude.2", width, width)
    if "shape" in config.views:
        weights |= initialize_layer(rng, "stems.shape", width, 1)
    return weights


@dataclass(frozen=True, eq=False, repr=False)
class TS2VecEncoder(Network):
    """Maps the result of `compute_views`, or `(cases, time, channels)` values, to `(series, time, outputs)`."""

    bundled_weights_file = "ts2vec-fm.safetensors"

    config: TS2VecEncoderConfig

    @classmethod
    def initialize_weights(cls, config: TS2VecEncoderConfig, rng: Generator) -> Weights:
        weights = _initialize_stems(config, rng)
        for block, dilation in config.dilations.items():
            outputs = config.outputs if block == "output" else config.width
            for layer, inputs in ((f"{block}.first", config.width), (f"{block}.second", outputs)):
                weights |= initialize_layer(rng, layer, outputs, inputs, 3)
                if dilation >= config.max_train_length:
                    weights[f"{layer}.weight"][..., ::2] = 0
        weights |= initialize_layer(rng, "output.skip", config.outputs, config.width, 1)
        if config.rank:
            weights["narrowing"] = np.zeros((config.rank, config.outputs))
            weights["widening"] = np.zeros((config.outputs, config.rank))
        return weights

    def get_hidden_weight_slices(self) -> dict[str, slice]:
        slices = {"output.skip.weight": slice(None)}
        for block, dilation in self.config.dilations.items():
            for layer in ("first", "second"):
                slices[f"{block}.{layer}.weight"] = (
                    slice(None) if dilation < self.config.max_train_length else _CENTRE_TAP
                )
        return slices

    def apply_stem(self, views: Array) -> Array:
        if self.config.channels:
            return self._apply_linear("joint_stem", views)
        parts = []
        for view in self.config.views:
            values = views[..., VIEWS.index(view), None]
            if view == "shape":
                parts.append(self._apply_linear("stems.shape", values))
            else:
                hidden = operations.gelu(self._apply_linear("stems.amplitude.0", values))
                parts.append(self._apply_linear("stems.amplitude.2", hidden))
        return get_namespace(views).concat(parts, axis=-1)

    def _convolve_layer(
        self, block: str, layer: str, steps: Array, horizon: int, activation: Activation = "none"
    ) -> Array:
        kernel, bias = self._get_layer(f"{block}.{layer}")
        dilation = self.config.dilations[block]
        if dilation < min(horizon, self.config.max_train_length):
            return operations.convolve(steps, kernel, bias, dilation, activation)
        return operations.convolve(steps, kernel[..., _CENTRE_TAP], bias, activation=activation)

    def apply_first_convolution(self, block: str, steps: Array, mask: Array, horizon: int) -> Array:
        """Return the input of the second convolution of `block`."""
        activated = apply_mask(operations.gelu(steps), mask)
        return apply_mask(self._convolve_layer(block, "first", activated, horizon, activation="gelu"), mask)

    def apply_trunk(self, steps: Array, mask: Array, horizon: int) -> Array:
        """Apply the residual blocks between the stem and the output block."""
        for block in list(self.config.dilations)[:-1]:
            hidden = self.apply_first_convolution(block, steps, mask, horizon)
            steps = steps + self._convolve_layer(block, "second", hidden, horizon)
        return steps

    def apply_output_block(self, steps: Array, mask: Array = None, horizon: int = 1) -> Array:
        """Apply the output block. The default `horizon` is pointwise, and requires `has_pointwise_output`."""
        inner = self.apply_first_convolution("output", steps, mask, horizon)
        skip_kernel, skip_bias = self._get_layer("output.skip")
        if not (self.config.rank and self.config.has_pointwise_output):
            skip = operations.convolve(steps, skip_kernel, skip_bias)
            return skip + self._convolve_layer("output", "second", inner, horizon)
        # One matrix product computes both the second factor and the skip connection.
        xp = get_namespace(steps)
        low_rank = operations.linear(inner, self.weights["narrowing"])
        weight = get_namespace(skip_kernel).concat([self.weights["widening"], skip_kernel[..., 0]], axis=1)
        bias = self.weights["output.second.bias"] + skip_bias
        return operations.linear(xp.concat([low_rank, steps], axis=-1), weight, bias)

    def encode(self, views: Array, mask: Array = None) -> Array:
        horizon = views.shape[1]
        return self.apply_output_block(self.apply_trunk(self.apply_stem(views), mask, horizon), mask, horizon)

    def encode_causal(self, views: Array, is_known: Array, *, window: int, mask_last: bool) -> Array:
        """Return `(series, windows, outputs)`: the last output of `encode` for each sliding window.

        A step is zeroed after the stem where `is_known` is 0, and with `mask_last` also at the end of its window.
        """
        steps = WindowedActivations.from_steps(self.apply_stem(views) * is_known, window, mask_last)
        return self.apply_output_block(self.apply_trunk(steps, None, window), None, window).get_lag(0)

    # Inference splits `encode` into two stages, so that the wide second stage can run in small chunks.

    def apply_temporal_layers(self, views: Array, mask: Array, *, horizon: int) -> Array:
        """Apply all layers that depend on neighbouring steps."""
        steps = self.apply_trunk(self.apply_stem(views), mask, horizon)
        return steps if self.config.has_pointwise_output else self.apply_output_block(steps, mask, horizon)

    def apply_pointwise_layers(self, steps: Array, mask: Array, *, pooled: bool) -> Array:
        """Apply the remaining layers. If `pooled`, return the maximum over the unmasked steps."""
        xp = get_namespace(steps)
        outputs = self.apply_output_block(steps) if self.config.has_pointwise_output else steps
        if not pooled:
            return outputs
        return xp.max(outputs if mask is None else outputs + xp.log(mask), axis=1)
