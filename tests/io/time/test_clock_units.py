"""The unit of a time column, and clocks that cannot be trusted."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from tschorus import InputError, read
from tschorus.data.settings import ReadSettings
from tschorus.deployment.streaming.chunks import TableParser
from tschorus.io.formats.frames import build_frame_table

ROWS = np.arange(300)
SIGNAL = np.sin(ROWS / 9).round(4)
UNIX_START = 1_715_677_200


def list_dates(step_seconds, row_count=300):
    return [datetime(2024, 5, 14, 9) + timedelta(seconds=row * step_seconds) for row in range(row_count)]


@pytest.mark.parametrize(
    ("start", "step", "unit"),
    [(10**9, 20_000, "us"), (18 * 10**11, 2 * 10**7, "ns"), (26 * 10**14, 2 * 10**7, "ns")],
)
def test_uptime_in_the_range_of_unix_times_has_no_rate(write_file, start, step, unit):
    path = write_file("a.csv", {"timestamp": start + step * ROWS, "x": SIGNAL})
    assert read(path).rate is None
    assert read(path, time_unit=unit).rate == 50


@pytest.mark.parametrize("scale", [1, 10**3, 10**6])
@pytest.mark.parametrize("step", [1, 20, 600, 3600, 86_400])
def test_slow_unix_clock_keeps_its_rate(write_file, scale, step):
    path = write_file("a.csv", {"timestamp": (UNIX_START + step * ROWS) * scale, "x": SIGNAL})
    assert read(path).rate == pytest.approx(1 / step, rel=1e-5)


def test_given_rate_overrides_an_apparent_unix_clock(write_file):
    data = read(write_file("a.csv", {"timestamp": 16 * 10**14 + 2 * 10**7 * ROWS, "x": SIGNAL}), rate=50)
    np.testing.assert_array_equal(data.X[0, 0], SIGNAL)


def test_uptime_of_a_stream_does_not_become_unix_time():
    parser = TableParser(ReadSettings(), None)
    for times in (799_000_000 + 20_000 * ROWS[:20], [800_020_000]):
        [chunk] = parser.parse_table(build_frame_table(pl.DataFrame({"time": times, "x": SIGNAL[: len(times)]})))
        assert chunk.clock.unit is None


def test_row_before_the_clock_was_set_does_not_hide_unix_times(write_file):
    times = np.append(0, 1000 * UNIX_START + 20 * ROWS[1:])
    assert read(write_file("a.csv", {"time": times, "x": SIGNAL}), window=50).rate == 50


@pytest.mark.parametrize(
    ("name", "step"), [("timeMs", 20), ("TimeUS", 20_000), ("sensorTimestampNs", 2 * 10**7), ("ElapsedSeconds", 0.02)]
)
def test_unit_in_a_camel_case_name(write_file, name, step):
    data = read(write_file("a.csv", {name: step * ROWS, "x": SIGNAL}))
    assert (data.channels, data.rate) == (["x"], 50)


def test_much_lower_rate_resamples(write_file):
    data = read(write_file("a.csv", {"time": ROWS / 1000, "x": SIGNAL}), rate=10)
    assert data.X.shape == (1, 1, 3)


def test_file_in_fractional_milliseconds_is_not_upsampled(write_file):
    write_file("data/a.csv", {"time": ROWS / 50, "x": SIGNAL})
    path = write_file("data/b.csv", {"time": 20 * ROWS + 0.1, "x": SIGNAL})
    with pytest.raises(InputError, match=r"b.csv give 0.05 Hz where 50 Hz is expected.*`time_unit`"):
        read(path.parent, window=50)


def test_clock_without_a_complete_tick_gives_no_rate(write_file):
    for name, first, end in (("a", 500, 900), ("b", 100, 800), ("c", 0, 2500)):
        times = [f"{date:%Y-%m-%d %H:%M}" for date in list_dates(0.1, end)[first:]]
        path = write_file(f"data/{name}.csv", {"time": times, "x": np.sin(np.arange(first, end))})
    data = read(path.parent, window=100)
    assert (data.rate, len(data)) == (10, 4 + 7 + 25)


def test_times_without_leading_zeros(write_file):
    times = [f"{date.year}/{date.month}/{date.day} {date.hour}:{date.minute}:{date.second}" for date in list_dates(1)]
    data = read(write_file("a.csv", {"time": times, "x": SIGNAL}))
    assert (data.rate, data.starts[0]) == (1, np.datetime64("2024-05-14T09:00"))


def test_milliseconds_without_leading_zeros_do_not_reorder_rows(write_file):
    times = [f"{date:%H:%M:%S}.{date.microsecond // 1000}" for date in list_dates(0.02)]
    with pytest.raises(InputError, match="smoother in file order"):
        read(write_file("a.csv", {"time": times, "x": SIGNAL}))


def test_twelve_hour_clock_without_am_and_pm_is_refused(write_file):
    path = write_file("a.csv", {"time": [f"{date:%Y-%m-%d %I:%M:%S}" for date in list_dates(60)], "x": SIGNAL})
    with pytest.raises(InputError, match=r"line 242.*from 12 back to 1"):
        read(path, window=10)


def test_two_digit_year_first_is_refused_and_the_advice_works(write_file):
    path = write_file("a.csv", {"time": [f"{date:%y/%m/%d %H:%M}" for date in list_dates(600)], "x": SIGNAL})
    with pytest.raises(InputError, match=r"advances by a year.*'%y/%m/%d %H:%M'"):
        read(path)
    assert read(path, time_format="%y/%m/%d %H:%M").starts[0] == np.datetime64("2024-05-14T09:00")


@pytest.mark.parametrize("step_ms", [5, 19.98, 20, 66.67, 200])
@pytest.mark.parametrize("uptime_days", [0.02, 15, 19.9, 24])
def test_android_uptime_of_a_motion_sensor_is_no_unix_time(write_file, step_ms, uptime_days):
    times = (uptime_days * 86_400e9 + step_ms * 1e6 * ROWS).astype(np.int64)
    path = write_file("a.csv", {"timestamp": times} | dict.fromkeys("xyz", SIGNAL))
    assert read(path).rate is None
    assert read(path, time_unit="ns").rate == pytest.approx(1000 / step_ms, rel=1e-4)


@pytest.mark.parametrize(("scale", "step"), [(10**6, 0.02), (10**6, 600), (10**3, 20), (1, 86_400)])
def test_unix_clock_of_a_motion_sensor_keeps_its_rate(write_file, scale, step):
    times = np.round((UNIX_START + step * ROWS) * scale).astype(np.int64)
    assert read(write_file("a.csv", {"time": times, "acc_x": SIGNAL})).rate == pytest.approx(1 / step, rel=1e-4)


@pytest.mark.parametrize(
    ("step", "time_format", "length"),
    [
        (0.25, "%H%M%S.%f", 9),
        (0.25, "%H%M%S%f", 9),
        *((step, "%H%M%S", 6) for step in (1, 10, 30, 60, 600)),
    ],
)
def test_times_of_day_without_separators(write_file, step, time_format, length):
    times = [f"{date:{time_format}}"[:length].removeprefix("0") for date in list_dates(step)]
    data = read(write_file("a.csv", {"time": times, "x": SIGNAL}), window=100)
    assert data.rate == pytest.approx(1 / step, rel=1e-5)
    np.testing.assert_allclose(data.starts, 9 * 3600 + step * np.array([0, 100, 200]))


def test_four_digit_times_are_refused_and_the_advice_works(write_file):
    path = write_file("a.csv", {"time": [int(f"{date:%H%M}") for date in list_dates(300)], "x": SIGNAL})
    with pytest.raises(InputError, match=r"skip from 59 to 100.*'%H%M'"):
        read(path, window=100)
    assert read(path, window=100, time_format="%H%M").starts.tolist() == [32_400, 62_400, 92_400]


def test_stream_keeps_the_format_of_times_without_separators():
    parser = TableParser(ReadSettings(), None)
    for times, expected in (([90056, 90057, 90058, 90059, 90100], 32_460), ([90101], 32_461)):
        [chunk] = parser.parse_table(build_frame_table(pl.DataFrame({"time": times, "x": SIGNAL[: len(times)]})))
        assert chunk.clock.to_display_times(chunk.times)[-1] == expected


@pytest.mark.parametrize(
    "times", [50 * ROWS[:100], 100 * np.delete(ROWS[:58], 20), 1000 * np.delete(ROWS[:58], 20), ROWS + ROWS // 30 * 70]
)
def test_counter_with_valid_digits_is_no_time_of_day(write_file, times):
    data = read(write_file("a.csv", {"time": times, "x": SIGNAL[: len(times)]}), window=10)
    assert (data.rate, data.starts[1]) == (None, times[10])


@pytest.mark.parametrize(
    "format_time",
    [
        lambda minutes: f"{minutes // 60}:{minutes % 60:02}:00",
        lambda minutes: f"{minutes // 60:03}:{minutes % 60:02}:00.000",
        lambda minutes: str(timedelta(minutes=minutes)),
    ],
)
def test_elapsed_times_beyond_a_day(write_file, format_time):
    path = write_file("a.csv", {"time": [format_time(30 * row) for row in range(300)], "x": SIGNAL})
    labels = write_file("labels.csv", "start,end,label\n00:00:00,50:00:00,a\n50:00:00,150:00:00,b\n")
    data = read(path, labels=labels, window=100)
    assert (data.starts.tolist(), data.y.tolist()) == ([0, 180_000, 360_000], ["a", "b", "b"])
