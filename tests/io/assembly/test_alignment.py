import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tschorus import InputError, read
from tschorus.io.read import read_like

JOINED_CHANNELS = ["acc.x", "acc.y", "gyro.x", "gyro.y"]


def assert_matches_sinusoid(data, tolerance=0.03):
    for case, start, end in zip(data.X, data.starts, data.ends, strict=True):
        times = np.linspace(start, end, case.shape[1])
        for name, values in zip(data.channels, case, strict=True):
            expected = (np.sin if name.endswith("x") else np.cos)(2 * np.pi * times)
            np.testing.assert_allclose(values[3:-3], expected[3:-3], atol=tolerance, err_msg=name)


def stack_sensors(**sensors):
    return pl.concat([pl.DataFrame(columns).with_columns(sensor=pl.lit(name)) for name, columns in sensors.items()])


@given(st.sampled_from([20, 50, 64]), st.sampled_from([25, 50, 200]), st.floats(0, 2), st.floats(0, 0.3))
def test_sensors_are_joined_over_their_overlap(make_sensor_columns, first_rate, second_rate, offset, jitter):
    frame = stack_sensors(
        acc=make_sensor_columns(first_rate, jitter=jitter), gyro=make_sensor_columns(second_rate, offset, 7, jitter)
    )
    data = read(frame.sort("time_s"))
    assert data.channels == JOINED_CHANNELS
    assert data.rate == pytest.approx(max(first_rate, second_rate), rel=0.01)
    assert (data.starts[0], data.ends[0]) == pytest.approx(
        (offset, 7), abs=1.3 / 20 + 1 / 25
    )  # a jittered step of the slower, and one of the grid
    assert_matches_sinusoid(data)


@pytest.mark.parametrize(
    ("names", "option", "recording"),
    [
        (["trial/acc.csv", "trial/gyro.csv"], None, "trial"),
        (["trial_acc.csv", "trial_gyro.csv"], None, "trial"),
        (["Acc-trial.csv", "Gyro-trial.csv"], None, "trial"),
        (["acc/trial.csv", "gyro/trial.csv"], "folder", "trial"),
        (["acc/acc_trial.csv", "gyro/gyro_trial.csv"], "folder", "trial"),
        (["s1_acc_2.csv", "s1_gyro_2.csv"], "file:2", "s1_2"),
        (["trial/acc.csv", "trial/gyro.csv"], "file", "trial"),
    ],
)
def test_files_are_joined_by_their_names(tmp_path, write_file, make_sensor_columns, names, option, recording):
    write_file(names[0], make_sensor_columns(50))
    write_file(names[1], make_sensor_columns(100, start=0.503))
    data = read(tmp_path, sensor=option, window="1s")
    assert (data.channels, set(data.ids), data.rate) == (JOINED_CHANNELS, {recording}, 100)
    assert_matches_sinusoid(data)
    assert read(tmp_path, sensor="none").channels == ["x", "y"]


def test_concurrent_files_get_note_on_sensor_option(tmp_path, write_file, make_sensor_columns):
    for index in (1, 2):
        for device in ("ph", "wr"):
            columns = make_sensor_columns(50, start=0.01 * (device == "ph"))
            write_file(f"s1_{index}_{device}.csv", columns | {"time_s": columns["time_s"] + 1.7e9 + 100 * index})
    assert any("`sensor='file:3'`" in note for note in read(tmp_path).notes)
    assert read(tmp_path, sensor="file:3").channels == ["ph.x", "ph.y", "wr.x", "wr.y"]
    assert not any("`sensor" in note for note in read(tmp_path, label="file:3").notes)


def test_files_with_different_labels_are_not_joined(tmp_path, write_file, make_sensor_columns):
    write_file("ecg.csv", make_sensor_columns(50))
    write_file("emg.csv", make_sensor_columns(50))
    assert read(tmp_path, label="file").y.tolist() == ["ecg", "emg"]


def test_downsampling_does_not_alias(make_sensor_columns):
    aliased_columns = make_sensor_columns(400)
    aliased_columns["x"] = aliased_columns["x"] + np.sin(2 * np.pi * 93 * aliased_columns["time_s"])
    data = read(stack_sensors(acc=aliased_columns, gyro=make_sensor_columns(50, start=0.2)), rate=25, window="1s")
    assert data.rate == 25
    assert_matches_sinusoid(data[1:-1])


def test_join_does_not_interpolate_across_pause(make_sensor_columns):
    with_gap = pl.DataFrame(make_sensor_columns(50, start=0.007)).filter(~pl.col("time_s").is_between(3, 5))
    data = read(stack_sensors(acc=make_sensor_columns(100), gyro=with_gap), window="500ms", step="100ms")
    assert ((data.ends < 3) | (data.starts > 5)).all()
    assert (data.starts > 5).any()
    assert_matches_sinusoid(data)


def test_duplicate_timestamps_are_spaced_evenly(make_sensor_columns):
    bursts = make_sensor_columns(100)
    bursts["time_s"] = np.repeat(bursts["time_s"][::5], 5)
    assert_matches_sinusoid(read(stack_sensors(acc=bursts, gyro=make_sensor_columns(50, start=0.3)), window="1s"))


@pytest.mark.parametrize("slow_times", [[4.0], [3.0, 4.0, 5.0], [1.0, 7.5], [100.0, 101.0]])
def test_slow_sensor_does_not_change_other_channels(tmp_path, write_file, make_sensor_columns, make_noise, slow_times):
    write_file("trial/acc.csv", make_sensor_columns(50))
    write_file("trial/gyro.csv", make_sensor_columns(50, start=0.004))
    expected = read(tmp_path, window="2s")
    write_file("trial/gps.csv", {"time_s": slow_times, "speed": make_noise(len(slow_times))})
    data = read(tmp_path, window="2s")
    assert (data.rate, len(data)) == (expected.rate, len(expected))
    np.testing.assert_array_equal(
        np.asarray(data.X)[:, [data.channels.index(name) for name in JOINED_CHANNELS]], expected.X
    )
    assert "gps.speed" in data.channels or any("slow sensor gps" in note for note in data.notes)


@pytest.mark.parametrize(
    ("requested", "channels"),
    [
        ("gyro.y,acc.x", ["gyro.y", "acc.x"]),
        ("x", ["acc.x", "gyro.x"]),
        ("gyro", ["gyro.x", "gyro.y"]),
        ("acc.y", ["acc.y"]),
    ],
)
@pytest.mark.parametrize("in_one_table", [False, True])
def test_channels_are_selected_by_sensor_or_column(
    tmp_path, write_file, make_sensor_columns, requested, channels, in_one_table
):
    if in_one_table:
        write_file("trial.csv", stack_sensors(acc=make_sensor_columns(50), gyro=make_sensor_columns(25)))
    else:
        write_file("trial/acc.csv", make_sensor_columns(50))
        write_file("trial/gyro.csv", make_sensor_columns(25))
    data = read(tmp_path, channels=requested)
    assert data.channels == channels
    np.testing.assert_array_equal(read_like(tmp_path, data.layout).X, data.X)


def test_missing_sensor_is_named_in_error(tmp_path, write_file, make_sensor_columns):
    write_file("old/a/acc.csv", make_sensor_columns(50))
    write_file("old/a/gyro.csv", make_sensor_columns(25))
    write_file("new/b/acc.csv", make_sensor_columns(50))
    with pytest.raises(InputError, match="b lacks the sensor gyro, which other recordings have"):
        read(tmp_path)
    with pytest.raises(InputError, match="b lacks the sensor gyro, which the model was fitted on"):
        read_like(tmp_path / "new", read(tmp_path / "old").layout)


def test_single_sensor_layout_selects_its_file(tmp_path, write_file, make_sensor_columns):
    write_file("trial/acc.csv", make_sensor_columns(50))
    write_file("trial/gyro.csv", make_sensor_columns(25, frequency=2))
    trained = read(tmp_path, include="acc.csv")
    np.testing.assert_array_equal(read_like(tmp_path, trained.layout).X, trained.X)
    with pytest.raises(InputError, match="lacks the sensor acc"):
        read_like(tmp_path / "trial/gyro.csv", trained.layout)


@pytest.mark.parametrize(
    ("gyro_times", "message"),
    [(np.arange(100) / 50 + 60, "share no time"), (np.arange(100) / 50 + 1.7e9, "cannot be compared")],
)
def test_disjoint_or_incomparable_clocks_raise(
    tmp_path, write_file, make_sensor_columns, make_noise, gyro_times, message
):
    write_file("trial/acc.csv", make_sensor_columns(50))
    write_file("trial/gyro.csv", {"time_s": gyro_times, "x": make_noise(100)})
    with pytest.raises(InputError, match=f"{message}.*`sensor='none'`"):
        read(tmp_path)


def test_clocks_in_different_units_are_joined(tmp_path, write_file, make_sensor_columns):
    acc = make_sensor_columns(50)
    gyro = make_sensor_columns(100, start=1)
    write_file("trial/acc.csv", {"timestamp": 1.7e9 + acc["time_s"], "x": acc["x"]})
    write_file("trial/gyro.csv", {"timestamp": (1.7e12 + 1000 * gyro["time_s"]).round().astype(int), "x": gyro["x"]})
    data = read(tmp_path)
    assert data.starts[0] == 1_700_000_001_000
    np.testing.assert_allclose(data.X[0, 0], data.X[0, 1], atol=0.01)


def test_saved_model_reuses_sensor_option(tmp_path, write_file, make_sensor_columns, run_command):
    for index in range(6):
        for device, rate in (("ph", 50), ("wr", 25)):
            label, frequency = [("slow", 1), ("fast", 5)][index % 2]
            write_file(
                f"data/{label}/s_{index}_{device}.csv",
                make_sensor_columns(rate, start=index / 100, frequency=frequency),
            )
    assert run_command("fit data/slow data/fast --label folder --sensor file:3 --window 2s -o model.tsc")[0] == 0
    assert run_command("predict model.tsc data -o whole.parquet")[0] == 0
    predictions = pl.read_parquet(tmp_path / "whole.parquet")
    assert predictions["id"].str.split("/").list.first().to_list() == predictions["label"].to_list()

    (tmp_path / "data/slow/s_0_wr.csv").unlink()
    assert "slow/s_0 lacks the sensor wr" in run_command("predict model.tsc data -o parts/")[0]
    streamed = pl.read_parquet(tmp_path / "parts")
    assert streamed.select("id", "start", "label").equals(
        predictions.filter(pl.col("id") != "slow/s_0")[[*streamed.columns[:2], "label"]]
    )


def test_file_names_with_sensor_rates_are_joined(tmp_path, write_file, make_sensor_columns):
    for index in "12":
        write_file(f"t{index}_hip_50Hz.csv", make_sensor_columns(50))
        write_file(f"t{index}_arm_25Hz.csv", make_sensor_columns(25, end=4))
    data = read(tmp_path, sensor="file:2")
    assert data.ids.tolist() == ["t1", "t2"]
    assert any("much less than the whole of t1, t2" in note for note in data.notes)


def test_labels_may_come_from_one_sensor(tmp_path, write_file, make_sensor_columns):
    write_file("trial/acc.csv", make_sensor_columns(25) | {"activity": np.repeat(["sit", "walk"], 100)})
    write_file("trial/gyro.csv", make_sensor_columns(50))
    assert read(tmp_path, label="activity", window="2s").y.tolist() == ["sit", "sit", "walk", "walk"]
    with pytest.raises(InputError, match="None of the sensors of trial has the label column 'kind'"):
        read(tmp_path, label="kind")


def test_sensors_with_different_labels_raise(make_sensor_columns):
    frame = stack_sensors(
        left=make_sensor_columns(10) | {"label": "good"}, right=make_sensor_columns(10) | {"label": "worn"}
    )
    with pytest.raises(InputError, match=r"different labels.*`id"):
        read(frame)
    assert read(frame, id="sensor").y.tolist() == ["good", "worn"]
