"""Matches the names in a label table to recordings, also if they have another directory, suffix or letter case."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from tschorus.data.recordings import Recording

_SUFFIX = re.compile(r"(\.[a-z][a-z0-9]{1,6})?(\.(gz|bz2|xz))?$")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio adds it to uploaded files


def get_recording_names(recording: Recording) -> set[str]:
    return {str(recording.id), *recording.aliases}


def drop_conflicting_aliases(recordings: list[Recording]) -> list[Recording]:
    """Remove each alias that is the id of a recording, so that "run.csv" does not also name "old/run.csv"."""
    ids = {str(recording.id) for recording in recordings}
    return [
        recording
        if ids.isdisjoint(recording.aliases)
        else replace(recording, aliases=tuple(alias for alias in recording.aliases if alias not in ids))
        for recording in recordings
    ]


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().replace(" ", "_")


def _count_common_directories(directories: list[str], path: Path | None) -> int:
    """Return how many of the last `directories` are those of `path`, or -1 if they name another existing file."""
    if path is None or not directories:
        return 0
    path = path.absolute()
    pairs = zip(reversed(directories), reversed(path.parent.parts), strict=False)
    count = len(list(takewhile(lambda pair: _normalize_name(pair[0]) == _normalize_name(pair[1]), pairs)))
    if count == len(directories) or count + 1 >= len(path.parents) or not directories[-count - 1].strip("."):
        return count
    other_path = path.parents[count + 1].joinpath(*directories[-count - 1 :], path.name)
    return -1 if other_path.exists() else count


def _select_best[T](scores: dict[T, int]) -> T | None:
    """Return the key with the highest score, or None if that is negative or tied."""
    best_score = max(scores.values(), default=-1)
    best = [key for key, score in scores.items() if score == best_score]
    return best[0] if len(best) == 1 and best_score >= 0 else None


def match_recording_names(values: Iterable[str], recordings: list[Recording]) -> dict[str, set[str]]:
    """Return for each of `values` that refers to recordings the names under which to find those.

    A value that is no recording's name matches by its file stem, if no other value or file matches as well.
    """
    known_names = {name for recording in recordings for name in get_recording_names(recording)}
    values = list(values)
    matches = {value: {name} for value in values if (name := value.replace("\\", "/")) in known_names}
    matched_names = {name for names in matches.values() for name in names}
    ids_by_stem: dict[str, dict[Path | None, set[str]]] = defaultdict(lambda: defaultdict(set))
    for recording in recordings:
        if matched_names.isdisjoint(names := get_recording_names(recording)):
            for name in names:
                ids_by_stem[_normalize_name(name)][recording.path].add(str(recording.id))
    scores_by_ids: dict[frozenset[str], dict[str, int]] = defaultdict(dict)
    for value in values if ids_by_stem else ():
        *directories, name = value.replace("\\", "/").split("/")
        stem = _SUFFIX.sub("", _normalize_name(name), count=1)
        ids_by_path = ids_by_stem.get(stem) or ids_by_stem.get(_UPLOAD_PREFIX.sub("", stem)) or {}
        scores = {frozenset(ids): _count_common_directories(directories, path) for path, ids in ids_by_path.items()}
        if value not in matches and (ids := _select_best(scores)):
            scores_by_ids[ids][value] = scores[ids]
    for ids, value_scores in scores_by_ids.items():
        if (best_value := _select_best(value_scores)) is not None:
            matches[best_value] = set(ids)
    return matches
