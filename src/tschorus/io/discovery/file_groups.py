"""Groups files by recording, and infers the sensor of each file from its path."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from pathlib import Path

from tschorus.data.columns import format_list
from tschorus.data.settings import NO_SENSOR, ReadSettings
from tschorus.errors import InputError
from tschorus.io.devices import Device
from tschorus.io.discovery.files import DiscoveredFiles
from tschorus.io.formats.source_file import SourceFile
from tschorus.io.role_names import SENSOR_NAME_PATTERN

_PATH_PART = re.compile(r"(?P<kind>folder|file)(?::(?P<number>[1-9]\d*))?")
_REGEX_PREFIX = "regex:"
_WORD_DOT = re.compile(r"(?<!\d)\.|\.(?!\d{1,6}[^\W\d]*(?:\.|$))")  # any dot but a decimal point, as in 1.5kg
_INGESTION_MARK = ".ingestion-"  # Edge Impulse appends it and a server name to exported files
_WORD_SEPARATORS = "_- "


@dataclass(frozen=True)
class FileGroup:
    """The files of one recording: a single file, or one per sensor. A group can be read independently."""

    name: str
    files: tuple[tuple[SourceFile, str | None], ...]  # each with the sensor in its name, if any
    stem: str = ""  # the common part of the file names
    is_one_of_many: bool = True
    is_joined: bool = False


def split_stem(path: Path) -> list[str]:
    """Return the words of a file name. Dots separate words only in a name such as idle.17, which has one otherwise."""
    words = re.split(r"[_\-\s]+", path.stem.partition(_INGESTION_MARK)[0])
    dotted_words = _WORD_DOT.split(words[0])
    has_dotted_id = len(words) == 1 and any(character.isdigit() for character in "".join(dotted_words[1:]))
    return dotted_words if has_dotted_id else re.split(r"[_\-\s]+", path.stem)


def _search_path(path: Path, spec: str) -> tuple[re.Match[str], Path]:
    """Search the shortest end of `path` that matches a regex spec. Return the match, and the directory before it."""
    pattern = spec.strip()[len(_REGEX_PREFIX) :]
    try:
        compiled = re.compile(unicodedata.normalize("NFC", pattern))
    except re.PatternError as error:
        raise InputError(f"{spec!r} is not a valid regular expression: {error}.") from None
    path = path.parent.resolve() / path.name
    for directory in path.parents:
        text = unicodedata.normalize("NFC", path.relative_to(directory).as_posix())
        if (match := compiled.search(text)) and any(match.groups() or [match[0]]):
            return match, directory
    raise InputError(f"{path} does not match {spec!r}. Correct the pattern, or skip the file with `exclude`.")


def is_regex_spec(spec: str | None) -> bool:
    return spec is not None and spec.strip().lower().startswith(_REGEX_PREFIX)


def is_path_spec(spec: str | None) -> bool:
    """Return whether `spec` names a part of a path: `file`, `file:N`, `folder`, `folder:N` or `regex:PATTERN`."""
    return spec is not None and (is_regex_spec(spec) or bool(_PATH_PART.fullmatch(spec.strip().lower())))


def get_path_part(path: Path, spec: str | None, stem: str = "") -> str | None:
    """Return the part of `path` that `spec` selects, or None if it is not a path spec. `stem` overrides `path.stem`."""
    if spec and is_regex_spec(spec):
        regex_match = _search_path(path, spec)[0]
        return "_".join(filter(None, regex_match.groups())) or regex_match[0]
    match = _PATH_PART.fullmatch((spec or "").strip().lower())
    if not match:
        return None
    if match["kind"] == "folder":
        parts = [parent.name for parent in (path.parent.resolve() / path.name).parents if parent.name]
    else:
        parts = split_stem(path) if match["number"] else [stem or path.stem]
    number = int(match["number"] or 1)
    if number > len(parts):
        raise InputError(f"{path} has no part {spec!r}. Its parts are: {format_list(parts)}.")
    return unicodedata.normalize("NFC", parts[number - 1])  # macOS stores names in NFD


@dataclass(frozen=True)
class _ParsedPath:
    """A path split into its sensor and the parts that it shares with the other files of its recording."""

    sensor: str | None
    directory: Path
    stem: str


def _parse_path_by_spec(path: Path, spec: str, keep_after: bool, keep_before: bool) -> _ParsedPath:
    """`keep_after` and `keep_before` select which words of the stem, around the sensor, identify the recording."""
    sensor = get_path_part(path, spec) or ""
    if is_regex_spec(spec):
        match, directory = _search_path(path, spec)
        start, end = match.span(match.lastindex or 0)
        remainder = directory / (match.string[:start] + match.string[end:]).lstrip("/")
        stem = remainder.name.removesuffix(path.suffix).strip(_WORD_SEPARATORS)
        return _ParsedPath(sensor.lower(), path.parent if "/" not in match.string[start:] else remainder.parent, stem)
    kind, _, number = spec.strip().lower().partition(":")
    position = int(number or 1)
    words = split_stem(path)
    directories = list(path.parent.parts)
    # The sensor's name may occur in both a directory name and the file name.
    if kind == "file":
        before = words[: position - 1] if keep_before else []
        after = words[position:] if keep_after and number else []
        words = before + after
        directories = [directory for directory in directories if directory != sensor or sensor.isdigit()]
    else:
        words = [word for word in words if word != sensor or sensor.isdigit()]
        directories = [directory for index, directory in enumerate(directories) if len(directories) - index != position]
    return _ParsedPath(sensor.lower(), Path(*directories), "_".join(words))


def _has_every_sensor_once(parsed_paths: dict[SourceFile, _ParsedPath]) -> bool:
    recordings = {(parsed.directory, parsed.stem) for parsed in parsed_paths.values()}
    sensors = {parsed.sensor for parsed in parsed_paths.values()}
    return len(parsed_paths) == len(set(parsed_paths.values())) == len(recordings) * len(sensors)


def _parse_paths_by_spec(discovered: DiscoveredFiles, spec: str) -> dict[SourceFile, _ParsedPath]:
    """Use as much of each stem as gives complete groups, since it may include a rate or start time per sensor."""
    candidates = [
        {file: _parse_path_by_spec(file.path, spec, *flags) for file in discovered.files}
        for flags in ((True, True), (False, True), (False, False))
    ]
    return next(filter(_has_every_sensor_once, candidates), candidates[0])


def _parse_path_by_name(path: Path, device: Device | None) -> _ParsedPath:
    if device and device.file_name and (match := re.fullmatch(device.file_name, path.stem, re.IGNORECASE)):
        return _ParsedPath(match["sensor"].lower(), path.parent, match["recording"])
    matches = list(SENSOR_NAME_PATTERN.finditer(path.stem))
    if not matches:
        return _ParsedPath(None, path.parent, path.stem)
    before = path.stem[: matches[-1].start()].rstrip(_WORD_SEPARATORS)
    after = path.stem[matches[-1].end() :].lstrip(_WORD_SEPARATORS)
    return _ParsedPath(matches[-1][0].lower(), path.parent, "_".join(filter(None, [before, after])))


def _parse_paths_by_name(discovered: DiscoveredFiles) -> dict[SourceFile, _ParsedPath]:
    """In a directory whose files are named only by sensor, every other file is treated as a sensor too."""
    parsed_paths = {file: _parse_path_by_name(file.path, device) for file, device in discovered.files.items()}
    evidence_counts: dict[Path, int] = defaultdict(int)
    for file, parsed in parsed_paths.items():
        if parsed.sensor and not parsed.stem:
            evidence_counts[parsed.directory] += 2 if discovered.files[file] else 1
    return {
        file: _ParsedPath(parsed.stem.lower(), parsed.directory, "")
        if not parsed.sensor and evidence_counts[parsed.directory] >= 2
        else parsed
        for file, parsed in parsed_paths.items()
    }


def _get_group_key(file: SourceFile, parsed: _ParsedPath, settings: ReadSettings) -> Hashable:
    """Return the key that the files of one recording share. Files with different labels or groups never share one."""
    if parsed.sensor is None:
        return file
    if is_path_spec(settings.sensor):
        return parsed.directory, parsed.stem
    parts = [get_path_part(file.path, spec, parsed.stem) for spec in (settings.label, settings.group)]
    return parsed.directory, parsed.stem, *parts


def _build_joined_group(files: dict[SourceFile, _ParsedPath], discovered: DiscoveredFiles) -> FileGroup:
    first, parsed = next(iter(files.items()))
    if parsed.sensor is None:
        return FileGroup(discovered.get_unique_name(first), ((first, None),))
    name = discovered.get_relative_name(parsed.directory / parsed.stem)
    if name == "." or name.startswith("../"):
        name = parsed.stem or parsed.directory.resolve().name
    files_by_sensor: dict[str | None, SourceFile] = {}
    for file, parsed_path in files.items():
        if files_by_sensor.setdefault(parsed_path.sensor, file) != file:
            raise InputError(
                f"{files_by_sensor[parsed_path.sensor]} and {file} both hold the sensor {parsed_path.sensor!r} "
                "of one recording. Skip one with `exclude`, "
                f"or read each file separately with `sensor={NO_SENSOR!r}`."
            )
    return FileGroup(
        name, tuple((file, parsed_path.sensor) for file, parsed_path in files.items()), parsed.stem, is_joined=True
    )


def group_files(discovered: DiscoveredFiles, settings: ReadSettings) -> list[FileGroup]:
    """Group files by `settings.sensor` or, if it is None, where their names are unambiguous."""
    if is_path_spec(settings.sensor):
        parsed_paths = _parse_paths_by_spec(discovered, settings.sensor or "")
    elif settings.sensor is None:
        parsed_paths = _parse_paths_by_name(discovered)
    else:
        parsed_paths = {file: _ParsedPath(None, file.path.parent, "") for file in discovered.files}
    files_by_key: dict[Hashable, dict[SourceFile, _ParsedPath]] = defaultdict(dict)
    for file, parsed in parsed_paths.items():
        files_by_key[_get_group_key(file, parsed, settings)][file] = parsed

    def has_several_sensors(files: dict[SourceFile, _ParsedPath]) -> bool:
        return len({parsed.sensor for parsed in files.values()}) > 1

    joins_all = is_path_spec(settings.sensor) or len(settings.sensors or ()) > 1
    if joins_all or (not settings.sensors and any(map(has_several_sensors, files_by_key.values()))):
        groups = [_build_joined_group(files, discovered) for files in files_by_key.values()]
    else:
        # A model with one sensor checks each file's sensor, regardless of the other file names.
        keeps_sensor = bool(settings.sensors) or len({parsed.sensor for parsed in parsed_paths.values()}) == 1
        groups = []
        for files in files_by_key.values():
            if has_several_sensors(files):
                groups.append(_build_joined_group(files, discovered))
                continue
            for file, parsed in files.items():
                groups.append(
                    FileGroup(discovered.get_unique_name(file), ((file, parsed.sensor if keeps_sensor else None),))
                )
    return groups if len(groups) > 1 else [replace(groups[0], is_one_of_many=False)]
