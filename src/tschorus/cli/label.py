"""The `label` command."""

import threading
import webbrowser
from contextlib import closing, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from tschorus.cli.options import add_option_groups, check_output, print_notes, print_result
from tschorus.cli.reading_options import READING_OPTIONS, DataArgument
from tschorus.errors import InputError, create_missing_extra_error

_EXTRA_PACKAGES = ("plotly", "pydantic", "starlette", "uvicorn")


@add_option_groups(read_options=READING_OPTIONS)
def label(
    data: DataArgument,
    *,
    output: Annotated[
        Path, Option("--output", "-o", help="The label table to write or to continue, such as labels.csv.")
    ],
    model_output: Annotated[
        Path | None, Option(help="Where the page saves the model. Default: --output with the suffix .tsc.")
    ] = None,
    port: Annotated[int, Option(min=0, max=65535, help="The port on 127.0.0.1. 0 selects a free one.")] = 0,
    browser: Annotated[bool, Option(help="Open the page in the default browser.")] = True,
    read_options: dict[str, Any],
) -> None:
    """Label recordings on a local page, with a model that proposes labels."""
    if not all(map(find_spec, _EXTRA_PACKAGES)):
        raise create_missing_extra_error("`tschorus label`", "label")
    output = output.expanduser()
    if output.suffix.lower() != ".csv":
        raise InputError(f"--output must be a .csv file, got {output}.")
    model_output = (model_output or output.with_suffix(".tsc")).expanduser()
    if model_output.resolve() == output.resolve():
        raise InputError("--model-output and --output must be different files.")
    for path in (output, model_output):
        check_output(path, data, read_options.get("labels"))

    from tschorus.labelling.app.server import PageServer
    from tschorus.labelling.app.source import read_source
    from tschorus.labelling.app.workspace import Workspace

    source = read_source(data, **read_options)
    print_notes(source.cases.notes)
    if output.exists():
        print_notes([f"Continuing {output}. It replaces any labels of the data, and those of --labels."])
    with suppress(KeyboardInterrupt), closing(Workspace(source, output, model_output)) as workspace:
        server = PageServer(workspace, port)
        print_notes([f"Each edit is saved to {output}. Press Ctrl+C to stop."])
        print_result(server.url)
        if browser:  # a text-mode browser blocks until it exits
            threading.Thread(target=webbrowser.open, args=[server.launch_url], daemon=True).start()
        server.run()
