"""What works without torch, and what each command leaves unimported so that it starts quickly."""

import subprocess
import sys
from pathlib import Path

import pytest

import tschorus

SAVED = Path(__file__).parent / "models" / "saved"

WITHOUT_TORCH = """
import sys
from importlib.machinery import PathFinder

class WithoutExtras(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in ("torch", "array_api_compat") else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(PathFinder)] = WithoutExtras
import numpy as np, pytest, tschorus
from tschorus.cli import main

X, y = np.random.default_rng(0).normal(size=(10, 1, 20)), np.arange(10) % 2
for model in (tschorus.Classifier(), tschorus.TS2VecFMClassifier(), tschorus.ChorusTICClassifier()):
    tschorus.evaluate(model, X, y, folds=2).report("report.html")
    model.fit(X, y).save("model.tsc")
    assert tschorus.load("model.tsc").score(X, y) == 1
tschorus.export(tschorus.Classifier().fit(X, y), "model.onnx")
assert len(tschorus.load(sys.argv[1]).predict(np.hstack([X] * 3))) == 10

for model in (tschorus.TS2Vec(), tschorus.Classifier(device="cuda")):
    with pytest.raises(tschorus.InputError, match=r"pip install '.\\[torch\\]'"):
        model.fit(X, y)
sys.argv = ["tschorus", "pretrain", "pyramid"]
with pytest.raises(SystemExit, match="Pretraining needs the extra `torch`"):
    main()
"""


def test_all_but_training_and_cuda_work_without_torch(tmp_path):
    trained_ts2vec = SAVED / "mid-range" / "v1-ts2vec.tsc"
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, trained_ts2vec], check=True, cwd=tmp_path)


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "tschorus", *arguments]
    report = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    return {line.split("|")[-1].strip() for line in report.splitlines()}


def test_help_imports_no_numpy():
    assert {"typer", "numpy"} & imported_by("--help") == {"typer"}


@pytest.mark.parametrize("name", ["Classifier", "ChorusTICClassifier"])
def test_predict_imports_nothing_slow(name, make_recording, tmp_path):
    make_recording().write_csv(data := tmp_path / "recording.csv")
    getattr(tschorus, name)().fit(tschorus.read(data, window=100)).save(tmp_path / "model.tsc")
    imported = imported_by("predict", tmp_path / "model.tsc", data, "--device", "cpu")
    assert "onnxruntime" in imported
    assert not imported & {"torch", "sklearn", "pandas", "scipy.linalg", "scipy.special", "scipy.stats"}


def test_telemetry_is_off_before_onnxruntime_is_imported(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    code = "import os, sys, tschorus.networks.engine.runtime; assert 'onnxruntime' not in sys.modules"
    subprocess.run([sys.executable, "-c", f"{code}; assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'"], check=True)
