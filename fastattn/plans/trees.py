"""Nested tuples, named tuples and lists, in which a trace's values travel."""

from collections.abc import Callable, Iterator
from typing import Any


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, (tuple, list)):
        return function(tree)
    items = [mapped(function, item) for item in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, (tuple, list)):
        for item in tree:
            yield from leaves(item)
    else:
        yield tree
