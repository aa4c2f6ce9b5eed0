"""Excel and OpenDocument workbooks. Each sheet is converted to delimited text and parsed as such.

Sheet extents are checked first, because fastexcel allocates the whole grid and aborts the process if that fails.
"""

import io
import re
import struct
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import PurePosixPath
from typing import Any
from xml.etree import ElementTree

import polars as pl

from tschorus._utils import limits
from tschorus.data.columns import format_list
from tschorus.data.settings import ReadSettings
from tschorus.errors import InputError
from tschorus.io.formats.delimited import parse_text_table
from tschorus.io.formats.source_file import SourceFile, translate_read_errors
from tschorus.io.formats.table import Table, assign_sheet_sensors, select_sheets
from tschorus.io.formats.text import has_numeric_rows
from tschorus.io.role_names import is_sidecar_name

_BYTES_PER_CELL = 100  # the library's grid, its text and number columns, and the CSV text
_TEXT_COPY_COUNT = 4

# Tags are matched with regular expressions, because an XML parser would take several times as long as the import.
_XLSX_ROW_OR_CELL = re.compile(
    rb"""<(?:\w+:)?(c|row)(?=[\s/>])(?:[^<>]*?\sr\s*=\s*["']([A-Za-z]*)(\d+))?[^<>]*(?:(?<=/)>|>(?=\s*</)|(>))"""
)
_XLSX_SHARED_STRING = re.compile(rb"<(?:\w+:)?si[\s/>]")
_XLSX_STRING_REFERENCE = re.compile(rb"""t=["']s["'][^<>]*>\s*<(?:\w+:)?v>(\d+)""")
_ODS_TAG = re.compile(rb"<\w+:(table|table-row|table-cell|covered-table-cell)(?=[\s/>])([^<>]*)>")
_ODS_REPEAT_COUNT = re.compile(rb"""number-(?:rows|columns)-repeated\s*=\s*["'](\d+)""")
_ODS_SPACE_COUNT = re.compile(rb"""<text:s\s+text:c\s*=\s*["'](\d+)""")
_ODS_VALUE = re.compile(rb"office:[\w-]*value|table:formula")
_XLS_DIMENSIONS_RECORD = re.compile(rb"\x00\x02\x0e\x00(.{12})\x00\x00", re.DOTALL)

_PREVIEW_BYTES = 1 << 16
_EPOCH_DATE = r"^(1899-12-3[01]|1904-01-01) "
_EVENT_SHEET = "Metadata Time"
_PAUSE_EVENT = re.compile(rb"(?m)^PAUSE\t(\d+(?:\.\d+)?(?:[eE][-+]?\d+)?)")


@dataclass
class _Extent:
    """The grid from A1 to the last row and column that hold a value."""

    row_count: int = 0
    column_count: int = 0
    filled_count: int = 0
    text_bytes: int = 0  # of shared or repeated text, once for each cell that shows it
    filled_columns: dict[int, int] = field(default_factory=dict)  # the repeat count by column number

    @property
    def memory_bytes(self) -> int:
        return _BYTES_PER_CELL * self.row_count * self.column_count + _TEXT_COPY_COUNT * self.text_bytes


@cache
def _parse_column_number(letters: bytes) -> int:
    return sum((int(letter, 36) - 9) * 26**power for power, letter in enumerate(reversed(letters.decode())))


def _measure_xlsx_sheet(xml: bytes, string_lengths: list[int]) -> _Extent:
    """A row or cell with no `r` attribute follows the previous one. Cells that only have a format do not count."""
    row = column = row_count = filled_count = 0
    filled_columns = {}
    for match in _XLSX_ROW_OR_CELL.finditer(xml):
        tag, letters, digits, has_content = match.groups()
        if tag == b"row":
            row = int(digits) if digits else row + 1
            column = 0
            continue
        column = _parse_column_number(letters[:8]) if letters else column + 1
        if has_content:
            filled_count += 1
            row_count = max(row_count, int(digits) if digits else row)
            filled_columns[column] = 1
    text_bytes = sum(string_lengths[int(match[1])] for match in _XLSX_STRING_REFERENCE.finditer(xml))
    return _Extent(row_count, max(filled_columns, default=0), filled_count, text_bytes, filled_columns)


def _find_unread_sheet_files(archive: zipfile.ZipFile, settings: ReadSettings, source: object) -> set[str]:
    """Return the file names of the worksheets that `settings.sheet` excludes."""
    if not settings.sheet or "xl/workbook.xml" not in archive.namelist():
        return set()
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    file_names = {element.attrib["Id"]: PurePosixPath(element.attrib["Target"]).name for element in relationships}
    sheet_files = {
        sheet.attrib["name"]: file_names[value]
        for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
        for attribute, value in sheet.items()
        if attribute.endswith("}id")
    }
    [selected_name] = select_sheets(list(sheet_files), settings, source)
    return set(sheet_files.values()) - {sheet_files[selected_name]}


def _measure_xlsx(archive: zipfile.ZipFile, settings: ReadSettings, source: object) -> Iterator[_Extent]:
    string_lengths = [
        len(item)
        for name in archive.namelist()
        if name.lower().endswith("sharedstrings.xml")
        for item in _XLSX_SHARED_STRING.split(archive.read(name))[1:]
    ]
    unread_files = _find_unread_sheet_files(archive, settings, source)
    for name in archive.namelist():
        if PurePosixPath(name).name not in unread_files and b"sheetData" in (xml := archive.read(name)):
            yield _measure_xlsx_sheet(xml, string_lengths)


def _measure_ods(xml: bytes) -> Iterator[_Extent]:
    """Rows and cells have repeat counts. Empty ones after the last value, which pad most sheets, do not count."""
    extent = _Extent(text_bytes=sum(int(match[1]) for match in _ODS_SPACE_COUNT.finditer(xml)))
    row = column = row_repeat_count = cell_copy_count = cell_offset = 0
    for match in _ODS_TAG.finditer(xml):
        if cell_copy_count > 1:
            extent.text_bytes += cell_copy_count * (match.start() - cell_offset)
        cell_copy_count = 0
        tag, attributes = match.groups()
        repeat_count = int(repeat[1]) if (repeat := _ODS_REPEAT_COUNT.search(attributes)) else 1
        if tag == b"table":
            yield extent
            extent, row = _Extent(), 0
        elif tag == b"table-row":
            row, column, row_repeat_count = row + repeat_count, 0, repeat_count
        else:
            column += repeat_count
            if _ODS_VALUE.search(attributes):
                cell_copy_count, cell_offset = repeat_count * row_repeat_count, match.end()
                extent.filled_count += cell_copy_count
                extent.row_count = row
                extent.filled_columns[column] = max(repeat_count, extent.filled_columns.get(column, 0))
                extent.column_count = max(extent.column_count, column)
    if cell_copy_count > 1:
        extent.text_bytes += cell_copy_count * (xml.find(b"table-cell>", cell_offset) - cell_offset)
    yield extent


def _measure_xls(content: bytes) -> Iterator[_Extent]:
    for match in _XLS_DIMENSIONS_RECORD.finditer(content):
        first_row, row_count, first_column, column_count = struct.unpack("<IIHH", match[1])
        if first_row < row_count <= 2**16 and first_column < column_count:
            yield _Extent(row_count, column_count)


def _measure_sheets(content: bytes, settings: ReadSettings, source: object) -> tuple[list[_Extent], bool]:
    """Return the extents, and whether the library holds all sheets in memory at once."""
    if not content.startswith(b"PK"):
        return list(_measure_xls(content)), True
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        limits.UNPACKED_BYTES.check(max(member.file_size for member in archive.infolist()), source)
        if "content.xml" in archive.namelist():
            return list(_measure_ods(archive.read("content.xml"))), True
        return list(_measure_xlsx(archive, settings, source)), False


def _check_workbook_size(content: bytes, settings: ReadSettings, source: object) -> None:
    """Raise InputError if a sheet of an .xlsx, .ods or .xls file is over a limit."""
    extents, are_held_together = _measure_sheets(content, settings, source)
    if not extents:
        return
    largest = max(extents, key=lambda extent: extent.memory_bytes)
    subject = f"{source}, a sheet of {largest.row_count:,} rows and {largest.column_count:,} columns"
    cell_count = largest.row_count * largest.column_count
    limits.EMPTY_CELLS.check(cell_count - largest.filled_count, subject)
    limits.INPUT_VALUES.check(cell_count, subject)
    for extent in extents:
        if extent.filled_columns:
            limits.EMPTY_COLUMNS.check(extent.column_count - sum(extent.filled_columns.values()), source)
    byte_count = sum(extent.memory_bytes for extent in extents) if are_held_together else largest.memory_bytes
    limits.check_memory(byte_count, subject, f"{limits.EMPTY_CELLS.advice} If there are none, save it as CSV.")


def _restore_precision(text: pl.Series, numbers: pl.Series) -> pl.Series:
    """fastexcel rounds text to nine decimals, so reformat the cells that differ from their numeric value."""
    is_rounded = (text.cast(pl.Float64, strict=False) != numbers).fill_null(False)
    return numbers.cast(pl.String).zip_with(is_rounded, text)


def _shorten_dates(text: pl.Series) -> pl.Series:
    """Keep only the time of a cell without a date, which fastexcel shows on the day of the spreadsheet's epoch."""
    return text.str.replace(_EPOCH_DATE, "")


def _convert_sheet_to_tsv(workbook: Any, name: str) -> bytes:
    def load_cells(dtype: str) -> pl.DataFrame:
        return workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes=dtype).to_polars()

    text = load_cells("string")
    if text.is_empty():
        return b""
    columns = [_shorten_dates(_restore_precision(*pair)) for pair in zip(text, load_cells("float"), strict=True)]
    return pl.DataFrame(columns).write_csv(include_header=False, separator="\t").encode()


def _read_sheet_texts(file: SourceFile, settings: ReadSettings) -> dict[str, bytes]:
    """Return the selected sheets as TSV, by name."""
    import fastexcel

    with translate_read_errors(file, "Excel"):
        content = file.read_bytes()
        _check_workbook_size(content, settings, file)
        workbook = fastexcel.read_excel(content)
        return {
            name: _convert_sheet_to_tsv(workbook, name) for name in select_sheets(workbook.sheet_names, settings, file)
        }


def read_excel_headers(file: SourceFile) -> list[str]:
    """Return the first line of each sheet."""
    texts = _read_sheet_texts(file, ReadSettings()).values()
    return [text.partition(b"\n")[0].decode(errors="ignore") for text in texts]


def _find_pauses(texts: dict[str, bytes]) -> tuple[float, ...]:
    """Return the times at which phyphox's sheet of events records a pause."""
    return tuple(map(float, _PAUSE_EVENT.findall(texts.get(_EVENT_SHEET, b""))))


def read_excel(file: SourceFile, settings: ReadSettings) -> list[Table]:
    texts = {name: text for name, text in _read_sheet_texts(file, settings).items() if text}
    pauses = _find_pauses(texts)
    if settings.sheet and any(b"Time (s)" in text[:100] for text in texts.values()):
        with suppress(InputError):  # there is no such sheet
            pauses = _find_pauses(_read_sheet_texts(file, ReadSettings(sheet=_EVENT_SHEET)))
    if not texts:
        raise InputError(f"{file} is empty.")
    signal_sheets = [
        name
        for name, text in texts.items()
        if not is_sidecar_name(name) and has_numeric_rows(text[:_PREVIEW_BYTES].decode(errors="ignore"))
    ]
    signal_sheets = signal_sheets or list(texts)[:1]
    skipped_sheets = [name for name in texts if name not in signal_sheets]
    notes = (
        (f"Skipped sheet(s) with no signal: {format_list(skipped_sheets)}. Select one with `sheet`.",)
        if skipped_sheets
        else ()
    )
    tables = []
    for name in signal_sheets:
        table = parse_text_table(texts[name], f"{file}, sheet {name!r}", replace(settings, separator="\t"))
        metadata = replace(table.metadata, sheet=name, notes=(*table.metadata.notes, *notes), pauses=pauses)
        tables.append(replace(table, separator=None, metadata=metadata))
    return assign_sheet_sensors(tables, settings)
