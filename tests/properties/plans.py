"""A stack's plans against the same stack op by op, with dropout."""

import torch

import fastattn
from tests.helpers import randn
from tests.nn.helpers import WIDTH, build, causal_mask, padding
from tests.plans.helpers import assert_plans_agree


def plans_and_operators(c):
    kind = c.one_of("kind", "TransformerEncoder", "TransformerDecoder")
    autocast = c.flag("autocast")
    dtype = torch.float32 if autocast else c.dtype()
    options = {name: c.flag(name) for name in ("norm_first", "bias", "norm", "batch_first")}
    stack = build(
        fastattn.nn, kind, layers=c.number("layers", 1, 2), heads=c.one_of("heads", 1, 2),
        dropout=c.one_of("dropout", 0.0, 0.2, 0.2), dtype=dtype,
        activation=c.one_of("activation", "relu", "gelu"), **options,
    )  # fmt: skip
    stack.unpad = c.flag("unpad")
    if c.rarely("some are frozen"):
        for name, parameter in stack.named_parameters():
            parameter.requires_grad_(c.flag(name))

    def side(name, batch):
        length = c.size(name, 12, 70)
        shape = (batch, length) if options["batch_first"] else (length, batch)
        lengths = [c.number("real", 1, length) for _ in range(batch)]
        mask = padding(lengths, length) if c.flag("padded") else None
        return randn(*shape, WIDTH, dtype=dtype), mask, length

    def once(batch):
        x, mask, length = side("queries", batch)
        causal = causal_mask(length) if c.flag("causal") else None
        arguments, leaves = (x, causal, mask), [x, *stack.parameters()]
        if kind == "TransformerDecoder":
            memory, memory_mask, _ = side("keys", batch)
            arguments = x, memory, causal, None, mask, memory_mask
            leaves.append(memory)
        assert_plans_agree(lambda: stack(*arguments), leaves, autocast)

    with fastattn.use_backend("triton"):
        for _ in range(2):  # the second call often replays the first's programs
            once(c.number("batch", 1, 2))
