"""The training targets of a head, with the groups that cross-validation holds out together."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from tschorus.data.groups import assign_contiguous_blocks, count_groups_per_class, group_rows_by_key

_N_BLOCKS = 4


@dataclass(frozen=True)
class Targets:
    values: np.ndarray  # (cases, outputs): one-hot classes, or standardized regression targets
    codes: np.ndarray  # class indices; all 0 for regression
    cv_groups: np.ndarray  # the cases of one group, such as a subject or a recording, are held out together
    weights: np.ndarray

    @classmethod
    def from_values(
        cls, values: np.ndarray, codes: np.ndarray, groups: np.ndarray | None, weights: np.ndarray | None
    ) -> Self:
        """Without `groups`, each case is held out alone."""
        weights = np.ones(len(codes)) if weights is None else weights
        if groups is None:
            return cls(values, codes, np.arange(len(codes)), weights)
        grouped = cls(values, codes, groups, weights)
        if grouped.can_cross_validate:
            return grouped
        # Most classes occur in one group only. Adjacent windows overlap, so contiguous blocks are held out instead.
        blocks = assign_contiguous_blocks(groups, codes, _N_BLOCKS)
        group_class_keys = groups * (codes.max() + 1) + codes
        return cls(values, codes, group_class_keys * _N_BLOCKS + blocks, weights)

    @classmethod
    def from_classes(
        cls, codes: np.ndarray, groups: np.ndarray | None = None, weights: np.ndarray | None = None
    ) -> Self:
        return cls.from_values(np.eye(codes.max() + 1)[codes], codes, groups, weights)

    def __len__(self) -> int:
        return len(self.codes)

    def select_rows(self, rows: np.ndarray | slice) -> Self:
        return type(self)(self.values[rows], self.codes[rows], self.cv_groups[rows], self.weights[rows])

    @property
    def is_classification(self) -> bool:
        return bool(self.codes.any())

    @cached_property
    def validation_mask(self) -> np.ndarray:
        """The cases whose class remains in the training set when their group is held out."""
        return count_groups_per_class(self.cv_groups, self.codes)[self.codes] > 1

    @cached_property
    def can_cross_validate(self) -> bool:
        """Whether enough cases have valid held-out scores for model selection."""
        return bool(self.validation_mask.mean() >= 0.5)

    @cached_property
    def cv_group_blocks(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each group size above 1, so that equal sizes are solved as one batch: `(groups, size)` row indices, and
        the `(groups, size, size)` flat indices of their blocks in the upper triangle of a symmetric matrix.
        """
        group_rows = [rows for rows in group_rows_by_key(self.cv_groups) if len(rows) > 1]
        blocks = []
        for size in {len(rows) for rows in group_rows}:
            rows = np.stack([rows for rows in group_rows if len(rows) == size])
            first, second = rows[:, :, None], rows[:, None, :]
            blocks.append((rows, np.minimum(first, second) * len(self) + np.maximum(first, second)))
        return blocks

    def sample_stratified_order(self, rng: np.random.Generator) -> np.ndarray:
        """Return a random permutation of the cases that starts with up to two cases of each class."""
        shuffled = rng.permutation(len(self))
        leading = np.concatenate([shuffled[rows[:2]] for rows in group_rows_by_key(self.codes[shuffled])])
        return np.concatenate([leading, shuffled[~np.isin(shuffled, leading)]])
