"""Derived channels that are invariant to rotation or reflection of three-axis sensors, and detection of their axes.

ONNX export traces `Invariants`, so it must not branch on values or assign to part of an array.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from tschorus._utils.arrays import Array
from tschorus.data.columns import find_name, format_list
from tschorus.errors import InputError
from tschorus.features.channels import ABSENT, compute_channel_states

_ROTATION_COMPONENTS = "vertical", "forward", "sideways", "horizontal size", "size"
_MIRROR_COMPONENTS = "first axis", "second axis", "third axis", "vertical"
_NORM_EPSILON = 1e-9  # relative to a triple's maximum magnitude; a shorter vector has no direction

_INVARIANCE_KINDS = "rotation", "mirror"
# Attitude channels measure the device's orientation, so they cannot be made invariant.
_ATTITUDE_PATTERN = re.compile(
    r"(?<![a-z])(roll|pitch|yaw|azimuth|heading|q[wxyz0-3](?![a-z]))|quat|euler|orient|attitude"
)
# Name patterns of sensors that measure the direction of gravity, in order of preference.
_REFERENCE_PATTERNS = r"grav", r"^(?!.*(lin|user|free)).*(acc|(?<![a-z])a(?![a-z]))", r"acc"
_TRIPLES_HINT = "List the axes by name or index, as in `triples='ax,ay,az;gx,gy,gz'`."


def _dot(first: Array, second: Array) -> Array:
    """Return the dot products of vectors with shape `(cases, triples, 3, time)`."""
    return np.sum(first * second, axis=2, keepdims=True)


def _norm(vectors: Array) -> Array:
    return np.sqrt(_dot(vectors, vectors))


def _normalize(vectors: Array) -> Array:
    return vectors / (_norm(vectors) + _NORM_EPSILON)


def _cross(first: Array, second: Array) -> Array:
    def roll(vectors: Array, shift: int) -> Array:
        return np.take(vectors, (np.arange(3) + shift) % 3, axis=2)

    return roll(first, 1) * roll(second, 2) - roll(first, 2) * roll(second, 1)


def _canonicalize_signs(series: Array) -> Array:
    """Negate each series whose raw third moment, which depends on its mean and skewness, is negative."""
    return np.where(np.sum(series * series * series, axis=-1, keepdims=True) < 0, -series, series)


@dataclass(frozen=True)
class Invariants:
    """Projects each triple of axes onto a coordinate frame that is computed from the case.

    Vertical is the mean direction of the device's reference triple, which for an accelerometer is gravity. Forward
    is the horizontal direction of that triple's linear trend over the case.
    """

    rotation: bool
    mirror: bool
    triples: np.ndarray  # (triples, 3) channels
    references: np.ndarray  # for each triple, the index of the triple that defines its frame
    passthrough_channels: np.ndarray

    @property
    def _components(self) -> tuple[str, ...]:
        return _ROTATION_COMPONENTS if self.rotation else _MIRROR_COMPONENTS

    @property
    def n_channels(self) -> int:
        return len(self.triples) * len(self._components) + len(self.passthrough_channels)

    def get_channel_names(self, channels: Sequence[str]) -> list[str]:
        """Return the names of the derived channels, given those of the raw `channels`."""
        triples = [", ".join(channels[channel] for channel in triple) for triple in self.triples]
        derived = [f"({triple}) {component}" for triple in triples for component in self._components]
        return derived + [channels[channel] for channel in self.passthrough_channels]

    def _project_to_local_frame(self, vectors: Array) -> list[Array]:
        reference = np.take(vectors, self.references, axis=1)
        up = _normalize(np.mean(reference, axis=-1, keepdims=True))
        vertical = _dot(vectors, up)
        if not self.rotation:
            return [vectors, vertical]
        ramp = np.arange(vectors.shape[-1]) / vectors.shape[-1]
        drift = np.mean(reference * (ramp - ramp.mean()), axis=-1, keepdims=True)
        forward = _normalize(drift - up * _dot(drift, up))
        horizontal = vectors - up * vertical
        sideways = _cross(up, forward)
        return [vertical, _dot(horizontal, forward), _dot(horizontal, sideways), _norm(horizontal), _norm(vectors)]

    def __call__(self, series: Array, states: Array) -> tuple[Array, Array]:
        """Return the derived `(cases, channels, time)` series and states. `series` must have no gaps."""
        n_triples = len(self.triples)
        length = series.shape[-1]
        vectors = np.take(series, self.triples.ravel(), axis=1).reshape(-1, n_triples, 3, length)
        max_magnitude = np.max(np.abs(vectors), axis=(2, 3), keepdims=True)
        max_magnitude = np.where(max_magnitude > 0, max_magnitude, 1.0)  # normalized, so that squares cannot overflow
        components = np.concat(self._project_to_local_frame(vectors / max_magnitude), axis=2)
        # A reflection changes at most the sign of each component, for both polar and axial vectors.
        components = _canonicalize_signs(components) if self.mirror else components
        derived = (components * max_magnitude).reshape(-1, n_triples * len(self._components), length)

        axis_states = np.take(states, self.triples.ravel(), axis=1).reshape(-1, n_triples, 3)
        is_absent = np.all(axis_states == ABSENT, axis=2)
        is_absent = np.take(is_absent, np.arange(n_triples).repeat(len(self._components)), axis=1)
        derived_states = np.where(is_absent, ABSENT, compute_channel_states(derived))
        if not len(self.passthrough_channels):
            return derived, derived_states
        return (
            np.concat([derived, np.take(series, self.passthrough_channels, axis=1)], axis=1),
            np.concat([derived_states, np.take(states, self.passthrough_channels, axis=1)], axis=1),
        )


def _parse_invariance_kinds(invariant_to: Any) -> set[str]:
    requested = invariant_to.split(",") if isinstance(invariant_to, str) else invariant_to
    kinds = {str(kind).strip().lower() for kind in requested} if isinstance(requested, list | tuple | set) else set()
    if not kinds or not kinds <= set(_INVARIANCE_KINDS):
        raise InputError(
            f"`invariant_to={invariant_to!r}` is not supported. Choose 'rotation', 'mirror' or 'rotation,mirror'."
        )
    return kinds


def detect_triples(names: list[str]) -> list[list[int]]:
    """Return the indices of triples of `names` that differ only in one x, y or z, at any position."""
    triples: list[list[int]] = []
    for name in names:
        for letter in re.finditer("x", name):
            axes = [name[: letter.start()] + axis + name[letter.end() :] for axis in "xyz"]
            if all(axis in names for axis in axes) and not _ATTITUDE_PATTERN.search(name):
                triples.append([names.index(axis) for axis in axes])
    return triples


def _resolve_channel_index(channel: Any, names: Sequence[str] | None, n_channels: int) -> int:
    text = str(channel).strip()
    if names and not isinstance(channel, Integral) and (text in names or not text.isdecimal()):
        return names.index(find_name(text, names, "channel", "The data"))
    if not (text.isdecimal() and int(text) < n_channels):
        raise InputError(f"`triples` has the channel {channel!r}, but indices must be from 0 to {n_channels - 1}.")
    return int(text)


def _parse_triples(triples: Any, names: Sequence[str] | None, n_channels: int) -> list[list[int]]:
    rows = [triple.split(",") for triple in triples.split(";")] if isinstance(triples, str) else triples
    table = np.array(rows, dtype=object, ndmin=2)
    if table.ndim != 2 or table.shape[1] != 3:
        raise InputError(f"`triples={triples!r}` must have three channels per triple. {_TRIPLES_HINT}")
    indices = [[_resolve_channel_index(channel, names, n_channels) for channel in triple] for triple in table]
    if len(np.unique(indices)) < table.size:
        raise InputError(f"`triples={triples!r}` lists a channel twice.")
    return indices


def _get_sensor_name(axes: list[str]) -> str:
    """Return the common characters of a triple's names, with a space in place of the axis."""
    return "".join(letters[0] if len(set(letters)) == 1 else " " for letters in zip(*axes, strict=False))


def _find_reference_sensors(sensors: list[str]) -> list[int]:
    """Return, for each sensor, the index of the accelerometer with the most similar name: torso_acc for torso_gyro."""
    matches = (
        [index for index, name in enumerate(sensors) if re.search(pattern, name)] for pattern in _REFERENCE_PATTERNS
    )
    candidates = next(filter(None, matches), [0])
    words = [set(re.findall(r"[^\W\d_]+|\d+", name)) for name in sensors]

    def find_best_match(sensor: int) -> int:
        # On ties, assume that a device's columns follow those of its accelerometer.
        return max(
            candidates, key=lambda other: (len(words[sensor] & words[other]), other <= sensor, -abs(other - sensor))
        )

    return [find_best_match(sensor) for sensor in range(len(sensors))]


def build_invariants(
    invariant_to: Any, triples: Any, names: Sequence[str] | None, n_channels: int
) -> Invariants | None:
    """Validate the `invariant_to` and `triples` parameters of `Classifier`. Return None if they are unset."""
    if invariant_to is None:
        if triples is not None:
            raise InputError("`triples` needs `invariant_to`, which names the transformations to ignore.")
        return None
    kinds = _parse_invariance_kinds(invariant_to)
    lower_names = [name.casefold() for name in names] if names else [""] * n_channels
    triple_indices = detect_triples(lower_names) if triples is None else _parse_triples(triples, names, n_channels)
    if not triple_indices and not names and n_channels == 3:
        triple_indices = [[0, 1, 2]]
    if not triple_indices:
        problem = (
            f"no three of {format_list(names)} differ only in an x, y or z" if names else "the channels have no names"
        )
        raise InputError(f"`invariant_to` needs the three axes of each sensor, but {problem}. {_TRIPLES_HINT}")
    sensors = [_get_sensor_name([lower_names[channel] for channel in triple]) for triple in triple_indices]
    passthrough_channels = [
        channel
        for channel in np.setdiff1d(range(n_channels), triple_indices)
        if not _ATTITUDE_PATTERN.search(lower_names[channel])
    ]
    references = np.array(_find_reference_sensors(sensors))
    return Invariants(
        "rotation" in kinds,
        "mirror" in kinds,
        np.array(triple_indices),
        references,
        np.array(passthrough_channels, dtype=int),
    )
