"""The TS2Vec paper's anomaly protocol, normal and cold start: python benchmarks/ts2vec_anomaly.py DIRECTORY --delay N

DIRECTORY has one .npz per series, with `X` of shape (channels, time), `labels` of 0 or 1 per step, and `train`. The
protocol trains on the first half of each series, whatever `train` says. The paper's delay is 3 for Yahoo and 7 for KPI.
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scipy
from delayed_metrics import adjust_for_delay, compute_pointwise_scores, suppress_repeated_alarms

from tschorus import InputError, TS2VecDetector, progress
from tschorus.evaluation.benchmark.anomaly import read_labelled_series
from tschorus.evaluation.benchmark.archive import read_splits
from tschorus.evaluation.report.text import format_table
from tschorus.features.stationarity import DifferencingScaler, select_difference_order
from tschorus.models.ts2vec.scorers import COLD_START_DIVISOR, ColdStartScorer

# The alarms and labels of a series, on the steps that are scored.
AlarmsAndLabels = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Series:
    name: str
    values: np.ndarray
    labels: np.ndarray
    half: int
    differences: int

    def scale_training_part(self) -> np.ndarray:
        part = self.values[:, : self.half]
        return DifferencingScaler.fit([part], [self.differences] * len(part))(part)[:, self.differences :]


def load_series(path: Path) -> Series:
    values, labels, _ = read_labelled_series(path)
    values = np.where(np.isfinite(values), values, np.nan).astype(np.float64)
    half = max(1, len(labels) // 2)
    return Series(path.stem, values, labels, half, max(select_difference_order(channel, half) for channel in values))


def print_note(note: str) -> None:
    print(note, file=sys.stderr, flush=True)


def make_resonant_noise() -> np.ndarray:
    """Return a substitute for FordA, of the same shape: standardized noise with two random resonances."""
    rng = np.random.default_rng(0)
    series = []
    for _ in range(3601):
        poles = rng.uniform(0.9, 0.99, 2) * np.exp(1j * rng.uniform(0.1, 0.5, 2))
        series.append(scipy.signal.lfilter([1], np.poly([*poles, *poles.conj()]).real, rng.standard_normal(700))[200:])
    return scipy.stats.zscore(series, axis=1)


def load_cold_start_data(options: argparse.Namespace) -> tuple[str, np.ndarray]:
    ucr = options.directory.resolve().parent / "ucr"
    path = options.ford_a or min([*ucr.glob("FordA.npz"), *ucr.glob("FordA/FordA_TRAIN.ts*")], default=None)
    if path is None:
        print_note(
            "FordA was not found, so the cold start trains on synthetic noise. For the paper's, pass --ford-a PATH."
        )
        return "synthetic noise", make_resonant_noise()
    return "FordA", read_splits(path)[0].X


def detect_alarms(detector: TS2VecDetector, series: Series) -> np.ndarray:
    """Return the alarms in the second half. The encoder is reused; scale and threshold are fitted on the first half."""
    try:
        detector.set_params(differences=series.differences).fit([series.values[:, : series.half]])
    except InputError as error:
        print_note(f"{series.name} raises no alarms, and its anomalies count as missed. {error}")
        return np.zeros(len(series.labels) - series.half, dtype=bool)
    return detector.step_scores([series.values])[0, series.half :] > detector.threshold_


def run_normal_setting(all_series: list[Series], detector: TS2VecDetector, delay: int) -> list[AlarmsAndLabels]:
    parts = [channel for series in all_series for channel in series.scale_training_part()]
    detector.fit([part for part in parts if not np.isnan(part).all()])
    return [
        (suppress_repeated_alarms(detect_alarms(detector, series), delay), series.labels[series.half :])
        for series in all_series
    ]


def run_cold_start_setting(all_series: list[Series], detector: TS2VecDetector, delay: int) -> list[AlarmsAndLabels]:
    outcomes = []
    for series in all_series:
        # The scorer, unlike a fitted detector, takes any number of channels.
        scorer = ColdStartScorer(detector.encoder_, series.differences)
        scores = scorer.aggregate_channels(scorer.score_channels(series.values[None], detector.device))[0, 0]
        alarms = suppress_repeated_alarms(scores[series.differences :] > detector.threshold_, delay)
        first = len(alarms) // COLD_START_DIVISOR
        outcomes.append((alarms[first:], series.labels[series.differences + first :]))
    return outcomes


def compute_metrics(outcomes: list[AlarmsAndLabels], delay: int) -> list[float]:
    alarms = np.concat([adjust_for_delay(alarms, labels, delay) for alarms, labels in outcomes])
    return list(compute_pointwise_scores(alarms, np.concat([labels for _, labels in outcomes])).values())


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--delay", type=int, required=True, help="how many steps late an alarm may be")
    parser.add_argument("--files", nargs="+", default=["*.npz"], help="patterns of the files to use")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1], help="the paper has the mean of 1 2 3")
    parser.add_argument("--only", choices=["normal", "cold"], help="run one of the two settings")
    parser.add_argument(
        "--ford-a", type=Path, help="FordA.npz or FordA_TRAIN.tsv; by default sought in DIRECTORY/../ucr"
    )
    parser.add_argument("--max-train-length", type=int, default=3000, help="a shorter crop trains much faster")
    parser.add_argument("--n-steps", type=int, help="training steps, if not the paper's")
    options = parser.parse_args()
    if options.delay < 0:
        parser.error("--delay is a number of steps, 0 or more.")
    return options


def main() -> None:
    options = parse_options()
    paths = sorted({path for pattern in options.files for path in options.directory.glob(pattern)})
    if not paths:
        raise InputError(f"{options.directory} has no files like {' or '.join(options.files)}.")
    all_series = [load_series(path) for path in paths]
    print_note(
        f"{len(all_series)} series, of which {sum(series.differences > 0 for series in all_series)} are differenced."
    )

    training = {"differences": 0, "n_steps": options.n_steps, "max_train_length": options.max_train_length}
    results: dict[str, list[list[float]]] = {}
    if options.only != "cold":
        for seed in options.seeds:
            detector = TS2VecDetector(warm_start=True, random_state=seed, **training)
            outcomes = run_normal_setting(all_series, detector, options.delay)
            results.setdefault("normal", []).append(compute_metrics(outcomes, options.delay))
    if options.only != "normal":
        source, other_series = load_cold_start_data(options)
        for seed in options.seeds:
            detector = TS2VecDetector(cold_start=True, random_state=seed, **training).fit(other_series)
            outcomes = run_cold_start_setting(all_series, detector, options.delay)
            results.setdefault(f"cold start ({source})", []).append(compute_metrics(outcomes, options.delay))
    rows = [[name, *(f"{metric:.3f}" for metric in np.mean(runs, axis=0))] for name, runs in results.items()]
    print(format_table([["setting", "F1", "precision", "recall"], *rows]))


if __name__ == "__main__":
    try:
        with progress.shown():
            main()
    except InputError as error:
        sys.exit(str(error))
