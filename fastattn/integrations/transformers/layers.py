"""A converted layer's call.

A stack that has read the masks hands its layers a `Route`. Without one, a layer goes by the masks
among its own arguments. Whatever its `Block` doesn't describe runs transformers' `forward`.
"""

from typing import Any

import torch
from torch import Tensor

from fastattn.backend import note
from fastattn.blocks.batch import Batch
from fastattn.blocks.block import Block, Linear, Opaque
from fastattn.blocks.layer import Described, described, drop_description, run_layer
from fastattn.blocks.packing import Packing, pack, unpack
from fastattn.blocks.stream import Stream, total
from fastattn.blocks.weights import attribute
from fastattn.checks.layers import Masks
from fastattn.integrations.transformers.blind import averages, averaging, with_position_bias
from fastattn.integrations.transformers.cache import LayerCache, position_bias, why_unusable
from fastattn.integrations.transformers.classes import Arguments, cache_of, call_stock
from fastattn.integrations.transformers.masks import Pattern
from fastattn.integrations.transformers.reader import Mismatch, Reader

ROUTE = "fastattn_route"  # the keyword, which a stack's `forward` passes on like any other

IMPLEMENTATIONS = "sdpa", "eager", "fastattn"
# transformers passes these on to the attention function, where they change the result.
ATTENTION_OPTIONS = frozenset((
    "is_causal", "cu_seq_lens_q", "cu_seq_lens_k", "sliding_window", "softcap", "s_aux", "head_mask"
))  # fmt: skip
FLOAT16_LIMIT = torch.finfo(torch.float16).max - 1000
# Over skipped padding. Sums hardly notice it, and unlike zeros it can be divided by its norm. Its
# signs alternate, or a LayerNorm would make zeros of it. Float16 just holds its square.
FILL = 2.0**-12


class Route:
    """What a stack has worked out for one call of its layers.

    `chain` has their descriptions, unless something looks at what passes between them. They then
    hand on a `Stream`, which stays packed. Otherwise each takes and returns a padded tensor.
    """

    def __init__(
        self, batch: Batch, queries: Packing | None, keys: Packing | None, chain: list[Described]
    ) -> None:
        self.batch, self.queries, self.keys, self.chain = batch, queries, keys, chain
        self.done = 0  # of the chain's layers


def describe(layer: Any, remember: bool = True) -> Described[Any]:
    """Its part is a `Block`, or else the `Opaque` module that keeps the whole layer unfused."""
    found = described(layer, _describe, remember)
    if remember and not torch.compiler.is_compiling() and _is_resized(layer, found):
        drop_description(layer)
        return described(layer, _describe, remember)
    return found


def _is_resized(layer: Any, found: Described[Any]) -> bool:
    """Heads that are pruned through `.data` change nothing that a snapshot holds."""
    if isinstance(found.part, Opaque):
        return False
    weights: Any = found.weights(layer)
    for attention in found.part.attentions:
        width = attention.heads * attention.head_dim
        query, out = attention.projections[0], attention.out
        if type(query) is Linear and weights[query.weight].shape[0] != width:
            return True
        if type(out) is Linear and weights[out.weight].shape[-1] != width:
            return True
    return False


def _describe(layer: Any) -> Block | Opaque:
    row, stock = layer._fastattn_row, layer._fastattn_stock
    read = Reader(layer, stock.__module__, row.prefix)
    try:
        if stock.forward.__module__ != stock.__module__:
            raise Mismatch("", "its class has been given another forward")
        block = row.describe(read)
        read.check_complete()
    except Mismatch as mismatch:
        return Opaque("layer", mismatch.args[0], mismatch.args[1], call_stock)
    except AttributeError as error:
        return Opaque("layer", "", f"it is not built as its family is: {error}", call_stock)
    return block


def why_unfused(layer: Any, found: Described[Any]) -> tuple[str, str] | None:
    """The module and the reason, if no call of this layer is fused as things stand."""
    if isinstance(found.part, Opaque):
        return found.part.module, found.part.reason
    if layer._fastattn_row.is_t5:
        dtypes = [weight.dtype for weight in found.weights(layer).values() if weight is not None]
        if torch.float16 in dtypes or any(dtype != dtypes[0] for dtype in dtypes):
            return "", "in float16 or in mixed dtypes, T5 clamps and casts between its parts"
    return None


def why_not_this_call(config: Any, arguments: Arguments) -> str | None:
    if arguments.get("output_attentions", config.output_attentions):
        return "the call asks for its attention weights"
    if config._attn_implementation not in IMPLEMENTATIONS:
        return f"its attn_implementation is {config._attn_implementation!r}"
    for name, value in arguments.items():
        if name in ATTENTION_OPTIONS and value is not None:
            return f"the call has {name}"
    return None


def fits(block: Block, x: Tensor, memory: Any) -> bool:
    """Whether there is a memory just where it is attended, with a row for each of `x`."""
    if len(block.sublayers) == 2:
        return memory is None
    return isinstance(memory, Tensor) and memory.dim() == 3 and memory.shape[0] == x.shape[0]


def forward(layer: Any, arguments: Arguments) -> Any:
    route = arguments.pop(ROUTE, None)
    if route is None:
        return _alone(layer, arguments)
    x, queries, batch = arguments["hidden_states"], route.queries, route.batch
    bias = arguments.get("position_bias")
    if isinstance(x, Stream):
        stream = x
    else:
        stream = Stream(x if queries is None else pack(x, queries))
        # These come from the arguments, where checkpointing and FSDP expect what has a gradient.
        if (memory := arguments.get("encoder_hidden_states")) is not None:
            batch = batch._replace(memory=pack(memory, route.keys) if route.keys else memory)
        if layer._fastattn_row.is_t5:
            longest = x.shape[1] if queries is None else min(queries.longest, len(stream.residual))
            bias = _bias(layer, arguments, longest)
            batch = with_position_bias(batch, bias, _config(layer)._attn_implementation == "sdpa")

    if route.chain:
        found = route.chain[route.done]
        route.batch, route.done = batch, route.done + 1
    elif isinstance((found := describe(layer)).part, Opaque):
        raise RuntimeError(
            f"{found.part.module} of a {type(layer).__name__} changed while its model was running: "
            f"{found.part.reason}"
        )
    followed = route.done < len(route.chain)
    stream = _run(layer, found, stream, batch, followed)
    if followed:
        return _returned(layer, stream, bias)
    output = total(stream)
    if queries is not None:
        output = unpack(output, queries, None if queries.rows is None else fill_like(output))
    return _returned(layer, output, bias)


def fill_like(like: Tensor) -> Tensor:
    fill = like.new_full(like.shape[-1:], FILL)
    fill[::2] = -FILL
    return fill


def _config(layer: Any) -> Any:
    return attribute(layer, layer._fastattn_row.attention).config


def _alone(layer: Any, arguments: Arguments) -> Any:
    found = describe(layer)
    if obstacle := why_unfused(layer, found):
        return _unfused(layer, arguments, *obstacle)
    attention = attribute(layer, layer._fastattn_row.attention)
    x, memory = arguments.get("hidden_states"), arguments.get("encoder_hidden_states")
    if reason := why_not_this_call(attention.config, arguments):
        return _unfused(layer, arguments, "", reason)
    if not (isinstance(x, Tensor) and x.dim() == 3 and fits(found.part, x, memory)):
        return _unfused(layer, arguments, "", "the call's inputs are not those of its block")
    if arguments.get("encoder_decoder_position_bias") is not None:
        return _unfused(layer, arguments, "", "the call has a bias for its cross-attention")

    cache, mask = cache_of(arguments), arguments.get("attention_mask")
    own = _masks(mask, attention.is_causal)
    cross = _masks(arguments.get("encoder_attention_mask"), causal=False)
    is_eager = attention.config._attn_implementation == "eager"
    if is_eager and mask is None and attention.is_causal:
        reason = "eager attention without a mask is not causal"
    elif is_eager and isinstance(mask, Tensor) and mask.dtype == torch.bool:
        reason = "eager attention adds even a bool mask to its scores"
    elif cache is not None:
        reason = why_unusable(cache, memory is not None)
    elif own is None or cross is None:
        reason = "only its attention function can read this mask"
    if reason is not None:
        return _unfused(layer, arguments, "", reason)

    bias = _bias(layer, arguments, x.shape[1]) if layer._fastattn_row.is_t5 else None
    if cache is not None:
        batch = Batch(Masks(None, None, False), cache=LayerCache(arguments, bias))
    else:
        assert own is not None and cross is not None
        if averages(layer, attention.config):
            own, cross = averaging(own, x.shape[1]), averaging(cross, x.shape[1])
        was_bool = isinstance(mask, Tensor) and mask.dtype == torch.bool
        batch = with_position_bias(Batch(own, cross, memory), bias, was_bool)
    return _returned(layer, total(_run(layer, found, Stream(x), batch, False)), bias)


def _unfused(layer: Any, arguments: Arguments, module: str, reason: str) -> Any:
    name = ".".join(filter(None, (type(layer).__name__, module)))
    note("layer", "reference", f"{name} has to be called: {reason}")
    return call_stock(layer, arguments)


def _masks(mask: Any, causal: bool) -> Masks | None:
    """A mask that transformers has made decides alone. Without one, the module does."""
    if mask is None:
        return Masks(None, None, causal)
    if isinstance(mask, Pattern):
        simple = mask.window is None and mask.cache_lengths is None and mask.packing is None
        return Masks(None, mask.padding, mask.causal) if simple else None
    if not isinstance(mask, Tensor) or mask.dim() != 4:
        return None
    return Masks(~mask if mask.dtype == torch.bool else mask, None, False)


def _bias(layer: Any, arguments: Arguments, length: int) -> Tensor | None:
    if (given := arguments.get("position_bias")) is not None:
        return given
    attention = attribute(layer, layer._fastattn_row.attention)
    return position_bias(attention, length, cache_of(arguments), arguments["hidden_states"])


def _run(layer: Any, found: Described[Any], stream: Stream, batch: Batch, followed: bool) -> Stream:
    stream = run_layer(layer, found, stream, batch, type(layer).__name__, followed)
    if layer._fastattn_row.clamps and stream.residual.dtype == torch.float16:
        return Stream(total(stream).clamp(-FLOAT16_LIMIT, FLOAT16_LIMIT))
    return stream


def _returned(layer: Any, output: Tensor | Stream, bias: Tensor | None) -> Any:
    return (output, bias, None) if layer._fastattn_row.is_t5 else output
