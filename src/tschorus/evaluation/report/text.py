"""Plain-text tables and summaries of scores."""

from typing import Any

REGRESSION_COLUMNS = {
    "rmse": "RMSE",
    "baseline_rmse": "baseline",
    "mae": "MAE",
    "r2": "R²",
    "coverage": "coverage",
    "cases": "cases",
}


def format_table(rows: list[list[str]]) -> str:
    """Align `rows` in columns: the first left-aligned, and the others right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:], strict=True)] for first, *rest in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def _format_class_table(title: str, scores: dict[str, dict[str, float]]) -> str:
    columns = list(next(iter(scores.values())))
    rows = [[title, *columns]]
    for name, row in scores.items():
        rows.append([name, *(f"{row[column]:,}" if column == "cases" else f"{row[column]:.1%}" for column in columns)])
    return format_table(rows)


def format_start_error(events: dict[str, Any]) -> str | None:
    if events["start_error_seconds"] is not None:
        return f"{events['start_error_seconds']:.3g} s"
    return None if events["start_error_samples"] is None else f"{events['start_error_samples']:.1f} samples"


def _format_event_scores(events: dict[str, Any]) -> str:
    lines = [
        f"events             {events['true_events']:,} true, {events['predicted_events']:,} predicted",
        f"event F1           {events['f1']:.1%}  (precision {events['precision']:.1%}, recall {events['recall']:.1%})",
    ]
    if events["false_per_hour"] is not None:
        lines.append(f"false events       {events['false_per_hour']:,.1f} per hour")
    if start_error := format_start_error(events):
        lines.append(f"start error        {start_error}")
    return "\n".join(lines)


def format_classification_summary(scores: dict[str, Any], method: str) -> str:
    folds = scores["fold_accuracies"]
    spread = ""
    if len(folds) > 1:
        spread = f"  (folds {min(folds):.1%} to {max(folds):.1%}, deviation {scores['accuracy_std']:.1%})"
    headline = [
        f"{scores['model']} on {scores['cases']:,} cases, {method}",
        "",
        f"accuracy           {scores['accuracy']:.1%}{spread}",
        f"balanced accuracy  {scores['balanced_accuracy']:.1%}",
        f"macro F1           {scores['macro_f1']:.1%}",
        f"log loss           {scores['log_loss']:.3f}",
        f"majority baseline  {scores['majority_baseline']:.1%}",
    ]
    paragraphs = ["\n".join(headline)]
    if scores["events"]:
        paragraphs.append(_format_event_scores(scores["events"]))
    paragraphs.append(_format_class_table("class", scores["per_class"]))
    if scores["per_group"]:
        paragraphs.append(_format_class_table("group", scores["per_group"]))
    return "\n\n".join([*paragraphs, *scores["notes"]])


def format_regression_score(scores: dict[str, Any], name: str) -> str:
    value = scores[name]
    if value is None:
        return "∞" if name == "interval_width" and scores["infinite_intervals"] else "-"
    default_format = ",.0f" if abs(value) >= 1000 else ".4g"
    return format(value, {"cases": ",", "coverage": ".1%", "r2": ".3f"}.get(name, default_format))


def _format_regression_table(title: str, rows: dict[str, dict[str, Any]]) -> str:
    cells = [
        [name, *(format_regression_score(scores, column) for column in REGRESSION_COLUMNS)]
        for name, scores in rows.items()
    ]
    return format_table([[title, *REGRESSION_COLUMNS.values()], *cells])


def format_regression_summary(scores: dict[str, Any], method: str) -> str:
    names = (*REGRESSION_COLUMNS, "baseline_mae", "interval_width")
    text = {name: format_regression_score(scores, name) for name in names}
    headline = [
        f"{scores['model']} on {text['cases']} cases, {method}",
        "",
        f"RMSE      {text['rmse']}  (baseline {text['baseline_rmse']}, from always predicting the training mean)",
        f"MAE       {text['mae']}  (baseline {text['baseline_mae']})",
        f"R²        {text['r2']}",
    ]
    if scores["intended_coverage"]:
        level = f"{100 * scores['intended_coverage']:.4g}%"
        headline.append(f"coverage  {text['coverage']}  ({level} intervals, of mean width {text['interval_width']})")
    paragraphs = ["\n".join(headline)]
    if len(scores["per_target"]) > 1:
        paragraphs.append(_format_regression_table("target", scores["per_target"]))
    if scores["per_group"]:
        paragraphs.append(_format_regression_table("group", scores["per_group"]))
    return "\n\n".join([*paragraphs, *scores["notes"]])


def format_metric(metric: str, value: float) -> str:
    return f"{value:.1%}" if metric == "accuracy" else f"{value:.4g}"


def format_difference(metric: str, row: dict[str, Any]) -> str:
    """Return the difference in `row` with its margin: in points of accuracy, or in the units of the target."""
    scale, number_format = (100, ".1f") if metric == "accuracy" else (1, ".3g")
    text = f"{scale * row['difference']:+{number_format}}"
    return text if row["margin"] is None else f"{text} ± {scale * row['margin']:{number_format}}"


def format_candidate_name(scores: dict[str, Any], row: dict[str, Any]) -> str:
    has_several_windows = len({other["window"] for other in scores["candidates"]}) > 1
    return f"{row['model']} at {row['window']}" if has_several_windows else row["model"]


def _format_size(byte_count: int | None) -> str:
    if byte_count is None:
        return "-"
    return f"{byte_count / 1e6:,.1f} MB" if byte_count >= 1e6 else f"{byte_count / 1e3:,.1f} kB"


def build_comparison_rows(scores: dict[str, Any]) -> list[list[str]]:
    """Return the headings and the rows of the table of a comparison."""
    metric = scores["metric"]
    rows = []
    for index, row in enumerate(scores["candidates"]):
        is_best = index == scores["best"]
        verdict = "unknown" if row["margin"] is None else "within noise" if row["within_noise"] else "worse"
        cells = {
            "model": row["model"],
            "window": row["window"] and str(row["window"]),
            "accuracy" if metric == "accuracy" else "MAE": format_metric(metric, row[metric]),
            "balanced": f"{row['balanced_accuracy']:.1%}" if metric == "accuracy" else None,
            "difference": "" if is_best else format_difference(metric, row),
            "verdict": "best" if is_best else verdict,
            "fit": f"{row['fit_seconds']:,.2f} s",
            "predict": f"{1000 * row['predict_seconds']:,.2f} ms",
            "size": _format_size(row["model_bytes"]),
        }
        rows.append({heading: text for heading, text in cells.items() if text is not None})
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def format_verdict(scores: dict[str, Any]) -> str:
    """Return a sentence that names the best candidate, and those whose difference from it is within noise."""
    others = list(scores["candidates"])
    best = others.pop(scores["best"])
    name = format_candidate_name(scores, best)
    if not others:
        return f"The only candidate is {name}."
    if best["margin"] is None:
        return f"The best is {name}, but a single test recording cannot tell a difference from noise."
    if ties := [format_candidate_name(scores, row) for row in others if row["within_noise"]]:
        return f"The best is {name}, but its lead is within noise over: {', '.join(ties)}."
    return f"The best is {name}, and its lead over every other candidate exceeds the noise."


def format_comparison_basis(scores: dict[str, Any]) -> str:
    intervals = (
        f"Differences from the best have 95% intervals, paired over {scores['clusters']:,} {scores['cluster_unit']}"
    )
    if len(scores["candidates"]) > 2:
        intervals += f" and widened for {len(scores['candidates']) - 1} comparisons"
    costs = "Fit time is per fold, prediction time is per case, and the size is that of the model file."
    return f"{intervals}. {costs}" if scores["clusters"] > 1 else costs


def format_comparison_summary(scores: dict[str, Any], method: str) -> str:
    headline = f"{len(scores['candidates'])} candidate(s) on the same held-out data, {method}"
    table = format_table(build_comparison_rows(scores))
    return "\n\n".join([headline, table, format_verdict(scores), format_comparison_basis(scores), *scores["notes"]])


def format_delay(scores: dict[str, Any]) -> str:
    seconds = scores["delay_seconds"]
    if seconds is None:
        return "-" if scores["delay_steps"] is None else f"{scores['delay_steps']:,.0f} steps"
    unit, unit_seconds = ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 120 else ("s", 1)
    return f"{seconds / unit_seconds:.4g} {unit}"


def format_detection_scores(scores: dict[str, Any]) -> dict[str, str]:
    """Return the scores of a detector at one sensitivity, by column heading."""
    has_rate = scores["false_per_day"] is not None
    false_rate, unit = (
        (scores["false_per_day"], "a day") if has_rate else (scores["false_per_100k_steps"], "in 100,000 steps")
    )
    return {
        "sensitivity": f"{scores['sensitivity']:g}",
        "found": f"{scores['found_events']:,} of {scores['true_events']:,}",
        "median delay": format_delay(scores),
        "false events": f"{scores['false_events']:,}",
        "false rate": "-" if false_rate is None else f"{false_rate:,.2f} {unit}",
        "normal in alarm": "-" if scores["normal_in_alarm"] is None else f"{scores['normal_in_alarm']:.2%}",
    }


def build_sensitivity_rows(scores: dict[str, Any]) -> list[list[str]]:
    """Return the headings and the rows of the table of a detector's scores by sensitivity."""
    rows = [format_detection_scores(row) for row in scores["sensitivities"]]
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def format_detection_summary(scores: dict[str, Any]) -> str:
    text = format_detection_scores(scores)
    headline = [
        f"{scores['model']} on {scores['recordings']:,} recording(s), at sensitivity {text['sensitivity']}",
        "",
        f"events found     {text['found']}",
        f"median delay     {text['median delay']}",
        f"false events     {text['false events']}  ({text['false rate']})",
        f"normal in alarm  {text['normal in alarm']}  (of {scores['normal_steps']:,} steps)",
    ]
    return "\n\n".join(["\n".join(headline), format_table(build_sensitivity_rows(scores)), *scores["notes"]])
