import subprocess
import sys

import pytest
from sklearn.linear_model import Ridge

import tschorus
from tschorus import InputError, TS2VecFM
from tschorus.models.registry import MODELS, PREDICTION_TASKS, Task, get_cli_models, get_task, load_predictor_class


def test_registry_lists_every_public_estimator_with_its_declared_task():
    estimators = {name: value for name in tschorus.__all__ if hasattr(value := getattr(tschorus, name), "fit")}
    assert {spec.class_name: spec.task for spec in MODELS} == {name: value.task for name, value in estimators.items()}


@pytest.mark.parametrize("task", PREDICTION_TASKS)
def test_predictor_class_declares_its_task(task):
    assert load_predictor_class(task).task is task


def test_third_party_estimator_has_no_task():
    estimator = Ridge()
    estimator.task = "regression"
    assert get_task(estimator) is None


def test_cli_names_depend_on_the_task():
    assert get_cli_models(*PREDICTION_TASKS)["ts2vec"].class_name == "TS2VecClassifier"
    assert get_cli_models(Task.EMBEDDING)["ts2vec"].class_name == "TS2Vec"


def test_subclass_with_a_registered_name_cannot_be_saved(make_waves, tiny_weights, tmp_path):
    model = type("TS2VecFM", (TS2VecFM,), {})(weights=tiny_weights).fit(make_waves(2)[0])
    with pytest.raises(InputError, match="Cannot save"):
        model.save(tmp_path / "model.tsc")


def test_importing_the_registry_does_not_import_numpy():
    script = "import sys, tschorus.models.registry; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
