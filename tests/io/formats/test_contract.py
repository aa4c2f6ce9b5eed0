"""The contract of every format in the registry: round trip, rate, units, truncation, size limit and corruption."""

import json
import warnings
import zipfile

import edfio
import h5py
import nptdms
import numpy as np
import pandas as pd
import psutil
import pytest
import wfdb
import xlsxwriter
from scipy.io import savemat, wavfile

from tschorus import InputError, read
from tschorus._utils import limits
from tschorus.data.settings import ReadSettings
from tschorus.io.formats import registry
from tschorus.io.formats.source_file import SourceFile

RATE = 20
NAMES = ["p", "q"]
VALUES = np.random.default_rng(0).uniform(-0.9, 0.9, size=(2, 60)).round(3)
ROWS = [[index / RATE, *row] for index, row in enumerate(VALUES.T.tolist())]


def format_rows(rows, separator):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def write_text(path):
    path.write_text(format_rows([["time_s", *NAMES], *ROWS], ","))


def write_labview(path):
    header = "LabVIEW Measurement\t\n***End_of_Header***\t\n\t\nSamples\t60\t60\nY_Unit_Label\tmV\tmV\n"
    header += "Delta_X\t0.05\t0.05\n***End_of_Header***\t\nX_Value\tp\tq\tComment\n"
    path.write_text(header + format_rows(ROWS, "\t"))


def write_parquet(path):
    frame = pd.DataFrame(VALUES.T, columns=NAMES)
    frame.attrs = {"sampling_rate": RATE, "units": dict.fromkeys(NAMES, "mV")}
    frame.to_parquet(path)


def write_excel(path):
    with xlsxwriter.Workbook(path) as workbook:
        sheet = workbook.add_worksheet()
        for index, row in enumerate([["time_s", *NAMES], *ROWS]):
            sheet.write_row(index, 0, row)


def write_hdf5(path):
    with h5py.File(path, "w") as root:
        root.attrs["fs"] = RATE
        for name, values in zip(NAMES, VALUES, strict=True):
            root.create_dataset(name, data=values).attrs["units"] = "mV"


def write_edf(path):
    signals = [
        edfio.EdfSignal(values, RATE, label=name, physical_dimension="mV")
        for name, values in zip(NAMES, VALUES, strict=True)
    ]
    edfio.Edf(signals, annotations=[edfio.EdfAnnotation(0, 1, "a")]).write(path)


def write_tdms(path):
    properties = {"wf_increment": 1 / RATE, "unit_string": "mV"}
    with nptdms.TdmsWriter(path) as writer:
        for block in np.split(VALUES, 2, axis=1):
            channels = zip(NAMES, block, strict=True)
            writer.write_segment([nptdms.ChannelObject("g", *channel, properties) for channel in channels])


def write_wfdb(path):
    wfdb.write_signals(
        path.with_suffix(""),
        VALUES.T,
        fs=RATE,
        kind="physical",
        formats=["16"] * 2,
        channel_names=NAMES,
        units=["mV"] * 2,
    )


def write_edge_impulse(path):
    sensors = [{"name": name, "units": "mV"} for name in NAMES]
    payload = {"interval_ms": 1000 / RATE, "sensors": sensors, "values": VALUES.T.tolist()}
    path.write_text(json.dumps({"protected": {"ver": "v1"}, "payload": payload}))


def write_json_lines(path):
    path.write_text("".join(json.dumps(dict(zip(["time_s", *NAMES], row, strict=True))) + "\n" for row in ROWS))


def write_ts(path):
    series = ":".join(",".join(map(str, values)) for values in VALUES)
    path.write_text(
        f"@univariate false\n@equalLength true\n@seriesLength 60\n@classLabel true a b\n@data\n{series}:a\n"
    )


def write_arff(path):
    steps = "".join(f"@attribute t{step} numeric\n" for step in range(60))
    series = "\\n".join(",".join(map(str, values)) for values in VALUES)
    header = f"@relation r\n@attribute series relational\n{steps}@end series\n@attribute class {{a,b}}\n@data\n"
    path.write_text(f"{header}'{series}',a\n")


WRITERS = {
    ".csv": write_text,
    ".txt": write_text,
    ".lvm": write_labview,
    ".parquet": write_parquet,
    ".xlsx": write_excel,
    ".wav": lambda path: wavfile.write(path, RATE, np.rint(VALUES.T * 2**15).astype(np.int16)),
    ".mat": lambda path: savemat(path, {"fs": RATE, **dict(zip(NAMES, VALUES, strict=True))}),
    ".h5": write_hdf5,
    ".edf": write_edf,
    ".hea": write_wfdb,
    ".json": write_edge_impulse,
    ".jsonl": write_json_lines,
    ".tdms": write_tdms,
    ".ts": write_ts,
    ".arff": write_arff,
    ".npy": lambda path: np.save(path, VALUES[None]),
}
SUFFIXES_WITH_UNITS = [".lvm", ".parquet", ".h5", ".edf", ".hea", ".json", ".tdms"]
SUFFIXES_WITHOUT_RATE = [".ts", ".arff", ".npy"]
# These formats declare no length, so a file that is cut after a row is valid.
SUFFIXES_WITHOUT_LENGTH = [".csv", ".txt", ".lvm", ".jsonl"]


@pytest.fixture(params=[entry.suffixes[0] for entry in registry.FORMATS])
def path(request, tmp_path):
    path = tmp_path / f"take{request.param}"
    WRITERS[request.param](path)
    return path


def get_sample_file(path):
    return path.with_suffix(".dat") if path.suffix == ".hea" else path


def test_values_and_rate_round_trip(path):
    data = read(path)
    np.testing.assert_allclose(data.X, [VALUES], atol=1e-4)
    assert data.rate == (None if path.suffix in SUFFIXES_WITHOUT_RATE else pytest.approx(RATE))


@pytest.mark.parametrize("path", SUFFIXES_WITH_UNITS, indirect=True)
def test_declared_units_are_read(path):
    [table] = registry.read_tables(SourceFile(path), ReadSettings())
    assert table.metadata.units == dict.fromkeys(NAMES, "mV")


@pytest.mark.parametrize("path", [suffix for suffix in WRITERS if suffix in registry.TABLE_FORMATS], indirect=True)
def test_zipped_directory_is_read_and_closed(path):
    files = list(path.parent.iterdir())
    zip_path = path.with_name("export.zip")
    with zipfile.ZipFile(zip_path, "w") as archive:
        for file in files:
            archive.write(file, f"data/{file.name}")
    np.testing.assert_allclose(read(zip_path).X, [VALUES], atol=1e-4)
    assert str(zip_path) not in [file.path for file in psutil.Process().open_files()]


def test_truncated_file_is_refused_or_reported(path):
    sample_file = get_sample_file(path)
    content = sample_file.read_bytes()
    for fraction in (0, 0.1, 0.45, 0.62, 0.8, 0.97):
        sample_file.write_bytes(content[: int(fraction * len(content))])
        try:
            data = read(path)
        except InputError as error:
            message = str(error)
        else:
            message = " ".join(note for note in data.notes if "truncated" in note)
            if path.suffix in SUFFIXES_WITHOUT_LENGTH:
                np.testing.assert_array_equal(data.X[0][:, :-1], VALUES[:, : data.X[0].shape[1] - 1])
                continue
        assert path.name in message, fraction


@pytest.mark.parametrize("limit", ["INPUT_BYTES", "INPUT_VALUES"])
def test_size_limit_is_enforced(path, monkeypatch, limit):
    if limit == "INPUT_VALUES" and path.suffix in registry.CASE_FORMATS:
        pytest.skip("A file of cases is limited by its bytes.")
    monkeypatch.setattr(limits, limit, limits.Limit(50, "items", ""))
    with pytest.raises(InputError, match="over the limit of 50"):
        read(path)


def test_corrupt_file_raises_only_input_errors(path):
    rng = np.random.default_rng(0)
    content = np.frombuffer(path.read_bytes(), dtype=np.uint8)
    for _ in range(5):
        corrupt = content.copy()
        corrupt[rng.integers(min(len(content), 600), size=3)] = rng.integers(256, size=3)
        path.write_bytes(corrupt.tobytes())
        try:
            with warnings.catch_warnings(action="ignore"):
                message = f"{path.name}: {len(read(path))} case(s)"
        except InputError as error:
            message = str(error)
        assert path.name in message
