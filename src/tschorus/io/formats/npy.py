"""NumPy .npy and .npz files. Pickled objects are never loaded."""

import math
import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from tschorus._utils import limits
from tschorus.data.axes import arrange_axes, has_channels_last, is_smooth_only_along, parse_axes
from tschorus.data.cases import as_cases
from tschorus.data.columns import LABEL_NAMES
from tschorus.data.dataset import Dataset
from tschorus.data.labels import as_labels
from tschorus.data.regression_targets import validate_regression_targets
from tschorus.data.settings import ReadSettings
from tschorus.data.windows import stack_if_equal_length
from tschorus.errors import InputError
from tschorus.io.role_names import GROUP_NAMES

type Arrays = dict[str, np.ndarray]  # by lower-case name

_GROUP_KEYS = tuple(name + ending for name in GROUP_NAMES for ending in ("", "s", "_id", "_ids"))
_MEMORY_FACTOR = 1.5  # the arrays, and the masks that validate them
_BYTES_PER_CASE = 32  # lengths and label codes


def _read_declared_size(stream: IO[bytes]) -> tuple[int, int]:
    """Return the byte count and the length of the first axis from an .npy header."""
    is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    return math.prod(shape) * dtype.itemsize, shape[0] if shape else 0


def _check_declared_size(path: Path) -> None:
    """NumPy allocates an array from its header, before it reads any value."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            file.seek(0)
            sizes = [_read_declared_size(file)]
        else:
            with zipfile.ZipFile(file) as archive:
                sizes = [
                    _read_declared_size(archive.open(member))
                    if member.filename.endswith(".npy")
                    else (member.file_size, 0)
                    for member in archive.infolist()
                ]
    byte_count = sum(array_bytes for array_bytes, _ in sizes)
    case_count = max((length for _, length in sizes), default=0)
    limits.INPUT_BYTES.check(byte_count, "its arrays")
    limits.check_memory(_MEMORY_FACTOR * byte_count + _BYTES_PER_CASE * case_count, "its arrays")


def load_arrays(path: Path) -> Arrays:
    """Return the arrays by lower-case name. The array of an .npy file is named `x`."""
    _check_declared_size(path)
    loaded = np.load(path, allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return {"x": loaded}
    with loaded:
        return {name.lower(): loaded[name] for name in loaded}


def _get_per_case_array(arrays: Arrays, names: list[str], n_cases: int, role: str) -> np.ndarray | None:
    """Return the first of `names` that is in `arrays`, validated to have one value per case."""
    for name in names:
        if name in arrays:
            return as_labels(arrays[name], n_cases, role)
    return None


def _find_vectors(arrays: Arrays, stems: tuple[str, ...], suffix: str, n_cases: int) -> list[str]:
    """Return the names, each a stem and `suffix`, of the arrays with one value per case."""
    return [name for stem in stems if (name := stem + suffix) in arrays and arrays[name].shape == (n_cases,)]


def _get_targets(arrays: Arrays, name: str, n_cases: int) -> np.ndarray | None:
    has_several_targets = name in arrays and arrays[name].ndim == 2 and arrays[name].shape[1] > 1
    return (
        validate_regression_targets(arrays[name], n_cases)
        if has_several_targets
        else _get_per_case_array(arrays, [name], n_cases, "label")
    )


def _get_channel_names(arrays: Arrays, n_channels: int) -> list[str] | None:
    names = arrays.get("channels")
    if names is None or names.dtype.kind != "U" or names.shape != (n_channels,) or len(set(names)) < n_channels:
        return None
    return names.tolist()


def _get_rate(arrays: Arrays) -> float | None:
    rate = arrays.get("rate")
    if rate is None or rate.size != 1 or rate.dtype.kind not in "iuf":
        return None
    return float(rate.item()) if 0 < rate.item() < np.inf else None


def _arrange_cases(arrays: Arrays, suffix: str, settings: ReadSettings, lenient: bool) -> tuple[np.ndarray, list[str]]:
    """Return the array X with the time axis last, and a note if that is an inference."""
    array = arrays[f"x{suffix}"]
    if settings.axes:
        return arrange_axes(array, parse_axes(settings.axes, array.shape, "X")), []
    if array.ndim == 3:
        stated_count = arrays["channels"].size if "channels" in arrays else None
        is_stated = stated_count in array.shape[1:]
        if array.shape[1] != stated_count if is_stated else has_channels_last(array):
            note = f"The array of shape {array.shape} was read as cases, time, channels. If it is not, give `axes`."
            return array.transpose(0, 2, 1), [note]
    elif array.ndim == 2 and array.dtype.kind in "iuf":
        may_be_recording = f"y{suffix}" not in arrays and not lenient and len(array) > 8 * array.shape[1] > 0
        if may_be_recording and is_smooth_only_along(array, 0, 1):
            raise InputError(
                f"the array of shape {array.shape} looks like one recording with a row per timestep. If so, pass "
                "`axes='time,channels'`. If each row is a case, pass `axes='cases,time'`."
            )
    return array, []


def _build_dataset(arrays: Arrays, suffix: str, settings: ReadSettings, lenient: bool) -> Dataset:
    if f"x{suffix}" not in arrays:
        raise InputError(f"expected an array named X or X{suffix or '_train'}, found {', '.join(arrays) or 'none'}.")
    array, notes = _arrange_cases(arrays, suffix, settings, lenient)
    cases = as_cases(array)
    label_names = _find_vectors(arrays, LABEL_NAMES, suffix, len(cases))
    label_name = label_names[0] if label_names and f"y{suffix}" not in arrays else f"y{suffix}"
    is_padded = (cases.lengths < cases.source[0].shape[1]).any()
    return Dataset(
        X=stack_if_equal_length([cases[index] for index in range(len(cases))])
        if is_padded
        else np.asarray(cases.source),
        y=_get_targets(arrays, label_name, len(cases)),
        ids=_get_per_case_array(arrays, [f"ids{suffix}"], len(cases), "id"),
        groups=_get_per_case_array(
            arrays,
            [f"groups{suffix}", f"g{suffix}", *_find_vectors(arrays, _GROUP_KEYS, suffix, len(cases))],
            len(cases),
            "group",
        ),
        channels=_get_channel_names(arrays, cases.n_channels),
        rate=_get_rate(arrays),
        settings=ReadSettings(axes=settings.axes),
        notes=notes,
    )


def read_numpy(path: Path, settings: ReadSettings, split: str | None, lenient: bool) -> Dataset:
    """Read `X` and `y`, or one `split` of a file with `X_train`, `y_train`, `X_test` and `y_test`."""
    try:
        arrays = load_arrays(path)
        if split is not None or "x_train" not in arrays:
            return _build_dataset(arrays, f"_{split}" if split else "", settings, lenient)
        data = _build_dataset(arrays, "_train", settings, lenient)
        data.notes.append(f"Read the training split of {path.name}. For the test split, pass `split='test'`.")
        return data
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except PermissionError, MemoryError:
        raise
    except Exception as error:  # NumPy evaluates a header as Python source, so any error can result
        raise InputError(
            f"{path} is corrupt or truncated, or contains pickled objects, which are never loaded."
        ) from error


def has_array(path: Path, name: str) -> bool:
    """Return whether `path` is an .npz file with an array of this lower-case `name`, without loading it."""
    if path.suffix.lower() != ".npz" or not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return f"{name}.npy" in map(str.lower, archive.namelist())


def has_test_split(path: Path) -> bool:
    return has_array(path, "x_test")
