"""Statistical comparison of per-dataset scores with published results."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import rankdata, wilcoxon

from tschorus.data.columns import format_list, match_name, normalize_name
from tschorus.data.settings import ReadSettings
from tschorus.errors import InputError
from tschorus.evaluation.report.text import format_table
from tschorus.io.formats.registry import open_table
from tschorus.io.schema.columns import load_columns
from tschorus.io.schema.roles import Roles

# Published figures are rounded, often to three decimals. Differences within that rounding are ties.
_TIE_TOLERANCE = 5e-4

type PublishedScores = dict[str, dict[str, float]]  # by method, and then by dataset


def read_published_scores(path: Path, are_fractions: bool = True) -> PublishedScores:
    """Read a table with a row per dataset and a column per method. With `are_fractions`, percentages are converted."""
    table = open_table(path, ReadSettings())
    columns = table.sample.columns
    name_column = match_name("dataset", columns) or columns[0]
    methods = tuple(column for column in columns if column != name_column and table.is_numeric_column(column))
    if not (methods and table.header):
        raise InputError(
            f"{path} needs a header, a column of dataset names and a column of scores per method. "
            f"It has: {format_list(columns)}."
        )
    loaded = load_columns(table, Roles(ids=(name_column,), channels=methods), ReadSettings())
    datasets = loaded.require_complete_key(name_column, "dataset")
    published = {}
    for method, scores in zip(loaded.roles.channels, loaded.values, strict=True):
        is_present = ~np.isnan(scores)
        are_percentages = are_fractions and (scores > 1).any()
        values = scores[is_present] / (100 if are_percentages else 1)
        method_name = table.header[columns.index(method)]
        keys = [normalize_name(str(name)) for name in datasets.values[datasets.codes[is_present]]]
        if repeated := [name for name, count in Counter(keys).items() if count > 1]:
            raise InputError(
                f"{path} has several scores of {method_name} on: {format_list(repeated)}. Keep one row per dataset."
            )
        published[method_name] = dict(zip(keys, values.tolist(), strict=True))
    return published


def is_published(dataset: str, published: PublishedScores) -> bool:
    return any(normalize_name(dataset) in scores for scores in published.values())


def select_methods(datasets: Iterable[str], published: PublishedScores) -> PublishedScores:
    """Return the methods that have a score for any of `datasets`. Raise InputError if there are none."""
    keys = set(map(normalize_name, datasets))
    methods = {method: scores for method, scores in published.items() if keys & scores.keys()}
    if not methods:
        raise InputError("The published table has none of these datasets.")
    return methods


def adjust_holm(p_values: np.ndarray) -> np.ndarray:
    """Return `p_values` adjusted for multiple comparisons by Holm's method."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)


def _select_scores(scores: dict[str, float], datasets: list[str]) -> np.ndarray:
    return np.array([scores[name] for name in datasets])


def _compute_differences(
    our_scores: dict[str, float], other_scores: dict[str, float], datasets: list[str]
) -> np.ndarray:
    """Return `our_scores` minus `other_scores` on `datasets`, with 0 for a tie."""
    differences = _select_scores(our_scores, datasets) - _select_scores(other_scores, datasets)
    return np.where(np.abs(differences) <= _TIE_TOLERANCE, 0, differences)


def _compute_mean_ranks(
    our_scores: dict[str, float], published: PublishedScores, datasets: list[str]
) -> list[float | None]:
    """Return the mean rank of `our_scores`, followed by that of each published method."""
    if not datasets:
        return [None] * (len(published) + 1)
    differences = [
        np.zeros(len(datasets)),
        *(_compute_differences(our_scores, other_scores, datasets) for other_scores in published.values()),
    ]
    return rankdata(differences, axis=0).mean(axis=1).tolist()


def _compare_pair(our_scores: dict[str, float], other_scores: dict[str, float]) -> dict[str, Any]:
    shared = sorted(our_scores.keys() & other_scores.keys())
    differences = _compute_differences(our_scores, other_scores, shared)
    return {
        "datasets": len(shared),
        "mean": float(_select_scores(other_scores, shared).mean()),
        "our_mean": float(_select_scores(our_scores, shared).mean()),
        "wins": int((differences > 0).sum()),
        "ties": int((differences == 0).sum()),
        "losses": int((differences < 0).sum()),
        "p": float(wilcoxon(differences[differences != 0]).pvalue) if differences.any() else 1.0,
    }


def compare_scores(our_scores: dict[str, float], published: PublishedScores) -> dict[str, Any]:
    """Return pairwise statistics over the datasets that each pair shares, and ranks over those that all share."""
    our_scores = {normalize_name(name): score for name, score in our_scores.items()}
    published = select_methods(our_scores, published)
    common_datasets = sorted(set(our_scores).intersection(*published.values()))
    our_rank, *other_ranks = _compute_mean_ranks(our_scores, published, common_datasets)
    pairs = [_compare_pair(our_scores, other_scores) for other_scores in published.values()]
    adjusted = adjust_holm(np.array([pair["p"] for pair in pairs])).tolist()
    methods = {
        method: {**pair, "mean_rank": rank, "p_holm": p_holm}
        for method, pair, rank, p_holm in zip(published, pairs, other_ranks, adjusted, strict=True)
    }
    return {"ranked_datasets": len(common_datasets), "our_mean_rank": our_rank, "methods": methods}


def format_comparison(comparison: dict[str, Any]) -> str:
    def format_rank(value: float | None) -> str:
        return "-" if value is None else f"{value:.2f}"

    rows = [["method", "datasets", "mean", "our mean", "mean rank", "our win/tie/loss", "Wilcoxon p (Holm)"]]
    for method, row in sorted(comparison["methods"].items(), key=lambda item: item[1]["our_mean"] - item[1]["mean"]):
        means = [f"{100 * row[name]:.2f}" for name in ("mean", "our_mean")]
        record = f"{row['wins']}/{row['ties']}/{row['losses']}"
        rows.append(
            [method, str(row["datasets"]), *means, format_rank(row["mean_rank"]), record, f"{row['p_holm']:.3g}"]
        )
    ranked = f"Ranks are over the {comparison['ranked_datasets']} datasets that all methods have."
    return f"{format_table(rows)}\n\nOur mean rank is {format_rank(comparison['our_mean_rank'])}. {ranked}"
