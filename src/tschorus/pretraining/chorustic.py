"""The ChorusTIC recipe: a warm start of the signal level, joint training, then the task level on larger contexts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from tschorus._utils.arrays import Array
from tschorus.networks.chorustic.network import COMPACT_CONFIG, PAPER_CONFIG, ChorusNetwork
from tschorus.networks.chorustic.signal_encoder import SignalEncoder
from tschorus.networks.chorustic.symmetric_task import SymmetricTaskModel
from tschorus.networks.engine.torch_backend import copy_to_device
from tschorus.networks.pyramid import Pyramid
from tschorus.networks.storage import load_network
from tschorus.pretraining.chorustic_tasks import (
    EpisodeCache,
    compute_confidence_loss,
    compute_episode_loss,
    compute_query_loss,
    sample_encoded_episode,
    sample_task,
)
from tschorus.pretraining.chorustic_warm_starts import (
    ContrastiveObjective,
    DistillationObjective,
    SelfDistillationObjective,
)
from tschorus.pretraining.run import Preset, PretrainingRun, Recipe
from tschorus.training.loop import Schedule, restore_weights, seed_step
from tschorus.training.optimization import TrainableNetwork, create_muon_with_adamw

Objective = Callable[[TrainableNetwork[SignalEncoder]], nn.Module]

_WARM_STARTS: dict[str, Objective] = {
    "contrastive": ContrastiveObjective,
    "self-distilled": SelfDistillationObjective,
    "distilled": lambda encoder: DistillationObjective(encoder, load_network(Pyramid)),
}

# Settings of the compact configuration's joint stage.
_QUERY_LOSS_WEIGHT = 0.15  # balances the gradient norms of the query and distillation losses
_TASKS_PER_EPISODE = 4

_SMOKE_CONFIG = replace(
    COMPACT_CONFIG, width=16, filters=8, hidden_size=16, heads=2, readout_layers=1, symmetric_layers=2
)


def _create_adamw_without_decay(model: nn.Module) -> list[Optimizer]:
    """Weight decay would erode the symmetric task level's initialization as a similarity vote."""
    return [AdamW(model.parameters(), betas=(0.9, 0.98), weight_decay=0, fused=True)]


def _compute_row_statistics(encoder: SignalEncoder, seed: int, device: torch.device) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature's mean and standard deviation over a sample of episodes."""
    rng = seed_step(seed, "standardising", 0)
    device_encoder = copy_to_device(encoder, device)
    episodes = [sample_encoded_episode(device_encoder, rng, 24, multivariate=False) for _ in range(16)]
    rows = torch.cat([episode.features for episode in episodes]).flatten(1).cpu().numpy()
    return rows.mean(axis=0), rows.std(axis=0, ddof=1)


def _fold_standardization(encoder: SignalEncoder, mean: Array, std: Array) -> SignalEncoder:
    """Fold `mean` and `std` into the encoder's last normalization. The task level expects standardized features."""
    weights = dict(encoder.weights)
    weights["row_norm.weight"] = weights["row_norm.weight"] / std
    weights["row_norm.bias"] = (weights["row_norm.bias"] - mean) / std
    return replace(encoder, weights=weights)


class ChorusRun(PretrainingRun):
    PRESETS: ClassVar = {
        "smoke": Preset(
            _SMOKE_CONFIG,
            {
                **dict.fromkeys(_WARM_STARTS, Schedule(3, 12, 1e-3, "decay")),
                "joint": Schedule(2, 16, 1e-4, "decay", micro_batches=2),
                "in-context": Schedule(4, 16, 1e-4, "decay", micro_batches=2),
                "confidence": Schedule(2, 16, 1e-3, "decay"),
            },
            corpus_size=5,
        ),
        # The three warm starts, with about equal training time.
        "trial": Preset(
            COMPACT_CONFIG,
            {
                "contrastive": Schedule(410, 32, 2e-3, "decay"),
                "self-distilled": Schedule(245, 12, 2e-3, "decay"),
                "distilled": Schedule(390, 32, 2e-3, "decay"),
            },
        ),
        "shipped": Preset(
            COMPACT_CONFIG,
            {
                "distilled": Schedule(13_000, 42, 2e-3, "decay"),
                "joint": Schedule(4000, 64, 1e-3, "decay", micro_batches=2),
                "in-context": Schedule(2000, 48, 5e-3, "decay", micro_batches=8),
                "confidence": Schedule(800, 48, 5e-3, "decay", micro_batches=4),
            },
            corpus_size=1000,
        ),
        "paper": Preset(
            PAPER_CONFIG,
            {
                "distilled": Schedule(20_000, 64, 1e-3, "decay", micro_batches=8),
                "joint": Schedule(6000, 96, 1e-4, "none", micro_batches=36),
            },
        ),
    }

    @property
    def recipes(self) -> dict[str, Recipe]:
        recipes: dict[str, Recipe] = {stage: partial(self._train_warm_start, stage) for stage in _WARM_STARTS}
        recipes |= {
            "joint": self._train_joint,
            "in-context": self._train_in_context,
            "confidence": self._train_confidence,
        }
        return {stage: recipes[stage] for stage in self.preset.stages}

    def _train_warm_start(self, stage: str, rng: Generator) -> SignalEncoder:
        encoder = TrainableNetwork(SignalEncoder.create_random(self.preset.network.signal, rng), self.device)
        objective = _WARM_STARTS[stage](encoder).to(self.device)
        schedule = self.preset.stages[stage]

        def compute_loss(step: int, rng: Generator) -> Tensor:
            progress = step / (schedule.steps * schedule.micro_batches)
            return objective(rng, schedule.batch_size, progress)

        self.train_stage(stage, objective, compute_loss, create_muon_with_adamw)
        return self._standardize_outputs(encoder.freeze())

    def _standardize_outputs(self, encoder: SignalEncoder) -> SignalEncoder:
        return _fold_standardization(encoder, *_compute_row_statistics(encoder, self.seed, self.device))

    def _train_paper_joint(self, initial: ChorusNetwork) -> ChorusNetwork:
        """Train on query cross-entropy alone, as in the paper."""
        chorus = TrainableNetwork(initial, self.device)
        n_cases = self.preset.stages["joint"].batch_size

        def compute_loss(step: int, rng: Generator) -> Tensor:
            network = chorus.network
            return compute_episode_loss(network.signal, network.task, rng, n_cases, n_tasks=1)

        self.train_stage("joint", chorus, compute_loss)
        return chorus.freeze()

    def _train_compact_joint(self, initial: ChorusNetwork) -> ChorusNetwork:
        """Train on the query loss plus distillation, which keeps the features from overfitting the prior."""
        signal = TrainableNetwork(initial.signal, self.device)
        task_level = TrainableNetwork(initial.task, self.device)
        distillation = _WARM_STARTS["distilled"](signal).to(self.device)
        restore_weights(
            distillation, self.output_directory / "distilled.checkpoint"
        )  # Restores the head, and the feature scale that it was trained on.
        statistics = _compute_row_statistics(signal.freeze(), self.seed, self.device)
        mean, std = torch.from_numpy(np.stack(statistics)).to(self.device)
        stages = self.preset.stages

        def compute_loss(step: int, rng: Generator) -> Tensor:
            encoder = _fold_standardization(signal.network, mean, std)
            query_loss = compute_episode_loss(
                encoder, task_level.network, rng, stages["joint"].batch_size, _TASKS_PER_EPISODE
            )
            return _QUERY_LOSS_WEIGHT * query_loss + distillation(rng, stages["distilled"].batch_size, progress=1)

        self.train_stage("joint", nn.ModuleList([distillation, task_level]), compute_loss, create_muon_with_adamw)
        return ChorusNetwork.from_levels(self._standardize_outputs(signal.freeze()), task_level.freeze())

    def _train_joint(self, rng: Generator) -> ChorusNetwork:
        """Train the warm-started signal level and a new task level together, on new episodes."""
        config = self.preset.network
        signal = load_network(SignalEncoder, self.ensure_weights("distilled"))
        initial = ChorusNetwork.from_levels(signal, config.task_class.create_random(config.task, rng))
        return self._train_compact_joint(initial) if config.symmetric_layers else self._train_paper_joint(initial)

    def _load_episode_cache(self, signal: SignalEncoder) -> EpisodeCache:
        """The last two stages share the cache, because neither changes the signal level."""
        return EpisodeCache(
            copy_to_device(signal, self.device), self.output_directory, self.preset.corpus_size, self.seed
        )

    def _train_in_context(self, rng: Generator) -> ChorusNetwork:
        initial = load_network(ChorusNetwork, self.ensure_weights("joint"))
        episodes = self._load_episode_cache(initial.signal)
        task_level = TrainableNetwork(initial.task, self.device)
        max_queries = self.preset.stages["in-context"].batch_size

        def compute_loss(step: int, rng: Generator) -> Tensor:
            model = task_level.network
            return compute_query_loss(model, sample_task(model, episodes.sample_episode(rng), rng, max_queries))

        self.train_stage("in-context", task_level, compute_loss, _create_adamw_without_decay)
        return ChorusNetwork.from_levels(initial.signal, task_level.freeze())

    def _train_confidence(self, rng: Generator) -> ChorusNetwork:
        """Train only the confidence head."""
        initial = load_network(ChorusNetwork, self.ensure_weights("in-context"))
        frozen = initial.task
        assert isinstance(frozen, SymmetricTaskModel)
        episodes = self._load_episode_cache(initial.signal)
        task_level = TrainableNetwork(frozen, self.device)
        max_queries = self.preset.stages["confidence"].batch_size

        def compute_loss(step: int, rng: Generator) -> Tensor:
            return compute_confidence_loss(
                task_level.network, frozen, sample_task(frozen, episodes.sample_episode(rng), rng, max_queries), rng
            )

        self.train_stage("confidence", task_level, compute_loss, _create_adamw_without_decay)
        return ChorusNetwork.from_levels(initial.signal, task_level.freeze())
