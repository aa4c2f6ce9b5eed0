"""Fitting `AnomalyDetector`: sample the normal data, fit each measure, and calibrate on held-out distances."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy
from numpy.lib.stride_tricks import sliding_window_view

from tschorus.data.cases import Cases, Segments
from tschorus.data.windows import Windows
from tschorus.errors import InputError
from tschorus.features.sliding_windows import OutlineView, PatternView, RoughnessView, View, compute_moving_mean
from tschorus.heads.outliers import (
    NearestNeighbors,
    WindowLocations,
    compute_outlier_fence,
    estimate_threshold,
    fit_channel_residual_matrix,
    fit_interpolation_residual_kernel,
)
from tschorus.models.anomaly.calibration import DriftCalibration
from tschorus.models.anomaly.measures import (
    LevelMeasure,
    LevelRange,
    Measure,
    NoveltyMeasure,
    SignalBatch,
    SignalScale,
    SpikeMeasure,
    compute_window_starts,
    concatenate_by_channel,
    extract_windows,
    find_invalid_windows,
)
from tschorus.models.anomaly.scoring import AdditiveScorer, AnomalyState, ScoreTerm, compute_case_score
from tschorus.networks.pyramid import Pyramid

_MAX_SAMPLE_STEPS = 1 << 18
_MAX_SAMPLE_VALUES = 1 << 22
_MIN_SAMPLE_STEPS = 1 << 12
_SAMPLE_CHUNK_STEPS = 1 << 12
_BATCH_STEPS = 1 << 14
# With at least this many groups or recordings, each is held out whole. Otherwise time is split into _TIME_BLOCK_COUNT
# blocks.
_MIN_CV_GROUPS = 5
_TIME_BLOCK_COUNT = 10

_OUTLINE_STRIDES = {8: 2, 16: 4, 64: 8, 128: 16, 256: 32, 512: 64}  # by length
_OUTLINE_POINTS = 32
_TEXTURE_LENGTHS = (16, 32, 64, 128)  # the longest that fits the data is used
_SHORT_TEXTURE_LENGTH = 32
_MIN_TEXTURE_STRIDE = 8
_LEVEL_LENGTH = 16
_SPIKE_RADIUS = 6
_SPIKE_WINDOWS = 8192
_MAX_REGRESSED_CHANNELS = 256
# The training data must span this many window lengths, or some windows would overlap all others.
_MIN_SPAN_PER_WINDOW = 3.5
# Limits on the number of reference windows of one view. The minimum per channel overrides the total.
_MAX_CHANNEL_REFERENCES = 2048
_MAX_TOTAL_REFERENCES = 8192
_MIN_CHANNEL_REFERENCES = 256
_MAX_PATTERN_REFERENCES = 512
_MAX_REFERENCES_PER_STEP = 48  # of a window's length, because short windows have few distinct shapes
_MIN_WINDOW_STARTS = 8

# A term's scale is a fraction of (tail quantile - median), plus a fraction of the median, plus a minimum.
_TAIL_QUANTILE = 0.95
_TAIL_SCALE = 0.4
_MEDIAN_SCALE = 0.1
_MAX_TAIL_FACTOR = 4  # of the outlier fence, so that an extreme value in the training data cannot disable a term
_MIN_DISTANCE_SCALE = 0.02  # in units of a channel's standard deviation
# A channel that is constant for this fraction of the time is a switch. Its rare changes always score as extreme.
_SWITCH_CONSTANT_FRACTION = 0.9
_SWITCH_WEIGHT = 0.25
_TREND_BLOCKS = 10
_MIN_COUNTER_TREND = 0.9  # a channel with such a trend fraction is expected to leave its range
# Step scores at least this far apart are treated as independent.
_CORRELATED_STEPS = 128
_MIN_THRESHOLD = 1.0  # prevents alarms from rounding error after noiseless training data
_MAX_OUTLIER_FRACTION = 0.1
_MIN_INLIER_FRACTION = 1 / 3
_TARGET_CASE_COUNT = 20


@dataclass(frozen=True)
class SampleBatch:
    """Segments of equal length in the training sample."""

    signals: SignalBatch
    case_indices: np.ndarray
    positions: np.ndarray  # of the first steps, on a time axis where overlapping windows share positions


def _subsample_segments(segments: Segments, n_channels: int, rng: np.random.Generator) -> Segments:
    """Return all `segments` or, if they exceed the size limit, a random sample of their chunks."""
    max_steps = np.clip(_MAX_SAMPLE_VALUES // n_channels, _MIN_SAMPLE_STEPS, _MAX_SAMPLE_STEPS)
    if segments.lengths.sum() <= max_steps:
        return segments
    chunks, _ = segments.split_into_chunks(_SAMPLE_CHUNK_STEPS)
    order = rng.permutation(len(chunks))
    chunk_count = np.searchsorted(chunks.lengths[order].cumsum(), max_steps) + 1
    return chunks[np.sort(order[:chunk_count])]


@dataclass(frozen=True)
class TrainingSample:
    """A size-limited sample of the normal data, with the location of each segment."""

    scale: SignalScale
    batches: list[SampleBatch]
    cv_groups: np.ndarray | None  # each case's group or recording, or None if time blocks are held out
    span: int  # the range of all positions, in steps
    n_steps: int

    @classmethod
    def from_cases(
        cls,
        cases: Cases,
        segments: Segments,
        cv_groups: np.ndarray | None,
        context_channels: np.ndarray,
        rng: np.random.Generator,
    ) -> Self:
        source = cases.source
        origins = source.compute_positions() if isinstance(source, Windows) else cases.lengths.cumsum() - cases.lengths
        origins = origins - origins.min()
        sampled = _subsample_segments(segments, cases.n_channels, rng)
        segment_batches = [sampled[rows] for rows in sampled.iter_batches(_BATCH_STEPS)]
        values = [batch.read(cases) for batch in segment_batches]
        scale = SignalScale.fit(values)
        if len(context_channels):
            scale = scale.fit_modes(values, context_channels)
            if scale.modes is None:
                raise InputError("No step of the normal data has a value in all of `context_channels`.")
        batches = [
            SampleBatch(scale(series), batch.cases, origins[batch.cases] + batch.starts)
            for batch, series in zip(segment_batches, values, strict=True)
        ]
        has_enough_groups = cv_groups is not None and len(np.unique(cv_groups[sampled.cases])) >= _MIN_CV_GROUPS
        span = int((origins + cases.lengths).max())
        return cls(scale, batches, cv_groups if has_enough_groups else None, span, int(sampled.lengths.sum()))

    @property
    def median_length(self) -> int:
        """The median segment length, weighted by step count."""
        shapes = sorted((batch.signals.values.shape[2], len(batch.case_indices)) for batch in self.batches)
        lengths, counts = np.array(shapes).T
        return int(lengths[np.searchsorted((lengths * counts).cumsum(), self.n_steps / 2)])

    def get_values(self, min_length: int = 1) -> list[np.ndarray]:
        return [batch.signals.values for batch in self.select_batches(min_length)]

    def select_batches(self, min_length: int) -> list[SampleBatch]:
        return [batch for batch in self.batches if batch.signals.values.shape[2] >= min_length]

    def locate_windows(self, batch: SampleBatch, starts: np.ndarray, length: int) -> WindowLocations:
        """Return the locations of the windows at `starts` in each segment of `batch`."""
        positions = batch.positions[:, None] + starts
        if self.cv_groups is not None:
            blocks = np.repeat(self.cv_groups[batch.case_indices], len(starts))
        elif batch.signals.values.shape[2] * _TIME_BLOCK_COUNT <= self.span:  # a short segment stays in one block
            blocks = np.repeat(batch.positions * _TIME_BLOCK_COUNT // self.span, len(starts))
        else:
            blocks = positions.ravel() * _TIME_BLOCK_COUNT // self.span
        return WindowLocations(positions.ravel(), blocks, length)


# The result of `compute_distances(..., localize=True)` for each batch of the sample.
HeldOutDistances = list[np.ndarray]


def _fit_views(sample: TrainingSample, pyramid: Pyramid) -> list[View]:
    max_length = min(sample.median_length, int(min(sample.span, sample.n_steps) / _MIN_SPAN_PER_WINDOW))
    views: list[View] = [
        OutlineView(length, stride, _OUTLINE_POINTS)
        for length, stride in _OUTLINE_STRIDES.items()
        if length <= max_length
    ]
    if max_length < min(_TEXTURE_LENGTHS):
        return [OutlineView(max_length, 1, _OUTLINE_POINTS)] if max_length > 1 else []
    length = max(length for length in _TEXTURE_LENGTHS if length <= max_length)
    stride = max(_MIN_TEXTURE_STRIDE, length // 8)
    values = sample.get_values(length)
    if length > _SHORT_TEXTURE_LENGTH:
        views.append(RoughnessView.fit(_SHORT_TEXTURE_LENGTH, _MIN_TEXTURE_STRIDE, values))
    return [
        *views,
        RoughnessView.fit(length, stride, values),
        PatternView.fit(length, stride, values, sample.median_length, pyramid),
    ]


def _sample_references(
    view: View, channel: int, sample: TrainingSample, max_count: int, device: str, rng: np.random.Generator
) -> tuple[np.ndarray, WindowLocations]:
    """Return up to `max_count` valid windows of one channel, sampled uniformly, and their locations."""
    batches = sample.select_batches(view.length)
    start_counts = [batch.signals.values.shape[2] - view.length + 1 for batch in batches]
    fraction = min(
        1,
        max_count
        / sum(n_starts * len(batch.case_indices) for batch, n_starts in zip(batches, start_counts, strict=True)),
    )
    windows = []
    locations = []
    for batch, n_starts in zip(batches, start_counts, strict=True):
        starts = rng.permutation(n_starts)[: max(_MIN_WINDOW_STARTS, int(np.ceil(fraction * n_starts)))]
        is_valid = ~find_invalid_windows(view, batch.signals, channel, starts).ravel()
        is_selected = is_valid & (rng.random(len(is_valid)) * len(starts) < fraction * n_starts)
        features = extract_windows(view, batch.signals, channel, starts, device)
        windows.append(features.reshape(len(is_selected), -1)[is_selected])
        locations.append(sample.locate_windows(batch, starts, view.length)[is_selected])
    starts = np.concat([batch_locations.starts for batch_locations in locations])
    blocks = np.concat([batch_locations.blocks for batch_locations in locations])
    selected = rng.permutation(len(starts))[:max_count]
    return np.concat(windows)[selected], WindowLocations(starts, blocks, view.length)[selected]


def _fit_novelty_measure(
    view: View, sample: TrainingSample, device: str, rng: np.random.Generator
) -> tuple[NoveltyMeasure, HeldOutDistances]:
    n_channels = len(sample.scale.centre)
    is_encoded = isinstance(view, PatternView)
    max_count = (
        _MAX_PATTERN_REFERENCES if is_encoded else min(_MAX_CHANNEL_REFERENCES, _MAX_REFERENCES_PER_STEP * view.length)
    )
    max_count = int(np.clip(_MAX_TOTAL_REFERENCES // n_channels, _MIN_CHANNEL_REFERENCES, max_count))
    references = [_sample_references(view, channel, sample, max_count, device, rng) for channel in range(n_channels)]
    neighbours = [
        NearestNeighbors.fit(windows, locations, is_encoded, isinstance(view, OutlineView)) if len(windows) else None
        for windows, locations in references
    ]
    novelty = NoveltyMeasure(view, tuple(neighbours))
    reference_locations = [locations for _, locations in references]
    held_out = []
    for batch in sample.batches:
        window_locations = sample.locate_windows(
            batch, compute_window_starts(view, batch.signals.values.shape[2]), view.length
        )
        held_out.append(
            novelty.compute_distances(
                batch.signals, device, localize=True, held_out=(window_locations, reference_locations)
            )
        )
    return novelty, held_out


def _fit_spike_measure(sample: TrainingSample, radius: int) -> SpikeMeasure:
    length = 2 * radius + 1
    stride = -(-sample.n_steps // _SPIKE_WINDOWS) | 1  # odd, so that it rarely matches the signal's period
    kernels = []
    for channel in range(len(sample.scale.centre)):
        windows = []
        for batch in sample.select_batches(length):
            series = np.where(batch.signals.missing[:, channel], np.nan, batch.signals.values[:, channel])
            windows.append(sliding_window_view(series, length, axis=1)[:, ::stride].reshape(-1, length))
        complete = np.concat(windows)
        complete = complete[~np.isnan(complete).any(axis=1)]
        kernels.append(
            fit_interpolation_residual_kernel(complete) if len(complete) > 4 * length else np.full(length, np.nan)
        )
    return SpikeMeasure(np.array(kernels))


def _fit_level_measures(sample: TrainingSample) -> list[LevelMeasure]:
    n_channels = len(sample.scale.centre)
    length = min(_LEVEL_LENGTH, sample.median_length)
    univariate = LevelMeasure(length, np.zeros(n_channels, dtype=np.float32), None)
    if not 1 < n_channels <= _MAX_REGRESSED_CHANNELS:
        return [univariate]
    steps = np.concat(
        [compute_moving_mean(values, length).mT.reshape(-1, n_channels) for values in sample.get_values()]
    )
    center, matrix = fit_channel_residual_matrix(steps)
    return [univariate, LevelMeasure(length, center.astype(np.float32), matrix.astype(np.float32))]


def fit_measures(
    sample: TrainingSample, pyramid: Pyramid, device: str, rng: np.random.Generator
) -> Iterator[tuple[Measure, HeldOutDistances]]:
    """Yield each measure that the sample is long enough for, with its held-out distances."""
    linear_measures: list[Measure] = [*_fit_level_measures(sample)]
    if radius := min(_SPIKE_RADIUS, (sample.median_length - 1) // 4):
        linear_measures.append(_fit_spike_measure(sample, radius))
    for measure in linear_measures:  # too few parameters to overfit, so nothing is held out
        yield measure, [measure.compute_distances(batch.signals, device) for batch in sample.batches]
    for view in _fit_views(sample, pyramid):
        yield _fit_novelty_measure(view, sample, device, rng)


def _get_measure_weight(measure: Measure) -> float:
    if isinstance(measure, LevelMeasure):
        return 0.3 if measure.matrix is None else 2.0
    # A long window dilutes an anomaly, so its distances rise less.
    return 2.5 if measure.length > max(_TEXTURE_LENGTHS) else 1.0


def _compute_trend_fraction(steps: np.ndarray) -> float:
    """Return the fraction of the variance of a channel's block means that a linear trend explains."""
    if len(steps) < _TREND_BLOCKS:
        return 0.0
    levels = np.array([block.mean() for block in np.array_split(steps, _TREND_BLOCKS)], dtype=np.float64)
    return float(np.corrcoef(levels, np.arange(_TREND_BLOCKS))[0, 1] ** 2) if np.ptp(levels) else 0.0


def _compute_trend_fractions(sample: TrainingSample) -> np.ndarray:
    return np.array([_compute_trend_fraction(steps) for steps in concatenate_by_channel(sample.get_values())])


def _estimate_median_and_scale(distances: np.ndarray) -> tuple[float, float]:
    """The scale is that of the upper tail, so a term whose normal distances have a heavy tail counts less."""
    defined = distances[~np.isnan(distances)]
    if not len(defined):
        return np.nan, 1.0
    median, tail = np.quantile(defined, [0.5, _TAIL_QUANTILE])
    max_tail = _MAX_TAIL_FACTOR * compute_outlier_fence(defined, _MIN_DISTANCE_SCALE)
    return median, _TAIL_SCALE * (min(tail, max_tail) - median) + _MEDIAN_SCALE * median + _MIN_DISTANCE_SCALE


def _fit_score_term(measure: Measure, held_out: HeldOutDistances, sample: TrainingSample) -> ScoreTerm:
    channels = concatenate_by_channel([distances[0] for distances in held_out])
    median, scale = np.array(list(map(_estimate_median_and_scale, channels))).T
    if isinstance(measure, LevelMeasure) and measure.matrix is None:
        # A trend throughout the training data is likely to continue, so it lowers the weight of the level.
        scale = scale / (1.01 - _compute_trend_fractions(sample))
    return ScoreTerm(measure, median.astype(np.float32), scale.astype(np.float32), _get_measure_weight(measure))


def _compute_channel_weights(sample: TrainingSample) -> np.ndarray:
    steps = concatenate_by_channel(sample.get_values())
    is_switch = np.mean(steps == np.median(steps, axis=1, keepdims=True), axis=1) > _SWITCH_CONSTANT_FRACTION
    return np.where(is_switch & ~is_switch.all(), _SWITCH_WEIGHT, 1).astype(np.float32)


def _find_inlier_steps(scores: list[np.ndarray], radius: int) -> list[np.ndarray]:
    """Return masks that exclude clear anomalies, dilated by up to `radius` while enough steps remain."""
    localized = np.concat([batch_scores[-1].ravel() for batch_scores in scores])
    limit = compute_outlier_fence(localized, _MIN_THRESHOLD / 2)
    while radius and np.mean(localized > limit) <= _MAX_OUTLIER_FRACTION:
        inlier_masks = [
            ~scipy.ndimage.maximum_filter1d(batch_scores[-1] > limit, 2 * radius - 1) for batch_scores in scores
        ]
        if sum(mask.sum() for mask in inlier_masks) >= _MIN_INLIER_FRACTION * len(localized):
            return inlier_masks
        radius //= 2
    return [np.ones(batch_scores.shape[1:], dtype=bool) for batch_scores in scores]


def estimate_case_threshold(segment_scores: list[np.ndarray], case_length: float, rate: float) -> float:
    """Estimate the case threshold from each segment's inlier step scores.

    If cases are few or long, each is split into parts that are scored separately.
    """
    n_steps = sum(map(len, segment_scores))
    mean_length = n_steps / len(segment_scores)
    part_length = min(mean_length, max(n_steps / _TARGET_CASE_COUNT, _CORRELATED_STEPS))
    parts = [
        part for steps in segment_scores for part in np.array_split(steps, max(1, round(len(steps) / part_length)))
    ]
    parts_per_case = max(1, case_length * len(parts) / n_steps)
    return estimate_threshold(
        np.array(list(map(compute_case_score, parts))), 1 - (1 - rate) ** (1 / parts_per_case), len(parts)
    )


def calibrate_detector(
    measures: list[tuple[Measure, HeldOutDistances]],
    sample: TrainingSample,
    case_length: float,
    step_rate: float,
    case_rate: float,
) -> AnomalyState:
    """Scale each measure and set the thresholds, from held-out distances on the normal data."""
    terms = tuple(_fit_score_term(measure, held_out, sample) for measure, held_out in measures)
    has_trend = _compute_trend_fractions(sample) > _MIN_COUNTER_TREND
    level_range = LevelRange.fit([batch.signals for batch in sample.batches], has_trend)
    scorer = AdditiveScorer(sample.scale, terms, _compute_channel_weights(sample), level_range)
    batches = zip(*(held_out for _, held_out in measures), strict=True)
    scores = [
        scorer.aggregate_channels(scorer.sum_terms(distances)) for distances in batches
    ]  # (reductions, segments, time)

    inlier_masks = _find_inlier_steps(scores, scorer.receptive_field)
    # Steps without values score 0, which would lower the thresholds.
    masks = [
        mask & ~batch.signals.missing.all(axis=1) for mask, batch in zip(inlier_masks, sample.batches, strict=True)
    ]
    masks = masks if any(mask.any() for mask in masks) else inlier_masks
    steps = np.hstack([batch_scores[[0, -1]][:, mask] for batch_scores, mask in zip(scores, masks, strict=True)])
    n_independent = min(steps.shape[1], sample.span) / min(_CORRELATED_STEPS, sample.median_length)
    segment_scores = [
        row[row_mask]
        for batch_scores, mask in zip(scores, masks, strict=True)
        for row, row_mask in zip(batch_scores[0], mask, strict=True)
    ]
    thresholds = [
        *(estimate_threshold(reduction, step_rate, n_independent) for reduction in steps),
        estimate_case_threshold([row for row in segment_scores if len(row)], case_length, case_rate),
    ]
    step_threshold, localized_threshold, case_threshold = (max(value, _MIN_THRESHOLD) for value in thresholds)
    ratios = steps / np.array([[step_threshold], [localized_threshold]])
    calibration = DriftCalibration.fit(ratios, step_rate, step_threshold / np.sqrt(len(scorer.channel_weights)))
    return AnomalyState(scorer, step_threshold, localized_threshold, case_threshold, calibration=calibration)
