import pickle

import numpy as np
import pytest
from sklearn.model_selection import cross_val_score

from tschorus import Classifier, Dataset, InputError, read


@pytest.fixture
def data(study_directory):
    return read(study_directory, group="folder", window=50, step=25)


@pytest.mark.parametrize("index", [slice(3, 40, 2), [5, 2, -1], np.arange(90) % 3 == 0])
def test_selection_keeps_metadata_aligned(data, index):
    selected = data[index]
    np.testing.assert_array_equal(np.asarray(selected.X), np.asarray(data.X)[index])
    for name in ("y", "ids", "groups", "starts", "ends"):
        np.testing.assert_array_equal(getattr(selected, name), getattr(data, name)[index])
    assert selected.layout == data.layout


def test_concatenating_slices_restores_the_dataset(data):
    combined = data[:20] + data[20:]
    np.testing.assert_array_equal(np.asarray(combined.X), np.asarray(data.X))
    assert (combined.ids.tolist(), combined.groups.tolist()) == (data.ids.tolist(), data.groups.tolist())
    assert len(combined.X.signals) == 6
    assert len(data[:0] + data) == len(data)


def test_concatenation_deduplicates_recording_ids(study_directory):
    combined = read(study_directory / "s0", window=50) + read(study_directory / "s1", window=50, channels="y,x")
    assert sorted(set(combined.ids)) == ["take0.csv", "take0.csv (2)", "take1.csv", "take1.csv (2)"]
    np.testing.assert_array_equal(np.asarray(combined.X), np.asarray(read(study_directory, window=50).X)[:32])


def test_selection_and_concatenation_support_any_layout():
    combined = Dataset(np.ones((3, 5)), np.array([1, 2, 1]))[1:] + Dataset([np.zeros(7)], np.array(["2"]))
    assert [case.shape for case in combined.X] == [(1, 5), (1, 5), (1, 7)]
    assert combined.y.tolist() == ["2", "1", "2"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 50}, "only one of them has groups"),
        ({"window": 60, "group": "folder"}, "windows of 60 samples"),
        ({"window": 50, "group": "folder", "channels": "x"}, "the channels x to the channels x, y"),
    ],
)
def test_incompatible_datasets_cannot_be_concatenated(data, study_directory, options, message):
    with pytest.raises(InputError, match=message):
        data + read(study_directory, **options)


def test_cross_val_score_accepts_splits(data):
    data = data[::3]
    for X in (data, data.X):
        assert cross_val_score(Classifier(), X, data.y, cv=data.splits()).tolist() == [1, 1, 1]


def test_windows_are_a_list_of_views(data):
    assert isinstance(data.X, list)  # aeon accepts only lists and arrays
    items = list.copy(data.X)  # as compiled code reads a list
    np.testing.assert_array_equal(items, np.asarray(data.X))
    assert np.shares_memory(items[0], items[1])
    with pytest.raises(TypeError, match="read-only"):
        data.X.pop()


def test_unpickled_windows_share_memory(data):
    restored = pickle.loads(pickle.dumps(data))
    np.testing.assert_array_equal(np.asarray(restored.X), np.asarray(data.X))
    assert np.shares_memory(restored.X[0], restored.X[1])
