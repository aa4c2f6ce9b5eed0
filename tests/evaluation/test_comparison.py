import json

import numpy as np
import polars as pl
import pytest
from scipy import stats
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import tschorus
from tschorus import InputError, evaluate
from tschorus.cli.evaluate import parse_window_list
from tschorus.evaluation.comparison import compute_paired_margin
from tschorus.evaluation.report.comparison import compute_sensor_ablation, group_channels_by_sensor
from tschorus.io import pipeline


def compute_means(X):
    return X.mean(axis=2)


def build_mean_model(head=None):
    return make_pipeline(FunctionTransformer(compute_means), head or KNeighborsClassifier(5))


class SignClassifier(ClassifierMixin, BaseEstimator):
    def fit(self, X, y):
        self.classes_ = np.unique(y)
        return self

    def predict(self, X):
        return (X[:, 0].mean(axis=1) > 0).astype(int)


def build_frame(run_length=80, noise=4.0, seed=0):
    """Return six subjects at 10 Hz, whose class sets the level of the channel "a". The channel "b" is noise."""
    rng = np.random.default_rng(seed)
    steps = np.tile(np.arange(960), 6)
    codes = steps // run_length % 2
    return pl.DataFrame(
        {
            "subject": np.repeat([f"s{index}" for index in range(6)], 960),
            "time_s": steps / 10,
            "a": 2 * codes - 1 + rng.normal(0, noise, len(steps)),
            "b": rng.normal(0, noise, len(steps)),
            "label": np.array(["low", "ramp"])[codes],
        }
    )


@pytest.fixture(scope="module")
def comparison():
    return evaluate(build_mean_model(), build_frame(), window=[4, "4s", 80])


def test_longer_window_wins_on_noisy_data(comparison):
    short, medium, long = comparison.candidates
    assert [row["window_samples"] for row in comparison.candidates] == [4, 40, 80]
    assert short["accuracy"] < 0.75 < 0.9 < medium["accuracy"] < long["accuracy"]
    assert (comparison.best, comparison.clusters, comparison.cluster_unit) == (2, 6, "groups")
    assert not short["within_noise"]
    assert "exceeds the noise" in repr(comparison)
    assert json.loads(json.dumps(comparison.to_dict()))["samples"] == 6 * 960


def test_difference_between_equivalent_models_is_within_noise():
    models = [build_mean_model(KNeighborsClassifier(neighbor_count)) for neighbor_count in (21, 23, 25)]
    result = evaluate(models, tschorus.read(build_frame(), window=7))
    assert len({row["accuracy"] for row in result.candidates}) == 3
    assert "within noise over" in repr(result)


@pytest.mark.parametrize("step", [None, 5])
def test_accuracy_equals_a_per_sample_computation(step):
    frame = build_frame(run_length=23, noise=0.5)
    lengths = [7, 50]
    result = evaluate(SignClassifier(), frame, window=lengths, step=step, channels="a")
    signals = frame["a"].to_numpy().reshape(6, -1)
    is_high = (frame["label"] == "ramp").to_numpy().reshape(6, -1)
    reference_end = np.arange(0, 960 - 49, step or 50)[-1] + 50
    starts = [np.arange(0, reference_end - length + 1, step or length) for length in lengths]
    samples = np.arange(min(values[-1] + length for values, length in zip(starts, lengths, strict=True)))
    for row, values, length in zip(result.candidates, starts, lengths, strict=True):
        nearest = np.abs(samples[:, None] + 0.75 - values - length / 2).argmin(axis=1)
        predicted = np.stack([signals[:, start : start + length].mean(axis=1) > 0 for start in values], axis=1)
        assert row["accuracy"] == pytest.approx((predicted[:, nearest] == is_high[:, samples]).mean())
    assert result.best == 0


@pytest.mark.parametrize("split", ["group", "block", "time", "run"])
def test_no_window_length_trains_on_a_test_sample(split):
    shared = evaluate(DummyClassifier(), build_frame(), window=[7, 30, 18], step=6, split=split).shared_split

    def list_samples(row_sets):
        return {
            (data.ids[row], data.X.offsets[row] + step)
            for data, rows in zip(shared.train.datasets, row_sets, strict=True)
            for row in rows
            for step in range(data.X.length)
        }

    assert len(shared.folds) >= 5
    for fold in shared.folds:
        assert list_samples(fold.train_rows).isdisjoint(list_samples(fold.test_rows))


def test_models_alone_get_the_scores_of_single_evaluations():
    data = tschorus.read(build_frame(), window=20)
    models = {"neighbors": build_mean_model(), "majority": DummyClassifier()}
    for row, model in zip(evaluate(models, data).candidates, models.values(), strict=True):
        single = evaluate(model, data)
        assert (row["accuracy"], row["balanced_accuracy"]) == pytest.approx((single.accuracy, single.balanced_accuracy))
        assert min(row["fit_seconds"], row["predict_seconds"], row["model_bytes"]) > 0


def test_margin_is_that_of_a_paired_t_test_on_cluster_means():
    differences = np.random.default_rng(0).normal(size=(8, 5))
    low, high = stats.ttest_1samp(differences.mean(axis=1), 0).confidence_interval(1 - 0.05 / 3)
    margin = compute_paired_margin(differences.ravel(), np.ones(40), np.repeat(np.arange(8), 5), comparison_count=3)
    assert margin == pytest.approx((high - low) / 2)
    assert compute_paired_margin(differences.ravel(), np.ones(40), np.zeros(40), comparison_count=1) is None


def test_regressors_are_compared_by_absolute_error():
    frame = build_frame().with_columns(label=(pl.col("label") == "ramp") * 2.5)
    result = evaluate([DummyRegressor(), build_mean_model(LinearRegression())], frame, window=[10, 80])
    assert (result.metric, result.best) == ("mae", 3)
    assert result.candidates[0]["mae"] == pytest.approx(1.25)


def test_single_test_recording_gives_no_interval():
    test = build_frame(seed=1).filter(pl.col("subject") == "s0")
    result = evaluate(build_mean_model(), build_frame(), test=test, window=[4, 80])
    assert [row["margin"] for row in result.candidates] == [None, None]
    assert "cannot tell a difference from noise" in repr(result)


def test_class_that_no_longest_window_covers_is_reported():
    is_brief = pl.col("time_s") >= 95
    frame = build_frame().with_columns(label=pl.when(is_brief).then(pl.lit("brief")).otherwise("label"))
    assert "not scored, as no longest window covers them: brief" in repr(
        evaluate(DummyClassifier(), frame, window=[5, 100])
    )


def test_noise_channel_is_removed_first(comparison, tmp_path):
    best = comparison.best
    full, reduced = compute_sensor_ablation(
        comparison.shared_split, comparison.combinations[best], comparison.measurements[best].values
    )
    assert (reduced["removed"], reduced["sensors"]) == ("b", ["a"])
    assert reduced["accuracy"] > full["accuracy"] - 0.05


def test_report_escapes_names(tmp_path):
    frame = build_frame().rename({"b": "<script>b"})
    evaluate({"<script>": build_mean_model()}, frame, window=[40, 80]).report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "Accuracy by window length" in page
    assert "as sensors are removed" in page
    assert "<script>" not in page


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("x_acc y_acc z_acc GyroX GyroY GyroZ light", {"acc": [0, 1, 2], "Gyro": [3, 4, 5], "light": [6]}),
        ("x y z", {"x": [0], "y": [1], "z": [2]}),
        ("emg.1 emg.2 baro.p", {"emg": [0, 1], "baro": [2]}),
        ("a b c d e f g h i", {"a to b": [0, 1], **{name: [index] for index, name in enumerate("cdefghi", 2)}}),
    ],
)
def test_channels_are_grouped_by_sensor(names, expected):
    assert group_channels_by_sensor(names.split()) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1s,2s, 4s", ["1s", "2s", "4s"]),
        ("64,128", ["64", "128"]),
        ("0,5s,1,5s", ["0,5s", "1,5s"]),
        ("100, 2s", ["100", "2s"]),
        ("1,5s", "1,5s"),
        ("1,200", "1,200"),
        ("16,000", "16,000"),
        ("2s,", "2s"),
    ],
)
def test_window_list_keeps_decimal_and_thousands_commas(text, expected):
    assert parse_window_list(text) == expected


def test_window_list_with_one_shared_unit_raises():
    with pytest.raises(InputError, match="without their unit"):
        parse_window_list("1,2,4s")


@pytest.mark.parametrize(
    ("estimator", "window", "message"),
    [
        (DummyClassifier(), [20, "2s"], "both 20 samples"),
        (DummyClassifier(), [], "must list window lengths"),
        (DummyClassifier(), [20, 2000], "longest segment"),
        ([DummyClassifier(), DummyRegressor()], 20, "not both"),
    ],
)
def test_invalid_comparison_raises(estimator, window, message):
    with pytest.raises(InputError, match=message):
        evaluate(estimator, build_frame(), window=window)


def test_window_of_cases_that_are_already_read_raises():
    with pytest.raises(InputError, match="already read"):
        evaluate(DummyClassifier(), tschorus.read(build_frame(), window=20), window=[10, 20])


def test_proposed_labels_are_not_scored():
    data = tschorus.read(build_frame(), window=20)
    data.is_proposal = np.arange(len(data)) % 4 == 0
    assert evaluate(DummyClassifier(), data).cases == evaluate([DummyClassifier()], data).cases == 0.75 * len(data)


def test_covered_fraction_excludes_proposed_samples():
    rows = [
        (f"s{subject}", start, start + 8, ["low", "ramp"][start // 8 % 2], "user" if start < 32 else "proposal")
        for subject in range(6)
        for start in range(0, 96, 8)
    ]
    labels = pl.DataFrame(rows, ["subject", "start", "end", "label", "source"], orient="row")
    result = evaluate(SignClassifier(), build_frame().drop("label"), labels=labels, window=["2s", "4s"])
    assert "on the 100% of labelled samples" in result.notes[0]


def test_error_names_the_longest_window():
    with pytest.raises(InputError, match=r"The longest window, 88s, .* gives 6 case.* only one class"):
        evaluate(SignClassifier(), build_frame(), window=["2s", "88s"])


def test_command_reads_each_file_once(run_command, study_directory, monkeypatch):
    names = []

    def record_name(file_group, *arguments, original=pipeline.load_file_group):
        names.append(file_group.name)
        return original(file_group, *arguments)

    monkeypatch.setattr(pipeline, "load_file_group", record_name)
    options = "--window 1s,2s --model default,ts2vec-fm --probe logistic --group folder --folds 2 --json"
    status, output, _ = run_command(f"evaluate {study_directory} {options}")
    assert not status
    rows = json.loads(output)["candidates"]
    assert [(row["model"], row["window"]) for row in rows] == [
        (model, window) for model in ("default", "ts2vec-fm") for window in ("1s", "2s")
    ]
    assert min(row["accuracy"] for row in rows) > 0.9
    assert len(names) == 6
