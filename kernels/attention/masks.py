"""A tile of scores, with every bias and mask applied.

A tile is (queries, keys), or with TRANSPOSED (keys, queries): the kernel for the gradients of keys
and values computes it transposed, as a transpose between two matmuls is slow and fragile.
"""

import triton
import triton.language as tl

from fastattn.kernels.attention.call import Problem
from fastattn.kernels.attention.rows import Rows, Sequence, inner_products, row_pointers
from fastattn.kernels.common.activations import tanh
from fastattn.kernels.common.dropout import Dropout, keep_for_scores, paired
from fastattn.kernels.common.views import View, across, decode_size, locate


@triton.jit
def by_query(vector: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    return vector[None, :] if TRANSPOSED else vector[:, None]


@triton.jit
def by_key(vector: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    return vector[:, None] if TRANSPOSED else vector[None, :]


@triton.jit
def score_address(
    problem: Problem, view: View, queries: Rows, keys: Rows, TRANSPOSED: tl.constexpr = False
) -> tuple:
    """Pointers into a tensor shaped like the scores, and their mask."""
    if problem.query_offsets is None:
        rows = row_pointers(view, queries)
    else:  # packed sequences share one, and each reads it from the top left corner
        rows = locate(view, 0, queries.head, queries.position)
    pointers = by_query(rows, TRANSPOSED) + by_key(across(view, keys.position), TRANSPOSED)
    # Whole vectors. That adds only the padding of a mask's rows, in an edge tile, which hides it.
    width = tl.cdiv(decode_size(problem.keys), view.ALIGN) * view.ALIGN
    return pointers, by_query(queries.valid, TRANSPOSED) & by_key(keys.position < width, TRANSPOSED)


@triton.jit
def load_like_scores(
    problem: Problem, view: View, queries: Rows, keys: Rows, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    pointers, inside = score_address(problem, view, queries, keys, TRANSPOSED)
    return tl.load(pointers, inside, other=0)


@triton.jit
def masked_scores(
    problem: Problem, sequence: Sequence, queries: Rows, query: tl.tensor, keys: Rows,
    key: tl.tensor, EDGE: tl.constexpr, TRANSPOSED: tl.constexpr = False,
) -> tuple:  # fmt: skip
    """The scores, -inf where masked and unscaled unless EXACT, and the softcap's derivative."""
    a, b = (query, problem.query, queries), (key, problem.key, keys)
    if TRANSPOSED:
        scores = inner_products(problem, b, a, problem.DIM)
    else:
        scores = inner_products(problem, a, b, problem.DIM)

    derivative, bias = 1.0, 0.0
    if problem.bias is not None:
        bias = load_like_scores(problem, problem.bias, queries, keys, TRANSPOSED).to(tl.float32)
    if problem.softcap is not None:
        capped = tanh(scores * (problem.scale / problem.softcap))
        scores, derivative = capped * problem.softcap, 1 - capped * capped
        if problem.bias is not None:
            scores += bias
    elif problem.EXACT:
        # A plain multiplication would be fused with the later subtraction of the row's maximum in
        # some tiles and rounded in others. Large scores must round alike in every kernel.
        scores = tl.fma(scores, problem.scale, bias)

    if problem.attend is not None:
        attend = load_like_scores(problem, problem.attend, queries, keys, TRANSPOSED)
        scores = tl.where(attend != 0, scores, -float("inf"))
    if EDGE:
        if problem.padding is not None and problem.padding.pointer.dtype.element_ty.is_floating():
            scores += by_key(keys.addend, TRANSPOSED)
        visible = _visible(problem, sequence, queries, keys, TRANSPOSED)
        scores = tl.where(visible, scores, -float("inf"))
    return scores, derivative


@triton.jit
def _visible(
    problem: Problem, sequence: Sequence, queries: Rows, keys: Rows, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    diagonal = queries.position + sequence.diagonal
    if problem.right is None:
        visible = by_key(keys.valid, TRANSPOSED)
    else:  # with padding moved past every window, one comparison masks both
        moved = by_key(tl.where(keys.valid, keys.position, 2**31 - 1), TRANSPOSED)
        visible = moved <= by_query(diagonal + problem.right, TRANSPOSED)
    if problem.left is not None:
        position = by_key(keys.position, TRANSPOSED)
        visible &= position >= by_query(diagonal - problem.left, TRANSPOSED)
    return visible


@triton.jit
def dropout_mask(
    problem: Problem, dropout: Dropout, sequence: Sequence, queries: Rows, keys: Rows,
    TRANSPOSED: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """Which weights survive. Each head of each sequence has its own random stream."""
    stream = sequence.number * problem.heads + queries.head
    rows = paired(queries.position, queries.start - sequence.first_query)
    columns = paired(keys.position, keys.start - sequence.first_key)
    return keep_for_scores(
        dropout,
        stream,
        (by_query(rows[0], TRANSPOSED), by_query(rows[1], TRANSPOSED)),
        (by_key(columns[0], TRANSPOSED), by_key(columns[1], TRANSPOSED)),
    )
