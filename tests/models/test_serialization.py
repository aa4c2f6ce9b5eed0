import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import tschorus
from tschorus import TS2VecFM, TS2VecFMClassifier
from tschorus.models.registry import Task

SAVED_DIRECTORY = Path(__file__).parent / "saved"
MID_RANGE_DIRECTORY = SAVED_DIRECTORY / "mid-range"


def save_and_load(model, directory):
    model.save(directory / "model.tsc")
    return tschorus.load(directory / "model.tsc")


def test_loaded_classifier_predicts_the_same(classifier, make_waves, tmp_path):
    X, y = make_waves(60, length=32, classes=3)
    loaded = save_and_load(classifier.set_params(device="cpu").fit(X, y), tmp_path)
    np.testing.assert_array_equal(loaded.predict_proba(X[::-1, ::-1]), classifier.predict_proba(X[::-1, ::-1]))
    assert loaded.get_params() == {**classifier.get_params(), "device": "auto"}
    assert b"device" not in (tmp_path / "model.tsc").read_bytes()


@pytest.mark.parametrize(
    "names",
    [
        np.array(["01", "1"]),
        np.array([True, False]),
        np.array([1, "é"], dtype=object),
        np.array([b"a", b"b"]),
        np.array(["2020", "2021"], "datetime64[D]"),
    ],
)
def test_labels_keep_their_type(make_waves, tiny_weights, tmp_path, names):
    X, codes = make_waves(6)
    model = TS2VecFMClassifier(weights=tiny_weights).fit(X, names[codes])
    classes = save_and_load(model, tmp_path).classes_
    assert (classes.dtype, classes.tolist()) == (model.classes_.dtype, model.classes_.tolist())


def test_model_file_includes_encoder_weights(make_waves, tiny_weights, tmp_path):
    X = make_waves(4)[0]
    model = TS2VecFM(weights=shutil.copy(tiny_weights, tmp_path / "deleted")).fit(X)
    (tmp_path / "deleted").unlink()
    np.testing.assert_array_equal(save_and_load(model, tmp_path).transform(X), model.transform(X))


@pytest.mark.parametrize("model", [tschorus.ChorusTIC(), tschorus.TS2Vec(n_steps=1)], ids=repr)
def test_loaded_embedder_transforms_the_same(model, make_waves, tmp_path):
    X = make_waves(4)[0]
    np.testing.assert_array_equal(save_and_load(model.fit(X), tmp_path).transform(X), model.transform(X))


@pytest.mark.parametrize("name", sorted(path.name for path in SAVED_DIRECTORY.glob("*.tsc")))
def test_format_1_model_gives_its_results(name):
    """These files and their results never change. A new format version adds files."""
    model, expected = (
        tschorus.load(SAVED_DIRECTORY / name),
        json.loads((SAVED_DIRECTORY / "results.json").read_text())[name],
    )
    data = model.read(pl.read_csv(SAVED_DIRECTORY / "recording.csv"))
    np.testing.assert_allclose(
        model.predict_proba(data) if model.task is Task.CLASSIFICATION else model.transform(data), expected, atol=1e-3
    )


@pytest.mark.filterwarnings("ignore:Case 8 has 40,000 steps")
@pytest.mark.parametrize("path", sorted(MID_RANGE_DIRECTORY.glob("*.tsc")), ids=lambda path: path.stem)
def test_format_1_mid_range_probabilities_are_unchanged_after_saving_again(path, tmp_path):
    """These files and results are of format 1. The cases have gaps, failed channels and unequal lengths."""
    model = tschorus.load(path)
    X = list(np.load(MID_RANGE_DIRECTORY / "cases.npz")["one_channel" if model.n_channels_ == 1 else "three_channels"])
    if model.n_channels_ == 1:  # long enough to be encoded in chunks
        X.append(0.2 * np.sin(0.9 * np.arange(40_000)) + np.sin(0.01 * np.arange(40_000)))
    for loaded in (model, save_and_load(model, tmp_path)):
        results = loaded.predict_proba(X) if loaded.task is Task.CLASSIFICATION else loaded.transform(X)
        np.testing.assert_allclose(results, np.load(MID_RANGE_DIRECTORY / "expected.npz")[path.stem], atol=1e-4)
