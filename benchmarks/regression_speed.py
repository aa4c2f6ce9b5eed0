"""Compares the CPU time to fit and predict of `Regressor` and aeon's DrCIF, on the three smallest datasets.

OMP_NUM_THREADS=1 python benchmarks/regression_speed.py DIRECTORY [TREES]

Requires `pip install aeon`. TREES defaults to aeon's 200. Both models are warmed up, so compilation is not timed.
"""

import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from aeon.regression.interval_based import DrCIFRegressor
from timing import print_table

import tschorus
from tschorus.evaluation.benchmark.archive import find_datasets, read_splits


def measure_model(model: Any, train: tschorus.Dataset, test: tschorus.Dataset) -> tuple[float, float]:
    """Return the CPU seconds and the RMSE."""
    started = time.process_time()
    predicted = model.fit(np.asarray(train.X, dtype=float), train.y).predict(np.asarray(test.X, dtype=float))
    return time.process_time() - started, float(np.sqrt(np.mean((predicted - test.y) ** 2)))


def main(directory: str, trees: str = "200") -> None:
    datasets = {name: read_splits(path) for name, path in find_datasets(Path(directory)).items()}
    smallest = sorted(datasets, key=lambda name: np.size(datasets[name][0].X))[:3]
    train, test = datasets[smallest[0]]
    for model in (tschorus.Regressor(), DrCIFRegressor(n_estimators=1, att_subsample_size=None)):
        measure_model(model, train[:12], test[:2])
    rows = [["dataset", "our seconds", "DrCIF's", "times as fast", "our RMSE", "DrCIF's"]]
    for name in smallest:
        seconds, rmse = measure_model(tschorus.Regressor(device="cpu"), *datasets[name])
        drcif_seconds, drcif_rmse = measure_model(
            DrCIFRegressor(n_estimators=int(trees), random_state=0), *datasets[name]
        )
        speeds = [f"{seconds:.2f}", f"{drcif_seconds:.1f}", f"{drcif_seconds / seconds:.0f}"]
        rows.append([name, *speeds, f"{rmse:.4g}", f"{drcif_rmse:.4g}"])
    print_table(rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
