import numpy as np
import pandas as pd
import polars as pl
import pytest

import tschorus
from tschorus import Classifier, InputError, Regressor, TS2VecFM, TS2VecFMClassifier


@pytest.fixture
def model(tiny_weights):
    return TS2VecFMClassifier(weights=tiny_weights)


def make_ramp_frame(names):
    y = np.arange(12) % 2
    values = (2 * y[:, None] - 1) * np.linspace(-1, 1, 20) + np.random.default_rng(0).normal(0, 0.3, (12, 20))
    return pd.DataFrame(values, columns=names), y


@pytest.mark.parametrize("names", [[f"t{step}" for step in range(20)], range(20)], ids=["text", "numbers"])
def test_frame_columns_are_matched_by_name(model, tiny_weights, names, tmp_path):
    X, y = make_ramp_frame(names)
    reversed_frame = X[X.columns[::-1]]
    expected = model.fit(X, y).predict_proba(X)
    model.save(tmp_path / "model.tsc")
    for estimator in (model, tschorus.load(tmp_path / "model.tsc")):
        for frame in (reversed_frame, pl.from_pandas(reversed_frame), X.to_numpy()):
            np.testing.assert_allclose(estimator.predict_proba(frame), expected)
    transformer = TS2VecFM(weights=tiny_weights).fit(X)
    np.testing.assert_array_equal(transformer.transform(reversed_frame), transformer.transform(X))


def test_error_lists_missing_and_unexpected_columns(model):
    X, y = make_ramp_frame([f"t{step}" for step in range(20)])
    with pytest.raises(InputError, match=r"Missing: t3\. New: speed\."):
        model.fit(X, y).predict(X.rename(columns={"t3": "speed"}))


def test_unnamed_columns_may_differ_in_number(model):
    X, y = make_ramp_frame(range(20))
    np.testing.assert_array_equal(model.fit(X, y).predict(X.iloc[:, :18]), model.predict(X.to_numpy()[:, :18]))


@pytest.mark.parametrize("key", ["1", 2])
def test_class_weight_for_unknown_class_raises(model, make_waves, key):
    with pytest.raises(InputError, match=str(key)):
        model.set_params(class_weight={key: 5}).fit(*make_waves(4))


@pytest.mark.parametrize("length", [24, 101, 400])
def test_length_mismatch_with_training_windows_raises(model, make_recording, make_waves, tmp_path, length):
    data = tschorus.read(make_recording(), window=50)
    model.fit(data).save(tmp_path / "model.tsc")
    for estimator in (tschorus.load(tmp_path / "model.tsc"), model.fit(data.X, data.y)):
        assert len(estimator.predict([*make_waves(1, length=25)[0], *make_waves(1, length=100)[0]])) == 2
        with pytest.raises(InputError, match=f"Case 1 has {length} steps, but the model was fitted on windows of 50"):
            estimator.predict([data.X[0], *make_waves(1, length=length)[0]])


def test_window_with_trailing_missing_values_is_predicted(model, make_recording):
    data = tschorus.read(make_recording(), window=50)
    X = np.array(data.X)
    X[0, :, 10:] = np.nan
    assert len(model.fit(data).predict(X)) == len(X)


def test_length_mismatch_with_training_series_warns(model, make_waves, recwarn):
    X, y = make_waves(4, length=60)
    model.fit([case[:, : 30 + 10 * index] for index, case in enumerate(X)], y)
    model.predict([X[0, :, :15], *make_waves(1, length=120)[0]])
    assert not recwarn
    with pytest.warns(UserWarning, match="Case 0 has 121 steps, but the model was fitted on cases of 30 to 60"):
        model.predict(make_waves(1, length=121)[0])


def test_higher_sample_weight_decides_between_conflicting_labels(classifier, make_waves):
    X, y = make_waves(8, channels=1, length=32)
    conflicting, labels = np.concatenate([X, X]), np.concatenate([y, 1 - y])
    for weights, expected in (([9, 0.2], y), ([0.2, 9], 1 - y)):
        classifier.fit(conflicting, labels, sample_weight=np.repeat(weights, 8))
        np.testing.assert_array_equal(classifier.predict(X), expected)


def test_zero_sample_weight_excludes_case(classifier, make_waves):
    X, y = make_waves(9, channels=1, length=32, classes=3)
    weighted = classifier.fit(X, y, np.arange(9) // 2, sample_weight=y != 1).predict_proba(X)
    assert classifier.classes_.tolist() == [0, 2]
    rows = np.flatnonzero(y != 1)
    expected = classifier.fit(X[rows], y[rows], rows // 2, sample_weight=np.ones(6)).predict_proba(X)
    np.testing.assert_allclose(weighted, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 1], "shape"),
        ([1, -1, 1, 1], "Case 1"),
        ([1, 1, np.nan, 1], "Case 2"),
        (0, "zero"),
        (list("abcd"), "numbers"),
    ],
)
def test_invalid_sample_weight_raises(model, make_waves, weights, message):
    with pytest.raises(InputError, match=message):
        model.fit(*make_waves(4), sample_weight=weights)


def test_windows_are_calibrated_like_their_dataset():
    rng = np.random.default_rng(0)
    frame = {"id": np.repeat(range(8), 100), "label": np.repeat(list("ab") * 4, 100), "x": rng.normal(size=800)}
    data, new = tschorus.read(pl.DataFrame(frame), window=40, step=5), rng.normal(size=(50, 1, 40))
    probabilities = Classifier().fit(data.X, data.y).predict_proba(new)
    np.testing.assert_array_equal(probabilities, Classifier().fit(data).predict_proba(new))
    assert probabilities.max(axis=1).mean() < 0.7


def make_nested_frame(X, names):
    return pd.DataFrame({name: list(X[:, index]) for index, name in enumerate(names)})


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas], ids=["pandas", "polars"])
@pytest.mark.parametrize("estimator_class", [Classifier, Regressor])
def test_nested_frame_matches_array(estimator_class, convert, make_waves, tmp_path):
    X, y = make_waves(12, length=32)
    X[:, 1] += 3 * y[:, None]
    frame = make_nested_frame(X, ["x", "y"])
    estimator_class().fit(convert(frame.assign(label=y)), y).save(tmp_path / "model.tsc")
    loaded, expected = tschorus.load(tmp_path / "model.tsc"), estimator_class().fit(X, y)
    inputs = [
        X,
        convert(frame),
        convert(frame[["y", "x"]].assign(subject="a")),
        convert(frame.assign(z=frame["x"])),
        tschorus.Dataset(X[:, ::-1], channels=["y", "x"]),
    ]
    for cases in inputs:
        np.testing.assert_allclose(loaded.predict(cases), expected.predict(X), atol=1e-6)
        np.testing.assert_allclose(loaded.familiarity(cases), expected.familiarity(X))
    with pytest.raises(InputError, match=r"Missing: y\. New: z\."):
        loaded.predict(convert(frame.rename(columns={"y": "z"})))


def test_nested_frame_is_matched_by_name_to_training_dataset(model, make_recording):
    data = tschorus.read(make_recording(), window=50)
    frame = make_nested_frame(np.asarray(data.X), data.channels)
    np.testing.assert_allclose(model.fit(data).predict_proba(frame.iloc[:, ::-1]), model.predict_proba(data))
