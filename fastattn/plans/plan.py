"""Finds or makes the program for a call, and runs it as one autograd node."""

import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from fastattn import backend, checkpoints, internals
from fastattn.plans import memory, operators  # noqa: F401  (operators teaches the traced tensors)
from fastattn.plans.inputs import Inputs, Private, device_of
from fastattn.plans.saved import laid_out, layout_of
from fastattn.plans.shortcuts import Shortcuts
from fastattn.plans.tape import Tape
from fastattn.plans.tensors import TracedTensor
from fastattn.plans.trace import Trace, Untraceable, Writer, this_thread, tracing
from fastattn.plans.trees import mapped

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Past so many programs, as when a float changes on every call, only one new call in so many is
# traced. It takes the place of the program that has gone unused for the longest. Under saved-tensor
# hooks each is traced: a checkpoint's two passes must save alike.
MOST_PROGRAMS = 128
MISSES_FOR_A_TRACE = 100
# How a trace ends on bad input, or where a stand-in lacks something that a tensor has.
_FAILURES = (
    Untraceable, ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError,
    TypeError, ValueError,
)  # fmt: skip


class Program(NamedTuple):
    """What one trace left. `match.source` and `run.source` are its code."""

    match: Callable[..., tuple | None]
    run: Callable[..., Any] | None = None
    choices: list[backend.Choice] = []  # noqa: RUF012  (what it tells `explain()`)
    obstacle: str | None = None  # why there is no `run`
    is_foreseen: bool = True


class Plan(Generic[Arguments, Result]):
    """Calls `function` by replaying a trace of it. See the package's docstring.

    The function may read no global state but what `replay_settings` has or it tells `Trace.assume`.
    With `differentiable=False` it runs below autograd, as an operator's launcher does. If a call
    has no plan, `explain()` says why, provided that `subject` makes a name of its arguments.
    """

    def __init__(
        self, function: Callable[Arguments, Result], name: str = "", differentiable: bool = True,
        subject: Callable[..., str | None] | None = None,
    ) -> None:  # fmt: skip
        self.function, self.name, self.differentiable = function, name, differentiable
        self.subject = subject
        self.programs: tuple[Program, ...] = ()  # the latest to run comes first
        self._misses = 0
        _plans.add(self)

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling():
            return self.function(*args, **kwargs)
        return self.under(replay_settings(self.differentiable), args, kwargs)

    def under(self, settings: tuple | None, args: tuple, kwargs: dict[str, Any]) -> Result:
        """The call, given its `replay_settings`, which several calls in a row may share."""
        program = None
        if settings is not None:
            program, parameters = self._find(settings, (args, kwargs))
        if program is None or program.run is None:
            return self._op_by_op(program, args, kwargs)
        if backend.listeners:
            for choice in program.choices:
                backend.note(*choice)
        return program.run(*parameters)

    def _op_by_op(self, program: Program | None, args: Any, kwargs: Any) -> Result:
        if backend.listeners and self.subject and (subject := self.subject(*args, **kwargs)):
            if reason := program.obstacle if program else _why_no_program((args, kwargs)):
                note_op_by_op(subject, reason)
        if program is None or program.is_foreseen:
            return self.function(*args, **kwargs)
        try:
            result = self.function(*args, **kwargs)
        except (ValueError, TypeError, RuntimeError):  # bad input isn't worth a program
            self.programs = tuple(other for other in self.programs if other is not program)
            raise
        name = self.name or self.function.__name__
        if self.subject is None:
            note_op_by_op(name, str(program.obstacle))
        warnings.warn(
            f"fastattn failed to plan {name}, which runs op by op: {program.obstacle}. "
            "The results are right, but slower. Please report this.",
            stacklevel=1,
        )
        return result

    def _find(self, settings: tuple, arguments: tuple) -> tuple[Program | None, Any]:
        programs = self.programs
        for program in programs:
            try:
                parameters = program.match(settings, arguments)
            except (RuntimeError, TypeError, ValueError, ZeroDivisionError):  # not such a tensor
                continue
            if parameters is not None:
                if program is not programs[0]:
                    self.programs = program, *(other for other in programs if other is not program)
                return program, parameters
        self._misses += 1
        is_rationed = len(programs) >= MOST_PROGRAMS and not internals.saved_tensors_hooks(False)
        if is_rationed and self._misses % MISSES_FOR_A_TRACE:
            return None, None
        if (device := device_of(arguments)) is None:
            return None, None
        program = self._trace(device, settings, arguments)
        if (parameters := program.match(settings, arguments)) is None:  # changed by another thread
            return None, None
        self.programs = program, *self.programs[: MOST_PROGRAMS - 1]
        return program, parameters

    def _trace(self, device: torch.device, settings: tuple, arguments: tuple) -> Program:
        trace = Trace(device, Shortcuts())
        records = self.differentiable and torch.is_grad_enabled()
        inputs = Inputs(trace, arguments, records)
        if internals.is_any_autocast_enabled():
            trace.contexts[internals.DisableAutocast,] = None  # the trace has made the casts
        try:
            with tracing(trace), backend.in_private() as choices, torch.set_grad_enabled(records):
                result = self.function(*inputs.arguments[0], **inputs.arguments[1])
                run = self._write(trace, inputs, result)
        except backend.OpByOp as reason:
            return Program(inputs.matcher(settings), obstacle=str(reason))
        except _FAILURES as error:  # that of bad input comes again, from the function's own call
            obstacle = f"its trace failed with {type(error).__name__}: {error}"
            return Program(inputs.matcher(settings), obstacle=obstacle, is_foreseen=False)
        else:
            return Program(inputs.matcher(settings), run, choices)
        finally:
            for tensor in inputs.tensors:
                tensor.storage.argument = None  # a tape outlives the call

    def _write(self, trace: Trace, inputs: Inputs, result: Any) -> Callable[..., Any]:
        result = mapped(partial(_or_its_input, inputs.tensors), result)
        made: dict[TracedTensor, None] = {}

        def note(leaf: Any) -> None:
            if isinstance(leaf, TracedTensor) and not any(leaf is each for each in inputs.tensors):
                made[leaf] = None

        mapped(note, result)
        trace.shortcuts.use(result)
        outputs, header = list(made), f"run({inputs.parameters()})"
        arguments = [tensor.storage.name for tensor in inputs.tensors]
        if self.differentiable and not torch.is_grad_enabled():
            if all(tensor.storage.argument is None for tensor in outputs) and trace.allocator:
                return _steps(trace, header, arguments, result)  # nothing is saved, so no versions
        if not any(tensor.requires_grad for tensor in outputs):
            return _steps(trace, header, arguments, mapped(_Returned.of, result))
        if any(tensor.storage.argument is not None for tensor in outputs):
            raise Untraceable("autograd would not know that a result is a view of an argument")

        tape = Tape(trace, inputs.tensors, outputs)
        trace.shortcuts.use(tape.kept)
        forward = _steps(trace, header, arguments, (mapped(_Returned.of, outputs), tape.kept))
        saved = {tensor.storage for tensor in tape.kept}
        passes = _Passes(
            self.name,
            forward,
            Plan(tape.backward, f"the backward pass of {self.name}", differentiable=False),
            [index for index, tensor in enumerate(outputs) if not tensor.requires_grad],
            any(t.requires_grad and t.storage not in saved for t in inputs.tensors),
            tape.exposed,
        )
        writer = Writer()
        names = {tensor: _Name(f"o{index}") for index, tensor in enumerate(outputs)}
        sizes, needed = ("".join(f"{n}, " for n in s) for s in (trace.facts.symbols, tape.symbols))
        call = f"({writer.constant(passes)}, ({sizes}), ({needed}), {', '.join(arguments)})"
        targets = ", ".join(name.name for name in names.values())
        writer.line(f"{targets}, *_ = {writer.constant(_apply)}{call}")
        renamed = mapped(lambda x: names.get(x, x) if isinstance(x, TracedTensor) else x, result)
        writer.line(f"return {writer.value(renamed)}")
        run = writer.function(header, kept=arguments)
        run.passes = passes  # type: ignore[attr-defined]
        return run


def planned(
    name: str, subject: Callable[..., str | None] | None = None
) -> Callable[[Callable[Arguments, Result]], Plan[Arguments, Result]]:
    """A decorator. `name` is the operation's, for error messages."""
    return partial(Plan, name=name, subject=subject)


def note_op_by_op(subject: str, reason: str) -> None:
    backend.note("plan", "triton", f"{subject} runs op by op: {reason}")


def _or_its_input(inputs: list[TracedTensor], leaf: Any) -> Any:
    """A result that views all of an argument is that argument, as when it flows past a pre-norm."""
    if isinstance(leaf, TracedTensor) and leaf.is_whole():
        for each in inputs:
            if each.storage is leaf.storage and each.requires_grad == leaf.requires_grad:
                return each
    return leaf


def _steps(trace: Trace, header: str, arguments: list[str], result: Any) -> Callable[..., Any]:
    writer = Writer()
    for step in trace.steps:
        step(writer)
    writer.line(f"return {writer.value(result)}")
    return writer.function(header, trace.contexts, kept=arguments)


class _Name:
    def __init__(self, name: str) -> None:
        self.name = name

    def source(self, writer: Writer) -> str:
        return self.name


class _Returned:
    """A result is no view: autograd forbids changing one in place, and copies it into `.grad`."""

    def __init__(self, tensor: TracedTensor) -> None:
        self.tensor = tensor

    @classmethod
    def of(cls, leaf: Any) -> Any:
        return cls(leaf) if isinstance(leaf, TracedTensor) else leaf

    def source(self, writer: Writer) -> str:
        is_view = not self.tensor.is_whole()
        return self.tensor.source(writer, tracked=True) + ".detach()" * is_view


class _Passes(NamedTuple):
    name: str
    forward: Callable[..., tuple]
    backward: Plan
    constant_outputs: list[int]
    needs_anchor: bool  # whether some input that wants a gradient isn't among the saved tensors
    exposed: list[int]  # see `Tape`


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: _Passes, sizes: tuple, needed: tuple, *tensors: Tensor) -> tuple:
        outputs, kept = passes.forward(*sizes, *tensors)
        ctx.passes, ctx.sizes = passes, needed
        ctx.set_materialize_grads(False)
        if passes.constant_outputs:
            ctx.mark_non_differentiable(*[outputs[index] for index in passes.constant_outputs])
        ctx.layouts = list(map(layout_of, kept)) if internals.saved_tensors_hooks(False) else None
        if passes.needs_anchor:  # an empty output, by which a second backward finds this node
            outputs.append(anchor := tensors[0].new_empty(0, dtype=torch.float32))
            kept.append(anchor)
        ctx.save_for_backward(*kept)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple:
        passes, saved = ctx.passes, ctx.saved_tensors
        end = -1 if passes.needs_anchor else None
        if ctx.layouts is None:
            kept = Private(saved[:end]), [saved[index] for index in passes.exposed]
        else:
            kept = Private(map(laid_out, saved, ctx.layouts)), []
        run = passes.backward.function if _dispatch_mode() else passes.backward
        if torch.is_grad_enabled():  # create_graph=True
            run = partial(run, ctx.sizes, *kept, incoming[:end])
            return None, None, None, *Final.apply(passes.name, run, *saved, *incoming)
        return None, None, None, *run(ctx.sizes, *kept, incoming[:end])


# `Function.apply` first looks through the arguments for those of `torch.func`, which has no plans.
_apply = super(torch.autograd.Function, _Node).apply


class Final(torch.autograd.Function):
    """Runs a backward pass that depends on `tensors`, and refuses to be differentiated in turn.

    `once_differentiable` would not do: it looks at the incoming gradients alone, so a gradient
    penalty on `output.sum()` would silently count as a constant.
    """

    @staticmethod
    def forward(ctx: Any, name: str, run: Callable[[], tuple], *tensors: Any) -> tuple:
        ctx.op = name
        return run()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError(
            f"fastattn's {ctx.op} kernels have no double backward: "
            "run the forward pass under fastattn.use_backend('reference'), and attention also "
            "under torch.nn.attention.sdpa_kernel(SDPBackend.MATH)"
        )


_plans: weakref.WeakSet[Plan] = weakref.WeakSet()
_counters: list[None] = []


def forget() -> None:
    """Drop every trace. Whoever changes a tile table or patches a launcher has to call this."""
    for plan in list(_plans):
        plan.programs = ()


@contextmanager
def counting() -> Iterator[None]:
    """Replay plans even under a dispatch mode, which then counts them."""
    _counters.append(None)
    try:
        yield
    finally:
        _counters.pop()


def replay_settings(differentiable: bool = True) -> tuple | None:
    """The global state that every program depends on, or None where no program may run."""
    chosen = backend.current() if differentiable else None  # a launcher runs after that
    if (chosen is not None and not backend.may_launch(chosen)) or not _may_replay(differentiable):
        return None
    return _settings(chosen)


def _settings(chosen: backend.Backend | None) -> tuple:
    autocast = internals.is_any_autocast_enabled() and [
        (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
        for kind in ("cuda", "cpu")
    ]
    precision = internals.fp32_precision("cuda", "matmul")
    return chosen, torch.is_grad_enabled(), autocast, precision, memory.must_dispatch()


def _may_replay(differentiable: bool) -> bool:
    if this_thread.trace is not None:  # the trace of an outer function follows this one
        return False
    return not (active_mode() if differentiable else _has_function_mode())


def _why_no_program(arguments: tuple) -> str | None:
    """None inside the trace of an outer function."""
    if this_thread.trace is not None:
        return None
    if mode := active_mode():
        return mode
    if device_of(arguments) is None:
        return "an argument is of a subclass, or a tensor is empty, negated or on another device"
    return f"its calls have needed more than {MOST_PROGRAMS} plans"


def active_mode() -> str | None:
    """What makes a differentiable call run op by op, and so save other tensors than its plan."""
    mode = "a torch function mode is active" if _has_function_mode() else _dispatch_mode()
    return checkpoints.as_at_first(mode) if internals.saved_tensors_hooks(False) else mode


def _has_function_mode() -> bool:
    return internals.has_function_mode() and not all(
        type(mode) is internals.DeviceContext for mode in internals.function_modes()
    )


def _dispatch_mode() -> str | None:
    """The mode that has to see each operator. A selective checkpoint's policy is one."""
    if internals.dispatch_mode_count():
        return None if _counters else "a dispatch mode is active"
    if internals.has_functorch_transform() or internals.has_dual_level():
        return "torch.func or forward-mode autograd is active"
    if internals.is_jit_tracing():
        return "torch.jit.trace is active"
    return "anomaly detection is on" if torch.is_anomaly_enabled() else None
