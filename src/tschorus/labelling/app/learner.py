"""The model behind the page: a ridge head on fixed embeddings, fitted to the user's own labels only."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tschorus.data.columns import MISSING
from tschorus.data.groups import count_groups_per_class
from tschorus.errors import InputError
from tschorus.labelling.app.labels import Labels
from tschorus.labelling.app.runs import Runs
from tschorus.labelling.app.source import Source
from tschorus.labelling.head import EmbeddingHead
from tschorus.labelling.label_errors import find_label_errors

_MAX_TRAINING_CASES = 768
_MIN_SCORED_CASES = 10
_MAX_SUSPECTS = 100


@dataclass(frozen=True)
class Fit:
    """The result of one refit. Codes index `labels.classes`."""

    labels: Labels
    predictions: np.ndarray  # per case; `MISSING` until two classes are labelled
    proposals: Runs
    score: dict[str, Any] | None = None
    message: str = ""  # what is still required for proposals, or for a score


def _find_interval_indices(source: Source, labels: Labels, rows: np.ndarray) -> np.ndarray:
    """Return for the cases at `rows` the index of the last user interval that starts before their middle."""
    starts, _, _ = labels.user.list_intervals(source.boundaries)
    return np.searchsorted(starts, (source.case_starts[rows] + source.case_ends[rows]) // 2, side="right") - 1


def _sample_training_rows(source: Source, labels: Labels, codes: np.ndarray) -> np.ndarray:
    """Return labelled cases, taken from all intervals in turn, so that long intervals do not displace a correction."""
    rows = np.random.default_rng(0).permutation(np.flatnonzero(codes != MISSING))

    def rank_within(keys: np.ndarray) -> np.ndarray:
        order = np.argsort(keys, kind="stable")
        ranks = np.empty(len(keys), dtype=int)
        ranks[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
        return ranks

    rows = rows[np.argsort(rank_within(_find_interval_indices(source, labels, rows)), kind="stable")]
    # With more intervals than the limit, each class still keeps a few cases.
    is_required = rank_within(codes[rows]) < min(4, _MAX_TRAINING_CASES // max(1, len(labels.classes)) + 1)
    return np.sort(rows[np.argsort(~is_required, kind="stable")][:_MAX_TRAINING_CASES])


def _choose_cv_groups(source: Source, rows: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, str | None]:
    """Return the strictest grouping of the labelled cases at `rows` that has each class twice, and its name.

    The last candidate is the label run: consecutive labelled cases of one class. The name is None if it fails too.
    """
    provenance = source.cases.provenance
    recordings = provenance.recording_indices[rows]
    is_run_start = np.append(True, (np.diff(codes) != 0) | (np.diff(recordings) != 0))
    candidates = {"groups": provenance.group_indices[rows], "recordings": recordings, "runs": is_run_start.cumsum()}
    for name, cv_groups in candidates.items():
        if count_groups_per_class(cv_groups, codes).min() > 1:
            return cv_groups, name
    return candidates["runs"], None


def fit_proposals(source: Source, embeddings: np.ndarray, labels: Labels) -> Fit:
    """Fit a head to the user's labels, and predict every case. Accepted proposals are neither fitted nor scored."""
    case_codes = source.compute_case_values(labels.user)
    rows = _sample_training_rows(source, labels, case_codes)
    classes, codes = np.unique(case_codes[rows], return_inverse=True)
    if len(classes) < 2:
        message = "Label two classes to get proposals. An interval must cover most of a window."
        return Fit(labels, np.full(len(embeddings), MISSING), Runs.from_intervals(), message=message)
    cv_groups, unit = _choose_cv_groups(source, rows, codes)
    head = EmbeddingHead.fit(embeddings[rows], codes, cv_groups)
    predictions = classes[head.compute_scores(embeddings).argmax(axis=1)]
    proposals = source.build_case_runs(predictions)
    if unit is None or len(rows) < _MIN_SCORED_CASES or np.isnan(head.held_out_probabilities).any():
        message = (
            f"A held-out score needs {_MIN_SCORED_CASES} labelled cases, and each class in two recordings "
            "or on both sides of another class."
        )
        return Fit(labels, predictions, proposals, message=message)
    is_correct = head.held_out_probabilities.argmax(axis=1) == codes
    recalls = np.bincount(codes, is_correct) / np.bincount(codes)
    score = {
        "balanced_accuracy": float(recalls.mean()),
        "held_out": unit,
        "cv_group_count": len(np.unique(cv_groups)),
        "case_count": len(rows),
    }
    return Fit(labels, predictions, proposals, score)


def find_suspect_spans(source: Source, embeddings: np.ndarray, labels: Labels) -> list[dict[str, Any]]:
    """Return the suspects of `find_label_errors` among the user's labels, at most one per interval.

    The span is the whole interval if most of its cases have the same suggested class, and otherwise one case.
    """
    case_codes = source.compute_case_values(labels.user)
    if len(np.setdiff1d(case_codes, MISSING)) < 2:
        raise InputError("Label two classes before checking labels.")
    names = np.array([*labels.classes, None], dtype=object)[case_codes]
    suspects = find_label_errors(source.cases, names, embeddings=embeddings)
    rows, suggested = suspects["index"].to_numpy(), suspects["suggested"].to_numpy()
    starts, ends, interval_codes = labels.user.list_intervals(source.boundaries)
    intervals = _find_interval_indices(source, labels, rows)
    span_by_interval: dict[int, dict[str, Any]] = {}
    for rank in np.flatnonzero(suggested != names[rows]):
        row, interval = rows[rank], intervals[rank]
        if len(span_by_interval) == _MAX_SUSPECTS or interval in span_by_interval:
            continue
        start, end = source.case_starts[row], source.case_ends[row]
        if interval_codes[interval] == case_codes[row] and starts[interval] < end and start < ends[interval]:
            if np.mean(suggested[intervals == interval] == suggested[rank]) > 0.5:
                start, end = starts[interval], ends[interval]
            else:
                start, end = max(start, starts[interval]), min(end, ends[interval])
        note = f"labelled {names[row]}, looks like {suggested[rank]}"
        span_by_interval[interval] = {**source.describe_span(start, end), "note": note}
    return list(span_by_interval.values())
