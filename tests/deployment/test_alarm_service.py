"""A detector as a long-running service: many machines, checkpoints, restarted clocks, and an MQTT pipe."""

import io
import json
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from itertools import pairwise

import numpy as np
import polars as pl
import pytest

import tschorus
from tschorus import InputError

STEP_COUNT = 6000
TIMEOUT_SECONDS = 60


def make_frame(seed, length=STEP_COUNT, has_faults=True):
    """Return a signal at 50 Hz with a spike, a dropout, an offset from step 2,500 to 5,000, and a later spike."""
    steps = np.arange(length)
    values = np.sin(steps / 5 + seed) + np.random.default_rng(seed).normal(0, 0.05, length)
    if has_faults:
        values += 2 * np.isin(steps, [700, 4200]) + 1.5 * ((steps >= 2500) & (steps < 5000))
        values[1500:1600] = np.nan
    return pl.DataFrame({"seconds": steps / 50, "shake": values.round(4)}).fill_nan(None)


@pytest.fixture(scope="module")
def detector():
    return tschorus.AnomalyDetector().fit(tschorus.read(make_frame(0, 3000, has_faults=False)))


@pytest.fixture(scope="module")
def model_path(detector, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.tsc"
    detector.save(path)
    return path


def get_keys(rows):
    return sorted({(row["start"], row["end"], row["kind"]) for row in rows})


@pytest.fixture(scope="module")
def expected_keys(detector):
    keys = get_keys(tschorus.timeline(detector, detector.read(make_frame(1))).to_dicts())
    assert [kind for *_, kind in keys] == ["anomaly", "sensor failure", "level shift", "anomaly"]
    return keys


def test_interleaved_machines_give_the_events_of_their_files(detector):
    machines = [make_frame(seed, has_faults=seed != 2).with_columns(unit=pl.lit(f"p{seed}")) for seed in (1, 2, 3)]
    frame = pl.concat(machines).filter(pl.col("seconds") < 70).sort("seconds", maintain_order=True)
    stream = detector.stream(id="unit")
    updates = [*map(stream.push, frame.iter_slices(2500)), stream.close()]
    actual = pl.DataFrame([row for update in updates for row in update.events]).sort("id", "start")
    expected = tschorus.timeline(detector, detector.read(frame, id="unit"))
    assert set(actual["id"]) == {"p1", "p3"}
    assert actual.drop("score").equals(expected.drop("score"))


def test_inferred_id_that_starts_unique_is_not_silently_ignored(detector):
    frame = make_frame(1, 20, has_faults=False).with_columns(id=pl.format("pump-{}", pl.int_range(20)))
    stream = detector.stream()
    stream.push(frame)
    with pytest.raises(InputError, match="`id='id'`"):
        stream.push(frame)


def test_open_events_are_reported_before_they_end(detector):
    events = detector.stream(open_events=True).push(make_frame(1).head(4000)).events
    (row,) = [row for row in events if row["kind"] == "level shift"]
    assert (row["start"], row["end"]) == (pytest.approx(50, abs=3), None)


@pytest.mark.parametrize("replay", ["none", "recent", "all"])
def test_restarts_at_random_points_lose_no_event(detector, expected_keys, tmp_path, replay):
    """Each run stops after a checkpoint and some more rows, whose events it has not handled."""
    frame = make_frame(1)
    cuts = [0, *np.sort(np.random.default_rng(len(replay)).integers(1, STEP_COUNT, 6)).tolist(), STEP_COUNT]
    events = []
    for start, end in pairwise(cuts):
        stream = detector.stream(state=tmp_path / "state")
        first_row = {"none": start, "recent": max(0, start - 300), "all": 0}[replay]
        for part in frame[first_row:end].iter_slices(900):
            events += stream.push(part).events
        stream.save_state()
        stream.push(frame[end : end + 100])
    events += detector.stream(state=tmp_path / "state").close().events
    assert get_keys(events) == expected_keys
    assert len(events) == len(expected_keys)


def test_restarted_clock_continues_the_open_event(detector, tmp_path):
    frame = make_frame(1)
    stream = detector.stream(state=tmp_path / "state")
    stream.push(frame[:3600])
    stream.save_state()
    stream = detector.stream(state=tmp_path / "state")
    restarted = frame[3600:].with_columns(pl.col("seconds") - 72)
    events = stream.push(restarted).events + stream.close().events
    assert [row["kind"] for row in events] == ["anomaly", "level shift"]
    assert (events[1]["start"], events[1]["end"]) == pytest.approx((50, 28), abs=3)


def test_state_keeps_time_zone_and_resampling(detector, tmp_path):
    frame = make_frame(1, 1500, has_faults=False).with_columns(
        seconds=pl.from_epoch(1_700_000_000_000 + 10 * pl.int_range(1500), "ms").dt.replace_time_zone("Europe/Oslo")
    )
    stream = detector.stream(state=tmp_path / "state")
    stream.push(frame[:700])
    stream.save_state()
    resumed = detector.stream(state=tmp_path / "state")
    updates = [(candidate.push(frame[700:]), candidate.close()) for candidate in (stream, resumed)]
    assert updates[0][1].windows
    assert updates[0] == updates[1]


def test_foreign_state_file_is_refused_and_kept(detector, model_path, tmp_path):
    with pytest.raises(InputError, match="not the state of a stream"):
        detector.stream(state=model_path)
    detector.stream(state=tmp_path / "state").save_state()
    other = tschorus.AnomalyDetector().fit(tschorus.read(make_frame(5, 500, has_faults=False)))
    with pytest.raises(InputError, match="another detector"):
        other.stream(state=tmp_path / "state")


def test_restart_removes_only_its_interrupted_checkpoints(detector, tmp_path):
    for name in (".0123abcd.a[1].state", ".0123abcd.other.a[1].state"):
        (tmp_path / name).touch()
    detector.stream(state=tmp_path / "a[1].state")
    assert [path.name for path in tmp_path.iterdir()] == [".0123abcd.other.a[1].state"]


def test_commands_adapt_detector_and_continue_its_state(run_command, model_path, monkeypatch):
    def predict_stdin(model, frame):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(frame.write_csv().encode())))
        status, stdout, _ = run_command(f"predict {model} - --json --state state --min-duration 1")
        assert status == 0
        return [json.loads(line)["kind"] for line in stdout.splitlines()]

    frame = pl.concat([make_frame(1), make_frame(2, 1500, has_faults=False).with_columns(pl.col("seconds") + 120)])
    assert predict_stdin(model_path, frame[:3600]) == ["anomaly", "sensor failure"]
    frame[1000:1700].write_csv("normal.csv")
    assert run_command(f"adapt {model_path} normal.csv -o adapted.tsc")[0] == 0
    assert predict_stdin("adapted.tsc", frame[3600:])[:2] == ["anomaly", "level shift"]
    assert "sensor failure" in run_command(f"predict {model_path} normal.csv")[1]
    assert "sensor failure" not in run_command("predict adapted.tsc normal.csv")[1]
    assert "for live data" in run_command("predict adapted.tsc normal.csv --state state")[0]


def test_detect_accepts_restarted_clock_without_id_column(run_command):
    make_frame(0, 1500, has_faults=False).write_csv("normal.csv")
    pl.concat([make_frame(1)[:1200], make_frame(2)[:1200]]).write_csv("new.csv")
    status, stdout, _ = run_command("detect normal.csv new.csv --json")
    assert status == 0
    assert [row["start"] for row in json.loads(stdout)] == pytest.approx([14, 14], abs=1)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


MOSQUITTO = shutil.which("mosquitto") or shutil.which("mosquitto", path="/usr/sbin")


@pytest.mark.skipif(not (MOSQUITTO and shutil.which("mosquitto_sub")), reason="needs mosquitto and mosquitto-clients")
def test_mqtt_pipe_survives_kill_during_open_event(model_path, expected_keys, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    (tmp_path / "broker.conf").write_text(
        f"listener {port} 127.0.0.1\nallow_anonymous true\nmax_queued_messages 0\nlog_type all\n"
    )
    client_options = ["-h", "127.0.0.1", "-p", str(port), "-t", "plant/vibration", "-q", "1"]
    predict = [sys.executable, "-m", "tschorus", "predict", model_path, "-", "--id", "machine", "--json"]
    predict += ["--open-events", "--state", tmp_path / "state"]
    log_path, events_path = tmp_path / "broker.log", tmp_path / "events.jsonl"
    frame = make_frame(1).with_columns(machine=pl.lit("pump-1"))
    frame = pl.concat(
        [frame, make_frame(2, 1500, False).with_columns(pl.col("seconds") + 120, machine=pl.lit("pump-1"))]
    )

    with ExitStack() as stack:

        def start_process(arguments, **options):
            process = stack.enter_context(subprocess.Popen(arguments, **options))
            stack.callback(process.kill)
            return process

        def read_events():
            return [json.loads(line) for line in events_path.read_text().split("\n")[:-1]]

        def run_until(rows, condition, run_count):
            subscriber = start_process(["mosquitto_sub", *client_options], stdout=subprocess.PIPE)
            service = start_process(predict, stdin=subscriber.stdout, stdout=stack.enter_context(events_path.open("a")))
            wait_until(lambda: log_path.read_text().count("Sending SUBACK") == run_count)
            lines = rows.write_ndjson().encode()
            subprocess.run(["mosquitto_pub", *client_options, "-l"], input=lines, check=True, timeout=TIMEOUT_SECONDS)
            wait_until(lambda: any(map(condition, read_events())) and (tmp_path / "state").exists())
            service.kill()
            subscriber.kill()

        start_process([MOSQUITTO, "-c", tmp_path / "broker.conf"], stderr=stack.enter_context(log_path.open("w")))
        wait_until(lambda: "running" in log_path.read_text())
        run_until(frame[:4400], lambda row: row["kind"] == "level shift", 1)
        run_until(frame, lambda row: row["kind"] == "level shift" and row["end"], 2)

    events = read_events()
    assert {row["id"] for row in events} == {"pump-1"}
    assert get_keys(row for row in events if row["end"])[:4] == expected_keys
