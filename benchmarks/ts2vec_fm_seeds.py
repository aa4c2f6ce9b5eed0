"""Compares pretraining seeds and corpus sizes.

python benchmarks/ts2vec_fm_seeds.py RUNS_DIRECTORY ARCHIVE [--datasets NAME,NAME]

Each seed and size is a short run of the paper's recipe: two teachers and their student. All runs take the same steps,
so a smaller corpus is seen more often. Finished runs and scores are kept in RUNS_DIRECTORY, and a rerun resumes.
"""

import argparse
from pathlib import Path

import numpy as np

from tschorus import TS2VecFMClassifier
from tschorus.data.settings import parse_name_list
from tschorus.evaluation.benchmark.archive import LabelBudget
from tschorus.evaluation.benchmark.runner import run_benchmark
from tschorus.evaluation.report.text import format_table
from tschorus.networks.ts2vec_encoder import TS2VecEncoderConfig
from tschorus.pretraining.run import Preset
from tschorus.pretraining.ts2vec_fm import TS2VecFMRun
from tschorus.training.loop import Schedule

SEEDS = (0, 1, 2)
# The student sees these 100 times, 10 times and once. At this budget, more series would never be read.
CORPUS_SIZES = (32, 320, 3200)
STAGES = {
    "amplitude-teacher": Schedule(200, 8, 1e-3, "average"),
    "shape-teacher": Schedule(200, 8, 1e-3, "average"),
    "student": Schedule(400, 8, 2e-3, "decay"),
}


def measure_mean_accuracy(options: argparse.Namespace, stage: str, corpus_size: int, seed: int) -> float:
    """Return the mean accuracy of the logistic probe, in percent."""
    preset = Preset(TS2VecEncoderConfig(), STAGES, corpus_size)
    run = TS2VecFMRun(preset, options.runs / f"{corpus_size}-series-seed-{seed}", seed)
    model = TS2VecFMClassifier(weights=run.ensure_weights(stage))
    output = run.output_directory / f"{stage}.csv"
    results, failures = run_benchmark(model, options.archive, output, LabelBudget(), parse_name_list(options.datasets))
    if failures:
        raise SystemExit("\n".join(failures))
    return 100 * results["accuracy"].to_numpy().mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("archive", type=Path)
    parser.add_argument("--datasets")
    options = parser.parse_args()

    encoders = {f"{size:,} series": ("student", size) for size in reversed(CORPUS_SIZES)}
    encoders["random weights"] = ("random", CORPUS_SIZES[0])
    rows = [["corpus", *(f"seed {seed}" for seed in SEEDS), "mean", "deviation"]]
    for name, (stage, size) in encoders.items():
        scores = [measure_mean_accuracy(options, stage, size, seed) for seed in SEEDS]
        metrics = [*scores, np.mean(scores), np.std(scores, ddof=1)]
        rows.append([name, *(f"{metric:.2f}" for metric in metrics)])
    print(format_table(rows))


if __name__ == "__main__":
    main()
