"""Which submodules a layer may fuse. To fuse one is to skip its call, so nothing may hang on that.

Hooks, parameters and flags change over a module's life. A `Snapshot` tells whether any has.

A submodule is fused only while it is plain: exactly the stock type, with ordinary parameters, no
`forward` set on the instance, and no hook. Global hooks count, apart from `FlopCounterMode`'s. A
`device_map`'s hook doesn't count where it would move nothing.
"""

import copy
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from operator import is_, itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from fastattn.backend import is_dtensor
from fastattn.blocks.sharded import is_sharded, original_type, other_hooks
from fastattn.blocks.wrapped import only_moves_to
from fastattn.internals import GLOBAL_HOOKS, FakeTensor, FunctionalTensor, dict_version

# `functional_call` puts bare tensors in the parameters' place, and tracing puts its own.
ORDINARY = (nn.Parameter, type(None), Tensor, FakeTensor, FunctionalTensor)
_SIMPLE = (type(None), bool, int, float, str)
_PARAMETERS = itemgetter("_parameters")
# The tables of a module that say nothing of its call, or nothing that another table doesn't.
_IDLE = (
    "_non_persistent_buffers_set", "_state_dict_hooks", "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks", "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called", "_forward_pre_hooks_with_kwargs",
)  # fmt: skip
_REPLICAS_OWN = "_modules", "_parameters", "_buffers", "_former_parameters"


def _versions_see_attributes() -> bool:
    """Python 3.13.0 sets an attribute and leaves the version of the object's dict as it was."""
    probe = type("Probe", (), {})()
    probe.value = 0
    before = dict_version(vars(probe))
    probe.value = 1
    return dict_version(vars(probe)) != before


VERSIONS_SEE_ATTRIBUTES = _versions_see_attributes()


def why_called(
    module: Any, *types: type, ungathered: bool = False, idle: Callable[[Any], Any] | None = None,
    on: torch.device | None = None,
) -> str | None:  # fmt: skip
    """None if `module` is *plain*: exactly one of `types`, with ordinary parameters and no hooks.

    `ungathered` asks ahead of the call in which FSDP makes the parameters ordinary. `idle` tells
    the forward hooks that may be skipped. `on` is the inputs' device, if that is known: a
    `device_map`'s hook that would move them there may be skipped too.
    """
    if type(module) not in types:
        return f"it is a {_full_name(type(module))}, not a {_full_name(types[0])}"
    if module._forward_hooks or module._forward_pre_hooks:
        hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
        if idle is None or not all(map(idle, hooks)):
            return "it has a forward hook"
    if reason := _why_intercepted(module, on):
        return reason
    for name, parameter in module._parameters.items():
        if type(parameter) not in ORDINARY and not (ungathered and is_dtensor(parameter)):
            return f"its {name} is a {type(parameter).__name__}"
    return None


def _full_name(kind: type) -> str:
    """With its module, since an adapter's class is often named as the one that it replaces."""
    return f"{kind.__module__}.{kind.__qualname__}"


def is_plain(module: Any, *types: type) -> bool:
    # Torch 2.11 can't compile the name of a builtin's type, such as that of `F.gelu`.
    return type(module) in types and why_called(module, *types) is None


def is_only_sharded(module: Any, kind: type) -> bool:
    """Whether `module` was a plain `kind` until `fully_shard`, and has had no other change."""
    return (
        is_sharded(module)
        and original_type(module) is kind
        and not other_hooks(module._forward_hooks)
        and not other_hooks(module._forward_pre_hooks)
        and _why_intercepted(module) is None
    )


def _why_intercepted(module: nn.Module, on: torch.device | None = None) -> str | None:
    """By anything but forward hooks of its own."""
    if module._backward_hooks or module._backward_pre_hooks:
        return "it has a backward hook"
    if reason := why_hooked_globally():
        return reason
    if "forward" in module.__dict__ and not only_moves_to(module, on):
        return "its forward is set on the instance"
    return None


def why_hooked_globally() -> str | None:
    for hooks in GLOBAL_HOOKS:
        if hooks and not all(map(_only_watches, hooks.values())):
            return "a global hook is registered"
    return None


def _only_watches(hook: Any) -> bool:
    """As a FLOP counter's hooks do. To unfuse for them would change the dropout masks, even
    between a checkpoint's two passes."""
    return type(getattr(hook, "__self__", None)) is ModuleTracker


def inherits(module: nn.Module, method: str, owner: type) -> bool:
    """Whether `module`'s method is still `owner`'s: neither overridden nor set on the instance."""
    return getattr(type(module), method) is getattr(owner, method) and method not in module.__dict__


class Snapshot:
    """The class and every attribute of each module in a layer, its methods and the global hooks.

    It needn't know which of them a description read, so it can't overlook one. Of a tensor it keeps
    only the class: each call fetches the weights anew, and a plan has its own guards for them.
    """

    def __init__(
        self, layer: nn.Module, beside: dict[str, type], ends: Iterable[nn.Module] = ()
    ) -> None:
        """`beside` has the attributes that the layer is about to be given, with their classes.
        It doesn't look into `ends`."""
        modules = [module for _, module in layer.named_modules(memo=set(ends))]
        self._layer, self._children = weakref.ref(layer), modules[1:]
        self._types = list(map(type, modules))
        self._methods = dict(vars(type(layer)))
        self._parameters = [module._parameters for module in modules]
        self._filled = list(filter(None, self._parameters))
        self._empty: list[dict | set] = []
        self._names, self._classes = [*chain(*self._parameters)], self._weights_classes()
        self._states = [self._comparable(vars(module), depth=2) for module in modules]
        idle = {id(vars(module).get(name)) for module in modules for name in _IDLE}
        self._empty = [each for each in self._empty if id(each) not in idle]
        for state, parameters in zip(self._states, self._parameters, strict=True):
            state["_parameters"] = parameters  # which then equals itself at a glance
        self._states[0] |= {name: _AnyOf(kind) for name, kind in beside.items()}
        self._global_hooks = [self._comparable(hooks, depth=1) for hooks in GLOBAL_HOOKS]
        self._compared: _Versions | None = None

    def holds(self, layer: nn.Module) -> bool:
        modules = layer, *self._children
        states = [*map(vars, modules)]
        try:
            return (
                self._layer() is layer  # a shallow copy of a layer has its original's snapshot
                and self._types == [*map(type, modules)]
                and vars(type(layer)) == self._methods
                and not any(self._empty)
                and ((self._compared and self._compared.hold(states)) or self._compare(states))
                and self._classes == self._weights_classes()
                and self._global_hooks == GLOBAL_HOOKS
            )
        except (RuntimeError, TypeError, ValueError):  # a number has become a tensor or an array
            return False

    def _compare(self, states: list[dict]) -> bool:
        versions = _Versions(states, self._empty)  # first, in case a thread changes a module
        is_same = (
            all(map(is_, self._parameters, map(_PARAMETERS, states)))
            and self._states == states
            and self._names == [*chain(*self._parameters)]
        )
        self._compared = versions if is_same and VERSIONS_SEE_ATTRIBUTES else None
        return is_same

    def with_new_floats(self, layer: nn.Module) -> "Snapshot | None":
        """If only floats have changed, as a rate on a schedule does. It is quicker than anew."""
        updated = copy.copy(self)
        updated._states = [
            state | {name: each for name, each in vars(module).items() if type(each) is float}
            for state, module in zip(self._states, (layer, *self._children), strict=True)
        ]
        return updated if updated.holds(layer) else None

    def _weights_classes(self) -> list[type]:
        return [*map(type, chain(*map(dict.values, self._filled)))]

    def _comparable(self, value: Any, depth: int) -> Any:
        """What equals `value` until that changes, with no call of its own `__eq__`."""
        if _is_empty(value):  # most are, and identity is the fastest
            self._empty.append(value)
            return value
        if isinstance(value, dict) and depth:
            return {key: self._comparable(item, depth - 1) for key, item in value.copy().items()}
        if _is_copied(value):
            return value.copy()
        if isinstance(value, Tensor):
            return _AnyOf(type(value))
        if type(value) is partial:
            return _SameCall(value, self._comparable(value.keywords, depth=1))
        is_simple = type(value) in _SIMPLE or type(value).__eq__ is object.__eq__
        return value if is_simple else _Only(value)


class _Versions:
    """Tells that nothing was written to the modules' attributes, or to the tables and lists among
    them. That takes a fraction of the time that it takes to compare them."""

    def __init__(self, states: list[dict], known_empty: list) -> None:
        known, self._tables = set(map(id, known_empty)), []
        self._lists: list[list] = []
        self._empty: list[dict | set] = []  # from Python 3.12, filling one may leave its version
        values = [each for state in states for name, each in state.items() if name not in _IDLE]
        for _ in range(2):
            values = [each.keywords if type(each) is partial else each for each in values]
            values = [each for each in values if id(each) not in known]
            self._lists += filter(_is_copied, values)
            self._empty += filter(_is_empty, values)
            self._tables += (tables := [each for each in values if isinstance(each, dict)])
            values = [*chain(*map(dict.values, tables))]
        self._copies = [each.copy() for each in self._lists]
        self._versions = [*map(dict_version, states + self._tables)]

    def hold(self, states: list[dict]) -> bool:
        versions = [*map(dict_version, states + self._tables)]
        return versions == self._versions and self._lists == self._copies and not any(self._empty)


def _is_copied(value: Any) -> bool:
    return type(value) is list and all(type(item) in _SIMPLE for item in value)


def _is_empty(value: Any) -> bool:
    return isinstance(value, (dict, set)) and not value


class ReplicaSnapshot(Snapshot):
    """The same for all of a layer's `DataParallel` replicas, which are new modules at each step."""

    def __init__(self, layer: nn.Module) -> None:
        self._empty = []
        self._methods = dict(vars(type(layer)))
        self._states = [self._comparable(state, depth=2) for state in _shared_states(layer)]
        self._global_hooks = [self._comparable(hooks, depth=1) for hooks in GLOBAL_HOOKS]

    def holds(self, layer: nn.Module) -> bool:
        try:
            return (
                not any(self._empty)
                and vars(type(layer)) == self._methods
                and self._states == _shared_states(layer)
                and self._global_hooks == GLOBAL_HOOKS
            )
        except (RuntimeError, ValueError):  # a number has become a tensor or an array
            return False


def _shared_states(replica: nn.Module) -> list[dict]:
    """Each module's class and attributes, with names in place of the tables that are its own."""
    state = vars(replica)
    tables = {name: [*state.get(name, ())] for name in _REPLICAS_OWN}
    states = [{**state, **tables, "__class__": type(replica)}]
    for child in replica._modules.values():
        states += () if child is None else _shared_states(child)
    return states


class _AnyOf:
    __slots__ = ("kind",)

    def __init__(self, kind: type) -> None:
        self.kind = kind

    def __eq__(self, other: object) -> bool:
        return type(other) is self.kind


class _Only:
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return other is self.value


class _SameCall:
    __slots__ = ("call", "keywords")

    def __init__(self, call: partial, keywords: Any) -> None:
        self.call, self.keywords = call, keywords

    def __eq__(self, other: object) -> bool:
        return other is self.call and self.keywords == self.call.keywords
