"""Outputs that lack a field which stock's would have, and keep the others in stock's positions.

transformers lists only the fields that aren't None, so here a gap is an entry that holds None. The
gaps belong to the class, since accelerate, DataParallel and pytrees make an output anew from its
type and its fields.
This module imports transformers.
"""

from collections import OrderedDict
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from transformers.modeling_outputs import MaskedLMOutput, Seq2SeqLMOutput

from fastattn.internals import deregister_pytree_node, pytree

LOGITS = {"logits": "fused_loss=True makes none in training. Convert the model without it"}
CACHE = dict.fromkeys(
    ("cache", "past_key_values"),  # its names in transformers 5.27 and 5.17
    "a converted model keeps none in this call. Pass use_cache=True",
)


class _Gaps:
    """A gap is None in a tuple, a slice or `values()`. To ask for that one position is an error."""

    gaps: ClassVar[dict[str, str]]

    def __post_init__(self: Any) -> None:
        super().__post_init__()  # type: ignore[misc]
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name in self.gaps or value is not None:
                self[field.name] = value
                OrderedDict.move_to_end(self, field.name)

    def __getitem__(self: Any, key: Any) -> Any:
        if isinstance(key, int) and getattr(self, name := list(self.keys())[key]) is None:
            raise ValueError(f"outputs[{key}] would be the {name}, but {self.gaps[name]}")
        return super().__getitem__(key)  # type: ignore[misc]


def _without_gaps_in_pytrees(kind: Any) -> Any:
    """To torch None is a leaf, on which a function that is mapped over the tensors would fail."""

    def flatten(output: Any) -> tuple[list[Any], list[str]]:
        names = [name for name, value in output.items() if value is not None]
        return [output[name] for name in names], names

    def flatten_with_keys(output: Any) -> tuple[list[Any], list[str]]:
        values, names = flatten(output)
        return list(zip(map(pytree.MappingKey, names), values, strict=True)), names

    kind(loss=None)  # transformers has registered a class by its first instance
    deregister_pytree_node(kind)
    pytree.register_pytree_node(
        kind,
        flatten,
        lambda values, names: kind(**dict(zip(names, values, strict=True))),
        serialized_type_name=f"{kind.__module__}.{kind.__name__}",
        flatten_with_keys_fn=flatten_with_keys,
    )
    return kind


@_without_gaps_in_pytrees
@dataclass
class MaskedLMOutputWithoutLogits(_Gaps, MaskedLMOutput):
    gaps = LOGITS


@_without_gaps_in_pytrees
@dataclass
class Seq2SeqLMOutputWithoutLogits(_Gaps, Seq2SeqLMOutput):
    gaps = LOGITS


@_without_gaps_in_pytrees
@dataclass
class Seq2SeqLMOutputWithoutCache(_Gaps, Seq2SeqLMOutput):
    gaps = CACHE


@_without_gaps_in_pytrees
@dataclass
class Seq2SeqLMOutputWithoutLogitsOrCache(_Gaps, Seq2SeqLMOutput):
    gaps = LOGITS | CACHE
