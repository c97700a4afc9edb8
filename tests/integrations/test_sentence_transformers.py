"""A converted sentence-transformers model embeds, trains, saves and ranks as stock does."""

import pytest
import torch

import fastattn
from tests.helpers import DEVICE
from tests.integrations.tiny import called, converted, packed_stacks

pytestmark = pytest.mark.download

TEXTS = ["A dog runs on the beach at dawn.", "Good morning", "Two men are cooking."]
PARAPHRASES = ["A running dog.", "Hello there, and a good day to you", "They prepare a meal."]


def load(kind, name):
    library = pytest.importorskip("sentence_transformers")
    try:
        return getattr(library, kind)(name, device=DEVICE.type)
    except OSError as error:
        pytest.skip(f"can't download the model: {error}")


@pytest.fixture(scope="module")
def stock():
    return load("SentenceTransformer", "sentence-transformers/all-MiniLM-L6-v2")


@pytest.mark.parametrize("output", ["sentence_embedding", "token_embeddings"])
def test_it_embeds_the_real_tokens_alone(stock, output):
    with fastattn.explain() as choices:
        ours = converted(stock, unpad=True).encode(TEXTS, output_value=output)
    assert packed_stacks(choices) == 1 and not called(choices)
    torch.testing.assert_close(ours, stock.encode(TEXTS, output_value=output), rtol=0, atol=1e-4)


def test_its_loss_gives_stocks_gradients(stock):
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    def gradients(model):
        sides = [model.preprocess(texts) for texts in (TEXTS, PARAPHRASES)]
        sides = [{name: each.to(DEVICE) for name, each in side.items() if torch.is_tensor(each)}
                 for side in sides]  # fmt: skip
        loss = MultipleNegativesRankingLoss(model.eval(), scale=2.0)(sides, None)
        return loss, *torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)

    with fastattn.explain() as choices:
        ours = gradients(converted(stock, unpad=True))
    assert packed_stacks(choices) and not called(choices)
    torch.testing.assert_close(ours, gradients(stock))


def test_it_saves_a_stock_model(stock, tmp_path):
    converted(stock, unpad=True).save(str(tmp_path), create_model_card=False)
    with fastattn.explain() as choices:
        embeddings = load("SentenceTransformer", str(tmp_path)).encode(TEXTS)
    assert not choices and (embeddings == stock.encode(TEXTS)).all()


def test_a_cross_encoder_gives_stocks_scores():
    stock = load("CrossEncoder", "cross-encoder/ms-marco-MiniLM-L6-v2")
    pairs = list(zip(TEXTS, PARAPHRASES, strict=True))
    with fastattn.explain() as choices:
        scores = converted(stock, unpad=True).predict(pairs)
    assert packed_stacks(choices) == 1 and not called(choices)
    torch.testing.assert_close(scores, stock.predict(pairs), rtol=0, atol=1e-4)
