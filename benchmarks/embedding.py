"""Compares TS2VecFM.transform with a reference implementation that uses float32 conv1d layers."""

import numpy as np
import torch
from timing import measure_best_seconds, print_table
from ts2vec_reference import compute_reference_features

from tschorus import TS2VecFM
from tschorus.networks.engine.torch_backend import copy_to_device
from tschorus.networks.storage import load_network
from tschorus.networks.ts2vec_encoder import TS2VecEncoder, compute_views

REFERENCE_BATCH_STEPS = (4096, 16_384, 65_536)


def encode_reference(encoder: TS2VecEncoder, X: list[np.ndarray], batch_steps: int) -> np.ndarray:
    """Batch only series of equal length, because padding would change the reference's results."""
    lengths = np.array([len(series) for series in X])
    features = np.empty((len(X), encoder.config.outputs))
    for length in np.unique(lengths):
        indices = np.flatnonzero(lengths == length)
        for rows in np.array_split(indices, -(-len(indices) // max(1, batch_steps // length))):
            views = compute_views(np.array([X[row] for row in rows]), encoder.config)
            features[rows] = compute_reference_features(encoder, torch.from_numpy(views))
    return features


def compare_with_reference(X: list[np.ndarray]) -> list[str]:
    encoder = copy_to_device(load_network(TS2VecEncoder), "cpu")
    model = TS2VecFM(device="cpu")
    # Use the fastest batch size for the reference.
    subset = X[: max(6, len(X) // 20)]
    batch_steps = min(
        REFERENCE_BATCH_STEPS,
        key=lambda batch_steps: measure_best_seconds(lambda: encode_reference(encoder, subset, batch_steps), 1),
    )
    model.transform(subset)
    results = {}
    reference_seconds = measure_best_seconds(
        lambda: results.update(reference=encode_reference(encoder, X, batch_steps)), 1
    )
    our_seconds = measure_best_seconds(lambda: results.update(ours=model.transform(X)), 1)
    difference = np.abs(results["reference"] - results["ours"]).max() / np.abs(results["reference"]).max()
    return [
        f"{reference_seconds:.2f}",
        f"{our_seconds:.2f}",
        f"{reference_seconds / our_seconds:.1f}",
        f"{difference:.0e}",
    ]


def main() -> None:
    rng = np.random.default_rng(0)
    shapes = {
        "1,000 x 512": [512] * 1000,
        "20,000 x 64": [64] * 20_000,
        "50 x 10,000": [10_000] * 50,
        "1,000 of 20 to 1,000": rng.integers(20, 1001, 1000),
    }
    rows = [["input", "reference s", "ours s", "ratio", "relative difference"]]
    for name, lengths in shapes.items():
        rows.append([name, *compare_with_reference([rng.standard_normal(length).cumsum() for length in lengths])])
    print_table(rows)


if __name__ == "__main__":
    main()
