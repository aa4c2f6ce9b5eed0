"""The `suggest` command."""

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
)
from tschorus.cli.reading_options import READING_OPTIONS, DataArgument
from tschorus.errors import InputError


@add_option_groups(read_options=READING_OPTIONS)
def suggest(
    data: DataArgument,
    *,
    output: TableOutputOption = None,
    n_cases: Annotated[int, Option("--n-cases", "-n", min=1, help="The number of cases to suggest.")] = 10,
    random_state: Annotated[int, Option(min=0, max=2**32 - 1, help="The random seed.")] = 0,
    as_json: JsonOption = False,
    read_options: dict[str, Any],
) -> None:
    """List the cases that are most useful to label next. Pass the labels so far with --labels."""
    from tschorus.io.read import read_unlabelled
    from tschorus.labelling.cases import build_indexed_table, get_user_labels

    check_output(output, data, read_options.get("labels"))
    cases = read_unlabelled(data, **read_options)
    print_notes(cases.notes)
    rows = tschorus.suggest_cases(cases, get_user_labels(cases), n_cases, random_state=random_state)
    if not len(rows):
        raise InputError(
            "Every case has a label, or overlaps a window that has one. To check labels, run `tschorus audit`."
        )
    if len(rows) < n_cases:
        advice = "" if cases.settings.window else " To cut recordings into windows, set `window`."
        print_notes([f"Only {len(rows):,} unlabelled case(s) remain that do not overlap.{advice}"])
    print_table(build_indexed_table(cases, rows), output, as_json)
