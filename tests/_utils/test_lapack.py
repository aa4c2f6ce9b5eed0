import numpy as np
import pytest

from tschorus._utils.lapack import factorize_in_place, invert_factorized_in_place, solve_factorized


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [1, 37])
def test_solution_and_inverse_match_numpy(dtype, size):
    rng = np.random.default_rng(0)
    rows, right_sides = rng.standard_normal((size, 100)), rng.standard_normal((size, 3))
    matrix = rows @ rows.T / 100
    factor = np.tril(matrix).astype(dtype, order="F")
    tolerance = 200 * np.finfo(dtype).eps
    assert factorize_in_place(factor)
    solution = solve_factorized(factor, right_sides)
    assert solution.dtype == dtype
    np.testing.assert_allclose(solution, np.linalg.solve(matrix, right_sides), atol=tolerance)
    np.testing.assert_allclose(invert_factorized_in_place(factor), np.tril(np.linalg.inv(matrix)), atol=tolerance)


def test_factorization_of_an_indefinite_matrix_fails():
    assert not factorize_in_place(np.array([[1.0, 2.0], [2.0, 1.0]], order="F"))
