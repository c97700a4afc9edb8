"""`linear_cross_entropy`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastattn.bench.contenders import (
    CHUNKED_LOSS,
    calling,
    eager_and_compiled,
    installed,
    refuse,
)
from fastattn.bench.problem import Bench, Draw, Problem, nbytes
from fastattn.reference import cross_entropy as reference


def build(
    draw: Draw, tokens: int = 8192, width: int = 512, vocabulary: int = 32_000, *,
    bias: bool = False, class_weight: bool = False, **options: Any,
) -> Problem:  # fmt: skip
    """
    Args:
        bias: Give the output layer a bias.
        class_weight: Give each word a weight.
    """
    inputs = {
        "x": draw.random(tokens, width),
        "weight": draw.random(vocabulary, width, scale=width**-0.5),
        "target": torch.randint(vocabulary, (tokens,), device=draw.device),
    }
    # A mean over no token is NaN, so the first one always counts.
    inputs["target"][0] = first = int(options.get("ignore_index") == 0)
    if first == vocabulary:
        raise ValueError("ignore_index is the vocabulary's only word")
    if bias:
        inputs["bias"] = draw.random(vocabulary)
    if class_weight:
        inputs["class_weight"] = 0.5 + torch.rand(vocabulary, device=draw.device)
    flops = draw.work(2, 4) * tokens * width * vocabulary
    # The gradients can be made in forward, from one reading of the inputs.
    return Problem(inputs | options, flops, draw.work(1, 1) * nbytes(inputs))


def chunked_loss(
    x: Tensor, weight: Tensor, target: Tensor, label_smoothing: float, ignore_index: int = -100
) -> Tensor:
    """Torch's own `linear_cross_entropy`, on the path that never stores all the logits.

    That path takes no label smoothing. Smoothing adds a share of the target's logit minus the mean
    logit, and neither needs the matmul.
    """
    options = installed("torch.nn", "LinearCrossEntropyOptions")()
    loss = F.linear_cross_entropy(x, weight, target, ignore_index=ignore_index, options=options)
    if not label_smoothing:
        return loss
    real = target != ignore_index
    margins = (x * (F.embedding(target * real, weight) - weight.mean(0))).sum(
        1, dtype=torch.float32
    )
    return loss + label_smoothing * (margins * real).sum() / real.sum()


def chunked(
    x: Tensor, weight: Tensor, target: Tensor, label_smoothing: float = 0.0,
    ignore_index: int = -100, **others: Any,
) -> Callable[[], Tensor]:  # fmt: skip
    refuse(**others)
    return partial(chunked_loss, x, weight, target, label_smoothing, ignore_index)


def liger(
    x: Tensor, weight: Tensor, target: Tensor, label_smoothing: float = 0.0, **others: Any
) -> Callable[[], Tensor]:
    refuse(**others)
    kind = installed("liger_kernel.transformers", "LigerFusedLinearCrossEntropyLoss")
    return partial(kind(label_smoothing=label_smoothing), weight, x, target)


CROSS_ENTROPY = Bench(
    build=build,
    rivals=eager_and_compiled(calling(reference.linear_cross_entropy))
    | {CHUNKED_LOSS: chunked, "liger": liger},
    tiles={"tokens": 4, "width": 1024, "vocabulary": 4096},
    passes=("forward", "training"),  # ours makes its gradients in forward
)
