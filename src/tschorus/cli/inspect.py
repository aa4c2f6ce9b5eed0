"""The `inspect` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from tschorus.cli.messages import printer
from tschorus.cli.options import add_option_groups, check_output, print_notes, print_result
from tschorus.cli.reading_options import READING_OPTIONS, DataArgument


@add_option_groups(read_options=READING_OPTIONS)
def inspect(
    data: DataArgument,
    *,
    report: Annotated[Path | None, Option(help="Write an HTML page here, with plots of a few recordings.")] = None,
    read_options: dict[str, Any],
) -> None:
    """Show what is read from DATA, what is left out, and how far reading gets if it fails."""
    from tschorus.io import inspection
    from tschorus.io.inspection_page import write_inspection_page
    from tschorus.io.read import build_request

    check_output(report, data, read_options.get("labels"))
    result = inspection.inspect_source(build_request(data, read_options))
    print_result(printer.rewrite_parameters(inspection.format_inspection(result)))
    if report:
        write_inspection_page(result, report, printer.rewrite_parameters)
        print_notes([f"Wrote {report}."])
    if result.error:
        raise result.error
