"""CSV, TSV and other delimited text, including device exports."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, cycle, islice, pairwise
from pathlib import Path

import polars as pl

from tschorus._utils import limits
from tschorus.data.columns import find_decimal_marks, match_name, normalize_column_names
from tschorus.data.settings import ReadSettings
from tschorus.errors import InputError
from tschorus.io.devices import Device, detect_device, match_start, normalize_newlines
from tschorus.io.formats import dialect
from tschorus.io.formats.declarations import (
    MAX_METADATA_LINE_LENGTH,
    find_declared_names,
    find_missing_values,
    read_declarations,
)
from tschorus.io.formats.device_metadata import read_device_metadata
from tschorus.io.formats.dialect import Line, Row, find_modal_width
from tschorus.io.formats.headers import Header, classify_header, qualify_repeated_names
from tschorus.io.formats.history_exports import find_export_reader
from tschorus.io.formats.source_file import SourceFile
from tschorus.io.formats.table import SAMPLE_ROW_COUNT, Table, compute_batch_size
from tschorus.io.formats.text import has_numeric_rows, is_number, is_timestamp, open_text

_HEAD_CHARACTER_COUNT = 1 << 14  # searched for a device header
_SIGNATURE_CHARACTER_COUNT = 1 << 12
_EXPORT_COPY_COUNT = 6  # a database export is held as text, as bytes and as frames
_MAX_UNBATCHED_BYTES = 1 << 20
_MAX_HEADER_LINE_COUNT = 1000
_MAX_SECTION_COUNT = 16
_TAIL_BYTES = 1 << 16  # searched for an incomplete row
# A blank line, and then a line that starts with a word other than a missing-value marker.
_SECTION_BREAK = re.compile(r'\n[ \t,;]*+\r?\n[ \t"#*-]*+(?!null|none)[^\W\d]{4}', re.IGNORECASE)
_MIN_SECTION_ROW_COUNT = 8  # a shorter section is a footer


def _make_empty_error(source: str, has_header: bool) -> InputError:
    problem = "has a header but no rows" if has_header else "is empty"
    return InputError(f"{source} {problem}. To read the other files, skip it with `exclude`.")


@dataclass(frozen=True)
class _Text:
    """UTF-8 text, on disk or in memory."""

    content: Path | bytes
    source: str

    @property
    def size(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else self.content.stat().st_size

    def read(self, character_count: int = -1) -> str:
        with open_text(self.content, None, self.source) as text:
            return text.read(character_count)

    def read_tail(self, byte_count: int) -> bytes:
        if isinstance(self.content, bytes):
            return self.content[-byte_count:]
        with self.content.open("rb") as stream:
            stream.seek(max(0, self.size - byte_count))
            return stream.read()

    def iter_lines(self, skipped_line_count: int = 0) -> Iterator[Line]:
        with open_text(self.content, None, self.source) as text:
            yield from dialect.iter_nonempty_lines(islice(text, skipped_line_count, None), skipped_line_count + 1)

    def read_first_lines(self, skipped_line_count: int, line_count: int) -> list[Line]:
        lines = list(islice(self.iter_lines(skipped_line_count), line_count))
        if not lines:
            raise _make_empty_error(self.source, has_header=bool(skipped_line_count))
        return lines

    def transform(self, function: Callable[[str], str]) -> _Text:
        return replace(self, content=function(self.read()).encode())


def _remove_interruptions(pattern: str, kept_line_count: int, text: str) -> str:
    """Remove the matches of `pattern`, after the first `kept_line_count` lines. Line numbers are preserved."""
    *head, rest = text.split("\n", kept_line_count)
    return "\n".join([*head, re.sub(f"(?im){pattern}", "", rest)])


def _check_block_settings(pattern: str, text: _Text) -> None:
    """Raise `InputError` if a key that `pattern` captures has different values in the headers of `text`."""
    values: dict[str, str] = {}
    for key, value in re.findall(f"(?m){pattern}", text.read()):
        if values.setdefault(key, value) != value:
            raise InputError(f"{text.source}: its blocks differ in the setting {key}. Export each to a separate file.")


def make_width_error(source: str, row: Row, name_count: int) -> InputError:
    return InputError(
        f"{source}, line {row.line}: found {len(row.cells)} cells under {name_count} column name(s). "
        "Name every column, quote the cells that contain the separator, set `separator`, "
        "or give the line of the names with `header_row`. "
        "If commas are decimal marks, set `decimal=','` and use another separator."
    )


def _check_widths(rows: list[Row], header: Row | None, first_data_index: int, separator: str, source: str) -> None:
    """Raise InputError if a row is wider than the header, as with decimal commas in a comma-separated file."""
    if header is None:
        may_be_split_numbers = separator == "," and not any("." in cell for cell in rows[first_data_index].cells)
        header = rows[first_data_index - 1]
        may_be_names = not any(map(is_number, header.cells)) and re.search(r"\w", "".join(header.cells))
        if not (first_data_index and may_be_split_numbers and may_be_names):
            return
    for row in rows[first_data_index:]:
        if len(row.cells) > len(header.cells) and any(row.cells[len(header.cells) :]):
            raise make_width_error(source, row, len(header.cells))


def _check_lines(text: _Text, separator: str, first_line: int, width: int) -> None:
    """Raise an error that names the first malformed line, which Polars does not report."""
    for number, line in text.iter_lines(skipped_line_count=first_line - 1):
        if line.count('"') % 2:
            raise InputError(f"{text.source}, line {number}: a quotation mark is never closed. Close or remove it.")
        if line.count(separator) >= width:
            [row] = dialect.split_rows([(number, line)], separator, text.source)
            if any(row.cells[width:]):
                raise make_width_error(text.source, row, width)


@dataclass(frozen=True)
class _BodyReader:
    """Reads the data rows with Polars."""

    text: _Text
    names: list[str]
    separator: str
    first_line: int
    has_spaced_quotes: bool
    # If set, rows whose first cell is one of these or starts with "#" or ";" are emptied, as headers and comments.
    header_cells: list[str] | None

    def _scan(self, numeric_columns: Collection[str], truncate: bool = False) -> pl.LazyFrame:
        cells = pl.scan_csv(
            self.text.content,
            has_header=False,
            separator=self.separator,
            skip_lines=self.first_line - 1,
            schema=dict.fromkeys(self.names, pl.String) | dict.fromkeys(numeric_columns, pl.Float64),
            glob=False,
            credential_provider=None,
            truncate_ragged_lines=truncate,
            missing_columns="insert",
        )
        return cells.with_columns(pl.col(pl.String).str.strip_chars(' "')) if self.has_spaced_quotes else cells

    def _clear_text_rows(self, batch: pl.DataFrame) -> pl.DataFrame:
        first_cells = batch.to_series()
        if self.header_cells is None or first_cells.dtype != pl.String:
            return batch
        is_text = (first_cells.is_in(self.header_cells) | first_cells.str.contains("^[#;]")).fill_null(False)
        return batch.select(pl.when(~is_text).then(pl.all()).name.keep()) if is_text.any() else batch

    def iter_batches(self, numeric_columns: Collection[str]) -> Iterator[pl.DataFrame]:
        """Yield batches with `numeric_columns` as floats, and as strings from the first batch with an invalid cell."""
        size = compute_batch_size(len(self.names))
        row_count = 0
        with suppress(pl.exceptions.PolarsError, pl.exceptions.PanicException):  # a lone quotation mark panics
            cells = self._scan(numeric_columns)
            is_small = self.text.size < _MAX_UNBATCHED_BYTES
            for batch in [cells.collect(engine="in-memory")] if is_small else cells.collect_batches(chunk_size=size):
                # A repeated header fails to parse as numbers, and a comment leaves cells empty.
                yield self._clear_text_rows(batch) if batch.to_series(-1).has_nulls() else batch
                row_count += len(batch)
            return
        for truncate in (False, True):
            with suppress(pl.exceptions.PolarsError, pl.exceptions.PanicException):
                for batch in self._scan((), truncate).slice(row_count).collect_batches(chunk_size=size):
                    yield self._clear_text_rows(batch)
                    row_count += len(batch)
                return
            if not truncate:  # if no line is malformed, the surplus cells are empty
                _check_lines(self.text, self.separator, self.first_line, len(self.names))
        raise InputError(
            f"{self.text.source} cannot be read as a table. Check its quotation marks, or set `separator`."
        )


def _get_requested_names(settings: ReadSettings) -> list[str]:
    names = [settings.label, settings.group, settings.time, settings.sensor, *(settings.id or ())]
    return [name for name in names if name]


def _make_default_names(width: int, device: Device | None, settings: ReadSettings) -> list[str]:
    """Return names for a headerless table: those of `device`, unless `settings` refers to numbered columns."""
    requested = [*_get_requested_names(settings), *(settings.channels or ())]
    if device and device.columns and not any(re.search(r"(?i)column_\d+$", name) for name in requested):
        return list(islice(cycle(device.columns), width))
    return [f"column_{number}" for number in range(1, width + 1)]


@dataclass(frozen=True)
class _Preview:
    """The first rows of a text that has been normalized for Polars."""

    text: _Text
    separator: str
    lines: list[Line]
    rows: list[Row]


def _read_preview(text: _Text, skipped_line_count: int, line_count: int, settings: ReadSettings) -> _Preview:
    lines = text.read_first_lines(skipped_line_count, line_count)
    if dialect.has_terminators(lines, settings.separator):
        text = text.transform(dialect.remove_terminators)
        lines = text.read_first_lines(skipped_line_count, line_count)
    separator, rows = dialect.find_separator(lines, settings, text.source)
    if separator == " " and dialect.is_space_padded(lines):
        text = text.transform(dialect.remove_space_padding)
        lines = text.read_first_lines(skipped_line_count, line_count)
        rows = dialect.split_rows(lines, separator, text.source)
    return _Preview(text, separator, lines, rows)


def _read_device_header(text: _Text, head: str, device: Device, settings: ReadSettings) -> tuple[_Preview, Header]:
    """Return the rows below the preamble of `device`, of which only the first may be names."""
    preamble = match_start(device.preamble, head)
    skipped_line_count = preamble[0].count("\n") if preamble else 0
    if device.block_settings:
        _check_block_settings(device.block_settings, text)
    if device.interruptions:
        text = text.transform(partial(_remove_interruptions, device.interruptions, skipped_line_count + 1))
    [(_, first_line)] = text.read_first_lines(skipped_line_count, 1)
    separator = settings.separator or next((mark for mark in dialect.SEPARATORS if mark in first_line), ",")
    preview = _read_preview(text, skipped_line_count, SAMPLE_ROW_COUNT, replace(settings, separator=separator))
    has_names = not (device.columns or any(map(is_number, preview.rows[0].cells)))
    return preview, Header(1, preview.rows[0]) if has_names else Header(0)


def _infer_header(text: _Text, settings: ReadSettings) -> tuple[_Preview, Header]:
    """Return the first rows and their classes. The preview is extended unless its second half is clearly data."""
    missing_values = [value.lower() for value in settings.missing_values or ()]
    for header_line_count in (0, _MAX_HEADER_LINE_COUNT):
        line_count = SAMPLE_ROW_COUNT + 2 * max(header_line_count, min(settings.header_row or 0, 100_000))
        preview = _read_preview(text, 0, line_count, settings)
        rows = preview.rows
        header = classify_header(rows, _get_requested_names(settings), missing_values, settings.header_row)
        is_settled = 2 * header.first_data_index < len(rows) and len(rows[-1].cells) == len(rows[len(rows) // 2].cells)
        has_keys = ":" in rows[-1].cells[0][-1:] or not any(map(is_number, rows[-1].cells))
        if len(rows) < line_count or (is_settled and not has_keys):
            break
    if settings.header_row and header.names is None:
        raise InputError(
            f"{text.source}, line {settings.header_row}: there are no column names on this line. "
            "Set `header_row` to their line number, counted from 1."
        )
    return preview, header


def _resolve_names(header: Header, width: int, settings: ReadSettings) -> list[str]:
    """Return the names of `width` columns. Repeated ones are qualified, unless `settings.channels` numbers them."""
    if header.names is None:
        return []
    names = header.names.cells + [""] * (width - len(header.names.cells))
    qualified = qualify_repeated_names(names, header.metadata_rows)
    if qualified == names:
        return names
    numbered_names = set(normalize_column_names(names)) - set(normalize_column_names(qualified))
    return names if any(match_name(name, numbered_names) for name in settings.channels or ()) else qualified


def parse_text_table(
    content: Path | bytes, source: str, settings: ReadSettings, file: SourceFile | None = None
) -> Table:
    """Parse UTF-8 `content` into a table. `file` is used to locate a device's sidecar files."""
    text = _Text(content, source)
    head = text.read(_HEAD_CHARACTER_COUNT)
    if "\n" not in head and "\r" in head[:-1]:  # the classic Mac OS line ending, which Excel still offers
        text = text.transform(normalize_newlines)
    head = normalize_newlines(head)
    device = detect_device(head)
    if device and (device.preamble or device.columns or device.interruptions) and settings.header_row is None:
        preview, header = _read_device_header(text, head, device, settings)
    else:
        preview, header = _infer_header(text, settings)
    text, separator, rows = preview.text, preview.separator, preview.rows
    if header.first_data_index >= len(rows):
        raise _make_empty_error(source, has_header=True)
    _check_widths(rows, header.names, header.first_data_index, separator, source)
    data_rows = rows[header.first_data_index :][:SAMPLE_ROW_COUNT]
    header_cells = None
    if header.starts_with_clock:  # without a clock, a repeated header may be the only sign of another recording
        first_cells = (row.cells[0] for row in rows[: header.first_data_index])
        header_cells = [cell for cell in first_cells if cell and not (is_number(cell) or is_timestamp(cell))]
        data_rows = [
            row for row in data_rows if not row.cells[0].startswith(("#", ";")) and row.cells[0] not in header_cells
        ] or data_rows

    width = max(len(row.cells) for row in data_rows) if header.names or device else find_modal_width(data_rows)
    metadata_lines = [line[:MAX_METADATA_LINE_LENGTH] for _, line in preview.lines[: len(header.metadata_rows)]]
    header_names = signal_names = _resolve_names(header, width, settings)
    if metadata_lines and not header_names:
        filled_count = width - all(not row.cells[-1] for row in data_rows)  # rows may end in a separator
        header_names, signal_names = find_declared_names(metadata_lines, filled_count)
        header_names = header_names and header_names + [""] * (width - filled_count)
    names = normalize_column_names(header_names or _make_default_names(width, device, settings))
    metadata = read_declarations(header, metadata_lines, names, data_rows[0].cells, settings)
    if signal_names is not header_names:
        pairs = zip(names, header_names, strict=False)
        metadata = replace(metadata, ignored=tuple(name for name, cell in pairs if cell not in signal_names))
    padded_rows = [
        row.cells if len(row.cells) == len(names) else (row.cells + [""] * len(names))[: len(names)]
        for row in data_rows
    ]
    sample_columns = zip(names, zip(*padded_rows, strict=True), strict=True)
    sample = pl.DataFrame([pl.Series(name, cells, pl.String) for name, cells in sample_columns])
    body = _BodyReader(
        text,
        names,
        separator,
        first_line=data_rows[0].line,
        has_spaced_quotes=separator != " " and f'{separator} "' in head,
        header_cells=header_cells,
    )
    mean_row_bytes = sum(len("".join(row.cells)) + len(row.cells) for row in data_rows[-20:]) / len(data_rows[-20:])
    table = Table(
        source,
        header_names,
        sample,
        body.iter_batches,
        estimated_row_count=round(text.size / mean_row_bytes),
        first_line=body.first_line,
        decimal=settings.decimal,
        decimal_marks=find_decimal_marks(list(chain.from_iterable(padded_rows))),
        separator=separator,
        missing_values=(*(settings.missing_values or ()), *find_missing_values(metadata_lines)),
        metadata=metadata,
    )
    return replace(table, metadata=read_device_metadata(device, head, table, file)) if device else table


def _split_sections(content: Path | bytes, source: str, first_line: int) -> list[str]:
    """Split the text where a blank line and a title follow data rows. Line numbers are preserved by padding."""
    text = _Text(content, source).read()
    offset = len(text) - len(text.split("\n", first_line - 1)[-1])
    starts = [0]
    while len(starts) < _MAX_SECTION_COUNT and (match := _SECTION_BREAK.search(text, offset)):
        if has_numeric_rows(text[max(offset, match.start() - _HEAD_CHARACTER_COUNT) : match.start()]):
            starts.append(match.start() + 1)
        offset = match.end()
    return ["\n" * text.count("\n", 0, start) + text[start:end] for start, end in pairwise([*starts, len(text)])]


def _read_sections(table: Table, content: Path | bytes, settings: ReadSettings, file: SourceFile) -> list[Table]:
    """Return the tables of a file that may have several, or a footer. Tables with different columns are joined."""
    assert table.first_line
    first_section, *later_sections = _split_sections(content, table.source, table.first_line)
    if not later_sections:
        return [table]
    tables = [parse_text_table(first_section.encode(), table.source, settings, file)]
    notes = []
    for section in later_sections:
        lines = section.strip().splitlines()
        if len(lines) >= _MIN_SECTION_ROW_COUNT and has_numeric_rows("\n".join(lines[-_MIN_SECTION_ROW_COUNT:])):
            tables.append(parse_text_table(section.encode(), table.source, replace(settings, header_row=None), file))
        else:
            notes.append(f"Skipped the text below the table that starts with {lines[0].strip(',; ')[:30]!r}.")
    if table.header and not all(section.header for section in tables):  # a comment within one table
        return [table]
    are_sensors = len({tuple(table.names) for table in tables}) > 1
    for number, table in enumerate(tables, start=1):
        metadata = replace(
            table.metadata,
            sensor="" if are_sensors else None,
            sheet=str(number) if len(tables) > 1 and not are_sensors else None,
            notes=(*table.metadata.notes, *notes),
        )
        tables[number - 1] = replace(table, metadata=metadata)
    return tables


def read_delimited(file: SourceFile, settings: ReadSettings) -> list[Table]:
    content = file.load_content()
    if isinstance(content, Path) and file.size < _MAX_UNBATCHED_BYTES:
        content = content.read_bytes()  # it would otherwise be opened several times
    if settings.encoding:
        with open_text(content, settings.encoding, file) as text:
            content = text.read().encode()
    source = _Text(content, str(file))
    head = normalize_newlines(source.read(_SIGNATURE_CHARACTER_COUNT))
    if read_export := find_export_reader(head):
        limits.check_memory(_EXPORT_COPY_COUNT * source.size, file)
        return [read_export(normalize_newlines(source.read()), str(file), settings)]
    if re.search(rf"(?m)^{dialect.MONITOR_PREFIX}", head):
        source = source.transform(dialect.split_monitor_times)
    if not (byte_count := dialect.find_incomplete_end(source.read_tail(_TAIL_BYTES))):
        return _parse_tables(source.content, file, settings)
    limits.check_memory(2 * source.size, file)
    note = f"Skipped the last {byte_count:,} byte(s) of {file}, which are not a complete row."
    return [
        replace(table, metadata=replace(table.metadata, notes=(*table.metadata.notes, note)))
        for table in _parse_tables(source.read_tail(source.size)[:-byte_count], file, settings)
    ]


def _parse_tables(content: Path | bytes, file: SourceFile, settings: ReadSettings) -> list[Table]:
    table = parse_text_table(content, str(file), settings, file)
    # Only a file with metadata lines is searched for sections, so that plain CSV is read once.
    starts_with_values = table.is_numeric_column(table.names[0]) or is_timestamp(table.sample[0, 0])
    if table.metadata.notes and not table.metadata.device and starts_with_values:
        return _read_sections(table, content, settings, file)
    return [table]
