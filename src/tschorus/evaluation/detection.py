"""Scores an anomaly detector's events against labelled events, over a range of sensitivities."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import clone

from tschorus.data.columns import MISSING, CategoricalColumn, find_change_points, format_list, match_name
from tschorus.data.dataset import Dataset, as_dataset
from tschorus.data.labels import factorize
from tschorus.data.layouts import as_case_list
from tschorus.data.settings import parse_name_list
from tschorus.data.windows import find_overlaps
from tschorus.errors import InputError
from tschorus.evaluation.fitting import format_model_name
from tschorus.evaluation.sources import is_readable, select_file_options
from tschorus.io.pipeline import run_pipeline
from tschorus.io.read import build_request_like, read_unlabelled
from tschorus.models.anomaly.failures import find_empty_recordings

# A reported event matches a labelled event that is at most this many steps away.
MATCH_TOLERANCE = 32
# A matching event is still false if it has more normal steps than this, and than labelled steps.
_MAX_NORMAL_STEPS = 256
_SENSITIVITIES = 0.25, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 2.8, 4.0
_NORMAL_LABELS = "0", "false", "no", "none", "normal", "ok", "good", "healthy", "nominal"
_LABEL_OPTIONS = "label", "labels", "label_columns"
_SECONDS_PER_DAY = 86_400
_WINDOW_MESSAGE = "A detector is scored on whole recordings, so it must be fitted and tested without `window`."


@dataclass(frozen=True)
class LabelledEvents:
    """Test recordings and their labelled events."""

    data: Dataset
    lengths: list[int]
    bounds: list[np.ndarray]  # per recording, the `(2, events)` starts and exclusive ends
    notes: list[str]

    @property
    def normal_step_count(self) -> int:
        return sum(self.lengths) - sum(int((ends - starts).sum()) for starts, ends in self.bounds)

    @classmethod
    def from_columns(cls, data: Dataset, columns: list[CategoricalColumn | None], normal_label: Any) -> Self:
        """`columns` has each recording's label per step. A step without a label is normal."""
        present = [column for column in columns if column is not None]
        if not present:
            raise InputError(
                "The test data has no labels. Name the column that marks anomalies with `label`, "
                "or give a table of each event's start and end with `labels`."
            )
        names = sorted(
            {str(column.values[code]) for column in present for code in np.unique(column.codes) if code >= 0}
        )
        normal_keys = set(map(_normalize_label, parse_name_list(normal_label) or _NORMAL_LABELS))
        anomalous_names = [name for name in names if _normalize_label(name) not in normal_keys]
        has_unlabelled = len(present) < len(columns) or any((column.codes == MISSING).any() for column in present)
        if anomalous_names == names and (normal_label is not None or not has_unlabelled):
            raise InputError(
                f"None of the labels ({format_list(names)}) marks normal data. Name that label with `normal_label`."
            )
        bounds = [np.empty((2, 0), int) if column is None else _find_bounds(column, normal_keys) for column in columns]
        notes = [f"These labels count as anomalies, and all else as normal: {format_list(anomalous_names)}."]
        return cls(data, _count_steps(data), bounds, notes if anomalous_names else [])

    @classmethod
    def from_cases(cls, test: Any, normal_label: Any) -> Self:
        """`test` is a Dataset or `(X, y)`, with a label per case or per step."""
        X, y = test if isinstance(test, tuple) and len(test) == 2 else (test, None)
        data = as_dataset(X)
        y = data.y if y is None else y
        lengths = _count_steps(data)
        if y is None:
            return cls.from_columns(data, [None], normal_label)
        if len(y) != len(lengths) or any(np.shape(row) not in ((), (n,)) for row, n in zip(y, lengths, strict=True)):
            raise InputError(
                f"The labels must have one entry for each of the {len(lengths):,} test case(s): a single label, or one "
                "per step. For one recording, pass `test=([recording], [labels])`."
            )
        columns = [
            None if row is None else CategoricalColumn(*factorize(np.broadcast_to(row, length)))
            for row, length in zip(y, lengths, strict=True)
        ]
        return cls.from_columns(data, columns, normal_label)

    @classmethod
    def read(cls, source: Any, layout: Any, options: Mapping[str, Any], normal_label: Any) -> Self:
        label = options.get("label")
        if label and "labels" not in options and layout and match_name(label, layout.channels or ()):
            raise InputError(
                f"The detector was fitted with the label column {label!r} as a channel, which reveals the anomalies. "
                "Fit it again, and name that column with `label`."
            )
        result = run_pipeline(build_request_like(source, layout, False, {**options, "keep_dropouts": True}))
        data = result.get_dataset()
        if result.state is None:  # a file of cases
            return cls.from_cases(data, normal_label)
        return cls.from_columns(data, [recording.labels for recording in result.state.recordings], normal_label)


def _count_steps(data: Dataset) -> list[int]:
    return [case.shape[1] for case in as_case_list(data.X)]


def _normalize_label(label: object) -> str:
    return str(label).strip().casefold().removesuffix(".0")


def _find_bounds(column: CategoricalColumn, normal_keys: set[str]) -> np.ndarray:
    """Return the `(2, events)` starts and ends of the runs of one anomalous label."""
    # The last entry is that of `MISSING`.
    is_anomalous = np.array([*(_normalize_label(value) not in normal_keys for value in column.values), False])
    edges = np.concatenate([[0], find_change_points(column.codes), [len(column.codes)]]).astype(int)
    return np.stack([edges[:-1], edges[1:]])[:, is_anomalous[column.codes[edges[:-1]]]]


def _read_normal_data(source: Any, options: Mapping[str, Any]) -> Dataset:
    """Read a detector's training data. It need not have the label column, which must not become a channel."""
    normal_options = {name: value for name, value in options.items() if name not in _LABEL_OPTIONS}
    data = read_unlabelled(source, keep_dropouts=True, **normal_options)
    label = None if "labels" in options else options.get("label")
    if label and match_name(label, data.channels or ()):
        data = read_unlabelled(source, keep_dropouts=True, label=label, **normal_options)
    is_empty = find_empty_recordings(data)
    return data[~is_empty] if is_empty.any() and not is_empty.all() else data


def _exclude_test_recordings(normal: Dataset, test: Dataset) -> tuple[Dataset, list[str]]:
    test_cases = as_case_list(test.X)
    is_shared = np.array(
        [any(np.array_equal(case, other, equal_nan=True) for other in test_cases) for case in as_case_list(normal.X)]
    )
    if is_shared.all():
        raise InputError("The test set contains all of the normal data. Test on other recordings.")
    if not is_shared.any():
        return normal, []
    return normal[~is_shared], [f"Left {is_shared.sum():,} recording(s) out of training, as the test set has them."]


def _count_covered_steps(starts: np.ndarray, ends: np.ndarray) -> int:
    """Return the length of the union of the spans."""
    order = np.argsort(starts)
    covered_ends = np.maximum.accumulate(ends[order])
    return int((covered_ends - np.maximum(starts[order], np.append(0, covered_ends)[:-1])).clip(0).sum())


def _count_steps_before(positions: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return for each position the number of earlier steps within the sorted, disjoint spans."""
    counts = np.searchsorted(starts, positions)
    return np.append(0, np.cumsum(ends - starts))[counts] - np.maximum(np.append(0, ends)[counts] - positions, 0)


def _describe_delay(delay: float | None, rate: float | None) -> dict[str, Any]:
    return {"delay_steps": delay, "delay_seconds": delay / rate if rate and delay is not None else None}


@dataclass(frozen=True)
class EventMatches:
    """The result of matching the events at one sensitivity with the labelled events."""

    sensitivity: float
    delays: np.ndarray  # per labelled event, in steps; NaN if it was missed
    false_event_count: int
    alarm_step_count: int  # of normal steps

    @classmethod
    def from_events(cls, sensitivity: float, event_lists: Iterable[list[Any]], labelled: LabelledEvents) -> Self:
        delays = []
        false_event_count = alarm_step_count = 0
        for events, (true_starts, true_ends) in zip(event_lists, labelled.bounds, strict=True):
            rows = [(event.start, event.end, event.detected_at) for event in events]
            starts, ends, detections = np.array(rows, dtype=int).reshape(-1, 3).T
            for start, end in zip(true_starts, true_ends, strict=True):
                is_match = (starts < end + MATCH_TOLERANCE) & (ends > start - MATCH_TOLERANCE)
                delays.append(max(detections[is_match].min() - start, 0) if is_match.any() else np.nan)
            is_true = find_overlaps(starts, ends, true_starts - MATCH_TOLERANCE, true_ends + MATCH_TOLERANCE)
            overlaps = _count_steps_before(ends, true_starts, true_ends) - _count_steps_before(
                starts, true_starts, true_ends
            )
            is_too_long = ends - starts - overlaps > np.maximum(overlaps, _MAX_NORMAL_STEPS)
            false_event_count += int((~is_true | is_too_long).sum())
            union = _count_covered_steps(np.append(starts, true_starts), np.append(ends, true_ends))
            alarm_step_count += union - int((true_ends - true_starts).sum())
        return cls(sensitivity, np.array(delays, dtype=float), false_event_count, alarm_step_count)

    def describe_events(self, labelled: LabelledEvents) -> list[dict[str, Any]]:
        """Return the location and the delay of each labelled event."""
        data = labelled.data
        locations = []
        for index, bounds in enumerate(labelled.bounds):
            times = bounds if data.timings is None else data.timings[index].get_bounds(*bounds)
            name = f"case {index}" if data.ids is None else str(data.ids[index])
            values = times.T if times.dtype.kind in "iuf" else times.T.astype(str)
            locations += [{"recording": name, "start": start, "end": end} for start, end in values.tolist()]
        delays = [None if np.isnan(delay) else int(delay) for delay in self.delays]
        return [
            location | {"found": delay is not None} | _describe_delay(delay, data.rate)
            for location, delay in zip(locations, delays, strict=True)
        ]

    def compute_scores(self, labelled: LabelledEvents) -> dict[str, Any]:
        rate = labelled.data.rate
        normal_steps = labelled.normal_step_count
        found_delays = self.delays[~np.isnan(self.delays)]
        delay = float(np.median(found_delays)) if len(found_delays) else None
        false_per_step = self.false_event_count / normal_steps if normal_steps else None
        return {
            "sensitivity": self.sensitivity,
            "true_events": len(self.delays),
            "found_events": len(found_delays),
            "recall": len(found_delays) / len(self.delays) if len(self.delays) else None,
            **_describe_delay(delay, rate),
            "false_events": self.false_event_count,
            "false_per_day": false_per_step * rate * _SECONDS_PER_DAY if rate and false_per_step is not None else None,
            "false_per_100k_steps": None if false_per_step is None else 100_000 * false_per_step,
            "normal_in_alarm": self.alarm_step_count / normal_steps if normal_steps else None,
            "normal_steps": normal_steps,
        }


@dataclass(frozen=True, repr=False, eq=False)
class DetectionRun:
    model: str
    labelled: LabelledEvents
    matches: list[EventMatches]
    requested_index: int
    notes: list[str]


def run_detector(
    detector: Any,
    normal: Any,
    test: Any,
    read_options: Mapping[str, Any],
    sensitivity: float = 1.0,
    min_duration: int | str | None = None,
    normal_label: Any = None,
) -> DetectionRun:
    """Fit a clone of `detector` on `normal`, unless that is None, and match its events in `test` with the labels."""
    if test is None:
        raise InputError(
            "A detector is fitted on normal data, and scored on other recordings with labelled events. "
            "Give those with `test`. To list events without labels, use `tschorus detect NORMAL NEW`."
        )
    if read_options.get("window") is not None:
        raise InputError(_WINDOW_MESSAGE)
    options = {name: value for name, value in read_options.items() if value is not None}
    if normal is None:
        detector._check_is_fitted()
        layout = detector.layout_
    elif is_readable(normal, bool(options)):
        normal = _read_normal_data(normal, options)
        layout = normal.layout
        options = select_file_options(options) | {name: options[name] for name in _LABEL_OPTIONS if name in options}
    else:
        layout = normal.layout if isinstance(normal, Dataset) else None
    if layout and layout.settings.window is not None:
        raise InputError(_WINDOW_MESSAGE)
    if is_readable(test, True):
        labelled = LabelledEvents.read(test, layout, options, normal_label)
    else:
        labelled = LabelledEvents.from_cases(test, normal_label)

    notes = list(labelled.notes)
    rate = labelled.data.rate
    if rate and 0 < (day_count := labelled.normal_step_count / rate / _SECONDS_PER_DAY) < 1:
        notes.append(
            "The test set has less than a day of normal data, so the rate of false events is extrapolated: "
            f"one more false event would add {1 / day_count:,.1f} a day."
        )
    if normal is not None:
        normal, overlap_notes = _exclude_test_recordings(as_dataset(normal), labelled.data)
        notes += overlap_notes
        detector = clone(detector).fit(normal)
    sensitivities = sorted({*_SENSITIVITIES, sensitivity})
    results = detector.find_events_by_sensitivity(labelled.data, sensitivities, min_duration)
    matches = [EventMatches.from_events(*pair, labelled) for pair in zip(sensitivities, results, strict=True)]
    return DetectionRun(format_model_name(detector), labelled, matches, sensitivities.index(sensitivity), notes)
