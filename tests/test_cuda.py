"""The CUDA path gives the CPU's results. These tests skip without a GPU."""

import numpy as np
import pytest
import torch

import tschorus

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

ESTIMATOR_METHODS = [
    ("Classifier", {}, "predict_proba"),
    ("Regressor", {}, "predict"),
    ("AnomalyDetector", {}, "step_scores"),
    ("TS2VecFM", {}, "transform"),
    ("TS2VecFMClassifier", {}, "predict_proba"),
    ("ChorusTIC", {}, "transform"),
    ("ChorusTICClassifier", {}, "predict_proba"),
    ("TS2Vec", {"n_steps": 5}, "transform"),
    ("TS2VecClassifier", {"n_steps": 5}, "predict_proba"),
    ("TS2VecDetector", {"n_steps": 5}, "step_scores"),
    ("TS2VecForecaster", {"n_steps": 5, "horizon": 3, "lags": 8}, "predict"),
]


@pytest.mark.parametrize(("name", "parameters", "method_name"), ESTIMATOR_METHODS)
def test_model_fitted_on_cuda_gives_the_same_results_on_the_cpu(name, parameters, method_name, make_waves, tmp_path):
    X, y = make_waves(12, length=256)
    new_cases = make_waves(4, length=256, seed=1)[0]
    model = getattr(tschorus, name)(device="cuda", **parameters).fit(X, None if name == "TS2VecForecaster" else y)
    model.save(tmp_path / "model.tsc")
    expected = getattr(tschorus.load(tmp_path / "model.tsc", device="cpu"), method_name)(new_cases)

    actual = getattr(model, method_name)(new_cases)
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("model_name", ["pyramid", "ts2vec-fm", "chorustic"])
def test_smoke_pretraining_runs_on_cuda(model_name, run_command, tmp_path):
    allocation_count = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    status, output, _ = run_command(f"pretrain {model_name} --preset smoke -o run --device cuda")
    assert status == 0
    assert (tmp_path / output.strip()).is_file()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] > allocation_count
