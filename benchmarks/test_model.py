"""The base Transformer: the headline training step, encoder inference and beam search.

The headline step is forward, the smoothed loss over 37,000 words, backward and fused Adam, with
float32 weights under bfloat16 autocast and the paper's dropout. It cycles over twelve batches, of
which a tenth is padding, and its name counts the real source tokens. Agreement is checked on the
first. The rival is the same model from stock `torch.nn`, with a float32 loss and, in beam search,
no cache. The other steps have bfloat16 weights and one batch.
"""

from functools import partial
from itertools import cycle

import torch

import fastattn
from benchmarks.harness import (
    DEVICE,
    MACHINE,
    loaded,
    over_batches,
    random,
    right_padding,
    size,
    suite,
)
from benchmarks.stock_model import StockTransformer, stock_encoder
from benchmarks.summary import CAPTURED, MEMORY, OURS, OVER, STOCK
from fastattn.bench.contenders import CHUNKED_LOSS, COMPILED, GRAPHED, compiled
from fastattn.bench.problem import Problem
from fastattn.bench.runs import Workload
from fastattn.models import Seq2SeqTransformer, Seq2SeqTransformerConfig

TINY = {"d_model": 32, "nhead": 2, "dim_feedforward": 32}
TINY |= {"num_encoder_layers": 1, "num_decoder_layers": 1}
BEAMS, NEW_TOKENS = size((4, 50), (2, 3))
# The longest source and target of each batch, as from a loader that buckets sentences by length.
BUCKETS = size(
    ((27, 29), (12, 14), (43, 47), (18, 17), (35, 33), (68, 73),
     (22, 25), (52, 49), (14, 13), (30, 31), (39, 42), (61, 66)),
    ((5, 7), (6, 4)),
)  # fmt: skip


def config(dropout_p=0.0, **changes):
    vocabulary, sizes = size((37_000, {}), (50, TINY))
    return Seq2SeqTransformerConfig.base(vocabulary, dropout=dropout_p, **sizes, **changes)


def new_model(dtype=torch.bfloat16):
    with torch.device(DEVICE):
        return Seq2SeqTransformer(config()).to(dtype)


def padding_for(tokens, length, shortest):
    """A batch with about `tokens` real tokens."""
    batch = round(2 * tokens / (length + shortest))
    return right_padding(*size((batch, length, shortest), (2, 8, 3)))


def sentences(padding):
    words = torch.randint(3, config().vocab_size, padding.shape, device=DEVICE)
    return words.masked_fill(padding, config().pad_id)


def forward_flops(stack, lengths, pairs):
    """Of real tokens alone: work on padding is not useful work."""
    weights = sum(parameter.numel() for parameter in stack.parameters() if parameter.dim() == 2)
    return 2 * int(lengths.sum()) * weights + 4 * config().d_model * len(stack.layers) * int(pairs)


def step_flops(model, source_padding, target_padding):
    source, target = ((~padding).sum(1) for padding in (source_padding, target_padding))
    flops = forward_flops(model.encoder, source, (source**2).sum())
    pairs = (source * target + target * (target + 1) // 2).sum()
    flops += forward_flops(model.decoder, target, pairs)
    # The cross-attention's keys and values are projected from the source's tokens.
    flops += 4 * config().d_model ** 2 * len(model.decoder.layers) * int((source - target).sum())
    return 3 * (flops + 2 * int(target.sum()) * model.embedding.weight.numel())


def training(model, paddings):
    """`paddings` has the source's mask and the target's for each batch."""
    batches = [[sentences(padding) for padding in pair] for pair in paddings]
    inputs = {"batches": batches, "dtype": torch.bfloat16} | dict(model.named_parameters())
    flops = sum(step_flops(model, *pair) for pair in paddings) // len(batches)
    return Problem(inputs, flops=flops, dropout_p=0.1, period=len(batches))


def mixed_precision(tokens):
    """Float32 weights, and batches of about `tokens` real source tokens whose shape changes."""
    paddings = []
    for longest in BUCKETS:
        batch = size(round(tokens / (0.9 * longest[0])), 8 - longest[0])
        paddings.append([right_padding(batch, length, 0.8 * length) for length in longest])
    return training(new_model(torch.float32), paddings)


def one_shape(length, shortest):
    return training(new_model(), [[padding_for(25_000, length, shortest)] * 2])


def trainer(name, unpad, batches, dtype, dropout_p, **weights):
    if name == OURS:
        model = loaded(weights, Seq2SeqTransformer, config(dropout_p, unpad=unpad))
    else:
        model = loaded(weights, StockTransformer, config(dropout_p))
    if name == COMPILED:
        model.compile_for_training(dynamic=None if len(batches) > 1 else False)
    elif name == GRAPHED:
        model.compile_with_cuda_graphs()
    elif name == CHUNKED_LOSS:
        model.use_chunked_loss(dtype)
    autocasts = model.embedding.weight.dtype != dtype
    return over_batches(lambda batch: model.loss(*batch), batches, dtype, autocasts)


def captured_trainer(batches, dtype, dropout_p, **weights):
    """A token budget, and two graphs for each shape, forward and backward, as GRAPHED has."""
    budget = max(int((side != config().pad_id).sum()) for batch in batches for side in batch)
    model = loaded(weights, Seq2SeqTransformer, config(dropout_p, token_budget=budget))
    parameters, graphs, upcoming = tuple(model.parameters()), {}, cycle(enumerate(batches))
    pool = torch.cuda.graph_pool_handle() if MACHINE.on_gpu else None

    def compute(source, target, *_parameters):
        with torch.autocast(DEVICE, torch.bfloat16, cache_enabled=False):
            return model.loss(source, target).to(dtype)

    def loss():
        index, batch = next(upcoming)
        if MACHINE.on_gpu and index not in graphs:
            static = *(side.clone() for side in batch), *parameters  # so each replay copies a batch
            graphs[index] = torch.cuda.make_graphed_callables(compute, static, pool=pool)
        return graphs.get(index, compute)(*batch, *parameters)

    return loss


def encoding(length, shortest):
    encoder, padding = new_model().encoder, padding_for(25_000, length, shortest)
    lengths = (~padding).sum(1)
    inputs = {"x": random(*padding.shape, config().d_model, grad=False), "padding": padding}
    flops = forward_flops(encoder, lengths, (lengths**2).sum())
    return Problem(inputs | encoder.state_dict(), flops=flops)


def encoder(name, x, padding, dropout_p, **weights):
    # Nested tensors don't compile. They leave zeros for padding, so the compiled code does too.
    stack = loaded(weights, stock_encoder, config(), enable_nested_tensor=name != COMPILED).eval()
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
    model = loaded(weights, kind, config()).eval()
    if name == COMPILED:
        model.compile_for_decoding()
    generate = partial(model.generate, source, max_length=NEW_TOKENS, beams=BEAMS)
    # Rounding may break a tie between tokens either way, so it is the scores that must agree.
    return lambda: generate().scores.to(model.embedding.weight.dtype)


def contenders(function, *arguments, others=()):
    return {name: partial(function, name, *arguments) for name in (OURS, STOCK, COMPILED, *others)}


def step(name, build, targets, *, unpad=None, headline=False):
    adam = partial(torch.optim.Adam, lr=1e-5, betas=(0.9, 0.98), eps=1e-9, fused=True)
    rivals = contenders(trainer, unpad, others=(CHUNKED_LOSS, *[GRAPHED] * headline))
    if headline:
        rivals[CAPTURED] = captured_trainer
    return Workload(name, build, rivals, targets, headline=headline, optimizer=adam)


TARGETS = {STOCK: 2.0, COMPILED: 1.3, MEMORY: 2.0}
SMALL = {STOCK: 2.0, COMPILED: 1.3, GRAPHED: 1.0}
SMALL |= {CAPTURED + OVER + STOCK: 4.0, CAPTURED + OVER + GRAPHED: 1.3}
LARGE = TARGETS | {STOCK: 2.5, GRAPHED: 1.0, CAPTURED + OVER + STOCK: 2.5}
test_model = suite(
    step("step_4096", partial(mixed_precision, 4096), SMALL, headline=True),
    step("step_25000", partial(mixed_precision, 25_000), LARGE, headline=True),
    step("step_512", partial(mixed_precision, 512), {STOCK: 1.0}),
    step("step_bucketed", partial(one_shape, 50, 46), TARGETS),
    step("step_half_padding", partial(one_shape, 100, 1), {STOCK: 3.5, COMPILED: 2.0}, unpad=True),
    Workload("beam_search", translating, contenders(searcher), {STOCK: 5.0}),
    Workload("encoding_bucketed", partial(encoding, 50, 46), contenders(encoder)),
    Workload("encoding_half_padding", partial(encoding, 100, 1), contenders(encoder)),
)
