"""What `fastattn check` runs: every operation's cases, and steps of whole layers."""

import copy
from functools import cache, partial

import torch
from torch import Tensor, nn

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
        "layers bf16 autocast adapters": _adapted_step,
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


class _Adapted(nn.Module):
    """A linear with a low-rank term."""

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 16, bias=False)
        self.up = nn.Linear(16, base.out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x)) * 2.0


class _AdaptedLayer(nn.TransformerEncoderLayer):
    def __init__(self) -> None:
        super().__init__(128, 2, 256, 0.0, "gelu", batch_first=True)
        for name in ("linear1", "linear2"):
            setattr(self, name, _Adapted(getattr(self, name)))


def _adapted_step(device: str, seed: int) -> list[Verdict]:
    torch.manual_seed(seed)
    stock = _AdaptedLayer().to(device)
    call = Call((torch.randn(3, 37, 128, device=device),), {}, autocast=torch.bfloat16)
    judged = judge_dropout(convert(copy.deepcopy(stock)), stock, call)
    return [each.ours for each in judged.agreements]
