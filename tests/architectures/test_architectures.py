"""Each architecture gives stock's outputs and gradients after `convert`, whether it fuses or not.

`make test` runs those that the manual's first pages name, and CI every eighth of the others too.
`make test-architectures` runs all.
"""

import os

import pytest
import torch

import fastattn

pytest.importorskip("transformers")

from tests.architectures import fused
from tests.architectures.tiny import ALL, build

NAMED = """
    bert roberta xlm-roberta distilbert vit bart marian mbart m2m_100 whisper t5 electra camembert
    albert mt5 pegasus deit wav2vec2 hubert clip siglip gpt2 opt modernbert eurobert gte nomic_bert
    llama mistral qwen2 qwen3 gemma gemma3_text phi3 olmo2 dinov2 dinov3_vit
""".split()
WITHOUT_PADDING = "vit whisper deit dinov2 dinov3_vit".split()
OTHERS = [name for name in ALL if name not in NAMED]
if "ALL_ARCHITECTURES" not in os.environ:
    OTHERS = [name for name in OTHERS[::8] if name != "falcon_h1"]  # which is by far the slowest


@pytest.mark.parametrize("left", [False, True], ids=["right", "left"])
@pytest.mark.parametrize("name", NAMED)
def test_it_fuses_whole_padded_and_unpadded(name, left):
    stock, inputs = fused.example(name, left)
    for unpad in (False, True):
        outcome = fused.compare(stock, inputs, unpad)
        assert outcome.is_whole
        # A window can't reach from the first position, which poolers read, across skipped padding.
        can_pack = name not in WITHOUT_PADDING and (name, left) != ("modernbert", True)
        assert outcome.is_packed == (unpad and can_pack)


@pytest.mark.parametrize("name", ["gpt2", "clip", "modernbert", "qwen3", "gemma3_text", "dinov2"])
def test_on_the_kernels(kernels, name):
    assert fused.compare(*fused.example(name), unpad=True).is_whole


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_any_other_gives_stocks_results(name):
    outcome = fused.compare(*fused.example(name), unpad=True)
    if fused.IS_LISTED_VERSION:
        assert outcome.is_whole == (name in fused.listed())


@pytest.mark.parametrize("name", ["bert", "gpt2", "t5", "modernbert", "gemma3_text", "gemma2"])
def test_with_the_softmax_written_out(name):
    assert fused.compare(*fused.example(name, attn_implementation="eager"), unpad=True).is_whole


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["gpt2", "opt", "mistral", "qwen3", "gemma3_text"])
def test_a_decoder_generates_stocks_tokens(name, cache):
    import transformers

    body, inputs = build(name)
    stock = transformers.AutoModelForCausalLM.from_config(body.config).eval()
    stock.base_model.load_state_dict(body.state_dict())
    inputs = {key: each.flip(1) for key, each in inputs.items()}
    inputs |= {"max_new_tokens": 3, "cache_implementation": cache, "disable_compile": True}
    inputs |= {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    expected = stock.generate(**inputs)
    with fastattn.explain() as choices:
        found = fastattn.convert(stock, unpad=True).generate(**inputs)
    assert choices and not [each for each in choices if "has to be called" in each.reason]
    torch.testing.assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-4)
