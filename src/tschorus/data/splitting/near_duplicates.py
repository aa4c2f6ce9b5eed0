"""Detection of duplicates with a different gain or offset, or with added rounding error or jitter.

Whole series, and snippets around the peaks of long ones, are reduced to short normalised sketches. Random projection
trees find the sketches that are much closer to each other than to all others, in O(n log n) time. Each such pair is
then verified on its samples.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
from scipy.ndimage import maximum_filter1d, uniform_filter1d
from scipy.signal import correlate
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from tschorus.data.groups import group_rows_by_key
from tschorus.data.splitting.exact_duplicates import DuplicateSpans

_MIN_LENGTH = 8
_MAX_SEARCHED_CHANNELS = 3
_SKETCH_SIZE = 64
_SNIPPET_LENGTH = 64
# A partial duplicate is verified on up to this many samples on each side of its snippet's centre.
_VERIFIED_RADIUS = 256
_MIN_OVERLAP = 128
_TREE_COUNT = 2
_LEAF_SIZE = 256
_MAX_DUPLICATE_COUNT = 32
# Distances are the RMS residual of an affine fit, as a fraction of the standard deviation.
_MAX_SKETCH_DISTANCE = 0.2
_MAX_DISTANCE = 0.12
# Short series come close by chance, so they must be closer.
_MAX_DISTANCE_PER_SAMPLE = 0.0007
_EXACT_DISTANCE = 1e-5
# Duplicates are at least this many times closer to each other than to the nearest other sketch.
_MIN_ISOLATION = 4
# The RMS of Gaussian noise is 1.25 times its mean absolute value.
_MAX_RMS_RATIO = 1.6
_MIN_LEVELS = 6
# Two series with independent noise of equal power have a correlation of 0.71 between either's noise and the residual.
_MAX_DETAIL_CORRELATION = 0.35
_PREDICTOR_ORDER = 6
_MIN_BENDS = 12
# A signal with few levels, such as a switch, needs this many jumps between them to rule out chance.
_MIN_JUMPS = 24
_MIN_MATCHING_CHANNELS = 2 / 3
_MIN_TEMPLATE_SIZE = 4
_CHUNK_LENGTH = 32


@dataclass(frozen=True)
class _Match:
    """Two spans of `length` samples, in the series with the indices `first` and `second`."""

    first: int
    first_start: int
    second: int
    second_start: int
    length: int


def _standardize(values: np.ndarray) -> np.ndarray:
    """Return `values` with mean 0 and norm 1 along the last axis. Missing values and constant rows become 0."""
    is_observed = np.isfinite(values)
    values = np.where(is_observed, values, 0).astype(np.float64)
    mean = values.sum(axis=-1, keepdims=True) / np.maximum(is_observed.sum(axis=-1, keepdims=True), 1)
    centred = np.where(is_observed, values - mean, 0)
    norm = np.linalg.norm(centred, axis=-1, keepdims=True)
    return np.nan_to_num(centred / np.where(norm > 1e-12 * np.abs(mean), norm, np.inf))


def _compute_sketch(values: np.ndarray) -> np.ndarray:
    """Return the means of `_SKETCH_SIZE` equal segments of `values`. Shorter input has its samples repeated."""
    starts = np.arange(_SKETCH_SIZE) * len(values) // _SKETCH_SIZE
    return np.add.reduceat(values, starts) / np.maximum(np.diff(starts, append=len(values)), 1)


def _find_peaks(values: np.ndarray) -> np.ndarray:
    """Return indices that are invariant to offset, gain and sign: the largest deviations from a moving average."""
    deviations = np.abs(uniform_filter1d(values, 3) - uniform_filter1d(values, _SNIPPET_LENGTH // 2))
    is_peak = (deviations == maximum_filter1d(deviations, _SNIPPET_LENGTH + 1)) & (deviations > 1e-9)
    peaks = np.flatnonzero(is_peak)
    peaks = peaks[np.diff(peaks, prepend=-_SNIPPET_LENGTH) > _SNIPPET_LENGTH // 2]  # ties, as in a square wave
    return peaks[(peaks >= _SNIPPET_LENGTH // 2) & (peaks <= len(values) - _SNIPPET_LENGTH // 2)]


def _split_into_leaves(sketches: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield the rows in each leaf of a random projection tree that ignores the sign of `sketches`."""
    pending = [np.arange(len(sketches))]
    while pending:
        rows = pending.pop()
        if len(rows) <= _LEAF_SIZE:
            yield rows
        else:
            projections = np.abs(sketches[rows] @ rng.normal(size=sketches.shape[1]))
            pending += np.array_split(rows[np.argsort(projections)], 2)


def _find_isolated_pairs(sketches: np.ndarray) -> list[list[int]]:
    """Return pairs of rows from each small cluster of `sketches` that is far from all other rows."""
    sketches = _standardize(sketches)
    varying = np.flatnonzero(sketches.any(axis=1))
    if len(varying) < 2:
        return []
    sketches = sketches[varying]
    rng = np.random.default_rng(0)
    pairs = [np.empty((0, 2), dtype=int)]
    for _ in range(_TREE_COUNT if len(sketches) > _LEAF_SIZE else 1):
        for leaf in _split_into_leaves(sketches, rng):
            distances = np.sqrt(np.maximum(1 - (sketches[leaf] @ sketches[leaf].T) ** 2, _EXACT_DISTANCE**2))
            np.fill_diagonal(distances, 1)
            nearest = np.sort(distances, axis=1)[:, : _MAX_DUPLICATE_COUNT + 1]
            is_gap = (nearest[:, :-1] <= _MAX_SKETCH_DISTANCE) & (nearest[:, 1:] >= _MIN_ISOLATION * nearest[:, :-1])
            radii = np.where(is_gap, nearest[:, :-1], 0).max(axis=1)
            pairs.append(np.sort(leaf[np.argwhere(distances <= np.minimum(radii, radii[:, None]))], axis=1))
    return varying[np.unique(np.concatenate(pairs), axis=0)].tolist()


def _find_whole_candidates(channels: dict[int, np.ndarray]) -> Iterator[_Match]:
    indices = list(channels)
    for first, second in _find_isolated_pairs(np.array([_compute_sketch(values) for values in channels.values()])):
        if (length := len(channels[indices[first]])) == len(channels[indices[second]]):
            yield _Match(indices[first], 0, indices[second], 0, length)


def _find_partial_candidates(channels: dict[int, np.ndarray]) -> Iterator[_Match]:
    peaks = [
        (index, peak)
        for index, values in channels.items()
        if len(values) >= _MIN_OVERLAP
        for peak in _find_peaks(values).tolist()
    ]
    if not peaks:
        return
    radius = _SNIPPET_LENGTH // 2
    snippets = np.array([channels[index][peak - radius : peak + radius] for index, peak in peaks])
    for first_row, second_row in _find_isolated_pairs(snippets):
        (first, first_peak), (second, second_peak) = peaks[first_row], peaks[second_row]
        before = min(first_peak, second_peak, _VERIFIED_RADIUS)
        length = before + min(len(channels[first]) - first_peak, len(channels[second]) - second_peak, _VERIFIED_RADIUS)
        if length >= _MIN_OVERLAP and (first != second or second_peak - first_peak >= length):
            yield _Match(first, first_peak - before, second, second_peak - before, length)


def _is_regular(values: np.ndarray, distance: float) -> bool:
    """Return whether standardized `values` are too simple or periodic for a match at `distance` to be a duplicate."""
    slopes = np.diff(values)
    resolution = 3 * distance * values.std()
    if len(np.unique(np.floor(values / resolution))) < _MIN_LEVELS:
        is_simple = np.count_nonzero(np.abs(slopes) > 2 * resolution) < _MIN_JUMPS
    else:
        bend_count = np.count_nonzero(np.abs(np.diff(slopes)) > 0.01 * np.abs(slopes[1:]) + 1e-9)
        is_simple = bend_count < min(_MIN_BENDS, 0.6 * len(values))
    if is_simple:
        return True
    lags = np.arange(1, len(values) // 2 + 1)
    energy = np.cumsum(values**2)
    products = correlate(values, values)[len(values) - 1 + lags]
    correlations = products / np.sqrt(np.maximum(energy[-1 - lags] * (energy[-1] - energy[lags - 1]), 1e-12))
    after_decay = correlations[np.minimum.accumulate(correlations) < 0.5]
    return bool(1 - after_decay.max(initial=0) ** 2 <= (2 * distance) ** 2)


def _has_independent_detail(values: np.ndarray, residual: np.ndarray) -> bool:
    """Return whether the unpredictable part of `values` is in `residual`, and so is absent from the other series."""
    order = min(_PREDICTOR_ORDER, len(values) // 8)
    lagged = np.lib.stride_tricks.sliding_window_view(np.stack([values, residual]), order + 1, axis=1)
    coefficients = np.linalg.lstsq(lagged[0, :, :-1], lagged[0, :, -1])[0]
    detail, filtered_residual = lagged @ np.append(-coefficients, 1)
    # Clipping keeps a few shared edges or spikes from outweighing the noise between them.
    limit = np.median(np.abs(detail))
    correlation = _standardize(detail.clip(-limit, limit)) @ _standardize(filtered_residual)
    return bool(abs(correlation) > _MAX_DETAIL_CORRELATION)


def _is_rounding_error(residual: np.ndarray, values: np.ndarray) -> bool:
    """Return whether `residual` is spread over about one quantisation step of `values`, and no more."""
    levels = np.unique(values[values != 0])  # 0 marks a missing value
    step = np.diff(levels).min(initial=np.inf)
    return bool(len(levels) >= _MIN_LEVELS and step / 2 <= np.ptp(residual) <= 1.25 * step)


def _is_white_noise(residual: np.ndarray) -> bool:
    """Return whether `residual` is uncorrelated and evenly spread. Distinct cases differ smoothly, or in bursts."""
    residual = residual[residual != 0]
    energy = residual @ residual
    autocorrelation = max(abs(residual[lag:] @ residual[:-lag]) for lag in (1, 2)) / energy
    rms_ratio = np.sqrt(energy / len(residual)) / np.abs(residual).mean()
    return bool(autocorrelation <= 0.05 + 3 / np.sqrt(len(residual)) and rms_ratio <= _MAX_RMS_RATIO)


def _is_channel_duplicate(first: np.ndarray, second: np.ndarray, distance: float) -> bool:
    """Return whether one of two standardized channels is the other plus rounding error or white noise."""
    if distance <= _EXACT_DISTANCE:
        return True
    second = np.sign(first @ second) * second
    residual = second - first
    if _is_rounding_error(residual, first) or _is_rounding_error(residual, second):
        return True
    return _is_white_noise(residual) and not (
        _has_independent_detail(first, residual) and _has_independent_detail(second, residual)
    )


def _verify_match(series: list[np.ndarray], match: _Match) -> bool:
    """Return whether most channels that vary in both spans are duplicates, and one of those is irregular."""
    first = series[match.first][:, match.first_start : match.first_start + match.length]
    second = series[match.second][:, match.second_start : match.second_start + match.length]
    first, second = _standardize(np.where(np.isfinite(first) & np.isfinite(second), [first, second], np.nan))
    is_varying = first.any(axis=1) & second.any(axis=1)
    distances = np.sqrt(np.maximum(1 - (first * second).sum(axis=1) ** 2, _EXACT_DISTANCE**2))
    close = np.flatnonzero(distances <= min(_MAX_DISTANCE, _MAX_DISTANCE_PER_SAMPLE * match.length))
    if len(close) < _MIN_MATCHING_CHANNELS * is_varying.sum():
        return False
    checked = close[:: max(1, len(close) // _MAX_SEARCHED_CHANNELS)]
    duplicated = [
        channel for channel in checked if _is_channel_duplicate(first[channel], second[channel], distances[channel])
    ]
    return 2 * len(duplicated) >= len(checked) and not all(
        _is_regular(first[channel], distances[channel]) or _is_regular(second[channel], distances[channel])
        for channel in duplicated
    )


def _drop_class_templates(matches: list[_Match], codes: np.ndarray) -> list[_Match]:
    """Drop each cluster of matching series that holds most of one class and nothing else: it is that class's shape."""
    pairs = np.array([(match.first, match.second) for match in matches], dtype=int).reshape(-1, 2)
    graph = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(len(codes), len(codes)))
    class_sizes = np.bincount(codes)
    is_template = np.zeros(len(codes), dtype=bool)
    for rows in group_rows_by_key(connected_components(graph, directed=False)[1]):
        if len(rows) >= _MIN_TEMPLATE_SIZE and np.ptp(codes[rows]) == 0:
            is_template[rows] = 2 * len(rows) > class_sizes[codes[rows[0]]]
    return [match for match in matches if not is_template[match.first]]


def _find_matches(series: list[np.ndarray]) -> list[_Match]:
    observed_steps = [np.flatnonzero(np.isfinite(values).any(axis=0)) for values in series]
    unpadded = {
        index: series[index][:, : steps[-1] + 1]
        for index, steps in enumerate(observed_steps)
        if len(steps) >= _MIN_LENGTH
    }
    if not unpadded:
        return []
    sample = list(unpadded.values())[:: len(unpadded) // 16 + 1]
    varying = np.flatnonzero(np.any([np.fmax.reduce(x, axis=1) > np.fmin.reduce(x, axis=1) for x in sample], axis=0))
    matches = []
    visited = set()
    whole_duplicates = set()
    for channel in varying[:: len(varying) // (_MAX_SEARCHED_CHANNELS + 1) + 1]:
        channels = {index: _standardize(values[channel]) for index, values in unpadded.items()}
        for match in chain(_find_whole_candidates(channels), _find_partial_candidates(channels)):
            # Neighbouring snippets of one duplicate would verify nearly the same samples.
            key = (match.first, match.second, match.first_start - match.second_start, match.first_start // _MIN_OVERLAP)
            is_whole = match.length == len(channels[match.first]) == len(channels[match.second])
            if (key, is_whole) in visited or (match.first, match.second) in whole_duplicates:
                continue
            visited.add((key, is_whole))
            if _verify_match(series, match):
                matches.append(match)
                if is_whole:
                    whole_duplicates.add((match.first, match.second))
    return matches


def find_near_duplicates(series: list[np.ndarray], codes: np.ndarray | None = None) -> DuplicateSpans:
    """Return the spans of `(channels, time)` series that are duplicates up to gain, offset and noise.

    `codes` has the class code of each series, if known.
    """
    with np.errstate(all="ignore"):  # values near the limits of float64 may overflow
        matches = _find_matches(series)
    if codes is not None:
        matches = _drop_class_templates(matches, codes)
    offsets = np.cumsum([0, *(values.shape[1] for values in series)])
    # Short chunks let a split exclude only the part of a duplicate that it tests.
    chunks = [
        (offsets[index] + start + step, min(_CHUNK_LENGTH, match.length - step))
        for match in matches
        for step in range(0, match.length, _CHUNK_LENGTH)
        for index, start in ((match.first, match.first_start), (match.second, match.second_start))
    ]
    starts, lengths = np.array(chunks, dtype=int).reshape(-1, 2).T
    return DuplicateSpans(starts, starts + lengths, np.arange(len(starts), dtype=np.uint64) // 2)
