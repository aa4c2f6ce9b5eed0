"""Records the declared unit of each channel, and converts all recordings to one unit per channel."""

from collections import Counter
from dataclasses import replace

import polars as pl

from tschorus.data.columns import format_list, normalize_column_names, normalize_name
from tschorus.data.recordings import BaseRecording, Recording
from tschorus.data.units import (
    Conversion,
    apply_conversions,
    clean_unit,
    find_conversion,
    find_conversions,
    is_known_unit,
    replace_unit_suffix,
    split_unit_suffix,
)
from tschorus.io.formats.table import Table, normalize_keys
from tschorus.io.schema.roles import Roles

_UNIT_COLUMN_NAMES = ("unit", "units", "uom", "unitofmeasure", "unitofmeasurement", "valueuom")

type Units = tuple[str | None, ...]


def _get_sensor_key(sensor: object, column: str) -> str:
    return f"{sensor}\n{column}"


def _choose_row_units(table: Table, pairs: list[tuple[str, str]]) -> dict[str, str] | None:
    """Return each sensor's unit, from the distinct `pairs` of sensor and unit. Return None if they are no units."""
    unit_by_sensor: dict[str, str] = {}
    are_ids = all(len(unit) == 1 for _, unit in pairs) or not any(is_known_unit(unit) for _, unit in pairs)
    for sensor, unit in pairs:
        if are_ids and not find_conversion(unit, unit_by_sensor.get(sensor, unit)):  # machines named A, B and C
            return None
        find_conversions(
            [sensor or "value"], [unit], [unit_by_sensor.setdefault(sensor, unit)], table.source, "earlier rows"
        )
    return unit_by_sensor


def apply_unit_column(table: Table, roles: Roles) -> Table:
    """If a column states the unit of each row's value, convert each sensor's values to the unit of its first row."""
    names = [name for name in roles.ignored if normalize_name(name) in _UNIT_COLUMN_NAMES]
    if not names or len(roles.channels) != 1 or table.is_numeric_column(names[0]) or table.list_columns:
        return table
    [column] = roles.channels
    sensor_columns = list(filter(None, [roles.sensor, roles.axis]))

    def get_keys(batch: pl.DataFrame) -> pl.DataFrame:
        parts = [normalize_keys(batch[name]).cast(pl.String) for name in sensor_columns]
        sensors = pl.concat_str(parts, separator=".") if parts else pl.lit("")
        return batch.select(sensor=sensors, unit=normalize_keys(batch[names[0]]).cast(pl.String))

    keys = pl.concat([get_keys(batch).unique(maintain_order=True) for batch in table.iter_batches(())])
    pairs = [pair for pair in keys.drop_nulls().unique(maintain_order=True).rows() if clean_unit(pair[1])]
    unit_by_sensor = _choose_row_units(table, pairs)
    if not unit_by_sensor:
        return table
    conversions = {
        (sensor, unit): conversion
        for sensor, unit in pairs
        if (conversion := find_conversion(unit, unit_by_sensor[sensor])) and conversion != Conversion()
    }

    def convert_batch(batch: pl.DataFrame) -> pl.DataFrame:
        values, invalid_indices = table.parse_numbers(batch[column])
        if len(invalid_indices):  # loading reports the cell
            return batch
        sensors, units = get_keys(batch)
        for (sensor, unit), conversion in conversions.items():
            is_selected = ((sensors == sensor) & (units == unit)).fill_null(False)
            values = (values * conversion.scale + conversion.offset).zip_with(is_selected, values)
        return batch.with_columns(values.alias(column))

    units = {_get_sensor_key(sensor, column) if sensor else column: unit for sensor, unit in unit_by_sensor.items()}
    notes = [
        f"Converted rows of {sensor or column} from {unit} to {unit_by_sensor[sensor]}." for sensor, unit in conversions
    ]
    metadata = replace(table.metadata, units=table.metadata.units | units, notes=(*table.metadata.notes, *notes))
    if not conversions:
        return replace(table, metadata=metadata)
    return replace(
        table, metadata=metadata, iter_batches=lambda numeric: map(convert_batch, table.iter_batches(numeric))
    )


def attach_units[R: BaseRecording](recording: R, table: Table) -> R:
    """Return `recording`, whose channels are columns of `table`, with the units of its metadata or column names."""
    declared, sensor = table.metadata.units, getattr(recording, "sensor", None)
    if not declared and not any(name.endswith(("]", ")")) for name in recording.channels):
        return recording
    # Column names are in lower case, so mV and MV differ only in the header.
    header_cells = dict(zip(normalize_column_names(table.header), table.header, strict=True))
    units = tuple(
        clean_unit(declared.get(_get_sensor_key(sensor, name)) or declared.get(name))
        or split_unit_suffix(str(header_cells.get(name, name)))[1]
        for name in recording.channels
    )
    return replace(recording, units=units) if any(units) else recording


def _choose_units(recordings: list[Recording]) -> tuple[Units, str]:
    """Return each channel's most common unit, and the name of a recording that declares units."""
    declaring = [recording for recording in recordings if recording.units]
    columns = zip(*(recording.units for recording in declaring), strict=False)
    counts = [Counter(filter(None, units)) for units in columns]
    units = tuple(count.most_common(1)[0][0] if count else None for count in counts)
    return units, next((str(recording.id) for recording in declaring if recording.units == units), "other recordings")


def convert_units(recordings: list[Recording], training_units: Units | None) -> tuple[list[Recording], list[str]]:
    """Return `recordings`, which have the same channels, in a model's `training_units` or else in common units.

    The second result has a note for each pair of converted units.
    """
    units, reference = (training_units, "the model's training data") if training_units else _choose_units(recordings)
    if not any(units):
        return recordings, []
    converted = []
    channels_by_pair: dict[tuple[str | None, str | None], dict[str, None]] = {}
    counts: Counter[tuple[str | None, str | None]] = Counter()
    for recording in recordings:
        conversions = find_conversions(recording.channels, recording.units, units, str(recording.id), reference)
        for index in conversions:
            channels_by_pair.setdefault((recording.units[index], units[index]), {})[recording.channels[index]] = None
        counts.update({(recording.units[index], units[index]) for index in conversions})
        values = apply_conversions(recording.values, conversions)
        channels = tuple(map(replace_unit_suffix, recording.channels, units, strict=False))
        converted.append(replace(recording, values=values, channels=channels, units=units))
    notes = [
        f"Converted {format_list(channels)} from {unit} to {target_unit} in {counts[unit, target_unit]:,} recording(s)."
        for (unit, target_unit), channels in channels_by_pair.items()
    ]
    return converted, notes
