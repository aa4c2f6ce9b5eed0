"""Compares reading a large CSV file with polars.read_csv, and times reading many recordings of three sensors.

Usage: reading.py [table] [sensors]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from timing import print_table

ROWS = 10_000_000
CHANNELS = 6
RECORDINGS = (1_000, 10_000)
SENSOR_RATES = {"Accelerometer": 100, "Gyroscope": 50, "Magnetometer": 20}
SECONDS = 5
# Each call runs in a separate process. VmHWM is its peak memory, including mapped file pages.
MEASUREMENT_SCRIPT = """
import re, sys, time, polars, tschorus.io.read
started = time.perf_counter(), time.process_time()
result = {}
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(time.perf_counter() - started[0], time.process_time() - started[1], 1024 * int(peak))
"""


def measure_call(call: str, path: Path, repeats: int) -> np.ndarray:
    """Return the minimum wall-clock seconds, CPU seconds and peak bytes over `repeats` runs."""
    command = [sys.executable, "-c", MEASUREMENT_SCRIPT.format(call), path]
    return np.array([subprocess.check_output(command).split() for _ in range(repeats)], dtype=float).min(axis=0)


def write_table(path: Path, decimals: int | None, dates: bool) -> None:
    rng = np.random.default_rng(0)
    rows = np.arange(ROWS)
    table = pl.DataFrame({f"ch{index}": rng.standard_normal(ROWS) for index in range(CHANNELS)})
    times = pl.Series(1_700_000_000_000 + 10 * rows + rng.integers(3, size=ROWS))
    labels = pl.Series(["walking", "sitting", "running"]).gather(rows // 1730 % 3)
    table = table.with_columns(timestamp=times.cast(pl.Datetime("ms")) if dates else times, label=labels)
    table.write_csv(path, float_precision=decimals)


def run_large_table(directory: Path) -> None:
    rows = [["file", "MB", "polars s", "ours s", "ratio", "CPU ratio", "our peak / values"]]
    files = {"4 decimals": (4, False), "17 digits": (None, False), "4 decimals, ISO times": (4, True)}
    path = directory / "large.csv"
    for name, options in files.items():
        write_table(path, *options)
        polars_seconds, polars_cpu, _ = measure_call("polars.read_csv(sys.argv[1])", path, 3)
        our_seconds, our_cpu, peak = measure_call("tschorus.read(sys.argv[1], window=100, step=50)", path, 3)
        metrics = [
            polars_seconds,
            our_seconds,
            our_seconds / polars_seconds,
            our_cpu / polars_cpu,
            peak / (8 * ROWS * CHANNELS),
        ]
        rows.append([name, f"{path.stat().st_size / 1e6:.0f}", *(f"{metric:.2f}" for metric in metrics)])
    print_table(rows)


def write_recording(directory: Path, index: int) -> None:
    """Write a recording in Sensor Logger's format, with offset and jittered clocks."""
    rng = np.random.default_rng(index)
    directory.mkdir(parents=True)
    for sensor, rate in SENSOR_RATES.items():
        steps = SECONDS * rate
        elapsed = rng.uniform(0, 0.1) + (np.arange(steps) + rng.uniform(-0.1, 0.1, steps)) / rate
        clock = {"time": ((1.7e9 + 60 * index + elapsed) * 1e9).astype(np.int64), "seconds_elapsed": elapsed}
        axes = {axis: rng.standard_normal(steps) for axis in "zyx"}
        pl.DataFrame(clock | axes).write_csv(directory / f"{sensor}.csv", float_precision=5)
    (directory / "Metadata.csv").write_text("version,device name\n3,phone\n")


def run_many_recordings(directory: Path) -> None:
    rows = [["recordings", "s", "CPU s", "CPU ms a recording", "peak MB"]]
    n_written = 0
    for count in RECORDINGS:
        for index in range(n_written, count):
            write_recording(directory / f"class{index % 4}" / f"take{index}", index)
        n_written = count
        seconds, cpu, peak = measure_call("tschorus.read(sys.argv[1], label='folder:2', window='2s')", directory, 1)
        rows.append([f"{count:,}", f"{seconds:.1f}", f"{cpu:.1f}", f"{1000 * cpu / count:.1f}", f"{peak / 1e6:.0f}"])
    print_table(rows)


def main() -> None:
    benchmarks = {"table": run_large_table, "sensors": run_many_recordings}
    for name in sys.argv[1:] or benchmarks:
        with tempfile.TemporaryDirectory() as directory:
            benchmarks[name](Path(directory))


if __name__ == "__main__":
    main()
