"""Streams a long drifting signal through a detector with checkpoints, and prints the memory use as it goes.

python benchmarks/anomaly_soak.py [STEPS]
"""

import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from timing import get_peak_gigabytes, print_table

from tschorus import AnomalyDetector

TRAINING_STEPS = 4000
CHUNK_STEPS = 100_000
REPORT_COUNT = 5
RATE = 100


def generate_chunk(start: int, length: int, rng: np.random.Generator) -> np.ndarray:
    """Return a noisy sinusoid whose gain varies by 5%."""
    steps = np.arange(start, start + length)
    return (1 + 0.05 * np.sin(steps / 1e6)) * np.sin(steps / 5) + rng.normal(0, 0.05, length)


def main(n_steps: int) -> None:
    rng = np.random.default_rng(0)
    detector = AnomalyDetector().fit([generate_chunk(0, TRAINING_STEPS, rng)])
    rows = [["steps", "CPU seconds", "peak MB", "checkpoint kB", "spikes", "spikes found", "other events"]]
    counts: Counter[bool] = Counter()
    with tempfile.TemporaryDirectory() as directory:
        state_path = Path(directory) / "state"
        stream = detector.stream(state=state_path)
        chunk_count = n_steps // CHUNK_STEPS
        for index in range(chunk_count):
            start = index * CHUNK_STEPS
            values = generate_chunk(start, CHUNK_STEPS, rng)
            values[CHUNK_STEPS // 2] += 2
            events = stream.push(values, np.arange(start, start + CHUNK_STEPS) / RATE).events
            counts.update(event["start"] <= (start + CHUNK_STEPS // 2) / RATE <= event["end"] for event in events)
            stream.save_state()
            if (index + 1) % max(1, chunk_count // REPORT_COUNT) == 0:
                sizes = time.process_time(), 1000 * get_peak_gigabytes(), state_path.stat().st_size / 1000
                values_row = start + CHUNK_STEPS, *sizes, index + 1, counts[True], counts[False]
                rows.append([f"{value:,.0f}" for value in values_row])
    print_table(rows)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 50_000_000)
