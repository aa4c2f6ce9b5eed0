import numpy as np
import pytest

from tschorus.data.clocks import SECOND, Clock
from tschorus.data.recordings import TimeAxis
from tschorus.evaluation.report.signal_charts import LabelledAxis, format_value_range

STEPS = np.arange(31.0)


@pytest.mark.parametrize(
    ("time_axis", "title", "first", "last"),
    [
        (TimeAxis(), "time (steps)", "0", "30"),
        (TimeAxis(rate=10), "time (s)", "0", "3"),
        (TimeAxis(1.7e12 + 10 * STEPS, Clock("unix", "ms")), "time (Unix ms)", "1700000000000", "1700000000300"),
        (TimeAxis(SECOND * STEPS / 100, Clock("date", "us")), "time, from 1970-01-01", "00:00:00.000", "00:00:00.300"),
        (TimeAxis(SECOND * STEPS * 3600, Clock("date", "us")), "time, from 1970-01-01", "01-01 00:00", "01-02 06:00"),
    ],
)
def test_time_axis_uses_the_terms_of_the_recording(time_axis, title, first, last):
    axis = LabelledAxis.from_time_axis(time_axis, 0, 31)
    assert (axis.title, axis.ticks[0], axis.ticks[-1][0]) == (title, (first, 0), last)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([-1.234, np.nan, 2.5], ("-1.23", "2.5")),
        ([101325.1, 101325.4], ("101325.1", "101325.4")),
        ([7.0], ("7", "7")),
        ([np.nan], ("", "")),
    ],
)
def test_value_range_has_enough_digits(values, expected):
    assert format_value_range([np.array(values)]) == expected
