import numpy as np
import onnxruntime
import pytest

import tschorus
from tschorus import Classifier, InputError
from tschorus.data.cases import as_cases
from tschorus.features.descriptors import Descriptors
from tschorus.heads.adaptation import compute_centering_weight, compute_correction_weights
from tschorus.heads.targets import Targets


def make_machine_cases(seed, shift=0.0, count=60):
    """Return three classes that differ in level. A new machine's levels are all shifted."""
    rng, y = np.random.default_rng(seed), np.arange(count) % 3
    levels = y + shift + rng.normal(0, 0.15, count)
    return levels[:, None, None] + rng.normal(0, 0.3, (count, 1, 32)), y


@pytest.fixture(scope="module")
def model():
    return Classifier().fit(*make_machine_cases(0))


def test_unsupervised_adaptation_corrects_shift_without_modifying_original(model):
    X, y = make_machine_cases(1, shift=0.42, count=150)
    before = model.predict_proba(X)
    assert model.adapt(X).score(X, y) > model.score(X, y) + 0.03
    np.testing.assert_array_equal(model.predict_proba(X), before)


def test_unsupervised_adaptation_on_three_cases_changes_nothing(model):
    X, _ = make_machine_cases(1, shift=0.3)
    np.testing.assert_allclose(model.adapt(X[:3]).predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize("classes", [[1], [0, 2]])
def test_unsupervised_adaptation_on_class_subset_keeps_accuracy(model, classes):
    X, y = make_machine_cases(1)
    is_selected = np.isin(y, classes)
    assert model.adapt(X[is_selected]).score(X, y) >= model.score(X, y) - 0.02


def test_two_labels_per_class_improve_every_classifier(classifier, tmp_path):
    classifier.fit(*make_machine_cases(0)).save(tmp_path / "model.tsc")
    X, y = make_machine_cases(1, shift=1)
    tschorus.load(tmp_path / "model.tsc").adapt(X[:6], y[:6]).save(tmp_path / "new.tsc")
    adapted = tschorus.load(tmp_path / "new.tsc")
    assert adapted.score(X[6:], y[6:]) > classifier.score(X[6:], y[6:]) + 0.25
    assert adapted.familiarity(X[6:]).mean() > classifier.familiarity(X[6:]).mean()


@pytest.mark.parametrize("labelled", [False, True])
def test_adapted_model_is_batch_invariant_and_exports(model, labelled, tmp_path):
    X, y = make_machine_cases(1, shift=0.4, count=12)
    X = X.astype(np.float32)
    adapted = model.adapt(X, y if labelled else None)
    batched = adapted.predict_proba(X)
    np.testing.assert_allclose(np.vstack([adapted.predict_proba([case]) for case in X]), batched, atol=1e-6)
    tschorus.export(adapted, tmp_path / "model.onnx")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["probabilities"], {"X": X})
    np.testing.assert_allclose(exported, batched, atol=1e-4)


def test_adapting_again_starts_from_the_fitted_model(model):
    X, y = make_machine_cases(1, shift=1)
    other = make_machine_cases(2, shift=-0.4)[0]
    np.testing.assert_array_equal(model.adapt(X, y).adapt(other).predict_proba(X), model.adapt(other).predict_proba(X))


def test_descriptors_of_labelled_cases_are_computed_once(model, monkeypatch):
    X, y = make_machine_cases(1, shift=1, count=12)
    space = model.state_.space
    order = Targets.from_classes(y).sample_stratified_order(np.random.default_rng(0))
    cases = as_cases(X[order])
    scores = model.state_.compute_scores(cases, "cpu")["scores"]
    expected = model.monitor_.adapt_supervised(
        space, space.descriptor_extractor.measure(cases, "cpu"), scores, y[order]
    )
    batch_sizes = []

    def record_batch_size(descriptors, series, shapes, original=Descriptors.__call__):
        batch_sizes.append(len(series))
        return original(descriptors, series, shapes)

    monkeypatch.setattr(Descriptors, "__call__", record_batch_size)
    np.testing.assert_array_equal(model.adapt(X, y).monitor_.labelled_coefficients, expected.labelled_coefficients)
    assert sum(batch_sizes) == len(X)


def test_unknown_label_raises(model):
    with pytest.raises(InputError, match="Case 1 has the label 7, which the model does not know"):
        model.adapt(make_machine_cases(1, count=2)[0], [0, 7])


def generate_overlapping_classes(seed, labels):
    """Return noisy sine waves whose amplitudes overlap between neighbouring classes."""
    rng = np.random.default_rng(seed)
    amplitudes = 1.3**labels * rng.lognormal(0, 0.1, len(labels))
    waves = np.sin(0.7 * np.arange(32) + rng.uniform(0, 6, (len(labels), 1, 1)))
    return amplitudes[:, None, None] * waves + rng.normal(0, 0.2, waves.shape)


CLASS_COUNTS = [(40, 0, 0), (0, 40, 0), (0, 2, 0), (0, 0, 1), (20, 20, 0), (20, 0, 20), (4, 40, 4)]


@pytest.mark.parametrize("labelled", [False, True])
def test_class_mixes_cost_at_most_two_points_on_average(classifier, labelled):
    labels = np.arange(120) % 3
    classifier.fit(generate_overlapping_classes(0, labels), labels)
    test_cases = generate_overlapping_classes(1, labels)
    before = classifier.predict(test_cases) == labels
    changes, mix_changes = [], []
    for seed, counts in enumerate(CLASS_COUNTS, start=2):
        new_labels = np.repeat(np.arange(3), counts)
        adapted = classifier.adapt(generate_overlapping_classes(seed, new_labels), new_labels if labelled else None)
        change = (adapted.predict(test_cases) == labels).astype(float) - before
        changes.append(change.mean())
        mix_changes.append(np.average(change, weights=np.take(counts, labels)))
    assert min(np.mean(changes), np.mean(mix_changes)) >= -0.02


def test_correctly_predicted_labels_of_one_class_change_no_prediction(model):
    X, y = make_machine_cases(1)
    is_confident = model.predict_proba(X)[:, 1] > 0.9
    adapted = model.adapt(X[is_confident], y[is_confident])
    np.testing.assert_array_equal(adapted.predict(X), model.predict(X))


def test_labels_of_one_class_correct_its_errors_and_export(model, tmp_path):
    X, y = make_machine_cases(1, shift=1, count=90)
    X, y = X[y == 0].astype(np.float32), y[y == 0]
    model.adapt(X[:20], y[:20]).save(tmp_path / "model.tsc")
    adapted = tschorus.load(tmp_path / "model.tsc")
    assert model.score(X, y) < 0.1
    assert adapted.score(X[:20], y[:20]) == 1
    tschorus.export(adapted, tmp_path / "model.onnx")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["probabilities"], {"X": X})
    np.testing.assert_allclose(exported, adapted.predict_proba(X), atol=1e-3)


def test_adapting_again_with_every_class_removes_the_gate(model):
    X, y = make_machine_cases(1, shift=1, count=12)
    repeated = model.adapt(X[y == 0], y[y == 0]).adapt(X, y)
    np.testing.assert_array_equal(repeated.predict_proba(X), model.adapt(X, y).predict_proba(X))


def test_few_labels_on_every_class_keep_accuracy_without_a_shift():
    labels = np.arange(240) % 3
    model = Classifier().fit(generate_overlapping_classes(0, labels[:120]), labels[:120])
    test_cases = generate_overlapping_classes(1, labels)
    scores = []
    for seed, count in enumerate([1, 1, 2, 2, 3, 5, 10], start=2):
        new_labels = labels[: 3 * count]
        scores.append(model.adapt(generate_overlapping_classes(seed, new_labels), new_labels).score(test_cases, labels))
    assert np.mean(scores) >= model.score(test_cases, labels) - 0.01


def test_correction_applies_only_where_labelled_cases_are_nearer_than_training_cases():
    to_labelled = np.array([[0.9, 0.1], [0.6, 0.1], [0.1, 0.4], [1 + 1e-7, 0.1]])
    weights = compute_correction_weights(to_labelled, np.tile([0.2, 0.6], (4, 1)), base_weight=0.3)
    np.testing.assert_allclose(weights[:, 0], [1, 0.3, 0, 1])


def test_prior_distance_is_tolerated_only_within_sampling_noise():
    def compute_weight(counts):
        probabilities = np.repeat(0.01 + 0.97 * np.eye(3), counts, axis=0)
        return compute_centering_weight(probabilities, probabilities, np.full(3, 1 / 3))

    assert compute_weight([9, 6, 5]) == 1
    assert compute_weight([900, 600, 500]) == 0
