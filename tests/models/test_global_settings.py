"""Results depend neither on the caller's global settings nor on the number of threads."""

import numpy as np
import pytest
import sklearn
import torch
from sklearn.preprocessing import FunctionTransformer

from tschorus import Classifier, TS2Vec, TS2VecFM
from tschorus.features import ts2vec_encoding as embedding


def test_results_are_independent_of_thread_count(classifier, make_waves, monkeypatch):
    X, y = make_waves(40, channels=1, length=300)
    results = []
    for threads in ("1", "3"):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        results.append(classifier.fit(X[:10], y[:10]).predict_proba(X))
    # Threads change the sizes of batches, and some BLAS kernels round the last bit by the size.
    np.testing.assert_allclose(*results, rtol=1e-13)


def test_parallel_tiles_match_whole_series(tiny_weights, make_waves, monkeypatch):
    model, X = TS2VecFM(weights=tiny_weights), make_waves(1, channels=1, length=900)[0]
    expected = model.transform_steps(X)
    monkeypatch.setattr(embedding, "TILE_STEPS", 100)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    np.testing.assert_allclose(model.transform_steps(X), expected, atol=1e-5)


def test_training_ignores_and_restores_torch_settings(make_waves):
    X = make_waves(6, length=16)[0]
    expected = TS2Vec(n_steps=3).fit_transform(X)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu", torch.float16), torch.inference_mode():
            features = TS2Vec(n_steps=3).fit_transform(X)
            assert torch.is_autocast_enabled("cpu")
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    np.testing.assert_array_equal(features, expected)


@pytest.mark.filterwarnings("ignore:When `set_output` is configured")
@pytest.mark.parametrize("output", ["pandas", "polars"])
def test_transform_output_config_does_not_change_predictions(classifier, make_waves, tiny_weights, output):
    X, y = make_waves(8)
    if isinstance(classifier, Classifier):
        classifier.extra_features = [TS2VecFM(weights=tiny_weights), FunctionTransformer(lambda X: X[..., :3])]
    expected = classifier.fit(X, y).predict_proba(X)
    with sklearn.config_context(transform_output=output):
        np.testing.assert_array_equal(classifier.fit(X, y).predict_proba(X), expected)


def test_embedder_follows_transform_output_config(make_waves, tiny_weights):
    X, model = make_waves(3)[0], TS2VecFM(weights=tiny_weights)
    expected = model.transform(X)
    with sklearn.config_context(transform_output="pandas"):
        np.testing.assert_array_equal(model.transform(X), expected)
        assert model.fit_transform(X).columns[0] == "channel_1_0"
