"""sentence-transformers packs tiny converted models of each kind, and gets stock's results."""

import copy

import pytest

import fastattn
from tests.helpers import DEVICE
from tests.integrations.tiny import assert_close, build, called, packed_stacks, transformers

library = pytest.importorskip("sentence_transformers")

from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss  # noqa: E402
from sentence_transformers.sentence_transformer import losses, modules  # noqa: E402
from tokenizers import Tokenizer, models, pre_tokenizers  # noqa: E402

TEXTS = ["a dog runs on the beach at dawn", "good morning", "two men are cooking"]
OTHERS = ["a running dog", "hello there and a good day to you", "they cook"]
FAMILIES = ["bert", "modernbert", "qwen3"]
POOLINGS = ["mean", "cls", "lasttoken"]
# The side that is padded. Decoders that pool their last token often have it on the left.
EMBEDDERS = [(family, pooling, "right") for family in FAMILIES for pooling in POOLINGS]
EMBEDDERS += [("qwen3", pooling, "left") for pooling in POOLINGS]
RANKERS = [("bert", "right"), ("modernbert", "right"), ("qwen3", "right"), ("qwen3", "left")]


def saved(family, side, folder):
    """Qwen3 has a cache by default, as its checkpoints do."""
    words = ["[UNK]", "[PAD]", "[EOS]", *sorted({*" ".join(TEXTS + OTHERS).split()})]
    vocabulary = Tokenizer(models.WordLevel({w: n for n, w in enumerate(words)}, "[UNK]"))
    vocabulary.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=vocabulary, pad_token="[PAD]", padding_side=side, model_max_length=32
    ).save_pretrained(folder)
    changes = {"qwen3": {"use_cache": True}, "modernbert": {"local_attention": 4}}.get(family, {})
    model = build(family, layers=2, task="SequenceClassification", num_labels=1, **changes)
    model.save_pretrained(folder)
    return str(folder)


def embedder(family, pooling, side, folder):
    parts = modules.Transformer(saved(family, side, folder)), modules.Pooling(16, pooling)
    return library.SentenceTransformer(modules=parts, device=DEVICE.type)


def ranker(family, side, folder):
    return library.CrossEncoder(saved(family, side, folder), device=DEVICE.type)


def assert_packs_as_stock(run, stock, stacks=1):
    ours = fastattn.convert(copy.deepcopy(stock), unpad=True)
    with fastattn.explain() as choices:
        found = run(ours)
    assert packed_stacks(choices) == stacks and not called(choices), {c.reason for c in choices}
    assert_close(found, run(stock))


def one_step(trainer, arguments, loss, folder, **columns):
    """A function that trains a model, and returns the loss and how each weight has moved."""
    table = pytest.importorskip("pyarrow").table(columns)
    # datasets 5.2 can't hash a table of pyarrow 27's, so it is given a fingerprint.
    dataset = pytest.importorskip("datasets").Dataset(table, fingerprint="pairs")

    def run(model):
        before = copy.deepcopy(dict(model.named_parameters()))
        settings = arguments(
            str(folder), max_steps=1, optim="sgd", learning_rate=1.0, save_strategy="no",
            report_to="none", disable_tqdm=True, use_cpu=DEVICE.type == "cpu",
        )  # fmt: skip
        done = trainer(model, settings, dataset, loss=loss(model)).train()
        moves = {name: weight - before[name] for name, weight in model.named_parameters()}
        assert max(move.abs().max() for move in moves.values()) > 1e-2
        return done.training_loss, moves

    return run


@pytest.mark.parametrize(("family", "pooling", "side"), EMBEDDERS)
def test_encode(tmp_path, family, pooling, side):
    stock = embedder(family, pooling, side, tmp_path)
    assert_packs_as_stock(lambda model: model.encode(TEXTS), stock)


@pytest.mark.parametrize(("family", "side"), RANKERS)
def test_predict(tmp_path, family, side):
    pairs = list(zip(TEXTS, OTHERS, strict=True))
    assert_packs_as_stock(lambda model: model.predict(pairs), ranker(family, side, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "pooling", "side"), EMBEDDERS)
def test_a_step_of_the_embedders_trainer(tmp_path, family, pooling, side):
    step = one_step(
        library.SentenceTransformerTrainer, library.SentenceTransformerTrainingArguments,
        losses.MultipleNegativesRankingLoss, tmp_path,
        anchor=TEXTS, positive=OTHERS,
    )  # fmt: skip
    assert_packs_as_stock(step, embedder(family, pooling, side, tmp_path), stacks=2)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "side"), RANKERS)
def test_a_step_of_the_cross_encoders_trainer(tmp_path, family, side):
    step = one_step(
        library.CrossEncoderTrainer, library.CrossEncoderTrainingArguments,
        BinaryCrossEntropyLoss, tmp_path,
        query=TEXTS, answer=OTHERS, label=[1.0, 0.0, 1.0],
    )  # fmt: skip
    assert_packs_as_stock(step, ranker(family, side, tmp_path))
