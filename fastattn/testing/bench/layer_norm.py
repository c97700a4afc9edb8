"""`add_layer_norm` and `add_rms_norm`, which are memory-bound."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fastattn.reference import layer_norm as reference
from fastattn.testing.bench.contenders import calling, eager_and_compiled, installed, refuse
from fastattn.testing.bench.problem import Bench, Draw, Problem


def build(
    draw: Draw, tokens: int = 16_384, width: int = 1024, *, residual: bool = True,
    dropout_p: float = 0.0, **options: Any,
) -> Problem:  # fmt: skip
    """
    Args:
        residual: Add a residual before the norm.
    """
    x = draw.random(tokens, width)
    inputs = {"x": x, "residual": draw.random(tokens, width) if residual else None}
    inputs |= {name: draw.random(width) for name in ("weight", "bias")}
    returns_sum = options.get("return_sum", False)
    writes_sum = returns_sum or (residual and draw.which == "training")
    # Backward reads the sum and the gradients. Without dropout, x and the residual share theirs.
    forward = 2 + residual + writes_sum
    backward = 3 + returns_sum + (residual and dropout_p > 0)
    return Problem(inputs | options, 0, draw.work(forward, backward) * x.nbytes, dropout_p)


@wraps(build)
def build_rms(*args: Any, **kwargs: Any) -> Problem:
    problem = build(*args, **kwargs)
    del problem.inputs["bias"]
    return problem


def liger(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, dropout_p: float,
    eps: float = 1e-5, **others: Any,
) -> Callable[[], Tensor]:  # fmt: skip
    refuse(**others)
    norm = installed("liger_kernel.transformers.functional", "liger_layer_norm")
    return lambda: norm(_sum(x, residual, dropout_p), weight, bias, eps)


def _sum(x: Tensor, residual: Tensor | None, dropout_p: float) -> Tensor:
    return F.dropout(x, dropout_p) if residual is None else residual + F.dropout(x, dropout_p)


LAYER_NORM = Bench(
    build=build,
    rivals=eager_and_compiled(calling(reference.add_layer_norm)) | {"liger": liger},
    tiles={"tokens": 2, "width": 1024},
)
RMS_NORM = replace(
    LAYER_NORM, build=build_rms, rivals=eager_and_compiled(calling(reference.add_rms_norm))
)
