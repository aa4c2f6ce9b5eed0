"""The axis order of arrays: the option `axes`, and evidence that the channel and time axes are swapped."""

import re

import numpy as np

from tschorus.errors import InputError

CASE, CHANNEL, TIME = range(3)
_ROLE_NAMES = {
    CASE: re.compile(r"(case|trial|epoch|instance|window)s?"),
    CHANNEL: re.compile(r"(channel|electrode|sensor|feature|variable)s?"),
    TIME: re.compile(r"(time|step|timestep|timepoint)s?"),
}
_MAX_SAMPLED_LENGTH = 128
_SMOOTH_CORRELATION = 0.5
_ROUGH_CORRELATION = 0.2
_MIN_UNEVENNESS_RATIO = 3
_MAX_CHANCE_UNEVENNESS = 0.15
# Few series have at most this many steps and several times as many channels. Arrays with the channels last do.
_MAX_SENSOR_CHANNELS = 12
_MIN_SERIES_LENGTH = 24


def find_axis_role(name: str) -> int | None:
    """Return CASE, CHANNEL or TIME for a name such as "trials", or None."""
    return next((role for role, pattern in _ROLE_NAMES.items() if pattern.fullmatch(name.strip().lower())), None)


def parse_axes(axes: str, shape: tuple[int, ...], subject: str) -> list[int]:
    """Return the role of each axis of an array of `shape`. An array of one case may lack the case axis."""
    named_roles = [find_axis_role(name) for name in re.findall(r"[^\W\d_]+", axes)]
    roles = [role for role in dict.fromkeys(named_roles) if role is not None]
    if roles != named_roles or TIME not in roles:
        raise InputError(
            f"`axes={axes!r}` must list time, and optionally cases and channels, once each and in the array's order."
        )
    if len(shape) == len(roles) - 1 and CASE in roles:
        roles.remove(CASE)
    if len(shape) != len(roles):
        raise InputError(f"{subject} has shape {shape}, but `axes={axes!r}` names {len(named_roles)} axes.")
    return roles


def arrange_axes(array: np.ndarray, roles: list[int]) -> np.ndarray:
    """Return a `(cases, channels, time)` view of `array`, whose axes have `roles`."""
    all_roles = [*roles, *(role for role in _ROLE_NAMES if role not in roles)]
    return np.expand_dims(array, tuple(range(array.ndim, 3))).transpose(np.argsort(all_roles))


def _sample_corner(array: np.ndarray, axis: int) -> np.ndarray:
    """Return a finite copy of a corner of `array`, scaled to at most 1, with `axis` first."""
    corner = array[(slice(_MAX_SAMPLED_LENGTH),) * array.ndim].astype(float).swapaxes(0, axis)
    values = np.nan_to_num(corner, posinf=0, neginf=0)
    return values / (np.abs(values).max() or 1)


def compute_autocorrelation(array: np.ndarray, axis: int) -> float:
    """Return the lag-1 autocorrelation along `axis`, from a corner of `array`. It is high along most time axes."""
    values = _sample_corner(array, axis)
    values -= values.mean(axis=0)
    return float((values[1:] * values[:-1]).sum() / ((values**2).sum() or 1))


def is_smooth(array: np.ndarray, axis: int) -> bool:
    return compute_autocorrelation(array, axis) > _SMOOTH_CORRELATION


def is_smooth_only_along(array: np.ndarray, axis: int, other_axis: int) -> bool:
    """Return whether `array` varies smoothly along `axis`, and like noise along `other_axis`."""
    return is_smooth(array, axis) and compute_autocorrelation(array, other_axis) < _ROUGH_CORRELATION


def _compute_unevenness(array: np.ndarray, axis: int) -> float:
    """Return the coefficient of variation, over `axis`, of the mean difference between neighbours."""
    corner = _sample_corner(array, axis)
    differences = np.abs(np.diff(corner, axis=0)).mean(axis=(1, 2))
    return float(differences.std() / (differences.mean() or 1))


def has_channels_last(array: np.ndarray) -> bool:
    """Return whether a 3-D array is evidently `(cases, time, channels)`.

    Length alone is weak evidence, since spectrograms and sensor networks can have more channels than steps.
    """
    _, middle, last = array.shape
    if 2 * middle <= last or array.dtype.kind not in "biuf" or not array.size:
        return False
    if middle < _MIN_SERIES_LENGTH:
        return last == 1 and middle > _MAX_SENSOR_CHANNELS
    if last <= _MAX_SENSOR_CHANNELS and middle >= 4 * last:
        return True
    # Frequency bands and dense grids can be smoother than time, but their neighbours are not evenly spaced.
    unevenness, last_unevenness = (_compute_unevenness(array, axis) for axis in (1, 2))
    if unevenness > max(_MAX_CHANCE_UNEVENNESS, _MIN_UNEVENNESS_RATIO * last_unevenness):
        return False
    if middle > last and is_smooth_only_along(array, 1, 2):
        return True
    # Neighbouring electrodes are correlated too, but less than neighbouring samples.
    correlation, last_correlation = (compute_autocorrelation(array, axis) for axis in (1, 2))
    if middle >= 10 * last and 2 * (1 - correlation) < 1 - last_correlation:
        return True
    is_smoother = correlation > max(_SMOOTH_CORRELATION, last_correlation)
    return is_smoother and last_unevenness > max(_MAX_CHANCE_UNEVENNESS, _MIN_UNEVENNESS_RATIO * unevenness)
