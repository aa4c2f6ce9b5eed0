"""The interpretation of a recording's time values: unit, origin and time zone."""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone, tzinfo
from typing import Literal
from zoneinfo import ZoneInfo

import numpy as np

from tschorus.data.columns import find_change_points
from tschorus.errors import InputError

SECONDS_PER_UNIT = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
# Dates, times of day and offsets from UTC are stored in microseconds.
SECOND = 1e6
HOUR = 3600 * SECOND
DAY = 24 * HOUR
# Unix seconds from 1995 to 2099. A thousand, a million or a billion times as much gives the finer units.
_UNIX_RANGE = (8e8, 4.1e9)
_OFFSET = re.compile(r"(?P<sign>[-+])(?P<hours>[01]\d):?(?P<minutes>[0-5]\d)?$")


def infer_unix_unit(time: float) -> str | None:
    """Return the unit in which `time` is a plausible Unix time, or None."""
    for unit in ("s", "ms", "us", "ns"):
        if _UNIX_RANGE[0] < time * SECONDS_PER_UNIT[unit] < _UNIX_RANGE[1]:
            return unit
    return None


def parse_utc_offset(text: str) -> float:
    """Return the UTC offset at the end of `text`, such as 09:00+02:00, in microseconds. It is 0 if absent or Z."""
    match = _OFFSET.search(text)
    if match is None:
        return 0.0
    magnitude = (int(match["hours"]) + int(match["minutes"] or 0) / 60) * HOUR
    return round(-magnitude if match["sign"] == "-" else magnitude)


@dataclass(frozen=True)
class TimeZone:
    """A time zone, given by the UTC offsets observed in a file or by IANA `rules`."""

    offsets: tuple[float, ...] = (0.0,)
    transitions: tuple[float, ...] = ()  # the UTC times at which the second and later offsets begin
    rules: tzinfo | None = None

    @classmethod
    def from_name(cls, name: str) -> TimeZone:
        if name.upper() in ("UTC", "Z") or _OFFSET.fullmatch(name):
            return cls((parse_utc_offset(name),))
        try:
            return cls(rules=ZoneInfo(name))
        except KeyError, ValueError, OSError:
            raise InputError(
                f"`time_zone={name!r}` is not a known zone. Use one such as Europe/Berlin, +02:00 or UTC."
            ) from None

    @classmethod
    def from_offsets(cls, times: np.ndarray, offsets: np.ndarray) -> TimeZone:
        """Build a zone from the UTC time and the offset of each row, in time order."""
        change_rows = find_change_points(offsets)
        return cls(tuple(offsets[[0, *change_rows]].tolist()), tuple(times[change_rows].tolist()))

    def get_offsets(self, times: np.ndarray) -> np.ndarray:
        if self.rules is None:
            return np.array(self.offsets)[np.searchsorted(self.transitions, times, side="right")]
        offsets = [datetime.fromtimestamp(time / SECOND, self.rules).utcoffset() for time in times]
        return np.array(offsets, dtype="timedelta64[us]").astype(float)

    def to_local(self, times: np.ndarray) -> np.ndarray:
        return times + self.get_offsets(times)

    def to_utc(self, local: np.ndarray) -> np.ndarray:
        """Convert `local` times to UTC. A time that is ambiguous because of a backward transition becomes NaN."""
        utc_before = local - self.get_offsets(local - DAY)
        utc_after = local - self.get_offsets(local + DAY)
        is_valid_before = self.to_local(utc_before) == local
        is_valid_after = self.to_local(utc_after) == local
        times = np.where(is_valid_before, utc_before, utc_after)
        return np.where(is_valid_before & is_valid_after & (utc_before != utc_after), np.nan, times)

    def to_aware_datetimes(self, times: np.ndarray) -> np.ndarray:
        offsets = self.get_offsets(times)
        zones = {offset: timezone(timedelta(microseconds=offset)) for offset in np.unique(offsets).tolist()}
        local = as_datetime64(times + offsets).tolist()
        aware = (time.replace(tzinfo=zones[offset]) for time, offset in zip(local, offsets.tolist(), strict=True))
        return np.fromiter(aware, dtype=object, count=len(times))


def as_datetime64(times: np.ndarray) -> np.ndarray:
    return np.round(times).astype(np.int64).astype("datetime64[us]")


@dataclass(frozen=True)
class Clock:
    """The meaning of an array of time values. Dates with a zone are stored in UTC, and naive dates unchanged."""

    kind: Literal["number", "unix", "date", "time of day"]
    unit: str | None
    zone: TimeZone | None = None
    is_unit_inferred: bool = False
    wrap_period: float | None = None  # the value at which the times wrap to zero, as in mm:ss

    @property
    def seconds_per_unit(self) -> float | None:
        """The duration of one `unit`, or None if it is unknown."""
        return None if self.unit is None else SECONDS_PER_UNIT[self.unit]

    @property
    def is_absolute(self) -> bool:
        return self.kind in ("unix", "date")

    @property
    def is_utc(self) -> bool:
        """Whether the times are UTC instants rather than naive local times."""
        return self.kind == "unix" or self.zone is not None

    def __str__(self) -> str:
        if self.kind == "number":
            return f"in {self.unit}" if self.unit else "unit unknown"
        if self.kind == "unix":
            return f"Unix {self.unit}"
        return "date with a zone" if self.zone else self.kind

    def to_display_times(self, times: np.ndarray) -> np.ndarray:
        """Convert `times` to their output type: datetimes in the file's zone, seconds of the day, or numbers."""
        if self.zone is not None and self.kind == "date":
            return self.zone.to_aware_datetimes(times.ravel()).reshape(times.shape)
        if self.kind == "date":
            return as_datetime64(times)
        if self.kind == "time of day":
            return times / SECOND
        are_integers = (times % 1 == 0).all() and (np.abs(times) < 2**63).all()
        return times.astype(np.int64) if are_integers else times
