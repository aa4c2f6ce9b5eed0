"""Scalers for descriptors, pooled features and raw channels, which also limit outliers."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tschorus._utils.arrays import Array, compute_asinh, compute_mean_std
from tschorus.data.cases import Cases
from tschorus.features.batching import map_cases
from tschorus.features.channels import ABSENT, FLAT, VARYING, find_failed_channels
from tschorus.features.pooling import PoolExtractor
from tschorus.networks.engine.runtime import run_forward
from tschorus.networks.engine.tracer import Symbol
from tschorus.networks.pyramid import VARIANCE_FLOOR

# Variation below this fraction of the mean is float64 rounding error.
_FLOAT64_TOLERANCE = 1e-14

# Variation below this fraction of a feature's reference scale is rounding error.
_RELATIVE_TOLERANCE = 1e-4
# Pooled features saturate at about this many standard deviations from their mean.
_SATURATION = 1.5
_CASE_BATCH_SIZE = 16


def _compute_case_moments(series: np.ndarray, states: np.ndarray) -> dict[str, np.ndarray]:
    means, stds = compute_mean_std(np.moveaxis(series, 2, 0))
    absent = states == ABSENT
    return {
        "means": np.where(absent, np.nan, means),
        "deviations": np.where(absent, np.nan, stds),
        "states": states,
    }


@dataclass(frozen=True)
class ChannelScaler:
    """Standardizes each channel with its training mean and deviation, for networks that mix channels."""

    centre: np.ndarray
    scale: np.ndarray  # infinite for a channel that never varied
    flat_channels: np.ndarray  # mask of channels that were flat in any training case
    limit: float = 1e8  # in standard deviations; squared sums of such values fit in float32

    @classmethod
    def fit(cls, cases: Cases) -> Self:
        by_case = map_cases(_compute_case_moments, cases)
        centre, between_cases = compute_mean_std(by_case["means"])
        within_cases = np.hypot(*compute_mean_std(by_case["deviations"]))  # the root mean square of the case deviations
        scale = np.hypot(between_cases, within_cases)
        is_varying = scale > _FLOAT64_TOLERANCE * np.abs(centre)
        return cls(centre, np.where(is_varying, scale, np.inf), (by_case["states"] == FLAT).any(axis=0))

    def find_failed_channels(self, states: np.ndarray) -> np.ndarray:
        """Return a `(cases, channels)` mask of channels that have failed, or that never varied in training."""
        return find_failed_channels(states, self.flat_channels) | np.isinf(self.scale)

    def __call__(self, series: np.ndarray, states: np.ndarray) -> np.ndarray:
        """Standardize finite `(cases, channels, time)` values. Failed channels become zero."""
        with np.errstate(over="ignore"):  # halved, so that the difference itself cannot overflow
            scaled = (series / 2 - self.centre[:, None] / 2) / (self.scale[:, None] / 2)
        return np.where(self.find_failed_channels(states)[..., None], 0, scaled.clip(-self.limit, self.limit))

    def transform_pointwise(self, series: np.ndarray) -> np.ndarray:
        """Standardize the `(channels, time)` values of one case, keeping NaN and without detecting failed channels."""
        scaled = self(series[None].astype(np.float64), np.full((1, len(series)), VARYING))[0]
        return np.where(np.isnan(series), np.nan, scaled)


@dataclass(frozen=True)
class Standardizer:
    """Standardizes columns, clips and compresses outliers, and imputes missing values with the mean."""

    mean: np.ndarray
    scale: np.ndarray
    limit: float = 20.0  # in standard deviations
    linear_range: float = 2.0

    @classmethod
    def fit(
        cls, values: np.ndarray, reference_scale: np.ndarray | float = 1.0, precision: float = _FLOAT64_TOLERANCE
    ) -> Self:
        """Fit to `values`. A column is zeroed if its variation is negligible beside `reference_scale` or its mean."""
        mean, scale = compute_mean_std(values)
        min_scale = _RELATIVE_TOLERANCE * reference_scale + precision * np.abs(mean)
        return cls(mean, np.where(scale > min_scale, scale, np.inf))

    def __call__(self, values: Array) -> Array:
        """Return the standardized values as float32."""
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = ((values - self.mean) / self.scale).astype(np.float32)
        imputed = np.where(np.isnan(scaled), 0.0, np.clip(scaled, -self.limit, self.limit))
        imputed /= self.linear_range
        compressed = compute_asinh(imputed)
        compressed *= self.linear_range
        return compressed


def _saturate(pools: Array, mean: Array, gain: Array, weight: Array) -> Array:
    return np.tanh((pools - mean) * gain) * weight


@dataclass(frozen=True)
class PoolScaler:
    """Standardizes and saturates the pyramid's features, and then scales all cases to the same norm."""

    mean: np.ndarray  # (channels, columns)
    gain: np.ndarray
    weight: np.ndarray
    squared_norm: float = 1.0  # of each output row
    # Added to the squared norm before dividing, because the direction of a case near the mean is unstable.
    norm_epsilon: float = 0.05

    @classmethod
    def fit(cls, extractor: PoolExtractor, pools: np.ndarray, absent: np.ndarray) -> Self:
        """Fit to `(cases, channels, columns)` pools, excluding the `(cases, channels)` marked in `absent`."""
        present = (~absent).astype(np.float32)
        case_weights = (present / np.maximum(present.sum(axis=0), 1)).T[:, None]  # (channels, 1, cases)
        mean = (case_weights @ pools.transpose(1, 0, 2))[:, 0]
        variance = np.zeros_like(mean)
        for start in range(0, len(pools), _CASE_BATCH_SIZE):
            batch = slice(start, start + _CASE_BATCH_SIZE)
            variance += (case_weights[..., batch] @ np.square(pools[batch] - mean).transpose(1, 0, 2))[:, 0]

        pool_indices = extractor.pool_indices
        pool_variance = np.stack([np.bincount(pool_indices, row) for row in variance]) / np.bincount(pool_indices)
        std = np.sqrt(variance + VARIANCE_FLOOR * pool_variance[:, pool_indices] + 1e-12)
        gain = (variance > _RELATIVE_TOLERANCE**2) / (_SATURATION * std)
        return cls(mean, gain.astype(np.float32), extractor.importance * np.ones_like(mean))

    def scale_channels(self, gains: np.ndarray) -> Self:
        return replace(self, weight=(self.weight * gains).astype(np.float32))

    def saturate(self, pools: Array) -> Array:
        """Return the standardized, saturated and weighted `(cases, channels, columns)` pools."""
        arrays = pools, self.mean, self.gain, self.weight
        if isinstance(pools, Symbol):
            return _saturate(*arrays)
        # onnxruntime's tanh is five times as fast as NumPy's. The added axis lets one graph serve any column count.
        return run_forward(_saturate, *(array[..., None] for array in arrays), device="cpu")[..., 0]

    def __call__(self, pools: Array, failed: Array) -> Array:
        """Return one row per case, with zeros in the columns of `failed` channels."""
        scaled = self.saturate(pools)
        is_valid = (~failed).astype(np.float32)
        squared_norms = np.sum(np.vecdot(scaled, scaled) * is_valid, axis=1, keepdims=True)
        scaled *= (is_valid * np.sqrt(self.squared_norm / (squared_norms + self.norm_epsilon)))[..., None]
        return scaled.reshape(-1, self.mean.size)
