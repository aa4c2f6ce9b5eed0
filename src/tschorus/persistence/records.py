"""Tagged records of plain values, and their encoding as JSON with references to named arrays."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from tschorus.errors import InputError


@runtime_checkable
class Transformer(Protocol):
    """Any object with scikit-learn's `transform` method."""

    def transform(self, X: Any) -> Any: ...


@dataclass(frozen=True)
class Record:
    """One part of a model. Its fields hold numbers, text, None, arrays, other records, and tuples or dicts of these."""

    tag: str
    fields: Mapping[str, Any]


def encode_record(record: Record) -> tuple[Any, dict[str, np.ndarray]]:
    """Return `record` as JSON values, and the numeric arrays that they reference by name."""
    arrays: dict[str, np.ndarray] = {}

    def encode_fields(fields: Mapping[str, Any], path: str) -> dict[str, Any]:
        return {name: encode_value(value, f"{path}.{name}".lstrip(".")) for name, value in fields.items()}

    def encode_value(value: Any, path: str) -> Any:
        match value:
            case np.generic() if value.dtype.kind in "biufU":
                return value.item()
            case None | bool() | int() | float() | str():
                return value
            case os.PathLike():
                return os.fspath(value)
            case np.ndarray() if value.dtype.kind in "biuf":
                arrays[path] = np.ascontiguousarray(value)
                return {"array": path}
            case np.ndarray():
                items = value.tolist() if value.dtype == object else value.astype(str).tolist()
                return {"items": encode_value(items, path), "dtype": value.dtype.str}
            case list() | tuple():
                return [encode_value(item, f"{path}.{index}") for index, item in enumerate(value)]
            case dict() if all(isinstance(key, str) for key in value):
                return {"named": encode_fields(value, path)}
            case dict():
                return {"pairs": encode_value(list(value.items()), path)}
            case Record(tag, fields):
                return {"tag": tag, "fields": encode_fields(fields, path)}
        is_transformer = isinstance(value, Transformer)
        advice = "Only tschorus's own transformers can be saved." if is_transformer else "Use text or numbers."
        raise InputError(f"Cannot save {path}: a {type(value).__name__} would need pickle. {advice}")

    return encode_value(record, ""), arrays


def make_decoder(arrays: Mapping[str, np.ndarray]) -> Callable[[Any], Any]:
    """Return the inverse of `encode_record`. Any other JSON object, as in format 1, is decoded as a dict."""

    def decode_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
        return {name: decode_value(value) for name, value in fields.items()}

    def decode_value(value: Any) -> Any:
        match value:
            case list():
                return tuple(map(decode_value, value))
            case {"array": name, **rest} if not rest:
                return arrays[name]
            case {"items": items, "dtype": dtype, **rest} if not rest:
                return np.fromiter(decode_value(items), dtype=dtype, count=len(items))
            case {"named": fields, **rest} if not rest:
                return decode_fields(fields)
            case {"pairs": list(pairs), **rest} if not rest:
                return dict(decode_value(pairs))
            case {"tag": tag, "fields": fields, **rest} if not rest:
                return Record(tag, decode_fields(fields))
            case dict():
                return decode_fields(value)
        return value

    return decode_value
