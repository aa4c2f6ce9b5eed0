"""Traces NumPy code into a graph of ONNX operators.

A `Symbol` is an array without values. Each NumPy function in `_TRACE_RULES` maps symbols to new symbols with NumPy's
result types and shapes. Network `operations` that have an ONNX operator are registered at the end of this module;
the others are traced through their NumPy implementations.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tschorus._utils.arrays import Array
from tschorus.networks.engine import operations

# The size of each axis, or None where it is known only when the graph runs.
StaticShape = tuple[int | None, ...]

# Maps each supported NumPy function to its implementation on symbols.
_TRACE_RULES: dict[Callable[..., Any], Callable[..., Any]] = {}

_INT64_MAX = np.iinfo(np.int64).max


@dataclass(eq=False, repr=False)
class Symbol(NDArrayOperatorsMixin):
    """The first output of one ONNX operator. Its inputs are other symbols, or NumPy arrays as constants."""

    operator: str
    inputs: Sequence[Array]
    dtype: np.dtype
    static_shape: StaticShape
    attributes: dict[str, Any] = field(default_factory=dict)

    device = "cpu"

    @classmethod
    def create_input(cls, dtype: Any, static_shape: StaticShape) -> Symbol:
        return cls("Input", (), np.dtype(dtype), static_shape)

    @property
    def ndim(self) -> int:
        return len(self.static_shape)

    @cached_property
    def shape(self) -> tuple[Any, ...]:
        """The size of each axis: an integer if it is static, and otherwise a scalar symbol."""
        dynamic_shape = Symbol("Shape", [self], np.dtype(np.int64), (self.ndim,))
        return tuple(dynamic_shape[axis] if size is None else size for axis, size in enumerate(self.static_shape))

    @property
    def mT(self: Array) -> Array:
        return np.permute_dims(self, (*range(self.ndim - 2), self.ndim - 1, self.ndim - 2))

    @property
    def T(self: Array) -> Array:
        return np.permute_dims(self, tuple(reversed(range(self.ndim))))

    def astype(self, dtype: Any) -> Array:
        return _cast(self, dtype)

    def reshape(self: Array, *shape: Any) -> Array:
        return np.reshape(self, shape[0] if isinstance(shape[0], tuple) else shape)

    def __bool__(self) -> bool:
        raise TypeError("Traced code cannot branch on values, or on the size of a dynamic axis.")

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, out: Any = None, **options: Any) -> Array:
        # `x += y` passes `out`, which is ignored: the statement rebinds `x` to a new symbol.
        return _get_trace_rule(ufunc if method == "__call__" else getattr(ufunc, method))(*operands, **options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Array:
        return _get_trace_rule(function)(*arguments, **options)

    def __getitem__(self, index: Any) -> Array:
        """Index with integers, slices, None, an ellipsis and at most one integer array."""
        result: Array = self
        axis = 0
        for part in _expand_ellipsis(index, self.ndim):
            if part is None:
                static_shape = (*result.static_shape[:axis], 1, *result.static_shape[axis:])
                result = Symbol("Unsqueeze", [result, _to_int64_vector([axis])], self.dtype, static_shape)
                axis += 1
            elif isinstance(part, slice):
                result = _slice_axis(result, part, axis)
                axis += 1
            else:
                result = _gather(result, part, axis)
                axis += len(get_static_shape(part))
        return result


def _get_trace_rule(function: Any) -> Callable[..., Any]:
    if function not in _TRACE_RULES:
        raise TypeError(f"numpy.{function.__name__} cannot be traced. Add a rule to _TRACE_RULES in tracer.py.")
    return _TRACE_RULES[function]


def get_static_shape(values: Array) -> StaticShape:
    return values.static_shape if isinstance(values, Symbol) else np.shape(values)


def _to_static_shape(shape: Iterable[Any]) -> StaticShape:
    """Return `shape` with None in place of each symbol."""
    return tuple(None if isinstance(size, Symbol) else int(size) for size in shape)


def _replace_axis(shape: StaticShape, axis: int, *new_sizes: int | None) -> StaticShape:
    """Return `shape` with `axis` replaced by zero or more `new_sizes`."""
    axis %= len(shape)
    return (*shape[:axis], *new_sizes, *shape[axis + 1 :])


def _cast(values: Array, dtype: Any) -> Array:
    if not isinstance(values, Symbol):
        return np.asarray(values, dtype)
    if values.dtype == dtype:
        return values
    return Symbol("Cast", [values], np.dtype(dtype), values.static_shape, {"to": np.dtype(dtype)})


def _to_int64_vector(values: Sequence[Any]) -> Array:
    """Convert integers and scalar symbols to an int64 vector, the ONNX format for axes and shapes."""
    if not any(isinstance(value, Symbol) for value in values):
        return np.array(values, dtype=np.int64)
    parts = [_cast(value, np.int64)[None] for value in values]
    return Symbol("Concat", parts, np.dtype(np.int64), (len(parts),), {"axis": 0})


def _gather(values: Array, indices: Array, axis: int) -> Array:
    static_shape = _replace_axis(get_static_shape(values), axis, *get_static_shape(indices))
    return Symbol("Gather", [values, _cast(indices, np.int64)], values.dtype, static_shape, {"axis": axis})


def _expand_ellipsis(index: Any, ndim: int) -> list[Any]:
    parts = index if isinstance(index, tuple) else (index,)
    indexed_axes = sum(part is not None and part is not ... for part in parts)
    expanded = []
    for part in parts:
        expanded += [slice(None)] * (ndim - indexed_axes) if part is ... else [part]
    return expanded


def _slice_axis(values: Symbol, part: slice, axis: int) -> Symbol:
    if part.start is None and part.stop is None and part.step is None:
        return values
    step = part.step or 1
    first, last = (0, _INT64_MAX) if step > 0 else (-1, -_INT64_MAX)
    start = first if part.start is None else part.start
    stop = last if part.stop is None else part.stop
    axis_size = values.static_shape[axis]
    is_static = axis_size is not None and None not in _to_static_shape([start, stop])
    size = len(range(axis_size or 0)[part]) if is_static else None
    bounds = [_to_int64_vector([bound]) for bound in (start, stop, axis, step)]
    return Symbol("Slice", [values, *bounds], values.dtype, _replace_axis(values.static_shape, axis, size))


_ELEMENTWISE = {
    np.abs: "Abs",
    np.add: "Add",
    np.bitwise_and: "And",
    np.bitwise_or: "Or",
    np.cos: "Cos",
    np.divide: "Div",
    np.equal: "Equal",
    np.exp: "Exp",
    np.floor: "Floor",
    np.greater: "Greater",
    np.greater_equal: "GreaterOrEqual",
    np.invert: "Not",
    np.isnan: "IsNaN",
    np.less: "Less",
    np.less_equal: "LessOrEqual",
    np.log: "Log",
    np.maximum: "Max",
    np.minimum: "Min",
    np.multiply: "Mul",
    np.negative: "Neg",
    np.power: "Pow",
    np.remainder: "Mod",
    np.sign: "Sign",
    np.sin: "Sin",
    np.sqrt: "Sqrt",
    np.subtract: "Sub",
    np.tanh: "Tanh",
}
_REDUCTIONS: dict[Any, str] = {np.max: "ReduceMax", np.mean: "ReduceMean", np.min: "ReduceMin", np.sum: "ReduceSum"}


def _register_trace_rule(function: Any) -> Callable[[Any], Any]:
    return partial(_TRACE_RULES.setdefault, function)


def _broadcast_shapes(*shapes: StaticShape) -> StaticShape:
    static_shape: list[int | None] = []
    for aligned in zip_longest(*map(reversed, shapes), fillvalue=1):
        static_sizes = [size for size in aligned if size not in (1, None)]
        static_shape.append(static_sizes[0] if static_sizes else None if None in aligned else 1)
    return tuple(reversed(static_shape))


def _get_result_dtype(operands: Sequence[Array]) -> np.dtype:
    return np.result_type(*(getattr(operand, "dtype", operand) for operand in operands))


def _apply_elementwise(ufunc: np.ufunc, operator: str, *operands: Array) -> Symbol:
    *input_types, output_type = ufunc.resolve_dtypes((*[_get_result_dtype(operands)] * len(operands), None))
    inputs = list(map(_cast, operands, input_types, strict=True))
    return Symbol(operator, inputs, output_type, _broadcast_shapes(*map(get_static_shape, operands)))


def _reduce(operator: str, values: Symbol, axis: int | tuple[int, ...], keepdims: bool = False) -> Symbol:
    axes = [item % values.ndim for item in np.atleast_1d(axis)]
    static_shape = tuple(
        1 if index in axes else size for index, size in enumerate(values.static_shape) if keepdims or index not in axes
    )
    values = _cast(values, np.int64) if values.dtype == bool else values
    return Symbol(operator, [values, _to_int64_vector(axes)], values.dtype, static_shape, {"keepdims": int(keepdims)})


def _full_like(values: Symbol, fill: int) -> Symbol:
    return Symbol(
        "Expand", [_cast(fill, values.dtype), _to_int64_vector(values.shape)], values.dtype, values.static_shape
    )


_TRACE_RULES.update({ufunc: partial(_apply_elementwise, ufunc, operator) for ufunc, operator in _ELEMENTWISE.items()})
_TRACE_RULES.update({function: partial(_reduce, operator) for function, operator in _REDUCTIONS.items()})
_TRACE_RULES.update(
    {
        np.all: lambda values, axis, keepdims=False: ~np.any(~values, axis, keepdims=keepdims),
        np.any: lambda values, axis, keepdims=False: np.sum(values, axis, keepdims=keepdims) > 0,
        np.astype: lambda values, dtype, copy=True: _cast(values, dtype),
        np.clip: lambda values, low, high: np.minimum(np.maximum(values, low), high),
        np.flip: lambda values, axis: values[(*[slice(None)] * (axis % values.ndim), slice(None, None, -1))],
        np.isinf: lambda values: np.abs(values) == np.inf,
        np.log2: lambda values: np.log(values) / math.log(2),
        np.not_equal: lambda first, second: ~(first == second),
        np.ones_like: lambda values: _full_like(values, 1),
        np.searchsorted: lambda boundaries, values: np.sum(values[..., None] > boundaries, axis=-1),
        np.square: lambda values: values * values,
        np.take: _gather,
        np.vecdot: lambda first, second: np.sum(first * second, axis=-1),
        np.zeros_like: lambda values: _full_like(values, 0),
    }
)


@_register_trace_rule(np.asinh)
def _asinh(values: Symbol) -> Array:
    if values.dtype == np.float32:  # onnxruntime implements Asinh only for float32
        return Symbol("Asinh", [values], values.dtype, values.static_shape)
    return np.sign(values) * np.log(np.abs(values) + np.sqrt(values * values + 1))


@_register_trace_rule(np.where)
def _where(condition: Array, if_true: Array, if_false: Array) -> Symbol:
    dtype = _get_result_dtype([if_true, if_false])
    inputs = [condition, _cast(if_true, dtype), _cast(if_false, dtype)]
    return Symbol("Where", inputs, dtype, _broadcast_shapes(*map(get_static_shape, inputs)))


@_register_trace_rule(np.matmul)
def _matmul(first: Array, second: Array) -> Symbol:
    """Multiply two matrices, or stacks of matrices."""
    dtype = _get_result_dtype([first, second])
    left = get_static_shape(first)
    right = get_static_shape(second)
    static_shape = (*_broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1])
    inputs = [_cast(first, dtype), _cast(second, dtype)]
    if dtype == np.float64 and any(isinstance(item, Symbol) and item.operator == "Transpose" for item in inputs):
        # Exported graphs must also run on onnxruntime releases that fuse MatMul and Transpose into an operator that has
        # no float64 kernel.
        return Symbol("Einsum", inputs, dtype, static_shape, {"equation": _make_einsum_equation(len(left), len(right))})
    return Symbol("MatMul", inputs, dtype, static_shape)


def _make_einsum_equation(first_ndim: int, second_ndim: int) -> str:
    stacks = ["..." * (ndim > 2) for ndim in (first_ndim, second_ndim)]
    return f"{stacks[0]}ij,{stacks[1]}jk->{max(stacks)}ik"


@_register_trace_rule(np.broadcast_to)
def _broadcast_to(values: Array, shape: Sequence[Any]) -> Symbol:
    return Symbol("Expand", [values, _to_int64_vector(shape)], values.dtype, _to_static_shape(shape))


@_register_trace_rule(np.reshape)
def _reshape(values: Symbol, shape: Sequence[Any]) -> Symbol:
    """Reshape `values`. An axis given as -1 becomes dynamic, so pass each size that must stay static."""
    static_shape = tuple(None if size == -1 else size for size in _to_static_shape(shape))
    return Symbol("Reshape", [values, _to_int64_vector(shape)], values.dtype, static_shape, {"allowzero": 1})


@_register_trace_rule(np.permute_dims)
def _permute_dims(values: Symbol, axes: Sequence[int]) -> Symbol:
    static_shape = tuple(values.static_shape[axis] for axis in axes)
    return Symbol("Transpose", [values], values.dtype, static_shape, {"perm": list(axes)})


@_register_trace_rule(np.concat)
def _concat(parts: Sequence[Array], axis: int = 0) -> Symbol:
    dtype = _get_result_dtype(parts)
    lengths = [get_static_shape(part)[axis] for part in parts]
    total = None if None in lengths else sum(length or 0 for length in lengths)
    others = _broadcast_shapes(*(_replace_axis(get_static_shape(part), axis, 1) for part in parts))
    inputs = [_cast(part, dtype) for part in parts]
    return Symbol("Concat", inputs, dtype, _replace_axis(others, axis, total), {"axis": axis})


@_register_trace_rule(np.stack)
def _stack(parts: Sequence[Array], axis: int = 0) -> Array:
    before = [slice(None)] * (axis % (parts[0].ndim + 1))
    return _concat([part[(*before, None)] for part in parts], axis)


@_register_trace_rule(np.take_along_axis)
def _take_along_axis(values: Array, indices: Array, axis: int) -> Symbol:
    return Symbol("GatherElements", [values, indices], values.dtype, get_static_shape(indices), {"axis": axis})


@_register_trace_rule(np.cumulative_sum)
def _cumulative_sum(values: Symbol, axis: int) -> Symbol:
    return Symbol("CumSum", [values, np.array(axis, np.int64)], values.dtype, values.static_shape)


@_register_trace_rule(np.sort)
def _sort(values: Symbol, axis: int = -1, stable: bool | None = None) -> Symbol:
    count = _to_int64_vector([values.shape[axis]])
    return Symbol("TopK", [values, count], values.dtype, values.static_shape, {"axis": axis, "largest": 0})


def _apply_shape_preserving(operator: str, values: Symbol, *others: Array, **attributes: Any) -> Symbol:
    """Apply an operator whose result has the dtype and shape of `values`."""
    return Symbol(operator, [values, *others], values.dtype, values.static_shape, attributes)


@operations.relu.register
def _relu(values: Symbol) -> Array:
    return _apply_shape_preserving("Relu", values)


@operations.gelu.register
def _gelu(values: Symbol) -> Array:
    return _apply_shape_preserving("Gelu", values)


@operations.softmax.register
def _softmax(values: Symbol) -> Array:
    return _apply_shape_preserving("Softmax", values, axis=-1)


@operations.clip_max.register
def _clip_max(values: Symbol, limit: float) -> Array:
    return _apply_shape_preserving("Clip", values, _cast(-np.inf, values.dtype), _cast(limit, values.dtype))


@operations.layer_norm.register
def _layer_norm(values: Symbol, gain: Array, bias: Array, epsilon: float = 1e-5) -> Array:
    return _apply_shape_preserving("LayerNormalization", values, gain, bias, axis=-1, epsilon=epsilon)


@operations.pad.register
def _pad(values: Symbol, axis: int, before: int, after: int, fill: float = 0.0) -> Array:
    widths = np.zeros((2, values.ndim), dtype=np.int64)
    widths[:, axis] = before, after
    size = values.static_shape[axis]
    static_shape = _replace_axis(values.static_shape, axis, None if size is None else before + size + after)
    return Symbol("Pad", [values, widths.ravel(), _cast(fill, values.dtype)], values.dtype, static_shape)


@operations.linear.register
def _linear(values: Symbol, weight: Array, bias: Array = None) -> Array:
    if bias is None:
        return values @ weight.T
    # Gemm fuses the bias addition, but accepts only 2-D inputs.
    outputs, inputs = weight.shape
    rows = Symbol("Gemm", [values.reshape(-1, inputs), weight.T, bias], values.dtype, (None, outputs))
    return rows.reshape(*values.shape[:-1], outputs)


@dataclass(eq=False, repr=False)
class _ImageView(Symbol):
    """`(series, time, features)` steps that are a transposed `(series, features, 1, time)` image.

    Consecutive convolutions pass `image` directly, so that onnxruntime keeps it in its blocked memory layout.
    """

    image: Array = None

    @classmethod
    def from_image(cls, image: Symbol) -> Symbol:
        series, features, _, length = image.static_shape
        inputs = [_permute_dims(image, (0, 2, 3, 1)), _to_int64_vector([1])]
        return cls("Squeeze", inputs, image.dtype, (series, length, features), image=image)


def _to_image(steps: Symbol) -> Symbol:
    return steps.image if isinstance(steps, _ImageView) else _permute_dims(steps[:, None], (0, 3, 1, 2))


@operations.convolve.register
def _convolve(
    steps: Symbol, kernel: Array, bias: Array, dilation: int = 1, activation: operations.Activation = "none"
) -> Array:
    series, length, _ = steps.static_shape
    padding = kernel.shape[2] // 2 * dilation
    inputs = [_to_image(steps), kernel[:, :, None], *([] if bias is None else [bias])]
    attributes = {"pads": [0, padding, 0, padding], "dilations": [1, dilation]}
    image = Symbol("Conv", inputs, steps.dtype, (series, len(kernel), 1, length), attributes)
    return _ImageView.from_image(operations.apply_activation(image, activation))


@operations.add_residual.register
def _add_residual(steps: Symbol, update: Symbol) -> Array:
    return _ImageView.from_image(_to_image(update) + _to_image(steps))


@operations.downsample.register
def _downsample(steps: Symbol, width: int) -> Array:
    series, length, features = steps.shape
    kernel = np.eye(width, features, dtype=steps.dtype)[:, :, None, None].repeat(2, axis=3) / 2
    static_shape = _to_static_shape((series, width, 1, (length + 1) // 2 if isinstance(length, int) else length))
    attributes = {"pads": [0, 0, 0, 1], "strides": [1, 2]}
    return _ImageView.from_image(Symbol("Conv", [_to_image(steps), kernel], steps.dtype, static_shape, attributes))


@operations.unfold.register
def _unfold(steps: Symbol, kernel_size: int, dilation: int = 1) -> Array:
    if kernel_size == 1:
        return steps
    span = (kernel_size - 1) * dilation
    starts = range(0, span + 1, dilation)
    series, length, features = steps.shape
    if features == 1:  # element-wise copies are slow, so copy whole rows and transpose
        rows = _pad(steps.mT, 2, span // 2, span // 2)
        return np.concat([rows[..., start : start - span or None] for start in starts], axis=1).mT
    # A gather copies each value once, whereas slicing and concatenating would copy it twice.
    indices = _make_positions(steps, 1).astype(np.int64)[:, None] + np.array(starts)
    return _pad(steps, 1, span // 2, span // 2)[:, indices].reshape(series, length, kernel_size * features)


@operations.make_positions.register
def _make_positions(values: Symbol, axis: int) -> Array:
    bounds = [_cast(bound, np.float32) for bound in (0, values.shape[axis], 1)]
    return Symbol("Range", bounds, np.dtype(np.float32), (values.static_shape[axis],))


@operations.compute_power_spectrum.register
def _compute_power_spectrum(series: Symbol) -> Array:
    length = series.shape[-1]
    static_shape = (*series.static_shape[:-1], length // 2 + 1, 2)  # real and imaginary parts
    inputs = [series[..., None], _to_int64_vector([length])[0, ...], _to_int64_vector([-2])[0, ...]]
    transform = Symbol("DFT", inputs, series.dtype, static_shape, {"onesided": 1})
    return np.sum(transform * transform, axis=-1)
