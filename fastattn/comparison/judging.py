"""Holds a model's outputs and gradients to the accuracy rule, with stock as the unfused formula.

- Gradients are those of every parameter, and of each input that asks for one, for a random gradient
  of the outputs.
- Nothing is dropped, but fused layers still run the kernels that have dropout compiled in. A model
  that is random in another way is judged in eval mode.
- A tensor of few numbers, such as a loss, is allowed at least the median of what the others are.
- Small inputs get several passes, with other gradients of the outputs and slightly scaled weights.
  The root mean square of their errors decides, so a tensor can miss in one pass and still agree.
  Twice what is allowed, in any one pass, always fails. A smaller miss is called a near miss.
- Positions that a stack has skipped are left out, in an output that comes from that stack and
  begins with its batch and length axes. Every other position is judged, masked or not.
"""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastattn import conversion
from fastattn.backend import use_backend
from fastattn.comparison import copies, padding, relu
from fastattn.comparison.call import Call, Pass, as_real, seed_all, tensors_in
from fastattn.comparison.report import NEAR_MISS, Agreement
from fastattn.comparison.survey import Survey, hookable
from fastattn.testing.accuracy import Verdict, judge

# Stock's error in fewer numbers than this is luck, so its usual error elsewhere stands in for it.
FEW = 16
# On a layer's input of fewer numbers than this, a few roundings would decide the verdict.
ENOUGH = 4096
MOST_PASSES = 4


class Triple(NamedTuple):
    """One thing of each of the three models."""

    ours: Any
    stock: Any
    exact: Any


class Pair(NamedTuple):
    """The two models, their inputs, and what a stock pass on those has shown."""

    ours: nn.Module
    stock: nn.Module
    call: Call
    survey: Survey


class Judgement(NamedTuple):
    agreements: list[Agreement]
    near_misses: list[Verdict]  # of single passes, in tensors that agree over all of them
    origin: str | None  # where the difference begins, if there is one
    changed_padding: list[str]  # the outputs that differ from stock's over the padding
    notes: list[str]


class _Findings(NamedTuple):
    """What one pass of each of the three models shows."""

    agreements: dict[str, Agreement]
    sizes: dict[str, int]
    skips: list[Tensor]
    changed_padding: list[str]
    notes: list[str]


def judge_models(
    pair: Pair, has_relu: bool, *, least_passes: int = 1, most_passes: int = MOST_PASSES
) -> Judgement:
    """Whatever the models draw after `seed_all(0)` has to be the same.

    The number of passes follows from the sizes, before any result is seen, and every pass counts.
    """
    ours, stock, call, survey = pair
    fused = [part.name for part in conversion.parts(ours) if part.is_fused]
    numbers = min(filter(None, map(survey.sizes.get, fused)), default=ENOUGH)
    needed = min(math.ceil(ENOUGH / numbers), most_passes)
    count = max(needed, least_passes)
    passes = []
    for seed in range(count):
        if seed:
            _rescale((*ours.parameters(), *stock.parameters()))
        passes.append(_judge(ours, stock, call, has_relu, seed))
    agreements, near_misses = _decided(passes)
    failed = [each.ours.name for each in agreements if not each.ours.ok]
    origin = _origin(pair, fused, failed, passes[-1].skips) if failed else None
    notes = passes[0].notes
    if count > needed:
        notes.append(f"On the kernels, each error is taken over {count} passes.")
    elif count > 1:
        notes.append(f"The inputs are small, so each error is taken over {count} passes.")
    changed = dict.fromkeys(name for each in passes for name in each.changed_padding)
    return Judgement(agreements, near_misses, origin, list(changed), notes)


@torch.no_grad()
def _rescale(weights: Iterable[Tensor]) -> None:
    """This changes every rounding, and no fault."""
    for weight in weights:
        if weight.is_floating_point():
            weight.mul_(1 + 2**-6)


def _decided(passes: list[_Findings]) -> tuple[list[Agreement], list[Verdict]]:
    """Each tensor's pooled errors, unless one pass is out by more than rounding can explain.

    A pass may lack a tensor, if the model takes another branch on its weights.
    """
    sizes: Counter[str] = Counter()
    for each in passes:
        sizes.update(each.sizes)
    pools = {
        name: _pooled([each.agreements[name] for each in passes if name in each.agreements])
        for name in sizes
    }
    decided = _with_allowance_for_few(pools, sizes)
    singles = [_with_allowance_for_few(each.agreements, each.sizes) for each in passes]
    near_misses = []
    for name, pool in decided.items():
        misses = [each[name] for each in singles if name in each and not each[name].ours.ok]
        # Nothing is allowed where stock predicts every class right, yet rounding can turn one.
        gross = [m for m in misses if 0 < NEAR_MISS * m.ours.allowed <= m.ours.error]
        if gross:
            decided[name] = gross[0]
        elif misses and pool.ours.ok:
            near_misses.append(misses[0].ours)
    return list(decided.values()), near_misses


def _pooled(passes: Sequence[Agreement]) -> Agreement:
    """The rule on the passes' tensors laid end to end, each scaled to the same size."""

    def rms(errors: Iterable[float]) -> float:
        return math.hypot(*errors) / math.sqrt(len(passes))

    if len(passes) == 1:
        return passes[0]
    error, baseline = (rms(side.error for side in sides) for sides in zip(*passes, strict=True))
    floor = min(ours.allowed - 2 * stock.error for ours, stock in passes)
    name, allowed = passes[0].ours.name, 2 * baseline + floor
    return Agreement(Verdict(name, error, allowed), Verdict(name, baseline, allowed))


def _judge(ours: nn.Module, stock: nn.Module, call: Call, has_relu: bool, seed: int) -> _Findings:
    models, signs = Triple(ours, stock, copies.widened(stock)), []
    if has_relu and call.train:
        copies.share_buffers(stock, ours)
        signs = _relu_results(ours, call)
    plain, scrambled = {}, {}
    with padding.recording() as skips:
        passes = _forward(models, call, signs)
    if skips:
        plain, scrambled = _probes(ours, call)

    if not (outputs := _outputs(passes)):
        raise ValueError("the model returned no tensor: compare needs some among its outputs")
    triples, incoming, changed = {}, {}, []
    generator = torch.Generator().manual_seed(seed)
    for name, triple in outputs.items():
        skipped = None
        if name in plain.keys() & scrambled.keys() and all(
            each.shape == plain[name].shape for each in triple
        ):
            skipped = padding.skipped(skips, plain[name], scrambled[name])
        triples[name] = _without(triple, skipped)
        if skipped is not None and not _agreement(name, _at(triple, skipped)).ours.ok:
            changed.append(name)
        if triple.ours.is_floating_point():
            noise = torch.randn(triple.ours.shape, generator=generator, device="cpu").to(
                triple.ours
            )
            incoming[name] = noise if skipped is None else noise.masked_fill(skipped, 0)
    if call.train:
        triples |= _gradients(passes, incoming, signs)
    agreements = {name: _agreement(name, triple) for name, triple in triples.items()}
    notes = list(_caveats(call, triples, list(agreements.values())))
    if lacking := [name for name in passes.stock.outputs if name not in outputs]:
        notes.append(f"The converted model doesn't return {', '.join(lacking)}.")
    sizes = {name: triple.ours.numel() for name, triple in triples.items()}
    return _Findings(agreements, sizes, skips, changed, notes)


def _relu_results(ours: nn.Module, call: Call) -> list[Tensor]:
    seed_all(0)
    with relu.Recorder() as recorder:
        done = call.copied().forward(ours)
        if recorder.lacks_some:  # as in a reentrant checkpoint, which backward runs again
            done.gradients({name: torch.ones_like(t) for name, t in done.outputs.items()})
    return recorder.results


def _caveats(call: Call, triples: dict[str, Triple], agreements: list[Agreement]) -> Iterator[str]:
    """Where stock's outputs leave the rule little to go by."""
    for (name, triple), (_, stock) in zip(triples.items(), agreements, strict=True):
        if triple.stock.is_floating_point() and not name.endswith(" gradient"):
            rounding = torch.finfo(call.autocast or triple.stock.dtype).eps
            if triple.stock.isnan().any():
                yield f"Stock's {name} has NaN. There ours only has to be NaN too."
            elif stock.error > max(16 * rounding, 0.02):
                yield (
                    f"Stock's own {name} is {stock.error:.0%} away from float64, so a fault of "
                    "that size would pass."
                )


def _forward(models: Triple, call: Call, signs: list[Tensor]) -> Triple:
    def run(model: nn.Module) -> Pass:
        own = call.copied(wide=model is models.exact)
        seed_all(0)
        if model is models.ours:
            return own.forward(model)
        with _as_stock(signs):
            return own.forward(model)

    copies.share_buffers(models.stock, models.ours, models.exact)
    ours, stock = run(models.ours), run(models.stock)
    try:
        return Triple(ours, stock, run(models.exact))
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise ValueError(f"compare judges by float64, in which the model fails: {error}") from error


@contextmanager
def _as_stock(signs: list[Tensor]) -> Iterator[None]:
    with use_backend("reference"), relu.Replayer(signs) if signs else nullcontext():
        yield


def _outputs(passes: Triple) -> dict[str, Triple]:
    """Those that all three have: a fused loss has no logits."""
    return {
        name: Triple(*(_dense(each.outputs[name].detach()) for each in passes))
        for name in passes.ours.outputs
        if name in passes.stock.outputs
    }


def _dense(tensor: Tensor) -> Tensor:
    return torch.nested.to_padded_tensor(tensor, 0.0) if tensor.is_nested else tensor.to_dense()


def _probes(ours: nn.Module, call: Call) -> Iterator[dict[str, Tensor]]:
    """Our outputs as they are, and then with noise at the positions that the stacks skip."""
    for context in (nullcontext(), padding.scrambling()):
        model = copies.copied(ours)  # a pass may update a buffer
        seed_all(0)
        with use_backend("reference"), context:
            outputs = call.copied().forward(model).outputs
        yield {name: _dense(output.detach()) for name, output in outputs.items()}


def _at(triple: Triple, mask: Tensor) -> Triple:
    return Triple(*(tensor.masked_select(mask) for tensor in triple))


def _without(triple: Triple, mask: Tensor | None) -> Triple:
    return triple if mask is None else Triple(*(tensor.masked_fill(mask, 0) for tensor in triple))


def _gradients(
    passes: Triple, incoming: dict[str, Tensor], signs: list[Tensor]
) -> dict[str, Triple]:
    ours = passes.ours.gradients(incoming)
    with _as_stock(signs):  # a checkpoint runs its forward pass again
        found = ours, passes.stock.gradients(incoming), passes.exact.gradients(incoming)
    return {
        f"{name} gradient": Triple(
            *(
                each[name].to_dense() if name in each else torch.zeros_like(run.leaves[name])
                for each, run in zip(found, passes, strict=True)
            )
        )
        for name in passes.stock.leaves
        if any(name in each for each in found)
    }


def _with_allowance_for_few(
    agreements: dict[str, Agreement], sizes: dict[str, int]
) -> dict[str, Agreement]:
    agreements = dict(agreements)
    usual = [agreements[name].ours.allowed for name, size in sizes.items() if size >= FEW]
    for name, (ours, stock) in agreements.items():
        if sizes[name] < FEW and usual and ours.allowed > 0:
            allowed = max(ours.allowed, statistics.median(usual))
            agreements[name] = Agreement(Verdict(ours.name, ours.error, allowed), stock)
    return agreements


def _agreement(name: str, triple: Triple) -> Agreement:
    ours, stock, exact = map(as_real, triple)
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


def _origin(pair: Pair, fused: list[str], failed: list[str], skips: list[Tensor]) -> str | None:
    """The first module whose output is wrong, or else the last whose gradients are."""
    ours, stock, call, survey = pair
    if any(name.startswith("output") for name in failed):
        models = Triple(ours, stock, copies.widened(stock))
        with ExitStack() as stack:
            seen = Triple(*(stack.enter_context(_module_outputs(m, fused)) for m in models))
            _forward(models, call, [])
        for name in seen.ours:
            if all(name in each for each in seen):
                triple = Triple(*(each[name] for each in seen))
                alike = triple.ours.shape == triple.stock.shape == triple.exact.shape
                skipped = padding.any_of(skips, triple.ours) if alike else None
                verdict = _agreement(name, _without(triple, skipped)).ours
                if triple.ours.numel() >= FEW and triple.ours.dtype == triple.stock.dtype:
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
