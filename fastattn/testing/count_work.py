"""Count what a piece of PyTorch and Triton code would ask of a GPU, on a CPU.

    strict_interpreter.install()
    with count_work.count() as cost:
        layer(x).backward(gradient)
    print(cost)

Run as a module, it prints the figures of a stock `nn.TransformerEncoderLayer` and of ours. They are
counts, not times. A PyTorch operator counts as one launch, whatever it does inside. The CPU's
fused attention counts no FLOPs, and `saved_bytes` holds for one step only.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch

from fastattn import internals
from fastattn.internals import TorchDispatchMode, pytree, storage_id
from fastattn.plans.plan import counting
from fastattn.testing import strict_interpreter

NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "detach", "lift_fresh", "is_", "sym_")
SAME_MATMUL = {"addmm_": "addmm", "baddbmm_": "baddbmm", "_addmm_activation": "addmm"}
HOST_SYNCS = (
    "_local_scalar_dense",
    "nonzero",
    "equal",
    "masked_select",
    "_unique2",
    "repeat_interleave",
)
DRAWS_A_MASK = ("empty_like", "bernoulli_", "div_")  # in the CPU's dropout
COMPOSITE = internals.DispatchKey.CompositeImplicitAutograd
CPU_KERNEL = internals.DispatchKeySet(internals.DispatchKey.CPU)


@dataclass
class Cost:
    launches: Counter[str] = field(default_factory=Counter)
    matmul_flops: int = 0
    other_bytes: int = 0  # read and written by the launches that multiply no matrices
    saved_bytes: int = 0  # kept for the backward pass, parameters aside
    peak_bytes: int = 0  # the most that was allocated at once inside the block
    host_reads: int = 0  # operators that would make the CPU wait for the GPU


class _Operators(TorchDispatchMode):
    def __init__(self, cost: Cost) -> None:
        from torch.utils.flop_counter import flop_registry  # late: it imports Triton

        super().__init__()
        self.cost = cost
        self.formulas = flop_registry
        self.live: dict[int, int] = {}
        self.masks: dict[int, str] = {}  # dropout's, each with the launch that reads it next
        self.latest: tuple[str, ...] = ()  # the last three operators

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace not in ("aten", "prim"):  # a custom operator: count what it does inside
            with self:
                return op.redispatch(CPU_KERNEL, *args, **kwargs)
        if op.namespace == "aten" and internals.has_kernel(op.name(), COMPOSITE):
            with self:  # inside a custom operator, `linear` and `reshape` arrive whole
                return internals.call_kernel(op, COMPOSITE, *args, **kwargs)
        if op is torch.ops.aten.addmm.dtype_out and kwargs["out"].is_meta:
            result = kwargs["out"]  # torch 2.11 has no meta kernel for it
        else:
            result = op(*args, **kwargs)
        inputs, outputs = (
            [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
            for tree in ((args, kwargs), result)
        )
        self._track_allocations(inputs, outputs)
        name = op.overloadpacket.__name__
        self.latest = *self.latest[-2:], name
        view = op.is_view or torch.Tag.inplace_view in op.tags
        if view or op.namespace == "prim" or name.startswith(NO_KERNEL):
            return result
        if (launch := self._as_on_gpu(name, inputs)) is None:
            return result
        self.cost.launches[launch] += 1
        self.cost.host_reads += name in HOST_SYNCS or (
            name == "index" and any(t.dtype == torch.bool for t in inputs[1:])
        )
        if formula := self.formulas.get(getattr(torch.ops.aten, SAME_MATMUL.get(name, name))):
            self.cost.matmul_flops += formula(*_operands(name, args), **kwargs, out_val=result)
        elif "attention" not in name:
            if "out" in kwargs:
                inputs = [t for t in inputs if t is not kwargs["out"]]
            elif name in ("copy_", "zero_", "fill_", "new_zeros") or name.endswith("_like"):
                inputs = inputs[1:]  # written, or only looked at for its shape
            self.cost.other_bytes += sum(map(self._moved_bytes, inputs + outputs))
        return result

    def stored_bytes(self, tensor: torch.Tensor) -> int:
        is_mask = storage_id(tensor) in self.masks
        return tensor.numel() if is_mask else tensor.untyped_storage().nbytes()

    def _moved_bytes(self, tensor: torch.Tensor) -> int:
        return tensor.numel() * (1 if storage_id(tensor) in self.masks else tensor.element_size())

    def _as_on_gpu(self, name: str, inputs: list[torch.Tensor]) -> str | None:
        """A GPU's dropout is one launch, which keeps a bool mask. The CPU draws a float mask, and
        multiplies by it. This gives the GPU's name for an operator, if it has one."""
        if self.latest == DRAWS_A_MASK and not (drawn := inputs[0]).is_cuda:
            self.cost.launches -= Counter(["bernoulli_"])
            self.cost.other_bytes -= 2 * self._moved_bytes(drawn)
            mask = storage_id(drawn)
            self.masks[mask], self.live[mask] = "native_dropout", drawn.numel()
            weakref.finalize(drawn.untyped_storage(), self.masks.pop, mask, None)
            return None
        if name in ("mul", "mul_") and (mask := storage_id(inputs[-1])) in self.masks:
            name, self.masks[mask] = self.masks[mask], "native_dropout_backward"
        return name

    def _track_allocations(self, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        old = set(map(storage_id, inputs))
        for tensor in outputs:
            if (address := storage_id(tensor)) not in old and address not in self.live:
                self.live[address] = self.stored_bytes(tensor)
                weakref.finalize(tensor.untyped_storage(), self.live.pop, address, None)
        self.cost.peak_bytes = max(self.cost.peak_bytes, sum(self.live.values()))


def _operands(name: str, args: tuple) -> Iterator[Any]:
    """Torch's FLOP formulas take no `out_dtype`, and in 2.11 no grouped heads."""
    for each in args:
        if name.startswith("_scaled_dot_product") and getattr(each, "ndim", 0) == 4:
            yield each[:, :1].expand(-1, args[0].shape[1], -1, -1)
        elif not isinstance(each, torch.dtype):
            yield each


@contextmanager
def count() -> Iterator[Cost]:
    """`observe`, and the host syncs of `Tensor.tolist`, which on the CPU calls no operator."""

    def noted_tolist(tensor: torch.Tensor) -> Any:
        cost.host_reads += 1
        return internals.tolist(tensor)

    with observe() as cost, mock.patch.object(torch.Tensor, "tolist", noted_tolist):
        yield cost


@contextmanager
def observe(planned: bool = True) -> Iterator[Cost]:
    """Patches nothing in torch, so it is safe beside a user's code.

    Unless `planned`, every call runs op by op, as under any other dispatch mode.
    """
    cost, saved = Cost(), {}
    operators = _Operators(cost)

    def note_saved(tensor: torch.Tensor) -> torch.Tensor:
        owner = internals.view_base(tensor)
        is_recomputed = internals.graph_task_id() != -1  # by a checkpoint, in backward
        if not (is_recomputed or isinstance(owner, torch.nn.Parameter)):
            saved[storage_id(tensor)] = operators.stored_bytes(tensor)
        return tensor.detach()

    strict_interpreter.work.clear()
    hooks = torch.autograd.graph.saved_tensors_hooks(note_saved, lambda tensor: tensor)
    with hooks, operators, counting() if planned else nullcontext():
        yield cost
    cost.saved_bytes = sum(saved.values())
    for name, work in strict_interpreter.work.items():
        cost.launches[f"triton:{name}"] = work["launches"]
        cost.matmul_flops += work["dot_flops"]
        if not work["dot_flops"]:
            cost.other_bytes += work["bytes_loaded"] + work["bytes_stored"]


def training_cost(layer: torch.nn.Module, autocast: bool = False) -> dict[str, int]:
    """Forward and backward of a batch-first layer of width 512, on sequences of 128 tokens.

    Bytes are for each further token, from 128 to 256, which leaves out those of the weights.
    """
    costs = []
    for sequences in (1, 2):
        x = torch.randn(sequences, 128, 512, dtype=next(layer.parameters()).dtype)
        gradient = torch.randn_like(x.requires_grad_())
        layer.zero_grad()
        with count() as cost:
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                output = layer(x)
            output.backward(gradient)
        costs.append(cost)
    few, more = costs
    return {
        "launches": more.launches.total(),
        "saved bytes a token": (more.saved_bytes - few.saved_bytes) // 128,
        "other bytes a token": (more.other_bytes - few.other_bytes) // 128,
        "host reads": more.host_reads,
    }


def main() -> None:
    strict_interpreter.install()
    import fastattn

    for name, dtype in (("autocast", torch.float32), ("float16", torch.float16)):
        stock, ours = (
            library.TransformerEncoderLayer(512, 8, 2048, 0.1, batch_first=True, dtype=dtype)
            for library in (torch.nn, fastattn.nn)
        )
        stock.self_attn.dropout = 0.0  # or the CPU takes an unfused path that a GPU would not
        print(f"{name:9}stock   ", training_cost(stock, autocast=name == "autocast"))
        with fastattn.use_backend("triton"):
            print(f"{name:9}fastattn", training_cost(ours, autocast=name == "autocast"))


if __name__ == "__main__":
    main()
