"""Reads an attention: through `scaled_dot_product_attention`, `nn.MultiheadAttention`, our own
function for transformers, or a softmax that is written out."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastattn.blocks.block import Attention, Linear, Opaque
from fastattn.integrations.transformers.interface import UNSUPPORTED, attention_forward
from fastattn.nn.transformer.describe import describe_attention
from fastattn.recognize.graph import CASTS, COPIES, MOVES, RESHAPES, Node, evaluate, leaves
from fastattn.recognize.heads import Heads, check_joined, past_moves, read_heads, table_nodes
from fastattn.recognize.pieces import Pieces
from fastattn.recognize.reading import Masking
from fastattn.recognize.symbols import Size

Order = Callable[[Tensor], Tensor]

_CAUSAL_OPS = MOVES | CASTS | set(
    "arange ones zeros full tril triu ge gt le lt eq ne bool logical_not masked_fill".split()
)  # fmt: skip
_HIDING = -6e4  # float16's lowest, from which a score that is replaced by it has no weight


class Term(NamedTuple):
    """Something that is done to the scores. It "keeps" or "hides" by a bool mask, or "adds"."""

    kind: str
    node: Node
    averages: bool = False  # a hidden score is finite, so that a query with no key averages all
    replaces: bool = False  # and that number takes the place of the score itself


class Core(NamedTuple):
    """From the heads to their weighted values."""

    inputs: tuple[tuple[Node, Order], ...]  # Q, K and V, each with the way to its four axes
    order: Order  # likewise of the result
    terms: list[Term]
    scale: float | None
    dropout_p: float
    causal: bool = False
    softcap: float | None = None


class Attending(NamedTuple):
    attention: Attention
    source: Node  # of the queries
    memory: Node | None
    masking: Masking
    masks: tuple[Node | None, Node | None]  # the dense one, and torch's padding mask
    bias: Node | None = None
    tables: tuple[Node, Node] | None = None
    cache: Node | None = None


def attends(node: Node) -> bool:
    return node.op in ("sdpa", "softmax", "multihead") or node.function is attention_forward


def read_attention(pieces: Pieces, end: Node) -> Attending:
    if (whole := past_moves(pieces, end)).op == "multihead":
        return _multihead(pieces, end, whole)
    if (projected := pieces.linear(end)) is None:
        raise end.refusal()
    out, joined = projected
    result = past_moves(pieces, joined)
    if result.function is attention_forward:
        core = _ours(pieces, result)
        result = next(node for node in joined.ancestors() if node.parents == [result])
    else:
        core = _sdpa(pieces, result) if result.op == "sdpa" else _written_out(pieces, result)
    q, k, v = (read_heads(pieces, *each) for each in core.inputs)
    check_joined(pieces, joined, result, core.order, q.batch_first)
    source, keyed, valued = (pieces.skip(each.source) for each in (q, k, v))
    dim = (q.rows[1] - q.rows[0]) // q.heads
    cross = not keyed.flows
    if keyed is not valued or (keyed.op != "argument" if cross else keyed is not source):
        raise result.refusal("its queries, keys and values come from different tensors")
    if v.norm or v.rotation or v.scale != 1 or q.cache or k.cache is not v.cache:
        raise result.refusal("it changes its values before it attends to them")
    if k.rows[1] - k.rows[0] != k.heads * dim or v.rows[1] - v.rows[0] != k.heads * dim:
        raise result.refusal("its queries, keys and values differ in width")
    if q.heads != core.order(torch.empty(result.shape)).shape[1] or v.heads != k.heads:
        raise result.refusal("its queries repeat")
    if {k.batch_first, v.batch_first} != {q.batch_first} or (q.norm is None) != (k.norm is None):
        raise result.refusal("it treats its queries and its keys differently")
    if k.cache is not None:
        if (k.cache.op == "cross cache") != cross or k.scale != 1:
            raise result.refusal("it fills its cache in another way")
        pieces.used.add(k.cache)
    tables = _tables(pieces, q, k, cross, result)
    scale = (dim**-0.5 if core.scale is None else core.scale) * q.scale * k.scale
    attention = Attention(
        projections=_projections(q, k, v, result), out=out, heads=q.heads, head_dim=dim,
        batch_first=q.batch_first, dropout_p=core.dropout_p, cross=cross,
        scale=None if math.isclose(scale, dim**-0.5) else scale,
        key_heads=None if k.heads == q.heads else k.heads, softcap=core.softcap,
        rotary=q.rotation and q.rotation.rotary, query_norm=q.norm, key_norm=k.norm,
    )  # fmt: skip
    masking, mask, bias = _masking(pieces, core, result)
    memory = keyed if cross else None
    return Attending(attention, source, memory, masking, (mask, None), bias, tables, k.cache)


def _tables(pieces: Pieces, q: Heads, k: Heads, cross: bool, at: Node) -> tuple[Node, Node] | None:
    if q.rotation is None and k.rotation is None:
        return None
    if q.rotation and k.rotation and not cross and q.batch_first:
        if q.rotation._replace(tables=k.rotation.tables) == k.rotation and all(
            map(same, q.rotation.tables, k.rotation.tables)
        ):
            return table_nodes(pieces, q.rotation)
    raise at.refusal("it rotates its queries and its keys differently")


def same(a: Any, b: Any) -> bool:
    """Whether two nodes that are no part of the hidden states compute the same."""
    if a is b or type(a) is not Node or type(b) is not Node:
        return a is b or (type(a) is type(b) and repr(a) == repr(b))
    left, right = (leaves((each.args, each.kwargs)) for each in (a, b))
    is_alike = a.function is b.function is not None and a.kwargs.keys() == b.kwargs.keys()
    return is_alike and len(left) == len(right) and all(map(same, left, right))


def _projections(q: Heads, k: Heads, v: Heads, at: Node) -> tuple[Linear | Opaque, ...]:
    def joined(*group: Heads) -> Linear | Opaque | None:
        """The one linear whose outputs are these, in this order."""
        edges = [0, *(edge for each in group for edge in each.rows), group[0].projection.shape[-1]]
        is_one = len({each.projection for each in group}) == 1
        return group[0].linear if is_one and edges[::2] == edges[1::2] else None

    def alone(heads: Heads) -> Linear | Opaque:
        if (whole := joined(heads)) is not None:
            return whole
        if type(heads.linear) is not Linear:
            raise at.refusal("its queries, keys and values are packed in another order")
        return heads.linear._replace(rows=heads.rows)

    if (whole := joined(q, k, v)) is not None:
        return (whole,)
    return (alone(q), both) if (both := joined(k, v)) else (alone(q), alone(k), alone(v))


def _as_is(x: Tensor) -> Tensor:
    return x


def _sdpa(pieces: Pieces, node: Node) -> Core:
    names = "query key value attn_mask dropout_p is_causal scale enable_gqa"
    *inputs, mask, rate, causal, scale, _ = node.bind(names, dropout_p=0.0, is_causal=False)
    terms = [] if mask is None else _terms(pieces, mask)
    if len(node.shape) != 4 or type(scale) is Size:
        raise node.refusal("its heads are laid out in another way")
    return Core(tuple((each, _as_is) for each in inputs), _as_is, terms, scale, rate, causal)


def _ours(pieces: Pieces, node: Node) -> Core:
    """As `attention_forward` reads its arguments."""
    (module, *inputs, mask), options = node.args, node.kwargs
    others = *UNSUPPORTED, "s_aux", "cu_seq_lens_q", "cu_seq_lens_k"
    for name in (*others, *["sliding_window"] * (mask is None)):
        if options.get(name) is not None:
            raise node.refusal(f"its attention has {name}")
    bias, causal = options.get("position_bias"), options.get("is_causal")
    causal = getattr(module, "is_causal", False) if causal is None else causal
    terms = [] if bias is None else _terms(pieces, bias)
    if mask is not None:
        terms.append(Term("keeps" if mask.dtype == torch.bool else "adds", mask, bias is not None))
    return Core(
        tuple((each, _as_is) for each in inputs), lambda x: x.transpose(1, 2), terms,
        options["scaling"], options["dropout"], causal and mask is None, options.get("softcap"),
    )  # fmt: skip


def _written_out(pieces: Pieces, result: Node) -> Core:
    batch = pieces.hidden.shape[:2]
    (weights, of_weights), values, order = _matmul_operands(result, batch, transposes=True)
    rate, node = pieces.dropout(_past_views(pieces, weights))
    softmax = _past_views(pieces, node)
    if softmax.op != "softmax" or isinstance(rate, Opaque):
        raise softmax.refusal()
    node, axis, *_ = softmax.bind("input dim _stacklevel dtype")
    if softmax.dtype not in (pieces.dtype, torch.float32):
        raise softmax.refusal("its softmax rounds more than its matmuls")
    if axis not in (-1, len(node.shape) - 1):
        raise softmax.refusal("its softmax isn't over the keys")

    terms: list[Term] = []
    scale, softcap = 1.0, None
    while (node := _past_views(pieces, node)).op not in ("matmul", "einsum"):
        if scaled := pieces.scale(node):
            scale, node = scale * scaled[0], scaled[1]
        elif node.op == "tanh" and softcap is None and scale > 1:
            softcap, node = scale, node.parents[0]
        elif scale == 1 and len(node.shape) == 4 and (step := _step(pieces, node)):
            terms, node = terms + step[0], step[1]
        else:
            raise node.refusal()
    queries, keys, of_scores = _matmul_operands(node, batch, transposes=False)
    index = torch.arange(math.prod(node.shape)).view(node.shape)
    if not of_weights(index.view(weights.shape)).flatten().equal(index.flatten()) or (
        of_scores(index).shape != of_weights(index.view(weights.shape)).shape
        or not of_scores(index).flatten().equal(index.flatten())
    ):
        raise softmax.refusal("its softmax isn't over the keys")
    return Core((queries, keys, values), order, terms, scale, rate, softcap=softcap)


def _past_views(pieces: Pieces, node: Node) -> Node:
    """Those that only join the batch and the heads, or part them."""
    while pieces.is_idle(node) or (
        node.op in RESHAPES and node.shape[-2:] == node.parents[0].shape[-2:]
    ):
        node = node.parents[0]
    return node


def _matmul_operands(
    node: Node, batches: tuple[int, ...], transposes: bool
) -> tuple[Any, Any, Order]:
    """Both operands of a batched matmul, and the ways to four axes for them and the result.

    The second operand comes out as (batch, heads, keys, dim), which for the values it `transposes`.
    """
    if node.op == "matmul" and len(node.args) == 2:
        (left, right), front = node.args, "ab"[: len(node.shape) - 2]
        equation = f"{front}ik,{front}kj->{front}ij"
    elif node.op == "einsum" and len(node.parents) == 2 and isinstance(node.args[0], str):
        (left, right), equation = node.parents, node.args[0].replace(" ", "")
    else:
        raise node.refusal()
    first, second, result = [*equation.replace("->", ",").split(","), ""][:3]
    front = "".join(letter for letter in result if letter in first and letter in second)
    own, other, summed = (
        "".join(set(a) - set(b)) for a, b in ((first, second), (second, first), (first, result))
    )
    ranks = {len(left.shape), len(right.shape), len(first), len(second), len(result)}
    if ranks != {len(front) + 2} or len(front) not in (1, 2) or len(own + other + summed) != 3:
        raise node.refusal("its heads are laid out in another way")

    def order(letters: str, last: str) -> Order:
        def ordered(x: Tensor) -> Tensor:
            x = x.permute([letters.index(letter) for letter in front + last])
            batch = next((size for size in batches if x.shape[0] % size == 0), 1)
            return x if x.dim() == 4 else x.unflatten(0, (batch, -1))

        return ordered

    last = summed + other if transposes else other + summed
    return (
        (left, order(first, own + summed)),
        (right, order(second, last)),
        order(result, own + other),
    )


def _step(pieces: Pieces, node: Node) -> tuple[list[Term], Node] | None:
    """One mask or bias, and what it is applied to."""
    for scores, added in node.operands("add"):
        if type(added) is Node and not added.flows and added.dtype.is_floating_point:
            return _terms(pieces, added), scores
    if node.op == "masked_fill":
        (scores, mask, value), kind = node.bind("input mask value"), "hides"
    elif node.op == "where" and len(node.args) == 3:
        (mask, scores, value), kind = node.args, "keeps"
    else:
        return None
    if type(value) is Node and not value.parents and value.function and not value.shape:
        value = evaluate(value, {}).item()
    if type(scores) is not Node or mask.flows or not isinstance(value, float) or value > _HIDING:
        return None
    return [Term(kind, mask, value > -math.inf, value > -math.inf and scores.flows)], scores


def _terms(pieces: Pieces, node: Node) -> list[Term]:
    """A mask, apart from the bias that has been put into it."""
    if node.flows:
        raise node.refusal("its mask or its bias depends on the hidden states")
    while _is_whole(pieces, node):
        node = node.parents[0]
    if node.dtype == torch.bool:
        return [Term("keeps", node)]
    if node.op == "zeros":
        return []
    if (step := _step(pieces, node)) is None:
        return [Term("adds", node)]
    return step[0] + _terms(pieces, step[1])


def _is_whole(pieces: Pieces, node: Node) -> bool:
    """Whether it is all of its input, at any size."""
    if node.op in COPIES or node.op in CASTS:
        return pieces.is_idle(node)
    if node.op != "getitem" or node.shape != node.parents[0].shape:
        return False
    return node.parents[0].op == "argument" and int not in map(type, leaves(node.args[1]))


def _masking(pieces: Pieces, core: Core, at: Node) -> tuple[Masking, Node | None, Node | None]:
    """With the mask and the bias."""
    if any(term.replaces for term in core.terms[1:]):  # the last to be applied comes first
        raise at.refusal("it goes on with scores that it has replaced by a finite number")
    terms = [term for term in core.terms if not _is_causal(pieces, term, len(core.terms) == 1)]
    causal = core.causal or len(terms) < len(core.terms)
    masks = [
        term
        for term in terms
        if term.kind != "adds" or (term.node.op == "argument" and "mask" in term.node.name[0])
    ]
    biases = [term.node for term in terms if term not in masks]
    if len(masks) > 1 or len(biases) > 1 or (causal and masks):
        raise at.refusal("it has several masks or several biases")
    bias = biases[0] if biases else None
    if not masks:
        return Masking(causal=causal), None, bias
    kind, mask, averages, replaces = masks[0]
    argument = mask.name[0] if mask.op == "argument" and len(mask.name) == 1 else None
    return Masking(kind, argument, False, averages, replaces), mask, bias


def _is_causal(pieces: Pieces, term: Term, is_alone: bool) -> bool:
    """Made from the length alone, with no number in it that could be a window's. Beside another
    term that hides keys, a finite number would let a query see later ones."""
    if term.replaces and not is_alone:
        return False
    nodes = term.node.ancestors()
    constants = [each for node in nodes for each in leaves((node.args, node.kwargs))]
    if any(node.op not in _CAUSAL_OPS for node in nodes) or len(term.node.shape) < 2:
        return False
    if any(type(each) in (int, float) and _HIDING < each and abs(each) > 3 for each in constants):
        return False
    mask, length = evaluate(term.node, {}, keeps_dtype=False), term.node.shape[-1]
    seen = torch.ones(length, length, dtype=torch.bool).tril()
    if term.node.shape[-2] != length or not pieces.sizes.varies(length):
        return False
    if term.kind == "adds":
        return bool(
            torch.where(seen, mask == 0, mask <= (_HIDING if is_alone else -math.inf)).all()
        )
    return bool((mask == (seen if term.kind == "keeps" else ~seen)).all())


def _multihead(pieces: Pieces, end: Node, node: Node) -> Attending:
    names = "query key value key_padding_mask need_weights attn_mask average_attn_weights is_causal"
    *inputs, padding, needs_weights, mask, _, hint = node.bind(names, need_weights=True)
    result, is_turned = _past_transpose(pieces, end)
    (source, turn), keyed, valued = (_past_transpose(pieces, each) for each in inputs)
    cross = not keyed[0].flows
    if result.op != "item" or result.args != (node, 0) or len(inputs[0].shape) != 3:
        raise end.refusal()
    if keyed != valued or (keyed[0].op != "argument" if cross else keyed[0] is not source):
        raise node.refusal("its queries, keys and values come from different tensors")
    if is_turned != turn or keyed[1] != turn or inputs[0].shape[:2] != result.shape[:2]:
        raise end.refusal()
    attention = describe_attention(node.function, f"{node.name}.", cross)
    attention = attention._replace(batch_first=attention.batch_first != turn)
    # Where torch would apply a mask beside the causal hint, so do we.
    is_applied = needs_weights or not (node.function.training or pieces.trace.form.records)
    masking = Masking("torch", causal=bool(hint), overruled=bool(is_applied))
    return Attending(attention, source, keyed[0] if cross else None, masking, (mask, padding))


def _past_transpose(pieces: Pieces, node: Node) -> tuple[Node, bool]:
    """Past a swap of the batch and the length, and whether there was one."""
    node = pieces.skip(node, reshapes=False)
    swaps = {"transpose": ((0, 1), (1, 0)), "permute": ((1, 0, 2),)}
    if tuple(leaves(node.args[1:])) in swaps.get(node.op, ()):
        return pieces.skip(node.parents[0], reshapes=False), True
    return node, False
