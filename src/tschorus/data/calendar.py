"""Regular date grids: interval inference, future dates and calendar features.

An interval is a Polars duration string. Months, days and business days (Monday to Friday) follow the calendar,
so their lengths may vary.
"""

import numpy as np
import polars as pl

from tschorus.errors import InputError

N_CALENDAR_FEATURES = 7
_BUSINESS_DAY = "1bd"
_MICROSECONDS = {"h": 3_600_000_000, "m": 60_000_000, "s": 1_000_000, "ms": 1000, "us": 1}
# Times whose grid has more steps per row than this are rejected as irregular, not treated as a series with gaps.
_MAX_STEPS_PER_ROW = 10


def compute_calendar_features(times: pl.Series) -> np.ndarray:
    """Return `(7, time)` features: minute, hour, weekday, day of month, day of year, month and ISO week."""
    dates = times.dt
    features = (
        dates.minute(),
        dates.hour(),
        dates.weekday(),
        dates.day(),
        dates.ordinal_day(),
        dates.month(),
        dates.week(),
    )
    return np.array([feature.to_numpy() for feature in features], dtype=np.float64)


def _are_month_ends(times: pl.Series) -> bool:
    return (times.dt.day() == times.dt.days_in_month()).all()


def _compute_mode(steps: pl.Series) -> int:
    return int(steps.drop_nulls().mode().sort()[0])


def infer_interval(times: pl.Series) -> str:
    """Return the most frequent interval between `times`, which are two or more strictly increasing values."""
    if times.dt.time().n_unique() > 1:
        microseconds = _compute_mode(times.diff().dt.total_microseconds())
        unit = next(unit for unit, size in _MICROSECONDS.items() if microseconds % size == 0)
        return f"{microseconds // _MICROSECONDS[unit]}{unit}"
    if times.dt.day().n_unique() == 1 or _are_month_ends(times):
        return f"{_compute_mode((12 * times.dt.year() + times.dt.month()).diff())}mo"
    days = _compute_mode(times.dt.date().diff().dt.total_days())
    skips_weekends = times.dt.is_business_day().all() and times.dt.week().n_unique() > 1
    return _BUSINESS_DAY if days == 1 and skips_weekends else f"{days}d"


def _add_intervals(origin: pl.Series, interval: str, counts: np.ndarray, at_month_ends: bool) -> pl.Series:
    """Return the single time in `origin`, advanced by each of `counts` intervals."""
    starts = origin.gather(np.zeros(len(counts), dtype=int))
    if interval == _BUSINESS_DAY:
        return starts.dt.add_business_days(pl.Series(counts))
    unit = interval.lstrip("0123456789")
    offsets = pl.Series(counts * int(interval.removesuffix(unit))).cast(pl.String) + unit
    times = starts.dt.offset_by(offsets)
    return times.dt.month_end() if at_month_ends and unit == "mo" else times


def build_future_times(times: pl.Series, interval: str, count: int) -> pl.Series:
    """Return the `count` times that follow `times` at `interval`."""
    return _add_intervals(times.tail(1), interval, np.arange(1, count + 1), _are_month_ends(times))


def build_time_grid(times: pl.Series, interval: str) -> pl.Series:
    """Return the regular grid from the first to the last of increasing `times`, all of which must lie on it."""
    typical_step = times.diff().drop_nulls().mode().sort()[0]
    if times[-1] - times[0] > _MAX_STEPS_PER_ROW * len(times) * typical_step:
        raise InputError(
            f"The times run from {times[0]} to {times[-1]}, mostly {interval} apart, but there are only "
            f"{len(times):,} rows. Correct any outlying time, or resample to a longer interval."
        )
    # Months differ in length, so there may be a few more steps than the typical one suggests.
    max_steps = int(1.2 * ((times[-1] - times[0]) / typical_step)) + 2
    steps = _add_intervals(times.head(1), interval, np.arange(max_steps), _are_month_ends(times))
    for off_grid_time in times.filter(~times.is_in(steps.implode())).head(1):
        raise InputError(
            f"The times are mostly {interval} apart from {times[0]} on, but {off_grid_time} lies between two such "
            "steps. Round or resample them to an even interval."
        )
    return steps.filter(steps <= times[-1])
