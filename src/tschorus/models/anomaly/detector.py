"""`AnomalyDetector`: the default anomaly detector."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import OutlierMixin

from tschorus._utils.parallel import limit_blas_threads
from tschorus._utils.typing import FilePath, RandomState, SeriesInput
from tschorus.data.cases import Segments, as_cases
from tschorus.data.columns import format_list
from tschorus.data.dataset import get_cv_groups
from tschorus.data.settings import parse_name_list
from tschorus.errors import InputError
from tschorus.models.anomaly.failures import FailureLimits, get_case_signals
from tschorus.models.anomaly.fitted import FittedDetector
from tschorus.models.anomaly.fitting import TrainingSample, calibrate_detector, fit_measures
from tschorus.models.anomaly.scoring import AdditiveScorer
from tschorus.models.base import SeriesEstimator, make_rng
from tschorus.models.validation import TrainingInput, validate_fraction
from tschorus.networks.engine.runtime import resolve_device
from tschorus.networks.pyramid import Pyramid
from tschorus.networks.storage import get_bundled_weights_path, load_network

_DEFAULT_STEP_RATE = 0.0001
DEFAULT_CASE_RATE = 0.01
_MIN_TRAINING_STEPS = 10
_FEEDBACK_CHUNK_STEPS = 1 << 14
_MIN_FEEDBACK_RATIO = 0.5  # steps above this fraction of the localized threshold become accepted patterns


def validate_false_alarm_rate(rate: object) -> float | None:
    return None if rate is None else validate_fraction("false_alarm_rate", rate, maximum=0.5)


def _find_context_channels(requested: object, training_input: TrainingInput) -> np.ndarray:
    """Return the indices of the channels that `requested` gives by name or by index."""
    names = [name.lower() for name in training_input.channel_names or ()]
    indices = set()
    for item in parse_name_list(requested) or ():
        if item.lower() in names:
            indices.add(names.index(item.lower()))
        elif item.isdecimal() and int(item) < training_input.n_channels:
            indices.add(int(item))
        else:
            choices = f"one of {format_list(names)}, or " if names else ""
            raise InputError(
                f"`context_channels` has {item!r}, which is not a channel. "
                f"Use {choices}an index from 0 to {training_input.n_channels - 1}."
            )
    if len(indices) == training_input.n_channels:
        raise InputError("`context_channels` has every channel, so none is left to score.")
    return np.array(sorted(indices), dtype=int)


class AnomalyDetector(OutlierMixin, FittedDetector, SeriesEstimator):
    """Anomaly detector that scores each step of a recording against normal training data.

    The score sums several measures: spikes, levels, relations between channels, and nearest-neighbour distances of
    windows. Thresholds are calibrated on held-out normal data, and follow the recent scores of each recording.

    Parameters
    ----------
    false_alarm_rate : float, optional
        The fraction of normal steps that exceed `threshold_`, and of normal cases that `predict` flags. At most 0.5. By
        default, 0.0001 for steps and 0.01 for cases.
    context_channels : sequence of str or int, optional
        The names or indices of channels that give the operating mode, such as a speed, load or set point. They
        condition what is normal, and are not scored.
    weights : path-like, optional
        A weights file from `tschorus pretrain pyramid`. By default, the shipped weights.
    device : str, default "auto"
        "cpu", "cuda" or "auto", which uses CUDA if it is available.
    random_state : int, RandomState or None, default 0
        Seeds the sampling of reference windows.

    Attributes
    ----------
    threshold_ : float
        The threshold for `step_scores`.
    offset_ : float
        The threshold for `score_samples`, for cases of about the training length.

    Examples
    --------
    >>> import numpy as np
    >>> signal = np.sin(np.arange(3000) / 5) + np.random.default_rng(0).normal(0, 0.05, 3000)
    >>> normal, new = signal[:2000], signal[2000:]
    >>> new[400] += 1
    >>> int(AnomalyDetector().fit([normal]).step_scores([new]).argmax())
    400
    """

    def __init__(
        self,
        *,
        false_alarm_rate: float | None = None,
        context_channels: Sequence[str | int] | str | None = None,
        weights: FilePath | None = None,
        device: str = "auto",
        random_state: RandomState = 0,
    ) -> None:
        self.false_alarm_rate = false_alarm_rate
        self.context_channels = context_channels
        self.weights = weights
        self.device = device
        self.random_state = random_state

    def get_weights_path(self) -> Path:
        """Return the path of the encoder's weights file.

        Returns
        -------
        Path
            `weights`, or the path of the shipped weights.
        """
        return Path(self.weights or get_bundled_weights_path(Pyramid))

    def fit(self, X: SeriesInput, y: object = None, groups: ArrayLike | None = None) -> Self:
        """Fit the detector on normal data, which may contain a few anomalies.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The normal cases, of shape `(cases, channels, time)` or `(cases, time)`, or a list of cases of unequal
            length. Pass a single recording as `[recording]`.
        y : None
            Ignored.
        groups : array-like of shape (cases,), optional
            The machine or run of each case. By default, the groups of the Dataset.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        InputError
            If `X` or a parameter is invalid, or `X` has fewer than 10 steps.
        """
        rate = validate_false_alarm_rate(self.false_alarm_rate)
        resolve_device(self.device)
        cases = as_cases(X)
        if cases.lengths.sum() < _MIN_TRAINING_STEPS:
            raise InputError(
                f"The normal data has only {cases.lengths.sum()} step(s) (n_samples={len(cases)}). "
                f"A detector requires at least {_MIN_TRAINING_STEPS}, and several thousand for reliable scores."
            )
        training_input = TrainingInput.from_cases(X, cases)
        context_channels = _find_context_channels(self.context_channels, training_input)
        cv_groups = get_cv_groups(X, groups)
        pyramid = load_network(Pyramid, self.weights)
        rng = make_rng(self.random_state)
        with limit_blas_threads(multithreaded=False):
            sample = TrainingSample.from_cases(cases, Segments.from_cases(X, cases), cv_groups, context_channels, rng)
            measures = list(fit_measures(sample, pyramid, self.device, rng))
            state = calibrate_detector(
                measures, sample, cases.lengths.mean(), rate or _DEFAULT_STEP_RATE, rate or DEFAULT_CASE_RATE
            )
        self.state_ = replace(state, failure_limits=FailureLimits.fit(X, cases).allow_constant(context_channels))
        self.input_ = training_input
        return self

    def partial_fit(self, X: SeriesInput, y: object = None) -> Self:
        """Accept more data as normal, such as the recording of a false alarm. The training data is not needed.

        The patterns, levels, operating modes and dropouts in `X` stop raising alarms, and the thresholds do not
        change. An unfitted detector is fitted on `X`.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The normal cases, with the channels of the training data.
        y : None
            Ignored.

        Returns
        -------
        self
            The updated estimator.

        Raises
        ------
        InputError
            If `X` is invalid, or its channels differ from those of the training data.
        """
        if not self.__sklearn_is_fitted__():
            return self.fit(X)
        cases = self._align_cases(X)
        state = self.state_
        scorer = state.scorer
        assert isinstance(scorer, AdditiveScorer)
        _, chunks = Segments.from_cases(X, cases).split_into_chunks(_FEEDBACK_CHUNK_STEPS, scorer.receptive_field)
        min_score = _MIN_FEEDBACK_RATIO * state.localized_threshold / np.sqrt(cases.n_channels).item()
        with limit_blas_threads(multithreaded=False):
            for rows in chunks.iter_batches(_FEEDBACK_CHUNK_STEPS):
                scorer = scorer.accept_series(chunks[rows].read(cases), min_score, self.device)
        limits = state.failure_limits and state.failure_limits.include_signals(get_case_signals(X, cases))
        self.state_ = replace(state, scorer=scorer, failure_limits=limits)
        return self
