"""The layers and stacks as drop-ins: construction, masks, nested input, cost and compilation."""

import copy
import inspect
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastattn
from fastattn.blocks import attention as sublayer
from fastattn.nn.transformer.model import DROP_INS
from fastattn.testing import count_work
from tests.helpers import DEVICE, keywords_of_calls, randn
from tests.nn.helpers import (
    WIDTH,
    assert_matches,
    build,
    causal_mask,
    floats,
    padding,
    slow_path,
    tensors,
    twins,
)

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

KINDS = [stock.__name__ for stock in DROP_INS]
LENGTHS = [5, 2, 4]


@pytest.fixture
def attention_calls():
    """The keywords of each call to attention, as a list that grows."""
    with keywords_of_calls(sublayer, "stacked_attention") as calls:
        yield calls


def translation(sources=5, targets=4, dtype=torch.float32):
    pad = padding([sources, 2], sources)
    return {
        "src": randn(2, sources, WIDTH, dtype=dtype),
        "tgt": randn(2, targets, WIDTH, dtype=dtype),
        "tgt_mask": causal_mask(targets),
        "src_key_padding_mask": pad,
        "tgt_key_padding_mask": padding([3, targets], targets),
        "memory_key_padding_mask": pad,
    }


@pytest.mark.parametrize("kind", KINDS)
def test_signatures_state_and_seeded_initialisation_are_torchs(kind):
    for method in ("__init__", "forward"):
        ours, stock = (
            inspect.signature(getattr(getattr(library, kind), method)).parameters.values()
            for library in (fastattn.nn, nn)
        )
        ours = [p for p in ours if p.kind is not p.KEYWORD_ONLY]  # our own options
        assert [(p.name, p.default, p.kind) for p in ours] == [
            (p.name, p.default, p.kind) for p in stock
        ]
    ours, stock = (torch.manual_seed(1) and build(library, kind) for library in (fastattn.nn, nn))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    for mine, theirs in zip(ours.modules(), stock.modules(), strict=True):
        assert type(mine) is DROP_INS.get(type(theirs), type(theirs))
        assert vars(mine).keys() == vars(theirs).keys()


def test_copies_pickles_and_meta_modules_work():
    ours, inputs = build(fastattn.nn, "Transformer"), translation()
    for clone in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert torch.equal(clone(**inputs), ours(**inputs))
    meta = build(fastattn.nn, "Transformer", device="meta")
    assert meta(**{name: t.to("meta") for name, t in inputs.items()}).shape == inputs["tgt"].shape


def test_modules_passed_to_a_constructor_keep_their_class():
    layer, encoder = build(nn, "TransformerEncoderLayer"), build(nn, "TransformerEncoder")
    stack = fastattn.nn.TransformerEncoder(layer, 1)
    model = build(fastattn.nn, "Transformer", custom_encoder=encoder)
    assert type(stack.layers[0].self_attn) is fastattn.nn.MultiheadAttention
    assert (type(layer), type(model.encoder)) == (nn.TransformerEncoderLayer, nn.TransformerEncoder)


def test_swapping_the_class_of_a_stock_stack_fuses_all_of_it(kernels):
    swapped = build(nn, "TransformerDecoder", layers=1)
    stock = copy.deepcopy(swapped)
    swapped.__class__ = fastattn.nn.TransformerDecoder
    with fastattn.explain() as log:
        assert_matches(swapped, stock, {"tgt": randn(1, 4, WIDTH), "memory": randn(1, 3, WIDTH)})
    sublayers = ["attention", "attention", "feed_forward"]
    expected = [op for name in sublayers for op in (name, "add_layer_norm")] + ["add_layer_norm"]
    assert [choice.op for choice in log] == expected


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_transformer_on_a_padded_batch(kernels, dtype):
    ours, stock = twins("Transformer", layers=1, dtype=dtype, activation="gelu")
    assert_matches(ours, stock, translation(dtype=dtype))


@pytest.mark.parametrize("norm_first", [False, True])
def test_autocast_gives_torchs_dtypes_and_accuracy(backend, norm_first):
    ours, stock = twins("TransformerDecoderLayer", norm_first=norm_first, activation="gelu")
    inputs = {"tgt": randn(1, 24, WIDTH), "memory": randn(1, 9, WIDTH), "tgt_mask": causal_mask(24)}
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert_matches(ours, stock, inputs)


@pytest.mark.parametrize("spell", [lambda mask: mask, floats], ids=["bool", "float"])
@pytest.mark.parametrize("kind", ["TransformerEncoder", "TransformerDecoder"])
def test_a_stack_detects_the_causal_mask_in_one_read(attention_calls, kind, spell):
    stack, x, pad = build(fastattn.nn, kind), randn(2, 5, WIDTH), padding([5, 3], 5)
    mask = spell(causal_mask(5))
    arguments = (x, mask, pad) if kind == "TransformerEncoder" else (x, x, mask, None, pad)
    with mock.patch.object(torch, "equal", wraps=torch.equal) as reads:
        stack(*arguments)
    assert reads.call_count == 1
    padded = [call for call in attention_calls if call["key_padding_mask"] is pad]
    assert len(padded) == 2
    assert all(c["causal"] and c["attend_mask"] is None and c["bias"] is None for c in padded)


@pytest.mark.parametrize("change", ["one entry", "finite", "learned", "hinted False"])
def test_any_other_mask_stays_dense(attention_calls, change):
    inputs = {"src": randn(1, 4, WIDTH), "mask": floats(causal_mask(4))}
    if change == "one entry":
        inputs["mask"][3, 0] = 1.0
    elif change == "finite":
        inputs["mask"].clamp_(min=-2.0)
    elif change == "learned":
        inputs["mask"].requires_grad_()
    else:
        inputs["is_causal"] = False
    assert_matches(*twins("TransformerEncoder"), inputs, {"is_causal": False})
    assert [call["causal"] for call in attention_calls] == [False, False]


@pytest.mark.interpreter
def test_a_transformer_reads_back_only_for_an_unhinted_mask(kernels):
    ours = build(fastattn.nn, "Transformer", layers=1, heads=1, dropout=0.1)
    for hint, reads in ((None, 1), (True, 0)):
        with count_work.count() as cost:
            ours(**translation(), tgt_is_causal=hint)
        assert cost.host_reads == reads


@pytest.mark.interpreter
def test_a_stock_containers_float_padding_still_skips_tiles(kernels):
    stock = nn.TransformerEncoder(
        build(fastattn.nn, "TransformerEncoderLayer", heads=1), 1, None, False
    )
    x, flops = randn(1, 256, WIDTH), []
    for length in (256, 32):
        with torch.no_grad(), count_work.count() as cost:
            stock(x, src_key_padding_mask=padding([length], 256))
        flops.append(cost.matmul_flops)
    assert flops[1] < 0.6 * flops[0]


def test_a_stock_encoder_in_eval_hands_our_layers_a_nested_tensor(kernels):
    ours, stock = (module.eval() for module in twins("TransformerEncoder", layers=1))
    ours.__class__ = nn.TransformerEncoder
    seen = []
    ours.layers[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].is_nested))
    inputs = {"src": randn(3, 5, WIDTH), "src_key_padding_mask": padding(LENGTHS, 5)}
    with torch.no_grad():
        torch.testing.assert_close(ours(**inputs), stock(**inputs), atol=1e-4, rtol=1e-4)
    assert seen == [True]


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
@pytest.mark.parametrize(
    "kind", ["TransformerEncoderLayer", "TransformerDecoderLayer", "Transformer"]
)
def test_a_nested_batch_gives_what_each_sequence_gives_alone(backend, kind, layout):
    ours, stock = twins(kind, layers=1)
    groups = [[randn(n, WIDTH) for n in lengths] for lengths in ([5, 2], [1, 3])]
    groups = groups[:1] if "Encoder" in kind else groups
    outputs = ours(*(torch.nested.as_nested_tensor(group, layout=layout) for group in groups))
    assert outputs.is_nested and outputs.layout == layout
    with slow_path():
        expected = [stock(*sequences) for sequences in zip(*groups, strict=True)]
    torch.testing.assert_close(list(outputs.unbind()), expected)
    leaves = [sequence for group in groups for sequence in group]
    ours_and_stock = (
        torch.autograd.grad(sum(row.sin().sum() for row in rows), leaves)
        for rows in (outputs.unbind(), expected)
    )
    torch.testing.assert_close(*ours_and_stock)


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kind", ["MultiheadAttention", "TransformerEncoderLayer", "Transformer"])
def test_a_nested_batch_of_only_empty_sequences(backend, kind, training, layout):
    ours, empty = twins(kind, layers=1)[0].train(training), randn(0, WIDTH, grad=training)
    x = torch.nested.as_nested_tensor([empty, empty], layout=layout)
    count = 3 if kind == "MultiheadAttention" else 1 if "Encoder" in kind else 2
    with torch.set_grad_enabled(training):
        output = tensors(ours(*[x] * count))[0]
    assert output.layout == layout and [row.shape for row in output.unbind()] == [empty.shape] * 2
    if training:
        assert torch.autograd.grad(output.unbind()[0].sum(), empty)[0].shape == empty.shape


@pytest.mark.parametrize("average", [True, False])
def test_nested_attention_weights_are_padded_with_zeros_as_in_torch(backend, average):
    ours, stock = (module.eval() for module in twins("MultiheadAttention"))
    x = torch.nested.nested_tensor([randn(n, WIDTH, grad=False) for n in LENGTHS])
    with torch.no_grad():
        (output, weights), expected = (
            m(x, x, x, average_attn_weights=average) for m in (ours, stock)
        )
    torch.testing.assert_close(output.unbind(), expected[0].unbind())
    torch.testing.assert_close(weights, expected[1][..., :5, :5])


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_repeats_under_checkpointing(backend, reentrant):
    layer, x = build(fastattn.nn, "TransformerEncoderLayer", dropout=0.3), randn(1, 5, WIDTH)
    gradients = []
    for run in (layer, lambda x: checkpoint(layer, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        run(x).sin().sum().backward()
        gradients.append(x.grad)
        x.grad = None
    assert torch.equal(*gradients)


@pytest.mark.interpreter
def test_a_pre_norm_stack_fuses_every_sum_into_a_norm(kernels):
    stack = build(fastattn.nn, "TransformerEncoder", norm_first=True, dropout=0.1)
    with count_work.count() as cost:
        stack(randn(1, 4, WIDTH))
    assert not {"add", "native_dropout", "native_layer_norm"} & set(cost.launches)


@pytest.mark.slow
@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("dtype", "launches", "saved", "other"),
    [(torch.float16, 22, 8_400, 31_000), (torch.float32, 24, 10_500, 62_000)],
    ids=["float16", "autocast"],
)
def test_the_cost_of_training_a_base_encoder_layer(kernels, dtype, launches, saved, other):
    """With 64 hidden units, which interpret sooner. Each further one saves 2 more bytes."""
    layer = fastattn.nn.TransformerEncoderLayer(512, 8, 64, 0.1, batch_first=True, dtype=dtype)
    cost = count_work.training_cost(layer, autocast=dtype == torch.float32)
    assert cost["launches"] <= launches
    assert cost["saved bytes a token"] <= saved
    assert cost["other bytes a token"] <= other
    assert cost["host reads"] == 0


def assert_compiled_matches(compiled, module, inputs):
    leaves = [tensor for tensor in (*inputs.values(), *module.parameters()) if tensor.requires_grad]
    outputs = compiled(**inputs), module(**inputs)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), leaves) for y in outputs))


@pytest.mark.slow
def test_a_transformer_with_an_unhinted_causal_mask_compiles_whole(backend):
    torch.compiler.reset()
    ours = twins("Transformer", layers=1, norm_first=backend == "triton")[0]
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_compiled_matches(compiled, ours, translation())


@pytest.mark.slow
def test_a_stack_compiles_once_for_all_lengths(kernels):
    torch.compiler.reset()
    ours = twins("TransformerEncoder", layers=1, norm=False, heads=1)[0]
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, length in (("default", 5), ("fail_on_recompile", 7)):
        inputs = {"src": randn(2, length, WIDTH), "src_key_padding_mask": padding([3, 4], length)}
        with torch.compiler.set_stance(stance):
            assert_compiled_matches(compiled, ours, inputs)


def test_attention_with_every_option_compiles_whole(backend):
    torch.compiler.reset()
    options = {"add_bias_kv": True, "add_zero_attn": True, "kdim": 12, "vdim": 20}
    ours = twins("MultiheadAttention", **options)[0]
    inputs = randn(2, 4, WIDTH), randn(2, 5, 12), randn(2, 5, 20), padding([5, 2], 5)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs, is_causal=True), ours(*inputs, is_causal=True))


def test_an_exported_layer_keeps_the_fused_operators(kernels):
    ours, x = twins("TransformerEncoderLayer")[0].eval(), randn(2, 5, WIDTH, grad=False)
    exported = torch.export.export(ours, (x,))
    for op in ("attention", "add_layer_norm", "feed_forward"):
        assert f"fastattn.{op}" in exported.graph_module.code
    torch.testing.assert_close(exported.module()(x), ours(x))


@pytest.mark.gpu
def test_an_unhinted_causal_mask_can_be_captured(kernels):
    ours, inputs = twins("Transformer", layers=1)[0], translation()
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        expected = ours(**inputs)
        ours(**inputs, tgt_is_causal=False)  # compiles the kernel that the capture takes
        with torch.cuda.graph(graph):
            output = ours(**inputs)
    graph.replay()
    torch.testing.assert_close(output, expected)
