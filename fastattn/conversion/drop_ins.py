"""Turns a model's `torch.nn` attention and Transformer modules into ours, and back.

Only `__class__` changes, so parameters, buffers, hooks and references to the modules all stay.
"""

import logging
from typing import TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from fastattn.blocks.guards import inherits
from fastattn.blocks.layer import drop_description
from fastattn.blocks.sharded import is_sharded, original_type
from fastattn.blocks.wrapped import change_class, runs_forward_of
from fastattn.nn.transformer.model import DROP_INS, Transformer
from fastattn.nn.transformer.stacks import TransformerDecoder, TransformerEncoder
from fastattn.nn.transformer.unpad import check_unpad

Model = TypeVar("Model", bound=nn.Module)

logger = logging.getLogger("fastattn")

_STOCK = {ours: stock for stock, ours in DROP_INS.items()}
_STACKS = (TransformerEncoder, TransformerDecoder)
_OPTIONS = "unpad", "token_budget", "cuda_graph"  # a stack's, whose class has None for each
# What `convert` has overwritten is kept on the module, so that a copy or a pickle can revert too.
_OVERWRITTEN = "_fastattn_overwritten"


def check(model: nn.Module, unpad: bool | None, token_budget: int | None) -> None:
    _check_model(model)
    check_unpad(unpad, token_budget)


def change_modules(
    model: nn.Module, unpad: bool | None, token_budget: int | None, cuda_graph: bool
) -> None:
    unpad = unpad if token_budget is None else True
    _change_classes(model, DROP_INS)
    for module in model.modules():
        _restore(module)
        # In eval, a stock layer's forward would bypass its attention, and a stock encoder's would
        # then hand nested tensors to blocks that have never met one.
        is_ours = isinstance(module, tuple(_STOCK)) and runs_forward_of(module, type(module))
        if isinstance(module, nn.TransformerEncoderLayer) and not is_ours:
            _overwrite(module, "activation_relu_or_gelu", 0)
        if isinstance(module, nn.TransformerEncoder) and (
            unpad is False or (not is_ours and any(map(_overrides_a_block, module.layers)))
        ):
            _overwrite(module, "use_nested_tensor", False)
        for option, value in zip(_OPTIONS, (unpad, token_budget, cuda_graph or None), strict=True):
            if isinstance(module, _STACKS) and value is not None:
                vars(module).setdefault(option, None)
                _overwrite(module, option, value)
    if unpad:
        _keep_padded_where_unguarded(model)


def revert(model: Model) -> Model:
    """Undo `convert`, in place. Modules that were built as `fastattn.nn`'s become torch's too."""
    _check_model(model)
    for name, module in model.named_modules():
        if isinstance(module, nn.MultiheadAttention) and vars(module).get("window") is not None:
            raise ValueError(
                f"{name or 'model'} has window={module.window}, which torch's class would ignore: "
                "set its window to None and pass a mask"
            )
        if (reason := _why_not_reverted(module)) is not None:
            logger.warning("revert skipped %s: %s", name or "the model itself", reason)
    _change_classes(model, _STOCK)
    for module in model.modules():
        _restore(module)
        drop_description(module)
        if type(module) in DROP_INS:
            for option in _OPTIONS:
                vars(module).pop(option, None)
    return model


def _keep_padded_where_unguarded(model: nn.Module) -> None:
    """Only our `Transformer.forward` checks that the decoder masks what the encoder skipped."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Transformer) and not runs_forward_of(module, Transformer):
            logger.warning(
                "convert left the encoder of %s padded: that Transformer keeps its own forward",
                name or "the model",
            )
            for part in module.encoder.modules():
                if isinstance(part, _STACKS):
                    part.unpad = part.token_budget = None


def _overrides_a_block(layer: nn.Module) -> bool:
    return isinstance(layer, nn.TransformerEncoderLayer) and not all(
        inherits(layer, block, nn.TransformerEncoderLayer) for block in ("_sa_block", "_ff_block")
    )


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _change_classes(model: nn.Module, classes: dict[type, type]) -> None:
    for module in model.modules():
        kind = parametrize.type_before_parametrizations(module)
        if kind not in classes or not runs_forward_of(module, type(module)):
            continue
        if kind is type(module):
            change_class(module, classes[kind])
        else:
            # A parametrized module has a class made for it, which its deep copies share.
            made = type(module)
            change_class(module, type(made.__name__, (classes[kind],), dict(vars(made))))


def _why_not_reverted(module: nn.Module) -> str | None:
    kind = parametrize.type_before_parametrizations(module)
    if isinstance(module, torch.jit.ScriptModule):
        if (scripted := module.original_name) in (ours.__name__ for ours in _STOCK):
            return f"this {scripted} is TorchScript, whose code is fixed"
    elif kind in _STOCK:
        if not runs_forward_of(module, kind):
            return "its forward is set on the instance. The modules inside it are not skipped"
    elif is_sharded(module) and original_type(module) in _STOCK:
        return "it is sharded: call revert before fully_shard"
    elif base := next((base for base in kind.__mro__ if base in _STOCK), None):
        return (
            f"{kind.__name__} is a subclass, so it keeps its code: derive it from "
            f"torch.nn.{base.__name__}. The modules inside it are not skipped"
        )
    return None


def _overwrite(module: nn.Module, name: str, value: object) -> None:
    if name in vars(module):  # a subclass may not have run the stock constructor
        vars(module).setdefault(_OVERWRITTEN, {})[name] = getattr(module, name)
        setattr(module, name, value)


def _restore(module: nn.Module) -> None:
    vars(module).update(vars(module).pop(_OVERWRITTEN, {}))
    if isinstance(module, (nn.TransformerEncoder, nn.TransformerDecoder)):
        for option in _OPTIONS:
            if vars(module).get(option, False) is None:
                delattr(module, option)
