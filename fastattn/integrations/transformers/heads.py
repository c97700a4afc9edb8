"""A converted language model's call: its stacks hear of the labels, and its loss may be fused."""

import logging
import sys
from typing import Any

import torch
from torch import Tensor, nn

from fastattn.backend import note
from fastattn.blocks.guards import why_called
from fastattn.blocks.packing import pack
from fastattn.blocks.weights import attribute
from fastattn.blocks.wrapped import placement, runs_forward_of
from fastattn.functional.cross_entropy import linear_cross_entropy
from fastattn.integrations.transformers.classes import Arguments, Converted, cache_of, call_stock
from fastattn.integrations.transformers.families import Head
from fastattn.integrations.transformers.reader import why_unlike
from fastattn.integrations.transformers.stacks import (
    LOSS,
    Loss,
    is_causal,
    is_stack,
    starts_cache,
    tell,
)

logger = logging.getLogger("fastattn")


def forward(model: Any, arguments: Arguments) -> Any:
    row, labels = model._fastattn_row, arguments.get("labels")
    as_dict = arguments.get("return_dict")
    as_dict = model.config.return_dict if as_dict is None else as_dict
    stack = _member(model, row.stack)
    # A tuple has no way to say what is missing from it, so it gets all of stock's.
    drops_cache = as_dict and row.decodes and _drops_cache(model, stack, arguments)
    if drops_cache or (row.decodes and labels is not None and not row.caches):
        arguments["use_cache"] = False

    if not isinstance(labels, Tensor):
        return _with_stock_loss(model, arguments, drops_cache)
    loss = Loss(stack, labels)
    is_sent = _send_labels(model, arguments, loss)
    fuses = model._fastattn_options.fused_loss and model.training and row.linear
    if fuses and (reason := why_unfused(model) or _why_not_this_call(model, labels, as_dict)):
        note("linear_cross_entropy", "reference", reason)
        fuses = False
    if fuses:
        result = _with_fused_loss(model, arguments, loss, drops_cache)
    else:
        result = _with_stock_loss(model, arguments, drops_cache)
    if is_sent and not loss.has_arrived:
        raise RuntimeError(
            f"{row.stack} wasn't given the keyword {LOSS!r}, so it may have skipped positions that "
            "have labels: let your hooks pass every keyword on, or convert without unpad=True"
        )
    return result


def _with_stock_loss(model: Any, arguments: Arguments, drops_cache: bool) -> Any:
    result = call_stock(model, arguments)
    if not drops_cache:
        return result
    from fastattn.integrations.transformers.outputs import Seq2SeqLMOutputWithoutCache

    return Seq2SeqLMOutputWithoutCache(**result)


def _member(model: Any, path: str) -> Any:
    """None where the user has put something else in the way."""
    for step in filter(None, path.split(".")):
        model = getattr(model, step, None)
    return model


def _is_transformers(module: Any) -> bool:
    """Whether transformers wrote its class's `forward`, which ours is named after."""
    home = type(module).forward.__module__ if isinstance(module, nn.Module) else None
    return home is not None and home.startswith("transformers.")


def why_untold(model: Any) -> str | None:
    """Why the labels can't reach the stack whose output they score.

    They go as a keyword, which only transformers' own code is known to take and to pass on. An
    encoder-decoder passes it to both of its stacks.
    """
    row = model._fastattn_row
    steps = row.stack.split(".")
    paths = [".".join(steps[: end + 1]) for end in range(len(steps))]
    if row.decodes:
        paths.append(".".join([*steps[:-1], "encoder"]))
    for path in paths:
        module = _member(model, path)
        if not (_is_transformers(module) and runs_forward_of(module, type(module))):
            return f"{path} has a forward of its own"
    return None if is_stack(_member(model, row.stack)) else f"{row.stack} is not converted"


def keep_padded(model: Any, row: Head, cause: str) -> None:
    """Each stack that the labels may score, under whatever wraps it, until the next `convert`.

    To last only for the call wouldn't do: a wrapper may run the stack again in backward.
    """
    scored = [
        module
        for module in model.modules()
        if is_stack(module) and (is_causal(module) or not row.decodes)
        if module._fastattn_options.unpad and not module._fastattn_options.why_padded
    ]
    reason = f"it can't learn which labels count, since {cause}"
    if tell(scored, why_padded=reason) and not torch.compiler.is_compiling():
        logger.warning("the %s of %s runs padded: %s", row.stack, type(model).__name__, reason)


def _send_labels(model: Any, arguments: Arguments, loss: Loss) -> bool:
    """Whether they were sent. A module may have been wrapped since `convert`."""
    if is_stack(loss.stack) and not loss.stack._fastattn_options.unpad:
        return False
    if cause := why_untold(model):
        keep_padded(model, model._fastattn_row, cause)
        return False
    arguments[LOSS] = loss
    return True


def _drops_cache(model: Any, decoder: Any, arguments: Arguments) -> bool:
    """BART keeps none beside labels. T5, Whisper and M2M-100 would fill one that nobody reads."""
    if arguments.get("use_cache") is not None or cache_of(arguments) is not None:
        return False
    if not isinstance(decoder, Converted) or not starts_cache(decoder, arguments):
        return False
    if arguments.get("labels") is None:
        return model.training and not model.config.use_cache  # T5's decoder has its own config
    return model._fastattn_row.caches and (model.training or model._fastattn_options.unpad)


def _why_not_this_call(model: Any, labels: Tensor, as_dict: bool) -> str | None:
    if not as_dict:
        return "with return_dict=False, the logits are found by their position"
    is_long = labels.shape[-1] > getattr(model, "max_target_positions", 2**62)
    return "the labels are too long" if is_long else None


def why_unfused(model: Any) -> str | None:
    row, home = model._fastattn_row, model._fastattn_stock.__module__
    if model._fastattn_stock.forward.__module__ != home:
        return "its class has been given another forward"
    if not model.config.return_dict:  # some bodies then return a tuple, whatever the call asks
        return "its config has return_dict=False"
    if row.body and not _is_transformers(_member(model, row.body)):
        return f"{row.body} has a forward of its own"
    for path in row.skipped:
        module = attribute(model, path)
        if reason := why_unlike(module, home, type(module).__name__, placement(model)):
            return f"{path} has to be called: {reason}"
    linear = attribute(model, row.linear)
    if reason := why_called(linear, nn.Linear, on=placement(model)):
        return f"{row.linear} has to be called: {reason}"
    if row.bias and linear.bias is not None:
        return f"{row.linear} has a bias beside {row.bias}"
    if (own := getattr(model, "mlm_loss_fct", None)) is not None:  # DistilBERT keeps its loss
        if why_called(own, nn.CrossEntropyLoss) or not _is_default(own):
            return "mlm_loss_fct is not the default cross-entropy"
    return None


def _is_default(loss: nn.CrossEntropyLoss) -> bool:
    options = loss.ignore_index, loss.reduction, loss.label_smoothing
    return loss.weight is None and options == (-100, "mean", 0.0)


def _with_fused_loss(model: Any, arguments: Arguments, loss: Loss, drops_cache: bool) -> Any:
    """The mean over the labels, as in stock, which takes `num_items_in_batch` and ignores it."""
    from fastattn.integrations.transformers import outputs as kinds

    row, home = model._fastattn_row, sys.modules[model._fastattn_stock.__module__]
    labels = arguments.pop("labels")
    arguments["return_dict"] = True
    if row.decodes and all(
        arguments.get(name) is None for name in ("decoder_input_ids", "decoder_inputs_embeds")
    ):
        arguments["decoder_input_ids"] = _shifted(model, home, labels)
    if row.body:
        outputs = attribute(model, row.body)(**arguments)
    else:
        outputs = home.T5Model.forward(model, **arguments)

    x = outputs.last_hidden_state
    labels = labels.to(x.device).reshape(x.shape[:2])
    if loss.tokens is not None:
        x, labels = pack(x, loss.tokens), pack(labels, loss.tokens, fill=-100)
    x = x if row.features is None else row.features(model, x)
    linear = attribute(model, row.linear)
    bias = linear.bias
    if row.bias:  # a buffer, which FSDP's mixed precision doesn't cast
        bias = attribute(model, row.bias)[0].to(linear.weight.dtype)
    value = linear_cross_entropy(x, linear.weight, labels, bias)

    if not row.decodes:
        return kinds.MaskedLMOutputWithoutLogits(
            loss=value, hidden_states=outputs.hidden_states, attentions=outputs.attentions
        )
    rest = {name: each for name, each in outputs.items() if name != "last_hidden_state"}
    if drops_cache:
        return kinds.Seq2SeqLMOutputWithoutLogitsOrCache(loss=value, **rest)
    return kinds.Seq2SeqLMOutputWithoutLogits(loss=value, **rest)


def _shifted(model: Any, home: Any, labels: Tensor) -> Tensor:
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels)
    config = model.config
    return home.shift_tokens_right(labels, config.pad_token_id, config.decoder_start_token_id)
