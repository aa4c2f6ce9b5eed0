"""Resamples a live signal to the training rate in blocks, with the same filter as for files."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tschorus.data.recordings import Recording
from tschorus.data.resampling import (
    build_uniform_grid,
    compute_rate_ratio,
    needs_resampling,
    resample_recording,
    resample_to_grid,
    round_like,
    spread_duplicate_times,
)
from tschorus.deployment.streaming.base import append_chunk, copy_tail
from tschorus.deployment.streaming.clock import MAX_INITIAL_ROWS, find_edges

logger = logging.getLogger(__name__)

_FILTER_HALF_WIDTH = 10  # of SciPy's resample_poly, in steps of the slower rate
_MAX_INTERPOLATED_STEPS = 32  # a longer run of missing values is interpolated before its end has arrived
_BLOCK_STEPS = 16
_BLOCK_SECONDS = 0.1
_MAX_GRID_SHIFT_STEPS = 16


class RatioResampler:
    """Each block is filtered with a margin on either side. Blocks do not depend on chunks, so results do not."""

    def __init__(self, rate: float | None) -> None:
        self._rate = rate
        self._buffer: Recording | None = None
        self._processed_count = 0  # buffered samples that are only the next block's left margin
        self._has_logged_rate = False

    def process_chunk(self, chunk: Recording) -> Iterator[Recording]:
        if self._rate is None or chunk.rate is None or not needs_resampling(chunk, self._rate):
            yield chunk
            return
        if not self._has_logged_rate:
            logger.info("Resampling from %.4g Hz to the training rate of %.4g Hz.", chunk.rate, self._rate)
            self._has_logged_rate = True
        up, down = compute_rate_ratio(chunk, self._rate)
        margin = math.ceil(_FILTER_HALF_WIDTH * max(1, down / up)) + _MAX_INTERPOLATED_STEPS + 1
        # Input and output samples coincide every `down` steps, so blocks start at multiples of `down`.
        left_margin = down * math.ceil(margin / down)
        block = down * math.ceil(max(_BLOCK_STEPS, _BLOCK_SECONDS * chunk.rate) / down)

        buffer = append_chunk(self._buffer, chunk)
        block_start = 0
        processed_count = self._processed_count
        while processed_count + block + margin <= len(buffer):
            result = resample_recording(
                buffer.select_rows(slice(block_start, processed_count + block + margin)), self._rate
            )
            margin_count = (processed_count - block_start) * up // down
            yield result.select_rows(slice(margin_count, margin_count + block * up // down))
            processed_count += block
            block_start = max(0, processed_count - left_margin)
        self._buffer = copy_tail(buffer, block_start)
        self._processed_count = processed_count - block_start

    def get_unprocessed(self) -> tuple[Recording | None, int]:
        """Return the buffered samples, and how many of them have already been resampled."""
        return self._buffer, self._processed_count

    def flush(self) -> Iterator[Recording]:
        """Yield the last samples before a pause."""
        if self._buffer is not None and self._rate is not None:
            up, down = compute_rate_ratio(self._buffer, self._rate)
            result = resample_recording(self._buffer, self._rate)
            yield result.select_rows(slice(self._processed_count * up // down, len(result)))
        self._buffer = None
        self._processed_count = 0


class GridResampler:
    """Interpolates a segment whose rate changes at `origin + index * step`, from `next_index` on."""

    def __init__(self, rate: float, step: float, origin: float, next_index: int, buffer: Recording | None) -> None:
        self._rate = rate
        self._step = step
        self._origin = origin
        self._next_index = next_index
        self._buffer = buffer
        self._block_size = math.ceil(max(_BLOCK_STEPS, _BLOCK_SECONDS * rate))

    def process_chunk(self, chunk: Recording) -> Iterator[Recording]:
        buffer = self._buffer = append_chunk(self._buffer, chunk)
        times, source_step = self._get_relative_times(buffer)
        edges = np.append(0, find_edges(times, source_step))
        edge_times = times[edges]
        margin = _FILTER_HALF_WIDTH + 2

        def find_first_row() -> int:
            # The interpolant at a time depends on two samples on either side.
            index = int(np.searchsorted(edge_times, (self._next_index - margin) * self._step)) - 2
            return int(edges[max(0, index)])

        while True:
            end_index = self._next_index + self._block_size
            last_edge = np.searchsorted(edge_times, (end_index + margin) * self._step) + 1
            if last_edge >= len(edges):
                break
            yield self._interpolate_block(buffer.select_rows(slice(find_first_row(), edges[last_edge] + 1)), end_index)
        self._buffer = copy_tail(buffer, find_first_row())
        if len(self._buffer) > MAX_INITIAL_ROWS + 2 * len(chunk):  # the clock has stopped
            yield from self.flush()

    def flush(self) -> Iterator[Recording]:
        if self._buffer is not None:
            times, source_step = self._get_relative_times(self._buffer)
            end_index = len(build_uniform_grid(0, spread_duplicate_times(times, source_step)[-1], self._step))
            if end_index > self._next_index:
                yield self._interpolate_block(self._buffer, end_index)
        self._buffer = None

    def _get_relative_times(self, rows: Recording) -> tuple[np.ndarray, float]:
        """Return the times since `origin`, and the shortest step of the source."""
        assert rows.times is not None
        return rows.times - self._origin, self._step * self._rate / (rows.max_rate or self._rate)

    def _interpolate_block(self, rows: Recording, end_index: int) -> Recording:
        assert rows.times is not None
        times, source_step = self._get_relative_times(rows)
        times = spread_duplicate_times(times, source_step)
        margin = _FILTER_HALF_WIDTH + 1
        grid = np.arange(self._next_index - margin, end_index + margin) * self._step
        values = resample_to_grid(rows.values, times, source_step, grid, self._step)[:, margin:-margin]
        grid_times = round_like(rows.times, np.interp(grid[margin:-margin], times, rows.times))
        self._next_index = end_index
        return replace(rows, values=values).with_time_axis(times=grid_times, rate=self._rate, max_rate=None)


class StreamResampler:
    """Resamples by a fixed ratio while the rate is steady, and by the clock once chunks have a `max_rate`."""

    def __init__(self, rate: float | None) -> None:
        self._rate = rate
        self._ratio_resampler = RatioResampler(rate)
        self._grid_resampler: GridResampler | None = None
        # Of the segment since the last pause.
        self._first_time: float | None = None
        self._output_count = 0
        self._last_sample: Recording | None = None

    def process_chunk(self, chunk: Recording) -> Iterator[Recording]:
        self._rate = self._rate or chunk.rate
        if self._first_time is None and chunk.times is not None:
            self._first_time = chunk.times[0]
        if chunk.max_rate is not None:
            self._grid_resampler = self._grid_resampler or self._create_grid_resampler(chunk)
            yield from self._grid_resampler.process_chunk(chunk)
            return
        self._last_sample = copy_tail(chunk, len(chunk) - 1)
        for block in self._ratio_resampler.process_chunk(chunk):
            self._output_count += len(block)
            yield block

    def _create_grid_resampler(self, chunk: Recording) -> GridResampler:
        """Continue the grid of the samples that were already yielded."""
        assert self._rate
        assert self._first_time is not None
        assert chunk.rate
        assert chunk.times is not None
        assert chunk.clock
        assert chunk.clock.seconds_per_unit
        step = 1 / (self._rate * chunk.clock.seconds_per_unit)
        buffer, processed_count = self._ratio_resampler.get_unprocessed()
        self._ratio_resampler = RatioResampler(self._rate)
        next_time = chunk.times[0] if buffer is None or buffer.times is None else buffer.times[processed_count]
        next_index = math.ceil((next_time - self._first_time) / step - 1e-3)
        if abs(next_index - self._output_count) <= _MAX_GRID_SHIFT_STEPS + self._rate / chunk.rate:
            next_index = self._output_count
        return GridResampler(self._rate, step, self._first_time, next_index, buffer or self._last_sample)

    def flush(self) -> Iterator[Recording]:
        """Yield the last samples before a pause."""
        yield from (self._grid_resampler or self._ratio_resampler).flush()
        self._grid_resampler = self._first_time = self._last_sample = None
        self._output_count = 0
