"""One matmul for Q, K and V where they are separate modules, whose parameters stay as they are.

The weights are concatenated on each call. In a plan that is part of autocast's one cast.
"""

from typing import Any

import torch

from fastattn.fusion.block import Attention, Block, Linear, Weights


def stack_projections(block: Block, weights: Weights) -> tuple[Block, Weights]:
    """The same layer, with one weight and one bias for all that an attention makes of an input."""
    if not any(attention.projections for attention in block.attentions):
        return block, weights
    weights, sublayers = dict(weights), []
    for sublayer in block.sublayers:
        body: Any = sublayer.body
        parts: Any = body.projections if isinstance(body, Attention) else ()
        if parts and all(isinstance(part, Linear) for part in parts):
            if body.cross:
                stacks = [parts[0], _stacked(parts[1:], weights)]
            else:
                stacks = [_stacked(parts, weights)]
            body = body._replace(
                weights=tuple(stack.weight for stack in stacks),
                biases=tuple(stack.bias for stack in stacks),
                projections=(),
            )
        sublayers.append(sublayer._replace(body=body))
    return Block(tuple(sublayers)), weights


def _stacked(parts: tuple[Linear, ...], weights: Weights) -> Linear:
    """The stack goes into `weights`, in place of the first of its parts."""
    first = parts[0]
    matrices: Any = [weights[part.weight] for part in parts]
    biases = [weights[part.bias] for part in parts]
    weights[first.weight] = torch.cat(matrices)
    if given := [bias for bias in biases if bias is not None]:
        filled = [given[0].new_zeros(given[0].shape) if bias is None else bias for bias in biases]
        weights[first.bias] = torch.cat(filled)
    return first
