"""Prints notes and errors in the terms of the running command, and each note only once.

Library code does not know which command calls it. Its messages name Python parameters in backticks, such as
`time_unit` or `time_unit="ms"`. This module rewrites them as options, and removes advice that the command cannot use.
"""

import ast
import logging
import re
import shlex
import sys
from collections import deque
from collections.abc import Collection, Iterable, Mapping

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# Quoted user text matches the first alternative and is left unchanged. So is a code span inside a file name.
_PARAMETER = re.compile(
    rf"(?<!\w)(?:{_QUOTED})(?!\w)|(?<![\w/.`-])`(?P<name>[A-Za-z_.]+)(?:=(?P<value>{_QUOTED}|[^`]+))?`(?![\w/-]|\.\w)"
)
_ESTIMATOR_OPTIONS = {"tschorus.Regressor": "--model regressor"}
# In Python these names mean something else, such as a fitted model or a method.
_CLI_ONLY_OPTIONS = {"--model", "--output", "--report", "--json", "--fitted", "--help"}
# A quoted command line, such as `tschorus fit --window 2s`, matches the first alternative and is left unchanged.
_OPTION = re.compile(r"`[^`]*`|(?<![\w/.'\"-])(--[a-z]+(?:-[a-z]+)*)(?![\w/-]|\.[a-z])")
_SENTENCE_BOUNDARY = re.compile(r"(?<=\.) (?=[A-Z-])")
_ALTERNATIVE_BOUNDARY = re.compile(r",? or,? (?=[a-z]+ )")
# These commands read data with the options that `fit` stored in the model file.
_SAVED_MODEL_COMMANDS = "predict", "adapt", "export"
_MAX_REMEMBERED_LINES = 1000


def find_options(text: str) -> set[str]:
    """Return the options that `text` names outside quoted command lines."""
    return set(_OPTION.findall(text)) - {""}


def _format_option(option: str, literal: str) -> str:
    """Return the command-line spelling of a parameter whose value is the Python source text `literal`."""
    try:
        value = ast.literal_eval(literal)
    except ValueError, SyntaxError:
        return f"{option} {literal}"
    match value:
        case True:
            return option
        case False | None:
            return f"no {option}"
        case list() | tuple():
            value = ",".join(map(str, value))
        case int() | float():
            return f"{option} {literal}"
    # A lone punctuation mark is valid in a shell, but unreadable in a sentence without quotes.
    return f"{option} {value!r}" if value in (".", ",") else f"{option} {shlex.quote(str(value))}"


def rewrite_parameters(text: str, options: Collection[str]) -> str:
    """Return `text` with each Python parameter that is one of `options` in its command-line spelling."""

    def rewrite_match(match: re.Match[str]) -> str:
        name = match["name"] or ""
        option = "--" + name.replace("_", "-")
        if option not in options or option in _CLI_ONLY_OPTIONS:
            return _ESTIMATOR_OPTIONS.get(name, match[0])
        return _format_option(option, match["value"]) if match["value"] else option

    return _PARAMETER.sub(rewrite_match, text)


def _remove_alternatives(sentence: str, missing: Collection[str]) -> str:
    """Return `sentence` up to its first alternative that names one of the `missing` options."""
    ends = [len(sentence), *(match.start() for match in _ALTERNATIVE_BOUNDARY.finditer(sentence))]
    for end in sorted(ends, reverse=True):
        if find_options(sentence[:end]) and find_options(sentence[:end]).isdisjoint(missing):
            return sentence[:end].removesuffix(".") + "."
    return ""


def adapt_message(line: str, command: str, options: Mapping[str, Collection[str]]) -> str:
    """Return `line` with only options of `command` for its parameters. `options` has the options of each command.

    For a command that uses a saved model, an option that it lacks is attributed to `fit`. For any other command the
    advice is removed. The first sentence states the problem, so it is always kept.
    """
    known = {option for names in options.values() for option in names}
    line = rewrite_parameters(line, known)
    missing = (find_options(line) & known) - set(options[command])
    if not missing:
        return line

    def attribute_option(match: re.Match[str]) -> str:
        if match[1] not in missing:
            return match[0]
        owner = next(name for name in ("fit", *options) if match[1] in options[name])
        return f"`tschorus {owner}`'s option `{match[1].removeprefix('--')}`"

    first, *others = _SENTENCE_BOUNDARY.split(line)
    attributable = options["fit"] if command in _SAVED_MODEL_COMMANDS else ()
    unusable = missing.difference(attributable)
    kept = [_remove_alternatives(text, unusable) if find_options(text) & unusable else text for text in others]
    return _OPTION.sub(attribute_option, " ".join(filter(None, [first, *kept])))


class MessagePrinter(logging.Handler):
    """Writes to the current `sys.stderr`, so that lines appear above a progress bar."""

    def __init__(self) -> None:
        super().__init__()
        self.start_command("", {"": ()})

    def start_command(self, command: str, options: Mapping[str, Collection[str]]) -> None:
        self._command = command
        self._options = options
        self._printed_lines: deque[str] = deque(maxlen=_MAX_REMEMBERED_LINES)

    def adapt_text(self, text: str) -> str:
        return "\n".join(adapt_message(line, self._command, self._options) for line in text.split("\n"))

    def rewrite_parameters(self, text: str) -> str:
        """Return `text`, which is part of a result, with options in place of Python parameters."""
        return rewrite_parameters(text, self._options[self._command])

    def emit(self, record: logging.LogRecord) -> None:
        self._print_lines(record.getMessage())

    def print_notes(self, notes: Iterable[str]) -> None:
        for note in notes:
            if note not in self._printed_lines:
                self._print_lines(note)

    def format_error(self, message: str) -> str:
        """Return the text of an error, without the notes in it that were already printed."""
        first, *others = message.split("\n")
        lines = [first, *(line for line in others if line not in self._printed_lines)]
        return "Error: " + self.adapt_text("\n".join(lines))

    def _print_lines(self, text: str) -> None:
        self._printed_lines.extend(text.split("\n"))
        print(self.adapt_text(text), file=sys.stderr)


printer = MessagePrinter()
