"""Writes a folder of files with the release of fastattn that is on PYTHONPATH. See README.md.

The tests use each object by the same function that recorded its results. So only public names
appear here.
"""

import gzip
import io
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils import parametrizations

import fastattn
from fastattn import models

WIDTH = 8
SIZES = {"d_model": WIDTH, "nhead": 1, "dim_feedforward": WIDTH}
LAYER = SIZES | {"dropout": 0.0, "batch_first": True}
DEPTH = {"num_encoder_layers": 1, "num_decoder_layers": 1}


def make_inputs(length):
    return {
        "source": torch.randn(2, length, WIDTH),
        "target": torch.randn(2, 3, WIDTH),
        "padding": torch.arange(length) >= torch.tensor([[length], [2]]),
    }


def converted():
    return fastattn.convert(nn.Transformer(**LAYER, **DEPTH), unpad=True)


def budgeted():
    model = nn.Transformer(**LAYER, **DEPTH, activation="gelu", norm_first=True)
    return fastattn.convert(model, token_budget=8)


def parametrized():
    module = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
    return fastattn.convert(parametrizations.weight_norm(module, "in_proj_weight"))


def encoder():
    layer = fastattn.nn.TransformerEncoderLayer(**LAYER, norm_first=True, window=(1, 1))
    return fastattn.nn.TransformerEncoder(layer, 1, nn.LayerNorm(WIDTH), enable_nested_tensor=False)


def cached_decoder():
    layer = fastattn.nn.TransformerDecoderLayer(**LAYER, activation="gelu", window=(2, 0))
    decoder, inputs = fastattn.nn.TransformerDecoder(layer, 1).eval(), make_inputs(4)
    memory, padding = inputs["source"][1:], inputs["padding"][1:]
    return fastattn.nn.CachedDecoder(decoder, memory, 6, memory_key_padding_mask=padding, beams=2)


def luong():
    return fastattn.nn.LuongAttention(WIDTH, alignment="local-p", half_window=1)


def layer_and_memory():
    layer, inputs = fastattn.nn.BahdanauAttention(WIDTH), make_inputs(4)
    with torch.no_grad():
        return layer, layer.prepare(inputs["source"], key_padding_mask=inputs["padding"])


def seq2seq_transformer():
    config = models.Seq2SeqTransformerConfig(9, **SIZES, **DEPTH, dropout=0.0, unpad=True)
    return models.Seq2SeqTransformer(config)


def seq2seq_rnn(**options):
    config = models.Seq2SeqRNNConfig(9, d_model=4, num_layers=1, dropout=0.0, **options)
    return models.Seq2SeqRNN(config)


def translate(model, source, target, padding):
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    causal = torch.ones(3, 3, dtype=torch.bool, device=padding.device).triu(1)
    return [model(source, target, tgt_mask=causal, tgt_is_causal=True, **masks)]


def attend(module, source, target, padding):
    return module(target, source, source, padding)


def encode(module, source, target, padding):
    return [module(source, src_key_padding_mask=padding)[:, :2]]


def align(layer, source, target, padding):
    return layer(target, source, key_padding_mask=padding, need_weights=True)


def recall(pair, source, target, padding):
    layer, memory = pair
    return layer(
        target, memory.reorder(torch.tensor([1, 0], device=target.device)), need_weights=True
    )


def extend(cache, source, target, padding):
    cache.extend(3)
    return [cache.attend(0, *[target[:, None].detach()] * 3)]


def decode(decoder, source, target, padding):
    results = decoder(target, need_weights=True)
    decoder.cache.reorder(torch.tensor([[1, 0]], device=target.device))
    return results


def score_and_generate(model, source, target, padding):
    sentences = (3 + source[..., :6].argmax(2)).masked_fill(padding, 0)
    tokens = model.eval().generate(sentences, max_length=2).tokens
    return [model.train()(sentences, 3 + target[..., :6].argmax(2)), tokens]


def run_program(program, source, target, padding):
    return program(source, target, padding)


def functions(weights, source, target, padding):
    """Each argument has a value of its own, so that a change in an operator's schema shows."""
    vector, matrix, sinks = weights
    query, key, value = target[:, None], source[:, None], source[:, None] * vector
    options = {"window": (2, 1), "scale": 0.4, "softcap": 3.0, "sinks": sinks}
    offsets = torch.arange(3) * source.shape[1]
    tokens = source.flatten(0, 1)[:, None]
    labels = torch.where(padding, 1, 3)
    return [
        *fastattn.attention(
            query, key, value, key_padding_mask=padding, bias=query @ value.mT, need_weights=True,
            **options,
        ),
        fastattn.varlen_attention(
            tokens * vector, tokens, tokens, offsets, offsets, 9, 9, causal=True
        ),
        *fastattn.additive_attention(
            target, source, source, vector, key_padding_mask=padding, need_weights=True
        ),
        *fastattn.add_layer_norm(source, source.flip(1), vector, -vector, eps=0.1, return_sum=True),
        fastattn.feed_forward(target, matrix, vector, matrix.T, None, activation="silu"),
        fastattn.linear_cross_entropy(
            source, matrix, labels, vector, label_smoothing=0.1, ignore_index=1
        ),
    ]  # fmt: skip


def later_functions(weights, source, target, padding):
    """Likewise for the operators that 0.2.0 added."""
    vector, matrix, _ = weights
    query, key, value = target[:, None], source[:, None], source[:, None] * vector
    options = {"label_smoothing": 0.1, "ignore_index": 1, "z_loss": 0.2}
    class_weight, labels = vector.detach().exp(), torch.where(padding, 1, 3)
    return [
        *fastattn.attention(query, key, value, key_padding_mask=padding, scale=0.4, need_lse=True),
        *fastattn.add_rms_norm(source, source.flip(1), vector, eps=0.1, return_sum=True),
        fastattn.gated_feed_forward(target, matrix, matrix.T, matrix.flip(0), activation="gelu"),
        fastattn.linear_cross_entropy(
            source, matrix, labels, vector, class_weight=class_weight, **options
        ),
    ]


def weights():
    return nn.ParameterList(torch.randn(shape) / 2 for shape in (WIDTH, (WIDTH, WIDTH), 1))


# By name, how to make an object and how to use it.
SUBJECTS = {
    "converted": (converted, translate),
    "budgeted": (budgeted, translate),
    "parametrized": (parametrized, attend),
    "encoder": (encoder, encode),
    "luong": (luong, align),
    "bahdanau": (lambda: fastattn.nn.BahdanauAttention(WIDTH), align),
    "memory": (layer_and_memory, recall),
    "cache": (lambda: fastattn.nn.KeyValueCache(1, 2, 1, 6, WIDTH), extend),
    "cached_decoder": (cached_decoder, decode),
    "seq2seq_transformer": (seq2seq_transformer, score_and_generate),
    "seq2seq_luong": (seq2seq_rnn, score_and_generate),
    "seq2seq_bahdanau": (lambda: seq2seq_rnn(attention="bahdanau", cell="gru"), score_and_generate),
}
PICKLES = [name for name in SUBJECTS if name != "parametrized"]  # which torch refuses to pickle
STATE_DICTS = [n for n in SUBJECTS if n not in ("memory", "cache", "cached_decoder")]
PROGRAMS = {
    "encoder": (encoder, encode),
    "luong": (luong, align),
    "functions": (weights, functions),
    "later_functions": (weights, later_functions),
}
FOLDERS = ["seq2seq_transformer", "seq2seq_luong"]
SINCE = {"budgeted": "0.2.0", "later_functions": "0.2.0"}  # 0.1.0 has all the others


def held(release, names):
    return [name for name in names if SINCE.get(name, "0.1.0") <= release]


def results(use, thing, inputs):
    """The outputs, the gradients of the inputs, and those of the parameters as one vector."""
    source, target = (inputs[name].clone().requires_grad_() for name in ("source", "target"))
    outputs = use(thing, source, target, inputs["padding"])
    found = {f"output {i}": output.detach().clone() for i, output in enumerate(outputs)}
    if roots := [output for output in outputs if output.requires_grad]:
        named = dict(thing.named_parameters()) if isinstance(thing, nn.Module) else {}
        leaves = [source, target, *(named[name] for name in sorted(named))]
        ramps = [torch.arange(root.numel()).cos().view(root.shape).to(root) for root in roots]
        gradients = torch.autograd.grad(roots, leaves, ramps, materialize_grads=True)
        found |= {"source gradient": gradients[0], "target gradient": gradients[1]}
        if named:
            found["parameter gradients"] = torch.cat([each.flatten() for each in gradients[2:]])
    return found


def perturbed(thing):
    """Biases start at zero and norms at one, where a swap of two would go unseen."""
    module = getattr(thing, "decoder", None) if not isinstance(thing, nn.Module) else thing
    for parameter in module.parameters() if module is not None else ():
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.2)
    return thing


class Program(nn.Module):
    def __init__(self, module, use):
        super().__init__()
        self.inner, self.use = module, use

    def forward(self, source, target, padding):
        return tuple(self.use(self.inner, source, target, padding))


def export(module, use):
    length = {1: torch.export.Dim.DYNAMIC}
    with fastattn.use_backend("triton"):
        program = torch.export.export(
            Program(module, use), (*make_inputs(7).values(),), dynamic_shapes=(length, None, length)
        )
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the paths of the machine that exports
    return program


def main(folder):
    from fastattn.testing import strict_interpreter

    strict_interpreter.install()
    torch.manual_seed(0)
    folder.mkdir()
    release = fastattn.__version__
    inputs, expected, states = make_inputs(5), {}, {}
    for name in held(release, SUBJECTS):
        make, use = SUBJECTS[name]
        thing = perturbed(make())
        results(use, thing, inputs)  # so that whatever a call leaves behind is saved too
        if name in PICKLES:
            torch.save(thing, folder / f"{name}.pt")
        if name in STATE_DICTS:
            states[name] = thing.state_dict()
        if name in FOLDERS and hasattr(thing, "save_pretrained"):
            thing.save_pretrained(folder / name)
        expected[name] = results(use, thing, inputs)
    for name in held(release, PROGRAMS):
        make, use = PROGRAMS[name]
        program = export(perturbed(make()), use)
        torch.export.save(program, file := io.BytesIO())
        (folder / f"{name}.pt2.gz").write_bytes(gzip.compress(file.getvalue(), mtime=0))
        expected[f"{name} program"] = results(run_program, program.module(), inputs)
    torch.save(states, folder / "state_dicts.pt")
    torch.save({"inputs": inputs, "results": expected}, folder / "expected.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
