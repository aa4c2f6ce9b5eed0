"""Ranking of suspect labels by their held-out probability under a ridge head on label-free embeddings."""

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from tschorus._utils.typing import SeriesInput
from tschorus.data.cases import as_cases
from tschorus.data.dataset import Dataset, as_dataset
from tschorus.data.groups import assign_contiguous_blocks, count_groups_per_class, group_rows_by_key
from tschorus.data.labels import encode_classes, encode_partial_labels
from tschorus.data.windows import Windows
from tschorus.deployment.timeline import to_series
from tschorus.errors import InputError
from tschorus.heads.calibration import fit_inverse_temperature
from tschorus.labelling.cases import build_indexed_table, get_user_labels, resolve_embeddings
from tschorus.models.validation import validate_positive_integer
from tschorus.networks.engine.operations import softmax

_MAX_FOLDS = 64
_PENALTY = 0.3
_PRIOR_INVERSE_TEMPERATURE = 8.0
# The prior probability that a label is wrong, which sets the case weights of the second pass.
_PRIOR_ERROR_RATE = 0.1
_MIN_WEIGHT = 0.01
# A class with a single label run cannot be held out whole, so it is held out in this many blocks.
_N_BLOCKS = 4


def _compute_held_out_scores(
    features: np.ndarray, one_hot: np.ndarray, weights: np.ndarray, folds: list[np.ndarray]
) -> np.ndarray:
    """Return out-of-fold ridge scores. Each fold subtracts its terms from the normal equations of all cases."""
    weighted = features * weights[:, None]
    gram = weighted.T @ features + _PENALTY * np.eye(features.shape[1])
    cross_products = weighted.T @ one_hot
    scores = np.empty(one_hot.shape)
    for rows in folds:
        fold_weighted = weighted[rows].T
        coefficients = np.linalg.solve(
            gram - fold_weighted @ features[rows], cross_products - fold_weighted @ one_hot[rows]
        )
        scores[rows] = features[rows] @ coefficients
    return scores


def compute_held_out_probabilities(embeddings: np.ndarray, codes: np.ndarray, cv_groups: np.ndarray) -> np.ndarray:
    """Return `(cases, classes)` out-of-fold probabilities. The suspects of a first pass get lower weights."""
    features = np.pad(embeddings.astype(np.float64), ((0, 0), (0, 1)), constant_values=1)
    one_hot = np.eye(codes.max() + 1)[codes]
    # Numbering the groups class by class spreads each class over the folds.
    _, group_indices = np.unique(codes * (cv_groups.max() + 1) + cv_groups, return_inverse=True)
    folds = group_rows_by_key(group_indices % _MAX_FOLDS)

    def predict_held_out(weights: np.ndarray) -> np.ndarray:
        scores = _compute_held_out_scores(features, one_hot, weights, folds)
        return softmax(scores * fit_inverse_temperature(scores, codes, _PRIOR_INVERSE_TEMPERATURE))

    likelihoods = np.vecdot(predict_held_out(np.ones(len(codes))), one_hot)
    weights = likelihoods / (likelihoods + _PRIOR_ERROR_RATE / (one_hot.shape[1] - 1))
    return predict_held_out(np.maximum(weights, _MIN_WEIGHT))


def _find_label_runs(data: Dataset, codes: np.ndarray) -> np.ndarray:
    """Return a cross-validation group per case. Adjacent windows of one label share a group, as they share an error."""
    if not isinstance(windows := data.X, Windows):
        return np.arange(len(codes))
    positions = windows.compute_positions(spacing=2 * windows.length)
    order = np.argsort(positions, kind="stable")
    is_detached = (np.diff(positions[order]) > 2 * windows.length) & (np.diff(windows.runs[order]) != 0)
    sorted_codes = codes[order]
    runs = np.append(0, np.cumsum(is_detached | (np.diff(sorted_codes) != 0)))
    is_single_run = count_groups_per_class(runs, sorted_codes)[sorted_codes] == 1
    blocks = assign_contiguous_blocks(runs, sorted_codes, _N_BLOCKS) * is_single_run
    return (runs * _N_BLOCKS + blocks)[np.argsort(order)]


def find_label_errors(
    X: SeriesInput, y: ArrayLike | None = None, n_cases: int | None = None, *, embeddings: ArrayLike | None = None
) -> pl.DataFrame:
    """Rank labelled cases by how strongly the other cases contradict their label.

    Each case is predicted by a model that was fitted without it. Adjacent windows of one label are held out together,
    so that a wrongly labelled interval cannot confirm itself.

    Parameters
    ----------
    X : Dataset, array-like or list of arrays
        The cases.
    y : array-like of shape (n_cases,), optional
        Class labels. Cases with None or NaN are skipped. By default, the labels of the Dataset without
        the accepted proposals, which would confirm the errors that they were learned from.
    n_cases : int, optional
        The maximum number of rows. By default, every labelled case has a row.
    embeddings : array-like of shape (n_cases, n_features), optional
        Embeddings of `X` that were computed without these labels. By default, an `Embedder` is fitted to `X`.

    Returns
    -------
    polars.DataFrame
        The most suspect case first, with the columns id, start, end, index (in `X`), label, suggested (the most
        probable class), score (one minus the probability of the label) and one held-out `p_<class>` per class.

    Raises
    ------
    InputError
        If the data or a parameter is invalid, or there are fewer than two classes.
    """
    n_cases = None if n_cases is None else validate_positive_integer("n_cases", n_cases)
    data = as_dataset(X)
    if y is None:
        data.require_classes()
        y = get_user_labels(data)
    labels, label_codes = encode_partial_labels(y, len(as_cases(data)))
    rows = np.flatnonzero(label_codes >= 0)
    if not len(rows):
        raise InputError("No case has a label, other than a model's proposal.")
    classes, codes = encode_classes(labels[label_codes[rows]], len(rows))
    labelled = data if len(rows) == len(data) else data[rows]
    values = resolve_embeddings(labelled, None) if embeddings is None else resolve_embeddings(data, embeddings)[rows]
    probabilities = compute_held_out_probabilities(values, codes, _find_label_runs(labelled, codes))
    likelihoods = probabilities[np.arange(len(codes)), codes]
    order = np.argsort(likelihoods, kind="stable")[:n_cases]
    table = build_indexed_table(data, rows[order]).with_columns(
        label=to_series(classes).gather(codes[order]),
        suggested=to_series(classes).gather(probabilities[order].argmax(axis=1)),
        score=pl.Series(1 - likelihoods[order]),
    )
    return table.hstack(pl.DataFrame(probabilities[order], schema=[f"p_{label}" for label in classes], orient="row"))
