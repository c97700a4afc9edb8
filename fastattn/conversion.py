"""`convert` and `revert` for any model, of `torch.nn` or of transformers, and what they fused."""

from typing import TypeVar

from torch import nn

from fastattn.checks.arguments import check_flag
from fastattn.integrations.transformers import convert as hugging_face
from fastattn.integrations.transformers.classes import Converted, Options
from fastattn.nn import convert as drop_ins
from fastattn.nn import coverage
from fastattn.nn.transformer.model import DROP_INS

Model = TypeVar("Model", bound=nn.Module)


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
    dict stay. A subclass keeps its class, and the modules inside it are converted. If the model is
    then only partly fused, one warning on the "fastattn" logger says where and why.

    Args:
        model: Any module. It is also what is returned.
        unpad: True makes encoders and decoders skip their padding, and False makes them compute
            it. With None an encoder skips it where torch's would. See `TransformerEncoder`.
        token_budget: The most real tokens in a batch, on each side. It implies `unpad=True`, with
            static shapes and no host sync, so that compiled and captured code skips padding too.
        fused_loss: A transformers masked language model or encoder-decoder that is given labels
            in training takes its loss from `linear_cross_entropy`, and returns no logits.
    """
    change_modules(model, unpad=unpad, token_budget=token_budget, fused_loss=fused_loss)
    coverage.report(model, parts(model))
    return model


def change_modules(
    model: nn.Module,
    *,
    unpad: bool | None = None,
    token_budget: int | None = None,
    fused_loss: bool = False,
) -> None:
    """`convert`, which says nothing of what stays unfused."""
    check_flag("fused_loss", fused_loss)
    drop_ins.change_modules(model, unpad, token_budget)
    unpads = bool(unpad) or token_budget is not None
    hugging_face.convert(model, Options(unpads, token_budget, fused_loss))


def revert(model: Model) -> Model:
    """Undo `convert`, in place. Modules that were built as `fastattn.nn`'s become torch's too."""
    hugging_face.revert(drop_ins.revert(model))
    return model


def parts(model: nn.Module) -> list[coverage.Part]:
    """Each layer of `model`, and each attention that is outside one."""
    return [*hugging_face.parts(model), *coverage.parts(model)]


def is_converted(model: nn.Module) -> bool:
    return any(isinstance(module, (Converted, *DROP_INS.values())) for module in model.modules())
