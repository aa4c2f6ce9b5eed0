"""The file formats, by suffix. A new format is a module with a reader, and an entry in `FORMATS`."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tschorus._utils.typing import FilePath, Frame
from tschorus.data.dataset import Dataset
from tschorus.data.settings import ReadSettings
from tschorus.errors import InputError, create_missing_extra_error
from tschorus.io.formats.arff import read_arff
from tschorus.io.formats.delimited import read_delimited
from tschorus.io.formats.edf import has_only_annotations, read_edf, read_edf_labels
from tschorus.io.formats.excel import read_excel, read_excel_headers
from tschorus.io.formats.frames import build_frame_table, is_frame
from tschorus.io.formats.hdf5 import is_keras_model, read_hdf5
from tschorus.io.formats.json_records import (
    is_edge_impulse_sample,
    is_json_table,
    read_json,
    read_json_lines,
    read_json_names,
)
from tschorus.io.formats.lvm import apply_segment_headers
from tschorus.io.formats.matlab import read_matlab
from tschorus.io.formats.npy import read_numpy
from tschorus.io.formats.parquet import read_parquet, read_parquet_names
from tschorus.io.formats.source_file import SourceFile, resolve_existing_path
from tschorus.io.formats.table import Table
from tschorus.io.formats.tdms import read_tdms
from tschorus.io.formats.ts import read_ts
from tschorus.io.formats.wav import read_wav
from tschorus.io.formats.wfdb_record import (
    ANNOTATION_SUFFIXES,
    find_wfdb_header,
    list_wfdb_parts,
    read_wfdb,
    read_wfdb_labels,
)

# What a file contains, for discovery. "signals" are read whatever their names. "mixed" files are as often documents as
# data, so they must resemble the other tables in their directory. "metadata" is never a recording.
type Content = Literal["tables", "signals", "mixed", "metadata"]

_SNIFFED_BYTES = 1 << 12
_CONTROL_CHARACTER = re.compile("[\x00-\x07\x0e-\x19\x1c-\x1f]")
_MAX_CONTROL_FRACTION = 0.02  # random bytes have 10%
_SUFFIX_BY_SIGNATURE = {
    b"\x89HDF": ".h5",
    b"PAR1": ".parquet",
    b"RIFF": ".wav",
    b"MATLAB 5.0": ".mat",
    b"MATLAB 7.3": ".mat",
    b"TDSm": ".tdms",
    b"\x93NUMPY": ".npy",
    b"\xffBIOSEMI": ".bdf",
    b"0       ": ".edf",
    b"\x1f\x8b": ".csv.gz",
    b"PK\3\4": ".zip or .xlsx",
    b"\xd0\xcf\x11\xe0": ".xls",
}


def is_binary_file(file: SourceFile) -> bool:
    """Return whether the start of `file` is not text in any encoding."""
    head = file.read_head(_SNIFFED_BYTES)
    if not head.strip(b"\0"):
        return bool(head)
    # Most characters of a table are printable ASCII, and almost none are control characters.
    texts = (head.decode(encoding, errors="replace") for encoding in ("latin-1", "utf-16-le", "utf-16-be", "utf-32"))
    return not any(
        len(_CONTROL_CHARACTER.findall(text)) <= max(2, _MAX_CONTROL_FRACTION * len(text))
        and 4 * len(text.encode("ascii", errors="ignore")) >= len(text)
        for text in (text.rstrip("\0") for text in texts)
    )


def _read_text_file(file: SourceFile, settings: ReadSettings) -> list[Table]:
    """Read delimited text. A binary file with the suffix of a text format is read only if it is a WFDB signal file."""
    if file.suffix == ".dat" and (header := find_wfdb_header(file)):
        return read_tables(header, settings)
    if is_binary_file(file):
        head = file.read_head(_SNIFFED_BYTES)
        suffix = next(
            (suffix for signature, suffix in _SUFFIX_BY_SIGNATURE.items() if head.startswith(signature)), None
        )
        advice = f"Change its suffix to {suffix}." if suffix else "Export it as CSV from the program that wrote it."
        if file.suffix == ".dat" and not suffix:
            advice = f"If it is a WFDB record, put {file.path.stem}.hea beside it. Otherwise, export it as CSV."
        raise InputError(f"{file} is a binary file, not a text table. {advice}")
    tables = read_delimited(file, settings)
    return apply_segment_headers(tables[0], file, settings) if tables[0].metadata.device == "LabVIEW" else tables


def _classify_json(file: SourceFile) -> Content:
    return "signals" if is_edge_impulse_sample(file) else "mixed" if is_json_table(file) else "metadata"


@dataclass(frozen=True)
class TableFormat:
    """A format whose files are parsed into tables, from which recordings are assembled."""

    suffixes: tuple[str, ...]
    read: Callable[[SourceFile, ReadSettings], list[Table]]
    extra: str | None = None  # installs the library that `read` imports
    content: Content | Callable[[SourceFile], Content] = "tables"  # a function may read only the start of a file
    read_names: Callable[[SourceFile], list[str]] | None = None  # the column names, if cheap enough for every preview
    read_headers: Callable[[SourceFile], list[str]] | None = None  # the first line of each sheet
    list_parts: Callable[[SourceFile], list[SourceFile]] | None = None  # other files that `read` reads

    @property
    def is_text(self) -> bool:
        return self.read is _read_text_file

    @contextmanager
    def require_extra(self, file: SourceFile) -> Iterator[None]:
        """Convert a failed import of the format's library into an InputError that names `extra`."""
        try:
            yield
        except ImportError as error:
            if self.extra is None:
                raise
            raise create_missing_extra_error(f"Reading {file}", self.extra) from error


@dataclass(frozen=True)
class CaseFormat:
    """A format whose files hold complete cases. Such a file is read only when it is the whole source."""

    suffixes: tuple[str, ...]
    read: Callable[[Path, ReadSettings, str | None, bool], Dataset]  # takes path, settings, split and lenient


_CSV = TableFormat((".csv", ".tsv"), _read_text_file)
FORMATS = (
    _CSV,
    TableFormat((".txt", ".dat"), _read_text_file, content="mixed"),
    TableFormat((".lvm",), _read_text_file, content="signals"),
    TableFormat((".parquet", ".pq"), read_parquet, read_names=read_parquet_names),
    TableFormat((".xlsx", ".xlsm", ".xls", ".ods"), read_excel, "formats", "mixed", read_headers=read_excel_headers),
    TableFormat((".wav",), read_wav, content="signals"),
    TableFormat((".mat",), read_matlab, "formats"),  # only version 7.3 needs the extra
    TableFormat((".h5", ".hdf5"), read_hdf5, "formats", lambda file: "metadata" if is_keras_model(file) else "tables"),
    TableFormat(
        (".edf", ".bdf"), read_edf, "formats", lambda file: "metadata" if has_only_annotations(file) else "signals"
    ),
    TableFormat((".hea",), read_wfdb, "formats", "signals", list_parts=list_wfdb_parts),
    TableFormat((".json",), read_json, content=_classify_json, read_names=read_json_names),
    TableFormat((".jsonl", ".ndjson"), read_json_lines, read_names=read_json_names),
    TableFormat((".tdms",), read_tdms, "formats", "signals"),
    CaseFormat((".ts",), read_ts),
    CaseFormat((".arff",), read_arff),
    CaseFormat((".npy", ".npz"), read_numpy),
)
TABLE_FORMATS = {suffix: entry for entry in FORMATS if isinstance(entry, TableFormat) for suffix in entry.suffixes}
CASE_FORMATS = {suffix: entry for entry in FORMATS if isinstance(entry, CaseFormat) for suffix in entry.suffixes}
# Formats that can hold signals but have no reader. They are refused by name rather than parsed as text.
UNSUPPORTED_SUFFIXES = frozenset(
    (".cbor", ".pkl", ".mp3", ".m4a", ".flac", ".ogg", ".zst", ".7z", ".tar", ".zip", ".tsc")
).difference(TABLE_FORMATS, CASE_FORMATS)


def get_table_format(suffix: str) -> TableFormat:
    """Return the format of a lower-case `suffix`. An unregistered suffix is treated as delimited text."""
    return TABLE_FORMATS.get(suffix, _CSV)


def read_tables(file: SourceFile, settings: ReadSettings) -> list[Table]:
    """Parse `file` with the reader of its suffix."""
    if file.suffix in UNSUPPORTED_SUFFIXES:
        raise InputError(
            f"{file}: cannot read {file.suffix} files. Save the data as one of: {', '.join(TABLE_FORMATS)}."
        )
    table_format = get_table_format(file.suffix)
    with table_format.require_extra(file):
        return table_format.read(file, settings)


def open_table(source: FilePath | Frame | SourceFile, settings: ReadSettings) -> Table:
    """Return the first table of a file or frame, such as a label table. An annotation file gives its intervals."""
    if is_frame(source):
        return build_frame_table(source)
    file = source if isinstance(source, SourceFile) else SourceFile(resolve_existing_path(source))
    if file.suffix in (".edf", ".bdf"):
        with TABLE_FORMATS[".edf"].require_extra(file):
            return read_edf_labels(file, settings)
    if file.suffix in ANNOTATION_SUFFIXES and is_binary_file(file):
        with TABLE_FORMATS[".hea"].require_extra(file):
            return read_wfdb_labels(file, settings)
    return read_tables(file, settings)[0]
