"""The recordings to label and their cases. A position indexes the samples of all recordings, concatenated."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tschorus.data.dataset import Dataset
from tschorus.data.recordings import Recording
from tschorus.data.windows import Windows
from tschorus.errors import InputError
from tschorus.io.assembly.windowing import build_dataset, compute_majority_labels
from tschorus.io.case_files import convert_to_recordings
from tschorus.io.pipeline import run_pipeline
from tschorus.io.read import build_request
from tschorus.labelling.app.runs import Runs

_DEFAULT_WINDOW_SECONDS = 2
_DEFAULT_WINDOW_STEPS = 128  # if the rate is unknown
_MIN_WINDOW_STEPS = 32
_MAX_WINDOW_STEPS = 4096
# Without `window`, at least this many recordings of at most this many default windows are labelled whole.
_MIN_CLIP_COUNT = 10
_MAX_CLIP_WINDOWS = 4


@dataclass(frozen=True)
class Track:
    """A recording with the x axis of the page: seconds from its first sample, or steps if no unit is known."""

    recording: Recording
    offset: int  # the position of its first sample

    @property
    def end(self) -> int:
        return self.offset + len(self.recording)

    @property
    def has_seconds(self) -> bool:
        return bool(self.recording.rate or self._seconds_per_unit)

    @property
    def _seconds_per_unit(self) -> float | None:
        clock = self.recording.clock
        return clock.seconds_per_unit if clock and self.recording.times is not None else None

    @cached_property
    def x(self) -> np.ndarray:
        """The x of each sample, followed by the x at which the recording ends."""
        times = self.recording.times
        step = 1 / (self.recording.rate or 1)
        if times is None or not self._seconds_per_unit:
            return np.arange(len(self.recording) + 1) * step
        elapsed = (times - times[0]) * self._seconds_per_unit
        return np.append(elapsed, elapsed[-1] + step)

    @cached_property
    def _is_segment_start(self) -> np.ndarray:
        mask = np.zeros(len(self.x), dtype=bool)
        mask[list(self.recording.segment_starts)] = True
        return mask

    def get_end_x(self, rows: np.ndarray) -> np.ndarray:
        """Return the x at which intervals that end before `rows` end, excluding a pause that follows them."""
        step = self.x[-1] - self.x[-2]
        return np.where(self._is_segment_start[rows], self.x[rows - 1] + step, self.x[rows])

    def find_positions(self, start: float, end: float) -> tuple[int, int]:
        """Return the half-open range of the samples whose x is in `[start, end)`."""
        first, last = np.searchsorted(self.x[:-1], [start, end]).tolist()
        return self.offset + first, self.offset + last

    def snap_rows(self, rows: np.ndarray) -> np.ndarray:
        """Move each row to the first one with its timestamp, because a table of times cannot separate them."""
        times = self.recording.times
        if times is None:
            return rows
        return np.where(rows < len(times), np.searchsorted(times, times[rows.clip(max=len(times) - 1)]), rows)


@dataclass(frozen=True)
class Source:
    tracks: list[Track]
    cases: Dataset  # unlabelled; the recordings keep the labels that were read
    case_starts: np.ndarray  # positions, ascending
    case_ends: np.ndarray

    @cached_property
    def boundaries(self) -> np.ndarray:
        """The position at which each track starts, followed by the total sample count."""
        return np.array([0, *(track.end for track in self.tracks)])

    @property
    def is_windowed(self) -> bool:
        return isinstance(self.cases.X, Windows)

    def find_track_indices(self, positions: Any) -> np.ndarray:
        return np.searchsorted(self.boundaries, positions, side="right") - 1

    def get_track(self, index: int) -> Track:
        if not 0 <= index < len(self.tracks):
            raise InputError(f"There is no recording {index}: the indices are 0 to {len(self.tracks) - 1}.")
        return self.tracks[index]

    def describe_span(self, start: int, end: int) -> dict[str, Any]:
        """Return the recording index and the x range of the positions `[start, end)`."""
        index = int(self.find_track_indices(start))
        track = self.tracks[index]
        end_x = track.get_end_x(np.array(min(end, track.end) - track.offset))
        return {"recording": index, "start": float(track.x[start - track.offset]), "end": float(end_x)}

    def compute_case_values(self, runs: Runs) -> np.ndarray:
        """Return the most frequent value of `runs` in each case, by the rule of `tschorus.read` for windows."""
        values = runs.expand(self.boundaries[-1])
        if isinstance(self.cases.X, Windows):
            return compute_majority_labels(values, self.case_starts, self.cases.X.length).astype(int)
        return values[(self.case_starts + self.case_ends) // 2].astype(int)

    def build_case_runs(self, values: np.ndarray) -> Runs:
        """Return runs with one value per case. Overlapping windows meet in the middle of their overlap."""
        overlaps = np.maximum(self.case_ends[:-1] - self.case_starts[1:], 0)
        starts = self.case_starts + np.append(0, overlaps // 2)
        ends = self.case_ends - np.append(overlaps - overlaps // 2, 0)
        return Runs.from_intervals(starts, ends, values)

    def snap_runs(self, runs: Runs) -> Runs:
        """Return `runs` with boundaries that a label table can represent."""
        starts = runs.starts.copy()
        track_indices = self.find_track_indices(starts)
        for index in np.unique(track_indices[track_indices < len(self.tracks)]):
            track = self.tracks[index]
            rows = slice(*np.searchsorted(track_indices, [index, index + 1]))
            starts[rows] = track.offset + track.snap_rows(starts[rows] - track.offset)
        return Runs.from_steps(starts, runs.values)

    def find_cases(self, start: int, end: int) -> np.ndarray:
        """Return the cases that are centred in `[start, end)`, or else those that overlap it."""
        centres = (self.case_starts + self.case_ends) // 2
        rows = np.flatnonzero((start <= centres) & (centres < end))
        return rows if len(rows) else np.flatnonzero((self.case_starts < end) & (self.case_ends > start))


def _choose_window(recordings: list[Recording], rate: float | None) -> int | str | None:
    """Return the default `window`, or None if the recordings are clips that are labelled whole."""
    steps = round(_DEFAULT_WINDOW_SECONDS * rate) if rate else _DEFAULT_WINDOW_STEPS
    max_length = max(end - start for recording in recordings for start, end in recording.segments)
    if len(recordings) >= _MIN_CLIP_COUNT and max_length <= _MAX_CLIP_WINDOWS * max(steps, _MIN_WINDOW_STEPS):
        return None
    window = max(1, min(max(steps, _MIN_WINDOW_STEPS), _MAX_WINDOW_STEPS, max_length // 4))
    return f"{_DEFAULT_WINDOW_SECONDS}s" if rate and window == steps else window


def read_source(data: Any, **options: Any) -> Source:
    """Read `data` with the options of `tschorus.read`. Long recordings get a default `window`."""
    if options.get("target"):
        raise InputError("The page labels classes, so `target` does not apply.")
    request = replace(build_request(data, options), keep_unlabelled=True, requires_common_rate=True)
    result = run_pipeline(request)
    dataset = result.get_dataset()
    recordings: list[Any] = result.recordings or convert_to_recordings(dataset, request.settings)
    settings, notes = replace(dataset.settings, target=None), dataset.notes
    if settings.window is None and result.state and settings.form != "wide":
        settings = replace(settings, window=_choose_window(recordings, dataset.rate))
        if settings.window:
            notes = [*notes, f"Using `window={settings.window!r}`. Give the same window to later commands."]
    if dataset.has_regression_targets:
        recordings = [replace(recording, labels=None) for recording in recordings]
        notes = [*notes, "The data's labels are numeric targets, so the page does not show them."]

    offsets = np.cumsum([0, *map(len, recordings)]).tolist()
    unlabelled = [replace(recording, labels=None, is_proposal=None) for recording in recordings]
    # `build_dataset` omits a recording without cases, so the ids are temporarily the recordings' indices.
    indexed = [replace(recording, id=index) for index, recording in enumerate(unlabelled)]
    cases = build_dataset(indexed, settings, dataset.rate, keep_unlabelled=True)
    indices = np.asarray(cases.ids, dtype=int)
    ids = np.array([recording.id for recording in recordings], dtype=object)[indices]
    starts, ends = np.take(offsets, indices), np.take(offsets, indices + 1)
    if isinstance(cases.X, Windows):
        starts = starts + cases.X.offsets
        ends = starts + cases.X.length
    tracks = [Track(recording, offset) for recording, offset in zip(recordings, offsets, strict=False)]
    return Source(tracks, replace(cases, ids=ids, notes=notes), starts, ends)
