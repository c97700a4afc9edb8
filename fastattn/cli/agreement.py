"""Holds a whole training step to the accuracy rule, with the stock model as the unfused formula.

The stock and float64 models drop what our step dropped.

ReLU needs care too. Rounding can put a pre-activation on the other side of zero, where the
derivative is 1 and not 0. One such unit among a million moves float32 gradients by a thousand times
their rounding error, and neither side is wrong. So the stock and float64 models take ReLU's
derivatives from ours. They keep their own values, so a unit that we got really wrong still shows in
the output.
"""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastattn.cli.recording import Recording
from fastattn.cli.sentences import PADDING, Batch
from fastattn.cli.translator import Translator
from fastattn.comparison.report import Agreement
from fastattn.testing.accuracy import judge
from fastattn.testing.revealed_masks import (
    add_layer_norm_keep,
    attention_keep,
    feed_forward_keep,
    generator_restored,
)

# A layer's modules that drop, in the order in which they run.
ENCODER_DROPOUTS = "self_attn", "dropout1", "dropout", "dropout2"
DECODER_DROPOUTS = "self_attn", "dropout1", "multihead_attn", "dropout2", "dropout", "dropout3"


def measure(
    ours: Translator, stock: Translator, batch: Batch, dropout_p: float = 0.0
) -> list[Agreement]:
    """For the output and each parameter's gradient, both models' errors against float64.

    `ours` takes one step on the current backend, with every dropout set to `dropout_p`. It is left
    with that step's gradients, ready for an optimizer. `stock` is not changed.
    """
    if any(getattr(module, "unpad", None) for module in ours.modules()):
        raise ValueError("the dropout masks of packed tokens can't be revealed: pass unpad=False")
    recording = Recording(batch.source.numel(), stock.layers()[0].linear1.out_features)
    ours.set_dropout(dropout_p)
    # A recorded pass runs op by op. The judged one runs as plans, and draws the same masks.
    with generator_restored(batch.source.device), recording.watching():
        ours(batch)
    results = _results(ours, batch)

    stock = copy.deepcopy(stock)
    stock.set_dropout(0.0)
    if dropout_p > 0:
        _lend_masks(stock, batch, recording.draws, dropout_p)
    if len(recording.active_units) == len(stock.layers()):  # a broken ReLU may leave none to lend
        for layer, active in zip(stock.layers(), recording.active_units, strict=True):
            layer.activation = partial(_relu_with_derivative, active)
    unfused = _results(stock, batch)
    stock.zero_grad()  # or `double` would convert the gradients in `unfused` too
    exact = _results(stock.double(), batch)
    return [
        Agreement(
            *(judge(name, own[name], unfused[name], exact[name]) for own in (results, unfused))
        )
        for name in exact
    ]


def _results(model: Translator, batch: Batch) -> dict[str, Any]:
    model.zero_grad()
    states, loss = model(batch)
    loss.backward()
    gradients = {f"{name} gradient": each.grad for name, each in model.named_parameters()}
    return {"output": states.detach()[batch.source != PADDING], **gradients}


def _lend_masks(stock: Translator, batch: Batch, draws: list[Tensor], dropout_p: float) -> None:
    """Replace each module of `stock` that drops by one that applies the mask of our draw."""
    places = [
        (layer, name)
        for layer in stock.layers()
        for name in (DECODER_DROPOUTS if hasattr(layer, "dropout3") else ENCODER_DROPOUTS)
    ]
    if len(draws) != len(places):
        raise RuntimeError(f"the step drew {len(draws)} dropout masks, not {len(places)}")
    for (layer, name), draw in zip(places, draws, strict=True):
        keep = draw if draw.dtype == torch.bool else _reveal(layer, name, batch, dropout_p, draw)
        dropout = _FixedDropout(keep, dropout_p)
        if name.endswith("attn"):
            attention = getattr(layer, name)
            attention.forward = partial(_attend, attention, dropout)
        else:
            setattr(layer, name, dropout)


def _reveal(layer: Any, name: str, batch: Batch, dropout_p: float, seed: Tensor) -> Tensor:
    (size, length), (hidden, width) = batch.source.shape, layer.linear1.weight.shape
    if name.endswith("attn"):
        scores = size, layer.self_attn.num_heads, length, length
        return attention_keep(scores, dropout_p, str(seed.device), seed)
    x = layer.linear1.weight.new_empty(size, length, width)
    if name == "dropout":
        return feed_forward_keep(x, hidden, "relu", dropout_p, seed)
    return add_layer_norm_keep(x, dropout_p, seed)


class _FixedDropout(nn.Module):
    def __init__(self, keep: Tensor, dropout_p: float) -> None:
        super().__init__()
        self.keep, self.scale = keep, 1 / (1 - dropout_p)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.keep.reshape(x.shape) * self.scale


def _attend(
    module: Any, dropout: nn.Module, query: Tensor, key: Tensor, value: Tensor, **masks: Any
) -> tuple[Tensor, None]:
    """Torch's own attention weights, then `dropout` and the rest of the formula."""
    options: dict[str, Any] = masks | {"need_weights": True, "average_attn_weights": False}
    _, weights = nn.MultiheadAttention.forward(module, query, key, value, **options)
    values = F.linear(value, module.in_proj_weight.chunk(3)[2], module.in_proj_bias.chunk(3)[2])
    heads = dropout(weights) @ values.unflatten(2, (module.num_heads, -1)).transpose(1, 2)
    return module.out_proj(heads.transpose(1, 2).flatten(2)), None


def _relu_with_derivative(active: Tensor, x: Tensor) -> Tensor:
    return x.detach().relu() + active.view(x.shape) * (x - x.detach())
