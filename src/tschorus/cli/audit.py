"""The `audit` command."""

from typing import Annotated, Any

from typer import Option

import tschorus
from tschorus.cli.options import (
    JsonOption,
    TableOutputOption,
    add_option_groups,
    check_output,
    print_notes,
    print_table,
    read_dataset,
)
from tschorus.cli.reading_options import READING_OPTIONS, DataArgument


@add_option_groups(read_options=READING_OPTIONS)
def audit(
    data: DataArgument,
    *,
    output: TableOutputOption = None,
    n_cases: Annotated[
        int | None,
        Option(
            "--n-cases", "-n", min=1, help="The number of cases to list. Default: those predicted as another class."
        ),
    ] = None,
    as_json: JsonOption = False,
    read_options: dict[str, Any],
) -> None:
    """List the labels that the other cases contradict, most suspect first."""
    check_output(output, data, read_options.get("labels"))
    cases = read_dataset(data, read_options)
    table = tschorus.find_label_errors(cases)
    if proposal_count := len(cases) - len(table):
        print_notes([f"Left out {proposal_count:,} case(s) whose label is a model's proposal."])
    suspects = table.filter(table["label"] != table["suggested"])
    print_notes([f"{len(suspects):,} of {len(table):,} cases are predicted as another class when they are held out."])
    print_table(suspects if n_cases is None else table.head(n_cases), output, as_json)
