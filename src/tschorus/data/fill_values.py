"""Detects undeclared fill values: codes such as -9999, which loggers write in place of a missing reading."""

import numpy as np

from tschorus.data.settings import ReadSettings

_NINES = (999, 999.9, 999.99, 999.999, 9999, 9999.9, 9999.99, 99999, 99999.9, 999999, 9999999)
# -7999 and -6999 are Campbell Scientific's codes, and -999.25 is that of well logs.
_DECIMAL_CODES = frozenset(sign * value for value in _NINES for sign in (1, -1)) | {-7999, -6999, -999.25}
# A saturated sensor also reads these, so they need a wider gap, and other values that vary.
_INTEGER_LIMITS = frozenset([-(2**15), 1 - 2**15, 2**15 - 1, 2**16 - 1, -(2**31), 2**31 - 1, 2**32 - 1])
_CODES = np.array(sorted(_DECIMAL_CODES | _INTEGER_LIMITS))
# The minimum distance of a code from the range of the other values, as a fraction of its magnitude.
_MIN_DECIMAL_GAP = 0.5
_MIN_INTEGER_GAP = 0.9
# Without other values to compare with, a higher code may be a reading: 999 hPa, 99999 Pa or -999 mg.
_MAX_LONE_CODE = -6999
# Larger magnitudes, such as 9.9e37 of SCPI instruments or netCDF's default, are codes if all else is below 1e15.
_HUGE_VALUE = 1e30

NO_FILL_VALUES = ("",)  # the value of `missing_values` that disables the detection


def _is_code(values: np.ndarray) -> np.ndarray:
    """Codes match to float32 precision, since -999.9 may have been stored in that type."""
    magnitudes = np.abs(values.astype(np.float64))
    is_huge = magnitudes >= _HUGE_VALUE
    return is_huge | np.isin(np.where(is_huge, 0, values).astype(np.float32), _CODES.astype(np.float32))


def find_fill_values(channel: np.ndarray) -> list[float]:
    """Return the conventional codes in the 1-D `channel` that lie far outside the range of its other values."""
    is_code = _is_code(channel)
    readings = channel[~is_code & ~np.isnan(channel)].astype(np.float64)
    low, high = readings.min(initial=np.inf), readings.max(initial=-np.inf)

    def is_fill_value(code: float) -> bool:
        gap = max(low - code, code - high)
        if abs(code) >= _HUGE_VALUE:
            return low <= high and max(-low, high) < _HUGE_VALUE**0.5
        if code in _INTEGER_LIMITS:
            return low < high and gap > _MIN_INTEGER_GAP * abs(code)
        return gap > _MIN_DECIMAL_GAP * abs(code) if len(readings) else code <= _MAX_LONE_CODE

    return list(filter(is_fill_value, np.unique(channel[is_code]).tolist()))


def mask_fill_values(values: np.ndarray, settings: ReadSettings) -> tuple[np.ndarray, set[float]]:
    """Return `values` with NaN for the fill values of each series along the last axis, and those fill values.

    The input is not modified.
    """
    if settings.missing_values == NO_FILL_VALUES or not values.size:
        return values, set()
    extremes = np.stack([np.fmin.reduce(values, axis=-1), np.fmax.reduce(values, axis=-1)])
    if not (np.abs(extremes.astype(np.float64)) >= _NINES[0]).any():
        return values, set()
    masked = values
    found = set()
    for index in map(tuple, np.argwhere(_is_code(extremes).any(axis=0))):
        if codes := find_fill_values(values[index]):
            masked = values.astype(np.result_type(values, np.float32)) if masked is values else masked
            masked[index][np.isin(values[index], codes)] = np.nan
            found.update(codes)
    return masked, found


def describe_fill_values(codes: set[float]) -> list[str]:
    """Return a note per fill value."""
    return [
        f"Read {code:.7g} as missing where it is far outside a channel's other values. "
        "To keep it as a number, set `missing_values=''`."
        for code in sorted(codes)
    ]
