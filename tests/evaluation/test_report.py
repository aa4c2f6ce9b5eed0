from html.parser import HTMLParser

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import config_context
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from tschorus import TS2VecFMClassifier, evaluate, read
from tschorus.evaluation.report.classification import build_timelines
from tschorus.evaluation.report.diagnostics import (
    compute_channel_importance,
    compute_error_attributions,
    compute_learning_curve,
)


def test_informative_channel_has_the_highest_importance(study_directory):
    (first, strong), (_, weak) = compute_channel_importance(
        evaluate(TS2VecFMClassifier(), read(study_directory, window=50))
    )
    assert first.tolist() == [0]
    assert strong > 0.3 > 0.05 > weak


def test_error_is_attributed_to_its_channel_and_segment():
    X = 0.1 * np.random.default_rng(0).normal(size=(40, 3, 60))
    y = np.arange(40) % 2
    X[y == 1, 2, 10:20] += 1
    X[0, 2, 10:20] += 1
    flat = make_pipeline(FunctionTransformer(lambda X: X.reshape(len(X), -1)), LogisticRegression())
    attributions = compute_error_attributions(evaluate(flat, X, y), [0], np.arange(3))[0]
    assert np.argwhere(attributions > 0.2).tolist() == [[2, 1]]


@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_learning_curve_rises_with_the_number_of_groups():
    groups = np.repeat(np.arange(10), 20)
    rng = np.random.default_rng(0)
    y = rng.integers(0, 40, 200)
    X = y[:, None] + 0.01 * rng.normal(size=(200, 1))
    result = evaluate(KNeighborsClassifier(1), X, y, groups=groups)
    curve = compute_learning_curve(result)
    assert [point.n_groups for point in curve] == [1, 2, 4, 9]
    assert curve[0].accuracy < 0.5 < 0.9 < curve[-1].accuracy == result.accuracy
    assert compute_learning_curve(evaluate(KNeighborsClassifier(1), X, y)) == []


def test_timeline_bands_match_the_events(study_directory):
    timeline = build_timelines(evaluate(TS2VecFMClassifier(), read(study_directory / "s0", window=50)))[0]
    assert [(band.code, band.left, band.width) for band in timeline.true_bands] == [(1, 0, 0.5), (0, 0.5, 0.5)]
    assert timeline.predicted_bands == timeline.true_bands


def test_report_is_self_contained_and_escapes_text(tmp_path, make_recording):
    markup = '<script src="x">&"{{ 7 }}'
    frame = pl.concat([make_recording(seed=seed).with_columns(subject=pl.lit(markup + str(seed))) for seed in range(3)])
    frame = frame.with_columns(pl.col("label").replace("fast", markup)).rename({"x": markup})
    data = read(frame, window=60)
    labels = np.concatenate([[markup], data.y[1:]])  # one error to explain
    with config_context(transform_output="pandas"):
        evaluate(TS2VecFMClassifier(), data, labels).report(tmp_path / "report.html")
    tags = set()
    attributes = set()
    texts = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, pairs: (tags.add(tag), attributes.update(dict(pairs)))
    parser.handle_data = texts.append
    parser.feed((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert {"svg", "polyline", "circle", "rect", "table"} <= tags
    assert "script" not in tags
    assert not attributes & {"src", "href"}
    assert {markup, "Along the recordings", "Events", "Should you record more groups?"} <= set(texts)


def test_report_of_a_nested_frame_names_its_columns(tmp_path, make_waves):
    X, y = make_waves(12, 2)
    frame = pd.DataFrame({"left": list(X[:, 0]), "right": list(X[:, 1])})
    evaluate(TS2VecFMClassifier(), frame, y, folds=2).report(tmp_path / "report.html")
    assert "<th>right</th>" in (tmp_path / "report.html").read_text(encoding="utf-8")
