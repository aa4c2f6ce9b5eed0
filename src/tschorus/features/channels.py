"""Channel states (varying, flat or absent), failed channels, and correlations between pairs of channels."""

from itertools import combinations

import numpy as np

from tschorus._utils.arrays import Array, compute_differences, z_normalize_in_place

VARYING, FLAT, ABSENT = range(3)

MAX_FULLY_PAIRED_CHANNELS = 16
_PAIRS_PER_CHANNEL = 6
_PAIR_BATCH_SIZE = 512


def compute_channel_states(series: Array) -> Array:
    """Return VARYING, FLAT or ABSENT for each row of `series`."""
    is_missing = np.isnan(series)
    if isinstance(series, np.ndarray) and not is_missing.any():
        return np.where((series != series[..., :1]).any(axis=-1), VARYING, FLAT)
    maximum = np.max(np.where(is_missing, -np.inf, series), axis=-1)
    minimum = np.min(np.where(is_missing, np.inf, series), axis=-1)
    return np.where(maximum > minimum, VARYING, np.where(maximum == minimum, FLAT, ABSENT))


def find_failed_channels(states: Array, flat_in_training: np.ndarray) -> Array:
    """Return a `(cases, channels)` mask of failed channels.

    A channel has failed if it is absent, or if it is flat while another channel varies and was never flat in training.
    """
    any_varies = np.any(states == VARYING, axis=1, keepdims=True)
    is_stuck = (states == FLAT) & ~flat_in_training & any_varies
    return (states == ABSENT) | is_stuck


def make_channel_pairs(n_channels: int) -> np.ndarray:
    """Return all pairs of up to `MAX_FULLY_PAIRED_CHANNELS` channels, or else a linear number of nearby pairs."""
    if n_channels <= MAX_FULLY_PAIRED_CHANNELS:
        return np.array(list(combinations(range(n_channels), 2)), dtype=int).reshape(-1, 2)
    first = np.arange(n_channels).repeat(_PAIRS_PER_CHANNEL)
    second = first + 1 + np.arange(len(first)) % _PAIRS_PER_CHANNEL
    return np.column_stack([first, second % n_channels])


def compute_slopes(normalized: Array) -> Array:
    """Return the z-normalized first differences."""
    return z_normalize_in_place(compute_differences(normalized))


def multiply_channels(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array, Array]:
    """Return the three `(cases, first channels, second channels)` products of two `(normalized, slopes)` tuples."""
    return first[0] @ second[0].mT, first[0] @ second[1].mT, first[1] @ second[1].mT


def compute_correlations(normalized: Array, pairs: np.ndarray) -> Array:
    """Return `(cases, pairs, 3)` correlations: of values, of values with slopes (lead or lag), and of slopes."""
    slopes = compute_slopes(normalized)
    batches = []
    for start in range(0, len(pairs), _PAIR_BATCH_SIZE):
        batch = pairs[start : start + _PAIR_BATCH_SIZE]
        views = normalized, slopes
        if normalized.shape[1] > MAX_FULLY_PAIRED_CHANNELS:
            channels, batch = np.unique(batch, return_inverse=True)
            if len(channels) < normalized.shape[1]:
                views = np.take(normalized, channels, axis=1), np.take(slopes, channels, axis=1)
        n_channels = views[0].shape[1]
        flat_indices = batch[:, 0] * n_channels + batch[:, 1]
        products = multiply_channels(views, views)
        selected = [np.take(matrix.reshape(-1, n_channels**2), flat_indices, axis=1) for matrix in products]
        batches.append(np.stack(selected, axis=-1))
    return np.concat(batches, axis=1) / normalized.shape[-1]
