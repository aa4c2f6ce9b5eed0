"""The complete ChorusTIC network, and its paper and compact configurations."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

from numpy.random import Generator

from tschorus._utils.arrays import Array
from tschorus.networks.base import Network, Weights
from tschorus.networks.chorustic.signal_encoder import SignalConfig, SignalEncoder
from tschorus.networks.chorustic.symmetric_task import SymmetricConfig, SymmetricTaskModel
from tschorus.networks.chorustic.task_model import TaskConfig, TaskModel


@dataclass(frozen=True)
class ChorusConfig(SignalConfig, TaskConfig, SymmetricConfig):
    def _extract_config(self, config_class: Any) -> Any:
        return config_class(**{field.name: getattr(self, field.name) for field in fields(config_class)})

    @property
    def signal(self) -> SignalConfig:
        return self._extract_config(SignalConfig)

    @property
    def task(self) -> Any:
        return self._extract_config(SymmetricConfig if self.symmetric_layers else TaskConfig)

    @property
    def task_class(self) -> type[TaskModel | SymmetricTaskModel]:
        return SymmetricTaskModel if self.symmetric_layers else TaskModel


PAPER_CONFIG = ChorusConfig()
COMPACT_CONFIG = ChorusConfig(
    width=160,
    filters=96,
    kernel_size=41,
    hidden_size=320,
    heads=5,
    dual_layers=1,
    readout_layers=3,
    readout_head_size=32,
    dropout=0,
    rectified=True,
    rotary_base=100,
    mean_token=True,
    per_slot_projections=True,
    symmetric_layers=10,
)


def _merge_with_prefixes(signal: Any, task: Any) -> dict[str, Any]:
    """Merge two mappings keyed by weight name, adding the prefixes "signal." and "task."."""
    levels = {"signal": signal, "task": task}
    return {f"{level}.{name}": value for level, mapping in levels.items() for name, value in mapping.items()}


@dataclass(frozen=True, eq=False, repr=False)
class ChorusNetwork(Network):
    """The weights of the signal and task levels under one configuration, as stored in a weights file."""

    bundled_weights_file = "chorustic.safetensors"

    config: ChorusConfig

    @classmethod
    def initialize_weights(cls, config: ChorusConfig, rng: Generator) -> Weights:
        signal = SignalEncoder.initialize_weights(config.signal, rng)
        return _merge_with_prefixes(signal, config.task_class.initialize_weights(config.task, rng))

    @classmethod
    def from_levels(cls, signal: SignalEncoder, task: TaskModel | SymmetricTaskModel) -> Self:
        return cls(
            ChorusConfig(**vars(signal.config), **vars(task.config)), _merge_with_prefixes(signal.weights, task.weights)
        )

    def get_hidden_weight_slices(self) -> dict[str, slice]:
        return _merge_with_prefixes(self.signal.get_hidden_weight_slices(), self.task.get_hidden_weight_slices())

    def _get_weights_with_prefix(self, prefix: str) -> dict[str, Array]:
        return {name.removeprefix(prefix): weight for name, weight in self.weights.items() if name.startswith(prefix)}

    @cached_property
    def signal(self) -> SignalEncoder:
        return SignalEncoder(self.config.signal, self._get_weights_with_prefix("signal."), self.training)

    @cached_property
    def task(self) -> TaskModel | SymmetricTaskModel:
        return self.config.task_class(self.config.task, self._get_weights_with_prefix("task."), self.training)
