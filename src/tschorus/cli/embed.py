"""The `embed` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import tschorus
from tschorus._utils.atomic_write import atomic_write
from tschorus.cli.options import (
    MODEL_OPTIONS,
    PARTS_HELP,
    TRAINING_OPTIONS,
    SchedulerOption,
    add_option_groups,
    build_model,
    check_output,
    print_notes,
    read_dataset,
    resolve_output,
)
from tschorus.cli.reading_options import READING_OPTIONS, DataArgument
from tschorus.errors import InputError
from tschorus.models.registry import Task, get_cli_models

_EMBEDDERS = get_cli_models(Task.EMBEDDING)


def _get_metadata_path(path: Path | None) -> Path | None:
    """Return the file that describes the rows of a .npy output, which holds one array only."""
    from tschorus.io.discovery.sidecars import CASE_TABLE_SUFFIX

    return path.with_name(path.stem + CASE_TABLE_SUFFIX) if path and path.suffix.lower() == ".npy" else None


def _write_features(embedder: Any, data: tschorus.Dataset, path: Path | None) -> None:
    """Write a table, or arrays as .npz, or the feature matrix as .npy with a table of its cases beside it."""
    import numpy as np
    import polars.selectors as cs

    from tschorus.deployment.timeline import build_feature_table, build_metadata_table
    from tschorus.io.output import write_table

    if path is None or path.suffix.lower() not in (".npy", ".npz"):
        write_table(build_feature_table(embedder, data), path)
        return
    features = embedder.transform(data)
    metadata = build_metadata_table(data).drop(cs.nested())  # CSV cannot hold several targets in one cell
    metadata_path = _get_metadata_path(path)
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        if metadata_path:
            np.save(file, features)
            write_table(metadata, metadata_path)
            print_notes([f"Wrote the id, times, label and group of each row to {metadata_path}."])
            return
        # Object arrays would need pickling, so they are converted through lists.
        columns = {"y": data.y, "ids": metadata["id"].to_numpy(), "groups": data.groups}
        columns |= {"starts": metadata["start"].to_numpy(), "ends": metadata["end"].to_numpy()}
        arrays = {
            name: np.array(values.tolist()) if values.dtype == object else values
            for name, values in columns.items()
            if values is not None
        }
        np.savez(file, allow_pickle=False, X=features, **arrays)


@add_option_groups(
    read_options=READING_OPTIONS,
    model_options={
        "model": (str, f"{', '.join(_EMBEDDERS)}."),
        **{name: MODEL_OPTIONS[name] for name in ("length", *TRAINING_OPTIONS, "weights", "device", "random_state")},
    },
)
def embed(
    data: DataArgument,
    *,
    output: Annotated[
        str | None, Option("--output", "-o", help=f"A .npy, .npz, .csv, .tsv or .parquet file, {PARTS_HELP}")
    ] = None,
    scheduler: SchedulerOption = None,
    read_options: dict[str, Any],
    model_options: dict[str, Any],
) -> None:
    """Write each case's embedding. The default model, TS2Vec-FM, gives 640 features per channel.

    --model embedder gives up to 256 features for all channels together, and is better for comparing cases.
    """
    from tschorus.deployment.batch import embed_directory

    output_file, parts_directory = resolve_output(output, data, scheduler)
    for path in (output_file, _get_metadata_path(output_file)):
        check_output(path, data, read_options.get("labels"), model_options.get("weights"))
    embedder = build_model(_EMBEDDERS, **model_options)
    name = model_options.get("model", "default").lower()
    if parts_directory and _EMBEDDERS[name].requires_all_data:
        raise InputError(f"--model {name} learns from all the data at once. --output must be a file.")
    if parts_directory:
        embed_directory(embedder, data, parts_directory, read_options, scheduler)
        return
    cases = read_dataset(data, read_options)
    _write_features(embedder.fit(cases), cases, output_file)
