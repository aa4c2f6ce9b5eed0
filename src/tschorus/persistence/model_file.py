"""The model file: safetensors, with a JSON description in its header. docs/reference/model-file.md has the schema."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from tschorus._utils.atomic_write import atomic_write
from tschorus._utils.typing import FilePath
from tschorus.errors import InputError
from tschorus.persistence.migrations import version_1
from tschorus.persistence.records import Record, encode_record, make_decoder

FORMAT_VERSION = 3


def _hash_contents(description: str, arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(description.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype}{array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def compute_checksum(record: Record) -> str:
    description, arrays = encode_record(record)
    return _hash_contents(json.dumps(description), arrays)


def write_record(record: Record, path: FilePath) -> None:
    description, arrays = encode_record(record)
    text = json.dumps(description)
    header = {
        "format": "tschorus",
        "version": str(FORMAT_VERSION),
        "model": text,
        "sha256": _hash_contents(text, arrays),
    }
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(save(arrays, header))


def make_newer_version_error(path: FilePath) -> InputError:
    return InputError(f"{path} was saved by a newer tschorus. Upgrade tschorus to open it.")


def read_record(path: FilePath) -> Record:
    """Return the model in a file of any format version, migrated to the current schema."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"There is no model file {path}.")
    damaged_error = InputError(f"{path} is damaged, or is not a tschorus model.")
    try:
        with safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            version = int(header["version"]) if header["format"] == "tschorus" else 0
            names = file.keys()
            arrays = {name: file.get_tensor(name) for name in names}
    except SafetensorError, KeyError, TypeError, ValueError:
        raise damaged_error from None
    if version > FORMAT_VERSION:
        raise make_newer_version_error(path)
    description = header.get("model", "")
    if version < 1 or header.get("sha256") != _hash_contents(description, arrays):
        raise damaged_error

    content = make_decoder(arrays)(json.loads(description))
    if isinstance(content, Record) == (version == 1):  # the checksum does not cover the version
        raise damaged_error
    return version_1.migrate_estimator(content) if version == 1 else content
