"""Stride arithmetic, as torch does it, on sizes that may be symbolic. No tensor is empty."""

from collections.abc import Sequence
from math import prod
from typing import Any

from fastattn.backend import OpByOp
from fastattn.plans.sizes import value_of
from fastattn.plans.trace import Untraceable

Sizes = tuple[Any, ...]


def dense_strides(shape: Sizes, order: Sequence[int] | None = None) -> Sizes:
    """The strides of a tensor with no gaps, whose axes lie in `order` from the outermost."""
    strides, step = [1] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def same_strides(shape: Sizes, strides: Sizes, others: Sizes) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, others, strict=True))


def axis_order(shape: Sizes, strides: Sizes) -> list[int]:
    """The axes from the outermost in memory, which is the order that `empty_like` keeps."""
    long = [axis for axis, size in enumerate(shape) if size != 1]
    long.sort(key=lambda axis: -value_of(strides[axis]))
    steps = [*(strides[axis] for axis in long), 0]
    if not all(steps[place] > steps[place + 1] for place in range(len(long))):
        raise OpByOp("a tensor that needs a gradient is expanded, or overlaps itself")
    return [axis for axis in range(len(shape)) if axis not in long] + long


def with_inferred_size(shape: Sizes, elements: Any) -> Sizes:
    """`shape`, whose -1 stands for the size that gives it so many elements."""
    given = prod(size for size in shape if size != -1)
    shape = tuple(elements // given if size == -1 else size for size in shape)
    if prod(shape) != elements:
        raise Untraceable("a reshape changes the number of elements")
    return shape


def viewed_strides(shape: Sizes, strides: Sizes, new_shape: Sizes) -> Sizes | None:
    """The strides of the same elements in another shape, or None if that takes a copy."""
    axes = [axis for axis in zip(shape, strides, strict=True) if axis[0] != 1]
    result, step, run = [], 1, 1  # `run` elements lie `step` apart, and aren't yet on a new axis
    for size in reversed(new_shape):
        while size != 1 and (run == 1 or run % size != 0):
            length, stride = axes.pop()
            if run == 1:
                step = stride
            elif stride != step * run:
                return None
            run *= length
        result.append(step)
        step, run = step * size, run // size
    return tuple(reversed(result))
