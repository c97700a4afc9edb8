"""A call as data. One reading serves all calls of a form, and makes its own inputs from it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastattn.integrations.transformers.masks import Pattern

Arguments = dict[str, Any]


class Shaped(NamedTuple):
    """A tensor. An axis is a number, or the name of a size that varies."""

    axes: tuple[int | str, ...]
    dtype: torch.dtype
    is_zero: bool = False  # as its stack knows


class Other(NamedTuple):
    """`kind` is "cache", "two caches" (the second for cross-attention), "pattern" or "unread"."""

    kind: str


class Form(NamedTuple):
    """The hidden states come first. A flag or None stands for itself, and a tuple for a tuple."""

    arguments: tuple[tuple[str, Any], ...]
    device: str
    autocast: torch.dtype | None
    records: bool  # whether autograd does
    positional: int = 0  # how many of the arguments are

    @property
    def symbols(self) -> set[str]:
        specs = [
            spec
            for _, each in self.arguments
            for spec in (each if type(each) is tuple else (each,))
            if type(spec) is Shaped
        ]
        return {axis for spec in specs for axis in spec.axes if isinstance(axis, str)}


def form_of(arguments: Arguments, first: str, count: int = 0, has_length: bool = True) -> Form:
    """`first` names the main input, which starts with the batch and, unless not, the length."""
    x = arguments[first]
    device = x.device.type
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    known = {"batch": x.shape[0]} | ({"length": x.shape[1]} if has_length else {})
    rest = tuple(_fixed(size) for size in x.shape[len(known) :])
    specs: list[tuple[str, Any]] = [(first, Shaped((*known, *rest), x.dtype))]
    is_cached = cache_of(arguments) is not None
    for name, value in arguments.items():
        if name != first:
            specs.append((name, _spec(name, value, known, is_cached)))
    return Form(tuple(specs), device, autocast, torch.is_grad_enabled(), count)


def flattened(value: Any) -> Any:
    """A form in plain tuples, which is how a compiler can hand it to ordinary code."""
    if not isinstance(value, tuple):
        return value
    return (type(value).__name__, *[flattened(each) for each in value])


def unflattened(value: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    kind: Any = {"Form": Form, "Shaped": Shaped, "Other": Other}.get(value[0])
    items = tuple(map(unflattened, value[1:]))
    return items if kind is None else kind(*items)


def cache_of(arguments: Arguments) -> Any:
    """The keyword is `past_key_values` in transformers 5.17, and `cache` in 5.27."""
    found = arguments.get("cache")
    return arguments.get("past_key_values") if found is None else found


def _spec(name: str, value: Any, known: dict[str, int], is_cached: bool) -> Any:
    if value is None or type(value) in (bool, str):
        return value
    if isinstance(value, Tensor):
        is_offsets = name.startswith("cu_seq")  # whose length is another in each call
        if is_offsets or value.is_nested or value.layout is not torch.strided:
            return Other("unread")
        axes = [_axis(name, value, axis, known, is_cached) for axis in range(value.dim())]
        return Shaped(tuple(axes), value.dtype)
    if type(value) in (tuple, list):
        return tuple([_spec(name, each, known, is_cached) for each in value])
    if type(value) is Pattern:
        return Other("pattern")
    if name in ("cache", "past_key_values") and hasattr(value, "get_mask_sizes"):
        return Other("two caches" if hasattr(value, "cross_attention_cache") else "cache")
    return Other("unread")


def _axis(name: str, x: Tensor, axis: int, known: dict[str, int], is_cached: bool) -> int | str:
    """Equal sizes can be a coincidence, so an axis's place decides what it is compared with first.
    A wrong guess leaves such calls unfused: the trace fails, or is right for them too."""
    size, rank = x.shape[axis], x.dim()
    is_last = axis == rank - 1
    counts_keys = is_last and rank > 1 and ("mask" in name or "bias" in name)
    if is_last and rank == 4 and not counts_keys and x.shape[1] == 1 == x.shape[2]:
        counts_keys = True
    if rank > 1 and axis == 0 and size == known["batch"]:
        return "batch"
    if "length" not in known or (rank == 4 and axis == 1) or (rank > 2 and axis == 0 and size == 1):
        return _fixed(size)
    if is_last and rank > 1 and x.is_floating_point() and not counts_keys:
        return _fixed(size)
    if name.startswith("encoder_") and (counts_keys or (rank == 3 and axis == 1)):
        return "memory"
    if is_cached and counts_keys:
        return "keys"
    if size == known["length"]:
        return "length"
    if size == 1:
        return 1
    if size == known["batch"]:
        return "batch"
    if rank == 2 and x.is_floating_point() and not counts_keys and size < known["length"]:
        return "patches"  # a table with no rows for the tokens in front
    if counts_keys or (rank == 3 and axis < 2):
        return "memory" if size == known.setdefault("memory", size) else _fixed(size)
    return _fixed(size)


def _fixed(size: int) -> int:
    """An int, also to a compiler that holds it as a symbol."""
    return len(range(size))
