"""Messages name only options that the running command has, and notes are printed once."""

import ast
import re
from pathlib import Path

import polars as pl
import pytest
from typer.main import get_command

import tschorus
from tschorus.cli import app, get_command_options
from tschorus.cli.messages import adapt_message, find_options

PACKAGE_DIRECTORY = Path(tschorus.__file__).parent
OPTIONS = get_command_options(get_command(app))
OPTION_PATTERN = re.compile(r"(?<![\w-])--[a-z]+(?:-[a-z]+)*")
PARAMETER_PATTERN = re.compile(r"`[a-z_]+(?:=[^`]+)?`")
COMMAND_LINE_PATTERN = re.compile(rf"`(?:tschorus )?({'|'.join(OPTIONS)}) ([^`]*)`")


def collect_messages(paths):
    """Yield each string in `paths` that names an option or parameter, with X for its fields. No docstrings."""
    for path in paths:
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        skipped = {node.value for node in nodes if isinstance(node, ast.Expr)}
        skipped |= {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
        for node in nodes:
            if isinstance(node, ast.Constant | ast.JoinedStr) and node not in skipped:
                parts = node.values if isinstance(node, ast.JoinedStr) else [node]
                text = "".join(str(part.value) if isinstance(part, ast.Constant) else "X" for part in parts)
                if OPTION_PATTERN.search(text) or PARAMETER_PATTERN.search(text):
                    yield text


@pytest.fixture(scope="module")
def messages():
    strings = list(collect_messages(PACKAGE_DIRECTORY.rglob("*.py")))
    assert len(strings) > 100
    strings.remove("--version")  # declares an option of the program, not of a command
    return strings


@pytest.mark.parametrize("command", OPTIONS)
def test_every_option_in_a_message_exists_on_the_command(messages, command):
    for message in messages:
        printed = adapt_message(message, command, OPTIONS)
        for quoted_command, arguments in COMMAND_LINE_PATTERN.findall(printed):
            assert set(OPTION_PATTERN.findall(arguments)) <= OPTIONS[quoted_command], message
        assert set(OPTION_PATTERN.findall(COMMAND_LINE_PATTERN.sub("", printed))) <= OPTIONS[command], message


def test_library_messages_name_only_options_without_a_python_parameter():
    allowed = {"--output", "--scheduler", "--report", "--json", "--model", "--fitted"}
    paths = set(PACKAGE_DIRECTORY.rglob("*.py")) - set(PACKAGE_DIRECTORY.glob("cli/*.py"))
    known = set().union(*OPTIONS.values())
    assert [message for message in collect_messages(paths) if find_options(message) & known - allowed] == []


@pytest.mark.parametrize(
    ("python", "command_line"),
    [
        ("Set `time_unit`.", "Set --time-unit."),
        ('Pass `time_unit="ms"`, or set `rate`.', "Pass --time-unit ms, or set --rate."),
        ("`rate=-1.5` must be positive.", "--rate -1.5 must be positive."),
        ("`rate=nan` must be positive.", "--rate nan must be positive."),
        (
            "The column's unit is set by `time_format='%d/%m %H'`.",
            "The column's unit is set by --time-format '%d/%m %H'.",
        ),
        ("Pass `decimal=','` or `decimal='.'`.", "Pass --decimal ',' or --decimal '.'."),
        ("`channels=['x', 'y']` is invalid.", "--channels x,y is invalid."),
        ("`label='a`b'` is invalid.", "--label 'a`b' is invalid."),
        ("Pass `cold_start=True` (see `step`).", "Pass --cold-start (see --step)."),
        ("Use `tschorus.Regressor`.", "Use --model regressor."),
    ],
)
def test_python_parameters_are_rewritten_as_options(python, command_line):
    assert adapt_message(python, "fit", OPTIONS) == command_line


@pytest.mark.parametrize(
    "message",
    [
        "Column '`rate`' of `window`.csv is empty.",
        "data/`rate`/a.csv: cannot read 'the `step` value' as a number.",
        "Channels: rate, window, time_unit=ms.",
        "`sample_weight` and `model` are invalid. Run `tschorus fit --window 2s`.",
    ],
)
def test_user_text_and_other_code_spans_are_not_rewritten(message):
    assert adapt_message(message, "fit", OPTIONS) == message


def test_advice_with_an_unavailable_parameter_is_removed():
    message = "The time restarts. Name the column with `id`, or cut the data with `window`."
    assert adapt_message(message, "detect", OPTIONS) == "The time restarts. Name the column with --id."


def test_file_names_and_cells_are_not_taken_for_options():
    message = "a/--window.csv, line 3: cannot read '--window' as a number."
    assert adapt_message(message, "detect", OPTIONS) == message


def test_advice_for_a_restarting_clock_works(run_command, make_recording):
    recordings = [make_recording(seed=seed).with_columns(batch_no=seed, label=seed % 2) for seed in range(4)]
    pl.concat(recordings).rename({"batch_no": "id"}).write_csv("train.csv")
    pl.concat(recordings[:2]).drop("label").write_csv("new.csv")
    run_command("fit train.csv -o model.tsc")
    error = run_command("predict model.tsc new.csv")[0]
    assert OPTION_PATTERN.findall(error) == ["--id", "--sensor"]
    assert "`tschorus fit`'s option `window`" in error
    status, _, notes = run_command("predict model.tsc new.csv --id batch_no")
    assert status == 0
    assert "id = batch_no" in notes
    run_command("fit train.csv --window 100 -o model.tsc")
    assert run_command("predict model.tsc new.csv")[0] == 0


@pytest.mark.parametrize("line", ["fit data.csv -o model.tsc", "evaluate data.csv"])
def test_notes_are_printed_once_before_the_error(run_command, make_recording, line):
    make_recording().drop("label").write_csv("data.csv")
    error, _, notes = run_command(line)
    assert notes.count("Roles: ") == 1
    assert "has no labels" in error
    assert "Roles: " not in error
