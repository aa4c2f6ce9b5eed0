from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

import tschorus
from tschorus import InputError, find_segments

STEPS = np.arange(3000)
IS_MIDDLE = (STEPS >= 1000) & (STEPS < 2200)
NOISE = np.random.default_rng(0).normal(size=(3, 3000))
CHANGING_SIGNALS = {
    "level": NOISE[0] + 3 * IS_MIDDLE,
    "amplitude": NOISE[0] * (1 + 3 * IS_MIDDLE),
    "amplitude of a gait": np.sin(STEPS / 16) * (4 + 3 * IS_MIDDLE) + NOISE[0],
    "frequency": np.sin(np.where(IS_MIDDLE, 1.2, 0.2).cumsum()) + 0.1 * NOISE[0],
    "one channel of several": np.vstack([NOISE[0] + 3 * IS_MIDDLE, NOISE[1:], 0 * STEPS]),
    "missing values": np.where(STEPS % 50 == 7, np.nan, NOISE[0] + 3 * IS_MIDDLE),
    "large values": 1e300 * (NOISE[0] + 3 * IS_MIDDLE),
}
STATIONARY_SIGNALS = {
    "noise": NOISE,
    "constant": np.ones(3000),
    "fast sine": np.sin(STEPS / 3) + 0.1 * NOISE[0],
    "slow sine": np.sin(2 * np.pi * STEPS / 237) + 0.1 * NOISE[0],
    "short": NOISE[0, :5],
}


@pytest.mark.parametrize("name", CHANGING_SIGNALS)
def test_changes_are_located(name):
    table = find_segments([CHANGING_SIGNALS[name]])
    np.testing.assert_allclose(table["start"], [0, 1000, 2200], atol=20)
    assert table["end"].to_list() == [*table["start"][1:], 3000]
    assert table["score"][0] is None
    assert table["score"].min() > 1


@pytest.mark.parametrize("name", STATIONARY_SIGNALS)
def test_stationary_signal_is_one_segment(name):
    assert len(find_segments([STATIONARY_SIGNALS[name]])) == 1


def test_min_length_and_penalty_remove_short_segments():
    X = [NOISE[0] + 4 * ((STEPS >= 1000) & (STEPS < 1200))]
    assert len(find_segments(X)) == 3
    assert len(find_segments(X, penalty=100)) == 1
    assert (find_segments(X, min_length=500).select(pl.col("end") - pl.col("start")).to_series() >= 500).all()


@pytest.mark.parametrize("origin", [1_700_000_000_000, datetime(2026, 1, 1), datetime(2026, 1, 1, tzinfo=UTC)])
def test_windows_and_whole_recordings_give_the_same_times_and_split_at_pauses(origin):
    unit = 10 if isinstance(origin, int) else timedelta(milliseconds=10)
    times = [origin + unit * step for step in (STEPS + 5000 * (STEPS >= 2600)).tolist()]
    frame = pl.DataFrame({"time": times, "x": CHANGING_SIGNALS["level"]})
    table = find_segments(tschorus.read(frame))
    assert table["start"].to_list() == [times[step] for step in (0, 1000, 2200, 2600)]
    assert table["score"].is_null().to_list() == [True, False, False, True]
    assert find_segments(tschorus.read(frame, window="1s", step="0.5s")).equals(table)


@pytest.mark.parametrize("options", [{"penalty": 0}, {"min_length": "2s"}])
def test_invalid_parameter_raises(options):
    with pytest.raises(InputError, match=next(iter(options))):
        find_segments([NOISE], **options)
