"""Preparation of a holdout test set: channel alignment, and removal of its samples from the training data."""

from dataclasses import replace
from typing import Any

import numpy as np

from tschorus.data.cases import as_cases
from tschorus.data.columns import format_list
from tschorus.data.dataset import Dataset, concatenate_cases
from tschorus.data.groups import normalize_group_name
from tschorus.data.labels import concatenate_labels, factorize
from tschorus.data.layouts import find_series_columns, is_dataframe
from tschorus.data.settings import Layout
from tschorus.data.splitting.duplicates import find_duplicates
from tschorus.data.windows import Windows
from tschorus.errors import InputError


def align_to_layout(test: Dataset, layout: Layout | None) -> Dataset:
    """Return `test` with its channels in the order of `layout`."""
    channels = list(layout.channels) if layout and layout.channels else test.channels
    X: Any = test.align_channels(layout)
    return replace(test, X=X, channels=channels)


def align_to_training(test: Dataset, train: Dataset) -> Dataset:
    """Return `test` with its channels, or its frame columns, in the order of `train`."""
    train_X: Any = train.X
    test_X: Any = test.X
    if is_dataframe(train_X) and is_dataframe(test_X):
        series_columns = [train_X.columns[index] for index in find_series_columns(train_X)]
        if set(train_X.columns) == set(test_X.columns):
            test = replace(test, X=test_X[list(train_X.columns)])
        elif series_columns and set(series_columns) <= set(test_X.columns):
            test = replace(test, X=test_X[series_columns])
    test = align_to_layout(test, train.layout)
    as_cases(test).require_channels(as_cases(train).n_channels)
    return test


def _encode_joint_classes(train: Dataset, test: Dataset) -> np.ndarray | None:
    """Return the class code of each training case and then each test case, or None for regression targets."""
    if train.has_regression_targets:
        return None
    return factorize(concatenate_labels(train.require_labels(), test.require_labels()))[1]


def find_disjoint_training_rows(train: Dataset, codes: np.ndarray, test: Dataset) -> tuple[np.ndarray, list[str]]:
    """Return the rows of `train` that share no sample with `test`, and notes on what the two have in common.

    The remaining rows must have at least two distinct values in `codes`.
    """
    cases = concatenate_cases(train.X, test.X)
    test_rows = len(train) + np.arange(len(test))
    is_shared = find_duplicates(cases, _encode_joint_classes(train, test)).find_overlapping_cases(test_rows)[
        : len(train)
    ]

    # If one recording was split in time, only the training windows that overlap test windows are excluded.
    is_same_signal = np.zeros(len(train), dtype=bool)
    if isinstance(cases, Windows):
        is_same_signal = np.isin(cases.signal_indices[: len(train)], cases.signal_indices[test_rows])
    # A duplicated recording is excluded entirely, because the rest of it would also leak the test cases.
    recordings = train.provenance.recording_indices
    is_duplicated = np.isin(recordings, recordings[is_shared & ~is_same_signal])
    rows = np.flatnonzero(~is_shared & ~is_duplicated)

    notes = []
    if is_shared.any():
        names = format_list(np.array(train.provenance.recording_names)[np.unique(recordings[is_shared])])
        if len(set(codes[rows])) < 2:
            raise InputError(
                "The test set is the training data, or is copied from so much of it, whole or in part, that too "
                f"little is left to train on: {names}. "
                "Test on other recordings, or omit `test` to cross-validate."
            )
        excluded_count = len(train) - len(rows)
        notes.append(f"Left {excluded_count:,} case(s) out of training, as the test set has copies of: {names}.")
    if is_same_signal[rows].any():
        notes.append("Training and test cases come from the same recordings. New recordings may score far lower.")
    if train.groups is not None and test.groups is not None:
        notes += _build_shared_group_notes(train.groups[rows], test.groups)
    return rows, notes


def _build_shared_group_notes(train_groups: np.ndarray, test_groups: np.ndarray) -> list[str]:
    train_keys = {normalize_group_name(name) for name in set(train_groups)}
    shared = sorted(str(name) for name in set(test_groups) if normalize_group_name(name) in train_keys)
    return [f"Training and test share groups ({format_list(shared)}), so new groups may score lower."] if shared else []
