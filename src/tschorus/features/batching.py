"""Applies a function of equal-length series to any set of cases, in batches of bounded size.

`map_series` and `map_cases` also accept cases whose source is a `Symbol`, and then call the function once on the
whole source. ONNX export therefore traces the same code that predicts.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

import numpy as np

from tschorus._utils.arrays import Array
from tschorus.data.cases import Cases, interpolate_missing, interpolate_missing_in_place
from tschorus.data.groups import split_at_changes
from tschorus.features.channels import compute_channel_states
from tschorus.networks.engine.runtime import parallel_map, resolve_device
from tschorus.networks.engine.tracer import Symbol
from tschorus.progress import track_progress

_CHUNK_SERIES = 512
_CHUNK_VALUES = 1 << 18
_GPU_BATCH_FACTOR = 128


def get_batch_steps(device: str, cpu_steps: int) -> int:
    """Return the steps per batch: `cpu_steps` keeps activations in the CPU cache, and a GPU needs more."""
    return cpu_steps if resolve_device(device) == "cpu" else _GPU_BATCH_FACTOR * cpu_steps


def split_into_chunks(cases: Cases, size_factor: int = 1) -> list[np.ndarray]:
    """Split case indices, sorted by length, into chunks with a bounded number of values and features.

    `size_factor` multiplies the default chunk size.
    """
    order = np.argsort(cases.lengths, kind="stable")
    costs = cases.n_channels * np.maximum(cases.lengths[order], _CHUNK_VALUES // _CHUNK_SERIES)
    chunk_indices = (costs.cumsum() - 1) // (size_factor * _CHUNK_VALUES)
    return split_at_changes(order, chunk_indices)


def gather_rows(chunks: Iterable[tuple[np.ndarray, dict[str, np.ndarray]]], n_cases: int) -> dict[str, np.ndarray]:
    """Assemble named arrays with one row per case, from `(case indices, named arrays)` chunks."""
    results: dict[str, np.ndarray] = {}
    for indices, arrays in chunks:
        for name, rows in arrays.items():
            if name not in results:
                results[name] = np.empty((n_cases, *rows.shape[1:]), dtype=rows.dtype)
            results[name][indices] = rows
    return results


def split_by_length(cases: Cases, indices: np.ndarray) -> list[np.ndarray]:
    """Split case `indices` wherever the length changes."""
    return split_at_changes(indices, cases.lengths[indices])


def _get_series_indices(cases: Cases, indices: np.ndarray, channels: np.ndarray | None = None) -> np.ndarray:
    """Return the indices in `Cases.rows` of `channels` (by default all) of the cases at `indices`."""
    channels = np.arange(cases.n_channels) if channels is None else channels
    return (indices[:, None] * cases.n_channels + channels).ravel()


def load_cases(cases: Cases, indices: np.ndarray, channels: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return equal-length cases as float64 `(cases, channels, time)` with gaps interpolated, and channel states."""
    series = cases.read_series(_get_series_indices(cases, indices, channels))
    states = compute_channel_states(series)
    interpolate_missing_in_place(series)
    return series.reshape(len(indices), -1, series.shape[1]), states.reshape(len(indices), -1)


def _round_up_length(length: int) -> int:
    """Round `length` up by at most one eighth."""
    multiple = 1 << max(length.bit_length() - 4, 0)
    return -(-length // multiple) * multiple


def _iterate_length_buckets(cases: Cases, max_steps: int, min_steps: int = 1) -> Iterator[tuple[np.ndarray, int]]:
    """Yield the indices of cases of similar length, and the number of such series that fit in `max_steps`.

    A series counts as at least `min_steps` steps.
    """
    order = np.argsort(cases.lengths, kind="stable")
    for length, bucket in groupby(order, key=lambda case: _round_up_length(int(cases.lengths[case]))):
        yield np.fromiter(bucket, dtype=int), max(1, max_steps // max(length, min_steps))


def iterate_series_batches(cases: Cases, max_steps: int, min_steps: int = 1) -> Iterator[np.ndarray]:
    """Yield series indices in batches of about `max_steps` steps. A longer series forms its own batch."""
    for indices, batch_size in _iterate_length_buckets(cases, max_steps, min_steps):
        rows = _get_series_indices(cases, indices)
        for start in range(0, len(rows), batch_size):
            yield rows[start : start + batch_size]


def iterate_case_batches(cases: Cases, max_steps: int) -> Iterator[np.ndarray]:
    """Yield case indices in batches of about `max_steps` steps."""
    for indices, batch_size in _iterate_length_buckets(cases, max_steps):
        yield from np.split(indices, range(batch_size, len(indices), batch_size))


def load_series_by_length(cases: Cases, rows: np.ndarray) -> list[np.ndarray]:
    """Return one float64 `(series, time)` array per length, with gaps interpolated."""
    arrays = [cases.read_series(batch) for batch in split_at_changes(rows, cases.lengths[rows // cases.n_channels])]
    for batch in arrays:
        interpolate_missing_in_place(batch)
    return arrays


def map_series(
    function: Callable[[Sequence[Array]], Array], cases: Cases, device: str, max_steps: int, min_steps: int = 1
) -> Array:
    """Return `(cases, channels, columns)`. `function` maps a `load_series_by_length` list to `(series, columns)`."""
    if isinstance(cases.source, Symbol):
        traced = function([interpolate_missing(cases.source).reshape(-1, cases.source.shape[2])])
        return traced.reshape(-1, cases.n_channels, traced.shape[1])

    def apply(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return rows, function(load_series_by_length(cases, rows))

    results = None
    batches = iterate_series_batches(cases, get_batch_steps(device, max_steps), min_steps)
    with track_progress("Encoding", int(cases.lengths.sum()) * cases.n_channels) as advance:
        for rows, result in parallel_map(apply, batches, device):
            if results is None:
                results = np.empty((len(cases), cases.n_channels, result.shape[1]), dtype=result.dtype)
            results[np.divmod(rows, cases.n_channels)] = result
            advance(int(cases.lengths[rows // cases.n_channels].sum()))
    return results


def map_cases(function: Callable[[Array, Array], dict[str, Array]], cases: Cases) -> dict[str, Array]:
    """Return named arrays with one row per case. `function` takes the result of `load_cases`."""
    if isinstance(cases.source, Symbol):
        return function(interpolate_missing(cases.source), compute_channel_states(cases.source))
    batches = (indices for chunk in split_into_chunks(cases) for indices in split_by_length(cases, chunk))
    return gather_rows(((indices, function(*load_cases(cases, indices))) for indices in batches), len(cases))
