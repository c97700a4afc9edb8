"""A converted encoder's or decoder's call.

The model's own `forward` still runs, with its embeddings, its loop and its last norm. This reads
the padding masks first, and hands the layers a `Route` in their place, so that no dense mask is
made. Where it can't, it falls back, and each layer sees what transformers gives it.
"""

import operator
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastattn.backend import active_transform, note, reaches_kernels
from fastattn.blocks.batch import Batch, Sequences
from fastattn.blocks.block import opaque_parts, rates_of
from fastattn.blocks.graphs.cache import note_uncaptured
from fastattn.blocks.guards import why_called
from fastattn.blocks.masks import why_unreadable
from fastattn.blocks.packing import Packing, Padded, between, is_padding, watched, whole
from fastattn.blocks.sharded import is_sharded
from fastattn.blocks.weights import submodule
from fastattn.blocks.wrapped import placement
from fastattn.conversion.classes import ROLES, Role, has_role
from fastattn.conversion.layers import is_recording, watch_of
from fastattn.conversion.route import Route, averages, fill_like
from fastattn.conversion.tokens import Positions, Rules, of_decoder, of_encoder, of_memory
from fastattn.functional.handovers import STACKED_LENGTH
from fastattn.integrations.transformers.interface import NAME
from fastattn.internals import pytree
from fastattn.recognize.copies import call_own
from fastattn.recognize.forms import Arguments, cache_of, form_of
from fastattn.recognize.guards import recorded_by
from fastattn.recognize.outline import LOSS, ROUTE
from fastattn.recognize.stacks import Loop, no_mask
from fastattn.recognize.watch import Found, StackWatch

# The arguments that start with the batch and the length. Images and sound have no such length.
TOKENS = "input_ids", "inputs_embeds", "hidden_states"
# They change nothing that a stack's reading holds.
_OUTPUT_OPTIONS = "output_hidden_states", "return_dict", "num_items_in_batch", "labels"
_OFFSETS = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"


class Loss:
    """A head's labels, and what its stacks then found."""

    def __init__(self, labels: Tensor, decodes: bool, shifts: bool) -> None:
        """With `shifts`, a position may be scored by the next one's label."""
        self.labels, self.decodes, self.shifts = labels, decodes, shifts
        self.has_arrived = False
        self.tokens: Packing | None = None  # of the stack that they score, if it packed
        self.source: tuple[Tensor, Packing] | None = None  # an encoder's, with its mask


def set_options(modules: Iterable[Any], **options: Any) -> bool:
    """Set these options of the stacks among `modules`. Returns whether there is one."""
    stacks = [module for module in modules if has_role(module, "stack")]
    for stack in stacks:
        stack._fastattn_options = stack._fastattn_options._replace(**options)
    return bool(stacks)


def forward(stack: Any, arguments: Arguments, count: int) -> Any:
    loss, options = arguments.pop(LOSS, None), stack._fastattn_options
    if loss is not None:
        loss.has_arrived |= not options.is_memory
    answer: Any = _why_not_this_call(stack, arguments) or _ask(stack, arguments)
    route = answer if isinstance(answer, str) else _route(stack, arguments, *answer)
    if isinstance(route, str):
        if options.unpad:
            note("unpad", "reference", f"the stack runs padded: {route}")
        if options.cuda_graph:
            note_uncaptured(route)
        return call_own(stack, arguments, count)

    loop, tokens, given = answer[0], _tokens(arguments), dict(arguments)
    is_split = route.packed is not None
    if _has_offsets(stack, arguments):
        arguments = {name: each for name, each in arguments.items() if name not in _OFFSETS}
    if options.unpad and tokens is not None:
        _pack(stack, route, loop, arguments, loss)
    if options.cuda_graph and (route.is_checkpointed or not route.chain):
        note_uncaptured("its layers are checkpointed or wrapped, or their outputs are read")
    elif options.cuda_graph and is_split:
        note_uncaptured("its rows hold several sequences")
    elif options.cuda_graph and not torch.compiler.is_compiling():
        route.replaying = stack
    for name in loop.unread:
        if tokens is not None and (arguments.get(name) is not None or _makes_mask(loop)):
            arguments[name] = no_mask(tokens)
    if defers := loop.steps[0].own.causal and starts_cache(stack, given):
        arguments["use_cache"] = False
    result = call_own(stack, arguments | {ROUTE: route}, count)
    queries = route.queries
    if loop.has_tail and queries is not None and queries.rows is not None:
        assert queries.mask is not None
        result = _refilled(result, is_padding(queries.mask))
    return _with_deferred_cache(stack, route, given, count, result) if defers else result


def _with_deferred_cache(
    stack: Any, route: Route, given: Arguments, count: int, result: Any
) -> Any:
    from fastattn.conversion.deferred import defer

    states = [(each, watch_of(each).state()) for each in (stack, *route.layers)]
    blocks = [found.reading.block for found in route.found]
    drops = route.drops or any(
        any(rates_of(b)) or (stack.training and opaque_parts(b)) for b in blocks
    )
    cache = defer(
        given, lambda: call_own(stack, given, count), result[0].device.type, states, drops
    )
    name = "cache" if "cache" in result.__dataclass_fields__ else "past_key_values"
    return type(result)(**result, **{name: cache})


def _may_defer(stack: Any, loop: Loop, layers: list[Any], arguments: Arguments) -> bool:
    """Whether the cache that the call would start is one that nobody has asked for."""
    is_wanted = stack.training or stack._fastattn_options.unpad
    return (
        is_wanted
        and arguments.get("use_cache") is None
        and arguments.get("return_dict") is not False
        and stack.config.return_dict
        and all(step.cross is None for step in loop.steps)
        and not torch.compiler.is_compiling()
        and not any(is_sharded(each) or "_is_replica" in vars(each) for each in (stack, *layers))
    )


def _makes_mask(loop: Loop) -> bool:
    """Even where there is no padding."""
    return any(step.own.causal or step.own.window or step.own.splits for step in loop.steps)


def _ask(stack: Any, arguments: Arguments) -> Any:
    given = {name: each for name, each in arguments.items() if name not in _OUTPUT_OPTIONS}
    if _has_offsets(stack, arguments):
        given = {name: each for name, each in given.items() if name not in _OFFSETS}
    if stack._fastattn_takes_cache:
        given["use_cache"] = False
    first = next((name for name in TOKENS if given.get(name) is not None), stack._fastattn_first)
    x = given.get(first)
    if not isinstance(x, Tensor) or x.dim() < 2 or x.numel() == 0 or x.is_meta:
        return "its input is no batch that holds values"
    if first in TOKENS and x.dim() != (3 if x.is_floating_point() else 2):
        return "its input is not (batch, length)"
    return watch_of(stack).ask(form_of(given, first, has_length=first in TOKENS))


def _route(stack: Any, arguments: Arguments, loop: Loop, found: tuple[Found, ...]) -> Route | str:
    first, config = loop.steps[0], getattr(stack, "config", None)
    mask = arguments.get("attention_mask")
    layers, on = [submodule(stack, step.path) for step in loop.steps], placement(stack)
    caches = first.own.causal and starts_cache(stack, arguments)
    if caches and not _may_defer(stack, loop, layers, arguments):
        return "the call fills a cache"
    is_kept = _asks_for("hidden_states", arguments, config)
    for step, layer, each in zip(loop.steps, layers, found, strict=True):
        if reason := why_called(layer, type(layer), idle=_is_harmless, on=on, ungathered=True):
            return f"{step.path} has to be called: {reason}"
        if each.recorded and any(_asks_for(name, arguments, config) for name in each.recorded):
            return "the call asks for outputs from inside its layers"
        is_kept = is_kept or _is_wrapped(layer)
    paddings: dict[str | None, Tensor | None] = {None: None}
    for meaning in (first.own, first.cross):
        if meaning is not None and (name := meaning.argument) is not None:
            paddings[name] = None if arguments.get(name) is None else arguments[name] == 0
    if any(step.own.argument not in paddings for step in loop.steps):
        return "its layers disagree on padding"
    if mask is not None and averages(found[0].reading):
        if any(step.own.window is not None for step in loop.steps):
            return "a query whose window holds only padding would average all the values"
    # Sound has one length, and so have images unless the model is told to interpolate.
    is_fixed = _tokens(arguments) is None and not arguments.get("interpolate_pos_encoding")
    is_checkpointed = any(map(_is_checkpointed, layers))
    if is_checkpointed and (torch.compiler.is_compiling() or len(set(layers)) < len(layers)):
        is_kept = True  # a layer couldn't tell where it is in the chain
    is_chain = loop.is_chain and not is_kept
    route = Route(loop, layers, found, is_chain, paddings, is_fixed, is_checkpointed)
    if _has_offsets(stack, arguments):
        return _split(route, loop, arguments, by_offsets=True)
    # With a cache or a mask, transformers takes `position_ids` for nothing but positions.
    if first.own.splits and mask is None and not caches:
        if arguments.get("position_ids") is not None:
            return _split(route, loop, arguments, by_offsets=False)
    return route


def _has_offsets(stack: Any, arguments: Arguments) -> bool:
    """`"sdpa"` and `"eager"` ignore them, and go by `position_ids` alone."""
    if all(arguments.get(name) is None for name in _OFFSETS[:2]):
        return False
    return getattr(getattr(stack, "config", None), "_attn_implementation", None) == NAME


def _split(route: Route, loop: Loop, arguments: Arguments, by_offsets: bool) -> Route | str:
    """Put the route over the sequences that the rows hold. To find them takes a host sync."""
    tokens, first = _tokens(arguments), loop.steps[0]
    given: Any = [
        arguments.get(name) for name in (_OFFSETS[:2] if by_offsets else ["position_ids"])
    ]
    is_plain = tokens is not None and arguments.get("attention_mask") is None and not first.cross
    if not is_plain or not all(isinstance(x, Tensor) and x.dim() == 2 - by_offsets for x in given):
        return "its packed sequences come with a mask, a memory or another shape"
    reason = why_unreadable(given[0] != 0) or _why_not_tokenwise(route, loop)
    if reason or route.found[0].reading.bias_source:
        return f"its rows may hold packed sequences, and {reason or 'its layers have a bias'}"
    rows, length = tokens.shape[:2]
    if by_offsets:
        edges, of_keys = (each.tolist() for each in given)
        if (
            edges != of_keys
            or edges != sorted(edges)
            or edges[:1] + edges[-1:] != [0, rows * length]
        ):
            return "cu_seq_lens_q and cu_seq_lens_k differ, or don't cover its tokens"
    else:  # a sequence starts wherever a position doesn't follow the one before
        starts = F.pad(given[0].diff() != 1, (1, 0), value=True).expand(rows, length)
        edges = [*starts.flatten().cpu().nonzero()[:, 0].tolist(), rows * length]
    if edges != list(range(0, rows * length + 1, length)):
        offsets = torch.tensor(edges, dtype=torch.int32).to(tokens.device, non_blocking=True)
        longest = max(map(operator.sub, edges[1:], edges))
        route.queries = whole(rows, length, True, tokens.device)
        route.packed = Batch(Sequences(offsets, offsets, longest, longest, first.own.causal))
    return route


def _why_not_tokenwise(route: Route, loop: Loop) -> str | None:
    for step, layer, found in zip(loop.steps, route.layers, route.found, strict=True):
        for part in found.ready(layer).opaque:
            if not part.tokenwise:
                return f"{step.path}.{part.module} has to be called: {part.reason}"
    return loop.why_padded


def _why_not_this_call(stack: Any, arguments: Arguments) -> str | None:
    if cache_of(arguments) is not None:
        return "the call fills a cache"
    if transform := active_transform():
        return f"{transform} follows its own code"
    if _asks_for("attentions", arguments, getattr(stack, "config", None)):
        return "the call asks for its attention weights"
    pairs = (
        (arguments.get("attention_mask"), _tokens(arguments)),
        (arguments.get("encoder_attention_mask"), arguments.get("encoder_hidden_states")),
    )
    for mask, tokens in pairs:
        if mask is not None and tokens is not None:
            if not (isinstance(mask, Tensor) and isinstance(tokens, Tensor)) or (
                mask.shape != tokens.shape[:2] or mask.device != tokens.device
            ):
                return "a mask is not (batch, length), beside tokens of that shape"
    return None


def _asks_for(output: str, arguments: Arguments, config: Any) -> bool:
    name = f"output_{output.removeprefix('cross_')}"
    asked = arguments.get(name)
    return bool(getattr(config, name, False) if asked is None else asked) or is_recording((output,))


def starts_cache(stack: Any, arguments: Arguments) -> bool:
    checkpoints = getattr(stack, "gradient_checkpointing", False)
    if checkpoints and stack.training and torch.is_grad_enabled():  # transformers then keeps none
        return False
    asked = arguments.get("use_cache")
    if asked is None and stack._fastattn_takes_cache:
        return bool(getattr(stack.config, "use_cache", False))
    return bool(asked)


def _is_harmless(hook: Any) -> bool:
    defined_in = getattr(hook, "__module__", None) or ""
    return recorded_by(hook) is not None or defined_in.startswith("torch.distributed.fsdp.")


def _is_wrapped(layer: Any) -> bool:
    """Whether code runs round the layer that may change its arguments, or guard on them."""
    return is_sharded(layer) or layer._compiled_call_impl is not None


def _is_checkpointed(layer: Any) -> bool:
    return bool(getattr(layer, "gradient_checkpointing", False) and layer.training)


def _tokens(arguments: Arguments) -> Any:
    for name in TOKENS:
        if (tokens := arguments.get(name)) is not None:
            return tokens
    return None


def _refilled(result: Any, skipped: Tensor) -> Any:
    """A last norm makes the layers' small fill as large as a real state, so it is written again."""
    normed = result if isinstance(result, Tensor) else result[0]
    filled = torch.where(skipped.to(normed.device)[..., None], fill_like(normed), normed)
    filled = watched(filled, skipped, batch_first=True)
    return pytree.tree_map(  # the recorded hidden states end in the same tensor
        lambda value: filled if value is normed else value,
        result,
        is_leaf=lambda node: not isinstance(node, (tuple, dict)),  # export makes a cache a node
    )


def _pack(stack: Any, route: Route, loop: Loop, arguments: Arguments, loss: Loss | None) -> None:
    """Put the route over the real tokens alone, if that can be. `explain()` lists the choice."""
    padded = _choose(stack, route, loop, arguments, loss)
    if padded is not None or route.queries is None:
        reason = "there is no padding" if padded is None else padded.reason
        return note("unpad", "reference", f"the stack runs padded: {reason}")
    like = route.queries.offsets.new_empty(0, dtype=torch.float32)
    note("unpad", "triton" if reaches_kernels(like) else "reference", "the stack runs packed")
    if loss is not None and (loop.steps[0].own.causal or not loss.decodes):
        loss.tokens = route.queries


def _choose(
    stack: Any, route: Route, loop: Loop, arguments: Arguments, loss: Loss | None
) -> Padded | None:
    options, first, like = stack._fastattn_options, loop.steps[0], _tokens(arguments)
    if route.packed is not None:
        return None
    if reason := options.why_padded or _why_not_tokenwise(route, loop):
        return Padded(reason)
    ids, pad = (
        arguments.get("input_ids"),
        getattr(getattr(stack, "config", None), "pad_token_id", None),
    )
    is_memory = options.is_memory or (loss is not None and loss.decodes and not first.own.causal)
    labels = None if loss is None or is_memory else loss.labels
    if labels is not None and labels.shape != like.shape[:2]:
        if "hidden_states" not in arguments:  # as a transcript is, beside sound
            return Padded("the labels are not shaped as the tokens")
        labels = None
    ignored = None if labels is None else labels.to(like.device) == -100
    if ignored is not None and loss is not None and loss.shifts:
        ignored = ignored & F.pad(ignored[:, 1:], (0, 1), value=True)
    positions = Positions(
        like,
        route.paddings[first.own.argument],
        blank=None if ids is None or pad is None else ids == pad,
        ignored=ignored,
    )
    readings = [found.reading for found in route.found]
    rules = Rules(
        options.token_budget, averages(readings[0]),
        has_bias=any(reading.bias_source is not None for reading in readings),
        has_window=any(_window_hides_keys(step.own.window, like.shape[1]) for step in loop.steps),
        is_memory=is_memory, reads_last=options.reads_last, is_alone=first.cross is None,
        reads_tokens=options.reads_tokens,
    )  # fmt: skip
    own = (of_decoder if first.own.causal else of_encoder)(positions, rules)
    if isinstance(own, Padded):
        return own
    queries, mask = own.packing, arguments.get("attention_mask")
    if loss is not None and is_memory and mask is not None:  # saves the decoder a host sync
        loss.source = (mask, queries) if own.all_keys and rules.budget is None else None

    keys: Packing | Padded = queries
    if first.cross is not None:
        memory, mask = arguments["encoder_hidden_states"], arguments.get("encoder_attention_mask")
        if loss is not None and loss.source is not None and loss.source[0] is mask:
            keys = loss.source[1]
        else:
            padding = route.paddings[first.cross.argument]
            keys = of_memory(Positions(memory, padding), positions, rules)
    if isinstance(keys, Padded):
        return keys
    # A bias keeps attention on our kernels, where a batch like the others needs no new ones.
    # Short batches likewise share their graphs.
    stays_packed = rules.has_bias or (options.cuda_graph and like.shape[1] < STACKED_LENGTH)
    if queries.rows is None and keys.rows is None and not stays_packed:
        route.paddings = dict.fromkeys(route.paddings)
        return None
    cross = None if first.cross is None else between(queries, keys, causal=False)
    route.packed, route.queries, route.keys = Batch(own.sequences, cross), queries, keys
    return None


def _window_hides_keys(window: Any, length: int) -> bool:
    """Whether a window hides any key that its mask wouldn't hide without it."""
    return window is not None and (torch.compiler.is_compiling() or window[0] < length - 1)


ROLES["stack"] = Role(forward, StackWatch)
