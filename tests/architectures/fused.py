"""Holds a converted tiny model to stock. As a program, it writes the manual's list of those that
fuse whole."""

import copy
import re
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

import fastattn
from fastattn.conversion import report
from fastattn.conversion.survey import read_layers
from fastattn.recognize.watch import layers_in
from tests.architectures.tiny import ALL, build

PAGE = Path(__file__).parents[2] / "docs" / "architectures.md"
VERSION = "5.27"
IS_LISTED_VERSION = transformers.__version__.startswith(VERSION)
INTRODUCTION = (
    "`convert` reads a layer by what it computes, so it has no list of models. Of the {total} "
    "architectures of transformers {version} that the tests can build in small, these {count} fuse "
    "whole: every layer was read, and no part of one has to be called. All {total} give stock's "
    "outputs and gradients. The names are the configs' `model_type`. Another config can bring in a "
    "layer that doesn't fuse, such as a mixture of experts. `python -m tests.architectures.fused` "
    "writes this page."
)


class Outcome(NamedTuple):
    is_whole: bool
    is_packed: bool


def example(name, left=False, **changes):
    if name not in CONFIG_MAPPING_NAMES:
        pytest.skip("this version of transformers doesn't have it")
    try:
        model, inputs = build(name, **changes)
        with torch.no_grad():
            model(**inputs)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
        if IS_LISTED_VERSION:
            raise
        pytest.skip("this version of transformers can't run it at these sizes")
    if name == "rwkv":  # whose backward pass can't follow its state
        inputs["use_cache"] = False
    elif "input_values" in inputs and name in ("wav2vec2", "hubert"):
        inputs["attention_mask"] = (
            torch.arange(2000) < torch.tensor([[2000], [1400], [900]])
        ).long()
    elif left and "input_ids" in inputs:
        inputs |= {key: inputs[key].flip(1) for key in ("input_ids", "attention_mask")}
    return model, inputs


def results(model, inputs):
    """The first output at the real tokens, and all gradients as one vector."""
    torch.manual_seed(0)
    output, mask = model(**inputs)[0], inputs.get("attention_mask")
    if "input_values" in inputs and mask is not None:
        mask = model._get_feature_vector_attention_mask(output.shape[1], mask)
    if mask is not None and output.shape[:2] == mask.shape:
        output = output[mask.bool()]
    incoming = torch.arange(output.numel()).cos().view(output.shape).to(output.dtype)
    weights = [each for each in model.parameters() if each.requires_grad]
    gradients = torch.autograd.grad(output, weights, incoming, materialize_grads=True)
    return output, torch.cat([each.flatten() for each in gradients])


def has_only_layers(model):
    """Beside those that attend, a hybrid has others, which `convert` doesn't look at."""
    found = [inner for layer in layers_in(model).values() for inner in layer.modules()]
    marked = transformers.modeling_layers.GradientCheckpointingLayer
    others = (each for each in model.modules() if isinstance(each, marked) and each not in found)
    return all("Conv" in type(each).__name__ or layers_in(each) for each in others)


def compare(stock, inputs, unpad):
    ours = fastattn.convert(copy.deepcopy(stock), unpad=unpad)
    is_read = len(read_layers(ours)) == len(layers_in(ours)) > 0 and has_only_layers(ours)
    with fastattn.explain() as choices:
        found = results(ours, inputs)
    for each, expected in zip(found, results(stock, inputs), strict=True):
        assert (each - expected).norm() <= 1e-4 * expected.norm()
    is_whole = is_read and not any(part.obstacle for part in report.parts(ours))
    is_whole &= not any(each.op == "layer" for each in choices)
    return Outcome(is_whole, any(each.reason == "the stack runs packed" for each in choices))


def listed():
    return re.findall(r"`([\w.-]+)`", PAGE.read_text().rpartition("\n\n")[2])


def write(whole):
    introduction = INTRODUCTION.format(total=len(ALL), version=VERSION, count=len(whole))
    paragraphs = "# Architectures", introduction, ", ".join(f"`{name}`" for name in whole)
    filled = (textwrap.fill(each, 100, break_on_hyphens=False) for each in paragraphs)
    PAGE.write_text("\n\n".join(filled) + "\n")


if __name__ == "__main__":
    write([name for name in ALL if compare(*example(name), unpad=True).is_whole])
