"""UCR text files: no header, and one label followed by one series on each line."""

import re
from itertools import islice, takewhile
from pathlib import Path

from tschorus.data.dataset import Dataset
from tschorus.errors import InputError
from tschorus.io.formats.case_lines import Lines, ParsedCase, collect_cases, iter_content_lines, parse_values
from tschorus.io.formats.text import MISSING_NUMBER, MISSING_TEXT, is_counting_sequence, is_number

SPLIT_SUFFIXES = ("_TRAIN", "_TEST")
_PREVIEW_LINE_COUNT = 20
_MAX_CLASS_NAME_LENGTH = 9


def _split_cells(line: str) -> list[str]:
    line = line.replace('"', "")
    for separator in "\t;,":
        if separator in line:
            return line.split(separator)
    return line.split()


def _iter_data_lines(path: Path, encoding: str | None) -> Lines:
    """Return the lines after any title. Titles are skipped only in _TRAIN and _TEST files, which have no header."""
    if not path.stem.endswith(SPLIT_SUFFIXES):
        return iter_content_lines(path, encoding)
    head = islice(iter_content_lines(path, encoding), _PREVIEW_LINE_COUNT)
    rows = [[cell for cell in _split_cells(line) if cell.strip()] for _, line in head]

    def is_title(cells: list[str]) -> bool:
        return 2 * len(cells) <= len(rows[-1]) and not any(map(is_number, cells[:1]))

    title_count = len(list(takewhile(is_title, rows)))
    return islice(iter_content_lines(path, encoding), title_count, None)


def _are_class_labels(labels: list[str]) -> bool:
    """Return whether `labels` are all names or all integers, and not long unique values such as timestamps."""
    values = [float(label.replace(",", ".")) for label in labels if is_number(label)]
    if len(values) not in (0, len(labels)) or not all(value.is_integer() for value in values):
        return False
    are_few_and_short = len(labels) < _PREVIEW_LINE_COUNT and max(map(len, labels)) <= _MAX_CLASS_NAME_LENGTH
    return len(set(labels)) < len(labels) or are_few_and_short


def has_ucr_layout(path: Path, encoding: str | None = None) -> bool:
    """Return whether the file has no header, and each line is a class label followed by a series."""
    rows = [_split_cells(line) for _, line in islice(_iter_data_lines(path, encoding), _PREVIEW_LINE_COUNT)]
    if not rows or len(rows[0]) < 3:
        return False
    labels = [row[0].strip() for row in rows]
    first_series = [cell.strip() for cell in rows[0][1:]]
    are_values = [is_number(cell) or cell.lower() in MISSING_NUMBER for cell in first_series]
    if path.stem.endswith(SPLIT_SUFFIXES) and is_number(labels[0]) and 2 * sum(are_values) >= len(are_values):
        return True
    is_header = (
        not all(are_values) or is_counting_sequence(first_series) or labels[0].lower() in ("label", "class", "target")
    )
    return not is_header and any(first_series) and _are_class_labels(labels)


def _parse_label(cell: str) -> str:
    label = cell.strip()
    if label.lower() in MISSING_TEXT:
        raise InputError("the label is missing")
    if re.fullmatch(r"-?\d\.\d+e[+-]\d+", label):  # the archive's .txt files write class 2 as 2.0000000e+00
        return f"{float(label):.15g}"
    return label


def read_ucr(path: Path, encoding: str | None = None) -> Dataset:
    widths: list[int] = []

    def parse_line(line: str) -> ParsedCase:
        label, *cells = _split_cells(line)
        widths.append(len(cells))
        if widths[-1] != widths[0]:
            raise InputError(f"found {widths[-1]} values, but the first case has {widths[0]}. Pad short cases with NaN")
        return ParsedCase([parse_values(cells)], _parse_label(label))

    return collect_cases(path, _iter_data_lines(path, encoding), parse_line)
