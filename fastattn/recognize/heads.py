"""How an attention's heads are laid out, and what happens to them on their way from a linear.

Views are named by sending the elements' own numbers through them, so their spelling doesn't matter.
"""

import math
from itertools import permutations, product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastattn.blocks.block import Linear, Norm, Opaque, Rotary
from fastattn.recognize.graph import MOVES, Node, evaluate
from fastattn.recognize.pieces import Pieces, agree, sides

_ROTARY_OPS = MOVES | {"mul", "add", "sub", "neg", "cat", "stack"}
_LAYOUT = "its heads are laid out in another way"


class Rotation(NamedTuple):
    rotary: Rotary
    tables: tuple[Node, Node]  # cos and sin, as the layer has them
    steps: tuple[bool, bool]  # whether each has only one column for a pair, and sin the other sign


class Heads(NamedTuple):
    """Q, K or V."""

    projection: Node
    linear: Linear | Opaque
    source: Node  # that linear's input
    rows: tuple[int, int]  # which of its outputs
    heads: int
    batch_first: bool
    scale: float = 1.0
    norm: Norm | None = None
    rotation: Rotation | None = None
    cache: Node | None = None


def numbers(shape: tuple[int, ...]) -> Tensor:
    return torch.arange(math.prod(shape)).view(shape)


def read_heads(pieces: Pieces, end: Node, order: Any) -> Heads:
    """`order` makes (batch, heads, length, dim) of a tensor that is shaped as `end`."""
    found: dict[str, Any] = {"scale": 1.0}
    passed: list[tuple[Node, Node]] = []  # the pieces that leave each element in its place
    node = end
    while (projected := pieces.linear(node)) is None:
        if node.op == "item" and node.parents[0].op.endswith("cache") and found == {"scale": 1}:
            found["cache"] = node.parents[0]
            start = node.parents[0].args[node.args[1]]
        elif pieces.is_idle(node):
            start = node.parents[0]
        elif node.op in MOVES:
            pieces.check_move(node)
            node = node.parents[0]
            continue
        elif "norm" not in found and (normed := pieces.norm(node, called=False)):
            found["norm"], start = normed
            normed_at = start
        elif found.keys() <= {"scale", "rotation"} and (scaled := pieces.scale(node)):
            found["scale"], start = found["scale"] * scaled[0], scaled[1]
        elif found.keys() <= {"scale", "cache"} and (rotated := _rotation(pieces, node)):
            found["rotation"], start = rotated
            rotated_at = start
        else:
            raise node.refusal()
        passed.append((start, node))
        node = start

    given = {node: numbers(node.shape)}
    for start, after in reversed(passed):
        before = evaluate(start, given)
        if after.op == "item" and before.shape != after.shape:  # a cache has earlier keys too
            before = before[:, :, torch.arange(after.shape[2]) % before.shape[2]]
        given[after] = before.reshape(after.shape)
    width = node.shape[-1]
    index = order(evaluate(end, given))
    rows, count, batch_first = _layout(index, width, pieces, end, "cache" in found)
    dim = index.shape[-1]
    if "cache" in found:
        stored = evaluate(found["cache"].args[_slot(passed, found["cache"])], given)
        if _layout(stored, width, pieces, end, False) != (rows, stored.shape[1], True):
            raise end.refusal(_LAYOUT)
    if "norm" in found:
        _check_rows(evaluate(normed_at, given), width, rows[0], (dim, count * dim), end)
    if "rotation" in found:
        _check_rows(evaluate(rotated_at, given), width, rows[0], (dim,), end)
    return Heads(node, *projected, rows, count, batch_first, **found)


def _slot(passed: list[tuple[Node, Node]], cache: Node) -> int:
    return next(after.args[1] for _, after in passed if after.parents == [cache])


def _layout(
    index: Tensor, width: int, pieces: Pieces, end: Node, is_extended: bool
) -> tuple[tuple[int, int], int, bool]:
    """The projection's rows, the number of distinct heads, and whether the batch comes first."""
    if index.dim() != 4:
        raise end.refusal(_LAYOUT)
    batch, heads, length, dim = index.shape
    if is_extended:
        length = index[0, 0, :, 0].unique().numel()
    first, count = int(index[0, 0, 0, 0]), index[0, :, 0, 0].unique().numel()
    if heads % count == 0 and first + count * dim <= width and pieces.sizes.varies(length):
        columns = first + numbers((count, 1, dim)).repeat_interleave(heads // count, 0)
        for batch_first in (True, False):
            tokens = numbers((batch, length)) if batch_first else numbers((length, batch)).t()
            is_whole = batch == pieces.hidden.shape[not batch_first]
            if is_whole and index[:, :, :length].equal(tokens[:, None, :, None] * width + columns):
                return (first, first + count * dim), count, batch_first
    raise end.refusal(_LAYOUT)


def _check_rows(index: Tensor, width: int, first: int, sizes: tuple, end: Node) -> None:
    """The last axis is one head, or all of them, in order."""
    size = index.shape[-1]
    starts = index[..., 0] % width - first
    if size not in sizes or (index.diff() != 1).any() or (starts % size).any():
        raise end.refusal(_LAYOUT)


def read_columns(pieces: Pieces, end: Node) -> tuple[Linear | Opaque, Node]:
    """A linear, or a slice of a packed one, and its input."""
    node = pieces.skip(end)
    while (projected := pieces.linear(node)) is None:
        if node.op not in MOVES and not pieces.is_idle(node):
            raise node.refusal()
        pieces.check_move(node)
        node = node.parents[0]
    linear, x = projected
    index = numbers(node.shape).flatten(0, -2)
    found = evaluate(end, {node: index.view(node.shape)}).flatten(0, -2)
    rows = int(found[0, 0]), int(found[0, 0]) + found.shape[1]
    if found.equal(index):
        return linear, x
    if type(linear) is not Linear or not found.equal(index[:, slice(*rows)]):
        raise end.refusal()
    return linear._replace(rows=rows), x


def check_joined(pieces: Pieces, end: Node, heads: Node, order: Any, batch_first: bool) -> None:
    """`end` has each token's heads side by side. `order` is as above, for `heads`."""
    index = numbers(heads.shape)
    expected = order(index).transpose(1, 2) if batch_first else order(index).permute(2, 0, 1, 3)
    found = evaluate(end, {heads: index})
    if not found.flatten(0, -2).equal(expected.flatten(2).flatten(0, 1)):
        raise end.refusal(_LAYOUT)


def past_moves(pieces: Pieces, node: Node) -> Node:
    while node.op in MOVES or pieces.is_idle(node):
        pieces.check_move(node)
        node = node.parents[0]
    return node


def _rotation(pieces: Pieces, end: Node) -> tuple[Rotation, Node] | None:
    if not (found := pieces.pieces(end, _ROTARY_OPS)):
        return None
    start, inside = found[0]
    tables, length = sides(inside), pieces.hidden.shape[1]
    if len(tables) != 2 or tables[0].shape != tables[1].shape or len(start.shape) != 4:
        return None
    shape = tables[0].shape
    lengths = [size for size in shape[:-1] if size not in (1, pieces.hidden.shape[0])]
    if len(lengths) != 1 or length not in start.shape[1:3] or math.prod(shape[1:-1]) > length:
        return None
    for node in inside:
        pieces.check_move(node)
    tables = [_without_head_axis(pieces, table) for table in tables]
    x, values = pieces.probe(start.shape), {table: pieces.probe(table.shape) for table in tables}
    result = evaluate(end, {start: x} | values)
    if result.numel() != x.numel():
        return None
    x, result = (
        each.view(x.shape).movedim(x.shape.index(length), 2) for each in (x, result.contiguous())
    )
    flags = False, True
    for (cos, sin), interleaved, *steps in product(permutations(tables), flags, flags, flags):
        rotation = Rotation(Rotary(interleaved), (cos, sin), (steps[0], steps[1]))
        cos, sin = (evaluate(each, values)[:, None] for each in table_nodes(pieces, rotation))
        width = cos.shape[-1]
        if width <= x.shape[-1] and width % 2 == 0:
            front = x[..., :width]
            a, b = front.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else front.chunk(2, -1)
            swapped = torch.stack((-b, a), -1 if interleaved else -2).flatten(-2)
            if agree(result, torch.cat((front * cos + swapped * sin, x[..., width:]), -1)):
                return rotation, start
    return None


def _without_head_axis(pieces: Pieces, table: Node) -> Node:
    """Nor a cast: the kernel reads float32 tables too."""
    while pieces.is_idle(table) or (table.op == "unsqueeze" and len(table.shape) == 4):
        table = table.parents[0]
    return table


def table_nodes(pieces: Pieces, rotation: Rotation) -> tuple[Node, Node]:
    """Cos and sin as a `Batch` holds them: (batch or 1, length, width)."""
    is_half, is_negated = rotation.steps
    length = pieces.sizes["length"]

    def then(node: Node, function: Any, *args: Any) -> Node:
        return Node("table", function, (node, *args), index=len(pieces.trace.nodes))

    def table(node: Node, is_sin: bool) -> Node:
        rows = next(size for size in node.shape[:-1] if size not in (1, pieces.hidden.shape[0]))
        if len(node.shape) != 3 or node.shape[1] != rows:
            node = then(node, Tensor.reshape, -1, pieces.sizes.of(rows), node.shape[-1])
        if is_sin and is_negated:
            node = then(node, Tensor.neg)
        if is_half and rotation.rotary.interleaved:
            node = then(node, Tensor.repeat_interleave, 2, -1)
        elif is_half:
            node = then(node, Tensor.repeat, 1, 1, 2)
        if rows != length.value:  # the tokens in front aren't rotated
            front = length - pieces.sizes.of(rows)
            node = then(node, F.pad, (0, 0, front, 0), "constant", float(not is_sin))
        return node

    return table(rotation.tables[0], False), table(rotation.tables[1], True)
