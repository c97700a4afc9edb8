"""Runs each part of a comparison, on copies of a model."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from fastattn import conversion
from fastattn.backend import explain, use_backend
from fastattn.comparison import copies, costs
from fastattn.comparison.advice import advise
from fastattn.comparison.call import Call, device_of, seed_all
from fastattn.comparison.judging import judge_models
from fastattn.comparison.report import Comparison, Figures
from fastattn.comparison.survey import Survey, surveying
from fastattn.testing.machine import Machine, describe, prepare

# A pass of more matmul FLOPs than this would take the interpreter over ten minutes or so.
MOST_INTERPRETED_FLOPS = 10**11
# Dropout is compiled in or out. This rate takes the kernels that training takes, and drops nothing.
IDLE_RATE = 1e-30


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
    model: nn.Module, call: Call, options: dict[str, Any], judged: Call | None = None,
    idles_dropout: bool = True,
) -> Comparison:  # fmt: skip
    """Agreement is `judged` on those inputs, if `call`'s are too large for float64.

    A caller that judges dropout itself turns `idles_dropout` off, for the kernels without it.
    """
    device = device_of(model, call)
    machine = _machine(device)
    notes = list(_introduction(machine))
    ours = copies.copied(model).train(call.train)
    ours.zero_grad()
    with copies.protecting(model):
        stock, survey = _stock(ours, call, notes)
    if options or not conversion.is_converted(ours):  # or it keeps its settings
        conversion.change_modules(ours, **options)
    parts = conversion.parts(ours)

    backend: Any = "triton" if machine.interprets else "auto"
    with use_backend("reference"):
        counted = _count(stock, call, machine, as_on_gpu=not machine.on_gpu)
        of_stock = _figures(stock, call, machine, counted)
    with use_backend(backend), explain() as choices:
        of_ours = _figures(ours, call, machine, _count(ours, call, machine))

    if machine.interprets and counted.matmul_flops > MOST_INTERPRETED_FLOPS:
        backend = "reference"
        notes.append(
            "These inputs are too large to interpret, so agreement is judged on the PyTorch "
            "reference. Pass smaller ones to judge the kernels."
        )
    judged = judged or call
    on_kernels = backend != "reference" and not machine.obstacle
    idle = [part.name for part in parts if part.is_fused and not part.obstacle]
    notes += _make_deterministic(ours, stock, judged, idle * (idles_dropout and on_kernels))
    whole = [part.name for part in parts if part.is_fused]
    has_relu = counted is None or any("relu" in name for name in counted.launches)
    with use_backend(backend):
        judgement = judge_models(ours, stock, judged, _survey(stock, judged), whole, has_relu)

    notes += judgement.notes
    if judgement.skips_padding:
        notes.append("Outputs over the padding are left out, since unpadding changes them.")
    unpads = any(choice.op == "unpad" for choice in choices) or options.get("unpad") is False
    could_unpad = not unpads and any(part.can_unpad for part in parts)
    handovers = (c for c in choices if c.backend == "reference" and "be called" not in c.reason)
    return Comparison(
        notes=notes,
        parts=parts,
        handovers=[] if machine.obstacle else sorted(set(handovers)),
        agreements={"dropout off": judgement.agreements},
        origin=judgement.origin,
        stock=of_stock,
        ours=of_ours,
        advice=list(advise(ours, call, survey, of_ours, options, could_unpad)),
    )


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
        yield "No GPU: the kernels run in Triton's interpreter, which is slow. Nothing is timed."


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


def _count(model: nn.Module, call: Call, machine: Machine, as_on_gpu: bool = False) -> Any:
    """None where no kernel can run."""
    return None if machine.obstacle else costs.count(costs.step(model, call), as_on_gpu)


def _figures(model: nn.Module, call: Call, machine: Machine, cost: Any) -> Figures:
    figures = Figures()
    if not machine.obstacle:
        figures = Figures(cost.launches.total(), cost.saved_bytes if call.train else None)
    if machine.on_gpu:
        timed = costs.time(costs.step(model, call))
        figures = figures._replace(wall=timed.wall, gpu=timed.gpu, peak_bytes=timed.peak_bytes)
    return figures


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
