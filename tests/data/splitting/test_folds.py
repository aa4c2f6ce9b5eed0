import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tschorus import Dataset, InputError, read
from tschorus.data.dataset import get_cv_groups
from tschorus.data.groups import normalize_group_name
from tschorus.data.splitting.folds import build_split


def make_windows(signals, labels, subjects=None, window=20, step=10):
    frames = [
        pl.DataFrame({"x": signal}).with_columns(
            id=pl.lit(f"take{index}"),
            label=pl.lit(labels[index]),
            **({} if subjects is None else {"subject": pl.lit(subjects[index])}),
        )
        for index, signal in enumerate(signals)
    ]
    return read(pl.concat(frames), window=window, step=step)


def make_noise(count, length=200):
    return list(np.random.default_rng(0).normal(size=(count, length)))


def split_dataset(data, strategy=None):
    return build_split(data.X, np.unique(data.y, return_inverse=True)[1], data.provenance, strategy)


def assert_no_shared_sample(data, folds):
    assert sorted(np.concatenate([test for _, test in folds])) == list(range(len(data)))
    for train, test in folds:
        assert len(train)
        assert not np.intersect1d(np.asarray(data.X[train]), np.asarray(data.X[test])).size


@given(
    st.lists(st.tuples(st.integers(0, 14), st.integers(0, 2)), min_size=2, max_size=80),
    st.none() | st.integers(2, 6),
)
def test_every_case_is_tested_once_and_no_group_is_on_both_sides(cases, n_folds):
    groups, codes = np.array([(0, 0), (1, 1), *cases]).T
    folds = Dataset(np.ones((len(codes), 3)), codes, groups=groups).splits("group", folds=n_folds)
    assert sorted(np.concatenate([test for _, test in folds])) == list(range(len(codes)))
    assert all(len(train) and not set(groups[train]) & set(groups[test]) for train, test in folds)


@given(st.integers(5, 40), st.integers(1, 40))
def test_blocks_of_one_recording_share_no_sample(window, step):
    frame = pl.DataFrame({"x": make_noise(1, 2000)[0], "label": np.arange(2000) // 700})
    data = read(frame, window=window, step=step)
    folds = data.splits("block")
    assert_no_shared_sample(data, folds)
    assert all(set(data.y[train]) == set(data.y[test]) == {0, 1, 2} for train, test in folds)


def test_recordings_are_stratified_by_class():
    data = make_windows(make_noise(10), list("aaaaabbbbb"))
    assert [sorted(set(data.y[test])) for _, test in data.splits()] == [["a", "b"]] * 5


def test_one_recording_per_class_requires_block_split():
    data = make_windows(make_noise(4), list("abcc"))
    with pytest.raises(InputError, match=r"2 of the 3 classes occur in only one recording.*split='block'"):
        data.splits()
    assert_no_shared_sample(data, data.splits("block"))


@pytest.mark.parametrize(("window", "step"), [(20, 10), (8, 30)])
def test_duplicate_recording_merges_its_groups(window, step):
    signals = make_noise(8)
    signals[6] = signals[0][33:170]
    split = split_dataset(data := make_windows(signals, list("abababab"), list("ppqqrrss"), window, step))
    assert [sorted(set(data.groups[test])) for _, test in split.folds] == [["p", "s"], ["q"], ["r"]]
    assert split.notes == ["Found copies of the same samples, whole or in part. They share a fold: take0 = take6."]


def test_segment_shared_by_all_recordings_is_excluded():
    signals = make_noise(6)
    for signal in signals:
        signal[:40] = signals[0][:40]
    split = split_dataset(data := make_windows(signals, list("ababab"), list("ppqqrr")))
    assert len(split.folds) == 3
    assert {data.X.offsets[rows].min() for fold in split.folds for rows in fold} == {40}


def test_duplicate_does_not_count_as_a_second_recording():
    with pytest.raises(InputError, match="take0 = take2, take1 = take3"):
        make_windows(make_noise(2) * 2, list("abab")).splits()


def test_blocks_keep_repeated_segments_on_one_side():
    data = make_windows([np.tile(signal, 2) for signal in make_noise(2, 405)], list("ab"))
    assert_no_shared_sample(data, data.splits("block"))


def test_overlapping_windows_in_a_plain_array_stay_together():
    windows = make_windows(make_noise(10), list("ab" * 5), window=50, step=25)
    data = Dataset(np.asarray(windows.X), windows.y)
    assert all(not set(windows.ids[train]) & set(windows.ids[test]) for train, test in data.splits())


def test_groups_that_cut_through_a_recording_share_no_sample():
    windows = make_windows(make_noise(4), list("abab"))
    data = Dataset(windows.X, windows.y, groups=windows.X.offsets < 100)
    assert_no_shared_sample(data, data.splits())


def test_each_strategy_can_be_requested():
    data = make_windows(make_noise(8), list("abababab"), list("ppqqrrss"), step=20)
    assert [len(data.splits(strategy)) for strategy in ("group", "recording", "case", "block")] == [4, 5, 5, 5]
    assert "same groups" in split_dataset(data, "recording").notes[0]
    assert "same recordings" in split_dataset(data, "case").notes[0]


@pytest.mark.parametrize(
    ("strategy", "message"), [("group", "two or more groups"), ("case", "overlapping windows"), ("day", "Choose from")]
)
def test_inapplicable_strategy_is_rejected(strategy, message):
    with pytest.raises(InputError, match=message):
        make_windows(make_noise(4), list("abab")).splits(strategy)


def test_group_name_variants_have_one_key():
    assert (
        len({normalize_group_name(name) for name in ["P1", "p1", " p 1", "P01", "p001 ", "p\N{NO-BREAK SPACE}1"]}) == 1
    )
    assert len({normalize_group_name(name) for name in [7, 7.0, "007"]}) == 1
    assert (
        len({normalize_group_name(name) for name in ["p1", "p10", "p100", "p101", "p11", "1.05", "1.5", "0", ""]}) == 9
    )


def test_group_name_variants_share_a_fold_and_are_reported():
    split = split_dataset(data := make_windows(make_noise(6), list("ababab"), ["P1", "p01", "P2", "p 2", "P3", "P3"]))
    assert [len(set(data.ids[test])) for _, test in split.folds] == [2, 2, 2]
    assert "'P1' = 'p01'" in split.notes[0]


def test_windows_carry_their_cv_groups():
    grouped = make_windows(make_noise(4), list("abab"), ["P01", "P1", "P2", "p2"], step=100)
    assert get_cv_groups(grouped).tolist() == get_cv_groups(grouped.X).tolist() == [0] * 4 + [1] * 4
    assert get_cv_groups(grouped.X[np.array([0, 7]), ...]).tolist() == [0, 1]
    assert get_cv_groups(grouped.X[:4]).tolist() == [0, 0, 1, 1]  # one group, so its recordings
    assert get_cv_groups(np.ones((2, 5))) is None
    assert get_cv_groups(np.ones((3, 5)), ["a", "b", "A"]).tolist() == [0, 1, 0]
