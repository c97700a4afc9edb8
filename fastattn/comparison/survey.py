"""What one stock pass shows of a model: the order of its modules, its padding and its hints."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastattn.fusion.masks import is_causal_mask
from fastattn.fusion.packing import is_padding

IGNORED_LABEL = -100
# The arguments of torch's modules that take an attention mask, and the hints that go with them.
HINTS = {
    "attn_mask": ("is_causal",),
    "mask": ("is_causal",),
    "src_mask": ("is_causal", "src_is_causal"),
    "tgt_mask": ("tgt_is_causal",),
}


@dataclass
class Survey:
    order: list[str] = field(default_factory=list)  # of the modules' first calls
    paddings: list[Tensor] = field(default_factory=list)  # (batch, length), True for padding
    unhinted: dict[str, str] = field(default_factory=dict)  # module -> the hint that it lacks
    with_weights: list[str] = field(default_factory=list)  # attentions that return their weights

    def note(self, name: str, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if name in self.order:
            return
        self.order.append(name)
        arguments = _by_name(module, args, kwargs)
        self._note_paddings(arguments)
        if isinstance(module, _TORCHS):
            self._note_hints(name, arguments)
        if isinstance(module, nn.MultiheadAttention) and arguments.get("need_weights"):
            self.with_weights.append(name)

    def _note_paddings(self, arguments: dict[str, Any]) -> None:
        for name, value in arguments.items():
            if not isinstance(value, Tensor) or value.is_nested or value.dim() != 2:
                continue
            if name.endswith("padding_mask"):
                padding = is_padding(value)
            elif name.endswith("attention_mask") or name == "labels":
                padding = value == (IGNORED_LABEL if name == "labels" else 0)
            else:
                continue
            if padding.any() and not any(torch.equal(padding, known) for known in self.paddings):
                self.paddings.append(padding)

    def _note_hints(self, name: str, arguments: dict[str, Any]) -> None:
        if any(outer == "" or name.startswith(f"{outer}.") for outer in self.unhinted):
            return
        for argument, hints in HINTS.items():
            mask, hint = arguments.get(argument), next((h for h in hints if h in arguments), None)
            if isinstance(mask, Tensor) and mask.dim() == 2 and hint and not arguments[hint]:
                if len(mask) > 1 and is_causal_mask(mask, len(mask)):
                    self.unhinted[name] = hint


_TORCHS = (
    nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer,
    nn.TransformerEncoder, nn.TransformerDecoder, nn.Transformer,
)  # fmt: skip


@contextmanager
def surveying(model: nn.Module) -> Iterator[Survey]:
    survey = Survey()
    with ExitStack() as hooks:
        for name, module in hookable(model):
            hook = partial(survey.note, name)
            hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield survey


def hookable(model: nn.Module) -> list[tuple[str, nn.Module]]:
    return [
        pair for pair in model.named_modules() if not isinstance(pair[1], torch.jit.ScriptModule)
    ]


def _by_name(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments, with the defaults. One that doesn't fit is for the module to refuse."""
    parameters = inspect.signature(module.forward).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    return defaults | dict(zip(parameters, args, strict=False)) | kwargs
