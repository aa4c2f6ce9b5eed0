from unittest.mock import Mock

import numpy as np
import pytest
import torch
from ts2vec_reference import compute_reference_features

import tschorus
from tschorus import TS2Vec, TS2VecClassifier
from tschorus.features import ts2vec_encoding
from tschorus.heads.forest import Forest
from tschorus.heads.probes import LogisticProbe
from tschorus.networks.engine.torch_backend import copy_to_device
from tschorus.training import losses
from tschorus.training.ts2vec import compute_default_steps


def test_parameter_count_and_default_steps_match_paper(make_waves):
    encoder = TS2Vec(n_steps=1).fit(make_waves(2, 1)[0]).state_.encoder
    assert sum(weight.size for weight in encoder.weights.values()) == 637_248
    assert [compute_default_steps(np.full(100, length), 2) for length in (500, 501)] == [200, 600]


def test_classifier_fits_irregular_cases_and_round_trips(make_waves, tmp_path):
    def make_irregular_cases(seed):
        X, y = make_waves(16, channels=3, length=48, seed=seed)
        X[:, 0], X[:, 2], X[3, 1, 5:9] = 1e200 * X[:, 0], np.nan, np.nan
        return [case[:, : 33 + index] for index, case in enumerate(X)], y

    TS2VecClassifier(n_steps=10).fit(*make_irregular_cases(0)).save(tmp_path / "model.tsc")
    assert tschorus.load(tmp_path / "model.tsc").score(*make_irregular_cases(1)) == 1


def test_training_is_seeded_and_preserves_torch_rng_state(make_waves):
    X, state = make_waves(6, length=16)[0], torch.get_rng_state()
    with torch.no_grad():
        first, repeated, other, longer = (
            TS2Vec(n_steps=steps, random_state=seed).fit_transform(X)
            for steps, seed in ((2, 0), (2, 0), (2, 1), (4, 0))
        )
    assert np.array_equal(first, repeated)
    assert not np.allclose(first, other)
    assert not np.allclose(first, longer)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("length", [40, 1100])  # above 1,024, the output block is no longer pointwise
def test_features_match_reference_convolutions_per_case(monkeypatch, length):
    rng = np.random.default_rng(0)
    model = TS2Vec(n_steps=1).fit(rng.standard_normal((2, 2, length)))
    monkeypatch.setattr(ts2vec_encoding, "TILE_STEPS", 2000)
    X = [rng.standard_normal((2, steps)) for steps in (1, 1100, 1130, 35, 7000, 34)]
    scaled = [torch.from_numpy(model.state_.scale(case[None], np.zeros((1, 2)))).float().mT for case in X]
    np.testing.assert_allclose(
        model.transform(X),
        torch.cat([compute_reference_features(copy_to_device(model.state_.encoder, "cpu"), case) for case in scaled]),
        atol=1e-4,
    )


@pytest.mark.parametrize(("probe", "probe_type"), [("logistic", LogisticProbe), ("forest", Forest)])
def test_other_probes_fit_and_round_trip(make_waves, tmp_path, probe, probe_type):
    TS2VecClassifier(probe, n_steps=3).fit(*make_waves(16, length=48)).save(tmp_path / "model.tsc")
    model = tschorus.load(tmp_path / "model.tsc")
    assert isinstance(model.state_.probe, probe_type)
    assert model.score(*make_waves(16, length=48, seed=1)) == 1


@pytest.mark.parametrize("option", [{"probe": "tree"}, {"batch_size": 0}, {"max_train_length": 2.5}])
def test_invalid_parameter_raises(make_waves, option):
    with pytest.raises(tschorus.InputError, match=f"`{next(iter(option))}="):
        TS2VecClassifier(**option).fit(*make_waves(4))


@pytest.mark.parametrize(("shape", "batch"), [((9, 2, 20), (5, 20, 2)), ((1, 2, 100), (3, 30, 2))])
def test_long_cases_are_split_to_fill_requested_batch_size(monkeypatch, shape, batch):
    crops = Mock(wraps=losses.sample_overlapping_crops)
    monkeypatch.setattr(losses, "sample_overlapping_crops", crops)
    TS2Vec(n_steps=1, batch_size=5, max_train_length=30).fit(np.random.default_rng(0).normal(size=shape))
    assert crops.call_args.args[0].shape == batch


def test_max_pooled_step_features_equal_case_features(make_waves):
    X = [case[:, index:] for index, case in enumerate(make_waves(4, length=30)[0])]
    model = TS2Vec(n_steps=1).fit(X)
    steps = model.transform_steps(X)
    assert [features.shape for features in steps] == [(length, 320) for length in (30, 29, 28, 27)]
    np.testing.assert_allclose([features.max(axis=0) for features in steps], model.transform(X), atol=1e-5)
    with pytest.raises(tschorus.InputError, match="causal=True"):
        model.transform_steps(X, window=5)


def test_causal_features_depend_only_on_their_window():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2, 3, 80))
    model = TS2Vec(n_steps=1).fit(X)
    X[:, 0, 45:50] = X[:, :, 30] = np.nan  # a gap must not be interpolated from later values
    X[:, 1, :50] = 2  # a constant channel must not be scaled by whether it varies later
    features = model.transform_steps(X, causal=True, window=9)
    np.testing.assert_allclose(model.transform_steps(X[..., :50], causal=True, window=9), features[:, :50], atol=1e-5)
    X[..., 60] += 1
    is_changed = (model.transform_steps(X, causal=True, window=9) != features).any(axis=(0, 2))
    assert np.flatnonzero(is_changed).tolist() == list(range(60, 69))
