"""Detection of cases that contain the same samples, regardless of their ids and of the offset of the samples."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from tschorus.data.layouts import as_case_list
from tschorus.data.splitting.exact_duplicates import DuplicateSpans, find_exact_duplicates
from tschorus.data.splitting.near_duplicates import find_near_duplicates
from tschorus.data.windows import Windows, find_overlaps


@dataclass(frozen=True)
class Duplicates:
    """Cases as spans of one concatenated time axis, and the duplicated `spans` of that axis."""

    starts: np.ndarray
    ends: np.ndarray
    spans: DuplicateSpans

    @property
    def is_duplicated(self) -> np.ndarray:
        """Whether each case contains samples that also occur elsewhere."""
        return find_overlaps(self.starts, self.ends, self.spans.starts, self.spans.ends)

    def find_overlapping_cases(self, rows: np.ndarray) -> np.ndarray:
        """Return whether each case shares samples with any of `rows`, as an overlapping window or a duplicate."""
        spans = self.spans
        overlaps_rows = find_overlaps(spans.starts, spans.ends, self.starts[rows], self.ends[rows])
        is_match = np.isin(spans.content_hashes, spans.content_hashes[overlaps_rows])
        starts = np.concatenate([self.starts[rows], spans.starts[is_match]])
        ends = np.concatenate([self.ends[rows], spans.ends[is_match]])
        return find_overlaps(self.starts, self.ends, starts, ends)

    def find_linked_groups(self, cv_groups: np.ndarray) -> np.ndarray:
        """Return the `(pairs, 2)` pairs of distinct `cv_groups`, such as recordings, that share samples."""
        order = np.argsort(self.starts)
        cases = order[np.searchsorted(self.starts[order], self.spans.starts, side="right") - 1]
        _, first, hash_indices = np.unique(self.spans.content_hashes, return_index=True, return_inverse=True)
        originals = cv_groups[cases[first]][hash_indices]
        duplicates = cv_groups[cases]
        group_count = cv_groups.max() + 1
        pairs = np.unique((originals * group_count + duplicates)[originals != duplicates])
        return np.column_stack(np.divmod(pairs, group_count))

    def merge_groups(self, cv_groups: np.ndarray) -> np.ndarray:
        """Return a new group index per case, in which `cv_groups` that share samples are merged."""
        links = self.find_linked_groups(cv_groups)
        group_count = cv_groups.max() + 1
        graph = coo_array((np.ones(len(links)), tuple(links.T)), shape=(group_count, group_count))
        return connected_components(graph, directed=False)[1].astype(int)[cv_groups]


def _extract_covered_segments(windows: Windows) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the signal segments that `windows` cover, and each window's start in their concatenation."""
    positions = windows.compute_positions()
    order = np.argsort(positions, kind="stable")
    steps = np.diff(positions[order])
    # Where the step is longer than the window, the samples between neighbours count as covered.
    max_step = max(windows.length, np.median(steps) if len(steps) else 0)
    breaks = np.flatnonzero((steps > max_step) | (np.diff(windows.signal_indices[order]) != 0)) + 1
    segments = []
    starts = np.empty(len(windows), dtype=int)
    total_length = 0
    for first, end in pairwise([0, *breaks, len(windows)]):
        rows = order[first:end]
        offsets = windows.offsets[rows]
        segments.append(windows.signals[windows.signal_indices[rows[0]]][:, offsets[0] : offsets[-1] + windows.length])
        starts[rows] = total_length + offsets - offsets[0]
        total_length += segments[-1].shape[1]
    return segments, starts


def find_duplicates(X: Any, codes: np.ndarray | None = None) -> Duplicates:
    """Return where the cases of `X` share samples, exactly or up to gain, offset and noise.

    Flat, straight and periodic segments are not copies. With class codes in `codes`, neither is an approximate
    shape that most series of one class share.
    """
    if isinstance(X, Windows):
        series, starts = _extract_covered_segments(X)
        lengths = np.full(len(starts), X.length)
    else:
        series = as_case_list(X)
        lengths = np.array([case.shape[1] for case in series])
        starts = lengths.cumsum() - lengths
    if codes is not None:  # each series takes the class of its first case
        series_starts = np.cumsum([0, *(values.shape[1] for values in series[:-1])])
        order = np.argsort(starts)
        codes = codes[order[np.searchsorted(starts[order], series_starts)]]
    return Duplicates(
        starts,
        starts + lengths,
        DuplicateSpans.concatenate([find_exact_duplicates(series), find_near_duplicates(series, codes)]),
    )
