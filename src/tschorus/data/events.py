"""Smoothing of window predictions, and their conversion to events: time intervals with one label."""

import math
from itertools import pairwise

import numpy as np

from tschorus.data.windows import Windows
from tschorus.errors import InputError

_MIN_PROBABILITY = 1e-12


def validate_change_cost(change_cost: float | None) -> None:
    if change_cost is not None and not 0 <= change_cost < math.inf:
        raise InputError(f"`change_cost={change_cost}` must be finite and at least 0, which disables smoothing.")


class ViterbiSmoother:
    """An online Viterbi decoder of the most likely class sequence, with a penalty of `change_cost` per transition.

    `overlap` is the number of windows that cover each sample, and divides each window's log-likelihood.
    The default penalty is 0, because a single window may be a short event.
    """

    def __init__(self, n_classes: int, overlap: float, change_cost: float | None = None) -> None:
        self._overlap = overlap
        self._change_cost = change_cost or 0.0
        self._scores = np.zeros(n_classes)
        # For each pending window and each class, the previous window's class on the best path to it.
        self._backpointers: list[np.ndarray] = []

    def update(self, probabilities: np.ndarray) -> None:
        """Append `(windows, classes)` probabilities."""
        codes = np.arange(len(self._scores))
        for log_likelihoods in np.log(np.maximum(probabilities, _MIN_PROBABILITY)) / self._overlap:
            best_code = self._scores.argmax()
            switch_score = self._scores[best_code] - self._change_cost
            self._backpointers.append(np.where(self._scores > switch_score, codes, best_code))
            self._scores = np.maximum(self._scores, switch_score) + log_likelihoods

    def decode_path(self) -> np.ndarray:
        """Return the most likely class codes of the pending windows, assuming that the sequence ends here."""
        path = np.empty(len(self._backpointers), dtype=int)
        code = self._scores.argmax()
        for step in reversed(range(len(path))):
            path[step] = code
            code = self._backpointers[step][code]
        return path

    def pop_finalized(self, max_pending: int) -> np.ndarray:
        """Pop the codes of the oldest windows: those that no later one can change, and any beyond `max_pending`."""
        # A path that is more than `change_cost` below the best is dominated by a transition from the best.
        survivors = np.flatnonzero(self._scores >= self._scores.max() - self._change_cost)
        finalized_count = len(self._backpointers)
        while finalized_count and survivors.min() < survivors.max():
            finalized_count -= 1
            survivors = self._backpointers[finalized_count][survivors]
        finalized_count = max(finalized_count, len(self._backpointers) - max_pending)
        path = self.decode_path()[:finalized_count]
        del self._backpointers[:finalized_count]
        return path


def decode_smoothed_path(probabilities: np.ndarray, overlap: float, change_cost: float | None = None) -> np.ndarray:
    """Return the Viterbi class codes of one complete run of windows."""
    if not change_cost:
        return probabilities.argmax(axis=1)
    smoother = ViterbiSmoother(probabilities.shape[1], overlap, change_cost)
    smoother.update(probabilities)
    return smoother.decode_path()


def find_run_starts(windows: Windows) -> np.ndarray:
    """Return the index of the first window of each run: in each recording, and after each gap."""
    return np.flatnonzero(np.diff(windows.runs, prepend=-1))


def decode_smoothed_codes(windows: Windows, probabilities: np.ndarray, change_cost: float | None = None) -> np.ndarray:
    """Return the class code of each window, smoothed within its run."""
    validate_change_cost(change_cost)
    codes = np.empty(len(windows), dtype=int)
    for first, end in pairwise([*find_run_starts(windows), len(windows)]):
        step = windows.offsets[first + 1] - windows.offsets[first] if end - first > 1 else windows.length
        overlap = max(1, windows.length / step)
        codes[first:end] = decode_smoothed_path(probabilities[first:end], overlap, change_cost)
    return codes


def find_event_bounds(windows: Windows, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and last window index of each event. An event ends where the class or the run changes."""
    first_windows = np.union1d(find_run_starts(windows), np.flatnonzero(np.diff(codes)) + 1)
    last_windows = np.append(first_windows[1:], len(windows)) - 1
    return first_windows, last_windows
