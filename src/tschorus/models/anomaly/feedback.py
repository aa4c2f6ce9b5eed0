"""Feedback: patterns that a user has declared normal, and the matching of new steps against them.

A pattern is a feature vector of one step in one channel. It holds statistics of the surrounding values, which do not
depend on the phase or on the realization of noise, and the score of each term.
"""

import logging
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

from tschorus.features.sliding_windows import compute_moving_mean

logger = logging.getLogger(__name__)

_WINDOW_STEPS = 33
_DIFFERENCE_LAGS = 1, 2, 4
_DIFFERENCE_FLOOR = 0.02  # in units of a channel's standard deviation
_TERM_WEIGHT = 0.3
_MATCH_DISTANCE = 0.6
_MISMATCH_DISTANCE = 0.9  # a peak near a match is a separate anomaly only from this distance
_MIN_PATTERN_SPACING = 0.15
_MAX_PATTERNS = 4096  # per channel
_BATCH_STEPS = 1 << 10
# The localized scores of long windows are raised up to this many steps from a pattern.
_SUPPRESSED_RADIUS = 96
_MATCH_RADIUS = 8
_VOTE_STEPS = 97
# Only steps with these fractions of the highest nearby score are used. The flanks of all anomalies look alike.
_STORED_PEAK_FRACTION = 0.5
_MATCHED_PEAK_FRACTION = 0.8
RECEPTIVE_FIELD = 2 * _SUPPRESSED_RADIUS + _VOTE_STEPS // 2


def extract_pattern_features(values: np.ndarray, term_scores: np.ndarray) -> np.ndarray:
    """Map one channel's `(segments, time)` values and `(terms, segments, time)` scores to `(segments, time, features)`.

    A feature is NaN where its term is undefined.
    """
    levels = [
        function(values, _WINDOW_STEPS)
        for function in (compute_moving_mean, scipy.ndimage.maximum_filter1d, scipy.ndimage.minimum_filter1d)
    ]
    differences = [
        compute_moving_mean(np.abs(scipy.ndimage.correlate1d(values, [-1, *[0] * (lag - 1), 1])), _WINDOW_STEPS)
        for lag in _DIFFERENCE_LAGS
    ]
    roughness = np.log(np.maximum(differences, 0) + _DIFFERENCE_FLOOR)
    filled = np.nan_to_num(term_scores)
    # Together, the maximum and the mean of a term tell a single spike from a burst.
    summaries = [
        scipy.ndimage.maximum_filter1d(filled, 2 * _MATCH_RADIUS + 1),
        compute_moving_mean(filled, _WINDOW_STEPS),
    ]
    scores = [
        np.where(np.isnan(term_scores), np.nan, _TERM_WEIGHT * np.log1p(summary.clip(min=0))) for summary in summaries
    ]
    return np.moveaxis(np.concat([np.asinh(levels), roughness, *scores]), 0, -1).astype(np.float32)


def _find_peak_steps(scores: np.ndarray, min_score: float, fraction: float) -> np.ndarray:
    highest = scipy.ndimage.maximum_filter1d(scores, 2 * _SUPPRESSED_RADIUS + 1)
    return (scores > min_score) & (scores >= fraction * highest)


def _compute_nearest_distances(features: np.ndarray, patterns: np.ndarray) -> np.ndarray:
    """Return the distance from each row of `features` to the nearest pattern, over the features that both have."""
    is_defined, filled = (~np.isnan(patterns.T)).astype(np.float32), np.nan_to_num(patterns.T)
    weights = np.vstack([is_defined, -2 * filled, filled**2])
    distances = []
    for start in range(0, len(features), _BATCH_STEPS):
        rows = features[start : start + _BATCH_STEPS]
        inputs = np.nan_to_num(np.hstack([rows**2, rows, ~np.isnan(rows)]))
        distances.append((inputs @ weights).min(axis=1, initial=np.inf))
    return np.sqrt(np.concat([np.empty(0), *distances]).clip(min=0))


@dataclass(frozen=True)
class AcceptedPatterns:
    """The patterns of all calls of `partial_fit`."""

    patterns: tuple[np.ndarray, ...]  # per channel, `(patterns, features)`, oldest first
    min_score: float  # a step with a lower localized score is neither stored nor matched

    def add_patterns(self, channel: int, scores: np.ndarray, features: np.ndarray) -> Self:
        """Return a copy whose patterns cover the peaks of one channel's localized `(segments, time)` scores."""
        features = features[_find_peak_steps(scores, self.min_score, _STORED_PEAK_FRACTION)]
        patterns = self.patterns[channel] if len(self.patterns[channel]) else features[:0]
        remaining = features[_compute_nearest_distances(features, patterns) > _MIN_PATTERN_SPACING]
        added: list[np.ndarray] = []
        while len(remaining) and len(added) < _MAX_PATTERNS:
            added.append(remaining[:1])
            remaining = remaining[np.nansum((remaining - remaining[0]) ** 2, axis=1) > _MIN_PATTERN_SPACING**2]
        patterns = np.concat([patterns, *added])
        if len(patterns) > _MAX_PATTERNS:
            logger.warning(
                "Channel %d has over %d accepted patterns, so the oldest are dropped. Fit a new detector instead.",
                channel + 1,
                _MAX_PATTERNS,
            )
        updated = (*self.patterns[:channel], patterns[-_MAX_PATTERNS:], *self.patterns[channel + 1 :])
        return type(self)(updated, self.min_score)

    def suppress_scores(self, channel: int, scores: np.ndarray, features: np.ndarray, radius: int) -> None:
        """Lower one channel's `(2, segments, time)` scores in place, where they are caused by an accepted pattern.

        A mean score depends on the steps within `radius`.
        """
        is_peak = _find_peak_steps(scores[1], self.min_score, _MATCHED_PEAK_FRACTION)
        distances = np.full(is_peak.shape, np.nan)
        distances[is_peak] = _compute_nearest_distances(features[is_peak], self.patterns[channel])
        is_match = distances < _MATCH_DISTANCE
        # A few steps of another anomaly can match by chance, so most of the nearby peaks must match.
        votes = scipy.ndimage.correlate1d(
            2 * is_match.astype(np.int32) - is_peak, np.ones(_VOTE_STEPS), mode="constant"
        )
        is_match &= votes >= 0

        def dilate_matches(steps: int) -> np.ndarray:
            return scipy.ndimage.maximum_filter1d(is_match, 2 * steps + 1)

        is_other_anomaly = (distances > _MISMATCH_DISTANCE) & ~dilate_matches(_MATCH_RADIUS)
        is_suppressed = dilate_matches(_SUPPRESSED_RADIUS) & ~is_other_anomaly
        scores[1][is_suppressed] = 0
        np.minimum(scores[0], scores[1], out=scores[0], where=dilate_matches(radius))
