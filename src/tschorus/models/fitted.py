"""The methods of fitted models: reading new files, prediction, adaptation and saving.

Importing scikit-learn takes longer than the rest of `tschorus predict`, so neither this module nor any model's state
imports it. `base` combines these classes with scikit-learn's.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike

import tschorus
from tschorus._utils.arrays import Array
from tschorus._utils.parallel import limit_blas_threads
from tschorus._utils.typing import FilePath, ReadOptionValue, SeriesInput, Source
from tschorus.data.cases import Cases
from tschorus.data.dataset import Dataset
from tschorus.data.labels import as_labels, encode_known_labels
from tschorus.data.settings import Layout
from tschorus.errors import InputError
from tschorus.features.batching import gather_rows, split_into_chunks
from tschorus.features.extraction import Measurements
from tschorus.heads.targets import Targets
from tschorus.models.descriptors.familiarity import FamiliarityMonitor, explain_unfamiliar_cases
from tschorus.models.descriptors.kernels import DescriptorSpace, MeasurementCallback
from tschorus.models.registry import Task
from tschorus.models.serialization import SerializableModel, save_model
from tschorus.models.single_case import can_replay, replay
from tschorus.models.training_summary import TrainingSummary
from tschorus.models.validation import TrainingInput
from tschorus.progress import track_progress

if TYPE_CHECKING:
    import polars as pl

_MAX_ADAPTATION_CASES = 1024


class FittedModel(SerializableModel):
    """Base class of estimators and predictors."""

    task: ClassVar[Task]
    device: str
    input_: TrainingInput
    state_: Any

    @property
    def n_channels_(self) -> int:
        """The number of channels of the training cases."""
        return self.input_.n_channels

    @property
    def length_(self) -> int | None:
        """The length of the training cases, or None if their lengths differ."""
        return self.input_.max_length if self.input_.min_length == self.input_.max_length else None

    @property
    def layout_(self) -> Layout | None:
        """The read settings, channel names and sampling rate of the training Dataset, or None for arrays."""
        return self.input_.layout

    def __sklearn_is_fitted__(self) -> bool:
        return "state_" in vars(self)

    def _check_is_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            from sklearn.exceptions import NotFittedError

            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    def _align_cases(self, X: Any) -> Cases:
        """Return the cases of `X`, with their channels in the training order."""
        self._check_is_fitted()
        return self.input_.align_input(X)

    def _validate_cases(self, X: Any) -> Cases:
        """Return `_align_cases(X)` after checking the lengths against those of training."""
        cases = self._align_cases(X)
        self.input_.check_lengths(cases)
        return cases

    def read(self, source: Source, **options: ReadOptionValue) -> Dataset:
        """Read new data with the channels, windows and sampling rate of the training data.

        Parameters
        ----------
        source : path-like, list of path-like or DataFrame
            The data, as for `tschorus.read`. Labels are optional.
        **options : dict
            Options of `tschorus.read`, which override those of training. `rate` is the rate of `source`.

        Returns
        -------
        Dataset
            The cases, including unlabelled windows.

        Raises
        ------
        InputError
            If `source` cannot be read, or lacks a training channel.
        """
        from tschorus.io.read import read_like  # imports Polars, which prediction on arrays does not need

        self._check_is_fitted()
        return read_like(source, self.layout_, labelled=False, **options)

    def stream(self, **options: ReadOptionValue) -> tschorus.Stream:
        """Create a stream that predicts on a live signal, chunk by chunk.

        Parameters
        ----------
        **options : dict
            Parameters of `tschorus.Stream`.

        Returns
        -------
        Stream
            A new stream that uses this model.
        """
        self._check_is_fitted()
        return tschorus.Stream(self, **options)  # type: ignore[arg-type]  # Stream validates its options

    def save(self, path: FilePath) -> None:
        """Write the fitted model, including its encoder, to one file that `tschorus.load` opens on any device.

        Parameters
        ----------
        path : str or path-like
            The output file. An existing file is replaced atomically.

        Raises
        ------
        InputError
            If the model holds an object that would need pickle, such as a third-party transformer.
        """
        self._check_is_fitted()
        save_model(self, path)


class MonitoredModel(FittedModel):
    """A model that scores how familiar new cases are."""

    # None for a classifier of format 1, or a regressor of format 2.
    monitor_: FamiliarityMonitor | None = None
    assess: Callable[..., dict[str, Array]]

    @property
    def _descriptor_space(self) -> DescriptorSpace | None:
        raise NotImplementedError

    def _validate_cases(self, X: Any) -> Cases:
        """Accept one finite window directly, because the general checks would add 5% to its prediction time."""
        self._check_is_fitted()
        is_single_window = type(X) is np.ndarray and X.shape == (1, self.n_channels_, self.length_)
        if is_single_window and X.dtype.kind == "f" and np.isfinite(X).all():
            return Cases(X, np.array(X.shape[2:]), X.shape[1])
        return super()._validate_cases(X)

    def _require_monitor(self, feature: str) -> tuple[FamiliarityMonitor, DescriptorSpace]:
        self._check_is_fitted()
        if self.monitor_ is None or self._descriptor_space is None:
            raise InputError(f"This model was saved by an earlier tschorus. It needs refitting for {feature}.")
        return self.monitor_, self._descriptor_space

    def _compute_outputs(self, cases: Cases, **options: Any) -> dict[str, Array]:
        """Return the outputs of `assess`, with "familiarity" in place of any "novelty_scores"."""
        outputs = self.assess(cases, **options)
        if self.monitor_:
            outputs["familiarity"] = self.monitor_.familiarity.compute_p_values(outputs.pop("novelty_scores"))
        return outputs

    def familiarity(self, X: SeriesInput) -> np.ndarray:
        """Return for each case the fraction of held-out training cases with an equal or higher novelty score.

        This is a p-value: about 2% of cases from the training distribution fall below 0.02.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The cases, in any layout that `fit` accepts.

        Returns
        -------
        ndarray of shape (n_cases,)
            Values between 0 and 1. Lower is less familiar.

        Raises
        ------
        InputError
            If the model was loaded from a file that has no familiarity data.
        """
        monitor, space = self._require_monitor("familiarity")
        with limit_blas_threads(multithreaded=False):
            outputs = space.apply_callback(self._validate_cases(X), self.device, monitor)
        return monitor.familiarity.compute_p_values(outputs["novelty_scores"])

    def familiarity_notes(self, X: SeriesInput, familiarity: np.ndarray | None = None) -> list[str]:
        """Report the number of unfamiliar cases, and the likely cause for each affected channel.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The cases, in any layout that `fit` accepts.
        familiarity : ndarray of shape (n_cases,), optional
            The result of `familiarity(X)`, if it is already computed.

        Returns
        -------
        list of str
            The messages. Empty if fewer than 20% of the cases have a familiarity below 0.02.

        Raises
        ------
        InputError
            If the model was loaded from a file that has no familiarity data.
        """
        monitor, space = self._require_monitor("familiarity")
        familiarity = self.familiarity(X) if familiarity is None else familiarity
        return explain_unfamiliar_cases(monitor, space, self._align_cases(X), familiarity, self.input_.channel_names)


class ClassifierState(Protocol):
    """The fitted state of a classifier that computes no descriptors: a frozen dataclass that `schema` lists."""

    @property
    def exportable(self) -> bool:
        """Whether `predict_proba` can be traced to an ONNX graph."""

    def predict_proba(self, cases: Cases, device: str) -> Array:
        """Return `(cases, classes)` probabilities, before class weights."""


class ClassScorer(ABC):
    """Computes class scores and descriptors together. A state that uses descriptors implements this directly."""

    # The number of chunks of `split_into_chunks` per call of `compute_scores`.
    chunk_batch_size: ClassVar[int] = 1

    @property
    @abstractmethod
    def space(self) -> DescriptorSpace | None:
        """The descriptor space for familiarity."""

    @abstractmethod
    def compute_scores(
        self, cases: Cases, device: str, callback: MeasurementCallback | None = None
    ) -> dict[str, Array]:
        """Return the "scores", which approximate one-hot labels, and the outputs of `callback`."""

    @abstractmethod
    def calibrate_scores(self, scores: Array) -> Array:
        """Return unnormalized probabilities. Adapted `scores` may be negative."""


@dataclass(frozen=True)
class ProbabilityScorer(ClassScorer):
    """Adapts a `ClassifierState`, whose scores are its probabilities."""

    state: ClassifierState
    reference_space: DescriptorSpace | None

    @property
    def space(self) -> DescriptorSpace | None:
        return self.reference_space

    def compute_scores(
        self, cases: Cases, device: str, callback: MeasurementCallback | None = None
    ) -> dict[str, Array]:
        outputs = {"scores": self.state.predict_proba(cases, device)}
        if callback and self.space:
            outputs |= self.space.apply_callback(cases, device, callback)
        return outputs

    def calibrate_scores(self, scores: Array) -> Array:
        return np.where(scores < 0, 1e-3, scores)


def _select_descriptors(measurements: Measurements, similarities: Array) -> Measurements:
    """A `MeasurementCallback` that returns all measurements except the pooled features, which are large."""
    return {name: values for name, values in measurements.items() if name != "pools"}


class FittedClassifier(MonitoredModel):
    """The prediction methods of all classifiers."""

    task = Task.CLASSIFICATION
    state_: ClassifierState | ClassScorer
    classes_: np.ndarray
    class_weights_: np.ndarray
    # None in format 1, and if the state is a ClassScorer, which holds the space itself.
    space_: DescriptorSpace | None = None
    summary_: TrainingSummary | None = None  # None in formats 1 and 2

    @property
    def _scorer(self) -> ClassScorer:
        return self.state_ if isinstance(self.state_, ClassScorer) else ProbabilityScorer(self.state_, self.space_)

    @property
    def _descriptor_space(self) -> DescriptorSpace | None:
        return self._scorer.space

    def assess(self, cases: Cases) -> dict[str, Array]:
        """Compute the outputs for one batch of validated cases. ONNX export traces this method.

        Parameters
        ----------
        cases : Cases
            Cases from `prepare`, or symbolic cases.

        Returns
        -------
        dict of str to ndarray
            "probabilities" of shape (n_cases, n_classes), and "novelty_scores" of shape (n_cases, 3) if the model has
            familiarity data.
        """
        monitor = self.monitor_
        outputs = self._scorer.compute_scores(cases, self.device, monitor)
        scores = monitor.correct_scores(outputs) if monitor else outputs["scores"]
        weighted = self._scorer.calibrate_scores(scores) * self.class_weights_
        probabilities = weighted / np.sum(weighted, axis=1, keepdims=True)
        if monitor is None:
            return {"probabilities": probabilities}
        novelty_scores = outputs["novelty_scores"]
        probabilities = monitor.familiarity.shrink_probabilities(probabilities, novelty_scores, self.class_weights_)
        return {"probabilities": probabilities, "novelty_scores": novelty_scores}

    def _map_chunks(self, function: Callable[[Cases], dict[str, Array]], cases: Cases) -> dict[str, np.ndarray]:
        def iterate_results() -> Iterator[tuple[np.ndarray, dict[str, Array]]]:
            for indices in split_into_chunks(cases, self._scorer.chunk_batch_size):
                yield indices, function(cases.select_rows(indices))
                advance(len(indices))

        with track_progress("Predicting", len(cases)) as advance, limit_blas_threads(multithreaded=False):
            return gather_rows(iterate_results(), len(cases))

    def _compute_scores(self, cases: Cases, callback: MeasurementCallback | None = None) -> dict[str, np.ndarray]:
        """Return the "scores" before adaptation, and the outputs of `callback` from the same pass."""
        return self._map_chunks(partial(self._scorer.compute_scores, device=self.device, callback=callback), cases)

    def predict_proba_and_familiarity(self, X: SeriesInput) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the results of `predict_proba` and `familiarity` from one pass.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The cases, in any layout that `fit` accepts.

        Returns
        -------
        probabilities : ndarray of shape (n_cases, n_classes)
            The class probabilities, in the order of `classes_`.
        familiarity : ndarray of shape (n_cases,) or None
            None for a model that was loaded from a file of format 1.
        """
        cases = self._validate_cases(X)
        if can_replay(self, cases):
            outputs = replay(self, self._compute_outputs, cases)
        else:
            outputs = self._map_chunks(self._compute_outputs, cases)
        return outputs["probabilities"], outputs.get("familiarity")

    def predict_proba(self, X: SeriesInput) -> np.ndarray:
        """Predict class probabilities.

        For cases far from the training data, they are shrunk toward the class priors.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The cases, in any layout that `fit` accepts.

        Returns
        -------
        ndarray of shape (n_cases, n_classes)
            The probabilities, in the order of `classes_`.

        Raises
        ------
        InputError
            If `X` is invalid, or its channels or window length differ from those of training.
        """
        return self.predict_proba_and_familiarity(X)[0]

    def predict(self, X: SeriesInput) -> np.ndarray:
        """Predict the most probable label of each case.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The cases, in any layout that `fit` accepts.

        Returns
        -------
        ndarray of shape (n_cases,)
            Labels from `classes_`.

        Raises
        ------
        InputError
            If `X` is invalid, or its channels or window length differ from those of training.
        """
        codes = self.predict_proba(X).argmax(axis=1)
        return self.classes_[codes]

    def explain_predictions(self, X: SeriesInput) -> pl.DataFrame:
        """Return each case's nearest training examples, and the channels, bands and moments that decide its label.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The cases, in any layout that `fit` accepts. Each costs about 60 predictions.

        Returns
        -------
        polars.DataFrame
            One row per reason. `tschorus.explain_predictions` describes the columns.

        Raises
        ------
        InputError
            If `X` is invalid, or the model was saved by an earlier release.
        """
        return tschorus.explain_predictions(self, X)

    def adapt(self, X: SeriesInput, y: ArrayLike | None = None) -> Self:
        """Return a copy of the model that is adapted to one new subject or machine.

        The training data is not needed.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            Cases of the new subject or machine. Without `y`, they change the model only if their class proportions
            are close to those of training. The labels of a Dataset are used only if they are passed as `y`.
        y : array-like of shape (n_cases,), optional
            Labels for any subset of the classes. Two per class already help much more than unlabelled cases.

        Returns
        -------
        classifier
            The adapted copy. It replaces any earlier adaptation, and the original is unchanged.

        Raises
        ------
        InputError
            If a label is not in `classes_`, or the model was loaded from a file of format 1.
        """
        monitor, space = self._require_monitor("adapting")
        cases = self._validate_cases(X)
        adapted = copy(self)
        if y is None:
            scores = self._compute_scores(cases)["scores"]
            adapted.monitor_ = monitor.adapt_unsupervised(scores, self._scorer.calibrate_scores)
            return adapted
        codes = encode_known_labels(as_labels(y, len(cases)), self.classes_)
        rows = Targets.from_classes(codes).sample_stratified_order(np.random.default_rng(0))[:_MAX_ADAPTATION_CASES]
        outputs = self._compute_scores(cases.select_rows(rows), _select_descriptors)
        adapted.monitor_ = monitor.adapt_supervised(space, outputs, outputs["scores"], codes[rows])
        return adapted


class Predictor(FittedModel):
    """A saved model without `fit`, as `load_predictor` returns it."""

    def __init__(self, tag: str, parameters: dict[str, Any], device: str, fitted: dict[str, Any]) -> None:
        self.tag = tag
        self.parameters = parameters
        self.device = device
        vars(self).update(fitted)

    def _get_tag(self) -> str:
        return self.tag

    def _get_stored_parameters(self) -> dict[str, Any]:
        return self.parameters


class ClassificationPredictor(Predictor, FittedClassifier):
    """A saved classifier."""
