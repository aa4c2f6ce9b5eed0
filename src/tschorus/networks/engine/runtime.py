"""Device selection, and execution of forward passes on NumPy arrays: with onnxruntime on the CPU, or else with torch.

Resolving the CPU device never imports torch.
"""

import ctypes
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec
from itertools import chain, islice
from threading import Lock, current_thread
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tschorus._utils.arrays import Array
from tschorus._utils.parallel import get_thread_count
from tschorus.errors import InputError, create_missing_extra_error
from tschorus.networks.engine.replay import RecordedArray, unwrap
from tschorus.networks.engine.tracer import Symbol

_CUDA_DRIVERS = "libcuda.so.1", "nvcuda.dll"

# The official builds of onnxruntime send telemetry to Microsoft, unless this is set before the import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Sessions are stored outside their networks, so that networks can be pickled and copied.
_sessions: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()
_trace_lock = Lock()
_WORKER_NAME = "tschorus-batches"


def require_torch(feature: str) -> None:
    if not (find_spec("torch") and find_spec("array_api_compat")):
        raise create_missing_extra_error(feature, "torch")


def _can_load_library(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


@cache
def _detect_device() -> str:
    if not (any(map(_can_load_library, _CUDA_DRIVERS)) and find_spec("torch") and find_spec("array_api_compat")):
        return "cpu"
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def resolve_device(device: object) -> str:
    """Return torch's name for the CPU or a CUDA device. "auto" selects CUDA if torch can use it."""
    name = str(device)
    if name == "auto":
        return _detect_device()
    device_type, _, index = name.partition(":")
    if device_type == "cpu":
        return "cpu"
    if device_type != "cuda" or not (index or "0").isdecimal():
        raise InputError(f"`device={name!r}` is not supported. Use 'auto', 'cpu' or 'cuda'.")
    require_torch("CUDA")
    import torch

    if int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"`device={name!r}` is not available on this machine. Use 'auto' or 'cpu'.")
    return name


def run_forward(method: Callable[..., Array], *arrays: Array, device: str, **static_arguments: Any) -> Any:
    """Call `method(*arrays, **static_arguments)`, which returns an array or a tuple of them.

    `method` is a network's bound method, or on the CPU also a module-level function.

    A graph is traced once for each value of `static_arguments`. All axes are dynamic, except the last axis of a
    multidimensional array. An array may be None. Symbols and tensors are passed directly to `method`.
    For recorded arrays, `method` must return a single array.
    """
    if not isinstance(arrays[0], np.ndarray | RecordedArray):
        return method(*arrays, **static_arguments)
    if (target := resolve_device(device)) != "cpu":
        from tschorus.networks.engine.torch_backend import run_with_torch

        return run_with_torch(method, arrays, target, static_arguments)

    signature = tuple(None if array is None else _get_signature(array) for array in arrays)
    is_recorded = isinstance(arrays[0], RecordedArray)
    key = method.__name__, signature, tuple(static_arguments.items()), is_recorded
    with _trace_lock:
        sessions = _sessions.setdefault(getattr(method, "__self__", method), {})
        if key not in sessions:
            sessions[key] = _create_session(_trace_method(method, signature, static_arguments), is_recorded)
    feed = {f"input_{index}": array for index, array in enumerate(arrays) if array is not None}
    if isinstance(arrays[0], RecordedArray):
        return _record_session(sessions[key], feed, arrays[0])
    outputs = sessions[key].run(None, feed)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _record_session(session: Any, feed: dict[str, Array], recorded: RecordedArray) -> RecordedArray:
    """Record a run of a session with one output. Its arrays are bound once, which is faster than feeding them."""
    from onnxruntime import OrtValue

    buffers = {
        name: unwrap(array if unwrap(array).flags.c_contiguous else np.copy(array, order="C"))
        for name, array in feed.items()
    }
    result = session.run(None, buffers)[0].copy()
    binding = session.io_binding()
    # An OrtValue shares the memory of a contiguous array, so the recorded call keeps `values` alive.
    values = {name: OrtValue.ortvalue_from_numpy(buffer) for name, buffer in (buffers | {"output_0": result}).items()}
    for name in buffers:
        binding.bind_ortvalue_input(name, values[name])
    binding.bind_ortvalue_output("output_0", values["output_0"])
    return recorded.record(lambda _: session.run_with_iobinding(binding), values, result=result)


def run_forward_batched(
    method: Callable[..., Array],
    values: Array,
    *shared: Array,
    axis: int,
    batch_size: int,
    device: str,
    **static_arguments: Any,
) -> Array:
    """Apply `run_forward` to batches of `values` along `axis`, whose elements `method` must treat independently."""
    if not isinstance(values, np.ndarray):
        return method(values, *shared, **static_arguments)
    batches = np.split(values, range(batch_size, values.shape[axis], batch_size), axis=axis)
    results = parallel_map(
        lambda batch: run_forward(method, batch, *shared, device=device, **static_arguments), batches, device
    )
    return np.concatenate(list(results), axis=axis)


def _get_signature(array: np.ndarray) -> tuple[Any, ...]:
    dynamic = (None,) * array.ndim
    return array.dtype, (*dynamic[:-1], array.shape[-1]) if array.ndim > 1 else dynamic


def _trace_method(method: Callable[..., Array], signature: Sequence[Any], static_arguments: dict[str, Any]) -> bytes:
    # Importing `onnx` takes about 0.1 s, so commands that run no network avoid it.
    from tschorus.networks.engine.onnx_backend import build_onnx_model

    symbols = [None if entry is None else Symbol.create_input(*entry) for entry in signature]
    result = method(*symbols, **static_arguments)
    results = result if isinstance(result, tuple) else (result,)
    inputs = {f"input_{index}": symbol for index, symbol in enumerate(symbols) if symbol is not None}
    return build_onnx_model(inputs, {f"output_{index}": symbol for index, symbol in enumerate(results)})


def _create_session(model: bytes, has_few_shapes: bool) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # `parallel_map` parallelizes over batches, so that no thread waits for another or spins while BLAS runs.
    options.intra_op_num_threads = 1
    options.enable_mem_pattern = has_few_shapes  # a pattern is cached for each input shape
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], device: str
) -> Iterator[Result]:
    """Map `function` over `items` on CPU threads, in order. Prefetching is bounded, which limits memory use."""
    is_nested = current_thread().name.startswith(_WORKER_NAME)
    n_threads = 1 if is_nested or resolve_device(device) != "cpu" else get_thread_count()
    items = iter(items)
    first_items = list(islice(items, 2))
    if n_threads == 1 or len(first_items) < 2:
        yield from map(function, chain(first_items, items))
        return
    with ThreadPoolExecutor(n_threads, _WORKER_NAME) as pool:
        pending: deque[Future[Result]] = deque()
        for item in chain(first_items, items):
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * n_threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
