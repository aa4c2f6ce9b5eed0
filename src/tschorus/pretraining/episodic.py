"""The episodic objective: max-pooled features are trained for a linear probe on synthetic tasks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional as F

from tschorus.networks.base import make_padding_mask, pad_batch
from tschorus.networks.engine.torch_backend import to_image_layout
from tschorus.networks.ts2vec_encoder import TS2VecEncoder, compute_views
from tschorus.pretraining.synthetic.episodes import Episode, sample_episode, sample_length
from tschorus.training.losses import compute_leave_one_out_loss, standardize_features

_MIN_CASES = 24
# Comparable to the logistic probe's penalty, in units of the kernel's mean diagonal.
_RIDGE = 0.05


class _MaxOfSum(torch.autograd.Function):
    """The maximum over time of the sum of two linear maps. The backward pass reads only the argmax steps."""

    @staticmethod
    def forward(ctx: Any, mask: Tensor | None, *steps_then_weights: Tensor) -> Tensor:
        inputs = steps_then_weights[:2]
        weights = [weight.to(inputs[0].dtype).contiguous() for weight in steps_then_weights[2:]]
        outputs = F.conv2d(to_image_layout(inputs[0]), weights[0][..., None, None])
        outputs += F.conv2d(to_image_layout(inputs[1]), weights[1][..., None, None])
        if mask is not None:
            outputs += to_image_layout(mask.log().to(outputs.dtype))
        n_series, length = inputs[0].shape[:2]
        peaks, times = F.max_pool2d(outputs, (1, length), return_indices=True)
        argmax_steps = times.flatten(1) + length * torch.arange(n_series, device=times.device)[:, None]
        ctx.save_for_backward(argmax_steps, *inputs, *weights)
        return peaks.flatten(1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        argmax_steps, *saved = ctx.saved_tensors
        (gradient,) = gradients
        inputs = saved[:2]
        weights = saved[2:]
        # Each step is a bag of the features whose maximum is at that step, so both gradients are weighted sums over
        # bags.
        sorted_steps, order = argmax_steps.flatten().sort()
        bags = torch.searchsorted(sorted_steps, torch.arange(inputs[0].shape[:2].numel(), device=order.device))
        features = order % argmax_steps.shape[1]
        step_gradients = gradient.flatten()[order]
        sum_bags = partial(F.embedding_bag, mode="sum")
        input_gradients = [
            sum_bags(features, weight, bags, per_sample_weights=step_gradients).view_as(steps)
            for steps, weight in zip(inputs, weights, strict=True)
        ]
        weight_gradients = [
            sum_bags(argmax_steps.T, steps.flatten(0, 1), per_sample_weights=gradient.T).float() for steps in inputs
        ]
        return None, *input_gradients, *weight_gradients


def compute_pooled_features(encoder: TS2VecEncoder, views: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return the encoder's max-pooled output without its biases, at a third of the output block's full cost."""
    steps = encoder.apply_trunk(encoder.apply_stem(views), mask, views.shape[1])
    inner = encoder.apply_first_convolution("output", steps, None, horizon=1)
    second = encoder.weights["output.second.weight"][..., 1]
    skip = encoder.weights["output.skip.weight"][..., 0]
    return _MaxOfSum.apply(mask, inner, steps, second, skip)


def build_episode_inputs(
    episode: Episode, view: Callable[[np.ndarray], np.ndarray], device: torch.device
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return a univariate episode's padded inputs, lengths and labels, sorted by case length."""
    runs = [view(episode.series[episode.lengths == length, 0, :length]) for length in np.unique(episode.lengths)]
    inputs, lengths = pad_batch([torch.from_numpy(run).to(device) for run in runs], episode.series.shape[2])
    labels = episode.labels[np.argsort(episode.lengths, kind="stable")]
    return inputs, lengths, torch.from_numpy(labels).to(device)


def sample_univariate_episode(
    rng: Generator, timesteps: int, max_cases: int, rule_probability: float = 0, subject_probability: float = 0
) -> Episode:
    """Sample an episode with about `timesteps` values in total."""
    length = sample_length(rng)
    n_cases = int(np.clip(timesteps // length, _MIN_CASES, max_cases))
    return sample_episode(rng, n_cases, length, 1, rule_probability, subject_probability)


def compute_episodic_loss(encoder: TS2VecEncoder, rng: Generator, timesteps: int, rule_probability: float) -> Tensor:
    episode = sample_univariate_episode(rng, timesteps, max_cases=256, rule_probability=rule_probability)
    views, lengths, labels = build_episode_inputs(
        episode, partial(compute_views, config=encoder.config), encoder.device
    )
    features = compute_pooled_features(encoder, views, make_padding_mask(views, lengths)).float()
    return compute_leave_one_out_loss(standardize_features(features, 1e-8), labels, _RIDGE)
