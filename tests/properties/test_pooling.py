"""Pooling gives the rule more elements, and hides no fault."""

import random
from contextlib import nullcontext

import pytest
import torch

from fastattn.testing.accuracy import assert_accurate, tf32
from tests.properties.choices import Choices
from tests.properties.pooling import MOST_DRAWS, pooled_verdicts


def passes(function, size=1, setting=nullcontext):
    """Whether `function` passes for `torch.exp`."""

    def check(c):
        with setting():
            assert_accurate(function, lambda x: x.exp(), {"x": torch.randn(size)})

    (verdict,) = pooled_verdicts(check, Choices(random.Random(0).choice))
    return verdict.ok


@pytest.mark.parametrize("error", [0, 1e-6])
@pytest.mark.parametrize(("size", "draws"), [(0, 1), (1, MOST_DRAWS), (100, 3), (256, 1)])
def test_the_size_decides_the_draws_and_the_verdict_does_not(size, draws, error):
    seen = []

    def function(x):
        seen.append(tuple(x.tolist()))
        return x.exp() * (1 + error)

    assert passes(function, size) == (not error or not size)
    assert len(seen) == len(set(seen)) == draws


@pytest.mark.parametrize("factor", [1.0001, torch.nan])
@pytest.mark.parametrize("faulty", range(MOST_DRAWS))
def test_a_fault_in_one_draw_fails(faulty, factor):
    factors = (factor if draw == faulty else 1 for draw in range(MOST_DRAWS))
    assert not passes(lambda x: x.exp() * next(factors))


def test_another_shape_or_dtype_fails():
    assert not passes(lambda x: x.exp()[None]) and not passes(lambda x: x.double().exp())


def test_tf32_counts_only_where_the_case_had_it_on():
    def coarse(x):
        return x.exp() * 1.001

    assert passes(coarse, setting=tf32) and not passes(coarse)
