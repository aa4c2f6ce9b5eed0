"""`Dataset`: cases with their labels, groups, recording ids, times and reading settings."""

from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np

from tschorus._utils.typing import SeriesInput
from tschorus.data.columns import find_name, format_list
from tschorus.data.groups import Provenance, group_rows_by_key
from tschorus.data.labels import (
    REGRESSOR_HINT,
    are_continuous,
    as_labels,
    concatenate_labels,
    encode_classes,
    factorize,
)
from tschorus.data.layouts import as_case_list
from tschorus.data.settings import Layout, ReadSettings
from tschorus.data.units import apply_conversions, find_conversions, match_channel
from tschorus.data.windows import Windows, select_rows, stack_if_equal_length
from tschorus.errors import InputError

# Rates within this relative difference are treated as equal: clocks drift, and estimates from timestamps are noisy.
RATE_TOLERANCE = 0.02
_PER_CASE_FIELDS = ("y", "ids", "groups", "starts", "ends", "timings", "is_proposal")


def is_same_rate(first: float, second: float) -> bool:
    return abs(first / second - 1) <= RATE_TOLERANCE


@dataclass(eq=False, repr=False)
class Dataset:
    """Cases and their metadata, as returned by `tschorus.read`.

    `data[mask]`, `data[slice]` and `data[indices]` select cases, and `first + second` concatenates datasets. Labels,
    groups, ids and times stay aligned with the cases. Each parameter is also an attribute.

    Parameters
    ----------
    X : array-like or list of ndarray of shape (n_channels, n_timepoints)
        The cases. Windows are a read-only list of views, so overlapping windows share memory.
    y : ndarray of shape (n_cases,) or (n_cases, n_targets), optional
        The class labels or regression targets.
    ids : ndarray of shape (n_cases,), optional
        The recording of each case. Evaluation keeps a recording on one side of a split.
    groups : ndarray of shape (n_cases,), optional
        The subject or machine of each case. Evaluation keeps a group on one side of a split.
    channels : list of str, optional
        The channel names.
    starts, ends : ndarray of shape (n_cases,), optional
        The time span of each case in its recording, in the time format of the file.
    rate : float, optional
        The sampling rate in Hz.
    settings : ReadSettings, optional
        The options with which the data was read.
    notes : list of str, optional
        The role assigned to each column, and everything that was omitted or resampled.
    timings : ndarray of shape (n_cases,), optional
        The time axis and gaps of each case, if the cases are whole recordings.
    units : list of str or None, optional
        The declared unit of each channel.
    is_proposal : ndarray of bool of shape (n_cases,), optional
        Whether a case's label is an accepted proposal of a model. Such cases can be fitted on, but not scored.
    """

    X: np.ndarray | list[np.ndarray]
    y: np.ndarray | None = None
    ids: np.ndarray | None = None
    groups: np.ndarray | None = None
    channels: list[str] | None = None
    starts: np.ndarray | None = None
    ends: np.ndarray | None = None
    rate: float | None = None
    settings: ReadSettings = field(default_factory=ReadSettings)
    notes: list[str] = field(default_factory=list)
    timings: np.ndarray | None = None
    units: list[str | None] | None = None
    is_proposal: np.ndarray | None = None

    def __post_init__(self) -> None:
        if isinstance(self.X, Windows):
            ids = None if self.ids is None else np.asarray(self.ids)
            groups = None if self.groups is None else np.asarray(self.groups)
            self.X = replace(self.X, ids=ids, groups=groups, views=self.X)

    def __len__(self) -> int:
        return len(self.X)

    @property
    def shape(self) -> tuple[int]:
        """The tuple `(n_cases,)`, which makes scikit-learn select rows with `data[rows]`."""
        return (len(self),)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.X, dtype=dtype, copy=copy)

    def __getitem__(self, index: Any) -> Dataset:
        try:
            rows = np.atleast_1d(np.arange(len(self))[index])
        except IndexError as error:
            raise IndexError(f"Select from the {len(self):,} cases by mask, slice or indices: {error}") from None
        present = {name: getattr(self, name) for name in _PER_CASE_FIELDS if getattr(self, name) is not None}
        selected: dict[str, Any] = {name: np.asarray(values)[rows] for name, values in present.items()}
        return replace(self, X=select_rows(self.X, rows), notes=list(self.notes), **selected)

    def __add__(self, other: Dataset) -> Dataset:
        if not isinstance(other, Dataset):
            return NotImplemented
        _validate_compatibility(self, other)
        other = replace(other, ids=_deduplicate_ids(self, other))
        columns: dict[str, Any] = {name: _concatenate_field(self, other, name) for name in _PER_CASE_FIELDS}
        return replace(
            self,
            X=concatenate_cases(self.X, other.align_channels(self.layout)),
            channels=self.channels or other.channels,
            rate=self.rate or other.rate,
            units=self.units if self.channels else other.units,
            notes=list(dict.fromkeys([*self.notes, *other.notes])),
            **columns,
        )

    def __repr__(self) -> str:
        kind = "windows" if isinstance(self.X, Windows) else "cases"
        labels = "unlabelled"
        if self.y is not None:
            labels = "numeric targets" if self.has_regression_targets else f"{len(set(self.y))} classes"
        return f"Dataset({len(self)} {kind}, {_count_channels(self)} channels, {labels})"

    @property
    def layout(self) -> Layout:
        """The settings, channel names, rate and units that a fitted model needs to read new data."""
        channels = None if self.channels is None else tuple(self.channels)
        return Layout(self.settings, channels, self.rate, None if self.units is None else tuple(self.units))

    @property
    def provenance(self) -> Provenance:
        """The recording, group and time span of each case."""
        ids = self.X.signal_indices if self.ids is None and isinstance(self.X, Windows) else self.ids
        return Provenance(
            len(self),
            ids=None if ids is None else as_labels(ids, len(self), "id"),
            groups=None if self.groups is None else as_labels(self.groups, len(self), "group"),
            starts=self.starts,
            ends=self.ends,
        )

    @property
    def has_regression_targets(self) -> bool:
        """Whether `y` is unambiguously continuous."""
        if self.y is None:
            return False
        return bool(self.settings.target) or np.ndim(self.y) > 1 or are_continuous(factorize(self.y)[0], len(self))

    def splits(
        self, split: str | None = None, *, folds: int | None = None, random_state: int = 0
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the cross-validation folds of `tschorus.evaluate`, for scikit-learn's `cv` parameter.

        Parameters
        ----------
        split : {"group", "recording", "case", "block", "run", "time"}, optional
            What each fold holds out. The default is that of `tschorus.evaluate`.
        folds : int, optional
            The number of folds. By default one per group for up to ten groups, and otherwise five.
        random_state : int, default 0
            The seed for assigning groups or recordings to folds.

        Returns
        -------
        list of tuple of ndarray
            The training indices and test indices of each fold.

        Raises
        ------
        InputError
            If the data has no labels, or cannot be split without leakage.
        """
        from tschorus.data.splitting.folds import build_split

        codes = np.zeros(len(self), dtype=int)
        targets = self.y if self.has_regression_targets else None
        if targets is None:
            _, codes = encode_classes(self.require_labels(), len(self))
        return build_split(self.X, codes, self.provenance, split, folds, random_state, targets).folds

    def require_labels(self) -> np.ndarray:
        """Return `y`, which must be present.

        Returns
        -------
        ndarray
            The class labels or regression targets.

        Raises
        ------
        InputError
            If `y` is None.
        """
        if self.y is None:
            notes = "".join(f"\n{note}" for note in self.notes)
            raise InputError(
                "The data has no labels. Name their column or directory with `label`, "
                f"or give a table of start, end and label with `labels`.{notes}"
            )
        return self.y

    def require_classes(self) -> np.ndarray:
        """Return `y`, which must hold class labels.

        Returns
        -------
        ndarray
            The class labels.

        Raises
        ------
        InputError
            If `y` is None, or was read as regression targets.
        """
        if self.settings.target or np.shape(self.require_labels())[1:] > (1,):
            raise InputError(f"The labels are regression targets, not classes. {REGRESSOR_HINT}")
        return self.require_labels()

    def align_channels(self, layout: Layout | None) -> SeriesInput:
        """Return `X` with its channels in the order and the units of `layout`.

        Parameters
        ----------
        layout : Layout or None
            The layout of the training data. With None, `X` is returned unchanged.

        Returns
        -------
        array-like or list of ndarray
            The cases.

        Raises
        ------
        InputError
            If a channel is missing, its unit cannot be converted, or the sampling rates differ.
        """
        if layout is None:
            return self.X
        if layout.rate and self.rate and not is_same_rate(self.rate, layout.rate):
            raise InputError(
                f"The data is sampled at {self.rate:.4g} Hz, but the model was fitted at {layout.rate:.4g} Hz. "
                "Read it with model.read(...), which resamples."
            )
        if layout.channels is None or self.channels is None:
            return self.X
        channels = self.channels
        order = list(range(len(channels)))
        if has_other_names := tuple(channels) != layout.channels:
            order = [
                channels.index(match_channel(name, channels) or find_name(name, channels, "channel", "The data"))
                for name in layout.channels
            ]
        units = [self.units[index] for index in order] if self.units else []
        conversions = find_conversions(layout.channels, units, layout.units or (), "the data", "the training data")
        if not (has_other_names or conversions):
            return self.X
        if isinstance(self.X, Windows):
            return replace(self.X, signals=[apply_conversions(signal[order], conversions) for signal in self.X.signals])
        return [apply_conversions(np.atleast_2d(case)[order], conversions) for case in self.X]


def as_dataset(X: Any, groups: Any = None) -> Dataset:
    """Wrap `X` in a Dataset, keeping any ids and groups that it carries. `groups` overrides the latter."""
    if isinstance(X, Windows):
        X = Dataset(X, ids=X.ids, groups=X.groups)
    data = X if isinstance(X, Dataset) else Dataset(X)
    return data if groups is None else replace(data, groups=as_labels(groups, len(data), "group"))


def get_cv_groups(X: Any, groups: Any = None) -> np.ndarray | None:
    """Return a zero-based cross-validation group per case of `X`, or None if the cases are independent.

    This is the group if there are several, and otherwise the recording.
    """
    if isinstance(X, Dataset | Windows):
        return as_dataset(X, groups).provenance.get_cv_groups()
    if groups is None:
        return None
    n_cases = len(X) if hasattr(X, "__len__") else len(np.asarray(X))
    return Provenance(n_cases, groups=as_labels(groups, n_cases, "group")).group_indices


def concatenate_cases(first: Any, second: Any) -> Any:
    """Concatenate two collections of cases. Windows of equal length remain `Windows`."""
    if isinstance(first, Windows) and isinstance(second, Windows) and first.length == second.length:
        return first.concatenate(second)
    return stack_if_equal_length(as_case_list(first) + as_case_list(second))


def _count_channels(data: Dataset) -> int:
    if data.channels is not None:
        return len(data.channels)
    return len(as_case_list(select_rows(data.X, np.arange(1)))[0]) if len(data) else 0


def _validate_compatibility(first: Dataset, second: Dataset) -> None:
    if first.rate and second.rate and not is_same_rate(first.rate, second.rate):
        raise InputError(f"Cannot add data sampled at {second.rate:.4g} Hz to data sampled at {first.rate:.4g} Hz.")
    channels, other_channels = first.channels or [], second.channels or []
    matches = {match_channel(name, other_channels) for name in channels}
    if channels and other_channels and matches != set(other_channels):
        raise InputError(
            f"Cannot add the channels {format_list(other_channels)} to the channels {format_list(channels)}."
        )
    if len(first) and len(second) and _count_channels(first) != _count_channels(second):
        raise InputError(
            f"Cannot add cases of {_count_channels(second)} channel(s) to cases of {_count_channels(first)}."
        )
    if isinstance(first.X, Windows) and isinstance(second.X, Windows) and first.X.length != second.X.length:
        raise InputError(f"Cannot add windows of {second.X.length} samples to windows of {first.X.length}.")


def _concatenate_field(first: Dataset, second: Dataset, name: str) -> np.ndarray | None:
    if name == "is_proposal" and (first.is_proposal is not None or second.is_proposal is not None):
        masks = [
            np.zeros(len(data), bool) if data.is_proposal is None else data.is_proposal for data in (first, second)
        ]
        return np.concatenate(masks)
    columns = [np.asarray(getattr(data, name)) for data in (first, second) if getattr(data, name) is not None]
    if name in ("starts", "ends", "timings"):  # times of different dtypes cannot share a column
        kinds = {column.dtype.kind for column in columns}
        are_compatible = len(kinds) == 1 or kinds <= set("iuf")
        return np.concatenate(columns) if len(columns) == 2 and are_compatible else None
    if len(columns) == 1:
        description = "labels" if name == "y" else name
        raise InputError(f"Cannot add these datasets: only one of them has {description}.")
    return concatenate_labels(*columns) if columns else None


def _deduplicate_ids(first: Dataset, second: Dataset) -> np.ndarray | None:
    """Return the ids of `second`, with a suffix such as " (2)" where `first` has another recording of that id."""
    if first.ids is None or second.ids is None or not (isinstance(first.X, Windows) and isinstance(second.X, Windows)):
        return second.ids
    used_ids = set(first.ids)
    shared_signals = {id(signal) for signal in first.X.signals}
    ids = np.array(second.ids, dtype=object)
    for rows in group_rows_by_key(second.X.signal_indices) if len(second) else ():
        name = ids[rows[0]]
        if name in used_ids and id(second.X.signals[second.X.signal_indices[rows[0]]]) not in shared_signals:
            candidates = (f"{name} ({suffix})" for suffix in count(2))
            ids[rows] = next(candidate for candidate in candidates if candidate not in used_ids)
    return ids
