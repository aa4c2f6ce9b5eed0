"""A pretraining run: named stages whose checkpoints and weights are stored in one directory."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.optim import Optimizer

from tschorus._utils.atomic_write import atomic_write
from tschorus.errors import InputError
from tschorus.networks.base import Network
from tschorus.networks.engine.runtime import resolve_device
from tschorus.networks.engine.torch_backend import use_reproducible_settings
from tschorus.networks.storage import save_network
from tschorus.training.loop import Schedule, create_adamw, init_distributed, seed_step, train_model

# Incremented when the checkpoint format changes, so that incompatible checkpoints are never resumed.
_CHECKPOINT_VERSION = 3

# Trains one stage's network, given the random generator for its initial weights.
Recipe = Callable[[Generator], Network]


@dataclass(frozen=True)
class Preset:
    network: Any  # the network's configuration
    stages: dict[str, Schedule]
    corpus_size: int = 0  # the number of series or episodes that are generated once and cached
    rule_share: float = 0  # the fraction of episodes in an episodic stage that follow ChorusTIC's rules


class PretrainingRun:
    PRESETS: ClassVar[dict[str, Preset]]

    def __init__(self, preset: Preset, output_directory: Path, seed: int = 0, device: str = "auto") -> None:
        self.preset = preset
        self.output_directory = output_directory
        self.seed = seed
        self.device = init_distributed(torch.device(resolve_device(device)))
        self._init_output_directory()

    def _init_output_directory(self) -> None:
        self.output_directory.mkdir(parents=True, exist_ok=True)
        settings_path = self.output_directory / "run.json"
        settings = json.dumps({"version": _CHECKPOINT_VERSION, "seed": self.seed, **asdict(self.preset)}, indent=2)
        if not settings_path.exists():
            with atomic_write(settings_path) as temporary_path:
                temporary_path.write_text(settings)
        elif settings_path.read_text() != settings:
            raise InputError(
                f"{self.output_directory} holds a run with another preset or seed, or of another release. "
                "Choose another --output."
            )

    @property
    def recipes(self) -> dict[str, Recipe]:
        """The function that trains each stage's network, by stage name."""
        raise NotImplementedError

    @property
    def last_stage(self) -> str:
        """The stage that produces the final weights."""
        return list(self.preset.stages)[-1]

    def train_stage(
        self,
        stage: str,
        model: nn.Module,
        compute_loss: Callable[[int, Generator], Tensor],
        create_optimizers: Callable[[nn.Module], list[Optimizer]] = create_adamw,
        schedule: Schedule | None = None,
    ) -> None:
        """Train `model` in place. `schedule` defaults to the preset's schedule for `stage`."""
        checkpoint = self.output_directory / f"{stage}.checkpoint"
        train_model(
            model, compute_loss, schedule or self.preset.stages[stage], checkpoint, self.seed, create_optimizers
        )

    def ensure_weights(self, stage: str | None = None) -> Path:
        """Return the path of a stage's weights, after training it and its prerequisites if they are incomplete."""
        stage = stage or self.last_stage
        if stage not in self.recipes:
            raise InputError(f"`stage={stage!r}` is not a stage of this preset. Choose from {', '.join(self.recipes)}.")
        path = self.output_directory / f"{stage}.safetensors"
        if not path.exists():
            with use_reproducible_settings(self.device):
                network = self.recipes[stage](seed_step(self.seed, f"{stage} initialisation", 0))
            save_network(network, path)
        return path
