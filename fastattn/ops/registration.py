"""Turns a forward and a backward launcher into one differentiable, traceable function."""

from collections.abc import Callable
from functools import partial
from inspect import getfullargspec
from typing import Any, get_type_hints

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastattn import internals
from fastattn.ops import flops
from fastattn.plans.plan import Final, Plan
from fastattn.plans.shortcuts import Shortcuts, is_private
from fastattn.plans.trace import Trace, this_thread, wants_gradient

MaybeTensor = Tensor | None

SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    float | None: "float?",
    bool: "bool",
    str: "str",
    str | None: "str?",
    list[bool]: "bool[]",
    list[int]: "SymInt[]",
}
# Any other tensor goes through the dispatcher, which unwraps it. The result of a collective that is
# still under way is such a wrapper, and a kernel would get address zero for it.
_UNWRAPPED = frozenset({Tensor, torch.nn.Parameter, type(None), int, float, bool, str, list})


def register(
    name: str,
    *,
    forward: Callable[..., tuple],
    forward_fake: Callable[..., tuple],
    backward: Callable[..., tuple],
    backward_fake: Callable[..., tuple],
    save: Callable[..., tuple],
    forward_flops: Callable[..., int],
    backward_flops: Callable[..., int],
    differentiable_outputs: int = 1,
    adds_first: bool = False,
    is_cheap: bool = False,
) -> Callable[..., tuple]:
    """Define `fastattn::<name>` and `fastattn::<name>_backward`, and return the function to call.

    The annotations of `forward` and `backward` are the schemas. Arguments are positional, what is
    differentiable comes first among inputs and outputs, and the pieces fit together like this:

        outputs = forward(*inputs)
        gradients = backward(*output_gradients, *save(outputs, *inputs), needs)

    `needs[i]` says whether input `i` wants its gradient; the others are returned as None. The
    gradient of an output that nobody used arrives as None. No result may alias an argument.

    `save` passes a caller's mask or lengths through `snapshot`. The fakes and the FLOP formulas
    take the arguments of `forward` and of `backward`. Those two are traced into plans.

    With `adds_first`, the first input is a summand of the output. Its gradient is the output's own,
    so `backward` returns None for it. If the output `is_cheap` to make from what the operator saves
    anyway, a plan makes it again for any other step that would save it.
    """
    saved_hints = list(schema_types(backward).values())[differentiable_outputs:-2]
    schemas = _schema(forward), _schema(backward)
    forward, backward = (Plan(each, differentiable=False) for each in (forward, backward))
    forward_op = _define(name, schemas[0], forward, forward_fake, forward_flops)
    backward_op = _define(f"{name}_backward", schemas[1], backward, backward_fake, backward_flops)
    differentiable_inputs = len(internals.schema_of(backward_op).returns)
    tensor_places = [i for i, hint in enumerate(saved_hints) if hint in (Tensor, Tensor | None)]

    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        saved = save(output, *inputs)
        ctx.save_for_backward(*[saved[place] for place in tensor_places])
        ctx.constants = constants = list(saved)
        for place in tensor_places:
            constants[place] = None
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[t for t in output[differentiable_outputs:] if t is not None])

    def completed(gradients: tuple, incoming: Any, needs: Any) -> tuple:
        return (incoming[0], *gradients[1:]) if adds_first and needs[0] else gradients

    def differentiate(run: Callable[..., tuple], ctx: Any, *incoming: Tensor | None) -> tuple:
        incoming = incoming[:differentiable_outputs]
        needs = ctx.needs_input_grad
        if all(gradient is None for gradient in incoming):
            return (None,) * len(needs)
        saved = list(ctx.constants)
        for place, tensor in zip(tensor_places, ctx.saved_tensors, strict=True):
            saved[place] = tensor
        arguments = (*incoming, *saved, list(needs[:differentiable_inputs]))
        if torch.is_grad_enabled():  # create_graph=True
            gradients = Final.apply(name, partial(run, *arguments), *arguments)
        else:
            gradients = run(*arguments)
        others = (None,) * (len(needs) - differentiable_inputs)
        return *completed(gradients, incoming, needs), *others

    torch.library.register_autograd(
        forward_op,
        lambda ctx, *incoming: differentiate(backward_op, ctx, *incoming),
        setup_context=setup_context,
    )

    def eager_forward(ctx: Any, *inputs: Any) -> tuple:
        outputs = forward(*inputs)
        if any(ctx.needs_input_grad):
            setup_context(ctx, inputs, outputs)
        return outputs

    def run_backward(*arguments: Any) -> tuple:
        if this_thread.trace is None:
            incoming = arguments[:differentiable_outputs]
            _refuse_batches(name, incoming)
            if _needs_dispatcher(incoming):
                return backward_op(*arguments)
        return backward(*arguments)

    def eager_backward(ctx: Any, *incoming: Tensor | None) -> tuple:
        return differentiate(run_backward, ctx, *incoming)

    def traced(trace: Trace, *inputs: Any) -> tuple:
        sources = inputs[:differentiable_inputs]
        needs = [wants_gradient(tensor) for tensor in sources]
        with torch.no_grad():
            outputs = forward(*inputs)
            saved = save(outputs, *inputs) if any(needs) else ()
        results = outputs[:differentiable_outputs]
        trace.differentiate(traced_backward, sources, results, *saved, needs)
        if is_cheap and saved and not any(each is results[0] for each in saved):
            trace.recomputable[results[0].storage] = lambda *given: forward(*given)[0], inputs
        return outputs

    def traced_backward(incoming: list, *saved: Any) -> tuple:
        return completed(run_backward(*incoming, *saved), incoming, saved[-1])

    # Eager calls skip the dispatcher, which costs about as much as a launch.
    methods = {"forward": staticmethod(eager_forward), "backward": staticmethod(eager_backward)}
    eager: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)

    def call(*inputs: Any) -> tuple:
        if torch.compiler.is_compiling():
            return forward_op(*inputs)
        if this_thread.trace is not None:
            return traced(this_thread.trace, *inputs)
        if internals.has_dual_level():
            _refuse_tangents(name, inputs)
        if _needs_dispatcher(inputs):
            return forward_op(*inputs)
        return eager.apply(*inputs) if torch.is_grad_enabled() else forward(*inputs)

    return call


def register_launcher(
    name: str, function: Callable[..., tuple], fake: Callable[..., tuple], count: Callable[..., int]
) -> Callable[..., tuple]:
    """Define and return `fastattn::<name>`, which has no gradient. `count` is its FLOP formula."""
    return _define(name, _schema(function), function, fake, count)


def schema_types(launcher: Callable[..., tuple]) -> dict[str, Any]:
    """The annotations of a launcher's positional arguments and of its results.

    Exported programs hold a released operator's schema, so it never changes. A later option is a
    keyword-only argument of the launcher, which a second operator passes. A change to what its
    `save` or its fakes return needs a new operator too: `torch.compile` keeps that on disk, and
    doesn't notice an upgrade.
    """
    later = getfullargspec(launcher).kwonlyargs
    return {name: hint for name, hint in get_type_hints(launcher).items() if name not in later}


def gradient_buffers(inputs: tuple, needs: list[bool]) -> Any:
    """A contiguous buffer for each input that needs its gradient, and None for the others."""
    pairs = zip(inputs, needs, strict=True)
    return tuple(tensor.new_empty(tensor.shape) if needed else None for tensor, needed in pairs)


def snapshot(tensor: MaybeTensor) -> MaybeTensor:
    """A copy for backward, as the caller may edit the original, or have made it in inference mode.

    An axis that was expanded stays so, and costs nothing.
    """
    if tensor is None or is_private(tensor):
        return tensor
    expanded = [type(step) is int and step == 0 for step in tensor.stride()]
    if not any(expanded):
        return tensor.clone()
    stored = tensor[tuple(slice(1 if repeats else None) for repeats in expanded)]
    return stored.clone().expand(tensor.shape)


def _fill_deferred(sums: list[tuple], copies: list[tuple]) -> None:
    from fastattn.kernels.common.column_sums import sum_all
    from fastattn.kernels.common.copies import copy_all

    sum_all(sums)
    copy_all(copies)


Shortcuts.fill = _fill_deferred


def _needs_dispatcher(arguments: tuple) -> bool:
    """A dispatch mode has to see the operator: of a kernel it would see only the empty buffers.
    The dispatcher also writes out a tensor that is only flagged as negated, or as all zeros."""
    if internals.dispatch_mode_count():
        flops.publish()
        return True
    return not _UNWRAPPED.issuperset(map(type, arguments)) or any(
        isinstance(each, Tensor) and (each.is_neg() or internals.is_zero_tensor(each))
        for each in arguments
    )


def _refuse_tangents(name: str, inputs: tuple) -> None:
    """They flow under `no_grad` too, and an operator would drop them without a word."""
    if any(isinstance(t, Tensor) and forward_ad.unpack_dual(t).tangent is not None for t in inputs):
        raise NotImplementedError(
            f"fastattn's {name} kernels have no forward mode: use fastattn.use_backend('reference')"
        )


def _refuse_batches(name: str, gradients: tuple) -> None:
    """The forward pass ran outside `vmap`, so it couldn't know to take the reference."""
    for gradient in gradients:
        if gradient is not None and (
            internals.is_batched(gradient) or internals.is_legacy_batched(gradient)
        ):
            raise NotImplementedError(
                f"fastattn's {name} kernels have no batched backward: use torch.func.jacrev, or "
                "run the forward pass under fastattn.use_backend('reference')"
            )


def _schema(function: Callable[..., tuple]) -> str:
    hints = schema_types(function)
    results = ", ".join(SCHEMA_TYPES[hint] for hint in hints.pop("return").__args__)
    arguments = ", ".join(f"{SCHEMA_TYPES[hint]} {argument}" for argument, hint in hints.items())
    return f"({arguments}) -> ({results})"


def _define(
    name: str, schema: str, function: Callable[..., tuple], fake: Callable[..., tuple],
    count: Callable[..., int],
) -> Any:  # fmt: skip
    def trace(*arguments: Any) -> tuple:
        flops.publish()  # a traced program calls the operator, and not `call`
        return fake(*arguments)

    qualified = f"fastattn::{name}"
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
    torch.library.define(qualified, schema, tags=tags)
    torch.library.impl(qualified, "default", function)
    torch.library.register_fake(qualified, trace)
    operator = getattr(torch.ops.fastattn, name).default
    flops.define(operator, count)
    return operator
