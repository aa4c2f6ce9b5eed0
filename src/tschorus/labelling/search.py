"""Search by example: the cases whose embeddings are nearest to those of a query."""

from typing import Any

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from tschorus._utils.typing import SeriesInput
from tschorus.data.cases import as_cases
from tschorus.data.dataset import Dataset, as_dataset
from tschorus.errors import InputError
from tschorus.labelling.cases import CaseSpans, build_indexed_table, normalize_rows, resolve_embeddings
from tschorus.models.embedder.estimator import Embedder
from tschorus.models.validation import validate_positive_integer


def rank_similar_cases(
    embeddings: np.ndarray,
    query_embeddings: np.ndarray,
    n_cases: int,
    spans: CaseSpans | None = None,
    excluded: ArrayLike | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and cosine similarities of the `n_cases` cases nearest to the mean of `query_embeddings`.

    The results overlap neither each other nor the cases at the indices `excluded`.
    """
    spans = spans or CaseSpans.from_count(len(embeddings))
    similarities = embeddings @ normalize_rows(query_embeddings.mean(axis=0, keepdims=True))[0]
    is_blocked = spans.find_overlapping(np.asarray([] if excluded is None else excluded, dtype=int))
    # The spans have equal length, so those that overlap one span are consecutive in this order.
    by_start = np.argsort(spans.starts, kind="stable")
    starts, ends = spans.starts[by_start], spans.ends[by_start]
    rows: list[int] = []
    for row in np.argsort(-similarities, kind="stable").tolist():
        if len(rows) == n_cases:
            break
        if not is_blocked[row]:
            rows.append(row)
            overlapping = slice(ends.searchsorted(spans.starts[row], "right"), starts.searchsorted(spans.ends[row]))
            is_blocked[by_start[overlapping]] = True
    return np.array(rows, dtype=int), similarities[rows]


def _parse_query_indices(query: Any, n_cases: int, min_length: int) -> np.ndarray | None:
    """Return `query` as case indices, or None if it is series. A list of integers as long as a case is a series."""
    if isinstance(query, Dataset) or (isinstance(query, list | tuple) and any(np.ndim(item) for item in query)):
        return None
    values = np.atleast_1d(query)
    if values.shape == (n_cases,) and values.dtype == bool:
        values = np.flatnonzero(values)
    elif values.size and (values.ndim > 1 or values.dtype.kind not in "iu" or len(values) == min_length > 1):
        return None
    if not values.size:
        raise InputError("`query` is empty. Pass a case index, several indices or a series.")
    if (is_invalid := (values < -n_cases) | (values >= n_cases)).any():
        raise InputError(f"`query` has the index {values[is_invalid][0]}, but there are {n_cases:,} cases.")
    return values


def find_similar(
    X: SeriesInput, query: int | ArrayLike | SeriesInput, n_cases: int = 10, *, embeddings: ArrayLike | None = None
) -> pl.DataFrame:
    """Find the cases that are most similar to an example, by the cosine of their embeddings.

    Parameters
    ----------
    X : Dataset, array-like or list of arrays
        The cases to search.
    query : int, list of int, Dataset or array-like
        The index of a case of `X`, several indices or a mask. Or series: a Dataset, one case of shape
        (n_channels, n_timepoints), or a list of cases. Several examples are averaged.
    n_cases : int, default=10
        The maximum number of results.
    embeddings : array-like of shape (n_cases, n_features), optional
        The embeddings of `X`, to reuse across calls with indices as `query`. By default, those of an `Embedder`
        that is fitted to `X`.

    Returns
    -------
    polars.DataFrame
        The columns id, start, end, index (in `X`) and similarity (from -1 to 1), most similar first. The results do
        not overlap each other, or a query that is given by index.

    Raises
    ------
    InputError
        If `X` or a parameter is invalid, or `query` has other channels than `X`.
    """
    n_cases = validate_positive_integer("n_cases", n_cases)
    data = as_dataset(X)
    cases = as_cases(data)
    indices = _parse_query_indices(query, len(cases), int(cases.lengths.min()))
    if indices is not None:
        values = resolve_embeddings(data, embeddings)
        query_values = values[indices]
    elif embeddings is not None:
        raise InputError("With `embeddings`, `query` must be case indices.")
    else:
        is_one_case = not isinstance(query, Dataset) and np.ndim(next(iter(query), None)) == (cases.n_channels > 1)  # type: ignore[arg-type]
        embedder = Embedder().fit(data)
        query_values = embedder.compute_embeddings([query] if is_one_case else query)
        values = embedder.compute_embeddings(data)
    rows, similarities = rank_similar_cases(values, query_values, n_cases, CaseSpans.from_dataset(data), indices)
    return build_indexed_table(data, rows).with_columns(
        similarity=pl.Series(similarities.clip(-1, 1), dtype=pl.Float64)
    )
