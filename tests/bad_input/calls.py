"""A valid call of everything public, with every argument given."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import fastattn
from fastattn import models, nn
from fastattn.testing.operations import ALL_OPERATIONS, OPERATIONS
from fastattn.testing.operations.entry import Sample
from tests.helpers import DEVICE
from tests.models.tiny import build as tiny_model


class Call(NamedTuple):
    function: Callable
    arguments: dict[str, Any]
    takes: dict[str, str] = {}  # noqa: RUF012  # by argument, the spoilers that leave it valid
    stock: Callable | None = None  # torch's own: whatever that takes is valid too


def floats(*shape):
    return torch.ones(shape, device=DEVICE)


def ints(*values):
    return torch.tensor(values, device=DEVICE)


def padding(*shape):
    return torch.zeros(shape, dtype=torch.bool, device=DEVICE)


def operation(name):
    """The entry's example, with 3 queries in 4 heads and 5 keys in 2."""
    entry = ALL_OPERATIONS[name]
    sample = Sample(floats(2, 5, 8), floats(2, 3, 8), padding(2, 5), floats, 0.1, 4, 2)
    takes = entry.also_valid | (entry.also_valid_on_gpu if DEVICE.type != "cpu" else {})
    return Call(entry.function, entry.example(sample), takes)


def convert():
    options = {"unpad": True, "token_budget": 16, "fused_loss": False, "cuda_graph": False}
    return Call(fastattn.convert, {"model": _drop_in(torch.nn, "Transformer")} | options)


def compare():
    model = torch.nn.Linear(2, 2, device=DEVICE)
    arguments = {"args": (floats(2),), "kwargs": {}, "train": False, "autocast": None}
    takes = {"args": "tensor"}
    return Call(fastattn.compare, {"model": model} | arguments, takes)


def revert():
    return Call(fastattn.revert, {"model": _drop_in(nn, "Transformer")})


def use_backend():
    def enter(backend):
        with fastattn.use_backend(backend):
            pass

    return Call(enter, {"backend": "auto"})


def plot_attention():
    arguments = {"weights": floats(2, 3), "source_tokens": [*"abc"], "target_tokens": [*"ab"]}
    takes = {
        "weights": "list, array, bytes, bool, integers, double, float8",
        "target_tokens": "tensor",
    }
    return Call(fastattn.plot_attention, arguments, takes)


def _sizes(library, kind):
    if kind == "MultiheadAttention":
        return {"embed_dim": 8, "num_heads": 2, "dropout": 0.1, "batch_first": True}
    if kind in ("TransformerEncoder", "TransformerDecoder"):
        name = f"{kind.removeprefix('Transformer').lower()}_layer"
        return {name: _drop_in(library, f"{kind}Layer"), "num_layers": 1}
    depth = {"num_encoder_layers": 1, "num_decoder_layers": 1} if kind == "Transformer" else {}
    return {"d_model": 8, "nhead": 2, "dim_feedforward": 8, "batch_first": True} | depth


def _drop_in(library, kind, **options):
    return getattr(library, kind)(**_sizes(library, kind), **options).to(DEVICE)


def drop_in(kind, **own):
    """The other arguments go to torch's constructor as they are, and get its errors."""
    sizes = _sizes(nn, kind)
    return Call(lambda **given: getattr(nn, kind)(**sizes, **given), own)


def drop_in_forward(kind, training, **options):
    source, target, hidden = floats(2, 5, 8), floats(2, 3, 8), padding(2, 5)
    encoding = {"src": source, "src_key_padding_mask": hidden}
    decoding = {
        "tgt": target, "tgt_mask": padding(3, 3), "memory_mask": padding(3, 5),
        "tgt_key_padding_mask": padding(2, 3), "memory_key_padding_mask": hidden,
        "tgt_is_causal": False, "memory_is_causal": False,
    }  # fmt: skip
    arguments = {
        "MultiheadAttention": {
            "query": target, "key": source, "value": source, "key_padding_mask": hidden,
            "need_weights": True, "attn_mask": padding(3, 5), "average_attn_weights": True,
            "is_causal": False,
        },
        "TransformerEncoderLayer": encoding | {"src_mask": padding(5, 5), "is_causal": False},
        "TransformerEncoder": encoding | {
            "mask": padding(5, 5), "is_causal": None, "src_lengths": [5, 5],
        },
        "TransformerDecoderLayer": decoding | {"memory": source},
        "TransformerDecoder": decoding | {
            "memory": source, "tgt_is_causal": None, "tgt_lengths": [3, 3],
            "memory_lengths": [5, 5],
        },
        "Transformer": encoding | decoding | {
            "src_mask": padding(5, 5), "src_is_causal": None, "src_lengths": [5, 5],
            "tgt_lengths": [3, 3],
        },
    }[kind]  # fmt: skip
    stock = _drop_in(torch.nn, kind)  # in training, on the slow path that defines ours
    ours = _drop_in(nn, kind, **options).train(training).requires_grad_(training)

    def without_lengths(**given):
        return stock(**{name: v for name, v in given.items() if not name.endswith("lengths")})

    # As in torch, a flag is anything with a truth value.
    takes = {name: "double" for name in arguments if name.endswith("mask")}
    takes |= {name: "text, fraction" for name in arguments if name.endswith(("causal", "weights"))}
    takes |= {"query": "nested, jagged"}
    for side in ("src", "tgt", "memory"):
        if f"{side}_lengths" in arguments:
            takes[f"{side}_key_padding_mask"] += ", never none"
    return Call(ours.forward, arguments, takes, without_lengths)


FACTORY = {"device": DEVICE, "dtype": torch.float32}


def bahdanau():
    return Call(nn.BahdanauAttention, {"query_dim": 8, "key_dim": 6, "attn_dim": 4} | FACTORY)


def luong():
    options = {"score": "concat", "alignment": "local-p", "half_window": 2, "value_dim": 6}
    return Call(nn.LuongAttention, bahdanau().arguments | options)


def decoder_attention(kind):
    if kind == "bahdanau":
        return nn.BahdanauAttention(8, **FACTORY)
    score, alignment = kind.split()
    return nn.LuongAttention(8, score=score, alignment=alignment, **FACTORY)


def prepare(kind):
    arguments = {"keys": floats(2, 5, 8), "values": floats(2, 5, 8)}
    arguments["key_padding_mask"] = padding(2, 5)
    return Call(decoder_attention(kind).prepare, arguments, {"values": "longer 2, empty 2"})


def decoder_attention_forward(kind):
    arguments = {
        "query": floats(2, 8), "memory": floats(2, 5, 8), "key_padding_mask": padding(2, 5),
        "step": ints(1, 1), "need_weights": True,
    }  # fmt: skip
    takes = {"step": "scalar, negative, too large"}
    if "local-m" in kind:
        takes["step"] += ", never none"
    return Call(decoder_attention(kind).forward, arguments, takes)


def combine():
    arguments = {"context": floats(2, 8), "query": floats(2, 8)}
    return Call(decoder_attention("dot global").combine, arguments)


def memory_reorder():
    memory = decoder_attention("bahdanau").prepare(floats(2, 5, 8))
    return Call(memory.reorder, {"indices": ints(1, 0)}, {"indices": "longer 0, empty 0"})


def cache():
    sizes = {"layers": 2, "batch": 2, "heads": 2, "capacity": 9, "head_dim": 8, "beams": 2}
    return Call(nn.KeyValueCache, sizes | FACTORY)


def cache_method(name):
    begun = nn.KeyValueCache(**cache().arguments)
    begun.extend(3)
    heads = floats(4, 2, 3, 8)
    arguments = {
        "extend": {"tokens": 1},
        "attend": {"layer": 1, "query": heads, "key": heads, "value": heads, "window": 2}
        | {"scale": 0.5},
        "reorder": {"parents": ints([0, 0], [1, 0])},
    }[name]
    takes = {"layer": "zero", "window": "zero", "scale": "negative"} if name == "attend" else {}
    return Call(getattr(begun, name), arguments, takes)


def cached_decoder():
    arguments = {
        "decoder": _drop_in(nn, "TransformerDecoder").eval(), "memory": floats(2, 5, 8),
        "capacity": 20, "memory_key_padding_mask": padding(2, 5), "beams": 2,
    }  # fmt: skip
    return Call(nn.CachedDecoder, arguments, {"memory_key_padding_mask": "double"})


def cached_decoder_call():
    decoder = nn.CachedDecoder(**cached_decoder().arguments)
    arguments = {"tgt": floats(4, 1, 8), "need_weights": True}
    return Call(decoder.__call__, arguments, {"tgt": "longer 1"})


SHARED = {"vocab_size": 9, "pad_id": 3, "bos_id": 1, "eos_id": 2, "d_model": 8}
SHARED |= {"dropout": 0.1, "label_smoothing": 0.1}
ANY_ID = dict.fromkeys(("pad_id", "bos_id", "eos_id"), "zero")


def transformer_config(method=None):
    if method is not None:
        return Call(getattr(models.Seq2SeqTransformerConfig, method), {"vocab_size": 9})
    arguments = SHARED | {
        "nhead": 2, "num_encoder_layers": 1, "num_decoder_layers": 1, "dim_feedforward": 8,
        "activation": "relu", "norm_first": False, "attention_dropout": 0.1,
        "activation_dropout": 0.1, "window": 2, "unpad": True, "token_budget": 16,
    }  # fmt: skip
    return Call(models.Seq2SeqTransformerConfig, arguments, ANY_ID | {"window": "zero"})


def rnn_config():
    arguments = SHARED | {
        "attention": "luong", "cell": "gru", "num_layers": 1, "bidirectional": True, "score": "dot",
        "alignment": "local-p", "half_window": 2, "input_feeding": True,
    }  # fmt: skip
    return Call(models.Seq2SeqRNNConfig, arguments, ANY_ID)


def model(kind, config):
    return Call(kind, {"config": config.function(**config.arguments)})


def model_method(kind, name):
    method = getattr(tiny_model(kind, layers=1, dropout=0.1), name)
    arguments = {"source": ints([5, 4, 2], [3, 2, 0])}
    if name == "generate":
        arguments |= {
            "max_length": 2, "beams": 1, "length_penalty": 0.6, "temperature": 1.0, "top_k": 2,
            "top_p": 0.9, "generator": torch.Generator(DEVICE), "need_alignments": True,
            "cuda_graph": False,
        }  # fmt: skip
        return Call(method, arguments, {"source": "longer 0, longer 1"})
    arguments["target"] = ints([5, 2], [2, 0])
    if name == "forward":
        arguments["return_logits"] = False
    if name != "logits":
        arguments |= {"label_smoothing": 0.1, "reduction": "sum"}
        arguments |= {"source_lengths": [3, 2], "target_lengths": [2, 1]}
    return Call(method, arguments, {"source": "longer 1", "target": "longer 1"})


def schedule():
    optimizer = torch.optim.SGD([floats(1)], 1.0)
    arguments = {"optimizer": optimizer, "warmup_steps": 2, "total_steps": 9, "last_epoch": -1}
    return Call(models.WarmupLR, arguments)


def _calls():
    """Yields a name, which is public up to its first space, and how to make its call."""
    for name in OPERATIONS:
        yield name, operation, name
    yield "add_layer_norm with a scaled branch", operation, "add_norm"
    yield "gated_feed_forward packed", operation, "packed_feed_forward"
    for function in (convert, revert, compare, use_backend, plot_attention):
        yield function.__name__, function

    for kind in ("MultiheadAttention", "TransformerEncoderLayer", "TransformerDecoderLayer"):
        yield kind, lambda kind=kind: drop_in(kind, window=(2, 0))
        yield f"{kind}.forward", drop_in_forward, kind, True
        yield f"{kind}.forward in inference", drop_in_forward, kind, False
    for kind in ("TransformerEncoder", "TransformerDecoder", "Transformer"):
        yield kind, lambda kind=kind: drop_in(kind, unpad=True, token_budget=16)
        yield f"{kind}.forward", drop_in_forward, kind, True
        yield f"{kind}.forward in inference", drop_in_forward, kind, False
        yield f"{kind}.forward unpadded", lambda kind=kind: drop_in_forward(kind, True, unpad=True)

    yield from (("BahdanauAttention", bahdanau), ("LuongAttention", luong))
    for kind in ("bahdanau", "general global", "dot local-m", "concat local-p"):
        layer = "BahdanauAttention" if kind == "bahdanau" else "LuongAttention"
        yield f"{layer}.prepare {kind}", prepare, kind
        yield f"{layer}.forward {kind}", decoder_attention_forward, kind
    yield from (("LuongAttention.combine", combine), ("AttentionMemory.reorder", memory_reorder))

    yield from (("KeyValueCache", cache), ("CachedDecoder", cached_decoder))
    yield "CachedDecoder.__call__", cached_decoder_call
    for name in ("extend", "attend", "reorder"):
        yield f"KeyValueCache.{name}", cache_method, name

    yield from (("Seq2SeqTransformerConfig", transformer_config), ("Seq2SeqRNNConfig", rnn_config))
    for name in ("base", "big"):
        yield f"Seq2SeqTransformerConfig.{name}", transformer_config, name
    yield "Seq2SeqTransformer", lambda: model(models.Seq2SeqTransformer, transformer_config())
    yield "Seq2SeqRNN", lambda: model(models.Seq2SeqRNN, rnn_config())
    for name in ("forward", "loss", "logits", "generate"):
        yield f"Seq2SeqTransformer.{name}", model_method, "post-norm", name
        yield f"Seq2SeqRNN.{name}", model_method, "luong", name
    for name, kind in (("Seq2SeqTransformer", "post-norm"), ("Seq2SeqRNN", "luong")):
        yield f"{name}.train", lambda kind=kind: Call(tiny_model(kind).train, {"mode": False})
    yield "WarmupLR", schedule


CALLS = {name: recipe for name, *recipe in _calls()}
