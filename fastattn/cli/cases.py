"""What `fastattn check` runs: every operation's cases, and steps of whole layers."""

import copy
from functools import cache, partial

import torch

from fastattn.cli import sentences
from fastattn.cli.translator import Shape, Translator
from fastattn.comparison.call import Call
from fastattn.comparison.measuring import judge_dropout
from fastattn.conversion import convert
from fastattn.testing.accuracy import Verdict
from fastattn.testing.operations import ALL_OPERATIONS
from fastattn.testing.operations.case import DROPOUT, Case


@cache
def all_cases(device: str) -> dict[str, Case]:
    """By name, in the order to run them."""
    layers: dict[str, Case] = {
        "layers bf16 autocast short": partial(_step, False),
        "layers bf16 autocast long": partial(_step, True),
    }
    return layers | {
        name: case
        for operation in ALL_OPERATIONS.values()
        if operation.cases is not None
        for name, case in operation.cases(device)
    }


def _step(spelled: bool, device: str, seed: int) -> list[Verdict]:
    """In a layer's plan, kernels also write half-precision copies and biases' gradients."""
    text = sentences.spelled_out(sentences.BUILT_IN) if spelled else list(sentences.BUILT_IN)
    batch = sentences.make_batch(text, 4, 128, device)
    torch.manual_seed(seed)
    shape = Shape(layers=1, width=128, heads=2, feed_forward=256, dropout=DROPOUT)
    stock = Translator(shape, batch.vocabulary).to(device)
    ours = convert(copy.deepcopy(stock), unpad=False)
    call = Call((batch,), {}, autocast=torch.bfloat16)
    return [each.ours for each in judge_dropout(ours, stock, call).agreements]
