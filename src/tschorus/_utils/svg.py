"""Colors, scaling and coordinate strings for the inline SVG charts of the HTML pages."""

import numpy as np

_PALETTE = "#3b7dd8 #e8833a #2fa37c #d6508a #8a63d2 #c9a227 #35aec6 #a0633c #7a9b2e #77808c"
# Multiples of the golden angle keep any number of hues apart.
_GOLDEN_ANGLE = 137.5
# The fraction of a lane's height that stays empty above and below its line.
_LANE_MARGIN = 0.04


def get_category_color(index: int) -> str:
    """Return the CSS color of the class or label with this `index`."""
    palette = _PALETTE.split()
    if index < len(palette):
        return palette[index]
    return f"hsl({index * _GOLDEN_ANGLE % 360:.0f} 55% {40 + index % 3 * 10}%)"


def downsample_min_max(series: np.ndarray, max_points: int) -> np.ndarray:
    """Return 2 to `max_points` evenly spaced values along the last axis of `series`.

    A longer series is cut into equal bins, and each bin contributes its minimum and maximum, so spikes stay visible.
    A bin is NaN only if all its values are.
    """
    length = series.shape[-1]
    if length <= max_points:
        return series.repeat(2, axis=-1) if length == 1 else series
    starts = np.linspace(0, length, max_points // 2, endpoint=False).astype(int)
    extremes = [extreme.reduceat(series, starts, axis=-1) for extreme in (np.fmin, np.fmax)]
    return np.stack(extremes, axis=-1).reshape(*series.shape[:-1], -1)


def scale_to_lane(values: np.ndarray, low: float, high: float, height: float) -> np.ndarray:
    """Return the y coordinates of `values` in a lane from 0 to `height`, with `high` at the top.

    A constant series lies in the middle, and NaN stays NaN.
    """
    # Halving prevents overflow near the limits of float64.
    half_range = high / 2 - low / 2
    fractions = (values / 2 - low / 2) / half_range if half_range > 0 else values * 0 + 0.5
    return height * (1 - _LANE_MARGIN - (1 - 2 * _LANE_MARGIN) * fractions)


def format_points(xs: np.ndarray, ys: np.ndarray) -> str:
    """Return the `points` attribute of a polyline or polygon."""
    return " ".join(f"{x:.2f},{y:.1f}" for x, y in zip(xs, ys, strict=True))


def format_path(xs: np.ndarray, ys: np.ndarray) -> str:
    """Return the `d` attribute of a path that is interrupted wherever `ys` is NaN."""
    is_missing = np.isnan(ys)
    commands = np.where(np.append(True, is_missing[:-1]), "M", "L")
    points = zip(commands[~is_missing], xs[~is_missing], ys[~is_missing], strict=True)
    return "".join(f"{command}{x:.0f} {y:.1f}" for command, x, y in points)
