"""`scaled_dot_product_attention`, on 4-D inputs with a bool or a float mask."""

from typing import Any

from torch import Tensor

import fastattn
from fastattn.reference.attention import unfused_attention
from fastattn.testing.operations.attention import keep, projected
from fastattn.testing.operations.entry import Operation, Sample


def _formula(
    *, attn_mask: Tensor | None, is_causal: bool, enable_gqa: bool, **others: Any
) -> Tensor:
    if attn_mask is not None:
        others["bias" if attn_mask.is_floating_point() else "attend_mask"] = attn_mask
    return unfused_attention(causal=is_causal, diagonal=0, **others)


def _example(sample: Sample) -> dict[str, Any]:
    visible = ~sample.padding[:, None, None]
    return {
        **projected(sample),
        "attn_mask": visible.expand(-1, sample.heads, sample.target.shape[1], -1),
        "dropout_p": sample.dropout_p,
        "is_causal": False,
        "scale": 0.5,
        "enable_gqa": True,
    }


OPERATION = Operation(
    function=fastattn.scaled_dot_product_attention,
    formula=_formula,
    example=_example,
    keep=keep,
    cases=None,
    also_valid={
        "query": "more axes, fewer axes",
        "key": "more axes, fewer axes",
        "value": "more axes, fewer axes, longer 3, empty 3",
        "attn_mask": "scalar, fewer axes, double",
        "scale": "negative",
    },
)
