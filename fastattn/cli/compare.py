"""`fastattn compare`: `fastattn.compare` on a Transformer of ours, or on a transformers model.

It runs a training step, with no optimizer, over a padded batch of sentences. Each is its own
target. A batch is a file's first sentences, or built-in ones, repeated if there are too few.

The built-in model is a base `torch.nn.Transformer` between embeddings and a loss, with the three
padding masks and the causal hint. With --fused-loss it calls `linear_cross_entropy`. A --model gets
the head that it was saved with, and noise for input if it takes images or speech. --lora freezes it
and adapts all its linears. --generate compares the logits of four steps, whose tokens are forced to
be the same on both sides.

The whole step is counted. On a GPU it is timed too, and judged on 64 sentences. Without one, 2
sentences are judged: the first 2 layers of each stack on the interpreted kernels, and the whole
model on PyTorch's operators. The built-in model then gets two times of one CPU thread, each the
least of several alternating rounds: its step on PyTorch's operators, and the host's share of a
GPU's step. Without Triton, or on a GPU before Ampere, the reference is judged and timed.

The built-in model is judged again at --dropout, with our masks given to stock. That step runs
padded, with torch's loss, on at most 1,024 tokens a sentence. Without a GPU it has one layer a
stack, narrowed to about 128.
"""

import argparse
import dataclasses
import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastattn import conversion
from fastattn.checks.attention import MAX_HEAD_DIM
from fastattn.cli import cpu_times, pretrained, sentences, translator
from fastattn.cli.sentences import PADDING
from fastattn.cli.terminal import UsageError, new_console, positive, probability, progress_bar
from fastattn.cli.translator import Shape, Translator
from fastattn.comparison import Comparison, measuring
from fastattn.comparison.call import Call
from fastattn.comparison.measuring import Scope
from fastattn.testing.launches import recorded_launches
from fastattn.testing.machine import Machine, detect

SUMMARY = "Run a step of a model, stock and converted, and compare them."

JUDGED_SENTENCES = 64  # float64 is slow on most GPUs, and its attention stores the scores
JUDGED_TOKENS = 1024  # with dropout: past this, the reference draws its masks in chunks
INTERPRETED_SENTENCES = 2
INTERPRETED_LAYERS = 2  # of each stack: one that another follows, and one that follows another
INTERPRETED_WIDTH = 128  # with dropout
# A trained language model has outlier channels. A few of them carry the error of a norm's gradient,
# however many tokens there are, so only another pass gives the rule more numbers.
LANGUAGE_MODEL_PASSES = 2
NARROWEST = 16
CONVERT_FLAGS = "unpad", "fused_loss", "cuda_graph"  # the options of `convert` that flags turn on
GPU_DEFAULTS = {"batch": 1024, "max_length": 128, "dtype": "bfloat16"}
CPU_DEFAULTS = {"batch": 16, "max_length": 24, "dtype": "float32"}
PRETRAINED_BATCH = {"cuda": 32, "cpu": 2}

TIMING_OPERATORS = "Timing PyTorch's operators"
TIMING_HOST = "Compiling kernels, to time the host"
CPU_STAGES = {TIMING_OPERATORS: 2, TIMING_HOST: 4}


class Subject(NamedTuple):
    """A stock model, and how to compare it."""

    model: torch.nn.Module
    call: Call
    scope: Scope
    convert: Callable[..., None] = conversion.change_modules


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
    add("--inference", action="store_true", help="a forward pass in eval mode, with no gradients")
    for name in CONVERT_FLAGS:
        add(_flag(name), action="store_true", help=f"convert with {name}=True")

    add = parser.add_argument_group("with --model").add_argument
    add("--lora", type=positive, metavar="N", help="train PEFT's adapters of this rank")
    add("--checkpointing", action="store_true", help="turn on gradient checkpointing")
    add("--generate", action="store_true", help="decode a few tokens with its generate()")

    add = parser.add_argument_group("the built-in model").add_argument
    for name, meaning in {
        "layers": "layers in the encoder, and in the decoder",
        "width": "width of the model",
        "heads": "attention heads",
        "feed_forward": "width of the feed-forward block",
        "dropout": "dropout rate",
    }.items():
        kind, metavar = (probability, "P") if name == "dropout" else (positive, "N")
        add(
            _flag(name),
            type=kind,
            metavar=metavar,
            help=f"{meaning} (default: {getattr(Shape(), name)})",
        )
    add("--no-cpu-times", action="store_true", help="without a GPU, only judge and count")


def run(options: argparse.Namespace) -> int:
    shape, text, machine = _shape(options), sentences.read(options.text), detect()
    _complete(options, machine)
    torch.manual_seed(0)
    try:
        comparison = _compare(options, shape, text, machine)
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


def _shape(options: argparse.Namespace) -> Shape:
    given = {name: v for name in Shape._fields if (v := getattr(options, name)) is not None}
    if given and options.model is not None:
        raise UsageError(f"{_flag(next(iter(given)))} is for the built-in model, not for --model")
    for name in ("lora", "checkpointing", "generate"):
        if getattr(options, name) and options.model is None:
            raise UsageError(f"{_flag(name)} needs --model")
    shape = Shape(**given)
    for flag, size in (("--width", shape.width), ("--feed-forward", shape.feed_forward)):
        if size < NARROWEST:  # the errors of a few numbers are too noisy to compare
            raise UsageError(f"{flag} must be at least {NARROWEST}, got {size}")
    if shape.width % shape.heads:
        raise UsageError(f"--heads must divide --width, got {shape.heads} and {shape.width}")
    if shape.width // shape.heads > MAX_HEAD_DIM:
        raise UsageError(f"the kernels take heads up to {MAX_HEAD_DIM} wide: raise --heads")
    return shape


def _complete(options: argparse.Namespace, machine: Machine) -> None:
    """Fill in the machine's defaults, and what follows from the flags."""
    defaults: dict[str, Any] = dict(GPU_DEFAULTS if machine.on_gpu else CPU_DEFAULTS)
    if options.model is not None:
        defaults["batch"] = PRETRAINED_BATCH["cuda" if machine.on_gpu else "cpu"]
    for name, value in defaults.items():
        setattr(options, name, getattr(options, name) or value)
    if options.max_length == 1:
        raise UsageError("--max-length must be at least 2, for a word and the sentence's end")
    if options.autocast and options.dtype == "float32":
        raise UsageError("--autocast needs --dtype bfloat16 or --dtype float16")
    options.train = not (options.inference or options.generate)
    for name in ("checkpointing", "fused_loss"):
        if getattr(options, name) and not options.train:
            raise UsageError(f"{_flag(name)} is for training, not for --inference or --generate")
    dtype = getattr(torch, options.dtype)
    options.precision = options.dtype + " autocast over float32 weights" * options.autocast
    options.weights = torch.float32 if options.autocast else dtype
    options.autocast = dtype if options.autocast else None
    options.judged = INTERPRETED_SENTENCES if machine.interprets else JUDGED_SENTENCES


def _compare(
    options: argparse.Namespace, shape: Shape, text: list[str], machine: Machine
) -> Comparison:
    if options.model is None:
        model, call, scope, convert = _built_in(options, shape, text, machine)
    else:
        model, call, scope, convert = _pretrained(options, text, machine)
    settings = {name: True for name in CONVERT_FLAGS if getattr(options, name)}
    times_cpu = options.model is None and options.train
    times_cpu &= not (machine.on_gpu or options.no_cpu_times)
    # The interpreter's launches are slow enough to watch. On a GPU, watching would be timed.
    watching: Any = recorded_launches() if machine.interprets else nullcontext([])
    stages = measuring.STAGES | (CPU_STAGES if times_cpu else {})
    with watching as launches, progress_bar(stages, launches) as begin:
        result = measuring.measure(model, call, settings, scope=scope, convert=convert, begin=begin)
        if times_cpu:
            begin(TIMING_OPERATORS)
            result = _with(result, "on_cpu", cpu_times.of_operators(model, call.args[0], settings))
        if times_cpu and not machine.obstacle:
            begin(TIMING_HOST)
            seconds = cpu_times.of_host(shape, options.weights, options.autocast, settings)
            result = _with(result, "host", seconds)
    if result.converted and options.batch > options.judged:
        result.notes.append(f"Agreement is judged on the first {options.judged} sentences.")
    return result


def _with(result: Comparison, figure: str, values: list[Any]) -> Comparison:
    sides = zip((result.stock, result.ours), values, strict=True)
    stock, ours = (side._replace(**{figure: value}) for side, value in sides)
    return dataclasses.replace(result, stock=stock, ours=ours)


def _built_in(
    options: argparse.Namespace, shape: Shape, text: list[str], machine: Machine
) -> Subject:
    def build(shape: Shape) -> Translator:
        return Translator(shape, batch.vocabulary).to(machine.device, options.weights)

    def call(sentences: int, tokens: int = options.max_length) -> Call:
        return Call((batch.first(sentences, tokens),), {}, options.train, options.autocast)

    batch = sentences.make_batch(text, options.batch, options.max_length, machine.device)
    _say(
        f"Model: {shape.layers} + {shape.layers} layers, width {shape.width}, {shape.heads} heads, "
        f"feed-forward {shape.feed_forward}, dropout {shape.dropout}, {options.precision}"
    )
    _say(_describe_batch(batch.source != PADDING, options))
    model, dropping = build(shape), None
    if shape.dropout > 0 and options.train:
        small = _narrowed(shape) if machine.interprets else shape
        setting = f"dropout {small.dropout}, {small.layers} + {small.layers} layers of width "
        setting += f"{small.width}, padded, loss unfused"
        dropping = setting, build(small), call(options.judged, JUDGED_TOKENS)
    scope = Scope(call(options.judged), INTERPRETED_LAYERS, dropping=dropping)
    return Subject(model, call(options.batch), scope, translator.convert)


def _narrowed(shape: Shape) -> Shape:
    """One layer a stack, and a few of its heads."""
    head = shape.width // shape.heads
    heads = min(shape.heads, math.ceil(INTERPRETED_WIDTH / head))
    hidden = min(shape.feed_forward, 4 * INTERPRETED_WIDTH)
    return shape._replace(layers=1, width=heads * head, heads=heads, feed_forward=hidden)


def _pretrained(options: argparse.Namespace, text: list[str], machine: Machine) -> Subject:
    _say(f"Loading {options.model} ...", stderr=True)
    model: Any = pretrained.load(options.model)
    inputs = pretrained.make_inputs(model, options.model, text, options.batch, options.max_length)
    if not options.train and not model.config.is_encoder_decoder:
        inputs.pop("labels", None)
    if options.generate:
        inputs = pretrained.prompts(model, options.model, inputs)
    _say(f"Model: {options.model}, a {type(model).__name__}, {options.precision}")
    if "attention_mask" in inputs:
        _say(_describe_batch(inputs["attention_mask"], options))
    inputs = {
        name: each.to(machine.device, options.weights if each.is_floating_point() else None)
        for name, each in inputs.items()
    }
    call = Call((), inputs, options.train, options.autocast)
    judged = call._replace(kwargs={name: each[: options.judged] for name, each in inputs.items()})
    scope = Scope(judged, INTERPRETED_LAYERS, LANGUAGE_MODEL_PASSES if "input_ids" in inputs else 1)
    model.to(machine.device, options.weights)
    if options.checkpointing:
        pretrained.checkpoint_layers(model)
    if options.lora:
        pretrained.add_adapters(model, options.lora)
    return Subject(pretrained.Generating(model) if options.generate else model, call, scope)


def _say(line: str, stderr: bool = False) -> None:
    new_console(stderr).print(line, soft_wrap=True)


def _describe_batch(real: Tensor, options: argparse.Namespace) -> str:
    size, length = real.shape
    return (
        f"Batch: {size:,} x {length} tokens, {1 - int(real.sum()) / real.numel():.0%} padding, "
        f"from {options.text or 'the built-in sentences'}"
    )
