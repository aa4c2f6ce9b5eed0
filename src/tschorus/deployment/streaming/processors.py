"""Stream processors for models that predict on windows, and the reporting of unfamiliar windows."""

import logging
import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from tschorus.data.columns import MISSING
from tschorus.data.dataset import Dataset
from tschorus.data.events import ViterbiSmoother, validate_change_cost
from tschorus.data.recordings import Recording
from tschorus.data.windows import Windows, require_windows
from tschorus.deployment.streaming.base import Row, StreamLog, Update, append_chunk, copy_tail
from tschorus.deployment.timeline import (
    add_label_columns,
    build_case_table,
    build_span_table,
    compute_label_probabilities,
    compute_overlap_midpoints,
    get_output_labels,
    predict_score_table,
    timeline,
)
from tschorus.io.assembly.windowing import RecordingCases
from tschorus.models.descriptors.familiarity import (
    FAMILIARITY_THRESHOLD,
    MIN_REPORTED_UNFAMILIAR_FRACTION,
    describe_unfamiliar_count,
)

logger = logging.getLogger(__name__)

_RECENT_WINDOW_COUNT = 50
_MIN_UNFAMILIAR_COUNT = round(MIN_REPORTED_UNFAMILIAR_FRACTION * _RECENT_WINDOW_COUNT)
# Smoothing cannot decide while two classes are tied. After this many windows it takes the most probable class.
_MAX_PENDING_WINDOWS = 100


class WindowBuffer:
    """Cuts a live signal into the same windows as its file. Buffers less than one window between calls."""

    def __init__(self, length: int, step: int, log: StreamLog) -> None:
        self._log = log
        self.last_windows: Dataset | None = None  # the last result of `process_chunk`
        self.length = length
        self.step = step
        self._buffer: Recording | None = None
        self._n_samples = 0
        self._next_start = 0  # counted from the recording's first sample
        self._run = 0
        self._next_run_start: int | None = None
        self._has_fractional_times = False

    def process_chunk(self, chunk: Recording) -> Dataset | None:
        """Return the windows that `chunk` completes, except all-missing ones. Run indices continue across calls."""
        self.last_windows = None
        buffer = append_chunk(self._buffer, chunk)
        self._n_samples += len(chunk)
        origin = self._n_samples - len(buffer)
        starts = np.arange(self._next_start - origin, len(buffer) - self.length + 1, self.step)
        self._next_start += len(starts) * self.step
        self._buffer = copy_tail(buffer, self._next_start - origin)
        if not len(starts):
            return None
        cases = RecordingCases(buffer.with_time_axis(rate=None), starts, self.length, np.full(len(starts), MISSING))
        cases = cases.select_cases(cases.has_values())
        self._log.count_rows(
            "Left out {:,} window(s) in which every value is missing.", len(starts) - len(cases.starts)
        )
        if not len(cases.starts):
            return None

        recording_indices = np.zeros(len(cases.starts), dtype=int)
        runs = self._assign_runs(origin + cases.starts)
        windows = Windows([buffer.values], recording_indices, cases.starts, self.length, runs)
        first_times, last_times = self._compute_bounds(cases, origin, buffer.rate)
        ids = np.array([buffer.id], dtype=object)[recording_indices]
        self.last_windows = Dataset(windows, ids=ids, starts=first_times, ends=last_times)
        return self.last_windows

    def reset(self) -> None:
        self._buffer = None
        self._next_start = self._n_samples
        self._next_run_start = None

    def _assign_runs(self, starts: np.ndarray) -> np.ndarray:
        is_run_start = np.append(starts[0] != self._next_run_start, np.diff(starts) != self.step)
        runs = self._run + is_run_start.cumsum()
        self._run = runs[-1]
        self._next_run_start = starts[-1] + self.step
        return runs

    def _compute_bounds(self, cases: RecordingCases, origin: int, rate: float | None) -> np.ndarray:
        bounds = cases.get_bounds()
        times = cases.recording.times
        if times is None:
            return (origin + bounds) / rate if rate else origin + bounds
        # Keep the type stable: one window may have integer bounds although other timestamps are fractional.
        self._has_fractional_times |= bool((times[: cases.starts[-1] + self.length] % 1).any())
        return bounds.astype(float) if self._has_fractional_times and bounds.dtype.kind == "i" else bounds


@dataclass(frozen=True)
class _Span:
    """A window, or consecutive windows of one class. `id`, `start` and `end` have shape (1,)."""

    id: np.ndarray
    start: np.ndarray
    end: np.ndarray
    score_sums: np.ndarray
    n_windows: int = 1


class ClassifierProcessor:
    """Returns a classifier's windows immediately, and its events once smoothing has fixed their ends."""

    def __init__(self, model: Any, windows: WindowBuffer, change_cost: float | None, unknown: float | None) -> None:
        validate_change_cost(change_cost)
        self._model = model
        self._windows = windows
        self._unknown = unknown
        self._labels = get_output_labels(model, unknown)
        self._change_cost = change_cost
        self._columns: list[str] = []
        self._run = None
        self._smoother = self._create_smoother()
        self._pending: deque[_Span] = deque()
        self._event: _Span | None = None
        self._event_code = 0

    def _create_smoother(self) -> ViterbiSmoother:
        overlap = max(1, self._windows.length / self._windows.step)
        return ViterbiSmoother(len(self._labels), overlap, self._change_cost)

    def process_chunk(self, chunk: Recording) -> Update:
        data = self._windows.process_chunk(chunk)
        if data is None:
            return Update([], [])
        assert data.ids is not None
        assert data.starts is not None
        assert data.ends is not None
        scores = predict_score_table(self._model, data)
        self._columns = scores.columns
        values = scores.to_numpy()
        probabilities = compute_label_probabilities(scores, self._unknown)
        events = []
        for row, run in enumerate(require_windows(data.X).runs):
            if run != self._run:
                events += self._end_run()
                self._run = run
            self._pending.append(_Span(data.ids[[row]], data.starts[[row]], data.ends[[row]], values[row].copy()))
            self._smoother.update(probabilities[[row]])
            events += self._assign_codes(self._smoother.pop_finalized(_MAX_PENDING_WINDOWS))
        return Update(self._build_rows(build_case_table(data), probabilities.argmax(axis=1), scores), events)

    def flush(self) -> Update:
        self._windows.reset()
        return Update([], self._end_run())

    def _end_run(self) -> list[Row]:
        events = self._assign_codes(self._smoother.decode_path())
        if self._event is not None:
            events += self._build_event_rows(self._event, self._event.end)
        self._event = None
        self._smoother = self._create_smoother()
        return events

    def _assign_codes(self, codes: np.ndarray) -> list[Row]:
        """Assign class `codes` to the oldest pending windows, and return the events that end as a result."""
        events = []
        for code in codes:
            window = self._pending.popleft()
            event = self._event
            if event is None:
                self._event = window
            elif code == self._event_code:
                sums = event.score_sums + window.score_sums
                self._event = _Span(event.id, event.start, window.end, sums, event.n_windows + 1)
            else:
                boundary = compute_overlap_midpoints(event.end, window.start)
                events += self._build_event_rows(event, boundary)
                self._event = _Span(window.id, boundary, window.end, window.score_sums)
            self._event_code = code
        return events

    def _build_event_rows(self, event: _Span, end: np.ndarray) -> list[Row]:
        means = pl.DataFrame(event.score_sums[None] / event.n_windows, schema=self._columns, orient="row")
        return self._build_rows(build_span_table(event.id, event.start, end), np.array([self._event_code]), means)

    def _build_rows(self, spans: pl.DataFrame, codes: np.ndarray, scores: pl.DataFrame) -> list[Row]:
        return add_label_columns(spans, self._labels, codes, scores).to_dicts()


class WindowProcessor:
    """Returns one row per window and no events, for a regressor, an embedder or a detector of windows."""

    def __init__(
        self, model: Any, windows: WindowBuffer, build_table: Callable[[Any, Dataset], pl.DataFrame] = timeline
    ) -> None:
        self._model = model
        self._windows = windows
        self._build_table = build_table

    def process_chunk(self, chunk: Recording) -> Update:
        data = self._windows.process_chunk(chunk)
        return Update([] if data is None else self._build_table(self._model, data).to_dicts(), [])

    def flush(self) -> Update:
        self._windows.reset()
        return Update([], [])


class FamiliarityReporter:
    """Tests the most recent windows while the stream runs, and all windows when it ends. Logs each cause once."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._recent: deque[tuple[np.ndarray, float]] = deque(maxlen=_RECENT_WINDOW_COUNT)
        self._window_count = 0
        self._unfamiliar_count = 0
        self._next_check_count = _MIN_UNFAMILIAR_COUNT
        self._reported_causes: set[str] = set()

    def add_windows(self, windows: Dataset, rows: list[Row]) -> None:
        """Record `windows` and their result `rows`, and warn if many recent windows are unfamiliar."""
        if not rows or "familiarity" not in rows[0]:
            return
        for index, row in enumerate(rows):
            self._recent.append((np.array(windows.X[index]), row["familiarity"]))
            self._window_count += 1
            self._unfamiliar_count += row["familiarity"] < FAMILIARITY_THRESHOLD
            if self._unfamiliar_count < self._next_check_count:
                continue
            if sum(familiarity < FAMILIARITY_THRESHOLD for _, familiarity in self._recent) >= _MIN_UNFAMILIAR_COUNT:
                self._next_check_count = self._unfamiliar_count + _RECENT_WINDOW_COUNT // 2
                summary, causes = self._find_new_causes()
                if causes:
                    logger.warning("\n".join([f"{row['id']}, up to {row['end']}: {summary}", *causes]))

    def report_totals(self) -> None:
        if self._unfamiliar_count >= MIN_REPORTED_UNFAMILIAR_FRACTION * self._window_count > 0:
            summary = describe_unfamiliar_count(self._unfamiliar_count, self._window_count)
            logger.warning("\n".join([summary, *self._find_new_causes()[1]]))

    def _find_new_causes(self) -> tuple[str, list[str]]:
        windows, familiarity = zip(*self._recent, strict=True)
        summary, *causes = self._model.familiarity_notes(np.stack(windows), np.array(familiarity)) or [""]
        # A cause is the same if only its estimated factor differs.
        causes_by_key = {re.sub(r" is [\d.e+-]+ times", "", cause): cause for cause in causes}
        new_causes = [cause for key, cause in causes_by_key.items() if key not in self._reported_causes]
        self._reported_causes |= causes_by_key.keys()
        return summary, new_causes
