import numpy as np
import polars as pl
import pytest

from tschorus import read
from tschorus.io.read import read_like

ROWS = np.arange(200)
JITTER = np.random.default_rng(1).normal(size=200)


@pytest.fixture
def read_with_column(tmp_path, write_file, make_noise):
    """Write and read eight noise recordings, four per label, with an extra column from `create_column(index)`."""

    def read_recordings(name, create_column, has_time=True, **options):
        for index in range(8):
            time_column = {"time": ROWS / 50} if has_time else {}
            values = np.broadcast_to(create_column(index), 200)
            write_file(
                f"{'ab'[index // 4]}/{index}.csv",
                time_column | {"x": make_noise(200), name: values, "y": make_noise(200)},
            )
        return read(tmp_path, label="folder", window=50, **options)

    return read_recordings


METADATA_COLUMNS = {
    "a counter that is never reset": lambda index: 300 * index + ROWS,
    "a counter that restarts": lambda index: ROWS + 1,
    "a counter that wraps": lambda index: (37 * index + ROWS) % 16,
    "a counter of bytes": lambda index: 9000 * index + 24 * ROWS,
    "a counter that loses packets": lambda index: 500 * index + ROWS + ROWS // 17,
    "a counter of packets of ten rows": lambda index: 50 * index + ROWS // 10,
    "a counter of uneven steps that is never reset": lambda index: (
        4000 * index + (5 + 9 * np.abs(JITTER)).round().cumsum()
    ),
    "a countdown": lambda index: 5000 - 200 * index - ROWS,
    "seconds since switching on": lambda index: 61.3 * index + ROWS / 50,
    "jittered milliseconds": lambda index: (9e4 * index + 20 * ROWS + 4 * JITTER).round(),
    "the label as a number": lambda index: 3 + index // 4,
    "a setting": lambda index: 0.25 * index,
}


@pytest.mark.parametrize("kind", METADATA_COLUMNS)
@pytest.mark.parametrize("has_time", [True, False])
def test_metadata_column_is_detected_from_its_values(read_with_column, kind, has_time):
    data = read_with_column("aux", METADATA_COLUMNS[kind], has_time)
    assert data.channels == ["x", "y"]
    assert any("metadata" in note and "aux" in note for note in data.notes)
    assert data.groups is None


SENSORS = {
    "a noisy ramp": lambda index: 20 + index + ROWS / 100 + JITTER / 20,
    "a clean ramp with a slope per recording": lambda index: 20 + (1 + index) * ROWS / 370,
    "a total that rises unevenly": lambda index: np.abs(np.roll(JITTER, index)).cumsum(),
    "a count of steps": lambda index: (np.roll(JITTER, 9 * index) > 1 - index / 8).cumsum(),
    "a switch": lambda index: (ROWS + 7 * index) // 60 % 2,
    "a switch that rarely toggles": lambda index: (ROWS > 120) * (index == 5) + index % 2,
    "an angle that wraps": lambda index: (3.7 + index) * ROWS % 360,
    "a constant sensor": lambda index: 0,
}


@pytest.mark.parametrize("kind", SENSORS)
def test_ramping_or_switching_sensor_is_kept(read_with_column, kind):
    assert read_with_column("aux", SENSORS[kind]).channels == ["x", "aux", "y"]


def test_linear_column_with_measurement_name_is_kept(read_with_column):
    assert "tank level" in read_with_column("Tank level", lambda index: 100 + 2 * ROWS).channels


def test_requested_column_is_kept_and_stored_in_layout(tmp_path, read_with_column):
    requested = read_with_column("aux", lambda index: 300 * index + ROWS, channels="x,aux")
    assert requested.channels == read_like(tmp_path, requested.layout).channels == ["x", "aux"]
    inferred = read_with_column("aux", lambda index: index)
    assert read_like(tmp_path / "a/0.csv", inferred.layout).channels == ["x", "y"]


@pytest.mark.parametrize("name", ["volunteer", "who", "rig_id", "machine"])
@pytest.mark.parametrize("format_code", [int, "p{}".format])
@pytest.mark.parametrize("channels", [None, "x,y"])
def test_subject_or_machine_code_becomes_group(read_with_column, name, format_code, channels):
    data = read_with_column(name, lambda index: format_code(11 + index // 2), channels=channels)
    assert data.channels == ["x", "y"]
    assert data.groups[::8].tolist() == [str(format_code(code)) for code in (11, 12, 13, 14)]


def test_repetition_index_does_not_become_group(read_with_column):
    assert read_with_column("take", lambda index: index % 4).groups is None


def test_code_columns_in_single_table(make_noise):
    labels = np.repeat(list("ababab"), 100)
    frame = pl.DataFrame(
        {"x": make_noise(600), "kind": (labels == "a") * 7, "who": np.repeat([4, 2, 9], 200), "label": labels}
    )
    data = read(frame, window=50)
    assert (data.channels, data.groups[::4].tolist()) == (["x"], ["4", "2", "9"])


def test_copy_of_label_table_labels_is_dropped(make_noise):
    frame = pl.DataFrame({"time": ROWS / 10, "x": make_noise(200), "state": ROWS // 100})
    labels = pl.DataFrame({"start": [0, 10], "end": [10, 20], "label": ["a", "b"]})
    assert read(frame, labels=labels, window=50).channels == ["x"]
    assert read(frame.with_columns(state=(ROWS + 9) // 100), labels=labels, window=50).channels == ["x", "state"]


def test_code_column_in_wide_table_becomes_group(make_noise):
    steps = {f"t{step}": make_noise(8) for step in range(20)}
    data = read(pl.DataFrame({"who": [3, 1, 4, 2] * 2, "code": [0, 1] * 4, **steps, "label": list("ab" * 4)}))
    assert (data.X.shape, data.groups.tolist()) == ((8, 1, 20), list("31423142"))


@pytest.mark.parametrize(
    "name",
    [
        "battery",
        "Battery level(%)",
        "batteryLevel(R)",
        "VBAT",
        "bat_mV",
        "imu1 battery",
        "rssi",
        "freeHeap",
        "gps_pDOP",
    ],
)
def test_device_status_beside_a_motion_sensor_is_left_out(write_file, make_noise, name):
    status = (90 - ROWS / 70 + JITTER / 10).round(1)
    path = write_file("a.csv", {axis: make_noise(200) for axis in "xyz"} | {name: status})
    data = read(path)
    assert data.channels == ["x", "y", "z"]
    assert f"{name.lower()} (device status)" in " ".join(data.notes)
    np.testing.assert_array_equal(read(path, channels=["x", name]).X[0, 1], status)


def test_battery_level_of_a_fast_recording_is_neither_a_channel_nor_the_group(read_with_column):
    data = read_with_column("battery", lambda index: 90 - index // 2)
    assert (data.channels, data.groups) == (["x", "y"], None)


def test_battery_of_a_joined_sensor_is_left_out(write_file, make_noise):
    for sensor in ("accelerometer", "battery"):
        path = write_file(f"take/{sensor}.csv", {"time": ROWS / 50, "value": make_noise(200)})
    assert read(path.parent, sensor="file").channels == ["accelerometer.value"]


@pytest.mark.parametrize(
    "names",
    [
        ["battery_voltage", "current", "pressure"],
        ["battery_voltage", "temperature"],
        ["battery_voltage", "battery_current", "acc_x"],
        ["battery_acc_x", "battery_acc_y", "force"],
        ["bat_speed", "batch_weight", "gyro_x"],
        ["rssi", "x", "y"],
        ["rssi_a", "rssi_b", "rssi_c", "acc_x"],
        ["free_memory", "cpu", "accuracy"],
    ],
)
def test_status_name_is_kept_where_it_is_the_signal(write_file, make_noise, names):
    assert read(write_file("a.csv", {"time": ROWS / 50} | {name: make_noise(200) for name in names})).channels == names


def test_day_number_with_few_steps_is_left_out(write_file, make_noise):
    assert read(write_file("a.csv", {"steps": make_noise(200), "Day#": 1 + ROWS // 90})).channels == ["steps"]
