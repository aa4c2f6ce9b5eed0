"""Runs a model on every dataset of an archive, and stores the results in a CSV file from which a rerun resumes."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl
from sklearn.base import clone

from tschorus.data.columns import find_name, format_list
from tschorus.errors import InputError
from tschorus.evaluation.benchmark import anomaly, summaries
from tschorus.evaluation.benchmark.archive import (
    REGRESSION_SCORES,
    LabelBudget,
    compute_digest,
    find_datasets,
    score_dataset,
)
from tschorus.evaluation.benchmark.comparison import PublishedScores
from tschorus.evaluation.fitting import format_model_name, infer_task
from tschorus.io.output import escape_formulas, write_table
from tschorus.models.registry import Task, get_task
from tschorus.progress import track_progress

logger = logging.getLogger(__name__)

_NON_FLOAT_COLUMNS = {"dataset": pl.String(), "model": pl.String(), "data": pl.String(), "channels": pl.Int64()}


@dataclass(frozen=True)
class BenchmarkTask:
    """The parts of a benchmark that depend on the task of the model."""

    columns: tuple[str, ...]  # of the results table, between "dataset" and "data"; the first is the main score
    score: Callable[[Any, Path, LabelBudget], dict[str, float | None]]
    log_format: str  # for the scores of one dataset
    summarize: Callable[[pl.DataFrame, PublishedScores | None], dict[str, Any]]
    format_summary: Callable[[dict[str, Any]], str]
    scores_are_fractions: bool = True


BENCHMARK_TASKS = {
    Task.CLASSIFICATION: BenchmarkTask(
        ("accuracy", "seconds", "log_loss", "calibration_error", "model", "balanced_accuracy"),
        score_dataset,
        "{accuracy:.2%}",
        summaries.summarize_classification,
        summaries.format_classification_results,
    ),
    Task.REGRESSION: BenchmarkTask(
        (*REGRESSION_SCORES, "seconds", "model"),
        score_dataset,
        "RMSE {rmse:.5g}",
        summaries.summarize_regression,
        summaries.format_regression_results,
        scores_are_fractions=False,
    ),
    Task.ANOMALY_DETECTION: BenchmarkTask(
        ("vus_pr", "channels", "seconds", "model"),
        anomaly.score_series,
        "VUS-PR {vus_pr:.3f}",
        anomaly.summarize_detection,
        anomaly.format_detection_results,
    ),
}


def get_benchmark_task(estimator: Any) -> BenchmarkTask:
    return BENCHMARK_TASKS[infer_task(estimator)]


def _escape_name(name: str) -> str:
    return escape_formulas(pl.Series([name])).item()


@dataclass(frozen=True)
class ResultTable:
    """One model's rows of the results file. Every method rereads it, since a run of another model may append to it."""

    path: Path
    columns: tuple[str, ...]  # between "dataset" and "data", which has the digest of the dataset's files
    model: str

    def _read(self) -> pl.DataFrame:
        names = ("dataset", *self.columns, "data")
        schema = pl.Schema({name: _NON_FLOAT_COLUMNS.get(name, pl.Float64()) for name in names})
        if not self.path.exists():
            return pl.DataFrame(schema=schema)
        try:
            table = pl.read_csv(self.path, infer_schema=False, glob=False)
            if table.columns == schema.names():
                return table.cast(schema)
        except pl.exceptions.PolarsError:
            pass
        raise InputError(
            f"{self.path} exists and is not a table of benchmark results for this kind of model. "
            "Choose another --output."
        )

    def read_results(self, names: list[str]) -> pl.DataFrame:
        """Return the stored rows for the datasets in `names`."""
        is_named = pl.col("dataset").is_in(list(map(_escape_name, names)))
        return self._read().filter(is_named, model=self.model)

    def find_pending(self, digests: dict[str, str]) -> list[str]:
        """Return the datasets without a result. Raise InputError if a stored result has a different digest."""
        saved = dict(self.read_results(list(digests)).select("dataset", "data").iter_rows())
        changed = [name for name, digest in digests.items() if saved.get(_escape_name(name), digest) != digest]
        if changed:
            raise InputError(
                f"{self.path} has this model's results on other data of the same name: {format_list(changed)}. "
                "Choose another --output, or delete those rows."
            )
        return [name for name in digests if _escape_name(name) not in saved]

    def add_result(self, name: str, digest: str, scores: dict[str, Any]) -> None:
        table = self._read()
        row = {"dataset": _escape_name(name), "model": self.model, "data": digest, **scores}
        table = table.vstack(pl.DataFrame([row], schema=table.schema))
        write_table(table.unique(["dataset", "model"], keep="last", maintain_order=True), self.path)


def _build_run_name(estimator: Any, budget: LabelBudget) -> str:
    """Identify a run by its options and the hash of its weights, so that a resumed table never mixes runs."""
    weights_path = estimator.get_weights_path() if get_task(estimator) else None
    if weights_path is None:
        return f"{estimator!r}{budget}"
    digest = hashlib.sha256(weights_path.read_bytes()).hexdigest()[:8]
    portable = clone(estimator).set_params(weights=None, device="auto")
    return f"{format_model_name(portable)} {digest}{budget}"


def run_benchmark(
    estimator: Any,
    directory: Path,
    output: Path,
    budget: LabelBudget,
    names: Sequence[str] | None = None,
) -> tuple[pl.DataFrame, list[str]]:
    """Return the results of this run and the errors of failed datasets. `output` is updated after each dataset."""
    if output.suffix.lower() in (".tsv", ".parquet", ".pq"):
        raise InputError(f"The results are a CSV file, so {output} needs the suffix .csv.")
    if infer_task(estimator) is Task.ANOMALY_DETECTION and budget != LabelBudget():
        raise InputError("`shots` and `fraction` select labelled cases, but a detector uses no labels.")
    benchmark_task = get_benchmark_task(estimator)
    datasets = find_datasets(directory)
    selected = [find_name(name, datasets, "dataset", str(directory)) for name in names] if names else list(datasets)
    table = ResultTable(output, benchmark_task.columns, _build_run_name(estimator, budget))
    digests = {name: compute_digest(datasets[name]) for name in selected}
    pending = table.find_pending(digests)
    finished_count = len(selected) - len(pending)
    if finished_count:
        logger.info("Resuming: %d of %d datasets are in %s already.", finished_count, len(selected), output)
    failures = []
    with track_progress("Datasets", len(selected), finished_count) as advance:
        for name in pending:
            try:
                scores = benchmark_task.score(estimator, datasets[name], budget)
            except InputError as error:
                failures.append(f"{name}: {error}")
            else:
                table.add_result(name, digests[name], scores)
                if scores[benchmark_task.columns[0]] is not None:
                    logger.info("%s: %s in %.1f s", name, benchmark_task.log_format.format(**scores), scores["seconds"])
            advance(1)
    return table.read_results(selected), failures
