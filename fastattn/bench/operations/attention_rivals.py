"""Other ways to make a call of `fastattn.attention`, each as a user would write it.

Masks are merged, and block masks built, outside the timed function: a model does that once for
all its layers.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fastattn import internals
from fastattn.bench.contenders import Contender, compiled, installed, refuse
from fastattn.reference.attention import Window, additive_mask

Forward = Callable[[], Any]

BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
FLASH_MODULES = {"flash-attn": "flash_attn", "flash-attn-3": "flash_attn_interface"}
MASKS = "causal", "window", "key_padding_mask", "cache_lengths", "attend_mask"


def stock(**inputs: Any) -> Forward:
    """PyTorch's fused operator, if that can express the call."""
    fuses = inputs.keys() <= {"query", "key", "value", "dropout_p", "bias", "scale", *MASKS}
    return sdpa(**inputs) if fuses else unfused(**inputs)


def sdpa(
    query: Tensor, key: Tensor, value: Tensor, *, dropout_p: float, bias: Tensor | None = None,
    scale: float | None = None, **options: Any,
) -> Forward:  # fmt: skip
    masks = _only_masks(options)
    is_causal = masks == {"causal": True} and bias is None and query.shape[2] == key.shape[2]
    mask = None if is_causal else additive_mask(query, key, **masks)
    grouped = query.shape[1] != key.shape[1]
    return lambda: F.scaled_dot_product_attention(
        query, key, value, _sum(mask, bias), dropout_p, is_causal, scale=scale, enable_gqa=grouped
    )


def on_each_backend(contender: Contender) -> dict[str, Contender]:
    return {name: partial(_on_backend, backend, contender) for name, backend in BACKENDS.items()}


def _on_backend(backend: SDPBackend, contender: Contender, **inputs: Any) -> Forward:
    forward = contender(**inputs)

    def forced() -> Any:
        with sdpa_kernel(backend), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a refusal comes with a warning for every backend
            return forward()

    return forced


def unfused(
    query: Tensor, key: Tensor, value: Tensor, *, dropout_p: float, bias: Tensor | None = None,
    scale: float | None = None, softcap: float | None = None, sinks: Tensor | None = None,
    need_weights: bool = False, need_lse: bool = False, **options: Any,
) -> Forward:  # fmt: skip
    """What is left where `scaled_dot_product_attention` has no such argument."""
    mask = additive_mask(query, key, **_only_masks(options))
    group = query.shape[1] // key.shape[1]

    def forward() -> Any:
        k, v = (t.repeat_interleave(group, 1) if group > 1 else t for t in (key, value))
        scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ k.mT
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        if (term := _sum(mask, bias)) is not None:
            scores = scores + term
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
        weights = F.dropout(scores.softmax(-1)[..., : key.shape[2]], dropout_p)
        extras = [weights] * need_weights + ([scores.float().logsumexp(-1)] if need_lse else [])
        return (weights @ v, *extras) if extras else weights @ v

    return forward


def _only_masks(options: dict[str, Any]) -> dict[str, Any]:
    refuse(**{name: value for name, value in options.items() if name not in MASKS})
    return {name: value for name, value in options.items() if name in MASKS}


def _sum(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    """A bias has a gradient, so it joins the mask in each call."""
    return bias if mask is None else mask if bias is None else mask + bias


def flex(
    query: Tensor, key: Tensor, value: Tensor, *, dropout_p: float, bias: Tensor | None = None,
    scale: float | None = None, softcap: float | None = None, sinks: Tensor | None = None,
    need_lse: bool = False, documents: Tensor | None = None, **options: Any,
) -> Forward:  # fmt: skip
    from torch.nn.attention import flex_attention as torch_flex

    refuse(dropout_p=dropout_p)
    if query.is_cpu:  # where FlexAttention refuses gradients
        query, key, value = query.detach(), key.detach(), value.detach()
        bias = None if bias is None else bias.detach()

    def score_mod(score: Tensor, batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Any:
        if softcap is not None:
            score = softcap * torch.tanh(score / softcap)
        return score if bias is None else score + bias[0, head, row, column]

    lengths = query.shape[2], key.shape[2]
    settings: dict[str, Any] = {"scale": scale, "enable_gqa": query.shape[1] != key.shape[1]}
    if bias is not None or softcap is not None:
        settings["score_mod"] = score_mod
    if rules := list(_rules(*lengths, documents, **_only_masks(options))):
        rule = torch_flex.and_masks(*rules) if len(rules) > 1 else rules[0]
        settings["block_mask"] = torch_flex.create_block_mask(
            rule, len(query), None, *lengths, device=query.device
        )
    if sinks is not None or need_lse:
        settings["return_aux"] = torch_flex.AuxRequest(lse=True)

    def forward(query: Tensor, key: Tensor, value: Tensor) -> Any:
        result = torch_flex.flex_attention(query, key, value, **settings)
        if sinks is None:
            return (result[0], result[1].lse) if need_lse else result
        output, lse, sink = result[0], result[1].lse, sinks[:, None].float()
        output = (output * torch.sigmoid(lse - sink)[..., None]).to(output.dtype)
        return (output, lse.logaddexp(sink)) if need_lse else output

    return partial(compiled(forward), query, key, value)


def _rules(
    queries: int, keys: int, documents: Tensor | None, *, causal: bool = False,
    window: Window | None = None, key_padding_mask: Tensor | None = None,
    cache_lengths: Tensor | None = None, attend_mask: Tensor | None = None,
) -> Iterator[Callable[..., Tensor]]:  # fmt: skip
    """FlexAttention's `mask_mod` for each of these."""

    def diagonal(batch: Tensor, row: Tensor) -> Tensor:
        if cache_lengths is not None:
            return row + cache_lengths[batch] - queries
        return row if keys == queries else row + (keys - queries)

    left, right = window or (None, None)
    if causal or right == 0:
        yield lambda batch, head, row, column: column <= diagonal(batch, row)
    elif right is not None:
        yield lambda batch, head, row, column: column <= diagonal(batch, row) + right
    if left is not None:
        yield lambda batch, head, row, column: column >= diagonal(batch, row) - left
    if key_padding_mask is not None:
        yield lambda batch, head, row, column: ~key_padding_mask[batch, column]
    if cache_lengths is not None:
        yield lambda batch, head, row, column: column < cache_lengths[batch]
    if attend_mask is not None:
        yield lambda batch, head, row, column: attend_mask[batch, 0, row, column]
    if documents is not None:
        yield lambda batch, head, row, column: documents[row] == documents[column]


def flash_attn(
    module: str, query: Tensor, key: Tensor, value: Tensor, cache_lengths: Tensor | None = None,
    **options: Any,
) -> Forward:  # fmt: skip
    tokens_first = [tensor.transpose(1, 2) for tensor in (query, key, value)]
    name, options = "flash_attn_func", _flash_options(**options)
    if query.shape[2] == 1 and not query.requires_grad:
        name = "flash_attn_with_kvcache"
        options["cache_seqlens"] = None if cache_lengths is None else cache_lengths.int()
    else:
        refuse(cache_lengths=cache_lengths)
    attend = installed(module, name)
    return lambda: attend(*tokens_first, **options).transpose(1, 2)


def _flash_options(
    dropout_p: float, causal: bool = False, window: Window | None = None,
    scale: float | None = None, softcap: float | None = None, **others: Any,
) -> dict[str, Any]:  # fmt: skip
    """FlashAttention 2 and 3 share these, but for dropout, so only those in use are passed."""
    refuse(**others)
    sides = window and tuple(-1 if side is None else side for side in window)
    options = {"dropout_p": dropout_p, "causal": causal, "window_size": sides}
    options |= {"softmax_scale": scale, "softcap": softcap}
    return {name: value for name, value in options.items() if value}


# Packed self-attention: the offsets of the keys are those of the queries.


def packed(contender: Contender) -> Contender:
    def with_offsets(
        cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
        **inputs: Any,
    ) -> Forward:  # fmt: skip
        return contender(offsets=cu_seqlens_q, longest=max_seqlen_q, **inputs)

    return with_offsets


@packed
def jagged(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, *, dropout_p: float,
    causal: bool = False, scale: float | None = None, **others: Any,
) -> Forward:  # fmt: skip
    """`scaled_dot_product_attention` on nested tensors."""
    refuse(**others, key_heads=query.shape[1] != key.shape[1])
    if query.is_meta:  # where nothing can nest, so count the kernel that a GPU would end in
        return lambda: internals.efficient_varlen_attention(
            query[None], key[None], value[None], None, offsets, offsets, longest, longest,
            dropout_p, int(causal), query.requires_grad,
        )[0].squeeze(0)  # fmt: skip
    offsets = offsets.long()
    lengths: dict[str, Any] = {"min_seqlen": int(offsets.diff().min()), "max_seqlen": longest}

    def forward() -> Tensor:
        q, k, v = (
            torch.nested.nested_tensor_from_jagged(tensor, offsets, **lengths).transpose(1, 2)
            for tensor in (query, key, value)
        )
        output = F.scaled_dot_product_attention(q, k, v, None, dropout_p, causal, scale=scale)
        return output.transpose(1, 2).values()

    return forward


@packed
def padded(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int,
    causal: bool = False, window: Window | None = None, **options: Any,
) -> Forward:  # fmt: skip
    """Pads the sequences, attends with a mask, and packs the result."""
    positions = torch.arange(longest, device=offsets.device)
    real = positions < offsets.diff()[:, None]
    rows = (offsets[:-1, None] + positions) * real
    places = (~real).flatten().argsort(stable=True)[: len(query)]
    # Padding attends to itself, or a window would leave its rows empty.
    visible = real[:, None, :, None] == real[:, None, None, :]
    shaped = query.new_empty(0, 0, longest, 0)
    mask = additive_mask(shaped, shaped, causal=causal, window=window, attend_mask=visible)

    def forward() -> Any:
        q, k, v = (tensor[rows].transpose(1, 2) for tensor in (query, key, value))
        outputs = stock(query=q, key=k, value=v, bias=mask, **options)()
        return _each(lambda output: output.transpose(1, 2).flatten(0, 1)[places], outputs)

    return forward


def packed_stock(**inputs: Any) -> Forward:
    """Nested tensors, if they can express the call."""
    grouped = inputs["query"].shape[1] != inputs["key"].shape[1]
    nests = not (grouped or inputs.keys() & {"window", "softcap", "sinks", "need_lse"})
    nests &= not inputs["query"].is_cpu  # which has no kernel for them, and takes no causal mask
    return jagged(**inputs) if nests else padded(**inputs)


@packed
def varlen(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, *,
    causal: bool = False, window: Window | None = None, scale: float | None = None, **others: Any,
) -> Forward:  # fmt: skip
    refuse(**others)
    attend = installed("torch.nn.attention.varlen", "varlen_attn")
    left, right = (-1 if side is None else side for side in window or (None, None))
    options = {"scale": scale, "window_size": (left, 0 if causal else right)}
    if query.shape[1] != key.shape[1]:
        options["enable_gqa"] = True
    return partial(attend, query, key, value, offsets, offsets, longest, longest, **options)


def packed_flash_attn(module: str) -> Contender:
    @packed
    def contender(
        query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, **options: Any
    ) -> Forward:
        return partial(
            installed(module, "flash_attn_varlen_func"), query, key, value, cu_seqlens_q=offsets,
            cu_seqlens_k=offsets, max_seqlen_q=longest, max_seqlen_k=longest,
            **_flash_options(**options),
        )  # fmt: skip

    return contender


@packed
def packed_flex(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, **options: Any
) -> Forward:
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    forward = flex(q, k, v, documents=torch.repeat_interleave(offsets.diff()), **options)
    return lambda: _each(lambda output: output.squeeze(0).transpose(0, 1), forward())


def _each(function: Callable[[Tensor], Tensor], outputs: Any) -> Any:
    return function(outputs) if isinstance(outputs, Tensor) else tuple(map(function, outputs))
