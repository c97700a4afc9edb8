"""Attention against any of transformers' caches, which keep and grow the keys themselves."""

from typing import Any

import torch
from torch import Tensor

from fastattn.blocks.attention import project_heads
from fastattn.blocks.batch import Batch
from fastattn.blocks.block import Attention, Weights
from fastattn.blocks.weights import attribute
from fastattn.integrations.transformers.classes import Arguments, cache_of
from fastattn.integrations.transformers.interface import attention_forward


class LayerCache:
    """A `Batch.cache` for one call of one layer, under the masks that transformers made for it."""

    def __init__(self, arguments: Arguments, bias: Tensor | None) -> None:
        self._arguments, self._bias = arguments, bias

    def attend(
        self, attention: Attention, weights: Weights, layer: Any, x: Tensor, batch: Batch
    ) -> Tensor:
        arguments, cache = self._arguments, cache_of(self._arguments)
        row, cross = layer._fastattn_row, attention.cross
        module = attribute(layer, row.cross_attention if cross else row.attention)
        index = module.layer_idx
        is_kept = cross and cache.is_updated.get(index)
        memory = None if is_kept else arguments.get("encoder_hidden_states")
        queries, *new = project_heads(attention, weights, layer, x, memory, batch.rotary)
        if not cross:
            keys, values = getattr(cache, "self_attention_cache", cache).update(*new, index)
        elif is_kept:
            kept = cache.cross_attention_cache.layers[index]
            keys, values = kept.keys, kept.values
        else:
            keys, values = cache.cross_attention_cache.update(*new, index)
            cache.is_updated[index] = True
        output, _ = attention_forward(
            module, queries, keys, values,
            arguments.get("encoder_attention_mask" if cross else "attention_mask"),
            attention.dropout_p, attention.scale, output_attentions=False,
            position_bias=None if cross else self._bias, averages=row.is_t5,
        )  # fmt: skip
        return output.transpose(1, 2)


def why_unusable(cache: Any, crosses: bool) -> str | None:
    from transformers.cache_utils import Cache, EncoderDecoderCache

    kind = EncoderDecoderCache if crosses else Cache
    return None if isinstance(cache, kind) else f"its cache is no {kind.__name__}"


def position_bias(attention: Any, queries: int, cache: Any, x: Tensor) -> Tensor | None:
    """T5's, from its first layer's `attention`, with its keys adjacent as the kernels want them."""
    if not attention.has_relative_attention_bias:
        return None
    if cache is None:  # its rows are padded, so that one compiled kernel reads any as vectors
        width = queries if torch.compiler.is_compiling() else queries + -queries % 8
        return attention.compute_bias(queries, width, x.device, 0).contiguous()[..., :queries]
    seen = cache.get_seq_length(attention.layer_idx)
    keys = cache.get_mask_sizes(queries, attention.layer_idx)[0]
    return attention.compute_bias(queries, keys, x.device, seen).contiguous()
