"""Prediction intervals from held-out absolute errors, widened for few groups, for novelty and at the range's edges."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

from tschorus._utils.arrays import Array
from tschorus.data.groups import group_rows_by_key
from tschorus.heads.familiarity import apply_ramp

# The novelty score at which an interval becomes unbounded: by descriptor distance, by one channel statistic, and by
# the combination of statistics. The distance saturates early, so its limit is low.
_NOVELTY_LIMITS = np.array([1.4, 2.5, 4.0])
# The same limits before division by the held-out scales. They apply where the training cases are very dense.
_MIN_ABSOLUTE_LIMITS = np.array([0.3, 0.0, 2.0])
# The edges of the range are these quantiles of the held-out predictions.
_EDGE_QUANTILES = 0.02, 0.98
# The edge margin rises from 0 to its full value over this distance from an edge, in the predictions' deviations.
_EDGE_DISTANCE_RANGE = 0.35, 0.15
# Its full value, in the targets' deviations, is a capped multiple of the mean error, because noise hides a shift,
_EDGE_NOISE_FACTOR = 4.0
_MAX_EDGE_NOISE_MARGIN = 1.5
# plus a term that rises from 0 to _MAX_EDGE_NOVELTY_MARGIN over this range of the highest novelty score.
_EDGE_NOVELTY_RANGE = 0.8, 1.0
_MAX_EDGE_NOVELTY_MARGIN = 0.5


def compute_conformal_half_widths(sorted_errors: np.ndarray, coverage: float) -> np.ndarray:
    """Return the conformal quantile of `(cases, targets)` absolute errors at level `coverage`.

    A new error has a uniform rank among them. If there are too few for that level, the result is infinite.
    """
    rank = max(1, math.ceil(round((len(sorted_errors) + 1) * coverage, 9)))
    if rank > len(sorted_errors):
        return np.full(sorted_errors.shape[1], np.inf)
    return sorted_errors[rank - 1]


@dataclass(frozen=True)
class GroupError:
    """The component of the held-out error that the cases of a group share.

    Its sample size is the number of groups, however many cases they have.
    """

    deviations: np.ndarray  # (targets,) root mean square, in the targets' standard deviations
    degrees_of_freedom: int  # 0 for a single group

    @classmethod
    def fit(cls, residuals: np.ndarray, targets: np.ndarray, groups: np.ndarray) -> Self:
        """Estimate each group's offset, and its slope relative to the pooled slope, from `(cases, targets)` arrays."""
        offsets, covariances, variances = [], [], []
        for rows in group_rows_by_key(groups):
            centered = targets[rows] - targets[rows].mean(axis=0)
            offsets.append(residuals[rows].mean(axis=0))
            covariances.append(np.mean(centered * residuals[rows], axis=0))
            variances.append(np.mean(centered**2, axis=0) + 1e-12)
        # Ridge shrinkage gives every group the same slope, which is no evidence of a difference between groups.
        pooled_slope = np.sum(covariances, axis=0) / np.sum(variances, axis=0)
        slope_variances = (np.divide(covariances, variances) - pooled_slope) ** 2 * variances
        return cls(np.sqrt(np.mean(np.square(offsets) + slope_variances, axis=0)), len(offsets) - 1)

    def widen_half_widths(self, half_widths: np.ndarray, coverage: float) -> np.ndarray:
        """Replace the normal quantile of the group component in standardized `half_widths` by Student's t quantile."""
        if self.degrees_of_freedom == 0:
            return np.full_like(half_widths, np.inf)
        probability = (1 + coverage) / 2
        normal = scipy.special.ndtri(probability) * self.deviations
        student = scipy.special.stdtrit(self.degrees_of_freedom, probability) * self.deviations
        return np.sqrt(half_widths**2 + student**2 - normal**2)


@dataclass(frozen=True)
class EdgeMargin:
    """The term added to the outer side of an interval near an edge of the training range. Values are standardized.

    Just outside the range, predictions saturate at its edge, while the novelty score is still that of an inlier.
    """

    edges: np.ndarray  # (2, targets): the lower and upper edge of the held-out predictions
    deviations: np.ndarray  # (targets,): the standard deviation of those predictions
    noise_margins: np.ndarray  # (targets,)

    @classmethod
    def fit(cls, scores: np.ndarray, residuals: np.ndarray) -> Self:
        """`scores` are `(cases, targets)` held-out predictions, and `residuals` are those minus the targets."""
        noise_margins = np.minimum(_EDGE_NOISE_FACTOR * np.abs(residuals).mean(axis=0), _MAX_EDGE_NOISE_MARGIN)
        return cls(np.quantile(scores, _EDGE_QUANTILES, axis=0), np.maximum(scores.std(axis=0), 1e-6), noise_margins)

    def compute_margins(self, scores: Array, max_novelty_scores: Array) -> tuple[Array, Array]:
        """Return the margins below and above the intervals of `scores`."""
        margins = _MAX_EDGE_NOVELTY_MARGIN * apply_ramp(max_novelty_scores, *_EDGE_NOVELTY_RANGE) + self.noise_margins
        below, above = (
            apply_ramp(distances / self.deviations, *_EDGE_DISTANCE_RANGE) * margins
            for distances in (scores - self.edges[0], self.edges[1] - scores)
        )
        return below, above

    def compute_excess_errors(self, scores: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        """Return the absolute `residuals` less the margins, so that intervals with margins keep their coverage."""
        below, above = self.compute_margins(scores, np.zeros(1))
        return np.maximum(np.abs(residuals) - np.where(residuals > 0, below, above), 0)


@dataclass(frozen=True)
class NoveltyMargin:
    """The terms added to the interval of a case that may lie outside the training range.

    Far from the training cases, predictions revert to the mean and the novelty score saturates, so no finite margin
    holds.
    """

    limits: np.ndarray  # for each novelty score, the value from which the margin is infinite
    max_margin: float = 16.0  # just below a limit, in the targets' standard deviations
    exponent: float = 1.5
    edge: EdgeMargin | None = None

    @classmethod
    def from_scales(cls, novelty_scales: np.ndarray, edge: EdgeMargin) -> Self:
        return cls(np.maximum(_NOVELTY_LIMITS, _MIN_ABSOLUTE_LIMITS / novelty_scales), edge=edge)

    def compute_margins(self, novelty_scores: Array, scores: Array) -> tuple[Array, Array]:
        """Return the margins below and above the intervals of the `(cases, targets)` standardized `scores`."""
        fraction = np.max(np.maximum(novelty_scores - 1, 0.0) / (self.limits - 1), axis=1, keepdims=True)
        margins = np.where(fraction < 1, self.max_margin * fraction**self.exponent, np.inf)  # 0 up to a score of 1
        if self.edge is None:
            return margins, margins
        below, above = self.edge.compute_margins(scores, np.max(novelty_scores, axis=1, keepdims=True))
        return margins + below, margins + above
