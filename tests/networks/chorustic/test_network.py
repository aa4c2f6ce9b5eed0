from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from tschorus.networks.chorustic.network import COMPACT_CONFIG, PAPER_CONFIG, ChorusNetwork
from tschorus.networks.chorustic.signal_encoder import (
    N_SLOTS,
    SignalEncoder,
    partition_slots,
    prepare_signal_inputs,
    sample_slots,
)
from tschorus.networks.engine.runtime import run_forward
from tschorus.networks.engine.torch_backend import copy_to_device
from tschorus.networks.storage import get_bundled_weights_path, load_network
from tschorus.pretraining.chorustic_tasks import compute_query_loss, sample_encoded_episode, sample_task
from tschorus.training.optimization import TrainableNetwork

# The paper's architecture, reduced in size for fast tests.
NARROW_PAPER = replace(
    PAPER_CONFIG,
    **dict.fromkeys(["width", "filters", "hidden_size", "cell_width", "context_hidden"], 16),
    **dict.fromkeys(["dual_layers", "readout_layers", "column_layers", "row_layers", "context_layers"], 2),
    **dict.fromkeys(["readout_head_size", "slot_features", "n_inducing_points"], 4),
)


def make_inputs(cases, channels):
    return prepare_signal_inputs(np.random.default_rng(0).standard_normal((cases, channels, COMPACT_CONFIG.length)))


def make_perturbed_network(config):
    """Add noise to all weights: some are initialized to zero, which would hide dependence between queries."""
    rng = np.random.default_rng(0)
    weights = ChorusNetwork.create_random(config, rng).weights
    perturbed = {
        name: weight + 0.05 * rng.standard_normal(weight.shape, dtype=np.float32) for name, weight in weights.items()
    }
    return ChorusNetwork(config, perturbed)


@pytest.fixture(scope="module", params=[COMPACT_CONFIG, NARROW_PAPER], ids=["compact", "paper"])
def network(request):
    return make_perturbed_network(request.param)


def test_paper_and_compact_network_sizes():
    weights = ChorusNetwork.initialize_weights(PAPER_CONFIG, np.random.default_rng(0))
    assert round(sum(weight.size for weight in weights.values()) / 1e6, 1) == 52.9
    assert load_network(ChorusNetwork, get_bundled_weights_path(ChorusNetwork)).config == COMPACT_CONFIG
    assert get_bundled_weights_path(ChorusNetwork).stat().st_size <= 20e6


def test_episode_loss_has_gradients_in_both_levels(network):
    rng, trained = np.random.default_rng(0), TrainableNetwork(network).network
    episode = sample_encoded_episode(trained.signal, rng, 12, multivariate=False)
    compute_query_loss(trained.task, sample_task(trained.task, episode, rng, max_queries=4)).backward()
    for name in ("signal.tokeniser.shape.kernel", "task.labels.weight"):
        assert trained.weights[name].grad.isfinite().all()
        assert trained.weights[name].grad.any()


@pytest.mark.parametrize("overrides", [{}, {"shortcut": True, "cell_features": 4}], ids=["paper", "format 1"])
def test_queries_are_independent_and_backends_agree(overrides):
    network = make_perturbed_network(replace(NARROW_PAPER, **overrides))
    features = np.random.default_rng(0).standard_normal((9, network.config.n_features), dtype=np.float32)
    labels = np.arange(6)[None] % 3

    def compute_logits(task, context, labels, queries):
        summary = run_forward(task.summarize_columns, context, device="cpu")
        return task.compute_logits(
            task.embed_rows(queries, summary), task.build_context_kv_caches(task.embed_rows(context, summary), labels)
        )[0]

    expected = np.concatenate(
        [compute_logits(network.task, features[:6], labels, features[[query]]) for query in (6, 7)]
    )
    batch = features[6:] * np.float32([[1], [1], [1000]])
    np.testing.assert_allclose(compute_logits(network.task, features[:6], labels, batch)[:2], expected, atol=1e-4)
    with_torch = compute_logits(
        copy_to_device(network, "cpu").task, *map(torch.from_numpy, (features[:6], labels, batch))
    )
    np.testing.assert_allclose(with_torch[:2], expected, atol=1e-4)
    assert not np.allclose(
        compute_logits(network.task, features[:6], np.roll(labels, 1), batch)[:2], expected, atol=1e-4
    )


@pytest.mark.parametrize("channels", [1, 3])
def test_deduplicated_channels_match_encoding_every_slot(network, channels):
    cases, slots = make_inputs(2, channels), sample_slots(np.random.default_rng(0), channels, 1)
    signal = copy_to_device(network, "cpu").signal
    groups = [signal.encode_channels(torch.from_numpy(cases[:, group]).flatten(0, 1)) for group in slots[0]]
    slot_vectors = [signal.encode_and_pool_group(tokens, torch.ones(4)).unflatten(0, (2, 4)) for tokens in groups]
    np.testing.assert_allclose(
        network.signal.encode_cases(cases, slots)[0], signal.project_slots(torch.cat(slot_vectors, 1)), atol=1e-4
    )


@given(st.integers(0, 100), st.integers(1, 100))
def test_sample_slots_uses_all_channels_evenly(seed, channels):
    slots = sample_slots(np.random.default_rng(seed), channels, -(-channels // N_SLOTS))
    use_counts = np.bincount(slots.ravel(), minlength=channels)
    assert 1 <= use_counts.min() >= use_counts.max() - 1


@given(st.integers(0, 100), st.integers(1, 100))
def test_partition_slots_puts_each_channel_in_one_group(seed, channels):
    slots = partition_slots(np.random.default_rng(seed), channels)
    groups = {tuple(group) for group in slots.reshape(-1, 4)}
    assert sorted(channel for group in groups for channel in set(group)) == list(range(channels))
    assert len(slots) == -(-channels // N_SLOTS)


@pytest.mark.parametrize("rectified", [False, True])
def test_convolve_patches_matches_torch_reference(rectified):
    rng = np.random.default_rng(0)
    encoder = SignalEncoder.create_random(replace(NARROW_PAPER.signal, rectified=rectified), rng)
    kernel, series = torch.from_numpy(encoder.weights["tokeniser.shape.kernel"]), rng.standard_normal((3, 64), "f")
    steps = F.conv1d(torch.from_numpy(series)[:, None], kernel[:-1].T[:, None], kernel[-1], padding=8)
    steps = F.layer_norm(steps.mT, [16])
    expected = (steps.relu() if rectified else steps).unflatten(1, (-1, 16)).mean(2)
    np.testing.assert_allclose(encoder.convolve_patches("shape", series), expected, atol=1e-5)


def test_embed_scalars_matches_torch_reference():
    encoder = SignalEncoder.create_random(NARROW_PAPER.signal, np.random.default_rng(0))
    lines, values = torch.from_numpy(encoder.weights["tokeniser.mean.lines"]), np.float32([[-300, 0, 0.02, 5e6]])
    scales, column = torch.logspace(-4, 4, 9)[:, None], torch.from_numpy(values[0])[:, None, None]
    scale_weights = 1 / (column.abs() / scales + 1.1).log()
    embeddings = F.layer_norm(column * lines[:, 0] + scales * lines[:, 1], [32], eps=1e-15)
    expected = (embeddings * scale_weights).sum(1) / scale_weights.sum(1)
    np.testing.assert_allclose(encoder.embed_scalars("mean", values)[0], expected, atol=1e-4)
