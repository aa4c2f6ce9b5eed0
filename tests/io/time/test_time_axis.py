from datetime import datetime, timedelta, timezone

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tschorus import InputError, read
from tschorus.deployment.timeline import build_case_table

START_TIME = datetime(2024, 5, 14, 9)


def format_minutes(count, suffix="", start=START_TIME):
    return [f"{start + timedelta(minutes=minute):%Y-%m-%dT%H:%M:%S}{suffix}" for minute in range(count)]


def get_first_channel(data):
    return [case[0].tolist() for case in data.X]


def make_indexed_frame(times, name="time"):
    return pl.DataFrame({name: times, "x": np.arange(len(times), dtype=float)})


@pytest.mark.parametrize("offset", ["+02:00", "-05:00", "+05:30"])
def test_output_times_keep_utc_offset(offset):
    data = read(make_indexed_frame(format_minutes(20, offset)), window=10)
    assert data.starts[1].isoformat() == f"2024-05-14T09:10:00{offset}"
    assert build_case_table(data)["start"][1] == f"2024-05-14T09:10:00.000000{offset}"


@pytest.mark.parametrize("library", ["text", "pandas", "polars"])
def test_utc_offset_follows_daylight_saving(library):
    times = pd.date_range("2024-10-27 00:00", periods=4, freq="h", tz="UTC").tz_convert("Europe/Berlin")
    frame = pd.DataFrame({"time": times.astype(str) if library == "text" else times, "x": [1.0, 2, 3, 4]})
    data = read(pl.from_pandas(frame) if library == "polars" else frame, window=1)
    assert [start.isoformat()[11:] for start in data.starts[:2]] == ["02:00:00+02:00", "02:00:00+01:00"]


def test_utc_times_stay_timezone_aware():
    table = build_case_table(read(make_indexed_frame(format_minutes(4, "Z"))))
    assert table["start"][0] == START_TIME.replace(tzinfo=timezone(timedelta(0)))


BERLIN_START_UNIX_TIME = 1_715_670_000


@pytest.mark.parametrize(
    ("times", "start", "end", "zone"),
    [
        (format_minutes(60, "+02:00"), "09:10:00", "09:20:00", None),
        (format_minutes(60, "+02:00"), "2024-05-14 09:10", "2024-05-14 09:20", None),
        (format_minutes(60, "+02:00"), "2024-05-14T07:10:00Z", "2024-05-14T07:20:00Z", None),
        (format_minutes(60, "+09:00", START_TIME - timedelta(hours=3)), "06:10:00", "06:20:00", None),
        (format_minutes(60, "Z"), "11:10:00", "11:20:00", "Europe/Berlin"),
        (format_minutes(60), "2024-05-14T07:10:00Z", "2024-05-14T07:20:00Z", "+02:00"),
        (BERLIN_START_UNIX_TIME + 60 * np.arange(60), "09:10:00", "09:20:00", "Europe/Berlin"),
        (format_minutes(60, start=START_TIME + timedelta(hours=14, minutes=45)), "23:55:00", "00:05:00", None),
        (format_minutes(60, start=START_TIME + timedelta(hours=14, minutes=55)), "00:05:00", "00:15:00", None),
        (
            [time[11:] for time in format_minutes(60, start=START_TIME + timedelta(hours=14, minutes=55))],
            "00:05:00",
            "00:15:00",
            None,
        ),
    ],
)
def test_label_times_are_aligned_across_zones_and_midnight(times, start, end, zone):
    labels = pl.DataFrame({"start": [start], "end": [end], "label": ["a"]})
    assert get_first_channel(read(make_indexed_frame(times), labels=labels, window=10, time_zone=zone)) == [
        list(range(10, 20))
    ]
    if zone:
        with pytest.raises(InputError, match="`time_zone"):
            read(make_indexed_frame(times), labels=labels, window=10)


@given(st.integers(8, 300), st.integers(1, 40), st.sampled_from([0, 0.3, 0.5]), st.integers(0, 3))
def test_clock_restart_does_not_interleave_rows(first, second, phase, restart_time):
    times = np.concatenate([np.arange(first), restart_time + phase + np.arange(second)]) / 25
    data = read(make_indexed_frame(times), window=1)
    assert np.ravel(data.X).tolist() == list(range(first + second))


def test_clock_restart_splits_windows_or_raises():
    frame = make_indexed_frame(np.r_[0:105, 0:12] / 25)
    assert [rows[0] for rows in get_first_channel(read(frame, window=10))] == [*range(0, 100, 10), 105]
    with pytest.raises(InputError, match=r"row 105.*time starts again.*`id"):
        read(frame)


def test_repeated_daylight_saving_hour_keeps_row_order():
    night = datetime(2024, 10, 27, 1)
    for times in (format_minutes(120, start=night) + format_minutes(90, start=night + timedelta(hours=1)),):
        for time_column in (times, [time[11:] for time in times]):
            assert np.ravel(read(make_indexed_frame(time_column), window=30).X).tolist() == list(range(210))


@pytest.mark.parametrize("bits", [16, 32])
def test_counter_overflow_is_unwrapped(bits):
    data = read(make_indexed_frame((2**bits - 1000 + 20 * np.arange(8000)) % 2**bits, "time_ms"))
    assert (get_first_channel(data), data.rate) == ([list(range(8000))], 50)


@pytest.mark.parametrize("late_rows", [[5], [5, 6, 7], [5, 40], [0]])
def test_late_rows_are_sorted(late_rows):
    order = [row for row in range(60) if row not in late_rows] + late_rows
    assert get_first_channel(read(make_indexed_frame(np.arange(60) / 10)[order])) == [list(range(60))]


def test_descending_times_are_sorted():
    assert get_first_channel(read(make_indexed_frame(format_minutes(30)).reverse())) == [list(range(30))]


@pytest.mark.parametrize("rates", [(25, 100), (100, 25), (50, 60), (10, 400), (50, 100, 50)])
@pytest.mark.parametrize("jitter", [0, 0.2])
def test_window_duration_is_constant_across_rate_changes(make_sensor_columns, rates, jitter):
    parts = [
        pl.DataFrame(make_sensor_columns(rate, 10 * n, 10 * n + 10, jitter, frequency=0.5))
        for n, rate in enumerate(rates)
    ]
    data = read(pl.concat(parts), window="2s")
    assert len(data) >= 5 * len(rates) - 1
    np.testing.assert_allclose(data.ends - data.starts, 2 - 1 / data.rate, atol=0.05)
    for case, start in zip(data.X, data.starts, strict=True):
        np.testing.assert_allclose(case[0], np.sin(np.pi * (start + np.arange(case.shape[1]) / data.rate)), atol=0.1)


def test_jitter_and_packet_loss_are_not_resampled(make_sensor_columns):
    frame = pl.DataFrame(make_sensor_columns(100, end=60, jitter=0.45)).filter(
        ~pl.int_range(pl.len()).is_between(900, 904)
    )
    data = read(frame, window=100)
    np.testing.assert_array_equal(np.asarray(data.X)[:, 0].ravel(), frame["x"][:5900])


def test_rate_option_resamples_file_with_other_rate(make_sensor_columns):
    data = read(pl.DataFrame(make_sensor_columns(100)), rate=25, window="2s")
    assert (data.X.shape, data.starts.tolist()) == ((4, 2, 50), [0, 2, 4, 6])


def format_mm_ss(seconds):
    return [f"{second // 60 % 60:02}:{second % 60:02}" for second in seconds]


def test_minutes_and_seconds_are_not_parsed_as_hours():
    frame = make_indexed_frame(format_mm_ss(range(300)))
    with pytest.raises(InputError, match=r"hours and minutes, or minutes and seconds.*'%M:%S'"):
        read(frame)
    assert read(frame, time_format="%M:%S").rate == 1
    assert read(frame, time_format="%H:%M").rate == pytest.approx(1 / 60, rel=1e-4)
    assert read(frame.rename({"time": "Time (mm:ss)"})).rate == 1
    assert read(make_indexed_frame([f"00:{tenth / 10:04.1f}" for tenth in range(300)])).rate == 10
    assert get_first_channel(read(make_indexed_frame(format_mm_ss(range(3500, 3700))))) == [list(range(200))]


@pytest.mark.parametrize("times", [np.arange(600.0) + 0.0, 1_700_000_000 + np.arange(600)])
def test_minutes_and_seconds_in_label_table(times):
    frame = make_indexed_frame(times, "time_s")
    labels = pl.DataFrame({"start": ["00:00", "04:00"], "end": ["04:00", "10:00"], "label": ["a", "b"]})
    assert read(frame, labels=labels, window=120).y.tolist() == list("aabbb")
    assert len(read(frame, labels=labels[:1], window=120, time_format="%M:%S")) == 2


def test_label_table_with_ambiguous_time_format_raises():
    labels = pl.DataFrame({"start": ["00:00"], "end": ["04:00"], "label": ["a"]})
    with pytest.raises(InputError, match="`time_format"):
        read(make_indexed_frame(np.arange(600), "time_s"), labels=labels, window=60)


@pytest.mark.parametrize("hours", [[23.99, 24], [6, 20], [18, 32], [8, 23, 31, 47.5]])
def test_times_of_day_keep_their_order_across_midnight_and_gaps(hours):
    seconds = np.concatenate([round(3600 * hour) + np.arange(30) for hour in hours])
    frame = make_indexed_frame(
        [f"{second // 3600 % 24:02}:{second // 60 % 60:02}:{second % 60:02}" for second in seconds]
    )
    data = read(frame, window=1)
    assert (np.ravel(data.X).tolist(), data.starts.tolist()) == (list(range(len(seconds))), seconds.tolist())
