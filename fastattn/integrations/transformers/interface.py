"""One attention at a time, for any model: `register()`, and `attn_implementation="fastattn"`."""

import importlib
import inspect
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function_unary

from fastattn.checks.layers import Masks
from fastattn.functional.attention import stacked_attention, varlen_attention
from fastattn.integrations.transformers.fully_masked import LOWEST, averaging
from fastattn.integrations.transformers.masks import Packing, Pattern, make_mask

NAME = "fastattn"

# Models pass on any keyword they are given, so unknown ones are ignored. These change the maths.
UNSUPPORTED = {
    "head_mask": "a mask over heads",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "sinks": "this model's own kind of sink",
    "read_index": "a paged cache",
    "block_table": "a paged cache",
}
# All that `attention_forward` reads.
KEYWORDS = frozenset((
    *UNSUPPORTED, "dropout", "scaling", "is_causal", "sliding_window", "position_bias", "softcap",
    "s_aux", "output_attentions", "averages", "cu_seq_lens_q", "cu_seq_lens_k",
))  # fmt: skip
# These look the name up in a table of their own attention classes, where it would be a KeyError.
# Falcon and GPT-J have one in transformers 5.17, and none in 5.27.
OWN_TABLES = (
    "bark.modeling_bark", "data2vec.modeling_data2vec_vision",
    "deepseek_ocr2.modeling_deepseek_ocr2", "falcon.modeling_falcon", "git.modeling_git",
    "gpt_neo.modeling_gpt_neo", "gptj.modeling_gptj", "sam.modeling_sam", "sam_hq.modeling_sam_hq",
    "superglue.modeling_superglue", "unlimited_ocr.modeling_unlimited_ocr",
)  # fmt: skip


def register() -> None:
    """Make "fastattn" an `attn_implementation` of transformers. Other models are unaffected.

    The results are those of "eager", except that a query that sees no key, such as left padding,
    gets zeros where "sdpa" gives it zeros. What the model has reaches the kernels as follows:

    - Padding on either side, causality, a sliding window and a dynamic or static cache become a key
      mask and bounds, with no dense mask. Unfilled slots are skipped.
    - Sequences packed by `cu_seq_lens_q` and `cu_seq_lens_k`, or by `position_ids`, go to
      `varlen_attention`. Finding them in `position_ids` takes host syncs, and transformers looks
      only with `use_cache=False` and no `attention_mask`. ModernBERT doesn't look at all, so its
      documents attend to each other, as with "eager", unless it also gets the `cu_seq_lens`.
    - T5's position bias, a softcap, sinks and `output_attentions=True` keep their gradients.
      Returned attentions have eager attention's under `retain_grad()`, for one more matmul.
    - A 4-D mask, chunks or another overlay, and packing beside a mask, a bias or weights, become a
      dense mask. So do `position_ids` with no mask and no cache under `torch.compile`, since
      transformers then assumes packing.

    These need `attn_implementation="eager"`:

    - Models with attention classes of their own raise ValueError as they are built: GIT, GPT-Neo,
      Bark, SAM and a few more, and in 5.17 also Falcon and GPT-J.
    - Models that read the mask in their own code, such as Bloom, MPT and MPNet, raise at the first
      forward pass, since transformers asks nothing of a backend earlier. Those that also make their
      own mask, such as DeBERTa, run unchanged, without the kernels.
    - A paged cache, sparse-attention indices, `head_mask`, and packed sequences beside a filled
      cache raise ValueError.
    """
    try:
        import transformers
        from transformers.masking_utils import sdpa_mask
    except ImportError as error:
        raise ImportError(
            "this integration needs transformers: pip install 'transformers>=5.17'"
        ) from error
    if "q_length" not in inspect.signature(sdpa_mask).parameters:
        raise ImportError(
            f"transformers {transformers.__version__} has an older mask interface than fastattn "
            "needs: pip install --upgrade transformers"
        )
    transformers.AttentionInterface.register(NAME, attention_forward)
    # Without a mask function of the same name, transformers silently drops the padding.
    transformers.AttentionMaskInterface.register(NAME, make_mask)
    for path in OWN_TABLES:
        try:
            module = importlib.import_module(f"transformers.models.{path}")
        except ImportError:  # then nobody can build that model
            continue
        for name, table in vars(module).items():
            if name.endswith("_ATTENTION_CLASSES"):
                table[NAME] = _refuse


def _refuse(config: Any, *_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        f"{config.model_type} has attention classes of its own, so it can't use "
        f"attn_implementation='{NAME}': load it with attn_implementation='eager'"
    )


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Pattern | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    output_attentions: bool | None = None,
    averages: bool = False,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """transformers' attention interface: (batch, heads, length, dim) in, with heads third out.

    The mask alone decides what a query sees, as in eager attention. `is_causal` and
    `sliding_window` apply only if the model makes no mask. With a `position_bias`, or `averages`,
    a query that sees no key averages the values, as it does in each of transformers' own functions.
    """
    if has_torch_function_unary(query):  # to a trace of a layer, all this is one operator
        named: dict[str, Any] = {
            "dropout": dropout, "scaling": scaling, "is_causal": is_causal, "softcap": softcap,
            "sliding_window": sliding_window, "position_bias": position_bias, "s_aux": s_aux,
            "output_attentions": output_attentions, "averages": averages,
        }  # fmt: skip
        given = module, query, key, value, attention_mask
        handle: Any = handle_torch_function
        return handle(attention_forward, (query,), *given, **named, **keywords)
    for name, meaning in UNSUPPORTED.items():
        if keywords.get(name) is not None:
            raise ValueError(
                f"attn_implementation='{NAME}' doesn't support {name}, {meaning}: "
                "use attn_implementation='eager'"
            )
    if output_attentions is None:
        configured = getattr(getattr(module, "config", None), "output_attentions", False)
        output_attentions = configured or _is_recording_attentions()

    if attention_mask is None and is_causal is None:
        is_causal = getattr(module, "is_causal", False)
    sizes = query.shape[0], query.shape[2], key.shape[2]
    masks = read_mask(
        attention_mask, sizes, query.device, bool(is_causal), position_bias, averages,
        sliding_window,
    )  # fmt: skip
    options: dict[str, Any] = {
        "scale": scaling, "dropout_p": dropout, "softcap": softcap, "sinks": s_aux,
    }  # fmt: skip

    found = attention_mask.packing if isinstance(attention_mask, Pattern) else None
    if (packing := _packing(found, keywords, query, key)) is not None:
        if not output_attentions and not any(isinstance(each, Tensor) for each in masks.values()):
            q, k, v = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
            output = varlen_attention(
                q, k, v, *packing, causal=masks["causal"], window=masks["window"], **options
            )
            return output.unflatten(0, (query.shape[0], query.shape[2])).contiguous(), None
        together = _numbers(packing.query_offsets, query).mT == _numbers(packing.key_offsets, key)
        kept = masks["attend_mask"]
        masks["attend_mask"] = together if kept is None else together & kept

    result = stacked_attention(
        query, key, value, need_weights=bool(output_attentions), **masks, **options
    )
    output, weights = result if output_attentions else (result, None)
    if weights is not None and weights.requires_grad:
        output = _weighted_values(weights, value)
    return output.transpose(1, 2).contiguous(), weights


def read_mask(
    mask: Pattern | Tensor | None, sizes: tuple[int, int, int], device: torch.device,
    is_causal: bool, bias: Tensor | None, averages: bool, sliding_window: int | None = None,
) -> dict[str, Any]:  # fmt: skip
    """As keywords of `stacked_attention`. `sizes` are (batch, queries, keys)."""
    (batch, queries, keys), dense, diagonal = sizes, None, None
    if isinstance(mask, Pattern):
        pattern = mask
    elif mask is None:
        window = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)
        pattern = Pattern(is_causal, window)
        diagonal = 0 if queries > 1 else None  # as transformers' "sdpa" aligns it
    else:
        pattern, dense = _split(mask, batch, keys)

    # A model that is spread over devices moves the tensors among its arguments, but not these.
    padding, cache_lengths = (
        None if tensor is None else tensor.to(device)
        for tensor in (pattern.padding, pattern.cache_lengths)
    )
    causal, attend_mask = pattern.causal, None
    if (averages or bias is not None) and pattern.window is None:
        if dense is not None and dense.dtype == torch.bool:
            bias, dense = torch.where(dense, 0.0 if bias is None else bias, _lowest(bias)), None
        elif padding is not None:
            masks = averaging(Masks(None, padding, causal), queries, cache_lengths)
            dense, padding, causal = masks.dense, masks.padding, masks.causal
            cache_lengths = cache_lengths if dense is None else None
    if dense is not None and dense.dtype == torch.bool:
        attend_mask = dense
    elif dense is not None:
        bias = dense if bias is None else bias + dense
    return {
        "causal": causal, "window": pattern.window, "diagonal": diagonal, "bias": bias,
        "key_padding_mask": padding, "cache_lengths": cache_lengths, "attend_mask": attend_mask,
    }  # fmt: skip


def _lowest(bias: Tensor | None) -> float:
    return LOWEST if bias is None else max(LOWEST, torch.finfo(bias.dtype).min)


def _weighted_values(weights: Tensor, value: Tensor) -> Tensor:
    """The output again, now downstream of the weights, as attribution methods need.

    They call `retain_grad()` on the weights, which the fused backward pass would go around.
    """
    batch, heads, queries, keys = weights.shape
    groups = value.shape[1]
    by_group = weights.reshape(batch, groups, heads // groups * queries, keys)
    return (by_group @ value).view(batch, heads, queries, value.shape[3])


def _is_recording_attentions() -> bool:
    """Some models, OPT among them, don't pass `output_attentions` on, yet record the weights."""
    from transformers.utils import output_capturing

    collector = getattr(output_capturing, "_active_collector", None)
    return collector is not None and "attentions" in (collector.get() or ())


def _split(mask: Tensor, batch: int, keys: int) -> tuple[Pattern, Tensor | None]:
    """A tensor mask as padding if it varies over batch and keys alone, and else as it is."""
    if not isinstance(mask, Tensor) or mask.dim() != 4:
        got = f"shape {tuple(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(
            f"attention_mask must reach attention as (batch, heads, queries, keys), got {got}: "
            "use attn_implementation='eager'"
        )
    if mask.shape[1:] != (1, 1, keys):
        return Pattern(), mask
    row = mask[:, 0, 0].expand(batch, keys)
    return Pattern(padding=~row if row.dtype == torch.bool else row), None


def _packing(
    found: Packing | None, keywords: dict[str, Any], query: Tensor, key: Tensor
) -> Packing | None:
    """The sequences that the caller marks out, or else those that transformers has found."""
    names = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
    given: list[Any] = [keywords.get(name) for name in names]
    if given[0] is None and given[1] is None:
        if found is None:
            return None
        given = list(found)
    if given[0] is None or given[1] is None:
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k go together, but only one was given")
    if query.shape[2] != key.shape[2]:
        raise ValueError(
            "packed sequences need as many keys as queries, so no filled cache and no "
            f"cross-attention, got {key.shape[2]} and {query.shape[2]}"
        )
    offsets = [tensor.to(query.device) for tensor in given[:2]]
    longest = [query.shape[2] if length is None else length for length in given[2:]]
    longest = [int(length) if isinstance(length, Tensor) else length for length in longest]
    return Packing(*offsets, *longest)


def _numbers(offsets: Tensor, heads: Tensor) -> Tensor:
    """(batch, 1, 1, length): the sequence that each token of `heads` belongs to."""
    batch, _, length, _ = heads.shape
    tokens = torch.arange(batch * length, device=offsets.device)
    return torch.searchsorted(offsets, tokens, right=True).view(batch, 1, 1, length)
