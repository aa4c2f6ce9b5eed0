"""Recording effects that are applied to clean synthetic series.

Those of family episodes take `(cases, time)` series, and occasionally depend on the group. ChorusTIC's `PERTURBATIONS`
take `(cases, channels, time)` series and a difficulty near 1, and never depend on the label.
"""

import numpy as np
from numpy.random import Generator

from tschorus.pretraining.synthetic.factors import (
    FactorSampler,
    interpolate_rows,
    normalize_scale,
    sample_log_uniform,
    sample_smooth_curves,
)


def _compute_max_strength(series: np.ndarray) -> float:
    """Return the maximum nuisance strength, which is lower when the cases differ less."""
    return float(min(1, 1.3 * series.std(axis=0).mean()))


def distort_timing(series: np.ndarray, factors: FactorSampler) -> np.ndarray:
    """Warp, shift and rescale the time axis."""
    rng = factors.rng
    count, length = series.shape
    if rng.random() < 0.25:
        return series
    max_strength = _compute_max_strength(series)
    time = np.tile(np.linspace(0, 1, length), (count, 1))
    if rng.random() < 0.8:
        speed = np.exp(
            max_strength
            * sample_log_uniform(rng, 0.03, 0.5)
            * sample_smooth_curves(rng, count, length, sample_log_uniform(rng, 0.7, 5))
        )
        time = speed.cumsum(axis=1) - speed[:, :1]
        time /= time[:, -1:]
    if rng.random() < 0.35:
        time = 0.5 + (time - 0.5) * np.exp(max_strength * factors.sample_scaled(0.02, 0.25))
    if rng.random() < 0.5:
        time += max_strength * factors.sample_scaled(0.004, 0.12)
    if rng.random() < 0.04:  # a closed outline, traced from any point
        time = (time + rng.random((count, 1))) % 1
    return interpolate_rows(series, time * (length - 1))


def apply_subject_effects(series: np.ndarray, factors: FactorSampler) -> np.ndarray:
    """Apply a per-subject speed and frequency response, as from a different sensor mounting."""
    if factors.subjects is None:
        return series
    rng = factors.rng
    n_subjects = factors.subjects.max() + 1
    length = series.shape[1]
    speeds = np.exp(sample_log_uniform(rng, 0.01, 0.12) * rng.standard_normal((n_subjects, 1)))
    midpoint = (length - 1) / 2
    series = interpolate_rows(
        series, midpoint + (np.arange(length) - midpoint) * speeds[factors.subjects] / speeds.max()
    )

    strength = sample_log_uniform(rng, 0.05, 0.6)
    gains = np.exp(strength * sample_smooth_curves(rng, n_subjects, length + 1, sample_log_uniform(rng, 1, 6)))
    mirrored = np.hstack([series, series[:, ::-1]])  # avoids wrap-around in the circular convolution
    return normalize_scale(np.fft.irfft(np.fft.rfft(mirrored) * gains[factors.subjects])[:, :length])


def distort_amplitude(series: np.ndarray, factors: FactorSampler) -> np.ndarray:
    """Apply gain drift, baseline drift and a nonlinear sensor response."""
    rng = factors.rng
    count, length = series.shape
    max_strength = _compute_max_strength(series)
    if rng.random() < 0.35:
        series = series * np.exp(
            max_strength
            * sample_log_uniform(rng, 0.03, 0.4)
            * sample_smooth_curves(rng, count, length, sample_log_uniform(rng, 0.5, 4))
        )
    if rng.random() < 0.35:
        series = series + max_strength * sample_log_uniform(rng, 0.02, 0.8) * sample_smooth_curves(
            rng, count, length, sample_log_uniform(rng, 0.3, 2)
        )
    response = rng.random()
    if response < 0.08:
        series = np.exp(np.clip(series - series.mean(), -4, 4) * rng.uniform(0.4, 1.2))
    elif response < 0.16:
        series = np.clip(series, *np.quantile(series, [rng.uniform(0, 0.5), rng.uniform(0.85, 1)]))
    return normalize_scale(series)


def add_measurement_noise(series: np.ndarray, factors: FactorSampler) -> np.ndarray:
    """Add noise, outliers and quantization, in proportion to the standard deviation between cases."""
    rng = factors.rng
    count, length = series.shape
    case_std = series.std(axis=0).mean() + 1e-6
    if rng.random() < 0.8:
        is_white = rng.random() < 0.6
        noise = (
            rng.standard_normal(series.shape)
            if is_white
            else sample_smooth_curves(rng, count, length, length * sample_log_uniform(rng, 0.03, 0.3))
        )
        if rng.random() < 0.2:
            noise *= np.sqrt(np.abs(series - series.min()) / np.mean(series - series.min() + 1e-9))
        series = (
            series + case_std * sample_log_uniform(rng, 0.01, 0.7) * np.exp(factors.sample_scaled(0.05, 0.5)) * noise
        )
    if rng.random() < 0.08:
        is_outlier = rng.random(series.shape) < sample_log_uniform(rng, 0.2, 4) / length
        series = series + is_outlier * case_std * rng.normal(0, 4, series.shape)
    if rng.random() < 0.12:
        step = case_std * sample_log_uniform(rng, 0.05, 0.7)
        series = np.round(series / step) * step
    return series


def randomize_units(series: np.ndarray, factors: FactorSampler) -> np.ndarray:
    """Standardize each case, or apply arbitrary offsets and scales, which may depend on the group."""
    rng = factors.rng
    if rng.random() < 0.5:
        return (series - series.mean(axis=1, keepdims=True)) / (series.std(axis=1, keepdims=True) + 1e-9)
    factors = factors.with_relevance(0.5)
    if rng.random() < 0.3:  # counts and loads start at zero
        series = (series - np.quantile(series, 0.02)) * np.exp(factors.sample_scaled(0.05, 1))
    else:
        series = series * np.exp(factors.sample_scaled(0.03, 0.8)) + factors.sample_scaled(0.03, 2)
        series += rng.standard_normal() * sample_log_uniform(rng, 0.1, 10)
    return series * np.exp(rng.normal(0, 1.2) if rng.random() < 0.6 else rng.uniform(-5, 8))


def _sample_case_mask(rng: Generator, series: np.ndarray, probability: float) -> np.ndarray:
    return rng.random((len(series), 1, 1)) < probability


def _sample_segment_mask(rng: Generator, series: np.ndarray, max_fraction: float) -> np.ndarray:
    """Return a mask of one random time segment in each case."""
    centers, widths = rng.random((2, len(series), 1, 1))
    return np.abs(np.linspace(0, 1, series.shape[2]) - centers) < max_fraction * widths / 2


def shift_time(rng: Generator, series: np.ndarray, difficulty: float) -> np.ndarray:
    length = series.shape[2]
    shifts = np.round(rng.uniform(-1, 1, (len(series), 1, 1)) * difficulty * length / 25).astype(int)
    return np.take_along_axis(series, (np.arange(length) + shifts) % length, axis=2)


def warp_time(rng: Generator, series: np.ndarray, difficulty: float) -> np.ndarray:
    count, n_channels, length = series.shape
    speed = np.exp(0.12 * difficulty * sample_smooth_curves(rng, count, length, rng.uniform(1.5, 3)))
    time = speed.cumsum(axis=1) - speed[:, :1]
    positions = (time / time[:, -1:] * (length - 1)).repeat(n_channels, axis=0)
    return interpolate_rows(series.reshape(-1, length), positions).reshape(series.shape)


def add_sensor_noise(rng: Generator, series: np.ndarray, difficulty: float) -> np.ndarray:
    return series + (0.03 + 0.12 * difficulty) * rng.standard_normal(series.shape)


def add_bursts(rng: Generator, series: np.ndarray, difficulty: float) -> np.ndarray:
    mask = _sample_case_mask(rng, series, 0.1 + 0.2 * difficulty) & _sample_segment_mask(rng, series, 0.08)
    return series + mask * 0.75 * difficulty * rng.standard_normal(series.shape)


def add_gaps(rng: Generator, series: np.ndarray, difficulty: float) -> np.ndarray:
    return series * ~(
        _sample_case_mask(rng, series, 0.08 + 0.22 * difficulty) & _sample_segment_mask(rng, series, 0.12)
    )


def quantize_values(rng: Generator, series: np.ndarray, difficulty: float) -> np.ndarray:
    step = rng.choice([0.04, 0.08, 0.2])
    return np.where(_sample_case_mask(rng, series, 0.1 + 0.15 * difficulty), np.round(series / step) * step, series)


def clip_values(rng: Generator, series: np.ndarray, difficulty: float) -> np.ndarray:
    limit = np.quantile(np.abs(series[:16]), 0.95)
    return np.where(_sample_case_mask(rng, series, 0.1 + 0.15 * difficulty), series.clip(-limit, limit), series)


PERTURBATIONS = (shift_time, warp_time, add_sensor_noise, add_bursts, add_gaps, quantize_values, clip_values)


def add_distractor_noise(
    rng: Generator, series: np.ndarray, difficulty: float, is_informative: np.ndarray
) -> np.ndarray:
    """Add noise to the channels where `is_informative` is false."""
    return series + 0.25 * difficulty * ~is_informative[:, None] * rng.standard_normal(series.shape)


def sample_lengths(rng: Generator, count: int, length: int, difficulty: float) -> np.ndarray:
    fractions = rng.uniform(max(0.35, 1 - 0.3 * difficulty), 1, count)
    # Rounding error can put the longest case just above `length`.
    return np.ceil(length * fractions / fractions.max()).clip(max=length).astype(int)
