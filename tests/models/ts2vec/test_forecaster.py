from copy import deepcopy

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge

import tschorus
from tschorus import InputError, TS2VecForecaster
from tschorus.models.serialization import load_predictor

FAST_PARAMS = {"n_steps": 1, "max_train_length": 8}


def make_hourly_frame(length=800, noise=0.02):
    rng, hours = np.random.default_rng(0), np.arange(length)
    load = 1000 + 50 * np.sin(hours * np.pi / 12) + 0.3 * hours + rng.normal(0, 50 * noise, length)
    heat = np.cos(hours * np.pi / 5) + rng.normal(0, noise, length)
    return pd.DataFrame({"Load": load, "heat": heat}, pd.date_range("2024-03-01", periods=length, freq="h", name="at"))


@pytest.fixture(scope="module")
def frame_forecaster():
    return TS2VecForecaster(12, **FAST_PARAMS).fit(make_hourly_frame()[:-12])


@pytest.fixture(scope="module")
def array_forecaster():
    return TS2VecForecaster(5, **FAST_PARAMS).fit(make_hourly_frame()["heat"].to_numpy())


def test_frame_forecast_keeps_units_and_continues_dates(frame_forecaster):
    future = make_hourly_frame()[-12:]
    forecast = frame_forecaster.predict(make_hourly_frame()[:-12])
    assert (forecast.index == future.index).all()
    assert (list(forecast), forecast.index.name) == (["Load", "heat"], "at")
    assert ((forecast - future).abs().max() < [5, 0.1]).all()


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame[["heat", "Load"]].assign(other=1),
        lambda frame: frame[::-1],
        lambda frame: frame.reset_index(),
        lambda frame: frame.reset_index().astype({"at": str}),
        lambda frame: frame.set_axis(frame.index.astype(str)),
        lambda frame: frame.astype("Float64"),
        lambda frame: frame.to_period("h"),
        lambda frame: frame.tz_localize("+05:30"),
        lambda frame: frame.tz_localize("Asia/Tokyo"),
        lambda frame: pl.from_pandas(frame.reset_index()),
        lambda frame: pl.from_pandas(frame.tz_localize("Asia/Tokyo").reset_index()),
    ],
)
def test_forecast_is_invariant_to_frame_representation(frame_forecaster, convert):
    expected = frame_forecaster.predict(make_hourly_frame())
    forecast = frame_forecaster.predict(convert(make_hourly_frame()))
    np.testing.assert_allclose(forecast[["Load", "heat"]].to_numpy(), expected)
    times, expected_times = (
        list(frame["at"] if "at" in frame.columns else frame.index) for frame in (forecast, convert(expected))
    )
    assert sorted(map(str, times)) == sorted(map(str, expected_times))


@pytest.mark.parametrize(
    ("frequency", "zone"),
    [
        ("MS", None),
        ("ME", None),
        ("QE", None),
        ("YS", None),
        ("W", None),
        ("B", None),
        ("D", "Europe/Berlin"),
        ("15min", "UTC"),
    ],
)
def test_dates_follow_the_calendar(frequency, zone):
    dates = pd.date_range("2023-02-01", periods=100, freq=frequency, tz=zone)
    series = pd.Series(np.arange(100.0), dates, name="sales")
    history = series[:97].drop(dates[50])
    forecast = TS2VecForecaster(3, **FAST_PARAMS).fit(history).predict(history)
    assert (forecast.name, list(forecast.index)) == ("sales", list(dates[97:]))
    np.testing.assert_allclose(forecast, series[97:], atol=1)


def test_other_index_types_are_extended(array_forecaster):
    heat = make_hourly_frame()["heat"]
    as_text = heat.tz_localize("+02:00").index.astype(str)
    assert array_forecaster.predict(heat.set_axis(as_text)).index[0] == pd.Timestamp(as_text[-1]) + pd.Timedelta("1h")
    assert array_forecaster.predict(heat.set_axis(np.arange(800) / 4)).index[0] == 200
    assert array_forecaster.predict(heat.set_axis(pd.to_timedelta(range(800), "s"))).index[0] == pd.Timedelta("800s")


def test_arrays_keep_their_layout(array_forecaster):
    series = make_hourly_frame()["heat"].to_numpy()
    expected = array_forecaster.predict(series)
    assert expected.shape == (5,)
    for X, shape in [
        (list(series), (5,)),
        (series[None], (1, 5)),
        (series[None, None], (1, 1, 5)),
        ([series[:300], series], (2, 5)),
        ([series[None]], (1, 1, 5)),
        (pl.Series("heat", series), (5,)),
    ]:
        forecast = np.asarray(array_forecaster.predict(X))
        assert forecast.shape == shape
        np.testing.assert_allclose(forecast.ravel()[-5:], expected, atol=1e-5)
    assert list(array_forecaster.predict(pd.Series(series)).index) == [800, 801, 802, 803, 804]


def test_backtest_matches_forecasts_from_truncated_histories(frame_forecaster):
    frame = make_hourly_frame()
    frame.iloc[300:720, 0] = frame.iloc[698:703] = np.nan
    forecasts = frame_forecaster.backtest(frame, 690)
    assert forecasts.shape == (110, 2, 12)
    for last in (690, 700, 710, 799):
        np.testing.assert_allclose(forecasts[last - 690].T, frame_forecaster.predict(frame[: last + 1]), atol=1e-3)


def test_absent_rows_are_treated_as_missing_values(frame_forecaster):
    frame = make_hourly_frame()[:-12]
    is_kept = np.random.default_rng(0).random(len(frame)) > 0.1
    is_kept[[0, -1]] = True
    model = deepcopy(frame_forecaster).set_params(warm_start=True).fit(frame[is_kept])
    forecast = model.predict(frame[is_kept])
    pd.testing.assert_frame_equal(forecast, model.predict(frame[is_kept].reindex(frame.index)))
    assert ((forecast - make_hourly_frame()[-12:]).abs().max() < [15, 0.3]).all()


def test_zero_lags_match_paper_ridge_regression(array_forecaster):
    series = make_hourly_frame(1200, noise=0.3)["heat"].to_numpy()
    model = deepcopy(array_forecaster).set_params(lags=0, warm_start=True).fit(series)
    embedding = model.state_.preprocessor.embedding
    assert embedding.scale.centre == pytest.approx(make_hourly_frame()["heat"][:600].mean())
    features = model.state_.preprocessor.embed_steps(series[None], "cpu").astype(float)
    origins = np.arange(200, 900 - 5)
    ridge = Ridge(model.state_.feature_map.penalty).fit(features[origins], series[origins[:, None] + np.arange(1, 6)])
    np.testing.assert_allclose(model.backtest(series, 900)[:, 0], ridge.predict(features[900:]), atol=1e-3)


def test_features_capture_cross_channel_dependence():
    """One channel is a lagged copy of the other, which per-channel lags cannot predict."""
    cause = np.random.default_rng(0).normal(size=1501)
    X = np.array([cause[1:], cause[:-1]])
    model = TS2VecForecaster(1, lags=4, **FAST_PARAMS).fit([X[:, :1200]])
    errors = model.backtest([X[:, :-1]], 1200)[:, 1, 0] - X[1, 1201:]
    assert errors.std() < 0.3


def test_constant_channel_and_unequal_lengths():
    X = [np.array([np.full(length, 7.0), np.sin(np.arange(length))]) for length in (300, 200, 4)]
    forecast = TS2VecForecaster(2, **FAST_PARAMS).fit(X).predict(X[:2])
    np.testing.assert_allclose(forecast[1], [[7, 7], np.sin([200, 201])], atol=0.02)


def test_save_load_and_clone(frame_forecaster, tmp_path):
    frame_forecaster.save(tmp_path / "model.tsc")
    loaded = tschorus.load(tmp_path / "model.tsc")
    pd.testing.assert_frame_equal(loaded.predict(make_hourly_frame()), frame_forecaster.predict(make_hourly_frame()))
    assert loaded.get_params() == frame_forecaster.get_params()
    with pytest.raises(NotFittedError):
        clone(loaded).predict(make_hourly_frame())
    with pytest.raises(InputError, match="holds a forecaster"):
        load_predictor(tmp_path / "model.tsc")


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (make_hourly_frame(), {"horizon": 0}, "`horizon=0`"),
        (make_hourly_frame(), {"lags": -1}, "`lags=-1`"),
        (make_hourly_frame(), {"validation_fraction": 1}, "`validation_fraction=1`"),
        (make_hourly_frame(), {"batch_size": 0}, "`batch_size=0`"),
        (make_hourly_frame(), {"horizon": 300}, "800 step.* too short.* 1,204 steps"),
        (make_hourly_frame().to_numpy(), {}, "Time is the last axis"),
        (make_hourly_frame().assign(site="north"), {}, "'site' holds neither numbers nor dates"),
        (make_hourly_frame().assign(empty=np.nan), {}, "no values of empty"),
        (make_hourly_frame().assign(heat=np.inf), {}, "infinite"),
        (pd.concat([make_hourly_frame(), make_hourly_frame()]), {}, "Several rows have the time 2024-03-01"),
        (
            make_hourly_frame().rename({make_hourly_frame().index[5]: pd.Timestamp("2024-03-01 05:07")}),
            {},
            "05:07:00 lies between",
        ),
        (make_hourly_frame().rename({make_hourly_frame().index[5]: pd.Timestamp("1970-01-01")}), {}, "outlying time"),
        (make_hourly_frame().rename({make_hourly_frame().index[5]: pd.NaT}), {}, "Row 5 has no time"),
        (np.r_[np.ones(50), np.full(50, np.nan)], {}, "Too many values are missing"),
        (
            make_hourly_frame().set_axis(make_hourly_frame().index.strftime("%d/%m/%Y %H")),
            {},
            "'01/03/2024 00', which is no ISO date",
        ),
        ([make_hourly_frame(), make_hourly_frame()], {}, "list of frames"),
        ("load.csv", {}, "X is a str"),
    ],
)
def test_invalid_training_input_raises(X, options, message):
    with pytest.raises(InputError, match=message):
        TS2VecForecaster(**FAST_PARAMS | options).fit(X)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (make_hourly_frame()[["heat"]], "fitted on Load, but X has only heat"),
        (make_hourly_frame()[::2], "1h apart, but those of X are 2h apart"),
        ([make_hourly_frame().to_numpy().T], "X has none"),
        (make_hourly_frame()[:50], "needs 147 steps of history"),
    ],
)
def test_history_that_mismatches_training_raises(frame_forecaster, X, message):
    with pytest.raises(InputError, match=message):
        frame_forecaster.predict(X)
