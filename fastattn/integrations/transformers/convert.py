"""Gives transformers' modules our classes, and takes them back. Only `__class__` changes."""

import importlib
import logging
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from fastattn.blocks.layer import drop_description
from fastattn.blocks.sharded import is_sharded, original_type
from fastattn.blocks.wrapped import change_class, runs_forward_of
from fastattn.integrations.transformers import heads, layers, stacks
from fastattn.integrations.transformers.classes import Converted, Options, is_converted, subclass
from fastattn.integrations.transformers.families import SCORE_PADDING, Head, Layer, Stack, row_of
from fastattn.nn.coverage import Part, fused_part

logger = logging.getLogger("fastattn")

_FORWARDS = {Layer: layers.forward, Stack: stacks.forward, Head: heads.forward}


def convert(model: nn.Module, options: Options) -> None:
    _reset(model)
    for module in model.modules():
        kind, row = type(module), row_of(type(module))
        is_needed = not isinstance(row, Head) or row.decodes or options.unpad or options.fused_loss
        if row is not None and is_needed and _why_kept(module) is None:
            change_class(module, _converted(kind))
        if isinstance(module, Converted) and not isinstance(module._fastattn_row, Layer):
            module._fastattn_options = options
    if options.unpad:
        for name, module in model.named_modules():
            _heed_readers_of_padding(name or "the model", module)
    if options.fused_loss:
        _report_heads(model)


def revert(model: nn.Module) -> None:
    _reset(model)
    if kept := [name for name, module in model.named_modules() if isinstance(module, Converted)]:
        logger.warning(
            "revert left %d modules fused, %s first, and cleared their options: they are sharded, "
            "so call revert before fully_shard", len(kept), kept[0] or "the model itself",
        )  # fmt: skip


def _reset(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Converted):
            vars(module).pop("_fastattn_options", None)
            drop_description(module)
            if is_converted(type(module)):
                change_class(module, module._fastattn_stock)


def new_converted(stock: type) -> nn.Module:
    """Where a pickle or a copy of a converted module starts. Saved files name this function."""
    return object.__new__(_converted(stock))


def parts(model: nn.Module) -> Iterator[Part]:
    """The layers of any family. A model that has one has imported their base class."""
    bases = sys.modules.get("transformers.modeling_layers")
    for name, module in model.named_modules():
        if isinstance(module, getattr(bases, "GradientCheckpointingLayer", ())):
            yield _part(name, module)


def could_fuse_loss(module: nn.Module) -> bool:
    """Whether `fused_loss=True` would be new to it."""
    if isinstance(module, Converted) and module._fastattn_options.fused_loss:
        return False
    row = row_of(getattr(module, "_fastattn_stock", type(module)))
    return isinstance(row, Head) and bool(row.linear)


def _part(name: str, layer: Any) -> Part:
    if not isinstance(layer, Converted):
        return Part(name, _why_kept(layer) or "it is not converted")
    found = layers.describe(layer, remember=False)
    if obstacle := layers.why_unfused(layer, found):
        module, reason = obstacle
        return Part(name, f"{module} has to be called: {reason}" if module else reason)
    config = layer.get_submodule(layer._fastattn_row.attention).config
    if (refusal := layers.why_not_this_call(config, {})) is not None:
        return Part(name, refusal)
    return fused_part(name, found.opaque, can_unpad=True)


def _converted(stock: type) -> type:
    row = row_of(stock)
    if isinstance(row, Head):  # its outputs' classes can't register as pytrees inside a trace
        importlib.import_module(f"{__package__}.outputs")
    return subclass(stock, row, _FORWARDS[type(row)])


def _why_kept(module: nn.Module) -> str | None:
    kind = original_type(module)
    if row_of(kind) is None:
        bases = [base.__name__ for base in kind.__mro__[1:] if row_of(base) is not None]
        if bases:
            return f"{kind.__name__} is a subclass of {bases[0]}, so it keeps its code"
        return (
            f"{kind.__module__}.{kind.__name__} is of no family that fastattn fuses. For its "
            "attention alone, see fastattn.integrations.transformers.register"
        )
    if is_sharded(module):
        return "it is sharded: call convert before fully_shard"
    if not runs_forward_of(module, type(module)):
        return "its forward is set on the instance"
    return None


def _heed_readers_of_padding(name: str, module: Any) -> None:
    """Tell the stacks in `module` which of their padded positions its own code reads."""
    names = " ".join(kind.__name__ for kind in type(module).__mro__)
    if "encoder" in module._modules and "decoder" in module._modules:
        if getattr(getattr(module, "config", None), "is_encoder_decoder", False):
            stacks.tell([module.encoder], is_memory=True)
    if not isinstance(module, Converted) and _is_kind_of_stack(module):
        logger.warning("convert left %s padded: %s", name, _why_kept(module))

    head = next((row for row in map(row_of, type(module).__mro__) if isinstance(row, Head)), None)
    if any(word in names for word in SCORE_PADDING):
        reason = "its loss can read the outputs at padding"
        if stacks.tell(module.modules(), why_padded=f"in {name}, {reason}"):
            logger.warning(
                "convert left %s padded, since %s. If your loss skips the padding, convert the "
                "stack inside it instead", name, reason,
            )  # fmt: skip
    elif head and (cause := _why_untold(module)):
        heads.keep_padded(module, head, cause)


def _why_untold(head: nn.Module) -> str | None:
    return heads.why_untold(head) if isinstance(head, Converted) else _why_kept(head)


def _is_kind_of_stack(module: Any) -> bool:
    return any(isinstance(row_of(kind), Stack) for kind in type(module).__mro__)


def _report_heads(model: nn.Module) -> None:
    kept = [module for module in model.modules() if could_fuse_loss(module)]
    for head in kept:
        logger.warning(
            "convert left the loss of %s unfused: %s", type(head).__name__, _why_kept(head)
        )
    found = [
        module
        for module in model.modules()
        if isinstance(module, Converted)
        and isinstance(module._fastattn_row, Head)
        and module._fastattn_row.linear
    ]
    if not found and not kept:
        logger.warning(
            "fused_loss changes nothing: %s has no masked language model and no encoder-decoder "
            "of a family that fastattn fuses",
            type(model).__name__,
        )
    for head in found:
        if reason := heads.why_unfused(head):
            logger.warning("convert left the loss of %s unfused: %s", type(head).__name__, reason)
