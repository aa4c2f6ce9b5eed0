"""Heads for anomaly detection: robust linear residuals, nearest-neighbor distances and score thresholds."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

_N_REWEIGHTING_ITERATIONS = 3
# Errors up to this multiple of the median error have weight 1.
_INLIER_ERROR_FACTOR = 3
_EPSILON = 1e-6

_PAIR_BATCH_SIZE = 1 << 17  # a batch of distances fits in the CPU cache
# References whose squared nearest-neighbor distance exceeds this quantile are penalized.
_INLIER_QUANTILE = 0.8
_PENALTY_FACTOR = 2
_NORMALIZED_PENALTY_FACTOR = 0.5
# Density normalization compares each reference's nearest-neighbor distance with the median plus this floor.
_DISTANCE_FLOOR = 0.02
_MAX_RELATIVE_DISTANCE = 4

# An empirical quantile is used only if this many independent scores exceed it.
_MIN_TAIL_SCORES = 8
_MAX_TAIL_FRACTION = 0.3
_MARGIN_STANDARD_ERRORS = 1.5
# The outlier fence is this multiple of (80th percentile - median) above the median.
_FENCE_FACTOR = 16


def _compute_robust_weights(errors: np.ndarray) -> np.ndarray:
    inlier_limit = _INLIER_ERROR_FACTOR * np.median(errors) + _EPSILON
    return (inlier_limit / np.maximum(errors, inlier_limit)) ** 2


def fit_interpolation_residual_kernel(windows: np.ndarray) -> np.ndarray:
    """Return weights that map an odd-length window to the residual of predicting its middle step from the others.

    The fit is iteratively reweighted against outliers. The weights sum to 0, so the residual is invariant to level.
    """
    middle = windows.shape[1] // 2
    context = np.delete(windows, middle, axis=1).astype(np.float64)
    level = context.mean(axis=1)
    inputs = context - level[:, None]
    targets = windows[:, middle] - level
    # A high-leverage input would be fitted exactly and have no residual, so large inputs start with low weights.
    weights = _compute_robust_weights(np.abs(inputs).max(axis=1) / _INLIER_ERROR_FACTOR)
    for _ in range(_N_REWEIGHTING_ITERATIONS):
        weighted = inputs.T * weights
        gram = weighted @ inputs
        penalty = 1e-3 * gram.diagonal().mean() + _EPSILON
        coefficients = np.linalg.solve(gram + penalty * np.eye(len(gram)), weighted @ targets)
        weights = np.minimum(weights, _compute_robust_weights(np.abs(targets - inputs @ coefficients)))
    predictor = coefficients + (1 - coefficients.sum()) / len(coefficients)
    return np.insert(-predictor, middle, 1)


def fit_channel_residual_matrix(steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the robust mean of `(steps, channels)`, and the matrix of each channel's residual given the others."""
    weights = _compute_robust_weights(np.linalg.norm(steps - np.median(steps, axis=0), axis=1))
    mean = np.average(steps, axis=0, weights=weights)
    covariance = np.cov(steps.T, aweights=weights, ddof=0)
    precision = np.linalg.inv(covariance + 0.01 * np.eye(len(covariance)))
    return mean, precision / precision.diagonal()[:, None]


@dataclass(frozen=True)
class WindowLocations:
    """The locations of windows in the training data."""

    starts: np.ndarray  # on one time axis for all recordings
    blocks: np.ndarray  # each window's cross-validation block
    length: int

    def __getitem__(self, rows: np.ndarray | slice) -> WindowLocations:
        return WindowLocations(self.starts[rows], self.blocks[rows], self.length)

    def find_dependent_pairs(self, others: WindowLocations) -> np.ndarray:
        """Return a `(windows, others)` mask of the pairs that overlap or are in the same block."""
        starts = self.starts[:, None]
        overlaps = (others.starts > starts - self.length) & (others.starts < starts + self.length)
        return overlaps | (self.blocks[:, None] == others.blocks)


@dataclass(frozen=True)
class NearestNeighbors:
    """Distances to the nearest reference window. An isolated reference may be an anomaly, so it is penalized."""

    mean: np.ndarray
    gain: np.ndarray
    references: np.ndarray  # (reference - mean) * gain
    penalties: np.ndarray  # added to the squared distance from each reference
    distance_gains: np.ndarray | None = None  # multiply the distance from each reference

    @classmethod
    def fit(
        cls, windows: np.ndarray, locations: WindowLocations, standardize: bool, normalize_density: bool = False
    ) -> Self:
        """With `normalize_density`, a distance counts less where the references are sparse."""
        mean = windows.mean(axis=0)
        gain = np.ones_like(mean)
        if standardize:
            variances = windows.var(axis=0)
            gain = 1 / np.sqrt((variances + variances.mean() + 1e-4) * len(variances))
        references = ((windows - mean) * gain).astype(np.float32)
        unpenalized = cls(mean, gain, references, np.zeros(len(windows), dtype=np.float32))
        # A rare normal state may occur in one block only, so only overlapping windows are excluded here.
        unblocked = WindowLocations(locations.starts, np.arange(len(windows)), locations.length)
        squared_distances = np.nan_to_num(unpenalized.compute_distances(windows, (unblocked, unblocked))) ** 2
        excess = np.maximum(squared_distances - np.quantile(squared_distances, _INLIER_QUANTILE), 0)
        if not normalize_density:
            return cls(mean, gain, references, (_PENALTY_FACTOR * excess).astype(np.float32))
        distances = np.sqrt(squared_distances)
        relative_distances = np.minimum(distances / (np.median(distances) + _DISTANCE_FLOOR), _MAX_RELATIVE_DISTANCE)
        penalties, distance_gains = _NORMALIZED_PENALTY_FACTOR * excess, 2 / (1 + relative_distances)
        return cls(mean, gain, references, penalties.astype(np.float32), distance_gains.astype(np.float32))

    @cached_property
    def _distance_matrix(self) -> np.ndarray:
        """Maps `[window, 1]` to its penalized squared distances minus the window's squared norm."""
        offsets = np.sum(self.references**2, axis=1) + self.penalties
        return np.vstack([-2 * self.references.T, offsets])

    def compute_distances(
        self, windows: np.ndarray, held_out: tuple[WindowLocations, WindowLocations] | None = None
    ) -> np.ndarray:
        """Return the penalized distance from each of `(windows, features)` to its nearest reference.

        `held_out` holds the locations of the windows and of the references. Dependent pairs are then excluded, and
        a window with no remaining reference gets NaN.
        """
        rows = np.ones((len(windows), len(self._distance_matrix)), dtype=np.float32)
        rows[:, :-1] = (windows - self.mean) * self.gain
        nearest = np.empty(len(rows), dtype=int)
        has_reference = np.ones(len(rows), dtype=bool)
        batch_size = max(64, _PAIR_BATCH_SIZE // len(self.references))
        for start in range(0, len(rows), batch_size):
            batch = slice(start, start + batch_size)
            costs = rows[batch] @ self._distance_matrix
            if held_out:
                is_dependent = held_out[0][batch].find_dependent_pairs(held_out[1])
                np.copyto(costs, np.inf, where=is_dependent)
                has_reference[batch] = ~is_dependent.all(axis=1)
            nearest[batch] = costs.argmin(axis=1)
        # The product above loses precision by cancellation, so the nearest distance is recomputed directly.
        differences = rows[:, :-1] - self.references[nearest]
        squared_distances = np.einsum("ij,ij->i", differences, differences) + self.penalties[nearest]
        gains = 1 if self.distance_gains is None else self.distance_gains[nearest]
        return np.where(has_reference, gains * np.sqrt(squared_distances), np.nan)


def _fit_tail(scores: np.ndarray, fraction: float) -> tuple[float, float]:
    """Return the `1 - fraction` quantile of `scores`, and their mean excess over it."""
    start = np.quantile(scores, 1 - fraction)
    excesses = scores[scores > start] - start
    return start, excesses.mean() if len(excesses) else 0.0


def estimate_threshold(scores: np.ndarray, rate: float, n_independent: float) -> float:
    """Return the threshold that normal scores exceed with probability `rate`, from held-out `scores`.

    If `n_independent` is too small for the empirical quantile, an exponential tail is extrapolated. A margin for
    sampling error is added, which decreases with `n_independent`.
    """
    tail_fraction = max(rate, min(_MIN_TAIL_SCORES / n_independent, _MAX_TAIL_FRACTION))
    start, scale = _fit_tail(scores, tail_fraction)
    standard_error = _fit_tail(scores, _MAX_TAIL_FRACTION)[1] / np.sqrt(_MAX_TAIL_FRACTION * n_independent)
    return float(start + scale * np.log(tail_fraction / rate) + _MARGIN_STANDARD_ERRORS * standard_error)


def compute_outlier_fence(scores: np.ndarray, min_spread: float) -> float:
    """Return the score above which a training value is treated as contamination of the normal data."""
    median, upper_quantile = np.quantile(scores, [0.5, 0.8])
    return float(median + _FENCE_FACTOR * (upper_quantile - median + min_spread))
