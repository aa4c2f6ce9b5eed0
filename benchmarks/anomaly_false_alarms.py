"""Measures the fraction of new normal steps and cases above the threshold, for each requested false alarm rate.

On labelled series, it also measures the anomalies found, the false events and VUS-PR. An event is false if it starts
at a normal step, so a lasting change that starts at a labelled anomaly is not.

python benchmarks/anomaly_false_alarms.py [DIRECTORY of labelled series]
"""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from scipy.ndimage import maximum_filter1d
from scipy.signal import lfilter
from timing import print_table

from tschorus import AnomalyDetector
from tschorus.evaluation.benchmark.anomaly import compute_vus_pr, estimate_buffer_size, read_labelled_series

RATES = 0.05, 0.01, 0.001
REAL_RATES = None, 0.01
MIN_NORMAL_STEPS = 1000
TOLERANCE_STEPS = 32  # an alarm this close to an anomaly finds it, and alarms this close together are one run
NEW_STEPS = 40_000
CASE_STEPS = 64
ANOMALY_RADIUS = 640  # steps further than this from an anomaly are normal


def generate_stationary_signals(n_steps: int) -> Iterator[np.ndarray]:
    """Yield three each of white noise, AR(1) noise, a sinusoid, a jittered square wave and a modulated sinusoid."""
    steps = np.arange(n_steps)
    for rng in map(np.random.default_rng, range(3)):
        noise = rng.standard_normal((5, n_steps))
        yield noise[0]
        yield lfilter([1], [1, -0.95], noise[1])
        yield np.sin(steps / 7.3) + 0.1 * noise[2]
        yield np.sign(np.sin(steps / 20 + 0.02 * noise[3].cumsum())) + 0.2 * noise[4]
        yield np.sin(steps / 3) * (1 + 0.5 * np.sin(steps / 90)) + 0.1 * rng.standard_t(5, n_steps)


def measure_step_rates(signal: np.ndarray, n_training: int, is_counted: np.ndarray) -> list[float]:
    detectors = [AnomalyDetector(false_alarm_rate=rate).fit([signal[..., :n_training]]) for rate in RATES]
    return [np.mean(detector.step_scores([signal])[0][is_counted] > detector.threshold_) for detector in detectors]


def measure_case_rates(signal: np.ndarray, n_training: int) -> list[float]:
    normal, new = np.split(signal.reshape(-1, CASE_STEPS), [n_training])
    detectors = [AnomalyDetector(false_alarm_rate=rate).fit(normal) for rate in RATES]
    scores = detectors[0].score_samples(new)
    return [np.mean(scores < detector.offset_) for detector in detectors]


def measure_real_series(path: Path, rate: float | None) -> dict[str, float]:
    """Return the measures of one series. Those of alarms are omitted if it has too few normal test steps."""
    X, labels, n_training = read_labelled_series(path)
    detector = AnomalyDetector(false_alarm_rate=rate).fit([X[:, :n_training]])
    scores = detector.step_scores([X])[0]
    track = "univariate" if len(X) == 1 else "multivariate"
    measures = {f"VUS-PR, {track}": compute_vus_pr(labels, scores, estimate_buffer_size(X[0]))}
    is_normal = ~maximum_filter1d(labels, 2 * ANOMALY_RADIUS + 1) & (np.arange(len(labels)) >= n_training)
    if is_normal.sum() < MIN_NORMAL_STEPS:
        return measures
    is_alarm = scores > detector.threshold_
    bounds = np.flatnonzero(np.diff(labels, prepend=False, append=False)).reshape(-1, 2)
    anomalies = [
        slice(max(0, start - TOLERANCE_STEPS), end + TOLERANCE_STEPS) for start, end in bounds if end > n_training
    ]
    run_count = np.count_nonzero(np.diff(np.flatnonzero(is_alarm & is_normal), prepend=-np.inf) > TOLERANCE_STEPS + 1)
    events = detector.find_events([X])[0]
    false_count = sum(is_normal[event.start] for event in events)
    is_in_event = np.zeros(len(labels), dtype=bool)
    is_in_false_event = np.zeros(len(labels), dtype=bool)
    for event in events:
        is_in_event[event.start : event.end] = True
        is_in_false_event[event.start : event.end] |= is_normal[event.start]
    return measures | {
        "normal steps in alarm, %": 100 * is_alarm[is_normal].mean(),
        "series over 1%, %": 100 * (is_alarm[is_normal].mean() > 0.01),
        "anomalies found, %": 100 * np.mean([is_alarm[steps].any() for steps in anomalies]),
        "false runs of alarms per 100,000 steps": 1e5 * run_count / is_normal.sum(),
        "false events per 100,000 steps": 1e5 * false_count / is_normal.sum(),
        "normal steps inside an event, %": 100 * is_in_event[is_normal].mean(),
        "normal steps inside a false event, %": 100 * is_in_false_event[is_normal].mean(),
        "anomalies inside an event, %": 100 * np.mean([is_in_event[steps].any() for steps in anomalies]),
    }


def print_real_measures(directory: Path) -> None:
    for rate in REAL_RATES:
        results = [measure_real_series(path, rate) for path in sorted(directory.glob("*.npz"))]
        rows = [[f"false_alarm_rate={rate}", "series", "mean"]]
        for name in dict.fromkeys(name for result in results for name in result):
            values = [result[name] for result in results if name in result]
            rows.append([name, str(len(values)), f"{np.mean(values):.3f}"])
        print_table(rows)


def format_row(name: str, rates: Iterable[list[float]]) -> list[str]:
    table = np.array(list(rates))
    return [name, str(len(table)), *(f"{column.mean():.2%} ({np.median(column):.2%})" for column in table.T)]


def print_stationary_rates() -> None:
    rows = [["normal data", "series", *(f"{rate:.1%} requested: mean (median)" for rate in RATES)]]
    for size in (2000, 20_000):
        is_new = np.arange(size + NEW_STEPS) >= size
        rows.append(
            format_row(
                f"steady, {size:,} steps",
                (measure_step_rates(x, size, is_new) for x in generate_stationary_signals(len(is_new))),
            )
        )
    rows.append(
        format_row(
            "steady, 300 cases", (measure_case_rates(x, 300) for x in generate_stationary_signals(1300 * CASE_STEPS))
        )
    )
    print_table(rows)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print_real_measures(Path(sys.argv[1]))
    else:
        print_stationary_rates()
