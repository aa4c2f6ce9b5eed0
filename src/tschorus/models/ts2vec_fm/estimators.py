"""`TS2VecFM` and `TS2VecFMClassifier`: the frozen encoder as a transformer, and with the paper's probes."""

from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.utils import Tags

from tschorus._utils.typing import ClassWeight, FilePath, RandomState, SeriesInput
from tschorus.data.cases import Cases, as_cases
from tschorus.features.channels import ABSENT, FLAT
from tschorus.heads.forest import Forest
from tschorus.heads.probes import FeatureScaler, LogisticProbe
from tschorus.heads.svm import SupportVectorMachine
from tschorus.models.base import SeriesClassifier, SeriesTransformer
from tschorus.models.ts2vec_fm.state import EmbeddedCases, TS2VecFMEmbedding, TS2VecFMState
from tschorus.models.validation import TrainingInput, validate_choice, validate_positive_integer
from tschorus.networks.storage import get_bundled_weights_path, load_network
from tschorus.networks.ts2vec_encoder import TS2VecEncoder

PROBES: dict[str, Any] = {"logistic": LogisticProbe, "forest": Forest, "svm": SupportVectorMachine}


def _load_embedding(model: TS2VecFM | TS2VecFMClassifier) -> TS2VecFMEmbedding:
    length = None if model.length is None else validate_positive_integer("length", model.length)
    return TS2VecFMEmbedding(load_network(TS2VecEncoder, model.weights), length)


class TS2VecFM(SeriesTransformer):
    """Transformer that embeds each channel as 640 features with the frozen, pretrained TS2Vec-FM encoder.

    `fit` only records the channels of the data, and is optional.

    Parameters
    ----------
    length : int, optional
        The number of steps to which every series is resampled. By default, series are not resampled.
    weights : path-like, optional
        A weights file from `tschorus pretrain ts2vec-fm`. By default, the shipped weights.
    device : str, default "auto"
        "cpu", "cuda" or "auto", which uses CUDA if it is available.
    random_state : int, RandomState or None, default 0
        Has no effect, because embedding is deterministic.

    References
    ----------
    .. [1] TS2Vec-FM, arXiv:2610.28602.

    Examples
    --------
    >>> TS2VecFM().fit_transform(np.random.default_rng(0).normal(size=(4, 3, 50))).shape
    (4, 1920)
    """

    def __init__(
        self,
        *,
        length: int | None = None,
        weights: FilePath | None = None,
        device: str = "auto",
        random_state: RandomState = 0,
    ) -> None:
        self.length = length
        self.weights = weights
        self.device = device
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags

    def fit(self, X: SeriesInput, y: object = None) -> Self:
        """Record the channels of `X`.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The cases, of shape `(cases, channels, time)` or `(cases, time)`, or a list of cases of unequal length.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        InputError
            If `X` or a parameter is invalid.
        """
        cases = as_cases(X)
        self.state_ = _load_embedding(self)
        self.input_ = TrainingInput.from_cases(X, cases)
        return self

    def _get_embedding_and_cases(self, X: Any) -> tuple[TS2VecFMEmbedding, Cases]:
        if self.__sklearn_is_fitted__():
            return self.state_, self._align_cases(X)
        return _load_embedding(self), as_cases(X)

    def transform(self, X: SeriesInput) -> np.ndarray:
        """Embed each case.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The cases, of shape `(cases, channels, time)` or `(cases, time)`, or a list of cases of unequal length.

        Returns
        -------
        ndarray of shape (cases, channels * 640)
            Float32 features. A channel without values is embedded as zeros would be.

        Raises
        ------
        InputError
            If `X` is invalid, or its channels differ from those of the training data.
        """
        embedding, cases = self._get_embedding_and_cases(X)
        return embedding.embed_cases(cases, self.device).reshape(len(cases), -1)

    def transform_steps(self, X: SeriesInput) -> np.ndarray | list[np.ndarray]:
        """Embed each timestep.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The cases, of shape `(cases, channels, time)` or `(cases, time)`, or a list of cases of unequal length.

        Returns
        -------
        ndarray of shape (cases, time, channels * 640), or list of ndarray
            Float32 features, as a list if the cases differ in length. A case's maximum over time equals its row of
            `transform`.

        Raises
        ------
        InputError
            If `X` is invalid, or its channels differ from those of the training data.
        """
        embedding, cases = self._get_embedding_and_cases(X)
        return embedding.embed_steps(cases, self.device)

    def get_feature_names_out(self, input_features: object = None) -> np.ndarray | None:  # type: ignore[override]
        """Return the name of each column of `transform`.

        Parameters
        ----------
        input_features : None
            Ignored.

        Returns
        -------
        ndarray of str, or None
            The names, or None before `fit`, when the channels are unknown.
        """
        return super().get_feature_names_out() if self.__sklearn_is_fitted__() else None

    def _get_feature_blocks(self) -> tuple[list[str], int]:
        names = self.layout_ and self.layout_.channels
        channels = names or [f"channel_{index + 1}" for index in range(self.n_channels_)]
        return list(channels), self.state_.encoder.config.outputs


class TS2VecFMClassifier(SeriesClassifier):
    """Classifier that fits a probe on the standardized features of the frozen TS2Vec-FM encoder.

    Parameters
    ----------
    probe : {"logistic", "forest", "svm"}, default "logistic"
        Logistic regression, a random forest, or an SVM with an RBF kernel.
    class_weight : "balanced" or dict, optional
        A weight for each class. "balanced" gives every class the same total weight.
    length : int, optional
        The number of steps to which every series is resampled. By default, series are not resampled.
    weights : path-like, optional
        A weights file from `tschorus pretrain ts2vec-fm`. By default, the shipped weights.
    device : str, default "auto"
        "cpu", "cuda" or "auto", which uses CUDA if it is available.
    random_state : int, RandomState or None, default 0
        Seeds the forest and the SVM's hyperparameter search.

    Attributes
    ----------
    classes_ : ndarray of shape (classes,)
        The labels, in the column order of `predict_proba`.

    References
    ----------
    .. [1] TS2Vec-FM, arXiv:2610.28602.

    Examples
    --------
    >>> X = np.sin(np.arange(60) * np.array([[0.2], [0.21], [0.9], [0.92]]))
    >>> TS2VecFMClassifier().fit(X[[0, 2]], ["slow", "fast"]).predict(X[[1, 3]]).tolist()
    ['slow', 'fast']
    """

    def __init__(
        self,
        probe: str = "logistic",
        *,
        class_weight: ClassWeight = None,
        length: int | None = None,
        weights: FilePath | None = None,
        device: str = "auto",
        random_state: RandomState = 0,
    ) -> None:
        self.probe = probe
        self.class_weight = class_weight
        self.length = length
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
        return Path(self.weights or get_bundled_weights_path(TS2VecEncoder))

    def prepare(self, X: SeriesInput) -> EmbeddedCases:
        """Embed `X` once, so that the folds of a cross-validation share its features.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The cases, of shape `(cases, channels, time)` or `(cases, time)`, or a list of cases of unequal length.

        Returns
        -------
        EmbeddedCases
            The cases with their features. `fit` and `predict` accept the result of its `select_rows`.

        Raises
        ------
        InputError
            If `X` or a parameter is invalid.
        """
        return _load_embedding(self).attach_features(as_cases(X), self.device)

    def _fit(
        self, cases: Cases, codes: np.ndarray, groups: np.ndarray | None, sample_weight: np.ndarray | None
    ) -> TS2VecFMState:
        validate_choice("probe", self.probe, PROBES)
        embedding = _load_embedding(self)
        embedded = embedding.attach_features(cases, self.device)
        is_absent = embedded.states == ABSENT
        scaler = FeatureScaler.fit(embedded.features, is_absent)
        probe = PROBES[self.probe].fit(scaler(embedded.features, is_absent), codes, sample_weight, self.random_state)
        flat_channels = (embedded.states == FLAT).any(axis=0)
        return TS2VecFMState(embedding, flat_channels, scaler, probe)
