import numpy as np
import pytest

from tschorus.heads.kernels import compute_laplace_gram
from tschorus.heads.targets import Targets
from tschorus.heads.weighting import KernelValidator


@pytest.mark.parametrize("group_count", [2, 4, 10])
def test_blended_error_gives_single_cases_the_weight_of_one_group(group_count):
    rng = np.random.default_rng(0)
    codes, groups = np.arange(80) % 2, np.arange(80) // 2 % group_count
    # Each class has another level in each group, so the kernel only predicts within a group.
    kernel = compute_laplace_gram(rng.standard_normal((2, group_count, 8))[codes, groups])
    validator = KernelValidator(Targets.from_classes(codes, groups))
    group_error = validator.compute_error(kernel)
    case_error = KernelValidator(Targets.from_classes(codes)).compute_error(kernel)

    assert case_error < 0.05
    assert group_error > 0.8
    expected = np.average([group_error, case_error], weights=[group_count - 1, 1])
    assert validator.compute_blended_error(kernel) == pytest.approx(expected, rel=1e-4)
