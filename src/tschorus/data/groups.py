"""Grouping of cases: by subject or machine, by recording, and into contiguous blocks."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tschorus.data.labels import factorize

_LEADING_ZEROS = re.compile(r"(?<!\d)(?<!\d\.)0+(?=\d)")
_EMPTY_FRACTION = re.compile(r"(?<=\d)\.0+$")


def normalize_group_name(name: object) -> str:
    """Return a key that ignores letter case, whitespace and leading zeros, so that P01 equals p 1."""
    text = unicodedata.normalize("NFKC", str(name)).casefold().strip()
    text = _EMPTY_FRACTION.sub("", _LEADING_ZEROS.sub("", text))
    return "".join(text.split())


def encode_groups(groups: np.ndarray) -> tuple[list[list[str]], np.ndarray]:
    """Return the name variants of each distinct group, and the group index of each case."""
    names, name_indices = factorize(groups)
    variants: dict[str, list[str]] = {}
    for name in names:
        variants.setdefault(normalize_group_name(name), []).append(str(name))
    index_by_key = {key: index for index, key in enumerate(variants)}
    group_indices = np.array([index_by_key[normalize_group_name(name)] for name in names], dtype=int)
    return list(variants.values()), group_indices[name_indices]


@dataclass(frozen=True)
class Provenance:
    """The recording, group and time span of each case, where known."""

    n_cases: int
    ids: np.ndarray | None = None
    groups: np.ndarray | None = None
    # The times of each case's first and last sample, as in `Dataset`.
    starts: np.ndarray | None = None
    ends: np.ndarray | None = None

    @cached_property
    def recording_indices(self) -> np.ndarray:
        """The recording index of each case. Without `ids`, each case is a separate recording."""
        return np.arange(self.n_cases) if self.ids is None else factorize(self.ids)[1]

    @property
    def n_recordings(self) -> int:
        return int(self.recording_indices.max()) + 1

    @property
    def recording_names(self) -> list[str]:
        if self.ids is None:
            return [f"case {row}" for row in range(self.n_cases)]
        return [str(name) for name in factorize(self.ids)[0]]

    @cached_property
    def group_indices(self) -> np.ndarray:
        """The group index of each case. Without `groups`, all are 0."""
        return np.zeros(self.n_cases, dtype=int) if self.groups is None else encode_groups(self.groups)[1]

    @property
    def n_groups(self) -> int:
        return int(self.group_indices.max()) + 1

    def get_cv_groups(self, rows: np.ndarray | None = None) -> np.ndarray | None:
        """Return the group indices of `rows` if they differ, else their recording indices, or None without `ids`."""
        selection = slice(None) if rows is None else rows
        groups = np.unique(self.group_indices[selection], return_inverse=True)[1]
        if groups.max() > 0:
            return groups
        return None if self.ids is None else np.unique(self.recording_indices[selection], return_inverse=True)[1]


def split_at_changes(items: np.ndarray, keys: np.ndarray) -> list[np.ndarray]:
    """Split `items` wherever the corresponding element of `keys` changes."""
    starts = (keys[1:] != keys[:-1]).nonzero()[0] + 1
    return np.split(items, starts) if len(starts) else [items]


def group_rows_by_key(keys: np.ndarray) -> list[np.ndarray]:
    """Return the row indices of each distinct key, in key order."""
    order = np.argsort(keys, kind="stable")
    return split_at_changes(order, keys[order])


def assign_contiguous_blocks(recordings: np.ndarray, codes: np.ndarray, n_blocks: int) -> np.ndarray:
    """Return a block index per case, cutting each class in each recording into `n_blocks` equal blocks.

    `recordings` and `codes` are zero-based indices, and the cases are in time order.
    """
    blocks = np.empty(len(codes), dtype=int)
    for rows in group_rows_by_key(recordings * (codes.max() + 1) + codes):
        blocks[rows] = np.arange(len(rows)) * n_blocks // len(rows)
    return blocks


def count_groups_per_class(cv_groups: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return the number of `cv_groups` in which each class occurs. Both arguments are zero-based indices."""
    n_classes = codes.max() + 1
    pairs = np.unique(cv_groups * n_classes + codes)
    return np.bincount(pairs % n_classes, minlength=n_classes)
