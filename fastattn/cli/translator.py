"""The model that `compare` trains: embeddings, a Transformer, and a loss over the vocabulary."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastattn
from fastattn.cli.sentences import PADDING, Batch


class Translator(nn.Module):
    def __init__(
        self, transformer: nn.Transformer, vocabulary: int, autocast: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.autocast, self.fused_loss = autocast, False
        width = transformer.d_model
        self.embedding = nn.Embedding(vocabulary, width)
        self.transformer = transformer
        self.generator = nn.Linear(width, vocabulary)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The decoder's states, and the loss summed over the tokens."""
        if self.autocast is None:  # the caller's autocast holds
            return self._translate(batch)
        with torch.autocast(batch.source.device.type, self.autocast):
            return self._translate(batch)

    def _translate(self, batch: Batch) -> tuple[Tensor, Tensor]:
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

    def step(self, batch: Batch) -> tuple[Tensor, ...]:
        """Forward, loss and backward. Returns the parameters' gradients and keeps nothing."""
        return torch.autograd.grad(self(batch)[1], list(self.parameters()))

    def layers(self) -> list[Any]:
        return [*self.transformer.encoder.layers, *self.transformer.decoder.layers]

    def set_dropout(self, rate: float, in_attention: bool = True) -> None:
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.p = rate
            elif isinstance(module, nn.MultiheadAttention):
                module.dropout = rate if in_attention else 0.0

    def _positions(self, length: int) -> Tensor:
        weight = self.embedding.weight
        columns = torch.arange(weight.shape[1], device=weight.device)
        rates = 10000 ** (-(columns // 2 * 2) / weight.shape[1])
        angles = torch.arange(length, device=weight.device)[:, None] * rates
        return torch.where(columns % 2 == 0, angles.sin(), angles.cos()).to(weight.dtype)


def convert(model: Any, unpad: bool | None = None, fused_loss: bool = False) -> None:
    """`fastattn.convert` can't find the loss of a hand-written model, which calls ours itself."""
    fastattn.convert(model, unpad=unpad)
    model.fused_loss = fused_loss


def ours_and_stock(
    batch: Batch,
    *,
    layers: int,
    width: int,
    heads: int,
    feed_forward: int,
    dtype: torch.dtype = torch.float32,
    autocast: bool = False,
) -> tuple[Translator, Translator]:
    """Two models for `batch`, with the same random weights: float32 ones under `autocast`."""
    shape = width, heads, layers, layers, feed_forward
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "enable_nested_tensor")  # about inference alone
        stock, ours = (
            Translator(
                library.Transformer(*shape, batch_first=True),
                batch.vocabulary,
                dtype if autocast else None,
            )
            for library in (torch.nn, fastattn.nn)
        )
    with torch.no_grad():  # initial zeros and ones would hide a missing bias or gain
        for parameter in stock.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
    ours.load_state_dict(stock.state_dict())
    place = batch.source.device, torch.float32 if autocast else dtype
    return ours.to(*place), stock.to(*place)
