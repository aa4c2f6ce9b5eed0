import numpy as np
import pytest
from delayed_metrics import adjust_for_delay, compute_pointwise_scores, suppress_repeated_alarms


def parse_flags(text):
    return np.array([mark == "x" for mark in text])


def test_suppression_starts_at_the_delay_and_counts_only_kept_alarms():
    np.testing.assert_array_equal(
        suppress_repeated_alarms(parse_flags("xxxxxxxx.x..x"), 2), parse_flags("xx..x..x....x")
    )
    np.testing.assert_array_equal(suppress_repeated_alarms(parse_flags("xxx"), 0), parse_flags("xxx"))


def test_anomaly_is_fully_flagged_if_detected_within_the_delay():
    adjusted = adjust_for_delay(parse_flags(".x...x...x..x"), parse_flags("xxxx...xxxx.x"), 1)
    np.testing.assert_array_equal(adjusted, parse_flags("xxxx.x......x"))


def test_pointwise_scores():
    scores = compute_pointwise_scores(parse_flags("xx...."), parse_flags("x.xxx."))
    assert scores == pytest.approx({"F1": 1 / 3, "precision": 1 / 2, "recall": 1 / 4})
    assert set(compute_pointwise_scores(parse_flags(".."), parse_flags("..")).values()) == {0}
