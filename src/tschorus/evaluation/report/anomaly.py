"""The HTML report of `tschorus detect`: events on the signal, each beside the nearest normal segment."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from tschorus._utils.typing import FilePath
from tschorus.data.cases import Cases, Segments, as_cases
from tschorus.data.dataset import Dataset
from tschorus.data.recordings import TimeAxis
from tschorus.evaluation.report.charts import get_case_name, write_page
from tschorus.evaluation.report.signal_charts import Chart, LabelledAxis, Lane, Mark, build_lanes
from tschorus.features.sliding_windows import compute_window_means
from tschorus.models.anomaly.events import Event
from tschorus.models.anomaly.failures import get_case_signals
from tschorus.models.anomaly.measures import SignalScale

_CHUNK_STEPS = 1 << 16
_MAX_RECORDINGS = 6
_MAX_OVERVIEW_CHANNELS = 6
_MAX_MARKED_EVENTS = 300
_MAX_DETAIL_EVENTS = 12
_MAX_DETAIL_CHANNELS = 4
_MIN_CONTEXT_STEPS = 48  # steps on either side of an event
_MAX_DETAIL_STEPS = 4096
_SCALE_STEPS = 1 << 16


def _compute_squared_distances(series: np.ndarray, excerpt: np.ndarray) -> np.ndarray:
    """Return `(segments, starts)` squared distances from `excerpt` to `series`, omitting the constant excerpt norm."""
    products = scipy.signal.fftconvolve(series, excerpt[None, :, ::-1], mode="valid", axes=2)
    energies = compute_window_means(series**2, excerpt.shape[1]) * excerpt.shape[1]
    return (energies - 2 * products).sum(axis=1)


def find_nearest_segment(
    excerpt: np.ndarray, channels: list[int], normal: Cases, segments: Segments, scale: SignalScale
) -> tuple[int, int]:
    """Return the case and start of the normal span closest to `excerpt` in `channels`.

    At least one of `segments` must be as long as `excerpt`.
    """
    scale = SignalScale(scale.centre[channels], scale.scale[channels])
    query = scale(excerpt[None, channels].astype(np.float64)).values[0].astype(np.float64)
    length = query.shape[1]
    _, chunks = segments[segments.lengths >= length].split_into_chunks(_CHUNK_STEPS, length)
    candidates = []
    for rows in chunks.iter_batches(_CHUNK_STEPS):
        series = scale(chunks[rows].read(normal, channels)).values.astype(np.float64)
        distances = _compute_squared_distances(series, query)
        row, start = np.unravel_index(distances.argmin(), distances.shape)
        candidates.append((distances[row, start], chunks.cases[rows[row]], chunks.starts[rows[row]] + start))
    _, case, start = min(candidates)
    return int(case), int(start)


def _get_time_axis(data: Dataset, case: int) -> TimeAxis:
    return TimeAxis(rate=data.rate) if data.timings is None else data.timings[case]


def _format_span(data: Dataset, case: int, start: int, end: int) -> str:
    times = _get_time_axis(data, case).get_bounds(np.array([start]), np.array([end]))[:, 0]
    first, last = (f"{time:.14g}" if isinstance(time, float) else str(time) for time in times)
    return f"{get_case_name(data, case)}, {first} to {last}"


def _build_axis(data: Dataset, case: int, start: int, end: int) -> LabelledAxis:
    return LabelledAxis.from_time_axis(_get_time_axis(data, case), start, end)


def _build_mark(event: Event, start: int, end: int, number: int | None = None) -> Mark:
    left = max(event.start, start)
    return Mark((left - start) / (end - start), (min(event.end, end) - left) / (end - start), number)


@dataclass(frozen=True)
class _AnomalyReport:
    detector: Any
    normal: Dataset
    new: Dataset
    case_events: list[list[Event]]

    @cached_property
    def normal_cases(self) -> Cases:
        return as_cases(self.normal)

    @cached_property
    def scale(self) -> SignalScale:
        """The channel scaling for distances, fitted to evenly spaced steps of the normal data."""
        stride = -(-int(self.normal_cases.lengths.sum()) // _SCALE_STEPS)
        return SignalScale.fit([case[None, :, ::stride].astype(np.float64) for case in self.normal_cases.source])

    @cached_property
    def new_cases(self) -> Cases:
        cases = self.detector._align_cases(self.new)
        # A sensor failure can lie in the trailing missing values, which `lengths` excludes.
        lengths = [signal.values.shape[1] for signal in get_case_signals(self.new, cases)]
        return replace(cases, lengths=np.array(lengths))

    @cached_property
    def top_events(self) -> list[tuple[int, Event]]:
        """The case and event for each of the highest-scoring events."""
        all_events = [(case, event) for case, events in enumerate(self.case_events) for event in events]
        return sorted(all_events, key=lambda pair: -pair[1].score)[:_MAX_DETAIL_EVENTS]

    def _build_lanes(self, excerpts: list[np.ndarray], channels: list[int]) -> list[list[Lane]]:
        return build_lanes(excerpts, channels, self.detector.channel_names_, self.normal.units)

    def build_overview(self, case: int) -> Chart:
        """Chart a whole recording, in the channels that contribute most to its events."""
        signal = self.new_cases[case]
        events = sorted(self.case_events[case], key=lambda event: -event.score)[:_MAX_MARKED_EVENTS]
        contributions = sum((event.contributions for event in events), np.zeros(len(signal)))
        channels = sorted(np.argsort(-contributions, kind="stable")[:_MAX_OVERVIEW_CHANNELS].tolist())
        numbers = {event.start: number for number, (index, event) in enumerate(self.top_events, 1) if index == case}
        marks = [_build_mark(event, 0, signal.shape[1], numbers.get(event.start)) for event in events]
        caption = f"{_format_span(self.new, case, 0, signal.shape[1])}: {len(self.case_events[case]):,} event(s)"
        axis = _build_axis(self.new, case, 0, signal.shape[1])
        return Chart(caption, self._build_lanes([signal], channels)[0], axis, marks)

    def build_overviews(self) -> list[Chart]:
        peaks = [max((event.score for event in events), default=0) for events in self.case_events]
        return [
            self.build_overview(case)
            for case in np.argsort(np.negative(peaks), kind="stable")[:_MAX_RECORDINGS].tolist()
        ]

    def build_detail_charts(self, case: int, event: Event) -> tuple[Event, Chart, Chart]:
        """Chart `event` with its context, and the nearest normal segment."""
        signal = self.new_cases[case]
        segments = Segments.from_cases(self.normal, self.normal_cases)
        context = max(_MIN_CONTEXT_STEPS, (event.end - event.start) // 2)
        start = max(event.start - context, 0)
        end = min(event.end + context, signal.shape[1])
        max_length = min(_MAX_DETAIL_STEPS, int(segments.lengths.max()))
        if end - start > max_length:
            start = int(np.clip(event.peak - max_length // 2, start, end - max_length))
            end = start + max_length

        channels = event.channels[:_MAX_DETAIL_CHANNELS]
        excerpt = signal[:, start:end]
        nearest_case, nearest_start = find_nearest_segment(excerpt, channels, self.normal_cases, segments, self.scale)
        nearest_end = nearest_start + end - start
        lanes, nearest_lanes = self._build_lanes(
            [excerpt, self.normal_cases[nearest_case][:, nearest_start:nearest_end]], channels
        )
        caption = _format_span(self.new, case, event.start, event.end)
        event_chart = Chart(caption, lanes, _build_axis(self.new, case, start, end), [_build_mark(event, start, end)])
        nearest_span = self.normal, nearest_case, nearest_start, nearest_end
        nearest_chart = Chart(_format_span(*nearest_span), nearest_lanes, _build_axis(*nearest_span), [])
        return event, event_chart, nearest_chart

    def build_context(self) -> dict[str, Any]:
        events = [event for case_events in self.case_events for event in case_events]
        return {
            "n_events": len(events),
            "n_recordings": len(self.new),
            "n_normal_steps": int(self.normal_cases.lengths.sum()),
            "flagged_fraction": sum(event.end - event.start for event in events) / int(self.new_cases.lengths.sum()),
            "threshold": self.detector.threshold_,
            "overviews": self.build_overviews(),
            "details": [self.build_detail_charts(case, event) for case, event in self.top_events],
        }


def write_report(detector: Any, normal: Dataset, new: Dataset, case_events: list[list[Event]], path: FilePath) -> None:
    """Write the report on `case_events`, found in `new` by a `detector` fitted on the recordings of `normal`."""
    write_page("anomaly.html.jinja", _AnomalyReport(detector, normal, new, case_events).build_context, path)
