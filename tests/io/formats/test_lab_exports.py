"""Exports of laboratory software and apps that have rows or cells besides the samples."""

import json

import numpy as np
import pytest

from tschorus import InputError, read

ROWS = np.arange(300)
VALUES = np.stack([np.sin(ROWS / 7), np.cos(ROWS / 5)]).round(4)


def format_rows(first_cells, separator=",", suffixes=None):
    return "".join(
        separator.join(map(str, [*cells, *values])) + (suffixes or {}).get(row, "") + "\n"
        for row, (cells, values) in enumerate(zip(first_cells, VALUES.T, strict=True))
    )


def format_labchart(unit="mV", has_times=True):
    header = (
        "Interval=\t0.01 s\nExcelDateTime=\t4.5426e+04\t14/05/24 09:00:00\nTimeFormat=\tStartOfBlock\nDateFormat=\t\n"
        f"ChannelTitle=\tECG\tFlow\nRange=\t5.0 {unit}\t2.0 V\nTopValue=\t*\t*\nBottomValue=\t*\t*\n"
    )
    times = [[row / 100] if has_times else [] for row in ROWS]
    return header + format_rows(times, "\t", {3: "\t#* rest", 250: "\t#2 dose 5 mg"})


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_labchart_blocks_with_comments(write_file, newline):
    data = read(write_file("a.txt", (2 * format_labchart()).replace("\n", newline)), window=300)
    assert (data.channels, data.rate) == (["ecg", "flow"], 100)
    np.testing.assert_array_equal(data.X, [VALUES, VALUES])


def test_labchart_blocks_in_different_units_are_refused(write_file):
    with pytest.raises(InputError, match="differ in the setting Range"):
        read(write_file("a.txt", format_labchart() + format_labchart("V")), window=300)


def test_labchart_signal_is_not_taken_for_the_time(write_file):
    data = read(write_file("a.txt", format_labchart(has_times=False)))
    assert data.rate == 100
    np.testing.assert_array_equal(data.X[0], VALUES)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(("unit", "step"), [("min", 1 / 30_000), ("milliSec", 2), (None, None)])
def test_biopac_sample_counts_are_not_data(write_file, unit, step, newline):
    names = f"{unit}\tCH1\tCH2\t\n\t300\t300\t\n" if unit else "CH1\tCH2\t\n300 samples\t300 samples\t\n"
    times = [[f"{row * step:.4g}"] if unit else [] for row in ROWS]
    text = "take.acq\n2 msec/sample\n2 channels\nEMG (5 - 250 Hz)\nmV\nForce\nkg\n" + names + format_rows(times, "\t")
    data = read(write_file("a.txt", text.replace("\n", newline)))
    assert (data.channels, data.rate) == (["ch1", "ch2"], 500)
    np.testing.assert_array_equal(data.X[0], VALUES)


def test_mind_monitor_events_are_not_samples(write_file):
    times = [[f"2024-05-14 09:{row // 60:02}:{row % 60:02}.000", 1] for row in ROWS]
    events = {row: f"\n{times[row][0]},,,,/muse/elements/blink" for row in range(0, 300, 3)}
    header = "TimeStamp,Delta_TP9,RAW_TP9,RAW_AF7,Elements\n"
    data = read(write_file("a.csv", header + format_rows(times, suffixes=events)))
    assert data.rate == 1
    np.testing.assert_array_equal(data.X[0, 1:], VALUES)


def test_sensor_logger_json_without_its_metadata(write_file):
    records = [
        {"sensor": sensor, "time": str(1_715_677_200 * 10**9 + row * 10**7), "seconds_elapsed": str(row / 100)}
        | {"x": str(value)}
        for sensor, values in zip(("Accelerometer", "Gyroscope"), VALUES, strict=True)
        for row, value in enumerate(values)
    ]
    records += [records[5] | {"sensor": "Annotation", "text": "go"}, {"sensor": "Metadata", "version": "3"}]
    data = read(write_file("a.json", json.dumps(records)))
    assert data.rate == 100
    np.testing.assert_allclose(data.X[0], VALUES, atol=1e-4)


def test_firmware_version_is_text(write_file):
    data = read(write_file("a.csv", "firmware,a,b\n" + format_rows([["2.14.3"]] * 300)))
    np.testing.assert_array_equal(data.X[0], VALUES)


def test_integers_below_a_ruled_line_have_no_header(write_file):
    counts = np.random.default_rng(0).integers(500, size=(100, 3))
    text = "Serial Number: A1\nEpoch Period (hh:mm:ss) 00:00:10\n--------\n" + "".join(
        f"{a},{b},{c}\n" for a, b, c in counts
    )
    data = read(write_file("a.csv", text))
    assert data.rate == 0.1
    np.testing.assert_array_equal(data.X[0], counts.T)
