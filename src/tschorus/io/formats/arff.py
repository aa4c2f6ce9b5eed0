"""ARFF files, with one attribute per timestep, or with all channels in a relational attribute."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tschorus._utils import limits
from tschorus.data.columns import find_name, format_list, match_name, normalize_name
from tschorus.data.dataset import Dataset
from tschorus.data.settings import ReadSettings
from tschorus.errors import InputError
from tschorus.io.formats.case_lines import ParsedCase, collect_cases, iter_content_lines, parse_values, read_header_tags
from tschorus.io.formats.text import is_number
from tschorus.io.role_names import GROUP_NAMES, filter_by_stem, matches_stem

# A quote starts a string only at the start of a cell, so o'clock needs no escaping.
_QUOTED = re.compile(r"""(?<![^\s,{])(?:'((?:[^'\\]++|\\.)*+)'|"((?:[^"\\]++|\\.)*+)")""")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_WEIGHT = re.compile(r"\{\s*[-+.\deE]+\s*\}$")
# Delimits the index that replaces a quoted string while a line is split into cells.
_PLACEHOLDER = "\0"

_LABEL_NAMES = ("class", "label", "target", "classlabel", "classval", "activity")
_GROUP_NAMES = (*GROUP_NAMES, "machine")
_ID_NAMES = ("id", "index", "caseid", "instance", "instanceid")


@dataclass(frozen=True)
class _Attribute:
    name: str
    kind: str  # numeric, nominal, string, date or relational
    values: tuple[str, ...] = ()  # the allowed values of a nominal attribute
    length: int = 0  # the number of attributes nested in a relational attribute


def _unescape_text(text: str) -> str:
    return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), text)


class _MaskedLine:
    """A line without its comment, with quoted strings masked so that their commas and braces are not syntax."""

    def __init__(self, line: str) -> None:
        self._quoted_strings: list[str] = []
        line = line.replace(_PLACEHOLDER, "")
        masked = _QUOTED.sub(self._mask_quoted, line) if "'" in line or '"' in line else line
        self.masked = re.split(r"\s%", masked, maxsplit=1)[0].strip() if "%" in masked else masked.strip()

    def _mask_quoted(self, quoted: re.Match[str]) -> str:
        self._quoted_strings.append(_unescape_text(quoted[1] or quoted[2] or ""))
        return f"{_PLACEHOLDER}{len(self._quoted_strings) - 1}{_PLACEHOLDER}"

    def unmask(self, cell: str) -> str:
        parts = cell.strip().split(_PLACEHOLDER)
        return "".join(self._quoted_strings[int(part)] if index % 2 else part for index, part in enumerate(parts))

    def split_cells(self, masked: str) -> list[str]:
        """Split at commas and tabs, or at spaces if `masked` contains neither."""
        if "\t" in masked:
            masked = re.sub(r"\s*,\s*|\t\s*", ",", masked)
        cells = masked.split(",") if "," in masked else masked.split()
        return [self.unmask(cell) if _PLACEHOLDER in cell else cell.strip() for cell in cells]


def _parse_attribute(declaration: str) -> _Attribute:
    line = _MaskedLine(declaration)
    parts = re.fullmatch(r"([^\s{]+)\s*(?:\{(.*)\}|\s(\w+).*)", line.masked)
    if parts and parts[2] is not None:
        return _Attribute(line.unmask(parts[1]), "nominal", tuple(line.split_cells(parts[2].strip())))
    kind = parts[3].lower() if parts else ""
    if not parts or kind not in ("numeric", "real", "integer", "string", "date", "relational"):
        raise InputError(f"expected a name and a type after @attribute, found {declaration[:60]!r}")
    return _Attribute(line.unmask(parts[1]), "numeric" if kind in ("real", "integer") else kind)


def _parse_attributes(tags: list[tuple[str, str]]) -> list[_Attribute]:
    """Return the top-level attributes. Those nested in a relational attribute are only counted."""
    attributes: list[_Attribute] = []
    is_nested = False
    for tag, declaration in tags:
        if tag == "end":
            is_nested = False
        elif tag == "attribute" and is_nested:
            attributes[-1] = replace(attributes[-1], length=attributes[-1].length + 1)
        elif tag == "attribute":
            attributes.append(_parse_attribute(declaration))
            is_nested = attributes[-1].kind == "relational"
    if not attributes:
        raise InputError("the header declares no attributes")
    return attributes


def _get_sparse_defaults(attributes: list[_Attribute]) -> list[str]:
    """Return the value of each attribute that a sparse row omits: zero, or the first nominal value."""
    return [
        attribute.values[0] if attribute.values else "0" if attribute.kind == "numeric" else "?"
        for attribute in attributes
    ]


def _split_row(text: str, sparse_defaults: list[str]) -> tuple[list[str], bool]:
    """Return the cells of a dense or sparse row, and whether it ends in an instance weight."""
    line = _MaskedLine(text)
    unweighted = _WEIGHT.sub("", line.masked) if line.masked.endswith("}") else line.masked
    has_weight = unweighted != line.masked
    masked = unweighted.rstrip(", \t") if has_weight else unweighted
    if not (masked.startswith("{") and masked.endswith("}")):
        cells = line.split_cells(masked)
        return cells[:-1] if cells[len(sparse_defaults) :] == [""] else cells, has_weight
    cells = list(sparse_defaults)
    for entry in filter(str.strip, masked[1:-1].split(",")):
        index, *value = entry.split(maxsplit=1)
        if not (value and index.isdecimal() and int(index) < len(cells)):
            entry_text = line.unmask(entry)[:40]
            raise InputError(f"expected an index from 0 to {len(cells) - 1} and a value, found {entry_text!r}")
        cells[int(index)] = line.unmask(value[0])
    return cells, has_weight


@dataclass(frozen=True)
class _Roles:
    """Indices into the list of attributes."""

    series: list[int]
    label: int | None
    group: int | None


def _find_attribute(
    attributes: list[_Attribute], requested: str | None, default_names: tuple[str, ...], lenient: bool
) -> int | None:
    """Return the index of the attribute `requested`, or else of one that matches `default_names`."""
    names = [attribute.name for attribute in attributes]
    if requested and (not lenient or match_name(requested, names)):
        return names.index(find_name(requested, names, "attribute", "it"))
    return next(map(names.index, filter_by_stem(names, default_names)), None)


def _infer_label_index(attributes: list[_Attribute], unassigned: list[int]) -> int | None:
    """Return the last attribute, which is the class by convention, or else the only nominal attribute."""
    last = len(attributes) - 1
    is_relational = any(attribute.kind == "relational" for attribute in attributes)
    kinds = ("nominal", "string", "numeric") if is_relational else ("nominal", "string")
    if last in unassigned and attributes[last].kind in kinds:
        return last
    nominal = [index for index in unassigned if attributes[index].kind == "nominal"]
    return nominal[0] if len(nominal) == 1 else None


def _select_series_indices(attributes: list[_Attribute], unused: list[int]) -> list[int]:
    """Return the series attributes, excluding those like activity_id that would leak the label or group."""
    unassigned = [index for index in unused if not matches_stem(attributes[index].name, (*_LABEL_NAMES, *_GROUP_NAMES))]
    for kind in ("relational", "numeric"):
        if indices := [index for index in unassigned if attributes[index].kind == kind]:
            return indices
    if numeric_nominals := [index for index in unassigned if all(map(is_number, attributes[index].values or ["?"]))]:
        return numeric_nominals  # such as a series of {0,1}
    raise InputError("it has no numeric or relational attributes to use as the series")


def _assign_roles(
    attributes: list[_Attribute], label_name: str | None, group_name: str | None, lenient: bool
) -> _Roles:
    label = _find_attribute(attributes, label_name, _LABEL_NAMES, lenient)
    group = _find_attribute(attributes, group_name, _GROUP_NAMES, lenient)
    if group is not None and group == label:
        label, group = (None, group) if group_name and not label_name else (label, None)
    unassigned = [
        index
        for index, attribute in enumerate(attributes)
        if index not in (label, group) and normalize_name(attribute.name) not in _ID_NAMES
    ]
    if label is None:
        label = _infer_label_index(attributes, unassigned)
    if label is None and not group_name and group == len(attributes) - 1:  # the task is subject identification
        return _Roles(_select_series_indices(attributes, unassigned), label=group, group=None)
    return _Roles(_select_series_indices(attributes, [index for index in unassigned if index != label]), label, group)


def _get_text_cell(cells: list[str], index: int | None, attributes: list[_Attribute]) -> str | None:
    if index is None or cells[index] == "?":
        return None
    attribute = attributes[index]
    cell = cells[index]
    if not cell:
        raise InputError(f"{attribute.name} is missing")
    if attribute.values and cell not in attribute.values:
        raise InputError(f"the label {cell[:40]!r} is not declared in the header: {format_list(attribute.values)}")
    if attribute.kind == "numeric" and not is_number(cell):
        raise InputError(f"{attribute.name} is {cell[:40]!r}, not a number")
    return cell


def _parse_relational_cell(cell: str, length: int) -> list[np.ndarray]:
    rows = [row.replace("\t", ",").split(",") for row in cell.splitlines()]
    for row in rows:
        if len(row) != length:
            raise InputError(f"found {len(row)} values where the header declares {length}")
    return [parse_values(row) for row in rows]


def _parse_case(cells: list[str], attributes: list[_Attribute], roles: _Roles) -> ParsedCase:
    if len(cells) != len(attributes):
        raise InputError(f"found {len(cells)} values where the header declares {len(attributes)}")
    if attributes[roles.series[0]].kind == "relational":
        blocks = [_parse_relational_cell(cells[index], attributes[index].length) for index in roles.series]
        channels = [channel for block in blocks for channel in block]
    else:
        channels = [parse_values([cells[index] for index in roles.series])]
    return ParsedCase(
        channels, _get_text_cell(cells, roles.label, attributes), _get_text_cell(cells, roles.group, attributes)
    )


def _parse_numeric_labels(labels: np.ndarray) -> np.ndarray:
    values = parse_values(labels.tolist())
    return values if (values % 1).any() else values.astype(int)


def _describe_roles(attributes: list[_Attribute], roles: _Roles) -> str:
    parts = [f"series = {format_list([attributes[index].name for index in roles.series])}"]
    for role, index in (("label", roles.label), ("group", roles.group)):
        if index is not None:
            parts.append(f"{role} = {attributes[index].name}")
    unused = sorted(set(range(len(attributes))) - {*roles.series, roles.label, roles.group})
    if unused:
        parts.append(f"not used = {format_list([attributes[index].name for index in unused])}")
    return f"Attributes: {'; '.join(parts)}."


def read_arff(path: Path, settings: ReadSettings, split: str | None, lenient: bool) -> Dataset:
    """Read an ARFF file. If `lenient`, as at prediction, `settings.label` and `settings.group` may be absent."""
    label, group, encoding = settings.label, settings.group, settings.encoding
    lines = iter_content_lines(path, encoding)
    tags = read_header_tags(path, lines)
    try:
        attributes = _parse_attributes(tags)
        roles = _assign_roles(attributes, label, group, lenient)
    except InputError as error:
        raise InputError(f"{path}: {str(error).rstrip('.')}.") from None
    sparse_row_count = sum(line.lstrip().startswith("{") for _, line in iter_content_lines(path, encoding))
    limits.INPUT_VALUES.check(sparse_row_count * len(attributes), path)
    sparse_defaults = _get_sparse_defaults(attributes)
    weight_flags = []

    def parse_line(line: str) -> ParsedCase:
        cells, has_weight = _split_row(line, sparse_defaults)
        weight_flags.append(has_weight)
        return _parse_case(cells, attributes, roles)

    data = collect_cases(path, lines, parse_line)
    labels = data.y
    if labels is not None and roles.label is not None and attributes[roles.label].kind == "numeric":
        labels = _parse_numeric_labels(labels)
    notes = [_describe_roles(attributes, roles)]
    if any(weight_flags):
        notes.append(f"{sum(weight_flags):,} row(s) end in a weight, which is not used: every case counts once.")
    return replace(data, y=labels, settings=ReadSettings(label=label, group=group), notes=notes)
