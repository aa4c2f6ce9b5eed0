"""Resolves or refuses samples that get different labels from two sources."""

import re
from dataclasses import replace

import numpy as np

from tschorus.data.columns import MISSING, CategoricalColumn
from tschorus.data.recordings import Recording, SensorRecording
from tschorus.data.regression_targets import decode_targets, has_continuous_values, parse_numeric_labels
from tschorus.errors import InputError

# Up to this fraction of the compared samples may conflict. More suggests that the sources describe different data.
MAX_CONFLICT_FRACTION = 0.05
_TARGET_TOLERANCE = 0.02  # fraction of a continuous target's range
_MIN_INTERLEAVED_COUNT = 8


def _build_label_keys(labels: CategoricalColumn) -> list[object]:
    """Return a hashable key per distinct label, under which 1 and 1.0 are equal."""
    numbers = parse_numeric_labels(labels.values) if labels.numeric_values is None else labels.numeric_values
    return [text if np.isnan(number) else number for text, number in zip(labels.values, numbers, strict=True)]


def unify_labels(first: CategoricalColumn, second: CategoricalColumn) -> tuple[CategoricalColumn, CategoricalColumn]:
    """Return both columns with one array of distinct values, so that their codes are comparable."""
    if first.values is second.values:
        return first, second
    first_keys = _build_label_keys(first)
    second_keys = _build_label_keys(second)
    code_by_key = {key: code for code, key in enumerate(first_keys)}
    code_by_text = {str(text): code for code, text in enumerate(first.values)}
    new_codes = np.array(
        [
            code_by_text.get(str(text), code_by_key.get(key, MISSING))
            for text, key in zip(second.values, second_keys, strict=True)
        ],
        dtype=np.int32,
    )
    added = np.flatnonzero(new_codes == MISSING)
    new_codes[added] = len(first.values) + np.arange(len(added))
    keys = [*first_keys, *(second_keys[code] for code in added)]
    values = np.array([*first.values.tolist(), *second.values[added].tolist()])
    numbers = np.array([key if isinstance(key, float) else np.nan for key in keys])
    return CategoricalColumn(values, first.codes, numbers), CategoricalColumn(
        values, np.append(new_codes, np.int32(MISSING))[second.codes], numbers
    )


def _get_spelling_key(label: str) -> str:
    return label.lower() if label.lower() in ("true", "false") else re.sub(r"^(-?\d+)\.0+$", r"\1", label)


def unify_label_spellings(recordings: list[Recording]) -> list[Recording]:
    """Give 1 and 1.0, or True and TRUE, one spelling if both occur. pandas and spreadsheets convert between them."""
    columns = [recording.labels for recording in recordings if recording.labels is not None]
    if any(map(has_continuous_values, {id(column.values): column for column in columns}.values())):
        return recordings
    arrays = {id(column.values): column.values for column in columns}
    labels = sorted({str(label) for values in arrays.values() for label in values})
    spelling_by_key = {_get_spelling_key(label): label for label in reversed(labels)}
    if len(spelling_by_key) == len(labels):
        return recordings
    encodings = {
        key: np.unique([spelling_by_key[_get_spelling_key(str(label))] for label in values], return_inverse=True)
        for key, values in arrays.items()
    }

    def convert_labels(recording: Recording) -> Recording:
        if recording.labels is None:
            return recording
        values, codes = encodings[id(recording.labels.values)]
        return replace(recording, labels=CategoricalColumn(values, np.append(codes, MISSING)[recording.labels.codes]))

    return list(map(convert_labels, recordings))


def find_conflicts(reference: CategoricalColumn, other: CategoricalColumn, radius: int = 1) -> tuple[np.ndarray, int]:
    """Return the rows where `other` matches no label of `reference` within `radius` rows, and the compared row count.

    Both columns come from `unify_labels` and have equal length. Continuous targets match within a tolerance.
    """
    from scipy.ndimage import maximum_filter1d, minimum_filter1d

    are_compared = (reference.codes != MISSING) & (other.codes != MISSING)
    rows = np.flatnonzero(are_compared & (reference.codes != other.codes))
    compared_count = int(np.count_nonzero(are_compared))
    if not len(rows):
        return rows, compared_count
    if has_continuous_values(reference):
        targets = decode_targets(reference)
        tolerance = _TARGET_TOLERANCE * (np.fmax.reduce(targets) - np.fmin.reduce(targets))
        values = np.where((reference.codes == MISSING)[:, None], np.nan, targets[reference.codes])
        lower = minimum_filter1d(np.nan_to_num(values, nan=np.inf), 2 * radius + 1, axis=0)[rows] - tolerance
        upper = maximum_filter1d(np.nan_to_num(values, nan=-np.inf), 2 * radius + 1, axis=0)[rows] + tolerance
        other_values = targets[other.codes[rows]]
        return rows[((other_values < lower) | (other_values > upper)).any(axis=1)], compared_count
    is_conflict = np.ones(len(rows), dtype=bool)
    for offset in {-radius, -1, 1, radius}:
        is_conflict &= reference.codes[(rows + offset).clip(0, len(reference.codes) - 1)] != other.codes[rows]
    return rows[is_conflict], compared_count


def merge_labels(
    reference: CategoricalColumn, other: CategoricalColumn, radius: int, subject: str, advice: str
) -> CategoricalColumn:
    """Return `reference`, with its missing labels filled from `other` and with conflicting rows unlabelled.

    Raise `InputError` if more than `MAX_CONFLICT_FRACTION` of the rows that both label conflict.
    """
    reference, other = unify_labels(reference, other)
    rows, compared_count = find_conflicts(reference, other, radius)
    if len(rows) > MAX_CONFLICT_FRACTION * compared_count:
        raise InputError(
            f"{subject} have different labels on {len(rows):,} of {compared_count:,} samples, first at sample "
            f"{rows[0] + 1:,}: {reference.get_value(rows[0])} and {other.get_value(rows[0])}. {advice}"
        )
    codes = np.where(reference.codes == MISSING, other.codes, reference.codes)
    codes[rows] = MISSING
    return replace(reference, codes=codes)


def resolve_duplicate_timestamps(recording: SensorRecording) -> SensorRecording:
    """Unlabel the rows that repeat a timestamp with another label, or raise `InputError` if there are many.

    Under a clock coarser than the sampling, a label may change within one timestamp. That is no conflict.
    """
    times, labels = recording.times, recording.labels
    if times is None or labels is None or not len(rows := np.flatnonzero(times[1:] == times[:-1])):
        return recording
    earlier, later = labels.codes[rows], labels.codes[rows + 1]
    conflicts = rows[(earlier != later) & (earlier != MISSING) & (later != MISSING)]
    if not len(conflicts):
        return recording
    values = recording.values
    is_repeat = ((values[:, 1:] == values[:, :-1]) | np.isnan(values[:, 1:])).all(axis=0)
    are_copies = is_repeat[rows].mean() > 0.9 and is_repeat.mean() < 0.8
    is_frequent = len(conflicts) >= max(_MIN_INTERLEAVED_COUNT, len(rows) / 4)
    # A continuous target changes at every row of a coarse clock, but seldom by much.
    if is_frequent and has_continuous_values(labels):
        targets = decode_targets(labels)[labels.codes[labels.codes != MISSING]]
        is_frequent = bool(np.abs(np.diff(targets, axis=0)).mean() > 3 * np.abs(targets[2:] - targets[:-2]).mean())
    if not (are_copies or is_frequent):
        return recording
    if len(conflicts) > max(1, MAX_CONFLICT_FRACTION * len(recording)):
        row = conflicts[0]
        raise InputError(
            f"{recording.id} has {len(conflicts):,} repeated timestamps with different labels, first {times[row]:.15g} "
            f"with {labels.get_value(row)} and {labels.get_value(row + 1)}. Keep one label per timestamp, or "
            "name the column that identifies recordings with `id`."
        )
    codes = np.where(np.isin(times, times[conflicts]), MISSING, labels.codes)
    return replace(recording, labels=replace(labels, codes=codes))
