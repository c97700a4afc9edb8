"""The base Transformer: the headline training step, encoder inference and beam search."""

from functools import partial

import torch

import fastattn
from benchmarks.harness import (
    COMPILED,
    DEVICE,
    Problem,
    Workload,
    compiled,
    random,
    right_padding,
    size,
    suite,
)
from benchmarks.stock_model import StockTransformer, stock_encoder
from benchmarks.summary import MEMORY, OURS, STOCK
from fastattn.models import Seq2SeqTransformer, Seq2SeqTransformerConfig

TINY = {"d_model": 32, "nhead": 2, "dim_feedforward": 32}
TINY |= {"num_encoder_layers": 1, "num_decoder_layers": 1}
BEAMS, NEW_TOKENS = size((4, 50), (2, 3))


def config(dropout_p=0.0, **changes):
    vocabulary, sizes = size((37_000, {}), (50, TINY))
    return Seq2SeqTransformerConfig.base(vocabulary, dropout=dropout_p, **sizes, **changes)


def new_model():
    with torch.device(DEVICE):
        return Seq2SeqTransformer(config()).bfloat16()


def holding(weights, kind, *arguments, **options):
    with torch.device("meta"):
        model = kind(*arguments, **options)
    model.load_state_dict(weights, assign=True)
    return model


def padding_for(tokens, length, shortest):
    """A batch with about so many real tokens."""
    batch = round(2 * tokens / (length + shortest))
    return right_padding(*size((batch, length, shortest), (2, 8, 3)))


def sentences(padding):
    words = torch.randint(3, config().vocab_size, padding.shape, device=DEVICE)
    return words.masked_fill(padding, config().pad_id)


def forward_flops(stack, lengths, pairs):
    """Of real tokens alone: work on padding is not useful work."""
    weights = sum(parameter.numel() for parameter in stack.parameters() if parameter.dim() == 2)
    return 2 * int(lengths.sum()) * weights + 4 * config().d_model * len(stack.layers) * int(pairs)


def training(length, shortest):
    model, padding = new_model(), padding_for(25_000, length, shortest)
    lengths = (~padding).sum(1)
    full, causal = (lengths**2).sum(), (lengths * (lengths + 1) // 2).sum()
    flops = forward_flops(model.encoder, lengths, full)
    flops += forward_flops(model.decoder, lengths, full + causal)
    flops += 2 * int(lengths.sum()) * model.embedding.weight.numel()
    inputs = {"source": sentences(padding), "target": sentences(padding)}
    return Problem(inputs | dict(model.named_parameters()), flops=3 * flops, dropout_p=0.1)


def trainer(name, unpad, source, target, dropout_p, **weights):
    if name == OURS:
        model = holding(weights, Seq2SeqTransformer, config(dropout_p, unpad=unpad))
    else:
        model = holding(weights, StockTransformer, config(dropout_p))
    if name == COMPILED:
        model.compile_for_training()
    # Rounded, because the reference's error in one number can be nothing by chance.
    return lambda: model.loss(source, target).to(model.embedding.weight.dtype)


def encoding(length, shortest):
    encoder, padding = new_model().encoder, padding_for(25_000, length, shortest)
    lengths = (~padding).sum(1)
    inputs = {"x": random(*padding.shape, config().d_model, grad=False), "padding": padding}
    flops = forward_flops(encoder, lengths, (lengths**2).sum())
    return Problem(inputs | encoder.state_dict(), flops=flops)


def encoder(name, x, padding, dropout_p, **weights):
    # Nested tensors don't compile. They leave zeros for padding, so the compiled code does too.
    stack = holding(weights, stock_encoder, config(), enable_nested_tensor=name != COMPILED).eval()
    if name == OURS:
        fastattn.convert(stack)
    encode = partial(stack, x, src_key_padding_mask=padding)
    if name == COMPILED:
        return torch.no_grad()(compiled(lambda: encode().masked_fill(padding[..., None], 0.0)))
    return torch.no_grad()(encode)


def translating():
    source = sentences(right_padding(*size((64, 50, 10), (2, 8, 3))))
    return Problem({"source": source} | new_model().state_dict())


def searcher(name, source, dropout_p, **weights):
    kind = Seq2SeqTransformer if name == OURS else StockTransformer
    model = holding(weights, kind, config()).eval()
    if name == COMPILED:
        model.compile_for_decoding()
    generate = partial(model.generate, source, max_length=NEW_TOKENS, beams=BEAMS)
    # Rounding may break a tie between tokens either way, so it is the scores that must agree.
    return lambda: generate().scores.to(model.embedding.weight.dtype)


def contenders(function, *arguments):
    return {name: partial(function, name, *arguments) for name in (OURS, STOCK, COMPILED)}


def step(name, length, shortest, unpad, targets):
    adam = partial(torch.optim.Adam, lr=1e-5, betas=(0.9, 0.98), eps=1e-9, fused=True)
    build = partial(training, length, shortest)
    return Workload(name, build, contenders(trainer, unpad), targets, headline=True, optimizer=adam)


test_model = suite(
    step("step_bucketed", 50, 46, None, {STOCK: 2.0, COMPILED: 1.3, MEMORY: 2.0}),
    step("step_half_padding", 100, 1, True, {STOCK: 3.5, COMPILED: 2.0}),
    Workload("beam_search", translating, contenders(searcher), {STOCK: 5.0}),
    Workload("encoding_bucketed", partial(encoding, 50, 46), contenders(encoder)),
    Workload("encoding_half_padding", partial(encoding, 100, 1), contenders(encoder)),
)
