"""Sends SIGKILL to `tschorus predict MODEL - --state FILE` at random points, and compares its events with the file's.

After each kill, the source sends all rows again. The exit status is 1 if an event is lost or changed.

python benchmarks/anomaly_kills.py [MIN_KILLS]
"""

import json
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from timing import print_table

import tschorus

MACHINE_COUNT = 2
FAULTY_STEPS = 24_000
QUIET_STEPS = 3000  # after the faults, so that every event ends
RATE = 50
DELAY_SECONDS = 0.001, 1.0  # the bounds of a log-uniform distribution


def generate_signal(length: int, rng: np.random.Generator) -> pl.DataFrame:
    steps = np.arange(length)
    return pl.DataFrame({"seconds": steps / RATE, "shake": np.sin(steps / 5) + rng.normal(0, 0.05, length)})


def generate_machine(name: str, rng: np.random.Generator) -> pl.DataFrame:
    """Return a signal with 20 spikes, a level shift of 5,000 steps, and a dropout of 200."""
    frame = generate_signal(FAULTY_STEPS + QUIET_STEPS, rng)
    values = frame["shake"].to_numpy(writable=True)
    shift_start, dropout_start = rng.integers(FAULTY_STEPS - 5000, size=2)
    values[rng.integers(FAULTY_STEPS, size=20)] += 3
    values[shift_start : shift_start + 5000] += 1.5
    values[dropout_start : dropout_start + 200] = np.nan
    return frame.with_columns(shake=pl.Series(values.round(4), nan_to_null=True), machine=pl.lit(name))


def run_until_killed(command: list, data_path: Path, events_path: Path, delay: float) -> int:
    """Kill the process `delay` seconds after its first event, which starts a checkpoint. Return its exit status."""
    with data_path.open("rb") as source, events_path.open("ab") as output:
        size = events_path.stat().st_size
        with subprocess.Popen(command, stdin=source, stdout=output, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and events_path.stat().st_size == size:
                time.sleep(0.001)
            time.sleep(delay)
            process.kill()
    return process.returncode


def get_event_key(row: dict) -> tuple:
    return row["id"], row["start"], row["end"], row["kind"]


def run_trial(directory: Path, rng: np.random.Generator) -> list[int]:
    """Return the counts of kills, expected events, lost events, unexpected events, repeats and leftover files."""
    model_path, events_path, state_path = directory / "model.tsc", directory / "events.jsonl", directory / "state"
    detector = tschorus.AnomalyDetector().fit(tschorus.read(generate_signal(4000, rng)))
    detector.save(model_path)
    machines = [generate_machine(f"pump-{index}", rng) for index in range(MACHINE_COUNT)]
    frame = pl.concat(machines).sort("seconds", maintain_order=True)
    expected = set(map(get_event_key, tschorus.timeline(detector, detector.read(frame, id="machine")).to_dicts()))

    data_path = directory / "data.csv"
    frame.write_csv(data_path)
    command = [sys.executable, "-m", "tschorus", "predict", model_path, "-", "--id", "machine", "--json"]
    command += ["--state", state_path]
    kill_count = 0
    while status := run_until_killed(command, data_path, events_path, np.exp(rng.uniform(*np.log(DELAY_SECONDS)))):
        if status != -signal.SIGKILL:
            sys.exit(f"The process exited with status {status}.")
        kill_count += 1
    keys = [get_event_key(json.loads(line)) for line in events_path.read_bytes().splitlines()]
    leftover_count = len(set(directory.iterdir()) - {model_path, events_path, state_path, data_path})
    actual = set(keys)
    differences = len(expected - actual), len(actual - expected), len(keys) - len(actual)
    return [kill_count, len(expected), *differences, leftover_count]


def main(min_kill_count: int) -> None:
    trials = []
    while sum(kill_count for kill_count, *_ in trials) < min_kill_count:
        with tempfile.TemporaryDirectory() as directory:
            trials.append(run_trial(Path(directory), np.random.default_rng(len(trials))))
    names = ["kills", "events", "lost", "unexpected", "repeated", "leftover files"]
    totals = dict(zip(names, np.sum(trials, axis=0), strict=True))
    print_table([names, list(map(str, totals.values()))])
    sys.exit(bool(totals["lost"] or totals["unexpected"]))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100)
