"""Stand-ins for tensors in a trace. A view costs the plan nothing: it is an offset and strides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import Any

import torch

from fastattn.internals import reinterpret
from fastattn.plans import layouts
from fastattn.plans.layouts import Sizes
from fastattn.plans.sizes import value_of
from fastattn.plans.trace import Trace, Untraceable, Writer, wants_gradient


@dataclass(eq=False)
class Storage:
    """A real tensor of the plan: an argument, or the result of a step."""

    name: str
    shape: Sizes
    strides: Sizes
    argument: torch.Tensor | None = None  # what it is in the call being traced
    misalignment: int = 0  # of its address, from 16 bytes
    uses: int = 0  # by steps, or as a result
    optional: int | None = None  # the uses that only fill it, if the plan can do without it

    @property
    def is_dropped(self) -> bool:
        return self.uses == self.optional


class TracedTensor:
    """Has the methods of a tensor that the checks and the launchers use, and no others."""

    layout, is_nested, is_meta = torch.strided, False, False
    functions: dict[Any, Callable[..., Any]] = {}  # noqa: RUF012  (operators.py fills it)

    def __init__(
        self, trace: Trace, storage: Storage, dtype: torch.dtype, view: tuple | None = None
    ) -> None:
        self.trace, self.storage, self.dtype, self.device = trace, storage, dtype, trace.device
        self.shape, self.strides, self.offset = view or (storage.shape, storage.strides, 0)
        self.itemsize, self.requires_grad = dtype.itemsize, False
        self.is_cpu, self.is_cuda = self.device.type == "cpu", self.device.type == "cuda"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kw: Any = None) -> Any:
        if function not in cls.functions:
            raise Untraceable(f"a plan can't call {function}")
        return cls.functions[function](*args, **kw or {})

    def __bool__(self) -> bool:
        raise Untraceable("a plan can't read a tensor's values")

    __eq__ = __ne__ = None  # type: ignore[assignment]  # or they would compare identities
    __hash__ = object.__hash__

    # The layout

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> Any:
        return prod(self.shape)

    def stride(self, axis: int | None = None) -> Any:
        return self.strides if axis is None else self.strides[axis]

    def storage_offset(self) -> Any:
        return self.offset

    def element_size(self) -> int:
        return self.itemsize

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def is_contiguous(self) -> bool:
        return layouts.same_strides(self.shape, self.strides, layouts.dense_strides(self.shape))

    def is_inference(self) -> bool:
        if (argument := self.storage.argument) is None:
            return False  # it is only asked of a tensor that backward needs
        answer = argument.is_inference()
        self.trace.tensor_guards[f"{self.storage.name}.is_inference() is {answer}"] = None
        return answer

    def data_ptr(self) -> Any:
        """Right modulo 16, which is all that alignment needs."""
        return self.storage.misalignment + self.offset * self.itemsize

    def has_room(self, elements: Any) -> bool:
        """Whether so many lie in memory from the start of the real tensor, which may be a view."""
        name, real = self.storage.name, self.storage.argument
        if real is None:
            return elements <= prod(self.storage.shape)
        end = (real.storage_offset() + value_of(elements)) * self.itemsize
        holds = end <= real.untyped_storage().nbytes()
        source = f"({name}.storage_offset() + {elements}) * {self.itemsize}"
        guard = f"({source} <= {name}.untyped_storage().nbytes()) is {holds}"
        self.trace.tensor_guards[guard] = None
        return holds

    def is_whole(self) -> bool:
        """Whether it is evidently the real tensor itself."""
        storage = self.storage
        return repr((self.shape, self.strides, self.offset)) == repr(
            (storage.shape, storage.strides, 0)
        )

    def source(self, writer: Writer, tracked: bool = False) -> str:
        """A `tracked` view shares its base's version, so autograd sees a change made through it."""
        if self.storage.is_dropped:
            return "None"
        name = writer.uses(self.storage.name)
        if self.is_whole():
            return name
        shape, strides, offset = map(writer.value, (self.shape, self.strides, self.offset))
        if self.trace.allocator and not tracked:
            return f"{writer.constant(reinterpret)}({name}, {shape}, {strides}, {offset})"
        return f"{name}.as_strided({shape}, {strides}, {name}.storage_offset() + {offset})"

    def address(self, writer: Writer) -> str:
        if self.storage.is_dropped:
            return "None"
        start = writer.variable("p", f"{writer.uses(self.storage.name)}.data_ptr()")
        offset = self.offset * self.itemsize
        return start if repr(offset) == "0" else f"{start} + {writer.value(offset)}"

    # Views

    def _view(self, shape: Sequence, strides: Sequence, offset: Any = 0) -> "TracedTensor":
        view = tuple(shape), tuple(strides), self.offset + offset
        return TracedTensor(self.trace, self.storage, self.dtype, view)

    def _derived(self, result: Any, rule: Callable[..., Any], *saved: Any) -> Any:
        """`rule(gradient, *saved)` takes the result's gradient back to this tensor."""
        self.trace.differentiate(lambda g, *s: (rule(*g, *s),), (self,), (result,), *saved)
        return result

    def as_strided(self, shape: Sizes, strides: Sizes, offset: Any) -> "TracedTensor":
        assert not wants_gradient(self)
        return self._view(shape, strides, offset - self.offset)

    def detach(self) -> "TracedTensor":
        return self._view(self.shape, self.strides)

    def reshape(self, *shape: Any) -> "TracedTensor":
        shape = layouts.with_inferred_size(_sizes(shape), self.numel())
        if (strides := layouts.viewed_strides(self.shape, self.strides, shape)) is None:
            return self.contiguous().reshape(shape)
        return self._derived(self._view(shape, strides), lambda g, s: g.reshape(s), self.shape)

    view = reshape

    def flatten(self, first: int = 0, last: int = -1) -> "TracedTensor":
        end = last % self.dim() + 1
        return self.reshape(*self.shape[:first], prod(self.shape[first:end]), *self.shape[end:])

    def unflatten(self, axis: int, sizes: Sizes) -> "TracedTensor":
        axis %= self.dim()
        return self.reshape(*self.shape[:axis], *sizes, *self.shape[axis + 1 :])

    def unsqueeze(self, axis: int) -> "TracedTensor":
        axis %= self.dim() + 1
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def squeeze(self, axis: int) -> "TracedTensor":
        axis %= self.dim()
        shape = *self.shape[:axis], *self.shape[axis + 1 :]
        return self.reshape(shape) if self.shape[axis] == 1 else self

    def permute(self, *axes: Any) -> "TracedTensor":
        axes = tuple(axis % self.dim() for axis in _sizes(axes))
        view = self._view([self.shape[a] for a in axes], [self.strides[a] for a in axes])
        inverse = [axes.index(axis) for axis in range(self.dim())]
        return self._derived(view, lambda gradient: gradient.permute(inverse))

    def transpose(self, one: int, other: int) -> "TracedTensor":
        axes = list(range(self.dim()))
        axes[one], axes[other] = axes[other], axes[one]
        return self.permute(axes)

    def t(self) -> "TracedTensor":
        return self.transpose(0, 1)

    @property
    def mT(self) -> "TracedTensor":
        return self.transpose(-2, -1)

    def expand(self, *shape: Any) -> "TracedTensor":
        shape = _sizes(shape)
        x = self.reshape((1,) * (len(shape) - self.dim()) + self.shape)
        grown = [a for a, size in enumerate(shape) if size != -1 and size != x.shape[a]]
        if any(x.shape[axis] != 1 for axis in grown):
            raise Untraceable("only an axis of size 1 expands")
        view = x._view(
            [shape[axis] if axis in grown else size for axis, size in enumerate(x.shape)],
            [0 if axis in grown else stride for axis, stride in enumerate(x.strides)],
        )
        return x._derived(view, lambda g: g.sum(grown, True, dtype=g.dtype)) if grown else x

    def expand_as(self, other: "TracedTensor") -> "TracedTensor":
        return self.expand(other.shape)

    def repeat_interleave(self, repeats: int, axis: int) -> "TracedTensor":
        axis %= self.dim()
        shape = *self.shape[: axis + 1], repeats, *self.shape[axis + 1 :]
        return self.unsqueeze(axis + 1).expand(shape).flatten(axis, axis + 1)

    def split_with_sizes(self, sizes: Sizes, axis: int = 0) -> tuple["TracedTensor", ...]:
        if sum(sizes) != self.shape[axis]:
            raise Untraceable("the pieces don't add up")
        shapes = tuple((*self.shape[:axis], size, *self.shape[axis + 1 :]) for size in sizes)
        pieces = tuple(
            self._view(shape, self.strides, start * self.strides[axis])
            for shape, start in zip(shapes, accumulate(sizes, initial=0), strict=False)
        )
        self.trace.differentiate(_joined, (self,), pieces, shapes, axis)
        return pieces

    def chunk(self, count: int) -> tuple["TracedTensor", ...]:
        return self.split_with_sizes((self.shape[0] // count,) * count)

    def unbind(self) -> tuple["TracedTensor", ...]:
        return tuple(piece.squeeze(0) for piece in self.chunk(int(self.shape[0])))

    def __getitem__(self, index: Any) -> "TracedTensor":
        x, axis = self, 0
        for item in index if isinstance(index, tuple) else (index,):
            if item is None:
                x, axis = x.unsqueeze(axis), axis + 1
            elif type(item) is int and item >= 0:
                x = x._narrow(axis, item, item + 1).squeeze(axis)
            elif type(item) is slice and item.step is None:
                end = x.shape[axis] if item.stop is None else item.stop
                x, axis = x._narrow(axis, item.start or 0, end), axis + 1
            else:
                raise Untraceable(f"a plan can't index by {item}")
        return x

    def _narrow(self, axis: int, start: Any, end: Any) -> "TracedTensor":
        if not 0 <= start < end <= self.shape[axis]:
            raise Untraceable("a slice is empty or overhangs")
        sizes = [size for size in (start, end - start, self.shape[axis] - end) if size != 0]
        return self if len(sizes) == 1 else self.split_with_sizes(tuple(sizes), axis)[start != 0]

    # Steps

    def result_of(
        self,
        shape: Sizes,
        dtype: torch.dtype,
        function: Callable[..., Any],
        /,
        *args: Any,
        **kw: Any,
    ) -> "TracedTensor":
        """Add a step that returns a new contiguous tensor."""
        storage = Storage(self.trace.new_name(), tuple(shape), layouts.dense_strides(shape))

        def step(writer: Writer) -> None:
            if not storage.is_dropped:
                writer.call(storage.name, function, args, kw)

        self.trace.shortcuts.use((args, *kw.values()))
        self.trace.steps.append(step)
        return TracedTensor(self.trace, storage, dtype)

    def written_by(self, function: Callable[..., Any], *args: Any, **kw: Any) -> "TracedTensor":
        """Add a step that writes to this tensor."""
        if wants_gradient(self, *(each for each in args if isinstance(each, TracedTensor))):
            raise Untraceable("a plan can't differentiate a change in place")
        self.trace.shortcuts.overwrite(self.storage)
        self.trace.call(None, function, *args, **kw)
        return self

    def new_empty(self, *shape: Any, dtype: torch.dtype | None = None) -> "TracedTensor":
        return self.new_permuted(_sizes(shape), None, dtype)

    def new_permuted(
        self, shape: Sizes, order: Sequence[int] | None, dtype: torch.dtype | None = None
    ) -> "TracedTensor":
        """As `torch.empty_permuted`."""
        trace, dtype, strides = self.trace, dtype or self.dtype, layouts.dense_strides(shape, order)
        name, options = trace.new_name(), {"dtype": dtype, "device": self.device}
        if trace.allocator:
            trace.steps.append(lambda w: w.allocate(name, trace.allocator, shape, strides, dtype))
        else:
            trace.steps.append(
                lambda w: w.allocate(name, torch.empty_strided, shape, strides, **options)
            )
        return TracedTensor(trace, Storage(name, shape, strides), dtype)

    def new_zeros(self, *shape: Any, dtype: torch.dtype | None = None) -> "TracedTensor":
        return self.trace.shortcuts.zeros(self.new_empty(*shape, dtype=dtype))

    def zero_(self) -> "TracedTensor":
        return self.written_by(torch.Tensor.zero_, self)

    def fill_(self, value: float) -> "TracedTensor":
        return self.written_by(torch.Tensor.fill_, self, value)

    def copy_(self, other: "TracedTensor") -> "TracedTensor":
        return self.written_by(torch.Tensor.copy_, self, other)

    def to(self, dtype: torch.dtype) -> "TracedTensor":
        return self if dtype == self.dtype else self._copied(dtype)

    def clone(self) -> "TracedTensor":
        return self._copied(self.dtype)

    def contiguous(self) -> "TracedTensor":
        return self if self.is_contiguous() else self._copied(self.dtype)

    def _copied(self, dtype: torch.dtype) -> "TracedTensor":
        """A contiguous copy. The tape casts each gradient to its tensor's dtype."""
        with torch.no_grad():
            copy: Any
            if not self.is_contiguous():
                copy = self.new_empty(self.shape, dtype=dtype).copy_(self)
            elif dtype == self.dtype:
                copy = self.result_of(self.shape, dtype, torch.clone, self)
            elif (copy := self.trace.shortcuts.cast(self, dtype)) is None:
                copy = self.result_of(self.shape, dtype, torch.Tensor.to, self, dtype)
        return self._derived(copy, lambda gradient: gradient)

    def sum(self, *args: Any, **kw: Any) -> "TracedTensor":
        return self.functions[torch.sum](self, *args, **kw)

    def __add__(self, other: "TracedTensor") -> "TracedTensor":
        return self.functions[torch.add](self, other)

    def __invert__(self) -> "TracedTensor":
        return self.functions[torch.bitwise_not](self)


def _sizes(given: tuple) -> Sizes:
    """Of a method that takes them one by one, or as one sequence."""
    return tuple(given[0]) if len(given) == 1 and isinstance(given[0], (tuple, list)) else given


def _joined(gradients: list, shapes: tuple, axis: int) -> tuple:
    like = next(gradient for gradient in gradients if gradient is not None)
    pairs = zip(gradients, shapes, strict=True)
    return (torch.cat([like.new_zeros(shape) if g is None else g for g, shape in pairs], axis),)


def is_traced(tensor: object) -> bool:
    return type(tensor) is TracedTensor
