"""`ChorusTICClassifier`, an in-context classifier, and `ChorusTIC`, its signal level as a transformer."""

from pathlib import Path
from typing import Self

import numpy as np

from tschorus._utils.arrays import compute_mean_std
from tschorus._utils.typing import ClassWeight, FilePath, RandomState, SeriesInput
from tschorus.data.cases import Cases, as_cases
from tschorus.models.base import SeriesClassifier, SeriesTransformer, make_rng
from tschorus.models.chorustic.ensembles import (
    EnsembleConfig,
    SymmetricBudget,
    build_symmetric_context,
    cross_validate_context,
)
from tschorus.models.chorustic.state import ChorusEmbedding, ChorusState, SymmetricState
from tschorus.models.validation import TrainingInput, validate_positive_integer
from tschorus.networks.chorustic.network import ChorusNetwork
from tschorus.networks.chorustic.symmetric_task import SymmetricTaskModel, compute_calibration_evidence
from tschorus.networks.storage import get_bundled_weights_path, load_network


def _validate_n_draws(n_draws: object) -> int | None:
    return None if n_draws is None else validate_positive_integer("n_draws", n_draws)


class ChorusTIC(SeriesTransformer):
    """Transformer that embeds cases with ChorusTIC's signal encoder, as 512 features per draw of channels.

    Parameters
    ----------
    n_draws : int, optional
        The number of random assignments of channels to 16 slots; the paper uses 4. More draws encode more pairs of
        channels together, and take longer. By default, the channels are partitioned into groups, and each is encoded
        once.
    weights : path-like, optional
        A weights file from `tschorus pretrain chorustic`. By default, the shipped weights.
    device : str, default "auto"
        "cpu", "cuda" or "auto", which uses CUDA if it is available.
    random_state : int, RandomState or None, default 0
        Seeds the channel draws.

    References
    ----------
    .. [1] ChorusTIC, arXiv:2608.24033.

    Examples
    --------
    >>> ChorusTIC().fit_transform(np.random.default_rng(0).normal(size=(4, 3, 50))).shape
    (4, 512)
    """

    def __init__(
        self,
        *,
        n_draws: int | None = None,
        weights: FilePath | None = None,
        device: str = "auto",
        random_state: RandomState = 0,
    ) -> None:
        self.n_draws = n_draws
        self.weights = weights
        self.device = device
        self.random_state = random_state

    def fit(self, X: SeriesInput, y: object = None) -> Self:
        """Estimate each channel's center and scale, and assign the channels to slots.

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
            If `X` or a parameter is invalid.
        """
        cases = as_cases(X)
        encoder = load_network(ChorusNetwork, self.weights).signal
        self.state_ = ChorusEmbedding.fit(encoder, cases, _validate_n_draws(self.n_draws), make_rng(self.random_state))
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
        ndarray of shape (cases, draws * 512)
            Float32 features.

        Raises
        ------
        InputError
            If `X` is invalid, or its channels differ from those of the training data.
        """
        cases = self._align_cases(X)
        return np.hstack(list(self.state_.embed_cases(cases, self.device)))

    def _get_feature_blocks(self) -> tuple[list[str], int]:
        draws = [f"draw_{draw + 1}" for draw in range(len(self.state_.slots))]
        return draws, self.state_.encoder.config.n_features


class ChorusTICClassifier(SeriesClassifier):
    """In-context classifier: a pretrained transformer predicts new cases from the labelled ones in one pass.

    `fit` only encodes and caches the labelled cases. It runs no optimizer or linear solver.

    Parameters
    ----------
    n_shifts : int, default 8
        The number of cyclic label shifts that are averaged for each draw, if `weights` has the paper's task level. The
        shipped weights are invariant to the order of the classes, and ignore it.
    n_draws : int, optional
        The number of random assignments of channels to 16 slots; the paper uses 4. More draws encode more pairs of
        channels together, and take longer. By default, the channels are partitioned into groups, and each is encoded
        once.
    class_weight : "balanced" or dict, optional
        A weight for each class. "balanced" gives every class the same total weight.
    weights : path-like, optional
        A weights file from `tschorus pretrain chorustic`. By default, the shipped weights.
    device : str, default "auto"
        "cpu", "cuda" or "auto", which uses CUDA if it is available.
    random_state : int, RandomState or None, default 0
        Seeds the channel draws and label shifts.

    Attributes
    ----------
    classes_ : ndarray of shape (classes,)
        The labels, in the column order of `predict_proba`.

    References
    ----------
    .. [1] ChorusTIC, arXiv:2608.24033.

    Examples
    --------
    >>> X = np.sin(np.arange(60) * np.array([[0.2], [0.21], [0.9], [0.92]]))
    >>> ChorusTICClassifier().fit(X[[0, 2]], ["slow", "fast"]).predict(X[[1, 3]]).tolist()
    ['slow', 'fast']
    """

    def __init__(
        self,
        *,
        n_shifts: int = 8,
        n_draws: int | None = None,
        class_weight: ClassWeight = None,
        weights: FilePath | None = None,
        device: str = "auto",
        random_state: RandomState = 0,
    ) -> None:
        self.n_shifts = n_shifts
        self.n_draws = n_draws
        self.class_weight = class_weight
        self.weights = weights
        self.device = device
        self.random_state = random_state

    def get_weights_path(self) -> Path:
        """Return the path of the network's weights file.

        Returns
        -------
        Path
            `weights`, or the path of the shipped weights.
        """
        return Path(self.weights or get_bundled_weights_path(ChorusNetwork))

    def _fit(
        self, cases: Cases, codes: np.ndarray, groups: np.ndarray | None, sample_weight: np.ndarray | None
    ) -> ChorusState | SymmetricState:
        ensemble_config = EnsembleConfig(validate_positive_integer("n_shifts", self.n_shifts))
        network = load_network(ChorusNetwork, self.weights)
        rng = make_rng(self.random_state)
        embedding = ChorusEmbedding.fit(network.signal, cases, _validate_n_draws(self.n_draws), rng)

        features = embedding.embed_cases(cases, self.device, fill=np.nan)
        mean_features = np.stack([compute_mean_std(draw)[0] for draw in features], dtype=np.float32)[:, None]
        context = np.where(np.isnan(features), mean_features, features)
        common_fields = embedding, mean_features, context, codes, sample_weight
        task_model = network.task
        state: ChorusState | SymmetricState
        if isinstance(task_model, SymmetricTaskModel):
            labelled_context = build_symmetric_context(context, embedding.slots, codes, sample_weight)
            held_out = cross_validate_context(task_model, labelled_context, groups)
            state = SymmetricState(
                *common_fields, task_model, compute_calibration_evidence(*held_out), SymmetricBudget()
            )
        else:
            state = ChorusState(*common_fields, task_model, rng.permutation(codes.max() + 1), ensemble_config)
        state.get_ensemble(self.device)  # fills the cache, so that the first prediction is not slower
        return state
