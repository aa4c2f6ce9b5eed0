"""Invariants of the choice of the time column and of the row order."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tschorus import InputError, read
from tschorus.io.read import read_like, read_unlabelled

few_examples = settings(max_examples=20)
seeds = st.integers(0, 999)


def make_signal(seed, row_count=120):
    return np.random.default_rng(seed).normal(size=row_count).cumsum().round(3)


@few_examples
@given(seeds, st.sampled_from(["t", "ts", "min", "seconds", "time", "timestamp", "step", "x [s]"]), st.booleans())
def test_measurement_never_orders_the_rows(seed, name, is_quantized):
    measurement = 12 + np.random.default_rng([seed, 1]).normal(size=120).round(1 if is_quantized else 6)
    data = read(pl.DataFrame({name: measurement, "a": make_signal(seed)}))
    assert (data.X[0, -1].tolist(), data.rate) == (make_signal(seed).tolist(), None)


@few_examples
@given(seeds, st.sampled_from(["t", "time"]), st.sampled_from([0, 0.2]))
def test_shuffled_clock_is_sorted_and_moved_rows_are_counted(seed, name, jitter):
    rng = np.random.default_rng(seed)
    times, order = (np.arange(120) + rng.uniform(-jitter, jitter, 120)) / 8, rng.permutation(120)
    data = read(pl.DataFrame({name: times, "a": make_signal(seed)})[order])
    assert data.X[0, 0].tolist() == make_signal(seed).tolist()
    assert any(f"moved {np.count_nonzero(order != np.arange(120))} row(s)" in note for note in data.notes)


def test_uneven_shuffled_times_are_sorted_only_with_evidence(make_noise):
    times = np.random.default_rng(0).exponential(size=120).cumsum()
    order = np.random.default_rng(1).permutation(120)
    smooth = pl.DataFrame({"time": times, "a": make_signal(0)})
    assert read(smooth[order]).X.tolist() == read(smooth).X.tolist()
    rough = pl.DataFrame({"time": times, "a": make_noise(120)})
    with pytest.raises(InputError, match=r"column 'time'.*`time`.*`channels`"):
        read(rough[order])
    assert read(rough[order], time="time").X.tolist() == read(rough).X.tolist()
    assert read(rough[order], channels="a,time").X[0, 0].tolist() == rough["a"][order].to_list()


def test_newest_first_file_keeps_ties_and_runs_in_order():
    frame = pl.DataFrame({"time_s": np.tile(np.arange(60) // 2, 2), "a": make_signal(0)})
    assert np.ravel(read(frame.reverse(), window=10).X).tolist() == make_signal(0).tolist()


def test_constant_column_yields_to_a_clock():
    frame = pl.DataFrame({"timestamp": [1_700_000_000] * 120, "t": np.arange(120) / 4, "a": make_signal(0)})
    assert (read(frame).rate, read(frame).channels) == (4, ["a"])


@few_examples
@given(st.integers(0, 700), st.integers(70, 400), st.sampled_from(["%d/%m/%Y", "%Y-%m-%d"]), st.booleans())
def test_dates_with_mixed_day_and_month_are_refused(first_day, day_count, date_format, is_mixed):
    dates = [datetime(2020, 1, 1) + timedelta(days=first_day + day) for day in range(day_count)]
    cells = [date.replace(month=date.day, day=date.month) if is_mixed and date.day <= 12 else date for date in dates]
    frame = pl.DataFrame({"date": [cell.strftime(date_format) for cell in cells], "a": make_signal(0, day_count)})
    if is_mixed:
        with pytest.raises(InputError, match=r"row \d+, column 'date'.*no single format"):
            read(frame)
    else:
        assert read(frame).X[0, 0].tolist() == frame["a"].to_list()


SPLIT_TIMES = {
    "year,month,day,hour,minute,second": "%Y,%m,%d,%H,%M,%S.%f",
    "YY,MM,DD,hh,mm,ss,us": "%Y,%m,%d,%H,%M,%S,%f",
    "year,doy,time": "%Y,%j,%H:%M:%S.%f",
    "Datum,Uhrzeit": "%d.%m.%Y,%H:%M:%S.%f",
    "date,time,microseconds": "%Y%m%d,%H:%M:%S,%f",
    "timestamp,us": "%Y-%m-%d %H:%M:%S,%f",
    "date,hour,min,sec": "%Y-%m-%d,%H,%M,%S.%f",
    "Date,Time": "%d/%m/%Y,%H:%M:%S.%f",
    "when": "%Y-%m-%dT%H.%M.%S.%f",
    "": "%Y,%m,%d,%H,%M,%S,%f",
}


@pytest.mark.parametrize("names", SPLIT_TIMES)
@settings(max_examples=3)
@given(offset=st.integers(0, 40))
def test_split_time_is_one_clock(tmp_path_factory, names, offset):
    start = datetime(2023, 12, 31, 23, 59, 30) + timedelta(seconds=offset)
    times = [start + timedelta(seconds=row / 4) for row in range(120)]
    rows = [f"{time:{SPLIT_TIMES[names]}},{value}" for time, value in zip(times, make_signal(0), strict=True)]
    path = tmp_path_factory.mktemp("split") / "a.csv"
    path.write_text("\n".join([f"{names},a" if names else "", *rows]))
    data = read(path, window=40)
    assert (data.rate, data.groups, data.starts.tolist()) == (4, None, times[::40])
    assert np.ravel(data.X).tolist() == make_signal(0).tolist()


@pytest.mark.parametrize(
    ("name", "time_format", "rate"), [("start", "%Y%m%d%H%M", 1 / 1800), ("time", "%Y-%m-%d %H:%M:%S:250", 1 / 1800)]
)
def test_other_timestamp_spellings_give_the_rate(name, time_format, rate):
    times = [f"{datetime(2023, 5, 30) + timedelta(minutes=30 * row):{time_format}}" for row in range(120)]
    data = read(pl.DataFrame({name: times, "a": make_signal(0)}), time=name)
    assert data.rate == pytest.approx(rate, rel=1e-4)


def test_seconds_and_nanoseconds_are_one_clock():
    seconds, nanoseconds = np.divmod(1_700_000_000 * 10**9 + np.arange(120) * 5 * 10**7, 10**9)
    data = read(pl.DataFrame({"header.stamp.secs": seconds, "header.stamp.nsecs": nanoseconds, "a": make_signal(0)}))
    assert (data.channels, data.rate) == (["a"], 20)


def test_measurements_with_field_names_stay_channels():
    rng = np.random.default_rng(0)
    columns = {name: rng.integers(1, 20, 120) for name in ("h", "m", "min", "max")}
    assert read(pl.DataFrame({"time": np.arange(120) / 4} | columns)).channels == list(columns)


@pytest.mark.parametrize(
    ("first", "steps_per_unit", "rate"),
    [(738_000, 24, 1 / 3600), (738_000, 100, 100), (45_000, 86_400, 1), (45_000, 120, None)],
)
def test_serial_dates_are_days(first, steps_per_unit, rate):
    frame = pl.DataFrame({"time": first + np.arange(120) / steps_per_unit, "a": make_signal(0)})
    assert read(frame).rate == (rate and pytest.approx(rate, rel=1e-4))


def test_invalid_time_field_is_reported_with_its_row():
    hours = np.arange(48)
    frame = pl.DataFrame(
        {"year": 2024, "month": [*[3] * 47, 141], "day": 1 + hours // 24, "hour": hours % 24, "a": 1.5}
    )
    with pytest.raises(InputError, match=r"row 47, column 'month'.*`channels`"):
        read(frame)


@pytest.mark.parametrize("names", ["X[s],a,X[s],b", "t1,a,t2,b", "time_a,a,time_b,b", "a Time (s),a,b Time (s),b"])
@settings(max_examples=3)
@given(rate=st.sampled_from([20, 37, 50]), delay=st.sampled_from([0, 0.5]))
def test_signals_are_aligned_by_their_own_time_columns(tmp_path_factory, names, rate, delay):
    rows = []
    for row in range(200):
        times = [row / 50, delay + row / rate]
        rows.append(",".join(f"{time},{np.sin(3 * time)}" if time < 4 else "," for time in times))
    path = tmp_path_factory.mktemp("signals") / "a.csv"
    path.write_text("\n".join([names, *rows]))
    data = read(path)
    assert (data.channels, data.rate) == (["a", "b"], 50)
    np.testing.assert_allclose(data.X[0, 0], data.X[0, 1], atol=0.01)
    np.testing.assert_allclose(read_like(path, data.layout).X, data.X)
    assert read(path, time=names.partition(",")[0], channels="a").X.shape == (1, 1, 200)


def test_second_clock_of_each_row_does_not_split_the_table():
    times = np.arange(120) / 4
    frame = pl.DataFrame({"time": times, "a": make_signal(0), "device time": times + 3, "b": make_signal(1)})
    assert read(frame).X[0].tolist() == [make_signal(0).tolist(), make_signal(1).tolist()]


def test_signals_are_aligned_by_their_declared_rates(write_file):
    rows = [f"{np.sin(row / 20)},{np.sin(row / 10) if row < 50 else ''}\n" for row in range(100)]
    data = read(write_file("a.csv", "a,b\n100 Hz,50 Hz\n" + "".join(rows)))
    assert data.rate == 100
    np.testing.assert_allclose(data.X[0, 0], data.X[0, 1], atol=0.01)


@pytest.mark.parametrize("shared", ["sensor_time_ms", "timestamp", "unix_time"])
@settings(max_examples=3)
@given(offset=st.floats(0.2, 1.5))
def test_shared_clock_aligns_the_sensors(tmp_path_factory, shared, offset):
    directory = tmp_path_factory.mktemp("sensors")
    for sensor, delay in (("acc", 0), ("gyro", offset)):
        times = np.arange(200) / 25 + delay
        clocks = {
            "sensor_time_ms": {"timestamp": 1.7e9 + times + delay, shared: 5e6 + 1000 * times},
            "timestamp": {shared: 1.7e9 + times, "sensor_time_ms": 5e6 + 1000 * (times + 100 * delay)},
            "unix_time": {"time": times - delay, shared: 1.7e9 + times},
        }
        pl.DataFrame(clocks[shared] | {"x": np.sin(2 * times)}).write_csv(directory / f"{sensor}.csv")
    data = read(directory)
    assert data.channels == ["acc.x", "gyro.x"]
    np.testing.assert_allclose(data.X[0, 0], data.X[0, 1], atol=0.01)
    assert data.starts[0] == pytest.approx(1.7e9 + offset, abs=0.05)


def test_rate_change_is_resampled_without_a_window():
    times = np.concatenate([np.arange(600) / 20, 30 + np.arange(1000) / 100])
    data = read_unlabelled(pl.DataFrame({"time": times, "a": np.sin(times)}))
    assert data.rate == 20
    np.testing.assert_allclose(data.X[0][0], np.sin(np.arange(800) / 20), atol=0.02)
