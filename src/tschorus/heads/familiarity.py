"""Novelty scores of cases relative to the training set, their p-values, and the resulting shrinkage."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tschorus._utils.arrays import Array
from tschorus.heads.kernels import compute_squared_distances
from tschorus.heads.quantization import quantize_to_integers, quantize_to_palette

_MAX_NEIGHBORS = 3
_N_FOLDS = 6
_MAX_OUT_OF_RANGE_FAMILIARITY = 1e-4
# Each novelty score is divided by this quantile of its held-out values.
_SCALE_QUANTILE = 0.98
# In standard deviations. Added to each range, so that one that is narrow by chance does not flag every new case.
_RANGE_MARGIN = 0.25
# Two unrelated cases are about 1 apart. Below these distances a case is classified reliably, even if the held-out
# distances were smaller. Those are smallest when no groups or recordings can be held out.
_INLIER_DISTANCE_WITH_GROUPS = 0.5
_INLIER_DISTANCE = 0.8


def shrink_to_priors(probabilities: Array, class_priors: np.ndarray, shrinkage: Array) -> Array:
    """Interpolate `probabilities` toward `class_priors` by `shrinkage`, limited so that the argmax is unchanged."""
    margins = np.max(probabilities, axis=1, keepdims=True) - probabilities
    prior_margins = class_priors - np.max(np.where(margins > 0, 0.0, class_priors), axis=1, keepdims=True)
    limits = np.where(prior_margins > 0, 0.95 * margins / (margins + np.abs(prior_margins) + 1e-12), 1.0)
    limited_shrinkage = np.minimum(shrinkage, np.min(limits, axis=1, keepdims=True))
    return probabilities + limited_shrinkage * (class_priors - probabilities)


def _compute_descriptor_distances(similarities: Array, n_neighbors: int) -> Array:
    """Return -log of the mean of the `n_neighbors` highest `(cases, training cases)` similarities, all in [0, 1]."""
    nearest = np.sort(similarities, axis=-1)[:, -n_neighbors:]
    return -np.log(np.mean(nearest, axis=-1) + 1e-12)


def _compute_neighbor_distances(squared_distances: Array, n_neighbors: int) -> Array:
    return np.mean(np.sqrt(np.sort(squared_distances, axis=-1)[:, :n_neighbors]), axis=-1)


def _compute_trimmed_range(statistics: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's minimum and maximum after trimming 1% of the rows at each end."""
    ordered = np.sort(statistics, axis=0)
    n_trimmed = len(ordered) // 100
    return ordered[n_trimmed], ordered[-1 - n_trimmed]


def _compute_range_scores(statistics: Array, lower_bounds: np.ndarray, upper_bounds: np.ndarray) -> Array:
    """Return each case's maximum distance from a range's midpoint, scaled to about 1 at the bounds."""
    half_widths = (upper_bounds - lower_bounds) / 2 + _RANGE_MARGIN
    return np.max(np.abs(statistics - (upper_bounds + lower_bounds) / 2) / half_widths, axis=-1)


def apply_ramp(values: Array, start: float, end: float) -> Array:
    return np.clip((values - start) / (end - start), 0, 1)


@dataclass(frozen=True)
class Familiarity:
    """Computes three novelty scores, each about 1 at the upper end of its held-out distribution.

    The first is the distance in the discriminative descriptors, which detects an unseen class. The other two detect
    sensor faults: one channel statistic outside its range, and the distance in all channel statistics.
    """

    statistics: np.ndarray  # the training cases' standardized channel statistics
    lower_bounds: np.ndarray
    upper_bounds: np.ndarray
    n_neighbors: int
    novelty_scales: np.ndarray  # (3,)
    held_out_scores: np.ndarray  # each training case's maximum novelty score, sorted
    class_priors: np.ndarray
    # Shrinkage rises from 0 to `max_shrinkage` over these ranges of the first score and of the fault scores.
    distance_range: tuple[float, float]
    fault_range: tuple[float, float] = (4.0, 8.0)
    max_shrinkage: float = 0.8
    # Slight novelty rarely changes the class. As any score nears its threshold, the top probability is capped.
    confidence_cap_thresholds: tuple[float, float, float] = (2.0, 1.05, 1.05)
    confidence_cap: float = 0.88

    @classmethod
    def fit(
        cls, similarities: np.ndarray, statistics: np.ndarray, cv_groups: np.ndarray, class_priors: np.ndarray
    ) -> Self:
        """Each training case is scored with its group held out, so that an unseen group is not novel by itself."""
        _, groups, sizes = np.unique(cv_groups, return_inverse=True, return_counts=True)
        has_groups = 1 < len(sizes) < len(groups)
        groups = groups if has_groups else np.arange(len(groups))
        n_neighbors = int(np.clip(len(groups) - np.bincount(groups).max(), 1, _MAX_NEIGHBORS))
        is_other_group = groups[:, None] != groups

        range_scores = np.empty(len(groups))
        folds = groups % _N_FOLDS
        for fold in np.unique(folds):
            bounds = _compute_trimmed_range(statistics[folds != fold])
            range_scores[folds == fold] = _compute_range_scores(statistics[folds == fold], *bounds)
        descriptor_distances = _compute_descriptor_distances(similarities * is_other_group, n_neighbors)
        squared_distances = np.where(is_other_group, compute_squared_distances(statistics, statistics), np.inf)
        statistic_distances = _compute_neighbor_distances(squared_distances, n_neighbors)
        scores = np.column_stack([descriptor_distances, range_scores, statistic_distances])
        scales = np.maximum(np.quantile(scores, _SCALE_QUANTILE, axis=0), [0.01, 1, _RANGE_MARGIN])

        inlier_limit = max(1, (_INLIER_DISTANCE_WITH_GROUPS if has_groups else _INLIER_DISTANCE) / float(scales[0]))
        distance_range = 0.85 * inlier_limit, 1.45 * inlier_limit
        held_out_scores = np.sort((scores / scales).max(axis=1))
        bounds = _compute_trimmed_range(statistics)
        return cls(statistics, *bounds, n_neighbors, scales, held_out_scores, class_priors, distance_range)

    def quantize(self) -> Self:
        """Return a copy whose arrays with one row per training case take 4 or 16 bits per value on a device."""
        return replace(
            self,
            statistics=quantize_to_palette(self.statistics),
            held_out_scores=quantize_to_integers(self.held_out_scores),
        )

    def add_cases(self, statistics: np.ndarray) -> Self:
        """Return a copy whose reference set includes the cases with these `statistics`."""
        lower_bounds, upper_bounds = _compute_trimmed_range(statistics)
        return replace(
            self,
            statistics=np.vstack([self.statistics, statistics]),
            lower_bounds=np.minimum(self.lower_bounds, lower_bounds),
            upper_bounds=np.maximum(self.upper_bounds, upper_bounds),
        )

    def compute_novelty_scores(self, similarities: Array, statistics: Array) -> Array:
        """Return the `(cases, 3)` novelty scores."""
        statistics = statistics.astype(np.float64)  # float32 rounding would depend on the batch size
        descriptor_distances = _compute_descriptor_distances(similarities, self.n_neighbors)
        range_scores = _compute_range_scores(statistics, self.lower_bounds, self.upper_bounds)
        squared_distances = compute_squared_distances(statistics, self.statistics.astype(np.float64))
        statistic_distances = _compute_neighbor_distances(squared_distances, self.n_neighbors)
        return np.stack([descriptor_distances, range_scores, statistic_distances], axis=1) / self.novelty_scales

    def compute_p_values(self, novelty_scores: Array) -> Array:
        """Return the fraction of held-out scores that are at least each case's maximum novelty score.

        A case above all of them gets a small positive value that decreases with distance, so it can still be ranked.
        """
        count = len(self.held_out_scores)
        p_values = (count - np.searchsorted(self.held_out_scores, np.max(novelty_scores, axis=1))) / count
        return np.where(p_values > 0, p_values, _MAX_OUT_OF_RANGE_FAMILIARITY * np.exp(-novelty_scores[:, 0]))

    def shrink_probabilities(self, probabilities: Array, novelty_scores: Array, class_weights: np.ndarray) -> Array:
        """Shrink `probabilities` toward the weighted class priors, increasingly with `novelty_scores`."""
        priors = self.class_priors * class_weights / (self.class_priors @ class_weights)
        top_probability = np.max(probabilities, axis=1, keepdims=True)
        top_prior = np.max(np.where(probabilities < top_probability, 0.0, priors), axis=1, keepdims=True)

        fault_score = np.max(novelty_scores[:, 1:], axis=1, keepdims=True)
        outlier_weight = np.maximum(
            apply_ramp(novelty_scores[:, :1], *self.distance_range), apply_ramp(fault_score, *self.fault_range)
        )
        threshold_ratio = np.max(novelty_scores / np.array(self.confidence_cap_thresholds), axis=1, keepdims=True)
        cap_shrinkage = (top_probability - self.confidence_cap) / np.maximum(top_probability - top_prior, 0.01)
        shrinkage = np.maximum(
            self.max_shrinkage * outlier_weight, cap_shrinkage * apply_ramp(threshold_ratio, 0.85, 1)
        )
        return shrink_to_priors(probabilities, priors, shrinkage)
