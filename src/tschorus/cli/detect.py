"""The `detect` command."""

from itertools import chain, compress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import tschorus
from tschorus.cli.options import (
    EVENT_OPTIONS,
    MODEL_OPTIONS,
    TRAINING_OPTIONS,
    JsonOption,
    SchedulerOption,
    add_option_groups,
    build_model,
    check_output,
    print_notes,
    print_table,
    resolve_output,
)
from tschorus.cli.reading_options import FILE_OPTIONS, READING_OPTIONS
from tschorus.errors import InputError
from tschorus.models.registry import Task, get_cli_models

_WINDOW_OPTIONS = "window", "step", "labels", "label_columns", "target"
_MODEL_OPTION_NAMES = (
    "false_alarm_rate",
    "context_channels",
    "cold_start",
    *TRAINING_OPTIONS,
    "weights",
    "device",
    "random_state",
)
_MIN_RECOMMENDED_STEPS = 1000


def read_normal_data(source: list[Path], read_options: dict[str, Any]) -> tschorus.Dataset:
    from tschorus.data.cases import as_cases
    from tschorus.io.read import read_unlabelled
    from tschorus.models.anomaly.failures import find_empty_recordings

    data = read_unlabelled(source, keep_dropouts="window" not in read_options, **read_options)
    print_notes(data.notes)
    if (is_empty := find_empty_recordings(data)).any():
        if is_empty.all():
            raise InputError("Every value of the normal data is missing.")
        print_notes([f"Left out {is_empty.sum():,} recording(s) in which every value is missing."])
        data = data[~is_empty]
    if data.y is not None:
        print_notes(["A detector uses no labels: all of this data is treated as normal."])
    if (n_steps := as_cases(data).lengths.sum()) < _MIN_RECOMMENDED_STEPS:
        print_notes([f"There are only {n_steps:,} normal steps, so the threshold is imprecise. Use several thousand."])
    return data


@add_option_groups(
    read_options={name: option for name, option in READING_OPTIONS.items() if name not in _WINDOW_OPTIONS},
    model_options={"model": (str, "anomaly (default) or ts2vec-anomaly.")}
    | {name: MODEL_OPTIONS[name] for name in _MODEL_OPTION_NAMES},
    event_options=EVENT_OPTIONS,
)
def detect(
    normal: Annotated[Path, Argument(help="A file, directory, zip or quoted glob of normal recordings.")],
    new: Annotated[list[Path], Argument(help="The recordings to search.")],
    *,
    output: Annotated[
        str | None,
        Option("--output", "-o", help="A .csv, .tsv or .parquet file, or a directory (parts/). Default: stdout."),
    ] = None,
    report: Annotated[Path | None, Option(help="Write an HTML report here.")] = None,
    as_json: JsonOption = False,
    scheduler: SchedulerOption = None,
    read_options: dict[str, Any],
    model_options: dict[str, Any],
    event_options: dict[str, Any],
) -> None:
    """Find anomalies in new recordings: each event's start, end, score, channels, kind and severity."""
    from tschorus.deployment.batch import check_parts_directory, predict_directory
    from tschorus.deployment.overlap import hash_cases, hash_files, separate_normal_from_new
    from tschorus.deployment.timeline import build_anomaly_event_table
    from tschorus.evaluation.report.anomaly import write_report
    from tschorus.io.read import read_like

    if Path("-") in [normal, *new]:
        raise InputError("For live data, save a detector with `fit --model anomaly`, and run `predict MODEL -`.")
    if normal.suffix.lower() == ".tsc":
        raise InputError(f"NORMAL must be recordings. To use a saved detector, run `tschorus predict {normal} NEW`.")
    output_file, parts_directory = resolve_output(output, new, scheduler)
    for path in (output_file, report):
        check_output(path, normal, new, model_options.get("weights"))
    if output_file and report and output_file.resolve() == report.expanduser().resolve():
        raise InputError(f"--output and --report are both {output_file}. Give each its own file.")
    if parts_directory and (as_json or report):
        raise InputError(
            "--json and --report need all events in memory, so they cannot be used with a directory of parts."
        )
    detector = build_model(get_cli_models(Task.ANOMALY_DETECTION), **{"model": "anomaly", **model_options})
    file_options = {name: value for name, value in read_options.items() if name in FILE_OPTIONS}
    try:
        normal_data = read_normal_data([normal], read_options)
    except InputError as error:
        if "has no id column" not in str(error):
            raise
        print_notes([f"{error} --id applies to NEW only."])
        read_options = {name: value for name, value in read_options.items() if name != "id"}
        normal_data = read_normal_data([normal], read_options)
    # A cold start calibrates each recording on its own past, so NORMAL may contain NEW.
    may_overlap = model_options.get("cold_start", False)
    if parts_directory:
        check_parts_directory(new, parts_directory)
        digests = {} if may_overlap else dict(hash_files(new, normal, normal_data, read_options, file_options))
        names = [name for name, file_digests in digests.items() for _ in file_digests]
        separation = separate_normal_from_new(normal_data, list(chain.from_iterable(digests.values())))
        print_notes(separation.notes)
        skipped_names = set(names) - set(compress(names, ~separation.is_skipped))
        detector.fit(separation.normal)
        predict_directory(
            detector, new, parts_directory, {"segments": True, **event_options}, file_options, scheduler, skipped_names
        )
        return
    recordings = read_like(new, normal_data.layout, keep_dropouts=True, **file_options)
    print_notes(f"New: {note}" for note in recordings.notes if note not in normal_data.notes)
    if not may_overlap:
        separation = separate_normal_from_new(normal_data, hash_cases(recordings))
        print_notes(separation.notes)
        normal_data = separation.normal
        recordings = recordings[~separation.is_skipped] if separation.is_skipped.any() else recordings
    detector.fit(normal_data)
    events = detector.find_events(recordings, **event_options)
    table = build_anomaly_event_table(detector, recordings, events)
    print_table(table, output_file, as_json)
    threshold = detector.threshold_ / event_options.get("sensitivity", 1)
    print_notes([f"Found {len(table):,} event(s) above the threshold of {threshold:.1f}."])
    if report:
        write_report(detector, normal_data, recordings, events, report)
        print_notes([f"Wrote {report}."])
