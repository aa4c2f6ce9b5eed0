"""`TS2Vec` and `TS2VecClassifier`, and the encoder training that all TS2Vec estimators share."""

from collections.abc import Callable
from functools import lru_cache
from typing import Protocol, Self

import numpy as np

from tschorus._utils import limits
from tschorus._utils.typing import ClassWeight, RandomState, SeriesInput
from tschorus.data.cases import Cases, as_cases
from tschorus.data.windows import stack_if_equal_length
from tschorus.errors import InputError
from tschorus.features.batching import load_cases
from tschorus.features.scaling import ChannelScaler
from tschorus.features.ts2vec_encoding import CAUSAL_WINDOW
from tschorus.heads.forest import Forest
from tschorus.heads.probes import FeatureScaler, LogisticProbe
from tschorus.heads.svm import TS2VEC_SEARCH, SupportVectorMachine
from tschorus.models.base import SeriesClassifier, SeriesTransformer, make_rng
from tschorus.models.ts2vec.state import TS2VecEmbedding, TS2VecState, add_channel_axis
from tschorus.models.validation import TrainingInput, validate_choice, validate_positive_integer
from tschorus.networks.engine.runtime import require_torch, resolve_device
from tschorus.networks.ts2vec_encoder import TS2VecEncoder

PROBES = "svm", "logistic", "forest"


class EncoderTrainingParams(Protocol):
    """The estimator parameters that control encoder training."""

    n_steps: int | None
    batch_size: int
    max_train_length: int
    device: str
    random_state: RandomState


def fit_encoder(
    model: EncoderTrainingParams, get_case: Callable[[int], np.ndarray], lengths: np.ndarray
) -> TS2VecEncoder:
    """Train an encoder on the standardized `(channels, time)` cases that `get_case` returns. NaN steps are masked."""
    require_torch("Training TS2Vec")
    from tschorus.training.ts2vec import compute_default_steps, train_encoder

    n_steps = (
        compute_default_steps(lengths, len(get_case(0)))
        if model.n_steps is None
        else validate_positive_integer("n_steps", model.n_steps)
    )
    return train_encoder(
        get_case,
        lengths,
        n_steps,
        seed=int(make_rng(model.random_state).integers(2**31)),
        device=resolve_device(model.device),
        batch_size=validate_positive_integer("batch_size", model.batch_size),
        max_train_length=validate_positive_integer("max_train_length", model.max_train_length),
    )


def fit_probe(
    name: str, features: np.ndarray, codes: np.ndarray, sample_weight: np.ndarray | None, random_state: RandomState
) -> tuple[SupportVectorMachine | LogisticProbe | Forest, FeatureScaler | None]:
    """Fit one of `PROBES`, and return it with its scaler. As in the paper, only "logistic" has a scaler."""
    if name == "svm":
        return SupportVectorMachine.fit(features, codes, sample_weight, random_state, TS2VEC_SEARCH), None
    if name == "forest":
        return Forest.fit(features, codes, sample_weight, random_state), None
    scaler = FeatureScaler.fit(*add_channel_axis(features))
    return LogisticProbe.fit(scaler(*add_channel_axis(features)), codes, sample_weight, random_state), scaler


def _fit_embedding(model: EncoderTrainingParams, cases: Cases) -> TS2VecEmbedding:
    scale = ChannelScaler.fit(cases)

    @lru_cache(maxsize=16)  # with a few long recordings, every step reads the same cases
    def get_standardized_case(index: int) -> np.ndarray:
        return scale(*load_cases(cases, np.array([index])))[0]

    return TS2VecEmbedding(fit_encoder(model, get_standardized_case, cases.lengths), scale)


class TS2Vec(SeriesTransformer):
    """Transformer that trains a TS2Vec encoder without labels, and embeds each case as 320 features.

    All channels are encoded jointly. `fit` requires the `torch` extra, and `transform` does not.

    Parameters
    ----------
    n_steps : int, optional
        The number of training steps. By default, 200 for up to 100,000 values, and otherwise 600.
    batch_size : int, default 8
        The maximum number of cases in each training step.
    max_train_length : int, default 3000
        The maximum number of timesteps in a training crop. Lower values train much faster.
    device : str, default "auto"
        "cpu", "cuda" or "auto", which uses CUDA if it is available.
    random_state : int, RandomState or None, default 0
        Seeds the initial weights, batches, crops and masks.

    References
    ----------
    .. [1] Yue et al., "TS2Vec: Towards Universal Representation of Time Series", AAAI 2022.

    Examples
    --------
    >>> TS2Vec(n_steps=2).fit_transform(np.random.default_rng(0).normal(size=(4, 3, 50))).shape
    (4, 320)
    """

    def __init__(
        self,
        *,
        n_steps: int | None = None,
        batch_size: int = 8,
        max_train_length: int = 3000,
        device: str = "auto",
        random_state: RandomState = 0,
    ) -> None:
        self.n_steps = n_steps
        self.batch_size = batch_size
        self.max_train_length = max_train_length
        self.device = device
        self.random_state = random_state

    def fit(self, X: SeriesInput, y: object = None) -> Self:
        """Train the encoder on `X`.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The training cases, of shape `(cases, channels, time)` or `(cases, time)`, or a list of cases of unequal
            length.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        InputError
            If `X` or a parameter is invalid, or the `torch` extra is not installed.
        """
        cases = as_cases(X)
        self.state_ = _fit_embedding(self, cases)
        self.input_ = TrainingInput.from_cases(X, cases)
        return self

    def transform(self, X: SeriesInput) -> np.ndarray:
        """Embed each case.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The cases, with the channels of the training data.

        Returns
        -------
        ndarray of shape (cases, 320)
            Float32 features.

        Raises
        ------
        InputError
            If `X` is invalid, or its channels differ from those of the training data.
        """
        cases = self._align_cases(X)
        return self.state_.embed_cases(cases, self.device)

    def transform_steps(
        self, X: SeriesInput, *, causal: bool = False, window: int = CAUSAL_WINDOW
    ) -> np.ndarray | list[np.ndarray]:
        """Embed each timestep.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The cases, with the channels of the training data.
        causal : bool, default False
            Whether each embedding depends only on its own and earlier steps. If False, a case's maximum over time
            equals its row of `transform`.
        window : int, default 201
            With `causal=True`, the number of timesteps that an embedding depends on, including its own.

        Returns
        -------
        ndarray of shape (cases, time, 320), or list of ndarray
            Float32 features, as a list if the cases differ in length.

        Raises
        ------
        InputError
            If `X` is invalid, or `window` is set without `causal=True`.
        """
        cases = self._align_cases(X)
        if validate_positive_integer("window", window) != CAUSAL_WINDOW and not causal:
            raise InputError(f"`window={window!r}` applies only to causal encoding. Pass `causal=True`.")
        return stack_if_equal_length(self.state_.embed_steps(cases, self.device, int(window) if causal else None))

    def _get_feature_blocks(self) -> tuple[list[str], int]:
        return ["feature"], self.state_.encoder.config.outputs


class TS2VecClassifier(SeriesClassifier):
    """Classifier that trains a `TS2Vec` encoder on the training cases, and fits a probe on its features.

    `fit` requires the `torch` extra, and `predict` does not.

    Parameters
    ----------
    probe : {"svm", "logistic", "forest"}, default "svm"
        The paper's RBF SVM, logistic regression on standardized features, or a random forest.
    n_steps : int, optional
        The number of training steps. By default, 200 for up to 100,000 values, and otherwise 600.
    batch_size : int, default 8
        The maximum number of cases in each training step.
    max_train_length : int, default 3000
        The maximum number of timesteps in a training crop. Lower values train much faster.
    class_weight : "balanced" or dict, optional
        A weight for each class. "balanced" gives every class the same total weight.
    device : str, default "auto"
        "cpu", "cuda" or "auto", which uses CUDA if it is available.
    random_state : int, RandomState or None, default 0
        Seeds the initial weights, batches, crops and masks.

    Attributes
    ----------
    classes_ : ndarray of shape (classes,)
        The labels, in the column order of `predict_proba`.

    References
    ----------
    .. [1] Yue et al., "TS2Vec: Towards Universal Representation of Time Series", AAAI 2022.
    """

    def __init__(
        self,
        probe: str = "svm",
        *,
        n_steps: int | None = None,
        batch_size: int = 8,
        max_train_length: int = 3000,
        class_weight: ClassWeight = None,
        device: str = "auto",
        random_state: RandomState = 0,
    ) -> None:
        self.probe = probe
        self.n_steps = n_steps
        self.batch_size = batch_size
        self.max_train_length = max_train_length
        self.class_weight = class_weight
        self.device = device
        self.random_state = random_state

    def _fit(
        self, cases: Cases, codes: np.ndarray, groups: np.ndarray | None, sample_weight: np.ndarray | None
    ) -> TS2VecState:
        if validate_choice("probe", self.probe, PROBES) == "svm":
            limits.SVM_CASES.check(len(codes), "The data")
        embedding = _fit_embedding(self, cases)
        features = embedding.embed_cases(cases, self.device)
        return TS2VecState(embedding, *fit_probe(self.probe, features, codes, sample_weight, self.random_state))
