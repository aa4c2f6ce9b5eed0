"""Compares new cases with a reference sample of the training cases, for familiarity and for adaptation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tschorus._utils.arrays import Array
from tschorus.data.cases import Cases
from tschorus.features.channel_statistics import ChannelStatistics
from tschorus.features.channels import FLAT, make_channel_pairs
from tschorus.features.descriptors import Descriptors
from tschorus.features.extraction import FeatureExtractor, Measurements
from tschorus.heads.adaptation import (
    LabelGate,
    compute_correction_weights,
    estimate_base_weight,
    estimate_offsets,
    fit_residual_coefficients,
)
from tschorus.heads.familiarity import Familiarity
from tschorus.heads.quantization import round_to_float32
from tschorus.heads.ridge import RidgeSolution
from tschorus.heads.targets import Targets
from tschorus.heads.weighting import compute_block_weight, select_top_indices
from tschorus.models.descriptors.kernels import (
    MAX_UNSCREENED_CHANNELS,
    DescriptorKernel,
    DescriptorSpace,
    StandardizedDescriptors,
)

# For classifiers that need descriptors only for familiarity, fewer cases and kinds are sufficient.
_MAX_REFERENCE_CASES = 512
_REFERENCE_WEIGHTS = {"level": 0.09, "roughness": 0.12, "relative_roughness": 0.08, "spectrum": 0.09}

FAMILIARITY_THRESHOLD = 0.02
# The cases of one new subject are correlated, so several times FAMILIARITY_THRESHOLD is still no cause for a note.
MIN_REPORTED_UNFAMILIAR_FRACTION = 0.2
_MAX_DIAGNOSED_CASES = 512
_MAX_CAUSES = 12


@dataclass(frozen=True)
class ReferenceSample:
    """The training cases that are the landmarks of `space`."""

    space: DescriptorSpace
    measurements: Measurements
    similarities: np.ndarray  # (cases, cases)
    cv_groups: np.ndarray
    solution: RidgeSolution | None = None  # the ridge fit to the sample only
    rows: np.ndarray | None = None  # the index of each case in the training data
    is_quantized: bool = False  # whether the model has a flash budget


def build_reference_sample(cases: Cases, targets: Targets, rng: np.random.Generator) -> ReferenceSample:
    """Weight the kernels by explained variance, which needs no ridge solution."""
    rows = targets.sample_stratified_order(rng)[:_MAX_REFERENCE_CASES]
    targets = targets.select_rows(rows)
    channels = select_top_indices(np.zeros(cases.n_channels), MAX_UNSCREENED_CHANNELS)
    descriptors = replace(Descriptors.from_length(float(np.median(cases.lengths))), kinds=tuple(_REFERENCE_WEIGHTS))
    extractor = FeatureExtractor(channels, descriptors, make_channel_pairs(1), None, channels[:0])
    measurements = extractor.measure(cases.select_rows(rows), "cpu")

    kernels = {}
    for kind in descriptors.kinds:
        training = StandardizedDescriptors.from_measurements(measurements, kind, extractor.pairs)
        kernel = DescriptorKernel.fit(training, targets, channel_weights=None)
        amplitude = _REFERENCE_WEIGHTS[kind] * compute_block_weight(kernel.landmarks, targets)
        kernels[kind] = replace(kernel, amplitude=amplitude)
    space = DescriptorSpace(extractor, (measurements["states"] == FLAT).any(axis=0), kernels)
    similarities = np.sum([kernel.compute_landmark_gram() for kernel in kernels.values()], axis=0)
    return ReferenceSample(space, measurements, similarities, targets.cv_groups, rows=rows)


@dataclass(frozen=True)
class FamiliarityMonitor:
    """A `MeasurementCallback` that computes novelty scores, and the score corrections of an adapted model."""

    statistics: ChannelStatistics
    familiarity: Familiarity
    # Unsupervised adaptation: a constant that is added to the scores.
    offsets: np.ndarray | None = None
    # Supervised adaptation: a kernel ridge whose landmarks are the labelled cases.
    labelled_space: DescriptorSpace | None = None
    labelled_coefficients: np.ndarray | None = None
    labelled_familiarity: Familiarity | None = None
    labelled_gate: LabelGate | None = None
    labelled_base_weight: float | None = None  # None in format 2, which applies the whole correction
    squared_kernel: bool = True  # the default is that of format 2, which does not store the field

    @classmethod
    def fit(cls, sample: ReferenceSample, class_priors: np.ndarray) -> Self:
        statistics = ChannelStatistics.fit(sample.measurements)
        if sample.is_quantized:
            standardizer = replace(statistics.standardizer, mean=round_to_float32(statistics.standardizer.mean))
            statistics = replace(statistics, standardizer=standardizer)
        similarities = sample.similarities / sample.space.amplitude
        familiarity = Familiarity.fit(similarities, statistics(sample.measurements), sample.cv_groups, class_priors)
        return cls(statistics, familiarity.quantize() if sample.is_quantized else familiarity)

    def __call__(self, measurements: Measurements, similarities: Array) -> dict[str, Array]:
        """Return the "novelty_scores", and after supervised adaptation the score "correction" and its "boosts".

        `similarities` are to the training landmarks, in [0, 1].
        """
        outputs = {}
        if self.labelled_space:
            to_labelled = self.labelled_space.compute_normalized_similarities(measurements)
            kernel = to_labelled * to_labelled if self.squared_kernel else to_labelled
            base_weight = self.labelled_base_weight
            weights = 1.0 if base_weight is None else compute_correction_weights(to_labelled, similarities, base_weight)
            outputs["correction"] = weights * (kernel @ self.labelled_coefficients)
            if self.labelled_gate:
                outputs["boosts"] = weights * self.labelled_gate.compute_boosts(to_labelled)
            similarities = np.concat([similarities, to_labelled], axis=1)
        familiarity = self.labelled_familiarity or self.familiarity
        outputs["novelty_scores"] = familiarity.compute_novelty_scores(similarities, self.statistics(measurements))
        return outputs

    def correct_scores(self, outputs: dict[str, Array]) -> Array:
        """Return `outputs["scores"]` with any adaptation applied."""
        scores = outputs["scores"] if self.offsets is None else outputs["scores"] + self.offsets
        if not self.labelled_space:
            return scores
        corrected = scores + outputs["correction"]
        gate = self.labelled_gate
        return gate.restrict_correction(scores, corrected, outputs["boosts"]) if gate else corrected

    def adapt_unsupervised(self, scores: np.ndarray, calibrate: Callable[[np.ndarray], np.ndarray]) -> Self:
        """Return a monitor that is adapted to unlabelled cases with these `scores`."""
        offsets = estimate_offsets(scores, self.familiarity.class_priors, calibrate)
        return type(self)(self.statistics, self.familiarity, offsets)

    def adapt_supervised(
        self, space: DescriptorSpace, measurements: Measurements, scores: np.ndarray, codes: np.ndarray
    ) -> Self:
        """Return a monitor that is adapted to labelled cases, which are also added to the reference set."""
        labelled_space = space.replace_landmarks(measurements)
        similarities = labelled_space.compute_normalized_similarities(measurements)
        return replace(
            self,
            labelled_familiarity=self.familiarity.add_cases(self.statistics(measurements)),
            offsets=None,
            labelled_space=labelled_space,
            labelled_coefficients=fit_residual_coefficients(similarities, scores, codes),
            labelled_gate=LabelGate.fit(similarities, scores, codes),
            labelled_base_weight=estimate_base_weight(scores, codes),
            squared_kernel=False,
        )


def describe_unfamiliar_count(unfamiliar_count: int, case_count: int) -> str:
    return (
        f"{unfamiliar_count:,} of {case_count:,} cases are unfamiliar: they differ from the training data, "
        "so their predictions are unreliable."
    )


def explain_unfamiliar_cases(
    monitor: FamiliarityMonitor,
    space: DescriptorSpace,
    cases: Cases,
    familiarity: np.ndarray,
    channel_names: Sequence[str] | None,
) -> list[str]:
    """Return the count of unfamiliar cases and the likely causes by channel, or nothing if there are few."""
    is_unfamiliar = familiarity < FAMILIARITY_THRESHOLD
    if is_unfamiliar.mean() < MIN_REPORTED_UNFAMILIAR_FRACTION:
        return []
    rows = np.random.default_rng(0).permutation(len(cases))[:_MAX_DIAGNOSED_CASES]
    extractor = replace(space.descriptor_extractor, pairs=space.extractor.pairs[:0])
    measurements = extractor.measure(cases.select_rows(rows), "cpu")
    names = extractor.get_channel_names(channel_names or [f"Channel {index}" for index in range(cases.n_channels)])
    causes = monitor.statistics.diagnose_channels(measurements, is_unfamiliar[rows], names)
    if len(causes) > _MAX_CAUSES:
        causes = [*causes[:_MAX_CAUSES], f"{len(causes) - _MAX_CAUSES} more channels differ."]
    summary = describe_unfamiliar_count(int(is_unfamiliar.sum()), len(cases))
    fallback = "No single channel explains it. The cause may be a class or a condition that was absent from training."
    return [summary, *(causes or [fallback])]
