"""`feed_forward`."""

from contextlib import nullcontext
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

import fastattn
from fastattn.kernels.common.device import Gpu, playing
from fastattn.reference import feed_forward as reference
from fastattn.testing.accuracy import Verdict
from fastattn.testing.bench import feed_forward as bench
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
from fastattn.testing.revealed_masks import feed_forward_keep


def _example(sample: Sample) -> dict[str, Any]:
    width = sample.source.shape[2]
    hidden, out = 2 * width, 3 * width
    return {
        "x": sample.source,
        "w1": sample.parameter(hidden, width),
        "b1": sample.parameter(hidden),
        "w2": sample.parameter(out, hidden),
        "b2": sample.parameter(out),
        "activation": "gelu",
        "dropout_p": sample.dropout_p,
    }


def _keep(inputs: dict[str, Any], seed: int) -> Tensor:
    hidden = len(inputs["w1"])
    return feed_forward_keep(inputs["x"], hidden, inputs["activation"], inputs["dropout_p"], seed)


def _cases(device: str) -> Cases:
    def case(activation: str, dtype: torch.dtype, size: str) -> tuple[str, Case]:
        name = f"feed_forward {DTYPE_NAMES[dtype]} {activation} {size}"
        return name, partial(_run, activation, dtype, size)

    for activation, size in product(reference.ACTIVATIONS, ("large", "small")):
        yield case(activation, BF16, size)
    for activation in ("relu", "gelu"):  # the smooth activations share their tiles
        yield case(activation, FP16, "large")
        yield case(activation, BF16, "unfused")
        yield from (case(activation, FP32, size) for size in ("large", "small", "unfused"))
    name, large = case("gelu", FP32, "large")
    yield f"{name} tf32", partial(with_tf32, large)


def _run(activation: str, dtype: torch.dtype, size: str, device: str, seed: int) -> list[Verdict]:
    # A matmul is fused if its sizes are multiples of 16, and else goes to cuBLAS.
    rows, width, hidden = {
        "small": (70, 512, 256) if full_size() else (70, 144, 80),
        "large": (4200, 512, 2048) if full_size() else (130, 144, 144),
        "unfused": (300 if full_size() else 35, 2056, 136),
    }[size]
    random = partial(random_leaf, device, dtype)
    inputs: dict[str, Any] = {
        "x": random(rows, width),
        "w1": random(hidden, width, scale=width**-0.5),
        "b1": random(hidden),
        "w2": random(width, hidden, scale=hidden**-0.5),
        "b2": random(width),
    }
    if activation == "relu":
        bench.round_to_grid(inputs["x"], inputs["w1"], inputs["b1"])
    inputs |= {"activation": activation, "dropout_p": DROPOUT}
    # A batch that fills an H100 is too much to interpret. One SM is soon filled.
    with playing(Gpu(90, 1)) if size == "large" and not full_size() else nullcontext():
        return OPERATION.measure(inputs, seed)


OPERATION = Operation(
    function=fastattn.feed_forward,
    bench=bench.FEED_FORWARD,
    formula=reference.formula,
    example=_example,
    keep=_keep,
    cases=_cases,
    also_valid={"x": "more axes, fewer axes, longer 0, empty 0, longer 1, empty 1"},
)
