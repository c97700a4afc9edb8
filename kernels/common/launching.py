"""All that touches Triton's internals: its driver, its compile keys and its compiled launcher."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from fastattn.kernels.common.toolchain import advice
from fastattn.plans.floats import Float
from fastattn.plans.sizes import Size, value_of
from fastattn.plans.tensors import TracedTensor
from fastattn.plans.trace import Trace, Untraceable, Writer
from fastattn.plans.trees import mapped

REMEMBERED_CALLS = 8192
_compiled: dict[tuple, Any] = {}
# While one thread loads a kernel, another would find its launcher there and its handle missing.
_loading = threading.RLock()
_requested: set[tuple] = set()  # the specialisations that plans have asked for

# Each is called with the name of every kernel that is launched, and its grid.
observers: list[Callable[[str, tuple], None]] = []
is_interpreting = False  # for the length of a `strict_interpreter.running()`


def interprets() -> bool:
    return is_interpreting or triton.knobs.runtime.interpret


def _compiles(kernel: Any) -> bool:
    return isinstance(kernel, triton.JITFunction) and not is_interpreting


def driver_for(device: torch.device) -> Any:
    """Triton's driver, provided that it can reach tensors on `device`."""
    try:
        driver = triton.runtime.driver.active
    except Exception as error:
        if device.type == "cuda":
            raise ValueError(f"the triton backend can't run. {advice(error)}") from error
        driver = None  # no GPU
    if driver is None or not _reaches(driver, device):
        raise ValueError(
            f"the triton backend can't run tensors on {device}: move them to an NVIDIA GPU, or "
            "call fastattn.testing.strict_interpreter.install() first to interpret the kernels"
        )
    return driver


@cache
def _reaches(driver: Any, device: torch.device) -> bool:
    return driver.get_active_torch_device().type == device.type


def made_current(device: torch.device) -> AbstractContextManager[Any]:
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        return torch.cuda.device(device)
    return nullcontext()


def descriptor(matrix: Any, block: list[int]) -> TensorDescriptor:
    """For TMA. Triton encodes it before it binds a CUDA context, which a thread lacks if all of its
    tensors came from torch's cache. Switching to another device binds one anyway."""
    if matrix.is_cuda and matrix.device.index == torch.cuda.current_device():
        torch.cuda.set_device(matrix.device.index)
    return TensorDescriptor.from_tensor(matrix, block)


def _announce(name: str, grid: tuple) -> None:
    for observer in observers:
        observer(name, grid)


# A launch outside a plan


def launch_now(kernel: Any, grid: tuple, device: torch.device, args: tuple, options: dict) -> None:
    """Triton takes several times as long to find the compiled kernel as to launch it. A call that
    differs from an earlier one only in its tensors' addresses goes straight to the same kernel."""
    _announce(kernel.fn.__name__, grid)
    with made_current(device):
        if not _compiles(kernel):
            kernel[grid](*args, **options)
            return
        key = kernel.fn, device, driver_for(device), _key(args), *options, _key(options.values())
        if (compiled := _compiled.get(key)) is not None:
            named = [options[name] for name in kernel.arg_names[len(args) :]]
            padded_grid = *grid, 1, 1
            compiled[padded_grid](*args, *named)
            return
        if len(_compiled) >= REMEMBERED_CALLS:
            _compiled.clear()
        with _loading:
            _compiled[key] = kernel[grid](*args, **options, enable_fp_fusion=True)


def _key(values: Iterable[Any]) -> tuple:
    """All that Triton could compile differently for. Of a tensor, its dtype and alignment."""
    return tuple([v if v is None or type(v) is int else _KEYS[type(v)](v) for v in values])


class _KeysByType(dict[type, Callable[[Any], Any]]):
    def __missing__(self, kind: type) -> Callable[[Any], Any]:
        if issubclass(kind, torch.Tensor):
            self[kind] = lambda tensor: (tensor.dtype, tensor.data_ptr() % 16)
        elif issubclass(kind, tuple):
            self[kind] = _key
        elif issubclass(kind, tl.constexpr):
            self[kind] = attrgetter("value")
        elif issubclass(kind, TensorDescriptor):
            self[kind] = lambda descriptor: (descriptor.base.dtype, *descriptor.block_shape)
        else:
            self[kind] = lambda value: (kind, value)  # or 1.0 and True would pass for 1
        return self[kind]


_KEYS = _KeysByType()


# A launch inside a plan


def launch_later(trace: Trace, kernel: Any, grid: tuple, args: tuple, options: dict) -> None:
    """Add the launch to `trace`, with guards for all that Triton compiles it differently for."""
    options = {name: int(v) if type(v) is Size else v for name, v in options.items()}
    trace.shortcuts.use(mapped(lambda leaf: leaf.base if _is_descriptor(leaf) else leaf, args))
    is_bound = _compiles(kernel)
    if is_bound:
        _, is_profiled = trace.assume(_context)
        is_bound = not is_profiled
    if not is_bound:  # the interpreter and Triton's launch hooks need the tensors themselves
        args = mapped(lambda leaf: _Descriptor(leaf) if _is_descriptor(leaf) else leaf, args)
        unbound = partial(_launch_unbound, kernel, trace.device, options)
        trace.steps.append(lambda writer: writer.call(None, unbound, (grid, args), {}))
        return
    examples = [
        mapped(partial(_example, not parameter.do_not_specialize), argument)
        for parameter, argument in zip(kernel.params, args, strict=False)
    ]
    trace.uncompiled.append(launch := _Launch(kernel, examples, options))
    trace.steps.append(partial(_write_bound, trace, launch, grid, args))


def _context() -> tuple:
    hooks = triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook
    is_profiled = bool(getattr(hooks[0], "calls", hooks[0]) or getattr(hooks[1], "calls", hooks[1]))
    return triton.runtime.driver.active, is_profiled


def _launch_unbound(kernel: Any, device: Any, options: dict, grid: tuple, args: tuple) -> None:
    launch_now(kernel, grid, device, args, options)


def _is_descriptor(leaf: Any) -> bool:
    return isinstance(leaf, TensorDescriptor)


class _Descriptor:
    def __init__(self, traced: TensorDescriptor) -> None:
        self.arguments = traced.base, traced.block_shape

    def source(self, writer: Writer) -> str:
        return f"{writer.constant(descriptor)}{writer.value(self.arguments)}"


class _Pointer:
    """What Triton's compiler looks at in a tensor."""

    def __init__(self, tensor: TracedTensor) -> None:
        self.dtype, self._address = tensor.dtype, 0 if tensor.data_ptr() % 16 == 0 else 1
        self.storage = tensor.storage

    def data_ptr(self) -> int:
        return self._address


def _example(is_specialized: bool, leaf: Any) -> Any:
    """A value that compiles as `leaf` does. Each comparison here leaves its guard."""
    if isinstance(leaf, TracedTensor):
        return _Pointer(leaf)
    if _is_descriptor(leaf):
        sizes = (mapped(value_of, list(each)) for each in (leaf.shape, leaf.strides))
        return TensorDescriptor(_Pointer(leaf.base), *sizes, leaf.block_shape)
    if isinstance(leaf, torch.Tensor):
        raise Untraceable("a tensor that is no argument would be baked into the plan")
    if type(leaf) is Size:
        _ = leaf < 2**31, leaf >= -(2**31)
        _ = is_specialized and (leaf == 1, leaf % 2 == 0 and leaf % 16 == 0)
    return leaf.value if type(leaf) in (Size, Float) else leaf


class _Launch(NamedTuple):
    kernel: Any
    examples: list
    options: dict

    def compile(self, device: torch.device) -> Any:
        with made_current(device):
            options = self.options | {"enable_fp_fusion": True}
            return self.kernel.run(*self._arguments(), grid=(1,), warmup=True, **options)

    def specialisation(self, index: int) -> tuple:
        bind = self.kernel.device_caches[index][-1]
        return self.kernel.fn, index, str(bind(*self._arguments(), **self.options)[1:])

    def _arguments(self) -> list:
        """Only the end of a trace tells which of its buffers nothing reads."""
        return [None if type(e) is _Pointer and e.storage.is_dropped else e for e in self.examples]


def _compile_together(launches: list[_Launch], device: torch.device, index: int) -> None:
    """Fill Triton's cache, with a thread for each new kernel. Its passes and ptxas free the GIL.

    A real error comes again when the kernel is loaded, and one that threads cause doesn't: Python
    3.11 can fail to parse two sources at once. Triton's own `AsyncCompileMode` would cache both.
    """
    new = {each.specialisation(index): each for each in launches}
    new = {key: each for key, each in new.items() if key not in _requested}
    _requested.update(new)
    if len(new) > 1:
        with ThreadPoolExecutor() as threads:
            for each in new.values():
                threads.submit(each.compile, device)


def _loaded(trace: Trace, launch: _Launch, index: int) -> Any:
    try:
        with _loading:
            _compile_together(trace.uncompiled, trace.device, index)
            trace.uncompiled.clear()
            compiled = launch.compile(trace.device)
            _ = compiled.run  # which loads it
    except triton.TritonError as error:
        raise Untraceable(f"a kernel doesn't compile: {error}") from error
    return compiled


def _write_bound(trace: Trace, launch: _Launch, grid: tuple, args: tuple, writer: Writer) -> None:
    """One call of the compiled launcher, with addresses and integers."""

    def raw(value: Any) -> str:
        if isinstance(value, TracedTensor):
            return value.address(writer)
        if isinstance(value, tuple):
            return f"({''.join(f'{raw(item)}, ' for item in value)})"
        if _is_descriptor(value):
            return _Descriptor(value).source(writer)
        return "None" if isinstance(value, tl.constexpr) else writer.value(value)

    kernel = launch.kernel
    driver, name = driver_for(trace.device), kernel.fn.__name__
    with made_current(trace.device):
        index = driver.get_current_device()
        compiled = _loaded(trace, launch, index)
    launcher = writer.constant(compiled.run, name)
    writer.constant(compiled)  # it is unloaded once nothing holds it
    stream = writer.variable("stream", f"{writer.constant(driver.get_current_stream)}({index})")
    handles = writer.constant(compiled.function), writer.constant(compiled.packed_metadata)
    sizes = ", ".join(map(writer.value, (*grid, 1, 1)[:3]))
    arguments = *map(raw, args), *["None"] * (len(kernel.params) - len(args))
    writer.line(
        f"{launcher}({sizes}, {stream}, {', '.join((*handles, *['None'] * 3, *arguments))})"
    )
    listeners, announce = writer.constant(observers), writer.constant(_announce)
    writer.line(f"if {listeners}: {announce}({name!r}, {writer.value(grid)})")
