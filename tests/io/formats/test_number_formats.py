"""Decimal marks and thousands separators."""

import numpy as np
import polars as pl
import pytest

from tschorus import InputError, read
from tschorus.data.regression_targets import validate_regression_targets

SPEEDS = ["950", "1,200", "1,450"]
SEPARATORS = [",", ";", "\t", "|"]


@pytest.fixture
def write_table(write_file):
    def write_columns(separator, name="a.csv", **columns):
        return write_file(name, pl.DataFrame(columns).write_csv(separator=separator))

    return write_columns


@pytest.mark.parametrize("separator", SEPARATORS)
def test_thousands_beside_decimal_points_are_read(write_table, separator):
    path = write_table(separator, x=["0.5", "1.25", "0.75"], rpm=SPEEDS, load=["1,000.5", "2", "1,000,000"])
    assert read(path).X.tolist() == [[[0.5, 1.25, 0.75], [950, 1200, 1450], [1000.5, 2, 1e6]]]
    assert read(path, label="rpm", target="last", window=1).y.tolist() == [950, 1200, 1450]
    assert read(path, label="rpm,load", target="last", window=1).y[:, 0].tolist() == [950, 1200, 1450]
    assert read(path, time="rpm", time_unit="ms", window=1).starts.tolist() == [950, 1200, 1450]


@pytest.mark.parametrize("separator", SEPARATORS)
@pytest.mark.parametrize("signal", [["1", "5", "2"], ["0,5", "1,25", "0,75"]], ids=["no evidence", "contradictory"])
@pytest.mark.parametrize("options", [{}, {"label": "rpm", "target": "last"}, {"label": "rpm,x", "target": "last"}])
def test_ambiguous_commas_are_refused(write_table, separator, signal, options):
    path = write_table(separator, x=signal, y=["3", "1", "2"], rpm=SPEEDS)
    with pytest.raises(InputError, match=r"1,200.*`decimal"):
        read(path, window=1, **options)


@pytest.mark.parametrize("separator", [";", "\t"])
def test_decimal_commas_with_three_digits_are_read(write_table, separator):
    path = write_table(separator, x=["0,120", "1,250"], z=["9,810", "9,790"])
    assert read(path).X[0, 1].tolist() == [9.81, 9.79]
    assert read(path, label="z", target="last", window=1).y.tolist() == [9.81, 9.79]


@pytest.mark.parametrize(("decimal", "expected"), [(".", 1200), (",", 1.2)])
def test_decimal_option_sets_decimal_mark(write_table, decimal, expected):
    columns = {"x": [1, 5, 2], "rpm": SPEEDS}
    for source in (write_table(";", **columns), pl.DataFrame(columns)):
        assert read(source, label="rpm", target="last", window=1, decimal=decimal).y[1] == expected


def test_point_as_thousands_mark_in_a_target_is_refused(write_table):
    path = write_table(";", x=["0,5", "1,25"], rpm=["950", "1.200"])
    with pytest.raises(InputError, match=r"1\.200"):
        read(path, label="rpm", target="last", window=1)


@pytest.mark.parametrize("separator", SEPARATORS)
def test_label_table_numbers(write_table, make_noise, separator):
    frame = pl.DataFrame({"x": make_noise(2400)})
    path = write_table(separator, start=["0", "1,200"], end=["1,200", "2,400"], label=["950", "1,450"])
    with pytest.raises(InputError, match="thousands"):
        read(frame, labels=path, window=1200)
    assert read(frame, labels=path, window=1200, decimal=".", target="last").y.tolist() == [950, 1450]
    assert read(frame, labels=path, window=1200, decimal=".").y.tolist() == ["950", "1,450"]


def test_text_targets_and_options_with_ambiguous_commas_are_refused():
    assert validate_regression_targets(["0,5", "1,200"], 2).tolist() == [0.5, 1.2]
    with pytest.raises(InputError, match="1,200"):
        validate_regression_targets(SPEEDS, 3)
    with pytest.raises(InputError, match=r"`window"):
        read(pl.DataFrame({"x": np.ones(9)}), window="1,000")
