"""`convert` and `revert` change which code runs, and nothing else about a model."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import fastattn
from fastattn.blocks.layer import MEMO
from fastattn.nn.transformer.model import DROP_INS
from tests.helpers import DEVICE, randn
from tests.nn.helpers import (
    HEADS,
    HIDDEN,
    WIDTH,
    assert_infers,
    assert_matches,
    build,
    causal_mask,
    padding,
)

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


class OwnAttention(nn.MultiheadAttention):
    pass


class OwnLayer(nn.TransformerEncoderLayer):
    def forward(self, *arguments, **keywords):
        return 2 * super().forward(*arguments, **keywords)


class OwnEncoder(nn.TransformerEncoder):
    pass


def own_encoder():
    return OwnEncoder(OwnLayer(WIDTH, HEADS, HIDDEN, 0.0, batch_first=True, device=DEVICE), 1)


def source():
    return {"src": randn(2, 4, WIDTH), "src_key_padding_mask": padding([4, 2], 4)}


def snapshot(model):
    """Each module's class, its attributes' names, and the values of its flags."""
    return [
        (
            type(module),
            {
                name: value if isinstance(value, int) else None
                for name, value in vars(module).items()
                if name != MEMO
            },
        )
        for module in model.modules()
    ]


def test_every_stock_module_changes_class_in_place_and_back(caplog):
    model = nn.ModuleDict({"model": build(nn, "Transformer", layers=1), "head": nn.Linear(2, 2)})
    bystander, before = build(nn, "Transformer", layers=1), snapshot(model)
    for _ in range(2):
        assert fastattn.convert(model) is model
        assert snapshot(model) == [(DROP_INS.get(kind, kind), state) for kind, state in before]
    assert {type(module) for module in model.modules()} >= set(DROP_INS.values())
    assert snapshot(bystander) == before[1:-1]
    for _ in range(2):
        assert fastattn.revert(model) is model and snapshot(model) == before
    assert not any(MEMO in vars(module) for module in model.modules())
    assert not caplog.records


def test_an_earlier_optimizer_and_earlier_hooks_still_work(kernels):
    stock = build(nn, "TransformerEncoderLayer")
    stock.self_attn.register_forward_hook(lambda _, __, result: (3 * result[0], None))
    stock.linear1.weight.register_hook(torch.neg)
    model, inputs, target = copy.deepcopy(stock), source(), randn(WIDTH, grad=False)
    model.linear1.weight.register_hook(torch.neg)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (stock, model)]
    fastattn.convert(model)
    for each, optimizer in zip((stock, model), optimizers, strict=True):
        (each(**inputs) @ target).mean().backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), stock.state_dict())


def test_a_converted_model_in_eval_runs_the_kernels(kernels):
    stock = build(nn, "Transformer", layers=1).eval()
    inputs = source() | {"tgt": randn(2, 3, WIDTH), "tgt_mask": causal_mask(3)}
    inputs["memory_key_padding_mask"] = inputs["src_key_padding_mask"]
    with fastattn.explain() as choices:
        assert_infers(fastattn.convert(copy.deepcopy(stock)), stock, inputs)
    ran = [choice.op for choice in choices if choice.backend == "triton"]
    counts = {"varlen_attention": 1, "attention": 2, "feed_forward": 2, "add_layer_norm": 7}
    assert {op: ran.count(op) for op in counts} == counts


def test_a_decoder_with_no_memory_mask_reads_the_zeros_that_torchs_fast_path_leaves(kernels):
    stock = build(nn, "Transformer", layers=1).eval()
    model, inputs = fastattn.convert(copy.deepcopy(stock)), source() | {"tgt": randn(2, 3, WIDTH)}
    with torch.no_grad():
        torch.testing.assert_close(model(**inputs), stock(**inputs))


def test_the_attention_inside_a_subclass_runs_the_kernels_in_eval(kernels):
    stock = own_encoder().eval()
    model = fastattn.convert(copy.deepcopy(stock))
    assert type(model) is OwnEncoder and isinstance(model.layers[0], OwnLayer)
    inputs = source()
    with torch.no_grad():  # both leave zeros over the padding
        torch.testing.assert_close(model(**inputs), stock(**inputs))


@pytest.mark.parametrize("overrides", [{}, {"_ff_block": lambda self, x: 2 * x}])
def test_subclassed_layers_keep_the_cpus_fast_path_unless_they_change_a_block(overrides):
    layer = type("Own", (nn.TransformerEncoderLayer,), overrides)(8, 2, 16, 0.0, batch_first=True)
    stock, x = nn.TransformerEncoder(layer, 2), torch.randn(2, 5, 8)
    expected = stock(x)  # in training, so on the slow path
    with torch.no_grad(), fastattn.explain() as choices:
        torch.testing.assert_close(fastattn.convert(stock).eval()(x), expected)
    assert (choices[0].op == "TransformerEncoderLayer") == (not overrides)


def test_a_layer_whose_forward_is_wrapped_keeps_it_and_runs_the_kernels_in_eval(kernels):
    stock = build(nn, "TransformerEncoderLayer").eval()
    model = copy.deepcopy(stock)
    model.forward = model.forward  # as accelerate's hooks do
    assert_infers(fastattn.convert(model), stock, source())


@pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")
def test_what_is_skipped_is_reported_with_the_reason(caplog):
    wrapped = nn.MultiheadAttention(4, 1)
    wrapped.forward = partial(wrapped.forward, need_weights=False)
    traced = torch.jit.trace(
        nn.MultiheadAttention(4, 1), (torch.ones(2, 4),) * 3, check_trace=False
    )
    ours = type("Ours", (fastattn.nn.MultiheadAttention,), {})(4, 1)
    parts = {"own": OwnAttention(4, 1), "wrapped": wrapped, "traced": traced, "ours": ours}
    fastattn.revert(fastattn.convert(nn.ModuleDict(parts)))
    fastattn.convert(nn.Linear(2, 2))
    beginnings = [
        "convert wholly fused 1 of 4 layers and attentions. own: OwnAttention is a subclass, so it "
        "keeps its code (derive it from fastattn.nn.MultiheadAttention). wrapped: its forward is "
        "set on the instance. traced: this MultiheadAttention is TorchScript",
        "revert skipped traced: this MultiheadAttention is TorchScript",
        "revert skipped ours: Ours is a subclass",
        "convert found no attention and no Transformer layer in Linear",
    ]
    for message, beginning in zip(caplog.messages, beginnings, strict=True):
        assert message.startswith(beginning)


def test_a_part_that_has_to_be_called_is_named(caplog):
    layer = nn.TransformerEncoderLayer(4, 1, 8)
    layer.linear1.register_forward_hook(lambda *_: None)
    fastattn.convert(layer)
    (message,) = caplog.messages
    assert "0 of 1" in message and "the model itself: linear1 has to be called" in message


def test_a_subclass_that_is_fused_inside_is_no_warning(caplog):
    model = fastattn.convert(type("Own", (nn.Transformer,), {})(4, 1, 1, 1, 8, batch_first=True))
    assert type(model.encoder) is fastattn.nn.TransformerEncoder and not caplog.records


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_stays_converted_and_reverts(clone):
    model = nn.ModuleList([own_encoder(), build(nn, "TransformerEncoder")])
    before = snapshot(model)
    cloned = clone(fastattn.convert(fastattn.convert(model), unpad=False))
    assert snapshot(cloned) == snapshot(model) != before
    assert snapshot(fastattn.revert(cloned)) == before


def test_state_dicts_load_both_ways_and_into_a_model_converted_on_the_meta_device(kernels):
    stock = build(nn, "TransformerEncoder", layers=1)
    model = fastattn.convert(build(nn, "TransformerEncoder", layers=1, device="meta"))
    model.to_empty(device=DEVICE).load_state_dict(stock.state_dict())
    fresh = build(nn, "TransformerEncoder", layers=1)
    fresh.load_state_dict(model.state_dict())
    assert_infers(model, fresh, source())
    torch.testing.assert_close(fresh.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_a_parametrized_attention_is_converted_and_its_copy_is_not(kernels):
    stock = build(nn, "MultiheadAttention")
    parametrize.register_parametrization(stock, "in_proj_weight", nn.Tanh())
    model, x = fastattn.convert(copy.deepcopy(stock)), randn(1, 3, WIDTH)
    assert not isinstance(stock, fastattn.nn.MultiheadAttention)
    assert_matches(model, stock, {"query": x, "key": x, "value": x})
    parametrize.remove_parametrizations(fastattn.revert(model), "in_proj_weight")
    assert type(model) is nn.MultiheadAttention


def test_unpad_false_computes_the_padded_positions_until_it_is_undone():
    stock = build(nn, "TransformerEncoder", norm=False, device="cpu").eval()
    model, inputs = copy.deepcopy(stock), {name: t.cpu() for name, t in source().items()}
    assert_infers(fastattn.convert(model, unpad=False), stock, inputs)
    for undo in (fastattn.convert, fastattn.revert):
        with torch.no_grad():
            assert not undo(fastattn.convert(model, unpad=False))(**inputs)[1, 2:].any()


def test_bad_arguments_change_nothing():
    model = build(nn, "TransformerEncoderLayer")
    with pytest.raises(TypeError, match="unpad must be None, True or False, got 'no'"):
        fastattn.convert(model, unpad="no")
    assert type(model) is nn.TransformerEncoderLayer
    for function in (fastattn.convert, fastattn.revert):
        with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got OrderedDict"):
            function(model.state_dict())
    windowed = build(fastattn.nn, "TransformerEncoderLayer", window=(1, 0))
    with pytest.raises(ValueError, match=r"self_attn has window=\(1, 0\)"):
        fastattn.revert(windowed)
    assert type(windowed) is fastattn.nn.TransformerEncoderLayer
