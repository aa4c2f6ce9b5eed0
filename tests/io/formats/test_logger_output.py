"""Text as microcontrollers, loggers and instruments write it."""

import numpy as np
import pytest

from tschorus import InputError, read

VALUES = np.random.default_rng(0).normal(size=(2, 100)).round(3)


def format_rows(template):
    return "".join(template.format(row=row, time=row / 50, x=x, y=y) + "\n" for row, (x, y) in enumerate(VALUES.T))


@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("", "09:00:{time:06.3f} -> {x},{y}"),
        ("09:00:00.000 -> Sensor started\n09:00:00.000 -> \n09:00:00.000 -> x\ty\n", "09:00:{time:06.3f} -> {x}\t{y}"),
        ("X,CH1,CH2,Start,Increment,\nSequence,Volt,Volt,-1.000000e+00,2.000000e-02\n", "{row},{x},{y},"),
        (";Title, logger\n;Headers, time,Ax,Ay\n", "{time},{x},{y}"),
        ("// Update Rate: 50.0Hz\nPacketCounter\tYear\tMonth\tDay\tAcc_X\tAcc_Y\n", "{row}\t\t\t\t{x}\t{y}"),
    ],
)
def test_every_channel_and_the_rate_are_read(write_file, header, template):
    data = read(write_file("a.txt", header + format_rows(template)))
    assert data.rate == 50
    np.testing.assert_array_equal(data.X[0], VALUES)


@pytest.mark.parametrize("end", ["2", "2.0,0.1", "\0" * 500, "2.0,\0\0\0", "\x1a", ";shutdown: switched off\n"])
def test_end_of_an_interrupted_log_is_skipped(write_file, end):
    data = read(write_file("a.csv", "time,x,y\n" + format_rows("{time},{x},{y}") + end))
    np.testing.assert_array_equal(data.X[0], VALUES)


def test_complete_last_row_needs_no_line_break(write_file):
    data = read(write_file("a.csv", "time,x,y\n" + format_rows("{time},{x},{y}").rstrip()))
    np.testing.assert_array_equal(data.X[0], VALUES)


@pytest.mark.parametrize("cell", ["-nan(ind)", "1.#QNAN", "#DIV/0!"])
def test_spellings_of_nan(write_file, cell):
    data = read(write_file("a.csv", "x,y\n" + format_rows("{x},{y}") + f"{cell},1\n"))
    assert np.argwhere(np.isnan(data.X[0])).tolist() == [[0, 100]]


@pytest.mark.parametrize("mark", [".", " ", "\N{NO-BREAK SPACE}"])
def test_thousands_mark_before_a_decimal_comma(write_file, mark):
    data = read(write_file("a.csv", f"x;y\n0,5;1{mark}012,87\n0,25;998,5\n"))
    assert data.X[0, 1].tolist() == [1012.87, 998.5]


def test_named_values_are_not_ignored_as_text(write_file):
    with pytest.raises(InputError, match=r"'column_2': cells such as 'y=.*hold a name and a number"):
        read(write_file("a.csv", format_rows("{x},y={y}")))


def test_sensor_that_fails_at_first_is_not_ignored_as_text(write_file):
    path = write_file("a.csv", "x,y\n" + format_rows("{x},ERR") + "1,ERR\n" * 50 + format_rows("{x},{y}"))
    with pytest.raises(InputError, match="`missing_values='ERR'`"):
        read(path)
    np.testing.assert_array_equal(read(path, missing_values="ERR").X[0, :, 150:], VALUES)
