"""A layer as a chain of sublayers on one residual stream. Each is fused while it is plain."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from fastattn.backend import note, reaches_kernels
from fastattn.checks.layers import Masks, check_loaded
from fastattn.functional.feed_forward import seeded_feed_forward
from fastattn.functional.seeds import dropout_seeds
from fastattn.fusion.guards import activation_name, dropout_rate, inherits, is_plain, worth_fusing
from fastattn.fusion.masks import as_floats, spelled_out
from fastattn.fusion.packing import Sequences
from fastattn.fusion.sharded import is_sharded
from fastattn.fusion.stream import Stream, normalize, total
from fastattn.nn.transformer.multihead import MultiheadAttention, attend, attend_packed

ATTENTIONS = (MultiheadAttention, nn.MultiheadAttention)

Branch = tuple[Tensor, nn.Module | None]  # a block's output, and the dropout that it still needs


def encoder_chain(layer: Any, stream: Stream, masks: Masks | Sequences) -> Stream:
    seeds = _seeds(layer, stream.residual, 4)
    stream = sublayer(layer, stream, layer.norm1, _self_attention, masks, seeds=seeds[:2])
    return sublayer(layer, stream, layer.norm2, feed_forward_block, "dropout2", seeds=seeds[2:])


def decoder_chain(
    layer: Any, stream: Stream, memory: Tensor, own: Masks | Sequences, cross: Masks | Sequences
) -> Stream:
    seeds = _seeds(layer, stream.residual, 6)
    stream = sublayer(layer, stream, layer.norm1, _self_attention, own, seeds=seeds[:2])
    stream = sublayer(layer, stream, layer.norm2, _cross_attention, memory, cross, seeds=seeds[2:4])
    return sublayer(layer, stream, layer.norm3, feed_forward_block, "dropout3", seeds=seeds[4:])


def sublayer(
    layer: Any,
    stream: Stream,
    norm: nn.Module,
    block: Callable[..., Branch],
    *arguments: Any,
    seeds: Sequence[Tensor | None] = (None, None),
) -> Stream:
    """`seeds` are for the dropout inside the block, and for the one on its output."""
    inner, outer = seeds
    if layer.norm_first:
        normed, x = normalize(layer, stream, norm, return_sum=True)
        return Stream(x, *block(layer, normed, inner, *arguments), outer)
    x = total(stream)
    return Stream(normalize(layer, Stream(x, *block(layer, x, inner, *arguments), outer), norm))


def _seeds(layer: Any, x: Tensor, count: int) -> Sequence[Tensor | None]:
    """One draw for all of a layer's dropouts. An operation that gets None draws for itself."""
    if layer.training and reaches_kernels(x):
        for module in layer._modules.values():
            if dropout_rate(module):
                return dropout_seeds(count, x.device)
    return (None,) * count


def _self_attention(layer: Any, x: Tensor, seed: Tensor | None, masks: Masks | Sequences) -> Branch:
    if isinstance(masks, Sequences):
        return attend_packed(layer.self_attn, x, x, masks, seed), layer.dropout1
    if fuses_attention(layer, "_sa_block", "self_attn"):
        return attend(layer.self_attn, x, x, x, masks, seed=seed)[0], layer.dropout1
    encodes = isinstance(layer, nn.TransformerEncoderLayer)
    if not _is_ours(layer, "_sa_block", "self_attn"):
        masks = spelled_out(masks, x, x, layer)
        masks = as_floats(masks, x.dtype) if encodes else masks
    if is_stock(layer, "_sa_block"):
        return _call(layer.self_attn, x, x, masks), layer.dropout1
    if encodes:  # as torch calls it: by keyword here, and by position in the decoder
        return layer._sa_block(x, masks.dense, masks.padding, is_causal=masks.causal), None
    return layer._sa_block(x, *masks), None


def _cross_attention(
    layer: Any, x: Tensor, seed: Tensor | None, memory: Tensor, masks: Masks | Sequences
) -> Branch:
    if isinstance(masks, Sequences):
        return attend_packed(layer.multihead_attn, x, memory, masks, seed), layer.dropout2
    if fuses_attention(layer, "_mha_block", "multihead_attn"):
        return attend(layer.multihead_attn, x, memory, memory, masks, seed=seed)[0], layer.dropout2
    if not _is_ours(layer, "_mha_block", "multihead_attn"):
        masks = spelled_out(masks, x, memory, layer)
    if is_stock(layer, "_mha_block"):
        return _call(layer.multihead_attn, x, memory, masks), layer.dropout2
    return layer._mha_block(x, memory, *masks), None


def feed_forward_block(layer: Any, x: Tensor, seed: Tensor | None, last_dropout: str) -> Branch:
    if not is_stock(layer, "_ff_block"):
        return layer._ff_block(x), None
    first, second, dropout = layer.linear1, layer.linear2, getattr(layer, last_dropout)
    if worth_fusing("feed_forward", x):
        activation, rate = activation_name(layer.activation), dropout_rate(layer.dropout)
        if (
            activation
            and rate is not None
            and is_plain(first, nn.Linear)
            and is_plain(second, nn.Linear)
        ):
            check_loaded(layer, first, x)
            check_loaded(layer, second, x)
            weights = first.weight, first.bias, second.weight, second.bias
            return seeded_feed_forward(x, *weights, activation, rate, seed), dropout
        note("feed_forward", "reference", "a submodule or the activation has to be called")
    return second(layer.dropout(layer.activation(first(x)))), dropout


def _call(attention: nn.Module, query: Tensor, key: Tensor, masks: Masks) -> Tensor:
    keywords = {"attn_mask": masks.dense, "key_padding_mask": masks.padding}
    return attention(query, key, key, **keywords, need_weights=False, is_causal=masks.causal)[0]


def is_stock(layer: nn.Module, block: str) -> bool:
    """Subclasses of torch's layers commonly override one block and keep `forward`."""
    encodes = isinstance(layer, nn.TransformerEncoderLayer)
    return inherits(
        layer, block, nn.TransformerEncoderLayer if encodes else nn.TransformerDecoderLayer
    )


def fuses_attention(layer: nn.Module, block: str, attention: str) -> bool:
    return is_stock(layer, block) and is_plain(
        getattr(layer, attention), *ATTENTIONS, ungathered=is_sharded(layer)
    )


def _is_ours(layer: nn.Module, block: str, attention: str) -> bool:
    """Whether the masks end up in our `forward`, which takes them as they are."""
    return is_stock(layer, block) and inherits(
        getattr(layer, attention), "forward", MultiheadAttention
    )
