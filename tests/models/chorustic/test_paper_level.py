"""ChorusTIC with the paper's task level, its label shifts and its class tree."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from tschorus import ChorusTICClassifier, load
from tschorus.data.cases import as_cases
from tschorus.models.chorustic import estimators
from tschorus.models.chorustic.ensembles import ClassTree, Context, EnsembleConfig, split_classes
from tschorus.networks.chorustic.network import ChorusNetwork
from tschorus.networks.engine.torch_backend import copy_to_device
from tschorus.networks.storage import load_network, save_network


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """The path of a weights file extracted from a saved model."""
    state = load(Path(__file__).parents[1] / "saved" / "v1-chorustic.tsc").state_
    path = tmp_path_factory.mktemp("weights") / "chorustic.safetensors"
    save_network(ChorusNetwork.from_levels(state.embedding.encoder, state.task_model), path)
    return path


def make_random_walks(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).cumsum(axis=-1)


def test_cached_ensemble_matches_full_pass_per_member(weights):
    X, y = make_random_walks(21, 2, 40), np.arange(15) % 3
    model = ChorusTICClassifier(n_draws=2, weights=weights).fit(X[:15], y)
    task_model, logits = copy_to_device(model.state_.task_model, "cpu"), []
    for features in torch.from_numpy(model.state_.embedding.embed_cases(as_cases(X), "cpu")):
        rows = task_model.embed_rows(features, task_model.summarize_columns(features[:15]))
        for shift in range(3):
            kv_caches = task_model.build_context_kv_caches(rows[:15], torch.from_numpy((y + shift) % 3)[None])
            logits.append(task_model.compute_logits(rows[15:], kv_caches)[0, :, :3].roll(-shift, dims=1))
    expected = (torch.stack(logits).mean(dim=0) / 0.9).softmax(dim=1)
    np.testing.assert_allclose(model.predict_proba(X[15:]), expected, atol=1e-3)


@pytest.mark.parametrize(("n_classes", "max_context_cases"), [(3, 10_000), (12, 10_000), (3, 12)])
def test_predictions_are_invariant_to_context_order(weights, monkeypatch, n_classes, max_context_cases):
    monkeypatch.setattr(estimators, "EnsembleConfig", partial(EnsembleConfig, max_context_cases=max_context_cases))
    X, y, order = make_random_walks(36, 1, 40), np.arange(36) % n_classes, np.random.default_rng(0).permutation(36)
    results = [
        ChorusTICClassifier(weights=weights).fit(X[rows], y[rows]).predict_proba(make_random_walks(5, 1, 40, seed=1))
        for rows in (slice(None), order)
    ]
    np.testing.assert_allclose(*results, atol=1e-3)


class VotingTaskModel:
    """A stub task level. Each label's logit is the query's summed dot product with the rows of that label."""

    def build_context_kv_caches(self, rows, labels, counts, device):
        return rows.T @ np.eye(10)[labels]

    def compute_logits(self, rows, kv_caches, counts, device):
        return 5 * rows @ kv_caches


@pytest.mark.parametrize("n_classes", [11, 60, 150])
def test_class_tree_predicts_every_class_with_normalized_probabilities(n_classes):
    rows = np.eye(n_classes)
    tree = ClassTree(VotingTaskModel(), Context(rows, np.arange(n_classes)[None], None), n_classes, "cpu")
    (probabilities,) = tree.predict_proba(rows, 0.9, "cpu")
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert probabilities.argmax(axis=1).tolist() == list(range(n_classes))


def test_classes_are_grouped_as_in_the_paper():
    assert [len(group) for group in split_classes(25)] == [9, 8, 8]
    assert [len(group) for group in split_classes(150)] == [15] * 10


def test_context_weights_equal_repeated_rows(weights):
    task_model = load_network(ChorusNetwork, weights).task
    rows = make_random_walks(9, task_model.config.row_width).astype(np.float32) / 10
    labels, repeats = np.arange(6)[None] % 2, np.array([1, 3, 1, 2, 1, 1])
    weighted = Context(rows[:6], labels, repeats.astype(np.float32))
    repeated = Context(rows[:6], labels, None).select_rows(np.arange(6).repeat(repeats))
    results = [
        ClassTree(task_model, context, 2, "cpu").predict_proba(rows[6:], 9, "cpu") for context in (weighted, repeated)
    ]
    np.testing.assert_allclose(*results, atol=1e-5)


def test_cache_size_respects_budget(weights, monkeypatch, make_waves):
    def measure_cache_bytes():
        draws = model.fit(*make_waves(200, channels=1)).state_.get_ensemble("cpu")._members
        kv_caches = [kv_cache for draw in draws for members in draw for kv_cache in members.tree._kv_cache]
        return sum(part.nbytes for kv_cache in kv_caches for part in kv_cache)

    model = ChorusTICClassifier(weights=weights)
    full_bytes = measure_cache_bytes()
    monkeypatch.setattr(estimators, "EnsembleConfig", partial(EnsembleConfig, cache_bytes=full_bytes // 10))
    assert measure_cache_bytes() <= 1.05 * full_bytes / 10
    assert model.score(*make_waves(channels=1, seed=1)) == 1
