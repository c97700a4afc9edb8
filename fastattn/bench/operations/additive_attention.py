"""`additive_attention`. Its time goes to tanh, which neither of the GPU's ceilings measures."""

from typing import Any

import torch
from torch import Tensor

from fastattn.bench.contenders import calling, eager_and_compiled
from fastattn.bench.problem import Bench, Draw, Problem, nbytes, padding_mask, ragged


def build(
    draw: Draw, batch: int = 64, queries: int = 50, keys: int = 50, dim: int = 512, *,
    padding: float = 0.0, **options: Any,
) -> Problem:  # fmt: skip
    """
    Args:
        padding: The share of the last row that is padding. The first has none.
    """
    inputs = {
        "query": draw.random(batch, queries, dim),
        "key": draw.random(batch, keys, dim),
        "value": draw.random(batch, keys, dim),
        "score_weight": draw.random(dim, scale=dim**-0.5),
    }
    lengths = ragged(batch, keys, padding)
    real, row = int(lengths.sum()), dim * draw.dtype.itemsize
    read = nbytes(inputs) - 2 * (batch * keys - real) * row
    if padding:
        inputs["key_padding_mask"] = padding_mask(lengths, keys, draw.device)
    flops = draw.work(4, 8) * queries * real * dim
    return Problem(inputs | options, flops, draw.moved(read, batch * queries * row))


def broadcast(
    query: Tensor, key: Tensor, value: Tensor, score_weight: Tensor,
    key_padding_mask: Tensor | None = None, need_weights: bool = False,
) -> Any:  # fmt: skip
    """As it is usually written."""
    scores = torch.tanh(query[:, :, None] + key[:, None]) @ score_weight
    if key_padding_mask is not None:
        scores = scores.masked_fill(key_padding_mask[:, None], -torch.inf)
    weights = scores.softmax(-1)
    return (weights @ value, weights) if need_weights else weights @ value


ADDITIVE = Bench(
    build=build,
    rivals=eager_and_compiled(calling(broadcast)),
    tiles={"batch": 1, "queries": 8, "keys": 32, "dim": 32},
)
