"""Anomaly scorers, which process recordings of any length in bounded chunks, and the fitted state of a detector."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np

from tschorus.data.cases import Cases, Segments
from tschorus.features.sliding_windows import compute_moving_mean
from tschorus.models.anomaly import feedback
from tschorus.models.anomaly.calibration import BLOCK_STEPS, DriftCalibration
from tschorus.models.anomaly.failures import FailureLimits
from tschorus.models.anomaly.measures import RANGE_LENGTHS, LevelRange, Measure, SignalBatch, SignalScale
from tschorus.networks.engine.runtime import parallel_map
from tschorus.progress import track_progress

_MAX_CHUNK_STEPS = 1 << 15
_CHUNK_VALUES = 1 << 19
_MIN_CHUNK_STEPS = 1 << 11

_CASE_SMOOTHING_STEPS = 32
_MAX_EDGE_TERM_LENGTH = 64

# Distances above _LINEAR_RANGE * scale are compressed with asinh, so that no term dominates the sum.
_LINEAR_RANGE = 10


class AnomalyScorer(ABC):
    """Base class of the per-step scorers of all detectors."""

    @property
    @abstractmethod
    def receptive_field(self) -> int | None:
        """The number of steps on either side that a step's score depends on, or None if unbounded."""

    @property
    def lookahead(self) -> int | None:
        """The number of later steps that a step's score depends on, or None if unbounded."""
        return self.receptive_field

    @abstractmethod
    def score_channels(self, series: np.ndarray, device: str, localize: bool = False) -> np.ndarray:
        """Map unscaled `(segments, channels, time)` values to `(reductions, segments, channels, time)` scores.

        The first reduction gives the step scores. With `localize`, the last is the one that localizes events best.
        """

    @abstractmethod
    def aggregate_channels(self, channel_scores: np.ndarray) -> np.ndarray:
        """Reduce `(..., channels, time)` scores to `(..., time)`."""

    @property
    def context_channels(self) -> np.ndarray:
        """The indices of the channels that give the operating mode, and are not scored."""
        return np.arange(0)

    def score_steps(self, series: np.ndarray, device: str) -> np.ndarray:
        """Return `(4, segments, channels, time)` values: the mean and localized scores, and the fast and slow excess.

        An excess is above 1 where a level or a context is outside those of training, and NaN where it is unknown.
        """
        scores = self.score_channels(series, device, localize=True)
        return np.concat([scores[[0, -1]], np.full_like(scores[[0, 0]], np.nan)])

    def iter_chunk_scores(
        self, cases: Cases, segments: Segments, score_series: Callable[[np.ndarray], np.ndarray], device: str
    ) -> Iterator[tuple[int, int, np.ndarray]]:
        """Yield the case index, first step and `score_series` result of each chunk. A case's chunks are in order."""
        max_steps = np.clip(_CHUNK_VALUES // cases.n_channels, _MIN_CHUNK_STEPS, _MAX_CHUNK_STEPS)
        chunk_steps = int(max_steps) // BLOCK_STEPS * BLOCK_STEPS
        chunks, padded = (
            (segments, segments)
            if self.receptive_field is None
            else segments.split_into_chunks(chunk_steps, self.receptive_field)
        )

        def score_batch(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return rows, score_series(padded[rows].read(cases))

        with track_progress("Scoring", int(segments.lengths.sum())) as advance:
            for rows, scores in parallel_map(score_batch, _iter_ordered_batches(padded, chunk_steps // 2), device):
                for row, (case, start, end) in enumerate(chunks[rows]):
                    origin = padded.starts[rows[row]]
                    yield case, start, scores[:, row, :, start - origin : end - origin]
                advance(int(chunks[rows].lengths.sum()))


def _iter_ordered_batches(chunks: Segments, max_steps: int) -> Iterator[np.ndarray]:
    """Yield batches of equal-length chunks. Only the cases that have a single chunk are reordered."""
    lengths = chunks.lengths
    order = np.argsort(np.where(np.bincount(chunks.cases)[chunks.cases] == 1, lengths, 0), kind="stable")
    for start, end in pairwise([0, *np.flatnonzero(np.diff(lengths[order])) + 1, len(order)]):
        size = max(1, max_steps // lengths[order[start]])
        yield from np.split(order[start:end], range(size, end - start, size))


def compute_case_score(step_scores: np.ndarray) -> float:
    """Return the maximum of the moving mean of `step_scores`, which varies less than their maximum."""
    if len(step_scores) <= _CASE_SMOOTHING_STEPS:
        return float(step_scores.mean())
    return float(compute_moving_mean(step_scores, _CASE_SMOOTHING_STEPS).max())


@dataclass(frozen=True)
class AnomalyState:
    """The scorer and thresholds of a fitted detector."""

    scorer: AnomalyScorer
    step_threshold: float
    localized_threshold: float
    case_threshold: float
    failure_limits: FailureLimits | None = None  # None in a model file that predates them
    calibration: DriftCalibration | None = None  # None if the threshold is fixed


@dataclass(frozen=True)
class ScoreTerm:
    """A measure, with the per-channel median and scale of its distances on held-out normal data."""

    measure: Measure
    median: np.ndarray
    scale: np.ndarray
    weight: float

    def score_distances(self, distances: np.ndarray) -> np.ndarray:
        """Return the weighted, compressed excess over `median`, which is 0 for a lower or NaN distance."""
        excess = np.fmax((distances - self.median[:, None]) / (_LINEAR_RANGE * self.scale[:, None]), 0)
        return self.weight * _LINEAR_RANGE * np.asinh(excess)


@dataclass(frozen=True)
class AdditiveScorer(AnomalyScorer):
    """Sums the score terms of each channel."""

    scale: SignalScale
    terms: tuple[ScoreTerm, ...]
    channel_weights: np.ndarray
    level_range: LevelRange | None = None  # None in a model file that predates it
    accepted: feedback.AcceptedPatterns | None = None

    @property
    def _term_radius(self) -> int:
        return max(term.measure.receptive_field for term in self.terms)

    @property
    def receptive_field(self) -> int:
        radius = max(self._term_radius, max(RANGE_LENGTHS) if self.level_range else 0) + self.scale.receptive_field
        if self.accepted:
            radius += self._term_radius + feedback.RECEPTIVE_FIELD
        return -(-radius // BLOCK_STEPS) * BLOCK_STEPS

    @property
    def context_channels(self) -> np.ndarray:
        return self.scale.modes.channels if self.scale.modes else np.arange(0)

    def aggregate_channels(self, channel_scores: np.ndarray) -> np.ndarray:
        """Return the L2 norm over the channel axis, so that one high score outweighs many low ones."""
        return np.linalg.norm(channel_scores, axis=-2)

    def sum_terms(self, distances: Iterable[np.ndarray]) -> np.ndarray:
        """Return `(reductions, segments, channels, time)` scores, given the distances of each term."""
        total = sum(
            term.score_distances(term_distances) for term, term_distances in zip(self.terms, distances, strict=True)
        )
        return total * self.channel_weights[:, None]

    def score_channels(self, series: np.ndarray, device: str, localize: bool = False) -> np.ndarray:
        return self._score_batch(self.scale(series), device, localize)

    def score_steps(self, series: np.ndarray, device: str) -> np.ndarray:
        batch = self.scale(series)
        scores = self._score_batch(batch, device, localize=True)
        excess = self.level_range.compute_excess(batch) if self.level_range else np.full_like(scores[[0, 0]], np.nan)
        if batch.context_offsets is not None:
            excess[0][:, self.context_channels] = batch.context_offsets
        return np.concat([scores[[0, -1]], excess])

    def measure_mode_offsets(self, series: np.ndarray) -> np.ndarray:
        """Return the `(1, segments, context channels, time)` distances from the known modes. Above 1 is unseen."""
        return np.asarray(self.scale(series).context_offsets)[None]

    def _score_batch(self, batch: SignalBatch, device: str, localize: bool) -> np.ndarray:
        if self.accepted is None:
            return self.sum_terms(term.measure.compute_distances(batch, device, localize) for term in self.terms)
        scores, term_scores = self._score_terms(batch, device)
        for channel, patterns in enumerate(self.accepted.patterns):
            if len(patterns):
                features = feedback.extract_pattern_features(batch.values[:, channel], term_scores[:, :, channel])
                self.accepted.suppress_scores(channel, scores[:, :, channel], features, self._term_radius)
        return scores

    def _score_terms(self, batch: SignalBatch, device: str) -> tuple[np.ndarray, np.ndarray]:
        """Return both reductions of the scores without feedback, and each term's localized score or NaN."""
        distances = [term.measure.compute_distances(batch, device, localize=True) for term in self.terms]
        term_scores = [
            np.where(np.isnan(values[-1]), np.nan, term.score_distances(values[-1]))
            for term, values in zip(self.terms, distances, strict=True)
        ]
        return self.sum_terms(distances)[[0, -1]], np.array(term_scores)

    def accept_series(self, series: np.ndarray, min_score: float, device: str) -> Self:
        """Return a copy for which the unscaled `(segments, channels, time)` values are normal."""
        scale = self.scale.add_modes(series)
        batch = scale(series)
        scores, term_scores = self._score_terms(batch, device)
        for term, values in zip(self.terms, term_scores, strict=True):
            # Near the ends of an excerpt, fewer windows cover a step than in a recording, so its score differs.
            if term.measure.length > _MAX_EDGE_TERM_LENGTH:
                values[..., : term.measure.length] = values[..., -term.measure.length :] = np.nan
        accepted = self.accepted or feedback.AcceptedPatterns((np.empty((0, 0)),) * series.shape[1], min_score)
        for channel in np.flatnonzero(scores[1].max(axis=(0, 2)) > accepted.min_score).tolist():
            features = feedback.extract_pattern_features(batch.values[:, channel], term_scores[:, :, channel])
            accepted = accepted.add_patterns(channel, scores[1, :, channel], features)
        level_range = self.level_range and self.level_range.include_batch(batch)
        has_patterns = any(map(len, accepted.patterns))
        return replace(self, scale=scale, level_range=level_range, accepted=accepted if has_patterns else None)
