"""Feature standardization and the logistic probe of TS2Vec-FM. scikit-learn is needed only for fitting."""

import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tschorus._utils.arrays import Array
from tschorus.networks.engine.operations import softmax

# A standard deviation below this fraction of the mean absolute feature is float32 rounding error.
_RELATIVE_TOLERANCE = 2e-5


@dataclass(frozen=True)
class FeatureScaler:
    """Standardizes and flattens `(cases, channels, features)`. Failed channels are imputed with the training mean."""

    mean: np.ndarray
    gain: np.ndarray

    @classmethod
    def fit(cls, features: np.ndarray, failed: np.ndarray) -> Self:
        mean = np.zeros(features.shape[1:], dtype=np.float32)
        gain = np.zeros_like(mean)
        for channel in np.flatnonzero(~failed.all(axis=0)):
            valid_features = features[~failed[:, channel], channel]
            mean[channel] = valid_features.mean(axis=0, dtype=float)
            std = valid_features.std(axis=0, dtype=float)
            is_varying = std > _RELATIVE_TOLERANCE * np.abs(mean[channel]).mean()
            gain[channel] = 1 / np.where(is_varying, std, np.inf)
        return cls(mean, gain)

    def __call__(self, features: Array, failed: Array) -> Array:
        scaled = features - self.mean
        scaled *= self.gain
        scaled *= ~failed[..., None]
        return scaled.reshape(-1, self.mean.size)


@dataclass(frozen=True)
class LogisticProbe:
    coefficients: np.ndarray  # (features, classes)
    intercepts: np.ndarray

    @classmethod
    def fit(cls, features: np.ndarray, codes: np.ndarray, sample_weight: np.ndarray | None, random_state: Any) -> Self:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # the published protocol stops at 500 iterations
            model = LogisticRegression(max_iter=500).fit(features, codes, sample_weight)
        coefficients = model.coef_.T.astype(float)
        intercepts = model.intercept_.astype(float)
        if len(model.classes_) == 2:  # scikit-learn stores only the second class
            coefficients = np.hstack([np.zeros_like(coefficients), coefficients])
            intercepts = np.append(0, intercepts)
        return cls(coefficients, intercepts)

    def predict_proba(self, features: Array) -> Array:
        return softmax(features.astype(np.float64) @ self.coefficients + self.intercepts)
