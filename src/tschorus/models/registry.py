"""The table of models and their tasks, for model files and for the command line's `--model`.

Classes are referenced by name and imported on demand, so importing this module loads no numerical library.
"""

from dataclasses import dataclass
from enum import StrEnum, auto
from pkgutil import resolve_name
from typing import Any

import tschorus

type Estimator = (
    tschorus.Classifier
    | tschorus.TS2VecFMClassifier
    | tschorus.ChorusTICClassifier
    | tschorus.TS2VecClassifier
    | tschorus.Regressor
    | tschorus.AnomalyDetector
    | tschorus.TS2VecDetector
    | tschorus.Embedder
    | tschorus.TS2VecFM
    | tschorus.ChorusTIC
    | tschorus.TS2Vec
    | tschorus.TS2VecForecaster
)


class Task(StrEnum):
    """The value of a model's class attribute `task`."""

    CLASSIFICATION = auto()
    REGRESSION = auto()
    ANOMALY_DETECTION = auto()
    EMBEDDING = auto()
    FORECASTING = auto()


@dataclass(frozen=True)
class ModelSpec:
    class_name: str  # the public name in `tschorus`
    task: Task
    tag: str  # identifies the model in model files, and never changes
    cli_names: tuple[str, ...] = ()  # values of `--model`
    requires_all_data: bool = False  # an embedder that learns from the cases, so it cannot embed one file at a time

    def load_class(self) -> Any:
        """Import and return the estimator class."""
        return getattr(tschorus, self.class_name)


MODELS = (
    ModelSpec("Classifier", Task.CLASSIFICATION, "default-classifier", ("default",)),
    ModelSpec("TS2VecFMClassifier", Task.CLASSIFICATION, "ts2vec-fm-classifier", ("ts2vec-fm",)),
    ModelSpec("ChorusTICClassifier", Task.CLASSIFICATION, "chorustic-classifier", ("chorustic",)),
    ModelSpec("TS2VecClassifier", Task.CLASSIFICATION, "ts2vec-classifier", ("ts2vec",)),
    ModelSpec("Regressor", Task.REGRESSION, "regressor", ("regressor",)),
    ModelSpec("AnomalyDetector", Task.ANOMALY_DETECTION, "anomaly-detector", ("anomaly",)),
    ModelSpec("TS2VecDetector", Task.ANOMALY_DETECTION, "ts2vec-detector", ("ts2vec-anomaly",)),
    ModelSpec("Embedder", Task.EMBEDDING, "embedder", ("embedder",), requires_all_data=True),
    ModelSpec("TS2VecFM", Task.EMBEDDING, "ts2vec-fm", ("default", "ts2vec-fm")),
    ModelSpec("ChorusTIC", Task.EMBEDDING, "chorustic", ("chorustic",)),
    ModelSpec("TS2Vec", Task.EMBEDDING, "ts2vec", ("ts2vec",), requires_all_data=True),
    ModelSpec("TS2VecForecaster", Task.FORECASTING, "ts2vec-forecaster"),
)
MODELS_BY_TAG = {spec.tag: spec for spec in MODELS}

# For each task that `tschorus predict` supports, the class that runs a saved model without scikit-learn.
_PREDICTOR_PATHS = {
    Task.CLASSIFICATION: "tschorus.models.fitted:ClassificationPredictor",
    Task.REGRESSION: "tschorus.models.default.fitted:RegressionPredictor",
    Task.ANOMALY_DETECTION: "tschorus.models.anomaly.fitted:AnomalyPredictor",
}
PREDICTION_TASKS = tuple(_PREDICTOR_PATHS)


def get_task(model: object) -> Task | None:
    """Return the task that `model` declares, or None if it is not a tschorus model."""
    task = getattr(model, "task", None)
    return task if isinstance(task, Task) else None


def get_cli_models(*tasks: Task) -> dict[str, ModelSpec]:
    """Return the models of `tasks` by their `--model` value. Embedders and classifiers use the same values."""
    return {name: spec for spec in MODELS if spec.task in tasks for name in spec.cli_names}


def find_model_spec(estimator_class: type) -> ModelSpec | None:
    """Return the entry for exactly `estimator_class`, or None. A subclass has no entry."""
    specs = (spec for spec in MODELS if spec.class_name == estimator_class.__name__)
    return next((spec for spec in specs if spec.load_class() is estimator_class), None)


def load_predictor_class(task: Task) -> Any:
    """Import and return the predictor class of one of `PREDICTION_TASKS`."""
    return resolve_name(_PREDICTOR_PATHS[task])
