"""The masks of torch.nn's layers mean what they do in torch, on its slow path and its fast one."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fastattn
from fastattn.testing import count_work
from tests.helpers import DEVICE, randn
from tests.nn.helpers import KINDS, WIDTH, build, causal_mask, floats, padding, tensors

pytestmark = pytest.mark.filterwarnings(
    "ignore:The PyTorch API of nested tensors", "ignore:Support for mismatched"
)

RIGHT = padding([4, 2], 4)
LEFT = RIGHT.flip(1)
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def pair(kind, **options):
    stock = build(nn, kind, layers=1)
    return fastattn.convert(copy.deepcopy(stock), **options), stock


def mask_of(name):
    steps, causal = torch.arange(4.0, device=DEVICE), causal_mask(4)
    if name == "prefix":  # the first two tokens see each other
        return causal & (steps >= 2)
    if name == "window":
        return causal | (steps[:, None] - steps > 1)
    if name == "learned":
        return (floats(causal) + randn(4, 4, grad=False)).requires_grad_()
    if name == "for each head":
        return floats(causal) + randn(4, 4, 4, grad=False)
    return causal if name == "causal" else floats(causal) - (steps[:, None] - steps).abs()


def hinted(model, x, mask, pad, **more):
    """Every attention gets `mask` with its hint, and `pad`."""
    if isinstance(model, nn.MultiheadAttention):
        return model(x, x, x, pad, attn_mask=mask, is_causal=True, **more)
    if isinstance(model, nn.Transformer):
        return model(x, x, mask, mask, mask, pad, pad, pad, True, True, True, **more)
    if isinstance(model, (nn.TransformerEncoder, nn.TransformerEncoderLayer)):
        return model(x, mask, pad, True, **more)
    return model(x, x, mask, mask, pad, pad, True, True, **more)


def assert_alike(ours, stock, mask, pad, **more):
    """In the real tokens' outputs, and in their gradients."""
    x, results = randn(2, 4, WIDTH), []
    for model in (ours, stock):
        keywords = {k: v for k, v in more.items() if model is ours or "lengths" not in k}
        outputs = tensors(hinted(model, x, mask, pad, **keywords))
        outputs = [output if pad is None else output[~pad] for output in outputs]
        leaves = [x, mask] if mask.requires_grad else [x]
        loss = sum(output.sin().sum() for output in outputs)
        results.append((outputs, torch.autograd.grad(loss, leaves, allow_unused=True)))
    assert_close(*results, **CLOSE)


def packs(choices):
    return ["runs packed" in reason for op, _, reason in choices if op == "unpad"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_learned_bias_beside_the_hint_and_padding_counts(backend, kind):
    assert_alike(*pair(kind), mask_of("learned"), RIGHT)


@pytest.mark.parametrize("mask", ["alibi", "learned", "for each head", "prefix", "window"])
@pytest.mark.parametrize(("pad", "need_weights"), [(RIGHT, False), (None, True), (None, False)])
def test_the_hint_stands_for_the_mask_just_where_it_does_in_torch(backend, mask, pad, need_weights):
    assert_alike(*pair("MultiheadAttention"), mask_of(mask), pad, need_weights=need_weights)


@pytest.mark.parametrize("setting", ["no_grad", "frozen", "gradients", "float", "slow path"])
@pytest.mark.parametrize("kind", KINDS)
def test_in_eval_a_hinted_mask_is_applied_where_torchs_fast_path_runs(backend, kind, setting):
    x, mask = randn(2, 4, WIDTH, grad=False), mask_of("window")
    mask = floats(mask) if setting == "float" else mask
    more = {"need_weights": False} if kind == "MultiheadAttention" else {}
    models = [model.eval().requires_grad_(setting != "frozen") for model in pair(kind)]
    torch.backends.mha.set_fastpath_enabled(setting != "slow path")
    try:
        with torch.set_grad_enabled(setting in ("frozen", "gradients")):
            outputs = [tensors(hinted(model, x, mask, None, **more)) for model in models]
    finally:
        torch.backends.mha.set_fastpath_enabled(True)
    assert_close(*outputs, **CLOSE)


def test_a_called_module_gets_both_the_hint_and_the_mask():
    (ours, stock), seen = pair("TransformerDecoder"), []
    for module in (ours.layers[0], ours.layers[0].self_attn):
        module.register_forward_pre_hook(lambda _, __, kw: seen.append(kw), with_kwargs=True)
    assert_alike(ours, stock, mask := mask_of("alibi"), RIGHT)
    assert seen[0]["tgt_is_causal"] and seen[1]["is_causal"] and seen[1]["attn_mask"] is mask


UNPADDING = {
    "read": ({"unpad": True}, {}),
    "lengths": ({"unpad": True}, {"src_lengths": [4, 2]}),
    "budget": ({"token_budget": 7}, {}),
}


@pytest.mark.parametrize("how", UNPADDING)
@pytest.mark.parametrize("mask", ["alibi", "learned", "window"])
def test_unpadding_keeps_what_a_hinted_mask_holds(backend, mask, how):
    options, keywords = UNPADDING[how]
    assert_alike(*pair("TransformerEncoder", **options), mask_of(mask), RIGHT, **keywords)


@pytest.mark.parametrize("options", [{"unpad": True}, {"token_budget": 7}])
@pytest.mark.parametrize("mask", ["alibi", "causal", "for each head"])
def test_so_does_a_transformers(mask, options):
    assert_alike(*pair("Transformer", **options), mask_of(mask), RIGHT)


@pytest.mark.parametrize(
    ("how", "pad"), [("read", RIGHT), ("read", LEFT), ("lengths", RIGHT), ("budget", LEFT)]
)
def test_a_plain_causal_mask_with_its_hint_still_unpads(backend, how, pad):
    options, keywords = UNPADDING[how]
    with fastattn.explain() as choices:
        assert_alike(*pair("TransformerEncoder", **options), mask_of("causal"), pad, **keywords)
    assert packs(choices) == [True]


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("options", "keywords", "syncs"),
    [
        ({}, {}, 0),
        ({"unpad": True}, {}, 2),
        ({"unpad": True}, {"src_lengths": [4, 2], "tgt_lengths": [4, 2]}, 0),
        ({"token_budget": 7}, {}, 0),
    ],
)
def test_and_takes_no_host_sync_of_its_own(kernels, options, keywords, syncs):
    ours, x, reads = pair("Transformer", **options)[0], randn(2, 4, WIDTH), []
    for mask in (None, floats(causal_mask(4))):
        with fastattn.explain() as choices, count_work.count() as cost:
            ours(x, x, None, mask, None, RIGHT, RIGHT, RIGHT, tgt_is_causal=True, **keywords)
        assert packs(choices) == [True, True] * bool(options)
        reads.append(cost.host_reads)
    assert reads[1] == reads[0] <= syncs


@pytest.mark.slow
def test_compiled_code_with_a_budget_applies_a_hinted_mask(backend):
    ours, stock = pair("TransformerEncoder", token_budget=7)
    ours.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    assert_alike(ours, stock, mask_of("alibi"), RIGHT)


def test_a_hinted_mask_that_a_budget_cannot_pack_is_an_error():
    ours = pair("TransformerEncoder", token_budget=7)[0].cpu()
    for mask, pad, message in ("prefix", RIGHT, "every later key"), ("alibi", LEFT, "on the right"):
        with pytest.raises(ValueError, match=message):
            hinted(ours, torch.randn(2, 4, WIDTH), mask_of(mask).cpu(), pad.cpu())


def test_scaled_dot_product_attention_applies_a_bias_beside_is_causal(backend):
    q, bias, results = randn(1, 2, 4, 8), randn(4, 4), []
    for output in (
        fastattn.scaled_dot_product_attention(q, q, q, bias, is_causal=True),
        F.scaled_dot_product_attention(q, q, q, bias + floats(causal_mask(4))),
    ):
        results.append((output, torch.autograd.grad(output.sin().sum(), (q, bias))))
    assert_close(*results, **CLOSE)


def hook_on(name):
    return lambda model: model.get_submodule(name).register_forward_hook(lambda *_: None)


def trained_adapter(model):
    model.requires_grad_(False).layers[0].adapter = nn.Linear(1, 1)


def subclassed(model):
    model.__class__ = type("Own", (nn.TransformerEncoder,), {})


@pytest.mark.parametrize(
    ("change", "pad", "context"),
    [
        (hook_on("layers.0"), RIGHT, torch.no_grad),
        (hook_on("layers.0"), LEFT, torch.no_grad),
        (hook_on("layers.0"), RIGHT, nullcontext),
        (hook_on("layers.1"), floats(RIGHT), torch.inference_mode),
        (hook_on("layers.0.self_attn"), RIGHT, torch.no_grad),
        (hook_on("layers.1.linear1"), RIGHT, torch.no_grad),
        (lambda model: None, RIGHT * -1e9, torch.no_grad),
        (lambda model: None, RIGHT * torch.finfo(torch.float32).min, torch.no_grad),
        (lambda model: None, padding([0, 3], 4), torch.no_grad),
        (lambda model: model.layers[0].train(), RIGHT, torch.no_grad),
        (trained_adapter, RIGHT, nullcontext),
        (subclassed, RIGHT, torch.no_grad),
    ],
)
def test_an_encoder_in_eval_zeroes_its_padding_just_when_torchs_does(backend, change, pad, context):
    stock, x = build(nn, "TransformerEncoder").eval(), randn(2, 4, WIDTH, grad=False)
    change(stock)
    ours = fastattn.convert(copy.deepcopy(stock))
    with context():
        assert_close(ours(x, None, pad), stock(x, None, pad), **CLOSE)


@torch.no_grad()
def test_nan_in_the_padding_that_torch_skips_stays_there(backend):
    stock, x = build(nn, "TransformerEncoder").eval(), randn(2, 4, WIDTH, grad=False)
    hook_on("layers.0")(stock)
    x[RIGHT] = torch.nan
    ours = fastattn.convert(copy.deepcopy(stock))
    assert_close(ours(x, None, RIGHT), stock(x, None, RIGHT), **CLOSE)


@pytest.mark.parametrize("kind", ["MultiheadAttention", "TransformerEncoder"])
def test_nan_in_other_padding_spreads_no_further_than_in_torch(backend, kind):
    x = randn(2, 4, WIDTH, grad=False).masked_fill(RIGHT[..., None], torch.nan)
    ours, stock = (tensors(hinted(model, x, mask_of("causal"), RIGHT))[0] for model in pair(kind))
    assert stock[1].isnan().all()
    assert_close(ours[0], stock[0], **CLOSE)


@pytest.mark.parametrize("low", [-1e9, torch.finfo(torch.float32).min])
def test_a_huge_finite_mask_gives_the_formulas_result_even_over_a_whole_row(backend, low):
    q, k, v = (randn(1, 1, 4, 8) for _ in range(3))
    mask, results = (causal_mask(4) | causal_mask(4)[0, :, None].flip(0)) * low, []
    for output in (
        fastattn.scaled_dot_product_attention(q, k, v, mask),
        (q @ k.mT * 8**-0.5 + mask).softmax(-1) @ v,
    ):
        results.append((output, torch.autograd.grad(output.sin().sum(), (q, k, v))))
    assert_close(*results, **CLOSE)


@pytest.mark.parametrize("options", [{"unpad": True}, {"token_budget": 7}])
def test_attending_to_an_unpadded_encoder_without_its_mask_is_an_error(backend, options):
    x = randn(2, 4, WIDTH)
    memory = pair("TransformerEncoder", **options)[0](x, None, RIGHT)
    encoder, decoder = pair("TransformerEncoder")[0], pair("TransformerDecoder")[0].eval()
    for call in (
        lambda: encoder(memory),
        lambda: encoder.layers[0](memory),
        lambda: decoder(memory, x),
        lambda: decoder(x, memory),
        lambda: decoder.layers[0](x, memory),
        lambda: decoder.layers[0].multihead_attn(x, memory, memory),
        lambda: fastattn.nn.CachedDecoder(decoder, memory, 4),
    ):
        with pytest.raises(ValueError, match=r"skipped its padding.* as \w*key_padding_mask"):
            call()
    assert decoder(x, memory, memory_key_padding_mask=RIGHT).isfinite().all()
