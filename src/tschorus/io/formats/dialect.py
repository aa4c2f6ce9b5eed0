"""Infers the dialect of a text table: its separator, row terminators and padding."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

from tschorus._utils import limits
from tschorus.data.settings import ReadSettings
from tschorus.io.formats.text import is_number

# In order of preference. The comma is last because it can also be a decimal mark.
SEPARATORS = "\t;|,"
_PADDING = ' \r\n"' + SEPARATORS
MONITOR_PREFIX = r"(\d\d:\d\d:\d\d\.\d{3}) -> "
_MAX_LINES_PER_CELL = 10
_MIN_REGULAR_LINE_COUNT = 20  # of equal width, above a row that is partial if it is narrower
_OPEN_QUOTE = re.compile(rf'(?:^|[{SEPARATORS}]) ?"(?:[^"]|"")*+\Z')
type Line = tuple[int, str]  # the line number and text


@dataclass(slots=True)  # not frozen, which would triple the construction time
class Row:
    """The stripped cells of one line, with its line number."""

    line: int
    cells: list[str]


def find_modal_width(rows: list[Row]) -> int:
    """Return the most common cell count in the second half of `rows`, which excludes titles."""
    return Counter([len(row.cells) for row in reversed(rows[len(rows) // 2 :])]).most_common(1)[0][0]


def iter_nonempty_lines(text: Iterable[str], first_line_number: int = 1) -> Iterator[Line]:
    """Yield the non-empty lines with their numbers. A quoted cell with line breaks stays within one line."""
    lines: Iterator[Line] = enumerate(text, first_line_number)
    while entry := next(lines, None):
        number, line = entry
        if '"' in line and line.count('"') % 2 and _OPEN_QUOTE.search(line):
            following = []
            for next_line in islice(lines, _MAX_LINES_PER_CELL):
                following.append(next_line)
                if next_line[1].count('"') % 2 and not _OPEN_QUOTE.search(next_line[1][:1] + next_line[1]):
                    break
            joined = line + "".join(part for _, part in following)
            if joined.count('"') % 2:
                lines = chain(following, lines)
            else:
                line = joined
        if line.strip(_PADDING):
            yield number, line


def _split_cells(line: str, separator: str) -> list[str]:
    if '"' not in line:
        return line.split() if separator == " " else line.split(separator)
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:  # an overlong cell: this is not the separator
        return [line]


def split_rows(lines: list[Line], separator: str, source: str) -> list[Row]:
    line_number, longest_line = max(lines, key=lambda line: len(line[1]))
    if len(longest_line) > limits.COLUMNS.maximum:
        limits.COLUMNS.check(
            len(longest_line.split()) if separator == " " else longest_line.count(separator),
            f"{source}, line {line_number}",
        )
    text = "".join([line for _, line in lines])
    if separator != " " and text.isascii() and not any(character in text for character in ' \t\r"'):  # no padding
        return [Row(number, line.rstrip("\n").split(separator)) for number, line in lines]
    return [Row(number, list(map(str.strip, _split_cells(line, separator)))) for number, line in lines]


def _score_separator(rows: list[Row]) -> tuple[bool, int]:
    """Return whether the split gives any numeric cell, and the number of rows with the modal width."""
    width = find_modal_width(rows)
    if width == 1:
        return False, 0
    has_number = any(is_number(cell) for row in rows[-5:] for cell in row.cells)
    return has_number, sum(len(row.cells) == width for row in rows)


def find_separator(lines: list[Line], settings: ReadSettings, source: str) -> tuple[str, list[Row]]:
    """Return the separator with the best score, and the rows that it gives."""
    if settings.separator:
        return settings.separator, split_rows(lines, settings.separator, source)
    last_line = lines[-1][1]
    commas_are_decimal = settings.decimal == "," and '"' not in last_line
    text = "".join(line for _, line in lines)
    candidates = [mark for mark in SEPARATORS if mark in text and not (mark == "," and commas_are_decimal)]
    rows_by_separator = {mark: split_rows(lines, mark, source) for mark in candidates}
    if len(candidates) > 1:
        candidates = [max(candidates, key=lambda mark: _score_separator(rows_by_separator[mark]))]
    if candidates and find_modal_width(rows := rows_by_separator[candidates[0]]) > 1:
        return candidates[0], rows
    separator = " " if " " in last_line.strip() else "\t"
    return separator, split_rows(lines, separator, source)


def has_terminators(lines: list[Line], separator: str | None) -> bool:
    """Return whether rows end in a semicolon that is not their separator."""
    last_lines = [line for _, line in lines[len(lines) // 2 :]]
    terminated_lines = [
        line.strip() for line in last_lines if ";" in line and line.rstrip().endswith(";") and line.count(";") == 1
    ]
    if separator == ";" or 2 * len(terminated_lines) <= len(last_lines):
        return False
    # A lone number with a decimal comma, such as 1,5; has no other separator.
    return separator is not None or bool(re.search(r"\t|,.*[,.]|\..*,|\S +\S", terminated_lines[-1]))


def remove_terminators(text: str) -> str:
    """Replace each terminator with a newline, which also splits rows that share a line."""
    return re.sub(r",?; *(?:\r?\n)?", "\n", text)


def split_monitor_times(text: str) -> str:
    """Make the prefix "12:00:00.000 -> " of Arduino's serial monitor a column, named "time" on lines of text."""
    separator = next((mark for mark in SEPARATORS if mark in text[-1000:]), " ")
    text = re.sub(rf"(?m)^{MONITOR_PREFIX}(?=[^\W\d])(?!nan|inf)", f"time{separator}", text)
    text = re.sub(rf"(?m)^{MONITOR_PREFIX}(?=\r?$)", "", text)
    return re.sub(rf"(?m)^{MONITOR_PREFIX}", rf"\g<1>{separator}", text)


def find_incomplete_end(tail: bytes) -> int:
    """Return the byte count of what an interrupted logger left at the end of `tail`: padding, and a partial row."""
    content = tail.rstrip(b"\0\x1a")
    *lines, last_line = content.split(b"\n")[-_MIN_REGULAR_LINE_COUNT - 1 :]
    for separator in SEPARATORS.encode():
        counts = {line.count(separator) for line in lines}
        if len(lines) == _MIN_REGULAR_LINE_COUNT and len(counts) == 1 and (expected_count := counts.pop()):
            is_partial = last_line.strip() and last_line.count(separator) < expected_count
            return len(tail) - len(content) + (len(last_line) if is_partial else 0)
    return len(tail) - len(content)


def is_space_padded(lines: list[Line]) -> bool:
    """Return whether a space-separated table also uses spaces for alignment."""
    return any(line.startswith(" ") or "  " in line or line.rstrip("\r\n").endswith(" ") for _, line in lines)


def remove_space_padding(text: str) -> str:
    single_spaced = re.sub("  +", " ", text).removeprefix(" ").removesuffix(" ")
    return single_spaced.replace("\n ", "\n").replace(" \n", "\n").replace(" \r", "\r")
