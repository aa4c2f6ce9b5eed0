"""A one-vs-one RBF support vector machine. scikit-learn is needed only for fitting."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tschorus._utils import limits
from tschorus.heads.calibration import fit_inverse_temperature
from tschorus.networks.engine.operations import softmax

_N_FOLDS = 5
_MIN_SEARCH_CASES = 50
_DEFAULT_INVERSE_TEMPERATURE = 2.0
_MAX_BATCH_VALUES = 2**23


@dataclass(frozen=True)
class PenaltySearch:
    """A grid search over C on at most `max_cases` cases. With too few cases, the last penalty is used."""

    penalties: tuple[float, ...]
    max_cases: int


_DEFAULT_SEARCH = PenaltySearch(tuple(10.0 ** np.arange(-1, 5)), 2000)
# The grid of TS2Vec ends in infinity, which does not converge on inseparable data, so 1e6 replaces it.
TS2VEC_SEARCH = PenaltySearch((*10.0 ** np.arange(-4, 5), 1e6), 10_000)


@dataclass(frozen=True)
class SupportVectorMachine:
    """Probabilities are a softmax of the margins, with a temperature that is fitted by cross-validation."""

    vectors: np.ndarray
    counts: np.ndarray  # the number of support vectors of each class
    coefficients: np.ndarray  # (classes - 1, vectors), in LIBSVM's layout
    intercepts: np.ndarray
    gamma: float
    inverse_temperature: float

    @classmethod
    def fit(
        cls,
        features: np.ndarray,
        codes: np.ndarray,
        sample_weight: np.ndarray | None,
        random_state: Any,
        search: PenaltySearch = _DEFAULT_SEARCH,
    ) -> Self:
        from sklearn.svm import SVC

        limits.SVM_CASES.check(len(codes), "The data")
        weights = np.ones(len(codes)) if sample_weight is None else sample_weight
        gamma = 1 / (features.shape[1] * float(features.var()) or 1)
        rows = _sample_search_cases(codes, search.max_cases, random_state)
        penalty, inverse_temperature = _select_hyperparameters(
            features[rows], codes[rows], weights[rows], gamma, search.penalties
        )
        model = SVC(C=penalty, gamma=gamma).fit(features, codes, weights)
        sign = -1 if len(model.classes_) == 2 else 1  # scikit-learn negates the binary case
        vectors = model.support_vectors_.astype(np.float32)
        return cls(
            vectors, model.n_support_, sign * model.dual_coef_, sign * model.intercept_, gamma, inverse_temperature
        )

    def _compute_margins(self, features: np.ndarray) -> np.ndarray:
        """Return the margin for each pair of classes, in the order of `np.triu_indices`."""
        kernel = _compute_rbf_kernel(features, self.vectors, self.gamma)
        edges = np.cumsum(self.counts)[:-1]
        by_class = zip(np.split(kernel, edges, axis=1), np.split(self.coefficients, edges, axis=1), strict=True)
        # The contribution of each class's vectors to its margin against each other class.
        sums = np.stack([similarities @ coefficients.T for similarities, coefficients in by_class], axis=1)
        first, second = np.triu_indices(len(self.counts), 1)
        return sums[:, first, second - 1] + sums[:, second, first] + self.intercepts

    def predict_proba(self, features: np.ndarray) -> np.ndarray:
        n_classes = len(self.counts)
        n_values = len(features) * max(len(self.vectors), n_classes**2)
        batches = np.array_split(features, n_values // _MAX_BATCH_VALUES + 1)
        scores = np.concatenate([_compute_min_margins(self._compute_margins(batch), n_classes) for batch in batches])
        return softmax(self.inverse_temperature * scores)


def _compute_rbf_kernel(first: np.ndarray, second: np.ndarray, gamma: float) -> np.ndarray:
    first = first.astype(np.float64)
    second = second.astype(np.float64)
    exponents = (2 * gamma * first) @ second.T
    exponents -= gamma * np.vecdot(first, first)[:, None]
    exponents -= gamma * np.vecdot(second, second)
    return np.exp(exponents, out=exponents)


def _compute_min_margins(margins: np.ndarray, n_classes: int) -> np.ndarray:
    """Return each class's minimum margin over the other classes, which is positive for at most one class."""
    pairwise_margins = np.full((len(margins), n_classes, n_classes), np.inf)
    first, second = np.triu_indices(n_classes, 1)
    pairwise_margins[:, first, second] = margins
    pairwise_margins[:, second, first] = -margins
    return pairwise_margins.min(axis=2)


def _sample_search_cases(codes: np.ndarray, max_cases: int, random_state: Any) -> np.ndarray:
    """Return a sample of case indices, sorted by class, without the classes that have fewer cases than folds."""
    from sklearn.utils import check_random_state

    sample = check_random_state(random_state).permutation(len(codes))[:max_cases]
    class_sizes = np.bincount(codes[sample])
    sample = sample[class_sizes[codes[sample]] >= _N_FOLDS]
    return sample[np.argsort(codes[sample], kind="stable")]


def _select_hyperparameters(
    features: np.ndarray, codes: np.ndarray, weights: np.ndarray, gamma: float, penalties: tuple[float, ...]
) -> tuple[float, float]:
    """Return the penalty C and the inverse temperature, by cross-validation on cases that are sorted by class."""
    from sklearn.svm import SVC

    classes, labels = np.unique(codes, return_inverse=True)
    if len(labels) < _MIN_SEARCH_CASES or len(classes) < 2:
        return penalties[-1], _DEFAULT_INVERSE_TEMPERATURE
    kernel = _compute_rbf_kernel(features, features, gamma)
    folds = np.arange(len(labels)) % _N_FOLDS

    def compute_held_out_scores(penalty: float) -> np.ndarray:
        scores = np.empty((len(labels), len(classes)))
        for fold in range(_N_FOLDS):
            test = folds == fold
            model = SVC(C=penalty, kernel="precomputed", decision_function_shape="ovo")
            model.fit(kernel[np.ix_(~test, ~test)], labels[~test], weights[~test])
            margins = model.decision_function(kernel[np.ix_(test, ~test)])
            scores[test] = _compute_min_margins(-margins[:, None] if margins.ndim == 1 else margins, len(classes))
        return scores

    scores = {penalty: compute_held_out_scores(penalty) for penalty in penalties}
    best = max(scores, key=lambda penalty: np.average(scores[penalty].argmax(axis=1) == labels, weights=weights))
    return best, fit_inverse_temperature(scores[best], labels, _DEFAULT_INVERSE_TEMPERATURE)
