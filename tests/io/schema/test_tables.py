import re
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.io import wavfile

from tschorus import InputError, read
from tschorus.io.formats import table


def read_text(directory, text, **options):
    (directory / "a.csv").write_bytes(text.encode())
    return read(directory / "a.csv", **options)


def make_time_formatter(time_format):
    def format_time(match):
        timestamp = datetime.fromtimestamp(int(match[0]) / 1000, UTC)
        return timestamp.strftime(time_format)

    return lambda text: re.sub(r"\d{13}", format_time, text)


def make_header_transform(transform):
    return lambda text: transform(text.partition("\n")[0]) + "\n" + text.partition("\n")[2]


def shuffle_rows(text):
    header, *rows = text.splitlines()
    return "\n".join([header, *np.random.default_rng(0).permutation(rows)])


def make_row_numberer(name):
    return lambda text: "\n".join(f"{row - 1 if row else name},{line}" for row, line in enumerate(text.splitlines()))


FILE_VARIANTS = {
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs and decimal commas": lambda text: text.replace(",", "\t").replace(".", ","),
    "quoted decimal commas": lambda text: re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', text),
    "pipes": lambda text: text.replace(",", "|"),
    "spaces": lambda text: text.replace(",", " "),
    "spaces after commas": lambda text: text.replace(",", ", "),
    "all quoted": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text),
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "header case and spaces": make_header_transform(lambda header: header.upper().replace(",", " , ")),
    "empty rows": lambda text: (
        "\n" + text.replace("slow\n", "slow\n\n", 3).replace("fast\n", "fast\n,,,\n", 2) + " \n\n"
    ),
    "title": lambda text: 'Wrist study, "day 1"\nExported,2024\n\n' + text,
    "padded title": lambda text: "Wrist study,,,\n,,,\n" + text,
    "title as wide as the table": lambda text: "Study,wrist,left,v2\n" + text,
    "notes as wide as the table": lambda text: "# a, b, c, d\nRate,100,Hz,fixed\n" + text,
    "units row": make_header_transform(lambda header: header + "\nms,m/s2,m/s2,"),
    "trailing separator": lambda text: text.replace("\n", ",\n"),
    "pandas index": make_row_numberer(""),
    "row numbers": make_row_numberer("Row"),
    "row numbers called id": make_row_numberer("id"),
    "row numbers under any name": make_row_numberer("lfd"),
    "shuffled rows": shuffle_rows,
    "Unix times under any name": lambda text: text.replace("timestamp", "Zeit"),
    "Unix seconds": lambda text: re.sub(r"(\d{10})(\d{3})", r"\1.\2", text),
    "Unix nanoseconds": lambda text: re.sub(r"\d{13}", r"\g<0>000000", text),
    "ISO": make_time_formatter("%Y-%m-%dT%H:%M:%S.%f"),
    "ISO with Z": make_time_formatter("%Y-%m-%dT%H:%M:%S.%fZ"),
    "ISO with an offset": make_time_formatter("%Y-%m-%d %H:%M:%S.%f+02:00"),
    "day first": make_time_formatter("%d.%m.%Y %H:%M:%S.%f"),
    "month first": make_time_formatter("%m/%d/%Y %I:%M:%S.%f %p"),
    "month names": make_time_formatter("%d-%b-%Y %H:%M:%S.%f"),
    "time of day": make_time_formatter("%H:%M:%S.%f"),
    "date and time apart": lambda text: make_time_formatter("%Y-%m-%d,%H:%M:%S.%f")(text).replace(
        "timestamp", "date,time"
    ),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_file_variants_read_like_clean_file(tmp_path, make_recording, variant):
    text = make_recording().write_csv()
    clean, saved = (read_text(tmp_path, content, window="1s") for content in (text, FILE_VARIANTS[variant](text)))
    assert saved.channels == clean.channels == ["x", "y"]
    assert saved.rate == clean.rate == 50
    assert saved.y.tolist() == clean.y.tolist() == ["slow"] * 4 + ["fast"] * 4
    np.testing.assert_array_equal(saved.X, clean.X)


def test_parquet_and_frames_read_like_csv(tmp_path, make_recording):
    frame = make_recording()
    frame.write_parquet(tmp_path / "a.parquet")
    dated = frame.to_pandas().set_index(pd.to_datetime(frame["timestamp"].to_numpy(), unit="ms", utc=True))
    clean = read_text(tmp_path, frame.write_csv(), window="1s")
    for source in (tmp_path / "a.parquet", frame, frame.lazy(), frame.to_pandas(), dated.drop(columns="timestamp")):
        data = read(source, window="1s")
        np.testing.assert_array_equal(data.X, clean.X)
        assert data.y.tolist() == clean.y.tolist()


def test_batches_do_not_change_the_result(tmp_path, monkeypatch):
    text = "id,x,label\n" + "".join(
        f"{row // 700},{row / 7},{row // 1400}\n" + "\n" * (row == 1500) for row in range(3500)
    )
    expected = read_text(tmp_path, text)
    monkeypatch.setattr(table, "_BATCH_CELL_COUNT", 1)
    batched = read_text(tmp_path, text)
    assert (batched.X.tolist(), batched.y.tolist()) == (expected.X.tolist(), expected.y.tolist())
    late_gap = read_text(tmp_path, text + "4,NA,2\n4,1,2\n")
    assert [case[0, :700].tolist() for case in late_gap.X] == expected.X[:, 0].tolist()
    assert late_gap.X[4].shape == (1, 702)
    with pytest.raises(InputError, match="line 3503"):
        read_text(tmp_path, text + "4,oops,2\n")


def test_missing_cells_and_exact_labels(tmp_path):
    data = read_text(tmp_path, "id,x,z,label\na,1,NA,01\na,,2,01\nb,n/a,3,1\nb,4,NaN,1\nc,5,6,None\nc,7,8,None\n")
    np.testing.assert_array_equal(data.X[:2], [[[1, np.nan], [np.nan, 2]], [[np.nan, 4], [3, np.nan]]])
    assert data.y.tolist() == ["01", "1", "None"]


def test_first_row_without_values_is_kept(tmp_path):
    assert read_text(tmp_path, "x,y,label\n,,a\n1,2,a\n").X.shape == (1, 2, 2)


def test_columns_with_other_roles_never_become_channels(tmp_path):
    rows = "".join(f"{row},{row // 4},7,{row % 4 / 10},{row % 3},hi,{row // 4},{row // 4}\n" for row in range(8))
    data = read_text(
        tmp_path, "index,trial,Subject ID,Time (s),acc,note,activity,activity_id\n" + rows, label="Activity"
    )
    assert (data.channels, data.groups.tolist(), data.rate) == (["acc"], ["7", "7"], 10)
    assert data.notes[0] == (
        "Roles: channels = acc; label = activity; group = subject id; id = trial; time = time (s) (in s); "
        "ignored = index, note, activity_id."
    )


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 0, 2, 1]])
@pytest.mark.parametrize("names", [None, ["who", "when"]])
def test_multiindex_cases_are_sorted_separately(order, names):
    index = pd.MultiIndex.from_tuples([("b", 0), ("b", 1), ("a", 10), ("a", 11)], names=names)
    frame = pd.DataFrame({"v": [1.0, 2, 3, 4], "label": [5, 5, 9, 9]}, index).iloc[order]
    data = read(frame)
    assert (data.ids.tolist(), data.X.tolist(), data.y.tolist()) == (["a", "b"], [[[3, 4]], [[1, 2]]], [9, 5])


def test_one_id_in_two_groups_is_two_recordings(tmp_path):
    data = read_text(
        tmp_path, "subject,id,x\n" + "".join(f"{subject},1,{row}\n" for subject in "ab" for row in range(3))
    )
    assert (data.X.shape, data.groups.tolist(), len(set(data.ids))) == ((2, 1, 3), ["a", "b"], 2)


@pytest.mark.parametrize("header", ["label,t0,t1,t2,t3", "label,0,1,2,3", "Class,v_1,v_2,v_3,v_4"])
def test_wide_form(tmp_path, header):
    data = read_text(tmp_path, f"{header}\na,1,2,3,4\nb,5,6,7,\n")
    assert ([case.tolist() for case in data.X], data.y.tolist()) == ([[[1, 2, 3, 4]], [[5, 6, 7]]], ["a", "b"])


def test_wide_form_with_several_channels(tmp_path):
    data = read_text(tmp_path, "id,x_2,x_10,x_1,y_1,y_2,y_10,label\nk,2,3,1,4,5,6,a\nm,1,1,1,1,1,1,b\n")
    assert (data.channels, data.X[0].tolist(), data.ids.tolist()) == (["x", "y"], [[1, 2, 3], [4, 5, 6]], ["k", "m"])


def test_wav_directory_tree_gives_labels_and_groups(tmp_path):
    sound = np.sin(np.arange(800) / 5)
    for name, samples in {
        "m1/ok/a_1.wav": (sound * 32767).astype(np.int16),
        "m2/worn/b_2.WAV": sound.astype(np.float32),
    }.items():
        (tmp_path / name).parent.mkdir(parents=True)
        wavfile.write(tmp_path / name, 8000, samples)
    (tmp_path / "README.md").write_text("notes")
    data = read(tmp_path, label="folder", group="folder:2", window="50ms")
    assert (data.y.tolist(), data.groups.tolist()) == (["ok", "ok", "worn", "worn"], ["m1", "m1", "m2", "m2"])
    np.testing.assert_allclose(data.X[0], data.X[2], atol=1e-4)
    assert "README.md" in data.notes[0]
    assert read(tmp_path, label="file:2").y.tolist() == ["1", "2"]


def test_channels_are_matched_by_name_across_files(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,2\n1,2\n")
    (tmp_path / "b.tsv").write_text("Y\tX\n2\t1\n2\t1\n")
    assert read(tmp_path).X.tolist() == [[[1, 1], [2, 2]]] * 2
    (tmp_path / "c.csv").write_text("x\n1\n")
    with pytest.raises(InputError, match=r"c\.csv has no channel 'y'"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("Title\n\nx,y\n1,2\n\n3,oops\n4,5\n", {}, r"a\.csv, line 6, column 'y': cannot read 'oops'"),
        ("x,y\n1,2\n3,inf\n", {}, "line 3, column 'y': the value is infinite"),
        ("x,y\n" + "1,2\n" * 300 + "3,4,5\n", {}, "line 302: found 3 cells"),
        ("x,y\n1,5,2,5\n3,5,4,5\n", {}, "line 2: found 4 cells.*`decimal="),
        ("x\n1,5\n2,5\n", {}, "line 2: found 2 cells.*`decimal="),
        ("x\ty\n1,234\t1\n2,345\t2\n", {}, "line 2, column 'x'.*`decimal="),
        ('time_ms,x\n960,1\n"1,000",2\n', {}, "line 3, column 'time_ms'.*thousands"),
        ("time_ms;x\n960;1,5\n1.000;2,5\n", {}, "line 3, column 'time_ms'.*thousands"),
        ("x;y\n960;1,5\n1.000;2,5\n", {}, "line 3, column 'x'.*thousands"),
        ("x;y\n1.234;1\n2,5;2\n", {}, "line 2, column 'x'.*thousands"),
        ("x,y\n1 kg,2\n3 kg,4\n", {}, "line 2, column 'x'"),
        ("time,x\n01/02/2024 10:00,1\n01/02/2024 10:01,2\n", {}, "column 'time'.*`time_format"),
        ("time,x\n1,1\n,2\n", {}, "line 3, column 'time': the time is missing"),
        ("time,x\n" + "".join(f"{row % 20},1\n" for row in range(60)), {}, "line 22.*time starts again.*`id"),
        ("id,x\na,1\na,1\n,2\n", {}, "line 4, column 'id': the id is missing"),
        ("x,label\n1,a\n2,b\n", {}, "several labels.*`window"),
        ("x,y\n1,2\n", {"label": "kind"}, "no label column 'kind'. It has: x, y"),
        ("x,y\n1,2\n", {"window": "2s"}, "`rate"),
        ("x,y\n1,2\n", {"window": "soon"}, "`window=.soon.` must be"),
        ("x,y\n1,2\n", {"window": 5}, "longest segment"),
        ("x,y\n", {}, "no rows"),
        ("", {}, "is empty"),
    ],
)
def test_invalid_file_error_gives_location_and_cause(tmp_path, text, options, message):
    with pytest.raises(InputError, match=message):
        read_text(tmp_path, text, **options)


def test_suggested_option_resolves_ambiguity(tmp_path):
    assert read_text(tmp_path, "x\n1,5\n2,5\n", decimal=",").X.tolist() == [[[1.5, 2.5]]]
    assert read_text(tmp_path, "x\ty\n1,234\t1\n", decimal=",").X.tolist() == [[[1.234], [1]]]
    dated = read_text(tmp_path, "time,x\n01/02/2024 10:00,1\n01/02/2024 10:01,2\n", time_format="%d/%m/%Y %H:%M")
    assert dated.starts[0] == np.datetime64("2024-02-01T10:00")


def test_non_utf8_file_raises(tmp_path):
    (tmp_path / "a.csv").write_bytes("x,y\n1,2\n".encode("utf-16"))
    with pytest.raises(InputError, match="UTF-8"):
        read(tmp_path / "a.csv")


def test_watch_recordings_keep_all_rows(real_data):
    data = read(real_data / "watch", group="folder", window=1)
    assert len(data) == sum(len(pl.read_csv(path)) for path in (real_data / "watch").glob("*/*.csv"))
    assert (len(set(data.groups)), len(set(data.ids)), len(data.channels)) == (8, 32, 6)
    assert not any("pause" in note for note in data.notes)
