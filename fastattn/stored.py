"""Lets the pickles of earlier releases find what has moved since.

A pickle holds the module path and the name of each class and function that it needs. Exported
programs hold our operators' schemas instead, and those never change.
"""

import sys
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

# From what a pickle holds to where that is now, both under `fastattn`.
MOVED = {
    # 0.1.0
    "nn.cache.KeyValueCache": "nn.KeyValueCache",
    "nn.cached_decoder.CachedDecoder": "nn.CachedDecoder",
    "nn.layers.TransformerDecoderLayer": "nn.TransformerDecoderLayer",
    "nn.layers.TransformerEncoderLayer": "nn.TransformerEncoderLayer",
    "nn.memory.AttentionMemory": "nn.AttentionMemory",
    "nn.multihead.MultiheadAttention": "nn.MultiheadAttention",
    "nn.rnn_attention.BahdanauAttention": "nn.BahdanauAttention",
    "nn.rnn_attention.LuongAttention": "nn.LuongAttention",
    "nn.stacks.TransformerDecoder": "nn.TransformerDecoder",
    "nn.stacks.TransformerEncoder": "nn.TransformerEncoder",
    "nn.transformer.Transformer": "nn.Transformer",
    # 0.2.0
    "nn.coverage.Part": "conversion.report.Part",
    "integrations.transformers.classes.Options": "conversion.classes.Options",
    "integrations.transformers.convert.new_converted": "conversion.classes.new_converted",
}


def install() -> None:
    """Have each old module answer for its moved names. Those are imported on first use."""
    for path in {old.rpartition(".")[0] for old in MOVED}:
        vars(_old_module(f"fastattn.{path}"))["__getattr__"] = partial(_moved, path)


def _old_module(name: str) -> ModuleType:
    """The module itself, or an empty one in its place if it is gone."""
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # what is missing is one of its imports
            raise
        return sys.modules.setdefault(name, module_from_spec(ModuleSpec(name, None)))


def _moved(path: str, name: str) -> Any:
    if (new := MOVED.get(f"{path}.{name}")) is None:
        raise AttributeError(f"module 'fastattn.{path}' has no attribute {name!r}")
    new_path, _, new_name = f"fastattn.{new}".rpartition(".")
    return getattr(import_module(new_path), new_name)
