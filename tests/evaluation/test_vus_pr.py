import numpy as np
import pytest

from tschorus import InputError
from tschorus.evaluation.benchmark.anomaly import compute_vus_pr, estimate_buffer_size


def make_example(seed):
    """Anomalies at both ends and close together, and scores with ties."""
    rng = np.random.default_rng(seed)
    labels = np.zeros(700, dtype=bool)
    labels[np.r_[0:3, 100, 104:120, 400:450, 697:700]] = True
    return labels, np.round(rng.standard_normal(700) + np.roll(labels, 2), 1)


@pytest.mark.parametrize(
    ("seed", "buffer", "expected"), [(0, 1, 0.2928632853), (1, 7, 0.294980549), (2, 60, 0.3626865528)]
)
def test_vus_pr_matches_the_tsb_ad_package(seed, buffer, expected):
    assert compute_vus_pr(*make_example(seed), buffer) == pytest.approx(expected, abs=1e-9)


def test_buffer_size_is_the_period_or_the_default():
    assert estimate_buffer_size(np.sin(2 * np.pi * np.arange(2000) / 40)) == 40
    assert estimate_buffer_size(np.arange(2000.0)) == estimate_buffer_size(np.ones(50)) == 125


def test_series_without_anomalies_is_rejected():
    with pytest.raises(InputError, match="not defined"):
        compute_vus_pr(np.zeros(10), np.arange(10.0), 3)
