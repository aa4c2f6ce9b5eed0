"""The stream processor for detectors. A score or event is returned once no later sample can change it."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from tschorus._utils.parallel import limit_blas_threads
from tschorus.data.recordings import Recording
from tschorus.deployment.streaming.base import Row, Update, append_chunk, copy_tail, merge_updates
from tschorus.deployment.timeline import add_anomaly_columns, add_event_columns, build_span_table, get_span_times
from tschorus.errors import InputError
from tschorus.models.anomaly.calibration import BLOCK_STEPS
from tschorus.models.anomaly.events import (
    MAX_BACKDATED_STEPS,
    SENSOR_FAILURE,
    Event,
    EventSettings,
    EventTracker,
    ScoreCalibrator,
)
from tschorus.models.anomaly.failures import INTERVAL_SAMPLE_STEPS, Failure, FailureTracker, measure_gap

logger = logging.getLogger(__name__)

_MAX_CHUNK_STEPS = 1 << 13
_MAX_EVENT_DELAY = 1 << 12  # an upper bound on the steps between the end of an event and its row


class AnomalyProcessor:
    """Buffers the steps that pending scores depend on. Step indices count from the recording's first sample."""

    def __init__(self, detector: Any, settings: EventSettings) -> None:
        state = detector.state_
        if state.scorer.receptive_field is None:
            raise InputError("A detector with `cold_start=True` scores whole recordings, so it has no stream.")
        self._detector = detector
        self._settings = settings
        self._buffer: Recording | None = None
        self._origin = 0  # the index of the first buffered step
        self._calibrator = ScoreCalibrator(state)
        self._event_tracker = EventTracker(state, settings)
        self._failure_tracker = state.failure_limits and FailureTracker(state.failure_limits)
        self._failures: list[Failure] = []  # those that can still explain another event
        self._open_keys: list[tuple[str, int]] = []  # of the open events that have been reported
        # An event can start long before the buffered samples, so the times of its bounds are kept by step.
        self._times: dict[int, float] = {}
        self._recent: Recording | None = None  # the last scored samples
        self._is_after_pause = False

    def process_chunk(self, chunk: Recording) -> Update:
        updates = []
        for start in range(0, len(chunk), _MAX_CHUNK_STEPS):
            self._buffer = append_chunk(self._buffer, chunk.select_rows(slice(start, start + _MAX_CHUNK_STEPS)))
            final_end = self._origin + len(self._buffer) - self._detector.state_.scorer.lookahead
            n_blocks = (final_end - self._event_tracker.step_count) // BLOCK_STEPS
            if n_blocks > 0:
                updates.append(self._score_steps(n_blocks * BLOCK_STEPS, self._buffer))
        return merge_updates(updates)

    def flush(self) -> Update:
        if self._buffer is None:
            return Update([], [])
        n_steps = self._origin + len(self._buffer) - self._event_tracker.step_count
        update = self._score_steps(n_steps, self._buffer, is_before_pause=True)
        self._buffer = None
        self._origin = self._event_tracker.step_count
        return update

    def close(self) -> Update:
        """End the recording after `flush`, and return the events that a pause does not end."""
        return Update([], self._build_event_rows(self._drop_explained(self._event_tracker.close_events())))

    def _score_steps(self, n_steps: int, buffer: Recording, is_before_pause: bool = False) -> Update:
        scorer, first_step = self._detector.state_.scorer, self._event_tracker.step_count
        rows = slice(first_step - self._origin, first_step + n_steps - self._origin)
        chunk = buffer.select_rows(rows)
        windows: list[Row] = []
        finished_failures, open_failures = self._track_failures(chunk, is_before_pause)
        events: list[Event] = []
        if n_steps:  # a scorer without lookahead may have nothing left at a pause
            with limit_blas_threads(multithreaded=False):
                channel_scores = scorer.score_steps(buffer.values[None].astype(np.float64), self._detector.device)
            scored = self._calibrator.add_steps(channel_scores[:, 0, :, rows])
            events, is_alarm = self._event_tracker.add_steps(scored)
            windows = self._build_window_rows(scored.step_scores, is_alarm, first_step, buffer)
            self._recent = append_chunk(self._recent, chunk)
        if is_before_pause:
            events += self._event_tracker.add_pause()

        def convert_failures(failures: list[Failure]) -> list[Event]:
            return [Event.from_failure(failure, self._detector.threshold_) for failure in failures]

        event_rows = self._build_event_rows([*self._drop_explained(events), *convert_failures(finished_failures)])
        open_events = [*self._drop_explained(self._event_tracker.open_events), *convert_failures(open_failures)]
        event_rows += self._report_open_events(open_events)
        self._retain_times()
        n_dropped = max(0, first_step + n_steps - scorer.receptive_field - self._origin)
        self._buffer = copy_tail(buffer, n_dropped)
        self._origin += n_dropped
        self._is_after_pause = is_before_pause
        return Update(windows, event_rows)

    def _track_failures(self, chunk: Recording, is_before_pause: bool) -> tuple[list[Failure], list[Failure]]:
        """Return the failures that end in `chunk`, and those that are open after it."""
        tracker = self._failure_tracker
        if tracker is None:
            return [], []
        finished: list[Failure] = []
        if self._is_after_pause and self._recent and self._recent.times is not None and chunk.times is not None:
            time_axis = replace(chunk.time_axis, times=np.append(self._recent.times, chunk.times[:1]))
            finished += tracker.check_gap(measure_gap(time_axis, len(self._recent)))
        finished += tracker.add_steps(chunk.values)
        if is_before_pause:
            finished += tracker.close_failures()
        unfinished = tracker.get_open_failures()
        # The earlier version of a failure that was open is shorter, and so explains nothing that the new one does not.
        current_keys = {(failure.start, failure.onset) for failure in [*finished, *unfinished]}
        self._failures = [*finished, *unfinished] + [
            failure
            for failure in self._failures
            if 2 * failure.end - failure.start + _MAX_EVENT_DELAY > self._event_tracker.step_count
            and (failure.start, failure.onset) not in current_keys
        ]
        return finished, unfinished

    def _drop_explained(self, events: Iterable[Event]) -> list[Event]:
        return [event for event in events if not event.is_explained_by(self._failures)]

    def _report_open_events(self, events: list[Event]) -> list[Row]:
        """Log the events that have opened since the last call, and return their rows if they are requested."""
        opened = [event for event in events if (event.kind, event.detected_at) not in self._open_keys]
        self._open_keys = [(event.kind, event.detected_at) for event in events]
        rows: list[Row] = [row | {"end": None} for row in self._build_event_rows(opened)]
        for row in rows:
            subject = f"{'An' if row['kind'][0] in 'aeiou' else 'A'} {row['kind']}"
            channels = f": {row['channels']}" if row["kind"] == SENSOR_FAILURE else ""
            logger.info("%s begins in %s at %s%s.", subject, row["id"], row["start"], channels)
        return rows if self._settings.open_events else []

    def _get_time(self, step: int, recent_times: np.ndarray) -> float:
        index = step - self._event_tracker.step_count + len(recent_times)
        return recent_times[index] if index >= 0 else self._times[step]

    def _retain_times(self) -> None:
        """Keep the times that later rows can need, and free the scored samples."""
        recent = self._recent
        if recent is None:
            return
        if recent.times is not None:
            steps = [step for event in self._event_tracker.unfinished_events for step in (event.start, event.end - 1)]
            if self._failure_tracker:
                steps += [step for step in self._failure_tracker.run_starts if step < self._event_tracker.step_count]
            self._times = {int(step): self._get_time(step, recent.times) for step in steps}
        self._recent = copy_tail(recent, max(0, len(recent) - max(INTERVAL_SAMPLE_STEPS, MAX_BACKDATED_STEPS)))

    def _build_event_rows(self, events: list[Event]) -> list[Row]:
        recent = self._recent
        if not events or recent is None:
            return []
        time_axis, spans = recent.time_axis, [(event.start, event.end) for event in events]
        if recent.times is not None:
            # Two recent times come first, so that get_span_times gives the column the recording's number type.
            context = recent.times[:2]
            bounds = [self._get_time(step, recent.times) for start, end in spans for step in (start, end - 1)]
            time_axis = replace(time_axis, times=np.append(context, bounds))
            spans = [(index, index + 2) for index in range(len(context), len(context) + len(bounds), 2)]
        table = build_span_table(np.full(len(events), recent.id, dtype=object), *get_span_times(time_axis, spans))
        return add_event_columns(self._detector, table, events).to_dicts()

    def _build_window_rows(
        self, scores: np.ndarray, is_alarm: np.ndarray, first_step: int, buffer: Recording
    ) -> list[Row]:
        """Return a row per block of steps: its maximum score, and whether it has an alarm or a sensor failure."""
        offsets = np.arange(0, len(scores), BLOCK_STEPS)
        starts, ends = first_step + offsets, first_step + np.minimum(offsets + BLOCK_STEPS, len(scores))
        origin = 0 if buffer.times is None else self._origin
        times = get_span_times(buffer.time_axis, list(zip(starts - origin, ends - origin, strict=True)))
        for failure in self._failures:
            is_alarm = is_alarm | ((failure.onset < ends) & (failure.end > starts))
        spans = build_span_table(np.full(len(starts), buffer.id, dtype=object), *times)
        return add_anomaly_columns(spans, np.maximum.reduceat(scores, offsets), is_alarm).to_dicts()
