"""Compares the detector with an isolation forest on field tasks, fitting both on the normal training cases.

python benchmarks/anomaly_field.py WaterPump.npz HeartBeats.npz
"""

import sys
from pathlib import Path

import numpy as np
from scipy.signal import welch
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from timing import print_table

import tschorus


def extract_baseline_features(X: np.ndarray) -> np.ndarray:
    """Return each channel's mean, standard deviation, quantiles and log power in eight bands."""
    power = welch(X, nperseg=min(128, X.shape[2]))[1]
    bands = [np.log(band.mean(axis=2) + 1e-12) for band in np.array_split(power, 8, axis=2)]
    return np.hstack([X.mean(axis=2), X.std(axis=2), *np.quantile(X, [0, 0.1, 0.5, 0.9, 1], axis=2), *bands])


def main(paths: list[Path]) -> None:
    rows = [["task", "ROC AUC", "isolation forest ROC AUC", "false alarms (1% requested)", "recall"]]
    for path in paths:
        train, test = (tschorus.read(path, split=split) for split in ("train", "test"))
        normal = train[train.y == "normal"]
        is_fault = test.y != "normal"
        detector = tschorus.AnomalyDetector().fit(normal)
        decisions = detector.decision_function(test)
        forest = IsolationForest(n_estimators=500, random_state=0).fit(extract_baseline_features(np.asarray(normal)))
        scores = decisions, forest.score_samples(extract_baseline_features(np.asarray(test)))
        aucs = [f"{roc_auc_score(is_fault, -method_scores):.3f}" for method_scores in scores]
        rows.append([path.stem, *aucs, *(f"{np.mean(decisions[cases] < 0):.1%}" for cases in (~is_fault, is_fault))])
    print_table(rows)


if __name__ == "__main__":
    main(list(map(Path, sys.argv[1:])))
