"""Where torch would take its inference fast path, which ignores the causal hint for the mask."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function


def attention_applies(module: Any, x: Tensor, mask: Tensor | None) -> bool:
    """Whether torch's self-attention would apply `mask`, whatever the hint."""
    return (
        isinstance(mask, Tensor)
        and mask.dtype == torch.bool
        and isinstance(module, nn.MultiheadAttention)
        and not module.training
        and module.bias_k is None
        and not module.add_zero_attn
        and _is_fast(module, x, module.parameters())
        and x.dtype == module.in_proj_weight.dtype
    )


def layer_applies(layer: Any, x: Tensor, mask: Tensor | None) -> bool:
    """The same of a layer. A decoder's has no fast path but that of its self-attention."""
    if mask is None:
        return False
    if isinstance(layer, nn.TransformerDecoderLayer):
        return attention_applies(layer.self_attn, x, mask)
    return (
        isinstance(layer, nn.TransformerEncoderLayer)
        and not layer.training
        and bool(layer.activation_relu_or_gelu)
        and isinstance(layer.self_attn, nn.MultiheadAttention)
        and _is_fast(layer.self_attn, x, layer.parameters())
        and getattr(layer.norm1, "eps", None) == getattr(layer.norm2, "eps", None)
        and not any(part._forward_hooks or part._forward_pre_hooks for part in layer.modules())
    )


def _is_fast(attention: Any, x: Tensor, weights: Iterable[Tensor]) -> bool:
    return (
        attention.batch_first
        and attention.num_heads % 2 == 0
        and attention._qkv_same_embed_dim
        and attention.in_proj_bias is not None
        and x.dim() == 3
        and not x.is_nested
        and not torch.is_autocast_enabled()  # CUDA's, on any device
        and torch.backends.mha.get_fastpath_enabled()
        and not has_torch_function((x,))
        and not (torch.is_grad_enabled() and any(each.requires_grad for each in (x, *weights)))
    )
