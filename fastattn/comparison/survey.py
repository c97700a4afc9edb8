"""What one stock pass shows of a model: the order of its modules, its padding and its hints."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from fastattn.blocks.masks import is_causal_mask
from fastattn.blocks.packing import is_padding
from fastattn.comparison.call import tensors_in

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
    sizes: dict[str, int] = field(default_factory=dict)  # module -> numbers in its first input
    masks: list[Tensor] = field(default_factory=list)  # for advice: True for padding
    unhinted: dict[str, str] = field(default_factory=dict)  # module -> the hint that it lacks
    with_weights: list[str] = field(default_factory=list)  # attentions that return their weights
    fully_masking: str | None = None  # one that hides every key from a query which has a label

    def note(self, name: str, module: nn.Module, arguments: dict[str, Any]) -> None:
        self._note_masks(module, arguments)
        self._note_fully_masked(module, arguments)
        if name in self.sizes:
            return
        self.order.append(name)
        self.sizes[name] = next((tensor.numel() for _, tensor in tensors_in(arguments, "")), 0)
        if isinstance(module, _TORCHS):
            self._note_hints(name, arguments)
        if isinstance(module, nn.MultiheadAttention) and arguments.get("need_weights"):
            self.with_weights.append(name)

    def _note_masks(self, module: nn.Module, arguments: dict[str, Any]) -> None:
        for name, value in arguments.items():
            if not _is_matrix(value):
                continue
            if name.endswith(("padding_mask", "attention_mask")):
                mask = is_padding(value) if name.endswith("padding_mask") else value == 0
            elif name == "labels" and _config(module, "is_encoder_decoder"):
                mask = (value != IGNORED_LABEL).flip(1).cumsum(1).flip(1) == 0  # after the last
            else:
                continue
            if mask.any() and not any(torch.equal(mask, known) for known in self.masks):
                self.masks.append(mask)

    def _note_fully_masked(self, module: nn.Module, arguments: dict[str, Any]) -> None:
        """Of a transformers decoder, whose queries see no later key."""
        has_encoder = _config(module, "is_encoder_decoder")
        name = "decoder_attention_mask" if has_encoder else "attention_mask"
        mask, labels = arguments.get(name), arguments.get("labels")
        if not (_is_matrix(mask) and _is_matrix(labels) and mask.shape == labels.shape):
            return
        if has_encoder or _config(module, "is_decoder"):
            keyless, scored = (mask != 0).cumsum(1) == 0, labels != IGNORED_LABEL
            if (keyless & scored if has_encoder else keyless[:, :-1] & scored[:, 1:]).any():
                self.fully_masking = name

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


def _is_matrix(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and not value.is_nested and value.dim() == 2


def _config(module: nn.Module, name: str) -> Any:
    return getattr(getattr(module, "config", None), name, None)


@contextmanager
def surveying(model: nn.Module) -> Iterator[Survey]:
    """It wraps each `forward`. A hook would miss a direct call, as sentence-transformers makes."""
    survey = Survey()

    def noting(name: str, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(forward)
        def noted(*args: Any, **kwargs: Any) -> Any:
            survey.note(name, module, _by_name(forward, args, kwargs))
            return forward(*args, **kwargs)

        return noted

    modules = hookable(model)
    own = {module: vars(module).get("forward") for _, module in modules}
    for name, module in modules:
        vars(module)["forward"] = noting(name, module, module.forward)
    try:
        yield survey
    finally:
        for module, forward in own.items():
            del vars(module)["forward"]
            if forward is not None:
                vars(module)["forward"] = forward


def hookable(model: nn.Module) -> list[tuple[str, nn.Module]]:
    return [
        pair for pair in model.named_modules() if not isinstance(pair[1], torch.jit.ScriptModule)
    ]


def _by_name(forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments, with the defaults. One that doesn't fit is for the module to refuse."""
    parameters = inspect.signature(forward).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    return defaults | dict(zip(parameters, args, strict=False)) | kwargs
