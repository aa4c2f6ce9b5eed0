"""Compares any model with published ones: python benchmarks/comparison.py RESULTS PUBLISHED [--column NAME]

RESULTS has a row per dataset. It is a table from `tschorus benchmark`, in which each model is compared in turn, or
docs/accuracy.csv with a model's --column. PUBLISHED has a row per dataset and a column per method. Nothing is fitted.
"""

import argparse
from pathlib import Path

import polars as pl

from tschorus.evaluation.benchmark.comparison import compare_scores, format_comparison, read_published_scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("published", type=Path)
    parser.add_argument("--column", default="accuracy")
    options = parser.parse_args()
    published = read_published_scores(options.published)
    results = pl.read_csv(options.results, infer_schema_length=None).drop_nulls(options.column)
    if "model" not in results.columns:
        results = results.with_columns(model=pl.lit(options.column))
    for (model,), rows in results.group_by("model", maintain_order=True):
        scores = dict(rows.select("dataset", options.column).iter_rows())
        print(f"{model}\n\n{format_comparison(compare_scores(scores, published))}\n")


if __name__ == "__main__":
    main()
