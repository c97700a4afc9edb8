"""Searches for tile sizes on this GPU, and prints the rows for the tile tables.

    python -m benchmarks.tune [--budget SECONDS] [--only WORDS]

Workers compile the candidates by dry launch, which fills Triton's cache and prunes those that don't
fit or that spill. The rest are checked against the formula, then timed one at a time. Without a
GPU this rehearses for an H100: it compiles, checks in the interpreter, and times nothing.
"""

import argparse
import multiprocessing
import os
import time
from collections.abc import Iterator
from functools import partial
from itertools import chain, zip_longest

import torch

import fastattn
from benchmarks.tunables import ENTRIES, KERNELS, WIDTHS, Attention, Entry, FeedForward, Row
from fastattn.testing import timing
from fastattn.testing.machine import Machine, describe, prepare

Candidate = tuple[Entry, Row]

COMPILING = 0.6  # of the budget
SPILLS = "spills in a matmul loop"
MARGIN = 0.98  # a candidate replaces the table's row only below this share of its time


def candidates(entries: list[Entry], family: int, most: int | None) -> list[Candidate]:
    """Each entry's present row and rivals, then the rest from the nearest outwards. The entries
    take turns, so that any budget serves them all."""

    def nearest_first(entry: Entry) -> list[Candidate]:
        current = entry.current(family)
        ranked = sorted(entry.space(family), key=partial(_distance, current))
        rows = dict.fromkeys([current, *entry.rivals(), *ranked])
        return [(entry, row) for row in rows][:most]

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
        return SPILLS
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
            best, note = current, f"kept, of {len(own)}"
        else:
            note = f"{own[current] / own[best]:.2f}x, of {len(own)}"
        if rivals := [own[row] for row in entry.rivals() if row in own]:
            note += f", {min(rivals) / own[best]:.2f}x over RIVALS"
        return best, note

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

    from fastattn.kernels.common.device import gpu
    from fastattn.testing.dry_launch import CARDS

    major, minor = torch.cuda.get_device_capability() if machine.on_gpu else (9, 0)
    if (arch := 10 * major + minor) not in CARDS:
        parser.error(f"sm_{arch} needs a line in fastattn.testing.dry_launch.CARDS")
    family, facts = gpu(torch.device(machine.device, 0)).family, describe(machine)
    print(", ".join(f"{name} {facts[name]}" for name in ("gpu", "torch", "triton")), flush=True)

    queue = candidates(entries, family, options.most or (None if machine.on_gpu else 2))
    pruned = compile_all(queue, arch, options.jobs, start + COMPILING * options.budget)
    times: dict[Candidate, float] = {}
    outcomes = []
    for (entry, row), reason in pruned.items():
        if time.monotonic() > start + options.budget:
            break
        outcome, seconds = f"pruned: {reason}", None
        if reason is None or (reason == SPILLS and row in (entry.current(family), *entry.rivals())):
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
