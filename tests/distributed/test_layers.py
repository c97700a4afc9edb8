"""The layers and the fused loss in a user's own model, under DDP, FSDP and tensor parallelism."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import register_fsdp_forward_method
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import fastattn
from fastattn.testing.launches import recorded_launches
from tests.distributed.alone import BFLOAT16, assert_as_alone, mesh, replicated, sharded
from tests.distributed.ranks import on_ranks
from tests.nn import helpers as nn_helpers
from tests.nn.helpers import WIDTH, padding

FUSED = "attention_grad", "layer_norm_backward", "feed_forward_backward"


def build(kind, library=fastattn.nn, **options):
    smooth = {} if kind == "MultiheadAttention" else {"activation": "gelu", "layers": 1}
    return nn_helpers.build(library, kind, heads=1, **smooth | options)


def states(model, seed, *shape):
    """Numbers that bfloat16 holds exactly, in the dtype of the model's weights."""
    drawn = torch.randn(*shape, WIDTH, generator=torch.Generator().manual_seed(seed))
    return drawn.bfloat16().to(next(model.parameters()).dtype)


def backward(model, output):
    output.backward(states(model, 9, *output.shape[:-1]).to(output.dtype))
    return output


@on_ranks
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "fsdp in bfloat16"])
def test_a_converted_transformer_that_unpads(wrapper):
    def step(model, rank):
        source, target = padding([4, 2 + rank], 4), padding([1 + rank, 3], 3)
        output = model(
            states(model, rank, 4, 2), states(model, rank + 2, 3, 2), src_key_padding_mask=source,
            memory_key_padding_mask=source, tgt_key_padding_mask=target, tgt_is_causal=True,
        )  # fmt: skip
        assert output._base is None  # FSDP can't follow a change in place to a view
        return backward(model, output)

    def spread(model):
        if wrapper == "ddp":
            return replicated(model)
        return sharded(model, "encoder.layers.0", "decoder.layers.0", **policy)

    policy = {"mp_policy": BFLOAT16} if wrapper == "fsdp in bfloat16" else {}
    model = fastattn.convert(build("Transformer", nn, batch_first=False), unpad=True)
    with fastattn.explain() as choices:
        assert_as_alone(model, spread, step, FUSED, torch.bfloat16 if policy else torch.float32)
    assert choices.count(("unpad", "triton", "the stack runs packed")) == 2


@on_ranks
def test_a_stack_of_sharded_layers_checks_its_mask_and_heeds_other_hooks():
    encoder, shapes = sharded(build("TransformerEncoder"), "layers.0"), []
    encoder.unpad, x = True, states(encoder, 0, 2, 4)
    encoder.layers[0].register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    with fastattn.use_backend("reference"), torch.no_grad():
        encoder(x, src_key_padding_mask=padding([4, 2], 4))
    assert shapes == [x.shape]
    encoder = sharded(build("TransformerEncoder"), "layers.0")
    encoder.unpad = True
    with pytest.raises(ValueError, match="src_key_padding_mask must have shape"):
        encoder(x, src_key_padding_mask=padding([3, 2], 3))


class TiedLanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(13, WIDTH), nn.Linear(WIDTH, 13)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, target):
        hidden = self.embedding(tokens).tanh()
        return fastattn.linear_cross_entropy(hidden, self.head.weight, target, self.head.bias)


@on_ranks
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_the_loss_with_a_tied_weight_and_a_rank_that_ignores_all(wrapper):
    def step(model, rank):
        target = torch.arange(5, 11) if rank == 0 else torch.full((6,), -100)
        loss = model(torch.arange(6) + rank, target)
        loss.backward()
        return loss.nan_to_num()

    spread = replicated if wrapper == "ddp" else sharded
    assert_as_alone(TiedLanguageModel(), spread, step, ["cross_entropy"])


class Decoder(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention = attention

    def forward(self, query, keys):
        memory = self.attention.prepare(keys, key_padding_mask=padding([5, 3], 5))
        for _ in range(2):
            context, _ = self.attention(query, memory)
            combine = getattr(self.attention, "combine", torch.add)
            query = combine(context, query)
        return query


@on_ranks
@pytest.mark.parametrize("kind", ["BahdanauAttention", "LuongAttention"])
def test_rnn_attention_sharded_on_its_own_with_its_methods_registered(kind):
    def spread(model):
        sharded(model, "attention")
        for method in ("prepare", "combine"):
            if hasattr(model.attention, method):
                register_fsdp_forward_method(model.attention, method)
        return model

    def step(model, rank):
        inputs = states(model, rank, 2), states(model, rank + 2, 2, 5)
        return backward(model, model(*(tensor.requires_grad_() for tensor in inputs)))

    assert_as_alone(Decoder(getattr(fastattn.nn, kind)(WIDTH)), spread, step)


@on_ranks
@pytest.mark.parametrize("norm_first", [False, True])
def test_a_tensor_parallel_feed_forward(norm_first):
    def spread(model):
        plan = {"layers.0.linear1": ColwiseParallel(), "layers.0.linear2": RowwiseParallel()}
        return parallelize_module(model, mesh(), plan)

    def step(model, _rank):
        return backward(model, model(states(model, 0, 2, 4)))

    model = build("TransformerEncoder", norm_first=norm_first)
    assert_as_alone(model, spread, step, ["attention_grad", "layer_norm_backward"])


@on_ranks
def test_kernels_wait_for_inputs_and_gradients_that_collectives_are_still_filling():
    layer = build("TransformerEncoderLayer", norm_first=True)
    twin, batches = copy.deepcopy(layer), Shard(0)
    plan = {
        "linear1": ColwiseParallel(input_layouts=batches),
        "linear2": RowwiseParallel(output_layouts=batches),
    }
    for each in (parallelize_module(layer, mesh(), plan), twin):
        backward(each, each(states(each, mesh().get_rank(), 2, 3)))
    torch.testing.assert_close(layer.norm2.weight.grad, twin.norm2.weight.grad)

    linear = parallelize_module(nn.Linear(WIDTH, WIDTH), mesh(), RowwiseParallel())
    summed = linear(torch.ones(2, WIDTH // 2))
    assert type(summed) is not torch.Tensor
    normed = fastattn.add_layer_norm(summed, None)
    torch.testing.assert_close(normed, torch.layer_norm(summed, (WIDTH,)))


@on_ranks
@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize(
    ("part", "culprit"),
    [
        ("in_proj_weight", "in_proj_weight"),
        ("out_proj", "out_proj.weight"),
        ("norm", "norm1.weight"),
        ("norm with a local output", "norm1.weight"),
        ("input", "the input"),
    ],
)
def test_other_tensor_parallelism_is_refused(part, culprit, backend):
    layer = build("TransformerEncoderLayer", norm_first=part.startswith("norm"))
    x = states(layer, 0, 1, 2)
    if part == "in_proj_weight":
        split = distribute_tensor(layer.self_attn.in_proj_weight, mesh(), [Shard(0)])
        layer.self_attn.in_proj_weight = nn.Parameter(split)
    elif part == "out_proj":
        parallelize_module(layer, mesh(), {"self_attn.out_proj": RowwiseParallel()})
    elif part == "input":
        x = distribute_tensor(x, mesh(), [Shard(1)])
    else:
        parallelize_module(layer.norm1, mesh(), SequenceParallel(use_local_output=part != "norm"))
    with fastattn.use_backend(backend), pytest.raises(TypeError, match=f"{culprit} is a DTensor"):
        layer(x)


def calls():
    heads, rows, square, vector = (torch.ones(s) for s in [(2, 2, 4, 16), (4, 16), (16, 16), 16])
    offsets, target = torch.tensor([0, 2], dtype=torch.int32), torch.zeros(4, dtype=torch.long)
    return {
        "attention": (heads, heads, heads),
        "scaled_dot_product_attention": (heads, heads, heads),
        "varlen_attention": (heads[0], heads[0], heads[0], offsets, offsets, 2, 2),
        "additive_attention": (heads[0], heads[0], heads[0], vector),
        "add_layer_norm": (rows, rows, vector, vector),
        "feed_forward": (rows, square, vector, square, vector),
        "linear_cross_entropy": (rows, square, target, vector),
    }


@on_ranks
@pytest.mark.parametrize("function", list(calls()))
def test_a_dtensor_reaches_no_kernel(function):
    usual = calls()[function]
    for place in (place for place, given in enumerate(usual) if torch.is_tensor(given)):
        arguments = list(usual)
        arguments[place] = distribute_tensor(usual[place], mesh(), [Replicate()])
        with recorded_launches() as names, pytest.raises(TypeError, match="is a DTensor"):
            getattr(fastattn, function)(*arguments)
        assert not names


@on_ranks
@pytest.mark.parametrize("through_the_wrapper", [True, False])
def test_a_loss_outside_the_wrappers_forward_is_averaged_just_when_torchs_is(through_the_wrapper):
    def gradients(loss_of):
        torch.manual_seed(0)
        model = nn.Linear(WIDTH, WIDTH)
        model.head = nn.Parameter(torch.randn(5, WIDTH))
        wrapper = nn.parallel.DistributedDataParallel(model)
        x = states(model, torch.distributed.get_rank(), 3)
        x = (wrapper if through_the_wrapper else model)(x)
        loss_of(x, model.head, torch.tensor([0, 4, 2])).backward()
        return model.weight.grad, model.head.grad

    ours = gradients(fastattn.linear_cross_entropy)
    stock = gradients(lambda x, head, target: nn.functional.cross_entropy(x @ head.T, target))
    torch.testing.assert_close(ours, stock)
    total = ours[1].clone()
    torch.distributed.all_reduce(total)
    assert torch.allclose(total, 2 * ours[1]) == through_the_wrapper
