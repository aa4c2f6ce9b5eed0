"""The HTML report of a comparison: scores by window length, paired differences, and scores as sensors are removed."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from tschorus._utils.svg import get_category_color
from tschorus._utils.typing import FilePath
from tschorus.data.cases import as_cases
from tschorus.errors import InputError
from tschorus.evaluation.comparison import Candidate, SharedSplit
from tschorus.evaluation.report.charts import Axis, write_page
from tschorus.evaluation.report.text import (
    build_comparison_rows,
    format_candidate_name,
    format_comparison_basis,
    format_difference,
    format_metric,
    format_verdict,
)
from tschorus.features.invariants import detect_triples
from tschorus.progress import hide_progress, track_progress

_MAX_SENSORS = 8
# After the first step, only this many removals are refitted, so the number of fits is linear in the sensors.
_RETRIED_REMOVAL_COUNT = 2


def _group_channels(names: Sequence[str], use_triples: bool) -> dict[str, list[int]]:
    sensor_names = [name.partition(".")[0] or name for name in names] if use_triples else list(names)
    for triple in detect_triples([name.casefold() for name in names]) if use_triples else ():
        characters = zip(*(names[index] for index in triple), strict=False)
        common = "".join(first for first, second, _ in characters if first == second).strip(" _-.")
        for index in triple:
            sensor_names[index] = common or ", ".join(names[axis] for axis in triple)
    sensors = defaultdict(list)
    for index, name in enumerate(sensor_names):
        sensors[name].append(index)
    return sensors


def group_channels_by_sensor(names: Sequence[str]) -> dict[str, list[int]]:
    """Return the channel indices of each sensor: an x, y, z triple, the channels of one prefix, or one channel.

    If that gives a single sensor, each channel counts as one. Beyond _MAX_SENSORS, adjacent sensors are merged.
    """
    sensors = _group_channels(names, use_triples=True)
    if len(sensors) == 1:
        sensors = _group_channels(names, use_triples=False)
    batches = np.array_split(np.array(list(sensors), dtype=object), min(len(sensors), _MAX_SENSORS))
    return {
        batch[0] if len(batch) == 1 else f"{batch[0]} to {batch[-1]}": [
            index for name in batch for index in sensors[name]
        ]
        for batch in batches
    }


def compute_sensor_ablation(split: SharedSplit, candidate: Candidate, baseline: np.ndarray) -> list[dict[str, Any]]:
    """Remove the sensor that matters least and refit, until one is left. Return the scores after each step.

    `baseline` has the span values of `candidate` with all sensors. The result is empty for a single channel.
    """
    cases = as_cases(split.train.reference)
    names = cases.channel_names or [f"channel {index + 1}" for index in range(cases.n_channels)]
    sensors = group_channels_by_sensor(names)
    removal_count = len(sensors) - 1
    ranking = list(sensors)  # the remaining sensors, least important first
    steps = [{"removed": None, "sensors": list(sensors), **split.compare_values(baseline, baseline, 1)}]
    with track_progress("Removing sensors", removal_count) as advance, hide_progress():
        while len(ranking) > 1:
            values = {}
            for name in ranking if len(steps) == 1 else ranking[:_RETRIED_REMOVAL_COUNT]:
                channels = np.sort(np.concatenate([sensors[other] for other in ranking if other != name]))
                with suppress(InputError):  # the estimator's parameters may require the removed channels
                    values[name] = split.measure(candidate, channels).values
            if not values:
                break
            order = sorted(values, key=lambda name: split.compute_loss(values[name]))
            ranking = order[1:] + [name for name in ranking if name not in values]
            scores = split.compare_values(values[order[0]], baseline, removal_count)
            steps.append({"removed": order[0], "sensors": [name for name in sensors if name in ranking], **scores})
            advance(1)
    return steps if len(steps) > 1 else []


def _build_context(
    split: SharedSplit, best: Candidate, best_values: np.ndarray, scores: dict[str, Any]
) -> dict[str, Any]:
    metric = scores["metric"]
    scale = 100 if metric == "accuracy" else 1
    rows = scores["candidates"]
    ablation = compute_sensor_ablation(split, best, best_values)
    models = list(dict.fromkeys(row["model"] for row in rows))
    by_length = sorted(rows, key=lambda row: row["window_samples"] or 0)

    def build_score_axis(values: list[float]) -> Axis:
        axis = Axis.from_values(scale * np.array(values), margin_fraction=0.25)
        return Axis(max(axis.low, 0), min(axis.high, 100) if metric == "accuracy" else axis.high)

    def list_bounds(entries: list[dict[str, Any]], key: str) -> list[float]:
        return [entry[key] + sign * (entry["margin"] or 0) for entry in entries for sign in (-1, 1)]

    return {
        "scores": scores,
        "metric": metric,
        "scale": scale,
        "metric_name": "accuracy" if metric == "accuracy" else "mean absolute error",
        "method": split.method,
        "table": build_comparison_rows(scores),
        "verdict": format_verdict(scores),
        "basis": format_comparison_basis(scores),
        "colors": {model: get_category_color(index) for index, model in enumerate(models)},
        "windows": list(dict.fromkeys(row["window"] for row in by_length)),
        "lines": {model: [row for row in by_length if row["model"] == model] for model in models},
        "score_axis": build_score_axis([row[metric] for row in rows]),
        "difference_axis": Axis.from_values(scale * np.array(list_bounds(rows, "difference"))),
        "ablation": ablation,
        "ablation_axis": build_score_axis(list_bounds(ablation, metric)) if ablation else None,
        "format_name": partial(format_candidate_name, scores),
        "format_metric": partial(format_metric, metric),
        "format_difference": partial(format_difference, metric),
        "data_notes": split.train.notes,
    }


def write_report(
    split: SharedSplit, best: Candidate, best_values: np.ndarray, scores: dict[str, Any], path: FilePath
) -> None:
    write_page("comparison.html.jinja", partial(_build_context, split, best, best_values, scores), path)
