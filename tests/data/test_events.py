from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tschorus.data.events import decode_smoothed_path


def decode_binary_path(positive_probabilities, overlap=1, **options):
    positive_probabilities = np.array(positive_probabilities)
    return decode_smoothed_path(
        np.column_stack([1 - positive_probabilities, positive_probabilities]), overlap, **options
    ).tolist()


def test_change_cost_removes_only_low_confidence_windows():
    assert decode_binary_path([0, 0, 0.51, 0, 0, 0.9, 0, 0, 1, 1], overlap=2, change_cost=0.04) == [
        0,
        0,
        0,
        0,
        0,
        1,
        0,
        0,
        1,
        1,
    ]


@pytest.mark.parametrize("overlap", [1, 2, 10])
def test_one_confident_window_is_an_event_at_any_overlap(overlap):
    assert decode_binary_path([0, 0, 0.99, 0, 0], overlap) == [0, 0, 1, 0, 0]


def test_higher_change_cost_removes_confident_windows():
    assert decode_binary_path([0, 0, 0.9, 0, 0], change_cost=2) == [0] * 5


@pytest.mark.parametrize("overlap", [1, 2, 10])
def test_default_keeps_every_window_label(overlap):
    assert decode_binary_path([0, 0, 0.501, 0, 0], overlap) == [0, 0, 1, 0, 0]


@given(st.integers(0, 1000))
def test_decoded_path_is_optimal(seed):
    probabilities = np.random.default_rng(seed).dirichlet(np.ones(3), 5)

    def score_path(path):
        return np.log(probabilities[np.arange(5), path]).sum() / 2 - 0.3 * np.count_nonzero(np.diff(path))

    best = max(score_path(path) for path in product(range(3), repeat=5))
    assert score_path(decode_smoothed_path(probabilities, 2, change_cost=0.3)) == pytest.approx(best)
