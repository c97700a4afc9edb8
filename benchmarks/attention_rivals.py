"""Other ways to make a call of `fastattn.attention`, each as a user would write it.

Masks are merged, and block masks built, outside the timed function: a model does that once for
all its layers.
"""

import warnings
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.harness import DEVICE, MACHINE, compiled, installed
from fastattn.reference.attention import additive_mask

BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}


def sdpa(query, key, value, dropout_p, bias=None, **masks):
    is_causal = masks == {"causal": True}
    mask = bias if bias is not None or is_causal else additive_mask(query, key, **masks)
    grouped = query.shape[1] != key.shape[1]
    return partial(
        F.scaled_dot_product_attention, query, key, value, mask, dropout_p, is_causal,
        enable_gqa=grouped,
    )  # fmt: skip


def on_backend(backend, contender, **inputs):
    forward = contender(**inputs)

    def forced():
        with sdpa_kernel(backend), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a refusal comes with a warning for every backend
            return forward()

    return forced


def unfused(query, key, value, dropout_p, softcap=None, sinks=None, need_weights=False, **masks):
    """What is left where `scaled_dot_product_attention` has no such argument."""
    mask = additive_mask(query, key, **masks)

    def forward():
        scores = (query * query.shape[-1] ** -0.5) @ key.mT
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        if mask is not None:
            scores = scores + mask
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
        weights = F.dropout(scores.softmax(-1)[..., : key.shape[2]], dropout_p)
        return (weights @ value, weights) if need_weights else weights @ value

    return forward


def flex(query, key, value, dropout_p, bias=None, softcap=None, sinks=None, **masks):
    from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

    if not MACHINE.on_gpu:  # where FlexAttention refuses gradients
        query, key, value = query.detach(), key.detach(), value.detach()
        bias = None if bias is None else bias.detach()
    score_mod = block_mask = None
    if bias is not None:

        def score_mod(score, batch, head, row, column):
            return score + bias[0, head, row, column]

    elif softcap is not None:

        def score_mod(score, batch, head, row, column):
            return softcap * torch.tanh(score / softcap)

    if masks:
        lengths = query.shape[2], key.shape[2]
        block_mask = create_block_mask(_rule(**masks), len(query), None, *lengths, device=DEVICE)
    options = {"block_mask": block_mask, "enable_gqa": query.shape[1] != key.shape[1]}

    def forward(query, key, value):
        if sinks is None:
            return flex_attention(query, key, value, score_mod, **options)
        output, aux = flex_attention(query, key, value, **options, return_aux=AuxRequest(lse=True))
        return (output * torch.sigmoid(aux.lse - sinks[:, None])[..., None]).to(output.dtype)

    return partial(compiled(forward), query, key, value)


def _rule(causal=False, window=None, attend_mask=None, cache_lengths=None, documents=None):
    """FlexAttention's `mask_mod`, for any one of these."""
    if attend_mask is not None:
        return lambda batch, head, row, column: attend_mask[batch, 0, row, column]
    if cache_lengths is not None:
        return lambda batch, head, row, column: column < cache_lengths[batch]
    if documents is not None:
        return lambda batch, head, row, column: documents[row] == documents[column]
    if window is not None:
        left, right = window
        return lambda batch, head, row, column: (row - column <= left) & (column - row <= right)
    return lambda batch, head, row, column: column <= row


def jagged(query, key, value, cu_seqlens_q, max_seqlen_q, dropout_p, **_):
    """Packed self-attention, by `scaled_dot_product_attention` on nested tensors."""
    offsets = cu_seqlens_q.long()
    lengths = {"min_seqlen": int(offsets.diff().min()), "max_seqlen": max_seqlen_q}

    def forward():
        nested = (
            torch.nested.nested_tensor_from_jagged(packed, offsets, **lengths).transpose(1, 2)
            for packed in (query, key, value)
        )
        return F.scaled_dot_product_attention(*nested, dropout_p=dropout_p).transpose(1, 2).values()

    return forward


def varlen(query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p):
    from torch.nn.attention.varlen import varlen_attn

    offsets = cu_seqlens_q, cu_seqlens_k
    return partial(varlen_attn, query, key, value, *offsets, max_seqlen_q, max_seqlen_k)


def flash_attn(module, query, key, value, dropout_p, cache_lengths=None, window=None, **options):
    """FlashAttention 2 or 3, which share these arguments. No call here has dropout."""
    tokens_first = [tensor.transpose(1, 2) for tensor in (query, key, value)]
    name = "flash_attn_func"
    if window is not None:
        options["window_size"] = window
    if query.shape[2] == 1:
        name = "flash_attn_with_kvcache"
        options["cache_seqlens"] = None if cache_lengths is None else cache_lengths.int()
    attend = installed(module, name)
    return lambda: attend(*tokens_first, **options).transpose(1, 2)


def packed_flash_attn(module, query, key, value, dropout_p, **offsets):
    return partial(installed(module, "flash_attn_varlen_func"), query, key, value, **offsets)


def packed_flex(query, key, value, cu_seqlens_q, dropout_p, **_):
    documents = torch.repeat_interleave(cu_seqlens_q.diff())
    heads_first = (packed.transpose(0, 1)[None] for packed in (query, key, value))
    forward = flex(*heads_first, dropout_p, documents=documents)
    return lambda: forward().squeeze(0).transpose(0, 1)
