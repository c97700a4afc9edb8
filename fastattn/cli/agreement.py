"""Holds a whole model to the accuracy rule, with the stock model as the unfused formula.

ReLU needs care. Rounding can put a pre-activation on the other side of zero, where the slope is 1
and not 0. One such unit among a million moves float32 gradients by a thousand times their rounding
error, and neither side is wrong. So the stock and float64 models take ReLU's slopes from ours. They
keep their own values, so a unit that we got really wrong still shows in the output.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fastattn.cli.sentences import PADDING, Batch
from fastattn.cli.translator import Translator
from fastattn.testing.accuracy import Verdict, judge


class Agreement(NamedTuple):
    ours: Verdict
    stock: Verdict


def measure(ours: Translator, stock: Translator, batch: Batch) -> list[Agreement]:
    """For the output and each parameter's gradient, both models' errors against float64."""
    hidden = stock.layers()[0].linear1.out_features
    with _relu_slopes(batch.source.numel(), hidden) as slopes:
        results = _results(ours, batch)
    stock = copy.deepcopy(stock)
    if len(slopes) == len(stock.layers()):  # a ReLU that is broken outright leaves none to lend
        for layer, slope in zip(stock.layers(), slopes.values(), strict=True):
            layer.activation = partial(_relu_with_slope, slope)
    unfused = _results(stock, batch)
    exact = _results(stock.double(), batch)
    return [
        Agreement(
            *(judge(name, own[name], unfused[name], exact[name]) for own in (results, unfused))
        )
        for name in exact
    ]


def _results(model: Translator, batch: Batch) -> dict[str, Tensor]:
    model.set_dropout(0.0)
    states, loss = model(batch)
    parameters = dict(model.named_parameters())
    gradients = torch.autograd.grad(loss, list(parameters.values()))
    output = states.detach()[batch.source != PADDING]
    return {"output": output, **dict(zip(parameters, gradients, strict=True))}


@contextmanager
def _relu_slopes(tokens: int, hidden: int) -> Iterator[dict[int, Tensor]]:
    """Gains each layer's slopes in turn, read off the ReLU output that it saves for backward."""
    slopes: dict[int, Tensor] = {}

    def note(saved: Tensor) -> Tensor:
        saved = saved.detach()
        shaped = saved.dim() in (2, 3) and saved.shape[-1] == hidden
        if shaped and saved.numel() == tokens * hidden and not (saved < 0).any():
            slopes[saved.data_ptr()] = saved > 0
        return saved

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        yield slopes


def _relu_with_slope(slope: Tensor, x: Tensor) -> Tensor:
    return x.detach().relu() + slope.view(x.shape) * (x - x.detach())
