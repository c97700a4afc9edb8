"""Which of a model's modules are worth reading, each with its role. A wrong guess costs nothing
but the reading."""

import inspect
import sys
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from fastattn.blocks.sharded import original_type
from fastattn.blocks.wrapped import own_forward
from fastattn.nn.transformer.model import DROP_INS
from fastattn.recognize.copies import parameter_names, takes_keywords

_ATTENDS = frozenset(("softmax", "Softmax", "scaled_dot_product_attention", "get_interface"))
_CONTAINERS = nn.ModuleList, nn.Sequential, nn.ModuleDict
_TORCHS = nn.TransformerEncoderLayer, nn.TransformerDecoderLayer
_TORCHS_STACKS = nn.TransformerEncoder, nn.TransformerDecoder, nn.Transformer
# Tasks with one label for a whole input. Any other may have one for each token.
_POOLED_TASKS = (
    "SequenceClassification", "MultipleChoice", "ImageClassification", "AudioClassification",
    "VideoClassification", "NextSentencePrediction", "XVector", "CTC",
)  # fmt: skip


def is_model(module: Any) -> bool:
    """Of transformers', which has then been imported."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return isinstance(module, getattr(modeling, "PreTrainedModel", ()))


def layers(model: nn.Module) -> list[str]:
    """The paths of all that look like a Transformer layer and aren't `fastattn.nn`'s."""
    found = set(_layers(model, is_listed=True))
    return [path for path, module in model.named_modules() if module in found]


def _layers(module: nn.Module, is_listed: bool) -> list[nn.Module]:
    if isinstance(module, (torch.jit.ScriptModule, nn.MultiheadAttention, *DROP_INS.values())):
        if not isinstance(module, _TORCHS_STACKS):
            return []
    if isinstance(module, _TORCHS):
        return [] if original_type(module) in _TORCHS else [module]
    is_list = isinstance(module, _CONTAINERS)
    inner = [found for child in module.children() for found in _layers(child, is_list)]
    if is_list or is_model(module) or not _attends(module):
        return inner
    if _is_marked(module):
        return inner if any(map(_is_marked, inner)) else [module]
    if type(module).__module__.startswith("transformers.") and not is_listed:
        return inner  # such as a pooler
    whole = [each for each in inner if _matrices(each) >= 4]
    # With norms of its queries and keys, an attention can pass for a layer.
    if len(whole) == 1 and whole[0] in module.children() and is_listed and _norms(module) > 3:
        whole = whole * (_norms(whole[0]) == _norms(module) or _matrices(whole[0]) > 5)
    if whole or any(isinstance(each, (*_TORCHS, nn.Embedding)) for each in module.children()):
        return inner
    if any(isinstance(each, _TORCHS) for each in module.modules()):
        return inner
    if (
        _matrices(module) >= 4
        and not _lists_any(module, inner)
        and (is_listed or _norms(module) >= 2)
    ):
        return [module]
    has_torchs = any(isinstance(each, nn.MultiheadAttention) for each in module.children())
    return [module] if has_torchs and _norms(module) and not inner else inner


def _lists_any(module: nn.Module, inner: list[nn.Module]) -> bool:
    lists = (each for each in module.modules() if isinstance(each, _CONTAINERS))
    return any(child in inner for each in lists for child in each.children())


def _matrices(module: nn.Module) -> int:
    return sum(weight.dim() == 2 for weight in module.parameters())


def _is_marked(module: nn.Module) -> bool:
    """transformers has a base class for its layers."""
    modeling = sys.modules.get("transformers.modeling_layers")
    return isinstance(module, getattr(modeling, "GradientCheckpointingLayer", ()))


def _norms(module: nn.Module) -> int:
    return sum("Norm" in type(each).__name__ for each in module.modules())


def _attends(module: nn.Module) -> bool:
    return any(
        isinstance(each, nn.MultiheadAttention)
        or "Attention" in type(each).__name__
        or not _ATTENDS.isdisjoint(_names(each))
        for each in module.modules()
    )


def _names(module: Any) -> frozenset[str]:
    kind: Any = type(module)
    return _names_of(kind)


@lru_cache(maxsize=1024)
def _names_of(kind: Any) -> frozenset[str]:
    """All that the methods of a class mention, but those of torch's and `generate`'s."""
    bases = (b for b in kind.__mro__ if not b.__module__.startswith(("torch.", "transformers.gen")))
    methods = (each for base in bases for each in vars(base).values() if inspect.isfunction(each))
    codes = (getattr(inspect.unwrap(each), "__code__", None) for each in methods)
    return frozenset(name for code in codes if code is not None for name in code.co_names)


def stacks(model: nn.Module, found: list[str]) -> list[str]:
    """Those of these layers, in a model of transformers'. None holds another."""
    owners = [path for path in dict.fromkeys(_stack(model, each) for each in found) if path != "."]
    return [path for path in owners if not any(is_above(path, other) for other in owners)]


def _stack(model: nn.Module, layer: str) -> str:
    """The module that makes the layer's masks, or else its embeddings. It is "." if none does."""
    steps = layer.split(".")
    paths = [".".join(steps[:end]) for end in reversed(range(len(steps)))]
    above = [model.get_submodule(path) for path in paths]
    for index, module in enumerate(above):
        outer = any(map(is_model, above[index + 1 :]))
        forward = own_forward(module)
        embeds = is_model(module) and not (
            outer and parameter_names(forward)[:1] == ["hidden_states"]
        )
        if embeds or (outer and _makes_masks(module)):
            return paths[index] if takes_keywords(forward) else "."
    return "."


def is_above(path: str, other: str) -> bool:
    return other != path and (not path or other.startswith(f"{path}."))


def _makes_masks(module: nn.Module) -> bool:
    return any(n.startswith("create_") and n.endswith("_mask") for n in _names(module))


def labels_tokens(module: nn.Module) -> bool:
    """Whether it is a model of transformers', or derives from one, that may score each token."""
    bases: Any = [b for b in type(module).__mro__ if b.__module__.startswith("transformers.models")]
    if not (is_model(module) and bases) or any(task in bases[0].__name__ for task in _POOLED_TASKS):
        return False
    return "labels" in parameter_names(bases[0].forward)
