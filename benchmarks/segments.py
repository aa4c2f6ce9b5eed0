"""Compares the accuracy of `--segments` with that of unsmoothed windows, on held-out subjects.

Usage: segments.py DIRECTORY [--windows 50 100 200] [--change-cost 0.04]
DIRECTORY has one subdirectory per subject, and a label column in each file.
"""

import argparse
from dataclasses import replace

import numpy as np

import tschorus
from tschorus.data.events import decode_smoothed_codes
from tschorus.evaluation.report.text import format_table

TENTHS = range(1, 11)
FOLDS = 4


def measure_gains(directory: str, window: int, change_cost: float) -> list[float]:
    """Return the accuracy gain from smoothing in percentage points, at steps of 10% to 100% of the window."""
    tenth = window // 10
    train = tschorus.read(directory, label="label", group="folder", window=window, step=window // 2)
    dense = tschorus.read(directory, label="label", group="folder", window=window, step=tenth)
    classes, codes = np.unique(dense.y, return_inverse=True)
    subjects = np.unique(train.groups)
    probabilities = np.empty((len(dense), len(classes)))
    for fold in range(FOLDS):
        model = tschorus.Classifier().fit(train[~np.isin(train.groups, subjects[fold::FOLDS])])
        is_tested = np.isin(dense.groups, subjects[fold::FOLDS])
        probabilities[is_tested] = model.predict_proba(dense[is_tested])

    # The windows of a longer step are among those of the shortest.
    index_in_run = np.arange(len(dense)) - np.searchsorted(dense.X.runs, dense.X.runs)
    results = []
    for tenths in TENTHS:
        rows = np.flatnonzero(index_in_run % tenths == 0)
        windows = replace(dense.X[rows], runs=dense.X.runs[rows])
        unsmoothed = np.mean(probabilities[rows].argmax(axis=1) == codes[rows])
        smoothed = np.mean(decode_smoothed_codes(windows, probabilities[rows], change_cost) == codes[rows])
        results.append(100 * (smoothed - unsmoothed))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--windows", type=int, nargs="+", default=[50, 100, 200])
    parser.add_argument("--change-cost", type=float, default=0.04)
    options = parser.parse_args()
    rows = [["window, step", *(f"{tenths / 10:.1f}" for tenths in TENTHS)]]
    for window in options.windows:
        rows.append(
            [str(window), *(f"{gain:+.2f}" for gain in measure_gains(options.directory, window, options.change_cost))]
        )
    print(format_table(rows))


if __name__ == "__main__":
    main()
