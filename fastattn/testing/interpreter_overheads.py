"""Cuts the interpreter's own bookkeeping, which outweighs the arithmetic. No result changes."""

import dataclasses
from collections.abc import Callable
from functools import cache
from typing import Any

REMEMBERED_SCALARS = 2**18
# Methods of Triton's semantic layer whose result depends on their arguments alone.
SCALAR_OPERATIONS = (
    "add sub mul floordiv mod and_ or_ shl ashr lshr cast "
    "equal not_equal less_than less_equal greater_than greater_equal"
).split()


def shorten_overheads(interpreter: Any, tl: Any) -> None:
    # Every integer operation is repeated in 64 bits, for an assertion that is switched off.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    _patch_language_once(interpreter)
    _remember_types(interpreter, tl)
    _remember_scalars(interpreter, tl)


def _patch_language_once(interpreter: Any) -> None:
    """Every call of a helper patches the whole language again. Once a launch is enough."""
    patch_language, run = interpreter._patch_lang, interpreter.GridExecutor.__call__
    modules: set[str] = set()

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.fn.__module__ not in modules:
            modules.add(self.fn.__module__)
            patch_language(self.fn)
        return self.rewrite()(*args, **kwargs)

    def fresh_run(self: Any, *args: Any, **kwargs: Any) -> None:
        modules.clear()
        run(self, *args, **kwargs)

    interpreter.InterpretedFunction.__call__, interpreter.GridExecutor.__call__ = call, fresh_run


def _remember_types(interpreter: Any, tl: Any) -> None:
    """Every result works out its type, shape and NumPy dtype from scratch."""
    make_block, make_tensor = tl.block_type.__init__, tl.tensor.__init__
    blocks: dict[Any, dict[str, Any]] = {}
    tensors: dict[str, dict[str, Any]] = {}

    def block(self: Any, element: Any, shape: Any) -> None:
        key = element.name, *[getattr(size, "value", size) for size in shape]
        if key not in blocks:
            make_block(self, element, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def tensor(self: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    tl.block_type.__init__, tl.tensor.__init__ = block, tensor
    numpy_dtype = interpreter._get_np_dtype
    of_scalar = cache(numpy_dtype)
    interpreter._get_np_dtype = lambda type: (
        numpy_dtype(type) if type.scalar.is_ptr() else of_scalar(type.scalar)
    )


def _remember_scalars(interpreter: Any, tl: Any) -> None:
    """Every program repeats the integer arithmetic on sizes and ids, with all its type checks."""
    semantic = interpreter.interpreter_semantic
    results: dict[tuple, Any] = {}
    integers = {*tl.dtype.SINT_TYPES, *tl.dtype.UINT_TYPES}

    def remembering(name: str, operation: Callable[..., Any]) -> Callable[..., Any]:
        def remembered(*args: Any, **kwargs: Any) -> Any:
            parts: list[Any] = [name, *kwargs]
            for value in (*args, *kwargs.values()):
                kind = type(value)
                if kind is tl.tensor and value.type.name in integers:
                    data = value.handle.data
                    parts += value.type.name, data.dtype, data.shape, data.tobytes()
                elif kind is int or kind is bool or value is None:
                    parts += kind, value
                elif kind is tl.dtype:
                    parts += kind, value.name
                else:
                    return operation(*args, **kwargs)
            if (result := results.get(key := tuple(parts))) is None:
                if len(results) >= REMEMBERED_SCALARS:
                    results.clear()
                result = results[key] = operation(*args, **kwargs)
            return result

        return remembered

    for name in SCALAR_OPERATIONS:
        setattr(semantic, name, remembering(name, getattr(semantic, name)))
