"""Dead sensors and dropouts, in files, in Python and in streams."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tschorus
from tschorus.models.anomaly.failures import FailureLimits, FailureTracker

ROW_INDEX = pl.int_range(pl.len())
CHANNELS = "flow", "shake"


def generate_recording(row_count, seed):
    rng = np.random.default_rng(seed)
    seconds = np.arange(row_count) / 50
    shake = np.sin(12 * seconds + seed) + 0.05 * rng.standard_normal(row_count)
    return pl.DataFrame({"seconds": seconds, "flow": 5 + 0.1 * rng.standard_normal(row_count), "shake": shake})


def overwrite_rows(frame, channels, start, end, value=None):
    is_inside = ROW_INDEX.is_between(start, end, closed="left")
    return frame.with_columns(pl.when(is_inside).then(value).otherwise(name).alias(name) for name in channels)


def get_failures(table):
    return table.filter(kind="sensor failure").select("start", "end", "channels").sort("start", "channels").rows()


NEW = generate_recording(1000, 1)
FAULTS = {
    "one empty": (overwrite_rows(NEW, ["shake"], 300, 600), [(6, 11.98, "shake")]),
    "one always empty": (overwrite_rows(NEW, ["flow"], 0, 1000), [(0, 19.98, "flow")]),
    "all empty": (overwrite_rows(NEW, CHANNELS, 300, 600), [(6, 11.98, "flow, shake")]),
    "all always empty": (overwrite_rows(NEW, CHANNELS, 0, 1000), [(0, 19.98, "flow, shake")]),
    "empty head": (overwrite_rows(NEW, CHANNELS, 0, 200), [(0, 3.98, "flow, shake")]),
    "empty tail": (overwrite_rows(NEW, CHANNELS, 10, 1000), [(0.2, 19.98, "flow, shake")]),
    "stuck at its mean": (overwrite_rows(NEW, ["flow"], 300, 1000, 5.0), [(6, 19.98, "flow")]),
    "all stuck": (overwrite_rows(NEW, CHANNELS, 100, 900, 0.0), [(2, 17.98, "flow, shake")]),
    "missing rows": (NEW.filter(~ROW_INDEX.is_between(300, 599)), [(5.98, 12, "flow, shake")]),
    "empty across a short pause": (
        overwrite_rows(NEW, ["flow"], 200, 700).filter(~ROW_INDEX.is_between(400, 419)),
        [(4, 7.98, "flow"), (8.4, 13.98, "flow")],
    ),
    "short gaps": (overwrite_rows(NEW, CHANNELS, 300, 330).filter(~ROW_INDEX.is_between(600, 629)), []),
}


@pytest.fixture(scope="module", params=["default", "ts2vec"])
def detector(request):
    model = tschorus.AnomalyDetector()
    if request.param == "ts2vec":
        model = tschorus.TS2VecDetector(n_steps=1, batch_size=2, max_train_length=16, differences=0)
    return model.fit(tschorus.read(generate_recording(1000, 0)))


@pytest.mark.parametrize("fault", FAULTS)
def test_file_and_stream_give_the_same_failures(detector, fault):
    frame, expected = FAULTS[fault]
    table = tschorus.timeline(detector, detector.read(frame))
    assert get_failures(table) == expected
    stream = detector.stream()
    updates = [*map(stream.push, frame.iter_slices(211)), stream.close()]
    streamed = pl.DataFrame([row for update in updates for row in update.events], schema=table.schema)
    assert sorted(streamed.drop("id", "score").rows()) == sorted(table.drop("id", "score").rows())


@pytest.fixture(scope="module")
def default_detector():
    return tschorus.AnomalyDetector().fit(tschorus.read(generate_recording(1500, 0)))


def test_stuck_sensor_is_one_event(default_detector):
    frame = overwrite_rows(NEW, ["shake"], 300, 800, 0.0)
    table = tschorus.timeline(default_detector, default_detector.read(frame))
    assert table.select("channels", "kind").rows() == [("shake", "sensor failure")]
    assert table["score"][0] > default_detector.threshold_


def test_stuck_sensor_is_found_after_resampling(default_detector):
    frame = overwrite_rows(NEW, ["flow"], 300, 1000, 5.0).gather_every(2)
    ((start, _, channels),) = get_failures(tschorus.timeline(default_detector, default_detector.read(frame)))
    assert (start, channels) == (pytest.approx(6, abs=0.5), "flow")


def test_stream_flags_windows_while_a_failure_is_open(default_detector):
    frame = overwrite_rows(generate_recording(2000, 1), CHANNELS, 640, 2000)
    update = default_detector.stream().push(frame)
    assert {row["anomaly"] for row in update.windows if row["start"] >= 14} == {True}


def test_predict_flags_a_dead_channel_but_not_padding(default_detector):
    signal = NEW.select(CHANNELS).to_numpy().T
    dead = signal * [[np.nan], [1]]
    padded = np.where(np.arange(1000) < 700, signal, np.nan)
    assert default_detector.predict(np.stack([signal, dead, padded])).tolist() == [1, -1, 1]
    assert [event.kind for event in default_detector.find_events([padded])[0]] == ["sensor failure"]


def test_detector_of_windows_flags_a_dead_channel():
    model = tschorus.AnomalyDetector().fit(tschorus.read(generate_recording(1500, 0), window=50))
    table = tschorus.timeline(model, model.read(overwrite_rows(NEW, ["flow"], 500, 600)))
    assert table["anomaly"][10:12].all()


def test_runs_and_gaps_like_those_of_the_normal_data_are_not_failures():
    def add_quirks(frame, shift):
        frame = frame.with_columns(
            unused=pl.lit(None, dtype=pl.Float64),
            constant=3.0,
            valve=((ROW_INDEX + shift) // 900 % 2) * 2.5,
            seconds=pl.col("seconds") + (60 + shift) * (ROW_INDEX // 700),
        )
        return overwrite_rows(frame, ["flow"], 200, 350 + shift)

    channels = [*CHANNELS, "unused", "constant", "valve"]
    model = tschorus.AnomalyDetector().fit(tschorus.read(add_quirks(generate_recording(2000, 0), 0), channels=channels))
    new = add_quirks(generate_recording(2000, 1), 100)
    assert get_failures(tschorus.timeline(model, model.read(new))) == []
    table = tschorus.timeline(model, model.read(overwrite_rows(new, ["constant"], 0, 500)))
    assert get_failures(table) == [(0, 9.98, "constant")]


def test_limits_are_saved_and_a_detector_without_them_reports_no_failure(default_detector, tmp_path):
    default_detector.save(tmp_path / "model.tsc")
    model = tschorus.load(tmp_path / "model.tsc")
    frame, expected = FAULTS["one empty"]
    assert get_failures(tschorus.timeline(model, model.read(frame))) == expected
    model.state_ = replace(model.state_, failure_limits=None)
    assert tschorus.timeline(model, model.read(frame)).is_empty()
    stream = model.stream()
    assert stream.push(frame).events + stream.close().events == []


@pytest.mark.parametrize("fault", ["all always empty", "empty tail", "missing rows"])
def test_detect_prints_and_draws_failures(run_command, fault):
    frame, expected = FAULTS[fault]
    generate_recording(1000, 0).write_csv("normal.csv")
    frame.write_csv("new.csv")
    status, printed, _ = run_command("detect normal.csv new.csv --report report.html")
    assert (status, get_failures(pl.read_csv(io.StringIO(printed)))) == (0, expected)
    assert "sensor failure" in Path("report.html").read_text("utf-8")


def test_joined_sensor_that_stops_early_is_a_failure(run_command):
    for directory, seed, row_count in (("normal", 0, 1000), ("new", 1, 300)):
        Path(directory).mkdir()
        frame = generate_recording(1000, seed)
        frame.select("seconds", x="flow").write_csv(f"{directory}/accelerometer.csv")
        frame.select("seconds", x="shake").head(row_count).write_csv(f"{directory}/gyroscope.csv")
    printed = run_command("detect normal new")[1]
    assert get_failures(pl.read_csv(io.StringIO(printed))) == [(pytest.approx(6), pytest.approx(19.98), "gyroscope.x")]


@given(st.lists(st.sampled_from([np.nan, 1.0, 2.0]), min_size=2, max_size=60), st.integers(1, 9))
def test_tracker_does_not_depend_on_chunk_size(values, chunk_size):
    def track_failures(size):
        tracker = FailureTracker(FailureLimits(np.full((2, 1), 2.0), 64, np.zeros(1)))
        chunks = [np.array([values[start : start + size]]) for start in range(0, len(values), size)]
        failures = [failure for chunk in chunks for failure in tracker.add_steps(chunk)] + tracker.close_failures()
        return sorted((failure.start, failure.end, failure.onset, failure.excess) for failure in failures)

    assert track_failures(chunk_size) == track_failures(len(values))
