"""Torch's attention and Transformer layers as `Block`s. Only this file knows their parts' names."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastattn.blocks.batch import Batch
from fastattn.blocks.block import Attention, Block, FeedForward, Linear, Opaque, Sublayer
from fastattn.blocks.guards import inherits, is_plain, why_called
from fastattn.blocks.masks import as_floats, spelled_out
from fastattn.blocks.parts import call_module, describe_dropout, describe_norm, dropout_rate
from fastattn.blocks.sharded import check_not_split, is_sharded
from fastattn.blocks.wrapped import only_moves_to, placement, runs_forward_of
from fastattn.checks.layers import Masks, check_loaded

_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


def describe_layer(layer: Any, ours: type, ungathered: bool = False) -> Block:
    """`ours` is our `MultiheadAttention`. `ungathered` asks ahead of a sharded layer's call."""
    decodes = isinstance(layer, nn.TransformerDecoderLayer)
    stock = nn.TransformerDecoderLayer if decodes else nn.TransformerEncoderLayer
    methods = ("_sa_block", "_mha_block", "_ff_block") if decodes else ("_sa_block", "_ff_block")
    sublayers = []
    for index, method in enumerate(methods, 1):
        norm = describe_norm(layer, f"norm{index}", ungathered)
        body: Attention | FeedForward | Opaque
        dropout: float | Opaque = 0.0
        if not inherits(layer, method, stock):  # subclasses commonly override just one block
            body = Opaque("sublayer", method, "it is overridden", partial(_call_block, method))
        else:
            dropout = describe_dropout(layer, f"dropout{index}")
            if method == "_ff_block":
                body = _feed_forward(layer, ungathered)
            else:
                body = _attention(layer, method == "_mha_block", ours, ungathered)
        sublayers.append(Sublayer(norm, body, dropout, bool(layer.norm_first)))
    return Block(tuple(sublayers))


def describe_attention(module: Any, prefix: str = "", cross: bool = False) -> Attention:
    """`prefix` leads from the weights' owner to `module`."""
    bias, width = f"{prefix}in_proj_bias", int(module.embed_dim)
    projections: tuple[Linear, ...] = (Linear(f"{prefix}in_proj_weight", bias),)
    if not module._qkv_same_embed_dim:
        projections = tuple(
            Linear(f"{prefix}{name}_proj_weight", bias, (index * width, (index + 1) * width))
            for index, name in enumerate("qkv")
        )
    window = getattr(module, "window", None)
    return Attention(
        projections=projections,
        out=_out_projection(module, prefix),
        heads=int(module.num_heads),
        head_dim=int(module.head_dim),
        batch_first=bool(module.batch_first),
        dropout_p=module.dropout if module.training else 0.0,
        cross=cross,
        window=tuple(window) if isinstance(window, list) else window,
        learned_key=() if module.bias_k is None else (f"{prefix}bias_k", f"{prefix}bias_v"),
        zero_key=bool(module.add_zero_attn),
    )


def is_batch_first(module: Any) -> bool:
    """The layout of an attention, or of a layer, which keeps it in its attention."""
    return getattr(module, "self_attn", module).batch_first


def attention_module(layer: Any, cross: bool = False) -> nn.MultiheadAttention:
    return layer.multihead_attn if cross else layer.self_attn


def _attention(layer: Any, cross: bool, ours: type, ungathered: bool) -> Attention | Opaque:
    name, module = "multihead_attn" if cross else "self_attn", attention_module(layer, cross)
    on = placement(layer)
    if reason := why_called(module, nn.MultiheadAttention, ours, ungathered=ungathered, on=on):
        takes_hints = runs_forward_of(module, ours)
        return Opaque("sublayer", name, reason, partial(_call_attention, cross, takes_hints))
    return describe_attention(module, f"{name}.", cross)


def _out_projection(module: Any, prefix: str) -> Linear | Opaque:
    """Torch reads `out_proj`'s parameters and never calls it, and so do we.

    The exception is where only its call brings them here: under FSDP, or when they are offloaded.
    """
    name, out_proj = f"{prefix}out_proj", module.out_proj
    is_wrapped = "forward" in vars(out_proj) and not only_moves_to(out_proj, placement(module))
    if is_sharded(out_proj) or is_wrapped or out_proj._forward_pre_hooks:
        return Opaque("sublayer", name, "its weights may be elsewhere", partial(_project, prefix))
    return Linear(f"{name}.weight", f"{name}.bias")


def _project(prefix: str, owner: nn.Module, heads: Tensor) -> Tensor:
    out_proj: Any = (getattr(owner, prefix[:-1]) if prefix else owner).out_proj
    if is_sharded(out_proj) or out_proj.weight.is_meta:
        return out_proj(heads)
    check_loaded(owner, out_proj, heads)
    check_not_split(f"{prefix}out_proj.weight", out_proj.weight)
    return F.linear(heads, out_proj.weight, out_proj.bias)


def _feed_forward(layer: Any, ungathered: bool) -> FeedForward:
    def opaque(name: str, reason: str | None) -> Opaque:
        return Opaque("feed_forward", name, reason or "", partial(call_module, name))

    def linear(name: str) -> Linear | Opaque:
        module, on = getattr(layer, name), placement(layer)
        if reason := why_called(module, nn.Linear, ungathered=ungathered, on=on):
            return opaque(name, reason)
        return Linear(f"{name}.weight", f"{name}.bias")

    activation = _activation_name(layer.activation)
    rate = dropout_rate(layer.dropout)
    return FeedForward(
        linear("linear1"),
        linear("linear2"),
        activation or opaque("activation", "the kernels have only plain ReLU, GELU and SiLU"),
        opaque("dropout", why_called(layer.dropout, nn.Dropout, nn.Identity))
        if rate is None
        else rate,
    )


def _activation_name(activation: Any) -> str | None:
    """`feed_forward`'s name for a function or a module, or None if it has to be called."""
    if activation is F.relu or activation is torch.relu or is_plain(activation, nn.ReLU):
        return "relu"
    if activation is F.gelu:
        return "gelu"
    if is_plain(activation, nn.GELU):
        return _GELUS.get(activation.approximate)
    if activation is F.silu or is_plain(activation, nn.SiLU):
        return "silu"
    if isinstance(activation, partial) and activation.func is F.gelu:
        return _GELUS.get(activation.keywords.get("approximate", "none"))
    return None


# The parts that have to be called get what torch's own layers would give them.


def _call_attention(cross: bool, takes_hints: bool, layer: Any, x: Tensor, batch: Batch) -> Tensor:
    key, masks = _keys_and_masks(layer, x, batch, cross, takes_hints)
    keywords = {"attn_mask": masks.dense, "key_padding_mask": masks.padding}
    module = attention_module(layer, cross)
    return module(x, key, key, **keywords, need_weights=False, is_causal=masks.hint)[0]


def _call_block(method: str, layer: Any, x: Tensor, batch: Batch) -> Tensor:
    if method == "_ff_block":
        return layer._ff_block(x)
    key, masks = _keys_and_masks(layer, x, batch, method == "_mha_block", takes_hints=False)
    if method == "_mha_block":
        return layer._mha_block(x, key, masks.dense, masks.padding, masks.hint)
    if isinstance(layer, nn.TransformerEncoderLayer):
        return layer._sa_block(x, masks.dense, masks.padding, is_causal=masks.hint)
    return layer._sa_block(x, masks.dense, masks.padding, masks.hint)


def _keys_and_masks(
    layer: Any, x: Tensor, batch: Batch, cross: bool, takes_hints: bool
) -> tuple[Tensor, Masks]:
    key, masks = (batch.memory, batch.cross) if cross else (x, batch.own)
    assert key is not None and isinstance(masks, Masks)
    if not takes_hints:
        masks = spelled_out(masks, x, key, is_batch_first(layer))
        if isinstance(layer, nn.TransformerEncoderLayer):
            masks = as_floats(masks, x.dtype)
    return key, masks
