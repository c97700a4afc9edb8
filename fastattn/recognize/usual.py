"""The inputs that a model usually takes, so that `convert` can read it before any call."""

import inspect
from typing import Any

import torch
from torch import nn

from fastattn.blocks.wrapped import own_forward
from fastattn.recognize.copies import argument_names
from fastattn.recognize.forms import Form, Shaped

SAMPLES = 4000  # of sound: a dozen frames


def usual_form(model: Any) -> Form:
    """Of a model of transformers', by the names of its arguments and the sizes in its config."""
    takes, config = inspect.signature(own_forward(model)).parameters, model.config
    dtype, main = _weight(model).dtype, model.main_input_name
    tokens = Shaped(("batch", "length"), torch.int64)
    specs: dict[str, Any] = {}
    if main == "input_values":
        specs[main] = Shaped(("batch", SAMPLES), dtype)
        specs["attention_mask"] = Shaped(("batch", SAMPLES), torch.int64)
    elif main == "input_features" and hasattr(config, "max_source_positions"):
        bins = getattr(config, "num_mel_bins", 1)
        specs[main] = Shaped(("batch", bins, 2 * config.max_source_positions), dtype)
    elif "input_ids" in takes:
        specs |= {"input_ids": tokens, "attention_mask": tokens}
    if main == "pixel_values" or "return_loss" in takes:  # or it contrasts texts with images
        images = getattr(config, "vision_config", config)
        size = getattr(images, "image_size", 224)
        size = (size, size) if isinstance(size, int) else tuple(size)
        specs["pixel_values"] = Shaped(("batch", getattr(images, "num_channels", 3), *size), dtype)
    if "decoder_input_ids" in takes:
        specs |= {"decoder_input_ids": tokens, "decoder_attention_mask": tokens}
    elif getattr(config, "add_cross_attention", False) and "encoder_hidden_states" in takes:
        specs["encoder_hidden_states"] = Shaped(("batch", "memory", config.hidden_size), dtype)
        specs["encoder_attention_mask"] = Shaped(("batch", "memory"), torch.int64)
    return _form(model, {name: spec for name, spec in specs.items() if name in takes})


def usual_layer_form(layer: nn.Module) -> Form | None:
    """Of a layer that needs only its hidden states. They are as wide as its first weight."""
    parameters = list(inspect.signature(own_forward(layer)).parameters.values())[1:]
    first, rest = next(iter(parameters), None), parameters[1:]
    is_free = (
        p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in rest
    )
    if first is None or not all(is_free):
        return None
    weight = _weight(layer)
    hidden = Shaped(("batch", "length", weight.shape[-1]), weight.dtype)
    return _form(layer, {argument_names(type(layer))[0]: hidden})._replace(positional=1)


def _weight(module: nn.Module) -> Any:
    return next((each for each in module.parameters() if each.is_floating_point()), torch.empty(1))


def _form(module: nn.Module, specs: dict[str, Any]) -> Form:
    device = _weight(module).device.type
    return Form(tuple(specs.items()), "cpu" if device == "meta" else device, None, True)
