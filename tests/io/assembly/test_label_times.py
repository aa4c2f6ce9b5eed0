"""The unit and the origin of a label table's times, and the spelling of labels."""

import re
from datetime import datetime, timedelta

import numpy as np
import pytest

from tschorus import InputError, read

ROWS = np.arange(3000)
CLOCKS = {
    "seconds": {"time": ROWS / 50},
    "milliseconds": {"time_ms": 20 * ROWS},
    "uptime": {"time": 12.5 + ROWS / 50},
    "long uptime": {"time_ms": 7_654_321 + 20 * ROWS},
    "excerpt": {"time": 600 + ROWS / 50},
    "no unit": {"time": 5000 + 20 * ROWS},
    "hhmmss": {"time": 90_030 + ROWS / 50 + 40 * (ROWS >= 1500)},
    "unix": {"time": 1_715_677_200_000 + 20 * ROWS},
    "dates": {"time": [datetime(2024, 5, 6, 9) + timedelta(milliseconds=20 * row) for row in range(3000)]},
}
EXPECTED_LABELS = list("aabbcc")


@pytest.fixture
def read_labels(write_file, make_noise):
    def read_labels(clock, bounds, header="start,end,label", **options):
        rows = "".join(f"{start},{end},{label}\n" for start, end, label in zip(bounds, bounds[1:], "abc", strict=False))
        path = write_file("a.csv", CLOCKS[clock] | {"x": make_noise(3000)})
        return read(path, labels=write_file("labels.csv", f"{header}\n{rows}"), window=500, **options).y.tolist()

    return read_labels


@pytest.mark.parametrize(
    ("clock", "scale"), [("seconds", 50), ("seconds", 1000), ("unix", 1000), ("milliseconds", 1), ("milliseconds", 50)]
)
def test_times_in_another_unit_are_refused_and_the_advice_works(read_labels, clock, scale):
    bounds = [scale * seconds for seconds in (0, 20, 40, 60)]
    with pytest.raises(InputError, match="have no unit") as error:
        read_labels(clock, bounds)
    [label_columns] = re.findall(r"`label_columns='(.*?)'`", str(error.value))
    assert read_labels(clock, bounds, label_columns=label_columns) == EXPECTED_LABELS


@pytest.mark.parametrize(("bounds", "expected"), [([0, 20, 40, 3000], "aabbcc"), ([0, 50, 200, 300], "aaaaab")])
def test_table_may_extend_beyond_the_recording(read_labels, bounds, expected):
    assert read_labels("seconds", bounds) == list(expected)


def test_unit_in_a_camel_case_name(read_labels):
    assert read_labels("seconds", [0, 20_000, 40_000, 60_000], "startMs,endMs,label") == EXPECTED_LABELS


@pytest.mark.parametrize("prefix", ["00", "09", "06/05/2024 09", "05/06/2024 09"])
def test_recording_resolves_elapsed_times_and_the_order_of_day_and_month(read_labels, prefix):
    bounds = [f"{prefix}:{time}" for time in ("00:00", "00:20", "00:40", "01:00")]
    assert read_labels("dates", bounds) == EXPECTED_LABELS


def test_serial_dates_of_a_spreadsheet(read_labels):
    assert (
        read_labels("dates", [f"{45418.375 + seconds / 86400:.10f}" for seconds in (0, 20, 40, 60)]) == EXPECTED_LABELS
    )


def test_one_dated_table_labels_consecutive_recordings(write_file, make_noise):
    path = write_file("a.csv", CLOCKS["unix"] | {"id": ROWS // 500, "x": make_noise(3000)})
    starts = 1_715_677_200 + np.array([40, 0, 20])
    labels = write_file("labels.csv", {"start": starts, "end": starts + 20, "label": list("cab")})
    assert read(path, labels=labels).y.tolist() == EXPECTED_LABELS
    assert read(path, labels=labels, label_columns="end=next").y.tolist() == EXPECTED_LABELS


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("1", "1.0", ["1", "1"]),
        ("True", "TRUE", ["TRUE", "TRUE"]),
        ("1.0", "2.0", ["1.0", "2.0"]),
        ("01", "1", ["01", "1"]),
    ],
)
def test_spellings_of_one_value_are_one_class(write_file, make_noise, first, second, expected):
    write_file("data/a.csv", {"x": make_noise(20), "label": [first] * 20})
    path = write_file("data/b.csv", {"x": make_noise(20), "label": [second] * 20})
    assert read(path.parent).y.tolist() == expected


@pytest.mark.parametrize("prefix", ["", "00:"])
@pytest.mark.parametrize("clock", ["seconds", "uptime", "long uptime", "excerpt"])
def test_stopwatch_times_count_from_the_first_row(read_labels, clock, prefix):
    assert read_labels(clock, [prefix + time for time in ("00:00", "00:20", "00:40", "01:00")]) == EXPECTED_LABELS


@pytest.mark.parametrize("first", ["00:00", "10:00"])
def test_times_that_fit_only_the_clock_follow_it(read_labels, first):
    assert read_labels("excerpt", [first, "10:20", "10:40", "11:00"], "start (mm:ss),end,label") == EXPECTED_LABELS


def test_times_that_fit_both_origins_are_refused(read_labels):
    with pytest.raises(InputError, match=r"starts at 12.5 s.*first row or from its zero"):
        read_labels("uptime", ["00:00:15", "00:00:35", "00:00:55"])


def test_stopwatch_times_need_the_unit_of_the_clock(read_labels):
    bounds = ["00:00:00", "00:00:20", "00:00:40", "00:01:00"]
    with pytest.raises(InputError, match="`time_unit`"):
        read_labels("no unit", bounds)
    assert read_labels("no unit", bounds, time_unit="ms") == EXPECTED_LABELS


@pytest.mark.parametrize(
    "bounds", [[90_030, 90_050, 90_110, 90_130], [32_430, 32_450, 32_470, 32_490], [0, 20, 40, 60]]
)
def test_numbers_for_a_clock_without_separators(read_labels, bounds):
    assert read_labels("hhmmss", bounds) == EXPECTED_LABELS


def test_numbers_that_span_the_duration_count_from_the_first_row(read_labels):
    assert read_labels("uptime", [0, 20, 40, 60]) == EXPECTED_LABELS
    assert read_labels("uptime", [0, 32.5, 52.5, 72.5]) == EXPECTED_LABELS


def test_seconds_with_a_fraction_in_the_name(read_labels):
    header = "Begin Time - ss.msec,End Time - ss.msec,label"
    assert read_labels("unix", ["0.0", "20.0", "40.0", "60.0"], header) == EXPECTED_LABELS


def test_label_beside_several_spellings_of_the_times(write_file, make_noise):
    names = [
        f"{role} - {unit}" for role in ("Begin Time", "End Time", "Duration") for unit in ("hh:mm:ss.ms", "ss.msec")
    ]
    lines = [
        [
            *(cell for time in (start, start + 20, 20) for cell in (f"0{timedelta(seconds=time)}.000", f"{time}.0")),
            label,
        ]
        for start, label in zip((0, 20, 40), "abc", strict=True)
    ]
    labels = write_file("labels.txt", "".join("\t".join(cells) + "\n" for cells in [[*names, "Gait"], *lines]))
    path = write_file("take.csv", CLOCKS["seconds"] | {"x": make_noise(3000)})
    assert read(path, labels=labels, window=500).y.tolist() == EXPECTED_LABELS
