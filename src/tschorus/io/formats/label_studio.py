"""Label Studio's JSON and JSON-MIN exports of time series annotations."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

import polars as pl

from tschorus.errors import InputError
from tschorus.io.formats.frames import build_lazy_table
from tschorus.io.formats.source_file import SourceFile
from tschorus.io.formats.table import Table
from tschorus.io.formats.text import open_text

TASK_FILE_COLUMN = "task file"
_SERIES_SUFFIXES = (".csv", ".tsv", ".txt", ".json")


def _find_task_file(task: dict[str, Any]) -> str:
    """Return the path of the task's series, or else its id. The key of the path depends on the labelling interface."""
    fields = task["data"] if isinstance(task.get("data"), dict) else task
    texts = [unquote(value) for value in [*fields.values(), task.get("file_upload")] if isinstance(value, str)]
    paths = [part for text in texts for part in text.replace("?d=", "?").split("?")]
    files = (path for path in paths if PurePosixPath(path).suffix.lower() in _SERIES_SUFFIXES)
    return next(files, str(task.get("id", "")))


def _iter_result_values(task: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the values of the submitted annotations, or only of those marked as ground truth. Skip predictions."""
    annotations = task.get("annotations", task.get("completions"))
    if annotations is None:  # JSON-MIN has each control's values in a field of the task
        yield from (
            item for value in task.values() if isinstance(value, list) for item in value if isinstance(item, dict)
        )
        return
    submitted = [annotation for annotation in annotations if not annotation.get("was_cancelled")]
    for annotation in [annotation for annotation in submitted if annotation.get("ground_truth")] or submitted:
        yield from (result["value"] for result in annotation["result"] if "value" in result)


def _build_rows(tasks: list[dict[str, Any]]) -> pl.DataFrame:
    """Return a row per labelled region or, if there is none, per choice of a class for a whole series."""
    values = [(_find_task_file(task), value) for task in tasks for value in _iter_result_values(task)]
    regions = [
        (file, str(value["start"]), str(value["end"]), "+".join(sorted(value["timeserieslabels"])))
        for file, value in values
        if value.get("timeserieslabels")
    ]
    if regions:
        return pl.DataFrame(regions, schema=[TASK_FILE_COLUMN, "start", "end", "label"], orient="row")
    choices = [(file, "+".join(sorted(value["choices"]))) for file, value in values if value.get("choices")]
    return pl.DataFrame(choices, schema=[TASK_FILE_COLUMN, "label"], orient="row")


def read_label_studio(file: SourceFile, encoding: str | None) -> Table | None:
    """Return the annotations as a label table, or None if `file` is other JSON."""
    with open_text(file.load_content(), encoding, file) as stream:
        text = stream.read()
    if not any(key in text for key in ('"timeserieslabels"', '"annotations"', '"completions"')):
        return None
    try:
        content = json.loads(text)
        rows = _build_rows(content if isinstance(content, list) else [content])
    except json.JSONDecodeError as error:
        raise InputError(f"{file}, line {error.lineno}: invalid JSON ({error.msg}). Export it again.") from None
    except AttributeError, KeyError, TypeError, ValueError, RecursionError:
        raise InputError(f"{file} is not a Label Studio export. Export the project as JSON or JSON-MIN.") from None
    if rows.is_empty():
        raise InputError(f"{file} has no submitted annotations of the type TimeSeriesLabels or Choices.")
    return replace(build_lazy_table(rows.lazy(), str(file)), decimal=".")
