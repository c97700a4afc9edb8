"""How much of a model is fused, and the one line in which `convert` says so."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrize

from fastattn.blocks.block import Opaque
from fastattn.blocks.wrapped import runs_forward_of
from fastattn.nn.transformer import layers
from fastattn.nn.transformer.model import DROP_INS
from fastattn.nn.transformer.stacks import TransformerDecoder, TransformerEncoder

logger = logging.getLogger("fastattn")

CAUSES_SHOWN = 3
_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_UNITS = (*_LAYERS, nn.MultiheadAttention)


class Part(NamedTuple):
    """A Transformer layer, a hand-written block, or an attention that is in neither."""

    name: str
    obstacle: str | None = None  # why it isn't wholly fused
    is_fused: bool = False  # whether our code runs it, though it may call some of its modules
    can_unpad: bool = False


def fused_part(name: str, opaque: list[Opaque], can_unpad: bool) -> Part:
    calls = dict.fromkeys(f"{each.module} has to be called: {each.reason}" for each in opaque)
    return Part(name, "; ".join(calls) or None, True, can_unpad)


def parts(module: nn.Module, name: str = "", in_stack: bool = False) -> Iterator[Part]:
    """Those of `torch.nn`'s kinds, as they are now."""
    if isinstance(module, torch.jit.ScriptModule):
        if (scripted := module.original_name) in (kind.__name__ for kind in DROP_INS):
            yield Part(name, f"this {scripted} is TorchScript, whose code is fixed")
            return
    elif isinstance(module, _UNITS):
        yield _unit(module, name, in_stack)
        return
    elif _is_hand_written(module):
        kind = type(module).__name__
        yield Part(name, f"{kind} is hand-written, so only its attention is fused")
        return
    in_stack |= isinstance(module, (TransformerEncoder, TransformerDecoder))
    for child_name, child in module.named_children():
        yield from parts(child, f"{name}.{child_name}" if name else child_name, in_stack)


def report(model: nn.Module, found: list[Part]) -> None:
    """A warning, unless all is fused."""
    causes = defaultdict(list)
    for part in found:
        if part.obstacle is not None:
            causes[part.obstacle].append(part.name or "the model itself")
    if not found:
        logger.warning(
            "convert found no torch.nn attention or Transformer module in %s, and no layer of a "
            "transformers model",
            type(model).__name__,
        )
    elif causes:
        told = [f"{some(names)}: {cause}" for cause, names in causes.items()]
        told[CAUSES_SHOWN:] = ["fastattn.compare lists the rest"] * (len(told) > CAUSES_SHOWN)
        whole = len(found) - sum(map(len, causes.values()))
        logger.warning(
            "convert wholly fused %d of %d layers and attentions. %s",
            whole, len(found), ". ".join(told),
        )  # fmt: skip


def some(names: list[str]) -> str:
    return names[0] + f" and {len(names) - 1} more" * (len(names) > 1)


def _unit(module: nn.Module, name: str, in_stack: bool) -> Part:
    stock = next(kind for kind in _UNITS if isinstance(module, kind))
    kind = parametrize.type_before_parametrizations(module)
    is_layer = stock in _LAYERS
    if runs_forward_of(module, DROP_INS[stock]):
        return fused_part(name, layers.describe_ahead(module).opaque if is_layer else [], in_stack)
    if "forward" in vars(module):
        reason = "its forward is set on the instance"
    elif kind is stock:
        return Part(name, "it is not converted")
    elif issubclass(kind, DROP_INS[stock]):  # its own forward may well call ours
        return Part(name)
    else:
        reason = (
            f"{kind.__name__} is a subclass, so it keeps its code (derive it from "
            f"fastattn.nn.{stock.__name__})"
        )
    return Part(name, reason + ", and only its attention is fused" * is_layer)


def _is_hand_written(module: nn.Module) -> bool:
    """Attention beside a norm, as in DETR's layers."""
    children = list(module.children())
    return all(
        any(isinstance(child, kinds) for child in children)
        for kinds in (nn.MultiheadAttention, (nn.LayerNorm, nn.RMSNorm))
    ) and not any(isinstance(inner, _LAYERS) for inner in module.modules())
