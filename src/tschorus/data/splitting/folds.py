"""Cross-validation folds that keep related cases, and every sample, on one side of each split."""

import warnings
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import numpy as np
from scipy.stats import rankdata
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, StratifiedKFold

from tschorus.data.columns import format_list
from tschorus.data.groups import (
    Provenance,
    assign_contiguous_blocks,
    count_groups_per_class,
    encode_groups,
    group_rows_by_key,
)
from tschorus.data.splitting.duplicates import Duplicates, find_duplicates
from tschorus.data.splitting.runs import Runs
from tschorus.data.windows import Windows, find_overlaps
from tschorus.errors import InputError

SPLIT_STRATEGIES = ("group", "recording", "case", "block", "run", "time")
DEFAULT_FOLDS = 5
# Up to this many groups, each is held out on its own.
_MAX_LEAVE_ONE_OUT_GROUPS = 10
_RUN_NOTE = (
    "Neighbours in file order are more similar than their labels explain, so each fold holds out runs of consecutive "
    "cases. If you know each case's run, person or machine, name it with `group`. If the order means nothing, "
    "use `split='recording'`."
)

type FoldRows = tuple[np.ndarray, np.ndarray]  # training rows, test rows


@dataclass(frozen=True)
class Split:
    strategy: str
    folds: list[FoldRows]
    notes: list[str]
    provenance: Provenance  # the source of each fold's cv_groups, in which inferred runs replace missing groups


def build_split(
    X: Any,
    codes: np.ndarray,
    provenance: Provenance,
    strategy: str | None = None,
    fold_count: int | None = None,
    random_state: int = 0,
    targets: np.ndarray | None = None,
) -> Split:
    """Return the folds of `strategy`, by default the strictest that the data supports.

    `codes` are the class codes. For regression they are all 0, and `targets` has the values.
    """
    if strategy not in (None, *SPLIT_STRATEGIES):
        raise InputError(f"`split={strategy!r}` is not supported. Choose from {', '.join(SPLIT_STRATEGIES)}.")
    if fold_count is not None and fold_count < 2:
        raise InputError(f"`folds={fold_count}` must be at least 2.")
    if strategy is None:
        _require_several_recordings(provenance, codes)
    duplicates = find_duplicates(X, codes if codes.any() else None)
    runs = None
    if strategy == "run" or (strategy in (None, "time") and provenance.n_groups < 2):
        runs = Runs.from_cases(X, codes, provenance, targets)
    is_dependent = runs is not None and runs.is_dependent
    notes = [_RUN_NOTE] if strategy is None and is_dependent else []
    strategy = strategy or ("run" if is_dependent else _choose_default_strategy(provenance))

    handling = "are left out of training in the folds that test their duplicates"
    if strategy == "time":
        folds, notes = _build_time_folds(X, codes, provenance, duplicates, fold_count or DEFAULT_FOLDS)
    elif strategy in ("block", "run"):
        block_count = fold_count or DEFAULT_FOLDS
        fold_indices = (
            runs.assign_blocks(block_count) if runs else _assign_block_folds(X, codes, provenance, block_count)
        )
        if strategy == "run" and not fold_indices.any():
            raise InputError("`split='run'` needs two or more recordings or cases of a class. Use `split='block'`.")
        folds = _build_folds(X, fold_indices, np.ones(len(codes), dtype=bool), provenance, duplicates, strategy)
    else:
        is_used = np.ones(len(codes), dtype=bool)
        cv_groups = _get_strategy_groups(strategy, X, provenance)
        fold_count = fold_count or (
            _MAX_LEAVE_ONE_OUT_GROUPS
            if strategy == "group" and cv_groups.max() < _MAX_LEAVE_ONE_OUT_GROUPS
            else DEFAULT_FOLDS
        )
        merged = duplicates.merge_groups(cv_groups)
        if _is_testable(merged, codes) or (merged.max() > 0 and not _is_testable(cv_groups, codes)):
            fold_indices = _assign_group_folds(merged, codes, fold_count, random_state)
            handling = "share a fold"
        else:  # the duplicates link nearly all groups, as a start-up pattern in every file would
            is_used = ~duplicates.is_duplicated
            if is_used.mean() < 0.5 or not _is_testable(cv_groups[is_used], codes[is_used]):
                raise _build_duplicates_error(duplicates, provenance)
            fold_indices = _assign_group_folds(cv_groups, codes, fold_count, random_state)
            handling = f"are left out of training and of the score ({np.count_nonzero(~is_used):,} cases)"
        folds = _build_folds(X, fold_indices, is_used, provenance, duplicates, strategy)

    notes += _build_group_notes(strategy, provenance)
    if pairs := _format_duplicate_pairs(duplicates, provenance):
        notes.append(f"Found copies of the same samples, whole or in part. They {handling}: {format_list(pairs)}.")
    if runs and (is_dependent or strategy == "run"):
        provenance = replace(provenance, groups=runs.assign_calibration_groups())
    return Split(strategy, folds, notes, provenance)


def _build_folds(
    X: Any, fold_indices: np.ndarray, is_used: np.ndarray, provenance: Provenance, duplicates: Duplicates, strategy: str
) -> list[FoldRows]:
    folds = []
    for fold in np.unique(fold_indices[is_used]):
        test = np.flatnonzero(is_used & (fold_indices == fold))
        train = np.flatnonzero(is_used & ~_find_excluded_cases(X, test, duplicates, strategy))
        if not len(train):
            raise (
                _build_duplicates_error(duplicates, provenance)
                if duplicates.is_duplicated.any()
                else _build_too_short_error(X)
            )
        folds.append((train, test))
    return folds


def _get_shared_times(provenance: Provenance) -> np.ndarray | None:
    """Return the `(2, cases)` start and end times, if all recordings are on one clock.

    Dates are. So are numbers, if no two recordings overlap: a clock that restarts with each recording overlaps itself.
    """
    if provenance.starts is None or provenance.ends is None:
        return None
    times = np.stack([provenance.starts, provenance.ends])
    if times.dtype.kind == "M":
        return times.astype("datetime64[us]").astype(np.int64)
    if all(isinstance(time, datetime) for time in times.flat):
        return np.vectorize(datetime.timestamp)(times)
    if times.dtype.kind not in "iuf" or provenance.n_recordings == 1:
        return None
    ranges = np.array(
        sorted((times[0, rows].min(), times[1, rows].max()) for rows in group_rows_by_key(provenance.recording_indices))
    )
    return times if (ranges[1:, 0] > ranges[:-1, 1]).all() else None


def _get_file_order_times(X: Any) -> np.ndarray:
    """Return the `(2, cases)` indices of the first and last sample of each window, or else each case's row twice."""
    if isinstance(X, Windows):
        return X.compute_positions() + np.array([[0], [X.length - 1]])
    return np.tile(np.arange(len(X)), (2, 1))


def _build_time_folds(
    X: Any, codes: np.ndarray, provenance: Provenance, duplicates: Duplicates, fold_count: int
) -> tuple[list[FoldRows], list[str]]:
    """Return forward-chaining folds, and notes. Each fold trains only on cases that end before its test block.

    The first of `fold_count + 1` blocks is not tested.
    """
    shared_times = _get_shared_times(provenance)
    starts, ends = _get_file_order_times(X) if shared_times is None else shared_times
    blocks = (rankdata(starts, method="min") - 1) * (fold_count + 1) // len(starts)
    folds = []
    for test in group_rows_by_key(blocks):
        train = np.flatnonzero((ends < starts[test].min()) & ~duplicates.find_overlapping_cases(test))
        if len(train):
            folds.append((train, test))
    if not folds:
        raise InputError(
            "`split='time'` leaves no training cases: every earlier case overlaps the later ones in time, or is a "
            "duplicate of one. Use a smaller `window`, or choose another `split`."
        )

    order = "by their timestamps" if shared_times is not None else "as in the files"
    tested_count = sum(len(test) for _, test in folds)
    unseen_count = sum(np.isin(codes[test], codes[train], invert=True).sum() for train, test in folds)
    if 2 * unseen_count > tested_count:
        raise InputError(
            f"`split='time'` orders the cases {order}, and {unseen_count:,} of the {tested_count:,} test cases then "
            "have a class that does not occur before their fold. The data may be sorted by class. "
            "Sort it by time, or add a column of dates, or choose another `split`."
        )
    notes = [f"Cases are ordered {order}. The earliest {len(starts) - tested_count:,} are trained on but not scored."]
    if any(
        np.isin(provenance.recording_indices[test], provenance.recording_indices[train]).any() for train, test in folds
    ):
        notes.append("Some test cases continue a recording that was trained on. New recordings may score lower.")
    return folds, notes


def _choose_default_strategy(provenance: Provenance) -> str:
    if provenance.n_groups > 1:
        return "group"
    return "recording" if provenance.n_recordings < provenance.n_cases else "case"


def _is_testable(cv_groups: np.ndarray, codes: np.ndarray) -> bool:
    """Return whether at least half of the classes remain in training when any one of `cv_groups` is held out."""
    return bool((count_groups_per_class(cv_groups, codes) > 1).mean() >= 0.5)


def _require_several_recordings(provenance: Provenance, codes: np.ndarray) -> None:
    if _is_testable(provenance.recording_indices, codes):
        return
    if not codes.any():  # regression
        raise InputError(
            "There is only one recording, so a score cannot distinguish the target from any other drift in it. "
            "Record another, preferably with another person, machine or day. To score other parts of the same "
            "recording anyway, use `split='block'`."
        )
    single_recording_count = (count_groups_per_class(provenance.recording_indices, codes) == 1).sum()
    raise InputError(
        f"{single_recording_count} of the {codes.max() + 1} classes occur in only one recording, so a score cannot "
        "distinguish a class from other properties of that recording, such as an offset or a drift. "
        "Record each class at least twice, in separate recordings, and preferably with another person, machine or day. "
        "To score later parts of the same recordings anyway, use `split='block'`."
    )


def _get_strategy_groups(strategy: str, X: Any, provenance: Provenance) -> np.ndarray:
    """Return the index of the group, recording or case that `strategy` holds out whole, for each case."""
    if strategy == "group":
        if provenance.n_groups < 2:
            raise InputError("`split='group'` needs two or more groups. Name their column or directory with `group`.")
        return provenance.group_indices
    if strategy == "recording":
        if provenance.n_recordings < 2:
            raise InputError("All cases come from one recording, so none can be held out. Use `split='block'`.")
        return provenance.recording_indices
    if isinstance(X, Windows) and (np.diff(np.sort(X.compute_positions())) < X.length).any():
        raise InputError(
            "`split='case'` would put overlapping windows, and so the same samples, on both sides. "
            "Omit `step`, or use `split='block'`."
        )
    return np.arange(provenance.n_cases)


def _assign_group_folds(cv_groups: np.ndarray, codes: np.ndarray, fold_count: int, random_state: int) -> np.ndarray:
    """Return a fold index per case, stratified by class, that keeps each of `cv_groups` in one fold."""
    group_count = cv_groups.max() + 1
    if group_count <= fold_count:
        return cv_groups
    if np.bincount(codes).max() < fold_count:  # too few cases to balance
        splitter = GroupKFold(fold_count)
    elif group_count == len(cv_groups):
        splitter = StratifiedKFold(fold_count, shuffle=True, random_state=random_state)
    else:
        splitter = StratifiedGroupKFold(fold_count)
    # GroupKFold and StratifiedGroupKFold are deterministic, so `random_state` permutes the group indices.
    shuffled = np.random.default_rng(random_state).permutation(group_count)[cv_groups]
    fold_indices = np.empty(len(cv_groups), dtype=int)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # about small classes, which the result's notes cover
        for fold, (_, test) in enumerate(splitter.split(codes, codes, shuffled)):
            fold_indices[test] = fold
    return fold_indices


def _assign_block_folds(X: Any, codes: np.ndarray, provenance: Provenance, fold_count: int) -> np.ndarray:
    if not isinstance(X, Windows):  # the cases are assumed to be in time order
        has_multi_case_recordings = provenance.n_recordings < len(codes)
        return assign_contiguous_blocks(
            provenance.recording_indices if has_multi_case_recordings else np.zeros_like(codes), codes, fold_count
        )
    time_order = np.argsort(X.compute_positions(), kind="stable")
    fold_indices = np.empty(len(codes), dtype=int)
    fold_indices[time_order] = assign_contiguous_blocks(X.signal_indices[time_order], codes[time_order], fold_count)
    return fold_indices


def _find_excluded_cases(X: Any, test: np.ndarray, duplicates: Duplicates, strategy: str) -> np.ndarray:
    """Return whether each case shares a sample with `test` or, for blocks, is within half a window of it."""
    excluded = duplicates.find_overlapping_cases(test)
    if strategy == "block" and isinstance(X, Windows):
        gap = X.length // 2
        starts = X.compute_positions(spacing=gap)
        ends = starts + X.length
        excluded |= find_overlaps(starts, ends, starts[test] - gap, ends[test] + gap)
    return excluded


def _build_too_short_error(X: Any) -> InputError:
    hint = "Use a smaller `window`." if isinstance(X, Windows) else "Cut them with `window`."
    return InputError(f"The recordings are too short to test on cases disjoint from the training cases. {hint}")


def _format_duplicate_pairs(duplicates: Duplicates, provenance: Provenance) -> list[str]:
    names = provenance.recording_names
    return [
        f"{names[first]} = {names[second]}"
        for first, second in duplicates.find_linked_groups(provenance.recording_indices)
    ]


def _build_duplicates_error(duplicates: Duplicates, provenance: Provenance) -> InputError:
    pairs = format_list(_format_duplicate_pairs(duplicates, provenance)) or "a recording repeats itself"
    return InputError(
        f"Most cases are copies, whole or in part, which leaves too little to hold out: {pairs}. Remove the copies, "
        "and record each class at least twice. If these are overlapping windows, let tschorus.read cut them."
    )


def _build_group_notes(strategy: str, provenance: Provenance) -> list[str]:
    notes = []
    name_variants = [] if provenance.groups is None else encode_groups(provenance.groups)[0]
    if len(name_variants) == 1:
        notes.append(f"There is only one group, {name_variants[0][0]}, so the score says nothing about other groups.")
    merged_names = [" = ".join(map(repr, names)) for names in name_variants if len(names) > 1]
    if merged_names:
        notes.append(
            f"Groups that differ only in case, spaces or leading zeros count as one: {format_list(merged_names)}."
        )
    if strategy == "block" or (strategy == "case" and provenance.n_recordings < provenance.n_cases):
        notes.append("Training and test cases come from the same recordings. New recordings may score far lower.")
    elif strategy != "group" and len(name_variants) > 1:
        notes.append("Training and test cases come from the same groups. New groups may score far lower.")
    return notes
