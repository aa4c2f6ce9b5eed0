"""Compares warm fit and predict time with aeon's: python benchmarks/classifier_speed.py UCR UEA FIELD OUTPUT

Writes the results per dataset to OUTPUT.csv, and a plot of time against the number of channels to OUTPUT.svg.
"""

import argparse
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from matplotlib import pyplot
from peers import MIN_LENGTH, PEERS, pad_cases
from timing import make_tones, measure_best_seconds, print_table

from tschorus import Classifier
from tschorus.data.cases import as_cases
from tschorus.evaluation.benchmark.archive import find_datasets, read_splits

# Chosen for variety in cases (20 to 1,800), length (15 to 2,844), channels (1 to 12) and classes (2 to 50).
ARCHIVE_DATASETS = """
    ACSF1 Adiac ArrowHead Beef CBF Chinatown Computers CricketX ECG5000 FaceAll FiftyWords GunPoint
    MelbournePedestrian PhalangesOutlinesCorrect Rock SmoothSubspace SyntheticControl Trace
    ArticularyWordRecognition BasicMotions Handwriting JapaneseVowels
"""
# Its windows are 6 x 128, and its model keeps the encoder.
LATENCY_DATASET = "RobotTerrain"
# Synthetic datasets of 200 training and 200 test cases of 128 steps. They are plotted, and excluded from the ratios.
CHANNELS = (1, 3, 6, 12, 24, 64, 256)
LARGE_CASE_COUNTS = (9000, 11_000)
# The first run compiles aeon's kernels and traces the encoder, so the faster of two runs is reported.
RUN_COUNT = 2

# Training cases, labels and groups, then test cases and labels.
type Split = tuple[Any, np.ndarray, np.ndarray | None, Any, np.ndarray]


def read_split(path: Path) -> Split:
    train, test = read_splits(path)
    return train.X, train.require_classes(), train.provenance.get_cv_groups(), test.X, test.require_classes()


def uses_encoder(model: Classifier) -> bool:
    return model.state_.model.feature_map.n_pooled_features > 0


def measure_split(split: Split, peer_names: list[str]) -> Iterator[dict[str, Any]]:
    """Yield a row per model. The models alternate, and the conversion to aeon's input format is not timed."""
    X, y, groups, X_test, y_test = split
    length = max(MIN_LENGTH, int(as_cases(X).lengths.max()))
    padded, padded_test = (pad_cases(as_cases(cases), length) for cases in (X, X_test))
    for name in ["Classifier", *peer_names] * RUN_COUNT:
        started = time.perf_counter()
        model = PEERS[name]().fit(padded, y) if name in PEERS else Classifier().fit(X, y, groups)
        predictions = model.predict(padded_test if name in PEERS else X_test)
        yield {
            "model": name,
            "seconds": time.perf_counter() - started,
            "accuracy": np.mean(predictions == y_test),
            "uses_encoder": None if name in PEERS else uses_encoder(model),
        }


def plot_times(table: pl.DataFrame, path: Path) -> None:
    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    for (model,), rows in table.group_by("model", maintain_order=True):
        axes.plot(CHANNELS, rows["seconds"], marker="o", label=model)
    axes.set(xscale="log", yscale="log", xlabel="channels", ylabel="seconds to fit 200 cases and predict 200")
    axes.set_xticks(CHANNELS, map(str, CHANNELS))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend(frameon=False)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    with pyplot.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def print_speedups(table: pl.DataFrame, peer_name: str) -> None:
    peer = table.filter(model=peer_name).select("dataset", peer_seconds="seconds")
    joined = table.filter(model="Classifier").join(peer, on="dataset")
    joined = joined.with_columns(speedup=pl.col("peer_seconds") / pl.col("seconds")).sort("speedup")
    rows = [[f"Speed-up over {peer_name}", "Datasets", "Geometric mean", "Minimum", "Seconds", "Its seconds"]]
    for title, subset in {"all datasets": joined, "those that keep the encoder": joined.filter("uses_encoder")}.items():
        mean = f"{np.exp(np.log(subset['speedup'].to_numpy()).mean()):.2f}"
        minimum = f"{subset['speedup'][0]:.2f} ({subset['dataset'][0]})"
        totals = [f"{subset[column].sum():.1f}" for column in ("seconds", "peer_seconds")]
        rows.append([title, str(len(subset)), mean, minimum, *totals])
    print_table(rows)


def print_latency(split: Split) -> None:
    X, y, groups, X_test, _ = split
    X, window = np.asarray(X, dtype=float), np.asarray(X_test[:1], dtype=float)
    models = Classifier().fit(X, y, groups), PEERS["MiniRocket"]().fit(X, y)
    assert uses_encoder(models[0])
    samples = [
        [measure_best_seconds(partial(model.predict_proba, window), repeats=1) for _ in range(300)] for model in models
    ]
    latency, peer_latency = 1000 * np.median(samples, axis=1)
    print(f"One window, median: {latency:.2f} ms, MiniRocket {peer_latency:.2f} ms, {peer_latency / latency:.2f}x")


def print_large_fit_times() -> None:
    for case_count in LARGE_CASE_COUNTS:
        # The tone is buried in noise, so that no descriptor kernel replaces the encoder.
        X, y = make_tones(case_count, 3, 128, 4)
        X += 2 * np.random.default_rng(1).standard_normal(X.shape, dtype=np.float32)
        model = Classifier()
        seconds = measure_best_seconds(partial(model.fit, X, y), repeats=1)
        assert uses_encoder(model)
        print(f"Fit on {case_count:,} cases of 3 x 128: {seconds:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("ucr", "uea", "field", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--skip-hydra", action="store_true", help="skip MultiRocket-Hydra, which is the slowest")
    options = parser.parse_args()
    peer_names = ["MiniRocket", *([] if options.skip_hydra else ["MultiRocket-Hydra"])]

    archives = find_datasets(options.ucr) | find_datasets(options.uea)
    paths = {name: archives[name] for name in ARCHIVE_DATASETS.split()} | find_datasets(options.field)
    splits = {name: read_split(path) for name, path in paths.items()}
    for count in CHANNELS:
        splits[f"Tones{count}"] = (*make_tones(200, count, 128, 4), None, *make_tones(200, count, 128, 4, seed=1))
    rows = [{"dataset": name} | row for name, split in splits.items() for row in measure_split(split, peer_names)]
    table = pl.DataFrame(rows).group_by("dataset", "model", maintain_order=True).min()
    table.write_csv(options.output.with_suffix(".csv"), float_precision=4)

    is_real = pl.col("dataset").is_in(list(paths))
    plot_times(table.filter(~is_real), options.output.with_suffix(".svg"))
    for peer_name in peer_names:
        print_speedups(table.filter(is_real), peer_name)
    print_latency(splits[LATENCY_DATASET])
    print_large_fit_times()


if __name__ == "__main__":
    main()
