"""Anomaly measures, and the scaled signal batches that they read.

Each measure maps a batch to `(reductions, segments, channels, time)` distances, which are NaN where undefined. A step's
distance depends only on the steps within the measure's `receptive_field` on either side.

The first reduction is the mean over the windows that cover a step. It ranks steps best, but spreads an anomaly over one
window length. With `localize`, a second reduction follows: the minimum over those windows, which is high only at the
anomaly itself. A measure with one window per step has a single reduction.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import scipy

from tschorus._utils.arrays import compute_mean_std
from tschorus.data.cases import interpolate_missing_in_place
from tschorus.features.sliding_windows import (
    PatternView,
    RoughnessView,
    View,
    compute_moving_mean,
    compute_window_means,
)
from tschorus.heads.outliers import NearestNeighbors
from tschorus.models.anomaly.context import SMOOTHING_STEPS, OperatingModes

# Gaps of up to this many steps are interpolated. Distances near a longer gap are NaN.
MAX_INTERPOLATED_GAP = 4
_MAX_SCALED_VALUE = 1e4  # in standard deviations, so that one outlier cannot dominate float32 cumulative sums
_ROUNDING_TOLERANCE = 1e-14  # variation below this fraction of the level is float64 rounding error

_MAX_INTERPOLATED_FRACTION = 0.05
_MAX_LOCALIZED_LENGTH_AT_EDGES = 128
_CONTEXT_GAIN = 0.1  # the distance between two windows whose contexts differ by the tolerance

RANGE_LENGTHS = 16, 128  # the longer mean shows a small offset under an oscillation
_SUSTAINED_STEPS = 64, 256  # by length; a briefer excursion from the range cannot confirm a change
_RANGE_QUANTILE = 0.001
_RANGE_MARGIN = 0.15  # as a fraction of the range
_SINGLE_TRAVERSAL_MARGIN = 0.75  # divided by the traversal count, because few traversals underestimate the range
_MIN_RANGE_MARGIN = 0.05  # in units of a channel's standard deviation


@dataclass(frozen=True)
class SignalBatch:
    """Scaled segments of equal length. Each array has shape `(segments, channels, time)`."""

    values: np.ndarray  # float32, with gaps interpolated
    missing: np.ndarray
    in_long_gap: np.ndarray
    # Of the context channels only: their smoothed values, and their distances from the nearest known mode.
    context: np.ndarray | None = None
    context_offsets: np.ndarray | None = None


def concatenate_by_channel(arrays: list[np.ndarray]) -> np.ndarray:
    """Concatenate `(segments, channels, time)` arrays into one `(channels, steps)` array."""
    return np.hstack([array.swapaxes(0, 1).reshape(array.shape[1], -1) for array in arrays])


def _estimate_center_and_scale(steps: np.ndarray) -> tuple[float, float]:
    observed = steps[~np.isnan(steps)] / 4  # prevents overflow in the differences
    if not len(observed):
        return np.nan, 1.0
    low, center, high = np.quantile(observed, [0.02, 0.5, 0.98], method="lower")
    if high > low:  # an outlier such as -9999 must not determine the scale
        with np.errstate(over="ignore"):
            observed = observed.clip(low - 5 * (high - low), high + 5 * (high - low))
    std = compute_mean_std(observed[:, None] - center)[1][0]
    is_varying = std > _ROUNDING_TOLERANCE * abs(center)
    return 4 * center, 4 * std if is_varying else 4 * abs(center) or 1.0


@dataclass(frozen=True)
class SignalScale:
    """The robust center and scale of each channel in the training data."""

    centre: np.ndarray  # NaN for a channel without training values, which is then treated as missing
    scale: np.ndarray
    modes: OperatingModes | None = None

    @classmethod
    def fit(cls, samples: list[np.ndarray]) -> Self:
        """Estimate the center and scale from `(segments, channels, time)` arrays."""
        center, scale = np.array([_estimate_center_and_scale(steps) for steps in concatenate_by_channel(samples)]).T
        return cls(center, scale)

    @property
    def receptive_field(self) -> int:
        return MAX_INTERPOLATED_GAP + 1 + (2 * SMOOTHING_STEPS if self.modes else 0)

    def fit_modes(self, samples: list[np.ndarray], channels: np.ndarray) -> Self:
        """Return a copy that standardizes by the operating mode, which the `channels` of `samples` give."""
        scaled = list(map(self._scale_values, samples))
        return replace(self, modes=OperatingModes.fit(scaled, channels, MAX_INTERPOLATED_GAP))

    def add_modes(self, series: np.ndarray) -> Self:
        """Return a copy that also knows the operating modes of `series`."""
        if self.modes is None:
            return self
        return replace(self, modes=self.modes.add_modes([self._scale_values(series)], MAX_INTERPOLATED_GAP))

    def _scale_values(self, series: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):  # halving prevents overflow in the subtraction
            scaled = (series / 2 - self.centre[:, None] / 2) / (self.scale[:, None] / 2)
        return np.ascontiguousarray(scaled.clip(-_MAX_SCALED_VALUE, _MAX_SCALED_VALUE), dtype=np.float32)

    def __call__(self, series: np.ndarray) -> SignalBatch:
        values, context, offsets = self._scale_values(series), None, None
        if self.modes:
            values, context, offsets = self.modes.normalize(values, MAX_INTERPOLATED_GAP)
        missing = np.isnan(values)
        if not missing.any():
            return SignalBatch(values, missing, missing)
        interpolate_missing_in_place(values.reshape(-1, values.shape[2]))
        in_long_gap = scipy.ndimage.binary_opening(missing, np.ones((1, 1, MAX_INTERPOLATED_GAP + 1)))
        return SignalBatch(values, missing, in_long_gap | missing.all(axis=2, keepdims=True), context, offsets)


def _dilate_mask(mask: np.ndarray, length: int) -> np.ndarray:
    """Return whether `mask` is true at any of the `length` steps around each step."""
    return scipy.ndimage.maximum_filter1d(mask, length) if mask.any() else mask


@dataclass(frozen=True)
class SpikeMeasure:
    """The absolute error of predicting each step linearly from its neighbours on both sides."""

    kernels: np.ndarray  # (channels, length)

    @property
    def length(self) -> int:
        return 1

    @property
    def receptive_field(self) -> int:
        return self.kernels.shape[1] // 2

    def compute_distances(self, batch: SignalBatch, device: str, localize: bool = False) -> np.ndarray:
        channels = zip(batch.values.swapaxes(0, 1), self.kernels, strict=True)
        correlate = partial(scipy.ndimage.correlate1d, mode="constant", cval=np.nan)  # NaN at the edges
        errors = [correlate(series, kernel) for series, kernel in channels]
        return np.where(_dilate_mask(batch.missing, self.kernels.shape[1]), np.nan, np.abs(np.stack(errors, axis=1)))[
            None
        ]


@dataclass(frozen=True)
class LevelMeasure:
    """The deviation of each channel's moving mean from `centre`, or its cross-channel regression residual."""

    length: int
    centre: np.ndarray
    matrix: np.ndarray | None

    @property
    def receptive_field(self) -> int:
        return self.length

    def compute_distances(self, batch: SignalBatch, device: str, localize: bool = False) -> np.ndarray:
        return np.abs(self.compute_errors(batch))[None]

    def compute_errors(self, batch: SignalBatch) -> np.ndarray:
        length = min(self.length, batch.values.shape[2])
        padding = [(0, 0), (0, 0), (length // 2, (length - 1) // 2)]
        errors = np.pad(compute_window_means(batch.values, length), padding, mode="edge") - self.centre[:, None]
        is_undefined = _dilate_mask(batch.in_long_gap, 2 * length)
        if self.matrix is not None:
            errors = self.matrix @ errors
            is_used = np.count_nonzero(self.matrix, axis=0) > 1  # a constant channel predicts no other channel
            is_undefined = is_undefined | is_undefined[:, is_used].any(axis=1, keepdims=True)
        return np.where(is_undefined, np.nan, errors)


def _compute_levels(batch: SignalBatch, length: int) -> np.ndarray:
    return LevelMeasure(length, np.zeros(batch.values.shape[1], np.float32), None).compute_errors(batch)


def _compute_level_bounds(batches: list[SignalBatch]) -> np.ndarray:
    """Return the lowest and highest levels as a `(2, lengths, channels)` array, which is NaN without values."""
    bounds = np.full((2, len(RANGE_LENGTHS), batches[0].values.shape[1]), np.nan, dtype=np.float32)
    for index, length in enumerate(RANGE_LENGTHS):
        for channel, levels in enumerate(concatenate_by_channel([_compute_levels(batch, length) for batch in batches])):
            if not np.isnan(levels).all():
                bounds[:, index, channel] = np.nanquantile(levels, [_RANGE_QUANTILE, 1 - _RANGE_QUANTILE])
    return bounds


def _find_sustained_maxima(levels: np.ndarray, duration: int) -> np.ndarray:
    """Return the highest level that each channel keeps for `duration` steps or a whole segment, or -inf."""
    minima = scipy.ndimage.minimum_filter1d(np.where(np.isnan(levels), np.inf, levels), duration, mode="wrap")
    return np.where(np.isnan(levels), -np.inf, minima).max(axis=(0, 2))


def _count_traversals(levels: np.ndarray) -> int:
    """Return how often one channel's `levels` pass from one side of their interquartile range to the other."""
    levels = levels[~np.isnan(levels)]
    if not len(levels):
        return 0
    low, high = np.quantile(levels, [0.25, 0.75])
    return np.count_nonzero(np.diff(levels[(levels <= low) | (levels > high)] > high))


@dataclass(frozen=True)
class LevelRange:
    """The range of each channel's moving means in the normal data."""

    bounds: np.ndarray  # (2, lengths, channels)
    margins: np.ndarray  # infinite for a channel whose level is expected to leave the range

    @classmethod
    def fit(cls, batches: list[SignalBatch], has_trend: np.ndarray) -> Self:
        bounds = _compute_level_bounds(batches)
        levels = concatenate_by_channel([_compute_levels(batch, min(RANGE_LENGTHS)) for batch in batches])
        traversal_counts = np.maximum(list(map(_count_traversals, levels)), 1)
        fractions = np.maximum(_RANGE_MARGIN, _SINGLE_TRAVERSAL_MARGIN / traversal_counts)
        return cls(bounds, np.where(has_trend, np.inf, fractions * (bounds[1, 0] - bounds[0, 0]) + _MIN_RANGE_MARGIN))

    def include_batch(self, batch: SignalBatch) -> Self:
        """Return a copy that includes the sustained levels of `batch`. A spike or a pulse does not extend a range."""
        bounds = self.bounds.copy()
        for index, (length, duration) in enumerate(zip(RANGE_LENGTHS, _SUSTAINED_STEPS, strict=True)):
            levels = _compute_levels(batch, length)
            bounds[0, index] = np.fmin(bounds[0, index], -_find_sustained_maxima(-levels, duration))
            bounds[1, index] = np.fmax(bounds[1, index], _find_sustained_maxima(levels, duration))
        return replace(self, bounds=bounds)

    def compute_excess(self, batch: SignalBatch) -> np.ndarray:
        """Return each level's `(lengths, segments, channels, time)` distance outside its range, in margins."""
        levels = np.stack([_compute_levels(batch, length) for length in RANGE_LENGTHS])
        low, high = self.bounds[:, :, None, :, None]
        return np.maximum(low - levels, levels - high) / self.margins[:, None].astype(np.float32)


def extract_windows(view: View, batch: SignalBatch, channel: int, starts: np.ndarray, device: str) -> np.ndarray:
    """Return `(segments, windows, features)`. The context is appended, so that windows match within their mode."""
    windows = view(batch.values[:, channel], starts, channel, device)
    if batch.context is None:
        return windows
    return np.concat([windows, _CONTEXT_GAIN * batch.context[:, :, starts + view.length // 2].mT], axis=2)


def compute_window_starts(view: View, n_steps: int) -> np.ndarray:
    """Return a start every `view.stride` steps, plus the start of the window that ends at the last step."""
    last_start = n_steps - view.length
    return np.append(np.arange(0, last_start, view.stride), last_start) if last_start >= 0 else np.arange(0)


def find_invalid_windows(view: View, batch: SignalBatch, channel: int, starts: np.ndarray) -> np.ndarray:
    """Return a `(segments, windows)` mask of the windows that gaps or the segment's edges invalidate."""
    midpoints = starts + view.length // 2
    is_invalid = _dilate_mask(batch.in_long_gap[:, channel], view.length + 2 * view.margin)[:, midpoints]
    missing = batch.missing[:, channel]
    if isinstance(view, RoughnessView) and missing.any():  # interpolated gaps are smoother than any real signal
        is_invalid |= (
            compute_moving_mean(missing.astype(np.float32), view.length)[:, midpoints] > _MAX_INTERPOLATED_FRACTION
        )
    if isinstance(view, PatternView):
        is_near_edge = (starts < view.margin) | (starts + view.length + view.margin > missing.shape[1])
        is_invalid |= is_near_edge != view.includes_boundaries
    return is_invalid


def _compute_window_mean(distances: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """Reduce `(segments, windows)` to `(segments, time)` by the mean over the windows that cover each step."""
    edges = np.sort(np.concat([starts, starts + length]))  # between two edges, the same windows cover every step
    started_counts = np.searchsorted(starts, edges[:-1], side="right")
    ended_counts = np.searchsorted(starts + length, edges[:-1], side="right")
    is_defined = ~np.isnan(distances)
    summands = np.stack([np.where(is_defined, distances, 0), is_defined])
    totals = np.cumulative_sum(summands, axis=-1, dtype=np.float64, include_initial=True)
    sums, counts = totals[..., started_counts] - totals[..., ended_counts]
    means = sums / np.where(counts > 0, counts, np.nan)
    return np.repeat(means.astype(np.float32), np.diff(edges), axis=1)


def _compute_window_min(distances: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """Reduce `(segments, windows)` to `(segments, time)` by the minimum over the windows that cover each step."""
    at_starts = np.full((len(distances), starts[-1] + length), np.inf, dtype=np.float32)
    at_starts[:, starts] = np.where(np.isnan(distances), np.inf, distances)
    origin = (length - 1) // 2
    minima = scipy.ndimage.minimum_filter1d(at_starts, length, mode="constant", cval=np.inf, origin=origin)
    if (
        length > _MAX_LOCALIZED_LENGTH_AT_EDGES
    ):  # Near an edge, all covering windows extend far to one side, so they cannot localize the anomaly.
        minima[:, :length] = minima[:, -length:] = np.inf
    return np.where(np.isinf(minima), np.nan, minima)


@dataclass(frozen=True)
class NoveltyMeasure:
    """The distance from the windows around a step to their nearest reference windows, in one view."""

    view: View
    neighbours: tuple[NearestNeighbors | None, ...]  # per channel; None if it had no valid training window

    @property
    def length(self) -> int:
        return self.view.length

    @property
    def receptive_field(self) -> int:
        return self.view.length + self.view.margin

    def compute_distances(
        self, batch: SignalBatch, device: str, localize: bool = False, held_out: tuple | None = None
    ) -> np.ndarray:
        """`held_out` holds the locations of the batch's windows and of each channel's reference windows."""
        distances = np.full((1 + localize, *batch.values.shape), np.nan, dtype=np.float32)
        starts = compute_window_starts(self.view, batch.values.shape[2])
        for channel, neighbours in enumerate(self.neighbours):
            if neighbours is None or not len(starts):
                continue
            windows = extract_windows(self.view, batch, channel, starts, device)
            locations = held_out and (held_out[0], held_out[1][channel])
            window_distances = neighbours.compute_distances(windows.reshape(-1, windows.shape[2]), locations).reshape(
                -1, len(starts)
            )
            window_distances[find_invalid_windows(self.view, batch, channel, starts)] = np.nan
            distances[0, :, channel] = _compute_window_mean(window_distances, starts, self.length)
            if localize:
                distances[1, :, channel] = _compute_window_min(window_distances, starts, self.length)
        return distances


Measure = SpikeMeasure | LevelMeasure | NoveltyMeasure
