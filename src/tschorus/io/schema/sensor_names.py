"""Identifies a table's sensor, checks it against the options, and names its channels."""

from dataclasses import dataclass, replace

import numpy as np

from tschorus.data.columns import match_name, normalize_name
from tschorus.data.recordings import SensorRecording, strip_sensor_prefix
from tschorus.data.settings import ReadSettings
from tschorus.io.formats.table import Table
from tschorus.io.role_names import SENSOR_NAME_PATTERN
from tschorus.io.schema.roles import Roles


@dataclass(frozen=True)
class TableSensor:
    """The sensor of a whole table."""

    name: str  # empty for a part of a file that is joined without a name
    is_joined: bool
    prefixes_channels: bool  # as in "gyroscope.x"

    def apply_to(self, recording: SensorRecording) -> SensorRecording:
        """Return `recording` with this sensor's name and channel names."""
        channels = recording.channels
        if self.prefixes_channels and len(recording.values):
            channels = tuple(f"{self.name}.{column}" for column in channels or ["value"])
        return replace(recording, sensor=self.name, channels=channels)


def identify_sensor(
    table: Table, file_sensor: str | None, files_are_joined: bool, settings: ReadSettings
) -> TableSensor | None:
    """Return the sensor in the table's metadata, such as a sheet name, or else `file_sensor`."""
    table_sensor = table.metadata.sensor
    name = table_sensor or file_sensor
    if not name:
        return None if table_sensor is None else TableSensor("", is_joined=True, prefixes_channels=False)
    is_requested = any(strip_sensor_prefix(channel, name) != channel for channel in settings.channels or ())
    # A model that was fitted on a single sensor has channel names without a prefix.
    has_other_sensors = (files_are_joined or bool(table_sensor)) and len(settings.sensors or ()) != 1
    is_joined = files_are_joined or table_sensor is not None or is_requested
    return TableSensor(name, is_joined, prefixes_channels=is_requested or has_other_sensors)


def may_be_requested(sensor: str, settings: ReadSettings) -> bool:
    """Return False if the model has only other sensors, or every requested channel has another sensor's prefix."""
    if settings.sensors:
        return sensor in settings.sensors
    if settings.channels is None:
        return True
    return any(strip_sensor_prefix(channel, sensor) != channel or "." not in channel for channel in settings.channels)


def is_other_sensor_type(sensor: str | None, settings: ReadSettings) -> bool:
    """Return whether `sensor` is a known sensor type that differs from a model's only sensor."""
    if sensor is None or settings.sensors is None or len(settings.sensors) > 1:
        return False
    expected = settings.sensors[0]
    are_known_types = SENSOR_NAME_PATTERN.fullmatch(sensor) and SENSOR_NAME_PATTERN.fullmatch(expected)
    return bool(are_known_types) and sensor[:3] != expected[:3]  # "acc" matches "accelerometer"


def name_sensor_channels(recording: SensorRecording, roles: Roles, settings: ReadSettings) -> SensorRecording:
    """For a table with a sensor column, prefix one sensor's channels and keep the requested, non-empty ones."""
    sensor = " ".join(str(recording.sensor).split()).lower()
    names = [sensor if column == roles.value else f"{sensor}.{column}" for column in recording.channels]
    requested = settings.channels or ()
    requested_keys = set(map(normalize_name, requested))
    kept = []
    for name, column, values in zip(names, recording.channels, recording.values, strict=True):
        is_selected = not requested or not requested_keys.isdisjoint(map(normalize_name, (column, sensor)))
        if match_name(name, requested) or (is_selected and not np.isnan(values).all()):
            kept.append(name)
    return replace(recording, channels=tuple(names), sensor=sensor).select_channels(kept)
