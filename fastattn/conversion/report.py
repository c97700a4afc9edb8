"""How much of a model is fused, and the one line in which `convert` says so."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn
from torch.nn.utils import parametrize

from fastattn.blocks.block import Opaque, opaque_parts
from fastattn.blocks.sharded import is_sharded
from fastattn.blocks.wrapped import runs_forward_of
from fastattn.conversion import find, heads
from fastattn.conversion.classes import has_role
from fastattn.conversion.survey import read_layers
from fastattn.nn.transformer import layers
from fastattn.nn.transformer.model import DROP_INS
from fastattn.nn.transformer.stacks import TransformerDecoder, TransformerEncoder
from fastattn.recognize.copies import argument_names
from fastattn.recognize.reading import Reading

logger = logging.getLogger("fastattn")

CAUSES_SHOWN = 3
_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_STACKS = TransformerEncoder, TransformerDecoder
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


def parts(model: nn.Module) -> list[Part]:
    """Each layer of `model`, and each attention that is outside one, as they are now."""
    layers, answers = set(find.layers(model)), read_layers(model)

    def visit(module: nn.Module, name: str, in_stack: bool) -> Iterator[Part]:
        if name in layers or has_role(module, "layer"):
            yield _read(module, name, answers.get(module), in_stack)
        elif isinstance(module, _UNITS):
            yield _unit(module, name, in_stack)
        elif getattr(module, "original_name", "") in [kind.__name__ for kind in DROP_INS]:
            yield Part(name, f"this {module.original_name} is TorchScript, whose code is fixed")
        else:
            in_stack |= isinstance(module, _STACKS) or has_role(module, "stack")
            for each, child in module.named_children():
                yield from visit(child, f"{name}.{each}".lstrip("."), in_stack)

    return list(visit(model, "", False))


def why_kept(module: nn.Module) -> str | None:
    """Why a module can't be given a class of ours."""
    if is_sharded(module):
        return "it is sharded: call convert before fully_shard"
    if parametrize.is_parametrized(module):
        return "it is parametrized"
    if not runs_forward_of(module, type(module)):
        return "its forward is set on the instance"
    if not argument_names(type(module)):
        return "the parameters of its forward have no names"
    return None


def _read(layer: nn.Module, name: str, answer: Reading | str | None, in_stack: bool) -> Part:
    if not has_role(layer, "layer"):
        return Part(name, why_kept(layer) or "it is not converted")
    answer = layer._fastattn_watch.latest() or answer  # type: ignore[union-attr, operator]
    if answer is None:  # its first call will tell
        return Part(name, None, True, in_stack)
    if isinstance(answer, str):
        return Part(name, f"{type(layer).__name__} keeps its code: {answer}")
    return fused_part(name, opaque_parts(answer.block), in_stack)


def could_fuse_loss(module: nn.Module) -> bool:
    """Whether `fused_loss=True` would be new to it."""
    if not has_role(module, "head") or module._fastattn_options.fused_loss:  # type: ignore[union-attr]
        return False
    return _why_loss_unfused(module) is None


def _why_loss_unfused(model: nn.Module) -> str | None:
    head = heads.read(model).head if has_role(model, "head") else why_kept(model)
    loss = head if isinstance(head, str) or head is None else head.loss
    return loss if isinstance(loss, str) else None


def warn_of_losses(model: nn.Module) -> None:
    found = [each for each in model.modules() if find.labels_tokens(each)]
    if not found:
        logger.warning(
            "fused_loss changes nothing: %s has no language model of transformers'",
            type(model).__name__,
        )
    for head in found:
        if reason := _why_loss_unfused(head):
            logger.warning("convert left the loss of %s unfused: %s", type(head).__name__, reason)


def warn(model: nn.Module, found: list[Part]) -> None:
    """A warning, unless all is fused."""
    causes = defaultdict(list)
    for part in found:
        if part.obstacle is not None:
            causes[part.obstacle].append(part.name or "the model itself")
    if not found:
        logger.warning(
            "convert found no attention and no Transformer layer in %s",
            type(model).__name__,
        )
    elif causes:
        shown = [f"{some(names)}: {cause}" for cause, names in causes.items()]
        shown[CAUSES_SHOWN:] = ["fastattn.compare lists the rest"] * (len(shown) > CAUSES_SHOWN)
        whole = len(found) - sum(map(len, causes.values()))
        logger.warning(
            "convert wholly fused %d of %d layers and attentions. %s",
            whole, len(found), ". ".join(shown),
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
