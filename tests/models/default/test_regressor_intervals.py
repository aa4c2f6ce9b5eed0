import json
from io import StringIO

import numpy as np
import onnxruntime
import polars as pl
import pytest

import tschorus
from tschorus import Regressor
from tschorus.heads.conformal import GroupError
from tschorus.models.default import ridge_model

STEPS = np.arange(64)


def generate_cases(rng, amplitude=0.0, frequency=0.0, level=0.0):
    amplitude, frequency, level = (value[:, None] for value in np.broadcast_arrays(amplitude, frequency, level))
    waves = (2 + amplitude) * np.cos((0.5 + 0.3 * frequency) * STEPS + rng.uniform(0, 7, level.shape)) + level
    return waves + rng.normal(0, 0.1, waves.shape)


def compute_coverage(model, cases, targets):
    lower, upper = model.predict_interval(cases)
    return np.mean((lower <= targets) & (targets <= upper), axis=0)


def generate_recording(wear, seed=0):
    noise = np.random.default_rng(seed).normal(0, 0.1, len(wear))
    return pl.DataFrame({"x": (2 + wear) * np.cos(0.7 * np.arange(len(wear))) + noise, "wear": wear})


@pytest.fixture(scope="module")
def window_model():
    recordings = [generate_recording(np.linspace(0, 1, 1200), seed).with_columns(id=seed) for seed in range(3)]
    return Regressor().fit(tschorus.read(pl.concat(recordings), label="wear", target="last", window=40))


@pytest.mark.parametrize("signal", ["amplitude", "frequency", "level"])
def test_intervals_cover_extrapolation_and_stay_tight_in_range(signal):
    rng = np.random.default_rng(0)
    targets, test_targets = rng.uniform(size=(2, 400))
    model = Regressor().fit(generate_cases(rng, **{signal: targets}), targets)
    cases = generate_cases(rng, **{signal: test_targets})
    lower, upper = model.predict_interval(cases)
    assert compute_coverage(model, cases, test_targets) == pytest.approx(0.9, abs=0.08)
    assert np.mean(upper - lower) < 0.15
    assert np.median(model.familiarity(cases)) > 0.3
    assert model.familiarity_notes(cases) == []
    for value in (-1, -0.3, 1.3, 2, 5):
        cases = generate_cases(rng, **{signal: np.full(20, value)})
        assert compute_coverage(model, cases, value) >= 0.9
        assert np.median(model.familiarity(cases)) < 0.02


@pytest.mark.parametrize("signal", ["amplitude", "frequency", "level"])
def test_intervals_cover_targets_just_outside_the_training_range(signal):
    rng = np.random.default_rng(4)

    def generate_noisy_cases(targets):
        return generate_cases(rng, **{signal: targets}) + rng.normal(0, 0.3, (len(targets), len(STEPS)))

    targets = rng.uniform(size=150)
    model = Regressor().fit(generate_noisy_cases(targets), targets)
    for value in (-0.15, -0.05, 1.05, 1.1, 1.2):
        assert compute_coverage(model, generate_noisy_cases(np.full(40, value)), value) >= 0.85
    # Only the outer side widens, and only near an edge.
    cases = generate_noisy_cases(np.repeat([0.06, 0.5, 0.94], 30))
    lower, upper = model.predict_interval(cases)
    predictions = model.predict(cases)
    ratios = np.median(((upper - predictions) / (predictions - lower)).reshape(3, -1), axis=1)
    assert ratios[0] < 0.5
    assert ratios[1] == pytest.approx(1)
    assert ratios[2] > 2


def test_each_of_several_targets_is_covered_when_it_alone_extrapolates():
    rng = np.random.default_rng(1)
    units = np.array([1, 1000, 0.001])
    targets = rng.uniform(size=(250, 3))
    model = Regressor().fit(generate_cases(rng, *targets.T), targets * units)
    for column in range(3):
        for value in (-1, 2, 4):
            targets = rng.uniform(size=(20, 3))
            targets[:, column] = value
            assert compute_coverage(model, generate_cases(rng, *targets.T), targets * units).min() >= 0.85


@pytest.mark.parametrize("failed_value", [np.nan, 0.0])
def test_interval_covers_when_the_informative_channel_fails(failed_value):
    rng = np.random.default_rng(2)
    targets = rng.uniform(size=120)
    cases = np.stack([generate_cases(rng, targets), rng.normal(size=(120, len(STEPS)))], axis=1)
    model = Regressor().fit(cases[:80], targets[:80])
    cases[80:, 0] = failed_value
    assert compute_coverage(model, cases[80:], targets[80:]) >= 0.85


@pytest.mark.parametrize("group_count", [2, 3])
def test_few_groups_cover_new_groups_on_average(group_count):
    rng = np.random.default_rng(group_count)
    groups = np.arange(48) % group_count
    coverages = []
    for _ in range(16):
        targets, test_targets = rng.uniform(size=(2, 48))
        offsets, test_offsets = rng.normal(0, 0.15, (2, 48))
        model = Regressor().fit(generate_cases(rng, level=targets + offsets[groups]), targets, groups)
        coverages.append(compute_coverage(model, generate_cases(rng, level=test_targets + test_offsets), test_targets))
    assert np.mean(coverages) >= 0.85


def test_group_error_counts_offsets_and_slope_differences_but_not_a_common_slope():
    targets = np.tile([-1.0, 1.0], 2)[:, None]
    groups = np.array([0, 0, 1, 1])
    signs = np.array([[1], [1], [-1], [-1]])
    deviations = [
        GroupError.fit(residuals, targets, groups).deviations[0]
        for residuals in (0.5 * signs, 0.5 * signs * targets, 0.5 * targets)
    ]
    assert deviations == pytest.approx([0.5, 0.5, 0], abs=1e-6)
    # Tabulated 95% quantiles: 1.645 for the normal distribution, and 6.314 for t with one degree of freedom.
    assert GroupError(np.ones(1), 1).widen_half_widths(np.array([1.645]), 0.9) == pytest.approx(6.314, abs=1e-3)


def test_streamed_fit_uses_the_errors_of_every_group(monkeypatch):
    monkeypatch.setattr(ridge_model, "get_max_dual_cases", lambda _: 100)
    monkeypatch.setattr(ridge_model, "MAX_LANDMARKS", 80)
    monkeypatch.setattr(ridge_model, "_MAX_NYSTROEM_FEATURES", 256)
    rng = np.random.default_rng(3)
    groups = np.arange(200) % 4
    targets = rng.uniform(size=200)
    cases = generate_cases(rng, level=targets)
    biased_targets = targets + np.array([0, 0, 0.4, -0.4])[groups]
    for seed in range(4):
        lower, upper = Regressor(random_state=seed).fit(cases, biased_targets, groups).predict_interval(cases)
        assert 1 < np.median(upper - lower) < 2.5


@pytest.mark.parametrize("case_count", [2, 5])
def test_too_few_cases_give_infinite_intervals_and_valid_familiarity(case_count):
    targets = np.linspace(0, 1, 8)
    cases = generate_cases(np.random.default_rng(0), targets)
    model = Regressor().fit(cases[:case_count], targets[:case_count])
    assert np.isposinf(model.predict_interval(cases)[1]).all()
    assert model.familiarity(cases[:1])[0] > 0.5
    assert model.familiarity(100 * cases).max() < 0.02


def test_single_training_case_raises():
    with pytest.raises(tschorus.InputError, match="at least 2 training cases"):
        Regressor().fit(np.eye(2, 20), [1.0, 2.0], sample_weight=[1, 0])


def test_only_a_declared_single_group_gives_infinite_intervals():
    frame = generate_recording(np.random.default_rng(0).uniform(size=30).repeat(40)).with_columns(subject=pl.lit("a"))
    inferred = tschorus.read(frame, label="wear", target="last", window=40)
    assert np.isfinite(np.median(Regressor().fit(inferred).predict_interval(inferred)[1]))
    assert tschorus.evaluate(Regressor(), inferred, split="block").interval_width < 1

    declared = tschorus.read(frame, label="wear", target="last", window=40, group="subject")
    for model in (Regressor().fit(declared), Regressor().fit(np.asarray(declared.X), declared.y, ["a"] * 30)):
        lower, upper = model.predict_interval(declared)
        assert np.isneginf(lower).all()
        assert np.isposinf(upper).all()
        assert "single group" in model.state_.explain_infinite_intervals()[0]


def test_infinite_bounds_and_familiarity_reach_every_output_format(window_model, run_command, tmp_path):
    window_model.save(tmp_path / "model.tsc")
    (tmp_path / "new").mkdir()
    generate_recording(np.full(200, 6.0)).drop("wear").write_csv(tmp_path / "new" / "run.csv")
    _, csv, notes = run_command("predict model.tsc new")
    assert "5 of 5 cases are unfamiliar" in notes
    assert "times its training scale" in notes
    run_command("predict model.tsc new -o parts/")
    streamed = window_model.stream().push(pl.read_csv(tmp_path / "new" / "run.csv")).windows
    for table in (pl.read_csv(StringIO(csv)), pl.read_parquet(tmp_path / "parts"), pl.DataFrame(streamed)):
        assert table.select("lower", "upper").unique().rows() == [(-np.inf, np.inf)]
        assert table["familiarity"].max() < 0.02
    rows = json.loads(run_command("predict model.tsc new --json")[1], parse_constant=pytest.fail)
    assert [(row["lower"] < -1e308, row["upper"] > 1e308) for row in rows] == [(True, True)] * 5


@pytest.mark.parametrize(("familiar_steps", "infinite_fraction"), [(0, 1), (400, 0.5)])
def test_evaluation_reports_infinite_intervals(window_model, tmp_path, familiar_steps, infinite_fraction):
    wear = np.r_[np.linspace(0.2, 0.8, familiar_steps), np.linspace(6, 7, 400)]
    result = tschorus.evaluate(window_model, test=window_model.read(generate_recording(wear, seed=9)))
    scores = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert scores["infinite_intervals"] == infinite_fraction
    assert (scores["interval_width"] is None) == (infinite_fraction == 1)
    assert scores["coverage"] >= 0.8
    result.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "have infinite intervals" in page
    assert ",nan" not in page
    assert "inf " not in page


def test_onnx_intervals_match_python_from_familiar_to_infinite(window_model, tmp_path):
    cases = np.float32(window_model.read(generate_recording(np.linspace(0.5, 2, 2400), seed=5)).X)
    expected = np.stack([window_model.predict(cases), *window_model.predict_interval(cases)])
    widths = expected[2] - expected[1]
    assert np.isinf(widths).any()
    assert (np.isfinite(widths) & (widths > 2 * widths.min())).any()
    tschorus.export(window_model, tmp_path / "model.onnx")
    outputs = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["prediction", "lower", "upper"], {"X": cases})
    np.testing.assert_allclose(np.stack(outputs)[..., 0], expected, atol=2e-3)
