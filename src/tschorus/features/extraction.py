"""Extracts the features of the default models. The features of a case do not depend on other cases."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np

from tschorus._utils.arrays import Array, z_normalize
from tschorus._utils.parallel import get_thread_count
from tschorus.data.cases import Cases, interpolate_missing
from tschorus.data.groups import split_at_changes
from tschorus.features.batching import gather_rows, load_cases, split_by_length
from tschorus.features.channels import VARYING, compute_channel_states, compute_correlations
from tschorus.features.descriptors import Descriptors
from tschorus.features.invariants import Invariants
from tschorus.features.pooling import PoolExtractor
from tschorus.networks.engine.replay import RecordedArray
from tschorus.networks.engine.runtime import parallel_map
from tschorus.networks.engine.tracer import Symbol

Result = TypeVar("Result")

# Keys: "states" (cases, channels), "pools" (cases, encoded channels, columns), "correlations" (cases, pairs, 3), and
# each descriptor kind (cases, channels, columns).
Measurements = dict[str, Array]

# A chunk is large enough to amortize Python's overhead, and small enough to stay in the CPU cache.
_CHUNK_VALUES = 1 << 16
_CHUNK_CASES = 96
_MIN_CHUNK_VALUES = 1 << 11


class VaryingCases(Cases):
    """Recorded cases with no missing value and no flat channel, which need neither interpolation nor masks."""


@dataclass(frozen=True)
class FeatureExtractor:
    channels: np.ndarray  # the selected channels; `pairs` and `encoded_channels` index into this array
    descriptors: Descriptors | None
    pairs: np.ndarray
    pools: PoolExtractor | None
    encoded_channels: np.ndarray
    invariants: Invariants | None = None  # if set, `channels` indexes its derived channels

    def get_channel_names(self, raw_names: Sequence[str]) -> list[str]:
        names = self.invariants.get_channel_names(raw_names) if self.invariants else raw_names
        return [names[channel] for channel in self.channels]

    def _load_channels(self, cases: Cases, indices: np.ndarray | None) -> tuple[Array, Array]:
        """Return the series and states of `channels`, for equal-length cases or, if `indices` is None, a symbol."""
        raw_channels = np.arange(cases.n_channels) if self.invariants else self.channels
        if indices is not None:
            series, states = load_cases(cases, indices, raw_channels)
        elif isinstance(cases, VaryingCases):
            series = np.take(cases.source, raw_channels, axis=1)
            states = np.full(series.shape[:2], VARYING)
        else:
            raw = np.take(cases.source, raw_channels, axis=1)
            series, states = interpolate_missing(raw), compute_channel_states(raw)
        if self.invariants is None:
            return series, states
        series, states = self.invariants(series, states)
        return np.take(series, self.channels, axis=1), np.take(states, self.channels, axis=1)

    def _measure_equal_length(self, series: Array, states: Array, device: str) -> Measurements:
        measurements = {"states": states}
        if self.pools and not self.descriptors and not len(self.pairs):
            encoded = z_normalize(np.take(series, self.encoded_channels, axis=1))
            return measurements | {"pools": self.pools(encoded, device)}
        normalized = z_normalize(series)
        if self.descriptors:
            measurements |= self.descriptors(series, normalized)
        if len(self.pairs):
            measurements["correlations"] = compute_correlations(normalized, self.pairs)
        if self.pools:
            measurements["pools"] = self.pools(np.take(normalized, self.encoded_channels, axis=1), device)
        return measurements

    def _measure_chunk(self, cases: Cases, indices: np.ndarray, device: str) -> Measurements:
        if isinstance(cases, MeasuredCases) and cases.has_measurements_for(self):
            return cases.select_measurements(self, indices)
        results = [
            self._measure_equal_length(*self._load_channels(cases, group), device)
            for group in split_by_length(cases, indices)
        ]
        return (
            results[0]
            if len(results) == 1
            else {name: np.concat([group[name] for group in results]) for name in results[0]}
        )

    def _split_into_chunks(self, cases: Cases) -> list[np.ndarray]:
        """Split case indices, sorted by length, into chunks that divide evenly among the threads."""
        order = np.argsort(cases.lengths, kind="stable")
        values = cases.lengths[order] * len(self.channels)
        if values.sum() <= _MIN_CHUNK_VALUES and len(cases) <= _CHUNK_CASES:
            return [order]
        costs = np.maximum(values, _CHUNK_VALUES // _CHUNK_CASES).cumsum()
        n_chunks = get_thread_count() * -(-costs[-1] // (_CHUNK_VALUES * get_thread_count()))
        chunk_indices = (costs - 1) * n_chunks // costs[-1]
        return split_at_changes(order, chunk_indices)

    def iterate_normalized(self, cases: Cases) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the indices of a few equal-length cases, and their z-normalized channels."""
        for chunk in self._split_into_chunks(cases):
            for indices in split_by_length(cases, chunk):
                yield indices, z_normalize(self._load_channels(cases, indices)[0])

    def map_chunks(
        self, function: Callable[[Measurements], Result], cases: Cases, device: str
    ) -> Iterator[tuple[np.ndarray, Result]]:
        """Yield the case indices of each chunk, and `function` applied to its measurements."""

        def apply(indices: np.ndarray) -> tuple[np.ndarray, Result]:
            return indices, function(self._measure_chunk(cases, indices, device))

        return parallel_map(apply, self._split_into_chunks(cases), device)

    def map(self, function: Callable[[Measurements], dict[str, Array]], cases: Cases, device: str) -> dict[str, Array]:
        """Return named arrays with one row per case, from `function` of the measurements. ONNX export traces this."""
        if isinstance(cases.source, Symbol | RecordedArray):
            return function(self._measure_equal_length(*self._load_channels(cases, None), device))
        return gather_rows(self.map_chunks(function, cases, device), len(cases))

    def measure(self, cases: Cases, device: str) -> Measurements:
        return self.map(dict, cases, device)


@dataclass(frozen=True)
class MeasuredCases(Cases):
    """Cases with cached measurements of all channels, which the folds of a cross-validation share."""

    extractor: FeatureExtractor
    measurements: Measurements
    measurement_rows: np.ndarray  # each case's row in `measurements`

    @classmethod
    def from_cases(cls, cases: Cases, extractor: FeatureExtractor, device: str) -> Self:
        measurements = extractor.measure(cases, device)
        rows = np.arange(len(cases))
        return cls(
            cases.source,
            cases.lengths,
            cases.n_channels,
            extractor,
            measurements,
            rows,
            channel_names=cases.channel_names,
        )

    def select_rows(self, indices: np.ndarray) -> Self:
        selected = super().select_rows(indices)
        return replace(
            self, source=selected.source, lengths=selected.lengths, measurement_rows=self.measurement_rows[indices]
        )

    def has_measurements_for(self, extractor: FeatureExtractor) -> bool:
        """Return whether the cache covers `extractor`. That of a model fitted on other cases may differ."""
        has_same_pools = extractor.pools is None or extractor.pools is self.extractor.pools
        cached, requested = self.extractor.descriptors, extractor.descriptors
        # Descriptors that differ only in `kinds` share the same `band_edges` object.
        has_same_descriptors = requested is None or (cached is not None and requested.band_edges is cached.band_edges)
        return has_same_pools and has_same_descriptors

    def select_measurements(self, extractor: FeatureExtractor, indices: np.ndarray) -> Measurements:
        """Return the measurements that `extractor` would compute for the cases at `indices`."""
        rows = self.measurement_rows[indices]
        names = [name for name in self.measurements if name != "pools"] if extractor.descriptors else ["states"]
        measurements = {name: self.measurements[name][rows] for name in names}
        if extractor.pools:
            measurements["pools"] = self.measurements["pools"][rows[:, None], extractor.encoded_channels]
        return measurements
