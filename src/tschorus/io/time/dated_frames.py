"""Converts a forecaster's input frame to a uniformly spaced series, and its forecasts back to that kind of frame."""

import sys
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl

from tschorus.data.calendar import build_future_times, build_time_grid, infer_interval
from tschorus.data.columns import format_list
from tschorus.data.layouts import as_numeric_array
from tschorus.errors import InputError

_ISO_DATE_PATTERN = r"^\s*\d{4}-\d\d-\d\d"


def _is_pandas(value: object) -> bool:
    pandas = sys.modules.get("pandas")  # optional; if it is not imported, no value can have its types
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def is_frame_or_series(X: object) -> bool:
    """Return whether `X` is a pandas or Polars DataFrame or Series."""
    return isinstance(X, pl.DataFrame | pl.Series) or _is_pandas(X)


def _convert_pandas_times(cells: Any) -> pl.Series:
    """Polars has no fixed-offset zones. They have no transitions, so naive local times are equivalent."""
    zone = getattr(cells.dt.tz, "key", None) or getattr(cells.dt.tz, "zone", None)  # zoneinfo or pytz
    if zone is None:
        return pl.Series(cells.dt.tz_localize(None).to_numpy("datetime64[us]"))
    return pl.Series(cells.dt.tz_convert(None).to_numpy("datetime64[us]")).dt.convert_time_zone(zone)


def _parse_time_column(subject: str, cells: Any) -> pl.Series | None:
    """Return `cells` as datetimes, or None if they are not dates. Text must be ISO 8601, which is unambiguous."""
    if not isinstance(cells, pl.Series):
        if str(cells.dtype).startswith("period"):
            return _convert_pandas_times(cells.dt.to_timestamp())
        if cells.dtype.kind == "M":
            return _convert_pandas_times(cells)
        if cells.dtype.kind != "O":
            return None
        cells = pl.Series([str(cell) for cell in cells], dtype=pl.String)
    if cells.dtype == pl.String and cells.head(1).str.contains(_ISO_DATE_PATTERN).any():
        try:
            return cells.str.strip_chars().str.to_datetime(time_unit="us")
        except pl.exceptions.PolarsError as error:
            raise InputError(f"{subject} begins with a date, but not all of it matches that date format.") from error
    if cells.dtype == pl.Date:
        return cells.cast(pl.Datetime("us"))
    return cells.dt.cast_time_unit("us") if cells.dtype == pl.Datetime else None


def _parse_value_column(name: str, cells: Any) -> np.ndarray:
    try:
        return as_numeric_array(cells, name).astype(np.float64)
    except (InputError, TypeError) as error:
        raise InputError(f"Column {name!r} holds neither numbers nor dates. Convert it, or drop it.") from error


def _reindex_uniformly(values: np.ndarray, times: pl.Series) -> tuple[np.ndarray, pl.Series, str]:
    """Return `values` on a uniform time grid with NaN for absent rows, the grid, and its interval."""
    if times.has_nulls():
        raise InputError(f"Row {times.is_null().arg_max()} has no time. Fill it in, or drop the row.")
    for duplicate in times.filter(times.is_duplicated()).head(1):
        raise InputError(f"Several rows have the time {duplicate}. Give one row per time, and one column per series.")
    sorted_times = times.sort()
    interval = infer_interval(sorted_times)
    grid = build_time_grid(sorted_times, interval)
    grid_values = np.full((len(values), len(grid)), np.nan)
    grid_values[:, grid.search_sorted(times).to_numpy()] = values
    return grid_values, grid, interval


@dataclass(frozen=True)
class DatedFrame:
    """A frame with a row per timestep, as values on a uniform time grid."""

    source: Any
    columns: dict[str, Any]  # the label of each numeric column, by its string form
    values: np.ndarray  # (columns, time)
    time_column: Any = None  # None if the times are in the index, or there are none
    times: pl.Series | None = None
    interval: str | None = None

    @classmethod
    def from_frame(cls, source: Any) -> Self:
        """Convert a pandas or Polars DataFrame or Series."""
        frame = source.to_frame() if len(source.shape) == 1 else source
        labels = list(frame.columns)
        if len(frame) < 2:
            raise InputError(f"The frame has {len(frame)} row(s). It needs a row for each timestep.")
        if len(set(map(str, labels))) < len(labels):
            raise InputError(f"Some columns have the same name: {format_list(labels)}. Rename them.")
        candidates = {label: _parse_time_column(f"Column {label!r}", frame[label]) for label in labels}
        if _is_pandas(frame):
            if frame.index.nlevels > 1:
                raise InputError(
                    "The frame's index has several levels. Give one row per time, and one column per series."
                )
            candidates[None] = _parse_time_column("The index", frame.index.to_series())
            if isinstance(frame.index[0], str) and all(times is None for times in candidates.values()):
                raise InputError(
                    f"The index holds text such as {frame.index[0]!r}, which is no ISO date. "
                    "Convert it with pandas.to_datetime, or drop it."
                )
        times_by_label = {label: times for label, times in candidates.items() if times is not None}
        columns = {str(label): label for label in labels if label not in times_by_label}
        if len(times_by_label.keys() - {None}) > 1 or not columns:
            raise InputError(
                f"The frame needs columns of numbers, and at most one of dates. It has {format_list(labels)}."
            )
        values = np.array([_parse_value_column(name, frame[label]) for name, label in columns.items()])
        if not times_by_label:
            return cls(source, columns, values)
        time_column, times = next(iter(times_by_label.items()))
        values, times, interval = _reindex_uniformly(values, times)
        return cls(source, columns, values, time_column, times, interval)

    def build_future_frame(self, names: tuple[str, ...], values: np.ndarray) -> Any:
        """Return `(columns, time)` values as the rows that follow the source, in the source's type."""
        columns = {self.columns[name]: series for name, series in zip(names, values, strict=True)}
        times = None
        if self.times is not None and self.interval:
            times = build_future_times(self.times, self.interval, values.shape[1])
        if _is_pandas(self.source):
            return self._build_pandas_frame(columns, times)
        if isinstance(self.source, pl.Series):
            return pl.Series(self.source.name, values[0])
        if times is None:
            return pl.DataFrame(columns)
        dtype = self.source[self.time_column].dtype
        return pl.DataFrame({self.time_column: times.cast(dtype) if dtype.is_temporal() else times} | columns)

    def _build_pandas_frame(self, columns: dict[Any, np.ndarray], times: pl.Series | None) -> Any:
        import pandas as pd

        frame = pd.DataFrame(columns)
        index = self.source.index
        is_increasing = index.dtype.kind in "iufm" and index[-1] > index[-2]
        last, step = (index[-1], index[-1] - index[-2]) if is_increasing else (len(index) - 1, 1)
        frame.index = pd.Index(last + step * np.arange(1, len(frame) + 1), name=index.name)
        if times is not None:
            source_dtype = (index if self.time_column is None else self.source[self.time_column]).dtype
            dates = pd.DatetimeIndex(times.to_numpy(), name=index.name)
            if isinstance(source_dtype, pd.PeriodDtype):
                dates = dates.to_period(source_dtype.freq)
            elif isinstance(times.dtype, pl.Datetime) and times.dtype.time_zone:
                dates = dates.tz_localize("UTC").tz_convert(times.dtype.time_zone)
            elif isinstance(source_dtype, pd.DatetimeTZDtype):
                dates = dates.tz_localize(source_dtype.tz)
            if self.time_column is None:
                frame.index = dates
            else:
                frame.insert(0, self.time_column, dates)
        return frame.iloc[:, 0].rename(self.source.name) if self.source.ndim == 1 else frame
