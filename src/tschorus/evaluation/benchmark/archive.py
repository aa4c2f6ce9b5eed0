"""Datasets of a classification or regression archive, and scoring on their official splits."""

import hashlib
import time
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from tschorus.data.dataset import Dataset
from tschorus.data.groups import group_rows_by_key
from tschorus.data.regression_targets import validate_regression_targets
from tschorus.errors import InputError
from tschorus.evaluation.fitting import Trainer, infer_task, prepare_cases
from tschorus.io.discovery.files import list_input_files
from tschorus.io.read import read
from tschorus.models.registry import Task

RESAMPLE_COUNT = 5
REGRESSION_SCORES = ("rmse", "mae", "r2", "coverage", "baseline_rmse")
CLASSIFICATION_SCORES = ("accuracy", "balanced_accuracy", "log_loss", "calibration_error")
_SUFFIXES = (".ts", ".tsv", ".arff", ".txt", "")  # in order of preference


def find_datasets(directory: Path) -> dict[str, Path]:
    """Return each dataset's .npz file, or its NAME_TRAIN file if a NAME_TEST file exists, by dataset name."""
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory.")
    datasets = {path.stem: path for path in directory.glob("*.npz")}
    for suffix in _SUFFIXES:
        for path in sorted([*directory.glob(f"*_TRAIN{suffix}"), *directory.glob(f"*/*_TRAIN{suffix}")]):
            name = path.stem.removesuffix("_TRAIN")
            # UEA directories also hold each channel on its own, as NAMEDimension1_TRAIN.arff.
            is_single_channel = name.rstrip("0123456789").endswith("Dimension")
            if not is_single_channel and _get_test_path(path).exists():
                datasets.setdefault(name, path)
    if not datasets:
        raise InputError(f"{directory} has no datasets: expected NAME.npz, or NAME/NAME_TRAIN and NAME_TEST files.")
    return dict(sorted(datasets.items(), key=lambda item: item[0].lower()))


def _get_test_path(train: Path) -> Path:
    return train.with_stem(train.stem.removesuffix("_TRAIN") + "_TEST")


def compute_digest(path: Path) -> str:
    """Return a hash of both splits, which distinguishes different datasets of the same name."""
    splits = [path] if path.suffix == ".npz" else [path, _get_test_path(path)]
    digest = hashlib.sha256()
    for file in chain.from_iterable(map(list_input_files, splits)):
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return f"sha256:{digest.hexdigest()[:12]}"


def read_splits(path: Path) -> tuple[Dataset, Dataset]:
    if path.suffix == ".npz":
        return read(path, split="train"), read(path, split="test")
    return read(path), read(_get_test_path(path))


@dataclass(frozen=True)
class LabelBudget:
    """The part of the official training split to use: all of it, `shots` cases per class, or a `fraction`."""

    shots: int | None = None
    fraction: float | None = None

    def __post_init__(self) -> None:
        if self.shots is not None and self.shots < 1:
            raise InputError(f"`shots={self.shots}` must be at least 1.")
        if self.shots is not None and self.fraction is not None:
            raise InputError("`shots` cannot be combined with `fraction`.")
        if self.fraction is not None and not 0 < self.fraction <= 1:
            raise InputError(f"`fraction={self.fraction}` must be above 0 and at most 1.")

    def __str__(self) -> str:
        if self.shots:
            return f" {self.shots} shots"
        return f" fraction {self.fraction}" if self.fraction else ""

    def sample_training_rows(self, codes: np.ndarray) -> list[np.ndarray]:
        """Return the training rows of each resample, or an empty list if a class has fewer than `shots` cases."""
        if not (self.shots or self.fraction):
            return [np.arange(len(codes))]
        classes = group_rows_by_key(codes)
        if self.shots and min(map(len, classes)) < self.shots:
            return []
        return [self._sample_rows(classes, np.random.default_rng(seed)) for seed in range(RESAMPLE_COUNT)]

    def _sample_rows(self, classes: list[np.ndarray], rng: np.random.Generator) -> np.ndarray:
        samples = []
        for rows in classes:
            size = self.shots or max(1, round((self.fraction or 1) * len(rows)))
            samples.append(rng.permutation(rows)[:size])
        return np.sort(np.concatenate(samples))


def score_dataset(estimator: Any, path: Path, budget: LabelBudget) -> dict[str, float | None]:
    """Return the test scores and the fit and predict time, averaged over the resamples of `budget`.

    The model is fitted with the training groups, if the file has them. Reading is not timed.
    """
    train, test = read_splits(path)
    score_names: tuple[str, ...] = CLASSIFICATION_SCORES
    if infer_task(estimator) is Task.REGRESSION:
        score_names = REGRESSION_SCORES
        train, test = (
            replace(data, y=validate_regression_targets(data.require_labels(), len(data))) for data in (train, test)
        )
    else:
        train.require_classes()
    trainer, test_y = Trainer.from_train_test(estimator, train, test)
    resamples = budget.sample_training_rows(trainer.strata)
    if not resamples:
        return dict.fromkeys([*score_names, "seconds"])
    provenance = train.provenance
    start_time = time.perf_counter()
    test_cases = prepare_cases(estimator, test) if len(resamples) > 1 else test
    prepare_seconds = time.perf_counter() - start_time
    scores = []
    seconds = []
    for rows in resamples:
        start_time = time.perf_counter()
        fitted = trainer.fit(train[rows], rows, provenance.get_cv_groups(rows))
        predictions = fitted.predict_held_out(test_cases, test_y)
        seconds.append(prepare_seconds + time.perf_counter() - start_time)
        scores.append(predictions.compute_scores())
    means = pl.DataFrame(scores).select(score_names).cast(pl.Float64).mean().row(0, named=True)
    return {**means, "seconds": round(float(np.mean(seconds)), 3)}
