"""Objectives that pretrain ChorusTIC's signal encoder before joint training.

Each is a module that holds the encoder and its heads, and maps `(rng, n_cases, progress)` to a loss.
"""

import math
from copy import deepcopy
from itertools import pairwise

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional as F

from tschorus.networks.chorustic.signal_encoder import N_SLOTS, SLOTS_PER_GROUP, SignalEncoder, sample_slots
from tschorus.networks.engine.torch_backend import copy_to_device
from tschorus.networks.pyramid import VARIANCE_FLOOR, Pyramid
from tschorus.pretraining.chorustic_tasks import (
    SIGNAL_LENGTH,
    sample_crops,
    sample_signal_episode,
    sample_unlabelled_series,
    to_signal_tensor,
)
from tschorus.training.losses import compute_attention_kernel_loss, standardize_features
from tschorus.training.optimization import MuonModule, TrainableNetwork

_DETECTORS_PER_POOL = 16
_SATURATION = 1.5
_OUTLINE_POINTS = 16
_BAND_EDGES = np.unique(np.geomspace(1, 257, 28).round().astype(int))  # in cycles per series
_LAGS = (-48, -24, -8, 8, 24, 48)
_SEGMENT_COUNT = 4
_DESCRIPTOR_COLUMNS = 2 + _OUTLINE_POINTS + len(_BAND_EDGES) - 1
_RELATION_COLUMNS = 2 + _SEGMENT_COUNT + len(_LAGS)
# The weight of each loss term, relative to that of the pyramid's features.
_LEVEL_LOSS_WEIGHT = 0.05
_DESCRIPTOR_LOSS_WEIGHT = 0.2
_RELATION_LOSS_WEIGHT = 0.2
_LABEL_LOSS_WEIGHT = 0.1
# The label loss has a noisy gradient, so it starts after this fraction of the stage.
_LABEL_LOSS_START = 0.3
_RIDGE = 0.1
_MULTIVARIATE_CASE_FRACTION = 2 / 3  # relative to a univariate episode

_CONTRASTIVE_TEMPERATURE = 0.1

_LOCAL_CROPS = 8
_STUDENT_TEMPERATURE = 0.1
_KOLEO_WEIGHT = 0.1


def _compute_levels(raw: Tensor) -> Tensor:
    return torch.stack([raw.mean(-1), (raw.std(-1) + 1e-3).log()], dim=-1)


def _compute_descriptors(inputs: Tensor) -> Tensor:
    """Return each channel's extremes, downsampled values and log band powers."""
    shape = inputs[:, :, 0]
    raw = inputs[:, :, 2]
    power = torch.fft.rfft(shape, norm="forward").abs().square()
    bands = [power[..., low:high].sum(-1) for low, high in pairwise(_BAND_EDGES)]
    extremes = torch.stack([raw.amin(-1), raw.amax(-1)], dim=-1)
    spectrum = (torch.stack(bands, dim=-1) + 1e-6).log()
    return torch.cat([extremes, F.adaptive_avg_pool1d(raw, _OUTLINE_POINTS), spectrum], dim=-1)


def _standardize_with_floor(rows: Tensor) -> Tensor:
    """Standardize over the cases, with a variance floor that suppresses nearly constant features."""
    return standardize_features(rows, VARIANCE_FLOOR * rows.var(dim=0).mean(dim=-1, keepdim=True) + 1e-8)


def _compute_channel_relations(inputs: Tensor) -> Tensor:
    """Return each channel's mean product with the sum of the others: overall, per segment, and at `_LAGS`."""
    views = inputs[:, :, :2]
    others = views.sum(dim=1, keepdim=True) - views
    shape = views[:, :, 0]
    other_shape = others[:, :, 0]
    lagged = torch.stack([(shape * other_shape.roll(lag, -1)).mean(-1) for lag in _LAGS], dim=-1)
    return torch.cat(
        [(views * others).mean(-1), F.adaptive_avg_pool1d(shape * other_shape, _SEGMENT_COUNT), lagged], dim=-1
    )


class DistillationObjective(nn.Module):
    """Each channel's row predicts the within-episode variation of the pyramid's features.

    The pyramid sees neither a channel's level nor other channels, so summary statistics are added as targets. Later in
    the stage, a classification loss on the episode's labels is added.
    """

    def __init__(self, encoder: TrainableNetwork[SignalEncoder], teacher: Pyramid) -> None:
        super().__init__()
        self.encoder = encoder
        self.teacher = copy_to_device(teacher, encoder.device)
        detector_count = min(_DETECTORS_PER_POOL, *teacher.config.detectors)
        block_sizes = np.repeat(teacher.config.detectors, teacher.config.blocks_per_level)
        indices = [torch.rand(teacher.config.n_pools, size).argsort()[:, :detector_count] for size in block_sizes]
        self.detector_indices = nn.Buffer(torch.stack(indices))  # (blocks, pools, sampled detectors)
        self.target_sizes = [self.detector_indices.numel(), _DESCRIPTOR_COLUMNS, _RELATION_COLUMNS]
        self.head = nn.Linear(encoder.config.n_features, sum(self.target_sizes))
        nn.init.zeros_(self.head.weight)

    def _compute_teacher_features(self, series: np.ndarray) -> Tensor:
        """Return `(cases, channels, features)` targets, scaled as in the default classifier."""
        inputs = self.teacher.prepare_inputs(series.reshape(-1, series.shape[2]))
        blocks = self.teacher.compute_block_pools(torch.from_numpy(inputs).to(self.encoder.device))
        selected = [
            pools.take_along_dim(indices[None], dim=-1)
            for pools, indices in zip(blocks, self.detector_indices, strict=True)
        ]
        pools = torch.stack(selected, dim=1).unflatten(0, series.shape[:2])
        saturated = torch.tanh(_standardize_with_floor(pools) / _SATURATION)
        targets = (saturated * self.teacher.compute_pool_weights()[..., None]).flatten(2)
        targets -= targets.mean(dim=0)
        return targets * (targets.square().mean(dim=(0, 2), keepdim=True) + 1e-9).rsqrt()

    def _compute_channel_loss(self, vectors: Tensor, series: np.ndarray, inputs: Tensor) -> Tensor:
        """Return the loss of the row that each `(cases, channels)` slot vector would give if it filled every slot."""
        n_cases, n_channels, width = vectors.shape
        rows = _standardize_with_floor(
            self.encoder.network.project_slots(vectors.reshape(-1, 1, width)).unflatten(0, (n_cases, n_channels))
        )
        features, descriptors, relations = self.head(rows).float().split(self.target_sizes, dim=-1)
        loss = F.mse_loss(features, self._compute_teacher_features(series))
        loss = loss + _DESCRIPTOR_LOSS_WEIGHT * F.mse_loss(
            descriptors, standardize_features(_compute_descriptors(inputs), 1e-3)
        )
        if n_channels > 1:
            loss = loss + _RELATION_LOSS_WEIGHT * F.mse_loss(
                relations, standardize_features(_compute_channel_relations(inputs), 1e-3)
            )

        # Levels have dedicated features in every slot, so that the task level can weight them separately.
        levels = standardize_features(_compute_levels(inputs[:, :, 2]), 1e-3)[:, :, None]
        level_features = rows.unflatten(-1, (N_SLOTS, -1))[..., : levels.shape[-1]]
        return loss + _LEVEL_LOSS_WEIGHT * (level_features - levels).square().mean()

    def _compute_episode_loss(self, rng: Generator, n_cases: int, n_channels: int, label_weight: float) -> Tensor:
        encoder = self.encoder.network
        episode = sample_signal_episode(rng, n_cases, n_channels)
        inputs = to_signal_tensor(episode.series, encoder.device)
        # One group represents all four, so the encoder runs once.
        (slots,) = sample_slots(rng, n_channels, 1)
        counts = inputs.new_tensor(np.bincount(slots[0])) if n_channels > 1 else None
        vectors = encoder.encode_and_pool_group(encoder.encode_channels(inputs.flatten(0, 1)), counts)
        vectors = vectors.unflatten(0, (n_cases, n_channels))
        loss = self._compute_channel_loss(vectors, episode.series, inputs)
        if not label_weight:
            return loss
        rows = _standardize_with_floor(encoder.project_slots(vectors[:, slots.ravel()]))
        return loss + label_weight * compute_attention_kernel_loss(
            rows, torch.from_numpy(episode.labels).to(rows.device), _RIDGE
        )

    def forward(self, rng: Generator, n_cases: int, progress: float) -> Tensor:
        label_weight = _LABEL_LOSS_WEIGHT * max(0, progress - _LABEL_LOSS_START) / (1 - _LABEL_LOSS_START)
        n_channels = min(int(rng.geometric(0.6)) + 1, SLOTS_PER_GROUP)
        shapes = [(n_cases, 1), (n_cases, 1), (max(12, round(_MULTIVARIATE_CASE_FRACTION * n_cases)), n_channels)]
        return torch.stack([self._compute_episode_loss(rng, *shape, label_weight) for shape in shapes]).mean()


class ContrastiveObjective(nn.Module):
    """Mantis's contrastive objective, in which two crops of one series are a positive pair."""

    def __init__(self, encoder: TrainableNetwork[SignalEncoder]) -> None:
        super().__init__()
        self.encoder = encoder
        self.projector = nn.Linear(encoder.config.n_features, encoder.config.n_features)

    def forward(self, rng: Generator, n_cases: int, progress: float) -> Tensor:
        encoder = self.encoder.network
        series = sample_unlabelled_series(rng, n_cases)

        def embed_crops() -> Tensor:
            inputs = to_signal_tensor(sample_crops(rng, series, 0.8, 1), encoder.device)
            rows = encoder.project_channels(encoder.encode_group(encoder.encode_channels(inputs)))
            return F.normalize(self.projector(rows), dim=1)

        cosines = (embed_crops() @ embed_crops().T).float()
        return F.cross_entropy(cosines / _CONTRASTIVE_TEMPERATURE, torch.arange(len(series), device=encoder.device))


def compute_sinkhorn_assignment(logits: Tensor) -> Tensor:
    """Return row probabilities after three Sinkhorn-Knopp iterations, which balance the use of the prototypes."""
    for _ in range(3):
        logits = logits.log_softmax(dim=0).log_softmax(dim=1)
    return logits.exp()


def compute_koleo_loss(vectors: Tensor) -> Tensor:
    """Return the KoLeo regularizer, which is large when vectors are close to their nearest neighbours."""
    normalized = F.normalize(vectors.float(), dim=1)
    nearest = (normalized @ normalized.T).fill_diagonal_(-2).argmax(dim=1)
    return -(F.pairwise_distance(normalized, normalized[nearest]) + 1e-8).log().mean()


class _PrototypeHead(MuonModule):
    """Computes cosine similarities to the prototypes. At width 512 the layer sizes match UTICA's."""

    def __init__(self, n_inputs: int, width: int) -> None:
        super().__init__()
        hidden = 4 * width
        bottleneck = width // 2
        self.layers = nn.Sequential(
            nn.Linear(n_inputs, hidden), nn.GELU(), nn.Linear(hidden, hidden), nn.GELU(), nn.Linear(hidden, bottleneck)
        )
        self.prototypes = nn.Parameter(torch.randn(bottleneck**2, bottleneck) / bottleneck**0.5)

    def get_hidden_parameters(self) -> list[tuple[nn.Parameter, slice]]:
        return [(weight, slice(None)) for weight in self.layers.parameters() if weight.ndim == 2]

    def forward(self, vectors: Tensor) -> Tensor:
        return (F.normalize(self.layers(vectors), dim=-1) @ F.normalize(self.prototypes, dim=-1).T).float()


class _PrototypeNetwork(nn.Module):
    def __init__(self, encoder: TrainableNetwork[SignalEncoder]) -> None:
        super().__init__()
        config = encoder.config
        self.encoder = encoder
        self.mask_token = nn.Parameter(torch.zeros(config.width))
        self.series_head = _PrototypeHead(config.n_features, config.width)
        self.patch_head = _PrototypeHead(config.width, config.width)

    def forward(self, inputs: Tensor, patch_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return each series' row and patch tokens. Patches in `patch_mask` are replaced by the mask token."""
        encoder = self.encoder.network
        patches = encoder.embed_patches(inputs)
        if patch_mask is not None:
            patches = torch.where(patch_mask[..., None], self.mask_token, patches)
        tokens = encoder.encode_group(encoder.apply_first_layer(patches))
        return encoder.project_channels(tokens), tokens[:, 1:]


def _add_jitter(rng: Generator, crops: np.ndarray, probability: float) -> np.ndarray:
    scales = rng.uniform(0, 0.3, len(crops)) * (rng.random(len(crops)) < probability) * crops.std(axis=1)
    return crops + scales[:, None] * rng.standard_normal(crops.shape)


class SelfDistillationObjective(nn.Module):
    """UTICA's self-distillation: crops and masked patches predict the prototype assignments of an EMA teacher."""

    def __init__(self, encoder: TrainableNetwork[SignalEncoder]) -> None:
        super().__init__()
        self.student = _PrototypeNetwork(encoder)
        self.teacher = deepcopy(self.student).requires_grad_(False)

    @torch.no_grad()
    def _update_teacher(self, progress: float) -> None:
        rate = 0.004 * (1 + math.cos(math.pi * progress))
        for teacher_weight, student_weight in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            teacher_weight.lerp_(student_weight, rate)

    @torch.no_grad()
    def _compute_targets(self, inputs: Tensor, patch_mask: Tensor, progress: float) -> tuple[Tensor, Tensor]:
        """Return the teacher's prototype assignments for every crop and for the masked patches."""
        temperature = min(0.07, 0.04 + 0.1 * progress)
        rows, tokens = self.teacher(inputs)
        global_targets = compute_sinkhorn_assignment(self.teacher.series_head(rows) / temperature).unflatten(0, (2, -1))
        # The target of a global crop is the other global crop, and that of a local crop is the mean of both.
        crop_targets = torch.cat([global_targets.flip(0), global_targets.mean(dim=0).expand(_LOCAL_CROPS, -1, -1)])
        return crop_targets.flatten(0, 1), compute_sinkhorn_assignment(
            self.teacher.patch_head(tokens[patch_mask]) / temperature
        )

    def forward(self, rng: Generator, n_cases: int, progress: float) -> Tensor:
        device = self.student.encoder.device
        series = sample_unlabelled_series(rng, n_cases)
        global_crops = np.concatenate(
            [_add_jitter(rng, sample_crops(rng, series, 0.4, 1), probability) for probability in (1, 0.1)]
        )
        local_crops = _add_jitter(
            rng, sample_crops(rng, np.tile(series, (_LOCAL_CROPS, 1)), 0.1, 0.4, SIGNAL_LENGTH // 2), 0.5
        )
        # Every second global crop has masked patches.
        mask_fractions = rng.uniform(0.1, 0.7, (len(global_crops), 1)) * (np.arange(len(global_crops))[:, None] % 2)
        n_patches = SIGNAL_LENGTH // self.student.encoder.config.patch_size
        patch_mask = torch.from_numpy(rng.random((len(global_crops), n_patches)) < mask_fractions).to(device)

        inputs = to_signal_tensor(global_crops, device)
        self._update_teacher(progress)
        crop_targets, patch_targets = self._compute_targets(inputs, patch_mask, progress)
        rows, tokens = self.student(inputs, patch_mask)
        local_rows, _ = self.student(to_signal_tensor(local_crops, device))
        crop_logits = self.student.series_head(torch.cat([rows, local_rows])) / _STUDENT_TEMPERATURE
        patch_logits = self.student.patch_head(tokens[patch_mask]) / _STUDENT_TEMPERATURE
        return (
            F.cross_entropy(crop_logits, crop_targets)
            + F.cross_entropy(patch_logits, patch_targets)
            + _KOLEO_WEIGHT * compute_koleo_loss(rows[: len(series)])
        )
