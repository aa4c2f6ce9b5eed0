"""`TS2VecDetector`: the anomaly detector of the TS2Vec paper."""

from dataclasses import replace
from numbers import Integral
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import OutlierMixin

from tschorus._utils.arrays import compute_mean_std
from tschorus._utils.typing import RandomState, SeriesInput
from tschorus.data.cases import Segments, as_cases
from tschorus.errors import InputError
from tschorus.features.stationarity import MAX_DIFFERENCES, DifferencingScaler
from tschorus.features.ts2vec_encoding import CAUSAL_WINDOW
from tschorus.heads.outliers import estimate_threshold
from tschorus.models.anomaly.detector import DEFAULT_CASE_RATE, validate_false_alarm_rate
from tschorus.models.anomaly.failures import FailureLimits
from tschorus.models.anomaly.fitted import FittedDetector
from tschorus.models.anomaly.fitting import estimate_case_threshold
from tschorus.models.anomaly.scoring import AnomalyState
from tschorus.models.base import SeriesEstimator, make_rng
from tschorus.models.ts2vec.estimators import fit_encoder
from tschorus.models.ts2vec.scorers import (
    RECENT_STEPS,
    ColdStartScorer,
    MaskingScorer,
    compute_adjusted_distances,
    compute_positive_z_scores,
    select_difference_orders,
)
from tschorus.models.validation import TrainingInput
from tschorus.networks.ts2vec_encoder import TS2VecEncoder
from tschorus.progress import track_progress

_PAPER_THRESHOLD = 4.0
_MIN_THRESHOLD = 0.1  # prevents alarms from rounding error after noiseless training data
_UNSCORED_STEPS = RECENT_STEPS + 1  # of each training segment, after those lost to differencing
_COLD_START_STEPS = 1 << 16  # the maximum scored to estimate the case threshold


class TS2VecDetector(OutlierMixin, FittedDetector, SeriesEstimator):
    """The TS2Vec paper's detector of point anomalies: steps that the encoder cannot infer from earlier steps.

    It has the methods of `AnomalyDetector`. `fit` requires the `torch` extra, and scoring does not.

    Parameters
    ----------
    false_alarm_rate : float, optional
        The fraction of normal steps that exceed `threshold_`, and of normal cases that `predict` flags. By default, the
        step threshold is the paper's: four standard deviations above the mean.
    cold_start : bool, default False
        For recordings without normal data of their own. `fit` accepts any series, and each new recording provides its
        own scale and running threshold.
    differences : int, optional
        The differencing order, from 0 to 3. By default, a stationarity test selects it for each channel.
    n_steps : int, optional
        The number of training steps. By default, 200 for up to 100,000 values, and otherwise 600.
    batch_size : int, default 8
        The maximum number of cases in each training step.
    max_train_length : int, default 201
        The maximum number of timesteps in a training crop. The paper's 3000 is much slower.
    warm_start : bool, default False
        Whether to keep the encoder of the previous `fit`, and refit only the scale and thresholds.
    device : str, default "auto"
        "cpu", "cuda" or "auto", which uses CUDA if it is available.
    random_state : int, RandomState or None, default 0
        Seeds the initial weights, batches, crops and masks.

    Attributes
    ----------
    threshold_ : float
        The threshold for `step_scores`.
    offset_ : float
        The threshold for `score_samples`, for cases of about the training length.

    References
    ----------
    .. [1] Yue et al., "TS2Vec: Towards Universal Representation of Time Series", AAAI 2022.

    Examples
    --------
    >>> signal = np.sin(np.arange(1500) / 5) + np.random.default_rng(0).normal(0, 0.05, 1500)
    >>> normal, new = signal[:1000], signal[1000:]
    >>> new[400] += 5
    >>> int(TS2VecDetector(n_steps=5).fit([normal]).step_scores([new]).argmax())
    400
    """

    def __init__(
        self,
        *,
        false_alarm_rate: float | None = None,
        cold_start: bool = False,
        differences: int | None = None,
        n_steps: int | None = None,
        batch_size: int = 8,
        max_train_length: int = CAUSAL_WINDOW,
        warm_start: bool = False,
        device: str = "auto",
        random_state: RandomState = 0,
    ) -> None:
        self.false_alarm_rate = false_alarm_rate
        self.cold_start = cold_start
        self.differences = differences
        self.n_steps = n_steps
        self.batch_size = batch_size
        self.max_train_length = max_train_length
        self.warm_start = warm_start
        self.device = device
        self.random_state = random_state

    @property
    def encoder_(self) -> TS2VecEncoder:
        """The trained encoder."""
        assert isinstance(self.state_.scorer, MaskingScorer | ColdStartScorer)
        return self.state_.scorer.encoder

    def fit(self, X: SeriesInput, y: object = None, groups: ArrayLike | None = None) -> Self:
        """Fit the detector on normal data. All channels share one encoder.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The normal cases, of shape `(cases, channels, time)` or `(cases, time)`, or a list of cases of unequal
            length. Pass a single recording as `[recording]`.
        y : None
            Ignored.
        groups : None
            Ignored.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        InputError
            If `X` or a parameter is invalid, `X` is too short, or the `torch` extra is not installed.
        """
        self._validate_parameters()
        cases = as_cases(X)
        segments = [cases[case][:, start:end].astype(np.float64) for case, start, end in Segments.from_cases(X, cases)]
        longest_segment = max(segments, key=lambda series: series.shape[1])
        orders = select_difference_orders(longest_segment, longest_segment.shape[1], self.differences)
        if longest_segment.shape[1] < (min_length := _UNSCORED_STEPS + max(orders) + 2):
            raise InputError(
                f"The longest case of normal data has {longest_segment.shape[1]} step(s), but this detector requires "
                f"{min_length} consecutive steps, and several hundred for reliable scores. Pass a single recording as "
                "[recording], or read a frame that has one row per timestep with tschorus.read(frame)."
            )
        preprocessor = DifferencingScaler.fit(segments, orders)
        is_warm = self.warm_start and self.__sklearn_is_fitted__()
        encoder = self.encoder_ if is_warm else self._fit_encoder(segments, preprocessor)

        if self.cold_start:
            cold_scorer = ColdStartScorer(encoder, self.differences)
            scores = [
                cold_scorer.score_channels(series[None], self.device)[0, 0]
                for series in self._subsample_segments(segments)
            ]
            state = self._calibrate_thresholds(cold_scorer, scores, cases.lengths.mean())
        else:
            scorer, scores = self._fit_masking_scorer(encoder, preprocessor, segments)
            state = self._calibrate_thresholds(scorer, scores, cases.lengths.mean())
        self.state_ = replace(state, failure_limits=FailureLimits.fit(X, cases))
        self.input_ = TrainingInput.from_cases(X, cases)
        return self

    def _validate_parameters(self) -> None:
        if validate_false_alarm_rate(self.false_alarm_rate) and self.cold_start:
            raise InputError(
                f"`false_alarm_rate={self.false_alarm_rate!r}` cannot be combined with `cold_start=True`, which has no "
                "normal data to calibrate on. Choose one of the two."
            )
        order = self.differences
        if order is not None and not (isinstance(order, Integral) and 0 <= order <= MAX_DIFFERENCES):
            raise InputError(f"`differences={order!r}` must be an integer from 0 to {MAX_DIFFERENCES}, or None.")

    def _fit_encoder(self, segments: list[np.ndarray], preprocessor: DifferencingScaler) -> TS2VecEncoder:
        channels = [channel for series in segments for channel in preprocessor(series) if not np.isnan(channel).all()]
        if not channels:
            raise InputError("No two consecutive steps have values, so differencing leaves none. Pass `differences=0`.")
        return fit_encoder(self, lambda index: channels[index][None], np.array(list(map(len, channels))))

    def _subsample_segments(self, segments: list[np.ndarray]) -> list[np.ndarray]:
        """Return a random sample of `segments` with about `_COLD_START_STEPS` steps in total."""
        shuffled = [segments[index] for index in make_rng(self.random_state).permutation(len(segments))]
        sample_size = np.searchsorted(np.cumsum([series.shape[1] for series in shuffled]), _COLD_START_STEPS) + 1
        return [series[:, :_COLD_START_STEPS] for series in shuffled[:sample_size]]

    def _fit_masking_scorer(
        self, encoder: TS2VecEncoder, preprocessor: DifferencingScaler, segments: list[np.ndarray]
    ) -> tuple[MaskingScorer, list[np.ndarray]]:
        """Return the scorer and its `(channels, time)` scores of each training segment."""
        adjusted = []
        with track_progress("Scoring", len(segments)) as advance:
            for series in segments:
                distances = compute_adjusted_distances(encoder, preprocessor, series[None], self.device)[0]
                is_counted = np.arange(distances.shape[1]) >= _UNSCORED_STEPS + preprocessor.differences[:, None]
                adjusted.append(np.where(is_counted, distances, np.nan))
                advance(1)
        steps = np.hstack(adjusted).T
        has_scores = ~np.isnan(steps).all(axis=0)
        if not has_scores.any():
            raise InputError("Too many values of the normal data are missing: no step has enough preceding values.")
        mean, std = compute_mean_std(steps)
        scorer = MaskingScorer(encoder, preprocessor, np.where(has_scores, mean, np.nan), std)
        scored = [distances[:, ~np.isnan(distances).all(axis=0)] for distances in adjusted]
        return scorer, [
            compute_positive_z_scores(distances, scorer.mean[:, None], std[:, None])
            for distances in scored
            if distances.size
        ]

    def _calibrate_thresholds(
        self, scorer: MaskingScorer | ColdStartScorer, channel_scores: list[np.ndarray], case_length: float
    ) -> AnomalyState:
        scores = [scorer.aggregate_channels(segment) for segment in channel_scores]
        rate = self.false_alarm_rate
        step_threshold = _PAPER_THRESHOLD
        if rate:
            steps = np.concat(scores)
            step_threshold = max(estimate_threshold(steps, rate, len(steps)), _MIN_THRESHOLD)
        case_threshold = max(estimate_case_threshold(scores, case_length, rate or DEFAULT_CASE_RATE), _MIN_THRESHOLD)
        return AnomalyState(scorer, step_threshold, step_threshold, case_threshold)
