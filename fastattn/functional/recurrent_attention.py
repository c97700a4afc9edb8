"""The attention of a recurrent decoder, for every score and alignment, as one plan. Internal."""

from typing import NamedTuple

from torch import Tensor

from fastattn.functional.additive_attention import attend_additively
from fastattn.functional.attention import stacked_attention
from fastattn.functional.local_attention import local_attention
from fastattn.plans.plan import planned

Attended = tuple[Tensor, Tensor | None]  # the context, and the weights if they are wanted


class Windows(NamedTuple):
    """Where each query looks. `local_attention` describes the fields."""

    half_window: int
    lengths: Tensor | None
    centres: Tensor | None
    step: int | Tensor


@planned("recurrent attention")
def recurrent_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_weight: Tensor | None,
    padding: Tensor | None,
    windows: Windows | None,
    need_weights: bool,
) -> Attended:
    """Attend to a source whose padding is finite.

    Args:
        query: (batch, dim) or (batch, queries, dim).
        key: (batch, keys, dim).
        value: (batch, keys, value dim).
        score_weight: (dim,) for the additive score, or None for the unscaled dot product.
        padding: (batch, keys) bool. Windows go by their lengths instead.
        windows: None is the whole source.
        need_weights: Also return the weights over the whole source.
    """
    is_flat = query.dim() == 2
    inputs = query.unsqueeze(1) if is_flat else query, key, value
    if windows is not None:
        context, weights = local_attention(
            *inputs, score_weight, half_window=windows.half_window, lengths=windows.lengths,
            centres=windows.centres, step=windows.step, need_weights=need_weights,
            dirty_padding=False,
        )  # fmt: skip
    elif score_weight is not None:
        context, weights = attend_additively(*inputs, score_weight, padding, need_weights)
    else:
        context, weights = _one_head(*inputs, padding, need_weights)
    return _without_axis_1(context, weights) if is_flat else (context, weights)


def _one_head(
    query: Tensor, key: Tensor, value: Tensor, padding: Tensor | None, need_weights: bool
) -> Attended:
    result = stacked_attention(
        query.unsqueeze(1), key.unsqueeze(1), value.unsqueeze(1), key_padding_mask=padding,
        scale=1.0, need_weights=need_weights,
    )  # fmt: skip
    context, weights = result if need_weights else (result, None)
    if context.requires_grad:  # backward needs it as it is, and a decoder may add to it in place
        context = context.clone()
    return _without_axis_1(context, weights)


def _without_axis_1(context: Tensor, weights: Tensor | None) -> Attended:
    return context.squeeze(1), None if weights is None else weights.squeeze(1)
