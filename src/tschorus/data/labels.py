"""Validation of labels of any type, and their encoding as class codes."""

import warnings
from typing import Any

import numpy as np

from tschorus._utils import limits
from tschorus.data.columns import format_list
from tschorus.data.regression_targets import parse_numeric_labels
from tschorus.errors import InputError

# Numbers can name classes (a load of 0.5, a speaker's id), but not when there are many and most occur once.
_MIN_CONTINUOUS_VALUES = 20
_MAX_NUMERIC_CLASSES = 100
REGRESSOR_HINT = "To predict a continuous target, use `tschorus.Regressor`."


def _is_missing(label: Any) -> bool:
    try:
        return label is None or bool(label != label)
    except TypeError:  # pandas.NA has no truth value
        return True


def _find_missing(labels: np.ndarray) -> np.ndarray:
    if labels.dtype == object:
        return np.array([_is_missing(label) for label in labels], dtype=bool)
    if labels.dtype.kind == "f":
        return ~np.isfinite(labels)
    return labels != labels


def _as_native_array(y: Any) -> np.ndarray:
    """Convert `y` to a dtype that scikit-learn, Polars and the model file all support."""
    if isinstance(y, list | tuple) and len({isinstance(label, str) for label in y}) > 1:
        return np.array(y, dtype=object)  # NumPy would turn 1 into "1"
    labels = np.asarray(y)
    if isinstance(labels.dtype, np.dtypes.StringDType):
        return _as_native_array(labels.tolist())
    return labels.astype(labels.dtype.newbyteorder("="), copy=False)


def _as_label_vector(y: Any, n_cases: int, name: str) -> np.ndarray:
    labels = _as_native_array(y)
    if labels.ndim == 2 and labels.shape[1] == 1:
        from sklearn.exceptions import DataConversionWarning

        warnings.warn("A column-vector y was passed when a 1d array was expected.", DataConversionWarning, 3)
        labels = labels[:, 0]
    if labels.shape != (n_cases,):
        raise InputError(f"The {name}s must have shape ({n_cases},) for {n_cases} cases, got {labels.shape}.")
    return labels


def as_labels(y: Any, n_cases: int, name: str = "label") -> np.ndarray:
    """Validate that `y` has one non-missing value per case, and return it as an array with its values unchanged."""
    labels = _as_label_vector(y, n_cases, name)
    missing = np.flatnonzero(_find_missing(labels))
    if len(missing):
        raise InputError(f"Case {missing[0]} has no {name}: found {labels[missing[0]]}.")
    return labels


def factorize(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct values, and the index of each label among them."""
    try:
        return np.unique(labels, return_inverse=True)
    except TypeError:  # mixed types are not comparable
        _, first, codes = np.unique([repr(label) for label in labels], return_index=True, return_inverse=True)
        return labels[first], codes


def concatenate_labels(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Concatenate two label arrays. If only one is numeric, all labels become strings."""
    is_numeric = [labels.dtype.kind in "biuf" for labels in (first, second)]
    if is_numeric[0] == is_numeric[1]:
        return np.concatenate([first, second])
    return np.array([_as_text(label) for label in [*first.tolist(), *second.tolist()]])


def _as_text(label: Any) -> str | None:
    if isinstance(label, float) and label.is_integer():
        return str(int(label))
    return None if label is None else str(label)


def are_continuous(classes: np.ndarray, n_cases: int) -> bool:
    """Return whether the distinct labels of `n_cases` cases are regression targets, from their count and spacing."""
    if len(classes) <= _MIN_CONTINUOUS_VALUES:
        return False
    values = parse_numeric_labels(classes)
    if not np.isfinite(values).all():
        return False
    are_mostly_unique = len(classes) > n_cases / 2
    exceeds_class_limit = len(classes) > _MAX_NUMERIC_CLASSES
    if (values % 1).any():
        return are_mostly_unique or exceeds_class_limit
    are_consecutive = np.ptp(values) < 2 * len(classes)
    return are_mostly_unique and (exceeds_class_limit or not are_consecutive)


def encode_classes(y: Any, n_cases: int) -> tuple[np.ndarray, np.ndarray]:
    """Validate classification labels, and return the classes and the class code of each case."""
    if y is None:
        raise InputError("Fitting requires y to be passed, but the target y is None.")
    if n_cases == 0:
        raise InputError("X has no cases.")
    classes, codes = factorize(as_labels(y, n_cases))
    if len(classes) < 2:
        raise InputError(f"There is only one class, {str(classes[0])!r}. A classifier needs two or more.")
    if are_continuous(classes, n_cases):
        raise InputError(
            f"Unknown label type: continuous. The labels are {len(classes):,} distinct numbers, which look like "
            f"measurements, not classes. {REGRESSOR_HINT} If they are classes, name them with letters too."
        )
    limits.CLASSES.check(len(classes), "The labels")
    return classes, codes


def encode_partial_labels(y: Any, n_cases: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the classes and each case's class code, which is -1 where the label is None or NaN, or if `y` is None."""
    codes = np.full(n_cases, -1)
    if y is None:
        return np.empty(0), codes
    labels = _as_label_vector(y, n_cases, "label")
    is_labelled = ~_find_missing(labels)
    classes, codes[is_labelled] = factorize(labels[is_labelled])
    return classes, codes


def encode_known_labels(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the index of each label in `classes`. A string also matches the number that it spells."""
    code_by_label = {str(label): code for code, label in enumerate(classes.tolist())}
    code_by_label |= {label: code for code, label in enumerate(classes.tolist())}
    codes = [code_by_label.get(label, code_by_label.get(str(label))) for label in labels.tolist()]
    if None in codes:
        case = codes.index(None)
        raise InputError(
            f"Case {case} has the label {labels.tolist()[case]!r}, which the model does not know. "
            f"Its classes are: {format_list(classes)}. A new class needs a new fit."
        )
    return np.array(codes)


def resolve_class_weights(class_weight: dict[Any, float], classes: np.ndarray) -> np.ndarray:
    """Return the weight of each of `classes`. Classes absent from `class_weight` have weight 1."""
    labels = classes.tolist()
    unknown_keys = [key for key in class_weight if key not in labels]
    if unknown_keys:
        choices = format_list([repr(label) for label in labels])
        raise InputError(
            f"class_weight has the key {unknown_keys[0]!r}, which is not a class. The classes are: {choices}."
        )
    return np.array([float(class_weight.get(label, 1)) for label in labels])
