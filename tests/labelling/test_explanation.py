import numpy as np
import polars as pl
import pytest

import tschorus
from tschorus import Classifier, Dataset, InputError
from tschorus.labelling.explanation_report import write_explanation_report

RATE = 200
SECONDS = np.arange(RATE) / RATE
# Each class adds a signal to one channel of a background that all classes share.
FAULTS = {
    "normal": (0, 0 * SECONDS),
    "<b>whine</b>": (1, 0.5 * np.sin(2 * np.pi * 46 * SECONDS)),
    "offset": (2, 0 * SECONDS + 2),
    "knock": (0, 4 * np.exp(-(((SECONDS - 0.69) / 0.015) ** 2))),
}


def make_machine_data(labels, seed=0):
    rng = np.random.default_rng(seed)
    shape = len(labels), 3
    X = np.sin(2 * np.pi * 8 * SECONDS + rng.uniform(0, 6, (*shape, 1))) + rng.normal(0, 0.1, (*shape, RATE))
    for case, label in zip(X, labels, strict=True):
        case[FAULTS[label][0]] += FAULTS[label][1]
    ids = np.array([f"run{index}.csv" for index in range(len(labels))])
    return Dataset(X, np.array(labels), ids=ids, channels=["x", "y", "z"], rate=RATE, units=["g"] * 3)


@pytest.fixture(scope="module")
def train():
    return make_machine_data([*FAULTS] * 8)


@pytest.fixture(scope="module")
def model(train):
    return Classifier().fit(train)


@pytest.fixture(scope="module")
def reasons(model):
    return model.explain_predictions(make_machine_data([*FAULTS], seed=1))


def get_top_reason(reasons, label, kind):
    return reasons.filter(label=label, kind=kind).row(0, named=True)


def test_tone_is_located_in_channel_and_frequency(reasons):
    assert get_top_reason(reasons, "<b>whine</b>", "channel")["channel"] == "y"
    band = get_top_reason(reasons, "<b>whine</b>", "band")
    assert band["channel"] == "y"
    assert band["low"] < 46 < band["high"] < 60
    assert band["value"] == pytest.approx(0.5 / np.sqrt(2), rel=0.1)
    assert band["reference"] < 0.1
    assert " Hz " in band["description"]
    assert " g, against " in band["description"]


def test_offset_is_reported_in_the_unit_of_the_channel(reasons):
    level = get_top_reason(reasons, "offset", "level")
    assert (level["channel"], round(level["value"]), round(level["reference"])) == ("z", 2, 0)


def test_impact_is_located_in_time(reasons):
    moment = get_top_reason(reasons, "knock", "moment")
    assert (moment["channel"], moment["low"], moment["high"]) == ("x", 0.625, 0.75)


def test_examples_are_training_cases_of_the_predicted_class(reasons, train):
    examples = reasons.filter(kind="example")
    assert examples["index"].to_list() == np.repeat(range(4), 3).tolist()
    assert train.y[examples["example"]].tolist() == examples["example_label"].to_list() == examples["label"].to_list()
    assert examples["description"][0].startswith(train.ids[examples["example"][0]])


def test_example_indices_count_cases_of_weight_zero(train):
    model = Classifier().fit(train, sample_weight=np.arange(len(train)) >= 5)
    assert model.explain_predictions(train[[9]])["example"][0] == 9


def test_saved_model_gives_the_same_reasons(model, reasons, tmp_path):
    model.save(tmp_path / "model.tsc")
    loaded = tschorus.load(tmp_path / "model.tsc").explain_predictions(make_machine_data([*FAULTS], seed=1)[[0]])
    assert loaded["description"].equals(reasons.filter(index=0)["description"])


@pytest.mark.parametrize("length", [1, 3, 20])
def test_short_flat_and_incomplete_cases_are_explained(length, tiny_weights):
    X = np.random.default_rng(0).normal(size=(6, 2, length))
    X[0, 0], X[1] = np.nan, 0
    model = tschorus.TS2VecFMClassifier(weights=tiny_weights).fit(X, [0, 1] * 3)
    table = model.explain_predictions(X[:2])
    assert table["index"].unique().to_list() == [0, 1]
    assert table["importance"].is_finite().all()
    assert table.schema["value"] == pl.Float64


def test_regressor_raises():
    with pytest.raises(InputError, match="classifier"):
        tschorus.explain_predictions(tschorus.Regressor(), np.zeros((1, 8)))


def test_report_has_labelled_axes_and_escapes_labels(model, tmp_path):
    write_explanation_report(model, make_machine_data(["<b>whine</b>"], seed=1), tmp_path / "why.html")
    page = (tmp_path / "why.html").read_text("utf-8")
    for text in ("time (s)", "frequency (Hz)", "RMS (g)", "y (g)", "&lt;b&gt;whine"):
        assert text in page
    assert "<b>whine" not in page
