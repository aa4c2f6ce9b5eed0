import numpy as np
import pytest
from sklearn.metrics import log_loss

from tschorus import Classifier
from tschorus.features import extraction, pooling
from tschorus.models.default import feature_map, ridge_model
from tschorus.models.descriptors import kernels


def make_noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


@pytest.mark.parametrize("max_dual_cases", [1000, 30])
def test_nystroem_and_streamed_solvers_classify_correctly(make_waves, monkeypatch, max_dual_cases):
    monkeypatch.setattr(ridge_model, "MAX_LANDMARKS", 30)
    monkeypatch.setattr(ridge_model, "get_max_dual_cases", lambda _: max_dual_cases)
    monkeypatch.setattr(ridge_model, "_MAX_NYSTROEM_FEATURES", 500)
    model = Classifier().fit(*make_waves(90, classes=3))
    X, y = make_waves(30, classes=3, seed=1)
    assert model.predict_proba(X)[np.arange(30), y].min() > 0.8


def test_results_are_independent_of_chunk_size_and_threads(monkeypatch):
    X, y = [make_noise(3, 30 + case % 4, seed=case) for case in range(40)], np.arange(30) % 3
    reference = Classifier().fit(X[:30], y).predict_proba(X[30:])
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setattr(extraction, "_CHUNK_CASES", 2)
    monkeypatch.setattr(pooling, "BATCH_STEPS", 64)
    np.testing.assert_allclose(Classifier().fit(X[:30], y).predict_proba(X[30:]), reference, atol=1e-5)


def test_prepared_cases_give_the_same_result():
    X, y = make_noise(30, 3, 20), np.arange(30) % 3
    prepared, rows = Classifier().prepare(X), np.arange(30)
    shared = Classifier().fit(prepared.select_rows(rows[:20]), y[:20]).predict_proba(prepared.select_rows(rows[20:]))
    np.testing.assert_allclose(shared, Classifier().fit(X[:20], y[:20]).predict_proba(X[20:]), atol=1e-4)


def test_cases_prepared_by_another_model_are_measured_again():
    model, new = Classifier().fit(make_noise(20, 3, 40), np.arange(20) % 2), make_noise(5, 3, 60, seed=1)
    np.testing.assert_array_equal(
        model.predict_proba(Classifier(random_state=1).prepare(new)), model.predict_proba(new)
    )


def test_results_are_invariant_to_channel_scale_and_offset():
    y = np.arange(40) % 2
    X = make_noise(40, 3, 50) + 0.2 * y[:, None, None]
    other = X * np.array([[1e-12], [3.7], [1e40]]) + np.array([[0], [1e6], [-1e41]])
    results = [Classifier().fit(cases[:30], y[:30]).predict_proba(cases[30:]) for cases in (X, other)]
    np.testing.assert_allclose(*results, atol=1e-3)


def test_results_are_invariant_to_training_order():
    X, y = make_noise(30, 2, 50), np.arange(30) % 3
    results = [
        Classifier().fit(X[rows], y[rows]).predict_proba(make_noise(5, 2, 50, seed=1))
        for rows in (slice(None), slice(None, None, -1))
    ]
    np.testing.assert_allclose(*results, atol=1e-3)


def test_single_informative_channel_is_found(make_waves):
    def make_cases(seed):
        X, y = make_waves(30, channels=1, length=32, seed=seed)
        return np.hstack([make_noise(30, 150, 32, seed=seed), X + 0.5 * make_noise(30, 1, 32, seed=seed + 9)]), y

    assert Classifier().fit(*make_cases(0)).score(*make_cases(1)) >= 0.9


@pytest.mark.parametrize("lags", [(0, 40), (-2, 2)])
def test_class_defined_by_cross_channel_lag_is_learned(lags):
    def make_cases(seed):
        y, walks = np.arange(40) % 2, np.apply_along_axis(np.convolve, 1, make_noise(40, 200, seed=seed), np.hanning(7))
        return np.array([[walk[50:150], walk[50 + lags[code] :][:100]] for walk, code in zip(walks, y, strict=True)]), y

    assert Classifier().fit(*make_cases(0)).score(*make_cases(1)) >= 0.95


def test_long_series_keep_their_high_frequencies(monkeypatch):
    monkeypatch.setattr(pooling, "MAX_CHUNK_LENGTH", 3000)
    y = np.arange(8) % 2
    train, test = (
        np.sin((2.6 + 0.2 * y)[:, None] * np.arange(10_000)) + make_noise(8, 10_000, seed=seed) for seed in (0, 1)
    )
    assert Classifier().fit(train, y).score(test, y) == 1


def test_groups_prevent_overconfidence_on_overlapping_windows():
    def make_windows(seed):
        recordings = make_noise(16, 1, 130, seed=seed).cumsum(axis=2)
        X = np.concatenate([recordings[..., start : start + 100] for start in range(0, 30, 3)])
        return X, np.tile(np.arange(16) % 2, 10), np.tile(np.arange(16), 10)

    (X, y, groups), (unseen, y_test, _) = make_windows(0), make_windows(1)
    grouped_loss, ungrouped_loss = (
        log_loss(y_test, Classifier().fit(X, y, fit_groups).predict_proba(unseen)) for fit_groups in (groups, None)
    )
    assert grouped_loss < 0.8 < ungrouped_loss


def test_selection_among_noise_channels_is_not_overconfident():
    model = Classifier().fit(make_noise(60, 120, 24), np.arange(60) % 2)
    assert model.predict_proba(make_noise(60, 120, 24, seed=1)).max(axis=1).mean() < 0.65


def test_rare_class_has_half_recall_without_false_positives():
    def make_cases(common, rare, seed):
        X = make_noise(common + rare, 48, seed=seed)
        X[common:] += np.sin(0.9 * np.arange(48) + 7 * make_noise(rare, 1, seed=seed + 9))
        return X, np.repeat([0, 1], [common, rare])

    X, y = make_cases(400, 100, seed=3)
    predictions = np.array([Classifier().fit(*make_cases(490, 10, seed)).predict(X) for seed in range(3)])
    assert predictions[:, y == 1].mean() >= 0.5
    assert predictions[:, y == 0].mean() < 0.01


def test_frequency_class_is_robust_to_amplitude_shift():
    """In training, amplitude and frequency both predict the class. Frequency has less noise, so it must dominate."""

    def make_cases(amplitudes, seed):
        y = np.arange(45) % 3
        tones = np.sin((1 + 0.1 * y)[:, None] * np.arange(512) + 7 * make_noise(45, 1, seed=seed))
        gains = np.take(amplitudes, y)[:, None] * np.exp(0.1 * make_noise(45, 1, seed=seed + 5))
        return gains * (tones + 0.3 * make_noise(45, 512, seed=seed + 9)), y

    assert Classifier().fit(*make_cases([1, 2, 4], seed=0)).score(*make_cases([4, 1, 2], seed=1)) >= 0.95


def test_shrinkage_does_not_collapse_to_majority_class():
    model = Classifier().fit(make_noise(41, 30), np.arange(41) % 2)
    probabilities = model.predict_proba(make_noise(100, 30, seed=1))
    assert probabilities.max() < 0.65
    assert 0.15 < probabilities.argmax(axis=1).mean() < 0.85


def test_pruning_negligible_blocks_preserves_predictions(monkeypatch):
    y = np.arange(240) % 4
    X = make_noise(240, 2, 128) + 2 * np.sin(
        (0.5 + 0.1 * y)[:, None, None] * np.arange(128) + 7 * make_noise(240, 2, 1, seed=1)
    )
    pruned = Classifier().fit(X[:200], y[:200])
    for module, name in (
        (feature_map, "_MIN_POOL_WEIGHT"),
        (feature_map, "_MIN_KERNEL_WEIGHT"),
        (kernels, "_MAX_DROPPED_VARIANCE"),
    ):
        monkeypatch.setattr(module, name, 0)
    reference = Classifier().fit(X[:200], y[:200])
    assert pruned.state_.space.extractor.pools is None
    assert len(pruned.state_.space.kernels) < len(reference.state_.space.kernels)
    np.testing.assert_array_equal(pruned.predict(X[200:]), reference.predict(X[200:]))
    np.testing.assert_allclose(pruned.predict_proba(X[200:]), reference.predict_proba(X[200:]), atol=0.01)


def test_confidence_is_limited_with_two_groups(make_waves):
    X, y = make_waves(40)
    two, ten = (Classifier().fit(X, y, np.arange(40) // size).predict_proba(X).max() for size in (20, 4))
    assert two < 0.91 < 0.98 < ten


def test_hundred_classes_with_one_case_each():
    shapes = make_noise(100, 1, 60).cumsum(axis=2)
    assert (
        Classifier().fit(shapes, np.arange(100)).score(shapes + 0.1 * make_noise(100, 1, 60, seed=1), np.arange(100))
        > 0.95
    )
