"""The feature map under a ridge head, which `Classifier` and `Regressor` share."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from tschorus._utils.arrays import Array
from tschorus._utils.parallel import compute_gram_matrix, limit_blas_threads
from tschorus.data.cases import Cases
from tschorus.features.batching import split_into_chunks
from tschorus.features.channels import MAX_FULLY_PAIRED_CHANNELS
from tschorus.features.extraction import MeasuredCases, Measurements
from tschorus.features.invariants import Invariants
from tschorus.heads.ridge import RidgeSolution, solve_dual, solve_streamed, solve_with_best_penalty
from tschorus.heads.targets import Targets
from tschorus.models.default.feature_map import (
    FeatureMap,
    FeatureMapFit,
    build_extractor,
    fit_feature_map,
    select_descriptor_kinds,
)
from tschorus.models.descriptors.familiarity import ReferenceSample
from tschorus.models.descriptors.kernels import MeasurementCallback
from tschorus.networks.pyramid import Pyramid
from tschorus.progress import track_progress

# The maximum number of training cases that become the kernels' landmarks.
MAX_LANDMARKS = 1024
_MAX_FEATURES = 12_288
# With more cases than landmarks, the solver's time is quadratic in the features, so there are fewer.
_MAX_NYSTROEM_FEATURES = 6144
# The dual solver is the faster one up to this many cases per feature.
_MAX_DUAL_CASES_PER_FEATURE = 0.85
# It also holds out every case, and not only a third, so it is always used up to this many cases.
_MIN_DUAL_CASES = 2000
# Limits the measurements that are shared between folds to about 1 GB.
_MAX_PRECOMPUTED_VALUES = 250_000_000


@dataclass(frozen=True)
class RidgeModel:
    feature_map: FeatureMap
    coefficients: np.ndarray  # (linear features, outputs)
    landmark_coefficients: np.ndarray  # (landmarks, outputs)
    intercepts: np.ndarray

    @cached_property
    def _float64_coefficients(self) -> list[np.ndarray]:
        """Those of the pooled and of the extra features. Float32 rounding would depend on the batch size."""
        return np.split(self.coefficients.astype(np.float64), [self.feature_map.n_pooled_features])

    def compute_outputs(self, cases: Cases, device: str, callback: MeasurementCallback | None) -> dict[str, Array]:
        """Return the `(cases, outputs)` "scores", and the outputs of `callback` for the same measurements."""
        feature_map = self.feature_map
        pooled_coefficients, extra_coefficients = self._float64_coefficients

        def process_chunk(measurements: Measurements) -> dict[str, Array]:
            similarities = feature_map.compute_similarities(measurements)
            scores = similarities @ self.landmark_coefficients + self.intercepts
            if feature_map.n_pooled_features:
                scores += feature_map.compute_pooled_features(measurements).astype(np.float64) @ pooled_coefficients
            if callback is None:
                return {"scores": scores}
            return {"scores": scores} | callback(measurements, similarities / feature_map.amplitude)

        outputs = feature_map.extractor.map(process_chunk, cases, device)
        if feature_map.extras:
            for indices in split_into_chunks(cases):
                extra_features = feature_map.compute_extra_features(cases.select_rows(indices))
                outputs["scores"][indices] += extra_features @ extra_coefficients
        return outputs

    def compute_scores(self, cases: Cases, device: str) -> Array:
        return self.compute_outputs(cases, device, None)["scores"]


def _get_max_features(cases: Cases) -> int:
    return _MAX_FEATURES if len(cases) <= MAX_LANDMARKS else _MAX_NYSTROEM_FEATURES


def get_max_dual_cases(feature_count: int) -> int:
    """Return the number of cases above which the streamed solver is used."""
    return max(_MIN_DUAL_CASES, int(_MAX_DUAL_CASES_PER_FEATURE * feature_count))


def precompute_measurements(
    cases: Cases, pyramid: Pyramid, device: str, rng: np.random.Generator, invariants: Invariants | None = None
) -> Cases:
    """Return `cases` with all channels measured, if that costs less than measuring the selected ones in each fold."""
    extractor = build_extractor(cases, pyramid, _get_max_features(cases), rng, invariants)
    assert extractor.pools is not None
    n_channels = len(extractor.channels)
    if n_channels > MAX_FULLY_PAIRED_CHANNELS:
        return cases
    if len(cases) * n_channels * len(extractor.pools.columns) > _MAX_PRECOMPUTED_VALUES:
        return cases
    return MeasuredCases.from_cases(cases, select_descriptor_kinds(extractor, cases), device)


def fit_ridge_model(
    cases: Cases,
    targets: Targets,
    pyramid: Pyramid,
    transformers: list[Any],
    device: str,
    rng: np.random.Generator,
    invariants: Invariants | None = None,
) -> tuple[RidgeModel, RidgeSolution, ReferenceSample]:
    """Return the model, the solution with its held-out scores, and the sample of cases that are its landmarks."""
    extractor = build_extractor(cases, pyramid, _get_max_features(cases), rng.spawn(1)[0], invariants)
    extractor = select_descriptor_kinds(extractor, cases)
    order = targets.sample_stratified_order(rng)
    landmark_rows = order[:MAX_LANDMARKS]
    landmark_targets = targets.select_rows(landmark_rows)
    with track_progress("Fitting", len(cases)) as advance:
        fit = fit_feature_map(cases.select_rows(landmark_rows), landmark_targets, extractor, transformers, device, rng)
        solution = solve_with_best_penalty(fit.kernel, landmark_targets)
        advance(len(landmark_rows))
    sample = replace(fit.sample, solution=solution, rows=landmark_rows)
    if len(landmark_rows) < len(cases):
        model, solution = _fit_nystroem(
            fit, cases.select_rows(order), targets.select_rows(order), solution.penalty, device, rng
        )
        return model, solution, sample
    dual = solution.coefficients
    coefficients = fit.linear_features.T @ dual.astype(np.float32)
    return RidgeModel(fit.feature_map, coefficients, dual, solution.intercepts), solution, sample


def _fit_nystroem(
    fit: FeatureMapFit, cases: Cases, targets: Targets, penalty: float, device: str, rng: np.random.Generator
) -> tuple[RidgeModel, RidgeSolution]:
    """Fit the head to more cases than landmarks. `cases` must start with the landmarks of `fit`."""
    feature_map = fit.feature_map
    n_landmarks, n_linear = fit.linear_features.shape
    n_pooled = feature_map.n_pooled_features
    # The inner products of whitened similarities to the landmarks approximate the kernel.
    landmark_gram = fit.sample.similarities + 1e-5 * np.eye(n_landmarks)
    whitening = scipy.linalg.lapack.dtrtri(scipy.linalg.cholesky(landmark_gram, check_finite=False))[0]
    mean_similarity = landmark_gram.mean(axis=0)

    def whiten_similarities(similarities: np.ndarray) -> np.ndarray:
        return (similarities - mean_similarity) @ whitening

    def process_chunk(measurements: Measurements) -> tuple[np.ndarray, np.ndarray]:
        pooled = feature_map.compute_pooled_features(measurements)
        return pooled, whiten_similarities(feature_map.compute_similarities(measurements))

    def compute_features(rows: np.ndarray) -> np.ndarray:
        features = np.empty((len(rows), n_linear + n_landmarks), dtype=np.float32)
        is_landmark = rows < n_landmarks
        features[is_landmark, :n_linear] = fit.linear_features[rows[is_landmark]]
        features[is_landmark, n_linear:] = whiten_similarities(fit.sample.similarities[rows[is_landmark]])
        new_rows = np.flatnonzero(~is_landmark)
        if len(new_rows):
            new_cases = cases.select_rows(rows[new_rows])
            features[new_rows, n_pooled:n_linear] = feature_map.compute_extra_features(new_cases)
            with limit_blas_threads(multithreaded=False):
                for indices, (pooled, whitened) in feature_map.extractor.map_chunks(process_chunk, new_cases, device):
                    features[new_rows[indices], :n_pooled] = pooled
                    features[new_rows[indices], n_linear:] = whitened
                    advance(len(indices))
        return features

    with (
        track_progress("Fitting", len(cases), completed=n_landmarks) as advance,
        limit_blas_threads(multithreaded=True),
    ):
        if len(cases) > get_max_dual_cases(n_linear + n_landmarks):
            solution = solve_streamed(compute_features, targets, penalty, rng)
            coefficients = solution.coefficients
        else:
            features = compute_features(np.arange(len(cases)))
            solution = solve_dual(compute_gram_matrix(features), targets, penalty)
            coefficients = features.T @ solution.coefficients.astype(np.float32)

    landmark_coefficients = whitening @ coefficients[n_linear:]
    intercepts = solution.intercepts - mean_similarity @ landmark_coefficients
    model = RidgeModel(feature_map, coefficients[:n_linear].astype(np.float32), landmark_coefficients, intercepts)
    return model, solution
