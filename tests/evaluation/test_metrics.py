import numpy as np
import pytest

from tschorus.data.windows import Windows
from tschorus.evaluation.metrics import ClassPredictions, compute_event_scores


def score_events(true_text, predicted_text, rate=10.0):
    """Each character is a window of one second, and a bar starts a new run."""
    runs = np.repeat(np.arange(true_text.count("|") + 1), [len(run) for run in true_text.split("|")])
    codes, predicted = (
        np.array([".x".index(mark) for mark in marks.replace("|", "")]) for marks in (true_text, predicted_text)
    )
    windows = Windows([np.zeros((1, 10 * len(codes)))], 0 * runs, 10 * np.arange(len(codes)), 10, runs)
    return compute_event_scores(
        windows, rate, ClassPredictions(codes, np.eye(2)[predicted]), np.array(["rest", "fall"])
    )


def test_matched_missed_and_false_events():
    scores = score_events("..xxxx....xx........", "....xxx.........x...")
    assert scores["per_class"]["fall"] == {
        "precision": 0.5,
        "recall": 0.5,
        "f1": 0.5,
        "false_per_hour": pytest.approx(180),
        "true_events": 2,
        "predicted_events": 2,
    }


def test_fragmented_event_is_matched_once():
    falls = score_events("..xxxxxx..", "..xx.xxx..")["per_class"]["fall"]
    assert (falls["precision"], falls["recall"]) == (0.5, 1)


def test_start_error_excludes_the_starts_of_runs():
    scores = score_events("...xxx|xxx...", ".....x|xxxx..")
    assert (scores["f1"], scores["true_events"], scores["start_error_seconds"]) == (1, 4, 1.5)


def test_time_based_scores_are_none_without_a_rate():
    scores = score_events("..xx", "...x", rate=None)
    assert (scores["false_per_hour"], scores["start_error_seconds"], scores["start_error_samples"]) == (None, None, 10)


def test_all_wrong_predictions_give_zero_f1():
    assert score_events("..xx", "xx..")["f1"] == 0
