"""Uniform access to a source file, whether it is plain, compressed or a zip member."""

import bz2
import gzip
import hashlib
import io
import lzma
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath
from typing import IO, Any

from polars.exceptions import PanicException

from tschorus._utils import limits
from tschorus.errors import InputError

_DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_CHUNK_BYTES = 1 << 24
_LINE_COPY_COUNT = 12  # Polars buffers, copies and converts a line whole


def as_path(source: Any) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"Cannot read a {type(source).__name__}. Pass files, directories, or one pandas or Polars frame."
        )
    return Path(source).expanduser()


def resolve_existing_path(source: Any) -> Path:
    path = as_path(source)
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    return path


@contextmanager
def translate_read_errors(source: object, format_name: str) -> Iterator[None]:
    """Convert any exception that a format's library raises on a corrupt file, including a panic, to InputError."""
    try:
        yield
    except InputError, PermissionError, FileNotFoundError, ImportError:
        raise
    except MemoryError as error:
        raise InputError(f"{source}: its {format_name} content is over the limit of this process's memory.") from error
    except (Exception, PanicException) as error:
        raise InputError(
            f"{source} is not a readable {format_name} file: it is corrupt, truncated or in another format. "
            "Export it again, or skip it with `exclude`."
        ) from error


class _UnheldFile(io.RawIOBase):
    """A read-only file that is open only during each read, so that a cached zip holds no file descriptor."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        base = self._path.stat().st_size if whence == io.SEEK_END else self._position if whence == io.SEEK_CUR else 0
        if base + offset < 0:
            raise OSError("The position is before the start of the file.")
        self._position = base + offset
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        with self._path.open("rb", buffering=0) as stream:
            stream.seek(self._position)
            content = stream.read(size)
        self._position += len(content)
        return content


@lru_cache(maxsize=1)  # parsing the zip's directory for each member would take quadratic time
def _open_zip_cached(path: Path, *cache_key: int) -> zipfile.ZipFile:
    try:  # macOS and Info-ZIP write UTF-8 names without the flag that declares them
        return zipfile.ZipFile(_UnheldFile(path), metadata_encoding="utf-8")
    except UnicodeDecodeError:
        return zipfile.ZipFile(_UnheldFile(path))


def open_zip(path: Path) -> zipfile.ZipFile:
    """Return the zip at `path`. It needs no closing."""
    status = path.stat()
    with translate_read_errors(path, "zip"):
        return _open_zip_cached(path.absolute(), status.st_mtime_ns, status.st_size)


def describe_truncation(file: object) -> str:
    return f"{file} is truncated. The samples before the cut were read."


@dataclass(frozen=True)
class SourceFile:
    """A file on disk, or a member of a zip. Compression is inferred from the suffix."""

    disk_path: Path
    member: str | None = None  # the name inside the zip at `disk_path`

    def __str__(self) -> str:
        return str(self.disk_path) if self.member is None else f"{self.disk_path}/{self.member}"

    @cached_property
    def unzipped_path(self) -> Path:
        """The path that the file would have if its zip were unpacked into a directory with the zip's stem."""
        if self.member is None:
            return self.disk_path
        parts = [part for part in PurePosixPath(self.member.replace("\\", "/")).parts if part not in ("/", "..")]
        if len(parts) == 1 and self.disk_path.stem in (
            parts[0],
            Path(parts[0]).stem,
        ):  # a zip of one file, named after it
            return self.disk_path.with_name(parts[0])
        starts_with_stem = len(parts) > 1 and parts[0] == self.disk_path.stem
        return self.disk_path.with_suffix("").joinpath(*parts[starts_with_stem:])

    @cached_property
    def path(self) -> Path:
        """`unzipped_path` without any compression suffix. Labels and sensors are derived from it."""
        return self.unzipped_path.with_suffix("") if self._decompressor else self.unzipped_path

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()

    @property
    def _decompressor(self) -> Callable[..., Any] | None:
        return _DECOMPRESSORS.get(self.unzipped_path.suffix.lower())

    @property
    def is_plain(self) -> bool:
        return self.member is None and self._decompressor is None

    @property
    def size(self) -> int:
        if self.member is None:
            return self.disk_path.stat().st_size
        return open_zip(self.disk_path).getinfo(self.member).file_size

    def find_sibling(self, name: str) -> SourceFile | None:
        """Return the file at `name`, relative to this file's directory, or None if it does not exist."""
        if self.member is None:
            path = self.disk_path.parent / name
            return SourceFile(path) if path.is_file() else None
        member = str(PurePosixPath(self.member).parent / name)
        return replace(self, member=member) if member in open_zip(self.disk_path).NameToInfo else None

    def list_sibling_names(self) -> list[str]:
        """Return the names in this file's directory."""
        if self.member is None:
            return [path.name for path in self.disk_path.parent.iterdir()]
        directory = self.member.rpartition("/")[0]
        parts = (member.rpartition("/") for member in open_zip(self.disk_path).namelist())
        return [name for parent, _, name in parts if parent == directory]

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        if self.is_plain:
            with self.disk_path.open("rb") as stream:
                yield stream
            return
        if self.member is not None:
            limits.UNPACKED_BYTES.check(self.size, self)
        with (
            translate_read_errors(self, "compressed"),
            self.disk_path.open("rb")
            if self.member is None
            else open_zip(self.disk_path).open(self.member) as raw_stream,
        ):
            yield self._decompressor(raw_stream) if self._decompressor else raw_stream

    def read_head(self, size: int) -> bytes:
        with self._open() as stream:
            return stream.read(size)

    def load_content(self) -> Path | bytes:
        """Return the path of a plain file, which libraries read faster than bytes, or else the unpacked bytes."""
        if self.is_plain:
            return self.disk_path
        unpacked = io.BytesIO()  # getvalue() does not copy it
        line_bytes = 0
        with self._open() as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                limits.UNPACKED_BYTES.check(unpacked.tell() + len(chunk), self)
                line_bytes = 0 if b"\n" in chunk or b"\r" in chunk else line_bytes + len(chunk)
                limits.check_memory(_LINE_COPY_COUNT * line_bytes, self, is_total=True)
                unpacked.write(chunk)
        return unpacked.getvalue()

    def compute_digest(self) -> bytes:
        """Return the SHA-256 digest of the unpacked content."""
        content = self.load_content()
        with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").digest()

    def read_bytes(self) -> bytes:
        content = self.load_content()
        if isinstance(content, bytes):
            return content
        limits.check_memory(self.size, self)
        return content.read_bytes()
