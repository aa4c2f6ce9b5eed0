"""The registry of file formats."""

import sys
import zipfile

import numpy as np
import pytest
from scipy.io import savemat

from tschorus import InputError, read
from tschorus.io.formats import registry
from tschorus.io.formats.frames import build_array_table
from tschorus.io.formats.table import TableMetadata


def test_each_suffix_is_registered_once_in_lower_case():
    suffixes = [suffix for entry in registry.FORMATS for suffix in entry.suffixes]
    assert len(suffixes) == len(set(suffixes))
    assert all(suffix.startswith(".") and suffix.islower() for suffix in suffixes)


def test_registered_format_is_discovered_read_and_named_in_errors(tmp_path, monkeypatch):
    def read_raw(file, settings):
        columns = [("x", np.frombuffer(file.read_bytes()))]
        return [build_array_table(str(file), columns, TableMetadata(rate=10))]

    monkeypatch.setitem(registry.TABLE_FORMATS, ".raw", registry.TableFormat((".raw",), read_raw))
    with pytest.raises(InputError, match=r"no recordings in a supported format \(.*\.raw\)"):
        read(tmp_path)
    np.array([3.0, 1.0, 4.0]).tofile(tmp_path / "a.RAW")
    data = read(tmp_path)
    assert (data.X.tolist(), data.rate) == ([[[3, 1, 4]]], 10)


@pytest.mark.parametrize(
    ("name", "library"), [("a.edf", "edfio"), ("a.tdms", "nptdms"), ("a.xlsx", "fastexcel"), ("a.mat", "h5py")]
)
def test_missing_extra_is_named(tmp_path, monkeypatch, name, library):
    monkeypatch.setitem(sys.modules, library, None)
    (tmp_path / name).write_bytes(b"MATLAB 7.3")
    with pytest.raises(InputError, match=f"{name} needs the extra `formats`"):
        read(tmp_path)


@pytest.mark.parametrize("options", [{}, {"encoding": "cp1252"}, {"separator": ","}])
@pytest.mark.parametrize("dtype", ["<i2", "<f4", ">f8"])
def test_binary_file_gets_no_advice_about_text(tmp_path, make_noise, options, dtype):
    (100 * make_noise(500)).astype(dtype).tofile(tmp_path / "a.dat")
    with pytest.raises(InputError, match=r"a\.dat is a binary file.*a\.hea beside it"):
        read(tmp_path / "a.dat", **options)


def test_binary_file_with_a_known_signature_gets_its_suffix(tmp_path, make_noise):
    savemat(tmp_path / "a.dat", {"x": make_noise(200)})
    with pytest.raises(InputError, match=r"Change its suffix to \.mat"):
        read(tmp_path)
    assert len(read((tmp_path / "a.dat").rename(tmp_path / "a.mat"))) == 1


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1251"])
def test_text_in_another_encoding_is_not_binary(tmp_path, encoding):
    (tmp_path / "a.dat").write_bytes(("x,label\n" + "1.5,юж\n0.25,юж\n" * 9).encode(encoding))
    assert read(tmp_path / "a.dat", encoding=encoding).y.tolist() == ["юж"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_zip_member_names_without_the_utf8_flag(tmp_path, encoding):
    path = tmp_path / "a.zip"
    name = "café".encode(encoding)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{'#' * len(name)}/a.csv", "x\n1\n5\n")
    path.write_bytes(path.read_bytes().replace(b"#" * len(name), name))
    assert read(path, label="folder").y.tolist() == ["café"]
