"""Differences a series until it is stationary by the augmented Dickey-Fuller test, and standardizes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tschorus._utils.arrays import compute_mean_std
from tschorus.data.cases import interpolate_missing

MAX_DIFFERENCES = 3
# The statistic whose p-value is 0.05 in a test with a constant, by MacKinnon's (1994) approximation.
_CRITICAL_VALUE = -2.8616
_MIN_TEST_LENGTH = 8
_MAX_TEST_LENGTH = 200_000
_FLOAT64_TOLERANCE = 1e-14  # variation below this fraction of the magnitude is rounding error
_LIMIT = 1e8  # in standard deviations; the encoder's sums of such values fit in float32


def _build_regression_matrix(series: np.ndarray, lags: int) -> np.ndarray:
    """Return one row per difference: a constant, the previous level, `lags` lagged differences and the difference."""
    differences = sliding_window_view(np.diff(series), lags + 1)
    return np.column_stack([np.ones(len(differences)), series[lags:-1], differences[:, -2::-1], differences[:, -1]])


def _select_lag_count(series: np.ndarray, max_lags: int) -> int:
    """Return the lag count with the lowest AIC. All candidates are evaluated on the same rows."""
    rows = _build_regression_matrix(series, max_lags)
    reduced = np.asarray(np.linalg.qr(rows, mode="r"))  # fewer rows, with the same least-squares solutions
    criteria = []
    for lags in range(max_lags + 1):
        inputs = reduced[:, : lags + 2]
        coefficients, _, rank, _ = np.linalg.lstsq(inputs, reduced[:, -1])
        squared_error = np.sum((inputs @ coefficients - reduced[:, -1]) ** 2)
        criteria.append(len(rows) * np.log(max(squared_error, _FLOAT64_TOLERANCE)) + 2 * rank)
    return int(np.argmin(criteria))


def compute_adf_statistic(series: np.ndarray, max_lags: int | None = None) -> float:
    """Return the test statistic of a non-constant series. Large negative values reject a unit root."""
    max_lags = int(np.ceil(12 * (len(series) / 100) ** 0.25)) if max_lags is None else max_lags
    mean, std = compute_mean_std(series)
    series = (series - mean) / std
    rows = _build_regression_matrix(series, _select_lag_count(series, min(max_lags, len(series) // 2 - 2)))
    inputs = rows[:, :-1]
    differences = rows[:, -1]
    inverse = np.linalg.pinv(inputs)
    coefficients = inverse @ differences
    # Without a lower bound, the statistic of a noise-free series would be a ratio of rounding errors.
    variance = max(
        np.sum((inputs @ coefficients - differences) ** 2) / (len(rows) - inputs.shape[1]), _FLOAT64_TOLERANCE
    )
    return float(coefficients[1] / np.sqrt(variance * np.sum(inverse[1] ** 2) + _FLOAT64_TOLERANCE**2))


def select_difference_order(series: np.ndarray, n_tested: int) -> int:
    """Return the lowest order at which the first `n_tested` steps pass the test with `max_lags` 1 and the default."""
    n_tested = min(n_tested, _MAX_TEST_LENGTH)
    series = interpolate_missing(series[: n_tested + MAX_DIFFERENCES].astype(np.float64))
    tolerance = _FLOAT64_TOLERANCE * np.abs(series).max(initial=0)
    for order in range(MAX_DIFFERENCES):
        tested = np.diff(series, order)[:n_tested]
        if len(tested) < _MIN_TEST_LENGTH or np.ptp(tested) <= tolerance:
            return order
        if compute_adf_statistic(tested, 1) <= _CRITICAL_VALUE and compute_adf_statistic(tested) <= _CRITICAL_VALUE:
            return order
    return MAX_DIFFERENCES


def _difference_channels(series: np.ndarray, orders: Sequence[int] | np.ndarray) -> np.ndarray:
    """Difference each channel of `(..., channels, time)` by its order. Leading NaN values preserve the length."""
    channels = [
        np.diff(series[..., channel, :], order, prepend=np.full((*series.shape[:-2], order), np.nan))
        for channel, order in enumerate(orders)
    ]
    return np.stack(channels, axis=-2)


@dataclass(frozen=True)
class DifferencingScaler:
    """The differencing order of each channel, and the mean and standard deviation of its differences."""

    differences: np.ndarray
    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, segments: list[np.ndarray], differences: Sequence[int]) -> Self:
        """Fit to `segments` of shape `(channels, time)`."""
        centre, std = compute_mean_std(np.hstack([_difference_channels(series, differences) for series in segments]).T)
        rms = np.hypot(*compute_mean_std(np.hstack(segments).T))
        scale = np.where(std > _FLOAT64_TOLERANCE * rms, std, np.where(rms > 0, rms, 1))
        return cls(np.array(differences), centre, scale)

    def __call__(self, series: np.ndarray) -> np.ndarray:
        """Difference and standardize `(..., channels, time)` values. NaN values are kept."""
        centred = _difference_channels(series, self.differences) - self.centre[:, None]
        return (centred / self.scale[:, None]).clip(-_LIMIT, _LIMIT)
