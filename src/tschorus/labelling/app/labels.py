"""An immutable set of labelled intervals, and the edits that the page applies to it."""

import unicodedata
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from tschorus._utils import limits
from tschorus.data.columns import MISSING, find_change_points
from tschorus.data.recordings import Recording
from tschorus.errors import InputError
from tschorus.io.formats.text import MISSING_TEXT
from tschorus.labelling.app.runs import Runs

_MAX_NAME_LENGTH = 100


def _parse_number(name: str) -> float | None:
    try:
        return float(name)
    except ValueError:
        return None


def normalize_class_name(name: str) -> str:
    """Return `name` as a label table stores it. Raise InputError if a table cannot store it."""
    name = unicodedata.normalize("NFC", name.strip())
    if name.lower() in MISSING_TEXT:
        raise InputError(f"The class name {name!r} would be read as a missing label. Choose another.")
    if name.startswith("'") and name[1:].lstrip().startswith(("=", "+", "-", "@")):
        raise InputError(f"The class name {name!r} would be read without its apostrophe. Choose another.")
    if len(name) > _MAX_NAME_LENGTH or any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name):
        raise InputError(f"A class name must have at most {_MAX_NAME_LENGTH} characters, and no control characters.")
    return name


def _fill_missing(values: np.ndarray, fallback: np.ndarray) -> np.ndarray:
    return np.where(values == MISSING, fallback, values)


@dataclass(frozen=True)
class Labels:
    """The values of the runs index `classes`. No position has both a user's label and an accepted proposal."""

    classes: tuple[str, ...]
    user: Runs
    accepted: Runs

    @classmethod
    def from_recordings(cls, recordings: list[Recording], classes: tuple[str, ...] = ()) -> Self:
        """Collect the per-sample labels of `recordings`. New class names follow `classes`, in sorted order."""
        starts, names, is_proposal = [], [], []
        offset = 0
        for recording in recordings:
            column = recording.labels
            flags = np.zeros(len(recording), bool) if recording.is_proposal is None else recording.is_proposal
            rows = np.append(0, [] if column is None else find_change_points(2 * column.codes + flags)).astype(int)
            values = [None if column is None else column.get_value(row) for row in rows]
            names += [None if value is None else str(value) for value in values]
            starts += (offset + rows).tolist()
            is_proposal += flags[rows].tolist()
            offset += len(recording)
        classes = tuple(dict.fromkeys([*classes, *sorted({name for name in names if name is not None})]))
        limits.CLASSES.check(len(classes), "The labels")
        code_by_name: dict[str | None, int] = {name: code for code, name in enumerate(classes)}
        codes = np.array([code_by_name.get(name, MISSING) for name in [*names, None]])
        positions, is_accepted = np.array([*starts, offset]), np.array([*is_proposal, False])
        user, accepted = (np.where(mask, codes, MISSING) for mask in (~is_accepted, is_accepted))
        return cls(classes, Runs.from_steps(positions, user), Runs.from_steps(positions, accepted))

    @cached_property
    def combined(self) -> Runs:
        """The user's labels and the accepted proposals together."""
        return self.user.combine(self.accepted, _fill_missing)

    def get_code(self, name: str) -> int:
        if name not in self.classes:
            raise InputError(f"There is no class {name!r}. It may have been renamed in another tab.")
        return self.classes.index(name)

    def _validate_new_name(self, name: str, replaced: str | None = None) -> None:
        number = _parse_number(name)
        for other in self.classes:
            if number is not None and other != replaced and _parse_number(other) == number:
                raise InputError(f"The class names {name!r} and {other!r} would be read as one number.")

    def add_class(self, name: str) -> Self:
        name = normalize_class_name(name)
        if name in self.classes:
            return self
        self._validate_new_name(name)
        limits.CLASSES.check(len(self.classes) + 1, "The labels")
        return replace(self, classes=(*self.classes, name))

    def rename_class(self, name: str, new_name: str) -> Self:
        """If a class is already called `new_name`, merge the two."""
        self.get_code(name)
        new_name = normalize_class_name(new_name)
        if new_name not in self.classes:
            self._validate_new_name(new_name, replaced=name)
        if new_name in self.classes and new_name != name:
            classes = tuple(other for other in self.classes if other != name)
        else:
            classes = tuple(new_name if other == name else other for other in self.classes)
        codes = np.array([*(classes.index(new_name if other == name else other) for other in self.classes), MISSING])
        return type(self)(classes, *(runs.replace_values(codes[runs.values]) for runs in (self.user, self.accepted)))

    def assign(self, start: int, end: int, name: str | None) -> Self:
        """Give the positions `[start, end)` the class `name`, or with None remove their labels."""
        selection = Runs.from_intervals([start], [end], 0)
        code = MISSING if name is None else self.get_code(name)
        user = self.user.combine(selection, lambda values, mask: np.where(mask == 0, code, values))
        accepted = self.accepted.combine(selection, lambda values, mask: np.where(mask == 0, MISSING, values))
        return replace(self, user=user, accepted=accepted)

    def accept(self, proposals: Runs) -> Self:
        """Store `proposals` wherever the user has given no label. They replace earlier accepted proposals."""
        accepted = proposals.combine(self.accepted, _fill_missing)
        return replace(self, accepted=accepted.combine(self.user, lambda a, user: np.where(user < 0, a, MISSING)))
