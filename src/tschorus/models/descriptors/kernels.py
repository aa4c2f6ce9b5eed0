"""Laplace kernels between cases and training landmarks: one per kind of descriptor, and their sum."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from tschorus._utils.arrays import Array, compute_mean_std
from tschorus.data.cases import Cases
from tschorus.features.channels import ABSENT, find_failed_channels
from tschorus.features.descriptors import LINEAR_SCALE_KINDS
from tschorus.features.extraction import FeatureExtractor, Measurements
from tschorus.features.scaling import Standardizer
from tschorus.heads.kernels import (
    DEFAULT_AMPLITUDE,
    DEFAULT_DECAY,
    compute_laplace_gram,
    compute_laplace_kernel,
    compute_mean_squared_norm,
)
from tschorus.heads.targets import Targets
from tschorus.heads.weighting import compute_channel_gains, compute_feature_weights

# Each kernel's weight relative to the pyramid's pooled features, if their held-out errors are equal.
DEFAULT_KERNEL_WEIGHTS = {
    "level": 0.09,
    "outline": 0.09,
    "roughness": 0.06,
    "relative_roughness": 0.05,
    "spectrum": 0.09,
    "envelope": 0.08,
    "spectrogram": 0.1,
    "correlations": 0.15,
    "absolute_spectrum": 0.1,
    "intervals": 0.1,
    "covariance": 0.1,
    "cepstrum": 0.1,
    "spread": 0.1,
    "slope": 0.1,
}
# Descriptors are computed for up to this many channels without evidence that they are informative.
MAX_UNSCREENED_CHANNELS = 48
# The weakest columns are dropped up to this fraction of the variance, which removes most of an uninformative channel.
_MAX_DROPPED_VARIANCE = 0.01

# Maps a chunk's measurements and its normalized similarities to the landmarks to named arrays with one row per case.
type MeasurementCallback = Callable[[Measurements, Array], dict[str, Array]]


def mask_failed_channels(measurements: Measurements, kind: str, failed: Array, pairs: np.ndarray) -> Array:
    """Return the descriptors of one `kind`, with NaN where they depend on a `failed` channel."""
    if isinstance(failed, np.ndarray) and not failed.any():
        return measurements[kind]
    if kind == "correlations":
        failed = np.take(failed, pairs[:, 0], axis=1) | np.take(failed, pairs[:, 1], axis=1)
    return np.where(failed[..., None], np.nan, measurements[kind])


def fit_standardizer(kind: str, values: np.ndarray, roughness: np.ndarray) -> Standardizer:
    """Descriptors in the signal's unit get each channel's typical deviation, from `roughness`, as reference scale."""
    if kind not in LINEAR_SCALE_KINDS:
        return Standardizer.fit(values)
    log_stds = roughness[..., :1]
    is_varying = np.isfinite(log_stds).any(axis=0)
    return Standardizer.fit(values, reference_scale=np.exp(compute_mean_std(log_stds)[0]) * is_varying)


@dataclass(frozen=True)
class StandardizedDescriptors:
    """The training cases' descriptors of one kind, and their standardizer."""

    standardizer: Standardizer
    values: np.ndarray  # (cases, channels or pairs, columns)

    @classmethod
    def from_measurements(cls, measurements: Measurements, kind: str, pairs: np.ndarray) -> Self:
        values = mask_failed_channels(measurements, kind, measurements["states"] == ABSENT, pairs)
        standardizer = fit_standardizer(kind, values, measurements["roughness"])
        return cls(standardizer, standardizer(values))


@dataclass(frozen=True)
class DescriptorKernel:
    columns: np.ndarray  # the indices in use of the flattened (channels or pairs, columns)
    standardizer: Standardizer
    gain: np.ndarray
    landmarks: np.ndarray  # the training cases after `transform`
    amplitude: float = DEFAULT_AMPLITUDE
    decay: float = DEFAULT_DECAY

    @classmethod
    def fit(cls, training: StandardizedDescriptors, targets: Targets, channel_weights: np.ndarray | None) -> Self:
        """Without `channel_weights`, only the feature weights apply."""
        standardizer = training.standardizer
        scaled = training.values
        gain = np.sqrt(compute_feature_weights(scaled, targets), dtype=np.float32)
        energies = compute_mean_squared_norm(scaled * gain)
        gain *= compute_channel_gains(energies, energies if channel_weights is None else channel_weights)
        rows = (scaled * gain).reshape(len(scaled), -1)

        column_energies = np.einsum("nf,nf->f", rows, rows) / len(rows)
        order = np.argsort(column_energies, kind="stable")
        n_dropped = min(np.searchsorted(column_energies[order].cumsum(), _MAX_DROPPED_VARIANCE), len(order) - 1)
        columns = np.sort(order[n_dropped:])
        standardizer = replace(
            standardizer, mean=standardizer.mean.take(columns), scale=standardizer.scale.take(columns)
        )
        return cls(columns, standardizer, gain.take(columns), rows.take(columns, axis=1))

    def compute_landmark_gram(self) -> np.ndarray:
        return self.amplitude * compute_laplace_gram(self.landmarks.astype(np.float64), self.decay)

    @cached_property
    def _float64_landmarks(self) -> tuple[np.ndarray, np.ndarray]:
        """The landmarks and their squared norms. Float32 rounding would depend on the batch size."""
        landmarks = self.landmarks.astype(np.float64)
        return landmarks, np.vecdot(landmarks, landmarks)

    def select_columns(self, values: Array) -> Array:
        return np.take(values.reshape(-1, values.shape[1] * values.shape[2]), self.columns, axis=1)

    def transform(self, values: Array) -> Array:
        """Select, standardize and weight the columns of `(cases, channels or pairs, columns)` descriptors."""
        return self.standardizer(self.select_columns(values)) * self.gain

    def compute_similarities(self, rows: Array) -> Array:
        """Return the `(cases, landmarks)` similarities of float64 `rows` from `transform`."""
        similarities = compute_laplace_kernel(rows, *self._float64_landmarks, self.decay)
        similarities *= self.amplitude
        return similarities


@dataclass(frozen=True)
class DescriptorSpace:
    """The sum of the descriptor kernels, with the extractor of their inputs."""

    extractor: FeatureExtractor
    flat_channels: np.ndarray  # a mask of the extractor's channels that were constant in some training case
    kernels: dict[str, DescriptorKernel]

    @property
    def amplitude(self) -> float:
        """A case's similarity to itself."""
        return sum(kernel.amplitude for kernel in self.kernels.values())

    @property
    def descriptor_extractor(self) -> FeatureExtractor:
        return replace(self.extractor, pools=None)

    def find_failed_channels(self, measurements: Measurements) -> Array:
        return find_failed_channels(measurements["states"], self.flat_channels)

    def _mask_descriptors(self, measurements: Measurements) -> dict[str, Array]:
        failed = self.find_failed_channels(measurements)
        return {kind: mask_failed_channels(measurements, kind, failed, self.extractor.pairs) for kind in self.kernels}

    @cached_property
    def _joint_scaling(self) -> tuple[Standardizer, np.ndarray]:
        """One standardizer and one gain for the columns of all kernels, which saves most calls on small batches."""
        kernels = list(self.kernels.values())
        mean = np.concat([kernel.standardizer.mean for kernel in kernels])
        scale = np.concat([kernel.standardizer.scale for kernel in kernels])
        return replace(kernels[0].standardizer, mean=mean, scale=scale), np.concat([kernel.gain for kernel in kernels])

    def compute_similarities(self, measurements: Measurements) -> Array:
        """Return the `(cases, landmarks)` sum of the kernels."""
        descriptors = self._mask_descriptors(measurements)
        selected = [kernel.select_columns(descriptors[kind]) for kind, kernel in self.kernels.items()]
        standardizer, gain = self._joint_scaling
        rows = (standardizer(np.concat(selected, axis=1)) * gain).astype(np.float64)
        total = start = 0
        for kernel in self.kernels.values():
            total += kernel.compute_similarities(rows[:, start : start + len(kernel.columns)])
            start += len(kernel.columns)
        return total

    def compute_normalized_similarities(self, measurements: Measurements) -> Array:
        """Return `compute_similarities` scaled to [0, 1]."""
        return self.compute_similarities(measurements) / self.amplitude

    def apply_callback(self, cases: Cases, device: str, callback: MeasurementCallback) -> dict[str, Array]:
        """Return the outputs of `callback` for the descriptors of `cases`, without running the pyramid."""

        def process_chunk(measurements: Measurements) -> dict[str, Array]:
            return callback(measurements, self.compute_normalized_similarities(measurements))

        return self.descriptor_extractor.map(process_chunk, cases, device)

    def replace_landmarks(self, measurements: Measurements) -> DescriptorSpace:
        """Return a space with the same kernels, whose landmarks are the cases of `measurements`."""
        kernels = {
            kind: replace(self.kernels[kind], landmarks=self.kernels[kind].transform(values))
            for kind, values in self._mask_descriptors(measurements).items()
        }
        return DescriptorSpace(self.descriptor_extractor, self.flat_channels, kernels)
