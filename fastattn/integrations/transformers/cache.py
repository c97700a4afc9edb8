"""Attention against any of transformers' caches, which keep and grow the keys themselves."""

from typing import Any

import torch
from torch import Tensor

from fastattn.blocks.attention import project, split_heads
from fastattn.blocks.block import Attention, Weights
from fastattn.blocks.weights import attribute
from fastattn.integrations.transformers.classes import Arguments, cache_of
from fastattn.integrations.transformers.interface import attention_forward


class LayerCache:
    """A `Batch.cache` for one call of one layer, under the masks that transformers made for it."""

    def __init__(self, layer: Any, arguments: Arguments, bias: Tensor | None) -> None:
        self._layer, self._arguments, self._bias = layer, arguments, bias

    def attend(self, attention: Attention, weights: Weights, x: Tensor) -> Tensor:
        layer, arguments, cache = self._layer, self._arguments, cache_of(self._arguments)
        row, cross = layer._fastattn_row, attention.cross
        module = attribute(layer, row.cross_attention if cross else row.attention)
        index = module.layer_idx

        def heads(part: int, source: Tensor) -> Tensor:
            projected = project(attention.projections[part], weights, layer, source)
            return split_heads(attention, projected)

        queries = heads(0, x)
        if not cross:
            own = getattr(cache, "self_attention_cache", cache)
            keys, values = own.update(heads(1, x), heads(2, x), index)
        elif cache.is_updated.get(index):
            kept = cache.cross_attention_cache.layers[index]
            keys, values = kept.keys, kept.values
        else:
            memory = arguments["encoder_hidden_states"]
            new = heads(1, memory), heads(2, memory)
            keys, values = cache.cross_attention_cache.update(*new, index)
            cache.is_updated[index] = True
        output, _ = attention_forward(
            module, queries, keys, values,
            arguments.get("encoder_attention_mask" if cross else "attention_mask"),
            attention.dropout_p, attention.scale, output_attentions=False,
            position_bias=self._bias if attention.position_bias else None, averages=row.is_t5,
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
