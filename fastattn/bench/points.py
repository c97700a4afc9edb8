"""One pass of an operation at given sizes, as a workload. Importing this imports Triton."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import torch

from fastattn.backend import explain, use_backend
from fastattn.bench.contenders import KERNELS, OURS, Contender, Unavailable, calling, rounded
from fastattn.bench.counts import counts
from fastattn.bench.figures import verdict_figures
from fastattn.bench.operations import BENCHES
from fastattn.bench.problem import Arguments, Bench, Draw, Pass, Problem
from fastattn.bench.runs import Row, Run, Workload
from fastattn.internals import FakeTensorMode, pytree
from fastattn.testing.accuracy import Verdict
from fastattn.testing.operations import ALL_OPERATIONS

INTERPRETED_STEPS = 64  # some seconds

Kind = TypeVar("Kind", bound="Point")


@dataclass(frozen=True)
class Point:
    operation: str
    sizes: dict[str, int]  # the axes of its `build`, and any other size
    which: Pass = "training"
    options: Arguments = field(default_factory=dict)  # those that differ from their defaults
    dtype: torch.dtype = torch.bfloat16

    @classmethod
    def of(
        cls: type[Kind], operation: str, shape: Iterable[int], which: Pass = "training",
        **options: Any,
    ) -> Kind:  # fmt: skip
        sizes = dict(zip(BENCHES[operation].axes, shape, strict=True))
        return cls(operation, sizes, which, options)

    @property
    def bench(self) -> Bench:
        return BENCHES[self.operation]

    @property
    def contenders(self) -> dict[str, Contender]:
        ours = calling(ALL_OPERATIONS[self.operation].function)
        return {OURS: ours, KERNELS: ours, **self.bench.rivals}

    def problem(self, device: str, for_check: bool = False) -> Problem:
        draw = Draw(device, self.dtype, self.which, for_check)
        return self.bench.build(draw, **self.sizes, **self.options)

    def workload(self, name: str, device: str, **fields: Any) -> Workload:
        fields.setdefault("contenders", self.contenders)
        build = partial(self.problem, device)
        return Workload(name, build, backward_only=self.which == "backward", **fields)

    def validate(self) -> None:
        """The function's own checks, on tensors that take no memory."""
        problem = self.problem("meta")
        with use_backend("triton"), FakeTensorMode() as mode:
            fakes = pytree.tree_map_only(torch.Tensor, mode.from_tensor, problem.inputs)
            self.forward(OURS, replace(problem, inputs=fakes))()

    def forward(self, contender: str, problem: Problem) -> Callable[[], Any]:
        return self.contenders[contender](**problem.inputs, dropout_p=problem.dropout_p)

    def verdicts(self, contender: str, problem: Problem, seed: int = 0) -> list[Verdict]:
        """By the operation's formula in float64, which gets the kernels' own dropout mask."""
        operation = ALL_OPERATIONS[self.operation]
        parameters = inspect.signature(operation.function).parameters
        inputs = dict(problem.inputs)
        for parameter in parameters.values():  # an entry's formula may need every argument
            inputs.setdefault(parameter.name, parameter.default)
        if problem.dropout_p:
            inputs["dropout_p"] = problem.dropout_p

        def formula(**arguments: Any) -> Any:
            return rounded(operation.formula(**arguments), arguments)

        def through(**_: Any) -> Any:
            return rounded(self.forward(contender, problem)(), inputs)

        return replace(operation, formula=formula).measure(inputs, seed, through)


@dataclass(kw_only=True)
class PointRun(Run):
    """At a user's sizes. The check may take smaller ones, and without a GPU the work is counted."""

    point: Point
    sizes: Mapping[str, int]  # the largest to check at
    checks: dict[str, Row]  # of earlier runs: a sweep's points may be cut to the same sizes

    required = OURS, KERNELS

    def _fill(self, row: Row) -> None:
        row |= self._against_formula()
        if row["outcome"] == "passed" and self.machine.on_gpu:
            torch.manual_seed(self.seed)
            problem = self.workload.build()
            row |= self._measure(problem, self.prepare(problem.inputs, problem.dropout_p))
        elif row["outcome"] == "passed":
            row |= self._counts()

    def _against_formula(self) -> Row:
        """It takes far more memory than we do, and the interpreter far more time."""
        bench, sizes = self.point.bench, dict(self.sizes)
        while (
            not self.machine.on_gpu and math.prod(bench.steps(sizes).values()) > INTERPRETED_STEPS
        ):
            sizes = bench.halved(sizes) or sizes  # it is None only at one step
        while True:
            point = replace(self.point, sizes=sizes)
            try:
                if (key := f"{self.contender} {point}") not in self.checks:
                    self.checks[key] = self._check(point)
                return self.checks[key]
            except torch.OutOfMemoryError:
                if self.contender != OURS or (smaller := bench.halved(sizes)) is None:
                    raise
                sizes = smaller

    def _check(self, point: Point) -> Row:
        torch.manual_seed(self.seed)
        problem = point.problem(self.machine.device, for_check=True)
        drops = self.contender in (OURS, KERNELS)  # only the kernels' mask can be revealed
        if drops and problem.dropout_p and self.machine.on_gpu:
            with explain() as choices:
                point.forward(self.contender, problem)()
            drops = any(choice.backend == "triton" for choice in choices)
        problem = replace(problem, dropout_p=problem.dropout_p * drops)
        row = verdict_figures(point.verdicts(self.contender, problem, self.seed))
        return row | {"checked_sizes": point.sizes, "checked_dropout_p": problem.dropout_p}

    def _counts(self) -> Row:
        def step() -> Callable[[], Any]:
            problem = self.point.problem("meta")
            return self.prepare(problem.inputs, problem.dropout_p).step

        try:
            row = counts(step)
        except Unavailable as error:
            return {"note": f"is not counted: {error}"}
        except RuntimeError as error:  # a rival's scores can be far larger than any input
            if "overflow" not in str(error):
                raise
            return {"note": "is not counted: no tensor can be as large as it needs"}
        if self.point.which != "training":
            del row["saved_mb"]
        return row
