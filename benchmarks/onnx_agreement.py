"""Compares probabilities from ONNX export and from Python: python benchmarks/onnx_agreement.py DATASET.npz ..."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
from timing import print_table

import tschorus
from tschorus.evaluation.benchmark.archive import read_splits


def measure_differences(model: object, path: Path) -> np.ndarray:
    train, test = read_splits(path)
    with TemporaryDirectory() as directory:
        tschorus.export(model.fit(train), file := Path(directory, "model.onnx"))
        session = onnxruntime.InferenceSession(file)
    X = np.asarray(test.X, dtype=np.float32)
    exported = np.concatenate([session.run(None, {"X": X[start : start + 32]})[0] for start in range(0, len(X), 32)])
    return np.abs(exported - model.predict_proba(X)).max(axis=1)


if __name__ == "__main__":
    rows = [["", "cases", "99th percentile", "maximum"]]
    for model in (tschorus.Classifier(), tschorus.TS2VecFMClassifier()):
        differences = np.concatenate([measure_differences(model, Path(name)) for name in sys.argv[1:]])
        rows.append(
            [repr(model), str(len(differences)), f"{np.quantile(differences, 0.99):.0e}", f"{differences.max():.0e}"]
        )
    print_table(rows)
