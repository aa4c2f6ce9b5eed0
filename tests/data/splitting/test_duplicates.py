import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tschorus.data.splitting import exact_duplicates
from tschorus.data.splitting.duplicates import find_duplicates

STEPS = np.arange(600)

# Each call generates an independent recording.
SIGNALS = {
    "noise": lambda rng: rng.normal(size=(3, 600)),
    "three decimals": lambda rng: rng.normal(size=(1, 600)).round(3),
    "microvolts": lambda rng: 1e-6 * rng.normal(size=(2, 600)),
    "a large offset": lambda rng: 1e9 + 0.1 * rng.normal(size=(2, 600)),
    "24-bit counts": lambda rng: 16_000_000 + rng.integers(-3, 4, (3, 600)),
    "a few levels": lambda rng: rng.integers(0, 4, (1, 600)),
    "on and off": lambda rng: rng.random((1, 600)) < 0.3,
    "slow and coarse": lambda rng: rng.normal(0, 0.5, (1, 600)).cumsum(axis=1).round(),
    "gaps": lambda rng: np.where(rng.random((2, 600)) < 0.2, np.nan, rng.normal(size=(2, 600))),
    "a shared flat segment": lambda rng: np.where(STEPS < 400, 0, rng.normal(size=(2, 600))),
    "a shared channel": lambda rng: np.stack([np.sin(STEPS**1.5), rng.normal(size=600)]),
}
# These repeat themselves, so two recordings may well be equal.
REGULAR = {
    "flat": lambda rng: np.ones((2, 600)),
    "ramp": lambda rng: (0.04 * (STEPS + rng.integers(50)))[None],
    "square": lambda rng: ((STEPS + rng.integers(20)) % 20 < 7)[None],
    "sawtooth": lambda rng: ((STEPS + rng.integers(20)) % 13)[None],
    "clean sine": lambda rng: np.sin(2 * np.pi * (STEPS + rng.integers(50)) / 50).round(4)[None],
    "coarse sine": lambda rng: (20 * np.sin(2 * np.pi * STEPS / 25) + rng.normal(0, 0.15, (1, 600))).round(),
    "one step": lambda rng: (rng.integers(295, 300) < STEPS)[None],
}


def find_links(series):
    return find_duplicates(series).find_linked_groups(np.arange(len(series))).tolist()


@pytest.mark.parametrize("kind", [*SIGNALS, *REGULAR])
def test_independent_recordings_are_not_duplicates(kind):
    rng = np.random.default_rng(0)
    assert find_links([(SIGNALS | REGULAR)[kind](rng) for _ in range(40)]) == []


@pytest.mark.parametrize("kind", SIGNALS)
def test_whole_duplicate_is_found(kind):
    rng = np.random.default_rng(0)
    series = [SIGNALS[kind](rng) for _ in range(8)]
    assert find_links([*series, series[2].copy()]) == [[2, 8]]


@given(st.integers(0, 500), st.integers(0, 500), st.integers(20, 100))
def test_partial_duplicate_is_found_at_any_offset(source, target, length):
    series = np.random.default_rng(0).normal(size=(4, 2, 600))
    series[3, :, target : target + length] = series[1, :, source : source + length]
    assert find_links(series) == [[1, 3]]


@pytest.mark.parametrize(
    "save",
    [
        lambda values: values.astype(np.float32),
        lambda values: values.round(2),
        np.vectorize(lambda value: float(f"{value:g}")),
    ],
)
def test_lower_precision_duplicate_is_found(save):
    series = list(np.random.default_rng(0).normal(size=(4, 3, 200)))
    assert find_links([*series, save(series[0][:, 37:150])]) == [[0, 4]]


@pytest.mark.parametrize("length", [8, 15, 16, 24])
def test_short_duplicate_is_found(length):
    X = np.random.default_rng(0).normal(size=(30, length))
    X[20] = X[5]
    assert find_links(X) == [[5, 20]]


def test_duplicate_is_found_in_frame_with_missing_values():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(5, 40))).astype("Float64").iloc[[0, 1, 2, 1]]
    assert find_links(X.mask(X > 1.5)) == [[1, 3]]


def test_many_duplicates_merge_into_one_group():
    duplicates = find_duplicates([np.random.default_rng(0).normal(size=100)] * 50)
    assert duplicates.merge_groups(np.arange(50)).max() == 0


def test_chunk_size_does_not_change_the_result(monkeypatch):
    series = list(np.random.default_rng(0).normal(size=(3, 2, 300)))
    series.append(series[0][:, 50:])
    expected = exact_duplicates.find_exact_duplicates(series)
    monkeypatch.setattr(exact_duplicates, "_CHUNK_VALUES", 50)
    np.testing.assert_array_equal(exact_duplicates.find_exact_duplicates(series).starts, expected.starts)
    assert len(expected.starts)


def create_walks(count=30, channel_count=3, length=300):
    return np.random.default_rng(1).normal(size=(count, channel_count, length)).cumsum(axis=2)


TRANSFORMS = {
    "gain": lambda values, rng: 9.81 * values,
    "gain and offset by channel": lambda values, rng: values * [[0.001], [-3], [40]] + [[5], [-200], [0]],
    "rounded to one decimal": lambda values, rng: (1.8 * values + 32).round(1),
    "integer counts": lambda values, rng: (7.3 * values + 512).round().astype(np.int16),
    "jitter": lambda values, rng: values + 0.02 * values.std(axis=1, keepdims=True) * rng.normal(size=values.shape),
    "gain and missing values": lambda values, rng: np.where(rng.random(values.shape) < 0.005, np.nan, 2 * values),
}


@pytest.mark.parametrize("kind", TRANSFORMS)
@pytest.mark.parametrize("span", [slice(None), slice(217, 790)], ids=["whole", "trimmed"])
def test_transformed_duplicate_is_found(kind, span):
    series = list(create_walks(length=900))
    assert find_links([*series, TRANSFORMS[kind](series[4][:, span], np.random.default_rng(0))]) == [[4, 30]]


@pytest.mark.parametrize("length", [8, 12, 24])
def test_short_rescaled_duplicate_is_found(length):
    X = np.random.default_rng(0).normal(size=(200, length))
    X[150] = 3 * X[5] - 1
    assert find_links(X) == [[5, 150]]


def test_jittered_augmentations_merge_with_their_original():
    X = np.tile(create_walks(80, 1, 100), (6, 1, 1))
    X[80:] += np.random.default_rng(0).normal(0, 0.02, X[80:].shape)
    merged = find_duplicates(X, np.arange(480) % 2).merge_groups(np.arange(480))
    np.testing.assert_array_equal(merged, np.arange(480) % 80)


SIMILAR = {
    "sine with random phase": lambda rng: np.sin(STEPS / 9 + rng.uniform(0, 7)) + rng.normal(0, 0.02, 600),
    "pulse with random position": lambda rng: (
        np.exp(-(((STEPS - 100 * rng.integers(1, 6)) / 40) ** 2)) + rng.normal(0, 0.005, 600)
    ),
    "step with random height": lambda rng: (
        rng.uniform(1, 9) * (100 * rng.integers(1, 6) < STEPS) + rng.normal(0, 0.02, 600)
    ),
    "smooth curve": lambda rng: np.polyval(rng.normal(size=4), STEPS / 600),
}


@pytest.mark.parametrize("kind", SIMILAR)
def test_similar_cases_are_not_duplicates(kind):
    rng = np.random.default_rng(0)
    assert find_links([SIMILAR[kind](rng) for _ in range(60)]) == []


def test_noisy_instances_of_a_class_template_are_not_duplicates():
    rng = np.random.default_rng(0)
    codes = np.arange(30) % 3
    X = rng.normal(size=(3, 200))[codes] + rng.normal(0, 0.03, (30, 200))
    assert not find_duplicates(X, codes).is_duplicated.any()
