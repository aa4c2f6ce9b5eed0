"""The scikit-learn transformer `Embedder`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from tschorus._utils import limits
from tschorus._utils.arrays import Array, compute_mean_std
from tschorus._utils.parallel import MAX_SINGLE_THREADED_FIT_CASES, limit_blas_threads
from tschorus._utils.typing import FilePath, RandomState, SeriesInput
from tschorus.data.cases import Cases, as_cases
from tschorus.data.dataset import get_cv_groups
from tschorus.data.labels import are_continuous, encode_partial_labels
from tschorus.data.regression_targets import validate_regression_targets
from tschorus.features.batching import gather_rows, split_into_chunks
from tschorus.heads.targets import Targets
from tschorus.models.base import SeriesTransformer, make_rng
from tschorus.models.default.feature_map import FeatureMapFit, build_extractor, fit_feature_map, select_descriptor_kinds
from tschorus.models.default.ridge_model import MAX_LANDMARKS
from tschorus.models.embedder.state import EmbedderState
from tschorus.models.embedder.unsupervised import fit_unsupervised_feature_map, rebuild_fit
from tschorus.models.validation import TrainingInput
from tschorus.networks.pyramid import Pyramid
from tschorus.networks.storage import load_network
from tschorus.progress import track_progress

# Each pooled feature has a coefficient per output, so their number sets the size of the model.
_MAX_POOLED_FEATURES = 6144
_CHUNK_BATCH_SIZE = 32
# With fewer labelled cases, the whole sample gives the better feature scaling.
_MIN_SUPERVISED_CASES = 16


def _build_targets(y: Any, n_cases: int, cv_groups: np.ndarray | None) -> tuple[np.ndarray, Targets | None]:
    """Return the rows that have a label, and their targets. The targets are None if `y` distinguishes no cases."""
    if np.asarray(y, dtype=object).shape[1:] > (1,):
        rows, values = np.arange(n_cases), validate_regression_targets(y, n_cases)
    else:
        classes, codes = encode_partial_labels(y, n_cases)
        rows = np.flatnonzero(codes >= 0)
        cv_groups = None if cv_groups is None else cv_groups[rows]
        if len(classes) < 2:
            return rows[:0], None
        if not are_continuous(classes, len(rows)):
            limits.CLASSES.check(len(classes), "The labels")
            return rows, Targets.from_classes(codes[rows], cv_groups)
        values = validate_regression_targets(classes[codes[rows]], len(rows))[:, None]
    mean, std = compute_mean_std(values)
    standardized = (values - mean) / np.where(std > 0, std, 1)
    return rows, Targets.from_values(standardized, np.zeros(len(rows), dtype=int), cv_groups, None)


def _extend_to_sample(fit: FeatureMapFit, sample: Cases, device: str) -> FeatureMapFit:
    """Return `fit` with all cases of `sample` as landmarks. Its current landmarks are the first cases of `sample`."""
    if len(fit.kernel) == len(sample):
        return fit
    measurements = fit.feature_map.extractor.measure(sample, device)
    feature_map = replace(fit.feature_map, kernels=fit.feature_map.replace_landmarks(measurements).kernels)
    return rebuild_fit(fit, feature_map, feature_map.compute_pooled_features(measurements))


class Embedder(SeriesTransformer):
    """Transformer that embeds each case as one unit vector, from the features of `Classifier`.

    The vector has at most 512 features for any number of channels. Compare vectors by their dot product, which is
    their cosine. Unlike the embeddings of `TS2VecFM`, they reflect level, scale and the correlations between channels.

    Parameters
    ----------
    weights : str or path-like, optional
        A file from `tschorus pretrain pyramid`. By default, the bundled weights.
    device : str, default="auto"
        "cpu", "cuda", or "auto" for CUDA if it is available.
    random_state : int, RandomState instance or None, default=0
        Seeds the subsampling of cases and features.

    Attributes
    ----------
    n_channels_ : int
        The number of channels of the training cases.

    See Also
    --------
    find_similar : Search by example.

    Examples
    --------
    >>> X = np.sin(np.arange(60) * np.array([[0.2], [0.21], [0.9], [0.92]]))
    >>> embeddings = Embedder().fit_transform(X)
    >>> (embeddings[1:] @ embeddings[0]).argmax().item()
    0
    """

    state_: EmbedderState

    def __init__(self, *, weights: FilePath | None = None, device: str = "auto", random_state: RandomState = 0) -> None:
        self.weights = weights
        self.device = device
        self.random_state = random_state

    def fit(self, X: SeriesInput, y: ArrayLike | None = None, groups: ArrayLike | None = None) -> Self:
        """Fit the feature scaling and the projection to a sample of up to 1,024 cases.

        Parameters
        ----------
        X : Dataset, array-like, list of arrays or nested DataFrame
            The cases, as for `Classifier.fit`. The labels of a Dataset are used only if they are passed as `y`.
        y : array-like of shape (n_cases,) or (n_cases, n_targets), optional
            Class labels or numeric targets, with None or NaN for unlabelled cases. Cases with the same label then
            get nearby embeddings.
        groups : array-like of shape (n_cases,), optional
            The subject or recording of each case, for weighting features by `y`. By default, those of the Dataset.

        Returns
        -------
        self
            The fitted transformer.

        Raises
        ------
        InputError
            If the data or a parameter is invalid.
        """
        cases = as_cases(X)
        rng = make_rng(self.random_state)
        extractor = build_extractor(cases, load_network(Pyramid, self.weights), _MAX_POOLED_FEATURES, rng.spawn(1)[0])
        rows, targets = _build_targets(y, len(cases), get_cv_groups(X, groups))
        unlabelled_rows = rng.permutation(np.setdiff1d(np.arange(len(cases)), rows))
        if targets is not None:
            order = targets.sample_stratified_order(rng)[:MAX_LANDMARKS]
            rows, targets = rows[order], targets.select_rows(order)
        sample = cases.select_rows(np.append(rows, unlabelled_rows)[:MAX_LANDMARKS])
        with limit_blas_threads(multithreaded=len(sample) > MAX_SINGLE_THREADED_FIT_CASES):
            if targets is not None and len(targets) >= min(len(sample), _MIN_SUPERVISED_CASES):
                extractor = select_descriptor_kinds(extractor, cases)
                fit = fit_feature_map(cases.select_rows(rows), targets, extractor, [], self.device, rng)
                fit = _extend_to_sample(fit, sample, self.device)
            else:
                fit = fit_unsupervised_feature_map(sample, extractor, self.device, rng)
            self.state_ = EmbedderState.fit(fit, targets)
        self.input_ = TrainingInput.from_cases(X, cases)
        return self

    def assess(self, cases: Cases) -> dict[str, Array]:
        """Compute the outputs for one batch of validated cases. ONNX export traces this method.

        Parameters
        ----------
        cases : Cases
            Validated or symbolic cases.

        Returns
        -------
        dict of str to ndarray
            "embedding" of shape (n_cases, n_features).
        """
        return {"embedding": self.state_.embed_cases(cases, self.device)}

    def compute_embeddings(self, X: SeriesInput) -> np.ndarray:
        """Return the result of `transform` as an array, whatever scikit-learn's `set_output` selects.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The cases, in any layout that `fit` accepts.

        Returns
        -------
        ndarray of shape (n_cases, n_features)
            The embeddings.
        """
        cases = self._validate_cases(X)
        limits.FEATURES.check(len(cases) * self.state_.n_features, f"{len(cases):,} cases")

        def iterate_results() -> Iterator[tuple[np.ndarray, dict[str, Array]]]:
            for indices in split_into_chunks(cases, _CHUNK_BATCH_SIZE):
                yield indices, self.assess(cases.select_rows(indices))
                advance(len(indices))

        with track_progress("Embedding", len(cases)) as advance, limit_blas_threads(multithreaded=False):
            return gather_rows(iterate_results(), len(cases))["embedding"]

    def transform(self, X: SeriesInput) -> np.ndarray:
        """Embed each case. The result for a case does not depend on the other cases.

        Parameters
        ----------
        X : Dataset, array-like or list of arrays
            The cases, in any layout that `fit` accepts.

        Returns
        -------
        ndarray of shape (n_cases, n_features)
            Float32 rows of unit norm. There are 256 features, or one fewer than the training cases if that is less,
            plus one per class or target of `y`, up to 256.

        Raises
        ------
        InputError
            If `X` is invalid, or its channels or window length differ from those of training.
        """
        return self.compute_embeddings(X)

    def _get_feature_blocks(self) -> tuple[list[str], int]:
        return ["embedding"], self.state_.n_features
