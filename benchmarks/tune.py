"""Searches for tile sizes on this card, and prints the rows for the tile tables.

    python -m benchmarks.tune [--budget SECONDS] [--only WORDS]

Workers compile the candidates by dry launch, which fills Triton's cache and prunes those that don't
fit or that spill. The rest are checked against the formula, then timed one at a time. Without a
GPU this rehearses for an H100: it compiles, checks in the interpreter, and times nothing.
"""

import argparse
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import astuple, dataclass
from functools import partial
from itertools import chain, product, zip_longest
from typing import Any
from unittest import mock

import torch

import fastattn
from fastattn.reference.attention import unfused_attention
from fastattn.testing import timing
from fastattn.testing.accuracy import Verdict, measure
from fastattn.testing.machine import Machine, describe, prepare

# The kernels are imported late, once a process has chosen between compiling and interpreting.

Row = tuple[Any, ...]  # the fields of a `Tiles`
Step = Callable[[], Any]

KERNELS, WIDTHS = ("forward", "grad_query", "grad_key_value"), (64, 128, 256)
COMPILING = 0.6  # of the budget
MARGIN = 0.98  # a candidate replaces the table's row only below this share of its time
DROPOUT = 0.1


@dataclass(frozen=True)
class Attention:
    """One entry of attention's half-precision table. It serves two calls, so both are timed."""

    kernel: str
    width: int
    SHAPE = 12, 8, 1024

    def __str__(self) -> str:
        return f"attention {self.kernel} d{self.width}"

    def current(self, family: int) -> Row:
        from fastattn.kernels.attention import tiles

        return astuple(tiles.choose(self.kernel, family, self.width, 2, 1024, 1024, False))

    def space(self, family: int) -> Iterator[Row]:
        return product((16, 32, 64, 128), (32, 64, 128), (4, 8), (1, 2, 3, 4))

    def using(self, row: Row) -> AbstractContextManager:
        from fastattn.kernels.attention import tiles

        def choose(kernel: str, *rest: Any) -> tiles.Tiles:
            return tiles.Tiles(*row) if kernel == self.kernel else table(kernel, *rest)

        table = tiles.choose
        return mock.patch.object(tiles, "choose", choose)

    def owns(self, name: str) -> bool:
        return name == f"attention_{self.kernel}"

    def step(self, device: str) -> Step:
        batch, heads, length = self.SHAPE
        calls = self._calls(device, batch if device == "cuda" else 2, heads, length)

        def forward() -> list[torch.Tensor]:
            return [fastattn.attention(**call) for call in calls]

        if self.kernel == "forward":
            return forward
        outputs, leaves = forward(), [calls[0][name] for name in ("query", "key", "value")]
        passes = [(output, leaves, torch.randn_like(output)) for output in outputs]
        return lambda: [torch.autograd.grad(*each, retain_graph=True) for each in passes]

    def check(self, device: str) -> list[Verdict]:
        from fastattn.cli.cases import attention_keep

        batch, heads, length = self.SHAPE if device == "cuda" else (1, 1, 136)
        causal, padded = self._calls(device, batch, heads, length)
        keep = attention_keep(batch, heads, length, length, device, 0)
        verdicts = measure(fastattn.attention, unfused_attention, causal)
        return verdicts + measure(fastattn.attention, partial(unfused_attention, keep=keep), padded)

    def _calls(self, device: str, batch: int, heads: int, length: int) -> list[dict[str, Any]]:
        shape = batch, heads, length, self.width
        inputs = {name: _random(device, *shape) for name in ("query", "key", "value")}
        lengths = torch.linspace(length - 3, length // 2, batch, device=device)
        padding = torch.arange(length, device=device) >= lengths[:, None]
        options = {"causal": True}, {"key_padding_mask": padding, "dropout_p": DROPOUT}
        return [inputs | each for each in options]


@dataclass(frozen=True)
class FeedForward:
    """The large half-precision tiles, for ReLU or for the smooth activations."""

    activation: str

    def __str__(self) -> str:
        return f"feed_forward {self.activation}"

    def current(self, family: int) -> Row:
        from fastattn.kernels.device import Card
        from fastattn.kernels.feed_forward import choose_tiles

        relu = self.activation == "relu"
        return astuple(choose_tiles(Card(family, 1), torch.bfloat16, relu, small=False))

    def space(self, family: int) -> Iterator[Row]:
        sizes = product((64, 128, 256), (64, 128, 256), (32, 64, 128), (4, 8), (2, 3, 4))
        residence = [(None, 0), (None, 1), (128, 2)] if family >= 90 else [(None, 0)]
        return (size + each for size, each in product(sizes, residence))

    def using(self, row: Row) -> AbstractContextManager:
        from fastattn.kernels import feed_forward

        tiles = feed_forward.Tiles(*row)
        return mock.patch.object(feed_forward, "choose_tiles", lambda *_, **__: tiles)

    def owns(self, name: str) -> bool:
        return name.startswith("feed_forward_")

    def step(self, device: str) -> Step:
        rows = 25_000 if device == "cuda" else 16  # a dry launch runs cuBLAS's part on the CPU
        shapes = (rows, 512), (2048, 512), (2048,), (512, 2048), (512,)
        inputs = [_random(device, *shape) for shape in shapes]
        block = partial(fastattn.feed_forward, activation=self.activation, dropout_p=DROPOUT)
        gradient = torch.randn_like(inputs[0])
        return lambda: torch.autograd.grad(block(*inputs), inputs, gradient)

    def check(self, device: str) -> list[Verdict]:
        from fastattn.cli.cases import all_cases

        return all_cases(device)[f"feed_forward bf16 {self.activation} large"](device, 0)


Entry = Attention | FeedForward
Candidate = tuple[Entry, Row]
ENTRIES: list[Entry] = [FeedForward("relu"), FeedForward("gelu")]
ENTRIES += [Attention(kernel, width) for width in WIDTHS for kernel in KERNELS]


def candidates(entries: list[Entry], family: int, most: int | None) -> list[Candidate]:
    """The entries take turns, each from its present row outwards, so any budget serves them all."""

    def nearest_first(entry: Entry) -> list[Candidate]:
        current = entry.current(family)
        rows = dict.fromkeys([current, *entry.space(family)])
        ranked = sorted(rows, key=partial(_distance, current))
        return [(entry, row) for row in ranked[:most]]

    return list(filter(None, chain.from_iterable(zip_longest(*map(nearest_first, entries)))))


def _distance(one: Row, other: Row) -> tuple[int, float]:
    """How many fields differ, and then by how large a factor."""
    changes = [(a, b) for a, b in zip(one, other, strict=True) if a != b]
    return len(changes), sum(max(a / b, b / a) if a and b else 2 for a, b in changes)


def why_pruned(arch: int, entry: Entry, row: Row) -> str | None:
    """Compile a candidate for `arch`. The process must neither interpret nor have a GPU."""
    from fastattn.testing import dry_launch

    kernels = dry_launch.install(arch).kernels
    for kernel in kernels:
        kernel.launches = 0
    try:
        with fastattn.use_backend("triton"), entry.using(row):
            entry.step("cpu")()
    except Exception as error:  # too much shared memory, or whatever the compiler raises
        return _first_line(error)
    own = [kernel for kernel in kernels if kernel.launches and entry.owns(kernel.name)]
    if any(k.stack and any(map(dry_launch.spills, k.matrix_loops())) for k in own):
        return "spills in a matrix loop"
    return None


def compile_all(
    queue: list[Candidate], arch: int, jobs: int, deadline: float
) -> dict[Candidate, str | None]:
    """`why_pruned` for each candidate that a worker finishes in time."""
    with multiprocessing.get_context("spawn").Pool(min(jobs, len(queue)), _become_dry) as pool:
        pending = {each: pool.apply_async(why_pruned, (arch, *each)) for each in queue}
        for result in pending.values():
            result.wait(max(deadline - time.monotonic(), 0))
        return {each: result.get() for each, result in pending.items() if result.ready()}


def _become_dry() -> None:
    os.environ.update(TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)


def trial(machine: Machine, entry: Entry, row: Row) -> tuple[str, float | None]:
    """What became of a candidate, and its seconds if it is right and there is a GPU."""
    try:
        with fastattn.use_backend("triton"), entry.using(row):
            torch.manual_seed(0)
            if wrong := [str(verdict) for verdict in entry.check(machine.device) if not verdict.ok]:
                return f"WRONG {'; '.join(wrong)}", None
            if not machine.on_gpu:
                return "agrees", None
            seconds = timing.measure(entry.step(machine.device), seconds=0.02).gpu
    except Exception as error:  # one candidate's crash must not lose the others' times
        return f"FAILED {_first_line(error)}", None
    return f"{seconds * 1000:.3f} ms", seconds


def table_rows(entries: list[Entry], family: int, times: dict[Candidate, float]) -> Iterator[str]:
    def winner(entry: Entry) -> tuple[Row, str]:
        current = entry.current(family)
        own = {row: seconds for (owner, row), seconds in times.items() if owner == entry}
        if not own:
            return current, "untimed"
        best = min(own, key=own.__getitem__)
        if current not in own:
            return best, "present row untimed"
        if own[best] >= MARGIN * own[current]:
            return current, f"kept, of {len(own)}"
        return best, f"{own[current] / own[best]:.2f}x, of {len(own)}"

    for kernel in KERNELS:
        columns = [Attention(kernel, width) for width in WIDTHS]
        if set(columns) & set(entries):
            rows, notes = zip(*map(winner, columns), strict=True)
            yield f'kernels/attention/tiles.py, _HALF["{kernel}"]:'
            yield f"    {family}: {rows},  # {'; '.join(notes)}"
    for entry in entries:
        if isinstance(entry, FeedForward):
            (*sizes, registers, resident), note = winner(entry)
            fields = ", ".join(map(str, sizes))
            yield f"kernels/feed_forward.py, choose_tiles, {entry.activation} on family {family}:"
            yield f"    Tiles({fields}, {registers=}, {resident=})  # {note}"


def _random(device: str, *shape: int) -> torch.Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=True)


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0][:120]


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, got {text!r}")
    return int(text)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--budget", type=_positive, default=480, help="seconds (default 480)")
    parser.add_argument("--only", default="", metavar="WORDS", help='such as "attention d64"')
    parser.add_argument("--most", type=_positive, help="candidates an entry (2 in a rehearsal)")
    parser.add_argument("--jobs", type=_positive, default=min(os.cpu_count() or 1, 16))
    options, start = parser.parse_args(arguments), time.monotonic()
    entries = [entry for entry in ENTRIES if set(options.only.split()) <= set(str(entry).split())]
    if not entries:
        parser.error(f"--only {options.only!r} matches none of: {', '.join(map(str, ENTRIES))}")
    machine = prepare()
    if machine.obstacle is not None:
        parser.error(f"the kernels can't run here: {machine.obstacle}")

    from fastattn.kernels.device import card
    from fastattn.testing.dry_launch import CARDS

    major, minor = torch.cuda.get_device_capability() if machine.on_gpu else (9, 0)
    if (arch := 10 * major + minor) not in CARDS:
        parser.error(f"sm_{arch} needs a line in fastattn.testing.dry_launch.CARDS")
    family, facts = card(torch.device(machine.device, 0)).family, describe(machine)
    print(", ".join(f"{name} {facts[name]}" for name in ("gpu", "torch", "triton")), flush=True)

    queue = candidates(entries, family, options.most or (None if machine.on_gpu else 2))
    pruned = compile_all(queue, arch, options.jobs, start + COMPILING * options.budget)
    times: dict[Candidate, float] = {}
    outcomes = []
    for (entry, row), reason in pruned.items():
        if time.monotonic() > start + options.budget:
            break
        outcome, seconds = f"pruned: {reason}", None
        if reason is None or row == entry.current(family):  # the row to beat always runs
            outcome, seconds = trial(machine, entry, row)
        if seconds is not None:
            times[entry, row] = seconds
        outcomes.append(outcome)
        print(f"{entry!s:<32}{row!s:<36}{outcome}", flush=True)

    print(f"\n{len(outcomes)} of {len(queue)} candidates fitted the budget.")
    if not machine.on_gpu:
        print("No GPU: nothing was timed, so these are the rows that the tables have.")
    print("\n".join(table_rows(entries, family, times)))
    return int(any(outcome.startswith(("WRONG", "FAILED")) for outcome in outcomes))


if __name__ == "__main__":
    raise SystemExit(main())
