"""`fastattn compare`: one training step of a Transformer, stock and ours, with the same weights."""

import argparse
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

import fastattn
from fastattn.checks.attention import MAX_HEAD_DIM
from fastattn.cli import agreement, sentences
from fastattn.cli.agreement import Agreement
from fastattn.cli.sentences import PADDING, Batch
from fastattn.cli.terminal import (
    UsageError,
    new_console,
    outcome,
    positive,
    probability,
    table,
    working,
    worst,
)
from fastattn.cli.translator import Translator, ours_and_stock
from fastattn.testing import count_work, timing
from fastattn.testing.launches import recorded_launches
from fastattn.testing.machine import Machine, describe, prepare

SUMMARY = "Run a training step of a Transformer, stock and ours, and compare them."

JUDGED_SENTENCES = 64  # float64 is slow on most GPUs, and its attention stores the scores
JUDGED_TOKENS = 1024  # with dropout: past this, the reference draws its masks in chunks
NARROWEST = 16
GPU_DEFAULTS = {"batch": 1024, "max_length": 128, "dtype": "bfloat16"}
CPU_DEFAULTS = {"batch": 2, "max_length": 24, "dtype": "float32"}
# A result's row in the table, by the first of these words that its name holds.
GROUPS = {
    "attn": "attention gradients",
    "linear": "feed-forward gradients",
    "norm": "LayerNorm gradients",
    "output": "output",
    "": "embedding, output layer gradients",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def by_device(name: str) -> str:
        return f"(default: {GPU_DEFAULTS[name]} on a GPU, else {CPU_DEFAULTS[name]})"

    add, usual = parser.add_argument, "(default: %(default)s)"
    number = partial(add, type=positive, metavar="N")
    add("--text", metavar="FILE", help="one sentence a line, plain or gzipped (default: built in)")
    number("--batch", help=f"sentences in the batch {by_device('batch')}")
    number("--max-length", help=f"tokens that a sentence is cut to {by_device('max_length')}")
    number("--layers", default=6, help=f"layers in the encoder, and in the decoder {usual}")
    number("--width", default=512, help=f"width of the model {usual}")
    number("--heads", default=8, help=f"attention heads {usual}")
    number("--feed-forward", default=2048, help=f"width of the feed-forward block {usual}")
    add("--dropout", type=probability, default=0.1, metavar="P", help=f"dropout rate {usual}")
    add("--dtype", choices=("bfloat16", "float16", "float32"), help=by_device("dtype"))
    add("--autocast", action="store_true", help="keep float32 weights, and autocast to --dtype")


def run(options: argparse.Namespace) -> int:
    _check_shape(options)
    text = sentences.read(options.text)
    machine, console = prepare(), new_console()
    for name, value in (GPU_DEFAULTS if machine.on_gpu else CPU_DEFAULTS).items():
        setattr(options, name, getattr(options, name) or value)
    if options.autocast and options.dtype == "float32":
        raise UsageError("--autocast needs --dtype bfloat16 or --dtype float16")
    try:
        with fastattn.use_backend("triton" if machine.interprets else "auto"):
            return _compare(options, text, machine, console)
    except torch.OutOfMemoryError:
        raise UsageError("the GPU is out of memory: lower --batch or --max-length") from None
    except RuntimeError as error:
        if "DefaultCPUAllocator" not in str(error):
            raise
        raise UsageError(
            "the machine is out of memory: lower --width, --feed-forward, --layers or --batch"
        ) from None


def _check_shape(options: argparse.Namespace) -> None:
    for flag, size in (("--width", options.width), ("--feed-forward", options.feed_forward)):
        if size < NARROWEST:  # the errors of a few numbers are too noisy to compare
            raise UsageError(f"{flag} must be at least {NARROWEST}, got {size}")
    if options.width % options.heads:
        raise UsageError(f"--heads must divide --width, got {options.heads} and {options.width}")
    if options.width // options.heads > MAX_HEAD_DIM:
        raise UsageError(f"the kernels take heads up to {MAX_HEAD_DIM} wide: raise --heads")
    if options.max_length == 1:
        raise UsageError("--max-length must be at least 2, for a word and the sentence's end")


def _compare(
    options: argparse.Namespace, text: list[str], machine: Machine, console: Console
) -> int:
    batch = sentences.make_batch(text, options.batch, options.max_length, machine.device)
    _introduce(options, batch, machine, console)
    torch.manual_seed(0)
    ours, stock = ours_and_stock(
        batch, layers=options.layers, width=options.width, heads=options.heads,
        feed_forward=options.feed_forward, dtype=getattr(torch, options.dtype),
        autocast=options.autocast,
    )  # fmt: skip

    # Dropout is compiled in or out, so each setting runs kernels of its own.
    failures: dict[str, str] = {}
    for rate in sorted({0.0, options.dropout}):
        setting = f"dropout {rate or 'off'}"
        judged = batch.first(JUDGED_SENTENCES, JUDGED_TOKENS if rate else options.max_length)
        recorder: Any = nullcontext(()) if machine.obstacle else recorded_launches()
        with recorder as launches, working(f"Running both models and float64, {setting}", launches):
            agreements = agreement.measure(ours, stock, judged, rate)
        console.print(_agreement_table(agreements, setting))
        for verdict, _ in agreements:
            if not verdict.ok:
                failures.setdefault(verdict.name, f"{verdict}, with {setting}")
    ours.zero_grad()

    costs = table(f"One step, dropout {options.dropout}", "stock", "fastattn", "stock / fastattn")

    def add_row(label: str, figures: list[float], show: Callable[[float], str]) -> None:
        costs.add_row(label, *map(show, figures), f"{figures[0] / figures[1]:.2f}")

    if not machine.obstacle:
        # With dropout the CPU's attention stores its scores, which a GPU's would not.
        stock.set_dropout(options.dropout, in_attention=machine.on_gpu)
        ours.set_dropout(options.dropout)
        with working("Counting"):
            counts = [_count(model, batch) for model in (stock, ours)]
        add_row("launches", [launches for launches, _ in counts], "{:,}".format)
        add_row("saved for backward", [saved for _, saved in counts], _megabytes)
    if machine.on_gpu:
        for model in (stock, ours):
            model.set_dropout(options.dropout)
        with working("Timing"):
            timings = [timing.measure(partial(m.step, batch), 0.5) for m in (stock, ours)]
        add_row("step time", [t.wall for t in timings], lambda s: f"{s * 1000:.2f} ms")
        add_row("peak memory, above the weights", [t.peak_bytes for t in timings], _megabytes)
    if costs.row_count:
        console.print(costs)

    for failure in list(failures.values())[:10]:
        console.print(failure, soft_wrap=True)
    if failures:
        summary = f"{len(failures)} of {len(agreements)} tensors DISAGREE"
        console.print(f"{summary}. `fastattn check` can find the kernel.", style="bold red")
        return 1
    summary = f"The output and all {len(agreements) - 1} gradients agree"
    console.print(f"{summary}{', with dropout off and on' * (options.dropout > 0)}.", style="green")
    return 0


def _introduce(
    options: argparse.Namespace, batch: Batch, machine: Machine, console: Console
) -> None:
    say = partial(console.print, soft_wrap=True)
    size, length = batch.source.shape
    real = int((batch.source != PADDING).sum())
    say(
        f"Model: {options.layers} + {options.layers} layers, width {options.width}, "
        f"{options.heads} heads, feed-forward {options.feed_forward}, {options.dtype}"
        + " autocast over float32 weights"
        * options.autocast
    )
    say(
        f"Batch: {size:,} x {length} tokens, {1 - real / (size * length):.0%} padding, "
        f"from {options.text or 'the built-in sentences'}"
    )
    if machine.on_gpu:
        say(f"GPU: {describe(machine)['gpu']}")
    if machine.obstacle:
        say(f"No kernel runs, because {machine.obstacle}: fastattn takes its PyTorch reference.")
    elif machine.interprets:
        say("No GPU: the kernels run in Triton's interpreter, which is slow. Nothing is timed.")
    if size > JUDGED_SENTENCES:
        say(f"Agreement is judged on the first {JUDGED_SENTENCES} sentences.")


def _count(model: Translator, batch: Batch) -> tuple[int, int]:
    """A step's launches, PyTorch's and Triton's, and the bytes that it saves for backward."""
    # Neither count depends on a value, so the interpreter need not compute any a second time.
    with recorded_launches() as kernels, count_work.count(compute=False) as cost:
        model.step(batch)
    return cost.launches.total() + len(kernels), cost.saved_bytes


def _agreement_table(agreements: list[Agreement], setting: str) -> Table:
    groups: defaultdict[str, dict[str, Agreement]] = defaultdict(dict)
    for each in agreements:
        label = next(label for word, label in GROUPS.items() if word in each.ours.name)
        groups[label][each.ours.name] = each
    result = table(f"Error against float64, {setting}", "stock", "fastattn", "allowed", "")
    for label, members in groups.items():
        ours, stock = members[worst(each.ours for each in members.values()).name]
        figures = (f"{error:.1e}" for error in (stock.error, ours.error, ours.allowed))
        result.add_row(label, *figures, outcome(ours.ok))
    return result


def _megabytes(count: float) -> str:
    return f"{count / 1e6:,.1f} MB"
