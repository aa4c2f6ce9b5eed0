"""Compares causal sliding encoding with one forward pass per window: python benchmarks/ts2vec_causal.py"""

import time
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from timing import print_table

from tschorus import TS2Vec
from tschorus.features.ts2vec_encoding import CAUSAL_WINDOW
from tschorus.networks.engine.runtime import run_forward

SHAPES = [(1, 2000), (14, 2000)]
WINDOW_BATCH_SIZE = 8  # fits in the CPU cache


def encode_each_window(model: TS2Vec, series: np.ndarray) -> np.ndarray:
    """Return the features of each step with a complete window. The output block runs only on the last step."""
    encoder = model.state_.encoder
    steps = model.state_.scale.transform_pointwise(series).astype(np.float32).T
    windows = sliding_window_view(steps, CAUSAL_WINDOW, axis=0).mT
    features = []
    for batch in np.split(windows, range(WINDOW_BATCH_SIZE, len(windows), WINDOW_BATCH_SIZE)):
        mixed = run_forward(encoder.apply_temporal_layers, batch.copy(), None, device="cpu", horizon=CAUSAL_WINDOW)
        features.append(
            run_forward(encoder.apply_pointwise_layers, mixed[:, -1:], None, device="cpu", pooled=False)[:, 0]
        )
    return np.concat(features)


def encode_sliding(model: TS2Vec, series: np.ndarray) -> np.ndarray:
    return model.transform_steps([series], causal=True)[0, CAUSAL_WINDOW - 1 :]


def time_encoding(encode: Callable[..., np.ndarray], model: TS2Vec, series: np.ndarray) -> tuple[float, np.ndarray]:
    encode(model, series[:, :CAUSAL_WINDOW])  # the first call traces the graph
    started = time.process_time()
    features = encode(model, series)
    return time.process_time() - started, features


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    rows = [["channels x windows", "each window, CPU s", "sliding, CPU s", "ratio", "largest difference"]]
    for channels, n_windows in SHAPES:
        series = rng.standard_normal((channels, n_windows + CAUSAL_WINDOW - 1)).cumsum(axis=1)
        model = TS2Vec(n_steps=2, max_train_length=400, device="cpu").fit([series])
        reference_seconds, expected = time_encoding(encode_each_window, model, series)
        our_seconds, features = time_encoding(encode_sliding, model, series)
        difference = np.abs(features - expected).max()
        rows.append(
            [
                f"{channels} x {n_windows}",
                f"{reference_seconds:.2f}",
                f"{our_seconds:.3f}",
                f"{reference_seconds / our_seconds:.0f}",
                f"{difference:.0e}",
            ]
        )
    print_table(rows)
