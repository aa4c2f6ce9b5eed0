"""Runs the encoder of TS2Vec or TS2Vec-FM in bounded memory, on whole series or on causal sliding windows.

In causal encoding, the features of a step come from the window that ends at that step. Its inputs are standardized
`(series, channels, time)` values, with NaN for missing values.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import product

import numpy as np

from tschorus._utils.arrays import Array
from tschorus.features.batching import get_batch_steps
from tschorus.networks.base import make_padding_mask, pad_batch
from tschorus.networks.engine.runtime import parallel_map, run_forward
from tschorus.networks.engine.tracer import get_static_shape
from tschorus.networks.ts2vec_encoder import TS2VecEncoder

CAUSAL_WINDOW = 201
_CAUSAL_TILE_STEPS = 512

BATCH_STEPS = 3072
# The wide output layers process a batch in this many chunks, so that they also stay in the CPU cache.
_CHUNKS_PER_BATCH = 8
# A longer series is encoded in overlapping tiles. Only the narrow trunk processes a whole tile at once.
TILE_STEPS = 32_768


def forward_fill(values: np.ndarray) -> np.ndarray:
    """Replace each NaN with the last known value, or with 0 if there is none. Interpolation would not be causal."""
    steps = np.arange(values.shape[-1])
    last_known = np.maximum.accumulate(np.where(np.isnan(values), 0, steps), axis=-1)
    return np.nan_to_num(np.take_along_axis(values, last_known, axis=-1))


def fill_partial_steps(values: np.ndarray) -> np.ndarray:
    """Forward-fill gaps, but keep NaN where all channels are missing: the encoder can mask only whole steps."""
    return np.where(np.isnan(values).all(axis=-2, keepdims=True), np.nan, forward_fill(values))


def _map_causal_tiles(
    function: Callable[[np.ndarray, np.ndarray], np.ndarray], values: np.ndarray, window: int, width: int, device: str
) -> np.ndarray:
    """Return `(series, time, width)`. `function` takes the array arguments of `TS2VecEncoder.encode_causal`."""
    n_series, _, length = values.shape
    steps = fill_partial_steps(values).astype(np.float32).mT
    steps = np.pad(steps, [(0, 0), (window - 1, 0), (0, 0)], constant_values=np.nan)
    tile_steps = max(get_batch_steps(device, _CAUSAL_TILE_STEPS), window)
    tile_series = max(1, tile_steps // (length + window // 4))
    results = np.empty((n_series, length, width), dtype=np.float32)

    def process_tile(origin: tuple[int, int]) -> None:
        first_series, start = origin
        series = slice(first_series, first_series + tile_series)
        tile = steps[series, start : start + tile_steps + window - 1]
        is_known = ~np.isnan(tile[..., :1])
        results[series, start : start + tile_steps] = function(np.nan_to_num(tile), is_known.astype(np.float32))

    list(parallel_map(process_tile, product(range(0, n_series, tile_series), range(0, length, tile_steps)), device))
    return results


def compute_causal_features(
    encoder: TS2VecEncoder, values: np.ndarray, device: str, window: int = CAUSAL_WINDOW
) -> np.ndarray:
    """Return `(series, time, outputs)`. Steps before the start of a series are treated as missing."""

    def encode(*tile: np.ndarray) -> np.ndarray:
        return run_forward(encoder.encode_causal, *tile, device=device, window=window, mask_last=False)

    return _map_causal_tiles(encode, values, window, encoder.config.outputs, device)


def compute_masking_distances(encoder: TS2VecEncoder, values: np.ndarray, device: str) -> np.ndarray:
    """Return `(series, time)` L1 distances between each step's causal features with and without that step masked."""

    def compute_distances(*tile: np.ndarray) -> np.ndarray:
        unmasked = run_forward(encoder.encode_causal, *tile, device=device, window=CAUSAL_WINDOW, mask_last=False)
        masked = run_forward(encoder.encode_causal, *tile, device=device, window=CAUSAL_WINDOW, mask_last=True)
        return np.abs(unmasked - masked).sum(axis=2, keepdims=True)

    return _map_causal_tiles(compute_distances, values, CAUSAL_WINDOW, 1, device)[..., 0]


def _encode_tile(
    encoder: TS2VecEncoder, views: Array, mask: Array, device: str, start: int, pooled: bool
) -> list[Array]:
    """Return the encoder's output for the tile that begins at `start`, in consecutive chunks of time."""
    length = views.shape[1]
    end = min(length, start + TILE_STEPS)
    tile = slice(max(0, start - encoder.config.receptive_radius), end + encoder.config.receptive_radius)
    # Each horizon is traced separately, so it is rounded up to a power of two, like the dilations.
    horizon = min(1 << (length - 1).bit_length(), encoder.config.max_train_length)
    tile_mask = None if mask is None else mask[:, tile]
    steps = run_forward(encoder.apply_temporal_layers, views[:, tile], tile_mask, device=device, horizon=horizon)

    chunks = []
    n_series = get_static_shape(views)[0] or 1  # unknown in an exported graph
    chunk_steps = max(1, get_batch_steps(device, BATCH_STEPS) // (_CHUNKS_PER_BATCH * n_series))
    for first in range(start, end, chunk_steps):
        last = min(end, first + chunk_steps)
        chunk = steps[:, first - tile.start : last - tile.start]
        chunk_mask = mask[:, first:last] if pooled and mask is not None else None
        chunks.append(run_forward(encoder.apply_pointwise_layers, chunk, chunk_mask, device=device, pooled=pooled))
    return chunks


def _iterate_outputs(encoder: TS2VecEncoder, arrays: Sequence[Array], device: str, pooled: bool) -> Iterator[Array]:
    views, lengths = pad_batch(arrays)
    encode_tile = partial(_encode_tile, encoder, views, make_padding_mask(views, lengths), device, pooled=pooled)
    for chunks in parallel_map(encode_tile, range(0, views.shape[1], TILE_STEPS), device):
        yield from chunks


def encode_max_pooled(encoder: TS2VecEncoder, arrays: Sequence[Array], device: str) -> Array:
    """Return `(series, outputs)` maxima over time, for `arrays` of shape `(series, time, features)`."""
    return reduce(np.maximum, _iterate_outputs(encoder, arrays, device, pooled=True))


def iterate_step_outputs(encoder: TS2VecEncoder, arrays: Sequence[np.ndarray], device: str) -> Iterator[np.ndarray]:
    """Yield `(series, time, outputs)` in consecutive chunks of time. Shorter series are padded at the end."""
    return _iterate_outputs(encoder, arrays, device, pooled=False)
