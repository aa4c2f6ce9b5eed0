import io

import numpy as np
import polars as pl
import pytest


@pytest.fixture
def unlabelled_path(tmp_path, make_recording):
    make_recording().drop("label").write_csv(tmp_path / "take.csv")


@pytest.mark.usefixtures("unlabelled_path")
def test_suggest_skips_labelled_intervals(run_command, tmp_path):
    (tmp_path / "labels.csv").write_text("start,end,label\n1700000000000,1700000003990,slow\n")
    status, output, _ = run_command("suggest take.csv --window 25 --labels labels.csv -n 3")
    assert status == 0
    table = pl.read_csv(io.StringIO(output))
    assert table.columns == ["id", "start", "end", "index"]
    assert len(table) == 3
    assert table["start"].min() >= 1_700_000_004_000


@pytest.mark.usefixtures("unlabelled_path")
def test_suggest_without_window_advises_one(run_command):
    status, _, notes = run_command("suggest take.csv")
    assert status == 0
    assert "--window" in notes


def test_suggest_on_labelled_data_advises_audit(run_command, study_directory):
    assert "tschorus audit" in run_command(f"suggest {study_directory}/s0 --window 50")[0]


def test_audit_lists_the_recording_with_swapped_labels(run_command, study_directory):
    path = study_directory / "s1" / "take0.csv"
    pl.read_csv(path).with_columns(pl.col("label").reverse()).write_csv(path)
    status, output, notes = run_command(f"audit {study_directory} --window 50")
    assert status == 0
    assert "8 of 48 cases" in notes
    assert pl.read_csv(io.StringIO(output))["id"].to_list() == ["s1/take0.csv"] * 8


@pytest.fixture
def proposal_options(study_directory, tmp_path):
    """Return reading options for two files of the user's labels, and four of proposals that swap the classes."""
    rows = []
    for index, path in enumerate(sorted(study_directory.rglob("*.csv"))):
        pl.read_csv(path).drop("label").write_csv(path)
        labels, source = (["slow", "fast"], "user") if index < 2 else (["fast", "slow"], "proposal")
        rows += [(path.relative_to(study_directory).as_posix(), 4 * i, 4 * i + 4, labels[i], source) for i in (0, 1)]
    pl.DataFrame(rows, ["id", "start", "end", "label", "source"], orient="row").write_csv(tmp_path / "labels.csv")
    return f"{study_directory} --window 50 --labels labels.csv"


def test_audit_does_not_count_proposals_as_evidence(run_command, proposal_options):
    status, _, notes = run_command(f"audit {proposal_options}")
    assert status == 0
    assert "Left out 32 case(s)" in notes
    assert "0 of 16 cases" in notes


def test_suggest_counts_proposals_as_unlabelled(run_command, proposal_options):
    status, output, _ = run_command(f"suggest {proposal_options} -n 4")
    assert status == 0
    assert (pl.read_csv(io.StringIO(output))["index"] >= 16).to_list() == [True] * 4


@pytest.mark.parametrize("arguments", ["suggest study -o out.xlsx", "audit study -o out.json"])
def test_table_is_not_written_as_csv_under_another_suffix(run_command, arguments):
    assert "must be a .csv, .tsv or .parquet file" in run_command(arguments)[0]


@pytest.mark.parametrize("model", ["embedder", "TS2Vec"])
def test_embedder_that_learns_from_the_data_writes_no_parts(run_command, study_directory, model):
    assert "all the data at once" in run_command(f"embed {study_directory} --model {model} -o parts/")[0]


@pytest.mark.parametrize("suffix", ["csv", "npy", "npz"])
def test_every_embed_format_has_ids_groups_and_times(run_command, study_directory, tmp_path, suffix):
    assert run_command(f"embed {study_directory} --window 200 --group folder --model embedder -o out.{suffix}")[0] == 0
    if suffix == "npz":
        arrays = np.load(tmp_path / "out.npz")
        table = pl.DataFrame({name: arrays[f"{name}s"] for name in ("id", "group", "start", "end")})
        assert arrays["X"].shape == (12, 11)
    elif suffix == "npy":
        table = pl.read_csv(tmp_path / "out.cases.csv")
        assert np.load(tmp_path / "out.npy").shape == (12, 11)
    else:
        table = pl.read_csv(tmp_path / "out.csv")
    expected = "s2/take1.csv", "s2", 1_700_000_004_000, 1_700_000_007_980
    assert table.select("id", "group", "start", "end").row(11) == expected


def test_predict_writes_the_report_and_the_table(run_command, study_directory, tmp_path):
    assert run_command(f"fit {study_directory}/s0 --window 200 -o model.tsc")[0] == 0
    status, output, _ = run_command(f"predict model.tsc {study_directory}/s1/take0.csv --report why.html")
    assert status == 0
    assert pl.read_csv(io.StringIO(output))["label"].to_list() == ["slow", "fast"]
    page = (tmp_path / "why.html").read_text("utf-8")
    assert "rather than fast" in page
    assert "take1.csv at 1700000000000, labelled slow" in page
