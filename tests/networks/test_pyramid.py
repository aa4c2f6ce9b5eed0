import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from tschorus.networks.base import pad_batch
from tschorus.networks.engine.runtime import run_forward
from tschorus.networks.engine.torch_backend import run_with_torch
from tschorus.networks.pyramid import FIRING, MEAN, PEAK, Pyramid, PyramidConfig

PYRAMID = Pyramid.create_random(PyramidConfig(widths=(4, 6, 8, 8), detectors=(5, 7, 8, 9)), np.random.default_rng(0))


def make_inputs(length):
    return PYRAMID.prepare_inputs(np.random.default_rng(length).standard_normal((1, length)))


@given(st.lists(st.integers(1, 70), min_size=1, max_size=5))
def test_features_are_independent_of_padding_and_backend(lengths):
    expected = np.concatenate(
        [run_forward(PYRAMID.compute_features, make_inputs(length), None, device="cpu") for length in lengths]
    )
    batch = pad_batch([make_inputs(length) for length in lengths], 72)
    assert expected.shape == (len(lengths), PYRAMID.config.n_features)
    np.testing.assert_allclose(run_forward(PYRAMID.compute_features, *batch, device="cpu"), expected, atol=1e-5)
    np.testing.assert_allclose(run_with_torch(PYRAMID.compute_features, batch, "cpu", {}), expected, atol=1e-5)


@given(st.integers(1, 40))
def test_pools_match_reference_convolutions(length):
    def convolve(layer, steps, dilation=1):
        kernel, bias = (torch.from_numpy(PYRAMID.weights[f"{layer}.{part}"]) for part in ("weight", "bias"))
        return F.conv1d(steps, kernel, bias, padding="same", dilation=dilation)

    features = run_forward(PYRAMID.compute_features, make_inputs(length), None, device="cpu")[0] ** 2 - 0.01
    blocks, pools = PYRAMID.config.get_block_and_pool_indices()
    steps = convolve("stem", torch.from_numpy(make_inputs(length)).mT)
    for block in range(8):
        if block and block % 2 == 0:
            added = PYRAMID.config.widths[block // 2] - steps.shape[1]
            steps = F.avg_pool1d(F.pad(steps, (0, steps.shape[2] % 2, 0, added)), 2)
        activations = convolve(f"blocks.{block}.detect", steps, 1 + block % 2).relu()
        for pool, expected in {
            PEAK: activations.amax(2),
            MEAN: activations.mean(2),
            FIRING: activations.clamp(max=0.2).mean(2),
        }.items():
            np.testing.assert_allclose(features[(blocks == block) & (pools == pool)], expected[0], atol=1e-5)
        if block < 7:
            steps = steps + convolve(f"blocks.{block}.merge", activations)
