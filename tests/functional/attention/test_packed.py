"""varlen_attention"""

from functools import partial
from itertools import pairwise

import pytest
import torch

import fastattn
from fastattn.functional.attention import packed_attention
from fastattn.kernels.attention import call, grid
from fastattn.kernels.common import launching
from fastattn.plans import plan
from fastattn.reference.attention import formula_in_range
from fastattn.testing.accuracy import measure
from fastattn.testing.launches import observed_launches
from tests.functional.attention.oracle import check_packed, packed, results, tensor
from tests.helpers import DEVICE, randn


@pytest.mark.portable
def test_self_attention(backend, small_tiles):
    lengths = [33, 0, 1, 20]
    check_packed(packed(lengths, lengths, dtype=torch.float16), causal=True)


def test_cross_attention_with_empty_sides(backend):
    inputs = packed([5, 0, 20, 9], [0, 7, 40, 3], heads=4, key_heads=2)
    check_packed(inputs, window=(9, 2), softcap=3.0, sinks=randn(4))


def test_dropout(kernels):
    check_packed(packed([20, 3], [35, 40], heads=2), dropout_p=0.3)


def test_single_queries_with_grouped_heads(kernels):
    check_packed(packed([1, 2], [70, 9], heads=2, key_heads=1, dtype=torch.bfloat16), causal=True)


def test_rows_outside_every_sequence_get_zeros(backend):
    inputs = packed([4, 6], [5, 3], margin=2)
    for name in ("query", "key", "value"):
        inputs[name].data[:2] = inputs[name].data[-2:] = torch.nan
    for result in results(inputs, fastattn.varlen_attention):
        assert not result[:2].any() and not result[-2:].any() and result[2:-2].isfinite().all()


def test_no_sequences(backend):
    inputs = packed([3], [3]) | {"cu_seqlens_q": tensor([0]), "cu_seqlens_k": tensor([0])}
    assert not any(result.any() for result in results(inputs, fastattn.varlen_attention))


@pytest.mark.parametrize(
    ("offsets", "longest", "spoilt"),
    [
        ([-5, 4, 99], 10, 0),
        ([0, 4, 2**40], 2**40, 0),
        ([2, 8, -(2**35)], 10, 0),
        ([99, 98, 97], 10, 0),
        ([0, 4, 10], 5, 4),
    ],
)
@pytest.mark.parametrize("side", "qk")
def test_wrong_offsets_that_the_host_cannot_see_give_nan(backend, offsets, longest, spoilt, side):
    """As on a GPU. The interpreter fails any access out of bounds."""
    inputs = packed([4, 6], [4, 6])
    wrong = {f"cu_seqlens_{side}": tensor(offsets), f"max_seqlen_{side}": longest}
    right, got = (results(each, packed_attention) for each in (inputs, inputs | wrong))
    assert got[0][spoilt:].isnan().all()
    if spoilt:
        assert got[1][spoilt:].isnan().any()
        torch.testing.assert_close([t[:spoilt] for t in got], [t[:spoilt] for t in right])


@pytest.mark.portable
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "options", [{"dropout_p": 0.2}, {"causal": True, "softcap": 3.0}, {"window": (3, 17)}]
)
def test_sentences_take_one_backward_launch(kernels, dtype, options):
    inputs = packed([16, 0, 17, 3, 40, 1], [1, 5, 16, 35, 0, 17], heads=2, key_heads=1, dtype=dtype)
    check_packed(inputs, sinks=randn(2), **options)
    assert "attention_grad_packed" in kernels and "attention_grad_query" not in kernels


def test_sentences_of_one_key_give_their_queries_no_gradient(kernels):
    """Delta has to cancel their weight's gradient, which a rounded output's would not."""
    inputs = packed([20, 3], [1, 1], dtype=torch.bfloat16) | {"dropout_p": 0.3}
    assert results(inputs, fastattn.varlen_attention)[1].abs().max() < 1e-5


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"query": randn(1, 1, 4, 16)},
            ValueError,
            r"query must be a dense \(tokens, heads, dim\)",
        ),
        ({"cu_seqlens_q": [0, 4]}, TypeError, "cu_seqlens_q must be a tensor"),
        ({"cu_seqlens_q": tensor([0.0, 4.0])}, TypeError, "cu_seqlens_q must be int32 or int64"),
        ({"cu_seqlens_k": tensor([0, 2, 4])}, ValueError, "cu_seqlens_k must have shape"),
        ({"max_seqlen_q": tensor(4)}, TypeError, "max_seqlen_q must be an int"),
        ({"max_seqlen_k": -1}, ValueError, "max_seqlen_k must be 0 or more"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        fastattn.varlen_attention(**(packed([4], [4]) | change))


@pytest.fixture
def grids():
    """The number of programs of each launch."""
    sizes = []
    with observed_launches(lambda name, grid: sizes.append(grid[0])):
        yield sizes


@pytest.mark.slow
@pytest.mark.parametrize("margin", [0, 40])
def test_programs_that_search_for_their_sequence(kernels, small_tiles, grids, monkeypatch, margin):
    monkeypatch.setattr(grid, "SEARCH_GAIN", 0)
    monkeypatch.setattr(call, "LONGEST_SENTENCE", 0)
    queries, keys = [0, 33, 16, 0, 1, 47, 0], [5, 64, 31, 0, 70, 1, 0]
    inputs = packed(queries, keys, heads=2, key_heads=1, margin=margin)
    check_packed(inputs, causal=True, dropout_p=0.2)
    by_query, by_key = len(inputs["query"]) // 16 + 7, len(inputs["key"]) // 32 + 7
    assert grids[-5:] == [2 * by_query, 1, 2 * by_query, by_key, 1]  # each 1 is for the gaps


@pytest.mark.parametrize("sequences", [2_560, 40_000])
def test_programs_follow_the_tokens_of_a_jagged_batch_with_no_known_longest(monkeypatch, sequences):
    programs = []
    monkeypatch.setattr(launching, "launch_now", lambda _, grid, *rest: programs.append(grid[0]))
    monkeypatch.setattr(plan, "_may_replay", lambda _: False)
    values = torch.zeros(32 * sequences, 2, 8, dtype=torch.float16, device=DEVICE).requires_grad_()
    offsets = torch.arange(sequences + 1, device=DEVICE) * 32
    x = torch.nested.nested_tensor_from_jagged(values, offsets).transpose(1, 2)
    with fastattn.use_backend("triton"):
        fastattn.scaled_dot_product_attention(x, x, x).values().sum().backward()
    assert len(programs) == 3 + 2 and max(programs) <= 2 * 2 * sequences


@pytest.mark.parametrize(("lengths", "causal"), [([5, 0, 9], False), ([35, 3, 18], True)])
def test_a_bias_goes_by_position_within_each_sequence(backend, small_tiles, lengths, causal):
    inputs = packed(lengths, lengths, heads=2)
    inputs["bias"] = randn(1, 2, max(lengths), max(lengths))
    verdicts = measure(
        partial(packed_attention, causal=causal), partial(with_corners, causal=causal), inputs
    )
    assert len(verdicts) == 5 and not [str(verdict) for verdict in verdicts if not verdict.ok]


def test_a_bias_in_the_references_groups_of_similar_length():
    inputs = packed([130, 3, 20, 17], [130, 3, 20, 17]) | {"bias": randn(1, 1, 130, 130)}
    with fastattn.use_backend("reference"):
        assert all(verdict.ok for verdict in measure(packed_attention, with_corners, inputs))
        with pytest.raises(ValueError, match="bias must have shape"):
            packed_attention(**inputs | {"bias": randn(1, 1, 20, 20)})


def with_corners(query, key, value, cu_seqlens_q, bias, causal=False, **_):
    """Each sequence alone, under the top left corner of `bias`."""
    outputs = []
    for start, end in pairwise(cu_seqlens_q.tolist()):
        q, k, v = (each[None, start:end].transpose(1, 2) for each in (query, key, value))
        corner = bias[..., : end - start, : end - start]
        if end > start:
            outputs.append(formula_in_range(q, k, v, bias=corner, causal=causal)[0].transpose(0, 1))
    return torch.cat(outputs)
