"""Compare the default classifier's accuracy with and without the features of amazon/chronos-2.

pip install chronos-forecasting
python examples/chronos_fusion.py UCR_DIRECTORY DATASET,DATASET,...
"""

import sys
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
import torch
from chronos import Chronos2Pipeline
from sklearn.preprocessing import FunctionTransformer

import tschorus
from tschorus.evaluation.benchmark.archive import find_datasets, read_splits
from tschorus.training.loop import has_fast_bfloat16


@cache
def load_pipeline() -> Chronos2Pipeline:
    dtype = torch.bfloat16 if has_fast_bfloat16(torch.device("cpu")) else torch.float32
    return Chronos2Pipeline.from_pretrained("amazon/chronos-2", dtype=dtype)


def compute_chronos_features(X: np.ndarray | list[np.ndarray]) -> np.ndarray:
    """Return each channel's mean token and its last token, from which Chronos-2 forecasts."""
    # Batch by length, so that a case's tokens have no padding and do not depend on the other cases.
    lengths = np.array([case.shape[1] for case in X])
    rows = {}
    for length in np.unique(lengths):
        indices = np.flatnonzero(lengths == length)
        embeddings, _ = load_pipeline().embed(
            [torch.tensor(X[case], dtype=torch.float32) for case in indices], batch_size=64
        )
        for case, tokens in zip(indices, embeddings, strict=True):
            rows[case] = torch.cat([tokens[:, :-2].mean(dim=1), tokens[:, -1]]).flatten().float().numpy()
    return np.array([rows[case] for case in range(len(X))])


def main() -> None:
    paths = find_datasets(Path(sys.argv[1]))
    results = []
    models = {
        "alone": tschorus.Classifier(),
        "fused": tschorus.Classifier(extra_features=[FunctionTransformer(compute_chronos_features)]),
    }
    for name in sys.argv[2].split(","):
        train, test = read_splits(paths[name])
        results.append({model_name: 100 * model.fit(train).score(test) for model_name, model in models.items()})
        print(name, results[-1], flush=True)
    print(pl.DataFrame(results).mean())


if __name__ == "__main__":
    main()
