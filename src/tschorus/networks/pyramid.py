"""The pyramid: a small convolutional encoder that halves the time axis at each level and pools every block.

A detector is one output channel of a block's ReLU convolution. Its firing rate is the mean of its activation, clipped
at `firing_threshold`: a continuous version of the proportion of positive values.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.random import Generator

from tschorus._utils.arrays import Array, compute_asinh, compute_differences, compute_rms, get_namespace, z_normalize
from tschorus.networks.base import Network, Weights, apply_mask, initialize_layer, make_padding_mask
from tschorus.networks.engine import operations

N_INPUTS = 3  # the series, and its first and second differences
_KERNEL_SIZE = 3
# Pool indices of a detector: maximum, mean, overall firing rate, and then the firing rate in each segment.
PEAK, MEAN, FIRING, FIRING_BY_SEGMENT = range(4)
# This fraction of a pool's mean variance is added to each feature's variance, so that standardization does not amplify
# low-variance detectors.
VARIANCE_FLOOR = 0.05


@dataclass(frozen=True)
class PyramidConfig:
    # One value per level. Widths must not decrease, and the channels that a level adds are initialized to zero.
    widths: tuple[int, ...]
    detectors: tuple[int, ...]
    blocks_per_level: int = 2
    segments: int = 4
    # Activations are clipped at this value. The count is linear below it, so it is stable under rounding error.
    firing_threshold: float = 0.2
    # Added to each pool before its square root is taken.
    pool_offset: float = 0.01
    # Added to the scale of differences, so that those dominated by rounding error are not amplified.
    difference_epsilon: float = 1e-4

    @classmethod
    def create_uniform(cls, width: int, detectors: int, levels: int) -> Self:
        return cls((width,) * levels, (detectors,) * levels)

    @property
    def n_levels(self) -> int:
        return len(self.widths)

    @property
    def n_blocks(self) -> int:
        return self.n_levels * self.blocks_per_level

    @property
    def n_pools(self) -> int:
        return FIRING_BY_SEGMENT + self.segments

    @property
    def pool_sizes(self) -> np.ndarray:
        """The number of features in each pool of each block, in feature order."""
        return np.repeat(self.detectors, self.blocks_per_level * self.n_pools)

    @property
    def n_features(self) -> int:
        return int(self.pool_sizes.sum())

    def get_block_and_pool_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each feature's block index, and its pool index within that block."""
        return np.divmod(np.repeat(np.arange(len(self.pool_sizes)), self.pool_sizes), self.n_pools)


@dataclass(frozen=True, eq=False, repr=False)
class Pyramid(Network):
    bundled_weights_file = "pyramid.safetensors"

    config: PyramidConfig

    @classmethod
    def initialize_weights(cls, config: PyramidConfig, rng: Generator) -> Weights:
        weights = initialize_layer(rng, "stem", config.widths[0], N_INPUTS, _KERNEL_SIZE)
        for block in range(config.n_blocks):
            width = config.widths[block // config.blocks_per_level]
            detectors = config.detectors[block // config.blocks_per_level]
            weights |= initialize_layer(rng, f"blocks.{block}.detect", detectors, width, _KERNEL_SIZE)
            he_std = (2 / (width * _KERNEL_SIZE)) ** 0.5
            weights[f"blocks.{block}.detect.weight"] = rng.normal(0, he_std, (detectors, width, _KERNEL_SIZE))
            if block < config.n_blocks - 1:
                weights |= initialize_layer(rng, f"blocks.{block}.merge", width, detectors, 1)
        # The log weights that the head applies to each block's maximum, mean, firing rate and segment firing rates.
        weights["importance"] = np.zeros((config.n_blocks, FIRING_BY_SEGMENT + 1))
        return weights

    def get_hidden_weight_slices(self) -> dict[str, slice]:
        return {name: slice(None) for name in self.weights if name.endswith(".weight")}

    def compute_pool_weights(self) -> Array:
        """Return the learned importance of each pool, with shape `(blocks, pools)`."""
        importance = self.weights["importance"]
        pool_kinds = np.minimum(np.arange(self.config.n_pools), FIRING_BY_SEGMENT).tolist()
        return get_namespace(importance).exp(importance[:, pool_kinds])

    def prepare_inputs(self, series: Array) -> Array:
        """Convert finite NumPy `(series, time)` values to scale-invariant float32 `(series, time, N_INPUTS)`."""
        return self.prepare_normalized_inputs(z_normalize(series))

    def prepare_normalized_inputs(self, normalized: Array) -> Array:
        """Apply `prepare_inputs` to series that are already z-normalized."""
        first = compute_differences(normalized)
        second = compute_differences(first) * (np.arange(normalized.shape[-1]) >= 2)
        epsilon = self.config.difference_epsilon
        scaled = [(part / (2 * compute_rms(part) + epsilon)).astype(np.float32) for part in (normalized, first, second)]
        return 2 * compute_asinh(np.stack(scaled, axis=-1))

    def compute_features(self, inputs: Array, lengths: Array = None, *, levels: int | None = None) -> Array:
        """Return the result of `compute_block_pools`, flattened to one row per series."""
        return self.compress_pools(self.compute_raw_features(inputs, lengths, levels=levels))

    def compute_raw_features(
        self, inputs: Array, lengths: Array = None, *averaging: Array, levels: int | None = None
    ) -> Array:
        """Return `compute_features` before `compress_pools`, which a caller can then apply to fewer columns.

        Without `lengths`, the result of `get_averaging_weights` can be passed, which halves the nodes of the graph.
        """
        blocks = self._iterate_pools(inputs, lengths, levels, averaging)
        return get_namespace(inputs).concat([pools for block in blocks for pools in block], axis=1)

    def get_averaging_weights(self, length: int, levels: int) -> list[np.ndarray]:
        """Return each level's `(time, 1 + segments)` weights for series of `length` steps."""
        return [_get_unpadded_weights(-(-length // 2**level), self.config.segments) for level in range(levels)]

    def compress_pools(self, pools: Array) -> Array:
        """Return the float32 square roots of raw `pools`."""
        xp = get_namespace(pools)
        return xp.sqrt(xp.astype(pools, xp.float32, copy=False) + self.config.pool_offset)

    def compute_block_pools(self, inputs: Array, lengths: Array = None, *, levels: int | None = None) -> list[Array]:
        """Return a `(series, pools, detectors)` array for each block of the first `levels` levels.

        `inputs` must be zero beyond `lengths`. If `lengths` is None, there is no padding.
        """
        xp = get_namespace(inputs)
        return [
            xp.reshape(self.compress_pools(xp.concat(block, axis=1)), (-1, self.config.n_pools, block[0].shape[1]))
            for block in self._iterate_pools(inputs, lengths, levels)
        ]

    def compute_cell_pools(self, inputs: Array, *, levels: int, detector_stride: int) -> tuple[Array, Array]:
        """Return `(cells, detectors)` maxima and means of each level's last block, subsampled by `detector_stride`.

        A cell is one step of the last level. The series length must be a multiple of the cell length.
        """
        xp = get_namespace(inputs)
        cells = []
        for level, (level_activations, _) in enumerate(self._iterate_activations(inputs, None, levels)):
            activations = level_activations[-1][..., ::detector_stride]
            cells.append(xp.reshape(activations, (-1, 2 ** (levels - 1 - level), activations.shape[2])))
        maxima = xp.concat([xp.max(steps, axis=1) for steps in cells], axis=1)
        return maxima, xp.concat([xp.mean(steps, axis=1) for steps in cells], axis=1)

    def _iterate_pools(
        self, inputs: Array, lengths: Array, levels: int | None, weights: Sequence[Array] = ()
    ) -> Iterator[list[Array]]:
        """Yield the result of `_pool_activations` for each block."""
        activations_by_level = self._iterate_activations(
            inputs, make_padding_mask(inputs, lengths), levels or self.config.n_levels
        )
        for level, (level_activations, mask) in enumerate(activations_by_level):
            if weights:
                averaging = weights[level].mT
            else:
                averaging = _compute_averaging_weights(level_activations[0], mask, self.config.segments)
            for activations in level_activations:
                yield self._pool_activations(activations, averaging, is_padded=mask is not None)

    def _iterate_activations(self, inputs: Array, mask: Array, levels: int) -> Iterator[tuple[list[Array], Array]]:
        """Yield, for each level, the `(series, time, detectors)` activations of its blocks and its mask."""
        config = self.config
        steps = operations.convolve(inputs, *self._get_layer("stem"))
        for level in range(levels):
            if level:
                steps = operations.downsample(apply_mask(steps, mask), config.widths[level])
                mask = None if mask is None else mask[:, ::2]
            level_activations = []
            for block_index in range(config.blocks_per_level):
                block = level * config.blocks_per_level + block_index
                detector = self._get_layer(f"blocks.{block}.detect")
                activations = operations.convolve(apply_mask(steps, mask), *detector, 1 + block_index, "relu")
                activations = apply_mask(activations, mask)
                if block < config.n_blocks - 1:
                    update = operations.convolve(activations, *self._get_layer(f"blocks.{block}.merge"))
                    steps = operations.add_residual(steps, update)
                level_activations.append(activations)
            yield level_activations, mask

    def _pool_activations(self, activations: Array, averaging: Array, is_padded: bool) -> list[Array]:
        """Return the `(series, detectors)` maxima and means, and the firing rates with their pools concatenated."""
        xp = get_namespace(activations)
        # Gradients of the maximum and the firing rate depend on few steps, and their variance cancels most of the gain
        # from training. So training stops the gradient of the maximum, and substitutes means for firing rates.
        maxima = xp.max(operations.stop_gradient(activations), axis=1)
        averaging = xp.astype(averaging, activations.dtype, copy=False)
        if self.training:
            firing = averaging @ activations
            means = firing[:, 0]
        else:
            firing = averaging @ operations.clip_max(activations, self.config.firing_threshold)
            means = (averaging[:, :1] @ activations)[:, 0] if is_padded else xp.mean(activations, axis=1)
        return [maxima, means, xp.reshape(firing, (-1, (self.config.n_pools - FIRING) * activations.shape[2]))]


def _compute_averaging_weights(steps: Array, mask: Array, segments: int) -> Array:
    """Return `(series or 1, 1 + segments, time)` weights for the overall mean and Gaussian segment means."""
    xp = get_namespace(steps)
    times = operations.make_positions(steps, 1)[None, None]
    is_valid = xp.ones_like(times) if mask is None else mask.mT
    position = (times + 0.5) * segments / xp.sum(is_valid, axis=-1, keepdims=True)  # in segments
    distance = position - xp.asarray(np.arange(segments, dtype=np.float32)[:, None] + 0.5, device=steps.device)
    # Clipping avoids denormal numbers in the tails, which are very slow.
    gaussians = xp.exp(-2 * operations.clip_max(distance * distance, 10))
    weights = xp.concat([is_valid, gaussians * is_valid], axis=1)
    return weights / xp.sum(weights, axis=-1, keepdims=True)


@lru_cache(maxsize=64)
def _get_unpadded_weights(length: int, segments: int) -> np.ndarray:
    return _compute_averaging_weights(np.empty((1, length, 0)), None, segments)[0].T.copy()
