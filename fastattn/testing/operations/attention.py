"""`attention` and `varlen_attention`, which share their kernels and so their cases."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, product
from typing import Any

import torch
from torch import Tensor

import fastattn
from fastattn.functional.attention import stacked_attention
from fastattn.kernels.attention import tiles
from fastattn.kernels.common.device import gpu
from fastattn.reference import attention as reference
from fastattn.testing.accuracy import Verdict
from fastattn.testing.operations.case import (
    BF16,
    DROPOUT,
    DTYPE_NAMES,
    FP16,
    FP32,
    Case,
    Cases,
    full_size,
    random_leaf,
    with_tf32,
)
from fastattn.testing.operations.entry import Operation, Sample
from fastattn.testing.revealed_masks import attention_keep

HEAD_DIMS = (64, 128, 256)


def projected(sample: Sample) -> dict[str, Any]:
    """The query, key and value, each (batch, heads, length, width)."""
    width = sample.source.shape[2]
    return {
        "query": sample.target[:, None] * sample.parameter(sample.heads, 1, width),
        "key": sample.source[:, None] * sample.parameter(sample.key_heads, 1, width),
        "value": sample.source[:, None] * sample.parameter(sample.key_heads, 1, width),
    }


def keep(inputs: dict[str, Any], seed: int) -> Tensor:
    query, key = inputs["query"], inputs["key"]
    scores = *query.shape[:3], key.shape[2]
    return attention_keep(scores, inputs["dropout_p"], query.device, seed)


def _options(sample: Sample) -> dict[str, Any]:
    return {
        "causal": True,
        "window": (2, 0),
        "scale": 0.5,
        "dropout_p": sample.dropout_p,
        "softcap": 9.0,
        "sinks": sample.parameter(sample.heads),
        "need_lse": True,
    }


def _example(sample: Sample) -> dict[str, Any]:
    source, target, padding = sample.source, sample.target, sample.padding
    distances = target[:, None, :, :1] - source[:, None, None, :, 0]
    bias = distances * sample.parameter(sample.heads, 1, 1)
    return {
        **projected(sample),
        **_options(sample),
        "key_padding_mask": padding,
        "cache_lengths": source.shape[1] - padding[:, -1].long(),
        "attend_mask": (distances < 1).repeat(1, sample.heads, 1, 1),
        "bias": bias,
        "need_weights": True,
    }


def _varlen_example(sample: Sample) -> dict[str, Any]:
    (batch, keys, _), queries = sample.source.shape, sample.target.shape[1]
    sequences = torch.arange(batch + 1, device=sample.source.device)
    return {
        **{name: heads.transpose(1, 2).flatten(0, 1) for name, heads in projected(sample).items()},
        **_options(sample),
        "cu_seqlens_q": sequences * queries,
        "cu_seqlens_k": sequences * keys,
        "max_seqlen_q": queries,
        "max_seqlen_k": keys,
    }


def _varlen_keep(inputs: dict[str, Any], seed: int) -> Tensor:
    query, sequences = inputs["query"], len(inputs["cu_seqlens_q"]) - 1
    scores = sequences, query.shape[1], inputs["max_seqlen_q"], inputs["max_seqlen_k"]
    return attention_keep(scores, inputs["dropout_p"], query.device, seed)


def _cases(device: str) -> Cases:
    yield from _tile_cases(device)
    yield from _feature_cases()
    yield from _decoding_cases()


def _tile_cases(device: str) -> Cases:
    """A case for each shape that brings some kernel a tile setting that it hasn't yet run with."""
    family = gpu(place := torch.device(device, 0)).family
    seen: set[tuple] = set()
    for dtype, dim, dense in product((FP32, BF16), HEAD_DIMS, (False, True)):
        long = _long(dtype)
        for queries, keys in product((long, 55, 25, 13), repeat=2):
            shape = tiles.Shape(
                family, dim, dtype.itemsize, queries, keys, dense=dense, drops=True, device=place
            )
            short = tiles.choose("grad_short", shape)
            kernels: list[tiles.Kernel] = ["forward", "grad_query", "grad_key_value"]
            if queries <= short.queries and keys <= short.keys:
                kernels = ["forward", "grad_short"]
            if dense:
                kernels.append("scores")
            settings = {(k, dtype, dim, dense, tiles.choose(k, shape)) for k in kernels}
            if not settings <= seen:
                seen |= settings
                features = "bias weights dropout" if dense else "padding dropout"
                yield _case(features, dtype, dim, queries, keys)


def _feature_cases() -> Cases:
    long, short = _long(BF16), _long(FP32)
    for dtype, dim in ((BF16, 64), (FP16, 128)):
        yield _case("plain", dtype, dim, long, long)
        yield _case("causal", dtype, dim, long, long)
    yield _case("causal padding dropout", FP16, 64, long, long)
    yield _case("causal padding dropout", BF16, 64, 25, 25)
    yield _case("padding dropout", BF16, 64, long, 25)  # whose delta comes from the weights
    yield _case("window grouped", BF16, 64, long, long)
    yield _case("mask", FP16, 64, long, long)
    yield _case("softcap sinks grouped", BF16, 64, short, short)
    yield _case("padding mean-weights", BF16, 40, short, short)
    yield _case("padding weights", BF16, 1000, 25, short)
    yield _case("causal", FP32, 512, short, short)
    yield _case("mask dropout", FP16, 40, 13, 100)
    yield _case("padded-bias padding", BF16, 64, short, short - 3)
    if full_size():  # past 64 tiles, neighbours are skipped together
        yield _case("holes", BF16, 64, 25, 8300)
    yield _case("causal lse", BF16, 64, long, 100)  # its first queries see no key
    yield _case("causal large-scores", FP32, 40, short, short)
    for features, dim in (("causal", 64), ("padding dropout", 64), ("mask dropout", 256)):
        name, case = _case(features, FP32, dim, short, short)
        yield f"{name} tf32", partial(with_tf32, case)
    packed, many = "attention bf16 d64 packed causal dropout", [70, 0, 1, 40] * 10
    yield packed, partial(_run_packed, [long, 0, 1, 40], long, BF16, 64)
    yield f"{packed} searched", partial(_run_packed, many, sum(many), BF16, 64)
    for dtype, dim in ((BF16, 64), (FP16, 128), (BF16, 256), (FP32, 64)):
        name = f"attention {DTYPE_NAMES[dtype]} d{dim} packed sentences causal dropout"
        yield name, partial(_run_packed, [13, 0, 1, 40, 16, 17], 40, dtype, dim)


def _decoding_cases() -> Cases:
    keys = 2100 if full_size() else 530  # enough to be split among programs
    for dtype, dim in product((BF16, FP32), HEAD_DIMS):
        # Four heads share a tile, so one query takes the short tile and five take the tall one.
        sizes = {tiles.for_decoding(dim, dtype.itemsize, 4 * n): n for n in (5, 1)}
        for queries in sizes.values():
            yield _case("decoding causal grouped", dtype, dim, queries, keys)
    yield _case("decoding sinks grouped lse", BF16, 64, 1, keys)


def _long(dtype: torch.dtype) -> int:
    """A length past the largest tile. When compiled, it is past the deepest pipeline too."""
    return 648 if full_size() else 40 if dtype == FP32 else 136


def _case(features: str, dtype: torch.dtype, dim: int, queries: int, keys: int) -> tuple[str, Case]:
    name = f"attention {DTYPE_NAMES[dtype]} d{dim} {queries}x{keys} {features}"
    return name, partial(_run, features.split(), dtype, dim, queries, keys)


def _run(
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

    def padded_bias() -> Tensor:
        """Its rows are padded to whole vectors, with NaN."""
        rows = random(1, heads, queries, keys + -keys % 8).detach()
        rows[..., keys:] = torch.nan
        return rows[..., :keys].requires_grad_()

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
        "padded-bias": lambda: {"bias": padded_bias()},
        "holes": lambda: {"key_padding_mask": (columns + ends[:, None]) % 1500 > 900},
        "softcap": lambda: {"softcap": 2.0},
        "sinks": lambda: {"sinks": random(heads)},
        "weights": lambda: {"need_weights": True},
        "mean-weights": lambda: {"need_weights": True, "average_weights": True},
        "lse": lambda: {"need_lse": True},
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
    return OPERATION.measure(inputs, seed, through=stacked_attention)


def _run_packed(
    lengths: list[int], bound: int, dtype: torch.dtype, dim: int, device: str, seed: int
) -> list[Verdict]:
    """`bound` is what the kernels are told of the longest length."""
    heads, longest = 2 if full_size() else 1, max(lengths)
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    inputs: dict[str, Any] = {
        name: random_leaf(device, dtype, sum(lengths), heads, dim)
        for name in ("query", "key", "value")
    }
    inputs |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    inputs |= {"max_seqlen_q": longest, "max_seqlen_k": longest}
    inputs |= {"causal": True, "dropout_p": DROPOUT}

    def fused(**arguments: Any) -> Tensor:
        arguments.update(max_seqlen_q=bound, max_seqlen_k=bound)
        return fastattn.varlen_attention(**arguments)

    return VARLEN.measure(inputs, seed, through=fused)


OPERATION = Operation(
    function=fastattn.attention,
    formula=reference.unfused_attention,
    example=_example,
    keep=keep,
    cases=_cases,
    also_valid={
        "value": "longer 3, empty 3",
        "key_padding_mask": "double",
        "attend_mask": "scalar, fewer axes",
        "bias": "scalar, fewer axes, double",
        "scale": "negative",
        "sinks": "double",
    },
)
VARLEN = Operation(
    function=fastattn.varlen_attention,
    formula=partial(reference.varlen_attention, attend=reference.unfused_attention),
    example=_varlen_example,
    keep=_varlen_keep,
    cases=None,
    also_valid={
        "query": "longer 0",
        "value": "longer 2, empty 2",
        "scale": "negative",
        "sinks": "double",
    },
    also_valid_on_gpu={
        "query": "longer 0, empty 0",
        "max_seqlen_q": "zero",
        "max_seqlen_k": "zero",
    },
)
