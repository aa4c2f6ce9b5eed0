import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tschorus._utils.arrays import resample_linear, z_normalize


@given(st.integers(-300, 290), st.floats(-1e9, 1e9))
def test_z_normalize_is_invariant_to_scale_and_offset(exponent, offset):
    series = np.sin(np.arange(50.0))[None]
    np.testing.assert_allclose(z_normalize((series + offset) * 10.0**exponent), z_normalize(series), atol=1e-5)


@pytest.mark.parametrize("level", [0, 0.1, 5000, -1e300])
def test_z_normalize_maps_constant_series_to_zero(level):
    assert not z_normalize(np.full((1, 7), float(level))).any()


@pytest.mark.parametrize("length", [1, 5, 64])
def test_resampling_is_linear_interpolation(length):
    series = np.random.default_rng(0).standard_normal((2, 17))
    expected = torch.nn.functional.interpolate(torch.from_numpy(series)[None], length, mode="linear")[0]
    np.testing.assert_allclose(resample_linear(series, length), expected, atol=1e-12)
