"""Options, validation and output that several commands share."""

import inspect
import os
from collections.abc import Callable, Iterable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import tschorus
from tschorus import progress
from tschorus._utils.atomic_write import check_output_path, write_stdout
from tschorus.cli.messages import printer
from tschorus.errors import InputError
from tschorus.models.registry import PREDICTION_TASKS, ModelSpec, Task, get_cli_models


def _validate_table_suffix(path: Path | None) -> Path | None:
    if path and path.suffix.lower() not in ("", ".csv", ".tsv", ".txt", ".parquet", ".pq"):
        raise InputError(f"--output must be a .csv, .tsv or .parquet file, got {path}. For JSON, use --json.")
    return path


TableOutputOption = Annotated[
    Path | None,
    Option("--output", "-o", callback=_validate_table_suffix, help="A .csv, .tsv or .parquet file. Default: stdout."),
]
JsonOption = Annotated[bool, Option("--json", help="Print the result as JSON.")]
DeviceOption = Annotated[str, Option(help="auto, cpu or cuda.")]
SchedulerOption = Annotated[
    str | None, Option(help="Run on the Dask cluster at this address. DATA and --output must be directories.")
]
ModelArgument = Annotated[Path, Argument(help="A file from `tschorus fit`.")]
PARTS_HELP = "or a directory (parts/) for one Parquet part per recording of DATA. Default: stdout."

# name: (type, help). Every option defaults to None, which selects the library's default.
type OptionGroup = dict[str, tuple[type, str]]
PREDICTORS = get_cli_models(*PREDICTION_TASKS)
TRAINING_OPTIONS: OptionGroup = {
    "n_steps": (int, "For ts2vec and ts2vec-anomaly: training steps. Default: 200, or 600 for large datasets."),
    "batch_size": (int, "For ts2vec and ts2vec-anomaly: cases per training step. Default: 8."),
    "max_train_length": (int, "For ts2vec and ts2vec-anomaly: the maximum crop length. Default: 3000 and 201."),
}
EVENT_OPTIONS: OptionGroup = {
    "sensitivity": (float, "For a detector's events: divides the thresholds, so 2 gives more events. Default: 1."),
    "min_duration": (str, "For a detector's events: omit those shorter than this, in steps or as a time such as 2s."),
}
MODEL_OPTIONS: OptionGroup = {
    "model": (str, f"{', '.join(PREDICTORS)}."),
    "probe": (str, "logistic (default for ts2vec-fm), forest or svm (default for ts2vec)."),
    "length": (int, "For ts2vec-fm: resample every series to this many steps."),
    "class_weight": (str, "balanced gives rare classes the same weight as common ones."),
    "invariant_to": (str, "rotation or mirror: for three-axis sensors whose orientation may change."),
    "triples": (
        str,
        "For --invariant-to: each sensor's axes, such as 'ax,ay,az;gx,gy,gz'. Default: inferred from names.",
    ),
    "max_model_size": (str, "The flash that the exported C may take on a Cortex-M4, such as 32kB. Default: no limit."),
    "coverage": (float, "For regressor: the fraction of true values that its intervals should contain. Default: 0.9."),
    "false_alarm_rate": (
        float,
        "For detectors: the fraction of normal steps or cases that may raise an alarm. Default: 0.0001 and 0.01. "
        "The default step threshold of ts2vec-anomaly is four standard deviations above the mean.",
    ),
    "context_channels": (
        str,
        "For anomaly: channels that give the operating mode and are not scored, such as rpm,load.",
    ),
    "cold_start": (bool, "For ts2vec-anomaly: calibrate each recording on its own past. NORMAL can be any data."),
    **TRAINING_OPTIONS,
    "weights": (Path, "Encoder weights from `tschorus pretrain`. Default: the packaged weights."),
    "device": (str, "auto (default), cpu or cuda."),
    "random_state": (int, "The random seed. Default: 0."),
}


def add_option_groups(**groups: OptionGroup) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add option groups and progress bars to a command. Each group is passed as a dict of the options that are set."""

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        @wraps(function)
        def run(**arguments: Any) -> None:
            for group, options in groups.items():
                values = {name: arguments.pop(name) for name in options}
                arguments[group] = {name: value for name, value in values.items() if value is not None}
            with progress.shown():
                function(**arguments)

        explicit_parameters = [
            parameter for name, parameter in inspect.signature(function).parameters.items() if name not in groups
        ]
        group_parameters = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=Annotated[value_type | None, Option(help=help_text)],
            )
            for options in groups.values()
            for name, (value_type, help_text) in options.items()
        ]
        run.__signature__ = inspect.Signature([*explicit_parameters, *group_parameters])  # type: ignore[attr-defined]
        run.__annotations__ = {
            parameter.name: parameter.annotation for parameter in [*explicit_parameters, *group_parameters]
        }
        return run

    return decorate


def build_model(specs: dict[str, ModelSpec], model: str = "default", **parameters: Any) -> Any:
    """Return the estimator of `specs` that --model names, with `parameters` set."""
    if model.lower() not in specs:
        raise InputError(f"There is no model {model!r}. Choose from {', '.join(specs)}.")
    if not 0 <= parameters.get("random_state", 0) < 2**32:
        raise InputError(f"--random-state must be from 0 to {2**32 - 1}, got {parameters['random_state']}.")
    estimator = specs[model.lower()].load_class()()
    if unsupported := sorted(parameters.keys() - estimator.get_params()):
        name = unsupported[0]
        supporting_models = [key for key, spec in specs.items() if name in spec.load_class()().get_params()]
        option = name.replace("_", "-")
        raise InputError(
            f"--{option} does not apply to the {model} model. It goes with --model {' or '.join(supporting_models)}."
        )
    return estimator.set_params(**parameters)


def get_read_options(estimator: Any, read_options: dict[str, Any]) -> dict[str, Any]:
    """Return `read_options` for `estimator`. A regressor's labels are read as numeric targets."""
    if estimator.task is Task.REGRESSION:
        return {"target": "last", **read_options}
    if "target" in read_options:
        raise InputError("--target goes with --model regressor. To name the column of labels, use --label.")
    return read_options


def read_dataset(source: list[Path], read_options: dict[str, Any]) -> tschorus.Dataset:
    data = tschorus.read(source, **read_options)
    print_notes(data.notes)
    return data


def resolve_output(output: str | None, data: list[Path], scheduler: str | None) -> tuple[Path | None, Path | None]:
    """Return --output as `(output_file, parts_directory)`. At most one is set, and neither for stdout."""
    path = None
    if output:
        path = Path(output).expanduser()
        is_one_file = len(data) == 1 and data[0].is_file()
        if output.endswith(("/", os.sep)) or path.is_dir() or not (is_one_file or path.suffix):
            return None, path
    if scheduler:
        raise InputError("--scheduler writes a directory of parts. Name it, as in --output parts/")
    return path, None


def check_output(output: Path | None, *sources: Any) -> None:
    """Raise InputError if `output` is unwritable or is an input. Each source is a path, a list of paths or None."""
    if output is None or not check_output_path(output).exists():
        return
    from tschorus.io.discovery.files import check_output_is_not_input

    paths = [path for source in sources if source for path in (source if isinstance(source, list) else [source])]
    check_output_is_not_input(output.expanduser(), [Path(path).expanduser() for path in paths])


def print_result(result: object) -> None:
    """Print a result on stdout. Notes go to stderr, through `print_notes`."""
    write_stdout(f"{result}\n")


def print_table(table: Any, output_file: Path | None, as_json: bool) -> None:
    """Print a table as CSV or JSON, or write it to a file."""
    from tschorus.io.output import format_json, write_table

    if as_json:
        print_result(format_json(table))
    if output_file or not as_json:
        write_table(table, output_file)


def print_notes(notes: Iterable[str]) -> None:
    printer.print_notes(notes)
