"""Triton's CPU interpreter, made to catch more of what a GPU would, and to count work.

    python -m fastattn.testing.strict_interpreter script.py [args...]

or call `install()` before any kernel is imported, or use `running()` for one block. On top of
TRITON_INTERPRET=1:

- bfloat16 dots, arithmetic and casts are right (the stock interpreter does integer arithmetic
  on the raw bits, and truncates where the GPU rounds);
- a float32 dot at Triton's default precision loses the bits that tf32 loses;
- a load, store or atomic outside the launch's tensors raises;
- two programs of one launch storing to the same address raises;
- a masked load without `other` gives NaN or junk, not a friendly zero;
- `tl.maximum` and `tl.minimum` drop a NaN unless they are asked to keep it;
- a float argument is a float32 scalar, as in a compiled kernel;
- dot operands under 16 along K, and grids past CUDA's limits, raise;
- launches, dot FLOPs and bytes are counted, which shows whether tiles are really skipped.

It cannot see a compiler bug, a race between the threads of one program, one program reading
another's store, a misspelled launch option, or a time.
"""

from __future__ import annotations

import math
import os
import runpy
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import pairwise
from types import ModuleType
from typing import Any

import numpy as np
import torch

from fastattn import internals
from fastattn.testing.interpreter_overheads import shorten_overheads

GRID_LIMITS = (2**31 - 1, 65535, 65535)

# Kernel name -> launches, dot_flops, bytes_loaded, bytes_stored. Clear it between measurements.
work: defaultdict[str, Counter[str]] = defaultdict(Counter)
_is_skipping = ContextVar("is_skipping", default=False)


@contextmanager
def skipping() -> Iterator[None]:
    """This thread's launches do nothing, for counts that depend on no value."""
    token = _is_skipping.set(True)
    try:
        yield
    finally:
        _is_skipping.reset(token)


def total(figure: str) -> int:
    return sum(counts[figure] for counts in work.values())


def _widen(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _round(values: np.ndarray) -> np.ndarray:
    rounded = torch.from_numpy(np.array(values, dtype=np.float32)).bfloat16()
    return rounded.view(torch.uint16).numpy()


def _truncate_to_tf32(values: np.ndarray) -> np.ndarray:
    return (np.ascontiguousarray(values).view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    for leaf in internals.pytree.tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif hasattr(leaf, "block_shape"):  # a host-side tensor descriptor
            yield leaf.base


def _on_grid(offsets: np.ndarray, axes: list[tuple[int, int]]) -> bool:
    """Whether byte offsets hit a view's own elements, not the gaps between them."""
    if all(s * n == t for (s, n), (t, _) in pairwise(axes)) or any(
        s * n > t for (s, n), (t, _) in pairwise(axes)
    ):
        return True  # no gaps, or axes that interleave
    for stride, size in reversed(axes):
        index, offsets = np.divmod(offsets, stride)
        if index.max() >= size:
            return False
    return True


def _distinct(parts: list[np.ndarray]) -> np.ndarray:
    """As `np.unique`, which hashes, and is far slower on addresses that are nearly sorted."""
    values = np.sort(np.concatenate(parts), kind="stable")
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])


class _Launch:
    """The memory that one launch may touch, and which program stored where."""

    def __init__(self, name: str, arguments: list[Any]) -> None:
        self.counts = work[name]
        self.counts["launches"] += 1
        self.name = name
        self.spans = []
        for tensor in _tensors(arguments):
            if tensor.numel():
                last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
                start = tensor.data_ptr()
                size = tensor.element_size()
                steps = zip(tensor.stride(), tensor.shape, strict=True)
                axes = [(s * size, n) for s, n in steps if s and n > 1]
                self.spans.append((start, start + last * size, [(1, size), *sorted(axes)]))
        self.stored: defaultdict[Any, list[np.ndarray]] = defaultdict(list)

    def touch(self, pointers: Any, mask: Any, figure: str) -> np.ndarray:
        active = mask if isinstance(mask, np.ndarray) else mask.data
        addresses = pointers.data[np.broadcast_to(active, pointers.data.shape).astype(bool)]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            if not any(
                start <= low and high <= end and _on_grid(addresses - start, axes)
                for start, end, axes in self.spans
            ):
                raise IndexError(f"{self.name}: access outside every tensor argument")
        width = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        self.counts[figure] += addresses.size * width
        return addresses

    def check_races(self) -> None:
        owned = [_distinct(stores) for stores in self.stored.values()]
        if owned and _distinct(owned).size < sum(part.size for part in owned):
            raise RuntimeError(f"{self.name}: two programs store to the same address")


def _patch_numerics(interpreter: Any, tl: Any) -> None:
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, dot = builder.cast_impl, builder.create_dot

    def is_bf16(value: Any) -> bool:
        return isinstance(value, handle) and value.dtype.scalar.name == "bf16"

    def wide(value: Any) -> Any:
        return handle(_widen(value.data), tl.float32) if is_bf16(value) else value

    def in_float32(operation: Any) -> Any:
        def widened(self: Any, first: Any, *rest: Any) -> Any:
            result = operation(self, wide(first), *map(wide, rest))
            if result.data.dtype == np.bool_:  # a comparison is labelled with its operands' dtype
                return handle(result.data, tl.int1)
            return handle(_round(result.data), tl.bfloat16) if is_bf16(first) else result

        return widened

    def cast_impl(self: Any, source: Any, to: Any) -> Any:
        if to.scalar == tl.bfloat16:
            return handle(_round(wide(source).data), tl.bfloat16)
        return cast(self, wide(source), to)

    def create_dot(self: Any, a: Any, b: Any, into: Any, precision: Any, *rest: Any) -> Any:
        if a.dtype.scalar == tl.float32 and precision.name == "TF32":
            a, b = (handle(_truncate_to_tf32(x.data), tl.float32) for x in (a, b))
        if not a.dtype.scalar.is_floating():
            return dot(self, a, b, into, precision, *rest)
        # Summed in float64: BLAS rounds A B and B^T A^T differently, and a GPU doesn't.
        total = wide(a).data.astype(np.float64) @ wide(b).data.astype(np.float64) + into.data
        return handle(total.astype(into.data.dtype), into.dtype.scalar)

    for name in ("unary_op", "binary_op", "create_fma", "create_clampf"):
        setattr(builder, name, in_float32(getattr(builder, name)))
    builder.cast_impl, builder.create_dot = cast_impl, create_dot
    builder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    builder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)
    builder.get_bf16 = lambda self, value: handle(_round(np.array([value])), tl.bfloat16)
    check_tensor = interpreter.ReduceScanOpInterface.check_tensor

    def no_bf16(self: Any, inputs: Any) -> None:
        check_tensor(self, inputs)
        if any(values.dtype == tl.bfloat16 for values in inputs):
            raise TypeError("reduction or scan over bfloat16: cast to float32 first")

    interpreter.ReduceScanOpInterface.check_tensor = no_bf16


def _patch_checks(interpreter: Any, tl: Any) -> None:
    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    load, store = builder.create_masked_load, builder.create_masked_store
    atomic, dot, set_grid = builder.create_atomic_rmw, builder.create_dot, builder.set_grid_dim
    run = executor.__call__
    launch = _Launch("", [])
    work.clear()

    def checked_run(self: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal launch
        if _is_skipping.get():
            return
        # A dispatch mode would take the interpreter's own copies for the program's.
        with internals.without_dispatch_modes(), np.errstate(all="ignore"):
            launch = _Launch(self.fn.__name__, [*args, *kwargs.values()])
            run(self, *args, **kwargs)
        launch.check_races()

    def checked_load(self: Any, pointers: Any, mask: Any, other: Any, *rest: Any, **kw: Any) -> Any:
        launch.touch(pointers, mask, "bytes_loaded")
        dtype = pointers.get_element_ty()
        if pointers.data.size == 1:
            pass  # the interpreter takes an `other` of a single zero for none, and gives zero
        elif other is None and dtype.is_floating():
            nans = np.full(pointers.data.shape, np.nan, dtype=np.float32)
            other = self.cast_impl(interpreter.TensorHandle(nans, tl.float32), dtype)
        elif other is None and dtype.is_int():
            junk = np.resize(np.array([0, 127], np.int32), pointers.data.shape)
            other = self.cast_impl(interpreter.TensorHandle(junk, tl.int32), dtype)
        return load(self, pointers, mask, other, *rest, **kw)

    def checked_store(self: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        launch.stored[self.grid_idx].append(launch.touch(pointers, mask, "bytes_stored"))
        return store(self, pointers, value, mask, *rest)

    def checked_atomic(self: Any, op: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        launch.touch(pointers, mask, "bytes_stored")
        return atomic(self, op, pointers, value, mask, *rest)

    def counted_dot(self: Any, a: Any, b: Any, *rest: Any) -> Any:
        if a.data.shape[-1] < 16:
            raise ValueError(f"{launch.name}: tl.dot needs K >= 16 on a GPU")
        launch.counts["dot_flops"] += 2 * math.prod(a.data.shape) * b.data.shape[-1]
        return dot(self, a, b, *rest)

    def checked_grid(self: Any, *grid: int) -> None:
        if any(size > limit for size, limit in zip(grid, GRID_LIMITS, strict=True)):
            raise RuntimeError(f"{launch.name}: grid {grid} exceeds {GRID_LIMITS}")
        set_grid(self, *grid)

    executor.__call__ = checked_run
    builder.create_masked_load, builder.create_masked_store = checked_load, checked_store
    builder.create_atomic_rmw, builder.create_dot = checked_atomic, counted_dot
    builder.set_grid_dim = checked_grid


def _patch_library(interpreter: Any) -> None:
    """Jit functions that were imported earlier, such as `tl.sum`, await a compiler."""
    from triton import JITFunction

    interpreted = cache(interpreter.InterpretedFunction)
    JITFunction.__call__ = lambda self, *args, **kwargs: interpreted(self.fn)(*args, **kwargs)
    JITFunction.run = lambda self, *args, **kwargs: interpreted(self.fn).run(*args, **kwargs)


def _patch_scalars(interpreter: Any) -> None:
    """Triton 3.6 calls int() on one-element arrays for loop bounds, which NumPy 2.4 refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patched(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patched


def _patch_arguments(interpreter: Any, tl: Any) -> None:
    """On a GPU a float argument is a float32 scalar, and a bool argument an int1."""
    convert = interpreter._implicit_cvt

    def converted(value: Any) -> Any:
        if isinstance(value, int) and 2**31 <= value < 2**32:  # an int64, but held in a uint32
            return tl.tensor(interpreter.TensorHandle(np.array([value]), tl.int64), tl.int64)
        if not isinstance(value, (bool, float)):
            return convert(value)
        held, dtype = (np.bool_, tl.int1) if isinstance(value, bool) else (np.float32, tl.float32)
        return tl.tensor(interpreter.TensorHandle(np.array([value], held), dtype), dtype)

    interpreter._implicit_cvt = converted


_installed = False
_switching = threading.RLock()


def install() -> None:
    """Interpret every later Triton launch of this process. A second call does nothing."""
    global _installed
    if _installed:
        return
    if "fastattn.kernels.common.views" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError("call install() before importing a kernel")
    os.environ["TRITON_INTERPRET"] = "1"
    _patch()
    _installed = True


@contextmanager
def running() -> Iterator[None]:
    """Interpret the launches in the block, on every thread, and then leave Triton as it was."""
    import triton.language as tl
    from triton import JITFunction
    from triton.runtime import interpreter

    from fastattn.kernels.common import launching
    from fastattn.plans.plan import forget

    with _switching:
        if _installed or launching.is_interpreting:
            yield
            return
        # Whatever `_patch` changes, and the interpreter itself as it calls a helper.
        patched = (
            JITFunction, tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.block_type,
            tl.core.tensor_descriptor_base, interpreter, interpreter.InterpreterBuilder,
            interpreter.InterpretedFunction, interpreter.GridExecutor,
            interpreter.ReduceScanOpInterface, interpreter.interpreter_builder,
            interpreter.interpreter_semantic,
        )  # fmt: skip
        with ExitStack() as undo:
            for owner in patched:
                undo.callback(_restore, owner, dict(vars(owner)))
            undo.callback(forget)  # a plan holds its launches, interpreted or compiled
            undo.callback(setattr, launching, "is_interpreting", False)
            forget()
            _patch()
            launching.is_interpreting = True
            yield


def _restore(owner: Any, attributes: dict[str, Any]) -> None:
    for name, value in dict(vars(owner)).items():
        if name not in attributes:
            if not isinstance(value, ModuleType):  # a submodule that was imported meanwhile
                delattr(owner, name)
        elif value is not attributes[name]:
            setattr(owner, name, attributes[name])


def _patch() -> None:
    import triton.language as tl
    from triton.runtime import interpreter

    _patch_library(interpreter)
    _patch_scalars(interpreter)
    _patch_arguments(interpreter, tl)
    _patch_numerics(interpreter, tl)
    _patch_checks(interpreter, tl)
    shorten_overheads(interpreter, tl)


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    install()
    sys.argv = sys.argv[1:]
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        for name, counts in work.items():
            print(f"{name}: " + ", ".join(f"{figure} {n:,}" for figure, n in counts.items()))


if __name__ == "__main__":
    from fastattn.testing import strict_interpreter  # one copy of `work`, shared with the script

    strict_interpreter.main()
