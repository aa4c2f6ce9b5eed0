from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest

from tschorus import read

DURATIONS = [timedelta(milliseconds=100 * step) for step in range(20)]
DATETIMES = [datetime(2024, 5, 14, 9) + duration for duration in DURATIONS]


@pytest.mark.parametrize("name", ["when", "device time", "timestamp"])
@pytest.mark.parametrize("times", [DATETIMES, DURATIONS, [timestamp.time() for timestamp in DATETIMES]])
@pytest.mark.parametrize("frame_type", [pl.DataFrame, pd.DataFrame])
def test_temporal_list_column_is_the_time_axis(name, times, frame_type):
    values = np.random.default_rng(0).normal(size=(3, 20))
    data = read(frame_type({name: [times] * 3, "x": values.tolist()}))
    assert (data.channels, data.rate) == (["x"], 10)
    np.testing.assert_array_equal(data.X[:, 0], values)


@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
def test_nested_pandas_datetimes_are_the_time_axis(zone):
    times = pd.Series(pd.date_range(DATETIMES[0], periods=20, freq="100ms", tz=zone))
    data = read(pd.DataFrame({"when": [times] * 3, "x": [np.sin(np.arange(20))] * 3}))
    assert (data.channels, data.rate) == (["x"], 10)
    assert str(data.starts[0])[11:19] == "09:00:00"
