"""Operators that are a general one with some arguments left out.

Exported programs hold a released operator's schema, and checkpointing policies its name. So when an
operation gains options they go to a general operator, and the released one becomes a case of that.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from types import GenericAlias
from typing import Any

from fastattn.ops.registration import SCHEMA_TYPES, register, schema_types

_HINTS = {spelling: hint for hint, spelling in SCHEMA_TYPES.items()}


def register_case(
    name: str, general: dict[str, Any], schemas: tuple[str, str],
    renamed: dict[str, str] | None = None, **fixed: Any,
) -> Callable[..., tuple]:  # fmt: skip
    """`register` a case of the operator that the keywords `general` define.

    The two `schemas`, forward and backward, name some of its arguments, in any order. `renamed`
    gives its names for those that differ. The others are `fixed`, or None. The case's outputs are
    the first of the general ones.
    """
    hints = [_hints(schema) for schema in schemas]
    inputs, arguments = ([(renamed or {}).get(n, n) for n in list(each)[:-1]] for each in hints)
    all_inputs, all_arguments = (
        list(schema_types(general[which]))[:-1] for which in ("forward", "backward")
    )
    outputs, sources = (len(each["return"].__args__) for each in hints)
    all_outputs, all_sources = (
        len(schema_types(general[which])["return"].__args__) for which in ("forward", "backward")
    )
    incoming = general.get("differentiable_outputs", 1)

    to_inputs = _reordering(inputs, all_inputs, fixed)
    to_arguments = _reordering(arguments[:-1], all_arguments[:-1], fixed)
    to_needs = _reordering(inputs[:sources], all_inputs[:all_sources], {})
    own_saved = _reordering(all_arguments[incoming:-1], arguments[incoming:-1], {})
    own_gradients = _reordering(all_inputs[:all_sources], inputs[:sources], {})
    absent = (None,) * (all_outputs - outputs)

    def to_backward(given: tuple) -> tuple:
        return *to_arguments(given[:-1]), [bool(need) for need in to_needs(given[-1])]

    def forward(which: str) -> Callable[..., tuple]:
        return lambda *given: general[which](*to_inputs(given))[:outputs]

    def backward(which: str) -> Callable[..., tuple]:
        return lambda *given: own_gradients(general[which](*to_backward(given)))

    launchers = forward("forward"), backward("backward")
    for launcher, annotations, suffix in zip(launchers, hints, ("", "_backward"), strict=True):
        launcher.__name__, launcher.__annotations__ = name + suffix, annotations
    return register(
        name,
        forward=launchers[0],
        forward_fake=forward("forward_fake"),
        backward=launchers[1],
        backward_fake=backward("backward_fake"),
        save=lambda made, *given: own_saved(general["save"]((*made, *absent), *to_inputs(given))),
        forward_flops=lambda *given: general["forward_flops"](*to_inputs(given)),
        backward_flops=lambda *given: general["backward_flops"](*to_backward(given)),
        differentiable_outputs=incoming,
    )


def _hints(schema: str) -> dict[str, Any]:
    """The annotations of a function that has this schema."""
    arguments, results = (side.strip("()").split(", ") for side in schema.split(" -> "))
    hints = {name: _HINTS[kind] for kind, name in map(str.split, arguments)}
    return hints | {"return": GenericAlias(tuple, tuple(map(_HINTS.get, results)))}


def _reordering(
    given: list[str], wanted: list[str], fixed: dict[str, Any]
) -> Callable[[Sequence], tuple]:
    """A function from the values of the names `given` to those of the names `wanted`."""
    missing = [name for name in wanted if name not in given]
    pick, rest = itemgetter(*map((given + missing).index, wanted)), tuple(map(fixed.get, missing))
    return lambda values: pick((*values, *rest))
