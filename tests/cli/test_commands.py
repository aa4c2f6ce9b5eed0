import json
import os
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

import tschorus


def test_evaluate_fit_and_predict(run_command, study_directory, tmp_path):
    status, out, err = run_command(
        "evaluate study --label label --group folder --window 1s --json --report report.html"
    )
    assert (status, json.loads(out)["accuracy"], json.loads(out)["folds"]) == (0, 1, 3)
    assert "channels = x, y" in err
    assert "Confusion matrix" in (tmp_path / "report.html").read_text()
    assert run_command("fit study --window 50 -o model.tsc")[0] == 0

    # Predict in a subprocess with no visible GPU.
    command = [sys.executable, "-m", "tschorus", "predict", "model.tsc", "study/s0/take0.csv", "-o", "timeline.csv"]
    subprocess.run(command, check=True, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    model, table = tschorus.load("model.tsc"), pl.read_csv("timeline.csv")
    assert table["label"].to_list() == ["slow"] * 4 + ["fast"] * 4
    np.testing.assert_allclose(
        table["p_fast", "p_slow"], model.predict_proba(model.read("study/s0/take0.csv")), atol=1e-3
    )
    assert len(run_command("predict model.tsc study/s1 --segments")[1].splitlines()) == 5


def test_version(run_command):
    assert run_command("--version") == (0, f"tschorus {tschorus.__version__}\n", "")


@pytest.mark.parametrize(("words", "expected"), [("pre", ["predict", "pretrain"]), ("fit --time-u", ["--time-unit"])])
def test_shell_completion(run_command, monkeypatch, words, expected):
    monkeypatch.setenv("_TSCHORUS_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"tschorus {words}")
    monkeypatch.setenv("COMP_CWORD", str(len(words.split())))
    assert run_command("")[1].split() == expected


@pytest.mark.parametrize("arguments", ["--version", "--help", "predict --help"])
def test_help_and_version_import_no_heavy_library(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "tschorus", *arguments.split()]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in imported
    assert not imported & {"numpy", "polars", "rich", "scipy", "sklearn", "torch"}


def test_evaluate_with_test_set(run_command, study_directory):
    status, out, _ = run_command("evaluate study/s0 --test study/s1 --window 50 --model ts2vec-fm --probe svm")
    assert status == 0
    assert "16 cases, the given test set" in out


def test_evaluate_fitted_model(run_command, study_directory):
    run_command("fit study/s0 --window 50 -o model.tsc")
    scores = json.loads(run_command("evaluate study/s1 --fitted model.tsc --step 100 --json --report report.html")[1])
    assert (scores["accuracy"], scores["cases"], scores["split"], scores["events"]["f1"]) == (1, 8, "fitted", 1)


def test_split_selects_cv_strategy_or_archive_split(run_command, study_directory, make_waves):
    assert (
        json.loads(run_command("evaluate study/s0/take0.csv --window 20 --split block --json")[1])["split"] == "block"
    )
    X, y = make_waves(30)
    np.savez("both.npz", X_train=X[:20], y_train=y[:20], X_test=X[20:], y_test=y[20:])
    for options, cases in [("--split test", 10), ("--split case", 20), ("--split train --test both.npz", 10)]:
        assert json.loads(run_command(f"evaluate both.npz {options} --json")[1])["cases"] == cases


@pytest.mark.parametrize(("model", "features"), [("chorustic", 512), ("ts2vec", 320)])
def test_other_models_work_in_every_command(run_command, study_directory, monkeypatch, model, features):
    monkeypatch.setattr("tschorus.training.ts2vec.compute_default_steps", lambda *_: 10)
    data = f"study --window 50 --model {model}"
    assert json.loads(run_command(f"evaluate {data} --group folder --json")[1])["accuracy"] == 1
    assert run_command(f"fit {data} -o model.tsc")[0] == run_command(f"embed {data} -o features.npy")[0] == 0
    assert [row["label"] for row in json.loads(run_command("predict model.tsc study/s0 --segments --json")[1])] == [
        "slow",
        "fast",
    ] * 2
    assert np.load("features.npy").shape == (48, features)
    assert "cannot be exported" in run_command("export model.tsc -o model.onnx")[0]


def test_wide_tables_fit_and_predict(run_command, make_waves):
    X, y = make_waves(channels=1)
    table = pl.DataFrame(X[:, 0], schema=[f"t{step}" for step in range(64)])
    table.with_columns(kind=y).write_csv("train.csv")
    table.write_csv("new.csv")
    assert run_command("fit train.csv --label kind -o model.tsc")[0] == 0
    assert [row["label"] for row in json.loads(run_command("predict model.tsc new.csv --json")[1])] == list(map(str, y))


@pytest.mark.parametrize("suffix", ["npy", "npz", "csv", "parquet"])
def test_embed_output_formats(run_command, study_directory, suffix):
    assert run_command(f"embed study/s0 --window 100 -o features.{suffix}")[0] == 0
    readers = {
        "npy": np.load,
        "npz": lambda path: np.load(path)["X"],
        "csv": lambda path: pl.read_csv(path)[:, 4:],
        "parquet": lambda path: pl.read_parquet(path)[:, 4:],
    }
    expected = tschorus.TS2VecFM().transform(tschorus.read(study_directory / "s0", window=100))
    np.testing.assert_allclose(readers[suffix](f"features.{suffix}"), expected, atol=1e-5)


def test_pretrain_then_benchmark(run_command, make_waves, tmp_path):
    X, y = make_waves()
    np.savez("Waves.npz", X_train=X, y_train=y, X_test=X, y_test=y)
    (tmp_path / "published.csv").write_text("dataset,Peer\nWaves,0.5\n")
    weights = run_command("pretrain ts2vec-fm --preset smoke")[1].strip()
    status, out, _ = run_command(
        f"benchmark . --model ts2vec-fm --weights {weights} --published published.csv -o results.csv"
    )
    assert status == 0
    assert "1/0/0" in out
    assert pl.read_csv("results.csv")["dataset"].to_list() == ["Waves"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("evaluate absent.csv", "absent.csv does not exist"),
        ("evaluate study --window 50 --model magic", "no model 'magic'"),
        ("evaluate study --window 50 --label kind", "no label column 'kind'"),
        ("evaluate study --window 50 --test study", "is the training data"),
        ("evaluate study --window 50 --report nowhere/report.html", "nowhere does not exist"),
        ("fit study/s0/take0.csv --window 50 -o study/s0/take0.csv", "is also an input"),
        ("fit study --window 50 -o study/s0/take0.csv", "is also an input"),
        ("predict study/s0/take0.csv study", "not a tschorus model"),
        ("fit study --window 50 -o study", "not a file"),
        ("fit study --window 50 --probe svm -o model.tsc", "It goes with --model ts2vec-fm or ts2vec."),
        ("evaluate study/s0/take0.csv --window 50", "use --split block"),
        ("evaluate study --window 50 --split day", "Choose from group, recording, case, block"),
        ("evaluate study --fitted model.tsc --folds 3", "does not go with"),
        ("benchmark study", "has no datasets"),
        ("pretrain ts2vec-fm --preset huge", "no preset 'huge'"),
    ],
)
def test_invalid_input_prints_single_error(run_command, study_directory, line, message):
    error, out, _ = run_command(line)
    assert error.startswith("Error: ")
    assert message in error
    assert not out
