"""The declaration and validation of the reading options.

The command line builds its options from this module, so it must not import NumPy at module level.
"""

import io
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Annotated, Any, get_args

from tschorus.errors import InputError

_UNIT_SPELLINGS = {
    "ns": "nanos nanoseconds",
    "us": "µs μs micros microseconds",
    "ms": "msec millis millisec milliseconds",
    "s": "sec secs second seconds",
    "min": "mins minute minutes",
    "h": "hr hrs hour hours",
    "d": "day days",
}
UNIT_BY_NAME = {name: unit for unit, names in _UNIT_SPELLINGS.items() for name in [unit, *names.split()]}
NO_SENSOR = "none"  # the value of `sensor` that disables joining


def parse_span(span: object, option: str) -> tuple[float, bool]:
    """Parse a length such as 100 or "2s". Return its amount, and whether that is in seconds or in samples."""
    from tschorus.data.clocks import SECONDS_PER_UNIT

    match = re.fullmatch(r"(?P<amount>\d*[.,]?\d+)\s*(?P<unit>[^\W\d]*)", str(span).strip().lower())
    amount = float(match["amount"].replace(",", ".")) if match else 0.0
    if match and amount > 0:
        if match["unit"] in UNIT_BY_NAME:
            return amount * SECONDS_PER_UNIT[UNIT_BY_NAME[match["unit"]]], True
        if not match["unit"] and amount.is_integer():
            return amount, False
    raise InputError(f"`{option}={span!r}` must be a number of samples, such as 100, or a time, such as 2s or 500ms.")


def count_span_samples(span: int | str, rate: float | None, option: str) -> int:
    """Return the number of samples in `span`, the value of `option`, at `rate` Hz."""
    amount, is_seconds = parse_span(span, option)
    if not is_seconds:
        return int(amount)
    if rate is None:
        raise InputError(
            f"`{option}={span!r}` is a time, but the sampling rate is unknown. "
            "Give it in Hz with `rate`, or name the time column and its unit with `time` and `time_unit`."
        )
    sample_count = round(amount * rate)
    if sample_count < 1:
        raise InputError(f"`{option}={span!r}` is shorter than one sample at {rate:.4g} Hz.")
    return sample_count


def parse_name_list(names: Any) -> tuple[str, ...] | None:
    """Return the column names in a sequence or in a comma-separated string."""
    if names is None:
        return None
    if isinstance(names, str | Real):
        names = str(names).split(",")
    return tuple(str(name).strip() for name in names)


@dataclass(frozen=True)
class OptionSpec:
    """Marks a field as an option of `tschorus.read` and of the commands that read data."""

    help: str
    command_line_type: Any = str
    choices: tuple[str, ...] = ()
    is_training_only: bool = False  # commands that use a saved model take the value from the model


@dataclass(frozen=True)
class ReadSettings:
    """The reading options that a fitted model stores, to read new files in the same way.

    The fields are the parameters of `tschorus.read` with the same names, which documents them. The exception is
    `sensors`, the names of the sensors that were read. Field names are keys in model files.
    """

    label: Annotated[
        str | None,
        OptionSpec(
            "The label column, or a part of the path: folder, folder:2 (its parent), file, file:1 (its first word), "
            "or regex:PATTERN.",
            is_training_only=True,
        ),
    ] = None
    group: Annotated[
        str | None,
        OptionSpec(
            "The subject or machine: a column or a part of the path. No group is split across folds.",
            is_training_only=True,
        ),
    ] = None
    id: Annotated[tuple[str, ...] | None, OptionSpec("The column(s) that identify a recording.")] = None
    time: Annotated[str | None, OptionSpec("The time column.")] = None
    channels: Annotated[
        tuple[str, ...] | None,
        OptionSpec("The columns to use, comma-separated. Default: all numeric signal columns.", is_training_only=True),
    ] = None
    window: Annotated[
        int | str | None,
        OptionSpec("Split recordings into windows, in samples (100) or time (2s).", is_training_only=True),
    ] = None
    step: Annotated[
        int | str | None, OptionSpec("The stride between windows, in samples or time. Default: the window length.")
    ] = None
    rate: Annotated[
        float | None,
        OptionSpec("The sampling rate in Hz. Files with another rate are resampled to it.", command_line_type=float),
    ] = None
    form: Annotated[
        str | None,
        OptionSpec(
            "long (a row per timestep) or wide (a row per case).", choices=("long", "wide"), is_training_only=True
        ),
    ] = None
    pause: Annotated[
        str | None, OptionSpec("The longest gap that a window may span, such as 5s. Default: ten sampling intervals.")
    ] = None
    time_unit: Annotated[
        str | None,
        OptionSpec("The unit of a numeric time column: ns, us, ms, s, min, h or d.", choices=tuple(_UNIT_SPELLINGS)),
    ] = None
    time_format: Annotated[
        str | None, OptionSpec("The format of the time column, such as '%d/%m/%Y %H:%M:%S' or '%M:%S'.")
    ] = None
    separator: Annotated[
        str | None, OptionSpec("The cell separator, such as ';' or tab.", choices=(",", ";", "|", "\t", " "))
    ] = None
    decimal: Annotated[str | None, OptionSpec("The decimal mark: '.' or ','.", choices=(".", ","))] = None
    sensor: Annotated[
        str | None, OptionSpec("The column or part of the path (file:3, folder) that names the sensor, or none.")
    ] = None
    encoding: Annotated[
        str | None, OptionSpec("The encoding of text files, such as cp1252 or utf-16. Default: UTF-8.")
    ] = None
    sheet: Annotated[str | None, OptionSpec("The Excel sheet or TDMS group to read. Default: all.")] = None
    time_zone: Annotated[
        str | None,
        OptionSpec("The zone of local times, such as Europe/Berlin, to match labels with Unix or zoned times."),
    ] = None
    sensors: tuple[str, ...] | None = None
    target: Annotated[
        str | None,
        OptionSpec(
            "For --model regressor: a window's target is its last labelled value (last, the default) or their mean.",
            choices=("last", "mean"),
            is_training_only=True,
        ),
    ] = None
    header_row: Annotated[
        int | None,
        OptionSpec("The line of the column names in a text file or sheet, from 1, or 0 if there are none.", int),
    ] = None
    missing_values: Annotated[
        tuple[str, ...] | None, OptionSpec("Further cell values that mean missing, such as -9999,ERR.")
    ] = None
    axes: Annotated[
        str | None,
        OptionSpec("The axis order of an array in a NumPy, MATLAB or HDF5 file, such as cases,time,channels."),
    ] = None

    def __post_init__(self) -> None:
        for option, value in self._normalize_values().items():
            object.__setattr__(self, option, value)
        self._validate()

    def _normalize_values(self) -> dict[str, Any]:
        """Return the stored form of each option that accepts several types or spellings."""
        list_options = ("id", "channels", "sensors", "missing_values")
        values: dict[str, Any] = {name: parse_name_list(getattr(self, name)) for name in list_options}
        if isinstance(self.header_row, Integral):
            values["header_row"] = int(self.header_row)
        for option in ("label", "group", "time", "sensor", "sheet"):
            if getattr(self, option) is not None:
                values[option] = str(getattr(self, option))
        for option in ("window", "step"):
            span = getattr(self, option)
            if span is not None:
                parse_span(span, option)
                values[option] = int(span) if isinstance(span, Integral) else str(span)
        if self.separator in ("tab", r"\t"):
            values["separator"] = "\t"
        return values

    def _validate(self) -> None:
        from tschorus.data.clocks import TimeZone

        for option, spec in OPTION_SPECS.items():
            if spec.choices and (value := getattr(self, option)) not in (None, *spec.choices):
                raise InputError(f"`{option}={value!r}` must be one of {', '.join(map(repr, spec.choices))}.")
        if self.step is not None and self.window is None:
            raise InputError(f"`step={self.step!r}` requires `window`.")
        if self.rate is not None and not (isinstance(self.rate, Real) and 0 < float(self.rate) < math.inf):
            raise InputError(f"`rate={self.rate!r}` must be a positive number of samples per second.")
        if self.header_row is not None and not (isinstance(self.header_row, int) and self.header_row >= 0):
            raise InputError(f"`header_row={self.header_row!r}` must be a line number from 1, or 0 for no header.")
        if self.pause is not None and not parse_span(self.pause, "pause")[1]:
            raise InputError(f"`pause={self.pause!r}` must be a time, such as 5s.")
        if self.time_zone is not None:
            TimeZone.from_name(self.time_zone)
        if self.encoding is not None:
            try:
                io.TextIOWrapper(io.BytesIO(), self.encoding)
            except LookupError:
                raise InputError(
                    f"`encoding={self.encoding!r}` must be a text encoding, such as cp1252 or utf-16."
                ) from None


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """The reading options that apply to one call, and that a model does not store."""

    labels: Annotated[
        Any,
        OptionSpec(
            "A separate table of start, end and label, or a directory with one per recording.",
            command_line_type=Path,
            is_training_only=True,
        ),
    ] = None
    label_columns: Annotated[
        str | Mapping[str, str | int] | None,
        OptionSpec(
            "The label table's columns by name or number, such as start=From,end=To,label=3.", is_training_only=True
        ),
    ] = None
    include: Annotated[
        str | Sequence[str] | None,
        OptionSpec("Read only the files that match this pattern, such as 'Acc*'. May be repeated.", list[str]),
    ] = None
    exclude: Annotated[
        str | Sequence[str] | None,
        OptionSpec("Skip the files that match this pattern, such as '*Uncalibrated*'. May be repeated.", list[str]),
    ] = None
    split: Annotated[str | None, OptionSpec("train or test, for an .npz file that holds both.")] = None


OPTION_SPECS: dict[str, OptionSpec] = {
    field.name: spec
    for field in (*fields(ReadSettings), *fields(SourceOptions))
    for spec in get_args(field.type)
    if isinstance(spec, OptionSpec)
}


@dataclass(frozen=True)
class Layout:
    """The reading settings, channel names, sampling rate and units of a model's training data."""

    settings: ReadSettings
    channels: tuple[str, ...] | None
    rate: float | None
    units: tuple[str | None, ...] | None = None  # one per channel; None if the data declared none


def get_target_names(layout: Layout | None, n_targets: int) -> list[str]:
    """Return the column names of a regressor's several targets, or else their indices."""
    names = parse_name_list(layout.settings.label if layout else None) or ()
    return list(names) if len(set(names)) == n_targets > 1 else [str(index) for index in range(n_targets)]
