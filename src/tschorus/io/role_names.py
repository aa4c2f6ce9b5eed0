"""Conventional names of label, group, id, time and sensor columns, and of sidecar files."""

import re
from collections.abc import Iterable
from functools import cache

from tschorus.data.columns import LABEL_NAMES, normalize_name, split_words
from tschorus.data.settings import UNIT_BY_NAME

# Each tuple of stems is in order of preference. A name may add one of `_SUFFIXES` to its stem, as subject_id does.
GROUP_NAMES = (
    *("group", "subject", "participant", "patient", "person", "user"),
    *("volunteer", "proband", "athlete", "wearer"),
)
RECORDING_NAMES = (
    *("id", "recording", "record", "rec", "case", "series", "sequence", "seq", "instance"),
    *("trial", "session", "run", "segment"),
)
ID_NAMES = (*RECORDING_NAMES, "machine", "device", "file", "sample")
REPETITION_NAMES = (*RECORDING_NAMES[1:], "take", "rep", "repetition", "set", "file", "sample")
ROW_INDEX_NAMES = ("index", "idx", "row", "no", "nr", "line", "counter", "indexlevel0")
DIMENSION_NAMES = ("variable", "channel", "dimension", "dim", "axis")
VARIABLE_NAMES = (
    *("sensor", "sensortype", *DIMENSION_NAMES),
    *("signal", "metric", "measurement", "parameter", "feature", "kind", "tag"),
)
VALUE_NAMES = ("value", "values", "val", "reading")
_SUFFIXES = ("", "id", "no", "nr", "num", "number", "name", "code", "index", "idx")

SHEET = "sheet"  # the option value that stands for the name of a worksheet or TDMS group

SENSOR_NAME_PATTERN = re.compile(
    r"(?<![a-z])((linear|total|user)[ _]?)?"
    r"(acc(el|elerometer|eleration)?|gyr(o|oscope)?|mag(n|netometer|netic[ _]field)?|gravity|orientation"
    r"|baro(meter)?|pressure|gps|location|ecg|emg|eeg|eda|gsr|ppg|bvp|hr|heart[ _]?rate|temp(erature)?|battery)"
    r"(?![a-z])",
    re.IGNORECASE,
)
_CHANNEL_PATTERN = re.compile(r"(ch|channel|sensor|signal|value|val|acc|gyro|mag|emg|eeg|ecg|axis|lead|[abcvxyz])\d*")
_JOINED_TIME_UNIT = re.compile(
    r"(.*?)(timestamp|time|elapsed|epoch|start|begin|end|stop|duration)(?:in)?"
    rf"({'|'.join(name for name in UNIT_BY_NAME if len(name) > 1)})"
)
_MEASUREMENT_PATTERN = re.compile(
    r"temp(erature)?|pressure|pos(ition)?|angle|level|speed|velocity|volt(s|age)?|current|distance|force|load|torque"
    r"|flow|height|depth|altitude|humidity|rpm|energy|power|strain|displacement|encoder|odometer|ramp|setpoint"
)
_WAVEFORM_PATTERN = re.compile(
    r"accel|gyro|magneto|quaternion|euler|vibration|^(z|z.axis.*|(a|g|w|gf)_?z)$"
    r"|(?<![a-z])(acc|gyr|mag|imu|vib|yaw|ecg|emg|eeg|exg|ppg|bvp|eda|gsr)[xyz]?(?![a-z])"
)
_ENTITY_NAMES = (
    *GROUP_NAMES,
    *("subj", "player", "speaker", "performer", "operator", "animal", "machine", "device", "serial"),
)
# These need a suffix. Without one, the column may hold an on/off state.
NUMBERED_ENTITY_NAMES = ("unit", "engine", "motor", "pump", "bearing", "rig", "asset", "vehicle")
_COUNTER_PATTERN = re.compile(r"counter|packet|seq(uence)?|index|idx|frame|tick|uptime|millis|micros|clock")
_SIDECAR_NAMES = (
    *("readme", "license", "licence", "changelog", "manifest", "description", "protocol", "summary"),
    *("meta", "metadata", "info", "notes", "annotation", "annotations", "labels", "events", "markers", "tags"),
    *("subjects", "participants", "demographics", "settings", "config", "calibration", "index"),
)


@cache
def _build_rank_table(stems: tuple[str, ...]) -> dict[str, tuple[int, bool]]:
    return {stem + suffix: (rank, suffix != "") for rank, stem in enumerate(stems) for suffix in _SUFFIXES}


def matches_stem(name: str, stems: tuple[str, ...]) -> bool:
    """Return whether the normalized `name` is one of `stems`, with an optional suffix."""
    return normalize_name(name) in _build_rank_table(stems)


def filter_by_stem(names: Iterable[str], stems: tuple[str, ...]) -> list[str]:
    """Return the `names` that match one of `stems`, in order of preference."""
    ranks = _build_rank_table(stems)
    return sorted((name for name in names if matches_stem(name, stems)), key=lambda name: ranks[normalize_name(name)])


def split_time_words(name: str) -> list[str]:
    """Like `split_words`, but also separate a unit from a word for a time, as in timeMs or ElapsedSeconds."""
    words: list[str] = []
    for word in split_words(re.sub(r"(?i)\bss?\.(ms|msec)\b", "s", name)):  # "ss.ms" is seconds with a fraction
        match = _JOINED_TIME_UNIT.fullmatch(word)
        words += filter(None, match.groups()) if match else [word]
    return words


def is_role_name(name: str) -> bool:
    """Return whether `name` is a conventional name of a label, group, id or time column."""
    return not name[:1].isdigit() and matches_stem(name, (*LABEL_NAMES, *GROUP_NAMES, "id", "time", "timestamp"))


def is_channel_name(name: str) -> bool:
    return bool(_CHANNEL_PATTERN.fullmatch(normalize_name(name)))


def is_measurement_name(name: str) -> bool:
    """Return whether `name` is a channel name or contains a physical quantity, such as "tank level"."""
    return is_channel_name(name) or any(
        _MEASUREMENT_PATTERN.fullmatch(word.rstrip("0123456789")) for word in split_words(name)
    )


def is_waveform_name(name: str) -> bool:
    """Return whether `name` denotes a motion sensor or a biosignal. Without z, x and y may be a position."""
    return bool(_WAVEFORM_PATTERN.search(name))


def is_entity_name(name: str) -> bool:
    """Return whether `name` denotes a person or a machine, such as "volunteer" or "engine_no"."""
    return matches_stem(name, _ENTITY_NAMES) or (
        matches_stem(name, NUMBERED_ENTITY_NAMES) and normalize_name(name) not in NUMBERED_ENTITY_NAMES
    )


def is_counter_name(name: str) -> bool:
    return bool(_COUNTER_PATTERN.search(normalize_name(name)))


def is_sidecar_name(name: str) -> bool:
    """Return whether a file or sheet name suggests notes or metadata."""
    return any(word in _SIDECAR_NAMES for word in split_words(name))
