"""ChorusTIC's training data and losses: synthetic episodes, the tasks sampled from them, and the episode cache.

Encoding an episode costs far more than sampling a task from it, so each episode provides many tasks.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional as F

from tschorus._utils.arrays import resample_linear
from tschorus._utils.atomic_write import atomic_write
from tschorus.models.chorustic.ensembles import cross_validate_context
from tschorus.networks.chorustic.signal_encoder import (
    N_SLOTS,
    SLOTS_PER_GROUP,
    SignalConfig,
    SignalEncoder,
    count_slot_repeats,
    partition_slots,
    prepare_signal_inputs,
    sample_slots,
)
from tschorus.networks.chorustic.symmetric_task import LabelledContext, SymmetricTaskModel, compute_calibration_evidence
from tschorus.networks.chorustic.task_model import MAX_CLASSES, TaskModel
from tschorus.networks.engine.operations import disable_autocast
from tschorus.pretraining.synthetic.episodes import Episode, add_level_shifts, sample_episode, sample_length
from tschorus.pretraining.synthetic.factors import interpolate_rows, sample_log_uniform
from tschorus.progress import track_progress
from tschorus.training.loop import seed_step, use_training_precision

SIGNAL_LENGTH = SignalConfig.length
# The probability that a univariate and a multivariate episode follows one of the paper's rules.
_RULE_PROBABILITIES = 0.1, 0.4
_LEVEL_SHIFT_PROBABILITY = 0.12

# The probabilities that a task has imbalanced classes, and that it has one to three cases per class.
_IMBALANCE_PROBABILITY = 0.3
_FEW_SHOT_PROBABILITY = 0.15
# The probability of each augmentation in `_augment_episode`.
_RELABEL_PROBABILITY = 0.25
_NUISANCE_DIRECTION_PROBABILITY = 0.4
_DISTRACTOR_PROBABILITY = 0.15

_RARE_CLASS_FREQUENCY = 0.15  # relative to the most frequent class
_MAX_SYMMETRIC_CLASSES = 40
_MAX_DISTRACTOR_CHANNELS = 64
_MAX_NUISANCE_DIRECTIONS = 12
_RELABELLING_FEATURES = 192
_FEATURE_SHIFT_RANGE = 1.5, 5  # in standard deviations

MULTIVARIATE_PROBABILITY = 0.8
_MAX_CHANNELS = 10
_SERIES_BATCH_SIZE = 64
# Real data is further from the training distribution than a new episode is, so the confidence head is also trained on
# randomly rescaled logits.
_LOGIT_SCALE_COUNT = 6
_LOGIT_SCALE_LOG_STD = 0.35

_EPISODES_PER_FILE = 100
_MULTIVARIATE_EPISODES = 3  # out of every five
_CACHED_CASE_COUNT_RANGES = (60, 1200), (48, 400)  # for univariate and multivariate episodes
_FEATURE_SHIFT_PROBABILITY = 0.15


def sample_signal_episode(rng: Generator, n_cases: int, n_channels: int) -> Episode:
    """Sample an episode resampled to `SIGNAL_LENGTH`, with each channel standardized over all cases."""
    episode = sample_episode(rng, n_cases, sample_length(rng), n_channels, _RULE_PROBABILITIES[n_channels > 1])
    if rng.random() < _LEVEL_SHIFT_PROBABILITY:
        episode = add_level_shifts(rng, episode)
    series = np.empty((n_cases, n_channels, SIGNAL_LENGTH))
    for length in np.unique(episode.lengths):
        has_length = episode.lengths == length
        series[has_length] = resample_linear(episode.series[has_length, :, :length], SIGNAL_LENGTH)
    series -= series.mean(axis=(0, 2), keepdims=True)
    series /= series.std(axis=(0, 2), keepdims=True) + 1e-30
    return Episode(series, np.full(n_cases, SIGNAL_LENGTH), episode.labels)


def sample_unlabelled_series(rng: Generator, n_cases: int) -> np.ndarray:
    """Return `(3 * n_cases, time)` series from three episodes."""
    return np.concatenate([sample_signal_episode(rng, n_cases, 1).series[:, 0] for _ in range(3)])


def sample_crops(
    rng: Generator, series: np.ndarray, min_fraction: float, max_fraction: float, length: int = SIGNAL_LENGTH
) -> np.ndarray:
    """Return a random crop of each row, resampled to `length`."""
    fractions = rng.uniform(min_fraction, max_fraction, (len(series), 1))
    starts = rng.random(fractions.shape) * (1 - fractions)
    return interpolate_rows(series, (starts + fractions * np.linspace(0, 1, length)) * (series.shape[1] - 1))


def to_signal_tensor(series: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(prepare_signal_inputs(series)).to(device)


@dataclass(frozen=True)
class EncodedEpisode:
    """An episode after the signal level."""

    features: Tensor  # (cases, slots, features)
    channels: np.ndarray  # the channel index in each slot
    labels: np.ndarray


@dataclass(frozen=True)
class ContextTask:
    context: LabelledContext
    queries: Tensor
    query_labels: Tensor


def _relabel_linearly(rng: Generator, episode: EncodedEpisode) -> EncodedEpisode:
    """Assign new classes by a linear function of the features, including their low-variance components.

    The families' classes overlap. Trained on those alone, the task level learns to ignore small differences.
    """
    features = episode.features.detach()
    rows = features.flatten(1).float().cpu().numpy()
    rows = rows[:, rng.permutation(rows.shape[1])[:_RELABELLING_FEATURES]]
    rows = (rows - rows.mean(axis=0)) / (rows.std(axis=0) + 1e-3)
    variances, axes = np.linalg.eigh(rows.T @ rows)
    n_components = min(len(variances), max(3, int(len(rows) / 4 * rng.uniform(0.1, 1))))
    components = rows @ axes[:, -n_components:] * (np.abs(variances[-n_components:]) + 1e-6) ** -rng.uniform(0.15, 0.5)
    scores = components @ rng.standard_normal((n_components, episode.labels.max() + 1))
    assignments = (scores / (scores.std(axis=0) + 1e-9)).argmax(axis=1)
    kept = np.flatnonzero(np.bincount(assignments)[assignments] > 1)
    classes, labels = np.unique(assignments[kept], return_inverse=True)
    return EncodedEpisode(features[kept], episode.channels, labels) if len(classes) > 1 else episode


def _add_distractor_channels(rng: Generator, episode: EncodedEpisode) -> EncodedEpisode:
    """Keep one slot per channel, and add uninformative slots that hold the features of shuffled cases."""
    _, first_slots = np.unique(episode.channels, return_index=True)
    distractor_count = round(sample_log_uniform(rng, 2, _MAX_DISTRACTOR_CHANNELS))
    case_indices = np.arange(len(episode.labels))[:, None]
    cases = np.hstack(
        [
            case_indices.repeat(len(first_slots), axis=1),
            rng.permuted(case_indices.repeat(distractor_count, axis=1), axis=0),
        ]
    )
    slots = np.concatenate([first_slots, rng.integers(N_SLOTS, size=distractor_count)])
    return EncodedEpisode(episode.features[cases, slots], np.arange(len(slots)), episode.labels)


def _amplify_nuisance_directions(rng: Generator, episode: EncodedEpisode) -> EncodedEpisode:
    """Amplify a few random directions, so that the class information lies in the low-variance remainder."""
    features = episode.features.flatten(1).float()
    n_directions = rng.integers(1, _MAX_NUISANCE_DIRECTIONS + 1)
    projections, loadings = features.new_tensor(rng.standard_normal((2, n_directions, features.shape[1])))
    centered = (features - features.mean(dim=0)).detach()
    scores = centered @ projections.T
    nuisance = (
        (scores / (scores.std(dim=0) + 1e-6))
        @ loadings
        * (centered.std() * sample_log_uniform(rng, 0.5, 4) / n_directions**0.5)
    )
    return replace(episode, features=(features + nuisance).view_as(episode.features))


def relabel_by_feature_shift(rng: Generator, episode: EncodedEpisode) -> EncodedEpisode:
    """Assign two new classes that differ only by a shift of one feature and of those correlated with it."""
    features = episode.features.flatten(1).float()
    labels = rng.permutation(len(features)) % 2
    std = features.std(dim=0)
    scores = (features - features.mean(dim=0)) / (std + 1e-3)
    correlations = scores.T @ scores[:, rng.integers(scores.shape[1])] / len(scores)
    profile = correlations * correlations.abs() ** rng.uniform(0, 4)
    shift = std * profile * rng.choice([-1, 1]) * rng.uniform(*_FEATURE_SHIFT_RANGE)
    shifted = features + features.new_tensor(labels[:, None]) * shift
    return EncodedEpisode(shifted.view_as(episode.features), episode.channels, labels)


def _augment_episode(rng: Generator, episode: EncodedEpisode) -> EncodedEpisode:
    if rng.random() < _RELABEL_PROBABILITY:
        episode = _relabel_linearly(rng, episode)
    if rng.random() < _NUISANCE_DIRECTION_PROBABILITY:
        episode = _amplify_nuisance_directions(rng, episode)
    return _add_distractor_channels(rng, episode) if rng.random() < _DISTRACTOR_PROBABILITY else episode


def _regroup_classes(rng: Generator, labels: np.ndarray, max_classes: int) -> np.ndarray:
    """Return labels with classes randomly dropped (-1), merged and permuted."""
    original_count = labels.max() + 1
    n_classes = min(original_count, round(sample_log_uniform(rng, 1.6, max_classes)))
    kept_count = rng.integers(n_classes, min(original_count, 3 * n_classes) + 1) if rng.random() < 0.5 else n_classes
    ranks = rng.permutation(original_count)[labels]
    return np.where(ranks < kept_count, ranks % n_classes, -1)


def _split_context_and_queries(rng: Generator, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the context indices and the query indices. Every class appears in both."""
    n_classes = labels.max() + 1
    is_few_shot = rng.random() < _FEW_SHOT_PROBABILITY
    shots = rng.integers(1, 4)
    context_fraction = rng.uniform(0.25, 0.9)
    min_frequency = (
        sample_log_uniform(rng, 0.01, 0.5) if not is_few_shot and rng.random() < _IMBALANCE_PROBABILITY else 1
    )
    context = []
    queries = []
    for label, frequency in enumerate(min_frequency ** rng.permutation(np.linspace(0, 1, n_classes))):
        members = rng.permutation(np.flatnonzero(labels == label))
        context_size = shots if is_few_shot else round(context_fraction * frequency * len(members))
        context_members, query_members = np.split(members, [np.clip(context_size, 1, len(members) - 1)])
        # A missed fault usually costs more than a false alarm, so rare classes are oversampled among the queries.
        query_frequency = max(frequency, (_RARE_CLASS_FREQUENCY * frequency) ** 0.5)
        context.append(context_members)
        queries.append(query_members[: max(1, round((1 - context_fraction) * query_frequency * len(members)))])
    return np.concatenate(context), rng.permutation(np.concatenate(queries))


def sample_task(
    model: TaskModel | SymmetricTaskModel, episode: EncodedEpisode, rng: Generator, max_queries: int
) -> ContextTask:
    """Sample a task from `episode`, with no more classes than `model` supports."""
    is_symmetric = isinstance(model, SymmetricTaskModel)
    if is_symmetric:
        episode = _augment_episode(rng, episode)
    labels = _regroup_classes(rng, episode.labels, _MAX_SYMMETRIC_CLASSES if is_symmetric else MAX_CLASSES)
    context_indices, query_indices = _split_context_and_queries(rng, labels)
    query_indices = query_indices[:max_queries]
    features = episode.features
    context = LabelledContext(
        features[context_indices].float(),
        count_slot_repeats(episode.channels),
        labels[context_indices],
        np.ones(len(context_indices)),
    )
    return ContextTask(
        context, features[query_indices].float(), torch.from_numpy(labels[query_indices]).to(features.device)
    )


def sample_encoded_episode(
    encoder: SignalEncoder, rng: Generator, n_cases: int, multivariate: bool, partition_channels: bool = True
) -> EncodedEpisode:
    """Sample and encode an episode. Channels are partitioned among the slots, or else sampled as in the paper."""
    n_channels = round(sample_log_uniform(rng, 1.5, _MAX_CHANNELS + 0.5)) if multivariate else 1
    episode = sample_signal_episode(rng, n_cases, n_channels)
    slots = partition_slots(rng, n_channels) if partition_channels else sample_slots(rng, n_channels, 1)
    inputs = to_signal_tensor(episode.series, encoder.device)
    rows = [
        encoder.encode_cases(batch, slots)[0]
        for batch in inputs.split(_SERIES_BATCH_SIZE // min(n_channels, SLOTS_PER_GROUP))
    ]
    return EncodedEpisode(torch.cat(rows).unflatten(1, (N_SLOTS, -1)), slots.ravel(), episode.labels)


def _compute_paper_logits(model: TaskModel, task: ContextTask) -> Tensor:
    context = task.context.features.flatten(1)
    summary = model.summarize_columns(context)
    labels = torch.from_numpy(task.context.codes[None]).to(context.device)
    memories = model.build_context_kv_caches(model.embed_rows(context, summary), labels)
    return model.compute_logits(model.embed_rows(task.queries.flatten(1), summary), memories)[
        0, :, : task.context.codes.max() + 1
    ]


def compute_query_loss(model: TaskModel | SymmetricTaskModel, task: ContextTask, with_centroids: bool = True) -> Tensor:
    """Return the cross-entropy on the queries."""
    if isinstance(model, TaskModel):
        return F.cross_entropy(_compute_paper_logits(model, task), task.query_labels)
    compute_logits = model.compute_logits if with_centroids else model.compute_layer_logits
    with disable_autocast(task.queries):
        return F.cross_entropy(compute_logits(task.queries, model.encode_context(task.context)), task.query_labels)


def compute_episode_loss(
    encoder: SignalEncoder, model: TaskModel | SymmetricTaskModel, rng: Generator, n_cases: int, n_tasks: int
) -> Tensor:
    """Return the mean query loss of `n_tasks` tasks from one new episode, differentiable through both levels.

    The centroid head is excluded: it needs larger contexts to distinguish real class differences from chance.
    """
    multivariate = rng.random() < MULTIVARIATE_PROBABILITY
    episode = sample_encoded_episode(
        encoder, rng, n_cases, multivariate, partition_channels=isinstance(model, SymmetricTaskModel)
    )
    tasks = [sample_task(model, episode, rng, n_cases) for _ in range(n_tasks)]
    return torch.stack([compute_query_loss(model, task, with_centroids=False) for task in tasks]).mean()


def compute_confidence_loss(
    model: SymmetricTaskModel, frozen: SymmetricTaskModel, task: ContextTask, rng: Generator
) -> Tensor:
    """Return the cross-entropy after the confidence head of `model`. `frozen` holds the same layers in NumPy."""
    context = replace(task.context, features=task.context.features.cpu().numpy())
    encoding = frozen.encode_context(context)
    logits = frozen.compute_logits(task.queries.cpu().numpy(), encoding)
    held_out, codes = cross_validate_context(frozen, context, groups=None)
    losses = []
    with disable_autocast(task.queries):
        for scale in np.exp(_LOGIT_SCALE_LOG_STD * rng.standard_normal(_LOGIT_SCALE_COUNT)):
            evidence = compute_calibration_evidence([scale * fold for fold in held_out], codes)
            inputs = (
                task.queries.new_tensor(array) for array in (scale * logits, evidence, encoding.summary.size_inputs)
            )
            losses.append(F.cross_entropy(model.calibrate_logits(*inputs), task.query_labels))
    return torch.stack(losses).mean()


def _encode_cached_episode(encoder: SignalEncoder, seed: int, index: int) -> tuple[Tensor, Tensor, Tensor]:
    rng = seed_step(seed, "cache", index)
    multivariate = index % 5 < _MULTIVARIATE_EPISODES
    with use_training_precision(encoder.device):
        episode = sample_encoded_episode(
            encoder, rng, round(sample_log_uniform(rng, *_CACHED_CASE_COUNT_RANGES[multivariate])), multivariate
        )
    return episode.features.half(), torch.from_numpy(episode.channels), torch.from_numpy(episode.labels)


class EpisodeCache:
    """Large episodes, encoded once by a frozen `encoder`. The files in `directory` are valid only for that encoder."""

    def __init__(self, encoder: SignalEncoder, directory: Path, n_episodes: int, seed: int) -> None:
        self._univariate: list[EncodedEpisode] = []
        self._multivariate: list[EncodedEpisode] = []
        with track_progress("Encoding episodes", n_episodes) as advance:
            for start in range(0, n_episodes, _EPISODES_PER_FILE):
                indices = range(start, min(n_episodes, start + _EPISODES_PER_FILE))
                path = directory / f"episodes-{start}.pt"
                if not path.exists():
                    with atomic_write(path) as temporary_path:
                        torch.save([_encode_cached_episode(encoder, seed, index) for index in indices], temporary_path)
                for features, channels, labels in torch.load(path, map_location="cpu", weights_only=True):
                    pool = self._multivariate if channels.any() else self._univariate
                    pool.append(EncodedEpisode(features.to(encoder.device), channels.numpy(), labels.numpy()))
                advance(len(indices))

    def sample_episode(self, rng: Generator) -> EncodedEpisode:
        pool = self._multivariate if rng.random() < MULTIVARIATE_PROBABILITY else self._univariate
        # Only large episodes can have a rare class with more than two cases, so they are sampled more often.
        weights = np.sqrt([len(episode.labels) for episode in pool])
        episode = pool[rng.choice(len(pool), p=weights / weights.sum())]
        return relabel_by_feature_shift(rng, episode) if rng.random() < _FEATURE_SHIFT_PROBABILITY else episode
