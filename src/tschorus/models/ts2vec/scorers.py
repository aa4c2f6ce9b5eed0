"""TS2Vec's anomaly score: the change in a step's features when it is masked, relative to the preceding steps.

Each channel is scored as a separate series. Scores are in standard deviations above the mean.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tschorus.features.stationarity import DifferencingScaler, select_difference_order
from tschorus.features.ts2vec_encoding import CAUSAL_WINDOW, compute_masking_distances
from tschorus.models.anomaly.scoring import AnomalyScorer
from tschorus.networks.ts2vec_encoder import TS2VecEncoder

RECENT_STEPS = 21
_MIN_STD = 1e-4  # prevents alarms from rounding error on a constant signal
_MIN_RECENT_OBSERVED = 7  # of the RECENT_STEPS preceding steps
# Cold-start scores begin once 1 / COLD_START_DIVISOR of the steps have a distance.
COLD_START_DIVISOR = 10


def compute_adjusted_distances(
    encoder: TS2VecEncoder, preprocessor: DifferencingScaler, series: np.ndarray, device: str
) -> np.ndarray:
    """Return each step's masking distance divided by the mean of the preceding distances, minus 1.

    `series` and the result have shape `(segments, channels, time)`. Initial and missing steps are NaN.
    """
    preprocessed = preprocessor(series)
    length = preprocessed.shape[2]
    distances = compute_masking_distances(encoder, preprocessed.reshape(-1, 1, length), device).reshape(
        preprocessed.shape
    )
    is_observed = ~np.isnan(preprocessed)

    def sum_recent_steps(values: np.ndarray) -> np.ndarray:
        earlier = np.pad(values, [(0, 0), (0, 0), (RECENT_STEPS, 0)])[..., :-1]
        return sliding_window_view(earlier, RECENT_STEPS, axis=2).sum(axis=3, dtype=np.float64)

    sums = sum_recent_steps(distances * is_observed)
    counts = sum_recent_steps(is_observed)
    has_history = np.arange(length) >= RECENT_STEPS + preprocessor.differences[:, None]
    is_defined = has_history & is_observed & (counts >= _MIN_RECENT_OBSERVED) & (sums > 0)
    return distances * counts / np.where(is_defined, sums, np.nan) - 1


def compute_positive_z_scores(adjusted: np.ndarray, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """Return the z-scores of `adjusted`, with 0 in place of negative and NaN values."""
    return np.fmax((adjusted - mean) / np.maximum(std, _MIN_STD), 0).astype(np.float32)


def select_difference_orders(series: np.ndarray, n_tested: int, differences: int | None) -> list[int]:
    """Return each channel's differencing order: `differences` if given, or else the result of a stationarity test."""
    return [select_difference_order(channel, n_tested) if differences is None else differences for channel in series]


class _MaxChannelScorer(AnomalyScorer):
    def aggregate_channels(self, channel_scores: np.ndarray) -> np.ndarray:
        """Return the maximum over channels, so that a step is in alarm when any channel is."""
        return channel_scores.max(axis=-2)


@dataclass(frozen=True)
class MaskingScorer(_MaxChannelScorer):
    """Standardizes each channel's adjusted distances by their mean and standard deviation in training."""

    encoder: TS2VecEncoder
    preprocessor: DifferencingScaler
    mean: np.ndarray  # NaN for a channel without training scores, which then always scores 0
    std: np.ndarray

    @property
    def receptive_field(self) -> int:
        return CAUSAL_WINDOW + RECENT_STEPS + int(self.preprocessor.differences.max())

    @property
    def lookahead(self) -> int:
        return 0

    def score_channels(self, series: np.ndarray, device: str, localize: bool = False) -> np.ndarray:
        adjusted = compute_adjusted_distances(self.encoder, self.preprocessor, series, device)
        return compute_positive_z_scores(adjusted, self.mean[:, None], self.std[:, None])[None]


@dataclass(frozen=True)
class ColdStartScorer(_MaxChannelScorer):
    """Preprocesses each segment with statistics of its first half, and standardizes by running statistics."""

    encoder: TS2VecEncoder
    differences: int | None

    @property
    def receptive_field(self) -> None:
        return None

    def _score_segment(self, series: np.ndarray, device: str) -> np.ndarray:
        length = series.shape[1]
        half = max(1, length // 2)
        preprocessor = DifferencingScaler.fit(
            [series[:, :half]], select_difference_orders(series, half, self.differences)
        )
        adjusted = compute_adjusted_distances(self.encoder, preprocessor, series[None], device)[0]

        counts = np.cumsum(~np.isnan(adjusted), axis=1)
        min_counts = np.maximum((length - preprocessor.differences[:, None]) // COLD_START_DIVISOR, 1)
        counts = np.where(counts >= min_counts, counts, np.nan)
        means = np.nancumsum(adjusted, axis=1) / counts
        variances = np.nancumsum(adjusted**2, axis=1) / counts - means**2
        return compute_positive_z_scores(adjusted, means, np.sqrt(variances.clip(min=0)))

    def score_channels(self, series: np.ndarray, device: str, localize: bool = False) -> np.ndarray:
        return np.array([[self._score_segment(segment, device) for segment in series]])
