"""`additive_attention`'s values, in both regimes: many queries, and a decoder's one."""

import math

import pytest
import torch

import fastattn
from fastattn import additive_attention
from fastattn.testing.accuracy import assert_accurate, tf32
from tests.functional.rnn_attention import formulas
from tests.functional.rnn_attention.formulas import inputs, padding_of, spoiled
from tests.helpers import DEVICE, DTYPES, randn

REGIMES = pytest.mark.parametrize("queries", [1, 9], ids=["step", "many"])


def check(arguments, **options):
    assert_accurate(additive_attention, formulas.additive, arguments | options)


@pytest.mark.portable
@REGIMES
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_padding_holds_nan_on_any_side(backend, queries, dtype):
    arguments = inputs(3, queries, 11, 24, 7, dtype)
    padding = torch.stack([padding_of([2], 11)[0], ~padding_of([9], 11)[0], padding_of([0], 11)[0]])
    arguments |= {name: spoiled(arguments[name], padding) for name in ("key", "value")}
    check(arguments, key_padding_mask=padding, need_weights=True)


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1, 1, 1), (1, 2, 1, 1, 1), (1, 33, 5, 33, 129), (2, 2, 129, 1, 2), (1, 1, 130, 96, 40),
     (1, 1, 9, 1024, 1024), (1, 2, 3, 1024, 1024)],
    ids=str,
)  # fmt: skip
def test_sizes(kernels, shape):
    check(inputs(*shape, torch.float16), need_weights=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scale", [1e-4, 0.01, 5, 1e4])
def test_inputs_of_any_size(kernels, dtype, scale):
    arguments = inputs(1, 8, 8, 32, 8, dtype, scale)
    if scale < 1:  # scores of the usual size, from a tanh that is all but zero
        arguments["score_weight"] = randn(32, dtype=dtype, scale=0.2 / scale)
    check(arguments, need_weights=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("offset", "sign"), [(19.9, 1), (19.9, -1), (30, 1), (1000, -1)])
def test_large_inputs_that_cancel(kernels, dtype, offset, sign):
    arguments = inputs(1, 4, 8, 64, 8, dtype)
    with torch.no_grad():
        arguments["query"].abs_().neg_().add_(offset).mul_(sign)
        arguments["key"].abs_().sub_(offset).mul_(sign)
    check(arguments, need_weights=True)


def test_inputs_at_the_bound_with_one_sign(kernels):
    arguments = inputs(1, 2, 8, 64, 8, torch.bfloat16)
    with torch.no_grad():  # the largest and the smallest product of two denominators
        arguments["query"][0, 0], arguments["query"][0, 1] = 20, -20
        arguments["key"][0, 0], arguments["key"][0, 1] = -20, 20
    check(arguments, need_weights=True)


def test_outliers_in_some_tiles(kernels):
    arguments = inputs(1, 9, 9, 40, 8, torch.bfloat16)
    with torch.no_grad():
        arguments["query"][0, 8, 35], arguments["key"][0, 2, 35] = 100, -100
        arguments["key"][0, 8, 3] = math.inf
    check(arguments, need_weights=True)


@REGIMES
def test_one_key_with_nearly_all_the_weight_keeps_its_gradient(kernels, queries):
    arguments = inputs(1, queries, 2, 1, 8, scale=0)
    with torch.no_grad():
        arguments["key"][0, 0], arguments["score_weight"][0] = 1, 25  # the other weight is 5e-9
    exact = {name: t.detach().double().requires_grad_() for name, t in arguments.items()}
    additive_attention(**arguments).sum().backward()
    formulas.additive(**exact).sum().backward()
    torch.testing.assert_close(arguments["key"].grad, exact["key"].grad.float(), rtol=1e-4, atol=0)


def test_tiny_inputs_keep_the_gradient_of_score_weight(kernels):
    check(inputs(1, 8, 8, 32, 8, torch.bfloat16, scale=1e-7))


def test_tf32_is_factored_within_its_rule(kernels):
    with tf32():
        check(inputs(1, 8, 8, 64, 8), need_weights=True)


@REGIMES
@pytest.mark.parametrize("name", ["query", "key", "value", "score_weight"])
def test_nan_outside_padding_shows(kernels, queries, name):
    arguments = inputs(1, queries, 3, 4, 4, torch.float16)
    arguments[name].detach().view(-1)[0] = math.nan
    assert additive_attention(**arguments)[0, 0, 0].isnan()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": torch.ones(2, 4)}, ValueError, r"query must be a dense \(batch, length, dim\)"),
        ({"key": torch.ones(2, 5, 3)}, ValueError, "key must have shape"),
        ({"key": torch.ones(1, 5, 4)}, ValueError, "key must have shape"),
        ({"value": torch.ones(2, 6, 4)}, ValueError, "value must have shape"),
        ({"value": torch.ones(2, 5, 4).half()}, TypeError, "value is torch.float16"),
        ({"value": torch.ones(2, 5, 4, device="meta")}, ValueError, "value is on meta"),
        ({"score_weight": torch.ones(1, 4)}, ValueError, "score_weight must have shape"),
        ({"score_weight": torch.ones(4).long()}, TypeError, "score_weight is torch.int64"),
        ({"score_weight": None}, TypeError, "score_weight must be a tensor"),
        ({"key_padding_mask": torch.ones(2, 5)}, TypeError, "must be bool"),
        ({"key_padding_mask": torch.ones(5).bool()}, ValueError, "key_padding_mask must have"),
    ],
)
def test_bad_input(backend, change, error, message):
    change = {k: v if v is None or v.is_meta else v.to(DEVICE) for k, v in change.items()}
    with pytest.raises(error, match=message):
        additive_attention(**inputs(2, 3, 5, 4, 4) | change)


def test_wider_than_the_kernels_is_refused_by_name():
    with fastattn.use_backend("triton"), pytest.raises(ValueError, match="from 1 to 1024"):
        additive_attention(**inputs(1, 1, 1, 1025, 4))
