"""Lowers a traced graph to loops over float buffers. Integers and booleans are also stored as floats.

A tensor is an expression whose leaves hold an array of buffer offsets, or of constants, with the tensor's shape.
Slices, reshapes and gathers only rearrange these arrays. Element-wise operators are fused into the consuming loop.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tschorus._utils.arrays import Array
from tschorus.networks.engine.tracer import Symbol


@dataclass(eq=False)
class Buffer:
    size: int
    name: str = ""  # a C pointer; empty for a buffer in the arena
    start: int = 0  # in the arena


@dataclass(frozen=True, eq=False)
class Expression:
    """An `operator` applied to `operands`, or a leaf whose `array` holds offsets into `buffer` or else constants."""

    shape: tuple[int, ...]
    operator: str = ""
    operands: tuple[Expression, ...] = ()
    array: Array = None
    buffer: Buffer | None = None

    @classmethod
    def from_buffer(cls, buffer: Buffer, shape: tuple[int, ...]) -> Expression:
        return cls(shape, array=np.arange(math.prod(shape)).reshape(shape), buffer=buffer)

    @classmethod
    def from_constant(cls, values: Array) -> Expression:
        return cls(np.shape(values), array=np.asarray(values))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        return not self.operator and self.buffer is None

    def iterate_leaves(self) -> Iterator[Expression]:
        if not self.operator:
            yield self
        for operand in self.operands:
            yield from operand.iterate_leaves()

    def rearrange(self, function: Callable[[np.ndarray], Array]) -> Expression:
        if not self.operator:
            array = np.asarray(function(self.array))
            return replace(self, shape=array.shape, array=array)
        operands = tuple(operand.rearrange(function) for operand in self.operands)
        return Expression(operands[0].shape, self.operator, operands)

    def broadcast(self, shape: tuple[int, ...]) -> Expression:
        return self if shape == self.shape else self.rearrange(lambda array: np.broadcast_to(array, shape))


@dataclass(frozen=True)
class Store:
    """Writes `value`, or its `reduction` over the last axes, to `target`. `iterations` masks it in a `RowLoop`."""

    target: Expression
    value: Expression
    reduction: str = ""
    iterations: np.ndarray | None = None


@dataclass(frozen=True)
class Call:
    """Calls a function of `runtime.c` on each of `row_count` rows of `buffers`, with `length` as last argument."""

    function: str
    buffers: tuple[Buffer, ...]
    row_count: int
    length: int


@dataclass(frozen=True)
class RowLoop:
    """For each row of `rows`, copies these channels of `source` to `target`, fills NaN, and runs `body`."""

    source: Buffer
    rows: np.ndarray
    target: Buffer
    body: list[Any]


def map_rows(window: Symbol, rows: np.ndarray, row_input: Symbol, selections: Sequence[tuple[Any, ...]]) -> Array:
    """Return a vector from a loop in which `row_input` is each of `rows` of channels of `window`, without NaN.

    Each selection is an output that was traced from `row_input`, and the iteration and flat index of its kept values.
    """
    size = sum(len(iterations) for _, iterations, _ in selections)
    attributes = {"rows": rows, "row_input": row_input, "selections": selections}
    return Symbol("MapRows", [window], np.dtype(np.float64), (size,), attributes)


# Applied to a leaf, these cost less to recompute than to store.
_INEXPENSIVE_OPERATORS = {"Abs", "IsNaN", "Not", "Equal", "Less", "Greater", "Mul", "Sub"}


def _count_uses(outputs: Sequence[Symbol]) -> Counter[int]:
    uses: Counter[int] = Counter()
    stack = list(outputs)
    while stack:
        symbol = stack.pop()
        uses[id(symbol)] += 1
        if uses[id(symbol)] == 1 and symbol.operator != "Shape":
            stack += [operand for operand in symbol.inputs if isinstance(operand, Symbol)]
    return uses


def _slice_array(array: np.ndarray, *bounds: np.ndarray) -> np.ndarray:
    start, stop, axis, step = (int(bound[0]) for bound in bounds)
    return array[(*[slice(None)] * axis, slice(start, stop, step))]


# Each maps the array of a leaf, the operator's constant inputs and its attributes to the rearranged array.
_VIEWS: dict[str, Callable[..., Array]] = {
    "Expand": lambda array, shape: np.broadcast_to(array, shape.tolist()),
    "Gather": lambda array, indices, axis: np.take(array, indices, axis),
    "Reshape": lambda array, shape, allowzero: array.reshape(shape),
    "Slice": _slice_array,
    "Transpose": lambda array, perm: array.transpose(perm),
    "Unsqueeze": lambda array, axes: np.expand_dims(array, axes.tolist()),
}


@dataclass
class Lowering:
    """Collects the statements that compute `outputs` from the symbols in `values`, which maps ids to expressions."""

    outputs: Sequence[Symbol]
    values: dict[int, Expression]
    statements: list[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._uses = _count_uses(self.outputs)

    def lower(self, symbol: Array) -> Expression:
        if not isinstance(symbol, Symbol):
            return Expression.from_constant(symbol)
        if id(symbol) not in self.values:
            value = self._lower_operator(symbol)
            is_inexpensive = value.operator in _INEXPENSIVE_OPERATORS and not any(o.operator for o in value.operands)
            is_recomputed = value.operator == "Split" or (is_inexpensive and self._uses[id(symbol)] <= 3)
            if self._uses[id(symbol)] > 1 and not is_recomputed and not self._is_compensated(value):
                value = self._store_if_computed(value)
            self.values[id(symbol)] = value
        return self.values[id(symbol)]

    def _allocate(self, shape: tuple[int, ...]) -> Expression:
        return Expression.from_buffer(Buffer(math.prod(shape)), shape)

    def _store(self, value: Expression) -> Expression:
        target = self._allocate(value.shape)
        self.statements.append(Store(target, value))
        return target

    def _store_if_computed(self, value: Expression) -> Expression:
        return self._store(value) if value.operator else value

    def _lower_operator(self, symbol: Symbol) -> Expression:
        operands = [self.lower(operand) for operand in symbol.inputs]
        operator, attributes = symbol.operator, symbol.attributes
        if operator in _VIEWS:
            if not all(operand.is_constant for operand in operands[1:]):
                raise NotImplementedError(f"The C back end needs constant indices for {operator}.")
            arguments = [operand.array for operand in operands[1:]]
            return operands[0].rearrange(lambda array: _VIEWS[operator](array, *arguments, **attributes))
        match operator:
            case "Shape":
                return Expression.from_constant(operands[0].shape)
            case "Cast":  # traced code only widens booleans and integers, or changes the float precision
                return operands[0]
            case "ReduceMax" | "ReduceMin" | "ReduceSum" | "ReduceMean":
                return self._reduce(operator, operands[0], operands[1].array.tolist(), bool(attributes["keepdims"]))
            case "MatMul" | "Einsum":
                first = operands[0].rearrange(lambda array: array[..., None, :])
                second = operands[1].rearrange(lambda array: array.mT[..., None, :, :])
                product = self._apply("Mul", first, second)
                return self._reduce("ReduceSum", product, [len(product.shape) - 1], keepdims=False)
            case "Softmax":
                values, axes = self._store_if_computed(operands[0]), [len(operands[0].shape) - 1]
                shifted = self._apply("Sub", values, self._reduce("ReduceMax", values, axes, keepdims=True))
                powers = self._store(self._apply("Exp", shifted))
                return self._apply("Div", powers, self._reduce("ReduceSum", powers, axes, keepdims=True))
            case "Concat":
                return self._concatenate(operands, attributes["axis"])
            case "Pad":
                return self._pad(*operands)
            case "TopK" | "CumSum" | "DFT":
                return self._call_on_rows(operator, operands[0])
            case "MapRows":
                return self._map_rows(operands[0], symbol.shape, **attributes)
            case "Pow" if operands[0].is_constant and np.all(operands[0].array == 2):
                return self._apply("Exp2", operands[1])
            case "Sub" if self._is_compensated(operands[0]):
                return self._subtract_compensated(*operands)
        return self._apply(operator, *operands)

    def _apply(self, operator: str, *operands: Expression) -> Expression:
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        stored = [self._store_if_computed(item) if item.size < math.prod(shape) else item for item in operands]
        return Expression(shape, operator, tuple(operand.broadcast(shape) for operand in stored))

    @staticmethod
    def _is_compensated(value: Expression) -> bool:
        """A "Split" is a cumulative sum, as a rounded value and a small remainder."""
        return value.operator == "Split"

    def _subtract_compensated(self, first: Expression, second: Expression) -> Expression:
        """Cancel the rounded values first. Otherwise the float32 power of a weak band would be rounding error."""
        rounded, remainder = first.operands
        if not self._is_compensated(second):
            return self._apply("Split", rounded, self._apply("Sub", remainder, second))
        differences = (self._apply("Sub", *pair) for pair in zip(first.operands, second.operands, strict=True))
        return self._apply("Add", *differences)

    def _reduce(self, operator: str, value: Expression, axes: list[int], keepdims: bool) -> Expression:
        kept = [axis for axis in range(len(value.shape)) if axis not in axes]
        target = self._allocate(tuple(value.shape[axis] for axis in kept))
        reduction = "ReduceSum" if operator == "ReduceMean" else operator
        self.statements.append(Store(target, value.rearrange(lambda array: array.transpose(*kept, *axes)), reduction))
        result = target.rearrange(lambda array: np.expand_dims(array, axes)) if keepdims else target
        if operator == "ReduceMean":
            return self._apply("Div", result, Expression.from_constant(value.size // target.size))
        return result

    def _concatenate(self, parts: list[Expression], axis: int) -> Expression:
        if not any(part.operator or part.buffer is not parts[0].buffer for part in parts):
            array = np.concat([part.array for part in parts], axis=axis)
            # Irregular offsets need a table, so only constants and a sequence that repeats its first value are joined.
            if parts[0].is_constant or (len(parts) == 2 and parts[0].shape[axis] == 1):
                return replace(parts[0], shape=array.shape, array=array)
        lengths = [part.shape[axis] for part in parts]
        shape = list(parts[0].shape)
        shape[axis] = sum(lengths)
        target = self._allocate(tuple(shape))
        for part, offsets in zip(parts, np.split(target.array, np.cumsum(lengths[:-1]), axis), strict=True):
            self.statements.append(Store(replace(target, shape=offsets.shape, array=offsets), part))
        return target

    def _pad(self, value: Expression, widths: Expression, fill: Expression) -> Expression:
        before, after = widths.array.reshape(2, -1)
        target = self._allocate(tuple((before + value.shape + after).tolist()))
        interior = tuple(slice(start, start + size) for start, size in zip(before, value.shape, strict=True))
        self.statements.append(Store(target, fill.broadcast(target.shape)))
        self.statements.append(Store(target.rearrange(lambda array: array[interior]), value))
        return target

    def _call_on_rows(self, operator: str, value: Expression) -> Expression:
        """Lower an operator along the last axis, which for a DFT is followed by an axis of size 1."""
        rows = self._store(value.rearrange(lambda array: array[..., 0]) if operator == "DFT" else value)
        *leading, length = rows.shape
        if operator == "TopK":
            function, results = "sort_values", [rows]
        elif operator == "CumSum":
            function, results = "accumulate_values", [rows, self._allocate(rows.shape)]
        else:
            function, results = "compute_dft", [rows, self._allocate((*leading, length // 2 + 1, 2))]
            if length % 4 == 0 and length > 128:
                function, results = "compute_fft", [rows, self._allocate((*leading, length, 2))]
        buffers = tuple(result.buffer for result in results if result.buffer)
        self.statements.append(Call(function, buffers, math.prod(leading), length))
        if operator == "DFT":
            return results[1].rearrange(lambda array: array[..., : length // 2 + 1, :])
        return self._apply("Split", *results) if operator == "CumSum" else rows

    def _map_rows(
        self, window: Expression, shape: tuple[int, ...], rows: np.ndarray, row_input: Symbol, selections: Any
    ) -> Expression:
        series, target = self._allocate(row_input.shape), self._allocate(shape)
        body = Lowering([output for output, _, _ in selections], {id(row_input): series})
        start = 0
        for output, iterations, indices in selections:
            value = body.lower(output).rearrange(lambda array, indices=indices: array.ravel()[indices])  # type: ignore[misc]
            part = replace(target, shape=value.shape, array=start + np.arange(len(indices)))
            body.statements.append(Store(part, value, iterations=iterations))
            start += len(indices)
        assert window.buffer is not None
        assert series.buffer is not None
        self.statements.append(RowLoop(window.buffer, rows, series.buffer, body.statements))
        return target
