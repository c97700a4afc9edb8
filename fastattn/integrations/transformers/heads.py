"""A converted language model's call: its stacks hear of the labels, and its loss may be fused."""

import sys
from typing import Any

from torch import Tensor, nn

from fastattn.backend import note
from fastattn.functional.cross_entropy import linear_cross_entropy
from fastattn.fusion.guards import why_called
from fastattn.fusion.packing import pack
from fastattn.fusion.weights import attribute
from fastattn.integrations.transformers.classes import Arguments, Converted, cache_of, call_stock
from fastattn.integrations.transformers.reader import why_unlike
from fastattn.integrations.transformers.stacks import LOSS, Loss


def forward(model: Any, arguments: Arguments) -> Any:
    labels = arguments.get("labels")
    if model._fastattn_row.decodes and _needs_no_cache(model, arguments):
        arguments["use_cache"] = False
    if not isinstance(labels, Tensor):
        return call_stock(model, arguments)
    loss = Loss(attribute(model, model._fastattn_row.stack), labels)
    if isinstance(loss.stack, Converted):
        arguments[LOSS] = loss
    if model._fastattn_options.fused_loss and model.training and model._fastattn_row.linear:
        reason = why_unfused(model)
        if reason is None and labels.shape[-1] <= getattr(model, "max_target_positions", 2**62):
            return _with_fused_loss(model, arguments, loss)
        note("linear_cross_entropy", "reference", reason or "the labels are too long")
    return call_stock(model, arguments)


def _needs_no_cache(model: Any, arguments: Arguments) -> bool:
    """BART keeps none beside labels. T5, Whisper and M2M-100 would fill one that nobody reads."""
    if arguments.get("use_cache") is not None or cache_of(arguments) is not None:
        return False
    if arguments.get("labels") is None:
        return model.training and not model.config.use_cache  # T5's decoder has its own config
    return model.training or model._fastattn_options.unpad


def why_unfused(model: Any) -> str | None:
    row, home = model._fastattn_row, model._fastattn_stock.__module__
    if model._fastattn_stock.forward.__module__ != home:
        return "its class has been given another forward"
    if not model.config.return_dict:  # some bodies then return a tuple, whatever the call asks
        return "its config has return_dict=False"
    for path in row.skipped:
        module = attribute(model, path)
        if reason := why_unlike(module, home, type(module).__name__):
            return f"{path} has to be called: {reason}"
    linear = attribute(model, row.linear)
    if reason := why_called(linear, nn.Linear):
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


def _with_fused_loss(model: Any, arguments: Arguments, loss: Loss) -> Any:
    """The mean over the labels, as in stock, which takes `num_items_in_batch` and ignores it."""
    row, home = model._fastattn_row, sys.modules[model._fastattn_stock.__module__]
    labels, as_dict = arguments.pop("labels"), arguments.get("return_dict")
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

    if row.decodes:
        rest = {name: each for name, each in outputs.items() if name != "last_hidden_state"}
        result = home.Seq2SeqLMOutput(loss=value, **rest)
    else:
        result = home.MaskedLMOutput(
            loss=value, hidden_states=outputs.hidden_states, attentions=outputs.attentions
        )
    return result.to_tuple() if as_dict is False else result


def _shifted(model: Any, home: Any, labels: Tensor) -> Tensor:
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels)
    config = model.config
    return home.shift_tokens_right(labels, config.pad_token_id, config.decoder_start_token_id)
