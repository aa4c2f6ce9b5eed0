"""Atomic file output, and checked writes to standard output."""

import glob
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from tschorus.errors import InputError

# A temporary file's name ends with the target's name, truncated to fit the file system's limit.
_MAX_NAME_SUFFIX_LENGTH = 50
_TEMPORARY_PREFIX_PATTERN = f".{'[0-9a-f]' * 8}."


def check_output_path(path: str | os.PathLike[str]) -> Path:
    """Return the expanded `path`, or raise InputError if it is not writable, so that long jobs fail early."""
    path = Path(path).expanduser()
    if path.exists() and not path.is_file():
        raise InputError(f"Cannot write {path}: it is a directory or a device, not a file.")
    if not path.parent.is_dir():
        raise InputError(f"Cannot write {path}: the directory {path.parent} does not exist.")
    if path.exists() and not os.access(path, os.W_OK):
        raise InputError(f"Cannot write {path}: it is read-only.")
    return path


def _copy_permissions(original: Path, temporary_path: Path) -> None:
    status = original.stat()
    if sys.platform != "win32":
        # Only root may keep another user as the owner, but any member may keep the group.
        for owner in (-1, status.st_uid):
            with suppress(OSError):
                os.chown(temporary_path, owner, status.st_gid)
    shutil.copymode(original, temporary_path)


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success, so an interruption never leaves a partial file."""
    target = check_output_path(path).resolve()  # write through a symlink rather than replacing it
    temporary_path = target.with_name(f".{uuid4().hex[:8]}.{target.name[-_MAX_NAME_SUFFIX_LENGTH:]}")
    try:
        if target.exists():
            temporary_path.touch(mode=0o600)  # private until it gets the permissions of the file that it replaces
        yield temporary_path
        with temporary_path.open("rb+") as stream:
            os.fsync(stream.fileno())
        if target.exists():
            _copy_permissions(target, temporary_path)
        temporary_path.replace(target)
    except OSError as error:  # its filename would be the temporary path, or absent
        raise OSError(error.errno, f"cannot write it: {error.strerror or error}", os.fspath(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_temporary_files(directory: Path, suffix: str) -> None:
    """Delete the temporary files that interrupted calls to `atomic_write` left under `directory`."""
    for temporary_path in directory.rglob(f"{_TEMPORARY_PREFIX_PATTERN}*{suffix}"):
        temporary_path.unlink(missing_ok=True)


def remove_interrupted_writes(path: Path) -> None:
    """Delete the temporary files that interrupted calls to `atomic_write(path)` left."""
    target = path.resolve()
    for temporary_path in target.parent.glob(_TEMPORARY_PREFIX_PATTERN + glob.escape(target.name)):
        temporary_path.unlink(missing_ok=True)


def write_stdout(text: str) -> None:
    """Write all of `text` as UTF-8, regardless of the locale. Raise InputError if the output is truncated."""
    if sys.stdout is None:
        raise InputError("Cannot write the result: standard output is closed.")
    remaining = memoryview(text.encode(errors="backslashreplace"))
    try:
        while remaining:  # an unbuffered stream may accept only part of it
            remaining = remaining[sys.stdout.buffer.write(remaining) :]
        sys.stdout.buffer.flush()
    except OSError as error:
        # Otherwise Python would flush the remaining bytes at exit, and print a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise InputError(f"Cannot write the whole result to standard output: {error.strerror}.") from error
