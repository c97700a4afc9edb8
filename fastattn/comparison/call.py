"""A model's inputs, and one pass over them."""

import copy
import dataclasses
import random
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastattn.checks.arguments import check_flag
from fastattn.internals import pytree


class Pass(NamedTuple):
    """A forward pass, by the names that a report uses."""

    outputs: dict[str, Tensor]
    leaves: dict[str, Tensor]  # the parameters and the inputs that want a gradient

    def gradients(self, incoming: dict[str, Tensor]) -> dict[str, Tensor]:
        names = [name for name in incoming if self.outputs[name].requires_grad]
        if not names or not self.leaves:
            return {}
        roots = [self.outputs[name] for name in names]
        seeds = [incoming[name].to(root) for name, root in zip(names, roots, strict=True)]
        torch.autograd.backward(roots, seeds)  # reentrant checkpointing refuses `autograd.grad`
        found = {}
        for name, leaf in self.leaves.items():
            found[name], leaf.grad = leaf.grad, None
        return {name: gradient for name, gradient in found.items() if gradient is not None}


class Call(NamedTuple):
    args: tuple
    kwargs: dict[str, Any]
    train: bool = True
    autocast: torch.dtype | None = None

    @classmethod
    def checked(cls, args: Any, kwargs: Any, train: bool, autocast: Any) -> "Call":
        if not isinstance(args, (tuple, list, Tensor)):
            hint = ": pass keyword arguments as kwargs" if isinstance(args, Mapping) else ""
            raise TypeError(f"args must be a tuple or a tensor, got {type(args).__name__}{hint}")
        if not isinstance(kwargs, Mapping | None):
            raise TypeError(f"kwargs must be a dict, got {type(kwargs).__name__}")
        check_flag("train", train)
        if not any(autocast is each for each in (None, torch.bfloat16, torch.float16)):
            raise ValueError(
                f"autocast must be torch.bfloat16, torch.float16 or None, got {autocast!r}"
            )
        args = (args,) if isinstance(args, Tensor) else tuple(args)
        return cls(args, dict(kwargs or {}), bool(train), autocast)

    def inputs(self) -> dict[str, Tensor]:
        return dict(tensors_in(self.args, "args")) | dict(tensors_in(self.kwargs, ""))

    def copied(self, wide: bool = False) -> "Call":
        """With inputs of its own, which a model may change. One tensor given twice stays one."""
        memo: dict[int, Any] = {}
        for tensor in self.inputs().values():
            dtype = torch.float64 if wide and tensor.is_floating_point() else tensor.dtype
            own = tensor.detach().to(dtype, copy=True)
            memo[id(tensor)] = own.requires_grad_(self.train and tensor.requires_grad)
        args, kwargs = copy.deepcopy((self.args, self.kwargs), memo)
        return self._replace(args=args, kwargs=kwargs)

    def forward(self, model: nn.Module) -> Pass:
        """The model gets containers of its own, to which it may add its results."""
        device, enabled = device_of(model, self), self.autocast is not None
        inputs = self.inputs()
        args, kwargs = copy.deepcopy((self.args, self.kwargs), {id(t): t for t in inputs.values()})
        with (
            torch.set_grad_enabled(self.train),
            torch.autocast(device.type, self.autocast, enabled),
        ):
            result = model(*args, **kwargs)
        leaves = dict(model.named_parameters()) | inputs
        wanted = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
        return Pass({name: as_real(t) for name, t in tensors_in(result, "output")}, wanted)


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)


def tensors_in(tree: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """Each tensor with its path, such as "output.logits"."""
    for keys, leaf in pytree.tree_leaves_with_path(tree, is_leaf=lambda node: not _is_plain(node)):
        path = name + "".join(f".{k.key}" if hasattr(k, "key") else str(k) for k in keys)
        if isinstance(leaf, Tensor):
            yield path.removeprefix("."), leaf
        elif isinstance(leaf, (Mapping, tuple, list)):  # of a class that pytree may not know
            yield from tensors_in(dict(leaf) if isinstance(leaf, Mapping) else list(leaf), path)
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            fields = {field.name: getattr(leaf, field.name) for field in dataclasses.fields(leaf)}
            yield from tensors_in(fields, path)


def _is_plain(node: Any) -> bool:
    """Other classes may be registered with pytree too, as transformers' caches are for export."""
    return type(node) in (tuple, list, dict) or pytree.is_namedtuple_instance(node)


def device_of(model: nn.Module, call: Call) -> torch.device:
    first = next(chain(model.parameters(), call.inputs().values()), None)
    return torch.device("cpu") if first is None else first.device
