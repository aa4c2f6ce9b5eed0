from dataclasses import replace

import numpy as np
import pytest
import scipy
from hypothesis import given
from hypothesis import strategies as st

from tschorus._utils.arrays import z_normalize
from tschorus.features import channels
from tschorus.features.channels import compute_correlations, make_channel_pairs
from tschorus.features.descriptors import EXTENDED_KINDS, Descriptors, approximate_matrix_logarithm


def compute_descriptors(series, train_length):
    return Descriptors.from_length(train_length)(series, z_normalize(series))


@given(st.integers(1, 3000), st.integers(1, 300))
def test_descriptor_shapes_are_independent_of_length(train_length, length):
    rng = np.random.default_rng(0)
    train_descriptors, test_descriptors = (
        compute_descriptors(rng.normal(size=(2, 3, steps)), train_length) for steps in (train_length, length)
    )
    for kind, values in test_descriptors.items():
        assert values.shape == train_descriptors[kind].shape
        assert np.isfinite(values).all() or (length == 1 and "roughness" in kind)


def test_relative_roughness_is_invariant_to_common_gain():
    series = np.random.default_rng(0).normal(size=(2, 3, 50)) * [[1], [4], [0.1]]
    original, amplified = compute_descriptors(series, 50), compute_descriptors(5 * series, 50)
    np.testing.assert_allclose(amplified["relative_roughness"], original["relative_roughness"])
    np.testing.assert_allclose(amplified["roughness"], original["roughness"] + np.log(5))


def test_spectrogram_is_insensitive_to_event_position():
    chirp = np.sin(np.linspace(0.2, 1.4, 600) * np.arange(600))
    chirp -= chirp.mean()
    early, late, backwards = (
        compute_descriptors(np.pad(event, (start, 1400 - start))[None, None], 2000)["spectrogram"]
        for event, start in ((chirp, 128), (chirp, 1280), (chirp[::-1], 128))
    )
    assert np.linalg.norm(early - late) < 0.1 * np.linalg.norm(early - backwards)


def test_batched_correlations_match_numpy(monkeypatch):
    series = np.random.default_rng(0).normal(size=(1, 15, 40))
    pairs = make_channel_pairs(15)
    monkeypatch.setattr(channels, "_PAIR_BATCH_SIZE", 7)
    np.testing.assert_allclose(
        compute_correlations(z_normalize(series), pairs)[0, :, 0], np.corrcoef(series[0])[*pairs.T]
    )


def test_matrix_logarithm_approximates_the_exact_one():
    mixed = np.random.default_rng(0).standard_normal((5, 5)) @ np.random.default_rng(1).standard_normal((5, 8))
    correlations = 0.9 * np.corrcoef(mixed) + 0.1 * np.eye(5)
    eigenvalues, eigenvectors = np.linalg.eigh(correlations)
    difference = approximate_matrix_logarithm(correlations) - eigenvectors * np.log(eigenvalues) @ eigenvectors.T
    np.testing.assert_allclose(difference, np.mean(np.diag(difference)) * np.eye(5), atol=0.1)
    assert np.isfinite(approximate_matrix_logarithm(np.ones((5, 5)))).all()


@pytest.mark.parametrize("length", [1, 3, 50, 64])
def test_extended_descriptors_change_with_the_unit_only_by_its_logarithm(length):
    descriptors = replace(Descriptors.from_length(64), kinds=(*EXTENDED_KINDS, "intervals", "covariance", "slope"))
    series = np.random.default_rng(0).standard_normal((2, 3, length))
    original, scaled = (descriptors(values, z_normalize(values)) for values in (series, 10 * series + 7))
    shifts = {
        "absolute_spectrum": np.log(100),
        "covariance": np.log(100) * np.tile(np.eye(3), 2),
        "spread": np.log(10) * np.tile([1] * 6 + [0] * 3, 2),
    }
    for kind in descriptors.kinds:
        np.testing.assert_allclose(scaled[kind], original[kind] + shifts.get(kind, 0), atol=1e-8, equal_nan=False)


def compute_selected_kinds(series, *kinds):
    return replace(Descriptors.from_length(series.shape[-1]), kinds=kinds)(series, z_normalize(series))


def test_cepstrum_is_the_cosine_transform_of_each_set_of_bands():
    values = compute_selected_kinds(np.random.default_rng(0).standard_normal((2, 3, 200)), "spectrum", "cepstrum")
    linear, logarithmic = (scipy.fft.dct(bands) / 2 for bands in np.split(values["spectrum"], [64], axis=-1))
    expected = np.concat([linear[..., 1:24], logarithmic[..., 1:12]], axis=-1)
    np.testing.assert_allclose(values["cepstrum"], expected, atol=1e-9)


def test_spread_tells_a_rising_sawtooth_from_a_falling_one():
    rising = np.arange(200.0) % 10
    spread = compute_selected_kinds(np.stack([rising, rising[::-1]])[:, None], "spread")["spread"]
    of_values, of_slopes = spread.reshape(2, 2, 9).transpose(1, 0, 2)
    np.testing.assert_allclose(of_values[0], of_values[1])
    assert of_slopes[0, 6:].sum() > 3
    assert of_slopes[1, 6:].sum() < -3


@pytest.mark.parametrize(("length", "segment_length"), [(100, 1), (768, 3)])
def test_slope_is_the_difference_of_up_to_256_segment_means(length, segment_length):
    series = np.random.default_rng(0).standard_normal((2, 1, length))
    expected = np.diff(z_normalize(series).reshape(2, 1, -1, segment_length).mean(axis=-1))
    np.testing.assert_allclose(compute_selected_kinds(series, "slope")["slope"], expected, atol=1e-9)


def test_intervals_locate_a_pulse():
    series = np.zeros((1, 1, 64))
    series[..., 42] = 1
    intervals = compute_selected_kinds(series, "intervals")["intervals"]
    _, maxima, log_stds = intervals.reshape(3, 2, 8)
    assert maxima.argmax(axis=1).tolist() == log_stds.argmax(axis=1).tolist() == [5, 5]
