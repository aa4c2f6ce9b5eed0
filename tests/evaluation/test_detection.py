import json
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from tschorus import AnomalyDetector, InputError, evaluate
from tschorus.evaluation.detection import EventMatches, LabelledEvents

RATE = 10
SPIKES = slice(500, 520), slice(1400, 1420)
UNCHANGED = slice(950, 970)  # labelled as an event, although the signal is normal


def build_signal(seed, has_spike=False):
    signal = np.sin(np.arange(2000) / 5) + np.random.default_rng(seed).normal(0, 0.05, 2000)
    signal[SPIKES[0]] += 4 * has_spike
    return signal


def build_mask(*spans):
    mask = np.zeros(2000, dtype=int)
    for steps in spans:
        mask[steps] = 1
    return mask


def build_frame(seed, has_spike=False):
    return pl.DataFrame({"time_s": np.arange(2000) / RATE, "value": build_signal(seed, has_spike)})


@pytest.fixture(scope="module")
def detector():
    return AnomalyDetector().fit([build_signal(0)])


def test_events_are_matched_with_their_delay():
    labelled = LabelledEvents.from_cases(([np.zeros(2000)], [build_mask(*SPIKES, UNCHANGED)]), None)
    labelled.data.rate = RATE
    rows = [(100, 110, 100), (490, 505, 490), (515, 530, 515), (1440, 1450, 1444), (1460, 1470, 1460)]
    events = [SimpleNamespace(start=start, end=end, detected_at=step) for start, end, step in rows]
    matches = EventMatches.from_events(1.0, [events], labelled)
    np.testing.assert_array_equal(matches.delays, [0, np.nan, 44])
    scores = matches.compute_scores(labelled)
    assert (scores["found_events"], scores["true_events"], scores["false_events"]) == (2, 3, 2)
    assert scores["delay_seconds"] == pytest.approx(2.2)
    assert scores["false_per_day"] == pytest.approx(2 / (1940 / RATE / 86_400))
    assert scores["normal_in_alarm"] == pytest.approx(50 / 1940)


@pytest.mark.parametrize(("start", "end", "expected_count"), [(0, 2000, 1), (450, 1300, 0), (1050, 1500, 1)])
def test_event_of_mostly_normal_steps_is_false(start, end, expected_count):
    labelled = LabelledEvents.from_cases(([np.zeros(2000)], [build_mask(slice(500, 1100))]), None)
    matches = EventMatches.from_events(1.0, [[SimpleNamespace(start=start, end=end, detected_at=start)]], labelled)
    assert matches.false_event_count == expected_count


def test_unlabelled_spike_is_false_and_unchanged_signal_is_missed(detector):
    result = evaluate(
        detector, test=([build_signal(1, True)] * 2, [build_mask(SPIKES[0]), build_mask(UNCHANGED)]), sensitivity=0.6
    )
    assert [event["found"] for event in result.per_event] == [True, False]
    assert (result.sensitivity, result.false_events, result.false_per_day) == (0.6, 1, None)
    alarm_fractions = [row["normal_in_alarm"] for row in result.sensitivities]
    assert alarm_fractions[0] < alarm_fractions[-1]


@pytest.mark.parametrize(
    ("values", "normal_label"), [([False, True], None), (["OK", "leak"], None), ([0.0, 1.0], None), ([1, -1], 1)]
)
def test_label_spellings_give_the_same_events(values, normal_label):
    labelled = LabelledEvents.from_cases(([np.zeros(2000)], [np.take(values, build_mask(*SPIKES))]), normal_label)
    assert labelled.bounds[0].tolist() == [[500, 1400], [520, 1420]]


@pytest.mark.parametrize(
    ("y", "message"),
    [(None, "no labels"), (build_mask(), "one entry for each"), ([2 * build_mask(*SPIKES) - 1], "`normal_label`")],
)
def test_invalid_labels_raise(detector, y, message):
    with pytest.raises(InputError, match=message):
        evaluate(detector, test=([build_signal(1)], y))


def test_test_set_that_is_the_normal_data_raises():
    with pytest.raises(InputError, match="all of the normal data"):
        evaluate(AnomalyDetector(), [build_signal(0)], test=([build_signal(0)], [build_mask(*SPIKES)]))


def test_label_column_is_not_a_channel():
    normal = build_frame(0).with_columns(fault=0)
    test = build_frame(1, True).with_columns(fault=build_mask(SPIKES[0], UNCHANGED))
    result = evaluate(AnomalyDetector(), normal, test=test, label="fault", sensitivity=0.6)
    assert result.labelled.data.channels == ["value"]
    assert (result.found_events, result.true_events, result.false_per_day) == (1, 2, 0)


def test_command_scores_a_saved_detector_against_a_table(run_command, tmp_path):
    build_frame(0).write_csv("normal.csv")
    build_frame(1, True).write_csv("new.csv")
    pl.DataFrame({"start": [95, 150], "end": [97, 152]}).write_csv("events.csv")
    assert not run_command("fit normal.csv --model anomaly -o detector.tsc")[0]
    options = "--labels events.csv --sensitivity 0.6"
    status, output, _ = run_command(f"evaluate new.csv --fitted detector.tsc {options} --json --report report.html")
    assert not status
    scores = json.loads(output)
    assert [(event["start"], event["found"]) for event in scores["per_event"]] == [(95, False), (150, False)]
    assert scores["false_per_day"] == pytest.approx(86_400 / 196)
    assert "False events against the sensitivity" in (tmp_path / "report.html").read_text()
    pl.DataFrame({"start": [50, 95], "end": [52, 97]}).write_csv("events.csv")
    assert "events found     1 of 2" in run_command(f"evaluate normal.csv --model anomaly --test new.csv {options}")[1]
    assert "--test" in run_command("evaluate normal.csv --model anomaly")[0]
