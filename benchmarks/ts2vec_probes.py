"""TS2Vec's accuracy with each probe, with one encoder per dataset: python benchmarks/ts2vec_probes.py ARCHIVE

The SVM's figures are those of `tschorus benchmark ARCHIVE --model ts2vec`.
"""

import argparse
import time
from pathlib import Path

import numpy as np

from tschorus import TS2Vec
from tschorus.data.cases import as_cases
from tschorus.evaluation.benchmark.archive import find_datasets, read_splits
from tschorus.models.ts2vec.estimators import PROBES, fit_probe
from tschorus.models.ts2vec.state import TS2VecState


def score_probes(path: Path) -> list[float]:
    train, test = read_splits(path)
    model = TS2Vec().fit(train)
    features = model.transform(train)
    classes, codes = np.unique(train.y, return_inverse=True)
    scores = []
    for probe in PROBES:
        state = TS2VecState(model.state_, *fit_probe(probe, features, codes, None, model.random_state))
        predicted = classes[state.predict_proba(as_cases(test), model.device).argmax(axis=1)]
        scores.append(100 * np.mean(predicted == test.y))
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path)
    parser.add_argument("--datasets", help="comma-separated dataset names")
    options = parser.parse_args()
    paths = find_datasets(options.archive)
    print("dataset", *PROBES, "CPU seconds", sep=",")
    results = []
    for name in options.datasets.split(",") if options.datasets else paths:
        started = time.process_time()
        results.append(score_probes(paths[name]))
        print(name, *np.round(results[-1], 2), round(time.process_time() - started), sep=",", flush=True)
    print("mean", *np.mean(results, axis=0).round(2), sep=",")


if __name__ == "__main__":
    main()
