"""Writes lowered statements as C, assigns their buffers to one arena, and estimates the flash of the result."""

import math
import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tschorus.networks.engine.c_backend.lowering import Buffer, Call, Expression, Lowering, RowLoop, Store
from tschorus.networks.engine.c_backend.runtime import FUNCTIONS
from tschorus.networks.engine.tracer import Symbol

_BINARY = {"Add": "+", "Split": "+", "Sub": "-", "Mul": "*", "Div": "/"}
_COMPARISONS = {"Equal": "==", "Less": "<", "LessOrEqual": "<=", "Greater": ">", "GreaterOrEqual": ">="}
_CONDITIONS = {name: f"({{}} {sign} {{}})" for name, sign in _COMPARISONS.items()} | {"IsNaN": "(isnan({}) != 0)"}
_LOGICAL = {"And": "({} && {})", "Or": "({} || {})", "Not": "(!{})"}
_TEMPLATES = {name: f"({{}} {sign} {{}})" for name, sign in _BINARY.items()} | {
    "Abs": "fabsf({})",
    "Asinh": "compute_asinh({})",
    "Exp": "expf({})",
    "Exp2": "ldexpf(1.0f, (int)compute_min(200.0f, {}))",
    "Floor": "floorf({})",
    "Log": "logf({})",
    "Max": "compute_max({}, {})",
    "Min": "compute_min({}, {})",
    "Neg": "(-{})",
    "Pow": "expf({1} * logf({0}))",
    "Sign": "compute_sign({})",
    "Sqrt": "sqrtf({})",
}
_REDUCTIONS = {
    "ReduceSum": ("0.0f", "total + {}"),
    "ReduceMax": ("-INFINITY", "compute_max({}, total)"),
    "ReduceMin": ("INFINITY", "compute_min({}, total)"),
}
_C_TYPES = {"float32": "float", "uint8": "uint8_t", "int8": "int8_t", "int16": "int16_t", "int32": "int32_t"}
# Bytes of Thumb-2 code under gcc -Os, fitted to compiled models with a margin, so that their sum is an upper bound.
_LOOP_BYTES = 16
_LEAF_BYTES = 7
_OPERATOR_BYTES = 5


def format_float(value: float) -> str:
    """Return the shortest C literal of `value` as a float32."""
    with np.errstate(over="ignore"):
        rounded = np.float32(value)
    if not np.isfinite(rounded):
        return "NAN" if np.isnan(rounded) else "INFINITY" if rounded > 0 else "(-INFINITY)"
    return f"({rounded!s}f)" if np.signbit(rounded) else f"{rounded!s}f"


def format_array(name: str, values: np.ndarray) -> str:
    items = map(format_float if values.dtype == np.float32 else str, values.ravel().tolist())
    rows = textwrap.indent(re.sub(r"(.{100,}?,) ", "\\1\n", ", ".join(items)), "    ")
    return f"static const {_C_TYPES[values.dtype.name]} {name}[{values.size}] = {{\n{rows}\n}};"


@dataclass(frozen=True)
class Program:
    """The C of `static void run_graph(const float *window, float *arena, float *<each output>)`."""

    definitions: list[str]  # the functions and statements
    tables: dict[str, np.ndarray]
    arena_size: int  # in floats
    flash_bytes: int

    def format_source(self) -> str:
        return "\n\n".join([*(format_array(name, values) for name, values in self.tables.items()), *self.definitions])


def _drop_constant_axes(array: np.ndarray) -> np.ndarray:
    """Return `array` with size 1 along each axis on which it does not depend."""
    for axis in range(array.ndim):
        if array.shape[axis] > 1:
            first = array[(*[slice(None)] * axis, slice(1))]
            if array.strides[axis] == 0 or ((array == first) | ((array != array) & (first != first))).all():
                array = first
    return array


class _Writer:
    """The loop variable of axis `n` is `i<n>`, and that of a `RowLoop` is `row`."""

    def __init__(self) -> None:
        self.tables: dict[str, np.ndarray] = {}
        self._table_names: dict[tuple[str, bytes], str] = {}
        self.code_bytes = 0

    def _add_table(self, values: np.ndarray) -> str:
        name = self._table_names.setdefault((values.dtype.name, values.tobytes()), f"table_{len(self.tables)}")
        self.tables[name] = values
        self.code_bytes += 8
        return name

    def _add_integer_table(self, values: np.ndarray) -> str:
        fitting = (t for t in (np.uint8, np.int16, np.int32) if np.array_equal(values.astype(t), values))
        return self._add_table(values.astype(next(fitting)))

    def _format_flat_index(self, array: np.ndarray) -> str:
        return self._format_offsets(np.arange(array.size).reshape(array.shape))

    def _format_offsets(self, offsets: np.ndarray) -> str:
        offsets = _drop_constant_axes(offsets)
        first = int(offsets.flat[0])
        terms = []
        remainder = offsets - first
        profiles = {}
        for axis in np.flatnonzero(np.array(offsets.shape) > 1):
            profiles[axis] = offsets[tuple(slice(None if i == axis else 1) for i in range(offsets.ndim))] - first
            remainder = remainder - profiles[axis]
        if remainder.any():
            return f"{self._add_integer_table(offsets)}[{self._format_flat_index(offsets)}]"
        for axis, profile in profiles.items():
            steps = np.diff(profile.ravel())
            if (steps == steps[0]).all():
                terms.append(f"i{axis}" if steps[0] == 1 else f"{steps[0]} * i{axis}")
            elif steps[0] == 0 and (steps[1:] == 1).all():
                terms.append(f"(i{axis} ? i{axis} - 1 : 0)")
                self.code_bytes += 10
            else:
                terms.append(f"{self._add_integer_table(profile - profile.min())}[i{axis}]")
                first += int(profile.min())
        return " + ".join([*terms, str(first)] if first or not terms else terms)

    def _format_constant(self, array: np.ndarray) -> str:
        """Return an expression for `array` in its smallest lossless encoding."""
        with np.errstate(over="ignore"):
            values = _drop_constant_axes(array).astype(np.float32)
        if values.size == 1:
            return format_float(values.item())
        index, flat = self._format_flat_index(values), values.ravel()
        sine = np.sin(np.arange(1, flat.size + 1) * np.pi / (flat.size + 1))
        for power in (1, 2) if flat.size > 16 else ():  # a Hann window or its square root
            scale = float(flat[flat.size // 2]) / sine[flat.size // 2] ** power
            if np.allclose(flat, scale * sine**power, rtol=2e-7, atol=0):
                self.code_bytes += 16 * power
                factors = [format_float(scale), *[f"compute_sine({index} + 1, {flat.size + 1})"] * power]
                return f"({' * '.join(factors)})"
        palette, codes = np.unique(flat, return_inverse=True)
        sizes = {"float": 4 * flat.size}
        if len(palette) <= 256:
            sizes["palette"] = 4 * len(palette) + 24 + (flat.size if len(palette) > 16 else flat.size // 2)
        steps = {}
        for bit_count in (8, 16) if np.isfinite(flat).all() else ():
            step = steps[f"int{bit_count}"] = 2.0 ** (int(np.frexp(np.abs(flat).max())[1]) - (bit_count - 1))
            if not (flat.astype(np.float64) % step).any():
                sizes[f"int{bit_count}"] = bit_count // 8 * flat.size + 16
        match min(sizes, key=sizes.__getitem__):
            case "int8" | "int16" as dtype:
                table = self._add_table((flat.astype(np.float64) / steps[dtype]).astype(dtype))
                self.code_bytes += 16
                return f"({format_float(steps[dtype])} * (float){table}[{index}])"
            case "palette" if len(palette) > 16:
                return f"{self._add_table(palette)}[{self._add_table(codes.astype(np.uint8))}[{index}]]"
            case "palette":
                pairs = np.pad(codes, (0, flat.size % 2)).reshape(-1, 2)
                table = self._add_table((pairs[:, 0] + 16 * pairs[:, 1]).astype(np.uint8))
                self.code_bytes += 20
                return f"{self._add_table(palette)}[read_nibble({table}, {index})]"
        return f"{self._add_table(flat)}[{index}]"

    def _format_condition(self, value: Expression) -> str:
        self.code_bytes += _OPERATOR_BYTES
        if value.operator in _LOGICAL:
            return _LOGICAL[value.operator].format(*map(self._format_condition, value.operands))
        if value.operator in _CONDITIONS:
            return _CONDITIONS[value.operator].format(*map(self._format_value, value.operands))
        return f"({self._format_value(value)} != 0.0f)"

    def _format_value(self, value: Expression) -> str:
        self.code_bytes += _OPERATOR_BYTES if value.operator else _LEAF_BYTES
        if value.buffer:
            return f"{value.buffer.name or 'arena'}[{self._format_offsets(value.array + value.buffer.start)}]"
        if not value.operator:
            return self._format_constant(value.array)
        if value.operator in _LOGICAL or value.operator in _CONDITIONS:
            return f"({self._format_condition(value)} ? 1.0f : 0.0f)"
        if value.operator == "Where":
            branches = " : ".join(map(self._format_value, value.operands[1:]))
            return f"({self._format_condition(value.operands[0])} ? {branches})"
        if value.operator not in _TEMPLATES:
            raise NotImplementedError(f"The C back end has no rule for the operator {value.operator}.")
        return _TEMPLATES[value.operator].format(*map(self._format_value, value.operands))

    def _format_loop(self, variable: str, count: int) -> str:
        self.code_bytes += _LOOP_BYTES
        return f"for (int {variable} = 0; {variable} < {count}; {variable}++) "

    def _format_store(self, store: Store) -> str:
        loops = [self._format_loop(f"i{i}", size) if size != 1 else "" for i, size in enumerate(store.value.shape)]
        outer, inner = "".join(loops[: len(store.target.shape)]), "".join(loops[len(store.target.shape) :])
        target, value = self._format_value(store.target), self._format_value(store.value)
        if store.iterations is not None:
            outer += f"if (row == {self._format_offsets(store.iterations)}) "
            self.code_bytes += 8
        if not store.reduction:
            return f"{outer}{target} = {value};"
        initial, update = _REDUCTIONS[store.reduction]
        self.code_bytes += _LEAF_BYTES + _OPERATOR_BYTES
        body = f"float total = {initial};\n{inner}total = {update.format(value)};\n{target} = total;"
        return f"{outer}{{\n{textwrap.indent(body, '    ')}\n}}"

    def format_statements(self, statements: list[Any]) -> Iterator[str]:
        for statement in statements:
            match statement:
                case Store():
                    if statement.value.size:
                        yield self._format_store(statement)
                case Call(function, buffers, row_count, length):
                    pointers = ", ".join(f"arena + {item.start} + {item.size // row_count} * i" for item in buffers)
                    yield f"{self._format_loop('i', row_count)}{function}({pointers}, {length});"
                case RowLoop(source, rows, target, body):
                    width, length = rows.shape[1], target.size // rows.shape[1]
                    pointer = f"{source.name} + {length} * {self._add_integer_table(rows)}[{width} * row + i]"
                    values = f"arena + {target.start} + {length} * i"
                    load = (
                        f"{{\n    const int count = count_steps({source.name}, {source.size}, {length});\n"
                        f"    interpolate_missing({pointer}, {values}, count);\n"
                        f"    extend_with_mean({values}, count, {length});\n}}"
                    )
                    lines = "\n".join([self._format_loop("i", width) + load, *self.format_statements(body)])
                    yield f"{self._format_loop('row', len(rows))}{{\n{textwrap.indent(lines, '    ')}\n}}"


def _iterate_accesses(statements: list[Any]) -> Iterator[list[Buffer]]:
    """Yield the buffers that each statement accesses. The results of a loop are live from its start."""
    for statement in statements:
        match statement:
            case Store(target, value):
                yield [leaf.buffer for leaf in (target, *value.iterate_leaves()) if leaf.buffer]
            case Call():
                yield list(statement.buffers)
            case RowLoop():
                yield [statement.target, statement.body[-1].target.buffer]
                yield from _iterate_accesses(statement.body)


def _assign_arena(statements: list[Any]) -> int:
    """Set the `start` of each buffer, largest first, so that live buffers do not overlap. Return the arena's size."""
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    for time, buffers in enumerate(_iterate_accesses(statements)):
        lifetimes |= {item: (lifetimes.get(item, (time,))[0], time) for item in buffers if not item.name}
    assigned: list[tuple[int, int, int, int]] = []
    for buffer in sorted(lifetimes, key=lambda buffer: -buffer.size):
        first, last = lifetimes[buffer]
        for start, stop, _, _ in sorted(item for item in assigned if item[2] <= last and item[3] >= first):
            if start < buffer.start + buffer.size:
                buffer.start = max(buffer.start, stop)
        assigned.append((buffer.start, buffer.start + buffer.size, first, last))
    return max((stop for _, stop, _, _ in assigned), default=0)


def compile_program(window: Symbol, outputs: Mapping[str, Symbol]) -> Program:
    """Compile the graph from `window`, whose shape must be static, to `outputs`, whose keys are C identifiers."""
    source = Expression.from_buffer(Buffer(math.prod(window.shape), "window"), window.shape)
    lowering = Lowering(list(outputs.values()), {id(window): source})
    for name, symbol in outputs.items():
        value = lowering.lower(symbol)
        lowering.statements.append(Store(Expression.from_buffer(Buffer(0, name), value.shape), value))
    arena_size = _assign_arena(lowering.statements)

    writer = _Writer()
    body = textwrap.indent("\n".join(writer.format_statements(lowering.statements)), "    ")
    parameters = ", ".join(f"float *{name}" for name in ("arena", *outputs))
    definitions = [f"static void run_graph(const float *window, {parameters}) {{\n{body}\n}}"]
    flash_bytes = writer.code_bytes + sum(-(-table.nbytes // 4) * 4 for table in writer.tables.values())
    for name, function in reversed(FUNCTIONS.items()):
        if any(f"{name}(" in definition for definition in definitions):
            definitions[:0] = [function.source] if function.source else []
            flash_bytes += function.flash_bytes
    return Program(definitions, writer.tables, arena_size, flash_bytes)
