"""Drift calibration: a threshold that follows the recent scores of a recording, causally and in constant memory.

Scores are given here as ratios to the threshold of the training data. The threshold is constant within a block, and
depends only on earlier blocks.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

# Chunks start at multiples of this value, which every stride divides, so chunking moves no window and no block.
BLOCK_STEPS = 64

# The localized score varies more than the mean score, so it must be higher to raise an alarm.
_LOCALIZED_WEIGHT = 0.9
# The mean score is raised for a window length around an anomaly, so it counts only up to a multiple of the localized
# score. The second multiple is for the background, which anomalies must not raise.
_MAX_MEAN_FACTORS = np.array([[1.6], [1.0]])
# Low false alarm rates are extrapolated from few scores, so their thresholds get a margin. It is 1 from _MEASURED_RATE.
_TYPICAL_MARGIN = 1.45
_MEASURED_RATE = 0.01
# Extrapolated thresholds vary more than the true ones, so the margin also shrinks them toward a typical value.
_TYPICAL_THRESHOLD = 20  # for one channel
_SHRINKAGE = 0.3
_MAX_MARGIN = 1.7

# The background limit is the median of the recent scores plus a multiple of (80th percentile - median).
_BACKGROUND_BLOCKS = 64
_SAMPLES_PER_BLOCK = 4
_MAX_SPREAD_FACTOR = 3.0
_SPREAD_PER_EXPONENTIAL = 0.8  # of the multiple that would give the requested rate for exponential scores

# The level limit is a multiple of the median of the last few blocks. A longer excursion continues only as an event.
_LEVEL_BLOCKS = 8
_LEVEL_FACTOR = 1.4

# The peak limit is a high quantile of the recent blocks' maxima.
_PEAK_BLOCKS = 128
_INITIAL_PEAK_BLOCKS = 4
_PEAK_FRACTIONS = {0.0025: 0.02, 0.01: 0.08, 0.02: 0.32, 0.1: 0.8, 0.2: 1.0}  # of blocks above it, by false alarm rate
# It is capped at a multiple of a lower quantile, so a fault that recurs in a quiet signal is not learned.
_PEAK_CAP_QUANTILE = 0.825
_MAX_PEAK_FACTOR = 5.0
_MAX_PEAK_MARGIN = 1.25

# The threshold is at most a multiple of the typical peak of the last few blocks.
_RECOVERY_BLOCKS = 16
_RECOVERY_FACTOR = 8.0

# Scores on the wrong side of the threshold are compressed into this fraction of it.
_TRANSITION_WIDTH = 0.2


@dataclass(frozen=True)
class DriftCalibration:
    """The fitted parameters of a `ThresholdTracker`."""

    initial_ratio: float  # the median on held-out normal data, which fills the history at the start of a recording
    spread_factor: float
    peak_quantile: float
    margin: float

    @classmethod
    def fit(cls, ratios: np.ndarray, rate: float, channel_threshold: float) -> Self:
        """Fit to held-out `(2, steps)` ratios of both reductions, for a false alarm rate of `rate`.

        `channel_threshold` is the threshold of the mean score, divided by the square root of the channel count.
        """
        margin = np.clip(_TYPICAL_MARGIN * (_TYPICAL_THRESHOLD / channel_threshold) ** _SHRINKAGE, 1, _MAX_MARGIN)
        exponential_factor = np.log(0.5 / rate) / np.log(0.5 / 0.2)
        return cls(
            float(np.median(combine_reductions(ratios)[0])),
            float(min(_MAX_SPREAD_FACTOR, _SPREAD_PER_EXPONENTIAL * exponential_factor)),
            1 - float(np.interp(rate, list(_PEAK_FRACTIONS), list(_PEAK_FRACTIONS.values()))),
            float(np.interp(np.log(rate), np.log([_MEASURED_RATE / 100, _MEASURED_RATE]), [margin, 1])),
        )


def combine_reductions(ratios: np.ndarray) -> np.ndarray:
    """Map the `(2, time)` ratios of the mean and localized scores to the alarm value and the background value."""
    return np.maximum(_LOCALIZED_WEIGHT * ratios[1], np.minimum(ratios[0], _MAX_MEAN_FACTORS * ratios[1]))


class ThresholdTracker:
    """Computes the moving threshold of one recording. Its histories have a row for each of `combine_reductions`."""

    def __init__(self, calibration: DriftCalibration) -> None:
        self._calibration = calibration
        self._samples = np.full((2, _BACKGROUND_BLOCKS * _SAMPLES_PER_BLOCK), calibration.initial_ratio)
        # The last block is stored but not yet used, because it may hold the rising edge of the next anomaly.
        self._peaks = np.full((2, _PEAK_BLOCKS + 1), np.inf)  # infinite where there is no block yet
        self._peaks[:, -_INITIAL_PEAK_BLOCKS - 1 :] = calibration.initial_ratio

    def add_steps(self, values: np.ndarray, has_values: np.ndarray) -> np.ndarray:
        """Return the threshold and the background's median for each block of the result of `combine_reductions`.

        Blocks that are false in `has_values` do not enter the histories, so a dropout does not reset them.
        """
        levels = np.repeat([[self._calibration.margin], [self._calibration.initial_ratio]], len(has_values), axis=1)
        if has_values.any():
            levels[:, has_values] = self._add_blocks(values[:, has_values.repeat(BLOCK_STEPS)[: values.shape[1]]])
        return levels

    def _add_blocks(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        calibration, sample_count = self._calibration, self._samples.shape[1]
        steps = np.arange(0, values.shape[1], BLOCK_STEPS)
        sampled_steps = (steps[:, None] + np.arange(0, BLOCK_STEPS, BLOCK_STEPS // _SAMPLES_PER_BLOCK)).ravel()
        samples = np.hstack([self._samples, values.take(sampled_steps, axis=1, mode="clip")])
        peaks = np.hstack([self._peaks, np.maximum.reduceat(values, steps, axis=1)])
        self._samples, self._peaks = samples[:, -sample_count:].copy(), peaks[:, -_PEAK_BLOCKS - 1 :].copy()
        alarm_samples, background = sliding_window_view(samples, sample_count, axis=1)[:, :-1:_SAMPLES_PER_BLOCK]
        alarm_peaks, background_peaks = sliding_window_view(peaks, _PEAK_BLOCKS, axis=1)[:, : len(steps)]

        median, upper = _compute_finite_quantiles(background, 0.5, 0.8)
        (level,) = _compute_finite_quantiles(alarm_samples[:, -_LEVEL_BLOCKS * _SAMPLES_PER_BLOCK :], 0.5)
        (peak,) = _compute_finite_quantiles(alarm_peaks, calibration.peak_quantile)
        (typical_peak,) = _compute_finite_quantiles(background_peaks, _PEAK_CAP_QUANTILE)
        limits = [
            median + calibration.spread_factor * (upper - median),
            _LEVEL_FACTOR * np.maximum(level, median),
            calibration.margin + np.maximum(median - calibration.initial_ratio, 0),
            np.minimum(min(calibration.margin, _MAX_PEAK_MARGIN) * peak, _MAX_PEAK_FACTOR * typical_peak),
        ]
        thresholds = np.max(limits, axis=0)
        # After a long fault has ended, the limits would otherwise stay high for the length of their histories.
        (recent_peak,) = _compute_finite_quantiles(alarm_peaks[:, -_RECOVERY_BLOCKS:], _PEAK_CAP_QUANTILE)
        ceilings = np.maximum(_RECOVERY_FACTOR * recent_peak, _LEVEL_FACTOR * level)
        return np.minimum(thresholds, np.maximum(ceilings, calibration.margin)), np.minimum(median, level)


def _compute_finite_quantiles(windows: np.ndarray, *quantiles: float) -> list[np.ndarray]:
    ordered = np.sort(windows, axis=1)
    last_indices = np.isfinite(ordered).sum(axis=1) - 1
    return [ordered[np.arange(len(ordered)), (quantile * last_indices).astype(int)] for quantile in quantiles]


def calibrate_ratios(mean_ratios: np.ndarray, is_alarm: np.ndarray) -> np.ndarray:
    """Return `mean_ratios`, adjusted to exceed 1 exactly where `is_alarm` is true.

    The order of the steps on either side of 1 is kept. Dividing by the moving threshold would rank them much worse.
    """
    mean, width = mean_ratios.astype(np.float64), _TRANSITION_WIDTH
    excess = np.maximum(mean - (1 - width), 0)
    lowered = np.minimum(mean, 1 - width) + width * excess / (excess + width)
    raised = np.maximum(mean, 1 + width * (mean + width) / (1 + 2 * width))
    return np.where(is_alarm, raised, lowered)
