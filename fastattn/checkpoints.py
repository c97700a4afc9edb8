"""Which activation checkpoints are running their functions, for the first time or again.

Torch restores autocast and the random state for a recomputation, and has no hook for a setting of
ours. But each checkpoint has an object that is the same in both passes, and lies on the stack.
"""

import sys
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils import checkpoint

from fastattn import internals

Choice = TypeVar("Choice")

_FUNCTIONS = frozenset(("forward", "backward", "checkpoint", "unpack_hook"))


class Checkpoint(NamedTuple):
    state: Any
    recomputes: bool


class _Saver(NamedTuple):
    state: Any
    recomputes: bool
    saved: int  # tensors so far, in this pass


def may_be_running() -> bool:
    """It is quick. A reentrant checkpoint is an autograd function, in which forward mode is off."""
    return bool(
        internals.saved_tensors_hooks(False)
        or internals.graph_task_id() != -1
        or not (internals.is_forward_grad_enabled() or torch.is_inference_mode_enabled())
    )


def running() -> list[Checkpoint]:
    """This thread's, from the outermost. Any autograd function counts, as DeepSpeed's is one."""
    found = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name in _FUNCTIONS and (each := _checkpoint(frame)) is not None:
            found.append(each)
        frame = frame.f_back
    # The composable checkpoint is only a pair of module hooks, and leaves nothing on the stack.
    saver = _saver()
    if saver and not saver.recomputes and not any(saver.state is each.state for each in found):
        found.insert(0, Checkpoint(saver.state, recomputes=False))
    return found[::-1]


def as_at_first(choice: Choice) -> Choice:
    """`choice`, which decides what a call saves. In a recomputation it is the first pass's instead,
    since a non-reentrant checkpoint takes the same tensors twice, in the same order."""
    if (saver := _saver()) is None:
        return choice
    choices = vars(saver.state).setdefault("fastattn_choices", {})
    if saver.recomputes:
        return choices.get(saver.saved, choice)
    choices[saver.saved] = choice
    return choice


def _saver() -> _Saver | None:
    """The non-reentrant checkpoint whose hook gets the next tensor that is saved."""
    pack: Any = (internals.saved_tensors_hooks(False) or (None,))[0]
    pack = getattr(pack, "__wrapped__", pack)
    code = getattr(pack, "__code__", None)
    if code is None or code.co_filename != checkpoint.__file__ or not pack.__closure__:
        return None
    cells = dict(zip(code.co_freevars, pack.__closure__, strict=True))
    if "frame" in cells:
        state = cells["frame"].cell_contents
        return _Saver(state, False, len(state.weak_holders))
    if not cells.keys() >= {"target_frame_ref", "gid"}:
        return None
    state = cells["target_frame_ref"].cell_contents()
    return _Saver(state, True, state.recomp_counter[cells["gid"].cell_contents])


def _checkpoint(frame: FrameType) -> Checkpoint | None:
    code = frame.f_code
    if code.co_name in ("forward", "backward"):
        first = code.co_varnames[0] if code.co_argcount else ""
        if first == "self" and frame.f_back and not frame.f_back.f_code.co_name.startswith("apply"):
            return None  # a module's, whose locals would take long to read
        if isinstance(context := frame.f_locals.get(first), BackwardCFunction):
            return Checkpoint(context, code.co_name == "backward")
    elif code.co_filename == checkpoint.__file__:
        if code.co_name == "unpack_hook" and (state := frame.f_locals.get("frame")):
            return Checkpoint(state, recomputes=True)
        steps = getattr(frame.f_locals.get("gen"), "gi_frame", None)
        if steps is not None and (state := steps.f_locals.get("new_frame")):
            return Checkpoint(state, recomputes=False)
    return None
