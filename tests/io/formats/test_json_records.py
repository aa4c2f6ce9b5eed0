"""JSON, JSON Lines and Edge Impulse files, and JSON Lines on a stream."""

import io
import json

import numpy as np
import pytest

from tschorus import InputError, read
from tschorus.data.settings import ReadSettings
from tschorus.deployment.streaming.lines import read_line_batches

RECORDS = [{"time_ms": 20 * index, "acc": {"x": index % 3}, "gyro": [index % 2 / 4, 7]} for index in range(30)]
EXPECTED = [[index % 3 for index in range(30)], [0, 0.25] * 15, [7] * 30]


def format_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", format_lines(RECORDS)),
        ("a.ndjson", "\N{BOM}" + format_lines(RECORDS).replace("\n", "\r\n\r\n")),
        ("a.json", format_lines(RECORDS)),
        ("a.json", json.dumps(RECORDS, indent=2)),
        ("a.json", json.dumps({key: [record[key] for record in RECORDS] for key in RECORDS[0]})),
    ],
    ids=["lines", "empty lines", "lines in .json", "records", "columns"],
)
def test_json_layouts_give_the_same_recording(tmp_path, write_file, name, text):
    write_file(name, text)
    write_file("settings.json", '{"rate": 5, "gain": [1, 2]}')
    data = read(tmp_path)
    assert (data.channels, data.rate, data.X[0].tolist()) == (["acc.x", "gyro_1", "gyro_2"], 50, EXPECTED)


def test_absent_keys_and_nan_are_missing_values(write_file):
    path = write_file("a.jsonl", '{"x": 4}\n{"x": NaN, "y": 2}\n{"y": null, "x": 1.5}\n')
    np.testing.assert_array_equal(read(path).X[0], [[4, np.nan, 1.5], [np.nan, 2, np.nan]])


def test_long_lists_are_cases(write_file, make_noise):
    cases = make_noise(4, 2, 20)
    path = write_file(
        "a.jsonl", format_lines({"label": "ab"[n % 2], "series": case.tolist()} for n, case in enumerate(cases))
    )
    data = read(path)
    assert (np.asarray(data.X).tolist(), data.y.tolist()) == (cases.tolist(), list("abab"))


@pytest.mark.parametrize(
    ("line", "problem"), [('{"x": 1', "not valid JSON"), ("7", "not a JSON object"), ('{"x": "7 V"}', "'7 V'")]
)
def test_malformed_line_is_located(write_file, line, problem):
    with pytest.raises(InputError, match=rf"a\.jsonl, line 6.*{problem}"):
        read(write_file("a.jsonl", '{"x": 2}\n{"x": 5}\n' * 2 + f"\n{line}\n"))


def test_edge_impulse_labels_come_from_the_label_file(tmp_path, write_file, make_noise):
    spans = [{"startIndex": 0, "endIndex": 19, "label": "up"}, {"startIndex": 20, "endIndex": 39, "label": "down"}]
    labels = {"a.json": {"type": "label", "label": "idle"}, "b.json": {"type": "multi-label", "labels": spans}}
    for name in labels:
        payload = {"interval_ms": 10, "sensors": [{"name": "audio", "units": "wav"}], "values": make_noise(40).tolist()}
        write_file(f"training/{name}", json.dumps({"protected": {}, "payload": payload}))
    entries = [{"path": f"training/{name}", "label": label} for name, label in labels.items()]
    write_file("info.labels", json.dumps({"version": 1, "files": entries}))
    data = read(tmp_path, window=20)
    assert (data.channels, data.rate, data.y.tolist()) == (["audio"], 100, ["idle", "idle", "up", "down"])


def test_stream_of_json_lines_reports_malformed_lines():
    text = '0, "gyro": [1, 2]}\n' + format_lines(RECORDS) + "{}\n"
    [batch] = read_line_batches(io.BytesIO(text.encode()), "stdin", ReadSettings())
    assert (batch.cells.columns, list(batch.problems)) == (["time_ms", "acc.x", "gyro_1", "gyro_2"], [0, 31])
    assert batch.cells[1:31, 1:].cast(float).to_numpy().T.tolist() == EXPECTED
