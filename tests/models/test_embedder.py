import numpy as np
import onnxruntime
import pytest

import tschorus
from tschorus import Embedder, InputError


def predict_nearest(embedder, X_train, y_train, X_test):
    return y_train[(embedder.transform(X_test) @ embedder.transform(X_train).T).argmax(axis=1)]


@pytest.fixture(scope="module")
def waves(make_waves):
    return make_waves(24, classes=3)


@pytest.fixture(scope="module")
def embedder(waves):
    return Embedder().fit(waves[0])


def test_nearest_neighbor_has_the_same_class(embedder, waves, make_waves):
    X_test, y_test = make_waves(12, classes=3, seed=1)
    np.testing.assert_array_equal(predict_nearest(embedder, *waves, X_test), y_test)


def test_rows_have_unit_norm_and_do_not_depend_on_the_batch(embedder, waves):
    embeddings = embedder.transform(waves[0])
    assert embeddings.dtype == np.float32
    assert embeddings.shape == (24, len(embedder.get_feature_names_out()))
    np.testing.assert_allclose(np.linalg.norm(embeddings, axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(embedder.transform(waves[0][5:6]), embeddings[5:6], atol=1e-4)


def test_level_separates_cases_of_one_shape():
    levels = np.arange(30) % 3
    X = np.random.default_rng(0).normal(size=(30, 1, 40)) + 5 * levels[:, None, None]
    np.testing.assert_array_equal(predict_nearest(Embedder().fit(X[:18]), X[:18], levels, X[18:]), levels[18:])


def test_spectrum_separates_fast_oscillations_at_another_gain():
    rng = np.random.default_rng(0)
    y = np.arange(30) % 3
    X = np.sin(np.outer(1 + 0.4 * y, np.arange(512)) + rng.uniform(0, 6, (30, 1))) + rng.normal(0, 0.5, (30, 512))
    X *= (1 + y)[:, None]
    embedder = Embedder().fit(X[:18])
    assert embedder.state_.model.feature_map.pool_scaler is None
    np.testing.assert_array_equal(predict_nearest(embedder, X[:18], y, 0.4 * X[18:]), y[18:])


@pytest.mark.parametrize("n_labelled", [40, 20])
def test_labels_select_the_relevant_channel(n_labelled):
    rng = np.random.default_rng(0)
    y = np.arange(80) % 2
    X = rng.normal(size=(80, 4, 32)) + 3 * rng.normal(size=(80, 4, 1))
    X[:, 0] = rng.normal(size=(80, 32)) + y[:, None]
    labels = [label if index < n_labelled else None for index, label in enumerate(y[:40])]
    embeddings = Embedder().fit(X[:40], labels).transform(X[40:])
    similarities, is_same_class = embeddings @ embeddings.T, y[40:, None] == y[40:]
    assert similarities[is_same_class].mean() > 0.6
    assert similarities[~is_same_class].mean() < -0.5


def test_numeric_targets_order_the_first_feature():
    speeds = np.linspace(0.2, 1, 40)
    X = np.sin(np.arange(60) * speeds[:, None])
    embeddings = Embedder().fit(X[::2].repeat(2, axis=0), speeds).transform(X)
    assert np.corrcoef(embeddings[:, 0], speeds)[0, 1] > 0.8


def test_labels_of_a_dataset_are_ignored_unless_passed(embedder, waves):
    data = tschorus.Dataset(*waves)
    np.testing.assert_array_equal(Embedder().fit(data).transform(data), embedder.transform(waves[0]))


def test_feature_count_is_bounded_for_many_channels_and_classes():
    rng = np.random.default_rng(0)
    assert Embedder().fit_transform(rng.normal(size=(12, 60, 64))).shape == (12, 11)
    labels = [f"class {index % 270}" for index in range(300)]
    assert Embedder().fit_transform(rng.normal(size=(300, 8)), labels).shape == (300, 512)


@pytest.mark.parametrize("X", [np.zeros((5, 2, 20)), np.ones((1, 30)), 1e300 * np.eye(8), np.arange(6.0)[:, None]])
def test_degenerate_data_gives_finite_embeddings(X):
    assert np.isfinite(Embedder().fit_transform(X)).all()


def test_wrong_label_count_raises(waves):
    with pytest.raises(InputError, match=r"shape \(24,\)"):
        Embedder().fit(waves[0], [0, 1])


def test_onnx_graph_matches_transform(embedder, waves, tmp_path):
    tschorus.export(embedder, tmp_path / "embedder.onnx")
    X = waves[0][:4].astype(np.float32)
    (embeddings,) = onnxruntime.InferenceSession(tmp_path / "embedder.onnx").run(["embedding"], {"X": X})
    np.testing.assert_allclose(embeddings, embedder.transform(X), atol=2e-3)


def test_stream_matches_transform(make_recording):
    frame = make_recording().drop("label")
    data = tschorus.read(frame, window=50)
    embedder = Embedder().fit(data)
    stream = embedder.stream()
    updates = [*map(stream.push, frame.iter_slices(70)), stream.close()]
    rows = [row for update in updates for row in update.windows]
    assert [row["start"] for row in rows] == data.starts.tolist()
    embeddings = [[row[name] for name in embedder.get_feature_names_out()] for row in rows]
    np.testing.assert_allclose(embeddings, embedder.transform(data), atol=1e-4)
