"""`add_layer_norm` and `add_rms_norm`."""

from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

import fastattn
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
from fastattn.testing.revealed_masks import add_layer_norm_keep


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


def _keep(inputs: dict[str, Any], seed: int) -> Tensor:
    return add_layer_norm_keep(inputs["x"], inputs["dropout_p"], seed)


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


def _run(
    operation: Operation, width: int, dtype: torch.dtype, stream: torch.dtype, pre_norm: bool,
    device: str, seed: int,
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
    return operation.measure(inputs, seed)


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
