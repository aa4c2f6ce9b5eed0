"""Networks as trainable torch modules, and the Muon optimizer for their hidden weights."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from tschorus.networks.base import Network
from tschorus.networks.engine.torch_backend import copy_to_device
from tschorus.training.loop import has_fast_bfloat16

_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.05
_NEWTON_SCHULZ_STEPS = 5


class MuonModule(nn.Module):
    """A module with weights that Muon trains."""

    def get_hidden_parameters(self) -> list[tuple[nn.Parameter, slice]]:
        """Return each weight that Muon trains, with the slice of its last axis that is in use."""
        raise NotImplementedError


class TrainableNetwork[NetworkT: Network](MuonModule):
    """A copy of a frozen network's weights as torch parameters."""

    def __init__(self, initial: NetworkT, device: str | torch.device = "cpu") -> None:
        super().__init__()
        self.config = initial.config
        self._network_type = type(initial)
        self._names = sorted(initial.weights)
        tensors = copy_to_device(initial, device).weights
        self.tensors = nn.ParameterList(nn.Parameter(tensors[name]) for name in self._names)

    @property
    def network(self) -> NetworkT:
        """The network backed by these parameters. Its forward passes take tensors and are differentiable."""
        return self._network_type(self.config, dict(zip(self._names, self.parameters(), strict=True)), self.training)

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    def freeze(self) -> NetworkT:
        """Return the network with NumPy copies of the current weights."""
        weights = {name: weight.detach().cpu().numpy().copy() for name, weight in self.network.weights.items()}
        return self._network_type(self.config, weights)

    def get_hidden_parameters(self) -> list[tuple[nn.Parameter, slice]]:
        network = self.network
        return [(network.weights[name], taps) for name, taps in network.get_hidden_weight_slices().items()]


def orthogonalize(matrices: Tensor) -> Tensor:
    """Move the singular values of a stack of matrices toward 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    matrices = matrices.bfloat16() if has_fast_bfloat16(matrices.device) else matrices
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrices @ matrices.mT
        matrices = 3.4445 * matrices + (2.0315 * gram @ gram - 4.775 * gram) @ matrices
    return matrices.float()


class Muon(Optimizer):
    """Orthogonalized Nesterov momentum, scaled so that AdamW's learning rates apply.

    Unlike `torch.optim.Muon`, it accepts convolution kernels and updates those of equal shape as one stack.
    """

    def __init__(self, kernels: Iterable[tuple[nn.Parameter, slice]]) -> None:
        """`kernels` pairs each kernel with the slice of its taps that is trained."""
        kernel_groups = defaultdict(list)
        for kernel, taps in kernels:
            kernel_groups[kernel.shape, taps.start, taps.stop].append(kernel)
        super().__init__(
            [{"params": group, "taps": (start, stop)} for (_, start, stop), group in kernel_groups.items()], {}
        )

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            kernels = group["params"]
            taps = slice(*group["taps"])
            # A kernel may have no gradient: short series never reach a pyramid's top levels.
            full_gradients = [torch.zeros_like(kernel) if kernel.grad is None else kernel.grad for kernel in kernels]
            gradients = torch.stack([gradient[..., taps] for gradient in full_gradients])
            momentum = self.state[kernels[0]].setdefault("momentum", torch.zeros_like(gradients))
            momentum.lerp_(gradients, 1 - _MOMENTUM)
            updates = orthogonalize(gradients.lerp_(momentum, _MOMENTUM).flatten(2))
            step_size = 0.2 * group["lr"] * max(updates.shape[1:]) ** 0.5
            for kernel, update in zip(kernels, updates.reshape(gradients.shape), strict=True):
                kernel[..., taps].mul_(1 - group["lr"] * _WEIGHT_DECAY).sub_(update, alpha=step_size)


def create_muon_with_adamw(model: nn.Module) -> list[Optimizer]:
    """Return Muon for the hidden weights, and AdamW for all other parameters."""
    muon_modules = [module for module in model.modules() if isinstance(module, MuonModule)]
    hidden = [
        (kernel, taps)
        for module in muon_modules
        for kernel, taps in module.get_hidden_parameters()
        if kernel.requires_grad
    ]
    kernels = {kernel for kernel, _ in hidden}
    other_parameters = [parameter for parameter in model.parameters() if parameter not in kernels]
    return [Muon(hidden), AdamW(other_parameters, weight_decay=0, fused=True)]
