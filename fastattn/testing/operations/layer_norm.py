"""`add_layer_norm`, `add_rms_norm`, and the options that layers have besides."""

from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

import fastattn
from fastattn.checks.arguments import check_flag, check_probability
from fastattn.functional.layer_norm import seeded_add_norm
from fastattn.reference import layer_norm as reference
from fastattn.testing.accuracy import Verdict
from fastattn.testing.operations.case import (
    BF16,
    DROPOUT,
    DTYPE_NAMES,
    FP16,
    FP32,
    Cases,
    full_size,
    random_leaf,
)
from fastattn.testing.operations.entry import Operation, Sample
from fastattn.testing.revealed_masks import add_layer_norm_keep, drop_path_keep


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None = None, bias: Tensor | None = None, *,
    norm: str | None = "layer", eps: float = 1e-5, offset: bool = False, dropout_p: float = 0.0,
    drop_path: bool = False, scale: float = 1.0, layer_scale: Tensor | None = None,
    return_sum: bool = False,
) -> Any:  # fmt: skip
    """
    Args:
        norm: "layer", "rms", or "none" for the sum alone.
        offset: multiply by 1 + weight, as Gemma does.
        dropout_p: the share of `x` to drop.
        drop_path: drop whole slices of the first axis, as stochastic depth does.
        scale: a constant factor of `x`.
        return_sum: return the sum too.
    """
    check_flag("drop_path", drop_path)
    check_probability("dropout_p", dropout_p)
    rate: Any = {"drop_path_p" if drop_path else "dropout_p": dropout_p}
    return seeded_add_norm(
        x, residual, weight, bias, norm=norm, eps=eps, offset=offset, scale=scale,
        layer_scale=layer_scale, return_sum=return_sum, **rate,
    )  # fmt: skip


def _example(sample: Sample) -> dict[str, Any]:
    width = sample.source.shape[2]
    return {
        "x": sample.source,
        "residual": sample.source.flip(1),
        "weight": sample.parameter(width),
        "bias": sample.parameter(width),
        "eps": 1e-5,
        "dropout_p": sample.dropout_p,
        "return_sum": True,
    }


def _rms_example(sample: Sample) -> dict[str, Any]:
    return {
        "x": sample.source,
        "residual": sample.source.flip(1),
        "weight": sample.parameter(sample.source.shape[2]),
        "eps": 1e-6,
        "dropout_p": sample.dropout_p,
        "return_sum": True,
    }


def _scaled_example(sample: Sample) -> dict[str, Any]:
    options = {"norm": "layer", "offset": True, "drop_path": True, "scale": 0.5}
    return _example(sample) | options | {"layer_scale": sample.parameter(sample.source.shape[2])}


def _keep(inputs: dict[str, Any], seed: int) -> Tensor:
    x, dropout_p = inputs["x"], inputs["dropout_p"]
    if inputs.get("drop_path"):
        return drop_path_keep(len(x), dropout_p, x.device, seed).view(-1, *[1] * (x.dim() - 1))
    return add_layer_norm_keep(x, dropout_p, seed)


def _cases(device: str) -> Cases:
    widths = (7, 16, 24, 64, 100, 256, 512, 768, 2048, 4096, 5000, 16384, 32768)  # one a tile
    for width, dtype in product(widths, (BF16, FP32)):
        name = f"add_layer_norm {DTYPE_NAMES[dtype]} w{width}"
        yield name, partial(_run, OPERATION, width, dtype, dtype, False)
    yield "add_layer_norm fp16 w512 pre-norm", partial(_run, OPERATION, 512, FP16, FP16, True)
    yield "add_layer_norm bf16 w512 mixed", partial(_run, OPERATION, 512, BF16, FP32, True)


def _rms_cases(device: str) -> Cases:
    """The tiles are LayerNorm's: several rows, one row, and a row in several blocks."""
    yield "add_rms_norm bf16 w768 mixed", partial(_run, RMS, 768, BF16, FP32, True)
    yield "add_rms_norm fp32 w4096", partial(_run, RMS, 4096, FP32, FP32, False)
    yield "add_rms_norm fp16 w9000", partial(_run, RMS, 9000, FP16, FP16, False)


def _scaled_cases(device: str) -> Cases:
    run = partial(_run, SCALED)
    yield "add_norm bf16 w768 mixed drop-path", partial(run, 768, BF16, FP32, True, drop_path=True)
    gemma: dict[str, Any] = {"norm": "rms", "offset": True, "scale": 0.25}
    yield "add_norm fp16 w9000 rms offset scale", partial(run, 9000, FP16, FP16, False, **gemma)
    alone: dict[str, Any] = {"norm": None, "weight": None, "drop_path": True}
    yield "add_norm bf16 w100 sum drop-path", partial(run, 100, BF16, BF16, False, **alone)


def _run(
    operation: Operation, width: int, dtype: torch.dtype, stream: torch.dtype, pre_norm: bool,
    device: str, seed: int, **options: Any,
) -> list[Verdict]:  # fmt: skip
    # On a GPU each program of backward then takes several tiles.
    rows = (2**22 if full_size() else 2**12) // width + 2
    inputs: dict[str, Any] = {
        "x": random_leaf(device, dtype, rows, width),
        "residual": random_leaf(device, stream, rows, width),
        "weight": random_leaf(device, stream, width),
        "dropout_p": DROPOUT,
        "return_sum": pre_norm,
    }
    if operation is OPERATION:
        inputs["bias"] = random_leaf(device, stream, width)
    if operation is SCALED:
        inputs["layer_scale"] = random_leaf(device, stream, width)
    return operation.measure(inputs | options, seed)


OPERATION = Operation(
    function=fastattn.add_layer_norm,
    formula=reference.formula,
    example=_example,
    keep=_keep,
    cases=_cases,
    also_valid={"x": "double", "residual": "double"},
)
RMS = Operation(
    function=fastattn.add_rms_norm,
    formula=reference.rms_formula,
    example=_rms_example,
    keep=_keep,
    cases=_rms_cases,
    also_valid={"x": "double", "residual": "double", "weight": "double"},
)
SCALED = Operation(
    function=add_norm,
    formula=lambda drop_path=False, **inputs: reference.formula(**inputs),
    example=_scaled_example,
    keep=_keep,
    cases=_scaled_cases,
    also_valid={
        "x": "double",
        "residual": "double",
        "weight": "never none",
        "norm": "never none",
        "scale": "negative",
        "layer_scale": "double",
    },
)
