"""ChorusTIC with the shipped weights."""

import re
import sys
from functools import partial

import numpy as np
import pytest

from tschorus import ChorusTICClassifier, InputError
from tschorus.models.chorustic import estimators
from tschorus.models.chorustic.ensembles import SymmetricBudget
from tschorus.networks.chorustic.signal_encoder import SignalEncoder
from tschorus.networks.chorustic.symmetric_task import SymmetricTaskModel


def make_noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def spy_on_calls(monkeypatch, owner, method, count):
    """Return a list to which each call of the method appends `count(first argument)`."""
    counts, original = [], getattr(owner, method)
    monkeypatch.setattr(
        owner, method, lambda self, x, *args, **kwargs: counts.append(count(x)) or original(self, x, *args, **kwargs)
    )
    return counts


@pytest.mark.parametrize(("n_classes", "max_context_cases"), [(3, 10_000), (12, 10_000), (3, 12)])
def test_predictions_are_invariant_to_context_order(monkeypatch, n_classes, max_context_cases):
    monkeypatch.setattr(estimators, "SymmetricBudget", partial(SymmetricBudget, max_context_cases=max_context_cases))
    X, y, order = make_noise(36, 1, 40), np.arange(36) % n_classes, np.random.default_rng(0).permutation(36)
    results = [
        ChorusTICClassifier().fit(X[rows], y[rows]).predict_proba(make_noise(5, 1, 40, seed=1))
        for rows in (slice(None), order)
    ]
    np.testing.assert_allclose(*results, atol=1e-3)


def test_predict_encodes_only_queries_and_reuses_context_cache(monkeypatch):
    model = ChorusTICClassifier().fit(make_noise(12, 1, 30), np.arange(12) % 2)
    encoded = spy_on_calls(monkeypatch, SignalEncoder, "encode_cases", len)
    contexts = spy_on_calls(monkeypatch, SymmetricTaskModel, "encode_context", id)
    model.predict(make_noise(1, 1, 30))
    assert (encoded, contexts) == ([1], [])


@pytest.mark.parametrize("channels", [1, 3, 10, 70])
def test_by_default_each_channel_is_encoded_once(monkeypatch, channels):
    model = ChorusTICClassifier().fit(make_noise(2, channels, 16), [0, 1])
    encoded = []

    def run_forward(method, tokens, *args, **kwargs):
        encoded.extend([len(tokens)] * (method.__name__ == "encode_and_pool_group"))
        return method(tokens, *args)

    monkeypatch.setattr("tschorus.networks.chorustic.signal_encoder.run_forward", run_forward)
    model.predict(make_noise(1, channels, 16))
    assert sum(encoded) == channels


def test_n_draws_gives_distinct_draws_that_cover_all_channels(make_waves):
    model = ChorusTICClassifier(n_draws=4).fit(*make_waves(channels=6))
    assert len({draw.tobytes() for draw in model.state_.embedding.slots}) == 4
    assert model.score(*make_waves(channels=6, seed=1)) == 1
    assert set(model.fit(make_noise(2, 70, 16), [0, 1]).state_.embedding.slots.ravel()) == set(range(70))


def test_one_informative_channel_is_found_among_forty(make_waves):
    def make_task(seed):
        X, y = make_waves(30, channels=1, seed=seed)
        return np.hstack([make_noise(30, 39, 64, seed=seed), X + make_noise(*X.shape, seed=seed + 2)]), y

    assert ChorusTICClassifier().fit(*make_task(0)).score(*make_task(1)) >= 0.9


def test_labels_confounded_with_groups_give_low_confidence():
    """Windows of one recording are similar, so only grouped cross-validation shows that labels are unpredictable."""
    groups = np.arange(160) // 8
    X, y = make_noise(20, 1, 64)[groups] + 0.2 * make_noise(160, 1, 64, seed=1), groups % 2
    new = make_noise(100, 1, 64, seed=2)
    grouped, ungrouped = (
        ChorusTICClassifier().fit(X, y, fit_groups).predict_proba(new).max(axis=1) for fit_groups in (groups, None)
    )
    assert grouped.mean() < 0.65
    assert grouped.mean() < ungrouped.mean() - 0.05


def test_fit_calls_no_solver_or_optimizer(make_waves):
    called = set()
    sys.setprofile(lambda frame, event, arg: called.add(frame.f_code.co_filename))
    try:
        ChorusTICClassifier().fit(*make_waves(4)).predict(make_waves(4, seed=1)[0])
    finally:
        sys.setprofile(None)
    assert any(name.endswith("symmetric_task.py") for name in called)
    assert not [
        name
        for name in called
        if re.search("linalg|optimize|/torch/|/heads/(?!familiarity|kernels|targets|weighting)", name)
    ]


def test_cache_size_respects_budget(monkeypatch, make_waves):
    def measure_cache_bytes():
        encodings = model.fit(*make_waves(200, channels=1)).state_.get_ensemble("cpu")._encodings
        return sum(layer.keys.nbytes + layer.values.nbytes for encoding in encodings for layer in encoding.layers)

    model = ChorusTICClassifier()
    full_bytes = measure_cache_bytes()
    monkeypatch.setattr(estimators, "SymmetricBudget", partial(SymmetricBudget, cache_bytes=full_bytes // 10))
    assert measure_cache_bytes() <= 1.05 * full_bytes / 10
    assert model.score(*make_waves(channels=1, seed=1)) == 1


@pytest.mark.parametrize("option", ["n_shifts", "n_draws"])
def test_invalid_parameter_raises(make_waves, option):
    with pytest.raises(InputError, match=f"`{option}=0`"):
        ChorusTICClassifier(**{option: 0}).fit(*make_waves(4))
