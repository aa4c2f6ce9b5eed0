import numpy as np
import pytest

from tschorus.features.stationarity import DifferencingScaler, compute_adf_statistic, select_difference_order

NOISE = np.random.default_rng(0).standard_normal(600)
STEPS = np.arange(600.0)


@pytest.mark.parametrize(
    ("series", "expected"),
    [
        (NOISE, [-24.9576, -24.9576]),
        (NOISE.cumsum(), [-1.3081, -1.3081]),
        (np.sin(STEPS / 4) + 0.1 * NOISE, [-5.954, -15.7551]),
        (NOISE[:12], [-3.5092, -0.9555]),
    ],
)
def test_adf_statistic_matches_statsmodels(series, expected):
    """The expected values are from its `adfuller`, with `maxlag=1` and with the default."""
    assert [compute_adf_statistic(series, 1), compute_adf_statistic(series)] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("series", "order"),
    [
        (NOISE, 0),
        (1e200 * NOISE.cumsum(), 1),
        (NOISE.cumsum().cumsum(), 2),
        (np.where(STEPS % 7, STEPS + NOISE, np.nan), 1),
        (np.full(600, 0.1), 0),
        (0.1 * STEPS, 1),
        (np.full(600, np.nan), 0),
        (NOISE[:3], 0),
    ],
)
def test_only_nonstationary_series_are_differenced(series, order):
    assert select_difference_order(series, 500) == order


def test_scaler_uses_per_channel_orders_and_keeps_constant_channels_at_zero():
    series = np.array([NOISE, 3 * NOISE.cumsum() + STEPS, 0.1 * STEPS])
    scaled = DifferencingScaler.fit([series], [0, 1, 1])(series)
    assert np.isnan(scaled).sum(axis=1).tolist() == [0, 1, 1]
    np.testing.assert_allclose(scaled[1, 1:], (NOISE[1:] - NOISE[1:].mean()) / NOISE[1:].std(), atol=1e-9)
    np.testing.assert_allclose(scaled[2, 1:], 0, atol=1e-9)
