"""Turns a model's `torch.nn` attention and Transformer modules into ours, and back.

Only `__class__` changes, so parameters, buffers, hooks and references to the modules all stay.
"""

import logging
from typing import TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from fastattn.fusion.guards import inherits
from fastattn.fusion.layer import MEMO
from fastattn.nn.transformer.model import DROP_INS, Transformer
from fastattn.nn.transformer.stacks import TransformerDecoder, TransformerEncoder
from fastattn.nn.transformer.unpad import check_unpad

Model = TypeVar("Model", bound=nn.Module)

logger = logging.getLogger("fastattn")

_STOCK = {ours: stock for stock, ours in DROP_INS.items()}
_STACKS = (TransformerEncoder, TransformerDecoder)
_OPTIONS = "unpad", "token_budget"  # a stack's, whose class has None for each
# What `convert` has overwritten is kept on the module, so that a copy or a pickle can revert too.
_OVERWRITTEN = "_fastattn_overwritten"


def convert(model: Model, *, unpad: bool | None = None, token_budget: int | None = None) -> Model:
    """Put every `torch.nn` attention and Transformer module of `model` on the kernels, in place.

    A subclass keeps its class, and the modules inside it are converted. Each module that is skipped
    is a warning, with the reason, on the "fastattn" logger.

    Args:
        model: Any module. It is also what is returned.
        unpad: True makes encoders and decoders skip their padding, and False makes them compute
            it. With None an encoder skips it where torch's would. See `TransformerEncoder`.
        token_budget: The most real tokens in a batch, on each side. It implies `unpad=True`, with
            static shapes and no host sync, so that compiled and captured code skips padding too.
    """
    change_modules(model, unpad, token_budget)
    if not has_drop_ins(model):
        logger.warning(
            "convert found no torch.nn attention or Transformer module in %s. For a Hugging Face "
            "model, call fastattn.convert",
            type(model).__name__,
        )
    return model


def has_drop_ins(model: nn.Module) -> bool:
    return any(isinstance(module, tuple(DROP_INS)) for module in model.modules())


def change_modules(model: nn.Module, unpad: bool | None, token_budget: int | None) -> None:
    """`convert`, which says nothing if there is nothing to change."""
    _check_model(model)
    check_unpad(unpad, token_budget)
    unpad = unpad if token_budget is None else True
    _change_classes(model, DROP_INS, "convert")
    for module in model.modules():
        _restore(module)
        # In eval, a stock layer's forward would bypass its attention, and a stock encoder's would
        # hand nested tensors to its layers.
        is_ours = isinstance(module, tuple(_STOCK)) and "forward" not in vars(module)
        if isinstance(module, nn.TransformerEncoderLayer) and not is_ours:
            _overwrite(module, "activation_relu_or_gelu", 0)
        if isinstance(module, nn.TransformerEncoder) and (unpad is False or not is_ours):
            _overwrite(module, "use_nested_tensor", False)
        for option, value in zip(_OPTIONS, (unpad, token_budget), strict=True):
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
    _change_classes(model, _STOCK, "revert")
    for module in model.modules():
        _restore(module)
        vars(module).pop(MEMO, None)
        if type(module) in DROP_INS:
            for option in _OPTIONS:
                vars(module).pop(option, None)
    return model


def _keep_padded_where_unguarded(model: nn.Module) -> None:
    """Only our `Transformer.forward` checks that the decoder masks what the encoder skipped."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Transformer) and not inherits(module, "forward", Transformer):
            logger.warning(
                "convert left the encoder of %s padded: that Transformer keeps its own forward",
                name or "the model",
            )
            for part in module.encoder.modules():
                if isinstance(part, _STACKS):
                    part.unpad = part.token_budget = None


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _change_classes(model: nn.Module, classes: dict[type, type], verb: str) -> None:
    for name, module in model.named_modules():
        kind = parametrize.type_before_parametrizations(module)
        if (reason := _obstacle(module, kind, classes)) is not None:
            logger.warning("%s skipped %s: %s", verb, name or "the model itself", reason)
        elif kind is type(module) and kind in classes:
            module.__class__ = classes[kind]
        elif kind in classes:
            # A parametrized module has a class made for it, which its deep copies share.
            made = type(module)
            module.__class__ = type(made.__name__, (classes[kind],), dict(vars(made)))


def _obstacle(module: nn.Module, kind: type, classes: dict[type, type]) -> str | None:
    """Why a module that is related to `classes` has to keep its own."""
    if isinstance(module, torch.jit.ScriptModule):
        scripted = getattr(module, "original_name", None)
        if any(scripted == source.__name__ for source in classes):
            return f"this {scripted} is TorchScript, whose code is fixed"
    elif kind in classes:
        if "forward" in vars(module):
            return "its forward is set on the instance. The modules inside it are not skipped"
    elif issubclass(kind, tuple(classes)) and (
        classes is _STOCK or not issubclass(kind, tuple(_STOCK))
    ):
        base = next(base for base in kind.__mro__ if base in classes)
        library = "torch.nn" if classes is _STOCK else "fastattn.nn"
        return (
            f"{kind.__name__} is a subclass, so it keeps its code: derive it from "
            f"{library}.{base.__name__}. The modules inside it are not skipped"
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
