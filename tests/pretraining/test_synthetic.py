import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from sklearn.ensemble import ExtraTreesClassifier

from tschorus.pretraining.synthetic import rules
from tschorus.pretraining.synthetic.cauker import generate_cauker_corpus
from tschorus.pretraining.synthetic.episodes import sample_episode, sample_rule_episode
from tschorus.pretraining.synthetic.factors import FactorSampler
from tschorus.pretraining.synthetic.families import ALIGNED_FAMILIES, CONTINUOUS_FAMILIES
from tschorus.pretraining.synthetic.rules import BACKGROUNDS


def test_corpus_is_seeded_finite_and_diverse():
    corpus = generate_cauker_corpus(403, 64, seed=1)
    assert corpus.shape == (403, 64)
    assert np.isfinite(corpus).all()
    assert np.array_equal(corpus, generate_cauker_corpus(403, 64, seed=1))
    assert not np.array_equal(corpus, generate_cauker_corpus(403, 64, seed=2))
    assert len(np.unique(corpus, axis=0)) > 380


@given(st.integers(0, 2**32), st.integers(24, 100), st.integers(8, 300))
def test_every_class_of_a_subject_episode_has_several_subjects(seed, count, length):
    episode = sample_episode(np.random.default_rng(seed), count, length, subject_probability=1)
    assert np.isfinite(episode.series).all()
    assert all(len(set(episode.subjects[episode.labels == label])) > 1 for label in set(episode.labels))


@pytest.mark.parametrize("rule_probability", [0, 1])
@given(
    seed=st.integers(0, 2**32),
    count=st.integers(24, 100),
    length=st.integers(8, 600),
    channels=st.sampled_from([1, 1, 2, 7]),
)
@example(seed=6573774, count=55, length=61, channels=1)  # 61 * x / x rounds to just above 61
def test_episodes_are_seeded_with_two_cases_per_class(rule_probability, seed, count, length, channels):
    episode = sample_episode(np.random.default_rng(seed), count, length, channels, rule_probability)
    assert episode.series.shape == (count, channels, length)
    assert np.isfinite(episode.series).all()
    assert np.bincount(episode.labels).min() >= 2
    assert 2 <= episode.lengths.min() <= episode.lengths.max() == length
    assert np.array_equal(
        episode.series, sample_episode(np.random.default_rng(seed), count, length, channels, rule_probability).series
    )


@pytest.mark.parametrize("family", [*ALIGNED_FAMILIES, *CONTINUOUS_FAMILIES])
def test_family_series_depend_on_group(family):
    groups, matches = np.arange(40) % 4, []
    for seed in range(10):
        series = family(FactorSampler(np.random.default_rng(seed), groups, 6, 0.7), 128)
        features = np.log(np.abs(np.fft.rfft(series)) + 0.1) if family in CONTINUOUS_FAMILIES else series
        distances = np.linalg.norm(features[:, None] - features, axis=-1) + np.diag(np.full(40, np.inf))
        matches.append(groups[distances.argmin(axis=1)] == groups)
    assert np.mean(matches) > 0.4  # chance is 0.23


@pytest.mark.parametrize("background", BACKGROUNDS)
@given(st.integers(0, 2**32), st.integers(1, 10), st.integers(8, 300))
def test_backgrounds_are_finite_and_not_flat(background, seed, channels, length):
    series = background(np.random.default_rng(seed), channels, length)
    assert series.shape == (channels, length)
    assert np.isfinite(series).all()
    assert (series.std(axis=1) > 0).all()


def score_holdout(features, labels):
    return ExtraTreesClassifier(30, random_state=0).fit(features[::2], labels[::2]).score(features[1::2], labels[1::2])


def sample_balanced_episode(rule, seed, channels):
    episode = sample_rule_episode(np.random.default_rng(seed), 700, 64, channels, rule, n_classes=2)
    rows = np.concatenate(
        [np.flatnonzero(episode.labels == code)[: np.bincount(episode.labels).min()] for code in (0, 1)]
    )
    return episode.series[rows] - episode.series.mean(axis=0), episode.labels[rows]


def compute_channel_features(series):
    return np.concatenate([series, np.abs(np.fft.rfft(series)), np.sort(series)], axis=-1)


@pytest.mark.parametrize("rule", [*rules.TEMPORAL_RULES, rules.vary_informative_channels, rules.vary_channel_motifs])
def test_rule_classes_are_separable(rule):
    episodes = [sample_balanced_episode(rule, seed, 1 if rule in rules.TEMPORAL_RULES else 3) for seed in range(4)]
    assert (
        np.mean([score_holdout(compute_channel_features(series).reshape(len(y), -1), y) for series, y in episodes])
        > 0.75
    )


@pytest.mark.parametrize("rule", [rules.vary_delay, rules.vary_phase, rules.vary_correlation])
def test_cross_channel_rules_require_both_channels(rule):
    joint_scores, marginal_scores = [], []
    for series, labels in (sample_balanced_episode(rule, seed, 2) for seed in range(6)):
        first, second = series.swapaxes(0, 1)
        cross_correlation = np.fft.irfft(np.fft.rfft(first) * np.fft.rfft(second).conj())
        joint_scores.append(score_holdout(cross_correlation, labels))
        marginal_scores.append(
            [score_holdout(compute_channel_features(channel), labels) for channel in (first, second)]
        )
    assert np.mean(joint_scores) > 0.75  # chance is 0.5, and some episodes are difficult by design
    assert np.mean(marginal_scores, axis=0).max() < 0.57
