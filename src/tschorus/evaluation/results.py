"""The result objects of `evaluate`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tschorus._utils.typing import FilePath
from tschorus.data.groups import encode_groups, group_rows_by_key
from tschorus.data.settings import get_target_names
from tschorus.data.windows import Windows
from tschorus.evaluation.comparison import ComparisonRun
from tschorus.evaluation.detection import DetectionRun
from tschorus.evaluation.fitting import ValidationRun
from tschorus.evaluation.metrics import ClassPredictions, Predictions, RegressionPredictions, compute_event_scores
from tschorus.evaluation.report.text import (
    format_classification_summary,
    format_comparison_summary,
    format_detection_summary,
    format_regression_summary,
)
from tschorus.models.registry import get_task

type Score = float | int | str | Sequence[Score] | Mapping[str, Score] | None


class BaseResult(ABC):
    """Scores, which are exposed as a dict and as attributes."""

    @abstractmethod
    def _compute_scores(self) -> dict[str, Any]: ...

    @abstractmethod
    def _write_report(self, path: FilePath) -> None: ...

    @cached_property
    def scores(self) -> dict[str, Score]:
        """The scores by name, as in `to_dict`."""
        return self._compute_scores()

    def to_dict(self) -> dict[str, Score]:
        """Return all scores, pooled over the folds.

        Returns
        -------
        dict
            JSON-serializable scores by name. Rates such as accuracy range from 0 to 1.
        """
        return dict(self.scores)

    def report(self, path: FilePath) -> None:
        """Write a self-contained HTML report.

        Parameters
        ----------
        path : str or path-like
            The output file. An existing file is replaced.

        Raises
        ------
        InputError
            If `path` cannot be written.
        """
        self._write_report(path)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "scores" or name not in self.scores:
            raise AttributeError(name)
        return self.scores[name]


class BaseEvaluation[P: Predictions](ValidationRun[P], BaseResult):
    """A validation run with its scores."""

    @abstractmethod
    def _compute_task_scores(self) -> dict[str, Any]: ...

    def _get_group_rows(self) -> dict[str, np.ndarray]:
        if self.data.groups is None:
            return {}
        name_variants, group_indices = encode_groups(np.asarray(self.data.groups))
        return {names[0]: rows for names, rows in zip(name_variants, group_rows_by_key(group_indices), strict=True)}

    def _compute_scores(self) -> dict[str, Any]:
        metadata = {"split": self.split, "folds": len(self.fitted_folds), "model": self.model, "notes": self.notes}
        return self._compute_task_scores() | metadata


class Evaluation(BaseEvaluation[ClassPredictions]):
    """Classification scores on held-out cases, as returned by `tschorus.evaluate`.

    Printing it shows a summary. Each key of `to_dict` is also an attribute, as in `result.accuracy`.

    Parameters
    ----------
    model : str
        The repr of the estimator.
    data : Dataset
        The tested cases.
    classes : ndarray
        The class labels, or an empty array for regression.
    predictions : Predictions
        The held-out prediction for each case of `data`.
    trainer : Trainer or None
        The estimator and training data, or None if the model was already fitted.
    fitted_folds : list of Fold
        The model, training rows and test rows of each fold.
    split : str
        The split strategy, or "test" or "fitted".
    notes : list of str
        Caveats about the scores.
    """

    def _compute_task_scores(self) -> dict[str, Any]:
        predictions = self.predictions
        fold_accuracies = [float(predictions.is_correct[fold.test_rows].mean()) for fold in self.fitted_folds]
        class_scores = zip(self.classes, *predictions.compute_class_scores(), strict=True)
        events = None
        if isinstance(self.data.X, Windows):
            events = compute_event_scores(self.data.X, self.data.rate, predictions, self.classes)
        return {
            **predictions.compute_scores(),
            "majority_baseline": float(np.bincount(predictions.codes).max() / len(self.data)),
            "accuracy_std": float(np.std(fold_accuracies)),
            "fold_accuracies": fold_accuracies,
            "per_class": {
                str(name): {"precision": float(precision), "recall": float(recall), "f1": float(f1), "cases": int(n)}
                for name, precision, recall, f1, n in class_scores
            },
            "per_group": {
                name: {"accuracy": float(predictions.is_correct[rows].mean()), "cases": len(rows)}
                for name, rows in self._get_group_rows().items()
            },
            "confusion": predictions.confusion.tolist(),
            "events": events,
            "cases": len(self.data),
        }

    def _write_report(self, path: FilePath) -> None:
        from tschorus.evaluation.report.classification import write_report  # its dependencies are slow to import

        write_report(self, self.scores, path)

    def __repr__(self) -> str:
        return format_classification_summary(self.scores, self.method)


class RegressionEvaluation(BaseEvaluation[RegressionPredictions]):
    """Regression errors on held-out cases, in the units of the targets, as returned by `tschorus.evaluate`.

    Printing it shows a summary. Each key of `to_dict` is also an attribute, as in `result.rmse`.

    Parameters
    ----------
    model : str
        The repr of the estimator.
    data : Dataset
        The tested cases.
    classes : ndarray
        The class labels, or an empty array for regression.
    predictions : Predictions
        The held-out prediction for each case of `data`.
    trainer : Trainer or None
        The estimator and training data, or None if the model was already fitted.
    fitted_folds : list of Fold
        The model, training rows and test rows of each fold.
    split : str
        The split strategy, or "test" or "fitted".
    notes : list of str
        Caveats about the scores.
    """

    def _compute_task_scores(self) -> dict[str, Any]:
        predictions = self.predictions
        model = self.fitted_folds[0].fitted.model
        names = get_target_names(self.data.layout, predictions.y_true.shape[1])
        return {
            **predictions.compute_scores(),
            "intended_coverage": model.state_.coverage if get_task(model) else None,
            "fold_rmses": [predictions[fold.test_rows].compute_scores()["rmse"] for fold in self.fitted_folds],
            "per_target": {name: predictions[:, [index]].compute_scores() for index, name in enumerate(names)},
            "per_group": {name: predictions[rows].compute_scores() for name, rows in self._get_group_rows().items()},
        }

    def _write_report(self, path: FilePath) -> None:
        from tschorus.evaluation.report.regression import write_report  # its dependencies are slow to import

        write_report(self, self.scores, path)

    def __repr__(self) -> str:
        return format_regression_summary(self.scores, self.method)


class Comparison(ComparisonRun, BaseResult):
    """The scores of several models or window lengths on the same held-out data, as returned by `tschorus.evaluate`.

    Printing it shows a table. Each key of `to_dict` is also an attribute, as in `result.candidates[result.best]`.

    Parameters
    ----------
    shared_split : SharedSplit
        The data and its folds.
    combinations : list of Candidate
        Each combination of model and window length.
    measurements : list of Measurement
        The held-out results and the costs of each combination.
    notes : list of str
        Caveats about the scores.
    """

    @cached_property
    def _best_index(self) -> int:
        return int(np.argmin([self.shared_split.compute_loss(item.values) for item in self.measurements]))

    def _compute_scores(self) -> dict[str, Any]:
        split = self.shared_split
        baseline = self.measurements[self._best_index].values
        rows = []
        for candidate, measurement in zip(self.combinations, self.measurements, strict=True):
            data = split.train.datasets[candidate.dataset_index]
            row = {
                "model": candidate.name,
                "window": data.settings.window,
                "window_samples": data.X.length if isinstance(data.X, Windows) else None,
                **split.compare_values(measurement.values, baseline, len(self.combinations) - 1),
                "fit_seconds": measurement.fit_seconds,
                "predict_seconds": measurement.predict_seconds,
                "model_bytes": measurement.model_bytes,
            }
            if split.has_classes:
                row["balanced_accuracy"] = split.compute_balanced_accuracy(measurement.values)
            rows.append(row)
        cluster_unit, clusters = split.clusters
        return {
            "metric": "accuracy" if split.has_classes else "mae",
            "candidates": rows,
            "best": self._best_index,
            "samples" if split.test.recordings else "cases": int(split.weights.sum()),
            "clusters": len(np.unique(clusters)),
            "cluster_unit": cluster_unit,
            "split": split.split.strategy,
            "folds": len(split.folds),
            "notes": self.notes,
        }

    def _write_report(self, path: FilePath) -> None:
        from tschorus.evaluation.report.comparison import write_report  # its dependencies are slow to import

        best = self._best_index
        write_report(self.shared_split, self.combinations[best], self.measurements[best].values, self.scores, path)

    def __repr__(self) -> str:
        return format_comparison_summary(self.scores, self.shared_split.method)


class DetectionEvaluation(DetectionRun, BaseResult):
    """A detector's events scored against labelled events, as returned by `tschorus.evaluate`.

    Printing it shows a summary. Each key of `to_dict` is also an attribute, as in `result.false_per_day`.

    Parameters
    ----------
    model : str
        The repr of the detector.
    labelled : LabelledEvents
        The test recordings and their labelled events.
    matches : list of EventMatches
        The result at each sensitivity, in ascending order.
    requested_index : int
        The index in `matches` of the requested sensitivity.
    notes : list of str
        Caveats about the scores.
    """

    def _compute_scores(self) -> dict[str, Any]:
        rows = [matches.compute_scores(self.labelled) for matches in self.matches]
        return rows[self.requested_index] | {
            "sensitivities": rows,
            "per_event": self.matches[self.requested_index].describe_events(self.labelled),
            "recordings": len(self.labelled.data),
            "model": self.model,
            "notes": self.notes,
        }

    def _write_report(self, path: FilePath) -> None:
        from tschorus.evaluation.report.detection import write_report  # its dependencies are slow to import

        write_report(self, self.scores, path)

    def __repr__(self) -> str:
        return format_detection_summary(self.scores)
