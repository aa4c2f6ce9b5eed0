"""Streams with imperfect clocks and malformed lines give the result of the equivalent file."""

import io
import itertools
import json
import logging
import pickle
import signal
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import tschorus
from tschorus.deployment.streaming.base import merge_updates

EPOCH_MS = 1_700_000_000_000
CHUNK_BOUNDS = st.lists(st.integers(0, 1500), max_size=8).map(sorted)


def create_frame(*segments, frequency=None):
    """Each segment is (rate_hz, duration_seconds), or (0, pause_seconds). The class changes every 8 seconds."""
    starts = np.cumsum([0, *(duration for _, duration in segments)])
    seconds = np.concatenate(
        [
            start + np.arange(rate * duration) / rate
            for (rate, duration), start in zip(segments, starts, strict=False)
            if rate
        ]
    )
    noise = 0.05 * np.random.default_rng(1).standard_normal((2, len(seconds)))
    frequencies = frequency or np.where(seconds // 8 % 2, 7, 2)
    return pl.DataFrame(
        {
            "timestamp": EPOCH_MS + np.round(1000 * seconds).astype(np.int64),
            "x": np.round(np.sin(2 * np.pi * frequencies * seconds) + noise[0], 4),
            "y": np.round(5 + noise[1], 4),
        }
    )


def coarsen_times(frame, tick_ms):
    return frame.with_columns(pl.col("timestamp") // tick_ms * tick_ms)


def delay_packets(frame, packet_size, delays):
    """`delays` maps a packet's index to the number of packets that overtake it."""
    packets = np.arange(len(frame)) // packet_size
    arrivals = [packet + delays[packet] + 0.5 if packet in delays else packet for packet in packets]
    return frame[np.argsort(arrivals, kind="stable")]


def stream_frame(model, frame, chunk_bounds=()):
    stream = model.stream()
    bounds = itertools.pairwise([0, *chunk_bounds, len(frame)])
    return merge_updates([*(stream.push(frame[start:end]) for start, end in bounds), stream.close()])


def stream_bytes(model, content, chunk_size=1 << 16):
    class ChunkedSource(io.BytesIO):
        def read1(self, size):
            return self.read(chunk_size)

    stream = model.stream()
    return merge_updates([*stream.read_text(ChunkedSource(content)), stream.close()])


def assert_rows_equal(rows, expected):
    actual = pl.DataFrame(rows).drop("id")
    assert_frame_equal(actual, pl.DataFrame(expected).drop("id"), rel_tol=0, abs_tol=1e-4)


def assert_equals_file(update, model, frame):
    data = model.read(frame)
    assert_rows_equal(update.windows, tschorus.timeline(model, data))
    assert_rows_equal(update.events, tschorus.timeline(model, data, segments=True))


@pytest.fixture(scope="module")
def model():
    frame = create_frame((50, 48))
    labels = pl.when((pl.col("timestamp") - EPOCH_MS) // 8000 % 2 == 0).then(pl.lit("slow")).otherwise(pl.lit("fast"))
    return tschorus.Classifier().fit(tschorus.read(frame.with_columns(label=labels), window=50, step=37))


@pytest.fixture
def get_log_text(caplog, monkeypatch):
    """Return a function that gives the text logged so far."""
    logger = logging.getLogger("tschorus")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, "tschorus")
    return lambda: caplog.text


@settings(max_examples=10)
@given(
    chunk_bounds=CHUNK_BOUNDS,
    rate=st.sampled_from([50, 25, 60, 100]),
    tick_ms=st.sampled_from([200, 1000]),
    first_row=st.integers(0, 24),
)
def test_coarse_timestamps_give_file_result(model, chunk_bounds, rate, tick_ms, first_row):
    frame = coarsen_times(create_frame((rate, 13)), tick_ms)[first_row:-7]
    assert_equals_file(stream_frame(model, frame, chunk_bounds), model, frame)


@settings(max_examples=15)
@given(
    chunk_bounds=CHUNK_BOUNDS,
    packet_size=st.sampled_from([1, 10, 25]),
    has_packet_stamps=st.booleans(),
    delays=st.dictionaries(st.integers(0, 20), st.integers(1, 4), min_size=1, max_size=6),
)
def test_late_packets_give_result_of_sorted_file(model, chunk_bounds, packet_size, has_packet_stamps, delays):
    frame = coarsen_times(create_frame((50, 14)), 20 * packet_size if has_packet_stamps else 20)
    if packet_size > 1:
        delays.pop(0, None)  # the first packet must arrive among the initial rows
    assert_equals_file(stream_frame(model, delay_packets(frame, packet_size, delays), chunk_bounds), model, frame)


def test_file_sorts_late_packets_with_one_timestamp_each(model):
    frame = coarsen_times(create_frame((50, 14)), 200)
    actual = model.read(delay_packets(frame, 10, {12: 1, 30: 2}))
    np.testing.assert_array_equal(np.asarray(actual.X), np.asarray(model.read(frame).X))


RATE_CHANGES = [
    [(50, 12), (100, 12)],
    [(50, 12), (25, 12)],
    [(50, 12), (0, 30), (100, 12)],
    [(50, 12), (0, 30), (25, 12)],
    [(100, 12), (50, 12)],
    [(50, 10), (60, 10), (200, 4), (50, 10)],
]


@pytest.mark.parametrize("tick_ms", [1, 200, 1000])
@pytest.mark.parametrize("segments", RATE_CHANGES, ids=str)
def test_rate_change_gives_file_windows_and_labels(model, get_log_text, segments, tick_ms):
    frame = coarsen_times(create_frame(*segments, frequency=7), tick_ms)
    actual = pl.DataFrame(stream_frame(model, frame).windows)
    expected = tschorus.timeline(model, model.read(frame))
    assert actual["label"].to_list() == expected["label"].to_list() == ["fast"] * len(expected)
    np.testing.assert_allclose(actual["start"], expected["start"], rtol=0, atol=tick_ms)
    assert "The rate changes within frame" in get_log_text()


@settings(max_examples=10)
@given(chunk_bounds=CHUNK_BOUNDS, segments=st.sampled_from(RATE_CHANGES), tick_ms=st.sampled_from([1, 200, 1000]))
def test_rate_change_result_is_independent_of_chunking(model, chunk_bounds, segments, tick_ms):
    frame = coarsen_times(create_frame(*segments), tick_ms)
    assert_rows_equal(stream_frame(model, frame, chunk_bounds).windows, stream_frame(model, frame).windows)


@pytest.mark.parametrize("rate", [50, 100])
def test_jitter_and_lost_packets_are_not_rate_changes(model, get_log_text, rate):
    frame = create_frame((rate, 30))
    jitter = np.random.default_rng(0).integers(-3, 4, len(frame))
    frame = frame.with_columns(pl.col("timestamp") + jitter).filter(~pl.int_range(pl.len()).is_between(700, 704))
    assert len(stream_frame(model, frame).windows) == len(model.read(frame))
    assert f"Sampling rate: {rate} Hz" in get_log_text()
    assert "rate changes" not in get_log_text()


def test_stalled_clock_loses_no_rows(model, get_log_text):
    frame = create_frame((50, 30))
    stalled = frame.with_columns(pl.col("timestamp").clip(upper_bound=EPOCH_MS + 6000))
    assert len(stream_frame(model, stalled, [700]).windows) == len(model.read(frame))
    assert "The timestamps have stopped advancing" in get_log_text()


def test_time_of_day_runs_past_midnight(model):
    time_of_day = pl.from_epoch(pl.col("timestamp") - EPOCH_MS + 86_395_000, "ms").dt.time()
    frame = create_frame((50, 12)).with_columns(timestamp=time_of_day)
    assert_equals_file(stream_frame(model, frame, [240, 251]), model, frame)


CORRUPTIONS = {
    "invalid bytes": lambda line: line[:16] + b"\xff\xfe" + line[16:],
    "only garbage": lambda line: b"\x00\xc3",
    "extra cell": lambda line: line + b",1.5",
    "cut off": lambda line: line[:17],
    "text in a number": lambda line: line + b"x",
    "infinite value": lambda line: line.rpartition(b",")[0] + b",inf",
    "stray quote": lambda line: line.replace(b",", b',"', 1),
    "text in the time": lambda line: b"?!" + line[2:],
    "no time": lambda line: line[13:],
    "future time": lambda line: b"9" + line[1:],
    "zero time": lambda line: b"0" + line[13:],
}


def blank_rows(frame, rows):
    return frame.with_columns(pl.when(~pl.int_range(pl.len()).is_in(rows)).then(pl.col("x", "y")).otherwise(np.nan))


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("rows", [[0, 5, 120, 121, 299], [1, 49, 200]], ids=str)
def test_malformed_line_counts_as_missing_and_is_reported(model, get_log_text, corruption, rows):
    frame = create_frame((50, 6))
    lines = frame.write_csv().encode().splitlines()
    for row in rows:
        lines[row + 1] = CORRUPTIONS[corruption](lines[row + 1])
    assert_equals_file(stream_bytes(model, b"\n".join(lines), 700), model, blank_rows(frame, rows))
    for row in rows:
        assert get_log_text().count(f"stdin, line {row + 2}:") == 1


@settings(max_examples=15)
@given(
    corruptions=st.dictionaries(st.integers(12, 290), st.sampled_from(sorted(CORRUPTIONS)), max_size=6),
    chunk_size=st.integers(100, 3000),
    tick_ms=st.sampled_from([20, 200]),
)
def test_malformed_lines_give_file_result_for_any_chunking(model, corruptions, chunk_size, tick_ms):
    frame = coarsen_times(create_frame((50, 6)), tick_ms)
    lines = frame.write_csv().encode().splitlines()
    for row, corruption in corruptions.items():
        lines[row + 1] = CORRUPTIONS[corruption](lines[row + 1])
    actual = pl.DataFrame(stream_bytes(model, b"\n".join(lines), chunk_size).windows)
    expected = tschorus.timeline(model, model.read(blank_rows(frame, list(corruptions))))
    assert_rows_equal(actual.drop("start", "end"), expected.drop("start", "end"))


@pytest.mark.parametrize("inserted", [b"timestamp,x,y", b"\xff", b"rebooting", b"x" * 5_000_000], ids=range(4))
@pytest.mark.parametrize("index", [3, 150])
def test_inserted_line_adds_no_sample(model, get_log_text, inserted, index):
    frame = create_frame((50, 6))
    lines = frame.write_csv().encode().splitlines()
    lines.insert(index, inserted)
    assert_equals_file(stream_bytes(model, b"\n".join(lines)), model, frame)
    assert f"stdin, line {index + 1}:" in get_log_text()


def test_malformed_line_without_times_keeps_its_index(model):
    frame = create_frame((50, 6)).drop("timestamp")
    lines = frame.write_csv().encode().splitlines()
    lines[101] = b"oops"
    assert_equals_file(stream_bytes(model, b"\n".join(lines), 50), model, blank_rows(frame, [100]))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (pl.col("x") * 9.81, "times its training scale"),
        (pl.col("x") * 0, "x is stuck at one value"),
        (pl.col("x") * None, "x is dead"),
    ],
    ids=["unit", "stuck", "missing"],
)
def test_unfamiliar_input_is_reported_once_while_streaming(model, get_log_text, change, cause):
    frame = create_frame((50, 40)).with_columns(change)
    stream = model.stream()
    stream.push(frame)
    assert cause in get_log_text()
    stream.close()
    summary, *causes = model.familiarity_notes(model.read(frame))
    assert summary in get_log_text()
    assert any(cause in note for note in causes)
    assert get_log_text().count(cause) == 1


def test_regressor_stream_equals_file_and_reports_another_unit(get_log_text):
    frame = create_frame((50, 40))
    labelled = frame.with_columns(label=(pl.col("timestamp") - EPOCH_MS) // 8000 % 2 + 0.5)
    regressor = tschorus.Regressor().fit(tschorus.read(labelled, window=50, step=37, target="mean"))
    scaled = frame[:700].with_columns(pl.col("x") * 9.81)
    actual = pl.DataFrame(stream_frame(regressor, delay_packets(scaled, 10, {20: 2}), [205]).windows)
    expected = tschorus.timeline(regressor, regressor.read(scaled))
    np.testing.assert_allclose(actual["prediction"], expected["prediction"], atol=1e-4)
    assert "times its training scale" in get_log_text()


def test_detector_stream_has_no_event_for_late_packets_or_malformed_lines():
    detector = tschorus.AnomalyDetector().fit(tschorus.read(create_frame((50, 60), frequency=2)))
    is_faulty = pl.int_range(pl.len()).is_between(700, 760)
    frame = create_frame((50, 20), frequency=2).with_columns(pl.col("y") + 3 * is_faulty)
    lines = delay_packets(frame, 10, {20: 2, 71: 1}).write_csv().encode().splitlines()
    lines[401] = b"\xff"
    expected = tschorus.timeline(detector, detector.read(blank_rows(frame, [400])))
    assert len(expected) == 1
    assert_rows_equal(stream_bytes(detector, b"\n".join(lines), 900).events, expected)


def test_clean_stream_has_no_warning(model, get_log_text, caplog):
    stream_bytes(model, create_frame((50, 40)).write_csv().encode())
    assert "Sampling rate: 50 Hz" in get_log_text()
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_memory_is_flat_with_late_packets_and_rate_changes(model):
    frame = delay_packets(create_frame((50, 4), (100, 4)), 10, {5: 1, 30: 2})
    stream = model.stream(step=40)
    sizes = []
    for repeat in range(16):
        stream.push(frame.with_columns(pl.col("timestamp") + 8000 * repeat))
        sizes.append(len(pickle.dumps(stream)))
    assert max(sizes[8:]) < max(sizes[:8]) + 5000  # one chunk is 14,400 bytes


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_flushes_current_event_while_stdin_is_idle(model, tmp_path, signal_number):
    model.save(tmp_path / "m.tsc")
    command = [sys.executable, "-m", "tschorus", "predict", tmp_path / "m.tsc", "-", "--segments", "--json"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        process.stdin.write(create_frame((50, 12)).write_csv())
        process.stdin.flush()
        assert json.loads(process.stdout.readline())["label"] == "slow"
        process.send_signal(signal_number)
        assert process.wait(timeout=30) == 128 + signal_number
        assert [json.loads(line)["label"] for line in process.stdout] == ["fast"]
