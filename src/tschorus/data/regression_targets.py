"""Parses labels as regression targets, such as a load or a remaining life, and aggregates them over windows."""

import re
from typing import Any

import numpy as np

from tschorus.data.columns import AMBIGUOUS_COMMA, MISSING, CategoricalColumn, find_change_points, find_decimal_marks
from tschorus.data.recordings import Recording
from tschorus.errors import InputError

TARGET_SEPARATOR = "|"  # between the targets of a label that holds several
_MAX_NUMERIC_CLASS_COUNT = 20
_MIN_CHANGES_PER_WINDOW = 4


def _parse_number(label: Any, has_decimal_comma: bool) -> float:
    if isinstance(label, str) and "," in label and (has_decimal_comma or not re.match(AMBIGUOUS_COMMA, label.strip())):
        label = label.replace(",", ".", 1)
    try:
        return float(label)
    except TypeError, ValueError:
        return np.nan


def parse_numeric_labels(labels: np.ndarray) -> np.ndarray:
    """Return `labels` as float64, with NaN for non-numbers. "1,200" is NaN unless other labels have decimal commas."""
    if labels.dtype.kind in "biuf":
        return labels.astype(np.float64)
    cells = labels.ravel().tolist()
    has_decimal_comma = find_decimal_marks([cell for cell in cells if isinstance(cell, str)]) == {","}
    return np.array([_parse_number(cell, has_decimal_comma) for cell in cells], dtype=float).reshape(labels.shape)


def validate_regression_targets(y: Any, n_cases: int) -> np.ndarray:
    """Return `y` as finite float64 of shape `(n_cases,)` or `(n_cases, n_targets)`, or raise `InputError`."""
    if y is None:
        raise InputError("Fitting requires y to be passed, but the target y is None.")
    try:
        raw_targets = np.asarray(y)
    except ValueError:
        raise InputError("The cases in y have different numbers of targets. Give each case the same number.") from None
    if raw_targets.ndim not in (1, 2) or len(raw_targets) != n_cases or not raw_targets.size:
        raise InputError(f"y must have shape ({n_cases},) or ({n_cases}, n_targets), got {raw_targets.shape}.")
    targets = parse_numeric_labels(raw_targets)
    for index in np.argwhere(~np.isfinite(targets))[:1]:
        raise InputError(
            f"Case {index[0]} has the target {str(raw_targets[tuple(index)])[:40]!r}. A regressor needs a finite "
            "number, not NaN or text. For numbers with commas, read with `target='last'`. "
            "For classes, use a classifier."
        )
    return targets


def _split_target_cells(labels: np.ndarray) -> np.ndarray:
    """Return the cells of `labels` with shape `(labels, targets)`. A missing target beside others is ""."""
    rows = [label.split(TARGET_SEPARATOR) if isinstance(label, str) else [label] for label in labels.tolist()]
    return np.array(rows, dtype=object) if len(set(map(len, rows))) == 1 else labels.astype(object)[:, None]


def decode_targets(labels: CategoricalColumn, codes: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Return the numeric values of `codes`, with shape `(codes, targets)` and NaN for non-numbers."""
    values = labels.values[codes]
    if values.dtype.kind in "biuf":
        return parse_numeric_labels(values)[:, None]
    if labels.numeric_values is not None and not (len(values) and TARGET_SEPARATOR in values[0]):
        return labels.numeric_values[codes][:, None]
    return parse_numeric_labels(_split_target_cells(values))


def has_continuous_values(labels: CategoricalColumn) -> bool:
    """Return whether `labels` has more than `_MAX_NUMERIC_CLASS_COUNT` distinct values, and they are numeric."""
    is_large = len(labels.values) > _MAX_NUMERIC_CLASS_COUNT
    return is_large and bool(np.isfinite(decode_targets(labels, slice(_MAX_NUMERIC_CLASS_COUNT))).any())


def has_regression_targets(recordings: list[Recording], window: int) -> bool:
    """Return whether the labels are many distinct numbers that change several times per window, unlike classes."""
    columns = [recording.labels for recording in recordings if recording.labels is not None]
    if max((len(column.values) for column in columns), default=0) <= _MAX_NUMERIC_CLASS_COUNT:
        return False
    change_count = sum(len(find_change_points(column.codes)) for column in columns)
    labelled_count = sum(np.count_nonzero(column.codes != MISSING) for column in columns)
    if change_count * window < _MIN_CHANGES_PER_WINDOW * labelled_count:
        return False
    distinct_columns = {id(column.values): column for column in columns}  # a file's recordings share their values
    return all(np.isfinite(decode_targets(column)).all() for column in distinct_columns.values())


def _aggregate_windows(
    rows: np.ndarray, values: np.ndarray, starts: np.ndarray, length: int, aggregation: str
) -> np.ndarray:
    """Return per window the "last" or "mean" of the `values` at the labelled `rows`, or NaN if it has none."""
    if not len(rows):
        return np.full(len(starts), np.nan)
    first_indices = np.searchsorted(rows, starts)
    end_indices = np.searchsorted(rows, starts + length)
    if aggregation == "last":
        targets = values[end_indices - 1]
    else:
        offset = values[0]  # subtracted to limit the rounding error of the cumulative sum
        sums = np.append(0, np.cumsum(values - offset))
        targets = offset + (sums[end_indices] - sums[first_indices]) / np.maximum(end_indices - first_indices, 1)
    return np.where(end_indices > first_indices, targets, np.nan)


def compute_window_targets(
    recording: Recording, starts: np.ndarray, length: int, aggregation: str
) -> CategoricalColumn:
    """Return per window the "last" or "mean" of its labelled values. With several targets, each value is a row."""
    labels = recording.labels
    assert labels is not None
    labelled_rows = np.flatnonzero(labels.codes != MISSING)
    # A file's recordings share its distinct labels, so only those in use are parsed.
    used_codes, inverse = np.unique(labels.codes[labelled_rows], return_inverse=True)
    cell_columns = _split_target_cells(labels.values[used_codes]).T
    columns = []
    for cells, numbers in zip(cell_columns, decode_targets(labels, used_codes).T, strict=True):
        is_present = (cells != "")[inverse]
        values = numbers[inverse]
        for index in np.flatnonzero(is_present & ~np.isfinite(values))[:1]:
            raise InputError(
                f"{recording.id}, sample {labelled_rows[index] + 1:,}: the target {str(cells[inverse[index]])[:40]!r} "
                "is not a finite number. For a regressor, `label` must name a numeric column. If the number has a "
                "comma or a thousands mark, name the decimal mark with `decimal`."
            )
        columns.append(_aggregate_windows(labelled_rows[is_present], values[is_present], starts, length, aggregation))
    is_labelled = ~np.isnan(np.stack(columns)).any(axis=0)
    targets = columns[0] if len(columns) == 1 else np.column_stack(columns)
    return CategoricalColumn(targets[is_labelled], np.where(is_labelled, is_labelled.cumsum() - 1, MISSING))
