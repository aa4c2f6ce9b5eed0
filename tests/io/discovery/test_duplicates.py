"""Files with equal names or equal content."""

import gzip
import zipfile

import numpy as np
import polars as pl
import pytest
import xlsxwriter

from tschorus import InputError, read


def write_table(path, table):
    if path.suffix == ".xlsx":
        with xlsxwriter.Workbook(path) as workbook:
            sheet = workbook.add_worksheet()
            for index, row in enumerate([["Bench export"], table.columns, *table.rows()]):
                sheet.write_row(index, 0, row)
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("log.csv", table.write_csv())
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress(table.write_csv(line_terminator="\r\n").encode()))
    else:
        table.write_csv(path, separator="\t" if path.suffix == ".txt" else ",")


@pytest.mark.parametrize("name", ["log.csv.gz", "log.zip", "log.csv.zip", "log.xlsx", "log.txt"])
@pytest.mark.parametrize("changed_column", [None, "x", "label"])
def test_file_is_skipped_only_if_its_content_is_equal(tmp_path, make_noise, name, changed_column):
    table = pl.DataFrame({"time_s": np.arange(400) / 20, "x": make_noise(400), "label": "idle"})
    write_table(tmp_path / "log.csv", table)
    if changed_column == "x":
        table[399, "x"] = 9.0
    elif changed_column == "label":
        table = table.with_columns(label=pl.lit("busy"))
    write_table(tmp_path / name, table)
    data = read(tmp_path)
    assert len(data) == len(set(data.ids)) == (2 if changed_column else 1)
    assert any("repeat" in note for note in data.notes) == (changed_column is None)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_zip_with_two_members_of_one_name_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("log.csv", "x\n1\n5\n")
        archive.writestr("log.csv", "x\n2\n7\n")
    with pytest.raises(InputError, match=r"different files with the name 'log\.csv'"):
        read(tmp_path / "a.zip")


def format_metawear(values):
    rows = (f"{1700000000000 + 40 * row},2023-11-14T22:13:20,{row / 25},{value}\n" for row, value in enumerate(values))
    return "epoch (ms),time (01:00),elapsed (s),x-axis (g)\n" + "".join(rows)


@pytest.mark.parametrize("suffix", ["_25.000Hz_1.5.1", "_25.000Hz_1.5.0 (1)", "_25.000Hz_1.5.0 - Copy"])
def test_repeated_export_of_a_sensor_is_read_once(tmp_path, write_file, make_noise, suffix):
    prefix = "squat_MetaWear_2023-11-14T22.13.20.000_0A1B2C3D4E5F"
    text = format_metawear(make_noise(50))
    write_file(f"{prefix}_Accelerometer_25.000Hz_1.5.0.csv", text)
    write_file(f"{prefix}_Accelerometer{suffix}.csv", text.replace("\n", "\r\n"))
    write_file(f"{prefix}_Gyroscope_25.000Hz_1.5.0.csv", format_metawear(make_noise(50)))
    data = read(tmp_path)
    assert np.shape(data.X) == (1, 2, 50)
    assert any("repeat" in note and suffix in note for note in data.notes)


@pytest.mark.parametrize("name", ["events.csv", "walk.txt", "gyro.csv", "walk.json", "acc (1).csv", "meta.csv"])
@pytest.mark.parametrize("neighbour", ["acc.csv", "walk.csv"])
def test_neighbours_change_a_result_only_with_a_note(tmp_path, write_file, make_noise, name, neighbour):
    table = pl.DataFrame({"time_s": np.arange(40) / 20, "u": make_noise(40)})
    alone = read(write_file(name, table.write_json() if name.endswith(".json") else table.write_csv()))
    write_file(neighbour, {"time_s": np.arange(40) / 20, "u": make_noise(40)})
    together = read(tmp_path)
    is_unchanged = any(np.array_equal(case, alone.X[0]) for case in together.X)
    assert is_unchanged or any(note.startswith("Joined") or name in note for note in together.notes)
