"""Inputs that have broken other libraries."""

import numpy as np
import pandas as pd
import pytest

from tschorus import InputError, TS2VecFM


def make_noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def make_binary_labels(count):
    return np.arange(count) % 2


def assert_valid_probabilities(probabilities, shape):
    assert probabilities.shape == shape
    assert (probabilities >= 0).all()
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)


@pytest.mark.parametrize("fill", [np.nan, 0.0])
@pytest.mark.parametrize("when", ["fit", "predict", "both"])
def test_failed_channel_is_ignored(model, make_waves, when, fill):
    (train, y), (test, y_test) = make_waves(channels=3), make_waves(channels=3, seed=1)
    if when != "predict":
        train[:, 2] = fill
    if when != "fit":
        test[:, 2] = fill
    assert model.fit(train, y).score(test, y_test) == 1


def test_scattered_missing_values_do_not_reduce_accuracy(model, make_waves):
    (train, y), (test, y_test) = make_waves(), make_waves(seed=1)
    test[np.random.default_rng(0).random(test.shape) < 0.2] = np.nan
    assert model.fit(train, y).score(test, y_test) == 1


def test_missing_values_do_not_affect_other_cases(model):
    X = make_noise(10, 5, 1440)
    with_gap = X.copy()
    with_gap[3, :, 700:720] = np.nan
    model.fit(with_gap, make_binary_labels(10))
    before, after = (model.predict_proba(cases[2:5]) for cases in (X, with_gap))
    assert_valid_probabilities(after, (3, 2))
    np.testing.assert_allclose(before[[0, 2]], after[[0, 2]], atol=1e-3)


@pytest.mark.filterwarnings("ignore:Case 0 has 64 steps")
def test_flat_and_nearly_flat_cases(model):
    X = make_noise(20, 1, 64)
    X[0], X[1], X[2] = 0, 5, 1 + 1e-9 * X[2]
    assert_valid_probabilities(model.fit(X, make_binary_labels(20)).predict_proba(X), (20, 2))
    assert_valid_probabilities(
        model.fit(np.full((6, 9), 5000, np.float32), make_binary_labels(6)).predict_proba(X), (20, 2)
    )


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e-250, 0), (1e30, 0), (1e300, 0), (1, 1e9), (1e-9, 1)])
def test_accuracy_is_invariant_to_scale_and_offset(model, make_waves, scale, offset):
    (train, y), (test, y_test) = make_waves(), make_waves(seed=1)
    assert model.fit(train * scale + offset, y).score(test * scale + offset, y_test) == 1


def test_embeddings_of_extreme_values_are_finite():
    X = [
        np.full(9, 5000, np.float32),
        1e9 + np.sin(np.arange(30)),
        1e30 * make_noise(20),
        np.array([1e308, np.nan, -1e308]),
    ]
    assert np.isfinite(TS2VecFM().transform(X)).all()


def test_level_and_amplitude_are_discriminated(model):
    y = np.arange(30) % 3
    train, test = (
        make_noise(30, 1, 50, seed=seed) * np.array([1, 6, 1])[y, None, None] + np.array([0, 0, 6])[y, None, None]
        for seed in (0, 1)
    )
    assert model.fit(train, y).score(test, y) == 1


def test_unequal_lengths(model, make_waves):
    X, y = make_waves(12, length=333)
    model.fit([case[:, : (30, 47, 200)[index % 3]] for index, case in enumerate(X)], y)
    assert model.score(*make_waves(length=333, seed=1)) == 1


def test_padded_and_ragged_forms_agree(model):
    X = make_noise(20, 1, 7)
    X[:5, :, -1] = np.nan
    ragged = [case[:, :6] if index < 5 else case for index, case in enumerate(X)]
    padded = model.fit(X, make_binary_labels(20)).predict_proba(X)
    np.testing.assert_array_equal(padded, model.fit(ragged, make_binary_labels(20)).predict_proba(ragged))


@pytest.mark.parametrize("length", [1, 2, 8, 9])
def test_very_short_series(model, length):
    X = make_noise(10, 2, length) + 20 * make_binary_labels(10)[:, None, None]
    assert_valid_probabilities(model.fit(X, make_binary_labels(10)).predict_proba(X), (10, 2))
    assert model.score(X + 0.1, make_binary_labels(10)) == 1


def test_batch_size_of_one(model):
    model.fit(make_noise(30, 1, 40), make_binary_labels(30))
    assert model.predict(make_noise(1, 1, 40)).shape == (1,)
    assert_valid_probabilities(model.predict_proba(make_noise(1, 1, 40)), (1, 2))


def test_channel_count_mismatch_raises(model):
    model.fit(make_noise(20, 3, 50), make_binary_labels(20))
    with pytest.raises(InputError, match=r"fitted on 3 channel\(s\), but case 0 has 2\.$"):
        model.predict(make_noise(4, 2, 50))
    with pytest.raises(InputError, match=r"has 50.*swapped"):
        model.predict(make_noise(4, 50, 3))


@pytest.mark.filterwarnings("ignore:Case 10 has 5,000 steps")
def test_predictions_are_independent_of_batch_composition(model):
    model.fit(make_noise(20, 2, 70), make_binary_labels(20))
    queries = [make_noise(2, 65 + index, seed=index) for index in range(9)]
    individual = np.vstack([model.predict_proba([query]) for query in queries])
    mixed_batch = [1000 * make_noise(2, 70), *queries[::-1], make_noise(2, 5000)]
    np.testing.assert_allclose(model.predict_proba(mixed_batch)[-2:0:-1], individual, atol=1e-3)


def test_fit_is_deterministic_and_does_not_modify_input(model):
    X = 100 + 20 * make_noise(20, 1, 64)
    X[0, 0, 5] = np.nan
    X.flags.writeable = False
    first = model.fit(X, make_binary_labels(20)).predict_proba(X)
    np.testing.assert_array_equal(first, model.predict_proba(X))
    np.testing.assert_array_equal(first, model.fit(X, make_binary_labels(20)).predict_proba(X))


@pytest.mark.parametrize(
    "names",
    [
        pd.array(["01A", "02A"], dtype="string"),
        np.array(["1", "01"]),
        np.array([-1, 7]),
        np.array([True, False]),
        np.array([0.5, 1.5]),
        np.array([1, "1"], dtype=object),
    ],
)
def test_predicted_labels_keep_value_and_type(classifier, make_waves, names):
    X, codes = make_waves(8)
    classifier.set_params(class_weight="balanced").fit(X, names[codes])
    assert [(label, type(label)) for label in classifier.predict(X).tolist()] == [
        (label, type(label)) for label in names[codes].tolist()
    ]
    assert classifier.classes_[classifier.predict_proba(X).argmax(axis=1)].tolist() == names[codes].tolist()


def test_sixty_classes(classifier):
    y = np.arange(180) % 60
    X = np.sin(np.linspace(0.1, 2.5, 60)[y, None] * np.arange(96)) + 0.02 * make_noise(180, 96)
    assert classifier.fit(X, y).score(X[:60] + 0.02 * make_noise(60, 96, seed=1), y[:60]) > 0.9
    assert_valid_probabilities(classifier.predict_proba(X[:5]), (5, 60))


@pytest.mark.parametrize("sizes", [(10, 10, 1), (1, 1, 1)])
def test_tiny_classes_are_kept(classifier, make_waves, sizes):
    X, y = make_waves(30, classes=3)
    rows = np.concatenate([np.flatnonzero(y == code)[:size] for code, size in enumerate(sizes)])
    classifier.set_params(class_weight="balanced").fit(X[rows], y[rows])
    assert classifier.classes_.tolist() == [0, 1, 2]
    assert classifier.score(*make_waves(30, classes=3, seed=1)) >= 0.9


def test_balanced_class_weight_raises_rare_class_recall(classifier):
    y = np.arange(200) % 20 == 0
    train, rare = make_noise(200, 1, 16) + 0.6 * y[:, None, None], make_noise(100, 1, 16, seed=1) + 0.6
    unweighted, balanced = (
        classifier.set_params(class_weight=weight).fit(train, y).predict(rare).mean() for weight in (None, "balanced")
    )
    assert balanced > unweighted + 0.1


def test_integer_input_matches_float_input(model):
    counts = np.random.default_rng(0).integers(0, 30_000, (12, 2, 40))
    results = [
        model.fit(counts.astype(dtype), make_binary_labels(12)).predict_proba(counts[::-1, ::-1].astype(dtype))
        for dtype in (np.uint16, np.int16, float)
    ]
    np.testing.assert_array_equal(results[0], results[2])
    np.testing.assert_array_equal(results[1], results[2])
