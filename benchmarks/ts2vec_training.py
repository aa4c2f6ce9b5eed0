"""Times 200 TS2Vec training steps against a reference with float32 `conv1d` layers and the unoptimized loss."""

import time

import numpy as np
from timing import print_table
from ts2vec_reference import compute_reference_contrastive_loss

from tschorus.training.losses import compute_contrastive_loss
from tschorus.training.ts2vec import train_encoder

SHAPES = [(1, 40), (6, 128), (1, 400)]
STEPS = 200


def time_training(X: np.ndarray, steps: int, loss: object) -> float:
    started = time.perf_counter()
    train_encoder(X.__getitem__, np.full(len(X), X.shape[2]), steps, 0, "cpu", loss)
    return time.perf_counter() - started


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    rows = [["channels x length", "reference s", "ours s", "ratio"]]
    time_training(rng.standard_normal((8, 1, 8)), 1, compute_contrastive_loss)  # the first step imports parts of torch
    for channels, length in SHAPES:
        X = rng.standard_normal((100, channels, length)).cumsum(axis=2) / (length / 2) ** 0.5
        reference_seconds, our_seconds = (
            time_training(X, STEPS, loss) for loss in (compute_reference_contrastive_loss, compute_contrastive_loss)
        )
        rows.append(
            [
                f"{channels} x {length}",
                f"{reference_seconds:.1f}",
                f"{our_seconds:.1f}",
                f"{reference_seconds / our_seconds:.1f}",
            ]
        )
    print_table(rows)
