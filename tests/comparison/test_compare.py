"""`fastattn.compare` on models of a user's own."""

import copy
import dataclasses
import os
import random
import re
import subprocess
import sys
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastattn
from fastattn.backend import note
from fastattn.comparison import judging, measuring
from fastattn.comparison.report import Agreement
from fastattn.conversion import is_converted
from fastattn.kernels import attention, feed_forward, layer_norm
from fastattn.plans.plan import forget
from fastattn.testing.accuracy import Verdict
from tests.comparison.faults import scaled
from tests.helpers import DEVICE, randn

WIDTH = 32


class Tagger(nn.Module):
    def __init__(self, wrap=lambda x: x, layers=2, dropout=0.1):
        super().__init__()
        self.wrap, self.embed = wrap, nn.Linear(4, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 1, 48, dropout, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, 3)
        self.to(DEVICE)

    def forward(self, x, padding=None, mask=None):
        return self.wrap(self.head(self.encoder(self.embed(x), mask, padding)))


class Block(nn.Module):
    """As DETR's."""

    def __init__(self):
        super().__init__()
        self.attention, self.norm = nn.MultiheadAttention(WIDTH, 1), nn.LayerNorm(WIDTH)
        self.to(DEVICE)

    def forward(self, x):
        return self.norm(x + self.attention(2 * x, 2 * x, x)[0])


@dataclasses.dataclass
class Scores:
    logits: torch.Tensor
    note: str = "no tensor"


def inputs():
    padding = torch.arange(8, device=DEVICE) >= torch.tensor([[8], [3]], device=DEVICE)
    return randn(2, 8, 4).detach(), padding


def names(comparison):
    return [each.ours.name for each in comparison.agreements["dropout off"]]


def test_a_model_agrees_and_is_left_untouched(kernels):
    model, (x, padding) = Tagger().eval(), inputs()
    model.head.bias.grad = torch.ones_like(model.head.bias)
    before, state = copy.deepcopy(model), torch.get_rng_state()
    result = fastattn.compare(model, (x.requires_grad_(), padding))
    assert result.agrees and "layer_norm_backward" in kernels
    assert len(names(result)) == 2 + len(list(model.parameters()))
    assert result.ours.launches < result.stock.launches
    assert result.ours.saved_bytes < result.stock.saved_bytes
    assert (result.ours.wall is None) == (DEVICE.type == "cpu")
    assert not result.unplanned and not result.changed_padding
    assert re.search(r"encoder.layers.\* +2 +fused", str(result))
    assert "unpad=True, to skip the 31%" in str(result) and "autocast" in result.advice[0]

    assert [type(m) for m in model.modules()] == [type(m) for m in before.modules()]
    assert not model.training and model.encoder.layers[0].dropout.p == 0.1
    assert x.grad is None and model.embed.weight.grad is None and model.head.bias.grad.eq(1).all()
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_outputs_are_found_in_any_container():
    pair = namedtuple("Pair", "scores best")
    model = Tagger(lambda x: {"a": [None, pair(Scores(x), x.argmax(-1))], "b": 3}, layers=1)
    result = fastattn.compare(model, inputs()[0], train=False)
    assert result.agrees and names(result) == ["output.a[1].scores.logits", "output.a[1].best"]


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_unpadding_is_judged_on_the_real_tokens(autocast):
    result = fastattn.compare(Tagger(layers=1), inputs(), autocast=autocast, unpad=True)
    assert result.agrees and result.changed_padding == ["output"]
    assert not any("unpad" in line for line in result.advice)


def test_a_half_converted_model_is_told_apart():
    result = fastattn.compare(nn.Sequential(Block(), Block()), randn(5, 2, WIDTH).detach())
    assert result.agrees
    assert re.search(r"\* +2 +Block keeps its code: ", str(result))
    assert "need_weights=False to 0.attention and 1 more" in result.advice[-1]


def test_a_causal_mask_without_its_hint_is_advice():
    mask = torch.ones(8, 8, dtype=torch.bool, device=DEVICE).triu(1)
    result = fastattn.compare(Tagger(layers=1), inputs()[0], {"mask": mask}, train=False)
    assert "Pass is_causal=True to encoder" in result.advice[-1]


def test_stock_is_counted_as_a_gpu_would_run_it():
    """The CPU's attention stores its scores where there is dropout."""
    layer = nn.TransformerEncoderLayer(WIDTH, 1, 48, batch_first=True).to(DEVICE)
    step = measuring.costs.step(layer, measuring.Call((randn(1, 512, WIDTH).detach(),), {}))
    assert measuring.costs.count(step, as_on_gpu=DEVICE.type == "cpu").saved_bytes < 512 * 512 * 4


def test_a_wrong_output_is_traced_to_its_module(kernels, monkeypatch):
    """Only the second layer is 64 wide inside, and only there is the kernel wrong."""
    model, real = Tagger(layers=3), feed_forward.forward
    model.encoder.layers[1] = nn.TransformerEncoderLayer(WIDTH, 1, 64, batch_first=True).to(DEVICE)

    def spoiled(*arguments):
        hidden, *kept = real(*arguments)
        return scaled(hidden, 1.01 if hidden.shape[1] == 64 else 1.0), *kept

    monkeypatch.setattr(feed_forward, "forward", spoiled)
    forget()
    result = fastattn.compare(model, inputs(), train=False)
    assert not result.agrees and result.origin == "the output of encoder.layers.1"
    assert "disagrees" in str(result)


def test_a_wrong_gradient_is_traced_to_its_module(kernels, monkeypatch):
    real = layer_norm.sum_columns
    monkeypatch.setattr(
        layer_norm, "sum_columns", lambda parts, *out: real(scaled(parts, 1.001), *out)
    )
    forget()
    result = fastattn.compare(Tagger(), inputs())
    assert not result.agrees and result.origin == "the backward pass of encoder.layers.1"


def test_a_fault_that_needs_dropout_is_found(kernels, monkeypatch):
    real = attention.backward

    def spoiled(call, *arguments):
        real(call, *arguments)
        if call.dropout_p > 0:
            arguments[-1].value[:, :, 1].zero_()

    monkeypatch.setattr(attention, "backward", spoiled)
    result = fastattn.compare(Tagger(layers=1), inputs())
    assert not result.agrees and "dropout compiled in" in str(result)
    assert fastattn.compare(Tagger(layers=1, dropout=0.0), inputs()).agrees


def test_a_model_with_noise_of_its_own_is_judged_in_eval_mode():
    model = nn.Sequential(nn.RReLU(), Block())
    result = fastattn.compare(model, randn(5, 2, WIDTH).detach())
    assert result.agrees and "judged in eval mode" in str(result)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"model": "t5-small"}, TypeError, "model must be a torch.nn.Module, got str"),
        ({"args": {"x": 1}}, TypeError, "pass keyword arguments as kwargs"),
        ({"kwargs": [1]}, TypeError, "kwargs must be a dict"),
        (
            {"args": ()},
            ValueError,
            "the stock model fails on these args and kwargs: TypeError",
        ),
        ({"train": "yes"}, TypeError, "train"),
        ({"autocast": True}, ValueError, "autocast must be torch.bfloat16"),
        ({"unpadd": True}, TypeError, "unpadd"),
        ({"token_budget": 0}, ValueError, "token_budget"),
        ({"model": nn.Linear(4, 4, device="meta")}, ValueError, "weight on meta"),
        ({"model": Tagger(lambda x: None, 1)}, ValueError, "returned no tensor"),
    ],
)
def test_bad_input(given, error, message):
    with pytest.raises(error, match=message):
        fastattn.compare(**{"model": Tagger(layers=1), "args": inputs()} | given)


class Around(nn.Module):
    """A layer, and what people do around one."""

    def __init__(self, run, **modules):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 1, 16, 0.0, batch_first=True)
        self.run, self.more = run, nn.ModuleDict(modules)
        self.to(DEVICE)

    def forward(self, x):
        return self.run(self, x)


def masked(model, x):
    mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
    return model.layer(x, mask)


def keeping(model, x):
    model.last = model.layer(x)
    return model.last


HABITS = {
    "a cast": lambda: Around(lambda m, x: m.layer(x.float())),
    "a first state": lambda: Around(
        lambda m, x: m.layer(m.more.rnn(x, torch.zeros(1, 20, 16, device=x.device))[0]),
        rnn=nn.GRU(16, 16),
    ),
    "a float mask": lambda: Around(masked),
    "a complex output": lambda: Around(lambda m, x: torch.fft.rfft(m.layer(x))),
    "a kept result": lambda: Around(keeping),
    "a spectral norm": lambda: Around(
        lambda m, x: m.more.head(m.layer(x)), head=nn.utils.spectral_norm(nn.Linear(16, 16))
    ),
    "Python's random": lambda: Around(lambda m, x: m.layer(x * (1 + random.random()))),
    "torch.compile": lambda: torch.compile(Around(lambda m, x: m.layer(x)), backend="eager"),
}


@pytest.mark.parametrize("habit", HABITS)
def test_an_ordinary_model_is_judged_tightly(kernels, habit):
    model, x, state = HABITS[habit](), randn(1, 20, 16).detach(), random.getstate()
    with torch.inference_mode():
        result = fastattn.compare(model, x)
    assert result.agrees and len(names(result)) > 12 and random.getstate() == state
    assert result.agreements["dropout off"][0].ours.allowed < 1e-5


def test_a_model_of_our_own_layers_is_held_to_the_reference(kernels):
    layer = fastattn.nn.TransformerEncoderLayer(16, 1, 16, batch_first=True, window=(2, 0))
    result = fastattn.compare(layer.to(DEVICE), randn(1, 6, 16), {"is_causal": True})
    assert result.agrees and "stock is those on the PyTorch reference" in str(result.notes)


def test_a_copy_that_calls_the_original_is_stopped():
    model = Around(lambda _, x: model.more.norm(model.layer(x)), norm=nn.BatchNorm1d(4))
    with pytest.raises(TypeError, match="still calls the original's layer"):
        fastattn.compare(model, randn(2, 4, 16))
    assert model.more.norm.num_batches_tracked == 0


def test_a_lazy_model_is_refused():
    with pytest.raises(ValueError, match="yet to make weight: call it once"):
        fastattn.compare(nn.LazyLinear(4), torch.ones(2, 4))


def test_outputs_that_prove_little_are_pointed_out():
    x = randn(1, 4, 16).detach()
    notes = str(fastattn.compare(Around(lambda m, x: m.layer(x) * torch.nan), x).notes)
    assert "output has NaN" in notes and "random" not in notes
    by_dtype = Around(lambda m, x: m.layer(x) * x.element_size())
    assert "50% away from float64" in str(fastattn.compare(by_dtype, x, train=False).notes)


@pytest.mark.parametrize("unlucky", range(judging.MOST_PASSES))
def test_every_pass_counts(unlucky):
    passes = [Agreement(Verdict("x", 1.0, 2.5), Verdict("x", 1.0, 2.5))] * judging.MOST_PASSES
    assert judging._pooled(passes) == passes[0]
    passes[unlucky] = passes[0]._replace(ours=Verdict("x", 5.0, 2.5))
    assert not judging._pooled(passes).ours.ok


def test_the_tuners_file_is_mentioned(kernels):
    def tuned(model, x):
        note("tuning", "triton", "tiles.json applies")
        return model.layer(x)

    assert "Tuning: tiles.json applies" in fastattn.compare(Around(tuned), randn(1, 4, 16)).notes


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_lent_the_same_side_of_relus_kink(kernels, reentrant):
    def astride(model, x):
        with torch.no_grad():
            model.layer.linear1.weight[0] = 0
            model.layer.linear1.bias[0] = 1e-12 if is_converted(model) else -1e-12
        return checkpoint(model.layer, x, use_reentrant=reentrant)

    assert fastattn.compare(Around(astride), randn(1, 8, 16)).agrees


LEAVES_NO_TRACE = """
import os, sys, torch, fastattn, pytest, triton.runtime.interpreter
from fastattn.testing import dry_launch, launches

def normalise():
    with fastattn.use_backend("triton"):
        fastattn.add_layer_norm(torch.ones(2, 16), None)

def compare():
    layer = torch.nn.TransformerEncoderLayer(16, 1, 16, batch_first=True)
    with launches.recorded_launches() as names:
        assert fastattn.compare(layer, torch.randn(16, 16, 16), train=False).agrees
    assert "attention_forward" in names and "TRITON_INTERPRET" not in os.environ

def attributes():
    modules = [each for name, each in list(sys.modules.items()) if name.split(".")[0] == "triton"]
    modules += [torch.nn.functional, torch.nn.modules.transformer]
    classes = [each for module in modules for each in vars(module).values() if type(each) is type]
    return [(owner, dict(vars(owner))) for owner in (*modules, *classes, torch.Tensor)]

before = attributes()
compare()
with pytest.raises(ValueError, match="the stock model fails"):
    fastattn.compare(torch.nn.TransformerEncoderLayer(16, 1, 16), torch.ones(3, 3))
assert not [(o, name) for o, old in before for name in old if vars(o)[name] is not old[name]]
with pytest.raises(ValueError, match="can't run tensors on cpu"):
    normalise()
driver = dry_launch.install(90)
normalise()
compare()
assert [kernel.launches for kernel in driver.kernels] == [1]
"""


@pytest.mark.slow
@pytest.mark.interpreter
def test_the_interpreter_ends_with_the_call_and_triton_compiles_again(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_CACHE_DIR"] = str(tmp_path)
    subprocess.run([sys.executable, "-c", LEAVES_NO_TRACE], env=environment, check=True)
