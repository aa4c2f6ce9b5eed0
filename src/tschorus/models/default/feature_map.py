"""The inputs of the ridge head: pooled encoder features, descriptor kernels and extra feature blocks.

The map is fitted to a sample of the training cases, and each block is weighted by its held-out error.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy

from tschorus._utils.arrays import Array
from tschorus._utils.parallel import compute_gram_matrix
from tschorus.data.cases import Cases
from tschorus.data.windows import stack_if_equal_length
from tschorus.errors import InputError
from tschorus.features.channel_statistics import STATISTICS_KINDS
from tschorus.features.channels import ABSENT, FLAT, MAX_FULLY_PAIRED_CHANNELS, make_channel_pairs
from tschorus.features.descriptors import EXTENDED_KINDS, Descriptors
from tschorus.features.extraction import FeatureExtractor, MeasuredCases, Measurements
from tschorus.features.invariants import Invariants
from tschorus.features.pooling import PoolExtractor, select_stride
from tschorus.features.scaling import PoolScaler, Standardizer
from tschorus.heads.kernels import compute_mean_squared_norm
from tschorus.heads.targets import Targets
from tschorus.heads.weighting import KernelValidator, compute_channel_gains, compute_channel_weights
from tschorus.models.default.channel_selection import (
    MAX_ENCODED_CHANNELS,
    SCREENING_KINDS,
    select_channels_and_pairs,
    select_encoded_channels,
)
from tschorus.models.descriptors.familiarity import ReferenceSample
from tschorus.models.descriptors.kernels import (
    DEFAULT_KERNEL_WEIGHTS,
    DescriptorKernel,
    DescriptorSpace,
    StandardizedDescriptors,
)
from tschorus.networks.engine.runtime import parallel_map
from tschorus.networks.pyramid import Pyramid
from tschorus.persistence.records import Transformer

_DEFAULT_EXTRA_WEIGHT = 0.5
# Channels are more numerous than kernels, so they are validated on fewer cases.
_KERNEL_VALIDATION_CASES = 400
_CHANNEL_VALIDATION_CASES = 256
# A short series has too little information for many features, and they would dominate its run time.
_FEATURES_PER_STEP = 96
_MIN_FEATURES = 6144
# A univariate series of up to this many encoded steps is also encoded in reverse.
_MAX_BIDIRECTIONAL_LENGTH = 256
_STRIDE_SAMPLE_CASES = 32
# These kinds resolve little in a short series, and on many channels they take a third of the run time.
_LONG_SERIES_KINDS = "envelope", "spectrogram"
_MAX_SHORT_LENGTH = 128
_MIN_POOL_WEIGHT = 0.03
_MIN_KERNEL_WEIGHT = 0.005
_MIN_CHANNEL_WEIGHT = 0.04
_CASE_BATCH_SIZE = 32
_NO_INDICES = np.empty(0, dtype=int)


def _to_float64_series(cases: Cases) -> Any:
    return stack_if_equal_length([cases[index].astype(np.float64) for index in range(len(cases))])


def _apply_transformer(transformer: Any, cases: Cases) -> np.ndarray:
    features = transformer.transform(_to_float64_series(cases))
    features = np.asarray(features.toarray() if scipy.sparse.issparse(features) else features)
    if features.shape[:1] != (len(cases),) or not features.size or features.dtype.kind not in "biuf":
        raise InputError(
            f"{transformer!r} in `extra_features` returned {features.dtype} values of shape {features.shape} for "
            f"{len(cases)} case(s). It must return a row of numbers for each."
        )
    return features.reshape(len(cases), -1)


def fit_transformers(transformers: Any, cases: Cases, y: np.ndarray) -> list[Any]:
    """Return fitted clones of the `extra_features` parameter."""
    from sklearn.base import clone

    if transformers is None:
        return []
    if not isinstance(transformers, list | tuple) or not all(isinstance(item, Transformer) for item in transformers):
        raise InputError(f"`extra_features={transformers!r}` must be a list of scikit-learn transformers.")
    return [clone(transformer, safe=False).fit(_to_float64_series(cases), y) for transformer in transformers]


@dataclass(frozen=True)
class ExtraFeatureBlock:
    """The standardized output of a scikit-learn transformer."""

    transformer: Any
    n_features: int  # of the transformer's output
    columns: np.ndarray  # the indices of the features in use
    standardizer: Standardizer
    gain: float

    @classmethod
    def fit(cls, transformer: Any, cases: Cases, max_columns: int, rng: np.random.Generator) -> tuple[Self, np.ndarray]:
        """Return a block of random columns, and its features for `cases`, whose mean squared norm is 1."""
        rows = _apply_transformer(transformer, cases)
        columns = np.sort(rng.permutation(rows.shape[1])[:max_columns])
        values = rows[:, columns].astype(np.float64)
        standardizer = Standardizer.fit(values, reference_scale=0, precision=1e-6)  # float32 precision
        scaled = standardizer(values)
        gain = (float(compute_mean_squared_norm(scaled)) or 1) ** -0.5
        return cls(transformer, rows.shape[1], columns, standardizer, gain), gain * scaled

    def __call__(self, cases: Cases) -> np.ndarray:
        rows = _apply_transformer(self.transformer, cases)
        if rows.shape[1] != self.n_features:
            raise InputError(
                f"{self.transformer!r} in `extra_features` returned {rows.shape[1]} features per case, "
                f"but {self.n_features} in fit."
            )
        return (self.gain * self.standardizer(rows[:, self.columns])).astype(np.float32)


@dataclass(frozen=True)
class FeatureMap(DescriptorSpace):
    pool_scaler: PoolScaler | None  # None if the pooled features were dropped
    extras: tuple[ExtraFeatureBlock, ...]

    @property
    def n_pooled_features(self) -> int:
        return self.pool_scaler.mean.size if self.pool_scaler else 0

    def compute_pooled_features(self, measurements: Measurements) -> Array:
        """Return float32 `(cases, features)`."""
        if self.pool_scaler is None:
            return np.empty((len(measurements["states"]), 0), dtype=np.float32)
        failed = np.take(self.find_failed_channels(measurements), self.extractor.encoded_channels, axis=1)
        return self.pool_scaler(measurements["pools"], failed)

    def compute_extra_features(self, cases: Cases) -> np.ndarray:
        """Return float32 `(cases, features)`, with no columns if there are no extra blocks."""
        return np.hstack([np.empty((len(cases), 0), dtype=np.float32), *(block(cases) for block in self.extras)])


@dataclass(frozen=True)
class FeatureMapFit:
    """A feature map, and its outputs for the sample that it was fitted to."""

    feature_map: FeatureMap
    linear_features: np.ndarray  # the pooled features, then each extra block's
    sample: ReferenceSample
    kernel: np.ndarray  # the Gram matrix of the linear features, plus the similarities


@dataclass(frozen=True)
class _ValidatedKernel:
    kernel: DescriptorKernel
    similarities: np.ndarray
    error: float
    channel_scores: np.ndarray | None


def build_extractor(
    cases: Cases, pyramid: Pyramid, max_features: int, rng: np.random.Generator, invariants: Invariants | None = None
) -> FeatureExtractor:
    """Return an extractor for all channels, with a resolution that suits the median length of `cases`."""
    if isinstance(cases, MeasuredCases):
        return cases.extractor
    length = float(np.median(cases.lengths))
    n_channels = invariants.n_channels if invariants else cases.n_channels
    n_features = min(max_features, max(_MIN_FEATURES, int(_FEATURES_PER_STEP * length)))
    max_columns = max(1, n_features // min(n_channels, MAX_ENCODED_CHANNELS))
    channels = np.arange(n_channels)
    descriptors = Descriptors.from_length(length)
    extractor = FeatureExtractor(channels, descriptors, make_channel_pairs(n_channels), None, channels, invariants)
    sample = cases.select_rows(np.random.default_rng(0).permutation(len(cases))[:_STRIDE_SAMPLE_CASES])
    stride = select_stride((normalized for _, normalized in extractor.iterate_normalized(sample)), length)
    bidirectional = n_channels == 1 and length / stride <= _MAX_BIDIRECTIONAL_LENGTH
    pools = PoolExtractor.from_length(pyramid, length, stride, bidirectional, max_columns, rng)
    return replace(extractor, pools=pools)


def select_descriptor_kinds(extractor: FeatureExtractor, cases: Cases) -> FeatureExtractor:
    """Return a copy of `extractor` with more kinds of descriptor for few channels, and fewer for many short ones."""
    assert extractor.descriptors is not None
    kinds = extractor.descriptors.kinds
    if len(extractor.channels) <= MAX_FULLY_PAIRED_CHANNELS:
        kinds = tuple(
            dict.fromkeys([*kinds, *EXTENDED_KINDS, "covariance" if len(extractor.channels) > 1 else "slope"])
        )
    elif np.median(cases.lengths) <= _MAX_SHORT_LENGTH:
        kinds = tuple(kind for kind in kinds if kind not in _LONG_SERIES_KINDS)
    return replace(extractor, descriptors=replace(extractor.descriptors, kinds=kinds))


def _validate_kernels(
    measurements: Measurements,
    pairs: np.ndarray,
    targets: Targets,
    validator: KernelValidator,
    channel_validator: KernelValidator,
    n_channels: int,
) -> dict[str, _ValidatedKernel]:
    kinds = [kind for kind in DEFAULT_KERNEL_WEIGHTS if kind in measurements]

    def validate_kernel(kind: str) -> _ValidatedKernel:
        training = StandardizedDescriptors.from_measurements(measurements, kind, pairs)
        has_channels = kind != "correlations" and training.values.shape[1] > 1
        scores = weights = None
        if has_channels and kind in SCREENING_KINDS:
            scores = channel_validator.compute_channel_scores(training.values)
            scores = channel_validator.subtract_chance_level(scores, n_channels * len(kinds))
            weights = compute_channel_weights(scores)
        kernel = DescriptorKernel.fit(training, targets, weights)
        similarities = kernel.compute_landmark_gram()
        error = validator.compute_blended_error(similarities)
        if has_channels and scores is None:
            # Validating each channel is slow, so the kernel's score is divided as its feature weights are.
            _, channel_count, column_count = training.values.shape
            energies = np.bincount(kernel.columns // column_count, np.square(kernel.landmarks).sum(0), channel_count)
            score = validator.subtract_chance_level(np.array(1 - error), len(kinds))
            scores = score * energies / (energies.max() or 1)
        return _ValidatedKernel(kernel, similarities, error, scores)

    return dict(zip(kinds, parallel_map(validate_kernel, kinds, "cpu"), strict=True))


def _fit_pooled_features(
    sample: Cases, extractor: FeatureExtractor, absent: np.ndarray, weights: np.ndarray, device: str
) -> tuple[PoolScaler, np.ndarray]:
    """Return the scaler for the encoded channels, and the sample's scaled features."""
    assert extractor.pools is not None
    pools = replace(extractor, descriptors=None, pairs=_NO_INDICES).measure(sample, device)["pools"]
    scaler = PoolScaler.fit(extractor.pools, pools, absent)
    energies = compute_mean_squared_norm(
        scaler.saturate(pools[:_CASE_BATCH_SIZE]) * ~absent[:_CASE_BATCH_SIZE, :, None]
    )
    scaler = scaler.scale_channels(compute_channel_gains(energies, weights))

    # The features overwrite the pools, which halves the memory.
    features = pools.reshape(len(pools), -1)

    def scale_batch(start: int) -> None:
        batch = slice(start, start + _CASE_BATCH_SIZE)
        features[batch] = scaler(pools[batch], absent[batch])

    list(parallel_map(scale_batch, range(0, len(pools), _CASE_BATCH_SIZE), "cpu"))
    return scaler, features


def _compute_channel_importances(candidates: dict[str, _ValidatedKernel]) -> np.ndarray:
    """Return each channel's scores, summed over the kinds of descriptor."""
    scores = [candidate.channel_scores for candidate in candidates.values() if candidate.channel_scores is not None]
    return np.sum(scores, axis=0) + _MIN_CHANNEL_WEIGHT if scores else np.ones(1)


def _compute_kernel_weights(
    candidates: dict[str, _ValidatedKernel], validator: KernelValidator, pooled_error: float
) -> dict[str, float]:
    return {
        kind: validator.compute_kernel_weight(DEFAULT_KERNEL_WEIGHTS[kind], candidate.error, pooled_error)
        for kind, candidate in candidates.items()
    }


def _fit_extra_blocks(
    transformers: list[Any],
    sample: Cases,
    n_columns: int,
    validator: KernelValidator,
    pooled_error: float,
    rng: np.random.Generator,
) -> Iterator[tuple[ExtraFeatureBlock, np.ndarray, float]]:
    """Yield each transformer's block, features and weight. The blocks have `n_columns` columns in total."""
    for transformer in transformers:
        block, rows = ExtraFeatureBlock.fit(transformer, sample, max(1, n_columns // len(transformers)), rng)
        error = validator.compute_blended_error(compute_gram_matrix(rows))
        yield block, rows, validator.compute_kernel_weight(_DEFAULT_EXTRA_WEIGHT, error, pooled_error)


def _drop_unused_descriptors(extractor: FeatureExtractor, used: Container[str]) -> FeatureExtractor:
    assert extractor.descriptors is not None
    kinds = tuple(kind for kind in extractor.descriptors.kinds if kind in used or kind in STATISTICS_KINDS)
    pairs = extractor.pairs if "correlations" in used else extractor.pairs[:0]
    return replace(extractor, descriptors=replace(extractor.descriptors, kinds=kinds), pairs=pairs)


def fit_feature_map(
    sample: Cases,
    targets: Targets,
    full_extractor: FeatureExtractor,
    transformers: list[Any],
    device: str,
    rng: np.random.Generator,
) -> FeatureMapFit:
    """`sample` must be in stratified random order, because validation uses its first cases."""
    validator = KernelValidator(targets.select_rows(slice(_KERNEL_VALIDATION_CASES)))
    channel_validator = KernelValidator(targets.select_rows(slice(_CHANNEL_VALIDATION_CASES)))

    # 1. Fit one kernel per kind of descriptor, each with separate channel weights. Descriptors are cheap to compute.
    extractor = select_channels_and_pairs(sample, targets, full_extractor, channel_validator)
    measurements = replace(extractor, pools=None).measure(sample, device)
    candidates = _validate_kernels(
        measurements, extractor.pairs, targets, validator, channel_validator, len(full_extractor.channels)
    )

    # 2. Run the pyramid on the most important channels.
    importances = _compute_channel_importances(candidates)
    encoded = select_encoded_channels(importances, measurements["states"])
    extractor = replace(extractor, encoded_channels=encoded)
    absent = measurements["states"][:, encoded] == ABSENT
    pool_scaler, linear_features = _fit_pooled_features(sample, extractor, absent, importances[encoded], device)
    gram = compute_gram_matrix(linear_features)

    # 3. Weight each other block by its held-out error, relative to that of the pooled features.
    pooled_error = validator.compute_blended_error(gram)
    kernel_weights = _compute_kernel_weights(candidates, validator, pooled_error)
    extras = list(_fit_extra_blocks(transformers, sample, linear_features.shape[1], validator, pooled_error, rng))

    # 4. Normalize the weights to a sum of 1, so that the penalty has the same scale on any data.
    total_weight = 1 + sum(kernel_weights.values()) + sum(weight for _, _, weight in extras)
    pool_scaler = replace(pool_scaler, squared_norm=1 / total_weight)
    linear_features *= total_weight**-0.5
    gram /= total_weight

    # 5. Drop blocks of negligible weight, so that prediction does not compute them.
    if 1 / total_weight < _MIN_POOL_WEIGHT:
        extractor = replace(extractor, pools=None)
        linear_features = linear_features[:, :0]
        gram = np.zeros_like(gram)
    min_weight = min(_MIN_KERNEL_WEIGHT * total_weight, max(kernel_weights.values()))
    selected = {kind: candidate for kind, candidate in candidates.items() if kernel_weights[kind] >= min_weight}
    extractor = _drop_unused_descriptors(extractor, selected)
    kernels = {}
    similarities = np.zeros(gram.shape)
    for kind, candidate in selected.items():
        kernels[kind] = replace(
            candidate.kernel, amplitude=candidate.kernel.amplitude * kernel_weights[kind] / total_weight
        )
        similarities += kernel_weights[kind] / total_weight * candidate.similarities
    blocks = []
    for block, rows, weight in extras:
        gain = (weight / total_weight) ** 0.5
        blocks.append(replace(block, gain=block.gain * gain))
        linear_features = np.hstack([linear_features, gain * rows])
        gram += compute_gram_matrix(gain * rows)

    flat_channels = (measurements["states"] == FLAT).any(axis=0)
    feature_map = FeatureMap(extractor, flat_channels, kernels, pool_scaler if extractor.pools else None, tuple(blocks))
    reference_sample = ReferenceSample(feature_map, measurements, similarities, targets.cv_groups)
    return FeatureMapFit(feature_map, linear_features, reference_sample, gram + similarities)
