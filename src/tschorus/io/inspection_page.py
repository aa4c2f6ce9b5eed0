"""The HTML page of `tschorus inspect`: the text report, and plots of a few recordings."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise, zip_longest
from pathlib import Path

import numpy as np

from tschorus._utils import svg
from tschorus._utils.html import write_html
from tschorus.data.columns import find_change_points
from tschorus.data.recordings import Recording, SensorRecording
from tschorus.io.case_files import convert_to_recordings
from tschorus.io.inspection import build_sections, describe_failure_stage, describe_recording
from tschorus.io.pipeline import ReadResult

_MAX_PLOTTED_RECORDINGS = 6
_MAX_PLOTTED_CHANNELS = 12
_PLOT_WIDTH = 1000  # in SVG user units
_LANE_HEIGHT = 30


@dataclass(frozen=True)
class _Plot:
    title: str
    lanes: list[tuple[str, str, str]]  # each channel's name, its range and its SVG path
    bands: list[tuple[float, float, str]]  # the left edge, the width and the label of each label run
    pauses: list[float]
    hidden_channel_count: int
    axis_title: str
    ticks: list[str]  # at equal distances from the first row to the end


def _build_lane(values: np.ndarray) -> tuple[str, str]:
    """Return the range and SVG path of a channel, reduced to a minimum and maximum per horizontal unit."""
    if np.isnan(values).all():
        return "no values", ""
    low = np.nanmin(values)
    high = np.nanmax(values)
    points = svg.downsample_min_max(values, 2 * _PLOT_WIDTH)
    xs = np.linspace(0, _PLOT_WIDTH, len(points))
    return f"{low:.3g} to {high:.3g}", svg.format_path(xs, svg.scale_to_lane(points, low, high, _LANE_HEIGHT))


def _build_label_bands(recording: Recording | SensorRecording) -> list[tuple[float, float, str]]:
    if recording.labels is None:
        return []
    rows = np.unique(np.linspace(0, len(recording), _PLOT_WIDTH, endpoint=False).astype(int))
    labels = recording.labels[rows]
    scale = _PLOT_WIDTH / len(rows)
    runs = pairwise([0, *find_change_points(labels.codes), len(rows)])
    return [
        (start * scale, (end - start) * scale, str(labels.get_value(start)))
        for start, end in runs
        if labels.get_value(start) is not None
    ]


def _build_plot(recording: Recording | SensorRecording) -> _Plot:
    names = recording.channels or [f"channel {index + 1}" for index in range(len(recording.values))]
    return _Plot(
        describe_recording(recording),
        lanes=[
            (name, *_build_lane(values))
            for name, values in zip(names[:_MAX_PLOTTED_CHANNELS], recording.values, strict=False)
        ],
        bands=_build_label_bands(recording),
        pauses=sorted({round(row * _PLOT_WIDTH / len(recording)) for row in recording.segment_starts}),
        hidden_channel_count=max(0, len(names) - _MAX_PLOTTED_CHANNELS),
        axis_title="recorded time (s)" if recording.rate else "time (steps)",
        ticks=[f"{step / (recording.rate or 1):,.7g}" for step in np.linspace(0, len(recording), 5).round()],
    )


def _sample_recordings(recordings: Sequence[Recording | SensorRecording]) -> list[Recording | SensorRecording]:
    """Return up to `_MAX_PLOTTED_RECORDINGS` recordings, chosen round-robin by first label."""
    by_label = defaultdict(list)
    for recording in recordings:
        by_label[recording.labels.get_value(0) if recording.labels else None].append(recording)
    interleaved = chain.from_iterable(zip_longest(*(group[:_MAX_PLOTTED_RECORDINGS] for group in by_label.values())))
    return [recording for recording in interleaved if recording is not None][:_MAX_PLOTTED_RECORDINGS]


def write_inspection_page(inspection: ReadResult, path: Path, format_text: Callable[[str], str] = str) -> None:
    """Write the HTML report to `path`. `format_text` is applied to each line of text and to the error message."""
    recordings = inspection.recordings
    if not recordings and inspection.dataset is not None:
        recordings = convert_to_recordings(inspection.dataset, inspection.request.settings)
    plots = [_build_plot(recording) for recording in _sample_recordings(recordings)]
    labels = sorted({label for plot in plots for _, _, label in plot.bands})
    context = {
        "sections": {heading: list(map(format_text, lines)) for heading, lines in build_sections(inspection).items()},
        "failure": inspection.error and format_text(f"{describe_failure_stage(inspection)} {inspection.error}"),
        "plots": plots,
        "colors": {label: svg.get_category_color(index) for index, label in enumerate(labels)},
        "width": _PLOT_WIDTH,
        "lane_height": _LANE_HEIGHT,
    }
    write_html("io", "inspection.html.jinja", context, path)
