"""The operator, as torch's compiler and autograd see it."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import fastattn
from tests.functional.attention.oracle import assert_identical, packed, qkv, results, right_padding
from tests.helpers import DEVICE, randn
from tests.nn.helpers import tensors


@pytest.mark.parametrize("stacked", [False, True])
def test_opcheck(kernels, stacked):
    inputs = (randn(3, 2, 1, 5, 16), None, None) if stacked else qkv(5, 5, batch=2).values()
    masks = (randn(5, 5), right_padding([5, 2], 5), randn(1), None, None, None, None)
    seed = masks[1].new_ones(1, dtype=torch.int64)
    options = (5, 5, None, 0, None, None, 0.2, None, False, "mean" if stacked else "none")
    torch.library.opcheck(torch.ops.fastattn.attention.default, (*inputs, *masks, seed, *options))


def padded_call(length):
    return fastattn.attention, qkv(length, length + 3, batch=2, heads=3, key_heads=1) | {
        "key_padding_mask": right_padding([length, 2], length + 3),
        "bias": randn(length, length + 3),
        "causal": True,
        "dropout_p": 0.2,
    }


def drop_in_call(length):
    attend = ~right_padding([length, 2], length)[:, None, None]
    return fastattn.scaled_dot_product_attention, qkv(length, length, batch=2) | {
        "attn_mask": attend
    }


def packed_call(length):
    return fastattn.varlen_attention, packed([length, 4], [4, length + 2]) | {"window": (3, 1)}


@pytest.mark.slow
@pytest.mark.parametrize("make", [padded_call, drop_in_call, packed_call])
def test_one_compiled_graph_serves_every_length(backend, make):
    torch.compiler.reset()
    compiled = torch.compile(make(5)[0], backend="aot_eager", fullgraph=True, dynamic=True)
    for length, stance in ((7, "default"), (19, "fail_on_recompile")):
        function, inputs = make(length)
        torch.manual_seed(1)
        expected = results(inputs, function)
        torch.manual_seed(1)
        with torch.compiler.set_stance(stance):
            assert_identical(results(inputs, compiled), expected)


def scores_mask(keys=8, dtype=torch.float32):
    return randn(3, keys, dtype=dtype, grad=False)


CALLERS_MASKS = {
    "bool padding": lambda: {"key_padding_mask": right_padding([5], 8)},
    "float padding": lambda: {"key_padding_mask": scores_mask()[:1]},
    "attend_mask": lambda: {"attend_mask": scores_mask() > 0},
    "cache_lengths": lambda: {"cache_lengths": torch.tensor([5], device=DEVICE)},
    "bias with weights": lambda: {"bias": scores_mask(), "need_weights": True},
    "bias with padding": lambda: {"bias": scores_mask(), "key_padding_mask": right_padding([5], 8)},
    "bias of another dtype": lambda: {"bias": scores_mask(dtype=torch.float16)},
    "misaligned bias": lambda: {"bias": scores_mask(keys=1)},
}


@pytest.mark.parametrize("name", CALLERS_MASKS)
def test_a_mask_may_be_edited_before_backward(kernels, name):
    inputs, masks = qkv(3, 8), CALLERS_MASKS[name]()
    (output, *_), (twin, *_) = (
        tensors(fastattn.attention(**inputs, **masks)) for _ in ("output", "twin")
    )
    expected = torch.autograd.grad(twin, [*inputs.values()], twin)
    for mask in filter(torch.is_tensor, masks.values()):
        mask.zero_()
    assert_close(torch.autograd.grad(output, [*inputs.values()], twin), expected, rtol=0, atol=0)


def test_offsets_and_a_bias_made_in_inference_mode(kernels):
    with torch.inference_mode():
        bias, offsets = scores_mask(), torch.tensor([0, 3], device=DEVICE)
    x, inputs = randn(3, 1, 16), qkv(3, 8)

    def gradients(bias, offsets):
        packed = fastattn.varlen_attention(x, x, x, offsets, offsets, 3, 3)
        total = packed.sum() + fastattn.attention(**inputs, bias=bias).sum()
        return torch.autograd.grad(total, [x, *inputs.values()])

    assert_close(gradients(bias, offsets), gradients(bias.clone(), offsets.clone()), rtol=0, atol=0)


def test_a_copy_holds_only_stored_elements_and_a_plain_bias_has_none(kernels):
    attend, bias = (scores_mask() > 0).expand(2, 2, 3, 8), scores_mask()
    output = fastattn.attention(**qkv(3, 8, batch=2, heads=2), attend_mask=attend, bias=bias)
    saved = [tensor for tensor in output.grad_fn.saved_tensors if tensor is not None]
    assert [t.untyped_storage().nbytes() for t in saved if t.dtype == torch.bool] == [3 * 8]
    assert any(tensor is bias for tensor in saved)


def test_the_flops_of_packed_sequences_follow_their_lengths(kernels):
    inputs = packed([5, 1], [2, 3])
    with FlopCounterMode(display=False) as counter:
        output = fastattn.varlen_attention(**inputs)
    assert counter.get_total_flops() == 2 * 2 * (5 * 2 + 1 * 3) * output[0].numel()
