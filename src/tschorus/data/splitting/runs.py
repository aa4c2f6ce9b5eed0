"""Detects serial dependence between consecutive cases, and partitions such cases into contiguous runs.

The test needs no model. Each recording gets a few summary statistics per channel, the part that its label explains is
removed, and the lag-1 autocorrelation of the residuals is measured in file order. Data that is shuffled, or only
sorted by label, has none.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.stats import rankdata
from scipy.stats.contingency import crosstab

from tschorus.data.groups import Provenance, count_groups_per_class, group_rows_by_key
from tschorus.data.layouts import as_case_list
from tschorus.data.windows import Windows

_MAX_CHANNELS = 32
_MAX_CASES_PER_RECORDING = 4
_BATCH_VALUES = 1 << 20
_BAND_COUNT = 6
_SEGMENT_COUNT = 6
_MAX_TARGET_BINS = 20
_MIN_BIN_SIZE = 15
_MIN_Z_SCORE = 4
_MIN_AUTOCORRELATION = 0.3
# Data sorted by class has no label runs to hold out, so it needs stronger evidence to be cut into blocks.
_MIN_AUTOCORRELATION_IF_SORTED = 0.45
_MAX_DEPENDENT_STATISTICS = 8
# A run with a larger fraction of its class leaves too little to train on when it is held out.
_MAX_RUN_FRACTION = 0.8
_MAX_JUMP_WIDTH = 8
_MAX_SEGMENTATION_DEPTH = 12
# Blocks per class that a model holds out, one at a time, to calibrate itself.
_CALIBRATION_BLOCKS = 20


def _summarize_batch(batch: np.ndarray) -> np.ndarray:
    """Return level, spread, spectrum and shape statistics of `(cases, channels, time)` as `(cases, statistics)`."""
    is_observed = np.isfinite(batch)
    batch = np.where(is_observed, batch, 0)
    mean = batch.sum(axis=2, keepdims=True) / np.maximum(is_observed.sum(axis=2, keepdims=True), 1)
    centred = np.where(is_observed, batch - mean, 0)
    std = centred.std(axis=2, keepdims=True)
    standardised = centred / np.where(std > 0, std, 1)
    power = np.abs(np.fft.rfft(standardised)) ** 2 / batch.shape[2] ** 2
    band_starts = np.geomspace(1, power.shape[2], _BAND_COUNT + 1)[:-1].astype(int).clip(max=power.shape[2] - 1)
    segment_starts = np.arange(_SEGMENT_COUNT) * batch.shape[2] // _SEGMENT_COUNT
    statistics = [
        mean,
        std,
        standardised.min(axis=2, keepdims=True),
        standardised.max(axis=2, keepdims=True),
        np.add.reduceat(power, band_starts, axis=2),
        np.add.reduceat(standardised, segment_starts, axis=2) / batch.shape[2],
    ]
    return np.concatenate(statistics, axis=2).reshape(len(batch), -1)


def _summarize_recordings(X: Any, recording_rows: list[np.ndarray]) -> np.ndarray:
    """Return `(recordings, statistics)`: the mean over a few cases of each recording in `recording_rows`."""
    sampled = [rows[:: -(-len(rows) // _MAX_CASES_PER_RECORDING)] for rows in recording_rows]
    all_cases = X if isinstance(X, Windows) else as_case_list(X)
    cases = [all_cases[row] for row in np.concatenate(sampled)]
    channel_step = -(-len(cases[0]) // _MAX_CHANNELS)
    cases = [case[::channel_step] for case in cases]
    batches = [
        batch
        for rows in group_rows_by_key(np.array([case.size for case in cases]))
        for batch in np.array_split(rows, min(len(rows), len(rows) * cases[rows[0]].size // _BATCH_VALUES + 1))
    ]
    counts = np.array([len(rows) for rows in sampled])
    with np.errstate(all="ignore"):  # values near the limits of float64 may overflow
        parts = [_summarize_batch(np.array([cases[row] for row in batch], dtype=np.float64)) for batch in batches]
        statistics = np.concatenate(parts)[np.argsort(np.concatenate(batches))]
        return np.nan_to_num(np.add.reduceat(statistics, counts.cumsum() - counts) / counts[:, None])


def _rank_columns(values: np.ndarray) -> np.ndarray:
    """Return the ranks in each column, centred and scaled to the range -0.5 to 0.5."""
    return (rankdata(values, axis=0) - 0.5) / len(values) - 0.5


def _compute_residuals(statistics: np.ndarray, codes: np.ndarray, targets: np.ndarray | None) -> np.ndarray:
    """Return the ranks of `statistics` within each class, or less a piecewise linear fit to regression `targets`."""
    if targets is not None:
        bin_count = np.clip(len(targets) // _MIN_BIN_SIZE, 1, _MAX_TARGET_BINS)
        codes = ((_rank_columns(targets[:, 0]) + 0.5) * bin_count).astype(int)
    residuals = np.empty(statistics.shape)
    for rows in group_rows_by_key(codes):
        ranks = _rank_columns(statistics[rows])
        if targets is not None:
            predictors = _rank_columns(targets[rows])
            ranks -= predictors @ np.linalg.lstsq(predictors, ranks)[0]
        residuals[rows] = ranks
    return residuals


def _compute_autocorrelations(residuals: np.ndarray) -> np.ndarray:
    """Return the lag-1 autocorrelation of each column, or 0 where it is not significantly positive."""
    products = residuals[1:] * residuals[:-1]
    covariances = products.sum(axis=0)
    variances = (residuals**2).sum(axis=0)
    is_significant = (covariances > _MIN_Z_SCORE * np.linalg.norm(products, axis=0)) & (variances > 1e-9)
    return np.divide(covariances, variances, out=np.zeros(len(variances)), where=is_significant)


def _find_change_points(residuals: np.ndarray) -> np.ndarray:
    """Return the indices at which the mean of `residuals` shifts, by binary segmentation."""
    noise_variances = np.maximum((np.diff(residuals, axis=0) ** 2).mean(axis=0) / 2, 1e-9)
    min_gain = 4 + 2 * np.log(len(residuals))
    change_points = []
    pending = [(0, len(residuals), 0)]
    while pending:
        start, end, depth = pending.pop()
        if end - start < 2 or depth == _MAX_SEGMENTATION_DEPTH:
            continue
        segment = residuals[start:end]
        left_sizes = np.arange(1, len(segment))
        sums = (segment - segment.mean(axis=0)).cumsum(axis=0)[:-1]
        gains = (sums**2 / noise_variances).mean(axis=1) * len(segment) / (left_sizes * left_sizes[::-1])
        if gains.max() > min_gain:
            change_points.append(index := start + 1 + int(gains.argmax()))
            pending += [(start, index, depth + 1), (index, end, depth + 1)]
    return np.array(sorted(change_points), dtype=int)


def _find_boundaries(label_runs: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Return the indices at which one class may be cut: between label runs, else at change points, else anywhere."""

    def is_balanced(boundaries: np.ndarray) -> bool:
        return np.diff([0, *boundaries, len(residuals)]).max() <= _MAX_RUN_FRACTION * len(residuals)

    if is_balanced(boundaries := np.flatnonzero(np.diff(label_runs)) + 1):
        return boundaries
    if len(residuals) > 1 and is_balanced(boundaries := _find_change_points(residuals)):
        return boundaries
    return np.arange(1, len(residuals))


def _choose_cuts(boundaries: np.ndarray, residuals: np.ndarray, block_count: int) -> np.ndarray:
    """Return the `boundaries` that give up to `block_count` blocks of similar size, preferring large jumps."""
    if len(boundaries) < block_count:
        return boundaries
    block_size = len(residuals) / block_count
    # A jump is large where both the adjacent rows and the `width` rows on each side of a boundary differ.
    width = int(np.clip(block_size / 4, 1, _MAX_JUMP_WIDTH))
    sums = np.pad(residuals, ((width + 1, width), (0, 0))).cumsum(axis=0)
    jumps = np.linalg.norm(sums[boundaries + 2 * width] - 2 * sums[boundaries + width] + sums[boundaries], axis=1)
    jumps *= np.linalg.norm(residuals[boundaries] - residuals[boundaries - 1], axis=1)
    cuts = []
    for even_cut in block_size * np.arange(1, block_count):
        distances = np.abs(boundaries - even_cut)
        is_near = distances <= max(block_size / 3, distances.min())
        cuts.append(boundaries[is_near][jumps[is_near].argmax()])
    return np.unique(cuts)


@dataclass(frozen=True)
class Runs:
    """The serial dependence of recordings. All arrays but `recording_indices` have one row per recording."""

    recording_indices: np.ndarray  # recordings are numbered in file order
    codes: np.ndarray
    label_runs: np.ndarray  # consecutive recordings with an equal label or target have the same number
    residuals: np.ndarray  # of the most autocorrelated statistics
    is_dependent: bool

    @classmethod
    def from_cases(cls, X: Any, codes: np.ndarray, provenance: Provenance, targets: np.ndarray | None = None) -> Self:
        """Measure the dependence. For regression, `codes` are all 0 and `targets` has the values."""
        recording_rows = sorted(group_rows_by_key(provenance.recording_indices), key=lambda rows: rows[0])
        recording_indices = np.empty(len(codes), dtype=int)
        recording_indices[np.concatenate(recording_rows)] = np.repeat(
            np.arange(len(recording_rows)), list(map(len, recording_rows))
        )
        recording_codes = codes[[rows[0] for rows in recording_rows]]
        if (recording_codes[recording_indices] != codes).any():  # a recording with several classes belongs to none
            recording_codes = np.zeros_like(recording_codes)
        labels = recording_codes[:, None]
        if targets is not None:
            columns = np.asarray(targets, dtype=np.float64).reshape(len(codes), -1)
            labels = targets = columns[[rows[len(rows) // 2] for rows in recording_rows]]
        label_runs = np.append(0, np.diff(labels, axis=0).any(axis=1).cumsum())

        residuals = _compute_residuals(_summarize_recordings(X, recording_rows), recording_codes, targets)
        autocorrelations = _compute_autocorrelations(residuals)
        if targets is not None:  # what neighbours in target order also share is explained by the target
            target_order = np.lexsort([np.random.default_rng(0).random(len(targets)), targets[:, 0]])
            autocorrelations -= _compute_autocorrelations(residuals[target_order])
        # An archive's two halves, one after the other, have two label runs per class.
        is_sorted = targets is None and label_runs[-1] < 2 * len(np.unique(recording_codes))
        strongest = np.argsort(-autocorrelations)[:_MAX_DEPENDENT_STATISTICS]
        maximum = autocorrelations.max()
        return cls(
            recording_indices,
            recording_codes,
            label_runs,
            residuals[:, strongest[autocorrelations[strongest] >= min(maximum, maximum / 2)]],
            bool(maximum >= (_MIN_AUTOCORRELATION_IF_SORTED if is_sorted else _MIN_AUTOCORRELATION)),
        )

    def assign_blocks(self, block_count: int) -> np.ndarray:
        """Return each case's block, when each class is cut between runs into up to `block_count` contiguous blocks.

        Classes that alternate throughout the file are cut at the same indices, since a run then holds several.
        """
        if np.median(count_groups_per_class(self.label_runs, self.codes)) > block_count:
            blocks = self._cut_sequences(np.zeros_like(self.codes), block_count)
            counts = crosstab(self.codes, blocks).count
            if (counts.max(axis=1) <= _MAX_RUN_FRACTION * counts.sum(axis=1))[self.codes].mean() >= 0.95:
                return blocks[self.recording_indices]
        return self._cut_sequences(self.codes, block_count)[self.recording_indices]

    def _cut_sequences(self, keys: np.ndarray, block_count: int) -> np.ndarray:
        """Return each recording's block within the sequence of recordings that have its key."""
        blocks = np.empty(len(keys), dtype=int)
        for rows in group_rows_by_key(keys):
            residuals = self.residuals[rows]
            cuts = _choose_cuts(_find_boundaries(self.label_runs[rows], residuals), residuals, block_count)
            blocks[rows] = np.searchsorted(cuts, np.arange(len(rows)), side="right")
        return blocks

    def assign_calibration_groups(self) -> np.ndarray:
        """Return a group index for each case, as a substitute for missing groups."""
        groups = self.codes[self.recording_indices] * _CALIBRATION_BLOCKS + self.assign_blocks(_CALIBRATION_BLOCKS)
        return np.unique(groups, return_inverse=True)[1]
