"""Undeclared codes for missing readings, such as -9999."""

import numpy as np
import polars as pl
import pytest

from tschorus import read
from tschorus.data.settings import ReadSettings
from tschorus.deployment.streaming.chunks import TableParser
from tschorus.io.formats.frames import build_frame_table

FILL_ROWS = [0, 17, 18, 90]


def make_channel(code, mean=20.0, deviation=2.0):
    values = np.random.default_rng(0).normal(mean, deviation, 100).round(2)
    values[FILL_ROWS] = code
    return values


def find_missing_rows(values):
    return np.flatnonzero(np.isnan(values)).tolist()


@pytest.mark.parametrize("code", [-9999, -999, 9999, 999.9, -999.25, -7999, -32768, 32767, 65535, 9.9e37])
def test_fill_value_is_missing_and_reported(write_file, code):
    data = read(write_file("a.csv", {"x": make_channel(code), "y": make_channel(21)}))
    assert [find_missing_rows(channel) for channel in data.X[0]] == [FILL_ROWS, []]
    assert any(f"Read {code:.7g} as missing" in note for note in data.notes)


@pytest.mark.parametrize(
    "values",
    [
        make_channel(-999, mean=-980, deviation=5),  # gravity in mg
        make_channel(999, mean=1010, deviation=3),  # air pressure in hPa
        make_channel(-32768, mean=0, deviation=5000),  # a saturated accelerometer
        make_channel(65535, mean=0, deviation=0),  # a digital input
        make_channel(-5000),
    ],
)
def test_readings_are_kept(write_file, values):
    np.testing.assert_array_equal(read(write_file("a.csv", {"x": values})).X[0, 0], values)


@pytest.mark.parametrize(("constant", "expected"), [(999, 999), (-999, -999), (99999, 99999), (-9999, np.nan)])
def test_constant_case_is_missing_only_if_it_cannot_be_a_reading(tmp_path, constant, expected):
    np.save(tmp_path / "a.npy", np.array([[np.full(100, constant)], [make_channel(1001, mean=1000)]]))
    np.testing.assert_array_equal(read(tmp_path / "a.npy").X[0], expected)


def test_empty_option_keeps_fill_values(write_file):
    assert read(write_file("a.csv", {"x": make_channel(-9999)}), missing_values="").X[0, 0, 0] == -9999


def test_variables_of_one_column_are_tested_separately(write_file):
    columns = {
        "time": np.tile(np.arange(100), 2),
        "variable": np.repeat(["temperature", "pressure"], 100),
        "value": np.append(make_channel(999), make_channel(999, mean=1010)),
    }
    data = read(write_file("a.csv", columns))
    missing_rows = dict(zip(data.channels, map(find_missing_rows, data.X[0]), strict=True))
    assert missing_rows == {"temperature": FILL_ROWS, "pressure": []}


@pytest.mark.parametrize(("code", "option"), [(-999.9, None), (-5.1, "-5.1")])
def test_arrays_of_cases_have_declared_and_undeclared_codes(tmp_path, code, option):
    np.save(tmp_path / "a.npy", np.array([[make_channel(code)], [make_channel(21)]], dtype=np.float32))
    data = read(tmp_path / "a.npy", missing_values=option)
    assert [find_missing_rows(case) for case in data.X] == [FILL_ROWS, []]


def test_fill_value_is_no_regression_target(write_file, make_noise):
    targets = make_channel(-9999)
    data = read(write_file("a.csv", {"x": make_noise(100), "load": targets}), label="load", target="mean", window=50)
    np.testing.assert_allclose(data.y, np.nanmean(np.where(targets < 0, np.nan, targets).reshape(2, 50), axis=1))


def test_stream_judges_single_rows_by_the_earlier_ones():
    rows = pl.DataFrame({"x": make_channel(-999), "z": make_channel(-999, mean=-980)})
    parser = TableParser(ReadSettings(), None)
    frames = [rows[:12], *rows[12:].iter_slices(1)]
    values = np.hstack([parser.parse_table(build_frame_table(frame))[0].values for frame in frames])
    assert list(map(find_missing_rows, values)) == [FILL_ROWS, []]
