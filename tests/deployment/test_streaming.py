import io
import itertools
import json
import pickle
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import tschorus
from tschorus import Classifier, InputError
from tschorus.data.events import ViterbiSmoother, decode_smoothed_path
from tschorus.deployment.streaming.base import merge_updates
from tschorus.models.serialization import load_predictor

CHUNK_BOUNDS = st.lists(st.integers(0, 900), max_size=12).map(sorted)


@pytest.fixture(scope="module")
def model(make_recording):
    return Classifier().fit(tschorus.read(make_recording(), window=25, step=10))


@pytest.fixture
def model_path(model, tmp_path):
    model.save(tmp_path / "m.tsc")
    return tmp_path / "m.tsc"


@pytest.fixture
def predict_stdin(run_command, model_path, monkeypatch):
    def predict(text, options=""):
        monkeypatch.setattr(
            sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode() if isinstance(text, str) else text))
        )
        return run_command(f"predict m.tsc - {options}")

    return predict


def add_pause_and_missing_values(frame):
    """Return `frame` with a pause, scattered missing values, and an all-missing segment."""
    row = pl.int_range(pl.len())
    delay = 5000 * (row >= len(frame) * 0.7)
    is_blank = row.is_between(100, 128)
    return frame.with_columns(
        timestamp=pl.col("timestamp") + delay,
        x=pl.when((row % 17 != 3) & ~is_blank).then("x"),
        y=pl.when(~is_blank).then("y"),
    )


def assert_equals_file(updates, model, frame, change_cost=None, **options):
    data = model.read(frame, **options)
    for rows, segments in zip(merge_updates(updates), (False, True), strict=True):
        expected = tschorus.timeline(model, data, segments, change_cost)
        assert_frame_equal(pl.DataFrame(rows).drop("id"), expected.drop("id"), rel_tol=0, abs_tol=1e-5)


def push_chunks(stream, frame, bounds):
    edges = [0, *bounds, len(frame)]
    return [*(stream.push(frame[start:end]) for start, end in itertools.pairwise(edges)), stream.close()]


@settings(max_examples=15)
@given(
    bounds=CHUNK_BOUNDS,
    rate=st.sampled_from([50, 20, 40, 100]),
    step=st.sampled_from([3, 10, 25, 40]),
    cost=st.floats(0, 3),
)
def test_any_chunking_gives_file_result(model, make_recording, bounds, rate, step, cost):
    frame = add_pause_and_missing_values(make_recording(rate, seed=1))
    updates = push_chunks(model.stream(step=step, change_cost=cost), frame, bounds)
    assert_equals_file(updates, model, frame, cost, step=step)


@pytest.mark.parametrize("options", [{}, {"rate": 50}, {"rate": 75}])
def test_single_samples_from_reused_buffer_give_file_result(model_path, make_recording, options):
    model = load_predictor(model_path)
    frame = make_recording(options.get("rate", 50)).select("x", "y")
    stream = model.stream(**options)
    buffer = np.empty(2)
    updates = []
    for buffer[:] in frame.to_numpy():
        updates.append(stream.push(buffer))
    assert_equals_file([*updates, stream.close()], model, frame, **options)


@pytest.mark.parametrize(
    "clock",
    [
        (pl.col("timestamp") - pl.col("timestamp").min()) / 1000,
        pl.from_epoch("timestamp", "ms"),
        pl.from_epoch("timestamp", "ms").dt.replace_time_zone("Asia/Tokyo"),
        pl.col("timestamp") - 4000 * (pl.int_range(pl.len()) >= 230),
        pl.col("timestamp") - 30 * (pl.int_range(pl.len()) % 50 == 40),
    ],
    ids=["seconds", "dates", "zoned", "restarting", "jittered"],
)
def test_timestamp_formats_give_file_result(model, make_recording, clock):
    frame = make_recording().with_columns(timestamp=clock)
    assert_equals_file(push_chunks(model.stream(), frame, [1, 2, 90, 230, 240]), model, frame)


def test_window_and_event_latency(model, make_recording):
    frame = make_recording(seed=2)
    stream = model.stream()
    updates = [stream.push([x, y], time / 1000) for time, x, y, _ in frame.iter_rows()]
    assert [row for row, update in enumerate(updates) if update.windows] == list(range(24, 400, 10))
    [event_row] = [row for row, update in enumerate(updates) if update.events]
    assert 200 < event_row < 240
    assert [event["label"] for event in stream.close().events] == ["fast"]


@given(st.integers(0, 1000), st.floats(0, 4))
def test_incremental_smoothing_matches_batch_smoothing(seed, cost):
    probabilities = np.random.default_rng(seed).dirichlet(np.ones(3), 40)
    smoother = ViterbiSmoother(3, 2, cost)
    path = []
    for row in probabilities:
        smoother.update(row[None])
        path.extend(smoother.pop_finalized(max_pending=40))
    np.testing.assert_array_equal([*path, *smoother.decode_path()], decode_smoothed_path(probabilities, 2, cost))


def test_tied_classes_have_bounded_latency():
    smoother = ViterbiSmoother(2, 1, 1.0)
    smoother.update(np.full((30, 2), 0.5))
    assert len(smoother.pop_finalized(max_pending=10)) == 20


def test_window_defaults_to_training_length(make_waves):
    X, y = make_waves()
    stream = Classifier().fit(X, y).stream()
    before = stream.push(np.hstack([X[0], X[1], X[0][:, :9]])).windows
    stream.pause()
    after = stream.push(X[1]).windows
    assert [(row["start"], row["label"]) for row in before + after] == [(0, 0), (64, 1), (137, 1)]


def test_memory_does_not_grow(model, make_recording):
    samples = make_recording(100).select("x", "y").to_numpy().T
    stream = model.stream(step=50)
    sizes = []
    for repeat in range(24):
        stream.push(samples, (800 * repeat + np.arange(800)) / 100)
        sizes.append(len(pickle.dumps(stream)))
    assert max(sizes[12:]) < max(sizes[:12]) + 3000  # one chunk is 19,200 bytes


def test_recordings_may_be_consecutive_but_not_interleaved(model, make_recording):
    recordings = [make_recording(seed=seed).with_columns(id=pl.lit(name)) for seed, name in enumerate("ab")]
    stream = model.stream()
    rows = stream.push(pl.concat(recordings)).windows
    expected = tschorus.timeline(model, model.read(pl.concat(recordings)))
    assert_frame_equal(pl.DataFrame(rows), expected, abs_tol=1e-5)
    with pytest.raises(InputError, match="a reappears after b"):
        stream.push(recordings[0])


@pytest.mark.parametrize(
    ("chunks", "message"),
    [
        ([(np.zeros((9, 2)),)], "axes swapped"),
        ([(np.zeros(3),)], r"shape \(3,\)"),
        ([([1, np.inf],)], "infinite value in channel 1"),
        ([(np.zeros((2, 3)), [0, 1])], r"`times` must be .* of shape \(3,\)"),
        ([([0, 0], np.nan)], "has no time"),
        ([([0, 0], 0), ([0, 0],)], "all or none"),
        ([(pl.DataFrame({"sample": row, "x": 1.0, "y": 1.0}),) for row in (1, 2)], "after one row"),
        ([(pl.DataFrame({"x": [1.0]}),)], "no channel 'y'"),
    ],
)
def test_invalid_chunks_raise(model, chunks, message):
    stream = model.stream(step=500)
    for chunk in chunks[:-1]:
        stream.push(*chunk)
    with pytest.raises(InputError, match=message):
        stream.push(*chunks[-1])


def test_unsupported_model_or_closed_stream_raises(model, make_waves):
    X, y = make_waves(4)
    with pytest.raises(InputError, match="no length"):
        Classifier().fit([case[:, index:] for index, case in enumerate(X)], y).stream()
    stream = model.stream()
    stream.close()
    with pytest.raises(InputError, match="closed"):
        stream.push([0, 0])


@pytest.mark.parametrize("options", ["", "--segments --change-cost 1"])
@pytest.mark.parametrize("dialect", [{}, {"separator": ";", "decimal_comma": True, "line_terminator": "\r\n"}])
def test_stdin_output_matches_file_output(run_command, predict_stdin, make_recording, tmp_path, options, dialect):
    text = "Morning walk\n\n" + add_pause_and_missing_values(make_recording()).select(
        "y", "label", "timestamp", "x"
    ).write_csv(**dialect)
    (tmp_path / "new.csv").write_bytes(text.encode())
    status, out, _ = predict_stdin(text, options)
    expected = run_command(f"predict m.tsc new.csv {options}")[1].replace("new.csv", "stdin")
    assert status == 0
    assert_frame_equal(pl.read_csv(out.encode()), pl.read_csv(expected.encode()), rel_tol=0, abs_tol=1e-5)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", "", "stdin is empty"),
        ("x,y\n1,2\n3,4\n", "", "for one window"),
        (b"x,y\n\xff", "", "--encoding"),
        ("x" * 5_000_000, "", "over the limit"),
        ("", "-o out.csv", "prints to stdout"),
        ("", "--sheet a", "is for files"),
    ],
    ids=range(6),
)
def test_invalid_stdin_is_reported(predict_stdin, text, options, message):
    assert message in predict_stdin(text, options)[0]


def test_each_line_is_flushed_while_stdin_stays_open(model_path, make_recording):
    lines = make_recording().write_csv().splitlines(keepends=True)
    command = [sys.executable, "-m", "tschorus", "predict", model_path, "-", "--json"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        for part, last_row in ((lines[:26], 24), (lines[26:36], 34)):
            process.stdin.writelines(part)
            process.stdin.flush()
            assert json.loads(process.stdout.readline())["end"] == 1_700_000_000_000 + 20 * last_row
    assert process.returncode == 0
