"""Change point detection: optimal partitioning under a Gaussian cost on each channel and its detail bands."""

import math
from collections.abc import Iterator
from itertools import pairwise
from numbers import Real

import numpy as np
import polars as pl
import scipy

from tschorus._utils.arrays import Array, z_normalize
from tschorus._utils.typing import SeriesInput
from tschorus.data.cases import Segments, as_cases, interpolate_missing_in_place
from tschorus.data.dataset import Dataset, as_dataset
from tschorus.data.groups import split_at_changes
from tschorus.data.recordings import TimeAxis
from tschorus.data.settings import count_span_samples
from tschorus.data.windows import Windows
from tschorus.deployment.timeline import build_span_table, get_case_bounds, get_case_ids
from tschorus.errors import InputError
from tschorus.io.assembly.windowing import concatenate_mixed

# The default minimum segment length is one second, but at least this many steps.
_MIN_DEFAULT_LENGTH = 30
# Without a sampling rate, it is a tenth of the signal, but at most this many steps.
_MAX_LENGTH_WITHOUT_RATE = 100
# Change points lie on a grid of frames, of which the shortest segment has this many.
_FRAMES_PER_SEGMENT = 10
# Added to variances, in units of the whole signal's variance, so that changes among quiet segments need more evidence.
_VARIANCE_FLOOR = 0.3
_DETAIL_WEIGHT = 0.4
_PENALTY = 2.5
# The penalty is at least this times log(steps) per step of a frame, as in the Bayesian information criterion.
_BIC_FACTOR = 3.0
# The number of earlier segment starts that stay candidates, which makes the run time linear.
_BEAM_WIDTH = 40
# The signal around a change point is periodic if it repeats with this correlation, within this many frames.
_MIN_PERIODIC_CORRELATION = 0.8
_MAX_PERIOD = 60


def _iterate_views(channel: np.ndarray, frame_length: int) -> Iterator[np.ndarray]:
    """Yield the standardized channel, and then its detail bands at scales of 1, 4, 16, ... steps."""
    series = channel[None].astype(np.float64)
    interpolate_missing_in_place(series)
    series = z_normalize(series)[0]
    yield series
    scale = 1
    while scale <= 2 * frame_length:
        smooth, smoother = (scipy.ndimage.uniform_filter1d(series, size) for size in (scale, 2 * scale + 1))
        detail = smooth - smoother
        # The detail of a nearly constant or linear signal is rounding error, which must not be amplified.
        yield detail / max(detail.std(), 1e-3)
        scale *= 4


class _GaussianCost:
    """The weighted sum of the log variances of all views over a range of frames, times the number of frames."""

    def __init__(self, values: np.ndarray, frame_length: int) -> None:
        n_frames = values.shape[1] // frame_length
        moments = []
        for channel in values:
            for view in _iterate_views(channel, frame_length):
                frames = view[: n_frames * frame_length].reshape(n_frames, frame_length)
                moments.append((frames.mean(axis=1), np.vecdot(frames, frames) / frame_length))
        means, squares = np.transpose(moments, (1, 2, 0))
        n_details = len(moments) // len(values) - 1
        self.levels = means[:, :: n_details + 1]  # (frames, channels)
        n_varying = max(1, np.count_nonzero(squares[:, :: n_details + 1].any(axis=0)))
        self._weights = np.tile([1, *[_DETAIL_WEIGHT / n_details] * n_details], len(values)) / n_varying
        self._sums, self._square_sums = (
            np.cumulative_sum(np.ascontiguousarray(moment), axis=0, include_initial=True) for moment in (means, squares)
        )

    def compute_gain(self, starts: Array, changes: Array, ends: Array) -> np.ndarray:
        """Return the decrease in cost from splitting frames `[start, end)` at `changes`."""
        return self(starts, ends) - self(starts, changes) - self(changes, ends)

    def __call__(self, starts: Array, ends: Array) -> np.ndarray:
        """Return the cost of frames `[start, end)`. The arguments broadcast."""
        lengths = np.maximum(ends - starts, 1)
        means = (self._sums[ends] - self._sums[starts]) / lengths[..., None]
        variances = (self._square_sums[ends] - self._square_sums[starts]) / lengths[..., None] - means * means
        return lengths * (np.log(np.maximum(variances, 0) + _VARIANCE_FLOOR) @ self._weights)


def _partition_frames(cost: _GaussianCost, min_frames: int, penalty: float) -> np.ndarray:
    """Return the frames at which segments start, including 0 and the frame count, by dynamic programming."""
    n_frames = len(cost.levels)
    totals = np.zeros(n_frames + 1)
    previous = np.zeros(n_frames + 1, dtype=int)
    beam = np.zeros(1, dtype=int)
    # No segment both starts and ends within one block of `min_frames` ends, so a block is solved at once.
    for first in range(min_frames, n_frames + 1, min_frames):
        ends = np.arange(first, min(first + min_frames, n_frames + 1))
        starts = np.append(beam, np.arange(max(min_frames, first - min_frames), first))
        candidates = totals[starts] + cost(starts, ends[:, None])
        candidates[ends[:, None] - starts < min_frames] = np.inf
        totals[ends] = candidates.min(axis=1) + penalty
        previous[ends] = starts[candidates.argmin(axis=1)]
        beam = starts[np.argsort(candidates[-1], kind="stable")[:_BEAM_WIDTH]]
    bounds = [n_frames]
    while bounds[-1]:
        bounds.append(int(previous[bounds[-1]]))
    return np.array(bounds[::-1])


def _find_period(levels: np.ndarray, frame: int, radius: int) -> int | None:
    """Return the best period at which `levels` within `radius` of `frame` recur twice, or None."""
    offsets = np.arange(-radius, radius)
    periods = np.arange(radius, _MAX_PERIOD + 1)
    centres = frame + np.outer([-2, -1, 1, 2], periods)
    repeats = np.take(levels, centres[..., None] + offsets, axis=0, mode="clip")
    excerpt = levels[frame + offsets]
    variation = np.square(excerpt - excerpt.mean(axis=0)).sum()
    # For two excerpts of equal variation, the squared distance is 2 * variation * (1 - correlation).
    distances = np.square(repeats - excerpt).sum(axis=(2, 3))
    errors = np.maximum(distances[:-1], distances[1:]).min(axis=0)
    return int(periods[errors.argmin()]) if errors.min() < 2 * variation * (1 - _MIN_PERIODIC_CORRELATION) else None


def _drop_periodic_changes(cost: _GaussianCost, bounds: np.ndarray, min_frames: int, penalty: float) -> np.ndarray:
    """Drop the change points that only separate the phases of a repeated movement: whole periods do not differ."""
    is_kept = np.ones(len(bounds), dtype=bool)
    for index, (before, frame, after) in enumerate(zip(bounds, bounds[1:], bounds[2:], strict=False), start=1):
        if period := _find_period(cost.levels, frame, min_frames):
            period_count = max(2, min(frame - before, after - frame) // period)
            radius = period * min(period_count, frame // period, (bounds[-1] - frame) // period)
            is_kept[index] = cost.compute_gain(frame - radius, frame, frame + radius) > penalty
    return bounds[is_kept]


def find_change_points(
    values: np.ndarray, rate: float | None, min_length: int | None = None, penalty: float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps at which `(channels, time)` values change, and each change's gain relative to its penalty."""
    default_length = round(rate) if rate else min(values.shape[1] // 10, _MAX_LENGTH_WITHOUT_RATE)
    min_length = min_length or max(_MIN_DEFAULT_LENGTH, default_length)
    frame_length = max(1, round(min_length / _FRAMES_PER_SEGMENT))
    min_frames = max(1, round(min_length / frame_length))
    if values.shape[1] // frame_length < 2 * min_frames:
        return np.empty(0, dtype=int), np.empty(0)
    cost = _GaussianCost(values, frame_length)
    penalty *= max(_PENALTY * min_frames / _FRAMES_PER_SEGMENT, _BIC_FACTOR * math.log(values.shape[1]) / frame_length)
    bounds = _drop_periodic_changes(cost, _partition_frames(cost, min_frames, penalty), min_frames, penalty)
    return bounds[1:-1] * frame_length, cost.compute_gain(bounds[:-2], bounds[1:-1], bounds[2:]) / penalty


def _interpolate_times(data: Dataset, windows: Windows, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return the times of `steps` of a signal, from the times of its consecutive windows at `rows`."""
    rows = rows[np.searchsorted(windows.offsets[rows], steps, side="right") - 1]
    starts, ends = (bounds[rows] for bounds in get_case_bounds(data))
    if starts.dtype.kind == "U":
        return starts
    # With timestamps, a window ends at its last sample. Without, it ends one step later, where the next one starts.
    elapsed = (ends - starts) * ((steps - windows.offsets[rows]) / max(1, windows.length - 1))
    return starts + (elapsed.round().astype(int) if starts.dtype.kind in "iu" else elapsed)


def find_segments(X: SeriesInput, *, min_length: str | int | None = None, penalty: float = 1.0) -> pl.DataFrame:
    """Split recordings where the level, amplitude or frequency content of their channels changes.

    No labels are used. Time and memory are linear in the length of the recordings.

    Parameters
    ----------
    X : Dataset, array-like or list of arrays
        Whole recordings, or windows from `tschorus.read`. For one array of shape (n_channels, n_timepoints), pass
        `[array]`.
    min_length : str or int, optional
        The minimum length of a segment, as a duration such as "10s" or a number of steps. Change points are located to
        a tenth of it. By default one second, and at least 30 steps. Without a sampling rate, up to 100 steps.
    penalty : float, default=1.0
        A factor on the evidence that a change point needs. Higher values give fewer segments.

    Returns
    -------
    polars.DataFrame
        One row per segment, in time order, with the columns id, start, end and score. The score is the evidence for
        the change at the segment's start, as a multiple of the required evidence. It is null at the start of a
        recording and after a pause.

    Raises
    ------
    InputError
        If `X` or a parameter is invalid.
    """
    if not (isinstance(penalty, Real) and 0 < penalty < math.inf):
        raise InputError(f"`penalty={penalty!r}` must be a positive number.")
    data = as_dataset(X)
    cases = as_cases(data)
    min_steps = None if min_length is None else count_span_samples(min_length, data.rate, "min_length")
    rows: list[int] = []
    times = []
    scores: list[float | None] = []

    def find_bounds(row: int, signal: np.ndarray, start: int, end: int) -> np.ndarray:
        steps, gains = find_change_points(signal[:, start:end], data.rate, min_steps, penalty)
        rows.extend([row] * (len(steps) + 1))
        scores.extend([None, *gains.round(2).tolist()])
        return np.array(list(pairwise([start, *(start + steps), end]))).T

    if isinstance(windows := data.X, Windows):
        order = np.lexsort([windows.offsets, windows.signal_indices])
        is_detached = np.diff(windows.compute_positions(spacing=1)[order]) > windows.length
        is_run_start = np.append(True, is_detached | (np.diff(windows.runs[order]) != 0))
        for run in split_at_changes(order, is_run_start.cumsum()):
            signal = windows.signals[windows.signal_indices[run[0]]]
            first, last = windows.offsets[run[[0, -1]]]
            starts, ends = find_bounds(run[0], signal, first, last + windows.length)
            times.append(np.stack([_interpolate_times(data, windows, run, steps) for steps in (starts, ends - 1)]))
    else:
        for case, start, end in Segments.from_cases(data, cases):
            time_axis = TimeAxis(rate=data.rate) if data.timings is None else data.timings[case]
            times.append(time_axis.get_bounds(*find_bounds(case, cases[case], start, end)))
    table = build_span_table(get_case_ids(data)[rows], *concatenate_mixed(times))
    return table.with_columns(score=pl.Series(scores, dtype=pl.Float64))
