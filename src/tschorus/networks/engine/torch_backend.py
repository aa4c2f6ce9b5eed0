"""Runs networks on torch tensors, and registers torch kernels for `operations`. Requires the `torch` extra.

Convolutions view `(series, time, features)` memory as channels-last images of height 1, which is about three times as
fast as `conv1d` on a CPU.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional as F

from tschorus._utils.arrays import Array
from tschorus.networks.engine import operations
from tschorus.networks.engine.operations import Activation

if TYPE_CHECKING:
    from tschorus.networks.base import Network

_device_copies: WeakKeyDictionary[Network, dict[str, Network]] = WeakKeyDictionary()


def to_image_layout(steps: Tensor) -> Tensor:
    return steps.unsqueeze(1).permute(0, 3, 1, 2)


def from_image_layout(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).squeeze(1)


operations.relu.register(Tensor, F.relu)
operations.gelu.register(Tensor, F.gelu)
operations.dropout.register(Tensor, F.dropout)
operations.linear.register(Tensor, F.linear)
operations.stop_gradient.register(Tensor, Tensor.detach)


@operations.disable_autocast.register
def _disable_autocast(values: Tensor) -> torch.autocast:
    return torch.autocast(values.device.type, enabled=False)


@operations.softmax.register
def _softmax(values: Tensor) -> Tensor:
    return values.softmax(dim=-1)


@operations.clip_max.register
def _clip_max(values: Tensor, limit: float) -> Tensor:
    return values.clamp(max=limit)


@operations.layer_norm.register
def _layer_norm(values: Tensor, gain: Tensor, bias: Tensor, epsilon: float = 1e-5) -> Tensor:
    return F.layer_norm(values, gain.shape, gain, bias, epsilon)


@operations.pad.register
def _pad(values: Tensor, axis: int, before: int, after: int, fill: float = 0.0) -> Tensor:
    n_trailing_axes = values.ndim - 1 - axis % values.ndim
    return F.pad(values, [0, 0] * n_trailing_axes + [before, after], value=fill)


@operations.convolve.register
def _convolve(
    steps: Tensor, kernel: Tensor, bias: Tensor, dilation: int = 1, activation: Activation = "none"
) -> Tensor:
    padding = 0, kernel.shape[2] // 2 * dilation
    image = F.conv2d(to_image_layout(steps), kernel.unsqueeze(2), bias, padding=padding, dilation=(1, dilation))
    return operations.apply_activation(from_image_layout(image), activation)


@operations.unfold.register
def _unfold(steps: Tensor, kernel_size: int, dilation: int = 1) -> Tensor:
    span = (kernel_size - 1) * dilation
    windows = _pad(steps, 1, span // 2, span // 2).unfold(1, span + 1, 1)
    return windows[..., ::dilation].mT.flatten(2)


@operations.downsample.register
def _downsample(steps: Tensor, width: int) -> Tensor:
    even = _pad(steps, 1, 0, 1) if steps.shape[1] % 2 else steps
    return _pad(from_image_layout(F.avg_pool2d(to_image_layout(even), (1, 2))), -1, 0, width - steps.shape[2])


@operations.attention.register
def _attention(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None = None) -> Tensor:
    bias = None if bias is None else bias.to(keys.dtype)
    if queries.is_cpu and queries.requires_grad:
        # For sets this small, the fused kernel's backward pass on a CPU is six times slower than the reference.
        return operations.attention.dispatch(object)(queries, keys, values, bias)
    return F.scaled_dot_product_attention(queries, keys, values, bias)


@operations.make_positions.register
def _make_positions(values: Tensor, axis: int) -> Tensor:
    return torch.arange(values.shape[axis], dtype=torch.float32, device=values.device)


def copy_to_device[AnyNetwork: Network](network: AnyNetwork, device: str | torch.device) -> AnyNetwork:
    """Return a copy of `network` whose weights are tensors on `device`. The original may be shared and is unchanged."""
    tensors = {name: torch.tensor(weight, device=device) for name, weight in network.weights.items()}
    return replace(network, weights=tensors)


@contextmanager
def use_reproducible_settings(device: str | torch.device) -> Iterator[None]:
    """Override torch's global precision and determinism settings, and restore them on exit.

    Matrix products use full float32: under TF32 or autocast, a case's result could depend on the rest of its batch.
    """
    backends: Any = torch.backends
    device_type = torch.device(device).type
    overrides: list[tuple[Any, str, Any]] = [
        (backends.mkldnn.matmul, "fp32_precision", "ieee"),
        (backends.mkldnn.conv, "fp32_precision", "ieee"),
    ]
    if device_type == "cuda":
        overrides = [
            (backends.cuda.matmul, "fp32_precision", "ieee"),
            (backends.cudnn.conv, "fp32_precision", "ieee"),
            (backends.cudnn, "enabled", True),
            (backends.cudnn, "benchmark", False),
            (backends.cudnn, "deterministic", True),
        ]
    with ExitStack() as stack:
        for owner, name, value in overrides:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        with torch.autocast(device_type, enabled=False):
            yield


def run_with_torch(method: Any, arrays: Sequence[Array], device: str, static_arguments: dict[str, Any]) -> Any:
    """Implement `runtime.run_forward` with torch on `device`."""
    copies = _device_copies.setdefault(method.__self__, {})
    if device not in copies:
        copies[device] = copy_to_device(method.__self__, device)
    forward: Callable[..., Any] = getattr(copies[device], method.__name__)
    tensors = [None if array is None else torch.tensor(array.copy(), device=device) for array in arrays]
    with use_reproducible_settings(device), torch.inference_mode():
        result = forward(*tensors, **static_arguments)
    if isinstance(result, tuple):
        return tuple(part.cpu().numpy() for part in result)
    return result.cpu().numpy()
