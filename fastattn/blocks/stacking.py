"""One matmul for Q, K and V where they are separate modules, whose parameters stay as they are.

The weights are concatenated on each call. In a plan that is part of autocast's one cast, which
backward keeps, as it keeps stock's. Without a cast it keeps the parameters, and joins them again.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastattn.blocks.block import Attention, Block, Linear, Weights
from fastattn.blocks.linear import joined, operands
from fastattn.casting import autocast, cast_dtype
from fastattn.plans.tensors import TracedTensor
from fastattn.plans.trace import wants_gradient


def stack_projections(block: Block, weights: Weights) -> tuple[Block, Weights]:
    """The same layer, with one weight and one bias for all that an attention makes of an input."""
    weights, sublayers = dict(weights), []
    for sublayer in block.sublayers:
        body = sublayer.body
        if isinstance(body, Attention):
            parts, first = body.projections, int(body.cross or body.extra_keys > 0)
            if len(parts) > first + 1 and (stack := _stacked(parts[first:], weights)):
                sublayer = sublayer._replace(
                    body=body._replace(projections=(*parts[:first], stack))
                )
        sublayers.append(sublayer)
    return Block(tuple(sublayers)), weights


def _is_extra(weight: Any) -> bool:
    """Whether backward could keep a copy of `weight`, where stock's has the parameter itself."""
    return torch.is_grad_enabled() and cast_dtype(weight) in (None, weight.dtype)


def _stacked(parts: tuple[Any, ...], weights: Weights) -> Linear | None:
    """One part for all. A new weight goes into `weights`."""
    if any(not isinstance(part, Linear) or part.rows or part.transposed for part in parts):
        whole = joined(parts)
        return whole if whole and all(a.rows < b.rows for a, b in pairwise(parts)) else None
    matrices, biases = zip(*(operands(part, weights) for part in parts), strict=True)
    stack: Any
    if not _is_extra(matrices[0]):
        stack = torch.cat(matrices)
    elif torch.compiler.is_compiling():  # it chooses what backward keeps, and would keep the stack
        return None
    else:
        stack = (_TracedStack if isinstance(matrices[0], TracedTensor) else Stack)(matrices)
    name = "+".join(part.weight for part in parts)
    weights[name] = stack
    terms, start = [], 0
    for part, matrix in zip(parts, matrices, strict=True):
        terms += [term._replace(start=start) for term in part.low_rank]
        start += matrix.shape[0]
    if not (given := [bias for bias in biases if bias is not None]):
        return Linear(name, low_rank=tuple(terms))
    pairs = zip(matrices, biases, strict=True)
    filled = [given[0].new_zeros(m.shape[:1]) if bias is None else bias for m, bias in pairs]
    weights[f"{name} bias"] = torch.cat(filled)
    return Linear(name, f"{name} bias", low_rank=tuple(terms))


class Stack:
    """Matrices end to end, as the weight of one `F.linear`, whose backward keeps them apart."""

    def __init__(self, matrices: Sequence[Any]) -> None:
        self.matrices = tuple(matrices)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kw: Any = None) -> Any:
        if function is not F.linear:
            return NotImplemented
        x, weight, bias = args
        return weight.linear(autocast(x), autocast(bias))

    def linear(self, x: Any, bias: Any) -> Any:
        return _StackedLinear.apply(x, bias, *self.matrices)


class _TracedStack(Stack, TracedTensor):
    """Torch asks a subclass first, so `F.linear` comes here though its input is traced too."""

    def linear(self, x: Any, bias: Any) -> Any:
        matrices: Any = self.matrices
        with torch.no_grad():
            result = F.linear(x, torch.cat(matrices), bias)
        saved = x if wants_gradient(*matrices) else None, matrices if wants_gradient(x) else ()
        heights = tuple(matrix.shape[0] for matrix in matrices)
        x.trace.differentiate(
            _backward, (x, bias, *matrices), (result,), *saved, heights, wants_gradient(bias)
        )
        return result


class _StackedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, *matrices: Tensor) -> Tensor:
        needs_x, ctx.needs_bias, *needs_matrices = ctx.needs_input_grad
        ctx.heights = tuple(matrix.shape[0] for matrix in matrices)
        ctx.save_for_backward(x if any(needs_matrices) else None, *(matrices if needs_x else ()))
        return F.linear(x, torch.cat(matrices), bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple:
        x, *matrices = ctx.saved_tensors
        return _backward(gradients, x, matrices, ctx.heights, ctx.needs_bias)


def _backward(
    gradients: Sequence[Any], x: Any, matrices: Sequence[Any], heights: tuple, needs_bias: bool
) -> tuple:
    """The gradients of the input, the bias and each matrix, of real tensors or traced ones."""
    *leading, width = gradients[0].shape
    rows = gradients[0].reshape(-1, width)
    of_x = None
    of_matrices: Sequence[Any] = (None,) * len(heights)
    if matrices:
        of_x = torch.mm(rows, _joined(matrices)).view(*leading, matrices[0].shape[1])
    if x is not None:
        of_matrices = torch.mm(rows.t(), x.reshape(-1, x.shape[-1])).split_with_sizes(heights)
    return of_x, rows.sum(0, dtype=rows.dtype) if needs_bias else None, *of_matrices


def _joined(matrices: Sequence[Any]) -> Any:
    """In one launch. A traced `cat` would also launch the column sums that wait for the end."""
    first = matrices[0]
    if not isinstance(first, TracedTensor):
        return torch.cat(list(matrices))
    shape = sum(matrix.shape[0] for matrix in matrices), first.shape[1]
    return first.result_of(shape, first.dtype, torch.cat, list(matrices))
