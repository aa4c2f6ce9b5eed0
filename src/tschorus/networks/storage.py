"""Saves and loads network weights as safetensors files, with the configuration in the header."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, get_type_hints

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from tschorus._utils.atomic_write import atomic_write
from tschorus.errors import InputError
from tschorus.networks.base import Network

# Config fields that weights files store under another name. The stored names never change.
_STORED_FIELD_NAMES = {
    "difference_epsilon": "least_difference",
    "firing_threshold": "firing_level",
    "hidden_size": "hidden",
    "kernel_size": "taps",
    "max_features": "most_features",
    "max_train_length": "reach",
    "min_std": "least_deviation",
    "n_inducing_points": "inducing",
    "patch_size": "patch",
    "per_slot_projections": "own_projections",
    "rounding_std": "rounding_deviation",
}
_FIELD_NAMES = {stored_name: name for name, stored_name in _STORED_FIELD_NAMES.items()}


def migrate_version_1_pyramid_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stored fields for a format 1 config, which has one width for all levels and omits constants."""
    return {
        "widths": (config["width"],) * config["levels"],
        "detectors": (config["detectors"],) * config["levels"],
        "blocks_per_level": 2,
        "segments": 4,
        "firing_level": 0.2,
        "pool_offset": 0.01,
        "least_difference": 1e-4,
    }


def save_network(network: Network, path: str | os.PathLike[str]) -> None:
    weights = {name: np.ascontiguousarray(weight) for name, weight in network.weights.items()}
    config = {_STORED_FIELD_NAMES.get(name, name): value for name, value in asdict(network.config).items()}
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(save(weights, metadata={"config": json.dumps(config)}))


def _read_network[AnyNetwork: Network](network_class: type[AnyNetwork], path: str | os.PathLike[str]) -> AnyNetwork:
    with safe_open(path, "numpy") as file:
        stored = json.loads(file.metadata()["config"])
        names = file.keys()
        weights = {name: file.get_tensor(name) for name in names}
    if "levels" in stored:
        stored = migrate_version_1_pyramid_config(stored)
    config_fields = {
        _FIELD_NAMES.get(name, name): tuple(value) if isinstance(value, list) else value
        for name, value in stored.items()
    }
    return network_class(get_type_hints(network_class)["config"](**config_fields), weights)


def load_network[AnyNetwork: Network](
    network_class: type[AnyNetwork], path: str | os.PathLike[str] | None = None
) -> AnyNetwork:
    """Load and validate the network in `path`. If `path` is None, return the cached bundled network."""
    if path is None:
        return _load_bundled_network(network_class)  # type: ignore[arg-type]
    problem = f"{path} does not hold this model's weights from `tschorus pretrain`"
    try:
        network = _read_network(network_class, Path(path).expanduser())
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{problem}: {error}") from error
    for name, expected in network_class.initialize_weights(network.config, np.random.default_rng(0)).items():
        if np.shape(network.weights.get(name, ())) != expected.shape:
            raise InputError(f"{problem}: {name} must be present with shape {expected.shape}.")
    return network


def get_bundled_weights_path(network_class: type[Network]) -> Path:
    return Path(__file__).parent / "weights" / network_class.bundled_weights_file


@cache
def _load_bundled_network(network_class: type[Network]) -> Any:
    return _read_network(network_class, get_bundled_weights_path(network_class))
