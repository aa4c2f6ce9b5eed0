"""The HTML report of a regressor's evaluation: predicted against true values, and both over time."""

from functools import partial
from typing import Any

import numpy as np

from tschorus._utils.svg import format_points
from tschorus._utils.typing import FilePath
from tschorus.data.groups import group_rows_by_key
from tschorus.data.windows import Windows
from tschorus.evaluation.fitting import ValidationRun
from tschorus.evaluation.metrics import RegressionPredictions
from tschorus.evaluation.report.charts import (
    Axis,
    format_case_location,
    get_recording_name,
    select_evenly_spaced,
    write_page,
)
from tschorus.evaluation.report.signal_charts import LabelledAxis
from tschorus.evaluation.report.text import REGRESSION_COLUMNS, format_regression_score

_MAX_TARGETS = 6
_MAX_CASES = 1500
_MAX_TRACES = 4
_MAX_TRACE_POINTS = 400
_MAX_ERRORS = 8


def _build_axis(predictions: RegressionPredictions) -> Axis:
    return Axis.from_values(np.concatenate([predictions.y_true, predictions.y_pred]))


def _format_trace_points(xs: np.ndarray, ys: np.ndarray) -> str:
    return format_points(1000 * xs, 100 - 100 * ys)


def _build_traces(run: ValidationRun[RegressionPredictions], has_intervals: bool) -> list[dict[str, Any]]:
    """Return the first target over time for a few recordings, evenly spaced from the largest error to the smallest."""
    windows = run.data.X
    if not isinstance(windows, Windows):
        return []
    first_target = run.predictions[:, 0]
    axis = _build_axis(first_target)
    squared_errors = (first_target.y_pred - first_target.y_true) ** 2
    recordings = [rows for rows in group_rows_by_key(windows.signal_indices) if len(rows) > 1]
    recordings.sort(key=lambda rows: -squared_errors[rows].mean())
    traces = []
    for index in select_evenly_spaced(len(recordings), _MAX_TRACES):
        all_rows = recordings[index]
        rows = all_rows[np.argsort(windows.offsets[all_rows])][select_evenly_spaced(len(all_rows), _MAX_TRACE_POINTS)]
        xs = (windows.offsets[rows] - windows.offsets[rows[0]]) / max(1, np.ptp(windows.offsets[rows]))
        sampled = first_target[rows]
        band = _format_trace_points(np.r_[xs, xs[::-1]], axis.normalize(np.r_[sampled.lower, sampled.upper[::-1]]))
        trace = {
            "name": get_recording_name(run.data, rows[0]),
            "rmse": format_regression_score(first_target[all_rows].compute_scores(), "rmse"),
            "true": _format_trace_points(xs, axis.normalize(sampled.y_true)),
            "predicted": _format_trace_points(xs, axis.normalize(sampled.y_pred)),
            "axis": LabelledAxis.from_steps(windows.offsets[rows[0]], windows.offsets[rows[-1]], run.data.rate),
            "band": band if has_intervals else "",
        }
        traces.append(trace)
    return traces


def _build_context(run: ValidationRun[RegressionPredictions], scores: dict[str, Any]) -> dict[str, Any]:
    predictions = run.predictions
    targets = [predictions[:, target] for target in range(min(predictions.y_true.shape[1], _MAX_TARGETS))]
    first_errors = np.abs(targets[0].y_pred - targets[0].y_true)
    return {
        "run": run,
        "scores": scores,
        "columns": REGRESSION_COLUMNS,
        "format_score": format_regression_score,
        "format_location": partial(format_case_location, run.data),
        "plots": [(target, _build_axis(target), target.is_covered) for target in targets],
        "plotted_rows": select_evenly_spaced(len(run.data), _MAX_CASES).tolist(),
        "traces": _build_traces(run, scores["intended_coverage"] is not None),
        "worst_rows": np.argsort(-first_errors, kind="stable")[:_MAX_ERRORS].tolist(),
    }


def write_report(run: ValidationRun[RegressionPredictions], scores: dict[str, Any], path: FilePath) -> None:
    write_page("regression.html.jinja", partial(_build_context, run, scores), path)
