"""Ensembles that classify queries from a labelled context, with size limits on the key-value cache.

`ShiftEnsemble` runs the paper's task level, and `SymmetricEnsemble` runs the symmetric task level.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tschorus.heads.targets import Targets
from tschorus.networks.chorustic.signal_encoder import N_SLOTS, count_slot_repeats
from tschorus.networks.chorustic.symmetric_task import LabelledContext, SymmetricConfig, SymmetricTaskModel
from tschorus.networks.chorustic.task_model import MAX_CLASSES, TaskConfig, TaskModel
from tschorus.networks.engine.operations import softmax
from tschorus.networks.engine.runtime import run_forward

_MIN_RELATIVE_WEIGHT = 1e-9  # of the maximum; lower weights cause slow denormal arithmetic in attention
_QUERY_BATCH_SIZE = 1024

_FOLD_COUNT = 5
_MAX_CV_CASES = 600


def select_stratified_subset(keys: np.ndarray, codes: np.ndarray, size: int, offset: float = 0) -> np.ndarray:
    """Return the indices of about `size` cases, including some of every class.

    Cases are evenly spaced in the order of `keys`, so the input order has no effect. Subsets with different values of
    `offset`, in [0, 1), overlap as little as possible.
    """
    selected = []
    for code in range(codes.max() + 1):
        members = np.flatnonzero(codes == code)
        ordered = members[keys[members].argsort()]
        count = -(-len(members) * size // len(codes))
        positions = (np.arange(count) + offset) * len(members) / count
        selected.append(ordered[positions.astype(int)])
    return np.concatenate(selected)


def reshape_by_slot(features: np.ndarray) -> np.ndarray:
    """Reshape `(draws, cases, features)` to `(cases, draws * slots, slot features)`."""
    n_draws, n_cases, _ = features.shape
    return features.swapaxes(0, 1).reshape(n_cases, n_draws * N_SLOTS, -1)


def build_symmetric_context(
    features: np.ndarray, slots: np.ndarray, codes: np.ndarray, weights: np.ndarray | None
) -> LabelledContext:
    weights = np.ones(len(codes)) if weights is None else (weights / weights.max()).clip(min=_MIN_RELATIVE_WEIGHT)
    return LabelledContext(reshape_by_slot(features), count_slot_repeats(slots), codes, weights)


@dataclass(frozen=True)
class SymmetricBudget:
    """The size limits of `SymmetricEnsemble`."""

    cache_bytes: int = 512 << 20
    max_context_cases: int = 10_000  # attention time is quadratic in this

    def plan_members(self, network: SymmetricConfig, n_cases: int, n_features: int, n_classes: int) -> tuple[int, int]:
        """Return the number of members and the context cases per member."""
        values_per_case = min(n_features, network.max_features) + 2 * n_classes * network.value_width
        capacity = max(1, self.cache_bytes // (4 * values_per_case * network.symmetric_layers))
        used_count = min(n_cases, capacity)
        n_members = -(-used_count // self.max_context_cases)
        return n_members, used_count // n_members


class SymmetricEnsemble:
    """The symmetric task level on all draws at once. A large context is partitioned among several members."""

    def __init__(
        self, model: SymmetricTaskModel, budget: SymmetricBudget, context: LabelledContext, evidence: np.ndarray
    ) -> None:
        self._model = model
        self._evidence = evidence
        codes = context.codes
        n_members, size = budget.plan_members(model.config, len(codes), context.features[0].size, codes.max() + 1)
        keys = context.features[:, 0, -1]
        subsets = [
            select_stratified_subset(keys, codes, size, offset=member / n_members) for member in range(n_members)
        ]
        self._encodings = [model.encode_context(context.select_rows(subset)) for subset in subsets]

    def _compute_logits(self, queries: np.ndarray) -> np.ndarray:
        logits = np.mean([self._model.compute_logits(queries, encoding) for encoding in self._encodings], axis=0)
        return self._model.calibrate_logits(logits, self._evidence, self._encodings[0].summary.size_inputs)

    def predict_proba(self, features: np.ndarray, device: str) -> np.ndarray:
        """Return probabilities for `(draws, queries, features)` features. Runs on the CPU for any `device`."""
        queries = reshape_by_slot(features)
        # Some BLAS kernels round differently by row position, so queries are sorted by a feature value.
        order = queries[:, 0, -1].argsort()
        batches = np.split(order, range(_QUERY_BATCH_SIZE, len(order), _QUERY_BATCH_SIZE))
        logits = np.concatenate([self._compute_logits(queries[batch]) for batch in batches], dtype=np.float64)
        return softmax(logits[order.argsort()])


@dataclass(frozen=True)
class Context:
    """The labelled cases that the paper's task level attends to."""

    rows: np.ndarray  # (cases, features)
    labels: np.ndarray  # (labellings, cases)
    weights: np.ndarray | None  # (cases,)

    def select_rows(self, rows: np.ndarray) -> Context:
        return Context(self.rows[rows], self.labels[:, rows], None if self.weights is None else self.weights[rows])


def split_classes(n_classes: int) -> list[np.ndarray]:
    """Split the class indices into contiguous groups of nearly equal size."""
    group_count = min(-(-n_classes // MAX_CLASSES), MAX_CLASSES)
    return np.array_split(np.arange(n_classes), group_count)


def compute_tree_depth(n_classes: int) -> int:
    return 1 if n_classes <= MAX_CLASSES else 1 + compute_tree_depth(len(split_classes(n_classes)[0]))


class ClassTree:
    """The key-value cache of one context. More than ten classes are classified hierarchically."""

    def __init__(self, model: TaskModel, context: Context, n_classes: int, device: str) -> None:
        """With more than ten classes, `context` must have a single labelling."""
        self._model = model
        self._weights = context.weights
        self._branches: list[ClassTree] = []
        labels = context.labels
        if n_classes > MAX_CLASSES:
            groups = split_classes(n_classes)
            labels = np.searchsorted([group[-1] for group in groups], labels)
            for branch, group in enumerate(groups):
                subset = context.select_rows(labels[0] == branch)
                self._branches.append(
                    ClassTree(model, replace(subset, labels=subset.labels - group[0]), len(group), device)
                )
        self._output_count = len(self._branches) or n_classes
        self._kv_cache = model.build_context_kv_caches(context.rows, labels, context.weights, device)

    def predict_proba(self, queries: np.ndarray, temperature: float, device: str) -> np.ndarray:
        """Return probabilities of shape `(labellings, queries, classes)`."""
        logits = self._model.compute_logits(queries, self._kv_cache, self._weights, device)[..., : self._output_count]
        probabilities = softmax(logits.astype(np.float64) / temperature)
        if not self._branches:
            return probabilities
        conditionals = [branch.predict_proba(queries, temperature, device) for branch in self._branches]
        return np.concatenate(
            [probabilities[..., [index]] * conditional for index, conditional in enumerate(conditionals)], axis=-1
        )


@dataclass(frozen=True)
class EnsembleConfig:
    """The settings and size limits of `ShiftEnsemble`."""

    n_shifts: int  # requested per draw
    temperature: float = 0.9
    probability_floor: float = 1e-6
    cache_bytes: int = 512 << 20
    max_context_cases: int = 10_000  # attention time is quadratic in this
    max_members: int = 32

    def plan_members(self, network: TaskConfig, n_draws: int, n_cases: int, n_classes: int) -> tuple[int, int]:
        """Return the label shifts per draw and the context cases per member. Shifts are reduced first."""
        layer_bytes = 2 * 4 * network.row_width  # float32 keys and values
        case_bytes = layer_bytes * network.context_layers * compute_tree_depth(n_classes)
        capacity = self.cache_bytes // (case_bytes * n_draws)
        context_size = max(1, min(n_cases, self.max_context_cases, capacity))
        n_shifts = max(1, min(self.n_shifts, n_classes, capacity // context_size, self.max_members // n_draws))
        return n_shifts, context_size


@dataclass(frozen=True)
class _MemberBatch:
    """Ensemble members that share their context rows, and so run as one batch."""

    class_permutations: np.ndarray  # (members, classes): the index that each member assigns to each class
    tree: ClassTree


class ShiftEnsemble:
    """The paper's ensemble over channel draws and cyclic label shifts."""

    def __init__(
        self, model: TaskModel, config: EnsembleConfig, draws: Sequence[Context], shifts: np.ndarray, device: str
    ) -> None:
        """Each draw holds its own features of the same cases, and uses the next entries of `shifts`."""
        self._model = model
        self._config = config
        self._summaries = []
        self._members: list[list[_MemberBatch]] = []
        n_classes = len(shifts)
        codes = draws[0].labels[0]
        shifts_per_draw, context_size = config.plan_members(model.config, len(draws), len(codes), n_classes)
        is_batched = n_classes <= MAX_CLASSES and context_size == len(codes)
        for index, draw in enumerate(draws):
            summary = run_forward(model.summarize_columns, draw.rows, device=device)
            context = replace(draw, rows=model.embed_rows(draw.rows, summary, device))
            member_indices = np.arange(index * shifts_per_draw, (index + 1) * shifts_per_draw)
            members = []
            for batch in member_indices[None] if is_batched else member_indices[:, None]:
                subset = select_stratified_subset(
                    draw.rows[:, 0], codes, context_size, offset=batch[0] / (shifts_per_draw * len(draws))
                )
                permutations = (np.arange(n_classes) + shifts[batch % n_classes, None]) % n_classes
                permuted = replace(context, labels=permutations[:, codes]).select_rows(subset)
                members.append(_MemberBatch(permutations, ClassTree(model, permuted, n_classes, device)))
            self._summaries.append(summary)
            self._members.append(members)

    def predict_proba(self, features: np.ndarray, device: str) -> np.ndarray:
        """Return the members' normalized geometric mean for `(draws, queries, features)` features."""
        probabilities = []
        for queries, summary, batches in zip(features, self._summaries, self._members, strict=True):
            rows = self._model.embed_rows(queries, summary, device)
            for members in batches:
                permuted = members.tree.predict_proba(rows, self._config.temperature, device)
                probabilities.append(np.take_along_axis(permuted, members.class_permutations[:, None], axis=2))
        return softmax(np.log(np.concatenate(probabilities) + self._config.probability_floor).mean(axis=0))


def _assign_folds(keys: np.ndarray, codes: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Return each case's fold. Groups are not split; ungrouped cases are sorted by class and `keys` first."""
    if groups is None:
        return np.lexsort((keys, codes)).argsort() % _FOLD_COUNT
    return np.unique(Targets.from_classes(codes, groups).cv_groups, return_inverse=True)[1] % _FOLD_COUNT


def cross_validate_context(
    model: SymmetricTaskModel, context: LabelledContext, groups: np.ndarray | None
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return each fold's held-out logits and class codes, from which the confidence head's input is computed.

    A case whose class is absent from the other folds is excluded.
    """
    keys = context.features[:, 0, -1]
    folds = _assign_folds(keys, context.codes, groups)
    cases = select_stratified_subset(keys, context.codes, min(len(keys), _MAX_CV_CASES))
    logits = []
    codes = []
    for fold in range(_FOLD_COUNT):
        training = cases[folds[cases] != fold]
        training_classes = np.unique(context.codes[training])
        held_out = cases[(folds[cases] == fold) & np.isin(context.codes[cases], training_classes)]
        if len(held_out) and len(training_classes) > 1:
            logits.append(
                model.compute_logits(context.features[held_out], model.encode_context(context.select_rows(training)))
            )
            codes.append(np.searchsorted(training_classes, context.codes[held_out]))
    return logits, codes
