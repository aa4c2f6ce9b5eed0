"""ONNX export: a fitted model's prediction functions, traced into one graph."""

import json
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tschorus._utils import limits
from tschorus._utils.arrays import Array
from tschorus._utils.atomic_write import atomic_write, check_output_path
from tschorus._utils.typing import FilePath
from tschorus.data.cases import Cases
from tschorus.deployment.export.c_source import get_step
from tschorus.errors import InputError
from tschorus.heads.quantization import quantize_to_integers
from tschorus.models.default.ridge_model import RidgeModel
from tschorus.models.fitted import FittedModel
from tschorus.models.registry import Task
from tschorus.networks.engine.onnx_backend import build_onnx_model
from tschorus.networks.engine.tracer import Symbol

_OUTPUT_NAMES = {
    Task.CLASSIFICATION: ("probabilities",),
    Task.REGRESSION: ("prediction", "lower", "upper"),
    Task.EMBEDDING: ("embedding",),
}
# Rounding changes a probability by up to about 0.001, so landmarks that take at most 2 MB stay exact.
_MAX_UNROUNDED_VALUES = 500_000
_MIN_INT16_SIZE = 256
# Means and squared norms are subtracted from similar values, so they keep their precision as a sum of two float32.
_MAX_SPLIT_SIZE = 4096


def _resolve_length(model: FittedModel, requested_length: int | None) -> int:
    length = model.length_ if requested_length is None else requested_length
    if length is None:
        raise InputError("The graph needs a fixed series length, and the model does not record one. Pass `length`.")
    if length < 1:
        raise InputError(f"`length={length}` must be at least 1.")
    limits.EXPORTED_STEPS.check(length, "`length`")
    case = np.broadcast_to(0.0, (model.n_channels_, length))
    try:
        model.input_.check_lengths(Cases([case], np.array([length]), model.n_channels_))
    except InputError as error:
        raise InputError(
            f"`length={length}` is invalid: the model was fitted on windows of {model.input_.max_length:,} steps. "
            f"Pass `length={model.input_.max_length}`."
        ) from error
    return length


def _trace_outputs(model: Any, X: Array) -> dict[str, Array]:
    _, channels, length = X.shape
    cases = Cases(X.astype(np.float64), np.array([length]), channels)
    outputs = model.assess(cases)
    # A graph can neither trim a padded case nor raise an error, so it returns NaN for such input.
    is_padded = np.all(np.isnan(X[..., -1]), axis=1)
    has_infinity = np.any(np.isinf(X), axis=(1, 2))
    is_invalid = (is_padded | has_infinity)[:, None]
    results = {
        name: np.where(is_invalid, np.nan, outputs[name].astype(np.float32)) for name in _OUTPUT_NAMES[model.task]
    }
    if "novelty_scores" in outputs:
        familiarity = model.monitor_.familiarity.compute_p_values(outputs["novelty_scores"])
        results["familiarity"] = np.where(is_invalid[:, 0], np.nan, familiarity.astype(np.float32))
    return results


def _build_metadata(model: Any) -> dict[str, str]:
    values = {name: getattr(model.layout_, name, None) for name in ("channels", "units", "rate")}
    values["step"] = get_step(model)
    if model.task is Task.REGRESSION:
        values["coverage"] = model.state_.coverage
    elif model.task is Task.CLASSIFICATION:
        values["classes"] = model.classes_.tolist()
    return {key: json.dumps(value, default=str, ensure_ascii=False) for key, value in values.items()}


def _round_landmarks(model: Any) -> Any:
    """Return `model`, or if its landmarks are large a copy in which they are scaled 16-bit integers."""
    if not isinstance(ridge := getattr(model.state_, "model", None), RidgeModel):
        return model
    if sum(kernel.landmarks.size for kernel in ridge.feature_map.kernels.values()) <= _MAX_UNROUNDED_VALUES:
        return model
    kernels = {
        kind: replace(kernel, landmarks=quantize_to_integers(kernel.landmarks))
        for kind, kernel in ridge.feature_map.kernels.items()
    }
    feature_map = replace(ridge.feature_map, kernels=kernels)
    rounded = copy(model)
    rounded.state_ = replace(model.state_, model=replace(ridge, feature_map=feature_map))
    return rounded


def _split_into_float32(values: np.ndarray) -> list[np.ndarray]:
    """Return one array that stores `values`, or for a small float64 array two whose sum keeps its precision."""
    with np.errstate(over="ignore"):
        single = values.astype(np.float32)
    if not np.array_equal(np.isinf(single), np.isinf(values)):  # fitted on values beyond the range of the input
        return [values]
    if np.array_equal(single, values, equal_nan=True) or not 1 < values.size <= _MAX_SPLIT_SIZE:
        return [single]
    return [single, (np.where(np.isfinite(values), values, 0) - np.nan_to_num(single, posinf=0, neginf=0)).astype("f")]


def _factorize_constant(values: np.ndarray) -> tuple[str, list[np.ndarray]]:
    """Return an operator, and one or two narrower arrays from which it restores `values`."""
    if values.dtype.kind != "f":
        return "", [values]
    if values.size >= _MIN_INT16_SIZE and np.isfinite(values).all():
        step = np.array(2.0 ** (np.clip(np.frexp(np.abs(values).max())[1], -100, 100) - 15), np.float32)
        integers = np.clip(values / step, -32767, 32767).astype(np.int16)
        if np.array_equal(integers * step, values):
            return "Mul", [integers, step]
    return "Add", _split_into_float32(values)


def _narrow_constants(serialized: bytes) -> bytes:
    """Store float constants as float32 or int16. A runtime casts them back once, when it loads the graph."""
    model = onnx.load_from_string(serialized)
    initializers, nodes = [], []
    for tensor in model.graph.initializer:
        values = numpy_helper.to_array(tensor)
        operator, parts = _factorize_constant(values)
        if parts[0].dtype == values.dtype:
            initializers.append(numpy_helper.from_array(values, tensor.name))
            continue
        names = [f"{tensor.name}_{index}" for index in range(len(parts))] if len(parts) > 1 else [tensor.name]
        for name, part in zip(names, parts, strict=True):
            initializers.append(numpy_helper.from_array(part, f"{name}_stored"))
            nodes.append(helper.make_node("Cast", [f"{name}_stored"], [name], to=tensor.data_type))
        if len(parts) > 1:
            nodes.append(helper.make_node(operator, names, [tensor.name]))
    graph = model.graph
    graph.CopyFrom(helper.make_graph([*nodes, *graph.node], graph.name, graph.input, graph.output, initializers))
    return model.SerializeToString()


def export(model: FittedModel, path: FilePath, length: int | None) -> None:
    check_output_path(path)
    X = Symbol.create_input(np.float32, (None, model.n_channels_, _resolve_length(model, length)))
    graph = build_onnx_model({"X": X}, _trace_outputs(_round_landmarks(model), X), _build_metadata(model))
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(_narrow_constants(graph))
