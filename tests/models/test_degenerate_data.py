"""Every estimator fits rank-deficient data, on both sides of each size threshold."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tschorus
from tschorus import Classifier, Regressor
from tschorus.heads import ridge, svm
from tschorus.models.anomaly import fitting as anomaly_fitting
from tschorus.models.chorustic import ensembles
from tschorus.models.default import channel_selection, feature_map, ridge_model
from tschorus.models.descriptors import familiarity
from tschorus.models.registry import Task
from tschorus.models.ts2vec import forecaster

LENGTH = 16


def create_distinct_cases(rng, labels, channel_count):
    return rng.normal(size=(len(labels), channel_count, LENGTH)) + 3 * labels[:, None, None]


def create_duplicates(rng, labels, channel_count):
    return create_distinct_cases(rng, labels, channel_count)[np.arange(len(labels)) % 6]


def create_one_case_per_class(rng, labels, channel_count):
    return create_distinct_cases(rng, labels, channel_count)[labels]


def create_idle_class(rng, labels, channel_count):
    return create_distinct_cases(rng, labels, channel_count) * (labels > 0)[:, None, None]


def create_constant_cases(rng, labels, channel_count):
    return np.ones((channel_count, LENGTH)) * (labels[:, None, None] + rng.normal())


def create_collinear_channels(rng, labels, channel_count):
    return create_distinct_cases(rng, labels, 1) * rng.choice([-2, 1, 1000], size=(channel_count, 1))


def create_sparse_counts(rng, labels, channel_count):
    return rng.poisson(0.02, size=(len(labels), channel_count, LENGTH))


def create_zeros(rng, labels, channel_count):
    return np.zeros((len(labels), channel_count, LENGTH))


SEPARABLE = [
    create_duplicates,
    create_one_case_per_class,
    create_idle_class,
    create_constant_cases,
    create_collinear_channels,
]
GENERATORS = [*SEPARABLE, create_sparse_counts, create_zeros]
ESTIMATORS = {
    "AnomalyDetector": {},
    "ChorusTIC": {"n_draws": 1},
    "ChorusTICClassifier": {"n_draws": 1, "n_shifts": 1},
    "Classifier": {},
    "Embedder": {},
    "Regressor": {},
    "TS2Vec": {"n_steps": 1},
    "TS2VecClassifier": {"n_steps": 1},
    "TS2VecDetector": {"n_steps": 1},
    "TS2VecFM": {},
    "TS2VecFMClassifier": {},
    "TS2VecForecaster": {"n_steps": 1},
}
OUTPUT_METHODS = {
    Task.CLASSIFICATION: "predict_proba",
    Task.REGRESSION: "predict",
    Task.ANOMALY_DETECTION: "score_samples",
    Task.EMBEDDING: "transform",
    Task.FORECASTING: "predict",
}
# Lowered, so that the two sizes at which each estimator is tested lie on either side.
THRESHOLDS = [
    (ridge_model, "MAX_LANDMARKS", 14),
    (ridge_model, "get_max_dual_cases", lambda _: 20),
    (ridge, "_STREAMING_BATCH_SIZE", 16),
    (feature_map, "_KERNEL_VALIDATION_CASES", 13),
    (feature_map, "_CHANNEL_VALIDATION_CASES", 12),
    (familiarity, "_MAX_REFERENCE_CASES", 14),
    (channel_selection, "MAX_FULLY_PAIRED_CHANNELS", 2),
    (channel_selection, "MAX_UNSCREENED_CHANNELS", 4),
    (svm, "_MIN_SEARCH_CASES", 14),
    (ensembles, "_MAX_CV_CASES", 14),
    (anomaly_fitting, "_MAX_REGRESSED_CHANNELS", 4),
    (anomaly_fitting, "_MAX_CHANNEL_REFERENCES", 200),
    (anomaly_fitting, "_MAX_SAMPLE_STEPS", 256),
    (forecaster, "_MAX_ORIGINS", 100),
]


def check_fit(name, create_cases, case_count, channel_count, seed):
    labels = np.arange(case_count) % 2
    X = create_cases(np.random.default_rng(seed), labels, channel_count)
    estimator = getattr(tschorus, name)(**ESTIMATORS[name])
    is_supervised = estimator.task in (Task.CLASSIFICATION, Task.REGRESSION)
    if name in ("TS2VecDetector", "TS2VecForecaster"):
        X = np.concatenate(X, axis=1)[None]
    with pytest.MonkeyPatch.context() as patch:
        for threshold in THRESHOLDS:
            patch.setattr(*threshold)
        patch.setattr(ridge_model, "_MAX_NYSTROEM_FEATURES", 200)
        estimator.fit(X, labels if is_supervised else None)
    assert np.isfinite(getattr(estimator, OUTPUT_METHODS[estimator.task])(X[:2])).all()
    if name in ("Classifier", "Regressor") and create_cases in SEPARABLE:
        assert estimator.score(X, labels) > 0.9


def test_every_public_estimator_is_covered():
    assert set(ESTIMATORS) == {name for name in tschorus.__all__ if hasattr(getattr(tschorus, name), "fit")}


@pytest.mark.parametrize("create_cases", GENERATORS)
@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimator_fits_degenerate_data(name, create_cases):
    is_slow = name.startswith(("ChorusTIC", "TS2Vec"))  # and has no threshold above 14 cases, or on channels
    for case_count, channel_count in [(7, 2), (16, 1)] if is_slow else [(12, 2), (24, 5)]:
        check_fit(name, create_cases, case_count, channel_count, seed=0)


@given(
    st.sampled_from(["Classifier", "Regressor", "AnomalyDetector"]),
    st.sampled_from(GENERATORS),
    st.integers(12, 24),
    st.integers(1, 6),
    st.integers(0, 1000),
)
def test_factorizations_succeed_at_any_size(name, create_cases, case_count, channel_count, seed):
    check_fit(name, create_cases, case_count, channel_count, seed)


@pytest.mark.parametrize(
    ("estimator", "create_cases"), [(Classifier, create_idle_class), (Regressor, create_duplicates)]
)
def test_equal_cases_past_the_landmark_limit(estimator, create_cases):
    labels = np.arange(ridge_model.MAX_LANDMARKS + 26) % 2
    X = create_cases(np.random.default_rng(0), labels, 1)
    assert estimator().fit(X, labels).score(X[:50], labels[:50]) > 0.99


@pytest.mark.parametrize("weight", [1e6, 1e15])
def test_large_sample_weights_on_duplicates(weight):
    labels = np.arange(120) % 2
    X = create_duplicates(np.random.default_rng(0), labels, 2)
    assert Classifier().fit(X, labels, sample_weight=weight).score(X, labels) == 1
