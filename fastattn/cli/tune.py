"""`fastattn tune`: tiles and handovers, measured on this GPU and kept.

The GPU should be idle. Tiles are tuned for half precision, and timed in bfloat16. Each meets its
rivals and its neighbours, which differ by one step in one field, and a winner then meets its own
neighbours. A candidate is kept only if all of this holds:

- It is faster on the whole, over 3% faster on some call, and 3% slower on none. A second timing of
  both says so again.
- It meets the accuracy rule on the calls that were timed. A tile also meets it on each
  half-precision case of `fastattn check` that the setting reaches.

Each winner is saved at once, so Ctrl-C loses none, and a later run starts from what was kept. A
candidate that crashes or hangs is refused in a process of its own. The exit status is 1 if a value
that is already in use fails its check, and 2 without a GPU, where nothing is written.
"""

import argparse
import time
from typing import TYPE_CHECKING

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

import fastattn
from fastattn import tuning
from fastattn.cli import pretrained, sentences
from fastattn.cli.terminal import UsageError, new_console, positive, working
from fastattn.testing.machine import describe, prepare
from fastattn.testing.workers import Workers, default_jobs

if TYPE_CHECKING:
    from fastattn.bench.tuner.search import Search, Sweep, Trial
    from fastattn.bench.tuner.tunables import Tunable

SUMMARY = "Time tiles and handovers on this GPU, and keep those that are faster."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="NAME", help="tune only what this transformers model uses")
    add("--only", default="", metavar="WORDS", help="tune the settings with all these words")
    add("--budget", type=positive, default=600, metavar="SECONDS", help="default: 600")
    add("--jobs", type=positive, metavar="N", help="processes to compile in (default: one a core)")
    add("--rehearse", action="store_true", help="few candidates at tiny sizes, and nothing is kept")
    add("--reset", action="store_true", help="delete the tuned settings, and stop")


def run(options: argparse.Namespace) -> int:
    console = new_console()
    if options.reset:
        if options.model or options.only or options.rehearse:
            raise UsageError("--reset deletes every setting, so it takes no other flag")
        return _reset(console)
    machine = prepare()
    if not machine.on_gpu:
        raise UsageError("there is no NVIDIA GPU here, so there is nothing to time or to keep")
    if machine.obstacle:
        raise UsageError(f"no kernel can run here, because {machine.obstacle}")
    from fastattn.bench.tuner.search import Search  # imports Triton

    device, facts = torch.device(machine.device, 0), describe(machine)
    console.print(", ".join(f"{name} {facts[name]}" for name in ("gpu", "triton", "fastattn")))
    tunables = _selected(options, device)
    with Workers() as workers:
        deadline, jobs = time.monotonic() + options.budget, options.jobs or default_jobs()
        search = Search(workers, machine.device, jobs, deadline, dict(tuning.stored(device)))
        is_valid = _tune(search, tunables, options.rehearse, console)
    if options.rehearse:
        console.print("This was a rehearsal: its times mean nothing, and nothing was kept.")
    elif count := len(search.settings):
        console.print(f"{count} tuned, in {tuning.path(device)}", soft_wrap=True)
        console.print(
            "Programs that start from now on use them. `fastattn tune --reset` undoes it."
        )
    else:
        console.print("No candidate beat the defaults.")
    return 0 if is_valid else 1


def _reset(console: Console) -> int:
    try:
        files = tuning.reset()
    except OSError as error:
        raise UsageError(f"can't delete {error.filename}: {error.strerror}") from None
    console.print("\n".join(f"Deleted {f}" for f in files) or "Nothing is tuned.", soft_wrap=True)
    return 0


def _selected(options: argparse.Namespace, device: torch.device) -> "list[Tunable]":
    from fastattn.bench.tuner.tunables import all_tunables

    everything, words = all_tunables(device, options.rehearse), set(options.only.split())
    tunables = [each for each in everything if words <= set(each.name.split())]
    if not tunables:
        names = ", ".join(each.name for each in everything)
        raise UsageError(f"--only {options.only!r} matches none of: {names}")
    if options.model is not None:
        used = _settings_read_by(options.model, device)
        torch.cuda.empty_cache()
        if not (tunables := [each for each in tunables if each.name in used]):
            raise UsageError(f"{options.model} uses none of these settings")
    return tunables


def _settings_read_by(name: str, device: torch.device) -> set[str]:
    """On short sentences, on a long one among them, and with no padding."""
    from fastattn.bench.tuner.trials import settings_read

    model, short = pretrained.load(name), sorted(sentences.BUILT_IN, key=len)[:2]
    long = " ".join(sentences.BUILT_IN)
    texts = short, [short[0], long], [long]
    batches = [pretrained.make_inputs(model, name, text, 2, 128) for text in texts]
    with working(f"Running {name}, to see what it uses"):
        return settings_read(fastattn.convert(model.to(device), unpad=True), batches, device.type)


def _tune(search: "Search", tunables: "list[Tunable]", rehearses: bool, console: Console) -> bool:
    """Saves each winner at once. Returns whether every value in use passed its checks."""
    from fastattn.bench.tuner.search import OutOfTime

    is_valid, done = True, set()
    columns = BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}"
    with Progress(*columns, console=console, transient=True) as progress:
        task = progress.add_task("", total=len(tunables))
        search.report = lambda activity: progress.update(task, description=activity)
        try:
            for sweep, winner in search.tune(tunables, hill_climb=not rehearses):
                if winner is not sweep.current and not rehearses:
                    _save(torch.device(search.device, 0), search.settings)
                console.print(_line(sweep, winner), soft_wrap=True)
                is_valid &= sweep.current.refusal is None
                done.add(sweep.tunable.name)
                progress.update(task, completed=len(done))
        except OutOfTime:
            console.print(
                f"The budget ran out, with {len(done)} of {len(tunables)} settings timed."
            )
    return is_valid


def _save(device: torch.device, settings: tuning.Settings) -> None:
    try:
        tuning.save(device, settings)
    except OSError as error:
        advice = "Set FASTATTN_HOME to a folder that you can write in"
        raise UsageError(f"can't write {tuning.path(device)}: {error.strerror}. {advice}") from None


def _line(sweep: "Sweep", winner: "Trial") -> str:
    tunable, current, candidates = sweep
    if current.refusal is not None:
        outcome = f"{current.value} is in use and FAILED: {current.refusal}"
    elif winner is current:
        outcome = f"{current.value} stays, against {len(candidates)}"
    else:
        outcome = f"{winner.value} is {winner.gain(current):.2f} times as fast as {current.value}"
    faults = [f"\n    refused {each.value}: {each.refusal}" for each in candidates if each.is_fault]
    return f"{tunable.name:<39}{outcome}{''.join(faults)}"
