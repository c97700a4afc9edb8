"""Turns workloads into pytest-benchmark tests, one for each contender.

    def build():
        return Problem({"x": random(size(25_000, 8), 512)}, flops=..., dropout_p=0.1)

    contenders = {OURS: calling(our_function), STOCK: calling(stock_function)}
    test_operation = suite(Workload("operation", build, contenders, targets={STOCK: 1.5}))

A contender takes the problem's inputs and `dropout_p`, does whatever a user would do only once, and
returns the function to time. Inputs that require a gradient make that a forward and backward pass.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from itertools import accumulate, chain
from typing import Any

import pytest
import torch
import torch._functorch.config
from torch import Tensor

import fastattn
from benchmarks import gpu_lock
from benchmarks.summary import KERNELS, OURS, STOCK
from fastattn.testing import timing
from fastattn.testing.accuracy import judge
from fastattn.testing.machine import prepare

MACHINE = prepare()
DEVICE = MACHINE.device
COMPILED, GRAPHED, FLEX = "compiled", "reduce-overhead", "flex"
ON_INDUCTOR = COMPILED, GRAPHED, FLEX
CHUNKED_LOSS = "chunked-loss"

Contender = Callable[..., Callable[[], Any]]
Results = dict[str, Tensor]  # outputs and gradients, by name


@dataclass(frozen=True)
class Problem:
    inputs: dict[str, Any]
    flops: int = 0  # of the forward and backward matmuls, on what the masks leave
    bytes: int = 0  # the fewest that any implementation must move
    dropout_p: float = 0.0
    period: int = 1  # the batches that the calls cycle over; `flops` is their mean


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


def random(*shape: int, scale: float = 1.0, grad: bool = True) -> Tensor:
    return (torch.randn(shape, device=DEVICE) * scale).bfloat16().requires_grad_(grad)


def right_padding(batch: int, length: int, shortest: int) -> Tensor:
    """A key padding mask, with lengths spread evenly from `length` down to `shortest`."""
    lengths = torch.linspace(length, shortest, batch, device=DEVICE).round()
    return torch.arange(length, device=DEVICE) >= lengths[:, None]


def calling(function: Callable[..., Any]) -> Contender:
    """The contender that has nothing to prepare."""
    return lambda **inputs: partial(function, **inputs)


def compiled(
    function: Callable[..., Any], dynamic: bool | None = False, mode: str | None = None
) -> Callable[..., Any]:
    """A rehearsal traces the function and generates no code."""
    torch.compiler.reset()  # or the shapes of earlier workloads count towards the limit
    gpu_lock.follow_the_compiler()
    return torch.compile(function, dynamic=dynamic, **size({"mode": mode}, {"backend": "eager"}))


def compiling(contender: Contender) -> Contender:
    """The same contender, with what it returns under `torch.compile`."""
    return lambda **inputs: compiled(contender(**inputs))


def installed(module: str, name: str) -> Any:
    """`from module import name`, for a rival that is skipped where it is missing."""
    try:
        return getattr(import_module(module), name)
    except (ImportError, AttributeError) as error:
        pytest.skip(f"{module}.{name} is not installed: {error}")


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
    quantiles = torch.tensor(measured.gpu_samples).quantile(torch.tensor([0.1, 0.9])) * 1000
    row["wall_ms"], row["gpu_ms"] = measured.wall * 1000, measured.gpu * 1000
    row["gpu_ms_p10"], row["gpu_ms_p90"] = quantiles.tolist()
    if contender != GRAPHED:  # a replay allocates nothing: its memory is the graphs' own pool
        row["peak_mb"] = measured.peak_bytes / 1e6
    if problem.flops:
        row["tflop_s"] = problem.flops / measured.gpu / 1e12
    if problem.bytes:
        row["gb_s"] = problem.bytes / measured.gpu / 1e9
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
    leaves, again = _leaves(inputs), workload.backward_only
    tensors, names = list(leaves.values()), [f"{name} gradient" for name in leaves]
    incoming: list[Tensor] = []

    def step() -> Results:
        outputs = forward()
        outputs = (outputs,) if isinstance(outputs, Tensor) else outputs
        results = {f"output {i}": output for i, output in enumerate(outputs)}
        # The CPU's FlexAttention has no backward to rehearse.
        if leaves and (MACHINE.on_gpu or contender != FLEX):
            if not incoming:
                incoming.extend(_incoming(outputs))
            gradients = torch.autograd.grad(outputs, tensors, incoming, retain_graph=again)
            results.update(zip(names, gradients, strict=True))
        return results

    try:
        forward = workload.contenders[contender](**inputs, dropout_p=dropout_p)
        # A compiled backward pass that runs again can't overwrite what forward saved.
        with torch._functorch.config.patch(donated_buffer=not again):
            if again:
                forward = partial(lambda outputs: outputs, forward())
            return step, step()
    except RuntimeError as error:  # no kernel for this call, or no memory
        if contender in (OURS, KERNELS, STOCK):
            raise
        pytest.skip(str(error).strip().partition("\n")[0][:200])


def _leaves(inputs: dict[str, Any]) -> dict[str, Tensor]:
    return {name: t for name, t in inputs.items() if getattr(t, "requires_grad", False)}


def _updating(
    step: Callable[[], Results], make: Callable[..., torch.optim.Optimizer], inputs: dict[str, Any]
) -> Callable[[], Results]:
    leaves = _leaves(inputs)
    optimizer = make(list(leaves.values()))

    def update() -> Results:
        results = step()
        for name, leaf in leaves.items():
            leaf.grad = results.pop(f"{name} gradient").contiguous()  # as `backward` leaves it
        optimizer.step()
        optimizer.zero_grad()
        return results

    return update


def _incoming(outputs: tuple[Tensor, ...]) -> list[Tensor]:
    """The same values for every contender, each laid out as that contender's output."""
    generator = torch.Generator(DEVICE).manual_seed(1)
    values = (torch.randn(t.shape, generator=generator, device=DEVICE).bfloat16() for t in outputs)
    return [torch.empty_like(t).copy_(v) for t, v in zip(outputs, values, strict=True)]


def _in_float32(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return torch.float32
    if isinstance(value, torch.nn.Parameter):
        return torch.nn.Parameter(value.detach().float())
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
