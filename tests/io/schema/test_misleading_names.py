"""Columns whose values contradict the role that their names suggest."""

import numpy as np
import pytest

from tschorus import read

ROWS = np.arange(1024)


@pytest.mark.parametrize("name", ["id", "msg_id"])
def test_wrapping_counter_is_no_id(write_file, make_noise, name):
    data = read(write_file("a.csv", {"time": ROWS / 50, name: ROWS % 256, "x": make_noise(1024)}))
    assert (data.X.shape, data.rate) == ((1, 1, 1024), 50)


def test_ids_of_a_panel_are_no_counter(write_file, make_noise):
    data = read(write_file("a.csv", {"time": ROWS // 128, "id": ROWS % 128, "x": make_noise(1024)}))
    assert data.X.shape == (128, 1, 8)


@pytest.mark.parametrize("name", ["id", "i_d", "sample", "no", "line"])
def test_fractional_signal_is_a_channel(write_file, make_noise, name):
    data = read(write_file("a.csv", {"time": ROWS / 50, name: make_noise(1024).round(2), "x": make_noise(1024)}))
    assert (len(data), data.channels) == (1, [name, "x"])


def test_unit_and_cycle_are_id_and_time(write_file, make_noise):
    columns = {"unit": ROWS // 256 + 1, "cycle": ROWS % 256 + 1, "x": make_noise(1024), "rul": 255 - ROWS % 256}
    data = read(write_file("a.csv", columns), label="rul", target="last", window=100)
    assert (data.channels, data.ids.tolist(), data.y.tolist()) == (["x"], list("11223344"), [156, 56] * 4)


def test_columns_about_the_labels_are_no_channels(write_file, make_noise):
    columns = {"x": make_noise(1024), "label_confidence": make_noise(1024), "repetition": ROWS // 300}
    assert read(write_file("a.csv", columns | {"label": ROWS // 512}), window=64).channels == ["x"]


@pytest.mark.parametrize(
    "names",
    [
        [str(step) for step in range(-10, 10)],
        [f"{step / 10:g}" for step in range(-10, 10)],
        [f"{step * 2e-5:g}" for step in range(20)],
        [f"t{step:+}" for step in range(-10, 10)],
        [f"t-{step}" for step in range(20, 0, -1)],
        [f"x-{step}" for step in range(20)],
    ],
)
def test_step_columns_are_in_time_order(write_file, make_noise, names):
    values = make_noise(20, 6)
    data = read(write_file("a.csv", dict(zip(names, values, strict=True)) | {"label": list("ababab")}))
    np.testing.assert_array_equal(data.X[:, 0], values.T)


def test_npz_keys_name_labels_and_groups(tmp_path, make_noise):
    np.savez(tmp_path / "a.npz", X=make_noise(4, 2, 30), labels=[0, 1, 0, 1], subjects=[7, 7, 8, 8])
    data = read(tmp_path / "a.npz")
    assert (data.y.tolist(), data.groups.tolist()) == ([0, 1, 0, 1], [7, 7, 8, 8])
