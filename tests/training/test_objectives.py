from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from ts2vec_reference import compute_reference_contrastive_loss, compute_reference_outputs

from tschorus.networks.engine.torch_backend import copy_to_device
from tschorus.networks.ts2vec_encoder import TS2VecEncoder, TS2VecEncoderConfig
from tschorus.pretraining.chorustic_warm_starts import compute_koleo_loss, compute_sinkhorn_assignment
from tschorus.pretraining.episodic import compute_pooled_features
from tschorus.pretraining.ts2vec_fm import compress_encoder, compute_distillation_loss
from tschorus.training import losses
from tschorus.training.losses import (
    compute_contrastive_loss,
    compute_hierarchical_loss,
    compute_leave_one_out_scores,
    sample_overlapping_crops,
)
from tschorus.training.optimization import TrainableNetwork

TINY_CONFIG = TS2VecEncoderConfig(width=8, depth=3, outputs=16, max_train_length=8)


def make_trainable_encoder(config, seed=0):
    return TrainableNetwork(TS2VecEncoder.create_random(config, np.random.default_rng(seed))).network


def compute_loss_by_definition(first, second):
    levels = []
    while True:
        views, (count, length) = (first, second), first.shape[:2]
        terms = []
        for view, series, step in np.ndindex(2, count, length):
            anchor, positive = views[view][series, step], views[1 - view][series, step]
            instance = [views[v][s, step] for v, s in np.ndindex(2, count) if (v, s) != (view, series)]
            temporal = [views[v][series, t] for v, t in np.ndindex(2, length) if (v, t) != (view, step)]
            terms.append(
                sum(
                    torch.logsumexp(torch.stack(candidates) @ anchor, 0) - positive @ anchor
                    for candidates in (instance, temporal)
                )
                / 2
            )
        levels.append(torch.stack(terms).mean())
        if length == 1:
            return torch.stack(levels).mean()
        first, second = (view[:, : length // 2 * 2].unflatten(1, (-1, 2)).amax(2) for view in views)


@pytest.mark.parametrize(("count", "length"), [(1, 4), (3, 7), (2, 1)])
def test_hierarchical_loss_matches_definition(count, length):
    first, second = torch.randn(2, count, length, 5, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(compute_hierarchical_loss(first, second), compute_loss_by_definition(first, second))


@given(st.integers(0, 1000), st.integers(2, 50))
def test_crops_share_their_overlap(seed, length):
    views = torch.arange(3 * length).reshape(3, length, 1)
    first, second, overlap = sample_overlapping_crops(views, np.random.default_rng(seed))
    assert torch.equal(first[:, -overlap:], second[:, :overlap])
    assert (first.diff(dim=1) == 1).all()


@given(st.integers(0, 1000), st.integers(2, 70), st.sampled_from([2, 10]))
def test_contrastive_loss_matches_reference(seed, length, depth):
    torch.manual_seed(seed)
    encoder = make_trainable_encoder(
        TS2VecEncoderConfig((), width=4, depth=depth, outputs=6, max_train_length=length, channels=2), seed
    )
    views, results = torch.randn(3, length, 2), []
    views[0, : length // 3] = torch.nan
    for compute_loss in (compute_contrastive_loss, compute_reference_contrastive_loss):
        torch.manual_seed(seed)
        with patch.multiple(losses, _SIMILARITY_BATCH_SIZE=500, _ANCHOR_BATCH_SIZE=17):
            loss = compute_loss(encoder, views, np.random.default_rng(seed))
        results.append((loss, torch.autograd.grad(loss, list(encoder.weights.values()))))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_sinkhorn_balances_prototypes_and_koleo_penalizes_clustering():
    logits = torch.randn(200, 8, generator=torch.Generator().manual_seed(0))
    assigned = compute_sinkhorn_assignment(logits + 5 * torch.eye(8)[0])
    torch.testing.assert_close(assigned.sum(dim=1), torch.ones(200))
    torch.testing.assert_close(assigned.mean(dim=0), torch.full((8,), 1 / 8), atol=0.01, rtol=0)
    assert compute_koleo_loss(logits + 10) > compute_koleo_loss(logits) + 1


def test_distillation_pairs_each_half_with_its_teacher():
    torch.manual_seed(0)
    student, views = make_trainable_encoder(TINY_CONFIG), torch.randn(3, 20, 2)
    first, second = student.encode(views).chunk(2, dim=-1)
    teachers = [SimpleNamespace(encode=lambda views: 2 * first), SimpleNamespace(encode=lambda views: 3 * second)]
    assert compute_distillation_loss(student, teachers, views).item() == pytest.approx(0, abs=1e-5)
    assert compute_distillation_loss(student, teachers[::-1], views).item() > 1


@pytest.mark.parametrize("ragged", [False, True])
def test_sparse_pooling_gradient_matches_dense(ragged):
    torch.manual_seed(0)
    encoder, views, direction = make_trainable_encoder(TINY_CONFIG), torch.randn(3, 20, 2), torch.randn(3, 16)
    mask = (torch.arange(20) < torch.tensor([[20], [11], [3]]))[..., None].float() if ragged else None
    dense = (encoder.encode(views, mask) + (mask.log() if ragged else 0)).amax(dim=1)
    kernels = [parameter for name, parameter in encoder.weights.items() if name.endswith("weight")]
    gradients = [
        torch.autograd.grad((features * direction).sum(), kernels)
        for features in (dense, compute_pooled_features(encoder, views, mask))
    ]
    torch.testing.assert_close(*gradients)


def test_leave_one_out_equals_refitting():
    features, labels = np.random.default_rng(0).standard_normal((12, 30)), np.arange(12) % 3
    features -= features.mean(axis=0)
    scores = compute_leave_one_out_scores(torch.from_numpy(features @ features.T), torch.from_numpy(labels), 2.0)
    for case in range(12):
        model = Ridge(2.0).fit(np.delete(features, case, 0), np.eye(3)[np.delete(labels, case)])
        np.testing.assert_allclose(scores[case], model.predict(features[[case]])[0], atol=1e-8)


def test_compression_error_decreases_with_rank_and_vanishes_at_full_rank():
    torch.manual_seed(0)
    encoder, views = TS2VecEncoder.create_random(TINY_CONFIG, np.random.default_rng(0)), torch.randn(8, 40, 2)
    errors = []
    for rank in (1, 6, 16):
        compressed = copy_to_device(compress_encoder(encoder, [views], rank, "cpu"), "cpu")
        assert torch.linalg.matrix_rank(compressed.weights["output.second.weight"][..., 1]) == rank
        torch.testing.assert_close(
            compressed.encode(views), compute_reference_outputs(compressed, compressed.apply_stem(views)).mT
        )
        errors.append((compressed.encode(views) - copy_to_device(encoder, "cpu").encode(views)).abs().max().item())
    assert errors[0] > errors[1] > 1e-5 > errors[2]
