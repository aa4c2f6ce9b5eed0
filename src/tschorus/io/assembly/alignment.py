"""Joins the sensors of one recording on a common time grid, over the time in which they overlap."""

import math
from dataclasses import dataclass, replace

import numpy as np

from tschorus._utils import limits
from tschorus.data.clocks import Clock
from tschorus.data.columns import CategoricalColumn, format_list
from tschorus.data.recordings import Recording, SensorRecording
from tschorus.data.resampling import (
    build_uniform_grid,
    find_nearest_rows,
    resample_labels,
    resample_to_grid,
    round_like,
    spread_duplicate_times,
)
from tschorus.data.settings import NO_SENSOR
from tschorus.errors import InputError
from tschorus.io.assembly.label_conflicts import merge_labels
from tschorus.io.time.sampling_rate import convert_to_dates

# A slow sensor, such as GPS, is below both limits. It determines neither the joined time span nor the pauses.
_MAX_SLOW_RATE_FRACTION = 1 / 8  # of the fastest sensor's rate
_MAX_SLOW_RATE = 3.0  # Hz
_MIN_SHARED_FRACTION = 0.9  # of the longest sensor's duration; below it, another sensor has a dropout
_START_TOLERANCE = 2.0  # microseconds; the rounding error of dates in float64
_SEPARATE_RECORDINGS_HINT = (
    f"If they are not one recording, pass `sensor={NO_SENSOR!r}` or `id`, or leave a sensor out with `exclude`."
)


def is_slow_sensor(part: SensorRecording, max_rate: float | None) -> bool:
    """Return whether `part` is slow in absolute terms and relative to `max_rate`, the fastest sensor's rate."""
    if part.times is not None and len(part) == 1:
        return True
    if not (part.rate and max_rate and part.rate <= _MAX_SLOW_RATE_FRACTION * max_rate):
        return False
    if part.segment_starts and part.times is not None and part.clock and part.clock.seconds_per_unit:
        # A sensor that reports only changes, such as a light meter, is judged by its mean rate.
        return len(part) < _MAX_SLOW_RATE * (part.times[-1] - part.times[0]) * part.clock.seconds_per_unit
    return part.rate < _MAX_SLOW_RATE


@dataclass(frozen=True)
class _AlignedSensor:
    """A sensor with its times converted to the common time axis."""

    part: SensorRecording
    segment_times: list[np.ndarray]  # strictly increasing
    step: float  # the nominal sampling interval
    min_step: float
    tail: float = 0.0  # the time by which a segment extends beyond its last sample

    @property
    def spans(self) -> np.ndarray:
        """The first and last time of each segment."""
        return np.array([(times[0], times[-1] + self.tail) for times in self.segment_times])


def _describe_sensors(parts: list[SensorRecording]) -> str:
    names = [part.sensor or format_list(part.channels) for part in parts]
    return f"The sensors of {parts[0].id} ({format_list(names)})"


def _stack_channels(parts: list[SensorRecording]) -> SensorRecording:
    """Return the first part with the values and code columns of all `parts`, which have the same rows."""
    return replace(
        parts[0],
        values=np.vstack([part.values for part in parts]),
        labels=None,
        code_columns={name: column for part in reversed(parts) for name, column in part.code_columns.items()},
    )


def _ensure_times(part: SensorRecording) -> SensorRecording:
    """Give a sensor with a rate but no timestamps its times in seconds from zero."""
    if part.times is None and part.rate:
        return part.with_time_axis(times=np.arange(len(part)) / part.rate, clock=Clock("number", "s"))
    return part


def _check_clocks(parts: list[SensorRecording]) -> None:
    kinds = {
        None if clock is None else (clock.is_absolute, clock.is_utc, clock.kind == "time of day", clock.unit is None)
        for clock in (part.clock for part in parts)
    }
    if len(kinds) > 1 or None in kinds:
        clocks = format_list([f"{part.sensor}: {part.clock or f'{len(part):,} rows, no time'}" for part in parts])
        raise InputError(
            f"{_describe_sensors(parts)} have clocks that cannot be compared ({clocks}). Name a time column that "
            f"they share with `time`, and its unit with `time_unit`. {_SEPARATE_RECORDINGS_HINT}"
        )


def _project_onto_axis(part: SensorRecording, reference: SensorRecording) -> _AlignedSensor:
    """Express the times of `part` in the unit of the reference's clock, relative to the reference's first time."""
    assert part.times is not None
    assert part.clock
    assert reference.times is not None
    assert reference.clock
    unit = reference.clock.seconds_per_unit
    scale = part.clock.seconds_per_unit / unit if unit and part.clock.seconds_per_unit else 1.0
    times = (part.times - reference.times[0] / scale) * scale
    segments = [times[start:end] for start, end in part.segments]
    active_duration = sum(segment[-1] - segment[0] for segment in segments)
    step = active_duration / (len(part) - len(segments)) if active_duration else np.inf
    if unit and part.rate:
        step = 1 / (part.rate * unit)
    min_step = 1 / (part.max_rate * unit) if unit and part.max_rate else step
    segment_times = [spread_duplicate_times(segment, min_step if active_duration else 1.0) for segment in segments]
    return _AlignedSensor(part, segment_times, step, min_step)


def _intersect_spans(sensors: list[_AlignedSensor]) -> np.ndarray:
    """Return the first and last time of each span in which all `sensors` are active."""
    spans = np.concatenate([sensor.spans for sensor in sensors])
    edges = np.concatenate([spans[:, 0], spans[:, 1]])
    order = np.argsort(edges, kind="stable")  # at equal times, starts precede ends
    active_counts = np.where(order < len(spans), 1, -1).cumsum()
    start_indices = np.flatnonzero(active_counts == len(sensors))
    return np.stack([edges[order[start_indices]], edges[order[start_indices + 1]]], axis=1)


def _extrapolate_sample(values: np.ndarray) -> np.ndarray:
    """Append a sample that continues the last step of each channel, within the channel's range."""
    following = (2 * values[:, -1] - values[:, -2]).clip(np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1))
    return np.column_stack([values, np.where(np.isnan(following), values[:, -1], following)])


def _sample_on_grids(sensor: _AlignedSensor, grids: list[np.ndarray], step: float, margin: float) -> np.ndarray:
    """Return the sensor's values on the concatenated `grids`, with NaN beyond `margin` from its segments."""
    spans = sensor.spans + np.array([-margin, margin])
    blocks = []
    for grid in grids:
        block = np.full((len(sensor.part.values), len(grid)), np.nan)
        for index in range(np.searchsorted(spans[:, 1], grid[0]), np.searchsorted(spans[:, 0], grid[-1], "right")):
            covered = slice(np.searchsorted(grid, spans[index, 0]), np.searchsorted(grid, spans[index, 1], "right"))
            if covered.start < covered.stop:
                # Only the samples near the grid are used. Otherwise, many pauses would take quadratic time.
                times = sensor.segment_times[index]
                first, last = np.searchsorted(times, grid[[covered.start, covered.stop - 1]])
                nearby = slice(max(0, first - 3), last + 3)
                start = sensor.part.segment_starts[index - 1] if index else 0
                values = sensor.part.values[:, start : start + len(times)][:, nearby]
                knots = times[nearby]
                if sensor.tail and len(knots) > 1 and grid[covered.stop - 1] > knots[-1]:
                    values, knots = _extrapolate_sample(values), np.append(knots, knots[-1] + sensor.min_step)
                block[:, covered] = resample_to_grid(values, knots, sensor.min_step, grid[covered], step)
        blocks.append(block)
    return np.hstack(blocks)


def _resample_to_common_grid(parts: list[SensorRecording], rate: float | None, keep_dropouts: bool) -> SensorRecording:
    reference = max(parts, key=lambda part: (part.rate or 0, len(part)))
    assert reference.times is not None
    assert reference.clock
    sensors = [_project_onto_axis(part, reference) for part in parts]
    fastest = min(sensors, key=lambda sensor: sensor.step)
    unit = reference.clock.seconds_per_unit

    def is_primary(sensor: _AlignedSensor) -> bool:
        """Return whether `sensor` is not slow, and therefore limits the joined time span."""
        is_much_slower = sensor.step * _MAX_SLOW_RATE_FRACTION >= fastest.step
        return sensor.part is fastest.part or not (
            is_slow_sensor(sensor.part, reference.rate) if unit else is_much_slower
        )

    rate = (rate or reference.rate) if unit else reference.rate
    step = 1 / (rate * unit) if unit and rate else fastest.step
    # A sample stands for its whole interval. Otherwise, 60 s at 100 Hz and at 10 Hz would give only 59.9 s.
    sensors = [
        replace(sensor, tail=sensor.min_step - step)
        if is_primary(sensor) and step < sensor.min_step < np.inf
        else sensor
        for sensor in sensors
    ]
    primary_sensors = list(filter(is_primary, sensors))
    spans = _intersect_spans(primary_sensors)
    if not len(spans) or not np.isfinite(step):
        raise InputError(f"{_describe_sensors(parts)} share no time. {_SEPARATE_RECORDINGS_HINT}")
    longest_spans = max((sensor.spans for sensor in primary_sensors), key=lambda spans: np.diff(spans).sum())
    if keep_dropouts and np.diff(spans).sum() < _MIN_SHARED_FRACTION * np.diff(longest_spans).sum():
        spans = longest_spans
    channel_count = sum(len(part.values) for part in parts)
    limits.INPUT_VALUES.check(channel_count * np.diff(spans).sum() / step, f"{reference.id}, with its sensors joined")
    grids = [build_uniform_grid(first, last, step) for first, last in spans]
    grid = np.concatenate(grids)

    resampled_parts = []
    for sensor in sensors:
        values = _sample_on_grids(sensor, grids, step, margin=step / 100 if is_primary(sensor) else sensor.step)
        part = replace(sensor.part, labels=None, code_columns=sensor.part.code_columns if is_primary(sensor) else {})
        rows = np.empty(0, dtype=int)  # only code columns are selected by row
        if part.code_columns:
            rows = find_nearest_rows(np.concatenate(sensor.segment_times), grid)
        resampled_parts.append(part.select_rows(rows, values))
    times = reference.times[0] + grid
    return _stack_channels(resampled_parts).with_time_axis(
        times=round_like(reference.times, times) if step >= 1 else times,
        clock=reference.clock,
        origin=reference.time_axis.origin,
        rate=rate,
        max_rate=None,
        segment_starts=tuple(np.cumsum(list(map(len, grids[:-1])), dtype=int).tolist()),
    )


def _have_same_times(first: SensorRecording, second: SensorRecording) -> bool:
    if first.times is None or second.times is None:
        return first.times is second.times and len(first) == len(second) and first.rate == second.rate
    return first.clock == second.clock and np.array_equal(first.times, second.times)


def project_times(part: SensorRecording, reference: SensorRecording) -> tuple[np.ndarray, np.ndarray]:
    """Return the strictly increasing times of `part` and of `reference`, on one axis."""
    part, reference = _ensure_times(part), _ensure_times(reference)
    first, second = (_project_onto_axis(sensor, reference).segment_times for sensor in (part, reference))
    return np.concatenate(first), np.concatenate(second)


def align_labels(part: SensorRecording, target: SensorRecording) -> tuple[CategoricalColumn, int]:
    """Return the labels of `part` at the rows of `target`, and how many of those rows one sample of `part` spans."""
    labels = part.labels
    assert labels is not None
    if _have_same_times(part, target):
        return labels, 1
    part, target = _ensure_times(part), _ensure_times(target)
    _check_clocks([part, target])
    source, destination = _project_onto_axis(part, target), _project_onto_axis(target, target)
    grid = np.concatenate(destination.segment_times)
    step = source.step if np.isfinite(source.step) else destination.step
    labels = resample_labels(labels, np.concatenate(source.segment_times), step, grid, destination.step)
    return labels, math.ceil(step / destination.step) + 1


def _join_labels(parts: list[SensorRecording], target: SensorRecording) -> CategoricalColumn | None:
    """Return the labels of all `parts` at the rows of `target`. Near a label change, the fastest sensor wins."""
    labels = None
    for part in sorted((part for part in parts if part.labels), key=lambda part: -(part.rate or 0)):
        aligned, radius = align_labels(part, target)
        if labels is None:
            labels = aligned
        else:
            labels = merge_labels(labels, aligned, radius, _describe_sensors(parts), _SEPARATE_RECORDINGS_HINT)
    return labels


def apply_start_times(parts: list[SensorRecording]) -> list[SensorRecording]:
    """If the headers of `parts` state different start times, return them with dates instead of elapsed times."""
    if len(parts) == 1 or any(part.time_axis.origin is None for part in parts):
        return parts
    dated_parts = list(map(convert_to_dates, parts))
    starts = [part.times[0] for part in dated_parts if part.times is not None]
    return dated_parts if np.ptp(starts) > _START_TOLERANCE else parts


def join_sensors(parts: list[SensorRecording], rate: float | None, keep_dropouts: bool = False) -> Recording:
    """Return one recording with the channels and labels of all `parts`.

    If their times differ, they are resampled to `rate`, or else to the fastest sensor's rate. With `keep_dropouts`,
    the result spans the longest sensor if the others cover much less of it.
    """
    signal_parts = [part for part in parts if not part.has_only_labels]
    if not signal_parts:
        raise InputError(f"{parts[0].id} has labels, but none of the channels that other recordings have.")
    first = signal_parts[0]
    if len(parts) == 1:
        return Recording.from_parts(parts, first)
    if all(_have_same_times(first, part) for part in signal_parts[1:]):
        aligned = _stack_channels(signal_parts)
    else:
        timed_parts = [_ensure_times(part) for part in signal_parts]
        _check_clocks(timed_parts)
        aligned = _resample_to_common_grid(timed_parts, rate, keep_dropouts)
    return Recording.from_parts(parts, replace(aligned, labels=_join_labels(parts, aligned)))
