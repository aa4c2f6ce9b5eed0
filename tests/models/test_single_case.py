import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tschorus import Classifier, Regressor
from tschorus.models import single_case
from tschorus.networks.engine.replay import Recording


def make_cases(channel_count, length, seed=0):
    """Return noisy tones whose classes overlap, so that the encoder is kept, and their labels."""
    rng = np.random.default_rng(seed)
    y = np.arange(30) % 3
    phases = rng.uniform(0, 7, (30, channel_count, 1))
    return np.sin((0.3 + 0.02 * y)[:, None, None] * np.arange(length) + phases) + rng.normal(
        0, 0.5, (30, channel_count, length)
    ), y


def make_faulty_cases(channel_count, length):
    X = make_cases(channel_count, length, seed=1)[0][:10]
    X[2, 0] = 3
    X[3, :, 2:9] = np.nan
    X[4, 0, :-1] = np.nan
    X[5] *= 1e300
    X[6] *= 1e-300
    X[7] = 0
    if channel_count > 1:
        X[8, 1] = np.nan
    return X


def predict_outputs(model, X):
    return list(
        model.predict_outputs(X).values() if isinstance(model, Regressor) else model.predict_proba_and_familiarity(X)
    )


def assert_single_cases_match_batch(model, X):
    singles = [predict_outputs(model, case[None]) for case in X]
    assert model in single_case._recordings
    for parts, expected in zip(zip(*singles, strict=True), predict_outputs(model, X), strict=True):
        np.testing.assert_allclose(np.concat(parts), expected, rtol=1e-7, atol=1e-7)


@pytest.fixture(scope="module")
def classifier():
    model = Classifier().fit(*make_cases(3, 48))
    assert model.state_.model.feature_map.n_pooled_features
    return model


@pytest.mark.parametrize(
    ("model", "channel_count", "length"),
    [
        (Classifier(class_weight={0: 3}), 1, 201),
        (Classifier(), 20, 16),
        (Classifier(invariant_to="rotation,mirror", triples=[[0, 1, 2]]), 4, 40),
        (Classifier(max_model_size="48kB"), 2, 40),
        (Regressor(), 2, 1100),
    ],
)
def test_single_cases_match_a_batch(model, channel_count, length):
    model.fit(*make_cases(channel_count, length))
    X = make_faulty_cases(channel_count, length)
    # A compact model rounds levels to float32, which cannot hold 1e300.
    assert_single_cases_match_batch(model, np.delete(X, 5, axis=0) if model.max_model_size else X)


def test_adapted_and_refitted_models_do_not_reuse_a_recording(classifier):
    model = copy.copy(classifier)
    X, y = make_cases(3, 48, seed=1)
    assert_single_cases_match_batch(model, X[:2])
    assert_single_cases_match_batch(model.adapt(X[3:], y[3:]), X[:2])
    assert_single_cases_match_batch(model.fit(X, 2 - y), X[:2])


def test_repeated_calls_are_identical_across_threads_and_pickling(classifier):
    cases = [case[None] for case in make_faulty_cases(3, 48)]
    expected = [classifier.predict_proba(case) for case in cases]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(classifier.predict_proba, cases * 8)), expected * 8)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(classifier)).predict_proba(cases[1]), expected[1])


def test_recording_does_not_keep_its_model_alive(classifier):
    model = copy.copy(classifier)
    model.predict(make_cases(3, 48)[0][:1])
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("escape", [bool, np.asarray, lambda x: x.tolist()])
def test_recording_refuses_to_expose_values(escape):
    with pytest.raises((TypeError, AttributeError)):
        Recording(lambda x: {"y": escape(x)}, np.ones(1))
