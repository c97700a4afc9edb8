"""One call of each operation on random inputs, judged by the accuracy rule. `cases` picks them."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import accumulate
from typing import Any
from unittest import mock

import torch
import triton
from torch import Tensor

import fastattn
from fastattn.functional.attention import stacked_attention
from fastattn.functional.local_attention import local_attention
from fastattn.kernels import feed_forward as feed_forward_kernels
from fastattn.kernels.common.device import Gpu
from fastattn.reference import attention, cross_entropy, feed_forward, layer_norm
from fastattn.reference.additive_attention import additive_attention as additive_formula
from fastattn.reference.local_attention import local_attention as local_formula
from fastattn.testing.accuracy import Verdict, measure, tf32
from fastattn.testing.revealed_masks import add_layer_norm_keep, attention_keep, feed_forward_keep

Case = Callable[[str, int], list[Verdict]]

BF16 = torch.bfloat16
DROPOUT = 0.1


def full_size() -> bool:
    """Compiled kernels get inputs that fill their pipelines. The interpreter is too slow for it."""
    return not triton.knobs.runtime.interpret


def run_attention(
    features: list[str], dtype: torch.dtype, dim: int, queries: int, keys: int, device: str,
    seed: int,
) -> list[Verdict]:  # fmt: skip
    batch, key_heads = (3, 2) if full_size() else (1, 1)
    heads = key_heads * (4 if "grouped" in features else 1)
    random = partial(random_leaf, device, dtype)
    columns = torch.arange(keys, device=device)
    ends = keys - 3 - keys // 4 * torch.arange(batch, device=device)

    def scattered_mask() -> Tensor:
        """With whole tiles to skip, in its upper right corner."""
        corner = (torch.arange(queries, device=device)[:, None] < 128) & (columns >= 128)
        return (torch.rand(batch, 1, queries, keys, device=device) < 0.7) & ~corner

    arguments: dict[str, Callable[[], dict[str, Any]]] = {
        "plain": dict,
        "grouped": dict,
        # Such scores make each row one-hot, and leave only the values a gradient above rounding.
        "large-scores": lambda: {name: 100 * inputs[name].detach() for name in ("query", "key")},
        "causal": lambda: {"causal": True},
        "window": lambda: {"window": (keys // 3, 5)},
        "padding": lambda: {"key_padding_mask": columns >= ends[:, None]},
        "decoding": lambda: {"cache_lengths": ends},
        "mask": lambda: {"attend_mask": scattered_mask()},
        "bias": lambda: {"bias": random(1, heads, queries, keys)},
        "softcap": lambda: {"softcap": 2.0},
        "sinks": lambda: {"sinks": random(heads)},
        "weights": lambda: {"need_weights": True},
        "mean-weights": lambda: {"need_weights": True, "average_weights": True},
        "dropout": lambda: {"dropout_p": DROPOUT},
    }
    inputs: dict[str, Any] = {
        "query": random(batch, heads, queries, dim),
        "key": random(batch, key_heads, keys, dim),
        "value": random(batch, key_heads, keys, dim),
    }
    if "decoding" in features:
        inputs = {name: tensor.detach() for name, tensor in inputs.items()}
    for feature in features:
        inputs |= arguments[feature]()
    keep = None
    if "dropout" in features:
        keep = attention_keep((batch, heads, queries, keys), DROPOUT, device, seed)
    formula = partial(attention.unfused_attention, keep=keep)
    return measure(stacked_attention, formula, inputs, seed) + _kept_share(keep)


def run_packed(lengths: list[int], bound: int, device: str, seed: int) -> list[Verdict]:
    """`bound` is what the kernels are told of the longest length."""
    heads, longest = 2 if full_size() else 1, max(lengths)
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    inputs: dict[str, Any] = {
        name: random_leaf(device, BF16, sum(lengths), heads, 64)
        for name in ("query", "key", "value")
    }
    inputs |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    inputs |= {"max_seqlen_q": longest, "max_seqlen_k": longest}
    inputs |= {"causal": True, "dropout_p": DROPOUT}
    keep = attention_keep((len(lengths), heads, longest, longest), DROPOUT, device, seed)
    formula = partial(attention.varlen_attention, attend=attention.unfused_attention, keep=keep)

    def fused(**arguments: Any) -> Tensor:
        arguments.update(max_seqlen_q=bound, max_seqlen_k=bound)
        return fastattn.varlen_attention(**arguments)

    return measure(fused, formula, inputs, seed) + _kept_share(keep)


def run_rnn_attention(
    kind: str, dtype: torch.dtype, dim: int, queries: int, keys: int, device: str, seed: int
) -> list[Verdict]:
    batch = 16 if full_size() else 2 if queries > 1 else 8
    random = partial(random_leaf, device, dtype)
    scale = 10.0 if "large-inputs" in kind else dim**-0.25 if "dot" in kind else 1.0
    lengths = torch.linspace(keys, keys // 3, batch, device=device).long()
    inputs: dict[str, Any] = {
        "query": random(batch, queries, dim, scale=scale),
        "key": random(batch, keys, dim, scale=scale),
        "value": random(batch, keys, dim),
        "score_weight": None if "dot" in kind else random(dim, scale=dim**-0.5),
    }
    if "additive" in kind:
        inputs["key_padding_mask"] = torch.arange(keys, device=device) >= lengths[:, None]
        fused = partial(fastattn.additive_attention, need_weights=True)
        return measure(fused, additive_formula, inputs, seed)
    if "local-p" in kind:
        centres = torch.rand(batch, queries, device=device) * lengths[:, None]
        inputs["centres"] = centres.requires_grad_()
    inputs |= {"lengths": lengths, "half_window": 10, "step": 20, "need_weights": True}
    return measure(local_attention, local_formula, inputs, seed)


def run_feed_forward(
    activation: str, dtype: torch.dtype, size: str, device: str, seed: int
) -> list[Verdict]:
    # A product is fused if its sizes are multiples of 16, and else goes to cuBLAS.
    rows, width, hidden = {
        "small": (70, 512, 256) if full_size() else (70, 144, 80),
        "large": (4200, 512, 2048) if full_size() else (130, 144, 144),
        "unfused": (300 if full_size() else 35, 2056, 136),
    }[size]
    random = partial(random_leaf, device, dtype)
    inputs: dict[str, Any] = {
        "x": random(rows, width),
        "w1": random(hidden, width, scale=width**-0.5),
        "b1": random(hidden),
        "w2": random(width, hidden, scale=hidden**-0.5),
        "b2": random(width),
    }
    if activation == "relu":
        # Rounding may flip the sign of a pre-activation near zero, and with it a whole term of the
        # gradient. On this grid every sum is exact, and lies half a step from zero or more.
        with torch.no_grad():
            inputs["x"].round_()
            inputs["w1"].mul_(32).round_().div_(32)
            inputs["b1"].mul_(8).round_().div_(8).clamp_(-1, 1).add_(1 / 64)
    inputs |= {"activation": activation, "dropout_p": DROPOUT}
    keep = feed_forward_keep(inputs["x"], hidden, activation, DROPOUT, seed)
    # A batch that fills an H100 is too much to interpret. One multiprocessor is soon filled.
    tiny_card = mock.patch.object(feed_forward_kernels, "gpu", lambda _: Gpu(90, 1))
    with tiny_card if size == "large" and not full_size() else nullcontext():
        formula = partial(feed_forward.formula, keep=keep)
        return measure(fastattn.feed_forward, formula, inputs, seed) + _kept_share(keep)


def run_layer_norm(
    width: int, dtype: torch.dtype, stream: torch.dtype, pre_norm: bool, device: str, seed: int
) -> list[Verdict]:
    # On a GPU each program of backward then takes several tiles.
    rows = (2**22 if full_size() else 2**12) // width + 2
    inputs: dict[str, Any] = {
        "x": random_leaf(device, dtype, rows, width),
        "residual": random_leaf(device, stream, rows, width),
        "weight": random_leaf(device, stream, width),
        "bias": random_leaf(device, stream, width),
        "dropout_p": DROPOUT,
        "return_sum": pre_norm,
    }
    keep = add_layer_norm_keep(inputs["x"], DROPOUT, seed)
    formula = partial(layer_norm.formula, keep=keep)
    return measure(fastattn.add_layer_norm, formula, inputs, seed) + _kept_share(keep)


def run_loss(
    vocabulary: int, dtype: torch.dtype, reduction: str, device: str, seed: int
) -> list[Verdict]:
    # On a GPU the larger vocabulary takes several chunks of tokens.
    tokens, width = (4500, 512) if full_size() else (9, 32)
    target = torch.randint(vocabulary, (tokens,), device=device)
    target[::4] = -100
    inputs: dict[str, Any] = {
        "x": random_leaf(device, dtype, tokens, width),
        "weight": random_leaf(device, dtype, vocabulary, width, scale=width**-0.5),
        "bias": random_leaf(device, dtype, vocabulary),
        "target": target,
        "label_smoothing": 0.1,
        "reduction": reduction,
    }

    def loss(function: Callable[..., Tensor], **arguments: Any) -> Tensor:
        # The formula's error in one number can be nothing by chance, so a mean is judged rounded.
        result = function(**arguments)
        return result if result.dim() else result.to(arguments["x"].dtype)

    functions = fastattn.linear_cross_entropy, cross_entropy.linear_cross_entropy
    fused, formula = (partial(loss, function) for function in functions)
    return measure(fused, formula, inputs, seed)


def with_tf32(case: Case, device: str, seed: int) -> list[Verdict]:
    with tf32():
        return case(device, seed)


def _kept_share(keep: Tensor | None) -> list[Verdict]:
    """The formula is given the kernels' own mask, so the mask needs a check. Lists a failure."""
    if keep is None:
        return []
    deviation = math.sqrt(DROPOUT * (1 - DROPOUT) / keep.numel())
    error = abs(float(keep.float().mean()) - (1 - DROPOUT))
    verdict = Verdict("share kept by dropout", error, 6 * deviation)
    return [] if verdict.ok else [verdict]


def random_leaf(device: str, dtype: torch.dtype, *shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape, device=device) * scale).to(dtype).requires_grad_()
