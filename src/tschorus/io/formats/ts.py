"""The .ts format of aeon and sktime: colon-separated channels of comma-separated values, and then the label."""

import re
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import numpy as np

from tschorus._utils import limits
from tschorus.data.dataset import Dataset
from tschorus.data.settings import ReadSettings
from tschorus.errors import InputError
from tschorus.io.formats.case_lines import ParsedCase, collect_cases, iter_content_lines, parse_values, read_header_tags
from tschorus.io.formats.text import is_number

_PAIR = re.compile(r"\(([^()]*),([^(),]*)\)")  # (timestamp,value)
_TOKEN = re.compile(r"\([^()]*\)|:")


@dataclass(frozen=True)
class _Header:
    has_timestamps: bool
    has_labels: bool
    has_targets: bool  # regression targets instead of class labels
    classes: str  # space-separated; a class name may also contain spaces
    length: int | None
    n_channels: int | None

    @classmethod
    def from_tags(cls, tags: dict[str, str]) -> _Header:
        true_tags = {tag for tag, text in tags.items() if text.lower().startswith("true")}
        length = tags.get("serieslength", "") if "equallength" in true_tags else ""
        n_channels = "1" if "univariate" in true_tags else tags.get("dimensions", "")
        return cls(
            has_timestamps="timestamps" in true_tags,
            has_labels="classlabel" in true_tags or "targetlabel" in true_tags,
            has_targets="targetlabel" in true_tags,
            classes=tags.get("classlabel", "")[len("true") :].strip() if "classlabel" in true_tags else "",
            length=int(length) if length.isdigit() else None,
            n_channels=int(n_channels) if n_channels.isdigit() else None,
        )


def _split_fields(line: str) -> list[str]:
    """Split `line` at the colons that are not inside a (timestamp,value) pair."""
    colons = [token.start() for token in _TOKEN.finditer(line) if token[0] == ":"]
    return [line[start + 1 : end] for start, end in zip([-1, *colons], [*colons, len(line)], strict=True)]


def _normalize_words(text: str) -> str:
    return " ".join(re.sub(r"""["',]""", " ", text).split())


def _parse_label(field: str, classes: str) -> str:
    label = field.strip()
    if len(label) > 1 and label[0] == label[-1] and label[0] in "'\"":
        label = label[1:-1]
    if not label:
        raise InputError("the label is missing")
    words, declared = f" {_normalize_words(label)} ", f" {_normalize_words(classes)} "
    if not classes or words in declared:
        return label
    # sktime and aeon ignore letter case, so another spelling is the declared class.
    if match := re.search(re.escape(words), declared, re.IGNORECASE):
        return match[0].strip()
    raise InputError(f"the label {label[:40]!r} is not declared in the header: {classes}")


def _parse_timestamp(timestamp: str) -> int | float | datetime:
    timestamp = timestamp.strip()
    if re.fullmatch(r"-?\d+", timestamp):  # a float would lose nanoseconds
        return int(timestamp)
    try:
        return float(timestamp) if is_number(timestamp) else datetime.fromisoformat(timestamp)
    except ValueError:
        raise InputError(
            f"the timestamp {timestamp[:40]!r} is neither a number nor a date like 2024-05-14 09:00:00, "
            "so the channels cannot be aligned"
        ) from None


def _align_channels(fields: list[str]) -> list[np.ndarray]:
    """Return the channels on the union of their timestamps, with NaN where a channel has no value."""
    timestamps = []
    channels = []
    for field in fields:
        if unexpected := _PAIR.sub("", field).strip(", \t?"):
            raise InputError(f"expected pairs of (timestamp,value), found {unexpected[:40]!r}")
        pairs = _PAIR.findall(field)
        timestamps.append([timestamp for timestamp, _ in pairs])
        channels.append(parse_values([value for _, value in pairs]))
    if all(channel_timestamps == timestamps[0] for channel_timestamps in timestamps):
        return channels

    times = [[_parse_timestamp(timestamp) for timestamp in channel_timestamps] for channel_timestamps in timestamps]
    try:
        step_by_time = {time: step for step, time in enumerate(sorted(set().union(*times)))}
    except TypeError:
        raise InputError("the timestamps mix numbers, local dates and dates with a time zone") from None
    limits.INPUT_VALUES.check(len(channels) * len(step_by_time), "the aligned channels")
    aligned = np.full((len(channels), len(step_by_time)), np.nan)
    for index, channel_times in enumerate(times):
        if len(set(channel_times)) < len(channel_times):
            raise InputError(f"channel {index + 1} has a timestamp twice, so the channels cannot be aligned")
        aligned[index, [step_by_time[time] for time in channel_times]] = channels[index]
    return list(aligned)


def _parse_case(line: str, header: _Header) -> ParsedCase:
    fields = _split_fields(line) if header.has_timestamps else line.split(":")
    if header.has_labels and len(fields) < 2:
        raise InputError("there is no label after a colon")
    label = _parse_label(fields.pop(), header.classes) if header.has_labels else None
    if header.n_channels not in (None, len(fields)):
        raise InputError(f"the case has {len(fields)} channel(s), but the header declares {header.n_channels}")
    if header.has_timestamps:
        return ParsedCase(_align_channels(fields), label)
    channels = [parse_values(field.split(",")) for field in fields]
    for channel in channels:
        if header.length not in (None, len(channel)):
            raise InputError(f"a channel has {len(channel)} values, but the header declares {header.length}")
    return ParsedCase(channels, label)


def read_ts(path: Path, settings: ReadSettings, split: str | None, lenient: bool) -> Dataset:
    lines = iter_content_lines(path, settings.encoding)
    header = _Header.from_tags(dict(read_header_tags(path, lines)))
    data = collect_cases(path, lines, lambda line: _parse_case(line, header))
    if header.has_targets and data.y is not None and all(map(is_number, data.y)):
        return replace(data, y=parse_values(data.y.tolist()))
    return data
