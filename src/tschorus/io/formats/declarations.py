"""Extracts what the header rows of a text table declare: rate, start time, units, column names and missing values."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from tschorus.data.clocks import SECONDS_PER_UNIT
from tschorus.data.columns import STEP_NAMES, TIME_WORDS, normalize_name, split_words
from tschorus.data.settings import UNIT_BY_NAME, ReadSettings
from tschorus.io.formats.device_metadata import convert_start_time
from tschorus.io.formats.headers import Header
from tschorus.io.formats.table import TableMetadata
from tschorus.io.formats.text import is_number, is_timestamp, parse_number

MAX_METADATA_LINE_LENGTH = 4000
_MIN_GENERATED_LINE_COUNT = 5  # more lines than a title that a person typed
_NUMBER = r"(?P<number>\d+(?:[.,]\d+)?(?:e[-+]?\d+)?)"
_GAP = r"""[\s:=,;|"']{0,12}"""
_VALUE = rf"{_GAP}(?:[(\[](?P<key_unit>[\w/]+)[)\]])?{_GAP}{_NUMBER}(?![\d:]){_GAP}(?P<unit>[^\W\d]*)"
_RATE = re.compile(
    r"(?<![a-z])(?:(?:sampl(?:e|ing)|output|frame|data|scan|acquisition|measurement|update|export)[ _]?"
    rf"(?:rate|freq(?:uency)?)(?:[ _]?hz)?|fs|s?rate(?=\W*[\d.,]+ ?k?hz)|abtastrate|samples per second){_VALUE}",
    re.IGNORECASE,
)
_INTERVAL = re.compile(
    rf"(?<![a-z])(?:(?:sampl(?:e|ing)|time|logging)[ _]?(?:interval|period|step)|interval|delta[ _]?t|dt){_VALUE}",
    re.IGNORECASE,
)
_CLOCK_INTERVAL = re.compile(r"(?:period|interval)\W*(?:hh:mm:ss)?\W*(\d\d):(\d\d):(\d\d)", re.IGNORECASE)
_FREQUENCY = re.compile(rf"(?<![\d.,-]){_NUMBER} ?(?P<key_unit>)(?P<unit>k?hz)\b", re.IGNORECASE)
_SAMPLED_AT = re.compile(rf"\b(?P<verb>(?:sampled|recorded|logged) )?at {_FREQUENCY.pattern}", re.IGNORECASE)
_START = re.compile(
    r"^\W*(?:(?:recording |session )?start(?:ed)?(?:[ _]?(?:date|time|at))*|date\W?time)\W{1,8}"
    r"(\d{4})[-/](\d\d)[-/](\d\d)[ T_](\d\d):(\d\d):(\d\d)(?:[.,:](\d{1,6}))?\W*$",
    re.IGNORECASE | re.MULTILINE,
)
_MISSING_VALUE = re.compile(r"(?:missing|no[ _]?data|fill[ _]?value)[^\d\n]{0,100}?(-9{3,}[\d.]*)", re.IGNORECASE)
_STRING_LIST = re.compile(r"""["'](\w+)["']: ?\[((?:["'][^"'\]]*["'],? ?)+)\]""")
_HERTZ_PER_UNIT = {"hz": 1, "khz": 1e3, "mhz": 1e6, "ks": 1e3, "ksps": 1e3}


def _parse_rate(match: re.Match[str]) -> float:
    unit = (match["key_unit"] or match["unit"]).lower().removesuffix("/s")
    return parse_number(match["number"]) * _HERTZ_PER_UNIT.get(unit, 1)


def _parse_interval(match: re.Match[str]) -> float:
    """Return the interval in seconds, or 0 if its unit is unknown. A small number without a unit is in seconds."""
    number = parse_number(match["number"])
    unit = UNIT_BY_NAME.get((match["key_unit"] or match["unit"] or ("s" if number < 0.1 else "")).lower())
    return number * SECONDS_PER_UNIT[unit] if unit else 0


def _find_rate(lines: list[str], names: list[str], settings: ReadSettings) -> float | None:
    """Return the rate that the metadata `lines` declare, or None if they declare none or several."""
    text = "\n".join(lines)
    intervals = [_parse_interval(match) for line in lines for match in _INTERVAL.finditer(line)]
    intervals += [3600 * int(h) + 60 * int(m) + int(s) for h, m, s in _CLOCK_INTERVAL.findall(text)]
    rates = [_parse_rate(match) for line in lines for match in _RATE.finditer(line)]
    rates += [1 / interval for interval in intervals if interval]
    if not rates and settings.rate is None:  # a number without a key is weaker evidence than the option
        is_generated = len(lines) >= _MIN_GENERATED_LINE_COUNT and bool(re.search(r"(?i)start.?time", text))
        rates = [_parse_rate(match) for match in _SAMPLED_AT.finditer(text) if match["verb"] or is_generated]
        if normalize_name(names[0]) == "frame":  # a table that counts frames has its rate on a line of its own
            rates += [parse_number(cell) for line in lines if is_number(cell := line.strip(' \t\r\n,;"'))]
    if not rates or not 1e-9 < min(rates) <= max(rates) <= min(1.01 * min(rates), 1e12):
        return None
    return float(f"{rates[0]:.7g}")


def _find_column_rates(header: Header, names: list[str]) -> dict[str, float]:
    """Return the rates in an attribute row such as `2000 Hz, 148.1 Hz`."""
    rates = {
        name: _parse_rate(match)
        for row in header.attribute_rows
        for name, cell in zip(names, row.cells, strict=False)
        if (match := _FREQUENCY.fullmatch(cell))
    }
    return {name: rate for name, rate in rates.items() if 1e-9 < rate < 1e12}


def find_declared_names(lines: list[str], width: int) -> tuple[list[str], list[str]]:
    """Return the column names in a JSON list of the metadata `lines`, and those that a second list calls signals."""
    lists: dict[str, list[str]] = defaultdict(list)
    for key, items in _STRING_LIST.findall("\n".join(lines)):
        lists[key.lower()] += re.findall(r"""["']([^"']*)["']""", items)  # several devices repeat a key
    names: list[str] = next(
        (items for key, items in lists.items() if len(items) == width and re.match("col|field|name", key)), []
    )
    return names, next((items for items in lists.values() if set(items) < set(names)), names)


def find_missing_values(lines: list[str]) -> list[str]:
    """Return the numbers that the metadata `lines` declare to mean a missing value."""
    return [value.rstrip(".") for line in lines for value in _MISSING_VALUE.findall(line)]


def read_declarations(
    header: Header, lines: list[str], names: list[str], first_row: list[str], settings: ReadSettings
) -> TableMetadata:
    """Return the metadata that `header` declares. `lines` is the text of its metadata rows."""
    units = dict(zip(names, header.units.cells, strict=False)) if header.units else {}
    note = header.describe()
    metadata = TableMetadata(
        rate=_find_rate(lines, names, settings) if lines else None,
        column_rates=_find_column_rates(header, names),
        units={name: bare for name, unit in units.items() if (bare := re.sub(r"^[(\[](.*)[)\]]$", r"\1", unit))},
        notes=(note,) if note else (),
    )
    start = _START.search("\n".join(lines))
    if start is None or any(map(is_timestamp, first_row)):
        return metadata
    if any(word in (*TIME_WORDS, *STEP_NAMES, *UNIT_BY_NAME, "t") for name in names for word in split_words(name)):
        return metadata  # label tables and predictions refer to the time column
    with suppress(ValueError):
        start_time = datetime.fromisoformat("{}-{}-{}T{}:{}:{}.{}0".format(*start.groups("")))
        return replace(metadata, start=convert_start_time(start_time))
    return metadata
