"""Detects copies of the label in a sensor that is sampled at other times than the labels.

Joining interpolates such a channel, after which it no longer equals a function of the label. It is therefore tested
at its sensor's own sample times.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tschorus.data.columns import MISSING
from tschorus.data.recordings import Recording, SensorRecording, strip_sensor_prefix
from tschorus.data.regression_targets import decode_targets, has_continuous_values
from tschorus.io.assembly.alignment import align_labels, project_times
from tschorus.io.schema.label_copies import ChannelSeries, classify_label_copy

_MAX_SAMPLE_COUNT = 20_000
_MIN_SAMPLE_COUNT = 16
_MAX_RESIDUAL_FRACTION = 0.015  # of the channel's standard deviation; a correlation of 0.9999
# Linear interpolation errs by at most an eighth of the second difference. Noise gives a residual of a third.
_MAX_INTERPOLATION_ERROR = 0.15

type _Signal = tuple[np.ndarray, np.ndarray]  # times and values


def _compute_rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def _estimate_resolution(values: np.ndarray) -> float:
    """Return the step to which `values` were rounded, or about 0 if they were not."""
    return float(np.diff(np.unique(values)).min())


def _is_affine_function(sampled: _Signal, interpolated: _Signal, holds: bool) -> bool:
    """Return whether `sampled` is affine in `interpolated`, up to the errors of interpolation and rounding."""
    (times, values), (other_times, other_values) = sampled, interpolated
    rows = np.flatnonzero((times >= other_times[0]) & (times <= other_times[-1]))
    rows = rows[:: 1 + len(rows) // _MAX_SAMPLE_COUNT]
    if len(rows) < _MIN_SAMPLE_COUNT or not np.ptp(values[rows]):
        return False
    if holds:
        tolerance = 1e-3 * (other_times[-1] - other_times[0]) / len(other_times)
        predictor = other_values[np.searchsorted(other_times, times[rows] + tolerance, "right") - 1]
    else:
        predictor = np.interp(times[rows], other_times, other_values)
    predictor, response = predictor - predictor.mean(), values[rows] - values[rows].mean()
    if not predictor.any():
        return False
    slope = predictor @ response / (predictor @ predictor)
    residual = _compute_rms(response - slope * predictor)
    if residual > _MAX_RESIDUAL_FRACTION * response.std():
        return False
    rounding_error = _estimate_resolution(values) + abs(slope) * _estimate_resolution(other_values)
    interpolation_error = _MAX_INTERPOLATION_ERROR * abs(slope) * _compute_rms(np.diff(other_values, 2))
    return residual <= rounding_error / 2 + (0 if holds else interpolation_error) + 1e-9 * response.std()


def _drop_missing(times: np.ndarray, values: np.ndarray) -> _Signal:
    is_finite = np.isfinite(values)
    return times[is_finite], values[is_finite]


def _find_affine_copies(part: SensorRecording, source: SensorRecording) -> set[str]:
    """Return the channels of `part` that are an affine function of a continuous target of `source`."""
    assert source.labels is not None
    if not has_continuous_values(source.labels):
        return set()
    times, target_times = project_times(part, source)
    rows = np.flatnonzero(source.labels.codes != MISSING)
    copies = set()
    for targets in decode_targets(source.labels, source.labels.codes[rows]).T:
        target = _drop_missing(target_times[rows], targets)
        for name, values in zip(part.channels, part.values, strict=False):
            channel = _drop_missing(times, values)
            pairs = ((channel, target), (target, channel)) if min(len(channel[0]), len(target[0])) > 2 else ()
            if any(_is_affine_function(*pair, holds) for pair in pairs for holds in (False, True)):
                copies.add(name)
    return copies


def find_cross_rate_copies(
    part_lists: list[list[SensorRecording]],
    label_sources: list[SensorRecording | None],
    is_requested: Callable[[str], bool],
) -> dict[str, str]:
    """Return the reason for each unrequested channel that encodes the labels.

    Each of `part_lists` has the sensors of one recording, whose labels the corresponding one of `label_sources` has.
    """
    series_by_channel: dict[str, ChannelSeries] = defaultdict(list)
    affine_results = defaultdict(list)
    column_by_channel = {}
    tolerance = 1
    for parts, source in zip(part_lists, label_sources, strict=True):
        for part in parts:
            if source is None or part is source or not part.channels:
                continue
            labels, radius = align_labels(source, part)
            tolerance = max(tolerance, radius)
            labelled = replace(part, labels=labels)
            affine_copies = _find_affine_copies(part, source) if labels is not source.labels else set()
            for name, values in zip(part.channels, part.values, strict=True):
                series_by_channel[name].append((labelled, values))
                column_by_channel[name] = strip_sensor_prefix(name, part.sensor)
                affine_results[name].append(name in affine_copies)
    reasons = {}
    for name, series in series_by_channel.items():
        if is_requested(name):
            continue
        if 2 * sum(affine_results[name]) > len(series):
            reasons[name] = "a copy of the target"
        elif reason := classify_label_copy(column_by_channel[name], series, tolerance):
            reasons[name] = reason
    return reasons


def as_label_source(recording: Recording) -> SensorRecording:
    """Return the labels and times of a joined recording, as a sensor without channels."""
    return SensorRecording(recording.id, recording.values[:0], time_axis=recording.time_axis, labels=recording.labels)
