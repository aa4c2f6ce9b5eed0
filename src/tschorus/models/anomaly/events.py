"""Events, and the state machine that finds them in the scores of a file or a stream."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Self

import numpy as np

from tschorus.data.settings import count_span_samples
from tschorus.errors import InputError
from tschorus.models.anomaly.calibration import BLOCK_STEPS, ThresholdTracker, calibrate_ratios, combine_reductions
from tschorus.models.anomaly.failures import Failure, FailureTracker, RunCounter
from tschorus.models.anomaly.scoring import AnomalyState

# The values of Event.kind.
ANOMALY = "anomaly"
LEVEL_SHIFT = "level shift"
DRIFT = "drift"
SENSOR_FAILURE = "sensor failure"
UNSEEN_MODE = "unseen mode"

# The lowest ratio of an event's score to the threshold for each severity.
_SEVERITY_RATIOS = {"high": 4, "medium": 2, "low": -np.inf}
_MIN_RELATIVE_CONTRIBUTION = 0.6
_MAX_REPORTED_CHANNELS = 5

_MAX_EVENT_GAP = 32  # alarms separated by at most this many steps form one event
# An event continues while its score exceeds this fraction of the distance from the background to the threshold.
_ANOMALY_RELEASE_FRACTION = 0.8
_MIN_UNSEEN_STEPS = 64

# A lasting change is confirmed by this many steps above the lowest moving threshold, or outside the training levels.
_CHANGE_STEPS = 1024
_OUT_OF_RANGE_STEPS = 128
_MAX_UNCONFIRMED_STEPS = 2048
_MAX_CHANGE_GAP = 512
MAX_BACKDATED_STEPS = 256  # a change starts where the level left its range, up to this long before it passed the margin
_RELEASE_FRACTION = 0.6  # of that threshold or the range's margin; a change continues above it
# A change is drift if the blocks before it already had this fraction of its first block's deviation.
_ONSET_BLOCKS = 5
_MIN_DRIFT_DEVIATION = 0.45
_MIN_DRIFT_START = 640  # before this step, any deviation grows, because the long windows do not score the edge
_RECOVERY_STEPS = 128


@dataclass(frozen=True)
class Event:
    """An anomaly, lasting change, sensor failure or unseen mode in one case. Positions are step indices."""

    start: int
    end: int  # exclusive
    peak: int
    score: float  # at the peak
    # Each channel's localized score, in a weighted sum over the steps in alarm. 1 or 0 in a sensor failure.
    contributions: np.ndarray
    kind: str
    detected_at: int  # the step whose score confirmed the event
    threshold: float

    @classmethod
    def from_failure(cls, failure: Failure, threshold: float) -> Self:
        score, mask = score_failure(failure, threshold), failure.channel_mask * 1.0
        return cls(failure.start, failure.end, failure.onset, score, mask, SENSOR_FAILURE, failure.onset, threshold)

    def merge_with(self, other: Event) -> Event:
        """Return the union of both events, with the kind of this one."""
        highest = other if other.score > self.score else self
        return replace(
            self,
            start=min(self.start, other.start),
            end=max(self.end, other.end),
            peak=highest.peak,
            score=highest.score,
            contributions=self.contributions + other.contributions,
        )

    @property
    def severity(self) -> str:
        """The value "low", "medium" from twice the threshold, or "high" from four times the threshold."""
        return next(name for name, ratio in _SEVERITY_RATIOS.items() if self.score >= ratio * self.threshold)

    @property
    def channels(self) -> list[int]:
        """The indices of the channels that contribute most, in descending order of contribution."""
        ranked = np.argsort(-self.contributions, kind="stable")[:_MAX_REPORTED_CHANNELS]
        return ranked[self.contributions[ranked] >= _MIN_RELATIVE_CONTRIBUTION * self.contributions.max()].tolist()

    def is_explained_by(self, failures: Iterable[Failure]) -> bool:
        """Return whether each of `channels` has a failure that covers at least half of this event.

        Only failures whose onset precedes the event's end count, because a stream has no later ones yet.
        """
        is_explained = np.zeros(len(self.contributions), dtype=bool)
        for failure in failures:
            overlap = min(self.end, failure.end) - max(self.start, failure.start)
            if failure.onset < self.end and 2 * overlap >= self.end - self.start:
                is_explained |= failure.channel_mask
        return bool(is_explained[self.channels].all())


def score_failure(failure: Failure, threshold: float) -> float:
    """Return a score above `threshold` that grows with the logarithm of the failure's length."""
    return threshold * float(np.log2(2 + failure.excess))


@dataclass(frozen=True)
class EventSettings:
    """The options of event detection, which need no refitting."""

    sensitivity: float = 1.0
    min_steps: int = 1
    open_events: bool = False  # whether a stream also returns a row when an event opens

    @classmethod
    def from_options(
        cls, sensitivity: float | None, min_duration: int | str | None, rate: float | None, open_events: bool = False
    ) -> Self:
        if sensitivity is None:
            sensitivity = 1.0
        if not (isinstance(sensitivity, Real) and 0 < sensitivity < np.inf):
            raise InputError(f"`sensitivity={sensitivity!r}` must be a positive number, such as 0.5 or 2.")
        min_steps = 1 if min_duration in (None, 0, "0") else count_span_samples(min_duration or 1, rate, "min_duration")
        return cls(float(sensitivity), min_steps, open_events)


class ScoreCalibrator:
    """Turns the chunks of one recording's channel scores into step scores, in time order."""

    def __init__(self, state: AnomalyState) -> None:
        self._state = state
        self._tracker = ThresholdTracker(state.calibration) if state.calibration else None

    def add_steps(self, channel_scores: np.ndarray) -> ScoredChunk:
        """Process one segment's result of `AnomalyScorer.score_steps`, with shape `(4, channels, time)`."""
        state = self._state
        scores = state.scorer.aggregate_channels(channel_scores[:2])
        ratios = scores / np.array([[state.step_threshold], [state.localized_threshold]])
        is_defined = ~np.isnan(np.delete(channel_scores[2], state.scorer.context_channels, axis=0)).all(axis=0)
        has_values = np.logical_or.reduceat(is_defined, np.arange(0, len(is_defined), BLOCK_STEPS))
        if self._tracker is None:
            ones = np.ones(len(has_values))
            return ScoredChunk(channel_scores, scores[0], ratios, ratios.min(axis=0), ones, ones, has_values)
        values = combine_reductions(ratios)
        thresholds, medians = self._tracker.add_steps(values, has_values)
        is_alarm = values[0] > thresholds.repeat(BLOCK_STEPS)[: values.shape[1]]
        # Triggers are stricter than the step alarms, so that events exclude an anomaly's surroundings.
        triggers = values.mean(axis=0)
        step_scores = state.step_threshold * calibrate_ratios(ratios[0], is_alarm)
        releases = medians + _ANOMALY_RELEASE_FRACTION * (thresholds - medians)
        return ScoredChunk(channel_scores, step_scores, ratios, triggers, thresholds, releases, has_values)


@dataclass(frozen=True)
class ScoredChunk:
    """Consecutive steps, starting at a block boundary. A ratio is a score divided by its fixed threshold."""

    channel_scores: np.ndarray
    step_scores: np.ndarray
    ratios: np.ndarray  # (2, time): of the mean and the localized score
    triggers: np.ndarray  # the ratio that opens an event above `thresholds`, and keeps it open above `releases`
    thresholds: np.ndarray  # per block
    releases: np.ndarray
    has_values: np.ndarray  # false in a dropout or an unseen mode, and for a scorer without level ranges

    @cached_property
    def event_ratios(self) -> np.ndarray:
        """The ratios that give an event's score: the localized ones, which a nearby anomaly does not raise."""
        return np.maximum(self.ratios[1], self.triggers)


class _RunTracker:
    """Finds runs of alarms with hysteresis. The release level is fixed when a run opens, so no run raises its own."""

    def __init__(self, kind: str, threshold: float) -> None:
        self._kind = kind
        self._threshold = threshold
        self._release = 0.0
        self._scale = 1.0
        self.event: Event | None = None

    def add_block(
        self,
        first_step: int,
        triggers: np.ndarray,
        levels: tuple[float, float],
        ratios: np.ndarray,
        contributions: np.ndarray,
    ) -> list[Event]:
        """Return the runs that end. `levels` holds the threshold and the release level, and `ratios` sets the score."""
        finished = []
        offset = 0
        is_alarm = triggers > levels[0]
        while self.event or is_alarm[offset:].any():
            if self.event is None:
                offset += int(is_alarm[offset:].argmax())
                self._scale, self._release = levels
                start, zeros = first_step + offset, np.zeros(len(contributions))
                self.event = Event(start, start, start, -np.inf, zeros, self._kind, start, self._threshold)
            steps = offset + np.flatnonzero((is_alarm | (triggers > self._release))[offset:])
            is_separate = np.diff(steps, prepend=self.event.end - 1 - first_step) > _MAX_EVENT_GAP + 1
            count = int(is_separate.argmax()) if is_separate.any() else len(steps)
            if count:
                peak = steps[ratios[steps[:count]].argmax()]
                self.event = self.event.merge_with(
                    replace(
                        self.event,
                        end=first_step + int(steps[count - 1]) + 1,
                        peak=first_step + int(peak),
                        score=float(self._threshold * ratios[peak] / self._scale),
                        contributions=contributions[:, steps[:count]] @ ratios[steps[:count]].astype(np.float64),
                    )
                )
            if count == len(steps) and first_step + len(triggers) - self.event.end <= _MAX_EVENT_GAP:
                break
            finished += self.close_run()
            offset = int(steps[count]) if count < len(steps) else len(triggers)
        return finished

    def close_run(self) -> list[Event]:
        event, self.event = self.event, None
        return [event] if event else []


class _ChangeTracker:
    """Finds lasting changes, block by block. It compares with the training data only, so it never adapts to a fault."""

    def __init__(self, threshold: float, sensitivity: float) -> None:
        self._threshold = threshold
        self._sensitivity = sensitivity
        self._recent_deviations: list[float] = []
        self._alarm_steps = self._out_of_range_steps = self._gap_steps = 0
        self._in_range_end = 0  # of the last block in which no level stayed outside its range
        self.event: Event | None = None
        self.is_confirmed = False

    def add_block(
        self, start: int, end: int, ratio: float, excess: float, is_out_of_range: bool, contributions: np.ndarray
    ) -> list[Event]:
        """Process a block's median score ratio and lowest level excess. Return the change, if it ends.

        `is_out_of_range` is true if even the short moving mean is outside its range throughout the block.
        """
        deviation = max(ratio, excess)
        if self.event and not self.is_confirmed:
            is_expired = start - self.event.start >= _MAX_UNCONFIRMED_STEPS
            if is_expired or deviation <= _RELEASE_FRACTION:
                self.event = None
        if self.event is None and deviation > 1:
            is_gradual = np.median(self._recent_deviations or [0]) > _MIN_DRIFT_DEVIATION * deviation
            kind = DRIFT if is_gradual and start >= _MIN_DRIFT_START else LEVEL_SHIFT
            onset = max(self._in_range_end, start - MAX_BACKDATED_STEPS) if excess > 1 else start
            self.event = Event(onset, end, start, -np.inf, 0 * contributions, kind, start, self._threshold)
            self._alarm_steps = self._out_of_range_steps = 0
        self._recent_deviations = [*self._recent_deviations[1 - _ONSET_BLOCKS :], deviation]
        if excess <= 0:
            self._in_range_end = end
        if self.event is None:
            return []
        if deviation <= _RELEASE_FRACTION:
            self._gap_steps += end - start
            return self.close_change() if self._gap_steps >= _MAX_CHANGE_GAP else []
        self._gap_steps = 0
        # The excess is not compressed like the terms of the score, so its logarithm is used.
        score = self._threshold * max(ratio / self._sensitivity, float(np.log2(1 + excess / self._sensitivity)))
        block = replace(self.event, end=end, peak=(start + end) // 2, score=score, contributions=contributions)
        self.event = self.event.merge_with(block)
        self._alarm_steps += (end - start) * (deviation > 1)
        self._out_of_range_steps += (end - start) * is_out_of_range
        is_long = self._alarm_steps >= _CHANGE_STEPS or self._out_of_range_steps >= _OUT_OF_RANGE_STEPS
        if is_long and not self.is_confirmed:
            self.event, self.is_confirmed = replace(self.event, detected_at=end - 1), True
        return []

    def close_change(self) -> list[Event]:
        finished = [self.event] if self.event and self.is_confirmed else []
        self.event, self.is_confirmed = None, False
        return finished


class EventTracker:
    """Finds the events of one recording, with the same result however its blocks are divided between calls."""

    def __init__(self, state: AnomalyState, settings: EventSettings) -> None:
        self._state = state
        self._settings = settings
        self._anomalies = _RunTracker(ANOMALY, state.step_threshold)
        self._modes = _RunTracker(UNSEEN_MODE, state.step_threshold)
        self._changes = _ChangeTracker(state.step_threshold, settings.sensitivity)
        self._pending: list[Event] = []  # finished anomalies that may be the onset or the end of a change
        self.step_count = 0

    @property
    def unfinished_events(self) -> list[Event]:
        """All events that a later call may return, including unconfirmed ones."""
        trackers = self._anomalies, self._modes, self._changes
        return [*self._pending, *(tracker.event for tracker in trackers if tracker.event)]

    @property
    def open_events(self) -> list[Event]:
        """The unfinished events that are confirmed, and that are not part of a lasting change."""
        change = self._changes.event if self._changes.is_confirmed else None
        anomalies = [event for event in [*self._pending, self._anomalies.event] if event]
        if change:
            for onset in filter(self._is_onset, anomalies):
                change = change.merge_with(onset)
            anomalies = [event for event in anomalies if not self._is_onset(event)]
        return self._filter_events(event for event in [change, *anomalies, self._modes.event] if event)

    def add_steps(self, chunk: ScoredChunk) -> tuple[list[Event], np.ndarray]:
        """Return the events that end in `chunk`, and whether each of its blocks is in alarm."""
        sensitivity, n_steps = self._settings.sensitivity, len(chunk.triggers)
        starts = np.arange(0, n_steps, BLOCK_STEPS)
        is_context = np.isin(np.arange(chunk.channel_scores.shape[1]), self._state.scorer.context_channels)[:, None]
        localized, excess, slow_excess = chunk.channel_scores[1:]
        offsets = np.fmax(excess * is_context, 0)
        distances = offsets.max(axis=0)
        level_excess = np.fmax(np.minimum.reduceat(excess * ~is_context, starts, axis=1), 0) * sensitivity
        slow_level_excess = np.fmax(np.minimum.reduceat(slow_excess, starts, axis=1), 0) * sensitivity
        all_excess = np.maximum(level_excess, slow_level_excess)
        margin = self._state.calibration.margin if self._state.calibration else 1
        padded = np.pad(chunk.ratios[1], (0, -n_steps % BLOCK_STEPS), mode="symmetric")
        medians = np.median(padded.reshape(-1, BLOCK_STEPS), axis=1) * sensitivity / margin
        is_alarm = np.maximum.reduceat(chunk.triggers, starts) * sensitivity > chunk.thresholds
        is_unseen = np.maximum.reduceat(distances, starts) > 1

        finished: list[Event] = []
        blocks = zip(starts.tolist(), all_excess.max(axis=0).tolist(), level_excess.max(axis=0).tolist(), strict=True)
        for block, (start, max_excess, fast_excess) in enumerate(blocks):
            steps = slice(start, start + BLOCK_STEPS)
            first_step = self.step_count
            self.step_count += min(BLOCK_STEPS, n_steps - start)
            if is_alarm[block] or self._anomalies.event:
                levels = chunk.thresholds[block], chunk.releases[block]
                triggers = chunk.triggers[steps] * sensitivity
                self._pending += self._anomalies.add_block(
                    first_step, triggers, levels, chunk.event_ratios[steps], localized[:, steps]
                )
            if is_unseen[block] or self._modes.event:
                ratios = np.log2(1 + distances[steps])
                finished += self._modes.add_block(first_step, distances[steps], (1, 1), ratios, offsets[:, steps])
            if chunk.has_values[block]:  # a dropout neither starts nor ends a change
                ratio = float(medians[block])
                contributions = localized[:, steps].sum(axis=1, dtype=np.float64)
                if max_excess > max(ratio, _RELEASE_FRACTION):
                    contributions = all_excess[:, block] / max_excess * BLOCK_STEPS * self._state.localized_threshold
                finished += self._changes.add_block(
                    first_step, self.step_count, ratio, max_excess, fast_excess > 1, contributions
                )
            if self._pending or self._anomalies.event:
                finished += self._resolve_anomalies(is_final=False)
            if self._changes.is_confirmed and self._changes.event and self._changes.event.end > first_step:
                is_alarm[block] = True
        return self._filter_events(finished), is_alarm

    def add_pause(self) -> list[Event]:
        """End the open anomaly and unseen mode. A lasting change continues after a pause."""
        self._pending += self._anomalies.close_run()
        return self._filter_events([*self._modes.close_run(), *self._resolve_anomalies(is_final=False)])

    def close_events(self) -> list[Event]:
        """End all events, at the end of the recording."""
        finished = self.add_pause()
        return finished + self._filter_events([*self._resolve_anomalies(is_final=True), *self._changes.close_change()])

    def _is_onset(self, anomaly: Event) -> bool:
        """Return whether `anomaly` began before the moving threshold could adapt to the current change."""
        return self._changes.event is not None and anomaly.start < self._changes.event.start + _CHANGE_STEPS

    def _resolve_anomalies(self, is_final: bool) -> list[Event]:
        """Merge the anomalies at the onset and the end of a change into it, and return those that are separate."""
        changes, anomaly = self._changes, self._anomalies.event
        if changes.is_confirmed and anomaly and self.step_count - anomaly.start >= _CHANGE_STEPS:
            self._pending += self._anomalies.close_run()
        pending, self._pending, finished = self._pending, [], []
        for event in pending:
            change = changes.event
            is_recent = self.step_count - event.end < _RECOVERY_STEPS and not is_final
            if change is None or event.end + _RECOVERY_STEPS < change.start:
                finished.append(event)
            elif not changes.is_confirmed:
                (finished if is_final else self._pending).append(event)
            elif self._is_onset(event):
                changes.event = change.merge_with(event)
            elif is_recent:
                self._pending.append(event)
            elif event.start - BLOCK_STEPS <= change.end <= event.end + BLOCK_STEPS < self.step_count:
                changes.event = change.merge_with(event)
            else:
                finished.append(event)
        return finished

    def _filter_events(self, events: Iterable[Event]) -> list[Event]:
        """Drop the events that are too short, and delay the detection of the others until they are long enough."""
        results = []
        for event in events:
            min_steps = max(self._settings.min_steps, _MIN_UNSEEN_STEPS if event.kind == UNSEEN_MODE else 1)
            if event.end - event.start >= min_steps:
                results.append(replace(event, detected_at=max(event.detected_at, event.start + min_steps - 1)))
        return results


# The classes that hold the state of one recording, which a stream's checkpoint stores.
EVENT_STATE_CLASSES = (
    *(Event, EventTracker, _RunTracker, _ChangeTracker, ScoreCalibrator, ThresholdTracker),
    *(Failure, FailureTracker, RunCounter),
)
