import itertools
import math

import numpy as np
import pytest
import torch

import fastattn
from fastattn.kernels.common.dropout import dropout_argument
from fastattn.testing.revealed_masks import attention_keep
from tests.functional.attention.oracle import assert_identical, check, dropout_mask, qkv, results
from tests.helpers import DEVICE, DTYPES


@pytest.mark.portable
@pytest.mark.parametrize("dtype", DTYPES)
def test_backward_uses_the_mask_that_forward_reveals(kernels, dtype):
    check(qkv(35, 65, heads=2, dtype=dtype), dropout_p=0.3)


def test_the_mask_does_not_depend_on_the_tiles(kernels, request):
    shipped = dropout_mask(1, 1, 40, 70, 0.5)
    request.getfixturevalue("small_tiles")
    assert torch.equal(dropout_mask(1, 1, 40, 70, 0.5), shipped)


def standardised(p):
    """Masks of two calls, shaped (call, batch, head, query, key), with mean 0 and variance 1."""
    keep = torch.stack([attention_keep((2, 2, 192, 192), p, DEVICE, seed) for seed in range(2)])
    return (keep.double() - (1 - p)) / (p * (1 - p)) ** 0.5


def is_chance(terms):
    """Whether the mean of terms of variance 1 is within 4.5 standard errors of zero."""
    return abs(terms.mean()) < 4.5 / terms.numel() ** 0.5


@pytest.mark.slow
@pytest.mark.parametrize("p", [0.1, 0.5])
def test_masks_are_independent_and_keep_the_right_share(kernels, p):
    mask = standardised(p)
    # The four that share a Philox call: each alone, in pairs, in threes and all together.
    blocks = mask.unflatten(4, (-1, 2, 8)).unflatten(3, (-1, 2, 8))
    four = [blocks[..., row, :, :, column, :] for row in range(2) for column in range(2)]
    for size in range(1, 5):
        assert all(is_chance(math.prod(some)) for some in itertools.combinations(four, size))
    for axis in range(3):  # calls, batch rows and heads
        assert is_chance(mask.select(axis, 0) * mask.select(axis, 1))
    for rows, columns in itertools.product((0, 1, 2, 4, 7, 8, 16, 32, 64), repeat=2):
        if rows or columns:
            assert is_chance(mask * mask.roll((rows, columns), (3, 4))), (rows, columns)
    assert is_chance((mask * mask.mT).triu(1) * 2**0.5)
    for axis in (3, 4):  # no query, and no key, is dropped more evenly or less than by chance
        assert is_chance((mask.sum(axis).square() / mask.shape[axis] - 1) / 2**0.5)


def test_grouped_heads_that_share_a_tile_draw_their_own_masks(kernels):
    check(qkv(11, 80, heads=4, key_heads=2), dropout_p=0.3)


def test_the_seed_decides_the_mask(backend):
    inputs = qkv(9, 9)
    torch.manual_seed(1)
    first, second = results(inputs, dropout_p=0.5), results(inputs, dropout_p=0.5)
    torch.manual_seed(1)
    assert_identical(results(inputs, dropout_p=0.5), first)
    assert not torch.equal(first[0], second[0])


def test_a_numpy_probability_reaches_the_kernels_as_a_float():
    assert {type(x) for x in dropout_argument(np.float32(0.1), torch.ones(1))[1:]} == {float}


def test_dropping_everything(backend):
    assert not any(result.any() for result in results(qkv(), dropout_p=1))


def test_returned_weights_give_the_output(backend):
    inputs = qkv(heads=2)
    output, weights = fastattn.attention(**inputs, dropout_p=0.4, need_weights=True)
    assert 0.3 < (weights == 0).float().mean() < 0.5
    torch.testing.assert_close(weights @ inputs["value"], output)


@pytest.mark.parametrize(("keys", "last"), [(7, "short"), (40, "key_value")])
def test_returned_weights_have_a_gradient_in_either_backward(kernels, keys, last):
    check(qkv(5, keys, heads=2, key_heads=1), dropout_p=0.3, need_weights=True)
    assert kernels[-1] == f"attention_grad_{last}"


@pytest.mark.gpu
def test_a_replayed_graph_draws_a_fresh_mask(kernels):
    inputs = qkv(grad=False)
    fastattn.attention(**inputs, dropout_p=0.5)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = fastattn.attention(**inputs, dropout_p=0.5)
    graph.replay()
    first = output.clone()
    graph.replay()
    assert not torch.equal(output, first)
