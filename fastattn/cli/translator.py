"""The model that `compare` trains: embeddings, a Transformer, and a loss over the vocabulary."""

import warnings
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastattn
from fastattn.cli.sentences import PADDING, Batch


class Shape(NamedTuple):
    layers: int = 6  # in the encoder, and in the decoder
    width: int = 512
    heads: int = 8
    feed_forward: int = 2048
    dropout: float = 0.1


class Translator(nn.Module):
    def __init__(self, shape: Shape, vocabulary: int) -> None:
        super().__init__()
        layers, width, heads, feed_forward, dropout = shape
        self.fused_loss = False
        self.embedding = nn.Embedding(vocabulary, width)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "enable_nested_tensor")  # about inference alone
            self.transformer = nn.Transformer(
                width, heads, layers, layers, feed_forward, dropout, batch_first=True
            )
        self.generator = nn.Linear(width, vocabulary)
        with torch.no_grad():  # initial zeros and ones would hide a missing bias or gain
            for parameter in self.parameters():
                if parameter.dim() == 1:
                    parameter.add_(torch.randn_like(parameter), alpha=0.05)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The decoder's states, and the loss summed over the tokens."""
        padding, length = batch.source == PADDING, batch.source.shape[1]
        positions = self._positions(length)
        states = self.transformer(
            self.embedding(batch.source) + positions,
            self.embedding(batch.target) + positions,
            tgt_mask=padding.new_ones(length, length).triu_(1),
            src_key_padding_mask=padding,
            tgt_key_padding_mask=padding,
            memory_key_padding_mask=padding,
            tgt_is_causal=True,
        )
        return states, self._loss(states, batch.source)

    def _loss(self, states: Tensor, labels: Tensor) -> Tensor:
        """A mean's gradients would underflow float16."""
        options: dict[str, Any] = {"ignore_index": PADDING, "reduction": "sum"}
        if self.fused_loss:
            weight, bias = self.generator.weight, self.generator.bias
            return fastattn.linear_cross_entropy(states, weight, labels, bias, **options)
        logits = self.generator(states).flatten(0, 1)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return F.cross_entropy(logits, labels.flatten(), **options)

    def _positions(self, length: int) -> Tensor:
        weight = self.embedding.weight
        columns = torch.arange(weight.shape[1], device=weight.device)
        rates = 10000 ** (-(columns // 2 * 2) / weight.shape[1])
        angles = torch.arange(length, device=weight.device)[:, None] * rates
        return torch.where(columns % 2 == 0, angles.sin(), angles.cos()).to(weight.dtype)


def convert(model: Any, fused_loss: bool = False, **options: Any) -> None:
    """`fastattn.convert` can't find the loss of a hand-written model, which calls ours itself."""
    fastattn.convert(model, **options)
    model.fused_loss = fused_loss
