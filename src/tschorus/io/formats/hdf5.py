"""Plain HDF5 files. Datasets are variables, and groups with the same datasets are recordings or sensors."""

import io
import math
import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from tschorus._utils import limits
from tschorus.data.axes import CHANNEL, TIME, find_axis_role
from tschorus.data.columns import natural_sort_key, normalize_name
from tschorus.data.settings import ReadSettings
from tschorus.errors import InputError
from tschorus.io.formats.source_file import SourceFile, translate_read_errors
from tschorus.io.formats.table import Table
from tschorus.io.formats.variables import (
    Attributes,
    VariableFile,
    Variables,
    build_variable_tables,
    distribute_labels,
    find_label_vectors,
    find_rate,
    is_label_or_group,
    is_time_name,
    split_complex,
)
from tschorus.io.role_names import GROUP_NAMES, REPETITION_NAMES, SENSOR_NAME_PATTERN, matches_stem

_PREVIEW_BYTES = 1 << 14
_HEAP_SIGNATURE = b"GCOL\1\0\0\0"
_HEAP_HEADER_BYTES = 16  # of the heap, and of each object
_FILL_NAMES = ("_FillValue", "missing_value")
# Normalized attribute names.
_UNIT_NAMES = ("units", "unit")
_INTERVAL_NAMES = ("dt", "samplinginterval", "sampleinterval", "samplingperiod")  # in seconds
_CHANNEL_LIST_NAMES = ("channels", "channelnames", "chnames", "columns", "columnnames")


def is_keras_model(file: SourceFile) -> bool:
    return file.path.name.endswith(".weights.h5") or b"keras_version" in file.read_head(_PREVIEW_BYTES)


def _check_global_heaps(content: bytes) -> None:
    """Raise ValueError if a heap of strings has an object of invalid size, on which the library loops forever."""
    offset = content.find(_HEAP_SIGNATURE)
    while offset >= 0:
        end = min(len(content), offset + int.from_bytes(content[offset + 8 : offset + 16], "little"))
        offset += _HEAP_HEADER_BYTES
        while offset + _HEAP_HEADER_BYTES <= end:
            index, size = struct.unpack_from("<H6xQ", content, offset)
            step = _HEAP_HEADER_BYTES + size + -size % 8 if index else size  # object 0 is the free space
            if not 0 < step <= end - offset:
                raise ValueError("A heap object has an invalid size.")
            offset += step
        offset = content.find(_HEAP_SIGNATURE, offset)


def open_hdf5(content: bytes) -> Any:
    import h5py

    _check_global_heaps(content)
    return h5py.File(io.BytesIO(content))


def is_stored_in_file(dataset: Any) -> bool:
    """Return False for a dataset whose values are in other files, which are never opened."""
    return not dataset.is_virtual and not dataset.external


def list_nodes(root: Any, source: object) -> dict[str, Any]:
    """Return each group and dataset once, by path, following only hard links. Check their total size."""
    nodes: dict[str, Any] = {}
    root.visititems(nodes.__setitem__)
    datasets = [node for node in nodes.values() if getattr(node, "shape", None) is not None]
    sizes = [
        max(math.prod(node.shape), math.prod(node.chunks or ())) * math.ceil(node.dtype.itemsize / 8)
        for node in datasets
    ]
    limits.INPUT_VALUES.check(sum(sizes), source)
    return nodes


def _convert_values(values: Any) -> np.ndarray | None:
    """Return numbers in native byte order or decoded text, or None for any other type."""
    array = np.asarray(values)
    if array.dtype.kind in "biufc":
        return array.astype(np.float32 if array.dtype == np.float16 else array.dtype.newbyteorder("="), copy=False)
    if array.dtype.kind not in "SUO" or not all(isinstance(item, bytes | str) for item in array.flat):
        return None
    texts = [item.decode(errors="replace") if isinstance(item, bytes) else item for item in array.flat]
    return np.array(texts, dtype=str).reshape(array.shape)


def _read_attributes(node: Any) -> Variables:
    converted = ((name, _convert_values(value)) for name, value in node.attrs.items())
    return {name: array.squeeze() for name, array in converted if array is not None and array.size}


def _find_stated_rate(attributes: Variables) -> float | None:
    scalars = {name: array for name, array in attributes.items() if not array.ndim and array.dtype.kind in "iuf"}
    intervals = [float(value) for name, value in scalars.items() if normalize_name(name) in _INTERVAL_NAMES]
    return find_rate(scalars) or next((float(f"{1 / step:.7g}") for step in intervals if 0 < step < np.inf), None)


def _describe_dataset(dataset: Any, attributes: Variables, group_rate: float | None) -> Attributes:
    texts = {normalize_name(name): array for name, array in attributes.items() if array.dtype.kind == "U"}
    unit = next((str(texts[name]) for name in _UNIT_NAMES if name in texts and not texts[name].ndim), "")
    channel_names = next((texts[name].tolist() for name in _CHANNEL_LIST_NAMES if np.ndim(texts.get(name)) == 1), ())
    axis_labels = attributes.get("DIMENSION_LABELS", np.empty(0)).ravel().tolist()
    roles = [find_axis_role(str(label)) for label in axis_labels]
    has_axes = TIME in roles and None not in roles and len(set(roles)) == dataset.ndim
    rate = _find_stated_rate(attributes) or group_rate
    return Attributes(unit, rate, tuple(channel_names), ",".join(axis_labels) if has_axes else None)


def _unpack_values(array: np.ndarray, attributes: Variables) -> np.ndarray:
    """Apply the netCDF conventions for missing and packed values."""
    stated = {name: value for name, value in attributes.items() if not value.ndim and value.dtype.kind in "iuf"}
    if array.dtype.kind not in "iuf" or stated.keys().isdisjoint((*_FILL_NAMES, "scale_factor", "add_offset")):
        return array
    values = np.where(np.isin(array, [stated[name] for name in _FILL_NAMES if name in stated]), np.nan, array)
    return values * stated.get("scale_factor", 1) + stated.get("add_offset", 0)


def _iter_dataset_arrays(name: str, dataset: Any, attributes: Variables) -> Iterator[tuple[str, np.ndarray | None]]:
    """Yield the dataset, or each field of a compound one. None stands for values that cannot be read."""
    if dataset.shape is None or not is_stored_in_file(dataset):
        yield name, None
        return
    values = dataset[()]
    fields = {f"{name}.{field}": values[field] for field in dataset.dtype.names or ()} or {name: values}
    for field_name, field_values in fields.items():
        if (array := _convert_values(field_values)) is None:
            yield field_name, None
        elif array.size:
            array = array if array.ndim == 3 else array.squeeze()
            yield from split_complex(field_name, _unpack_values(array, attributes)).items()


def _find_sheet(path: str) -> str:
    """Return the path of the recording or sensor that the dataset at `path` may belong to."""
    *groups, name = path.split("/")
    stem = name.rstrip("0123456789") or (groups[-1].removesuffix("s") if groups else "case")
    is_numbered_item = name.isdigit() and find_axis_role(stem) != CHANNEL and not SENSOR_NAME_PATTERN.search(stem)
    if is_numbered_item or (name[-1].isdigit() and matches_stem(stem, (*REPETITION_NAMES, *GROUP_NAMES, "epoch"))):
        return path  # such as trial_7 or trials/7
    if len(groups) > 1 and SENSOR_NAME_PATTERN.search(groups[-1]):
        groups.pop()
    return "/".join(groups)


def _split_sheets(variables: Variables, paths: dict[str, str], settings: ReadSettings) -> dict[str, Variables]:
    """Return the variables of each group, if groups repeat the same datasets or have their own time axes.

    A group also gets the variables of the groups that contain it.
    """
    arrays_by_sheet: dict[str, Variables] = defaultdict(dict)
    shared: dict[str, Variables] = defaultdict(dict)  # by group path
    for name, array in variables.items():
        sheet = _find_sheet(paths[name])
        if array.ndim and sheet:
            arrays_by_sheet[sheet][name] = array
        else:
            shared[sheet][name] = array
    layouts = [frozenset(name[len(sheet) :] for name in arrays) for sheet, arrays in arrays_by_sheet.items()]
    timed_count = sum(any(map(is_time_name, arrays)) for arrays in arrays_by_sheet.values())
    if len(set(layouts)) == len(layouts) and timed_count < 2:
        return {}
    sheets = {}
    for sheet in sorted(arrays_by_sheet, key=natural_sort_key):
        parts = sheet.split("/")
        inherited = [shared.get("/".join(parts[:depth]), {}) for depth in range(len(parts) + 1)]
        nearest = {name.rpartition(".")[2]: name for group in inherited for name in group}
        # Shared variables lose their prefix. The arrays keep it, as it is the key of their attributes.
        sheets[sheet] = {key: variables[name] for key, name in nearest.items()} | arrays_by_sheet[sheet]
    if len({sheet.rstrip("0123456789") for sheet in sheets}) > 1:
        return sheets
    # Numbered recordings can have their labels in one vector.
    labels = {
        name: array for name, array in find_label_vectors(shared[""], settings).items() if len(array) == len(sheets)
    }
    return distribute_labels(sheets, labels, max(variables.values(), key=np.size).shape, settings)


def read_hdf5(file: SourceFile, settings: ReadSettings) -> list[Table]:
    import h5py

    values: dict[str, np.ndarray | None] = {}
    paths = {}
    descriptions = {}
    rates: dict[str, float | None] = {}  # by group path
    with translate_read_errors(file, "HDF5"), open_hdf5(file.read_bytes()) as root:
        for path, node in ({"": root} | list_nodes(root, file)).items():
            if "pandas_type" in node.attrs:
                raise InputError(f"{file} is a pandas store. Save the frame with to_parquet() or to_csv() instead.")
            attributes = _read_attributes(node)
            name = path.replace("/", ".")
            parent_rate = rates.get(path.rpartition("/")[0])
            is_dataset = isinstance(node, h5py.Dataset)
            if is_dataset:
                for key, array in _iter_dataset_arrays(name, node, attributes):
                    values[key], paths[key] = array, path
                    descriptions[key] = _describe_dataset(node, attributes, parent_rate)
            else:
                rates[path] = _find_stated_rate(attributes) or parent_rate
            for key, scalar in attributes.items():
                if not scalar.ndim and is_label_or_group(key, settings):
                    attribute_name = f"{name}.{key}".lstrip(".")
                    values[attribute_name] = scalar
                    paths[attribute_name] = path if is_dataset else f"{path}/{key}".lstrip("/")
        links: list[str] = []
        root.visititems_links(lambda path, link: links.append(path) if isinstance(link, h5py.ExternalLink) else None)
    variables = {name: array for name, array in values.items() if array is not None}
    unreadable = [*(name for name in values if name not in variables), *links]
    content = VariableFile(str(file), variables, unreadable, descriptions, has_cases_first=True)
    return build_variable_tables(content, _split_sheets(variables, paths, settings), settings)
