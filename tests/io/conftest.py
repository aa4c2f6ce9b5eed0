import numpy as np
import polars as pl
import pytest


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes text, or columns as CSV, under `tmp_path` and returns the path."""

    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str) else pl.DataFrame(content).write_csv()
        path.write_bytes(text.encode())
        return path

    return write_file


@pytest.fixture
def make_noise():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.normal(size=shape).round(4)


@pytest.fixture(scope="session")
def make_sensor_columns():
    """Return a function that builds the columns of a sine and a cosine, whose values can be checked at any time."""

    def make(rate, start=0.0, end=8.0, jitter=0.0, frequency=1.0):
        times = np.arange(start, end, 1 / rate)
        times = times + np.random.default_rng(0).uniform(-jitter, jitter, len(times)) / rate
        return {"time_s": times, "x": np.sin(2 * np.pi * frequency * times), "y": np.cos(2 * np.pi * frequency * times)}

    return make
