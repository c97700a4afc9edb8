"""Pretrained models give eager attention's tokens and embeddings on the kernels."""

import pytest
import torch

import fastattn
from tests.helpers import DEVICE

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.download


@pytest.fixture
def eager_and_ours(request):
    """What `run(model, batch)` gives with each attention, on a padded batch of `texts`."""

    def both(auto, name, texts, side, run):
        fastattn.integrations.transformers.register()
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
            model = auto.from_pretrained(name, attn_implementation="fastattn").to(DEVICE)
        except OSError as error:
            pytest.skip(f"can't download the model: {error}")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        batch = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
        assert not batch["attention_mask"].all()
        launches = request.getfixturevalue("kernels")  # only now, or it would fail a skipped test
        with torch.no_grad():
            ours = run(model, batch)
            launches_by_ours = len(launches)
            model = auto.from_pretrained(name, attn_implementation="eager").to(DEVICE)
            eager = run(model, batch)
        assert len(launches) == launches_by_ours
        return eager, ours

    return both


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "name", "texts", "side", "tokens"),
    [
        ("CausalLM", "distilbert/distilgpt2", ["The capital of France is", "Once upon"], "left", 3),
        (
            "Seq2SeqLM",
            "google-t5/t5-small",
            ["translate English to German: Thank you", "cola sentence: Hi"],
            "right",
            2,
        ),
    ],
    ids=["distilgpt2", "t5-small"],
)
def test_generation_gives_the_same_tokens(eager_and_ours, task, name, texts, side, tokens):
    def generate(model, batch):
        return model.generate(
            **batch, max_new_tokens=tokens, output_logits=True, return_dict_in_generate=True
        )

    auto = getattr(transformers, f"AutoModelFor{task}")
    eager, ours = eager_and_ours(auto, name, texts, side, generate)
    assert torch.equal(ours.sequences, eager.sequences) and len(ours.logits) == tokens
    torch.testing.assert_close(ours.logits, eager.logits, rtol=1e-4, atol=1e-3)


@pytest.mark.slow
def test_minilm_gives_the_same_embeddings(eager_and_ours):
    def embed(model, batch):
        states = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
        return torch.nn.functional.normalize(states.sum(1))

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A cat sat on the mat.", "Hello"]
    torch.testing.assert_close(*eager_and_ours(transformers.AutoModel, name, texts, "right", embed))
