"""Small files that declare a large size are refused in a process with 3 GiB of memory."""

import gzip
import io
import json
import struct
import subprocess
import sys
import zipfile
import zlib

import h5py
import nptdms
import numpy as np
import polars as pl
import pytest
import xlsxwriter
from scipy.io import savemat, wavfile

from tschorus import InputError, read
from tschorus._utils import limits

READ_WITH_MEMORY_LIMIT = """
import json, pathlib, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30, 3 * 2**30))
import tschorus
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    try:
        result = f"read {len(tschorus.read(path))} case(s)"
    except tschorus.InputError as error:
        result = str(error)
    print(json.dumps([path.name, result]), flush=True)
"""


def write_xlsx(path, distant_cell=None, *, value=1):
    with xlsxwriter.Workbook(path) as workbook:
        for name in ("Data", "Other"):
            sheet = workbook.add_worksheet(name)
            sheet.write_column(0, 0, ["x", 0.5, 0.25, 0.75])
        if distant_cell:
            sheet.write(distant_cell, value, workbook.add_format({"bold": True}))


def write_xlsx_with_shared_text(path):
    with xlsxwriter.Workbook(path) as workbook:
        workbook.add_worksheet().write_column(0, 0, ["a" * 32_000] * 30_000)


def write_ods(path, row_gap, column_gap, *, last_cell='office:value-type="float" office:value="1"'):
    rows = "".join(
        f'<table:table-row><table:table-cell office:value-type="float" office:value="{value}"/></table:table-row>'
        for value in (0.5, 0.25, 0.75)
    )
    padding = f'<table:table-cell table:number-columns-repeated="{column_gap}"/>'
    rows += f'<table:table-row table:number-rows-repeated="{row_gap}">{padding}</table:table-row>'
    rows += f"<table:table-row>{padding}<table:table-cell {last_cell}/></table:table-row>"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        table = f'<table:table table:name="Data">{rows}</table:table>'
        archive.writestr("content.xml", f"<office:document-content>{table}</office:document-content>")


def build_npy_header(shape):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": "<f8", "fortran_order": False, "shape": shape})
    return stream.getvalue()


def write_npz(path, shape):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("X.npy", build_npy_header(shape))


def write_matlab_5(path, matrix_class, shape):
    stream = io.BytesIO()
    savemat(stream, {"v": np.ones((2, 200))})
    content = bytearray(stream.getvalue())
    content[144] = matrix_class
    struct.pack_into("<ii", content, 160, *shape)
    compressed = zlib.compress(content[128:])
    path.write_bytes(content[:128] + struct.pack("<II", 15, len(compressed)) + compressed)


def write_matlab_73(path, shape, variable_count=1):
    with h5py.File(path, "w", userblock_size=512) as file:
        for index in range(variable_count):
            file.create_dataset(f"s/v{index}", shape, "float64", chunks=(1, 4096))
    path.write_bytes(b"MATLAB 7.3" + path.read_bytes()[10:])


def encode_varint(value, width):
    """Return the zigzag varint of `value`, padded to `width` bytes."""
    return bytes((2 * value >> 7 * index) & 0x7F | (0x80 if index < width - 1 else 0) for index in range(width))


def write_parquet(path, value_count, *, is_list):
    """Write 12,345 values, and replace that count in the footer."""
    values = pl.zeros(12_345, eager=True)
    pl.DataFrame({"x": values.implode() if is_list else values}).write_parquet(path)
    content = path.read_bytes()
    footer_offset = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    footer = content[footer_offset:-8].replace(encode_varint(12_345, 3), encode_varint(value_count, 6))
    path.write_bytes(content[:footer_offset] + footer + struct.pack("<I", len(footer)) + b"PAR1")


def write_zip(path, byte_count):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a.csv", "x\n1\n2\n")
        archive.filelist[0].file_size = byte_count


def write_sparse_arff(path):
    attributes = "".join(f"@attribute t{index} numeric\n" for index in range(10_000))
    path.write_text(f"@relation r\n{attributes}@data\n" + "{0 1}\n" * 50_000)


OVERSIZED_FILES = {
    "corner.xlsx": lambda path: write_xlsx(path, "XFD1048576"),
    "below_limit.xlsx": lambda path: write_xlsx(path, "AD1048576"),
    "last_column.xlsx": lambda path: write_xlsx(path, "XFD900"),
    "long_line.csv.gz": lambda path: path.write_bytes(gzip.compress(b"x\n1\n") + gzip.compress(b"a" * 2**22) * 100),
    "shared_text.xlsx": write_xlsx_with_shared_text,
    "corner.ods": lambda path: write_ods(path, 1_000_000, 16_000),
    "below_limit.ods": lambda path: write_ods(path, 1_000_000, 30),
    "huge.npy": lambda path: path.write_bytes(build_npy_header((2**20, 2**20))),
    "below_limit.npy": lambda path: path.write_bytes(build_npy_header((500, 10**6))),
    "below_limit.npz": lambda path: write_npz(path, (500, 10**6)),
    "numbers.mat": lambda path: write_matlab_5(path, 6, (4, 2**27)),
    "cells.mat": lambda path: write_matlab_5(path, 1, (1, 10**7)),
    "hdf5.mat": lambda path: write_matlab_73(path, (4, 2**27)),
    "hdf5_variables.mat": lambda path: write_matlab_73(path, (1, 2**24), variable_count=40),
    "rows.parquet": lambda path: write_parquet(path, 5 * 10**8, is_list=False),
    "list.parquet": lambda path: write_parquet(path, 10**8, is_list=True),
    "members.csv.gz": lambda path: path.write_bytes(gzip.compress(b"0.5\n" * 2**22) * 200),
    "member.zip": lambda path: write_zip(path, 2**31 - 2),
    "sparse.arff": write_sparse_arff,
    "ragged.ts": lambda path: path.write_text("@data\n" + "1," * 60_000 + "1" + ":1" * 9_000),
}


@pytest.fixture(scope="module")
def results_by_name(tmp_path_factory):
    directory = tmp_path_factory.mktemp("oversized")
    for name, write_file in OVERSIZED_FILES.items():
        write_file(directory / name)
    pl.DataFrame({"x": np.random.default_rng(0).normal(size=10**6)}).write_parquet(directory / "valid.parquet")
    command = [sys.executable, "-c", READ_WITH_MEMORY_LIMIT, directory]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stdout + process.stderr
    return dict(map(json.loads, process.stdout.splitlines()))


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces RLIMIT_DATA.")
@pytest.mark.parametrize("name", OVERSIZED_FILES)
def test_oversized_file_is_refused(results_by_name, name):
    assert "over the limit of " in results_by_name[name]
    assert results_by_name["valid.parquet"] == "read 1 case(s)"


@pytest.mark.parametrize("name", ["a.wav", "a.tdms"])
def test_uncompressed_formats_check_their_value_count(tmp_path, monkeypatch, name):
    wavfile.write(tmp_path / "a.wav", 100, np.arange(500, dtype=np.int16))
    with nptdms.TdmsWriter(tmp_path / "a.tdms") as writer:
        writer.write_segment([nptdms.ChannelObject("g", "x", np.arange(500.0))])
    monkeypatch.setattr(limits, "INPUT_VALUES", limits.Limit(400, "values", ""))
    with pytest.raises(InputError, match="500 values is over the limit"):
        read(tmp_path / name)


def test_distant_cells_without_a_value_do_not_count(tmp_path):
    write_xlsx(tmp_path / "a.xlsx", "XFD1048576", value=None)
    write_ods(tmp_path / "a.ods", 1_000_000, 1_000, last_cell="")
    assert read(tmp_path / "a.xlsx").X.tolist() == [[[0.5, 0.25, 0.75]]] * 2
    assert read(tmp_path / "a.ods").X.tolist() == [[[0.5, 0.25, 0.75]]]


def test_distant_cell_in_an_unread_sheet_does_not_count(tmp_path):
    write_xlsx(tmp_path / "a.xlsx", "XFD1048576")
    assert read(tmp_path / "a.xlsx", sheet="data").X.tolist() == [[[0.5, 0.25, 0.75]]]
    with pytest.raises(InputError, match="1,048,576 rows and 16,384 columns"):
        read(tmp_path / "a.xlsx", sheet="other")
