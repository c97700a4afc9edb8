"""The few torch functions that a plan can call: the matmuls, and the glue around them."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F

from fastattn.casting import autocast
from fastattn.plans import layouts
from fastattn.plans.shortcuts import shortcuts_of
from fastattn.plans.tensors import TracedTensor
from fastattn.plans.trace import Untraceable, wants_gradient


def one_step(function: Callable[..., None]) -> Callable[..., None]:
    """A decorator for torch code that a trace can't follow, and that a plan then calls as it is.

    The function may write to its first argument, a tensor, and to nothing else.
    """

    @wraps(function)
    def call(first: Any, *rest: Any) -> None:
        if type(first) is TracedTensor:
            first.written_by(function, first, *rest)
        else:
            function(first, *rest)

    return call


def step_result(
    like: Any, shape: tuple, dtype: torch.dtype, function: Callable[..., Any], /, *args: Any,
    **options: Any,
) -> Any:  # fmt: skip
    """`function(*args, **options)`, torch code that a trace can't follow. If `like` is traced, that
    is one step, which must return a new contiguous tensor of this shape and dtype."""
    if type(like) is TracedTensor:
        return like.result_of(shape, dtype, function, *args, **options)
    return function(*args, **options)


def _traces(function: Any) -> Callable[[Any], Any]:
    return lambda rule: TracedTensor.functions.setdefault(function, rule)


def _new(function: Any, shape: tuple, dtype: torch.dtype, /, *args: Any, **options: Any) -> Any:
    """A result that is contiguous. Torch's own would follow the strides of its inputs."""
    tensors = [each for each in args if isinstance(each, TracedTensor)]
    if all(tensor.is_contiguous() for tensor in tensors):
        return tensors[0].result_of(shape, dtype, function, *args, **options)
    out = tensors[0].new_empty(shape, dtype=dtype)
    return out.written_by(function, *args, **options, out=out)


def _check_constant(*tensors: TracedTensor) -> None:
    if wants_gradient(*tensors):
        raise Untraceable("a plan has no gradient for this function")


@_traces(F.linear)
def _linear(x: Any, weight: Any, bias: Any = None) -> TracedTensor:
    x, weight, bias = autocast(x), autocast(weight), autocast(bias)
    outputs, inputs = weight.shape
    if x.shape[-1] != inputs or (bias is not None and bias.shape != (outputs,)):
        raise Untraceable("the shapes of a linear layer don't fit")
    if any(tensor is not None and tensor.dtype != x.dtype for tensor in (weight, bias)):
        raise Untraceable("the dtypes of a linear layer differ")
    x = x if x.dim() == 2 else x.contiguous()
    with torch.no_grad():
        factors = x.reshape(-1, inputs), weight.t()
        rows = torch.mm(*factors) if bias is None else torch.addmm(bias, *factors)
        result: Any = rows.view(*x.shape[:-1], outputs)
    needs_x, needs_weight, needs_bias = map(wants_gradient, (x, weight, bias))
    is_transposed = needs_weight and not weight.is_contiguous() and weight.t().is_contiguous()
    saved = x if needs_weight else None, weight if needs_x else None, needs_bias, is_transposed
    x.trace.differentiate(_linear_backward, (x, weight, bias), (result,), *saved)
    return result


def _linear_backward(
    gradients: list, x: Any, weight: Any, needs_bias: bool, is_transposed: bool
) -> tuple:
    """The weight's gradient lies in memory as the weight does, or autograd would copy it."""
    *leading, width = gradients[0].shape
    rows = gradients[0].reshape(-1, width)
    of_x = None if weight is None else torch.mm(rows, weight).view(*leading, weight.shape[1])
    of_weight = None
    if x is not None:
        x = x.reshape(-1, x.shape[-1])
        of_weight = torch.mm(x.t(), rows).t() if is_transposed else torch.mm(rows.t(), x)
    return of_x, of_weight, rows.sum(0, dtype=rows.dtype) if needs_bias else None


def _matmul(function: Any) -> None:
    @_traces(function)
    def traced(*operands: TracedTensor, out: TracedTensor | None = None) -> TracedTensor:
        _check_constant(*operands)
        if out is not None:
            return out.written_by(function, *operands, out=out)
        left, right = operands[-2:]
        shape = *left.shape[:-1], right.shape[-1]
        product = left.result_of(shape, left.dtype, function, *operands)
        return shortcuts_of(left).made_by(product, function, left, right)


for _function in (torch.mm, torch.addmm, torch.bmm):
    _matmul(_function)


@_traces(torch.add)
def _add(left: TracedTensor, right: TracedTensor) -> TracedTensor:
    if left.shape != right.shape:
        raise Untraceable("a plan adds only tensors of one shape")
    with torch.no_grad():
        total = _new(
            torch.add, left.shape, torch.promote_types(left.dtype, right.dtype), left, right
        )
    if left.is_contiguous() and right.is_contiguous():
        shortcuts_of(left).made_by(total, torch.add, left, right)
    left.trace.differentiate(lambda gradients: 2 * gradients, (left, right), (total,))
    return total


@_traces(torch.bitwise_not)
def _bitwise_not(mask: TracedTensor) -> TracedTensor:
    return _new(torch.bitwise_not, mask.shape, mask.dtype, mask)


@_traces(torch.sum)
def _sum(x: TracedTensor, axes: Any, keepdim: bool = False, *, dtype: Any = None) -> TracedTensor:
    _check_constant(x)
    axes, dtype = [axes] if isinstance(axes, int) else list(axes), dtype or x.dtype
    if x.dim() == 2 and axes == [0] and not keepdim:
        if (sums := shortcuts_of(x).column_sums(x, dtype)) is not None:
            return sums
    shape = [1 if a in axes else size for a, size in enumerate(x.shape) if keepdim or a not in axes]
    return _new(torch.sum, tuple(shape), dtype, x, axes, keepdim, dtype=dtype)


@_traces(torch.cat)
def _cat(tensors: Sequence[TracedTensor], axis: int = 0) -> TracedTensor:
    first, axis = tensors[0], axis % tensors[0].dim()
    sizes = tuple(tensor.shape[axis] for tensor in tensors)
    shape = *first.shape[:axis], sum(sizes), *first.shape[axis + 1 :]
    for tensor, size in zip(tensors, sizes, strict=True):
        if tensor.dtype != first.dtype or tensor.shape != (*shape[:axis], size, *shape[axis + 1 :]):
            raise Untraceable("a plan joins only tensors of one dtype and one cross-section")
    with torch.no_grad():
        joined = shortcuts_of(first).joined(tensors, shape, first.dtype) if axis == 0 else None
        if joined is None:
            joined = first.new_empty(shape)
            joined.written_by(torch.cat, list(tensors), axis, out=joined)
    first.trace.differentiate(_cat_backward, tuple(tensors), (joined,), sizes, axis)
    return joined


def _cat_backward(gradients: list, sizes: tuple, axis: int) -> tuple:
    return gradients[0].split_with_sizes(sizes, axis)


@_traces(torch.empty_like)
def _empty_like(x: TracedTensor) -> TracedTensor:
    if x.is_contiguous():
        return x.new_empty(x.shape)
    return x.new_permuted(x.shape, layouts.axis_order(x.shape, x.strides))
