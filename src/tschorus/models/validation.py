"""Validation of estimator parameters, and of new input against the training input."""

import warnings
from collections.abc import Collection
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from tschorus.data.cases import Cases, as_cases, check_axis_order
from tschorus.data.columns import find_name, format_list
from tschorus.data.dataset import Dataset
from tschorus.data.layouts import find_series_columns, is_dataframe
from tschorus.data.settings import Layout
from tschorus.data.windows import Windows
from tschorus.errors import InputError

# A case is out of range if it is longer than the longest training case, or shorter than the shortest, by this factor.
_MAX_LENGTH_RATIO = 2


def validate_positive_integer(name: str, value: object) -> int:
    if not (isinstance(value, Integral) and int(value) > 0):
        raise InputError(f"`{name}={value!r}` must be a positive integer.")
    return int(value)


def validate_fraction(name: str, value: object, maximum: float | None = None) -> float:
    """Return `value` if it is above 0 and below 1, or at most `maximum` if that is given."""
    if isinstance(value, Real) and 0 < float(value) < 1 and (maximum is None or float(value) <= maximum):
        return float(value)
    bounds = "strictly between 0 and 1" if maximum is None else f"above 0 and at most {maximum}"
    raise InputError(f"`{name}={value!r}` must be a number {bounds}.")


def validate_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not (isinstance(value, str) and value in choices):
        raise InputError(f"`{name}={value!r}` must be one of {', '.join(choices)}.")
    return value


def validate_sample_weight(sample_weight: Any, n_cases: int) -> np.ndarray:
    """Return `(n_cases,)` float64 weights. A scalar applies to every case."""
    try:
        weights = np.asarray(sample_weight, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"`sample_weight` must contain numbers: {error}") from error
    if weights.ndim == 0:
        weights = np.full(n_cases, weights)
    if weights.shape != (n_cases,):
        raise InputError(f"`sample_weight` must have shape ({n_cases},), got {weights.shape}.")
    is_invalid = ~np.isfinite(weights) | (weights < 0)
    if is_invalid.any():
        index = is_invalid.argmax()
        raise InputError(f"Case {index} has the `sample_weight` {weights[index]}, which must be finite and 0 or more.")
    if not weights.any():
        raise InputError("Every `sample_weight` is zero. At least one weight must be non-zero.")
    return weights


def _get_column_names(X: Any) -> tuple[str, ...] | None:
    """Return the column names of a frame, which for a nested frame are its channels. None for any other input."""
    return tuple(find_series_columns(X).values() or map(str, X.columns)) if is_dataframe(X) else None


def _select_columns(frame: Any, indices: list[int]) -> Any:
    return getattr(frame, "iloc", frame)[:, indices]


def are_default_column_names(names: tuple[str, ...]) -> bool:
    """Return whether `names` are those that pandas or Polars assigns to unnamed columns."""
    return all(name.removeprefix("column_") == str(index) for index, name in enumerate(names))


@dataclass(frozen=True)
class TrainingInput:
    """The shape and names of a model's training input."""

    n_channels: int
    min_length: int | None  # in steps; None if a format 1 file did not store it
    max_length: int | None
    windowed: bool  # whether the cases were windows of recordings
    columns: tuple[str, ...] | None  # of a frame with one row per case: its time steps, or its channels if nested
    layout: Layout | None  # of a Dataset

    @classmethod
    def from_cases(cls, X: Any, cases: Cases) -> Self:
        """`cases` must be `as_cases(X)`. Raise InputError if the channel and time axes are evidently swapped."""
        check_axis_order(X, cases)
        is_frame_list = cases.channel_names and not isinstance(X, Dataset | Cases) and not is_dataframe(X)
        return cls(
            n_channels=cases.n_channels,
            min_length=int(cases.lengths.min()),
            max_length=int(cases.lengths.max()),
            windowed=isinstance(cases.source, Windows),
            columns=tuple(cases.channel_names or ()) if is_frame_list else _get_column_names(X),
            layout=X.layout if isinstance(X, Dataset) else None,
        )

    @property
    def channel_names(self) -> tuple[str, ...] | None:
        """The channel names of a training Dataset or nested frame."""
        if self.layout:
            return self.layout.channels
        return self.columns if self.columns and len(self.columns) == self.n_channels else None

    def align_input(self, X: Any) -> Cases:
        """Return the cases of `X`, with named channels or columns in the training order."""
        if isinstance(X, Dataset):
            cases = as_cases(X.align_channels(self.layout))
            if self.layout is None and X.channels is not None:
                cases = self._reorder_channels(cases, tuple(X.channels))
        else:
            cases = as_cases(self._reorder_columns(X) if is_dataframe(X) else X)
            if cases.channel_names and not is_dataframe(X) and not isinstance(X, Cases):
                cases = self._select_named_channels(cases, tuple(cases.channel_names))
        cases.require_channels(self.n_channels)
        return cases

    def _select_named_channels(self, cases: Cases, names: tuple[str, ...]) -> Cases:
        """Match the columns of a list of frames by name. Additional ones are ignored, as they are in a Dataset."""
        expected = self.channel_names
        if not expected or names == expected or are_default_column_names(names) or are_default_column_names(expected):
            return cases
        order = [names.index(find_name(name, names, "column", "Case 0")) for name in expected]
        return Cases([case[order] for case in cases.source], cases.lengths, len(order), channel_names=expected)

    def _reorder_channels(self, cases: Cases, names: tuple[str, ...]) -> Cases:
        """Reorder a Dataset's channels after training on a nested frame, which has no layout."""
        expected = self.channel_names or ()
        if names == expected or sorted(names) != sorted(expected):
            return cases
        order = [names.index(name) for name in expected]
        return replace(cases, source=[case[order] for case in cases.source], channel_names=expected)

    def _reorder_columns(self, frame: Any) -> Any:
        series_columns = find_series_columns(frame)
        columns = series_columns or dict(enumerate(map(str, frame.columns)))
        names = tuple(columns.values())
        expected = (self.columns or self.channel_names) if series_columns else self.columns
        if expected is None or names == expected:
            return frame
        indices = {name: index for index, name in columns.items()}
        missing = [name for name in expected if name not in indices]
        unexpected = sorted(indices.keys() - expected, key=indices.__getitem__)
        is_unique = len(indices) == len(names) and len(set(expected)) == len(expected)
        is_positional = are_default_column_names(names) or are_default_column_names(expected)
        # Additional named channels are ignored, as they are in a Dataset. Additional time steps cannot be.
        if is_unique and not missing and (not unexpected or (series_columns and not is_positional)):
            metadata_indices = [index for index in range(len(frame.columns)) if index not in columns]
            return _select_columns(frame, [indices[name] for name in expected] + metadata_indices)
        if is_positional:
            return frame
        advice = "Rename its columns." if series_columns else "To match time steps by position, pass X.to_numpy()."
        raise InputError(
            f"The columns of `X` differ from those of training. Missing: {format_list(missing) or 'none'}. "
            f"New: {format_list(unexpected) or 'none'}. {advice}"
        )

    def check_lengths(self, cases: Cases) -> None:
        """Raise an error for lengths out of range after training on windows. Whole series may vary, so only warn."""
        if self.min_length is None or self.max_length is None:
            return
        is_too_short = cases.lengths * _MAX_LENGTH_RATIO < self.min_length
        is_too_long = cases.lengths > self.max_length * _MAX_LENGTH_RATIO
        indices = np.flatnonzero(is_too_short | is_too_long).tolist()
        if self.windowed:
            # Trailing missing values reduce `cases.lengths`, so the window's full length is checked.
            indices = [index for index in indices if np.shape(cases.source[index])[-1] != self.max_length]
        if not indices:
            return
        prefix = f"Case {indices[0]} has {cases.lengths[indices[0]]:,} steps, but the model was fitted on"
        if self.windowed:
            raise InputError(
                f"{prefix} windows of {self.max_length:,}. Split new recordings into windows of that length, "
                "as model.read(...) does."
            )
        lengths = f"{self.min_length:,}"
        if self.min_length != self.max_length:
            lengths += f" to {self.max_length:,}"
        message = f"{prefix} cases of {lengths}. Predictions for {len(indices):,} such case(s) are not reliable."
        warnings.warn(message, stacklevel=3)
