"""Holds a model's outputs and gradients to the accuracy rule, with stock as the unfused formula."""

import math
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastattn.backend import explain, use_backend
from fastattn.comparison import copies, relu
from fastattn.comparison.call import Call, Pass, as_real, seed_all, tensors_in
from fastattn.comparison.report import Agreement
from fastattn.comparison.survey import Survey, hookable
from fastattn.testing.accuracy import Verdict, judge

# Stock's error in fewer numbers than this is luck, so its usual error elsewhere stands in for it.
FEW = 16
# Among a model's many tensors one often misses by the luck of rounding, but not by this factor.
NARROW_MISS = 4
TRIES = 3


class Trio(NamedTuple):
    """One thing of each of the three models."""

    ours: Any
    stock: Any
    exact: Any


class Judgement(NamedTuple):
    agreements: list[Agreement]
    origin: str | None  # where the difference begins, if there is one
    skips_padding: bool
    notes: list[str]


def judge_models(
    ours: nn.Module, stock: nn.Module, call: Call, survey: Survey, fused: list[str], has_relu: bool
) -> Judgement:
    """Neither model may draw random numbers. `fused` names the modules that run as a whole.

    After a narrow miss the weights are scaled a little, which changes every rounding and no fault.
    """
    first = judgement = _judge(ours, stock, call, survey, fused, has_relu)
    for _ in range(TRIES - 1):
        misses = _misses(judgement)
        if not misses or not all(each.error < NARROW_MISS * each.allowed for each in misses):
            break
        with torch.no_grad():
            for weight in (*ours.parameters(), *stock.parameters()):
                if weight.is_floating_point():
                    weight.mul_(1 + 2**-6)
        judgement = _judge(ours, stock, call, survey, fused, has_relu)
    if _misses(judgement) or judgement is first:
        return first
    judgement.notes.append(
        f"At first one missed narrowly ({_misses(first)[0]}). With the weights scaled a little "
        "none did, so that was rounding. The table is of those weights."
    )
    return judgement


def _misses(judgement: Judgement) -> list[Verdict]:
    return [each.ours for each in judgement.agreements if not each.ours.ok]


def _judge(
    ours: nn.Module, stock: nn.Module, call: Call, survey: Survey, fused: list[str], has_relu: bool
) -> Judgement:
    models, signs = Trio(ours, stock, copies.widened(stock)), []
    if has_relu and call.train:
        copies.share_buffers(stock, ours)
        seed_all(0)
        with relu.Recorder() as recorder:
            call.copied().forward(ours)
        signs = recorder.results
    with explain() as choices:
        passes = _forward(models, call, signs)
    paddings = survey.paddings if any(choice.op == "unpad" for choice in choices) else []

    results, incoming = _outputs(passes, paddings), {}
    if not results:
        raise ValueError("the model returned no tensor: compare needs some among its outputs")
    generator = torch.Generator().manual_seed(0)
    for name, (trio, real) in results.items():
        if trio.ours.is_floating_point():
            noise = torch.randn(trio.ours.shape, generator=generator, device="cpu")
            incoming[name] = noise.to(trio.ours) * real
    trios = {
        name: Trio(*(_masked(t, real) for t in trio)) for name, (trio, real) in results.items()
    }
    if call.train:
        trios |= _gradients(passes, incoming)
    agreements = _agreements(trios)
    failed = [each.ours.name for each in agreements if not each.ours.ok]
    origin = _origin(models, call, survey, fused, failed) if failed else None
    return Judgement(agreements, origin, bool(paddings), list(_doubts(call, trios, agreements)))


def _doubts(call: Call, trios: dict[str, Trio], agreements: list[Agreement]) -> Iterator[str]:
    """Where stock's outputs leave the rule little to go by."""
    for (name, trio), (_, stock) in zip(trios.items(), agreements, strict=True):
        if trio.stock.is_floating_point() and not name.endswith(" gradient"):
            rounding = torch.finfo(call.autocast or trio.stock.dtype).eps
            if trio.stock.isnan().any():
                yield f"Stock's {name} has NaN. There ours only has to be NaN too."
            elif stock.error > max(16 * rounding, 0.02):
                yield (
                    f"Stock's own {name} is {stock.error:.0%} away from float64, so a fault of "
                    "that size would pass."
                )


def _forward(models: Trio, call: Call, signs: list[Tensor]) -> Trio:
    def run(model: nn.Module) -> Pass:
        own = call.copied(wide=model is models.exact)
        seed_all(0)
        if model is models.ours:
            return own.forward(model)
        with use_backend("reference"), relu.Lender(signs) if signs else nullcontext():
            return own.forward(model)

    copies.share_buffers(models.stock, models.ours, models.exact)
    ours, stock = run(models.ours), run(models.stock)
    try:
        return Trio(ours, stock, run(models.exact))
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise ValueError(f"compare judges by float64, in which the model fails: {error}") from error


def _outputs(passes: Trio, paddings: list[Tensor]) -> dict[str, tuple[Trio, Any]]:
    """Those that all three have (a fused loss has no logits), with masks of the real tokens."""
    trios = {
        name: Trio(*(_dense(each.outputs[name].detach()) for each in passes))
        for name in passes.ours.outputs
        if name in passes.stock.outputs
    }
    return {name: (trio, _real_rows(trio, paddings)) for name, trio in trios.items()}


def _dense(tensor: Tensor) -> Tensor:
    return torch.nested.to_padded_tensor(tensor, 0.0) if tensor.is_nested else tensor.to_dense()


def _real_rows(trio: Trio, paddings: list[Tensor]) -> Any:
    """Unpadding changes what comes out over the padding. Of the masks that fit, the likeliest."""
    if trio.ours.shape != trio.exact.shape or not trio.ours.is_floating_point():
        return True
    fitting = [
        ~mask.view(*mask.shape, *[1] * (trio.ours.dim() - 2)).to(trio.ours.device)
        for padding in paddings
        for mask in (padding, padding.t().contiguous())
        if mask.shape == trio.ours.shape[:2]
    ]
    errors = trio.ours.double() - trio.exact
    return min(fitting, key=lambda real: float(_masked(errors, real).norm()), default=True)


def _masked(tensor: Tensor, real: Any) -> Tensor:
    return tensor if real is True else tensor.masked_fill(~real, 0)


def _gradients(passes: Trio, incoming: dict[str, Tensor]) -> dict[str, Trio]:
    ours = passes.ours.gradients(incoming)
    with use_backend("reference"):  # a checkpoint runs its forward pass again
        found = ours, passes.stock.gradients(incoming), passes.exact.gradients(incoming)
    return {
        f"{name} gradient": Trio(
            *(
                each[name].to_dense() if name in each else torch.zeros_like(run.leaves[name])
                for each, run in zip(found, passes, strict=True)
            )
        )
        for name in passes.stock.leaves
        if any(name in each for each in found)
    }


def _agreements(trios: dict[str, Trio]) -> list[Agreement]:
    agreements = {name: _agreement(name, trio) for name, trio in trios.items()}
    sizes = {name: trio.ours.numel() for name, trio in trios.items()}
    usual = [agreements[name].ours.allowed for name, size in sizes.items() if size >= FEW]
    for name, (ours, stock) in agreements.items():
        if sizes[name] < FEW and usual and ours.allowed > 0:
            allowed = max(ours.allowed, statistics.median(usual))
            agreements[name] = Agreement(Verdict(ours.name, ours.error, allowed), stock)
    return list(agreements.values())


def _agreement(name: str, trio: Trio) -> Agreement:
    ours, stock, exact = map(as_real, trio)
    if ours.shape != stock.shape or stock.shape != exact.shape:
        shapes = " and ".join(str(tuple(each.shape)) for each in (ours, stock))
        return Agreement(Verdict(f"{name} has shapes {shapes}", math.inf, 0), Verdict(name, 0, 0))
    if not stock.is_floating_point():  # such as predicted classes: the share that differs
        shares = [float((each != exact).sum()) / max(exact.numel(), 1) for each in (ours, stock)]
        return Agreement(*(Verdict(name, share, 2 * shares[1]) for share in shares))
    if not stock.sum().isfinite():  # as for a masked logit: ours has to give the same
        same = ~stock.isfinite() & ((ours == stock) | (ours.isnan() & stock.isnan()))
        ours, stock, exact = (each.masked_fill(same, 0) for each in (ours, stock, exact))
    return Agreement(judge(name, ours, stock, exact), judge(name, stock, stock, exact))


def _origin(
    models: Trio, call: Call, survey: Survey, fused: list[str], failed: list[str]
) -> str | None:
    """The first module whose output is wrong, or else the last whose gradients are."""
    if any(name.startswith("output") for name in failed):
        with ExitStack() as stack:
            seen = Trio(*(stack.enter_context(_module_outputs(m, fused)) for m in models))
            _forward(models, call, [])
        for name in seen.ours:
            if all(name in each for each in seen):
                trio = Trio(*(each[name] for each in seen))
                real = _real_rows(trio, survey.paddings)
                verdict = _agreement(name, Trio(*(_masked(t, real) for t in trio))).ours
                if trio.ours.numel() >= FEW and trio.ours.dtype == trio.stock.dtype:
                    if not verdict.ok:
                        return f"the output of {name or 'the model'}"
        return None
    owners = {_owner(name.removesuffix(" gradient"), fused, survey.order) for name in failed}
    called = [name for name in survey.order if name in owners]
    return f"the backward pass of {called[-1] or 'the model'}" if called else None


@contextmanager
def _module_outputs(model: nn.Module, fused: list[str]) -> Iterator[dict[str, Tensor]]:
    """Each module's first output, in the order in which they end. A hook inside one unfuses it."""
    outputs: dict[str, Tensor] = {}

    def note(name: str, module: nn.Module, args: Any, output: Any) -> None:
        for _, tensor in tensors_in(output, ""):
            if tensor.is_floating_point() and not tensor.is_nested:
                outputs.setdefault(name, tensor.detach().clone())

    with ExitStack() as hooks:
        for name, module in hookable(model):
            if not any(_is_inside(name, outer) for outer in fused):
                hooks.enter_context(module.register_forward_hook(partial(note, name)))
        yield outputs


def _owner(parameter: str, fused: list[str], called: list[str]) -> str:
    """The fused module that holds a parameter, or else the innermost one that was called."""
    holders = [name for name in fused if _is_inside(parameter, name)]
    return max(holders or [name for name in called if _is_inside(parameter, name)], key=len)


def _is_inside(name: str, outer: str) -> bool:
    return name != outer and (outer == "" or name.startswith(f"{outer}."))
