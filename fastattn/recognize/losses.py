"""Reads a language model's head: what lies between its body's output and its loss."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastattn.blocks.weights import attribute
from fastattn.blocks.wrapped import own_forward
from fastattn.recognize.copies import is_transformers, takes_keywords
from fastattn.recognize.forms import Arguments, Shaped
from fastattn.recognize.graph import CASTS, MOVES, Node, Refusal, evaluate, leaves
from fastattn.recognize.guards import Entry, Structure
from fastattn.recognize.outline import LOSS, Outline, make_inputs
from fastattn.recognize.replay import Program, program
from fastattn.recognize.usual import usual_form

IGNORED = -100
_KNOWN = "transformers.", "torch.", "kernels.", "peft."


class FusedLoss(NamedTuple):
    """The cross-entropy of `softcap(linear(features(x)))`, where x is the body's first output."""

    body: str | Callable[..., Any]  # a path, or a `forward` for the model itself
    features: Program  # it takes x for its arguments
    weight: str
    bias: str | None
    softcap: float | None
    shifts: bool  # each position predicts the next one's label
    divides: bool  # it is a sum over `num_items_in_batch`, if the call has that
    decoder_inputs: Callable[[Any, Tensor], Tensor] | None  # from the labels
    own_arguments: tuple[str, ...]  # those of the model's that its body doesn't take


class Head(NamedTuple):
    output: type
    caches: bool  # whether it fills a cache beside labels
    loss: FusedLoss | str
    without_keyword: tuple[str, ...]  # the submodules that it calls without the keyword `LOSS`


def read_head(model: Any, structure: Structure, layers: dict[str, nn.Module]) -> Entry:
    """On the usual inputs, since what follows the body doesn't depend on the others."""
    form = usual_form(model)
    specs = {name: spec for name, spec in form.arguments if not name.startswith("decoder_")}
    specs["labels"] = Shaped(("batch", "length"), torch.int64)
    if takes_keywords(own_forward(model)):
        specs["num_items_in_batch"] = Shaped((), torch.int64)
    form = form._replace(arguments=tuple(specs.items()))
    outline = Outline(model, form, layers, lambda *_: "it isn't looked at")
    inputs = outline.inputs(make_inputs(form, model.config))
    labels = inputs["labels"].copy_(torch.arange(inputs["labels"].numel()).view(3, -1) % 2)
    keyword = {LOSS: True} if takes_keywords(own_forward(model)) else {}
    loss: FusedLoss | str
    result, loss = None, "its config has return_dict=False"
    try:
        if isinstance(result := outline.record(inputs | keyword), dict):
            loss = fused = _loss(model, outline, structure, result, labels)
            _check_body(model, outline, fused, make_inputs(form, model.config) | {"labels": labels})
    except Refusal as refusal:
        loss = str(refusal)
    answer: Head | str = loss
    if isinstance(result, dict):
        caches = any("cache" in each or "past" in each for each in result)
        answer = Head(
            type(result), caches, loss, tuple(outline.results.keys() - outline.given_keyword)
        )
    return outline.entry(answer, model, structure)


def call_body(model: Any, loss: FusedLoss, arguments: Arguments) -> Any:
    """`arguments` are the model's, with the labels."""
    given = {name: each for name, each in arguments.items() if name not in loss.own_arguments}
    names = "decoder_input_ids", "decoder_inputs_embeds"
    if loss.decoder_inputs is not None and all(given.get(name) is None for name in names):
        given[names[0]] = loss.decoder_inputs(model, arguments["labels"])
    given["return_dict"] = True
    if isinstance(loss.body, str):
        return attribute(model, loss.body)(**given)
    return loss.body(model, **given)


def _loss(model: Any, trace: Outline, structure: Structure, result: Any, labels: Tensor) -> Any:
    unknown = Refusal("its loss is not the cross-entropy of a linear layer")
    if not isinstance(result.get("loss"), Tensor):
        raise unknown
    # An outline sees one length, and neither hooks on tensors nor keywords that it doesn't know.
    if not is_transformers(model) or not all(
        name.startswith(_KNOWN) for name in trace.foreign_modules
    ):
        raise Refusal("its loss is not transformers' own")
    node, divides = _past(trace.node_of(result["loss"])), False
    if node.op == "div" and getattr(_past(node.args[1]), "name", None) == ("num_items_in_batch",):
        node, divides = node.args[0], True
    if node.op != "cross_entropy":
        raise unknown
    names = "input target weight size_average ignore_index reduce reduction label_smoothing"
    logits, target, *options = node.bind(names)
    if options != [None, None, IGNORED, None, "sum" if divides else "mean", 0.0]:
        raise Refusal("its cross-entropy has options of its own")

    node, softcap, bias = _past(logits), None, None
    scores = node
    if node.op == "mul" and type(node.args[1]) in (int, float) and node.args[0].op == "tanh":
        softcap, node = float(node.args[1]), node.args[0].args[0]
        if node.op != "div" or node.args[1:] != (softcap,):
            raise unknown
        node = node.args[0]
    scaled = None
    if node.op in ("mul", "div") and type(node.args[1]) in (int, float):
        scaled, node = node, node.args[0]
    if node.op == "add" and type(node.args[1]) is Node and _past(node.args[1]).op == "weight":
        bias, node = _past(node.args[1]).name, _past(node.args[0])
    if node.op != "linear" or node.shape != scores.shape or node.shape[:2] != labels.shape:
        raise unknown
    x, weight, own_bias = node.bind("input weight bias")
    if weight.op != "weight" or (own_bias is not None and (bias or own_bias.op != "weight")):
        raise unknown
    if scaled is not None and (bias or own_bias):
        raise unknown
    head = node.scope[-1].path if node.scope else ""
    for scope in (*node.scope, *trace.node_of(result["loss"]).scope):
        if scope.path in structure.called:
            raise Refusal(structure.called[scope.path], (scope,))
    if head and type(model.get_submodule(head)) is not nn.Linear:
        raise unknown

    body, outputs = _body(model, trace)
    takes = inspect.signature(own_forward(attribute(model, body)) if type(body) is str else body)
    own = inspect.signature(own_forward(model)).parameters.keys() - takes.parameters.keys()
    around = {each.path for each in node.scope}
    features = _features(x, trace.node_of(outputs[0]), around, scaled)
    return FusedLoss(
        body=body,
        features=features,
        weight=f"{head}.weight" if head else weight.name,
        bias=bias or (own_bias and (f"{head}.bias" if head else own_bias.name)),
        softcap=softcap,
        shifts=_shifts(logits, scores, target, trace, labels),
        divides=divides,
        decoder_inputs=_decoder_inputs if model.config.is_encoder_decoder else None,
        own_arguments=tuple(sorted(own | {"labels"})),
    )


def _past(node: Any) -> Any:
    while type(node) is Node and (node.op in MOVES - {"item"} or node.op in CASTS):
        node = node.parents[0]
    return node


def _body(model: Any, trace: Outline) -> tuple[Any, Any]:
    """With its result. A model that holds two stacks itself names them as its base model does."""
    called = [visit.scope[0].path if visit.scope else None for visit in trace.visits]
    if not called or None in called:
        raise Refusal("it has no body that holds its layers")
    if len(set(called)) == 1:
        return called[0], trace.results[str(called[0])]
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    name = MODEL_MAPPING_NAMES.get(model.config.model_type)
    kind = getattr(sys.modules[own_forward(model).__module__], str(name), None)
    if kind is None or model.base_model is not model:
        raise Refusal("it has no body that holds its layers")
    return kind.forward, trace.results[str(called[-1])]


def _decoder_inputs(model: Any, labels: Tensor) -> Tensor:
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels)
    config, modeling = model.config, sys.modules[own_forward(model).__module__]
    return modeling.shift_tokens_right(labels, config.pad_token_id, config.decoder_start_token_id)


def _features(end: Node, start: Node, around: set[str], scaled: Node | None) -> Program:
    """Each submodule on the way is called as it is. `around` are those that hold the linear too.
    A factor on the logits goes on the features instead."""
    steps: list[Any] = [scaled] * (scaled is not None)
    node = end
    while node is not start:
        scope = next((each for each in node.scope if each.path not in around), None)
        inside = [each for each in node.ancestors() if scope is not None and scope in each.scope]
        parents = {p for each in inside or [node] for p in each.parents} - set(inside)
        parents = {parent for parent in parents if parent.op != "weight" or not inside}
        is_whole = node.op in MOVES | CASTS and node.shape == node.parents[0].shape
        is_scale = node.op in ("mul", "div") and type(node.args[1]) in (int, float)
        if len(parents) != 1 or not (is_whole or is_scale or node.op == "gelu" or inside):
            raise node.refusal(f"its {node.op} before the last linear isn't understood")
        if inside and not (scope.is_unary and _is_tokenwise(inside)):  # type: ignore[union-attr]
            raise node.refusal("it may mix the tokens")
        if inside or node.op not in MOVES:
            steps.append(scope.path if inside else node)  # type: ignore[union-attr]
        node = parents.pop()
    node = Node("argument", name=())
    for index, step in enumerate(reversed(steps), 1):
        if isinstance(step, str):
            node = Node("call", None, (node,), name=step, index=index)
        elif step.op not in CASTS:
            node = Node(step.op, step.function, (node, *step.args[1:]), step.kwargs, index=index)
    return program(node, {})


def _is_tokenwise(nodes: list[Node]) -> bool:
    ops = "linear layer_norm rms_norm gelu relu silu tanh erf sigmoid mul div add pow dropout"
    return all(n.op in (*ops.split(), *CASTS, "shape", "size", "dtype") for n in nodes)


def _shifts(logits: Node, scores: Node, target: Node, trace: Outline, labels: Tensor) -> bool:
    """Which label each position is scored by, found by sending their numbers the same way."""
    numbers = torch.arange(labels.numel()).view(labels.shape)
    given = {trace.node_of(labels): numbers}
    if any(node.op not in (*MOVES, *CASTS, "pad", "argument") for node in target.ancestors()):
        raise Refusal("it changes its labels")
    rows = evaluate(logits, {scores: numbers[..., None].expand(scores.shape).contiguous()})
    if rows.shape[1] != scores.shape[-1]:
        raise Refusal("it scores only some of its logits")
    pairs = zip(rows[:, 0].tolist(), evaluate(target, given).tolist(), strict=True)
    found = [pair for pair in pairs if pair[1] != IGNORED]
    for shifts, (own, scored) in enumerate(((numbers, numbers), (numbers[:, :-1], numbers[:, 1:]))):
        if found == list(zip(own.flatten().tolist(), scored.flatten().tolist(), strict=True)):
            return bool(shifts)
    raise Refusal("it pairs its positions and its labels in another way")


def _check_body(model: Any, stock: Outline, loss: FusedLoss, inputs: Arguments) -> None:
    """Its layers get from `call_body` just what they get from the model's own `forward`."""
    ours = Outline(model, stock.form, stock.layers, stock.ask)
    ours.record(inputs, lambda copy, arguments, _: call_body(copy, loss, arguments))
    found, expected = (
        [x for visit in each.visits for x in leaves(visit.arguments) if isinstance(x, Tensor)]
        for each in (ours, stock)
    )
    if len(found) != len(expected) or not all(map(torch.equal, found, expected)):
        raise Refusal("it gives its body other arguments than its own")
