"""Runs each part of a comparison, on copies of a model."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from fastattn import conversion
from fastattn.backend import Choice, explain, use_backend
from fastattn.blocks.graphs.cache import graphs_of
from fastattn.comparison import copies, costs, dropout
from fastattn.comparison.advice import advise, warn
from fastattn.comparison.call import Call, device_of
from fastattn.comparison.judging import Judgement, Pair, judge_models
from fastattn.comparison.report import Comparison, Figures
from fastattn.comparison.survey import Survey, surveying
from fastattn.testing.machine import Machine, describe, detect
from fastattn.testing.strict_interpreter import running, skipping

# A pass of more matmul FLOPs than this would take the interpreter over ten minutes or so.
MOST_INTERPRETED_FLOPS = 10**11
REMARKS = "unpad", "plan", "tuning", "cuda_graph"  # entries of `explain()` that are no operation

COUNTING, TIMING = "Counting launches", "Timing"
JUDGING_REFERENCE, JUDGING_KERNELS = "Judging on PyTorch's operators", "Judging the kernels"
JUDGING_DROPOUT = "Judging dropout"
# With their rough shares of the time.
STAGES = {COUNTING: 1, TIMING: 1, JUDGING_REFERENCE: 2, JUDGING_KERNELS: 5, JUDGING_DROPOUT: 1}


class Scope(NamedTuple):
    """What to judge, where that isn't the whole model on the whole call, once, with no dropout.

    Attributes:
        call: Smaller inputs, if the model's own are too large for float64.
        layers: The most layers of a stack for the interpreter to run. A deeper model is also
            judged whole, on the reference.
        passes: The fewest passes to judge the kernels on.
        dropping: A setting's name, and a stock model with its call for `judge_dropout`.
    """

    call: Call | None = None
    layers: int | None = None
    passes: int = 1
    dropping: tuple[str, nn.Module, Call] | None = None


@contextmanager
def _isolated(machine: Machine) -> Iterator[None]:
    """Eagerly and with autograd at hand, whatever the caller is in. Its random state comes back."""
    state = random.getstate()
    try:
        with (
            torch.random.fork_rng(range(torch.cuda.device_count())),
            torch.inference_mode(False),
            torch.compiler.set_stance("force_eager"),
            running() if machine.interprets else nullcontext(),
        ):
            yield
    finally:
        random.setstate(state)


def measure(
    model: nn.Module, call: Call, options: dict[str, Any], *, scope: Scope | None = None,
    convert: Callable[..., None] = conversion.change_modules,
    begin: Callable[[str], None] = lambda stage: None,
) -> Comparison:  # fmt: skip
    """Compare `model` with a copy on which `convert` has run with `options`.

    `begin` is called with each of `STAGES` that runs.
    """
    machine = _machine(device_of(model, call))
    with _isolated(machine):
        notes = list(_introduction(machine))
        begin(COUNTING)
        ours = copies.copied(model).train(call.train)
        ours.zero_grad()
        with copies.protecting(model), costs.without_values():
            stock, survey = _stock(ours, call, notes)
        if options or not conversion.is_converted(ours):  # or it keeps its settings
            convert(ours, **options)
        scope = scope or Scope()
        if options.get("cuda_graph") and machine.on_gpu:  # a first pass is never a replay
            scope = scope._replace(passes=scope.passes + 1)
        judge = _Judge(machine, scope, notes, begin)
        return _compared(Pair(ours, stock, call, survey), options, judge)


def judge_dropout(ours: nn.Module, stock: nn.Module, call: Call) -> Judgement:
    """One pass of `ours` on the current backend, by a copy of `stock` that drops the same."""
    dropout.share_masks(ours, stock := copies.copied(stock), call)
    return judge_models(Pair(ours, stock, call, _survey(stock, call)), has_relu=True, most_passes=1)


def _compared(pair: Pair, options: dict[str, Any], judge: "_Judge") -> Comparison:
    (ours, stock, call, survey), (machine, scope, notes, begin) = pair, judge
    judged = scope.call or call
    backend: Any = "triton" if machine.interprets else "auto"
    with use_backend(backend):
        for _ in range(2 if options.get("cuda_graph") else 1):  # the second pass is captured
            unwatched = _choices(ours, judged if machine.interprets else call)
    parts = conversion.parts(ours)  # some layers are read only in their first call
    is_idle = all(choice.op in (*REMARKS, "layer") for choice in unwatched)
    if is_idle and not any(part.is_fused for part in parts):
        return Comparison(notes=[], parts=parts, converted=False)

    notes += warn(survey)
    with use_backend("reference"):
        of_stock = _counted(stock, call, machine)
    unplanned = _reasons(unwatched, "plan")
    with use_backend(backend), explain() as choices:
        of_ours = _counted(ours, call, machine)
        # Counting keeps plans in spite of any hook, the model's own too, such as a checkpoint's.
        if set(unplanned) - set(_reasons(choices, "plan")):
            of_ours = _counted(ours, call, machine, planned=False)
    if machine.on_gpu:
        begin(TIMING)
        with use_backend("reference"):
            of_stock = _timed(stock, call, of_stock)
        with use_backend("auto"):
            of_ours = _timed(ours, call, of_ours)

    unpads = any(choice.op == "unpad" for choice in unwatched) or options.get("unpad") is False
    could_unpad = not unpads and any(part.can_unpad for part in parts)
    advice = list(advise(pair, of_ours, options, could_unpad))
    judgements = dict(judge.without_dropout(ours, stock, judged))
    if scope.dropping is not None:
        begin(JUDGING_DROPOUT)
        setting, model, its_call = scope.dropping
        conversion.change_modules(converted := copies.copied(model), unpad=False)
        with use_backend(backend):
            judgements[setting] = judge_dropout(converted, model, its_call)
    for judgement in judgements.values():
        notes += judgement.notes
    notes += [f"Tuning: {reason}" for reason in _reasons(unwatched, "tuning")]
    notes += [f"CUDA graphs: {reason}." for reason in _reasons(unwatched, "cuda_graph")]
    if graphs_of(ours):
        notes.append("The launches are counted without the graphs. The peak memory includes them.")
    handovers = (c for c in choices if c.backend == "reference" and "be called" not in c.reason)
    handovers = (c for c in handovers if c.op != "cuda_graph")  # what is counted has no graph
    changed = (name for each in judgements.values() for name in each.changed_padding)
    return Comparison(
        notes=list(dict.fromkeys(notes)),
        parts=parts,
        handovers=sorted(set(handovers)),
        unplanned=unplanned,
        agreements={setting: each.agreements for setting, each in judgements.items()},
        near_misses=[miss for each in judgements.values() for miss in each.near_misses],
        changed_padding=list(dict.fromkeys(changed)),
        origin=next((each.origin for each in judgements.values() if each.origin), None),
        stock=of_stock,
        ours=of_ours,
        advice=advice,
    )


def _choices(ours: nn.Module, call: Call) -> list[Choice]:
    """Of a pass with no mode or hook of ours active, so that it has the plans of the user's."""
    with skipping(), explain() as choices:
        costs.step(ours, call)()
    return choices


def _reasons(choices: list[Choice], op: str) -> list[str]:
    return sorted({choice.reason for choice in choices if choice.op == op})


class _Judge(NamedTuple):
    machine: Machine
    scope: Scope
    notes: list[str]
    begin: Callable[[str], None]

    def without_dropout(
        self, ours: nn.Module, stock: nn.Module, call: Call
    ) -> Iterator[tuple[str, Judgement]]:
        """Each judgement with its setting. This changes both models."""
        machine, scope, notes, begin = self
        with use_backend("reference"):
            cost = None if machine.obstacle else costs.count(costs.step(stock, call))
        has_relu = cost is None or any("relu" in name for name in cost.launches)

        def judge(backend: Any, ours: nn.Module, stock: nn.Module) -> Judgement:
            on_kernels = backend != "reference" and not machine.obstacle
            begin(JUDGING_KERNELS if on_kernels else JUDGING_REFERENCE)
            whole = [p.name for p in conversion.parts(ours) if p.is_fused and not p.obstacle]
            notes.extend(dropout.make_deterministic(ours, stock, call, whole * on_kernels))
            pair = Pair(ours, stock, call, _survey(stock, call))
            with use_backend(backend):
                return judge_models(pair, has_relu, least_passes=scope.passes if on_kernels else 1)

        if cost is None or not machine.interprets:
            yield "dropout off", judge("auto", ours, stock)
        elif cost.matmul_flops > MOST_INTERPRETED_FLOPS:
            notes.append(
                "These inputs are too large to interpret, so agreement is judged on the PyTorch "
                "reference. Pass smaller ones to judge the kernels."
            )
            yield "dropout off", judge("reference", ours, stock)
        elif (most := scope.layers) and (short := _shortened(ours, stock, call, most)):
            notes.append(
                f"The kernels are judged on the first {most} layers of each stack, and the "
                "whole converted model on PyTorch's operators."
            )
            whole = judge("reference", ours, stock)
            yield "dropout off, every layer, on PyTorch's operators", whole
            yield f"dropout off, {most} layers a stack, on the kernels", judge("triton", *short)
        else:
            yield "dropout off", judge("triton", ours, stock)


def _shortened(ours: nn.Module, stock: nn.Module, call: Call, most: int) -> list[nn.Module]:
    """Copies of both, or none if no stack is longer, or the model needs all its layers."""
    fused = [part.name for part in conversion.parts(ours) if part.is_fused]
    short = [copies.copied(model) for model in (ours, stock)]
    if not all(copies.shorten(model, fused, most) for model in short):
        return []
    try:
        _survey(short[1], call)
    except ValueError:
        return []
    return short


def _stock(model: nn.Module, call: Call, notes: list[str]) -> tuple[nn.Module, Survey]:
    """A reverted copy. A model that was written for our layers may need more than torch's have."""
    try:
        stock = conversion.revert(copies.copied(model))
        return stock, _survey(stock, call)
    except ValueError:
        if not conversion.is_converted(model):
            raise
    notes.append("The model needs fastattn's layers, so stock is those on the PyTorch reference.")
    return (stock := copies.copied(model)), _survey(stock, call)


def _machine(device: torch.device) -> Machine:
    if device.type == "cuda" or (device.type == "cpu" and not torch.cuda.is_available()):
        return detect()
    return Machine(device.type, f"the model is on {device}")


def _introduction(machine: Machine) -> Iterator[str]:
    if machine.on_gpu:
        yield f"GPU: {describe(machine)['gpu']}"
    if machine.obstacle:
        yield f"No kernel runs, because {machine.obstacle}: fastattn takes its PyTorch reference."
    elif machine.interprets:
        yield "No GPU: the kernels run in Triton's interpreter, which is slow, and never timed."


def _survey(stock: nn.Module, call: Call) -> Survey:
    with surveying(stock) as survey, use_backend("reference"), _blaming_the_inputs():
        call.copied().forward(stock)
    return survey


@contextmanager
def _blaming_the_inputs() -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, copies.SharedModule):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f"the stock model fails on these args and kwargs: {cause}") from error


def _counted(model: nn.Module, call: Call, machine: Machine, planned: bool = True) -> Figures:
    if machine.obstacle:
        return Figures()
    cost = costs.count(costs.step(model, call), as_on_gpu=not machine.on_gpu, planned=planned)
    return Figures(cost.launches.total(), cost.saved_bytes if call.train else None)


def _timed(model: nn.Module, call: Call, figures: Figures) -> Figures:
    timed = costs.time(costs.step(model, call))
    held = sum(graph.bytes for graph in graphs_of(model))  # which a replay doesn't allocate
    return figures._replace(wall=timed.wall, gpu=timed.gpu, peak_bytes=timed.peak_bytes + held)
