"""Runs a block. `run_block` is the definition, op by op, and a plan is a trace of it."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fastattn.backend import fall_back, reaches_kernels
from fastattn.blocks.attention import attention_sublayer, linear
from fastattn.blocks.batch import Batch
from fastattn.blocks.block import (
    Attention,
    Block,
    FeedForward,
    Opaque,
    Sublayer,
    Weights,
    opaque_parts,
)
from fastattn.blocks.stream import Stream, call, fuses, normalize, total
from fastattn.functional.feed_forward import seeded_feed_forward
from fastattn.functional.gated_feed_forward import seeded_gated_feed_forward
from fastattn.functional.seeds import dropout_seeds
from fastattn.reference.feed_forward import ACTIVATIONS


def run_block(
    block: Block, weights: Weights, layer: nn.Module | None, stream: Stream, batch: Batch
) -> Stream:
    """`layer` is for the opaque parts. A sublayer has one seed for its body and one for its sum."""
    count = 2 * len(block.sublayers)
    seeds: Any = (None,) * count  # an operation that gets None draws for itself
    if block.drops and reaches_kernels(stream.residual):
        seeds = dropout_seeds(count, stream.residual)
    for index, sublayer in enumerate(block.sublayers):
        if sublayer.norm_first:
            normed, x = normalize(sublayer.norm, weights, layer, stream, return_sum=True)
        else:
            normed = x = total(stream)
            if stream.rounded is not None and not opaque_parts(sublayer.body):
                normed = stream.rounded
        branch = _body(sublayer, weights, layer, normed, batch, seeds[2 * index])
        if isinstance(sublayer.dropout, Opaque):
            stream = Stream(x, call(sublayer.dropout, layer, branch))
        else:
            stream = Stream(x, branch, sublayer.dropout, seeds[2 * index + 1])
        if not sublayer.norm_first:
            stream = Stream(normalize(sublayer.norm, weights, layer, stream))
    return stream


def _body(
    sublayer: Sublayer, weights: Weights, layer: nn.Module | None, x: Tensor, batch: Batch,
    seed: Tensor | None,
) -> Tensor:  # fmt: skip
    body = sublayer.body
    if isinstance(body, Attention):
        return attention_sublayer(body, weights, layer, x, batch, seed)
    if isinstance(body, FeedForward):
        return _feed_forward(body, weights, x, seed)
    return call(body, layer, x, batch)


def _feed_forward(part: FeedForward, weights: Weights, x: Tensor, seed: Tensor | None) -> Tensor:
    tensors: Any = [weights[name] for name in (*(part.gate or ()), *part.up, *part.down)]
    options = part.activation, part.dropout_p, seed
    if part.gate is None and fuses("feed_forward", x):
        w1, b1, w2, b2 = tensors
        return seeded_feed_forward(x, w1, b1, w2, b2, *options)
    if part.gate is not None and fuses("gated_feed_forward", x):
        linears = part.gate, part.up, part.down
        if not (biases := [each.bias for each in linears if weights[each.bias] is not None]):
            w_gate, w_up, w_down = tensors[::2]
            return seeded_gated_feed_forward(x, w_gate, w_up, w_down, *options)
        fall_back("gated_feed_forward", f"its kernels take no bias: {biases[0]} is one")
    hidden = ACTIVATIONS[part.activation](linear(part.gate or part.up, weights, x))
    if part.gate is not None:
        hidden = hidden * linear(part.up, weights, x)
    return linear(
        part.down, weights, F.dropout(hidden, part.dropout_p) if part.dropout_p else hidden
    )
