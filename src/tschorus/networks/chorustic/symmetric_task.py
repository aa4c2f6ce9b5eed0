"""The compact task level of ChorusTIC, which is invariant to feature order and equivariant to class order.

The paper's task level must learn both symmetries, from more episodes than are feasible on a CPU. Here they are part
of the architecture, so it has few weights and accepts any number of features and classes.

A case is represented by a direction in feature space and a small token per class. In each layer it attends to the
context by cosine similarity, with a broad (high-temperature) and a sharp (low-temperature) head. The messages update
its tokens and deflate its direction by the attended mean, so that the next layer fits the residual. Only the context
provides keys and values, so queries are independent. Finally, the centroid head adjusts the logits using the query's
projections on `CentroidDiscriminants`.

The arrays are small and vary in shape, so this network runs directly on NumPy or torch and is never traced.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.random import Generator

from tschorus._utils.arrays import Array, get_namespace
from tschorus.networks.base import Network, Weights, initialize_layer
from tschorus.networks.engine import operations
from tschorus.networks.engine.runtime import parallel_map

# A discriminant weights each feature by its significance to one of these powers, from uniform to sparse.
_SIGNIFICANCE_EXPONENTS = (0, 2, 8)
_VARIANCE_FLOOR = 0.05  # as a fraction of the mean variance

_N_DISCRIMINANTS = len(_SIGNIFICANCE_EXPONENTS)
_N_CLASS_STATISTICS = 2 * _N_DISCRIMINANTS + 4

_N_SIZE_INPUTS = 2  # the numbers of cases and of classes
_N_COLUMN_INPUTS = 6
_LOGIT_SCALE = 8.0
_N_CLASS_SCORES = _N_DISCRIMINANTS + 1  # per query and class: one per discriminant, and the layers' logit
_FEED_FORWARD_STEP = 0.1
_MAX_DEFLATION = 0.7  # a higher value would leave mostly rounding error in a direction
_MAX_LOG_GAIN = 6
_CASE_BATCH_SIZE = 256  # attention uses memory for each pair of a case and a context case

# Inputs of the confidence head: see `compute_calibration_evidence`.
_CANDIDATE_LOGIT_SCALES = np.array([0.25, 0.5, 0.7, 1.4, 2, 4])
_N_EVIDENCE_INPUTS = 2 * len(_CANDIDATE_LOGIT_SCALES) + 2


def _compute_averaging_weights(members: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return normalized weights and `(sets, 1)` effective sample sizes for a `(sets, cases)` mask."""
    rows = members * weights
    rows /= rows.sum(axis=1, keepdims=True) + 1e-300
    return rows, 1 / (np.sum(rows**2, axis=1, keepdims=True) + 1e-12)


@dataclass(frozen=True)
class CentroidDiscriminants:
    """One-versus-rest linear discriminants, from the mean of the other classes to each class centroid.

    Attention compares cases on all features, and so misses a signal that is present in few features and few cases.
    These discriminants emphasize the features that separate a class. They have no trained weights: the centroid head
    learns how to weight them. Along a discriminant, the other classes have mean 0 and standard deviation near 1.
    """

    directions: Array  # (discriminants * classes, features)
    offsets: Array  # (discriminants, classes)
    separations: Array  # (discriminants, classes): the projection of each class centroid
    class_statistics: Array  # (classes, _N_CLASS_STATISTICS): unit-scale significance measures

    @classmethod
    def from_context(
        cls, centred: Array, codes: np.ndarray, weights: np.ndarray, make_constant: Callable[..., Array]
    ) -> Self:
        """Fit to centred `(cases, features)` context. `make_constant` converts NumPy values to its array type."""
        xp = get_namespace(centred)
        n_classes = codes.max() + 1
        members = codes == np.arange(n_classes)[:, None]
        class_weights, class_sizes = map(make_constant, _compute_averaging_weights(members, weights))
        rest_weights, rest_sizes = map(make_constant, _compute_averaging_weights(~members, weights))
        case_weights = make_constant(weights[None] / weights.sum())
        class_priors = np.bincount(codes, weights) / weights.sum()

        variance = case_weights @ (centred * centred) + 1e-6
        variance = variance + _VARIANCE_FLOOR * xp.mean(variance)
        differences = (class_weights - rest_weights) @ centred
        significance = differences * differences / variance / (1 / class_sizes + 1 / rest_sizes)
        max_significance = xp.max(significance, axis=1, keepdims=True) + 1e-9
        directions = xp.concat(
            [
                differences / variance * (significance / max_significance + 1e-3) ** exponent
                for exponent in _SIGNIFICANCE_EXPONENTS
            ]
        )
        directions = directions / xp.sqrt(xp.sum(directions * directions * variance, axis=1, keepdims=True) + 1e-12)

        projections = xp.reshape(directions @ centred.T, (_N_DISCRIMINANTS, n_classes, -1))
        class_mean, class_variance = _compute_weighted_moments(projections, class_weights)
        rest_mean, rest_variance = _compute_weighted_moments(projections, rest_weights)
        scale = xp.sqrt(rest_variance + _VARIANCE_FLOOR * _compute_weighted_moments(projections, case_weights)[1])
        separations = (class_mean - rest_mean) / scale
        class_statistics = [
            xp.asinh(separations).T - 1,
            xp.asinh(xp.sqrt(class_variance) / scale).T - 0.7,
            xp.log(class_sizes) / 2 - 1,
            make_constant(np.log(class_priors[:, None] * n_classes + 1e-3) / 2),
            xp.log(max_significance + 1) - 2.5,
            xp.log(xp.mean(significance, axis=1, keepdims=True) + 0.1),
        ]
        return cls(
            directions / xp.reshape(scale, (-1, 1)), rest_mean / scale, separations, xp.concat(class_statistics, axis=1)
        )

    def project(self, centred: Array) -> tuple[Array, Array]:
        """Return each query's projection on each discriminant, and its log-odds under Gaussian classes.

        Both have shape `(queries, classes, _N_DISCRIMINANTS)`, and are compressed with asinh to limit outliers.
        """
        xp = get_namespace(centred)
        projections = xp.reshape(centred @ self.directions.T, (len(centred), _N_DISCRIMINANTS, -1)) - self.offsets
        log_odds = self.separations * (projections - self.separations / 2)
        return xp.asinh(projections).mT, xp.asinh(log_odds / 2).mT


def _compute_weighted_moments(projections: Array, weights: Array) -> tuple[Array, Array]:
    """Return the weighted mean and variance over the last axis, which indexes cases."""
    xp = get_namespace(projections)
    mean = xp.sum(projections * weights, axis=-1)
    return mean, xp.sum((projections - mean[..., None]) ** 2 * weights, axis=-1) + 1e-6


@dataclass(frozen=True)
class SymmetricConfig:
    symmetric_layers: int = 0  # 0 selects the paper's task level
    token_width: int = 8
    value_width: int = 2
    token_hidden: int = 32
    max_features: int = 4096  # beyond this, the features with the highest gain are kept
    variance_prior_cases: int = 4  # pseudo-count for shrinking a feature's variance toward the mean variance
    rounding_std: float = 1e-3  # variation over the context below this is mostly rounding error


@dataclass(frozen=True)
class LabelledContext:
    """The labelled cases that queries attend to. Every class code from 0 to the maximum must occur."""

    features: Array  # (cases, slots, features)
    slot_repeats: np.ndarray  # for each slot, the number of slots that have its channel
    codes: np.ndarray
    weights: np.ndarray  # sample weights

    def select_rows(self, indices: np.ndarray) -> Self:
        """Return the cases at `indices`, with their class codes renumbered from 0."""
        codes = np.unique(self.codes[indices], return_inverse=True)[1]
        return type(self)(self.features[indices], self.slot_repeats, codes, self.weights[indices])


@dataclass(frozen=True)
class _ContextSummary:
    """Statistics of the context that are computed before attention."""

    case_weights: Array  # (1, cases), summing to 1
    class_priors: Array  # (1, classes)
    size_inputs: Array
    mean: Array
    gain: Array
    columns: Array  # indices of the selected features

    def center_features(self, features: Array) -> Array:
        """Return the `(cases, selected features)` values minus the context mean."""
        return get_namespace(features).reshape(features, (len(features), -1))[:, self.columns] - self.mean


@dataclass(frozen=True)
class _LayerCache:
    """The keys, values and normalization statistics of the context in one layer."""

    keys: Array  # (cases, features)
    values: Array  # (2 heads, cases, classes * value width)
    means: tuple[Array, ...]  # context means of the directions and of the two broad messages
    gain: Array  # rescales the broad messages to the magnitude of the directions


@dataclass(frozen=True)
class ContextCache:
    """The encoded context: everything that is needed to classify queries."""

    summary: _ContextSummary
    layers: list[_LayerCache]
    centroids: CentroidDiscriminants


def compute_calibration_evidence(logits: list[np.ndarray], codes: list[np.ndarray]) -> np.ndarray:
    """Summarize the log-likelihood of held-out `logits` under each of `_CANDIDATE_LOGIT_SCALES`."""
    gains = [np.zeros((0, len(_CANDIDATE_LOGIT_SCALES) + 1))]
    for fold_logits, fold_codes in zip(logits, codes, strict=True):
        rows = np.arange(len(fold_codes))
        probabilities = [
            operations.softmax(scale * fold_logits)[rows, fold_codes] for scale in (1, *_CANDIDATE_LOGIT_SCALES)
        ]
        log_likelihoods = np.log(np.stack(probabilities, axis=1) + 1e-3)
        gains.append(np.hstack([log_likelihoods[:, :1], log_likelihoods[:, 1:] - log_likelihoods[:, :1]]))
    by_case = np.vstack(gains)
    totals = by_case.sum(axis=0)
    means = totals / max(1, len(by_case))
    return np.hstack([np.log1p(len(by_case)) / 2 - 2, np.asinh(totals[1:]) / 2, np.asinh(4 * means)], dtype=np.float32)


def _initialize_mlp(rng: Generator, name: str, inputs: int, hidden: int, outputs: int) -> Weights:
    """Initialize a two-layer perceptron whose initial output is zero."""
    last = {f"{name}.1.weight": np.zeros((outputs, hidden)), f"{name}.1.bias": np.zeros(outputs)}
    return initialize_layer(rng, f"{name}.0", hidden, inputs) | last


def _append_broadcast(values: Array, shared: Array) -> Array:
    """Broadcast `shared` and append it to the last axis of `values`."""
    xp = get_namespace(values)
    return xp.concat([values, xp.broadcast_to(shared, (*values.shape[:-1], shared.shape[-1]))], axis=-1)


def _compute_row_norms(rows: Array, epsilon: float) -> Array:
    xp = get_namespace(rows)
    return xp.sqrt(xp.sum(rows * rows, axis=1, keepdims=True) + epsilon)


@dataclass(frozen=True, eq=False, repr=False)
class SymmetricTaskModel(Network):
    config: SymmetricConfig

    @classmethod
    def initialize_weights(cls, config: SymmetricConfig, rng: Generator) -> Weights:
        """Initialize as a weighted vote, in which a token's first element is its label residual."""
        width = config.token_width
        hidden = config.token_hidden
        first = np.eye(width)[0]
        weights = _initialize_mlp(rng, "columns", _N_COLUMN_INPUTS + _N_SIZE_INPUTS, hidden, 1)
        weights |= _initialize_mlp(rng, "confidence", 2 + _N_EVIDENCE_INPUTS + _N_SIZE_INPUTS, 2 * hidden, 1)
        weights |= initialize_layer(rng, "labels", width, 3, bias=False)
        weights["labels.weight"][0] = 1, 0, 0
        weights["decode.weight"] = -first[None]
        for layer in range(config.symmetric_layers):
            name = f"layers.{layer}"
            weights[f"{name}.log_sharpness"] = np.log([1.0, 8.0])  # of the broad head and the sharp one
            weights[f"{name}.turn"] = np.zeros(1)
            weights |= initialize_layer(rng, f"{name}.value", 2 * config.value_width, width, bias=False)
            weights[f"{name}.value.weight"][0] = first
            weights[f"{name}.output.weight"] = -np.outer(first, np.eye(2 * config.value_width)[0])
            weights |= _initialize_mlp(rng, f"{name}.gate", _N_SIZE_INPUTS + 1, hidden // 2, 2)
            weights |= _initialize_mlp(rng, f"{name}.feed", 2 * width + _N_SIZE_INPUTS + 1, hidden, width)
        return weights | _initialize_mlp(
            rng,
            "centroids",
            4 * _N_CLASS_SCORES + _N_CLASS_STATISTICS + _N_SIZE_INPUTS,
            2 * hidden,
            1 + _N_CLASS_SCORES,
        )

    def get_hidden_weight_slices(self) -> dict[str, slice]:
        return {}

    def _apply_mlp(self, name: str, values: Array) -> Array:
        return self._apply_linear(f"{name}.1", operations.relu(self._apply_linear(f"{name}.0", values)))

    def _compute_log_gains(
        self, variance: Array, explained: Array, n_cases: float, n_classes: int, size_inputs: Array
    ) -> Array:
        """Return log feature gains, from `(slots, features)` variances and the fractions that classes explain."""
        xp = get_namespace(variance)
        residual_dof = max(n_cases - n_classes, 0)
        chance_level = (n_classes - 1) / (n_classes - 1 + residual_dof + 1e-6)
        excess = (explained - chance_level) / (1 - chance_level + 1e-2) * min(residual_dof, 1)
        significance = xp.asinh(excess * (residual_dof / (8 * n_classes) ** 0.5)) / 2
        feature_inputs = xp.stack([2 * excess, significance], axis=-1)
        slot_mean = xp.mean(feature_inputs, axis=1, keepdims=True)
        overall_mean = xp.mean(slot_mean, axis=0, keepdims=True)
        log_relative_std = xp.log(variance / xp.mean(variance) + 1e-2)[..., None] / 2
        inputs = _append_broadcast(
            xp.concat([log_relative_std, feature_inputs - overall_mean], axis=-1), slot_mean - overall_mean
        )
        log_gains = self._apply_mlp(
            "columns", _append_broadcast(_append_broadcast(inputs, overall_mean[..., -1:]), size_inputs)
        )[..., 0]
        return _MAX_LOG_GAIN * xp.tanh(log_gains / _MAX_LOG_GAIN)

    def _build_summary(self, context: LabelledContext) -> _ContextSummary:
        xp = get_namespace(context.features)
        config = self.config
        slot_shape = context.features.shape[1:]
        case_weights = context.weights / context.weights.sum()
        class_priors = np.bincount(context.codes, case_weights)
        n_classes = len(class_priors)
        n_cases = float(1 / np.sum(case_weights**2))  # the effective sample size
        size_inputs = self._make_constant([np.log(n_cases) / 2 - 2, np.log(n_classes) - 1.5])
        class_means = self._make_constant(
            (context.codes == np.arange(n_classes)[:, None]) * case_weights / class_priors[:, None]
        )
        case_weights = self._make_constant(case_weights[None])
        class_priors = self._make_constant(class_priors[None])

        features = xp.reshape(context.features, (len(context.codes), -1))
        mean = case_weights @ features
        centred = features - mean
        variance = xp.reshape(case_weights @ (centred * centred), slot_shape) + config.rounding_std**2
        between_variance = xp.reshape(class_priors @ (class_means @ centred) ** 2, slot_shape)
        log_gains = self._compute_log_gains(variance, between_variance / variance, n_cases, n_classes, size_inputs)
        # A channel's total weight is independent of the number of slots that it fills.
        gain = xp.reshape(xp.exp(log_gains) * self._make_constant(context.slot_repeats[:, None] ** -0.5), (-1,))
        columns = xp.argsort(-gain, stable=True)[: config.max_features] if len(gain) > config.max_features else ...
        gain = gain[columns] / _compute_row_norms(gain[columns][None], 0)

        prior = config.variance_prior_cases
        shrunk_variance = (variance * n_cases + xp.mean(variance) * prior) / (n_cases + prior)
        gain = gain / xp.sqrt(xp.reshape(shrunk_variance, (-1,))[columns])
        return _ContextSummary(case_weights, class_priors, size_inputs, mean[:, columns], gain, columns)

    def _embed_cases(
        self, features: Array, summary: _ContextSummary, codes: np.ndarray | None = None
    ) -> tuple[Array, Array]:
        """Return `(cases, features)` directions and `(cases, classes, width)` tokens. Queries have no `codes`."""
        xp = get_namespace(features)
        scaled = summary.center_features(features) * summary.gain
        n_classes = summary.class_priors.shape[1]
        is_labelled = self._make_constant(np.full((len(features), n_classes), codes is not None))
        labels = is_labelled if codes is None else self._make_constant(np.eye(n_classes)[codes]) - summary.class_priors
        log_prior = xp.broadcast_to(xp.log(summary.class_priors * n_classes + 1e-3) / 2, labels.shape)
        tokens = self._apply_linear("labels", xp.stack([labels, is_labelled, log_prior], axis=-1))
        return scaled / _compute_row_norms(scaled, 0.01), tokens

    def _compute_messages(
        self, name: str, directions: Array, keys: Array, values: Array, case_weights: Array
    ) -> list[Array]:
        """Return the broad head's weighted means of keys and of values, and the sharp head's mean of values."""
        xp = get_namespace(directions)
        inverse_temperatures = xp.exp(self.weights[f"{name}.log_sharpness"])
        bias = xp.log(case_weights)

        def attend(start: int) -> tuple[Array, Array, Array]:
            cosines = directions[start : start + _CASE_BATCH_SIZE] @ keys.T
            broad = operations.softmax(inverse_temperatures[0] * cosines + bias)
            sharp = operations.softmax(inverse_temperatures[1] * cosines + bias)
            return broad @ keys, broad @ values[0], sharp @ values[1]

        starts = range(0, len(directions), _CASE_BATCH_SIZE)
        parts = parallel_map(attend, starts, "cpu") if xp is np else map(attend, starts)
        return [xp.concat(message) for message in zip(*parts, strict=True)]

    def _apply_messages(
        self,
        name: str,
        directions: Array,
        tokens: Array,
        messages: list[Array],
        layer_cache: _LayerCache,
        size_inputs: Array,
    ) -> tuple[Array, Array]:
        xp = get_namespace(tokens)
        mean_direction, mean_attended, mean_broad = layer_cache.means
        attended, broad, sharp = messages
        global_inputs = xp.concat([size_inputs, xp.log(xp.abs(layer_cache.gain) + 1) / 2 - 1.5])
        gates = 1 + xp.tanh(self._apply_mlp(f"{name}.gate", global_inputs) / 3)
        heads = [gates[0] * layer_cache.gain * (broad - mean_broad), gates[1] * sharp]
        by_class = xp.concat([xp.reshape(head, (*tokens.shape[:2], -1)) for head in heads], axis=-1)
        tokens = tokens + self._apply_linear(f"{name}.output", by_class)
        with_class_max = _append_broadcast(tokens, xp.max(tokens, axis=1, keepdims=True))
        tokens = tokens + _FEED_FORWARD_STEP * self._apply_mlp(
            f"{name}.feed", _append_broadcast(with_class_max, global_inputs)
        )

        deflation = _MAX_DEFLATION * (1 + xp.tanh(self.weights[f"{name}.turn"])) / 2
        deflated = directions - mean_direction - deflation * layer_cache.gain * (attended - mean_attended)
        return deflated * (_compute_row_norms(directions, 1e-12) / _compute_row_norms(deflated, 1e-6)), tokens

    def encode_context(self, context: LabelledContext) -> ContextCache:
        """Pass the context through all layers, and cache what queries attend to."""
        xp = get_namespace(context.features)
        summary = self._build_summary(context)
        case_weights = summary.case_weights
        directions, tokens = self._embed_cases(context.features, summary, context.codes)
        layer_caches = []
        for layer in range(self.config.symmetric_layers):
            name = f"layers.{layer}"
            by_head = xp.reshape(self._apply_linear(f"{name}.value", tokens), (*tokens.shape[:2], 2, -1))
            values = xp.reshape(xp.permute_dims(by_head, (2, 0, 1, 3)), (2, len(tokens), -1))
            messages = self._compute_messages(name, directions, directions, values, case_weights)

            # As the directions become orthogonal, broad attention approaches a uniform mean and its messages vanish.
            # This normalization restores their magnitude. It depends only on the directions.
            means = tuple(case_weights @ array for array in (directions, *messages[:2]))
            attended = messages[0] - means[1]
            gain = xp.sum(case_weights @ (attended * directions), axis=1) / (
                xp.sum(case_weights @ (attended * attended), axis=1) + 1e-10
            )
            layer_caches.append(_LayerCache(directions, values, means, gain))
            directions, tokens = self._apply_messages(
                name, directions, tokens, messages, layer_caches[-1], summary.size_inputs
            )
        centroids = CentroidDiscriminants.from_context(
            summary.center_features(context.features), context.codes, context.weights, self._make_constant
        )
        return ContextCache(summary, layer_caches, centroids)

    def compute_layer_logits(self, features: Array, cache: ContextCache) -> Array:
        """Map `(queries, slots, features)` to `(queries, classes)` logits, without the centroid head."""
        summary = cache.summary
        directions, tokens = self._embed_cases(features, summary)
        for layer, layer_cache in enumerate(cache.layers):
            name = f"layers.{layer}"
            messages = self._compute_messages(
                name, directions, layer_cache.keys, layer_cache.values, summary.case_weights
            )
            directions, tokens = self._apply_messages(
                name, directions, tokens, messages, layer_cache, summary.size_inputs
            )
        return _LOGIT_SCALE * self._apply_linear("decode", tokens)[..., 0]

    def compute_logits(self, features: Array, cache: ContextCache) -> Array:
        """Return the layer logits, adjusted by the centroid head, which weights each class score."""
        xp = get_namespace(features)
        logits = self.compute_layer_logits(features, cache)
        projections, log_odds = cache.centroids.project(cache.summary.center_features(features))
        margins = xp.asinh((logits - xp.max(logits, axis=1, keepdims=True)) / 2)
        class_scores = xp.concat([log_odds, margins[..., None]], axis=-1)
        class_inputs = xp.concat([projections, class_scores, 2 * operations.softmax(logits)[..., None] - 1], axis=-1)
        with_class_max = _append_broadcast(class_inputs, xp.max(class_inputs, axis=1, keepdims=True))
        inputs = _append_broadcast(
            _append_broadcast(with_class_max, cache.centroids.class_statistics), cache.summary.size_inputs
        )
        adjustment = self._apply_mlp("centroids", inputs)
        return logits + 2 * adjustment[..., 0] + xp.sum(adjustment[..., 1:] * class_scores, axis=-1) / 2

    def calibrate_logits(self, logits: Array, evidence: Array, size_inputs: Array) -> Array:
        """Rescale `logits` with the confidence head, given the result of `compute_calibration_evidence`."""
        xp = get_namespace(logits)
        probabilities = operations.softmax(logits)
        confidence = xp.stack([xp.max(probabilities, axis=1), xp.sum(probabilities**2, axis=1)], axis=1)
        log_scale = self._apply_mlp(
            "confidence", _append_broadcast(_append_broadcast(confidence, evidence), size_inputs)
        )
        return logits * xp.exp(3 * xp.tanh(log_scale / 3))
