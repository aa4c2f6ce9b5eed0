"""CSV exports of time series databases, which have one row per time and series: InfluxDB and Home Assistant."""

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import numpy as np
import polars as pl

from tschorus._utils import limits
from tschorus.data.columns import format_list, match_name, normalize_column_names
from tschorus.data.settings import ReadSettings
from tschorus.errors import InputError
from tschorus.io.formats.table import SAMPLE_ROW_COUNT, Table, TableMetadata
from tschorus.io.formats.text import MISSING_NUMBER

_INFLUX_HEADER = re.compile(r"^,?result,table,(?=.*\b_time\b).*\n", re.MULTILINE)
_INFLUX_SIGNATURE = re.compile(rf"(?:#.*\n|\s*\n){{0,8}}{_INFLUX_HEADER.pattern}", re.MULTILINE)
_INFLUX_QUERY_COLUMNS = ("unnamed: 0", "result", "table", "_start", "_stop")
_HOME_ASSISTANT_SIGNATURE = re.compile(r"entity_id,state,last_changed\b")
_BINARY_STATES = {"on": "1", "off": "0", "true": "1", "false": "0"}
_MAX_GRID_ROWS_PER_STATE = 50  # bounds the grid when an entity changes in short bursts

type ExportReader = Callable[[str, str, ReadSettings], Table]  # takes the text and the name of its source


def _read_lines(text: str, first_line: int, source: str) -> pl.DataFrame:
    """Return the rows of CSV `text` as strings, with their numbers in the column `#line`."""
    try:
        rows = pl.read_csv(text.encode(), infer_schema=False)
    except pl.exceptions.PolarsError as error:
        raise InputError(
            f"{source}, line {first_line}: a row of the table that starts here has too many cells or an unclosed "
            "quotation mark. Correct it, or export the data again."
        ) from error
    rows.columns = normalize_column_names(rows.columns)
    return rows.with_row_index("#line", first_line + 1)


def _drop_text_series(
    rows: pl.DataFrame, key: str, value: str, settings: ReadSettings
) -> tuple[pl.DataFrame, list[str]]:
    """Return the rows of the series that are mostly numbers, with binary states as 0 and 1, and a note on the rest."""
    lowered = pl.col(value).str.to_lowercase()
    markers = [*MISSING_NUMBER, *map(str.lower, settings.missing_values or ())]
    rows = rows.with_columns(pl.when(~lowered.is_in(markers)).then(lowered.replace(_BINARY_STATES)).alias(value))
    number_count = pl.col(value).cast(pl.Float64, strict=False).count()
    is_numeric = (2 * number_count > pl.col(value).count()).over(key)
    dropped = rows.filter(~is_numeric)[key].unique(maintain_order=True).to_list()
    return rows.filter(is_numeric), [f"Skipped the series without numbers: {format_list(dropped)}."] * bool(dropped)


def _build_table(rows: pl.DataFrame, source: str, metadata: TableMetadata) -> Table:
    """Return the table of `rows`. If they have line numbers, empty rows are inserted so that errors report them."""
    if rows.is_empty():
        raise InputError(f"{source} has no rows with numbers. To read the other files, skip it with `exclude`.")
    sample = rows.drop("#line", strict=False).head(SAMPLE_ROW_COUNT)
    first_line = None
    if "#line" in rows.columns:
        first_line = rows[0, "#line"]
        lines = pl.int_range(first_line, rows[-1, "#line"] + 1, dtype=pl.get_index_type(), eager=True)
        rows = lines.to_frame("#line").join(rows, "#line", "left", maintain_order="left").drop("#line")
    return Table(source, sample.columns, sample, lambda _: [rows], len(rows), first_line, metadata=metadata)


def _get_role_columns(names: list[str], settings: ReadSettings) -> list[str]:
    requested = (settings.label, settings.group, *(settings.id or ()))
    return list(dict.fromkeys(filter(None, (match_name(name, names) for name in requested if name))))


def _read_influx_blocks(text: str, source: str) -> pl.DataFrame:
    """Return the rows of all blocks. A new block, with its own header, starts where the columns or types change."""
    text = re.sub(r"(?m)^#.*", "", text)
    starts = [match.start() for match in _INFLUX_HEADER.finditer(text)]
    blocks = []
    line = 1 + text.count("\n", 0, starts[0])
    for start, end in pairwise([*starts, len(text)]):
        blocks.append(_read_lines(text[start:end], line, source))
        line += text.count("\n", start, end)
    return pl.concat(blocks, how="diagonal").filter(pl.col("table").is_not_null())


def read_influx(text: str, source: str, settings: ReadSettings) -> Table:
    """Read annotated CSV. Fields are channels. Tags identify recordings if each has the same several fields."""
    rows = _read_influx_blocks(text, source).drop(_INFLUX_QUERY_COLUMNS, strict=False)
    metadata = TableMetadata(device="InfluxDB", time="_time")
    if not {"_field", "_value"} <= set(rows.columns):  # pivoted by the query
        return _build_table(rows, source, metadata)
    role_columns = _get_role_columns(rows.columns, settings)
    excluded = {"#line", "_time", "_value", "_field", *role_columns}
    tags = [name for name in rows.columns if name not in excluded and rows[name].n_unique() > 1]
    sensor_tag = match_name(settings.sensor or "", tags)
    series_name = pl.concat_str(*tags, "_field", separator=".", ignore_nulls=True)
    rows, notes = _drop_text_series(rows.with_columns(series_name.alias("#series")), "#series", "_value", settings)
    field_count = rows["_field"].n_unique()
    have_same_fields = (
        bool(tags) and field_count > 1 and rows["#series"].n_unique() == field_count * rows.n_unique(tags)
    )
    if have_same_fields and not settings.id and not sensor_tag:
        id_columns = [*role_columns, *tags]
    else:
        id_columns = role_columns
        rows = rows.with_columns(_field="#series")
    sensor_column = sensor_tag or "_field"
    rows = rows.with_columns(pl.col("_field").alias(sensor_column))
    kept = {"#line", "_time", "_value", sensor_column, *role_columns}
    if id_columns and not settings.id:
        rows = rows.with_columns(id=pl.concat_str(id_columns, separator=":", ignore_nulls=True))
        kept.add("id")
    metadata = replace(metadata, sensor_column=sensor_column, notes=tuple(notes))
    return _build_table(rows.select(name for name in rows.columns if name in kept), source, metadata)


def _parse_states(rows: pl.DataFrame, source: str) -> pl.DataFrame:
    """Return `rows` in time order, with numeric states and UTC times."""
    parsed = rows.with_columns(
        pl.col("state").cast(pl.Float64, strict=False),
        pl.col("last_changed").str.to_datetime("%Y-%m-%dT%H:%M:%S%.f%#z", time_unit="us", strict=False),
    )
    invalid = {
        "state": parsed["state"].is_null() & rows["state"].is_not_null(),
        "last_changed": parsed["last_changed"].is_null(),
    }
    for name, is_invalid in invalid.items():
        for row in rows.filter(is_invalid).head(1).iter_rows(named=True):
            advice = f", or set `missing_values={row[name]!r}`" if name == "state" else ""
            raise InputError(
                f"{source}, line {row['#line']}, column {name!r}: cannot read {row[name]!r}. Correct that cell{advice}."
            )
    return parsed.sort("last_changed", maintain_order=True)


def read_home_assistant(text: str, source: str, settings: ReadSettings) -> Table:
    """Read a history export. It lists only changes, so each state is held on a uniform grid until the next one."""
    rows = _read_lines(text, 1, source).select("#line", "entity_id", "state", "last_changed").drop_nulls("entity_id")
    rows, notes = _drop_text_series(rows, "entity_id", "state", settings)
    metadata = TableMetadata(device="Home Assistant", time="last_changed", sensor_column="entity_id")
    if rows.is_empty():
        return _build_table(rows, source, metadata)
    rows = _parse_states(rows, source)
    entities = rows.partition_by("entity_id")
    times = [entity["last_changed"].dt.epoch("us").to_numpy() for entity in entities]
    first, last = min(each[0] for each in times), max(each[-1] for each in times)
    steps = np.diff(np.unique(max(times, key=len)))
    step = max(np.median(steps) if len(steps) else 1e6, (last - first) / (_MAX_GRID_ROWS_PER_STATE * len(rows)))
    step = 1e6 / settings.rate if settings.rate else float(f"{step:.2g}")
    limits.INPUT_VALUES.check(len(entities) * (last - first) / step, source)
    grid = first + (step * np.arange((last - first) // step + 1)).astype(np.int64)
    held = []
    for entity, entity_times in zip(entities, times, strict=True):
        states = np.append(np.nan, entity["state"].to_numpy())[np.searchsorted(entity_times, grid, side="right")]
        columns = {"entity_id": entity[0, "entity_id"], "state": states, "last_changed": grid}
        held.append(pl.DataFrame(columns).cast({"last_changed": pl.Datetime("us", "UTC")}))
    notes.append("Each state is held until the entity's next change.")
    return _build_table(pl.concat(held), source, replace(metadata, notes=tuple(notes)))


def find_export_reader(head: str) -> ExportReader | None:
    """Return the reader for a text that starts with `head`, or None if it is not a database export."""
    if _INFLUX_SIGNATURE.match(head):
        return read_influx
    has_iso_times = re.search(r"T[\d:.]+(Z|[-+]\d\d:\d\d)", head)
    return read_home_assistant if _HOME_ASSISTANT_SIGNATURE.match(head) and has_iso_times else None
