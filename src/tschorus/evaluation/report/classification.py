"""The HTML report of a classifier's evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tschorus._utils.svg import get_category_color
from tschorus._utils.typing import FilePath
from tschorus.data.cases import as_cases
from tschorus.data.events import decode_smoothed_codes, find_event_bounds
from tschorus.data.groups import group_rows_by_key
from tschorus.data.windows import Windows
from tschorus.evaluation.fitting import ValidationRun
from tschorus.evaluation.metrics import ClassPredictions
from tschorus.evaluation.report.charts import (
    build_polylines,
    format_case_location,
    get_recording_name,
    select_evenly_spaced,
    write_page,
)
from tschorus.evaluation.report.diagnostics import (
    compute_channel_importance,
    compute_error_attributions,
    compute_learning_curve,
    project_embeddings,
)
from tschorus.evaluation.report.signal_charts import LabelledAxis, format_value_range
from tschorus.evaluation.report.text import format_start_error

_MAX_TIMELINES = 6
_MAX_TIMELINE_WINDOWS = 2000
_MAX_CHART_CHANNELS = 6
_EXAMPLES_PER_CLASS = 3
_MAX_ERRORS = 8
# With more classes than this, the matrix and the examples show those with the most errors.
_MAX_CLASSES = 24


@dataclass(frozen=True)
class Band:
    """An event on a timeline. `left` and `width` are fractions of the timeline."""

    code: int
    left: float
    width: float


@dataclass(frozen=True)
class Timeline:
    name: str
    accuracy: float
    sample_count: int
    is_complete: bool  # a very long recording is truncated
    true_bands: list[Band]
    predicted_bands: list[Band]


def _build_bands(windows: Windows, codes: np.ndarray) -> list[Band]:
    offsets = windows.offsets - windows.offsets[0]
    total = offsets[-1] + windows.length
    first_windows, last_windows = find_event_bounds(windows, codes)
    starts = offsets[first_windows].astype(float)
    ends = offsets[last_windows] + float(windows.length)
    # Adjacent bands meet at the midpoint of their overlap.
    half_overlaps = np.maximum(ends[:-1] - starts[1:], 0) / 2
    starts[1:] += half_overlaps
    ends[:-1] -= half_overlaps
    return [
        Band(int(code), start / total, (end - start) / total)
        for code, start, end in zip(codes[first_windows], starts, ends, strict=True)
    ]


def build_timelines(run: ValidationRun[ClassPredictions]) -> list[Timeline]:
    """Return the true and predicted events of a few recordings, evenly spaced from the least accurate to the most."""
    data = run.data
    predictions = run.predictions
    if not isinstance(data.X, Windows):
        return []
    recordings = sorted(group_rows_by_key(data.X.signal_indices), key=lambda rows: predictions.is_correct[rows].mean())
    indices = select_evenly_spaced(len(recordings), _MAX_TIMELINES)
    timelines = []
    for all_rows in (recordings[index] for index in indices):
        rows = all_rows[np.argsort(data.X.offsets[all_rows])][:_MAX_TIMELINE_WINDOWS]
        windows = data.X[rows]
        timeline = Timeline(
            name=get_recording_name(data, rows[0]),
            accuracy=float(predictions.is_correct[all_rows].mean()),
            sample_count=int(np.ptp(windows.offsets)) + windows.length,
            is_complete=len(rows) == len(all_rows),
            true_bands=_build_bands(windows, predictions.codes[rows]),
            predicted_bands=_build_bands(windows, decode_smoothed_codes(windows, predictions.probabilities[rows])),
        )
        timelines.append(timeline)
    return timelines


def _select_classes(confusion: np.ndarray) -> list[int]:
    errors = confusion.sum(axis=1) - confusion.diagonal()
    return sorted(np.argsort(-errors, kind="stable")[:_MAX_CLASSES].tolist())


def _select_examples(codes: np.ndarray, shown_codes: list[int]) -> dict[int, list[int]]:
    """Return the rows of a few evenly spaced cases of each class."""
    quantiles = (np.arange(_EXAMPLES_PER_CLASS) + 0.5) / _EXAMPLES_PER_CLASS
    examples = {}
    for code in shown_codes:
        rows = np.flatnonzero(codes == code)
        if len(rows):
            examples[code] = np.unique(rows[(quantiles * len(rows)).astype(int)]).tolist()
    return examples


def _select_confident_errors(predictions: ClassPredictions) -> list[int]:
    by_confidence = np.argsort(-predictions.confidence, kind="stable")
    return by_confidence[~predictions.is_correct[by_confidence]][:_MAX_ERRORS].tolist()


def _format_channel_range(names: Sequence[str], channels: np.ndarray) -> str:
    return names[channels[0]] if len(channels) == 1 else f"{names[channels[0]]} to {names[channels[-1]]}"


def _build_context(run: ValidationRun[ClassPredictions], scores: dict[str, Any]) -> dict[str, Any]:
    cases = as_cases(run.data)
    predictions = run.predictions
    names = cases.channel_names or [f"channel {index + 1}" for index in range(cases.n_channels)]
    importance = compute_channel_importance(run)
    by_importance = np.concatenate([channels for channels, _ in importance]) if importance else np.arange(1)
    shown_channels = np.sort(by_importance[:_MAX_CHART_CHANNELS])
    confusion = predictions.confusion
    shown_codes = _select_classes(confusion)
    examples = _select_examples(predictions.codes, shown_codes)
    errors = _select_confident_errors(predictions)
    charted_rows = [*errors, *(row for rows in examples.values() for row in rows)]
    map_rows, map_coordinates = project_embeddings(cases)
    return {
        "run": run,
        "scores": scores,
        "predictions": predictions,
        "classes": [str(name) for name in run.classes],
        "get_color": get_category_color,
        "format_location": partial(format_case_location, run.data),
        "format_start_error": format_start_error,
        "shown_codes": shown_codes,
        "confusion": confusion,
        "reliability": list(zip(*predictions.compute_reliability_curve(), strict=True)),
        "points": list(zip(map_rows.tolist(), map_coordinates.tolist(), strict=True)),
        "importance": [(_format_channel_range(names, channels), decrease) for channels, decrease in importance],
        "curve": compute_learning_curve(run),
        "timelines": build_timelines(run),
        "channel_names": [names[channel] for channel in shown_channels],
        "channel_ranges": [
            format_value_range([cases[row][channel] for row in charted_rows]) for channel in shown_channels
        ],
        "build_time_axis": partial(LabelledAxis.from_steps, 0, rate=run.data.rate),
        "lengths": cases.lengths,
        "n_channels": cases.n_channels,
        "examples": examples,
        "errors": errors,
        "attributions": compute_error_attributions(run, errors, shown_channels),
        "charts": build_polylines(cases, charted_rows, shown_channels),
    }


def write_report(run: ValidationRun[ClassPredictions], scores: dict[str, Any], path: FilePath) -> None:
    write_page("classification.html.jinja", partial(_build_context, run, scores), path)
