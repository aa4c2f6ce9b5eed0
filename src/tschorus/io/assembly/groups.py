"""Infers groups from a column that identifies subjects or machines, if no option or column name gave any."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from tschorus.data.columns import MISSING, CategoricalColumn, find_change_points
from tschorus.data.recordings import Recording
from tschorus.io.formats.text import is_number
from tschorus.io.role_names import REPETITION_NAMES, is_entity_name, matches_stem
from tschorus.io.schema.label_copies import find_label_run_starts


@dataclass(frozen=True)
class _CodeRun:
    """A run of rows with one label and one value of a code column."""

    recording_id: Any
    label: Any
    code: Any


def _find_code_runs(name: str, recordings: list[Recording]) -> set[_CodeRun] | None:
    """Return None unless the column is complete in every recording.

    A column without an entity name must also be constant within each label run.
    """
    runs = set()
    for recording in recordings:
        column = recording.code_columns.get(name)
        if column is None or (column.codes == MISSING).any():
            return None
        label_starts = find_label_run_starts(recording)
        changes = find_change_points(column.codes)
        if not is_entity_name(name) and not np.isin(changes, label_starts).all():
            return None
        for row in np.union1d(label_starts, changes):
            label = recording.labels.get_value(row) if recording.labels else None
            runs.add(_CodeRun(recording.id, label, column.get_value(row)))
    return runs


def _count_entities(name: str, recordings: list[Recording]) -> int:
    """Return the number of subjects or machines that the column identifies, or 0 if it encodes something else."""
    runs = _find_code_runs(name, recordings)
    if runs is None or matches_stem(name, REPETITION_NAMES):
        return 0
    codes = {run.code for run in runs}
    ids = {run.recording_id for run in runs}
    varies_within_recordings = len({(run.recording_id, run.code) for run in runs}) > len(ids)
    if len(codes) < 2 or (len(codes) == len(ids) and not varies_within_recordings):
        return 0
    if is_entity_name(name):
        return len(codes)
    is_function_of_label = len({(run.label, run.code) for run in runs}) == len({run.label for run in runs})
    is_binary_text = len(codes) == 2 and not all(is_number(str(code)) for code in codes)  # such as left and right
    # An index of label runs would put the parts of one recording into different folds.
    splits_recordings = varies_within_recordings and len(ids) > 1
    return 0 if is_function_of_label or is_binary_text or splits_recordings else len(codes)


def split_by_group(recording: Recording, column: CategoricalColumn) -> list[Recording]:
    """Return one recording per run of equal values in `column`, with that value as its group."""
    changes = find_change_points(column.codes).tolist()
    if not changes:
        return [replace(recording, group=column.get_value(0))]
    parts = []
    for start, end in pairwise([0, *changes, len(recording)]):
        group = column.get_value(start)
        parts.append(replace(recording.select_rows(slice(start, end)), id=f"{recording.id}:{group}", group=group))
    return parts


def infer_groups(recordings: list[Recording]) -> tuple[list[Recording], str | None]:
    """Return `recordings` with groups, and the column that gave them, or None.

    A column with an entity name is preferred, and then the one with the most groups.
    """
    if any(recording.group is not None for recording in recordings):
        return recordings, None
    counts = {name: count for name in recordings[0].code_columns if (count := _count_entities(name, recordings))}
    if not counts:
        return recordings, None
    best = max(counts, key=lambda name: (is_entity_name(name), counts[name]))
    return [part for recording in recordings for part in split_by_group(recording, recording.code_columns[best])], best
