"""The training loop: seeded per step, checkpointed atomically, exactly resumable and optionally distributed."""

import logging
import os
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW, Optimizer
from torch.optim.swa_utils import AveragedModel, get_swa_multi_avg_fn

from tschorus._utils.atomic_write import atomic_write
from tschorus.progress import track_progress

CHECKPOINT_SECONDS = 60.0
_WARM_UP_STEPS = 20
# With the "decay" strategy, the learning rate falls linearly to zero over this final fraction of the steps.
_DECAY_FRACTION = 0.6


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has native bfloat16 instructions, without which float32 is faster."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@contextmanager
def use_training_precision(device: torch.device) -> Iterator[None]:
    """Enable bfloat16 autocast if it is fast on `device`."""
    with torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bfloat16(device)):
        yield
    # Inside another autocast context, torch would reuse stale bfloat16 copies of the weights in the next step.
    torch.clear_autocast_cache()


def init_distributed(device: torch.device) -> torch.device:
    """Initialize the process group if launched by `torchrun`, and return this process's device."""
    if not distributed.is_available() or not distributed.is_torchelastic_launched():
        return device
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    if not distributed.is_initialized():
        distributed.init_process_group(distributed.get_default_backend_for_device(device))
    return device


def _get_rank_and_world_size() -> tuple[int, int]:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def is_main_process() -> bool:
    return _get_rank_and_world_size()[0] == 0


class _LossModule(nn.Module):
    """Wraps a model, because DistributedDataParallel requires the loss to be the output of its module."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute_loss: Callable[[int], Tensor], micro_batch: int) -> Tensor:
        return compute_loss(micro_batch)


class GradientAccumulator:
    """Distributes each step's micro-batches among the `torchrun` processes, or runs them sequentially in one."""

    def __init__(self, model: nn.Module, single_process: bool) -> None:
        self._rank, self._world_size = (0, 1) if single_process else _get_rank_and_world_size()
        module = _LossModule(model)
        self._module = DistributedDataParallel(module, find_unused_parameters=True) if self._world_size > 1 else module

    def _sync_gradients(self, enabled: bool) -> AbstractContextManager[None]:
        if isinstance(self._module, DistributedDataParallel) and not enabled:
            return self._module.no_sync()
        return nullcontext()

    def backward(self, compute_loss: Callable[[int], Tensor], micro_batches: int) -> float:
        """Accumulate the gradient of the mean loss on every process, and return this process's mean loss."""
        assigned = list(range(self._rank, micro_batches, self._world_size))
        weight = self._world_size / micro_batches if assigned else 0.0
        assigned = assigned or [0]  # an idle process must still take part in gradient synchronization
        losses = []
        for micro_batch in assigned:
            with self._sync_gradients(micro_batch == assigned[-1]):
                loss = self._module(compute_loss, micro_batch)
                (weight * loss).backward()
            losses.append(loss.item())
        return sum(losses) / len(losses)


logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Schedule:
    """The length and learning rate of a stage. `strategy` reduces noise by weight averaging or learning rate decay."""

    steps: int
    batch_size: int
    learning_rate: float
    strategy: Literal["average", "decay", "none"]
    micro_batches: int = 1  # per step; distributed among processes

    def compute_rate_factor(self, step: int) -> float:
        if self.strategy != "decay":
            return 1.0
        return min((step + 1) / _WARM_UP_STEPS, 1.0, (1 - step / self.steps) / _DECAY_FRACTION)


def create_adamw(model: nn.Module) -> list[Optimizer]:
    return [AdamW(model.parameters(), fused=True)]


def seed_step(seed: int, name: str, step: int, micro_batch: int = 0) -> Generator:
    """Seed torch and return a NumPy generator. Both depend only on the arguments, so a resumed run is identical."""
    rng = np.random.default_rng([seed, zlib.crc32(name.encode()), step, micro_batch])
    torch.manual_seed(int(rng.integers(2**63)))
    return rng


class _Checkpoint:
    """A file with the state dicts of the model, its weight average and its optimizers."""

    def __init__(self, path: Path, components: list[Any], steps: int) -> None:
        self._path = path
        self._components = components
        self._steps = steps
        self._losses: list[float] = []
        self._saved_at = time.monotonic()
        self._cpu_start = time.process_time()

    def resume(self, device: torch.device) -> int:
        """Load the state dicts if the file exists, and return the number of completed steps."""
        if not self._path.exists():
            return 0
        completed_steps, cpu_seconds, states = torch.load(self._path, map_location=device, weights_only=True)
        for component, state in zip(self._components, states, strict=True):
            component.load_state_dict(state)
        self._cpu_start -= cpu_seconds
        logger.info("%s: resuming at step %d", self._path.stem, completed_steps)
        return completed_steps

    def record_step(self, completed_steps: int, loss: float) -> None:
        self._losses.append(loss)
        is_due = completed_steps == self._steps or time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS
        if not (is_due and is_main_process()):
            return
        cpu_seconds = time.process_time() - self._cpu_start
        with atomic_write(self._path) as temporary_path:
            torch.save(
                (completed_steps, cpu_seconds, [component.state_dict() for component in self._components]),
                temporary_path,
            )
        message = "%s: step %d of %d, loss %.4f, %.0f CPU seconds"
        logger.info(message, self._path.stem, completed_steps, self._steps, np.mean(self._losses), cpu_seconds)
        self._losses = []
        self._saved_at = time.monotonic()


def restore_weights(model: nn.Module, checkpoint: Path) -> None:
    """Load into `model` the weights that `train_model` last saved to `checkpoint`."""
    _, _, (state, *_) = torch.load(checkpoint, map_location="cpu", weights_only=True)
    model.load_state_dict(state)


def train_model(
    model: nn.Module,
    compute_loss: Callable[[int, Generator], Tensor],
    schedule: Schedule,
    checkpoint: Path | None,
    seed: int,
    create_optimizers: Callable[[nn.Module], list[Optimizer]] = create_adamw,
) -> None:
    """Train `model` in place on `compute_loss(batch_index, rng)`, resuming from `checkpoint` if it exists.

    If `checkpoint` is None, nothing is written and training is not distributed.
    """
    name = checkpoint.stem if checkpoint else "encoder"
    device = next(model.parameters()).device
    optimizers = create_optimizers(model)
    average = AveragedModel(model, multi_avg_fn=get_swa_multi_avg_fn())
    saver = _Checkpoint(checkpoint, [model, average, *optimizers], schedule.steps) if checkpoint else None
    completed_steps = saver.resume(device) if saver else 0
    accumulator = GradientAccumulator(model, single_process=checkpoint is None)

    def compute_micro_batch_loss(step: int, micro_batch: int) -> Tensor:
        with use_training_precision(device):
            return compute_loss(step * schedule.micro_batches + micro_batch, seed_step(seed, name, step, micro_batch))

    with track_progress(f"Training {name}", schedule.steps, completed_steps) as advance:
        for step in range(completed_steps, schedule.steps):
            model.zero_grad()
            loss = accumulator.backward(partial(compute_micro_batch_loss, step), schedule.micro_batches)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = schedule.learning_rate * schedule.compute_rate_factor(step)
                optimizer.step()
            if schedule.strategy == "average":
                average.update_parameters(model)
            if saver:
                saver.record_step(step + 1, loss)
            advance(1)
    if schedule.strategy == "average":
        model.load_state_dict(average.module.state_dict())
