"""Checkpoints of a detector's stream, and the skipping of rows that a restarted source sends again.

A checkpoint uses the container of a model file, so it holds only JSON and arrays. Its tags are the names of a closed
list of classes, and its fields are their attributes, so it is valid only for the release that wrote it.
"""

from collections.abc import Iterable, Mapping
from datetime import timedelta, timezone
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

import tschorus
from tschorus._utils.typing import FilePath
from tschorus.deployment.streaming.chunks import InputChunk
from tschorus.errors import InputError
from tschorus.persistence.model_file import read_record, write_record
from tschorus.persistence.records import Record

_TAG = "stream-checkpoint"
_HEAD_ROWS = 256
_TAIL_ROWS = 4096
_MAX_HEADS = 4
_MIN_DISTINCT_HEAD_ROWS = 16
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def _hash_rows(columns: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash for each step of `(columns, time)` values."""
    hashes = np.zeros(columns.shape[1], dtype=np.uint64)
    for column in np.nan_to_num(columns.astype(np.float64), nan=-np.inf).view(np.uint64):
        hashes = (hashes ^ column) * _HASH_MULTIPLIER
        hashes ^= hashes >> np.uint64(32)
    return hashes


class ReplayFilter:
    """Drops the leading rows of a resumed recording that were already processed before the checkpoint.

    Rows are compared by time and values, so a clock that restarts with new data loses nothing. A source may resume
    within the last `_TAIL_ROWS` rows, or at the first row of one of the last runs.
    """

    def __init__(self) -> None:
        self._row_count = 0
        self._tail = np.empty(0, dtype=np.uint64)
        # The index of each recent run's first row, and the hashes of its first rows with and without their times.
        self._heads: list[tuple[int, np.ndarray]] = []
        self._is_resuming = False
        self._is_new_run = True
        self._replayed_head: tuple[int, np.ndarray] | None = None
        self._replayed_count = 0

    def resume(self) -> None:
        self._is_resuming = self._is_new_run = True
        self._replayed_head, self._replayed_count = None, 0

    def drop_replayed(self, chunk: InputChunk) -> InputChunk:
        recording = chunk.recording
        if recording.times is None or not len(recording):
            return chunk
        value_hashes = _hash_rows(recording.values)
        hashes = np.stack([value_hashes ^ _hash_rows(recording.times[None]), value_hashes])
        count = self._count_replayed(hashes[0]) if self._is_resuming else 0
        if self._is_new_run and not count:
            self._heads = [*self._heads[1 - _MAX_HEADS :], (self._row_count, hashes[:, :0])]
        self._is_new_run = False
        self._is_resuming = count == len(recording)
        first_row, head = self._heads[-1]
        if head.shape[1] < _HEAD_ROWS:
            self._heads[-1] = first_row, np.hstack([head, hashes[:, count:]])[:, :_HEAD_ROWS].copy()
        self._tail = np.append(self._tail, hashes[0, count:])[-_TAIL_ROWS:].copy()
        self._row_count += len(recording) - count
        return chunk.select_rows(slice(count, len(recording))) if count else chunk

    def _count_replayed(self, hashes: np.ndarray) -> int:
        if self._is_new_run:
            matches = [(row, head) for row, head in self._heads if head[0, 0] == hashes[0]]
            self._replayed_head = matches[-1] if matches else None
        is_replayed = np.isin(hashes, self._tail)
        if self._replayed_head:
            first_row, head = self._replayed_head
            expected = head[0, self._replayed_count : self._replayed_count + len(hashes)]
            is_equal = expected == hashes[: len(expected)]
            is_replayed[: len(expected)] |= is_equal
            if not is_equal.all():
                self._replayed_head = None
            elif len(np.unique(head[1])) >= _MIN_DISTINCT_HEAD_ROWS:  # an idle machine repeats its first rows
                is_replayed[: max(0, self._row_count - first_row - self._replayed_count)] = True
        self._replayed_count += len(hashes)
        return len(hashes) if is_replayed.all() else int(is_replayed.argmin())


class CheckpointCodec:
    """Saves and loads instances of `classes`. The objects in `shared` belong to the running stream, and are not stored.

    `signature` identifies the detector and the options that the stored objects are valid for.
    """

    def __init__(self, classes: Iterable[type], shared: Mapping[str, Any], signature: str) -> None:
        self._classes = {cls.__name__: cls for cls in classes}
        self._shared = shared
        self._shared_names = {id(value): name for name, value in shared.items() if value is not None}
        self._signature = signature

    def save_value(self, value: Any, path: FilePath) -> None:
        fields = {"release": tschorus.__version__, "signature": self._signature, "value": self._encode(value)}
        write_record(Record(_TAG, fields), path)

    def load_value(self, path: FilePath) -> Any:
        advice = "Delete it to start a new calibration, or name another file."
        try:
            record = read_record(path)
        except InputError:
            record = None
        if record is None or record.tag != _TAG:
            raise InputError(f"{path} is damaged, or is not the state of a stream. Name another file.")
        if record.fields["release"] != tschorus.__version__:
            raise InputError(f"{path} is the state of a stream of tschorus {record.fields['release']}. {advice}")
        if record.fields["signature"] != self._signature:
            raise InputError(
                f"{path} is the state of a stream with another detector or other reading options. {advice}"
            )
        return self._decode(record.fields["value"])

    def _encode(self, value: Any) -> Any:
        if id(value) in self._shared_names:
            return Record("shared", {"name": self._shared_names[id(value)]})
        match value:
            case tuple():
                return tuple(map(self._encode, value))
            case list():
                return Record("list", {"items": self._encode(tuple(value))})
            case dict():
                return Record("dict", {"items": self._encode(tuple(value.items()))})
            case ZoneInfo():
                return Record("zone", {"key": value.key})
            case timezone():
                return Record("offset", {"seconds": value.utcoffset(None).total_seconds()})
        if self._classes.get(type(value).__name__) is type(value):
            return Record(type(value).__name__, {name: self._encode(item) for name, item in vars(value).items()})
        return value

    def _decode(self, value: Any) -> Any:
        match value:
            case tuple():
                return tuple(map(self._decode, value))
            case Record("shared", {"name": name}):
                return self._shared[name]
            case Record("list", {"items": items}):
                return list(self._decode(items))
            case Record("dict", {"items": items}):
                return dict(self._decode(items))
            case Record("zone", {"key": key}):
                return ZoneInfo(key)
            case Record("offset", {"seconds": seconds}):
                return timezone(timedelta(seconds=seconds))
            case Record(tag, fields):
                instance: Any = object.__new__(self._classes[tag])
                vars(instance).update({name: self._decode(item) for name, item in fields.items()})
                return instance
        return value
