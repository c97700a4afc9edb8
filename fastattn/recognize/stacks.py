"""Reads a stack: the module that makes the masks, and the loop over the layers inside it."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastattn.blocks.wrapped import own_forward
from fastattn.recognize.copies import is_transformers
from fastattn.recognize.forms import Form, Shaped
from fastattn.recognize.graph import Node, Refusal, leaves
from fastattn.recognize.guards import Entry, Structure
from fastattn.recognize.outline import ROUTE, Meaning, Outline, Visit, make_inputs
from fastattn.recognize.reading import Masking, Reading
from fastattn.recognize.trace import DESCRIBES, DRAWS, SHAPES, dropout_arguments


class Step(NamedTuple):
    """One call of a layer."""

    path: str
    form: Form
    own: Meaning
    cross: Meaning | None
    like: int  # the first step that has the same masks, bias and rotary tables


class Loop(NamedTuple):
    steps: tuple[Step, ...]
    is_chain: bool  # each layer's output goes to the next, and nothing else even looks at it
    unread: tuple[str, ...]  # the mask arguments that serve only to make the layers' masks
    why_padded: str | None
    has_tail: bool  # the stack's first output isn't the last layer's, as after a last norm
    drops: bool  # whether it has dropout beside its layers'


def read_stack(
    stack: nn.Module, form: Form, structure: Structure, layers: dict[str, nn.Module],
    ask: Callable[[nn.Module, Form], Any],
) -> Entry:  # fmt: skip
    outline = Outline(stack, _with_masks(stack, form), layers, ask)
    answer: Loop | str
    try:
        answer = _loop(stack, outline, structure)
    except Refusal as refusal:
        answer = str(refusal)
    asked = tuple((each.path, each.form, each.answer) for each in outline.visits if each.form)
    return outline.entry(answer, stack, structure)._replace(asked=asked)


def _with_masks(stack: nn.Module, form: Form) -> Form:
    """With no padding, transformers may make no mask at all, whatever it would have meant."""
    specs, takes = dict(form.arguments), inspect.signature(own_forward(stack)).parameters
    for name, tokens in (
        ("attention_mask", form.arguments[0][1]),
        ("encoder_attention_mask", specs.get("encoder_hidden_states")),
    ):
        if name in takes and specs.get(name) is None and type(tokens) is Shaped:
            if tokens.axes[1] in ("length", "memory"):
                specs[name] = Shaped(tokens.axes[:2], torch.bool)
    return form._replace(arguments=tuple(specs.items()))


def _run(outline: Outline, stack: Any, **changes: Any) -> Any:
    inputs = make_inputs(outline.form, getattr(stack, "config", None)) | changes
    return outline.record(outline.inputs(inputs) | {ROUTE: True})


def _loop(stack: nn.Module, outline: Outline, structure: Structure) -> Loop:
    result, visits = _run(outline, stack), outline.visits
    if not visits:
        raise Refusal("it calls no layer")
    if outline.hides_meaning:
        raise Refusal("its masks can't be told apart at a short length")
    steps: list[Step] = []
    for visit in visits:
        for scope in visit.scope:
            if reason := structure.called.get(scope.path) or _why_foreign(stack, scope.path):
                raise Refusal(reason, (scope,))
        if isinstance(visit.answer, str):
            raise Refusal(f"in {visit.path}, {visit.answer}")
        if not visit.is_routed:
            raise Refusal("it doesn't pass its keywords on to its layers")
        own = _meaning(outline, visit, visit.answer.own, "attention_mask")
        cross = None
        if visit.answer.memory is not None:
            cross = _meaning(outline, visit, visit.answer.cross, "encoder_attention_mask")
        pairs = zip(steps, visits, strict=False)
        alike = (
            s.like for s, v in pairs if (s.own, s.cross) == (own, cross) and _share_sides(v, visit)
        )
        steps.append(Step(visit.path, visit.form, own, cross, next(alike, len(steps))))  # type: ignore[arg-type]
    if len({step.path for step in steps}) < len({(step.path, step.own) for step in steps}):
        raise Refusal("it calls one layer under several masks")
    if reason := _why_foreign(stack, ""):
        raise Refusal(reason)

    users: dict[Node, list[Node]] = {}
    for node in outline.nodes:
        for parent in node.parents:
            users.setdefault(parent, []).append(node)
    kept = {outline.node_of(each) for each in leaves(result) if isinstance(each, Tensor)}
    outputs = [_output(visit, users, kept) for visit in visits]
    is_line = all(
        following.node.kwargs[following.answer.hidden] is output
        and all(u is following.node or u.op in SHAPES | DESCRIBES for u in users[output])
        for output, following in zip(outputs, visits[1:], strict=False)
    )
    is_chain = is_line and not _may_skip(outline) and all(
        len(users[output]) == 1 and output not in kept for output in outputs[:-1]
    )  # fmt: skip
    first = result if isinstance(result, Tensor) else result[0]
    shape = visits[0].arguments[visits[0].answer.hidden].shape[:2]
    has_tail = outline.node_of(first) is not outputs[-1] and first.shape[:2] == shape
    why_padded = _why_padded(outline, steps) if is_line else "it works between its layers"
    unread = _unread(stack, outline, users, kept)
    dropouts = (node for node in outline.nodes if node.op == "dropout")
    drops = any(all(dropout_arguments(n.function, n.args, n.kwargs)[1:3]) for n in dropouts)
    drops = drops or _may_skip(outline)
    return Loop(tuple(steps), is_chain, unread, why_padded, has_tail and first.dim() == 3, drops)


def _why_foreign(stack: nn.Module, path: str) -> str | None:
    """An outline sees one length and one set of values. That is enough for transformers' code."""
    is_known = is_transformers(stack.get_submodule(path))
    return None if is_known else "its forward is not transformers' own"


def _meaning(outline: Outline, visit: Visit, masking: Masking, argument: str) -> Meaning:
    if masking.kind is None:
        return Meaning(masking.causal)
    mask = outline.mask_of(visit.arguments.get(masking.argument or ""))
    if (
        masking.kind not in ("keeps", "adds")
        or masking.replaces
        or mask is None
        or mask.meaning is None
    ):
        raise Refusal(f"{visit.path} gets a mask whose meaning isn't known")
    if mask.meaning.argument not in (None, argument):
        raise Refusal(f"{visit.path} gets a mask that is made from {mask.meaning.argument}")
    if mask.meaning.window is not None and argument != "attention_mask":
        raise Refusal("its cross-attention has a window")
    return mask.meaning


def _share_sides(a: Visit, b: Visit) -> bool:
    """A bias that a layer hands on is the one that it has used."""
    first, second = a.answer, b.answer
    if first.sides is not second.sides or first.side_inputs is None or first.own != second.own:
        return False
    return all(
        list(map(_origin, leaves(a.node.kwargs[name])))
        == list(map(_origin, leaves(b.node.kwargs[name])))
        for name in (*first.side_inputs, *[first.memory] * (first.memory is not None))
    )


def _origin(node: Any) -> Any:
    """All that layers hand on beside their hidden states counts as one. See `_output`."""
    is_handed = type(node) is Node and node.op == "item" and node.parents[0].op == "layer"
    return node.args[1] if is_handed else node


def _output(visit: Visit, users: dict[Node, list[Node]], kept: set[Node]) -> Node:
    """The node of a layer's hidden states. Its other results may only go on to other layers."""
    if visit.answer.container is None:
        return visit.node
    output, *rest = users[visit.node]
    for node in rest:
        is_passed = node not in kept and all(user.op == "layer" for user in users.get(node, ()))
        if not is_passed or visit.answer.returns[node.args[1] - 1] == "other":
            raise Refusal(f"it uses more of {visit.path}'s results than the hidden states")
    return output


def _may_skip(outline: Outline) -> bool:
    """Whether LayerDrop may leave a layer out."""
    return any(
        node.parents and node.parents[0].op in DRAWS and not node.shape and node.args[1:] != (0,)
        for node in outline.nodes
    )


def _why_padded(outline: Outline, steps: list[Step]) -> str | None:
    for index, (visit, step) in enumerate(zip(outline.visits, steps, strict=True)):
        reading: Reading = visit.answer
        if step.own.causal != steps[0].own.causal or step.own.argument != steps[0].own.argument:
            return "its layers disagree on causality or on padding"
        if step.cross is not None and (step.cross.causal or step.cross != steps[0].cross):
            return "its layers' cross-attentions differ"
        if not all(each.batch_first and not each.extra_keys for each in reading.block.attentions):
            return f"{visit.path} has extra keys, or its length first"
        if reading.bias_source not in (None, "distances"):
            is_handed = type(_origin(visit.node.kwargs.get(reading.bias_source))) is int
            if not (is_handed and index):
                return f"{visit.path} has a bias that goes by more than the tokens' distances"
    return None


def _unread(
    stack: nn.Module, outline: Outline, users: dict[Node, list[Node]], kept: set[Node]
) -> tuple[str, ...]:
    def only_masks(node: Node) -> bool:
        return node not in kept and all(
            user.op == "layer" or user.op in SHAPES | DESCRIBES
            or (user.op in ("mask", "view") and only_masks(user))
            for user in users.get(node, ())
        )  # fmt: skip

    names = tuple(
        node.name[0]
        for node in outline.nodes
        if node.op == "argument" and node.name[0].endswith("attention_mask")
        if len(node.shape) == 2 and node in users and only_masks(node)
        if all(user.op != "layer" for user in users[node])
    )
    again = Outline(stack, outline.form, outline.layers, lambda *_: next(answers))
    answers = iter([visit.answer for visit in outline.visits])
    try:
        _run(again, stack, **dict.fromkeys(names, no_mask(torch.empty(0))))
    except Refusal:
        return ()
    is_unmade = not any(mask.real is not None for _, mask in again.masks.values())
    return names if is_unmade and len(again.visits) == len(outline.visits) else ()


def no_mask(like: Tensor) -> Tensor:
    """transformers makes no mask where it is given one with four axes. Should any code but our
    layers' come to read this one, its shape is an error."""
    return like.new_empty((0, 0, 0, 0), dtype=torch.bool)
