"""Statistical and spectral descriptors of each channel. They retain the level and scale that the pyramid discards.

Frequencies are in cycles per step.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, Self

import numpy as np

from tschorus._utils.arrays import Array, compute_differences, compute_extrema, compute_rms, resample_linear
from tschorus.networks.engine.operations import compute_power_spectrum, pad
from tschorus.networks.engine.replay import RecordedArray
from tschorus.networks.engine.tracer import Symbol

# For frames up to this length, one matrix product is faster than the fast Fourier transform.
_MAX_MATRIX_FRAME_LENGTH = 64
# For rows up to this length, one matrix product is faster than the steps of a linear function.
_MAX_MATRIX_ROW_LENGTH = 192
# The matrix logarithm resolves eigenvalues down to 2 ** -_LOGARITHM_TERMS of the trace's upper bound.
_LOGARITHM_TERMS = 11
_INTERVAL_STD_FLOOR = 0.01
_QUANTILE_GAP_FLOOR = 0.02  # in standard deviations
_CEPSTRUM_COEFFICIENTS = 23, 11  # of the linear bands, and of the logarithmic bands

# These kinds are in the unit of the channel. The others are logarithms, or have no unit.
LINEAR_SCALE_KINDS = ("level", "outline")
BASIC_KINDS = (*LINEAR_SCALE_KINDS, "roughness", "spectrum")
ALL_KINDS = (*BASIC_KINDS, "relative_roughness", "envelope", "spectrogram")
# The default models add these kinds if there are few channels. With many, they cost more time than they are worth.
EXTENDED_KINDS = ("absolute_spectrum", "cepstrum", "spread")


@lru_cache(maxsize=32)
def _make_matrix(function: Callable[..., Array], length: int, *arguments: Any) -> np.ndarray:
    return function(np.eye(length), *arguments)


def _apply_linear_function(function: Callable[..., Array], values: Array, *arguments: Any) -> Array:
    """Return `function(values, *arguments)`, which must be linear in each row. `arguments` must be hashable.

    It is applied as a matrix if enough rows, or the replays of a recording, repay the cost of building that.
    A traced graph keeps the steps of `function`, because the matrix would enlarge an exported model.
    """
    *shape, length = values.shape
    is_reused = isinstance(values, RecordedArray) or math.prod(shape) >= length
    if isinstance(values, Symbol) or not is_reused or length > _MAX_MATRIX_ROW_LENGTH:
        return function(values, *arguments)
    return (values.reshape(-1, length) @ _make_matrix(function, length, *arguments)).reshape(*shape, -1)


@lru_cache(maxsize=64)
def _locate_bands(n_values: int, edges: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the index of the value at each edge, the fraction of that value above the edge, and the band widths."""
    indices = np.minimum(np.array(edges).astype(int), n_values - 1)
    return indices, indices + 1 - np.array(edges), np.diff(edges)


def compute_band_means(values: Array, *edges: np.ndarray) -> Array:
    """Return each row's mean between fractional positions `edges`, where value `i` covers `i` to `i + 1`.

    The results for several arrays of `edges` are concatenated.
    """
    sums = np.cumulative_sum(values, axis=-1)
    means = []
    for positions in edges:
        indices, fractions, widths = _locate_bands(values.shape[-1], tuple(positions.tolist()))
        totals = np.take(sums, indices, axis=-1) - np.take(values, indices, axis=-1) * fractions
        means.append((totals[..., 1:] - totals[..., :-1]) / widths)
    return np.concat(means, axis=-1) if len(means) > 1 else means[0]


def _compute_segment_means(series: Array, count: int) -> Array:
    """Return the means of `count` equal segments, or interpolate if there are no more steps than segments."""
    length = series.shape[-1]
    if length <= count:
        return resample_linear(series, count)
    return compute_band_means(series, np.arange(count + 1) * length / count)


def _compute_segment_slopes(series: Array, count: int) -> Array:
    means = _compute_segment_means(series, count)
    return means[..., 1:] - means[..., :-1]


@lru_cache(maxsize=64)
def _make_mean_weights(length: int) -> np.ndarray:
    return np.full(length, 1 / length)


@lru_cache(maxsize=8)
def _make_hann_window(length: int) -> np.ndarray:
    return np.sin(np.arange(1, length + 1) * (np.pi / (length + 1))) ** 2


def compute_band_powers(series: Array, band_edges: tuple[np.ndarray, ...], smoothing: float) -> Array:
    """Return each row's mean power in each band, for every set of `band_edges`.

    Noise causes deep minima in a periodogram, which would dominate its peaks on a log scale. So `smoothing` times the
    power of its two neighbours is first added to each frequency bin.
    """
    length = series.shape[-1]
    power = compute_power_spectrum(series * np.sqrt(_make_hann_window(length) / length))
    edge_tuples = tuple(tuple(edges.tolist()) for edges in band_edges)
    return _apply_linear_function(_average_bins, power, length, edge_tuples, smoothing)


def _average_bins(power: Array, length: int, band_edges: tuple[tuple[float, ...], ...], smoothing: float) -> Array:
    """Map the power spectrum of series of `length` steps to the result of `compute_band_powers`."""
    if smoothing:
        padded = pad(power, -1, 1, 1)
        power = power + smoothing * (padded[..., :-2] + padded[..., 2:])
    # Edges beyond the last frequency bin are kept slightly apart, so that no band is empty.
    positions = [np.minimum(edges * length + 0.5, length // 2 + 1 + edges / 8) for edges in map(np.array, band_edges)]
    return compute_band_means(power, *positions)


@cache
def _make_cepstrum_matrix(*band_counts: int) -> np.ndarray:
    """Return the matrix that maps log band powers to the cosine transform of each set of bands, without its mean."""
    blocks = []
    start = 0
    for band_count, max_count in zip(band_counts, _CEPSTRUM_COEFFICIENTS, strict=True):
        orders = np.arange(1, min(band_count, max_count + 1))
        cosines = np.cos(np.outer(np.arange(band_count) + 0.5, orders) * np.pi / band_count)
        blocks.append(np.eye(sum(band_counts), band_count, -start) @ cosines)
        start += band_count
    return np.hstack(blocks)


@cache
def _make_band_matrix(frame_length: int, edges: tuple[float, ...]) -> np.ndarray:
    """Return the `(frequencies, bands)` matrix that applies `compute_band_means` to the power of a frame."""
    n_frequencies = frame_length // 2 + 1
    return compute_band_means(np.eye(n_frequencies), np.multiply(edges, n_frequencies)) / frame_length


@cache
def _make_fourier_matrix(frame_length: int) -> np.ndarray:
    """Return the matrix that maps a frame to the real and then the imaginary parts of its windowed spectrum."""
    transform = np.fft.rfft(np.diag(_make_hann_window(frame_length)))
    return np.hstack([transform.real, transform.imag])


def compute_spectrogram(
    series: Array, frame_length: int, edges: tuple[float, ...], segments: int, floor: float
) -> Array:
    """Map `(rows, time)` to `(rows, segments * bands)` log power. `edges` are fractions of the Nyquist frequency.

    Segments have equal total frame weight, so that the result is insensitive to silence before and after an event.
    A frame's weight is the fourth root of its energy.
    """
    hop = frame_length // 2
    length = series.shape[-1]
    n_frames = length // hop + 1
    halves = pad(series, 1, hop, n_frames * hop - length).reshape(-1, n_frames + 1, hop)
    frames = np.concat([halves[:, :-1], halves[:, 1:]], axis=-1).reshape(-1, frame_length)
    band_matrix = _make_band_matrix(frame_length, edges)
    if frame_length <= _MAX_MATRIX_FRAME_LENGTH:
        parts = frames @ _make_fourier_matrix(frame_length)
        parts *= parts
        power = parts @ np.concat([band_matrix, band_matrix])
    else:
        power = compute_power_spectrum(frames * _make_hann_window(frame_length)) @ band_matrix
    totals = (power @ np.ones((len(edges) - 1, 1))).reshape(-1, 1, n_frames)
    power = power.reshape(-1, n_frames, len(edges) - 1)

    frame_weights = np.sqrt(np.sqrt(totals)) + 1e-9
    cumulative_weights = (np.cumulative_sum(frame_weights, axis=-1) - frame_weights / 2) / np.sum(
        frame_weights, axis=-1, keepdims=True
    )
    distances = cumulative_weights * segments - (np.arange(segments)[:, None] + 0.5)
    distances *= distances
    distances *= -2
    weights = np.exp(np.maximum(distances, -30, out=distances), out=distances)
    weights *= frame_weights
    power += floor
    sums = weights @ np.log(power, out=power)
    return (sums / np.sum(weights, axis=-1, keepdims=True)).reshape(-1, segments * (len(edges) - 1))


def approximate_matrix_logarithm(correlations: Array) -> Array:
    """Return the logarithm of correlation matrices, up to a constant diagonal, from matrix products only.

    For a small eigenvalue `x`, `(1 - x) ** 2**k` is near 1 until `k` reaches `-log2(x)`, and near 0 afterwards. So the
    sum of these powers is `-log2(x)` plus a constant, and it stays finite for a singular matrix.
    """
    size = correlations.shape[-1]
    total = power = np.eye(size) - correlations / (2 * size)
    for _ in range(_LOGARITHM_TERMS):
        power = power @ power
        total = total + power
    return -np.log(2) * total


@dataclass(frozen=True)
class Descriptors:
    """Computes each of `kinds` as a `(cases, channels, columns)` array."""

    kinds: tuple[str, ...]
    quantiles: tuple[float, ...]
    outline_points: int
    scales: int
    band_edges: tuple[np.ndarray, ...]
    envelope_edges: np.ndarray | None = None
    frame_length: int = 0  # of the spectrogram, in steps
    frame_edges: tuple[float, ...] = ()
    segments: int = 0
    slope_points: int = 0
    smoothing: float = 0.3  # of spectra
    roughness_floor: float = 1e-5
    power_floor: float = 1e-7
    frame_power_floor: float = 1e-4

    @classmethod
    def from_length(cls, length: float) -> Self:
        """Choose resolutions that suit series of about `length` steps."""

        def clip_count(max_count: int, count: float) -> int:
            return int(np.clip(count, 2, max_count))

        frame_length = int(np.clip(2 ** np.round(np.log2(length / 16)), 8, 256))
        # As on the mel scale, the spectrogram's bands are narrowest at low frequencies.
        frame_edges = (np.geomspace(1, 6, clip_count(16, frame_length // 2 + 1) + 1) - 1) / 5
        min_frequency = np.clip(0.5 / length, 1 / 1024, 1 / 16)
        # Linear bands resolve vibration, and logarithmic bands resolve slow movement.
        linear_edges = np.linspace(0, 0.5, clip_count(64, length / 2) + 1)
        logarithmic_edges = np.geomspace(min_frequency, 0.5, clip_count(24, length / 3) + 1)
        return cls(
            kinds=ALL_KINDS,
            quantiles=(0, 0.05, 0.25, 0.5, 0.75, 0.95, 1),
            outline_points=clip_count(16, length),
            scales=clip_count(7, np.log2(length)),
            band_edges=(linear_edges, logarithmic_edges),
            envelope_edges=np.geomspace(2 * min_frequency, 0.25, clip_count(48, length / 6) + 1),
            frame_length=frame_length,
            frame_edges=tuple(frame_edges.tolist()),
            segments=clip_count(8, length / 4),
            slope_points=clip_count(256, length),
        )

    def __call__(self, series: Array, normalized: Array) -> dict[str, Array]:
        """Compute the descriptors of finite `(cases, channels, time)` series, given their z-normalized values.

        Linear-scale descriptors are of the halved values, so that the range of the largest floats cannot overflow.
        """
        sorted_values = np.sort(normalized, axis=-1)
        minimum = np.min(series, axis=-1, keepdims=True) / 2
        maximum = np.max(series, axis=-1, keepdims=True) / 2
        span = sorted_values[..., -1:] - sorted_values[..., :1]
        std = (maximum - minimum) / np.where(span > 0, span, np.inf)
        with np.errstate(divide="ignore"):  # a flat series has roughness minus infinity
            log_std = np.log(std)
        roughness = self._compute_roughness(normalized)

        def restore_scale(points: Array) -> Array:
            return minimum + std * (points - sorted_values[..., :1])

        @cache
        def compute_spectrum() -> Array:
            return np.log(compute_band_powers(normalized, self.band_edges, self.smoothing) + self.power_floor)

        @cache
        def compute_slopes() -> Array:
            return compute_differences(normalized) * np.exp(-roughness[..., 1:2])

        def compute_views() -> Array:
            """Return the series and its first differences at unit power, with shape `(cases, channels, 2, time)`."""
            return np.concat([normalized[:, :, None], compute_slopes()[:, :, None]], axis=2)

        extractors: dict[str, Callable[[], Array]] = {
            "level": lambda: restore_scale(self._compute_mean_and_quantiles(sorted_values)),
            "outline": lambda: restore_scale(self._compute_outline(normalized)),
            "roughness": lambda: roughness + log_std,
            "relative_roughness": lambda: roughness + _center_across_channels(log_std),
            "spectrum": compute_spectrum,
            "absolute_spectrum": lambda: compute_spectrum() + 2 * log_std,
            "cepstrum": lambda: (
                compute_spectrum() @ _make_cepstrum_matrix(*(len(edges) - 1 for edges in self.band_edges))
            ),
            "spread": lambda: self._compute_spread(sorted_values, compute_slopes(), roughness[..., :2] + log_std),
            "slope": lambda: _apply_linear_function(_compute_segment_slopes, normalized, self.slope_points),
            "envelope": lambda: self._compute_envelope_spectrum(normalized),
            "spectrogram": lambda: self._compute_spectrogram(normalized),
            "intervals": lambda: self._compute_interval_statistics(compute_views()),
            "covariance": lambda: _compute_log_covariances(compute_views(), roughness[..., :2] + log_std),
        }
        return {kind: extractors[kind]() for kind in self.kinds}

    def _take_quantiles(self, sorted_values: Array) -> Array:
        ranks = np.round(np.multiply(self.quantiles, sorted_values.shape[-1] - 1)).astype(int)
        return np.take(sorted_values, ranks, axis=-1)

    def _compute_mean_and_quantiles(self, sorted_values: Array) -> Array:
        return np.concat([np.zeros_like(sorted_values[..., :1]), self._take_quantiles(sorted_values)], axis=-1)

    def _compute_spread(self, sorted_values: Array, slopes: Array, log_stds: Array) -> Array:
        """Return the log gaps between quantiles and the log ratios of opposite gaps, of the series and of `slopes`.

        Both inputs have unit power, and `log_stds` has the `(cases, channels, 2)` logarithms of their true magnitudes.
        """
        views = sorted_values, np.sort(slopes, axis=-1)
        quantiles = np.concat([self._take_quantiles(view)[:, :, None] for view in views], axis=2)
        log_gaps = np.log(quantiles[..., 1:] - quantiles[..., :-1] + _QUANTILE_GAP_FLOOR)
        half = log_gaps.shape[-1] // 2
        asymmetry = log_gaps[..., :half] - np.take(log_gaps, 2 * half - 1 - np.arange(half), axis=-1)
        columns = np.concat([log_gaps + log_stds[..., None], asymmetry], axis=-1)
        return columns.reshape(-1, columns.shape[1], len(views) * columns.shape[-1])

    def _compute_outline(self, normalized: Array) -> Array:
        return _apply_linear_function(_compute_segment_means, normalized, self.outline_points)

    def _compute_roughness(self, normalized: Array) -> Array:
        """Return the log magnitude of the series, and of its first and second differences at each dyadic scale."""
        magnitudes = [np.ones_like(normalized[..., :1])]
        for _ in range(self.scales):
            length = normalized.shape[-1]
            first = compute_differences(normalized)
            second = compute_differences(first)
            weights = _make_mean_weights(length)
            magnitudes.append(compute_rms(first))
            magnitudes += [np.vecdot(np.abs(part, out=part), weights)[..., None] for part in (first, second)]
            if length >= 4:
                normalized = normalized[..., :-1:2] + normalized[..., 1::2]
                normalized *= 0.5
        return np.log(np.concat(magnitudes, axis=-1) + self.roughness_floor)

    def _compute_envelope_spectrum(self, normalized: Array) -> Array:
        """Return the log spectrum of the envelope: the rate of bursts and impacts, at any carrier frequency."""
        assert self.envelope_edges is not None
        differences = compute_differences(normalized)
        envelope = np.abs(differences, out=differences)
        envelope -= np.sum(envelope, axis=-1, keepdims=True) / envelope.shape[-1]
        envelope /= compute_rms(envelope) + self.roughness_floor
        return np.log(compute_band_powers(envelope, (self.envelope_edges,), self.smoothing) + self.power_floor)

    def _compute_interval_statistics(self, views: Array) -> Array:
        """Return the minimum, maximum and log deviation of each view in each of `segments` equal intervals."""
        _, n_channels, n_views, length = views.shape
        size = -(-length // self.segments)
        if length != size * self.segments:  # the intervals overlap slightly
            starts = np.arange(self.segments) * (length - size) // (self.segments - 1)
            views = np.take(views, (starts[:, None] + np.arange(size)).ravel(), axis=-1)
        intervals = views.reshape(-1, n_channels, n_views * self.segments, size)
        centred = intervals - np.vecdot(intervals, _make_mean_weights(size))[..., None]
        log_stds = np.log(compute_rms(centred)[..., 0] + _INTERVAL_STD_FLOOR)
        return np.concat([*compute_extrema(intervals), log_stds], axis=-1)

    def _compute_spectrogram(self, normalized: Array) -> Array:
        _, n_channels, length = normalized.shape
        rows = compute_spectrogram(
            normalized.reshape(-1, length), self.frame_length, self.frame_edges, self.segments, self.frame_power_floor
        )
        return rows.reshape(-1, n_channels, rows.shape[1])


def _compute_log_covariances(views: Array, log_stds: Array) -> Array:
    """Return each channel's row of each view's log correlation matrix, with the log variance added to the diagonal.

    `views` has shape `(cases, channels, views, time)`, and `log_stds` has shape `(cases, channels, views)`.
    """
    _, n_channels, n_views, length = views.shape
    by_view = np.permute_dims(views, (0, 2, 1, 3))
    logarithms = np.permute_dims(approximate_matrix_logarithm(by_view @ by_view.mT / length), (0, 2, 1, 3))
    rows = logarithms + np.where(np.eye(n_channels, dtype=bool)[:, None], 2 * log_stds[..., None], 0.0)
    return rows.reshape(-1, n_channels, n_views * n_channels)


def _center_across_channels(log_values: Array) -> Array:
    """Subtract the mean over each case's varying channels from `log_values`, which cancels a common gain."""
    is_varying = ~np.isinf(log_values)
    total = np.sum(np.where(is_varying, log_values, 0.0), axis=1, keepdims=True)
    return log_values - total / np.maximum(np.sum(is_varying, axis=1, keepdims=True), 1)
