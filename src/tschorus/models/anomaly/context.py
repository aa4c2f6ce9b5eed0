"""Operating modes: the level and amplitude of each scored channel as a function of the context channels."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy

from tschorus.data.cases import interpolate_missing_in_place
from tschorus.features.sliding_windows import compute_moving_mean

SMOOTHING_STEPS = 16
# A context is known within this fraction of each channel's training range, plus a multiple of its noise.
_RANGE_TOLERANCE = 0.08
_NOISE_TOLERANCE = 3
_MIN_TOLERANCE = 1e-3  # for a constant channel, as a fraction of its value
_MAX_MODES = 256
_MAX_FITTED_STEPS = 1 << 15
_MIN_MODE_STEPS = 2 * SMOOTHING_STEPS  # a context that is only passed through in a switch is no mode
_MODE_RADIUS = 0.5  # in units of the tolerance, like the bandwidth
_BANDWIDTH = 0.5
_MIN_STD = 0.02  # in units of a channel's overall standard deviation
_MAD_TO_STD = 1.4826
_BATCH_STEPS = 1 << 12


def _smooth_context(values: np.ndarray, max_gap: int) -> np.ndarray:
    """Return the moving mean of `(segments, channels, time)` values, with NaN in gaps longer than `max_gap`."""
    filled = values.copy()
    missing = np.isnan(values)
    interpolate_missing_in_place(filled.reshape(-1, values.shape[2]))
    in_long_gap = scipy.ndimage.binary_opening(missing, np.ones((1, 1, max_gap + 1))) | missing.all(2, keepdims=True)
    return np.where(in_long_gap, np.nan, compute_moving_mean(np.nan_to_num(filled), SMOOTHING_STEPS))


def _flatten_steps(values: np.ndarray) -> np.ndarray:
    """Reshape `(segments, channels, time)` to `(steps, channels)`."""
    return values.mT.reshape(-1, values.shape[1])


def _select_centres(points: np.ndarray, max_count: int) -> np.ndarray:
    """Return centres that cover the `(steps, channels)` points, by farthest-point sampling among the dense ones."""
    distances = scipy.spatial.KDTree(points).query(points, [min(_MIN_MODE_STEPS, len(points))], p=np.inf)[0][:, 0]
    candidates = points[distances <= max(_MODE_RADIUS, distances.min())]
    centres: list[np.ndarray] = []
    distances = np.full(len(candidates), np.inf)
    while len(centres) < max_count and distances.max() > _MODE_RADIUS:
        centres.append(candidates[distances.argmax()])
        distances = np.minimum(distances, np.abs(candidates - centres[-1]).max(axis=1))
    return np.array(centres).reshape(-1, points.shape[1])


@dataclass(frozen=True)
class OperatingModes:
    """A linear trend in the context, and a kernel regression of the residual's mean and standard deviation.

    All values are scaled by `SignalScale`. Contexts are measured in units of `tolerances`.
    """

    channels: np.ndarray  # the indices of the context channels
    tolerances: np.ndarray
    slopes: np.ndarray  # (context channels, all channels)
    centres: np.ndarray  # (modes, context channels)
    means: np.ndarray  # (modes, all channels)
    log_stds: np.ndarray

    @classmethod
    def fit(cls, samples: list[np.ndarray], channels: np.ndarray, max_gap: int) -> Self | None:
        """Fit to `(segments, channels, time)` arrays. Return None if no step has a complete context."""
        n_channels = samples[0].shape[1]
        empty = np.empty((0, n_channels))
        modes = cls(
            channels, np.ones(len(channels)), np.zeros((len(channels), n_channels)), empty[:, channels], empty, empty
        )
        context, values = modes._sample_steps(samples, max_gap)
        if not len(context):
            return None
        low, high = np.quantile(context, [0.002, 0.998], axis=0)
        noise = _MAD_TO_STD * np.median(np.abs(np.nan_to_num(values[:, channels] - context)), axis=0)
        tolerances = _RANGE_TOLERANCE * (high - low) + _NOISE_TOLERANCE * noise + _MIN_TOLERANCE
        centred = (context - context.mean(axis=0)) / tolerances
        # The penalty leaves the slope near 0 for a context that varies by less than its tolerance.
        gram = centred.T @ centred + 0.1 * len(centred) * np.eye(len(channels))
        slopes = np.linalg.solve(gram, centred.T @ np.nan_to_num(values))
        return replace(modes, tolerances=tolerances, slopes=slopes).add_modes(samples, max_gap)

    def _sample_steps(self, samples: list[np.ndarray], max_gap: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the context and the values of evenly spaced steps that have a context."""
        context = np.concat([_flatten_steps(self._compute_context(sample, max_gap)) for sample in samples])
        rows = np.flatnonzero(~np.isnan(context).any(axis=1))
        rows = rows[:: len(rows) // _MAX_FITTED_STEPS // 2 * 2 + 1]
        return context[rows], np.concat(list(map(_flatten_steps, samples)))[rows]

    def _compute_context(self, values: np.ndarray, max_gap: int) -> np.ndarray:
        return _smooth_context(values[:, self.channels], max_gap) / self.tolerances[:, None]

    def _measure_distances(self, context: np.ndarray, centres: np.ndarray) -> np.ndarray:
        return scipy.spatial.distance.cdist(context, centres, "chebyshev")

    def add_modes(self, samples: list[np.ndarray], max_gap: int) -> Self:
        """Return a copy that also knows the contexts in `samples`. The known modes do not change."""
        context, values = self._sample_steps(samples, max_gap)
        is_new = self._measure_distances(context, self.centres).min(axis=1, initial=np.inf) > 1
        if not is_new.any():
            return self
        context = context[is_new]
        residuals = values[is_new] - context @ self.slopes
        centres = _select_centres(context, _MAX_MODES)
        means, stds = [], []
        for distances in self._measure_distances(centres, context):
            members = np.ma.masked_invalid(residuals[distances <= _MODE_RADIUS])
            means.append(members.mean(axis=0).filled(0))
            stds.append(members.std(axis=0).filled(1))
        return replace(
            self,
            centres=np.vstack([self.centres, centres]),
            means=np.vstack([self.means, means]),
            log_stds=np.vstack([self.log_stds, np.log(np.array(stds) + _MIN_STD)]),
        )

    def normalize(self, values: np.ndarray, max_gap: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the standardized values, the context, and each context channel's distance from the nearest mode.

        The values are NaN in the context channels, and in all channels where the context is missing or unseen.
        """
        context = self._compute_context(values, max_gap)
        points, steps = np.nan_to_num(_flatten_steps(context)), _flatten_steps(values)
        normalized, offsets = np.empty_like(steps), np.empty_like(points)
        for start in range(0, len(points), _BATCH_STEPS):
            rows = slice(start, start + _BATCH_STEPS)
            distances = self._measure_distances(points[rows], self.centres)
            weights = scipy.special.softmax(-((distances / _BANDWIDTH) ** 2), axis=1)
            expected = points[rows] @ self.slopes + weights @ self.means
            normalized[rows] = (steps[rows] - expected) / np.exp(weights @ self.log_stds)
            offsets[rows] = np.abs(points[rows] - self.centres[distances.argmin(axis=1)])
        normalized, offsets = (array.reshape(len(values), -1, array.shape[1]).mT for array in (normalized, offsets))
        offsets = np.where(np.isnan(context).any(axis=1, keepdims=True), np.nan, offsets)
        is_undefined = ~(offsets <= 1).all(axis=1, keepdims=True)
        if is_undefined.any():  # the moving mean of the context lags a switch
            is_undefined = scipy.ndimage.maximum_filter1d(is_undefined, SMOOTHING_STEPS + 1)
        normalized = np.where(is_undefined, np.nan, normalized)
        normalized[:, self.channels] = np.nan
        return np.ascontiguousarray(normalized), np.nan_to_num(context).astype(np.float32), offsets
