"""sentence-transformers' embedder and reranker, from sentences to results, with tokenization."""

import re
from functools import cache, partial
from itertools import cycle, islice
from tempfile import TemporaryDirectory

import torch

import fastattn
from benchmarks import families
from benchmarks.harness import DEVICE, over_batches, size, suite
from benchmarks.test_transformers import MODELS
from fastattn.bench.contenders import OURS, STOCK, holding, installed
from fastattn.bench.problem import Problem
from fastattn.bench.runs import Workload
from fastattn.cli.sentences import BUILT_IN

SPECIAL = "[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]"  # with `families.PAD` in its place


@cache
def served(kind):
    """Of MiniLM's size, with random weights and a token for each word."""
    load = installed("sentence_transformers", kind)
    words = dict.fromkeys((*SPECIAL, *re.findall(r"\w+|\S", " ".join(BUILT_IN).lower())))
    tokenizer = installed("transformers", "BertTokenizer")({w: i for i, w in enumerate(words)})
    model = families.build(**MODELS["minilm"] | {"vocab_size": len(words), "num_labels": 1})
    with TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        (model if kind == "CrossEncoder" else model.bert).save_pretrained(folder)
        return load(folder, device=DEVICE, local_files_only=True).requires_grad_(False)


def encode(model, sentences):
    return model.encode(sentences, batch_size=len(sentences), convert_to_tensor=True)


def predict(model, sentences):
    pairs = [(sentences[0], each) for each in sentences]
    return model.predict(pairs, batch_size=len(pairs), convert_to_tensor=True)


def workload(kind, task, count, replays=False):
    sentences = list(islice(cycle(BUILT_IN), size(count, min(count, 2))))

    def build():
        return Problem({"dtype": torch.bfloat16} | dict(served(kind).named_parameters()))

    def contender(converts, dtype, dropout_p, **weights):
        model = holding(served(kind), weights)
        model = fastattn.convert(model, unpad=True, cuda_graph=replays) if converts else model
        serve = over_batches(partial(task, model), [sentences], dtype, dtype != torch.float32)
        if replays:  # so that the call that is checked is a replay
            serve()
        return serve

    contenders = {OURS: partial(contender, True), STOCK: partial(contender, False)}
    name = f"minilm_{task.__name__}_{count}" + "_replayed" * replays
    return Workload(name, build, contenders, {STOCK: 3.0 if replays else 1.0})


test_serving = suite(
    *(workload("SentenceTransformer", encode, count) for count in (1, 32, 256)),
    *(workload("SentenceTransformer", encode, count, replays=True) for count in (1, 32)),
    *(workload("CrossEncoder", predict, count) for count in (1, 32, 256)),
)
