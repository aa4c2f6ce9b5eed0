import json
import shutil

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import config_context, metrics
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from tschorus import AnomalyDetector, InputError, TS2VecFM, TS2VecFMClassifier, TS2VecForecaster, evaluate, read


def make_nearest_neighbor():
    """Return a model that identifies a recording by its level, so that any leak scores 100%."""
    return make_pipeline(FunctionTransformer(lambda X: np.mean(X, axis=2)), KNeighborsClassifier(1))


def write_recordings(directory, count, seed=0):
    """Write recordings that differ only in a random level."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        path = directory / "ab"[index % 2] / f"take{index}.csv"
        path.parent.mkdir(parents=True, exist_ok=True)
        pl.DataFrame(rng.normal(size=3) + 0.02 * rng.normal(size=(100, 3)), list("xyz")).write_csv(path)
    return directory


def read_windows(directory):
    return read(directory, label="folder", window=40, step=10)


@pytest.mark.parametrize(
    "layout", [lambda data: (data,), lambda data: (data.X, data.y), lambda data: (np.asarray(data.X), data.y)]
)
def test_overlapping_windows_with_random_labels_score_at_chance(tmp_path, layout):
    data = read_windows(write_recordings(tmp_path, 60))
    assert (
        cross_val_score(
            make_nearest_neighbor(), np.asarray(data.X), data.y, cv=[(np.arange(0, 420, 2), np.arange(1, 420, 2))]
        )
        > 0.99
    )
    assert evaluate(make_nearest_neighbor(), *layout(data)).accuracy < 0.7


def test_test_directory_inside_training_directory_is_excluded(tmp_path):
    write_recordings(tmp_path / "all", 20)
    write_recordings(tmp_path / "all" / "later", 40, seed=1)
    result = evaluate(
        make_nearest_neighbor(), read_windows(tmp_path / "all"), test=read_windows(tmp_path / "all" / "later")
    )
    assert result.accuracy < 0.7
    assert result.notes[0].startswith(
        "Left 280 case(s) out of training, as the test set has copies of: later/a/take0.csv"
    )


def test_source_recording_of_a_test_excerpt_is_excluded(tmp_path):
    train = read_windows(write_recordings(tmp_path, 20))
    excerpts = [train.X.signals[index][:, 3:43] for index in (0, 15)]
    result = evaluate(make_nearest_neighbor(), train, test=(np.array(excerpts), ["a", "b"]))
    assert set(train.X.signal_indices[result.fitted_folds[0].train_rows]) == set(range(20)) - {0, 15}


def test_temporal_holdout_excludes_only_overlapping_windows(tmp_path):
    data = read_windows(write_recordings(tmp_path, 2))
    train = data[data.X.offsets < 50]
    result = evaluate(make_nearest_neighbor(), train, test=data[data.X.offsets >= 50])
    assert train.X.offsets[result.fitted_folds[0].train_rows].tolist() == [0, 10] * 2
    assert "same recordings" in result.notes[1]


def test_duplicate_of_training_data_is_rejected_as_test_set(tmp_path):
    shutil.copytree(write_recordings(tmp_path / "train", 4), tmp_path / "test")
    with pytest.raises(InputError, match=r"is the training data, or is copied.*a/take0\.csv"):
        evaluate(make_nearest_neighbor(), read_windows(tmp_path / "train"), test=read_windows(tmp_path / "test"))


def test_excerpts_of_all_training_recordings_are_rejected_as_test_set(tmp_path):
    train = read_windows(write_recordings(tmp_path, 4))
    excerpts = np.array([signal[:, 3:43] for signal in train.X.signals])
    with pytest.raises(InputError, match="whole or in part"):
        evaluate(make_nearest_neighbor(), train, test=(excerpts, list("aabb")))


def test_segment_shared_by_all_recordings_is_not_scored(tmp_path):
    data = read(write_recordings(tmp_path, 6), label="folder", window=20)
    for signal in data.X.signals:
        signal[:, :20] = data.X.signals[0][:, :20]
    result = evaluate(make_nearest_neighbor(), data)
    assert (result.cases, result.data.X.offsets.min()) == (24, 20)
    assert "left out of training and of the score (6 cases): a/take0.csv = a/take2.csv" in result.notes[0]


def test_block_split_is_described_in_the_summary(tmp_path):
    data = read(write_recordings(tmp_path, 2), label="folder", window=5)
    with pytest.raises(InputError, match="Record each class at least twice"):
        evaluate(make_nearest_neighbor(), data)
    assert (
        "same recordings, not new recordings"
        in str(evaluate(make_nearest_neighbor(), data, split="block")).splitlines()[0]
    )


def test_scores_agree_with_scikit_learn():
    X = np.random.default_rng(0).normal(size=(50, 20))
    y = np.arange(50) % 5 // 2
    result = evaluate(
        LogisticRegression(), X, y, groups=np.array(["p1", "p2", "P1", "p3", "p4"] * 10)[np.arange(50) // 2]
    )
    predicted = result.predictions.predicted
    scores = json.loads(json.dumps(result.to_dict()))
    assert next(iter(scores)) == "accuracy"
    assert scores["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(y, predicted))
    assert scores["log_loss"] == pytest.approx(metrics.log_loss(y, result.predictions.probabilities))
    assert np.trace(scores["confusion"]) / 50 == scores["accuracy"]
    assert (scores["majority_baseline"], len(scores["per_group"]), scores["folds"]) == (0.4, 4, 4)


def test_features_are_computed_once_and_give_the_same_result(make_waves, monkeypatch):
    X, y = make_waves()
    calls = []

    def prepare(model, X, original=TS2VecFMClassifier.prepare):
        calls.append(len(X))
        return original(model, X)

    with monkeypatch.context() as patch:
        patch.setattr(TS2VecFMClassifier, "prepare", prepare)
        result = evaluate(TS2VecFMClassifier(), X, y)
    assert calls[0] == 20
    fold = result.fitted_folds[0]
    expected = TS2VecFMClassifier().fit(X[fold.train_rows], y[fold.train_rows]).predict_proba(X[fold.test_rows])
    np.testing.assert_allclose(result.predictions.probabilities[fold.test_rows], expected, atol=1e-3)


def test_class_missing_from_training_counts_as_wrong(make_waves):
    result = evaluate(TS2VecFMClassifier(), *make_waves(), test=make_waves(9, classes=3, seed=1))
    assert result.accuracy == pytest.approx(2 / 3)
    assert result.notes[0].endswith("count as wrong: 2.")
    assert evaluate(TS2VecFMClassifier(), *make_waves(), groups=make_waves()[1]).accuracy == 0


@pytest.mark.parametrize("output", ["default", "pandas"])
def test_scikit_learn_pipeline_can_be_evaluated(study_directory, output):
    with config_context(transform_output=output):
        model = make_pipeline(TS2VecFM(), RidgeClassifier())
        assert evaluate(model, read(study_directory, group="folder", window=100)).accuracy == 1


def test_class_weights_are_keyed_by_label():
    X = np.random.default_rng(0).normal(size=(40, 3))
    y = ["fault", "normal"] * 20
    weighted = make_pipeline(LogisticRegression(class_weight={"normal": 1000}))
    assert evaluate(weighted, X, y).per_class["normal"]["recall"] == 1
    with pytest.raises(InputError, match=r"'Fault'.*'fault', 'normal'"):
        evaluate(LogisticRegression(class_weight={"Fault": 50}), X, y)


def test_test_frame_is_aligned_by_column_name():
    y = np.arange(40) % 2
    X = pd.DataFrame(np.outer(y - 0.5, [9, -9]) + np.random.default_rng(0).normal(size=(40, 2)), columns=["a", "b"])
    assert evaluate(LogisticRegression(), X[:20], y[:20], test=(X[20:][["b", "a"]], y[20:])).accuracy == 1


def test_fitted_model_is_scored_without_refitting(study_directory):
    data = read(study_directory, group="folder", window=50)
    train = data[data.groups != "s2"]
    swapped = TS2VecFMClassifier().fit(train, np.where(train.y == "slow", "fast", "slow"))
    result = evaluate(swapped, test=read(study_directory / "s2", window=50, channels="y,x"))
    assert (result.split, result.cases, result.confusion) == ("fitted", 16, [[0, 8], [8, 0]])


def test_unlabelled_windows_are_not_scored(make_recording):
    model = TS2VecFMClassifier().fit(read(make_recording(), window=50))
    new = model.read(make_recording(seed=1).with_columns(pl.col("label").replace("fast", None)))
    assert (len(new), evaluate(model, test=new).cases) == (8, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs data"),
        ({"test": (np.eye(2), [0, 1])}, "not fitted"),
        (
            {"data": np.eye(2), "y": [0, 1], "test": (np.eye(2), [0, 1]), "split": "block"},
            "cannot be combined with a test set",
        ),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        evaluate(TS2VecFMClassifier(), **options)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [(AnomalyDetector(), "tschorus detect"), (TS2VecForecaster(), "backtest"), (TS2VecFM(), "does not classify")],
)
def test_unsupervised_tasks_are_rejected(estimator, message):
    with pytest.raises(InputError, match=message):
        evaluate(estimator, np.eye(2), [0, 1])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("library", [pd, pl])
def test_nested_frame_scores_like_an_array_without_warnings(make_waves, library):
    X, y = make_waves()
    frame = library.DataFrame({f"x{channel}": X[:, channel].tolist() for channel in range(X.shape[1])})
    result = evaluate(TS2VecFMClassifier(), frame, y)
    assert result.log_loss == pytest.approx(evaluate(TS2VecFMClassifier(), X, y).log_loss)


def test_duplicates_are_found_in_a_nested_test_frame_with_reordered_columns(make_waves):
    X, y = make_waves(12, 2)
    train = pl.DataFrame({"a": X[:, 0], "b": X[:, 1], "label": y})
    result = evaluate(TS2VecFMClassifier(), train, y, test=(train[:2].select("b", "a"), y[:2]))
    assert result.fitted_folds[0].train_rows.tolist() == list(range(2, 12))
