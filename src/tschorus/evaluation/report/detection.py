"""The HTML report of a detector's evaluation: events found, delay and false events, against the sensitivity."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from tschorus._utils.typing import FilePath
from tschorus.evaluation.detection import MATCH_TOLERANCE, DetectionRun
from tschorus.evaluation.report.charts import Axis, write_page
from tschorus.evaluation.report.text import build_sensitivity_rows, format_delay, format_detection_scores

_MAX_LISTED_EVENTS = 50


@dataclass(frozen=True)
class Curve:
    """One score against the sensitivity. Points are `(sensitivity, value)`, without the undefined values."""

    title: str
    unit: str
    axis: Axis
    points: list[tuple[float, float]]

    @classmethod
    def from_rows(cls, title: str, unit: str, rows: list[dict[str, Any]], key: str, scale: float = 1) -> Self:
        points = [(row["sensitivity"], scale * row[key]) for row in rows if row[key] is not None]
        high = 100 if key == "recall" else 1.05 * max((value for _, value in points), default=0) or 1
        return cls(title, unit, Axis(0, high), points)


def _build_curves(rows: list[dict[str, Any]], has_rate: bool) -> list[Curve]:
    false_unit, false_key = ("per day", "false_per_day") if has_rate else ("per 100,000 steps", "false_per_100k_steps")
    delay_unit = "seconds" if has_rate else "steps"
    curves = [
        Curve.from_rows("Events found", "% of labelled events", rows, "recall", scale=100),
        Curve.from_rows("False events", false_unit, rows, false_key),
        Curve.from_rows("Median delay", delay_unit, rows, f"delay_{delay_unit}"),
        Curve.from_rows("Time in alarm", "% of normal steps", rows, "normal_in_alarm", scale=100),
    ]
    return [curve for curve in curves if curve.points]


def _build_context(run: DetectionRun, scores: dict[str, Any]) -> dict[str, Any]:
    rows = scores["sensitivities"]
    axis = Axis.from_values(np.log([row["sensitivity"] for row in rows]))
    return {
        "scores": scores,
        "text": format_detection_scores(scores),
        "table": build_sensitivity_rows(scores),
        "requested_index": run.requested_index,
        "curves": _build_curves(rows, run.labelled.data.rate is not None),
        "positions": {row["sensitivity"]: float(axis.normalize(np.log(row["sensitivity"]))) for row in rows},
        "events": sorted(scores["per_event"], key=lambda event: event["found"])[:_MAX_LISTED_EVENTS],
        "format_delay": format_delay,
        "tolerance": MATCH_TOLERANCE,
        "data_notes": run.labelled.data.notes,
    }


def write_report(run: DetectionRun, scores: dict[str, Any], path: FilePath) -> None:
    write_page("detection.html.jinja", partial(_build_context, run, scores), path)
