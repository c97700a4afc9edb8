"""Inputs for attention, and the accuracy rule applied to it."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fastattn
from fastattn.reference import attention as reference
from fastattn.testing.accuracy import assert_accurate
from tests.helpers import DEVICE, randn


def qkv(queries=20, keys=40, dim=16, *, batch=1, heads=1, key_heads=None, value_dim=None, **like):
    key_heads = key_heads or heads
    return {
        "query": randn(batch, heads, queries, dim, **like),
        "key": randn(batch, key_heads, keys, dim, **like),
        "value": randn(batch, key_heads, keys, value_dim or dim, **like),
    }


def tensor(values, **options):
    return torch.tensor(values, device=DEVICE, **options)


def torchs(*args, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, **options)


def right_padding(lengths, keys):
    return torch.arange(keys, device=DEVICE) >= tensor(lengths)[:, None]


def as_float(padding, dtype=torch.float32):
    return torch.zeros_like(padding, dtype=dtype).masked_fill(padding, -torch.inf)


def dropout_mask(batch, heads, queries, keys, p, seed=0):
    """The kernels' mask after `manual_seed(seed)`: with V the identity, the output shows it."""
    zeros = torch.zeros(batch, heads, queries + keys, 1, device=DEVICE)
    identity = torch.eye(keys, device=DEVICE).expand(batch, heads, keys, keys)
    torch.manual_seed(seed)
    with fastattn.use_backend("triton"):
        return fastattn.attention(zeros[:, :, keys:], zeros[:, :, :keys], identity, dropout_p=p) > 0


def check(inputs, function=fastattn.attention, **options):
    """Hold outputs and every gradient to the accuracy rule, under the kernels' own dropout mask."""
    inputs = inputs | options
    keep = None
    if inputs.get("dropout_p") and inputs["key"].shape[2]:
        keep = dropout_mask(*inputs["query"].shape[:3], inputs["key"].shape[2], inputs["dropout_p"])
    assert_accurate(
        function, lambda **given: reference.unfused_attention(**given, keep=keep), inputs
    )


def one_by_one(query, key, value, cu_seqlens_q, cu_seqlens_k, keep=None, **options):
    """Packed attention as a loop over its sequences."""
    del options["max_seqlen_q"], options["max_seqlen_k"]
    output = query.new_zeros(*query.shape[:2], value.shape[2])
    wide = torch.promote_types(query.dtype, torch.float32)
    lse = query.new_full(query.shape[:2], -torch.inf, dtype=wide)
    need_lse = options.pop("need_lse", False)
    for i in range(len(cu_seqlens_q) - 1):
        rows, columns = (slice(*ends[i : i + 2].tolist()) for ends in (cu_seqlens_q, cu_seqlens_k))
        q, k, v = (t.transpose(0, 1)[None] for t in (query[rows], key[columns], value[columns]))
        kept = None if keep is None else keep[i : i + 1, :, : q.shape[2], : k.shape[2]]
        results = reference.unfused_attention(q, k, v, keep=kept, need_lse=True, **options)
        output[rows], lse[rows] = (result[0].transpose(0, 1) for result in results)
    return (output, lse) if need_lse else output


def packed(query_lengths, key_lengths, dim=16, heads=1, key_heads=None, margin=0, **like):
    """Arguments of `varlen_attention`, with `margin` rows outside every sequence at each end."""
    offsets = [
        tensor([margin, *lengths]).cumsum(0).int() for lengths in (query_lengths, key_lengths)
    ]
    key_shape = (sum(key_lengths) + 2 * margin, key_heads or heads, dim)
    return {
        "query": randn(sum(query_lengths) + 2 * margin, heads, dim, **like),
        "key": randn(*key_shape, **like),
        "value": randn(*key_shape, **like),
        "cu_seqlens_q": offsets[0],
        "cu_seqlens_k": offsets[1],
        "max_seqlen_q": max(query_lengths),
        "max_seqlen_k": max(key_lengths),
    }


def check_packed(inputs, **options):
    inputs = inputs | options
    keep = None
    if inputs.get("dropout_p"):
        shape = len(inputs["cu_seqlens_q"]) - 1, inputs["query"].shape[1]
        keep = dropout_mask(
            *shape, inputs["max_seqlen_q"], inputs["max_seqlen_k"], inputs["dropout_p"]
        )
    assert_accurate(
        fastattn.varlen_attention, lambda **given: one_by_one(**given, keep=keep), inputs
    )


def results(inputs, function=fastattn.attention, **options):
    """The output, then the gradient of each input that wants one, for a fixed incoming gradient."""
    inputs = inputs | options
    output = function(**inputs)
    leaves = [value for value in inputs.values() if getattr(value, "requires_grad", False)]
    incoming = torch.arange(output.numel(), device=DEVICE).view(output.shape).cos().to(output)
    return output, *torch.autograd.grad(output, leaves, incoming)


def assert_identical(first, second):
    for a, b in zip(first, second, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=0)
