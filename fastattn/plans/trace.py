"""The steps of one trace, and the writer that turns them into a Python function."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any, NamedTuple, Protocol

import torch

from fastattn import internals
from fastattn.plans import memory
from fastattn.plans.sizes import Facts, Size, value_of
from fastattn.plans.trees import mapped


class Untraceable(Exception):
    """The function did something that a plan can't replay, for no known reason."""


class Node(NamedTuple):
    """A differentiable step. `rule(its outputs' gradients, *saved)` gives those of its inputs."""

    rule: Callable[..., Any]
    inputs: tuple
    outputs: tuple
    saved: tuple


class Optimizer(Protocol):
    """What steps and stand-ins need of `Shortcuts`, which is itself written in their terms."""

    def use(self, tree: Any) -> None: ...
    def overwrite(self, storage: Any) -> None: ...
    def zeros(self, tensor: Any) -> Any: ...
    def cast(self, tensor: Any, dtype: torch.dtype) -> Any: ...


class Trace:
    def __init__(self, device: torch.device, shortcuts: Optimizer) -> None:
        self.device, self.shortcuts = device, shortcuts
        self.facts = Facts()
        self.tensor_guards: dict[str, None] = {}  # conditions that the sizes alone don't settle
        self.steps: list[Callable[[Writer], None]] = []
        self.nodes: list[Node] = []
        # By storage: a function and its arguments, which backward calls in place of keeping that.
        self.recomputable: dict[Any, tuple[Callable[..., Any], tuple]] = {}
        self.assumptions: dict[tuple, tuple] = {}  # each a function, its arguments and its result
        self.uncompiled: list[Any] = []  # launches, whose kernels compile together at the end
        self.contexts: dict[tuple, None] = {}  # (manager, *arguments), open around all the steps
        self.tensors = 0
        self.allocator = memory.allocator(device)
        if device.type == "cuda" and self.assume(internals.cuda_device) != device.index:
            self.contexts[torch.cuda.device, device] = None

    def new_name(self) -> str:
        self.tensors += 1
        return f"t{self.tensors - 1}"

    def assume(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Read some global state. The trace holds only while the answer stays the same."""
        assumption = function, arguments, function(*mapped(value_of, arguments))
        return self.assumptions.setdefault((function, repr(arguments)), assumption)[2]

    def call(self, target: str | None, function: Callable[..., Any], *args: Any, **kw: Any) -> None:
        """Add the step `target = function(*args, **kw)`."""
        self.shortcuts.use((args, *kw.values()))
        self.steps.append(lambda writer: writer.call(target, function, args, kw))

    def differentiate(
        self, rule: Callable[..., Any], inputs: tuple, outputs: tuple, *saved: Any
    ) -> None:
        """Put a step on the tape, if autograd would. Inputs and outputs may be None."""
        if wants_gradient(*inputs):
            for output in outputs:
                if output is not None:
                    output.requires_grad = True
            self.nodes.append(Node(rule, inputs, outputs, saved))


def wants_gradient(*tensors: Any) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def assumed(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, which reads some global state. A trace is guarded on the answer."""
    trace = this_thread.trace
    return function(*arguments) if trace is None else trace.assume(function, *arguments)


class _Thread(threading.local):
    trace: Trace | None = None


this_thread = _Thread()


@contextmanager
def tracing(trace: Trace) -> Iterator[None]:
    this_thread.trace = trace
    try:
        yield
    finally:
        this_thread.trace = None


class Writer:
    """Builds the source of one function. A buffer lives from its first use to its last."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._globals: dict[str, Any] = {}
        self._variables: dict[str, str] = {}
        self._last_use: dict[str, int] = {}
        self._pending: set[str] = set()
        self._allocations: dict[str, tuple] = {}

    def line(self, source: str) -> None:
        self._last_use |= dict.fromkeys(self._pending, len(self.lines))
        self._pending.clear()
        self.lines.append(source)

    def uses(self, tensor: str) -> str:
        """The next `line` needs this tensor alive."""
        self._pending.add(tensor)
        if tensor in self._allocations:
            self.lines.append(f"{tensor} = {self._call(*self._allocations.pop(tensor))}")
        return tensor

    def allocate(self, tensor: str, function: Any, *args: Any, **keywords: Any) -> None:
        self._allocations[tensor] = function, args, keywords

    def variable(self, prefix: str, source: str) -> str:
        """A name for an expression, which is evaluated once."""
        if source not in self._variables:
            self._variables[source] = f"{prefix}{len(self._variables)}"
            self.lines.append(f"{self._variables[source]} = {source}")
        return self._variables[source]

    def constant(self, value: Any, name: str = "") -> str:
        for known, other in self._globals.items():
            if other is value or (type(value) is MethodType and other == value):
                return known
        name = name or getattr(value, "__name__", type(value).__name__).strip("<>_")
        self._globals[name := f"{name}_{len(self._globals)}"] = value
        return name

    def value(self, value: Any) -> str:
        """The source of a value in which tensors and sizes are traced."""
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return repr(value)
        if kind is Size:
            source = repr(value)
            return source if source.isalnum() else self.variable("s", source)
        if callable(getattr(kind, "source", None)):
            return value.source(self)
        if isinstance(value, torch.Tensor):
            raise Untraceable("a tensor that is no argument would be baked into the plan")
        if kind is list:
            return f"[{', '.join(map(self.value, value))}]"
        if isinstance(value, tuple):
            items = "".join(f"{self.value(item)}, " for item in value).rstrip()
            return f"{self.constant(kind) if hasattr(kind, '_fields') else ''}({items})"
        return self.constant(value)

    def call(self, target: str | None, function: Any, args: tuple, keywords: dict) -> None:
        assignment = "" if target is None else f"{self.uses(target)} = "
        self.line(assignment + self._call(function, args, keywords))

    def _call(self, function: Any, args: tuple, keywords: dict) -> str:
        arguments = [*map(self.value, args), *(f"{k}={self.value(v)}" for k, v in keywords.items())]
        return f"{self.constant(function)}({', '.join(arguments)})"

    def function(self, header: str, contexts: Any = (), kept: Any = ()) -> Callable[..., Any]:
        """Compile the lines. The tensors in `kept` are the caller's. `.source` is for reading."""
        body = []
        for index, line in enumerate(self.lines):
            body.append(line)
            dead = [name for name, last in self._last_use.items() if last == index]
            if (dead := sorted(set(dead) - set(kept))) and index < len(self.lines) - 1:
                body.append(f"del {', '.join(dead)}")
        for manager, *arguments in contexts:
            opening = f"with {self.constant(manager)}({', '.join(map(self.value, arguments))}):"
            body = [opening, *(f"    {line}" for line in body)]
        source = "\n    ".join([f"def {header}:", *body])
        exec(compile(source, "<fastattn plan>", "exec"), self._globals)
        function = self._globals.pop(header.partition("(")[0])
        function.source = source
        return function
