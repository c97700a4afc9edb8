"""Reads a transformers layer's modules as parts of a `Block`, and notices any that nobody read."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastattn.blocks.batch import Batch
from fastattn.blocks.block import Attention, FeedForward, Linear, Norm, Opaque
from fastattn.blocks.guards import why_called
from fastattn.blocks.parts import describe_dropout, describe_norm
from fastattn.blocks.sharded import is_sharded
from fastattn.blocks.weights import attribute
from fastattn.blocks.wrapped import placement

ACTIVATIONS = {
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.FastGELUActivation": "gelu_tanh",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "transformers.activations.SiLUActivation": "silu",
}
# Where the classes come from that compute each token from that token alone.
TOKENWISE = (
    "torch.nn.modules.activation", "torch.nn.modules.container", "torch.nn.modules.dropout",
    "torch.nn.modules.linear", "torch.nn.modules.normalization", "transformers.activations",
    "transformers.models.t5", "peft.tuners.lora", "bitsandbytes.nn",
)  # fmt: skip


class Mismatch(Exception):
    """Its arguments are the module, and why the whole layer has to keep its own `forward`."""


def is_recorder(hook: Any) -> bool:
    """transformers leaves these behind for good. They act only in a call that asks for outputs."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def why_unlike(module: Any, home: str, name: str, on: torch.device | None = None) -> str | None:
    """None if `module` is plain, and its class is `name` as the Python module `home` wrote it.

    `on` is the device where a `device_map` has already put its inputs.
    """
    kind = type(module)
    if is_sharded(module):
        return "it is sharded"
    if kind.__module__ != home or kind.__name__ != name:
        return f"it is a {kind.__module__}.{kind.__name__}, not transformers' {name}"
    if kind.forward.__module__ != home:
        return "its class has been given another forward"
    return why_called(module, kind, idle=is_recorder, on=on)


class Reader:
    """Paths lead from `layer`. Its family's classes are in `home`, and start with `prefix`."""

    def __init__(self, layer: Any, home: str, prefix: str) -> None:
        self.layer, self._home, self._prefix = layer, home, prefix
        self._entered: list[tuple[str, nn.Module]] = [("", layer)]
        self._read: list[str] = []
        self._on = placement(layer)

    def get(self, path: str) -> Any:
        self._read.append(path)
        module = self.layer
        for step in path.split("."):
            module = getattr(module, step, None)
        if module is None:
            raise Mismatch(path, "there is no such module")
        return module

    def enter(self, path: str, kind: str) -> Any:
        """A module whose `forward` the block stands in for. Its class is the prefix and `kind`."""
        module = self.get(path)
        if kind == "ModuleList":
            reason = why_called(module, nn.ModuleList, on=self._on)
        else:
            name = kind if kind == "FFN" else self._prefix + kind
            reason = why_unlike(module, self._home, name, self._on)
        if reason is not None:
            raise Mismatch(path, reason)
        self._entered.append((f"{path}.", module))
        return module

    def check_complete(self) -> None:
        for prefix, module in self._entered:
            if getattr(module, "chunk_size_feed_forward", 0):
                raise Mismatch(prefix[:-1], "it runs its feed-forward in chunks")
            for name in module._modules:
                if prefix + name not in self._read:
                    raise Mismatch(prefix + name, "its family has no such module")

    def linear(self, path: str) -> Linear | Opaque:
        if reason := why_called(self.get(path), nn.Linear, on=self._on):
            return self._opaque("linear", path, reason)
        return Linear(f"{path}.weight", f"{path}.bias")

    def norm(self, path: str) -> Norm | Opaque:
        self.get(path)
        return self._judged(describe_norm(self.layer, path))

    def rms_norm(self, path: str) -> Norm | Opaque:
        norm = self.get(path)
        if reason := why_unlike(norm, self._home, f"{self._prefix}LayerNorm", self._on):
            return self._opaque("add_rms_norm", path, reason)
        return Norm(f"{path}.weight", None, norm.weight.shape[0], norm.variance_epsilon, False)

    def dropout(self, path: str) -> float | Opaque:
        self.get(path)
        return self._judged(describe_dropout(self.layer, path))

    def attention(
        self, path: str, inputs: str, out: str, head_dim: int, dropout_p: float, **options: Any
    ) -> Attention:
        """`inputs` has the names of Q, K and V under `path`. `dropout_p` is for training."""
        module, paths = self.get(path), [f"{path}.{name}" for name in inputs.split()]
        projections = tuple(self.linear(each) for each in paths)
        if (width := _width([self.get(each) for each in paths])) is None or width % head_dim:
            raise Mismatch(path, "its projections don't have one width of whole heads")
        return Attention(
            projections, self.linear(out), width // head_dim, head_dim,
            dropout_p=dropout_p if module.training else 0.0, scale=module.scaling, **options,
        )  # fmt: skip

    def feed_forward(
        self, up: str, activation: str, down: str, dropout: str | float = 0.0, gate: str = ""
    ) -> FeedForward | Opaque:
        """`dropout` is a module's path, or the rate right now."""
        linears: Any = [self.linear(path) for path in (up, down, gate) if path]
        rate: Any = self.dropout(dropout) if isinstance(dropout, str) else dropout
        name = self._activation(activation)
        opaque = [part for part in (*linears, name, rate) if isinstance(part, Opaque)]
        if opaque or not isinstance(name, str):
            return opaque[0]._replace(
                op="feed_forward",
                call=partial(_call_feed_forward, up, activation, down, dropout, gate),
                tokenwise=all(part.tokenwise for part in opaque),
            )
        return FeedForward(linears[0], linears[1], name, rate, linears[2] if gate else None)

    def _activation(self, path: str) -> str | Opaque:
        module = self.get(path)
        kind = type(module)
        if (name := ACTIVATIONS.get(f"{kind.__module__}.{kind.__name__}")) is None:
            return self._opaque("feed_forward", path, "the kernels have only ReLU, GELU and SiLU")
        reason = why_called(module, kind, on=self._on)
        return name if reason is None else self._opaque("feed_forward", path, reason)

    def _opaque(self, op: str, path: str, reason: str) -> Opaque:
        return self._judged(Opaque(op, path, reason, partial(_call, path)))

    def _judged(self, part: Any) -> Any:
        if not isinstance(part, Opaque):
            return part
        return part._replace(tokenwise=_is_tokenwise(self.get(part.module)))


def _width(modules: list[Any]) -> int | None:
    """The outputs of each of Q, K and V. Pruning slices weights, and may leave `out_features`."""
    widths = {_rows(module) for module in modules} - {None}
    widths = widths or {getattr(module, "out_features", None) for module in modules}
    return widths.pop() if len(widths) == 1 else None


def _rows(module: Any) -> int | None:
    """Of a linear layer's weight, also under an adapter. A quantised one has its own shape."""
    module = getattr(module, "base_layer", module)
    is_matrix = type(module) is nn.Linear and module.weight.dim() == 2
    return module.weight.shape[0] if is_matrix else None


def _is_tokenwise(module: Any) -> bool:
    """A hook may count on the batch's shape, as those of PEFT's mixed-adapter batches do."""
    return isinstance(module, nn.Module) and all(
        type(each).__module__.startswith(TOKENWISE)
        and not (each._forward_hooks or each._forward_pre_hooks)
        and not (each._backward_hooks or each._backward_pre_hooks)
        and "forward" not in each.__dict__
        for each in module.modules()
    )


def _call(path: str, layer: nn.Module, x: Tensor) -> Tensor:
    return attribute(layer, path)(x)


def _call_feed_forward(
    up: str, activation: str, down: str, dropout: str | float, gate: str, layer: nn.Module,
    x: Tensor, batch: Batch,
) -> Tensor:  # fmt: skip
    hidden = _call(activation, layer, _call(gate or up, layer, x))
    if gate:
        hidden = hidden * _call(up, layer, x)
    hidden = (
        _call(dropout, layer, hidden) if isinstance(dropout, str) else F.dropout(hidden, dropout)
    )
    return _call(down, layer, hidden)
