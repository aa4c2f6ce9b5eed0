"""The data that the page draws for a visible range. Its size depends on the plot's width, and not on the range."""

from datetime import datetime
from typing import Any

import numpy as np

from tschorus.data.cases import interpolate_missing_in_place
from tschorus.labelling.app.runs import Runs
from tschorus.labelling.app.source import Track

_MAX_SPECTROGRAM_FRAMES = 300
_MAX_SPECTROGRAM_LENGTH = 256
_MIN_SPECTROGRAM_LENGTH = 16
_DYNAMIC_RANGE_DB = 70


def _to_json_list(values: np.ndarray) -> list[Any]:
    return np.where(np.isfinite(values), values.astype(object), None).tolist()


def describe_track(track: Track) -> dict[str, Any]:
    """Return a recording's name, x range and clock. `origin` is the clock's reading at x = 0, in seconds."""
    recording = track.recording
    clock, times = recording.clock, recording.times
    kind, origin, zone = "seconds" if track.has_seconds else "steps", 0.0, ""
    if clock and clock.seconds_per_unit and times is not None:
        kind = {"unix": "date", "number": "seconds"}.get(clock.kind, clock.kind)
        origin, zone = float(times[0] * clock.seconds_per_unit), "UTC" if clock.is_utc else ""
        if isinstance(first := clock.to_display_times(times[:1])[0], datetime) and (offset := first.utcoffset()):
            origin, zone = origin + offset.total_seconds(), f"UTC{first:%:z}"
    return {
        "name": str(recording.id),
        "group": None if recording.group is None else str(recording.group),
        "duration": float(track.x[-1]),
        "step": float(track.x[-1] - track.x[-2]),
        "clock": kind,
        "origin": origin,
        "zone": zone,
    }


def compute_traces(track: Track, start: float, end: float, width: int) -> dict[str, Any]:
    """Return the samples in view, or if there are more than two per pixel, each pixel's minimum and maximum.

    The lines have a null at each pause.
    """
    values = track.recording.values
    first, last = (position - track.offset for position in track.find_positions(start, end))
    first, last = max(first - 1, 0), min(last + 1, len(track.recording))
    pauses = np.array([row for row in track.recording.segment_starts if first < row < last], dtype=int)
    rows = np.arange(first, last) if last - first <= 2 * width else None
    if rows is not None:
        lines = values[:, first:last]
    else:
        edges = np.searchsorted(track.x, np.linspace(start, end, width, endpoint=False)).clip(first, last - 1)
        pauses = pauses if len(pauses) <= width else np.intersect1d(pauses, edges)
        edges = np.union1d(edges, [first, *pauses])
        extremes = [function.reduceat(values[:, first:last], edges - first, axis=1) for function in (np.fmin, np.fmax)]
        rows, lines = np.repeat(edges, 2), np.stack(extremes, axis=-1).reshape(len(values), -1)
    breaks = np.searchsorted(rows, pauses)
    return {
        "x": np.insert(track.x[rows], breaks, track.x[pauses]).tolist(),
        "channels": _to_json_list(np.insert(lines.astype(float), breaks, np.nan, axis=1)),
    }


def compute_spectrogram(track: Track, channel: int, start: float, end: float) -> dict[str, Any] | None:
    """Return the power in dB of evenly spaced frames in view, or None if the recording is too short."""
    recording = track.recording
    rate = recording.rate or 1
    first, last = track.find_positions(start, end)
    length = int(np.clip((last - first) // 16, _MIN_SPECTROGRAM_LENGTH, _MAX_SPECTROGRAM_LENGTH))
    if len(recording) < length:
        return None
    x = start + (end - start) * (np.arange(_MAX_SPECTROGRAM_FRAMES) + 0.5) / _MAX_SPECTROGRAM_FRAMES
    centres = np.searchsorted(track.x, x).clip(max=len(recording) - 1)
    starts = (centres - length // 2).clip(0, len(recording) - length)
    frames = recording.values[channel, starts[:, None] + np.arange(length)].astype(float)
    is_empty = np.isnan(frames).all(axis=1) | (np.abs(track.x[centres] - x) > length / 2 / rate)
    interpolate_missing_in_place(frames)
    spectra = np.fft.rfft((frames - frames.mean(axis=1, keepdims=True)) * np.hanning(length))
    power = 20 * np.log10(np.abs(spectra) + 1e-30)
    power = (power - power.max()).clip(-_DYNAMIC_RANGE_DB).round()
    power[is_empty] = np.nan
    return {"x": x.tolist(), "frequencies": np.fft.rfftfreq(length, 1 / rate).tolist(), "power": _to_json_list(power.T)}


def list_visible_intervals(runs: Runs, track: Track, start: float, end: float, width: int) -> list[list[float]]:
    """Return `[start, end, value]` for the runs in view, split at pauses, and at most about one per pixel."""
    pauses = track.offset + np.array(track.recording.segment_starts)
    starts, ends, values = runs.restrict(track.offset, track.end).list_intervals(pauses)
    start_x, end_x = track.x[starts - track.offset], track.get_end_x(ends - track.offset)
    rows = np.flatnonzero((end_x > start) & (start_x < end))
    if len(rows) > width:
        rows = rows[np.diff(((start_x[rows] - start) * width / (end - start)).astype(int), append=width + 1) != 0]
    return [list(row) for row in zip(start_x[rows].tolist(), end_x[rows].tolist(), values[rows].tolist(), strict=True)]
