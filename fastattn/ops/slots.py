"""Lets a decoder's steps share one gradient for the keys and values that they all attend to.

    keys, values --> _Collect --> slot --> step
                              --> slot --> step
                              --> page --> _Open --> slot --> step

A slot is a placeholder that takes no memory. Each step takes one of its own as an input, and gives
it a few small factors as its gradient. `_Collect` turns all that arrive into the real gradients.

So the factors travel as any gradient does, and nothing here remembers a backward pass. Autograd
keeps apart the passes of several calls or threads, drops what a failed or partial pass leaves, and
makes one stream wait for another. The keys and values lie before `_Collect`, so their hooks and
their own gradients are complete.
"""

import weakref
from collections import deque
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastattn.internals import reinterpret
from fastattn.ops.local_attention import span_of
from fastattn.ops.registration import MaybeTensor, _needs_dispatcher, register_launcher
from fastattn.plans.plan import Final, Plan

NAME = "recurrent attention"  # for error messages
MAX_KEYS = 2**24  # the factors hold a window's bounds in float32

# An autograd node has a fixed number of outputs, and each costs the host a little whether it is
# used or not. So `_Collect` has a few slots, and pages of more that are opened when needed. After
# those comes a new `_Collect`, which bounds the factors that wait in a backward pass.
FIRST_SLOTS = 24
PAGES = 40, 64, 128


def row_width(span: int, dim: int, value_dim: int, itemsize: int, additive: bool) -> int:
    """How many float32 entries a step's factors take for each sentence."""
    return ((dim + value_dim) * itemsize + 3) // 4 + dim * additive + 2 + 2 * span


class _Layout(NamedTuple):
    """The arguments of `_gather` that follow the tensors."""

    keys: int
    span: int
    dim: int
    value_dim: int
    dtype: str  # a name, which a plan can take
    additive: bool
    shared: bool  # the keys are the values


class Slots:
    """For the steps of one score and one size of window. A deque gives each to only one thread."""

    def __init__(self, key: Tensor, value: Tensor, additive: bool, half_window: int | None) -> None:
        sizes = key.shape[1], span_of(key, half_window), key.shape[2], value.shape[2]
        dtype = str(key.dtype).removeprefix("torch.")
        self._arguments = key, value, _Layout(*sizes, dtype, additive, key is value)
        self._slots: deque[Tensor] = deque()
        self._pages: deque[Tensor] = deque()

    def take(self) -> Tensor:
        """A slot that no other step has."""
        while True:
            try:
                return self._slots.popleft()
            except IndexError:
                self._refill()

    def _refill(self) -> None:
        try:
            page = self._pages.popleft()
        except IndexError:
            outputs = _collect(*self._arguments)
            self._slots.extend(outputs[:FIRST_SLOTS])
            self._pages.extend(outputs[FIRST_SLOTS:])
        else:
            self._slots.extend(_Open.apply(page))


def _copies(slot: Tensor, count: int) -> list[Tensor]:
    return [slot.data for _ in range(count)]  # the cheapest way to a new tensor


class _Collect(torch.autograd.Function):
    """A slot is (1, batch, row width), and a page is many slots."""

    @staticmethod
    def forward(ctx: Any, key: Tensor, value: Tensor, layout: _Layout) -> tuple:
        ctx.set_materialize_grads(False)
        ctx.layout, ctx.key = layout, None
        if layout.additive and key.requires_grad:
            # Saved, so that backward frees it. The weak reference serves whoever holds the keys
            # and asks each step for their gradient in turn, which needs no `retain_graph`.
            ctx.save_for_backward(key)
            ctx.key = weakref.ref(key)
        row = key.shape[0], row_width(*layout[1:4], key.itemsize, layout.additive)
        slot = key.new_empty_strided((1, *row), (0, 0, 0), dtype=torch.float32)
        pages = [reinterpret(slot, (size, *row), (0, 0, 0), 0) for size in PAGES]
        return *_copies(slot, FIRST_SLOTS), *pages

    @staticmethod
    def backward(ctx: Any, *incoming: MaybeTensor) -> tuple:
        if not (arrived := [factors for factors in incoming if factors is not None]):
            return None, None, None
        layout, factors, key = ctx.layout, torch.cat(arrived), None
        if ctx.key is not None and (key := ctx.key()) is None:
            (key,) = ctx.saved_tensors
        needs = [ctx.needs_input_grad[0], ctx.needs_input_grad[1] and not layout.shared]
        gather: Any = _gather_operator if _needs_dispatcher((factors,)) else _GATHER
        run = partial(gather, factors, key, *layout, needs)
        return *(Final.apply(NAME, run, factors, key) if torch.is_grad_enabled() else run()), None


_collect = super(torch.autograd.Function, _Collect).apply


class _Open(torch.autograd.Function):
    """As `split`, whose backward would take a launch for the zeros of each unused slot."""

    @staticmethod
    def forward(ctx: Any, page: Tensor) -> tuple:
        ctx.set_materialize_grads(False)
        return tuple(_copies(page[:1], len(page)))

    @staticmethod
    def backward(ctx: Any, *incoming: MaybeTensor) -> MaybeTensor:
        if not (arrived := [factors for factors in incoming if factors is not None]):
            return None
        if missing := len(incoming) - len(arrived):
            arrived.append(arrived[0].new_zeros(missing, *arrived[0].shape[1:]))
        return torch.cat(arrived)


def _gather(
    factors: Tensor,
    key: MaybeTensor,
    keys: int,
    span: int,
    dim: int,
    value_dim: int,
    dtype: str,
    additive: bool,
    shared: bool,
    needs: list[bool],
) -> tuple[MaybeTensor, MaybeTensor]:
    """The gradients of the keys and of the values."""
    from fastattn.kernels.local_attention.factors import described, gather

    grad_key, grad_value = _gather_fake(factors, key, keys, span, dim, value_dim, dtype, needs)
    layout = span, dim, value_dim, getattr(torch, dtype), additive
    gather(described(factors, *layout), key, grad_key, grad_value, shared)
    return grad_key, grad_value


def _gather_fake(*arguments: Any) -> Any:
    factors, _, keys, _, dim, value_dim, name, *_, needs = arguments
    batch, dtype = factors.shape[1], getattr(torch, name)
    return tuple(
        factors.new_empty(batch, keys, width, dtype=dtype) if needed else None
        for width, needed in zip((dim, value_dim), needs, strict=True)
    )


def _gather_flops(*arguments: Any) -> int:
    factors, _, _, span, dim, value_dim, *_ = arguments
    return 2 * factors.shape[0] * factors.shape[1] * span * (dim + value_dim)


_GATHER = Plan(_gather, differentiable=False)
_gather_operator = register_launcher("memory_gradients", _gather, _gather_fake, _gather_flops)
