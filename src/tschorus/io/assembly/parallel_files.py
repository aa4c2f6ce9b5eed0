"""Reads a data set with a file per channel and a row per case, whose labels and subjects are in parallel files.

UCI HAR has this layout: body_acc_x_train.txt and others, with y_train.txt and subject_train.txt.
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tschorus._utils import limits
from tschorus.data.columns import format_list, split_words
from tschorus.data.dataset import Dataset
from tschorus.data.settings import ReadSettings
from tschorus.errors import InputError
from tschorus.io.assembly.label_sources import LabelVector, open_vector
from tschorus.io.discovery.file_groups import get_path_part
from tschorus.io.discovery.files import DiscoveredFiles
from tschorus.io.formats.registry import TABLE_FORMATS, read_tables
from tschorus.io.formats.source_file import SourceFile
from tschorus.io.formats.table import Table
from tschorus.io.role_names import GROUP_NAMES
from tschorus.io.schema.columns import load_columns
from tschorus.io.schema.roles import Roles

_LABEL_WORDS = ("y", "label", "labels", "target", "targets")
_GROUP_WORDS = (*GROUP_NAMES, *(f"{name}s" for name in GROUP_NAMES))
_SPLIT_WORDS = ("train", "training", "test", "val", "valid", "validation")
_MAX_FILE_COUNT = 512  # more files are recordings rather than channels
_MIN_STEP_COUNT = 16  # fewer columns are more likely channels than timesteps


@dataclass(frozen=True)
class _Split:
    """The files of one part of the data set, such as the training part."""

    name: str
    tables: dict[str, Table]  # by channel
    labels: LabelVector | None
    groups: LabelVector | None
    files: list[SourceFile]


def _split_name(file: SourceFile) -> tuple[str, str]:
    """Return the file's stem without the name of a split, and that name: ("acc_x", "train") for acc_x_train.txt."""
    words = split_words(file.path.stem)
    return "_".join(word for word in words if word not in _SPLIT_WORDS), "_".join(
        word for word in words if word in _SPLIT_WORDS
    )


def _is_text(file: SourceFile) -> bool:
    return file.suffix in TABLE_FORMATS and TABLE_FORMATS[file.suffix].is_text


def _open_matrices(files: list[SourceFile], settings: ReadSettings) -> dict[SourceFile, Table]:
    """Return the largest set of headerless numeric tables with equally many columns."""
    tables_by_width: dict[int, dict[SourceFile, Table]] = defaultdict(dict)
    for file in files:
        try:
            table = read_tables(file, settings)[0]
        except InputError:
            continue  # a document; the result lists it as skipped
        if not table.header and len(table.names) >= _MIN_STEP_COUNT and all(map(table.is_numeric_column, table.names)):
            tables_by_width[len(table.names)][file] = table
    return max(tables_by_width.values(), key=len, default={})


def _find_split(
    files: list[SourceFile], all_files: list[SourceFile], label_file: SourceFile, settings: ReadSettings
) -> _Split | None:
    split_name, directory = _split_name(label_file)[1], label_file.path.parent.absolute()
    files = [file for file in files if _split_name(file)[1] == split_name and directory in file.path.absolute().parents]
    try:
        labels = open_vector(label_file, settings) if len(files) <= _MAX_FILE_COUNT else None
    except InputError:  # a sidecar file that only has such a name
        return None
    if labels is None:
        return None
    tables = _open_matrices(files, settings)
    tables_by_channel = {_split_name(file)[0]: table for file, table in tables.items()}
    has_label_per_file = len(tables) == len(labels)
    if not tables or has_label_per_file or len(tables_by_channel) < len(tables):
        return None
    group_files = [
        file
        for file in all_files
        if file.path.parent.absolute() == directory
        and _split_name(file) in {(word, split_name) for word in _GROUP_WORDS}
    ][:1]
    groups = open_vector(group_files[0], settings) if group_files else None
    name = split_name or directory.name
    return _Split(name, tables_by_channel, labels, groups, [label_file, *tables, *(group_files if groups else ())])


def _find_unlabelled_splits(files: list[SourceFile], channels: Sequence[str], settings: ReadSettings) -> list[_Split]:
    """Return the sets of files that are named as a fitted model's `channels`."""
    files_by_split = defaultdict(list)
    for file in files:
        channel, split_name = _split_name(file)
        if channel in channels:
            files_by_split[split_name or file.path.parent.absolute().name].append(file)
    matrices = {name: _open_matrices(split_files, settings) for name, split_files in files_by_split.items()}
    return [
        _Split(name, {_split_name(file)[0]: table for file, table in tables.items()}, None, None, list(tables))
        for name, tables in matrices.items()
        if tables
    ]


def _load_cases(split: _Split, channels: Sequence[str]) -> np.ndarray:
    """Return the cases of `split`, with shape `(cases, channels, time)`."""
    matrices = {}
    for channel in channels:
        if channel not in split.tables:
            raise InputError(
                f"{split.name} has no file for the channel {channel!r}. It has: {format_list(split.tables)}."
            )
        table = split.tables[channel]
        matrices[table.source] = load_columns(table, Roles(channels=tuple(table.names)), ReadSettings()).values.T
        limits.INPUT_VALUES.check(matrices[table.source].size * len(channels), table.source)
    row_counts = {source: len(matrix) for source, matrix in matrices.items()}
    row_counts |= {vector.table.source: len(vector) for vector in (split.labels, split.groups) if vector}
    (first, first_count), *others = row_counts.items()
    for source, count in others:
        if count != first_count:
            raise InputError(
                f"{source} has {count:,} rows, but {first} has {first_count:,}. Parallel files need one row per case. "
                "If they are separate recordings, pass `form='long'`."
            )
    return np.stack(list(matrices.values()), axis=1)


def _concatenate_vectors(vectors: list[LabelVector | None], role: str) -> np.ndarray | None:
    columns = [vector.load_complete_column(role) for vector in vectors if vector]
    return np.concatenate([column.values[column.codes] for column in columns]) if len(columns) == len(vectors) else None


def read_parallel_files(
    discovered: DiscoveredFiles, settings: ReadSettings, labels: object, model_channels: Sequence[str] | None
) -> Dataset | None:
    """Return the cases if the files have this layout, and otherwise None. `labels` may be the path of the labels."""
    if settings.form == "long" or settings.label or (settings.window is not None and settings.form is None):
        return None
    files = list(filter(_is_text, discovered.files))
    all_files = [*files, *filter(_is_text, discovered.skipped)]
    label_files = [file for file in all_files if _split_name(file)[0] in _LABEL_WORDS]
    if labels is not None:
        label_files = [SourceFile(Path(labels))] if isinstance(labels, str | os.PathLike) else []
        all_files = [SourceFile(path) for file in label_files for path in sorted(file.path.parent.iterdir())]
    splits = [split for file in label_files if (split := _find_split(files, all_files, file, settings))]
    if not splits and model_channels and settings.form == "wide":
        splits = _find_unlabelled_splits(files, model_channels, settings)
    if not splits:
        return None
    channels = list(model_channels or settings.channels or splits[0].tables)
    case_arrays = [_load_cases(split, channels) for split in splits]
    case_counts = list(map(len, case_arrays))
    groups = _concatenate_vectors([split.groups for split in splits], "group")
    if (path_groups := [get_path_part(split.files[0].path, settings.group) for split in splits])[0] is not None:
        groups = np.repeat(np.array(path_groups), case_counts)
    used_files = {file for split in splits for file in split.files}
    skipped = [discovered.get_relative_name(file.path) for file in discovered.files if file not in used_files]
    sources = {
        "channels": channels,
        "labels": [split.labels.table.source for split in splits if split.labels],
        "groups": [split.groups.table.source for split in splits if split.groups],
    }
    roles = "; ".join(f"{role} = {format_list(names)}" for role, names in sources.items() if names)
    notes = [f"Parallel files, in which each row is a case: {roles}."]
    notes += replace(
        discovered, skipped={file: reason for file, reason in discovered.skipped.items() if file not in used_files}
    ).notes
    if skipped:
        notes.append(f"Skipped {len(skipped):,} file(s) of another shape than the channels: {format_list(skipped)}.")
    has_one_length = len({cases.shape[2] for cases in case_arrays}) == 1
    return Dataset(
        X=np.concatenate(case_arrays) if has_one_length else [case for cases in case_arrays for case in cases],
        y=_concatenate_vectors([split.labels for split in splits], "label"),
        ids=np.array(
            [f"{split.name}:{row}" for split, count in zip(splits, case_counts, strict=True) for row in range(count)],
            dtype=object,
        ),
        groups=groups,
        channels=channels,
        rate=settings.rate,
        settings=replace(settings, form="wide"),
        notes=notes,
    )
