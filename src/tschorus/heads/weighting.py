"""Supervised weights for features, channels and kernels, from cross-validated errors and F-tests."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import scipy

from tschorus.data.groups import count_groups_per_class
from tschorus.heads.kernels import DEFAULT_AMPLITUDE, compute_laplace_gram, compute_mean_squared_norm
from tschorus.heads.ridge import compute_held_out_residuals
from tschorus.heads.targets import Targets

_VALIDATION_PENALTY = 0.3
# Weights are scores raised to this power, which concentrates them on the best features or channels.
_WEIGHT_EXPONENT = 1.5
# Floors keep every weight positive, and damp random differences between scores near zero.
_FEATURE_FLOOR = 0.05
_CHANNEL_FLOOR = 0.01
_ALL_CHANNELS_FLOOR = 0.1  # bounds the sum of floors, so that many uninformative channels cannot dominate
_KERNEL_FLOOR = 0.05
# The best of n uninformative candidates lowers the log error by about _CHANCE_FACTOR * log(n) / (target values).
# Only a gain above that level counts. Otherwise the weights would overfit and bias the held-out scores upward.
_CHANCE_FACTOR = 3.0
_NOMINAL_KERNEL_COUNT = 8
_MAX_SCORE_RATIO = 4
_ERROR_EXPONENT = 4
_ERROR_RATIO_MARGIN = 3  # in chance levels
_GRID_SIZE = 256
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def _adjust_for_chance(scores: np.ndarray, chance_level: float) -> np.ndarray:
    """Return `scores`, which are 1 - error, after multiplying the error by `exp(chance_level)`. Clipped at 0."""
    return np.maximum(1 - (1 - scores) * np.exp(chance_level), 0)


@dataclass(frozen=True)
class KernelValidator:
    """Scores kernels by leave-one-group-out ridge regression on the first `len(targets)` training cases."""

    targets: Targets

    def __len__(self) -> int:
        return len(self.targets)

    def _compute_squared_errors(self, kernel: np.ndarray) -> np.ndarray:
        """Return the squared error with whole groups held out, and with single cases held out."""
        kernel = kernel[: len(self), : len(self)]
        _, *residuals = compute_held_out_residuals(kernel, self.targets, _VALIDATION_PENALTY, np.float32)
        return np.square(np.stack(residuals)[:, self.targets.validation_mask]).sum(axis=(1, 2)) + 1e-9

    @cached_property
    def _baseline_errors(self) -> np.ndarray:
        return self._compute_squared_errors(np.zeros((len(self), len(self))))

    def _compute_relative_errors(self, kernel: np.ndarray) -> np.ndarray:
        if not self.targets.can_cross_validate:
            return np.ones(2)
        return self._compute_squared_errors(kernel) / self._baseline_errors

    def compute_error(self, kernel: np.ndarray) -> float:
        """Return the squared error on held-out groups, relative to that of predicting the mean."""
        return float(self._compute_relative_errors(kernel)[0])

    @cached_property
    def _mean_groups_per_class(self) -> float:
        return float(count_groups_per_class(self.targets.cv_groups, self.targets.codes)[self.targets.codes].mean())

    def compute_blended_error(self, kernel: np.ndarray) -> float:
        """Return `compute_error`, blended with the error on single held-out cases.

        If a class occurs in n groups, holding one out removes 1/n of its variety, and with small n every kernel may
        score at chance. So the error on single cases gets the weight 1/n, which is at most a half.
        """
        group_error, case_error = self._compute_relative_errors(kernel)
        return float(group_error + (case_error - group_error) / max(self._mean_groups_per_class, 2))

    def compute_channel_scores(self, values: np.ndarray) -> np.ndarray:
        """Return 1 - error for each channel of standardized `(cases, channels, columns)` values."""
        values = values[: len(self)]
        scaled = values / (np.sqrt(compute_mean_squared_norm(values)) + 1e-6).astype(np.float32)[:, None]
        grams = (DEFAULT_AMPLITUDE * compute_laplace_gram(rows) for rows in scaled.transpose(1, 0, 2))
        return 1 - np.array([self.compute_error(gram) for gram in grams])

    def _compute_chance_level(self, n_candidates: int) -> float:
        """Return the expected decrease in log error for the best of `n_candidates` uninformative candidates."""
        n_free_outputs = self.targets.values.shape[1] - self.targets.is_classification  # one-hot columns sum to 1
        return _CHANCE_FACTOR * np.log(n_candidates) / (len(self) * max(1, n_free_outputs))

    def subtract_chance_level(self, scores: np.ndarray, n_candidates: int) -> np.ndarray:
        """Return the part of `scores` above what the best of `n_candidates` uninformative candidates reaches."""
        return _adjust_for_chance(scores, self._compute_chance_level(n_candidates))

    def compute_kernel_weight(self, default_weight: float, error: float, reference_error: float) -> float:
        """Return a kernel's weight relative to a reference kernel: `default_weight` if their errors are equal.

        The ratio of scores discriminates when both errors are near 1, and the ratio of errors when both are near 0.
        """
        scores = 1 - np.array([error, reference_error])
        scores = self.subtract_chance_level(scores, _NOMINAL_KERNEL_COUNT) + _KERNEL_FLOOR
        score_factor = min(scores[0] / scores[1], _MAX_SCORE_RATIO) ** 2
        # With few cases, the ratio of two small errors is noisy.
        margin = _ERROR_RATIO_MARGIN * self._compute_chance_level(_NOMINAL_KERNEL_COUNT)
        log_ratio = np.log(min(reference_error, 1) / error) - margin
        error_factor = np.exp(_ERROR_EXPONENT * max(log_ratio, 0))
        return float(default_weight * score_factor * error_factor)


def compute_channel_weights(scores: np.ndarray) -> np.ndarray:
    """Return a weight for each channel, from its chance-adjusted score."""
    floor = min(_CHANNEL_FLOOR, _ALL_CHANNELS_FLOOR / len(scores))
    return (scores + floor) ** _WEIGHT_EXPONENT


def compute_channel_gains(energies: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return `(channels, 1)` gains that make the mean squared norms, `energies`, follow `weights` and sum to 1."""
    # The lower bound on the divisor limits the gain of a nearly constant channel.
    squared_gains = weights * (energies > 0) / np.maximum(energies, max(1e-3 * energies.max(), 1e-12))
    return np.sqrt(squared_gains / (squared_gains @ energies or 1))[:, None]


def select_top_indices(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the sorted indices of the `count` highest `scores`. Ties are broken by a low-discrepancy sequence."""
    tie_breakers = np.arange(len(scores)) * _GOLDEN_RATIO % 1
    return np.sort(np.lexsort([tie_breakers, -scores])[:count])


def _compute_sums_of_squares(values: np.ndarray, targets: Targets) -> tuple[np.ndarray, np.ndarray, int]:
    """Return each feature's explained and total sum of squares, and the model's degrees of freedom."""
    centered = (values - values.mean(axis=0)).reshape(len(values), -1)
    total = np.einsum("nf,nf->f", centered, centered) + 1e-9
    directions = (targets.values / np.sqrt(np.square(targets.values).sum(axis=0) + 1e-12)).astype(np.float32)
    explained_by_output = np.square(directions.T @ centered)
    # One-hot columns are orthogonal, so their terms add. Regression targets may be correlated, so the maximum is used.
    if targets.is_classification:
        return explained_by_output.sum(axis=0), total, len(np.unique(targets.codes)) - 1
    return explained_by_output.max(axis=0), total, 1


def compute_block_weight(values: np.ndarray, targets: Targets) -> float:
    """Return one weight for `(cases, features)` values, increasing with the variance that the targets explain."""
    if not targets.can_cross_validate:
        return 1.0
    explained, total, dof = _compute_sums_of_squares(values, targets)
    score = _adjust_for_chance(explained.sum() / total.sum(), dof / len(values))
    return float(score + _KERNEL_FLOOR) ** 2


def compute_feature_weights(values: np.ndarray, targets: Targets) -> np.ndarray:
    """Return a weight per feature of `(cases, ...)` values, increasing with the variance that the targets explain."""
    if not targets.can_cross_validate:
        return np.ones(values.shape[1:])
    explained, total, dof = _compute_sums_of_squares(values, targets)
    chance_level = (dof + _CHANCE_FACTOR * np.log1p(len(total)) / 2) / len(values)
    scores = _adjust_for_chance(explained / total, chance_level)
    odds = scores / (1 + _FEATURE_FLOOR - scores)
    return ((odds + min(_FEATURE_FLOOR, chance_level)) ** _WEIGHT_EXPONENT).reshape(values.shape[1:])


@dataclass(frozen=True)
class FTest:
    """A one-way analysis of variance for classes, or a test of linear dependence for regression targets."""

    basis: np.ndarray  # (cases, degrees of freedom): orthonormal columns that span the centered targets

    @classmethod
    def from_targets(cls, targets: Targets) -> Self:
        return cls(scipy.linalg.orth(targets.values - targets.values.mean(axis=0), rcond=1e-8).astype(np.float32))

    @property
    def model_dof(self) -> int:
        return self.basis.shape[1]

    @property
    def residual_dof(self) -> int:
        return len(self.basis) - 1 - self.model_dof

    @property
    def is_defined(self) -> bool:
        """False for constant targets, and for one case per class."""
        return self.model_dof > 0 and self.residual_dof > 0

    def compute_r_squared(self, values: np.ndarray) -> np.ndarray:
        """Return the fraction of variance that the targets explain, for each feature of `(cases, ...)` values.

        The values must be of order 1. A feature that is constant to within rounding gets 0.
        """
        centered = (values - values.mean(axis=0)).reshape(len(values), -1)
        projections = self.basis.T @ centered
        total = np.einsum("nf,nf->f", centered, centered)
        explained = np.einsum("kf,kf->f", projections, projections)
        r_squared = explained / np.where(total > 1e-8 * len(values), total, np.inf)
        return np.minimum(r_squared, 1).astype(np.float64).reshape(values.shape[1:])

    def compute_p_values(self, r_squared: np.ndarray, residual_dof: np.ndarray | float | None = None) -> np.ndarray:
        """By default the cases count as independent."""
        dof = self.residual_dof if residual_dof is None else residual_dof
        return scipy.special.betainc(dof / 2, self.model_dof / 2, 1 - r_squared)

    def compute_critical_value(self, p_value: float, residual_dof: np.ndarray | float) -> np.ndarray:
        """Return the R² that an uninformative feature exceeds with probability `p_value`."""
        return scipy.special.betainccinv(self.model_dof / 2, residual_dof / 2, p_value)

    def estimate_residual_dof(self, r_squared: np.ndarray) -> float:
        """Return the degrees of freedom under which the median of `r_squared` is that of uninformative features.

        Dependent cases, such as windows of one recording, inflate every R², and so count as fewer cases.
        """
        varying = r_squared[r_squared > 0]
        dofs = np.geomspace(self.residual_dof, 1, _GRID_SIZE)
        return float(np.interp(np.median(varying) if len(varying) else 0, self.compute_critical_value(0.5, dofs), dofs))


def count_discoveries(p_values: np.ndarray, false_discovery_rate: float) -> np.ndarray:
    """Return how many hypotheses along axis 0 the Benjamini-Hochberg procedure rejects."""
    ranks = np.arange(1, len(p_values) + 1)
    is_below = false_discovery_rate * ranks / len(p_values) >= np.sort(p_values, axis=0).T
    return np.max(ranks * is_below, axis=-1)
