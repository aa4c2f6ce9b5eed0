"""Per-channel statistics that are sensitive to sensor faults and unit changes, and diagnostic messages for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from tschorus._utils.arrays import Array, compute_mean_std
from tschorus.features.channels import ABSENT, FLAT, VARYING
from tschorus.features.extraction import Measurements
from tschorus.features.scaling import Standardizer

# The descriptor kinds from which the statistics are computed.
STATISTICS_KINDS = "level", "roughness", "relative_roughness"
_MEAN, _LOG_DEVIATION, _RELATIVE_DEVIATION, _LOG_ROUGHNESS = range(4)
# These statistics must detect outliers, so the clipping limit is high.
_LIMIT = 100.0
_MAX_SCALE_RATIO = 2.5
_MIN_STD_RATIO = 0.2


def _extract_statistics(measurements: Measurements) -> Array:
    """Return `(cases, channels, 4)`: mean, log deviation, relative log deviation and log roughness."""
    log_deviation = measurements["roughness"][..., 0]
    with np.errstate(invalid="ignore"):  # a flat channel's logarithms are minus infinity
        log_roughness = measurements["roughness"][..., 1] - log_deviation
    columns = [measurements["level"][..., 0], log_deviation, measurements["relative_roughness"][..., 0], log_roughness]
    return np.stack(columns, axis=-1)


def _compute_channel_rms(statistics: np.ndarray) -> np.ndarray:
    """Return each channel's root mean square over all cases."""
    return np.hypot(*compute_mean_std(np.hypot(statistics[..., _MEAN], np.exp(statistics[..., _LOG_DEVIATION]))))


@dataclass(frozen=True)
class ChannelStatistics:
    standardizer: Standardizer
    channel_rms: np.ndarray
    min_log_std: np.ndarray  # per channel, over the training cases

    @classmethod
    def fit(cls, measurements: Measurements) -> Self:
        statistics = _extract_statistics(measurements)
        log_deviations = statistics[..., _LOG_DEVIATION]
        reference_scale = np.ones(statistics.shape[1:])
        reference_scale[:, _MEAN] = np.exp(compute_mean_std(log_deviations)[0]) * np.isfinite(log_deviations).any(
            axis=0
        )
        fitted = Standardizer.fit(statistics, reference_scale)
        # The minimum scale keeps small changes of a nearly constant statistic from counting as outliers.
        scale = np.maximum(fitted.scale, 0.1 * reference_scale)
        return cls(
            Standardizer(fitted.mean, scale, _LIMIT, _LIMIT),
            _compute_channel_rms(statistics),
            log_deviations.min(axis=0),
        )

    def __call__(self, measurements: Measurements) -> Array:
        """Return standardized `(cases, statistics)`, followed by means over channels, which detect common faults."""
        standardized = self.standardizer(_extract_statistics(measurements))
        return np.concat([standardized.reshape(-1, self.standardizer.mean.size), np.mean(standardized, axis=1)], axis=1)

    def diagnose_channels(
        self, measurements: Measurements, is_unfamiliar: np.ndarray, names: Sequence[str]
    ) -> list[str]:
        """Return a message per anomalous channel. Scale is judged on all cases, and the rest on unfamiliar ones."""
        statistics = _extract_statistics(measurements)
        states = measurements["states"][is_unfamiliar]
        medians = np.median(statistics[is_unfamiliar], axis=0)
        mean, scale = self.standardizer.mean, self.standardizer.scale
        with np.errstate(all="ignore"):
            rms_ratios = _compute_channel_rms(statistics) / self.channel_rms
            std_ratios = np.exp(medians[:, _LOG_DEVIATION] - self.min_log_std)
            z_scores = (medians - mean) / scale
            has_stable_sign = np.abs(mean[:, _MEAN]) > scale[:, _MEAN]
            has_flipped_sign = has_stable_sign & (medians[:, _MEAN] / mean[:, _MEAN] < -0.5)
        always_varied = np.isfinite(self.min_log_std)
        ever_varied = np.isfinite(scale[:, _LOG_DEVIATION]) | always_varied

        def diagnose(channel: int) -> str | None:
            channel_states = states[:, channel]
            if ever_varied[channel] and np.mean(channel_states == ABSENT) > 0.5:
                return "is dead: it has no values"
            if ever_varied[channel] and np.mean(channel_states == FLAT) > 0.5:
                return "is stuck at one value, as a dead sensor would be"
            if not (channel_states == VARYING).any():
                return None
            if np.isfinite(rms_ratios[channel]) and not 1 / _MAX_SCALE_RATIO < rms_ratios[channel] < _MAX_SCALE_RATIO:
                return f"is {float(f'{rms_ratios[channel]:.2g}'):g} times its training scale"
            if std_ratios[channel] < _MIN_STD_RATIO:
                return "barely varies, as if it were stuck or flickering"
            if has_flipped_sign[channel]:
                return "has the opposite sign"
            if abs(z_scores[channel, _LOG_ROUGHNESS]) > 2:
                is_rougher = z_scores[channel, _LOG_ROUGHNESS] > 0
                return (
                    "is rougher than in training, from noise or a new kind of signal"
                    if is_rougher
                    else "is smoother than in training"
                )
            if abs(z_scores[channel, _MEAN]) > 4:
                return "lies at another level than in training"
            return None

        return [f"{name} {message}." for channel, name in enumerate(names) if (message := diagnose(channel))]
