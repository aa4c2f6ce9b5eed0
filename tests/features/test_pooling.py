import numpy as np
import pytest

import tschorus
from tschorus._utils.arrays import z_normalize
from tschorus.features.pooling import select_stride


def make_tones(frequencies, length, case_count=12):
    """Return `(cases, channels, length)` sinusoids of random phase. `frequencies` are in radians per step."""
    phases = np.random.default_rng(0).uniform(0, 7, (case_count, len(frequencies), 1))
    return np.sin(np.array(frequencies)[:, None] * np.arange(length) + phases)


@pytest.mark.parametrize(
    ("frequencies", "length", "expected"),
    [([0.05], 400, 4), ([0.25], 400, 2), ([0.5], 400, 1), ([0.05, 1.0], 400, 1), ([0.1], 60, 2), ([0.1], 40, 1)],
)
def test_stride_exceeds_one_only_for_long_oversampled_series(frequencies, length, expected):
    assert select_stride([z_normalize(make_tones(frequencies, length))], length) == expected


def test_strided_model_predicts_the_same_after_saving_and_for_any_length(tmp_path):
    X = np.concatenate([make_tones([0.05], 201), make_tones([0.08], 201)])
    X[:, 0] += np.sin(0.02 * np.arange(201) * np.arange(24)[:, None] / 8)
    model = tschorus.Classifier().fit(X, np.arange(24) % 2)
    assert model.state_.model.feature_map.extractor.pools.stride == 4
    model.save(tmp_path / "model.tsc")
    np.testing.assert_array_equal(tschorus.load(tmp_path / "model.tsc").predict_proba(X), model.predict_proba(X))
    with pytest.warns(UserWarning, match="steps"):
        assert np.isfinite(model.predict_proba([X[0, :, :length] for length in (1, 3, 5)])).all()
