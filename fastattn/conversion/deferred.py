"""A cache that is filled only if someone reads it. This module imports transformers.

By default a decoder returns its keys and values, also where it serves as an embedder or is being
trained. To fill them would keep it padded and without its plan.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache

from fastattn.internals import version_of
from fastattn.recognize.forms import Arguments, cache_of
from fastattn.recognize.watch import State

CHANGED = (
    "this cache is filled when it is first read, but its call had dropout, or its model or its "
    "inputs have changed since: pass use_cache=True to have it filled at once"
)
_STATE = frozenset(vars(DynamicCache()))


class DeferredCache(DynamicCache):
    """It becomes the `DynamicCache` of a second call, made in the same modes as the first."""

    def __init__(self, call: Callable[[], Any], is_same: Callable[[], bool]) -> None:
        self._deferred = call, is_same

    def __getattr__(self, name: str) -> Any:
        if name not in _STATE or "_deferred" not in vars(self):  # as accelerate's `dtype`
            raise AttributeError(name)
        self._fill()
        return getattr(self, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._fill()
        return self.__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return "DeferredCache()"

    def _fill(self) -> None:
        call, is_same = self._deferred
        if not is_same():
            raise RuntimeError(CHANGED)
        cache = cache_of(call())
        del self._deferred
        self.__class__ = type(cache)
        self.__dict__ = vars(cache)


def defer(
    arguments: Arguments, call: Callable[[], Any], device: str,
    states: list[tuple[nn.Module, State]], drops: bool,
) -> DeferredCache:  # fmt: skip
    """`states` are of the stack and its layers in the first call. With dropout, which it `drops`,
    no second call would give the same."""
    tensors = [each for each in arguments.values() if isinstance(each, Tensor)]
    # Inference tensors count no versions, so the tokens and masks among them are compared.
    kept = [(x, x.clone()) for x in tensors if x.is_inference() and not x.is_floating_point()]
    weights = [each for _, state in states for each in state.tensors()]
    tensors = [each for each in (*tensors, *weights) if not each.is_inference()]
    versions = list(map(version_of, tensors))
    records, infers = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def is_same() -> bool:
        return (
            not drops
            and versions == list(map(version_of, tensors))
            and all(state.holds(module, set()) for module, state in states)
            and all(torch.equal(*pair) for pair in kept)
        )

    def again() -> Any:
        with torch.inference_mode(infers), torch.set_grad_enabled(records):
            with torch.autocast(device, *autocast):
                return call()

    return DeferredCache(again, is_same)
