"""Reads a file of complete cases (.ts, ARFF, NumPy or UCR text), which bypasses the table stages."""

from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from tschorus._utils import limits
from tschorus.data.columns import CategoricalColumn
from tschorus.data.dataset import Dataset
from tschorus.data.fill_values import describe_fill_values, mask_fill_values
from tschorus.data.recordings import SensorRecording, TimeAxis
from tschorus.data.settings import NO_SENSOR, ReadSettings
from tschorus.errors import InputError
from tschorus.io.discovery.files import DiscoveredFiles
from tschorus.io.formats.registry import (
    CASE_FORMATS,
    UNSUPPORTED_SUFFIXES,
    get_table_format,
    is_binary_file,
    open_table,
)
from tschorus.io.formats.source_file import SourceFile
from tschorus.io.formats.text import is_number, iter_numbered_lines, parse_number
from tschorus.io.formats.ucr import SPLIT_SUFFIXES, has_ucr_layout, read_ucr
from tschorus.io.formats.wfdb_record import find_wfdb_header
from tschorus.io.schema.inference import starts_with_unit_and_cycle
from tschorus.io.time.fields import find_time_fields

_PREVIEW_LINE_COUNT = 20
_MAX_RECORDING_WIDTH = 40


def _is_ucr_text(path: Path, settings: ReadSettings) -> bool:
    """UCR text has no suffix of its own, so it is detected from the content and the absence of table options."""
    suffix = path.suffix.lower()
    if suffix in UNSUPPORTED_SUFFIXES or not get_table_format(suffix).is_text:
        return False
    if is_binary_file(SourceFile(path)) or (suffix == ".dat" and find_wfdb_header(SourceFile(path))):
        return False
    options = replace(
        settings,
        axes=None,
        encoding=None,
        missing_values=None,
        target=None,
        sensor=None if settings.sensor == NO_SENSOR else settings.sensor,
    )
    if path.stem.endswith(SPLIT_SUFFIXES):  # with such a name, windowing options do not imply a table
        options = replace(options, window=None, step=None, rate=None)
    if options != ReadSettings() or not has_ucr_layout(path, settings.encoding):
        return False
    lines = islice(iter_numbered_lines(path, settings.encoding), _PREVIEW_LINE_COUNT)
    rows = [line[:200].replace(",", " ").replace(";", " ").split() for _, line in lines]
    rows = [row for row in rows if row]
    if starts_with_unit_and_cycle(rows):
        return False
    if path.stem.endswith(SPLIT_SUFFIXES) or len(rows[-1]) > _MAX_RECORDING_WIDTH:
        return True
    with suppress(InputError):  # such as rows of unequal length
        table = open_table(path, settings)
        return not (table.metadata.rate or find_time_fields(table, table.names))
    return True


def _read_cases(path: Path, settings: ReadSettings, split: str | None, lenient: bool) -> Dataset | None:
    if case_format := CASE_FORMATS.get(path.suffix.lower()):
        return case_format.read(path, settings, split, lenient)
    return read_ucr(path, settings.encoding) if _is_ucr_text(path, settings) else None


def mask_missing_values(data: Dataset, settings: ReadSettings) -> Dataset:
    """Return `data` with NaN for the numbers in `settings.missing_values` and for undeclared fill values."""
    declared = [parse_number(value) for value in settings.missing_values or () if is_number(value)]
    arrays = []
    found: set[float] = set()
    for array in [data.X] if isinstance(data.X, np.ndarray) else data.X:
        for number in declared:  # one at a time, so that it is compared in the array's precision
            array = np.where(array == number, np.nan, array)
        array, codes = mask_fill_values(array, settings)
        arrays.append(array)
        found |= codes
    return replace(
        data,
        X=arrays[0] if isinstance(data.X, np.ndarray) else arrays,
        settings=replace(data.settings, missing_values=settings.missing_values),
        notes=[*data.notes, *describe_fill_values(found)],
    )


def read_case_file(
    discovered: DiscoveredFiles, settings: ReadSettings, split: str | None, lenient: bool
) -> Dataset | None:
    """Return the cases of a single explicit file, or None if the source holds tables."""
    file, device = next(iter(discovered.files.items()))
    if split not in (None, "train", "test") or (split and file.suffix != ".npz"):
        raise InputError(f"`split={split!r}` is invalid: it must be 'train' or 'test', and applies only to .npz files.")
    if not discovered.is_single_file or not file.is_plain or device:
        return None
    limits.INPUT_BYTES.check(file.size, file)
    data = _read_cases(file.disk_path, settings, split, lenient)
    for option in ("group", "id", "time", "channels", "sensor"):
        if data is not None and not lenient and getattr(settings, option) and not getattr(data.settings, option):
            raise InputError(f"{file} has no named columns, so `{option}` does not apply.")
    return data


def convert_to_recordings(data: Dataset, settings: ReadSettings) -> list[SensorRecording]:
    """Return a recording per case, for labelling from a table or for windowing."""
    return [
        SensorRecording(
            index if data.ids is None else data.ids[index],
            case,
            tuple(data.channels or ()),
            TimeAxis(rate=data.rate or settings.rate),
            group=None if data.groups is None else data.groups[index],
            labels=None if data.y is None else CategoricalColumn.from_constant(data.y[index], case.shape[1]),
        )
        for index, case in enumerate(data.X)
    ]
