"""The public `read` function, and its variants for fitted models and for unlabelled data."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from tschorus._utils.typing import LabelInput, Source
from tschorus.data.columns import AMBIGUOUS_COMMA
from tschorus.data.dataset import Dataset
from tschorus.data.settings import NO_SENSOR, Layout, ReadSettings
from tschorus.errors import InputError
from tschorus.io.discovery.file_groups import FileGroup, is_path_spec
from tschorus.io.pipeline import ReadRequest, run_pipeline


def read(
    source: Source,
    *,
    label: str | None = None,
    labels: LabelInput | None = None,
    label_columns: str | Mapping[str, str | int] | None = None,
    target: str | None = None,
    group: str | None = None,
    id: str | Sequence[str] | None = None,
    time: str | None = None,
    channels: str | Sequence[str] | None = None,
    sensor: str | None = None,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    window: int | str | None = None,
    step: int | str | None = None,
    rate: float | None = None,
    form: str | None = None,
    pause: str | None = None,
    sheet: str | None = None,
    time_unit: str | None = None,
    time_format: str | None = None,
    time_zone: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    header_row: int | None = None,
    missing_values: str | float | Sequence[str | float] | None = None,
    axes: str | None = None,
    split: str | None = None,
) -> Dataset:
    """Read recordings or an archive file as a dataset of cases.

    Options that are not given are inferred from the data. `Dataset.notes` reports what was inferred and left out.

    Parameters
    ----------
    source : path-like, list of path-like, or pandas or Polars DataFrame
        Files, directories, zips or globs of CSV, Parquet, WAV, Excel, MATLAB, EDF, TDMS or LabVIEW files,
        or one .ts, .arff, UCR text, .npy or .npz file.
    label : str, optional
        The label column, or a part of the path: "folder" (the file's directory), "folder:2" (its parent), "file",
        "file:1" (the first word of the file name), "regex:PATTERN" (its groups in the path) or "sheet". By default,
        a column named "label", "class" or similar.
    labels : path-like, DataFrame, Series, dict or array-like, optional
        A separate table of start, end and label, or of id and label. A pandas Series or a dict is matched by id. An
        array has one label per recording, or per row of a single table.
    label_columns : str or dict, optional
        The columns of the `labels` table by name or by number from 1, as "start=From,end=To,label=3" or a dict. The
        roles are start, end, duration, label, id and group. By default, they are inferred.
    target : {"last", "mean"}, optional
        Read the labels as regression targets: each case gets its last labelled value, or the mean of those values.
        `label` may then name several columns, comma-separated. By default, numeric labels that change several times
        per window use "last", and otherwise a window gets its most frequent label.
    group : str, optional
        The subject or machine: a column, or a part of the path as for `label`. By default, a column named "subject",
        "participant" or similar.
    id : str or list of str, optional
        The column(s) that identify a recording.
    time : str, optional
        The column that orders the rows of a recording.
    channels : str or list of str, optional
        The columns or sensors to use. By default, every numeric column that has no other role and is not metadata,
        such as a counter.
    sensor : str, optional
        The column or part of the path that names the sensor, or "none" to disable joining. By default, sensors are
        joined if their names are unambiguous.
    include : str or list of str, optional
        Read only the files that match one of these patterns, such as "Acc*".
    exclude : str or list of str, optional
        Skip the files that match one of these patterns, such as "*Uncalibrated*".
    window : int or str, optional
        The window length, in samples or as a time such as "2s". By default, each recording is one case.
    step : int or str, optional
        The stride between windows, in samples or as a time. By default, `window`.
    rate : float, optional
        The sampling rate in Hz. Recordings with another rate are resampled to it.
    form : {"long", "wide"}, optional
        Whether the table has a row per timestep ("long") or a row per case ("wide").
    pause : str, optional
        The longest gap in time that a window may span, such as "5s". By default, ten sampling intervals.
    sheet : str, optional
        The Excel sheet or TDMS group to read. By default, all of them.
    time_unit : {"ns", "us", "ms", "s", "min", "h", "d"}, optional
        The unit of a numeric time column.
    time_format : str, optional
        The format of a text time column, such as "%d/%m/%Y %H:%M:%S".
    time_zone : str, optional
        The zone of local times, such as "Europe/Berlin" or "+02:00". It is needed to match a label table with
        recordings if only one of them has Unix or zoned times.
    separator : {",", ";", "|", "tab", " "}, optional
        The cell separator of text files.
    decimal : {".", ","}, optional
        The decimal mark.
    encoding : str, optional
        The encoding of text files. By default, UTF-8.
    header_row : int, optional
        The line of the column names in a text file or sheet, counted from 1, or 0 if there are none.
    missing_values : str, float or list, optional
        Further cell values that mean missing, such as "-99,ERR". A code such as -9999 that is far outside a channel's
        other values is missing by default, unless this is "".
    axes : str, optional
        The axis order of an array in a NumPy, MATLAB or HDF5 file, such as "cases,time,channels". By default it is
        inferred, and an ambiguous array is refused.
    split : {"train", "test"}, optional
        The part to read, for an .npz file that holds both.

    Returns
    -------
    Dataset
        The cases, with their labels, groups, ids and times.

    Raises
    ------
    InputError
        If an option is invalid, or the data is malformed, ambiguous or over a size limit.
    """
    options = dict(locals())
    return _read_dataset(build_request(options.pop("source"), options))


def read_like(source: Source | FileGroup, layout: Layout | None, *, labelled: bool = False, **options: Any) -> Dataset:
    """Read `source` with the sensors, channels and rate of a model's training data.

    Unless `labelled` is true, labels are optional and unlabelled windows are kept.
    """
    return _read_dataset(build_request_like(source, layout, labelled, options))


def read_unlabelled(source: Source, **options: Any) -> Dataset:
    """Read a detector's training data. A recording may have several labels or none, and all get a common rate."""
    return _read_dataset(replace(build_request(source, options), keep_unlabelled=True, requires_common_rate=True))


def build_request(
    source: Source | FileGroup, options: dict[str, Any], defaults: ReadSettings | None = None
) -> ReadRequest:
    """Build a request from the options of `read`. Those that a model stores override `defaults`."""
    given = {name: value for name, value in options.items() if value is not None}
    for option in ("window", "step", "pause"):
        if re.match(AMBIGUOUS_COMMA, re.sub(r"[^\d,.]", "", str(given.get(option, "")))):
            raise InputError(f"`{option}={given[option]!r}` is ambiguous. Write it without a comma, as 1200 or 1.2s.")
    stored = {field.name: given.pop(field.name) for field in fields(ReadSettings) if field.name in given}
    return ReadRequest(source, replace(defaults or ReadSettings(), **stored), **given)


def build_request_like(
    source: Source | FileGroup, layout: Layout | None, labelled: bool, options: dict[str, Any]
) -> ReadRequest:
    """Build the request of `read_like`."""
    # The dialect and the sampling rate are properties of each file.
    settings = replace(layout.settings, rate=None, separator=None, decimal=None) if layout else ReadSettings()
    if layout and settings.form != "wide":
        settings = replace(settings, channels=layout.channels)
    if layout and layout.channels and not settings.sensors and settings.form == "long":
        settings = replace(settings, sensor=NO_SENSOR)
    if options.get("sensor") == NO_SENSOR:
        settings = replace(settings, sensors=None)
    # New files need not follow the directory structure or the naming scheme of the training files.
    if not labelled and is_path_spec(settings.label):
        settings = replace(settings, label=None)
    if not labelled and re.fullmatch(r"file:(?!1$)\d+|regex:.*", (settings.group or "").lower()):
        settings = replace(settings, group=None)
    request = build_request(source, options, settings)
    return replace(request, layout=layout or Layout(settings, None, None), keep_unlabelled=not labelled)


def _read_dataset(request: ReadRequest) -> Dataset:
    return run_pipeline(request).get_dataset()
