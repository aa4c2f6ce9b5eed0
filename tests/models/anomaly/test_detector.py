import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import tschorus
from tschorus import AnomalyDetector, InputError
from tschorus.models.anomaly import fitting, scoring


def make_signal(length, seed=0):
    """Return two sinusoids and a noisy copy of the slower one."""
    rng = np.random.default_rng(seed)
    steps = np.arange(length) + rng.uniform(0, 1000)
    clean = np.stack([np.sin(steps / 4), np.sin(steps / 23), 10 + 3 * np.sin(steps / 23)])
    return clean + 0.08 * rng.standard_normal(clean.shape)


def make_noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def inject_fault(kind, signal, start=1000, end=1100):
    signal = signal.copy()
    part = signal[0, start:end]
    part[:] = {
        "spike": part + 1.5 * (np.arange(end - start) == 50),
        "offset": part + 1.5,
        "stuck": part[0],
        "amplitude": 1.6 * part,
        "noise": part + 0.4 * make_noise(end - start),
        "frequency": np.sin(np.arange(end - start) / 2.5),
    }[kind]
    return signal


@pytest.fixture(scope="module")
def detector():
    return AnomalyDetector().fit([make_signal(3000)])


@pytest.mark.parametrize("kind", ["spike", "offset", "stuck", "amplitude", "noise", "frequency"])
def test_fault_is_detected_localized_and_attributed(detector, kind):
    new = [inject_fault(kind, make_signal(2200, seed=1))]
    assert 990 <= detector.step_scores(new).argmax() < 1110
    top_event = max(detector.find_events(new)[0], key=lambda event: event.score)
    assert 900 <= top_event.start <= 1050 < top_event.end <= 1200
    assert top_event.channels == [0]
    assert detector.predict([*new, make_signal(2200, seed=1)]).tolist() == [-1, 1]


def test_spike_score_peaks_at_the_spike(detector):
    assert detector.step_scores([inject_fault("spike", make_signal(2200, seed=1))]).argmax() == 1050


def test_broken_channel_correlation_is_detected(detector):
    new = make_signal(2000, seed=1)
    new[2] = 20 - new[2]  # normal when the channel is considered alone
    (event,) = detector.find_events([new])[0]
    assert event.end - event.start > 1900


def test_contaminated_training_data_does_not_mask_anomalies():
    normal = inject_fault("noise", inject_fault("spike", make_signal(6000)), 4000, 4100)
    normal[0, 2500] = -9999
    model = AnomalyDetector().fit([normal])
    for kind in ("spike", "noise", "amplitude"):
        assert any(
            event.start <= 1050 < event.end
            for event in model.find_events([inject_fault(kind, make_signal(2200, 1))])[0]
        )
    assert model.step_scores([normal])[0, 1050] > model.threshold_


@pytest.mark.parametrize("rate", [0.1, 0.02])
def test_false_alarm_rate_holds_for_steps_and_cases(rate):
    model = AnomalyDetector(false_alarm_rate=rate).fit(make_signal(12_000)[:1])
    assert rate / 4 < (model.step_scores(make_signal(30_000, seed=1)[:1]) > model.threshold_).mean() < 1.5 * rate
    model.fit(make_noise(400, 24))
    assert rate / 4 < (model.predict(make_noise(1000, 24, seed=1)) == -1).mean() < 1.5 * rate


def test_overlapping_windows_do_not_leak_into_calibration(make_recording):
    frames = [make_recording(rate=200, seed=seed) for seed in (0, 1)]
    train, new = (tschorus.read(frame, window=64, step=4) for frame in frames)
    assert (AnomalyDetector(false_alarm_rate=0.05).fit(train).predict(new) == -1).mean() < 0.15


def test_recording_edges_raise_no_alarm(detector):
    alarms = detector.step_scores([make_signal(700, seed) for seed in range(1, 21)]) > detector.threshold_
    assert alarms[:, np.r_[:16, -16:0]].mean() < 0.02


def test_scattered_gaps_raise_no_alarm(detector):
    new = np.where(make_noise(3, 3000) > 0.85, np.nan, make_signal(3000, seed=1))
    assert (detector.step_scores([new]) > detector.threshold_).mean() < 0.02


def test_outlier_detector_contract():
    X = make_noise(300, 4)
    model = AnomalyDetector(false_alarm_rate=0.1)
    assert set(model.fit_predict(X)) == {-1, 1}
    np.testing.assert_array_equal(model.decision_function(X), model.score_samples(X) - model.offset_)
    np.testing.assert_array_equal(model.predict(X) == -1, model.decision_function(X) < 0)


def test_score_depends_only_on_receptive_field(detector):
    new = make_signal(3000, seed=1)
    changed = new.copy()
    changed[:, 2000:] = 1e6 * make_noise(3, 1000)
    unaffected_steps = 2000 - detector.state_.scorer.receptive_field
    before, after = detector.step_scores([new, changed])
    np.testing.assert_allclose(after[:unaffected_steps], before[:unaffected_steps], atol=0.02)


def test_scores_are_invariant_to_chunking_and_batching(detector, monkeypatch):
    new = inject_fault("noise", make_signal(5003, seed=1), 2000, 2100)
    new[1, 2040:2060] = np.nan
    expected = detector.step_scores([new])[0]
    events = detector.find_events([new])[0]
    monkeypatch.setattr(scoring, "_MAX_CHUNK_STEPS", 2048)
    np.testing.assert_allclose(detector.step_scores([make_signal(77), new])[1], expected, atol=0.02)
    assert [(event.start, event.end) for event in detector.find_events([new])[0]] == [
        (event.start, event.end) for event in events
    ]


def test_reference_set_size_is_bounded(monkeypatch, tmp_path):
    monkeypatch.setattr(fitting, "_MAX_SAMPLE_STEPS", 8192)
    sizes = []
    for length in (8000, 200_000):
        AnomalyDetector().fit(make_signal(length)[:1]).save(tmp_path / "model.tsc")
        sizes.append((tmp_path / "model.tsc").stat().st_size)
    assert sizes[1] < 1.05 * sizes[0]


def test_save_and_load_preserve_scores(detector, tmp_path):
    detector.save(tmp_path / "model.tsc")
    loaded = tschorus.load(tmp_path / "model.tsc")
    np.testing.assert_array_equal(
        loaded.step_scores([make_signal(900, 1)]), detector.step_scores([make_signal(900, 1)])
    )
    assert (loaded.threshold_, loaded.offset_) == (detector.threshold_, detector.offset_)


# The classifiers' input tests that need no labels.


def is_separated(train, normal, anomalous):
    scores = AnomalyDetector().fit(train).score_samples([*normal, *anomalous])
    assert np.isfinite(scores).all()
    return roc_auc_score(np.arange(len(scores)) < len(normal), scores) == 1


@pytest.fixture(scope="module")
def cases(make_waves):
    """Training cases, new normal cases, and new cases of another frequency."""
    train, new = (make_waves(24, channels=3, seed=seed)[0] for seed in (0, 1))
    return train[::2], new[::2], new[1::2]


@pytest.mark.parametrize("fill", [np.nan, 0.0])
@pytest.mark.parametrize("when", ["fit", "predict", "both"])
def test_anomalies_are_detected_despite_failed_channel(cases, when, fill):
    train, normal, anomalous = (part.copy() for part in cases)
    for part in {"fit": [train], "predict": [normal, anomalous], "both": [train, normal, anomalous]}[when]:
        part[:, 2] = fill
    assert is_separated(train, normal, anomalous)


def test_anomalies_are_detected_despite_scattered_gaps(cases):
    assert is_separated(*(np.where(make_noise(*part.shape) > 0.85, np.nan, part) for part in cases))


def test_short_gap_is_no_event_and_hides_no_anomaly(detector):
    new = inject_fault("spike", make_signal(2200, seed=1))
    without_gaps = [(event.start, event.end) for event in detector.find_events([new])[0]]
    new[0, 300:360] = new[:, 1700:1750] = new[:, -10:] = np.nan
    scores = detector.step_scores([new])[0]
    assert scores.shape == (2200,)
    assert scores.argmax() == 1050
    assert [(event.start, event.end) for event in detector.find_events([new])[0]] == without_gaps


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e-250, 0), (1e30, 0), (1e300, 0), (1, 1e9), (1e-9, 1)])
def test_scores_are_invariant_to_scale_and_offset(cases, scale, offset):
    train, normal, _ = cases
    expected = AnomalyDetector().fit(train).score_samples(normal)
    actual = AnomalyDetector().fit(train * scale + offset).score_samples(normal * scale + offset)
    np.testing.assert_allclose(actual, expected, atol=0.02)


@pytest.mark.parametrize("level", [0, 5000])
def test_constant_training_data_flags_only_changes(level):
    new = np.full((2, 300), level, np.float32)
    new[1, 100] *= 2
    new[1, 100] += 1
    assert AnomalyDetector().fit(np.full((1, 600), level)).predict(new).tolist() == [1, -1]


def test_extreme_values_get_finite_scores(detector):
    scores = detector.step_scores([np.tile([1e308, np.nan, -1e308], (3, 50))])
    assert np.isfinite(scores).all()
    assert scores.min() > detector.threshold_


def test_level_and_amplitude_changes_are_detected():
    assert is_separated(
        make_noise(20, 50), make_noise(5, 50, seed=1), [*(make_noise(3, 50) + 6), *(6 * make_noise(3, 50))]
    )


@pytest.mark.parametrize("length", [1, 2, 8, 9])
def test_very_short_series(detector, length):
    assert is_separated(make_noise(10, 2, length), make_noise(5, 2, length, seed=1), make_noise(5, 2, length) + 20)
    assert detector.step_scores([make_signal(length)]).shape == (1, length)


def test_padded_and_ragged_forms_agree():
    X = make_noise(20, 1, 40)
    X[:5, :, 25:] = np.nan
    ragged = [case[:, :25] if index < 5 else case for index, case in enumerate(X)]
    model = AnomalyDetector().fit(ragged)
    np.testing.assert_array_equal(AnomalyDetector().fit(X).score_samples(X), model.score_samples(ragged))
    assert [len(steps) for steps in model.step_scores(ragged)[4:6]] == [25, 40]


def test_scores_are_deterministic_across_dtypes_with_read_only_input():
    counts = np.random.default_rng(0).integers(0, 30_000, (12, 2, 40))
    counts.flags.writeable = False
    results = [AnomalyDetector().fit(X).step_scores(X) for X in (counts, counts.astype(np.uint16), counts / 1)]
    np.testing.assert_array_equal(results[0], results[1])
    np.testing.assert_array_equal(results[0], results[2])


def test_invalid_input_raises(detector):
    with pytest.raises(InputError, match=r"has 50.*swapped"):
        detector.step_scores(make_noise(4, 50, 3))
    with pytest.raises(InputError, match=r"\[case\]"):
        detector.step_scores(make_signal(100))
    with pytest.raises(InputError, match="only 3 step"):
        AnomalyDetector().fit([[1, 2, 3]])
    for rate in (0, 5, np.nan, "low"):
        with pytest.raises(InputError, match="`false_alarm_rate="):
            AnomalyDetector(false_alarm_rate=rate).fit(make_noise(2, 50))
