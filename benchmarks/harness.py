"""Turns workloads into pytest-benchmark tests, one for each contender.

    def build():
        return Problem({"x": random(size(25_000, 8), 512)}, flops=..., dropout_p=0.1)

    contenders = {OURS: calling(our_function), STOCK: calling(stock_function)}
    test_operation = suite(Workload("operation", build, contenders, targets={STOCK: 1.5}))

Problems, contenders and figures are those of `fastattn.bench`, as in `fastattn bench`.
"""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import cache
from importlib import metadata
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor

import fastattn
from fastattn import tuning
from fastattn.bench import timing
from fastattn.bench.contenders import (
    COMPILED,
    FLEX,
    KERNELS,
    OURS,
    STOCK,
    Contender,
    Results,
    Unavailable,
    leaves_of,
    make_step,
    reason,
)
from fastattn.bench.figures import ceiling_share, ceilings, figures
from fastattn.bench.problem import Draw, Pass, Problem, padding_mask, spread
from fastattn.testing.accuracy import judge
from fastattn.testing.machine import describe, prepare

MACHINE = prepare()
DEVICE = MACHINE.device
GRAPHED = "reduce-overhead"
ON_INDUCTOR = COMPILED, GRAPHED, FLEX
RIVAL_PACKAGES = "flash-attn", "flash-attn-3", "liger-kernel"
REHEARSAL = not MACHINE.on_gpu or os.environ.get("FASTATTN_REHEARSE") == "1"


@dataclass(frozen=True)
class Workload:
    name: str
    build: Callable[[], Problem]
    contenders: dict[str, Contender]
    targets: dict[str, float] = field(
        default_factory=dict
    )  # over a contender, BEST, COPY or MEMORY
    headline: bool = False  # a whole model's step, which is timed first and profiled
    subject: str = OURS  # the contender that the targets are set for
    backward_only: bool = False
    optimizer: Callable[[list[Tensor]], torch.optim.Optimizer] | None = None  # steps when timed

    @property
    def urgency(self) -> tuple[bool, bool]:
        """Lowest first, so that a run that is cut off has what matters most."""
        return not self.headline, not self.targets


def size(on_gpu: Any, in_rehearsal: Any) -> Any:
    return in_rehearsal if REHEARSAL else on_gpu


def draw(which: Pass = "training") -> Draw:
    return Draw(DEVICE, torch.bfloat16, which)


def random(*shape: int, scale: float = 1.0, grad: bool = True) -> Tensor:
    return draw("training" if grad else "forward").random(*shape, scale=scale)


def right_padding(batch: int, length: int, shortest: int) -> Tensor:
    """A key padding mask, with lengths spread evenly from `length` down to `shortest`."""
    return padding_mask(spread(batch, length, shortest), length, DEVICE)


def suite(*workloads: Workload) -> Callable[..., None]:
    entries = [pytest.param(w, c, id=f"{w.name}-{c}") for w in workloads for c in w.contenders]

    @pytest.mark.benchmark(timer=_replay)
    @pytest.mark.parametrize(("workload", "contender"), entries)
    def test(request: pytest.FixtureRequest, row: dict, workload: Workload, contender: str) -> None:
        with running(workload, contender, row, machine_facts()) as (_, measured):
            if row["outcome"] == "skipped":
                pytest.skip(row["reason"])
            if row["outcome"] == "failed":
                pytest.fail(row["reason"], pytrace=False)
            if measured is not None:
                _report(request.getfixturevalue("benchmark"), workload, measured, row)

    test.workloads = workloads
    return test


@contextmanager
def running(
    workload: Workload, contender: str, row: dict, machine: dict
) -> Iterator[tuple[Callable[[], Results] | None, timing.Timing | None]]:
    """Check the contender, time it if there is a GPU, and write the outcome and figures in `row`.

    The block gets the step and its timing, each if there is one.
    """
    row.update(outcome="passed", gpu_id=gpu_id())
    with _settings(workload):
        try:
            ran = _run(workload, contender, row, machine)
        except Unavailable as error:
            row.update(outcome="skipped", reason=reason(error))
            ran = None, None
        yield ran
    if contender in ON_INDUCTOR:
        torch.compiler.reset()  # frees the memory of its CUDA graphs


def compile_ours(workload: Workload, for_timing: bool) -> None:
    """Fill Triton's cache: the check runs one batch without dropout, and the timing all with it."""
    with _settings(workload):
        problem = workload.build()
        if for_timing or problem.dropout_p:
            step, _ = _prepare(workload, OURS, problem.inputs, problem.dropout_p * for_timing)
            for _ in range(problem.period - 1 if for_timing else 0):
                step()


@contextmanager
def _settings(workload: Workload) -> Iterator[None]:
    torch.manual_seed(0)
    with (
        fastattn.use_backend("triton" if MACHINE.interprets else "auto"),
        # Code for dynamic shapes is tuned for the first sizes, so workloads must not share it.
        torch.compiler.config.patch(cache_key_tag=workload.name),
        torch._dynamo.config.patch(recompile_limit=64, fail_on_recompile_limit_hit=True),
    ):
        yield


def _run(
    workload: Workload, contender: str, row: dict, machine: dict
) -> tuple[Callable[[], Results] | None, timing.Timing | None]:
    problem = workload.build()
    with fastattn.explain() as choices:
        step, results = _prepare(workload, contender, problem.inputs, 0.0)
    if failures := _disagreements(workload, results, problem.inputs):
        first = "; ".join(failures[:3])
        row.update(outcome="failed", reason=f"{len(failures)} disagree with the reference: {first}")
        # One of a model's hundreds of gradients may miss by rounding. Its row keeps that mark.
        if not workload.headline:
            return None, None
    if problem.dropout_p:
        with fastattn.explain() as choices:
            step, _ = _prepare(workload, contender, problem.inputs, problem.dropout_p)
    if workload.optimizer is not None:
        step = _updating(step, workload.optimizer, problem.inputs)
    shapes = {name: _shape(value) for name, value in problem.inputs.items() if "." not in name}
    row["shapes"] = {name: shape for name, shape in shapes.items() if shape is not None}
    row["dropout_p"] = problem.dropout_p
    if contender == OURS:
        row["backends"] = sorted({choice.backend for choice in choices})
    if not MACHINE.on_gpu:
        if workload.optimizer is not None:
            step()
        return step, None
    measured = timing.measure(step, period=problem.period)
    row.update(figures(measured, problem))
    if (share := ceiling_share(row, machine)) is not None:
        row["ceiling_share"] = share
    if contender == GRAPHED:  # a replay allocates nothing: its memory is the graphs' own pool
        del row["peak_mb"]
    return step, measured


def gpu_id() -> str:
    """Tells apart the GPUs of a run that went on on another machine."""
    return str(torch.cuda.get_device_properties(0).uuid)[:8] if MACHINE.on_gpu else "none"


@cache
def machine_facts() -> dict[str, Any]:
    facts: dict[str, Any] = describe(MACHINE) | {"rehearsal": REHEARSAL}
    facts["tuned"] = str(dict(tuning.stored(torch.device(DEVICE, 0))) or "nothing")
    for package in RIVAL_PACKAGES:
        try:
            facts[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            facts[package] = "not installed"
    facts["date"] = datetime.now(timezone.utc).date().isoformat()
    command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
    try:
        facts["commit"] = subprocess.check_output(command, stderr=subprocess.PIPE).decode().strip()
    except (OSError, subprocess.CalledProcessError):
        facts["commit"] = "unknown"
    return facts | (ceilings(DEVICE, side=size(None, 32)) if MACHINE.on_gpu else {})


def _shape(value: Any) -> list | None:
    if isinstance(value, list):
        return [_shape(each) for each in value]
    return list(value.shape) if isinstance(value, Tensor) else None


def _disagreements(workload: Workload, results: Results, inputs: dict[str, Any]) -> list[str]:
    """The accuracy rule with dropout off. At these sizes float32 stands in for float64."""
    wide = {name: _in_float32(value) for name, value in inputs.items()}
    with fastattn.use_backend("reference"):
        plain, exact = (_prepare(workload, OURS, each, 0.0)[1] for each in (inputs, wide))
    for name in results:
        # A sum that cancels, as the gradient of the keys' bias does, is the rule's case of a zero.
        if 100 * exact[name].norm() < plain[name].float().norm():
            exact[name] = torch.zeros_like(exact[name])
    verdicts = [judge(name, results[name], plain[name], exact[name]) for name in results]
    return [str(verdict) for verdict in verdicts if not verdict.ok]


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
        raise Unavailable(reason(error)) from error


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
