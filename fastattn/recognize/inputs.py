"""Arguments for a layer's copy, made from a form."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastattn.recognize.copies import Copy
from fastattn.recognize.forms import Arguments, Form, Other, Shaped, cache_of
from fastattn.recognize.symbols import Sizes, Unread


class Case(NamedTuple):
    """One of the ways through a layer's code, for calls of one form."""

    ones: frozenset[str] = frozenset()  # the sizes that are 1
    overflows: bool = True  # see `LayerRecorder`
    kept: tuple[int, ...] | None = None  # heads and dim, if cross-attention's cache is filled


def sizes_for(form: Form, case: Case, numbers: list[int]) -> Sizes:
    """`numbers` rise, so that there are fewer patches than tokens, and more keys."""
    names = "patches", "batch", "length", "memory", "keys"
    values = {n: 1 if n in case.ones else size for n, size in zip(names, numbers, strict=True)}
    masks = [spec for name, spec in form.arguments if "mask" in name and "encoder" not in name]
    if not any(masks) and "length" not in case.ones:
        values["keys"] = values["length"]
    return Sizes(values | {"past": values["keys"] - values["length"]})


def make_arguments(
    form: Form, case: Case, sizes: Sizes, copy: Copy, note: Callable[[Tensor, tuple, Any], Any],
    mark: Callable[..., Any], past: Any,
) -> Arguments:  # fmt: skip
    """`note` gets each tensor, with the path to it and its spec. See `caches` for the others."""

    def make(path: tuple, spec: Any) -> Any:
        if type(spec) is tuple:
            return tuple(make((*path, index), each) for index, each in enumerate(spec))
        if spec == Other("pattern"):
            keys = "keys" if cache_of(dict(form.arguments)) else "length"
            keys = "memory" if path[0].startswith("encoder_") else keys
            spec = Shaped(("batch", 1, "length", keys), torch.bool)
        if type(spec) is Shaped:
            shape = [sizes.values.get(axis, axis) for axis in spec.axes]  # type: ignore[arg-type]
            return note(_tensor(path[0], spec, shape, copy), path, spec)
        if type(spec) is not Other:
            return spec
        if spec.kind == "unread":
            return Unread(f"the argument {path[0]}, which is no tensor or flag")
        from fastattn.recognize.caches import OneCache, TwoCaches

        own = OneCache("cache", mark, past, sizes.values["past"])
        if spec.kind == "cache":
            return own
        both = TwoCaches(own)
        if case.kept is not None:
            shape = [sizes.values["batch"], case.kept[0], sizes.values["memory"], case.kept[1]]
            dtype = form.autocast or form.arguments[0][1].dtype
            both.keep(*(note(copy.random(*shape, dtype=dtype), path, spec) for _ in "kv"))
        return both

    return {name: make((name,), spec) for name, spec in form.arguments}


def _tensor(name: str, spec: Shaped, shape: list[Any], copy: Copy) -> Tensor:
    values = copy.random(
        *shape, dtype=spec.dtype if spec.dtype.is_floating_point else torch.float32
    )
    if spec.dtype.is_floating_point:
        return values * 0 if spec.is_zero else values
    flags = values > 0
    if len(shape) > 1 and shape[-1] > 1:  # whichever value hides a key, each query sees one
        flags[..., 0], flags[..., 1] = True, False
    return flags.to(spec.dtype)
