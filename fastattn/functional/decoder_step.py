"""The warm path of a recurrent decoder in training: one query at a time, on one source.

Launches are found once a sequence, and the source's gradient is made once for all the steps. A call
that this path doesn't serve, or that is wrong, is left to `recurrent_attention`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastattn import backend
from fastattn.checks.attention import kernel_limit
from fastattn.functional.local_attention import check_half_window
from fastattn.functional.recurrent_attention import Attended, Windows
from fastattn.internals import reinterpret
from fastattn.ops.decoder_step import Launches, Operands, decoder_step
from fastattn.ops.registration import snapshot
from fastattn.ops.slots import Slots
from fastattn.plans.binding import may_bind, settings

MOST_ROUTES = 4  # a first query often has another layout, and layers may share a source


class _Route(NamedTuple):
    """How to run steps like one that has passed every check."""

    kind: tuple  # all that it depends on, apart from the tensors' layouts
    launches: Launches
    source: list[Tensor]  # the operands that all steps share
    slots: Slots
    name: str  # for `explain()`


class Steps:
    """What the steps on one source have found out so far."""

    def __init__(
        self, key: Tensor, value: Tensor, padding: Tensor | None, lengths: Tensor | None
    ) -> None:
        self._key, self._value, self._padding, self._lengths = key, value, padding, lengths
        self._device_type = "cuda" if key.is_cuda else "cpu"
        self.routes: tuple[_Route, ...] = ()
        self._slots: dict[tuple, Slots] = {}
        self._positions: tuple[int, Any] = 0, None  # how many, and a tensor with each twice

    def may_serve(self, query: Tensor) -> bool:
        """Not while a dispatch mode is active. Checkpointing wants the same ones twice."""
        return (
            torch.is_grad_enabled()
            and (self._key.requires_grad or self._value.requires_grad)
            and may_bind()
            and (query.dim() == 2 or query.shape[1] == 1)
        )

    def attend(
        self, caller: int, query: Tensor, projection: Tensor | None, score_weight: Tensor | None,
        windows: Windows | None, need_weights: bool, checked: bool,
    ) -> Attended | None:  # fmt: skip
        """`recurrent_attention` of `linear(query, projection)`, or None if it has to be called.

        `checked` says that the arguments are valid and `may_serve` holds. Without that, a call is
        served only if it is like an earlier one from the same `caller`.
        """
        half_window = centres = steps = None
        own: list[Any] = [query]
        if projection is not None:
            own.append(projection)
        if score_weight is not None:
            own.append(score_weight)
        if windows is not None:
            half_window, _, centres, step = windows
            if centres is None and (steps := self._as_tensor(step, checked)) is None:
                return None
            own.append(steps if centres is None else centres)
        # A change in place gives a tensor a new `grad_fn`, which the older slots would bypass.
        kind = (
            self._key.grad_fn, self._value.grad_fn, score_weight is None, half_window, caller,
            projection is None, centres is None, need_weights, settings(self._device_type),
        )  # fmt: skip
        for route in self.routes:
            if route.kind == kind and route.launches.forward.fits(tensors := own + route.source):
                break
        else:
            given = query, projection, score_weight, centres, steps
            if not (checked and (new := self._route(kind, given, half_window, need_weights))):
                return None
            route, tensors = new, own + new.source
            self.routes = route, *self.routes[: MOST_ROUTES - 1]
        if backend.listeners:
            backend.takes_kernels(route.name, self._key)
        results = decoder_step(route.launches, tensors, route.slots.take(), *own)
        return results if need_weights else (results, None)

    def _route(
        self, kind: tuple, own: tuple, half_window: int | None, need_weights: bool
    ) -> _Route | None:
        key, value = self._key, self._value
        if kernel_limit(key.shape[2], value.shape[2], 1, 1) is not None:
            return None
        masks = (None, self._padding) if half_window is None else (self._lengths, None)
        source = key, None if value is key else value, *masks
        operands = Operands._make(own + source)
        additive = operands.score_weight is not None
        name = "additive_attention" if additive else "attention"
        if half_window is not None:
            check_half_window(half_window, gaussian=operands.centres is not None)
            name = "local_attention"
        if (launches := Launches(operands, half_window, need_weights)).forward is None:
            return None
        graph = key.grad_fn, value.grad_fn, key.requires_grad, value.requires_grad
        shared = graph, key.shape, value.shape, key.dtype, additive, half_window
        if (slots := self._slots.get(shared)) is None:
            slots = self._slots[shared] = Slots(key, value, additive, half_window)
        return _Route(kind, launches, [t for t in source if t is not None], slots, name)

    def _as_tensor(self, step: int | Tensor, checked: bool) -> Tensor | None:
        """So that one program serves every position. Each is aligned to 16 bytes for that, too."""
        if isinstance(step, Tensor):
            return snapshot(step)
        (count, table), step = self._positions, min(step, self._key.shape[1])
        if step >= count:
            if not checked:  # a table from inference mode, say, would not do for later steps
                return None
            count = 2 * step + 64
            table = torch.arange(2 * count, device=self._key.device) // 2
            self._positions = count, table
        return reinterpret(table, (), (), 2 * step)
