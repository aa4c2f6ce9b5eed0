"""`TS2VecForecaster`: its input handling, the fitting of its linear maps, and the estimator.

The maps are fitted on the early part of each series, and their ridge penalties are selected on the rest.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tschorus._utils import limits
from tschorus._utils.typing import Frame, RandomState, SeriesInput
from tschorus.data.calendar import compute_calendar_features
from tschorus.data.cases import Cases, Segments, as_cases, interpolate_missing
from tschorus.data.columns import format_list
from tschorus.data.dataset import Dataset
from tschorus.data.layouts import is_case_sequence
from tschorus.errors import InputError
from tschorus.features.scaling import ChannelScaler
from tschorus.features.ts2vec_encoding import CAUSAL_WINDOW, fill_partial_steps, forward_fill
from tschorus.heads.ridge import LinearMap, SampleBlock, fit_ridge_min_error, fit_ridge_one_standard_error
from tschorus.io.time.dated_frames import DatedFrame, is_frame_or_series
from tschorus.models.base import SeriesEstimator, make_rng
from tschorus.models.registry import Task
from tschorus.models.ts2vec.estimators import fit_encoder
from tschorus.models.ts2vec.state import (
    ForecastPreprocessor,
    ForecastState,
    TS2VecEmbedding,
    extract_centered_lags,
    extract_windows,
    forecast_from_lags,
    split_origins,
)
from tschorus.models.validation import (
    TrainingInput,
    are_default_column_names,
    validate_fraction,
    validate_positive_integer,
)
from tschorus.networks.ts2vec_encoder import TS2VEC_OUTPUTS

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl

_PAPER_PENALTIES = 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000
# The features may add nothing to the lags, so the largest penalties shrink a map to zero.
_PENALTIES = tuple(np.logspace(-1, 7, 17))
_VALIDATION_PERIODS = 4
_MAX_ORIGINS = 100_000
_MIN_OBSERVED_FRACTION = 0.5  # of a sample's targets; missing ones are interpolated
_MAX_DEFAULT_LAGS = 336
# By default, the lags and the encoder's first window each skip at most this fraction of the training steps.
_MAX_SKIPPED_FRACTION = 0.25


def _is_bare_series(X: Any) -> bool:
    """Return whether `X` is one series of numbers rather than a collection of cases."""
    is_sequence = is_case_sequence(X) or getattr(X, "ndim", 0) == 1
    return is_sequence and not isinstance(X, str) and len(X) > 0 and np.ndim(X[0]) == 0


@dataclass(frozen=True)
class ForecastInput:
    """A forecaster's input series, and the layout in which they were passed."""

    cases: Cases
    frame: DatedFrame | None = None  # the source of the only case
    is_bare: bool = False  # whether the input was a plain `(time,)` series
    has_channel_axis: bool = True

    @classmethod
    def from_input(cls, X: Any) -> Self:
        if is_frame_or_series(X):
            frame = DatedFrame.from_frame(X)
            return cls(replace(as_cases([frame.values]), channel_names=tuple(frame.columns)), frame)
        if _is_bare_series(X):
            return cls(as_cases([X]), is_bare=True, has_channel_axis=False)
        if is_case_sequence(X) and any(is_frame_or_series(case) and np.ndim(case) == 2 for case in X):
            raise InputError("X is a list of frames. Pass one frame, with a column for each series.")
        cases = as_cases(X)
        if len(Segments.from_cases(X, cases)) > len(cases):
            raise InputError("A recording in X has a time gap. Pass a frame with dates, which give the gap's length.")
        is_flat = not isinstance(X, Dataset) and np.ndim(X[0]) == 1
        return cls(cases, has_channel_axis=not is_flat)

    @property
    def interval(self) -> str | None:
        return self.frame.interval if self.frame else None

    def align_channels(self, training: TrainingInput) -> Self:
        """Return the input with named channels in the training order."""
        names = self.cases.channel_names
        if not (training.columns and names) or are_default_column_names(training.columns):
            self.cases.require_channels(training.n_channels)
            return self
        if missing := [name for name in training.columns if name not in names]:
            raise InputError(f"The model was fitted on {format_list(missing)}, but X has only {format_list(names)}.")
        order = [names.index(name) for name in training.columns]
        cases = as_cases([case[order] for case in self.cases.source])
        return replace(self, cases=replace(cases, channel_names=training.columns))

    def build_inputs(self, with_calendar: bool) -> list[np.ndarray]:
        """Return each case as `(inputs, time)`: any calendar values, then the channels. Trailing NaN is kept."""
        series = [np.asarray(case, dtype=np.float64) for case in self.cases.source]
        if not with_calendar:
            return series
        assert self.frame is not None
        assert self.frame.times is not None
        return [np.vstack([compute_calendar_features(self.frame.times), *series])]

    def restore_layout(self, forecasts: np.ndarray) -> Any:
        """Convert `(cases, channels, horizon)` forecasts to the layout of the input."""
        if self.frame:
            return self.frame.build_future_frame(tuple(self.cases.channel_names or ()), forecasts[0])
        forecasts = forecasts if self.has_channel_axis else forecasts[:, 0]
        return forecasts[0] if self.is_bare else forecasts


def compute_default_lags(training_lengths: np.ndarray) -> int:
    return int(np.clip(_MAX_SKIPPED_FRACTION * np.median(training_lengths), 1, _MAX_DEFAULT_LAGS))


@dataclass(frozen=True)
class Origins:
    """Forecast origins, as indices into the concatenated series. No origin's targets cross into another part."""

    training: np.ndarray
    validation: np.ndarray

    @classmethod
    def from_series(
        cls, channels: list[np.ndarray], training_lengths: np.ndarray, horizon: int, lags: int, rng: np.random.Generator
    ) -> Self:
        """`channels` holds each series' `(channels, time)` values."""
        training = []
        validation = []
        offset = 0
        for values, n_training in zip(channels, training_lengths, strict=True):
            first_origin = max(lags - 1, min(CAUSAL_WINDOW - 1, int(_MAX_SKIPPED_FRACTION * n_training)))
            origins = np.arange(first_origin, values.shape[1] - horizon)
            observed_counts = np.mean(~np.isnan(values), axis=0).cumsum()
            origins = origins[
                observed_counts[origins + horizon] - observed_counts[origins] >= _MIN_OBSERVED_FRACTION * horizon
            ]
            training.append(offset + origins[origins + horizon < n_training])
            validation.append(offset + origins[origins >= n_training])
            offset += values.shape[1]
        return cls(*(np.sort(rng.permutation(np.concat(part))[:_MAX_ORIGINS]) for part in (training, validation)))


@dataclass(frozen=True)
class _RegressionSamples:
    """The regression inputs and targets of the concatenated series."""

    past: np.ndarray  # (channels, time), with gaps forward-filled
    future: np.ndarray  # (channels, time), with gaps interpolated
    features: np.ndarray  # (time, outputs)
    horizon: int
    lags: int

    def _iter_targets(self, origins: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for block in split_origins(origins, len(self.past) * (self.horizon + self.lags) + self.features.shape[1]):
            yield block, extract_windows(self.future, block + 1, self.horizon)

    def iter_lag_blocks(self, origins: np.ndarray) -> Iterator[SampleBlock]:
        """Yield centered lags and targets, with each channel as a separate sample."""
        for block, targets in self._iter_targets(origins):
            recent, level = extract_centered_lags(self.past, block, self.lags)
            yield recent.reshape(-1, self.lags), (targets - level).reshape(-1, self.horizon)

    def iter_feature_blocks(self, origins: np.ndarray, lag_map: LinearMap | None) -> Iterator[SampleBlock]:
        for block, targets in self._iter_targets(origins):
            residuals = targets - forecast_from_lags(lag_map, self.past, block) if lag_map else targets
            yield self.features[block], residuals.reshape(len(block), -1)


def fit_forecast_state(
    preprocessor: ForecastPreprocessor, series: list[np.ndarray], origins: Origins, horizon: int, lags: int, device: str
) -> ForecastState:
    """Fit the linear maps on unscaled `(inputs, time)` series."""
    channels = [preprocessor.standardize(inputs) for inputs in series]
    samples = _RegressionSamples(
        past=np.hstack([forward_fill(values) for values in channels]),
        future=np.hstack([interpolate_missing(values) for values in channels]),
        features=np.concat([preprocessor.embed_steps(inputs, device) for inputs in series]),
        horizon=horizon,
        lags=lags,
    )
    if not lags:
        training, validation = (
            samples.iter_feature_blocks(part, None) for part in (origins.training, origins.validation)
        )
        return ForecastState(preprocessor, None, fit_ridge_min_error(training, validation, _PAPER_PENALTIES))

    lag_map = fit_ridge_min_error(
        samples.iter_lag_blocks(origins.training), samples.iter_lag_blocks(origins.validation), _PENALTIES
    )
    # The features can overfit one year's seasonality, which may match a single validation period by chance.
    periods = np.array_split(origins.validation, min(_VALIDATION_PERIODS, len(origins.validation)))
    by_period = [samples.iter_feature_blocks(period, lag_map) for period in periods]
    feature_map = fit_ridge_one_standard_error(
        samples.iter_feature_blocks(origins.training, lag_map), by_period, _PENALTIES
    )
    return ForecastState(preprocessor, lag_map, feature_map)


class TS2VecForecaster(SeriesEstimator):
    """Forecaster that applies ridge regression to recent values and the causal features of a TS2Vec encoder.

    `fit` requires the `torch` extra, and `predict` does not.

    Parameters
    ----------
    horizon : int, default 1
        The number of steps to forecast.
    lags : int, optional
        The number of recent values of each channel to use. By default 336, or fewer for short series. With 0, only the
        encoder's features are used, as in the paper.
    validation_fraction : float, default 0.25
        The final fraction of each series that is held out to select the ridge penalties.
    n_steps : int, optional
        The number of training steps. By default, 200 for up to 100,000 values, and otherwise 600.
    batch_size : int, default 8
        The maximum number of cases in each training step.
    max_train_length : int, default 201
        The maximum number of timesteps in a training crop. The paper's 3000 is much slower.
    warm_start : bool, default False
        Whether to keep the encoder of the previous `fit`, so that fitting another horizon takes only seconds.
    device : str, default "auto"
        "cpu", "cuda" or "auto", which uses CUDA if it is available.
    random_state : int, RandomState or None, default 0
        Seeds the initial weights, batches, crops and masks.

    Attributes
    ----------
    lags_ : int
        The number of lags in use, which is the minimum history that `predict` requires.

    References
    ----------
    .. [1] Yue et al., "TS2Vec: Towards Universal Representation of Time Series", AAAI 2022.

    Examples
    --------
    >>> history = np.sin(np.arange(600) * np.pi / 2)
    >>> TS2VecForecaster(horizon=4, n_steps=2).fit(history).predict(history).round().astype(int).tolist()
    [0, 1, 0, -1]
    """

    task = Task.FORECASTING
    state_: ForecastState

    def __init__(
        self,
        horizon: int = 1,
        *,
        lags: int | None = None,
        validation_fraction: float = 0.25,
        n_steps: int | None = None,
        batch_size: int = 8,
        max_train_length: int = CAUSAL_WINDOW,
        warm_start: bool = False,
        device: str = "auto",
        random_state: RandomState = 0,
    ) -> None:
        self.horizon = horizon
        self.lags = lags
        self.validation_fraction = validation_fraction
        self.n_steps = n_steps
        self.batch_size = batch_size
        self.max_train_length = max_train_length
        self.warm_start = warm_start
        self.device = device
        self.random_state = random_state

    @property
    def lags_(self) -> int:
        """The number of lags in use."""
        return self.state_.lags

    def fit(self, X: SeriesInput, y: None = None) -> Self:
        """Fit on the history of one series, or of several similar ones.

        Parameters
        ----------
        X : DataFrame, Series, Dataset, array-like or list of arrays
            A frame with one row per timestep and one column per channel, a `(time,)` series, or cases as for any other
            estimator. Dates in a frame's index or in one column add calendar features. NaN is a missing value.
        y : None
            Must be None. The targets are the later steps of `X`.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        InputError
            If `X` or a parameter is invalid, `X` is too short for `horizon`, or the `torch` extra is not installed.
        """
        if y is not None:
            raise InputError("`y` must be None: a forecaster predicts every column of X. Pass the target series in X.")
        horizon = self._validate_parameters()
        is_warm = self.warm_start and self.__sklearn_is_fitted__()
        history = self._validate_input(X) if is_warm else ForecastInput.from_input(X)
        interval = self.state_.preprocessor.interval if is_warm else history.interval
        series = history.build_inputs(with_calendar=interval is not None)

        lengths = np.array([inputs.shape[1] for inputs in series])
        training_lengths = lengths - np.round(self.validation_fraction * lengths).astype(int)
        lags = compute_default_lags(training_lengths) if self.lags is None else int(self.lags)
        channels = [inputs[-history.cases.n_channels :] for inputs in series]
        origins = Origins.from_series(channels, training_lengths, horizon, lags, make_rng(self.random_state))
        if not (len(origins.training) and len(origins.validation)):
            raise self._build_insufficient_data_error(history, int(lengths.max()), lags)
        training_parts = [inputs[:, :length] for inputs, length in zip(series, training_lengths, strict=True)]
        self._check_sizes(history, training_parts, int(lengths.sum()), lags)

        preprocessor = (
            self.state_.preprocessor if is_warm else ForecastPreprocessor(self._fit_embedding(training_parts), interval)
        )
        self.state_ = fit_forecast_state(preprocessor, series, origins, horizon, lags, self.device)
        names = history.cases.channel_names
        self.input_ = replace(
            TrainingInput.from_cases(X, history.cases), columns=None if names is None else tuple(names)
        )
        return self

    def _validate_parameters(self) -> int:
        if not (self.lags is None or (isinstance(self.lags, Integral) and int(self.lags) >= 0)):
            raise InputError(f"`lags={self.lags!r}` must be a non-negative integer, or None.")
        validate_fraction("validation_fraction", self.validation_fraction)
        return validate_positive_integer("horizon", self.horizon)

    def _build_insufficient_data_error(self, history: ForecastInput, max_length: int, lags: int) -> InputError:
        fraction = self.validation_fraction
        min_length = int(np.ceil(max((self.horizon + 1) / fraction, (lags + self.horizon + 1) / (1 - fraction))))
        if max_length >= min_length:
            return InputError("Too many values are missing. The training and validation parts of X both need values.")
        message = (
            f"A series of {max_length:,} step(s) is too short for `horizon={self.horizon!r}`. "
            f"Training and validation require at least {min_length:,} steps."
        )
        if not history.frame and max(len(history.cases), history.cases.n_channels) > max_length:
            message += " Time is the last axis: pass a (time, channels) array as [X.T], or as a frame."
        return InputError(message)

    def _check_sizes(self, history: ForecastInput, training_parts: list[np.ndarray], n_steps: int, lags: int) -> None:
        n_channels = history.cases.n_channels
        limits.FORECAST_VALUES.check(n_channels * self.horizon, f"{n_channels:,} channel(s) of {self.horizon:,} steps")
        limits.LAGS.check(lags, "The forecaster")
        limits.FEATURES.check(n_steps * TS2VEC_OUTPUTS, f"{n_steps:,} timesteps")
        is_empty = np.all([np.isnan(inputs[-n_channels:]).all(axis=1) for inputs in training_parts], axis=0)
        names = history.cases.channel_names or [f"channel {index}" for index in range(n_channels)]
        if empty := [name for name, is_missing in zip(names, is_empty, strict=True) if is_missing]:
            raise InputError(f"The training part has no values of {format_list(empty)}. Remove those channels.")

    def _fit_embedding(self, training_parts: list[np.ndarray]) -> TS2VecEmbedding:
        observed_parts = [inputs for inputs in training_parts if not np.isnan(inputs).all()]
        scale = ChannelScaler.fit(as_cases(observed_parts))
        steps = [fill_partial_steps(scale.transform_pointwise(inputs)) for inputs in observed_parts]
        lengths = np.array([part.shape[1] for part in steps])
        return TS2VecEmbedding(fit_encoder(self, steps.__getitem__, lengths), scale)

    def _validate_input(self, X: Any) -> ForecastInput:
        self._check_is_fitted()
        history = ForecastInput.from_input(X).align_channels(self.input_)
        interval = self.state_.preprocessor.interval
        if interval and history.interval != interval:
            actual = f"those of X are {history.interval} apart" if history.interval else "X has none"
            raise InputError(
                f"The model was fitted on dates {interval} apart, but {actual}. Pass a frame with that interval."
            )
        return history

    def _forecast_cases(self, history: ForecastInput, start: int) -> list[np.ndarray]:
        """Return each case's `(origins, channels, horizon)` forecasts. A negative `start` counts from the end."""
        forecasts: list[np.ndarray] = []
        series = history.build_inputs(with_calendar=self.state_.preprocessor.interval is not None)
        for case, inputs in enumerate(series):
            length = inputs.shape[1]
            if not (isinstance(start, Integral) and -length <= start < length):
                raise InputError(f"`start={start!r}` must be a step index of case {case}, which has {length:,} steps.")
            first_origin = start % length
            if first_origin + 1 < self.lags_:
                raise InputError(
                    f"A forecast needs {self.lags_:,} steps of history, but case {case} has only "
                    f"{first_origin + 1:,}. Pass a longer history, or fit with a lower `lags`."
                )
            forecasts.append(self.state_.forecast(inputs, first_origin, self.device))
        return forecasts

    def predict(self, X: SeriesInput) -> np.ndarray | Frame | pd.Series | pl.Series:
        """Forecast the `horizon` steps that follow `X`.

        Parameters
        ----------
        X : DataFrame, Series, Dataset, array-like or list of arrays
            The history, with the channels and date interval of the training data.

        Returns
        -------
        DataFrame, Series or ndarray
            For a frame, a frame with the following dates. For an array, an array whose time axis has length `horizon`.
            For a list of cases, an array of shape `(cases, channels, horizon)` or `(cases, horizon)`.

        Raises
        ------
        InputError
            If `X` does not match the training data, or has fewer than `lags_` steps.
        """
        history = self._validate_input(X)
        return history.restore_layout(np.concat(self._forecast_cases(history, start=-1)))

    def backtest(self, X: SeriesInput, start: int) -> np.ndarray:
        """Forecast from every step of one series from `start` on, using only the values up to that step.

        Parameters
        ----------
        X : DataFrame, Series, Dataset, array-like or list of arrays
            One series, as for `predict`.
        start : int
            The index of the first forecast origin. Absent dates are counted, and a negative value counts from the end.

        Returns
        -------
        ndarray of shape (origins, channels, horizon)
            Row `i` is the forecast of the steps after `start + i`.

        Raises
        ------
        InputError
            If `X` has several cases, or `start` is out of range or leaves fewer than `lags_` steps of history.
        """
        history = self._validate_input(X)
        if len(history.cases) > 1:
            raise InputError(f"X has {len(history.cases):,} cases. Backtest one at a time.")
        return self._forecast_cases(history, start)[0]
