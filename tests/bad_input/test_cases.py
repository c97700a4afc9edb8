"""What the sweep can't reach: values in tensors, a call's surroundings, and odd but valid input."""

from functools import partial

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.testing import assert_close

import fastattn
from fastattn.checks import values
from fastattn.checks.models import check_vocabulary
from fastattn.testing.launches import recorded_launches
from tests.bad_input import calls
from tests.bad_input.calls import floats, ints
from tests.helpers import DEVICE, randn

VARLEN = partial(calls.operation, "varlen_attention")
LOSS = partial(calls.operation, "linear_cross_entropy")


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@pytest.mark.parametrize(
    ("make", "change", "message"),
    [
        (VARLEN, {"max_seqlen_k": 3}, "max_seqlen_k must be at least .* 5, got 3"),
        (VARLEN, {"cu_seqlens_q": ints(0, 3, 2)}, "decrease, got 3 and then 2"),
        (VARLEN, {"cu_seqlens_k": ints(0, 5, 11)}, "from 0 to 10, .* got 11"),
        (VARLEN, {"cu_seqlens_q": ints(-1, 2, 5)}, "from 0 to 6, .* got -1"),
        (
            partial(calls.operation, "attention"),
            {"cache_lengths": ints(6, 0)},
            "cache_lengths .* 0 to 5, .* got 6",
        ),
        (LOSS, {"target": ints(-100, 11, *[0] * 8)}, "0 to 10, .* got 11"),
        (calls.memory_reorder, {"indices": ints(2)}, "indices must be from 0 to 1"),
    ],
)
def test_the_first_value_past_a_bound_is_named(backend, make, change, message):
    call = make()
    with torch.autograd.set_detect_anomaly(DEVICE.type != "cpu"), recorded_launches() as launches:
        with pytest.raises(ValueError, match=message):
            call.function(**call.arguments | change)
    assert not launches


def test_where_the_host_cannot_look_an_assertion_names_the_cause():
    checked = torch.compile(check_vocabulary, fullgraph=True, dynamic=True, backend="eager")
    checked("source", torch.tensor([[0, 8]]), 9)
    for stray in (-1, 9):
        with pytest.raises(RuntimeError, match="source must hold token ids from 0 to vocab_size"):
            checked("source", torch.tensor([[0, stray]]), 9)


def test_values_are_not_read_under_a_transform_or_a_fake_mode():
    lengths, x = torch.tensor([[2], [3]]), torch.randn(1, 1, 3, 4)

    def attend(x, lengths):
        return fastattn.attention(x, x, x, cache_lengths=lengths, need_weights=True)[0].sum()

    assert_close(torch.vmap(attend, (None, 0))(x, lengths)[1], attend(x, lengths[1]))
    assert torch.func.grad(attend)(x, lengths[0]).isfinite().all()
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert values.host_values(lengths) is None


def test_a_refused_step_leaves_the_cached_decoder_where_it_was():
    cached = fastattn.nn.CachedDecoder(**calls.cached_decoder().arguments)
    with torch.autocast(DEVICE.type, torch.bfloat16), pytest.raises(TypeError, match="autocast"):
        cached(floats(4, 1, 8))
    with pytest.raises(ValueError, match="tgt must have from 1 to capacity = 20 tokens, got 21"):
        cached(floats(4, 21, 8))
    cached.decoder.train()
    with pytest.raises(ValueError, match="training mode"):
        cached(floats(4, 1, 8))
    assert cached.cache.length == 0


@pytest.mark.parametrize("kind", ["bahdanau", "general global", "dot local-m", "concat local-p"])
def test_a_query_must_suit_a_prepared_memory(kind):
    layer = calls.decoder_attention(kind)
    memory = layer.prepare(floats(2, 5, 8))
    with pytest.raises(TypeError, match=r"query is torch\.float64"):
        layer(floats(2, 8).double(), memory, step=0)
    with pytest.raises(ValueError, match="query is on meta"):
        layer(floats(2, 8).to("meta"), memory, step=0)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert layer(floats(2, 8).bfloat16(), memory, step=0)[0].dtype == torch.bfloat16


def test_a_projection_with_a_hook_may_cast_for_itself():
    layer = calls.decoder_attention("general global")
    layer.key_proj.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    assert layer.prepare(floats(2, 5, 8).half()).keys.dtype == torch.float32


def test_autocast_is_no_excuse_for_float64():
    layer = fastattn.nn.TransformerEncoderLayer(8, 2, 8, device=DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16), pytest.raises(TypeError, match="src is"):
        layer(floats(2, 3, 8).double())


def test_a_dtensor_is_refused_in_any_place():
    call = LOSS()
    weight = call.arguments["weight"].as_subclass(type("DTensor", (torch.Tensor,), {}))
    with pytest.raises(TypeError, match="weight is a DTensor"):
        call.function(**call.arguments | {"weight": weight})


@pytest.mark.parametrize(
    "options",
    [
        {"d_model": np.int64(8), "nhead": np.int64(2), "dim_feedforward": np.int32(8)},
        {"dropout": False, "layer_norm_eps": 1, "norm_first": 1, "batch_first": None},
        {"dropout": np.float32(0), "layer_norm_eps": np.float32(0.1)},
    ],
)
def test_the_drop_ins_take_the_numbers_that_torch_takes(backend, options):
    options = {"d_model": 8, "nhead": 2, "dim_feedforward": 8, "dropout": 0} | options
    stock, x = torch.nn.TransformerEncoderLayer(**options, device=DEVICE), randn(2, 1, 8)
    expected = stock(x)
    assert_close(fastattn.convert(stock)(x), expected)


def test_numbers_of_other_types_mean_the_same(backend):
    x, half = randn(1, 1, 3, 8), torch.tensor(0.5)
    outputs = []
    for number in (0.5, np.float32(0.5), half):
        torch.manual_seed(0)
        outputs.append(fastattn.scaled_dot_product_attention(x, x, x, None, number, scale=number))
    assert torch.equal(outputs[0], outputs[1]) and torch.equal(outputs[0], outputs[2])


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("kind", [torch.Tensor, Tagged])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_forward_mode_gradient_is_never_dropped(mode, kind):
    x = floats(1, 1, 2, 8)
    with fastattn.use_backend("triton"), mode(), forward_ad.dual_level():
        with pytest.raises(NotImplementedError, match="forward mode"):
            fastattn.attention(forward_ad.make_dual(x, x).as_subclass(kind), x, x)


@pytest.mark.parametrize("name", ["scale", "dropout_p"])
def test_a_learned_number_is_refused_since_it_would_get_no_gradient(backend, name):
    x, learned = floats(1, 1, 2, 8), torch.nn.Parameter(torch.tensor(0.3))
    with pytest.raises(TypeError, match=f"{name} must be a number"):
        fastattn.scaled_dot_product_attention(x, x, x, **{name: learned})


def test_checking_a_tensors_values_leaves_it_resizable():
    target = torch.tensor([1, 2])
    fastattn.linear_cross_entropy(torch.ones(2, 4), torch.ones(3, 4), target)
    assert target.resize_(400).shape == (400,)


def test_a_grown_embedding_takes_its_new_ids():
    config = fastattn.models.Seq2SeqRNNConfig(8, d_model=4)
    model, tokens = fastattn.models.Seq2SeqRNN(config), torch.tensor([[9, 2]])
    model.embedding = torch.nn.Embedding(10, 4)
    assert model.loss(tokens, tokens).isfinite()


def test_a_refused_revert_changes_no_module():
    windowed = fastattn.nn.MultiheadAttention(8, 2, window=(1, 1))
    model = torch.nn.Sequential(fastattn.nn.MultiheadAttention(8, 2), windowed)
    with pytest.raises(ValueError, match="1 has window"):
        fastattn.revert(model)
    assert {type(module) for module in model} == {fastattn.nn.MultiheadAttention}
