"""A workload, and one contender's run of it: checked first, and then timed."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from fastattn import internals
from fastattn.backend import Choice, explain, use_backend
from fastattn.bench import timing
from fastattn.bench.contenders import (
    FLEX,
    GRAPHED,
    KERNELS,
    ON_INDUCTOR,
    OURS,
    STOCK,
    Contender,
    Results,
    Unavailable,
    leaves_of,
    make_step,
    reason,
)
from fastattn.bench.figures import figures, verdict_figures
from fastattn.bench.problem import Arguments, Problem
from fastattn.testing.accuracy import judge
from fastattn.testing.machine import Machine

Row = dict[str, Any]
REFUSALS = RuntimeError, ValueError, TypeError, AssertionError  # as rivals say that they can't


@dataclass(frozen=True)
class Workload:
    name: str
    build: Callable[[], Problem]
    contenders: dict[str, Contender]
    targets: dict[str, float] = field(default_factory=dict)  # speed-ups, by what they are over
    headline: bool = False  # a whole model's step, which is timed first and profiled
    subject: str = OURS  # the contender that the targets are set for
    backward_only: bool = False
    optimizer: Callable[[list[Tensor]], torch.optim.Optimizer] | None = None  # steps when timed

    @property
    def priority(self) -> tuple[bool, bool]:
        """Lowest first, so that a run that is cut off has what matters most."""
        return not self.headline, not self.targets


class Ready(NamedTuple):
    """A contender that has run once."""

    step: Callable[[], Results]
    results: Results
    choices: list[Choice]


@dataclass
class Run:
    """`row()` checks the contender, and times it if there is a GPU. It fills the last fields."""

    workload: Workload
    contender: str
    machine: Machine
    ceilings: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    step: Callable[[], Results] | None = None
    measured: timing.Timing | None = None

    required: ClassVar[tuple[str, ...]] = OURS, KERNELS, STOCK  # their errors are no refusals

    def row(self) -> Row:
        row: Row = {"contender": self.contender}
        try:
            with self.settings():
                self._fill(row)
        except REFUSALS as error:
            if self.contender in self.required and not isinstance(error, Unavailable):
                raise
            if self.machine.device == "cuda":
                torch.cuda.synchronize()  # a bad access is no refusal, and breaks every later row
            row = {"contender": self.contender, "outcome": "skipped", "reason": reason(error)}
        if self.contender in ON_INDUCTOR:
            torch.compiler.reset()  # frees the memory of its CUDA graphs
        return row

    @contextmanager
    def settings(self) -> Iterator[None]:
        torch.manual_seed(self.seed)
        on_kernels = self.machine.interprets or self.contender == KERNELS
        with use_backend("triton" if on_kernels else "auto"):
            if self.contender not in ON_INDUCTOR:
                yield
                return
            # Code for dynamic shapes is tuned for the first sizes, so workloads must not share it.
            tagged = torch.compiler.config.patch(cache_key_tag=self.workload.name)  # type: ignore[attr-defined]
            with tagged, internals.recompiling_at_most(64):
                yield

    def prepare(self, inputs: Arguments, dropout_p: float, contender: str | None = None) -> Ready:
        contender = contender or self.contender
        # The CPU's FlexAttention has no backward to rehearse.
        leaves = leaves_of(inputs) if self.machine.on_gpu or contender != FLEX else {}
        with explain() as choices:
            forward = self.workload.contenders[contender](**inputs, dropout_p=dropout_p)
            return Ready(*make_step(forward, leaves, self.workload.backward_only), choices)

    def _fill(self, row: Row) -> None:
        problem = self.workload.build()
        ready = self.prepare(problem.inputs, 0.0)
        row |= self._against_reference(ready.results, problem.inputs)
        # One of a model's hundreds of gradients may miss by rounding. Its row keeps that mark.
        if row["outcome"] == "passed" or self.workload.headline:
            if problem.dropout_p:
                ready = self.prepare(problem.inputs, problem.dropout_p)
            row |= self._measure(problem, ready)

    def _against_reference(self, results: Results, inputs: Arguments) -> Row:
        """The accuracy rule with dropout off. At these sizes float32 stands in for float64."""
        wide = {name: _in_float32(value) for name, value in inputs.items()}
        with use_backend("reference"):
            plain, exact = (self.prepare(each, 0.0, OURS).results for each in (inputs, wide))
        for name in results:
            # A sum that cancels, as the gradient of the keys' bias does, is the rule's zero.
            if 100 * exact[name].norm() < plain[name].float().norm():
                exact[name] = torch.zeros_like(exact[name])
        return verdict_figures([judge(n, results[n], plain[n], exact[n]) for n in results])

    def _measure(self, problem: Problem, ready: Ready) -> Row:
        shapes = {name: _shape(value) for name, value in problem.inputs.items() if "." not in name}
        row: Row = {"shapes": {name: shape for name, shape in shapes.items() if shape is not None}}
        row["dropout_p"] = problem.dropout_p
        if self.contender == OURS:
            row["backends"] = sorted({choice.backend for choice in ready.choices})
            if handovers := {c.reason for c in ready.choices if c.backend != "triton"}:
                row["note"] = f"hands over: {'; '.join(sorted(handovers))}"
        self.step = ready.step
        if self.workload.optimizer is not None:
            self.step = _updating(ready.step, self.workload.optimizer, leaves_of(problem.inputs))
        if not self.machine.on_gpu:
            if self.workload.optimizer is not None:
                self.step()
            return row
        self.measured = timing.measure(self.step, period=problem.period)
        row |= figures(self.measured, problem, self.ceilings)
        if self.contender == GRAPHED:  # a replay allocates nothing: its memory is the graphs' pool
            del row["peak_mb"]
        return row


def _updating(
    step: Callable[[], Results], make: Callable[..., torch.optim.Optimizer], leaves: Results
) -> Callable[[], Results]:
    optimizer = make(list(leaves.values()))

    def update() -> Results:
        results = step()
        for name, leaf in leaves.items():
            leaf.grad = results.pop(f"{name} gradient").contiguous()  # as `backward` leaves it
        optimizer.step()
        optimizer.zero_grad()
        return results

    return update


def _shape(value: Any) -> list | None:
    if isinstance(value, list):
        return [_shape(each) for each in value]
    return list(value.shape) if isinstance(value, Tensor) else None


def _in_float32(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return torch.float32
    if isinstance(value, torch.nn.Parameter):
        return torch.nn.Parameter(value.detach().float(), value.requires_grad)
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.detach().float().requires_grad_(value.requires_grad)
    return value
