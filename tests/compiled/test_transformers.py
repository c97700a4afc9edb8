"""Converted models give stock's loss and gradients on the compiled kernels."""

import pytest
import torch

from benchmarks.families import ROTARY, batch
from tests.integrations.tiny import (
    assert_as_stock,
    build,
    called,
    converted,
    packed_stacks,
    stacks_with_padding,
)


@pytest.mark.parametrize("unpad", [False, True], ids=["padded", "unpadded"])
@pytest.mark.parametrize("family", ["bert", "t5", "flan_t5", *ROTARY])
def test_under_autocast(kernels, family, unpad):
    window = {"local_attention": 16} if family == "modernbert" else {}  # shorter than the rows
    stock = build(family, layers=2, width=128, **window)
    ours = converted(stock, unpad=unpad, fused_loss=True)
    inputs = batch(stock, (70, 9, 33, 52, 64), (12, 66, 5, 40, 57))
    choices = assert_as_stock(ours, stock, inputs, torch.bfloat16)
    assert not called(choices) and packed_stacks(choices) == unpad * stacks_with_padding(family)
    assert {"attention_grad_key_value", "layer_norm_backward"} <= set(kernels)
    assert ({"rotary_forward", "rotary_backward"} <= set(kernels)) == (family in ROTARY)
