"""TS2Vec in plain float32 `conv1d` layers and autograd: the baseline for tests and benchmarks of the fast paths."""

import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional as F

from tschorus.networks.ts2vec_encoder import TS2VecEncoder
from tschorus.training.losses import apply_dropout, sample_overlapping_crops, sample_step_mask


def compute_reference_outputs(encoder: TS2VecEncoder, steps: Tensor) -> Tensor:
    """Map the stem's output to `(series, outputs, time)`, computing every tap of every kernel."""

    def convolve(layer: str, values: Tensor, dilation: int = 1) -> Tensor:
        kernel = encoder.weights[f"{layer}.weight"]
        padding = kernel.shape[2] // 2 * dilation
        return F.conv1d(values, kernel, encoder.weights[f"{layer}.bias"], padding=padding, dilation=dilation)

    steps = steps.transpose(1, 2).contiguous()
    for block, dilation in encoder.config.dilations.items():
        residual = convolve("output.skip", steps) if block == "output" else steps
        inner = convolve(f"{block}.first", F.gelu(steps), dilation)
        steps = residual + convolve(f"{block}.second", F.gelu(inner), dilation)
    return steps


@torch.inference_mode()
def compute_reference_features(encoder: TS2VecEncoder, views: Tensor) -> Tensor:
    """Return the max-pooled features of `(series, time, 2)` views."""
    return compute_reference_outputs(encoder, encoder.apply_stem(views)).amax(dim=2)


def _compute_pairing_loss(first: Tensor, second: Tensor) -> Tensor:
    vectors = torch.cat([first, second], dim=1)
    members = torch.arange(vectors.shape[1], device=vectors.device)
    similarity = (vectors @ vectors.mT).masked_fill(members == members[:, None], -torch.inf)
    return F.cross_entropy(similarity.flatten(0, 1), members.roll(first.shape[1]).repeat(len(vectors)))


def compute_reference_contrastive_loss(encoder: TS2VecEncoder, views: Tensor, rng: Generator) -> Tensor:
    *crops, overlap = sample_overlapping_crops(views, rng)
    with torch.autocast(views.device.type, enabled=False):
        first, second = (
            compute_reference_outputs(encoder, encoder.apply_stem(crop.nan_to_num()) * sample_step_mask(crop))
            for crop in crops
        )
        first = apply_dropout(first[..., -overlap:].mT)
        second = apply_dropout(second[..., :overlap].mT)
        instance_terms: list[Tensor] = []
        temporal_terms: list[Tensor] = []
        while True:
            instance_terms.append(_compute_pairing_loss(first.transpose(0, 1), second.transpose(0, 1)))
            if first.shape[1] == 1:
                return torch.stack(instance_terms + temporal_terms).sum() / (2 * len(instance_terms))
            temporal_terms.append(_compute_pairing_loss(first, second))
            first, second = (F.max_pool1d(view.mT, 2).mT for view in (first, second))
