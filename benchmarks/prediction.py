"""Prediction latency, scaling and memory: python benchmarks/prediction.py [one_window context growth memory in_use]"""

import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from timing import get_peak_gigabytes, make_tones, measure_best_seconds, print_table

import tschorus
from tschorus._utils.parallel import get_thread_count

MODELS = ("Classifier", "TS2VecFMClassifier", "ChorusTICClassifier")


def measure_median_milliseconds(predict: object, X: np.ndarray) -> float:
    return 1000 * float(
        np.median([measure_best_seconds(lambda case=case: predict(case[None]), repeats=1) for case in X])
    )


def run_latency() -> None:
    X, y = make_tones(1000, 6, 128, 6)
    print("With labels that depend only on the spectrum, so that the other components are dropped:")
    compare_latency(X, y)
    print("With shuffled labels, so that every component is kept:")
    compare_latency(X, np.random.default_rng(0).permutation(y))


def compare_latency(X: np.ndarray, y: np.ndarray) -> None:
    import onnxruntime
    from peers import PEERS

    queries, _ = make_tones(100, 6, 128, 6, seed=1)
    model = tschorus.Classifier().fit(X, y)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_thread_count()
    with TemporaryDirectory() as directory:
        tschorus.export(model, path := Path(directory, "model.onnx"))
        session = onnxruntime.InferenceSession(path, options)
    predictors = {
        "MultiRocket-Hydra": PEERS["MultiRocket-Hydra"]().fit(X, y).predict,
        "Classifier": model.predict,
        "Classifier as ONNX": lambda case: session.run(None, {"X": case}),
    }
    times = {name: measure_median_milliseconds(predict, queries) for name, predict in predictors.items()}
    rows = [[name, f"{value:.1f}", f"{times['MultiRocket-Hydra'] / value:.1f}"] for name, value in times.items()]
    print_table([["one window", "ms", "ratio"], *rows])


def run_context_cache() -> None:
    """Compare ChorusTIC's cached context with encoding its 500 cases for each prediction."""
    rows = [["channels", "cached ms", "recomputed ms", "ratio"]]
    for channels in (1, 6):
        X, y = make_tones(500, channels, 128, 6)
        cached = measure_median_milliseconds(tschorus.ChorusTICClassifier().fit(X, y).predict, X[:30])
        recomputed = measure_median_milliseconds(
            lambda case, X=X, y=y: tschorus.ChorusTICClassifier().fit(X, y).predict(case), X[:1]
        )
        rows.append([str(channels), f"{cached:.1f}", f"{recomputed:.0f}", f"{recomputed / cached:.0f}"])
    print_table(rows)


def fit_full_model(name: str, n_cases: int, channels: int, length: int) -> object:
    """Fit on shuffled labels, so that the default classifier keeps all of its components."""
    X, y = make_tones(n_cases, channels, length, 4)
    return getattr(tschorus, name)().fit(X, np.random.default_rng(0).permutation(y))


def run_scaling() -> None:
    def measure_seconds(name: str, n_cases: int, channels: int, length: int) -> float:
        model = fit_full_model(name, 40, channels, length)
        X = make_tones(n_cases, channels, length, 4)[0]
        return measure_best_seconds(lambda: model.predict_proba(X), repeats=7)

    rows = [["", "70 x 4 x 170, s", "10x cases", "10x channels", "10x length"]]
    for name in MODELS:
        base, *larger = (
            measure_seconds(name, *np.array([70, 4, 170]) * scale) for scale in [1, *(1 + 9 * np.eye(3, dtype=int))]
        )
        rows.append([name, f"{base:.2f}", *(f"{value / base:.1f}x" for value in larger)])
    print_table(rows)


def run_adaptation() -> None:
    model = fit_full_model("Classifier", 1000, 6, 128)
    X, y = make_tones(1000, 6, 128, 4, seed=1)
    adapted = model.adapt(X[:8], y[:8])
    calls = {
        "predict": lambda: model.predict(X),
        "familiarity alone": lambda: model.familiarity(X),
        "adapt, unlabelled": lambda: model.adapt(X),
        "adapt, to 8 labelled cases": lambda: model.adapt(X[:8], y[:8]),
        "predict after that": lambda: adapted.predict(X),
        "evaluate as fitted": lambda: tschorus.evaluate(model, test=(X, y)),
    }
    print_table(
        [
            ["1,000 windows of 6 x 128", "seconds"],
            *([name, f"{measure_best_seconds(call):.2f}"] for name, call in calls.items()),
        ]
    )


def measure_peak_memory(name: str, n_cases: int, length: int) -> list[str]:
    model = fit_full_model(name, 1000, 1, 64)
    X = np.random.default_rng(1).standard_normal((n_cases, 1, length), dtype=np.float32)
    started = time.perf_counter()
    model.predict_proba(X)
    seconds = time.perf_counter() - started
    return [name, f"{n_cases:,} x {length:,}", f"{seconds:.0f}", f"{get_peak_gigabytes() - X.nbytes / 1e9:.2f}"]


def run_memory() -> None:
    jobs = [("Classifier", 200_000, 64), ("TS2VecFMClassifier", 200_000, 64), *((name, 1, 10**6) for name in MODELS)]
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        print_table(
            [
                ["", "cases x steps", "s", "peak GB less the input"],
                *pool.map(measure_peak_memory, *zip(*jobs, strict=True)),
            ]
        )


if __name__ == "__main__":
    # Memory goes first: a child process inherits its parent's peak.
    benchmarks = {
        "memory": run_memory,
        "one_window": run_latency,
        "context": run_context_cache,
        "growth": run_scaling,
        "in_use": run_adaptation,
    }
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
