"""Ridge regression solvers and the selection of their penalty.

The dual solver gives exact leave-one-group-out scores without refitting. The streamed solver and the regularization
path accumulate sufficient statistics, so their memory does not grow with the number of samples.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tschorus._utils.lapack import factorize_in_place, invert_factorized_in_place, solve_factorized
from tschorus.heads.targets import Targets
from tschorus.networks.engine.runtime import parallel_map

# Relative to a kernel whose diagonal is about 1.
CLASSIFICATION_PENALTIES = (0.002, 0.02, 0.2, 2.0)
# Regression outputs are not calibrated afterwards, so the penalty is their only shrinkage and needs a finer grid.
_REGRESSION_PENALTIES = (0.002, 0.02, 0.06, 0.2, 0.6, 2.0, 6.0, 20.0)
_DEFAULT_PENALTY = 0.02
_STREAMING_BATCH_SIZE = 4096
_MAX_HELD_OUT_CASES = 2000
_ROUNDING_MULTIPLIERS = (1, 16, 256, 4096, 65_536)

# `(samples, inputs)` and `(samples, targets)`.
type SampleBlock = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class RidgeSolution:
    coefficients: np.ndarray  # (cases or features, outputs)
    intercepts: np.ndarray
    penalty: float
    held_out_scores: np.ndarray  # of the cases whose class remained in training
    held_out_targets: Targets


def _factorize_penalized(gram: np.ndarray, constant: float, penalties: np.ndarray | float, dtype: type) -> np.ndarray:
    """Return the lower Cholesky factor of `gram + constant + diag(penalties)`.

    `gram` comes from float32 products. If its rank is deficient, rounding leaves negative eigenvalues of the order of
    eps * trace, so no penalty is allowed below that. The exact bound depends on the BLAS's order of summation, so the
    minimum is raised until the factorization succeeds.
    """
    rounding_error = np.finfo(np.float32).eps * (gram.trace(dtype=np.float64) + constant * len(gram))
    for multiplier in _ROUNDING_MULTIPLIERS:
        system = np.add(gram, constant, dtype=dtype, order="C").T
        system.flat[:: len(system) + 1] += np.maximum(penalties, multiplier * rounding_error)
        if factorize_in_place(system):
            return system
        del system  # frees the matrix before the next one is allocated
    raise np.linalg.LinAlgError("The Gram matrix is not positive semi-definite.")


def compute_held_out_residuals(
    kernel: np.ndarray, targets: Targets, penalty: float, dtype: type = np.float64
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each case's dual coefficients, its residuals without its group, and its residuals without itself alone."""
    factor = _factorize_penalized(kernel, 1, penalty / targets.weights, dtype)  # 1 is the intercept's feature
    dual = solve_factorized(factor, targets.values)
    inverse = invert_factorized_in_place(factor)

    case_residuals = dual / inverse.diagonal()[:, None]
    residuals = case_residuals.copy()
    for rows, entries in targets.cv_group_blocks:
        residuals[rows] = np.linalg.solve(inverse.T.take(entries), dual[rows])
    return dual, residuals, case_residuals


def solve_dual(kernel: np.ndarray, targets: Targets, penalty: float) -> RidgeSolution:
    """Solve kernel ridge regression from the `(cases, cases)` kernel, in cubic time."""
    dual, residuals, _ = compute_held_out_residuals(kernel, targets, penalty)
    scores = targets.values - residuals
    mask = targets.validation_mask
    return RidgeSolution(dual, dual.sum(axis=0), penalty, scores[mask], targets.select_rows(mask))


def _compute_alignment(solution: RidgeSolution) -> float:
    """Return the projection of the targets on the held-out scores. It ignores their scale, which calibration sets."""
    targets = solution.held_out_targets.values
    scores = solution.held_out_scores - targets.mean()
    return float(np.vdot(scores, targets - targets.mean()) / (np.linalg.norm(scores) + 1e-12))


def _select_one_standard_error(solutions: list[RidgeSolution]) -> RidgeSolution:
    """Return the last solution whose held-out squared error is within one paired standard error of the minimum."""
    errors = np.array(
        [np.square(solution.held_out_scores - solution.held_out_targets.values).sum(axis=1) for solution in solutions]
    )
    differences = errors - errors[errors.mean(axis=1).argmin()]
    is_within_error = differences.mean(axis=1) <= differences.std(axis=1) / np.sqrt(differences.shape[1])
    return solutions[np.flatnonzero(is_within_error)[-1]]


def solve_with_best_penalty(kernel: np.ndarray, targets: Targets) -> RidgeSolution:
    """Call `solve_dual` with the penalty that cross-validation selects."""
    if not targets.can_cross_validate:
        return solve_dual(kernel, targets, _DEFAULT_PENALTY)
    penalties = CLASSIFICATION_PENALTIES if targets.is_classification else _REGRESSION_PENALTIES
    solutions = list(parallel_map(partial(solve_dual, kernel, targets), penalties, "cpu"))
    if targets.is_classification:
        return max(solutions, key=_compute_alignment)
    return _select_one_standard_error(solutions)


class _NormalEquations:
    """Accumulates X'WX and X'Wy, with a constant last feature for the intercept."""

    def __init__(self, n_features: int, n_outputs: int) -> None:
        self._gram = np.zeros((n_features + 1, n_features + 1))
        self._cross_products = np.zeros((n_features + 1, n_outputs))

    def add(self, features: np.ndarray, targets: Targets) -> None:
        sqrt_weights = np.sqrt(targets.weights, dtype=np.float32)[:, None]
        weighted = sqrt_weights * np.pad(features, ((0, 0), (0, 1)), constant_values=1)
        self._gram += weighted.T @ weighted
        self._cross_products += weighted.T @ (sqrt_weights * targets.values).astype(np.float32)

    def solve(self, penalty: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the coefficients and the intercepts."""
        factor = _factorize_penalized(self._gram, 0, penalty, np.float64)
        solution = solve_factorized(factor, self._cross_products)
        return solution[:-1], solution[-1]


def _sample_held_out_mask(targets: Targets, n_cases: int, rng: np.random.Generator) -> np.ndarray:
    """Return a mask of random groups that total at least `n_cases` cases. At least one group is not selected."""
    sizes = np.bincount(targets.cv_groups)
    shuffled = rng.permutation(np.flatnonzero(sizes))
    n_groups = np.searchsorted(sizes[shuffled].cumsum(), n_cases) + 1
    return np.isin(targets.cv_groups, shuffled[: min(n_groups, len(shuffled) - 1)])


def solve_streamed(
    compute_features: Callable[[np.ndarray], np.ndarray], targets: Targets, penalty: float, rng: np.random.Generator
) -> RidgeSolution:
    """Solve the normal equations in linear time and constant memory. `compute_features` maps rows to features.

    Some groups are added last, so that the solution before they are added gives their held-out scores.
    """
    n_held_out = min(_MAX_HELD_OUT_CASES, len(targets) // 3)
    is_deferred = _sample_held_out_mask(targets, n_held_out, rng)
    training_rows = np.flatnonzero(~is_deferred)
    held_out_rows, remaining_rows = np.split(rng.permutation(np.flatnonzero(is_deferred)), [n_held_out])
    held_out_features = compute_features(held_out_rows)
    equations = _NormalEquations(held_out_features.shape[1], targets.values.shape[1])

    def add_rows(rows: np.ndarray) -> None:
        for start in range(0, len(rows), _STREAMING_BATCH_SIZE):
            batch = rows[start : start + _STREAMING_BATCH_SIZE]
            equations.add(compute_features(batch), targets.select_rows(batch))

    add_rows(training_rows)
    coefficients, intercepts = equations.solve(penalty)
    scores = held_out_features @ coefficients.astype(np.float32) + intercepts
    has_known_class = np.isin(targets.codes[held_out_rows], targets.codes[training_rows])
    equations.add(held_out_features, targets.select_rows(held_out_rows))
    add_rows(remaining_rows)
    held_out_targets = targets.select_rows(held_out_rows[has_known_class])
    return RidgeSolution(*equations.solve(penalty), penalty, scores[has_known_class], held_out_targets)


@dataclass(frozen=True)
class LinearMap:
    coefficients: np.ndarray  # (inputs, targets)
    intercepts: np.ndarray
    penalty: float  # the ridge penalty of the fit

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return inputs @ self.coefficients + self.intercepts


class _RidgePath:
    """The solutions for all penalties, from one pass over the blocks and one eigendecomposition."""

    def __init__(self, blocks: Iterable[SampleBlock]) -> None:
        n_samples = 0
        input_sum = target_sum = gram = cross_products = np.zeros(())
        for block in blocks:
            inputs, targets = (array.astype(np.float64) for array in block)
            n_samples += len(inputs)
            input_sum = input_sum + inputs.sum(axis=0)
            target_sum = target_sum + targets.sum(axis=0)
            gram = gram + inputs.T @ inputs
            cross_products = cross_products + inputs.T @ targets
        self._input_mean = input_sum / n_samples
        self._target_mean = target_sum / n_samples
        eigenvalues, self._eigenvectors = np.linalg.eigh(gram - np.outer(input_sum, self._input_mean))
        self._eigenvalues = eigenvalues.clip(min=0)
        self._projected = self._eigenvectors.T @ (cross_products - np.outer(input_sum, self._target_mean))

    def compute_errors(self, blocks: Iterable[SampleBlock], penalties: Sequence[float]) -> np.ndarray:
        """Return the root mean squared error plus the mean absolute error, for each penalty."""
        n_values = 0
        squared_errors = np.zeros(len(penalties))
        absolute_errors = np.zeros(len(penalties))
        projected = self._projected.astype(np.float32)
        for inputs, targets in blocks:
            n_values += targets.size
            rotated = (inputs - self._input_mean) @ self._eigenvectors
            centered = (targets - self._target_mean).astype(np.float32)
            for index, penalty in enumerate(penalties):
                errors = (rotated / (self._eigenvalues + penalty)).astype(np.float32) @ projected - centered
                squared_errors[index] += np.vdot(errors, errors)
                absolute_errors[index] += np.abs(errors).sum()
        return np.sqrt(squared_errors / n_values) + absolute_errors / n_values

    def solve(self, penalty: float) -> LinearMap:
        coefficients = self._eigenvectors / (self._eigenvalues + penalty) @ self._projected
        intercepts = self._target_mean - self._input_mean @ coefficients
        return LinearMap(coefficients.astype(np.float32), intercepts.astype(np.float32), float(penalty))


def fit_ridge_min_error(
    training: Iterable[SampleBlock], validation: Iterable[SampleBlock], penalties: Sequence[float]
) -> LinearMap:
    """Fit on `training` only, with an intercept, and with the penalty of minimum error on `validation`."""
    path = _RidgePath(training)
    return path.solve(penalties[int(path.compute_errors(validation, penalties).argmin())])


def fit_ridge_one_standard_error(
    training: Iterable[SampleBlock], periods: Sequence[Iterable[SampleBlock]], penalties: Sequence[float]
) -> LinearMap:
    """Fit with the largest penalty whose mean error over the `periods` is within one standard error of the minimum.

    A smaller penalty is selected only if its gain exceeds the variation between validation periods.
    """
    path = _RidgePath(training)
    errors = np.array([path.compute_errors(blocks, penalties) for blocks in periods])
    means = errors.mean(axis=0)
    standard_error = errors[:, means.argmin()].std() / np.sqrt(max(1, len(periods) - 1))
    return path.solve(np.max(np.compress(means <= means.min() + standard_error, penalties)))
