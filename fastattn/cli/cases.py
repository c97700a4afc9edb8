"""What `fastattn check` runs. To cover a new operation, add its cases to `all_cases`.

A case is a function of a device and a seed that returns the accuracy rule's verdicts. When
compiled it fills every pipeline, and in the interpreter it is just large enough to take each tile.
"""

from collections.abc import Iterator
from functools import cache, partial
from itertools import product

import torch

from fastattn.cli import trials
from fastattn.cli.trials import Case, full_size
from fastattn.kernels.attention import tiles
from fastattn.kernels.common.device import gpu
from fastattn.reference import feed_forward

Cases = Iterator[tuple[str, Case]]

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DTYPE_NAMES = {BF16: "bf16", FP16: "fp16", FP32: "fp32"}
HEAD_DIMS = (64, 128, 256)


@cache
def all_cases(device: str) -> dict[str, Case]:
    """By name. Those that take longest to compile come first, so that workers finish together."""
    return dict(
        [
            *_attention_tile_cases(device),
            *_attention_feature_cases(),
            *_decoding_cases(),
            *_rnn_attention_cases(),
            *_feed_forward_cases(),
            *_layer_norm_cases(),
            *_loss_cases(),
        ]
    )


def _attention_tile_cases(device: str) -> Cases:
    """A case for each shape that brings some kernel a tile setting that it hasn't yet run with."""
    family = gpu(torch.device(device, 0)).family
    seen: set[tuple] = set()
    for dtype, dim, dense in product((FP32, BF16), HEAD_DIMS, (False, True)):
        long = _long(dtype)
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


def _attention_feature_cases() -> Cases:
    long, short = _long(BF16), _long(FP32)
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
    yield _attention("mask dropout", FP16, 40, 13, 100)
    yield _attention("causal large-scores", FP32, 40, short, short)
    for features, dim in (("causal", 64), ("padding dropout", 64), ("mask dropout", 256)):
        name, case = _attention(features, FP32, dim, short, short)
        yield f"{name} tf32", partial(trials.with_tf32, case)
    packed, many = "attention bf16 d64 packed causal dropout", [70, 0, 1, 40] * 10
    yield packed, partial(trials.run_packed, [long, 0, 1, 40], long)
    yield f"{packed} searched", partial(trials.run_packed, many, sum(many))


def _decoding_cases() -> Cases:
    keys = 2100 if full_size() else 530  # enough to be split among programs
    for dtype, dim in product((BF16, FP32), HEAD_DIMS):
        # Four heads share a tile, so one query takes the short tile and five take the tall one.
        sizes = {tiles.for_decoding(dim, dtype.itemsize, 4 * n): n for n in (5, 1)}
        for queries in sizes.values():
            yield _attention("decoding causal grouped", dtype, dim, queries, keys)


def _rnn_attention_cases() -> Cases:
    def case(kind: str, dtype: torch.dtype, dim: int, queries: int, keys: int) -> tuple[str, Case]:
        name = f"{kind} {DTYPE_NAMES[dtype]} a{dim} {queries}x{keys}"
        return name, partial(trials.run_rnn_attention, kind, dtype, dim, queries, keys)

    many, dim = (70, 512) if full_size() else (9, 40)
    for keys in (25, 55, 136):  # each block of backward, and several blocks
        yield case("additive", BF16, dim, many, keys)
    yield case("additive large-inputs", BF16, dim, many, 25)  # which take the direct tanh
    yield case("additive", FP16, dim + 1, many, 25)
    name, strict = case("additive", FP32, dim, many, 25)
    yield from ((name, strict), (f"{name} tf32", partial(trials.with_tf32, strict)))
    for dtype, width in ((BF16, 512), (FP16, 40), (FP32, 1024)):
        yield case("additive", dtype, width, 1, 55)
    for kind in ("local-m dot", "local-p dot", "local-m concat", "local-p concat"):
        yield case(kind, BF16, dim, many, 55)
    yield case("local-p concat", FP32, 1024, 1, 55)


def _feed_forward_cases() -> Cases:
    def case(activation: str, dtype: torch.dtype, size: str) -> tuple[str, Case]:
        name = f"feed_forward {DTYPE_NAMES[dtype]} {activation} {size}"
        return name, partial(trials.run_feed_forward, activation, dtype, size)

    for activation, size in product(feed_forward.ACTIVATIONS, ("large", "small")):
        yield case(activation, BF16, size)
    for activation in ("relu", "gelu"):  # the smooth activations share their tiles
        yield case(activation, FP16, "large")
        yield case(activation, BF16, "unfused")
        yield from (case(activation, FP32, size) for size in ("large", "small", "unfused"))
    name, large = case("gelu", FP32, "large")
    yield f"{name} tf32", partial(trials.with_tf32, large)


def _layer_norm_cases() -> Cases:
    widths = (7, 16, 24, 64, 100, 256, 512, 768, 2048, 4096, 5000, 16384, 32768)  # one a tile
    for width, dtype in product(widths, (BF16, FP32)):
        name = f"add_layer_norm {DTYPE_NAMES[dtype]} w{width}"
        yield name, partial(trials.run_layer_norm, width, dtype, dtype, False)
    yield "add_layer_norm fp16 w512 pre-norm", partial(trials.run_layer_norm, 512, FP16, FP16, True)
    yield "add_layer_norm bf16 w512 mixed", partial(trials.run_layer_norm, 512, BF16, FP32, True)


def _loss_cases() -> Cases:
    """Many rows to a tile, and many tiles to a row. A mean makes its gradients in forward."""
    kinds = (BF16, "mean"), (BF16, "none"), (FP16, "none"), (FP32, "none")
    for (dtype, reduction), vocabulary in product(kinds, (100, 8201)):
        name = f"linear_cross_entropy {DTYPE_NAMES[dtype]} v{vocabulary} {reduction}"
        yield name, partial(trials.run_loss, vocabulary, dtype, reduction)


def _long(dtype: torch.dtype) -> int:
    """A length past the largest tile. When compiled, it is past the deepest pipeline too."""
    return 648 if full_size() else 40 if dtype == FP32 else 136


def _attention(
    features: str, dtype: torch.dtype, dim: int, queries: int, keys: int
) -> tuple[str, Case]:
    name = f"attention {DTYPE_NAMES[dtype]} d{dim} {queries}x{keys} {features}"
    return name, partial(trials.run_attention, features.split(), dtype, dim, queries, keys)
