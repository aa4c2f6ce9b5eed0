"""The detector against STUMPY's matrix profile, both scoring the same steps against 20,000 training steps.

pip install stumpy
python benchmarks/anomaly_speed.py [STEPS]
"""

import sys
import time
import tracemalloc
from collections.abc import Callable

import numpy as np
import stumpy
from timing import print_table

from tschorus import AnomalyDetector

TRAINING_STEPS = 20_000
WINDOW = 128


def measure_seconds(function: Callable[[], object]) -> np.ndarray:
    """Return the wall-clock time and the CPU time of a call."""
    started = np.array([time.perf_counter(), time.process_time()])
    function()
    return np.array([time.perf_counter(), time.process_time()]) - started


def main(n_steps: int) -> None:
    steps = np.arange(TRAINING_STEPS + n_steps)
    signal = np.sin(steps / 8) + 0.5 * np.sin(steps / 37) + np.random.default_rng(0).normal(0, 0.1, len(steps))
    normal, new = np.split(signal, [TRAINING_STEPS])
    stumpy.stump(new[:500], WINDOW, normal[:500], ignore_trivial=False)  # exclude compilation from the timing
    AnomalyDetector().fit([normal[:2000]])

    detector_seconds = measure_seconds(lambda: AnomalyDetector().fit([normal]).step_scores([new]))
    stumpy_seconds = measure_seconds(lambda: stumpy.stump(new, WINDOW, normal, ignore_trivial=False))
    rows = {
        "tschorus, fit and score": detector_seconds,
        "STUMPY": stumpy_seconds,
        "ratio": stumpy_seconds / detector_seconds,
    }
    print_table(
        [
            [f"{n_steps:,} steps", "seconds", "CPU seconds"],
            *([name, f"{a:.1f}", f"{b:.1f}"] for name, (a, b) in rows.items()),
        ]
    )

    detector = AnomalyDetector().fit([normal])
    growth = [["steps", "CPU seconds", "peak MB"]]
    for length in (n_steps // 4, n_steps // 2, n_steps):
        tracemalloc.start()
        cpu = measure_seconds(lambda length=length: detector.step_scores([new[:length]]))[1]
        growth.append([f"{length:,}", f"{cpu:.2f}", f"{tracemalloc.get_traced_memory()[1] / 1e6:.0f}"])
        tracemalloc.stop()
    print_table(growth)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
