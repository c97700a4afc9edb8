"""`gated_feed_forward`."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fastattn
from fastattn.kernels.common.device import Gpu, gpu, playing
from fastattn.reference import gated_feed_forward as reference
from fastattn.testing.accuracy import Verdict
from fastattn.testing.operations.case import (
    BF16,
    DROPOUT,
    DTYPE_NAMES,
    FP16,
    FP32,
    Case,
    Cases,
    full_size,
    random_leaf,
    with_tf32,
)
from fastattn.testing.operations.entry import Operation, Sample
from fastattn.testing.revealed_masks import gated_feed_forward_keep


def _example(sample: Sample) -> dict[str, Any]:
    width = sample.source.shape[2]
    hidden, out = 2 * width, 3 * width
    return {
        "x": sample.source,
        "w_gate": sample.parameter(hidden, width),
        "w_up": sample.parameter(hidden, width),
        "w_down": sample.parameter(out, hidden),
        "activation": "gelu_tanh",
        "dropout_p": sample.dropout_p,
    }


def _keep(inputs: dict[str, Any], seed: int) -> Tensor:
    return gated_feed_forward_keep(inputs["x"], len(inputs["w_gate"]), inputs["dropout_p"], seed)


def _cases(device: str) -> Cases:
    def case(activation: str, dtype: torch.dtype, size: str) -> tuple[str, Case]:
        name = f"gated_feed_forward {DTYPE_NAMES[dtype]} {activation} {size}"
        return name, partial(_run, activation, dtype, size)

    yield case("gelu_tanh", BF16, "large")  # the activations share their tiles
    yield case("silu", FP16, "small")
    yield case("gelu", BF16, "unfused")
    yield case("silu", FP32, "small")
    name, large = case("silu", FP32, "large")
    yield f"{name} tf32", partial(with_tf32, large)


def _run(activation: str, dtype: torch.dtype, size: str, device: str, seed: int) -> list[Verdict]:
    # A matmul is fused if its sizes are multiples of 16, and else goes to cuBLAS.
    rows, width, hidden = {
        "small": (70, 400, 144) if full_size() else (70, 80, 80),
        "large": (300, 400, 208) if full_size() else (130, 80, 80),
        "unfused": (35, 40, 136),
    }[size]
    random = partial(random_leaf, device, dtype)
    inputs: dict[str, Any] = {
        "x": random(rows, width),
        "w_gate": random(hidden, width, scale=width**-0.5),
        "w_up": random(hidden, width, scale=width**-0.5),
        "w_down": random(width, hidden, scale=hidden**-0.5),
        "activation": activation,
        "dropout_p": DROPOUT,
    }
    # With one SM to fill, a small batch takes the large tiles, and several for each program.
    family = gpu(inputs["x"].device).family
    with playing(Gpu(family, 1)) if size == "large" else nullcontext():
        return OPERATION.measure(inputs, seed)


OPERATION = Operation(
    function=fastattn.gated_feed_forward,
    formula=reference.formula,
    example=_example,
    keep=_keep,
    cases=_cases,
    also_valid={
        "x": "more axes, fewer axes, longer 0, empty 0, longer 1, empty 1",
        "w_down": "longer 0, empty 0",
    },
)
