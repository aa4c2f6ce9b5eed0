import json

import numpy as np
import onnxruntime
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn.linear_model import Ridge

import tschorus
from tschorus import Classifier, InputError, Regressor
from tschorus.heads.conformal import compute_conformal_half_widths
from tschorus.models.default import ridge_model
from tschorus.models.serialization import load_predictor


def make_tones(count, seed=0, noise=0.0):
    """Return sine waves. The targets are each case's frequency and amplitude."""
    rng = np.random.default_rng(seed)
    y = rng.uniform([0.2, 1], [1, 3], (count, 2))
    X = y[:, 1:] * np.sin(y[:, :1] * np.arange(48) + rng.uniform(0, 7, (count, 1)))
    return X + 0.1 * rng.standard_normal(X.shape), y + noise * rng.standard_normal(y.shape)


def make_wear_recording(seed):
    """Return a recording whose vibration grows with its wear."""
    rng = np.random.default_rng(seed)
    wear = np.linspace(1, 5, 600) + rng.uniform(0, 0.5)
    return pl.DataFrame(
        {"time": np.arange(600) / 50, "x": wear * np.sin(np.arange(600) + seed), "wear": wear}
    ).with_columns(pl.col("x") + 0.05 * rng.standard_normal(600))


@pytest.fixture
def machines_directory(tmp_path):
    for seed in range(3):
        (tmp_path / "machines" / f"m{seed}").mkdir(parents=True)
        make_wear_recording(seed).write_csv(tmp_path / "machines" / f"m{seed}" / "run.csv")
    make_wear_recording(7).drop("wear").write_csv(tmp_path / "new.csv")
    return tmp_path / "machines"


@pytest.mark.parametrize("unit", [1, 1e-200, 1e200])
def test_several_targets_are_learned_in_any_unit(unit):
    (X, y), (new, y_true) = make_tones(60), make_tones(30, seed=1)
    predicted = Regressor().fit(X, y * [1, unit]).predict(new) / [1, unit]
    assert (np.abs(predicted - y_true).mean(axis=0) < 0.2 * y_true.std(axis=0)).all()


def test_noise_and_constant_targets_predict_the_mean():
    X = np.random.default_rng(0).standard_normal((160, 30))
    y = np.random.default_rng(1).standard_normal(80)
    assert Regressor().fit(X[:80], y).predict(X[80:]).std() < 0.15
    np.testing.assert_allclose(Regressor().fit(X[:9], [0.1] * 9).predict(X[80:]), 0.1)


@pytest.mark.parametrize("max_dual_cases", [10_000, 100])
def test_intervals_reach_nominal_coverage(monkeypatch, max_dual_cases):
    if max_dual_cases == 100:  # the streamed solver
        monkeypatch.setattr(ridge_model, "get_max_dual_cases", lambda _: 100)
        monkeypatch.setattr(ridge_model, "MAX_LANDMARKS", 80)
        monkeypatch.setattr(ridge_model, "_MAX_NYSTROEM_FEATURES", 256)
    coverages = []
    for seed in range(0, 12, 2):  # the standard error of a single fit's coverage is up to 0.05
        (X, y), (new, y_true) = make_tones(500, seed=seed, noise=0.2), make_tones(500, seed=seed + 1, noise=0.2)
        model = Regressor().fit(X, y[:, 1])
        intervals = [model.predict_interval(new, requested) for requested in (None, 0.5)]
        coverages.append([np.mean((lower <= y_true[:, 1]) & (y_true[:, 1] <= upper)) for lower, upper in intervals])
    assert np.mean(coverages, axis=0) == pytest.approx([0.9, 0.5], abs=0.07)


def test_groups_widen_intervals():
    rng = np.random.default_rng(0)
    groups = np.arange(12).repeat(8)
    X = rng.standard_normal((12, 40))[groups] + 0.05 * rng.standard_normal((96, 40))
    y = rng.standard_normal(12)[groups]
    by_case, by_group = (
        np.ptp(Regressor().fit(X, y, fit_groups).predict_interval(X[:1])) for fit_groups in (None, groups)
    )
    assert by_group > 5 * by_case


def test_conformal_rank_and_infinite_half_width():
    errors = np.arange(1.0, 20)[:, None]
    assert [compute_conformal_half_widths(errors, coverage)[0] for coverage in (0.5, 0.9, 0.95, 0.96)] == [
        10,
        18,
        19,
        np.inf,
    ]


@pytest.mark.parametrize(
    ("y", "message"),
    [([1, 2, "high"], "Case 2 has the target 'high'"), ([1, np.nan, 2], "Case 1"), ([1, 2], r"shape \(3,\)")],
)
def test_invalid_targets_raise(y, message):
    with pytest.raises(InputError, match=message):
        Regressor().fit(make_tones(3)[0], y)


@pytest.mark.parametrize(
    "labels",
    [np.linspace(0, 1, 30), np.linspace(0, 1, 30).astype(str), np.arange(30) ** 2, np.arange(120)],
    ids=["fractions", "text", "scattered", "very many"],
)
def test_classifier_error_on_continuous_labels_names_regressor(labels):
    with pytest.raises(InputError, match=r"tschorus\.Regressor"):
        Classifier().fit(make_tones(len(labels))[0], labels)


def test_window_target_is_last_or_mean_value():
    frame = pl.DataFrame(
        {"x": np.sin(np.arange(12)), "load": ["1", "1", "4", None, *[None] * 4, "2,5", None, None, "3,5"]}
    )
    for target, expected in (("last", [4, 3.5]), ("mean", [2, 3])):
        assert tschorus.read(frame, label="load", window=4, target=target).y.tolist() == expected
    with pytest.raises(InputError, match="sample 2: the target 'high'"):
        tschorus.read(frame.with_columns(load=pl.Series(["1", "high"] * 6)), label="load", window=4, target="last")


def test_continuous_label_column_is_inferred_as_target():
    frame = make_wear_recording(0)
    data = tschorus.read(frame, label="wear", window=50)
    np.testing.assert_array_equal(data.y, frame["wear"][49::50])
    with pytest.raises(InputError, match="Regressor"):
        Classifier().fit(data)
    numbered = frame.with_columns(wear=pl.int_range(600) // 20)
    assert not tschorus.read(numbered, label="wear", window=10).has_regression_targets


def test_evaluation_holds_out_groups_and_refuses_one_recording(machines_directory):
    data = tschorus.read(machines_directory, label="wear", group="folder", window=30, step=15)
    result = tschorus.evaluate(Regressor(), data)
    assert (result.split, result.folds, list(result.per_group)) == ("group", 3, ["m0", "m1", "m2"])
    train, test = data.splits()[0]
    fold_predictions = Regressor().fit(data[train]).predict(data[test])
    assert result.per_group["m0"]["mae"] == pytest.approx(np.abs(fold_predictions - data.y[test]).mean(), rel=1e-3)
    assert result.rmse < result.baseline_rmse / 4
    one = data[data.groups == "m0"]
    with pytest.raises(InputError, match="only one recording"):
        tschorus.evaluate(Regressor(), one)
    with pytest.raises(InputError, match="The test set is the training data"):
        tschorus.evaluate(Regressor(), one, test=one)
    assert tschorus.evaluate(Regressor(), one, split="block").split == "block"


def test_any_regressor_and_several_targets_are_scored_and_reported(tmp_path):
    X, y = make_tones(40)
    result_with_intervals = tschorus.evaluate(Regressor(), X, y, groups=["<b>", "c"] * 20)
    ridge_result = tschorus.evaluate(Ridge(), X, y[:, 0], test=(make_tones(9, seed=1)[0], np.ones(9)))
    assert result_with_intervals.rmse == pytest.approx(
        np.mean([scores["rmse"] for scores in result_with_intervals.per_target.values()])
    )
    assert (ridge_result.coverage, ridge_result.r2, ridge_result.baseline_mae) == (
        None,
        None,
        pytest.approx(1 - y[:, 0].mean()),
    )
    for result, n_plots in ((ridge_result, 1), (result_with_intervals, 2)):
        json.dumps(result.to_dict(), allow_nan=False)
        result.report(tmp_path / "report.html")
        page = (tmp_path / "report.html").read_text("utf-8")
        assert page.count("<h2>Predicted against true") == n_plots
    assert "&lt;b&gt;" in page


def test_regression_commands(run_command, machines_directory, tmp_path):
    options = "machines --model regressor --label wear --group folder --window 30 --target mean --coverage 0.8"
    scores = json.loads(run_command(f"evaluate {options} --json --report machines/r.html")[1])
    assert scores["r2"] > 0.95
    assert scores["intended_coverage"] == 0.8
    assert run_command(f"fit {options} -o m.tsc")[0] == 0
    assert run_command("predict m.tsc machines -o machines/out.csv")[0] == 0
    assert (
        json.loads(run_command("evaluate machines --fitted m.tsc --json")[1])["cases"] == 60
    )  # generated files are not read
    table = pl.read_csv(run_command("predict m.tsc new.csv")[1].encode())
    assert table.columns == ["id", "start", "end", "prediction", "lower", "upper", "familiarity"]
    assert (
        np.abs(table["prediction"] - make_wear_recording(7)["wear"].to_numpy().reshape(-1, 30).mean(axis=1)).mean()
        < 0.15
    )
    assert run_command("predict m.tsc machines -o parts/")[0] == 0
    assert pl.read_parquet(tmp_path / "parts").height == 60

    assert "regressor" in run_command("predict m.tsc new.csv --segments")[0]
    assert "regressor" in run_command("predict m.tsc - --segments")[0]
    assert "--model regressor" in run_command("fit machines --label wear --window 30 -o c.tsc")[0]
    assert "between 0 and 1" in run_command("fit machines --model regressor --label wear --coverage 90 -o c.tsc")[0]


def test_saved_exported_and_streaming_models_agree(machines_directory, tmp_path):
    model = Regressor().fit(tschorus.read(machines_directory, label="wear", window=30, step=20))
    model.save(tmp_path / "m.tsc")
    new = model.read(make_wear_recording(7))
    table = tschorus.timeline(model, new)
    np.testing.assert_array_equal(tschorus.load(tmp_path / "m.tsc").predict(new), table["prediction"])

    stream = load_predictor(tmp_path / "m.tsc").stream()
    rows = [row for chunk in make_wear_recording(7).iter_slices(77) for row in stream.push(chunk).windows]
    assert_frame_equal(pl.DataFrame(rows), table, abs_tol=1e-5)

    tschorus.export(model, tmp_path / "m.onnx")
    outputs = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(table.columns[3:6], {"X": np.float32(new.X)})
    np.testing.assert_allclose(np.hstack(outputs), table[:, 3:6], atol=1e-3)


def test_benchmark_reports_rmse_ratio(run_command, tmp_path):
    (tmp_path / "sets").mkdir()
    (X, y), (new, y_true) = make_tones(30), make_tones(20, seed=1)
    np.savez(tmp_path / "sets" / "Tones.npz", X_train=X, y_train=y, X_test=new, y_test=y_true)
    (tmp_path / "published.csv").write_text("dataset,Other\nTones,50\n")
    summary = json.loads(run_command("benchmark sets --model regressor --published published.csv -o r.csv --json")[1])
    rmse = np.sqrt(np.mean((Regressor().fit(X, y).predict(new) - y_true) ** 2, axis=0)).mean()
    assert summary["comparison"]["Other"]["rmse_ratio"] == pytest.approx(rmse / 50)
    assert "Resuming" in run_command("benchmark sets --model regressor -o r.csv")[2]
    assert "--model regressor" in run_command("benchmark sets -o c.csv")[0]


def test_several_columns_are_several_targets(run_command, tmp_path):
    for seed in range(3):
        is_measured = (pl.int_range(600) % 30 == 7) & (pl.int_range(600) > 30)
        frame = make_wear_recording(seed).with_columns(Life=pl.when(is_measured).then(100 - 10 * pl.col("wear")))
        frame.write_csv(tmp_path / f"{seed}.csv", separator=";", decimal_comma=True)
    data = tschorus.read(frame, label="wear, life", target="last", window=30)
    assert data.channels == ["x"]
    np.testing.assert_allclose(data.y, np.column_stack([frame["wear"][59::30], frame["Life"][37::30]]))

    options = "0.csv 1.csv 2.csv --model regressor --label wear,life --window 30"
    scores = json.loads(run_command(f"evaluate {options} --json --report r.html")[1])["per_target"]
    assert min(scores["wear"]["r2"], scores["life"]["r2"]) > 0.9
    assert run_command(f"fit {options} -o m.tsc")[0] == 0
    assert run_command("predict m.tsc 0.csv")[1].startswith(
        "id,start,end,prediction_wear,lower_wear,upper_wear,prediction_life"
    )
    model = tschorus.load(tmp_path / "m.tsc")
    assert tschorus.evaluate(model, test=model.read(frame)).cases == 19
    assert "no target column 'lief'" in run_command("evaluate 0.csv --model regressor --label wear,lief --window 30")[0]
