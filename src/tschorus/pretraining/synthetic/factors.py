"""Random sampling primitives, and the latent factors from which labelled series are generated."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def sample_key[Key](rng: Generator, probabilities: Mapping[Key, float]) -> Key:
    return list(probabilities)[rng.choice(len(probabilities), p=list(probabilities.values()))]


def normalize_scale(series: np.ndarray) -> np.ndarray:
    """Scale all rows by one factor, so that their mean standard deviation is 1."""
    return series / (series.std(axis=-1).mean() + 1e-9)


def sample_smooth_curves(rng: Generator, count: int, length: int, cutoff: float) -> np.ndarray:
    """Sample Gaussian curves of unit variance whose spectrum decays above `cutoff` cycles per series."""
    frequency = np.arange(length + 1) / 2  # twice the length, so that the two ends are uncorrelated
    gain = 1 / (1 + (frequency / cutoff) ** rng.uniform(1.2, 5))
    gain *= length / np.linalg.norm(gain)
    real, imaginary = rng.standard_normal((2, count, length + 1))
    return np.fft.irfft((real + 1j * imaginary) * gain)[:, :length]


def interpolate_rows(series: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Interpolate each row linearly at its fractional `positions`, which are clipped to the valid range."""
    positions = np.clip(positions, 0, series.shape[1] - 1)
    left = np.minimum(positions.astype(int), series.shape[1] - 2)
    before, after = (np.take_along_axis(series, index, axis=1) for index in (left, left + 1))
    return before + (positions - left) * (after - before)


@dataclass(frozen=True)
class FactorSampler:
    """Samples per-case factors. Each either depends on the case's group or is an uninformative nuisance."""

    rng: Generator
    groups: np.ndarray
    # The distance between groups, in within-group standard deviations.
    separation: float
    # The probability that a factor depends on the group.
    relevance: float
    # Each case's subject, if there are several, and the fraction of within-group variance due to the subject.
    subjects: np.ndarray | None = None
    subject_variance_fraction: float = 0

    @property
    def n_cases(self) -> int:
        return len(self.groups)

    @property
    def group_count(self) -> int:
        return int(self.groups.max()) + 1

    def with_relevance(self, relevance: float) -> FactorSampler:
        return replace(self, relevance=relevance)

    def sample(self, size: int = 1, informative: bool = False) -> np.ndarray:
        """Return `(cases, size)` values of about unit variance. With `informative`, they always depend on the group."""
        rng = self.rng
        noise = rng.standard_normal((self.n_cases, size))
        if self.subjects is not None:
            subject_effects = rng.standard_normal((self.subjects.max() + 1, size))[self.subjects]
            noise = (
                math.sqrt(1 - self.subject_variance_fraction) * noise
                + math.sqrt(self.subject_variance_fraction) * subject_effects
            )
        if not informative and rng.random() >= self.relevance:
            return noise
        is_informative = rng.permutation(size) <= rng.integers(size)
        effect_sizes = is_informative * self.separation * sample_log_uniform(rng, 1.5, 3) / is_informative.sum() ** 0.35
        return (noise + effect_sizes * rng.standard_normal((self.group_count, size))[self.groups]) / np.hypot(
            1, effect_sizes
        )

    def sample_scaled(self, low: float, high: float, size: int = 1, informative: bool = False) -> np.ndarray:
        """Return `sample(size, informative)`, multiplied by a log-uniform scale between `low` and `high`."""
        return sample_log_uniform(self.rng, low, high) * self.sample(size, informative)
