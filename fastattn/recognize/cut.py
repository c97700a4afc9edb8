"""Cuts a layer's graph at its residual sums, from the output back to the hidden states.

Each input of each node on the way is looked at, so nothing that reaches the output is overlooked.
"""

from typing import Any

from fastattn.blocks.block import Attention, Block, FeedForward, Opaque, Sublayer
from fastattn.recognize.attention import Attending, attends, read_attention
from fastattn.recognize.graph import Node, Refusal
from fastattn.recognize.heads import read_columns
from fastattn.recognize.pieces import Pieces

_PARALLEL = "its add doesn't join one branch, with one norm, to that branch's input"


def cut(pieces: Pieces, output: Node) -> tuple[Block, list[Attending]]:
    sublayers: list[Sublayer] = []
    attentions: list[Attending] = []
    node = output
    while (node := pieces.skip(node, casts=False)) is not pieces.hidden:
        sublayer, node = _sublayer(pieces, node, attentions)
        sublayers.append(sublayer)
    if not attentions:
        raise Refusal("it has no attention")
    layouts = {each.attention.batch_first for each in attentions}
    if len(layouts) > 1 or (False in layouts and any(each.drop_path for each in sublayers)):
        raise Refusal("its parts disagree on which axis is the batch")
    return Block(tuple(reversed(sublayers))), attentions


def _sublayer(pieces: Pieces, end: Node, attentions: list[Attending]) -> tuple[Sublayer, Node]:
    """With its input."""
    norm, total = pieces.norm(end) or (None, end)
    total = pieces.skip(total, casts=norm is not None)
    for skipped, branch in total.operands("add"):
        if type(branch) is Node and branch.shape == skipped.shape and skipped.flows:
            residual = pieces.skip(skipped, casts=False)
            if residual is not pieces.skip(branch) and residual in branch.ancestors():
                break
    else:
        raise total.refusal(_PARALLEL * (total.op == "add"))
    options, branch = _after_body(pieces, branch)
    if branch.op == "add" and branch.scope == total.scope and all(p.flows for p in branch.parents):
        raise branch.refusal(_PARALLEL)
    body, source = _body(pieces, branch, residual, attentions)
    source = pieces.skip(source)
    if source is residual:
        return Sublayer(norm, body, **options), residual
    first = pieces.norm(source)
    if first is None and source.op == "call" and source.shape == residual.shape:
        first = pieces.opaque("add_layer_norm", source), source.parents[0]
    if first is None:
        raise source.refusal()
    if norm is not None or pieces.skip(first[1]) is not residual:
        raise total.refusal(_PARALLEL)
    return Sublayer(first[0], body, norm_first=True, **options), residual


def _after_body(pieces: Pieces, node: Node) -> tuple[dict[str, Any], Node]:
    """What is done to a branch before it is added. All but the norm commute."""
    options: dict[str, Any] = {}
    while True:
        node = pieces.skip(node)
        rate, start = pieces.dropout(node)
        scales = ((pieces.weight(w, node.shape[-1]), x) for x, w in node.operands("mul"))
        learned = next((pair for pair in scales if pair[0] is not None), None)
        if normed := pieces.norm(node):
            return options | {"branch_norm": normed[0]}, pieces.skip(normed[1])
        if start is not node:
            name, found = "dropout", (rate, start)
        elif dropped := pieces.stochastic_depth(node):
            name, found = "drop_path", dropped
        elif scaled := pieces.scale(node):
            name, found = "scale", (options.pop("scale", 1.0) * scaled[0], scaled[1])
        elif learned:
            name, found = "layer_scale", learned  # type: ignore[assignment]
        else:
            return options, node
        if name in options or (
            options and any(isinstance(each, Opaque) for each in (rate, *options.values()))
        ):
            raise node.refusal()
        options[name], node = found


def _body(
    pieces: Pieces, end: Node, residual: Node, attentions: list[Attending]
) -> tuple[Attention | FeedForward | Opaque, Node]:
    inside = [node for node in end.ancestors() if node.flows and node.index > residual.index]
    if any(map(attends, inside)):
        attentions.append(found := read_attention(pieces, end))
        return found.attention, found.source
    if end.op == "call":
        source = pieces.skip(end.parents[0])
        if residual in (source, pieces.skip((pieces.norm(source) or (None, source))[1])):
            return pieces.opaque("feed_forward", end), source
    return _feed_forward(pieces, end)


def _feed_forward(pieces: Pieces, end: Node) -> tuple[FeedForward, Node]:
    if (projected := pieces.linear(end)) is None:
        raise end.refusal()
    down, hidden = projected
    rate, hidden = pieces.dropout(pieces.skip(hidden))
    hidden = pieces.skip(hidden)
    if activated := pieces.activation(hidden):
        up, source = read_columns(pieces, activated[1])
        return FeedForward(up, down, activated[0], rate), source
    pairs = [pair for pair in hidden.operands("mul") if type(pair[1]) is Node]
    # A called linear would pass for a called activation, which has a linear before it.
    for gated, other in sorted(pairs, key=lambda pair: -len(pair[0].ancestors())):
        if gated.shape == other.shape and (activated := pieces.activation(pieces.skip(gated))):
            (gate, source), (up, also) = (read_columns(pieces, x) for x in (activated[1], other))
            if pieces.skip(source) is pieces.skip(also):
                return FeedForward(up, down, activated[0], rate, gate), source
    unknown = max((pair[0] for pair in pairs), key=lambda x: len(x.ancestors()), default=hidden)
    raise (unknown if len(unknown.scope) > len(hidden.scope) else hidden).refusal()
