"""Compresses the default model's descriptor kernels until the exported C fits a flash budget.

The encoder is dropped. Each kernel keeps the columns that best represent all its columns, and a subset of the training
cases as landmarks, in 4 or 8 bits according to the held-out error. The ridge head is then fitted on all cases to the
quantized kernels, so that Python and the device evaluate the same function.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import scipy

from tschorus.data.cases import Cases
from tschorus.errors import InputError
from tschorus.features.channel_statistics import STATISTICS_KINDS
from tschorus.features.channels import MAX_FULLY_PAIRED_CHANNELS
from tschorus.features.descriptors import EXTENDED_KINDS, Descriptors
from tschorus.heads.kernels import DEFAULT_AMPLITUDE
from tschorus.heads.quantization import quantize_to_integers, quantize_to_palette, round_to_float32
from tschorus.heads.ridge import RidgeSolution, solve_streamed, solve_with_best_penalty
from tschorus.heads.targets import Targets
from tschorus.models.compact.extraction import FixedLengthExtractor, make_channelwise
from tschorus.models.default.feature_map import FeatureMap, FeatureMapFit, build_extractor, fit_feature_map
from tschorus.models.default.ridge_model import MAX_LANDMARKS, RidgeModel
from tschorus.models.descriptors.familiarity import FamiliarityMonitor, ReferenceSample
from tschorus.models.descriptors.kernels import DescriptorKernel
from tschorus.networks.engine.c_backend.program import compile_program
from tschorus.networks.engine.tracer import Symbol
from tschorus.networks.pyramid import Pyramid

_SIZE_UNITS = {"": 1, "b": 1, "kb": 1000, "kib": 1024, "mb": 1000**2, "mib": 1024**2}
# Flash for what export adds to the scores: calibration or intervals, and the window and stream functions.
_OUTPUT_BYTES = 2300
_BYTES_PER_OUTPUT = 28
# Approximate flash costs, which only guide the plan. The size of each result is taken from its compiled program.
_BASE_BYTES = 10_500
_KIND_BYTES = {
    "spectrum": 2500,
    "envelope": 2000,
    "spectrogram": 4000,
    "correlations": 1700,
    "outline": 1100,
    "intervals": 1500,
    "spread": 1200,
    "cepstrum": 10_000,
}
_KERNEL_BYTES = 800
_COLUMN_BYTES = 18
_MAX_KIND_FRACTION = 0.35  # of the budget beyond _BASE_BYTES
_BYTES_PER_CHANNEL = 2500
_MIN_COLUMNS = 8
_LANDMARK_BIT_COUNTS = 8, 4
_SUFFICIENT_COLUMNS = 300  # if this many fit at the first bit count, the second is not tried
_MIN_LANDMARKS = 16
_LANDMARKS_AT_10_KB = 100
_MAX_CANDIDATE_COLUMNS = 384
# The pooled features only serve as the reference for the kernels' weights.
_POOLED_FEATURES = 2048
# Frames of these lengths would need a stored Fourier matrix of 4 or 17 kB.
_FRAME_LENGTH_SUBSTITUTES = {32: 16, 64: 128}


def parse_model_size(size: object) -> int:
    """Return the bytes of a `max_model_size` such as 32000, "32kB" or "32 KiB"."""
    if isinstance(size, Integral) and not isinstance(size, bool) and int(size) > 0:
        return int(size)
    match = re.fullmatch(r"\s*(\d{1,12}(?:\.\d+)?)\s*([a-z]*)\s*", size.lower()) if isinstance(size, str) else None
    if not match or match[2] not in _SIZE_UNITS:
        raise InputError(f"`max_model_size={size!r}` must be a number of bytes, or a size such as 32kB, 32KiB or 1MB.")
    return round(float(match[1]) * _SIZE_UNITS[match[2]])


@dataclass(frozen=True)
class _Plan:
    kinds: tuple[str, ...]
    channel_count: int
    column_count: int
    landmark_count: int
    landmark_bits: int = 4


def _get_column_rows(fit: FeatureMapFit, kind: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the channel or pair of each column of a kernel, and the column's index within it."""
    return np.divmod(fit.feature_map.kernels[kind].columns, fit.sample.measurements[kind].shape[2])


def _get_column_channels(fit: FeatureMapFit, kind: str) -> np.ndarray:
    rows = _get_column_rows(fit, kind)[0]
    return fit.feature_map.extractor.pairs[rows] if kind == "correlations" else rows[:, None]


def _compute_energies(kernel: DescriptorKernel) -> np.ndarray:
    return np.square(kernel.landmarks).mean(axis=0)


class _ColumnSelector:
    """Greedy facility location: each new column best represents those with which it is correlated."""

    def __init__(self, kernel: DescriptorKernel, is_allowed: np.ndarray) -> None:
        energies = _compute_energies(kernel) * is_allowed
        self._candidates = np.argsort(-energies, kind="stable")[: min(_MAX_CANDIDATE_COLUMNS, is_allowed.sum())]
        self._energies = energies[self._candidates]
        normalized = kernel.landmarks[:, self._candidates] / np.sqrt(len(kernel.landmarks) * self._energies + 1e-20)
        self._affinities = np.square(normalized.T @ normalized)
        self._coverage = np.zeros_like(self._energies)
        self._amplitude = kernel.amplitude
        self.selected: list[int] = []
        self._gains = (self._energies @ self._affinities).astype(np.float64)

    def get_best_gain(self) -> float:
        return self._amplitude * float(self._gains.max(initial=-np.inf))

    def select_best(self) -> None:
        self.selected.append(best := int(self._gains.argmax()))
        improved = np.flatnonzero(self._affinities[best] > self._coverage)
        old, new = self._coverage[improved, None], self._affinities[best, improved, None]
        self._gains -= self._energies[improved] @ (np.clip(self._affinities[improved], old, new) - old)
        self._gains[best] = -np.inf
        self._coverage[improved] = new[:, 0]

    def compute_selection(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the sorted columns, and factors that give each the energy of the columns that it represents."""
        selected = np.array(self.selected)[np.argsort(self._candidates[self.selected])]
        nearest = self._affinities[selected].argmax(axis=0)
        energies = np.bincount(nearest, self._energies * self._coverage, len(selected))
        factors = np.sqrt(energies / (energies.sum() or 1) / np.maximum(self._energies[selected], 1e-12))
        return self._candidates[selected], factors.astype(np.float32)


def _select_columns(fit: FeatureMapFit, plan: _Plan) -> FeatureMap:
    """Return a feature map of the planned size, whose landmarks are still the whole unquantized sample."""
    source = fit.feature_map
    importances = np.zeros(len(source.extractor.channels))
    for kind in plan.kinds:
        kernel = source.kernels[kind]
        np.add.at(importances, _get_column_channels(fit, kind), kernel.amplitude * _compute_energies(kernel)[:, None])
    channels = np.sort(np.argsort(-importances, kind="stable")[: plan.channel_count])
    selectors = {
        kind: _ColumnSelector(source.kernels[kind], np.isin(_get_column_channels(fit, kind), channels).all(axis=1))
        for kind in plan.kinds
    }
    for _ in range(plan.column_count):
        best = max(selectors.values(), key=_ColumnSelector.get_best_gain)
        if not np.isfinite(best.get_best_gain()):
            break
        best.select_best()

    kernels = {}
    pairs = source.extractor.pairs[:0]
    selectors = {kind: selector for kind, selector in selectors.items() if selector.selected}
    total_amplitude = sum(source.kernels[kind].amplitude for kind in selectors)
    for kind, selector in selectors.items():
        kernel = source.kernels[kind]
        kept, factors = selector.compute_selection()
        rows, columns = (indices[kept] for indices in _get_column_rows(fit, kind))
        if kind == "correlations":
            used_pairs, rows = np.unique(rows, return_inverse=True)
            pairs = np.searchsorted(channels, source.extractor.pairs[used_pairs])
        else:
            rows = np.searchsorted(channels, rows)
        standardizer = kernel.standardizer
        kernels[kind] = replace(
            kernel,
            columns=rows * fit.sample.measurements[kind].shape[2] + columns,
            standardizer=replace(
                standardizer, mean=round_to_float32(standardizer.mean[kept]), scale=standardizer.scale[kept]
            ),
            gain=kernel.gain[kept] * factors,
            landmarks=kernel.landmarks[:, kept] * factors,
            amplitude=DEFAULT_AMPLITUDE * kernel.amplitude / total_amplitude,
        )
    descriptors = source.extractor.descriptors
    assert descriptors is not None
    kinds = tuple(kind for kind in descriptors.kinds if kind in kernels or kind in STATISTICS_KINDS)
    extractor = replace(
        source.extractor,
        channels=source.extractor.channels[channels],
        descriptors=replace(descriptors, kinds=kinds),
        pairs=pairs,
        pools=None,
        encoded_channels=channels[:0],
    )
    return FeatureMap(extractor, source.flat_channels[channels], kernels, None, ())


def _keep_landmarks(feature_map: FeatureMap, count: int, bit_count: int) -> tuple[FeatureMap, np.ndarray]:
    """Return the map with its first `count` landmarks quantized, and the whole sample's similarities to them."""
    quantize = quantize_to_palette if bit_count == 4 else partial(quantize_to_integers, bit_count=bit_count)
    kernels = {
        kind: replace(kernel, landmarks=quantize(kernel.landmarks[:count]))
        for kind, kernel in feature_map.kernels.items()
    }
    rows = [kernel.landmarks.astype(np.float64) for kernel in feature_map.kernels.values()]
    similarities = np.sum([k.compute_similarities(row) for k, row in zip(kernels.values(), rows, strict=True)], axis=0)
    return replace(feature_map, kernels=kernels), similarities


def _build_sample(fit: FeatureMapFit, feature_map: FeatureMap, similarities: np.ndarray) -> ReferenceSample:
    count = similarities.shape[1]
    channels = np.isin(fit.feature_map.extractor.channels, feature_map.extractor.channels)
    measurements = {kind: fit.sample.measurements[kind][:count, channels] for kind in (*STATISTICS_KINDS, "states")}
    cv_groups = fit.sample.cv_groups[:count]
    return ReferenceSample(feature_map, measurements, similarities[:count], cv_groups, is_quantized=True)


def _estimate_flash(sample: ReferenceSample, cases: Cases, output_count: int) -> int:
    """Compile the model with placeholder coefficients, which take as much flash as fitted ones."""
    assert isinstance(sample.space, FeatureMap)
    coefficients = np.random.default_rng(0).normal(size=(len(sample.similarities) + 1, output_count))
    model = RidgeModel(
        sample.space, np.empty((0, output_count)), quantize_to_integers(coefficients[1:]), coefficients[0]
    )
    monitor = FamiliarityMonitor.fit(sample, np.ones(1))
    length = int(cases.lengths.max())
    window: Any = Symbol.create_input(np.float64, (1, cases.n_channels, length))
    traced_cases = Cases(window, np.array([length]), cases.n_channels)
    outputs = make_channelwise(model).compute_outputs(traced_cases, "cpu", monitor)
    outputs["familiarity"] = monitor.familiarity.compute_p_values(outputs.pop("novelty_scores"))
    return compile_program(window, outputs).flash_bytes + _OUTPUT_BYTES + _BYTES_PER_OUTPUT * output_count


def _count_columns(feature_map: FeatureMap) -> int:
    return sum(len(kernel.columns) for kernel in feature_map.kernels.values())


def _get_landmark_bytes(channel_count: int, output_count: int, kernel_count: int, column_bits: int) -> float:
    """Return the flash of one landmark: its columns, coefficients, norms, channel statistics and novelty score."""
    return column_bits / 8 + 2 * output_count + 4 * kernel_count + 2 * (channel_count + 1) + 6


def _estimate_kind_bytes(kinds: list[str]) -> int:
    shared = {"spectrum" if kind == "absolute_spectrum" else kind for kind in kinds}
    return _KERNEL_BYTES * len(kinds) + sum(_KIND_BYTES.get(kind, 0) for kind in shared)


def _get_column_bytes(landmark_count: int, bit_count: int) -> float:
    return _COLUMN_BYTES + landmark_count * bit_count / 8


def _compute_whitening(feature_map: FeatureMap) -> np.ndarray:
    """Return the matrix that maps similarities to the landmarks to Nyström features."""
    gram = np.sum([kernel.compute_landmark_gram() for kernel in feature_map.kernels.values()], axis=0)
    return scipy.linalg.lapack.dtrtri(scipy.linalg.cholesky(gram + 1e-3 * np.eye(len(gram))))[0]


def _compute_held_out_error(fit: FeatureMapFit, plan: _Plan, targets: Targets) -> float:
    """Return the sum of the squared held-out errors of `plan` on the sample, whose targets are `targets`."""
    columns = _select_columns(fit, plan)
    if not columns.kernels:
        return math.inf
    feature_map, similarities = _keep_landmarks(columns, plan.landmark_count, plan.landmark_bits)
    features = (similarities - similarities.mean(axis=0)) @ _compute_whitening(feature_map)
    solution = solve_with_best_penalty(features @ features.T, targets)
    return float(np.square(solution.held_out_scores - solution.held_out_targets.values).sum())


def _iterate_plans(fit: FeatureMapFit, budget: int, targets: Targets) -> Iterator[_Plan]:
    """Yield plans of decreasing size. The last one does not depend on `budget`."""
    output_count = targets.values.shape[1]
    kernels = fit.feature_map.kernels
    min_landmarks = min(len(fit.kernel), max(_MIN_LANDMARKS, 2 * output_count))
    channel_count = min(len(fit.feature_map.extractor.channels), max(3, budget // _BYTES_PER_CHANNEL))
    available = float(budget - _BASE_BYTES)
    while available > _KERNEL_BYTES:
        kinds: list[str] = []
        while added_bytes := {
            kind: size - _estimate_kind_bytes(kinds)
            for kind in kernels
            if kind not in kinds
            and (size := _estimate_kind_bytes([*kinds, kind])) <= available * (_MAX_KIND_FRACTION if kinds else 0.8)
        }:
            kinds.append(max(added_bytes, key=lambda kind: kernels[kind].amplitude / math.sqrt(added_bytes[kind])))
        if kinds:
            remaining = available - _estimate_kind_bytes(kinds)
            count = int(np.clip(_LANDMARKS_AT_10_KB * math.sqrt(remaining / 10_000), min_landmarks, len(fit.kernel)))
            remaining -= count * _get_landmark_bytes(channel_count, output_count, len(kinds), 0)
            # Four bits allow more columns, but merge classes that differ by a small fraction of a column's range.
            plans = [
                _Plan(tuple(kinds), channel_count, max(_MIN_COLUMNS, column_count), count, bit_count)
                for bit_count in _LANDMARK_BIT_COUNTS
                for column_count in [int(remaining / _get_column_bytes(count, bit_count))]
            ]
            if plans[0].column_count >= _SUFFICIENT_COLUMNS:
                yield plans[0]
            else:
                yield min(plans, key=lambda plan: _compute_held_out_error(fit, plan, targets))
        available *= 0.7
    cheapest = min(kernels, key=lambda kind: (_estimate_kind_bytes([kind]), -kernels[kind].amplitude))
    yield _Plan((cheapest,), 3, _MIN_COLUMNS, min_landmarks)


def _compress(
    fit: FeatureMapFit, cases: Cases, targets: Targets, budget: int
) -> tuple[FeatureMap, np.ndarray, ReferenceSample]:
    """Return the first planned map that fits `budget`, the sample's similarities, and the reference sample."""
    output_count = targets.values.shape[1]
    min_count = min(len(fit.kernel), max(_MIN_LANDMARKS, 2 * output_count))

    def build(columns: FeatureMap, count: int, bit_count: int) -> tuple[int, Any]:
        feature_map, similarities = _keep_landmarks(columns, count, bit_count)
        sample = _build_sample(fit, feature_map, similarities)
        return _estimate_flash(sample, cases, output_count), (feature_map, similarities, sample)

    size = 0
    for plan in _iterate_plans(fit, budget, targets):
        # The first compilation corrects the number of columns, and later ones the number of landmarks.
        count, bit_count = plan.landmark_count, plan.landmark_bits
        columns = _select_columns(fit, plan)
        if not columns.kernels:  # no correlated pair is among the planned channels
            continue
        size, result = build(columns, count, bit_count)
        column_count = _count_columns(columns) + int((budget - size) // _get_column_bytes(count, bit_count))
        if plan.column_count > _MIN_COLUMNS:
            if column_count < _MIN_COLUMNS:
                continue
            columns = _select_columns(fit, replace(plan, column_count=column_count))
            size, result = build(columns, count, bit_count)
        landmark_bytes = _get_landmark_bytes(
            len(columns.extractor.channels), output_count, len(columns.kernels), _count_columns(columns) * bit_count
        )
        may_grow = True
        while size > budget or may_grow:
            new_count = int(np.clip(count + (budget - size) // landmark_bytes, min_count, len(fit.kernel)))
            if new_count == count:
                break
            count, may_grow = new_count, False
            size, result = build(columns, count, bit_count)
        if size <= budget:
            return result
    raise InputError(
        f"The model cannot fit in {budget:,} bytes. The smallest budget that these data allow is "
        f"`max_model_size='{math.ceil(size / 100) / 10:g}kB'`."
    )


def _fit_full_kernels(cases: Cases, targets: Targets, pyramid: Pyramid, length: int, device: str) -> FeatureMapFit:
    rng = np.random.default_rng(0)
    full = build_extractor(cases, pyramid, _POOLED_FEATURES, rng)
    descriptors = Descriptors.from_length(float(np.median(cases.lengths)))
    frame_length = _FRAME_LENGTH_SUBSTITUTES.get(descriptors.frame_length, descriptors.frame_length)
    frame_edges = Descriptors.from_length(16 * frame_length).frame_edges
    descriptors = replace(descriptors, frame_length=frame_length, frame_edges=frame_edges)
    if len(full.channels) <= MAX_FULLY_PAIRED_CHANNELS:
        descriptors = replace(descriptors, kinds=(*descriptors.kinds, *EXTENDED_KINDS, "intervals"))
    extractor = FixedLengthExtractor(full.channels, descriptors, full.pairs, full.pools, full.channels, None, length)
    return fit_feature_map(cases, targets, extractor, [], device, rng)


def _fit_head(
    feature_map: FeatureMap, similarities: np.ndarray, cases: Cases, targets: Targets, rng: np.random.Generator
) -> tuple[RidgeModel, RidgeSolution, RidgeSolution]:
    """Return the model and the solutions on all `cases` and on the first ones, whose `similarities` are given."""
    whitening = _compute_whitening(feature_map)
    mean = similarities.mean(axis=0)
    features = (similarities - mean) @ whitening
    solution = sample_solution = solve_with_best_penalty(
        features @ features.T, targets.select_rows(slice(len(features)))
    )
    coefficients = features.T @ solution.coefficients

    def compute_features(rows: np.ndarray) -> np.ndarray:
        outputs = feature_map.apply_callback(cases.select_rows(rows), "cpu", lambda _, values: {"values": values})
        return (outputs["values"] * feature_map.amplitude - mean) @ whitening

    if len(cases) > len(features):
        solution = solve_streamed(compute_features, targets, solution.penalty, rng)
        coefficients = solution.coefficients
    coefficients = quantize_to_integers(whitening @ coefficients)
    intercepts = solution.intercepts - mean @ coefficients
    model = RidgeModel(feature_map, np.empty((0, len(intercepts)), dtype=np.float32), coefficients, intercepts)
    return model, solution, sample_solution


def fit_compact_model(
    cases: Cases, targets: Targets, pyramid: Pyramid, budget: int, device: str, rng: np.random.Generator
) -> tuple[RidgeModel, RidgeSolution, ReferenceSample]:
    """Return what `fit_ridge_model` does, for a model whose exported C takes at most `budget` bytes of flash."""
    order = targets.sample_stratified_order(rng)
    cases, targets = cases.select_rows(order), targets.select_rows(order)
    rows = np.arange(min(len(cases), MAX_LANDMARKS))
    length = int(cases.lengths.max())
    sample_targets = targets.select_rows(rows)
    fit = _fit_full_kernels(cases.select_rows(rows), sample_targets, pyramid, length, device)
    feature_map, similarities, sample = _compress(fit, cases, sample_targets, budget)
    model, solution, sample_solution = _fit_head(feature_map, similarities, cases, targets, rng)
    return model, solution, replace(sample, solution=sample_solution, rows=order[: similarities.shape[1]])
