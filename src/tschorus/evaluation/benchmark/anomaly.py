"""The TSB-AD anomaly detection benchmark (Liu and Paparrizos, NeurIPS 2024), and its metric VUS-PR.

A detector is fitted on the start of each series, and scores every step. VUS-PR is the area under a precision-recall
curve that gives partial credit for alarms in a buffer around each anomaly, averaged over all buffer sizes.
"""

import time
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from sklearn.base import clone

from tschorus.errors import InputError
from tschorus.evaluation.benchmark.archive import LabelBudget
from tschorus.evaluation.benchmark.comparison import (
    PublishedScores,
    compare_scores,
    format_comparison,
    is_published,
    select_methods,
)
from tschorus.io.formats.npy import has_array, load_arrays
from tschorus.io.formats.source_file import translate_read_errors

_THRESHOLD_COUNT = 250
_PERIOD_STEPS = 20_000
_LAGS = np.arange(3, 401)
_PERIODS = range(6, 304)
_DEFAULT_BUFFER = 125
_LAYOUT = "X of shape (channels, time), labels with a 0 or 1 per step, and train, the number of steps to fit on"


def estimate_buffer_size(series: np.ndarray) -> int:
    """Return the benchmark's maximum buffer size: the lag of the highest autocorrelation peak of `series`."""
    start = series[:_PERIOD_STEPS].astype(np.float64)
    centred = start - start.mean()
    lags = _LAGS[len(centred) > _LAGS]
    products = np.array([centred[:-lag] @ centred[lag:] for lag in lags])
    inner = products[1:-1]
    peaks = 1 + np.flatnonzero((inner > products[:-2]) & (inner > products[2:]))
    if not len(peaks):
        return _DEFAULT_BUFFER
    period = int(lags[peaks[products[peaks].argmax()]])
    return period if period in _PERIODS else _DEFAULT_BUFFER


def _count_flagged(ranks: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return the number or total weight of the steps that each threshold flags."""
    return np.bincount(ranks, weights, minlength=_THRESHOLD_COUNT).cumsum()


def _compute_buffer_weights(
    labels: np.ndarray, first_steps: np.ndarray, last_steps: np.ndarray, buffer: int
) -> tuple[np.ndarray, ...]:
    """Return the normal steps within the buffers of the anomalies, and the weight of an alarm at each."""
    distances = np.arange(1, buffer // 2 + 1)
    steps = np.concatenate([first_steps[:, None] - distances, last_steps[:, None] + distances])
    weights = np.broadcast_to(np.sqrt(1 - distances / max(buffer, 1)), steps.shape)
    is_inside = (steps >= 0) & (steps < len(labels))
    unique_steps, inverse = np.unique(steps[is_inside], return_inverse=True)
    step_weights = np.minimum(np.bincount(inverse, weights[is_inside]), 1)
    is_normal = ~labels[unique_steps]
    return unique_steps[is_normal], step_weights[is_normal]


def _compute_zone_ranks(ranks: np.ndarray, first_steps: np.ndarray, last_steps: np.ndarray, buffer: int) -> np.ndarray:
    """Return the first threshold that flags each zone: an anomaly with its buffer, merged with any that overlap."""
    starts = np.maximum(first_steps - buffer // 2, 0)
    ends = last_steps + buffer // 2 + 1
    is_disjoint = starts[1:] >= ends[:-1]
    zones = zip(starts[np.append(True, is_disjoint)], ends[np.append(is_disjoint, True)], strict=True)
    return np.array([ranks[start:end].min() for start, end in zones])


def compute_vus_pr(labels: np.ndarray, scores: np.ndarray, max_buffer: int) -> float:
    """Return VUS-PR, from 0 to 1, for per-step `labels` and `scores`, over buffer sizes up to `max_buffer`."""
    labels = np.asarray(labels, dtype=bool)
    if not labels.any():
        raise InputError("No step is labelled as an anomaly, so VUS-PR is not defined.")
    thresholds = np.sort(scores)[::-1][np.linspace(0, len(scores) - 1, _THRESHOLD_COUNT).astype(int)]
    ranks = np.searchsorted(-thresholds, -scores)  # the first threshold that flags each step
    flagged = _count_flagged(ranks)
    true_positives = _count_flagged(ranks[labels])
    edges = np.diff(labels.astype(int), prepend=0, append=0)
    first_steps = np.flatnonzero(edges > 0)
    last_steps = np.flatnonzero(edges < 0) - 1

    areas = []
    for buffer in range(max_buffer + 1):
        steps, step_weights = _compute_buffer_weights(labels, first_steps, last_steps, buffer)
        buffer_positives = _count_flagged(ranks[steps], step_weights)
        zones = _compute_zone_ranks(ranks, first_steps, last_steps, buffer)
        precision = (true_positives + buffer_positives) / flagged
        recall = (
            np.minimum((true_positives + buffer_positives) / (true_positives[-1] + buffer_positives / 2), 1)
            * _count_flagged(zones)
            / len(zones)
        )
        areas.append(np.diff(recall, prepend=0) @ precision)
    return float(np.mean(areas))


def _load_arrays(path: Path) -> dict[str, np.ndarray]:
    with translate_read_errors(path, "NumPy"):
        return load_arrays(path)


def is_anomaly_archive(directory: Path) -> bool:
    """Return whether the datasets in `directory` are series with per-step anomaly labels."""
    first = min(directory.glob("*.npz"), default=None)
    return first is not None and has_array(first, "train")


def read_labelled_series(path: Path) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the `(channels, time)` values, the per-step labels, and the length of the training prefix."""
    arrays = _load_arrays(path) if path.suffix == ".npz" else {}
    if not arrays.keys() >= {"x", "labels", "train"}:
        raise InputError(
            f"{path} is not a series with labelled anomalies. It must be an .npz file that holds {_LAYOUT}."
        )
    X = np.atleast_2d(arrays["x"])
    labels = arrays["labels"]
    train = arrays["train"]
    has_labels = X.ndim == 2 and labels.shape == X.shape[1:] and np.isin(labels, (0, 1)).all()
    if not (has_labels and train.size == 1 and train.dtype.kind in "iu" and 0 < train.item() <= len(labels)):
        raise InputError(f"{path} has X {X.shape}, labels {labels.shape} and train {train}. It must hold {_LAYOUT}.")
    return X, labels.astype(bool), train.item()


def score_series(detector: Any, path: Path, budget: LabelBudget) -> dict[str, float | None]:
    X, labels, n_training = read_labelled_series(path)
    start_time = time.perf_counter()
    scores = clone(detector).fit([X[:, :n_training]]).step_scores([X])[0]
    seconds = time.perf_counter() - start_time
    return {
        "vus_pr": compute_vus_pr(labels, scores, estimate_buffer_size(X[0])),
        "channels": len(X),
        "seconds": round(seconds, 3),
    }


def summarize_detection(results: pl.DataFrame, published: PublishedScores | None = None) -> dict[str, Any]:
    """Return the mean VUS-PR, separately for univariate and multivariate series as in the benchmark."""
    if published and len(results):
        published = select_methods(results["dataset"], published)
    tracks: dict[str, dict[str, Any]] = {}
    for name, rows in (
        ("univariate", results.filter(channels=1)),
        ("multivariate", results.filter(pl.col("channels") > 1)),
    ):
        if len(rows):
            tracks[name] = {"vus_pr": rows["vus_pr"].mean(), "datasets": len(rows)}
        if published and any(is_published(series, published) for series in rows["dataset"]):
            tracks[name]["comparison"] = compare_scores(dict(rows.select("dataset", "vus_pr").iter_rows()), published)
    return {"tracks": tracks, "datasets": len(results), "seconds": results["seconds"].sum(), "left_out": []}


def format_detection_results(summary: dict[str, Any]) -> str:
    tracks = summary["tracks"]
    tables = [
        f"{name}:\n{format_comparison(track['comparison'])}\n"
        for name, track in tracks.items()
        if "comparison" in track
    ]
    means = [
        f"mean VUS-PR {track['vus_pr']:.3f} over {track['datasets']} {name} series" for name, track in tracks.items()
    ]
    return "\n".join([*tables, *means, f"in {summary['seconds']:.0f} s"])
