"""Detects channels that encode the label: rescaled targets, trigger channels and 0/1 label columns."""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from tschorus.data.columns import MISSING, find_change_points, normalize_name, split_words
from tschorus.data.recordings import BaseRecording
from tschorus.data.regression_targets import decode_targets
from tschorus.io.role_names import is_measurement_name, matches_stem

type ChannelSeries = list[tuple[BaseRecording, np.ndarray]]  # one channel, in each recording that has it

_LABEL_WORD = re.compile(
    r"(is|has)?(anomal\w*|outliers?|attacks?|fault[sy]?|failures?|(ab)?normal|defects?|novelty|seizures?|labels?"
    r"|class|target|changepoints?|gt|(ground)?truth|annotations?)(flag|label)?\d*"
)
_LABEL_KEY = re.compile(r"(is|att|event)?flag|(is)?event|ytrue|changepoint")
_TRIGGER_KEY = re.compile(r"(trig(ger)?s?|stim(ulus)?|sti|(event)?markers?|eventcode)(channel|code)?\d*")
_PREVIEW_ROW_COUNT = 256
_MAX_SAMPLE_COUNT = 50_000
_MIN_TARGET_LEVEL_COUNT = 8
_MIN_CHANGE_COUNT = 4
_MIN_AFFINE_CORRELATION = 0.9999
_MAX_TRIGGER_CODE_COUNT = 256
_MAX_LATENCY_FRACTION = 0.01  # of the median label run's length
_MAX_CHANCE_PROBABILITY = 1e-3


def find_label_run_starts(recording: BaseRecording) -> np.ndarray:
    """Return the rows at which a recording begins, resumes or changes its label."""
    label_changes = find_change_points(recording.labels.codes) if recording.labels else np.empty(0, dtype=int)
    return np.union1d(np.array([0, *recording.segment_starts]), label_changes)


def _find_levels(series: ChannelSeries, max_count: int) -> np.ndarray | None:
    """Return the distinct non-NaN values of a channel, or None if there are more than `max_count`."""
    levels = np.empty(0)
    for row_count in (2 * max_count, None):
        for _, values in series:
            levels = np.union1d(levels, values[:row_count])
            levels = levels[~np.isnan(levels)]
            if len(levels) > max_count:
                return None
    return levels


def _is_binary_label(name: str, series: ChannelSeries) -> bool:
    if normalize_name(name) == "y":
        columns = {channel.rpartition(".")[2] for channel in series[0][0].channels}
        has_label_name = columns.isdisjoint(("x", "z"))
    else:
        has_label_word = _LABEL_KEY.fullmatch(normalize_name(name)) or any(
            map(_LABEL_WORD.fullmatch, split_words(name))
        )
        has_label_name = bool(has_label_word) and not is_measurement_name(name)
    if not has_label_name or (levels := _find_levels(series, 2)) is None:
        return False
    return bool(np.isin(levels, (-1, 0, 1)).all())


def _is_monotone(targets: np.ndarray, values: np.ndarray) -> bool:
    """Return whether no two samples are discordant, or no two are concordant. Ties count as neither."""
    return any((np.diff(signed[np.lexsort((signed, targets))]) >= 0).all() for signed in (values, -values))


def _has_no_noise(targets: np.ndarray, values: np.ndarray) -> bool:
    """Return whether a monotone channel's spread at one target level is explained by rounding of the target.

    A rounded target partitions the channel's range without gaps. A noisy sensor forms separate clusters.
    """
    levels, first_rows = np.unique(values, return_index=True)
    crosses_level = np.diff(targets[first_rows]) != 0
    if len(np.unique(targets + 1j * values)) == len(np.unique(targets)) or crosses_level.all():
        return True
    if len(np.unique(targets)) < _MIN_TARGET_LEVEL_COUNT or not crosses_level.any():
        return False
    gaps = np.diff(levels)
    return bool(np.median(gaps[crosses_level]) <= 4 * gaps[~crosses_level].mean())


def _sample_target_pairs(series: ChannelSeries, sample_count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield per recording the targets, of shape `(samples, targets)`, and the channel at evenly spaced rows."""
    for recording, values in series:
        assert recording.labels is not None
        rows = np.flatnonzero((recording.labels.codes != MISSING) & ~np.isnan(values))
        rows = rows[:: 1 + len(rows) // sample_count]
        if len(rows):
            yield decode_targets(recording.labels, recording.labels.codes[rows]), values[rows]


def _is_copy_of(pairs: list[tuple[np.ndarray, np.ndarray]]) -> bool:
    """Return whether the channel is a monotone function of one target, or an affine function in each recording."""
    pairs = [(targets[np.isfinite(targets)], values[np.isfinite(targets)]) for targets, values in pairs]
    if sum(len(find_change_points(values)) for _, values in pairs) < _MIN_CHANGE_COUNT:
        return False
    if not any(len(find_change_points(targets)) for targets, _ in pairs) or not all(
        _is_monotone(*pair) for pair in pairs
    ):
        return False
    targets, values = map(np.concatenate, zip(*pairs, strict=True))
    if _is_monotone(targets, values):
        return _has_no_noise(targets, values)
    varying = [pair for pair in pairs if len(pair[1]) and np.ptp(pair[1])]
    return all(
        np.ptp(pair[0]) and abs(np.corrcoef(*pair)[0, 1]) > _MIN_AFFINE_CORRELATION and _has_no_noise(*pair)
        for pair in varying
    )


def _is_target_copy(series: ChannelSeries) -> bool:
    for targets, values in _sample_target_pairs(series[:1], _PREVIEW_ROW_COUNT):
        is_finite = np.isfinite(targets).T
        if targets.size and not is_finite.any():
            return False
        if not any(_is_monotone(column[mask], values[mask]) for column, mask in zip(targets.T, is_finite, strict=True)):
            return False
    pairs = list(_sample_target_pairs(series, max(_PREVIEW_ROW_COUNT, _MAX_SAMPLE_COUNT // len(series))))
    target_count = min((targets.shape[1] for targets, _ in pairs), default=0)
    return any(_is_copy_of([(targets[:, index], values) for targets, values in pairs]) for index in range(target_count))


def _has_onsets_at_label_changes(series: ChannelSeries, baseline: float, label_tolerance: int) -> bool:
    """Return whether the channel leaves `baseline` only at label changes, and returns at one or after a fixed time."""
    log_chance = 0.0
    pulse_lengths: list[int] = []
    max_tolerance = 0
    for recording, values in series:
        starts = find_label_run_starts(recording)
        median_length = np.median(np.diff(starts, append=len(values)))
        tolerance = max(1, label_tolerance, round(_MAX_LATENCY_FRACTION * median_length))
        changes = find_change_points(values)
        is_aligned = np.searchsorted(starts, changes + tolerance, "right") > np.searchsorted(
            starts, changes - tolerance
        )
        if not is_aligned[values[changes] != baseline].all():
            return False
        pulse_lengths += np.diff(changes, prepend=0)[~is_aligned].tolist()
        max_tolerance = max(max_tolerance, tolerance)
        log_chance += is_aligned.sum() * np.log(min(1, (2 * tolerance + 1) * len(starts) / len(values)))
    has_fixed_length = not pulse_lengths or np.ptp(pulse_lengths) <= 2 * max_tolerance
    return bool(has_fixed_length and log_chance < np.log(_MAX_CHANCE_PROBABILITY))


def _has_one_code_per_label(series: ChannelSeries, baseline: float) -> bool:
    """Return whether the pulses' values and the labels at those pulses determine each other."""
    codes_by_label = defaultdict(set)
    pulse_count = 0
    for recording, values in series:
        assert recording.labels is not None
        onsets = np.append(0, find_change_points(values))
        onsets = onsets[values[onsets] != baseline]
        pulse_count += len(onsets)
        # A pulse may precede its label by a few rows.
        label_codes = recording.labels.codes[np.minimum(onsets + 2, len(values) - 1)]
        for pair in np.unique((label_codes + 1j * values[onsets])[label_codes != MISSING]):
            codes_by_label[str(recording.labels.values[int(pair.real)])].add(pair.imag)
    codes = [code for label_codes in codes_by_label.values() for code in label_codes]
    is_bijective = len(set(codes)) == len(codes) == len(codes_by_label) > 1
    return is_bijective and pulse_count >= max(_MIN_CHANGE_COUNT, len(codes) + 2)


def _is_function_of_label(series: ChannelSeries) -> bool:
    value_by_label: dict[str, float] = {}
    change_count = 0
    for recording, values in series:
        assert recording.labels is not None
        change_count += len(find_change_points(values))
        for pair in np.unique((recording.labels.codes + 1j * values)[recording.labels.codes != MISSING]):
            if value_by_label.setdefault(str(recording.labels.values[int(pair.real)]), pair.imag) != pair.imag:
                return False
    return len(set(value_by_label.values())) > 1 and change_count >= _MIN_CHANGE_COUNT * len(value_by_label)


def _is_trigger(series: ChannelSeries, label_tolerance: int) -> bool:
    levels = _find_levels(series, _MAX_TRIGGER_CODE_COUNT)
    if levels is None or not len(levels):
        return False
    # Empty cells between the codes act as the baseline.
    placeholder = levels.min(initial=0) - 1
    series = [(recording, np.nan_to_num(values, nan=placeholder)) for recording, values in series]
    if _is_function_of_label(series):
        return True
    distinct, counts = np.unique(np.concatenate([values for _, values in series]), return_counts=True)
    baselines = {distinct[counts.argmax()], *distinct[distinct == 0]}
    return any(
        _has_one_code_per_label(series, baseline) or _has_onsets_at_label_changes(series, baseline, label_tolerance)
        for baseline in baselines
    )


def classify_label_copy(name: str, series: ChannelSeries, label_tolerance: int) -> str | None:
    """Return how the channel `name` encodes the label, or None.

    `label_tolerance` is the error of label boundaries in rows.
    """
    if _is_binary_label(name, series):
        return "a 0/1 label"
    if _TRIGGER_KEY.fullmatch(normalize_name(name)):
        levels = _find_levels(series, _MAX_TRIGGER_CODE_COUNT)
        if levels is not None and not (levels % 1).any():
            return "a trigger"
    if split_words(name)[:1] in (["label"], ["annotation"]):  # such as label_confidence
        return "named after the label"
    if matches_stem(name, ("rep", "repetition")) and _find_levels(series, _MAX_TRIGGER_CODE_COUNT) is not None:
        return "a repetition number"
    labelled = [(recording, values) for recording, values in series if recording.labels is not None]
    if not labelled:
        return None
    if _is_target_copy(labelled):
        return "a copy of the target"
    return "a trigger" if name not in ("x", "y", "z") and _is_trigger(labelled, label_tolerance) else None
