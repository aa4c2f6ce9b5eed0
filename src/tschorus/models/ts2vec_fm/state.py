"""The fitted states of `TS2VecFM` and `TS2VecFMClassifier`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tschorus._utils import limits
from tschorus._utils.arrays import Array, resample_linear
from tschorus.data.cases import Cases
from tschorus.features import ts2vec_encoding as embedding
from tschorus.features.batching import (
    get_batch_steps,
    iterate_series_batches,
    load_series_by_length,
    map_cases,
    map_series,
)
from tschorus.features.channels import find_failed_channels
from tschorus.heads.forest import Forest
from tschorus.heads.probes import FeatureScaler, LogisticProbe
from tschorus.heads.svm import SupportVectorMachine
from tschorus.networks.engine.runtime import parallel_map
from tschorus.networks.ts2vec_encoder import TS2VecEncoder, compute_views
from tschorus.progress import track_progress


@dataclass(frozen=True)
class EmbeddedCases(Cases):
    """Cases with precomputed features, which the folds of a cross-validation share."""

    features: Array  # (cases, channels, outputs)
    states: Array  # (cases, channels): whether each channel is valid, flat or absent

    def select_rows(self, cases: np.ndarray) -> EmbeddedCases:
        return EmbeddedCases(
            **vars(super().select_rows(cases)), features=self.features[cases], states=self.states[cases]
        )


@dataclass(frozen=True)
class TS2VecFMEmbedding:
    """The frozen encoder, applied to each channel separately."""

    encoder: TS2VecEncoder
    length: int | None  # to which series are resampled

    def _compute_views(self, runs: Sequence[Array]) -> list[Array]:
        return [
            compute_views(resample_linear(run, self.length) if self.length else run, self.encoder.config)
            for run in runs
        ]

    def embed_cases(self, cases: Cases, device: str) -> Array:
        """Return `(cases, channels, outputs)` features, max-pooled over time."""
        feature_count = len(cases) * cases.n_channels * self.encoder.config.outputs
        limits.FEATURES.check(feature_count, f"{len(cases):,} cases of {cases.n_channels:,} channel(s)")

        def embed_batch(runs: Sequence[Array]) -> Array:
            return embedding.encode_max_pooled(self.encoder, self._compute_views(runs), device)

        return map_series(embed_batch, cases, device, embedding.BATCH_STEPS, min_steps=self.length or 1)

    def attach_features(self, cases: Cases, device: str) -> EmbeddedCases:
        if isinstance(cases, EmbeddedCases):
            return cases
        features = self.embed_cases(cases, device)
        states = map_cases(lambda series, states: {"states": states}, cases)["states"]
        return EmbeddedCases(cases.source, cases.lengths, cases.n_channels, features, states)

    def embed_steps(self, cases: Cases, device: str) -> np.ndarray | list[np.ndarray]:
        """Return each case's `(time, channels * outputs)` features, as one array if all lengths are equal."""
        lengths = np.full(len(cases), self.length) if self.length else cases.lengths
        n_channels = cases.n_channels
        shape = int(lengths.sum()), n_channels, self.encoder.config.outputs
        limits.FEATURES.check(np.prod(shape, dtype=float), f"{shape[0]:,} timesteps of {n_channels:,} channel(s)")
        features = np.empty(shape, dtype=np.float32)
        by_case = np.split(features, lengths.cumsum()[:-1])

        def embed_batch(rows: np.ndarray) -> int:
            start = 0
            for chunk in embedding.iterate_step_outputs(
                self.encoder, self._compute_views(load_series_by_length(cases, rows)), device
            ):
                for case, channel, steps in zip(*np.divmod(rows, n_channels), chunk, strict=True):
                    destination = by_case[case][start : start + len(steps), channel]
                    destination[:] = steps[: len(destination)]
                start += chunk.shape[1]
            return len(rows)

        batches = iterate_series_batches(cases, get_batch_steps(device, embedding.BATCH_STEPS), self.length or 1)
        with track_progress("Encoding", len(cases) * n_channels) as advance:
            for row_count in parallel_map(embed_batch, batches, device):
                advance(row_count)
        if lengths.min() == lengths.max():
            return features.reshape(len(cases), lengths[0], -1)
        return [case_features.reshape(len(case_features), -1) for case_features in by_case]


@dataclass(frozen=True)
class TS2VecFMState:
    embedding: TS2VecFMEmbedding
    flat_channels: np.ndarray  # whether each channel was flat in any training case
    scaler: FeatureScaler
    probe: LogisticProbe | Forest | SupportVectorMachine

    @property
    def exportable(self) -> bool:
        return isinstance(self.probe, LogisticProbe)

    def predict_proba(self, cases: Cases, device: str) -> Array:
        embedded = self.embedding.attach_features(cases, device)
        failed = find_failed_channels(embedded.states, self.flat_channels)
        return self.probe.predict_proba(self.scaler(embedded.features, failed))
