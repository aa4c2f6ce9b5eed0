"""The recipe of the default classifier's encoder: episodic training from random weights, through its readout."""

from functools import partial
from typing import ClassVar

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from tschorus.networks.pyramid import VARIANCE_FLOOR, Pyramid, PyramidConfig
from tschorus.pretraining.episodic import build_episode_inputs, sample_univariate_episode
from tschorus.pretraining.run import Preset, PretrainingRun, Recipe
from tschorus.training.loop import Schedule
from tschorus.training.losses import compute_leave_one_out_loss
from tschorus.training.optimization import TrainableNetwork, create_muon_with_adamw

_RIDGE = 0.1
# The probability that an episode has several subjects and holds out one subject at a time.
_SUBJECT_PROBABILITY = 0.3
_SHIPPED_CONFIG = PyramidConfig(widths=(8, 8, 16, 16, 24, 32, 32), detectors=(24, 32, 48, 64, 96, 128, 128))


def compute_pyramid_loss(pyramid: Pyramid, rng: Generator, timesteps: int, rule_probability: float) -> Tensor:
    episode = sample_univariate_episode(
        rng, timesteps, max_cases=128, rule_probability=rule_probability, subject_probability=_SUBJECT_PROBABILITY
    )
    inputs, lengths, labels = build_episode_inputs(episode, pyramid.prepare_inputs, pyramid.device)
    levels = min(pyramid.config.n_levels, (episode.series.shape[2] - 1).bit_length())
    blocks = pyramid.compute_block_pools(inputs, lengths, levels=levels)
    features = []
    for pools, importance in zip(blocks, pyramid.compute_pool_weights(), strict=False):
        centered = pools - pools.mean(dim=0)
        variance = centered.square().mean(dim=0)
        gain = (variance + VARIANCE_FLOOR * variance.mean(dim=-1, keepdim=True) + 1e-9).rsqrt()
        features.append((centered * (gain * importance[:, None])).flatten(1))
    subjects = None
    if episode.subjects is not None:
        subjects = torch.from_numpy(episode.subjects[np.argsort(episode.lengths, kind="stable")]).to(labels.device)
    return compute_leave_one_out_loss(torch.cat(features, dim=1), labels, _RIDGE, subjects)


class PyramidRun(PretrainingRun):
    PRESETS: ClassVar = {
        "smoke": Preset(
            PyramidConfig(widths=(4, 8, 8), detectors=(6, 8, 8)),
            {"episodic": Schedule(10, 2000, 1e-3, "decay", micro_batches=2)},
            rule_share=0.2,
        ),
        # Short runs without and with ChorusTIC's rules.
        "trial": Preset(_SHIPPED_CONFIG, {"episodic": Schedule(1000, 12_000, 1e-3, "decay")}),
        "trial-rules": Preset(_SHIPPED_CONFIG, {"episodic": Schedule(1000, 12_000, 1e-3, "decay")}, rule_share=0.2),
        "shipped": Preset(_SHIPPED_CONFIG, {"episodic": Schedule(2500, 12_000, 2e-3, "decay")}, rule_share=0.15),
    }

    @property
    def recipes(self) -> dict[str, Recipe]:
        return {"episodic": self._train_episodic, "random": partial(Pyramid.create_random, self.preset.network)}

    def _train_episodic(self, rng: Generator) -> Pyramid:
        pyramid = TrainableNetwork(Pyramid.create_random(self.preset.network, rng), self.device)
        timesteps = self.preset.stages["episodic"].batch_size

        def compute_loss(step: int, rng: Generator) -> Tensor:
            return compute_pyramid_loss(pyramid.network, rng, timesteps, self.preset.rule_share)

        self.train_stage("episodic", pyramid, compute_loss, create_muon_with_adamw)
        return pyramid.freeze()
