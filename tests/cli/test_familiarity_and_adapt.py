import io

import polars as pl
import pytest

import tschorus
from tschorus.models.fitted import FittedClassifier


@pytest.fixture
def model_file(run_command, study_directory):
    assert run_command("fit study --group folder --window 1s -o model.tsc")[0] == 0


def test_unfamiliar_windows_are_labelled_unknown_with_notes(run_command, model_file, make_recording):
    make_recording(seed=9).with_columns(x=pl.col("x") * (1 + 30 * (pl.col("label") == "fast"))).write_csv("new.csv")
    _, stdout, notes = run_command("predict model.tsc new.csv --unknown 0.01")
    table = pl.read_csv(io.StringIO(stdout))
    assert table.columns[-1] == "familiarity"
    assert table["label"].to_list() == ["slow"] * 4 + ["unknown"] * 4
    assert "4 of 8 cases are unfamiliar" in notes
    assert "x is 22 times its training scale." in notes

    events = pl.read_csv(io.StringIO(run_command("predict model.tsc new.csv --unknown 0.01 --segments")[1]))
    assert events["label"].to_list() == ["slow", "unknown"]
    stream = tschorus.load("model.tsc").stream(unknown=0.01)
    rows = stream.push(pl.read_csv("new.csv")).windows + stream.close().windows
    assert [row["label"] for row in rows] == table["label"].to_list()
    assert "from 0 to 1" in run_command("predict model.tsc new.csv --unknown 2")[0]


def test_segments_reuse_window_familiarity_for_notes(run_command, model_file, make_recording, monkeypatch):
    make_recording(seed=9).with_columns(x=30 * pl.col("x")).write_csv("new.csv")
    notes = run_command("predict model.tsc new.csv")[2]
    assert "8 of 8 cases are unfamiliar" in notes
    monkeypatch.setattr(FittedClassifier, "familiarity", lambda *_: pytest.fail("familiarity was computed twice"))
    assert run_command("predict model.tsc new.csv --segments")[2] == notes


def test_adapt_uses_available_labels(run_command, model_file, make_recording):
    swapped = make_recording(seed=9).with_columns(pl.col("label").replace({"slow": "fast", "fast": "slow"}))
    swapped.write_csv("ana.csv")
    assert "8 labelled cases" in run_command("adapt model.tsc ana.csv -o ana.tsc")[2]
    labels = pl.read_csv(io.StringIO(run_command("predict ana.tsc ana.csv")[1]))["label"]
    assert labels.to_list() == ["fast"] * 4 + ["slow"] * 4

    swapped.with_columns(label=pl.when(pl.int_range(400) >= 100).then("label")).write_csv("partly.csv")
    assert "6 labelled cases" in run_command("adapt model.tsc partly.csv -o ana.tsc")[2]
    swapped.drop("label").write_csv("bare.csv")
    for data in ("bare.csv", "ana.csv --unlabelled"):
        assert "8 unlabelled cases" in run_command(f"adapt model.tsc {data} -o ana.tsc")[2]
    assert run_command("adapt model.tsc ana.csv -o model.tsc")[0] != 0
