"""Checks each contender at one point, and times it on a GPU or else counts its work."""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fastattn.backend import Backend, Choice, explain, use_backend
from fastattn.bench import figures, timing
from fastattn.bench.contenders import (
    KERNELS,
    OURS,
    STOCK,
    Unavailable,
    calling,
    leaves_of,
    make_step,
    reason,
    rounded,
)
from fastattn.bench.counts import counts
from fastattn.bench.operations import BENCHES
from fastattn.bench.problem import Draw, Problem
from fastattn.cli.bench.flags import DTYPES, Point, spelled
from fastattn.cli.terminal import UsageError, working
from fastattn.internals import FakeTensorMode, pytree
from fastattn.testing.accuracy import Verdict
from fastattn.testing.machine import Machine
from fastattn.testing.operations.entry import Operation
from fastattn.testing.tables import worst

INTERPRETED_STEPS = 64  # some seconds

Row = dict[str, Any]


class Trials:
    def __init__(self, operation: Operation, machine: Machine, rivals: list[str], seed: int):
        self.operation, self.bench = operation, BENCHES[operation.function.__name__]
        self.machine, self.rivals, self.seed = machine, rivals, seed
        self.contenders = dict.fromkeys((OURS, KERNELS), calling(operation.function))
        self.contenders |= self.bench.rivals
        self.ceilings: dict[str, dict[str, float]] = {}  # by dtype
        self._checks: dict[tuple[str, str], Row] = {}  # a sweep's points may be cut to the same

    def validate(self, point: Point) -> None:
        """The function's own checks, on tensors that take no memory."""
        try:
            problem = self._problem(point, "meta")
            with use_backend("triton"), FakeTensorMode() as mode:
                fakes = pytree.tree_map_only(torch.Tensor, mode.from_tensor, problem.inputs)
                self._forward(OURS, replace(problem, inputs=fakes))()
        except (ValueError, TypeError) as error:
            raise UsageError(f"{error} (at {spelled(point.sizes)})") from None
        except RuntimeError as error:
            if "overflow" not in str(error):
                raise
            raise UsageError(f"no tensor can be as large as {spelled(point.sizes)}") from None

    def run(self, point: Point) -> list[Row]:
        work = self._problem(point, "meta")
        common: Row = {"sizes": point.sizes, "dtype": point.dtype, "pass": point.which}
        common |= {"flops": work.flops, "bytes": work.bytes}
        rows = self._on_gpu(point) if self.machine.on_gpu else self._in_interpreter(point)
        return [common | row for row in rows]

    def _in_interpreter(self, point: Point) -> list[Row]:
        sizes = point.sizes
        while math.prod(self.bench.steps(sizes).values()) > INTERPRETED_STEPS:
            sizes = self.bench.halved(sizes) or sizes  # it is None only at one step
        # The other rivals are a GPU's kernels, or compile for one.
        rows = [
            self._row(name, point, sizes) for name in (OURS, *self.rivals) if name in (OURS, STOCK)
        ]
        others = [name for name in self.rivals if name != STOCK]
        return rows + [_skipped(name, "there is no GPU") for name in others]

    def _on_gpu(self, point: Point) -> list[Row]:
        try:
            if point.dtype not in self.ceilings:
                with working("Timing a large copy and a large matmul"):
                    ceilings = figures.ceilings(self.machine.device, DTYPES[point.dtype])
                self.ceilings[point.dtype] = ceilings
            choices = self._choices(self._problem(point))
            ours = self._our_row(point)
        except torch.OutOfMemoryError as error:
            return [_skipped(OURS, reason(error))]
        handovers = sorted({each.reason for each in choices if each.backend != "triton"})
        if handovers:
            ours["note"] = f"hands over: {'; '.join(handovers)}"
        names = [KERNELS, *self.rivals] if handovers else self.rivals
        return [ours, *(self._row(name, point, ours["checked_sizes"]) for name in names)]

    def _our_row(self, point: Point) -> Row:
        """The float64 formula takes far more memory than we do, so it may need smaller sizes."""
        sizes = point.sizes
        while True:
            try:
                row = self._checked(OURS, point._replace(sizes=sizes))
                break
            except torch.OutOfMemoryError:
                if (smaller := self.bench.halved(sizes)) is None:
                    raise
                sizes = smaller
        return self._measured(row, point)

    def _row(self, name: str, point: Point, sizes: dict[str, int]) -> Row:
        """Checked at `sizes`, and measured at the point's own."""
        checked = point._replace(sizes=sizes)
        try:
            if name not in (OURS, KERNELS):
                self._forward(name, self._problem(checked))  # a refusal spares the check
            return self._measured(self._checked(name, checked), point)
        except Exception as error:  # each rival refuses a call in a way of its own
            if name in (OURS, KERNELS) and not isinstance(error, torch.OutOfMemoryError):
                raise
            why = reason(error)
        if self.machine.device == "cuda":
            torch.cuda.synchronize()  # a bad access is no refusal, and would spoil every later row
        return _skipped(name, why)

    def _checked(self, name: str, point: Point) -> Row:
        if (key := (name, repr(point))) in self._checks:
            return self._checks[key]
        problem = self._problem(point, for_check=True)
        with use_backend(self._backend(name)), working(f"Checking {name}"):
            # Only the kernels' dropout mask can be revealed to the formula.
            if name not in (OURS, KERNELS) or not self._kernels_drop(problem):
                problem = replace(problem, dropout_p=0.0)
            verdicts = self._verdicts(name, problem)
        nearest = worst(verdicts)
        row: Row = {"contender": name, "outcome": "passed" if nearest.ok else "failed"}
        row |= {"checked_sizes": point.sizes, "checked_dropout_p": problem.dropout_p}
        for field, value in (("error", nearest.error), ("allowed", nearest.allowed)):
            row[field] = value if math.isfinite(value) else None  # JSON has no NaN
        if not nearest.ok:
            row["reason"] = "; ".join(str(verdict) for verdict in verdicts if not verdict.ok)
        self._checks[key] = row
        return row

    def _verdicts(self, name: str, problem: Problem) -> list[Verdict]:
        parameters = inspect.signature(self.operation.function).parameters
        inputs = dict(problem.inputs)
        for parameter in parameters.values():  # an entry's formula may need every argument
            inputs.setdefault(parameter.name, parameter.default)
        if problem.dropout_p:
            inputs["dropout_p"] = problem.dropout_p

        def formula(**arguments: Any) -> Any:
            return rounded(self.operation.formula(**arguments), arguments)

        def contender(**_: Any) -> Any:
            return rounded(self._forward(name, problem)(), inputs)

        return replace(self.operation, formula=formula).measure(inputs, self.seed, contender)

    def _measured(self, row: Row, point: Point) -> Row:
        if row["outcome"] != "passed":
            return dict(row)
        measure = self._times if self.machine.on_gpu else self._counts
        with use_backend(self._backend(row["contender"])):
            return row | measure(row["contender"], point)

    def _times(self, name: str, point: Point) -> Row:
        problem = self._problem(point)
        with working(f"Timing {name}"):
            row = figures.figures(timing.measure(self._step(name, point, problem)), problem)
        return row | {"ceiling_share": figures.ceiling_share(row, self.ceilings[point.dtype])}

    def _counts(self, name: str, point: Point) -> Row:
        try:
            row = counts(lambda: self._step(name, point, self._problem(point, "meta")))
        except Unavailable as error:
            return {"note": f"is not counted: {error}"}
        except RuntimeError as error:  # a rival's scores can be far larger than any input
            if "overflow" not in str(error):
                raise
            return {"note": "is not counted: no tensor can be as large as it needs"}
        if point.which != "training":
            del row["saved_mb"]
        return row

    def _problem(self, point: Point, device: str | None = None, for_check: bool = False) -> Problem:
        torch.manual_seed(self.seed)
        draw = Draw(device or self.machine.device, DTYPES[point.dtype], point.which, for_check)
        return self.bench.build(draw, **point.sizes, **point.options)

    def _forward(self, name: str, problem: Problem) -> Callable[[], Any]:
        return self.contenders[name](**problem.inputs, dropout_p=problem.dropout_p)

    def _step(self, name: str, point: Point, problem: Problem) -> Callable[[], Any]:
        forward = self._forward(name, problem)
        return make_step(forward, leaves_of(problem.inputs), point.which == "backward")[0]

    def _backend(self, name: str) -> Backend:
        return "auto" if self.machine.on_gpu and name != KERNELS else "triton"

    def _choices(self, problem: Problem) -> list[Choice]:
        with explain() as choices:
            self._forward(OURS, problem)()
        return choices

    def _kernels_drop(self, problem: Problem) -> bool:
        if not (self.machine.on_gpu and problem.dropout_p):
            return True
        return any(choice.backend == "triton" for choice in self._choices(problem))


def _skipped(name: str, why: str) -> Row:
    return {"contender": name, "outcome": "skipped", "reason": why}
