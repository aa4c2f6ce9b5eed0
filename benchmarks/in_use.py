"""Familiarity and adaptation: python benchmarks/in_use.py FIELD [doubt faults unseen adapt mixes pooled]"""

import sys
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from sklearn.metrics import log_loss, roc_auc_score
from timing import print_table

import tschorus
from tschorus.data.cases import as_cases

FAMILIARITY_THRESHOLD = 0.02
LABELS_PER_CLASS = 2
N_DRAWS = 3
N_SINGLE_GROUP_DRAWS = 12


def measure_shrinkage(model, train, test, rng):
    """Compare predictions with and without shrinkage toward the class priors."""
    shrunk, familiarity = model.predict_proba_and_familiarity(test)
    unshrunk = model.state_.calibrate_scores(model.state_.compute_scores(as_cases(test), "cpu")["scores"])
    accuracies = [np.mean(model.classes_[values.argmax(axis=1)] == test.y) for values in (unshrunk, shrunk)]
    return {
        "below 0.02": np.mean(familiarity < FAMILIARITY_THRESHOLD),
        "accuracy change": accuracies[1] - accuracies[0],
        "log loss without": log_loss(test.y, unshrunk, labels=model.classes_),
        "log loss with": log_loss(test.y, shrunk, labels=model.classes_),
    }


def measure_fault_detection(model, train, test, rng):
    """Return the fractions of corrupted cases that are flagged as unfamiliar, and that keep a probability above 0.9."""
    cases = as_cases(test)
    X = [cases[index].astype(float) for index in range(0, len(cases), 3)]
    means = np.mean([case.mean(axis=1, keepdims=True) for case in X], axis=0)
    stds = np.mean([case.std(axis=1, keepdims=True) for case in X], axis=0)
    is_middle_channel = (np.arange(len(means)) == len(means) // 2)[:, None]
    corruptions = {
        "x 9.81": lambda case: 9.81 * case,
        "stuck": lambda case: np.where(is_middle_channel, case[:, :1], case),
        "flicker": lambda case: np.where(
            is_middle_channel, case[:, :1] + 0.01 * stds * rng.integers(2, size=case.shape), case
        ),
        "noise": lambda case: means + stds * rng.standard_normal(case.shape),
    }
    results = {}
    for name, corrupt in corruptions.items():
        probabilities, familiarity = model.predict_proba_and_familiarity([corrupt(case) for case in X])
        results[f"{name}: flagged"] = np.mean(familiarity < FAMILIARITY_THRESHOLD)
        results[f"{name}: confident"] = np.mean(probabilities.max(axis=1) > 0.9)
    return results


def measure_unseen_classes(model, train, test, rng):
    """Return the mean ROC AUC of familiarity for a class that is left out of training."""
    if len(model.classes_) < 5:
        return {}
    aucs = [
        roc_auc_score(test.y == label, -tschorus.Classifier().fit(train[train.y != label]).familiarity(test))
        for label in model.classes_
    ]
    return {"area under the ROC curve": np.mean(aucs)}


def measure_adaptation(model, train, test, rng):
    """Return the accuracy gain from adapting to each test group. Labelled cases are not scored."""
    groups = np.zeros(len(test)) if test.groups is None else test.groups
    unlabelled, labelled = [], []
    for group in np.unique(groups):
        group_cases = test[groups == group]
        before = (model.predict(group_cases) == group_cases.y).astype(float)
        unlabelled.append((model.adapt(group_cases).predict(group_cases) == group_cases.y) - before)
        for _ in range(N_DRAWS):
            labelled_rows = np.zeros(len(group_cases), dtype=bool)
            for label in np.unique(group_cases.y):
                labelled_rows[rng.permutation(np.flatnonzero(group_cases.y == label))[:LABELS_PER_CLASS]] = True
            after = (
                model.adapt(group_cases[labelled_rows], group_cases.y[labelled_rows]).predict(group_cases)
                == group_cases.y
            )
            labelled.append((after - before)[~labelled_rows])
    changes = {"unlabelled": np.concatenate(unlabelled), "labelled": np.concatenate(labelled)}
    return {name: 100 * values.mean() if len(values) else np.nan for name, values in changes.items()}


def draw_mixes(labels, rng):
    """Return the indices of one random sample of `labels` for each class mix."""
    classes = rng.permutation(np.unique(labels))
    class_indices = [rng.permutation(np.flatnonzero(labels == label)) for label in classes]
    return {
        "every class": np.concatenate(class_indices),
        "one class": class_indices[0],
        "two classes": np.concatenate(class_indices[:2]),
        "half": np.concatenate(class_indices[: (len(classes) + 1) // 2]),
        "skewed": np.concatenate([class_indices[0], *(values[: 1 + len(values) // 5] for values in class_indices[1:])]),
        "five cases": rng.permutation(len(labels))[:5],
    }


@dataclass(frozen=True)
class CachedSpace:
    """Replaces a `DescriptorSpace` with the precomputed similarities among the test cases."""

    similarities: np.ndarray

    def replace_landmarks(self, measurements):
        return CachedSpace(self.similarities[:, measurements["index"]])

    def compute_normalized_similarities(self, measurements):
        return self.similarities[measurements["index"]]


@lru_cache(maxsize=1)
def measure_cases(model, test):
    """Return the scores and measurements of the test cases, and their `CachedSpace`."""
    _, space = model._require_monitor("adapting")

    def select_outputs(measurements, similarities):
        descriptors = {name: values for name, values in measurements.items() if name != "pools"}
        return descriptors | {"nearest": np.sort(similarities, axis=1)[:, -3:]}

    measured = model._compute_scores(model._validate_cases(test), select_outputs) | {"index": np.arange(len(test))}
    return measured, CachedSpace(space.replace_landmarks(measured).compute_normalized_similarities(measured))


def measure_mixes(model, train, test, rng, is_pooled=False):
    """Return the gain from adapting to each class mix of each test group, on all its cases or on the mix if less.

    With labels, each mix is tried with 1, 2 and 10 labels a class and with half of its cases. Labelled cases are not
    scored. If `is_pooled`, all test groups count as one.
    """
    groups = np.zeros(len(test)) if test.groups is None or is_pooled else test.groups
    measured, space = measure_cases(model, test)
    monitor = model.monitor_
    codes = np.searchsorted(model.classes_, test.y)
    changes = defaultdict(list)

    def select_rows(indices):
        return {name: values[indices] for name, values in measured.items()}

    def predict_codes(adapted, indices):
        """As `model.predict`, from the cached descriptors."""
        rows = select_rows(indices)
        found = rows | adapted(rows, rows["nearest"])
        return model._scorer.calibrate_scores(adapted.correct_scores(found)).argmax(axis=1)

    for group in np.unique(groups):
        indices = np.flatnonzero(groups == group)
        labels = codes[indices]
        before = (model._scorer.calibrate_scores(measured["scores"][indices]).argmax(axis=1) == labels).astype(float)
        for _ in range(N_DRAWS if len(indices) < len(test) else N_SINGLE_GROUP_DRAWS):
            for name, mix in draw_mixes(labels, rng).items():
                class_indices = [mix[labels[mix] == label] for label in np.unique(labels[mix])]
                for setting, labelled_rows in {
                    "unlabelled": mix[:0],
                    **{count: np.concatenate([values[:count] for values in class_indices]) for count in (1, 2, 10)},
                    "many labels": np.concatenate([values[: (len(values) + 1) // 2] for values in class_indices]),
                }.items():
                    if len(labelled_rows):
                        rows = select_rows(indices[labelled_rows])
                        adapted = monitor.adapt_supervised(space, rows, rows["scores"], labels[labelled_rows])
                    else:
                        adapted = monitor.adapt_unsupervised(
                            measured["scores"][indices[mix]], model._scorer.calibrate_scores
                        )
                    change = (predict_codes(adapted, indices) == labels) - before
                    column = f"{name}, {'labelled' if len(labelled_rows) else 'unlabelled'}"
                    changes[column, setting, "all"].extend(np.delete(change, labelled_rows))
                    changes[column, setting, "mix"].extend(change[np.setdiff1d(mix, labelled_rows)])

    gains = defaultdict(list)
    for (column, *_), values in changes.items():
        gains[column] += [100 * np.mean(values)] if values else []
    return {column: min(values, default=np.nan) for column, values in gains.items()}


STUDIES = {
    "doubt": measure_shrinkage,
    "faults": measure_fault_detection,
    "unseen": measure_unseen_classes,
    "adapt": measure_adaptation,
    "mixes": measure_mixes,
    "pooled": partial(measure_mixes, is_pooled=True),
}


def main() -> None:
    studies = [STUDIES[name] for name in sys.argv[2:] or STUDIES]
    results = {study: {} for study in studies}
    for path in sorted(Path(sys.argv[1]).glob("*.npz")):
        train, test = (tschorus.read(path, split=split) for split in ("train", "test"))
        model = tschorus.Classifier().fit(train)
        for study in studies:
            if metrics := study(model, train, test, np.random.default_rng(0)):
                results[study][path.stem] = metrics
    for by_task in filter(None, results.values()):
        columns = list(next(iter(by_task.values())))
        by_task["mean"] = {name: np.nanmean([metrics[name] for metrics in by_task.values()]) for name in columns}
        print_table(
            [
                ["task", *columns],
                *([task, *(f"{values[name]:.3f}" for name in columns)] for task, values in by_task.items()),
            ]
        )


if __name__ == "__main__":
    main()
