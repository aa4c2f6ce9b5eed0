"""The options of `read`, the pipeline's result, and reading each file independently for a fitted model."""

import inspect

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tschorus import InputError, read
from tschorus.cli.reading_options import READING_OPTIONS
from tschorus.data.settings import OPTION_SPECS, ReadSettings
from tschorus.io.pipeline import run_pipeline
from tschorus.io.read import build_request, read_like

FILE_FORMATS = st.fixed_dictionaries(
    {
        "rate": st.sampled_from([None, 20, 50, 50.6, 128]),
        "time_column": st.sampled_from([("time_s", 1), ("time_ms", 1000)]),
        "has_decimal_comma": st.booleans(),
        "extra_column": st.sampled_from([None, "subject", "label", "aux"]),
        "is_y_constant": st.booleans(),
        "is_reversed": st.booleans(),
        "suffix": st.sampled_from(["", "_acc", "_accel"]),
    }
)


def write_recording(path, seed, rate, time_column, has_decimal_comma, extra_column, is_y_constant, is_reversed, **_):
    x, y = np.random.default_rng(seed).normal(size=(2, 160)).round(3)
    columns = {"x": x, "y": np.full(160, seed + 0.5) if is_y_constant else y}
    if rate:
        columns[time_column[0]] = np.arange(160) * time_column[1] / rate
    if extra_column:
        columns[extra_column] = np.full(160, seed)
    frame = pl.DataFrame(dict(reversed(columns.items())) if is_reversed else columns)
    frame.write_csv(path, separator=";" if has_decimal_comma else ",", decimal_comma=has_decimal_comma)
    return path


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    columns = dict(zip("xy", np.random.default_rng(0).normal(size=(2, 200)), strict=True))
    timed = pl.DataFrame(columns | {"time_s": np.arange(200) / 50})
    sensor_path = tmp_path_factory.mktemp("training") / "a_acc.csv"
    timed.write_csv(sensor_path)
    return {
        "rate": read(timed, window=40).layout,
        "no rate": read(pl.DataFrame(columns), window=40).layout,
        "whole recordings": read(pl.DataFrame(columns)).layout,
        "one sensor": read(sensor_path, window=40).layout,
        "arrays": None,
    }


@pytest.mark.parametrize("model", ["rate", "no rate", "whole recordings", "one sensor", "arrays"])
@settings(max_examples=15, deadline=None, derandomize=True)
@given(formats=st.lists(FILE_FORMATS, min_size=2, max_size=3))
def test_cases_do_not_depend_on_other_files(tmp_path_factory, layouts, model, formats):
    directory = tmp_path_factory.mktemp("new")
    paths = [
        write_recording(directory / f"take{index}{file_format['suffix']}.csv", index, **file_format)
        for index, file_format in enumerate(formats)
    ]
    separate = [read_like(path, layouts[model]) for path in paths]
    if len({tuple(data.channels) for data in separate}) > 1:
        with pytest.raises(InputError, match="`channels"):
            read_like(directory, layouts[model])
        return
    combined = read_like(directory, layouts[model])
    for actual, expected in zip(combined.X, [case for data in separate for case in data.X], strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_sensor_of_other_type_raises(tmp_path, write_file, make_sensor_columns, layouts):
    write_file("a_acc.csv", make_sensor_columns(50))
    write_file("b_gyro.csv", make_sensor_columns(50))
    with pytest.raises(InputError, match="lacks the sensor acc"):
        read_like(tmp_path, layouts["one sensor"])


def test_window_in_seconds_needs_one_rate(tmp_path, write_file, make_sensor_columns):
    write_file("a.csv", make_sensor_columns(50))
    write_file("b.csv", make_sensor_columns(25))
    with pytest.raises(InputError, match="`rate"):
        read_like(tmp_path, None, window="2s")
    assert read_like(tmp_path, None, window="2s", rate=50).X.shape == (8, 2, 100)


def test_signature_and_command_line_have_the_declared_options():
    parameters = inspect.signature(read).parameters.keys() - {"source"}
    assert parameters == OPTION_SPECS.keys() == READING_OPTIONS.keys()


def test_inferred_options_are_stored_in_the_dataset(tmp_path, write_file, make_sensor_columns):
    write_file("a_acc.csv", make_sensor_columns(50))
    write_file("a_gyro.csv", make_sensor_columns(25))
    result = run_pipeline(build_request(tmp_path, {"window": 50}))
    assert result.get_dataset().settings == ReadSettings(window=50, form="long", sensors=("acc", "gyro"))
    assert [recording.sensors for recording in result.recordings] == [("acc", "gyro")]
    assert not result.tables


def test_failed_pipeline_keeps_earlier_tables(tmp_path, write_file):
    write_file("a.csv", "x,y\n1,2\n3,1\n")
    write_file("b.csv", "x,y\n1,2\n3,inf\n")
    result = run_pipeline(build_request(tmp_path, {}), keep_tables=True)
    assert [recording.id for recording in result.recordings] == ["a.csv"]
    with pytest.raises(InputError, match="infinite"):
        result.get_dataset()
