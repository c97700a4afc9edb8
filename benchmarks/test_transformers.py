"""Models of transformers, converted and with "sdpa": a fine-tuning step, and `generate`.

A step runs under autocast with fused AdamW, over twelve batches with the lengths of Multi30k's
sentences. Ours unpads, and a language model has the fused loss. Liger-Kernel applies its whole
patch to Qwen3, and has none for ModernBERT.
"""

import random
from functools import partial

import torch

import fastattn
from benchmarks import families
from benchmarks.harness import DEVICE, MACHINE, over_batches, size, suite
from fastattn.bench.contenders import (
    COMPILED,
    OURS,
    STOCK,
    Unavailable,
    compiled,
    forced_logits,
    holding,
    installed,
)
from fastattn.bench.problem import Problem
from fastattn.bench.runs import Workload

BASE = {"layers": 12, "width": 768, "heads": 12}
MINI = {"layers": 6, "width": 384, "heads": 12}
TINY = {"width": 32, "heads": 1}
# Among so few units, one ReLU that rounding puts across zero would decide the accuracy rule.
SMOOTH = {"feed_forward_proj": "gelu"}
SOUND = {"num_mel_bins": 80, "max_source_positions": 1500}
MODERNBERT = BASE | {"layers": 22, "vocab_size": 50_368}
QWEN3 = {"layers": 28, "width": 1024, "heads": 16, "head_dim": 128, "vocab_size": 151_936}
CLASSIFIER = {"family": "bert", "task": "SequenceClassification"}
MODELS = {
    "bert": CLASSIFIER | size(BASE | {"vocab_size": 30_522}, TINY),
    "minilm": CLASSIFIER | size(MINI | {"vocab_size": 30_522}, TINY | {"heads": 2}),
    "t5": {"family": "t5"} | size(BASE | {"vocab_size": 32_128}, TINY | SMOOTH),
    "vit": {"family": "vit"} | size(BASE | {"image_size": 224, "patch_size": 16}, TINY),
    "whisper": {"family": "whisper"} | size(BASE | {"vocab_size": 51_865} | SOUND, TINY),
    "modernbert": CLASSIFIER | {"family": "modernbert"} | size(MODERNBERT, TINY | {"layers": 2}),
    "qwen3": {"family": "qwen3", "tie_word_embeddings": True} | size(QWEN3, TINY | {"heads": 2}),
}
# Each is one of those, with these arguments of `families.prepared`.
VARIANTS = {
    "bert_lora": ("bert", {"lora": families.Q_AND_V}),
    "bert_checkpointed": ("bert", {"checkpoints": True}),
    "t5_lora_checkpointed": ("t5", {"lora": "all-linear", "checkpoints": True}),
}
SHAPES, NEW_TOKENS = size((12, 16), (2, 2))


def new_model(kind, dropout_p=0.0):
    installed("transformers", "AutoConfig")
    kind, options = VARIANTS.get(kind, (kind, {}))
    if "lora" in options:
        installed("peft", "LoraConfig")
    with torch.device(DEVICE):
        model = families.build(dropout=dropout_p, **MODELS[kind])
        return families.prepared(model, dropout=dropout_p, **options)


def problem(kind, sentences, *, dropout_p, trains, shapes):
    """Random batches, of which no two have the same padded shape."""
    model, draw, batches = new_model(kind), random.Random(0), {}
    if not trains:
        model.requires_grad_(False)
    while len(batches) < shapes:
        lengths = [
            draw.choices(range(len(counts)), counts, k=size(sentences, 2))
            for counts in (families.ENGLISH, families.GERMAN)
        ]
        batch = families.batch(model, *lengths)
        if not trains:
            del batch["labels"]
        batches.setdefault(tuple(each.shape for each in batch.values()), list(batch.values()))
    inputs = {"names": tuple(batch), "batches": list(batches.values()), "dtype": torch.bfloat16}
    return Problem(inputs | dict(model.named_parameters()), dropout_p=dropout_p, period=shapes)


def compile_layers(model):
    """By regions: the layers of a stack share their code, so each kind compiles once."""
    layer = installed("transformers.modeling_layers", "GradientCheckpointingLayer")
    for module in model.modules():
        if isinstance(module, layer):
            module.forward = compiled(module.forward, dynamic=None)


def convert(model, **options):
    fused_loss = model.training and model.can_generate()
    fastattn.convert(model, unpad=True, fused_loss=fused_loss, **options)


def liger(model):
    families.patch_with_liger(model)
    if not MACHINE.on_gpu:
        raise Unavailable("its RMSNorm calls libdevice's rsqrt, which Triton's interpreter lacks")


# What each contender does to the model.
CHANGES = {OURS: convert, STOCK: lambda model: None, COMPILED: compile_layers, "liger": liger}
USUAL = OURS, STOCK, COMPILED
REPLAYED = CHANGES | {OURS: partial(convert, cuda_graph=True)}


def loss(model, batch):
    options = {"use_cache": False} if model.config.is_encoder_decoder else {}
    return model(**batch, **options).loss


def generate(model, batch):
    return forced_logits(model, batch, NEW_TOKENS)[-1]


def workload(
    name, kind, sentences, *, task=loss, dropout_p=0.0, target=1.0, shapes=SHAPES, among=USUAL,
    changes=CHANGES,
):  # fmt: skip
    """`task` makes a tensor of a model and a batch. `loss` trains, and any other runs in eval."""
    trains = task is loss

    def contender(change, names, batches, dtype, dropout_p, **weights):
        change(model := holding(new_model(kind, dropout_p), weights).train(trains))
        named = [dict(zip(names, each, strict=True)) for each in batches]
        calls = partial(over_batches, partial(task, model), autocasts=dtype != torch.float32)
        for _ in range(2 * (change is REPLAYED[OURS])):  # so that the checked call is a replay
            calls(named[:1], dtype)()
        return calls(named, dtype)

    build = partial(problem, kind, sentences, dropout_p=dropout_p, trains=trains, shapes=shapes)
    contenders = {each: partial(contender, changes[each]) for each in among}
    adamw = partial(torch.optim.AdamW, lr=1e-5, fused=True) if trains else None
    return Workload(name, build, contenders, {STOCK: target}, headline=True, optimizer=adamw)


# An image and a clip have one shape, in real training too.
test_transformers = suite(
    workload("bert_base", "bert", 32, dropout_p=0.1, target=2.5),
    workload(
        "bert_replayed",
        "bert",
        32,
        dropout_p=0.1,
        target=4.0,
        among=(OURS, STOCK),
        changes=REPLAYED,
    ),
    workload("t5_base", "t5", 32, dropout_p=0.1, target=3.0),
    workload("vit_base", "vit", 64, shapes=1),
    workload("whisper_small", "whisper", 8),
    workload("minilm", "minilm", 32, dropout_p=0.1),
    workload("modernbert_base", "modernbert", 32, target=2.5, among=CHANGES),
    workload("qwen3_600m", "qwen3", 32, target=2.5, among=CHANGES),
    *(
        workload(name, name, 32, dropout_p=0.1, target=2.0, among=(OURS, STOCK))
        for name in VARIANTS
    ),
    workload("t5_generate", "t5", 16, task=generate, shapes=size(6, 2), among=(OURS, STOCK)),
    workload(
        "whisper_generate", "whisper", 4, task=generate, target=1.5, shapes=1, among=(OURS, STOCK)
    ),
)
