"""ChorusTIC's synthetic backgrounds and class rules.

A background generator returns `(channels, length)` values that all cases of an episode share. A rule returns
class-dependent `(cases, channels, length)` values that are added to the background.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy.signal import lfilter

from tschorus.pretraining.synthetic.factors import interpolate_rows, sample_log_uniform, sample_smooth_curves

_MOTIF_STEPS = 48
_PHASE = np.linspace(0, 1, _MOTIF_STEPS)
_MOTIFS = np.array(
    [
        np.exp(-14 * np.abs(_PHASE - 0.5)),  # spike
        np.sin(np.pi * _PHASE) ** 2,  # bump
        np.sin(6 * np.pi * _PHASE**2),  # chirp
        np.ones(_MOTIF_STEPS),  # square
        _PHASE,  # sawtooth
        np.exp(-3 * _PHASE) * np.sin(6 * np.pi * _PHASE),  # damped sine
    ]
)


def _sample_sinusoids(rng: Generator, count: int, length: int, cycles: np.ndarray | float) -> np.ndarray:
    return np.sin(2 * np.pi * (cycles * np.linspace(0, 1, length) + rng.random((count, 1))))


def _mix_latents(rng: Generator, n_channels: int, sample_latent: Callable[[], np.ndarray]) -> np.ndarray:
    count = 1 if n_channels == 1 else int(rng.integers(2, 5))
    return rng.standard_normal((n_channels, count)) @ np.array([sample_latent() for _ in range(count)])


def _sample_latent_series(rng: Generator, length: int) -> np.ndarray:
    match rng.integers(3):
        case 0:
            return sample_smooth_curves(rng, 1, length, sample_log_uniform(rng, 1, 12))[0]
        case 1:
            count = int(rng.integers(2, 6))
            waves = _sample_sinusoids(rng, count, length, rng.uniform(1, 12, (count, 1)))
            return rng.uniform(0.2, 1.4, count) @ waves + rng.standard_normal() * np.linspace(-1, 1, length)
    ar_coefficient = rng.uniform(0.55, 0.95)
    return lfilter([np.sqrt(1 - ar_coefficient**2)], [1, -ar_coefficient], rng.standard_normal(length))


def generate_latent_mixture(rng: Generator, n_channels: int, length: int) -> np.ndarray:
    """Generate a mixture of smooth curves, sinusoids and autoregressive noise."""
    return _mix_latents(rng, n_channels, lambda: _sample_latent_series(rng, length))


def generate_channel_graph(rng: Generator, n_channels: int, length: int) -> np.ndarray:
    """Generate channels that depend on earlier channels through lags and nonlinearities."""
    nodes = [_sample_latent_series(rng, length)]
    for node in range(1, n_channels + 1):
        parents = rng.permutation(node)[: rng.integers(1, 4)]
        parent_sum = sum(
            rng.standard_normal() * np.roll(nodes[parent], rng.integers(length // 8 + 1)) for parent in parents
        )
        activation = (np.positive, np.tanh, np.abs, np.sin)[rng.integers(4)]
        nodes.append(activation(parent_sum) + 0.3 * _sample_latent_series(rng, length))
    return np.array(nodes[1:])


def generate_regimes(rng: Generator, n_channels: int, length: int) -> np.ndarray:
    """Generate segments with different levels, scales and dynamics."""
    count = int(rng.integers(2, 6))
    candidates = [
        generate_latent_mixture(rng, n_channels, length) * sample_log_uniform(rng, 0.2, 1.5) for _ in range(count)
    ]
    regime = np.searchsorted(np.sort(rng.integers(length, size=count - 1)), np.arange(length))
    return np.choose(regime, np.array(candidates) + rng.standard_normal((count, n_channels, 1)))


def generate_events(rng: Generator, n_channels: int, length: int) -> np.ndarray:
    """Generate spikes, bursts and plateaus on a low-amplitude baseline."""

    def sample_latent() -> np.ndarray:
        series = 0.15 * _sample_latent_series(rng, length)
        for _ in range(rng.integers(2, 9)):
            distance = (np.arange(length) - rng.integers(length)) / (
                0.5 + length * sample_log_uniform(rng, 0.005, 0.08)
            )
            inside = np.abs(distance) < 1
            spike = np.exp(-3 * np.abs(distance))
            burst = inside * rng.standard_normal(length)
            series += rng.normal(0, 1.5) * (spike, burst, inside)[rng.integers(3)]
        return series

    return _mix_latents(rng, n_channels, sample_latent)


def generate_modulated(rng: Generator, n_channels: int, length: int) -> np.ndarray:
    """Generate sinusoids with random amplitude and frequency modulation."""

    def sample_latent() -> np.ndarray:
        gain, speed = np.exp(rng.uniform(0, 0.6, (2, 1)) * sample_smooth_curves(rng, 2, length, rng.uniform(1, 4)))
        cycles = sample_log_uniform(rng, 2, max(3, length / 8))
        return gain * np.sin(2 * np.pi * (rng.random() + cycles * speed.cumsum() / length))

    return _mix_latents(rng, n_channels, sample_latent)


def generate_audio_like(rng: Generator, n_channels: int, length: int) -> np.ndarray:
    """Generate tones at octave intervals with independent envelopes, plus white noise."""

    def sample_latent() -> np.ndarray:
        cycles = rng.uniform(1, 2) * 2.0 ** np.arange(max(1, length.bit_length() - 3))[:, None]
        envelopes = np.exp(0.6 * sample_smooth_curves(rng, len(cycles), length, 3)) * cycles ** -rng.uniform(0, 0.7)
        return (envelopes * _sample_sinusoids(rng, len(cycles), length, cycles)).sum(axis=0) + rng.normal(
            0, 0.1, length
        )

    return _mix_latents(rng, n_channels, sample_latent)


BACKGROUNDS = (
    generate_latent_mixture,
    generate_channel_graph,
    generate_regimes,
    generate_events,
    generate_modulated,
    generate_audio_like,
)


def sample_background(rng: Generator, n_channels: int, length: int) -> np.ndarray:
    """Sample a background of a random type, with each channel robustly scaled and clipped."""
    series = BACKGROUNDS[rng.integers(len(BACKGROUNDS))](rng, n_channels, length)
    low, median, high = np.quantile(series, [0.1, 0.5, 0.9], axis=1, keepdims=True)
    return np.clip(2.5 * (series - median) / (high - low + 1e-6), -5, 5)


@dataclass(frozen=True)
class RuleContext:
    """The labels and shape of the episode for which a rule generates values."""

    rng: Generator
    labels: np.ndarray
    n_channels: int
    length: int

    @property
    def n_classes(self) -> int:
        return int(self.labels.max()) + 1

    def sample_motifs(self, count: int) -> np.ndarray:
        """Sample distinct motifs: the six basic shapes first, then random linear combinations."""
        basic = self.rng.permutation(_MOTIFS)[:count]
        blends = self.rng.standard_normal((count - len(basic), len(_MOTIFS))) @ _MOTIFS
        motifs = np.vstack([basic, blends])
        return motifs / np.abs(motifs).max(axis=1, keepdims=True)

    def sample_width(self) -> float:
        return max(3, self.length * self.rng.uniform(1 / 16, 1 / 5))

    def render_motifs(self, motifs: np.ndarray, starts: np.ndarray | float, width: float) -> np.ndarray:
        """Render one motif, or one per case, as `(cases, length)`. `starts` are fractions of the cyclic time axis."""
        count = len(self.labels)
        elapsed = (np.arange(self.length) - np.broadcast_to(starts, count)[:, None] * self.length) % self.length
        motifs = np.pad(np.broadcast_to(motifs, (count, _MOTIF_STEPS)), ((0, 0), (1, 1)))
        return interpolate_rows(motifs, elapsed / width * (_MOTIF_STEPS + 1))

    def sample_class_codes(self, options: int) -> np.ndarray:
        """Return `(cases, sites)` integers below `options`, with a distinct combination for each class."""
        sites = max(1, int(np.ceil(np.log(self.n_classes) / np.log(options) - 1e-9)))
        combinations = self.rng.permutation(options**sites)[self.labels]
        return combinations[:, None] // options ** np.arange(sites) % options

    def space_by_class(self, low: float, high: float) -> np.ndarray:
        """Return each case's class value. Class values are evenly spaced from `low` to `high`."""
        return np.linspace(low, high, self.n_classes)[self.labels]

    def assign_to_channels(self, *series: np.ndarray) -> np.ndarray:
        """Assign `series` to random channels: one each if there are several, or up to half of all if there is one."""
        result = np.zeros((len(self.labels), self.n_channels, self.length))
        order = self.rng.permutation(self.n_channels)
        used_count = len(series) if len(series) > 1 else self.rng.integers(1, max(1, self.n_channels // 2) + 1)
        result[:, order[:used_count]] = np.stack(series, axis=1)
        return result


def _render_motif_sequence(context: RuleContext, motifs: np.ndarray) -> np.ndarray:
    """Render `(cases, sites, steps)` motifs consecutively."""
    sites = motifs.shape[1]
    width = min(context.sample_width(), 0.8 * context.length / sites)
    first = context.rng.uniform(0.02, 0.98 - 1.1 * sites * width / context.length)
    rendered = [
        context.render_motifs(motifs[:, n], first + 1.1 * n * width / context.length, width) for n in range(sites)
    ]
    return context.assign_to_channels(np.sum(rendered, axis=0))


def vary_shape(context: RuleContext) -> np.ndarray:
    """Give each class a different motif at the same position."""
    return _render_motif_sequence(context, context.sample_motifs(context.n_classes)[context.labels, None])


def vary_polarity(context: RuleContext) -> np.ndarray:
    """Give each class the same motifs with different signs."""
    signs = 2 * context.sample_class_codes(2) - 1
    return _render_motif_sequence(context, signs[..., None] * context.sample_motifs(signs.shape[1]))


def vary_position(context: RuleContext) -> np.ndarray:
    """Give each class the same motif at a different position."""
    return context.assign_to_channels(
        context.render_motifs(context.sample_motifs(1), context.space_by_class(0.05, 0.75), context.sample_width())
    )


def vary_order(context: RuleContext) -> np.ndarray:
    """Give each class the same motifs in a different order."""
    factorials = np.cumprod(np.arange(1, 8))
    count = int(np.searchsorted(factorials, context.n_classes)) + 1  # the minimum for one permutation per class
    orders: dict[tuple[int, ...], None] = {}
    while len(orders) < context.n_classes:
        orders[tuple(context.rng.permutation(count))] = None
    return _render_motif_sequence(context, context.sample_motifs(count)[np.array(list(orders))[context.labels]])


def vary_anomaly(context: RuleContext) -> np.ndarray:
    """Leave one class normal, and give each other class a different anomaly at a random position."""
    anomalies = np.vstack([np.zeros(_MOTIF_STEPS), 1.5 * context.sample_motifs(context.n_classes - 1)])[context.labels]
    starts = context.rng.uniform(0, 0.85, len(context.labels))
    return context.assign_to_channels(context.render_motifs(anomalies, starts, max(3, 0.6 * context.sample_width())))


def vary_informative_channels(context: RuleContext) -> np.ndarray:
    """Give each class the same motifs on different channels."""
    codes = context.sample_class_codes(context.n_channels)
    result = np.zeros((len(context.labels), context.n_channels, context.length))
    for site, motif in enumerate(context.sample_motifs(codes.shape[1])):
        start = (site + context.rng.random() / 2) / codes.shape[1]
        result[np.arange(len(codes)), codes[:, site]] += context.render_motifs(motif, start, context.sample_width())
    return result


def vary_channel_motifs(context: RuleContext) -> np.ndarray:
    """Give each class a different motif on each of several channels."""
    rendered = []
    for _ in range(context.rng.integers(2, max(2, context.n_channels // 2) + 1)):
        motifs = context.sample_motifs(context.n_classes)[context.labels]
        rendered.append(context.render_motifs(motifs, context.rng.uniform(0, 0.8), context.sample_width()))
    return context.assign_to_channels(*rendered)


# In the next three rules, each channel's marginal distribution is the same in every class.


def vary_delay(context: RuleContext) -> np.ndarray:
    """Render a motif at a random time, and a copy on another channel with a class-dependent lag."""
    starts = context.rng.random(len(context.labels))
    motif = context.sample_motifs(1)
    width = context.sample_width()
    lags = context.space_by_class(-1, 1) * min(0.4, context.n_classes / 28)
    return 1.5 * context.assign_to_channels(
        context.render_motifs(motif, starts, width), context.render_motifs(motif, starts + lags, width)
    )


def vary_phase(context: RuleContext) -> np.ndarray:
    """Render two sinusoids with a random common phase and a class-dependent phase difference."""
    cycles = sample_log_uniform(context.rng, 1.5, min(16, max(2, context.length / 8)))
    phase = cycles * np.linspace(0, 1, context.length) + context.rng.random((len(context.labels), 1))
    phase_offset = (context.labels[:, None] + context.rng.random()) / context.n_classes
    return 0.7 * context.assign_to_channels(np.sin(2 * np.pi * phase), np.sin(2 * np.pi * (phase + phase_offset)))


def vary_correlation(context: RuleContext) -> np.ndarray:
    """Render two random curves whose correlation has a class-dependent sign in each segment."""
    count = len(context.labels)
    codes = context.sample_class_codes(2)
    cycles = context.length * sample_log_uniform(context.rng, 0.03, 0.15) + 2
    first, other = sample_smooth_curves(context.rng, 2 * count, context.length, cycles).reshape(2, count, -1)
    segment = np.arange(context.length) * codes.shape[1] // context.length
    correlation = context.rng.uniform(0.7, 0.95) * (2 * codes[:, segment] - 1)
    # Both channels get a random sign in each segment, so that a discontinuity in one does not leak the class.
    first, other = context.rng.choice([-1, 1], (2, *codes.shape))[..., segment] * (first, other)
    return 0.6 * context.assign_to_channels(first, correlation * first + np.sqrt(1 - correlation**2) * other)


Rule = Callable[[RuleContext], np.ndarray]

# The values are sampling probabilities. Seeded results depend on the order of the keys.
TEMPORAL_RULES: dict[Rule, float] = {
    vary_shape: 0.28,
    vary_position: 0.24,
    vary_polarity: 0.18,
    vary_order: 0.18,
    vary_anomaly: 0.12,
}
CROSS_CHANNEL_RULES: dict[Rule, float] = {
    vary_informative_channels: 0.2,
    vary_channel_motifs: 0.2,
    vary_delay: 0.25,
    vary_phase: 0.15,
    vary_correlation: 0.2,
}
