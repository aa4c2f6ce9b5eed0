"""The default models find informative channels and pairs wherever they are, and do not mistake noise for them."""

import numpy as np
import onnxruntime
import pytest

import tschorus
from tschorus import Classifier, Regressor
from tschorus.models.default import channel_selection


def create_noise(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape)


def create_correlated_pair(seed, correlations, channel_count=64, pair=(3, 40), length=32):
    X = create_noise(seed, len(correlations), channel_count, length)
    X[:, pair[1]] = correlations[:, None] * X[:, pair[0]] + np.sqrt(1 - correlations[:, None] ** 2) * X[:, pair[1]]
    return X


def get_pairs(model):
    extractor = model.state_.model.feature_map.extractor
    return extractor.channels[extractor.pairs].tolist()


@pytest.mark.parametrize(("channel_count", "pair"), [(14, (0, 7)), (20, (2, 11)), (64, (3, 40)), (120, (8, 101))])
def test_class_depends_only_on_a_distant_pair(channel_count, pair, monkeypatch):
    monkeypatch.setattr(channel_selection, "_MAX_TILE_VALUES", 40 * 50**2)
    labels = np.arange(40) % 2
    train, test = (create_correlated_pair(seed, 0.9 * labels, channel_count, pair) for seed in (0, 1))
    assert Classifier().fit(train, labels).score(test, labels) >= 0.95


def test_class_depends_only_on_a_lag_in_long_unequal_cases(monkeypatch):
    monkeypatch.setattr(channel_selection, "_MAX_STEPS", 70)
    labels = np.arange(40) % 2

    def create_cases(seed):
        X = np.apply_along_axis(np.convolve, 2, create_noise(seed, 40, 24, 100), np.hanning(9), "same")
        X[:, 17] = [np.roll(series, 4 * label - 2) for series, label in zip(X[:, 5], labels, strict=True)]
        return [case[:, : 60 + index] for index, case in enumerate(X)]

    assert Classifier().fit(create_cases(0), labels).score(create_cases(1), labels) >= 0.95


def test_regression_target_is_the_correlation_of_a_distant_pair():
    targets = np.linspace(-0.9, 0.9, 50)
    train, test = (create_correlated_pair(seed, targets, 30, (1, 15), length=64) for seed in (0, 1))
    assert Regressor().fit(train, targets).score(test, targets) > 0.85


def test_found_pairs_survive_saving_and_export(tmp_path):
    labels = np.arange(30) % 2
    X = create_correlated_pair(0, 0.9 * labels).astype(np.float32)
    model = Classifier().fit(X, labels)
    assert [3, 40] in get_pairs(model)
    model.save(tmp_path / "model.tsc")
    tschorus.export(model, tmp_path / "model.onnx")
    expected = model.predict_proba(X)
    np.testing.assert_allclose(tschorus.load(tmp_path / "model.tsc").predict_proba(X), expected)
    exported = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"X": X})[0]
    np.testing.assert_allclose(exported, expected, atol=1e-3)


def create_one_channel_per_class(seed, labels, channel_count):
    X = create_noise(seed, len(labels), channel_count, 16)
    X[np.arange(len(labels)), labels] += 3
    return X


def test_each_of_60_classes_has_a_separate_channel():
    labels = np.arange(180) % 60
    model = Classifier().fit(create_one_channel_per_class(0, labels, 60), labels)
    assert model.score(create_one_channel_per_class(1, labels[:60], 60), labels[:60]) >= 0.95


def test_informative_channels_are_read_and_the_others_are_not(monkeypatch):
    monkeypatch.setattr(channel_selection, "MAX_UNSCREENED_CHANNELS", 4)
    labels = np.arange(50) % 10
    selected = Classifier().fit(create_one_channel_per_class(0, labels, 60), labels).state_.space.extractor.channels
    assert set(range(10)) <= set(selected)
    assert len(selected) < 16


def test_effect_spread_over_all_channels_is_read_within_the_memory_budget(monkeypatch):
    labels = np.arange(40) % 2
    X = create_noise(0, 40, 150, 16) + 0.15 * labels[:, None, None]
    assert len(Classifier().fit(X, labels).state_.space.extractor.channels) == 150
    monkeypatch.setattr(channel_selection, "_MAX_DESCRIPTOR_VALUES", 40 * 60 * 50)  # cases, channels, descriptors
    assert len(Classifier().fit(X, labels).state_.space.extractor.channels) == 60


@pytest.mark.parametrize("seed", range(3))
def test_overlapping_windows_of_noise_yield_no_pair(seed):
    recordings = create_noise(seed, 12, 30, 60)
    X = np.concatenate([recordings[..., start : start + 50] for start in range(8)])
    groups = np.tile(np.arange(12), 8)
    distances = np.diff(get_pairs(Classifier().fit(X, groups % 2, groups))) % 30
    assert (distances <= 6).all()
