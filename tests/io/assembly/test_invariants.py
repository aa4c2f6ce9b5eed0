"""Properties of assembly: units, start times, unreported losses, and label copies at another rate."""

import re

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tschorus
from tschorus import InputError, read
from tschorus.data.clocks import SECOND, Clock
from tschorus.data.recordings import SensorRecording, TimeAxis
from tschorus.data.units import find_conversion
from tschorus.io.assembly.alignment import apply_start_times, join_sensors
from tschorus.io.read import read_like

property_test = settings(max_examples=25, deadline=None, derandomize=True)


@pytest.mark.parametrize(
    ("unit", "target_unit", "value", "expected"),
    [
        ("mV", "\N{MICRO SIGN}V", 2, 2000),
        ("UV", "Volts", 2e6, 2),
        ("mg", "m/s²", 1000, 9.80665),
        ("g", "kg", 500, 0.5),
        ("G", "uT", 1, 100),
        ("°/s", "rad/s", 180, np.pi),
        ("Deg F", "°C", 212, 100),
        ("MW", "mW", 1, 1e9),
        ("Counts", "count", 3, 3),
    ],
)
def test_conversion(unit, target_unit, value, expected):
    conversion = find_conversion(unit, target_unit)
    assert value * conversion.scale + conversion.offset == pytest.approx(expected)


def test_channel_in_two_units_is_converted_or_refused(tmp_path, write_file, make_noise):
    values = make_noise(50)
    first = write_file("data/a.csv", {"x [g]": values})
    second = write_file("data/b.csv", {"x [mg]": 1000 * values})
    data = read(tmp_path / "data")
    np.testing.assert_allclose(data.X[:, 0], [values, values])
    assert (data.channels, data.units) == (["x [g]"], ["g"])
    assert "Converted x [g] from mg to g in 1 recording(s)." in data.notes
    np.testing.assert_allclose((read(first, window=25) + read(second, window=25)).X[2][0], values[:25])
    with pytest.raises(InputError, match=r"x \[g\]"):
        read([first, write_file("c.csv", {"x [V]": values})])


def test_unit_column_is_converted_or_refused(make_noise):
    values = make_noise(2, 40)
    units = ["kW"] * 20 + ["W"] * 20 + ["°C"] * 40
    raw_values = values.ravel() * np.where(np.array(units) == "W", 1000, 1)
    columns = {"time": np.tile(np.arange(40), 2), "sensor": np.repeat(["power", "temp"], 40), "value": raw_values}
    data = read(pl.DataFrame(columns | {"unit": units}))
    np.testing.assert_allclose(data.X[0], values)
    assert data.units == ["kW", "°C"]
    with pytest.raises(InputError, match="'power' is in 'bar'"):
        read(pl.DataFrame(columns | {"unit": [unit if unit != "W" else "bar" for unit in units]}))


def test_model_converts_new_files_to_its_units(tmp_path, write_file, make_noise):
    def write_recording(name, unit, values):
        return write_file(name, f"time,ecg\ns,{unit}\n" + "".join(f"{row / 10},{x}\n" for row, x in enumerate(values)))

    values = make_noise(160)
    data = read(write_recording("a.csv", "mV", values), window=20)
    tschorus.Classifier().fit(data, np.arange(8) % 2).save(tmp_path / "model.tsc")
    model = tschorus.load(tmp_path / "model.tsc")
    assert model.layout_.units == ("mV",)
    new = write_recording("b.csv", "uV", 1000 * values)
    np.testing.assert_allclose(model.read(new).X, data.X)
    np.testing.assert_allclose(model.predict_proba(read(new, window=20)), model.predict_proba(data), atol=1e-4)
    with pytest.raises(InputError, match=r"'ecg' is in 'mA' in c\.csv, but in 'mV'"):
        model.read(write_recording("c.csv", "mA", values))
    layout_without_units = read(pl.DataFrame({"ecg": values}), window=20).layout
    np.testing.assert_allclose(read_like(new, layout_without_units).X[0][0], 1000 * values[:20])


def make_sensor(name, rate, seconds, start=0.0):
    times = np.arange(seconds * rate) / rate
    axis = TimeAxis(times, Clock("number", "s"), rate, origin=1.7e15 + start * SECOND)
    return SensorRecording("a", np.sin(start + times)[None], (name,), axis, sensor=name)


@property_test
@given(rate=st.sampled_from([4, 10, 25, 64, 100]), seconds=st.integers(5, 40), delay=st.integers(0, 3))
def test_join_keeps_the_whole_shared_time(rate, seconds, delay):
    parts = apply_start_times([make_sensor("a", 100, seconds), make_sensor("b", rate, seconds, start=delay)])
    recording = join_sensors(parts, None)
    assert len(recording) == 100 * (seconds - delay)
    np.testing.assert_allclose(*recording.values, atol=0.1)


@property_test
@given(
    runs=st.lists(st.tuples(st.sampled_from("abcd"), st.integers(1, 40)), min_size=1, max_size=8),
    window=st.integers(2, 30),
)
def test_every_class_and_row_is_in_a_window_or_in_a_note(runs, window):
    labels = [label for label, length in [("a", window), *runs] for _ in range(length)]
    data = read(pl.DataFrame({"x": np.random.default_rng(0).normal(size=len(labels)), "label": labels}), window=window)
    notes = " ".join(data.notes)
    assert set(re.findall(r"(\w) \(\d+ samples\)", notes)) == set(labels) - set(data.y)
    assert len(data) * window + sum(map(int, re.findall(r"Left out (\d+) row", notes))) == len(labels)


@pytest.mark.parametrize(("label_rate", "copy_rate", "start"), [(50, 20, 0.0), (20, 64, 0.0), (50, 32, 0.013)])
def test_target_copy_at_another_rate_is_dropped(tmp_path, write_file, make_noise, label_rate, copy_rate, start):
    def compute_target(times):
        return np.sin(times) + np.sin(2.3 * times)

    times, copy_times = np.arange(20 * label_rate) / label_rate, start + np.arange(20 * copy_rate) / copy_rate
    write_file("acc.csv", {"time_s": times, "x": make_noise(len(times)), "wear": compute_target(times).round(4)})
    targets = compute_target(copy_times)
    columns = {"a": (3 * targets + 1).round(3), "b": targets + 0.01 * make_noise(len(targets))}
    write_file("gyro.csv", {"time_s": copy_times, **columns, "c": compute_target(copy_times - 0.1)})
    assert read(tmp_path, label="wear", target="last", window="1s").channels == ["acc.x", "gyro.b", "gyro.c"]


@pytest.mark.parametrize("has_label_table", [False, True])
def test_unnamed_trigger_at_another_rate_is_dropped(tmp_path, write_file, make_noise, has_label_table):
    classes = np.random.default_rng(0).permutation(12) % 3
    columns = {"time_s": np.arange(2400) / 100, "x": make_noise(2400)}
    write_file("data/acc.csv", columns if has_label_table else columns | {"label": np.repeat(classes, 200)})
    pulses = np.repeat(classes + 1, 60) * (np.arange(720) % 60 < 6)
    valve = np.arange(720) // 47 % 2
    write_file("data/gyro.csv", {"time_s": np.arange(720) / 30, "x": make_noise(720), "aux": pulses, "valve": valve})
    table = pl.DataFrame({"start": 2 * np.arange(12), "end": 2 * np.arange(1, 13), "label": classes})
    data = read(tmp_path / "data", labels=table if has_label_table else None, window="1s")
    assert data.channels == ["acc.x", "gyro.x", "gyro.valve"]
