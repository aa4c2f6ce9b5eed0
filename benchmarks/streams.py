"""Measures how many 6-channel 100 Hz streams one core sustains: seconds of signal per second of CPU time.

OMP_NUM_THREADS=1 python benchmarks/streams.py
"""

import io
import time
from collections.abc import Callable

import numpy as np
import polars as pl
from timing import make_tones, print_table

import tschorus

RATE = 100
SECONDS = 120
CHANNELS = [f"{sensor}_{axis}" for sensor in ("acc", "gyro") for axis in "xyz"]


class ChunkedPipe(io.BytesIO):
    """Simulates a pipe that returns `lines_per_read` lines per read."""

    def __init__(self, text: str, lines_per_read: int) -> None:
        super().__init__(text.encode())
        self._lines_per_read = lines_per_read

    def read1(self, size: int | None = -1) -> bytes:
        return b"".join(self.readline() for _ in range(self._lines_per_read))


def measure_throughput(function: Callable[..., object], *arguments: object) -> str:
    started = time.process_time()
    function(*arguments)
    return f"{SECONDS / (time.process_time() - started):,.0f}"


def main() -> None:
    X, y = make_tones(1000, len(CHANNELS), 2 * RATE, classes=5)
    y = np.random.default_rng(0).permutation(y)  # so that the classifier keeps all of its components
    model = tschorus.Classifier(device="cpu").fit(tschorus.Dataset(X, y, channels=CHANNELS, rate=RATE))
    samples = np.hstack(list(make_tones(SECONDS // 2, len(CHANNELS), 2 * RATE, classes=5, seed=1)[0]))
    times = np.arange(samples.shape[1]) / RATE
    text = pl.DataFrame(samples, schema=CHANNELS, orient="col").with_columns(time=times).write_csv()

    def push_arrays(chunk_size: int) -> None:
        stream = model.stream(step="1s")
        for start in range(0, len(times), chunk_size):
            stream.push(samples[:, start : start + chunk_size], times[start : start + chunk_size])

    def read_csv(chunk_size: int) -> None:
        list(model.stream(step="1s").read_text(ChunkedPipe(text, chunk_size)))

    push_arrays(len(times))  # builds the encoder's graph
    print("Windows of 2 s, one a second; 1,000 training windows.")
    rows = [
        [str(chunk_size), measure_throughput(push_arrays, chunk_size), measure_throughput(read_csv, chunk_size)]
        for chunk_size in (1, 10, 100, 1000)
    ]
    print_table([["samples a chunk", "streams of arrays", "streams of CSV"], *rows])


if __name__ == "__main__":
    main()
