"""aeon's classifiers under the protocols of `tschorus benchmark`.

python benchmarks/peers.py MiniRocket ARCHIVE -o results.csv [--shots 5] [--datasets A,B]
"""

import argparse
import logging
from pathlib import Path
from typing import Any, Self

import numpy as np
from aeon.classification.convolution_based import MiniRocketClassifier, MultiRocketHydraClassifier
from aeon.classification.interval_based import QUANTClassifier
from sklearn.base import BaseEstimator
from sklearn.ensemble import ExtraTreesClassifier

from tschorus._utils.parallel import get_thread_count
from tschorus.data.cases import Cases, as_cases, interpolate_missing_in_place
from tschorus.data.settings import parse_name_list
from tschorus.evaluation.benchmark.archive import LabelBudget
from tschorus.evaluation.benchmark.runner import run_benchmark

N_JOBS = get_thread_count()
PEERS = {
    "MultiRocket-Hydra": lambda: MultiRocketHydraClassifier(n_jobs=N_JOBS, random_state=0),
    "MiniRocket": lambda: MiniRocketClassifier(n_jobs=N_JOBS, random_state=0),
    # QUANT's own forest, which by default would use one core.
    "QUANT": lambda: QUANTClassifier(
        estimator=ExtraTreesClassifier(200, max_features=0.1, criterion="entropy", n_jobs=N_JOBS), random_state=0
    ),
}
MIN_LENGTH = 10  # required by MultiRocket


def pad_cases(cases: Cases, length: int) -> np.ndarray:
    """Return an array for aeon: gaps are interpolated, and cases are truncated or padded with their mean."""
    array = np.empty((len(cases), cases.n_channels, length))
    for index, padded in enumerate(array):
        series = cases[index][:, :length].astype(float)
        interpolate_missing_in_place(series)
        padded[:, : series.shape[1]], padded[:, series.shape[1] :] = series, series.mean(axis=1, keepdims=True)
    return array


class Peer(BaseEstimator):
    """Adapts aeon's classifiers to cases with gaps and of unequal length."""

    def __init__(self, name: str) -> None:
        self.name = name

    def fit(self, X: Any, y: np.ndarray) -> Self:
        cases = as_cases(X)
        self.length_ = max(MIN_LENGTH, int(cases.lengths.max()))
        self.model_ = PEERS[self.name]().fit(pad_cases(cases, self.length_), y)
        self.classes_ = self.model_.classes_
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        return self.model_.predict_proba(pad_cases(as_cases(X), self.length_))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("archive", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--shots", type=int)
    parser.add_argument("--datasets", type=parse_name_list)
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    table, _ = run_benchmark(
        Peer(options.peer), options.archive, options.output, LabelBudget(options.shots), options.datasets
    )
    print(table.drop_nulls().select("accuracy", "log_loss", "calibration_error").mean())


if __name__ == "__main__":
    main()
