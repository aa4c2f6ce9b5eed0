"""Calibration of held-out class scores to probabilities."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

from tschorus._utils.arrays import Array
from tschorus.heads.familiarity import shrink_to_priors
from tschorus.heads.targets import Targets
from tschorus.networks.engine.operations import softmax

# The penalty, in units of one case's log loss, for an inverse temperature that is a factor of e from its prior.
# It is interpolated from chance accuracy to perfect accuracy.
_PRIOR_STRENGTHS = 0.3, 3.3
# Scores on few groups generalize poorly to a new group, so probabilities shrink by _GROUP_SHRINKAGE / groups**3.
_GROUP_SHRINKAGE = 1.6
_MAX_SHRINKAGE = 0.95
# A class is rare if its prior is below this fraction of the uniform prior.
_RARE_CLASS_FRACTION = 0.2
# A false negative usually costs more than a false positive, so a rare class's odds are multiplied by
# (rarity threshold / prior) ** _RARE_CLASS_EXPONENT.
_RARE_CLASS_EXPONENT = 0.5


def _fit_logits(
    scores: np.ndarray, codes: np.ndarray, prior_slope: float, class_stds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's slope and offset that minimize the log loss of a softmax of `scores`.

    The shared slope is regularized toward `prior_slope`, so that it stays finite on few, separable cases.
    `class_stds` are the standard deviations of a normal prior on each class's log slope and offset.
    """
    n_classes = scores.shape[1]
    accuracy = np.mean(scores.argmax(axis=1) == codes) if len(codes) else 1
    prior_strength = np.interp(accuracy, (1 / n_classes, 1), _PRIOR_STRENGTHS)
    penalties = np.r_[prior_strength, np.full(2 * n_classes, 0.5)]
    one_hot = np.eye(n_classes)[codes]

    def unpack_parameters(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        class_log_slopes, offsets = class_stds * parameters[1:].reshape(2, n_classes)
        return prior_slope * np.exp(parameters[0] + class_log_slopes), offsets

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        slopes, offsets = unpack_parameters(parameters)
        log_probabilities = scipy.special.log_softmax(slopes * scores + offsets, axis=1)
        errors = np.exp(log_probabilities) - one_hot
        slope_gradient = slopes * (errors * scores).sum(axis=0)
        gradient = np.r_[slope_gradient.sum(), class_stds * slope_gradient, class_stds * errors.sum(axis=0)]
        return penalties @ parameters**2 - np.vdot(log_probabilities, one_hot), gradient + 2 * penalties * parameters

    result = scipy.optimize.minimize(
        compute_loss_and_gradient,
        np.zeros(len(penalties)),
        jac=True,
        bounds=[(-5, 3)] + [(-4, 4)] * (2 * n_classes),
        options={"ftol": 1e-13, "gtol": 1e-7},
    )
    return unpack_parameters(result.x)


def fit_inverse_temperature(scores: np.ndarray, codes: np.ndarray, prior: float) -> float:
    """Return the factor that minimizes the log loss of a softmax of `scores`, regularized toward `prior`."""
    slopes, _ = _fit_logits(scores, codes, prior, class_stds=np.zeros(scores.shape[1]))
    return float(slopes[0])


@dataclass(frozen=True)
class Calibration:
    """A softmax of a ridge head's scores, shrunk toward the class priors if the held-out evidence is weak."""

    slopes: np.ndarray
    offsets: np.ndarray
    class_priors: np.ndarray
    shrinkage: float

    @classmethod
    def fit(cls, scores: np.ndarray, codes: np.ndarray, training: Targets, n_candidates: int) -> Self:
        """Fit to held-out `scores` and their class `codes`, for a head that was selected from `n_candidates`."""
        n_classes = scores.shape[1]
        priors = training.values.mean(axis=0)
        # Ridge shrinks the scores of a rare class most, so only rare classes get a separate slope and offset.
        rarity = np.maximum(np.log(_RARE_CLASS_FRACTION / (n_classes * priors)), 0)
        prior_slope = 6 * n_classes**0.55  # more classes need a lower temperature for the same confidence
        slopes, offsets = _fit_logits(scores - 1 / n_classes, codes, prior_slope, class_stds=np.minimum(2 * rarity, 2))
        unshrunk = cls(slopes, offsets - slopes / n_classes, priors, shrinkage=0)

        # The scores are informative if their likelihood ratio against the priors exceeds `n_candidates`.
        likelihoods = unshrunk(scores)[np.arange(len(codes)), codes]
        log_ratio = np.log(likelihoods / priors[codes] + 1e-12).sum()
        informative_probability = (
            scipy.special.expit(log_ratio - np.log(n_candidates)) if training.can_cross_validate else 1
        )
        transfer_probability = 1 - _GROUP_SHRINKAGE / max(2, len(np.unique(training.cv_groups))) ** 3
        shrinkage = min(1 - float(informative_probability) * transfer_probability, _MAX_SHRINKAGE)
        return cls(slopes, unshrunk.offsets + _RARE_CLASS_EXPONENT * rarity, priors, shrinkage)

    def __call__(self, scores: Array) -> Array:
        return shrink_to_priors(softmax(scores * self.slopes + self.offsets), self.class_priors, self.shrinkage)
