"""Parsing shared by the text formats with one case per line: .ts, ARFF and UCR text."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tschorus._utils import limits
from tschorus.data.dataset import Dataset
from tschorus.data.layouts import pad_channels
from tschorus.data.windows import stack_if_equal_length
from tschorus.errors import InputError
from tschorus.io.formats.text import MISSING_NUMBER, is_number, iter_numbered_lines

type Lines = Iterator[tuple[int, str]]  # the line number and text


def find_observed_length(case: np.ndarray) -> int:
    """Return the length of `case` without its trailing all-NaN steps."""
    observed = np.flatnonzero(~np.isnan(case).all(axis=0))
    return int(observed[-1]) + 1 if len(observed) else 0


@dataclass(frozen=True)
class ParsedCase:
    """The content of one data line."""

    channels: list[np.ndarray]
    label: str | None = None
    group: str | None = None


def iter_content_lines(path: Path, encoding: str | None) -> Lines:
    """Yield the lines that are neither blank nor comments, with their line numbers."""
    for line_number, line in iter_numbered_lines(path, encoding):
        if line.strip().strip("\t,; ") and line.lstrip()[0] not in "#%":
            yield line_number, line.strip("\r\n ")


def read_header_tags(path: Path, lines: Lines) -> list[tuple[str, str]]:
    """Consume `lines` up to @data, and return each tag's lower-case name and the rest of its line."""
    tags: list[tuple[str, str]] = []
    for line_number, line in lines:
        tag, *rest = line.split(maxsplit=1)
        if tag.lower() == "@data":
            return tags
        if not tag.startswith("@"):
            raise InputError(f"{path}, line {line_number}: expected a tag or @data, found {line[:40]!r}.")
        tags.append((tag[1:].lower(), "".join(rest).strip()))
    raise InputError(f"{path} has no @data line.")


def _parse_value(cell: str, position: int) -> float:
    if cell.strip().lower() in MISSING_NUMBER:
        return np.nan
    if not is_number(cell):
        raise InputError(f"value {position} is {cell.strip()[:40]!r}, not a number")
    return float(cell.replace(",", "."))


def parse_values(cells: Sequence[str]) -> np.ndarray:
    """Return `cells` as float64, with NaN for missing values."""
    try:
        values = np.array(cells, dtype=np.float64)
    except ValueError:
        values = np.array([_parse_value(cell, position) for position, cell in enumerate(cells, start=1)])
    if np.isinf(values).any():
        raise InputError(f"value {np.isinf(values).argmax() + 1} is infinite")
    return values


def _stack_case(channels: list[np.ndarray]) -> np.ndarray:
    """Pad `channels` to one length, and drop trailing steps that have no values."""
    case = pad_channels(channels)
    length = find_observed_length(case)
    if not length:
        raise InputError("the case has no values")
    return case[:, :length]


def _check_consistent(parsed: ParsedCase, first: ParsedCase) -> None:
    if len(parsed.channels) != len(first.channels):
        raise InputError(f"the case has {len(parsed.channels)} channel(s), but the first has {len(first.channels)}")
    if (parsed.label is None) != (first.label is None):
        raise InputError("some cases have a label and some have none")
    if (parsed.group is None) != (first.group is None):
        raise InputError("some cases have a group and some have none")


def collect_cases(path: Path, lines: Iterable[tuple[int, str]], parse_line: Callable[[str], ParsedCase]) -> Dataset:
    """Return a dataset with one case per line. Errors from `parse_line` are prefixed with the line number."""
    first = None
    cases = []
    labels = []
    groups = []
    value_count = 0
    for line_number, line in lines:
        try:
            parsed = parse_line(line)
            first = first or parsed
            _check_consistent(parsed, first)
            cases.append(_stack_case(parsed.channels))
        except InputError as error:
            raise InputError(f"{path}, line {line_number}: {str(error).rstrip('.')}.") from None
        labels.append(parsed.label)
        groups.append(parsed.group)
        value_count += cases[-1].size
        limits.INPUT_VALUES.check(value_count, path)
    if first is None:
        raise InputError(f"{path} has no cases.")
    return Dataset(
        stack_if_equal_length(cases),
        y=None if first.label is None else np.array(labels),
        groups=None if first.group is None else np.array(groups),
    )
