"""`convert` and `revert` for any model, of `torch.nn` or of transformers, and what they fused."""

import logging
from typing import NamedTuple, TypeVar

from torch import nn

from fastattn.checks.arguments import check_flag
from fastattn.fusion.block import Opaque
from fastattn.fusion.guards import inherits
from fastattn.integrations.transformers import convert as hugging_face
from fastattn.integrations.transformers import layers as hugging_face_layers
from fastattn.integrations.transformers.classes import Options
from fastattn.nn import convert as drop_ins
from fastattn.nn.transformer import layers
from fastattn.nn.transformer.multihead import MultiheadAttention

Model = TypeVar("Model", bound=nn.Module)

logger = logging.getLogger("fastattn")

_OURS = {
    nn.TransformerEncoderLayer: layers.TransformerEncoderLayer,
    nn.TransformerDecoderLayer: layers.TransformerDecoderLayer,
    nn.MultiheadAttention: MultiheadAttention,
}


class Obstacle(NamedTuple):
    module: str  # its full name in the model
    reason: str


class LayerStatus(NamedTuple):
    name: str
    fused: bool
    # Why it isn't fused, or in a fused layer the parts that are called as modules.
    obstacles: tuple[Obstacle, ...] = ()


def convert(
    model: Model,
    *,
    unpad: bool | None = None,
    token_budget: int | None = None,
    fused_loss: bool = False,
) -> Model:
    """Put the attention and Transformer layers of `model` on the kernels, in place.

    It takes `torch.nn`'s, and those of transformers' BERT, RoBERTa, XLM-R, DistilBERT, ViT, BART,
    Marian, mBART, M2M-100, Whisper and T5. Only classes change, so parameters, hooks and the state
    dict stay. A subclass keeps its class, and the modules inside it are converted. Each module that
    is skipped is a warning, with the reason, on the "fastattn" logger.

    Args:
        model: Any module. It is also what is returned.
        unpad: True makes encoders and decoders skip their padding, and False makes them compute
            it. With None an encoder skips it where torch's would. See `TransformerEncoder`.
        token_budget: The most real tokens in a batch, on each side. It implies `unpad=True`, with
            static shapes and no host sync, so that compiled and captured code skips padding too.
        fused_loss: A transformers masked language model or encoder-decoder that is given labels
            in training takes its loss from `linear_cross_entropy`, and returns no logits.
    """
    check_flag("fused_loss", fused_loss)
    drop_ins.change_modules(model, unpad, token_budget)
    options = Options(bool(unpad) or token_budget is not None, token_budget, fused_loss)
    if not hugging_face.convert(model, options) and not drop_ins.has_drop_ins(model):
        logger.warning(
            "convert found no torch.nn attention or Transformer module in %s. Nor has it a layer "
            "of a Hugging Face family that fastattn fuses",
            type(model).__name__,
        )
    return model


def revert(model: Model) -> Model:
    """Undo `convert`, in place. Modules that were built as `fastattn.nn`'s become torch's too."""
    hugging_face.revert(drop_ins.revert(model))
    return model


def survey(model: nn.Module) -> list[LayerStatus]:
    """Each Transformer layer of `model` as it is now, and each attention that is outside one."""
    foreign = dict(hugging_face.named_layers(model))
    found: list[LayerStatus] = []
    inside: set[nn.Module] = set()
    for name, module in model.named_modules():
        if name in foreign:
            found.append(_of_transformers(name, module))
        elif isinstance(module, tuple(_OURS)) and module not in inside:
            found.append(status := _of_torch(name, module))
            if status.fused:
                inside.update(module.modules())
    return found


def _of_transformers(name: str, layer: nn.Module) -> LayerStatus:
    if obstacle := hugging_face.why_unfused(layer):
        return LayerStatus(name, False, (Obstacle(_joined(name, obstacle[0]), obstacle[1]),))
    return _fused(name, hugging_face_layers.describe(layer, remember=False).opaque)


def _of_torch(name: str, module: nn.Module) -> LayerStatus:
    stock = next(kind for kind in _OURS if isinstance(module, kind))
    if inherits(module, "forward", _OURS[stock]):
        is_layer = stock is not nn.MultiheadAttention
        return _fused(name, layers.describe_ahead(module).opaque if is_layer else [])
    if "forward" in vars(module):
        reason = "its forward is set on the instance"
    elif type(module) is stock:
        reason = "it is not converted"
    else:
        reason = f"{type(module).__name__} is a subclass, so it keeps its code"
    return LayerStatus(name, False, (Obstacle(name, reason),))


def _fused(name: str, opaque: list[Opaque]) -> LayerStatus:
    parts = (Obstacle(_joined(name, part.module), part.reason) for part in opaque)
    return LayerStatus(name, True, tuple(dict.fromkeys(parts)))


def _joined(*names: str) -> str:
    return ".".join(filter(None, names))
