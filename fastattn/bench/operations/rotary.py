"""`apply_rotary`, which is memory-bound."""

from typing import Any

import torch

from fastattn.bench.contenders import calling, eager_and_compiled
from fastattn.bench.problem import Bench, Draw, Problem
from fastattn.reference import rotary as reference


def build(
    draw: Draw, batch: int = 8, heads: int = 16, length: int = 2048, dim: int = 128, *,
    key_heads: int | None = None, rotary_dim: int | None = None, norms: bool = False,
    **options: Any,
) -> Problem:  # fmt: skip
    """
    Args:
        key_heads: Fewer than the heads means grouped heads.
        rotary_dim: How many of a head's features rotate. By default all do.
        norms: Normalise each head first.
    """
    query, key = (
        draw.random(batch, length, count, dim).detach().transpose(1, 2)
        .requires_grad_(draw.which != "forward")
        for count in (heads, key_heads or heads)
    )  # fmt: skip
    angles = torch.randn(length, rotary_dim or dim, device=draw.device, dtype=draw.dtype)
    inputs = {"query": query, "key": key, "cos": angles.cos(), "sin": angles.sin()}
    if norms:
        inputs |= {name: draw.random(dim) for name in ("query_norm", "key_norm")}
    # Only the norms make backward read the heads again.
    moved = draw.work(2, 2 + norms) * (query.nbytes + key.nbytes) + draw.work(2, 2) * angles.nbytes
    return Problem(inputs | options, 0, moved)


ROTARY = Bench(
    build=build,
    rivals=eager_and_compiled(calling(reference.apply_rotary)),
    tiles={"batch": 1, "heads": 1, "length": 8},
    follows={"key_heads": "heads"},
)
