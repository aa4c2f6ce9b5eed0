"""Base classes that add scikit-learn's estimator interface and fitting to the classes in `fitted`."""

import warnings
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.class_weight import compute_class_weight

from tschorus._utils.parallel import MAX_SINGLE_THREADED_FIT_CASES, limit_blas_threads
from tschorus._utils.typing import ClassWeight, RandomState, SeriesInput
from tschorus.data.cases import Cases, as_cases
from tschorus.data.dataset import Dataset, get_cv_groups
from tschorus.data.labels import as_labels, encode_classes, resolve_class_weights
from tschorus.errors import InputError
from tschorus.heads.targets import Targets
from tschorus.models.descriptors.familiarity import FamiliarityMonitor, ReferenceSample, build_reference_sample
from tschorus.models.fitted import ClassifierState, ClassScorer, FittedClassifier, FittedModel
from tschorus.models.registry import Task, find_model_spec
from tschorus.models.training_summary import TrainingSummary
from tschorus.models.validation import TrainingInput, validate_sample_weight

# A model file contains the weights themselves, and is independent of the device.
_UNSTORED_PARAMETERS = "device", "weights"


def make_rng(random_state: RandomState) -> np.random.Generator:
    """Return a generator that is seeded from scikit-learn's `random_state` parameter."""
    return np.random.default_rng(check_random_state(random_state).randint(2**31))


class SeriesEstimator(FittedModel, BaseEstimator):
    """Base class of all estimators.

    A subclass declares `task`, and its `fit` sets `state_` and `input_`.
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.three_d_array = True
        return tags

    @property
    def n_features_in_(self) -> int | None:
        """The size of the second axis of the training `X`, as scikit-learn defines it."""
        return self.input_.max_length if self.n_channels_ == 1 else self.n_channels_

    def get_weights_path(self) -> Path | None:
        """Return the file of pretrained weights that `fit` loads.

        Returns
        -------
        pathlib.Path or None
            The `weights` parameter or the bundled file. None if the model does not report one.
        """
        return None

    def _get_tag(self) -> str | None:
        spec = find_model_spec(type(self))
        return spec.tag if spec else None

    def _get_stored_parameters(self) -> dict[str, Any]:
        parameters = {
            name: value for name, value in self.get_params(deep=False).items() if name not in _UNSTORED_PARAMETERS
        }
        if isinstance(parameters.get("random_state"), np.random.RandomState):
            parameters["random_state"] = None
        return parameters


class SeriesTransformer(TransformerMixin, SeriesEstimator):
    """Base class of embedders."""

    task = Task.EMBEDDING

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def _get_feature_blocks(self) -> tuple[list[str], int]:
        """Return the names of the concatenated feature blocks, and the number of features per block."""
        raise NotImplementedError

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        """Return the names of the columns of `transform`.

        Parameters
        ----------
        input_features : array-like of str, optional
            Ignored. It exists for compatibility with scikit-learn.

        Returns
        -------
        ndarray of shape (n_features,)
            The feature names, as str objects.
        """
        self._check_is_fitted()
        blocks, block_size = self._get_feature_blocks()
        return np.array([f"{block}_{index}" for block in blocks for index in range(block_size)], dtype=object)


class SeriesClassifier(ClassifierMixin, FittedClassifier, SeriesEstimator):
    """Base class of classifiers. A subclass implements `_fit` or `_fit_with_sample`."""

    class_weight: ClassWeight
    random_state: RandomState

    def _fit(
        self, cases: Cases, codes: np.ndarray, groups: np.ndarray | None, sample_weight: np.ndarray | None
    ) -> ClassifierState:
        """Fit to class indices `codes` and cross-validation group indices `groups`. All weights are positive."""
        raise NotImplementedError

    def _fit_with_sample(
        self, cases: Cases, codes: np.ndarray, groups: np.ndarray | None, sample_weight: np.ndarray | None
    ) -> tuple[ClassifierState | ClassScorer, ReferenceSample]:
        """Return the state from `_fit`, and the reference sample for familiarity."""
        state = self._fit(cases, codes, groups, sample_weight)
        return state, build_reference_sample(cases, Targets.from_classes(codes, groups), make_rng(self.random_state))

    def prepare(self, X: SeriesInput) -> Cases:
        """Precompute the features that do not depend on the training set, for reuse across folds.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The cases, in any layout that `fit` accepts.

        Returns
        -------
        Cases
            The validated cases. They, or their `select_rows(indices)`, can be passed to `fit` and `predict`.
        """
        return as_cases(X)

    def _compute_class_weights(
        self, classes: np.ndarray, codes: np.ndarray, sample_weight: np.ndarray | None
    ) -> np.ndarray:
        """Return factors for the probabilities. Case weights would barely affect a head that interpolates its data."""
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            indices = np.arange(len(classes))
            return compute_class_weight("balanced", classes=indices, y=codes, sample_weight=sample_weight)
        weights = {} if self.class_weight is None else self.class_weight
        if not (
            isinstance(weights, dict)
            and all(isinstance(weight, Real) and 0 < float(weight) < np.inf for weight in weights.values())
        ):
            raise InputError(f"`class_weight={weights!r}` must be None, 'balanced' or a dict of positive weights.")
        return resolve_class_weights(weights, classes)

    def fit(
        self,
        X: SeriesInput,
        y: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Fit the classifier to labelled cases.

        Parameters
        ----------
        X : Dataset, array-like, list of arrays or nested DataFrame
            The cases: an array of shape (n_cases, n_channels, n_timepoints) or (n_cases, n_timepoints), a list of
            arrays of unequal length, or a frame with one row per case and one series per cell. NaN is a missing value.
        y : array-like of shape (n_cases,), optional
            Class labels of any type. By default, the labels of the Dataset.
        groups : array-like of shape (n_cases,), optional
            The subject or recording of each case. Internal cross-validation holds out whole groups. By default, the
            groups or recordings of the Dataset or of its windows.
        sample_weight : array-like of shape (n_cases,), optional
            Non-negative case weights. A case of weight 0 is excluded.

        Returns
        -------
        self
            The fitted classifier.

        Raises
        ------
        InputError
            If the data or a parameter is invalid.
        """
        cases = as_cases(X)
        training_input = TrainingInput.from_cases(X, cases)
        labels = X.require_classes() if y is None and isinstance(X, Dataset) else y
        classes, codes = encode_classes(labels, len(cases))
        cv_groups = get_cv_groups(X, groups)
        weights = None
        rows = np.arange(len(cases))
        if sample_weight is not None:
            weights = validate_sample_weight(sample_weight, len(cases))
            rows = np.flatnonzero(weights)
            cases = cases.select_rows(rows)
            classes, codes = encode_classes(classes[codes[rows]], len(rows))
            cv_groups = None if cv_groups is None else cv_groups[rows]
            weights = weights[rows]
        class_weights = self._compute_class_weights(classes, codes, weights)

        with limit_blas_threads(multithreaded=len(cases) > MAX_SINGLE_THREADED_FIT_CASES), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The number of unique classes")  # one case per class is valid
            self.state_, sample = self._fit_with_sample(cases, codes, cv_groups, weights)
        self.space_ = None if isinstance(self.state_, ClassScorer) else sample.space
        self.monitor_ = FamiliarityMonitor.fit(sample, np.bincount(codes) / len(codes))
        self.summary_ = None if sample.rows is None else TrainingSummary.fit(X, rows, cases, codes, sample.rows)
        self.input_ = training_input
        self.classes_ = classes
        self.class_weights_ = class_weights
        return self

    def score(self, X: SeriesInput, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy on labelled cases.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The cases, in any layout that `fit` accepts.
        y : array-like of shape (n_cases,), optional
            The true labels. By default, the labels of the Dataset.
        sample_weight : array-like of shape (n_cases,), optional
            Case weights.

        Returns
        -------
        float
            The weighted fraction of correct predictions.
        """
        predicted = self.predict(X)
        labels = as_labels(X.require_labels() if y is None and isinstance(X, Dataset) else y, len(predicted))
        weights = None if sample_weight is None else validate_sample_weight(sample_weight, len(predicted))
        return float(np.average(predicted == labels, weights=weights))
