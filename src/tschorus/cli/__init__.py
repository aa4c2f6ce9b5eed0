"""The command line, with a module per command. Commands import heavy modules only when they run."""

import atexit
import gc
import logging
import os
import sys
from typing import Annotated, Any

import typer

import tschorus
from tschorus.cli import (
    adapt,
    audit,
    benchmark,
    detect,
    embed,
    evaluate,
    export,
    fit,
    inspect,
    label,
    predict,
    pretrain,
    suggest,
)
from tschorus.cli.messages import printer
from tschorus.errors import OUT_OF_MEMORY_MESSAGE, InputError, is_out_of_memory

app = typer.Typer(
    help="Classify time series with small pretrained models.",
    no_args_is_help=True,
    rich_markup_mode=None,  # importing Rich would double the time of --help
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    inspect.inspect,
    suggest.suggest,
    audit.audit,
    label.label,
    evaluate.evaluate,
    fit.fit,
    predict.predict,
    adapt.adapt,
    detect.detect,
    embed.embed,
    export.export,
    benchmark.benchmark,
    pretrain.pretrain,
):
    app.command()(command)


def get_command_options(group: Any) -> dict[str, set[str]]:
    """Return the option names of each command in the Typer command `group`."""
    return {
        name: {"--help"}.union(*(parameter.opts + parameter.secondary_opts for parameter in command.params))
        for name, command in group.commands.items()
    }


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"tschorus {tschorus.__version__}")
        raise typer.Exit


@app.callback()
def _start_command(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    assert context.invoked_subcommand
    printer.start_command(context.invoked_subcommand, get_command_options(context.command))


def main() -> None:
    # Importing torch and scikit-learn creates a million long-lived objects. Garbage collection during the import,
    # and again at exit, would take a quarter of a short command's time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    logger = logging.getLogger("tschorus")
    logger.handlers = [printer]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    try:
        app(prog_name="tschorus")
    except InputError as error:
        sys.exit(printer.format_error(str(error)))
    except OSError as error:
        sys.exit(f"Error: {os.fsdecode(error.filename)}: {error.strerror}." if error.filename else f"Error: {error}")
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        sys.exit(printer.format_error(OUT_OF_MEMORY_MESSAGE))
