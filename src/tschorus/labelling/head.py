"""A ridge classifier on precomputed embeddings, which refits and predicts in milliseconds."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tschorus.heads.calibration import Calibration
from tschorus.heads.ridge import solve_with_best_penalty
from tschorus.heads.targets import Targets

# The dual solver takes cubic time, so more labelled cases are represented by a stratified sample.
_MAX_TRAINING_CASES = 1024


@dataclass(frozen=True)
class EmbeddingHead:
    coefficients: np.ndarray  # (features, classes)
    intercepts: np.ndarray
    calibration: Calibration
    # Leave-one-group-out, for each training case. NaN if its class has only one group, or it is not in the sample.
    held_out_probabilities: np.ndarray

    @classmethod
    def fit(cls, embeddings: np.ndarray, codes: np.ndarray, cv_groups: np.ndarray | None = None) -> Self:
        """`codes` must contain every class index from 0 to its maximum, and at least two of them."""
        groups = None if cv_groups is None else np.unique(cv_groups, return_inverse=True)[1]
        all_targets = Targets.from_classes(codes, groups)
        rows = np.sort(all_targets.sample_stratified_order(np.random.default_rng(0))[:_MAX_TRAINING_CASES])
        targets = all_targets.select_rows(rows)
        features = embeddings[rows].astype(np.float64)
        solution = solve_with_best_penalty(features @ features.T, targets)
        calibration = Calibration.fit(solution.held_out_scores, solution.held_out_targets.codes, targets, 1)
        held_out_probabilities = np.full(all_targets.values.shape, np.nan)
        held_out_probabilities[rows[targets.validation_mask]] = calibration(solution.held_out_scores)
        coefficients = (features.T @ solution.coefficients).astype(np.float32)
        return cls(coefficients, solution.intercepts, calibration, held_out_probabilities)

    def compute_scores(self, embeddings: np.ndarray) -> np.ndarray:
        """Return `(cases, classes)` scores, which approximate one-hot labels."""
        return embeddings @ self.coefficients + self.intercepts

    def __call__(self, embeddings: np.ndarray) -> np.ndarray:
        """Return `(cases, classes)` probabilities."""
        return self.calibration(self.compute_scores(embeddings))
