"""Expands sources (files, directories, zips and globs) into the files to read, and protects them from overwriting."""

import glob
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from tschorus.data.columns import format_list, natural_sort_key
from tschorus.data.settings import ReadSettings
from tschorus.errors import InputError
from tschorus.io.devices import Device
from tschorus.io.discovery.sidecars import OUTPUT_SUFFIXES, SKIP_OUTPUT, partition_files, preview_file
from tschorus.io.formats.registry import CASE_FORMATS, TABLE_FORMATS
from tschorus.io.formats.source_file import SourceFile, as_path, open_zip, resolve_existing_path

_HIDDEN_FILE_PREFIXES = (".", "~$")
_HIDDEN_DIRECTORY_PREFIXES = (".", "__")
# These are never read as part of a directory, whatever the options.
_REPLACEABLE_SUFFIXES = (".npy", ".npz", *OUTPUT_SUFFIXES)


def _get_relative_name(root: Path, path: Path) -> str:
    return Path(os.path.relpath(path, root)).as_posix()


@dataclass(frozen=True)
class DiscoveredFiles:
    """The files to read, each with the device that wrote it, and the skipped files, each with a reason."""

    root: Path  # file names are relative to this directory
    files: dict[SourceFile, Device | None]
    skipped: dict[SourceFile, str]
    warnings: tuple[str, ...] = ()
    is_single_file: bool = False  # False for a directory that contains one file

    def get_relative_name(self, path: Path) -> str:
        return _get_relative_name(self.root, path)

    @cached_property
    def _file_counts_by_path(self) -> Counter[Path]:
        return Counter(file.unzipped_path for file in self.files)

    def get_unique_name(self, file: SourceFile) -> str:
        """Return the name of `file`, which includes that of its zip if another file would unpack to the same path."""
        is_unique = self._file_counts_by_path[file.unzipped_path] == 1
        return self.get_relative_name(file.unzipped_path if is_unique else Path(str(file)))

    @property
    def notes(self) -> list[str]:
        names_by_reason = defaultdict(list)
        for file, reason in self.skipped.items():
            names_by_reason[reason].append(self.get_relative_name(file.unzipped_path))
        skip_notes = [
            f"Skipped {len(names):,} file(s) {reason}: {format_list(names)}."
            for reason, names in names_by_reason.items()
        ]
        return [*skip_notes, *self.warnings]


def as_list(items: Any) -> list[Any]:
    """Return a collection as a list, None as an empty list, and any other value as a list of one."""
    if items is None:
        return []
    return list(items) if isinstance(items, list | tuple | set | Iterator) else [items]


def _walk_directory(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    real_directory = directory.resolve()
    if real_directory in ancestors:  # a symlink cycle
        return
    for path in directory.iterdir():
        if not path.is_dir():
            if not path.name.startswith(_HIDDEN_FILE_PREFIXES):
                yield path
        elif not path.name.startswith(_HIDDEN_DIRECTORY_PREFIXES):
            yield from _walk_directory(path, ancestors | {real_directory})


def _list_zip_members(path: Path) -> Iterator[SourceFile]:
    archive = open_zip(path)
    for entry in archive.infolist():
        member = entry.filename
        if entry.CRC != archive.getinfo(member).CRC:
            raise InputError(f"{path} holds different files with the name {member!r}. Rename one and zip them again.")
        *directories, name = member.split("/")
        is_in_hidden_directory = any(part.startswith(_HIDDEN_DIRECTORY_PREFIXES) for part in directories)
        if name and not name.startswith(_HIDDEN_FILE_PREFIXES) and not is_in_hidden_directory:
            yield SourceFile(path, member)


def _list_files(path: Path) -> Iterator[SourceFile]:
    """Yield the file at `path`, or the files in that directory or zip."""
    for file_path in _walk_directory(path) if path.is_dir() else [path]:
        if file_path.suffix.lower() == ".zip":
            yield from _list_zip_members(file_path)
        else:
            yield SourceFile(file_path)


def _resolve_source(source: object) -> tuple[list[Path], Path]:
    """Return the paths that a path or glob matches, and the root directory of their relative names."""
    path = as_path(source)
    if not path.exists() and glob.has_magic(str(path)):
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
        if not matches:
            raise InputError(f"Nothing matches {path}.")
        return matches, next(parent for parent in path.parents if not glob.has_magic(str(parent)))
    if resolve_existing_path(path).is_dir():
        return [path], path
    directory = path.with_suffix("")
    is_zipped_directory = path.suffix.lower() == ".zip" and all(
        directory in file.path.parents for file in _list_zip_members(path)
    )
    return [path], directory if is_zipped_directory else path.parent


def _expand_sources(sources: list[Any]) -> tuple[Path, list[Path], list[SourceFile]]:
    """Return the common root of `sources`, the paths that they match, and the distinct files under those paths."""
    if not sources:
        raise InputError("There is nothing to read: the list of sources is empty.")
    resolved = [_resolve_source(source) for source in sources]
    roots = {root for _, root in resolved}
    root = roots.pop() if len(roots) == 1 else Path(os.path.commonpath([*map(os.path.abspath, roots)]))
    paths = [path for matches, _ in resolved for path in matches]
    files = {
        (os.path.normpath(file.disk_path.absolute()), file.member): file for path in paths for file in _list_files(path)
    }
    return root, paths, sorted(files.values(), key=lambda file: natural_sort_key(file.unzipped_path))


def _matches_pattern(name: str, pattern: str) -> bool:
    """Return whether `pattern` matches consecutive parts of the relative path `name`, with or without its suffix."""
    pattern = pattern.replace("\\", "/").removeprefix("./").strip("/").lower()
    name = "/" + name.lower()
    return any(fnmatchcase(name, f"*/{pattern}{tail}") for tail in ("", "/*", ".[a-z]*"))


def _apply_patterns(
    files: list[SourceFile], root: Path, include: list[str], exclude: list[str]
) -> tuple[dict[SourceFile, str], list[str]]:
    """Return skip reasons for the files that the patterns filter out, and warnings for patterns with no match."""
    if not include and not exclude:
        return {}, []
    names = {file: _get_relative_name(root, file.unzipped_path) for file in files}
    matched: dict[str, set[SourceFile]] = {"include": set() if include else set(files), "exclude": set()}
    warnings = []
    for parameter, patterns in (("include", include), ("exclude", exclude)):
        for pattern in patterns:
            relative_pattern = pattern.removeprefix(f"{root}/")  # it may be a path with the source's prefix
            matches = {file for file, name in names.items() if _matches_pattern(name, relative_pattern)}
            matched[parameter] |= matches
            if not matches:
                warnings.append(f"The `{parameter}` pattern {pattern!r} matches no file.")
    reasons = {file: "that `include` does not match" for file in files if file not in matched["include"]}
    reasons |= {file: "that `exclude` matches" for file in files if file in matched["exclude"]}
    return reasons, warnings


def _exclude_label_file(files: list[SourceFile], labels: object) -> list[SourceFile]:
    if not isinstance(labels, str | os.PathLike):
        return files
    label_path = resolve_existing_path(labels).resolve()
    return [file for file in files if file.disk_path.name != label_path.name or file.disk_path.resolve() != label_path]


def _find_requested_files(files: list[SourceFile], paths: list[Path], include: list[str]) -> set[SourceFile]:
    """Return the files whose suffix is requested: by an `include` pattern, or by `paths` that all share it."""
    suffixes = {Path(pattern).suffix.lower() for pattern in include} - {""}
    explicit_paths = set(paths) if len({path.suffix for path in paths}) == 1 else set()
    return {file for file in files if file.suffix in suffixes or (file.is_plain and file.disk_path in explicit_paths)}


def discover_files(
    sources: object, settings: ReadSettings, include: object = None, exclude: object = None, labels: object = None
) -> DiscoveredFiles:
    """Return the signal files in one or more files, directories, zips and globs, except the label table `labels`."""
    source_list = as_list(sources)
    include_patterns = [str(pattern) for pattern in as_list(include)]
    exclude_patterns = [str(pattern) for pattern in as_list(exclude)]
    root, paths, files = _expand_sources(source_list)
    if len(paths) == 1 and files == [SourceFile(paths[0])]:  # a single explicit file is never skipped
        return DiscoveredFiles(root, {files[0]: preview_file(files[0], settings).device}, {}, is_single_file=True)

    files = _exclude_label_file(files, labels)
    skipped, warnings = _apply_patterns(files, root, include_patterns, exclude_patterns)
    candidates = [file for file in files if file not in skipped]
    requested = _find_requested_files(candidates, paths, include_patterns)
    previews, skip_reasons = partition_files(candidates, requested, settings)
    exact_names = set(map(str.lower, include_patterns))
    devices = {}
    for file in candidates:
        if file in previews:
            devices[file] = previews[file].device
        elif file.path.name.lower() in exact_names:
            devices[file] = preview_file(file, settings).device
        else:
            skipped[file] = skip_reasons[file]
    discovered = DiscoveredFiles(root, devices, skipped, tuple(warnings))
    if not discovered.files:
        problem = f"{format_list(source_list)} has no recordings in a supported format ({', '.join(TABLE_FORMATS)})."
        advice = (
            f"A file of cases ({', '.join(CASE_FORMATS)}) must be the only source; "
            "`tschorus benchmark` reads a directory of them."
        )
        raise InputError(" ".join([problem, *discovered.notes, advice]))
    return discovered


def list_input_files(source: Path) -> list[Path]:
    """Return the data and sidecar files of `source` on disk, excluding earlier tschorus output."""
    try:
        discovered = discover_files(source, ReadSettings())
    except InputError:
        return []
    sidecars = [
        file for file, reason in discovered.skipped.items() if reason != SKIP_OUTPUT and file.suffix in TABLE_FORMATS
    ]
    return list(dict.fromkeys(file.disk_path for file in [*discovered.files, *sidecars]))


def _is_replaceable(path: Path) -> bool:
    if path.suffix.lower() in _REPLACEABLE_SUFFIXES or path.stat().st_size == 0:
        return True
    return preview_file(SourceFile(path), ReadSettings()).is_output


def check_output_is_not_input(output: Path, sources: Iterable[Path]) -> None:
    """Raise InputError if the existing file `output` is among the files of `sources`, under any name or link."""
    for source in sources:
        paths = [source] if source.is_file() else list_input_files(source)
        # `include` can make any file of a directory an input, except earlier tschorus output.
        if source.is_dir() and not _is_replaceable(output.resolve()):
            paths += source.rglob("*")
        if any(path.exists() and path.samefile(output) for path in paths):
            raise InputError(f"{output} is also an input. Choose another name for the output.")
