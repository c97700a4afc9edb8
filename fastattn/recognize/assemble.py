"""Makes a `Reading` of a trace: the block, and where a call has all else that the block needs."""

from typing import Any

import torch

from fastattn.blocks.block import Norm
from fastattn.recognize.attention import Attending, same
from fastattn.recognize.cut import cut
from fastattn.recognize.forms import Form, Shaped
from fastattn.recognize.graph import Node, Refusal, evaluate, leaves
from fastattn.recognize.pieces import Pieces
from fastattn.recognize.reading import Masking, Reading
from fastattn.recognize.replay import program


def assemble(pieces: Pieces, result: Any) -> Reading:
    """`result` is the layer's, with nodes in place of tensors."""
    trace, form = pieces.trace, pieces.trace.form
    container = type(result) if type(result) in (tuple, list) else None
    output, *rest = result if container else (result,)
    if type(output) is not Node or not output.flows or output.shape != pieces.hidden.shape:
        raise Refusal("it doesn't return its new hidden states first")
    if form.autocast is None and output.dtype != pieces.hidden.dtype:
        raise Refusal("it returns another dtype than it takes")
    if any(each is not None and (type(each) is not Node or each.flows) for each in rest):
        raise Refusal("it returns more than its hidden states, such as its attention weights")
    limit, output = _limit(output, trace.checked)
    block, attentions = cut(pieces, output)
    own, cross = (_only([a for a in attentions if a.attention.cross == c]) for c in (False, True))
    if cross and len(cross.memory.name) > 1:
        raise Refusal("its memory is inside another argument")

    bias, cross_bias = (each and each.bias for each in (own, cross))
    sides = bias, cross_bias, own and own.tables, tuple(rest)
    masks = tuple(each.masks if each else (None, None) for each in (own, cross))
    inputs, known = _inputs(sides), {*pieces.used, *_inputs((sides, masks))}
    for node in trace.nodes:
        if node.op in ("call", "cache", "cross cache") and node not in known:
            raise node.refusal("its result is put to no use that we know")
    arguments = tuple(node.name[0] for node in inputs if node.op == "argument")
    if len({each.cache is None for each in attentions}) > 1:
        raise Refusal("only some of its attentions fill the cache")
    first = block.sublayers[0]
    place, cross_place = (each and each.cache and each.cache.name for each in (own, cross))
    starts_with_norm = first.norm_first and isinstance(first.norm, Norm)
    return Reading(
        block=block,
        own=own.masking if own else Masking(),
        cross=cross.masking if cross else Masking(),
        masks=program(masks, _sources(form, place)),
        sides=program(sides, _sources(form, place)),
        hidden=form.arguments[0][0],
        memory=cross and cross.memory.name[0],
        container=container,
        limit=limit,
        places=(place, cross_place),
        multihead=(None if starts_with_norm else _multihead(own), _multihead(cross)),
        side_inputs=None if any(node.op in ("weight", "call") for node in inputs) else arguments,
        bias_source="other" if cross_bias else _bias_source(pieces, bias),
        returns=tuple(each and _kind(each, bias) for each in rest),
    )


def _inputs(results: tuple) -> list[Node]:
    return [node for root in leaves(results) if root is not None for node in root.ancestors()]


def _kind(returned: Node, bias: Node | None) -> str:
    return "zeros" if returned.op == "zeros" else "bias" if returned is bias else "other"


def _limit(output: Node, checked: list[Node]) -> tuple[float | None, Node]:
    """A last clamp. One that waits for float16 to overflow is as good as one that doesn't."""
    limit = None
    if output.op == "clamp":
        x, low, high = output.bind("input min max")
        if type(high) in (int, float) and low == -high:
            limit, output = float(high), x
    is_overflow = limit is not None and limit > 6e4 and output.dtype == torch.float16
    if checked and not (is_overflow and set(checked) == {output}):
        raise checked[0].refusal("it branches on a tensor's values")
    return limit, output


def _only(attentions: list[Attending]) -> Any:
    """All of a layer's self-attentions share what a `Batch` holds, as do its cross-attentions."""
    for other in attentions[1:]:
        pairs = (leaves((*each[4:], each.memory)) for each in (other, attentions[0]))
        if other.masking != attentions[0].masking or other.cache or not all(map(same, *pairs)):
            raise Refusal("its attentions have different masks")
    return attentions[0] if attentions else None


def _sources(form: Form, place: Any) -> dict[str, str]:
    """Where a call has each size but the batch and the length."""
    sources = {}
    for name, spec in form.arguments:
        source = f"arguments[{name!r}]"
        if type(spec) is tuple and spec:
            source, spec = f"{source}[0]", spec[0]
        for at, axis in enumerate(spec.axes if type(spec) is Shaped else ()):
            if axis in ("memory", "patches") and (axis not in sources or len(spec.axes) == 3):
                sources[str(axis)] = f"{source}.shape[{at}]"
        if name in ("cache", "past_key_values") and spec is not None:
            index = f"attribute(layer, {place!r})" if type(place) is str else place
            sources["past"] = f"{source}.get_seq_length({index})"
            sources["keys"] = f"{source}.get_mask_sizes(length, {index})[0]"
    return sources


def _multihead(found: Attending | None) -> str | None:
    if found is None or found.masking.kind != "torch":
        return None
    return found.attention.projections[0].weight.rpartition(".")[0]  # type: ignore[union-attr]


def _bias_source(pieces: Pieces, bias: Node | None) -> str | None:
    if bias is None:
        return None
    if bias.op == "argument":
        return bias.name[0]
    nodes = bias.ancestors()
    if any(node.op in ("argument", "call") for node in nodes) or bias.shape[:-3] not in ((), (1,)):
        return "other"
    weights = {n: pieces.trace.copy.weights[n.name] for n in nodes if n.op == "weight"}
    values = evaluate(bias, weights, keeps_dtype=False)
    is_square = bias.shape[-2:] == pieces.hidden.shape[1:2] * 2
    return (
        "distances" if is_square and values[..., 1:, 1:].equal(values[..., :-1, :-1]) else "other"
    )
