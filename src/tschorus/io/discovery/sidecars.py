"""Separates signal files from sidecar files (metadata and notes), duplicates and earlier tschorus output."""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from tschorus.data.columns import split_words
from tschorus.data.settings import ReadSettings
from tschorus.errors import InputError
from tschorus.io.devices import Device, detect_device
from tschorus.io.discovery.duplicates import have_same_columns, have_same_content
from tschorus.io.formats.registry import TABLE_FORMATS, UNSUPPORTED_SUFFIXES, Content, get_table_format
from tschorus.io.formats.source_file import SourceFile
from tschorus.io.formats.text import has_numeric_rows
from tschorus.io.role_names import is_sidecar_name

_PREVIEW_BYTES = 1 << 13
_MAX_HEADER_CHARACTERS = 1000
_MAX_COMPARED_FILE_COUNT = 3  # "log (1)" to "log (900)" must not cost quadratic time
OUTPUT_SUFFIXES = (".tsc", ".onnx")
# `embed` writes this table beside a .npy file. Its header alone could be that of a user's label table.
CASE_TABLE_SUFFIX = ".cases.csv"
# The leading columns of tschorus's labels, suggestions, predictions and embeddings, as a normalized header.
_OUTPUT_HEADER = re.compile(
    r"id start (s end s|sample end sample) label source( group)?$|id start end index$|"
    r"id start end (.* )?(label (.* )?p \S|prediction (.* )?lower |"
    r"score (channels( kind severity)?|anomaly( unseen mode)?)$|"
    r"label source( group)?$|"
    r"(?P<feature>(\S+ ){1,9})0 (?P=feature)1 (?P=feature)2 )"
)
_LABEL_TABLE_HEADER = re.compile(r"(\w+ ){0,4}(start|begin|onset)( \w+)? (end|stop|offset)( \w+){0,4}")

# Each skip reason completes the phrase "Skipped 3 file(s) ...".
SKIP_OUTPUT = "that tschorus wrote"
_SKIP_SIDECAR = "that contain no signal"
_SKIP_EMPTY = "that are empty"
_SKIP_UNKNOWN_FORMAT = "of other types"
_SKIP_UNSUPPORTED_FORMAT = "in unsupported formats"
_SKIP_DISSIMILAR = "that differ from the other tables (`include` reads them)"
_SKIP_DUPLICATE = "that repeat the content of a file with a similar name"
_SKIP_PART = "that are read through their record's header"
_COPY_MARK = re.compile(r"(?i)( ?\(\d+\)|[ _-]+copy( \d+)?)+$")


@dataclass(frozen=True)
class FilePreview:
    """Properties inferred from the first bytes of a file."""

    device: Device | None = None
    header: str | None = None  # the normalized first line; None for a binary file
    is_output: bool = False
    has_no_rows: bool = False
    has_no_numbers: bool = False
    content: Content = "tables"


def _normalize_header(line: str) -> str:
    return " ".join(split_words(line[:_MAX_HEADER_CHARACTERS]))


def preview_file(file: SourceFile, settings: ReadSettings) -> FilePreview:
    """Return the preview of `file`. An unreadable file has an empty one, so it is kept and fails when read."""
    table_format = get_table_format(file.suffix)
    content = table_format.content if isinstance(table_format.content, str) else "tables"
    try:
        head = file.read_head(_PREVIEW_BYTES)
        content = table_format.content(file) if callable(table_format.content) else content
        if table_format.read_names and (names := table_format.read_names(file)):
            header = _normalize_header(" ".join(names[:20]))
            return FilePreview(header=header, is_output=bool(_OUTPUT_HEADER.match(header)), content=content)
    except OSError, InputError:
        return FilePreview(content=content)
    is_model = head[8:9] == b"{" and b"tschorus" in head
    is_report = head.lower().startswith(b"<!doctype html>") and b"<title>tschorus" in head
    if is_model or is_report:
        return FilePreview(is_output=True)
    text = head.decode(settings.encoding or "utf-8-sig", errors="replace").removeprefix("\ufeff")
    if "\0" in text or not table_format.is_text:
        return FilePreview(content=content)
    lines = text.strip().splitlines()
    header = _normalize_header(lines[0]) if lines else ""
    is_complete = len(head) < _PREVIEW_BYTES
    is_case_table = file.disk_path.name.endswith(CASE_TABLE_SUFFIX) and header.startswith("id start end")
    return FilePreview(
        device=detect_device(text),
        header=header if lines else None,
        is_output=is_case_table or bool(_OUTPUT_HEADER.match(header[:400])),
        has_no_rows=is_complete and len(lines) <= 1,
        has_no_numbers=is_complete and not has_numeric_rows(text),
        content=content,
    )


def _read_headers(file: SourceFile, preview: FilePreview) -> set[str | None]:
    """Return the normalized header of each table in `file`."""
    table_format = get_table_format(file.suffix)
    if table_format.read_headers is None:
        return {preview.header}
    try:
        with table_format.require_extra(file):
            return set(map(_normalize_header, table_format.read_headers(file)))
    except InputError:
        return set()


def _get_format_skip_reason(file: SourceFile, preview: FilePreview | None, is_requested: bool) -> str | None:
    if file.suffix in OUTPUT_SUFFIXES or (preview and preview.is_output):
        return SKIP_OUTPUT
    if file.suffix in UNSUPPORTED_SUFFIXES:
        return _SKIP_UNSUPPORTED_FORMAT
    if preview and preview.content == "metadata":
        return _SKIP_SIDECAR
    return None if file.suffix in TABLE_FORMATS or is_requested else _SKIP_UNKNOWN_FORMAT


def _find_device_sidecars(previews: dict[SourceFile, FilePreview]) -> dict[SourceFile, str]:
    """Return skip reasons for files that match `Device.sidecar_files`, and for the empty files of idle sensors."""
    patterns: dict[Path, set[str]] = defaultdict(set)
    for file, preview in previews.items():
        if preview.device and preview.device.sidecar_files:
            patterns[file.path.parent].update(map(str.lower, preview.device.sidecar_files))
    if not patterns:
        return {}
    reasons = {}
    for file, preview in previews.items():
        directory = file.path.parent
        relative_names = {directory: file.path.name, directory.parent: f"{directory.name}/{file.path.name}"}
        if any(
            fnmatchcase(name.lower(), pattern)
            for base, name in relative_names.items()
            for pattern in patterns.get(base, ())
        ):
            reasons[file] = _SKIP_SIDECAR
        elif directory in patterns and preview.has_no_rows:
            reasons[file] = _SKIP_EMPTY
    return reasons


def _mask_digits(file: SourceFile) -> str:
    return re.sub(r"\d+", "0", file.path.name.lower())


def _is_sidecar_candidate(file: SourceFile, preview: FilePreview) -> bool:
    """An empty table qualifies only by its name: under any other name it may be a recording whose data was lost."""
    starts_with_numbers = bool(preview.header) and not re.search(r"[^\d e]", preview.header or "")
    has_sidecar_name = is_sidecar_name(file.path.stem) and not (preview.device or starts_with_numbers)
    is_label_table = bool(_LABEL_TABLE_HEADER.fullmatch(preview.header or ""))
    is_prose = preview.has_no_numbers and (bool(preview.header) or file.suffix == ".txt")
    return has_sidecar_name or is_label_table or is_prose


def _find_dissimilar_files(
    previews: dict[SourceFile, FilePreview], requested: Collection[SourceFile], settings: ReadSettings
) -> dict[SourceFile, str]:
    """Return skip reasons for uncertain files that share no header or name pattern with a certain signal file."""
    candidates = {file for file, preview in previews.items() if _is_sidecar_candidate(file, preview)}
    ambiguous = {
        file
        for file, preview in previews.items()
        if preview.content == "mixed" and not preview.device and file not in requested
    }
    signal_files = (previews.keys() - candidates - ambiguous) or (previews.keys() - candidates)
    if not signal_files:
        return {file: _SKIP_SIDECAR for file in previews if file.path.stem.lower() == "readme"}
    signal_headers = {previews[file].header for file in signal_files} - {None}
    name_patterns = set(map(_mask_digits, signal_files))
    files_by_stem = defaultdict(list)
    for file in signal_files:
        files_by_stem[file.path.with_suffix("")].append(file)
    reasons = {}
    for file in previews.keys() - signal_files:
        same_stem_files = files_by_stem[file.path.with_suffix("")] if file in ambiguous else []
        if any(have_same_content(file, other, settings) for other in same_stem_files):
            reasons[file] = _SKIP_DUPLICATE
        elif not (
            (file not in candidates and any(have_same_columns(file, other, settings) for other in same_stem_files))
            or previews[file].content == "signals"
            or _mask_digits(file) in name_patterns
            or signal_headers & _read_headers(file, previews[file])
        ):
            reasons[file] = _SKIP_SIDECAR if file in candidates else _SKIP_DISSIMILAR
    return reasons


def _find_record_parts(files: list[SourceFile]) -> dict[SourceFile, str]:
    """Return skip reasons for the files that the reader of another file reads."""
    reasons: dict[SourceFile, str] = {}
    for file in files:
        if list_parts := get_table_format(file.suffix).list_parts:
            with suppress(OSError, InputError):  # the file is kept, and fails when read
                reasons |= dict.fromkeys(list_parts(file), _SKIP_PART)
    return reasons


def _get_export_key(file: SourceFile, preview: FilePreview) -> Hashable:
    """Return a key that repeated exports of one sensor's recording share, such as log.csv and log (1).csv."""
    stem = _COPY_MARK.sub("", file.path.stem)
    pattern = preview.device.file_name if preview.device else None
    if pattern and (match := re.fullmatch(pattern, stem, re.IGNORECASE)):
        return file.path.parent, match["recording"], match["sensor"].lower()
    return file.path.parent, stem, preview.content == "signals" and file.suffix


def partition_files(
    files: list[SourceFile], requested: Collection[SourceFile], settings: ReadSettings
) -> tuple[dict[SourceFile, FilePreview], dict[SourceFile, str]]:
    """Return the previews of the files to read, and the skip reasons of the others.

    Files in `requested` are read even if their suffix is not registered.
    """
    previews = {}
    reasons = _find_record_parts(files)
    files_by_key: dict[Hashable, list[SourceFile]] = defaultdict(list)
    # Of several copies, the unpacked one with the shortest stem is read.
    for file in sorted(files, key=lambda file: (not file.is_plain, len(file.path.stem))):
        if file in reasons:
            continue
        needs_preview = file.suffix in TABLE_FORMATS or file.suffix == ".html" or file in requested
        preview = preview_file(file, settings) if needs_preview else None
        if reason := _get_format_skip_reason(file, preview, file in requested):
            reasons[file] = reason
        elif preview:
            similar_files = files_by_key[_get_export_key(file, preview)]
            if any(have_same_content(file, other, settings) for other in similar_files[:_MAX_COMPARED_FILE_COUNT]):
                reasons[file] = _SKIP_DUPLICATE
            else:
                previews[file] = preview
                similar_files.append(file)
    reasons |= _find_device_sidecars(previews)
    remaining = {file: preview for file, preview in previews.items() if file not in reasons}
    reasons |= _find_dissimilar_files(remaining, requested, settings)
    selected = {file: previews[file] for file in files if file not in reasons}
    return selected, {file: reasons[file] for file in files if file in reasons}
