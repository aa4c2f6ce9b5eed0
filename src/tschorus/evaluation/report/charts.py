"""What all HTML reports share: axes, line charts of cases, case names, and template rendering."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn import config_context

from tschorus._utils.atomic_write import check_output_path
from tschorus._utils.html import write_html
from tschorus._utils.svg import downsample_min_max, format_points, scale_to_lane
from tschorus._utils.typing import FilePath
from tschorus.data.cases import Cases, interpolate_missing_in_place
from tschorus.data.dataset import Dataset
from tschorus.data.windows import require_windows

# The size of a chart's view box in the templates.
_WIDTH = 200
_HEIGHT = 100
_MAX_TICKS = 6


@dataclass(frozen=True)
class Axis:
    low: float
    high: float

    @classmethod
    def from_values(cls, values: np.ndarray, margin_fraction: float = 0.04) -> Self:
        margin = margin_fraction * np.ptp(values) or 1
        return cls(values.min() - margin, values.max() + margin)

    def normalize(self, values: np.ndarray) -> np.ndarray:
        return np.clip((values - self.low) / (self.high - self.low), 0, 1)

    @property
    def ticks(self) -> list[tuple[str, float]]:
        """The label and normalized position of each tick."""
        min_step = (self.high - self.low) / _MAX_TICKS
        steps = 10 ** np.floor(np.log10(min_step)) * np.array([1, 2, 5, 10])
        step = steps[steps >= min_step][0]
        values = step * np.arange(np.ceil(self.low / step), np.floor(self.high / step) + 1) + 0.0
        return [(f"{value:.7g}", position) for value, position in zip(values, self.normalize(values), strict=True)]


def get_case_name(data: Dataset, row: int) -> str:
    return f"case {row}" if data.ids is None else str(data.ids[row])


def format_case_location(data: Dataset, row: int) -> str:
    """Return the name of a case and, for a window, its start time."""
    if data.starts is None or data.settings.window is None:
        return get_case_name(data, row)
    return f"{get_case_name(data, row)} at {data.starts[row]}"


def get_recording_name(data: Dataset, row: int) -> str:
    """Return the name of the recording that contains the window at `row`."""
    return f"recording {require_windows(data.X).signal_indices[row] + 1}" if data.ids is None else str(data.ids[row])


def select_evenly_spaced(count: int, max_count: int) -> np.ndarray:
    """Return up to `max_count` evenly spaced indices below `count`, including the first and the last."""
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(int)


def build_polylines(cases: Cases, rows: list[int], channels: np.ndarray, max_points: int = 240) -> dict[int, list[str]]:
    """Return the SVG points of each of `channels` for each of `rows`. A channel has the same scale in all rows."""
    envelopes = {}
    for row in rows:
        series = cases[row][channels].astype(np.float64)
        interpolate_missing_in_place(series)
        envelopes[row] = downsample_min_max(series, max_points)
    ranges = [(values.min(), values.max()) for values in np.hstack(list(envelopes.values()))]
    lane_height = _HEIGHT / len(channels)
    polylines = {}
    for row, envelope in envelopes.items():
        xs = np.linspace(0, _WIDTH, envelope.shape[1])
        polylines[row] = [
            format_points(xs, lane * lane_height + scale_to_lane(values, *ranges[lane], lane_height))
            for lane, values in enumerate(envelope)
        ]
    return polylines


def write_page(template: str, build_context: Callable[[], dict[str, Any]], path: FilePath) -> None:
    """Render `template` to `path`. The path is checked before `build_context`, which may be slow, is called."""
    check_output_path(path)
    with config_context(transform_output="default"):
        write_html("evaluation/report/templates", template, build_context(), path)
