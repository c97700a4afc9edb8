"""On the kernels a decoding step is two plans a layer, on weights that `generate` prepares once."""

import gc
import sys
import weakref
from itertools import count
from unittest import mock

import pytest
import torch

import fastattn
from benchmarks.families import batch
from fastattn.blocks import decoding
from tests.helpers import DEVICE
from tests.integrations.tiny import build, called, converted, transformers

WAYS = {
    "dynamic": {},
    "static": {"cache_implementation": "static", "disable_compile": True},
    "beams": {"num_beams": 2},
}


def logits(model, tokens=3, **options):
    inputs = batch(model, (3, 2), left=not model.config.is_encoder_decoder)
    del inputs["labels"]
    options |= {"max_new_tokens": tokens, "min_new_tokens": tokens, "use_cache": True}
    return model.generate(
        **inputs, **options, output_logits=True, return_dict_in_generate=True
    ).logits


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.fixture
def calls(monkeypatch):
    """The weights of each call of the plan that comes before a cache's update."""
    plan, seen = decoding._before_update, []
    under = plan.under
    monkeypatch.setattr(plan, "under", lambda *a: seen.append(a[1][1]) or under(*a))
    return seen


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "way", "attention"),
    [
        ("t5", "dynamic", "sdpa"),
        ("qwen3", "static", "sdpa"),
        slow("bart", "beams", "sdpa"),
        slow("whisper", "static", "eager"),
        slow("qwen3", "dynamic", "fastattn"),
        slow("flan_t5", "static", "fastattn"),
    ],
)
def test_each_step_runs_as_plans(kernels, calls, family, way, attention):
    fastattn.integrations.transformers.register()
    stock = build(family, layers=2, attention=attention).eval()
    with fastattn.explain() as choices:
        found = logits(converted(stock), **WAYS[way])
    assert not called(choices) and not [each for each in choices if each.op == "plan"]
    assert len(calls) == 2 * 3 and len(set(map(id, calls))) == 2
    assert all(sum(w.dim() == 2 for w in each.values()) == 1 for each in calls)  # Q, K and V
    with fastattn.use_backend("reference"):
        assert_close(found, logits(stock, **WAYS[way]))


def test_a_change_to_a_weight_shows_within_a_call_and_after_it(kernels):
    def run(model):
        weight = model.model.layers[0].self_attn.v_proj.weight

        def edit(tokens, scores):
            if tokens.shape[1] == 3:
                weight.mul_(2)
            else:
                weight.data = -weight.data
            return scores

        during = logits(model, logits_processor=[edit])
        weight.data.mul_(3)
        return during, logits(model, 1)

    stock = build("qwen3").eval()
    assert_close(run(converted(stock)), run(stock))


def test_a_weights_address_is_not_reused_while_its_copy_lives(kernels):
    """Or the second of two new `.data` could pass for the one that was copied."""

    def edit(tokens, scores):
        weight.data = 2 * weight.data
        assert storage() is not None
        return scores

    model = converted(build("qwen3").eval())
    weight = model.model.layers[0].self_attn.v_proj.weight
    storage = weakref.ref(weight.untyped_storage())
    logits(model, 1, logits_processor=[edit])
    gc.collect()
    assert storage() is None


def test_casts_are_made_once_and_end_with_the_call_even_if_it_raises(kernels, calls):
    def stop(tokens, scores):
        if tokens.shape[1] == 4:
            raise KeyboardInterrupt
        return scores

    model = converted(build("qwen3").eval())
    with torch.autocast(torch.device(DEVICE).type, torch.float16), pytest.raises(KeyboardInterrupt):
        logits(model, logits_processor=[stop])
    (copy,) = (weakref.ref(each) for each in calls[0].values() if each.dim() == 2)
    assert len(calls) == 2 and calls[0] is calls[1] and copy().dtype == torch.float16
    calls.clear()
    gc.collect()
    assert copy() is None and decoding.this_thread.generation is None


def test_a_step_by_hand_runs_as_plans_on_the_layers_own_weights(kernels, calls):
    @torch.no_grad()
    def run(model):
        tokens = torch.tensor([[5, 6, 7, 8]], device=DEVICE)
        first = model(tokens[:, :2], use_cache=True)
        name = "cache" if "cache" in first else "past_key_values"
        return model(tokens[:, 2:], use_cache=True, **{name: first[name]}).logits

    stock = build("qwen3").eval()
    assert_close(run(ours := converted(stock)), run(stock))
    own = set(map(id, ours.parameters()))
    assert len(calls) == 2 and all(id(w) in own for each in calls for w in each.values())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "bart"])
def test_a_step_compiles_whole_as_generate_would_have_it_on_a_gpu(family):
    stock = build(family).eval()
    options = transformers.CompileConfig(fullgraph=True, backend="eager", mode=None)
    options._compile_all_devices = True
    torch.compiler.reset()
    with mock.patch.object(torch, "compile", wraps=torch.compile) as compiled:
        found = logits(converted(stock), cache_implementation="static", compile_config=options)
    assert compiled.called
    assert_close(found, logits(stock))


@pytest.mark.parametrize("part", ["", "mlp.down_proj"])
def test_a_change_that_a_hook_makes_between_two_layers_shows(part):
    """The layers of a step share one check of what they all read, such as their globals."""

    def run(model):
        home = sys.modules[type(model.model.layers[0].self_attn).__module__]
        rotate = home.rotate_half

        def change(*_):
            if next(calls) == 4:  # in the third step, when each layer has its reading
                home.rotate_half = lambda x: -rotate(x)

        calls = count()
        for layer in model.model.layers:
            layer.get_submodule(part).register_forward_hook(change)
        model.model.norm.register_forward_hook(lambda *_: setattr(home, "rotate_half", rotate))
        return logits(model, 3)

    stock = build("qwen3", layers=2).eval()
    assert_close(run(converted(stock)), run(stock))
