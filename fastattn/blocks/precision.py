"""Autocast in a plan. Casts that are asked for together share a launch, and so do their gradients'.

The residual stream and the norms' parameters keep their dtypes, as in stock. The low-rank kernels
round their factors as they load them.

A stack's first layer casts the memory, and the others use that copy. Each still returns a float32
gradient, so that their sum is as exact as stock's.
"""

from fastattn.blocks.batch import Batch
from fastattn.blocks.block import Block, Linear, Weights, parts_of, weight_names
from fastattn.blocks.stacking import Stack
from fastattn.blocks.stream import Stream
from fastattn.casting import autocast


def cast_ahead(block: Block, weights: Weights, batch: Batch) -> tuple[Weights, Batch]:
    """All that the block's matmuls will take, as they will take it."""
    names = [name for name in cast_names(block) if not isinstance(weights[name], Stack)]
    casts = {name: autocast(weights[name]) for name in names}
    return weights | casts, batch._replace(memory=autocast(batch.memory))


def cast_names(block: Block) -> list[str]:
    """The weights that autocast casts."""
    linears = tuple(p._replace(low_rank=()) for p in parts_of(block) if isinstance(p, Linear))
    return weight_names(linears) + [name for each in block.attentions for name in each.learned_key]


def with_rounded_copy(stream: Stream) -> Stream:
    """For the next layer's first matmul. The norm that ended this one writes it."""
    if stream.branch is not None or (rounded := autocast(stream.residual)) is stream.residual:
        return stream
    return stream._replace(rounded=rounded)
