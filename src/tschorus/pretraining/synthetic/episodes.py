"""Episodes: small labelled classification tasks, each with independently sampled generator settings."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from tschorus.pretraining.synthetic import nuisances
from tschorus.pretraining.synthetic.factors import (
    FactorSampler,
    interpolate_rows,
    normalize_scale,
    sample_key,
    sample_log_uniform,
)
from tschorus.pretraining.synthetic.families import ALIGNED_FAMILIES, CONTINUOUS_FAMILIES
from tschorus.pretraining.synthetic.nuisances import PERTURBATIONS, add_distractor_noise, sample_lengths
from tschorus.pretraining.synthetic.rules import (
    CROSS_CHANNEL_RULES,
    TEMPORAL_RULES,
    Rule,
    RuleContext,
    sample_background,
)

_MAX_CLASSES = 40
_MAX_RULE_CLASSES = 10
_DIFFICULTIES = {0.6: 0.4, 1.0: 0.4, 1.4: 0.2}
_CLASS_CONCENTRATION = 1.3
_LEVEL_ONLY_PROBABILITY = 0.3
# Four lengths per octave. With few distinct shapes, oneDNN's compiled kernels stay cached.
_LENGTHS = np.geomspace(16, 1024, 25).round().astype(int)


@dataclass(frozen=True)
class Episode:
    series: np.ndarray  # (cases, channels, time); a case ends at its entry in `lengths`
    lengths: np.ndarray
    labels: np.ndarray
    subjects: np.ndarray | None = None  # the subject index of each case


def sample_length(rng: Generator) -> int:
    return int(rng.choice(_LENGTHS))


def sample_rule_episode(
    rng: Generator, n_cases: int, length: int, n_channels: int, rule: Rule | None = None, n_classes: int | None = None
) -> Episode:
    """Sample a ChorusTIC episode: one shared background, one class-dependent rule, and perturbations."""
    rule = rule or sample_key(rng, TEMPORAL_RULES if n_channels == 1 else CROSS_CHANNEL_RULES)
    n_classes = n_classes or round(sample_log_uniform(rng, 2, max(2, min(_MAX_RULE_CLASSES, n_cases / 6))))
    difficulty = sample_key(rng, _DIFFICULTIES)
    sizes = 2 + rng.multinomial(n_cases - 2 * n_classes, rng.dirichlet(np.full(n_classes, _CLASS_CONCENTRATION)))
    labels = rng.permutation(np.arange(n_classes).repeat(sizes))
    class_signal = rule(RuleContext(rng, labels, n_channels, length)) * rng.uniform(1, 3) / difficulty
    series = sample_background(rng, n_channels, length) + class_signal
    series = add_distractor_noise(rng, series, difficulty, np.abs(class_signal).max(axis=(0, 2)) > 0)
    for perturbation in PERTURBATIONS:
        series = perturbation(rng, series, difficulty)
    lengths = sample_lengths(rng, n_cases, length, difficulty) if rng.random() < 0.15 else np.full(n_cases, length)
    return Episode(series, lengths, rng.permutation(n_classes)[labels])


def _sample_signal(factors: FactorSampler, length: int, is_continuous: bool | None = None) -> np.ndarray:
    if is_continuous is None:
        is_continuous = factors.rng.random() < float(np.interp(length, [32, 300, 1000], [0.2, 0.4, 0.75]))
    return normalize_scale(
        sample_key(factors.rng, CONTINUOUS_FAMILIES if is_continuous else ALIGNED_FAMILIES)(factors, length)
    )


def _make_uninformative(factors: FactorSampler) -> FactorSampler:
    return FactorSampler(factors.rng, factors.rng.permutation(factors.groups), 1, 0)


def _sample_univariate(factors: FactorSampler, length: int) -> list[np.ndarray]:
    rng = factors.rng
    series = _sample_signal(factors, length)
    if rng.random() < 0.25:
        second = factors if rng.random() < 0.6 else _make_uninformative(factors)
        series = normalize_scale(series + sample_log_uniform(rng, 0.1, 1) * _sample_signal(second, length))
    return [nuisances.distort_timing(series, factors.with_relevance(0.2))]


def _sample_multivariate(factors: FactorSampler, length: int, n_channels: int) -> list[np.ndarray]:
    """Sample weakly informative and uninformative sources, mixed across channels and with shared time warping."""
    rng = factors.rng
    weaker = replace(factors, separation=factors.separation / n_channels**0.3)
    is_continuous = rng.random() < 0.3
    informative_mask = rng.permutation(n_channels) <= rng.integers(n_channels // 3, n_channels)
    sources = np.array(
        [
            _sample_signal(weaker if is_informative else _make_uninformative(weaker), length, is_continuous)
            for is_informative in informative_mask
        ]
    )
    mixing = (
        np.eye(n_channels)
        + sample_log_uniform(rng, 0.03, 1) * rng.standard_normal((n_channels, n_channels)) / n_channels**0.5
    )
    timing_seed = rng.integers(2**63)
    return [
        nuisances.distort_timing(
            normalize_scale(series), replace(factors, rng=np.random.default_rng(timing_seed), relevance=0.2)
        )
        for series in np.tensordot(mixing, sources, 1)
    ]


def sample_family_episode(
    rng: Generator, n_cases: int, length: int, n_channels: int, has_subjects: bool = False
) -> Episode:
    """Sample an episode whose classes differ in the latent factors of their signals."""
    n_classes = round(sample_log_uniform(rng, 3, min(_MAX_CLASSES, n_cases / 3.5)))
    # Real classes are often multimodal, so a class may be the union of several groups.
    modes_per_class = rng.integers(1, min(3, max(1, n_cases // (6 * n_classes))) + 1)
    groups = np.arange(n_cases) % (n_classes * modes_per_class)
    separation = sample_log_uniform(rng, 1.6, 5) * (n_classes * modes_per_class / 4) ** 0.25
    factors = FactorSampler(rng, groups, separation, relevance=rng.uniform(0.5, 1))
    if has_subjects:
        subjects = np.arange(n_cases) // (n_classes * modes_per_class) % rng.integers(2, 6)
        factors = replace(
            factors,
            subjects=subjects,
            subject_variance_fraction=rng.uniform(0.3, 0.8),
            separation=1.2 * separation,
        )
    clean = (
        _sample_univariate(factors, length) if n_channels == 1 else _sample_multivariate(factors, length, n_channels)
    )
    factors = factors.with_relevance(0.2)
    signals = [
        nuisances.distort_amplitude(nuisances.apply_subject_effects(series, factors), factors) for series in clean
    ]

    lengths = np.full(n_cases, length)
    if length >= 24 and rng.random() < 0.12:
        fractions = np.exp(np.clip(factors.with_relevance(0.6).sample_scaled(0.1, 0.45)[:, 0], -1, 0.7))
        lengths = np.round(length * fractions / fractions.max()).astype(int)
        signals = [
            interpolate_rows(series, np.arange(length) * (length - 1) / (lengths[:, None] - 1)) for series in signals
        ]
    recorded = [
        nuisances.randomize_units(nuisances.add_measurement_noise(series, factors), factors) for series in signals
    ]
    return Episode(np.stack(recorded, axis=1), lengths, groups % n_classes, factors.subjects)


def add_level_shifts(rng: Generator, episode: Episode) -> Episode:
    """Add a per-case offset to some channels. It may depend on the class, or be the only difference between classes."""
    is_only_cue = rng.random() < _LEVEL_ONLY_PROBABILITY
    labels = rng.permutation(episode.labels) if is_only_cue else episode.labels
    factors = FactorSampler(rng, labels, separation=sample_log_uniform(rng, 0.7, 3), relevance=0.4)
    n_channels = episode.series.shape[1]
    series = episode.series.copy()
    for channel in rng.permutation(n_channels)[: rng.integers(1, n_channels + 1)]:
        std = series[:, channel].std()
        series[:, channel] += std * factors.sample_scaled(0.2, 3, informative=is_only_cue)
    return replace(episode, series=series, labels=labels)


def sample_episode(
    rng: Generator,
    n_cases: int,
    length: int,
    n_channels: int = 1,
    rule_probability: float = 0,
    subject_probability: float = 0,
) -> Episode:
    """Sample `n_cases` cases of at most `length` steps, with at least two of every class.

    The episode follows a rule with `rule_probability`, and has several subjects with `subject_probability`.
    """
    uniform = rng.random() if rule_probability or subject_probability else 0
    if uniform < rule_probability:
        return sample_rule_episode(rng, n_cases, length, n_channels)
    return sample_family_episode(rng, n_cases, length, n_channels, has_subjects=uniform > 1 - subject_probability)
