import threading

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tschorus.networks.engine import operations, runtime
from tschorus.networks.engine import torch_backend as torch_runtime
from tschorus.networks.engine.onnx_backend import build_onnx_model
from tschorus.networks.engine.replay import Recording
from tschorus.networks.engine.tracer import Symbol
from tschorus.networks.pyramid import Pyramid
from tschorus.networks.storage import load_network


def make_noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)


def trace_and_run(function, values, static_shape):
    symbol = Symbol.create_input(values.dtype, static_shape)
    result = function(symbol)
    model = build_onnx_model({"x": symbol}, {"y": result})
    onnx.checker.check_model(model, full_check=True)
    (output,) = onnxruntime.InferenceSession(model).run(None, {"x": values})
    assert output.dtype == result.dtype
    assert all(size in (None, actual) for size, actual in zip(result.static_shape, output.shape, strict=True))
    return output


NUMPY_FUNCTIONS = {
    "arithmetic": lambda x: (2 - x) * 3 / (1 + x**2) + np.arange(4) - (x > 0) * np.float32(0.1),
    "logic": lambda x: np.where(~(x > 0) & (x != -1) | np.isnan(x) | np.isinf(x), 1.5, x),
    "transcendental": lambda x: (
        np.asinh(1e3 * x) + np.tanh(x) + np.log2(np.exp(x)) + np.floor(x) + np.clip(x, -0.5, 0.5)
    ),
    "reductions": lambda x: np.max(x, axis=1) + np.min(x, axis=-2) + np.sum(x > 0, axis=1) + np.mean(x, axis=1),
    "any and all": lambda x: np.any(x > 1, axis=(1, 2)) | np.all(x < 2, axis=(1, 2)),
    "indexing": lambda x: np.concat([x[:, ::-1, 1:3], x[..., -1, None], x[..., np.array([3, 0])], x[..., :0]], axis=2),
    "order": lambda x: np.stack([np.sort(x, axis=1), np.cumulative_sum(x, axis=1), np.flip(x, axis=-1)], axis=-1),
    "shapes": lambda x: x.reshape(x.shape[0] * x.shape[1], 2, 2).mT + np.ones_like(x).reshape(-1, 2, 2),
    "products": lambda x: np.vecdot(x @ make_noise(4, 4), x)[..., None] + x @ x.mT,
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", NUMPY_FUNCTIONS)
def test_traced_functions_match_numpy_values_and_dtypes(name, dtype):
    for shape in ((3, 5, 4), (1, 1, 4)):
        values = make_noise(*shape).astype(dtype)
        expected = NUMPY_FUNCTIONS[name](values)
        actual = trace_and_run(NUMPY_FUNCTIONS[name], values, (None, None, 4))
        np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=1e-5, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", NUMPY_FUNCTIONS)
def test_replay_on_other_values_matches_numpy(name, dtype):
    example, values = make_noise(2, 3, 5, 4).astype(dtype)
    recording = Recording(lambda x: {"y": NUMPY_FUNCTIONS[name](x)}, example)
    np.testing.assert_allclose(recording.replay(values)["y"], NUMPY_FUNCTIONS[name](values), atol=1e-5, strict=True)


# Each takes the input, and a function that converts a NumPy constant to the input's array type.
OPERATIONS = {
    "gelu": lambda x, _: operations.gelu(x),
    "softmax": lambda x, _: operations.softmax(operations.clip_max(x, 0.3)),
    "layer norm": lambda x, to_array: operations.layer_norm(x, to_array(make_noise(4)), to_array(make_noise(4) ** 2)),
    "pad": lambda x, _: operations.pad(operations.pad(x, 1, 2, 1), -1, 0, 3, fill=1.0),
    "convolve": lambda x, to_array: operations.convolve(
        x, to_array(make_noise(5, 4, 3)), to_array(make_noise(5)), 4, "relu"
    ),
    "unfold": lambda x, _: operations.unfold(x[..., :1], 5, 2),
    "downsample": lambda x, _: operations.downsample(x, 6),
    "residual": lambda x, _: operations.add_residual(x, 2 * x),
    "positions": lambda x, _: operations.make_positions(x, 1),
    "attention": lambda x, _: operations.attention(x[:, None], 2 * x[:, None], x[:, None], x[:1, :, 0]),
}


@pytest.mark.parametrize("name", OPERATIONS)
@given(length=st.integers(1, 9))
def test_backends_match_reference_operations(name, length):
    operation, values = OPERATIONS[name], make_noise(2, length, 4)
    expected = operation(values, np.asarray)
    actual = trace_and_run(lambda symbol: operation(symbol, np.asarray), values, (None, None, 4))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    np.testing.assert_allclose(operation(torch.from_numpy(values), torch.from_numpy), expected, atol=1e-5)


@pytest.mark.parametrize("code", [lambda x: x if x.shape[0] > 1 else -x, np.median])
def test_untraceable_code_raises(code):
    with pytest.raises(TypeError, match=r"cannot branch|median cannot be traced"):
        code(Symbol.create_input(np.float32, (None, 3)))


def test_parallel_map_is_ordered_bounded_and_not_nested(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    consumed, threads = [], set()

    def record_thread(value):
        threads.add(threading.get_ident())
        return value

    def sum_in_parallel(value):
        return sum(runtime.parallel_map(record_thread, [value] * 4, "cpu"))

    items = (consumed.append(value) or value for value in range(50))
    for value, result in enumerate(runtime.parallel_map(sum_in_parallel, items, "cpu")):
        assert result == 4 * value
        assert len(consumed) <= value + 7
    assert len(threads) <= 3
    assert threading.get_ident() not in threads


def test_copy_to_device_does_not_modify_shared_weights():
    bundled = load_network(Pyramid)
    before = bundled.weights["stem.bias"].copy()
    torch_runtime.copy_to_device(bundled, "cpu").weights["stem.bias"].zero_()
    assert torch_runtime.copy_to_device(bundled, "meta").device.type == "meta"
    np.testing.assert_array_equal(load_network(Pyramid).weights["stem.bias"], before)


def test_cudnn_flags_are_overridden_and_restored():
    cudnn = torch.backends.cudnn

    def get_flags():
        return cudnn.enabled, cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision

    with cudnn.flags(enabled=False, benchmark=True, allow_tf32=True):
        before = get_flags()
        with torch_runtime.use_reproducible_settings("cuda"):
            assert get_flags() == (True, False, True, "ieee")
        assert get_flags() == before
        assert cudnn.allow_tf32
