import numpy as np
import pytest

from tschorus.heads.ridge import solve_dual, solve_streamed
from tschorus.heads.targets import Targets


@pytest.mark.parametrize("groups", [np.arange(12), np.arange(12) % 4 * 5, np.repeat([3, 0, 9, 1], [2, 5, 3, 2])])
def test_held_out_scores_equal_refitting_without_the_group(groups):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(12, 20))
    kernel = features @ features.T
    targets = Targets.from_classes(np.arange(12) % 2, groups, rng.uniform(0.5, 2, 12))
    scores = solve_dual(kernel, targets, 0.5).held_out_scores
    for case in range(12):
        training_rows = np.flatnonzero(groups != groups[case])
        refitted = solve_dual(kernel[np.ix_(training_rows, training_rows)], targets.select_rows(training_rows), 0.5)
        np.testing.assert_allclose(
            scores[case], kernel[case, training_rows] @ refitted.coefficients + refitted.intercepts
        )


def test_dual_and_streamed_solvers_agree():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(300, 20)).astype(np.float32)
    targets = Targets.from_classes(np.arange(300) % 3, weights=rng.uniform(0.5, 2, 300))
    dual = solve_dual(features @ features.T, targets, 0.5)
    streamed = solve_streamed(features.__getitem__, targets, 0.5, rng)
    np.testing.assert_allclose(streamed.coefficients, features.T @ dual.coefficients, atol=1e-3)
    np.testing.assert_allclose(streamed.intercepts, dual.intercepts, atol=1e-3)


def test_stratified_order_starts_with_two_cases_per_class():
    codes = np.repeat([0, 1, 2], [90, 2, 8])
    order = Targets.from_classes(codes).sample_stratified_order(np.random.default_rng(0))
    assert sorted(order) == list(range(100))
    assert codes[order[:6]].tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("seed", range(3))
def test_solvers_accept_rank_deficient_float32_features_under_a_tiny_penalty(seed):
    rng = np.random.default_rng(seed)
    targets = Targets.from_classes(np.arange(300) % 3)
    features = rng.normal(size=(3, 50)).astype(np.float32)
    features = (features - features.mean(axis=0))[targets.codes]
    dual = solve_dual(features @ features.T, targets, 1e-12)
    np.testing.assert_allclose(dual.held_out_scores, targets.values, atol=0.01)
    primal = solve_streamed(features.__getitem__, targets, 1e-12, rng)
    np.testing.assert_allclose(features @ primal.coefficients + primal.intercepts, targets.values, atol=0.01)
