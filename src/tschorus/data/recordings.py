"""Continuous signals with their labels and time axis, before and after sensors are joined."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np

from tschorus.data.clocks import Clock
from tschorus.data.columns import CategoricalColumn


@dataclass(frozen=True, eq=False)
class TimeAxis:
    """The timestamps, sampling rate and pauses of a recording."""

    times: np.ndarray | None = None  # in the unit of `clock`
    clock: Clock | None = None
    rate: float | None = None  # Hz
    segment_starts: tuple[int, ...] = ()  # the first row after each pause
    max_rate: float | None = None  # set only if the rate changes within the recording
    rate_is_stated: bool = False  # given by a header or an option, and not measured
    origin: float | None = None  # the local date at which a relative clock showed zero, from a header

    def get_bounds(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return the times of the first and last sample of each row range, with shape `(2, ranges)`.

        Without timestamps, return `starts` and `ends`, in seconds if the rate is known.
        """
        if self.times is not None and self.clock:
            return self.clock.to_display_times(self.times[np.stack([starts, ends - 1])])
        rows = np.stack([starts, ends])
        return rows / self.rate if self.rate else rows

    def select_rows(self, rows: np.ndarray | slice) -> Self:
        """Return the axis at `rows`. Pauses are kept only for a slice."""
        segment_starts: tuple[int, ...] = ()
        if isinstance(rows, slice):
            segment_starts = tuple(row - rows.start for row in self.segment_starts if rows.start < row < rows.stop)
        return replace(self, times=None if self.times is None else self.times[rows], segment_starts=segment_starts)


def strip_sensor_prefix(channel: str, sensor: str | None) -> str:
    """Return the column name of a channel: "x" for the channel "gyroscope.x" of the sensor "gyroscope"."""
    return channel[len(sensor) + 1 :] if sensor and channel.lower().startswith(f"{sensor}.") else channel


@dataclass(frozen=True, eq=False)
class BaseRecording:
    """Channels and labels on one time axis."""

    id: Any
    values: np.ndarray  # (channels, time)
    channels: tuple[str, ...] = ()  # empty if the source has no channel names
    time_axis: TimeAxis = field(default_factory=TimeAxis)
    group: Any = None
    labels: CategoricalColumn | None = None  # one per row
    code_columns: dict[str, CategoricalColumn] = field(default_factory=dict)  # candidates for the group column
    clock_run: int = 0  # the number of earlier clock restarts under this id
    path: Path | None = None
    aliases: tuple[str, ...] = ()  # other names by which a label table may refer to the recording
    units: tuple[str | None, ...] = ()  # one per channel, or empty if none is declared
    first_row: int = 0  # in its table
    is_proposal: np.ndarray | None = None  # per row, whether the label is a model's proposal

    def __len__(self) -> int:
        return self.values.shape[1]

    @property
    def times(self) -> np.ndarray | None:
        return self.time_axis.times

    @property
    def clock(self) -> Clock | None:
        return self.time_axis.clock

    @property
    def rate(self) -> float | None:
        return self.time_axis.rate

    @property
    def max_rate(self) -> float | None:
        return self.time_axis.max_rate

    @property
    def segment_starts(self) -> tuple[int, ...]:
        return self.time_axis.segment_starts

    @property
    def segments(self) -> list[tuple[int, int]]:
        """The half-open row range of each segment between pauses."""
        return list(pairwise([0, *self.segment_starts, len(self)]))

    def with_time_axis(self, **changes: Any) -> Self:
        """Return a copy with the given fields of `time_axis` replaced."""
        return replace(self, time_axis=replace(self.time_axis, **changes))

    def select_channels(self, channels: Sequence[str]) -> Self:
        """Return the recording with only `channels`, in that order."""
        if tuple(channels) == self.channels:
            return self
        index_by_name = {name: index for index, name in enumerate(self.channels)}
        indices = [index_by_name[name] for name in channels]
        units = tuple(self.units[index] for index in indices) if self.units else ()
        return replace(self, values=self.values[indices], channels=tuple(channels), units=units)

    def select_rows(self, rows: np.ndarray | slice, values: np.ndarray | None = None) -> Self:
        """Return the recording at `rows`. If given, `values` replaces the selected values."""
        return replace(
            self,
            values=self.values[:, rows] if values is None else values,
            time_axis=self.time_axis.select_rows(rows),
            labels=None if self.labels is None else self.labels[rows],
            code_columns={name: column[rows] for name, column in self.code_columns.items()},
            is_proposal=None if self.is_proposal is None else self.is_proposal[rows],
        )


@dataclass(frozen=True, eq=False)
class SensorRecording(BaseRecording):
    """One sensor's part of a recording, on the sensor's time axis. Loading a table produces these."""

    sensor: str | None = None  # None if there is nothing to join; empty for a part that is joined without a name

    @property
    def has_only_labels(self) -> bool:
        """Whether the sensor has no channels, and contributes only its labels to a join."""
        return not len(self.values) and self.labels is not None and self.sensor is not None


@dataclass(frozen=True, eq=False)
class Recording(BaseRecording):
    """All sensors of a recording, joined on one time axis. Resampling, windowing and streams operate on these."""

    sensors: tuple[str, ...] = ()  # the `sensor` of each joined part

    @property
    def sensor(self) -> str | None:
        """The sensor's name, if there is exactly one."""
        return self.sensors[0] if len(self.sensors) == 1 else None

    @classmethod
    def from_parts(cls, parts: Sequence[SensorRecording], aligned: SensorRecording) -> Self:
        """Build the recording of `parts`, whose values and labels `aligned` holds on one time axis."""
        units = tuple(unit for part in parts for unit in part.units or [None] * len(part.values))
        return cls(
            aligned.id,
            aligned.values,
            tuple(channel for part in parts for channel in part.channels),
            aligned.time_axis,
            aligned.group,
            aligned.labels,
            aligned.code_columns,
            aligned.clock_run,
            aligned.path,
            aliases=tuple(dict.fromkeys(alias for part in parts for alias in part.aliases)),
            units=units if any(units) else (),
            first_row=min(part.first_row for part in parts),
            sensors=tuple(part.sensor for part in parts if part.sensor is not None),
        )
