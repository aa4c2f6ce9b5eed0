"""End-to-end tests of detectors: commands, tables, batch output, streams and the report."""

import io
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import tschorus


def make_pump_recording(length, seed, spikes=()):
    rng = np.random.default_rng(seed)
    seconds = np.arange(length) / 50
    vibration = np.sin(12 * seconds + seed) + 0.05 * rng.standard_normal(length)
    vibration[list(spikes)] += 2
    return pl.DataFrame({"seconds": seconds, "flow": 5 + 0.1 * rng.standard_normal(length), "shake": vibration})


def parse_csv(text):
    return pl.read_csv(io.StringIO(text))


@pytest.fixture
def recording_files(tmp_path):
    make_pump_recording(1500, 0).write_csv(tmp_path / "normal.csv")
    (tmp_path / "new").mkdir()
    make_pump_recording(1500, 1, spikes=[500]).write_csv(tmp_path / "new" / "a.csv")
    make_pump_recording(300, 2).write_csv(tmp_path / "new" / "b.csv")


@pytest.fixture(scope="module")
def detector():
    return tschorus.AnomalyDetector().fit(tschorus.read(make_pump_recording(2000, 0)))


@pytest.mark.usefixtures("recording_files")
def test_detect_matches_predict_with_saved_detector(run_command, monkeypatch):
    status, stdout, _ = run_command("detect normal.csv new")
    (event,) = parse_csv(stdout).to_dicts()
    assert (status, event["id"], event["channels"]) == (0, "a.csv", "shake")
    assert 9 < event["start"] <= 10 <= event["end"] < 11
    assert json.loads(run_command("detect normal.csv new --json")[1]) == [event]

    assert run_command("fit normal.csv --model anomaly -o model.tsc")[0] == 0
    assert run_command("predict model.tsc new")[1] == stdout
    assert run_command("predict model.tsc new/b.csv")[1] == "id,start,end,score,channels,kind,severity\n"
    assert run_command("predict model.tsc new -o parts/")[0] == 0
    assert pl.read_parquet("parts/*.parquet").to_dicts() == [event]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("new/a.csv").read_bytes())))
    assert parse_csv(run_command("predict model.tsc -")[1]).to_dicts() == [event | {"id": "stdin"}]


@pytest.mark.usefixtures("recording_files")
def test_output_in_input_directory_is_not_read_as_recording(run_command):
    expected = run_command("detect normal.csv new")[1]
    for _ in range(2):
        assert run_command("detect normal.csv new -o new/found.csv --report new/found.html")[0] == 0
        assert Path("new/found.csv").read_text() == expected


@pytest.mark.usefixtures("recording_files")
def test_windowed_detector_gives_one_row_per_window(run_command):
    run_command("fit normal.csv --model anomaly --window 1s --false-alarm-rate 0.001 -o model.tsc")
    table = parse_csv(run_command("predict model.tsc new/a.csv")[1])
    assert len(table) == 30
    assert table.filter("anomaly")["start"].to_list() == [10]
    assert "without a window" in run_command("predict model.tsc new/a.csv --segments")[0]
    stream = tschorus.load("model.tsc").stream()
    rows = stream.push(pl.read_csv("new/a.csv")).windows
    assert [row["anomaly"] for row in rows] == table["anomaly"].to_list()


@pytest.fixture
def expected_events(run_command):
    Path("logs").mkdir()
    make_pump_recording(1000, 0).write_csv("logs/monday.csv")
    make_pump_recording(1000, 1, spikes=range(100, 1000, 200)).write_csv("logs/today.csv")
    expected = parse_csv(run_command("detect logs/monday.csv logs/today.csv")[1]).drop("id")
    assert len(expected) > 0
    return expected


@pytest.mark.parametrize(
    "arguments",
    [
        "logs logs/today.csv",
        "logs/*.csv link.csv",
        "logs.zip logs/today.csv",
        "logs copy.parquet",
        "logs/monday.csv logs",
        "logs/monday.csv logs -o parts/",
        "logs copies -o parts/",
    ],
)
def test_new_data_is_never_trained_on(run_command, expected_events, arguments):
    Path("link.csv").symlink_to("logs/today.csv")
    shutil.make_archive("logs", "zip", "logs")
    pl.read_csv("logs/today.csv").write_parquet("copy.parquet")
    Path("copies").mkdir()
    shutil.copy("logs/today.csv", "copies/renamed.csv")
    status, stdout, notes = run_command(f"detect {arguments}")
    assert status == 0
    assert (pl.read_parquet("parts") if "parts/" in arguments else parse_csv(stdout)).drop("id").equals(expected_events)
    assert "1 recording(s)" in notes


@pytest.mark.usefixtures("recording_files")
def test_identical_normal_and_new_data_is_refused(run_command):
    shutil.copy("normal.csv", "copy.csv")
    assert "the same recordings (normal.csv)" in run_command("detect normal.csv copy.csv")[0]


def test_normal_data_is_resampled_and_may_have_several_labels(run_command):
    Path("normal").mkdir()
    for seed in range(3):
        recording = make_pump_recording(600, seed).with_columns(label=pl.Series(["idle", "busy"] * 300))
        recording.gather_every(2 if seed == 2 else 1).write_csv(f"normal/{seed}.csv")
    assert "Resampled 1 recording" in run_command("fit normal --model anomaly -o model.tsc")[2]
    assert tschorus.load("model.tsc").layout_.rate == pytest.approx(50)


def test_anomaly_label_column_is_not_a_channel(run_command):
    make_pump_recording(1500, 0).with_columns(is_anomaly=0).write_csv("normal.csv")
    make_pump_recording(300, 2).with_columns(is_anomaly=1).write_csv("new.csv")
    assert parse_csv(run_command("detect normal.csv new.csv")[1]).is_empty()


def test_report_shows_nearest_normal_segment_and_escapes_names(run_command):
    normal = make_pump_recording(1500, 0).rename({"shake": "<b>shake"})
    normal.write_csv("normal.csv")
    with_spike = normal[600:1000].with_columns(pl.col("<b>shake") + 2 * (pl.int_range(400) == 200))
    with_spike.write_csv("new.csv")
    table = parse_csv(run_command("detect normal.csv new.csv --report page.html")[1])
    page = Path("page.html").read_text()
    assert "&lt;b&gt;shake" in page
    assert "<b>shake" not in page
    # The new recording is a copy of the normal one, on the same clock.
    first, last = map(float, re.search(r"same scale: normal.csv, ([\d.]+) to ([\d.]+)", page).groups())
    assert (first + last) / 2 == pytest.approx((table["start"][0] + table["end"][0]) / 2)


def test_short_pause_is_no_event_and_splits_events(detector):
    later = make_pump_recording(700, 5).with_columns(pl.col("seconds") + 15)
    paused = pl.concat([make_pump_recording(700, 3), later])
    assert tschorus.timeline(detector, detector.read(paused)).is_empty()
    amplified = paused.with_columns(pl.col("shake") * (1 + 3 * pl.int_range(1400).is_between(650, 750)))
    table = tschorus.timeline(detector, detector.read(amplified))
    assert (table["end"][0], table["start"][1]) == (13.98, 15)


@pytest.mark.parametrize("chunk", [37, 5000])
def test_stream_gives_file_scores_and_events(detector, chunk):
    frame = make_pump_recording(2500, 1, spikes=[100, 1279, 1290, 2490])
    frame = frame.with_columns(pl.col("seconds") + 60 * (pl.int_range(2500) >= 1900))
    stream = detector.stream()
    updates = [*(stream.push(part) for part in frame.iter_slices(chunk)), stream.close()]
    data = detector.read(frame)
    actual = pl.DataFrame([row for update in updates for row in update.events]).sort("start")
    expected = tschorus.timeline(detector, data)
    assert len(expected) >= 3
    assert actual.drop("id", "score").equals(expected.drop("id", "score"))
    np.testing.assert_allclose(actual["score"], expected["score"], atol=0.05)
    block_starts = np.r_[0:1900:64, 1900:2500:64]
    peaks = np.maximum.reduceat(detector.step_scores(data)[0], block_starts)
    np.testing.assert_allclose([row["score"] for update in updates for row in update.windows], peaks, atol=0.05)


def test_array_stream_returns_alarm_before_close(detector):
    signal = make_pump_recording(1500, 1, spikes=[800]).select("flow", "shake").to_numpy().T
    update = detector.stream().push(signal)
    assert [(row["start"], row["end"]) for row in update.windows if row["anomaly"]] == [(768, 832)]
    assert update.events[0]["start"] <= 800 < update.events[0]["end"]


@pytest.mark.usefixtures("recording_files")
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("detect normal.csv new --false-alarm-rate 5", "--false-alarm-rate 5.0 must be"),
        ("detect normal.csv new -o normal.csv", "normal.csv"),
        ("detect normal.csv new --report new/a.csv", "a.csv"),
        ("detect normal.csv new -o same.csv --report same.csv", "its own file"),
        ("detect normal.csv new -o parts/ --report page.html", "directory of parts"),
        ("detect model.tsc new", "tschorus predict model.tsc"),
        ("detect normal.csv -", "predict MODEL -"),
        ("fit normal.csv --false-alarm-rate 0.1 -o model.tsc", "--model anomaly"),
        ("evaluate normal.csv --model anomaly", "tschorus detect"),
    ],
)
def test_invalid_options_are_reported(run_command, line, message):
    assert message in run_command(line)[0]


def test_benchmark_scores_directory_of_labelled_series(run_command):
    Path("series").mkdir()
    X = make_pump_recording(1200, 0, spikes=[900]).select("shake", "flow").to_numpy().T
    labels = np.arange(1200) == 900
    np.savez("series/one.npz", X=X[:1], labels=labels, train=600)
    np.savez("series/two.npz", X=X, labels=labels, train=600)
    np.savez("series/wrong.npz", X=X, labels=labels[:5], train=600)
    status, stdout, _ = run_command("benchmark series --json")
    assert "wrong: " in status
    tracks = json.loads(stdout)["tracks"]
    assert [(track["datasets"], track["vus_pr"] > 0.9) for track in tracks.values()] == [(1, True), (1, True)]


@pytest.mark.usefixtures("recording_files")
@pytest.mark.parametrize("setting", ["", "--cold-start"])
def test_ts2vec_detector_supports_detect_fit_and_predict(run_command, setting):
    options = f"--model ts2vec-anomaly --n-steps 2 --batch-size 4 --max-train-length 16 {setting}"
    status, stdout, _ = run_command(f"detect normal.csv new --report report.html {options}")
    assert status == 0
    assert (
        parse_csv(stdout).filter(pl.col("start") <= 10, pl.col("end") >= 10, id="a.csv")["channels"].item() == "shake"
    )
    assert "shake" in Path("report.html").read_text("utf-8")
    assert run_command(f"fit normal.csv -o detector.tsc {options}")[0] == 0
    assert run_command("predict detector.tsc new")[:2] == (0, stdout)
