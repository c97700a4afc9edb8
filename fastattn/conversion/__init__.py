"""`convert` and `revert`, for any model. Only classes change.

drop_ins  `torch.nn`'s modules become `fastattn.nn`'s
find      which other modules may be a layer, a stack or a head
classes   the subclasses that stand in for those
survey    what can be read of a model before any call
report    what was fused, and what stood in the way

A converted model's call goes through these, from the top:

heads     the labels, and the fused loss
outputs   what that returns in place of stock's outputs
stacks    an encoder or a decoder reads its masks once
deferred  the cache that it fills only if someone reads it
tokens    which positions it then computes, if it unpads
layers    a layer's call
route     the way from its stack to `blocks.layer.run_layer`
"""

import logging
from typing import Any, TypeVar

from torch import nn

from fastattn.blocks.graphs.cache import drop_graphs
from fastattn.blocks.sharded import is_sharded
from fastattn.blocks.wrapped import change_class
from fastattn.checks.arguments import check_flag
from fastattn.conversion import drop_ins, find, heads, report, stacks, survey
from fastattn.conversion.classes import Converted, Options, give_role, has_role
from fastattn.conversion.classes import is_converted as is_converted_class
from fastattn.conversion.report import parts
from fastattn.nn.transformer.model import DROP_INS
from fastattn.recognize.watch import WATCH

Model = TypeVar("Model", bound=nn.Module)

logger = logging.getLogger("fastattn")


def convert(
    model: Model,
    *,
    unpad: bool | None = None,
    token_budget: int | None = None,
    fused_loss: bool = False,
    cuda_graph: bool = False,
) -> Model:
    """Put the attention and Transformer layers of `model` on the kernels, in place.

    It takes `torch.nn`'s layers, transformers' and hand-written ones, which it reads by what they
    compute. Only classes change, so parameters, hooks and the state dict stay. What it doesn't
    understand keeps its own code, and one warning on the "fastattn" logger says where and why.

    Args:
        model: Any module. It is also what is returned.
        unpad: True makes encoders and decoders skip their padding, and False makes them compute
            it. With None an encoder skips it where torch's would. See `TransformerEncoder`.
        token_budget: The most real tokens in a batch, on each side. It implies `unpad=True`, with
            static shapes and no host sync, so that compiled and captured code skips padding too.
        fused_loss: A language model of transformers' that is given labels
            in training takes its loss from `linear_cross_entropy`, and returns no logits.
        cuda_graph: Encoders and decoders replay their layers as CUDA graphs, forward and backward.
            With `unpad` there is one for each bucket of real tokens, and else one for each shape.
    """
    change_modules(
        model, unpad=unpad, token_budget=token_budget, fused_loss=fused_loss, cuda_graph=cuda_graph
    )
    report.warn(model, parts(model))
    return model


def change_modules(
    model: nn.Module,
    *,
    unpad: bool | None = None,
    token_budget: int | None = None,
    fused_loss: bool = False,
    cuda_graph: bool = False,
) -> None:
    """`convert`, which says nothing of the layers that stay unfused."""
    check_flag("fused_loss", fused_loss)
    check_flag("cuda_graph", cuda_graph)
    drop_ins.check(model, unpad, token_budget)
    _reset(model)
    drop_ins.change_modules(model, unpad, token_budget, cuda_graph)
    packs = bool(unpad) or token_budget is not None
    options = Options(packs, token_budget, fused_loss, cuda_graph=cuda_graph)
    layers = find.layers(model)
    roles = dict.fromkeys(layers, "layer") | dict.fromkeys(find.stacks(model, layers), "stack")
    for path, module in model.named_modules():
        is_head = find.labels_tokens(module) and any(find.is_above(path, each) for each in layers)
        if (role := roles.get(path, "head" if is_head else None)) is None:
            continue
        if not isinstance(module, Converted) and report.why_kept(module) is None:
            give_role(module, role)
        if isinstance(module, Converted) and role != "layer":
            module._fastattn_options = options
        if role == "stack" and options.unpad and not isinstance(module, Converted):
            logger.warning(
                "convert left %s padded: %s", path or "the model", report.why_kept(module)
            )
    for module in model.modules():
        if getattr(getattr(module, "config", None), "is_encoder_decoder", False):
            if "encoder" in module._modules and "decoder" in module._modules:
                stacks.set_options(module.encoder.modules(), is_memory=True)  # type: ignore[union-attr]
    if options.unpad:
        _keep_padding_that_is_read(model)
    if fused_loss:
        report.warn_of_losses(model)


def revert(model: Model) -> Model:
    """Undo `convert`, in place. Modules that were built as `fastattn.nn`'s become torch's too.

    It frees the model's CUDA graphs. Call it before `fully_shard`. A module that has a `window`
    can't be reverted, and raises ValueError.
    """
    drop_ins.revert(model)
    _reset(model)
    if kept := [
        name
        for name, module in model.named_modules()
        if is_sharded(module) and isinstance(module, Converted)
    ]:
        logger.warning(
            "revert left %d modules fused, %s first, and cleared their options: they are sharded, "
            "so call revert before fully_shard", len(kept), kept[0] or "the model itself",
        )  # fmt: skip
    return model


def is_converted(model: nn.Module) -> bool:
    return any(isinstance(module, (Converted, *DROP_INS.values())) for module in model.modules())


def _reset(model: nn.Module) -> None:
    for module in model.modules():
        drop_graphs(module)
        if isinstance(module, Converted):
            vars(module).pop("_fastattn_options", None)
            if is_converted_class(type(module)):
                vars(module).pop(WATCH, None)
                change_class(module, module._fastattn_stock)


def _keep_padding_that_is_read(model: Any) -> None:
    """Tell the stacks which of their padded positions the code round them reads."""
    found = dict(survey.readers_of_padding(model))
    for path, module in model.named_modules():
        if any("ForQuestionAnswering" in kind.__name__ for kind in type(module).__mro__):
            inner = (p for p, each in module.named_modules(prefix=path) if has_role(each, "stack"))
            found |= {each: {"why_padded": survey.SCORES} for each in inner}
    for path, options in found.items():
        stacks.set_options([model.get_submodule(path)], **options)
        if reason := options.get("why_padded"):
            logger.warning(
                "convert left %s padded, since %s. If your code skips the padding, convert that "
                "stack alone", path or "the model", reason,
            )  # fmt: skip
    for module in filter(find.labels_tokens, model.modules()):
        if (
            cause := heads.read(module).why_untold
            if has_role(module, "head")
            else report.why_kept(module)
        ):
            heads.keep_padded(module, cause)
