"""A converted model generates stock's tokens, with each of transformers' caches."""

import pytest
import torch

import fastattn
from benchmarks.families import batch
from tests.integrations import tiny
from tests.integrations.tiny import build, called, converted

# With an offloaded cache, stock's own cross-attention fails: it reads keys that are on the CPU.
WAYS = {
    "dynamic": {},
    "static": {"cache_implementation": "static", "disable_compile": True},
    "no cache": {"use_cache": False},
    "beams": {"num_beams": 2},
    "sampled": {"do_sample": True},
}


def assert_generates_as_stock(stock, tokens=3, **options):
    inputs = batch(stock.eval())
    del inputs["labels"]
    options |= {"max_new_tokens": tokens, "min_new_tokens": tokens}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    torch.manual_seed(1)
    expected = stock.generate(**inputs, **options)
    torch.manual_seed(1)
    with fastattn.explain() as choices:
        outputs = converted(stock, unpad=True).generate(**inputs, **options)
    assert not called(choices) and choices
    assert torch.equal(outputs.sequences, expected.sequences) and len(outputs.logits) == tokens
    torch.testing.assert_close(outputs.logits, expected.logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", ["bart", "m2m_100", "whisper", "flan_t5"])
def test_each_cache(family, way):
    assert_generates_as_stock(build(family, layers=2), **WAYS[way])


@pytest.mark.parametrize(("family", "way"), [("t5", "static"), ("marian", "dynamic")])
def test_on_the_kernels(kernels, family, way):
    assert_generates_as_stock(build(family), tokens=2, **WAYS[way])


@pytest.mark.parametrize("attention", ["eager", "fastattn"])
@pytest.mark.parametrize("way", ["dynamic", "static"])
def test_with_the_masks_of_another_implementation(attention, way):
    fastattn.integrations.transformers.register()
    assert_generates_as_stock(build("t5", layers=2, attention=attention), **WAYS[way])


@pytest.mark.parametrize("family", ["mbart", "t5"])
def test_a_step_by_hand_in_training_gets_its_cache_and_its_gradients(family):
    """As scheduled sampling does. The second step has two tokens."""

    def gradients(model):
        inputs = batch(model)
        words, start = inputs.pop("labels").abs() % tiny.VOCABULARY, slice(0, 3)
        first = model(**inputs, decoder_input_ids=words[:, start])
        name = "cache" if "cache" in first else "past_key_values"
        second = model(**inputs, decoder_input_ids=words[:, 3:], **{name: first[name]})
        return torch.autograd.grad(second.logits.square().mean(), list(model.parameters()))

    stock = build(family, layers=2)
    torch.testing.assert_close(gradients(converted(stock, unpad=True)), gradients(stock))
