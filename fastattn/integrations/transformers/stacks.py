"""A converted encoder's or decoder's call.

transformers' own `forward` still runs, with its embeddings, its loop and its last norm. This reads
the padding masks first, and hands the layers a `Route` in their place, so that no dense mask is
made. Where it can't, it stands back, and each layer sees what transformers gives it.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fastattn.backend import note, reaches_kernels
from fastattn.blocks.batch import Batch
from fastattn.blocks.guards import why_called
from fastattn.blocks.layer import Described
from fastattn.blocks.packing import Packing, Padded, between, is_padding, watched
from fastattn.blocks.sharded import is_sharded, original_type
from fastattn.blocks.weights import attribute
from fastattn.blocks.wrapped import placement
from fastattn.checks.layers import Masks
from fastattn.integrations.transformers import layers
from fastattn.integrations.transformers.blind import averages, averaging
from fastattn.integrations.transformers.classes import (
    Arguments,
    Converted,
    cache_of,
    call_stock,
    is_converted,
)
from fastattn.integrations.transformers.families import Stack
from fastattn.integrations.transformers.layers import ROUTE, Route
from fastattn.integrations.transformers.reader import is_recorder, why_unlike
from fastattn.integrations.transformers.tokens import (
    Positions,
    Rules,
    of_decoder,
    of_encoder,
    of_memory,
)

LOSS = "fastattn_loss"  # the keyword under which a head hands its stacks a `Loss`


class Loss:
    """A head's labels, for the `stack` whose output they score, and what its stacks then found."""

    def __init__(self, stack: Any, labels: Tensor) -> None:
        self.stack, self.labels = stack, labels
        self.has_arrived = False
        self.tokens: Packing | None = None  # of that stack, if it packed
        self.source: tuple[Tensor, Packing] | None = None  # an encoder's, with its mask


def is_stack(module: Any) -> bool:
    return isinstance(module, Converted) and isinstance(module._fastattn_row, Stack)


def is_causal(stack: Any) -> bool:
    causal = stack._fastattn_row.causal
    return bool(stack.config.is_decoder) if causal is None else causal


def tell(modules: Iterable[Any], **options: Any) -> bool:
    """Set these options of the stacks among `modules`. Returns whether there is one."""
    told = [module for module in modules if is_stack(module)]
    for stack in told:
        stack._fastattn_options = stack._fastattn_options._replace(**options)
    return bool(told)


def forward(stack: Any, arguments: Arguments) -> Any:
    loss, options, causal = arguments.pop(LOSS, None), stack._fastattn_options, is_causal(stack)
    if loss is not None and loss.stack is stack:
        loss.has_arrived = True

    reason = _why_another_loop(stack) or _why_not_this_call(stack, arguments, causal)
    members = [] if reason else list(attribute(stack, stack._fastattn_row.layers))
    found = reason or _described(members, arguments, causal, placement(stack))
    if isinstance(found, str):
        if options.unpad:
            note("unpad", "reference", f"the stack runs padded: {found}")
        return call_stock(stack, arguments)

    mask = arguments.get("attention_mask") if stack._fastattn_row.masked else None
    memory_mask = arguments.get("encoder_attention_mask")
    chain = [] if _is_watched(stack, members, arguments) else found
    route = None
    if options.unpad and _tokens(arguments) is not None:
        route = _packed(stack, found, arguments, causal, loss, chain)
    if route is None:
        own, cross = Masks(None, _padding(mask), causal), Masks(None, _padding(memory_mask), False)
        if averages(members[0], stack.config) and _tokens(arguments) is not None:
            own, cross = (averaging(masks, _tokens(arguments).shape[1]) for masks in (own, cross))
        # Whisper refuses any other length, and so does ViT unless it is told to interpolate.
        is_fixed = _tokens(arguments) is None and not arguments.get("interpolate_pos_encoding")
        route = Route(Batch(own, cross, is_fixed=is_fixed), None, None, chain)

    # transformers takes any 4-D mask as finished, and passes it on unread.
    if causal or mask is not None:
        finished = _tokens(arguments).new_empty((0, 0, 0, 0), dtype=torch.bool)
        arguments["attention_mask"] = finished
        if memory_mask is not None:
            arguments["encoder_attention_mask"] = finished
    result = call_stock(stack, arguments | {ROUTE: route})
    queries = route.queries
    if stack._fastattn_row.ends_in_norm and queries is not None and queries.rows is not None:
        assert queries.mask is not None
        return _refilled(result, is_padding(queries.mask))
    return result


def _refilled(result: Any, skipped: Tensor) -> Any:
    """A last norm makes the layers' small fill as large as a real state, so it is written again."""
    normed = result[0]
    filled = torch.where(skipped.to(normed.device)[..., None], layers.fill_like(normed), normed)
    filled = watched(filled, skipped, batch_first=True)

    def replaced(value: Any) -> Any:  # the recorded hidden states end in the same tensor
        if isinstance(value, tuple):
            return tuple(replaced(each) for each in value)
        return filled if value is normed else value

    if isinstance(result, tuple):
        return replaced(result)
    return type(result)(**{name: replaced(value) for name, value in result.items()})


def _tokens(arguments: Arguments) -> Any:
    """What gives the batch and the length. Images and sound have nothing of the kind."""
    tokens = arguments.get("input_ids")
    return arguments.get("inputs_embeds") if tokens is None else tokens


def _padding(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask == 0


def _why_another_loop(stack: Any) -> str | None:
    """Only transformers' own loop over the layers is known to pass a `Route` and a `Stream` on."""
    home = stack._fastattn_stock.__module__
    if stack._fastattn_stock.forward.__module__ != home:
        return "its class has been given another forward"
    if path := stack._fastattn_row.layers.rpartition(".")[0]:
        loop = attribute(stack, path)
        if reason := why_unlike(loop, home, type(loop).__name__, placement(stack)):
            return f"{path} has to be called: {reason}"
    return None


def _why_not_this_call(stack: Any, arguments: Arguments, causal: bool) -> str | None:
    config, tokens = stack.config, _tokens(arguments)
    if reason := layers.why_not_this_call(config, arguments):
        return reason
    if getattr(config, "is_causal", None) is not None:
        return "its config has is_causal"
    if cache_of(arguments) is not None or (causal and starts_cache(stack, arguments)):
        return "the call fills a cache"
    mask = arguments.get("attention_mask") if stack._fastattn_row.masked else None
    if mask is None and arguments.get("position_ids") is not None:
        return "position_ids without a mask may stand for packed sequences"
    memory_mask = arguments.get("encoder_attention_mask")
    if (causal and not _is_batch(tokens)) or not (
        _pads(mask, tokens) and _pads(memory_mask, arguments.get("encoder_hidden_states"))
    ):
        return "a mask is not (batch, length), beside tokens of that shape"
    return None


def starts_cache(stack: Any, arguments: Arguments) -> bool:
    checkpoints = getattr(stack, "gradient_checkpointing", False)
    if checkpoints and stack.training and torch.is_grad_enabled():  # transformers then keeps none
        return False
    asked = arguments.get("use_cache")
    return stack.config.use_cache if asked is None else asked


def _is_batch(tokens: Any) -> bool:
    return isinstance(tokens, Tensor) and tokens.dim() > 1 and tokens.numel() > 0


def _pads(mask: Any, tokens: Any) -> bool:
    return mask is None or (
        isinstance(mask, Tensor)
        and _is_batch(tokens)
        and mask.shape == tokens.shape[:2]
        and mask.device == tokens.device
    )


def _described(
    members: list[Any], arguments: Arguments, causal: bool, on: torch.device | None
) -> list[Described] | str:
    """The layers, or why one of them has to be called with transformers' own masks."""
    found: list[Described] = []
    for index, layer in enumerate(members):
        kind = original_type(layer)
        if not is_converted(kind):
            return f"layer {index} is a {kind.__name__}, which is not converted"
        if reason := why_called(layer, type(layer), idle=_is_harmless, on=on):
            return f"layer {index} has to be called: {reason}"
        # FSDP has yet to gather the weights, and the layer's memory is for when it has.
        found.append(layers.describe(layer, remember=not is_sharded(layer)))
        if obstacle := layers.why_unfused(layer, found[-1]):
            return f"{obstacle[0] or 'all'} of layer {index} has to be called: {obstacle[1]}"
        if not layers.fits(
            found[-1].part, _tokens(arguments), arguments.get("encoder_hidden_states")
        ):
            return f"the call's inputs are not those of layer {index}"
    if not members:
        return "it has no layers"
    if attribute(members[0], members[0]._fastattn_row.attention).is_causal != causal:
        return "its config and its layers disagree on causality"
    return found


def _is_harmless(hook: Any) -> bool:
    home = getattr(hook, "__module__", None) or ""
    return is_recorder(hook) or home.startswith("torch.distributed.fsdp.")


def _is_watched(stack: Any, members: list[Any], arguments: Arguments) -> bool:
    """Whether anything but the next layer may get a layer's output."""
    recorded = arguments.get("output_hidden_states", stack.config.output_hidden_states)
    if recorded or (stack.training and getattr(stack, "layerdrop", 0) > 0):
        return True
    return any(
        (layer.gradient_checkpointing and layer.training)
        or is_sharded(layer)
        or layer._compiled_call_impl is not None
        for layer in members
    )


def _packed(
    stack: Any, found: list[Described], arguments: Arguments, causal: bool, loss: Loss | None,
    chain: list[Described],
) -> Route | None:  # fmt: skip
    """The route over the real tokens alone, if there is one. `explain()` hears either way."""
    route = _choose(stack, found, arguments, causal, loss, chain)
    if isinstance(route, Padded):
        note("unpad", "reference", f"the stack runs padded: {route.reason}")
        return None
    if route.queries is None:
        note("unpad", "reference", "the stack runs padded: there is no padding")
    else:
        like = route.queries.offsets.new_empty(0, dtype=torch.float32)
        note("unpad", "triton" if reaches_kernels(like) else "reference", "the stack runs packed")
    if loss is not None and loss.stack is stack:
        loss.tokens = route.queries
    return route


def _choose(
    stack: Any, found: list[Described], arguments: Arguments, causal: bool, loss: Loss | None,
    chain: list[Described],
) -> Route | Padded:  # fmt: skip
    for index, each in enumerate(found):
        for part in each.opaque:
            if not part.tokenwise:
                return Padded(f"{part.module} of layer {index} has to be called: {part.reason}")
    options, mask = stack._fastattn_options, arguments.get("attention_mask")
    if options.why_padded:
        return Padded(options.why_padded)
    labels = loss.labels if loss is not None and loss.stack is stack else None
    like = _tokens(arguments)
    if labels is not None and labels.shape != like.shape[:2]:
        return Padded("the labels are not shaped as the tokens")
    ids, pad = arguments.get("input_ids"), getattr(stack.config, "pad_token_id", None)
    positions = Positions(
        like,
        _padding(mask),
        blank=None if ids is None or pad is None else ids == pad,
        ignored=None if labels is None else labels.to(like.device) == -100,
    )
    rules = Rules(
        options.token_budget,
        averages(attribute(stack, stack._fastattn_row.layers)[0], stack.config),
        has_bias=attribute(stack, stack._fastattn_row.layers)[0]._fastattn_row.is_t5,
        is_memory=options.is_memory,
    )
    own = (of_decoder if causal else of_encoder)(positions, rules)
    if isinstance(own, Padded):
        return own
    queries = own.packing
    if loss is not None and labels is None and mask is not None:  # saves the decoder a host sync
        loss.source = (mask, queries) if own.all_keys and rules.budget is None else None

    keys: Packing | Padded = queries
    memory, mask = arguments.get("encoder_hidden_states"), arguments.get("encoder_attention_mask")
    if loss is not None and loss.source is not None and loss.source[0] is mask and causal:
        keys = loss.source[1]
    elif memory is not None:
        keys = of_memory(Positions(memory, _padding(mask)), positions, rules)
    if isinstance(keys, Padded):
        return keys
    # A bias keeps attention on our kernels, where a batch like the others needs no new ones.
    if queries.rows is None and keys.rows is None and not rules.has_bias:
        return Route(Batch(Masks(None, None, causal), Masks(None, None, False)), None, None, chain)
    cross = None if memory is None else between(queries, keys, causal=False)
    return Route(Batch(own.sequences, cross), queries, keys, chain)
