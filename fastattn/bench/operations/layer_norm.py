"""`add_layer_norm`, `add_rms_norm` and a layer's `add_norm`, which are memory-bound."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fastattn.bench.contenders import calling, eager_and_compiled, installed, refuse
from fastattn.bench.problem import Bench, Draw, Problem
from fastattn.reference import layer_norm as reference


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


def build_scaled(
    draw: Draw, tokens: int = 16_384, width: int = 1024, *, norm: str = "layer",
    layer_scale: bool = True, **options: Any,
) -> Problem:  # fmt: skip
    """
    Args:
        layer_scale: Multiply x by a learned vector.
    """
    problem = build(draw, tokens, width, **options)
    inputs: Any = problem.inputs | {"norm": None if norm == "none" else norm}
    inputs["layer_scale"] = draw.random(width) if layer_scale else None
    if norm != "layer":
        inputs["bias"] = None
    moved, size = problem.bytes, inputs["x"].nbytes
    if norm == "none":
        inputs["weight"], moved = None, draw.work(3, 2) * size
    # For LayerScale's gradient, backward reads x too.
    return replace(problem, inputs=inputs, bytes=moved + draw.work(0, layer_scale) * size)


def scaled_stock(dropout_p: float, drop_path: bool = False, **inputs: Any) -> Callable[[], Any]:
    rate: Any = {"drop_path_p" if drop_path else "dropout_p": dropout_p}
    return partial(reference.add_norm, **inputs, **rate)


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
SCALED = replace(LAYER_NORM, build=build_scaled, rivals=eager_and_compiled(scaled_stock))
