"""Incremental reading of CSV or JSON Lines: splits a binary stream, such as a pipe, into batches of lines and cells."""

import codecs
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from io import BufferedIOBase, IncrementalNewlineDecoder
from itertools import chain

import numpy as np
import polars as pl

from tschorus._utils import limits
from tschorus.data.settings import ReadSettings
from tschorus.errors import InputError
from tschorus.io.formats import dialect
from tschorus.io.formats.delimited import parse_text_table
from tschorus.io.formats.dialect import find_modal_width
from tschorus.io.formats.frames import build_array_table
from tschorus.io.formats.json_records import parse_json_line
from tschorus.io.formats.table import SAMPLE_ROW_COUNT, Table, TableMetadata
from tschorus.io.formats.text import MISSING_NUMBER, has_numeric_rows, is_number, make_encoding_error

logger = logging.getLogger(__name__)

_READ_SIZE = 1 << 16
_HEAD_LINES = 12  # enough to distinguish a header from a title, and to infer the separator
_INVALID_BYTE = "\N{REPLACEMENT CHARACTER}"
_OVERLONG_LINE = "\0overlong"


@dataclass(frozen=True)
class LineBatch:
    """The non-empty lines that arrived together."""

    head: Table  # from the stream's first lines
    cells: pl.DataFrame  # one row per line
    line_numbers: np.ndarray
    cell_counts: np.ndarray  # before padding
    expected_cell_count: int  # in the first lines
    problems: dict[int, str]  # by row index

    def select_rows(self, rows: np.ndarray) -> Table:
        cells = self.cells if len(rows) == len(self.cells) else self.cells[rows]
        return replace(self.head, iter_batches=lambda numeric: [cells], estimated_row_count=len(cells), first_line=1)


def _read_lines(source: BufferedIOBase, name: str, encoding: str | None) -> Iterator[list[str]]:
    """Yield the complete lines that have arrived. Blocks only while there are none."""
    decoder = IncrementalNewlineDecoder(
        codecs.getincrementaldecoder(encoding or "utf-8-sig")("replace"), translate=True
    )
    partial_line = ""
    has_lines = is_skipping = False
    while data := source.read1(_READ_SIZE):
        try:
            *lines, partial_line = (partial_line + decoder.decode(data)).split("\n")
        except UnicodeError as error:  # UTF-16 without a byte order mark
            raise make_encoding_error(name, encoding) from error
        if is_skipping:
            is_skipping = not lines
            lines, partial_line = lines[1:], "" if is_skipping else partial_line
        if not has_lines:
            limits.STREAM_LINE_LENGTH.check(len(partial_line), name)
        elif len(partial_line) > limits.STREAM_LINE_LENGTH.maximum:
            lines, partial_line, is_skipping = [*lines, _OVERLONG_LINE], "", True
        if lines:
            has_lines = True
            yield lines
    if partial_line := partial_line + decoder.decode(b"", final=True):
        yield [partial_line]


def _find_line_problem(line: str, encoding: str | None) -> str | None:
    if _INVALID_BYTE in line:
        return f"it is not {encoding or 'UTF-8'} text (see `encoding`)"
    if line == _OVERLONG_LINE:
        return f"it has over {limits.STREAM_LINE_LENGTH.maximum:,} characters"
    return "a quotation mark is never closed" if line.count('"') % 2 else None


def _is_json(lines: list[str]) -> bool:
    """Return whether most `lines` are JSON objects. The first may have been cut off."""
    return 2 * sum(line.lstrip().startswith("{") for line in lines) >= sum(map(bool, lines)) > 0


def _read_head(batches: Iterator[list[str]]) -> tuple[list[str], list[str]]:
    """Return the first lines, including some data rows, and any further lines of the last batch."""
    lines: list[str] = []
    for batch in batches:
        lines += batch
        head = lines[:SAMPLE_ROW_COUNT]
        has_data = sum(map(bool, head)) >= _HEAD_LINES and (_is_json(head) or has_numeric_rows("\n".join(head)))
        if has_data or len(head) == SAMPLE_ROW_COUNT:
            break
    return lines[:SAMPLE_ROW_COUNT], lines[SAMPLE_ROW_COUNT:]


def _infer_table(lines: list[str], name: str, settings: ReadSettings) -> tuple[Table, int]:
    """Return the table inferred from the well-formed `lines`, and their cell count."""
    problem_count = sum(_INVALID_BYTE in line or "\0" in line for line in lines)
    if 2 * problem_count >= sum(map(bool, lines)) > 0:
        raise make_encoding_error(name, settings.encoding)
    valid = ["" if _find_line_problem(line, settings.encoding) else line for line in lines]
    if not (nonempty_lines := list(dialect.iter_nonempty_lines(valid))):
        raise InputError(f"{name} is empty.")
    rows = dialect.find_separator(nonempty_lines, settings, name)[1]
    width = find_modal_width(rows)
    data_rows = [row for row in rows if any(map(is_number, row.cells))]
    full_rows = [row.cells for row in data_rows if len(row.cells) == width]
    is_numeric = [2 * sum(map(is_number, cells)) > len(cells) for cells in zip(*full_rows, strict=True)]

    def has_text_for_numbers(cells: list[str]) -> bool:
        numeric_cells = [cell for cell, flag in zip(cells, is_numeric, strict=False) if flag]
        return not all(is_number(cell) or cell.lower() in MISSING_NUMBER for cell in numeric_cells)

    # The first row is left to the header detection, since a header may hold numbers.
    for row in data_rows:
        if row is not rows[0] and (any(row.cells[width:]) or has_text_for_numbers(row.cells)):
            valid[row.line - 1] = ""
    table = parse_text_table("\n".join(valid).encode(), name, settings)
    assert table.first_line
    first_line = table.first_line
    while first_line > 1 and not valid[first_line - 2].strip():  # malformed lines directly below the header
        first_line -= 1
    if not table.header and any(_INVALID_BYTE in line for line in lines[: table.first_line - 1]):
        logger.warning(make_encoding_error(f"The header of {name}", settings.encoding))
    return replace(table, first_line=first_line), width


def _parse_json_row(line: str, encoding: str | None) -> tuple[dict[str, str | None], str | None]:
    """Return the cells of `line` as text by key, and its problem if it is malformed."""
    if _INVALID_BYTE in line or line == _OVERLONG_LINE:
        return {}, _find_line_problem(line, encoding)
    try:
        record = parse_json_line(line)
    except ValueError as error:
        return {}, str(error)
    cells = {key: int(value) if isinstance(value, bool) else value for key, value in record.items()}
    return {key: None if value is None else str(value) for key, value in cells.items()}, None


def _read_json_batches(
    head_lines: list[str], batches: Iterator[list[str]], name: str, encoding: str | None
) -> Iterator[LineBatch]:
    """The keys of `head_lines` are the columns. A key that a line lacks is a missing value."""
    head_records = [record for line in head_lines if (record := _parse_json_row(line, encoding)[0])]
    keys = list(dict.fromkeys(chain.from_iterable(head_records)))
    if not keys:
        raise InputError(f"{name} is not valid JSON Lines. Send one complete JSON object per line.")
    columns = [(key, pl.Series([record.get(key) for record in head_records], dtype=pl.String)) for key in keys]
    head = build_array_table(name, columns, TableMetadata())
    next_line_number = 1
    for lines in chain([head_lines], batches):
        line_numbers = [number for number, line in enumerate(lines, next_line_number) if line.strip()]
        next_line_number += len(lines)
        cells: list[list[str | None]] = []
        problems = {}
        for record, problem in (_parse_json_row(line, encoding) for line in lines if line.strip()):
            row = [record.get(key) for key in keys]
            if not any(row):
                problems[len(cells)] = problem or "it has none of the keys of the first lines"
            cells.append(row)
        if cells:
            frame = pl.DataFrame(cells, dict.fromkeys(head.names, pl.String), orient="row")
            yield LineBatch(head, frame, np.array(line_numbers), np.full(len(cells), len(keys)), len(keys), problems)


def read_line_batches(source: BufferedIOBase, name: str, settings: ReadSettings) -> Iterator[LineBatch]:
    """Yield batches of lines. The header, separator and decimal mark are inferred from the first lines."""
    batches = _read_lines(source, name, settings.encoding)
    head_lines, later_lines = _read_head(batches)
    if _is_json(head_lines):
        yield from _read_json_batches(head_lines, chain([later_lines], batches), name, settings.encoding)
        return
    head, expected_cell_count = _infer_table(head_lines, name, settings)
    assert head.first_line
    assert head.separator
    has_terminators = dialect.has_terminators(list(dialect.iter_nonempty_lines(head_lines)), settings.separator)
    preamble = {line.strip() for line in head_lines[: head.first_line - 1]}
    width = len(head.names)
    next_line_number = head.first_line
    for lines in chain([head_lines[head.first_line - 1 :], later_lines], batches):
        cells: list[list[str | None]] = []
        line_numbers, cell_counts, problems = [], [], {}
        for line_number, line in enumerate(lines, next_line_number):
            if not line.strip(' "' + dialect.SEPARATORS):
                continue
            if line.strip().removeprefix("\N{BOM}") in preamble:
                logger.warning("%s, line %d: the header is repeated. The line is skipped.", name, line_number)
                continue
            problem = _find_line_problem(line, settings.encoding)
            if len(line) > limits.COLUMNS.maximum and line.count(head.separator) >= limits.COLUMNS.maximum:
                problem = f"it has over {limits.COLUMNS.maximum:,} cells"
            text = line.rstrip().removesuffix(";") if has_terminators else line
            row = [] if problem else dialect.split_rows([(line_number, text)], head.separator, name)[0].cells
            if problem:
                problems[len(cells)] = problem
            elif any(row[width:]):
                problems[len(cells)] = f"found {len(row)} cells under {width} column name(s)"
            cells.append([cell or None for cell in row[:width]] + [None] * (width - len(row)))
            line_numbers.append(line_number)
            cell_counts.append(len(row))
        next_line_number += len(lines)
        if cells:
            frame = pl.DataFrame(cells, dict.fromkeys(head.names, pl.String), orient="row")
            yield LineBatch(head, frame, np.array(line_numbers), np.array(cell_counts), expected_cell_count, problems)
