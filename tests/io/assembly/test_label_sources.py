"""Groups from label tables, overlapping intervals, conflicting labels, and targets under resampling and joins."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tschorus import InputError, read
from tschorus.data.annotations import OverlapError, resolve_intervals
from tschorus.io.read import read_like


@pytest.fixture
def signal_frame(make_noise):
    return pl.DataFrame({"time_s": np.arange(400) / 10, "x": make_noise(400)})


@pytest.mark.parametrize(
    ("column", "option"),
    [("group", None), ("Subject ID", None), ("participant", None), ("bearing_no", None), ("Fault size", "fault size")],
)
def test_label_table_gives_one_group_per_file(tmp_path, write_file, make_noise, column, option):
    for index in range(4):
        write_file(f"data/{index}.csv", {"x": make_noise(40)})
    labels = write_file("table.csv", {"file": list("0123"), column: ["07", "07", "14", "14"], "label": list("abab")})
    data = read(tmp_path / "data", labels=labels, group=option, window=20)
    assert data.groups.tolist() == ["07"] * 4 + ["14"] * 4
    assert read_like(tmp_path / "data", data.layout, labelled=True, labels=labels).groups.tolist() == list(data.groups)
    assert len(read_like(tmp_path / "data/0.csv", data.layout)) == 2


@pytest.mark.parametrize("column", ["group", "subject"])
def test_label_table_gives_one_group_per_interval(signal_frame, column):
    labels = pl.DataFrame(
        {"start": [0, 10, 21, 31], "end": [10, 21, 31, 40], "label": list("abba"), column: list("ppqq")}
    )
    data = read(signal_frame, labels=labels, window="2s")
    assert data.groups.tolist() == ["p"] * 10 + ["q"] * 9
    assert data.ends[9] < 21 == data.starts[10]


def test_repeated_session_ids_are_matched_per_subject(make_noise):
    frame = pl.DataFrame(
        {"subject": np.repeat(["p", "q"], 40), "session": np.repeat([1, 2, 1, 2], 20), "x": make_noise(80)}
    )
    labels = pl.DataFrame({"subject": list("ppqq"), "session": [1, 2, 1, 2], "label": list("abba")})
    assert read(frame, labels=labels).y.tolist() == list("abba")


@pytest.mark.parametrize(
    ("table_groups", "expected"),
    [("gggghhhh", "gggghhhh"), ("stuvwxyz", "ppqqrrss"), ("gggggggg", "ppqqrrss"), ("ghghghgh", "ppqqrrss")],
    ids=["coarser", "finer", "constant", "renamed labels"],
)
def test_coarser_grouping_wins(make_noise, table_groups, expected):
    frame = pl.DataFrame({"id": np.repeat(range(8), 10), "subject": np.repeat(list("pqrs"), 20), "x": make_noise(80)})
    labels = pl.DataFrame({"id": range(8), "group": list(table_groups), "label": list("abababab")})
    assert "".join(read(frame, labels=labels).groups) == expected
    with pytest.raises(InputError, match="`group"):
        read(frame, labels=labels.with_columns(group=pl.Series(list("ghhgghhg"))))


def test_missing_group_cell_is_refused(signal_frame):
    labels = pl.DataFrame({"start": [0, 9, 20], "end": [9, 20, 40], "label": list("aba"), "group": ["p", None, "q"]})
    with pytest.raises(InputError, match=r"row 1.*group is missing"):
        read(signal_frame, labels=labels, window=10)


@pytest.mark.parametrize(
    ("intervals", "expected"),
    [
        ([(0, 6, 0), (2, 4, 1)], [0, 0, 1, 1, 0, 0]),
        ([(0, 3, 1), (3, 6, 2), (0, 6, 0)], [1, 1, 1, 2, 2, 2]),
        ([(0, 3, 1), (3, 6, 1), (0, 6, 0)], [1] * 6),
        ([(0, 3, 0), (3, 6, 0), (1, 5, 1)], [0, 1, 1, 1, 1, 0]),
        ([(0, 4, 0), (3, 5, 1)], [0, 0, 0, 1, 1, -1]),
        ([(-3, 4, 0), (2, 9, 0), (3, 3, 1)], [0] * 6),
    ],
)
def test_overlapping_intervals_are_resolved(intervals, expected):
    assert resolve_intervals(*np.transpose(intervals), 6).tolist() == expected


@pytest.mark.parametrize("intervals", [[(0, 4, 0), (2, 6, 1)], [(1, 4, 0), (1, 4, 1)]])
def test_conflicting_intervals_are_refused(intervals):
    with pytest.raises(OverlapError) as caught:
        resolve_intervals(*np.transpose(intervals), 6)
    assert caught.value.indices == (0, 1)


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12), st.integers(0, 2)), min_size=1, max_size=5))
def test_interval_order_has_no_effect(intervals):
    def resolve_or_none(rows):
        try:
            return resolve_intervals(*np.transpose(rows), 12).tolist()
        except OverlapError:
            return None

    assert resolve_or_none(intervals) == resolve_or_none(intervals[::-1])


def test_label_table_against_label_column(signal_frame):
    frame = signal_frame.with_columns(label=np.repeat(["a", "b"], 200))
    labels = pl.DataFrame({"start": [0, 20], "end": [20, 40], "label": ["b", "a"]})
    with pytest.raises(InputError, match=r"disagree.*`label"):
        read(frame, labels=labels, window=200)
    assert read(frame, labels=labels, label="label", window=200).y.tolist() == ["b", "a"]
    for values in (["a", "b"], ["rest", "work"]):
        assert read(frame, labels=labels.with_columns(label=pl.Series(values)), window=200).y.tolist() == values


@pytest.mark.parametrize("has_equal_values", [True, False])
def test_duplicate_timestamps_with_different_labels_are_refused(signal_frame, make_noise, has_equal_values):
    second = signal_frame if has_equal_values else signal_frame.with_columns(x=make_noise(400))
    frame = pl.concat([signal_frame.with_columns(label=pl.lit("a")), second.with_columns(label=pl.lit("b"))])
    with pytest.raises(InputError, match="repeated timestamps with different labels"):
        read(frame.sort("time_s", maintain_order=True), window=20)


def test_single_conflicting_duplicate_is_unlabelled(signal_frame):
    frame = signal_frame.with_columns(wear=pl.int_range(400) // 100)
    frame = pl.concat([frame[:49], frame[48].with_columns(wear=pl.lit(9, pl.Int64)), frame[49:]])
    assert read(frame, label="wear", target="last", window=50).y[0] == 0


def test_label_change_within_coarse_timestamp_is_accepted(signal_frame):
    frame = signal_frame.with_columns(pl.col("time_s").floor(), label=(pl.int_range(400) + 3) // 20 % 2)
    assert len(read(frame, window=20)) == 20
    assert len(read(frame.with_columns(label=np.sin(np.arange(400) / 9)), target="last", window=20)) == 20


@pytest.mark.parametrize("rate", [10, 25, 40, 250])
@pytest.mark.parametrize("offset", [0, 37, 99])
def test_sparse_targets_survive_resampling(make_noise, rate, offset):
    targets = np.full(1000, np.nan)
    targets[offset::100] = np.arange(10)
    frame = pl.DataFrame({"time_s": np.arange(1000) / 100, "x": make_noise(1000), "load": targets})
    assert read(frame, label="load", target="last", window="1s", rate=rate).y.tolist() == list(range(10))


@pytest.mark.parametrize("options", [{}, {"channels": "ppg"}, {"rate": 16}])
@pytest.mark.parametrize("has_channel", [True, False])
@pytest.mark.parametrize("interval", [1, 8])
def test_targets_in_a_slow_sensor_survive_the_join(tmp_path, write_file, make_noise, interval, has_channel, options):
    write_file("a_ppg.csv", {"time_s": np.arange(32 * 64) / 32, "x": make_noise(32 * 64)})
    times = np.arange(0, 64, interval)
    targets = 60 + 5 * make_noise(len(times))
    write_file(
        "a_hr.csv", {"time_s": times, "bpm": targets} | ({"quality": make_noise(len(times))} if has_channel else {})
    )
    data = read(tmp_path, label="bpm", target="last", window="4s", **options)
    expected = targets[np.arange(3, 64, 4) // interval]
    np.testing.assert_array_equal(data.y, expected)
    np.testing.assert_array_equal(read_like(tmp_path, data.layout, labelled=True).y, expected)
    if "hr.quality" not in data.channels:
        np.testing.assert_array_equal(read_like(tmp_path / "a_ppg.csv", data.layout).X, data.X)


@pytest.mark.parametrize("gyro_rate", [50, 20])
def test_labels_of_joined_sensors_are_merged_or_refused(tmp_path, write_file, make_sensor_columns, gyro_rate):
    def read_labels(create_acc_labels, create_gyro_labels, **options):
        for name, rate, create_labels in (("acc", 50, create_acc_labels), ("gyro", gyro_rate, create_gyro_labels)):
            columns = make_sensor_columns(rate, end=8.01)
            write_file(f"a_{name}.csv", columns | {"label": create_labels(columns["time_s"])})
        return read(tmp_path, window="2s", **options).y.tolist()

    def make_step_labels(time, before="a", after="b"):
        return lambda times: np.where(times < time, before, after)

    assert read_labels(make_step_labels(4), make_step_labels(4.1)) == list("aabb")
    assert read_labels(make_step_labels(4, "a", ""), make_step_labels(4, "", "b")) == list("aabb")
    assert read_labels(make_step_labels(4, "1", "2"), make_step_labels(4, "1.0", "2.0")) == list("1122")
    assert read_labels(np.sqrt, np.sqrt, target="last") == pytest.approx(np.sqrt([1.98, 3.98, 5.98, 7.98]))
    for conflicting in (make_step_labels(4, "b", "a"), make_step_labels(6)):
        with pytest.raises(InputError, match="different labels"):
            read_labels(make_step_labels(4), conflicting)
    with pytest.raises(InputError, match="different labels"):
        read_labels(np.sqrt, np.cbrt, target="last")
