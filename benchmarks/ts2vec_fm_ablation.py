"""The paper's ablation: python benchmarks/ts2vec_fm_ablation.py RUN_DIRECTORY ARCHIVE... [--only ROW,ROW]

RUN_DIRECTORY is that of `tschorus pretrain ts2vec-fm`. Each encoder embeds a dataset once for both probes.
"""

import argparse
from pathlib import Path

import numpy as np

from tschorus import TS2VecFMClassifier
from tschorus.evaluation.benchmark.archive import find_datasets, read_splits
from tschorus.pretraining.recipes import start_run

STAGES = ("compressed", "episodic", "student", "shape-teacher", "amplitude-teacher", "dual-contrastive", "random")
ROWS = {stage: (stage, None) for stage in STAGES} | {"resampled": ("episodic", 512)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("archives", type=Path, nargs="+")
    parser.add_argument("--only", default=",".join(ROWS))
    parser.add_argument("--probes", default="logistic,forest")
    options = parser.parse_args()
    run = start_run("ts2vec-fm", "shipped", options.run)
    probes = options.probes.split(",")
    for row in options.only.split(","):
        stage, length = ROWS[row]
        model = TS2VecFMClassifier(weights=run.ensure_weights(stage), length=length)
        for archive in options.archives:
            scores = []
            for path in find_datasets(archive).values():
                train, test = read_splits(path)
                train_features, test_features = model.prepare(train), model.prepare(test)
                scores.append(
                    [
                        model.set_params(probe=probe).fit(train_features, train.y).score(test_features, test.y)
                        for probe in probes
                    ]
                )
            means = (f"{probe} {mean:.2%}" for probe, mean in zip(probes, np.mean(scores, axis=0), strict=True))
            print(row, archive.name, *means, flush=True)


if __name__ == "__main__":
    main()
