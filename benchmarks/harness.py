"""Turns workloads into pytest-benchmark tests, one for each contender.

    def build():
        return Problem({"x": random(size(25_000, 8), 512)}, flops=..., dropout_p=0.1)

    contenders = {OURS: calling(our_function), STOCK: calling(stock_function)}
    test_operation = suite(Workload("operation", build, contenders, targets={STOCK: 1.5}))

Problems, contenders and figures are those of `fastattn.testing.bench`, as in `fastattn bench`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import Any

import pytest
import torch
from torch import Tensor

import fastattn
from benchmarks import gpu_lock
from fastattn.testing import timing
from fastattn.testing.accuracy import judge
from fastattn.testing.bench import contenders
from fastattn.testing.bench.contenders import (
    COMPILED,
    FLEX,
    KERNELS,
    OURS,
    STOCK,
    Contender,
    Results,
    leaves_of,
    make_step,
    reason,
)
from fastattn.testing.bench.figures import figures
from fastattn.testing.bench.problem import Draw, Pass, Problem, padding_mask, spread
from fastattn.testing.machine import prepare

MACHINE = prepare()
DEVICE = MACHINE.device
GRAPHED = "reduce-overhead"
ON_INDUCTOR = COMPILED, GRAPHED, FLEX

contenders.after_reset.append(gpu_lock.follow_the_compiler)


@dataclass(frozen=True)
class Workload:
    name: str
    build: Callable[[], Problem]
    contenders: dict[str, Contender]
    targets: dict[str, float] = field(
        default_factory=dict
    )  # over a contender, BEST, COPY or MEMORY
    headline: bool = False
    subject: str = OURS  # the contender that the targets are set for
    backward_only: bool = False
    optimizer: Callable[[list[Tensor]], torch.optim.Optimizer] | None = None  # steps when timed


def size(on_gpu: Any, in_rehearsal: Any) -> Any:
    return on_gpu if MACHINE.on_gpu else in_rehearsal


def draw(which: Pass = "training") -> Draw:
    return Draw(DEVICE, torch.bfloat16, which)


def random(*shape: int, scale: float = 1.0, grad: bool = True) -> Tensor:
    return draw("training" if grad else "forward").random(*shape, scale=scale)


def right_padding(batch: int, length: int, shortest: int) -> Tensor:
    """A key padding mask, with lengths spread evenly from `length` down to `shortest`."""
    return padding_mask(spread(batch, length, shortest), length, DEVICE)


def suite(*workloads: Workload) -> Callable[..., None]:
    entries = [
        pytest.param(
            w, name, id=f"{w.name}-{name}", marks=pytest.mark.headline if w.headline else ()
        )
        for w in workloads
        for name in w.contenders
    ]

    @pytest.mark.benchmark(timer=_replay)
    @pytest.mark.parametrize(("workload", "contender"), entries)
    def test(request: pytest.FixtureRequest, row: dict, workload: Workload, contender: str) -> None:
        torch.manual_seed(0)
        with (
            fastattn.use_backend("triton" if MACHINE.interprets else "auto"),
            # Code for dynamic shapes is tuned for the first sizes, so workloads must not share it.
            torch.compiler.config.patch(cache_key_tag=workload.name),
            torch._dynamo.config.patch(fail_on_recompile_limit_hit=True),
        ):
            if request.config.getoption("compile_only"):
                with gpu_lock.sharing_the_gpu(request.config.getoption("gpu_lock")):
                    _compile(workload, contender, request.getfixturevalue("with_dropout"))
            elif (measured := _run(workload, contender, row)) is not None:
                _report(request.getfixturevalue("benchmark"), workload, measured, row)

    return test


def _compile(workload: Workload, contender: str, with_dropout: bool) -> None:
    """The check runs one batch without dropout, and the timing runs every batch with it."""
    problem = workload.build()
    if not (with_dropout or problem.dropout_p):
        pytest.skip("has no dropout to switch off")
    step = _prepare(workload, contender, problem.inputs, problem.dropout_p * with_dropout)[0]
    for _ in range(problem.period - 1 if with_dropout else 0):
        step()


def _run(workload: Workload, contender: str, row: dict) -> timing.Timing | None:
    """Check the contender, then time it if there is a GPU, and write the figures in `row`."""
    problem = workload.build()
    with fastattn.explain() as choices:
        step, results = _prepare(workload, contender, problem.inputs, 0.0)
    _check(workload, results, problem.inputs)
    if problem.dropout_p:
        with fastattn.explain() as choices:
            step, _ = _prepare(workload, contender, problem.inputs, problem.dropout_p)
    if workload.optimizer is not None:
        step = _updating(step, workload.optimizer, problem.inputs)
        step()  # makes the optimizer's state
    shapes = {name: _shape(value) for name, value in problem.inputs.items() if "." not in name}
    row["shapes"] = {name: shape for name, shape in shapes.items() if shape is not None}
    row["dropout_p"] = problem.dropout_p
    if contender == OURS:
        row["backends"] = sorted({choice.backend for choice in choices})
    if not MACHINE.on_gpu:
        return None
    measured = timing.measure(step, period=problem.period)
    row.update(figures(measured, problem))
    if contender == GRAPHED:  # a replay allocates nothing: its memory is the graphs' own pool
        del row["peak_mb"]
    return measured


def _shape(value: Any) -> list | None:
    if isinstance(value, list):
        return [_shape(each) for each in value]
    return list(value.shape) if isinstance(value, Tensor) else None


def _check(workload: Workload, results: Results, inputs: dict[str, Any]) -> None:
    """The accuracy rule with dropout off. At these sizes float32 stands in for float64."""
    wide = {name: _in_float32(value) for name, value in inputs.items()}
    with fastattn.use_backend("reference"):
        plain, exact = (_prepare(workload, OURS, each, 0.0)[1] for each in (inputs, wide))
    verdicts = [judge(name, results[name], plain[name], exact[name]) for name in results]
    if failures := [str(verdict) for verdict in verdicts if not verdict.ok]:
        pytest.fail(f"disagrees with the reference: {'; '.join(failures)}", pytrace=False)


def _prepare(
    workload: Workload, contender: str, inputs: dict[str, Any], dropout_p: float
) -> tuple[Callable[[], Results], Results]:
    """A function that runs the contender once, and what its first call returns."""
    # The CPU's FlexAttention has no backward to rehearse.
    leaves = leaves_of(inputs) if MACHINE.on_gpu or contender != FLEX else {}
    try:
        forward = workload.contenders[contender](**inputs, dropout_p=dropout_p)
        return make_step(forward, leaves, workload.backward_only)
    except RuntimeError as error:  # not installed, no kernel for this call, or no memory
        if contender in (OURS, KERNELS, STOCK):
            raise
        pytest.skip(reason(error))


def _updating(
    step: Callable[[], Results], make: Callable[..., torch.optim.Optimizer], inputs: dict[str, Any]
) -> Callable[[], Results]:
    leaves = leaves_of(inputs)
    optimizer = make(list(leaves.values()))

    def update() -> Results:
        results = step()
        for name, leaf in leaves.items():
            leaf.grad = results.pop(f"{name} gradient").contiguous()  # as `backward` leaves it
        optimizer.step()
        optimizer.zero_grad()
        return results

    return update


def _in_float32(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return torch.float32
    if isinstance(value, torch.nn.Parameter):
        return torch.nn.Parameter(value.detach().float(), value.requires_grad)
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.detach().float().requires_grad_(value.requires_grad)
    return value


# pytest-benchmark reads a host clock around each round, which would time the launches and not the
# GPU. Its clock is therefore this list: the starts and ends of rounds that CUDA events have timed.
_readings: list[float] = []


def _replay() -> float:
    return _readings.pop(0)


def _report(benchmark: Any, workload: Workload, measured: timing.Timing, row: dict) -> None:
    _readings[:] = accumulate(chain.from_iterable((0.0, each) for each in measured.gpu_samples))
    benchmark.group = workload.name
    benchmark.params = {"workload": workload.name, "contender": row["contender"]}
    benchmark.extra_info.update(row)
    benchmark.pedantic(lambda: None, rounds=len(measured.gpu_samples))
