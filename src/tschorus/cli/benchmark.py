"""The `benchmark` command."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tschorus.cli.options import (
    MODEL_OPTIONS,
    PREDICTORS,
    JsonOption,
    add_option_groups,
    build_model,
    check_output,
    print_notes,
    print_result,
)
from tschorus.errors import InputError


@add_option_groups(model_options=MODEL_OPTIONS)
def benchmark(
    directory: Annotated[
        Path, Argument(help="A UCR or UEA directory in the official layout, or one .npz file per dataset.")
    ],
    *,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="The CSV of results. A rerun resumes it. Default: benchmark-DIRECTORY.csv."),
    ] = None,
    published: Annotated[
        Path | None, Option(help="Compare with a table with a row per dataset and a column per method.")
    ] = None,
    datasets: Annotated[str | None, Option(help="Run only these datasets, separated by commas.")] = None,
    shots: Annotated[int | None, Option(help="Train on this many cases per class; the mean of five draws.")] = None,
    fraction: Annotated[
        float | None, Option(help="Train on this fraction of each class; the mean of five draws.")
    ] = None,
    as_json: JsonOption = False,
    model_options: dict[str, Any],
) -> None:
    """Run a model on every dataset of an archive, with the official splits."""
    from tschorus.data.settings import parse_name_list
    from tschorus.evaluation.benchmark import anomaly
    from tschorus.evaluation.benchmark.archive import LabelBudget
    from tschorus.evaluation.benchmark.comparison import read_published_scores
    from tschorus.evaluation.benchmark.runner import get_benchmark_task, run_benchmark

    output = (output or Path(f"benchmark-{directory.resolve().name}.csv")).expanduser()
    check_output(output, published, model_options.get("weights"))
    if "model" not in model_options and anomaly.is_anomaly_archive(directory):
        model_options = {"model": "anomaly", **model_options}
    estimator = build_model(PREDICTORS, **model_options)
    benchmark_task = get_benchmark_task(estimator)
    published_scores = (
        read_published_scores(published, are_fractions=benchmark_task.scores_are_fractions) if published else None
    )
    budget = LabelBudget(shots, fraction)
    results, failures = run_benchmark(estimator, directory, output, budget, parse_name_list(datasets))
    summary = benchmark_task.summarize(results, published_scores)
    if summary["left_out"]:
        print_notes(
            [f"Left out, for a class with fewer than {shots} training cases: {', '.join(summary['left_out'])}."]
        )
    if summary["datasets"]:
        print_result(json.dumps(summary, indent=2) if as_json else benchmark_task.format_summary(summary))
        print_notes([f"Each dataset's result is in {output}."])
    if failures:
        raise InputError("\n".join([f"{len(failures)} dataset(s) failed.", *failures]))
