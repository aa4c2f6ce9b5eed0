"""Weights the blocks of the default model's feature map without labels.

Labels normally decide whether shape or spectrum matters. Without them, the data's smoothness decides: sound and
vibration oscillate so fast that a coarse outline of a case is noise, whereas slow sensors are little else.
"""

from dataclasses import replace

import numpy as np

from tschorus._utils.parallel import compute_gram_matrix
from tschorus.data.cases import Cases
from tschorus.features.extraction import FeatureExtractor, Measurements
from tschorus.heads.kernels import DEFAULT_AMPLITUDE
from tschorus.heads.targets import Targets
from tschorus.models.default.feature_map import FeatureMap, FeatureMapFit, fit_feature_map

# Each block's weight for oscillating data and for smooth data. They are interpolated over _SMOOTHNESS_RANGE.
_BLOCK_WEIGHTS = {
    "level": (0.04, 0.1),
    "outline": (0.0, 0.08),
    "roughness": (0.06, 0.12),
    "relative_roughness": (0.1, 0.08),
    "spectrum": (1.0, 0.1),
    "envelope": (0.08, 0.08),
    "spectrogram": (0.3, 0.1),
    "correlations": (0.3, 0.3),
    "pools": (0.0, 0.25),
}
_SMOOTHNESS_RANGE = 0.05, 0.2
# Faster than the classifier's decay, so that a block in which two cases are far apart has little effect on their rank.
_DECAY = 1.2


def compute_smoothness(measurements: Measurements) -> float:
    """Return the fraction of a channel's variance that the outlines of the cases retain, as a median over channels."""
    outlines = measurements["outline"]
    means = measurements["level"][..., :1]
    stds = np.exp(measurements["roughness"][..., :1])
    # The scaling prevents overflow in the squares.
    scale = np.maximum(np.abs(outlines).max(axis=(0, 2)), stds.max(axis=(0, 2)))[:, None]
    outlines, means, stds = (values / np.where(scale > 0, scale, 1) for values in (outlines, means, stds))
    variances = np.square(stds).mean(axis=(0, 2)) + means.var(axis=(0, 2))
    is_varying = variances > 0
    return float(np.median(outlines.var(axis=(0, 2))[is_varying] / variances[is_varying])) if is_varying.any() else 1.0


def rebuild_fit(fit: FeatureMapFit, feature_map: FeatureMap, linear_features: np.ndarray) -> FeatureMapFit:
    """Return `fit` with another `feature_map`, and with the kernel among the landmarks of that map."""
    similarities = np.sum([kernel.compute_landmark_gram() for kernel in feature_map.kernels.values()], axis=0)
    kernel = similarities + (compute_gram_matrix(linear_features) if linear_features.size else 0)
    return replace(fit, feature_map=feature_map, linear_features=linear_features, kernel=kernel)


def fit_unsupervised_feature_map(
    sample: Cases, extractor: FeatureExtractor, device: str, rng: np.random.Generator
) -> FeatureMapFit:
    # With one class per case nothing can be cross-validated, so all features and channels get equal weights.
    fit = fit_feature_map(sample, Targets.from_classes(np.arange(len(sample))), extractor, [], device, rng)
    feature_map = fit.feature_map
    smoothness = compute_smoothness(fit.sample.measurements)
    weights = {
        block: float(np.interp(smoothness, _SMOOTHNESS_RANGE, _BLOCK_WEIGHTS.get(block, (0, 0))))
        for block in [*feature_map.kernels, "pools"]
    }
    total_weight = sum(weights.values())
    kernels = {
        kind: replace(kernel, amplitude=DEFAULT_AMPLITUDE * weights[kind] / total_weight, decay=_DECAY)
        for kind, kernel in feature_map.kernels.items()
        if weights[kind]
    }
    pool_scaler = feature_map.pool_scaler
    if pool_scaler and weights["pools"]:
        squared_norm = weights["pools"] / total_weight
        linear_features = fit.linear_features * (squared_norm / pool_scaler.squared_norm) ** 0.5
        feature_map = replace(feature_map, kernels=kernels, pool_scaler=replace(pool_scaler, squared_norm=squared_norm))
    else:
        linear_features = fit.linear_features[:, :0]
        feature_map = replace(
            feature_map, extractor=feature_map.descriptor_extractor, kernels=kernels, pool_scaler=None
        )
    return rebuild_fit(fit, feature_map, linear_features)
