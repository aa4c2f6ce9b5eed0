"""Active learning: choosing the next cases to label, by coverage, uncertainty and novelty."""

import numpy as np
from numpy.typing import ArrayLike

from tschorus._utils.typing import RandomState, SeriesInput
from tschorus.data.cases import as_cases
from tschorus.data.dataset import as_dataset
from tschorus.data.labels import encode_partial_labels
from tschorus.labelling.cases import CaseSpans, normalize_rows, resolve_embeddings
from tschorus.labelling.head import EmbeddingHead
from tschorus.models.base import make_rng
from tschorus.models.validation import validate_positive_integer
from tschorus.networks.engine.operations import softmax

# The greedy search is quadratic in the candidates, so each batch of suggestions is chosen from a sample.
_MAX_CANDIDATES = 2048
_BATCH_SIZE = 128
# This many of the candidates are the most novel cases, because a random sample can miss a rare class.
_NOVEL_CANDIDATES = 256
_MAX_REFERENCES = 1024
_CHUNK_SIZE = 4096
# Each principal axis is scaled by its variance to this power, so that large clusters are covered before their details.
_VARIANCE_EXPONENT = 0.2
# A candidate's gain is multiplied by exp(-_MARGIN_DECAY * margin between its two highest class scores),
_MARGIN_DECAY = 0.5
# and divided by the number of labels of its predicted class, to this power.
_BALANCE_EXPONENT = 4
_INVERSE_TEMPERATURE = 8
# One in this many suggestions may go to a small cluster, if its cases are nearer to each other than to any labelled
# case by _MIN_CLUSTER_NOVELTY in cosine similarity.
_NOVELTY_INTERVAL = 5
_CLUSTER_NEIGHBORS = 3
_MIN_CLUSTER_NOVELTY = 0.5


def _emphasize_principal_axes(embeddings: np.ndarray) -> np.ndarray:
    variances, axes = np.linalg.eigh((embeddings.T @ embeddings).astype(np.float64))
    return normalize_rows(embeddings @ (axes * variances.clip(min=0) ** _VARIANCE_EXPONENT).astype(np.float32))


def _compute_coverage(embeddings: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return each embedding's highest cosine similarity to any of `references`, or 0 if that is higher."""
    chunks = np.split(embeddings, range(_CHUNK_SIZE, len(embeddings), _CHUNK_SIZE))
    return np.concatenate([(chunk @ references.T).max(axis=1, initial=0) for chunk in chunks])


def _select_greedily(
    embeddings: np.ndarray,
    coverage: np.ndarray,
    scores: np.ndarray,
    label_counts: np.ndarray,
    spans: CaseSpans,
    n_cases: int,
) -> list[int]:
    """Maximize a facility location objective: the sum over all candidates of their `coverage`.

    `scores` are `(candidates, classes)` predictions from `label_counts` labels of each class.
    """
    similarities = embeddings @ embeddings.T
    np.fill_diagonal(similarities, 0)  # so that an isolated outlier has no gain
    top_scores = np.sort(scores, axis=1)[:, -2:]
    uncertainty = np.exp(-_MARGIN_DECAY * (top_scores[:, -1] - top_scores[:, 0]))
    probabilities = softmax(_INVERSE_TEMPERATURE * scores)
    is_available = np.ones(len(embeddings), dtype=bool)
    selected: list[int] = []
    while len(selected) < n_cases and is_available.any():
        gains = np.maximum(similarities - coverage, 0)
        balance = probabilities @ (label_counts + probabilities[selected].sum(axis=0)) ** -_BALANCE_EXPONENT
        # The second term ranks the candidates once none covers another.
        priorities = (gains.sum(axis=1) + 1e-3 * (1.001 - coverage)) * uncertainty * balance
        if len(selected) % _NOVELTY_INTERVAL == 1 and len(label_counts) > 1 and len(gains) > _CLUSTER_NEIGHBORS:
            novelty = np.partition(gains, -_CLUSTER_NEIGHBORS)[:, -_CLUSTER_NEIGHBORS:].mean(axis=1)
            if novelty[is_available].max() > _MIN_CLUSTER_NOVELTY:
                priorities = novelty
        best = int(np.where(is_available, priorities, -np.inf).argmax())
        selected.append(best)
        coverage = np.maximum(coverage, embeddings @ embeddings[best])
        is_available &= ~spans.find_overlapping([best])
    return selected


def select_cases(
    embeddings: np.ndarray,
    codes: np.ndarray,
    n_cases: int,
    spans: CaseSpans | None = None,
    rng: np.random.Generator | None = None,
) -> np.ndarray:
    """Return up to `n_cases` indices, best first. `codes` are class indices, with -1 for unlabelled cases."""
    spans = spans or CaseSpans.from_count(len(embeddings))
    rng = rng or np.random.default_rng(0)
    embeddings = _emphasize_principal_axes(embeddings)
    labelled = np.flatnonzero(codes >= 0)
    _, dense_codes, label_counts = np.unique(codes[labelled], return_inverse=True, return_counts=True)
    if len(label_counts) > 1:
        scores = EmbeddingHead.fit(embeddings[labelled], dense_codes).compute_scores(embeddings)
    else:
        scores, label_counts = np.zeros((len(embeddings), 1)), np.ones(1)
    coverage = _compute_coverage(embeddings, embeddings[rng.permutation(labelled)[:_MAX_REFERENCES]])
    is_available = ~spans.find_overlapping(labelled)
    selected: list[int] = []
    while len(selected) < n_cases and is_available.any():
        rows = rng.permutation(np.flatnonzero(is_available))
        is_candidate = np.arange(len(rows)) < _MAX_CANDIDATES - _NOVEL_CANDIDATES
        is_candidate[np.argsort(coverage[rows] + 2 * is_candidate, kind="stable")[:_NOVEL_CANDIDATES]] = True
        rows = np.sort(rows[is_candidate])
        batch_size = min(_BATCH_SIZE, n_cases - len(selected))
        batch = rows[
            _select_greedily(
                embeddings[rows], coverage[rows], scores[rows], label_counts, spans.select_rows(rows), batch_size
            )
        ]
        selected += batch.tolist()
        coverage = np.maximum(coverage, _compute_coverage(embeddings, embeddings[batch]))
        is_available &= ~spans.find_overlapping(batch)
    return np.array(selected, dtype=int)


def suggest_cases(
    X: SeriesInput,
    y: ArrayLike | None = None,
    n_cases: int = 10,
    *,
    embeddings: ArrayLike | None = None,
    random_state: RandomState = 0,
) -> np.ndarray:
    """Choose the cases that are most useful to label next.

    Without labels, the suggestions cover the data. With labels, they favour cases on which a model fitted to those
    labels is uncertain, classes with few labels, and small clusters unlike any labelled case, which may be new classes.

    Parameters
    ----------
    X : Dataset, array-like or list of arrays
        All cases, labelled or not.
    y : array-like of shape (n_cases,), optional
        The labels so far, with None or NaN for unlabelled cases. By default no case is labelled, whatever labels a
        Dataset has.
    n_cases : int, default=10
        The number of suggestions.
    embeddings : array-like of shape (n_cases, n_features), optional
        The embeddings of `X`, to reuse across rounds. By default, an `Embedder` is fitted to `X`.
    random_state : int, RandomState instance or None, default=0
        Seeds the sample of candidates on large datasets.

    Returns
    -------
    ndarray of int
        Indices into `X`, most useful first. They overlap neither each other nor a labelled window, so there are fewer
        than `n_cases` if no such cases remain.

    Raises
    ------
    InputError
        If `X`, `y` or a parameter is invalid.
    """
    n_cases = validate_positive_integer("n_cases", n_cases)
    data = as_dataset(X)
    _, codes = encode_partial_labels(y, len(as_cases(data)))
    values = resolve_embeddings(data, embeddings)
    return select_cases(values, codes, n_cases, CaseSpans.from_dataset(data), make_rng(random_state))
