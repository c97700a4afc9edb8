"""The low-rank kernels with their dropout, which `fastattn check`'s case leaves out."""

import pytest

from tests.functional import test_low_rank as interpreted


@pytest.mark.parametrize(
    "case",
    [pytest.param("q, k and v", marks=pytest.mark.core), "q and v", "a high rank with dropout"],
)
def test_accuracy(kernels, case):
    interpreted.test_accuracy(kernels, case)
