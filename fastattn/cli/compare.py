"""`fastattn compare`: `fastattn.compare` on a Transformer of ours, or on a transformers model."""

import argparse
import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fastattn
from fastattn import conversion
from fastattn.checks.attention import MAX_HEAD_DIM
from fastattn.cli import agreement, cpu_times, pretrained, sentences, translator
from fastattn.cli.sentences import PADDING, Batch
from fastattn.cli.terminal import UsageError, new_console, positive, probability, progress_bar
from fastattn.comparison import Comparison, measuring
from fastattn.comparison.call import Call
from fastattn.comparison.report import Agreement
from fastattn.testing.launches import recorded_launches
from fastattn.testing.machine import Machine, prepare

SUMMARY = "Run a training step of a model, stock and converted, and compare them."

JUDGED_SENTENCES = 64  # float64 is slow on most GPUs, and its attention stores the scores
JUDGED_TOKENS = 1024  # with dropout: past this, the reference draws its masks in chunks
INTERPRETED_SENTENCES = 2
INTERPRETED_LAYERS = 2  # of each stack: one that another follows, and one that follows another
INTERPRETED_WIDTH = 128  # with dropout
# A trained language model has outlier channels. A few of them carry the error of a norm's gradient,
# however many tokens there are, so only another pass gives the rule more numbers.
LANGUAGE_MODEL_PASSES = 2
NARROWEST = 16
BUILT_IN = {"layers": 6, "width": 512, "heads": 8, "feed_forward": 2048, "dropout": 0.1}
GPU_DEFAULTS = {"batch": 1024, "max_length": 128, "dtype": "bfloat16"}
CPU_DEFAULTS = {"batch": 16, "max_length": 24, "dtype": "float32"}
PRETRAINED_BATCH = {"cuda": 32, "cpu": 2}

JUDGING_DROPOUT = "Judging dropout"
TIMING_OPERATORS = "Timing PyTorch's operators"
TIMING_HOST = "Compiling kernels, to time the host"
BUILT_IN_STAGES = {JUDGING_DROPOUT: 1, TIMING_OPERATORS: 2, TIMING_HOST: 4}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def by_device(name: str) -> str:
        return f"(default: {GPU_DEFAULTS[name]} on a GPU, else {CPU_DEFAULTS[name]})"

    add = parser.add_argument
    number = partial(add, type=positive, metavar="N")
    add("--model", metavar="NAME", help="a transformers model or folder (default: built in)")
    add("--text", metavar="FILE", help="one sentence a line, plain or gzipped (default: built in)")
    number("--batch", help=f"sentences {by_device('batch')}; with --model 32, or 2")
    number("--max-length", help=f"tokens that a sentence is cut to {by_device('max_length')}")
    add("--dtype", choices=("bfloat16", "float16", "float32"), help=by_device("dtype"))
    add("--autocast", action="store_true", help="keep float32 weights, and autocast to --dtype")
    add("--unpad", action="store_true", help="convert with unpad=True")
    add("--fused-loss", action="store_true", help="convert with fused_loss=True")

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
    add("--no-cpu-times", action="store_true", help="without a GPU, only judge and count")


def run(options: argparse.Namespace) -> int:
    for name, value in BUILT_IN.items():
        if getattr(options, name) is None:
            setattr(options, name, value)
        elif options.model is not None:
            raise UsageError(f"{_flag(name)} is for the built-in model, not for --model")
    _check_shape(options)
    text = sentences.read(options.text)
    machine = prepare()
    defaults: dict[str, Any] = dict(GPU_DEFAULTS if machine.on_gpu else CPU_DEFAULTS)
    if options.model is not None:
        defaults["batch"] = PRETRAINED_BATCH["cuda" if machine.on_gpu else "cpu"]
    for name, value in defaults.items():
        setattr(options, name, getattr(options, name) or value)
    if options.autocast and options.dtype == "float32":
        raise UsageError("--autocast needs --dtype bfloat16 or --dtype float16")
    torch.manual_seed(0)
    try:
        compared = _built_in if options.model is None else _pretrained
        comparison = compared(options, text, machine)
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
    new_console().print(comparison)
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


def _built_in(options: argparse.Namespace, text: list[str], machine: Machine) -> Comparison:
    batch = sentences.make_batch(text, options.batch, options.max_length, machine.device)
    _say(
        f"Model: {options.layers} + {options.layers} layers, width {options.width}, "
        f"{options.heads} heads, feed-forward {options.feed_forward}, dropout {options.dropout}, "
        + _precision(options)
    )
    _say(_describe_batch(batch.source != PADDING, options))
    _, stock = _translators(options, batch, _shape(options))
    stock.autocast = None  # the call has it
    stock.set_dropout(options.dropout)
    judged = batch.first(_judged_sentences(machine), options.max_length)
    with _progress(machine, BUILT_IN_STAGES) as begin:
        calls = Call((batch,), {}), Call((judged,), {})
        result = _measure(stock, options, machine, *calls, translator.convert, begin)
        if options.dropout > 0:
            begin(JUDGING_DROPOUT)
            result.agreements.update(_judge_dropout(options, judged, machine))
        if machine.on_gpu or options.no_cpu_times:
            return result
        begin(TIMING_OPERATORS)
        stock_time, our_time = cpu_times.of_operators(stock, batch, _settings(options))
        result = dataclasses.replace(
            result,
            stock=result.stock._replace(on_cpu=stock_time),
            ours=result.ours._replace(on_cpu=our_time),
        )
        if machine.obstacle:
            return result
        begin(TIMING_HOST)
        stock_time, our_time = cpu_times.of_host(
            options.layers, options.dropout, getattr(torch, options.dtype), options.autocast,
            _settings(options),
        )  # fmt: skip
        return dataclasses.replace(
            result,
            stock=result.stock._replace(host=stock_time),
            ours=result.ours._replace(host=our_time),
        )


def _shape(options: argparse.Namespace) -> dict[str, int]:
    return {name: getattr(options, name) for name in BUILT_IN if name != "dropout"}


def _translators(options: argparse.Namespace, batch: Batch, shape: Any) -> tuple[Any, Any]:
    dtype = getattr(torch, options.dtype)
    return translator.ours_and_stock(batch, **shape, dtype=dtype, autocast=options.autocast)


def _judge_dropout(
    options: argparse.Namespace, batch: Batch, machine: Machine
) -> dict[str, list[Agreement]]:
    """This model can be lent our masks, if it runs padded."""
    shape, batch = _shape(options), batch.first(JUDGED_SENTENCES, JUDGED_TOKENS)
    if machine.interprets:  # one layer a stack, and a few of its heads
        head = options.width // options.heads
        heads = min(options.heads, math.ceil(INTERPRETED_WIDTH / head))
        hidden = min(options.feed_forward, 4 * INTERPRETED_WIDTH)
        shape = {"layers": 1, "width": heads * head, "heads": heads, "feed_forward": hidden}
    ours, stock = _translators(options, batch, shape)
    with fastattn.use_backend("triton" if machine.interprets else "auto"):
        agreements = agreement.measure(ours, stock, batch, options.dropout)
    model = "{layers} + {layers} layers of width {width}".format(**shape)
    return {f"dropout {options.dropout}, {model}, padded, loss unfused": agreements}


def _pretrained(options: argparse.Namespace, text: list[str], machine: Machine) -> Comparison:
    _say(f"Loading {options.model} ...", stderr=True)
    model = pretrained.load(options.model)
    inputs = pretrained.make_inputs(model, options.model, text, options.batch, options.max_length)
    _say(f"Model: {options.model}, a {type(model).__name__}, {_precision(options)}")
    if "attention_mask" in inputs:
        _say(_describe_batch(inputs["attention_mask"], options))
    dtype = torch.float32 if options.autocast else getattr(torch, options.dtype)
    model.to(machine.device, dtype)
    inputs = {
        name: each.to(machine.device, dtype if each.is_floating_point() else None)
        for name, each in inputs.items()
    }
    judged = {name: each[: _judged_sentences(machine)] for name, each in inputs.items()}
    with _progress(machine, {}) as begin:
        calls = Call((), inputs), Call((), judged)
        return _measure(model, options, machine, *calls, conversion.change_modules, begin)


def _measure(
    model: torch.nn.Module, options: argparse.Namespace, machine: Machine, call: Call, judged: Call,
    convert: Callable[..., None], begin: Callable[[str], None],
) -> Comparison:  # fmt: skip
    autocast = getattr(torch, options.dtype) if options.autocast else None
    result = measuring.measure(
        model, call._replace(autocast=autocast), _settings(options),
        judged=judged._replace(autocast=autocast), interpreted_layers=INTERPRETED_LAYERS,
        kernel_passes=LANGUAGE_MODEL_PASSES if "input_ids" in call.kwargs else 1,
        convert=convert, begin=begin,
    )  # fmt: skip
    if result.converted and options.batch > (most := _judged_sentences(machine)):
        result.notes.append(f"Agreement is judged on the first {most} sentences.")
    return result


@contextmanager
def _progress(machine: Machine, later: dict[str, int]) -> Iterator[Callable[[str], None]]:
    """The interpreter's launches are slow enough to watch. On a GPU, watching would be timed."""
    watching: Any = recorded_launches() if machine.interprets else nullcontext([])
    with watching as launches, progress_bar(measuring.STAGES | later, launches) as begin:
        yield begin


def _say(line: str, stderr: bool = False) -> None:
    new_console(stderr).print(line, soft_wrap=True)


def _settings(options: argparse.Namespace) -> dict[str, bool]:
    return {name: True for name in ("unpad", "fused_loss") if getattr(options, name)}


def _judged_sentences(machine: Machine) -> int:
    return INTERPRETED_SENTENCES if machine.interprets else JUDGED_SENTENCES


def _precision(options: argparse.Namespace) -> str:
    return options.dtype + " autocast over float32 weights" * options.autocast


def _describe_batch(real: Tensor, options: argparse.Namespace) -> str:
    size, length = real.shape
    return (
        f"Batch: {size:,} x {length} tokens, {1 - int(real.sum()) / real.numel():.0%} padding, "
        f"from {options.text or 'the built-in sentences'}"
    )
