"""Domain adaptation of class scores to one new subject or machine. Scores are regressions on one-hot labels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

from tschorus._utils.arrays import Array

# The norm of the mean score's shift, relative to the scores' standard deviation. Below this range the shift is
# attributed to the new domain, and above it to class imbalance.
_SHIFT_RANGE = 0.7, 1.2
# A class's upper deviation relative to the largest. Below this range the class counts as absent, above it as present.
_PRESENCE_RANGE = 0.2, 0.5
# Mutual information between cases and classes after centering, as a fraction of the entropy of the class priors.
# The offsets' weight rises from 0 to 1 over this range.
_INFORMATION_RANGE = 0.2, 0.55
# Total variation distance between the predicted class fractions after centering and the class priors, less the
# distance expected from sampling noise. The offsets' weight falls from 1 to 0 over this range.
_PRIOR_DISTANCE_RANGE = 0, 0.07
# Caps that expected distance, so that a few cases cannot pass with any fractions.
_MAX_SAMPLING_DISTANCE = 0.12
# The mean score of fewer cases is mostly sampling noise. The offsets' weight rises from 0 to 1 over this range.
_CASE_COUNT_RANGE = 4, 10
# The change in the mean top probability that centering causes. The offsets' weight rises from 0 to 1 over this range.
_CONFIDENCE_CHANGE_RANGE = -0.07, -0.02
# The softmax temperature, in units of a score, at which predicted class fractions are matched to the class priors.
_MATCHING_TEMPERATURE = 0.15
_MATCHING_ITERATIONS = 15

_ADAPTATION_PENALTY = 0.05
# A class's error rate on its labelled cases. Below this range, errors are attributed to overlap between classes,
# which no correction removes. Above it, they are attributed to a shift.
_SHIFT_ERROR_RANGE = 0.3, 0.7
# The weight of a case's correction, before it is clipped to [0, 1], is the sum of a constant and four terms.
_CONSTANT_WEIGHT = 0.15
_SHIFT_EVIDENCE_FACTOR = 0.6
_LOG_IMBALANCE_FACTOR = -0.27
_ERROR_MARGIN_FACTOR = 3
_LOG_DISTANCE_RATIO_FACTOR = 2.8
# The labelled cases' mean margin between the top score and that of their class, which is 1 for a confident error.
# Its term rises from 0 to _ERROR_MARGIN_FACTOR over this range.
_ERROR_MARGIN_RANGE = 0.22, 0.42
# Cases with a margin of 0 that are added to that mean, so that one error is not decisive.
_PSEUDO_CASE_COUNT = 2
# Distances are -log(similarity), so two unrelated cases are about 1 apart.
_MAX_RADIUS = 0.3
# For a class with one labelled case, if no other class has two.
_DEFAULT_RADIUS = 0.05
_MIN_DISTANCE = 1e-3
# A boost falls from its full value to 0 over this range of distance / radius.
_BOOST_RANGE = 0.6, 1.4
# The score by which a labelled case's boost puts the labelled classes ahead of the others.
_BOOST_MARGIN = 0.2


def _match_class_priors(scores: np.ndarray, class_priors: np.ndarray) -> np.ndarray:
    """Return zero-mean offsets under which `scores` predict the fractions `class_priors`, by Sinkhorn iteration."""
    offsets = class_priors - scores.mean(axis=0)
    for _ in range(_MATCHING_ITERATIONS):
        fractions = scipy.special.softmax((scores + offsets) / _MATCHING_TEMPERATURE, axis=1).mean(axis=0)
        offsets += _MATCHING_TEMPERATURE * np.log((class_priors + 1e-9) / (fractions + 1e-9))
    return offsets - offsets.mean()


def _compute_presence_weight(scores: np.ndarray, class_priors: np.ndarray) -> float:
    """Return a weight from 0 to 1 for the offsets, which is low if `scores` suggest that some classes are absent.

    The offsets would then suppress the classes that are present.
    """
    mean = scores.mean(axis=0)
    centered = scores - mean
    shift = np.linalg.norm(mean - class_priors) / np.sqrt(np.square(centered).sum(axis=1).mean() + 1e-9)
    shift_weight = np.interp(shift, _SHIFT_RANGE, (1, 0))

    # Each class's upper semideviation, relative to that of perfect one-hot scores.
    deviations = np.sqrt(np.square(np.maximum(centered, 0)).mean(axis=0) / class_priors) / (1 - class_priors)
    presence = np.interp(deviations / (deviations.max() + 1e-9), _PRESENCE_RANGE, (0, 1))
    return float(shift_weight * (presence @ class_priors) ** 2)


def compute_centering_weight(uncentered: np.ndarray, probabilities: np.ndarray, class_priors: np.ndarray) -> float:
    """Return a weight from 0 to 1 for the offsets, from the cases' `uncentered` and fully centered `probabilities`.

    Centering assumes that the cases are a sample of `class_priors`. If they are, they separate into confident
    predictions in those proportions. One centered class gives uncertain predictions, and a skewed mix stays skewed.
    Removing a shift keeps or raises the confidence, whereas removing a true class imbalance lowers it.
    """

    def compute_entropy(distributions: np.ndarray) -> np.ndarray:
        return scipy.special.entr(distributions).sum(axis=-1)

    information = compute_entropy(probabilities.mean(axis=0)) - compute_entropy(probabilities).mean()
    predicted_fractions = np.bincount(probabilities.argmax(axis=1), minlength=len(class_priors)) / len(probabilities)
    prior_distance = np.abs(predicted_fractions - class_priors).sum() / 2
    sampling_distance = np.sqrt(class_priors * (1 - class_priors) / (2 * np.pi * len(probabilities))).sum()
    prior_distance -= min(sampling_distance, _MAX_SAMPLING_DISTANCE)
    information_weight = np.interp(information / compute_entropy(class_priors), _INFORMATION_RANGE, (0, 1))
    confidence_change = probabilities.max(axis=1).mean() - uncentered.max(axis=1).mean()
    confidence_weight = np.interp(confidence_change, _CONFIDENCE_CHANGE_RANGE, (0, 1))
    return float(information_weight * confidence_weight * np.interp(prior_distance, _PRIOR_DISTANCE_RANGE, (1, 0)))


def estimate_offsets(
    scores: np.ndarray, class_priors: np.ndarray, calibrate: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Return the class offsets for unlabelled `scores`. `calibrate` maps scores to unnormalized probabilities."""
    calibrated = np.stack([calibrate(scores), calibrate(scores - scores.mean(axis=0) + class_priors)])
    uncentered, centered = calibrated / calibrated.sum(axis=2, keepdims=True)
    weight = compute_centering_weight(uncentered, centered, class_priors)
    weight *= _compute_presence_weight(scores, class_priors) * np.interp(len(scores), _CASE_COUNT_RANGE, (0, 1))
    return weight * _match_class_priors(scores, class_priors) if weight else np.zeros(len(class_priors))


def _compute_shift_evidence(scores: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return for each labelled case a value from 0 to 1, from the error rate of `scores` on its class."""
    error_rates = np.bincount(codes, scores.argmax(axis=1) != codes)[codes] / np.bincount(codes)[codes]
    return np.interp(error_rates, _SHIFT_ERROR_RANGE, (0, 1))


def _compute_relative_sizes(codes: np.ndarray) -> np.ndarray:
    """Return the size of each labelled case's class, relative to the smallest class."""
    class_sizes = np.bincount(codes)[codes]
    return class_sizes / class_sizes.min()


def fit_residual_coefficients(similarities: np.ndarray, scores: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Fit kernel ridge regression to the residuals of `scores`, from the `similarities` among the labelled cases.

    A case's penalty is proportional to its class's size, so every labelled class has the same total weight.
    """
    residuals = np.eye(scores.shape[1])[codes] - scores
    return np.linalg.solve(similarities + np.diag(_ADAPTATION_PENALTY * _compute_relative_sizes(codes)), residuals)


def estimate_base_weight(scores: np.ndarray, codes: np.ndarray) -> float:
    """Return the correction's weight for a case that is as near to a labelled case as to a training case.

    Frequent errors on a class indicate a shift, and raise it. Many confident errors raise it further, because a shift
    can move cases onto the training cases of another class. Unequal class sizes bias the fit, and lower it.
    """
    margins = np.minimum(scores.max(axis=1) - scores[np.arange(len(codes)), codes], 1)
    mean_margin = margins.sum() / (len(codes) + _PSEUDO_CASE_COUNT)
    return float(
        _CONSTANT_WEIGHT
        + _SHIFT_EVIDENCE_FACTOR * _compute_shift_evidence(scores, codes).max()
        + _ERROR_MARGIN_FACTOR * np.interp(mean_margin, _ERROR_MARGIN_RANGE, (0, 1))
        + _LOG_IMBALANCE_FACTOR * np.log(_compute_relative_sizes(codes).max())
    )


def compute_correction_weights(to_labelled: Array, to_training: Array, base_weight: float) -> Array:
    """Return `(cases, 1)` weights from 0 to 1, from each case's similarities to the labelled and the training cases.

    If a training case is nearer than every labelled case, the fitted model has the better evidence. That is typical
    without a shift, and for a subject other than the one that was labelled.
    """

    def compute_log_distances(similarities: Array) -> Array:
        return np.log(np.maximum(_compute_distances(np.max(similarities, axis=1, keepdims=True)), _MIN_DISTANCE))

    log_ratios = compute_log_distances(to_training) - compute_log_distances(to_labelled)
    return np.clip(base_weight + _LOG_DISTANCE_RATIO_FACTOR * log_ratios, 0, 1)


def _compute_distances(similarities: Array) -> Array:
    return -np.log(similarities + 1e-12)


def _compute_max_scores(scores: Array, class_mask: np.ndarray) -> Array:
    """Return the `(cases, 1)` maximum of `scores` over the classes in `class_mask`."""
    return np.max(np.take(scores, np.flatnonzero(class_mask), axis=1), axis=1, keepdims=True)


def _estimate_radii(similarities: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return for each labelled case the median nearest-neighbor distance within its class.

    It is capped by _MAX_RADIUS and by the case's distance to the nearest case of another class.
    """
    distances = _compute_distances(similarities)
    np.fill_diagonal(distances, np.inf)
    is_same_class = codes[:, None] == codes
    within_class = np.where(is_same_class, distances, np.inf).min(axis=1)
    between_classes = np.where(is_same_class, np.inf, distances).min(axis=1)
    has_neighbor = np.isfinite(within_class)
    radii = np.full(len(codes), np.median(within_class[has_neighbor]) if has_neighbor.any() else _DEFAULT_RADIUS)
    for code in np.unique(codes[has_neighbor]):
        radii[codes == code] = np.median(within_class[codes == code])
    return np.clip(np.minimum(radii, between_classes), _MIN_DISTANCE, _MAX_RADIUS)


@dataclass(frozen=True)
class LabelGate:
    """Protects the classes that have no labelled case.

    The kernel ridge extrapolates to all cases of the same subject, including those of classes that it has not seen.
    So it may only reorder the labelled classes. They gain on the others only by a boost, which applies near a
    labelled case that the model assigned to an unlabelled class, if such errors are frequent.
    """

    class_mask: np.ndarray  # (classes,): whether the class has a labelled case
    radii: np.ndarray  # (labelled cases,)
    boosts: np.ndarray  # (labelled cases,)

    @classmethod
    def fit(cls, similarities: np.ndarray, scores: np.ndarray, codes: np.ndarray) -> Self | None:
        """Return None if every class has a labelled case."""
        class_mask = np.bincount(codes, minlength=scores.shape[1]) > 0
        if class_mask.all():
            return None
        margins = _compute_max_scores(scores, class_mask) - _compute_max_scores(scores, ~class_mask)
        boosts = np.maximum(_BOOST_MARGIN - margins[:, 0], 0) * _compute_shift_evidence(scores, codes)
        return cls(class_mask, _estimate_radii(similarities, codes), boosts)

    def compute_boosts(self, similarities: Array) -> Array:
        """Return the `(cases, 1)` boosts, from `(cases, labelled cases)` similarities."""
        start, end = _BOOST_RANGE
        weights = np.clip((end - _compute_distances(similarities) / self.radii) / (end - start), 0, 1)
        return np.max(weights * self.boosts, axis=1, keepdims=True)

    def restrict_correction(self, scores: Array, corrected: Array, boosts: Array) -> Array:
        """Return `scores` with the labelled classes taken from `corrected`, shifted so their maximum gains `boosts`."""
        shifts = _compute_max_scores(scores, self.class_mask) + boosts - _compute_max_scores(corrected, self.class_mask)
        return scores + (corrected + shifts - scores) * self.class_mask.astype(np.float64)
