"""The fitted states of `TS2Vec`, `TS2VecClassifier` and `TS2VecForecaster`.

A forecast's origin is the last observed step before it.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tschorus._utils import limits
from tschorus.data.calendar import N_CALENDAR_FEATURES
from tschorus.data.cases import Cases
from tschorus.features import ts2vec_encoding as embedding
from tschorus.features.batching import get_batch_steps, iterate_case_batches, load_cases, split_by_length
from tschorus.features.scaling import ChannelScaler
from tschorus.features.ts2vec_encoding import CAUSAL_WINDOW, compute_causal_features, fill_partial_steps, forward_fill
from tschorus.heads.forest import Forest
from tschorus.heads.probes import FeatureScaler, LogisticProbe
from tschorus.heads.ridge import LinearMap
from tschorus.heads.svm import SupportVectorMachine
from tschorus.networks.engine.runtime import parallel_map
from tschorus.networks.ts2vec_encoder import TS2VecEncoder
from tschorus.progress import track_progress

_BLOCK_VALUES = 1 << 21


@dataclass(frozen=True)
class TS2VecEmbedding:
    """A trained encoder and the scale of its input channels."""

    encoder: TS2VecEncoder
    scale: ChannelScaler

    def _read_interpolated_inputs(self, cases: Cases, indices: np.ndarray) -> np.ndarray:
        return self.scale(*load_cases(cases, indices)).astype(np.float32).mT

    def embed_cases(self, cases: Cases, device: str) -> np.ndarray:
        """Return `(cases, outputs)` features, max-pooled over time."""
        n_outputs = self.encoder.config.outputs
        limits.FEATURES.check(len(cases) * n_outputs, f"{len(cases):,} cases")

        def embed_batch(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            runs = [self._read_interpolated_inputs(cases, run) for run in split_by_length(cases, indices)]
            return indices, embedding.encode_max_pooled(self.encoder, runs, device)

        features = np.empty((len(cases), n_outputs), dtype=np.float32)
        batches = iterate_case_batches(cases, get_batch_steps(device, embedding.BATCH_STEPS))
        with track_progress("Encoding", len(cases)) as advance:
            for indices, batch_features in parallel_map(embed_batch, batches, device):
                features[indices] = batch_features
                advance(len(indices))
        return features

    def embed_steps(self, cases: Cases, device: str, window: int | None) -> list[np.ndarray]:
        """Return each case's `(time, outputs)` features, which are causal if `window` is given."""
        n_steps = int(cases.lengths.sum())
        limits.FEATURES.check(n_steps * self.encoder.config.outputs, f"{n_steps:,} timesteps")

        def embed_run(run: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            if window is None:
                chunks = embedding.iterate_step_outputs(
                    self.encoder, [self._read_interpolated_inputs(cases, run)], device
                )
                return run, np.concat(list(chunks), axis=1)
            values = np.stack([self.scale.transform_pointwise(cases[index]) for index in run])
            # Steps beyond the encoder's radius cannot affect the last step.
            effective_window = min(window, self.encoder.config.receptive_radius + 1)
            return run, compute_causal_features(self.encoder, values, device, effective_window)

        features: dict[int, np.ndarray] = {}
        batches = iterate_case_batches(cases, get_batch_steps(device, embedding.BATCH_STEPS))
        runs = (run for indices in batches for run in split_by_length(cases, indices))
        with track_progress("Encoding", len(cases)) as advance:
            for run, run_features in parallel_map(embed_run, runs, device):
                features.update(zip(run.tolist(), run_features, strict=True))
                advance(len(run))
        return [features[index] for index in range(len(cases))]


def add_channel_axis(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `(cases, outputs)` features as one channel, with the all-false failure mask that the scaler requires."""
    return features[:, None], np.zeros((len(features), 1), dtype=bool)


@dataclass(frozen=True)
class TS2VecState:
    embedding: TS2VecEmbedding
    probe: SupportVectorMachine | LogisticProbe | Forest
    scaler: FeatureScaler | None = None

    exportable = False

    def predict_proba(self, cases: Cases, device: str) -> np.ndarray:
        features = self.embedding.embed_cases(cases, device)
        return self.probe.predict_proba(self.scaler(*add_channel_axis(features)) if self.scaler else features)


def split_origins(origins: np.ndarray, values_per_origin: int) -> list[np.ndarray]:
    block_size = max(1, _BLOCK_VALUES // values_per_origin)
    return np.split(origins, range(block_size, len(origins), block_size))


def extract_windows(values: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """Return `(starts, channels, length)` windows of `(channels, time)` values."""
    return sliding_window_view(values, length, axis=1).swapaxes(0, 1)[starts]


def extract_centered_lags(values: np.ndarray, origins: np.ndarray, lags: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean-centered `(origins, channels, lags)` values up to each origin, and their mean."""
    recent = extract_windows(values, origins - lags + 1, lags)
    level = recent.mean(axis=2, keepdims=True)
    return recent - level, level


def forecast_from_lags(lag_map: LinearMap, values: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """Return `(origins, channels, horizon)` forecasts. One map serves all channels and levels, as lags are centered."""
    recent, level = extract_centered_lags(values, origins, len(lag_map.coefficients))
    return level + lag_map(recent.reshape(-1, recent.shape[2])).reshape(*recent.shape[:2], -1)


@dataclass(frozen=True)
class ForecastPreprocessor:
    """Converts `(inputs, time)` series to the inputs of the linear maps."""

    embedding: TS2VecEmbedding
    interval: str | None  # of the training dates, if any; calendar values then precede the channels

    @property
    def _channels(self) -> slice:
        return slice(N_CALENDAR_FEATURES if self.interval else 0, None)

    @property
    def _center(self) -> np.ndarray:
        return self.embedding.scale.centre[self._channels, None]

    @property
    def _scale(self) -> np.ndarray:
        scale = self.embedding.scale.scale[self._channels, None]
        return np.where(np.isinf(scale), 1, scale)  # a channel that was constant in training may vary later

    def standardize(self, inputs: np.ndarray) -> np.ndarray:
        """Return standardized `(channels, time)` values, with NaN where a value is missing."""
        return ((inputs[self._channels] - self._center) / self._scale).astype(np.float32)

    def unstandardize(self, forecasts: np.ndarray) -> np.ndarray:
        return self._center + self._scale * forecasts

    def embed_steps(self, inputs: np.ndarray, device: str, start: int = 0) -> np.ndarray:
        """Return causal `(time, outputs)` features from step `start` on."""
        steps = fill_partial_steps(self.embedding.scale.transform_pointwise(inputs))
        context_start = max(0, start - CAUSAL_WINDOW + 1)
        return compute_causal_features(self.embedding.encoder, steps[None, :, context_start:], device)[
            0, start - context_start :
        ]


@dataclass(frozen=True)
class ForecastState:
    preprocessor: ForecastPreprocessor
    lag_map: LinearMap | None
    feature_map: LinearMap  # predicts all channels' targets, or the residuals of `lag_map`

    @property
    def lags(self) -> int:
        return len(self.lag_map.coefficients) if self.lag_map else 0

    def forecast(self, inputs: np.ndarray, first_origin: int, device: str) -> np.ndarray:
        """Return `(origins, channels, horizon)` forecasts from each step of `inputs`, starting at `first_origin`."""
        values = forward_fill(self.preprocessor.standardize(inputs))
        origins = np.arange(first_origin, inputs.shape[1])
        n_targets = len(self.feature_map.intercepts)
        limits.FEATURES.check(
            len(origins) * sum(self.feature_map.coefficients.shape), f"Forecasts from {len(origins):,} steps"
        )
        features = self.preprocessor.embed_steps(inputs, device, first_origin)

        forecasts = np.empty((len(origins), len(values), n_targets // len(values)))
        for block in split_origins(origins, n_targets + len(values) * self.lags):
            standardized = self.feature_map(features[block - first_origin]).reshape(len(block), len(values), -1)
            if self.lag_map:
                standardized += forecast_from_lags(self.lag_map, values, block)
            forecasts[block - first_origin] = self.preprocessor.unstandardize(standardized)
        return forecasts
