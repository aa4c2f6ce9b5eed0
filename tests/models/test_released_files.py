"""Model and weights files that earlier releases wrote. The files and their expected results never change.

format-2/*.tsc and weights/v2-* were written at 4b879fb, and weights/v1-* at 3d3c45a. All networks are tiny.
"""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

import tschorus
from tschorus.networks.pyramid import Pyramid
from tschorus.networks.storage import load_network

DIRECTORY = Path(__file__).parent / "saved" / "format-2"
MODEL_PATHS = sorted(DIRECTORY.glob("*.tsc"))
WEIGHTS_PATHS = sorted(DIRECTORY.glob("weights/*.safetensors"))


def read_expected_results(name):
    with np.load(DIRECTORY / "expected.npz") as arrays:
        return {key.split(":")[1]: arrays[key] for key in arrays if key.startswith(f"{name}:")}


def read_cases():
    return np.load(DIRECTORY / "cases.npy")


def compute_weights_output(path):
    cases = read_cases()[:3]
    if "pyramid" in path.name:
        pyramid = load_network(Pyramid, path)
        return pyramid.compute_features(pyramid.prepare_inputs(cases[:, 0]))
    embedder = tschorus.ChorusTIC if "chorustic" in path.name else tschorus.TS2VecFM
    return embedder(weights=path).fit(cases).transform(cases)


def call_method(model, method_name):
    if method_name == "read":
        return model.predict_proba(model.read(pl.read_csv(DIRECTORY.parent / "recording.csv")))
    return np.asarray(getattr(model, method_name)(read_cases()))


@pytest.mark.parametrize("path", MODEL_PATHS, ids=lambda path: path.stem)
def test_format_2_model_gives_its_results_before_and_after_saving_again(path, tmp_path):
    expected_results = read_expected_results(path.stem)
    assert expected_results
    tschorus.load(path).save(tmp_path / "model.tsc")
    for model in (tschorus.load(path), tschorus.load(tmp_path / "model.tsc")):
        for method_name, expected in expected_results.items():
            np.testing.assert_allclose(call_method(model, method_name), expected, rtol=1e-3, atol=2e-4)


def test_every_estimator_of_format_2_has_a_file():
    assert len({type(tschorus.load(path)) for path in MODEL_PATHS}) == 11


@pytest.mark.parametrize("path", WEIGHTS_PATHS, ids=lambda path: path.stem)
def test_released_weights_file_gives_its_results(path):
    np.testing.assert_allclose(compute_weights_output(path), read_expected_results(path.stem)["output"], atol=2e-4)
