"""Timing, synthetic data and table output for the benchmark scripts."""

import resource
import time
from collections.abc import Callable

import numpy as np

from tschorus.evaluation.report.text import format_table


def measure_best_seconds(function: Callable[[], object], repeats: int = 3) -> float:
    durations = []
    for _ in range(repeats):
        started = time.perf_counter()
        function()
        durations.append(time.perf_counter() - started)
    return min(durations)


def print_table(rows: list[list[str]]) -> None:
    print(format_table(rows), flush=True)


def get_peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def make_tones(n_cases: int, channels: int, length: int, classes: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return float32 noise with a weak sinusoid in the first channel, whose frequency depends on the class."""
    rng, y = np.random.default_rng(seed), np.arange(n_cases) % classes
    X = rng.standard_normal((n_cases, channels, length), dtype=np.float32)
    X[:, 0] += 0.7 * np.sin((0.3 + 0.04 * y)[:, None] * np.arange(length) + rng.uniform(0, 7, (n_cases, 1)))
    return X, y
