"""Runs examples/web, which npm installs into a temporary directory."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tschorus

EXAMPLE = Path(__file__).parents[2] / "examples" / "web"


@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node.js")
def test_onnxruntime_web_matches_python(tmp_path):
    X = np.random.default_rng(0).normal(size=(31, 3, 50)).cumsum(axis=2).astype(np.float32)
    model = tschorus.Classifier().fit(X[1:], X[1:, 0, -1] > 0)
    X[0, 1, 7] = np.nan
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("node_modules"))
    tschorus.export(model, tmp_path / "model.onnx")
    (tmp_path / "window.json").write_text(json.dumps(X[0].tolist()).replace("NaN", "null"))
    subprocess.run(["npm", "install", "--no-audit", "--no-fund", "--ignore-scripts"], cwd=tmp_path, check=True)
    result = json.loads(subprocess.check_output(["node", "main.mjs", "model.onnx", "window.json"], cwd=tmp_path))
    probabilities, familiarity = model.predict_proba_and_familiarity(X[:1])
    np.testing.assert_allclose(result["probabilities"], probabilities[0], atol=1e-3)
    assert result["familiarity"] == pytest.approx(familiarity[0], abs=1e-3)
