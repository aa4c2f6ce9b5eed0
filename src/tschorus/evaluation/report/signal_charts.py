"""Multichannel line charts with labelled axes, which the macro in signal_chart.html.jinja draws."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from tschorus.data.cases import Cases
from tschorus.data.recordings import TimeAxis
from tschorus.evaluation.report.charts import Axis, build_polylines

_MAX_POINTS = 1600
_CLOCK_TICK_COUNT = 4


@dataclass(frozen=True)
class LabelledAxis:
    title: str
    ticks: list[tuple[str, float]]  # each tick's label, and its position as a fraction of the axis

    @classmethod
    def from_steps(cls, start: int, end: int, rate: float | None) -> Self:
        """Return an axis from step `start` to `end`, in seconds if `rate` is known."""
        ticks = Axis(start / (rate or 1), max(end, start + 1) / (rate or 1)).ticks
        return cls("time (s)" if rate else "time (steps)", ticks)

    @classmethod
    def from_time_axis(cls, time_axis: TimeAxis, start: int, end: int) -> Self:
        """Return an axis in the terms of the recording's time column. It is linear in steps, so it skips pauses."""
        clock = time_axis.clock
        if time_axis.times is None or clock is None:
            return cls.from_steps(start, end, time_axis.rate)
        steps = np.unique(np.linspace(start, end - 1, _CLOCK_TICK_COUNT).round().astype(int))
        times = time_axis.get_bounds(steps, steps + 1)[0].tolist()
        if clock.kind == "date":
            title = f"time, from {times[0]:%Y-%m-%d}"
            is_short = (times[-1] - times[0]).total_seconds() < 60
            pattern = "%H:%M:%S" if times[0].date() == times[-1].date() else "%m-%d %H:%M"
            labels = [f"{time:%H:%M:%S.%f}"[:-3] if is_short else f"{time:{pattern}}" for time in times]
        else:
            title = "time (s since midnight)" if clock.kind == "time of day" else f"time ({clock})"
            labels = [f"{time:.14g}" if isinstance(time, float) else str(time) for time in times]
        return cls(title, list(zip(labels, ((steps - start) / max(1, end - 1 - start)).tolist(), strict=True)))


@dataclass(frozen=True)
class Lane:
    """One channel of a chart."""

    name: str
    unit: str | None
    low: str
    high: str
    points: str


@dataclass(frozen=True)
class Mark:
    """A shaded range on a chart. `left` and `width` are fractions of the chart."""

    left: float
    width: float
    number: int | None = None  # of the section that it links to


@dataclass(frozen=True)
class Chart:
    caption: str
    lanes: list[Lane]
    axis: LabelledAxis
    marks: list[Mark]


def format_value_range(series: Sequence[np.ndarray]) -> tuple[str, str]:
    """Return the minimum and maximum of `series`, with enough digits to differ. Empty text if all values are NaN."""
    low = np.fmin.reduce([np.fmin.reduce(values) for values in series])
    high = np.fmax.reduce([np.fmax.reduce(values) for values in series])
    if np.isnan(low):
        return "", ""
    half_range = high / 2 - low / 2
    digits = 3 + int(np.log10(max(abs(low), abs(high)) / half_range)) if half_range else 6
    return f"{low:.{digits}g}", f"{high:.{digits}g}"


def build_lanes(
    excerpts: list[np.ndarray], channels: list[int], names: Sequence[str], units: Sequence[str | None] | None
) -> list[list[Lane]]:
    """Return the lanes of `channels` for each `(channels, time)` excerpt. A channel has one scale in all excerpts."""
    cases = Cases(excerpts, np.array([excerpt.shape[1] for excerpt in excerpts]), len(excerpts[0]))
    polylines = build_polylines(cases, list(range(len(excerpts))), np.array(channels), _MAX_POINTS)
    ranges = [format_value_range([excerpt[channel] for excerpt in excerpts]) for channel in channels]
    return [
        [
            Lane(names[channel], units[channel] if units else None, *value_range, points)
            for channel, value_range, points in zip(channels, ranges, lines, strict=True)
        ]
        for lines in polylines.values()
    ]
