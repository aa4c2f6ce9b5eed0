"""Predicts a single short case by replaying recorded NumPy calls, which avoids most of Python's overhead."""

from collections.abc import Callable
from operator import is_
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tschorus._utils.arrays import Array
from tschorus._utils.parallel import limit_blas_threads
from tschorus.data.cases import Cases
from tschorus.features.extraction import VaryingCases
from tschorus.networks.engine.replay import Recording
from tschorus.networks.engine.runtime import resolve_device

# A recording keeps about 1 kB of buffers per value, and a larger case gains little from it.
_MAX_CASE_VALUES = 8192

# The values of each model's attributes, and the recordings made with them that no thread is replaying. Models do not
# hold them, so that they can be pickled and copied.
_recordings: WeakKeyDictionary[Any, tuple[list[Any], dict[type[Cases], list[Recording]]]] = WeakKeyDictionary()


def can_replay(model: Any, cases: Cases) -> bool:
    """Return whether `cases` is one short case of the training length, and `model` can be recorded."""
    return (
        len(cases) == 1
        and type(cases) is Cases  # a subclass holds precomputed features
        and getattr(model.state_, "is_recordable", False)
        and cases.lengths[0] == model.length_
        and cases.n_channels * model.length_ <= _MAX_CASE_VALUES
        and resolve_device(model.device) == "cpu"
    )


def replay(model: Any, function: Callable[[Cases], dict[str, Array]], cases: Cases) -> dict[str, np.ndarray]:
    """Return `function(cases)` if `can_replay(model, cases)`. `function` must be the same method in every call."""
    attributes = list(vars(model).values())
    recorded_attributes, recordings_by_type = _recordings.get(model, ([], {}))
    if len(attributes) != len(recorded_attributes) or not all(map(is_, attributes, recorded_attributes, strict=True)):
        recordings_by_type = {}
        _recordings[model] = attributes, recordings_by_type
    values = cases[0][None].astype(np.float64)
    is_varying = (np.maximum.reduce(values, axis=2) > np.minimum.reduce(values, axis=2)).all()  # false with any NaN
    cases_type = VaryingCases if is_varying else Cases
    idle_recordings = recordings_by_type.setdefault(cases_type, [])
    with limit_blas_threads(multithreaded=False):
        try:
            recording = idle_recordings.pop()
        except IndexError:
            recording = Recording(lambda X: function(cases_type(X, cases.lengths, cases.n_channels)), values)
        outputs = recording.replay(values)
    idle_recordings.append(recording)
    return outputs
