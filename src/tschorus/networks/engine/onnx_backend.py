"""Serializes a traced graph of `Symbol` nodes as an ONNX model."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tschorus._utils.arrays import Array
from tschorus.networks.engine.tracer import Symbol

_IR_VERSION = 9
_OPSET = 20
_OUTPUT_COUNTS = {"TopK": 2}
_MIN_NARROWED_SIZE = 64


def _make_node(symbol: Symbol, input_names: list[str], output_name: str) -> onnx.NodeProto:
    unused_outputs = [f"{output_name}_{index}" for index in range(1, _OUTPUT_COUNTS.get(symbol.operator, 1))]
    attributes: dict[str, Any] = {
        name: helper.np_dtype_to_tensor_dtype(value) if isinstance(value, np.dtype) else value
        for name, value in symbol.attributes.items()
    }
    return helper.make_node(symbol.operator, input_names, [output_name, *unused_outputs], **attributes)


def _make_value_infos(symbols: Mapping[str, Symbol]) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(symbol.dtype), symbol.static_shape)
        for name, symbol in symbols.items()
    ]


def _sort_topologically(outputs: Iterable[Symbol]) -> Iterator[Array]:
    """Yield each symbol and constant that `outputs` depend on once, after its inputs."""
    visited = set()
    stack: list[Array] = list(outputs)
    while stack:
        inputs = stack[-1].inputs if isinstance(stack[-1], Symbol) else ()
        if unvisited := [value for value in inputs if id(value) not in visited]:
            stack += reversed(unvisited)
        elif id(value := stack.pop()) not in visited:
            visited.add(id(value))
            yield value


def _is_widened_float32(constant: np.ndarray) -> bool:
    """Return whether `constant` is a large float64 array that float32 stores without loss."""
    if constant.dtype != np.float64 or constant.size < _MIN_NARROWED_SIZE:
        return False
    with np.errstate(over="ignore"):
        return np.array_equal(constant, constant.astype(np.float32))


def build_onnx_model(
    inputs: Mapping[str, Symbol], outputs: Mapping[str, Symbol], metadata: Mapping[str, str] | None = None
) -> bytes:
    """Return the serialized model that computes `outputs` from `inputs`. Equal constants are stored once."""
    names = {id(symbol): name for name, symbol in inputs.items()}
    constant_names: dict[tuple[np.dtype, tuple[int, ...], bytes], str] = {}
    nodes = []
    initializers = []
    for value in _sort_topologically(outputs.values()):
        if id(value) in names:
            continue
        name = f"v{len(names)}"
        if isinstance(value, Symbol):
            nodes.append(_make_node(value, [names[id(operand)] for operand in value.inputs], name))
        else:
            key = value.dtype, value.shape, value.tobytes()
            if key not in constant_names:
                constant_names[key] = name
                if _is_widened_float32(value):
                    initializers.append(numpy_helper.from_array(value.astype(np.float32), f"{name}_float32"))
                    nodes.append(helper.make_node("Cast", [f"{name}_float32"], [name], to=onnx.TensorProto.DOUBLE))
                else:
                    initializers.append(numpy_helper.from_array(value, name))
            name = constant_names[key]
        names[id(value)] = name
    nodes += [helper.make_node("Identity", [names[id(symbol)]], [name]) for name, symbol in outputs.items()]

    graph = helper.make_graph(nodes, "tschorus", _make_value_infos(inputs), _make_value_infos(outputs), initializers)
    opset = helper.make_opsetid("", _OPSET)
    model = helper.make_model(graph, ir_version=_IR_VERSION, producer_name="tschorus", opset_imports=[opset])
    helper.set_model_props(model, dict(metadata or {}))
    return model.SerializeToString()
