"""Probes each block: python benchmarks/ts2vec_fm_blocks.py ARCHIVE [WEIGHTS...] [--datasets NAME,NAME]

Prints the logistic probe's mean accuracy on each block's maximum over time, for the shipped encoder and then for each
file of weights. One pass through an encoder gives all its blocks.
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tschorus._utils.arrays import Array, get_namespace
from tschorus.data.cases import as_cases
from tschorus.data.dataset import Dataset
from tschorus.data.settings import parse_name_list
from tschorus.evaluation.benchmark.archive import find_datasets, read_splits
from tschorus.evaluation.fitting import encode_shared_classes
from tschorus.evaluation.report.text import format_table
from tschorus.features.batching import map_series
from tschorus.features.ts2vec_encoding import BATCH_STEPS
from tschorus.heads.probes import FeatureScaler, LogisticProbe
from tschorus.networks.base import make_padding_mask, pad_batch
from tschorus.networks.engine.runtime import run_forward
from tschorus.networks.storage import get_bundled_weights_path, load_network
from tschorus.networks.ts2vec_encoder import TS2VecEncoder, compute_views


@dataclass(frozen=True, eq=False, repr=False)
class ProbedEncoder(TS2VecEncoder):
    def compute_block_maxima(self, views: Array, mask: Array) -> Array:
        """Return `(series, features)`: the concatenated maxima of each block's output over the unmasked steps."""
        horizon = self.config.max_train_length
        steps = self.apply_stem(views)
        outputs = []
        for block in list(self.config.dilations)[:-1]:
            steps = steps + self._convolve_layer(
                block, "second", self.apply_first_convolution(block, steps, mask, horizon), horizon
            )
            outputs.append(steps)
        outputs.append(self.apply_output_block(steps, mask, horizon))
        xp = get_namespace(views)
        return xp.concat([xp.max(item if mask is None else item + xp.log(mask), axis=1) for item in outputs], axis=1)


def extract_block_features(encoder: ProbedEncoder, data: Dataset) -> dict[str, np.ndarray]:
    """Return `(cases, channels, features)` for each block."""

    def encode_batch(arrays: Sequence[Array]) -> Array:
        views, lengths = pad_batch([compute_views(series, encoder.config) for series in arrays])
        return run_forward(encoder.compute_block_maxima, views, make_padding_mask(views, lengths), device="cpu")

    width = encoder.config.width
    maxima = map_series(encode_batch, as_cases(data), "cpu", BATCH_STEPS)
    blocks = np.split(maxima, width * np.arange(1, encoder.config.depth + 1), axis=2)
    features = {str(index): block for index, block in enumerate(blocks)}
    # The last block is also the widest. Truncating it separates the effect of depth from that of width.
    return features | {f"last, first {width} features": blocks[-1][..., :width]}


def score_probe(
    train_features: np.ndarray, codes: np.ndarray, test_features: np.ndarray, true_codes: np.ndarray
) -> float:
    def make_empty_mask(features: np.ndarray) -> np.ndarray:
        return np.zeros(features.shape[:2], dtype=bool)

    scaler = FeatureScaler.fit(train_features, make_empty_mask(train_features))
    probe = LogisticProbe.fit(scaler(train_features, make_empty_mask(train_features)), codes, None, None)
    predicted = probe.predict_proba(scaler(test_features, make_empty_mask(test_features))).argmax(axis=1)
    return float(np.mean(np.unique(codes)[predicted] == true_codes))


def score_blocks(encoder: ProbedEncoder, path: Path) -> dict[str, float]:
    train, test = read_splits(path)
    _, train_codes, test_codes = encode_shared_classes(train.require_labels(), test.require_labels())
    train_features = extract_block_features(encoder, train)
    test_features = extract_block_features(encoder, test)
    return {
        block: score_probe(train_features[block], train_codes, test_features[block], test_codes)
        for block in train_features
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path)
    parser.add_argument("weights", type=Path, nargs="*")
    parser.add_argument("--datasets")
    options = parser.parse_args()
    paths = find_datasets(options.archive)
    selected_paths = [paths[name] for name in parse_name_list(options.datasets) or paths]

    rows = []
    for weights in [get_bundled_weights_path(TS2VecEncoder), *options.weights]:
        encoder = load_network(ProbedEncoder, weights)
        scores = [score_blocks(encoder, path) for path in selected_paths]
        means = {block: 100 * np.mean([item[block] for item in scores]) for block in scores[0]}
        rows.append([weights.stem, *(f"{mean:.2f}" for mean in means.values())])
    print(format_table([["block", *means], *rows]))


if __name__ == "__main__":
    main()
