"""Summaries of classification and regression benchmarks over all datasets, as JSON and as text."""

from typing import Any

import numpy as np
import polars as pl

from tschorus.data.columns import normalize_name
from tschorus.evaluation.benchmark.archive import CLASSIFICATION_SCORES
from tschorus.evaluation.benchmark.comparison import PublishedScores, compare_scores, format_comparison, select_methods
from tschorus.evaluation.report.text import format_table


def _count_datasets(results: pl.DataFrame, scored: pl.DataFrame) -> dict[str, Any]:
    """Return the totals of `scored`. "left_out" lists the datasets with too few cases for `shots`."""
    return {
        "datasets": len(scored),
        "seconds": scored["seconds"].sum(),
        "left_out": sorted(set(results["dataset"]) - set(scored["dataset"])),
    }


def summarize_classification(results: pl.DataFrame, published: PublishedScores | None = None) -> dict[str, Any]:
    """Return the mean scores, and a comparison with `published` accuracies."""
    scored = results.drop_nulls("accuracy")
    summary = {
        **scored.select(CLASSIFICATION_SCORES).mean().row(0, named=True),
        **_count_datasets(results, scored),
    }
    if published and len(scored):
        summary["comparison"] = compare_scores(dict(scored.select("dataset", "accuracy").iter_rows()), published)
    return summary


def format_classification_results(summary: dict[str, Any]) -> str:
    text = (
        "mean accuracy {accuracy:.2%}, balanced accuracy {balanced_accuracy:.2%}, log loss {log_loss:.3f} and "
        "calibration error {calibration_error:.3f} over {datasets} dataset(s), in {seconds:.0f} s"
    ).format(**summary)
    return f"{text}\n\n{format_comparison(summary['comparison'])}" if "comparison" in summary else text


def _compare_rmse(scores: dict[str, float], other_scores: dict[str, float]) -> dict[str, Any]:
    """Return the geometric mean RMSE ratio, since datasets have different units. Zero RMSEs are skipped."""
    shared = [name for name in scores if scores[name] > 0 and other_scores.get(name, 0) > 0]
    ratios = np.array([scores[name] / other_scores[name] for name in shared])
    return {
        "datasets": len(shared),
        "rmse_ratio": float(np.exp(np.log(ratios).mean())) if shared else None,
        "wins": int((ratios < 1).sum()),
        "losses": int((ratios > 1).sum()),
    }


def summarize_regression(results: pl.DataFrame, published: PublishedScores | None = None) -> dict[str, Any]:
    """Return the mean coverage, and RMSE ratios to the training mean and to each `published` method."""
    scored = results.drop_nulls("rmse")
    names = list(map(normalize_name, scored["dataset"]))
    scores = dict(zip(names, scored["rmse"], strict=True))
    published_scores = select_methods(names, published) if published and scores else {}
    methods = {"training mean": dict(zip(names, scored["baseline_rmse"], strict=True)), **published_scores}
    pairs = {method: _compare_rmse(scores, other_scores) for method, other_scores in methods.items()}
    return {
        "coverage": scored["coverage"].mean(),
        **_count_datasets(results, scored),
        "comparison": {method: pair for method, pair in pairs.items() if pair["datasets"]},
    }


def format_regression_results(summary: dict[str, Any]) -> str:
    rows = [["method", "datasets", "our RMSE / theirs (geometric mean)", "our win/loss"]]
    for method, pair in sorted(summary["comparison"].items(), key=lambda item: -item[1]["rmse_ratio"]):
        rows.append([method, str(pair["datasets"]), f"{pair['rmse_ratio']:.3f}", f"{pair['wins']}/{pair['losses']}"])
    headline = "mean interval coverage {coverage:.1%} over {datasets} dataset(s), in {seconds:.0f} s".format(**summary)
    return f"{headline}\n\n{format_table(rows)}"
