import numpy as np
import polars as pl
import pytest
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

from tschorus import Dataset, InputError, evaluate, read
from tschorus.data.groups import Provenance
from tschorus.data.splitting.runs import Runs


def create_runs(run_labels, run_size=20, length=40):
    """Return noise with an offset per run, labels that say nothing about it, and each case's run."""
    rng = np.random.default_rng(0)
    runs = np.repeat(np.arange(len(run_labels)), run_size)
    offsets = rng.permutation(len(run_labels))[runs, None]
    return offsets + rng.normal(0, 0.3, (len(runs), length)), np.asarray(run_labels)[runs], runs


def assert_runs_are_whole(folds, runs):
    assert len(folds) > 1
    assert all(not set(runs[train]) & set(runs[test]) for train, test in folds)


@pytest.mark.parametrize("run_labels", [[0, 1, 2] * 3, [0, 1] * 12, [0, 0, 0, 1, 1, 1]], ids=str)
def test_runs_are_not_split_by_default(run_labels):
    X, y, runs = create_runs(run_labels)
    assert_runs_are_whole(Dataset(X, y).splits(), runs)


def test_run_split_removes_the_leak_and_is_reported():
    X, y, _ = create_runs([0, 1, 2, 3] * 4)
    assert evaluate(KNeighborsClassifier(), X, y, split="case").accuracy > 0.95
    result = evaluate(KNeighborsClassifier(), X, y)
    assert result.accuracy < 0.5
    assert result.to_dict()["split"] == "run"
    assert "split by run" in str(result).splitlines()[0]


def test_consecutive_windowed_recordings_are_not_split():
    X, y, runs = create_runs([0, 1] * 4, run_size=10)
    frame = pl.DataFrame({"id": np.repeat(np.arange(80), 40), "label": np.repeat(y, 40), "x": X.ravel()})
    data = read(frame, window=10)
    assert_runs_are_whole(data.splits(), np.repeat(runs, 4))


def test_regression_runs_are_not_split():
    X, y, _ = create_runs([90.5, 100.5, 115.5, 130.5] * 4)
    result = evaluate(KNeighborsRegressor(), X, y)
    assert result.split == "run"
    assert result.r2 < 0.3


@pytest.mark.parametrize("seed", range(5))
def test_data_sorted_by_label_is_independent(seed):
    rng = np.random.default_rng(seed)
    codes = np.repeat(np.arange(4), 50)
    X = 5 * codes[:, None, None] + (1 + codes[:, None, None]) * rng.normal(size=(200, 12, 30))
    assert not Runs.from_cases(X, codes, Provenance(200)).is_dependent
    targets = np.sort(rng.uniform(1, 9, 200))
    X = np.sin(targets[:, None] * np.arange(60) / 5) + rng.normal(0, 0.01, (200, 60))
    assert not Runs.from_cases(X, 0 * codes, Provenance(200), targets).is_dependent


def test_groups_take_precedence_over_runs():
    X, y, runs = create_runs([0, 1] * 4)
    assert evaluate(KNeighborsClassifier(), X, y, groups=runs // 2).split == "group"


def create_log(start=None, name="log", row_count=600):
    rng = np.random.default_rng(list(name.encode()))
    frame = pl.DataFrame({"id": name, "label": np.arange(row_count) // 50 % 2, "x": rng.normal(size=row_count)})
    if start is None:
        return frame
    return frame.with_columns(time=np.datetime64(start, "ms") + np.arange(row_count) * np.timedelta64(1, "s"))


@pytest.mark.parametrize("step", [3, 20])
def test_time_split_trains_only_on_earlier_samples(step):
    data = read(create_log(), window=20, step=step)
    folds = data.splits("time", folds=4)
    assert len(folds) == 4
    assert all(data.X.offsets[train].max() + 20 <= data.X.offsets[test].min() for train, test in folds)
    assert np.concatenate([test for _, test in folds]).tolist() == list(range(folds[0][1][0], len(data)))


def test_time_split_orders_recordings_by_their_dates():
    logs = [create_log("2024-03-02", "a"), create_log("2024-03-01", "b"), create_log("2024-03-01T00:01", "c")]
    data = read(pl.concat(logs), window=20, step=10)
    folds = data.splits("time")
    assert all(data.ends[train].max() < data.starts[test].min() for train, test in folds)
    assert set(data.ids[folds[-1][1]]) == {"a"}


def test_time_split_uses_file_order_without_a_shared_clock():
    data = read(pl.concat([create_log(name=name) for name in "abc"]), window=20)
    assert all(train.max() < test.min() for train, test in data.splits("time"))


def test_time_split_scores_a_new_class_as_wrong():
    y = np.append(np.arange(50) % 2, [2] * 10)
    X = 10 * y[:, None] + np.random.default_rng(0).normal(size=(60, 20))
    result = evaluate(KNeighborsClassifier(1), X, y, split="time")
    assert (result.cases, result.fold_accuracies) == (50, [1, 1, 1, 1, 0])
    assert any("count as wrong: 2" in note for note in result.notes)
    assert evaluate(KNeighborsRegressor(1), X, y + 0.5, split="time").fold_rmses == [0, 0, 0, 0, 1]


def test_time_split_refuses_data_sorted_by_class():
    with pytest.raises(InputError, match="sorted by class"):
        Dataset(np.random.default_rng(0).normal(size=(60, 20)), np.arange(60) // 10).splits("time")


def test_rescaled_test_cases_are_left_out_of_training():
    X = np.random.default_rng(0).normal(size=(40, 100)).cumsum(axis=1)
    y = np.arange(40) % 2
    result = evaluate(KNeighborsClassifier(1), X, y, test=((1.02 * X[:10] + 0.3).round(2), y[:10]))
    assert result.fitted_folds[0].train_rows.tolist() == list(range(10, 40))
