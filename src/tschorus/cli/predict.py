"""The `predict` command."""

import sys
from io import BufferedIOBase
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Option

from tschorus import progress
from tschorus.cli.options import (
    EVENT_OPTIONS,
    PARTS_HELP,
    DeviceOption,
    JsonOption,
    ModelArgument,
    SchedulerOption,
    add_option_groups,
    check_output,
    print_notes,
    print_table,
    resolve_output,
)
from tschorus.cli.reading_options import FILE_OPTIONS, DataArgument
from tschorus.errors import InputError
from tschorus.models.registry import Task

_STDIN = Path("-")


def _predict_stdin(model: Any, as_json: bool, segments: bool, **options: Any) -> None:
    from tschorus.deployment.streaming.pipe import print_stream
    from tschorus.deployment.timeline import check_timeline_options, has_window_setting

    # Every other model streams windows. As for a file, a detector of whole recordings prints events.
    is_windowed = model.task is not Task.ANOMALY_DETECTION or has_window_setting(model)
    check_timeline_options(model, is_windowed, segments)
    if sys.stdin is None:
        raise InputError("Cannot read stdin: it is closed.")
    source = cast("BufferedIOBase", sys.stdin.buffer)
    with progress.hide_progress():
        print_stream(model.stream(**options), source, segments or not is_windowed, as_json, bool(options["state"]))


@add_option_groups(event_options=EVENT_OPTIONS, read_options=FILE_OPTIONS)
def predict(
    model: ModelArgument,
    data: DataArgument,
    *,
    output: Annotated[str | None, Option("--output", "-o", help=f"A .csv, .tsv or .parquet file, {PARTS_HELP}")] = None,
    segments: Annotated[bool, Option("--segments", help="Merge the windows into events.")] = False,
    change_cost: Annotated[
        float | None,
        Option(min=0, help="For --segments: the log probability that a change of label must gain. Default: 0."),
    ] = None,
    unknown: Annotated[
        float | None,
        Option(metavar="LEVEL", help="Label cases unknown if their familiarity is below this, such as 0.02."),
    ] = None,
    report: Annotated[
        Path | None, Option(help="For a classifier: write an HTML page with the reasons for up to 12 predictions.")
    ] = None,
    state: Annotated[
        Path | None,
        Option(
            help="For a detector on stdin: keep its calibration and open events in this file, and continue from it."
        ),
    ] = None,
    open_events: Annotated[
        bool,
        Option("--open-events", help="For a detector on stdin: also print each event when it opens, without an end."),
    ] = False,
    as_json: JsonOption = False,
    scheduler: SchedulerOption = None,
    device: DeviceOption = "auto",
    event_options: dict[str, Any],
    read_options: dict[str, Any],
) -> None:
    """Label new data with a saved model. If DATA is -, read live CSV from stdin and print each row immediately."""
    from tschorus.deployment.batch import predict_directory
    from tschorus.deployment.timeline import build_timeline_with_notes
    from tschorus.models.serialization import load_predictor

    timeline_options: dict[str, Any] = {"segments": segments, **event_options}
    if change_cost is not None:
        if not segments:
            raise InputError("--change-cost needs --segments.")
        timeline_options["change_cost"] = change_cost
    if unknown is not None:
        timeline_options["unknown"] = unknown
    if report and _STDIN in data:
        raise InputError("--report needs files as DATA, not stdin.")
    if _STDIN in data:
        if len(data) > 1 or output or scheduler:
            raise InputError(
                "- reads stdin alone and prints to stdout. It takes no other DATA, --output or --scheduler."
            )
        _predict_stdin(
            load_predictor(model, device),
            as_json,
            state=state,
            open_events=open_events,
            **timeline_options,
            **read_options,
        )
        return
    if state or open_events:
        raise InputError("--state and --open-events are for live data. Give - as DATA.")
    output_file, parts_directory = resolve_output(output, data, scheduler)
    check_output(output_file, model, data)
    check_output(report, model, data)
    if report and (parts_directory or (output_file and output_file.resolve() == report.expanduser().resolve())):
        raise InputError("--report needs a path of its own, and cannot be used with a directory of parts.")
    if parts_directory and as_json:
        raise InputError("--json prints one table, so it cannot be used with a directory of parts.")
    predictor = load_predictor(model, device)
    if parts_directory:
        predict_directory(predictor, data, parts_directory, timeline_options, read_options, scheduler)
        return
    cases = predictor.read(data, **read_options)
    print_notes(cases.notes)
    if report:
        from tschorus.labelling.explanation_report import write_explanation_report

        write_explanation_report(predictor, cases, report)
    table, notes = build_timeline_with_notes(predictor, cases, **timeline_options)
    print_notes(notes)
    print_table(table, output_file, as_json)
