"""A converted layer's launches and saved bytes beside "sdpa"'s, under autocast.

`pytest -s tests/integrations/test_work.py` prints the figures.
"""

import copy
from unittest import mock

import pytest
import torch

import fastattn
from benchmarks.families import ROTARY, batch, build, patch_with_liger
from fastattn.comparison import costs

pytest.importorskip("transformers")
pytestmark = pytest.mark.interpreter

WIDTH, HALF_PADDING = 128, (64, 40, 16, 8)
LONGER = {"vit": {"image_size": 16}, "whisper": {"max_source_positions": 64}}


def cost(model, copies):
    inputs = batch(model, HALF_PADDING * copies, HALF_PADDING * copies)
    inputs |= {"use_cache": False} if model.config.is_encoder_decoder else {}

    def step():
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**inputs).loss
        loss.backward()

    return costs.count(step, as_on_gpu=not fastattn.conversion.is_converted(model))


def of_one_more_layer(models, cost=cost):
    """Its launches, and the bytes that it saves for more tokens, which leaves out the weights'."""
    (few, more), (deep_few, deep_more) = ([cost(m, copies) for copies in (1, 2)] for m in models)
    saved = deep_more.saved_bytes - deep_few.saved_bytes - more.saved_bytes + few.saved_bytes
    return deep_few.launches.total() - few.launches.total(), saved


def shares(family, **sizes):
    """Ours over stock's, of both."""
    stock = [build(family, layers, **sizes) for layers in (2, 3)]
    ours = [fastattn.convert(copy.deepcopy(model), unpad=True) for model in stock]
    launches_of_stock, bytes_of_stock = of_one_more_layer(stock)
    with fastattn.use_backend("triton"):
        launches, saved = of_one_more_layer(ours)
    print(f"\n{family}: {launches_of_stock} -> {launches}, bytes {saved / bytes_of_stock:.2f}")
    assert launches > 10 and saved > 0
    return launches / launches_of_stock, saved / bytes_of_stock


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["bert", "distilbert", "vit", "bart", "m2m_100", "whisper", "t5", "flan_t5"]
)
def test_a_layer_takes_a_share_of_sdpas_launches_and_bytes(family):
    sizes = {"width": WIDTH, "dropout": 0.0 if family in LONGER else 0.1} | LONGER.get(family, {})
    launch_share, byte_share = shares(family, **sizes)
    assert launch_share <= 0.4 and byte_share <= (0.85 if family in LONGER else 0.7)


@pytest.mark.slow
@pytest.mark.parametrize("family", ROTARY)
def test_a_rotary_layer_takes_a_third_of_the_launches_and_half_of_the_bytes(family):
    launch_share, byte_share = shares(family, width=WIDTH)  # as published, with no dropout
    assert launch_share <= 0.35 and byte_share <= 0.5


@pytest.mark.slow
def test_liger_kernels_layer_lies_between_stocks_and_ours():
    """Its kernels don't go through our launcher, so they are counted where Triton takes them."""
    pytest.importorskip("liger_kernel")
    from triton.runtime.interpreter import GridExecutor

    def with_kernels(model, copies):
        with mock.patch.object(GridExecutor, "__call__") as launch:
            with model.register_forward_pre_hook(lambda *_: launch.reset_mock()):  # the last step
                counted = cost(model, copies)
        assert launch.call_count > 0
        counted.launches["liger"] = launch.call_count
        return counted

    stock = [build("qwen3", layers, WIDTH) for layers in (2, 3)]
    launches_of_stock, bytes_of_stock = of_one_more_layer(stock)
    launches, saved = of_one_more_layer(map(patch_with_liger, stock), with_kernels)
    print(f"\nLiger: {launches_of_stock} -> {launches}, bytes {saved / bytes_of_stock:.2f}")
    launch_share, byte_share = shares("qwen3", width=WIDTH)
    assert launch_share < launches / launches_of_stock < 1
    assert byte_share < saved / bytes_of_stock < 1


@pytest.mark.parametrize("family", ["bert", "bart", "t5"])
def test_without_autocast_a_layer_keeps_its_plan_and_joins_its_weights_again(kernels, family):
    def launches(autocast):
        model = fastattn.convert(build(family))
        inputs = batch(model)

        def step():
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = model(**inputs).loss
            loss.backward()

        return costs.count(step).launches

    plain, cast = launches(False), launches(True)
    assert plain["column_sums"] == cast["column_sums"] > 0
    assert plain["cat"] - cast["cat"] == (1 if family == "bert" else 3)
