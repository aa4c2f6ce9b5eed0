"""Measures `Embedder`, `suggest_cases`, `find_label_errors` and `find_segments` against their baselines.

Usage: labelling.py {neighbours,suggestions,errors} FIELD_DIRECTORY | labelling.py segments WATCH_DIRECTORY
       labelling.py latency
FIELD_DIRECTORY has one .npz file per task. WATCH_DIRECTORY has one subdirectory per subject, and CSV files with a
timestamp in milliseconds and a label on every row. `errors` needs cleanlab, and `segments` needs ruptures.
"""

import argparse
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import scipy

import tschorus
from tschorus.evaluation.report.text import format_table
from tschorus.labelling.head import EmbeddingHead
from tschorus.labelling.selection import select_cases

ROUNDS = 3
POOL_FRACTION = 0.9
FIRST_POOL_SEED = 100  # lower seeds were used for tuning
ERROR_RATE = 0.1
TOLERANCE_MS = 500
# Each grid contains the best penalty of its cost function, for standardized channels.
RUPTURES_PENALTIES = {
    "linear": np.geomspace(30, 480, 13),
    "rbf": np.geomspace(4, 64, 13),
    "normal": np.geomspace(400, 900, 9),
}
# About one second, as in find_segments. With the default of 2, ruptures scores much lower.
RUPTURES_MIN_SIZE = 100


@dataclass(frozen=True)
class FieldTask:
    train: tschorus.Dataset
    test: tschorus.Dataset

    @classmethod
    def from_file(cls, path: Path) -> FieldTask:
        arrays = np.load(path)
        return cls(
            *(
                tschorus.Dataset(arrays[f"X_{part}"], arrays[f"y_{part}"], groups=arrays.get(f"g_{part}"))
                for part in ("train", "test")
            )
        )


def measure_neighbours(task: FieldTask, seed_count: int) -> dict[str, float]:
    """Return the test accuracy of the nearest training case by cosine, and that of `Classifier`."""
    scores = {}
    for name, y in (("without labels", None), ("with labels", task.train.y)):
        embedder = tschorus.Embedder().fit(task.train, y)
        nearest = (embedder.transform(task.test) @ embedder.transform(task.train).T).argmax(axis=1)
        scores[name] = np.mean(task.train.y[nearest] == task.test.y)
    return scores | {"Classifier": tschorus.Classifier().fit(task.train).score(task.test)}


def measure_suggestions(task: FieldTask, seed_count: int) -> dict[str, float]:
    """Return the test accuracy of `Classifier` with three labels per class on average, suggested or random."""
    y = task.train.y
    n_classes = len(set(y))
    embeddings = tschorus.Embedder().fit_transform(task.train)
    cases = tschorus.Classifier().prepare(task.train + task.test)
    test_cases = cases.select_rows(np.arange(len(y), len(cases)))

    def score_labels(rows: np.ndarray) -> float:
        if len(set(y[rows])) == 1:
            return np.mean(task.test.y == y[rows[0]])
        return tschorus.Classifier().fit(cases.select_rows(rows), y[rows]).score(test_cases, task.test.y)

    scores = []
    for seed in range(FIRST_POOL_SEED, FIRST_POOL_SEED + seed_count):
        # The suggestions are deterministic, so each seed draws another pool.
        pool = np.random.default_rng(seed).permutation(len(y))[: round(POOL_FRACTION * len(y))]
        labels = np.full(len(pool), None)
        for _ in range(ROUNDS):
            rows = tschorus.suggest_cases(task.train[pool], labels, n_classes, embeddings=embeddings[pool])
            labels[rows] = y[pool[rows]]
        selections = pool[: ROUNDS * n_classes], pool[np.not_equal(labels, None)], pool[: 2 * ROUNDS * n_classes]
        scores.append([score_labels(rows) for rows in selections])
    return dict(zip(("random", "suggested", "twice as many random"), np.mean(scores, axis=0), strict=True))


def measure_errors(task: FieldTask, seed_count: int) -> dict[str, float]:
    """Return the fraction of randomly changed training labels that are among as many top suspects."""
    from cleanlab.rank import get_label_quality_scores

    classes, codes = np.unique(task.train.y, return_inverse=True)
    embeddings = tschorus.Embedder().fit_transform(task.train)
    methods = "self_confidence", "normalized_margin"
    recalls = []
    for seed in range(seed_count):
        rng = np.random.default_rng(seed)
        wrong_rows = rng.permutation(len(codes))[: round(ERROR_RATE * len(codes))]
        noisy = codes.copy()
        noisy[wrong_rows] = (codes[wrong_rows] + rng.integers(1, len(classes), len(wrong_rows))) % len(classes)
        table = tschorus.find_label_errors(task.train, noisy, embeddings=embeddings)
        probabilities = table.sort("index").select("^p_.*$").to_numpy()
        rankings = [table["index"].to_numpy()]
        rankings += [get_label_quality_scores(noisy, probabilities, method=method).argsort() for method in methods]
        recalls.append([np.isin(ranking[: len(wrong_rows)], wrong_rows).mean() for ranking in rankings])
    names = "find_label_errors", *(f"cleanlab {method}" for method in methods)
    return dict(zip(names, np.mean(recalls, axis=0), strict=True))


def compute_f1(true_times: list[np.ndarray], found_times: list[np.ndarray]) -> float:
    """Return F1, pooled over the recordings. Each change point matches at most one other, within TOLERANCE_MS."""
    match_count = 0
    for true, found in zip(true_times, found_times, strict=True):
        next_index = 0
        for change_time in true:
            next_index = max(next_index, np.searchsorted(found, change_time - TOLERANCE_MS))
            if next_index < len(found) and found[next_index] <= change_time + TOLERANCE_MS:
                match_count += 1
                next_index += 1
    return 2 * match_count / sum(map(len, true_times + found_times))


def fit_ruptures(cost: str, signal: np.ndarray) -> Any:
    import ruptures

    if cost != "normal":
        return ruptures.KernelCPD(cost, RUPTURES_MIN_SIZE).fit(signal)
    search = ruptures.Pelt(cost, min_size=RUPTURES_MIN_SIZE, jump=10).fit(signal)
    search.cost.error = cache(search.cost.error)  # shared by all penalties
    return search


def print_segment_scores(directory: Path) -> None:
    frames = [pl.read_csv(path) for path in sorted(directory.glob("*/*.csv"))]
    times = [frame["timestamp"].to_numpy() for frame in frames]
    true_times = [frame.filter(pl.col("label") != pl.col("label").shift())["timestamp"].to_numpy() for frame in frames]
    found = [tschorus.find_segments(tschorus.read(frame.drop("label")))["start"].to_numpy()[1:] for frame in frames]
    rows = [["method", "penalty", "F1"], ["find_segments", "default", f"{compute_f1(true_times, found):.3f}"]]
    signals = [frame.drop("timestamp", "label").to_numpy() for frame in frames]
    for cost, penalties in RUPTURES_PENALTIES.items():
        searches = [fit_ruptures(cost, scipy.stats.zscore(signal)) for signal in signals]
        scores = {}
        for penalty in penalties:
            found = [steps[search.predict(pen=penalty)[:-1]] for steps, search in zip(times, searches, strict=True)]
            scores[penalty] = compute_f1(true_times, found)
        best = max(scores, key=scores.get)
        rows.append([f"ruptures {cost}", f"{best:.0f}", f"{scores[best]:.3f}"])
    print(format_table(rows))


def print_latency() -> None:
    """Print the CPU time from new labels to new proposals and suggestions, for 50,000 embeddings."""
    rng = np.random.default_rng(0)
    embeddings = rng.standard_normal((50_000, 256), dtype=np.float32) / 16
    for label_count in (100, 10_000):
        codes = np.where(np.arange(len(embeddings)) < label_count, rng.integers(10, size=len(embeddings)), -1)
        start = time.process_time()
        EmbeddingHead.fit(embeddings[:label_count], codes[:label_count])(embeddings)
        middle = time.process_time()
        select_cases(embeddings, codes, 10)
        print(
            f"{label_count} labels: proposals {middle - start:.2f} s, suggestions {time.process_time() - middle:.2f} s"
        )


def main() -> None:
    measures = {"neighbours": measure_neighbours, "suggestions": measure_suggestions, "errors": measure_errors}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=[*measures, "segments", "latency"])
    parser.add_argument("directory", type=Path, nargs="?")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    if options.measure == "latency":
        print_latency()
    elif options.measure == "segments":
        print_segment_scores(options.directory)
    else:
        results = {
            path.stem: measures[options.measure](FieldTask.from_file(path), options.seeds)
            for path in sorted(options.directory.glob("*.npz"))
        }
        names = list(next(iter(results.values())))
        results["mean"] = {name: np.mean([scores[name] for scores in results.values()]) for name in names}
        rows = [[task, *(f"{100 * scores[name]:.1f}" for name in names)] for task, scores in results.items()]
        print(format_table([["task", *names], *rows]))


if __name__ == "__main__":
    main()
