"""The `fit` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from tschorus.cli.detect import read_normal_data
from tschorus.cli.options import (
    MODEL_OPTIONS,
    PREDICTORS,
    add_option_groups,
    build_model,
    check_output,
    get_read_options,
    print_notes,
    read_dataset,
)
from tschorus.cli.reading_options import READING_OPTIONS, DataArgument
from tschorus.models.registry import Task


@add_option_groups(read_options=READING_OPTIONS, model_options=MODEL_OPTIONS)
def fit(
    data: DataArgument,
    *,
    output: Annotated[Path, Option("--output", "-o", help="The model file to write, such as model.tsc.")],
    read_options: dict[str, Any],
    model_options: dict[str, Any],
) -> None:
    """Fit a model on all the data and save it."""
    check_output(output, data, read_options.get("labels"), model_options.get("weights"))
    model = build_model(PREDICTORS, **model_options)
    read_data = read_normal_data if model.task is Task.ANOMALY_DETECTION else read_dataset
    train = read_data(data, get_read_options(model, read_options))
    model.fit(train).save(output)
    if model.task is Task.CLASSIFICATION:
        description = f"{len(model.classes_)} classes"
    else:
        description = "a regressor" if model.task is Task.REGRESSION else "a detector"
    print_notes([f"Wrote {output}: {description}, fitted on {len(train):,} cases."])
