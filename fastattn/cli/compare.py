"""`fastattn compare`: `fastattn.compare` on a Transformer of ours, or on a transformers model."""

import argparse
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fastattn
from fastattn.checks.attention import MAX_HEAD_DIM
from fastattn.cli import agreement, pretrained, sentences
from fastattn.cli.sentences import PADDING
from fastattn.cli.terminal import UsageError, new_console, positive, probability, working
from fastattn.cli.translator import ours_and_stock
from fastattn.comparison import Comparison, measuring
from fastattn.comparison.call import Call
from fastattn.testing.machine import Machine, prepare

SUMMARY = "Run a training step of a model, stock and converted, and compare them."

JUDGED_SENTENCES = 64  # float64 is slow on most GPUs, and its attention stores the scores
JUDGED_TOKENS = 1024  # with dropout: past this, the reference draws its masks in chunks
NARROWEST = 16
BUILT_IN = {"layers": 6, "width": 512, "heads": 8, "feed_forward": 2048, "dropout": 0.1}
PRETRAINED_BATCH = 32  # on a GPU
GPU_DEFAULTS = {"batch": 1024, "max_length": 128, "dtype": "bfloat16"}
CPU_DEFAULTS = {"batch": 2, "max_length": 24, "dtype": "float32"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def by_device(name: str) -> str:
        return f"(default: {GPU_DEFAULTS[name]} on a GPU, else {CPU_DEFAULTS[name]})"

    add = parser.add_argument
    number = partial(add, type=positive, metavar="N")
    add("--model", metavar="NAME", help="a transformers model or folder (default: built in)")
    add("--text", metavar="FILE", help="one sentence a line, plain or gzipped (default: built in)")
    number("--batch", help=f"sentences {by_device('batch')}; at most 32 by default with --model")
    number("--max-length", help=f"tokens that a sentence is cut to {by_device('max_length')}")
    add("--dtype", choices=("bfloat16", "float16", "float32"), help=by_device("dtype"))
    add("--autocast", action="store_true", help="keep float32 weights, and autocast to --dtype")
    add("--unpad", action="store_true", help="convert with unpad=True")

    add = parser.add_argument_group("the built-in model").add_argument
    for name, meaning in {
        "layers": "layers in the encoder, and in the decoder",
        "width": "width of the model",
        "heads": "attention heads",
        "feed_forward": "width of the feed-forward block",
        "dropout": "dropout rate",
    }.items():
        kind, metavar = (probability, "P") if name == "dropout" else (positive, "N")
        add(_flag(name), type=kind, metavar=metavar, help=f"{meaning} (default: {BUILT_IN[name]})")


def run(options: argparse.Namespace) -> int:
    for name, value in BUILT_IN.items():
        if getattr(options, name) is None:
            setattr(options, name, value)
        elif options.model is not None:
            raise UsageError(f"{_flag(name)} is for the built-in model, not for --model")
    _check_shape(options)
    text = sentences.read(options.text)
    machine, console = prepare(), new_console()
    defaults: dict[str, Any] = dict(GPU_DEFAULTS if machine.on_gpu else CPU_DEFAULTS)
    if options.model is not None:
        defaults["batch"] = min(defaults["batch"], PRETRAINED_BATCH)
    for name, value in defaults.items():
        setattr(options, name, getattr(options, name) or value)
    if options.autocast and options.dtype == "float32":
        raise UsageError("--autocast needs --dtype bfloat16 or --dtype float16")
    torch.manual_seed(0)
    try:
        compared = _built_in if options.model is None else _pretrained
        comparison = compared(options, text, machine, partial(console.print, soft_wrap=True))
    except torch.OutOfMemoryError:
        raise UsageError("the GPU is out of memory: lower --batch or --max-length") from None
    except (RuntimeError, ValueError) as error:
        if "DefaultCPUAllocator" in str(error):
            raise UsageError(
                "the machine is out of memory: lower --width, --feed-forward, --layers or --batch"
            ) from None
        if isinstance(error, ValueError) and options.model is not None:
            raise UsageError(f"{options.model}: {error}") from None
        raise
    console.print(comparison)
    return 0 if comparison.agrees else 1


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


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


def _built_in(
    options: argparse.Namespace, text: list[str], machine: Machine, say: Callable[[str], None]
) -> Comparison:
    batch = sentences.make_batch(text, options.batch, options.max_length, machine.device)
    say(
        f"Model: {options.layers} + {options.layers} layers, width {options.width}, "
        f"{options.heads} heads, feed-forward {options.feed_forward}, dropout {options.dropout}, "
        + _precision(options)
    )
    say(_describe_batch(batch.source != PADDING, options))
    ours, stock = ours_and_stock(
        batch, layers=options.layers, width=options.width, heads=options.heads,
        feed_forward=options.feed_forward, dtype=getattr(torch, options.dtype),
        autocast=options.autocast,
    )  # fmt: skip
    stock.set_dropout(options.dropout)
    judged = batch.first(JUDGED_SENTENCES, options.max_length)
    comparison = _measure(stock, options, Call((batch,), {}), Call((judged,), {}))
    if options.dropout == 0:
        return comparison
    # Dropout is compiled in or out, so it runs other kernels. This model can be lent our masks.
    setting, judged = f"dropout {options.dropout}", batch.first(JUDGED_SENTENCES, JUDGED_TOKENS)
    with working(f"Judging {setting}"):
        with fastattn.use_backend("triton" if machine.interprets else "auto"):
            agreements = agreement.measure(ours, stock, judged, options.dropout)
    return dataclasses.replace(comparison, agreements=comparison.agreements | {setting: agreements})


def _pretrained(
    options: argparse.Namespace, text: list[str], machine: Machine, say: Callable[[str], None]
) -> Comparison:
    model = pretrained.load(options.model)
    inputs = pretrained.make_inputs(model, options.model, text, options.batch, options.max_length)
    say(f"Model: {options.model}, a {type(model).__name__}, {_precision(options)}")
    if "attention_mask" in inputs:
        say(_describe_batch(inputs["attention_mask"], options))
    dtype = torch.float32 if options.autocast else getattr(torch, options.dtype)
    inputs = {
        name: each.to(machine.device, dtype if each.is_floating_point() else None)
        for name, each in inputs.items()
    }
    judged = {name: each[:JUDGED_SENTENCES] for name, each in inputs.items()}
    return _measure(model.to(machine.device, dtype), options, Call((), inputs), Call((), judged))


def _measure(
    model: torch.nn.Module, options: argparse.Namespace, call: Call, judged: Call
) -> Comparison:
    autocast = getattr(torch, options.dtype) if options.autocast else None
    call, judged = call._replace(autocast=autocast), judged._replace(autocast=autocast)
    with working("Running the model converted, stock and in float64"):
        settings = {"unpad": True} if options.unpad else {}
        result = measuring.measure(model, call, settings, judged, options.model is not None)
    if options.batch > JUDGED_SENTENCES:
        result.notes.append(f"Agreement is judged on the first {JUDGED_SENTENCES} sentences.")
    return result


def _precision(options: argparse.Namespace) -> str:
    return options.dtype + " autocast over float32 weights" * options.autocast


def _describe_batch(real: Tensor, options: argparse.Namespace) -> str:
    size, length = real.shape
    return (
        f"Batch: {size:,} x {length} tokens, {1 - int(real.sum()) / real.numel():.0%} padding, "
        f"from {options.text or 'the built-in sentences'}"
    )
