"""Whatever a trace computes from symbolic sizes holds wherever its guards do."""

import operator
import random
from itertools import product

import pytest

from fastattn.plans.sizes import Facts, value_of

ARITHMETIC = operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max
COMPARISONS = operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge


def program(seed, *sizes):
    """Random arithmetic with branches, which depends on the seed and the sizes' values alone."""
    choose, values = random.Random(seed).choice, [*sizes, 1, 2, 3, 16]
    for _ in range(6):
        left, right, other = choose(values), choose(values), choose(values)
        first, second, compare = choose(ARITHMETIC), choose(ARITHMETIC), choose(COMPARISONS)
        function = first if compare(left, other) else second
        divides = function in (operator.floordiv, operator.mod)
        values.append(left if divides and right == 0 else function(left, right))
    return values


@pytest.mark.parametrize("example", [(5, 7), (16, 16), (1, 9), (32, 2)])
def test_guards_admit_only_sizes_that_compute_the_same(example):
    admitted = 0
    for seed in range(60):
        facts = Facts()
        traced = program(seed, *(facts.symbol(value)[1] for value in example))
        assert list(map(value_of, traced)) == program(seed, *example)
        holds = eval(f"lambda n0, n1: {' and '.join(facts.guards())}")
        computes = eval(f"lambda n0, n1: {traced}")
        assert holds(*example)
        for sizes in product((0, 1, 2, 3, 5, 9, 16, 17, 32), repeat=2):
            if holds(*sizes):
                assert computes(*sizes) == program(seed, *sizes), (seed, sizes)
                admitted += 1
    assert admitted > 120


def test_a_size_enters_no_cache():
    with pytest.raises(TypeError, match="unhashable"):
        hash(Facts().symbol(5)[1])
