import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from ts2vec_reference import compute_reference_features, compute_reference_outputs

from tschorus import TS2VecFM
from tschorus.features import ts2vec_encoding
from tschorus.networks.engine.torch_backend import copy_to_device, run_with_torch
from tschorus.networks.storage import load_network
from tschorus.networks.ts2vec_encoder import TS2VecEncoder, TS2VecEncoderConfig, compute_views


def encode_reference(encoder, series):
    views = torch.from_numpy(compute_views(series[None], encoder.config))
    return compute_reference_features(copy_to_device(encoder, "cpu"), views)[0].numpy()


def test_bundled_encoder_has_published_parameter_count():
    layers = [
        weight for name, weight in load_network(TS2VecEncoder).weights.items() if name.endswith(("weight", "bias"))
    ]
    assert sum(weight.size for weight in layers) == 1_642_784


def test_features_match_reference_convolutions():
    rng, encoder = np.random.default_rng(0), load_network(TS2VecEncoder)
    X = [rng.standard_normal(length).cumsum() for length in (1, 2, 33, 34, 64, 64, 257, 270, 2500)]
    expected = np.array([encode_reference(encoder, series) for series in X])
    np.testing.assert_allclose(TS2VecFM().transform(X), expected, atol=2e-5 * np.abs(expected).max())


@given(st.lists(st.integers(1, 400), min_size=1, max_size=6), st.integers(1, 300), st.integers(20, 300))
def test_features_are_independent_of_batch_and_tile_size(tiny_weights, lengths, batch_steps, tile_steps):
    rng, encoder = np.random.default_rng(0), load_network(TS2VecEncoder, tiny_weights)
    X = [rng.standard_normal(length) for length in lengths]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ts2vec_encoding, "BATCH_STEPS", batch_steps)
        patch.setattr(ts2vec_encoding, "TILE_STEPS", tile_steps)
        features = TS2VecFM(weights=tiny_weights).transform(X)
    np.testing.assert_allclose(features, [encode_reference(encoder, series) for series in X], atol=1e-5)


def test_activation_size_is_bounded_by_tile_size(tiny_weights, monkeypatch):
    sizes, run = [], ts2vec_encoding.run_forward

    def record_size(method, steps, *rest, **settings):
        if "horizon" in settings:
            sizes.append(steps.shape[0] * steps.shape[1])
        return run(method, steps, *rest, **settings)

    monkeypatch.setattr(ts2vec_encoding, "run_forward", record_size)
    TS2VecFM(weights=tiny_weights).transform([np.ones((6, 128))] * 500 + [np.ones((6, 100_000))])
    assert (
        max(sizes) <= ts2vec_encoding.TILE_STEPS + 2 * load_network(TS2VecEncoder, tiny_weights).config.receptive_radius
    )
    assert sum(sizes) < 1.01 * 6 * (500 * 128 + 100_000)


@given(st.lists(st.integers(1, 120), min_size=1, max_size=4), st.integers(1, 200), st.integers(20, 100))
def test_step_embeddings_match_reference_outputs(tiny_weights, lengths, batch_steps, tile_steps):
    rng, encoder = np.random.default_rng(0), load_network(TS2VecEncoder, tiny_weights)
    X, model = [rng.standard_normal((2, length)) for length in lengths], TS2VecFM(weights=tiny_weights)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ts2vec_encoding, "BATCH_STEPS", batch_steps)
        patch.setattr(ts2vec_encoding, "TILE_STEPS", tile_steps)
        steps = model.transform_steps(X)
    assert isinstance(steps, np.ndarray) == (len(set(lengths)) == 1)
    for case, step_features, pooled in zip(X, steps, model.transform(X), strict=True):
        torch_encoder = copy_to_device(encoder, "cpu")
        expected = compute_reference_outputs(
            torch_encoder, torch_encoder.apply_stem(torch.from_numpy(compute_views(case, encoder.config)))
        )
        np.testing.assert_allclose(step_features, expected.flatten(0, 1).T, atol=1e-5)
        np.testing.assert_allclose(step_features.max(axis=0), pooled, atol=1e-5)


def make_tiny_encoder(channels, max_train_length=3000, depth=10):
    config = TS2VecEncoderConfig(
        (), width=4, depth=depth, outputs=6, max_train_length=max_train_length, channels=channels
    )
    return TS2VecEncoder.create_random(config, np.random.default_rng(0))


def encode_each_window(encoder, values, window, mask_last=False):
    """Reference implementation: one forward pass per window of `(channels, time)` values, as in the paper."""
    padded = np.pad(values.astype(np.float32), [(0, 0), (window - 1, 0)], constant_values=np.nan)
    windows = torch.tensor(sliding_window_view(padded, window, axis=1).transpose(1, 2, 0))
    if mask_last:
        windows[:, -1] = torch.nan
    network = copy_to_device(encoder, "cpu")
    steps = network.apply_stem(windows.nan_to_num()) * ~windows[..., :1].isnan()
    return compute_reference_outputs(network, steps)[..., -1].numpy()


def make_series_with_gaps(shape, seed=0):
    rng = np.random.default_rng(seed)
    return np.where(rng.random(shape[-1]) < 0.1, np.nan, rng.standard_normal(shape))


@settings(max_examples=15)
@given(st.integers(1, 70), st.integers(1, 90), st.sampled_from([5, 3000]), st.sampled_from([2, 10]))
def test_causal_features_match_encoding_each_window(window, length, max_train_length, depth):
    encoder, values = make_tiny_encoder(2, max_train_length, depth), make_series_with_gaps((3, 2, length))
    expected = [encode_each_window(encoder, series, window) for series in values]
    np.testing.assert_allclose(
        ts2vec_encoding.compute_causal_features(encoder, values, "cpu", window), expected, atol=1e-5
    )


def test_default_window_features_and_masking_distances_across_tiles():
    encoder, values = make_tiny_encoder(1), make_series_with_gaps((1, 1, 700))
    unmasked, masked = (encode_each_window(encoder, values[0], 201, mask_last) for mask_last in (False, True))
    np.testing.assert_allclose(ts2vec_encoding.compute_causal_features(encoder, values, "cpu")[0], unmasked, atol=1e-5)
    distances = np.abs(unmasked - masked).sum(axis=1)
    np.testing.assert_allclose(
        ts2vec_encoding.compute_masking_distances(encoder, values, "cpu")[0], distances, atol=1e-4
    )


@pytest.mark.parametrize("mask_last", [False, True])
def test_causal_encoding_runs_on_torch_backend(mask_last):
    encoder, values = make_tiny_encoder(2), np.random.default_rng(0).standard_normal((2, 60), dtype=np.float32)
    arrays = values.T[None], np.ones((1, 60, 1), dtype=np.float32)
    features = run_with_torch(encoder.encode_causal, arrays, "cpu", {"window": 40, "mask_last": mask_last})
    np.testing.assert_allclose(features[0], encode_each_window(encoder, values, 40, mask_last)[39:], atol=1e-5)


def test_partial_steps_are_forward_filled_and_empty_steps_stay_nan():
    values = np.array([[np.nan, 1, np.nan, np.nan, 4], [5, 6, 7, np.nan, np.nan]])
    expected = [[0, 1, 1, np.nan, 4], [5, 6, 7, np.nan, 7]]
    np.testing.assert_array_equal(ts2vec_encoding.fill_partial_steps(values), expected)
