"""Outputs that lack a field which stock's would have, and keep the others in stock's positions.

transformers lists only the fields that aren't None, so here a gap is an entry that holds None. The
gaps belong to the class, since accelerate, DataParallel and pytrees make an output anew from its
type and its fields.

A slice, `values()` and `items()` have None in a gap, which a pytree leaves out. Indexing the gap
itself raises ValueError.
"""

import sys
from collections import OrderedDict
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, ClassVar

from fastattn.internals import deregister_pytree_node, pytree

LOGITS = {"logits": "fused_loss=True makes none in training. Convert the model without it"}
CACHE = dict.fromkeys(
    ("cache", "past_key_values"),  # its names in transformers 5.27 and 5.17
    "a converted model keeps none in this call. Pass use_cache=True",
)


class _Gaps:
    """A gap is None in a tuple, a slice or `values()`. To ask for that one position is an error."""

    gaps: ClassVar[dict[str, str]]
    recipe: ClassVar[tuple]

    def __reduce__(self: Any) -> tuple:
        return _remade, (self.recipe, {name: x for name, x in self.items() if x is not None})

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

    if kind in pytree.SUPPORTED_NODES:
        deregister_pytree_node(kind)
    # While a compiler runs, transformers puts off registering a class until its first instance.
    sys.modules["transformers.utils.generic"]._registered_model_output_types.add(kind)
    pytree.register_pytree_node(
        kind,
        flatten,
        lambda values, names: kind(**dict(zip(names, values, strict=True))),
        serialized_type_name=f"{kind.__module__}.{kind.__name__}",
        flatten_with_keys_fn=flatten_with_keys,
    )
    return kind


@cache
def with_gaps(kind: Any, logits: bool, cache: bool) -> Any:
    """The class of outputs like `kind`'s that lack the logits, the cache or both."""
    gaps = (LOGITS if logits else {}) | (CACHE if cache else {})
    lacks = "Or".join(["Logits"] * logits + ["Cache"] * cache)
    body = {"gaps": gaps, "recipe": (kind, logits, cache), "__module__": __name__}
    made = type(f"{kind.__name__}Without{lacks}", (_Gaps, kind), body)
    return _without_gaps_in_pytrees(dataclass(made))


def _remade(recipe: tuple, values: dict[str, Any]) -> Any:
    return with_gaps(*recipe)(**values)
