"""`feed_forward`, `gated_feed_forward`, and the latter on one packed weight, as layers call it."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

import fastattn
from fastattn.checks.arguments import check_choice
from fastattn.functional.feed_forward import seeded_feed_forward
from fastattn.kernels.common.device import Gpu, gpu, targeting
from fastattn.reference import feed_forward as reference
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
from fastattn.testing.revealed_masks import feed_forward_keep

# Rows, width and hidden units, when compiled and when interpreted. A matmul is fused if its sizes
# are multiples of 16, and else goes to cuBLAS.
PLAIN_SIZES = {
    "small": ((70, 512, 256), (70, 144, 80)),
    "large": ((4200, 512, 2048), (130, 144, 144)),
    "unfused": ((300, 2056, 136), (35, 2056, 136)),
}
GATED_SIZES = {
    "small": ((70, 400, 144), (70, 80, 80)),
    "large": ((300, 400, 208), (130, 80, 80)),
    "unfused": ((35, 40, 136), (35, 40, 136)),
}


def packed_feed_forward(
    x: Tensor, w1: Tensor, b1: Tensor | None, w2: Tensor, b2: Tensor | None, *,
    packed: str = "gate_up", activation: str = "silu", dropout_p: float = 0.0,
) -> Tensor:  # fmt: skip
    """
    Args:
        packed: the order of the halves of the first weight: "gate_up" or "up_gate".
        activation: any of `feed_forward`'s.
        dropout_p: the share of hidden units to drop.
    """
    check_choice("packed", packed, ("gate_up", "up_gate"))
    return seeded_feed_forward(x, w1, b1, w2, b2, activation, dropout_p, seed=None, packed=packed)


def _example(sample: Sample, halves: int = 1) -> dict[str, Any]:
    width = sample.source.shape[2]
    hidden, out = 2 * width, 3 * width
    return {
        "x": sample.source,
        "w1": sample.parameter(halves * hidden, width),
        "b1": sample.parameter(halves * hidden),
        "w2": sample.parameter(out, hidden),
        "b2": sample.parameter(out),
        "activation": "gelu",
        "dropout_p": sample.dropout_p,
    }


def _gated_example(sample: Sample) -> dict[str, Any]:
    width = sample.source.shape[2]
    hidden, out = 2 * width, 3 * width
    return {
        "x": sample.source,
        "w_gate": sample.parameter(hidden, width),
        "w_up": sample.parameter(hidden, width),
        "w_down": sample.parameter(out, hidden),
        "activation": "gelu_tanh",
        "dropout_p": sample.dropout_p,
        "b_gate": sample.parameter(hidden),
        "b_up": sample.parameter(hidden),
        "b_down": sample.parameter(out),
    }


def _keep(inputs: dict[str, Any], seed: int, gated: bool = True) -> Tensor:
    hidden = inputs["w2" if "w2" in inputs else "w_down"].shape[1]
    options = inputs["activation"], inputs["dropout_p"], seed, gated
    return feed_forward_keep(inputs["x"], hidden, *options)


def _case(
    operation: Operation, activation: str, dtype: torch.dtype, size: str, **options: Any
) -> tuple[str, Case]:
    words = operation.function.__name__, DTYPE_NAMES[dtype], activation, size
    more = [name if value is True else value for name, value in options.items()]
    options["activation"] = activation
    return " ".join((*words, *more)), partial(_run, operation, dtype, size, options)


def _in_tf32(name: str, case: Case) -> tuple[str, Case]:
    return f"{name} tf32", partial(with_tf32, case)


def _cases(device: str) -> Cases:
    case = partial(_case, OPERATION)
    for activation, size in product(reference.ACTIVATIONS, ("large", "small")):
        yield case(activation, BF16, size)
    for activation in ("relu", "gelu"):  # the smooth activations share their tiles
        yield case(activation, FP16, "large")
        yield case(activation, BF16, "unfused")
        yield from (case(activation, FP32, size) for size in ("large", "small", "unfused"))
    yield case("gelu_tanh", BF16, "large", transposed=True)
    yield _in_tf32(*case("gelu", FP32, "large"))


def _gated_cases(device: str) -> Cases:
    case = partial(_case, GATED)
    yield case("gelu_tanh", BF16, "large")  # the activations share their tiles
    yield case("relu2", BF16, "large", bias=True)
    yield case("silu", FP16, "small")
    yield case("gelu", BF16, "unfused")
    yield case("quick_gelu", FP32, "small", bias=True)
    yield _in_tf32(*case("silu", FP32, "large"))


def _packed_cases(device: str) -> Cases:
    case = partial(_case, PACKED)
    yield case("gelu", BF16, "large")
    yield case("silu", FP16, "small", packed="up_gate", bias=True, transposed=True)
    yield case("silu", BF16, "unfused", packed="up_gate", bias=True)


def random_inputs(
    operation: Operation, random: Callable[..., Tensor], shape: tuple[int, int, int], *, bias: bool,
    transposed: bool, first_bias: float = 1.0,
) -> dict[str, Any]:  # fmt: skip
    """`shape` is (rows, width, hidden). `first_bias` scales the bias before the activation."""
    rows, width, hidden = shape
    maps = {"1": (hidden * (2 if operation is PACKED else 1), width), "2": (width, hidden)}
    if operation is GATED:
        maps = {"_gate": (hidden, width), "_up": (hidden, width), "_down": (width, hidden)}
    inputs: dict[str, Any] = {"x": random(rows, width)}
    for name, (outs, ins) in maps.items():
        weight = random(outs, ins, scale=ins**-0.5)
        if transposed:
            weight = weight.detach().t().contiguous().t().requires_grad_(weight.requires_grad)
        scale = first_bias if name in ("1", "_gate") else 1.0
        inputs |= {f"w{name}": weight, f"b{name}": random(outs, scale=scale) if bias else None}
    return inputs


@torch.no_grad()
def round_for_relu(inputs: dict[str, Any]) -> None:
    """Rounding may flip the sign of a ReLU's input near zero, and with it a whole term of the
    gradient. On this grid every sum is exact, and with a bias lies half a step from zero or more.
    """
    if inputs.get("activation") != "relu":
        return
    x, weight, bias, *_ = inputs.values()
    x.round_()
    weight.mul_(32).round_().div_(32)
    if bias is not None:
        bias.mul_(8).round_().div_(8).clamp_(-1, 1).add_(1 / 64)


def _run(
    operation: Operation, dtype: torch.dtype, size: str, options: dict[str, Any], device: str,
    seed: int,
) -> list[Verdict]:  # fmt: skip
    shape = (PLAIN_SIZES if operation is OPERATION else GATED_SIZES)[size][not full_size()]
    options = {"dropout_p": DROPOUT} | options
    storage = {"bias": options.pop("bias", operation is OPERATION)}
    storage["transposed"] = options.pop("transposed", False)
    inputs = random_inputs(operation, partial(random_leaf, device, dtype), shape, **storage)
    round_for_relu(inputs := inputs | options)
    # With one SM to fill, a small batch takes the large tiles, and several for each program.
    one_sm = Gpu(gpu(inputs["x"].device).family, 1)
    with targeting(one_sm) if size == "large" and shape[0] < 1000 else nullcontext():
        return operation.measure(inputs, seed)


_ANY_ROWS = {"x": "more axes, fewer axes, longer 0, empty 0, longer 1, empty 1"}
OPERATION = Operation(
    function=fastattn.feed_forward,
    formula=reference.feed_forward,
    example=_example,
    keep=partial(_keep, gated=False),
    cases=_cases,
    also_valid=_ANY_ROWS,
)
GATED = Operation(
    function=fastattn.gated_feed_forward,
    formula=reference.gated_feed_forward,
    example=_gated_example,
    keep=_keep,
    cases=_gated_cases,
    also_valid=_ANY_ROWS,
)
PACKED = Operation(
    function=packed_feed_forward,
    formula=partial(reference.feed_forward, packed="gate_up", activation="silu"),
    example=lambda sample: _example(sample, halves=2) | {"packed": "up_gate"},
    keep=_keep,
    cases=_packed_cases,
    also_valid=_ANY_ROWS,
)
