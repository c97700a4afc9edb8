"""`linear_cross_entropy`."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

import fastattn
from fastattn.reference import cross_entropy as reference
from fastattn.testing.accuracy import Verdict, measure
from fastattn.testing.operations.case import (
    BF16,
    DTYPE_NAMES,
    FP16,
    FP32,
    Cases,
    full_size,
    random_leaf,
)
from fastattn.testing.operations.entry import Operation, Sample


def _example(sample: Sample) -> dict[str, Any]:
    x, vocabulary = sample.source.flatten(0, 1), 11
    labels = torch.arange(x.shape[0], device=x.device) % vocabulary
    return {
        "x": x,
        "weight": sample.parameter(vocabulary, x.shape[1]),
        "target": torch.where(sample.padding.flatten(), -100, labels),
        "bias": sample.parameter(vocabulary),
        "label_smoothing": 0.1,
        "ignore_index": -100,
        "reduction": "mean",
        "class_weight": (torch.arange(vocabulary, device=x.device) + 1) / 4,
        "z_loss": 0.01,
        "softcap": 2.0,
    }


def _cases(device: str) -> Cases:
    """Many rows to a tile, and many tiles to a row. A mean makes its gradients in forward."""
    kinds = (BF16, "mean"), (BF16, "none"), (FP16, "none"), (FP32, "none")
    for (dtype, reduction), vocabulary in product(kinds, (100, 8201)):
        name = f"linear_cross_entropy {DTYPE_NAMES[dtype]} v{vocabulary} {reduction}"
        yield name, partial(_run, vocabulary, dtype, reduction)
    for vocabulary, reduction in ((100, "mean"), (8201, "none")):
        name = f"linear_cross_entropy bf16 v{vocabulary} {reduction} class-weights z-loss"
        yield name, partial(_run, vocabulary, BF16, reduction, general=True)
        name = f"linear_cross_entropy bf16 v{vocabulary} {reduction} softcap"
        yield name, partial(_run, vocabulary, BF16, reduction, softcap=2.0)


def _run(
    vocabulary: int, dtype: torch.dtype, reduction: str, device: str, seed: int,
    general: bool = False, softcap: float | None = None,
) -> list[Verdict]:  # fmt: skip
    # On a GPU the larger vocabulary takes several chunks of tokens.
    tokens, width = (4500, 512) if full_size() else (9, 32)
    target = torch.randint(vocabulary, (tokens,), device=device)
    target[::4] = -100
    inputs: dict[str, Any] = {
        "x": random_leaf(device, dtype, tokens, width),
        "weight": random_leaf(device, dtype, vocabulary, width, scale=width**-0.5),
        "bias": random_leaf(device, dtype, vocabulary),
        "target": target,
        "label_smoothing": 0.1,
        "reduction": reduction,
        "softcap": softcap,
    }
    if general:
        inputs |= {"class_weight": 3 * torch.rand(vocabulary, device=device), "z_loss": 0.01}

    def loss(function: Callable[..., Tensor], **arguments: Any) -> Tensor:
        # The formula's error in one number can be nothing by chance, so a mean is judged rounded.
        result = function(**arguments)
        return result if result.dim() else result.to(arguments["x"].dtype)

    functions = OPERATION.function, OPERATION.formula
    fused, formula = (partial(loss, function) for function in functions)
    return measure(fused, formula, inputs, seed)


OPERATION = Operation(
    function=fastattn.linear_cross_entropy,
    formula=reference.linear_cross_entropy,
    example=_example,
    cases=_cases,
    also_valid={"ignore_index": "negative, zero", "class_weight": "double"},
)
