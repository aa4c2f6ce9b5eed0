"""Minimum accuracies on seeded tasks that are hard enough for a broken encoder or head to fail.

Chance is a third. With an untrained encoder, each of the four models falls below one of its minimums.
"""

import numpy as np
import pytest

from tschorus import ChorusTICClassifier, Classifier, TS2VecClassifier, TS2VecFMClassifier

TIME = np.arange(96)


def make_motifs(rng, y):
    """Return a rising ramp, a falling ramp or a triangle at a random offset on a random walk."""
    phase = (TIME - rng.uniform(0, 70, (len(y), 1))) / 24
    shapes = np.choose(y[:, None], [phase, 1 - phase, 1 - np.abs(2 * phase - 1)]) * (np.abs(phase - 0.5) < 0.5)
    return 3 * shapes + 0.2 * rng.standard_normal(phase.shape).cumsum(axis=1) + 0.3 * rng.standard_normal(phase.shape)


def make_waveforms(rng, y):
    """Return two harmonics of a random frequency. The class is their relative phase, which the spectrum omits."""
    angle = rng.uniform(0.15, 0.5, (len(y), 1)) * TIME + rng.uniform(0, 7, (len(y), 1))
    return (
        np.sin(angle) + 0.6 * np.sin(2 * angle + 2 * np.pi * y[:, None] / 3) + 0.45 * rng.standard_normal(angle.shape)
    )


def compute_accuracy(model, make_cases):
    rng, y = np.random.default_rng(0), np.arange(180) % 3
    X = make_cases(rng, y)
    return model.fit(X[:30], y[:30]).score(X[30:], y[30:])


@pytest.mark.parametrize(
    ("model", "min_accuracies"),
    [
        (Classifier(), (0.92, 0.95)),
        (ChorusTICClassifier(), (0.9, 0.95)),
        (TS2VecFMClassifier(), (0.78, 0.95)),
        (TS2VecFMClassifier("forest"), (0.73, 0.95)),
        (TS2VecFMClassifier("svm"), (0.68, 0.95)),
        (TS2VecClassifier(n_steps=40), (0.5, 0.88)),
    ],
    ids=repr,
)
def test_accuracy_exceeds_minimum(model, min_accuracies):
    for make_cases, min_accuracy in zip((make_motifs, make_waveforms), min_accuracies, strict=True):
        assert compute_accuracy(model, make_cases) >= min_accuracy, make_cases.__name__
