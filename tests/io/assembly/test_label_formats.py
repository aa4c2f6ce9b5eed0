"""Labels as people have them: other column names, no header, Label Studio, vectors, parallel files and paths."""

import json
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest

from tschorus import InputError, read
from tschorus.io.read import read_like

EXPECTED = ["sit"] * 2 + ["walk"] * 3


@pytest.fixture
def recording(write_file, make_noise):
    return write_file("data/trial1.csv", {"time_s": np.arange(100) / 10, "x": make_noise(100)})


@pytest.fixture
def two_recordings(recording, write_file, make_noise):
    return write_file("data/trial2.csv", {"time_s": np.arange(100) / 10, "x": make_noise(100)}).parent


@pytest.mark.parametrize(
    ("content", "label_columns"),
    [
        ("0.000000\t4.000000\tsit\n4.000000\t10.000000\twalk\n", None),
        ("0.0\t4.0\tsit\n\\\t10.0\t200.0\n4.0\t10.0\twalk\n\\\t10.0\t200.0\n", None),
        ("0.000000\t4.000000\tsit\n4.000000\t4.000000\t\n4.000000\t10.000000\twalk\n", None),
        ("Subject,Behavior,Start (s),Stop (s)\n,sit,0,4\n,walk,4,10\n", None),
        ("sit,0,4\nwalk,4,10\n", None),
        ("trial1,0,4,sit\ntrial1,4,10,walk\nother,0,10,run\n", None),
        ("onset\tduration\ttrial_type\tresponse\n0\t4\tsit\t1\n4\t6\twalk\t2\n5\tn/a\tbeep\t1\n", None),
        ("t_start_ms,Duration (s),Activity,Comment\n0,4,sit,a\n4000,6,walk,b\n", None),
        ("Selection\tBegin Time (s)\tEnd Time (s)\tAnnotation\n1\t0\t4\tsit\n2\t4\t10\twalk\n", None),
        (
            "Observation id,Media file,Start time,Stop time,Subject,Behavior,Start (s),Stop (s),Comment start\n"
            "a,C:\\video\\TRIAL1.mp4,2000-01-01,2000-01-01,cow,sit,0.000,4.000,\n"
            "a,C:\\video\\TRIAL1.mp4,2000-01-01,2000-01-01,cow,walk,4.000,10.000,\n"
            "b,C:\\video\\trial9.mp4,2000-01-01,2000-01-01,cow,run,0.000,10.000,\n",
            None,
        ),
        (
            "Time,Media file path,Subject,Behavior,Status\n0.0,v.mp4,cow,sit,START\n4.0,v.mp4,cow,walk,START\n"
            "4.0,v.mp4,cow,sit,STOP\n7.0,v.mp4,cow,call,POINT\n10.0,v.mp4,cow,walk,STOP\n",
            None,
        ),
        ("Von;Bis;Was;Wer\n0;4,0;sit;a\n4,0;10;walk;a\n", "start=Von,end=Bis,label=Was"),
        ("7,sit,0,40,3\n7,walk,40,100,3\n", {"label": 2, "start_sample": 3, "end_sample": 4}),
        ("time,state\n0,sit\n4,walk\n", "end=next"),
    ],
)
def test_label_table_layouts(recording, write_file, content, label_columns):
    data = read(recording, labels=write_file("labels.txt", content), label_columns=label_columns, window="2s")
    assert data.y.tolist() == EXPECTED


@pytest.mark.parametrize(
    "content",
    [
        "time,state\n0,sit\n4,walk\n",
        "start,end,label\n0,0,sit\n4,4,walk\n",
        "id,start,end,label\nq,0,4,sit\nq,4,10,walk\n",
    ],
)
def test_last_advice_resolves_the_error(recording, write_file, content):
    labels = write_file("labels.csv", content)
    with pytest.raises(InputError, match=r"labels\.csv") as error:
        read(recording, labels=labels, window="2s")
    advice = re.findall(r"`label_columns='(.*?)'`", str(error.value))[-1]
    assert read(recording, labels=labels, label_columns=advice, window="2s").y.tolist() == EXPECTED


@pytest.mark.parametrize(
    ("content", "label_columns", "message"),
    [
        ("Time,Behavior,Status\n0,sit,START\n4,sit,STOP\n5,sit,START\n", None, "line 4: this START"),
        ("a,b,c\n0,4,sit\n", None, "`label_columns="),
        ("start,end,label\n0,4,sit\n", "begin=start", "The roles are"),
        ("start,end,label\n0,4,sit\n", "label=what", "has no label column 'what'"),
        ("Observation id,start,end,label\na,0,4,sit\nb,4,10,walk\n", None, "names a recording"),
    ],
)
def test_invalid_label_table_raises(recording, write_file, content, label_columns, message):
    with pytest.raises(InputError, match=message):
        read(recording, labels=write_file("labels.csv", content), label_columns=label_columns, window="2s")


@pytest.mark.parametrize(
    "content",
    [
        "trial2,N\ntrial1,A\n",
        "Findings\n\ntrial2,N\ntrial1,A\n",
        "Name,Finding\n/old/TRIAL2.wav,N\n/old/trial1.wav,A\n",
    ],
)
def test_id_column_is_found_by_its_values(two_recordings, write_file, content):
    assert read(two_recordings, labels=write_file("reference.csv", content)).y.tolist() == ["A", "N"]


def test_directory_with_a_label_table_per_recording(two_recordings, write_file):
    write_file("tracks/trial1_labels.txt", "0.0\t4.0\tsit\n4.0\t10.0\twalk\n")
    write_file("tracks/trial2.txt", "2.0\t4.0\trun\n")
    data = read(two_recordings, labels=write_file("tracks/trial3.txt", "").parent, window="2s")
    assert data.y.tolist() == [*EXPECTED, "run"]
    assert any("name no recording: trial3.txt" in note for note in data.notes)


def test_running_number_and_comments_are_not_ids(write_file, make_noise):
    recording = write_file("1.csv", {"time_s": np.arange(100) / 10, "x": make_noise(100)})
    labels = write_file("labels.csv", "selection,start,end,label,comment\n1,0,4,sit,1.csv\n2,4,10,walk,\n")
    assert read(recording, labels=labels, window="2s").y.tolist() == EXPECTED


def test_audacity_seconds_label_a_recording_in_milliseconds(write_file, make_noise):
    frame = pl.DataFrame({"timestamp": np.arange(100) * 100, "x": make_noise(100)})
    labels = write_file("labels.txt", "0.000000\t4.000000\t100\n4.000000\t10.000000\t200\n")
    with pytest.raises(InputError, match="`time_unit`"):
        read(frame, labels=labels, window=20)
    assert read(frame, labels=labels, window=20, time_unit="ms").y.tolist() == ["100"] * 2 + ["200"] * 3


def test_date_column_completes_times_of_day(write_file, make_noise):
    frame = pd.DataFrame(
        {"time": pd.date_range("2024-03-04 23:59:54", periods=100, freq="100ms"), "x": make_noise(100)}
    )
    rows = "2024-03-04,23:59:54,23:59:58,sit\n2024-03-04,23:59:58,00:00:04,walk\n2024-03-05,23:59:54,23:59:56,run\n"
    labels = write_file("labels.csv", "date,start,end,activity\n" + rows)
    assert read(frame, labels=labels, window="2s").y.tolist() == EXPECTED


def test_row_of_a_file_in_another_directory_does_not_match(recording, write_file):
    write_file("other/trial1.csv", "x\n1\n2\n")
    with pytest.raises(InputError, match="names a recording"):
        read(recording.parent, labels=write_file("labels.csv", "file,label\nother/trial1.csv,a\n"))


def test_user_labels_override_proposals(recording, write_file):
    content = "start,end,label,source\n0,4,'-sit,user\n3,10,walk,proposal\n"
    data = read(recording, labels=write_file("labels.csv", content), window="2s")
    assert data.y.tolist() == ["-sit"] * 2 + ["walk"] * 3
    assert data.is_proposal.tolist() == [False] * 2 + [True] * 3
    assert (data[1:3] + read(recording, label="file", window="2s")).is_proposal.tolist() == [False, True] + [False] * 5


@pytest.mark.parametrize("is_minimal", [False, True])
def test_label_studio_export(two_recordings, write_file, is_minimal):
    def make_task(name, *regions):
        values = [{"start": start, "end": end, "timeserieslabels": [label]} for start, end, label in regions]
        data = {"series": f"/data/upload/3/0a1b2c3d-{name}.csv"}
        skipped = {"was_cancelled": True, "result": [{"value": {"start": 0, "end": 10, "timeserieslabels": ["no"]}}]}
        annotations = [{"result": [{"value": value} for value in values]}, skipped]
        return data | {"label": values} if is_minimal else {"data": data, "annotations": annotations}

    tasks = [make_task("trial2", (0, 4.0, "run")), make_task("trial1", (0, 4.0, "sit"), (4.0, 9.9, "walk"))]
    data = read(two_recordings, labels=write_file("export.json", json.dumps(tasks)), window="2s")
    assert data.y.tolist() == [*EXPECTED, "run", "run"]


def make_long_frame(ids, make_noise):
    return pd.DataFrame({"id": np.repeat(ids, 20), "time": np.tile(np.arange(20), 3), "x": make_noise(60)})


@pytest.mark.parametrize(
    "labels",
    [
        pd.Series(list("cab"), [3, 1, 2]),
        pd.Series(list("abc")),
        {2: "b", 1: "a", 3: "c"},
        list("abc"),
        np.array(list("abc")),
        pl.Series(list("abc")),
    ],
)
def test_labels_per_recording(make_noise, labels):
    assert read(make_long_frame([1, 2, 3], make_noise), labels=labels).y.tolist() == list("abc")


def test_positional_labels_need_an_unambiguous_order_and_count(make_noise):
    with pytest.raises(InputError, match="ambiguous"):
        read(make_long_frame([2, 1, 3], make_noise), labels=list("abc"))
    with pytest.raises(InputError, match="has 2 labels, but the data has 3"):
        read(make_long_frame([1, 2, 3], make_noise), labels=list("ab"))


def test_labels_per_row_follow_reordered_rows(make_noise, write_file):
    frame = make_long_frame([3, 1, 2], make_noise)
    labels = frame["id"] * 10
    assert read(frame, labels=labels.to_numpy()).y.tolist() == [10, 20, 30]
    label_file = write_file("y.txt", "".join(f"c{label}\n" for label in labels))
    assert read(write_file("x.csv", frame.to_csv(index=False)), labels=label_file).y.tolist() == ["c10", "c20", "c30"]


def test_parallel_files(tmp_path, write_file, make_noise):
    cases = {"test": make_noise(6, 2, 20), "train": make_noise(8, 2, 20)}
    for split, values in cases.items():
        (tmp_path / split / "signals").mkdir(parents=True)
        for index, axis in enumerate("xy"):
            np.savetxt(tmp_path / split / "signals" / f"acc_{axis}_{split}.txt", values[:, index], fmt="%15.7e")
        np.savetxt(tmp_path / split / f"X_{split}.txt", make_noise(len(values), 30))
        write_file(f"{split}/y_{split}.txt", "1\n2\n" * (len(values) // 2))
        write_file(f"{split}/subject_{split}.txt", f"{len(values)}\n" * len(values))
    data = read(tmp_path)
    np.testing.assert_allclose(data.X, np.concatenate(list(cases.values())))
    assert (data.channels, data.y.tolist()) == (["acc_x", "acc_y"], ["1", "2"] * 7)
    assert data.groups.tolist() == ["6"] * 6 + ["8"] * 8
    assert any("X_train.txt" in note for note in data.notes)
    np.testing.assert_allclose(read_like(tmp_path / "test/signals", data.layout).X, cases["test"])
    assert read(tmp_path / "test/signals", labels=tmp_path / "test/y_test.txt").groups.tolist() == ["6"] * 6
    write_file("test/y_test.txt", "1\n2\n1\n2\n1\n")
    with pytest.raises(InputError, match=r"y_test\.txt has 5 rows"):
        read(tmp_path / "test")


@pytest.mark.parametrize(
    ("name", "spec", "expected"),
    [
        ("idle.17.csv", "file:1", "idle"),
        ("wave2.1700000000.csv", "file:1", "wave2"),
        ("idle.3f9a0c.ingestion-54c6-x2.csv", "file:1", "idle"),
        ("load_0.5_01.csv", "file:2", "0.5"),
        ("1.5kg.csv", "file:1", "1.5kg"),
        ("walk.fast.csv", "file:1", "walk.fast"),
        ("subject.01_walk.csv", "file:1", "subject.01"),
        ("S07A12R1.csv", r"regex:A(\d+)", "12"),
        ("Pump3/worn/a7.csv", r"regex:\d+", "7"),
        ("Pump3/worn/a7.csv", r"regex:^Pump(\d)/(\w+)/", "3_worn"),
    ],
)
def test_label_from_path(write_file, name, spec, expected):
    assert read(write_file(name, "x\n1\n3\n2\n"), label=spec).y.tolist() == [expected]


def test_regex_joins_sensors_and_is_optional_for_new_files(tmp_path, write_file, make_sensor_columns):
    for name in ("P1left", "P1right", "P2left", "P2right"):
        write_file(f"data/{name}.csv", make_sensor_columns(10))
    data = read(tmp_path / "data", sensor="regex:left|right", group=r"regex:P(\d)")
    assert (len(data.channels), data.groups.tolist()) == (4, ["1", "2"])
    layout = read(tmp_path / "data", group=r"regex:P(\d)").layout
    assert len(read_like(write_file("new.csv", make_sensor_columns(10)), layout)) == 1
    for spec, message in (("regex:(", "not a valid"), ("regex:Q#", "does not match")):
        with pytest.raises(InputError, match=message):
            read(tmp_path / "data", label=spec)
