"""Batch inference: writes one Parquet part per recording of a directory. An interrupted run can be resumed.

The sensor files of one recording form a file group, and share a part.
"""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl

from tschorus._utils.atomic_write import remove_temporary_files
from tschorus.data.dataset import Dataset
from tschorus.data.settings import Layout
from tschorus.deployment.cluster import map_files
from tschorus.deployment.timeline import (
    build_feature_table,
    build_timeline_with_notes,
    check_timeline_options,
    has_window_setting,
)
from tschorus.errors import OUT_OF_MEMORY_MESSAGE, InputError, is_out_of_memory
from tschorus.io.discovery.file_groups import FileGroup
from tschorus.io.output import write_parquet
from tschorus.io.pipeline import ReadRequest, plan_file_groups, run_pipeline
from tschorus.io.read import build_request, build_request_like, read_like
from tschorus.models.fitted import FittedModel
from tschorus.models.serialization import compute_fingerprint
from tschorus.progress import track_progress

logger = logging.getLogger(__name__)

_RUN_KEY = "tschorus.run"
_INPUT_KEY = "tschorus.input"
_NOTES_KEY = "tschorus.notes"
_METADATA_KEYS = _RUN_KEY, _INPUT_KEY, _NOTES_KEY
_LOCK_FILE = ".tschorus.lock"
# Polars panics on some damaged files, and PanicException is not an Exception.
_FILE_ERRORS = (InputError, OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException)


@dataclass(frozen=True)
class BatchJob:
    """How to read one file group, and how to compute its table and notes."""

    read: Callable[[FileGroup], Dataset]
    build_table: Callable[[Dataset], tuple[pl.DataFrame, list[str]]]
    # Existing parts with different `settings` are an error. Parts with a different `state` are rewritten.
    settings: str
    state: str = ""


def _compute_digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()


def _read_metadata(part: Path) -> dict[str, str] | None:
    """Return the Parquet metadata of `part`, or None if the file is corrupt."""
    try:
        return pl.read_parquet_metadata(part)
    except _FILE_ERRORS:
        return None


@dataclass(frozen=True)
class _PartWriter:
    job: BatchJob
    input_directory: Path
    file_groups: dict[str, FileGroup]
    output_directory: Path

    @cached_property
    def run_digest(self) -> str:
        return _compute_digest(self.job.settings, self.input_directory.resolve())

    def get_part_path(self, name: str) -> Path:
        return self.output_directory / f"{name}.parquet"

    def compute_input_digest(self, name: str) -> str:
        """Return a digest of the job state and the files' sizes and mtimes, or "" if a file is missing."""
        paths = [file.disk_path for file, _ in self.file_groups[name].files]
        if not all(path.exists() for path in paths):
            return ""
        return _compute_digest(self.job.state, *((path.stat().st_size, path.stat().st_mtime_ns) for path in paths))

    def __call__(self, name: str) -> str | None:
        """Write the part for the file group `name`. Return an error message if that fails."""
        # The digest is computed before reading, in case the file changes meanwhile.
        metadata = {_RUN_KEY: self.run_digest, _INPUT_KEY: self.compute_input_digest(name)}
        part = self.get_part_path(name)
        try:
            data = self.job.read(self.file_groups[name])
            table, notes = self.job.build_table(data)
            part.parent.mkdir(parents=True, exist_ok=True)
            write_parquet(table, part, metadata={**metadata, _NOTES_KEY: "\n".join([*data.notes, *notes])})
        except _FILE_ERRORS as error:
            return str(error)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return OUT_OF_MEMORY_MESSAGE
        return None


def _find_pending_names(writer: _PartWriter, names: list[str]) -> list[str]:
    """Return the names whose part is missing, outdated or corrupt. Raise InputError for a part of another run."""
    expected_parts = {writer.get_part_path(name) for name in names}
    existing_parts = {
        *writer.output_directory.rglob("[!.]*.parquet"),
        *(part for part in expected_parts if part.exists()),
    }
    input_digests = {}
    for part in sorted(existing_parts):
        metadata = _read_metadata(part)
        if metadata is None and part in expected_parts:
            continue
        if metadata is None or metadata.get(_RUN_KEY) != writer.run_digest:
            raise InputError(
                f"{part} is not from this model, these options and this input directory. Choose another --output."
            )
        input_digests[part] = metadata.get(_INPUT_KEY)
    return [
        name for name in names if input_digests.get(writer.get_part_path(name)) != writer.compute_input_digest(name)
    ]


@contextmanager
def _lock_directory(output_directory: Path) -> Iterator[None]:
    """Lock the directory against concurrent runs. The operating system releases the lock if this run is killed."""
    from filelock import FileLock, Timeout

    lock = FileLock(output_directory / _LOCK_FILE, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another run is writing to {output_directory}. Wait for it, or choose another --output."
        ) from None
    try:
        yield
    finally:
        lock.release()


def check_parts_directory(sources: list[Path], output_directory: Path) -> None:
    if len(sources) == 1 and sources[0].is_file() and sources[0].suffix.lower() != ".zip":
        raise InputError(
            f"{output_directory} names a directory of parts, which needs a directory of recordings, "
            f"but {sources[0]} is a file."
        )
    if output_directory.is_file():
        raise InputError(f"Cannot write parts into {output_directory}: it is a file, not a directory.")
    for source in sources:
        if output_directory.resolve().is_relative_to(source.resolve()):
            raise InputError(
                f"{output_directory} is inside {source}, where its parts would be read as recordings. "
                "Choose another --output."
            )


def _write_pending(writer: _PartWriter, names: list[str], scheduler: str | None) -> dict[str, str]:
    """Write the missing and outdated parts, and return the error message of each file that failed."""
    pending = _find_pending_names(writer, names)
    completed_count = len(names) - len(pending)
    if completed_count:
        logger.info("Resuming: %d of %d files have their parts already.", completed_count, len(names))
    for name in pending:  # so that a file which fails now does not keep an outdated part
        writer.get_part_path(name).unlink(missing_ok=True)
    failures = {}
    with track_progress("Files", len(names), completed_count) as advance:
        for name, failure in map_files(writer, pending, scheduler):
            if failure or not writer.get_part_path(name).exists():
                failures[name] = failure or "Its part was not found. Do the workers share this file system?"
            advance(1)
    return failures


def _get_common_type(types: set[pl.DataType]) -> pl.DataType:
    """Return the type that holds all values of `types`: a number or list type if they all are, and otherwise text."""
    types = types - {pl.Null()} or types
    if len(types) == 1 or all(dtype.is_numeric() for dtype in types) or all(dtype.is_nested() for dtype in types):
        return pl.concat([pl.DataFrame(schema={"value": dtype}) for dtype in types], how="vertical_relaxed").dtypes[0]
    return pl.String()


def _convert_column(table: pl.DataFrame, name: str, dtype: pl.DataType) -> pl.Expr:
    source_type = table.schema.get(name)
    if source_type is None:
        return pl.repeat(None, len(table), dtype=dtype).alias(name)
    if isinstance(source_type, pl.Datetime) and dtype == pl.String:
        return pl.col(name).dt.to_string("iso:strict")
    return pl.col(name).cast(dtype)


def _unify_schemas(output_directory: Path) -> None:
    """Rewrite each part in `output_directory`, from this run or an earlier one, whose schema is not the common one."""
    parts_by_schema = defaultdict(list)
    for part in sorted(output_directory.rglob("[!.]*.parquet")):
        with part.open("rb") as file:  # Polars would treat a path with brackets as a glob
            parts_by_schema[tuple(pl.read_parquet_schema(file).items())].append(part)
    column_types = defaultdict(set)
    for schema in sorted(parts_by_schema, key=len, reverse=True):  # the schema with the most columns sets their order
        for name, dtype in schema:
            column_types[name].add(dtype)
    common_schema = tuple((name, _get_common_type(types)) for name, types in column_types.items())
    parts_by_schema.pop(common_schema, None)
    for part in chain.from_iterable(parts_by_schema.values()):
        table = pl.read_parquet(part, glob=False)
        metadata = {key: value for key, value in pl.read_parquet_metadata(part).items() if key in _METADATA_KEYS}
        write_parquet(table.select(_convert_column(table, *column) for column in common_schema), part, metadata)


def write_parts(
    job: BatchJob,
    input_directory: Path,
    file_groups: list[FileGroup],
    output_directory: Path,
    scheduler: str | None = None,
) -> None:
    """Write `NAME.parquet` for each file group. If some fail, the rest are written before the error is raised."""
    writer = _PartWriter(
        job, input_directory, {file_group.name: file_group for file_group in file_groups}, output_directory.resolve()
    )
    names = list(writer.file_groups)
    writer.output_directory.mkdir(parents=True, exist_ok=True)
    with _lock_directory(writer.output_directory):
        failures = _write_pending(writer, names, scheduler)
        _unify_schemas(writer.output_directory)
        remove_temporary_files(writer.output_directory, ".parquet")
    logger.info("%s has the parts of %d of %d files.", output_directory, len(names) - len(failures), len(names))
    if failures:
        lines = [f"{name}: {failures[name]}" for name in names if name in failures]
        raise InputError("\n".join([f"{len(failures)} file(s) failed.", *lines]))


def _find_file_groups(request: ReadRequest, output_directory: Path) -> tuple[Path, list[FileGroup]]:
    """Return the common root directory of the sources, and the file group of each recording."""
    sources = [Path(source).expanduser().absolute() for source in request.source]  # workers have another cwd
    check_parts_directory(sources, output_directory)
    discovery, file_groups = plan_file_groups(replace(request, source=sources))
    for note in discovery.notes:
        logger.info(note)
    return discovery.root, file_groups


def predict_directory(
    model: FittedModel,
    sources: list[Path],
    output_directory: Path,
    timeline_options: dict[str, Any],
    read_options: dict[str, Any],
    scheduler: str | None,
    skipped_names: Collection[str] = (),
) -> None:
    """Write the `timeline` of each recording as a part, except for the recordings in `skipped_names`."""
    check_timeline_options(model, has_window_setting(model), **timeline_options)  # before any file is read
    settings = repr((compute_fingerprint(model), timeline_options, read_options))
    job = BatchJob(
        partial(model.read, **read_options), partial(build_timeline_with_notes, model, **timeline_options), settings
    )
    request = build_request_like(sources, model.layout_, False, read_options)
    input_directory, file_groups = _find_file_groups(request, output_directory)
    file_groups = [file_group for file_group in file_groups if file_group.name not in skipped_names]
    write_parts(job, input_directory, file_groups, output_directory, scheduler)


def _read_with_layout(layout: Layout, labelled: bool, read_options: dict[str, Any], file_group: FileGroup) -> Dataset:
    data = read_like(file_group, layout, labelled=True, **read_options)
    if labelled:
        data.require_labels()
    return data


def _build_features_with_notes(embedder: Any, data: Dataset) -> tuple[pl.DataFrame, list[str]]:
    return build_feature_table(embedder, data), []


def embed_directory(
    embedder: Any, sources: list[Path], output_directory: Path, read_options: dict[str, Any], scheduler: str | None
) -> None:
    """Write each recording's features as a part. The first readable file sets the channels and rate for all."""
    labels = read_options.get("labels")
    input_directory, file_groups = _find_file_groups(build_request(sources, read_options), output_directory)
    errors = []
    for file_group in file_groups:
        try:
            first_data = run_pipeline(build_request(file_group, read_options)).get_dataset()
            break
        except (InputError, OSError) as error:
            errors.append(error)
    else:
        raise InputError(f"No file in {input_directory} could be read. {errors[0]}")
    logger.info("\n".join([f"From {file_group.name}:", *first_data.notes]))
    settings = repr((type(embedder).__name__, {**embedder.get_params(), "device": None}, read_options))
    state = repr((compute_fingerprint(embedder.fit(first_data)), labels and labels.stat().st_mtime_ns))
    read_options = {**read_options, "labels": labels and labels.resolve()}  # workers have another cwd
    read_next = partial(_read_with_layout, first_data.layout, first_data.y is not None, read_options)
    del first_data
    job = BatchJob(read_next, partial(_build_features_with_notes, embedder), settings, state)
    write_parts(job, input_directory, file_groups, output_directory, scheduler)
