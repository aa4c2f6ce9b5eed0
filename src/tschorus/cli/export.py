"""The `export` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

import tschorus
from tschorus.cli.options import (
    ModelArgument,
    add_option_groups,
    check_output,
    print_notes,
    print_result,
)


@add_option_groups()
def export(
    model: ModelArgument,
    *,
    output: Annotated[
        Path, Option("--output", "-o", help="The file to write: model.onnx, or model.c for C and its header.")
    ],
    length: Annotated[int | None, Option(help="The number of timepoints per case. Default: as in training.")] = None,
    prefix: Annotated[str | None, Option(help="For C: the start of every public name. Default: the file name.")] = None,
    self_test: Annotated[
        bool, Option("--self-test", help="For C: add three windows and their expected outputs, to run on the board.")
    ] = False,
) -> None:
    """Write a saved model as an ONNX graph or as C source, which run without tschorus."""
    check_output(output, model)
    footprint = tschorus.export(tschorus.load(model, "cpu"), output, length, prefix=prefix, self_test=self_test)
    if footprint is None:
        print_notes([f"Wrote {output}."])
        return
    print_notes([f"Wrote {output} and {output.with_suffix('.h')}."])
    print_result(
        f"Flash: at most {footprint.flash_bytes / 1000:.1f} kB on a Cortex-M4{', plus the self-test' * self_test}\n"
        f"RAM: at most {footprint.ram_bytes / 1000:.1f} kB, plus {footprint.window_bytes / 1000:.1f} kB for the window"
    )
