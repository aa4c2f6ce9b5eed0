import numpy as np
import polars as pl
import pytest
from sklearn.dummy import DummyClassifier

from tschorus import InputError, TS2VecFM, TS2VecFMClassifier, read, timeline
from tschorus.io.output import write_table


@pytest.fixture(scope="module")
def model(make_recording):
    frames = [make_recording(seed=seed).with_columns(id=seed) for seed in range(3)]
    return TS2VecFMClassifier().fit(read(pl.concat(frames), window=50, step=25))


def test_channels_are_matched_by_name(model, make_recording):
    frame = make_recording(seed=9)
    other = frame.select(pl.col("y").alias(" Y "), pl.lit(1.0).alias("extra"), "x", "timestamp")
    expected = model.predict_proba(model.read(frame))
    np.testing.assert_array_equal(model.predict_proba(model.read(other)), expected)
    np.testing.assert_array_equal(model.predict_proba(read(other, window=50, step=25)), expected)
    with pytest.raises(InputError, match="no channel 'x'"):
        model.read(frame.drop("x"))


@pytest.mark.parametrize("has_times", [True, False])
def test_other_rate_is_resampled_with_a_note(model, make_recording, has_times):
    frame = make_recording(rate=125, seed=9)
    data = model.read(frame) if has_times else model.read(frame.drop("timestamp"), rate=125)
    assert "Resampled 1 recording(s) from 125 Hz to the training rate of 50 Hz." in data.notes
    assert np.delete(model.predict(data), 7).tolist() == ["slow"] * 7 + ["fast"] * 7
    with pytest.raises(InputError, match=r"model\.read"):
        model.predict(read(frame, window=50))


def test_unlabelled_windows_are_predicted_too(model, make_recording):
    frame = make_recording().with_columns(pl.col("label").replace("fast", None))
    table = timeline(model, model.read(frame))
    assert table.columns == ["id", "start", "end", "label", "p_fast", "p_slow", "familiarity"]
    assert len(table) == 15
    assert table.row(1)[1:4] == (1_700_000_000_500, 1_700_000_001_480, "slow")


def test_events_are_contiguous_except_at_pauses(model, make_recording):
    frame = make_recording(seed=9)
    frame = pl.concat([frame, frame.tail(100).with_columns(pl.col("timestamp") + 60_000)])
    events = timeline(model, model.read(frame), segments=True)
    starts, ends = ((events[name] - 1_700_000_000_000).to_list() for name in ("start", "end"))
    assert events["label"].to_list() == ["slow", "fast", "fast"]
    assert (starts[0], ends[1], starts[2]) == (0, 7980, 66_000)
    assert ends[0] == starts[1] == pytest.approx(4000, abs=300)


def test_high_change_cost_merges_events(model, make_recording):
    data = model.read(make_recording(seed=9))
    assert len(timeline(model, data, segments=True, change_cost=1000)) == 1
    with pytest.raises(InputError, match=r"change[-_]cost"):
        timeline(model, data, segments=True, change_cost=-1)


def test_other_classifiers_give_a_table_without_familiarity(make_waves):
    X, y = make_waves(4)
    classifier = DummyClassifier().fit(X, y)
    assert timeline(classifier, X).columns == ["id", "start", "end", "label", "p_0", "p_1"]
    with pytest.raises(InputError, match="`unknown` needs familiarity"):
        timeline(classifier, X, unknown=0.1)


def test_embedding_model_raises(make_waves):
    with pytest.raises(InputError, match="has no timeline"):
        timeline(TS2VecFM(), make_waves(4)[0])


def test_csv_output_escapes_formulas(tmp_path):
    write_table(pl.DataFrame({"=a": ["=1+1", "@x", "-1", "-a", "+b", "ok"], "n": [-1.5] * 6}), tmp_path / "a.csv")
    assert [line.split(",")[0] for line in (tmp_path / "a.csv").read_text().splitlines()] == [
        "'=a",
        "'=1+1",
        "'@x",
        "-1",
        "'-a",
        "'+b",
        "ok",
    ]
