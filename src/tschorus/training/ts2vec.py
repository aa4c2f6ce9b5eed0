"""Training of the original TS2Vec encoder on one dataset."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from tschorus.networks.engine.torch_backend import use_reproducible_settings
from tschorus.networks.ts2vec_encoder import TS2VEC_OUTPUTS, TS2VecEncoder, TS2VecEncoderConfig
from tschorus.training.loop import Schedule, seed_step, train_model
from tschorus.training.losses import compute_contrastive_loss
from tschorus.training.optimization import TrainableNetwork


def compute_default_steps(lengths: np.ndarray, n_channels: int) -> int:
    return 200 if len(lengths) * lengths.max() * n_channels <= 100_000 else 600


def _split_into_chunks(lengths: np.ndarray, min_length: int) -> list[tuple[int, slice]]:
    """Return the case index and step slice of each chunk. Long cases are split so that one can fill a batch."""
    chunks = []
    for case_index, length in enumerate(lengths):
        bounds = np.linspace(0, length, max(1, length // min_length) + 1).astype(int)
        chunks += [(case_index, slice(start, end)) for start, end in pairwise(bounds)]
    return chunks


def _build_centered_batch(cases: list[np.ndarray], length: int, rng: Generator) -> Tensor:
    """Stack `(channels, time)` cases as `(cases, length, channels)`, by random cropping or NaN padding at both ends."""
    batch = np.full((len(cases), length, len(cases[0])), np.nan, dtype=np.float32)
    for row, case in zip(batch, cases, strict=True):
        start = rng.integers(max(0, case.shape[1] - length) + 1)
        window = case[:, start : start + length].T
        margin = (length - len(window)) // 2
        row[margin : margin + len(window)] = window
    return torch.from_numpy(batch)


def train_encoder(
    get_case: Callable[[int], np.ndarray],
    lengths: np.ndarray,
    steps: int,
    seed: int,
    device: str,
    loss: Callable[[TS2VecEncoder, Tensor, Generator], Tensor] = compute_contrastive_loss,
    *,
    batch_size: int = 8,
    max_train_length: int = 3000,
) -> TS2VecEncoder:
    """Return a frozen encoder, trained on the standardized cases that `get_case` returns by index."""
    length = max(2, min(int(lengths.max()), max_train_length))
    config = TS2VecEncoderConfig(views=(), channels=len(get_case(0)), outputs=TS2VEC_OUTPUTS, max_train_length=length)
    chunks = _split_into_chunks(lengths, max_train_length)

    def compute_loss(step: int, rng: Generator) -> Tensor:
        selected = [chunks[index] for index in rng.choice(len(chunks), min(batch_size, len(chunks)), replace=False)]
        batch = _build_centered_batch(
            [get_case(case_index)[:, steps_slice] for case_index, steps_slice in selected], length, rng
        )
        return loss(trainable.network, batch.to(device), rng)

    forked_rng = torch.random.fork_rng([] if device == "cpu" else [torch.device(device)])
    with forked_rng, use_reproducible_settings(device), torch.inference_mode(False), torch.enable_grad():
        trainable = TrainableNetwork(
            TS2VecEncoder.create_random(config, seed_step(seed, "TS2Vec initialisation", 0)), device
        )
        train_model(trainable, compute_loss, Schedule(steps, batch_size, 1e-3, "average"), None, seed)
    return trainable.freeze()
