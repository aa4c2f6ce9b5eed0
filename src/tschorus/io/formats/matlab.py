"""MATLAB files. Structs are flattened, and the items of a cell or struct array of trials are separate recordings.

The tags and sizes of a version 5 file are validated first, because SciPy can crash on invalid ones.
"""

import io
import math
import re
import struct
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from tschorus._utils import limits
from tschorus.data.columns import LABEL_NAMES, normalize_name
from tschorus.data.settings import ReadSettings
from tschorus.io.formats.hdf5 import is_stored_in_file, list_nodes, open_hdf5
from tschorus.io.formats.source_file import SourceFile, translate_read_errors
from tschorus.io.formats.table import Table
from tschorus.io.formats.variables import (
    VariableFile,
    Variables,
    build_variable_tables,
    distribute_labels,
    find_label_vectors,
    is_time_name,
    split_complex,
)
from tschorus.io.role_names import GROUP_NAMES, REPETITION_NAMES, matches_stem

_HEADER_BYTES = 128
_HDF5_OFFSET = 512
_BYTE_ORDERS = {b"IM": "<", b"MI": ">"}
# Element types
_PLAIN_TYPES = (1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18)
_MATRIX = 14
_COMPRESSED = 15
# Matrix classes. A matrix has flags, a shape and a name, followed by this number of value elements.
_VALUE_ELEMENTS = {4: 1, 5: 3, **dict.fromkeys(range(6, 16), 1)}
_CONTAINERS = (1, 2, 3)  # cell arrays, structs and objects
_SPARSE = 5
_COMPLEX_FLAG = 0x800
_MATRIX_HEADER_BYTES = 512  # enough for the tag, the flags and the shape
_VALUES_PER_CONTAINER_ITEM = 64  # an item becomes Python objects that take as much memory as this many values

_ITEM_NAME = re.compile(r"(?P<container>.+?)\.(?P<number>\d+)(?P<field>\..+)?")
_TRIAL_STEMS = (*REPETITION_NAMES, *GROUP_NAMES, "epoch")


def _iter_elements(content: memoryview, byte_order: str) -> Iterator[tuple[int, memoryview]]:
    position = 0
    while position < len(content):
        type_code, size = struct.unpack_from(f"{byte_order}II", content, position)
        is_small = type_code >> 16  # then its size shares a word with its type, and its data is in the tag
        if is_small:
            yield type_code & 0xFFFF, content[position + 4 : position + 8]
            position += 8
            continue
        if position + 8 + size > len(content):
            raise ValueError("An element is truncated.")
        yield type_code, content[position + 8 : position + 8 + size]
        padding = 0 if type_code == _COMPRESSED else -size % 8
        position += 8 + size + padding


def _count_declared_values(content: memoryview, byte_order: str) -> int:
    """Return the size in the header of a matrix. `content` may end after the shape."""
    (_, flags), (_, shape) = islice(_iter_elements(content, byte_order), 2)
    matrix_class = struct.unpack_from(f"{byte_order}I", flags)[0] & 0xFF
    if matrix_class == _SPARSE or matrix_class not in (*_VALUE_ELEMENTS, *_CONTAINERS):
        return 0
    size = abs(math.prod(length for (length,) in struct.iter_unpack(f"{byte_order}i", shape)))
    return size * _VALUES_PER_CONTAINER_ITEM if matrix_class in _CONTAINERS else size


def _check_matrix(content: memoryview, byte_order: str, source: object) -> int:
    """Return the number of values in the matrix, nested ones included."""
    if not content:
        return 0
    value_count = _count_declared_values(content, byte_order)
    limits.INPUT_VALUES.check(value_count, source)
    parts = list(_iter_elements(content, byte_order))
    [flags] = struct.unpack_from(f"{byte_order}I", parts[0][1])
    value_elements = _VALUE_ELEMENTS.get(flags & 0xFF)
    if value_elements and len(parts) != 3 + value_elements + bool(flags & _COMPLEX_FLAG):
        raise ValueError("A matrix lacks its values.")
    if flags & 0xFF in _CONTAINERS:
        shape = [length for (length,) in struct.iter_unpack(f"{byte_order}i", parts[1][1])]
        if math.prod(shape) > len(content):
            raise ValueError("A cell array or struct declares more items than it contains.")
    for type_code, part in parts:
        if type_code == _MATRIX and not value_elements:
            value_count += _check_matrix(part, byte_order, source)
        elif type_code not in _PLAIN_TYPES:
            raise ValueError("An element has an unknown type.")
    return value_count


def _decompress_matrix(compressed: memoryview, byte_order: str, source: object) -> memoryview:
    """Return the matrix without its tag. Its declared size is checked before the rest is decompressed."""
    header = memoryview(zlib.decompressobj().decompress(compressed, _MATRIX_HEADER_BYTES))
    _, byte_count = struct.unpack_from(f"{byte_order}II", header)
    limits.UNPACKED_BYTES.check(byte_count, source)
    if byte_count:
        limits.INPUT_VALUES.check(_count_declared_values(header[8:], byte_order), source)
    return memoryview(zlib.decompressobj().decompress(compressed, 8 + byte_count))[8:]


def _check_structure(content: bytes, source: object) -> None:
    """Raise ValueError if the file is damaged, or InputError if it is over a limit. Version 4 files pass."""
    byte_order = _BYTE_ORDERS.get(content[_HEADER_BYTES - 2 : _HEADER_BYTES])
    if byte_order is None:
        if 0 not in content[:4]:  # only version 4 starts with a zero
            raise ValueError("The header is damaged.")
        return
    value_count = 0
    for type_code, variable in _iter_elements(memoryview(content)[_HEADER_BYTES:], byte_order):
        matrix = _decompress_matrix(variable, byte_order, source) if type_code == _COMPRESSED else variable
        value_count += _check_matrix(matrix, byte_order, source)
        limits.INPUT_VALUES.check(value_count, source)


def _iter_arrays(name: str, value: Any) -> Iterator[tuple[str, np.ndarray | None]]:
    """Yield the arrays in a variable with their dotted names, and None for a value of any other type."""
    if isinstance(value, dict):
        for field, field_value in value.items():
            if not field.startswith(("__", "#")):
                yield from _iter_arrays(f"{name}.{field}".lstrip("."), field_value)
    elif isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object):
        items = list(value.flat) if isinstance(value, np.ndarray) else value
        if items and (all(isinstance(item, str) for item in items) or all(map(_is_real_scalar, items))):
            yield name, np.array(items)
            return
        for number, item in enumerate(items, start=1):
            if hasattr(item, "_fieldnames"):  # SciPy leaves the structs of a 2-D array unconverted
                item = {field: getattr(item, field) for field in item._fieldnames}
            item_name = item.get("Name", item.get("name")) if isinstance(item, dict) else None
            yield from _iter_arrays(f"{name}.{item_name if isinstance(item_name, str) else number}", item)
    elif (array := np.asarray(value)).dtype.kind not in "biufcU":
        yield name, None
    elif array.size:
        has_cases = array.ndim == 3 and array.shape.count(1) == 1
        array = (array if has_cases else array.squeeze()).astype(array.dtype.newbyteorder("="), copy=False)
        yield from split_complex(name, array).items()


def _is_real_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or (
        isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "iuf"
    )


def _load_hdf5_variables(content: bytes, file: SourceFile) -> dict[str, Any]:
    """Load a version 7.3 file, which is HDF5 with reversed axes, text as character codes, and cells as references."""
    import h5py

    visited = set()

    def load_node(node: Any) -> Any:
        """Return None for an object such as a table, and for a node that was loaded before."""
        matlab_class = node.attrs.get("MATLAB_class")
        if node.attrs.get("MATLAB_empty"):  # an empty array stores its shape as its values
            return np.empty(0)
        if node.id in visited or "MATLAB_object_decode" in node.attrs or "MATLAB_sparse" in node.attrs:
            return None
        visited.add(node.id)
        if isinstance(node, h5py.Group):
            names = [name for name in node if isinstance(node.get(name, getlink=True), h5py.HardLink)]
            return {name: load_node(node[name]) for name in names if not name.startswith("#")}
        if not is_stored_in_file(node):
            return None
        values = node[()]
        if h5py.check_ref_dtype(node.dtype):
            return [load_node(root[reference]) for reference in values.flat]
        if matlab_class == b"char":
            return "".join(map(chr, values.flat))
        return (values["real"] + 1j * values["imag"] if node.dtype.names else values).T

    with open_hdf5(content) as root:
        list_nodes(root, file)  # checks the size
        return load_node(root)


def _read_shapes(content: bytes) -> dict[str, tuple[int, ...]]:
    """Return the shape of each dense variable, or nothing if there is an object, which SciPy cannot list."""
    from scipy.io import whosmat

    with suppress(TypeError):
        return {name: shape for name, shape, class_name in whosmat(io.BytesIO(content)) if class_name != "sparse"}
    return {}


def _load_variables(file: SourceFile) -> dict[str, np.ndarray | None]:
    from scipy.io import loadmat

    content = file.read_bytes()
    with translate_read_errors(file, "MATLAB"):
        if content.startswith(b"MATLAB 7.3") or content.startswith(b"\x89HDF", _HDF5_OFFSET):
            tree = _load_hdf5_variables(content, file)
        else:
            _check_structure(content, file)
            shapes = _read_shapes(content)
            limits.INPUT_VALUES.check(sum(map(math.prod, shapes.values())), file)
            tree = loadmat(io.BytesIO(content), simplify_cells=True, spmatrix=False)
            for name, value in tree.items():  # simplify_cells drops the channel axis of single-channel trials
                if isinstance(value, np.ndarray) and len(shapes.get(name, ())) == 3:
                    tree[name] = value.reshape(shapes[name])
        return dict(_iter_arrays("", tree))


def _split_trials(variables: Variables, settings: ReadSettings) -> dict[str, Variables]:
    """Return the variables of each trial by its number, or nothing if the largest array is not one of several trials.

    The items of a cell or struct array could also be channels, so trials need evidence.
    """
    matches = {name: _ITEM_NAME.fullmatch(name) for name in variables}
    largest = max(variables, key=lambda name: (variables[name].size, not is_time_name(name)), default="")
    if not (largest_match := matches.get(largest)):
        return {}
    numbers: dict[str, set[str]] = defaultdict(set)
    for item in filter(None, matches.values()):
        numbers[item["container"]].add(item["number"])
    trial_numbers = numbers[largest_match["container"]]
    trials: dict[str, Variables] = defaultdict(dict)
    shared = {}
    for name, match in matches.items():
        if match and numbers[match["container"]] == trial_numbers:
            trials[match["number"]][match["container"] + (match["field"] or "")] = variables[name]
        else:
            shared[name] = variables[name]
    labels = {
        name: vector for name, vector in find_label_vectors(shared, settings).items() if len(vector) == len(trials)
    }
    signal_name = largest_match["container"] + (largest_match["field"] or "")
    shapes = {trial[signal_name].shape for trial in trials.values() if signal_name in trial}
    field_names = [name.rpartition(".")[2] for name in trials[largest_match["number"]]]
    container = normalize_name(largest_match["container"].rpartition(".")[2])
    are_trials = (
        matches_stem(container.removesuffix("s"), _TRIAL_STEMS)
        or any(len(set(vector.tolist())) < len(vector) or vector.dtype.kind != "U" for vector in labels.values())
        or any(matches_stem(name, ("class", "target", *GROUP_NAMES)) for name in field_names)
        or _has_repeated_label(list(trials.values()))
        or len(shapes) > 1
        or variables[largest].ndim > 1
    )
    if len(trials) < 2 or not are_trials:
        return {}
    sheets = {number: shared | trial for number, trial in trials.items()}
    return distribute_labels(sheets, labels, variables[largest].shape, settings)


def _has_repeated_label(items: list[Variables]) -> bool:
    """Channels can have a field `label` too, but then all its values are distinct."""
    labels = [
        array.item()
        for item in items
        for name, array in item.items()
        if not array.ndim and matches_stem(name.rpartition(".")[2], LABEL_NAMES)
    ]
    return len(set(labels)) < len(labels)


def read_matlab(file: SourceFile, settings: ReadSettings) -> list[Table]:
    values = _load_variables(file)
    variables = {name: array for name, array in values.items() if array is not None}
    content = VariableFile(str(file), variables, [name for name in values if name not in variables])
    return build_variable_tables(content, _split_trials(variables, settings), settings)
