"""A converted language model's call: its stacks get the labels, and its loss may be fused.

The labels reach a stack as one more keyword, and the call raises RuntimeError if a hook drops it.
They can't reach a stack if it, a module above it or the encoder beside it is wrapped or replaced.
That stack then runs padded until the next `convert`, with one warning.
"""

import logging
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastattn.backend import active_transform, note
from fastattn.blocks.packing import pack
from fastattn.blocks.weights import attribute
from fastattn.blocks.wrapped import runs_forward_of
from fastattn.conversion.classes import ROLES, Role, has_role
from fastattn.conversion.layers import watch_of
from fastattn.conversion.outputs import with_gaps
from fastattn.conversion.stacks import Loss, set_options, starts_cache
from fastattn.functional.cross_entropy import linear_cross_entropy
from fastattn.recognize.copies import call_own, is_transformers, takes_keywords
from fastattn.recognize.forms import Arguments, Form, cache_of
from fastattn.recognize.guards import Entry
from fastattn.recognize.losses import IGNORED, FusedLoss, Head, call_body, read_head
from fastattn.recognize.outline import LOSS
from fastattn.recognize.watch import StackWatch

logger = logging.getLogger("fastattn")

_STOCKS: tuple = (None, None), (None, None)


class Known(NamedTuple):
    """Of a model that takes labels."""

    head: Head | str
    outputs: tuple  # their classes, by whether they lack the logits, and then the cache
    scored: tuple[str, ...]  # the stacks whose outputs the labels may score
    why_untold: str | None  # why the labels can't reach those


class HeadWatch(StackWatch):
    """Its answer is a `Known`. The classes of the outputs can't be made inside a trace."""

    def _read(self, module: Any, form: Form, state: Any) -> Entry:
        return read_head(module, state.structure, state.ends)

    def _made(self, module: Any, state: Any, entry: Entry, window: Any) -> Known:
        head, scored, outputs = entry.answer, _scored(module), _STOCKS
        if isinstance(head, Head):
            gaps = partial(with_gaps, head.output)
            outputs = (None, gaps(False, True)), (gaps(True, False), gaps(True, True))
        why_no_labels = next(filter(None, (_why_no_labels(module, path) for path in scored)), None)
        if isinstance(head, str):
            why_no_labels = why_no_labels or head
        elif lost := [path for path in scored if path in head.without_keyword]:
            why_no_labels = why_no_labels or f"{lost[0]} isn't given its model's keywords"
        return Known(head, outputs, scored, why_no_labels)


def read(model: Any) -> Known:
    answer = watch_of(model).ask(Form((), "cpu", None, True))
    return Known(answer, _STOCKS, _scored(model), answer) if isinstance(answer, str) else answer


def forward(model: Any, arguments: Arguments, count: int) -> Any:
    labels = arguments.get("labels")
    if not isinstance(labels, Tensor) or active_transform():
        return call_own(model, arguments, count)
    known = read(model)
    if any(arguments.get(name) is not None for name in ("shift_labels", "ignore_index")):
        labels = torch.zeros_like(labels)  # to the stacks, any position may count
    loss = Loss(labels, model.config.is_encoder_decoder, _shifts(model, known.head))
    as_dict = arguments.get("return_dict")
    as_dict = model.config.return_dict if as_dict is None else as_dict
    # A tuple has no way to say what is missing from it, so it gets all of stock's.
    drops_cache = bool(as_dict) and _needs_no_cache(model, known, arguments)
    if drops_cache:
        arguments["use_cache"] = False
    if any(attribute(model, path)._fastattn_options.unpad for path in known.scored):
        if known.why_untold is None:
            arguments[LOSS] = loss
        else:
            keep_padded(model, known.why_untold)

    fused = None
    if model._fastattn_options.fused_loss and model.training:
        fused = _fused_loss(model, known.head, arguments, as_dict)
    if fused is None:
        result = call_own(model, arguments, count)
    else:
        result = _fuse(model, fused, arguments, loss)
    if LOSS in arguments and not loss.has_arrived:
        raise RuntimeError(
            f"{known.scored[0]} wasn't given the keyword {LOSS!r}, so it may have skipped "
            "positions that have labels: let your hooks pass every keyword on, or convert without "
            "unpad=True"
        )
    # torch 2.11 compiles no bool index.
    kind: Any = known.outputs[int(fused is not None)][int(drops_cache)]
    if kind is None:
        return result
    return kind(**{name: x for name, x in result.items() if name in kind.__dataclass_fields__})


def _shifts(model: Any, head: Head | str) -> bool:
    if isinstance(head, Head) and isinstance(head.loss, FusedLoss):
        return head.loss.shifts
    return any(task in type(model).__name__ for task in ("CausalLM", "LMHead", "Decoder"))


def _scored(model: Any) -> tuple[str, ...]:
    stacks = [(path, each) for path, each in model.named_modules() if has_role(each, "stack")]
    return tuple(path for path, each in stacks if not each._fastattn_options.is_memory)


def _why_no_labels(model: Any, stack: str) -> str | None:
    """Why the labels can't reach a stack whose output they score.

    They go as a keyword, which only transformers' own code is known to take and to pass on. An
    encoder-decoder passes it to both of its stacks.
    """
    if not is_transformers(model):
        return "its forward is not transformers' own"
    if not takes_keywords(model._fastattn_stock.forward):
        return "it takes no other keywords"
    steps = stack.split(".")
    paths = [".".join(steps[: end + 1]) for end in range(len(steps))]
    beside = ".".join([*steps[:-1], "encoder"])
    paths += [beside] * (model.config.is_encoder_decoder and beside in dict(model.named_modules()))
    for path in paths:
        module = model.get_submodule(path)
        if not (is_transformers(module) and runs_forward_of(module, type(module))):
            return f"{path} has a forward of its own"
    return None


def keep_padded(model: Any, cause: str) -> None:
    """Each stack that the labels may score, under whatever wraps it, until the next `convert`.

    To last only for the call wouldn't do: a wrapper may run the stack again in backward.
    """
    stacks = {path: attribute(model, path) for path in _scored(model)}
    for path, stack in stacks.items():
        if stack._fastattn_options.unpad and not stack._fastattn_options.why_padded:
            reason = f"it can't learn which labels count, since {cause}"
            set_options([stack], why_padded=reason)
            if not torch.compiler.is_compiling():
                logger.warning("the %s of %s runs padded: %s", path, type(model).__name__, reason)


def _needs_no_cache(model: Any, known: Known, arguments: Arguments) -> bool:
    """Beside labels, most models would fill one that nobody reads."""
    if isinstance(known.head, str) or not (known.head.caches and known.scored):
        return False
    if arguments.get("use_cache") is not None or cache_of(arguments) is not None:
        return False
    if arguments.get("position_ids") is not None and arguments.get("attention_mask") is None:
        return False  # without a cache, transformers would take them for packed sequences
    is_wanted = model.training or model._fastattn_options.unpad
    return is_wanted and starts_cache(attribute(model, known.scored[-1]), arguments)


def _fused_loss(model: Any, head: Head | str, arguments: Arguments, as_dict: bool) -> Any:
    """The `FusedLoss` for this call, if there is one. Otherwise `explain()` gets the reason."""
    fused = head if isinstance(head, str) else head.loss
    if reason := fused if isinstance(fused, str) else _why_not(model, fused, arguments, as_dict):
        return note("linear_cross_entropy", "reference", reason)
    assert isinstance(head, Head)
    if model._fastattn_takes_cache and not head.caches and getattr(model.config, "use_cache", 0):
        arguments["use_cache"] = False  # as its own `forward` would
    return fused


def _why_not(model: Any, fused: FusedLoss, arguments: Arguments, as_dict: bool) -> str | None:
    if not as_dict:
        return "with return_dict=False, the logits are found by their position"
    if arguments["labels"].shape[-1] > getattr(model, "max_target_positions", 2**62):
        return "the labels are too long"
    if arguments["labels"].is_floating_point() or arguments["labels"].dim() != 2:
        return "the labels are not (batch, length) token ids"
    for name in (*fused.own_arguments, "shift_labels", "ignore_index"):
        value = arguments.get(name)
        if (
            name != "labels"
            and value is not None
            and not (name == "logits_to_keep" and type(value) is int and value == 0)
        ):
            return f"the call has {name}"
    return None


def _fuse(model: Any, fused: FusedLoss, arguments: Arguments, loss: Loss) -> dict[str, Any]:
    outputs = call_body(model, fused, arguments)
    x = outputs[0]
    labels = loss.labels.to(x.device).reshape(x.shape[:2])
    if fused.shifts:
        labels = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
    if loss.tokens is not None:
        x, labels = pack(x, loss.tokens), pack(labels, loss.tokens, fill=IGNORED)
    x = fused.features(model, x, x.device, None, None)
    weight = attribute(model, fused.weight)
    # It may be a buffer, which FSDP's mixed precision doesn't cast.
    bias = None if fused.bias is None else attribute(model, fused.bias).flatten().to(weight.dtype)
    count = arguments.get("num_items_in_batch") if fused.divides else None
    reduction = "mean" if count is None else "sum"
    value = linear_cross_entropy(
        x, weight, labels, bias, reduction=reduction, softcap=fused.softcap
    )
    if count is not None:
        value = value / (count.to(value.device) if isinstance(count, Tensor) else count)
    return {"loss": value, **outputs}


ROLES["head"] = Role(forward, HeadWatch)
