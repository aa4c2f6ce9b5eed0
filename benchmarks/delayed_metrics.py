"""Point-wise anomaly metrics that tolerate delayed alarms, as in the TS2Vec paper."""

import numpy as np


def suppress_repeated_alarms(alarms: np.ndarray, delay: int) -> np.ndarray:
    """From index `delay` on, drop each alarm that follows a kept alarm by at most `delay` steps."""
    kept = alarms.copy()
    for step in np.flatnonzero(alarms):
        if step >= delay and kept[step - delay : step].any():
            kept[step] = False
    return kept


def adjust_for_delay(alarms: np.ndarray, labels: np.ndarray, delay: int) -> np.ndarray:
    """Flag all steps of an anomaly if any of its first `delay + 1` steps is flagged, and otherwise none."""
    adjusted = alarms.copy()
    bounds = np.flatnonzero(np.diff(labels, prepend=False, append=False))
    for start, end in bounds.reshape(-1, 2):
        adjusted[start:end] = alarms[start:end][: delay + 1].any()
    return adjusted


def compute_pointwise_scores(alarms: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Return F1, precision and recall. A score whose denominator is zero is 0."""
    true_positives = np.sum(alarms & labels)
    return {
        "F1": 2 * true_positives / max(1, alarms.sum() + labels.sum()),
        "precision": true_positives / max(1, alarms.sum()),
        "recall": true_positives / max(1, labels.sum()),
    }
