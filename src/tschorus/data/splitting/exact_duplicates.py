"""Detection of exactly repeated sample sequences that chance does not explain.

Each series is tokenized: a token is a hash of all channels at a step where the slope changes, so constant and linear
segments have no tokens. N-grams of 2, 4, 8, ... tokens are hashed from their two halves and counted. An n-gram can
repeat only if both halves do, so little work remains after the first count unless there are duplicates.

Coarsely quantized or regular signals repeat n-grams by chance, but then each part of the n-gram is far more frequent
than the whole. An n-gram is a duplicate if its eight parts rarely occur elsewhere and it is not periodic.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import polars as pl

_PART_COUNT = 8
_MAX_NGRAM_SIZE = 512
# Series shorter than this may share an n-gram of 8 tokens. Longer ones must share 16.
_SHORT_SERIES_LENGTH = 32
# Series shorter than this have too few tokens for n-grams, and are compared whole.
_MIN_TOKENIZED_LENGTH = 16
_MIN_DISTINCT_VALUES = 5
# The parts of a duplicate may be more frequent than the whole, since other duplicates may end inside it.
_MAX_PART_RATIO = 2
# An n-gram that occurs this often in one series is periodic.
_MIN_CYCLE_COUNT = 3
# A smaller relative change of slope is rounding error in a linear segment.
_MIN_SLOPE_CHANGE = 0.01
_MAX_DECIMALS = 6
_SIGNIFICANT_DIGITS = 4
_SAMPLED_VALUES = 200
_CHUNK_VALUES = 1 << 21

type Precision = int | Literal["exact", "significant"]  # an int is a number of decimals


@dataclass(frozen=True)
class DuplicateSpans:
    """Spans of the concatenated series. Spans with equal `content_hashes` contain the same samples."""

    starts: np.ndarray
    ends: np.ndarray
    content_hashes: np.ndarray

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        return cls(
            starts=np.concatenate([part.starts for part in parts]),
            ends=np.concatenate([part.ends for part in parts]),
            content_hashes=np.concatenate([part.content_hashes for part in parts]),
        )


def _hash_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return a hash of each ordered pair of hashes."""
    return pl.DataFrame({"first": first, "second": second}).hash_rows().to_numpy()


def _count_occurrences(hashes: np.ndarray) -> np.ndarray:
    """Return the frequency of each element of `hashes`."""
    return pl.DataFrame({"hash": hashes}).select(pl.len().over("hash")).to_series().to_numpy()


def _propagate_flags(hashes: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """Return whether `flags` is set at any occurrence of each hash."""
    table = pl.DataFrame({"hash": hashes, "flag": flags})
    return table.select(pl.col("flag").any().over("hash")).to_series().to_numpy()


def _round_values(values: np.ndarray, precision: Precision) -> np.ndarray:
    values = values.astype(np.float64)
    if isinstance(precision, int):
        values = values.round(precision)
    elif precision == "significant":
        scale = 10.0 ** (_SIGNIFICANT_DIGITS - np.ceil(np.log10(np.abs(values), where=values != 0, out=0 * values)))
        values = (values * scale).round() / scale
    return values + 0.0  # adding turns -0 into 0


def _infer_precision(series: np.ndarray) -> Precision:
    """Return the number of decimals in `series`, or "exact" if it has many, or too few distinct values to infer it."""
    sample = series[:, :: max(1, series.size // _SAMPLED_VALUES)].ravel().astype(np.float64)
    if len(np.unique(sample)) < _MIN_DISTINCT_VALUES:
        return "exact"
    scaled = np.outer(10.0 ** np.arange(_MAX_DECIMALS + 1), sample)
    tolerance = np.minimum(2 * np.finfo(np.float32).eps * np.abs(scaled), 0.01)
    is_lossless = ~(np.abs(scaled - scaled.round()) > tolerance).any(axis=1)
    return int(is_lossless.argmax()) if is_lossless.any() else "exact"


def _iter_chunks(series: list[np.ndarray]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the start and values of each chunk of the concatenated `series`. Chunks overlap by two steps."""
    max_steps = max(1, _CHUNK_VALUES // len(series[0]))
    position = 0
    pending = []
    pending_steps = 0
    for values in series:
        for start in range(0, values.shape[1], max_steps):
            pending.append(values[:, start : start + max_steps])
            pending_steps += pending[-1].shape[1]
            if pending_steps > max_steps + 2:
                chunk = np.hstack(pending)
                yield position, chunk
                position += pending_steps - 2
                pending = [chunk[:, -2:]]
                pending_steps = 2
    yield position, np.hstack(pending)


def _tokenize_series(series: list[np.ndarray], precision: Precision) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps at which any channel changes its slope, and a hash of all channels at each."""
    multipliers = np.random.default_rng(0).integers(2**63, size=len(series[0]), dtype=np.uint64) * 2 + 1
    steps = []
    hashes = []
    for position, values in _iter_chunks(series):
        values = np.nan_to_num(_round_values(values, precision))
        slopes = np.diff(values)
        tolerance = _MIN_SLOPE_CHANGE * np.abs(slopes[:, 1:]) + 4 * np.spacing(np.abs(values[:, 1:-1]))
        bend_steps = np.flatnonzero((np.abs(np.diff(slopes)) > tolerance).any(axis=0)) + 1
        steps.append(position + bend_steps)
        bits = values[:, bend_steps].view(np.uint64)
        # Round numbers differ only in their high bits, which multiplying would discard.
        hashes.append(multipliers @ (bits ^ (bits >> 32)))
    return np.concatenate(steps), np.concatenate(hashes)


def _find_duplicate_ngrams(
    series: list[np.ndarray], precision: Precision, has_precision: np.ndarray
) -> Iterator[DuplicateSpans]:
    """Yield the duplicate n-grams at `precision` that occur in at least one series with `has_precision` set."""
    lengths = np.array([values.shape[1] for values in series])
    steps, hashes = _tokenize_series(series, precision)
    series_indices = np.searchsorted(lengths.cumsum(), steps, side="right")
    min_size = _PART_COUNT if np.median(lengths) < _SHORT_SERIES_LENGTH else 2 * _PART_COUNT

    # A token includes the time since the previous one, which is all that distinguishes binary signals.
    hashes = _hash_pairs(hashes, np.diff(steps, prepend=0))
    ngram_starts = np.arange(len(steps))  # the first token of each n-gram that may still repeat
    counts_by_size = {}
    size = 1
    while len(ngram_starts) and size <= _MAX_NGRAM_SIZE:
        counts = _count_occurrences(hashes)
        counts_by_size[size] = np.zeros(len(steps), dtype=np.uint32)
        counts_by_size[size][ngram_starts] = counts
        ngram_starts = ngram_starts[counts > 1]
        hashes = hashes[counts > 1]
        part_size = size // _PART_COUNT
        if size >= min_size:
            is_duplicate = _has_rare_parts(ngram_starts, counts[counts > 1], counts_by_size.pop(part_size), part_size)
            is_duplicate &= ~_is_cycle(hashes, series_indices[ngram_starts])
            is_duplicate &= _propagate_flags(hashes, has_precision[series_indices[ngram_starts]])
            last_steps = steps[ngram_starts[is_duplicate] + size - 1]
            yield DuplicateSpans(steps[ngram_starts[is_duplicate]], last_steps + 1, hashes[is_duplicate])
            # Longer n-grams around a duplicate would only locate it less precisely.
            ngram_starts = ngram_starts[~is_duplicate]
            hashes = hashes[~is_duplicate]
        ngram_starts, hashes = _double_ngrams(ngram_starts, hashes, size, series_indices)
        size *= 2


def _double_ngrams(
    ngram_starts: np.ndarray, hashes: np.ndarray, size: int, series_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the starts and hashes of the n-grams made of two adjacent n-grams of `size` tokens in one series."""
    next_indices = np.minimum(np.searchsorted(ngram_starts, ngram_starts + size), len(ngram_starts) - 1)
    is_complete = (ngram_starts[next_indices] == ngram_starts + size) & (
        series_indices[ngram_starts[next_indices]] == series_indices[ngram_starts]
    )
    return ngram_starts[is_complete], _hash_pairs(hashes[is_complete], hashes[next_indices[is_complete]])


def _has_rare_parts(
    ngram_starts: np.ndarray, counts: np.ndarray, part_counts: np.ndarray, part_size: int
) -> np.ndarray:
    is_rare = np.ones(len(ngram_starts), dtype=bool)
    for index in range(_PART_COUNT):
        is_rare &= part_counts[ngram_starts + index * part_size] <= _MAX_PART_RATIO * counts
    return is_rare


def _is_cycle(hashes: np.ndarray, series_indices: np.ndarray) -> np.ndarray:
    counts_in_series = _count_occurrences(_hash_pairs(hashes, series_indices))
    return _propagate_flags(hashes, counts_in_series >= _MIN_CYCLE_COUNT)


def _find_duplicate_short_series(series: list[np.ndarray]) -> DuplicateSpans:
    lengths = np.array([values.shape[1] for values in series])
    rows = []
    hashes = []
    for row in np.flatnonzero(lengths < _MIN_TOKENIZED_LENGTH):
        values = _round_values(series[row], "exact")
        if len(np.unique(np.diff(values))) >= max(_MIN_DISTINCT_VALUES, values.size / 2):
            rows.append(row)
            hashes.append(hash(values.tobytes()))
    contents = np.array(hashes, dtype=np.int64).view(np.uint64)
    is_repeated = _count_occurrences(contents) > 1
    repeated = np.array(rows, dtype=int)[is_repeated]
    ends = lengths.cumsum()[repeated]
    return DuplicateSpans(ends - lengths[repeated], ends, contents[is_repeated])


def find_exact_duplicates(series: list[np.ndarray]) -> DuplicateSpans:
    """Return the duplicated spans among `(channels, time)` series, in time linear in their total length."""
    with np.errstate(all="ignore"):  # values near the limits of float64 may overflow
        spans = [_find_duplicate_short_series(series)]
        # A duplicate may have been saved with fewer decimals, so compare at each precision that occurs.
        precisions = [_infer_precision(values) for values in series]
        for precision in set(precisions):
            has_precision = np.array([series_precision == precision for series_precision in precisions])
            spans += _find_duplicate_ngrams(series, precision, has_precision)
            if precision == "exact":  # or as float32, or with fewer significant digits
                spans += _find_duplicate_ngrams(series, "significant", has_precision)
    return DuplicateSpans.concatenate(spans)
