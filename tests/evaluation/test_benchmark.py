from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy.stats import wilcoxon

from tschorus import InputError, TS2VecFMClassifier
from tschorus.evaluation.benchmark import anomaly
from tschorus.evaluation.benchmark.archive import LabelBudget
from tschorus.evaluation.benchmark.comparison import adjust_holm, compare_scores, read_published_scores
from tschorus.evaluation.benchmark.runner import BENCHMARK_TASKS, run_benchmark
from tschorus.models.registry import Task


@pytest.fixture
def archive_directory(tmp_path, make_waves):
    (X, y), (X_test, y_test) = make_waves(12, 1), make_waves(6, 1, seed=1)
    (tmp_path / "archive" / "Official").mkdir(parents=True)
    np.savez(tmp_path / "archive" / "Packed.npz", X_train=X[:6], y_train=y[:6], X_test=X_test, y_test=y_test)
    for split, cases, labels in (("TRAIN", X, y), ("TEST", X_test, y_test)):
        np.savetxt(
            tmp_path / "archive" / "Official" / f"Official_{split}.tsv",
            np.column_stack([labels, cases[:, 0]]),
            "%g",
            "\t",
        )
    return tmp_path / "archive"


def test_run_resumes_only_from_results_of_the_same_model(archive_directory, tmp_path, tiny_weights, monkeypatch):
    output = tmp_path / "results.csv"
    scored = []
    task = BENCHMARK_TASKS[Task.CLASSIFICATION]
    spy = replace(task, score=lambda *arguments: scored.append(arguments[1].stem) or task.score(*arguments))
    monkeypatch.setitem(BENCHMARK_TASKS, Task.CLASSIFICATION, spy)
    run_benchmark(TS2VecFMClassifier(), archive_directory, output, LabelBudget(), ["packed"])
    table, failures = run_benchmark(TS2VecFMClassifier(), archive_directory, output, LabelBudget())
    assert (table["accuracy"].to_list(), failures, scored) == ([1, 1], [], ["Packed", "Official_TRAIN"])
    run_benchmark(TS2VecFMClassifier(weights=tiny_weights), archive_directory, output, LabelBudget())
    assert len(scored) == len(pl.read_csv(output)) == 4


def test_corrupt_dataset_does_not_stop_the_run(archive_directory, tmp_path):
    (archive_directory / "Broken.npz").write_text("not an archive")
    table, failures = run_benchmark(TS2VecFMClassifier(), archive_directory, tmp_path / "results.csv", LabelBudget())
    assert (len(table), len(failures)) == (2, 1)


def test_unrelated_output_file_is_not_overwritten(archive_directory, tmp_path):
    (tmp_path / "mine.csv").write_text("a,b\n1,2\n")
    with pytest.raises(InputError, match="not a table of benchmark results"):
        run_benchmark(TS2VecFMClassifier(), archive_directory, tmp_path / "mine.csv", LabelBudget())


def test_label_budgets(archive_directory, tmp_path):
    codes = np.repeat([0, 1, 2], [20, 10, 4])
    resamples = LabelBudget(shots=3).sample_training_rows(codes)
    assert [np.bincount(codes[rows]).tolist() for rows in resamples] == [[3, 3, 3]] * 5
    assert len({tuple(rows) for rows in resamples}) == 5
    assert np.bincount(codes[LabelBudget(fraction=0.1).sample_training_rows(codes)[0]]).tolist() == [2, 1, 1]
    table, _ = run_benchmark(TS2VecFMClassifier(), archive_directory, tmp_path / "results.csv", LabelBudget(shots=5))
    assert table.select("dataset", "accuracy").rows() == [("Official", 1), ("Packed", None)]


def test_holm_adjustment():
    np.testing.assert_allclose(adjust_holm(np.array([0.04, 0.01, 0.03, 0.6])), [0.09, 0.04, 0.09, 0.6])


def test_comparison_uses_only_shared_datasets(tmp_path):
    (tmp_path / "published.csv").write_text("Dataset;Peer A;HC2\na;50;90\nB;66,7;\nc;60;95\nd;10;10\n")
    result = compare_scores(
        {"A": 0.7, "b": 2 / 3, "c": 0.9, "e": 0.0}, read_published_scores(tmp_path / "published.csv")
    )
    first, second = result["methods"]["Peer A"], result["methods"]["HC2"]
    assert (first["datasets"], first["wins"], first["ties"], first["losses"]) == (3, 2, 1, 0)
    assert first["p"] == pytest.approx(wilcoxon([0.2, 0.3]).pvalue)
    assert (second["mean"], second["our_mean"]) == pytest.approx((0.925, 0.8))
    assert (result["ranked_datasets"], second["mean_rank"], result["our_mean_rank"], first["mean_rank"]) == (2, 1, 2, 3)


def test_groups_reach_the_model_and_balanced_accuracy_is_reported(tmp_path, make_waves, monkeypatch):
    X, y = make_waves(12, 1)
    X_test, y_test = make_waves(8, 1, seed=1)
    y_test[:2] = 0  # one of five cases of class 0 is now wrong
    np.savez(
        tmp_path / "Field.npz", X_train=X, y_train=y, g_train=np.repeat(list("pqr"), 4), X_test=X_test, y_test=y_test
    )
    received_groups = []

    def fit(model, X, y, groups, original=TS2VecFMClassifier.fit):
        received_groups.append(groups.tolist())
        return original(model, X, y, groups=groups)

    monkeypatch.setattr(TS2VecFMClassifier, "fit", fit)
    results, _ = run_benchmark(TS2VecFMClassifier(), tmp_path, tmp_path / "results.csv", LabelBudget())
    assert received_groups == [[0] * 4 + [1] * 4 + [2] * 4]
    assert results.select("accuracy", "balanced_accuracy").row(0) == pytest.approx((7 / 8, 0.9))


def test_changed_dataset_is_rejected_and_results_are_kept(archive_directory, tmp_path):
    output = tmp_path / "results.csv"
    run_benchmark(TS2VecFMClassifier(), archive_directory, output, LabelBudget(), ["official"])
    saved = output.read_text()
    moved = archive_directory.rename(tmp_path / "moved")
    run_benchmark(TS2VecFMClassifier(), moved, output, LabelBudget(), ["official"])
    test_split = moved / "Official" / "Official_TEST.tsv"
    test_split.write_text(test_split.read_text().partition("\n")[2])
    with pytest.raises(InputError, match="other data of the same name: Official"):
        run_benchmark(TS2VecFMClassifier(), moved, output, LabelBudget(), ["official"])
    assert output.read_text() == saved


@pytest.mark.parametrize(
    ("text", "cause"),
    [("a,0.5,0.6\nb,0.7,0.8\n", "needs a header"), ("dataset,P\na,0.5\nb,0.6\nA,0.7\n", "several scores of P on: a")],
)
def test_ambiguous_published_table_is_rejected(tmp_path, text, cause):
    (tmp_path / "published.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_published_scores(tmp_path / "published.csv")


def test_anomaly_tracks_without_published_scores_are_summarized():
    results = pl.DataFrame({"dataset": ["a", "b"], "vus_pr": [0.5, 0.25], "channels": [1, 3], "seconds": [1.0, 1.0]})
    tracks = anomaly.summarize_detection(results, {"P": {"a": 0.4}})["tracks"]
    assert tracks["univariate"]["comparison"]["methods"]["P"]["wins"] == 1
    assert tracks["multivariate"] == {"vus_pr": 0.25, "datasets": 1}
    with pytest.raises(InputError, match="none of these datasets"):
        anomaly.summarize_detection(results, {"P": {"c": 0.4}})


def test_anomaly_archive_keys_are_case_insensitive(tmp_path):
    np.savez(tmp_path / "a.npz", X=np.zeros(9), Labels=np.zeros(9), Train=3)
    assert anomaly.is_anomaly_archive(tmp_path)
