"""Runs a model of transformers' on a copy, before any call: to read its layers, and to learn
whether its own code reads what a stack would skip."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastattn.conversion.classes import has_role
from fastattn.conversion.find import is_model
from fastattn.recognize.copies import is_transformers
from fastattn.recognize.graph import Refusal, leaves
from fastattn.recognize.outline import Outline, Visit, make_inputs
from fastattn.recognize.reading import Reading
from fastattn.recognize.trace import in_isolation
from fastattn.recognize.usual import usual_form, usual_layer_form
from fastattn.recognize.watch import layers_in, reading_of

READS = "the model's own code reads its outputs at padding"
SCORES = "its loss can read the outputs at padding"


def read_layers(model: nn.Module) -> dict[nn.Module, Reading | str]:
    """Of each converted layer whose usual call is known."""
    answers: dict[nn.Module, Reading | str] = {}
    for module in model.modules():
        layers = layers_in(module) if is_model(module) or has_role(module, "layer") else {}
        if set(layers.values()) <= answers.keys():
            continue
        if is_model(module):
            for visit in _outline(module)[0].visits:
                answers.setdefault(layers[visit.path], visit.answer)
        elif (form := usual_layer_form(module)) is not None:
            answer = reading_of(module, form)
            if not (isinstance(answer, str) and "stand-in inputs" in answer):
                answers[module] = answer
    return answers


def _outline(model: Any, disturb: Any = None, pads: bool = True) -> tuple[Outline, Any]:
    """With the model's result, or a `Refusal`."""

    def run() -> tuple[Outline, Any]:
        form = usual_form(model)
        outline = Outline(model, form, layers_in(model), reading_of, disturb)
        inputs = make_inputs(form, model.config, pads)
        for module in outline.copy.module.modules():
            if is_model(module) and hasattr(module.config, "use_cache"):
                module.config.use_cache = False
        try:
            return outline, outline.record(outline.inputs(inputs))
        except Refusal as refusal:
            return outline, refusal

    return in_isolation(run)


def readers_of_padding(module: nn.Module, path: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """The path of each stack that may skip less than usual, with the options that say so."""
    if is_model(module) and all(map(_is_known, _around_layers(module))):
        for inner, options in _readers(module):
            yield f"{path}.{inner}".strip("."), options
        return
    for name, child in module.named_children():
        yield from readers_of_padding(child, f"{path}.{name}")


def _around_layers(model: nn.Module) -> list[nn.Module]:
    """Its models, and all else that holds a layer."""
    return [each for each in model.modules() if not has_role(each, "layer") and layers_in(each)]


def _is_known(module: nn.Module) -> bool:
    is_list = isinstance(module, (nn.ModuleList, nn.ModuleDict))
    return is_list or is_transformers(module)


def _readers(model: nn.Module) -> Iterator[tuple[str, dict[str, Any]]]:
    if not (stacks := [path for path, each in model.named_modules() if has_role(each, "stack")]):
        return
    usual, expected = _outline(model)
    if isinstance(expected, Refusal) and _has_foreign(model):
        return
    for path in stacks:
        if options := _options(model, usual, expected, path):
            yield path, options


def _options(model: Any, usual: Outline, expected: Any, path: str) -> dict[str, Any]:
    prefix, name = f"{path}.".lstrip("."), type(model).__name__
    visits = [each for each in usual.visits if each.path.startswith(prefix)]
    if isinstance(expected, Refusal):
        return {"why_padded": f"convert couldn't try {name}: {expected}"}
    if isinstance(expected, dict) and "start_logits" in expected:
        return {"why_padded": SCORES}  # an answer's span is a softmax over all positions
    if not visits:
        return {"why_padded": f"convert didn't see what {name} does with it"}
    masks = [mask for mask in _masks(usual, visits[-1]) if mask.real is not None]
    shape = next(iter(visits[-1].arguments.values())).shape[:2]
    if not (masks := [mask for mask in masks if mask.real.shape == shape]):
        return {}
    kept, meaning = masks[0].real != 0, masks[0].meaning
    is_causal = meaning is not None and meaning.causal
    kept[:, 0] |= not (is_causal or model.get_submodule(path)._fastattn_options.is_memory)
    if not _is_read(model, usual, expected, prefix, kept):
        # A decoder goes by its mask alone, unless the model's own code goes by the tokens.
        pools = any(x.shape[:2] != shape for x in leaves(expected) if isinstance(x, Tensor))
        if is_causal and pools and not model.config.is_encoder_decoder:
            if _is_read(model, *_outline(model, pads=False), prefix, kept, pads=False):
                return {"reads_tokens": True}
        return {}
    kept[:, -1] = True
    is_read = is_causal or _is_read(model, usual, expected, prefix, kept)
    return {"why_padded": READS} if is_read else {"reads_last": True}


def _has_foreign(model: nn.Module) -> bool:
    """Whether a part of the user's own may be why it didn't run."""
    sources = (type(each).__module__ for each in model.modules())
    return not all(name.startswith(("transformers.", "torch.nn.", "peft.")) for name in sources)


def _masks(outline: Outline, visit: Visit) -> list[Any]:
    return [mask for mask in map(outline.mask_of, visit.arguments.values()) if mask is not None]


def _is_read(
    model: nn.Module, usual: Any, expected: Any, prefix: str, kept: Tensor, pads: bool = True
) -> bool:
    """Whether anything changes elsewhere, if a stack's outputs change where they aren't `kept`."""

    def disturb(_: Outline, visit: Visit, output: Tensor) -> Tensor:
        is_own = visit.path.startswith(prefix) and output.shape[:2] == kept.shape
        return torch.where(kept[..., None], output, output.flip(-1) * 30) if is_own else output

    def seen(outline: Outline, result: Any) -> list[Tensor]:
        tensors = [each for each in leaves(result) if isinstance(each, Tensor)]
        tensors = [x[kept] if x.shape[:2] == kept.shape else x for x in tensors]
        for visit in outline.visits:
            if not visit.path.startswith(prefix):
                first, *rest = (x for x in visit.arguments.values() if isinstance(x, Tensor))
                # A memory is taken to be read under its mask, if the layer gets one that fits.
                reals = [mask.real for mask in _masks(outline, visit)]
                is_masked = any(real is not None and real.shape == kept.shape for real in reals)
                tensors += [first] if is_masked else [first, *rest]
        return tensors

    disturbed, result = _outline(model, disturb, pads)
    before, after = seen(usual, expected), seen(disturbed, result)
    return len(before) != len(after) or not all(
        a.shape == b.shape and torch.allclose(a, b, 0, 0, equal_nan=True)
        for a, b in zip(before, after, strict=True)
    )
