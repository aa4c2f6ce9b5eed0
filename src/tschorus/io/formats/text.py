"""Decoding of text files, and recognition of numbers and timestamps in their cells."""

import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from tschorus.errors import InputError

# Missing-value markers, in lower case. "none" and "-" can be labels, so they are missing only in numeric columns.
MISSING_TEXT = ("", "?", "na", "n/a", "#n/a", "<na>", "nan", "null")
_NAN_SPELLINGS = ("-nan", "nan(ind)", "-nan(ind)", "1.#qnan", "-1.#ind", "#div/0!", "#num!")  # of C and spreadsheets
MISSING_NUMBER = (*MISSING_TEXT, "none", "-", "--", "---", "nat", "unavailable", "unknown", *_NAN_SPELLINGS)
_NUMBER = r'"?[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?"?'
# A number between separators, or two with only spaces between them. Prose seldom has either.
_NUMBER_CELL = re.compile(rf"(^|[\t;|,]) *{_NUMBER} *([\t;|,]|$)|(^| ){_NUMBER} +{_NUMBER}( |$)")
_TAIL_LINE_COUNT = 10
COMPACT_DATE_PATTERN = r"(?:19[7-9]|20[0-4])\d(?:0[1-9]|1[0-2])[0-3]\d"
_DATE_PATTERN = (
    r"(?P<date>\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d{4}|\d\d)"
    rf"|\d\d?[- ][A-Za-z]{{3,9}}[- ]\d{{2,4}}|[A-Za-z]{{3,9}} \d\d?, \d{{4}}|{COMPACT_DATE_PATTERN}(?=[ T]))"
)
# After a date, hours, minutes and seconds may also be separated by points or hyphens.
_TIME_OF_DAY_PATTERN = (
    r"(?P<time>\d\d?(?P<mark>(?(date)(?::|[.-](?=\d\d[.-]))|:))(?:\d\d|\d(?=:\d))"
    r"(?P<seconds>(?P=mark)\d\d?([.,]\d+|(?P<milliseconds>:\d{3}))?)?)(?P<meridiem> ?[AaPp][Mm])?"
    r"(?P<zone> ?(Z|UTC|GMT)?)(?P<offset>[-+]\d\d(:?\d\d)?)?"
)
TIMESTAMP_PATTERN = re.compile(rf"{_DATE_PATTERN}?(?P<separator>[T_]|,? )?({_TIME_OF_DAY_PATTERN})?")


def make_encoding_error(source: object, encoding: str | None) -> InputError:
    return InputError(f"{source} is not {encoding or 'UTF-8'} text. Set `encoding`, for example to cp1252 or utf-16.")


@contextmanager
def open_text(content: Path | bytes, encoding: str | None, source: object) -> Iterator[TextIO]:
    """Open a file or bytes as text, without newline translation. `source` names it in errors."""
    stream = io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")
    try:
        with io.TextIOWrapper(stream, encoding or "utf-8-sig", newline="") as text:
            yield text
    except UnicodeError as error:
        raise make_encoding_error(source, encoding) from error


def iter_numbered_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Yield `(line_number, line)`, counting from 1 and keeping line endings."""
    with open_text(path, encoding, path) as text:
        yield from enumerate(text, start=1)


def is_number(cell: str) -> bool:
    """Return whether `cell` is a finite number, with a decimal point or comma."""
    try:
        return math.isfinite(parse_number(cell)) and "_" not in cell
    except ValueError:
        return False


def is_timestamp(cell: str) -> bool:
    """Return whether `cell` is a date, a time of day, or both."""
    match = TIMESTAMP_PATTERN.fullmatch(cell)
    return bool(match and (match["date"] or match["time"]))


def parse_number(cell: str) -> float:
    return float(cell.replace(",", ".", 1))


def is_counting_sequence(cells: list[str]) -> bool:
    """Return whether `cells` are 0, 1, 2, ... or 1, 2, 3, ..., like row or column numbers."""
    return any(all(cell == str(number) for number, cell in enumerate(cells, start)) for start in (0, 1))


def has_numeric_rows(text: str) -> bool:
    """Return whether most of the last lines contain a numeric cell, or the last line is entirely numeric."""
    lines = [line for line in text.splitlines() if line.strip()][-_TAIL_LINE_COUNT:]
    numeric_line_count = sum(bool(_NUMBER_CELL.search(line)) for line in lines)
    last_cells = re.findall(r"[^\s;|,]+", lines[-1]) if lines else []
    return numeric_line_count >= max(2, 0.8 * (len(lines) - 1)) or (
        bool(last_cells) and all(map(is_number, last_cells))
    )
