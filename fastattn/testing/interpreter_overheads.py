"""Cuts the interpreter's own bookkeeping, which outweighs the arithmetic. No result changes."""

import dataclasses
from functools import cache
from typing import Any


def shorten_overheads(interpreter: Any, tl: Any) -> None:
    # Every integer operation is repeated in 64 bits, for an assertion that is switched off.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    _patch_language_once(interpreter)
    _remember_types(interpreter, tl)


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
