"""Converts recordings to cases: whole recordings, or windows that never span two recordings or a pause."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from tschorus._utils import limits
from tschorus.data.columns import MISSING, find_change_points, format_list
from tschorus.data.dataset import Dataset
from tschorus.data.recordings import Recording
from tschorus.data.regression_targets import compute_window_targets, has_regression_targets
from tschorus.data.settings import ReadSettings, count_span_samples
from tschorus.data.windows import Windows, stack_if_equal_length
from tschorus.errors import InputError

_VOTE_BATCH_SIZE = 1 << 21


def compute_majority_labels(codes: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """Return each window's most frequent code, which may be `MISSING`. The middle sample breaks a tie."""
    labels = codes[starts]
    changes = find_change_points(codes)
    is_mixed = np.searchsorted(changes, starts, "right") != np.searchsorted(changes, starts + length)
    mixed_windows = np.flatnonzero(is_mixed)
    bin_count = int(codes.max()) + 2
    batch_size = max(1, _VOTE_BATCH_SIZE // max(length, bin_count))
    for first in range(0, len(mixed_windows), batch_size):
        windows = mixed_windows[first : first + batch_size]
        # Each window has a separate range of bins, so that one bincount call counts the whole batch.
        bin_offsets = bin_count * np.arange(len(windows))[:, None]
        bins = bin_offsets + codes[starts[windows, None] + np.arange(length)] - MISSING
        votes = 2 * np.bincount(bins.ravel(), minlength=len(windows) * bin_count)
        votes[bins[:, length // 2]] += 1
        labels[windows] = votes.reshape(-1, bin_count).argmax(axis=1) + MISSING
    return labels


def _get_recording_label(recording: Recording, keep_unlabelled: bool) -> int:
    """Return the code of the recording's only label. Several labels give `MISSING` if `keep_unlabelled`."""
    assert recording.labels is not None
    codes = recording.labels.codes
    max_code = codes.max()
    if ((codes == max_code) | (codes == MISSING)).all():
        return int(max_code)
    if keep_unlabelled:
        return MISSING
    labels = format_list(recording.labels.values[np.unique(codes[codes != MISSING])])
    raise InputError(
        f"{recording.id} has several labels ({labels}). Cut it into windows with `window`, name the column "
        "that identifies cases with `id`, or, if each row is a whole case, pass `form='wide'`."
    )


@dataclass(frozen=True)
class RecordingCases:
    """The cases of one recording, as row ranges of equal length."""

    recording: Recording
    starts: np.ndarray
    length: int
    label_codes: np.ndarray
    targets: np.ndarray | None = None  # if set, `label_codes` index these and not the recording's labels

    def select_cases(self, mask: np.ndarray) -> RecordingCases:
        return self if mask.all() else replace(self, starts=self.starts[mask], label_codes=self.label_codes[mask])

    def has_values(self) -> np.ndarray:
        """Return for each case whether any of its values is not NaN."""
        values = self.recording.values
        empty_rows = np.flatnonzero(np.isnan(values[0]))
        empty_rows = empty_rows[np.isnan(values[:, empty_rows]).all(axis=0)]
        return self.count_rows(empty_rows) < self.length

    def count_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return for each case how many of the sorted `rows` it contains."""
        return np.searchsorted(rows, self.starts + self.length) - np.searchsorted(rows, self.starts)

    def find_run_starts(self, step: int) -> np.ndarray:
        """Return a mask of the windows that come first, after a pause, or after a dropped window."""
        segment_indices = np.searchsorted(self.recording.segment_starts, self.starts, side="right")
        return np.append(True, (np.diff(self.starts) != step) | (np.diff(segment_indices) != 0))

    def get_bounds(self) -> np.ndarray:
        """Return the start and end time of each case, with shape `(2, cases)`."""
        return self.recording.time_axis.get_bounds(self.starts, self.starts + self.length)


def _compute_window_starts(recording: Recording, window: int, step: int) -> np.ndarray:
    return np.concatenate([np.arange(start, end - window + 1, step) for start, end in recording.segments])


def _split_with_targets(recording: Recording, window: int | None, step: int, aggregation: str) -> RecordingCases:
    starts = np.array([0]) if window is None else _compute_window_starts(recording, window, step)
    length = window or len(recording)
    targets = compute_window_targets(recording, starts, length, aggregation)
    return RecordingCases(recording, starts, length, targets.codes, targets.values)


def _split_with_labels(recording: Recording, window: int | None, step: int, keep_unlabelled: bool) -> RecordingCases:
    if window is None:
        code = MISSING if recording.labels is None else _get_recording_label(recording, keep_unlabelled)
        return RecordingCases(recording, np.array([0]), len(recording), np.array([code]))
    starts = _compute_window_starts(recording, window, step)
    if recording.labels is None:
        return RecordingCases(recording, starts, window, np.full(len(starts), MISSING))
    return RecordingCases(recording, starts, window, compute_majority_labels(recording.labels.codes, starts, window))


def _count_cases(case_sets: list[RecordingCases]) -> int:
    return sum(len(cases.starts) for cases in case_sets)


def concatenate_mixed(arrays: list[np.ndarray], axis: int = -1) -> np.ndarray:
    """Concatenate the times or labels of several files. If their dtypes are incompatible, all become strings."""
    kinds = {array.dtype.kind for array in arrays}
    if len(kinds) > 1 and not kinds <= set("iuf"):
        arrays = [array.astype(str) for array in arrays]
    return np.concatenate(arrays, axis=axis)


def _collect_labels(case_sets: list[RecordingCases]) -> np.ndarray | None:
    """Return each case's label or targets, with None for unlabelled cases. Return None if all are unlabelled."""
    is_labelled = np.concatenate([cases.label_codes for cases in case_sets]) != MISSING
    if not is_labelled.any():
        return None
    arrays = []
    for cases in case_sets:
        codes = cases.label_codes[cases.label_codes != MISSING]
        if cases.targets is not None and len(codes):
            arrays.append(cases.targets[codes])
        elif cases.recording.labels is not None and len(codes):
            arrays.append(cases.recording.labels.values[codes])
    if is_labelled.all():
        return concatenate_mixed(arrays, axis=0)
    labels = np.full((len(is_labelled), *arrays[0].shape[1:]), None)
    labels[is_labelled] = concatenate_mixed(arrays, axis=0)
    return labels


def _describe_unused_rows(recordings: list[Recording], window: int, step: int) -> list[str]:
    """Return notes on pauses and on rows that fill no window. Raise `InputError` if no segment fills one."""
    segment_lengths = [[end - start for start, end in recording.segments] for recording in recordings]
    max_length = max(map(max, segment_lengths))
    if max_length < window:
        raise InputError(
            f"The window is {window:,} samples, but the longest segment without a pause has {max_length:,} "
            f"({format_list([recording.id for recording in recordings])})."
        )
    pause_count = sum(len(recording.segment_starts) for recording in recordings)
    short_ids = [
        recording.id for recording, lengths in zip(recordings, segment_lengths, strict=True) if max(lengths) < window
    ]
    short_lengths = [
        length for lengths in segment_lengths if max(lengths) >= window for length in lengths if length < window
    ]
    notes = []
    if pause_count:
        notes.append(f"Found {pause_count:,} pause(s); no window spans one.")
    if short_ids:
        notes.append(f"Left out {len(short_ids):,} recording(s) too short for a window: {format_list(short_ids)}.")
    if short_lengths:
        notes.append(
            f"Left out {len(short_lengths):,} segment(s) between pauses too short for a window "
            f"({sum(short_lengths):,} rows)."
        )
    if tail_count := sum((length - window) % step for length in chain(*segment_lengths) if length >= window):
        notes.append(f"Left out {tail_count:,} row(s) after the last complete window of a recording or segment.")
    return notes


def _count_unlabelled_rows(recording: Recording) -> int:
    return len(recording) if recording.labels is None else int(np.count_nonzero(recording.labels.codes == MISSING))


def _drop_unusable_cases(
    case_sets: list[RecordingCases], is_windowed: bool, keep_unlabelled: bool, keep_empty: bool
) -> tuple[list[RecordingCases], list[str]]:
    """Drop the cases without values or without a label. Return the others, and notes that count the dropped ones."""
    noun = "window(s)" if is_windowed else "case(s)"
    notes = []
    kept = case_sets if keep_empty else [cases.select_cases(cases.has_values()) for cases in case_sets]
    if empty_count := _count_cases(case_sets) - _count_cases(kept):
        notes.append(f"Left out {empty_count:,} {noun} in which every value is missing.")
    if not keep_unlabelled and any(cases.recording.labels for cases in case_sets):
        labelled = [cases.select_cases(cases.label_codes != MISSING) for cases in kept]
        dropped_count = _count_cases(kept) - _count_cases(labelled)
        row_count = sum(_count_unlabelled_rows(cases.recording) for cases in case_sets)
        if dropped_count or (row_count and is_windowed):
            notes.append(f"{row_count:,} sample(s) are unlabelled; left out {dropped_count:,} unlabelled {noun}.")
        kept = labelled
    return [cases for cases in kept if len(cases.starts)], notes


def _collect_groups(recordings: list[Recording], is_optional: bool) -> np.ndarray | None:
    ungrouped_ids = [recording.id for recording in recordings if recording.group is None]
    if len(ungrouped_ids) == len(recordings) or (ungrouped_ids and is_optional):
        return None
    if ungrouped_ids:
        raise InputError(f"{ungrouped_ids[0]} has no group column, but other recordings do.")
    return np.array([recording.group for recording in recordings])


def _find_proposed_cases(case_sets: list[RecordingCases]) -> np.ndarray | None:
    """Return for each case whether any of its samples has a proposed label, or None if no recording has one."""
    if all(cases.recording.is_proposal is None for cases in case_sets):
        return None
    masks = []
    for cases in case_sets:
        rows = np.flatnonzero(() if cases.recording.is_proposal is None else cases.recording.is_proposal)
        masks.append(cases.count_rows(rows) > 0)
    return np.concatenate(masks)


def _describe_missing_classes(recordings: list[Recording], labels: np.ndarray | None) -> list[str]:
    """Return a note on the classes that label some samples, but no case."""
    row_counts: Counter[str] = Counter()
    for column in filter(None, (recording.labels for recording in recordings)):
        run_starts = np.append(0, find_change_points(column.codes))
        run_lengths = np.diff(run_starts, append=len(column.codes))
        counts = np.bincount(column.codes[run_starts].astype(np.intp) - MISSING, run_lengths)[1:]
        row_counts.update({str(column.values[code]): int(counts[code]) for code in np.flatnonzero(counts)})
    case_labels = set() if labels is None else set(labels.tolist())
    kept = {*map(str, case_labels), *(f"{label:.0f}" for label in case_labels if isinstance(label, float))}
    missing = [f"{label} ({count:,} samples)" for label, count in row_counts.items() if label not in kept]
    if not missing:
        return []
    return [
        f"No window has {format_list(missing)} as its majority label, so the result lacks "
        f"{'that class' if len(missing) == 1 else 'those classes'}. Use a shorter `window`."
    ]


def build_dataset(
    recordings: list[Recording],
    settings: ReadSettings,
    rate: float | None,
    keep_unlabelled: bool,
    keep_empty: bool = False,
) -> Dataset:
    """Return the cases of `recordings`, whose common rate is `rate`. The dataset's notes count what was dropped."""
    window = None if settings.window is None else count_span_samples(settings.window, rate, "window")
    step = (window or 1) if settings.step is None else count_span_samples(settings.step, rate, "step")
    target = settings.target
    notes = []
    if window:
        limits.WINDOWS.check(sum(map(len, recordings)) // step, "The recordings")
        notes += _describe_unused_rows(recordings, window, step)
    if window and target is None and has_regression_targets(recordings, window):
        target = "last"
        notes.append("The labels are numbers that keep changing, so each window's target is its last one.")
    case_sets = [
        _split_with_targets(recording, window, step, target)
        if target and recording.labels
        else _split_with_labels(recording, window, step, keep_unlabelled)
        for recording in recordings
    ]
    case_sets, drop_notes = _drop_unusable_cases(case_sets, window is not None, keep_unlabelled, keep_empty)
    notes += drop_notes
    if not case_sets:
        raise InputError(" ".join(["No cases are left.", *notes]))

    labels = _collect_labels(case_sets)
    if window and not target and not keep_unlabelled:
        notes += _describe_missing_classes(recordings, labels)
    recordings = [cases.recording for cases in case_sets]
    signals = [recording.values for recording in recordings]
    recording_indices = np.repeat(np.arange(len(case_sets)), [len(cases.starts) for cases in case_sets])
    X: np.ndarray | list[np.ndarray] | Windows
    if window is None:
        X = stack_if_equal_length(signals)
    else:
        runs = np.concatenate([cases.find_run_starts(step) for cases in case_sets]).cumsum()
        X = Windows(signals, recording_indices, np.concatenate([cases.starts for cases in case_sets]), window, runs)
        notes.append(
            f"Cut {len(X):,} windows of {window:,} samples, one every {step:,}, from {len(recordings):,} recording(s)."
        )
    groups = _collect_groups(recordings, is_optional=keep_unlabelled)
    starts, ends = concatenate_mixed([cases.get_bounds() for cases in case_sets])
    return Dataset(
        X=X,
        y=labels,
        ids=np.array([recording.id for recording in recordings], dtype=object)[recording_indices],
        groups=None if groups is None else groups[recording_indices],
        channels=list(recordings[0].channels) or None,
        units=list(recordings[0].units) or None,
        is_proposal=_find_proposed_cases(case_sets),
        starts=starts,
        ends=ends,
        rate=rate,
        settings=replace(settings, target=target),
        notes=notes,
        timings=None if window else np.array([recording.time_axis for recording in recordings]),
    )
