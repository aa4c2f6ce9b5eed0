"""Reads files once for several window lengths, and locates their windows on one axis of samples."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from tschorus.data.columns import MISSING, find_change_points
from tschorus.data.dataset import Dataset
from tschorus.data.recordings import Recording
from tschorus.data.settings import OPTION_SPECS, Layout
from tschorus.data.windows import Windows, require_windows
from tschorus.errors import InputError
from tschorus.io.assembly.windowing import build_dataset, concatenate_mixed
from tschorus.io.formats.frames import is_frame
from tschorus.io.formats.npy import has_test_split
from tschorus.io.pipeline import ReadRequest, run_pipeline
from tschorus.io.read import build_request, build_request_like

# These options are not stored in a layout, so they are passed again for the test set.
_PER_FILE_OPTIONS = ("labels", "label_columns", "rate", "separator", "decimal", "include", "exclude")


def _get_first_path(source: object) -> Path | None:
    first = source[0] if isinstance(source, list | tuple) and source else source
    return Path(first) if isinstance(first, str | os.PathLike) else None


def is_readable(source: object, has_read_options: bool) -> bool:
    """Return whether `source` is input for `tschorus.read`. Without reading options, a frame holds cases."""
    return _get_first_path(source) is not None or (has_read_options and is_frame(source))


def is_window_list(window: object) -> bool:
    return isinstance(window, list | tuple | range | np.ndarray)


def validate_read_options(options: Mapping[str, Any]) -> None:
    if unknown := sorted(options.keys() - OPTION_SPECS.keys()):
        raise TypeError(f"evaluate() got an unexpected keyword argument {unknown[0]!r}")


def select_file_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in _PER_FILE_OPTIONS if name in options}


def build_test_request(source: Any, layout: Layout | None, options: Mapping[str, Any]) -> ReadRequest:
    """Build the request for a labelled test set. From an .npz file with both splits, it reads the test split."""
    path = _get_first_path(source)
    split_option = {"split": "test"} if path and has_test_split(path) else {}
    return build_request_like(source, layout, True, split_option | dict(options))


@dataclass(frozen=True)
class Spans:
    """Disjoint spans of the test signal, within which the true label and every dataset's prediction are constant."""

    rows: list[np.ndarray]  # for each dataset, the case that predicts each span
    weights: np.ndarray  # the length of each span
    labels: np.ndarray | None  # None if each case is scored against its own label or targets


@dataclass(frozen=True)
class WindowedSource:
    """One dataset per window length, cut from the same recordings.

    The dataset with the longest window is the reference. The others use only the samples that it covers.
    """

    datasets: list[Dataset]
    recordings: Sequence[Recording] = ()  # needed only with several datasets

    @classmethod
    def from_request(cls, request: ReadRequest, windows: Sequence[int | str | None]) -> Self:
        """Read the source once. `request.settings.window` must be the first of `windows`."""
        result = run_pipeline(request)
        first = result.get_dataset()
        if len(windows) == 1:
            return cls([first])
        first.require_labels()
        state = result.state
        assert state is not None
        others = [
            build_dataset(state.recordings, replace(state.resolved_settings, window=window), state.rate, False)
            for window in windows[1:]
        ]
        window_by_length: dict[int, int | str | None] = {}
        for window, data in zip(windows, [first, *others], strict=True):
            length = require_windows(data.X).length
            if length in window_by_length:
                raise InputError(
                    f"`window` lists {window_by_length[length]} and {window}, which are both "
                    f"{length:,} samples. Remove one."
                )
            window_by_length[length] = window
        return cls([first, *others], state.recordings)

    @classmethod
    def read_training(cls, source: Any, window: Any, options: Mapping[str, Any]) -> Self:
        """Read `source` with the options of `tschorus.read`, for one `window` or for a sequence of them."""
        windows = list(window) if is_window_list(window) else [window]
        if len(windows) != 1 and (not windows or None in windows):
            raise InputError(f"`window={window!r}` must list window lengths, such as 1s and 2s.")
        # This validates every window before any file is read.
        requests = [build_request(source, {**options, "window": value}) for value in windows]
        return cls.from_request(requests[0], windows)

    def read_test(self, source: Any, options: Mapping[str, Any]) -> Self:
        """Read a test set with the same layout and windows. `options` are those of the training data."""
        request = build_test_request(source, self.datasets[0].layout, select_file_options(options))
        return self.from_request(request, [data.settings.window for data in self.datasets])

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for data in self.datasets for note in data.notes))

    @cached_property
    def _windows(self) -> list[Windows]:
        return [require_windows(data.X) for data in self.datasets]

    @cached_property
    def reference_index(self) -> int:
        return int(np.argmax([windows.length for windows in self._windows])) if self.recordings else 0

    @property
    def reference(self) -> Dataset:
        return self.datasets[self.reference_index]

    @cached_property
    def _recording_starts(self) -> np.ndarray:
        """The start of each recording on the common axis. One unused sample separates consecutive recordings."""
        return np.cumsum([0, *(len(recording) + 1 for recording in self.recordings[:-1])])

    @cached_property
    def _window_starts(self) -> list[np.ndarray]:
        """For each dataset, the ascending start of each window on the common axis."""
        start_by_signal = dict(
            zip((id(recording.values) for recording in self.recordings), self._recording_starts, strict=True)
        )
        return [
            np.array([start_by_signal[id(signal)] for signal in windows.signals])[windows.signal_indices]
            + windows.offsets
            for windows in self._windows
        ]

    @cached_property
    def _label_runs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each label run's start, its index into the labels (`MISSING` if unlabelled or proposed), and the labels."""
        starts, is_labelled, labels = [], [], []
        for recording, offset in zip(self.recordings, self._recording_starts, strict=True):
            column = recording.labels
            if column is not None and recording.is_proposal is not None:
                column = replace(column, codes=np.where(recording.is_proposal, MISSING, column.codes))
            run_starts = np.array([0]) if column is None else np.append(0, find_change_points(column.codes))
            codes = np.array([MISSING]) if column is None else column.codes[run_starts]
            starts.append(offset + np.append(run_starts, len(recording)))
            is_labelled.append(np.append(codes != MISSING, False))
            if column is not None and (codes != MISSING).any():
                labels.append(column.values[codes[codes != MISSING]])
        mask = np.concatenate(is_labelled)
        return np.concatenate(starts), np.where(mask, mask.cumsum() - 1, MISSING), concatenate_mixed(labels)

    def count_labelled_samples(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the label and the length of each labelled run."""
        starts, indices, labels = self._label_runs
        return labels, np.diff(starts)[indices[:-1] != MISSING]

    def select_covered_rows(self, index: int, reference_rows: np.ndarray) -> np.ndarray:
        """Return the rows of dataset `index` whose samples all lie in the reference windows at `reference_rows`."""
        if index == self.reference_index:
            return reference_rows
        reference_starts = np.sort(self._window_starts[self.reference_index][reference_rows])
        reference_ends = reference_starts + self._windows[self.reference_index].length
        has_gap_after = np.append(reference_starts[1:] > reference_ends[:-1], True)
        segment_ends = reference_ends[has_gap_after]
        segment_starts = reference_starts[np.roll(has_gap_after, 1)]
        starts = self._window_starts[index]
        segments = np.searchsorted(segment_starts, starts, side="right") - 1
        return np.flatnonzero((segments >= 0) & (starts + self._windows[index].length <= segment_ends[segments]))

    def _compute_boundaries(self, index: int, rows: np.ndarray) -> np.ndarray:
        """Return the midpoints between the centers of consecutive windows at the ascending `rows`."""
        starts = self._window_starts[index][rows]
        return (starts[:-1] + starts[1:] + self._windows[index].length) // 2

    def find_reference_rows(self, index: int) -> np.ndarray:
        """Return for each case of dataset `index` the reference window whose center is nearest."""
        if index == self.reference_index:
            return np.arange(len(self.reference))
        boundaries = self._compute_boundaries(self.reference_index, np.arange(len(self.reference)))
        return np.searchsorted(boundaries, self._window_starts[index] + self._windows[index].length // 2, side="right")

    def build_spans(self, row_sets: list[np.ndarray], has_class_labels: bool) -> Spans:
        """Return the spans that every dataset covers with the windows at its ascending, non-empty `row_sets` entry.

        Of overlapping windows, the one whose center is nearest predicts a sample. With one dataset, spans are cases.
        """
        if not self.recordings:
            return Spans(row_sets, np.ones(len(row_sets[0]), dtype=int), None)
        starts = [all_starts[rows] for all_starts, rows in zip(self._window_starts, row_sets, strict=True)]
        ends = [values + windows.length for values, windows in zip(starts, self._windows, strict=True)]
        boundaries = [self._compute_boundaries(index, rows) for index, rows in enumerate(row_sets)]
        label_starts = [self._label_runs[0]] if has_class_labels else []
        edges = np.unique(np.concatenate([*starts, *ends, *boundaries, *label_starts]))
        positions = edges[:-1]
        nearest = [np.searchsorted(values, positions, side="right") for values in boundaries]
        is_scored = np.ones(len(positions), dtype=bool)
        for window_starts, window_ends, indices in zip(starts, ends, nearest, strict=True):
            is_scored &= (window_starts[indices] <= positions) & (positions < window_ends[indices])
        labels = None
        if has_class_labels:
            run_starts, label_indices, run_labels = self._label_runs
            span_indices = label_indices[np.searchsorted(run_starts, positions, side="right") - 1]
            is_scored &= span_indices != MISSING
            labels = run_labels[span_indices[is_scored]]
        rows = [values[indices[is_scored]] for values, indices in zip(row_sets, nearest, strict=True)]
        return Spans(rows, np.diff(edges)[is_scored], labels)
