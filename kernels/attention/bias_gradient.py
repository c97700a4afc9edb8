"""The gradient of a bias, summed over the axes along which it is broadcast.

A program owns one tile of the gradient, and visits every tile of the scores that the bias was added
to. So the sum is deterministic, and nothing the size of the scores is ever stored.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastattn.kernels.attention import ranges
from fastattn.kernels.attention.call import Call, Problem
from fastattn.kernels.attention.delta import load_delta
from fastattn.kernels.attention.gradients import (
    Incoming,
    grad_scores,
    load_key_side,
    load_query_side,
    tile_terms,
)
from fastattn.kernels.attention.rows import key_rows, open_sequence, query_rows
from fastattn.kernels.common.device import cdiv
from fastattn.kernels.common.dropout import Dropout, load_seed
from fastattn.kernels.common.views import View, across, decode_size, encode_size, locate, view


def write_bias_gradient(call: Call, incoming: Incoming, gradient: Tensor) -> None:
    """Fill the 4-D `gradient`, each of whose axes is that of the scores or has size 1."""
    sizes = call.tiles("scores")
    tile_counts = cdiv(call.queries, sizes.queries), cdiv(call.keys, sizes.keys)
    counts = call.sequences, call.heads, *tile_counts
    if 0 in counts:
        gradient.zero_()
        return
    # Along each axis, the tiles are either owned by programs or visited by each.
    owned = [1 if size == 1 else count for size, count in zip(gradient.shape, counts, strict=True)]
    visited = [count // own for count, own in zip(counts, owned, strict=True)]
    programs = math.prod(owned)
    # A small bias has too few tiles to fill the GPU, so several programs share the visits.
    splits = max(1, min(16 // sizes.warps * call.gpu.sms // programs, math.prod(visited) // 4))
    target = gradient
    if splits > 1:
        target = gradient.new_empty(splits * owned[0], *gradient.shape[1:], dtype=torch.float32)
    call.launch(
        attention_grad_bias, (programs, 1, splits), sizes, incoming, view(target, vectors=False),
        tuple(map(encode_size, owned)), tuple(map(encode_size, visited)),
        SUM_ROWS=gradient.shape[2] == 1, SUM_COLUMNS=gradient.shape[3] == 1,
    )  # fmt: skip
    if splits > 1:
        gradient.copy_(target.view(splits, *gradient.shape).sum(0))


@triton.jit
def _decoded(counts: tl.tuple) -> tuple:
    sequences, heads = decode_size(counts[0]), decode_size(counts[1])
    return sequences, heads, decode_size(counts[2]), decode_size(counts[3])


@triton.jit
def _coordinates(index: tl.tensor, counts: tl.tuple) -> tuple:
    """(sequence, head, query tile, key tile)"""
    key_tile, rest = index % counts[3], index // counts[3]
    query_tile, rest = rest % counts[2], rest // counts[2]
    return rest // counts[1], rest % counts[1], query_tile, key_tile


@triton.jit
def attention_grad_bias(
    problem: Problem,
    dropout: Dropout | None,
    incoming: Incoming,
    gradient: View,
    owned: tl.tuple,
    visited: tl.tuple,
    SUM_ROWS: tl.constexpr,
    SUM_COLUMNS: tl.constexpr,
) -> None:
    owned, visited = _decoded(owned), _decoded(visited)
    own = _coordinates(tl.program_id(0), owned)
    visits = visited[0] * visited[1] * visited[2] * visited[3]
    if dropout is not None:
        dropout = load_seed(dropout)

    total = tl.zeros((problem.QUERIES, problem.KEYS), tl.float32)
    for visit in range(tl.program_id(2), visits, tl.num_programs(2)):
        other = _coordinates(visit, visited)  # 0 on the axes where `own` isn't
        sequence, head = open_sequence(problem, own[0] + other[0]), own[1] + other[1]
        queries = query_rows(problem, sequence, head, own[2] + other[2], EDGE=True)
        key_tile = own[3] + other[3]
        if ranges.sees(problem, sequence, queries, key_tile):
            keys = key_rows(problem, sequence, head // problem.GROUP, key_tile, EDGE=True)
            q, k = load_query_side(problem, incoming, queries), load_key_side(problem, keys)
            delta = load_delta(incoming, queries)
            terms = tile_terms(problem, dropout, incoming, sequence, q, k, EDGE=True)
            total += grad_scores(terms, delta)

    if SUM_ROWS:
        total = tl.sum(total, 0, keep_dims=True)
    if SUM_COLUMNS:
        total = tl.sum(total, 1, keep_dims=True)
    rows = own[2] * problem.QUERIES + tl.arange(0, total.shape[0])
    columns = own[3] * problem.KEYS + tl.arange(0, total.shape[1])
    batch = tl.program_id(2) * owned[0] + own[0]
    pointers = locate(gradient, batch, own[1], rows)[:, None] + across(gradient, columns)[None, :]
    width = decode_size(problem.keys)
    inside = (rows < decode_size(problem.queries))[:, None] & (columns < width)[None, :]
    tl.store(pointers, total.to(pointers.dtype.element_ty), inside)
