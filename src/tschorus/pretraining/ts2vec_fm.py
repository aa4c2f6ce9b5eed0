"""The TS2Vec-FM recipe: two contrastive teachers, a distilled student, episodic training and low-rank compression."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import ClassVar

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from tschorus._utils.atomic_write import atomic_write
from tschorus.networks.engine.torch_backend import copy_to_device
from tschorus.networks.storage import load_network
from tschorus.networks.ts2vec_encoder import VIEWS, TS2VecEncoder, TS2VecEncoderConfig, compute_views
from tschorus.pretraining.episodic import build_episode_inputs, compute_episodic_loss, sample_univariate_episode
from tschorus.pretraining.run import Preset, PretrainingRun, Recipe
from tschorus.pretraining.synthetic.cauker import generate_cauker_corpus
from tschorus.training.loop import Schedule
from tschorus.training.losses import compute_contrastive_loss
from tschorus.training.optimization import TrainableNetwork, create_muon_with_adamw

_COMPRESSION_EPISODES = 100
_RANK_FRACTION = 0.15


def _compute_cosine_distance(first: Tensor, second: Tensor) -> Tensor:
    def compute_dot(left: Tensor, right: Tensor) -> Tensor:
        return (left * right).sum(dim=-1).float()

    return (
        1
        - (
            compute_dot(first, second) * (compute_dot(first, first) * compute_dot(second, second) + 1e-12).rsqrt()
        ).mean()
    )


def compute_distillation_loss(student: TS2VecEncoder, teachers: Sequence[TS2VecEncoder], views: Tensor) -> Tensor:
    """Return the per-step plus pooled cosine distance. Each teacher supervises its own slice of the outputs."""
    terms = []
    for outputs, teacher in zip(student.encode(views).chunk(len(teachers), dim=-1), teachers, strict=True):
        with torch.no_grad():
            target = teacher.encode(views)
        terms.append(_compute_cosine_distance(outputs, target))
        terms.append(_compute_cosine_distance(outputs.amax(dim=1), target.amax(dim=1)))
    return torch.stack(terms).sum()


def _compute_second_moments(encoder: TS2VecEncoder, samples: Iterable[Tensor]) -> np.ndarray:
    """Return the second moments of the output block's input, a constant 1 and the product of its last kernel."""
    kernel = encoder.weights["output.second.weight"][..., 1]
    moments = np.zeros(())
    for views in samples:
        steps = encoder.apply_trunk(encoder.apply_stem(views), None, views.shape[1])
        products = encoder.apply_first_convolution("output", steps, None, horizon=1) @ kernel.T
        concatenated = torch.cat([steps, torch.ones_like(steps[..., :1]), products], dim=-1).flatten(0, 1)
        moments = moments + (concatenated.T @ concatenated / len(concatenated)).double().cpu().numpy()
    return moments


def compress_encoder(
    encoder: TS2VecEncoder, samples: Iterable[Tensor], rank: int, device: torch.device | str
) -> TS2VecEncoder:
    """Reduce the last kernel to `rank`, minimizing the squared output error on `samples`.

    At full rank this layer is over half of the cost of embedding. The part of the error that is linear in the block's
    input is moved to the skip connection.
    """
    moments = _compute_second_moments(copy_to_device(encoder, device), samples)
    inputs = slice(encoder.config.width + 1)
    products = slice(inputs.stop, None)
    regression = np.linalg.pinv(moments[inputs, inputs], hermitian=True) @ moments[inputs, products]
    residual = moments[products, products] - moments[products, inputs] @ regression
    basis = np.linalg.eigh(residual).eigenvectors[:, -rank:]
    linear_correction = regression.T - basis @ (basis.T @ regression.T)

    weights = {name: weight.astype(np.float64) for name, weight in encoder.weights.items()}
    weights["widening"] = basis
    weights["narrowing"] = basis.T @ weights["output.second.weight"][..., 1]
    weights["output.second.weight"][..., 1] = basis @ weights["narrowing"]
    weights["output.skip.weight"][..., 0] += linear_correction[:, :-1]
    weights["output.skip.bias"] += linear_correction[:, -1]
    float32_weights = {name: weight.astype(np.float32) for name, weight in weights.items()}
    return TS2VecEncoder(replace(encoder.config, rank=rank), float32_weights)


@lru_cache(maxsize=2)
def _get_epoch_order(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


class TS2VecFMRun(PretrainingRun):
    PRESETS: ClassVar = {
        "smoke": Preset(
            TS2VecEncoderConfig(width=8, depth=6, outputs=32, max_train_length=64),
            {
                "amplitude-teacher": Schedule(10, 8, 1e-3, "average"),
                "shape-teacher": Schedule(10, 8, 1e-3, "average"),
                "student": Schedule(10, 4, 2e-3, "decay", micro_batches=2),
                "episodic": Schedule(10, 2000, 5e-4, "decay"),
            },
            corpus_size=256,
            rule_share=0.2,
        ),
        "shipped": Preset(
            TS2VecEncoderConfig(),
            {
                "amplitude-teacher": Schedule(600, 32, 1e-3, "average"),
                "shape-teacher": Schedule(600, 32, 1e-3, "average"),
                "student": Schedule(1500, 16, 2e-3, "decay"),
                "episodic": Schedule(6000, 10_000, 4e-4, "decay"),
            },
            corpus_size=100_000,
        ),
        # One epoch for each teacher and seven for the student. As in the paper, there are no later stages.
        "paper": Preset(
            TS2VecEncoderConfig(),
            {
                "amplitude-teacher": Schedule(7812, 256, 2e-3, "average"),
                "shape-teacher": Schedule(15_625, 128, 1e-3, "average"),
                "student": Schedule(7 * 7812, 32, 1e-3, "none", micro_batches=8),
            },
            corpus_size=2_000_000,
        ),
    }

    @property
    def last_stage(self) -> str:
        return "compressed" if "episodic" in self.preset.stages else "student"

    @property
    def recipes(self) -> dict[str, Recipe]:
        recipes: dict[str, Recipe] = {f"{view}-teacher": partial(self._train_teacher, view) for view in VIEWS}
        recipes["student"] = self._train_student
        if "episodic" in self.preset.stages:
            recipes["episodic"] = self._train_episodic
            recipes["compressed"] = self._compress_encoder
        # For the ablation only.
        schedule = self.preset.stages["shape-teacher"]
        recipes["dual-contrastive"] = partial(
            self._train_contrastive, "dual-contrastive", self.preset.network, schedule
        )
        recipes["random"] = partial(TS2VecEncoder.create_random, self.preset.network)
        return recipes

    @cached_property
    def _corpus(self) -> np.ndarray:
        path = self.output_directory / "corpus.npy"
        if not path.exists():
            with atomic_write(path) as temporary_path:
                np.save(
                    temporary_path,
                    generate_cauker_corpus(self.preset.corpus_size, self.preset.network.max_train_length, self.seed),
                )
        return np.load(path, mmap_mode="r")

    def _load_batch(self, step: int, batch_size: int) -> Tensor:
        epoch, index = divmod(step, len(self._corpus) // batch_size)
        rows = _get_epoch_order(self.seed, epoch, len(self._corpus))[index * batch_size : (index + 1) * batch_size]
        return torch.from_numpy(compute_views(self._corpus[rows], self.preset.network)).to(self.device)

    def _load_stage(self, stage: str) -> TS2VecEncoder:
        return load_network(TS2VecEncoder, self.ensure_weights(stage))

    def _train_teacher(self, view: str, rng: Generator) -> TS2VecEncoder:
        stage = f"{view}-teacher"
        config = replace(self.preset.network, views=(view,), outputs=self.preset.network.outputs // len(VIEWS))
        return self._train_contrastive(stage, config, self.preset.stages[stage], rng)

    def _train_contrastive(
        self, stage: str, config: TS2VecEncoderConfig, schedule: Schedule, rng: Generator
    ) -> TS2VecEncoder:
        encoder = TrainableNetwork(TS2VecEncoder.create_random(config, rng), self.device)

        def compute_loss(step: int, rng: Generator) -> Tensor:
            return compute_contrastive_loss(encoder.network, self._load_batch(step, schedule.batch_size), rng)

        self.train_stage(stage, encoder, compute_loss, schedule=schedule)
        return encoder.freeze()

    def _train_student(self, rng: Generator) -> TS2VecEncoder:
        student = TrainableNetwork(TS2VecEncoder.create_random(self.preset.network, rng), self.device)
        teachers = [copy_to_device(self._load_stage(f"{view}-teacher"), self.device) for view in VIEWS]
        batch_size = self.preset.stages["student"].batch_size

        def compute_loss(step: int, rng: Generator) -> Tensor:
            return compute_distillation_loss(student.network, teachers, self._load_batch(step, batch_size))

        self.train_stage("student", student, compute_loss)
        return student.freeze()

    def _train_episodic(self, rng: Generator) -> TS2VecEncoder:
        encoder = TrainableNetwork(self._load_stage("student"), self.device)
        timesteps = self.preset.stages["episodic"].batch_size

        def compute_loss(step: int, rng: Generator) -> Tensor:
            return compute_episodic_loss(encoder.network, rng, timesteps, self.preset.rule_share)

        self.train_stage("episodic", encoder, compute_loss, create_muon_with_adamw)
        return encoder.freeze()

    def _compress_encoder(self, rng: Generator) -> TS2VecEncoder:
        config = self.preset.network
        episodes = (sample_univariate_episode(rng, 2000, max_cases=24) for _ in range(_COMPRESSION_EPISODES))
        samples = (
            build_episode_inputs(episode, partial(compute_views, config=config), self.device)[0] for episode in episodes
        )
        return compress_encoder(
            self._load_stage("episodic"), samples, round(_RANK_FRACTION * config.outputs), self.device
        )
