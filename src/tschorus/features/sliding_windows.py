"""Views: feature extractors for sliding windows, used in anomaly detection.

A view maps the standardized `(series, time)` values of one channel, and the start index of each window, to
`(series, windows, features)`. It depends on at most `margin` steps on either side of a window.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy
from numpy.lib.stride_tricks import sliding_window_view

from tschorus._utils.arrays import compute_differences
from tschorus.features.batching import get_batch_steps
from tschorus.features.pooling import BATCH_STEPS
from tschorus.networks.engine.runtime import run_forward
from tschorus.networks.pyramid import Pyramid


def compute_moving_mean(series: np.ndarray, length: int) -> np.ndarray:
    """Return the centred moving average of `length` steps, with reflection at the ends."""
    return scipy.ndimage.uniform_filter1d(series, length) if length > 1 else series


def compute_window_means(series: np.ndarray, length: int) -> np.ndarray:
    """Return the mean of each complete window of `length` steps, indexed by its start."""
    return compute_moving_mean(series, length)[..., length // 2 : series.shape[-1] - (length - 1) // 2]


@dataclass(frozen=True)
class OutlineView:
    """The downsampled values of a window, minus their mean."""

    length: int
    stride: int
    points: int  # a longer window is averaged down to this many
    margin = 0

    def __call__(self, series: np.ndarray, starts: np.ndarray, channel: int, device: str) -> np.ndarray:
        pool_size = max(self.length // self.points, 1)
        windows = sliding_window_view(compute_window_means(series, pool_size), self.length - pool_size + 1, axis=-1)
        outlines = windows[..., ::pool_size][:, starts]
        return (outlines - outlines.mean(axis=-1, keepdims=True)) / outlines.shape[-1] ** 0.5


def _compute_curvature(series: np.ndarray, scale: int) -> np.ndarray:
    """Return the absolute difference between each mean of `scale` steps and the average of the two adjacent means."""
    means = compute_window_means(series, scale)
    curvature = np.abs(means[..., scale:-scale] - (means[..., : -2 * scale] + means[..., 2 * scale :]) / 2)
    n_missing = series.shape[-1] - curvature.shape[-1]
    return np.pad(
        curvature, [(0, 0)] * (series.ndim - 1) + [(n_missing // 2, n_missing - n_missing // 2)], mode="reflect"
    )


@dataclass(frozen=True)
class RoughnessView:
    """The mean curvature of each half window at several scales. It is logarithmic, to detect low values too."""

    length: int
    stride: int
    scales: tuple[int, ...]
    floors: np.ndarray  # (channels, scales)

    @classmethod
    def fit(cls, length: int, stride: int, samples: list[np.ndarray]) -> Self:
        """Fit to `samples` of shape `(cases, channels, time)`, each with at least `length` steps."""
        scales = tuple(scale for scale in (1, 2, 4, 8) if 4 * scale <= length)
        mean_curvatures = [
            np.hstack([_compute_curvature(sample, scale).mean(axis=-1).T for sample in samples]) for scale in scales
        ]
        return cls(length, stride, scales, 0.1 * np.median(mean_curvatures, axis=-1).T + 1e-3)

    @property
    def margin(self) -> int:
        return 2 * max(self.scales)

    def __call__(self, series: np.ndarray, starts: np.ndarray, channel: int, device: str) -> np.ndarray:
        half = self.length // 2
        curvatures = np.stack(
            [compute_window_means(_compute_curvature(series, scale), half) for scale in self.scales], axis=-1
        )
        halves = np.stack([curvatures[:, starts], curvatures[:, starts + half]], axis=-2)
        return np.log(np.maximum(halves, 0) + self.floors[channel]).reshape(len(series), len(starts), -1)


def _prepare_pyramid_inputs(series: np.ndarray, length: int) -> np.ndarray:
    """Stack the high-pass filtered series and its first and second differences along a new last axis."""
    high_passed = series - compute_moving_mean(series, length + 1)
    first = compute_differences(high_passed)
    second = compute_differences(first) * (np.arange(series.shape[-1]) >= 2)
    return np.stack([high_passed, first, second], axis=-1)


@dataclass(frozen=True)
class PatternView:
    """The maxima and means of the pyramid's detectors in each window.

    The series is encoded once for all windows, so inputs are scaled with training statistics, not per window.
    """

    length: int  # a power of two
    stride: int
    pyramid: Pyramid
    levels: int
    detector_stride: int
    input_scales: np.ndarray  # (channels, inputs)
    # Padding changes the activations near the ends of a series, so only windows of one type are compared: boundary
    # windows if the training series were too short to have many interior windows, and otherwise interior windows.
    includes_boundaries: bool

    @classmethod
    def fit(cls, length: int, stride: int, samples: list[np.ndarray], median_length: int, pyramid: Pyramid) -> Self:
        powers = [np.mean(_prepare_pyramid_inputs(sample, length) ** 2, axis=2) for sample in samples]
        input_scales = 2 * np.sqrt(np.median(np.concat(powers), axis=0)) + 0.01
        levels = min(4, pyramid.config.n_levels)
        detector_stride = max(1, sum(pyramid.config.detectors[:levels]) // 112)
        view = cls(
            length, stride, pyramid, levels, detector_stride, input_scales.astype(np.float32), includes_boundaries=False
        )
        return replace(view, includes_boundaries=median_length < length + 3 * view.margin)

    @property
    def _cell_length(self) -> int:
        return 2 ** (self.levels - 1)

    @property
    def _receptive_radius(self) -> int:
        """The receptive radius of the last level's detectors in steps, a multiple of the cell length."""
        blocks = self.pyramid.config.blocks_per_level
        return blocks * (blocks + 1) * self._cell_length

    @property
    def margin(self) -> int:
        return self.length // 2 + self._receptive_radius + self._cell_length

    def _compute_cell_pools(self, series: np.ndarray, channel: int, device: str) -> np.ndarray:
        """Return the maxima and means as one `(2, series, cells, detectors)` array."""
        inputs = 2 * np.asinh(_prepare_pyramid_inputs(series, self.length) / self.input_scales[channel])
        n_steps = series.shape[1] // self._cell_length * self._cell_length
        inputs = np.pad(inputs, [(0, 0), (self._receptive_radius, self._receptive_radius), (0, 0)], mode="reflect")
        batch_steps = get_batch_steps(device, BATCH_STEPS)
        n_margin_cells = self._receptive_radius // self._cell_length
        chunks = []
        for start in range(0, n_steps, batch_steps):
            chunk = inputs[:, start : min(start + batch_steps, n_steps) + 2 * self._receptive_radius]
            batches = np.array_split(chunk, -(-len(chunk) // max(1, batch_steps // chunk.shape[1])))
            pools = [
                run_forward(
                    self.pyramid.compute_cell_pools,
                    batch,
                    device=device,
                    levels=self.levels,
                    detector_stride=self.detector_stride,
                )
                for batch in batches
            ]
            cells = np.concat(pools, axis=1).reshape(2, len(series), chunk.shape[1] // self._cell_length, -1)
            chunks.append(cells[:, :, n_margin_cells:-n_margin_cells])
        return np.concat(chunks, axis=2)

    def __call__(self, series: np.ndarray, starts: np.ndarray, channel: int, device: str) -> np.ndarray:
        maxima, means = self._compute_cell_pools(series, channel, device)
        pool_size = 1
        while pool_size * self._cell_length < self.length:  # each iteration doubles the number of cells per row
            maxima = np.maximum(maxima[:, :-pool_size], maxima[:, pool_size:])
            means = (means[:, :-pool_size] + means[:, pool_size:]) / 2
            pool_size *= 2
        cells = starts // self._cell_length
        return np.sqrt(np.concat([maxima[:, cells], means[:, cells]], axis=-1) + self.pyramid.config.pool_offset)


View = OutlineView | RoughnessView | PatternView
