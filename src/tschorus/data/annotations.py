"""Converts labelled intervals, which may overlap, to one label code per sample."""

from dataclasses import dataclass

import numpy as np

from tschorus.data.columns import MISSING
from tschorus.errors import InputError

# A partial overlap of one sample, or up to this fraction of the shorter interval, counts as a rounded boundary.
_MAX_OVERLAP_FRACTION = 0.05


class OverlapError(InputError):
    """Two intervals with different labels conflict. `indices` are their positions in the input arrays."""

    def __init__(self, message: str, indices: tuple[int, int] = (0, 0)) -> None:
        super().__init__(message)
        self.indices = indices


@dataclass
class _LabelRun:
    """The union of overlapping or adjacent intervals with one code."""

    start: int
    end: int
    code: int
    first_index: int
    last_index: int
    max_length: int  # of a single interval


def _build_overlap_error(first_index: int, second_index: int) -> OverlapError:
    message = f"Intervals {first_index} and {second_index} overlap and have different labels."
    return OverlapError(message, (first_index, second_index))


def _merge_intervals(starts: list[int], ends: list[int], codes: list[int]) -> list[_LabelRun]:
    index_by_span: dict[tuple[int, int], int] = {}
    runs: list[_LabelRun] = []
    for code, start, end, index in sorted(zip(codes, starts, ends, range(len(codes)), strict=True)):
        if start >= end:
            continue
        if codes[other_index := index_by_span.setdefault((start, end), index)] != code:
            raise _build_overlap_error(*sorted((other_index, index)))
        if runs and (run := runs[-1]).code == code and start <= run.end:
            run.max_length = max(run.max_length, end - start)
            if end > run.end:
                run.end, run.last_index = end, index
        else:
            runs.append(_LabelRun(start, end, code, index, index, end - start))
    return runs


def resolve_intervals(starts: np.ndarray, ends: np.ndarray, codes: np.ndarray, sample_count: int) -> np.ndarray:
    """Return the code of each sample, or `MISSING`, from half-open intervals of sample indices.

    Intervals with equal codes merge, and an interval nested in another overrides it. At a rounded boundary the later
    interval wins. Any other overlap of different codes raises `OverlapError`. The order of the input has no effect.
    """
    runs = _merge_intervals(starts.clip(0, sample_count).tolist(), ends.clip(0, sample_count).tolist(), codes.tolist())
    sample_codes = np.full(sample_count, MISSING, dtype=np.int32)
    enclosing_runs: list[_LabelRun] = []
    for run in sorted(runs, key=lambda run: (run.start, -run.end, -run.max_length)):
        while enclosing_runs and enclosing_runs[-1].end < run.end:
            previous = enclosing_runs.pop()
            tolerance = max(1, _MAX_OVERLAP_FRACTION * min(previous.max_length, run.max_length))
            if previous.end - run.start > tolerance:
                raise _build_overlap_error(previous.last_index, run.first_index)
        sample_codes[run.start : run.end] = run.code
        enclosing_runs.append(run)
    return sample_codes
