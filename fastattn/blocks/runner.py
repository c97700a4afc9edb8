"""Runs a block. `run_block` is the definition, op by op, and a plan is a trace of it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastattn.backend import reaches_kernels
from fastattn.blocks.attention import attention_sublayer
from fastattn.blocks.batch import Batch, Sequences
from fastattn.blocks.block import (
    Attention,
    Block,
    FeedForward,
    Given,
    Linear,
    Opaque,
    Weights,
    low_rank_terms,
    opaque_parts,
    weight_of,
)
from fastattn.blocks.linear import joined, operands, project, project_each
from fastattn.blocks.stream import Scaling, Stream, call, fuses, normalize, total
from fastattn.casting import autocast
from fastattn.functional.feed_forward import seeded_activation, seeded_feed_forward
from fastattn.functional.seeds import dropout_seeds
from fastattn.plans.operators import one_step
from fastattn.reference import layer_norm as reference
from fastattn.reference.feed_forward import ACTIVATIONS


def run_block(
    block: Block, weights: Weights, layer: nn.Module | None, stream: Stream, batch: Batch
) -> Stream:
    """`layer` is for the opaque parts. A sublayer has one seed for its body and one for its sum."""
    count = 2 * len(block.sublayers)
    seeds: Any = (None,) * count  # an operation that gets None draws for itself
    if reaches_kernels(stream.residual) and block.drops:
        seeds = dropout_seeds(count, stream.residual)
    sequences = None
    for index, sublayer in enumerate(block.sublayers):
        if sublayer.norm is not None and sublayer.norm_first:
            normed, x = normalize(sublayer.norm, weights, layer, stream, return_sum=True)
        else:
            normed = x = total(stream)
            if stream.rounded is not None and not opaque_parts(sublayer.body):
                normed = stream.rounded
        branch = _body(sublayer.body, weights, layer, normed, batch, seeds[2 * index])
        if sublayer.branch_norm is not None:
            branch = normalize(sublayer.branch_norm, weights, layer, Stream(branch))
        dropout = sublayer.dropout
        if isinstance(dropout, Opaque):
            branch, dropout = call(dropout, layer, branch), 0.0
        scaling = None
        if sublayer.scale != 1 or sublayer.layer_scale or sublayer.drop_path:
            if sublayer.drop_path and sequences is None:
                sequences = _sequences(block, batch, x)
            layer_scale = weight_of(sublayer.layer_scale, weights)
            scaling = Scaling(float(sublayer.scale), layer_scale, sublayer.drop_path, sequences)
        stream = Stream(x, branch, dropout, seeds[2 * index + 1], scaling)
        if sublayer.norm is not None and not sublayer.norm_first:
            stream = Stream(normalize(sublayer.norm, weights, layer, stream))
    return stream


def _sequences(block: Block, batch: Batch, x: Tensor) -> reference.Sequences:
    """Which rows of the stream share a draw of stochastic depth."""
    if isinstance(batch.own, Sequences):
        offsets, places = batch.own.query_offsets, x.new_empty(x.shape[0], dtype=torch.int32)
        _find_sequences(places, offsets)
        return reference.Sequences(offsets.shape[0] - 1, 1, places)
    if x.dim() < 3:
        return reference.Sequences(1, 1)
    if all(attention.batch_first for attention in block.attentions):
        return reference.Sequences.of(x)
    return reference.Sequences(x.shape[1], 1)


@one_step
def _find_sequences(places: Tensor, offsets: Tensor) -> None:
    tokens = torch.arange(places.shape[0], dtype=offsets.dtype, device=offsets.device)
    torch.bucketize(tokens, offsets[1:], right=True, out_int32=True, out=places)


def _body(
    body: Attention | FeedForward | Opaque | Given, weights: Weights, layer: nn.Module | None,
    x: Tensor, batch: Batch, seed: Tensor | None,
) -> Tensor:  # fmt: skip
    if isinstance(body, Attention):
        return attention_sublayer(body, weights, layer, x, batch, seed)
    if isinstance(body, Opaque):
        return call(body, layer, x, batch)
    if isinstance(body, Given):
        return body.result(weights, x)
    op, kinds = "feed_forward" if body.gate is None else "gated_feed_forward", [*map(type, body)]
    if Opaque in kinds or not fuses(op, x):
        return _part_by_part(body, weights, layer, x)
    is_whole = Given not in kinds and not low_rank_terms(body)
    return (_feed_forward if is_whole else _in_three_steps)(body, weights, x, seed)


def _feed_forward(part: Any, weights: Weights, x: Tensor, seed: Tensor | None) -> Tensor:
    up, down, activation, dropout_p, gate = part
    gating: dict[str, Any] = {}
    if gate is None:
        first = up
    elif first := joined([gate, up]):
        gating["packed"] = "gate_up" if gate.rows < up.rows else "up_gate"
    else:
        first, (gating["w_up"], gating["b_up"]) = gate, operands(up, weights)
    (w1, b1), (w2, b2) = operands(first, weights), operands(down, weights)
    return seeded_feed_forward(x, w1, b1, w2, b2, activation, dropout_p, seed, **gating)


def _in_three_steps(part: Any, weights: Weights, x: Tensor, seed: Tensor | None) -> Tensor:
    """Where a linear is more than a matmul, the activation has its own launch."""
    up, down, activation, dropout_p, gate = part
    firsts = [up] if gate is None else [gate, up]
    x = autocast(x) if Linear in map(type, firsts) else x
    pre, *gated = project_each(firsts, weights, None, (x, x))
    hidden = seeded_activation(pre, gated[0] if gated else None, activation, dropout_p, seed)
    return project(down, weights, None, hidden)


def _part_by_part(
    part: FeedForward, weights: Weights, layer: nn.Module | None, x: Tensor
) -> Tensor:
    up, down, activation, dropout, gate = part
    hidden, *gated = project_each([up] if gate is None else [gate, up], weights, layer, (x, x))
    if isinstance(activation, Opaque):
        hidden = call(activation, layer, hidden)
    else:
        hidden = ACTIVATIONS[activation](hidden)
    if gated:
        hidden = hidden * gated[0]
    if isinstance(dropout, Opaque):
        hidden = call(dropout, layer, hidden)
    elif dropout:
        hidden = F.dropout(hidden, dropout)
    return project(down, weights, layer, hidden)
