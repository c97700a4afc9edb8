"""The ways to compute one problem, and the step that runs one of them.

A contender takes the problem's inputs and `dropout_p`, does whatever a user would do only once, and
returns the function to time. Inputs that require a gradient make that a forward and backward pass.

    fastattn         Our call on the `auto` backend
    kernels          Our call on the `triton` backend, where `auto` hands it to PyTorch
    pytorch          Eager PyTorch. For attention, `scaled_dot_product_attention` on the backend
                     that it picks, or the plain formula for weights, a softcap and sinks.
    cudnn, flash, efficient, math
                     That function held to one backend, which adds to the row's wall time alone
    flex, varlen     Compiled FlexAttention, and torch's `varlen_attn`
    compiled         The eager code under `torch.compile`. Models compile by regions.
    reduce-overhead  The whole stock model compiled in that mode, with dynamic shapes
    chunked-loss     torch's own chunked `linear_cross_entropy`, to which we add label smoothing
    flash-attn, flash-attn-3, liger
                     FlashAttention 2 and 3, and Liger-Kernel, where they are installed

A rival that refuses a call is skipped, with its reason. The calls to flash-attn and to Liger's
operations follow their published signatures, and have not run against the packages.
"""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from fastattn import internals

OURS, KERNELS, STOCK = "fastattn", "kernels", "pytorch"
COMPILED, GRAPHED, FLEX = ON_INDUCTOR = "compiled", "reduce-overhead", "flex"
CHUNKED_LOSS = "chunked-loss"

Contender = Callable[..., Callable[[], Any]]
Results = dict[str, Tensor]  # outputs and gradients, by name


class Unavailable(RuntimeError):
    """A rival is not installed, or can't express the call."""


def refuse(**options: Any) -> None:
    """For what a rival has no way to say. An option that is off doesn't count."""
    given = [name for name, value in options.items() if isinstance(value, Tensor) or value]
    if given:
        raise Unavailable(f"it takes no {' or '.join(given)}")


def installed(module: str, name: str) -> Any:
    """`from module import name`, for a rival that is skipped where it is missing."""
    try:
        return getattr(import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise Unavailable(f"{module}.{name} is not installed") from error


def reason(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return "the GPU is out of memory"
    return first_line(error)[:200]


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def holding(model: Any, weights: Mapping[str, Tensor] | None = None) -> Any:
    """A copy whose parameters are `weights`, or the model's own. Contenders share their weights, so
    that neither is luckier in where they lie in memory."""
    own = dict(model.named_parameters())
    return copy.deepcopy(model, {id(each): (weights or own)[name] for name, each in own.items()})


def calling(function: Callable[..., Any]) -> Contender:
    """The contender that has nothing to prepare."""
    if "dropout_p" in inspect.signature(function).parameters:
        return lambda **inputs: partial(function, **inputs)
    return lambda dropout_p, **inputs: partial(function, **inputs)


def compiled(
    function: Callable[..., Any], dynamic: bool | None = False, mode: str | None = None
) -> Callable[..., Any]:
    torch.compiler.reset()  # or the shapes of earlier problems count towards the limit
    return torch.compile(function, dynamic=dynamic, **_compiler(mode))


def _compiler(mode: str | None) -> dict[str, Any]:
    """Without a GPU, a rehearsal traces the function and generates no code."""
    return {"mode": mode} if torch.cuda.is_available() else {"backend": "eager"}


def compiling(contender: Contender) -> Contender:
    """The same contender, with what it returns under `torch.compile`."""
    return lambda **inputs: compiled(contender(**inputs))


def eager_and_compiled(contender: Contender) -> dict[str, Contender]:
    return {STOCK: contender, COMPILED: compiling(contender)}


def rounded(outputs: Any, inputs: dict[str, Any]) -> Any:
    """A loss in the inputs' dtype: the formula's error in one number can be zero by chance."""
    if isinstance(outputs, Tensor) and outputs.dim() == 0:
        return outputs.to(next(iter(inputs.values())).dtype)
    return outputs


def forced_logits(model: Any, inputs: dict[str, Tensor], steps: int) -> tuple[Tensor, ...]:
    """Of transformers' `generate`, on forced tokens: rounding may break a tie either way."""

    def force(tokens: Tensor, scores: Tensor) -> Tensor:
        forced, words = torch.zeros_like(scores), scores.shape[1]
        forced[:, (words // 2 + tokens.shape[1]) % words] = 1
        return forced

    options: dict[str, Any] = {"max_new_tokens": steps, "logits_processor": [force]}
    options |= {"num_beams": 1, "do_sample": False, "use_cache": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    if getattr(model.generation_config, "is_multilingual", False):
        options["language"] = "en"  # or Whisper would guess it from noise
    return model.generate(**inputs, **options).logits


def leaves_of(inputs: dict[str, Any]) -> dict[str, Tensor]:
    return {name: t for name, t in inputs.items() if getattr(t, "requires_grad", False)}


def make_step(
    forward: Callable[[], Any], leaves: dict[str, Tensor], backward_only: bool = False
) -> tuple[Callable[[], Results], Results]:
    """A function that runs `forward` and takes the leaves' gradients, and its first results."""
    tensors, names = list(leaves.values()), [f"{name} gradient" for name in leaves]
    incoming: list[Tensor] = []

    def step() -> Results:
        outputs = forward() if kept is None else kept
        outputs = (outputs,) if isinstance(outputs, Tensor) else outputs
        results = {f"output {i}": output for i, output in enumerate(outputs)}
        if leaves:
            if not incoming:
                incoming.extend(_incoming(outputs))
            gradients = torch.autograd.grad(outputs, tensors, incoming, retain_graph=backward_only)
            results.update(zip(names, gradients, strict=True))
        return results

    # A compiled backward pass that runs again can't overwrite what forward saved.
    with internals.donated_buffers(not backward_only):
        kept = forward() if backward_only else None
        return step, step()


def _incoming(outputs: tuple[Tensor, ...]) -> list[Tensor]:
    """The same values for every contender, each laid out as that contender's output."""
    if outputs[0].is_meta:  # which has no generator
        return [torch.empty_like(t) for t in outputs]
    device = outputs[0].device
    generator = torch.Generator(device).manual_seed(1)
    values = (torch.randn(t.shape, generator=generator, device=device).bfloat16() for t in outputs)
    return [torch.empty_like(t).copy_(v) for t, v in zip(outputs, values, strict=True)]
