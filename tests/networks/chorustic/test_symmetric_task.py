from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tschorus.networks.chorustic import symmetric_task
from tschorus.networks.chorustic.symmetric_task import (
    CentroidDiscriminants,
    LabelledContext,
    SymmetricConfig,
    SymmetricTaskModel,
    compute_calibration_evidence,
)
from tschorus.networks.engine.torch_backend import copy_to_device

seeds = st.integers(0, 1000)


@pytest.fixture(scope="module")
def model():
    """A model with noise added to all weights: some are initialized to zero, which would hide errors."""
    rng = np.random.default_rng(0)
    initial = SymmetricTaskModel.create_random(SymmetricConfig(symmetric_layers=3), rng)
    perturbed = {
        name: weight + 0.1 * rng.standard_normal(weight.shape, dtype=np.float32)
        for name, weight in initial.weights.items()
    }
    return replace(initial, weights=perturbed)


def make_task(seed=0, cases=12, classes=3):
    rng = np.random.default_rng(seed)
    features = rng.standard_normal((cases + 4, 5, 6), dtype=np.float32)
    codes = np.arange(cases) % classes
    return LabelledContext(features[:cases], rng.integers(1, 4, 5), codes, rng.uniform(0.5, 2, cases)), features[cases:]


def compute_logits(model, context, queries):
    return model.compute_logits(queries, model.encode_context(context))


@given(seeds)
def test_logits_are_invariant_to_case_class_slot_and_feature_order(model, seed):
    context, queries = make_task(seed)
    cases, classes, slots, features = map(np.random.default_rng(seed).permutation, (12, 3, 5, 6))
    shuffled = LabelledContext(
        context.features[cases][:, slots][..., features],
        context.slot_repeats[slots],
        classes[context.codes[cases]],
        context.weights[cases],
    )
    result = compute_logits(model, shuffled, queries[:, slots][..., features])
    np.testing.assert_allclose(result[:, classes], compute_logits(model, context, queries), atol=1e-3)


def test_logits_depend_on_labels_but_not_on_other_queries(model):
    context, queries = make_task()
    expected = compute_logits(model, context, queries[:1])
    batch = queries * np.float32([1, 1000, 0, -1])[:, None, None]
    np.testing.assert_allclose(compute_logits(model, context, batch)[:1], expected, atol=1e-4)
    assert not np.allclose(
        compute_logits(model, replace(context, codes=np.sort(context.codes)), queries[:1]), expected, atol=0.01
    )


@pytest.mark.parametrize("max_features", [10, 100])
def test_numpy_and_torch_agree(model, max_features):
    model = replace(model, config=replace(model.config, max_features=max_features))
    context, queries = make_task()
    tensors = replace(context, features=torch.from_numpy(context.features))
    expected = compute_logits(model, context, queries)
    assert expected.dtype == np.float32
    np.testing.assert_allclose(
        compute_logits(copy_to_device(model, "cpu"), tensors, torch.from_numpy(queries)), expected, atol=1e-3
    )


def test_logits_are_independent_of_attention_batch_size(model, monkeypatch):
    expected = compute_logits(model, *make_task())
    monkeypatch.setattr(symmetric_task, "_CASE_BATCH_SIZE", 3)
    np.testing.assert_allclose(compute_logits(model, *make_task()), expected, atol=1e-4)


@given(seeds, st.integers(2, 30), st.integers(1, 3), st.sampled_from([0, 1e-7, 1, 1e4]))
def test_any_context_gives_finite_logits(model, seed, classes, shots, scale):
    context, queries = make_task(seed, classes * shots, classes)
    result = compute_logits(model, replace(context, features=1 + np.float32(scale) * context.features), queries)
    assert result.shape == (4, classes)
    assert np.isfinite(result).all()


@given(seeds, st.sampled_from([1e-9, 1e-3, 1e3]))
def test_extreme_class_weights_give_finite_logits(model, seed, weight):
    context, queries = make_task(seed, classes=2)
    assert np.isfinite(compute_logits(model, replace(context, weights=weight**context.codes), queries)).all()


def test_centroid_head_is_initialized_to_identity(model):
    context, queries = make_task()
    initial = SymmetricTaskModel.create_random(model.config, np.random.default_rng(0))
    np.testing.assert_array_equal(
        compute_logits(initial, context, queries),
        initial.compute_layer_logits(queries, initial.encode_context(context)),
    )
    assert not np.allclose(
        compute_logits(model, context, queries), model.compute_layer_logits(queries, model.encode_context(context))
    )


def test_calibration_preserves_class_ranking(model):
    context, queries = make_task()
    cache = model.encode_context(context)
    logits = model.compute_logits(queries, cache)
    calibrated = model.calibrate_logits(
        logits, compute_calibration_evidence([logits], [np.arange(4) % 3]), cache.summary.size_inputs
    )
    assert not np.allclose(calibrated, logits)
    np.testing.assert_array_equal(calibrated.argsort(axis=1), logits.argsort(axis=1))


def fit_discriminants(features, codes, weights):
    mean = np.average(features, axis=0, weights=weights)
    return CentroidDiscriminants.from_context(features - mean, codes, weights, np.asarray), mean


@given(st.integers(0, 1000))
def test_sparse_discriminant_finds_one_informative_feature_among_hundreds(seed):
    rng = np.random.default_rng(seed)
    codes = (np.arange(300) < 10).astype(int)
    is_rare = np.arange(200) < 100
    context, queries = rng.standard_normal((300, 400)), rng.standard_normal((200, 400))
    context[:, 7] += 4 * codes
    queries[:, 7] += 4 * is_rare
    discriminants, mean = fit_discriminants(context, codes, np.ones(300))
    _, log_odds = discriminants.project(queries - mean)
    dense_accuracy, _, sparse_accuracy = np.mean((log_odds[:, 1] > 0) == is_rare[:, None], axis=0)
    assert sparse_accuracy > 0.9
    assert sparse_accuracy > dense_accuracy + 0.1


@given(st.integers(0, 1000))
def test_class_mean_projects_to_its_separation_and_rest_mean_to_zero(seed):
    rng = np.random.default_rng(seed)
    features, codes, weights = rng.standard_normal((15, 6)), np.arange(15) % 3, rng.uniform(0.1, 2, 15)
    discriminants, mean = fit_discriminants(features, codes, weights)
    projections = np.sinh(discriminants.project(features - mean)[0])[:, 0]
    class_mean, rest_mean = (
        np.average(projections, axis=0, weights=weights * members) for members in (codes == 0, codes != 0)
    )
    np.testing.assert_allclose(class_mean, discriminants.separations[:, 0])
    np.testing.assert_allclose(rest_mean, 0, atol=1e-9)
