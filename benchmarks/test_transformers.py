"""A fine-tuning step of BERT-base, T5-base and Whisper-small, converted and with "sdpa"."""

import copy
import random
from functools import partial
from importlib.util import find_spec
from itertools import cycle

import pytest
import torch

import fastattn
from benchmarks import families
from benchmarks.harness import DEVICE, Workload, size, suite
from fastattn.testing.bench.contenders import COMPILED, OURS, STOCK, compiled
from fastattn.testing.bench.problem import Problem

pytestmark = pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")

# How many of Multi30k's validation sentences (Elliott et al., 2016) have 0, 1, 2 ... tokens: the
# English ones by BERT's tokenizer, and the German ones by T5's.
ENGLISH = (
    0, 0, 0, 0, 0, 0, 1, 0, 2, 20, 43, 81, 90, 115, 98, 108, 82, 82, 65, 64, 42, 31, 20, 17, 17, 6,
    7, 4, 2, 6, 4, 2, 1, 1, 2, 0, 1,
)  # fmt: skip
GERMAN = (
    0, 0, 0, 0, 0, 1, 0, 2, 3, 8, 12, 24, 43, 44, 56, 62, 67, 62, 58, 60, 58, 40, 56, 43, 52, 41,
    40, 26, 23, 20, 16, 12, 13, 7, 11, 10, 9, 8, 9, 0, 4, 2, 0, 2, 3, 0, 3, 0, 1, 0, 2, 0, 1,
)  # fmt: skip
BASE = size({"layers": 12, "width": 768, "heads": 12}, {"width": 32, "heads": 1})
SOUND = {"num_mel_bins": 80, "max_source_positions": 1500}
MODELS = {
    "bert": {"task": "SequenceClassification"} | size({"vocab_size": 30_522}, {}),
    "t5": size({"vocab_size": 32_128}, {}),
    "whisper": size({"vocab_size": 51_865} | SOUND, {}),
}


def new_model(family, dropout_p=0.0):
    with torch.device(DEVICE):
        return families.build(family, dropout=dropout_p, **BASE, **MODELS[family])


def fine_tuning(family, sentences, dropout_p):
    model, draw, batches = new_model(family), random.Random(0), []
    for _ in range(size(8, 2)):
        lengths = [
            draw.choices(range(len(counts)), counts, k=size(sentences, 2))
            for counts in (ENGLISH, GERMAN)
        ]
        batches.append(families.batch(model, *lengths))
    inputs = {"names": tuple(batches[0]), "batches": [list(each.values()) for each in batches]}
    inputs |= {"dtype": torch.bfloat16} | dict(model.named_parameters())
    return Problem(inputs, dropout_p=dropout_p, period=len(batches))


def trainer(name, family, names, batches, dtype, dropout_p, **weights):
    model = new_model(family, dropout_p)
    model = copy.deepcopy(model, {id(p): weights[key] for key, p in model.named_parameters()})
    options = {"use_cache": False} if model.config.is_encoder_decoder else {}
    if name == OURS:
        fastattn.convert(model, unpad=True, fused_loss=model.config.is_encoder_decoder)
    elif name == COMPILED:
        model = compiled(model, dynamic=None)
    upcoming = cycle(dict(zip(names, each, strict=True)) | options for each in batches)

    def loss():
        with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype != torch.float32):
            return model(**next(upcoming)).loss.to(dtype)

    return loss


def workload(name, family, sentences, dropout_p, targets=None):
    build = partial(fine_tuning, family, sentences, dropout_p)
    contenders = {each: partial(trainer, each, family) for each in (OURS, STOCK, COMPILED)}
    adamw = partial(torch.optim.AdamW, lr=1e-5, fused=True)
    return Workload(name, build, contenders, targets or {}, optimizer=adamw)


test_transformers = suite(
    workload("bert_base", "bert", 32, 0.1, {STOCK: 2.5}),
    workload("t5_base", "t5", 32, 0.1),
    workload("whisper_small", "whisper", 8, 0.0),
)
