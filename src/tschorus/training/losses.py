"""TS2Vec's hierarchical contrastive loss, and the leave-one-out ridge loss of episodic training."""

from typing import Any

import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional as F

from tschorus.networks.base import make_padding_mask, pad_batch
from tschorus.networks.engine.torch_backend import from_image_layout, to_image_layout
from tschorus.networks.ts2vec_encoder import TS2VecEncoder

_INVERSE_TEMPERATURES = (2.0, 3.0, 4.5, 6.5, 9.0, 12.0, 16.0)

_STEP_MASK_PROBABILITY = 0.5
_OUTPUT_DROPOUT = 0.1
# oneDNN compiles a kernel for each new shape, which takes longer than a small step. Crops are therefore padded to one
# of _PADDED_LENGTH_COUNT lengths, and small matrix products stay in float32, which runs on BLAS.
_PADDED_LENGTH_COUNT = 8
_MIN_BFLOAT16_MULTIPLICATIONS = 4e7
_SIMILARITY_BATCH_SIZE = 1 << 20
_ANCHOR_BATCH_SIZE = 512


def standardize_features(values: Tensor, floor: Tensor | float) -> Tensor:
    """Standardize `values` over the case axis. `floor` is added to the variance."""
    centered = values - values.mean(dim=0)
    return centered * (centered.square().mean(dim=0) + floor).rsqrt()


def compute_leave_one_out_scores(kernel: Tensor, labels: Tensor, ridge: float, groups: Tensor | None = None) -> Tensor:
    """Return exact held-out ridge predictions of the one-hot labels, given the kernel of centered features.

    With `groups`, each case's whole group is held out.
    """
    identity = torch.eye(len(kernel), dtype=kernel.dtype, device=kernel.device)
    # Removing the constant direction leaves the intercept unpenalized.
    inverse = torch.linalg.inv(kernel + ridge * identity) - 1 / (len(kernel) * ridge)
    targets = F.one_hot(labels).to(kernel.dtype)
    if groups is None:
        return targets - inverse @ targets / inverse.diagonal()[:, None]
    return targets - torch.linalg.solve(inverse * (groups[:, None] == groups), inverse @ targets)


def _compute_kernel_loss(kernel: Tensor, labels: Tensor, ridge: float, groups: Tensor | None = None) -> Tensor:
    scores = compute_leave_one_out_scores(kernel / (kernel.diagonal().mean() + 1e-12), labels, ridge, groups)
    losses = [F.cross_entropy(factor * scores, labels) for factor in _INVERSE_TEMPERATURES]
    return torch.stack(losses).min()


def compute_leave_one_out_loss(features: Tensor, labels: Tensor, ridge: float, groups: Tensor | None = None) -> Tensor:
    """Return the held-out cross-entropy at the best temperature.

    `features` must be centered, and `ridge` is relative to their mean squared norm.
    """
    with torch.autocast(features.device.type, enabled=False):
        return _compute_kernel_loss(features @ features.T, labels, ridge, groups)


def compute_attention_kernel_loss(features: Tensor, labels: Tensor, ridge: float) -> Tensor:
    """Return the leave-one-out loss under attention's kernel, the exponential of the cosine similarity."""
    with torch.autocast(features.device.type, enabled=False):
        directions = F.normalize(features, dim=1)
        kernel = (directions @ directions.T).exp()
        centered = kernel - kernel.mean(dim=0)
        return _compute_kernel_loss(centered - centered.mean(dim=1, keepdim=True), labels, ridge)


def _compute_anchor_loss(anchors: Tensor, vectors: Tensor, start: int) -> tuple[Tensor, Tensor]:
    """Return the summed loss of the anchors from index `start`, and its gradient with respect to their similarities."""
    half = vectors.shape[1] // 2
    positive_offsets = start + half, start - half  # the diagonals that hold the positive pairs
    similarity = (anchors @ vectors.mT).float()
    similarity.diagonal(start, 1, 2).fill_(-torch.inf)
    log_probabilities = similarity.log_softmax(dim=2)
    loss = -torch.cat([log_probabilities.diagonal(offset, 1, 2) for offset in positive_offsets], dim=1).sum()
    errors = log_probabilities.clamp_(min=-40).exp_()  # denormal arithmetic is slow
    for offset in positive_offsets:
        errors.diagonal(offset, 1, 2).sub_(1)
    return loss, errors.to(vectors.dtype)


def _compute_pairing_loss_and_gradient(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the summed loss of `(groups, members, features)` vectors, and its gradient."""
    if vectors.shape[1] ** 2 <= _SIMILARITY_BATCH_SIZE:
        loss, errors = _compute_anchor_loss(vectors, vectors, 0)
        return loss, (errors + errors.mT) @ vectors  # similarities are symmetric, which saves a matrix product

    # The full similarity matrix of a long crop does not fit in the CPU cache.
    losses = []
    gradient = torch.zeros_like(vectors, dtype=torch.float32)
    for start in range(0, vectors.shape[1], _ANCHOR_BATCH_SIZE):
        rows = slice(start, start + _ANCHOR_BATCH_SIZE)
        loss, errors = _compute_anchor_loss(vectors[:, rows], vectors, start)
        losses.append(loss)
        gradient[:, rows] += errors @ vectors
        gradient += errors.mT @ vectors[:, rows]
    return torch.stack(losses).sum(), gradient.to(vectors.dtype)


class _PairingLoss(torch.autograd.Function):
    """InfoNCE loss within each group, where the positive of member `i` is member `i + members / 2`, cyclically."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor) -> Tensor:
        vectors = vectors.float() if vectors.numel() * vectors.shape[1] < _MIN_BFLOAT16_MULTIPLICATIONS else vectors
        with torch.autocast(vectors.device.type, enabled=False):
            batches = vectors.split(max(1, _SIMILARITY_BATCH_SIZE // vectors.shape[1] ** 2))
            losses, gradients = zip(*map(_compute_pairing_loss_and_gradient, batches), strict=True)
        ctx.save_for_backward(torch.cat(gradients))
        return torch.stack(losses).sum() / vectors.shape[:2].numel()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        (summed_gradient,) = ctx.saved_tensors
        return summed_gradient * (gradients[0] / summed_gradient.shape[:2].numel())


def compute_hierarchical_loss(first: Tensor, second: Tensor) -> Tensor:
    """Return the mean of the instance and temporal losses of two `(series, time, features)` views at all scales."""
    levels: list[Tensor] = []
    while True:
        instance = _PairingLoss.apply(torch.cat([first.transpose(0, 1), second.transpose(0, 1)], dim=1))
        if first.shape[1] == 1:
            return torch.stack([*levels, instance]).mean() / 2
        levels.append(instance + _PairingLoss.apply(torch.cat([first, second], dim=1)))
        first, second = (from_image_layout(F.max_pool2d(to_image_layout(view), (1, 2))) for view in (first, second))


def sample_overlapping_crops(views: Tensor, rng: Generator) -> tuple[Tensor, Tensor, int]:
    """Return two crops of each series, and the overlap between the end of the first and the start of the second."""
    n_series, length = views.shape[:2]
    overlap = int(rng.integers(2, length + 1))
    start = int(rng.integers(length - overlap + 1))
    left = int(rng.integers(start + 1))
    right = int(rng.integers(start + overlap, length + 1))
    offsets = torch.from_numpy(rng.integers(-left, length - right + 1, size=(n_series, 1)))
    rows = torch.arange(n_series)[:, None]
    first = views[rows, offsets + torch.arange(left, start + overlap)]
    second = views[rows, offsets + torch.arange(start, right)]
    return first, second, overlap


def sample_step_mask(crop: Tensor) -> Tensor:
    """Return a random mask of the steps that are kept after the stem. NaN steps are never kept."""
    return (torch.rand(*crop.shape[:2], 1, device=crop.device) >= _STEP_MASK_PROBABILITY) & ~crop[..., :1].isnan()


def apply_dropout(steps: Tensor) -> Tensor:
    """Apply dropout. On a CPU this is several times faster than `torch.nn.functional.dropout`."""
    mask = torch.rand(steps.shape, device=steps.device).ge_(_OUTPUT_DROPOUT).to(steps.dtype)
    return steps * mask.div_(1 - _OUTPUT_DROPOUT)


def compute_contrastive_loss(encoder: TS2VecEncoder, views: Tensor, rng: Generator) -> Tensor:
    """Return the hierarchical loss of two masked, overlapping crops of `views`.

    Both crops run as one padded batch, and a pointwise output block runs only on their overlap.
    """
    *crops, overlap = sample_overlapping_crops(views, rng)
    length_multiple = -(-views.shape[1] // _PADDED_LENGTH_COUNT)
    length = -(-max(crop.shape[1] for crop in crops) // length_multiple) * length_multiple
    inputs, lengths = pad_batch(crops, length)
    step_mask, _ = pad_batch([sample_step_mask(crop) for crop in crops], length)
    steps = encoder.apply_stem(inputs.nan_to_num()) * step_mask
    mask = make_padding_mask(steps, lengths)
    steps = encoder.apply_trunk(steps, mask, length)
    if not encoder.config.has_pointwise_output:
        steps = encoder.apply_output_block(steps, mask, length)

    first, second = steps.chunk(2)
    first_end = crops[0].shape[1]
    overlapping = torch.cat([first[:, first_end - overlap : first_end], second[:, :overlap]])
    if encoder.config.has_pointwise_output:
        overlapping = encoder.apply_output_block(F.pad(overlapping, (0, 0, 0, -overlap % length_multiple)))[:, :overlap]
    return compute_hierarchical_loss(*map(apply_dropout, overlapping.chunk(2)))
