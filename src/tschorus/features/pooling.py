"""Extracts the pyramid's pooled features from series of any length."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from tschorus._utils.arrays import Array, compute_differences, compute_rms, z_normalize
from tschorus.features.batching import get_batch_steps
from tschorus.networks.engine.runtime import run_forward
from tschorus.networks.engine.tracer import Symbol
from tschorus.networks.pyramid import FIRING, FIRING_BY_SEGMENT, PEAK, Pyramid, PyramidConfig

BATCH_STEPS = 8192
MAX_CHUNK_LENGTH = 32_768
_MIN_STEPS = 32  # the pools of a series use as much memory as this many steps
# Steps are averaged while the result's first differences stay below this fraction of its standard deviation.
_MAX_STRIDED_ROUGHNESS = 0.7
_MIN_STRIDED_LENGTH = 24
_MAX_STRIDE = 4


def select_stride(normalized: Iterable[np.ndarray], length: float) -> int:
    """Return the number of steps to average before encoding. It exceeds 1 only if all channels are oversampled.

    `normalized` yields z-normalized `(cases, channels, time)` samples, and `length` is the median length.
    """
    roughness = np.median(np.concat([compute_rms(compute_differences(batch)) for batch in normalized]), axis=0).max()
    stride = 1
    while 2 * stride <= min(_MAX_STRIDE, length / _MIN_STRIDED_LENGTH):
        if 2 * stride * roughness > _MAX_STRIDED_ROUGHNESS:
            break
        stride *= 2
    return stride


def _average_steps(rows: Array, stride: int) -> Array:
    """Return the z-normalized means of each `stride` steps. The last step is repeated to complete the last mean."""
    length = rows.shape[1]
    starts = np.arange(0, length, stride)
    return z_normalize(sum(np.take(rows, np.minimum(starts + offset, length - 1), axis=1) for offset in range(stride)))


def _combine_chunks(chunks: np.ndarray, config: PyramidConfig) -> np.ndarray:
    """Combine the `(chunks, series, features)` features of consecutive chunks into those of the whole series."""
    pools = config.get_block_and_pool_indices()[1][: chunks.shape[2]]
    combined = np.where(pools == PEAK, chunks.max(axis=0), chunks.mean(axis=0))
    for segment, segment_firing in enumerate(np.split(chunks[..., pools == FIRING], config.segments)):
        combined[:, pools == FIRING_BY_SEGMENT + segment] = segment_firing.mean(axis=0)
    return combined


@dataclass(frozen=True)
class PoolExtractor:
    pyramid: Pyramid
    # Indices of the selected pyramid features. Indices from `config.n_features` on refer to the time-reversed and
    # negated series, which gives new features from the same detectors.
    columns: np.ndarray
    # A longer series is encoded in chunks, whose pools are then combined.
    max_chunk_length: int
    stride: int = 1  # the number of steps that are averaged into one before encoding

    @classmethod
    def from_length(
        cls,
        pyramid: Pyramid,
        length: float,
        stride: int,
        bidirectional: bool,
        max_columns: int,
        rng: np.random.Generator,
    ) -> Self:
        """Select the columns that are informative for series of about `length`, subsampled to `max_columns`."""
        blocks, pools = pyramid.config.get_block_and_pool_indices()
        levels = blocks // pyramid.config.blocks_per_level
        steps = length / stride / 2**levels
        has_steps = (levels == 0) | (steps > 1)
        has_segments = steps > 2
        # The overall firing rate is redundant with the firing rates by segment.
        is_informative = has_steps & ((pools < FIRING) | ((pools >= FIRING_BY_SEGMENT) & has_segments))
        if bidirectional and is_informative.sum() < max_columns:
            is_informative = np.tile(is_informative, 2)
        columns = np.sort(rng.permutation(np.flatnonzero(is_informative))[:max_columns])
        return cls(pyramid, columns, MAX_CHUNK_LENGTH, stride)

    @cached_property
    def _column_locations(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each column's direction (1 if reversed), block index and pool index."""
        directions, features = np.divmod(self.columns, self.pyramid.config.n_features)
        blocks, pools = self.pyramid.config.get_block_and_pool_indices()
        return directions, blocks[features], pools[features]

    @property
    def pool_indices(self) -> np.ndarray:
        """For each column, a consecutive index from 0 that identifies its direction, block and pool."""
        directions, blocks, pools = self._column_locations
        config = self.pyramid.config
        return np.unique((directions * config.n_blocks + blocks) * config.n_pools + pools, return_inverse=True)[1]

    @property
    def importance(self) -> np.ndarray:
        """The pretrained weight of each column's pool."""
        _, blocks, pools = self._column_locations
        return self.pyramid.compute_pool_weights()[blocks, pools]

    @cached_property
    def _plan(self) -> tuple[int, list[np.ndarray]]:
        """The number of levels to compute, and the selected feature indices for each direction."""
        directions, blocks, _ = self._column_locations
        features = self.columns % self.pyramid.config.n_features
        levels = int(blocks.max()) // self.pyramid.config.blocks_per_level + 1
        return levels, [features[directions == direction] for direction in range(directions.max() + 1)]

    def __call__(self, normalized: Array, device: str) -> Array:
        """Map z-normalized `(cases, channels, time)` values to float32 `(cases, channels, columns)`."""
        _, n_channels, length = normalized.shape
        rows = normalized.reshape(-1, length)
        if self.stride > 1:
            rows = _average_steps(rows, self.stride)
        if isinstance(rows, np.ndarray):
            batch_size = max(1, get_batch_steps(device, BATCH_STEPS) // max(rows.shape[1], _MIN_STEPS))
            batches = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
        else:
            batches = [rows]
        pools = np.concat([self._extract_columns(batch, device) for batch in batches])
        return pools.reshape(-1, n_channels, len(self.columns))

    def _extract_columns(self, rows: Array, device: str) -> Array:
        levels, selected = self._plan
        parts = []
        for is_reversed, features in enumerate(selected):
            inputs = self.pyramid.prepare_normalized_inputs(-np.flip(rows, axis=1) if is_reversed else rows)
            parts.append(self._compute_features(inputs, features, levels, device))
        return np.concat(parts, axis=1) if len(parts) > 1 else parts[0]

    def _compute_features(self, inputs: Array, features: np.ndarray, levels: int, device: str) -> Array:
        """Return the pyramid's features at the indices `features`."""

        def compute_raw_features(chunk: Array) -> Array:
            # An exported graph computes the weights itself, so that it does not store them.
            weights = [] if isinstance(chunk, Symbol) else self.pyramid.get_averaging_weights(chunk.shape[1], levels)
            return run_forward(self.pyramid.compute_raw_features, chunk, None, *weights, device=device, levels=levels)

        length = inputs.shape[1]
        if length <= self.max_chunk_length:
            return self.pyramid.compress_pools(np.take(compute_raw_features(inputs), features, axis=1))
        segments = self.pyramid.config.segments
        n_chunks = segments * -(-length // (segments * self.max_chunk_length))
        chunks = [compute_raw_features(chunk) for chunk in np.array_split(inputs, n_chunks, axis=1)]
        return _combine_chunks(self.pyramid.compress_pools(np.stack(chunks)), self.pyramid.config)[:, features]
