"""What `fastattn check` runs. To cover a new operation, add its cases to `all_cases`.

A case is a function of a device and a seed that returns the accuracy rule's verdicts. It is large
enough on a GPU to fill every pipeline, and in the interpreter just large enough to take each tile.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cache, partial
from itertools import accumulate, product
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import fastattn
from fastattn.functional.attention import stacked_attention
from fastattn.functional.local_attention import local_attention
from fastattn.kernels import feed_forward as feed_forward_kernels
from fastattn.kernels.attention import tiles
from fastattn.kernels.device import Card, card
from fastattn.reference import attention, cross_entropy, feed_forward, layer_norm
from fastattn.reference.additive_attention import additive_attention as additive_formula
from fastattn.reference.local_attention import local_attention as local_formula
from fastattn.testing.accuracy import Verdict, measure, tf32
from fastattn.testing.revealed_masks import add_layer_norm_keep, feed_forward_keep

Case = Callable[[str, int], list[Verdict]]
Cases = Iterator[tuple[str, Case]]

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DTYPE_NAMES = {BF16: "bf16", FP16: "fp16", FP32: "fp32"}
HEAD_DIMS = (64, 128, 256)
DROPOUT = 0.1


@cache
def all_cases(device: str) -> dict[str, Case]:
    """By name. Those that take longest to compile come first, so that workers finish together."""
    return dict(
        [
            *_attention_tile_cases(device),
            *_attention_feature_cases(device),
            *_decoding_cases(device),
            *_rnn_attention_cases(device),
            *_feed_forward_cases(),
            *_layer_norm_cases(),
            *_loss_cases(),
        ]
    )


def _attention_tile_cases(device: str) -> Cases:
    """A case for each shape that brings some kernel a tile setting that it hasn't yet run with."""
    family = card(torch.device(device, 0)).family
    seen: set[tuple] = set()
    for dtype, dim, dense in product((FP32, BF16), HEAD_DIMS, (False, True)):
        long = _long(device, dtype)
        for queries, keys in product((long, 55, 25, 13), repeat=2):
            if queries == 13 and keys == long:  # that is decoding, which has tiles of its own
                continue
            shape = family, dim, dtype.itemsize, queries, keys, dense
            short = tiles.choose("grad_short", *shape)
            kernels: list[tiles.Kernel] = ["forward", "grad_query", "grad_key_value"]
            if queries <= short.queries and keys <= short.keys:
                kernels = ["forward", "grad_short"]
            if dense:
                kernels.append("scores")
            settings = {(k, dtype, dim, dense, tiles.choose(k, *shape)) for k in kernels}
            if not settings <= seen:
                seen |= settings
                features = "bias weights dropout" if dense else "padding dropout"
                yield _attention(features, dtype, dim, queries, keys)


def _attention_feature_cases(device: str) -> Cases:
    long, short = _long(device, BF16), _long(device, FP32)
    for dtype, dim in ((BF16, 64), (FP16, 128)):
        yield _attention("plain", dtype, dim, long, long)
        yield _attention("causal", dtype, dim, long, long)
    yield _attention("causal padding dropout", FP16, 64, long, long)
    yield _attention("causal padding dropout", BF16, 64, 25, 25)
    yield _attention("window grouped", BF16, 64, long, long)
    yield _attention("mask", FP16, 64, long, long)
    yield _attention("softcap sinks grouped", BF16, 64, short, short)
    yield _attention("padding mean-weights", BF16, 40, short, short)
    yield _attention("padding weights", BF16, 1000, 25, short)
    yield _attention("causal", FP32, 512, short, short)
    name, case = _attention("causal", FP32, 64, short, short)
    yield f"{name} tf32", partial(_with_tf32, case)
    yield "attention bf16 d64 packed causal dropout", partial(_run_packed, [long, 0, 1, 40])


def _decoding_cases(device: str) -> Cases:
    keys = 2100 if device == "cuda" else 530  # enough to be split among programs
    for dtype, dim in product((BF16, FP32), HEAD_DIMS):
        # Four heads share a tile, so one query takes the short tile and five take the tall one.
        sizes = {tiles.for_decoding(dim, dtype.itemsize, 4 * n): n for n in (5, 1)}
        for queries in sizes.values():
            yield _attention("decoding causal grouped", dtype, dim, queries, keys)


def _rnn_attention_cases(device: str) -> Cases:
    def case(kind: str, dtype: torch.dtype, dim: int, queries: int, keys: int) -> tuple[str, Case]:
        name = f"{kind} {DTYPE_NAMES[dtype]} a{dim} {queries}x{keys}"
        return name, partial(_run_rnn_attention, kind, dtype, dim, queries, keys)

    many, dim = (70, 512) if device == "cuda" else (9, 40)
    for keys in (25, 55, 136):  # each block of backward, and several blocks
        yield case("additive", BF16, dim, many, keys)
    yield case("additive large-inputs", BF16, dim, many, 25)  # which take the direct tanh
    yield case("additive", FP16, dim + 1, many, 25)
    name, strict = case("additive", FP32, dim, many, 25)
    yield from ((name, strict), (f"{name} tf32", partial(_with_tf32, strict)))
    for dtype, width in ((BF16, 512), (FP16, 40), (FP32, 1024)):
        yield case("additive", dtype, width, 1, 55)
    for kind in ("local-m dot", "local-p dot", "local-m concat", "local-p concat"):
        yield case(kind, BF16, dim, many, 55)
    yield case("local-p concat", FP32, 1024, 1, 55)


def _feed_forward_cases() -> Cases:
    def case(activation: str, dtype: torch.dtype, size: str) -> tuple[str, Case]:
        name = f"feed_forward {DTYPE_NAMES[dtype]} {activation} {size}"
        return name, partial(_run_feed_forward, activation, dtype, size)

    for activation, size in product(feed_forward.ACTIVATIONS, ("large", "small")):
        yield case(activation, BF16, size)
    for activation in ("relu", "gelu"):  # the smooth activations share their tiles
        yield case(activation, FP16, "large")
        yield case(activation, BF16, "unfused")
        yield from (case(activation, FP32, size) for size in ("large", "small", "unfused"))
    name, large = case("gelu", FP32, "large")
    yield f"{name} tf32", partial(_with_tf32, large)


def _layer_norm_cases() -> Cases:
    widths = (7, 16, 24, 64, 100, 256, 512, 768, 2048, 4096, 5000, 16384, 32768)  # one a tile
    for width, dtype in product(widths, (BF16, FP32)):
        name = f"add_layer_norm {DTYPE_NAMES[dtype]} w{width}"
        yield name, partial(_run_layer_norm, width, dtype, dtype, False)
    yield "add_layer_norm fp16 w512 pre-norm", partial(_run_layer_norm, 512, FP16, FP16, True)
    yield "add_layer_norm bf16 w512 mixed", partial(_run_layer_norm, 512, BF16, FP32, True)


def _loss_cases() -> Cases:
    """Many rows to a tile, and many tiles to a row. A mean makes its gradients in forward."""
    kinds = (BF16, "mean"), (BF16, "none"), (FP16, "none"), (FP32, "none")
    for (dtype, reduction), vocabulary in product(kinds, (100, 8201)):
        name = f"linear_cross_entropy {DTYPE_NAMES[dtype]} v{vocabulary} {reduction}"
        yield name, partial(_run_loss, vocabulary, dtype, reduction)


def _long(device: str, dtype: torch.dtype) -> int:
    """A length past the largest tile. On a GPU it is past the deepest pipeline too."""
    return 648 if device == "cuda" else 40 if dtype == FP32 else 136


def _attention(
    features: str, dtype: torch.dtype, dim: int, queries: int, keys: int
) -> tuple[str, Case]:
    name = f"attention {DTYPE_NAMES[dtype]} d{dim} {queries}x{keys} {features}"
    return name, partial(_run_attention, features.split(), dtype, dim, queries, keys)


def _run_attention(
    features: list[str], dtype: torch.dtype, dim: int, queries: int, keys: int, device: str,
    seed: int,
) -> list[Verdict]:  # fmt: skip
    batch, key_heads = (3, 2) if device == "cuda" else (1, 1)
    heads = key_heads * (4 if "grouped" in features else 1)
    random = partial(_random, device, dtype)
    columns = torch.arange(keys, device=device)
    ends = keys - 3 - keys // 4 * torch.arange(batch, device=device)

    def scattered_mask() -> Tensor:
        """With whole tiles to skip, in its upper right corner."""
        corner = (torch.arange(queries, device=device)[:, None] < 128) & (columns >= 128)
        return (torch.rand(batch, 1, queries, keys, device=device) < 0.7) & ~corner

    arguments: dict[str, Callable[[], dict[str, Any]]] = {
        "plain": dict,
        "grouped": dict,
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
        keep = attention_keep(batch, heads, queries, keys, device, seed)
    formula = partial(attention.unfused_attention, keep=keep)
    return measure(stacked_attention, formula, inputs, seed) + _kept_share(keep)


def _run_packed(lengths: list[int], device: str, seed: int) -> list[Verdict]:
    heads, longest = 2 if device == "cuda" else 1, max(lengths)
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    inputs: dict[str, Any] = {
        name: _random(device, BF16, sum(lengths), heads, 64) for name in ("query", "key", "value")
    }
    inputs |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    inputs |= {"max_seqlen_q": longest, "max_seqlen_k": longest}
    inputs |= {"causal": True, "dropout_p": DROPOUT}
    keep = attention_keep(len(lengths), heads, longest, longest, device, seed)
    formula = partial(attention.varlen_attention, attend=attention.unfused_attention, keep=keep)
    return measure(fastattn.varlen_attention, formula, inputs, seed) + _kept_share(keep)


@cache
def attention_keep(
    batch: int, heads: int, queries: int, keys: int, device: str, seed: int
) -> Tensor:
    """The mask that a call draws: with equal scores, the weights that dropout left above zero."""
    query, key = (
        torch.zeros(batch, heads, length, 16, dtype=FP16, device=device)
        for length in (queries, keys)
    )
    torch.manual_seed(seed)
    return fastattn.attention(query, key, key, dropout_p=DROPOUT, need_weights=True)[1] != 0


def _run_rnn_attention(
    kind: str, dtype: torch.dtype, dim: int, queries: int, keys: int, device: str, seed: int
) -> list[Verdict]:
    batch = 16 if device == "cuda" else 2 if queries > 1 else 8
    random = partial(_random, device, dtype)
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


def _run_feed_forward(
    activation: str, dtype: torch.dtype, size: str, device: str, seed: int
) -> list[Verdict]:
    on_gpu = device == "cuda"
    # A product is fused if its sizes are multiples of 16, and else goes to cuBLAS.
    rows, width, hidden = {
        "small": (70, 512, 256) if on_gpu else (70, 144, 80),
        "large": (4200, 512, 2048) if on_gpu else (130, 144, 144),
        "unfused": (300 if on_gpu else 35, 2056, 136),
    }[size]
    random = partial(_random, device, dtype)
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
    tiny_card = mock.patch.object(feed_forward_kernels, "card", lambda _: Card(90, 1))
    with tiny_card if size == "large" and not on_gpu else nullcontext():
        formula = partial(feed_forward.formula, keep=keep)
        return measure(fastattn.feed_forward, formula, inputs, seed) + _kept_share(keep)


def _run_layer_norm(
    width: int, dtype: torch.dtype, stream: torch.dtype, pre_norm: bool, device: str, seed: int
) -> list[Verdict]:
    # On a GPU each program of backward then takes several tiles.
    rows = (2**22 if device == "cuda" else 2**12) // width + 2
    inputs: dict[str, Any] = {
        "x": _random(device, dtype, rows, width),
        "residual": _random(device, stream, rows, width),
        "weight": _random(device, stream, width),
        "bias": _random(device, stream, width),
        "dropout_p": DROPOUT,
        "return_sum": pre_norm,
    }
    keep = add_layer_norm_keep(inputs["x"], DROPOUT, seed)
    formula = partial(layer_norm.formula, keep=keep)
    return measure(fastattn.add_layer_norm, formula, inputs, seed) + _kept_share(keep)


def _run_loss(
    vocabulary: int, dtype: torch.dtype, reduction: str, device: str, seed: int
) -> list[Verdict]:
    # On a GPU the larger vocabulary takes several chunks of tokens.
    tokens, width = (4500, 512) if device == "cuda" else (9, 32)
    target = torch.randint(vocabulary, (tokens,), device=device)
    target[::4] = -100
    inputs: dict[str, Any] = {
        "x": _random(device, dtype, tokens, width),
        "weight": _random(device, dtype, vocabulary, width, scale=width**-0.5),
        "bias": _random(device, dtype, vocabulary),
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


def _with_tf32(case: Case, device: str, seed: int) -> list[Verdict]:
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


def _random(device: str, dtype: torch.dtype, *shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape, device=device) * scale).to(dtype).requires_grad_()
