import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tschorus import InputError, read
from tschorus.io.assembly.windowing import compute_majority_labels


@given(st.lists(st.integers(-1, 3), min_size=8, max_size=60), st.integers(1, 8))
def test_window_gets_most_frequent_label(codes, length):
    starts = np.arange(len(codes) - length + 1)
    for start, label in zip(starts, compute_majority_labels(np.array(codes), starts, length), strict=True):
        window = codes[start : start + length]
        modes = {code for code in window if window.count(code) == max(map(window.count, window))}
        assert label == (window[length // 2] if window[length // 2] in modes else min(modes))


@given(st.lists(st.integers(25, 60), min_size=1, max_size=3), st.integers(1, 25), st.integers(1, 30))
def test_windows_span_neither_pauses_nor_recordings(sizes, window, step):
    segment_indices = np.repeat(np.arange(len(sizes)), sizes)
    frame = pl.DataFrame({"time": np.arange(sum(sizes)) / 100 + 60 * segment_indices, "x": segment_indices * 1.0})
    data = read(
        pl.concat([frame.with_columns(id=0), frame.with_columns(id=1, x=pl.col("x") + 10).select("time", "x", "id")]),
        window=window,
        step=step,
    )
    assert len(data) == 2 * sum((size - window) // step + 1 for size in sizes)
    assert all(np.ptp(case) == 0 for case in data.X)
    assert data.rate == pytest.approx(100)


def test_overlapping_windows_share_memory(make_recording):
    data = read(make_recording(), window=100, step=10)
    assert np.shares_memory(data.X[0], data.X[1])
    assert np.asarray(data.X[2:5]).shape == (3, 2, 100)


def test_repeated_timestamps_keep_their_rows_in_order():
    data = read(pl.DataFrame({"time_s": np.arange(500) // 50, "x": np.arange(500.0)}), window="2s")
    assert np.asarray(data.X).ravel().tolist() == list(range(500))
    assert data.X.shape == (5, 1, 100)


def test_dropped_cases_are_counted_in_notes():
    frame = pl.DataFrame(
        {
            "id": ["long"] * 40 + ["short"] * 5,
            "x": [None] * 10 + [1.0] * 35,
            "label": ["a"] * 20 + [None] * 12 + ["b"] * 13,
        }
    )
    data = read(frame, window=10)
    assert data.y.tolist() == ["a", "b"]
    assert data.notes[1:4] == [
        "Left out 1 recording(s) too short for a window: short.",
        "Left out 1 window(s) in which every value is missing.",
        "12 sample(s) are unlabelled; left out 1 unlabelled window(s).",
    ]


def test_recordings_at_another_rate_are_resampled_without_aliasing(tmp_path):
    for name, rate in {"a": 50, "b": 50, "c": 200}.items():
        seconds = np.arange(4 * rate) / rate
        interference = np.sin(2 * np.pi * 60 * seconds) * (rate == 200)
        pl.DataFrame({"time": seconds, "x": 1e6 + np.sin(2 * np.pi * seconds) + interference}).write_csv(
            tmp_path / f"{name}.csv"
        )
    data = read(tmp_path, window="1s")
    assert "Resampled 1 recording(s) from 200 Hz to the median rate of 50 Hz." in data.notes
    np.testing.assert_allclose(data.X[9], data.X[1], atol=0.01, rtol=0)


@pytest.mark.parametrize(
    "bounds",
    [
        [0, 2, 4, 8],
        [1_700_000_000_000 + 1000 * second for second in (0, 2, 4, 8)],
        [f"2023-11-14T22:13:{20 + second}" for second in (0, 2, 4, 8)],
        [f"22:13:{20 + second}" for second in (0, 2, 4, 8)],
    ],
)
def test_labels_from_interval_table(make_recording, bounds):
    labels = pl.DataFrame({"Start": bounds[::2], "End": bounds[1::2], "activity": ["01", "1"]})
    data = read(make_recording().drop("label"), labels=labels, window=50, time_zone="UTC")
    assert data.y.tolist() == ["01"] * 2 + ["1"] * 4
    assert any(note.startswith("100 sample(s) are unlabelled") for note in data.notes)


def test_label_table_in_data_directory_matches_file_names(tmp_path):
    for name in "ab":
        pl.DataFrame({"x": np.ones(20)}).write_csv(tmp_path / f"{name}.csv")
    (tmp_path / "labels.csv").write_text("file,start,end,label\nb.csv,0,2,up\na,1,2,down\nc,0,1,up\n")
    data = read(tmp_path, labels=tmp_path / "labels.csv", window=10, rate=10)
    assert list(zip(data.ids, data.starts, data.y, strict=True)) == [
        ("a.csv", 1, "down"),
        ("b.csv", 0, "up"),
        ("b.csv", 1, "up"),
    ]
    assert any("line 4" in note for note in data.notes)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"start": [0, 1], "end": [2, 3], "label": ["a", "b"]}, "row 1.*overlaps"),
        ({"start": [3], "end": [1], "label": ["a"]}, "end comes before"),
        ({"start": [50], "end": [60], "label": ["a"]}, "No row"),
        ({"start": [0], "label": ["a"]}, "no end or duration"),
    ],
)
def test_invalid_label_table_raises(make_recording, labels, message):
    with pytest.raises(InputError, match=message):
        read(make_recording(), labels=pl.DataFrame(labels), window=50)
