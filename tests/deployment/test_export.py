import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import tschorus
from tschorus import Classifier, InputError, TS2VecFM, TS2VecFMClassifier

WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["tschorus"] = None
import numpy, onnxruntime
session = onnxruntime.InferenceSession("model.onnx")
numpy.save("out.npy", session.run(["probabilities"], {"X": numpy.load("X.npy")})[0])
"""


def make_edge_cases(count, channels, length, seed):
    X = np.random.default_rng(seed).standard_normal((count, channels, length)).cumsum(axis=2)
    X[0, 0, 1:4], X[1, 0, :2], X[2, -1], X[3], X[4] = np.nan, np.nan, 3, 0, 1e20 * X[4]
    if channels > 1:
        X[5, 1], X[6, 0, -3:], X[:, 2] = np.nan, np.nan, 1e4 + X[:, 2]
    return X.astype(np.float32)


@pytest.mark.parametrize(
    ("model", "channels", "length"),
    [(Classifier(), 1, 37), (Classifier(class_weight={"é": 3}), 3, 8), (TS2VecFMClassifier(), 3, 50)],
    ids=repr,
)
def test_graph_matches_predict_proba(model, channels, length, tmp_path):
    model.fit(make_edge_cases(30, channels, length, 0)[7:], np.array(["a", "b", "é"])[np.arange(23) % 3])
    tschorus.export(model, tmp_path / "model.onnx")
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    session, X = onnxruntime.InferenceSession(tmp_path / "model.onnx"), make_edge_cases(40, channels, length, 1)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["a", "b", "é"]
    for cases in (X, X[9:10]):
        np.testing.assert_allclose(session.run(None, {"X": cases})[0], model.predict_proba(cases), atol=1e-3)
    np.testing.assert_allclose(session.run(["familiarity"], {"X": X})[0], model.familiarity(X), atol=1e-3)
    constants = onnx.load(tmp_path / "model.onnx").graph.initializer
    assert onnx.TensorProto.DOUBLE not in {constant.data_type for constant in constants}
    X[7, :, -1], X[8, 0, 2] = np.nan, np.inf
    assert np.isnan(session.run(None, {"X": X[7:10]})[0]).all(axis=1).tolist() == [True, True, False]
    assert b"tschorus/" not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.parametrize("length", [1, 24, 101])
def test_export_refuses_a_length_that_predict_refuses(run_command, study_directory, tmp_path, length):
    model = Classifier().fit(tschorus.read(study_directory / "s0", window=50))
    model.save("model.tsc")
    with pytest.raises(InputError, match="windows of 50"):
        model.predict(np.ones((1, 2, length)))
    assert "Pass --length 50" in run_command(f"export model.tsc --length {length} -o model.onnx")[0]
    assert not (tmp_path / "model.onnx").exists()


def test_exported_graph_runs_without_torch_or_tschorus(run_command, study_directory, tiny_weights):
    run_command(f"fit study --window 50 --model ts2vec-fm --weights {tiny_weights} --length 32 -o model.tsc")
    assert run_command("export model.tsc -o model.onnx --length 60") == (0, "", "Wrote model.onnx.\n")
    np.save("X.npy", X := np.asarray(tschorus.read(study_directory, window=60).X, dtype=np.float32))
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH], check=True)
    np.testing.assert_allclose(np.load("out.npy"), tschorus.load("model.tsc").predict_proba(X), atol=1e-3)
    metadata = onnxruntime.InferenceSession("model.onnx").get_modelmeta().custom_metadata_map
    assert (json.loads(metadata["channels"]), json.loads(metadata["rate"])) == (["x", "y"], pytest.approx(50))
    assert (json.loads(metadata["step"]), json.loads(metadata["units"])) == (50, None)


@pytest.mark.parametrize(
    ("model", "length", "message"),
    [
        (TS2VecFMClassifier("forest"), 20, "cannot be exported"),
        (TS2VecFM(), 20, "cannot be exported"),
        (Classifier(), None, "Pass `length`"),
        (Classifier(), 0, "`length=0` must be"),
        (Classifier(), 10**6, "over the limit"),
    ],
)
def test_unsupported_model_or_length_raises(model, length, message, tmp_path):
    model.fit([np.arange(9.0), np.ones(5)], [0, 1])
    with pytest.raises(InputError, match=message):
        tschorus.export(model, tmp_path / "model.onnx", length)
    assert not list(tmp_path.iterdir())


def test_large_landmarks_are_stored_as_int16(tmp_path, monkeypatch):
    monkeypatch.setattr("tschorus.deployment.export.onnx_graph._MAX_UNROUNDED_VALUES", 0)
    X = make_edge_cases(40, 3, 30, 0)[7:]
    model = Classifier().fit(X[:24], np.arange(24) % 2)
    tschorus.export(model, path := tmp_path / "model.onnx")
    assert onnx.TensorProto.INT16 in {constant.data_type for constant in onnx.load(path).graph.initializer}
    probabilities = onnxruntime.InferenceSession(path).run(None, {"X": X})[0]
    np.testing.assert_allclose(probabilities, model.predict_proba(X), atol=1e-3)
