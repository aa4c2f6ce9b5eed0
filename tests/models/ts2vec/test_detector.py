import runpy
import sys
from copy import deepcopy
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import tschorus
from tschorus import InputError, TS2VecDetector
from tschorus.features.ts2vec_encoding import compute_masking_distances
from tschorus.models.anomaly import scoring
from tschorus.models.serialization import load_predictor

FAST_PARAMS = {"n_steps": 2, "max_train_length": 16}


def make_wave(length, seed=0):
    return np.sin(np.arange(length) / 4) + np.random.default_rng(seed).normal(0, 0.2, length)


def make_spiked_wave(length, step, seed=1):
    return make_wave(length, seed) + 8 * (np.arange(length) == step)


@pytest.fixture(scope="module")
def fitted_detector():
    return TS2VecDetector(warm_start=True, **FAST_PARAMS).fit([make_wave(1000)])


@pytest.fixture
def detector(fitted_detector):
    return deepcopy(fitted_detector)


def compute_reference_distances(encoder, series, half, order):
    """Compute the paper's adjusted distances directly, on the differenced series."""
    series = np.diff(series, order)
    training = series[: half - order]
    errors = compute_masking_distances(encoder, ((series - training.mean()) / training.std())[None, None], "cpu")[0]
    means = np.array([np.nan] * 21 + [errors[step - 21 : step].mean() for step in range(21, len(errors))])
    return (errors - means) / means


@pytest.mark.parametrize("order", [0, 1])
def test_scores_and_threshold_match_paper(detector, order):
    series = make_spiked_wave(700, 500).cumsum() + np.arange(700) if order else make_spiked_wave(700, 500)
    scores = detector.fit([series[:350]]).step_scores([series])[0, order:]
    adjusted = compute_reference_distances(detector.encoder_, series, 350, order)
    training = adjusted[22 : 350 - order]
    np.testing.assert_allclose(scores, np.fmax((adjusted - training.mean()) / training.std(), 0), atol=1e-3)
    assert detector.threshold_ == 4 < scores[500 - order]


def test_cold_start_matches_paper_running_threshold(detector):
    series = 1e6 + 300 * make_spiked_wave(700, 500)
    scores = detector.set_params(cold_start=True).fit([make_wave(100)]).step_scores([series])[0]
    adjusted = compute_reference_distances(detector.encoder_, series, 350, 0)
    expected = np.zeros(700)
    for step in range(21 + 69, 700):
        expected[step] = max((adjusted[step] - adjusted[21 : step + 1].mean()) / adjusted[21 : step + 1].std(), 0)
    np.testing.assert_allclose(scores, expected, atol=1e-3)
    assert scores.argmax() == 500
    with pytest.raises(InputError, match="no stream"):
        detector.stream()


def test_scores_are_causal_and_invariant_to_chunking(fitted_detector, monkeypatch):
    series = make_spiked_wave(900, 600)
    series[[100, 101, 397, 398, 399]] = np.nan
    expected = fitted_detector.step_scores([series])[0]
    assert not expected[np.isnan(series)].any()
    np.testing.assert_allclose(fitted_detector.step_scores([series[:400]])[0], expected[:400], atol=1e-4)
    monkeypatch.setattr(scoring, "_MAX_CHUNK_STEPS", 256)
    np.testing.assert_allclose(fitted_detector.step_scores([series])[0], expected, atol=1e-4)


def test_events_name_their_channel_and_stream_without_delay(detector):
    detector.fit([np.array([make_wave(1000), make_wave(1000, 2), np.full(1000, 3.0), np.full(1000, np.nan)])])
    new = np.array([make_wave(600, 3), make_spiked_wave(600, 300), np.full(600, 3.0), make_wave(600)])
    top_event = max(detector.find_events([new])[0], key=lambda event: event.score)
    assert (top_event.peak, top_event.channels) == (300, [1])
    stream = detector.stream()
    early = [event for start in range(0, 400, 50) for event in stream.push(new[:, start : start + 50]).events]
    assert any(event["start"] <= 300 < event["end"] for event in early)
    events = pl.DataFrame(early + stream.push(new[:, 400:]).events + stream.close().events)
    assert events["score"].to_list() == pytest.approx([event.score for event in detector.find_events([new])[0]], 0.01)


def test_false_alarm_rate_and_case_predictions(detector):
    detector.set_params(false_alarm_rate=0.05).fit(make_wave(4000).reshape(20, 200))
    assert np.mean(detector.step_scores([make_wave(3000, 1)]) > detector.threshold_) == pytest.approx(0.05, abs=0.025)
    assert detector.predict([make_wave(200, 1), make_spiked_wave(200, 100), make_wave(5)]).tolist() == [1, -1, 1]


@pytest.mark.parametrize("cold_start", [False, True])
def test_constant_signal_raises_no_alarm_until_it_changes(detector, cold_start):
    series = np.full(1200, 5.0)
    series[1000] = 9
    scores = detector.set_params(cold_start=cold_start).fit([series[:600]]).step_scores([series])[0]
    assert np.flatnonzero(scores[600:] > detector.threshold_)[0] == 400


@pytest.mark.parametrize("cold_start", [False, True])
def test_save_and_load_preserve_scores(detector, cold_start, tmp_path):
    detector.set_params(cold_start=cold_start).fit([make_wave(200)]).save(tmp_path / "model.tsc")
    for load in (tschorus.load, load_predictor):
        loaded = load(tmp_path / "model.tsc")
        np.testing.assert_array_equal(loaded.step_scores([make_wave(300)]), detector.step_scores([make_wave(300)]))


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (make_wave(300)[:, None], {}, r"has 1 step.*\[recording\]"),
        ([make_wave(300)], {"differences": 4}, "`differences=4`"),
        ([make_wave(300)], {"false_alarm_rate": 2}, "`false_alarm_rate=2`"),
        ([make_wave(300)], {"false_alarm_rate": 0.1, "cold_start": True}, "Choose one"),
        ([np.where(np.arange(300) % 10, np.nan, 1)], {}, "Too many values"),
    ],
)
def test_invalid_input_raises(X, options, message):
    with pytest.raises(InputError, match=message):
        TS2VecDetector(**FAST_PARAMS | options).fit(X)


def test_benchmark_handles_degenerate_series(tmp_path, monkeypatch, capsys):
    series_by_name = {
        "spike": (make_spiked_wave(400, 300), 300),
        "trend": (make_spiked_wave(401, 300) + np.arange(401), 300),
        "channels": (np.array([make_wave(400), make_spiked_wave(400, 300)]), 300),
        "early": (make_spiked_wave(400, 5), 5),
        "flat": (np.ones(400), None),
        "empty": (np.full(50, np.nan), None),
        "short": (make_wave(9), None),
        "single": (make_wave(1), None),
    }
    for name, (X, step) in series_by_name.items():
        np.savez(tmp_path / name, X=np.atleast_2d(X), labels=np.arange(X.shape[-1]) == step, train=1)
    options = "--delay", "3", "--n-steps", "2", "--max-train-length", "16"
    monkeypatch.setattr(sys, "argv", ["ts2vec_anomaly.py", str(tmp_path), *options])
    runpy.run_path(Path(__file__).parents[3] / "benchmarks" / "ts2vec_anomaly.py", run_name="__main__")
    header, *rows = (line.split() for line in capsys.readouterr().out.splitlines())
    assert header[1:] == ["F1", "precision", "recall"]
    assert [(row[0], row[-1]) for row in rows] == [("normal", "1.000"), ("cold", "1.000")]
