from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tschorus
from tschorus.errors import InputError
from tschorus.labelling.app.labels import Labels
from tschorus.labelling.app.runs import Runs
from tschorus.labelling.app.source import read_source

HEADER = "id,start,end,label,source\n"
TIMEOUT = 60


def add_labels(workspace, *intervals):
    for recording, start, end, name in intervals:
        workspace.add_class(name)
        workspace.set_label(recording, start, end, name)
    assert workspace.analysis.wait_until_idle(TIMEOUT)
    assert workspace.analysis.error is None


def get_view(workspace, recording=0, start=0, end=40, **options):
    return workspace.get_view(recording, start, end, 500, **options)


def accept_recording(workspace, recording):
    workspace.accept_proposals(recording, 0, 40, get_view(workspace)["fit_version"])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 10), st.integers(-1, 2), st.booleans()), max_size=8))
def test_edits_match_per_sample_reference(edits):
    labels = Labels(("a", "b", "c"), Runs.from_intervals(), Runs.from_intervals())
    user, accepted = np.full((2, 30), -1)
    for start, length, code, is_proposal in edits:
        rows = slice(start, start + length)
        if is_proposal and code >= 0:
            labels = labels.accept(Runs.from_intervals([start], [start + length], code))
            accepted[rows] = np.where(user[rows] < 0, code, -1)
        else:
            labels = labels.assign(start, start + length, None if code < 0 else labels.classes[code])
            user[rows], accepted[rows] = code, -1
    assert labels.user.expand(30).tolist() == user.tolist()
    assert labels.accepted.expand(30).tolist() == accepted.tolist()


def test_edit_is_saved_and_trims_earlier_intervals(open_workspace, read_rows, recordings_directory, tmp_path):
    inputs = {path: path.read_bytes() for path in recordings_directory.iterdir()}
    workspace = open_workspace()
    add_labels(workspace, (0, 0, 14, "slow"), (0, 10, 20, "fast"), (0, 30, 99, "fast"), (1, 0, 4, "fast"))
    workspace.set_label(0, 2, 4, None)
    assert [row[1:] for row in read_rows()] == [
        ("0", "2", "slow", "user"),
        ("4", "10", "slow", "user"),
        ("10", "20", "fast", "user"),
        ("30", "40", "fast", "user"),
        ("0", "4", "fast", "user"),
    ]
    data = tschorus.read(recordings_directory, labels=tmp_path / "labels.csv", window="2s")
    assert data.y.tolist() == ["slow"] * 4 + ["fast"] * 12
    assert inputs == {path: path.read_bytes() for path in recordings_directory.iterdir()}


def format_dates(seconds, pattern):
    return [format(datetime(2026, 3, 1, 23, 59, 50) + timedelta(seconds=value), pattern) for value in seconds]


CLOCKS = {
    "no clock": lambda seconds: {},
    "milliseconds": lambda seconds: {"time_ms": (5000 + 1000 * seconds).round().astype(int)},
    "unix seconds": lambda seconds: {"timestamp": 1_700_000_000 + seconds},
    "unix nanoseconds": lambda seconds: {"timestamp": 1_700_000_000 * 10**9 + (1e9 * seconds).astype(np.int64)},
    "packets": lambda seconds: {"timestamp": 1_700_000_000_000 + (1000 * seconds).round().astype(int) // 100 * 100},
    "pause": lambda seconds: {"time_s": (seconds + 60 * (seconds >= 15)).round(2)},
    "local dates": lambda seconds: {"time": format_dates(seconds, "%Y-%m-%d %H:%M:%S.%f")},
    "zoned dates": lambda seconds: {"time": format_dates(seconds, "%Y-%m-%dT%H:%M:%S.%f+02:00")},
    "times of day across midnight": lambda seconds: {"time": format_dates(seconds, "%H:%M:%S.%f")},
}


@pytest.mark.parametrize("clock", CLOCKS)
def test_table_round_trips_on_each_clock(clock, open_workspace, tmp_path):
    seconds = np.arange(1000) / 50
    path = tmp_path / "recording.csv"
    pl.DataFrame({**CLOCKS[clock](seconds), "x": np.random.default_rng(0).normal(size=1000)}).write_csv(path)
    workspace = open_workspace(path, window=50)
    step = workspace.get_overview()["recordings"][0]["step"]
    add_labels(workspace, (0, 99.5 * step, 299.5 * step, "a"), (0, 599.5 * step, 1e6, "b"))
    expected = get_view(workspace, end=1e6)["user"]
    workspace.close()
    data = tschorus.read(path, labels=tmp_path / "labels.csv", window=50)
    assert data.X.offsets.tolist() == [*range(100, 300, 50), *range(600, 1000, 50)]
    assert data.y.tolist() == ["a"] * 4 + ["b"] * 8
    assert get_view(open_workspace(path, window=50), end=1e6)["user"] == expected


@pytest.mark.parametrize(
    "names", [("=1+1", "-ve"), ('a,"b"', "<b>é</b>"), ("01", "2"), ("1.50", "2"), ("true", "False")]
)
def test_class_names_round_trip_as_text(names, open_workspace, read_rows):
    workspace = open_workspace()
    add_labels(workspace, (0, 0, 10, names[0]), (0, 10, 20, names[1]))
    workspace.close()
    assert not any(row[3].startswith(("=", "-")) for row in read_rows())
    assert {item["name"] for item in open_workspace().get_state()["classes"]} == set(names)


@pytest.mark.parametrize("name", ["", " NA ", "a\nb", "x" * 101, "'=1", "' -a"])
def test_class_name_that_table_cannot_store_is_refused(name, open_workspace):
    with pytest.raises(InputError, match="class name"):
        open_workspace().add_class(name)


def test_rename_merge_undo_and_redo_rewrite_table(open_workspace, read_rows):
    workspace = open_workspace()
    add_labels(workspace, (0, 0, 10, "a"), (0, 10, 20, "b"), (0, 20, 30, "c"))
    workspace.rename_class("a", "walk")
    renamed = read_rows()
    assert [row[3] for row in renamed] == ["walk", "b", "c"]
    state = workspace.rename_class("b", "c")
    assert state["classes"] == [{"name": "walk", "count": 1}, {"name": "c", "count": 1}]
    merged = read_rows()
    assert [row[1:4] for row in merged] == [("0", "10", "walk"), ("10", "30", "c")]
    workspace.undo_edit()
    assert read_rows() == renamed
    workspace.redo_edit()
    assert read_rows() == merged
    with pytest.raises(InputError, match="no class 'b'"):
        workspace.set_label(0, 0, 5, "b")


def test_accepted_proposals_are_marked_and_never_scored(open_workspace, read_rows, recordings_directory, tmp_path):
    workspace = open_workspace()
    add_labels(workspace, (0, 0, 10, "slow"), (0, 10, 20, "fast"))
    assert get_view(workspace, 1)["proposals"] == [[0, 10, 0], [10, 20, 1], [20, 30, 0], [30, 40, 1]]
    accept_recording(workspace, 0)
    accept_recording(workspace, 1)
    assert [row[4] for row in read_rows()] == ["user"] * 2 + ["proposal"] * 6
    assert workspace.analysis.wait_until_idle(TIMEOUT)
    assert workspace.get_state()["score"] is None
    data = tschorus.read(recordings_directory, labels=tmp_path / "labels.csv", window="2s")
    assert data.is_proposal.tolist() == [False] * 10 + [True] * 30

    add_labels(workspace, (0, 20, 30, "slow"), (0, 30, 40, "fast"))
    assert workspace.get_state()["score"]["held_out"] == "runs"
    add_labels(workspace, (1, 0, 4, "slow"), (1, 10, 14, "fast"))
    expected_score = {"balanced_accuracy": 1, "held_out": "recordings", "cv_group_count": 2, "case_count": 24}
    assert workspace.get_state()["score"] == expected_score
    expected_view = get_view(workspace, 1)
    workspace.close()
    reopened = get_view(open_workspace(), 1)
    for layer in ("user", "accepted"):
        assert [row[:2] for row in reopened[layer]] == [row[:2] for row in expected_view[layer]]


def test_intervals_within_one_label_run_give_no_score(open_workspace):
    workspace = open_workspace()
    add_labels(workspace, (0, 0, 4, "slow"), (0, 6, 10, "slow"), (0, 10, 14, "fast"), (0, 16, 20, "fast"))
    add_labels(workspace, (0, 30, 40, "fast"))
    assert workspace.get_state()["score"] is None


def test_proposals_of_an_earlier_fit_are_not_accepted(open_workspace):
    workspace = open_workspace()
    add_labels(workspace, (0, 0, 10, "slow"), (0, 10, 20, "fast"))
    fit_version = get_view(workspace)["fit_version"]
    add_labels(workspace, (0, 20, 30, "other"))
    with pytest.raises(InputError, match="have just changed"):
        workspace.accept_proposals(1, 0, 40, fit_version)


def test_segments_suggestions_and_similar_cases(open_workspace):
    workspace = open_workspace()
    add_labels(workspace, (0, 0, 40, "any"))
    assert [round(start) for start, _, _ in get_view(workspace, 1)["segments"]] == [0, 10, 20, 30]
    assert {span["recording"] for span in workspace.suggest_cases()["spans"]} == {1}
    similar = workspace.find_similar(0, 10, 20)["spans"][:10]
    assert {(span["recording"], span["start"] // 10) for span in similar} == {(1, 1), (1, 3)}


def test_mislabelled_interval_is_first_suspect(open_workspace):
    workspace = open_workspace()
    intervals = [
        (index // 4, 10 * (index % 4), 10 * (index % 4) + 10, ["slow", "fast"][index % 2]) for index in range(8)
    ]
    add_labels(workspace, *intervals, (1, 24, 26, "fast"))
    expected = {"recording": 1, "start": 24, "end": 26, "note": "labelled fast, looks like slow"}
    assert workspace.find_suspects()["spans"][0] == expected


def test_saved_model_reads_and_predicts(open_workspace, recordings_directory, tmp_path):
    workspace = open_workspace()
    add_labels(workspace, (0, 0, 10, "slow"), (0, 10, 20, "fast"))
    workspace.save_model()
    model = tschorus.load(tmp_path / "model.tsc")
    assert model.predict(model.read(recordings_directory / "second.csv")).tolist() == (["slow"] * 5 + ["fast"] * 5) * 2
    with pytest.raises(InputError, match="was not replaced"):
        workspace.save_model()


def test_decimated_view_keeps_spike_and_pause(open_workspace, tmp_path):
    seconds = np.arange(6000) / 200
    values = np.sin(2 * np.pi * 25 * seconds)
    values[1234] = 9
    pl.DataFrame({"time_s": seconds + 30 * (seconds >= 20), "x": values}).write_csv(tmp_path / "fast.csv")
    view = get_view(open_workspace(tmp_path / "fast.csv"), end=60, spectrogram_channel=0)
    (line,) = view["channels"]
    assert len(line) <= 1010
    assert view["x"][line.index(9)] == pytest.approx(6.17, abs=0.12)
    assert view["x"][line.index(None)] == 50
    power = np.array(view["spectrogram"]["power"], dtype=float)
    assert view["spectrogram"]["frequencies"][power[:, 10].argmax()] == pytest.approx(25)
    assert np.isnan(power[:, 175]).all()


def test_clips_are_labelled_whole(open_workspace, tmp_path):
    np.save(tmp_path / "clips.npy", np.random.default_rng(0).normal(size=(12, 2, 40)))
    workspace = open_workspace(tmp_path / "clips.npy")
    add_labels(workspace, (3, 5, 6, "a"), (4, 0, 40, "a"), (7, 0, 1, "b"))
    data = tschorus.read(tmp_path / "clips.npy", labels=tmp_path / "labels.csv")
    assert dict(zip(data.ids, data.y, strict=True)) == {3: "a", 4: "a", 7: "b"}


def test_existing_labels_and_groups_are_carried_into_table(open_workspace, study_directory, tmp_path):
    expected = tschorus.read(study_directory, group="folder", window="2s")
    workspace = open_workspace(study_directory, group="folder")
    workspace.rename_class("slow", "calm")
    actual = tschorus.read(study_directory, labels=tmp_path / "labels.csv", label="label", window="2s")
    assert actual.y.tolist() == [label.replace("slow", "calm") for label in expected.y]
    assert actual.groups.tolist() == expected.groups.tolist()


def test_table_inside_data_directory_is_not_read_as_recording(recordings_directory):
    (recordings_directory / "labels.csv").write_text(HEADER + "first.csv,0,10,a,user\nfirst.csv,10,20,b,user\n")
    assert len(read_source(recordings_directory).tracks) == 2


def test_change_by_another_program_is_kept(open_workspace, read_rows, tmp_path):
    workspace = open_workspace()
    add_labels(workspace, (0, 0, 10, "slow"))
    with (tmp_path / "labels.csv").open("a") as stream:
        stream.write(f"{read_rows()[0][0]},30,40,typed,user\n")
    workspace.set_label(0, 20, 30, "slow")
    assert [row[3] for row in read_rows()] == ["slow", "slow", "typed"]


def test_failed_save_changes_nothing(open_workspace, read_rows, monkeypatch):
    workspace = open_workspace()
    add_labels(workspace, (0, 0, 10, "slow"))
    expected = read_rows(), get_view(workspace)["user"]

    def fail_fsync(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", fail_fsync)
    with pytest.raises(OSError, match="No space"):
        workspace.set_label(0, 20, 30, "slow")
    assert (read_rows(), get_view(workspace)["user"]) == expected


def test_second_server_on_one_table_is_refused(open_workspace):
    open_workspace()
    with pytest.raises(InputError, match="Another `tschorus label`"):
        open_workspace()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "other.csv,0,10,a,user\n", "No row of"),
        (HEADER + "first.csv,0,10,a,user\nother.csv,0,10,a,user\n", "does not match the data"),
        ("id,start,end,label,source,comment\nfirst.csv,0,10,a,user,keep\n", "would rewrite it"),
        (HEADER + "first.csv,0,10,a,user\nfirst.csv,15,15,b,user\n", "end equals its start"),
        (HEADER + "first.csv,0,10,a,user\nfirst.csv,10,20,b,video\n", "the source 'video'"),
        ("my notes\n", "is not a table of"),
    ],
)
def test_table_that_would_lose_content_is_refused(text, message, open_workspace, tmp_path):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        open_workspace()
    assert (tmp_path / "labels.csv").read_text() == text


@pytest.mark.parametrize("text", [HEADER + ",,,,\n,,,,\n", "id;start;end;label;source\r\n;;;;\r\n"])
def test_table_whose_rows_were_deleted_in_a_spreadsheet_is_continued(text, open_workspace, read_rows, tmp_path):
    (tmp_path / "labels.csv").write_text(text)
    add_labels(open_workspace(), (0, 0, 10, "slow"))
    assert read_rows() == [("first.csv", "0", "10", "slow", "user")]


@pytest.mark.parametrize("first_rate", [None, 50])
def test_rate_does_not_move_the_labels_of_a_recording_without_clock(first_rate, open_workspace, tmp_path):
    path = tmp_path / "recording.csv"
    pl.DataFrame({"x": np.random.default_rng(0).normal(size=6000)}).write_csv(path)
    workspace = open_workspace(path, window=20, rate=first_rate)
    step = 1 / (first_rate or 1)
    add_labels(workspace, (0, 19.5 * step, 59.5 * step, "a"), (0, 79.5 * step, 99.5 * step, "b"))
    workspace.close()
    data = tschorus.read(path, labels=tmp_path / "labels.csv", window=20, rate=50)
    assert dict(zip(data.X.offsets.tolist(), data.y, strict=True)) == {20: "a", 40: "a", 80: "b"}
    reopened = get_view(open_workspace(path, window=20, rate=50), end=1e6)["user"]
    assert np.array(reopened)[:, :2] * 50 == pytest.approx(np.array([[20, 60], [80, 100]]))


def test_table_in_seconds_is_refused_without_a_rate(open_workspace, tmp_path):
    path = tmp_path / "recording.csv"
    pl.DataFrame({"x": np.random.default_rng(0).normal(size=1000)}).write_csv(path)
    add_labels(open_workspace(path, rate=50), (0, 0, 10, "a"))
    with pytest.raises(InputError, match=r"gives times in s, but .* no sampling rate"):
        tschorus.read(path, labels=tmp_path / "labels.csv", window=5)


@pytest.mark.parametrize(
    "header", ["id,start_s,end_s,label,source", "id,start_sample,end_sample,label,source", "id,start,end,index"]
)
def test_label_and_suggestion_tables_count_as_output(header, recordings_directory):
    row = ["first.csv", "0", "10", "1", "user"][: header.count(",") + 1]
    (recordings_directory / "table.csv").write_text(f"{header}\n{','.join(row)}\n")
    assert "that tschorus wrote: table.csv" in " ".join(read_source(recordings_directory).cases.notes)


def test_file_of_the_same_name_in_a_subdirectory_is_not_labelled(open_workspace, recordings_directory, tmp_path):
    (recordings_directory / "old").mkdir()
    (recordings_directory / "second.csv").rename(recordings_directory / "old" / "first.csv")
    add_labels(open_workspace(), (0, 0, 4, "slow"))
    data = tschorus.read(recordings_directory, labels=tmp_path / "labels.csv", window="2s")
    assert data.ids.tolist() == ["first.csv"] * 2


def test_refusal_of_mixed_clocks_names_them(open_workspace, recordings_directory):
    path = recordings_directory / "second.csv"
    pl.read_csv(path).with_columns(pl.col("time_s") + 1_700_000_000).write_csv(path)
    with pytest.raises(InputError, match=r"clocks differ \(first.csv: .*; second.csv: Unix"):
        open_workspace()


def test_restarting_clock_is_refused(open_workspace, tmp_path):
    values = np.random.default_rng(0).normal(size=1000)
    pl.DataFrame({"id": "a", "time_s": np.arange(1000) % 500 / 50, "x": values}).write_csv(tmp_path / "restart.csv")
    with pytest.raises(InputError, match="more than once"):
        open_workspace(tmp_path / "restart.csv")
