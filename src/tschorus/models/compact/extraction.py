"""Feature extraction for a device: windows of one length, measured one channel at a time to limit the RAM."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tschorus._utils.arrays import Array, z_normalize
from tschorus.data.cases import Cases
from tschorus.features.channels import FLAT, VARYING, compute_channel_states, compute_correlations
from tschorus.features.descriptors import LINEAR_SCALE_KINDS, _center_across_channels
from tschorus.features.extraction import FeatureExtractor, Measurements
from tschorus.heads.quantization import round_to_float32
from tschorus.models.descriptors.kernels import DescriptorSpace
from tschorus.networks.engine.c_backend.lowering import map_rows
from tschorus.networks.engine.tracer import Symbol

# The columns that `ChannelStatistics` reads for every channel.
_STATISTICS_COLUMNS = {"level": [0], "roughness": [0, 1]}


@dataclass(frozen=True)
class FixedLengthExtractor(FeatureExtractor):
    """Rounds samples to float32, and extends shorter cases to `length` with their mean, as the device does."""

    length: int = 1

    def _load_channels(self, cases: Cases, indices: np.ndarray | None) -> tuple[Array, Array]:
        series, states = super()._load_channels(cases, indices)
        rounded = round_to_float32(series)
        series = np.where(np.isinf(rounded), series, rounded)
        is_flat = np.max(series, axis=-1) == np.min(series, axis=-1)
        states = np.where(is_flat & (states == VARYING), FLAT, states)
        if (length := series.shape[-1]) < self.length:
            first = series[..., :1]
            mean = first + np.sum((series - first) / length, axis=-1, keepdims=True)  # exact for a flat channel
            series = np.concat([series, mean + np.zeros(self.length - length)], axis=-1)
        return series, states

    def _measure_equal_length(self, series: Array, states: Array, device: str) -> Measurements:
        """Round levels as the device does, which matters for a small signal on a large offset."""
        measurements = super()._measure_equal_length(series, states, device)
        return measurements | {
            kind: round_to_float32(measurements[kind]) for kind in LINEAR_SCALE_KINDS if kind in measurements
        }


def _trace_columns(window: Array, rows: np.ndarray, function: Any, columns: dict[str, Any]) -> Measurements:
    """Return each kind's `(1, len(rows), columns)` results of `function`. Only the flat `columns` are valid."""
    row_input = Symbol.create_input(np.float64, (1, rows.shape[1], window.shape[-1]))
    outputs = function(row_input)
    widths = {kind: outputs[kind].shape[-1] for kind in columns}
    selections = [(outputs[kind], *np.divmod(columns[kind], widths[kind])) for kind in columns]
    selected = map_rows(window, rows, row_input, selections)
    measurements = {}
    start = 0
    for kind, indices in columns.items():
        locations = np.zeros(len(rows) * widths[kind], dtype=int)
        locations[indices] = start + np.arange(len(indices))
        measurements[kind] = selected[locations.reshape(1, len(rows), -1)]
        start += len(indices)
    return measurements


def _trace_measurements(space: DescriptorSpace, window: Array) -> Measurements:
    """Return the measurements of one `(1, channels, time)` window that the kernels and the familiarity read."""
    extractor = space.extractor
    assert extractor.descriptors is not None
    kinds = tuple(kind for kind in extractor.descriptors.kinds if kind != "relative_roughness")
    descriptors = replace(extractor.descriptors, kinds=kinds)
    columns = {kind: kernel.columns for kind, kernel in space.kernels.items()}
    example = np.ones((1, 1, window.shape[-1]))
    widths = {kind: values.shape[-1] for kind, values in descriptors(example, 0 * example).items()}
    for kind, required in _STATISTICS_COLUMNS.items():
        indices = np.arange(len(extractor.channels))[:, None] * widths[kind] + required
        columns[kind] = np.union1d(columns.get(kind, indices[0]), indices)
    # The relative roughness couples the channels, so it is derived from the roughness after the loop over them.
    columns["roughness"] = np.union1d(columns["roughness"], columns.pop("relative_roughness", [0]))
    pair_columns = columns.pop("correlations", None)

    rows = extractor.channels[:, None]
    measurements = _trace_columns(window, rows, lambda series: descriptors(series, z_normalize(series)), columns)
    roughness = measurements["roughness"]
    log_std = roughness[..., :1] - np.log1p(descriptors.roughness_floor)
    shift = np.where(np.isinf(log_std), 0.0, _center_across_channels(log_std) - log_std)
    measurements["relative_roughness"] = roughness + shift
    measurements["states"] = compute_channel_states(np.take(window, extractor.channels, axis=1))
    if pair_columns is not None:
        measurements |= _trace_columns(
            window,
            extractor.channels[extractor.pairs],
            lambda series: {"correlations": compute_correlations(z_normalize(series), np.array([[0, 1]]))},
            {"correlations": pair_columns},
        )
    return measurements


@dataclass(frozen=True)
class _ChannelwiseTracer:
    """Replaces the extractor of `space` while a model is traced for the C back end."""

    space: DescriptorSpace

    @property
    def pairs(self) -> np.ndarray:
        return self.space.extractor.pairs

    def map(self, function: Any, cases: Cases, device: str) -> dict[str, Array]:
        return function(_trace_measurements(self.space, cases.source))


def make_channelwise(model: Any) -> Any:
    """Return a copy of a compact `RidgeModel` that traces its descriptors in a loop over the channels."""
    return replace(model, feature_map=replace(model.feature_map, extractor=_ChannelwiseTracer(model.feature_map)))
