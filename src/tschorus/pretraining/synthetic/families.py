"""Families of labelled series. Each generator returns `(cases, length)` values that depend on the cases' groups."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.signal import lfilter

from tschorus.pretraining.synthetic.factors import (
    FactorSampler,
    interpolate_rows,
    normalize_scale,
    sample_log_uniform,
    sample_smooth_curves,
)

# Local shapes of about unit width and height, as functions of the distance from their centre.
_ATOMS: tuple[Callable[[np.ndarray], np.ndarray], ...] = (
    lambda x: np.exp(-x * x),
    lambda x: 1 / (1 + x * x),
    lambda x: 2 * x * np.exp(-x * x),
    lambda x: np.maximum(1 - np.abs(x), 0),
    lambda x: np.clip(4 - 3 * np.abs(x), 0, 1),
    lambda x: 1.0 * (np.abs(x) < 1),
    lambda x: (np.abs(x) < 1) * (x + 1) / 2,
    lambda x: (x > 0) * np.exp(-np.abs(x)),
    lambda x: np.tanh(x) / 2,
    lambda x: (x > 0) * np.exp(-np.abs(x)) * np.sin(6 * x),
    lambda x: np.exp(-x * x) * np.cos(7 * x),
)


def _sample_cutoff_frequency(factors: FactorSampler, length: int) -> float:
    """Sample a frequency in cycles per series, up to a limit that depends on `length`."""
    return sample_log_uniform(factors.rng, 1, max(3, min(40, length / 4)))


def _sample_template(factors: FactorSampler, length: int) -> np.ndarray:
    """Sample a curve that all cases share."""
    rng = factors.rng
    if rng.random() < 0.6:
        return sample_smooth_curves(rng, 1, length, sample_log_uniform(rng, 0.8, 8))
    return normalize_scale(generate_landmarks(FactorSampler(rng, np.zeros(1, dtype=int), 1, 0), length))


def generate_prototypes(factors: FactorSampler, length: int) -> np.ndarray:
    """Generate one curve per group, added to a shared template of random amplitude."""
    rng = factors.rng
    cutoff = _sample_cutoff_frequency(factors, length) ** 0.8
    centers = sample_smooth_curves(rng, factors.group_count, length, cutoff)[factors.groups]
    if rng.random() < 0.35:
        centers = 1.5 * centers * np.exp(-(((np.linspace(0, 1, length) - rng.random()) / rng.uniform(0.05, 0.3)) ** 2))
    case_curves = sample_smooth_curves(rng, factors.n_cases, length, cutoff * sample_log_uniform(rng, 0.3, 2))
    shared = _sample_template(factors, length) * sample_log_uniform(rng, 0.3, 8)
    return shared + centers + case_curves * rng.uniform(1, 3) / factors.separation


def generate_deformations(factors: FactorSampler, length: int) -> np.ndarray:
    """Generate small deformations of one template. The largest deformations may be uninformative."""
    rng = factors.rng
    time = np.linspace(0, 1, length)
    series = _sample_template(factors, length)
    strength = sample_log_uniform(rng, 0.03, 0.4)
    for layer in range(rng.integers(2, 5)):
        count = int(rng.integers(1, 9))
        modes = sample_smooth_curves(rng, count, length, _sample_cutoff_frequency(factors, length))
        if rng.random() < 0.5:
            modes *= 2 * np.exp(-(((time - rng.random((count, 1))) / sample_log_uniform(rng, 0.02, 0.3)) ** 2))
        weights = factors.sample_scaled(0.2 * strength, strength, count, informative=layer == 0)
        series = series + weights @ modes / np.sqrt(count)
    return series


def generate_landmarks(factors: FactorSampler, length: int) -> np.ndarray:
    """Generate peaks, plateaus, steps and ripples whose heights, positions or widths depend on the group."""
    rng = factors.rng
    time = np.linspace(0, 1, length, dtype=np.float32)
    count = round(sample_log_uniform(rng, 1.5, min(14, length / 2)))
    informative_factor = int(rng.integers(4))
    heights = rng.standard_normal(count) if rng.random() < 0.6 else rng.exponential(size=count)
    heights = heights + np.hypot(heights, 0.4) * factors.sample_scaled(
        0.1, 0.9, count, informative=informative_factor < 2
    )
    positions = rng.uniform(0.05, 0.95, count) + factors.sample_scaled(
        0.004, 0.1, count, informative=informative_factor == 2
    )
    base_widths = sample_log_uniform(rng, 0.015, 0.15) * np.exp(0.7 * rng.standard_normal(count))
    widths = 0.7 / length + base_widths * np.exp(
        factors.sample_scaled(0.08, 0.6, count, informative=informative_factor == 3)
    )
    atom_indices = rng.integers(len(_ATOMS), size=rng.integers(1, 4)) * (rng.random() < 0.75)
    series = np.zeros((factors.n_cases, length))
    for index in range(count):
        distance = ((time - positions[:, index, None]) / widths[:, index, None]).astype(np.float32)
        atom = _ATOMS[rng.choice(atom_indices)](distance * int(rng.choice([-1, 1])))
        series += heights[:, index, None] * atom
    return series


def generate_strokes(factors: FactorSampler, length: int) -> np.ndarray:
    """Generate movements through a few poses at varying speed, as position, velocity or acceleration."""
    rng = factors.rng
    count = round(sample_log_uniform(rng, 4, max(5, min(24, length / 3))))
    poses = rng.standard_normal((factors.group_count, count))[factors.groups]
    poses += rng.standard_normal((factors.n_cases, count)) * rng.uniform(0.6, 1.8) / factors.separation
    poses += rng.standard_normal(count) * sample_log_uniform(rng, 0.2, 2.5)
    durations = np.exp(0.4 * rng.standard_normal(count - 1) + factors.sample_scaled(0.1, 0.6, count - 1))
    if rng.random() < 0.5:  # at rest before and after
        poses[:, :2] = poses[:, -2:] = 0.1 * factors.sample() + rng.standard_normal()
        poses = poses if count > 5 else poses + factors.sample(count, informative=True)
        durations[:, [0, -1]] *= np.exp(rng.uniform(0, 1.2) + factors.sample_scaled(0.2, 0.9, 2))
    knots = np.pad(durations.cumsum(axis=1), ((0, 0), (1, 0)))
    progress = np.array([np.interp(np.linspace(0, row[-1], length), row, np.arange(count)) for row in knots])
    progress -= rng.random() * np.sin(2 * np.pi * progress) / (2 * np.pi)
    series = interpolate_rows(poses, progress)
    series = gaussian_filter1d(series, length / count * sample_log_uniform(rng, 0.03, 0.4), mode="nearest")
    for _ in range(rng.choice(3, p=[0.65, 0.2, 0.15])):
        series = np.gradient(series, axis=1)
    return series


def generate_cycles(factors: FactorSampler, length: int) -> np.ndarray:
    """Generate a periodic waveform with a per-case rate and, usually, a random phase."""
    rng = factors.rng
    period = sample_log_uniform(rng, min(max(5, length / 60), length / 3), length / 1.5)
    if rng.random() < 0.35:
        harmonics = np.arange(1, rng.integers(2, 10))
        harmonic_scale = sample_log_uniform(rng, 0.25, 1.5)
        sine, cosine = (
            rng.standard_normal(len(harmonics)) + harmonic_scale * factors.sample(len(harmonics), True) for _ in "sc"
        )
        angle = np.outer(harmonics, np.linspace(0, 2 * np.pi, 96))
        gain = harmonics ** -rng.uniform(0, 1.5)
        beats = (sine * gain) @ np.sin(angle) + (cosine * gain) @ np.cos(angle)
    else:
        beats = (generate_landmarks, generate_prototypes, generate_deformations)[rng.choice(3, p=[0.6, 0.25, 0.15])](
            factors, 96
        )
        beats = beats - np.linspace(0, 1, 96) * (beats[:, -1:] - beats[:, :1])
    drift = sample_smooth_curves(rng, factors.n_cases, length, length / period / 3) * sample_log_uniform(
        rng, 0.005, 0.15
    )
    phase = np.exp(factors.sample_scaled(0.01, 0.25) + drift).cumsum(axis=1) / period
    phase += rng.random((factors.n_cases, 1)) * (rng.random() < 0.8)
    series = normalize_scale(interpolate_rows(beats - beats.mean(axis=1, keepdims=True), phase % 1 * 95))
    modulation = np.sin(2 * np.pi * (phase / rng.uniform(2, 8) + rng.random((factors.n_cases, 1))))
    return series * (1 + modulation * factors.sample_scaled(0.02, 0.3)) + modulation * factors.sample_scaled(0.02, 0.6)


def generate_resonances(factors: FactorSampler, length: int) -> np.ndarray:
    """Generate noise or impulses, filtered by a group-dependent spectrum."""
    rng = factors.rng
    count = int(factors.rng.integers(1, 5))
    frequency = np.log(np.fft.rfftfreq(2 * length) + 0.5 / length)
    informative_factor = int(rng.integers(3))
    centers = rng.uniform(np.log(min(4 / length, 0.2)), np.log(0.45), count)
    centers = centers + factors.sample_scaled(0.25, 1, count, informative=informative_factor > 0)
    heights = rng.uniform(1.5, 4, count) + factors.sample_scaled(0.5, 1.5, count, informative=informative_factor == 0)
    widths = np.exp(rng.uniform(-2.8, -0.5, count) + factors.sample_scaled(0.1, 0.5, count))
    peaks = heights[..., None] / (1 + ((frequency - centers[..., None]) / widths[..., None]) ** 2)
    gain = np.exp(peaks.sum(axis=1) - (rng.uniform(0, 1.2) + factors.sample_scaled(0.03, 0.4)) * (frequency + 3))
    if rng.random() < 0.4:
        gain = gain / (1 + np.exp(8 * (frequency - centers.max() - 0.3)))
    excitation = rng.standard_normal((factors.n_cases, 2 * length))
    if rng.random() < 0.35:
        excitation *= np.abs(excitation) ** np.clip(rng.uniform(0, 2) + factors.sample_scaled(0.3, 1), 0, 4)
    series = np.fft.irfft(np.fft.rfft(excitation) * gain)[:, :length]
    return series / series.std(axis=1, keepdims=True) ** rng.uniform(0.5, 1)


def generate_motifs(factors: FactorSampler, length: int) -> np.ndarray:
    """Generate a group-dependent pattern at one or more random positions on an uninformative background."""
    rng = factors.rng
    patterns = (generate_landmarks, generate_prototypes, generate_strokes)[rng.integers(3)](
        replace(factors, separation=2 * factors.separation), 48
    )
    patterns = normalize_scale(patterns - patterns[:, [0, -1]].mean(axis=1, keepdims=True))
    patterns *= np.clip(np.minimum(np.arange(48), np.arange(48)[::-1]) / rng.uniform(1, 8), 0, 1)
    if rng.random() < 0.4:
        background = rng.standard_normal((factors.n_cases, length)) * sample_log_uniform(rng, 0.03, 0.5)
    else:
        background = sample_smooth_curves(
            rng, factors.n_cases, length, _sample_cutoff_frequency(factors, length)
        ) * sample_log_uniform(rng, 0.05, 0.7)
    width = sample_log_uniform(rng, min(max(10, length / 16), length / 2), length * 0.7)
    for _ in range(rng.integers(1, int(min(4, length / width)) + 1)):
        widths = np.minimum(width * np.exp(factors.sample_scaled(0.03, 0.35)), length)
        starts = rng.random((factors.n_cases, 1)) * (length - widths)
        background += interpolate_rows(patterns, (np.arange(length) - starts) / widths * 47)
    return background


def generate_switching_loads(factors: FactorSampler, length: int) -> np.ndarray:
    """Generate on/off loads with group-dependent durations, levels and transients."""
    rng = factors.rng
    time = np.arange(length)
    series = np.zeros((factors.n_cases, length))
    for load in range(rng.integers(1, 4)):
        on_duration = sample_log_uniform(rng, 1, length / 5)
        off_duration = sample_log_uniform(rng, min(on_duration, 3), length / 2.5)
        means = np.array([on_duration, off_duration]) * np.exp(
            factors.sample_scaled(0.5, 1.3, 2, informative=load == 0)
        )
        n_periods = min(length // 2, int(3 * length / (on_duration + off_duration)) + 3)
        irregularity = sample_log_uniform(rng, 0.03, 0.8) * np.exp(factors.sample_scaled(0.1, 0.6))
        durations = np.tile(means, n_periods) * np.exp(
            irregularity * rng.standard_normal((factors.n_cases, 2 * n_periods))
        )
        edges = np.maximum(durations, 1).cumsum(axis=1)
        edges -= rng.random((factors.n_cases, 1)) * edges[:, 1:2]
        interval = np.array([np.searchsorted(row, time) for row in edges])
        levels = np.exp(
            factors.sample_scaled(0.1, 0.8)
            + sample_log_uniform(rng, 0.01, 0.5) * rng.standard_normal((factors.n_cases, 2 * n_periods + 1))
        )
        state = np.take_along_axis(levels, interval, axis=1) * (interval % 2 == 0) * (interval < 2 * n_periods)
        onsets = np.maximum(np.diff(state, axis=1, prepend=state[:, :1]), 0)
        transient = lfilter([1], [1, -np.exp(-1 / sample_log_uniform(rng, 0.3, on_duration + 1))], onsets)
        state += transient * np.maximum(rng.normal(0, 0.5) + factors.sample_scaled(0.05, 1), -1)
        state *= 1 + np.abs(factors.sample_scaled(0.003, 0.15)) * rng.standard_normal(state.shape)
        series += sample_log_uniform(rng, 0.2, 1) ** load * state
    return series


Family = Callable[[FactorSampler, int], np.ndarray]

# Aligned cases start at the beginning of an event. Continuous cases are cut from anywhere in a longer signal.
# The values are sampling probabilities. Seeded results depend on the order of the keys.
ALIGNED_FAMILIES: dict[Family, float] = {
    generate_prototypes: 0.25,
    generate_deformations: 0.23,
    generate_landmarks: 0.27,
    generate_strokes: 0.25,
}
CONTINUOUS_FAMILIES: dict[Family, float] = {
    generate_cycles: 0.45,
    generate_resonances: 0.2,
    generate_motifs: 0.17,
    generate_switching_loads: 0.18,
}
