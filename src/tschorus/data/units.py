"""Physical units of channels: their spellings, and the conversions between them.

A general units library does not fit sensor files, in which g is usually gravity and C is degrees Celsius.
"""

import math
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from tschorus.data.columns import match_name, normalize_name
from tschorus.errors import InputError

_PLACEHOLDERS = ("", "-", "--", "?", "na", "n/a", "none", "unknown", "a.u.", "au", "arb", "nu", "unitless")
_PREFIXES = {"p": 1e-12, "n": 1e-9, "u": 1e-6, "m": 1e-3, "c": 1e-2, "h": 1e2, "k": 1e3, "M": 1e6}
_PREFIX_WORDS = {"n": "nano", "u": "micro", "m": "milli", "c": "centi", "k": "kilo", "M": "mega"}
_BRACKETED_SUFFIX = re.compile(r"(?P<name>.*\S)\s*(?:\[(?P<square>[^\[\]]+)\]|\((?P<round>[^()]+)\))")
_GRAVITY = 9.80665
# By quantity: the spellings of each unit, its size in the quantity's base unit, and the prefixes that it takes.
_UNITS_BY_QUANTITY: dict[str, list[tuple[str, float, str]]] = {
    "voltage": [("V volt volts", 1, "numk")],
    "current": [("A amp amps ampere amperes", 1, "pnumk")],
    "resistance": [("Ω ohm ohms", 1, "mkM")],
    "conductance": [("S siemens", 1, "num")],
    "power": [("W watt watts", 1, "umkM")],
    "energy": [("J joule joules", 1, "mkM"), ("Wh", 3600, "mkM")],
    "force": [("N newton newtons", 1, "mkM"), ("lbf", 4.4482216152605, "")],
    "torque": [("Nm N.m N-m", 1, "mk")],
    "mass": [("g gram grams", 1, "umk"), ("lb lbs", 453.59237, "")],
    "length": [("m meter meters metre metres", 1, "numck"), ("in inch", 0.0254, ""), ("ft feet", 0.3048, "")],
    "speed": [("m/s m/sec", 1, "umc"), ("km/h kph kmh", 1 / 3.6, ""), ("mph", 0.44704, ""), ("in/s ips", 0.0254, "")],
    "acceleration": [("m/s2 m/s/s ms-2 m/sec2", 1, "mc"), ("g G gs g's", _GRAVITY, "um")],
    "angle": [("rad radian radians", 1, "um"), ("deg degree degrees", math.pi / 180, "m")],
    "rotation rate": [
        ("rad/s rad/sec", 1, "m"),
        ("deg/s deg/sec dps degrees/s", math.pi / 180, "m"),
        ("rpm", math.pi / 30, ""),
        ("Hz", math.tau, ""),
    ],
    "frequency": [("Hz hertz 1/s", 1, "mkM"), ("bpm 1/min /min beats/min", 1 / 60, "")],
    "magnetic field": [("T tesla", 1, "pnum"), ("G gauss", 1e-4, "m")],
    "pressure": [
        ("Pa pascal", 1, "hkM"),
        ("bar", 1e5, "m"),
        ("psi", 6894.757293168, ""),
        ("mmHg", 133.322387415, ""),
        ("cmH2O", 98.0665, ""),
        ("atm", 101325, ""),
    ],
    "time": [("s sec seconds", 1, "num"), ("min minutes", 60, ""), ("h hours", 3600, "")],
    "percentage": [("% percent pct %RH", 1, "")],
    "illuminance": [("lx lux", 1, "k")],
    "strain": [("strain ε", 1, "um")],
}
_TEMPERATURE_UNITS = (
    ("K kelvin degK", 1, 0),
    ("degC C celsius degreesC oC", 1, 273.15),
    ("degF F fahrenheit degreesF", 5 / 9, 459.67 * 5 / 9),
)


@dataclass(frozen=True)
class Conversion:
    """The affine map from values in one unit to values in another."""

    scale: float = 1.0
    offset: float = 0.0


def _normalize_spelling(unit: str) -> str:
    text = unicodedata.normalize("NFKC", unit.replace("\N{MASCULINE ORDINAL INDICATOR}", "°"))
    return re.sub(r"[\s^*·_]", "", text).replace("\N{GREEK SMALL LETTER MU}", "u").replace("°", "deg")


@cache
def _build_unit_table() -> dict[str, dict[str, Conversion]]:
    """Return by spelling and by quantity the conversion to the base unit."""
    table: dict[str, dict[str, Conversion]] = {}
    for quantity, units in _UNITS_BY_QUANTITY.items():
        for spellings, size, prefixes in units:
            factors = {"": 1.0} | {prefix: _PREFIXES[prefix] for prefix in prefixes}
            factors |= {_PREFIX_WORDS[prefix]: _PREFIXES[prefix] for prefix in prefixes if prefix in _PREFIX_WORDS}
            for spelling in spellings.split():
                for prefix, factor in factors.items():
                    table.setdefault(prefix + spelling, {})[quantity] = Conversion(size * factor)
    for spellings, scale, offset in _TEMPERATURE_UNITS:
        table |= {spelling: {"temperature": Conversion(scale, offset)} for spelling in spellings.split()}
    return table


@cache
def _parse_unit(unit: str) -> dict[str, Conversion]:
    """Return the unit's meaning for each quantity. Letter case may differ, unless that is ambiguous, as in mw."""
    table = _build_unit_table()
    text = _normalize_spelling(unit)
    if text in table:
        return table[text]
    matches = [meanings for spelling, meanings in table.items() if spelling.casefold() == text.casefold()]
    return matches[0] if matches and all(meanings == matches[0] for meanings in matches) else {}


def is_known_unit(unit: str) -> bool:
    return bool(_parse_unit(unit))


def clean_unit(unit: str | None) -> str | None:
    """Return a declared unit without brackets, or None for a placeholder such as "n/a"."""
    text = (unit or "").strip()
    if text[:1] + text[-1:] in ("[]", "()"):
        text = text[1:-1].strip()
    return None if text.lower() in _PLACEHOLDERS else text


def split_unit_suffix(name: str) -> tuple[str, str | None]:
    """Split a name such as "x [mg]" into "x" and "mg". Other text in brackets, as in "x (left)", is no unit."""
    match = _BRACKETED_SUFFIX.fullmatch(name.strip())
    unit = (match["square"] or match["round"]).strip() if match else ""
    return (match["name"], unit) if match and _parse_unit(unit) else (name, None)


def replace_unit_suffix(channel: str, unit: str | None) -> str:
    """Return the name of `channel` after its conversion to `unit`: "x [g]" for "x [mg]" and "g"."""
    name, named_unit = split_unit_suffix(channel)
    if not unit or not named_unit or named_unit.lower() == unit.lower():
        return channel
    return name + channel.removeprefix(name).replace(named_unit, unit.lower())


def match_channel(requested: str, channels: Collection[str]) -> str | None:
    """Return the only one of `channels` that has the `requested` name, or that name with another unit."""
    if match := match_name(requested, channels):
        return match
    name, unit = split_unit_suffix(requested)
    if unit is None:
        return None
    matches = [
        channel
        for channel, (other_name, other_unit) in zip(channels, map(split_unit_suffix, channels), strict=True)
        if other_unit and normalize_name(name) == normalize_name(other_name) and find_conversion(unit, other_unit)
    ]
    return matches[0] if len(matches) == 1 else None


def find_conversion(source_unit: str, target_unit: str) -> Conversion | None:
    """Return the conversion between two units, or None if they are not known to measure one quantity."""
    source_meanings, target_meanings = _parse_unit(source_unit), _parse_unit(target_unit)
    for quantity, source in source_meanings.items():
        if target := target_meanings.get(quantity):
            return Conversion(source.scale / target.scale, (source.offset - target.offset) / target.scale)
    source_key, target_key = (_normalize_spelling(unit).casefold().rstrip("s.") for unit in (source_unit, target_unit))
    return Conversion() if source_key == target_key else None


def find_conversions(
    channels: Sequence[str], units: Sequence[str | None], target_units: Sequence[str | None], source: str, target: str
) -> dict[int, Conversion]:
    """Return by channel index the conversions from `units` to `target_units`. An undeclared unit matches any.

    `source` and `target` name the two sides in the `InputError` for units that cannot be converted.
    """
    conversions = {}
    for index, (unit, target_unit) in enumerate(zip(units, target_units, strict=False)):
        if not unit or not target_unit or unit == target_unit:
            continue
        conversion = find_conversion(unit, target_unit)
        if conversion is None:
            raise InputError(
                f"The channel {channels[index] if channels else index!r} is in {unit!r} in {source}, but in "
                f"{target_unit!r} in {target}, and these units cannot be converted. Correct the unit in the file, "
                "or skip the file with `exclude`, or fit on the other channels with `channels`."
            )
        if conversion != Conversion():
            conversions[index] = conversion
    return conversions


def apply_conversions(values: np.ndarray, conversions: dict[int, Conversion]) -> np.ndarray:
    """Return `(channels, time)` values with `conversions` applied. The input is not modified."""
    if not conversions:
        return values
    converted = np.array(values, dtype=np.float64, ndmin=2)
    for index, conversion in conversions.items():
        converted[index] = converted[index] * conversion.scale + conversion.offset
    return converted
