"""Runs each part of a comparison, on copies of a model."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from fastattn import conversion
from fastattn.backend import Choice, explain, use_backend
from fastattn.comparison import copies, costs
from fastattn.comparison.advice import advise, warn
from fastattn.comparison.call import Call, device_of, seed_all
from fastattn.comparison.judging import Judgement, judge_models
from fastattn.comparison.report import Comparison, Figures
from fastattn.comparison.survey import Survey, surveying
from fastattn.testing.machine import Machine, describe, prepare
from fastattn.testing.strict_interpreter import skipping

# A pass of more matmul FLOPs than this would take the interpreter over ten minutes or so.
MOST_INTERPRETED_FLOPS = 10**11
# Dropout is compiled in or out. This rate takes the kernels that training takes, and drops nothing.
IDLE_RATE = 1e-30
REMARKS = "unpad", "plan", "tuning"  # the entries of `explain()` that are no operation of ours

COUNTING, TIMING = "Counting launches", "Timing"
JUDGING_REFERENCE, JUDGING_KERNELS = "Judging on PyTorch's operators", "Judging the kernels"
STAGES = {COUNTING: 1, TIMING: 1, JUDGING_REFERENCE: 2, JUDGING_KERNELS: 5}  # rough shares of time


@contextmanager
def _isolated() -> Iterator[None]:
    """Eagerly and with autograd at hand, whatever the caller is in. Its random state comes back."""
    state = random.getstate()
    try:
        with (
            torch.random.fork_rng(range(torch.cuda.device_count())),
            torch.inference_mode(False),
            torch.compiler.set_stance("force_eager"),
        ):
            yield
    finally:
        random.setstate(state)


@_isolated()
def measure(
    model: nn.Module, call: Call, options: dict[str, Any], *, judged: Call | None = None,
    interpreted_layers: int | None = None, kernel_passes: int = 1,
    convert: Callable[..., None] = conversion.change_modules,
    begin: Callable[[str], None] = lambda stage: None,
) -> Comparison:  # fmt: skip
    """Compare `model` with a copy on which `convert` has run with `options`.

    Args:
        judged: The inputs to judge agreement on, if `call`'s are too large for float64.
        interpreted_layers: The most layers of a stack for the interpreter to run. A deeper model
            is also judged whole, on the reference.
        kernel_passes: The fewest passes to judge the kernels on.
        begin: Called with each of `STAGES` that runs.
    """
    machine, judged = _machine(device_of(model, call)), judged or call
    notes = list(_introduction(machine))
    begin(COUNTING)
    ours = copies.copied(model).train(call.train)
    ours.zero_grad()
    with copies.protecting(model), costs.without_values():
        stock, survey = _stock(ours, call, notes)
    if options or not conversion.is_converted(ours):  # or it keeps its settings
        convert(ours, **options)
    parts = conversion.parts(ours)
    backend: Any = "triton" if machine.interprets else "auto"
    with use_backend(backend):
        unwatched = _choices(ours, judged if machine.interprets else call)
    if not any(part.is_fused for part in parts) and all(c.op in REMARKS for c in unwatched):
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
    advice = list(advise(ours, call, survey, of_ours, options, could_unpad))
    judgements = dict(
        _judgements(ours, stock, judged, machine, interpreted_layers, kernel_passes, notes, begin)
    )
    for judgement in judgements.values():
        notes += judgement.notes
    notes += [f"Tuning: {reason}" for reason in _reasons(unwatched, "tuning")]
    handovers = (c for c in choices if c.backend == "reference" and "be called" not in c.reason)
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
    """Of a pass that no mode or hook of ours watches, so that it has the plans of the user's."""
    with skipping(), explain() as choices:
        costs.step(ours, call)()
    return choices


def _reasons(choices: list[Choice], op: str) -> list[str]:
    return sorted({choice.reason for choice in choices if choice.op == op})


def _judgements(
    ours: nn.Module, stock: nn.Module, call: Call, machine: Machine, most_layers: int | None,
    kernel_passes: int, notes: list[str], begin: Callable[[str], None],
) -> Iterator[tuple[str, Judgement]]:  # fmt: skip
    """Each with its setting. This changes both models."""
    with use_backend("reference"):
        cost = None if machine.obstacle else costs.count(costs.step(stock, call))
    has_relu = cost is None or any("relu" in name for name in cost.launches)

    def judge(backend: Any, ours: nn.Module, stock: nn.Module) -> Judgement:
        on_kernels = backend != "reference" and not machine.obstacle
        begin(JUDGING_KERNELS if on_kernels else JUDGING_REFERENCE)
        fused = [part for part in conversion.parts(ours) if part.is_fused]
        idle = [part.name for part in fused if on_kernels and not part.obstacle]
        notes.extend(_make_deterministic(ours, stock, call, idle))
        names, passes = [part.name for part in fused], kernel_passes if on_kernels else 1
        with use_backend(backend):
            return judge_models(ours, stock, call, _survey(stock, call), names, has_relu, passes)

    if cost is None or not machine.interprets:
        yield "dropout off", judge("auto", ours, stock)
    elif cost.matmul_flops > MOST_INTERPRETED_FLOPS:
        notes.append(
            "These inputs are too large to interpret, so agreement is judged on the PyTorch "
            "reference. Pass smaller ones to judge the kernels."
        )
        yield "dropout off", judge("reference", ours, stock)
    elif most_layers and (short := _shortened(ours, stock, call, most_layers)):
        notes.append(
            f"The kernels are judged on the first {most_layers} layers of each stack, and the "
            "whole converted model on PyTorch's operators."
        )
        yield "dropout off, every layer, on PyTorch's operators", judge("reference", ours, stock)
        yield f"dropout off, {most_layers} layers a stack, on the kernels", judge("triton", *short)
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
        return prepare()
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
    return figures._replace(wall=timed.wall, gpu=timed.gpu, peak_bytes=timed.peak_bytes)


def _make_deterministic(
    ours: nn.Module, stock: nn.Module, call: Call, idle: list[str]
) -> Iterator[str]:
    """The kernels draw other masks than torch, so nothing is dropped. Yields notes on how.

    In the modules named in `idle`, dropout still runs.
    """
    rates = [rate for name in idle for rate in _dropout_rates(ours.get_submodule(name))]
    for module, name in (*_dropout_rates(ours), *_dropout_rates(stock)):
        setattr(module, name, 0.0)
    if not call.train:
        return
    if _is_random(stock, call):
        ours.eval(), stock.eval()
        yield "The model is random even with its dropout rates at 0, so it is judged in eval mode."
    elif rates:
        for module, name in rates:
            setattr(module, name, IDLE_RATE)
        yield "The judged kernels have dropout compiled in, at a rate that drops nothing."


def _dropout_rates(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The attributes that hold a rate above 0."""
    for module in model.modules():
        for name, value in vars(module).items():
            is_rate = "drop" in name or (name == "p" and "Drop" in type(module).__name__)
            if is_rate and isinstance(value, float) and value > 0:
                yield module, name


def _is_random(stock: nn.Module, call: Call) -> bool:
    outputs = []
    for seed in (0, 1):
        seed_all(seed)
        with use_backend("reference"):
            outputs.append([t.detach() for t in call.copied().forward(stock).outputs.values()])
    pairs = zip(*outputs, strict=False)
    return not all(a.is_nested or torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in pairs)
