from pathlib import Path

import numpy as np
import onnxruntime
import polars as pl
import pytest

import tschorus
from tschorus import Classifier, InputError

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"


def make_subjects(count, seed, frequencies=(0.3, 0.7)):
    """Return 12 three-channel cases per subject, with a random gain and offset per subject."""
    rng = np.random.default_rng(seed)
    y = np.tile(np.arange(12) % len(frequencies), count)
    groups = np.arange(count).repeat(12)
    waves = np.sin(np.take(frequencies, y)[:, None, None] * np.arange(48) + rng.uniform(0, 7, (len(y), 3, 1)))
    subject_effects = rng.normal(0, 0.1, (2, count, 3, 1))[:, groups]
    X = (
        0.3 * np.exp(subject_effects[0]) * waves
        + subject_effects[1]
        + [[0], [1], [0]]
        + rng.normal(0, 0.05, waves.shape)
    )
    return tschorus.Dataset(X, y, groups=groups, channels=["acc_x", "acc_y", "gyro_z"])


def make_faulty_dataset(apply_fault):
    data = make_subjects(3, seed=2)
    data.X = apply_fault(data.X)
    return data


def make_channel_replacer(values):
    return lambda X: np.hstack([X[:, :2], np.broadcast_to(values, X[:, 2:].shape)])


FAULTS = {
    "acc_y is (9|10).* times its training scale": lambda X: 9.81 * X,
    "gyro_z is stuck": make_channel_replacer(0.1),
    "gyro_z is dead": make_channel_replacer(np.nan),
    "gyro_z barely varies": make_channel_replacer(0.2 + 0.001 * (np.arange(48) % 3 == 0)),
    "acc_y has the opposite sign": lambda X: X * [[1], [-1], [1]],
    "acc_x is rougher": lambda X: np.random.default_rng(0).permuted(X, axis=2),
}


@pytest.fixture(scope="module")
def model():
    return Classifier().fit(make_subjects(12, seed=0))


def test_familiarity_of_inliers_is_uniform():
    y = np.arange(800) % 2
    X = np.random.default_rng(0).normal(size=(800, 3, 32)) + y[:, None, None]
    familiarity = Classifier().fit(X[:200], y[:200]).familiarity(X[200:])
    assert 0.005 < np.mean(familiarity < 0.02) < 0.04
    assert 0.4 < np.mean(familiarity < 0.5) < 0.6


def test_unseen_group_is_not_flagged_as_unfamiliar(model):
    train, new = make_subjects(12, seed=0), make_subjects(40, seed=1)
    assert 0.3 < np.median(model.familiarity(new)) < 0.7
    assert np.median(Classifier().fit(train.X, train.y).familiarity(new)) < 0.1
    assert np.median(model.predict_proba(new).max(axis=1)) > 0.97
    assert model.familiarity_notes(new) == []


@pytest.mark.parametrize("cause", FAULTS)
def test_sensor_fault_lowers_familiarity_and_confidence_and_is_diagnosed(model, cause):
    data = make_faulty_dataset(FAULTS[cause])
    assert np.mean(model.familiarity(data) < 0.02) > 0.9
    assert model.predict_proba(data).max() < 0.9
    assert pl.Series(model.familiarity_notes(data)).str.contains(cause).any()


def test_unseen_class_is_unfamiliar(model):
    data = make_subjects(2, seed=3, frequencies=(1.6,))
    assert model.familiarity(data).max() < 0.02
    assert model.predict_proba(data).max() < 0.75


def test_cases_beyond_held_out_range_are_ranked(model):
    shifted, unseen = (
        make_faulty_dataset(lambda X: X + np.array([[5], [0], [0]])),
        make_subjects(2, seed=3, frequencies=(1.6,)),
    )
    assert 0 < model.familiarity(unseen).max() < model.familiarity(shifted).min() < 1e-4


def test_every_classifier_saves_familiarity(classifier, tmp_path):
    classifier.fit(make_subjects(4, seed=0)).save(tmp_path / "model.tsc")
    loaded, outliers = tschorus.load(tmp_path / "model.tsc"), make_faulty_dataset(lambda X: 30 * X)
    assert loaded.familiarity(outliers).max() < 1e-4
    assert loaded.predict_proba(outliers).max() < 0.65
    inliers = make_subjects(2, seed=1)
    np.testing.assert_array_equal(loaded.familiarity(inliers), classifier.predict_proba_and_familiarity(inliers)[1])
    assert np.median(loaded.familiarity(inliers)) > 0.1


def test_shrinkage_does_not_switch_to_majority_class():
    train = make_subjects(8, seed=0)
    model = Classifier().fit(train[(train.y == 0) | (np.arange(len(train)) % 12 < 4)])
    data = make_faulty_dataset(FAULTS["gyro_z is stuck"])
    assert model.score(data) == 1
    assert model.predict_proba(data)[data.y == 1].max() < 0.65


def test_onnx_shrinkage_matches_python(model, tmp_path):
    tschorus.export(model, tmp_path / "model.onnx")
    X = np.concatenate([make_faulty_dataset(apply_fault).X[:4] for apply_fault in FAULTS.values()], dtype=np.float32)
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["probabilities"], {"X": X})
    np.testing.assert_allclose(exported, model.predict_proba(X), atol=1e-4)


def test_format_1_model_requires_refit():
    loaded = tschorus.load(SAVED_DIRECTORY / "v1-default.tsc")
    data = loaded.read(SAVED_DIRECTORY / "recording.csv")
    assert "familiarity" not in tschorus.timeline(loaded, data).columns
    for method in (loaded.familiarity, loaded.adapt, lambda data: tschorus.timeline(loaded, data, unknown=0.02)):
        with pytest.raises(InputError, match="needs refitting"):
            method(data)
