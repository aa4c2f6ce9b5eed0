import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from tschorus.networks.chorustic.network import COMPACT_CONFIG
from tschorus.networks.chorustic.symmetric_task import SymmetricTaskModel
from tschorus.pretraining.chorustic_tasks import EncodedEpisode, relabel_by_feature_shift, sample_task
from tschorus.pretraining.synthetic.episodes import Episode, add_level_shifts

MODEL = SymmetricTaskModel(COMPACT_CONFIG.task, {})


def sample_tasks(seed, count, n_cases=60, n_classes=5):
    rng = np.random.default_rng(seed)
    features = torch.from_numpy(rng.standard_normal((n_cases, 16, 2), dtype=np.float32))
    episode = EncodedEpisode(features, np.arange(16) % 3, np.arange(n_cases) % n_classes)
    return [sample_task(MODEL, episode, rng, max_queries=20) for _ in range(count)]


@given(st.integers(0, 1000), st.integers(2, 6), st.integers(2, 10))
def test_context_has_every_class_and_no_query(seed, n_classes, size):
    (task,) = sample_tasks(seed, 1, n_classes * size, n_classes)
    counts = np.bincount(task.context.codes)
    assert len(counts) > max(1, task.query_labels.max())
    assert counts.all()
    assert len(task.context.slot_repeats) == task.queries.shape[1]
    assert torch.cdist(task.queries.flatten(1), task.context.features.flatten(1)).min() > 0.1


def test_tasks_include_few_shot_imbalanced_and_many_channel_contexts():
    contexts = [task.context for task in sample_tasks(0, 100, n_cases=200)]
    counts = [np.bincount(context.codes) for context in contexts]
    assert {class_counts.max() for class_counts in counts} >= {1, 2, 3}
    assert any(class_counts.max() >= 10 * class_counts.min() for class_counts in counts)
    assert any(len(context.slot_repeats) > 40 for context in contexts)


@given(st.integers(0, 1000))
def test_feature_shift_changes_few_features_of_one_class(seed):
    rng = np.random.default_rng(seed)
    features = torch.from_numpy(rng.standard_normal((400, 4, 5), dtype=np.float32))
    shifted = relabel_by_feature_shift(rng, EncodedEpisode(features, np.arange(4), np.arange(400) % 7))
    shifts = (shifted.features - features).flatten(1).abs()
    assert np.bincount(shifted.labels).tolist() == [200, 200]
    assert not shifts[shifted.labels == 0].any()
    assert shifts.max() > 1.2
    assert (shifts[shifted.labels == 1] > shifts.max() / 2).sum(dim=1).tolist() == [1] * 200


@given(st.integers(0, 1000))
def test_level_shifts_preserve_shapes(seed):
    rng = np.random.default_rng(seed)
    task = Episode(rng.standard_normal((12, 3, 20)), np.full(12, 20), np.arange(12) % 3)
    shifted = add_level_shifts(rng, task)
    np.testing.assert_allclose(np.diff(shifted.series), np.diff(task.series), atol=1e-9)
    assert not np.allclose(shifted.series, task.series)
    assert sorted(shifted.labels) == sorted(task.labels)
