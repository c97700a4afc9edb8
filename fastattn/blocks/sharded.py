"""What `fully_shard` and `parallelize_module` make of a module, told without importing them.

FSDP gives a module a class of its own, and hooks that gather its parameters for each call. Between
calls they are DTensors. Tensor parallelism leaves them DTensors throughout.
"""

from collections.abc import Callable
from copy import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fastattn.backend import is_dtensor

Module = TypeVar("Module", bound=nn.Module)

_FORWARD_HOOKS = "_forward_pre_hooks", "_forward_hooks"


def is_sharded(module: Any) -> bool:
    """Whether `fully_shard` was applied to this very module."""
    return hasattr(type(module), "reshard")


def original_type(module: Any) -> type:
    return type(module).__bases__[-1] if is_sharded(module) else type(module)


def other_hooks(hooks: dict[int, Any]) -> list[int]:
    """The keys of the hooks that aren't FSDP's."""
    sources = {key: getattr(hook, "__module__", None) or "" for key, hook in hooks.items()}
    return [key for key, name in sources.items() if not name.startswith("torch.distributed.fsdp.")]


def check_not_split(name: str, weight: Any) -> None:
    """For a weight that is about to be used, so that FSDP has had its chance to gather it."""
    if is_dtensor(weight):
        raise TypeError(
            f"{name} is a DTensor, but it has to be whole. Under tensor parallelism, split only a "
            "layer's linear1 and linear2. Under FSDP, call the module that you gave to fully_shard"
        )


def while_gathered(module: Any, compute: Callable[[], Tensor]) -> Tensor:
    """Use a sharded module's parameters once more, after its call and before the backward pass."""
    if not is_sharded(module):
        return compute()
    module.unshard()
    result = compute()
    if result.requires_grad:  # the backward pass frees them, but so may any call before it
        result.register_hook(lambda _: module.unshard())
    else:
        module.reshard()
    return result


def whole_copy(model: Module, leader: str) -> Module:
    """`model` as it was before `fully_shard`, for inference. Every rank has to call this.

    The copy has no collectives and keeps all other hooks. No hook casts between its parts, so all
    its weights take the dtype in which the parameter named `leader` is gathered.
    """
    if not any(map(is_sharded, model.modules())):
        return model
    # FSDP keeps what it gathers into, and training can't use an inference tensor.
    with torch.inference_mode(False), torch.no_grad():
        whole = _unsharded(model)
        dtype = whole.get_parameter(leader).dtype
        for module in whole.modules():
            for name, weight in module._parameters.items():
                if weight is not None and weight.is_floating_point():
                    module._parameters[name] = nn.Parameter(weight.to(dtype), requires_grad=False)
    return whole


def _unsharded(module: Any) -> Any:
    """Compiled code is left behind, since it is bound to the original."""
    if is_sharded(module):
        module.unshard()
    clone: Any = object.__new__(original_type(module))
    vars(clone).update(vars(module), _compiled_call_impl=None)
    for kind in _FORWARD_HOOKS:
        hooks = getattr(module, kind)
        vars(clone)[kind] = copy(hooks)
        for key in hooks.keys() - other_hooks(hooks):
            del vars(clone)[kind][key]
    clone._modules = {
        name: None if child is None else _unsharded(child)
        for name, child in module._modules.items()
    }
    clone._parameters = {
        name: None if weight is None else nn.Parameter(weight.clone(), requires_grad=False)
        for name, weight in module._parameters.items()
    }
    if is_sharded(module):
        module.reshard()
    return clone._modules.get("_orig_mod", clone)
