"""Records the NumPy calls of a function, and replays them on other values of the same shape.

On small arrays, most time goes to Python code, allocations and views. A replay has none of these: each call reads and
writes the buffers of the recording. The function must follow the rules for traced code in `tschorus._utils.arrays`.
"""

from collections.abc import Callable
from functools import partial
from operator import getitem
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tschorus._utils.arrays import Array, expand_asinh
from tschorus.networks.engine import operations


class RecordedArray(NDArrayOperatorsMixin):
    """An array that appends each computation on it to `calls`. It supports no operation that would escape them."""

    def __init__(self, buffer: np.ndarray, calls: list[Callable[[], Any]]) -> None:
        self.buffer = buffer
        self.calls = calls
        self.shape, self.ndim, self.dtype = buffer.shape, buffer.ndim, buffer.dtype
        self.flags = buffer.flags

    def apply(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> RecordedArray:
        """Record `function(*arguments, **options)`, which must return an array. A view needs no call."""
        call = partial(function, *unwrap(arguments), **options)
        result = np.asarray(call())
        if not np.may_share_memory(result, self.buffer):
            self.calls.append(partial(_store_result, result, call))
        return RecordedArray(result, self.calls)

    def record(self, function: Callable[..., Any], *arguments: Any, result: np.ndarray) -> RecordedArray:
        """Record a call that writes `result`, which must already hold the first call's values."""
        self.calls.append(partial(function, *arguments))
        return RecordedArray(result, self.calls)

    @property
    def mT(self) -> RecordedArray:
        return RecordedArray(self.buffer.mT, self.calls)

    @property
    def T(self) -> RecordedArray:
        return RecordedArray(self.buffer.T, self.calls)

    @property
    def real(self) -> RecordedArray:
        return RecordedArray(self.buffer.real, self.calls)

    @property
    def imag(self) -> RecordedArray:
        return RecordedArray(self.buffer.imag, self.calls)

    def astype(self, dtype: Any) -> RecordedArray:
        result = self.buffer.astype(dtype)
        return self.record(result.__setitem__, ..., self.buffer, result=result)

    def reshape(self, *shape: Any) -> RecordedArray:
        return self.apply(self.buffer.reshape, *shape)

    def ravel(self) -> RecordedArray:
        return self.reshape(-1)

    def __setitem__(self, index: Any, values: Array) -> None:
        self.buffer[unwrap(index)] = unwrap(values)
        self.record(self.buffer.__setitem__, unwrap(index), unwrap(values), result=self.buffer)

    def __getitem__(self, index: Any) -> RecordedArray:
        return self.apply(getitem, self, index)

    def __bool__(self) -> bool:
        raise TypeError("Recorded code cannot branch on values.")

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise TypeError("Recorded code cannot convert a RecordedArray to a NumPy array.")

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, out: Any = None, **options: Any) -> Array:
        if method != "__call__" or options:
            return self.apply(getattr(ufunc, method), *operands, **options)
        if ufunc is np.asinh and self.dtype == np.float32:
            return expand_asinh(self)
        arguments = unwrap(operands)
        target = out[0].buffer if out and isinstance(out[0], RecordedArray) else None
        result = ufunc(*arguments, out=target)
        # NumPy converts a Python scalar in every call.
        dtype = np.result_type(*arguments)
        arguments = [np.asarray(item, dtype) if isinstance(item, int | float) else item for item in arguments]
        if ufunc in (np.maximum, np.minimum):  # they take `out` only as a keyword
            return self.record(partial(ufunc, out=result), *arguments, result=result)
        return self.record(ufunc, *arguments, result, result=result)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Array:
        if function in _RULES:
            return _RULES[function](*arguments, **options)
        return self.apply(function, *arguments, **options)


def unwrap(value: Any) -> Any:
    """Replace each RecordedArray in nested lists and tuples with its buffer."""
    if isinstance(value, list | tuple):
        return type(value)(map(unwrap, value))
    return value.buffer if isinstance(value, RecordedArray) else value


def _store_result(buffer: np.ndarray, call: Callable[[], np.ndarray]) -> None:
    buffer[...] = call()


def _reduce(ufunc: np.ufunc, values: RecordedArray, axis: Any, keepdims: bool = False) -> RecordedArray:
    result = np.asarray(ufunc.reduce(values.buffer, axis, keepdims=keepdims))
    return values.record(ufunc.reduce, values.buffer, axis, None, result, keepdims, result=result)


def _cumulative_sum(values: RecordedArray, axis: int) -> RecordedArray:
    result = np.add.accumulate(values.buffer, axis)
    return values.record(np.add.accumulate, values.buffer, axis, None, result, result=result)


def _sort(values: RecordedArray, axis: int = -1) -> RecordedArray:
    copy = values.astype(values.dtype)
    copy.buffer.sort(axis)
    return copy.record(copy.buffer.sort, axis, result=copy.buffer)


def _take(values: RecordedArray, indices: np.ndarray, axis: int) -> RecordedArray:
    result = values.buffer.take(indices, axis)
    return values.record(values.buffer.take, indices, axis, result, "wrap", result=result)


def _concat(parts: list[Array], axis: int = 0) -> RecordedArray:
    recorded = next(part for part in parts if isinstance(part, RecordedArray))
    result = np.concat(unwrap(parts), axis)
    return recorded.record(np.concat, unwrap(parts), axis, result, result=result)


# These replace NumPy's Python wrappers, and write directly to the result's buffer.
_RULES: dict[Any, Callable[..., Array]] = {
    np.sum: partial(_reduce, np.add),
    np.max: partial(_reduce, np.maximum),
    np.min: partial(_reduce, np.minimum),
    np.any: partial(_reduce, np.logical_or),
    np.mean: lambda values, axis, keepdims=False: np.sum(values, axis, keepdims=keepdims) / values.shape[axis],
    np.clip: lambda values, low, high: np.minimum(np.maximum(values, low), high),
    np.cumulative_sum: _cumulative_sum,
    np.sort: _sort,
    np.take: _take,
    np.empty_like: lambda values: RecordedArray(np.empty_like(values.buffer), values.calls),
    np.ones_like: lambda values: np.ones_like(values.buffer),
    np.zeros_like: lambda values: np.zeros_like(values.buffer),
    np.concat: _concat,
    np.stack: lambda parts, axis=0: _concat([np.expand_dims(part, axis) for part in parts], axis),
}


@operations.pad.register
def _pad(values: RecordedArray, *arguments: Any, **options: Any) -> RecordedArray:
    return values.apply(operations.pad.dispatch(object), values, *arguments, **options)


class Recording:
    """The calls of a function from an array to named arrays. Only one thread at a time may replay it."""

    def __init__(self, function: Callable[[Array], dict[str, Array]], example: np.ndarray) -> None:
        self._input = example.copy()
        self._calls: list[Callable[[], Any]] = []
        outputs = function(RecordedArray(self._input, self._calls))
        self._outputs = {name: unwrap(output) for name, output in outputs.items()}

    def replay(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """Return the function's result for `values`, which are cast to the dtype of the example."""
        self._input[...] = values
        with np.errstate(all="ignore"):
            for call in self._calls:
                call()
        return {name: output.copy() for name, output in self._outputs.items()}
