"""What the labelling functions share about cases: their overlaps, their embeddings and their result tables."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl

import tschorus
from tschorus.data.dataset import Dataset
from tschorus.data.windows import Windows, find_overlaps
from tschorus.deployment.timeline import build_span_table, get_case_bounds, get_case_ids
from tschorus.errors import InputError


@dataclass(frozen=True)
class CaseSpans:
    """The range `[start, end)` of each case on one axis. Only windows that share samples have overlapping ranges."""

    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def from_count(cls, n_cases: int) -> Self:
        return cls(np.arange(n_cases), np.arange(n_cases) + 1)

    @classmethod
    def from_dataset(cls, data: Dataset) -> Self:
        if not isinstance(data.X, Windows):
            return cls.from_count(len(data))
        starts = data.X.compute_positions()
        return cls(starts, starts + data.X.length)

    def select_rows(self, rows: np.ndarray) -> Self:
        return type(self)(self.starts[rows], self.ends[rows])

    def find_overlapping(self, rows: Any) -> np.ndarray:
        """Return a mask of the cases that overlap any case at `rows`, including those cases."""
        return find_overlaps(self.starts, self.ends, self.starts[rows], self.ends[rows])


def normalize_rows(values: np.ndarray) -> np.ndarray:
    """Return float32 rows of unit L2 norm. A row of zeros is unchanged."""
    norms = np.sqrt(np.vecdot(values, values))[:, None]
    return (values / np.where(norms > 0, norms, 1)).astype(np.float32)


def resolve_embeddings(data: Dataset, embeddings: Any) -> np.ndarray:
    """Return the caller's `embeddings` after validation, or else those of an `Embedder` fitted to `data`."""
    if embeddings is None:
        return tschorus.Embedder().fit(data).compute_embeddings(data)
    values = np.asarray(embeddings)
    if values.ndim != 2 or len(values) != len(data) or not values.size or values.dtype.kind not in "iuf":
        raise InputError(
            f"`embeddings` must be numbers of shape ({len(data)}, n_features), "
            f"got {values.dtype} of shape {values.shape}."
        )
    if not np.isfinite(values).all():
        raise InputError(f"`embeddings` must be finite, but row {np.isfinite(values).all(axis=1).argmin()} is not.")
    return normalize_rows(values.astype(np.float64))


def get_user_labels(data: Dataset) -> np.ndarray | None:
    """Return the labels with None for each accepted proposal, which only repeats the evidence of the other labels."""
    if data.y is None or data.is_proposal is None:
        return data.y
    labels = data.y.astype(object)
    labels[data.is_proposal] = None
    return labels


def build_indexed_table(data: Dataset, rows: np.ndarray) -> pl.DataFrame:
    """Return the id, start, end and index of the cases at `rows`."""
    starts, ends = get_case_bounds(data)
    # The first case fixes the dtypes, even if `rows` is empty.
    padded = np.append(0, rows).astype(int)
    table = build_span_table(get_case_ids(data)[padded], starts[padded], ends[padded])
    return table.with_columns(index=pl.Series(padded))[1:]
