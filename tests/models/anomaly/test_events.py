"""Drift calibration, event kinds, event options, feedback and operating modes."""

from copy import copy
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import tschorus
from tschorus import AnomalyDetector, InputError


def make_signal(length, seed=1):
    rng = np.random.default_rng(seed)
    return np.sin(np.arange(length) / 5 + rng.uniform(0, 6)) + rng.normal(0, 0.05, length)


def make_noise(length, seed=2):
    return np.random.default_rng(seed).standard_normal(length)


@pytest.fixture(scope="module")
def detector():
    return AnomalyDetector().fit([make_signal(4000, seed=0)])


def find_events(detector, signal, **options):
    return detector.find_events([signal], **options)[0]


def test_false_alarm_rate_holds_under_gain_drift():
    model = AnomalyDetector(false_alarm_rate=0.01).fit([make_signal(4000, seed=0)])
    drifting = make_signal(16_000) * np.linspace(1, 1.15, 16_000)
    assert np.mean(model.step_scores([drifting]) > model.threshold_) < 0.03


@pytest.mark.parametrize("change", ["offset", "gain", "noise"])
def test_lasting_change_is_one_event_from_onset_to_recovery(detector, change):
    signal = make_signal(9000)
    part = signal[2000:7000]
    part[:] = {"offset": part + 1.5, "gain": 2 * part, "noise": part + 0.4 * make_noise(5000)}[change]
    (event,) = find_events(detector, signal)
    assert event.kind == "level shift"
    assert (event.start, event.end) == pytest.approx((2000, 7000), abs=200)
    assert event.detected_at < 3100


def test_anomaly_during_lasting_change_is_separate_event(detector):
    signal = make_signal(7000)
    signal[1000:] += 1.5
    signal[5000:5050] += make_noise(50)
    change, anomaly = find_events(detector, signal)
    assert (change.kind, change.end, anomaly.kind) == ("level shift", 7000, "anomaly")
    assert anomaly.start == pytest.approx(5000, abs=100)


@pytest.mark.parametrize("wear", ["offset", "gain"])
def test_slow_wear_is_one_open_drift_event(detector, wear):
    signal, ramp = make_signal(30_000), np.linspace(0, 1.5, 30_000)
    (event,) = find_events(detector, signal + ramp if wear == "offset" else signal * (1 + ramp))
    assert (event.kind, event.end) == ("drift", 30_000)
    assert event.start < 15_000


def test_smooth_fall_below_training_minimum_is_reported_at_the_fall():
    temperature = 85 + np.convolve(make_noise(6400), np.hanning(401) / 2.5, "valid") + make_noise(6000, seed=3)
    normal, new = temperature[:4000], temperature[4000:]
    weight = np.interp(np.arange(2000), [700, 850, 1350, 1352], [0, 1, 1, 0])
    new = new + weight * (normal.min() - 0.4 * np.ptp(normal) - np.convolve(new, np.ones(9) / 9, "same"))
    (event,) = [event for event in find_events(AnomalyDetector().fit([normal]), new) if event.end > 900]
    assert event.kind == "level shift"
    assert 600 < event.start < 900
    assert event.detected_at < 1100
    assert event.end > 1300


def test_slow_fall_starts_where_it_leaves_the_training_range():
    temperature = 85 + 15 * np.sin(np.arange(4000) / 46) + make_noise(4000)
    fall = np.interp(np.arange(1500), [500, 560, 760, 1100, 1110], [85, 69, 55, 55, 85]) + make_noise(1500, seed=3)
    fall[:500] = temperature[3321:3821]  # ends at the mean
    model = AnomalyDetector().fit([temperature])
    (event,) = [event for event in find_events(model, fall) if event.kind != "anomaly"]
    assert event.start <= 576
    stream = model.stream()
    updates = [stream.push(fall[start : start + 50], np.arange(start, start + 50)) for start in range(0, 1500, 50)]
    assert event.start in [row["start"] for update in [*updates, stream.close()] for row in update.events]


def test_small_gain_change_raises_no_event(detector):
    assert find_events(detector, 1.05 * np.sin(np.arange(60_000) / 5) + 0.05 * make_noise(60_000)) == []


@pytest.mark.parametrize(("period", "expected_kinds"), [(400, ["level shift"]), (4000, [])])
def test_range_margin_is_wider_after_few_traversals(period, expected_kinds):
    normal = np.sin(2 * np.pi * np.arange(4000) / period) + 0.3 * make_noise(4000)
    signal = np.sin(2 * np.pi * np.arange(4000) / period) + 0.3 * make_noise(4000, seed=3)
    signal[500:1500] = 1.8 + 0.3 * make_noise(1000)
    events = find_events(AnomalyDetector().fit([normal]), signal)
    assert [event.kind for event in events if event.kind != "anomaly"] == expected_kinds


def test_recurring_fault_is_not_learned(detector):
    signal = make_signal(20_000)
    starts = np.arange(500, 20_000, 1500)
    signal[starts[:, None] + np.arange(40)] += 0.6 * make_noise(40)
    events = find_events(detector, signal)
    assert [event.start for event in events] == pytest.approx(starts, abs=100)
    assert (detector.step_scores([signal])[0, starts + 20] > detector.threshold_).all()


def test_sensitivity_min_duration_and_severity(detector):
    signal = make_signal(6000)
    signal[1000] += 0.6
    signal[4000:4300] += 2 * make_noise(300)
    spike, burst = find_events(detector, signal)
    assert (spike.severity, burst.severity) == ("medium", "high")
    assert burst.start <= 4000 < 4290 <= burst.end
    assert [event.peak for event in find_events(detector, signal, sensitivity=0.3)] == [burst.peak]
    (long_event,) = find_events(detector, signal, min_duration=200)
    assert long_event.detected_at == burst.start + 199
    assert len(tschorus.timeline(detector, [signal], min_duration=200)) == 1


@pytest.mark.parametrize(
    "options", [{"sensitivity": 0}, {"sensitivity": np.nan}, {"sensitivity": "high"}, {"min_duration": -3}]
)
def test_invalid_event_options_raise(detector, options):
    with pytest.raises(InputError, match=f"`{next(iter(options))}="):
        find_events(detector, make_signal(100), **options)


PATTERNS = {
    "spike": lambda seed: 1.5 * (np.arange(60) == 30),
    "pulse": lambda seed: 2 * np.hanning(60),
    "rattle": lambda seed: 0.5 * make_noise(60, seed),
    "chirp": lambda seed: 1.5 * np.sin(np.arange(60) ** 2 / 90),
}


@pytest.mark.parametrize("margin", [40, 700])
@pytest.mark.parametrize("accepted", PATTERNS)
def test_feedback_silences_only_the_accepted_pattern(detector, accepted, margin):
    feedback = make_signal(2 * margin + 60, seed=5)
    feedback[margin : margin + 60] += PATTERNS[accepted](6)
    adapted = copy(detector).partial_fit([feedback])
    signals = np.tile(make_signal(1400), (len(PATTERNS), 1))
    signals[:, 703:763] += [create_pattern(7) for create_pattern in PATTERNS.values()]
    is_expected = [name != accepted for name in PATTERNS]
    assert list(map(bool, adapted.find_events(signals))) == is_expected
    assert (adapted.step_scores(signals) > adapted.threshold_).any(axis=1).tolist() == is_expected


def test_accepted_lasting_change_survives_saving_and_hides_no_anomaly(detector, tmp_path):
    copy(detector).partial_fit([1.6 * make_signal(2000, seed=5) + 1]).save(tmp_path / "model.tsc")
    signal = 1.6 * make_signal(4000) + 1
    signal[3000] += 3
    (event,) = find_events(tschorus.load(tmp_path / "model.tsc"), signal)
    assert event.start <= 3000 < event.end < 3100


@pytest.mark.parametrize(("length", "height"), [(1, 500), (40, 4)])
def test_accepted_transient_does_not_silence_a_lasting_offset(detector, length, height):
    feedback, signal = make_signal(600, seed=5), make_signal(3000)
    feedback[300 : 300 + length] += height
    signal[1000:] += 2
    assert [event.kind for event in find_events(copy(detector).partial_fit([feedback]), signal)] == ["level shift"]


def test_dropout_during_lasting_change_does_not_reset_the_calibration(detector):
    signal = make_signal(10_000)
    signal[1000:] *= 1.5
    signal[4000:8000] = np.nan
    assert [event.kind for event in find_events(detector, signal)] == ["level shift", "sensor failure"]


def make_machine(speeds, signal_speeds=None, seed=0):
    """Return a frame whose vibration has the frequency, amplitude and level of `signal_speeds`."""
    load = (speeds if signal_speeds is None else signal_speeds) / 1000
    vibration = load * np.sin((0.2 * load).cumsum()) + load + 0.05 * make_noise(len(speeds), seed)
    return pl.DataFrame({"vibration": vibration, "rpm": speeds + 3 * make_noise(len(speeds), seed + 100)})


@pytest.fixture(scope="module")
def machine_detector():
    normal = tschorus.read(make_machine(np.repeat([1000, 2000], 3000)))
    return AnomalyDetector(context_channels=["RPM"]).fit(normal)


def find_machine_events(detector, *speeds):
    table = tschorus.timeline(detector, detector.read(make_machine(*speeds, seed=1)))
    return table.select("start", "end", "kind", "channels").rows()


def test_switching_between_known_modes_is_normal(machine_detector):
    assert find_machine_events(machine_detector, np.repeat([2000, 1000, 2000, 1000], 700)) == []


def test_signal_of_another_mode_is_anomalous(machine_detector):
    events = find_machine_events(machine_detector, np.full(2000, 1000), np.full(2000, 2000))
    assert [event[2:] for event in events] == [("level shift", "vibration")]


def test_unseen_mode_is_reported_until_it_is_accepted(machine_detector, tmp_path):
    speeds = np.repeat([1000, 1500, 2000], 1500)
    machine_detector.save(tmp_path / "model.tsc")
    model = tschorus.load(tmp_path / "model.tsc")
    ((start, end, *description),) = find_machine_events(model, speeds)
    assert description == ["unseen mode", "rpm"]
    assert (start, end) == pytest.approx((1500, 3000), abs=16)
    windows = np.stack([make_machine(np.full(300, speed)).to_numpy().T for speed in (1000, 1500)])
    assert tschorus.timeline(model, windows).select("anomaly", "unseen_mode").rows() == [(False, False), (False, True)]
    model.partial_fit(model.read(make_machine(np.full(2000, 1500), seed=2)))
    assert find_machine_events(model, speeds) == []


def test_continuous_context_conditions_the_level():
    def make_pump(length, seed):
        speed = np.sin(np.arange(length) / 300 + seed)
        return np.stack([3 * speed + 0.05 * make_noise(length, seed), speed])

    new = make_pump(4000, 1)
    new[0, 2000:2100] += 0.6  # well within the channel's range
    (event,) = find_events(AnomalyDetector(context_channels=[1]).fit([make_pump(4000, 0)]), new)
    assert (event.start, event.end) == pytest.approx((2000, 2100), abs=80)


@pytest.mark.parametrize(
    ("channels", "message"), [(["load"], "not a channel"), ([2], "0 to 1"), ("0,1", "none is left")]
)
def test_invalid_context_channels_raise(channels, message):
    with pytest.raises(InputError, match=message):
        AnomalyDetector(context_channels=channels).fit(np.zeros((3, 2, 50)))


def test_windowed_detector_flags_windows_without_values():
    frame = pl.DataFrame({"time_s": np.arange(2000) / 50, "x": make_signal(2000)})
    model = AnomalyDetector().fit(tschorus.read(frame, window=50))
    new = frame.head(500).with_columns(x=pl.when(~pl.col("time_s").is_between(2, 4, closed="left")).then("x"))
    assert model.predict(model.read(new))[2:4].tolist() == [-1, -1]


def test_second_burst_soon_after_the_start_is_found(detector):
    signal = make_signal(2000)
    signal[np.r_[500:520, 1400:1420]] += 4
    assert [event.peak for event in find_events(detector, signal)] == pytest.approx([510, 1410], abs=20)


def test_weak_anomaly_is_found_soon_after_a_long_fault(detector):
    signal = make_signal(9000)
    signal[1000:6000] += make_noise(5000)
    signal[8000] += 1.2
    assert [event.kind for event in find_events(detector, signal)] == ["level shift", "anomaly"]


def test_accepted_knock_does_not_silence_a_rattle_or_the_reverse():
    examples = Path(__file__).parents[3] / "examples"
    recording = pl.read_csv(examples / "pump" / "new.csv")
    fitted = AnomalyDetector().fit(tschorus.read(examples / "pump" / "normal.csv"))
    for rows, expected_starts in ((slice(500, 700), [33, 55]), (slice(1500, 1950), [12, 55])):
        adapted = copy(fitted).partial_fit(fitted.read(recording[rows]))
        assert tschorus.timeline(adapted, fitted.read(recording))["start"].to_list() == pytest.approx(
            expected_starts, abs=1
        )
