"""Separates the normal data of `tschorus detect` from its new data, where both contain the same recording."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tschorus.data.columns import format_list
from tschorus.data.dataset import Dataset
from tschorus.deployment.timeline import get_case_ids
from tschorus.errors import InputError
from tschorus.io.pipeline import plan_file_groups
from tschorus.io.read import build_request, build_request_like, read_like


def hash_cases(data: Dataset) -> list[bytes]:
    """Return a digest of each case's values as float32, which does not depend on the file's name or format."""
    with np.errstate(over="ignore"):
        cases = (np.ascontiguousarray(case, dtype=np.float32) for case in data.X)
        return [hashlib.sha256(np.where(np.isnan(case), np.nan, case).tobytes()).digest() for case in cases]


def hash_files(
    sources: list[Path],
    normal_source: Path,
    normal: Dataset,
    read_options: dict[str, Any],
    file_options: dict[str, Any],
) -> Iterator[tuple[str, list[bytes | None]]]:
    """Yield the name and the case digests of each new file, for a run that reads one file at a time.

    A file is read only if a normal file has the same size or stem. Any other file gets the digest None.
    """
    normal_files = plan_file_groups(build_request([normal_source], read_options))[0].files
    sizes = {file.size for file in normal_files}
    stems = {file.path.stem for file in normal_files}
    absolute_sources = [source.expanduser().absolute() for source in sources]
    for file_group in plan_file_groups(build_request_like(absolute_sources, normal.layout, False, file_options))[1]:
        digests: list[bytes | None] = [None]
        try:
            if any(file.path.stem in stems or file.size in sizes for file, _ in file_group.files):
                digests = [*hash_cases(read_like(file_group, normal.layout, keep_dropouts=True, **file_options))]
        except InputError, OSError:
            pass  # the run reports this file when it reads it
        yield file_group.name, digests


@dataclass(frozen=True)
class Separation:
    normal: Dataset
    is_skipped: np.ndarray  # for each new case
    notes: list[str]


def separate_normal_from_new(normal: Dataset, new_digests: list[Any]) -> Separation:
    """Remove shared recordings from the normal data or, if that would leave none of it, from the new data."""
    normal_digests = hash_cases(normal)
    shared = set(normal_digests) & set(new_digests)
    is_shared = np.array([digest in shared for digest in normal_digests])
    is_skipped = np.zeros(len(new_digests), dtype=bool)
    if not shared:
        return Separation(normal, is_skipped, [])
    names = format_list(dict.fromkeys(get_case_ids(normal)[is_shared].tolist()))
    if not is_shared.all():
        note = f"Excluded {is_shared.sum():,} recording(s) from the normal data, because NEW contains them: {names}."
        return Separation(normal[~is_shared], is_skipped, [note])
    is_skipped = np.array([digest in shared for digest in new_digests])
    if is_skipped.all():
        raise InputError(
            f"NORMAL and NEW contain the same recordings ({names}), so the detector would learn the new data as "
            "normal. Give other recordings as NORMAL."
        )
    note = f"Skipped {is_skipped.sum():,} recording(s) in NEW, because they are the normal data: {names}."
    return Separation(normal, is_skipped, [note])
