"""The fitted states of `Classifier` and `Regressor`, and the regressor's prediction methods. No scikit-learn."""

from dataclasses import dataclass

import numpy as np

from tschorus._utils.arrays import Array
from tschorus._utils.parallel import limit_blas_threads
from tschorus._utils.typing import SeriesInput
from tschorus.data.cases import Cases
from tschorus.heads.calibration import Calibration
from tschorus.heads.conformal import GroupError, NoveltyMargin, compute_conformal_half_widths
from tschorus.models.default.ridge_model import RidgeModel
from tschorus.models.descriptors.kernels import DescriptorSpace, MeasurementCallback
from tschorus.models.fitted import ClassScorer, MonitoredModel, Predictor
from tschorus.models.registry import Task
from tschorus.models.single_case import can_replay, replay
from tschorus.models.validation import validate_fraction


@dataclass(frozen=True)
class DefaultClassifierState(ClassScorer):
    model: RidgeModel
    calibration: Calibration

    chunk_batch_size = 32  # the extractor splits its input into chunks itself

    @property
    def exportable(self) -> bool:
        return not self.model.feature_map.extras

    is_recordable = exportable

    @property
    def space(self) -> DescriptorSpace:
        return self.model.feature_map

    def compute_scores(
        self, cases: Cases, device: str, callback: MeasurementCallback | None = None
    ) -> dict[str, Array]:
        return self.model.compute_outputs(cases, device, callback)

    def calibrate_scores(self, scores: Array) -> Array:
        return self.calibration(scores)


@dataclass(frozen=True)
class RegressorState:
    model: RidgeModel
    mean: np.ndarray  # of each target in training
    scale: np.ndarray
    errors: np.ndarray  # (cases, targets) absolute held-out errors less their edge margins, sorted in each column
    coverage: float
    is_1d_target: bool  # whether `y` had shape (cases,)
    group_error: GroupError | None = None  # None if the training cases were independent
    novelty_margin: NoveltyMargin | None = None  # None in format 2

    @property
    def exportable(self) -> bool:
        return not self.model.feature_map.extras

    is_recordable = exportable

    def compute_half_widths(self, coverage: float) -> np.ndarray:
        """Return the `(targets,)` half widths for familiar cases."""
        half_widths = compute_conformal_half_widths(self.errors, coverage)
        if self.group_error is None:
            return half_widths
        return self.scale * self.group_error.widen_half_widths(half_widths / self.scale, coverage)

    def explain_infinite_intervals(self) -> list[str]:
        """Return a note if the intervals are infinite for every input."""
        if self.group_error and self.group_error.degrees_of_freedom == 0:
            return [
                "The intervals are infinite: the model was fitted on a single group, which cannot show how groups "
                "differ. Add a second group, or fit without groups to get intervals for that group alone."
            ]
        if np.isinf(self.compute_half_widths(self.coverage)).any():
            return ["The intervals are infinite, because there are too few training cases to size them."]
        return []


class FittedRegressor(MonitoredModel):
    """The prediction methods of `Regressor`."""

    task = Task.REGRESSION
    state_: RegressorState

    @property
    def _descriptor_space(self) -> DescriptorSpace:
        return self.state_.model.feature_map

    def assess(self, cases: Cases, coverage: float | None = None) -> dict[str, Array]:
        """Compute the outputs for one batch of validated cases. ONNX export traces this method.

        Parameters
        ----------
        cases : Cases
            Cases from `prepare`, or symbolic cases.
        coverage : float, optional
            The coverage of the intervals. By default, that of the fit.

        Returns
        -------
        dict of str to ndarray
            "prediction", "lower" and "upper" of shape (n_cases, n_targets), and "novelty_scores" of shape
            (n_cases, 3) if the model has familiarity data.
        """
        state = self.state_
        coverage = state.coverage if coverage is None else validate_fraction("coverage", coverage)
        half_widths = state.compute_half_widths(coverage)
        outputs = state.model.compute_outputs(cases, self.device, self.monitor_)
        scores = outputs.pop("scores")
        predictions = scores * state.scale + state.mean
        below = above = half_widths
        if state.novelty_margin:
            margins = state.novelty_margin.compute_margins(outputs["novelty_scores"], scores)
            below, above = (half_widths + margin * state.scale for margin in margins)
        return {
            "prediction": predictions,
            "lower": predictions - below,
            "upper": predictions + above,
        } | outputs

    def predict_outputs(self, X: SeriesInput, coverage: float | None = None) -> dict[str, np.ndarray]:
        """Return predictions, interval bounds and familiarity from one pass.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The cases, in any layout that `fit` accepts.
        coverage : float, optional
            The coverage of the intervals. By default, that of the fit.

        Returns
        -------
        dict of str to ndarray
            "prediction", "lower" and "upper" of shape (n_cases, n_targets), and "familiarity" of shape (n_cases,).
            A model that was loaded from a file of format 2 has no "familiarity".
        """
        cases = self._validate_cases(X)
        if coverage is None and can_replay(self, cases):
            return replay(self, self._compute_outputs, cases)
        with limit_blas_threads(multithreaded=False):
            return self._compute_outputs(cases, coverage=coverage)

    def _restore_target_shape(self, values: np.ndarray) -> np.ndarray:
        return values[:, 0] if self.state_.is_1d_target else values

    def predict(self, X: SeriesInput) -> np.ndarray:
        """Predict the regression targets of each case.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The cases, in any layout that `fit` accepts.

        Returns
        -------
        ndarray of shape (n_cases,) or (n_cases, n_targets)
            The predictions, with as many dimensions as the training targets.

        Raises
        ------
        InputError
            If `X` is invalid, or its channels or window length differ from those of training.
        """
        cases = self._validate_cases(X)
        if can_replay(self, cases):
            return self._restore_target_shape(replay(self, self._compute_outputs, cases)["prediction"])
        with limit_blas_threads(multithreaded=False):
            scores = self.state_.model.compute_scores(cases, self.device)
        return self._restore_target_shape(scores * self.state_.scale + self.state_.mean)

    def predict_interval(self, X: SeriesInput, coverage: float | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Predict intervals that contain the true target for about `coverage` of the cases.

        They are wider for unfamiliar cases and after training on few groups. They are infinite far from the training
        cases, after training on a single group, and with fewer than `coverage / (1 - coverage)` training cases.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The cases, in any layout that `fit` accepts.
        coverage : float, optional
            A value between 0 and 1. By default, that of the fit.

        Returns
        -------
        lower : ndarray of shape (n_cases,) or (n_cases, n_targets)
            The lower bounds.
        upper : ndarray of shape (n_cases,) or (n_cases, n_targets)
            The upper bounds.

        Raises
        ------
        InputError
            If `X` or `coverage` is invalid.
        """
        outputs = self.predict_outputs(X, coverage)
        return self._restore_target_shape(outputs["lower"]), self._restore_target_shape(outputs["upper"])


class RegressionPredictor(Predictor, FittedRegressor):
    """A saved regressor."""
