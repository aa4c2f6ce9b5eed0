"""Ablation of the default classifier: python benchmarks/classifier_ablation.py UCR UEA FIELD"""

import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
from subsets import UCR_20, UEA_11
from timing import print_table

from tschorus import Classifier
from tschorus.evaluation.benchmark.archive import LabelBudget, find_datasets, score_dataset
from tschorus.heads import weighting
from tschorus.models.default import channel_selection
from tschorus.models.descriptors import kernels

NEGLIGIBLE = 1e-9


def disable_descriptors(*kinds):
    return patch.dict(kernels.DEFAULT_KERNEL_WEIGHTS, dict.fromkeys(kinds, NEGLIGIBLE))


VARIANTS = {
    "full model": nullcontext(),
    "no descriptors": disable_descriptors(*kernels.DEFAULT_KERNEL_WEIGHTS),
    "no spectrogram": disable_descriptors("spectrogram"),
    "kernel weights by error reduction only": patch.object(weighting, "_ERROR_EXPONENT", 0),
    "no per-feature weights": patch.object(kernels, "compute_feature_weights", lambda x, _: np.ones(x.shape[1:])),
    "all channels encoded": patch.object(
        channel_selection, "MAX_ENCODED_CHANNELS", channel_selection.MAX_UNSCREENED_CHANNELS
    ),
}


def evaluate_variant(name: str) -> list[str]:
    cells = [name]
    for directory, names in zip(sys.argv[1:], (UCR_20, UEA_11, ""), strict=True):
        paths = find_datasets(Path(directory))
        scores = [score_dataset(Classifier(), paths[dataset], LabelBudget()) for dataset in names.split() or paths]
        cells.append(f"{np.mean([score['accuracy'] for score in scores]):.2%}")
    return cells


if __name__ == "__main__":
    rows = [["", "UCR-20", "UEA-11", "Field"]]
    for name, variant in VARIANTS.items():
        with variant:
            rows.append(evaluate_variant(name))
    print_table(rows)
