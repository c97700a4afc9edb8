"""One query for each sentence, as one autograd node whose launches are bound once a sequence.

The step writes no gradient for the keys and values. It takes a slot, whose gradient is the factors
that they follow from: see `slots`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fastattn import internals
from fastattn.backend import OpByOp, reaches_kernels
from fastattn.casting import autocast, cast_dtype, without_autocast
from fastattn.ops.local_attention import forward_flops, span_of
from fastattn.ops.registration import (
    MaybeTensor,
    _refuse_batches,
    gradient_buffers,
    register_launcher,
)
from fastattn.ops.slots import MAX_KEYS, NAME, row_width
from fastattn.plans.binding import Binding, bind
from fastattn.plans.plan import Final, Plan


class Operands(NamedTuple):
    """The tensors of a step. The first four may get gradients."""

    query: Tensor  # (batch, width) or (batch, 1, width)
    projection: MaybeTensor  # the weight of a linear layer to apply to it first
    score_weight: MaybeTensor
    centres: MaybeTensor
    steps: MaybeTensor
    key: Tensor
    value: MaybeTensor  # None where the keys are the values
    lengths: MaybeTensor
    padding: MaybeTensor  # not saved: the scores show it


OWN = 5  # so many operands are the step's own, and the others are those of the whole sequence


class Launches:
    """For steps whose operands are laid out as these. `forward` is None if the kernels can't serve
    them. It holds no tensor, so a graph that holds it keeps none alive."""

    def __init__(self, operands: Operands, half_window: int | None, need_weights: bool) -> None:
        self._operands = [tensor is not None for tensor in operands[:-1]]
        self._own = sum(self._operands[:OWN])
        self.forward: Any = bind(_FORWARD, (*operands, half_window, need_weights), self._own)
        self.backward: dict[tuple[bool, bool], Binding] = {}  # by the gradients that it lacks
        self.unsaved = operands.padding is not None
        self._half_window = half_window

    def first_backward(self, incoming: tuple, saved: tuple, wanted: tuple, binds: bool) -> tuple:
        """Puts each None back in its place, and binds the launches or calls the operator."""
        given, flags = iter(saved), iter(wanted)
        operands = [next(given) if present else None for present in self._operands]
        needs = [present and next(flags) for present in self._operands[:4]]
        tensors = *(*incoming, None)[:2], *operands, next(given), next(given, None)
        arguments = *tensors, self._half_window, needs
        _refuse_batches(NAME, incoming)
        lacking = incoming[0] is None, incoming[-1] is None
        fresh = self._own + (1 if any(lacking) else len(incoming))
        if binds and (binding := bind(_BACKWARD, arguments, fresh)) is not None:
            self.backward[lacking] = binding
            return binding.run(*[tensor for tensor in tensors if tensor is not None])
        with without_autocast(saved[0]):
            results = Final.apply(NAME, partial(_backward_operator, *arguments), *tensors)
        return _for_the_node(results, operands)


class _Step(torch.autograd.Function):
    """It runs at every token, so it takes and saves no None, and does as little as it can."""

    @staticmethod
    def forward(ctx: Any, launches: Launches, tensors: list, slot: Tensor, *own: Tensor) -> Any:
        results, kept = launches.forward.run(*tensors)
        ctx.launches = launches
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors[: len(tensors) - launches.unsaved], *kept)
        return results

    @staticmethod
    def backward(ctx: Any, *incoming: MaybeTensor) -> tuple:
        launches, saved = ctx.launches, ctx.saved_tensors
        lacking = incoming[0] is None, incoming[-1] is None
        if lacking == (True, True):
            return (None,) * len(ctx.needs_input_grad)
        binds = not (is_compiling() or torch.is_grad_enabled() or internals.dispatch_mode_count())
        if binds and (binding := launches.backward.get(lacking)) is not None:
            tensors = incoming[lacking[0] : len(incoming) - lacking[1]] + saved
            if binding.fits(tensors):
                return binding.run(*tensors)
        return launches.first_backward(incoming, saved, ctx.needs_input_grad[3:], binds)


# It takes the `Launches`, the operands that aren't None, a slot, and the step's own among them.
# `Function.apply` first looks through the arguments for those of `torch.func`, which has no plans.
decoder_step = super(torch.autograd.Function, _Step).apply
internals.node_class(_Step).apply = _Step.backward  # with no search for `vjp`


def _for_the_node(results: tuple, operands: Sequence) -> tuple:
    """The results of `_backward`, in the order of the arguments of `_Step`."""
    factors, *gradients = *results, None
    pairs = zip(gradients, operands[:OWN], strict=True)
    return None, None, factors, *(gradient for gradient, tensor in pairs if tensor is not None)


def _call(operands: Operands, scored: Tensor, half_window: int | None) -> Any:
    """`scored` is the query after its cast or its projection."""
    from fastattn.kernels.local_attention import Call

    _, _, score_weight, centres, steps, key, value, lengths, padding = operands
    return Call(
        _as_rows(scored), key, key if value is None else value, score_weight, padding,
        lengths=lengths, centres=centres, steps=steps, half_window=half_window,
    )  # fmt: skip


def _as_rows(tensor: Any) -> Any:
    return tensor if tensor is None or tensor.dim() == 3 else tensor.unsqueeze(1)


def _saved(scores: Tensor, key: Tensor, half_window: int | None) -> Any:
    """The statistics and the scores share an allocation. A gap keeps the scores aligned."""
    from fastattn.kernels.local_attention import Saved

    batch = key.shape[0]
    return Saved(scores[4 * batch :].view(batch, 1, span_of(key, half_window)), scores)


def _check(operands: Operands, dtype: torch.dtype) -> None:
    """`dtype` is the one that the query has, or is cast to. Before the forward pass, the error only
    stops a trace: the ordinary step then casts the operand, or names what is wrong with it."""
    query, projection, score_weight, centres, _, key, value, lengths, padding = operands
    batch, keys, dim = key.shape
    width = dim if projection is None else query.shape[-1]
    expected = (
        (query, (batch, *[1] * (query.dim() == 3), width), [query.dtype]),
        (projection, (dim, width), [dtype]),
        (score_weight, (dim,), [dtype, torch.float32]),
        (centres, (batch, 1), [torch.float32]),
        (key, key.shape, [dtype]),
        (value, (batch, keys, dim if value is None else value.shape[2]), [dtype]),
        (lengths, (batch,), [torch.int64]),
        (padding, (batch, keys), [torch.bool]),
    )
    for tensor, shape, dtypes in expected:
        if tensor is not None and (tensor.shape != shape or tensor.dtype not in dtypes):
            raise RuntimeError("a tensor that backward needs has changed its type or its layout")


def _forward(*arguments: Any) -> tuple:
    """The results of `_Step`, and the tensors that it keeps. It is only ever traced."""
    from fastattn.kernels.local_attention import forward, write_weights

    operands, (half_window, need_weights) = Operands(*arguments[:-2]), arguments[-2:]
    query, key = operands.query, operands.key
    _check(operands, cast_dtype(query) or query.dtype)
    (batch, keys, _), scored = key.shape, autocast(query)
    if not reaches_kernels(key) or keys >= MAX_KEYS:
        raise OpByOp("the kernels can't serve this step")
    if operands.projection is not None:
        scored = torch.mm(scored.reshape(batch, -1), operands.projection.t())
    call = _call(operands, scored, half_window)
    output = key.new_empty(*query.shape[:-1], call.value.shape[2])
    scores = call.scratch(batch * (4 + span_of(key, half_window)))
    forward(call, output, saved := _saved(scores, key, half_window))
    kept = (scores,) if scored is query else (scores, scored)
    if not need_weights:
        return output, kept
    write_weights(call, saved, weights := key.new_empty(*query.shape[:-1], keys))
    return (output, weights), kept


def _backward(
    grad_output: MaybeTensor,
    grad_weights: MaybeTensor,
    query: Tensor,
    projection: MaybeTensor,
    score_weight: MaybeTensor,
    centres: MaybeTensor,
    steps: MaybeTensor,
    key: Tensor,
    value: MaybeTensor,
    lengths: MaybeTensor,
    scores: Tensor,
    scored: MaybeTensor,
    half_window: int | None,
    needs: list[bool],
) -> tuple[Tensor, MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor]:
    """The factors, and the gradients of `query`, `projection`, `score_weight` and `centres`."""
    from fastattn.kernels.local_attention import Gradients, backward

    operands = Operands(query, projection, score_weight, centres, steps, key, value, lengths, None)
    scored = query if scored is None else scored
    _check(operands, scored.dtype)
    results = _buffers(operands, half_window, needs)
    factors, grad_query, grad_projection, *others = results
    batch, _, dim = key.shape
    grad_scored: Any = grad_query
    if projection is not None:
        grad_scored = key.new_empty(batch, dim) if any(needs[:2]) else None
    backward(
        _call(operands, scored, half_window), _saved(scores, key, half_window),
        _as_rows(grad_output), _as_rows(grad_weights), Gradients(grad_scored, None, None, *others),
        factors,
    )  # fmt: skip
    if projection is not None and grad_query is not None:
        torch.mm(grad_scored, projection, out=grad_query.view(batch, -1))
    if grad_projection is not None:
        torch.mm(grad_scored.t(), query.reshape(batch, -1), out=grad_projection)
    return results


def _buffers(operands: Operands, half_window: int | None, needs: list[bool]) -> Any:
    key, value, additive = operands.key, operands.value, operands.score_weight is not None
    batch, _, dim = key.shape
    value_dim = dim if value is None else value.shape[2]
    width = row_width(span_of(key, half_window), dim, value_dim, key.itemsize, additive)
    return (
        key.new_empty(1, batch, width, dtype=torch.float32),
        key.new_empty(operands.query.shape) if needs[0] else None,  # autograd undoes the cast
        *gradient_buffers(operands[1:4], needs[1:]),
    )


def _backward_fake(*arguments: Any) -> Any:
    return _buffers(Operands._make((*arguments[2:10], None)), *arguments[-2:])


def _backward_flops(*arguments: Any) -> int:
    """`memory_gradients` has the other half of the attention's."""
    _, _, _, projection, _, _, _, key, value, *_, half_window, needs = arguments
    matmuls = 0 if projection is None else sum(needs[:2]) * 2 * len(key) * projection.numel()
    value = key if value is None else value
    return matmuls + forward_flops(key[:, :1], value, span_of(key, half_window))


_FORWARD = Plan(_forward, differentiable=False)
_BACKWARD = Plan(lambda *args: _for_the_node(_backward(*args), args[2:]), differentiable=False)
_backward_operator = register_launcher(
    "decoder_step_backward", _backward, _backward_fake, _backward_flops
)
