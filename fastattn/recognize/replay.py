"""What a layer computes beside its hidden states, such as a position bias, as a Python function.

No kernel takes these over, so their operators needn't be understood. They are run again as they
were recorded, with the sizes and the device of the call.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fastattn.blocks.weights import attribute
from fastattn.recognize.graph import Node, leaves
from fastattn.recognize.symbols import Size
from fastattn.recognize.trace import DRAWS

Program = Callable[..., Any]  # of the layer, its arguments, the device, the batch and the length


def program(results: Any, sizes: dict[str, str]) -> Program:
    """`results` is a tuple of nodes and constants. `sizes` has the source of each other symbol."""
    writer = _Writer(sizes)
    roots = [each for each in leaves(results) if type(each) is Node]
    nodes = dict.fromkeys(node for root in roots for node in root.ancestors())
    for node in sorted(nodes, key=lambda node: node.index):
        writer.write(node)
    writer.lines.append(f"return {writer.source(results)}")
    return _compiled("\n    ".join(writer.lines), tuple(writer.constants))


@lru_cache(maxsize=1024)
def _compiled(body: str, constants: tuple) -> Program:
    """Equal programs are one object."""
    scope = {f"c{index}": each for index, each in enumerate(constants)}
    scope |= {"attribute": attribute, "inf": torch.inf}
    exec(f"def replay(layer, arguments, device, batch, length):\n    {body}", scope)
    return scope["replay"]


class _Writer:
    def __init__(self, sizes: dict[str, str]) -> None:
        self.lines: list[str] = []
        self.constants: list[Any] = []
        self._names: dict[Node, str] = {}
        self._sizes = dict(sizes)

    def write(self, node: Node) -> None:
        if node.flows or node.op in (*DRAWS, "dropout", "multihead", "cache", "cross cache"):
            raise node.refusal()
        expression = self._expression(node)
        self._names[node] = name = f"t{len(self._names)}"
        if node.op == "setitem":
            self.lines.append(expression)
            expression = self.source(node.args[0])
        self.lines.append(f"{name} = {expression}")

    def _expression(self, node: Node) -> str:
        if node.op in ("argument", "zeros") and node.function is None:
            return "arguments" + "".join(f"[{step!r}]" for step in node.name)
        if node.op == "weight":
            return f"attribute(layer, {node.name!r})"
        args = [self.source(each) for each in node.args]
        args += [f"{name}={self.source(each)}" for name, each in node.kwargs.items()]
        if node.op == "call":
            return f"attribute(layer, {node.name!r})({args[0]})"
        if node.op in ("getitem", "item"):
            return f"{args[0]}[{args[1]}]"
        name = node.function.__name__
        if name == "__get__":
            return f"{args[0]}.{node.function.__self__.__name__}"
        if getattr(Tensor, name, None) is node.function:
            return f"{args[0]}.{name}({', '.join(args[1:])})"
        return f"{self._constant(node.function)}({', '.join(args)})"

    def source(self, value: Any) -> str:
        if type(value) is Node:
            return self._names[value]
        if type(value) is Size:
            for symbol in sorted({s for each in value.terms for s in each} & self._sizes.keys()):
                self.lines.append(f"{symbol} = {self._sizes.pop(symbol)}")
            return repr(value)
        if type(value) in (tuple, list):
            items = "".join(f"{self.source(each)}, " for each in value)
            return f"[{items}]" if type(value) is list else f"({items})"
        if type(value) is slice:
            return f"slice{self.source((value.start, value.stop, value.step))}"
        if type(value) is torch.device:
            return "device"
        if isinstance(value, float):
            return float.__repr__(value)
        if value is None or value is ... or type(value) in (bool, int, str):
            return repr(value)
        return self._constant(value)

    def _constant(self, value: Any) -> str:
        self.constants.append(value)
        return f"c{len(self.constants) - 1}"
