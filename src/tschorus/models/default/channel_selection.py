"""Selects the channels and channel pairs to compute descriptors for, and the channels that the pyramid encodes."""

from dataclasses import replace
from itertools import combinations_with_replacement
from math import comb, isqrt

import numpy as np

from tschorus.data.cases import Cases
from tschorus.features.channels import (
    MAX_FULLY_PAIRED_CHANNELS,
    VARYING,
    compute_slopes,
    make_channel_pairs,
    multiply_channels,
)
from tschorus.features.extraction import FeatureExtractor
from tschorus.heads.targets import Targets
from tschorus.heads.weighting import FTest, KernelValidator, count_discoveries, select_top_indices
from tschorus.models.descriptors.kernels import MAX_UNSCREENED_CHANNELS, fit_standardizer
from tschorus.networks.engine.runtime import parallel_map

MAX_ENCODED_CHANNELS = 3
SCREENING_KINDS = "level", "roughness", "spectrum"
_SCREENING_BATCH_SIZE = 16
_TESTED_CASES_PER_CLASS = 5
_FALSE_DISCOVERY_RATE = 0.05
_DIFFUSE_FALSE_DISCOVERY_RATE = 0.5
# Sample cases times descriptors of the selected channels: 0.6 GB as float64.
_MAX_DESCRIPTOR_VALUES = 75_000_000
# Cases times channels. The search is quadratic in the channels, so with more channels it uses fewer cases.
_MAX_PAIR_SEARCH_SERIES = 1 << 17
_MIN_PAIR_SEARCH_CASES = 64
_NO_INDICES = np.empty(0, dtype=int)

# The probability that any pair is found in uninformative data.
_FAMILYWISE_ERROR_RATE = 0.01
_MAX_VIEW_VALUES = 1 << 25
_MAX_STEPS = 1024
_MAX_TILE_VALUES = 1 << 21


def _compute_views(cases: Cases, extractor: FeatureExtractor) -> np.ndarray:
    """Return float32 `(2, cases, channels, steps)` shapes and slopes, scaled so that their products are correlations.

    Long cases are represented by a random subset of their steps, and short ones are padded with zeros.
    """
    channel_count = len(extractor.channels)
    max_steps = max(1, _MAX_VIEW_VALUES // (len(cases) * channel_count))
    step_count = min(int(cases.lengths.max()), _MAX_STEPS, max_steps)
    views = np.zeros((2, len(cases), channel_count, step_count), dtype=np.float32)
    for indices, shapes in extractor.iterate_normalized(cases):
        # A fixed stride would alias periodic signals.
        steps = np.sort(np.random.default_rng(0).permutation(shapes.shape[-1])[:step_count])
        for view, values in zip(views, (shapes, compute_slopes(shapes)), strict=True):
            view[indices, :, : len(steps)] = values.take(steps, axis=-1) / np.sqrt(len(steps))
    return views


def find_informative_pairs(cases: Cases, test: FTest, extractor: FeatureExtractor) -> np.ndarray:
    """Return the pairs of indices into `extractor.channels` whose correlations depend on the targets, best first.

    All pairs are tested, in tiles of bounded memory.
    """
    if not test.is_defined:
        return np.empty((0, 2), dtype=int)
    shapes, slopes = _compute_views(cases, extractor)
    channel_count = len(extractor.channels)
    block_count = -(-channel_count // isqrt(_MAX_TILE_VALUES // len(cases)))
    blocks = np.array_split(np.arange(channel_count), block_count)

    def search_tile(tile: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        first, second = tile
        products = multiply_channels((shapes[:, first], slopes[:, first]), (shapes[:, second], slopes[:, second]))
        rows, columns = np.nonzero(first[:, None] < second)
        max_p_value = _FAMILYWISE_ERROR_RATE / (len(products) * comb(channel_count, 2))
        p_values = np.ones(len(rows))
        for product in products:
            r_squared = test.compute_r_squared(product)[rows, columns]
            dof = test.estimate_residual_dof(r_squared)
            is_significant = r_squared > test.compute_critical_value(max_p_value, dof)
            product_p_values = test.compute_p_values(r_squared[is_significant], dof)
            p_values[is_significant] = np.minimum(p_values[is_significant], product_p_values)
        is_significant = p_values < 1
        return np.column_stack([first[rows[is_significant]], second[columns[is_significant]]]), p_values[is_significant]

    tiles = list(combinations_with_replacement(blocks, 2))
    pairs, p_values = map(np.concatenate, zip(*parallel_map(search_tile, tiles, "cpu"), strict=True))
    return pairs[np.argsort(p_values, kind="stable")]


def _select_test_sample(cases: Cases, targets: Targets, case_count: int) -> tuple[Cases, FTest]:
    """Return the first `case_count` cases, or more if there are many classes, and the test for their targets."""
    indices = np.arange(min(len(cases), max(case_count, _TESTED_CASES_PER_CLASS * (targets.codes.max() + 1))))
    return cases.select_rows(indices), FTest.from_targets(targets.select_rows(indices))


def _screen_channels(
    cases: Cases, targets: Targets, full_extractor: FeatureExtractor, validator: KernelValidator
) -> tuple[np.ndarray, np.ndarray]:
    """Return each channel's best chance-adjusted held-out score, and `(channels, descriptors)` p-values.

    The score finds nonlinear effects. The p-values find effects too small for it, such as that of one class in many.
    """
    assert full_extractor.descriptors is not None
    tested_cases, test = _select_test_sample(cases, targets, len(validator))
    # Relative roughness depends on the other channels, and is redundant with roughness.
    kinds = tuple(kind for kind in full_extractor.descriptors.kinds if kind != "relative_roughness")
    descriptors = replace(full_extractor.descriptors, kinds=kinds)

    def screen_block(channels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        block_extractor = FeatureExtractor(
            channels, descriptors, _NO_INDICES, None, _NO_INDICES, full_extractor.invariants
        )
        raw = block_extractor.measure(tested_cases, "cpu")
        values = {kind: fit_standardizer(kind, raw[kind], raw["roughness"])(raw[kind]) for kind in kinds}
        scores = np.max([validator.compute_channel_scores(values[kind]) for kind in SCREENING_KINDS], axis=0)
        r_squared = np.hstack([test.compute_r_squared(values[kind]) for kind in kinds])
        return scores, test.compute_p_values(r_squared) if test.is_defined else np.ones_like(r_squared)

    blocks = np.array_split(full_extractor.channels, -(-len(full_extractor.channels) // _SCREENING_BATCH_SIZE))
    scores, p_values = map(np.concatenate, zip(*parallel_map(screen_block, blocks, "cpu"), strict=True))
    return validator.subtract_chance_level(scores, len(SCREENING_KINDS) * len(full_extractor.channels)), p_values


def _select_channels(
    cases: Cases, targets: Targets, full_extractor: FeatureExtractor, validator: KernelValidator, paired: np.ndarray
) -> np.ndarray:
    """Return the informative and the `paired` channels, at least MAX_UNSCREENED_CHANNELS, within the memory budget."""
    channel_count = len(full_extractor.channels)
    if channel_count <= MAX_UNSCREENED_CHANNELS:
        return full_extractor.channels
    scores, p_values = _screen_channels(cases, targets, full_extractor, validator)
    channel_p_values = p_values.min(axis=1) * p_values.shape[1]
    p_value_ranks = channel_p_values.argsort().argsort()
    is_informative = (p_value_ranks < count_discoveries(channel_p_values, _FALSE_DISCOVERY_RATE)) | (scores > 0)
    # An effect can be spread over most channels, and be significant in none of them alone.
    diffuse_count = count_discoveries(p_values, _DIFFUSE_FALSE_DISCOVERY_RATE).max()
    if diffuse_count > max(MAX_UNSCREENED_CHANNELS, channel_count / 2):
        is_informative[:] = True

    # The other channels all have priority 0, so the labels do not choose among them.
    priorities = is_informative * (1 + scores + (channel_count - p_value_ranks) / channel_count)
    priorities[paired] += 1
    max_count = _MAX_DESCRIPTOR_VALUES // (len(cases) * p_values.shape[1])
    return select_top_indices(priorities, max(MAX_UNSCREENED_CHANNELS, min(np.count_nonzero(priorities), max_count)))


def _select_adjacent_pairs(cases: Cases, test: FTest, extractor: FeatureExtractor) -> np.ndarray:
    """Return those of `extractor.pairs` that are significant."""
    values = replace(extractor, descriptors=None, pools=None).measure(cases, "cpu")["correlations"]
    p_values = test.compute_p_values(test.compute_r_squared(values))
    return extractor.pairs[p_values.min(axis=1) * p_values.size < _FALSE_DISCOVERY_RATE]


def select_channels_and_pairs(
    cases: Cases, targets: Targets, full_extractor: FeatureExtractor, validator: KernelValidator
) -> FeatureExtractor:
    """Return a copy of `full_extractor` with only the channels and pairs that the model will use."""
    channel_count = len(full_extractor.channels)
    if channel_count <= MAX_FULLY_PAIRED_CHANNELS:
        return full_extractor
    case_count = max(_MIN_PAIR_SEARCH_CASES, _MAX_PAIR_SEARCH_SERIES // channel_count)
    tested_cases, test = _select_test_sample(cases, targets, case_count)
    found_pairs = find_informative_pairs(tested_cases, test, full_extractor)
    channels = _select_channels(cases, targets, full_extractor, validator, np.unique(found_pairs))
    extractor = replace(full_extractor, channels=channels, pairs=make_channel_pairs(len(channels)))
    found_pairs = np.searchsorted(channels, found_pairs[np.isin(found_pairs, channels).all(axis=1)])
    if not len(found_pairs):
        return extractor
    # Hundreds of uninformative adjacent pairs would dilute the few that were found.
    pairs = np.vstack([found_pairs[: len(extractor.pairs)], _select_adjacent_pairs(tested_cases, test, extractor)])
    return replace(extractor, pairs=np.unique(pairs, axis=0))


def select_encoded_channels(weights: np.ndarray, states: np.ndarray) -> np.ndarray:
    """Return the channels with the highest `weights`. A channel that is constant in every case has weight 0."""
    is_varying = (states == VARYING).any(axis=0)
    return select_top_indices(weights * is_varying, MAX_ENCODED_CHANNELS)
