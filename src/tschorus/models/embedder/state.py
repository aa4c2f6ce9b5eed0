"""The fitted state of `Embedder`: kernel principal components of the default model's features."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

from tschorus._utils.arrays import Array
from tschorus.data.cases import Cases
from tschorus.heads.ridge import solve_with_best_penalty
from tschorus.heads.targets import Targets
from tschorus.models.default.feature_map import FeatureMapFit
from tschorus.models.default.ridge_model import RidgeModel

MAX_COMPONENTS = 256
# Components below this fraction of the largest eigenvalue are float32 rounding error.
_MIN_RELATIVE_EIGENVALUE = 1e-5
# The root mean square norm of the principal components, relative to that of the predicted targets.
_COMPONENT_GAIN = 0.3


def _compute_principal_directions(kernel: np.ndarray) -> np.ndarray:
    """Return `(cases, components)` dual coefficients of the centred kernel's principal components, largest first."""
    centered = kernel - kernel.mean(axis=0)
    centered -= centered.mean(axis=1, keepdims=True)
    eigenvalues, eigenvectors = (values[..., ::-1][..., :MAX_COMPONENTS] for values in scipy.linalg.eigh(centered))
    is_significant = eigenvalues > _MIN_RELATIVE_EIGENVALUE * max(eigenvalues[0], 1)
    directions = eigenvectors / np.sqrt(np.where(is_significant, eigenvalues, np.inf))
    # The sign of an eigenvector is arbitrary, so it is fixed for reproducibility across platforms.
    signs = np.sign(np.take_along_axis(directions, np.abs(directions).argmax(axis=0)[None], axis=0))
    return (directions * signs)[:, : max(1, len(kernel) - 1)]


def _compute_output_norm(kernel: np.ndarray, dual: np.ndarray, intercepts: np.ndarray) -> float:
    """Return the root mean square norm of the training cases' outputs, or 1 if they are all zero."""
    return float(np.linalg.norm(kernel @ dual + intercepts)) / len(kernel) ** 0.5 or 1.0


def _fit_target_head(kernel: np.ndarray, targets: Targets) -> tuple[np.ndarray, np.ndarray]:
    """Return the dual coefficients and intercepts for `targets`, which belong to the first cases of `kernel`."""
    n_labelled = len(targets)
    solution = solve_with_best_penalty(kernel[:n_labelled, :n_labelled], targets)
    dual, intercepts = solution.coefficients, solution.intercepts
    if targets.is_classification:
        # Centring on the class priors instead would turn slight evidence for a rare class into its direction.
        intercepts = intercepts - 1 / len(intercepts)
    if len(intercepts) > MAX_COMPONENTS:  # a random projection approximately preserves the distances between classes
        projection = np.random.default_rng(0).standard_normal((len(intercepts), MAX_COMPONENTS))
        dual, intercepts = dual @ projection, intercepts @ projection
    return np.pad(dual, ((0, len(kernel) - n_labelled), (0, 0))), intercepts


@dataclass(frozen=True)
class EmbedderState:
    model: RidgeModel  # its outputs are the embedding before normalization

    exportable = True

    @classmethod
    def fit(cls, fit: FeatureMapFit, targets: Targets | None) -> Self:
        """With `targets`, which belong to the first cases of `fit`, the leading features are their predictions."""
        kernel = fit.kernel.astype(np.float64)
        dual = _compute_principal_directions(kernel)
        heads = [(dual, -kernel.mean(axis=0) @ dual, _COMPONENT_GAIN)]
        if targets is not None:
            heads.insert(0, (*_fit_target_head(kernel, targets), 1.0))
        # Each head's intercepts are the last row.
        parameters = np.hstack(
            [
                np.vstack([dual, intercepts]) * gain / _compute_output_norm(kernel, dual, intercepts)
                for dual, intercepts, gain in heads
            ]
        )
        coefficients = fit.linear_features.T @ parameters[:-1].astype(np.float32)
        return cls(RidgeModel(fit.feature_map, coefficients, parameters[:-1], parameters[-1]))

    @property
    def n_features(self) -> int:
        return len(self.model.intercepts)

    def embed_cases(self, cases: Cases, device: str) -> Array:
        """Return float32 `(cases, features)` rows of unit norm. ONNX export traces this method."""
        values = self.model.compute_scores(cases, device)
        return (values / np.sqrt(np.vecdot(values, values)[:, None] + 1e-12)).astype(np.float32)
