"""Table columns: name matching, categorical encoding, and patterns for numbers in text.

Names match regardless of letter case, whitespace and punctuation.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np

from tschorus.errors import InputError

MISSING = -1


@dataclass(frozen=True)
class CategoricalColumn:
    """A column stored as its distinct `values` and each row's index into them, or `MISSING`."""

    values: np.ndarray
    codes: np.ndarray
    numeric_values: np.ndarray | None = None  # `values` parsed with their table's decimal mark; NaN where that fails

    @classmethod
    def from_constant(cls, value: Any, row_count: int) -> CategoricalColumn:
        return cls(np.array([value]), np.broadcast_to(np.int32(0), row_count))

    def __getitem__(self, rows: Any) -> CategoricalColumn:
        return replace(self, codes=self.codes[rows])

    def repeat_row(self, row: int, row_count: int) -> CategoricalColumn:
        """Return a column with the value at `row`, repeated `row_count` times."""
        return replace(self, codes=np.broadcast_to(self.codes[row], row_count))

    def get_value(self, row: int) -> Any:
        code = self.codes[row]
        return None if code == MISSING else self.values[code]


def find_change_points(values: np.ndarray) -> np.ndarray:
    """Return the indices at which `values` differs from its previous element."""
    return np.flatnonzero(values[1:] != values[:-1]) + 1


# A comma or a point is either a decimal mark or a thousands separator. The patterns are valid in both `re` and Polars.
AMBIGUOUS_COMMA = r"^[-+]?[1-9]\d{0,2},\d{3}$"
AMBIGUOUS_POINT = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"
COMMA_GROUPED = r"^[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?$"


def _build_decimal_pattern(mark: str, separator: str) -> str:
    plain = rf"(?:0\d*|\d{{4,}})?{mark}\d+|\d+{mark}(?:\d{{1,2}}|\d{{4,}})|\d*{mark}\d+[eE][-+]?\d+"
    grouped = rf"[1-9]\d{{0,2}}(?:{separator}\d{{3}})+{mark}\d+"
    return rf"^[-+]?(?:{plain}|{grouped})$"


# For each decimal mark, the numbers that are valid with that mark only.
DECIMAL_EVIDENCE = {
    ",": _build_decimal_pattern(",", r"\."),
    ".": _build_decimal_pattern(r"\.", ",") + r"|^[-+]?[1-9]\d{0,2}(?:,\d{3}){2,}$",
}


def find_decimal_marks(cells: Collection[str]) -> frozenset[str]:
    """Return the decimal marks for which some cell is unambiguous evidence."""
    text = "\n".join(cells)
    candidates = ",." if "," in text else "." if "." in text else ""
    return frozenset(mark for mark in candidates if re.search(DECIMAL_EVIDENCE[mark], text, re.MULTILINE))


_MAX_LISTED_NAMES = 12
# Normalized names of label and time columns, in order of preference.
LABEL_NAMES = ("label", "labels", "class", "target", "classlabel", "isanomaly")
TIME_WORDS = ("timestamp", "timestamps", "datetime", "time", "elapsed", "date")
STEP_NAMES = ("timestep", "timepoint", "timepoints", "step", "frame", "tick")


def split_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.casefold())


@lru_cache(maxsize=4096)  # the files of a directory repeat the same few names
def normalize_name(name: str) -> str:
    """Return `name` without letter case, whitespace and punctuation."""
    return "".join(split_words(name))


def format_list(names: Collection[object]) -> str:
    """Join the first few `names` for a message, and count the rest."""
    text = ", ".join(map(str, islice(names, _MAX_LISTED_NAMES)))
    if len(names) > _MAX_LISTED_NAMES:
        return f"{text} and {len(names) - _MAX_LISTED_NAMES:,} more"
    return text


def natural_sort_key(value: Any) -> tuple[list[Any], str]:
    """Return a sort key that orders s2 before s10."""
    parts = re.split(r"(\d{1,30})", str(value))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(value)


def normalize_column_names(header: Sequence[object]) -> list[str]:
    """Return unique lower-case names with collapsed whitespace. A repeated x becomes x, x (2), x (3).

    Letter case is kept only where it alone distinguishes two columns, as in t and T.
    """
    stripped_names = [" ".join(str(cell).split()) or f"unnamed: {index}" for index, cell in enumerate(header)]
    variant_counts = Counter(name.lower() for name in set(stripped_names))
    use_counts: Counter[str] = Counter()
    names = []
    for stripped_name in stripped_names:
        name = stripped_name.lower() if variant_counts[stripped_name.lower()] == 1 else stripped_name
        while use_counts[name]:
            use_counts[name] += 1
            name = f"{name} ({use_counts[name]})"
        use_counts[name] += 1
        names.append(name)
    return names


def match_name(requested: str, names: Collection[str]) -> str | None:
    """Return the element of `names` that matches `requested`, or None if there is no unique match."""
    if requested in names:
        return requested
    matches = [name for name in names if normalize_name(name) == normalize_name(requested)]
    return matches[0] if len(matches) == 1 else None


def find_name(requested: str, names: Collection[str], role: str, source: str) -> str:
    """Like `match_name`, but raise InputError that names `source` and `role` if nothing matches."""
    name = match_name(requested, names)
    if name is None:
        raise InputError(f"{source} has no {role} {requested!r}. It has: {format_list(names)}.")
    return name
