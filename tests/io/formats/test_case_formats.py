"""Formats that hold complete cases: .ts, ARFF, UCR text and NumPy."""

import csv
from collections import Counter

import numpy as np
import pytest

from tschorus import Classifier, InputError, read

TS_HEADER = "@problemName p\n@classLabel true A a Banana\n@data\n"
ARFF_HEADER = "@relation p\n@attribute t0 numeric\n@attribute t1 numeric\n@attribute class {a,'b c'}\n@data\n"


def write_file(directory, name, text):
    (directory / name).write_text(text, encoding="utf-8")
    return directory / name


def test_every_sample_file_matches_its_index(real_data):
    rows = list(csv.DictReader((real_data / "formats" / "index.csv").read_text().splitlines()))
    assert rows
    for row in rows:
        data = read(real_data / "formats" / row["file"])
        lengths = [case.shape[1] for case in data.X]
        actual = [len(data), len(data.X[0]), min(lengths), max(lengths), sum(np.isnan(case).sum() for case in data.X)]
        expected = [int(row[name]) for name in ("cases", "channels", "min_length", "max_length", "missing_values")]
        assert actual == expected, row["file"]
        assert data.X[0][0, 0] == pytest.approx(float(row["first_value"]))
        assert ("" if data.y is None else str(data.y[0])) == row["first_label"]
        if ":" in row["label_counts"]:
            assert {f"{label}:{count}" for label, count in Counter(data.y).items()} == set(row["label_counts"].split())


def test_ts_labels_keep_their_spelling(tmp_path):
    data = read(write_file(tmp_path, "a.ts", "\ufeff" + TS_HEADER + "1,2:A\r\n\n3,?,4:a\n5:Banana\n"))
    assert data.y.tolist() == ["A", "a", "Banana"]
    np.testing.assert_array_equal(data.X[1], [[3, np.nan, 4]])


def test_colons_in_ts_timestamps_do_not_split_channels(tmp_path):
    row = "(2020-01-01 00:00:00,1.5),(2020-01-01 00:01:00,?),(2020-01-01 00:02:00,2):a\n"
    data = read(write_file(tmp_path, "a.ts", "@timeStamps true\n" + TS_HEADER + row))
    np.testing.assert_array_equal(data.X, [[[1.5, np.nan, 2]]])


def test_unlabelled_ts_keeps_its_last_channel(tmp_path):
    data = read(write_file(tmp_path, "a.ts", "@classLabel false\n@data\n1,2,3:4,5,6\n"))
    assert data.y is None
    assert data.X.tolist() == [[[1, 2, 3], [4, 5, 6]]]


def test_relational_arff(tmp_path):
    steps = "".join(f"@attribute t{step} numeric\n" for step in range(3))
    text = f"@relation p\n@attribute s relational\n{steps}@end s\n@attribute class {{a,b}}\n@data\n'1,2,3\\n4,5,6',a\n"
    data = read(write_file(tmp_path, "a.arff", text))
    assert (data.X.tolist(), data.y.tolist()) == ([[[1, 2, 3], [4, 5, 6]]], ["a"])


def write_arff(directory, attributes, rows):
    header = "".join(f"@attribute {attribute}\n" for attribute in attributes)
    return write_file(directory, "a.arff", f"@relation p\n{header}@data\n{rows}")


@pytest.mark.parametrize(
    ("attributes", "rows", "options", "labels"),
    [
        (["class {1,2}", "a real", "b real"], "1,5,6\n2,7,8", {}, ["1", "2"]),
        (["a real", "Class numeric", "b real"], "5,1,6\n7,2.0,8", {}, [1, 2]),
        (["kind{x,y}", "a real", "b real"], "x,5,6\ny,7,8", {}, ["x", "y"]),
        (["'my kind' integer", "a real", "b real"], "3,5,6\n4,7,8", {"label": "My Kind"}, [3, 4]),
        (["class {1,2}", "a real", "b real", "site {n,s}"], "1,5,6,n\n2,7,8,s", {}, ["1", "2"]),
        (["class {1,2}", "a real", "b real", "site {n,s}"], "1,5,6,n\n2,7,8,s", {"label": "site"}, ["n", "s"]),
        (
            ["id numeric", "day date 'yyyy-MM-dd'", "a real", "b real", "c string"],
            "1,2024-01-01,5,6,u\n2,?,7,8,v",
            {},
            ["u", "v"],
        ),
        (["a real", "b real", "c {x,'y, z'}"], "5\t6\tx\n7\t8\t'y, z'", {}, ["x", "y, z"]),
        (["a real", "b real", "c {x,y}"], "5 6 x % a comment\n7, 8, y,", {}, ["x", "y"]),
        (["a real", "b real", "c {x,y}"], "5,6,x,{2}\n7,8,y, {0.5}", {}, ["x", "y"]),
        (["a real", "b real", "c {x,'it\\'s'}"], "{0 5, 1 6}\n{0 7,1 8,2 'it\\'s'}, {3}", {}, ["x", "it's"]),
    ],
)
def test_arff_label_positions_and_row_syntaxes(tmp_path, attributes, rows, options, labels):
    data = read(write_arff(tmp_path, attributes, rows), **options)
    assert (data.X.tolist(), data.y.tolist()) == ([[[5, 6]], [[7, 8]]], labels)


def test_sparse_arff_rows_omit_zeros(tmp_path):
    data = read(write_arff(tmp_path, ["a real", "b real", "c real", "class {x,y}"], "{1 4, 3 y}\n{}"))
    assert (data.X.tolist(), data.y.tolist()) == ([[[0, 4, 0]], [[0, 0, 0]]], ["y", "x"])


def test_arff_group_attribute_is_not_a_timestep(tmp_path):
    for name, options in (("subject", {}), ("Patient_ID", {}), ("wearer", {}), ("site", {"group": "site"})):
        data = read(write_arff(tmp_path, [f"{name} numeric", "a real", "class {x,y}"], "1,5,x\n2,7,y"), **options)
        assert (data.X.tolist(), data.groups.tolist()) == ([[[5]], [[7]]], ["1", "2"])


def test_redundant_arff_label_and_group_attributes_are_not_timesteps(tmp_path):
    attributes = ["user_no numeric", "subject numeric", "activity_id numeric", "a real", "activity {x,y}"]
    data = read(write_arff(tmp_path, attributes, "8,1,0,5,x\n9,2,1,7,y"))
    assert (data.X.tolist(), data.y.tolist(), data.groups.tolist()) == ([[[5]], [[7]]], ["x", "y"], ["1", "2"])


def test_unknown_arff_label_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"no attribute 'kind'\. It has: a, class"):
        read(write_arff(tmp_path, ["a real", "class {x,y}"], "5,x"), label="kind")


def test_model_reads_arff_with_training_label_setting(tmp_path):
    path = write_arff(tmp_path, ["kind numeric", "a real", "b real"], "1,5,6\n2,7,9")
    model = Classifier().fit(read(path, label="kind"))
    assert model.read(path).X.shape == (2, 1, 2)
    assert model.read(write_arff(tmp_path, ["a real", "b real"], "5,6")).X.shape == (1, 1, 2)


def test_class_before_relational_attribute(tmp_path):
    text = "@attribute class numeric\n@attribute s relational\n@attribute a real\n@attribute b real\n@end s\n@data\n"
    data = read(write_file(tmp_path, "a.arff", text + '2,"1,2\\n3,4"\n'))
    assert (data.X.tolist(), data.y.tolist()) == ([[[1, 2], [3, 4]]], [2])


@pytest.mark.parametrize("classes", ["slow walk fast run", "'slow walk' 'fast run'"])
def test_ts_labels_with_spaces(tmp_path, classes):
    data = read(write_file(tmp_path, "a.ts", f"@classLabel true {classes}\n@data\n1,2:slow walk\n3,4:'fast run'\n"))
    assert data.y.tolist() == ["slow walk", "fast run"]


@pytest.mark.parametrize("timestamp_format", ["{}", "2020-01-01 00:00:{:02}", "2020-01-01T00:00:{:02}+02:00"])
def test_ts_timestamps_align_the_channels(tmp_path, timestamp_format):
    channels = [{2: 1, 9: 2, 10: 3}, {11: 5, 9: 4}]
    row = ":".join(
        ",".join(f"({timestamp_format.format(time)},{value})" for time, value in channel.items())
        for channel in channels
    )
    data = read(write_file(tmp_path, "a.ts", f"@timeStamps true\n{TS_HEADER}{row}:a\n"))
    np.testing.assert_array_equal(data.X, [[[1, 2, 3, np.nan], [np.nan, 4, np.nan, 5]]])


def test_quoted_arff_labels(tmp_path):
    assert read(write_file(tmp_path, "a.arff", ARFF_HEADER + "1, 2, 'b c'\n3,4,a\n")).y.tolist() == ["b c", "a"]


@pytest.mark.parametrize("separator", ["\t", ",", ";", "  "])
def test_ucr_text_with_any_separator(tmp_path, separator):
    text = "01 1.5 2.5 NaN\n1 3.5 4.5 5.5\n".replace(" ", separator)
    data = read(write_file(tmp_path, "a.txt", text))
    assert data.y.tolist() == ["01", "1"]
    assert [case.tolist() for case in data.X] == [[[1.5, 2.5]], [[3.5, 4.5, 5.5]]]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.ts", TS_HEADER + "1,2:A\n1,x:A\n", "line 5: value 2 is 'x'"),
        ("a.ts", TS_HEADER + "1,2:A\n1,2:3,4:A\n", "line 5: the case has 2 channel"),
        ("a.ts", TS_HEADER + "1,2:B\n", "line 4: the label 'B'"),
        ("a.ts", TS_HEADER + "1,2:A\n1,2\n", "line 5: there is no label"),
        ("a.ts", TS_HEADER + "1,inf:A\n", "line 4: value 2 is infinite"),
        ("a.ts", "1,2:A\n", "line 1: expected a tag"),
        ("a.ts", TS_HEADER, "no cases"),
        ("a.arff", ARFF_HEADER + "1,2,a\n1,a\n", "line 7: found 2 values"),
        ("a.arff", ARFF_HEADER + "{0 1, 3 a}\n", "line 6: expected an index from 0 to 2"),
        ("a.arff", ARFF_HEADER + "1,2,c\n", "line 6: the label 'c'"),
        ("a.arff", "@attribute t0 numbers\n@data\n1\n", "expected a name and a type"),
        ("a.ts", "@timeStamps true\n" + TS_HEADER + "(1,2),(1,3):(2,4):a\n", "line 5: channel 1 has a timestamp twice"),
        ("a.ts", "@timeStamps true\n" + TS_HEADER + "(noon,2):(2,4):a\n", "line 5: the timestamp 'noon'"),
        ("a_TRAIN.tsv", "1\t2\t3\n2\t4\toops\n", "line 2: value 2 is 'oops'"),
        ("a_TRAIN.tsv", "1\toops\t3\n2\t4\t5\n", "line 1: value 1 is 'oops'"),
        ("a_TRAIN.tsv", "1\t2\t3\n2\t4\n", "line 2: found 1 values"),
    ],
)
def test_parse_error_reports_line_number(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read(write_file(tmp_path, name, text))


def test_numpy_files(tmp_path):
    X = np.arange(12.0).reshape(2, 2, 3)
    np.save(tmp_path / "a.npy", X)
    np.savez(tmp_path / "a.npz", X_train=X, y_train=["a", "b"], X_test=-X, y_test=["c", "d"])
    assert read(tmp_path / "a.npy").X.tolist() == X.tolist()
    assert read(tmp_path / "a.npz").y.tolist() == ["a", "b"]
    assert read(tmp_path / "a.npz", split="test").X.tolist() == (-X).tolist()


def test_pickled_arrays_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", X=np.array([{"a": 1}]))
    with pytest.raises(InputError, match="pickled"):
        read(tmp_path / "a.npz")


def test_ts_label_in_another_letter_case_is_the_declared_class(write_file):
    path = write_file("a.ts", "@classLabel true Sit Stand\n@data\n4,1:SIT\n2,7:Sit\n0,3:stand\n")
    assert read(path).y.tolist() == ["Sit", "Sit", "Stand"]
