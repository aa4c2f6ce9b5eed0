"""`Classifier` and `Regressor`: features of a frozen encoder and descriptor kernels, under a closed-form head."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import MultiOutputMixin, RegressorMixin, TransformerMixin
from sklearn.metrics import r2_score

from tschorus._utils.parallel import MAX_SINGLE_THREADED_FIT_CASES, limit_blas_threads
from tschorus._utils.typing import ClassWeight, FilePath, RandomState, SeriesInput
from tschorus.data.cases import Cases, as_cases
from tschorus.data.dataset import Dataset, get_cv_groups
from tschorus.data.groups import encode_groups
from tschorus.data.labels import as_labels
from tschorus.data.regression_targets import validate_regression_targets
from tschorus.errors import InputError
from tschorus.features.invariants import Invariants, build_invariants
from tschorus.heads.calibration import Calibration
from tschorus.heads.conformal import EdgeMargin, GroupError, NoveltyMargin
from tschorus.heads.ridge import RidgeSolution
from tschorus.heads.targets import Targets
from tschorus.models.base import SeriesClassifier, SeriesEstimator, make_rng
from tschorus.models.compact.fitting import fit_compact_model, parse_model_size
from tschorus.models.default.feature_map import fit_transformers
from tschorus.models.default.fitted import DefaultClassifierState, FittedRegressor, RegressorState
from tschorus.models.default.ridge_model import RidgeModel, fit_ridge_model, precompute_measurements
from tschorus.models.descriptors.familiarity import FamiliarityMonitor, ReferenceSample
from tschorus.models.descriptors.kernels import DEFAULT_KERNEL_WEIGHTS
from tschorus.models.validation import TrainingInput, validate_fraction, validate_sample_weight
from tschorus.networks.pyramid import Pyramid
from tschorus.networks.storage import get_bundled_weights_path, load_network

_MIN_HELD_OUT_GROUPS = 20


class _PyramidEstimator(SeriesEstimator):
    """The methods that `Classifier` and `Regressor` share."""

    extra_features: Sequence[TransformerMixin] | None
    max_model_size: int | str | None
    weights: FilePath | None
    random_state: RandomState

    def get_weights_path(self) -> Path:
        """Return the file of pretrained weights that `fit` loads.

        Returns
        -------
        pathlib.Path
            The `weights` parameter, or the bundled file.
        """
        return Path(self.weights or get_bundled_weights_path(Pyramid))

    def _build_invariants(self, cases: Cases) -> Invariants | None:
        return None

    def _fit_model(
        self, cases: Cases, targets: Targets, y: np.ndarray
    ) -> tuple[RidgeModel, RidgeSolution, ReferenceSample]:
        pyramid = load_network(Pyramid, self.weights)
        invariants = self._build_invariants(cases)
        rng = make_rng(self.random_state)
        if self.max_model_size is None:
            transformers = fit_transformers(self.extra_features, cases, y)
            return fit_ridge_model(cases, targets, pyramid, transformers, self.device, rng, invariants)
        if invariants or self.extra_features:
            name = "invariant_to" if invariants else "extra_features"
            raise InputError(f"`{name}` cannot be combined with `max_model_size`.")
        return fit_compact_model(cases, targets, pyramid, parse_model_size(self.max_model_size), self.device, rng)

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
        pyramid = load_network(Pyramid, self.weights)
        cases = as_cases(X)
        if self.max_model_size is not None:
            return cases
        rng = make_rng(self.random_state).spawn(1)[0]
        return precompute_measurements(cases, pyramid, self.device, rng, self._build_invariants(cases))


class Classifier(_PyramidEstimator, SeriesClassifier):
    """The default classifier, which has the best accuracy for its cost and needs no tuning.

    A small pretrained encoder reads the most informative channels. A ridge head combines its features with kernels
    on each channel's level, outline, roughness and spectra, and on the correlations between channels. Exact
    leave-one-group-out errors set the weights of these blocks and the penalty, and calibrate the probabilities.

    Parameters
    ----------
    class_weight : "balanced" or dict, optional
        Factors for the class probabilities, by label. "balanced" gives each class the same total weight.
    invariant_to : {"rotation", "mirror", "rotation,mirror"}, optional
        Make predictions invariant to the orientation of three-axis sensors.
    triples : list of list of str or int, optional
        The three channel names or indices of each sensor, for `invariant_to`. By default, channels whose names
        differ only in x, y or z.
    extra_features : list of scikit-learn transformers, optional
        Each receives a float64 array of shape (n_cases, n_channels, n_timepoints), or a list if lengths differ, and
        returns one row per case. Its features form an additional block, weighted by its held-out error.
    max_model_size : int or str, optional
        The flash, such as "32kB", that the C from `tschorus.export` may take on a Cortex-M4, with its constants and
        library functions. The model then has no encoder. A kB is 1,000 bytes, and a KiB is 1,024.
    weights : str or path-like, optional
        A file from `tschorus pretrain pyramid`. By default, the bundled weights.
    device : str, default="auto"
        "cpu", "cuda", or "auto" for CUDA if it is available.
    random_state : int, RandomState instance or None, default=0
        Seeds the subsampling of cases and features on large datasets.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, in the order of the columns of `predict_proba`.
    n_channels_ : int
        The number of channels of the training cases.

    See Also
    --------
    Regressor : The same features, for numeric targets.

    Examples
    --------
    >>> X = np.sin(np.arange(60) * np.array([[0.2], [0.21], [0.9], [0.92]]))
    >>> Classifier().fit(X[[0, 2]], ["slow", "fast"]).predict(X[[1, 3]]).tolist()
    ['slow', 'fast']
    """

    state_: DefaultClassifierState

    def __init__(
        self,
        *,
        class_weight: ClassWeight = None,
        invariant_to: str | Sequence[str] | None = None,
        triples: str | Sequence[Sequence[str | int]] | None = None,
        extra_features: Sequence[TransformerMixin] | None = None,
        max_model_size: int | str | None = None,
        weights: FilePath | None = None,
        device: str = "auto",
        random_state: RandomState = 0,
    ) -> None:
        self.class_weight = class_weight
        self.invariant_to = invariant_to
        self.triples = triples
        self.extra_features = extra_features
        self.max_model_size = max_model_size
        self.weights = weights
        self.device = device
        self.random_state = random_state

    def _build_invariants(self, cases: Cases) -> Invariants | None:
        if self.invariant_to is not None and self.extra_features:
            raise InputError("`extra_features` read the raw channels, so they cannot be combined with `invariant_to`.")
        return build_invariants(self.invariant_to, self.triples, cases.channel_names, cases.n_channels)

    def _fit_with_sample(
        self, cases: Cases, codes: np.ndarray, groups: np.ndarray | None, sample_weight: np.ndarray | None
    ) -> tuple[DefaultClassifierState, ReferenceSample]:
        targets = Targets.from_classes(codes, groups, sample_weight)
        model, solution, sample = self._fit_model(cases, targets, codes)
        n_candidates = len(DEFAULT_KERNEL_WEIGHTS) * cases.n_channels
        calibration = Calibration.fit(solution.held_out_scores, solution.held_out_targets.codes, targets, n_candidates)
        return DefaultClassifierState(model, calibration), sample


def _validate_targets(X: Any, y: Any, n_cases: int) -> np.ndarray:
    return validate_regression_targets(X.require_labels() if y is None and isinstance(X, Dataset) else y, n_cases)


def _compute_mean_and_scale(columns: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = np.average(columns, axis=0, weights=weights)
    max_deviation = np.abs(columns - mean).max(axis=0)
    is_varying = np.ptp(columns, axis=0) > 0
    normalized = (columns - mean) / np.where(is_varying, max_deviation, 1)  # so that squaring cannot overflow
    return mean, np.where(is_varying, max_deviation * np.sqrt(np.mean(normalized**2, axis=0)), 1)


def get_declared_groups(X: Any) -> np.ndarray | None:
    """Return the groups of a Dataset, unless the reader inferred them: one person's file may have a subject column."""
    if not isinstance(X, Dataset) or (X.layout is not None and X.layout.settings.group is None):
        return None
    return X.groups


def _compute_held_out_residuals(solution: RidgeSolution, sample_solution: RidgeSolution) -> tuple[np.ndarray, Targets]:
    """Return standardized `(cases, targets)` residuals that represent the groups, and the targets of those cases.

    The streamed solver may hold out a single large group. The fit to the sample holds out every group, so its
    residuals are then used, rescaled to the error of the full fit on the groups that both held out.
    """
    held_out, sample_held_out = solution.held_out_targets, sample_solution.held_out_targets
    residuals = solution.held_out_scores - held_out.values
    held_out_groups = np.unique(held_out.cv_groups)
    is_shared = np.isin(sample_held_out.cv_groups, held_out_groups)
    if len(held_out_groups) >= _MIN_HELD_OUT_GROUPS or is_shared.all() or not is_shared.any():
        return residuals, held_out
    sample_residuals = sample_solution.held_out_scores - sample_held_out.values
    ratios = np.abs(residuals).mean(axis=0) / (np.abs(sample_residuals[is_shared]).mean(axis=0) + 1e-12)
    return sample_residuals * ratios, sample_held_out


class Regressor(MultiOutputMixin, RegressorMixin, FittedRegressor, _PyramidEstimator):
    """Predict one or several numeric targets per case, with intervals and without tuning.

    It computes the same features as `Classifier`. Exact leave-one-group-out errors set the feature weights, the
    penalty and the interval widths. Intervals widen for unfamiliar cases, for few groups, and near the edges of the
    training range.

    Parameters
    ----------
    coverage : float, default=0.9
        The fraction of true values that the intervals should contain.
    extra_features : list of scikit-learn transformers, optional
        Additional feature blocks, as for `Classifier`.
    max_model_size : int or str, optional
        The flash that the exported C may take, as for `Classifier`.
    weights : str or path-like, optional
        A file from `tschorus pretrain pyramid`. By default, the bundled weights.
    device : str, default="auto"
        "cpu", "cuda", or "auto" for CUDA if it is available.
    random_state : int, RandomState instance or None, default=0
        Seeds the subsampling of cases and features on large datasets.

    Attributes
    ----------
    n_channels_ : int
        The number of channels of the training cases.

    See Also
    --------
    Classifier : The same features, for class labels.

    Examples
    --------
    >>> speeds = np.linspace(0.2, 1, 40)
    >>> X = np.sin(np.arange(60) * speeds[:, None])
    >>> Regressor().fit(X[::2], speeds[::2]).score(X[1::2], speeds[1::2]) > 0.95
    True
    """

    def __init__(
        self,
        *,
        coverage: float = 0.9,
        extra_features: Sequence[TransformerMixin] | None = None,
        max_model_size: int | str | None = None,
        weights: FilePath | None = None,
        device: str = "auto",
        random_state: RandomState = 0,
    ) -> None:
        self.coverage = coverage
        self.extra_features = extra_features
        self.max_model_size = max_model_size
        self.weights = weights
        self.device = device
        self.random_state = random_state

    def fit(
        self,
        X: SeriesInput,
        y: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Fit the regressor to cases and their targets.

        Parameters
        ----------
        X : Dataset, array-like, list of arrays or nested DataFrame
            The cases, as for `Classifier.fit`.
        y : array-like of shape (n_cases,) or (n_cases, n_targets), optional
            The targets. By default, those of the Dataset.
        groups : array-like of shape (n_cases,), optional
            The subject or machine of each case. With groups, the intervals are for a new group. By default, the
            groups of the Dataset.
        sample_weight : array-like of shape (n_cases,), optional
            Non-negative case weights. A case of weight 0 is excluded.

        Returns
        -------
        self
            The fitted regressor.

        Raises
        ------
        InputError
            If the data or a parameter is invalid.
        """
        declared_groups = get_declared_groups(X) if groups is None else groups
        return self.fit_with_cv_groups(X, y, get_cv_groups(X, groups), declared_groups, sample_weight)

    def fit_with_cv_groups(
        self,
        X: SeriesInput,
        y: ArrayLike | None,
        cv_groups: np.ndarray | None,
        groups: ArrayLike | None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Fit as `fit` does, with the cross-validation groups given separately from the declared groups.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The cases, as for `fit`.
        y : array-like of shape (n_cases,) or (n_cases, n_targets), or None
            The targets, as for `fit`.
        cv_groups : ndarray of shape (n_cases,) or None
            Integer indices of the sets of cases that are held out together, such as recordings.
        groups : array-like of shape (n_cases,) or None
            The declared groups. If there is only one, the intervals are infinite.
        sample_weight : array-like of shape (n_cases,), optional
            Case weights, as for `fit`.

        Returns
        -------
        self
            The fitted regressor.
        """
        cases = as_cases(X)
        target_values = _validate_targets(X, y, len(cases))
        weights = validate_sample_weight(1 if sample_weight is None else sample_weight, len(cases))
        rows = np.flatnonzero(weights)
        if len(rows) == 1:
            raise InputError("A regressor needs at least 2 training cases with a weight above 0, got 1 sample.")
        training_cases = cases if len(rows) == len(cases) else cases.select_rows(rows)
        cv_groups = None if cv_groups is None else cv_groups[rows]
        group_labels = None if groups is None else as_labels(groups, len(cases), "group")
        is_single_group = group_labels is not None and len(encode_groups(group_labels[rows])[0]) == 1
        with limit_blas_threads(multithreaded=len(rows) > MAX_SINGLE_THREADED_FIT_CASES):
            self.state_, self.monitor_ = self._fit(
                training_cases, target_values[rows], cv_groups, weights[rows], is_single_group
            )
        self.input_ = TrainingInput.from_cases(X, cases)
        return self

    def _fit(
        self, cases: Cases, y: np.ndarray, cv_groups: np.ndarray | None, weights: np.ndarray, is_single_group: bool
    ) -> tuple[RegressorState, FamiliarityMonitor]:
        coverage = validate_fraction("coverage", self.coverage)
        columns = y.reshape(len(cases), -1)
        mean, scale = _compute_mean_and_scale(columns, weights)
        targets = Targets.from_values((columns - mean) / scale, np.zeros(len(cases), dtype=int), cv_groups, weights)
        model, solution, sample = self._fit_model(cases, targets, y)
        assert sample.solution is not None
        residuals, held_out = _compute_held_out_residuals(solution, sample.solution)
        scores = held_out.values + residuals
        edge_margin = EdgeMargin.fit(scores, residuals)
        errors = np.sort(scale * edge_margin.compute_excess_errors(scores, residuals), axis=0)
        monitor = FamiliarityMonitor.fit(sample, np.ones(1))
        group_error = None
        if is_single_group:
            group_error = GroupError(np.zeros_like(scale), degrees_of_freedom=0)
        elif 1 < len(np.unique(held_out.cv_groups)) < len(held_out):
            group_error = GroupError.fit(residuals, held_out.values, held_out.cv_groups)
        novelty_margin = NoveltyMargin.from_scales(monitor.familiarity.novelty_scales, edge_margin)
        return RegressorState(model, mean, scale, errors, coverage, y.ndim == 1, group_error, novelty_margin), monitor

    def score(self, X: SeriesInput, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None) -> float:
        """Return the coefficient of determination, R², averaged over the targets.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The cases, in any layout that `fit` accepts.
        y : array-like of shape (n_cases,) or (n_cases, n_targets), optional
            The true targets. By default, those of the Dataset.
        sample_weight : array-like of shape (n_cases,), optional
            Case weights.

        Returns
        -------
        float
            A score of 1 is perfect, and 0 equals predicting the mean.
        """
        predictions = self.predict(X)
        return float(r2_score(_validate_targets(X, y, len(predictions)), predictions, sample_weight=sample_weight))
