"""Every estimator follows scikit-learn's conventions, and can be saved and loaded."""

import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks
from sklearn.utils.validation import check_is_fitted

import tschorus
from tschorus import (
    AnomalyDetector,
    ChorusTIC,
    ChorusTICClassifier,
    Classifier,
    Embedder,
    InputError,
    Regressor,
    TS2Vec,
    TS2VecClassifier,
    TS2VecDetector,
    TS2VecFM,
    TS2VecFMClassifier,
    TS2VecForecaster,
    read,
)
from tschorus.models.registry import MODELS, Task, find_model_spec

MIN_LENGTH = 32


def repeat_steps(X):
    """Lengthen a 2-D array to MIN_LENGTH: scikit-learn's checks pass as few as one column, that is, time step."""
    array = np.asarray(X)
    if array.ndim != 2 or not array.size:
        return X
    return np.repeat(array, -(-MIN_LENGTH // array.shape[1]), axis=1)


class RepeatStepsMixin:
    """For estimators with a minimum series length. It also drops `y`, which the forecaster rejects."""

    def fit(self, X, y=None):
        return super().fit(repeat_steps(X))

    def predict(self, X):
        return super().predict(repeat_steps(X))


class AnyLengthForecaster(RepeatStepsMixin, TS2VecForecaster):
    pass


class AnyLengthDetector(RepeatStepsMixin, TS2VecDetector):
    def score_samples(self, X):
        return super().score_samples(repeat_steps(X))


ESTIMATORS = [
    AnomalyDetector(),
    Classifier(),
    Regressor(),
    Embedder(),
    ChorusTIC(),
    ChorusTICClassifier(),
    TS2Vec(n_steps=1),
    TS2VecClassifier(n_steps=1),
    TS2VecDetector(n_steps=1),
    TS2VecFM(),
    TS2VecFMClassifier(),
    TS2VecForecaster(n_steps=1),
]

ANY_LENGTH = "expects an error for another number of columns, but those are time steps and any length is valid"
ROUNDING = "expects batches to agree to 1e-7, but attention in float32 rounds differently for one case and for many"
REPEATS = "expects a weight to equal repeating a case, but features are standardized over the cases without weights"


def get_expected_failures(estimator):
    failures = {
        "check_n_features_in_after_fitting": ANY_LENGTH,
        "check_classifiers_train": ANY_LENGTH,
        "check_outliers_train": ANY_LENGTH,
        "check_sample_weight_equivalence_on_dense_data": REPEATS,
    }
    if isinstance(estimator, ChorusTIC | Embedder | TS2Vec):
        failures["check_transformer_general"] = ANY_LENGTH
    if isinstance(estimator, ChorusTIC | ChorusTICClassifier):
        failures["check_methods_subset_invariance"] = ROUNDING
    if isinstance(estimator, RepeatStepsMixin):
        failures["check_n_features_in"] = "expects the number of columns before repeat_steps"
    if isinstance(estimator, TS2VecForecaster):
        failures |= dict.fromkeys(["check_fit1d", "check_fit2d_predict1d"], "expects an error, but 1-D X is one series")
    return failures


@pytest.mark.filterwarnings("ignore:Case 0 has 1 steps")
@parametrize_with_checks(
    [
        *(estimator for estimator in ESTIMATORS if not isinstance(estimator, TS2VecDetector | TS2VecForecaster)),
        AnyLengthDetector(n_steps=1),
        AnyLengthForecaster(n_steps=1),
        TS2VecFMClassifier("svm"),
    ],
    expected_failed_checks=get_expected_failures,
)
def test_scikit_learn_checks(estimator, check):
    if isinstance(estimator, TS2VecDetector) and check.func.__name__.startswith("check_outliers_"):
        pytest.skip("expects outliers among the training cases, none of which exceeds this detector's threshold")
    check(estimator)


def test_every_registered_estimator_is_checked():
    assert {find_model_spec(type(estimator)) for estimator in ESTIMATORS} == set(MODELS)


@pytest.mark.parametrize("template", ESTIMATORS, ids=lambda estimator: type(estimator).__name__)
def test_refit_pickle_and_model_file_preserve_outputs(template, make_waves, tmp_path):
    X, y = make_waves(6, length=96)
    X.flags.writeable = False
    y = y if template.task in (Task.CLASSIFICATION, Task.REGRESSION) else None
    method = {
        Task.CLASSIFICATION: "predict_proba",
        Task.ANOMALY_DETECTION: "step_scores",
        Task.EMBEDDING: "transform",
    }.get(template.task, "predict")
    estimator = clone(template)
    with pytest.raises(NotFittedError):
        estimator.save(tmp_path / "model.tsc")

    assert estimator.fit(X, y) is estimator
    check_is_fitted(estimator)
    expected = getattr(estimator, method)(X)
    estimator.save(tmp_path / "model.tsc")
    for copy in (tschorus.load(tmp_path / "model.tsc"), pickle.loads(pickle.dumps(estimator)), estimator.fit(X, y)):
        assert type(copy) is type(template)
        assert copy.get_params() == template.get_params()
        np.testing.assert_array_equal(getattr(copy, method)(X), expected)


def test_pipelines_and_cross_validation_accept_every_layout(make_waves, make_recording):
    X, y = make_waves()
    windows = read(make_recording(), window=25)
    for cases, labels in ((X, y), ([case[:, index:] for index, case in enumerate(X)], y), (windows.X, windows.y)):
        for model in (make_pipeline(TS2VecFM(), RidgeClassifier()), TS2VecFMClassifier()):
            assert cross_val_score(model, cases, labels, cv=2, error_score="raise").mean() == 1


def test_channels_are_embedded_independently(make_waves):
    X = make_waves(4)[0]
    np.testing.assert_allclose(TS2VecFM().fit_transform(X)[:, 640:], TS2VecFM().transform(X[:, 1]), atol=1e-4)


@pytest.mark.parametrize(
    "option",
    [
        {"probe": "tree"},
        {"device": "abacus"},
        {"device": "mps"},
        {"device": "cuda:99"},
        {"length": 0},
        {"class_weight": "yes"},
        {"weights": "absent"},
    ],
)
def test_invalid_parameter_error_names_value(make_waves, option):
    with pytest.raises(InputError, match=str(next(iter(option.values())))):
        TS2VecFMClassifier(**option).fit(*make_waves(4))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_agrees_with_the_cpu(classifier, make_waves):
    X, y = make_waves()
    on_gpu = classifier.set_params(device="cuda").fit(X, y).predict_proba(X)
    np.testing.assert_allclose(classifier.set_params(device="cpu").predict_proba(X), on_gpu, atol=1e-2)
