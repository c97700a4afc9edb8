"""Torch's one-call inference operators, which beat its separate ones on the CPU.

They know less than the modules that they stand for: no hooks, dropout or causal hint, exact GELU
only, any nonzero mask entry masks, and a query with no key gives NaN. Each function here returns
None unless the call stays clear of all that.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from fastattn.backend import active_transform, reaches_kernels, takes_kernels
from fastattn.checks.layers import Masks
from fastattn.fusion.guards import activation_name, dropout_rate, is_plain
from fastattn.fusion.masks import causal_mask

# These operators store the scores. Under a mask, torch's tiled attention overtakes them here.
LONGEST_MASKED = 128

Mask = tuple[Tensor | None, int | None]  # and its kind: 1 is over the keys, 2 over the scores


def applies(attention: Any, x: Tensor) -> bool:
    """The cheap test, which comes first: inference on the CPU, away from the kernels."""
    return (
        x.is_cpu
        and not attention.training
        and getattr(attention, "batch_first", False)
        and not torch.compiler.is_compiling()
        and not reaches_kernels(x)
        and active_transform() is None
        and type(x) is Tensor
        and not has_torch_function((x,))
        and x.dim() == 3
        and x.numel() > 0
        and not (x.requires_grad and torch.is_grad_enabled())
        and not torch.is_autocast_enabled("cpu")
        and torch.backends.mha.get_fastpath_enabled()
    )


def self_attention(
    module: Any, x: Tensor, masks: Masks, need_weights: bool, average_weights: bool
) -> tuple[Tensor, Tensor | None] | None:
    arguments = _attention_arguments(module)
    if arguments is None or (mask := _merged(masks, x, module.num_heads)) is None:
        return None
    takes_kernels("MultiheadAttention", x)  # tells explain(), or raises if kernels were demanded
    call: tuple = (x, x, x, *arguments, mask[0], need_weights, average_weights, mask[1])
    return torch._native_multi_head_attention(*call)


def encoder_layers(layers: Any, x: Tensor, masks: Masks, may_nest: bool = False) -> Tensor | None:
    """The output of `layers`, whose blocks are the stock ones and whose attentions are plain.

    With `may_nest`, padding at the rows' ends is skipped and comes out as zeros, as in torch.
    """
    calls = []
    for layer in layers:
        if (arguments := _layer_arguments(layer)) is None:
            return None
        calls.append(arguments)
    heads = calls[0][1]
    if any(call[1] != heads for call in calls):
        return None
    shape = None
    mask: Mask | None
    if may_nest and (real := _real_tokens(masks)) is not None:
        shape, mask = x.shape, (None, None)
        x = torch._nested_tensor_from_mask(x, real, mask_check=False)
    elif (mask := _merged(masks, x, heads)) is None:
        return None
    takes_kernels("TransformerEncoderLayer", x)  # as above
    for arguments in calls:
        x = torch._transformer_encoder_layer_fwd(x, *arguments + mask)
    return x if shape is None else x.to_padded_tensor(0.0, shape)


def _attention_arguments(module: Any) -> tuple | None:
    if (
        not module.batch_first
        or module.num_heads % 2
        or module.add_zero_attn
        or getattr(module, "window", None) is not None
        or module.bias_k is not None
        or (module.training and module.dropout > 0)
    ):
        return None
    out_proj = module.out_proj
    tensors = _constants(module, "in_proj_weight", "in_proj_bias") + _constants(out_proj)
    return (module.embed_dim, module.num_heads, *tensors) if len(tensors) == 4 else None


def _layer_arguments(layer: Any) -> tuple | None:
    norm1, norm2, linear1, linear2 = layer.norm1, layer.norm2, layer.linear1, layer.linear2
    activation = activation_name(layer.activation)
    if not (
        activation in ("relu", "gelu")
        and is_plain(linear1, nn.Linear)
        and is_plain(linear2, nn.Linear)
        and is_plain(norm1, nn.LayerNorm)
        and is_plain(norm2, nn.LayerNorm)
        and norm1.eps == norm2.eps
        and len(norm1.normalized_shape) == len(norm2.normalized_shape) == 1
        and dropout_rate(layer.dropout) == 0
        and dropout_rate(layer.dropout1) == 0
        and dropout_rate(layer.dropout2) == 0
    ):
        return None
    attention = _attention_arguments(layer.self_attn)
    tensors = _constants(norm1) + _constants(norm2) + _constants(linear1) + _constants(linear2)
    if attention is None or len(tensors) != 8:
        return None
    return (*attention, activation == "gelu", bool(layer.norm_first), norm1.eps, *tensors)


def _constants(module: nn.Module, weight: str = "weight", bias: str = "bias") -> tuple:
    """Both parameters, if they are on the CPU and want no gradient, and else nothing."""
    first, second = module._parameters.get(weight), module._parameters.get(bias)
    if type(first) is not nn.Parameter or type(second) is not nn.Parameter:
        return ()
    if not (first.is_cpu and second.is_cpu):  # these operators would read garbage from meta
        return ()
    if torch.is_grad_enabled() and (first.requires_grad or second.requires_grad):
        return ()
    return first, second


def _as_bool(mask: Tensor) -> Tensor | None:
    """The same mask as bool, if it only masks."""
    if mask.dtype == torch.bool:
        return mask
    masked = mask.isneginf()
    return masked if not mask.requires_grad and torch.equal(masked, mask.bool()) else None


def _real_tokens(masks: Masks) -> Tensor | None:
    """Where the tokens are, if the only mask is padding that follows at least one in each row."""
    if masks.padding is None or masks.dense is not None or masks.causal:
        return None
    padding = _as_bool(masks.padding)
    if padding is None or padding[:, 0].any() or (padding[:, :-1] > padding[:, 1:]).any():
        return None
    return ~padding


def _merged(masks: Masks, x: Tensor, heads: int) -> Mask | None:
    dense, padding, causal = masks
    if dense is None and padding is None and not causal:
        return None, None
    batch, length, _ = x.shape
    if length > LONGEST_MASKED:
        return None
    if padding is not None and (padding := _as_bool(padding)) is None:
        return None
    if causal:
        dense = causal_mask((length, length), torch.bool, x.device)
    elif dense is not None and (dense := _as_bool(dense)) is None:
        return None
    if dense is None:
        return None if padding is None or padding.all(-1).any() else (padding, 1)
    if dense.dim() == 3:
        dense = dense.unflatten(0, (batch, heads))
    if padding is not None:
        dense = dense | padding[:, None, None, :]
    return None if dense.all(-1).any() else (dense.expand(batch, heads, length, length), 2)
