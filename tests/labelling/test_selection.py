"""Tests of `suggest_cases`, `find_similar` and `find_label_errors`, mostly on synthetic embeddings."""

import numpy as np
import polars as pl
import pytest

import tschorus
from tschorus import InputError, find_label_errors, find_similar, suggest_cases


def make_clusters(sizes, seed=0):
    """Return placeholder cases, their class codes, and embeddings with one cluster per class."""
    codes = np.repeat(np.arange(len(sizes)), sizes)
    embeddings = np.eye(16)[codes] + np.random.default_rng(seed).normal(0, 0.1, (len(codes), 16))
    return np.zeros((len(codes), 4)), codes, embeddings


def hide_labels(codes, labelled_rows):
    labels = np.full(len(codes), None)
    labels[labelled_rows] = codes[labelled_rows]
    return labels


@pytest.fixture(scope="module")
def windows(make_recording):
    return tschorus.read(make_recording(), window=25, step=5)


@pytest.fixture(scope="module")
def window_embeddings(windows):
    return tschorus.Embedder().fit_transform(windows)


def test_first_round_covers_every_cluster():
    X, codes, embeddings = make_clusters([120, 60, 40, 25])
    assert codes[suggest_cases(X, None, 4, embeddings=embeddings)].tolist() == [0, 1, 2, 3]


def test_rare_class_is_found_among_more_cases_than_candidates():
    X, codes, embeddings = make_clusters([6000, 6000, 6])
    rows = suggest_cases(X, hide_labels(codes, [0, 1, 6000, 6001]), 3, embeddings=embeddings)
    assert 2 in codes[rows]


def test_suggestions_favor_the_class_with_fewer_labels():
    X, codes, embeddings = make_clusters([100, 100])
    rows = suggest_cases(X, hide_labels(codes, [*range(8), 100]), 4, embeddings=embeddings)
    assert codes[rows].tolist() == [1] * 4


def test_all_unlabelled_cases_are_suggested_once_if_more_are_requested():
    X, codes, embeddings = make_clusters([100, 60])
    labels = np.where(np.arange(160) < 3, codes, np.nan)
    assert sorted(suggest_cases(X, labels, 1000, embeddings=embeddings)) == list(range(3, 160))
    assert suggest_cases(X, codes, embeddings=embeddings).size == 0


def test_suggestions_overlap_neither_each_other_nor_labels(windows, window_embeddings):
    rows = suggest_cases(windows, hide_labels(windows.y, [10, 60]), 8, embeddings=window_embeddings)
    assert len(rows) == 8
    assert np.diff(np.sort(windows.X.offsets[[10, 60, *rows]])).min() >= 25


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": [1, None]}, r"shape \(10,\)"),
        ({"n_cases": 0}, "`n_cases=0`"),
        ({"embeddings": np.zeros((3, 2))}, r"`embeddings` must be numbers of shape \(10,"),
        ({"embeddings": np.full((10, 2), np.nan)}, "row 0"),
    ],
)
def test_invalid_argument_raises(options, message):
    with pytest.raises(InputError, match=message):
        suggest_cases(np.zeros((10, 4)), **options)


def test_similar_windows_share_the_class_and_do_not_overlap(windows, window_embeddings):
    table = find_similar(windows, 60, 4, embeddings=window_embeddings)
    assert table.columns == ["id", "start", "end", "index", "similarity"]
    assert windows.y[table["index"]].tolist() == ["fast"] * 4
    assert table["start"].to_list() == windows.starts[table["index"]].tolist()
    assert table["similarity"].is_sorted(descending=True)
    assert np.diff(np.sort(windows.X.offsets[[60, *table["index"]]])).min() >= 25


@pytest.mark.parametrize("channels", [1, 2])
def test_query_can_be_one_series_or_several(make_waves, channels):
    X = make_waves(8, channels=channels, length=32)[0]
    for query in (X[3], X[3].squeeze(), [X[3]], tschorus.Dataset(X)[3]):
        assert find_similar(X, query, 1)["index"].to_list() == [3]


@pytest.mark.parametrize(("query", "message"), [(10, "index 10"), ([], "empty"), (np.ones(4), "must be case indices")])
def test_invalid_query_raises(query, message):
    with pytest.raises(InputError, match=message):
        find_similar(np.zeros((10, 4)), query, embeddings=np.eye(10))


def test_wrong_and_misspelled_labels_rank_first():
    X, codes, embeddings = make_clusters([30, 30, 30])
    labels = np.array(["run", "sit", "walk"], dtype=object)[codes]
    labels[[3, 40, 70, 0]] = "sit", "walk", "wlak", None
    table = find_label_errors(X, labels, embeddings=embeddings)
    assert len(table) == 89
    assert sorted(table.head(3).select("index", "suggested").rows()) == [(3, "run"), (40, "sit"), (70, "walk")]
    assert table["score"][2] > 0.9 > 0.5 > table["score"][3]


def test_wrongly_labelled_interval_does_not_confirm_itself():
    rng = np.random.default_rng(0)
    intervals = np.repeat(np.arange(12), 10)
    codes = intervals % 2
    # Each interval also has a feature of its own, from which a model could memorize its label.
    embeddings = np.hstack([np.eye(2)[codes], np.eye(12)[intervals]]) + rng.normal(0, 0.05, (120, 14))
    data = tschorus.read(pl.DataFrame({"x": rng.normal(size=1200)}), window=10)
    labels = np.where(intervals == 0, 1, codes)
    labels = np.where(intervals == 1, 0, labels)
    assert set(find_label_errors(data, labels, 20, embeddings=embeddings)["index"]) == set(range(20))


def test_class_with_one_interval_is_not_suspect(windows, window_embeddings):
    table = find_label_errors(windows, embeddings=window_embeddings)
    assert (table["label"] == table["suggested"]).mean() > 0.9


@pytest.mark.parametrize(
    ("labels", "message"), [(None, "no labels"), ([None] * 4, "No case"), (["a"] * 4, "one class")]
)
def test_audit_without_two_classes_raises(labels, message):
    with pytest.raises(InputError, match=message):
        find_label_errors(np.zeros((4, 8)), labels)
