"""The fitted states of `ChorusTIC` and `ChorusTICClassifier`."""

from dataclasses import dataclass
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.random import Generator

from tschorus._utils import limits
from tschorus._utils.arrays import resample_linear
from tschorus.data.cases import Cases
from tschorus.features.batching import get_batch_steps, load_cases, split_by_length
from tschorus.features.scaling import ChannelScaler
from tschorus.models.chorustic.ensembles import (
    Context,
    EnsembleConfig,
    ShiftEnsemble,
    SymmetricBudget,
    SymmetricEnsemble,
    build_symmetric_context,
)
from tschorus.networks.chorustic.signal_encoder import (
    N_SLOTS,
    SLOTS_PER_GROUP,
    SignalEncoder,
    partition_slots,
    prepare_signal_inputs,
    sample_slots,
)
from tschorus.networks.chorustic.symmetric_task import SymmetricTaskModel
from tschorus.networks.chorustic.task_model import TaskModel
from tschorus.networks.engine.runtime import parallel_map
from tschorus.progress import track_progress

_BATCH_SERIES = 16


@dataclass(frozen=True)
class ChorusEmbedding:
    """ChorusTIC's signal level, which embeds context cases and queries identically."""

    encoder: SignalEncoder
    slots: np.ndarray  # the channel index in each slot of each draw
    scale: ChannelScaler

    @classmethod
    def fit(cls, encoder: SignalEncoder, cases: Cases, n_draws: int | None, rng: Generator) -> Self:
        n_channels = cases.n_channels
        if n_draws is None or n_channels == 1:
            slots = partition_slots(rng, n_channels)
        else:
            min_draws = -(-n_channels // N_SLOTS)
            slots = sample_slots(rng, n_channels, max(n_draws, min_draws))
        return cls(encoder, slots, ChannelScaler.fit(cases))

    def _embed_batch(self, cases: Cases, indices: np.ndarray, device: str, fill: float | None) -> np.ndarray:
        config = self.encoder.config
        runs = [load_cases(cases, run) for run in split_by_length(cases, indices)]
        standardized = [resample_linear(self.scale(series, states), config.length) for series, states in runs]
        features = self.encoder.encode_cases(prepare_signal_inputs(np.concatenate(standardized)), self.slots, device)
        if fill is None:
            return features
        is_failed = self.scale.find_failed_channels(np.concatenate([states for _, states in runs]))
        failed_slots = is_failed[:, self.slots.reshape(-1, N_SLOTS)].swapaxes(0, 1)
        return np.where(failed_slots.repeat(config.slot_features, axis=2), fill, features)

    def embed_cases(self, cases: Cases, device: str, fill: float | None = None) -> np.ndarray:
        """Return `(draws, cases, features)`. If `fill` is given, it replaces the slots of failed channels."""
        shape = len(self.slots), len(cases), self.encoder.config.n_features
        limits.FEATURES.check(np.prod(shape, dtype=float), f"{len(cases):,} cases")
        batch_size = get_batch_steps(device, _BATCH_SERIES) // min(cases.n_channels, SLOTS_PER_GROUP)
        order = np.argsort(cases.lengths, kind="stable")
        batches = np.split(order, range(batch_size, len(order), batch_size))
        results = parallel_map(lambda indices: self._embed_batch(cases, indices, device, fill), batches, device)

        features = np.empty(shape, dtype=np.float32)
        with track_progress("Encoding", len(cases)) as advance:
            for indices, batch_features in zip(batches, results, strict=True):
                features[:, indices] = batch_features
                advance(len(indices))
        return features


# An ensemble is large and derived from its state. It is cached outside the state, so it is never saved or pickled.
_ensemble_cache: WeakKeyDictionary[_InContextState, Any] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class _InContextState:
    embedding: ChorusEmbedding
    mean_features: np.ndarray  # (draws, 1, features): imputed for the slots of a failed channel
    context: np.ndarray  # (draws, cases, features)
    codes: np.ndarray
    sample_weight: np.ndarray | None

    exportable = False

    def _build_ensemble(self, device: str) -> ShiftEnsemble | SymmetricEnsemble:
        raise NotImplementedError

    def get_ensemble(self, device: str) -> ShiftEnsemble | SymmetricEnsemble:
        if self not in _ensemble_cache:
            _ensemble_cache[self] = self._build_ensemble(device)
        return _ensemble_cache[self]

    def predict_proba(self, cases: Cases, device: str) -> np.ndarray:
        features = self.embedding.embed_cases(cases, device, fill=np.nan)
        queries = np.where(np.isnan(features), self.mean_features, features)
        return self.get_ensemble(device).predict_proba(queries, device)


@dataclass(frozen=True, eq=False)
class ChorusState(_InContextState):
    """The state of a classifier with the paper's task level."""

    task_model: TaskModel
    shifts: np.ndarray  # of the class indices, in order of use
    ensemble: EnsembleConfig

    def _build_ensemble(self, device: str) -> ShiftEnsemble:
        weights = self.sample_weight
        relative_weights = None if weights is None else (weights / weights.max()).clip(min=1e-30).astype(np.float32)
        draws = [Context(features, self.codes[None], relative_weights) for features in self.context]
        return ShiftEnsemble(self.task_model, self.ensemble, draws, self.shifts, device)


@dataclass(frozen=True, eq=False)
class SymmetricState(_InContextState):
    """The state of a classifier with the symmetric task level."""

    task_model: SymmetricTaskModel
    evidence: np.ndarray  # statistics of the cross-validation on the context
    budget: SymmetricBudget

    def _build_ensemble(self, device: str) -> SymmetricEnsemble:
        context = build_symmetric_context(self.context, self.embedding.slots, self.codes, self.sample_weight)
        return SymmetricEnsemble(self.task_model, self.budget, context, self.evidence)
