"""Names the small pieces between a layer's matmuls.

A piece ends at a node, and starts at one through which every path from the hidden states passes.
It is named by running it on probe values, so its spelling doesn't matter. A probe can't find a
clamp that it never reaches, so a piece may hold only the operators that its name explains.
"""

from collections.abc import Collection, Iterator
from functools import partial
from itertools import permutations, product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastattn.blocks.block import Linear, LowRank, Norm, Opaque
from fastattn.blocks.weights import attribute
from fastattn.functional.low_rank import HIGHEST_RANK
from fastattn.recognize.graph import CASTS, COPIES, RESHAPES, Node, evaluate, leaves
from fastattn.recognize.symbols import Size
from fastattn.recognize.trace import DRAWS, LayerRecorder, dropout_arguments
from fastattn.reference.feed_forward import ACTIVATIONS

_NORM_OPS = frozenset(
    "layer_norm rms_norm mean var sum pow square sqrt rsqrt reciprocal mul div add sub".split()
)
_ACTIVATION_OPS = {
    "relu": {"relu"},
    "relu2": {"relu", "square", "pow", "mul"},
    "gelu": {"gelu", "erf", "mul", "div", "add"},
    "gelu_tanh": {"gelu", "tanh", "pow", "mul", "div", "add"},
    "silu": {"silu", "sigmoid", "mul"},
    "quick_gelu": {"sigmoid", "mul"},
}
_DEPTH_OPS = frozenset("rand bernoulli empty floor add mul div lt le gt ge".split())
# Where the classes come from that compute each token from that token alone.
_TOKENWISE = (
    "torch.nn.modules.activation", "torch.nn.modules.container", "torch.nn.modules.dropout",
    "torch.nn.modules.linear", "torch.nn.modules.normalization", "transformers.activations",
    "transformers.pytorch_utils", "peft.tuners.lora", "bitsandbytes.nn",
)  # fmt: skip


class Pieces:
    """Each method takes the node at which a piece would end. If the piece is there, it returns its
    name and the node at which it starts."""

    def __init__(self, trace: LayerRecorder, layer: nn.Module, reasons: dict[str, str]) -> None:
        """`reasons` says why each submodule that the trace didn't look into has to be called."""
        self.trace, self.sizes, self._layer, self._reasons = trace, trace.sizes, layer, reasons
        self.hidden = next(node for node in trace.nodes if node.flows)
        self.dtype = trace.form.autocast or self.hidden.dtype  # of the matmuls
        self.used: set[Node] = set()  # the calls, draws and caches that a part accounts for
        self._adapter_of: dict[Node, Node] = {}  # each low-rank term's dropout, with its sum

    def skip(self, node: Node, casts: bool = True, reshapes: bool = True) -> Node:
        """Past what changes no token's values, nor their order."""
        while self.is_idle(node, casts) or (
            reshapes and node.op in RESHAPES and node.shape[-1:] == node.parents[0].shape[-1:]
        ):
            if node.op in RESHAPES:
                self.check_move(node)
            node = node.parents[0]
        return node

    def is_idle(self, node: Node, casts: bool = True) -> bool:
        if node.op in CASTS:  # one that rounds no more than the matmuls do
            is_wide = node.dtype in (self.dtype, torch.float32, self.hidden.dtype)
            before = node.parents[0].dtype
            return node.dtype == before or (casts and is_wide and before.is_floating_point)
        if node.op == "dropout":
            return not all(dropout_arguments(node.function, node.args, node.kwargs)[1:3])
        return node.op in COPIES or self.scale(node) == (1, *node.parents)

    def check_move(self, node: Node) -> None:
        """A cut or a squeeze of an axis that varies may do nothing only at the traced sizes."""
        before = node.parents[0].shape
        if node.op == "squeeze" and len(node.args) + len(node.kwargs) == 1:
            raise node.refusal("its squeeze depends on the input's size")
        if node.op == "view" and node.dtype != node.parents[0].dtype:
            raise node.refusal()
        if node.op == "getitem":
            index = [*node.args[1]] if type(node.args[1]) is tuple else [node.args[1]]
            index = [each for each in index if each is not None]
            if any(each is ... for each in index):
                at = next(at for at, each in enumerate(index) if each is ...)
                index[at : at + 1] = [slice(None)] * (len(before) - len(index) + 1)
            for size, each in zip(before, index, strict=False):
                bounds = [each.start, each.stop, each.step] if type(each) is slice else [each]
                fixed = [b for b in bounds if b is not None and type(b) is not Size]
                if any(type(b) is not int for b in fixed) or (fixed and self.sizes.varies(size)):
                    raise node.refusal("it takes only some of its tokens")
        elif node.op in ("split", "chunk", "narrow", "select", "unbind", "split_with_sizes"):
            at = 2 if "split" in node.op or node.op == "chunk" else 1
            axis = node.kwargs.get("dim", node.args[at] if len(node.args) > at else 0)
            if self.sizes.varies(before[axis]) and int in map(type, leaves(node.args[1])):
                raise node.refusal("it takes only some of its tokens")

    def scale(self, node: Node) -> tuple[float, Node] | None:
        for x, factor in node.operands("mul"):
            if type(factor) is not Size and isinstance(factor, (int, float)):
                return float(factor), x
        for x, divisor in node.operands("div"):
            if (
                x is node.args[0]
                and type(divisor) is not Size
                and isinstance(divisor, (int, float))
            ):
                return (1 / divisor, x) if divisor else None
        return None

    def dropout(self, node: Node) -> tuple[float | Opaque, Node]:
        """The rate is 0 if there is none."""
        if node.op == "dropout":
            return dropout_arguments(node.function, node.args, node.kwargs)[1], node.parents[0]
        if node.op == "call" and "Drop" in type(node.function).__name__:
            return self.opaque("dropout", node), node.parents[0]
        return 0.0, node

    def weight(self, node: Any, *shape: int, may_be_wide: bool = False) -> str | None:
        """The name of a weight of this shape. One that `may_be_wide` may be in float32."""
        if type(node) is not Node or (node := self.skip(node)).op != "weight":
            return None
        is_wide = may_be_wide and node.dtype == torch.float32
        if self.trace.form.autocast is None and node.dtype != self.dtype and not is_wide:
            raise node.refusal(f"{node.name} is in another dtype than the hidden states")
        return node.name if node.shape == shape and node.dtype.is_floating_point else None

    def opaque(self, op: str, node: Node) -> Opaque:
        """A submodule that is called on the tokens, laid out as the layer takes them."""
        tokens = self.hidden.shape if node.flows else self.skip(node.parents[0]).shape
        if {node.shape[:-1], node.parents[0].shape[:-1]} != {tokens[:2]}:
            raise node.refusal(self._reasons[node.name])
        self.used.add(node)
        is_tokenwise = _is_tokenwise(attribute(self._layer, node.name))
        call = partial(_call, node.name)
        return Opaque(op, node.name, self._reasons[node.name], call, is_tokenwise)

    def linear(self, node: Node) -> tuple[Linear | Opaque, Node] | None:
        if node.op == "call":
            return self.opaque("linear", node), node.parents[0]
        for product_, added in node.operands("add"):
            if (bias := self.weight(added, node.shape[-1])) is not None:
                found: Any = self.linear(self.skip(product_))
                if found and type(found[0]) is Linear and found[0].bias is None:
                    return found[0]._replace(bias=bias), found[1]
            elif (adapted := self._adapted(node, product_, added)) is not None:
                return adapted
        return self._matmul(node)

    def _adapted(self, total: Node, base: Node, added: Any) -> tuple[Linear, Node] | None:
        """`linear(x) + scale * linear(linear(dropout(x)))`, wherever the scale stands."""
        if type(added) is not Node or added.shape != base.shape:
            return None
        factors, (scale, x) = [], self._scaled(1.0, added)
        for _ in "BA":
            if (factor := self._matmul(x, may_be_wide=True)) is None or factor[0].bias:
                return None
            factors.append(factor[0])
            rank = x.shape[-1]
            scale, x = self._scaled(scale, factor[1])
        (b, a), rate, found = factors, 0.0, self.linear(self.skip(base))
        linear, source = found or (None, base)
        if isinstance(linear, Opaque):  # so it is called with its adapters
            raise total.refusal(f"so has its {linear.module.rpartition('.')[2]}: {linear.reason}")
        if linear is None or a.transposed != b.transposed:
            return None
        if x.op == "dropout" and x is not self.skip(source):
            if self._adapter_of.setdefault(x, total) is not total:
                raise x.refusal("its adapters share one dropout mask")
            rate = dropout_arguments(x.function, x.args, x.kwargs)[1]
            scale, x = self._scaled(scale, x.parents[0])
        if x is not self.skip(source):
            return None
        if rank > HIGHEST_RANK:
            raise total.refusal(f"an adapter's rank is above {HIGHEST_RANK}")
        term = LowRank(a.weight, b.weight, scale, rate, transposed=a.transposed)
        return linear._replace(low_rank=(*linear.low_rank, term)), source

    def _scaled(self, scale: float, node: Node) -> tuple[float, Node]:
        while (found := self.scale(node := self.skip(node))) is not None:
            scale, node = scale * found[0], found[1]
        return scale, node

    def _matmul(self, node: Node, may_be_wide: bool = False) -> tuple[Linear, Node] | None:
        if node.op == "linear":
            (x, matrix, added), transposed = node.bind("input weight bias"), False
        elif node.op == "addmm":
            (added, x, matrix), transposed = node.bind("input mat1 mat2"), True
        elif node.op == "matmul":
            (x, matrix), added, transposed = node.bind("input other"), None, True
        else:
            return None
        matrix = self.skip(matrix)
        axes = {axis % 2 for axis in matrix.args[1:]} if matrix.op == "transpose" else None
        if matrix.op == "mT" or axes == {0, 1}:
            matrix, transposed = matrix.parents[0], not transposed
        shape = node.shape[-1], x.shape[-1]
        name = self.weight(matrix, *shape[:: -1 if transposed else 1], may_be_wide=may_be_wide)
        bias = self.weight(added, shape[0])
        if name is None or (added is not None and bias is None):
            return None
        return Linear(name, bias, transposed=transposed), x

    def pieces(self, end: Node, ops: Collection[str]) -> list[tuple[Node, list[Node]]]:
        """Each start from which only `ops` lead to `end`, with those nodes, from the nearest."""
        found: list[tuple[Node, list[Node]]] = []
        inside: list[Node] = []
        frontier = {end}
        while (last := max(frontier, key=lambda node: node.index)).flows and last.parents:
            if last.op not in ops and not self.is_idle(last):
                break
            inside.append(last)
            frontier = frontier - {last} | {each for each in last.parents if each.flows}
            if len(frontier) == 1 and (start := next(iter(frontier))).dtype is not None:
                found.append((start, inside.copy()))
        return found

    def activation(self, end: Node) -> tuple[str | Opaque, Node] | None:
        if end.op == "call" and end.shape == end.parents[0].shape:
            return self.opaque("feed_forward", end), end.parents[0]
        far = torch.logspace(1, 4, 7, dtype=torch.float64)
        x = torch.cat((-far, torch.linspace(-8, 8, 65, dtype=torch.float64), far))
        for name, ops in _ACTIVATION_OPS.items():
            for start, inside in reversed(self.pieces(end, ops)):
                if not sides(inside) and not _has_size(inside):
                    if agree(evaluate(end, {start: x}), ACTIVATIONS[name](x)):
                        return name, start
        return None

    def norm(self, end: Node, called: bool = True) -> tuple[Norm | Opaque, Node] | None:
        if end.op == "call" and called and "Norm" in type(end.function).__name__:
            return self.opaque("add_layer_norm", end), end.parents[0]
        for start, inside in reversed(self.pieces(end, _NORM_OPS)):
            if start.shape == end.shape and (norm := self._norm(start, inside, end)) is not None:
                return norm, start
        return None

    def _norm(self, start: Node, inside: list[Node], end: Node) -> Norm | None:
        width = end.shape[-1]
        whole = inside + [node for side in sides(inside) for node in side.ancestors()]
        weights = list(dict.fromkeys(node for node in whole if node.op == "weight"))
        if not {node.op for node in inside} & {"layer_norm", "rms_norm", "mean", "var", "sum"}:
            return None
        if len(weights) > 2 or _has_size(whole) or not all(self.weight(w, width) for w in weights):
            return None
        if not all(n.op in _NORM_OPS or n.op == "weight" or self.is_idle(n) for n in whole):
            return None
        x = self.probe(end.shape) + 0.5
        x = x * torch.logspace(-7, 4, x[..., 0].numel(), dtype=x.dtype).view(*x.shape[:-1], 1)
        given = {weight: self.probe((width,)) for weight in weights}
        found = evaluate(end, {start: x} | given)
        for norm, scale, shift in _norms(whole, weights, width):
            rows = x - x.mean(-1, keepdim=True) if norm.centered else x
            expected = F.rms_norm(rows, (width,), eps=norm.eps) * (
                given.get(scale, 1) + norm.offset
            )
            if agree(found, expected + given.get(shift, 0)):
                return norm
        return None

    def stochastic_depth(self, end: Node) -> tuple[float, Node] | None:
        for start, inside in self.pieces(end, ("mul", "div")):
            whole = [node for side in sides(inside) for node in side.ancestors()]
            draws = {node for node in whole if node.op in DRAWS}
            if len(draws) != 1 or (draw := draws.pop()) in self.used:
                continue
            if draw.shape != (self.hidden.shape[0], 1, 1) or end.shape != self.hidden.shape:
                continue
            if not all(node.op in _DEPTH_OPS or node.op in CASTS for node in whole):
                continue
            u = torch.arange(0.0005, 1, 0.001, dtype=torch.float64)
            drawn = u if draw.op == "rand" else (u < draw.bind("input p", p=0.5)[1]).double()
            x = self.probe((2, 1))
            factors = evaluate(end, {start: x, draw: drawn}) / x
            kept = factors.max().item()
            is_kept = factors > kept / 2
            if kept > 1 and agree(factors, is_kept * factors.max()):
                if abs(is_kept.double().mean().item() - 1 / kept) < 0.002:
                    self.used.add(draw)
                    return round(1 - 1 / kept, 12), start
        return None

    def probe(self, shape: tuple[int, ...]) -> Tensor:
        return self.trace.copy.random(*shape, dtype=torch.float64)


def sides(inside: list[Node]) -> list[Node]:
    """The inputs of a piece that don't come from the hidden states."""
    return list(dict.fromkeys(each for node in inside for each in node.parents if not each.flows))


def agree(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and torch.allclose(found, expected, 1e-5, 1e-6)


def _norms(whole: list[Node], weights: list[Node], width: int) -> Iterator[tuple[Norm, Any, Any]]:
    """All that a piece could be, each with the nodes of its weight and its bias."""
    constants = [c for node in whole for c in leaves((node.args, node.kwargs))]
    options: list[Any] = [float(c) for c in constants if isinstance(c, float) and 0 <= c < 0.5]
    options += [None] * any(node.op == "rms_norm" for node in whole) + [0.0]
    roles = dict.fromkeys(permutations([*weights, None, None][:2]))
    for eps, centered, (scale, shift), offset in product(options, (True, False), roles, (0.0, 1.0)):
        if (centered or shift is None) and (scale is not None or not offset):
            names = (node and node.name for node in (scale, shift))
            yield Norm(*names, width, eps, centered, offset), scale, shift  # type: ignore[call-arg]


def _has_size(nodes: list[Node]) -> bool:
    return any(Size in map(type, leaves((node.args, node.kwargs))) for node in nodes)


def _is_tokenwise(module: nn.Module) -> bool:
    """A hook may count on the batch's shape, as those of PEFT's mixed-adapter batches do."""
    return all(
        getattr(type(each).forward, "__globals__", {}).get("__name__", "").startswith(_TOKENWISE)
        or type(each).forward is nn.Module.forward
        for each in module.modules()
    ) and not any(
        each._forward_hooks or each._forward_pre_hooks or each._backward_hooks
        or each._backward_pre_hooks or "forward" in vars(each) or isinstance(each, nn.Softmax)
        for each in module.modules()
    )  # fmt: skip


def _call(path: str, layer: nn.Module, x: Tensor, *_: Any) -> Tensor:
    return attribute(layer, path)(x)
