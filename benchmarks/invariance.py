"""Measures accuracy on held-out subjects when test windows are randomly rotated or mirrored.

python benchmarks/invariance.py WATCH_DIRECTORY [FIELD.npz ...]
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation
from timing import print_table

import tschorus
from tschorus.features.invariants import build_invariants


def transform_devices(data: tschorus.Dataset, mirrored: bool) -> tschorus.Dataset:
    """Apply a random rotation, or a random axis flip, to each device of each case. Attitude angles are unchanged."""
    rng = np.random.default_rng(0)
    X = np.array(data.X, dtype=float)
    invariants = build_invariants("rotation", None, data.channels, X.shape[1])
    for device in np.unique(invariants.references):
        flips = np.eye(3) * (1 - 2 * np.eye(3)[rng.integers(3, size=len(X))])[:, None]
        matrices = flips if mirrored else Rotation.random(len(X), rng).as_matrix()
        for triple in invariants.triples[invariants.references == device]:
            # Angular velocity and magnetic field are axial vectors: a mirror flips their other two axes.
            is_axial = any(word in data.channels[triple[0]] for word in ("gyro", "rotation", "mag"))
            X[:, triple] = (-1 if mirrored and is_axial else 1) * matrices @ X[:, triple]
    return replace(data, X=X)


def measure_accuracies(invariant_to: str | None, folds: list[tuple[tschorus.Dataset, tschorus.Dataset]]) -> list[str]:
    is_correct = []
    for train, test in folds:
        model = tschorus.Classifier(invariant_to=invariant_to).fit(train)
        is_correct.append(
            [
                model.predict(cases) == test.y
                for cases in (test, transform_devices(test, False), transform_devices(test, True))
            ]
        )
    return [f"{100 * accuracy:.1f}" for accuracy in np.hstack(is_correct).mean(axis=1)]


def main(watch_directory: str, *files: str) -> None:
    watch = tschorus.read(watch_directory, label="label", group="folder", window=100, step=50)
    tasks = {"watch": [(watch[train], watch[test]) for train, test in watch.splits()]}
    for file in files:
        tasks[Path(file).stem] = [(tschorus.read(file, split="train"), tschorus.read(file, split="test"))]
    rows = [["task", "invariant_to", "original", "rotated", "mirrored"]]
    for name, folds in tasks.items():
        for invariant_to in (None, "rotation", "mirror", "rotation,mirror"):
            rows.append([name, invariant_to or "-", *measure_accuracies(invariant_to, folds)])
    print_table(rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
